"""Write a map's lanes as roads and junctions, and its other elements as objects and signals."""

import cmath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from laneweave.formats.maps.opendrive.coordinates import LocalMap, localize_map
from laneweave.formats.maps.opendrive.lanes import LINK_TAGS, add_lane_section, add_profile
from laneweave.formats.maps.opendrive.network import build_network
from laneweave.formats.maps.opendrive.objects import ElementWriter
from laneweave.formats.maps.opendrive.profiles import compute_profiles
from laneweave.formats.maps.opendrive.reference_lines import ReferenceLines, fit_reference_lines
from laneweave.formats.maps.opendrive.roads import NO_JUNCTION, End, Road
from laneweave.formats.maps.xml_builder import add_child, serialize_xml
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically


def write_opendrive(map_: Map, path: Path) -> None:
    """Write ``map_`` in local coordinates, with a PROJ string for their frame if it has a reference."""
    if not map_.lanes:
        raise InputError(
            "OpenDRIVE needs lanes, and the map has none: pass --drives to convert to build them "
            "(in Python, call add_lanes)"
        )
    local_map = localize_map(map_)
    lanes = local_map.map_.lanes
    roads = build_network(lanes)
    lines = fit_reference_lines(roads)
    elements = ElementWriter(local_map.map_, roads, lines, compute_profiles(roads, lines))
    root = Element("OpenDRIVE")
    _add_header(root, local_map)
    roads_xml = []
    for index, (road, road_profiles) in enumerate(zip(roads, elements.level_profiles(), strict=True)):
        road_xml = add_child(root, "road", id=road.id, junction=road.junction_id, rule="RHT")
        _add_road_links(road_xml, road)
        _add_plan_view(road_xml, lines, index)
        add_profile(add_child(road_xml, "elevationProfile"), "elevation", "s", road_profiles.elevation)
        add_lane_section(road_xml, road, road_profiles, lanes)
        roads_xml.append(road_xml)
    elements.add_elements(roads_xml)
    _add_junctions(root, roads)
    write_atomically(path, serialize_xml(root))


def _add_header(root: Element, local_map: LocalMap) -> None:
    header = add_child(root, "header", revMajor=1, revMinor=7, name=local_map.map_.site, vendor="laneweave")
    if local_map.proj_string is not None:
        add_child(header, "geoReference").text = local_map.proj_string
    if local_map.offset_m is not None:
        add_child(header, "offset", x=local_map.offset_m[0], y=local_map.offset_m[1], z=0, hdg=0)


def _add_road_links(road_xml: Element, road: Road) -> None:
    link_xml = add_child(road_xml, "link")
    for end, tag in LINK_TAGS.items():
        if link := road.links.get(end):
            contact_point = None if link.contact_point is None else link.contact_point.name.lower()
            add_child(
                link_xml, tag, elementType=link.element_type, elementId=link.element_id, contactPoint=contact_point
            )


def _add_plan_view(road_xml: Element, lines: ReferenceLines, road_index: int) -> None:
    first, stop = lines.offsets[road_index : road_index + 2]
    breakpoints_m = (lines.breakpoints_m[first : stop + 1] - lines.breakpoints_m[first]).tolist()
    road_xml.set("length", f"{breakpoints_m[-1]:.6f}")
    plan_xml = add_child(road_xml, "planView")
    arcs = (values[first:stop].tolist() for values in (lines.starts_m, lines.directions, lines.curvatures))
    for s_m, end_m, start_m, direction, curvature in zip(breakpoints_m[:-1], breakpoints_m[1:], *arcs, strict=True):
        pose = {"x": f"{start_m.real:.6f}", "y": f"{start_m.imag:.6f}", "hdg": f"{cmath.phase(direction):.9f}"}
        geometry_xml = add_child(
            plan_xml, "geometry", s=f"{s_m:.6f}", **pose, length=f"{round(end_m, 6) - round(s_m, 6):.6f}"
        )
        if curvature:
            add_child(geometry_xml, "arc", curvature=f"{curvature:.9g}")
        else:
            add_child(geometry_xml, "line")


def _add_junctions(root: Element, roads: Sequence[Road]) -> None:
    roads_by_junction = defaultdict(list)
    for road in roads:
        if road.junction_id != NO_JUNCTION:
            roads_by_junction[road.junction_id].append(road)
    for junction_id, connecting_roads in roads_by_junction.items():
        junction_xml = add_child(root, "junction", id=junction_id)
        for connection_id, road in enumerate(connecting_roads):
            road_ids = {"incomingRoad": road.links[End.START].element_id, "connectingRoad": road.id}
            connection_xml = add_child(junction_xml, "connection", id=connection_id, **road_ids, contactPoint="start")
            add_child(connection_xml, "laneLink", **{"from": road.lane_links[0, End.START], "to": road.get_lane_id(0)})
