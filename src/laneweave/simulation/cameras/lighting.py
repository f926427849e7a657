"""The lighting and sensor noise of one drive."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.model.arrays import Floats

_DUSK_PROBABILITY = 0.2
_SUNNY_PROBABILITY = 0.55


class Lighting(NamedTuple):
    """Colours are RGB from 0 to 1."""

    gain: Floats
    """Exposure times the light's colour. It applies to all but the sky."""
    zenith: Floats
    haze: Floats
    sun_x: float
    """With ``sun_y``, the unit vector on the ground towards the sun."""
    sun_y: float
    shadow: float
    """The fraction of light that a shadow removes."""
    shade_threshold: float
    """Where the ground's shade noise exceeds this, it lies in shadow as if under trees."""
    shade_shift_m: float
    noise_levels: float
    """The standard deviation of the sensor noise, in 8-bit levels."""


def sample_lighting(rng: np.random.Generator) -> Lighting:
    """Sample sunny, overcast or dusk lighting."""
    kind = rng.random()
    sun_rad = rng.uniform(0, math.tau)
    if kind < _DUSK_PROBABILITY:
        exposure = rng.uniform(0.4, 0.65)
        warmth = rng.uniform(-0.15, 0.2)
        shadow = rng.uniform(0.0, 0.2)
        zenith = np.array([0.25, 0.3, 0.55])
        haze = np.array([1.0, 0.72, 0.55])
    elif kind < _DUSK_PROBABILITY + _SUNNY_PROBABILITY:
        exposure = rng.uniform(0.9, 1.25)
        warmth = rng.uniform(-0.03, 0.08)
        shadow = rng.uniform(0.25, 0.5)
        zenith = np.array([0.3, 0.5, 0.85])
        haze = np.array([0.75, 0.82, 0.9])
    else:
        exposure = rng.uniform(0.7, 1.05)
        warmth = rng.uniform(-0.06, 0.02)
        shadow = 0.0
        zenith = np.array([0.68, 0.7, 0.75])
        haze = np.array([0.85, 0.85, 0.87])
    sky_gain = math.sqrt(exposure) * rng.uniform(0.95, 1.05, 3)
    return Lighting(
        gain=exposure * (1 + warmth * np.array([1.0, 0.0, -1.0])) * rng.uniform(0.98, 1.02, 3),
        zenith=zenith * sky_gain,
        haze=haze * sky_gain,
        sun_x=math.cos(sun_rad),
        sun_y=math.sin(sun_rad),
        shadow=shadow,
        shade_threshold=rng.uniform(0.5, 2.0),
        shade_shift_m=rng.uniform(0, 100),
        noise_levels=rng.uniform(0.8, 2.0) / math.sqrt(exposure),
    )
