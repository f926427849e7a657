"""Extraction of the chains of graph nodes that are visible in each view, under its active perturbations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laneweave.geometry.complex_plane import Complexes, to_complex
from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID
from laneweave.simulation.detector.config import MAX_HEIGHT_DIFFERENCE_M
from laneweave.simulation.detector.hypothesis_graph import NO_ID, HypothesisGraph
from laneweave.simulation.detector.views import (
    FRONT_BEND,
    FRONT_STRETCH,
    REAR_BEND,
    REAR_STRETCH,
    ROTATION,
    SCALE,
    SCALE_Y,
    SHIFT_X,
    SHIFT_Y,
    Views,
)

# Node states. A skipped node is traversed but not reported, which closes a crossing that the window cuts.
_ABSENT, _SKIPPED, _VISIBLE = range(3)
_MIN_CHAIN_NODES = 3


@dataclass(frozen=True, eq=False)
class Chains:
    """C chains of graph nodes, concatenated into P entries. A ring repeats its first node."""

    nodes: Ints
    ego_m: Complexes
    """(P,) warped positions in the ego frame."""
    heights_m: Floats
    is_occluded: Bools
    offsets: Ints
    """(C + 1,) the start of each chain."""
    view_ids: Ints
    polyline_ids: Ints
    """(C,) the polyline that the chain follows longest."""


class _Subgraph(NamedTuple):
    """The N nodes of a ``HypothesisGraph`` near the views, with their S polylines and M perturbations renumbered."""

    positions_m: Complexes
    heights_m: Floats
    neighbors: Ints
    polyline_ids: Ints
    removed_by: Ints
    added_by: Ints
    stays_closed: Bools
    """(S,) whether the polyline is a crossing that the detector always closes."""
    is_placeholder: Bools
    """(M,) whether the perturbation id stands for ``NO_ID``."""


class _ViewArrays(NamedTuple):
    """The per-view inputs of the kernel, each with V rows."""

    site_from_ego: Floats
    warps: Floats
    occluder_ranges_m: Floats
    is_active: Bools
    """(V, M)"""
    max_ranges_m: Floats
    """(V, S)"""
    stops_at_occluder: Bools
    """(V, S)"""


class _Projection(NamedTuple):
    """The state of each node in one view, and the ego-frame values of the visible ones."""

    states: Ints
    ego_m: Complexes
    heights_m: Floats
    is_occluded: Bools


def trace_chains(graph: HypothesisGraph, views: Views) -> Chains:
    """Return the visible chains of ``graph``, in order of view."""
    detector = views.detector
    window = detector.window
    nearby = _find_nearby_nodes(graph.positions_m, views)
    polyline_ids, local_polyline_ids = np.unique(graph.polyline_ids[nearby], return_inverse=True)
    perturbations, local_perturbations = np.unique(
        np.append(graph.removed_by[nearby], graph.added_by[nearby]), return_inverse=True
    )
    # NO_ID and distant nodes map to a sentinel node, which is always absent.
    local_nodes = np.full(len(graph.positions_m) + 1, len(nearby))
    local_nodes[nearby] = np.arange(len(nearby))
    subgraph = _Subgraph(
        positions_m=graph.positions_m[nearby],
        heights_m=graph.heights_m[nearby],
        neighbors=local_nodes[graph.neighbors[nearby]],
        polyline_ids=local_polyline_ids,
        removed_by=local_perturbations[: len(nearby)],
        added_by=local_perturbations[len(nearby) :],
        stays_closed=(graph.category_ids[polyline_ids] == CROSSING_ID) & detector.closes_cut_crossings,
        is_placeholder=perturbations == NO_ID,
    )
    line_noise = views.noise.sample_complex("sight", polyline_ids, 0j, views.noise_times[:, None])
    view_arrays = _ViewArrays(
        site_from_ego=views.site_from_ego,
        warps=views.sample_warps(),
        occluder_ranges_m=views.sample_occluder_ranges_m(),
        is_active=_sample_active_perturbations(graph, views, perturbations),
        max_ranges_m=detector.reach * detector.range_m * np.exp(0.25 * line_noise.real),
        stops_at_occluder=1 / (1 + np.exp(1.7 * line_noise.imag)) < detector.occlusion_cut,
    )
    bounds = (window.x_min_m, window.x_max_m, window.y_min_m, window.y_max_m, window.field_of_view_deg)
    nodes, ego_m, heights_m, is_occluded, stops, view_ids, dominant_ids = _trace_views(
        subgraph, view_arrays, tuple(map(float, bounds))
    )
    offsets = np.append(0, stops)
    return Chains(nearby[nodes], ego_m, heights_m, is_occluded, offsets, view_ids, polyline_ids[dominant_ids])


def _find_nearby_nodes(positions_m: Complexes, views: Views) -> Ints:
    """Return the nodes in a bounding box that contains every view's window."""
    origins_m = views.site_from_ego[:, :2, 3]
    margin_m = 1.5 * views.detector.range_m + 10
    west, south = origins_m.min(axis=0) - margin_m
    east, north = origins_m.max(axis=0) + margin_m
    x_m = positions_m.real
    y_m = positions_m.imag
    return np.flatnonzero((x_m > west) & (x_m < east) & (y_m > south) & (y_m < north))


