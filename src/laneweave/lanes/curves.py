"""Smooth curves between directed vertices, in batches, and the checks that they are drivable."""

from typing import NamedTuple, Self

import numpy as np

from laneweave.geometry.complex_plane import Complexes, compute_directions
from laneweave.lanes.centerlines import (
    DEFAULT_HALF_WIDTH_M,
    NO_LINE,
    VERTEX,
    Vertices,
    compute_relative_positions_m,
    get_points_m,
)
from laneweave.lanes.line_index import CandidateIndex, LineIndex
from laneweave.lanes.ray_casting import PolylineIndex, RayIntersections
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Bools, Floats
from laneweave.model.lane import DASHED

SAMPLE_COUNT = 25
FRACTIONS = np.linspace(0.0, 1.0, SAMPLE_COUNT)
MIN_RADIUS_M = 4.0
"""About the tightest circle that the rear axle of a car describes."""
MIN_CORNER_RAD = np.radians(25)
MAX_CORNER_RAD = np.radians(150)
ARC_SCALES = (1.0, 0.75, 0.5, 0.3)
"""Fractions of the largest arc that fits a corner. A smaller arc keeps further from the inner kerb."""
PREFERRED_CLEARANCE_M = 1.4
MIN_CLEARANCE_M = 0.6
MAX_OFF_ROAD_FRACTION = 0.2
OVERLAP_DISTANCE_M = 1.6
DIVIDER_END_MARGIN_M = 4.0


class Curves(NamedTuple):
    """K curves of ``SAMPLE_COUNT`` vertices each."""

    vertices: Vertices
    """(K, SAMPLE_COUNT)."""
    lengths_m: Floats
    min_radii_m: Floats

    @classmethod
    def from_positions(cls, positions_m: Complexes, starts: Vertices, ends: Vertices) -> Self:
        """Build the curves with (K, SAMPLE_COUNT) ``positions_m``, from K ``starts`` to K ``ends``."""
        vertices = np.zeros(positions_m.shape, VERTEX)
        vertices["position_m"] = positions_m
        vertices["z_m"] = starts["z_m"][:, None] + (ends["z_m"] - starts["z_m"])[:, None] * FRACTIONS
        vertices["direction"] = compute_directions(np.gradient(positions_m, axis=1))
        vertices["direction"][:, 0] = starts["direction"]
        vertices["direction"][:, -1] = ends["direction"]
        vertices["half_widths_m"] = DEFAULT_HALF_WIDTH_M
        vertices["side_lines"] = NO_LINE
        steps_m = np.abs(np.diff(positions_m, axis=1))
        turns_rad = np.abs(np.angle(vertices["direction"][:, 1:] / vertices["direction"][:, :-1]))
        return cls(vertices, steps_m.sum(axis=1), (steps_m / (turns_rad + 1e-9)).min(axis=1))

    def select_rows(self, rows: np.ndarray) -> Curves:
        """Return the curves that an index array or a mask selects."""
        return Curves(*(column[rows] for column in self))

    def intersect_lines(self, lines: PolylineIndex) -> RayIntersections:
        """Return the intersections with ``lines``. Their ``ray_indices`` are curves, and distances are along them."""
        starts = self.vertices[:, :-1]
        vectors_m = np.diff(self.vertices["position_m"], axis=1)
        hits = lines.cast_rays(starts["position_m"].ravel(), vectors_m.ravel(), starts["z_m"].ravel())
        arc_lengths_m = np.abs(vectors_m).cumsum(axis=1) - np.abs(vectors_m)
        return hits._replace(
            ray_indices=hits.ray_indices // (SAMPLE_COUNT - 1),
            distances_m=arc_lengths_m.ravel()[hits.ray_indices] + hits.distances_m,
        )


def build_hermite_curves(starts: Vertices, ends: Vertices) -> Curves:
    """Return the cubic curves from ``starts`` to ``ends``. A symmetric one is close to a circular arc."""
    chords_m = (ends["position_m"] - starts["position_m"])[:, None]
    turns_rad = np.angle(ends["direction"] / starts["direction"])[:, None]
    tangent_lengths_m = np.abs(chords_m) / np.cos(turns_rad / 4) ** 2
    t = FRACTIONS
    tangents = t * (1 - t) * ((1 - t) * starts["direction"][:, None] - t * ends["direction"][:, None])
    positions_m = starts["position_m"][:, None] + chords_m * t * t * (3 - 2 * t) + tangent_lengths_m * tangents
    return Curves.from_positions(positions_m, starts, ends)


def measure_corner_legs_m(starts: Vertices, ends: Vertices) -> tuple[Floats, Floats]:
    """Return the signed distances from each start to where the two tangents meet, and from there to the end."""
    rotations = ends["direction"] / starts["direction"]
    offsets_m = compute_relative_positions_m(starts, ends)
    exit_legs_m = offsets_m.imag / np.where(np.abs(rotations.imag) > 1e-6, rotations.imag, 1e-6)
    return offsets_m.real - exit_legs_m * rotations.real, exit_legs_m


