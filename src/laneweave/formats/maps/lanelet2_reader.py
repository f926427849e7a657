"""Read Lanelet2 maps: laneweave's exports, also after an editor has saved them, and the maps of other tools."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress, count
from pathlib import Path
from typing import Any

import msgspec

from laneweave.formats.datasets.lanelet2.coordinates import PROJECTOR_FILE_NAME, parse_projector_info, project_nodes
from laneweave.formats.datasets.lanelet2.lanes import SIDE_KIND_BY_WAY_TYPE, build_lanes, select_free_tags
from laneweave.formats.datasets.lanelet2.primitives import (
    MARK_BY_SUBTYPE,
    Lanelet,
    OsmDocument,
    Way,
    build_lanelets,
    build_ways,
    concatenate_ways,
    parse_osm,
    select_drivable_lanelets,
)
from laneweave.formats.datasets.lanelet2.road_map import (
    CHANGE_TAG,
    SIGNAL_TYPES,
    build_road_map,
    build_signal,
    count_by_type,
    count_unread_lanelets,
)
from laneweave.formats.datasets.map_elements import is_alongside
from laneweave.formats.maps.header import METADATA_KEY, ExportHeader
from laneweave.formats.maps.lanelet2_records import (
    CATEGORY_TAG,
    DERIVED_TAG,
    DRIVES_TAG,
    ELEMENT_TAG,
    ID_TAG,
    LANE_TAG,
    MARK_TAG,
    RESERVED_LANE_KEYS,
    RESERVED_SIDE_KEYS,
    SIDE_TAG,
    LaneRecord,
    SideRecord,
    merge_attributes,
)
from laneweave.formats.maps.lanelet2_source import SOURCE_FORMAT, Lanelet2Source, is_foreign_map
from laneweave.formats.maps.map_json import ElementRecord, build_element
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.map_limits import check_map_limits
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement, MapLane, Side, World
from laneweave.model.arrays import Floats
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.drop_reasons import DropReason
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.runtime.errors import InputError

_SIGNAL_RULE_SUBTYPES = ("traffic_light", "traffic_sign")
_NODE_KEYS = ("ele", "local_x", "local_y", "mgrs_code", METADATA_KEY)
_ELEMENT_TOLERANCE_M = 0.2


def read_lanelet2(path: Path) -> Map:
    """Read a map with its lanes. It keeps the file's text as ``Map.source``."""
    return _parse_file(path.read_text(encoding="utf-8-sig"), path)


def parse_lanelet2_world(text: str, path: Path) -> World:
    """Parse ``text``, the content of ``path``, as ground truth. Another tool's map has only the known categories."""
    map_ = _parse_file(text, path)
    if is_foreign_map(map_):
        elements = [element for element in map_.elements if element.category in KNOWN_CATEGORIES]
        no_signals: dict[str, Any] = dict.fromkeys(ELEMENT_ID_FIELDS, ())
        map_ = replace(map_, elements=elements, lanes=[replace(lane, **no_signals) for lane in map_.lanes])
    return World(replace(map_, source=None), map_.lanes)


def _parse_file(text: str, path: Path) -> Map:
    projector_path = path.with_name(PROJECTOR_FILE_NAME)
    has_projector = projector_path.is_file()
    return parse_lanelet2(text, path, projector_path.read_text(encoding="utf-8-sig") if has_projector else None)


def parse_lanelet2(text: str, path: Path, projector_info: str | None) -> Map:
    """Parse ``text``, the content of ``path``, whichever tool wrote it. ``projector_info`` is its projector file."""
    osm = parse_osm(text)
    node_headers = (node.tags[METADATA_KEY] for node in osm.nodes.values() if METADATA_KEY in node.tags)
    header_json = osm.meta.get(METADATA_KEY) or next(node_headers, None)
    has_elements = any(CATEGORY_TAG in way.tags and CHANGE_TAG not in way.tags for way in osm.ways.values())
    is_export = header_json is not None or has_elements
    if is_export:
        header = ExportHeader.from_json(header_json or "{}")
        map_ = replace(_decode_export(osm, header), export_id=header.export_id)
    else:
        map_ = _decode_foreign_map(osm, path, projector_info)
    check_map_limits(map_)
    source = Lanelet2Source(SOURCE_FORMAT, path.name, text.encode(), is_export, None if is_export else projector_info)
    return source.attach_to(map_)


