"""OpenDRIVE roads: rows of adjacent lanes in one or both directions."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import MapLane, Side
from laneweave.model.arrays import Floats

NO_JUNCTION = -1
MAX_SHARED_CORNER_DISTANCE_M = 0.05


class End(IntEnum):
    """An end of a road. The value indexes that end of a list."""

    START = 0
    END = -1

    @property
    def step(self) -> int:
        """The slice step that orders a border from this end inwards."""
        return 1 if self is End.START else -1


class RoadLink(NamedTuple):
    element_type: Literal["road", "junction"]
    element_id: int
    contact_point: End | None = None


class RoadLane(NamedTuple):
    lane_indices: tuple[int, ...]
    """The map's lanes, in the direction of travel. Only the lane of a connecting road can have several."""
    is_forward: bool
    """Whether traffic moves from the road's start to its end."""


@dataclass(eq=False)
class Road:
    """Adjacent lanes. Left and right are as seen from the road's start, and a position counts lanes from the left."""

    id: int
    lanes: list[RoadLane]
    borders_m: list[Floats]
    """The (N, 3) polylines from start to end. The lane at position i lies between the borders i and i + 1."""
    center_index: int
    """The index of the border that is OpenDRIVE's centre lane."""
    junction_id: int = NO_JUNCTION
    """Set for a connecting road."""
    head_positions: Collection[int] = ()
    """The positions that hold only the first part of a map lane, which continues in the next road."""
    directions: dict[End, complex] = field(default_factory=dict)
    """The unit normal of the cross-section at each end, pointing from start to end."""
    trimmed_borders_m: dict[End, list[Floats]] = field(default_factory=dict)
    """The parts of the borders that ``trim_end`` removed."""
    links: dict[End, RoadLink] = field(default_factory=dict)
    lane_links: dict[tuple[int, End], int] = field(default_factory=dict)
    """By position and end, the OpenDRIVE id of the linked road's lane."""

    def get_lane_id(self, position: int) -> int:
        """Return the OpenDRIVE id: 1, 2, ... to the left of the centre lane, and -1, -2, ... to its right."""
        return self.center_index - position - (position >= self.center_index)

    def get_corners_m(self, end: End) -> list[complex]:
        """Return the endpoints of the borders, from left to right."""
        return [complex(border_m[end, 0], border_m[end, 1]) for border_m in self.borders_m]


class RoadEnd(NamedTuple):
    road: Road
    end: End


def build_roads(lanes: Sequence[MapLane], excluded: Collection[int]) -> list[Road]:
    """Return unlinked roads for all lanes but the ``excluded`` indices.

    Two rows of lanes form a two-way road if they share their left side point for point. Under left-hand traffic each
    direction stays a one-way road, because SUMO ignores ``rule="LHT"`` and would reverse every lane.
    """
    rows = _group_adjacent_lanes(lanes, excluded)
    opposing_rows = _find_opposing_rows([lanes[row[0]].left for row in rows])
    paired_rows = set(opposing_rows.values())
    roads: list[Road] = []
    for row_index, row in enumerate(rows):
        if row_index not in paired_rows:
            opposing_row = rows[opposing_rows[row_index]] if row_index in opposing_rows else []
            road_lanes = [RoadLane((index,), False) for index in reversed(opposing_row)]
            road_lanes += [RoadLane((index,), True) for index in row]
            borders_m = [
                *(_get_border_m(lanes, lane, 0) for lane in road_lanes),
                _get_border_m(lanes, road_lanes[-1], 1),
            ]
            roads.append(Road(len(roads) + 1, road_lanes, borders_m, len(opposing_row)))
    return roads


def get_road_sides(lane: MapLane, *, is_forward: bool) -> tuple[Side, Side]:
    """Return the sides of ``lane`` that lie to the left and to the right in its road."""
    return (lane.left, lane.right) if is_forward else (lane.right, lane.left)


def _get_border_m(lanes: Sequence[MapLane], lane: RoadLane, side_index: int) -> Floats:
    side = get_road_sides(lanes[lane.lane_indices[0]], is_forward=lane.is_forward)[side_index]
    return pad_to_3d(side.points_m)[:: 1 if lane.is_forward else -1]


def _group_adjacent_lanes(lanes: Sequence[MapLane], excluded: Collection[int]) -> list[list[int]]:
    """Return the indices, from left to right, of each row of lanes that share their sides and their direction."""
    right_neighbors = {
        index: lane.right.beyond
        for index, lane in enumerate(lanes)
        if lane.right.beyond is not None
        and index not in excluded
        and _has_same_endpoints(lane.right, lanes[lane.right.beyond].left)
    }
    rows = []
    visited = set(excluded)
    # Lanes with no left neighbour come first, so that each row is traversed from its leftmost lane.
    for first_index in sorted(range(len(lanes)), key=set(right_neighbors.values()).__contains__):
        row = []
        index: int | None = first_index
        while index is not None and index not in visited:
            visited.add(index)
            row.append(index)
            index = right_neighbors.get(index)
        if row:
            rows.append(row)
    return rows


def _has_same_endpoints(first: Side, second: Side) -> bool:
    distances_m = (math.dist(first.points_m[end, :2], second.points_m[end, :2]) for end in End)
    return max(distances_m) <= MAX_SHARED_CORNER_DISTANCE_M


def _find_opposing_rows(sides: Sequence[Side]) -> dict[int, int]:
    """Return disjoint pairs of indices of sides that are each other's reverse."""
    pairs = {}
    unpaired: dict[bytes, int] = {}
    for index, side in enumerate(sides):
        points_m = side.points_m + 0.0  # Turns -0.0 into 0.0.
        earlier_index = unpaired.pop(points_m[::-1].tobytes(), None)
        if earlier_index is None:
            unpaired[points_m.tobytes()] = index
        else:
            pairs[earlier_index] = index
    return pairs
