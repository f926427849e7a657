"""Pose graph optimization: iteratively reweighted least squares, solved by matrix-free conjugate gradients."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from laneweave.fleet.alignment.nodes import NO_TIME, NODE_SPACING_M, YAW_SCALE_M, Nodes
from laneweave.fleet.alignment.registration import CONSTRAINT_DTYPE, compute_displacement_m
from laneweave.fleet.alignment.sideslip import CORRELATION_TIME_S
from laneweave.geometry.jit import Records, compile_kernel, inline_kernel
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model.arrays import Floats, Ints, concatenate_records
from laneweave.model.pose import build_planar_poses

MIN_DRIFT_STD_M = np.array([0.1, 0.1, 0.0015 * YAW_SCALE_M])
"""The expected difference between the shifts of neighbouring nodes of an accurate drive."""
DEAD_RECKONING_VARIANCE_RATIO = 0.1
MIN_CHORD_M = 8.0
"""Nodes that are closer than this do not show the direction of travel."""
MAX_SPEED_M_S = 30.0
YAW_PRIOR_STD_RAD = 0.008
PRIOR_TAIL_FACTOR = 0.15
"""The prior variance of a node's translation is at least this fraction of its squared length."""
OUTLIER_SCALES = (12.0, 8.0, 5.0, 3.5, 3.0, 3.0)
"""Graduated non-convexity: the robust kernel's scale at each iteration, in standard deviations.

A wide start lets the drives converge before any constraint is down-weighted.
"""
STEP_TOLERANCE = 1e-2
COVARIANCE_TOLERANCE = 1e-3
"""Absolute tolerances of the residual norm of conjugate gradients."""
MIN_FIT = 0.3
FULL_FIT = 0.8
"""The inlier ratios between which a constraint's weight rises from 0 to 1."""


class PosePrior(NamedTuple):
    """What is known about the K nodes' pose errors before they are compared."""

    stds_m: Floats
    weights: Floats
    """Each node's fraction of an independent position fix."""
    links: Ints
    """(L, 2) neighbouring nodes of one drive, whose errors are similar."""


def solve_pose_graph(nodes: Nodes, measurements: Records, prior: PosePrior) -> tuple[Floats, Floats]:
    """Return the (K, 3) shifts of ``nodes``, and how well each of ``measurements`` agrees with them, from 0 to 1.

    The prior on translations has heavy tails, so that a drive that is less accurate than assumed does not pull others.
    """
    graph = _PoseGraph(nodes, concatenate_records([measurements, _build_drift_constraints(nodes, prior)]))
    measured = slice(len(measurements))
    base_weights = compute_constraint_weights(measurements)
    shifts_m = nodes.shifts_m.copy()
    for iteration, outlier_scale in enumerate(OUTLIER_SCALES):
        # The kernel is quadratic at first, then Cauchy, then Geman-McClure.
        squared_residuals = graph.compute_squared_residuals(shifts_m)[measured]
        graph.weights[measured] = base_weights / (1 + squared_residuals / outlier_scale**2) ** min(iteration, 2)
        variances_m2 = np.maximum(prior.stds_m**2, PRIOR_TAIL_FACTOR * (shifts_m[:, :2] ** 2).sum(axis=1))
        shifts_m += graph.solve_step_m(shifts_m, _compute_prior_information(prior, variances_m2))
    squared_residuals = graph.compute_squared_residuals(shifts_m)[measured]
    return shifts_m, 1 / (1 + (squared_residuals / (2 * OUTLIER_SCALES[-1]) ** 2) ** 2)


def multiply_by_covariance(
    nodes: Nodes, measurements: Records, weights: Floats, prior: PosePrior, vectors: Floats
) -> Floats:
    """Multiply (N, K, 3) ``vectors`` by the shifts' posterior covariance, given ``weights`` of ``measurements``."""
    graph = _PoseGraph(nodes, concatenate_records([measurements, _build_drift_constraints(nodes, prior)]))
    graph.weights[: len(measurements)] = weights
    prior_information = _compute_prior_information(prior, prior.stds_m**2)
    return np.array([graph.solve_system(vector, prior_information, COVARIANCE_TOLERANCE) for vector in vectors])


def compute_constraint_weights(constraints: Records) -> Floats:
    """Return a weight from 0 to 1 for each constraint, from the fraction of its points that match."""
    return np.interp(constraints["inlier_weight"] / constraints["overlap_weight"], (MIN_FIT, FULL_FIT), (0.0, 1.0))


