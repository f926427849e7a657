"""Selecting the frames that go into a prompt."""

import math

import numpy as np

from laneweave.association.visibility import (
    CORRELATION_RADIUS_M,
    compute_observation_weight,
    compute_window_margin_m,
    transform_to_ego,
)
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.model.arrays import Floats, Ints

MIN_FRAME_GAIN = 1e-3


def subsample_frames(frames: Records, spacing_m: float) -> Ints:
    """Return the index of one frame for every ``spacing_m`` along each drive, like the paper's crops. 0 keeps all."""
    if not spacing_m:
        return np.arange(len(frames))
    is_drive_start = np.diff(frames["drive"], prepend=-1) != 0
    steps_m = np.hypot(np.diff(frames["x"], prepend=0.0), np.diff(frames["y"], prepend=0.0))
    odometry_m = np.where(is_drive_start, 0.0, steps_m).cumsum()
    # Rounding to the nearest interval keeps all frames that already have this spacing to within a few metres.
    intervals = np.rint((odometry_m - np.maximum.accumulate(odometry_m * is_drive_start)) / spacing_m)
    return np.flatnonzero(is_drive_start | (np.diff(intervals, prepend=0.0) != 0))


def select_frames(frames: Records, query_points_m: Floats, max_count: int) -> Ints:
    """Return up to ``max_count`` frame indices by descending marginal gain (greedy submodular maximization).

    The objective is the sum, over the (P, 2) query points, of the square root of their total observation weight.
    """
    weights = np.zeros((len(frames), len(query_points_m)))
    discounts = np.ones(len(frames))
    selected = np.empty(max_count, np.int64)
    count = _run_greedy_selection(frames, np.ascontiguousarray(query_points_m), weights, discounts, selected)
    return selected[:count]


@compile_kernel
def _run_greedy_selection(
    frames: Records, query_points_m: Floats, weights: Floats, discounts: Floats, selected: Ints
) -> int:
    """Fill ``selected`` and return the count. (F, P) zero ``weights`` and (F,) unit ``discounts`` are work arrays."""
    for f in range(len(frames)):
        for p in range(len(query_points_m)):
            ego_x_m, ego_y_m = transform_to_ego(frames[f], query_points_m[p, 0], query_points_m[p, 1])
            if compute_window_margin_m(frames[f], ego_x_m, ego_y_m) > -1.0:
                weights[f, p] = compute_observation_weight(frames[f], ego_x_m, ego_y_m)
    total_weights = np.zeros(len(query_points_m))
    for rank in range(len(selected)):
        best = -1
        best_gain = MIN_FRAME_GAIN
        for f in range(len(frames)):
            gain = 0.0
            for p in range(len(query_points_m)):
                gain += math.sqrt(total_weights[p] + discounts[f] * weights[f, p]) - math.sqrt(total_weights[p])
            if gain > best_gain + 1e-9:
                best = f
                best_gain = gain
        if best < 0:
            return rank
        for p in range(len(query_points_m)):
            total_weights[p] += discounts[best] * weights[best, p]
        # Nearby frames of one drive have correlated errors.
        for f in range(len(frames)):
            if frames[f].drive == frames[best].drive:
                distance_m = math.sqrt((frames[f].x - frames[best].x) ** 2 + (frames[f].y - frames[best].y) ** 2)
                discounts[f] = min(discounts[f], 0.05 + distance_m / (1.5 * CORRELATION_RADIUS_M))
        selected[rank] = best
        discounts[best] = 0.0
    return len(selected)
