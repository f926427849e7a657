"""The parameters of a simulated detector, and their random distribution."""

import math
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import numpy as np

from laneweave.model import Window
from laneweave.runtime.errors import InputError

MAX_WINDOW_M = 150.0
MAX_HEIGHT_DIFFERENCE_M = 3.0
"""A line further than this above or below the vehicle's plane is on another road level, and is not detected."""

_MAX_PARAMETER = 1000.0
_PARAMETER_RANGES = {
    "rate_hz": (0.01, 50),
    "queries": (0, 200),
    "points_per_line": (4, 200),
    "memory_m": (0.1, _MAX_PARAMETER),
    "unevenness": (0, 2),
    "occluders": (0, 50),
    **dict.fromkeys(("bridging", "confidence", "score_shift"), (-100, 100)),
    **dict.fromkeys(("range_growth", "flicker", "confusion", "occlusion_cut", "attribute_error"), (0, 1)),
    **dict.fromkeys(("score_ceiling", "min_score", "edge_pull"), (0, 1)),
}


@dataclass(frozen=True)
class Detector:
    """The output format and error model of a detector. The defaults describe a mid-range surround-camera network.

    Errors are standard deviations at a range of about 15 m. Confidence is in log-odds.
    """

    window: Window = Window(-30.0, 30.0, -15.0, 15.0)  # noqa: RUF009
    rate_hz: float = 2.0
    frame_spacing_m: float = 0.0
    """If not 0, only one frame is reported per this distance of travel."""

    ground_error_m: float = 0.22
    """Position error that is fixed in the site frame: identical in every frame of every drive."""
    line_error_m: float = 0.22
    """Position error of each line, which drifts as the vehicle moves."""
    view_error_m: float = 0.21
    """Stretch, rotation and bend of an entire frame, as caused by a wrong estimate of the road's slope."""
    bias_m: float = 0.05
    """The same distortions, constant in the ego frame."""
    end_error_m: float = 1.2
    """Longitudinal error of a line's endpoints."""
    edge_pull: float = 0.5
    """Probability that a line ending just inside the window extends to its edge. It decays over about 7 m."""
    swing_m: float = 0.6
    """Heavy-tailed lateral error of a line's last metres. It is largest where the line points sideways."""
    crossing_error_m: float = 0.45
    """Additional error in a crossing's position and size."""
    rounding_m: float = 1.1
    """Smoothing length that rounds corners."""
    jitter_m: float = 0.016
    """Independent error of each point."""
    range_growth: float = 0.42
    """Fraction of the error at 15 m that is due to range."""
    side_weight: float = 2.0
    """Weight of y² relative to x² in the range."""
    memory_m: float = 6.0
    """Correlation length of the drifting errors, in distance travelled."""
    flicker: float = 0.22
    """Fraction of the drifting errors' standard deviation that is independent between frames."""
    unevenness: float = 0.4
    """Standard deviation of the logarithm of all errors between locations, lines and drives."""

    bridging: float = -0.8
    """Bias, similar to log-odds, towards continuing a line across a side road, a bay or a gap."""
    slips_per_km: float = 12.0
    """Density of locations that can cause a false gap, detour, side road or opening."""
    phantoms_per_km: float = 16.0
    """Density of locations that can cause a false line."""
    phantom_loss: float = 6.0
    """Confidence penalty of a false line."""
    duplicate_loss: float = 8.8
    """Confidence penalty of a duplicate detection of a line."""
    confusion: float = 0.004
    """Fraction of dividers and boundaries that are classified as each other."""
    occluders: int = 3
    """Number of other vehicles that block the view."""
    occlusion_cut: float = 0.05
    """Fraction of lines that stop at an occluder. The others are extrapolated behind it."""
    reach: float = 2.3
    """Median range at which a line is no longer detected, as a multiple of ``range_m``."""

    confidence: float = 3.6
    range_loss: float = 1.0
    """Confidence penalty per 10 m of range."""
    salience_spread: float = 1.5
    """Standard deviation of a line's persistent confidence offset."""
    score_noise: float = 1.6
    score_honesty: float = 1.5
    """Confidence penalty for a line whose errors are e times as large."""
    score_ceiling: float = 0.99
    score_gain: float = 1.0
    score_shift: float = 0.0
    """A score is ``score_ceiling * sigmoid(score_gain * (confidence - score_shift))``."""
    min_score: float = 0.3
    queries: int = 0
    """If not 0, low-confidence duplicates fill each frame up to at most this many lines."""
    reports_scores: bool = True

    points_per_line: int = 20
    point_spacing_m: float = 0.0
    """If not 0, it overrides ``points_per_line``."""
    closes_cut_crossings: bool = True
    reports_heights: bool = True
    """Heights and attributes are reported only where the ground truth has them."""
    reports_attributes: bool = True
    attribute_error: float = 0.1

    @property
    def range_m(self) -> float:
        """The distance to the farthest side of the window."""
        return max(-self.window.x_min_m, self.window.x_max_m, -self.window.y_min_m, self.window.y_max_m)

    def __post_init__(self) -> None:
        if not isinstance(self.window, Window) or self.range_m > MAX_WINDOW_M:
            raise InputError(
                f"window (--window) must be a Window within {MAX_WINDOW_M:.0f} m of the vehicle, got {self.window}"
            )
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            low, high = _PARAMETER_RANGES.get(field.name, (0, _MAX_PARAMETER))
            label = "rate_hz (--rate)" if field.name == "rate_hz" else field.name
            if not low <= value <= high:
                raise InputError(f"{label} must be from {low:g} to {high:g}, got {value}")
            if field.type is int and not isinstance(value, Integral):
                raise InputError(f"{label} must be an integer, got {value}")


