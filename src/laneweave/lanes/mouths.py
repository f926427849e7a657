"""Junction areas: where the lanes of each road end, and which through lanes a side road interrupts."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from laneweave.geometry.complex_plane import compute_directions
from laneweave.geometry.polyline import compute_arc_lengths_m, find_true_runs, interpolate_polyline
from laneweave.lanes.centerlines import (
    MIN_LANE_VERTICES,
    MIN_PARALLEL_COSINE,
    NO_LINE,
    STEP_M,
    Centerline,
    Vertices,
    build_centerline,
    build_vertex_tree,
    collect_endpoints,
    compute_relative_positions_m,
    get_points_m,
    split_by_centerline,
    stack_xyz,
)
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.ray_casting import PolylineIndex
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.lane import DASHED

MAX_STAGGER_M = 9.0
MIN_LANE_SPACING_M = 1.5
MAX_LANE_SPACING_M = 7.5
"""Two lanes of one road may have a painted median or a turn pocket of the oncoming traffic between them."""
MAX_JUNCTION_DEPTH_M = 25.0
MAX_SETBACK_M = 15.0
"""A side road that ends further from the first lane across it does not reach that lane."""
MAX_CROSSING_COSINE = np.cos(np.radians(45))
TURNING_ROOM_M = 5.5
"""Lanes end this far from the axis of a lane that crosses them, which a car needs to turn from one to the other."""
KERB_MARGIN_M = 2.0
MIN_ARM_LENGTH_M = 9.0
MIN_LENGTH_M = MIN_LANE_VERTICES * STEP_M


def group_endpoints(endpoints: Vertices, surface: RoadSurface) -> list[Ints]:
    """Return the rows of each set of endpoints that lie side by side on one carriageway, from left to right."""
    pairs = build_vertex_tree(endpoints).query_pairs(np.hypot(MAX_STAGGER_M, MAX_LANE_SPACING_M), output_type="ndarray")
    first, second = endpoints[pairs].T
    offsets_m = compute_relative_positions_m(first, second)
    is_adjacent = (first["direction"] / second["direction"]).real > MIN_PARALLEL_COSINE
    is_adjacent &= np.abs(offsets_m.real) < MAX_STAGGER_M
    is_adjacent &= (np.abs(offsets_m.imag) > MIN_LANE_SPACING_M) & (np.abs(offsets_m.imag) < MAX_LANE_SPACING_M)
    kerbs = surface.boundaries.find_nearest_hits(first["position_m"], offsets_m * first["direction"], first["z_m"])
    edges = pairs[is_adjacent & (kerbs.line_indices == NO_LINE)]
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(len(endpoints),) * 2)
    labels = connected_components(graph, directed=False)[1]
    groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum())[:-1]
    return [
        rows[np.argsort(-(endpoints["position_m"][rows] / endpoints["direction"][rows].sum()).imag)] for rows in groups
    ]


def is_at_map_edge(lanes: CandidateIndex, surface: RoadSurface) -> Bools:
    """Return which of ``collect_endpoints`` have no lane ahead, and lie between two kerbs that end with them."""
    endpoints = collect_endpoints(lanes.centerlines)
    return surface.is_between_kerb_ends(endpoints) & ~_has_lane_ahead(endpoints, lanes, MAX_SETBACK_M)


def _has_lane_ahead(endpoints: Vertices, lanes: CandidateIndex, radius_m: float) -> Bools:
    """Return which endpoints have a lane in the circle of ``radius_m`` just ahead of them."""
    centres_m = stack_xyz(endpoints["position_m"] + (radius_m + STEP_M) * endpoints["direction"], endpoints["z_m"])
    return np.isfinite(lanes.tree.query(centres_m, distance_upper_bound=radius_m)[0])


def split_at_side_roads(candidates: Sequence[Centerline], surface: RoadSurface) -> list[Centerline]:
    """Return the candidates less the parts that lie straight ahead of another road's end, which are junction."""
    index = CandidateIndex(candidates)
    endpoints = collect_endpoints(candidates)
    depths_m = _measure_free_depths_m(endpoints, surface)
    hits = index.cast_rays(endpoints["position_m"], depths_m * endpoints["direction"], endpoints["z_m"])
    first_hits_m = np.full(len(endpoints), np.inf)
    np.minimum.at(first_hits_m, hits.ray_indices, hits.distances_m)
    # An unbroken line past the first lane closes the lanes behind it to the side road.
    lines = surface.lines.cast_rays(endpoints["position_m"], depths_m * endpoints["direction"], endpoints["z_m"])
    is_barrier = lines.distances_m > first_hits_m[lines.ray_indices]
    is_barrier &= ~surface.lines.has_attribute("mark", DASHED)[lines.line_indices]
    np.minimum.at(depths_m, lines.ray_indices[is_barrier], lines.distances_m[is_barrier])
    is_crossed = np.abs((hits.line_directions / endpoints["direction"][hits.ray_indices]).real) < MAX_CROSSING_COSINE
    is_crossed &= (hits.distances_m < depths_m[hits.ray_indices]) & (first_hits_m[hits.ray_indices] < MAX_SETBACK_M)
    keep_mask = np.ones(len(index.vertices), dtype=bool)
    margin = round(TURNING_ROOM_M / STEP_M)
    for candidate, vertex in zip(hits.line_indices[is_crossed], hits.vertex_indices[is_crossed], strict=True):
        start, stop = np.clip((vertex - margin + 2, vertex + margin), *index.offsets[candidate : candidate + 2])
        keep_mask[start:stop] = False
    return [
        candidate[run]
        for candidate, mask in zip(candidates, split_by_centerline(keep_mask, candidates), strict=True)
        for run in find_true_runs(mask, MIN_LANE_VERTICES)
    ]


