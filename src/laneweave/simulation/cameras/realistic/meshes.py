"""Triangle meshes, and the primitives that objects are built from."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.realistic.textures import UNTEXTURED

Mesh = NDArray[np.float32]
"""(F, 3, 15): the attributes of the three vertices of each face, starting at the columns below."""
POSITION, NORMAL, UV, COLOUR, TEXTURE, GLOSS, CUTOUT, SCENE_CLASS = 0, 3, 6, 8, 11, 12, 13, 14
EMPTY_MESH = np.empty((0, 3, 15), np.float32)

_QUAD_TRIANGLES = np.array([[0, 1, 2], [0, 2, 3]])
_UNIT_SQUARE = np.array([(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)])


class Material(NamedTuple):
    """The surface of a face."""

    colour: ArrayLike
    """Gamma-encoded RGB from 0 to 1."""
    texture: int = UNTEXTURED
    gloss: float = 0.0
    is_cutout: bool = False
    scene_class: int = SCENE_CLASSES.index("other")


def build_quads(
    corners_m: Floats, material: Material, uv: ArrayLike = _UNIT_SQUARE, normals: Floats | None = None
) -> Mesh:
    """Return two faces for each of (Q, 4, 3) quadrilaterals. Without ``normals`` they are shaded flat."""
    quads = np.zeros((len(corners_m), 4, 15), np.float32)
    quads[..., :NORMAL] = corners_m
    if normals is not None:
        quads[..., NORMAL:UV] = normals
    quads[..., UV:COLOUR] = uv
    quads[..., COLOUR:TEXTURE] = material.colour
    quads[..., TEXTURE:] = np.array(material[1:], np.float32)
    return quads[:, _QUAD_TRIANGLES].reshape(-1, 3, 15)


def split_grid(grid: Floats) -> Floats:
    """Return the ((R - 1) * (C - 1), 4, K) corners of the cells of an (R, C, K) grid."""
    return np.stack((grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]), axis=2).reshape(-1, 4, grid.shape[2])


def compute_grid_normals(grid_m: Floats) -> Floats:
    """Return the unit normals of an (R, C, 3) surface."""
    normals = np.cross(np.gradient(grid_m, axis=1), np.gradient(grid_m, axis=0))
    return normals / np.maximum(np.linalg.norm(normals, axis=2, keepdims=True), 1e-9)


def build_wall(line_m: Floats, bottom_m: float, top_m: float, material: Material, tile_m: tuple[float, float]) -> Mesh:
    """Return a vertical wall along an (N, 2) line, whose texture repeats every ``tile_m`` along it and upwards."""
    grid = np.empty((2, len(line_m), 5))
    grid[..., :2] = line_m
    grid[..., 2] = [[bottom_m], [top_m]]
    grid[:, 0, 3] = 0
    grid[:, 1:, 3] = np.hypot(*(line_m[1:] - line_m[:-1]).T).cumsum() / tile_m[0]
    grid[..., 4] = [[0.0], [(top_m - bottom_m) / tile_m[1]]]
    corners = split_grid(grid)
    return build_quads(corners[..., :3], material, corners[..., 3:])


def build_rectangle_m(length_m: float, width_m: float) -> Floats:
    """Return the (5, 2) ring of a rectangle round the origin."""
    return (_UNIT_SQUARE[[0, 1, 2, 3, 0]] - 0.5) * (length_m, width_m)


def build_box(length_m: float, width_m: float, bottom_m: float, top_m: float, material: Material) -> Mesh:
    """Return the sides and the top of a box round the z axis."""
    ring_m = build_rectangle_m(length_m, width_m)
    top = build_quads(np.column_stack((ring_m[:4], np.full(4, top_m)))[None], material)
    return np.concatenate((build_wall(ring_m, bottom_m, top_m, material, (2.0, 2.0)), top))


def build_lathe(heights_m: ArrayLike, radii_m: ArrayLike, material: Material, side_count: int = 6) -> Mesh:
    """Return a smooth surface of revolution round the z axis."""
    angles_rad = np.arange(side_count + 1) * (math.tau / side_count)
    heights = np.asarray(heights_m, dtype=float)[:, None]
    grid = np.zeros((len(heights), side_count + 1, 8))
    grid[..., 3] = np.cos(angles_rad)
    grid[..., 4] = np.sin(angles_rad)
    grid[..., :2] = grid[..., 3:5] * np.asarray(radii_m)[:, None, None]
    grid[..., 2] = heights
    grid[..., 5] = 0.2
    grid[..., 6] = angles_rad / math.tau
    grid[..., 7] = heights / 2
    corners = split_grid(grid)
    return build_quads(corners[..., :3], material, corners[..., 6:], corners[..., 3:6])


def transform_mesh(mesh: Mesh, xy_yaw: ArrayLike, scale: ArrayLike = 1.0, z_m: float = 0.0) -> Mesh:
    """Return a copy that is scaled along its own axes, rotated by yaw and translated."""
    x_m, y_m, yaw_rad = np.asarray(xy_yaw).tolist()
    cos = math.cos(yaw_rad)
    sin = math.sin(yaw_rad)
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrix = np.eye(15, dtype=np.float32)
    matrix[:NORMAL, :NORMAL] = np.reshape(scale, (-1, 1)) * rotation
    matrix[NORMAL:UV, NORMAL:UV] = rotation
    vertices = mesh.reshape(-1, 15) @ matrix
    vertices[:, :NORMAL] += np.array((x_m, y_m, z_m), np.float32)
    return vertices.reshape(mesh.shape)
