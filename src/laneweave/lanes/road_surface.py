"""The road surface: the map's lines, and on which side of each boundary the road lies."""

from collections.abc import Sequence

import numpy as np
import shapely

from laneweave.geometry.complex_plane import Complexes, compute_directions, to_complex
from laneweave.geometry.polyline import pad_to_3d
from laneweave.lanes.centerlines import (
    LEFT,
    NO_LINE,
    OUTWARD_ROTATIONS,
    RIGHT,
    VERTEX,
    Vertices,
    build_vertex_tree,
    collect_endpoints,
    compute_relative_positions_m,
    stack_xyz,
)
from laneweave.lanes.line_index import LineIndex, compute_facing_sides, is_parallel
from laneweave.lanes.ray_casting import RayIntersections
from laneweave.model import BOUNDARY, CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats, Ints

MAX_ROAD_WIDTH_M = 25.0
MAX_ROAD_EDGE_DISTANCE_M = 12.0
MAX_KERB_DISTANCE_M = 20.0
MIN_EVIDENCE_DISTANCE_M = 1.0
"""An edge line may lie on its kerb, or just past it, so a nearer divider does not show the side of the road."""
MIN_SECOND_SIDE_RATIO = 0.3
"""Both sides of a boundary are road, as for a narrow median, if the weaker side has this fraction of the votes."""
MIN_OPEN_GAP_M = 2.0
"""A boundary whose ends are closer is a ring."""
MAX_KERB_END_DISTANCE_M = 15.0
MAX_KERB_LEAD_M = 4.0
SAMPLE_STRIDE = 3
PROPAGATION_WEIGHT = 0.1
PROPAGATION_ITERATIONS = 2


