"""The directions of travel of all candidates, inferred jointly.

Each candidate is a spin, which is 1 if traffic follows the order of its vertices. The constants are log odds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from laneweave.geometry.chains import match_pairs_greedily
from laneweave.lanes.bridging import find_facing_pairs
from laneweave.lanes.centerlines import (
    LEFT,
    NO_LINE,
    OUTWARD_ROTATIONS,
    RIGHT,
    SIDE_SIGNS,
    Centerline,
    Vertices,
    collect_endpoints,
    get_points_m,
    reverse_centerline,
)
from laneweave.lanes.ising import PairFactors, compute_log_odds
from laneweave.lanes.line_index import CandidateIndex, LineIndex
from laneweave.lanes.road_profiles import RoadProfiles, measure_road_profiles
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Bools, Floats, Ints

DRIVEN = 20.0
ARROW = 4.0
# That two adjacent lanes are opposed, in the order that the traffic side requires, against their being parallel:
CENTRE_OF_ROAD = 2.3
FAR_FROM_CENTRE = -2.5
UNKNOWN_CENTRE = -0.5
ONLY_GAP = 1.3
"""Between the only two lanes of a road whose kerbs are not both mapped."""
WITHIN_DIVIDED_ROAD = -3.0
ACROSS_MEDIAN = 3.0
YELLOW_LINE = 5.0
DOUBLE_LINE = 2.0
WHITE_LANE_LINE = -5.0
"""Where centre lines are yellow."""
AMBIGUOUS_WHITE_LINE = -CENTRE_OF_ROAD
"""Where the colour of centre lines is unknown, a white line in the middle of a road leaves both readings equal."""
# That they are opposed in the other order:
WRONG_ORDER = -6.0
WRONG_ORDER_ACROSS_MEDIAN = -2.0
"""A service road or a slip road may run on either side of an oncoming carriageway."""
# That a lane has the median on the side of oncoming traffic, and that it continues a lane in line with it:
MEDIAN_SIDE = 1.5
CONTINUITY = 2.5
MERGE = 1.6
"""That a lane which runs into another at a shallow angle joins it, and does not oppose it."""

CENTRE_TOLERANCE_M = 1.9
CONTINUITY_TOLERANCE_M = 1.5
FULL_WEIGHT_VERTICES = 30
"""Evidence along a road is correlated, so it stops growing at this length."""
LANE_SPACING_M = 3.6
ARROW_DISTANCE_M = 1.5
MAX_MERGE_DISTANCE_M = 20.0
MERGE_COSINE_RANGE = (np.cos(np.radians(65)), np.cos(np.radians(15)))


class DirectedCandidates(NamedTuple):
    """Candidates in their most probable direction."""

    candidates: list[Centerline]
    probabilities: Floats
    """That each direction is right."""
    traffic_side: float
    """From 1 for certain right-hand traffic to -1 for certain left-hand traffic."""


class _Gaps(NamedTuple):
    """The K gaps between a vertex and its neighbour on one side."""

    rows: Ints
    sides: Ints
    crosses_median: Bools
    has_yellow: Bools
    has_white: Bools
    has_double_line: Bools


def infer_directions(
    driven: Sequence[Centerline], undriven: Sequence[Centerline], arrows: Vertices, surface: RoadSurface
) -> DirectedCandidates:
    """Return ``driven`` followed by ``undriven``, oriented by their position on the road, marks and continuity."""
    index = CandidateIndex([*driven, *undriven])
    is_driven = np.arange(len(index.centerlines)) < len(driven)
    profiles = measure_road_profiles(index, surface)
    gaps = _describe_gaps(profiles, surface.lines)
    traffic_side = _estimate_traffic_side(profiles, is_driven)
    vertex_counts = np.diff(index.offsets)
    median_votes = np.bincount(profiles.candidate_indices, profiles.has_median @ SIDE_SIGNS, len(is_driven))
    prior_log_odds = DRIVEN * is_driven + _vote_by_arrows(index, arrows)
    prior_log_odds += traffic_side * MEDIAN_SIDE * median_votes / np.maximum(vertex_counts, FULL_WEIGHT_VERTICES / 2)
    opposition_log_odds = _compute_opposition_log_odds(profiles, gaps, is_driven, traffic_side)
    log_odds = compute_log_odds(
        prior_log_odds,
        _build_lateral_factors(profiles, gaps, vertex_counts, traffic_side, opposition_log_odds),
        _build_merge_factors(index, surface),
        _build_continuity_factors(index.centerlines, surface),
    )
    log_odds[is_driven] = DRIVEN
    candidates = [
        candidate if value >= 0 else reverse_centerline(candidate)
        for candidate, value in zip(index.centerlines, log_odds, strict=True)
    ]
    return DirectedCandidates(candidates, expit(np.abs(log_odds)), traffic_side)


def _describe_gaps(profiles: RoadProfiles, lines: LineIndex) -> _Gaps:
    rows, sides = np.nonzero(profiles.neighbours != NO_LINE)
    vertices = profiles.vertices[rows]
    vectors_m = OUTWARD_ROTATIONS[sides] * vertices["direction"] * profiles.neighbour_distances_m[rows, sides]
    hits = lines.cast_rays(vertices["position_m"], vectors_m, vertices["z_m"])
    line_masks = (
        lines.is_boundary,
        lines.is_divider & lines.has_attribute("color", "yellow"),
        lines.is_divider & lines.has_attribute("color", "white"),
        lines.is_divider & lines.has_attribute("mark", "double_solid"),
    )
    return _Gaps(
        rows, sides, *(np.bincount(hits.ray_indices, mask[hits.line_indices], len(rows)) > 0 for mask in line_masks)
    )


def _estimate_traffic_side(profiles: RoadProfiles, is_driven: Bools) -> float:
    """Return 1 for right-hand and -1 for left-hand traffic, or a value between if the driven lanes leave doubt."""
    on_driven = is_driven[profiles.candidate_indices]
    is_oncoming = (profiles.neighbours != NO_LINE) & is_driven[profiles.neighbours] & (profiles.neighbour_signs < 0)
    left_m, right_m = np.minimum(profiles.kerb_distances_m, 20.0).T
    position_votes = np.clip((left_m - right_m) / LANE_SPACING_M, -1, 1) * np.isfinite(profiles.kerb_distances_m).any(1)
    median_votes = profiles.has_median @ SIDE_SIGNS
    votes = 3 * (is_oncoming @ SIDE_SIGNS) + np.where(median_votes != 0, 2 * median_votes, position_votes)
    # Two thirds of all countries keep right, which settles a map without evidence.
    return float(np.tanh(0.5 + votes[on_driven].sum() / FULL_WEIGHT_VERTICES))


def _estimate_white_line_log_odds(profiles: RoadProfiles, gaps: _Gaps, is_driven: Bools, traffic_side: float) -> float:
    """Return what a white line says about opposed directions, from the colour of this map's centre lines."""
    is_opposed = (
        is_driven[profiles.candidate_indices[gaps.rows]] & is_driven[profiles.neighbours[gaps.rows, gaps.sides]]
    )
    is_opposed &= profiles.neighbour_signs[gaps.rows, gaps.sides] < 0
    white_count = np.count_nonzero(is_opposed & gaps.has_white & ~gaps.has_yellow & ~gaps.crosses_median)
    yellow_count = np.count_nonzero(gaps.has_yellow & ~gaps.crosses_median)
    if max(white_count, yellow_count) < FULL_WEIGHT_VERTICES / 2:
        # Nearly all countries with left-hand traffic have white centre lines.
        return AMBIGUOUS_WHITE_LINE if traffic_side > 0 else 0.0
    return WHITE_LANE_LINE if yellow_count > white_count else 0.0


