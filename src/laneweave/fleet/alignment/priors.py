"""How accurate each node's pose is: as stated, or else inferred from how well the segments agree as given."""

import numpy as np
from scipy.special import expit, logit

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.sideslip import CORRELATION_TIME_S
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints

ACCURATE_STD_M = 0.12
INACCURATE_STDS_M = np.array([0.3, 0.45, 0.7, 1.0, 1.5, 2.2, 3.3, 5.0])
"""The candidates for the error of a fleet's inaccurate segments."""
ACCURATE_FRACTIONS = np.array([0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98])
MIN_STD_M = 0.05
ACCURATE_PSEUDO_COUNT = 0.5
"""Makes poses count as accurate when there is little data."""
NOISE_VARIANCE_RATIO = 0.4
"""Constraints are cautious, as they are correlated. The measured scatter between exact drives is this much smaller."""
DEGREES_OF_FREEDOM = 4.0
"""Of the Student's t distribution of a measured offset. Its tails absorb wrong registrations."""
MAX_INDEPENDENT_PARTNERS = 2.0
"""All comparisons of a segment share its own error, so further partners add no evidence."""
MEAN_FIELD_ITERATIONS = 16


def compute_prior_weights(nodes: Nodes) -> Floats:
    """Return each node's fraction of an independent position fix. A drive's nodes share nearly the same error."""
    is_same_drive = np.diff(nodes.drive_indices) == 0
    indices = np.arange(len(is_same_drive))
    intervals_s = nodes.compute_intervals_s(np.column_stack((indices, indices + is_same_drive)))
    # In a Gauss-Markov process, each interval adds tanh(interval / (2 * correlation time)) fixes.
    added_fixes = np.pad(np.tanh(intervals_s / (2 * CORRELATION_TIME_S)), 1)
    return 1 / np.bincount(nodes.drive_indices)[nodes.drive_indices] + (added_fixes[1:] + added_fixes[:-1]) / 2


def estimate_pose_stds_m(nodes: Nodes, constraints: Records, constraint_weights: Floats) -> Floats:
    """Return the (K,) prior standard deviation of each node's position on each axis.

    Segments of unknown accuracy are a mixture of accurate and inaccurate ones. The fraction and the error of the
    inaccurate ones are fitted to the measured offsets, and then each segment's class is inferred.
    """
    accuracies_m = np.maximum(nodes.attributes["accuracy_m"], MIN_STD_M)
    is_unknown = np.isnan(accuracies_m)
    pairs, offsets_m, noise_variances_m2 = _summarize_segment_pairs(nodes, constraints, constraint_weights)
    if not (is_unknown.any() and len(pairs)):
        return np.where(is_unknown, ACCURATE_STD_M, accuracies_m)

    # By candidate, class and segment. Both classes are the same for a segment of known accuracy.
    class_stds_m = np.column_stack(np.broadcast_arrays(ACCURATE_STD_M, INACCURATE_STDS_M))[..., None]
    known_stds_m = nodes.average_by_segment(accuracies_m)
    variances_m2 = np.where(np.isnan(known_stds_m), class_stds_m, known_stds_m) ** 2
    log_likelihoods = np.array(
        [_compute_log_likelihoods(candidate[:, pairs], offsets_m, noise_variances_m2) for candidate in variances_m2]
    )
    candidate, accurate_fraction = _fit_mixture(log_likelihoods, len(np.unique(pairs)))
    probabilities = _infer_classes(nodes, pairs, log_likelihoods[candidate], accurate_fraction)
    stds_m = ACCURATE_STD_M**probabilities * INACCURATE_STDS_M[candidate] ** (1 - probabilities)
    return np.where(is_unknown, stds_m[nodes.segment_indices], accuracies_m)


