"""The context of each vertex: the detections that end there, and the candidate lines that run beside it."""

from typing import NamedTuple

import numpy as np

from laneweave.association.candidate_lines import (
    CROSS_SECTION_HALF_DEPTH_M,
    CandidateLines,
    compute_support_ratio,
    get_max_support,
    is_closed_detection,
    offset_vertex_index,
    query_cross_section,
    transform_to_vertex_frame,
)
from laneweave.association.sampling import UNASSIGNED, Observations
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import CROSSING_ID

MAX_NEIGHBOR_DISTANCE_M = 7.0
MIN_ENDPOINT_MARGIN_M = 1.5
"""A detection that ends closer to the border of its window is clipped, and no evidence that the line ends."""


class VertexContext(NamedTuple):
    """One row for each of N vertices. Start and end, and left and right, refer to the candidate line's direction."""

    support_ratios: Floats
    """(N,): see ``compute_support_ratio``."""
    endpoint_ratios: Floats
    """(N, 2): the weight of the detections that start, and that end, at the vertex, over its maximum support."""
    endpoint_offsets_m: Floats
    """(N, 2): the mean longitudinal offset of those start points, and of those end points."""
    neighbor_indices: Ints
    """(N, 3, 2): by known category, the nearest vertex to the left and to the right, or -1."""
    neighbor_distances_m: Floats
    """(N, 3, 2): its lateral distance, or ``MAX_NEIGHBOR_DISTANCE_M``."""


def compute_context(observations: Observations, candidates: CandidateLines) -> VertexContext:
    """Compute the context of every vertex of ``candidates``."""
    vertices = candidates.vertices
    count = len(vertices)
    context = VertexContext(
        support_ratios=np.empty(count),
        endpoint_ratios=np.zeros((count, 2)),
        endpoint_offsets_m=np.zeros((count, 2)),
        neighbor_indices=np.full((count, 3, 2), -1),
        neighbor_distances_m=np.full((count, 3, 2), MAX_NEIGHBOR_DISTANCE_M),
    )
    _accumulate_endpoints(observations.detections, observations.samples, vertices, context, np.zeros((count, 2)))
    _find_neighbors(candidates.lines, vertices, build_spatial_hash(vertices["x"], vertices["y"], 3.0), context)
    return context


@compile_kernel
def _accumulate_endpoints(
    detections: Records, samples: Records, vertices: Records, context: VertexContext, weight_sums: Floats
) -> None:
    """Fill ``endpoint_ratios`` and ``endpoint_offsets_m``. ``weight_sums`` is zeroed (N, 2) scratch space."""
    for detection in detections:
        first = samples[detection.first]
        last = samples[detection.end - 1]
        if detection.category == CROSSING_ID or is_closed_detection(detection, samples):
            continue
        for is_last in range(2):
            endpoint = last if is_last else first
            # The outermost sample often falls between two vertices, and is assigned to neither.
            i = endpoint.vertex
            if i == UNASSIGNED:
                i = samples[detection.end - 2 if is_last else detection.first + 1].vertex
            if i == UNASSIGNED:
                continue
            vertex = vertices[i]
            side = is_last if endpoint.dx * vertex.dx + endpoint.dy * vertex.dy > 0 else 1 - is_last
            is_unclipped = endpoint.margin_m > MIN_ENDPOINT_MARGIN_M
            context.endpoint_ratios[i, side] += is_unclipped * endpoint.weight / get_max_support(vertex)
            weight_sums[i, side] += endpoint.weight
            longitudinal_m = transform_to_vertex_frame(vertex, endpoint.x, endpoint.y)[0]
            residual_m = longitudinal_m - context.endpoint_offsets_m[i, side]
            context.endpoint_offsets_m[i, side] += residual_m * endpoint.weight / weight_sums[i, side]


@compile_kernel
def _find_neighbors(lines: Records, vertices: Records, grid: SpatialHash, context: VertexContext) -> None:
    """Fill ``support_ratios``, ``neighbor_indices`` and ``neighbor_distances_m``."""
    nearby = np.empty(len(vertices), np.int64)
    for i in range(len(vertices)):
        vertex = vertices[i]
        context.support_ratios[i] = compute_support_ratio(vertex)
        line = lines[vertex.line]
        before = offset_vertex_index(line, i, -1)
        after = offset_vertex_index(line, i, 1)
        for k in range(query_cross_section(grid, vertex, MAX_NEIGHBOR_DISTANCE_M, nearby)):
            j = nearby[k]
            other = vertices[j]
            longitudinal_m, lateral_m = transform_to_vertex_frame(vertex, other.x, other.y)
            if (
                abs(longitudinal_m) > CROSS_SECTION_HALF_DEPTH_M
                or j in (i, before, after)
                or abs(other.z - vertex.z) > GRADE_SEPARATION_M
            ):
                continue
            category = lines[other.line].category
            side = 0 if lateral_m > 0 else 1
            if category <= CROSSING_ID and abs(lateral_m) < context.neighbor_distances_m[i, category, side]:
                context.neighbor_indices[i, category, side] = j
                context.neighbor_distances_m[i, category, side] = abs(lateral_m)
