"""Geometric matching of a recorded line to the lines of a later map."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex
from laneweave.geometry.polyline import GRADE_SEPARATION_M, compute_length_m, interpolate_polyline
from laneweave.model.arrays import Floats

SAMPLE_SPACING_M = 0.5
MIN_PARALLEL_COSINE = 0.8
END_TOLERANCE_M = 0.3
"""A point that lies further past the end of a line is not beside it."""


class LineSamples(NamedTuple):
    """N evenly spaced samples of a polyline."""

    arcs_m: Floats
    points_m: Floats
    directions: Complexes


class BoundsIndex:
    """The bounding boxes of a growing list of lines."""

    def __init__(self, lines_m: Iterable[Floats]) -> None:
        self._bounds_m = np.reshape([_compute_bounds_m(line_m) for line_m in lines_m], (-1, 4))
        self._count = len(self._bounds_m)

    def append_line(self, line_m: Floats) -> None:
        if self._count == len(self._bounds_m):
            self._bounds_m = np.vstack((self._bounds_m, np.empty((self._count + 1, 4))))
        self._count += 1
        self.update_line(self._count - 1, line_m)

    def update_line(self, index: int, line_m: Floats) -> None:
        self._bounds_m[index] = _compute_bounds_m(line_m)

    def query_nearby(self, points_m: Floats, margin_m: float) -> list[int]:
        """Return the indices of the lines whose boxes are within ``margin_m`` of the box of (N, 2+) ``points_m``."""
        query_m = _compute_bounds_m(points_m)
        bounds_m = self._bounds_m[: self._count]
        is_near = (bounds_m[:, :2] <= query_m[2:] + margin_m) & (bounds_m[:, 2:] >= query_m[:2] - margin_m)
        return np.flatnonzero(is_near.all(axis=1)).tolist()


def _compute_bounds_m(line_m: Floats) -> Floats:
    return np.concatenate((line_m[:, :2].min(axis=0), line_m[:, :2].max(axis=0)))


def build_geometry(line_m: Floats) -> shapely.Geometry:
    """Return a planar line string, or a point if there is only one."""
    return shapely.points(line_m[0, :2]) if len(line_m) == 1 else shapely.linestrings(line_m[:, :2])


def compute_directions_at(line_m: Floats, arcs_m: Floats) -> Complexes:
    """Return the unit tangents of a polyline at the (N,) arc lengths ``arcs_m``."""
    behind_m, ahead_m = (interpolate_polyline(line_m[:, :2], arcs_m + sign * SAMPLE_SPACING_M) for sign in (-1, 1))
    return normalize_vectors(to_complex(ahead_m - behind_m))


def sample_line(line_m: Floats, start_m: float = 0.0, end_m: float | None = None) -> LineSamples:
    """Sample a polyline, or its part between two arc lengths, about every ``SAMPLE_SPACING_M``."""
    end_m = compute_length_m(line_m) if end_m is None else end_m
    arcs_m = np.linspace(start_m, end_m, 3 + int((end_m - start_m) / SAMPLE_SPACING_M))
    return LineSamples(arcs_m, interpolate_polyline(line_m, arcs_m), compute_directions_at(line_m, arcs_m))


def project_points(line_m: Floats, points_m: Floats) -> Floats:
    """Return the (N,) arc lengths of the points of a polyline that are nearest to (N, 2+) ``points_m``."""
    if len(line_m) == 1:
        return np.zeros(len(points_m))
    return shapely.line_locate_point(build_geometry(line_m), shapely.points(points_m[:, :2]))


def measure_offsets_m(samples: LineSamples, line_m: Floats, *, is_directed: bool = False) -> Floats:
    """Return each sample's distance to a polyline, or infinity if it is not beside it, parallel and at its height."""
    arcs_m = project_points(line_m, samples.points_m)
    nearest_m = interpolate_polyline(line_m, arcs_m)
    directions = compute_directions_at(line_m, arcs_m)
    local_m = (to_complex(samples.points_m) - to_complex(nearest_m)) * directions.conj()
    cosines = (samples.directions * directions.conj()).real
    is_beside = (cosines if is_directed else np.abs(cosines)) > MIN_PARALLEL_COSINE
    is_at_end = (arcs_m <= 0) | (arcs_m >= compute_length_m(line_m) - 1e-6)
    is_beside &= ~is_at_end | (np.abs(local_m.real) <= END_TOLERANCE_M)
    if samples.points_m.shape[1] == line_m.shape[1] == 3:
        is_beside &= np.abs(samples.points_m[:, 2] - nearest_m[:, 2]) < GRADE_SEPARATION_M
    return np.where(is_beside, np.abs(local_m), np.inf)


def measure_deviation_m(first_m: Floats, second_m: Floats) -> float:
    """Return the planar Hausdorff distance between two polylines, measured at their vertices."""
    if first_m.shape == second_m.shape and (first_m == second_m).all():
        return 0.0
    return float(shapely.hausdorff_distance(build_geometry(first_m), build_geometry(second_m)))
