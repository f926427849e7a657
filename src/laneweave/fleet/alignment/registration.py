"""Pairwise submap registration: a Hough vote over translations, refined by robust point-to-line ICP.

A shift is ``(x, y, yaw * YAW_SCALE_M)`` in metres: a translation, and a small rotation about a node.
"""

import math

import numpy as np

from laneweave.fleet.alignment.nodes import YAW_SCALE_M
from laneweave.fleet.alignment.submaps import POINT_SPACING_M, Submaps
from laneweave.geometry.jit import Records, as_int64, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints

SEARCH_RADIUS_M = 3.0
OVERLAP_RADIUS_M = 6.0
"""A point lies on shared ground if the other submap has a roughly parallel line within this distance."""
VOTE_CELL_M = 1 / 3
VOTE_GRID_SIZE = 19
TRANSLATION_PRIOR_STD_M = 1.8
TRANSVERSE_GAIN = 4.0
"""The extra vote weight of lines that run across the dominant direction."""
ICP_ITERATIONS = 4
INLIER_SCALE_M = 0.5
POINT_ERROR_M = 1.0
SUBMAP_ERROR_M = 0.25
DEGENERACY_RATIO = 0.006
"""On a straight road, noisy tangents give up to this fraction of the lateral information in the longitudinal axis."""
MAX_CORRESPONDENCES = 20_000

CONSTRAINT_DTYPE = np.dtype(
    [
        ("first", "i4"),
        ("second", "i4"),
        ("relative_shift_m", "f4", 3),  # The shift of node `first` minus that of `second`, at their midpoint.
        ("sqrt_information", "f4", (3, 3)),  # Whitens a residual. The last row is the best constrained direction.
        ("overlap_weight", "f4"),  # Of the first submap's points on ground that both submaps cover.
        ("inlier_weight", "f4"),  # Of those that match a line.
        ("relative_height_m", "f4"),  # The mean height of the second submap above the first, where they overlap.
    ]
)
"""An edge of the pose graph."""

_CORRESPONDENCE_DTYPE = np.dtype(
    [("point", "i8"), *((name, "f8") for name in ("x", "y", "offset_x", "offset_y", "dx", "dy", "weight"))]
)
"""A source point's index and position, the offset to a target point that may be the same, and their mean tangent."""


def register_submaps(submaps: Submaps, node_pairs: Ints, height_tolerances_m: Floats, shifts_m: Floats) -> Records:
    """Return a constraint for each of (N, 2) ``node_pairs`` that overlaps, starting from the (K, 3) ``shifts_m``.

    Points that differ in height by more than a pair's ``height_tolerances_m`` belong to different roads.
    """
    constraints = np.zeros(len(node_pairs), CONSTRAINT_DTYPE)
    constraints["first"], constraints["second"] = node_pairs.T
    hessians = np.zeros((len(node_pairs), 3, 3))
    buffer = np.empty(MAX_CORRESPONDENCES, _CORRESPONDENCE_DTYPE)
    _register_pairs(submaps, height_tolerances_m, np.ascontiguousarray(shifts_m), buffer, constraints, hessians)
    eigenvalues, eigenvectors = np.linalg.eigh(hessians)
    eigenvalues = np.maximum(eigenvalues - DEGENERACY_RATIO * eigenvalues[:, 2:], 0.0)
    information = eigenvalues / (POINT_ERROR_M**2 + SUBMAP_ERROR_M**2 * eigenvalues)
    constraints["sqrt_information"] = np.sqrt(information)[..., None] * eigenvectors.mT
    return constraints[constraints["overlap_weight"] > 0]


@inline_kernel
def compute_displacement_m(shift_m: Floats, x_m: float, y_m: float) -> tuple[float, float]:
    """Return how far a node's shift moves the point at ``(x_m, y_m)`` relative to the node."""
    return shift_m[0] - shift_m[2] * y_m / YAW_SCALE_M, shift_m[1] + shift_m[2] * x_m / YAW_SCALE_M