def _sample_active_perturbations(graph: HypothesisGraph, views: Views, perturbations: Ints) -> Bools:
    """Return a (V, M) mask. A perturbation is more likely to be active at long range and in a difficult scene."""
    positions_m = np.append(graph.perturbation_positions_m, 0)[perturbations]
    biases = np.append(graph.perturbation_biases, 0)[perturbations]
    poses = views.site_from_ego
    view_ids = np.arange(len(poses))[:, None]
    ego_m = (positions_m - to_complex(poses[:, None, :2, 3])) * to_complex(poses[:, None, :2, 0]).conj()
    range_bias = views.detector.range_growth * (np.minimum(views.compute_ranges_m(ego_m), 45) - 20) / 9
    drive_bias = 0.5 * views.noise.sample_real("habit", perturbations)
    frame_noise = 0.8 * views.sample_drift("whim", view_ids, 0, positions_m / 8).real
    return biases + range_bias + (drive_bias + frame_noise) + 1.5 * views.log_error_scales[:, None] > 0


@inline_kernel
def _warp_point(x: float, y: float, warp: Floats) -> complex:
    """Distort an ego-frame point. Stretch and bend have separate coefficients in front of and behind the vehicle."""
    stretch = warp[FRONT_STRETCH if x > 0 else REAR_STRETCH] * min(abs(x), 40.0) / 30
    bend = warp[FRONT_BEND if x > 0 else REAR_BEND] * abs(x) * min(abs(x), 40.0)
    return complex(
        x + warp[SHIFT_X] + x * (0.3 * warp[SCALE] + stretch) - warp[ROTATION] * y,
        y + warp[SHIFT_Y] + y * (warp[SCALE_Y] + 0.7 * warp[SCALE] + stretch) + warp[ROTATION] * x + bend,
    )


@inline_kernel
def _project_nodes(graph: _Subgraph, views: _ViewArrays, bounds: tuple, view: int, out: _Projection) -> None:
    """Fill ``out`` for one view."""
    x_min_m, x_max_m, y_min_m, y_max_m, field_of_view_deg = bounds
    pose = views.site_from_ego[view]
    warp = views.warps[view]
    occluder_ranges_m = views.occluder_ranges_m[view]
    sector_count = len(occluder_ranges_m)
    min_cosine = np.cos(np.radians(field_of_view_deg / 2)) - 1e-9
    nearest_occluder_m = np.inf
    for occluder_range_m in occluder_ranges_m:
        nearest_occluder_m = min(nearest_occluder_m, occluder_range_m)
    for node in range(len(graph.positions_m)):
        out.states[node] = _ABSENT
        if views.is_active[view, graph.removed_by[node]] and not graph.is_placeholder[graph.removed_by[node]]:
            continue
        if not (views.is_active[view, graph.added_by[node]] or graph.is_placeholder[graph.added_by[node]]):
            continue
        polyline_id = graph.polyline_ids[node]
        stays_closed = graph.stays_closed[polyline_id]
        out.states[node] = _SKIPPED if stays_closed else _ABSENT
        dx = graph.positions_m[node].real - pose[0, 3]
        dy = graph.positions_m[node].imag - pose[1, 3]
        dz = graph.heights_m[node] - pose[2, 3]
        if np.isnan(dz):  # A 2D node lies in the vehicle's plane.
            dz = -(pose[0, 2] * dx + pose[1, 2] * dy) / pose[2, 2]
        x = pose[0, 0] * dx + pose[1, 0] * dy + pose[2, 0] * dz
        y = pose[0, 1] * dx + pose[1, 1] * dy + pose[2, 1] * dz
        z = pose[0, 2] * dx + pose[1, 2] * dy + pose[2, 2] * dz
        warped_m = _warp_point(x, y, warp)
        x = warped_m.real
        y = warped_m.imag
        if not (x_min_m <= x <= x_max_m and y_min_m <= y <= y_max_m) or abs(z) > MAX_HEIGHT_DIFFERENCE_M:
            continue
        range_m = np.sqrt(x * x + y * y)
        if x < min_cosine * range_m or (range_m > views.max_ranges_m[view, polyline_id] and not stays_closed):
            continue
        sector = int((np.arctan2(y, x) / np.pi + 1) / 2 * sector_count) if range_m > nearest_occluder_m else 0
        out.is_occluded[node] = range_m > occluder_ranges_m[sector % sector_count]
        if stays_closed or not (out.is_occluded[node] and views.stops_at_occluder[view, polyline_id]):
            out.states[node] = _VISIBLE
            out.ego_m[node] = warped_m
            out.heights_m[node] = z


