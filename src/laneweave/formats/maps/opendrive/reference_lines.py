"""Fit a reference line of circular arcs to each road. All roads are processed together, as packed arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from laneweave.formats.maps.opendrive.roads import End, Road
from laneweave.geometry.complex_plane import Complexes, compute_directions, to_complex
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

MAX_ARC_LENGTH_M = 4.0
MIN_ARC_LENGTH_M = 0.01
MIN_CURVATURE = 2e-5
"""A straighter arc becomes a line. CARLA computes an arc's centre in float32, which is then accurate to 4 mm."""
MAX_RELATIVE_CURVATURE = 0.6
"""Curvature times the road's width. At 2 the inner border intersects itself."""
SMOOTHING_ITERATIONS = 6
HEADING_DECIMALS = 5
PROJECTION_ITERATIONS = 3


class PackedPolylines(NamedTuple):
    """Polyline i is ``points_m[offsets[i]:offsets[i + 1]]``."""

    points_m: Floats
    """(N, 3)"""
    offsets: Ints
    arc_m: Floats
    """(N,) the arc length, which continues from one polyline to the next after a gap."""

    @classmethod
    def from_polylines(cls, polylines_m: Sequence[Floats]) -> Self:
        points_m = np.concatenate(polylines_m)
        offsets = compute_offsets([len(polyline_m) for polyline_m in polylines_m])
        steps_m = np.diff(compute_arc_lengths_m(points_m), prepend=0.0)
        steps_m[offsets[:-1]] = 1.0
        return cls(points_m, offsets, steps_m.cumsum())

    @property
    def starts_m(self) -> Floats:
        return self.arc_m[self.offsets[:-1]]

    @property
    def lengths_m(self) -> Floats:
        return self.arc_m[self.offsets[1:] - 1] - self.starts_m

    def interpolate_positions_m(self, indices: Ints, fractions: Floats) -> Complexes:
        """Return the positions at ``fractions`` of the lengths of the polylines ``indices``, clamped to their ends."""
        query_m = self.starts_m[indices] + fractions.clip(0, 1) * self.lengths_m[indices]
        return np.interp(query_m, self.arc_m, to_complex(self.points_m))


@dataclass(frozen=True, eq=False)
class ReferenceLines:
    """Tangent-continuous arcs, which define a Frenet frame for each road: s metres along them, t to their left."""

    offsets: Ints
    """(R + 1,) the index of each road's first arc, then the number of arcs, N."""
    breakpoints_m: Floats
    """(N + 1,) the total length of all preceding arcs, of whichever road."""
    starts_m: Complexes
    """(N,) start points."""
    directions: Complexes
    """(N,) unit tangents at the start points."""
    curvatures: Floats
    """(N,) in 1/m, positive to the left, and 0 for a line."""

    def get_lengths_m(self, road_indices: Ints) -> Floats:
        return self.breakpoints_m[self.offsets[road_indices + 1]] - self.breakpoints_m[self.offsets[road_indices]]

    def evaluate_poses(self, road_indices: Ints, s_m: Floats) -> tuple[Complexes, Complexes]:
        """Return the positions and unit tangents at ``s_m`` on the roads ``road_indices``."""
        arcs, arc_lengths_m = self._find_arcs(road_indices, s_m)
        turns_rad = self.curvatures[arcs] * arc_lengths_m
        half_turns = np.exp(0.5j * turns_rad)
        chord_directions = self.directions[arcs] * half_turns
        chords_m = arc_lengths_m * np.sinc(turns_rad / (2 * np.pi)) * chord_directions
        return self.starts_m[arcs] + chords_m, chord_directions * half_turns

    def project_positions(self, road_indices: Ints, positions_m: Complexes, fractions: Floats) -> Floats:
        """Return the s of each position on its road. ``fractions`` of the roads' lengths are initial estimates."""
        lengths_m = self.get_lengths_m(road_indices)
        s_m = fractions * lengths_m
        for _ in range(PROJECTION_ITERATIONS):
            arcs, arc_lengths_m = self._find_arcs(road_indices, s_m)
            curvatures = self.curvatures[arcs]
            local_m = (positions_m - self.starts_m[arcs]) * self.directions[arcs].conj()
            angles_rad = np.arctan2(curvatures * local_m.real, 1 - curvatures * local_m.imag)
            projected_m = np.divide(angles_rad, curvatures, out=local_m.real.copy(), where=curvatures != 0)
            s_m = np.clip(s_m - arc_lengths_m + projected_m, 0.0, lengths_m)
        return s_m

    def _find_arcs(self, road_indices: Ints, s_m: Floats) -> tuple[Ints, Floats]:
        """Return the index of the arc at each ``s_m``, and the distance from its start."""
        totals_m = self.breakpoints_m[self.offsets[road_indices]] + s_m
        arcs = np.searchsorted(self.breakpoints_m, totals_m, side="right") - 1
        arcs = np.minimum(arcs, self.offsets[road_indices + 1] - 1)
        return arcs, totals_m - self.breakpoints_m[arcs]


class _CrossSections(NamedTuple):
    """Lines across the roads, in order of road and s."""

    road_indices: Ints
    centers_m: Complexes
    """On the centre lane."""
    midpoints_m: Complexes
    """Midway between the outer borders."""
    directions: Complexes
    """Unit normals."""