class RoadSurface:
    """The lines that delimit the road.

    Attributes:
        lines: The dividers and boundaries.
        boundaries: The boundaries alone.
        crossings: A vertex at the centre of each pedestrian crossing, which points along the road and spans it.
        road_sides: (L + 1, 2) by line and side: 1 for road, -1 for no road, and 0 for unknown or ``NO_LINE``.
    """

    def __init__(self, elements: Sequence[MapElement], driven_vertices: Vertices) -> None:
        self.lines = LineIndex(elements)
        self.boundaries = LineIndex(elements, (BOUNDARY,))
        self.crossings = _describe_crossings(elements)
        self._crossing_tree = build_vertex_tree(self.crossings)
        divider_vertices = self.lines.resampled.vertices[self.lines.is_divider[self.lines.vertex_lines]]
        votes = 2 * self._vote_from(driven_vertices) + self._vote_from(divider_vertices[::SAMPLE_STRIDE])
        self.road_sides = _decide_road_sides(votes)
        for _ in range(PROPAGATION_ITERATIONS):
            self.road_sides = _decide_road_sides(votes + PROPAGATION_WEIGHT * self._vote_from_boundaries())

    def _vote_from(self, road_vertices: Vertices) -> Floats:
        """Return (L + 1, 2) votes for the boundary sides that are visible from vertices on the road."""
        votes = np.zeros((len(self.lines.is_divider), 2))
        for side in (LEFT, RIGHT):
            hits = self.boundaries.find_lateral_lines(road_vertices, side, 0.0, MAX_ROAD_WIDTH_M)
            facing_sides = compute_facing_sides(
                hits.line_directions, OUTWARD_ROTATIONS[side] * road_vertices["direction"]
            )
            # A distant hit may have passed through a gap in a nearer boundary.
            weights = (hits.distances_m > MIN_EVIDENCE_DISTANCE_M) / (1 + (hits.distances_m / 6) ** 2)
            is_on_kerb = np.isfinite(
                self.boundaries.find_lateral_lines(
                    road_vertices, side, -MIN_EVIDENCE_DISTANCE_M, MIN_EVIDENCE_DISTANCE_M
                ).distances_m
            )
            np.add.at(votes, (hits.line_indices, facing_sides), weights * ~is_on_kerb)
        return votes

    def _vote_from_boundaries(self) -> Floats:
        """Return (L + 1, 2) votes by parity: two boundaries that face each other enclose the same kind of ground."""
        vertices = self.boundaries.resampled.vertices[::SAMPLE_STRIDE]
        votes = np.zeros((len(self.lines.is_divider), 2))
        for side in (LEFT, RIGHT):
            hits = self.boundaries.find_lateral_lines(vertices, side, 0.2, MAX_KERB_DISTANCE_M)
            facing_sides = compute_facing_sides(hits.line_directions, OUTWARD_ROTATIONS[side] * vertices["direction"])
            origin_sides = self.road_sides[self.boundaries.vertex_lines[::SAMPLE_STRIDE], side]
            weights = np.abs(origin_sides) * is_parallel(hits, vertices) / (1 + (hits.distances_m / 6) ** 2)
            np.add.at(votes, (hits.line_indices, np.where(origin_sides > 0, facing_sides, 1 - facing_sides)), weights)
        return votes

    def classify_hit_sides(self, hits: RayIntersections, ray_directions: Complexes) -> Ints:
        """Return the ``road_sides`` value of the side on which each ray arrives."""
        return self.road_sides[hits.line_indices, compute_facing_sides(hits.line_directions, ray_directions)]

    def measure_clearances_m(self, positions_m: Complexes, z_m: Floats) -> Floats:
        """Return the distance to the nearest boundary, up to ``MAX_KERB_DISTANCE_M``, and negative off the road."""
        index = self.boundaries.resampled
        distances_m, rows = index.tree.query(stack_xyz(positions_m, z_m), distance_upper_bound=MAX_KERB_DISTANCE_M)
        has_kerb = np.isfinite(distances_m)
        nearest = index.vertices[rows[has_kerb]]
        offsets_m = (positions_m[has_kerb] - nearest["position_m"]) / nearest["direction"]
        sides = np.where(offsets_m.imag > 0, LEFT, RIGHT)
        # Straight past the end of a boundary, neither of its sides applies.
        is_lateral = np.abs(offsets_m.imag) > 0.5 * np.abs(offsets_m.real)
        is_off_road = is_lateral & (self.road_sides[self.boundaries.vertex_lines[rows[has_kerb]], sides] < 0)
        clearances_m = np.full(len(positions_m), MAX_KERB_DISTANCE_M)
        clearances_m[has_kerb] = np.where(is_off_road, -1, 1) * np.abs(offsets_m)
        return clearances_m

    def find_crossings(self, position_m: complex, z_m: float, radius_m: float) -> Vertices:
        """Return the ``crossings`` whose centres lie within ``radius_m`` of a position."""
        rows = self._crossing_tree.query_ball_point(
            (position_m.real, position_m.imag, z_m), radius_m, return_sorted=True
        )
        return self.crossings[rows]

    def is_between_kerb_ends(self, endpoints: Vertices) -> Bools:
        """Return which outward ``endpoints`` of lanes lie between two boundaries that end with them."""
        kerb_ends = collect_endpoints(self.boundaries.resampled.centerlines)
        is_open = np.repeat(np.abs(np.diff(kerb_ends["position_m"])[::2]) > MIN_OPEN_GAP_M, 2)
        kerb_ends = kerb_ends[is_open]
        pairs = build_vertex_tree(endpoints).sparse_distance_matrix(
            build_vertex_tree(kerb_ends), MAX_KERB_END_DISTANCE_M, output_type="ndarray"
        )
        lane_end = endpoints[pairs["i"]]
        kerb_end = kerb_ends[pairs["j"]]
        offsets_m = compute_relative_positions_m(lane_end, kerb_end)
        ends_with_lane = ((kerb_end["direction"] / lane_end["direction"]).real > 0.5) & (
            offsets_m.real < MAX_KERB_LEAD_M
        )
        has_end = np.zeros((len(endpoints), 2), dtype=bool)
        has_end[pairs["i"][ends_with_lane], np.where(offsets_m.imag > 0, LEFT, RIGHT)[ends_with_lane]] = True
        return has_end.all(axis=1)

    def has_lines_on_both_sides(self, vertices: Vertices) -> Bools:
        """Return which vertices have a parallel line on each side, as on a road and unlike in a junction."""
        left_hits = self.lines.find_lateral_lines(vertices, LEFT, 0.0, MAX_ROAD_EDGE_DISTANCE_M)
        right_hits = self.lines.find_lateral_lines(vertices, RIGHT, 0.0, MAX_ROAD_EDGE_DISTANCE_M)
        return is_parallel(left_hits, vertices) & is_parallel(right_hits, vertices)


def _describe_crossings(elements: Sequence[MapElement]) -> Vertices:
    outlines_m = [pad_to_3d(element.points) for element in elements if element.category == CROSSING]
    crossings = np.zeros(len(outlines_m), VERTEX)
    for crossing, outline_m in zip(crossings, outlines_m, strict=True):
        corners_m = to_complex(shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(outline_m))))[:4]
        long_side_m = max(np.diff(corners_m)[:2], key=abs, default=0j)
        crossing["position_m"] = corners_m.mean()
        crossing["z_m"] = outline_m[:, 2].mean()
        crossing["direction"] = 1j * compute_directions(np.asarray(long_side_m))
        crossing["half_widths_m"] = abs(long_side_m) / 2
    return crossings


def _decide_road_sides(votes: Floats) -> Ints:
    best_votes = votes.max(axis=1, keepdims=True)
    road_sides = np.where(votes >= MIN_SECOND_SIDE_RATIO * best_votes, 1, -1) * (best_votes > 0)
    road_sides[NO_LINE] = 0
    return road_sides
