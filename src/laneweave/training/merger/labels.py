"""Training targets for the three networks, from a ground truth map."""

from typing import NamedTuple

import numpy as np

from laneweave.association.candidate_lines import CandidateLines
from laneweave.association.pipeline import Evidence
from laneweave.engines.endpoint_pairs import EndpointPairs
from laneweave.engines.learned.engine import MAX_EXTENSION_M
from laneweave.engines.segments import VertexPaths
from laneweave.evaluation.distances import SAMPLE_SPACING_M, SampledLines, compare_lines, pack_samples
from laneweave.evaluation.map_metrics import MIN_COVERAGE, THRESHOLDS_M
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import GRADE_SEPARATION_M, compute_arc_lengths_m, resample_by_spacing
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import Map
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID, KNOWN_CATEGORIES

TRUTH_SPACING_M = 0.5
GATES_M = np.array([1.8, 2.5, 3.0])
"""For dividers, boundaries and crossings: the maximum distance from a vertex to its matched truth point."""
MAX_GAP_VERTICES = 25

LOSS_WEIGHT = 3
"""The column of the vertex targets that holds the loss weight. All others correspond to the network's outputs."""

TRUTH_POINT = np.dtype(
    [
        *[(name, "f8") for name in ("x", "y", "z", "dx", "dy")],
        *[(name, "f8") for name in ("from_head_m", "to_tail_m")],  # Arc lengths.
        ("perimeter_m", "f8"),  # Infinite unless the line is a ring.
        ("line", "i8"),  # The index of its element in the truth map.
        ("category", "i8"),
    ]
)
"""A point of a resampled true line."""


class VertexMatches(NamedTuple):
    """One entry for each of N vertices."""

    truth_points: Records
    """The matched ``TRUTH_POINT``, whose ``line`` is -1 if there is none."""
    directions: Floats
    """1 if the candidate line and the true line have the same direction, -1 if opposite."""
    lateral_offsets_m: Floats
    """The true line's offset to the left of the vertex, or NaN."""


def match_vertices(evidence: Evidence, truth: Map) -> VertexMatches:
    """Match vertices to truth points greedily, strongest candidate line first. No point goes to two candidate lines."""
    lines, vertices = evidence.candidates
    truth_points = _sample_truth(truth, evidence.observations.origin_m)
    neighbors, is_compatible = _find_truth_neighbors(evidence.candidates, truth_points)
    matched_indices = np.full(len(vertices), -1)
    is_available = np.ones(len(truth_points), bool)
    strengths = np.add.reduceat(evidence.context.support_ratios**2 * is_compatible.any(axis=1), lines["first"])
    for line in lines[np.argsort(-strengths, kind="stable")]:
        rows = slice(line["first"], line["end"])
        line_neighbors = neighbors[rows]
        is_allowed = is_compatible[rows] & is_available[line_neighbors]
        if line["category"] == CROSSING_ID and is_allowed.any():
            # A crossing matches only the true crossing that it has the most neighbours in.
            true_lines = truth_points["line"][line_neighbors]
            is_allowed &= true_lines == np.bincount(true_lines[is_allowed]).argmax()
        nearest = line_neighbors[np.arange(len(is_allowed)), is_allowed.argmax(axis=1)]
        indices = np.where(is_allowed.any(axis=1), nearest, -1)
        indices = _remove_short_matches(indices, truth_points["line"][indices])
        matched_indices[rows] = indices
        is_available[np.clip(indices[indices >= 0, None] + (-1, 0, 1), 0, len(truth_points) - 1)] = False
    matched = truth_points[matched_indices]
    dx = matched["x"] - vertices["x"]
    dy = matched["y"] - vertices["y"]
    directions = np.sign(matched["dx"] * vertices["dx"] + matched["dy"] * vertices["dy"])
    lateral_offsets_m = np.where(matched_indices >= 0, dy * vertices["dx"] - dx * vertices["dy"], np.nan)
    _fill_match_gaps(vertices["line"], matched, directions)
    return VertexMatches(matched, directions, lateral_offsets_m)