def _compute_opposition_log_odds(profiles: RoadProfiles, gaps: _Gaps, is_driven: Bools, traffic_side: float) -> Floats:
    """Return for each gap the log odds that it separates the two directions of its road."""
    spacings_m = profiles.neighbour_distances_m[gaps.rows, gaps.sides]
    has_both_kerbs = np.isfinite(profiles.kerb_distances_m[gaps.rows]).all(axis=1)
    # The middle between the kerbs is wrong with parking on one side, and that between the lanes if one is missing.
    centres_m = [
        np.where(has_both_kerbs[:, None], distances_m[gaps.rows], 0.0) @ SIDE_SIGNS * SIDE_SIGNS[gaps.sides] / 2
        for distances_m in (profiles.kerb_distances_m, profiles.outer_lane_distances_m)
    ]
    # In a gap that is wider than a lane, such as a painted median, the centre may lie anywhere.
    slack_m = np.maximum(spacings_m - LANE_SPACING_M, 0) / 2
    errors_m = np.maximum(np.abs(np.array(centres_m) - spacings_m / 2).min(axis=0) - slack_m, 0)
    log_odds = np.maximum(CENTRE_OF_ROAD - (errors_m / CENTRE_TOLERANCE_M) ** 2, FAR_FROM_CENTRE)
    is_only_gap = profiles.outer_lane_distances_m[gaps.rows].sum(axis=1) < spacings_m + 1
    log_odds = np.where(has_both_kerbs, log_odds, np.where(is_only_gap, ONLY_GAP, UNKNOWN_CENTRE))
    # A carriageway on the kerb side of a driven lane is another road, and does not make this one one-way.
    neighbour_signs = (
        profiles.neighbour_signs[gaps.rows, gaps.sides] * is_driven[profiles.neighbours[gaps.rows, gaps.sides]]
    )
    driven_signs = np.where(is_driven[profiles.candidate_indices[gaps.rows]], 1, neighbour_signs)
    is_divided = (profiles.has_median[gaps.rows] & (np.outer(driven_signs * traffic_side, SIDE_SIGNS) >= 0)).any(axis=1)
    log_odds = np.where(is_divided, WITHIN_DIVIDED_ROAD, log_odds)
    white_log_odds = _estimate_white_line_log_odds(profiles, gaps, is_driven, traffic_side)
    log_odds += np.select([gaps.has_double_line, gaps.has_white], [DOUBLE_LINE, white_log_odds], 0.0)
    return np.select([gaps.crosses_median, gaps.has_yellow], [ACROSS_MEDIAN, YELLOW_LINE], log_odds)


