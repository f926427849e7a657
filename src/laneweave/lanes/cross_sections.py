"""Where candidates are split into lanes. A split spans the road, so that adjacent lanes share a side."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from laneweave.geometry.complex_plane import compute_directions
from laneweave.lanes.centerlines import LEFT, NO_LINE, RIGHT, Centerline, compute_side_positions_m
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.sides import MAX_HALF_WIDTH_M, MIN_HALF_WIDTH_M
from laneweave.model.arrays import Bools, Ints

NO_VERTEX = -1
MAX_SHARED_SIDE_DISTANCE_M = 0.8
MAX_CORNER_DISTANCE_M = 2.8
SNAP_VERTICES = 2
MIN_ALIGNED_COSINE = np.cos(np.radians(15))
"""One straight cross section through lanes that diverge at a wider angle would leave their ends skewed."""

type Corner = tuple[int, int]
"""A split vertex and a side."""


class CrossSections:
    """The split vertices of all candidates, as indices into their concatenation. Each is split at both its ends.

    Attributes:
        sides_m: (N, 2) complex positions of the left and the right side at each vertex.
        splits_by_candidate: The sorted split vertices of each candidate.
        adjacent_vertices: (N, 2) the vertex of the lane, in either direction, that shares each side, or ``NO_VERTEX``.
        shared_corners: The corner of the adjacent lane that coincides with a corner.
    """

    def __init__(self, candidates: Sequence[Centerline], is_boundary: Bools) -> None:
        index = CandidateIndex(candidates)
        self.vertices = index.vertices
        self.offsets: list[int] = index.offsets.tolist()
        self.candidate_indices = index.centerline_indices
        self.sides_m = np.column_stack([compute_side_positions_m(self.vertices, side) for side in (LEFT, RIGHT)])
        self.splits_by_candidate = [[start, stop - 1] for start, stop in pairwise(self.offsets)]
        self.shared_corners: dict[Corner, Corner] = {}
        self.adjacent_vertices = np.column_stack(
            [self._find_adjacent_vertices(index, side, is_boundary) for side in (LEFT, RIGHT)]
        )
        for vertex in [vertex for splits in self.splits_by_candidate for vertex in splits]:
            self._propagate_split(vertex)

    def _find_adjacent_vertices(self, index: CandidateIndex, side: int, is_boundary: Bools) -> Ints:
        vertices = self.vertices
        # The rays of the end vertices start further in, so that they hit a neighbour that ends on the same section.
        origins = vertices.copy()
        for rows, sign in ((index.offsets[:-1], 1), (index.offsets[1:] - 1, -1)):
            origins["position_m"][rows] += sign * vertices["direction"][rows]
        hits = index.find_lateral_lines(origins, side, 2 * MIN_HALF_WIDTH_M, 2 * MAX_HALF_WIDTH_M)
        choices = np.maximum(hits.vertex_indices[:, None] + np.arange(-1, 3), 0) % max(1, len(vertices))
        distances_m = np.abs(vertices["position_m"][choices] - vertices["position_m"][:, None])
        rows = np.take_along_axis(choices, distances_m.argmin(axis=1)[:, None], axis=1)[:, 0]
        cosines = (vertices["direction"][rows] / vertices["direction"]).real
        facing_sides = np.where(cosines > 0, 1 - side, side)
        gaps_m = ((self.sides_m[rows, facing_sides] - self.sides_m[:, side]) / vertices["direction"]).imag
        side_lines = vertices["side_lines"][:, side]
        other_lines = vertices["side_lines"][rows, facing_sides]
        is_shared = (hits.line_indices != NO_LINE) & (self.candidate_indices[rows] == hits.line_indices)
        is_shared &= (np.abs(cosines) > MIN_ALIGNED_COSINE) & (np.abs(gaps_m) < MAX_SHARED_SIDE_DISTANCE_M)
        is_shared &= (
            ~is_boundary[side_lines] & ~is_boundary[other_lines] & (hits.line_indices != self.candidate_indices)
        )
        return np.where(is_shared, rows, NO_VERTEX)

    def add_split(self, vertex: int, snap_vertices: int = SNAP_VERTICES) -> int:
        """Split at ``vertex`` and return it, or return an existing split within ``snap_vertices``."""
        split = self._find_or_insert_split(vertex, snap_vertices)
        self._propagate_split(split)
        return split

    def _find_or_insert_split(self, vertex: int, snap_vertices: int) -> int:
        splits = self.splits_by_candidate[self.candidate_indices[vertex]]
        position = bisect_left(splits, vertex)
        nearest = min(splits[max(0, position - 1) : position + 1], key=lambda split: abs(split - vertex))
        if abs(nearest - vertex) <= snap_vertices:
            return nearest
        insort(splits, vertex)
        return vertex

    def _propagate_split(self, vertex: int) -> None:
        """Repeat a split in the adjacent lanes, outwards on both sides."""
        for first_side in (LEFT, RIGHT):
            corner = (vertex, first_side)
            while corner not in self.shared_corners and self.adjacent_vertices[corner] != NO_VERTEX:
                split, side = corner
                adjacent = self._find_or_insert_split(int(self.adjacent_vertices[corner]), SNAP_VERTICES)
                is_opposed = (self.vertices["direction"][adjacent] / self.vertices["direction"][split]).real < 0
                facing = (adjacent, side if is_opposed else 1 - side)
                distance_m = abs(self.sides_m[corner] - self.sides_m[facing])
                if facing in self.shared_corners or distance_m > MAX_CORNER_DISTANCE_M:
                    break
                self.shared_corners[corner] = facing
                self.shared_corners[facing] = corner
                corner = (adjacent, 1 - facing[1])

    def align_corners(self) -> None:
        """Move the corners of each cross section onto one line, perpendicular to the road."""
        visited = set()
        for split, side in sorted(self.shared_corners):
            if split in visited or (split, 1 - side) in self.shared_corners:
                continue
            # The corner through which the section leaves each of its lanes.
            exits = [(split, side)]
            while exits[-1] in self.shared_corners:
                adjacent, facing_side = self.shared_corners[exits[-1]]
                exits.append((adjacent, 1 - facing_side))
            splits, sides = np.array(exits).T
            visited.update(splits.tolist())
            corners_m = np.append(self.sides_m[split, 1 - side], self.sides_m[splits, sides])
            directions = (self.vertices["direction"][splits] * np.where(sides == side, 1, -1))[[0, *range(len(splits))]]
            mean_direction = compute_directions(directions.sum())
            longitudinal_m = ((corners_m - self.vertices["position_m"][splits].mean()) / mean_direction).real
            corners_m -= directions * longitudinal_m / (directions / mean_direction).real
            self.sides_m[splits, 1 - sides] = corners_m[:-1]
            self.sides_m[splits, sides] = corners_m[1:]
            self.vertices["z_m"][splits] = self.vertices["z_m"][splits].mean()
