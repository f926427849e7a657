"""Join candidates that continue each other along a road, across missing paint. Junctions are not bridged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from laneweave.geometry.chains import trace_chains
from laneweave.geometry.complex_plane import compute_directions
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.lanes.centerlines import (
    MIN_LANE_VERTICES,
    Centerline,
    Vertices,
    build_centerline,
    build_vertex_tree,
    collect_endpoints,
    concatenate_centerlines,
    get_points_m,
    reverse_centerline,
)
from laneweave.lanes.curves import build_hermite_curves, measure_overlaps_m
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Floats, Ints

MAX_GAP_M = 60.0
MIN_FACING_COSINE = np.cos(np.radians(35))
MAX_UNBOUNDED_GAP_M = 6.0
"""No junction fits into a gap this short."""
MAX_OFFSET_M = 1.3
MAX_DIRECTED_OFFSET_M = 2.2
"""Once directions are known, a larger offset cannot join a lane to an oncoming one."""
MAX_OFFSET_SLOPE = 0.02
TAPER_RATIO = 6.0
"""A bridge is at least this many times as long as its lateral offset."""
MAX_OVERLAP_M = 3.0


class FacingPairs(NamedTuple):
    """K pairs of endpoints that face each other."""

    endpoints: Ints
    """(K, 2) rows of ``collect_endpoints``."""
    gaps_m: Floats
    offsets_m: Floats
    """The absolute lateral offset, which is zero for two points on one circular arc."""


def find_facing_pairs(endpoints: Vertices, max_offset_m: float) -> FacingPairs:
    """Return the pairs of outward ``endpoints`` that line up across a gap, the best aligned and nearest first."""
    pairs = build_vertex_tree(endpoints).query_pairs(MAX_GAP_M, output_type="ndarray")
    first = endpoints[pairs[:, 0]]
    second = endpoints[pairs[:, 1]]
    gaps_m = (second["position_m"] - first["position_m"]) / compute_directions(first["direction"] - second["direction"])
    offsets_m = np.abs(gaps_m.imag)
    fits = -(first["direction"] / second["direction"]).real > MIN_FACING_COSINE
    fits &= (gaps_m.real > 0) & (offsets_m < max_offset_m + MAX_OFFSET_SLOPE * gaps_m.real)
    fits &= (np.abs(first["z_m"] - second["z_m"]) < GRADE_SEPARATION_M) & (pairs[:, 0] // 2 != pairs[:, 1] // 2)
    rows = np.flatnonzero(fits)
    rows = rows[np.argsort((gaps_m.real + 10 * offsets_m)[rows], kind="stable")]
    return FacingPairs(pairs[rows], gaps_m.real[rows], offsets_m[rows])


def bridge_gaps(candidates: Sequence[Centerline], surface: RoadSurface, *, is_directed: bool) -> list[Centerline]:
    """Return the chains of candidates that bridges join. With ``is_directed``, only an end joins a start."""
    endpoints = collect_endpoints(candidates)
    pairs = find_facing_pairs(endpoints, MAX_DIRECTED_OFFSET_M if is_directed else MAX_OFFSET_M)
    is_allowed = _is_on_road(endpoints[pairs.endpoints], CandidateIndex(candidates), surface)
    if is_directed:
        is_allowed &= pairs.endpoints.sum(axis=1) % 2 == 1
    partners: dict[int, int] = {}
    trim_counts = np.zeros(len(endpoints), np.int64)
    components = DisjointSet(range(len(candidates)))
    for row in np.flatnonzero(is_allowed):
        first, second = pairs.endpoints[row].tolist()
        if first not in partners and second not in partners and components.merge(first // 2, second // 2):
            partners[first] = second
            partners[second] = first
            trim_counts[[first, second]] = max(1, (TAPER_RATIO * pairs.offsets_m[row] - pairs.gaps_m[row]) / 2)
    return [
        _join_parts([_orient_and_trim(candidates[entry // 2], entry, trim_counts) for entry in entries])
        for entries in trace_chains(len(candidates), partners, heads_first=True)
    ]


def _is_on_road(endpoint_pairs: Vertices, candidates: CandidateIndex, surface: RoadSurface) -> np.ndarray:
    """Return whether each bridge avoids lines and candidates, and has lines on both sides but for a short distance."""
    curves = build_hermite_curves(endpoint_pairs[:, 0], reverse_centerline(endpoint_pairs[:, 1])[::-1])
    is_unbounded = ~surface.has_lines_on_both_sides(curves.vertices.ravel()).reshape(curves.vertices.shape)
    is_on_road = is_unbounded.mean(axis=1) * curves.lengths_m <= MAX_UNBOUNDED_GAP_M
    is_on_road[curves.intersect_lines(surface.lines).ray_indices] = False
    return is_on_road & (measure_overlaps_m(curves, candidates) <= MAX_OVERLAP_M)


def _orient_and_trim(candidate: Centerline, entry: int, trim_counts: Ints) -> Centerline:
    """Return ``candidate`` as it runs from the endpoint ``entry``, less the vertices that its bridges replace."""
    max_trim_count = max(0, (len(candidate) - MIN_LANE_VERTICES + 2) // 2)
    start, stop = np.minimum(trim_counts[[entry, entry ^ 1]], max_trim_count)
    return (reverse_centerline(candidate) if entry % 2 else candidate)[start : len(candidate) - stop]


def _join_parts(parts: Sequence[Centerline]) -> Centerline:
    if len(parts) == 1:
        return parts[0]
    endpoints = collect_endpoints(parts)
    bridges = build_hermite_curves(endpoints[1:-1:2], reverse_centerline(endpoints[2::2])[::-1]).vertices
    pieces = [parts[0]]
    for bridge, part in zip(bridges, parts[1:], strict=True):
        pieces += [bridge[1:-1], part]
    joined = build_centerline(get_points_m(concatenate_centerlines(pieces)), smoothing_m=1.5)
    joined["confidence"] = concatenate_centerlines(parts)["confidence"].mean()
    return joined
