"""Write map elements as a road's objects, and the lights and signs of its lanes as signals."""

import cmath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from laneweave.formats.maps.opendrive.profiles import RoadProfiles, find_nearest_zero_m, level_profile
from laneweave.formats.maps.opendrive.reference_lines import ReferenceLines
from laneweave.formats.maps.opendrive.roads import NO_JUNCTION, Road
from laneweave.formats.maps.signs import SignKind, classify_sign, get_sign_type
from laneweave.formats.maps.xml_builder import add_child, add_user_data
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement
from laneweave.model.arrays import Floats
from laneweave.model.categories import Role

TRAFFIC_LIGHT_TYPE = 1000001

_OBJECT_TYPE_BY_ROLE: dict[Role | None, str] = {Role.STOP_LINE: "roadMark", Role.ARROW: "roadMark"}


class _Anchor(NamedTuple):
    """A point in a road's Frenet frame, and the frame's pose there."""

    road_index: int
    s_m: float
    t_m: float
    position_m: complex
    direction: complex
    elevation_m: float


class _Validity(NamedTuple):
    """The adjacent lanes of one road and direction that a light or sign applies to."""

    road_index: int
    positions: list[int]


class ElementWriter:
    """Adds the elements other than dividers and boundaries to the XML of the roads."""

    def __init__(
        self, map_: Map, roads: Sequence[Road], lines: ReferenceLines, profiles: Sequence[RoadProfiles]
    ) -> None:
        self._map = map_
        self._roads = roads
        self._lines = lines
        self._profiles = profiles
        self._centers = np.array([shapely.linestrings(road.borders_m[road.center_index]) for road in roads])
        self._elements = {
            index: element for index, element in enumerate(map_.elements) if element.category not in (DIVIDER, BOUNDARY)
        }
        self._index_by_id = {element.id: index for index, element in self._elements.items()}
        self._validities = self._find_validities()
        tree = shapely.STRtree(self._centers[: sum(road.junction_id == NO_JUNCTION for road in roads)])
        self._anchors = {}
        for index, element in self._elements.items():
            if index not in self._validities:
                center_m = _compute_center_m(element)
                road_index = int(tree.nearest(shapely.points(center_m)))
                is_crosswalk = element.category == CROSSING
                self._anchors[index] = self._compute_anchor(road_index, center_m, is_crosswalk=is_crosswalk)

    def level_profiles(self) -> list[RoadProfiles]:
        """Return the profiles without slope at each crosswalk's anchor. CARLA rotates the outline by those slopes."""
        profiles = list(self._profiles)
        for index, anchor in self._anchors.items():
            if self._elements[index].category == CROSSING:
                elevation, lane_offset, widths = profiles[anchor.road_index]
                profiles[anchor.road_index] = RoadProfiles(
                    level_profile(elevation, anchor.s_m), level_profile(lane_offset, anchor.s_m), widths
                )
        return profiles

    def add_elements(self, roads_xml: Sequence[Element]) -> None:
        """Write the lights and signs of lanes as signals, and other elements as objects of the nearest road."""
        for index, anchor in self._anchors.items():
            _add_object(_get_child(roads_xml[anchor.road_index], "objects"), index, self._elements[index], anchor)
        for index, validities in self._validities.items():
            for validity in validities:
                parent = _get_child(roads_xml[validity.road_index], "signals")
                self._add_signal(parent, index, validity, is_reference=validity is not validities[0])

    def _find_validities(self) -> Mapping[int, list[_Validity]]:
        validities: defaultdict[int, list[_Validity]] = defaultdict(list)
        for road_index, road in enumerate(self._roads):
            for position, road_lane in enumerate(road.lanes):
                lanes = [
                    self._map.lanes[index] for index in road_lane.lane_indices if position not in road.head_positions
                ]
                element_ids = [id_ for lane in lanes for id_ in (*lane.traffic_light_ids, *lane.traffic_sign_ids)]
                for index in dict.fromkeys(self._index_by_id[id_] for id_ in element_ids if id_ in self._index_by_id):
                    last = validities[index][-1] if validities[index] else None
                    is_adjacent = last and (last.road_index, last.positions[-1]) == (road_index, position - 1)
                    if last and is_adjacent and position != road.center_index:
                        last.positions.append(position)
                    else:
                        validities[index].append(_Validity(road_index, [position]))
        return validities

    def _compute_anchor(self, road_index: int, point_m: Floats, *, is_crosswalk: bool = False) -> _Anchor:
        road_indices = np.array([road_index])
        center = self._centers[road_index]
        fraction = center.project(shapely.points(point_m)) / max(center.length, 1e-3)
        position_m = to_complex(point_m[None])
        s_m = self._lines.project_positions(road_indices, position_m, np.array([fraction]))
        if is_crosswalk:  # CARLA measures its t from the centre lane, which must therefore be on the reference line.
            s_m[0] = find_nearest_zero_m(self._profiles[road_index].lane_offset, s_m[0])
        s_m = np.floor(s_m * 1e4) / 1e4  # Rounding must not move it past the road's end.
        origins_m, directions = self._lines.evaluate_poses(road_indices, s_m)
        t_m = ((position_m - origins_m) / directions).imag.round(4)
        elevation_m = np.interp(s_m, *self._profiles[road_index].elevation.T)
        anchor_m = origins_m + 1j * t_m * directions
        return _Anchor(road_index, s_m.item(), t_m.item(), anchor_m.item(), directions.item(), elevation_m.item())

    def _add_signal(self, parent: Element, index: int, validity: _Validity, *, is_reference: bool) -> None:
        """Add a signal at the s where it takes effect: a light, stop sign or yield sign at the lane's stop line."""
        element = self._elements[index]
        road = self._roads[validity.road_index]
        road_lane = road.lanes[validity.positions[0]]
        lane = self._map.lanes[road_lane.lane_indices[0]]
        is_light = element.role is Role.TRAFFIC_LIGHT
        kind = None if is_light else classify_sign(element)
        center_m = _compute_center_m(element)
        anchor = self._compute_anchor(validity.road_index, center_m)
        stop_lines = [self._elements[self._index_by_id[id_]] for id_ in lane.stop_line_ids if id_ in self._index_by_id]
        stop_anchor = anchor
        if stop_lines and (is_light or kind in (SignKind.STOP, SignKind.YIELD)):
            stop_anchor = self._compute_anchor(validity.road_index, _compute_center_m(stop_lines[-1]))
        pose = {"s": stop_anchor.s_m, "t": anchor.t_m, "id": index, "orientation": "+" if road_lane.is_forward else "-"}
        if is_reference:
            signal_xml = add_child(parent, "signalReference", **pose)
        else:
            z_m = round(center_m[2] if element.points.shape[1] == 3 else stop_anchor.elevation_m, 4)
            codes = _build_signal_codes(kind, lane.speed_limit_kmh, is_light=is_light)
            z_offset_m = round(z_m - stop_anchor.elevation_m, 4)
            signal_xml = add_child(parent, "signal", **pose, name=get_sign_type(element), zOffset=z_offset_m, **codes)
            # The schema puts a road's signals before its references.
            parent[:] = sorted(parent, key=lambda child: child.tag != "signal")
        lane_ids = sorted(map(road.get_lane_id, validity.positions))
        add_child(signal_xml, "validity", fromLane=lane_ids[0], toLane=lane_ids[-1])
        if not is_reference:
            heading_rad = round(cmath.phase(anchor.direction * (1 if road_lane.is_forward else -1)), 6)
            add_child(signal_xml, "positionInertial", x=center_m[0], y=center_m[1], z=z_m, hdg=heading_rad)
            _add_element_data(signal_xml, element)