def _sample_truth(truth: Map, origin_m: Floats) -> Records:
    """Return points along the true lines relative to ``origin_m``, and a final sentinel that index -1 selects."""
    points_per_line = []
    for index, element in enumerate(truth.elements):
        if element.category not in KNOWN_CATEGORIES:
            continue
        polyline_m = resample_by_spacing(element.points, TRUTH_SPACING_M)
        steps_m = np.gradient(polyline_m[:, :2], axis=0)
        arc_lengths_m = compute_arc_lengths_m(polyline_m)
        is_ring = np.array_equal(element.points[0], element.points[-1])
        points = np.zeros(len(polyline_m), TRUTH_POINT)
        points["x"], points["y"] = (polyline_m[:, :2] - origin_m).T
        points["z"] = polyline_m[:, 2] if polyline_m.shape[1] == 3 else np.nan
        points["dx"], points["dy"] = steps_m.T / (np.hypot(*steps_m.T) + 1e-9)
        points["from_head_m"] = arc_lengths_m
        points["to_tail_m"] = arc_lengths_m[-1] - arc_lengths_m
        points["perimeter_m"] = arc_lengths_m[-1] if is_ring else np.inf
        points["line"] = index
        points["category"] = KNOWN_CATEGORIES.index(element.category)
        points_per_line.append(points)
    sentinel = np.zeros(1, TRUTH_POINT)
    sentinel["dx"] = 1
    sentinel["perimeter_m"] = np.inf
    sentinel["line"] = sentinel["category"] = -1
    return np.concatenate([*points_per_line, sentinel])


def _find_truth_neighbors(candidates: CandidateLines, truth_points: Records) -> tuple[Ints, Bools]:
    """Return (N, 20) indices of each vertex's nearest truth points of its category, and which of them it may match."""
    vertices = candidates.vertices
    categories = candidates.vertex_categories
    truth_xy_m = np.column_stack((truth_points["x"], truth_points["y"]))
    tree = CategoryKDTree(truth_xy_m, truth_points["category"], leaf_size=16)
    distances_m, neighbors = tree.query_nearest(
        np.column_stack((vertices["x"], vertices["y"])), categories, k=20, max_distance_m=GATES_M.max()
    )
    neighbors = np.minimum(neighbors, len(truth_points) - 1)
    x, y, z, dx, dy = (truth_points[name][neighbors] for name in ("x", "y", "z", "dx", "dy"))
    vertex = vertices[:, None]
    longitudinal_m = (x - vertex["x"]) * dx + (y - vertex["y"]) * dy
    in_cross_section = np.abs(longitudinal_m) < 0.6 * TRUTH_SPACING_M + 0.15 * distances_m
    is_parallel = np.abs(dx * vertex["dx"] + dy * vertex["dy"]) > 0.5
    in_gate = distances_m < GATES_M[np.minimum(categories, CROSSING_ID), None]
    return neighbors, in_cross_section & is_parallel & in_gate & ~(np.abs(z - vertex["z"]) > GRADE_SEPARATION_M)