def _measure_free_depths_m(endpoints: Vertices, surface: RoadSurface) -> Floats:
    return np.minimum(
        surface.boundaries.find_lines_ahead(endpoints, MAX_JUNCTION_DEPTH_M).distances_m, MAX_JUNCTION_DEPTH_M
    )


def align_mouths(candidates: Sequence[Centerline], surface: RoadSurface) -> list[Centerline]:
    """Return the candidates with the ends of each carriageway on one cross section, clear of the lanes across it."""
    endpoints = collect_endpoints(candidates)
    free_depths_m = _measure_free_depths_m(endpoints, surface)
    lanes = CandidateIndex(candidates)
    limits_m = _measure_crossing_distances_m(lanes, endpoints, free_depths_m) - TURNING_ROOM_M
    limits_m = np.minimum(limits_m, np.maximum(free_depths_m - KERB_MARGIN_M, 0.0))
    extensions_m = np.zeros(len(endpoints))
    groups = group_endpoints(endpoints, surface)
    for rows in groups:
        axis = compute_directions(endpoints["direction"][rows].sum())
        stations_m = ((endpoints["position_m"][rows] - endpoints["position_m"][rows[0]]) / axis).real
        extensions_m[rows] = min(np.median(stations_m), (stations_m + limits_m[rows]).min()) - stations_m
    # A side road goes on past the few metres that were mapped, and a planner needs a lane in which a car fits.
    lengths_m = np.repeat([(len(candidate) - 1) * STEP_M for candidate in candidates], 2)
    shortfalls_m = np.maximum(MIN_ARM_LENGTH_M - lengths_m - np.repeat(extensions_m.reshape(-1, 2).sum(axis=1), 2), 0.0)
    leads_nowhere = ~_has_lane_ahead(endpoints, lanes, MIN_ARM_LENGTH_M - STEP_M)
    leads_nowhere &= (free_depths_m == MAX_JUNCTION_DEPTH_M) & (limits_m > MAX_JUNCTION_DEPTH_M - KERB_MARGIN_M - 1)
    for rows in groups:
        extensions_m[rows] += shortfalls_m[rows].min() * leads_nowhere[rows].all()
    return [
        _extend_ends(candidate, start_m, end_m)
        for candidate, (start_m, end_m) in zip(candidates, extensions_m.reshape(-1, 2).tolist(), strict=True)
    ]


def _measure_crossing_distances_m(lanes: CandidateIndex, endpoints: Vertices, depths_m: Floats) -> Floats:
    """Return the distance from each endpoint to the nearest candidate, or extension of one, that crosses its path."""
    fractions = np.linspace(0.0, 1.0, 10)
    extensions_m = endpoints["position_m"][:, None] + (depths_m * endpoints["direction"])[:, None] * fractions
    owners = np.repeat(np.arange(len(endpoints)), len(fractions))
    distances_m = np.full(len(endpoints), np.inf)
    for index in (lanes, PolylineIndex(extensions_m.ravel(), endpoints["z_m"][owners], owners)):
        starts_m = endpoints["position_m"] - KERB_MARGIN_M * endpoints["direction"]
        hits = index.cast_rays(starts_m, (depths_m + KERB_MARGIN_M) * endpoints["direction"], endpoints["z_m"])
        is_across = np.abs((hits.line_directions / endpoints["direction"][hits.ray_indices]).real) < MAX_CROSSING_COSINE
        np.minimum.at(distances_m, hits.ray_indices[is_across], hits.distances_m[is_across] - KERB_MARGIN_M)
    return distances_m


def _extend_ends(candidate: Centerline, start_m: float, end_m: float) -> Centerline:
    """Return ``candidate`` extended straight, or trimmed, by a distance at each end, to at least ``MIN_LENGTH_M``."""
    if start_m == end_m == 0:
        return candidate
    end_vertices = candidate[[0, -1]]
    extended_m = stack_xyz(
        end_vertices["position_m"] + MAX_JUNCTION_DEPTH_M * end_vertices["direction"] * (-1, 1), end_vertices["z_m"]
    )
    points_m = np.vstack((extended_m[0], get_points_m(candidate), extended_m[1]))
    arc_m = compute_arc_lengths_m(points_m)
    first_m = arc_m[1] - start_m
    last_m = arc_m[-2] + end_m
    shortfall_m = max(0.0, MIN_LENGTH_M - (last_m - first_m))
    # The end that was trimmed less gives way, because it is further from a junction.
    first_m -= shortfall_m * (start_m > end_m)
    last_m += shortfall_m * (start_m <= end_m)
    query_m = np.linspace(first_m, last_m, 1 + round((last_m - first_m) / STEP_M))
    resized = build_centerline(interpolate_polyline(points_m, query_m), smoothing_m=0.5)
    resized["confidence"] = candidate["confidence"].mean()
    return resized