def _build_lateral_factors(
    profiles: RoadProfiles, gaps: _Gaps, vertex_counts: Ints, traffic_side: float, lawful: Floats
) -> PairFactors:
    """Return a factor for each gap, from its log odds of ``lawful`` opposition. Each pair weighs at most 1 in all."""
    variables = np.column_stack((profiles.candidate_indices[gaps.rows], profiles.neighbours[gaps.rows, gaps.sides]))
    _, pair_indices, gap_counts = np.unique(
        variables.min(axis=1) * len(vertex_counts) + variables.max(axis=1), return_inverse=True, return_counts=True
    )
    full_counts = 2 * np.minimum(vertex_counts[variables].min(axis=1), FULL_WEIGHT_VERTICES)
    weights = 1 / np.maximum(gap_counts[pair_indices], full_counts)
    unlawful = np.where(gaps.crosses_median, WRONG_ORDER_ACROSS_MEDIAN, WRONG_ORDER)
    right_hand_probability = (1 + traffic_side) / 2
    # The log odds of opposed lanes with the neighbour on the left of the traffic, and on its right.
    oncoming_left, oncoming_right = (
        np.logaddexp(lawful + np.log(probability + 1e-12), unlawful + np.log(1 - probability + 1e-12))
        for probability in (right_hand_probability, 1 - right_hand_probability)
    )
    signs = profiles.neighbour_signs[gaps.rows, gaps.sides]
    fields = weights * SIDE_SIGNS[gaps.sides] * (oncoming_left - oncoming_right) / 4
    couplings = -weights * signs * (oncoming_left + oncoming_right) / 4
    return PairFactors(variables, couplings, np.column_stack((fields, -signs * fields)))


def _build_continuity_factors(candidates: Sequence[Centerline], surface: RoadSurface) -> PairFactors:
    """Return a factor for each two candidates that line up across a gap or a junction."""
    endpoints = collect_endpoints(candidates)
    pairs = find_facing_pairs(endpoints, CONTINUITY_TOLERANCE_M)
    first, second = endpoints[pairs.endpoints].T
    chords_m = second["position_m"] - first["position_m"]
    kerbs = surface.boundaries.find_nearest_hits(first["position_m"], chords_m, first["z_m"])
    rows = np.flatnonzero(kerbs.line_indices == NO_LINE)
    partners = match_pairs_greedily(pairs.endpoints[rows])
    rows = rows[np.array([partners.get(start) == end for start, end in pairs.endpoints[rows].tolist()], dtype=bool)]
    strengths = CONTINUITY * np.exp(-0.5 * (pairs.offsets_m[rows] / CONTINUITY_TOLERANCE_M) ** 2)
    signs = np.where(pairs.endpoints[rows].sum(axis=1) % 2 == 1, 1, -1)
    return PairFactors(pairs.endpoints[rows] // 2, signs * strengths / 2, np.zeros((len(rows), 2)))


def _build_merge_factors(index: CandidateIndex, surface: RoadSurface) -> PairFactors:
    """Return a factor for each end of a single lane, such as a slip road, that points at another lane obliquely."""
    endpoints = collect_endpoints(index.centerlines)
    hits = index.find_lines_ahead(endpoints, MAX_MERGE_DISTANCE_M)
    kerbs = surface.boundaries.find_lines_ahead(endpoints, MAX_MERGE_DISTANCE_M)
    cosines = (hits.line_directions / endpoints["direction"]).real
    is_merge = (hits.distances_m < kerbs.distances_m) & (hits.line_indices != hits.ray_indices // 2)
    is_merge &= (np.abs(cosines) > MERGE_COSINE_RANGE[0]) & (np.abs(cosines) < MERGE_COSINE_RANGE[1])
    for side in (LEFT, RIGHT):
        is_merge &= (
            surface.boundaries.find_lateral_lines(endpoints, side, 0.0, LANE_SPACING_M + 1).line_indices != NO_LINE
        )
    rows = np.flatnonzero(is_merge)
    couplings = MERGE / 2 * np.sign(cosines[rows]) * np.where(rows % 2, 1, -1)
    return PairFactors(np.column_stack((rows // 2, hits.line_indices[rows])), couplings, np.zeros((len(rows), 2)))


def _vote_by_arrows(index: CandidateIndex, arrows: Vertices) -> Floats:
    """Return each candidate's log odds from the arrows in it, which are given as one directed vertex each."""
    distances_m, rows = index.tree.query(get_points_m(arrows), distance_upper_bound=ARROW_DISTANCE_M)
    rows = rows[np.isfinite(distances_m)]
    cosines = (arrows["direction"][np.isfinite(distances_m)] / index.vertices["direction"][rows]).real
    votes = np.sign(cosines) * (np.abs(cosines) > 0.5)
    return ARROW * np.clip(np.bincount(index.centerline_indices[rows], votes, len(index.centerlines)), -2, 2)
