"""The randomised materials of the ground, and the light. Colours are gamma-encoded unless they are called linear."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laneweave.simulation.cameras.realistic.rasterizer import Vector
from laneweave.simulation.cameras.realistic.textures import Texture


class Surface(NamedTuple):
    """A textured ground material."""

    colour: Vector
    texture: int
    tiles_per_m: float
    contrast: float


class GroundMaterials(NamedTuple):
    """Strengths are 0 where an effect is absent. Distances are measured from the road's edge."""

    road: Surface
    gutter: Surface
    verge: Surface
    """Between the kerb and the pavement."""
    pavement: Surface
    hinterland: Surface
    gutter_m: float
    verge_m: float
    pavement_m: float
    white: Vector
    yellow: Vector
    paint_wear: float
    noise_texture: int
    damage_texture: int
    mottling: float
    tyre_tracks: float
    kerb_dirt: float
    cracks: float
    repairs: float
    seams: float
    """Below 0 where tar reflects the sky and is lighter than the road."""
    strip_contrast: float
    """The difference in tone between strips that were paved separately."""


class Illumination(NamedTuple):
    """Light is linear RGB."""

    sun_direction: Vector
    sun: Vector
    ambient: Vector
    zenith: Vector
    horizon: Vector
    cloud_cover: float
    haze_per_m: float
    wetness: float
    is_dusk: bool


def to_vector(values: ArrayLike) -> Vector:
    """Convert three numbers to a tuple of floats, which kernels read without indexing an array."""
    x, y, z = np.asarray(values, dtype=float).tolist()
    return x, y, z


def _sample_grey(grey: float, rng: np.random.Generator) -> Vector:
    return to_vector(grey * (1 + rng.normal(0.008, 0.02) * np.array((1, 0, -1.3)) + rng.normal(0, 0.006, 3)))


def _sample_strength(probability: float, low: float, high: float, rng: np.random.Generator) -> float:
    return rng.uniform(low, high) if rng.random() < probability else 0.0


def _sample_paving(road_grey: float, rng: np.random.Generator) -> Surface:
    family = (Texture.SLABS, Texture.BRICKS, Texture.ASPHALT)[rng.choice(3, p=(0.58, 0.24, 0.18))]
    colour = _sample_grey(min(road_grey * rng.uniform(0.9, 1.2) + rng.uniform(0, 0.2), 0.75), rng)
    if family == Texture.BRICKS and rng.random() < 0.5:
        colour = to_vector(np.array((0.54, 0.41, 0.36)) * rng.uniform(0.8, 1.2))
    return Surface(colour, family.sample_index(rng), rng.uniform(0.25, 0.45), rng.uniform(0.5, 1.2))


def _sample_vegetation(rng: np.random.Generator) -> Surface:
    dryness = rng.random() ** 2
    colour = (1 - dryness) * np.array((0.33, 0.43, 0.22)) + dryness * np.array((0.48, 0.42, 0.34))
    colour = colour * rng.uniform(0.65, 1.2)
    return Surface(to_vector(colour), Texture.GRASS.sample_index(rng), rng.uniform(0.15, 0.4), rng.uniform(0.7, 1.4))


def sample_ground_materials(rng: np.random.Generator) -> GroundMaterials:
    """Sample asphalt or concrete, and what lies beside it."""
    is_concrete = rng.random() < 0.12
    grey = rng.uniform(0.45, 0.58) if is_concrete else rng.uniform(0.26, 0.48)
    family = Texture.SLABS if is_concrete else Texture.ASPHALT
    tiles_per_m = rng.uniform(0.05, 0.09) if is_concrete else rng.uniform(0.2, 0.6)
    white = rng.uniform(max(grey * 1.55, 0.62), 0.98)
    return GroundMaterials(
        road=Surface(_sample_grey(grey, rng), family.sample_index(rng), tiles_per_m, rng.uniform(0.3, 1.2)),
        gutter=_sample_paving(grey, rng),
        verge=_sample_vegetation(rng) if rng.random() < 0.55 else _sample_paving(grey, rng),
        pavement=_sample_paving(grey, rng),
        hinterland=_sample_vegetation(rng) if rng.random() < 0.5 else _sample_paving(grey, rng),
        gutter_m=_sample_strength(0.25, 0.2, 0.55, rng),
        verge_m=_sample_strength(0.55, 0.7, 3.0, rng),
        pavement_m=rng.uniform(3.0, 7.0),
        white=_sample_grey(white, rng),
        yellow=to_vector(white * np.array((1.0, rng.uniform(0.78, 0.9), rng.uniform(0.25, 0.6)))),
        paint_wear=rng.random() ** 2,
        noise_texture=Texture.NOISE.sample_index(rng),
        damage_texture=Texture.ROAD_DAMAGE.sample_index(rng),
        mottling=rng.uniform(0.08, 0.45),
        tyre_tracks=rng.uniform(0.05, 0.6),
        kerb_dirt=rng.uniform(-0.1, 0.35),
        cracks=_sample_strength(0.55, 0.3, 1.0, rng),
        repairs=_sample_strength(0.6, 0.4, 1.1, rng),
        seams=_sample_strength(0.4, -0.3, 0.7, rng),
        strip_contrast=_sample_strength(0.45, 0.05, 0.3, rng),
    )


def sample_illumination(rng: np.random.Generator) -> Illumination:
    """Sample sun, overcast or dusk, and whether the road is wet."""
    kind = rng.random()
    is_sunny = kind < 0.5
    is_dusk = kind > 0.85
    azimuth_rad = rng.uniform(0, math.tau)
    elevation_rad = rng.uniform(0.35, 1.35)
    horizontal = math.cos(elevation_rad)
    warmth = rng.uniform(0, 0.14) * np.array((1, 0, -1.3))
    ambient = 1 - warmth * (1.0 if is_sunny else 0.3)
    sky_gain = rng.uniform(0.9, 2.4)
    return Illumination(
        sun_direction=(horizontal * math.cos(azimuth_rad), horizontal * math.sin(azimuth_rad), math.sin(elevation_rad)),
        sun=to_vector((1 + warmth) * (rng.uniform(1.0, 5.0) if is_sunny else _sample_strength(0.4, 0.1, 0.6, rng))),
        ambient=to_vector(ambient),
        zenith=to_vector(sky_gain * np.array((0.45, 0.72, 1.3) if is_sunny or is_dusk else (0.8, 0.84, 0.9))),
        horizon=to_vector(sky_gain * np.array((1.0, 1.05, 1.12))),
        cloud_cover=rng.uniform(-0.5, 1.0) + (0.0 if is_sunny else 0.6),
        haze_per_m=rng.uniform(0.0001, 0.001),
        wetness=0.0 if is_sunny else _sample_strength(0.25, 0.3, 1.0, rng),
        is_dusk=is_dusk,
    )
