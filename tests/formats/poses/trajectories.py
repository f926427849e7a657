"""Trajectories of a kinematic bicycle model, whose true yaw is known."""

from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    duration_s: float
    speed_m_s: float
    curvature_per_m: float = 0.0


class Track(NamedTuple):
    times_s: np.ndarray
    xy_m: np.ndarray
    yaws_rad: np.ndarray


def simulate_track(segments, rate_hz):
    """Integrate at 100 Hz, changing the speed over 2 s."""
    speeds_m_s = np.concatenate([np.full(round(100 * item.duration_s), float(item.speed_m_s)) for item in segments])
    curvatures = np.concatenate([np.full(round(100 * item.duration_s), item.curvature_per_m) for item in segments])
    speeds_m_s = np.convolve(np.pad(speeds_m_s, 100, "edge"), np.ones(201) / 201, "valid")
    yaws_rad = 2.5 + np.cumsum(speeds_m_s * curvatures) / 100
    xy_m = np.cumsum(speeds_m_s[:, None] * np.column_stack((np.cos(yaws_rad), np.sin(yaws_rad))), axis=0) / 100
    rows = np.arange(0, len(xy_m), round(100 / rate_hz))
    return Track(rows / 100, xy_m[rows], yaws_rad[rows])


def compute_errors_deg(yaws_rad, expected_rad):
    return np.degrees(np.abs(np.angle(np.exp(1j * (yaws_rad - expected_rad)))))


MANOEUVRES = {
    "corner": [Segment(10, 6), Segment(5, 5, 0.06), Segment(10, 6)],
    "standing_start_and_end": [Segment(30, 0), Segment(15, 6), Segment(30, 0)],
    "traffic_light": [Segment(10, 6), Segment(60, 0), Segment(4, 4), Segment(6, 4, -0.06), Segment(8, 6)],
    "u_turn": [Segment(10, 6), Segment(8, 3, 0.13), Segment(10, 6)],
    "reverse": [Segment(15, 6), Segment(4, 0), Segment(12, -2), Segment(4, 0), Segment(10, 6)],
    "reversing_start": [Segment(10, 0), Segment(8, -2, 0.08), Segment(3, 0), Segment(20, 5)],
    "three_point_turn": [
        Segment(12, 5),
        Segment(5, 2, 0.11),
        Segment(3, 0),
        Segment(5, -2, -0.1),
        Segment(3, 0),
        Segment(5, 2, 0.1),
        Segment(12, 5),
    ],
}
