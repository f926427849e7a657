"""Overpasses. The model receives no heights, so each level of a tile is a separate prompt."""

from collections.abc import Sequence

import numpy as np
import shapely

from laneweave.engines.llm.serialization import Polyline
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model.arrays import Bools, Floats, Ints

SAMPLE_SPACING_M = 2.0
VOXEL_SIZES_M = (4.0, 4.0, 1.0)
OVERLAP_RADIUS_M = 8.0
"""Lines that come this close in x and y are on one level only if their heights agree there."""
MIN_CONFLICTING_SAMPLES = 2
HEIGHT_NEIGHBOR_COUNT = 5


def is_grade_separated(first_m: Floats, second_m: Floats) -> Bools:
    """Return whether (..., 2 or more) points are on different levels. A missing or NaN height matches any level."""
    return (np.abs(first_m[..., 2:3] - second_m[..., 2:3]) >= GRADE_SEPARATION_M).any(axis=-1)


def sample_lines(lines: np.ndarray, max_spacing_m: float) -> tuple[Floats, Ints]:
    """Return (S, 3) points along Shapely ``lines``, with NaN for unknown heights, and each point's line index."""
    return shapely.get_coordinates(shapely.segmentize(lines, max_spacing_m), include_z=True, return_index=True)


def assign_levels(samples_m: Floats, line_indices: Ints, line_count: int) -> Ints:
    """Return a level index for each line, by greedy graph colouring in the order of the lines.

    Args:
        samples_m: (S, 3) points of the lines within one tile, sorted by ``line_indices``. A line without heights gets
            level 0.
    """
    levels = np.zeros(line_count, np.int64)
    has_height = np.isfinite(samples_m[:, 2])
    if not has_height.any() or np.ptp(samples_m[has_height, 2]) < GRADE_SEPARATION_M:
        return levels
    voxels, voxel_ids = np.unique(np.rint(samples_m[has_height] / VOXEL_SIZES_M), axis=0, return_inverse=True)
    voxels_m = voxels * VOXEL_SIZES_M
    present_lines, starts = np.unique(line_indices[has_height], return_index=True)
    states: list[_LevelState] = []
    for line_index, line_voxels in zip(present_lines, np.split(voxel_ids, starts[1:]), strict=True):
        distances_m = [state.measure_distance_m(line_voxels) for state in states]
        if np.isinf(distances_m).all():
            states.append(_LevelState(voxels_m))
            distances_m.append(0.0)
        levels[line_index] = np.argmin(distances_m)
        states[levels[line_index]].add_voxels(line_voxels)
    return levels


class _LevelState:
    """For each of a tile's voxels, its relation to the voxels of one level."""

    def __init__(self, voxels_m: Floats) -> None:
        self._voxels_m = voxels_m
        self._distances_m = np.full(len(voxels_m), np.inf)
        self._height_differences_m = np.full(len(voxels_m), np.inf)
        """The smallest among the level's voxels within ``OVERLAP_RADIUS_M``, so that one outlier is no conflict."""

    def add_voxels(self, voxel_ids: Ints) -> None:
        offsets_m = self._voxels_m[:, None] - self._voxels_m[np.unique(voxel_ids[self._distances_m[voxel_ids] > 0])]
        horizontal_m = np.hypot(offsets_m[..., 0], offsets_m[..., 1])
        vertical_m = np.abs(offsets_m[..., 2])
        nearby_m = vertical_m.min(axis=1, where=horizontal_m <= OVERLAP_RADIUS_M, initial=np.inf)
        self._height_differences_m = np.minimum(self._height_differences_m, nearby_m)
        # Roads rise slowly, so a height difference counts as ten times its length.
        self._distances_m = np.minimum(self._distances_m, (horizontal_m + 10 * vertical_m).min(axis=1, initial=np.inf))

    def measure_distance_m(self, voxel_ids: Ints) -> float:
        """Return the mean distance of a line's voxels from the level, or infinity if it passes above or below it."""
        differences_m = self._height_differences_m[voxel_ids]
        conflict_count = (np.isfinite(differences_m) & (differences_m >= GRADE_SEPARATION_M)).sum()
        return np.inf if conflict_count >= MIN_CONFLICTING_SAMPLES else float(self._distances_m[voxel_ids].mean())


def add_heights(polylines: Sequence[Polyline], samples_m: Floats, category_ids: Ints) -> list[Polyline]:
    """Give each point without a height the median of the nearest (S, 3) samples, or NaN if none of them has one."""
    has_height = np.isfinite(samples_m[:, 2])
    heights_m = samples_m[has_height, 2]
    tree = CategoryKDTree(samples_m[has_height, :2], category_ids[has_height])
    neighbor_ranks = list(range(1, min(HEIGHT_NEIGHBOR_COUNT, len(heights_m)) + 1))
    results = []
    for polyline in polylines:
        points_m = np.full((len(polyline.points_m), max(3, polyline.points_m.shape[1])), np.nan)
        points_m[:, : polyline.points_m.shape[1]] = polyline.points_m
        is_missing = np.isnan(points_m[:, 2])
        if len(heights_m) and is_missing.any():
            _, neighbors = tree.query_nearest(points_m[is_missing, :2], polyline.category_id, k=neighbor_ranks)
            points_m[is_missing, 2] = np.median(heights_m[neighbors], axis=1)
        results.append(polyline._replace(points_m=points_m))
    return results
