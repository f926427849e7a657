"""The geometry of the ground: a flat road, and a plane at the kerb's height everywhere else."""

from typing import NamedTuple

import numpy as np
import shapely

from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.ground import CELL_M, Field, IndexField, find_nearest_segments
from laneweave.simulation.cameras.plan.pipeline import GroundPlan, compute_road_distances_m, get_road_rings
from laneweave.simulation.cameras.plan.trapezoids import (
    CLASS_COLUMN,
    compute_left_normals,
    compute_trapezoid_corners_m,
    split_rings_m,
)
from laneweave.simulation.cameras.realistic.meshes import COLOUR, TEXTURE, Material, Mesh, build_quads
from laneweave.simulation.cameras.realistic.textures import Texture

INDEX_CELL_M = 0.5
KERB_SCENE_CLASS = SCENE_CLASSES.index("pavement")
_KERB_RADIUS_M = 14.0


class Terrain(NamedTuple):
    """Fields are indexed by row (y) and column (x), from ``x_m``, ``y_m``."""

    x_m: float
    y_m: float
    road_distances_m: Field
    """The signed distance to the road's edge, below 0 on the road, at nodes ``CELL_M`` apart."""
    kerb_indices: IndexField
    """The nearest kerb segment, or -1, at nodes ``INDEX_CELL_M`` apart."""
    kerb_segments: Floats
    """(S, 6): x and y of the start, the unit direction, the length, and the arc length at the start."""


def build_terrain(plan: GroundPlan) -> Terrain:
    """Rasterize the distance fields of a ground plan."""
    corner_m = plan.centre_m - plan.radius_m
    segments_m = split_rings_m(shapely.segmentize(shapely.simplify(get_road_rings(plan.road), 0.02), 12.0))
    steps_m = segments_m[:, 1] - segments_m[:, 0]
    lengths_m = np.maximum(np.hypot(*steps_m.T), 1e-9)
    scale = CELL_M / INDEX_CELL_M
    shape = (int(2 * plan.radius_m / INDEX_CELL_M) + 2,) * 2
    return Terrain(
        float(corner_m[0]),
        float(corner_m[1]),
        compute_road_distances_m(plan.road, corner_m, CELL_M, int(2 * plan.radius_m / CELL_M), 0.6),
        find_nearest_segments((segments_m - corner_m) * scale, shape, _KERB_RADIUS_M * scale)[1],
        np.column_stack((segments_m[:, 0], steps_m / lengths_m[:, None], lengths_m, lengths_m.cumsum() - lengths_m)),
    )


def build_paint_mesh(plan: GroundPlan) -> Mesh:
    """Return the trapezoids as faces at z = 0, whose colour holds their ``SurfaceClass``."""
    corners_m = np.pad(compute_trapezoid_corners_m(plan.trapezoids), ((0, 0), (0, 0), (0, 1)))
    return build_quads(corners_m, Material(plan.trapezoids[:, CLASS_COLUMN, None, None]))


def build_kerb_mesh(plan: GroundPlan, height_m: float, rng: np.random.Generator) -> Mesh:
    """Return kerb stones of granite or concrete, some of them painted, with a bevel between face and top."""
    rings = shapely.segmentize(get_road_rings(plan.road), rng.uniform(0.7, 1.8))
    points_m, ring_indices = shapely.get_coordinates(rings, return_index=True)
    steps_m = np.diff(points_m, axis=0)
    is_stone = ring_indices[:-1] == ring_indices[1:]
    normals = compute_left_normals(steps_m) * is_stone[:, None]
    outward = np.pad(normals, ((1, 0), (0, 0))) + np.pad(normals, ((0, 1), (0, 0)))
    outward /= np.maximum(np.linalg.norm(outward, axis=1, keepdims=True), 1e-9)
    profile_m = np.array(
        [(-0.01, 0), (0.01, 0.8 * height_m), (0.04, height_m + 0.004), (plan.kerb_width_m, height_m + 0.004)]
    )
    grid = np.empty((len(points_m), 4, 5))
    grid[..., :2] = points_m[:, None] + outward[:, None] * profile_m[:, :1]
    grid[..., 2] = profile_m[:, 1]
    grid[..., 3] = np.concatenate(([0], np.hypot(*steps_m.T).cumsum()))[:, None] / 2.5
    grid[..., 4] = (profile_m.sum(axis=1)) / 2.5
    corners = np.stack((grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]), axis=2)[is_stone].reshape(-1, 4, 5)
    material = Material((0, 0, 0), Texture.ASPHALT.sample_index(rng), scene_class=KERB_SCENE_CLASS)
    mesh = build_quads(corners[..., :3], material, corners[..., 3:])
    colours = _sample_stone_colours(int(is_stone.sum()), rng)[:, None] * np.array([[rng.uniform(0.6, 1)], [1], [1]])
    mesh[..., COLOUR:TEXTURE] = colours.reshape(-1, 1, 3).repeat(2, axis=0)
    return mesh


def _sample_stone_colours(count: int, rng: np.random.Generator) -> Floats:
    stone = rng.uniform(0.42, 0.72) * (1 + rng.uniform(-0.01, 0.06) * np.array((1, 0, -1.5)))
    colours = stone * rng.normal(1, rng.uniform(0.01, 0.07), (count, 1))
    runs = np.arange(count) // 40
    is_painted = (rng.random(count // 40 + 1) < rng.choice((0, 0.1, 0.7), p=(0.65, 0.2, 0.15)))[runs]
    paints = ((0.82, 0.82, 0.8), (0.2, 0.2, 0.2)) if rng.random() < 0.75 else ((0.8, 0.68, 0.3),) * 2
    colours[is_painted] = np.array(paints)[np.flatnonzero(is_painted) % 2]
    return colours