def sample_detector(rng: np.random.Generator) -> Detector:
    """Draw a random detector, from nearly perfect to clearly worse than the default."""
    return Detector(**_sample_coverage(rng), **_sample_errors(rng), **_sample_scoring(rng), **_sample_format(rng))


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _sample_coverage(rng: np.random.Generator) -> dict[str, Any]:
    longitudinal_m = rng.uniform(20, 60)
    lateral_m = rng.uniform(10, 30)
    probabilities, windows = zip(
        (0.52, Window(-30, 30, -15, 15)),
        (0.13, Window(-50, 50, -25, 25)),
        (0.14, Window(rng.uniform(0, 4), longitudinal_m + 10, -lateral_m, lateral_m, rng.uniform(50, 130))),
        (0.08, Window(rng.uniform(0, 4), longitudinal_m + 10, -lateral_m * 0.8, lateral_m * 0.8)),
        (0.07, Window(-longitudinal_m, longitudinal_m, -lateral_m, lateral_m)),
        (0.06, Window(-longitudinal_m * rng.uniform(0.2, 0.8), longitudinal_m, -lateral_m, lateral_m)),
        strict=True,
    )
    window = windows[rng.choice(len(windows), p=probabilities)]
    rate_hz = float(rng.choice((1, 2, 2.5, 5, 10), p=(0.07, 0.65, 0.08, 0.1, 0.1)))
    spacing_m = min(rng.uniform(5, 20), 15.0) if rng.random() < 0.17 else 0.0
    return {
        "window": window,
        "rate_hz": 10.0 if spacing_m else rate_hz,
        "frame_spacing_m": spacing_m,
        "reach": rng.uniform(0.8, 1.4) if rng.random() < 0.15 else rng.uniform(1.7, 4),
        "occluders": int(rng.integers(0, 8)),
        "occlusion_cut": rng.uniform(0.3, 1) if rng.random() < 0.15 else rng.uniform(0, 0.1),
    }


def _sample_errors(rng: np.random.Generator) -> dict[str, Any]:
    """Draw one scale that all errors share, then an independent factor for each."""
    default = Detector()
    log_scale = rng.uniform(-2.3, -0.7) if rng.random() < 0.12 else rng.triangular(-1.0, -0.1, 0.65)
    scale = math.exp(log_scale)
    return {
        "ground_error_m": default.ground_error_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "line_error_m": default.line_error_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "view_error_m": default.view_error_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "bias_m": default.bias_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "end_error_m": default.end_error_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "crossing_error_m": default.crossing_error_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "rounding_m": default.rounding_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "swing_m": default.swing_m * scale * _sample_log_uniform(rng, 0.5, 1.8),
        "confusion": _sample_log_uniform(rng, 0.001, 0.03) * scale,
        "slips_per_km": default.slips_per_km * scale * _sample_log_uniform(rng, 0.3, 2.5),
        "phantoms_per_km": default.phantoms_per_km * scale * _sample_log_uniform(rng, 0.2, 2),
        "jitter_m": scale * _sample_log_uniform(rng, 0.006, 0.09),
        "edge_pull": min(1.0, rng.uniform(0, 1.2) * scale),
        "range_growth": rng.uniform(0.25, 0.9),
        "side_weight": rng.uniform(1, 3.5),
        "memory_m": _sample_log_uniform(rng, 3, 30),
        "flicker": _sample_log_uniform(rng, 0.1, 0.8),
        "unevenness": rng.uniform(0.2, 0.55),
        "bridging": default.bridging + 1.2 * log_scale + rng.normal(0.2, 0.7),
        "duplicate_loss": default.duplicate_loss - log_scale + rng.uniform(-4, 1),
        "confidence": default.confidence - 1.1 * log_scale + rng.normal(0, 0.5),
        "phantom_loss": default.phantom_loss - log_scale + rng.uniform(-1, 2),
        "range_loss": default.range_loss * _sample_log_uniform(rng, 0.5, 1.5),
        "salience_spread": default.salience_spread * _sample_log_uniform(rng, 0.6, 1.6),
        "score_noise": default.score_noise * _sample_log_uniform(rng, 0.5, 1.5),
        "score_honesty": default.score_honesty * rng.uniform(0.2, 1.5),
    }


def _sample_scoring(rng: np.random.Generator) -> dict[str, Any]:
    is_compressed = rng.random() < 0.35
    ceiling = rng.uniform(0.6, 0.95) if is_compressed else rng.uniform(0.95, 1.0)
    threshold_mode = rng.choice(("default", "low", "none", "unscored"), p=(0.6, 0.1, 0.18, 0.12))
    default_threshold = max(0.3, rng.uniform(0.15, 0.6)) * (ceiling if is_compressed else 1.0)
    return {
        "score_ceiling": ceiling,
        "score_gain": rng.uniform(0.4, 0.8) if is_compressed else _sample_log_uniform(rng, 0.65, 1.4),
        "score_shift": rng.uniform(0, 1.3) if is_compressed else rng.normal(0, 0.3),
        "min_score": {"low": rng.uniform(0.05, 0.25), "none": 0.0}.get(threshold_mode, default_threshold),
        "queries": {"low": 50, "none": int(rng.choice((50, 100)))}.get(threshold_mode, 0),
        "reports_scores": bool(threshold_mode != "unscored"),
    }


def _sample_format(rng: np.random.Generator) -> dict[str, Any]:
    return {
        "points_per_line": 20 if rng.random() < 0.85 else int(rng.integers(10, 41)),
        "point_spacing_m": rng.uniform(0.8, 3) if rng.random() < 0.1 else 0.0,
        "closes_cut_crossings": rng.random() < 0.8,
        "reports_heights": rng.random() < 0.4,
        "reports_attributes": rng.random() < 0.3,
        "attribute_error": rng.uniform(0.02, 0.25),
    }
