"""Resample and smooth a polyline in one kernel, because the lane builder does so thousands of times."""

import math

import numpy as np

from laneweave.geometry.jit import compile_kernel
from laneweave.model.arrays import Floats


@compile_kernel
def resample_and_smooth(points_m: Floats, step_m: float, sigma_m: float) -> Floats:
    """Return an (N, 3) polyline with vertices about ``step_m`` apart, Gaussian-smoothed with fixed endpoints."""
    arc_m = np.zeros(len(points_m))
    for row in range(1, len(points_m)):
        step_x_m = points_m[row, 0] - points_m[row - 1, 0]
        arc_m[row] = arc_m[row - 1] + math.hypot(step_x_m, points_m[row, 1] - points_m[row - 1, 1])
    last = max(1, round(arc_m[-1] / step_m))
    chord_m = np.empty((last + 1, 3))
    residuals_m = np.zeros((2 * last, 3))
    segment = 0
    for row in range(last + 1):
        query_m = arc_m[-1] * row / last
        while segment < len(points_m) - 2 and arc_m[segment + 1] <= query_m:
            segment += 1
        fraction = (query_m - arc_m[segment]) / max(arc_m[segment + 1] - arc_m[segment], 1e-12)
        for axis in range(3):
            chord_m[row, axis] = points_m[0, axis] + (points_m[-1, axis] - points_m[0, axis]) * row / last
            if 0 < row < last:
                value_m = points_m[segment, axis] + fraction * (points_m[segment + 1, axis] - points_m[segment, axis])
                # Residuals from the chord continue as an odd periodic sequence, so smoothing keeps both endpoints.
                residuals_m[row, axis] = value_m - chord_m[row, axis]
                residuals_m[2 * last - row, axis] = -residuals_m[row, axis]
    sigma = sigma_m / step_m
    radius = math.ceil(4 * sigma)
    total_weight = 0.0
    for shift in range(-radius, radius + 1):
        total_weight += math.exp(-0.5 * (shift / sigma) ** 2)
    for shift in range(-radius, radius + 1):
        weight = math.exp(-0.5 * (shift / sigma) ** 2) / total_weight
        for row in range(1, last):
            for axis in range(3):
                chord_m[row, axis] += weight * residuals_m[(row + shift) % (2 * last), axis]
    return chord_m