def find_links(nodes: Nodes) -> Ints:
    """Return (L, 2) neighbouring nodes of one drive: consecutive in time, or nearby in an untimed drive."""
    is_timed = nodes.attributes["time_ns"] != NO_TIME
    earlier = np.flatnonzero(is_timed[:-1] & (np.diff(nodes.drive_indices) == 0))
    links = np.column_stack((earlier, earlier + 1))
    untimed = np.flatnonzero(~is_timed)
    if not len(untimed):
        return links
    radius_m = 2.2 * NODE_SPACING_M
    tree = CategoryKDTree(nodes.positions_m[untimed], nodes.drive_indices[untimed], category_spacing_m=2 * radius_m)
    return np.vstack((links, untimed[tree.query_pairs(radius_m)]))


def compute_drift_variances_m2(nodes: Nodes, links: Ints, stds_m: Floats) -> Floats:
    """Return the variance of the change in position error over each of (L, 2) ``links``, on each axis."""
    distances_m = np.hypot(*np.subtract(*nodes.positions_m[links.T]).T)
    # The second term covers untimed drives, and clocks that do not count nanoseconds.
    intervals_s = np.maximum(nodes.compute_intervals_s(links), distances_m / MAX_SPEED_M_S)
    variances_m2 = (stds_m[links] ** 2).sum(axis=1) * -np.expm1(-intervals_s / CORRELATION_TIME_S)
    # A change in the stated accuracy is a new kind of fix, which has its own error.
    return variances_m2 + np.subtract(*stds_m[links.T]) ** 2 + nodes.attributes["jump_m"][links[:, 1]] ** 2


def _compute_prior_information(prior: PosePrior, variances_m2: Floats) -> Floats:
    """Return the (K, 3) diagonal of the prior's information matrix, from the (K,) variances of the translations."""
    yaw_variances_m2 = np.full(len(variances_m2), (YAW_PRIOR_STD_RAD * YAW_SCALE_M) ** 2)
    return prior.weights[:, None] / np.column_stack((variances_m2, variances_m2, yaw_variances_m2))


def _build_drift_constraints(nodes: Nodes, prior: PosePrior) -> Records:
    """Tie together linked nodes. Where sideslip was removed, little drift remains across the direction of travel."""
    first, second = prior.links.T
    sideslip_shifts_m = nodes.attributes["sideslip_shift_m"]
    chords_m = (nodes.positions_m[second] - nodes.positions_m[first]) @ (1, 1j)
    is_same_segment = nodes.segment_indices[first] == nodes.segment_indices[second]
    is_dead_reckoned = is_same_segment & sideslip_shifts_m[first].any(axis=1) & (np.abs(chords_m) > MIN_CHORD_M)
    variances_m2 = np.zeros((len(first), 3))
    variances_m2[:, :2] = compute_drift_variances_m2(nodes, prior.links, prior.stds_m)[:, None]
    variances_m2[is_dead_reckoned, 1] *= DEAD_RECKONING_VARIANCE_RATIO
    chord_from_site = build_planar_poses(0, 0, -np.angle(chords_m))[:, :3, :3]
    constraints = np.zeros(len(first), CONSTRAINT_DTYPE)
    constraints["first"] = first
    constraints["second"] = second
    constraints["sqrt_information"] = chord_from_site / np.sqrt(MIN_DRIFT_STD_M**2 + variances_m2)[..., None]
    # Each segment's sideslip shifts have their own mean, so the shifts must make up for the step between segments.
    sideslip_steps_m = sideslip_shifts_m[second] - sideslip_shifts_m[first]
    constraints["relative_shift_m"][~is_same_segment, :2] = sideslip_steps_m[~is_same_segment]
    return constraints


