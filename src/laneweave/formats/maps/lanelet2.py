"""Write Lanelet2 maps, optionally with Autoware's extensions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from laneweave.formats.maps.features import to_shapely
from laneweave.formats.maps.header import DEGREE_DECIMALS, METADATA_KEY, ExportHeader
from laneweave.formats.maps.lanelet2_areas import add_crosswalk, add_crosswalk_rules, add_intersection_areas
from laneweave.formats.maps.lanelet2_builder import Member, OsmBuilder, Tags
from laneweave.formats.maps.lanelet2_projector import PROJECTOR_FILE_NAME, format_projector_info
from laneweave.formats.maps.lanelet2_signals import SignalRules, add_element
from laneweave.formats.maps.lanelet2_tags import build_lane_change_tags, build_lane_tags, build_side_tags
from laneweave.formats.maps.xml_builder import add_child, serialize_xml
from laneweave.model import Map, MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.runtime.filesystem import replace_atomically, write_atomically


class _SideUse(NamedTuple):
    """A lane's side on a way."""

    lane_index: int
    role: str
    side: Side
    is_reversed: bool

    @property
    def crosses_to_left(self) -> bool:
        """Whether a lane change out of this lane crosses the way from its right to its left."""
        return (self.role == "left") != self.is_reversed


def write_lanelet2(map_: Map, path: Path, *, autoware: bool = False) -> None:
    """Write the map, and Autoware's projector file to the same directory.

    ``autoware`` adds what Autoware's vector map requirements name. Plain Lanelet2 rejects some of those rules.
    """
    builder = build_primitives(map_, autoware=autoware)
    node_points_m = np.array([node.point_m for node in builder.nodes]).reshape(-1, 3)
    header = ExportHeader.from_map(map_)
    projector_info = format_projector_info(path, node_points_m, header)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_xml(_build_xml(builder, node_points_m, header)))
        write_atomically(path.with_name(PROJECTOR_FILE_NAME), projector_info.encode())


def build_primitives(map_: Map, *, autoware: bool, first_id: int = 1) -> OsmBuilder:
    """Return the nodes, ways and relations of ``map_``, with ids from ``first_id`` on."""
    builder = OsmBuilder(first_id)
    lane_by_signal = {id_: lane for lane in map_.lanes for id_ in (*lane.traffic_light_ids, *lane.traffic_sign_ids)}
    signals = {}
    crosswalks = {}
    for element, geometry in zip(map_.elements, to_shapely(map_), strict=True):
        lane = None if element.id is None else lane_by_signal.get(element.id)
        way_id = add_element(builder, element, lane, autoware=autoware)
        if element.role and element.id is not None and way_id is not None:
            signals[element.id] = (element, way_id)
        if geometry.area > 0:
            crosswalks[add_crosswalk(builder, geometry)] = geometry
    rules = SignalRules(builder, signals, autoware=autoware)
    for index in range(len(map_.lanes)):
        rules.add_lane_rules(map_.lanes, index)
    crosswalk_rule_ids = add_crosswalk_rules(builder, crosswalks, map_.lanes) if autoware else {}
    area_ids = add_intersection_areas(builder, map_) if autoware else {}
    sides = _add_sides(builder, map_.lanes, autoware=autoware)
    lanelet_ids = [builder.allocate_id() for _ in map_.lanes]
    for index, lane in enumerate(map_.lanes):
        rule_ids = dict.fromkeys((*rules.rule_ids[index], *crosswalk_rule_ids.get(index, ())))
        members = sides[index] + [Member("relation", rule_id, "regulatory_element") for rule_id in rule_ids]
        tags = build_lane_tags(lane, lanelet_ids=lanelet_ids, regulated_ids=rules.regulated_ids[index])
        builder.add_relation(members, tags | {"intersection_area": area_ids.get(index)}, lanelet_ids[index])
    return builder


def _add_sides(builder: OsmBuilder, lanes: Sequence[MapLane], *, autoware: bool) -> list[list[Member]]:
    """Return each lane's left and right member. Sides with the same points, in either order, and paint share a way."""
    uses_by_key: defaultdict[tuple[tuple[int, ...], str, str | None], list[_SideUse]] = defaultdict(list)
    for index, lane in enumerate(lanes):
        for role, side in (("left", lane.left), ("right", lane.right)):
            node_ids = tuple(builder.add_nodes(side.points_m))
            is_reversed = (node_ids[::-1], side.kind, side.mark) in uses_by_key
            key = (node_ids[::-1] if is_reversed else node_ids, side.kind, side.mark)
            uses_by_key[key].append(_SideUse(index, role, side, is_reversed))
    members: list[list[Member]] = [[] for _ in lanes]
    for (node_ids, _, _), uses in uses_by_key.items():
        way_id = builder.add_way(list(node_ids), _build_way_tags(uses, autoware=autoware))
        for use in uses:
            members[use.lane_index].append(Member("way", way_id, use.role))
    return [sorted(sides, key=lambda member: member.role) for sides in members]


def _build_way_tags(uses: Sequence[_SideUse], *, autoware: bool) -> Tags:
    side = uses[0].side
    for other in (use.side for use in uses[1:]):
        side = replace(side, color=side.color or other.color, attributes={**other.attributes, **side.attributes})
    tags = build_side_tags(side)
    if autoware or any(use.side.lane_change is not None for use in uses):
        crossings = {use.crosses_to_left for use in uses if use.side.may_cross}
        tags |= build_lane_change_tags(to_left=True in crossings, to_right=False in crossings)
    return tags


def _build_xml(builder: OsmBuilder, node_points_m: Floats, header: ExportHeader) -> Element:
    header_json = header.to_json()
    root = Element("osm", version="0.6", generator=METADATA_KEY)
    add_child(root, "MetaInfo", format_version=1, map_version=1, site=header.site, **{METADATA_KEY: header_json})
    for node, (longitude, latitude, z_m) in zip(builder.nodes, header.to_degrees(node_points_m).tolist(), strict=True):
        degrees = {"lat": f"{latitude:.{DEGREE_DECIMALS}f}", "lon": f"{longitude:.{DEGREE_DECIMALS}f}"}
        node_xml = add_child(root, "node", id=node.id, version=1, **degrees)
        # JOSM and the Lanelet2 library drop MetaInfo when they save, but keep node tags.
        header_tag = header_json if node is builder.nodes[0] else None
        _add_tags(node_xml, {"ele": z_m, METADATA_KEY: header_tag, **builder.node_tags.get(node.id, {})})
    for way in builder.ways:
        way_xml = add_child(root, "way", id=way.id, version=1)
        for node_id in way.node_ids:
            add_child(way_xml, "nd", ref=node_id)
        _add_tags(way_xml, way.tags)
    for relation in builder.relations:
        relation_xml = add_child(root, "relation", id=relation.id, version=1)
        for member in relation.members:
            add_child(relation_xml, "member", type=member.type, ref=member.ref, role=member.role)
        _add_tags(relation_xml, relation.tags)
    return root


def _add_tags(parent: Element, tags: Tags) -> None:
    for key, value in tags.items():
        if value is not None:
            add_child(parent, "tag", k=key, v=value)
