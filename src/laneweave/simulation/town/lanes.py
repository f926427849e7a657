"""The lane graph: the lanes of each road side, and the turns, pockets and bypasses that connect them."""

import cmath
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import shapely

from laneweave.geometry.complex_plane import normalize_vectors, to_xy
from laneweave.simulation.town.curves import Curve, Ray, compute_smoothstep, connect_rays, connect_via_arc
from laneweave.simulation.town.junctions import Junction
from laneweave.simulation.town.roads import Bypass, RoadSide

_DEAD_END_MARGIN_M = 3.0
_MAX_STRAIGHT_RAD = 0.6
_MAX_TURN_RAD = 2.3


@dataclass(eq=False)
class LaneNode:
    """A mutable lane that refers to other lanes by object, before they are numbered."""

    curve: Curve
    in_junction: bool = False
    on_bridge: bool = False
    successors: list[LaneNode] = field(default_factory=list)
    neighbors: list[LaneNode] = field(default_factory=list)

    @property
    def start(self) -> Ray:
        return Ray(complex(self.curve[0]), normalize_vectors(complex(self.curve[1] - self.curve[0])))

    @property
    def end(self) -> Ray:
        return Ray(complex(self.curve[-1]), normalize_vectors(complex(self.curve[-1] - self.curve[-2])))


class _Carriageway:
    """The lanes of one road side, split into sections wherever another lane forks off or merges."""

    def __init__(self, side: RoadSide, split_stations_m: list[float]) -> None:
        start_m, end_m = side.surface_span
        start_m += _DEAD_END_MARGIN_M * side.is_dead_end
        end_m -= _DEAD_END_MARGIN_M * side.opposite.is_dead_end
        self._stations_m = [start_m]
        for station_m in sorted(split_stations_m):
            if self._stations_m[-1] + 1 < station_m < end_m - 1:
                self._stations_m.append(station_m)
        self._stations_m.append(end_m)
        self.sections = [self._build_section(side, *span) for span in pairwise(self._stations_m)]
        """The lanes of each section, from innermost to outermost."""
        for section, next_section in pairwise(self.sections):
            for lane, successor in zip(section, next_section, strict=True):
                lane.successors.append(successor)
        self.pocket_lane = self._build_pocket_lane(side)

    @staticmethod
    def _build_section(side: RoadSide, start_m: float, end_m: float) -> list[LaneNode]:
        stations_m = side.axis.get_stations_m(start_m, end_m)
        lanes = [
            LaneNode(side.axis.get_points(stations_m, side.get_lane_offset_m(index)), on_bridge=side.is_bridge)
            for index in range(side.lane_count)
        ]
        for inner, outer in pairwise(lanes):
            inner.neighbors.append(outer)
            outer.neighbors.append(inner)
        return lanes

    def _build_pocket_lane(self, side: RoadSide) -> LaneNode | None:
        pocket = side.pocket
        if pocket is None:
            return None
        section_index = self.find_section(pocket.start_m)
        if section_index is None or pocket.start_m + pocket.taper_m > self._stations_m[-1]:
            return None
        lane_index = 0 if pocket.offset_sign < 0 else side.lane_count - 1
        stations_m = side.axis.get_stations_m(self._stations_m[section_index], self._stations_m[-1])
        taper = compute_smoothstep(stations_m, stations_m[0], pocket.taper_m + 3)
        offsets_m = side.get_lane_offset_m(lane_index) + pocket.offset_sign * side.section.lane_width_m * taper
        lane = LaneNode(side.axis.get_points(stations_m, offsets_m))
        self.sections[section_index - 1][lane_index].successors.append(lane)
        return lane

    def find_section(self, station_m: float) -> int | None:
        """Return the index of the section, other than the first, that starts within 1 m of ``station_m``."""
        return next((k for k in range(1, len(self.sections)) if abs(self._stations_m[k] - station_m) <= 1), None)


def build_lane_graph(sides: list[RoadSide], junctions: list[Junction], bypasses: list[Bypass]) -> list[LaneNode]:
    """Return every lane of the town."""
    split_stations_m = defaultdict(list, {side: [side.pocket.start_m] for side in sides if side.pocket})
    for bypass in bypasses:
        split_stations_m[bypass.source].append(bypass.fork_m)
        split_stations_m[bypass.target].append(bypass.merge_m)
    carriageways = {side: _Carriageway(side, split_stations_m[side]) for side in sides if side.lane_count}
    lanes = [lane for carriageway in carriageways.values() for section in carriageway.sections for lane in section]
    lanes += [carriageway.pocket_lane for carriageway in carriageways.values() if carriageway.pocket_lane]
    for bypass in bypasses:
        source = carriageways[bypass.source]
        target = carriageways[bypass.target]
        fork_index = source.find_section(bypass.fork_m)
        merge_index = target.find_section(bypass.merge_m)
        if fork_index and merge_index:
            predecessor = source.sections[fork_index - 1][-1]
            successor = target.sections[merge_index][-1]
            middle = LaneNode(bypass.curve)
            fork = connect_rays(predecessor.end, middle.start)
            merge = connect_rays(middle.end, successor.start)
            lanes.append(_connect_lanes(predecessor, np.concatenate((fork, bypass.curve[1:-1], merge)), successor))
    for junction in junctions:
        for arm in junction.arms:
            if arm.opposite.lane_count:
                lanes += _build_turn_lanes(junction, arm, carriageways)
    return lanes


