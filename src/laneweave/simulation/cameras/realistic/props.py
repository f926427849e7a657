"""Meshes of buildings, plants, people and street furniture. Each stands at the origin, with x along the kerb."""

import math

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.realistic.meshes import (
    Material,
    Mesh,
    build_box,
    build_lathe,
    build_quads,
    build_rectangle_m,
    build_wall,
    transform_mesh,
)
from laneweave.simulation.cameras.realistic.textures import Texture

_WALL = SCENE_CLASSES.index("wall")
_WALL_COLOURS = np.array(
    [(0.55, 0.39, 0.34), (0.45, 0.34, 0.3), (0.68, 0.62, 0.53), (0.55, 0.55, 0.55), (0.8, 0.8, 0.77), (0.3, 0.33, 0.36)]
)
_CARD_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def sample_colour(rng: np.random.Generator) -> Floats:
    """Return a grey, or less often a saturated colour."""
    return rng.uniform(0.1, 0.8, 3) if rng.random() < 0.25 else rng.uniform(0.1, 0.85) * rng.uniform(0.95, 1.05, 3)


def sample_wall_material(family: Texture, rng: np.random.Generator) -> Material:
    """Return a material in the colour of brick, stone, concrete or render."""
    colour = _WALL_COLOURS[rng.integers(len(_WALL_COLOURS))] * rng.uniform(0.85, 1.1) + rng.normal(0, 0.015, 3)
    return Material(colour, family.sample_index(rng), scene_class=_WALL)


def build_building(length_m: float, width_m: float, height_m: float, rng: np.random.Generator) -> Mesh:
    """A block with a ground storey, upper storeys and pilasters."""
    ring_m = build_rectangle_m(length_m, width_m)
    upper = sample_wall_material(Texture.UPPER_STOREY, rng)
    lower = upper._replace(texture=Texture.GROUND_STOREY.sample_index(rng))
    storey_m = rng.uniform(3.3, 4.6)
    top_m = max(height_m, storey_m + 0.5)
    trim = upper._replace(texture=Texture.SLABS.sample_index(rng))
    parts = [
        build_wall(ring_m, 0, storey_m, lower, (rng.uniform(7, 13), storey_m)),
        build_wall(ring_m, storey_m, top_m, upper, (rng.uniform(5, 9), rng.uniform(2.9, 3.8))),
        build_box(length_m + 0.5, width_m + 0.5, top_m - 0.4, top_m, trim),
    ]
    if rng.random() < 0.4:
        pilaster = build_box(rng.uniform(0.4, 1.0), width_m + rng.uniform(0.3, 1.0), 0, top_m, trim)
        parts += [transform_mesh(pilaster, (x_m, 0, 0)) for x_m in np.linspace(-length_m, length_m, 5) / 2]
    return np.concatenate(parts)


def _build_foliage(centres_m: Floats, normals: Floats, half_card_m: float, rng: np.random.Generator) -> Mesh:
    """Return randomly oriented cards of leaves. ``normals`` point out of the plant, so that it is shaded as a whole."""
    axes = np.linalg.qr(rng.normal(size=(len(centres_m), 3, 2))).Q.transpose(0, 2, 1)
    green = np.array((rng.uniform(0.27, 0.43), 0.42, rng.uniform(0.2, 0.35))) * rng.uniform(0.7, 1.3)
    colours = green * rng.uniform(0.65, 1.25, (len(centres_m), 1, 1))
    material = Material(colours, Texture.FOLIAGE.sample_index(rng), is_cutout=True)
    return build_quads(centres_m[:, None] + half_card_m * _CARD_CORNERS @ axes, material, normals=normals[:, None])


