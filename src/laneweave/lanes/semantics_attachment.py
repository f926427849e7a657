"""Attachment of stop lines, traffic lights, signs and arrows to the lanes that they apply to."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from laneweave.geometry.polyline import GRADE_SEPARATION_M, interpolate_polyline
from laneweave.model import MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.categories import Role

MIN_HEADING_COSINE = 0.7
MAX_SIGN_DISTANCE_M = 12.0
MAX_MOUNTING_HEIGHT_M = 9.0
MAX_MARKING_DISTANCE_M = 1.75
"""From a lane's centerline to an arrow or a detected centerline."""
MAX_STOP_LINE_GAP_M = 0.75
"""A stop line that ends this close to a lane's centerline still crosses the lane."""
MAX_STOP_LINE_OVERSHOOT_M = 8.0
"""Past the end of its lane, into the junction."""
JUNCTION_EXIT_LENGTH_M = 15.0
LIGHT_RANGE_M = (-8.0, 50.0)
"""Ahead of the end of the lane that it controls. A light may stand on either side of the junction."""
LIGHT_LATERAL_COST = 2.0


class LanePosition(NamedTuple):
    """The point of a lane's centerline that is nearest to a position."""

    lane_index: int
    arc_length_m: float
    remaining_m: float
    """To the end of the lane."""
    direction: complex
    offset_m: complex
    """Of the position: the real part is forward, and the imaginary part is to the left."""


class LaneLocator:
    """A spatial index over the centerlines of ``lanes``."""

    def __init__(self, lanes: Sequence[MapLane]) -> None:
        self.lanes = lanes
        self.centerlines = [shapely.LineString(lane.centerline_m[:, :2]) for lane in lanes]
        self.tree = shapely.STRtree(self.centerlines)
        self.predecessors: list[list[int]] = [[] for _ in lanes]
        for index, lane in enumerate(lanes):
            for successor in lane.successors:
                self.predecessors[successor].append(index)

    def project_position(self, index: int, position_m: Floats, max_height_m: float) -> LanePosition | None:
        """Project a (2,) or (3,) position on a lane. Return ``None`` if its height shows that it is on another road."""
        centerline = self.centerlines[index]
        arc_length_m = float(centerline.project(shapely.Point(position_m[:2])))
        before_m, point_m, after_m = interpolate_polyline(
            self.lanes[index].centerline_m, np.array([-1, 0, 1]) + arc_length_m
        )
        if len(position_m) == len(point_m) == 3 and not -GRADE_SEPARATION_M < position_m[2] - point_m[2] < max_height_m:
            return None
        direction = complex(np.exp(1j * np.angle(complex(*(after_m - before_m)[:2]))))
        offset_m = complex(*(position_m[:2] - point_m[:2])) / direction
        return LanePosition(index, arc_length_m, centerline.length - arc_length_m, direction, offset_m)

    def find_nearby_lanes(
        self, position_m: Floats, heading_rad: float | None, radius_m: float, max_height_m: float
    ) -> list[LanePosition]:
        """Return the lanes outside junctions within ``radius_m`` that have the heading, if any, nearest first."""
        indices = sorted(self.tree.query(shapely.Point(position_m[:2]), "dwithin", radius_m).tolist())
        positions = (
            self.project_position(i, position_m, max_height_m) for i in indices if not self.lanes[i].in_junction
        )
        matches = [
            position
            for position in filter(None, positions)
            if heading_rad is None or math.cos(np.angle(position.direction) - heading_rad) > MIN_HEADING_COSINE
        ]
        return sorted(matches, key=lambda position: abs(position.offset_m))

    def locate_sign(self, sign: MapElement) -> LanePosition | None:
        """Return the nearest lane of the traffic that ``sign`` faces."""
        position_m = sign.points.mean(axis=0)
        return next(
            iter(self.find_nearby_lanes(position_m, sign.heading_rad, MAX_SIGN_DISTANCE_M, MAX_MOUNTING_HEIGHT_M)), None
        )

    def list_parallel_lanes(self, index: int) -> list[int]:
        """Return a lane and all lanes of the same direction in its cross-section."""
        indices = [index]
        for current in indices:
            sides = (self.lanes[current].left, self.lanes[current].right)
            indices += {side.beyond for side in sides if side.beyond is not None}.difference(indices)
        return indices

    def enters_junction(self, index: int) -> bool:
        """Return whether a successor of the lane is in a junction."""
        return any(self.lanes[successor].in_junction for successor in self.lanes[index].successors)


def attach_elements(locator: LaneLocator, elements: Sequence[MapElement]) -> list[MapLane]:
    """Return the locator's lanes with the ids of the ``elements`` that apply to each."""
    ids_by_lane: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(tuple))

    def attach_element(element: MapElement, field_name: str, indices: Sequence[int]) -> None:
        for index in set(indices):
            ids_by_lane[index][field_name] += (element.id,)

    for element in elements:
        if element.role is Role.STOP_LINE and not element.is_point:
            attach_element(element, "stop_line_ids", _find_stop_line_lanes(locator, element))
    stop_lane_indices = set(ids_by_lane)
    for element in elements:
        if element.role is Role.TRAFFIC_LIGHT:
            attach_element(element, "traffic_light_ids", _find_light_lanes(locator, element, stop_lane_indices))
        elif element.role is Role.TRAFFIC_SIGN and (position := locator.locate_sign(element)):
            attach_element(element, "traffic_sign_ids", locator.list_parallel_lanes(position.lane_index))
        elif element.role is Role.ARROW:
            attach_element(element, "arrow_ids", _find_arrow_lanes(locator, element))
    return [replace(lane, **ids_by_lane[i]) if i in ids_by_lane else lane for i, lane in enumerate(locator.lanes)]