def _summarize_segment_pairs(nodes: Nodes, constraints: Records, weights: Floats) -> tuple[Ints, Floats, Floats]:
    """Return (N, 2) segment pairs, their mean offsets along two principal axes, and the noise variances of those."""
    constraints = constraints[weights > 0]
    weights = weights[weights > 0]
    keys = nodes.segment_indices[constraints["first"]] * 2**32 + nodes.segment_indices[constraints["second"]]
    unique_keys, pair_indices = np.unique(keys, return_inverse=True)
    roots = constraints["sqrt_information"][:, :, :2].astype(float)
    information = (
        roots.mT @ roots * (weights / np.maximum(np.bincount(pair_indices, weights), 1)[pair_indices])[:, None, None]
    )
    pair_information = np.zeros((len(unique_keys), 2, 2))
    information_vectors = np.zeros((len(unique_keys), 2))
    np.add.at(pair_information, pair_indices, information)
    np.add.at(information_vectors, pair_indices, np.matvec(information, constraints["relative_shift_m"][:, :2]))
    eigenvalues, eigenvectors = np.linalg.eigh(pair_information)
    variances_m2 = 1 / np.maximum(eigenvalues, 1e-4)
    offsets_m = np.vecmat(information_vectors, eigenvectors) * variances_m2
    return np.column_stack(np.divmod(unique_keys, 2**32)), offsets_m, NOISE_VARIANCE_RATIO * variances_m2


def _compute_log_likelihoods(variances_m2: Floats, offsets_m: Floats, noise_variances_m2: Floats) -> Floats:
    """Return (2, 2, N) values by the classes of both segments, from (2, N, 2) ``variances_m2`` by class and side."""
    totals_m2 = (variances_m2[:, None, :, 0] + variances_m2[None, :, :, 1])[..., None] + noise_variances_m2
    tails = (DEGREES_OF_FREEDOM + 1) * np.log1p(offsets_m**2 / (DEGREES_OF_FREEDOM * totals_m2))
    return -0.5 * (np.log(totals_m2) + tails).sum(axis=-1)


def _fit_mixture(log_likelihoods: Floats, segment_count: int) -> tuple[int, float]:
    """Return the index into ``INACCURATE_STDS_M`` and the fraction of accurate segments that explain the pairs best.

    Args:
        log_likelihoods: (C, 2, 2, N) by candidate and the classes of both segments of each pair.
    """
    class_priors = np.column_stack((ACCURATE_FRACTIONS, 1 - ACCURATE_FRACTIONS))
    pair_priors = (class_priors[:, :, None] * class_priors[:, None]).reshape(-1, 4)
    scores = np.array([np.log(pair_priors @ np.exp(table.reshape(4, -1))).sum(axis=1) for table in log_likelihoods])
    scores *= min(1.0, segment_count / log_likelihoods.shape[-1])  # Pairs that share a segment are not independent.
    scores += ACCURATE_PSEUDO_COUNT * np.log(ACCURATE_FRACTIONS)
    candidate, fraction_index = np.unravel_index(scores.argmax(), scores.shape)
    return int(candidate), float(ACCURATE_FRACTIONS[fraction_index])


def _infer_classes(nodes: Nodes, pairs: Ints, log_likelihoods: Floats, accurate_fraction: float) -> Floats:
    """Return each segment's probability of being accurate, by mean-field iteration on (2, 2, N) ``log_likelihoods``."""
    segment_drives = nodes.average_by_segment(nodes.drive_indices).round().astype(np.int64)
    degrees = np.bincount(pairs.ravel(), minlength=nodes.segment_count)
    sibling_counts = np.bincount(segment_drives, degrees > 0)[segment_drives] - (degrees > 0)
    first_ratios = log_likelihoods[0] - log_likelihoods[1]
    second_ratios = log_likelihoods[:, 0] - log_likelihoods[:, 1]
    probabilities = np.full(nodes.segment_count, accurate_fraction)
    for _ in range(MEAN_FIELD_ITERATIONS):
        first, second = (np.stack((values, 1 - values)) for values in probabilities[pairs.T])
        ratios = np.column_stack(((first_ratios * second).sum(axis=0), (second_ratios * first).sum(axis=0)))
        evidence = np.bincount(pairs.ravel(), ratios.ravel(), nodes.segment_count)
        evidence /= np.maximum(1, degrees / MAX_INDEPENDENT_PARTNERS)
        # The other segments of a drive come from the same receiver.
        evidence += (np.bincount(segment_drives, evidence)[segment_drives] - evidence) / np.maximum(sibling_counts, 1)
        probabilities = (probabilities + expit(logit(accurate_fraction) + evidence)) / 2
    return probabilities
