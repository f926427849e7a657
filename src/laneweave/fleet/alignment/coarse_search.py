"""The coarse search: one translation of up to 16 m for each segment, chosen jointly from all pairwise likelihoods."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from laneweave.fleet.alignment.belief_propagation import (
    LABEL_COUNT,
    LABEL_RADIUS_CELLS,
    Potentials,
    infer_translations_m,
)
from laneweave.fleet.alignment.correlation import (
    CELL_M,
    COVERAGE_CELL_M,
    COVERAGE_RADIUS_CELLS,
    GRID_SIZE,
    RADIUS_CELLS,
    collect_segment_points,
    correlate_points,
)
from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, rank_within_groups, split_into_batches
from laneweave.fleet.alignment.pose_graph import compute_drift_variances_m2
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints, compute_offsets

MAX_PARTNERS = 6
PAIRS_PER_JOB = 200
POTENTIAL_CELL_COUNT = 192
"""A likelihood is stored as this many of its highest cells."""
CHANNEL_GAINS = np.array([9.0, 8.0], np.float32)[:, None, None]
BACKGROUND_MATCH_RATIOS = np.array([0.18, 0.05], np.float32)[:, None, None]
PSEUDO_WEIGHTS = np.array([2.0, 2.0], np.float32)[:, None, None]
"""The parameters of the log-likelihood ratio, for the parallel and the transverse channel."""
LOG_LIKELIHOOD_BIAS = 2.0
INDEPENDENT_PARTNER_COUNT = 2.0
"""A segment's detection errors recur in all its comparisons, so those with more partners are tempered."""
UNKNOWN_ERROR_MIXTURE = ((0.9, 0.3), (0.05, 1.2), (0.05, 6.0))
"""The probabilities and standard deviations in metres of the prior of a segment of unknown accuracy."""
UNKNOWN_DRIFT_STD_M = 2.0
GROSS_ERROR_PROBABILITY = 0.01
GROSS_ERROR_STD_M = 8.0
LINK_LOG_ODDS = 10.0
"""In favour of neighbouring segments of a drive having a similar error, as opposed to a jump between them."""

_LIKELIHOOD_DTYPE = np.dtype([("cells", "i1", (POTENTIAL_CELL_COUNT, 2)), ("log_ratios", "f2", POTENTIAL_CELL_COUNT)])


def search_translations_m(
    nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats, links: Ints, prior_weights: Floats, run_jobs: JobRunner
) -> Floats:
    """Return the (K, 2) translation of each node's segment."""
    segment_pairs, tolerances_m = _select_segment_pairs(nodes, node_pairs, height_tolerances_m)
    likelihoods = _correlate_all_pairs(nodes, segment_pairs, tolerances_m, run_jobs)
    is_informative = likelihoods["log_ratios"].max(axis=1) > 0.5
    segment_pairs = segment_pairs[is_informative]
    likelihoods = likelihoods[is_informative]
    degrees = np.bincount(segment_pairs.ravel(), minlength=nodes.segment_count)[segment_pairs].mean(axis=1)
    likelihoods["log_ratios"] /= np.sqrt(np.maximum(1, degrees / INDEPENDENT_PARTNER_COUNT))[:, None]
    link_pairs, link_likelihoods = _build_link_likelihoods(nodes, links)
    likelihoods = np.concatenate((likelihoods, link_likelihoods))
    potentials = Potentials(
        np.vstack((segment_pairs, link_pairs)),
        np.ascontiguousarray(likelihoods["cells"]),
        np.expm1(likelihoods["log_ratios"], dtype=np.float32),
    )
    translations_m = infer_translations_m(*_build_priors(nodes, prior_weights), potentials)
    return translations_m[nodes.segment_indices]


