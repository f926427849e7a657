"""Sum-product belief propagation over a grid of translations, with sparse potentials and cavity distributions."""

from typing import NamedTuple

import numpy as np

from laneweave.fleet.alignment.correlation import CELL_M
from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

LABEL_RADIUS_CELLS = 25
LABEL_GRID_SIZE = 2 * LABEL_RADIUS_CELLS + 1
LABEL_COUNT = LABEL_GRID_SIZE**2
MAX_CAVITY_CELLS = 128
"""Cells with a probability below the reciprocal of this count as one uniform remainder."""
SWEEP_COUNT = 3
CONFIDENT_PROBABILITY = 0.9


class Potentials(NamedTuple):
    """E pairwise potentials over the first variable's label minus the second's. They are 1 in all unlisted cells."""

    variable_pairs: Ints
    cells: np.ndarray
    """(E, M, 2) int8."""
    excesses: np.ndarray
    """(E, M) float32: each cell's value minus 1."""


class _State(NamedTuple):
    """Half-edge ``2 * edge + side`` belongs to the variable ``variable_pairs[edge, side]``."""

    half_edges: Ints
    """Grouped by variable."""
    half_edge_offsets: Ints
    cavity_labels: np.ndarray
    """(2 E, MAX_CAVITY_CELLS): the likely labels of the half-edge's variable, given all its other edges."""
    cavity_probabilities: np.ndarray
    cavity_sizes: Ints
    estimates: Floats
    """(V, 2), in cells: the centroid of the 3 x 3 labels with the highest probability."""
    confidences: Floats
    """That probability."""


def infer_translations_m(priors: Floats, prior_indices: Ints, potentials: Potentials) -> Floats:
    """Return consistent (V, 2) translations that approximately maximize the posterior.

    Args:
        priors: (P, LABEL_COUNT) distinct unary potentials, from the narrowest to the widest.
        prior_indices: (V,) the row of ``priors`` of each variable.
    """
    variable_count = len(prior_indices)
    owners = potentials.variable_pairs.ravel()
    state = _State(
        np.argsort(owners, kind="stable"),
        compute_offsets(np.bincount(owners, minlength=variable_count)),
        np.zeros((len(owners), MAX_CAVITY_CELLS), np.int16),
        np.zeros((len(owners), MAX_CAVITY_CELLS), np.float32),
        np.zeros(len(owners), np.int64),
        np.zeros((variable_count, 2)),
        np.zeros(variable_count),
    )
    order = np.argsort(prior_indices, kind="stable")
    for sweep in range(SWEEP_COUNT):
        _update_variables(order[:: (-1) ** sweep].copy(), priors, prior_indices, potentials, state)

    # Decimation: a group with no accurate member has diffuse marginals, so its members are fixed one after another.
    is_open = np.ones(variable_count, bool)
    while is_open.any():
        is_decided = _select_decisions(potentials.variable_pairs, state.confidences, is_open)
        is_open &= ~is_decided
        is_clamped = is_decided[owners]
        labels = (state.estimates.round() + LABEL_RADIUS_CELLS) @ (LABEL_GRID_SIZE, 1)
        state.cavity_labels[is_clamped, 0] = labels[owners[is_clamped]]
        state.cavity_probabilities[is_clamped, 0] = 1.0
        state.cavity_sizes[is_clamped] = 1
        neighbors = np.unique(owners[np.flatnonzero(is_clamped) ^ 1])
        _update_variables(neighbors[is_open[neighbors]], priors, prior_indices, potentials, state)
    return CELL_M * state.estimates


def _select_decisions(variable_pairs: Ints, confidences: Floats, is_open: Bools) -> Bools:
    """Return the open variables that are confident, or more so than each of their open neighbours."""
    first, second = variable_pairs[is_open[variable_pairs].all(axis=1)].T
    is_local_maximum = np.ones(len(is_open), bool)
    is_local_maximum[np.where(confidences[first] >= confidences[second], second, first)] = False
    return is_open & (is_local_maximum | (confidences >= CONFIDENT_PROBABILITY))


