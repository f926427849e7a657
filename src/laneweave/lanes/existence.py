"""The probability that a strip which nobody drove is a lane, and not parking, a shoulder or a painted median.

The constants without a unit are log odds.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from laneweave.lanes.centerlines import LEFT, NO_LINE, RIGHT, Centerline
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Floats

MAX_SIDE_DISTANCE_M = 8.0
MAX_NEIGHBOUR_DISTANCE_M = 6.0
MIN_INNER_WIDTH_M = 2.6
MIN_KERB_WIDTH_M = 2.9
"""The widths at which a strip between dividers, or along a kerb, is as likely a lane as not."""
LOG_ODDS_PER_M = 3.5
MIN_WIDTH_RATIO = 0.88
"""The lanes of one road are about equally wide, and a parking strip is narrower than the lane beside it."""
LOG_ODDS_PER_RATIO = 14.0
MAX_REFERENCE_WIDTH_M = 4.0
MAX_WIDTH_LOG_ODDS = 3.0
UNMARKED = 1.0
OPEN_SIDE = 0.3
"""A strip with no line on one side may lie past the edge of the road."""
OUTSIDE_EDGE_LINE = -1.5
BETWEEN_YELLOW_LINES = -4.0


def estimate_existence(undriven: Sequence[Centerline], driven: Sequence[Centerline], surface: RoadSurface) -> Floats:
    """Return the probability of each of ``undriven``, from its width, its neighbour's and the lines at its sides."""
    lines = surface.lines
    index = CandidateIndex([*undriven, *driven])
    hits = [lines.find_lateral_lines(index.vertices, side, 0.0, MAX_SIDE_DISTANCE_M) for side in (LEFT, RIGHT)]
    side_lines = np.column_stack([side_hits.line_indices for side_hits in hits])
    widths_m = hits[LEFT].distances_m + hits[RIGHT].distances_m
    is_yellow = lines.is_divider & lines.has_attribute("color", "yellow")
    reference_widths_m = np.full(len(widths_m), np.nan)
    for side in (LEFT, RIGHT):
        neighbours = index.find_lateral_lines(index.vertices, side, 1.0, MAX_NEIGHBOUR_DISTANCE_M)
        # A strip between a centre line and a kerb is the only lane of its direction, whatever the oncoming one's width.
        rows = (neighbours.line_indices != NO_LINE) & (lines.is_divider & ~is_yellow)[side_lines[:, side]]
        reference_widths_m[rows] = np.minimum(widths_m[neighbours.vertex_indices[rows]], MAX_REFERENCE_WIDTH_M)
    ratio_log_odds = np.minimum(
        np.nan_to_num(LOG_ODDS_PER_RATIO * (widths_m / reference_widths_m - MIN_WIDTH_RATIO)), 1
    )
    divider_counts = lines.is_divider[side_lines].sum(axis=1)
    log_odds = np.select(
        [np.isinf(widths_m), divider_counts == 0, divider_counts == 1],
        [OPEN_SIDE, UNMARKED, LOG_ODDS_PER_M * (widths_m - MIN_KERB_WIDTH_M) + ratio_log_odds],
        2 * LOG_ODDS_PER_M * (widths_m - MIN_INNER_WIDTH_M),
    ).clip(-MAX_WIDTH_LOG_ODDS, MAX_WIDTH_LOG_ODDS)
    is_edge_line = lines.is_divider & lines.has_attribute("color", "white") & lines.has_attribute("mark", "solid")
    log_odds += OUTSIDE_EDGE_LINE * ((divider_counts == 1) & is_edge_line[side_lines].any(axis=1))
    log_odds += BETWEEN_YELLOW_LINES * is_yellow[side_lines].all(axis=1)
    totals = np.bincount(index.centerline_indices, log_odds, len(index.centerlines))
    return expit(totals / np.diff(index.offsets))[: len(undriven)]
