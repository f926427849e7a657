"""Link roads to each other, directly or through the connecting roads of a junction."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from laneweave.formats.maps.junctions import group_junction_lanes
from laneweave.formats.maps.opendrive.paths import LanePath, find_paths, select_connectors
from laneweave.formats.maps.opendrive.road_ends import clip_border, split_road, square_ends, trim_end
from laneweave.formats.maps.opendrive.roads import End, Road, RoadEnd, RoadLane, RoadLink, build_roads
from laneweave.geometry.polyline import compute_arc_lengths_m, pad_to_3d
from laneweave.model import MapLane
from laneweave.model.arrays import Floats


class _LaneEnd(NamedTuple):
    """Where traffic enters or leaves the lane at ``position`` of ``road``."""

    road: Road
    position: int
    end: End

    @property
    def road_end(self) -> RoadEnd:
        return RoadEnd(self.road, self.end)

    @property
    def step(self) -> int:
        """1 if traffic moves from the road's start to its end, otherwise -1."""
        return 1 if self.road.lanes[self.position].is_forward else -1

    @property
    def direction(self) -> complex:
        """The direction of travel, perpendicular to the road's end."""
        return self.step * self.road.directions[self.end]


class _Connection(NamedTuple):
    path: LanePath
    source: _LaneEnd
    target: _LaneEnd


def build_network(lanes: Sequence[MapLane]) -> list[Road]:
    """Return linked roads: the ordinary ones, then the connecting roads. A road's id is its index plus 1.

    Two road ends are linked directly if their lanes continue one to one. Everywhere else there is a junction, with a
    connecting road for each path through it. Where the map has no lane between a source and its target, as in a fork,
    the first metre of the target becomes the connecting road.
    """
    connectors = select_connectors(lanes)
    roads = build_roads(lanes, connectors)
    connections = _find_connections(lanes, roads, connectors)
    junctions = []
    for node in _group_connections(connections, group_junction_lanes(lanes)):
        if _is_direct_link(node):
            square_ends([node[0].source.road_end, node[0].target.road_end])
            for _, source, target in node:
                _link_lane(source, target)
                _link_lane(target, source)
        else:
            junctions.append(_split_loops(node, roads))
    sources_by_target = defaultdict(list)
    for path, source, target in chain.from_iterable(junctions):
        if not path.connectors:
            sources_by_target[target.road_end].append(source.road_end)
    for target_end, source_ends in sources_by_target.items():
        trim_end(target_end, source_ends)
    for road in roads:
        for end in End:
            if end not in road.directions:
                square_ends([RoadEnd(road, end)])
    # Some readers keep roads and junctions in one table, so junction ids start above every road id.
    for junction_id, node in enumerate(junctions, len(roads) + sum(map(len, junctions)) + 1):
        for connection in node:
            roads.append(_build_connecting_road(lanes, connection, len(roads) + 1, junction_id))
    return roads


def _find_connections(lanes: Sequence[MapLane], roads: Sequence[Road], connectors: set[int]) -> list[_Connection]:
    entries = {}
    exits = {}
    for road in roads:
        for position, ((index,), is_forward) in enumerate(road.lanes):
            entries[index] = _LaneEnd(road, position, End.START if is_forward else End.END)
            exits[index] = _LaneEnd(road, position, End.END if is_forward else End.START)
    return [
        _Connection(path, exits[path.source], entries[path.target]) for path in find_paths(lanes, exits, connectors)
    ]


def _group_connections(
    connections: Sequence[_Connection], junction_lanes: Sequence[Sequence[int]]
) -> list[list[_Connection]]:
    """Return the nodes of the road graph: connections that share a road end, or one of the map's junctions."""
    junction_by_lane: Mapping[int, int] = {
        index: junction for junction, indices in enumerate(junction_lanes) for index in indices
    }
    members = DisjointSet()
    for path, source, target in connections:
        for member in (source.road_end, target.road_end, *(junction_by_lane[index] for index in path.connectors)):
            members.add(member)
            members.merge(source.road_end, member)
    nodes = defaultdict(list)
    for connection in connections:
        nodes[members[connection.source.road_end]].append(connection)
    return list(nodes.values())


