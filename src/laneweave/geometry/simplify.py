"""Compiled in-place smoothing and simplification of one (N, 3) polyline."""

import numpy as np

from laneweave.geometry.jit import as_int64, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats

_MAX_SPAN = 256
"""Douglas-Peucker is quadratic in the worst case, so it runs on spans of at most this many segments."""


@compile_kernel
def smooth_savitzky_golay(points_m: Floats, closed: bool) -> None:
    """Apply a five-point quadratic Savitzky-Golay filter, which removes jitter and preserves the radius of curves."""
    count = len(points_m)
    original = np.empty(count)
    for axis in range(3):
        for i in range(count):
            original[i] = points_m[i, axis]
        for i in range(0 if closed else 2, count if closed else count - 2):
            inner_sum = original[(i - 1) % count] + original[(i + 1) % count]
            outer_sum = original[(i - 2) % count] + original[(i + 2) % count]
            points_m[i, axis] = (17 * original[i] + 12 * inner_sum - 3 * outer_sum) / 35


@inline_kernel
def _compute_chord_distance_m2(points_m: Floats, i: int, start: int, end: int) -> float:
    """Return the squared 3D distance from point ``i`` to the segment between the points ``start`` and ``end``."""
    dot_m2 = 0.0
    chord_m2 = 1e-18
    for axis in range(3):
        dot_m2 += (points_m[i, axis] - points_m[start, axis]) * (points_m[end, axis] - points_m[start, axis])
        chord_m2 += (points_m[end, axis] - points_m[start, axis]) ** 2
    t = min(1.0, max(0.0, dot_m2 / chord_m2))
    distance_m2 = 0.0
    for axis in range(3):
        chord_m = points_m[end, axis] - points_m[start, axis]
        distance_m2 += (points_m[i, axis] - points_m[start, axis] - t * chord_m) ** 2
    return distance_m2


@compile_kernel
def simplify_douglas_peucker(points_m: Floats, tolerance_m: float) -> int:
    """Move the points that Douglas-Peucker retains to the front of ``points_m``, and return their count.

    Shapely's implementation ignores z, and would flatten a straight ramp.
    """
    last = len(points_m) - 1
    output_count = 1
    start = as_int64(0)
    end_stack = np.empty(_MAX_SPAN + 2, np.int64)
    depth = 0
    while start < last:
        if depth == 0:
            end_stack[0] = min(start + _MAX_SPAN, last)
            depth = 1
        end = end_stack[depth - 1]
        farthest = -1
        max_distance_m2 = tolerance_m * tolerance_m
        for i in range(start + 1, end):
            distance_m2 = _compute_chord_distance_m2(points_m, i, start, end)
            if distance_m2 > max_distance_m2 + 1e-9:
                farthest = i
                max_distance_m2 = distance_m2
        if farthest >= 0:
            end_stack[depth] = farthest
            depth += 1
        else:
            for axis in range(3):
                points_m[output_count, axis] = points_m[end, axis]
            start = end
            output_count += 1
            depth -= 1
    return output_count


@compile_kernel
def simplify_opening_window(points_m: Floats, max_span: int, tolerance_m: float) -> int:
    """Like ``simplify_douglas_peucker``, but extend each chord greedily, over at most ``max_span`` segments.

    Each retained point then depends only on nearby points, which an autoregressive model can learn to predict.
    """
    last = len(points_m) - 1
    output_count = 1
    start = as_int64(0)
    while start < last:
        end = start + 1
        fits = True
        # The last chord may be an eighth longer, which avoids a very short final segment.
        while fits and end < (last if last - start <= max_span + max_span // 8 else start + max_span):
            for i in range(start + 1, end + 1):
                fits = fits and _compute_chord_distance_m2(points_m, i, start, end + 1) <= tolerance_m * tolerance_m
            end += fits
        for axis in range(3):
            points_m[output_count, axis] = points_m[end, axis]
        start = end
        output_count += 1
    return output_count