def _build_corner_curves(starts: Vertices, ends: Vertices, arc_scale: float) -> Curves:
    """Return curves of a straight, a circular arc and a straight. Both legs of each corner must be positive."""
    entry_legs_m, exit_legs_m = (legs_m[:, None] for legs_m in measure_corner_legs_m(starts, ends))
    turns_rad = np.angle(ends["direction"] / starts["direction"])[:, None]
    tangents_m = arc_scale * np.minimum(entry_legs_m, exit_legs_m)
    signed_radii_m = tangents_m / np.tan(turns_rad / 2)
    arc_starts_m = entry_legs_m - tangents_m
    arc_ends_m = arc_starts_m + signed_radii_m * turns_rad
    distances_m = FRACTIONS * (arc_ends_m + exit_legs_m - tangents_m)
    rotations = np.exp(1j * (np.clip(distances_m, arc_starts_m, arc_ends_m) - arc_starts_m) / signed_radii_m)
    local_m = np.minimum(distances_m, arc_starts_m) + 1j * signed_radii_m * (1 - rotations)
    local_m += np.maximum(distances_m - arc_ends_m, 0) * rotations
    return Curves.from_positions(starts["position_m"][:, None] + local_m * starts["direction"][:, None], starts, ends)


def fit_curves(starts: Vertices, ends: Vertices, surface: RoadSurface) -> tuple[Curves, Bools]:
    """Return for each pair the widest curve that clears the kerbs, and whether a car can drive it."""
    curves = build_hermite_curves(starts, ends)
    turns_rad = np.abs(np.angle(ends["direction"] / starts["direction"]))
    is_corner = (turns_rad > MIN_CORNER_RAD) & (turns_rad < MAX_CORNER_RAD)
    is_corner &= np.minimum(*measure_corner_legs_m(starts, ends)) > 1
    clearances_m = _measure_min_clearances_m(curves, surface)
    # An arc is preferred to a cubic curve of the same clearance, as that is how roads are laid out.
    scores_m = np.minimum(clearances_m, PREFERRED_CLEARANCE_M) - 0.1 * is_corner
    for arc_scale in ARC_SCALES:
        rows = np.flatnonzero(is_corner & (scores_m < PREFERRED_CLEARANCE_M))
        if not len(rows):
            break
        corners = _build_corner_curves(starts[rows], ends[rows], arc_scale)
        corner_clearances_m = _measure_min_clearances_m(corners, surface)
        is_better = corner_clearances_m > scores_m[rows]
        for column, values in zip(curves, corners, strict=True):
            column[rows[is_better]] = values[is_better]
        clearances_m[rows[is_better]] = corner_clearances_m[is_better]
        scores_m[rows[is_better]] = corner_clearances_m[is_better]
    return curves, clearances_m >= MIN_CLEARANCE_M


def _measure_min_clearances_m(curves: Curves, surface: RoadSurface) -> Floats:
    """Return each curve's least distance to a boundary, or -1 if it is too tight, crosses one or leaves the road."""
    is_drivable = curves.min_radii_m >= MIN_RADIUS_M
    is_drivable[curves.intersect_lines(surface.boundaries).ray_indices] = False
    vertices = curves.vertices[is_drivable, 2:-2]
    clearances_m = surface.measure_clearances_m(vertices["position_m"].ravel(), vertices["z_m"].ravel())
    clearances_m = clearances_m.reshape(vertices.shape)
    is_on_road = (clearances_m < 0).mean(axis=1) <= MAX_OFF_ROAD_FRACTION
    min_clearances_m = np.full(len(is_drivable), -1.0)
    min_clearances_m[is_drivable] = np.where(is_on_road, np.abs(clearances_m).min(axis=1), -1.0)
    return min_clearances_m


def measure_overlaps_m(curves: Curves, lanes: CandidateIndex) -> Floats:
    """Return the length of each curve that lies on ``lanes``, apart from its first and last metres."""
    distances_m = lanes.tree.query(get_points_m(curves.vertices.ravel()), distance_upper_bound=OVERLAP_DISTANCE_M)[0]
    is_interior = np.minimum(FRACTIONS, 1 - FRACTIONS) * curves.lengths_m[:, None] > OVERLAP_DISTANCE_M + 0.5
    return (np.isfinite(distances_m).reshape(curves.vertices.shape) & is_interior).mean(axis=1) * curves.lengths_m


def find_divider_crossings(curves: Curves, lines: LineIndex) -> Bools:
    """Return which curves cross a divider that is not dashed, other than near its uncertain ends."""
    hits = curves.intersect_lines(lines)
    is_barrier = lines.is_divider[hits.line_indices] & ~lines.has_attribute("mark", DASHED)[hits.line_indices]
    is_barrier &= lines.endpoint_distances_m[hits.vertex_indices] > DIVIDER_END_MARGIN_M
    return np.bincount(hits.ray_indices, is_barrier, len(curves.lengths_m)) > 0
