"""Altitude correction. An offset between matching roads is an error, unless both heights are confirmed."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.sideslip import CORRELATION_TIME_S
from laneweave.fleet.alignment.standstill import flag_stationary_nodes
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.model.arrays import Floats, Ints

VERTICAL_ERROR_RATIO = 2.0
"""A GNSS receiver's altitude error relative to its horizontal one."""
CONFIRMED_STD_M = 0.25
UNCONFIRMED_STD_M = 5.0
MAX_CONFIRMING_OFFSET_M = 0.5
MAX_CONFIRMING_DISTANCE_M = 20.0
MIN_STATIONARY_CONFIRMING_FRACTION = 0.3
"""Of a stationary drive's close pairs. Vehicles at one position can share an altitude error from multipath."""
MIN_DECK_SEPARATION_M = 5.0
"""A road cannot pass under another with less clearance, so a smaller offset between matching roads is an error."""
TOLERANCE_STDS = 6.0
MEASUREMENT_STD_M = 0.3
OUTLIER_SCALES_M = (np.inf, 4.0, 2.0, 1.0, 1.0)
MIN_CORRECTION_M = 0.75


def estimate_height_stds_m(nodes: Nodes, node_pairs: Ints) -> Floats:
    """Return (K,) prior standard deviations: from the accuracy if known, or else small if another drive agrees."""
    first, second = node_pairs.T
    heights_m = nodes.attributes["height_m"]
    distances_m = np.hypot(*(nodes.positions_m[first] - nodes.positions_m[second]).T)
    is_close = distances_m < MAX_CONFIRMING_DISTANCE_M
    # The allowance for the distance is a slope of 2 %.
    is_confirming = is_close & (
        np.abs(heights_m[first] - heights_m[second]) < MAX_CONFIRMING_OFFSET_M + distances_m / 50
    )
    compared_fractions, confirmed_fractions = (
        nodes.average_by_drive(np.bincount(node_pairs[mask].ravel(), minlength=len(heights_m)) > 0)
        for mask in (is_close, is_confirming)
    )
    is_confirmed = (confirmed_fractions > compared_fractions / 2)[nodes.drive_indices]
    close_counts, confirming_counts = (
        np.bincount(node_pairs[mask].ravel(), minlength=len(heights_m)) for mask in (is_close, is_confirming)
    )
    is_minority = nodes.average_by_drive(confirming_counts - MIN_STATIONARY_CONFIRMING_FRACTION * close_counts) < 0
    is_confirmed &= ~(is_minority[nodes.drive_indices] & flag_stationary_nodes(nodes))
    stds_m = np.maximum(VERTICAL_ERROR_RATIO * nodes.attributes["accuracy_m"], CONFIRMED_STD_M)
    return np.where(np.isnan(stds_m), np.where(is_confirmed, CONFIRMED_STD_M, UNCONFIRMED_STD_M), stds_m)


def compute_height_tolerances_m(nodes: Nodes, node_pairs: Ints, height_stds_m: Floats) -> Floats:
    """Return the largest height difference at which the nodes of each of (N, 2) pairs may be on the same road."""
    stds_m = np.hypot(*height_stds_m[node_pairs.T])
    # Within one drive, the error changes only slowly. That keeps the decks of a ramp or a car park apart.
    is_same_drive = np.equal(*nodes.drive_indices[node_pairs.T])
    drift_ratios = np.sqrt(-np.expm1(-nodes.compute_intervals_s(node_pairs[is_same_drive]) / CORRELATION_TIME_S))
    tolerances_m = np.maximum(MIN_DECK_SEPARATION_M, TOLERANCE_STDS * stds_m)
    tolerances_m[is_same_drive] = np.maximum(MIN_DECK_SEPARATION_M, stds_m[is_same_drive] * drift_ratios)
    return np.where(np.isnan(nodes.attributes["height_m"][node_pairs]).any(axis=1), np.inf, tolerances_m)


def solve_height_shifts_m(
    nodes: Nodes, constraints: Records, weights: Floats, links: Ints, height_stds_m: Floats, prior_weights: Floats
) -> Floats:
    """Return the (K,) height shifts, by iteratively reweighted least squares.

    Args:
        weights: Of ``constraints``, from 0 to 1.
        links: (L, 2) pairs of neighbouring nodes of one drive.
    """
    shifts_m = np.where(nodes.is_free, 0.0, nodes.attributes["height_shift_m"])
    pairs = np.column_stack((constraints["first"], constraints["second"]))
    is_usable = (weights > 0) & ~np.isnan(nodes.attributes["height_m"][pairs]).any(axis=1)
    if not is_usable.any():
        return shifts_m
    pairs = np.vstack((pairs[is_usable], links))
    measurements_m = np.append(constraints["relative_height_m"][is_usable], np.zeros(len(links)))
    drift_variances_m2 = 2 * height_stds_m[links[:, 0]] ** 2 * nodes.compute_intervals_s(links) / CORRELATION_TIME_S
    information = np.append(weights[is_usable] / MEASUREMENT_STD_M**2, 1 / (drift_variances_m2 + 0.1**2))
    jacobian = sparse.csr_array(
        (np.tile([1.0, -1.0], len(pairs)), pairs.ravel(), 2 * np.arange(len(pairs) + 1)), (len(pairs), len(shifts_m))
    )

    def solve_shifts_m(shifts_m: Floats, is_free: np.ndarray) -> Floats:
        free_jacobian = jacobian[:, is_free]
        for outlier_scale_m in OUTLIER_SCALES_M:
            residuals_m = jacobian @ shifts_m - measurements_m
            row_weights = information / (1 + (residuals_m / outlier_scale_m) ** 2)
            priors = (prior_weights / np.maximum(height_stds_m**2, 0.15 * shifts_m**2))[is_free]
            hessian = free_jacobian.T @ sparse.diags_array(row_weights) @ free_jacobian + sparse.diags_array(priors)
            gradient = free_jacobian.T @ (row_weights * residuals_m) + priors * shifts_m[is_free]
            preconditioner = sparse.diags_array(1 / hessian.diagonal())
            shifts_m[is_free] -= cg(hessian, gradient, rtol=0, atol=1e-4, M=preconditioner, maxiter=400)[0]
        return shifts_m

    shifts_m = solve_shifts_m(shifts_m, nodes.is_free)
    is_reset = nodes.is_free & (nodes.maximize_by_drive(np.abs(shifts_m)) < MIN_CORRECTION_M)[nodes.drive_indices]
    shifts_m[is_reset] = 0.0
    is_free = nodes.is_free & ~is_reset
    return solve_shifts_m(shifts_m, is_free) if is_reset.any() and is_free.any() else shifts_m


def find_other_decks(nodes: Nodes, constraints: Records, height_shifts_m: Floats) -> np.ndarray:
    """Return which ``constraints`` compare roads that are at different heights even after correction."""
    first = constraints["first"]
    second = constraints["second"]
    residuals_m = height_shifts_m[first] - height_shifts_m[second] - constraints["relative_height_m"]
    has_heights = ~np.isnan(nodes.attributes["height_m"][first] + nodes.attributes["height_m"][second])
    return has_heights & (np.abs(residuals_m) > GRADE_SEPARATION_M)