def _get_child(road_xml: Element, tag: str) -> Element:
    child = road_xml.find(tag)
    return add_child(road_xml, tag) if child is None else child


def _is_ring(element: MapElement) -> bool:
    return len(element.points) > 3 and bool((element.points[0] == element.points[-1]).all())


def _compute_center_m(element: MapElement) -> Floats:
    return pad_to_3d(element.points[:-1] if _is_ring(element) else element.points).mean(axis=0).round(4)


def _build_signal_codes(kind: SignKind | None, speed_limit_kmh: float | None, *, is_light: bool) -> dict[str, object]:
    if is_light:
        return {"dynamic": "yes", "country": "OpenDRIVE", "type": TRAFFIC_LIGHT_TYPE, "subtype": -1}
    if kind is None or (kind is SignKind.SPEED_LIMIT and speed_limit_kmh is None):
        return {"dynamic": "no", "type": -1, "subtype": -1}
    speed = {"value": speed_limit_kmh, "unit": "km/h"} if kind is SignKind.SPEED_LIMIT else {}
    return {"dynamic": "no", "country": "DE", "type": kind.value, "subtype": -1, **speed}


def _add_object(parent: Element, object_id: int, element: MapElement, anchor: _Anchor) -> None:
    """Add ``element`` as an outline with u along the road and v to the left. A ring repeats its first corner."""
    object_type = "crosswalk" if element.category == CROSSING else _OBJECT_TYPE_BY_ROLE.get(element.role, "none")
    # CARLA parses the rest of such a name as a speed limit, and rejects the file if it is no number.
    name = re.sub(r"^([Ss]peed)_", r"\1 ", element.category)
    pose = {"s": anchor.s_m, "t": anchor.t_m, "zOffset": 0, "hdg": 0, "orientation": "none"}
    object_xml = add_child(parent, "object", id=object_id, type=object_type, name=name, **pose)
    # CARLA does not look inside an <outlines> element.
    outline_xml = add_child(object_xml, "outline", id=0, closed=str(_is_ring(element)).lower())
    corners_m = ((to_complex(element.points) - anchor.position_m) / anchor.direction).round(4)
    heights_m = (pad_to_3d(element.points)[:, 2] - anchor.elevation_m).round(4)
    for corner_m, z_m in zip(corners_m.tolist(), heights_m.tolist(), strict=True):
        add_child(outline_xml, "cornerLocal", u=corner_m.real, v=corner_m.imag, z=z_m, height=0)
    _add_element_data(object_xml, element)


def _add_element_data(parent: Element, element: MapElement) -> None:
    fields = ("category", "id", "score", "heading_rad")
    add_user_data(
        parent, {name: getattr(element, name) for name in fields} | {"attributes": element.attributes or None}
    )
