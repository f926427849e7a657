"""A vehicle moves along its heading, so sideslip in its poses reveals the drift of their position error.

All functions take (F, 4, 4) poses in chronological order.
"""

from typing import NamedTuple

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.pose import compute_yaws_rad

CORRELATION_TIME_S = 300.0
"""Of a GNSS receiver's position error, which is modelled as a Gauss-Markov process."""
MIN_JUMP_M = 1.5
MIN_FRAME_COUNT = 12
MIN_EVIDENT_ERROR_M = 0.8
"""Survey-grade poses have less sideslip than this error implies."""
MAX_EVIDENT_ERROR_M = 5.0
HEADING_BIAS_STD_RAD = 0.012
REAR_AXLE_OFFSET_STD_M = 0.7
MAX_HEADING_NOISE_RATIO = 0.5
"""If noise in the heading explains more of the sideslip than this, the positions may be the better measurement."""


class Drift(NamedTuple):
    """What the sideslip of a segment shows."""

    accuracy_m: float
    """The implied standard deviation of the position error, or NaN if the sideslip is normal."""
    shifts_m: Floats
    """(F, 2) translations with zero mean that remove the lateral drift. All zero if the heading is too noisy."""


def estimate_drift(poses: Floats, times_s: Floats) -> Drift:
    """Estimate the drift from the uncorrelated part of the sideslip, which no real manoeuvre produces."""
    no_shifts_m = np.zeros((len(poses), 2))
    if len(poses) < MIN_FRAME_COUNT:
        return Drift(np.nan, no_shifts_m)
    steps_m, headings, rotations_rad = _decompose_steps(poses)
    noise_m = _estimate_white_noise(steps_m.imag)
    accuracy_m = noise_m * np.sqrt(CORRELATION_TIME_S / 2 / max(np.median(np.diff(times_s)), 0.1))
    if accuracy_m < MIN_EVIDENT_ERROR_M:
        return Drift(np.nan, no_shifts_m)
    accuracy_m = min(accuracy_m, MAX_EVIDENT_ERROR_M)
    # White heading noise that gives rotations with the deviation s turns the mean heading of a step by about s / 2.
    heading_noise_m = _estimate_white_noise(rotations_rad) / 2 * np.median(np.abs(steps_m))
    if heading_noise_m > MAX_HEADING_NOISE_RATIO * noise_m:
        return Drift(np.nan, no_shifts_m)

    # Ridge regression: a heading bias gives sideslip per metre, and an origin ahead of the rear axle per radian.
    regressors = np.column_stack((steps_m.real * HEADING_BIAS_STD_RAD, rotations_rad * REAR_AXLE_OFFSET_STD_M))
    coefficients = np.linalg.solve(regressors.T @ regressors + noise_m**2 * np.eye(2), regressors.T @ steps_m.imag)
    errors_m = np.append(0, ((steps_m.imag - regressors @ coefficients) * 1j * headings).cumsum())
    shifts_m = errors_m.mean() - errors_m
    return Drift(accuracy_m, np.column_stack((shifts_m.real, shifts_m.imag)))


def find_jumps_m(poses: Floats) -> Floats:
    """Return the size of each of the F - 1 steps that is too far sideways for a vehicle, and 0 for the others."""
    sideslips_m = np.abs(_decompose_steps(poses)[0].imag)
    return sideslips_m * (sideslips_m > max(MIN_JUMP_M, 8 * np.median(sideslips_m)))


def _decompose_steps(poses: Floats) -> tuple[np.ndarray, np.ndarray, Floats]:
    """Return each step as longitudinal + lateral * 1j, its mean heading as a complex unit, and its rotation."""
    yaws_rad = np.unwrap(compute_yaws_rad(poses))
    headings = np.exp(0.5j * (yaws_rad[1:] + yaws_rad[:-1]))
    return (np.diff(poses[:, :2, 3], axis=0) @ (1, 1j)) / headings, headings, np.diff(yaws_rad)


def _estimate_white_noise(values: Floats) -> float:
    """Return a robust standard deviation of the uncorrelated part of ``values``."""
    return float(1.48 * np.median(np.abs(np.diff(values))) / np.sqrt(2))
