"""Write a road's lane section: the links, widths, marks and speed limits of its lanes."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from xml.etree.ElementTree import Element

import numpy as np

from laneweave.formats.maps.opendrive.profiles import RoadProfiles
from laneweave.formats.maps.opendrive.roads import End, Road, get_road_sides
from laneweave.formats.maps.xml_builder import add_child, add_user_data
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model import BOUNDARY, DIVIDER, MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.lane import DASHED

LINK_TAGS = {End.START: "predecessor", End.END: "successor"}

_ROAD_MARK_TYPES: dict[str | None, str] = {
    DASHED: "broken",
    "double_solid": "solid solid",
    "double_dashed": "broken broken",
}
_COLORS = ("white", "yellow", "blue", "green", "red", "orange")
_LANE_CHANGE_BY_PERMISSIONS = {
    (True, True): "both",
    (True, False): "increase",
    (False, True): "decrease",
    (False, False): "none",
}
"""By whether a vehicle may cross to the left, where the lane ids increase, and whether it may cross to the right."""
_USER_DATA_FIELDS = ("id", "drives", "inferred", "confidence", "junction_id", "driven_successors")


def add_profile(parent: Element, tag: str, s_attribute: str, vertices: Floats) -> None:
    """Add a piecewise linear function, given by (K, 2) ``vertices``, as one polynomial record for each segment."""
    for (start_m, start_value_m), (end_m, end_value_m) in pairwise(vertices.tolist()):
        slope = (end_value_m - start_value_m) / (end_m - start_m)
        record = {s_attribute: f"{start_m:.4f}", "a": f"{start_value_m:.4f}", "b": f"{slope:.7g}", "c": "0", "d": "0"}
        parent.append(Element(tag, record))


def add_lane_section(road_xml: Element, road: Road, profiles: RoadProfiles, lanes: Sequence[MapLane]) -> None:
    """Add the ``lanes`` element of ``road``."""
    lanes_xml = add_child(road_xml, "lanes")
    add_profile(lanes_xml, "laneOffset", "s", profiles.lane_offset)
    section_xml = add_child(lanes_xml, "laneSection", s=0)
    starts_m = _compute_lane_starts_m(road, profiles.lane_offset[-1, 0], lanes)
    positions = range(len(road.lanes))
    for tag, group in (
        ("left", positions[: road.center_index]),
        ("center", ()),
        ("right", positions[road.center_index :]),
    ):
        if tag == "center":
            center_xml = add_child(add_child(section_xml, tag), "lane", id=0, type="none")
            _add_road_marks(center_xml, road, road.center_index, starts_m, lanes)
        elif group:
            group_xml = add_child(section_xml, tag)
            for position in group:
                _add_lane(group_xml, road, position, profiles.widths[position], starts_m, lanes)


def _compute_lane_starts_m(road: Road, length_m: float, lanes: Sequence[MapLane]) -> list[float]:
    """Return the s at which each of the consecutive map lanes of a connecting road starts. Other roads have one."""
    indices = road.lanes[0].lane_indices
    if len(indices) == 1:
        return [0.0]
    ends_m = np.cumsum([compute_arc_lengths_m(lanes[index].centerline_m)[-1] + 1e-3 for index in indices])
    return [0.0, *(ends_m[:-1] * length_m / ends_m[-1]).round(4).tolist()]


def _add_lane(
    parent: Element, road: Road, position: int, widths: Floats, starts_m: Sequence[float], lanes: Sequence[MapLane]
) -> None:
    lane_xml = add_child(parent, "lane", id=road.get_lane_id(position), type="driving")
    link_xml = add_child(lane_xml, "link")
    for end, tag in LINK_TAGS.items():
        if (position, end) in road.lane_links:
            add_child(link_xml, tag, id=road.lane_links[position, end])
    add_profile(lane_xml, "width", "sOffset", widths)
    _add_road_marks(lane_xml, road, position + (position >= road.center_index), starts_m, lanes)
    indices = road.lanes[position].lane_indices
    for start_m, speed_limit_kmh in _find_changes(starts_m, [lanes[index].speed_limit_kmh for index in indices]):
        if speed_limit_kmh is not None:
            add_child(lane_xml, "speed", sOffset=start_m, max=speed_limit_kmh, unit="km/h")
    for index in indices:
        fields = {name: getattr(lanes[index], name) for name in _USER_DATA_FIELDS}
        add_user_data(lane_xml, {"lane": index, **fields, "attributes": lanes[index].attributes or None})


def _add_road_marks(
    lane_xml: Element, road: Road, border_index: int, starts_m: Sequence[float], lanes: Sequence[MapLane]
) -> None:
    marks = []
    for part in range(len(starts_m)):
        sides: list[Side | None] = [None, None]
        for side_index, position in enumerate((border_index, border_index - 1)):
            if 0 <= position < len(road.lanes):
                indices, is_forward = road.lanes[position]
                sides[side_index] = get_road_sides(lanes[indices[part]], is_forward=is_forward)[side_index]
        marks.append(_build_road_mark(*sides))
    for start_m, mark in _find_changes(starts_m, marks):
        add_child(lane_xml, "roadMark", sOffset=start_m, **mark)


def _build_road_mark(right_lane_side: Side | None, left_lane_side: Side | None) -> dict[str, str]:
    """Describe a border by the sides of the lanes to its right and left, of which one may be absent."""
    side = right_lane_side or left_lane_side
    assert side is not None
    to_left = to_right = False
    if right_lane_side and left_lane_side:
        to_left = right_lane_side.may_cross
        to_right = left_lane_side.may_cross
    return {
        "type": {DIVIDER: _ROAD_MARK_TYPES.get(side.mark, "solid"), BOUNDARY: "edge"}.get(side.kind, "none"),
        "color": side.color if side.color in _COLORS else "standard",
        "laneChange": _LANE_CHANGE_BY_PERMISSIONS[to_left, to_right],
    }


def _find_changes[Value](starts_m: Sequence[float], values: Sequence[Value]) -> Iterator[tuple[float, Value]]:
    """Yield the first start and the value of each run of equal ``values``."""
    for _, run in groupby(zip(starts_m, values, strict=True), key=lambda pair: pair[1]):
        yield next(run)
