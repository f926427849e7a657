"""A spatial hash for compiled kernels. Its size depends on the point count, not on the extent of the points."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints


class SpatialHash(NamedTuple):
    """Bucket ``b`` holds ``point_indices[bucket_offsets[b]:bucket_offsets[b + 1]]``, in ascending order.

    Distant cells can share a bucket, so callers must check distances. Cells up to 8 apart never do.
    """

    bucket_offsets: Ints
    point_indices: Ints
    cell_m: float


def build_spatial_hash(x_m: Floats, y_m: Floats, cell_m: float) -> SpatialHash:
    """Index the points with (N,) coordinates ``x_m`` and ``y_m`` by square cells of width ``cell_m``."""
    bucket_count = 1 << max(10, (len(x_m) // 4).bit_length())
    grid = SpatialHash(np.zeros(bucket_count + 1, np.int64), np.empty(len(x_m), np.int64), cell_m)
    _fill_buckets(grid, np.ascontiguousarray(x_m), np.ascontiguousarray(y_m))
    return grid


@inline_kernel
def _get_cell(grid: SpatialHash, coordinate_m: float) -> int:
    """Return the column of an x coordinate, or the row of a y coordinate."""
    return math.floor(coordinate_m / grid.cell_m)


@inline_kernel
def _get_bucket(grid: SpatialHash, column: int, row: int) -> int:
    """Hash a cell. The golden-ratio row stride (Fibonacci hashing) distributes a road of any direction evenly."""
    bucket_count = len(grid.bucket_offsets) - 1
    return (column + row * (int(bucket_count * 0.6180339887) | 1)) & (bucket_count - 1)


@inline_kernel
def get_neighbor_bucket(grid: SpatialHash, x_m: float, y_m: float, neighbor: int) -> int:
    """Return the bucket of cell ``neighbor`` (0 to 8) of the 3 x 3 cells around a position. 0 is the centre cell."""
    column_offset = (neighbor + 1) % 3 - 1
    row_offset = (neighbor // 3 + 1) % 3 - 1
    return _get_bucket(grid, _get_cell(grid, x_m) + column_offset, _get_cell(grid, y_m) + row_offset)


@inline_kernel
def query_box(grid: SpatialHash, x_m: float, y_m: float, radius_x_m: float, radius_y_m: float, out: Ints) -> int:
    """Write the point indices of all cells that overlap a box to ``out``, and return their count.

    The box is centred on ``x_m``, ``y_m``, and each radius must be at most 4 cells.
    """
    count = 0
    for row in range(_get_cell(grid, y_m - radius_y_m), _get_cell(grid, y_m + radius_y_m) + 1):
        for column in range(_get_cell(grid, x_m - radius_x_m), _get_cell(grid, x_m + radius_x_m) + 1):
            bucket = _get_bucket(grid, column, row)
            for slot in range(grid.bucket_offsets[bucket], grid.bucket_offsets[bucket + 1]):
                out[count] = grid.point_indices[slot]
                count += 1
    return count


@compile_kernel
def _fill_buckets(grid: SpatialHash, x_m: Floats, y_m: Floats) -> None:
    """Counting sort of the points by bucket."""
    offsets = grid.bucket_offsets
    for i in range(len(x_m)):
        offsets[_get_bucket(grid, _get_cell(grid, x_m[i]), _get_cell(grid, y_m[i]))] += 1
    for bucket in range(1, len(offsets)):
        offsets[bucket] += offsets[bucket - 1]
    for i in range(len(x_m) - 1, -1, -1):
        bucket = _get_bucket(grid, _get_cell(grid, x_m[i]), _get_cell(grid, y_m[i]))
        offsets[bucket] -= 1
        grid.point_indices[offsets[bucket]] = i
