"""How well the detections of two frames agree under a relative pose."""

import math
from typing import NamedTuple, Self

import numpy as np

from laneweave.association.visibility import estimate_reference_score
from laneweave.fleet.screening.motion import FramePairs, Transforms
from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model import Drive
from laneweave.model.arrays import Bools, Floats, Ints

TOLERANCE_M = 0.7
"""The distance at which a sample's agreement has fallen to about half."""
MAX_DISTANCE_M = 3.0
MIN_CONFIDENCE = 0.5
SAMPLES_PER_LINE = 4
# These two bound the time per pair.
MAX_LINES_PER_FRAME = 24
MAX_SEGMENTS_PER_LINE = 24
_MIN_HALF_WINDOW_M = 10.0
_MAX_SAMPLED_LINES = 2000


class Detections(NamedTuple):
    """A drive's lines in the layout of the kernel."""

    points_m: Floats
    offsets: Ints
    category_ids: Ints
    is_confident: Bools
    first_lines: Ints
    end_lines: Ints
    """With ``first_lines``, the (F,) range of each frame's lines, with the frames in time order."""
    window_m: tuple[float, float, float, float]
    """The minimum and maximum of the points' x, then of their y."""

    @classmethod
    def from_drive(cls, drive: Drive, order: Ints) -> Self:
        """Wrap a drive that has lines. ``order`` holds its frame indices in time order."""
        lines = drive.lines
        is_confident = lines.scores >= MIN_CONFIDENCE * estimate_reference_score(drive)
        line_offsets = np.searchsorted(lines.frame_ids, np.arange(len(drive) + 1))
        stride = 1 + len(lines) // _MAX_SAMPLED_LINES
        endpoints = np.concatenate((lines.offsets[:-1:stride], lines.offsets[1::stride] - 1))
        bounds_m: list[float] = []
        for axis in range(2):
            coordinates_m = lines.points_m[endpoints, axis]
            low_m = float(coordinates_m.min())
            high_m = float(coordinates_m.max())
            margin_m = max(0.0, _MIN_HALF_WINDOW_M - (high_m - low_m) / 2)
            bounds_m += (low_m - margin_m, high_m + margin_m)
        x_min_m, x_max_m, y_min_m, y_max_m = bounds_m
        return cls(
            lines.points_m,
            lines.offsets,
            lines.category_ids,
            is_confident,
            line_offsets[order],
            line_offsets[order + 1],
            (x_min_m, x_max_m, y_min_m, y_max_m),
        )

    def score_pairs(self, pairs: FramePairs, transforms: Transforms, unit_m: float = 1.0) -> Floats:
        """Return for each pair the fraction, from 0 to 1, of the later frame's lines that the earlier frame confirms.

        ``unit_m`` is the length of one unit of the points and of the translations.
        """
        scores = np.empty(len(pairs.earlier))
        _score_pairs(self, pairs, transforms, unit_m, scores)
        return scores


