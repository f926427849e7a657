"""The error sources that vary per frame: scene difficulty, occluders and distortion of the entire frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from laneweave.geometry.complex_plane import Complexes, to_complex
from laneweave.model.arrays import Floats, Ints
from laneweave.model.pose import compute_yaws_rad
from laneweave.simulation.detector.config import Detector
from laneweave.simulation.noise import Noise

_REFERENCE_RANGE_M = 15.0
_SECTOR_COUNT = 90
# Standard deviation of each warp coefficient per metre of error, in the order of the indices below.
_WARP_STDS = np.array([1.0, 0.25, 0.09, 0.03, 0.05, 0.05, 0.025, 0.0022, 0.0022])
SHIFT_X, SHIFT_Y, SCALE, SCALE_Y, FRONT_STRETCH, REAR_STRETCH, ROTATION, FRONT_BEND, REAR_BEND = range(9)


@dataclass(frozen=True, eq=False)
class Views:
    """V pairs of a frame of one drive and a query rank. Rank 0 is the best prediction; higher ranks are duplicates."""

    detector: Detector
    noise: Noise
    """The source of the errors that are specific to this drive."""
    frame_ids: Ints
    query_ranks: Ints
    site_from_ego: Floats
    noise_times: Floats
    """(V,) the time coordinate of drifting errors, which decorrelate over one unit. It advances slowly at a stop."""
    log_error_scales: Floats
    """(V,) the logarithm of a factor on all errors."""

    def sample_drift(self, name: str, view_ids: Ints, key: ArrayLike = 0, position: ArrayLike = 0j) -> Complexes:
        """Return unit-variance noise that drifts as the vehicle moves and is partly independent between views."""
        flicker = self.detector.flicker
        query_ranks = self.query_ranks[view_ids]
        correlated = self.noise.sample_complex(name, key, position, self.noise_times[view_ids])
        independent_times = 2.0 * (self.frame_ids[view_ids] * 64 + query_ranks)
        independent = self.noise.sample_complex(f"{name} flicker", key, position, independent_times)
        fraction = np.where(query_ranks > 0, max(flicker, 0.7), flicker)
        return np.sqrt(1 - fraction**2) * correlated + fraction * independent

    def compute_ranges_m(self, ego_m: Complexes) -> Floats:
        """Return the distance from the vehicle, with y² weighted by ``Detector.side_weight``."""
        return np.sqrt(ego_m.real**2 + self.detector.side_weight * ego_m.imag**2)

    def normalize_ranges(self, ranges_m: Floats) -> Floats:
        """Return the range beyond the reference range in units of 10 m, scaled down for a long-range detector."""
        return (ranges_m * np.sqrt(30 / max(self.detector.range_m, 30)) - _REFERENCE_RANGE_M) / 10

    def compute_margins_m(self, ego_m: Complexes) -> Floats:
        """Return the distance to the nearest side of the window's box, negative outside it."""
        window = self.detector.window
        longitudinal_m = np.minimum(ego_m.real - window.x_min_m, window.x_max_m - ego_m.real)
        return np.minimum(longitudinal_m, np.minimum(ego_m.imag - window.y_min_m, window.y_max_m - ego_m.imag))

    def sample_warps(self) -> Floats:
        """Return the (V, 9) coefficients of each view's distortion."""
        keys = np.arange(len(_WARP_STDS))
        view_ids = np.arange(len(self.frame_ids))[:, None]
        scales_m = self.detector.view_error_m * np.exp(self.log_error_scales) * (1 + 0.8 * self.query_ranks)
        drift_m = scales_m[:, None] * np.sinh(0.7 * self.sample_drift("warp", view_ids, keys).real) / 0.9
        return _WARP_STDS * (drift_m + self.detector.bias_m * self.noise.sample_real("bias", keys))

    def sample_occluder_ranges_m(self) -> Floats:
        """Return (V, sectors) distances to the nearest occluder by bearing from -π to π, or infinity.

        Each occluder is a vehicle that stays in its lane and drifts longitudinally.
        """
        occluders = np.arange(self.detector.occluders)
        lanes = np.rint(1.3 * self.noise.sample_real("lane", occluders))
        longitudinal_m = 22 * self.noise.sample_real("traffic", occluders, 0j, self.noise_times[:, None] / 4)
        longitudinal_m += np.where(lanes == 0, np.copysign(7, longitudinal_m), 0)
        ego_m = (longitudinal_m + 3.4j * lanes)[..., None]
        radii_m = (1.3 * np.exp(0.3 * self.noise.sample_real("bulk", occluders)))[:, None]
        ray_from_ego = np.exp(-1j * ((np.arange(_SECTOR_COUNT) + 0.5) * 2 * np.pi / _SECTOR_COUNT - np.pi))
        ray_m = ego_m * ray_from_ego
        return np.where((ray_m.real > 0) & (np.abs(ray_m.imag) < radii_m), ray_m.real, np.inf).min(1, initial=np.inf)


def sample_frame_conditions(
    site_from_ego: Floats, times_s: Floats, detector: Detector, noise: Noise
) -> tuple[Floats, Floats]:
    """Return each frame's noise time and log error scale. The scale varies by drive and scene, and grows in turns."""
    steps_m = np.abs(np.diff(to_complex(site_from_ego[:, :2, 3]), prepend=complex(*site_from_ego[0, :2, 3])))
    headings = np.exp(1j * compute_yaws_rad(site_from_ego))
    turns_rad = np.append(0, np.abs(np.angle(headings[1:] * headings[:-1].conj())))
    noise_times = (np.cumsum(steps_m + 15 * turns_rad) + 0.04 * times_s) / detector.memory_m
    curvatures = np.minimum(turns_rad / np.maximum(steps_m, 0.5), 0.08)
    difficulty = 0.6 * noise.sample_real("weather") + 0.5 * noise.sample_real("scene", 0, 0j, noise_times / 3)
    return noise_times, detector.unevenness * (difficulty + 12 * curvatures)
