"""How well drives and segments fit after alignment, and which of them do not."""

import numpy as np

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pose_graph import MIN_FIT
from laneweave.fleet.alignment.standstill import flag_stationary_nodes
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

MIN_OVERLAP_WEIGHT = 40.0
MIN_PARTNER_FIT = 0.25
PARTNER_FIT_RATIO = 0.65
"""Times the squared best fit of two segments: precise detectors that each match another partner must match more."""
MAX_VOTE_WEIGHT = 150.0
"""Of one partner's overlap. Drives that share an error overlap each other more than they overlap the correct ones."""
MIN_AGREEING_FRACTION = 0.4
"""Of a segment's overlap, with partners that it fits. Otherwise a few drives with one error confirm each other."""
DECISIVE_ACCURACY_RATIO = 3.0
"""A misfit says nothing about a partner whose stated accuracy is this many times better."""
UNKNOWN_ACCURACY_M = 0.5
MIN_SURPRISING_SHIFT_M = 2.5
SURPRISING_SHIFT_STDS = 4.0
SURPRISING_FIT_RATIO = 0.88
"""Times the fleet's squared fit, for a surprising shift. A wide search finds a partial match on almost any road."""


def assess_fits(nodes: Nodes, constraints: Records, agreement: Floats) -> tuple[Floats, Bools]:
    """Return each drive's inlier ratio, or NaN with too little overlap, and which nodes belong to a misfit segment.

    Args:
        agreement: How well each of ``constraints`` agrees with the solved pose graph, from 0 to 1.
    """
    node_pairs = np.column_stack((constraints["first"], constraints["second"]))
    keys, pair_indices = np.unique(nodes.segment_indices[node_pairs] @ (2**32, 1), return_inverse=True)
    segments = np.stack(np.divmod(keys, 2**32))
    inlier_weights = np.bincount(pair_indices, agreement * constraints["inlier_weight"])
    overlap_weights = np.bincount(pair_indices, constraints["overlap_weight"])
    votes = np.minimum(overlap_weights, MAX_VOTE_WEIGHT)
    agreeing_votes = votes * _find_agreeing_pairs(segments, inlier_weights, overlap_weights, nodes.segment_count)
    min_fits = _compute_min_fits(nodes, segments, inlier_weights, overlap_weights)

    def compute_margins(is_included: Bools) -> Floats:
        """Return each segment's fit relative to the limits, below 1 for a misfit."""
        fits, fractions = (
            _compute_ratios(segments, is_included * weights, is_included * totals, nodes.segment_count)
            for weights, totals in ((inlier_weights, overlap_weights), (agreeing_votes, votes))
        )
        return np.minimum(fits / min_fits, fractions / MIN_AGREEING_FRACTION + 1e-3 * fits)

    # A comparison does not count against a segment if its partner is a misfit that is worse or less accurate.
    margins = compute_margins(np.ones(segments.shape, bool))[segments]
    accuracies_m = np.nan_to_num(nodes.average_by_segment(nodes.attributes["accuracy_m"]), nan=UNKNOWN_ACCURACY_M)
    is_more_accurate = DECISIVE_ACCURACY_RATIO * accuracies_m[segments] < accuracies_m[segments[::-1]]
    # Motion has confirmed a drive's axes and yaw, so a stationary misfit is the worse of two.
    is_stationary = nodes.average_by_segment(flag_stationary_nodes(nodes))[segments] > 0
    is_excused = (margins[::-1] < 1) & ((margins[::-1] < margins - 1e-6) | (is_stationary[::-1] & ~is_stationary))
    is_included = ~(is_excused | (is_more_accurate & (inlier_weights < MIN_FIT * overlap_weights)))
    segment_margins = compute_margins(is_included)

    segment_drives = nodes.average_by_segment(nodes.drive_indices).round().astype(np.int64)
    drive_count = int(nodes.drive_indices[-1]) + 1
    fits = _compute_ratios(
        segment_drives[segments], is_included * inlier_weights, is_included * overlap_weights, drive_count
    )
    # A segment with little overlap is judged with its drive.
    is_misfit = np.where(np.isnan(segment_margins), fits[segment_drives] < MIN_FIT, segment_margins < 1)
    return fits, is_misfit[nodes.segment_indices]


def flag_surprising_segments(nodes: Nodes) -> Bools:
    """Return which segments have a shift that is far larger than their accuracy suggests."""
    limits_m = np.fmax(MIN_SURPRISING_SHIFT_M, SURPRISING_SHIFT_STDS * nodes.attributes["accuracy_m"])
    return nodes.average_by_segment(np.hypot(*nodes.shifts_m[:, :2].T) / limits_m) > 1


def _find_agreeing_pairs(segments: Ints, inlier_weights: Floats, overlap_weights: Floats, segment_count: int) -> Bools:
    """Return which of the (2, N) pairs of ``segments`` show the same road."""
    best_fits = np.zeros(segment_count)
    for indices in segments:
        np.maximum.at(best_fits, indices, inlier_weights / np.maximum(overlap_weights, MAX_VOTE_WEIGHT))
    min_fits = np.maximum(MIN_PARTNER_FIT, PARTNER_FIT_RATIO * np.minimum(best_fits[segments].min(axis=0), 1) ** 2)
    return inlier_weights >= min_fits * overlap_weights


def _compute_min_fits(nodes: Nodes, segments: Ints, inlier_weights: Floats, overlap_weights: Floats) -> Floats:
    """Return the fit that each segment needs, from the weights of the (2, N) pairs of ``segments``."""
    is_surprising = flag_surprising_segments(nodes)
    is_reference = ~is_surprising[segments].any(axis=0)
    fleet_fit = inlier_weights[is_reference].sum() / max(overlap_weights[is_reference].sum(), MIN_OVERLAP_WEIGHT)
    return np.maximum(MIN_FIT, is_surprising * SURPRISING_FIT_RATIO * min(fleet_fit, 1.0) ** 2)


def _compute_ratios(groups: Ints, weights: Floats, overlap_weights: Floats, group_count: int) -> Floats:
    """Return the ratio of the sums of two (2, N) arrays in each group, or NaN if it has too little overlap."""
    sums, totals = (np.bincount(groups.ravel(), values.ravel(), group_count) for values in (weights, overlap_weights))
    ratios = np.minimum(1.0, sums / np.maximum(totals, MIN_OVERLAP_WEIGHT))
    return np.where(totals >= MIN_OVERLAP_WEIGHT, ratios, np.nan)