@compile_kernel
def _score_pairs(
    detections: Detections, pairs: FramePairs, transforms: Transforms, unit_m: float, scores: Floats
) -> None:
    x_min_m, x_max_m, y_min_m, y_max_m = detections.window_m
    sources = np.empty(MAX_LINES_PER_FRAME, np.int64)
    targets = np.empty(MAX_LINES_PER_FRAME, np.int64)
    boxes_m = np.empty((MAX_LINES_PER_FRAME, 4))
    for pair in range(len(scores)):
        source_count = _select_lines(detections, pairs.later[pair], sources)
        target_count = _select_lines(detections, pairs.earlier[pair], targets)
        for slot in range(target_count):
            _write_box(detections, targets[slot], MAX_DISTANCE_M / unit_m, boxes_m, slot)
        rotation = transforms.rotations[pair]
        total = 0.0
        sample_count = 0
        for sample in range(source_count * SAMPLES_PER_LINE):
            line = sources[sample // SAMPLES_PER_LINE]
            point, step = _sample_line(detections, line, (sample % SAMPLES_PER_LINE + 0.5) / SAMPLES_PER_LINE)
            point = rotation * point + transforms.translations_m[pair]
            if not (x_min_m <= point.real <= x_max_m and y_min_m <= point.imag <= y_max_m):
                continue
            agreement = 0.0
            for slot in range(target_count):
                if (
                    detections.category_ids[targets[slot]] == detections.category_ids[line]
                    and boxes_m[slot, 0] < point.real < boxes_m[slot, 1]
                    and boxes_m[slot, 2] < point.imag < boxes_m[slot, 3]
                ):
                    agreement = max(agreement, _match_line(detections, targets[slot], point, rotation * step, unit_m))
            total += agreement
            sample_count += 1
        # The added count keeps a pair with almost no overlap from scoring high by chance.
        scores[pair] = total / (sample_count + 1)


@inline_kernel
def _select_lines(detections: Detections, frame: int, lines: Ints) -> int:
    """Write the indices of a frame's confident lines to ``lines``, and return their count."""
    count = 0
    for line in range(detections.first_lines[frame], detections.end_lines[frame]):
        if detections.is_confident[line] and count < len(lines):
            lines[count] = line
            count += 1
    return count


@inline_kernel
def _get_point(detections: Detections, index: int) -> complex:
    return complex(detections.points_m[index, 0], detections.points_m[index, 1])


@inline_kernel
def _get_stride(detections: Detections, line: int) -> int:
    return 1 + (detections.offsets[line + 1] - detections.offsets[line] - 2) // MAX_SEGMENTS_PER_LINE


@inline_kernel
def _write_box(detections: Detections, line: int, margin: float, boxes: Floats, slot: int) -> None:
    """Write the line's bounds, extended by ``margin``, to ``boxes[slot]``."""
    last = detections.offsets[line + 1] - 1
    x_min = x_max = detections.points_m[last, 0]
    y_min = y_max = detections.points_m[last, 1]
    for index in range(detections.offsets[line], last, _get_stride(detections, line)):
        point = _get_point(detections, index)
        x_min, x_max = min(x_min, point.real), max(x_max, point.real)
        y_min, y_max = min(y_min, point.imag), max(y_max, point.imag)
    boxes[slot, 0], boxes[slot, 1] = x_min - margin, x_max + margin
    boxes[slot, 2], boxes[slot, 3] = y_min - margin, y_max + margin


@inline_kernel
def _sample_line(detections: Detections, line: int, fraction: float) -> tuple[complex, complex]:
    """Return the point at ``fraction`` (below 1) of the line's segments, and the vector of its segment."""
    position = fraction * (detections.offsets[line + 1] - detections.offsets[line] - 1)
    index = detections.offsets[line] + math.floor(position)
    start = _get_point(detections, index)
    step = _get_point(detections, index + 1) - start
    return start + step * (position - math.floor(position)), step


@inline_kernel
def _compute_dot(first: complex, second: complex) -> float:
    return first.real * second.real + first.imag * second.imag


@inline_kernel
def _match_line(detections: Detections, line: int, point: complex, direction: complex, unit_m: float) -> float:
    """Return the agreement, from 0 to 1, of a sample with the nearest segment of ``line`` in distance and direction."""
    last = detections.offsets[line + 1] - 1
    stride = _get_stride(detections, line)
    min_squared_distance = math.inf
    nearest_step = 0j
    for index in range(detections.offsets[line], last, stride):
        start = _get_point(detections, index)
        step = _get_point(detections, min(index + stride, last)) - start
        offset = point - start
        projection = _compute_dot(offset, step)
        squared_length = _compute_dot(step, step)
        squared_distance = _compute_dot(offset, offset)
        if projection >= squared_length:
            squared_distance += squared_length - 2 * projection
        elif projection > 0:
            squared_distance -= projection * projection / squared_length
        if squared_distance < min_squared_distance:
            min_squared_distance = squared_distance
            nearest_step = step
    squared_distance_m2 = min_squared_distance * unit_m * unit_m
    proximity = max(0.0, 1 - squared_distance_m2 / MAX_DISTANCE_M**2) / (1 + squared_distance_m2 / TOLERANCE_M**2)
    squared_norms = _compute_dot(direction, direction) * _compute_dot(nearest_step, nearest_step)
    return proximity * _compute_dot(direction, nearest_step) ** 2 / (squared_norms + 1e-30)
