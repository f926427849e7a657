"""Lane graph metrics: geometry, direction, and the routes and turns that both graphs allow."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from laneweave.evaluation.lane_graph import SampledLaneGraph
from laneweave.evaluation.pairing import MapPair
from laneweave.evaluation.report import LaneScores
from laneweave.geometry.clipping import parse_region
from laneweave.model.arrays import Ints

REGION_MARGIN_M = 2.0
MATCH_DISTANCE_M = 1.5
MIN_MATCH_COSINE = math.cos(math.radians(45))
"""Also the maximum for the headings at the two ends of a turn."""
ROUTE_RANGE_M = (30.0, 80.0)
MAX_DETOUR_FACTOR = 1.25
MAX_DETOUR_M = 10.0
ANCHOR_STRIDE = 10
"""Routes start and end at one in this many samples."""
BATCH_CELL_M = 100.0

_MAX_SEARCH_M = MAX_DETOUR_FACTOR * ROUTE_RANGE_M[1] + MAX_DETOUR_M


def score_lanes(pairs: Iterable[MapPair]) -> LaneScores:
    """Return the lane metrics of ``pairs``, with pooled counts. Each pair counts inside its truth's region only."""
    sample_lanes = cache(SampledLaneGraph.from_lanes)  # The pairs of one site share their lanes.
    counts = np.zeros((7, 2), np.int64)
    for pair in pairs:
        predicted = sample_lanes(tuple(pair.predicted_lanes))
        truth = sample_lanes(tuple(pair.truth_lanes))
        if (region := parse_region(pair.truth)) is not None:
            region = region.buffer(-REGION_MARGIN_M)
            predicted = predicted.clip_to_region(region)
            truth = truth.clip_to_region(region)
        counts += _count_matches(predicted, truth)
    wrong_way, *percentages = (100 * counts[:, 0] / np.maximum(counts[:, 1], 1)).tolist()
    fields = {}
    for name, precision, recall in zip(("geometry", "route", "turn"), percentages[::2], percentages[1::2], strict=True):
        fields[f"{name}_precision"] = precision
        fields[f"{name}_recall"] = recall
        fields[f"{name}_f1"] = 2 * precision * recall / max(precision + recall, 1e-12)
    return LaneScores(wrong_way=wrong_way, **fields)


def _count_matches(predicted: SampledLaneGraph, truth: SampledLaneGraph) -> Ints:
    """Return (7, 2) numerators and denominators: wrong way, then precision and recall of geometry, routes and turns."""
    nearby = predicted.tree.sparse_distance_matrix(truth.tree, MATCH_DISTANCE_M, output_type="ndarray")
    rows = nearby["i"]
    columns = nearby["j"]
    cosines = (predicted.headings[rows] * truth.headings[columns].conj()).real
    is_match = cosines > MIN_MATCH_COSINE
    is_on_road = ~truth.in_junction[columns]
    wrong_way_rows = np.setdiff1d(rows[is_on_road & (cosines < -MIN_MATCH_COSINE)], rows[is_match])
    counts = [
        (len(wrong_way_rows), len(predicted)),
        (len(np.unique(rows[is_match])), len(predicted)),
        (len(np.unique(columns[is_match])), len(truth)),
    ]
    matches = sparse.csr_array(
        (np.ones(is_match.sum()), (rows[is_match], columns[is_match])), (len(predicted), len(truth))
    )
    predicted_anchors = np.unique(rows[is_match & is_on_road])[::ANCHOR_STRIDE]
    truth_anchors = np.flatnonzero(~truth.in_junction)[::ANCHOR_STRIDE]
    for is_turn in (False, True):
        counts.append(_count_shared_routes(predicted, truth, matches, predicted_anchors, is_turn=is_turn))
        counts.append(_count_shared_routes(truth, predicted, matches.T.tocsr(), truth_anchors, is_turn=is_turn))
    return np.array(counts)


def _count_shared_routes(
    graph: SampledLaneGraph, other: SampledLaneGraph, matches: sparse.csr_array, anchors: Ints, *, is_turn: bool
) -> tuple[int, int]:
    """Return the number of routes of ``graph`` between ``anchors`` that ``other`` has too, and the number of all.

    The search runs on the subgraph around each grid cell of start points, so that time is linear in the map's size.

    Args:
        matches: (len(graph), len(other)), 1 for matching samples.
        is_turn: Count only routes that turn, and allow lane changes.
    """
    edges = graph.build_steps_with_lane_changes() if is_turn else graph.steps
    other_edges = other.build_steps_with_lane_changes() if is_turn else other.steps
    is_anchor = np.isin(np.arange(len(graph)), anchors)
    cells = np.floor(graph.positions_m[anchors] / BATCH_CELL_M)
    shared_count = route_count = 0
    for cell in np.unique(cells, axis=0):
        center_m = (cell + 0.5) * BATCH_CELL_M
        nodes = graph.find_samples_in_box(center_m, BATCH_CELL_M / 2 + ROUTE_RANGE_M[1] + 1)
        targets = nodes[is_anchor[nodes]]
        sources = targets[(np.floor(graph.positions_m[targets] / BATCH_CELL_M) == cell).all(axis=1)]
        lengths_m = dijkstra(edges[nodes][:, nodes], indices=np.searchsorted(nodes, sources), limit=ROUTE_RANGE_M[1])
        lengths_m = lengths_m[:, is_anchor[nodes]]
        is_route = np.isfinite(lengths_m) & (lengths_m >= ROUTE_RANGE_M[0])
        if is_turn:
            is_route &= np.outer(graph.headings[sources].conj(), graph.headings[targets]).real < MIN_MATCH_COSINE
        other_nodes = other.find_samples_in_box(center_m, BATCH_CELL_M / 2 + MATCH_DISTANCE_M + _MAX_SEARCH_M + 1)
        other_lengths_m = _measure_between_sets_m(
            other_edges[other_nodes][:, other_nodes], matches[sources][:, other_nodes], matches[targets][:, other_nodes]
        )
        shared_count += int((is_route & (other_lengths_m <= MAX_DETOUR_FACTOR * lengths_m + MAX_DETOUR_M)).sum())
        route_count += int(is_route.sum())
    return shared_count, route_count


def _measure_between_sets_m(
    edges: sparse.csr_array, sources: sparse.csr_array, targets: sparse.csr_array
) -> np.ndarray:
    """Return the (S, T) shortest distances between sets of N nodes, given as rows of (S, N) and (T, N) 0-1 matrices."""
    source_count, node_count = sources.shape
    target_count = targets.shape[0]
    # Each set becomes one more node, joined to its members by edges of length 1.
    all_edges = sparse.block_array(
        [
            [sparse.csr_array((source_count, source_count)), sources, None],
            [None, edges, targets.T],
            [None, None, sparse.csr_array((target_count, target_count))],
        ]
    )
    distances_m = dijkstra(all_edges, indices=np.arange(source_count), limit=_MAX_SEARCH_M + 2)
    return distances_m[:, source_count + node_count :] - 2
