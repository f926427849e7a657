"""Making an edited file's lanes consistent, where an editor changed only one of the things that must agree."""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from laneweave.editing.lane_geometry import compute_corner_gap_m, match_dimensions, orient_sides, reverse_lane
from laneweave.editing.lane_graph import CORNER_TOLERANCE_M, MAX_LATERAL_SNAP_M, LaneGraph
from laneweave.editing.tags import SIDE_NAMES
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import Map, MapLane
from laneweave.model.drop_reasons import DropReason


def reconcile_directions(map_: Map) -> Map:
    """Make each lane's sides, neighbours and links follow the direction of its centerline.

    A link between two reversed lanes is reversed too. One between a reversed lane and another is dropped and counted.
    """
    results = [orient_sides(lane) for lane in map_.lanes]
    lanes = [lane for lane, _ in results]
    reversed_indices = {index for index, (_, is_swapped) in enumerate(results) if is_swapped}
    if not reversed_indices:
        return replace(map_, lanes=lanes)
    originals = [reverse_lane(lane) if index in reversed_indices else lane for index, lane in enumerate(lanes)]
    successors: list[list[int]] = [[] for _ in lanes]
    dropped = Counter(map_.dropped)
    for source, lane in enumerate(lanes):
        for target in lane.successors:
            reversed_count = (source in reversed_indices) + (target in reversed_indices)
            if not reversed_count or compute_corner_gap_m(originals[source], originals[target]) > MAX_LATERAL_SNAP_M:
                successors[source].append(target)
            elif reversed_count == 2:
                successors[target].append(source)
            else:
                dropped[DropReason.LINKS_OF_REVERSED_LANES] += 1
    lanes = [
        replace(_swap_adjacency(lane, index, reversed_indices), successors=tuple(dict.fromkeys(successors[index])))
        for index, lane in enumerate(lanes)
    ]
    return replace(map_, lanes=lanes, dropped=dict(dropped))


def _swap_adjacency(lane: MapLane, index: int, reversed_indices: set[int]) -> MapLane:
    """Exchange ``beyond`` and ``opposite`` on each side where exactly one of its two lanes was reversed."""
    sides = []
    for side in (lane.left, lane.right):
        other = side.opposite if side.beyond is None else side.beyond
        is_changed = other is not None and (other in reversed_indices) != (index in reversed_indices)
        sides.append(replace(side, beyond=side.opposite, opposite=side.beyond) if is_changed else side)
    return replace(lane, left=sides[0], right=sides[1])


def reconcile_links(map_: Map) -> Map:
    """Make the lanes' corners agree with their links, because Lanelet2 and OpenDRIVE express a link by contact.

    Raises:
        LinkError: If a link, or the absence of one, cannot be expressed.
    """
    if not map_.lanes:
        return map_
    dimensions = max(lane.centerline_m.shape[1] for lane in map_.lanes)
    graph = LaneGraph(match_dimensions(lane, dimensions) for lane in map_.lanes)
    open_links = [
        (source, target)
        for source, lane in enumerate(graph.lanes)
        for target in lane.successors
        if compute_corner_gap_m(lane, graph.lanes[target]) > CORNER_TOLERANCE_M
    ]
    for source, target in open_links:
        graph.set_link(source, target, is_linked=False)
    contacts = _list_unlinked_contacts(graph.lanes)
    if not (open_links or contacts):
        return map_
    for source, target in contacts:
        graph.disconnect_lanes(source, target)
    for source, target in open_links:
        graph.connect_lanes(source, target)
    return replace(map_, lanes=graph.list_lanes())


def _list_unlinked_contacts(lanes: list[MapLane]) -> list[tuple[int, int]]:
    """Return the pairs of lanes of which the second starts at both last corners of the first, without a link."""
    starts_m, ends_m = (
        np.hstack(
            [np.vstack([pad_to_3d(getattr(lane, name).points_m[[end]]) for lane in lanes]) for name in SIDE_NAMES]
        )
        for end in (0, -1)
    )
    contacts = KDTree(starts_m).query_ball_point(ends_m, CORNER_TOLERANCE_M, p=np.inf)
    return [
        (source, target)
        for source, targets in enumerate(contacts)
        for target in targets
        if target != source and target not in lanes[source].successors
    ]
