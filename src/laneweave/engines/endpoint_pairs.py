"""Pairs of segment endpoints that might be joined, with the evidence for each join."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.association.candidate_lines import get_max_support, is_closed_detection
from laneweave.association.sampling import STEP_M, Observations
from laneweave.engines.segments import VertexPaths
from laneweave.geometry.jit import Records, compile_kernel, inline_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash, query_box
from laneweave.model.arrays import Floats, Ints

MAX_JOIN_DISTANCE_M = 15.0
NEIGHBOR_COUNT = 4
ENDPOINT_VERTEX_COUNT = 6
"""A detection that leaves a segment within this many vertices of an endpoint counts as leaving by that endpoint."""

ENDPOINT = np.dtype([*[(name, "f8") for name in ("x", "y", "dx", "dy")], ("vertex", "i8")])
"""``dx, dy`` is the unit direction out of the segment."""


class EndpointPairs(NamedTuple):
    """J candidate joins."""

    endpoint_ids: Ints
    """(J, 2): see ``VertexPaths``."""
    vertex_indices: Ints
    """(J, 2): the vertex at each endpoint."""
    offsets_m: Floats
    """(J, 2, 2): from each endpoint to the other, along its outward direction and to the left of that."""
    facing_cosines: Floats
    """(J,): 1 if the endpoints point at each other, -1 if they point in the same direction."""
    bridging_ratios: Floats
    """(J,): the weight of the detections that run from one endpoint to the other, over their mean maximum support."""


def find_endpoint_pairs(observations: Observations, vertices: Records, segments: VertexPaths) -> EndpointPairs:
    """Pair each endpoint of an open segment with its ``NEIGHBOR_COUNT`` nearest of the same category and elevation."""
    endpoints = np.empty(2 * segments.path_count, ENDPOINT)
    endpoint_by_vertex = np.full(len(vertices) + 1, -1)
    _fill_endpoints(vertices, segments, endpoints, endpoint_by_vertex)

    neighbors = np.full((len(endpoints), NEIGHBOR_COUNT), -1)
    grid = build_spatial_hash(endpoints["x"], endpoints["y"], MAX_JOIN_DISTANCE_M)
    _find_nearest_endpoints(vertices, segments, endpoints, grid, neighbors)

    bridging_weights = np.zeros(neighbors.shape)
    segment_by_vertex = segments.map_vertices_to_paths(len(vertices))
    _accumulate_bridging_weights(
        observations.detections,
        observations.samples,
        segment_by_vertex,
        endpoint_by_vertex,
        neighbors,
        bridging_weights,
    )

    capacity = neighbors.size
    buffer = EndpointPairs(
        endpoint_ids=np.empty((capacity, 2), np.int64),
        vertex_indices=np.empty((capacity, 2), np.int64),
        offsets_m=np.empty((capacity, 2, 2)),
        facing_cosines=np.empty(capacity),
        bridging_ratios=np.empty(capacity),
    )
    count = _write_pairs(vertices, endpoints, neighbors, bridging_weights, buffer)
    return EndpointPairs._make(column[:count] for column in buffer)


@compile_kernel
def _fill_endpoints(vertices: Records, segments: VertexPaths, endpoints: Records, endpoint_by_vertex: Ints) -> None:
    """Fill ``endpoints``, and write each endpoint's id to the vertices near it."""
    indices = segments.vertex_indices
    for endpoint_id in range(len(endpoints)):
        first = segments.offsets[endpoint_id // 2]
        last = segments.offsets[endpoint_id // 2 + 1] - 1
        position = last if endpoint_id % 2 else first
        inward = 1 - 2 * (endpoint_id % 2)
        outer = vertices[indices[position]]
        inner = vertices[indices[position + inward * min(3, last - first)]]
        norm = math.sqrt((outer.x - inner.x) ** 2 + (outer.y - inner.y) ** 2) + 1e-9
        endpoint = endpoints[endpoint_id]
        endpoint.x = outer.x
        endpoint.y = outer.y
        endpoint.dx = (outer.x - inner.x) / norm
        endpoint.dy = (outer.y - inner.y) / norm
        endpoint.vertex = indices[position]
        for k in range(min(ENDPOINT_VERTEX_COUNT, (last - first + 1) // 2)):
            endpoint_by_vertex[indices[position + inward * k]] = endpoint_id


@compile_kernel
def _find_nearest_endpoints(
    vertices: Records, segments: VertexPaths, endpoints: Records, grid: SpatialHash, neighbors: Ints
) -> None:
    """Fill each row of ``neighbors`` with the ids of the nearest compatible endpoints, by insertion sort."""
    nearby = np.empty(len(neighbors), np.int64)
    distances_m = np.empty(NEIGHBOR_COUNT)
    for endpoint_id in range(len(neighbors)):
        segment = endpoint_id // 2
        if segments.is_closed[segment]:
            continue
        vertex = vertices[endpoints[endpoint_id].vertex]
        length_m = STEP_M * (segments.offsets[segment + 1] - segments.offsets[segment] - 1)
        for k in range(NEIGHBOR_COUNT):
            distances_m[k] = MAX_JOIN_DISTANCE_M
        for i in range(query_box(grid, vertex.x, vertex.y, MAX_JOIN_DISTANCE_M, MAX_JOIN_DISTANCE_M, nearby)):
            other_id = nearby[i]
            other_segment = other_id // 2
            other = vertices[endpoints[other_id].vertex]
            distance_m = math.sqrt((vertex.x - other.x) ** 2 + (vertex.y - other.y) ** 2)
            is_too_straight_to_close = other_segment == segment and 3 * distance_m + 2 > length_m
            if (
                other_id == endpoint_id
                or is_too_straight_to_close
                or segments.categories[other_segment] != segments.categories[segment]
                or segments.is_closed[other_segment]
                or abs(vertex.z - other.z) > GRADE_SEPARATION_M
            ):
                continue
            for k in range(NEIGHBOR_COUNT):
                if distance_m < distances_m[k]:
                    distance_m, distances_m[k] = distances_m[k], distance_m
                    other_id, neighbors[endpoint_id, k] = neighbors[endpoint_id, k], other_id


@compile_kernel
def _accumulate_bridging_weights(
    detections: Records,
    samples: Records,
    segment_by_vertex: Ints,
    endpoint_by_vertex: Ints,
    neighbors: Ints,
    bridging_weights: Floats,
) -> None:
    """Sum, for each entry of ``neighbors``, the weight of the detections that pass between the two endpoints."""
    for detection in detections:
        previous_endpoint = -1
        previous_vertex = -1
        sample_count = detection.end - detection.first
        # A ring wraps around by three samples, so that it also bridges its own seam.
        for step in range(sample_count + 3 * is_closed_detection(detection, samples)):
            sample = samples[detection.first + (step if step < sample_count else step - sample_count)]
            vertex = sample.vertex
            if segment_by_vertex[vertex] < 0:
                continue
            endpoint = endpoint_by_vertex[vertex]
            # The endpoint regions of a short segment meet in its middle, and passing there bridges nothing.
            is_within_segment = (
                abs(vertex - previous_vertex) <= 2 and segment_by_vertex[vertex] == segment_by_vertex[previous_vertex]
            )
            if previous_endpoint >= 0 and endpoint >= 0 and previous_endpoint != endpoint and not is_within_segment:
                for k in range(NEIGHBOR_COUNT):
                    bridging_weights[previous_endpoint, k] += sample.weight * (
                        neighbors[previous_endpoint, k] == endpoint
                    )
                    bridging_weights[endpoint, k] += sample.weight * (neighbors[endpoint, k] == previous_endpoint)
            previous_endpoint = endpoint
            previous_vertex = vertex


@inline_kernel
def _has_neighbor(neighbors: Ints, endpoint_id: int, other_id: int) -> bool:
    is_listed = False
    for k in range(NEIGHBOR_COUNT):
        is_listed |= neighbors[endpoint_id, k] == other_id
    return is_listed


@compile_kernel
def _write_pairs(
    vertices: Records, endpoints: Records, neighbors: Ints, bridging_weights: Floats, pairs: EndpointPairs
) -> int:
    """Write each unordered pair in ``neighbors`` once, and return the number of pairs."""
    count = 0
    for a in range(len(neighbors)):
        for k in range(NEIGHBOR_COUNT):
            b = neighbors[a, k]
            if b < 0 or (b < a and _has_neighbor(neighbors, b, a)):
                continue
            max_support = 1e-12
            for side in range(2):
                source_id, target_id = (b, a) if side else (a, b)
                source = endpoints[source_id]
                target = endpoints[target_id]
                dx = target.x - source.x
                dy = target.y - source.y
                pairs.endpoint_ids[count, side] = source_id
                pairs.vertex_indices[count, side] = source.vertex
                pairs.offsets_m[count, side, 0] = dx * source.dx + dy * source.dy
                pairs.offsets_m[count, side, 1] = dy * source.dx - dx * source.dy
                max_support += get_max_support(vertices[source.vertex]) / 2
            pairs.facing_cosines[count] = -(endpoints[a].dx * endpoints[b].dx + endpoints[a].dy * endpoints[b].dy)
            pairs.bridging_ratios[count] = bridging_weights[a, k] / max_support
            count += 1
    return count
