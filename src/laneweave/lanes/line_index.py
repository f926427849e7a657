"""Spatial queries on the map lines that can bound a lane, and on lane candidates."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import shapely
from scipy.spatial import cKDTree

from laneweave.geometry.complex_plane import Complexes, to_complex
from laneweave.geometry.polyline import pad_to_3d
from laneweave.lanes.centerlines import (
    LEFT,
    MIN_PARALLEL_COSINE,
    OUTWARD_ROTATIONS,
    RIGHT,
    Centerline,
    Vertices,
    build_centerline,
    build_vertex_tree,
    compute_centerline_indices,
    compute_vertex_offsets,
    concatenate_centerlines,
)
from laneweave.lanes.ray_casting import MAX_SEGMENT_M, PolylineIndex, RayIntersections
from laneweave.model import BOUNDARY, DIVIDER, MapElement
from laneweave.model.arrays import Bools, Ints


class _LateralIndex(PolylineIndex):
    def find_lateral_lines(self, vertices: Vertices, side: int, min_m: float, max_m: float) -> RayIntersections:
        """Return the nearest line from ``min_m`` to ``max_m`` on one side of each vertex.

        The result has one row per vertex, with ``NO_LINE`` at an infinite distance where there is no line.
        """
        normals = OUTWARD_ROTATIONS[side] * vertices["direction"]
        starts_m = vertices["position_m"] + min_m * normals
        hits = self.find_nearest_hits(starts_m, (max_m - min_m) * normals, vertices["z_m"])
        return hits._replace(distances_m=min_m + hits.distances_m)

    def find_lines_ahead(self, vertices: Vertices, max_m: float) -> RayIntersections:
        """Return the nearest line within ``max_m`` straight ahead of each vertex, as one row per vertex."""
        # The ray starts just past its vertex, which may itself be on a line of this index.
        starts_m = vertices["position_m"] + 1e-3 * vertices["direction"]
        return self.find_nearest_hits(starts_m, max_m * vertices["direction"], vertices["z_m"])


class CandidateIndex(_LateralIndex):
    """An index over centerlines. A hit's line is a centerline, and its vertex a row of ``vertices``."""

    def __init__(self, centerlines: Sequence[Centerline]) -> None:
        self.centerlines = centerlines
        self.vertices = concatenate_centerlines(centerlines)
        self.offsets = compute_vertex_offsets(centerlines)
        self.centerline_indices = compute_centerline_indices(centerlines)
        super().__init__(self.vertices["position_m"], self.vertices["z_m"], self.centerline_indices)

    @cached_property
    def tree(self) -> cKDTree:
        """A KD-tree over ``vertices``."""
        return build_vertex_tree(self.vertices)


class LineIndex(_LateralIndex):
    """An index over the elements of some categories. A hit's line is an index into ``elements``.

    Arrays indexed by line have a last entry for ``NO_LINE``.
    """

    def __init__(self, elements: Sequence[MapElement], categories: tuple[str, ...] = (DIVIDER, BOUNDARY)) -> None:
        self.elements = elements
        self.is_divider = np.array([*(element.category == DIVIDER for element in elements), False])
        self.is_boundary = np.array([*(element.category == BOUNDARY for element in elements), False])
        self.lines_m = {
            index: pad_to_3d(element.points)
            for index, element in enumerate(elements)
            if element.category in categories and element.length_m > 0
        }
        shapes = shapely.segmentize([shapely.linestrings(line_m) for line_m in self.lines_m.values()], MAX_SEGMENT_M)
        points_m, shape_indices = shapely.get_coordinates(shapes, include_z=True, return_index=True)
        self._element_indices = np.array(list(self.lines_m), dtype=np.int64)
        super().__init__(to_complex(points_m), points_m[:, 2], self._element_indices[shape_indices])
        midpoints_m = (to_complex(points_m) + np.roll(to_complex(points_m), -1)) / 2
        line_ends_m = np.array([to_complex(line_m[[0, -1]]) for line_m in self.lines_m.values()]).reshape(-1, 2)
        self.endpoint_distances_m = np.abs(midpoints_m[:, None] - line_ends_m[shape_indices]).min(axis=1)
        """For each hit's ``vertex_indices``, the distance from that segment to the nearer end of its line."""
        self._attribute_masks: dict[tuple[str, str], Bools] = {}

    @cached_property
    def resampled(self) -> CandidateIndex:
        """The lines with a vertex each metre."""
        return CandidateIndex([build_centerline(line_m, smoothing_m=1.0) for line_m in self.lines_m.values()])

    @cached_property
    def vertex_lines(self) -> Ints:
        """The line of each vertex of ``resampled``."""
        return self._element_indices[self.resampled.centerline_indices]

    def has_attribute(self, key: str, value: str) -> Bools:
        """Return for each line whether its attribute ``key`` has ``value``."""
        if (key, value) not in self._attribute_masks:
            matches = (element.attributes.get(key) == value for element in self.elements)
            self._attribute_masks[key, value] = np.array([*matches, False])
        return self._attribute_masks[key, value]


def is_parallel(hits: RayIntersections, vertices: Vertices) -> Bools:
    """Return for each intersection whether its line is parallel or antiparallel to the vertex that cast the ray."""
    return np.abs((hits.line_directions / vertices["direction"][hits.ray_indices]).real) > MIN_PARALLEL_COSINE


def compute_facing_sides(line_directions: Complexes, ray_directions: Complexes) -> Ints:
    """Return the side of each line, ``LEFT`` or ``RIGHT``, on which a ray with the given direction arrives."""
    return np.where((ray_directions * line_directions.conj()).imag < 0, LEFT, RIGHT)
