"""Fit a quadrilateral to an outline whose corners were rounded by averaging."""

import math

import numpy as np

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints

MAX_MEAN_RESIDUAL_M = 0.3
MAX_CORNER_SHIFT_M = 2.5


@compile_kernel
def fit_quadrilateral(points_m: Floats) -> int:
    """If four straight sides fit an (N, 3) ring, overwrite its first four points with their intersections.

    The ring does not repeat its first point. Returns the resulting point count: 4, or N if the fit is rejected.
    """
    count = len(points_m)
    if count < 8:
        return count
    corner_indices = np.empty(4, np.int64)
    sides = np.empty((4, 3))
    corners_m = np.empty((4, 3))
    _find_corner_indices(points_m, corner_indices)
    mean_residual_m = 0.0
    for k in range(4):
        segment_count = (corner_indices[(k + 1) % 4] - corner_indices[k]) % count
        mean_residual_m += _fit_side(points_m, corner_indices[k], segment_count, sides[k]) / count
    for k in range(4):
        a = sides[k - 1]
        b = sides[k]
        initial_m = points_m[corner_indices[k]]
        determinant = a[0] * b[1] - a[1] * b[0]
        x_m = (a[2] * b[1] - a[1] * b[2]) / determinant
        y_m = (a[0] * b[2] - a[2] * b[0]) / determinant
        shift_m2 = (x_m - initial_m[0]) ** 2 + (y_m - initial_m[1]) ** 2
        if not (shift_m2 < MAX_CORNER_SHIFT_M**2 and mean_residual_m < MAX_MEAN_RESIDUAL_M):
            return count
        corners_m[k, 0] = x_m
        corners_m[k, 1] = y_m
        corners_m[k, 2] = initial_m[2]
    for k in range(12):
        points_m[k // 3, k % 3] = corners_m[k // 3, k % 3]
    return 4


@inline_kernel
def _find_corner_indices(points_m: Floats, corner_indices: Ints) -> None:
    """Write four indices in ring order, by coordinate ascent on the area of the inscribed quadrilateral."""
    count = len(points_m)
    farthest = 0
    max_distance_m2 = 0.0
    for i in range(count):
        distance_m2 = (points_m[i, 0] - points_m[0, 0]) ** 2 + (points_m[i, 1] - points_m[0, 1]) ** 2
        if distance_m2 > max_distance_m2:
            farthest = i
            max_distance_m2 = distance_m2
    for k in range(4):
        corner_indices[k] = (farthest + k * count // 4) % count
    for iteration in range(1, 13):
        k = iteration % 4
        first = corner_indices[k - 1]
        last = corner_indices[(k + 1) % 4]
        a = points_m[first]
        b = points_m[last]
        max_area = -1.0
        for n in range(1, (last - first) % count):
            p = points_m[(first + n) % count]
            area = abs((b[0] - a[0]) * (p[1] - a[1]) - (b[1] - a[1]) * (p[0] - a[0]))
            if area > max_area + 1e-9:
                corner_indices[k] = (first + n) % count
                max_area = area


@inline_kernel
def _fit_side(points_m: Floats, first: int, segment_count: int, side: Floats) -> float:
    """Fit ``side[0] x + side[1] y = side[2]`` by weighted total least squares, with low weights at the rounded ends.

    Returns the sum of the absolute residuals of the interior points, in metres.
    """
    total_weight = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
    x0 = points_m[first, 0]
    y0 = points_m[first, 1]
    for n in range(segment_count + 1):
        p = points_m[(first + n) % len(points_m)]
        weight = 0.01 + (n * (segment_count - n) / segment_count) ** 2
        x = p[0] - x0
        y = p[1] - y0
        total_weight += weight
        sum_x += weight * x
        sum_y += weight * y
        sum_xx += weight * x * x
        sum_xy += weight * x * y
        sum_yy += weight * y * y
    covariance = sum_xy - sum_x * sum_y / total_weight
    variance_difference = sum_xx - sum_yy - (sum_x * sum_x - sum_y * sum_y) / total_weight
    angle_rad = 0.5 * math.atan2(2 * covariance, variance_difference)
    side[0] = -math.sin(angle_rad)
    side[1] = math.cos(angle_rad)
    side[2] = side[0] * (x0 + sum_x / total_weight) + side[1] * (y0 + sum_y / total_weight)
    residual_m = 0.0
    for n in range(1, segment_count):
        p = points_m[(first + n) % len(points_m)]
        residual_m += abs(side[0] * p[0] + side[1] * p[1] - side[2])
    return residual_m
