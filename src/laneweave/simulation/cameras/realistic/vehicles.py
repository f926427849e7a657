"""Vehicle meshes: a cross-section swept along a roof line, with windows, wheels and lights."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Record
from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.boxes import BODY, BODY_HEIGHT_FRACTION, BUS, CARGO, VAN
from laneweave.simulation.cameras.realistic.decals import WHEEL_POSITIONS
from laneweave.simulation.cameras.realistic.meshes import (
    COLOUR,
    GLOSS,
    TEXTURE,
    UV,
    Material,
    Mesh,
    build_quads,
    compute_grid_normals,
    split_grid,
    transform_mesh,
)
from laneweave.simulation.cameras.realistic.textures import Texture

_VEHICLE = SCENE_CLASSES.index("vehicle")
_GLASS = (0.09, 0.11, 0.12)
_VARIANT_COUNT = 24


class _Shape(NamedTuple):
    """Positions are fractions of the length from the rear."""

    size_m: tuple[float, float, float]
    belt_m: float
    """The height of the windows' lower edge."""
    cabin: tuple[float, float, float, float]
    """The foot and the top of the rear window, and the top and the foot of the windscreen."""
    first_side_window: float = 0.0


_SHAPES = {
    BODY: (
        _Shape((4.6, 1.8, 1.45), 0.95, (0.12, 0.3, 0.57, 0.75)),
        _Shape((4.3, 1.8, 1.5), 0.97, (0.03, 0.17, 0.58, 0.77)),
        _Shape((4.6, 1.85, 1.7), 1.08, (0.025, 0.1, 0.6, 0.73)),
    ),
    VAN: (
        _Shape((5.2, 2.0, 2.1), 1.2, (0.021, 0.04, 0.72, 0.85), 0.55),
        _Shape((5.2, 2.0, 1.9), 1.2, (0.36, 0.39, 0.63, 0.74)),
        _Shape((5.0, 2.0, 1.9), 1.15, (0.021, 0.07, 0.62, 0.76)),
    ),
    CARGO: (_Shape((7.5, 2.4, 3.2), 1.4, (0.021, 0.03, 0.85, 0.94), 0.75),),
    BUS: (_Shape((11.5, 2.5, 3.1), 1.35, (0.021, 0.03, 0.96, 0.979)),),
}


def build_vehicle(box: Record) -> Mesh:
    """Return a vehicle that fills ``box``. Its model follows from its colour, so it stays the same between frames."""
    kind = int(box["texture"])
    variant = int(box["red"] * 1e6) % _VARIANT_COUNT
    template, size_m = _build_template(kind, variant)
    height_m = box["height_m"] / BODY_HEIGHT_FRACTION * size_m[2] / 1.5 if kind == BODY else box["height_m"]
    scale = np.array((2 * box["half_length_m"], 2 * box["half_width_m"], height_m)) / size_m
    mesh = transform_mesh(template, (box["x_m"], box["y_m"], math.atan2(box["sin"], box["cos"])), scale)
    colour = np.array((box["red"], box["green"], box["blue"]))
    # Real paint is seldom saturated.
    mesh[template[:, 0, COLOUR] == 1, :, COLOUR:TEXTURE] = colour + (0.3 + variant % 4 * 0.22) * (colour.min() - colour)
    return mesh


@cache
def _build_template(kind: int, variant: int) -> tuple[Mesh, tuple[float, float, float]]:
    """Return a white vehicle that faces +x, and its length, width and height."""
    rng = np.random.default_rng([kind, variant])
    shape = _SHAPES[kind][rng.integers(len(_SHAPES[kind]))]
    half = np.concatenate((_build_half_body(shape, rng), _build_wheels(shape, rng)))
    mirrored = half.copy()
    mirrored[..., [1, 4]] *= -1
    return np.concatenate((half, mirrored)), shape.size_m


