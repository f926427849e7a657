"""Links into and out of the middle of a lane: at turn pockets, lane drops, slip roads and roundabouts."""

from collections.abc import Sequence

import numpy as np

from laneweave.lanes.centerlines import (
    MIN_LANE_VERTICES,
    Vertices,
    collect_endpoints,
    compute_relative_positions_m,
    get_points_m,
)
from laneweave.lanes.curves import find_divider_crossings, fit_curves, measure_overlaps_m
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.links import Link
from laneweave.lanes.mouths import is_at_map_edge
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Bools, Ints

MAX_LENGTH_M = 30.0
MIN_LENGTH_M = 5.0
MAX_ANGLE_RAD = np.radians(60)
MAX_RING_ANGLE_RAD = np.radians(100)
MAX_OVERLAP_FRACTION = 0.55
VERTEX_STRIDE = 2
CURVATURE_COST_M2 = 250.0
"""Length is traded against curvature at this rate, which gives a shift by one lane a taper of about 20 m."""
RING_CURVATURE_COST_M2 = 80.0
PROBABILITY = 0.75


def infer_branches(lanes: CandidateIndex, links: Sequence[Link], is_ring: Bools, surface: RoadSurface) -> list[Link]:
    """Return a link to the middle of a lane for each endpoint that faces a ring, or has no link and no way ahead."""
    endpoints = collect_endpoints(lanes.centerlines)
    is_open = ~np.repeat(is_ring, 2) & ~is_at_map_edge(lanes, surface)
    is_unlinked = np.ones(len(endpoints), dtype=bool)
    is_unlinked[[row for link in links for row in (2 * link.source + 1, 2 * link.target)]] = False
    # A lane with free road ahead ends only because the map does.
    is_blocked = np.isfinite(surface.lines.find_lines_ahead(endpoints, MAX_LENGTH_M).distances_m)
    is_blocked |= np.isfinite(lanes.find_lines_ahead(endpoints, MAX_LENGTH_M).distances_m)
    branches = []
    for row in np.flatnonzero(is_open & ((is_unlinked & is_blocked) | is_ring.any())).tolist():
        vertex_rows = np.array(lanes.tree.query_ball_point(get_points_m(endpoints[row])[0], MAX_LENGTH_M), np.int64)
        owners = lanes.centerline_indices[vertex_rows]
        on_ring = is_ring[owners]
        is_eligible = (on_ring | (is_unlinked[row] & is_blocked[row])) & (owners != row // 2)
        if is_eligible.any():
            branches += _fit_branch(
                row, endpoints[row : row + 1], np.sort(vertex_rows[is_eligible]), is_ring, lanes, surface
            )
    return branches


def _fit_branch(
    row: int, endpoint: Vertices, vertex_rows: Ints, is_ring: Bools, lanes: CandidateIndex, surface: RoadSurface
) -> list[Link]:
    """Return the best link, if any, between the outward ``endpoint`` of ``row`` and one of ``vertex_rows``."""
    lane, is_end = divmod(row, 2)
    port_vertex = lanes.vertices[lanes.offsets[lane + is_end] - is_end]
    owners = lanes.centerline_indices[vertex_rows]
    ranks = vertex_rows - lanes.offsets[owners]
    vertices = lanes.vertices[vertex_rows]
    angles_rad = np.abs(np.angle(vertices["direction"] / port_vertex["direction"]))
    fits = angles_rad < np.where(is_ring[owners], MAX_RING_ANGLE_RAD, MAX_ANGLE_RAD)
    fits &= (compute_relative_positions_m(endpoint, vertices).real > MIN_LENGTH_M) & (ranks % VERTEX_STRIDE == 0)
    fits &= np.minimum(ranks, lanes.offsets[owners + 1] - 1 - vertex_rows) >= MIN_LANE_VERTICES - 1
    if not fits.any():
        return []
    port_vertices = np.repeat(port_vertex[None], np.count_nonzero(fits))
    first_vertices, last_vertices = (port_vertices, vertices[fits]) if is_end else (vertices[fits], port_vertices)
    curves, is_valid = fit_curves(first_vertices, last_vertices, surface)
    is_valid &= measure_overlaps_m(curves, lanes) <= MAX_OVERLAP_FRACTION * curves.lengths_m
    is_valid &= ~find_divider_crossings(curves, surface.lines)
    # A branch crosses no lane on its way.
    hits = curves.intersect_lines(lanes)
    is_valid[hits.ray_indices[(hits.line_indices != lane) & (hits.line_indices != owners[fits][hits.ray_indices])]] = (
        False
    )
    if not is_valid.any():
        return []
    weights_m2 = np.where(is_ring[owners[fits]], RING_CURVATURE_COST_M2, CURVATURE_COST_M2)
    best = np.where(is_valid, curves.lengths_m + weights_m2 / curves.min_radii_m, np.inf).argmin()
    endpoint_port = (lane, (len(lanes.centerlines[lane]) - 1) * is_end)
    other_port = (int(owners[fits][best]), int(ranks[fits][best]))
    source, target = (endpoint_port, other_port) if is_end else (other_port, endpoint_port)
    return [Link(*source, *target, curves.vertices[best], PROBABILITY)]