def _decode_foreign_map(osm: OsmDocument, path: Path, projector_info: str | None) -> Map:
    """Decode the map of another tool. Its site is the stem of ``path``."""
    if not (osm.nodes and any(relation.tags.get("type") == "lanelet" for relation in osm.relations.values())):
        raise InputError("the file has no lanelets: expected a Lanelet2 map, not plain OpenStreetMap data or other XML")
    needs_projector = projector_info is not None and any("local_x" in node.tags for node in osm.nodes.values())
    points_m, reference = project_nodes(
        osm, None, parse_projector_info(projector_info or "") if needs_projector else None
    )
    # Heights on a minority of nodes, such as the traffic lights of a flat map, do not describe the road.
    has_heights = 2 * sum("ele" in node.tags for node in osm.nodes.values()) > len(osm.nodes)
    points_m = points_m if has_heights else points_m[:, :2]
    ways = build_ways(osm, points_m)
    lanelet_by_id = build_lanelets(osm, ways)
    lanelets = [lanelet for lanelet in lanelet_by_id.values() if lanelet]
    drivable = select_drivable_lanelets(lanelets)
    # The lines of the lanelets that an update added are ways with laneweave's tags.
    road_map = build_road_map(osm, ways, [lanelet for lanelet in lanelets if lanelet.tags.get(CHANGE_TAG) != "added"])
    point_elements = _decode_point_elements(osm, points_m)
    element_by_way = {
        way.id: decode_element(way) if CATEGORY_TAG in way.tags else build_signal(way)
        for way in ways.values()
        if CATEGORY_TAG in way.tags
        or (way.tags.get("type") in SIGNAL_TYPES and point_elements.keys().isdisjoint(way.nodes))
    }
    new_ids = count(len(road_map.elements))
    element_by_way = {way_id: replace(element, id=next(new_ids)) for way_id, element in element_by_way.items()}
    points = [replace(element, id=next(new_ids)) for element in point_elements.values()]
    dropped = Counter[str]({DropReason.DEGENERATE_WAYS: len(osm.ways) - len(ways)})
    dropped[DropReason.INCOMPLETE_LANELETS] = len(lanelet_by_id) - len(lanelets)
    dropped += Counter(road_map.dropped) + count_unread_lanelets(lanelets, drivable)
    other_ways = [
        way for way in _select_free_ways(osm, ways) if way.id not in element_by_way and CHANGE_TAG not in way.tags
    ]
    lines = [MapElement(BOUNDARY, way.points_m) for way in other_ways]
    is_read = is_alongside(lines, road_map.elements, _ELEMENT_TOLERANCE_M)
    dropped += _count_unread_ways(list(compress(other_ways, ~is_read))) + _count_unread_relations(osm)
    elements = [*road_map.elements, *element_by_way.values(), *points]
    return Map(elements, path.stem, None, dict(dropped), build_lanes(osm, drivable, element_by_way), reference)


def _select_free_ways(osm: OsmDocument, ways: Mapping[str, Way]) -> list[Way]:
    """Return the ways that are part of no lanelet or area."""
    roles = ("left", "right", "centerline", "outer", "inner", "crosswalk_polygon")
    member_ids = {
        way_id for relation in osm.relations.values() for role in roles for way_id in relation.members.get(role, ())
    }
    return [way for way in ways.values() if way.id not in member_ids]


def _count_unread_ways(ways: Sequence[Way]) -> Counter[str]:
    return count_by_type(DropReason.UNREAD_WAYS, [way.tags.get("type", "") for way in ways])


def _count_unread_relations(osm: OsmDocument) -> Counter[str]:
    subtypes = [
        relation.tags.get("subtype", "")
        for relation in osm.relations.values()
        if relation.tags.get("type") != "lanelet" and relation.tags.get("subtype") not in _SIGNAL_RULE_SUBTYPES
    ]
    return count_by_type(DropReason.UNREAD_RELATIONS, subtypes)