def fit_reference_lines(roads: Sequence[Road]) -> ReferenceLines:
    """Fit arcs that start on each road's centre lane, stay near it, and are perpendicular to both road ends."""
    sections = _sample_cross_sections(roads)
    road_indices = sections.road_indices
    has_arc = np.append(road_indices[1:] == road_indices[:-1], False)
    turns_rad = np.angle(np.roll(sections.directions, -1) / sections.directions)[has_arc]
    chord_directions = sections.directions[has_arc] * np.exp(0.5j * turns_rad)
    _, chords_m = _connect_cross_sections(sections.centers_m, sections.directions, has_arc, chord_directions)
    # On the inside of a tight turn, cross-sections intersect before they reach the centre lane.
    is_tight = np.isin(road_indices, road_indices[has_arc][chords_m < MIN_ARC_LENGTH_M])
    waypoints_m = np.where(is_tight, sections.midpoints_m, sections.centers_m)
    starts_m, chords_m = _connect_cross_sections(waypoints_m, sections.directions, has_arc, chord_directions)
    lengths_m = np.maximum(chords_m, MIN_ARC_LENGTH_M) / np.sinc(turns_rad / (2 * np.pi))
    is_straight = np.abs(turns_rad) < MIN_CURVATURE * lengths_m
    return ReferenceLines(
        offsets=compute_offsets(np.bincount(road_indices[has_arc])),
        breakpoints_m=np.append(0.0, lengths_m.cumsum()),
        starts_m=starts_m,
        directions=np.where(is_straight, chord_directions, sections.directions[has_arc]),
        curvatures=np.where(is_straight, 0.0, turns_rad / lengths_m),
    )


def _sample_cross_sections(roads: Sequence[Road]) -> _CrossSections:
    left = PackedPolylines.from_polylines([road.borders_m[0] for road in roads])
    right = PackedPolylines.from_polylines([road.borders_m[-1] for road in roads])
    center = PackedPolylines.from_polylines([road.borders_m[road.center_index] for road in roads])
    arc_counts = 1 + ((left.lengths_m + right.lengths_m) / (2 * MAX_ARC_LENGTH_M)).astype(np.int64)
    offsets = compute_offsets(arc_counts + 1)
    road_indices = np.repeat(np.arange(len(roads)), arc_counts + 1)
    steps = 1 / arc_counts[road_indices]
    fractions = (np.arange(offsets[-1]) - offsets[road_indices]) * steps
    preceding_m, midpoints_m, following_m = (
        (left.interpolate_positions_m(road_indices, query) + right.interpolate_positions_m(road_indices, query)) / 2
        for query in (fractions - steps / 2, fractions, fractions + steps / 2)
    )
    directions = compute_directions(following_m - preceding_m)
    directions[offsets[:-1]] = [road.directions[End.START] for road in roads]
    directions[offsets[1:] - 1] = [road.directions[End.END] for road in roads]
    is_interior = (fractions > 0) & (np.roll(fractions, -1) > 0)
    widths_m = np.abs(
        left.interpolate_positions_m(road_indices, fractions) - right.interpolate_positions_m(road_indices, fractions)
    )
    spacings_m = steps * ((left.lengths_m + right.lengths_m) / 2)[road_indices]
    _smooth_sharp_turns(
        directions, is_interior, MAX_RELATIVE_CURVATURE * spacings_m / np.maximum(widths_m, MIN_ARC_LENGTH_M)
    )
    # A straight run needs only its first and last cross-section.
    is_parallel = np.diff(directions.round(HEADING_DECIMALS)) == 0
    keep_mask = np.concatenate(([True], ~(is_parallel[:-1] & is_parallel[1:]), [True]))
    keep_mask[offsets[:-1]] = keep_mask[offsets[1:] - 1] = True
    centers_m = center.interpolate_positions_m(road_indices, fractions)
    return _CrossSections(road_indices[keep_mask], centers_m[keep_mask], midpoints_m[keep_mask], directions[keep_mask])


def _smooth_sharp_turns(directions: Complexes, is_interior: Bools, max_turns_rad: Floats) -> None:
    """Apply Laplacian smoothing, in place, to the interior directions next to a turn of over ``max_turns_rad``."""
    for _ in range(SMOOTHING_ITERATIONS):
        next_turns_rad = np.angle(np.roll(directions, -1) / directions)
        previous_turns_rad = np.roll(next_turns_rad, 1)
        is_sharp = is_interior & (np.maximum(np.abs(next_turns_rad), np.abs(previous_turns_rad)) > max_turns_rad)
        directions[is_sharp] *= np.exp(1j * (next_turns_rad - previous_turns_rad)[is_sharp] / 3)


def _connect_cross_sections(
    waypoints_m: Complexes, directions: Complexes, has_arc: Bools, chord_directions: Complexes
) -> tuple[Complexes, Floats]:
    """Return the start and the signed chord length of the arc from each cross-section to the next of its road.

    An arc that is perpendicular to two lines has only one free parameter. So each road starts at its first waypoint,
    and passes the others at a lateral distance that accumulates from arc to arc.
    """
    arcs = np.flatnonzero(has_arc)
    local_steps_m = (waypoints_m[arcs + 1] - waypoints_m[arcs]) / chord_directions
    drifts_m = np.zeros(len(waypoints_m))
    drifts_m[arcs + 1] = -local_steps_m.imag / np.maximum((chord_directions / directions[arcs]).real, 0.01)
    drifts_m = drifts_m.cumsum()
    is_first = np.append(True, ~has_arc[:-1])
    drifts_m -= drifts_m[is_first][is_first.cumsum() - 1]
    positions_m = waypoints_m + 1j * directions * drifts_m
    return positions_m[arcs], ((positions_m[arcs + 1] - positions_m[arcs]) / chord_directions).real