@compile_kernel
def _register_pairs(
    submaps: Submaps,
    height_tolerances_m: Floats,
    shifts_m: Floats,
    buffer: Records,
    constraints: Records,
    hessians: Floats,
) -> None:
    """Fill in each constraint's relative shift and weights, and its (3, 3) Gauss-Newton Hessian."""
    votes = np.empty((VOTE_GRID_SIZE, VOTE_GRID_SIZE))
    blurred_votes = np.empty((VOTE_GRID_SIZE, VOTE_GRID_SIZE))
    estimate_m = np.empty(3)
    for i in range(len(constraints)):
        constraint = constraints[i]
        first = constraint.first
        second = constraint.second
        # Both submaps are expressed relative to the midpoint of their nodes.
        half_x_m = (submaps.node_positions_m[second, 0] - submaps.node_positions_m[first, 0]) / 2
        half_y_m = (submaps.node_positions_m[second, 1] - submaps.node_positions_m[first, 1]) / 2
        source = _transform_submap(submaps, first, shifts_m[first], -half_x_m, -half_y_m)
        target = _transform_submap(submaps, second, shifts_m[second], half_x_m, half_y_m)
        count, constraint.overlap_weight, constraint.relative_height_m = _find_correspondences(
            source, target, height_tolerances_m[i], buffer
        )

        _cast_votes(buffer[:count], votes)
        estimate_m[0], estimate_m[1] = _find_best_translation_m(votes, blurred_votes)
        estimate_m[2] = 0.0
        for _ in range(ICP_ITERATIONS):
            constraint.inlier_weight = _refine_estimate(buffer[:count], estimate_m, hessians[i])

        first_x_m, first_y_m = compute_displacement_m(shifts_m[first], half_x_m, half_y_m)
        second_x_m, second_y_m = compute_displacement_m(shifts_m[second], -half_x_m, -half_y_m)
        constraint.relative_shift_m[0] = estimate_m[0] + first_x_m - second_x_m
        constraint.relative_shift_m[1] = estimate_m[1] + first_y_m - second_y_m
        constraint.relative_shift_m[2] = estimate_m[2] + shifts_m[first, 2] - shifts_m[second, 2]


@compile_kernel
def _transform_submap(submaps: Submaps, node: int, shift_m: Floats, node_x_m: float, node_y_m: float) -> Records:
    """Return a copy of a submap's points with ``shift_m`` applied, and the node at ``(node_x_m, node_y_m)``."""
    points = submaps.points[submaps.offsets[node] : submaps.offsets[node + 1]].copy()
    for point in points:
        dx_m, dy_m = compute_displacement_m(shift_m, point.x, point.y)
        point.x = point.x + dx_m + node_x_m
        point.y = point.y + dy_m + node_y_m
    return points


@inline_kernel
def _find_correspondences(
    source: Records, target: Records, height_tolerance_m: float, correspondences: Records
) -> tuple[int, float, float]:
    """Fill ``correspondences`` in order of source point. Return their count, the overlap weight and the mean height."""
    count = 0
    overlap_weight = 0.0
    height_sum_m = 0.0
    for i in range(len(source)):
        point = source[i]
        point_overlap = 0.0
        relative_height_m = 0.0
        for other in target:
            offset_x_m = other.x - point.x
            offset_y_m = other.y - point.y
            if offset_x_m * offset_x_m + offset_y_m * offset_y_m > OVERLAP_RADIUS_M**2:
                continue
            if abs(other.z - point.z) > height_tolerance_m:
                continue
            weight = min(point.weight, other.weight)
            cosine = point.dx * other.dx + point.dy * other.dy
            is_in_cross_section = abs(offset_x_m * point.dx + offset_y_m * point.dy) <= POINT_SPACING_M / 2
            if is_in_cross_section and abs(cosine) > 0.5 and weight > point_overlap:
                point_overlap = weight
                relative_height_m = other.z - point.z
            if offset_x_m * offset_x_m + offset_y_m * offset_y_m > (SEARCH_RADIUS_M + 1) ** 2:
                continue
            if point.category == other.category and abs(cosine) > 0.9 and count < len(correspondences):
                sign = math.copysign(1.0, cosine)
                normalization = 1 / math.sqrt(2 + 2 * abs(cosine))
                pair = correspondences[count]
                pair.point = i
                pair.x = point.x
                pair.y = point.y
                pair.offset_x = offset_x_m
                pair.offset_y = offset_y_m
                pair.dx = normalization * (point.dx + sign * other.dx)
                pair.dy = normalization * (point.dy + sign * other.dy)
                pair.weight = weight
                count += 1
        overlap_weight += point_overlap
        height_sum_m += point_overlap * relative_height_m
    return count, overlap_weight, height_sum_m / max(overlap_weight, 1e-9)


@inline_kernel
def _cast_votes(correspondences: Records, votes: Floats) -> None:
    """Let each correspondence vote for the translations that would put its point on the target's line."""
    for i in range(VOTE_GRID_SIZE):
        for j in range(VOTE_GRID_SIZE):
            votes[i, j] = 0.0
    # The dominant direction is averaged as a doubled angle, because tangents have no sign.
    total_weight = 1e-9
    dominant_cos = 0.0
    dominant_sin = 0.0
    for pair in correspondences:
        total_weight += pair.weight
        dominant_cos += pair.weight * (pair.dx**2 - pair.dy**2)
        dominant_sin += pair.weight * 2 * pair.dx * pair.dy
    step_count = round(POINT_SPACING_M / VOTE_CELL_M)
    for pair in correspondences:
        # Only the few lines across a road constrain the longitudinal position, so they get more weight.
        parallelism = (dominant_cos * (pair.dx**2 - pair.dy**2) + dominant_sin * 2 * pair.dx * pair.dy) / total_weight
        weight = pair.weight * (1 - 0.5 * parallelism if parallelism > 0 else 1 - TRANSVERSE_GAIN * parallelism)
        for step in range(1 - step_count, step_count):
            i = math.floor((pair.offset_x + SEARCH_RADIUS_M) / VOTE_CELL_M + step * pair.dx + 0.5)
            j = math.floor((pair.offset_y + SEARCH_RADIUS_M) / VOTE_CELL_M + step * pair.dy + 0.5)
            if 0 <= i < VOTE_GRID_SIZE and 0 <= j < VOTE_GRID_SIZE:
                votes[i, j] += weight * (step_count - abs(step))


