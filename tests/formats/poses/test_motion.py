"""Yaws estimated from positions must match those of a simulated vehicle."""

import numpy as np
import pytest
from formats.poses.trajectories import MANOEUVRES, Segment, compute_errors_deg, simulate_track

from laneweave.formats.poses.motion import estimate_yaws_rad


@pytest.mark.parametrize("name", MANOEUVRES)
@pytest.mark.parametrize(("rate_hz", "noise_m", "max_error_deg"), [(10, 0, 1), (1, 0, 7), (10, 0.03, 7), (1, 0.3, 25)])
def test_yaws_match_the_manoeuvre(name, rate_hz, noise_m, max_error_deg):
    track = simulate_track(MANOEUVRES[name], rate_hz)
    xy_m = track.xy_m + np.random.default_rng(0).normal(0, noise_m, track.xy_m.shape)
    errors_deg = compute_errors_deg(estimate_yaws_rad(track.times_s, xy_m), track.yaws_rad)
    assert errors_deg.max() < max_error_deg
    assert np.median(errors_deg) < max_error_deg / 2


@pytest.mark.parametrize("seed", range(5))
def test_drift_at_a_standstill_gives_no_yaw(seed):
    xy_m = np.random.default_rng(seed).normal(0, 0.3, (300, 2)).cumsum(axis=0)
    assert estimate_yaws_rad(np.arange(300.0), xy_m) is None


@pytest.mark.parametrize(
    ("rows", "offset_m"), [(5, 60), (40, 8), (slice(30, 45), 4)], ids=["moving", "stopped", "step"]
)
def test_position_outlier_does_not_rotate_the_vehicle(rows, offset_m):
    track = simulate_track([Segment(12, 8), Segment(50, 0), Segment(12, 8)], 1)
    track.xy_m[rows] += offset_m * np.array([-np.sin(2.5), np.cos(2.5)])
    assert compute_errors_deg(estimate_yaws_rad(track.times_s, track.xy_m), track.yaws_rad).max() < 1


def test_repeated_fixes_take_the_yaw_of_their_first():
    track = simulate_track(MANOEUVRES["corner"], 1)
    yaws_rad = estimate_yaws_rad(np.arange(10 * len(track.xy_m)) / 10, track.xy_m.repeat(10, axis=0))
    assert compute_errors_deg(yaws_rad, track.yaws_rad.repeat(10)).max() < 5


@pytest.mark.parametrize("x_m", [[0, 10], [0, 5, 10, 15, 20, 15, 10], [0, 5, 10, 15, 10, 5, 0], [0, 5, 10, 10, 10, 5]])
@pytest.mark.parametrize("interval_s", [0.5, 1])
def test_abrupt_reversal_keeps_the_yaw(x_m, interval_s):
    yaws_rad = estimate_yaws_rad(interval_s * np.arange(len(x_m)), np.column_stack((x_m, np.zeros(len(x_m)))))
    assert compute_errors_deg(yaws_rad, 0).max() < 1e-6


def test_opposite_direction_after_a_gap_is_not_reversing():
    x_m = np.concatenate((np.arange(0, 200, 10), np.arange(900, 800, -10)))
    times_s = np.concatenate((np.arange(20), 600 + np.arange(10))).astype(float)
    yaws_rad = estimate_yaws_rad(times_s, np.column_stack((x_m, np.zeros(30))))
    assert compute_errors_deg(yaws_rad, np.repeat([0, np.pi], [20, 10])).max() < 1e-6
