"""Lane ids that outlast a rebuild of the lanes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.editing.anchors import SAMPLE_SPACING_M, sample_line
from laneweave.geometry.chains import match_bipartite_greedily
from laneweave.geometry.complex_plane import to_xy
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import MapLane
from laneweave.model.arrays import Floats, Ints

MATCH_DISTANCE_M = 0.9
MIN_OVERLAP_FRACTION = 0.5
"""Of the longer of two lanes, for one to inherit the id of the other."""
DIRECTION_SCALE_M = 1.5
"""A difference in direction of 1 rad counts as this distance."""
HEIGHT_SCALE = 0.5
OVERLAPPING_LANE_COUNT = 4
"""How many lanes may pass one point in one direction, as those through a junction do."""


class LaneIds(NamedTuple):
    """The lanes of a site's latest export, before its lane edits."""

    ids: list[int]
    centerlines_m: list[Floats]
    next_id: int
    """Higher than any id that was ever used."""


def assign_lane_ids(lanes: Sequence[MapLane], previous: LaneIds) -> tuple[list[MapLane], LaneIds]:
    """Give each lane the id of the previous lane that it replaces, or else a new id. Also return the new state."""
    centerlines_m = [lane.centerline_m.round(3) for lane in lanes]
    matches = _match_lanes(centerlines_m, previous.centerlines_m) if lanes and previous.ids else {}
    new_ids = count(previous.next_id)
    ids = [previous.ids[matches[index]] if index in matches else next(new_ids) for index in range(len(lanes))]
    lanes = [lane if lane.id == id_ else replace(lane, id=id_) for lane, id_ in zip(lanes, ids, strict=True)]
    return lanes, LaneIds(ids, centerlines_m, next(new_ids))


def _match_lanes(new_lines_m: Sequence[Floats], old_lines_m: Sequence[Floats]) -> dict[int, int]:
    """Match centerlines one to one by their overlap, and map the indices of new ones to those of old ones."""
    new_points, new_indices = _embed_samples(new_lines_m)
    old_points, old_indices = _embed_samples(old_lines_m)
    neighbor_count = OVERLAPPING_LANE_COUNT * round(2 * MATCH_DISTANCE_M / SAMPLE_SPACING_M)
    distances_m, nearest = KDTree(old_points).query(new_points, neighbor_count, distance_upper_bound=MATCH_DISTANCE_M)
    samples, ranks = np.nonzero(np.isfinite(distances_m))
    old = old_indices[nearest[samples, ranks]]
    # A sample counts once for each old lane, with the smallest distance, which comes first.
    _, first = np.unique(samples * len(old_lines_m) + old, return_index=True)
    keys, inverse, overlaps = np.unique(
        new_indices[samples[first]] * len(old_lines_m) + old[first], return_inverse=True, return_counts=True
    )
    new, old = np.divmod(keys, len(old_lines_m))
    fractions = overlaps / np.maximum(np.bincount(new_indices)[new], np.bincount(old_indices)[old])
    mean_distances_m = np.bincount(inverse, distances_m[samples[first], ranks[first]], len(keys)) / overlaps
    order = np.lexsort((mean_distances_m, -fractions))
    order = order[fractions[order] >= MIN_OVERLAP_FRACTION]
    return match_bipartite_greedily(new[order], old[order])


def _embed_samples(lines_m: Sequence[Floats]) -> tuple[Floats, Ints]:
    """Return (N, 5) positions and directions of samples of ``lines_m``, and the line index of each."""
    blocks = [
        np.hstack((pad_to_3d(samples.points_m) * (1, 1, HEIGHT_SCALE), to_xy(samples.directions) * DIRECTION_SCALE_M))
        for samples in map(sample_line, lines_m)
    ]
    return np.vstack(blocks), np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