def _select_segment_pairs(nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats) -> tuple[Ints, Floats]:
    """Return each segment's pairs with the partners that it shares most node pairs with, and their tolerances."""
    keys = np.sort(nodes.segment_indices[node_pairs], axis=1) @ (2**32, 1)
    unique_keys, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
    pairs = np.column_stack(np.divmod(unique_keys, 2**32))
    ranks = rank_within_groups(pairs.ravel(), -counts.repeat(2))
    selected = np.unique(np.flatnonzero(ranks < MAX_PARTNERS) // 2)
    return pairs[selected], height_tolerances_m[first_indices[selected]]


def _correlate_all_pairs(nodes: Nodes, segment_pairs: Ints, tolerances_m: Floats, run_jobs: JobRunner) -> Records:
    positions_m = nodes.positions_m + nodes.shifts_m[:, :2]
    centers_m = np.column_stack([nodes.average_by_segment(axis_m) for axis_m in positions_m.T])
    members = nodes.segment_members
    batches = split_into_batches(centers_m[segment_pairs[:, 0]], PAIRS_PER_JOB)

    def generate_jobs() -> Iterator[SubmapJob]:
        for batch in batches:
            segments, local_pairs = np.unique(segment_pairs[batch], return_inverse=True)
            origins_m = [(positions_m[members[segment]] - centers_m[segment]).round(4) for segment in segments]
            offsets_m = (centers_m[segment_pairs[batch, 1]] - centers_m[segment_pairs[batch, 0]]).round(4)
            yield SubmapJob(
                np.concatenate([members[segment] for segment in segments]),
                partial(_correlate_pairs, origins_m, local_pairs.reshape(-1, 2), offsets_m, tolerances_m[batch]),
            )

    likelihoods = np.zeros(len(segment_pairs), _LIKELIHOOD_DTYPE)
    if len(segment_pairs):
        for batch, result in zip(batches, run_jobs(generate_jobs(), len(batches)), strict=True):
            likelihoods[batch] = result
    return likelihoods


def _correlate_pairs(
    origins_m: list[Floats], pairs: Ints, offsets_m: Floats, tolerances_m: Floats, submaps: Submaps
) -> Records:
    """Return the likelihood of each of (N, 2) ``pairs`` of segments.

    Args:
        origins_m: For each segment, the positions of its nodes relative to its centre, in the order of ``submaps``.
        offsets_m: (N, 2) from the first segment's centre to the second's.
    """
    starts = compute_offsets([len(origins) for origins in origins_m])[:-1]
    points = [
        collect_segment_points(submaps, start + np.arange(len(origins)), origins)
        for start, origins in zip(starts, origins_m, strict=True)
    ]
    coverage_size = 2 * COVERAGE_RADIUS_CELLS + 1
    matches = np.zeros((len(pairs), 2, GRID_SIZE, GRID_SIZE), np.float32)
    overlaps = np.zeros((len(pairs), 2, coverage_size, coverage_size), np.float32)
    for i, (first, second) in enumerate(pairs):
        x_m, y_m = offsets_m[i]
        correlate_points(points[first], points[second], x_m, y_m, tolerances_m[i], matches[i], overlaps[i])
    return _select_highest_cells(_compute_log_ratios(matches, overlaps))


def _compute_log_ratios(matches: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    """Compare the matched weight at each translation with what two unrelated roads would match."""
    cells = np.arange(GRID_SIZE, dtype=np.float32)
    # A line's votes then add up to its weight at the peak, and to half of it one cell to the side.
    blur = np.maximum(0, 2 - np.abs(cells[:, None] - cells)) / np.float32(8**0.5)
    coverage_cells = np.arange(overlaps.shape[-1], dtype=np.float32)
    upsampling = np.maximum(0, 1 - np.abs(cells[:, None] * CELL_M / COVERAGE_CELL_M - coverage_cells))
    matches = blur @ matches @ blur
    background_matches = upsampling @ (BACKGROUND_MATCH_RATIOS * overlaps + PSEUDO_WEIGHTS) @ upsampling.T
    return (CHANNEL_GAINS * np.log((matches + PSEUDO_WEIGHTS) / background_matches)).sum(axis=1) + LOG_LIKELIHOOD_BIAS


def _select_highest_cells(log_ratios: np.ndarray) -> Records:
    """Keep the highest cells of (N, GRID_SIZE, GRID_SIZE) values, relative to 0 or to the highest of the others."""
    values = log_ratios.reshape(len(log_ratios), GRID_SIZE**2)
    cells = np.sort(np.argpartition(values, -POTENTIAL_CELL_COUNT, axis=1)[:, -POTENTIAL_CELL_COUNT:], axis=1)
    values = np.maximum(np.take_along_axis(values, cells, axis=1), 0)
    likelihoods = np.zeros(len(values), _LIKELIHOOD_DTYPE)
    likelihoods["cells"] = np.stack(np.divmod(cells, GRID_SIZE), axis=-1) - RADIUS_CELLS
    likelihoods["log_ratios"] = values - values.min(axis=1, keepdims=True)
    return likelihoods


def _build_link_likelihoods(nodes: Nodes, links: Ints) -> tuple[Ints, Records]:
    """Return the pairs of neighbouring segments of one drive, and a Gaussian for the drift between their centres."""
    segments = nodes.segment_indices
    stds_m = np.nan_to_num(nodes.attributes["accuracy_m"], nan=UNKNOWN_DRIFT_STD_M)
    variances_m2 = compute_drift_variances_m2(nodes, links, stds_m)
    is_border = np.not_equal(*segments[links.T])
    inner_variances_m2 = np.bincount(segments[links[:, 0]], variances_m2 * ~is_border, nodes.segment_count)
    pairs, indices = np.unique(np.sort(segments[links[is_border]], axis=1), axis=0, return_index=True)
    variances_m2 = variances_m2[is_border][indices] + inner_variances_m2[pairs].sum(axis=1) / 2 + CELL_M**2 / 2

    likelihoods = np.zeros(len(pairs), _LIKELIHOOD_DTYPE)
    likelihoods["cells"] = _select_highest_cells(-_compute_squared_radii_m2(RADIUS_CELLS)[None])["cells"]
    log_ratios = -0.5 * ((likelihoods["cells"] * CELL_M) ** 2).sum(axis=2) / variances_m2[:, None]
    likelihoods["log_ratios"] = np.minimum(
        log_ratios - log_ratios.min(axis=1)[:, None], log_ratios + LINK_LOG_ODDS
    ).clip(0)
    return pairs, likelihoods


def _build_priors(nodes: Nodes, prior_weights: Floats) -> tuple[Floats, Ints]:
    """Return the distinct priors over the labels, from narrow to wide, and the index of each segment's prior."""
    accuracies_m = nodes.average_by_segment(nodes.attributes["accuracy_m"])
    is_free = nodes.average_by_segment(nodes.is_free) > 0
    # Classes that are a factor of 1.4 apart: 0 is a fixed segment, 1 an unknown accuracy, and 2 is 0.3 m.
    accuracy_classes = is_free * np.nan_to_num(2 + (2 * np.log2(accuracies_m.clip(0.3, 20) / 0.3)).round(), nan=1)
    exponents = (4 * np.bincount(nodes.segment_indices, prior_weights)).round().clip(1, 4) / 4
    kinds, prior_indices = np.unique(np.column_stack((accuracy_classes, exponents)), axis=0, return_inverse=True)
    squared_radii_m2 = _compute_squared_radii_m2(LABEL_RADIUS_CELLS).ravel()
    priors = np.zeros((len(kinds), LABEL_COUNT))
    for prior, (accuracy_class, exponent) in zip(priors, kinds, strict=True):
        stated_mixture = ((1.0, 0.3 * 2 ** (accuracy_class / 2 - 1)), (GROSS_ERROR_PROBABILITY, GROSS_ERROR_STD_M))
        for probability, std_m in UNKNOWN_ERROR_MIXTURE if accuracy_class == 1 else stated_mixture:
            prior += probability * np.exp(-0.5 * squared_radii_m2 / std_m**2) / std_m**2
        prior[:] = prior**exponent if accuracy_class else squared_radii_m2 == 0
    return priors / priors.sum(axis=1, keepdims=True), prior_indices


def _compute_squared_radii_m2(radius_cells: int) -> Floats:
    axis_m = CELL_M * np.arange(-radius_cells, radius_cells + 1)
    return axis_m[:, None] ** 2 + axis_m**2
