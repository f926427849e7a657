"""Telling what a person deleted from what a file lacks because it holds only a part of the export."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from laneweave.model.arrays import Bools, Floats

CLIP_TOLERANCE_M = 0.05
CLUSTER_DISTANCE_M = 15.0
"""Absent features that are this close to each other are absent for the same reason."""
REMOTE_DISTANCE_M = 25.0
"""From everything in the file. A person who deletes a line rarely leaves nothing this close to it."""
HULL_MARGIN_M = 2.0
MIN_REMOTE_COUNT = 2
MIN_OUTER_COUNT = 3
"""Of the features in one cluster, for it to show that the file was cropped."""
MIN_CROPPED_COUNT = 5
MIN_CROPPED_FRACTION = 0.3
MIN_GROUP_SIZE = 2
MIN_COLUMN_VALUE_COUNT = 5
DIRECTION_COUNT = 64
MAX_DELETION_FACTOR = 2.0
"""A file that lacks more than this times the square root of a number of features was filtered: 20 of 100."""


class Footprint(NamedTuple):
    """An exported element or lane, and what the edited file has of it."""

    group: str
    """What a layer or a filter selects by: the category, or that it is a lane."""
    exported: shapely.Geometry
    edited: shapely.Geometry | None


def flag_uncovered(footprints: Sequence[Footprint]) -> Bools:
    """Return which features are absent or truncated because the file does not cover them, and not by an edit.

    A file lacks a whole group if a layer or a filter left it out, an area if it was cropped, and many
    scattered features if it was filtered by another column.
    """
    group_sizes = Counter(footprint.group for footprint in footprints)
    present_groups = {footprint.group for footprint in footprints if footprint.edited is not None}
    absent_groups = set(group_sizes) - present_groups
    if present_groups and all(group_sizes[group] < MIN_GROUP_SIZE for group in absent_groups):
        absent_groups = set()
    is_uncovered = np.array([footprint.group in absent_groups for footprint in footprints], bool)
    absent_by_index = {
        index: absent
        for index, footprint in enumerate(footprints)
        if not is_uncovered[index] and (absent := _find_absent_part(footprint)) is not None
    }
    if absent_by_index:
        present = np.array([footprint.edited for footprint in footprints if footprint.edited is not None])
        is_truncated = np.array([footprints[index].edited is not None for index in absent_by_index])
        is_uncovered[list(absent_by_index)] = _flag_cropped(
            np.array([*absent_by_index.values()]), is_truncated, present
        )
        is_absent = np.isin(np.arange(len(footprints)), list(absent_by_index))
        groups = np.array([footprint.group for footprint in footprints])
        if _is_filtered(groups[~is_uncovered], is_absent[~is_uncovered]):
            is_uncovered |= is_absent
    return is_uncovered


def _is_filtered(groups: np.ndarray, is_absent: Bools) -> bool:
    """Return whether too many features are absent to have been deleted one by one, in any group or in all."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    absent_counts = np.append(np.bincount(group_indices, is_absent), is_absent.sum())
    return bool((absent_counts > MAX_DELETION_FACTOR * np.sqrt(np.append(sizes, len(groups)))).any())


def find_absent_columns(exported: Iterable[Set[str]], edited: Iterable[Set[str]]) -> set[str]:
    """Return the values that several exported features have and no edited one has, as when a column was not saved.

    Args:
        exported: For each feature that the file has, the names of its values in the export.
    """
    counts = Counter(name for names in exported for name in names)
    return {name for name, count in counts.items() if count >= MIN_COLUMN_VALUE_COUNT}.difference(*edited)


def _find_absent_part(footprint: Footprint) -> shapely.Geometry | None:
    """Return the feature if it is missing, or the missing part if the file's version is only a part of it."""
    _, exported, edited = footprint
    if edited is None:
        return exported
    is_shorter = edited.length < exported.length - 2 * CLIP_TOLERANCE_M  # The distance is measured only at vertices.
    if not is_shorter and shapely.hausdorff_distance(exported, edited) <= CLIP_TOLERANCE_M:
        return None
    if not exported.buffer(CLIP_TOLERANCE_M).covers(edited):
        return None
    absent = exported.difference(edited.buffer(CLIP_TOLERANCE_M))
    return None if absent.is_empty else absent


def _flag_cropped(absent: np.ndarray, is_truncated: Bools, present: np.ndarray) -> Bools:
    """Return which of the ``absent`` geometries a crop explains. It is none, unless the file shows signs of one."""
    pairs = shapely.STRtree(absent).query(absent, "dwithin", CLUSTER_DISTANCE_M)
    _, clusters = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(absent),) * 2), directed=False)

    def count_in_cluster(mask: Bools) -> Floats:
        return np.bincount(clusters, mask)[clusters]

    samples_m, owners = shapely.get_coordinates(shapely.segmentize(absent, CLUSTER_DISTANCE_M), return_index=True)
    is_far = np.ones(len(samples_m), bool)
    is_far[shapely.STRtree(present).query(shapely.points(samples_m), "dwithin", REMOTE_DISTANCE_M)[0]] = False
    is_remote = np.bincount(owners, is_far) > 0
    hull = shapely.multipoints(shapely.get_coordinates(present)).convex_hull
    is_outer = ~shapely.covers(hull.buffer(HULL_MARGIN_M), absent)
    is_outside = (_compute_extents_m(absent)[1] > _compute_extents_m(present)[0].max(axis=0)).any(axis=1)

    is_large = (count_in_cluster(is_remote) >= MIN_REMOTE_COUNT) | (count_in_cluster(is_outer) >= MIN_OUTER_COUNT)
    min_count = max(MIN_CROPPED_COUNT, MIN_CROPPED_FRACTION * (len(present) + len(absent)))
    is_large_in_total = is_outside.sum() >= min_count or (is_outside & is_remote).sum() >= MIN_CROPPED_COUNT
    if not ((is_large & is_outside).any() or is_large_in_total):
        return np.zeros(len(absent), bool)
    if (is_large & is_truncated).sum() >= MIN_REMOTE_COUNT:  # Lines were clipped, so none extends past the crop.
        return is_truncated | ~shapely.covers(hull.buffer(CLIP_TOLERANCE_M), absent) | (is_large & is_remote)
    # A convex crop touches every present feature, so in each direction it reaches as far as their largest minimum.
    return is_outside | (count_in_cluster(is_remote) >= MIN_REMOTE_COUNT)


def _compute_extents_m(geometries: np.ndarray) -> tuple[Floats, Floats]:
    """Return the (N, DIRECTION_COUNT) minimum and maximum of each geometry along evenly spaced directions."""
    points_m, owners = shapely.get_coordinates(shapely.convex_hull(geometries), return_index=True)
    angles_rad = np.linspace(0, 2 * np.pi, DIRECTION_COUNT, endpoint=False)
    projections_m = points_m @ np.stack((np.cos(angles_rad), np.sin(angles_rad)))
    starts = np.searchsorted(owners, np.arange(len(geometries)))
    return np.minimum.reduceat(projections_m, starts), np.maximum.reduceat(projections_m, starts)