def _remove_short_matches(indices: Ints, true_lines: Ints) -> Ints:
    """Unmatch a candidate line from the true lines that only one or two of its vertices touch."""
    counts = np.bincount(true_lines + 1)[true_lines + 1]
    return np.where(counts >= min(3, (len(indices) + 1) // 2), indices, -1)


def _compute_arc_distances_m(a: Records, b: Records) -> Floats:
    """Return the distances between truth points along their line, or infinity if they are on different lines."""
    distances_m = np.abs(a["from_head_m"] - b["from_head_m"])
    is_same_line = (a["line"] == b["line"]) & (a["line"] >= 0)
    return np.where(is_same_line, np.minimum(distances_m, a["perimeter_m"] - distances_m), np.inf)


def _fill_match_gaps(line_ids: Ints, truth_points: Records, directions: Floats) -> None:
    """Where a candidate line leaves its true line and returns, copy the nearest match into the gap, in place."""
    matched = np.flatnonzero(truth_points["line"] >= 0)
    a = matched[:-1]
    b = matched[1:]
    is_gap = (b - a > 1) & (b - a <= MAX_GAP_VERTICES) & (line_ids[a] == line_ids[b])
    is_gap &= _compute_arc_distances_m(truth_points[a], truth_points[b]) < 2 * (b - a) + 6
    for first, last in zip(a[is_gap], b[is_gap], strict=True):
        middle = (first + last + 1) // 2
        for values in (truth_points, directions):
            values[first:middle] = values[first]
            values[middle:last] = values[last]


def compute_vertex_targets(candidates: CandidateLines, matches: VertexMatches) -> Floats:
    """Return (N, 6): keep, split after, lateral shift, loss weight, and the extensions before and after.

    Unknown shifts and extensions are NaN.
    """
    lines = candidates.lines
    line_ids = candidates.vertices["line"]
    truth_points = matches.truth_points
    true_lines = truth_points["line"]
    keep_mask = true_lines >= 0
    has_next_match = keep_mask[:-1] & keep_mask[1:] & (line_ids[:-1] == line_ids[1:])
    split_mask = np.append(has_next_match & (true_lines[:-1] != true_lines[1:]), False)

    # Map metrics count lines equally, whatever their length. Rejecting entirely false lines is the line network's job.
    has_match = np.bincount(line_ids, keep_mask) > 0
    weights = np.sqrt(30 / np.clip(lines["end"] - lines["first"], 8, 120)) * np.where(has_match, 1.0, 0.3)
    weights *= lines["category"] <= CROSSING_ID

    extensions_m = np.column_stack((truth_points["from_head_m"], truth_points["to_tail_m"]))
    extensions_m = np.where(matches.directions[:, None] > 0, extensions_m, extensions_m[:, ::-1])
    is_open = np.isinf(truth_points["perimeter_m"])
    extensions_m = np.where(is_open[:, None], np.minimum(extensions_m, MAX_EXTENSION_M), MAX_EXTENSION_M)
    extensions_m[np.isnan(matches.lateral_offsets_m) | (lines["closed"][line_ids] > 0)] = np.nan
    return np.column_stack((keep_mask, split_mask, matches.lateral_offsets_m, weights[line_ids], extensions_m))


def compute_join_targets(segments: VertexPaths, pairs: EndpointPairs, matches: VertexMatches) -> Floats:
    """Return (J, 1): whether the two endpoints face each other along one true line."""
    segment_ids, is_tail = np.divmod(pairs.endpoint_ids, 2)
    # Each endpoint is represented by the outermost matched vertex among its last six.
    first = segments.offsets[segment_ids, None]
    last = segments.offsets[segment_ids + 1, None] - 1
    positions = np.clip(np.where(is_tail[..., None], last - np.arange(6), first + np.arange(6)), first, last)
    end_vertices = segments.vertex_indices[positions]
    outermost = (matches.truth_points["line"][end_vertices] >= 0).argmax(axis=2)
    vertex_indices = np.take_along_axis(end_vertices, outermost[..., None], axis=2)[..., 0]

    a, b = matches.truth_points[vertex_indices].T
    a_outward, b_outward = (matches.directions[vertex_indices] * (2 * is_tail - 1)).T
    is_close = _compute_arc_distances_m(a, b) < 1.5 * np.hypot(*pairs.offsets_m[:, 0].T) + 8
    longitudinal_m = (b["from_head_m"] - a["from_head_m"]) * a_outward
    # The shorter arc of a ring may pass its seam.
    longitudinal_m *= np.where(np.abs(longitudinal_m) > a["perimeter_m"] / 2, -1, 1)
    return (is_close & (longitudinal_m >= 0) & (a_outward != b_outward)).astype(float)[:, None]


def compute_line_targets(polylines_m: list[Floats], categories: Ints, truth: Map) -> Floats:
    """Return (L, 2): the fraction of ``THRESHOLDS_M`` at which a line is a two-way match, and its fraction on truth."""
    match_rates = np.zeros(len(polylines_m))
    truth_coverages = np.zeros(len(polylines_m))
    for category_id, category in enumerate(KNOWN_CATEGORIES):
        line_ids = np.flatnonzero(categories == category_id)
        predicted = _sample_polylines([polylines_m[i] for i in line_ids])
        expected = _sample_polylines([element.points for element in truth.elements if element.category == category])
        pairs = compare_lines(predicted, expected, THRESHOLDS_M)
        np.add.at(truth_coverages, line_ids[pairs.predicted_indices], pairs.predicted_coverage[:, -1])
        for coverages in np.minimum(pairs.predicted_coverage, pairs.truth_coverage).T:
            order = np.lexsort((pairs.chamfer_m, -coverages))[: (coverages > MIN_COVERAGE).sum()]
            best = order[np.unique(pairs.truth_indices[order], return_index=True)[1]]
            match_rates[line_ids[pairs.predicted_indices[best]]] += 1 / len(THRESHOLDS_M)
    return np.minimum(np.column_stack((match_rates, truth_coverages)), 1.0)


def _sample_polylines(polylines_m: list[Floats]) -> SampledLines:
    return pack_samples([resample_by_spacing(points_m[:, :2], SAMPLE_SPACING_M) for points_m in polylines_m])
