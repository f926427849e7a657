"""The Lanelet2 tags of elements, lane sides and lanes."""

from collections.abc import Sequence

import msgspec

from laneweave.formats.maps.lanelet2_builder import Tags
from laneweave.formats.maps.lanelet2_records import (
    CATEGORY_TAG,
    DRIVES_TAG,
    ELEMENT_TAG,
    ID_TAG,
    INFERRED_TAG,
    LANE_TAG,
    MARK_TAG,
    RESERVED_LANE_KEYS,
    RESERVED_SIDE_KEYS,
    SIDE_TAG,
    LaneRecord,
    SideRecord,
    encode_record,
    format_tag_value,
    split_attributes,
)
from laneweave.formats.maps.signs import SignKind, classify_sign, get_sign_type
from laneweave.model import BOUNDARY, DIVIDER, MapElement, MapLane, Side
from laneweave.model.categories import Role
from laneweave.model.lane import DASHED

_SUBTYPE_BY_MARK: dict[object, str] = {DASHED: "dashed", "solid": "solid", "double_solid": "solid_solid"}
_ELEMENT_FIELDS = ("id", "score", "frames", "drives", "uncertainty_m")


def build_element_tags(element: MapElement, *, autoware: bool = False) -> Tags:
    """Return the tags of the way of a line element."""
    return build_type_tags(element, autoware=autoware) | build_record_tags(element)


def build_type_tags(element: MapElement, *, autoware: bool = False) -> dict[str, object]:
    """Return the tags from which Lanelet2 learns what ``element`` is."""
    match element.role:
        case Role.STOP_LINE:
            return {"type": "stop_line"}
        case Role.TRAFFIC_LIGHT:
            subtype = element.attributes.get("subtype", "red_yellow_green")
            return {"type": "traffic_light", "subtype": subtype, "height": element.attributes.get("height")}
        case Role.TRAFFIC_SIGN:
            return {"type": "traffic_sign", "subtype": _format_sign_subtype(element, autoware=autoware)}
        case Role.ARROW:
            return {"type": "arrow"}
    tags = _build_line_tags(element.category, element.attributes.get("mark"))
    return tags | {"color": element.attributes.get("color")}


def build_record_tags(element: MapElement) -> dict[str, object]:
    """Return the tags from which laneweave reads ``element`` back."""
    fields = {name: getattr(element, name) for name in _ELEMENT_FIELDS} | {"attributes": dict(element.attributes)}
    optional_fields = {"heading_rad": element.heading_rad, "spans": element.spans or None}
    fields |= {name: value for name, value in optional_fields.items() if value is not None}
    return {CATEGORY_TAG: element.category, ELEMENT_TAG: msgspec.json.encode(fields).decode()}


def _format_sign_subtype(element: MapElement, *, autoware: bool) -> str:
    kind = classify_sign(element)
    if kind is SignKind.STOP and autoware:
        return "stop_sign"
    return get_sign_type(element) if kind is None or "subtype" in element.attributes else f"de{kind.value}"


def _build_line_tags(category: str, mark: object) -> dict[str, object]:
    if category != DIVIDER:
        return {"type": "road_border" if category == BOUNDARY else "virtual"}
    # Lanelet2 forbids crossing a line with no subtype. That also suits a half-dashed line whose dashed side is unknown.
    return {"type": "line_thin", "subtype": _SUBTYPE_BY_MARK.get(mark)}


def build_side_tags(side: Side) -> dict[str, object]:
    """Return the tags of a side's way, except those of ``build_lane_change_tags``."""
    tags, recorded = split_attributes(side.attributes, RESERVED_SIDE_KEYS)
    line_tags = _build_line_tags(side.kind, side.mark)
    return {
        **line_tags,
        "color": side.color,
        **tags,
        MARK_TAG: None if line_tags.get("subtype") else side.mark,
        SIDE_TAG: encode_record(SideRecord(side.element_id, recorded)),
    }


def build_lane_change_tags(*, to_left: bool, to_right: bool) -> dict[str, object]:
    """Return the tags that allow or forbid crossing a way, to the left and to the right of its direction."""
    if to_left == to_right:
        return {"lane_change": format_tag_value(to_left)}
    return {"lane_change:left": format_tag_value(to_left), "lane_change:right": format_tag_value(to_right)}


def build_lane_tags(
    lane: MapLane, *, lanelet_ids: Sequence[int] = (), regulated_ids: Sequence[int | str] = ()
) -> dict[str, object]:
    """Return the tags of a lane's lanelet.

    Args:
        lanelet_ids: The lanelet id of each of the map's lanes. Without them, driven links are not recorded.
        regulated_ids: The ids of the elements that the lanelet's regulatory elements refer to.
    """
    tags, recorded = split_attributes(lane.attributes, RESERVED_LANE_KEYS)
    record = LaneRecord(lane.confidence, lane.junction_id, arrow_ids=list(lane.arrow_ids), attributes=recorded)
    record.stop_line_ids = [id_ for id_ in lane.stop_line_ids if id_ not in regulated_ids]
    record.traffic_light_ids = [id_ for id_ in lane.traffic_light_ids if id_ not in regulated_ids]
    record.traffic_sign_ids = [id_ for id_ in lane.traffic_sign_ids if id_ not in regulated_ids]
    if lanelet_ids and lane.driven_successors is not None:
        record.driven_successors = [lanelet_ids[index] for index in lane.driven_successors]
    # Lanelet2 and Autoware both read a number without a unit as km/h.
    speed_tags = {} if lane.speed_limit_kmh is None else {"speed_limit": str(lane.speed_limit_kmh).removesuffix(".0")}
    return {
        "type": "lanelet",
        "subtype": "road",
        "location": "urban",
        "one_way": "yes",
        "turn_direction": lane.turn if lane.in_junction else None,
        **tags,
        **speed_tags,
        ID_TAG: None if lane.id is None else msgspec.json.encode(lane.id).decode(),
        DRIVES_TAG: lane.drives,
        INFERRED_TAG: format_tag_value(lane.inferred),
        LANE_TAG: encode_record(record),
    }
