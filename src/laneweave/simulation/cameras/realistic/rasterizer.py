"""A z-buffer rasterizer in homogeneous coordinates, which needs no clipping at the near plane."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats
from laneweave.simulation.cameras.ground import Field, IndexField
from laneweave.simulation.cameras.realistic.meshes import CUTOUT, TEXTURE, UV, Mesh
from laneweave.simulation.cameras.realistic.patterns import TEXELS
from laneweave.simulation.cameras.realistic.textures import Atlas, build_atlas

Vector = tuple[float, float, float]


class VisibilityBuffer(NamedTuple):
    """The nearest face at the centre of each of (H, W) pixels."""

    face_numbers: IndexField
    """The face's index plus 1, or 0 for none."""
    inverse_depths: Field
    """1 over the depth in metres, or 0 for none."""


def rasterize_mesh(mesh: Mesh, projection: Floats, height_px: int, width_px: int) -> VisibilityBuffer:
    """Rasterize both sides of all faces. The (3, 4) ``projection`` gives column * depth, row * depth and depth."""
    buffer = VisibilityBuffer(np.zeros((height_px, width_px), np.int32), np.zeros((height_px, width_px), np.float32))
    _rasterize_faces(mesh, np.ascontiguousarray(projection), build_atlas(), *buffer)
    return buffer


@inline_kernel
def cross_product(a: Vector, b: Vector) -> Vector:
    """The cross product."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline_kernel
def dot_product(a: Vector, b: Vector) -> float:
    """The dot product."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline_kernel
def add_scaled(a: Vector, b: Vector, scale: float) -> Vector:
    """Return a + b * scale."""
    return a[0] + b[0] * scale, a[1] + b[1] * scale, a[2] + b[2] * scale


@inline_kernel
def project_point(matrix: Floats, point: Vector) -> Vector:
    """Multiply a point by a (3, 4) matrix."""
    x, y, z = point
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@inline_kernel
def get_vertex_vector(mesh: Mesh, face: int, vertex: int, column: int) -> Vector:
    """Return three consecutive attributes of a vertex."""
    return (
        np.float64(mesh[face, vertex, column]),
        np.float64(mesh[face, vertex, column + 1]),
        np.float64(mesh[face, vertex, column + 2]),
    )


@inline_kernel
def _get_pixel_range(a: Vector, b: Vector, c: Vector, axis: int, count: int) -> tuple[int, int]:
    """Return the range of columns (``axis`` 0) or rows (1) that a face may cover."""
    if max(a[axis], b[axis], c[axis]) < 0:
        return 0, 0
    if min(a[axis] - count * a[2], b[axis] - count * b[2], c[axis] - count * c[2]) > 0:
        return 0, 0
    if min(a[2], b[2], c[2]) < 1e-3:
        return 0, count
    pixels = a[axis] / a[2], b[axis] / b[2], c[axis] / c[2]
    return max(math.ceil(min(pixels)), 0), min(math.floor(max(pixels)) + 1, count)


@inline_kernel
def _clip_span(edge: Vector, row: int, left: float, right: float) -> tuple[float, float]:
    """Restrict a span of columns to where an edge function is not negative."""
    offset = edge[1] * row + edge[2]
    if edge[0] > 0:
        return max(left, -offset / edge[0]), right
    if edge[0] < 0:
        return left, min(right, -offset / edge[0])
    return left, right if offset >= 0 else -1.0


@inline_kernel
def _combine_edges(edges: tuple[Vector, Vector, Vector], mesh: Mesh, face: int, column: int) -> Vector:
    """Return the linear function of the pixel that gives an attribute divided by the depth."""
    total = add_scaled((0.0, 0.0, 0.0), edges[0], mesh[face, 0, column])
    return add_scaled(add_scaled(total, edges[1], mesh[face, 1, column]), edges[2], mesh[face, 2, column])


@inline_kernel
def _fill_span(numbers: IndexField, depths: Field, number: int, depth_line: tuple[float, float]) -> None:
    """Depth-test a span of pixels. ``depth_line`` is the first inverse depth and its step. The loop has no branch."""
    for index in range(len(numbers)):
        inverse_depth = np.float32(depth_line[0] + depth_line[1] * np.int32(index))
        numbers[index] = np.int32(number) if inverse_depth > depths[index] else numbers[index]
        depths[index] = max(inverse_depth, depths[index])


@inline_kernel
def _fill_cutout_span(
    numbers: IndexField,
    depths: Field,
    number: int,
    depth_line: tuple[float, float],
    uv_lines: tuple[float, float, float, float],
    texels: Atlas,
) -> None:
    """Like ``_fill_span``, with an alpha test."""
    for index in range(len(numbers)):
        inverse_depth = depth_line[0] + depth_line[1] * index
        if inverse_depth > depths[index]:
            scale = TEXELS / inverse_depth
            u = int((uv_lines[0] + uv_lines[1] * index) * scale) & (TEXELS - 1)
            v = int((uv_lines[2] + uv_lines[3] * index) * scale) & (TEXELS - 1)
            if texels[v * TEXELS + u] >> 31:
                depths[index] = inverse_depth
                numbers[index] = number


@compile_kernel
def _rasterize_faces(
    mesh: Mesh, projection: Floats, atlas: Atlas, face_numbers: IndexField, inverse_depths: Field
) -> None:
    height, width = face_numbers.shape
    zero = (0.0, 0.0, 0.0)
    for face in range(len(mesh)):
        a = project_point(projection, get_vertex_vector(mesh, face, 0, 0))
        b = project_point(projection, get_vertex_vector(mesh, face, 1, 0))
        c = project_point(projection, get_vertex_vector(mesh, face, 2, 0))
        if max(a[2], b[2], c[2]) <= 0:
            continue
        first_column, end_column = _get_pixel_range(a, b, c, 0, width)
        if first_column >= end_column:
            continue
        first_row, end_row = _get_pixel_range(a, b, c, 1, height)
        determinant = dot_product(a, cross_product(b, c))
        if first_row >= end_row or abs(determinant) < 1e-9:
            continue
        # Each edge function gives a barycentric coordinate divided by the depth.
        scale = 1 / determinant
        edges = (
            add_scaled(zero, cross_product(b, c), scale),
            add_scaled(zero, cross_product(c, a), scale),
            add_scaled(zero, cross_product(a, b), scale),
        )
        plane = add_scaled(add_scaled(edges[0], edges[1], 1.0), edges[2], 1.0)
        u_plane = _combine_edges(edges, mesh, face, UV)
        v_plane = _combine_edges(edges, mesh, face, UV + 1)
        for row in range(first_row, end_row):
            left, right = _clip_span(edges[0], row, float(first_column), end_column - 1.0)
            left, right = _clip_span(edges[1], row, left, right)
            left, right = _clip_span(edges[2], row, left, right)
            if left > right:
                continue
            first = math.ceil(left)
            end = math.floor(right) + 1
            numbers = face_numbers[row, first:end]
            depths = inverse_depths[row, first:end]
            pixel = (float(first), float(row), 1.0)
            depth_line = (dot_product(plane, pixel), plane[0])
            if mesh[face, 0, CUTOUT] > 0:
                uv_lines = (dot_product(u_plane, pixel), u_plane[0], dot_product(v_plane, pixel), v_plane[0])
                _fill_cutout_span(numbers, depths, face + 1, depth_line, uv_lines, atlas[int(mesh[face, 0, TEXTURE])])
            else:
                _fill_span(numbers, depths, face + 1, depth_line)