def _find_arrow_lanes(locator: LaneLocator, arrow: MapElement) -> list[int]:
    heading_rad = None
    if arrow.is_directed:
        # The shaft has the direction of travel, and the head of a turn arrow does not.
        tail_m, middle_m = interpolate_polyline(arrow.points[:, :2], np.array([0, arrow.length_m / 2]))
        heading_rad = float(np.angle(complex(*(middle_m - tail_m))))
    positions = locator.find_nearby_lanes(
        arrow.points.mean(axis=0), heading_rad, MAX_MARKING_DISTANCE_M, GRADE_SEPARATION_M
    )
    return [position.lane_index for position in positions[:1]]


def _find_stop_line_lanes(locator: LaneLocator, stop_line: MapElement) -> list[int]:
    """Return the lanes outside junctions that cross ``stop_line``, or end just before it, and approach a junction."""
    line = shapely.LineString(stop_line.points)
    tangent = complex(*(stop_line.points[-1] - stop_line.points[0])[:2])
    positions = {}
    for index in sorted(locator.tree.query(line, "dwithin", MAX_STOP_LINE_OVERSHOOT_M).tolist()):
        nearest = shapely.get_point(shapely.shortest_line(line, locator.centerlines[index]), 0)
        (position_m,) = interpolate_polyline(stop_line.points, np.array([line.project(nearest)]))
        position = locator.project_position(index, position_m, GRADE_SEPARATION_M)
        if position is None or locator.lanes[index].in_junction:
            continue
        is_transverse = abs((tangent / position.direction).imag) > 0.5 * abs(tangent)
        is_crossed = abs(position.offset_m.imag) < MAX_STOP_LINE_GAP_M and position.offset_m.real > -1e-6
        if is_transverse and is_crossed and not _is_leaving_junction(locator, position):
            positions[index] = position
    # Of consecutive lanes before the line, the last one has it.
    return [index for index in positions if not _has_match_ahead(locator, index, positions)]


def _has_match_ahead(locator: LaneLocator, index: int, positions: dict[int, LanePosition]) -> bool:
    is_at_end = positions[index].remaining_m < 1e-6
    return is_at_end and any(successor in positions for successor in locator.lanes[index].successors)


def _is_leaving_junction(locator: LaneLocator, position: LanePosition) -> bool:
    """Return whether a junction lies close behind ``position``, and nearer than any junction ahead.

    A stop line that is detected across the whole road does not apply to the lanes that leave the junction.
    """
    behind_m = _measure_junction_distance_m(locator, position.lane_index, position.arc_length_m, is_forward=False)
    return behind_m < _measure_junction_distance_m(locator, position.lane_index, position.remaining_m, is_forward=True)


def _measure_junction_distance_m(locator: LaneLocator, index: int, distance_m: float, *, is_forward: bool) -> float:
    """Follow a road from one end of a lane, ``distance_m`` away. Beyond ``JUNCTION_EXIT_LENGTH_M``, return infinity."""
    while distance_m < JUNCTION_EXIT_LENGTH_M:
        linked = locator.lanes[index].successors if is_forward else locator.predecessors[index]
        if not linked:
            break
        if any(locator.lanes[i].in_junction for i in linked):
            return distance_m
        index = linked[0]
        distance_m += max(locator.centerlines[index].length, 0.1)
    return math.inf


def _find_light_lanes(locator: LaneLocator, light: MapElement, stop_lane_indices: set[int]) -> list[int]:
    """Return the lanes of the nearest approach that faces ``light``, or else those beside it."""
    position_m = light.points.mean(axis=0)
    costs = {}
    for position in locator.find_nearby_lanes(position_m, light.heading_rad, LIGHT_RANGE_M[1], MAX_MOUNTING_HEIGHT_M):
        index = position.lane_index
        longitudinal_m = position.offset_m.real - position.remaining_m
        lateral_m = abs(position.offset_m.imag)
        is_in_range = LIGHT_RANGE_M[0] < longitudinal_m < LIGHT_RANGE_M[1] and lateral_m < MAX_SIGN_DISTANCE_M
        # A stop line in the middle of a lane, as before a crossing, has its light beside that lane.
        has_stop_line = index in stop_lane_indices
        if has_stop_line and position.remaining_m > 0 and abs(position.offset_m) < MAX_SIGN_DISTANCE_M:
            costs[index] = (False, LIGHT_LATERAL_COST * lateral_m)
        elif is_in_range and (has_stop_line or locator.enters_junction(index)):
            costs[index] = (not has_stop_line, abs(longitudinal_m) + LIGHT_LATERAL_COST * lateral_m)
    if costs:
        return locator.list_parallel_lanes(min(costs, key=costs.__getitem__))
    beside = locator.locate_sign(light)
    return locator.list_parallel_lanes(beside.lane_index) if beside else []