def _is_direct_link(node: Sequence[_Connection]) -> bool:
    lane_ends = {lane_end for _, source, target in node for lane_end in (source, target)}
    return (
        len(lane_ends) == 2 * len(node)
        and len({lane_end.road_end for lane_end in lane_ends}) == 2
        and not any(path.connectors or source.road_end == target.road_end for path, source, target in node)
    )


def _split_loops(node: Sequence[_Connection], roads: list[Road]) -> list[_Connection]:
    """Split each road that has both ends in the junction ``node``, and append its second half to ``roads``.

    CARLA takes the connecting roads that lead into such a road for its successors.
    """
    road_ends = dict.fromkeys(lane_end.road_end for _, source, target in node for lane_end in (source, target))
    second_halves = {}
    for road, end in road_ends:
        if end is End.END and (road, End.START) in road_ends:
            roads.append(second_half := split_road(road, len(roads) + 1))
            second_halves[RoadEnd(road, end)] = second_half
            for position in range(len(road.lanes)):
                _link_lane(_LaneEnd(road, position, End.END), _LaneEnd(second_half, position, End.START))
                _link_lane(_LaneEnd(second_half, position, End.START), _LaneEnd(road, position, End.END))

    def move_lane_end(lane_end: _LaneEnd) -> _LaneEnd:
        return lane_end._replace(road=second_halves.get(lane_end.road_end, lane_end.road))

    return [_Connection(path, move_lane_end(source), move_lane_end(target)) for path, source, target in node]


def _link_lane(lane_end: _LaneEnd, other: _LaneEnd) -> None:
    lane_end.road.links[lane_end.end] = RoadLink("road", other.road.id, other.end)
    lane_end.road.lane_links[lane_end.position, lane_end.end] = other.road.get_lane_id(other.position)


def _build_connecting_road(lanes: Sequence[MapLane], connection: _Connection, road_id: int, junction_id: int) -> Road:
    """Return a road of one lane that runs with its traffic, and link the source and the target to the junction."""
    path, source, target = connection
    borders_m = [_build_connecting_border_m(lanes, connection, side_index) for side_index in (0, 1)]
    road = Road(road_id, [RoadLane(path.connectors or (path.target,), True)], borders_m, 0, junction_id)
    road.head_positions = () if path.connectors else (0,)
    for end, lane_end in zip(End, (source, target), strict=True):
        road.directions[end] = lane_end.direction
        _link_lane(_LaneEnd(road, 0, end), lane_end)
        lane_end.road.links[lane_end.end] = RoadLink("junction", junction_id)
    return road


def _build_connecting_border_m(lanes: Sequence[MapLane], connection: _Connection, side_index: int) -> Floats:
    """Return the left (0) or right (1) border, from the source's corner to the target's."""
    path, source, target = connection
    sides_m = [pad_to_3d((lanes[index].left, lanes[index].right)[side_index].points_m) for index in path.connectors]
    start_m, tail_m = _get_side_end_m(source, side_index)
    end_m, head_m = _get_side_end_m(target, side_index)
    border_m = np.concatenate((tail_m, *sides_m, head_m))
    _, border_m = clip_border(border_m, complex(*start_m[0, :2]), source.direction)
    _, border_m = clip_border(border_m[::-1], complex(*end_m[0, :2]), -target.direction)
    border_m = np.concatenate((start_m, border_m[::-1], end_m))
    # A road is level across its width, so the connecting road must meet the height of its centre lane.
    steps_m = [road.borders_m[road.center_index][end, 2] for road, _, end in (source, target)] - border_m[[0, -1], 2]
    if steps_m.any():
        arc_m = compute_arc_lengths_m(border_m)
        border_m[:, 2] += np.interp(arc_m, arc_m[[0, -1]], steps_m)
    return border_m


def _get_side_end_m(lane_end: _LaneEnd, side_index: int) -> tuple[Floats, Floats]:
    """Return the (1, 3) corner of a lane's left (0) or right (1) side, and its trimmed part in the order of travel."""
    road, position, end = lane_end
    border_index = position + (side_index if lane_end.step > 0 else 1 - side_index)
    trimmed_m = road.trimmed_borders_m[end][border_index] if end in road.trimmed_borders_m else np.empty((0, 3))
    return road.borders_m[border_index][[end]], trimmed_m[:: lane_end.step]
