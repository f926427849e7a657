"""Repetition and coverage penalties, which are subtracted from a pooled model's logits during decoding.

The model's state depends on its cursor and on the coverage alone. Greedy decoding would repeat a cycle that changes
neither until ``answer_tokens``, for example at a corner, where the likeliest next point is the corner itself.
"""

import numpy as np

from laneweave.engines.llm.pooled.cursor import CROSSING_TOKEN, CursorState
from laneweave.engines.llm.pooled.pointer import FREE_COMPONENT_COUNT
from laneweave.engines.llm.pooled.samples import Complexes
from laneweave.engines.llm.token_features import CATEGORY_TOKENS, CLOSE_TOKEN
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints

PROHIBITIVE_PENALTY = 20.0
MIN_STEP_M = 1.2
COVERED_RADIUS_M = 0.7
MAX_REPEATED_LINE_POINTS = 3
"""A line is closed after this many consecutive points that cover no new node."""
MAX_REPEATED_CATEGORY_POINTS = 6
"""After this many, the next line must have a later category."""
RING_CLOSING_RADIUS_M = 1.2
MAX_RING_GAP_M = 4.0
MIN_RING_POINTS = 4
OMISSION_PENALTY = 2.0
"""For moving on from a category with ``MIN_OMITTED_NODES`` likely nodes that no line passes."""
MIN_OMITTED_NODES = 3
MIN_OMITTED_EXISTENCE = 0.35
OMITTED_RADIUS_M = 2.0


def compute_component_penalties(state: CursorState, means_m: Complexes) -> Floats:
    """Penalize the (B, components) points that make no progress, and a start or a crossing on covered nodes."""
    cursors = state.cursors[:, None]
    has_point = cursors["point_count"] > 0
    is_stationary = has_point & (np.abs(means_m - cursors["position"]) < MIN_STEP_M)
    is_covered = np.pad(state.distances_m2 < COVERED_RADIUS_M**2, ((0, 0), (FREE_COMPONENT_COUNT, 0)))
    is_crossing = cursors["line_token"] == CROSSING_TOKEN
    closes_ring = (cursors["point_count"] >= MIN_RING_POINTS) & (
        np.abs(means_m - cursors["first_position"]) < RING_CLOSING_RADIUS_M
    )
    is_repeated = is_covered & (~has_point | (is_crossing & ~closes_ring))
    return PROHIBITIVE_PENALTY / 2 * (is_stationary | is_repeated)


def compute_closing_penalties(cursors: Records, type_count: int) -> Floats:
    """Return (B, type_count) penalties after a point, on continuing a line that repeats or closing an open ring."""
    gaps_m = np.abs(cursors["position"] - cursors["first_position"])
    is_crossing = cursors["line_token"] == CROSSING_TOKEN
    has_ring = cursors["point_count"] > MIN_RING_POINTS
    is_repeating = np.minimum(cursors["repeat_count"], cursors["point_count"]) >= MAX_REPEATED_LINE_POINTS
    must_close = is_repeating | (is_crossing & has_ring & (gaps_m < RING_CLOSING_RADIUS_M))
    is_open_ring = is_crossing & ((gaps_m > MAX_RING_GAP_M) | (cursors["point_count"] < MIN_RING_POINTS))
    penalties = np.zeros((len(cursors), type_count))
    penalties[:, -1] = PROHIBITIVE_PENALTY * must_close
    penalties[:, CLOSE_TOKEN] = PROHIBITIVE_PENALTY * (is_open_ring & ~must_close)
    return penalties


def compute_category_penalties(state: CursorState, labels: Ints, existence: Floats, type_count: int) -> Floats:
    """Return (B, type_count) penalties between lines, given the (B, N) ``labels`` and ``existence`` of the nodes."""
    cursors = state.cursors
    is_omitted = (existence > MIN_OMITTED_EXISTENCE) & (state.distances_m2 > OMITTED_RADIUS_M**2)
    is_exhausted = cursors["repeat_count"] >= MAX_REPEATED_CATEGORY_POINTS
    penalties = np.zeros((len(cursors), type_count))
    for index, token in enumerate(CATEGORY_TOKENS):
        is_finished = token < cursors["line_token"] + is_exhausted
        has_omissions = ~is_finished & ((is_omitted & (labels == token)).sum(axis=1) >= MIN_OMITTED_NODES)
        penalties[:, token] += PROHIBITIVE_PENALTY * is_finished
        penalties[:, CATEGORY_TOKENS[: index + 1]] -= OMISSION_PENALTY * has_omissions[:, None]
    return penalties