@inline_kernel
def _find_best_translation_m(votes: Floats, blurred_votes: Floats) -> tuple[float, float]:
    """Return the peak of ``votes`` after a separable triangular blur and a Gaussian prior on the translation."""
    for i in range(2, VOTE_GRID_SIZE - 2):
        for j in range(VOTE_GRID_SIZE):
            blurred_votes[i, j] = 0.0
            for k in range(-2, 3):
                blurred_votes[i, j] += (3 - abs(k)) * votes[i + k, j]
    best_score = 0.0
    best_x_m = 0.0
    best_y_m = 0.0
    for i in range(2, VOTE_GRID_SIZE - 2):
        for j in range(2, VOTE_GRID_SIZE - 2):
            score = 0.0
            for k in range(-2, 3):
                score += (3 - abs(k)) * blurred_votes[i, j + k]
            if score <= best_score:  # The prior can only lower it, so skip the exponential.
                continue
            x_m = i * VOTE_CELL_M - SEARCH_RADIUS_M
            y_m = j * VOTE_CELL_M - SEARCH_RADIUS_M
            score *= math.exp(-0.5 * (x_m * x_m + y_m * y_m) / TRANSLATION_PRIOR_STD_M**2)
            if score > best_score:
                best_score = score
                best_x_m = x_m
                best_y_m = y_m
    return best_x_m, best_y_m


@compile_kernel
def _refine_estimate(correspondences: Records, estimate_m: Floats, hessian: Floats) -> float:
    """Update ``estimate_m`` by one point-to-line Gauss-Newton step with Geman-McClure weights.

    Overwrites ``hessian``, and returns the weight of the inliers.
    """
    right_side = np.zeros(3)
    jacobian = np.empty(3)
    hessian.fill(0.0)
    inlier_weight = 0.0
    start = as_int64(0)
    while start < len(correspondences):
        nearest, residual_m, start = _find_nearest_line(correspondences, start, estimate_m)
        if nearest < 0:
            continue
        pair = correspondences[nearest]
        weight = pair.weight / (1 + (residual_m / INLIER_SCALE_M) ** 2) ** 2
        inlier_weight += pair.weight * (abs(residual_m) < 1.5 * INLIER_SCALE_M)
        jacobian[0] = -pair.dy
        jacobian[1] = pair.dx
        jacobian[2] = (pair.x * pair.dx + pair.y * pair.dy) / YAW_SCALE_M
        for i in range(3):
            right_side[i] += weight * jacobian[i] * residual_m
            for j in range(3):
                hessian[i, j] += weight * jacobian[i] * jacobian[j]

    # Gauss-Seidel iteration compiles at once, whereas numba's LAPACK wrapper takes seconds.
    step_m = np.zeros(3)
    damping = 0.3 * DEGENERACY_RATIO * (hessian[0, 0] + hessian[1, 1]) + 1e-6
    for iteration in range(60):
        i = iteration % 3
        remainder = right_side[i] - damping * step_m[i] - hessian[i, 0] * step_m[0] - hessian[i, 1] * step_m[1]
        step_m[i] += (remainder - hessian[i, 2] * step_m[2]) / (hessian[i, i] + damping)
    for i in range(3):
        estimate_m[i] += step_m[i]
    return inlier_weight


@inline_kernel
def _find_nearest_line(correspondences: Records, start: int, estimate_m: Floats) -> tuple[int, float, int]:
    """Search the correspondences of the source point that begins at ``start``, with ``estimate_m`` applied.

    Returns the index of the nearest one or -1, its signed lateral residual, and the start of the next source point.
    """
    dx_m, dy_m = compute_displacement_m(estimate_m, correspondences[start].x, correspondences[start].y)
    nearest = -1
    residual_m = 3 * INLIER_SCALE_M
    end = start
    while end < len(correspondences) and correspondences[end].point == correspondences[start].point:
        pair = correspondences[end]
        x_m = pair.offset_x - dx_m
        y_m = pair.offset_y - dy_m
        lateral_m = y_m * pair.dx - x_m * pair.dy
        if abs(x_m * pair.dx + y_m * pair.dy) < 0.65 * POINT_SPACING_M and abs(lateral_m) < abs(residual_m):
            nearest = end
            residual_m = lateral_m
        end += 1
    return nearest, residual_m, end