def _sweep_cross_section_m(shape: _Shape, positions: Floats) -> Floats:
    """Return the (S, 8, 3) left half of the body, from the floor's centre line to the roof's."""
    length_m, width_m, height_m = shape.size_m
    belt_m = shape.belt_m * np.interp(positions, (0, 0.02, 0.1, 0.75, 0.93, 0.98, 1), (0.7, 1, 1.04, 1, 0.9, 0.8, 0.55))
    rise = np.interp(positions, shape.cabin, (0, 1, 1, 0))
    roof_m = belt_m + rise * (height_m - belt_m - 0.25 * (positions - np.mean(shape.cabin[1:3])) ** 2)
    floor_m = np.interp(positions, (0, 0.1, 0.9, 1), (0.38, 0.2, 0.2, 0.28))
    half_m = width_m / 2 * np.interp(positions, (0, 0.02, 0.1, 0.88, 0.98, 1), (0.7, 0.88, 1, 1, 0.82, 0.6))
    top_m = half_m * 0.92 - 0.17 * rise
    lateral_m = (0 * half_m, 0.93 * half_m, half_m, half_m, 0.94 * half_m, top_m, top_m - 0.08, 0 * half_m)
    waist_m = (0.7 * floor_m + 0.3 * belt_m, 0.25 * floor_m + 0.75 * belt_m)
    heights_m = (floor_m, floor_m, *waist_m, belt_m - 0.03, roof_m - 0.02 - 0.07 * rise, roof_m - 0.01, roof_m + 0.03)
    longitudinal_m = np.broadcast_to((positions - 0.5) * length_m, (8, len(positions)))
    grid_m = np.stack((longitudinal_m, lateral_m, heights_m)).T
    # Collapsed copies of the first and last cross-section close both ends.
    return np.concatenate((grid_m[:1] * (1, 0, 1), grid_m, grid_m[-1:] * (1, 0, 1)))


def _build_half_body(shape: _Shape, rng: np.random.Generator) -> Mesh:
    length_m, width_m, _ = shape.size_m
    rear_foot, rear_top, front_top, front_foot = shape.cabin
    pillars = np.linspace(rear_top, front_top, 3 if length_m < 5 else 5)[:-1] + 0.012
    positions = np.unique([0, 0.02, 0.1, 0.88, 0.93, 0.98, 1, *shape.cabin, *pillars, *(pillars + 0.02)])
    grid_m = _sweep_cross_section_m(shape, positions)
    paint = Material((1, 1, 1), gloss=1.0, scene_class=_VEHICLE)
    mesh = build_quads(split_grid(grid_m), paint, normals=split_grid(compute_grid_normals(grid_m)))
    band = np.arange(len(mesh)) // 2 % 7
    position = mesh[..., 0].reshape(-1, 6).mean(axis=1).repeat(2) / length_m + 0.5
    is_end = (position < 0.02) | (position > 0.98)
    is_side = ~is_end & (band < 4)
    mesh[..., UV + 1] = np.minimum(mesh[..., 2] / shape.belt_m, 0.99)
    mesh[is_side, :, UV] = mesh[is_side, :, 0] / length_m + 0.5
    mesh[is_side, :, TEXTURE] = Texture.VEHICLE_SIDE.sample_index(rng)
    mesh[is_end, :, UV] = 0.005 + mesh[is_end, :, 1] / width_m + 0.5 * (position[is_end, None] > 0.5)
    mesh[is_end, :, TEXTURE] = Texture.VEHICLE_END.sample_index(rng)
    is_pillar = (np.abs(position[:, None] - pillars - 0.01) < 0.01).any(axis=1)
    is_in_cabin = (position > max(rear_foot, shape.first_side_window)) & (position < front_foot)
    is_sloped = (position < rear_top) | (position > front_top)
    mesh[is_in_cabin & (((band == 4) & ~is_pillar) | ((band == 6) & is_sloped)), :, COLOUR:TEXTURE] = _GLASS
    mesh[band == 0, :, COLOUR:TEXTURE] = 0.03
    mesh[band == 0, :, GLOSS] = 0
    return mesh


def _build_wheels(shape: _Shape, rng: np.random.Generator) -> Mesh:
    length_m, width_m, _ = shape.size_m
    radius_m = 0.345 * shape.belt_m
    angles_rad = np.linspace(0, math.tau, 15)
    grid = np.empty((4, 15, 5))
    grid[..., 3:] = np.multiply.outer((0, 1, 1, 0), np.column_stack((np.cos(angles_rad), np.sin(angles_rad))))
    grid[..., [0, 2]] = grid[..., 3:] * radius_m + (0, radius_m)
    grid[..., 1] = width_m / 2 + np.array([[0.01], [0.01], [-0.24], [-0.24]])
    grid[3, :, 3:] = grid[2, :, 3:]
    corners = split_grid(grid)
    material = Material((0, 0, 0), Texture.WHEEL.sample_index(rng), scene_class=_VEHICLE)
    wheel = build_quads(corners[..., :3], material, 0.5 + 0.49 * corners[..., 3:])
    return np.concatenate([transform_mesh(wheel, ((position - 0.5) * length_m, 0, 0)) for position in WHEEL_POSITIONS])