def build_tree(rng: np.random.Generator) -> Mesh:
    """A trunk under a crown of leaves."""
    radius_m = rng.uniform(1.4, 3.8)
    trunk_m = rng.uniform(2.3, 4.0)
    directions = rng.normal(size=(int(22 * radius_m), 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    centres_m = directions * radius_m * rng.uniform(0.4, 1, (len(directions), 1)) + (0, 0, trunk_m + radius_m)
    bark = Material(np.array((0.36, 0.32, 0.28)) * rng.uniform(0.6, 1.4), Texture.GRASS.sample_index(rng))
    trunk = build_lathe((0, 0.4, trunk_m, trunk_m + radius_m), radius_m * np.array((0.08, 0.055, 0.045, 0.015)), bark)
    return np.concatenate((trunk, _build_foliage(centres_m, directions, 0.6 + 0.22 * radius_m, rng)))


def build_hedge(rng: np.random.Generator) -> Mesh:
    """A bush, or a hedge of up to 6 m."""
    size_m = rng.uniform((0.8, 0.3, 0.4), (6.0, 0.8, 1.6))
    offsets = rng.uniform((-0.5, -0.5, 0.1), (0.5, 0.5, 1), (int(14 * size_m[0] * size_m[2]) + 10, 3))
    return _build_foliage(offsets * size_m, offsets * (0.2, 1, 1), 0.5, rng)


def build_pole(rng: np.random.Generator) -> Mesh:
    """A lamp post, a sign post or a bollard."""
    height_m = rng.choice((1.0, 1.4, 2.8, 4.5, 8.0))
    radius_m = rng.uniform(0.03, 0.11)
    metal = Material(np.full(3, rng.choice((0.12, 0.2, 0.5, 0.8))), gloss=0.3)
    parts = [build_lathe((0, 0.5, 0.7, height_m), radius_m * np.array((rng.uniform(1, 2.2), 1.3, 1, 0.8)), metal)]
    if height_m > 1.2:
        sign = Material(sample_colour(rng), Texture.POSTER.sample_index(rng))
        size_m = rng.uniform(0.08, 0.2 if height_m < 2 else 0.6, 3)
        parts.append(build_box(size_m[0], size_m[1], height_m - 0.15 - size_m[2], height_m, sign))
    return np.concatenate(parts)


def build_person(rng: np.random.Generator) -> Mesh:
    """A walking person."""
    skin = Material(np.array((0.75, 0.58, 0.48)) * rng.uniform(0.45, 1.05))
    shirt = Material(sample_colour(rng), Texture.NOISE.sample_index(rng))
    leg = build_lathe((0, 0.08, 0.5, 0.92), (0.09, 0.05, 0.07, 0.1), Material(sample_colour(rng) * 0.6))
    arm = build_lathe((0.78, 1.1, 1.45), (0.03, 0.045, 0.055), shirt)
    parts = [
        build_lathe((0.85, 1.1, 1.42, 1.5), (0.18, 0.16, 0.19, 0.05), shirt),
        build_lathe((1.48, 1.56, 1.66), (0.04, 0.085, 0.095), skin),
        build_lathe((1.64, 1.71, 1.75), (0.1, 0.085, 0), Material(np.full(3, rng.uniform(0.1, 0.3)))),
    ]
    stride = rng.uniform(0, 0.35)
    for side in (-1, 1):
        for limb, lateral_m, joint_m, swing in ((leg, 0.09, 0.92, stride), (arm, 0.23, 1.45, -stride)):
            moved = transform_mesh(limb, (0, side * lateral_m, 0))
            moved[..., 0] += side * swing * (joint_m - moved[..., 2])
            parts.append(moved)
    return transform_mesh(np.concatenate(parts), (0, 0, rng.uniform(0, math.tau)), rng.uniform(0.9, 1.08))


def build_furniture(rng: np.random.Generator) -> Mesh:
    """A bin, a cabinet, a planter, a traffic cone or parked bicycles."""
    kind = rng.random()
    if kind < 0.15:
        return build_lathe((0, 0.04, 0.05, 0.7), (0.22, 0.22, 0.14, 0.02), Material((0.95, 0.42, 0.2)))
    if kind < 0.5:
        material = Material(np.full(3, 0.65), Texture.CLUTTER.sample_index(rng), is_cutout=True)
        bicycle = build_wall(np.array([(-0.85, 0), (0.85, 0)]), 0, 1.1, material, (1.7, 1.1))
        yaw_rad = rng.uniform(0, math.pi)
        return np.concatenate([transform_mesh(bicycle, (0.7 * i, 0, yaw_rad)) for i in range(rng.integers(1, 6))])
    material = Material(sample_colour(rng), (Texture.POSTER if kind < 0.8 else Texture.SLABS).sample_index(rng))
    length_m, width_m, height_m = rng.uniform((0.4, 0.3, 0.45), (1.6, 0.7, 1.5))
    return build_box(length_m, width_m, 0, height_m, material)


def build_barrier(line_m: Floats, rng: np.random.Generator) -> Mesh:
    """A fence, a guard rail or a low wall along an (N, 2) line in the site frame."""
    height_m = rng.uniform(0.6, 1.3) if rng.random() < 0.7 else rng.uniform(1.3, 2.4)
    if rng.random() < 0.55:
        grey = np.full(3, rng.choice((0.12, 0.3, 0.6, 0.85)))
        material = Material(grey, Texture.FENCE.sample_index(rng), is_cutout=True, scene_class=_WALL)
        return build_wall(line_m, 0, height_m, material, (2.2, height_m))
    family = (Texture.SLABS, Texture.BRICKS, Texture.ASPHALT)[rng.integers(3)]
    return build_wall(line_m, 0, height_m, sample_wall_material(family, rng), (3.0, 2.5))
