"""Ray casting against polylines."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.geometry.complex_plane import Complexes, compute_directions
from laneweave.geometry.jit import compile_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash, query_box
from laneweave.model.arrays import Floats, Ints

NO_HIT = -1
CELL_M = 4.0
MAX_SEGMENT_M = 3.0
CHUNK_M = 6.0
"""A ray is traversed in chunks of at most this length, which have small bounding boxes in any direction."""


class RayIntersections(NamedTuple):
    """K intersections of rays with polylines, as (K,) arrays."""

    ray_indices: Ints
    distances_m: Floats
    line_indices: Ints
    line_directions: Complexes
    vertex_indices: Ints
    """The first vertex of the intersected segment, among the vertices of all polylines."""


class _Segments(NamedTuple):
    starts_m: Complexes
    vectors_m: Complexes
    z_m: Floats


class PolylineIndex:
    """A spatial index over polylines whose segments are at most ``MAX_SEGMENT_M`` long."""

    def __init__(self, positions_m: Complexes, z_m: Floats, line_indices: Ints) -> None:
        """Index N vertices. Consecutive vertices with equal ``line_indices`` form a segment."""
        self._first_vertices = np.flatnonzero(line_indices[1:] == line_indices[:-1])
        self._line_indices = line_indices[self._first_vertices]
        starts_m = positions_m[self._first_vertices]
        self._segments = _Segments(
            starts_m, positions_m[self._first_vertices + 1] - starts_m, z_m[self._first_vertices]
        )
        self._directions = compute_directions(self._segments.vectors_m)
        midpoints_m = starts_m + self._segments.vectors_m / 2
        self._grid = build_spatial_hash(midpoints_m.real, midpoints_m.imag, CELL_M)

    def cast_rays(
        self, starts_m: Complexes, vectors_m: Complexes, z_m: Floats, *, nearest_only: bool = False
    ) -> RayIntersections:
        """Intersect the rays from ``starts_m`` to ``starts_m + vectors_m`` with the lines at their elevation ``z_m``.

        The result is sorted by ray, then by distance.
        """
        rays = _Segments(np.array(starts_m, complex), np.array(vectors_m, complex), np.array(z_m, float))
        hit_count = 4 * len(starts_m)
        capacity = -1
        while hit_count > capacity:
            capacity = hit_count
            hits = np.empty((capacity, 2), np.int64)
            distances_m = np.empty(capacity)
            hit_count = _intersect_segments(self._grid, self._segments, rays, nearest_only, hits, distances_m)
        order = np.lexsort((distances_m[:hit_count], hits[:hit_count, 0]))
        if nearest_only:
            order = order[np.diff(hits[order, 0], prepend=-1) > 0]
        ray_indices, segments = hits[order].T
        return RayIntersections(
            ray_indices,
            distances_m[order],
            self._line_indices[segments],
            self._directions[segments],
            self._first_vertices[segments],
        )

    def find_nearest_hits(self, starts_m: Complexes, vectors_m: Complexes, z_m: Floats) -> RayIntersections:
        """Return one row per ray. A ray that hits nothing has ``NO_HIT`` indices and an infinite distance."""
        hits = self.cast_rays(starts_m, vectors_m, z_m, nearest_only=True)
        count = len(starts_m)
        nearest = RayIntersections(
            np.arange(count),
            np.full(count, np.inf),
            np.full(count, NO_HIT),
            np.zeros(count, complex),
            np.full(count, NO_HIT),
        )
        for column, values in zip(nearest[1:], hits[1:], strict=True):
            column[hits.ray_indices] = values
        return nearest

    def intersect_polyline(self, positions_m: Complexes, z_m: Floats) -> RayIntersections:
        """Cast each segment of a polyline as one ray."""
        return self.cast_rays(positions_m[:-1], np.diff(positions_m), z_m[:-1])


@compile_kernel
def _intersect_segments(
    grid: SpatialHash, segments: _Segments, rays: _Segments, nearest_only: bool, hits: Ints, distances_m: Floats
) -> int:
    """Write as many (ray, segment) ``hits`` as fit, and return the total. ``nearest_only`` allows an early exit."""
    nearby = np.empty(len(segments.z_m), np.int64)
    hit_count = 0
    for ray in range(len(rays.z_m)):
        length_m = abs(rays.vectors_m[ray])
        chunk_count = math.ceil(length_m / CHUNK_M)
        first_hit = hit_count
        for chunk in range(chunk_count):
            step_m = rays.vectors_m[ray] / chunk_count
            centre_m = rays.starts_m[ray] + (chunk + 0.5) * step_m
            radius_x_m = (abs(step_m.real) + MAX_SEGMENT_M) / 2
            radius_y_m = (abs(step_m.imag) + MAX_SEGMENT_M) / 2
            inverse_step = 1 / step_m
            for slot in range(query_box(grid, centre_m.real, centre_m.imag, radius_x_m, radius_y_m, nearby)):
                segment = nearby[slot]
                # In these coordinates the ray runs from 0 to chunk_count on the real axis.
                start = (segments.starts_m[segment] - rays.starts_m[ray]) * inverse_step
                vector = segments.vectors_m[segment] * inverse_step
                segment_t = -start.imag / vector.imag
                ray_t = start.real + segment_t * vector.real
                is_level = abs(segments.z_m[segment] - rays.z_m[ray]) < GRADE_SEPARATION_M
                if -1e-9 <= segment_t <= 1 + 1e-9 and chunk < ray_t <= chunk + 1 and is_level:
                    if hit_count < len(hits):
                        hits[hit_count, 0] = ray
                        hits[hit_count, 1] = segment
                        distances_m[hit_count] = ray_t * length_m / chunk_count
                    hit_count += 1
            if nearest_only and hit_count > first_hit:
                break
    return hit_count
