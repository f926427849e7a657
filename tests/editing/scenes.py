"""Editing a map in memory, and applying the edits to another build of it."""

from dataclasses import replace

import numpy as np
import shapely

from laneweave.editing.comparison import compare_maps
from laneweave.editing.element_edits import apply_element_edits
from laneweave.editing.lane_edits import apply_lane_edits
from laneweave.editing.records import decode_edit, encode_edit
from laneweave.editing.registration import follow_shifts


def find_edits(original, edited, **options):
    """Return the edits as a store reads them back."""
    edits = compare_maps(original, original, edited, **options).edits
    return [decode_edit(number, "site", encode_edit(edit)) for number, edit in enumerate(edits, 1)]


def apply_edits(map_, edits):
    edits = follow_shifts(edits, map_.elements)
    map_ = replace(map_, elements=apply_element_edits(map_.elements, edits))
    lanes, link_errors = apply_lane_edits(map_, edits)
    assert link_errors == {}
    return replace(map_, lanes=lanes)


def replace_lane(map_, lane_id, **fields):
    return replace(map_, lanes=[replace(lane, **fields) if lane.id == lane_id else lane for lane in map_.lanes])


def find_lanes_at(map_, position_m, direction=(1, 0), max_distance_m=1.0):
    """Return the indices of the lanes that pass ``position_m`` in ``direction``."""
    point = shapely.Point(position_m[:2])
    indices = []
    for index, lane in enumerate(map_.lanes):
        line = shapely.LineString(lane.centerline_m[:, :2])
        if line.dwithin(point, max_distance_m):
            arcs_m = np.clip(line.project(point) + np.array([-0.5, 0.5]), 0, line.length)
            behind_m, ahead_m = shapely.get_coordinates(line.interpolate(arcs_m))
            if (ahead_m - behind_m) @ direction > 0.8 * np.hypot(*direction) * np.hypot(*(ahead_m - behind_m)):
                indices.append(index)
    return indices


def is_reachable(map_, sources, targets, max_links=4):
    """Return whether at most ``max_links`` links lead from one of the lanes ``sources`` to one of ``targets``."""
    assert sources
    assert targets
    reached = set(sources)
    for _ in range(max_links):
        reached |= {successor for index in reached for successor in map_.lanes[index].successors}
    return bool(reached & set(targets))


def list_links(map_):
    return {(lane.id, map_.lanes[index].id) for lane in map_.lanes for index in lane.successors}
