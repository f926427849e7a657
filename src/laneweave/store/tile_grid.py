"""The tile grid: which tile contains a point, and which tiles a drive's traversals can see."""

from collections import defaultdict

import numpy as np

from laneweave.fleet.selection import CELL_SIZE_M
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints
from laneweave.runtime.errors import InputError

DEFAULT_TILE_M = 320.0
MIN_TILE_M = 64.0
MAX_TILE_M = 10_000.0
TILE_MARGIN_M = 56.0
"""A tile merges every frame that sees within this distance of it, so that neighbours agree at their border."""
ZIGZAG_AMPLITUDE_M = 2.0
MAX_CORRECTION_M = 15.0
"""Alignment can move what a drive sees this far, into a tile that its given poses do not see."""

Tile = tuple[int, int]
"""A column and a row."""


def check_tile_size(tile_m: float) -> None:
    """Raise ``InputError`` for a tile that would be mostly margin, or not fit in memory."""
    if not MIN_TILE_M <= tile_m <= MAX_TILE_M:
        raise InputError(f"tile_m (--tile) must be from {MIN_TILE_M:.0f} to {MAX_TILE_M:,.0f} m, got {tile_m:g}")


def locate_tiles(points_m: Floats, tile_m: float) -> Ints:
    """Return the (N, 2) tiles that contain (N, 2) points.

    Borders zigzag, so that a straight line cannot run along one and be left out by both tiles.
    """
    zigzag_m = np.abs(points_m[:, ::-1] % (4 * ZIGZAG_AMPLITUDE_M) - 2 * ZIGZAG_AMPLITUDE_M) - ZIGZAG_AMPLITUDE_M
    return np.floor((points_m + zigzag_m) / tile_m).astype(np.int64)


def group_traversals_by_tile(traversals: Records, radius_m: float, tile_m: float) -> dict[Tile, list[int]]:
    """Return, by tile, the indices of the traversals whose cell lies within ``radius_m`` of it on both axes."""
    corners_m = np.column_stack((traversals["column"], traversals["row"])) * CELL_SIZE_M
    min_tiles = np.floor((corners_m - radius_m) / tile_m).astype(int).tolist()
    max_tiles = np.floor((corners_m + CELL_SIZE_M + radius_m) / tile_m).astype(int).tolist()
    indices_by_tile = defaultdict(list)
    for index, ((min_column, min_row), (max_column, max_row)) in enumerate(zip(min_tiles, max_tiles, strict=True)):
        for column in range(min_column, max_column + 1):
            for row in range(min_row, max_row + 1):
                indices_by_tile[column, row].append(index)
    return indices_by_tile