def _connect_lanes(predecessor: LaneNode, curve: Curve, successor: LaneNode) -> LaneNode:
    connector = LaneNode(curve, in_junction=True, successors=[successor])
    predecessor.successors.append(connector)
    return connector


def _build_turn_lanes(junction: Junction, arm: RoadSide, carriageways: dict[RoadSide, _Carriageway]) -> list[LaneNode]:
    """Connect the lanes that arrive along ``arm`` to the other arms. All go straight, and the edge lanes also turn."""
    pocket = arm.opposite.pocket
    pocket_lane = carriageways[arm.opposite].pocket_lane
    entries = carriageways[arm.opposite].sections[-1]
    exits_by_arm = {
        other: carriageways[other].sections[0] for other in junction.arms if other is not arm and other.lane_count
    }
    turns_rad = [cmath.phase(exits[0].start.heading / entries[0].end.heading) for exits in exits_by_arm.values()]
    min_turn_rad = min(map(abs, turns_rad), default=0.0)
    connectors = []
    for (exit_arm, exits), turn_rad in zip(exits_by_arm.items(), turns_rad, strict=True):
        if abs(turn_rad) > max(_MAX_TURN_RAD, min_turn_rad) and not junction.roundabout_radius_m:
            continue
        edge_index = 0 if turn_rad > 0 else -1
        if abs(turn_rad) <= max(_MAX_STRAIGHT_RAD, min_turn_rad):
            pairs = [(entry, exits[min(index, len(exits) - 1)]) for index, entry in enumerate(entries)]
        elif pocket_lane and pocket and pocket.offset_sign * turn_rad < 0:
            pairs = [(pocket_lane, exits[edge_index])]
        else:
            pairs = [(entries[edge_index], exits[edge_index])]
        leads_m = _compute_lead_lengths_m(junction, arm, exit_arm, turn_rad)
        for source, target in pairs:
            curve = _build_turn_curve(junction, source.end, target.start, *leads_m)
            connectors.append(_connect_lanes(source, curve, target))
    return connectors


def _compute_lead_lengths_m(
    junction: Junction, arm: RoadSide, exit_arm: RoadSide, turn_rad: float
) -> tuple[float, float]:
    """Return how far a turn runs straight at each end, to clear the kerb on its right or the medians on its left."""
    if turn_rad < -_MAX_STRAIGHT_RAD and (arm, exit_arm) in junction.adjacent_arms:
        corner = junction.corners[junction.arms.index(arm)]
        return arm.surface_start_m - corner.start_m, exit_arm.surface_start_m - corner.end_m
    return arm.surface_start_m - arm.median_start_m - 1.0, exit_arm.surface_start_m - exit_arm.median_start_m - 1.0


def _build_turn_curve(junction: Junction, start: Ray, end: Ray, lead_in_m: float, lead_out_m: float) -> Curve:
    if junction.roundabout_radius_m:
        start_rad = cmath.phase(start.point - junction.center)
        sweep_rad = (cmath.phase(end.point - junction.center) - start_rad) % math.tau
        return connect_via_arc(start, end, junction.center, junction.roundabout_radius_m, start_rad, sweep_rad, 0.55)
    max_lead_m = 0.35 * abs(end.point - start.point)
    lead_in_m, lead_out_m = (min(max(lead_m, 0.1), max_lead_m) for lead_m in (lead_in_m, lead_out_m))
    turn = connect_rays(start.move_forward(lead_in_m), end.move_forward(-lead_out_m))
    return np.concatenate(([start.point], turn, [end.point]))


def remove_blocked_turns(lanes: list[LaneNode], kerbs: shapely.Geometry) -> list[LaneNode]:
    """Remove the few junction lanes that intersect a kerb or an island, also from the other lanes' successors."""
    turns = [lane for lane in lanes if lane.in_junction]
    blocked_mask = shapely.intersects(kerbs, [shapely.linestrings(to_xy(turn.curve)) for turn in turns])
    blocked = {turn for turn, is_blocked in zip(turns, blocked_mask, strict=True) if is_blocked}
    for lane in lanes:
        lane.successors = [other for other in lane.successors if other not in blocked]
    return [lane for lane in lanes if lane not in blocked]
