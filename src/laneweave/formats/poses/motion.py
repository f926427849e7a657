"""The vehicle's yaw from the positions of a track that has no heading.

The direction of travel is the yaw only while the vehicle moves forwards. So the track is divided into runs of
continuous motion, each run is assigned a gear, and the yaw is interpolated over the distance travelled, which holds it
constant at a standstill. Positions and velocities are complex numbers, x + iy.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.model.arrays import Floats

_Complexes = NDArray[np.complex128]

# The position of a stationary receiver drifts more slowly than this.
MIN_SPEED_M_S = 0.4
MIN_RUN_M = 1.0
# A shorter run may be a position error, so it must continue the vehicle's axis.
CONFIDENT_RUN_M = 15.0
MAX_CURVATURE_PER_M = 0.25
MAX_ACCELERATION_M_S2 = 10.0
# A vehicle cannot turn around in a smaller circle, so opposite directions within this distance mean a change of gear.
TURNING_DIAMETER_M = 10.0
MAX_REVERSE_M = 300.0

_DIRECTION_TOLERANCE_RAD = 0.35
_REVERSAL_RAD = np.radians(120)
_TARGET_SPEED_NOISE_M_S = 0.1
_MAX_TIME_WINDOW_S = 3.0
_MAX_SMOOTHING_RADIUS_M = 8.0
# A curvature well below this is taken to be noise.
_MIN_CURVATURE_PER_M = 0.02
_MIN_GAP_S = 5.0


class _Motion(NamedTuple):
    """The smoothed track at each of N fixes."""

    positions_m: _Complexes
    velocities_m_s: _Complexes
    speed_noise_m_s: float


class _Run(NamedTuple):
    """The fixes from ``first`` to ``last`` inclusive, between which the vehicle moves continuously in one gear."""

    first: int
    last: int
    length_m: float


def estimate_yaws_rad(times_s: Floats, xy_m: Floats) -> Floats | None:
    """Return (N,) yaws for (N,) sorted times and (N, 2) positions, or ``None`` if the vehicle never evidently moves."""
    positions_m = (xy_m - xy_m[0]) @ np.array([1, 1j])
    # A logger that is faster than its receiver repeats each fix.
    is_new = np.concatenate(([True], np.diff(positions_m) != 0))
    is_new[is_new] = np.concatenate(([True], np.diff(times_s[is_new]) > 0))
    times_s = times_s[is_new]
    positions_m = positions_m[is_new]
    if len(times_s) < 2:
        return None
    noise_m = _estimate_noise_m(times_s, positions_m)
    motion = _estimate_motion(times_s, _remove_spikes(times_s, positions_m, noise_m), noise_m)
    runs = _select_runs(_find_runs(motion), motion, noise_m)
    if not runs:
        return None
    gears = np.zeros(len(times_s))
    for run, gear in zip(runs, _assign_gears(runs, motion), strict=True):
        gears[run.first : run.last + 1] = gear
    odometer_m = _compute_odometer_m(runs, motion)
    is_moving = gears != 0
    yaws_rad = np.unwrap(np.angle(gears * motion.velocities_m_s)[is_moving])
    # The noise of a yaw falls with the radius and its bias in a curve grows, so the best radius grows sublinearly.
    radius_m = min(14 * np.sqrt(noise_m), _MAX_SMOOTHING_RADIUS_M)
    return _smooth_yaws(odometer_m, odometer_m[is_moving], yaws_rad, radius_m)[np.cumsum(is_new) - 1]


def _compute_odometer_m(runs: list[_Run], motion: _Motion) -> Floats:
    """Return the (N,) distance travelled, without the drift at a standstill."""
    steps_m = np.zeros(len(motion.positions_m) - 1)
    speeds_m_s = abs(motion.velocities_m_s)
    for run in runs:
        steps_m[run.first : run.last] = abs(np.diff(motion.positions_m[run.first : run.last + 1]))
    for before, after in pairwise(runs):
        rows = slice(before.last, after.first)
        distance_m, _ = _measure_transition(before, after, motion)
        # Spreading the distance evenly would rotate a vehicle that stands between the two runs.
        weights = np.minimum(speeds_m_s[:-1][rows], speeds_m_s[1:][rows]) ** 4 + 1e-12
        steps_m[rows] = (distance_m + 1e-3) * weights / weights.sum()
    return np.concatenate(([0], np.cumsum(steps_m)))


def _smooth_yaws(queries_m: Floats, odometer_m: Floats, yaws_rad: Floats, radius_m: float) -> Floats:
    """Return the mean of the unwrapped ``yaws_rad`` at ``odometer_m`` within ``radius_m`` of each query."""
    starts_m = np.maximum(queries_m - radius_m, odometer_m[0])
    ends_m = np.minimum(queries_m + radius_m, odometer_m[-1])
    offsets = np.linspace(-1, 1, 15)[:, None]
    centers_m = (starts_m + ends_m) / 2
    half_widths_m = (ends_m - starts_m) / 2
    samples_rad = np.interp(centers_m + offsets * half_widths_m, odometer_m, yaws_rad)
    # At the ends of the track the window is one-sided. A curve is extrapolated there, as far as it exceeds the noise.
    slopes_rad = (offsets * samples_rad).sum(axis=0) / (offsets**2).sum()
    gains = slopes_rad**2 / (slopes_rad**2 + (_MIN_CURVATURE_PER_M * radius_m) ** 2 + 1e-12)
    return samples_rad.mean(axis=0) + gains * slopes_rad * (queries_m - centers_m) / (half_widths_m + 1e-9)


def _interpolate_neighbors(times_s: Floats, positions_m: _Complexes) -> _Complexes:
    """Return for each of the N - 2 inner fixes the position between its two neighbours at its time."""
    fractions = (times_s[1:-1] - times_s[:-2]) / (times_s[2:] - times_s[:-2])
    return positions_m[:-2] + fractions * (positions_m[2:] - positions_m[:-2])


def _estimate_noise_m(times_s: Floats, positions_m: _Complexes) -> float:
    """Estimate the white noise on each axis from third differences, to which constant acceleration adds nothing."""
    if len(times_s) < 8:
        return 0.0
    differences_m = np.diff(positions_m[1:-1] - _interpolate_neighbors(times_s, positions_m))
    # For unit noise each axis has the variance 5, and the median of a Rayleigh distribution is 1.177 sigma.
    return float(np.median(abs(differences_m))) / (1.177 * np.sqrt(5))


def _remove_spikes(times_s: Floats, positions_m: _Complexes, noise_m: float) -> _Complexes:
    """Replace each single fix that no vehicle could have reached, so that it does not rotate its neighbours."""
    expected_m = _interpolate_neighbors(times_s, positions_m)
    residuals_m = abs(positions_m[1:-1] - expected_m)
    intervals_s = np.diff(times_s)
    limits_m = MAX_ACCELERATION_M_S2 / 2 * intervals_s[:-1] * intervals_s[1:] + 6 * noise_m + 0.1
    padded_m = np.pad(residuals_m, 1)
    is_spike = (residuals_m > limits_m) & (residuals_m > 1.5 * np.maximum(padded_m[:-2], padded_m[2:]))
    # Both neighbours of a spike have half its residual. A reversal has no such neighbours.
    is_spike &= np.maximum(padded_m[:-2], padded_m[2:]) > 0.25 * residuals_m
    cleaned_m = positions_m.copy()
    cleaned_m[1:-1][is_spike] = expected_m[is_spike]
    return cleaned_m


def _estimate_motion(times_s: Floats, positions_m: _Complexes, noise_m: float) -> _Motion:
    """Differentiate a moving average that is as wide as the noise requires, and that spans no gap in time."""
    intervals_s = np.diff(times_s)
    interval_s = float(np.median(intervals_s))
    half_width = int(min(noise_m / _TARGET_SPEED_NOISE_M_S, _MAX_TIME_WINDOW_S) / (2 * interval_s))
    smoothed_m = positions_m.copy()
    velocities_m_s = np.zeros_like(positions_m)
    gap_ends = np.flatnonzero(intervals_s > max(_MIN_GAP_S, 5 * interval_s)) + 1
    for start, stop in pairwise((0, *gap_ends, len(times_s))):
        if stop - start > 1:
            rows = slice(start, stop)
            width = min(half_width, (stop - start - 1) // 2)
            smoothed_m[rows] = _compute_moving_average(positions_m[rows], width)
            mean_times_s = _compute_moving_average(times_s[rows] - times_s[start], width)
            edge_order = 2 if stop - start > 2 and not width else 1
            velocities_m_s[rows] = np.gradient(smoothed_m[rows], mean_times_s, edge_order=edge_order)  # type: ignore[call-overload]
    return _Motion(smoothed_m, velocities_m_s, noise_m / ((2 * half_width + 1) * interval_s))


def _compute_moving_average[T: (np.float64, np.complex128)](values: NDArray[T], half_width: int) -> NDArray[T]:
    """Average over ``half_width`` entries on each side, or as many as there are."""
    if not half_width:
        return values
    indices = np.arange(len(values))
    starts = np.maximum(indices - half_width, 0)
    stops = np.minimum(indices + half_width + 1, len(values))
    sums = np.concatenate(([0], np.cumsum(values)))
    return (sums[stops] - sums[starts]) / (stops - starts)


def _find_runs(motion: _Motion) -> list[_Run]:
    """Return the maximal runs in which the speed exceeds the noise, and the direction turns as a vehicle's can."""
    velocities_m_s = motion.velocities_m_s
    speeds_m_s = np.minimum(abs(velocities_m_s[:-1]), abs(velocities_m_s[1:]))
    steps_m = abs(np.diff(motion.positions_m))
    turns_rad = abs(np.angle(velocities_m_s[1:] * velocities_m_s[:-1].conj()))
    is_linked = speeds_m_s > MIN_SPEED_M_S + 2 * motion.speed_noise_m_s
    noise_rad = 3 * motion.speed_noise_m_s / np.maximum(speeds_m_s, MIN_SPEED_M_S)
    max_turns_rad = MAX_CURVATURE_PER_M * steps_m + _DIRECTION_TOLERANCE_RAD + noise_rad
    is_linked &= turns_rad < np.minimum(max_turns_rad, _REVERSAL_RAD)
    bounds = np.flatnonzero(np.diff(is_linked, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [_Run(first, last, float(steps_m[first:last].sum())) for first, last in bounds]


def _measure_transition(before: _Run, after: _Run, motion: _Motion) -> tuple[float, float]:
    """Return the distance in metres between two runs, and the change of direction from 0 to pi."""
    distance_m = abs(motion.positions_m[after.first] - motion.positions_m[before.last])
    turn_rad = abs(np.angle(motion.velocities_m_s[after.first] * motion.velocities_m_s[before.last].conj()))
    return float(distance_m), float(turn_rad)


def _select_runs(runs: list[_Run], motion: _Motion, noise_m: float) -> list[_Run]:
    """Keep the long runs, and the short ones that continue the axis of an adjacent accepted run."""
    runs = [run for run in runs if run.length_m > MIN_RUN_M + 12 * noise_m]
    longest_m = max((run.length_m for run in runs), default=0.0)
    if longest_m < 3 * MIN_RUN_M + 24 * noise_m:
        return []
    accepted = {run for run in runs if run.length_m >= min(CONFIDENT_RUN_M + 12 * noise_m, longest_m)}
    for ordered_runs in (runs, runs[::-1]):
        neighbor = None
        for run in ordered_runs:
            if run not in accepted and neighbor is not None:
                distance_m, turn_rad = _measure_transition(min(neighbor, run), max(neighbor, run), motion)
                unexplained_m = max(distance_m - 12 * noise_m - CONFIDENT_RUN_M / 3, 0)
                if min(turn_rad, np.pi - turn_rad) < 2 * _DIRECTION_TOLERANCE_RAD + MAX_CURVATURE_PER_M * unexplained_m:
                    accepted.add(run)
            neighbor = run if run in accepted else neighbor
    return sorted(accepted)


def _assign_gears(runs: list[_Run], motion: _Motion) -> list[int]:
    """Return 1 (forward) or -1 (reverse) per run, by the Viterbi algorithm.

    The cost is the distance in reverse, weighted by speed, plus ``MAX_REVERSE_M`` for each turn on the spot.
    """
    costs = np.zeros(2)
    predecessors = []
    for index, run in enumerate(runs):
        transition_costs = np.zeros((2, 2))
        if index:
            distance_m, turn_rad = _measure_transition(runs[index - 1], run, motion)
            is_known = distance_m < TURNING_DIAMETER_M and not np.pi - _REVERSAL_RAD < turn_rad < _REVERSAL_RAD
            transition_costs = is_known * MAX_REVERSE_M * (np.eye(2) if turn_rad > np.pi / 2 else 1 - np.eye(2))
        totals = costs[:, None] + transition_costs
        predecessors.append(totals.argmin(axis=0))
        speed_m_s = abs(motion.velocities_m_s[run.first : run.last + 1]).mean()
        # On a tie, the drive starts forwards.
        reverse_cost = run.length_m * (1 + speed_m_s / 10) * (1.0 if index else 1.1)
        costs = totals.min(axis=0) + np.array([0, reverse_cost])
    states = [int(costs.argmin())]
    for choices in predecessors[:0:-1]:
        states.append(int(choices[states[-1]]))
    return [1 - 2 * state for state in states[::-1]]
