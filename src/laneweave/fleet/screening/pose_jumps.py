"""Detection of short runs of poses that leave a drive's trajectory and return to it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from laneweave.fleet.screening.motion import MAX_SPEED_M_S, is_smooth_trajectory
from laneweave.geometry.complex_plane import to_complex
from laneweave.model.arrays import Bools, Floats, Ints

MIN_JUMP_M = 2.0
MAX_ACCELERATION_M_S2 = 4.0
"""A step of duration t may deviate from the local velocity by this times t², in addition to ``MIN_JUMP_M``."""
MAX_RUN_FRAMES = 3
MAX_RUN_S = 2.0
"""A run is isolated if it is within either limit, or if it repeats one placeholder position."""
YAW_SCALE_M = 8.0
"""A yaw error counts as the displacement that it causes at this range."""

_MIN_FRAMES = 6
_MEDIAN_WINDOW = 7
_NOISE_FACTOR = 6.0
_MAX_BREAKS_PER_RUN = 24
_MIN_END_JUMP_M = 10.0


def find_pose_jumps(site_from_ego: Floats, times_s: Floats | None) -> Bools:
    """Return an (F,) mask of the frames with an isolated jump in position, height or yaw.

    Args:
        site_from_ego: (F, 4, 4), in time order.
        times_s: (F,), or ``None`` if the drive has no timestamps.
    """
    is_jump = np.zeros(len(site_from_ego), dtype=bool)
    states_m = np.hstack((site_from_ego[:, :3, 3], YAW_SCALE_M * site_from_ego[:, :2, 0]))
    steps_m = np.diff(states_m, axis=0)
    if len(states_m) < _MIN_FRAMES or np.abs(np.diff(steps_m, axis=0)).max() < MIN_JUMP_M / 2:
        return is_jump
    if times_s is not None and np.median(np.hypot(*steps_m.T[:2]) - MAX_SPEED_M_S * np.diff(times_s)) > 0:
        times_s = None
    if times_s is None and not is_smooth_trajectory(to_complex(states_m)):
        return is_jump
    residuals_m, thresholds_m = _measure_residuals(steps_m, times_s)
    sizes_m = np.linalg.norm(residuals_m, axis=1)
    breaks = np.flatnonzero(sizes_m > thresholds_m)
    for run in _pair_breaks(breaks, residuals_m):
        # A run between two jumps has a break at each end too, but the shorter runs have taken them.
        if not is_jump[[run.start - 1, run.stop]].any() and _is_isolated(states_m, times_s, run):
            is_jump[run] |= _measure_detour_m(states_m, run) > thresholds_m[run.start - 1]
    # A run at either end of the drive has only one break, so it needs stronger evidence.
    for step in breaks[sizes_m[breaks] > np.maximum(2 * thresholds_m[breaks], _MIN_END_JUMP_M)].tolist():
        run = slice(0, step + 1) if 2 * step < len(steps_m) else slice(step + 1, len(states_m))
        if not is_jump[step : step + 2].any() and _is_isolated(states_m, times_s, run):
            # Without timestamps, a long step may be a pause in the recording.
            is_jump[run] |= times_s is not None or not states_m[run, :2].any()
    return is_jump if 3 * is_jump.sum() <= len(is_jump) else np.zeros_like(is_jump)


def _pair_breaks(breaks: Ints, residuals_m: Floats) -> list[slice]:
    """Return, shortest first, the runs of frames between a break and the next one that undoes it."""
    sizes_m = np.linalg.norm(residuals_m[breaks], axis=1)
    sums_after_m = np.cumsum(residuals_m, axis=0)[breaks]
    sums_before_m = sums_after_m - residuals_m[breaks]
    runs = []
    for entry in range(len(breaks)):
        exits = slice(entry + 1, entry + _MAX_BREAKS_PER_RUN)
        net_residuals_m = np.linalg.norm(sums_after_m[exits] - sums_before_m[entry], axis=1)
        closing_breaks = breaks[exits][net_residuals_m < np.minimum(sizes_m[exits], sizes_m[entry]) / 2]
        if len(closing_breaks):
            runs.append(slice(int(breaks[entry]) + 1, int(closing_breaks[0]) + 1))
    return sorted(runs, key=lambda run: run.stop - run.start)


def _measure_residuals(steps_m: Floats, times_s: Floats | None) -> tuple[Floats, Floats]:
    """Return each step's (N, 5) deviation from the local median velocity, and the (N,) limit of its norm."""
    durations = np.ones(len(steps_m)) if times_s is None else np.maximum(np.diff(times_s), 1e-9)
    velocities = np.pad(steps_m / durations[:, None], ((_MEDIAN_WINDOW // 2,), (0,)), mode="reflect")
    windows = np.sort(sliding_window_view(velocities, _MEDIAN_WINDOW, axis=0), axis=-1)
    expected_steps_m = windows[..., _MEDIAN_WINDOW // 2] * durations[:, None]
    residuals_m = steps_m - expected_steps_m
    noise_m = np.median(np.linalg.norm(residuals_m, axis=1))
    thresholds_m = np.maximum(np.linalg.norm(expected_steps_m, axis=1) / 2, max(_NOISE_FACTOR * noise_m, MIN_JUMP_M))
    if times_s is None:
        return residuals_m, 2 * thresholds_m
    return residuals_m, np.maximum(thresholds_m, MIN_JUMP_M + MAX_ACCELERATION_M_S2 * durations**2)


def _is_isolated(states_m: Floats, times_s: Floats | None, run: slice) -> bool:
    frame_count = run.stop - run.start
    if 4 * frame_count > len(states_m):
        return False
    is_brief = times_s is not None and times_s[run.stop - 1] - times_s[run.start] < MAX_RUN_S
    if frame_count <= MAX_RUN_FRAMES or is_brief:
        return True
    positions_m = states_m[run, :2]
    return bool((positions_m[0] == positions_m[-1]).all() and (positions_m == positions_m[0]).all())


def _measure_detour_m(states_m: Floats, run: slice) -> Floats:
    """Return the distance of each state in ``run`` from the segment between the states before and after it.

    A frame with only an inexact timestamp lies on that segment.
    """
    offsets_m = states_m[run] - states_m[run.start - 1]
    chord_m = states_m[run.stop] - states_m[run.start - 1]
    fractions = np.clip(offsets_m @ chord_m / max(chord_m @ chord_m, 1e-12), 0, 1)
    return np.linalg.norm(offsets_m - fractions[:, None] * chord_m, axis=1)
