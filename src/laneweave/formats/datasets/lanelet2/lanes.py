"""Lanes from lanelets, with their links, sides, speed limits and the signals that regulate them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from laneweave.formats.datasets.lanelet2.primitives import (
    BARRIER_TYPES,
    MARK_BY_SUBTYPE,
    MARKING_TYPES,
    Lanelet,
    OsmDocument,
    Way,
    find_adjacent_lanelets,
    find_successors,
)
from laneweave.formats.datasets.map_elements import compute_centerline
from laneweave.model import BOUNDARY, DIVIDER, MapElement, MapLane, Side
from laneweave.model.categories import Role
from laneweave.model.lane import VIRTUAL

OWN_TAG_PREFIX = "laneweave:"
REVERSE_ID_SUFFIX = ":reverse"
"""Follows the lanelet's id in the id of the lane for its second direction."""
SIDE_KIND_BY_WAY_TYPE = dict.fromkeys(MARKING_TYPES, DIVIDER) | dict.fromkeys(BARRIER_TYPES, BOUNDARY)
MAX_JUNCTION_FRACTION = 0.9
"""In a map where more lanelets have a ``turn_direction``, the value ``straight`` does not mark a junction."""

_MODELED_WAY_KEYS = ("type", "subtype", "color", "lane_change", "lane_change:left", "lane_change:right")
_MODELED_LANELET_KEYS = ("type", "one_way", "one_way:vehicle", "turn_direction")
_DEFAULT_LANELET_TAGS = {"subtype": "road", "location": "urban"}
_KMH_BY_UNIT = {"": 1.0, "kmh": 1.0, "km/h": 1.0, "kph": 1.0, "mph": 1.609344, "mps": 3.6, "m/s": 3.6}
_ID_FIELD_BY_ROLE = {
    Role.STOP_LINE: "stop_line_ids",
    Role.TRAFFIC_LIGHT: "traffic_light_ids",
    Role.TRAFFIC_SIGN: "traffic_sign_ids",
}


def build_lanes(
    osm: OsmDocument, lanelets: Sequence[Lanelet], element_by_way: Mapping[str, MapElement]
) -> list[MapLane]:
    """Return a lane for each of the drivable ``lanelets``. Its id is the lanelet's.

    Args:
        element_by_way: The stop lines, lights and signs that regulatory elements may refer to, by way id.
    """
    turn_count = sum("turn_direction" in lanelet.tags for lanelet in lanelets)
    through_directions = (None, "straight") if turn_count > MAX_JUNCTION_FRACTION * len(lanelets) else (None,)
    lanes = []
    for lanelet, successors, adjacent in zip(
        lanelets, find_successors(lanelets), find_adjacent_lanelets(lanelets), strict=True
    ):
        has_virtual_sides = lanelet.left.tags.get("type") == lanelet.right.tags.get("type") == "virtual"
        speed_limit_kmh = parse_speed_kmh(lanelet.tags.get("speed_limit", ""))
        rules = [osm.relations[rule_id] for rule_id in _get_rule_ids(osm, lanelet)]
        sign_speeds_kmh = (
            parse_speed_kmh(rule.tags.get("sign_type", ""))
            for rule in rules
            if rule.tags.get("subtype") == "speed_limit"
        )
        lane = MapLane(
            compute_centerline(lanelet.left.points_m, lanelet.right.points_m),
            successors,
            in_junction=lanelet.tags.get("turn_direction") not in through_directions or has_virtual_sides,
            left=_build_side(lanelet.left, adjacent.left, adjacent.opposite_left, is_left=True),
            right=_build_side(lanelet.right, adjacent.right, adjacent.opposite_right, is_left=False),
            id=get_lane_id(lanelet),
            speed_limit_kmh=next(filter(None, sign_speeds_kmh), speed_limit_kmh),
            attributes={
                key: value
                for key, value in select_free_tags(lanelet.tags, _MODELED_LANELET_KEYS).items()
                if _DEFAULT_LANELET_TAGS.get(key) != value and not (key == "speed_limit" and speed_limit_kmh)
            },
        )
        lanes.append(_attach_signals(lane, lanelet, osm, element_by_way))
    return lanes


def get_lane_id(lanelet: Lanelet) -> int | str:
    """Return the lanelet's id, as an integer if it is one."""
    return lanelet.id + REVERSE_ID_SUFFIX if lanelet.is_reversed else parse_id(lanelet.id)


def parse_id(text: str) -> int | str:
    """Return ``text`` as an integer if it is the canonical form of one with up to 19 digits."""
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", text) else text


def parse_speed_kmh(text: str) -> float | None:
    """Parse a speed such as ``50``, ``50 km/h`` or ``30mph``. Return ``None`` for any other text, and for 0."""
    match = re.fullmatch(r"\s*([0-9]{1,4}(?:\.[0-9]+)?)\s*([a-z/]*)\s*", text.lower())
    return (float(match[1]) * _KMH_BY_UNIT.get(match[2], 0.0) or None) if match else None


def select_free_tags(tags: Mapping[str, str], modeled_keys: Sequence[str] = _MODELED_WAY_KEYS) -> dict[str, str]:
    """Return the tags that no field of the model holds. They become attributes."""
    return {key: value for key, value in tags.items() if key not in modeled_keys and not key.startswith(OWN_TAG_PREFIX)}


def _build_side(way: Way, beyond: int | None, opposite: int | None, *, is_left: bool) -> Side:
    kind = SIDE_KIND_BY_WAY_TYPE.get(way.tags.get("type", ""), VIRTUAL)
    marks = [MARK_BY_SUBTYPE.get(piece.tags.get("subtype", "")) for piece in way.pieces]
    side = Side(
        way.points_m,
        kind,
        # A side has one mark, so the more restrictive one applies.
        mark=next((mark for mark in marks if mark != "dashed"), marks[0]) if kind == DIVIDER else None,
        beyond=beyond,
        color=way.tags.get("color"),
        opposite=opposite,
        attributes=select_free_tags(way.tags),
    )
    is_allowed = way.allows_lane_change(to_left=is_left)
    return side if beyond is None or is_allowed == side.may_cross else replace(side, lane_change=is_allowed)


def _get_rule_ids(osm: OsmDocument, lanelet: Lanelet) -> list[str]:
    rule_ids = osm.relations[lanelet.id].members.get("regulatory_element", [])
    return [rule_id for rule_id in rule_ids if rule_id in osm.relations]


def _attach_signals(
    lane: MapLane, lanelet: Lanelet, osm: OsmDocument, element_by_way: Mapping[str, MapElement]
) -> MapLane:
    """Return ``lane`` with the ids of the elements that its regulatory elements refer to."""
    ids_by_field: dict[str, dict[int | str, None]] = {}
    for rule_id in _get_rule_ids(osm, lanelet):
        members = osm.relations[rule_id].members
        if lanelet.id in members.get("right_of_way", ()):
            continue  # The rule's lines and signs are for the lanelets that yield.
        for way_id in (*members.get("ref_line", ()), *members.get("refers", ())):
            element = element_by_way.get(way_id)
            if element is not None and element.id is not None and element.role in _ID_FIELD_BY_ROLE:
                ids_by_field.setdefault(_ID_FIELD_BY_ROLE[element.role], {})[element.id] = None
    fields: dict[str, Any] = {name: tuple(ids) for name, ids in ids_by_field.items()}
    return replace(lane, **fields) if fields else lane