def _decode_export(osm: OsmDocument, header: ExportHeader) -> Map:
    points_m, reference = project_nodes(osm, header.reference)
    points_m = (points_m if points_m[:, 2].any() else points_m[:, :2]).round(3)
    ways = build_ways(osm, points_m)
    if invalid_ids := [way_id for way_id in osm.ways if way_id not in ways]:
        raise InputError(f"way {invalid_ids[0]} refers to a missing node, or has fewer than two nodes")
    lanelet_by_id = build_lanelets(osm, ways)
    if invalid_ids := [lanelet_id for lanelet_id, lanelet in lanelet_by_id.items() if lanelet is None]:
        raise InputError(
            f"lanelet {invalid_ids[0]} needs one left and one right side, each a chain of ways: "
            "check whether a part of a side was deleted"
        )
    lanelets = [lanelet for lanelet in lanelet_by_id.values() if lanelet]
    drivable = select_drivable_lanelets(lanelets)
    element_ways = _rejoin_split_ways([way for way in ways.values() if CATEGORY_TAG in way.tags])
    element_by_way = {way.id: decode_element(way) for way in element_ways}
    # An editor gives negative ids to what the user draws.
    drawn_ways = [
        way for way in _select_free_ways(osm, ways) if CATEGORY_TAG not in way.tags and way.id.startswith("-")
    ]
    element_by_way |= {way.id: element for way in drawn_ways if (element := _build_drawn_element(way))}
    drawn_crossings = [
        MapElement(CROSSING, lanelet.outline_m[[*range(len(lanelet.outline_m)), 0]])
        for lanelet in lanelets
        if lanelet.subtype == "crosswalk" and lanelet.id.startswith("-")
    ]
    element_by_node = _decode_point_elements(osm, points_m)
    # The way of a light or a sign passes through the node of its point element.
    signal_ways = [way for way in ways.values() if way.tags.get("type") in SIGNAL_TYPES]
    point_by_way = {
        way.id: element_by_node[node] for way in signal_ways for node in way.nodes if node in element_by_node
    }
    relations = {key: relation for key, relation in osm.relations.items() if DERIVED_TAG not in relation.tags}
    lanes = build_lanes(replace(osm, relations=relations), drivable, point_by_way | element_by_way)
    dropped = count_unread_lanelets(lanelets, drivable)
    dropped += _count_unread_ways([way for way in drawn_ways if way.id not in element_by_way])
    # Nodes and ways take their ids from one counter, in the order of the elements.
    entries = [*element_by_way.items(), *element_by_node.items()]
    if element_by_node:
        entries.sort(key=lambda entry: (entry[0].startswith("-"), len(entry[0]), entry[0]))
    elements = [*(element for _, element in entries), *drawn_crossings]
    return Map(elements, header.site, header.region, dict(dropped), _restore_lanes(lanes, drivable), reference)


def _decode_point_elements(osm: OsmDocument, points_m: Floats) -> dict[str, MapElement]:
    """Return the elements of the nodes that have laneweave's tags, by node id. ``points_m`` has a row for each node."""
    return {
        node_id: decode_element(
            Way(node_id, [node_id], point_m[None], {k: v for k, v in node.tags.items() if k not in _NODE_KEYS}), "node"
        )
        for (node_id, node), point_m in zip(osm.nodes.items(), points_m, strict=True)
        if CATEGORY_TAG in node.tags
    }


def _rejoin_split_ways(ways: Sequence[Way]) -> list[Way]:
    """Concatenate the parts of an element's way that an editor split, which have the same tags."""
    ways_by_tags = defaultdict(list)
    for way in ways:
        ways_by_tags[frozenset(way.tags.items()) if ELEMENT_TAG in way.tags else way.id].append(way)
    rejoined: list[Way] = []
    for parts in ways_by_tags.values():
        whole = concatenate_ways(parts)
        rejoined += parts if whole is None else [whole.reverse_direction() if whole.flipped else whole]
    return rejoined