@inline_kernel
def _traverse_chain(start: int, neighbors: Ints, states: Ints, chain: Ints) -> int:
    """Mark the chain from ``start`` as absent, write its visible nodes to ``chain``, and return their count."""
    size = 0
    node = last = start
    while node != NO_ID:
        if states[node] == _VISIBLE:
            chain[size] = node
            size += 1
        states[node] = _ABSENT
        last = node
        node = NO_ID
        for slot in range(3):
            if states[neighbors[last, slot]] != _ABSENT:
                node = neighbors[last, slot]
    is_ring = neighbors[last, 0] == start or neighbors[last, 1] == start or neighbors[last, 2] == start
    if size >= _MIN_CHAIN_NODES and is_ring:
        chain[size] = chain[0]
        size += 1
    return size


@inline_kernel
def _find_dominant_polyline(chain: Ints, polyline_ids: Ints) -> int:
    """Return the polyline with the longest run of consecutive nodes in ``chain``."""
    dominant_id = polyline_ids[chain[0]]
    run_size = max_run_size = 0
    for i in range(len(chain)):
        run_size = run_size + 1 if i and polyline_ids[chain[i]] == polyline_ids[chain[i - 1]] else 1
        if run_size > max_run_size:
            dominant_id = polyline_ids[chain[i]]
            max_run_size = run_size
    return dominant_id


@compile_kernel
def _trace_views(graph: _Subgraph, views: _ViewArrays, bounds: tuple) -> tuple:
    """Return the fields of ``Chains`` in the subgraph's numbering. The offsets lack their leading 0."""
    node_count = len(graph.positions_m)
    view_count = len(views.site_from_ego)
    states = np.zeros(node_count + 1, np.int64)
    projection = _Projection(
        states, np.empty(node_count, np.complex128), np.empty(node_count), np.empty(node_count, np.bool_)
    )
    chain = np.empty(node_count + 1, np.int64)
    # The capacity is a loose bound, but pages that are never written use no memory.
    capacity = view_count * (node_count + node_count // _MIN_CHAIN_NODES + 1)
    nodes = np.empty(capacity, np.int64)
    ego_m = np.empty(capacity, np.complex128)
    heights_m = np.empty(capacity)
    is_occluded = np.empty(capacity, np.bool_)
    stops = np.empty(capacity // _MIN_CHAIN_NODES + 1, np.int64)
    view_ids = np.empty(len(stops), np.int64)
    polyline_ids = np.empty(len(stops), np.int64)
    point_count = chain_count = 0
    for view in range(view_count):
        _project_nodes(graph, views, bounds, view, projection)
        for max_degree in (1, 3):  # Open chains are traversed first, from an endpoint. Only rings remain after them.
            for start in range(node_count):
                if states[start] != _VISIBLE:
                    continue
                degree = 0
                for slot in range(3):
                    degree += states[graph.neighbors[start, slot]] != _ABSENT
                size = _traverse_chain(start, graph.neighbors, states, chain) if degree <= max_degree else 0
                if size < _MIN_CHAIN_NODES:
                    continue
                for node in chain[:size]:
                    nodes[point_count] = node
                    ego_m[point_count] = projection.ego_m[node]
                    heights_m[point_count] = projection.heights_m[node]
                    is_occluded[point_count] = projection.is_occluded[node]
                    point_count += 1
                stops[chain_count] = point_count
                view_ids[chain_count] = view
                polyline_ids[chain_count] = _find_dominant_polyline(chain[:size], graph.polyline_ids)
                chain_count += 1
    return (
        nodes[:point_count],
        ego_m[:point_count],
        heights_m[:point_count],
        is_occluded[:point_count],
        stops[:chain_count],
        view_ids[:chain_count],
        polyline_ids[:chain_count],
    )
