"""Finding overpasses in drives without heights: on one level, straight dividers and boundaries do not intersect."""

import numpy as np

from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats
from laneweave.model.categories import CROSSING_ID

CELL_SIZE_M = 3.0
STRAIGHT_SAMPLE_COUNT = 4
"""A line must continue straight for this many samples on both sides. That excludes corners and T-junctions."""
MIN_STRAIGHT_COSINE = 0.97
DIRECTION_BIN_COUNT = 12
MIN_DIRECTION_WEIGHT = 1.5
"""About a third of the weight that one pass gives to a nearby line in a cell."""


def flag_frames_near_overpasses(frames: Records, samples: Records, radius_m: float) -> Bools:
    """Return the (F,) mask of the frames within ``radius_m`` of an intersection of two straight lines."""
    intersections_m = _find_intersections_m(samples)
    if not len(intersections_m):
        return np.zeros(len(frames), bool)
    from scipy.spatial import KDTree  # Slow to import.

    return KDTree(intersections_m).query(np.column_stack((frames["x"], frames["y"])))[0] < radius_m


def _find_intersections_m(samples: Records) -> Floats:
    """Return the (N, 2) centres of the cells that hold well-supported lines in two directions."""
    step = STRAIGHT_SAMPLE_COUNT
    indices = step + np.flatnonzero(samples["is_seed"][step:-step] & (samples["category"][step:-step] < CROSSING_ID))
    before = samples.take(indices - step)
    after = samples.take(indices + step)
    cosines = before["dx"] * after["dx"] + before["dy"] * after["dy"]
    straight = samples.take(indices[(before["detection"] == after["detection"]) & (cosines > MIN_STRAIGHT_COSINE)])

    columns, rows = (np.floor(straight[axis] / CELL_SIZE_M).astype(np.int64) for axis in "xy")
    bins = np.rint(np.arctan2(straight["dy"], straight["dx"]) / np.pi * DIRECTION_BIN_COUNT).astype(np.int64)
    keys = ((columns << 28) + rows) * DIRECTION_BIN_COUNT + bins % DIRECTION_BIN_COUNT
    keys, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    is_supported = np.bincount(key_indices, straight["weight"]) >= MIN_DIRECTION_WEIGHT
    cell_keys, bins = np.divmod(keys[is_supported], DIRECTION_BIN_COUNT)
    is_intersection = (np.diff(cell_keys) == 0) & (np.diff(bins) > 1) & (np.diff(bins) < DIRECTION_BIN_COUNT - 1)
    indices = first_indices[is_supported][1:][is_intersection]
    return (np.column_stack((columns[indices], rows[indices])) + 0.5) * CELL_SIZE_M
