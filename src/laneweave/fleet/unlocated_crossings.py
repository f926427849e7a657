"""Leaving out the crossings that only frames with a large remaining position error had in range.

A longitudinal error moves a divider or a boundary along itself, so those stay. It moves a crossing off its position.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from laneweave.association.drive_subset import DriveSubset
from laneweave.engines.base import MergeResult
from laneweave.model.arrays import Bools
from laneweave.model.categories import CROSSING
from laneweave.model.drop_reasons import DropReason


def drop_unlocated_crossings(
    result: MergeResult, subsets: Sequence[DriveSubset], unlocated_masks: Sequence[Bools]
) -> MergeResult:
    """Remove and report the crossings of ``result`` whose centre is in range of unlocated frames only.

    The detections stay in the merge, because a frame without them would contradict other drives' crossings.

    Args:
        subsets: The frames that were merged, with corrected poses.
        unlocated_masks: For each of ``subsets``, over its frames.
    """
    if not any(mask.any() for mask in unlocated_masks):
        return result
    from scipy.spatial import KDTree  # Slow to import.

    crossings = [element for element in result.elements if element.category == CROSSING]
    centers_m = np.array([element.points[:, :2].mean(axis=0) for element in crossings]).reshape(-1, 2)
    has_located_frame = np.zeros(len(crossings), bool)
    has_unlocated_frame = np.zeros(len(crossings), bool)
    for subset, is_unlocated in zip(subsets, unlocated_masks, strict=True):
        for has_frame, frame_mask in ((has_located_frame, ~is_unlocated), (has_unlocated_frame, is_unlocated)):
            distances_m, _ = KDTree(subset.positions_m[frame_mask]).query(centers_m)
            has_frame |= distances_m <= subset.statistics.window.radius_m
    is_dropped = has_unlocated_frame & ~has_located_frame
    dropped_ids = {crossings[index].id for index in np.flatnonzero(is_dropped)}
    elements = [element for element in result.elements if element.id not in dropped_ids]
    return result._replace(
        elements=[replace(element, id=index) for index, element in enumerate(elements)],
        dropped_positions_m=result.dropped_positions_m | {DropReason.UNLOCATED_CROSSINGS: centers_m[is_dropped]},
    )
