"""Marginals of a pairwise model of binary variables, by loopy belief propagation."""

from typing import NamedTuple

import numpy as np

from laneweave.model.arrays import Floats, Ints

ITERATION_COUNT = 150
DAMPING = 0.5


class PairFactors(NamedTuple):
    """K factors on spins of 1 or -1. One adds ``coupling * a * b + fields[0] * a + fields[1] * b`` to the log
    weight.
    """

    variables: Ints
    """(K, 2)."""
    couplings: Floats
    fields: Floats
    """(K, 2)."""


def compute_log_odds(prior_log_odds: Floats, *factor_groups: PairFactors) -> Floats:
    """Return the posterior log odds that each spin is 1."""
    count = len(prior_log_odds)
    factors = PairFactors(*map(np.concatenate, zip(*factor_groups, strict=True)))
    fields = prior_log_odds / 2 + np.bincount(factors.variables.ravel(), factors.fields.ravel(), count)
    # Parallel factors would form loops of length two, which count their evidence repeatedly.
    edges, edge_indices = np.unique(np.sort(factors.variables, axis=1), axis=0, return_inverse=True)
    gains = np.tanh(np.bincount(edge_indices.ravel(), factors.couplings, len(edges)))[:, None]
    messages = np.zeros(edges.shape)
    beliefs = fields
    for iteration in range(ITERATION_COUNT):
        # Annealing the couplings keeps a loop from settling on a state before distant evidence has arrived.
        scale = min(1.0, 0.5 + iteration / ITERATION_COUNT)
        products = scale * gains * np.tanh(beliefs[edges] - messages)[:, ::-1]
        messages = DAMPING * messages + (1 - DAMPING) * np.arctanh(np.clip(products, -1 + 1e-9, 1 - 1e-9))
        beliefs = fields + np.bincount(edges.ravel(), messages.ravel(), count)
    return 2 * beliefs