@compile_kernel
def _update_variables(
    variables: Ints, priors: Floats, prior_indices: Ints, potentials: Potentials, state: _State
) -> None:
    """Recompute the marginal of each of ``variables`` in turn, with its estimate and its cavity distributions."""
    for variable in variables:
        half_edges = state.half_edges[state.half_edge_offsets[variable] : state.half_edge_offsets[variable + 1]]
        messages = np.empty((len(half_edges), LABEL_COUNT))
        marginal = priors[prior_indices[variable]].copy()
        for i in range(len(half_edges)):
            _compute_message(half_edges[i], potentials, state, messages[i])
            _multiply_and_normalize(marginal, messages[i])
        _find_mode(marginal, variable, state)
        for i in range(len(half_edges)):
            _store_cavity(marginal, messages[i], half_edges[i], state)


@inline_kernel
def _compute_message(half_edge: int, potentials: Potentials, state: _State, message: Floats) -> None:
    """Convolve the cavity distribution at the other end of ``half_edge`` with the edge's potential."""
    cells = potentials.cells[half_edge // 2]
    excesses = potentials.excesses[half_edge // 2]
    sign = 1 - 2 * (half_edge % 2)
    sender = half_edge ^ 1
    remainder = 1.0
    for j in range(state.cavity_sizes[sender]):
        remainder -= state.cavity_probabilities[sender, j]
    total_excess = 0.0
    for excess in excesses:
        total_excess += excess
    message.fill(1 + max(remainder, 0.0) * total_excess / LABEL_COUNT)
    for j in range(state.cavity_sizes[sender]):
        sender_column, sender_row = divmod(state.cavity_labels[sender, j], LABEL_GRID_SIZE)
        probability = state.cavity_probabilities[sender, j]
        for k in range(len(excesses)):
            column = sender_column + sign * cells[k, 0]
            row = sender_row + sign * cells[k, 1]
            if 0 <= column < LABEL_GRID_SIZE and 0 <= row < LABEL_GRID_SIZE:
                message[column * LABEL_GRID_SIZE + row] += probability * excesses[k]


@inline_kernel
def _multiply_and_normalize(marginal: Floats, message: Floats) -> None:
    total = 0.0
    for label in range(LABEL_COUNT):
        marginal[label] *= message[label]
        total += marginal[label]
    for label in range(LABEL_COUNT):
        marginal[label] *= 1 / total


@inline_kernel
def _store_cavity(marginal: Floats, message: Floats, half_edge: int, state: _State) -> None:
    """Store the likely labels of ``marginal`` divided by ``message``, which is overwritten."""
    total = 0.0
    for label in range(LABEL_COUNT):
        message[label] = marginal[label] / message[label]
        total += message[label]
    size = 0
    for label in range(LABEL_COUNT):
        if message[label] > total / MAX_CAVITY_CELLS:
            state.cavity_labels[half_edge, size] = label
            state.cavity_probabilities[half_edge, size] = message[label] / total
            size += 1
    state.cavity_sizes[half_edge] = size


@inline_kernel
def _find_mode(marginal: Floats, variable: int, state: _State) -> None:
    state.confidences[variable] = 0.0
    for column in range(1, LABEL_GRID_SIZE - 1):
        for row in range(1, LABEL_GRID_SIZE - 1):
            if marginal[column * LABEL_GRID_SIZE + row] < 0.5 / LABEL_COUNT:
                continue
            mass = 0.0
            column_sum = 0.0
            row_sum = 0.0
            for i in range(column - 1, column + 2):
                for j in range(row - 1, row + 2):
                    probability = marginal[i * LABEL_GRID_SIZE + j]
                    mass += probability
                    column_sum += probability * (i - LABEL_RADIUS_CELLS)
                    row_sum += probability * (j - LABEL_RADIUS_CELLS)
            if mass > state.confidences[variable]:
                state.confidences[variable] = mass
                state.estimates[variable, 0] = column_sum / mass
                state.estimates[variable, 1] = row_sum / mass
