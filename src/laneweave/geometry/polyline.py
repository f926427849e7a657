"""Vectorized operations on (N, 2) or (N, 3) polylines. Lengths are measured in the xy plane."""

from itertools import pairwise

import numpy as np

from laneweave.model.arrays import Bools, Floats, Ints

GRADE_SEPARATION_M = 3.0
"""Geometry that differs by at least this much in elevation belongs to different roads."""


def compute_arc_lengths_m(points_m: Floats) -> Floats:
    """Return the (N,) cumulative arc length at each point, starting at 0."""
    steps_m = points_m[1:, :2] - points_m[:-1, :2]
    return np.concatenate(([0.0], np.hypot(steps_m[:, 0], steps_m[:, 1]).cumsum()))


def compute_length_m(points_m: Floats) -> float:
    """Return the planar length of a polyline."""
    return float(compute_arc_lengths_m(points_m)[-1])


def interpolate_polyline(points_m: Floats, query_arc_m: Floats) -> Floats:
    """Return the points at the arc lengths ``query_arc_m``, which are clamped to the polyline."""
    return _interpolate_points(points_m, compute_arc_lengths_m(points_m), query_arc_m)


def resample_by_count(points_m: Floats, count: int) -> Floats:
    """Return ``count`` evenly spaced points, including both endpoints."""
    arc_m = compute_arc_lengths_m(points_m)
    return _interpolate_points(points_m, arc_m, np.linspace(0.0, arc_m[-1], count))


def resample_by_spacing(points_m: Floats, step_m: float) -> Floats:
    """Return at least two evenly spaced points about ``step_m`` apart, including both endpoints."""
    arc_m = compute_arc_lengths_m(points_m)
    return _interpolate_points(points_m, arc_m, np.linspace(0.0, arc_m[-1], max(2, round(arc_m[-1] / step_m) + 1)))


def resample_packed_polylines(points_m: Floats, offsets: Ints, count: int) -> Floats:
    """Resample the L polylines ``points_m[offsets[i]:offsets[i + 1]]``, and return (L, count, 2 or 3) points."""
    if len(offsets) < 2:
        return np.empty((0, count, points_m.shape[1]))
    arc_m = compute_arc_lengths_m(points_m)
    query_arc_m = np.linspace(arc_m[offsets[:-1]], arc_m[offsets[1:] - 1], count, axis=1)
    return _interpolate_points(points_m, arc_m, query_arc_m.ravel()).reshape(len(query_arc_m), count, -1)


def _interpolate_points(points_m: Floats, arc_m: Floats, query_arc_m: Floats) -> Floats:
    return np.column_stack([np.interp(query_arc_m, arc_m, coordinates_m) for coordinates_m in points_m.T])


def pad_to_3d(points_m: Floats) -> Floats:
    """Return (N, 2) or (N, 3) points as (N, 3). A missing z is 0."""
    return points_m if points_m.shape[1] == 3 else np.column_stack((points_m, np.zeros(len(points_m))))


def is_same_elevation(first_m: Floats, second_m: Floats) -> bool:
    """Whether the z ranges of two polylines are less than ``GRADE_SEPARATION_M`` apart."""
    first_z_m = pad_to_3d(first_m)[:, 2]
    second_z_m = pad_to_3d(second_m)[:, 2]
    return bool(max(first_z_m.min() - second_z_m.max(), second_z_m.min() - first_z_m.max()) < GRADE_SEPARATION_M)


def find_runs(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of equal values in an (N,) array."""
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return list(pairwise(bounds)) if len(values) else []


def find_true_runs(mask: Bools, min_length: int = 1) -> list[slice]:
    """Return the runs of at least ``min_length`` true values in the (N,) ``mask``."""
    return [slice(start, stop) for start, stop in find_runs(mask) if mask[start] and stop - start >= min_length]