class _PoseGraph:
    """The linear least squares problem for the current ``weights`` of the constraints."""

    def __init__(self, nodes: Nodes, constraints: Records) -> None:
        self.weights = np.ones(len(constraints))
        self._nodes = nodes
        self._constraints = constraints
        self._squared_residuals = np.empty(len(constraints))

    def compute_squared_residuals(self, shifts_m: Floats) -> Floats:
        """Return each constraint's squared Mahalanobis distance."""
        self._compute_gradient(shifts_m)
        return self._squared_residuals.copy()

    def solve_step_m(self, shifts_m: Floats, prior_information: Floats) -> Floats:
        """Return the (K, 3) step to the minimum."""
        gradient = self._compute_gradient(shifts_m) + prior_information * shifts_m
        return self.solve_system(-gradient, prior_information, STEP_TOLERANCE)

    def solve_system(self, right_side: Floats, prior_information: Floats, tolerance: float) -> Floats:
        """Multiply the (K, 3) ``right_side`` by the inverse Hessian, by Jacobi-preconditioned conjugate gradients."""
        is_free = self._nodes.is_free[:, None]
        diagonal = (prior_information + self._compute_gradient(self._nodes.shifts_m, diagonal_only=True)).ravel()

        def multiply_by_hessian(vector: Floats) -> Floats:
            step_m = vector.reshape(-1, 3)
            # With all measurements set to zero, the gradient is the Hessian-vector product.
            product = self._compute_gradient(step_m, measurement_scale=0.0) + prior_information * step_m
            return (is_free * product).ravel()

        shape = (diagonal.size, diagonal.size)
        hessian = LinearOperator(shape, multiply_by_hessian, dtype=float)
        preconditioner = LinearOperator(shape, lambda vector: vector / diagonal, dtype=float)
        solution, _ = cg(hessian, (is_free * right_side).ravel(), rtol=0, atol=tolerance, M=preconditioner, maxiter=400)
        return solution.reshape(-1, 3)

    def _compute_gradient(
        self, shifts_m: Floats, *, measurement_scale: float = 1.0, diagonal_only: bool = False
    ) -> Floats:
        gradient = np.zeros(shifts_m.shape)
        _accumulate_gradient(
            self._nodes.positions_m,
            self._constraints,
            self.weights,
            shifts_m,
            measurement_scale,
            diagonal_only,
            gradient,
            self._squared_residuals,
        )
        return gradient


@compile_kernel
def _accumulate_gradient(
    positions_m: Floats,
    constraints: Records,
    weights: Floats,
    shifts_m: Floats,
    measurement_scale: float,
    diagonal_only: bool,
    gradient: Floats,
    squared_residuals: Floats,
) -> None:
    """Add up the gradient of the weighted squared residuals, or with ``diagonal_only`` the diagonal of the Hessian."""
    for i in range(len(constraints)):
        constraint = constraints[i]
        first = constraint.first
        second = constraint.second
        half_x_m = (positions_m[second, 0] - positions_m[first, 0]) / 2
        half_y_m = (positions_m[second, 1] - positions_m[first, 1]) / 2
        first_x_m, first_y_m = compute_displacement_m(shifts_m[first], half_x_m, half_y_m)
        second_x_m, second_y_m = compute_displacement_m(shifts_m[second], -half_x_m, -half_y_m)
        error_x_m = first_x_m - second_x_m - measurement_scale * constraint.relative_shift_m[0]
        error_y_m = first_y_m - second_y_m - measurement_scale * constraint.relative_shift_m[1]
        error_yaw_m = shifts_m[first, 2] - shifts_m[second, 2] - measurement_scale * constraint.relative_shift_m[2]
        squared_residuals[i] = 0.0
        for row in range(3):
            # d_x, d_y and d_yaw are the derivatives of this whitened residual by the three errors.
            d_x = float(constraint.sqrt_information[row, 0])
            d_y = float(constraint.sqrt_information[row, 1])
            d_yaw = float(constraint.sqrt_information[row, 2])
            residual = d_x * error_x_m + d_y * error_y_m + d_yaw * error_yaw_m
            lever_arm = (d_y * half_x_m - d_x * half_y_m) / YAW_SCALE_M
            squared_residuals[i] += residual * residual
            _add_term(gradient, first, d_x, d_y, d_yaw + lever_arm, weights[i], residual, diagonal_only)
            _add_term(gradient, second, -d_x, -d_y, lever_arm - d_yaw, weights[i], residual, diagonal_only)


@inline_kernel
def _add_term(
    gradient: Floats,
    node: int,
    d_x: float,
    d_y: float,
    d_yaw: float,
    weight: float,
    residual: float,
    diagonal_only: bool,
) -> None:
    gradient[node, 0] += weight * d_x * (d_x if diagonal_only else residual)
    gradient[node, 1] += weight * d_y * (d_y if diagonal_only else residual)
    gradient[node, 2] += weight * d_yaw * (d_yaw if diagonal_only else residual)