def _build_drawn_element(way: Way) -> MapElement | None:
    """Return the element of a way that has only Lanelet2's tags, or ``None`` if its type is not an element's."""
    way_type = way.tags.get("type", "")
    if way_type in SIGNAL_TYPES:
        return build_signal(way)
    category = SIDE_KIND_BY_WAY_TYPE.get(way_type)
    return decode_element(replace(way, tags={**way.tags, CATEGORY_TAG: category})) if category else None


def decode_element(way: Way, primitive: str = "way") -> MapElement:
    """Return the element of a way with laneweave's tags. Lanelet2's tags override those, since editors show them."""
    with prefix_errors(f"{primitive} {way.id}"):
        fields = msgspec.json.decode(way.tags.get(ELEMENT_TAG, "{}"), type=dict)
        record = msgspec.convert(fields | {"category": way.tags[CATEGORY_TAG], "points": []}, ElementRecord)
        element = build_element(**msgspec.structs.asdict(record) | {"points": way.points_m})
    category = element.category
    if category in (DIVIDER, BOUNDARY):
        category = SIDE_KIND_BY_WAY_TYPE.get(way.tags.get("type", ""), category)
    visible = {"color": way.tags.get("color"), "mark": MARK_BY_SUBTYPE.get(way.tags.get("subtype", ""))}
    edited = {key: value for key, value in visible.items() if value and value != str(element.attributes.get(key))}
    added = {key: value for key, value in select_free_tags(way.tags).items() if key not in element.attributes}
    spans = [
        replace(span, attributes=attributes)
        for span in element.spans
        if (attributes := {key: value for key, value in span.attributes.items() if key not in edited})
    ]
    return replace(element, category=category, attributes={**element.attributes, **added, **edited}, spans=spans)


def _restore_lanes(lanes: Sequence[MapLane], lanelets: Sequence[Lanelet]) -> list[MapLane]:
    """Apply laneweave's tags. A lanelet that an editor drew or copied has no id."""
    used_ids: set[int | str | None] = set()
    restored = list(lanes)
    for index in sorted(range(len(lanes)), key=lambda index: lanelets[index].id.startswith("-")):
        lanelet = lanelets[index]
        with prefix_errors(f"lanelet {lanelet.id}"):
            lane_id = msgspec.json.decode(lanelet.tags.get(ID_TAG, "null"), type=int | str | None)
            restored[index] = _restore_lane(lanes[index], None if lane_id in used_ids else lane_id, lanelet, lanelets)
        used_ids.add(lane_id)
    return restored


def _restore_lane(lane: MapLane, lane_id: int | str | None, lanelet: Lanelet, lanelets: Sequence[Lanelet]) -> MapLane:
    record = msgspec.json.decode(lanelet.tags.get(LANE_TAG, "{}"), type=LaneRecord)
    drive_count = lanelet.tags.get(DRIVES_TAG, "")[:18]  # 18 digits fit in int64.
    driven_successors = None
    if record.driven_successors is not None:
        driven_ids = set(map(str, record.driven_successors))
        driven_successors = tuple(index for index in lane.successors if lanelets[index].id in driven_ids)
    element_ids: dict[str, Any] = {
        name: tuple(dict.fromkeys((*getattr(record, name), *getattr(lane, name)))) for name in ELEMENT_ID_FIELDS
    }
    return replace(
        lane,
        id=lane_id,
        in_junction="turn_direction" in lanelet.tags,
        left=_restore_side(lane.left, lanelet.left),
        right=_restore_side(lane.right, lanelet.right),
        drives=int(drive_count) if drive_count.isdecimal() else 0,
        confidence=record.confidence,
        junction_id=record.junction_id,
        driven_successors=driven_successors,
        attributes=merge_attributes(lane.attributes, record.attributes, RESERVED_LANE_KEYS),
        **element_ids,
    )


def _restore_side(side: Side, way: Way) -> Side:
    record = msgspec.json.decode(way.tags.get(SIDE_TAG, "{}"), type=SideRecord)
    attributes = merge_attributes(side.attributes, record.attributes, RESERVED_SIDE_KEYS)
    return replace(side, mark=side.mark or way.tags.get(MARK_TAG), element_id=record.element_id, attributes=attributes)
