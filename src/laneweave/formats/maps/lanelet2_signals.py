"""Stop lines, traffic lights and signs as Lanelet2's ways and regulatory elements."""

import cmath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from laneweave.formats.maps.lanelet2_builder import Member, OsmBuilder, Tags
from laneweave.formats.maps.lanelet2_records import DERIVED_TAG
from laneweave.formats.maps.lanelet2_tags import build_element_tags, build_record_tags, build_type_tags
from laneweave.formats.maps.signs import SignKind, classify_sign
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import MapElement, MapLane
from laneweave.model.categories import Role

# A point element has no size, and Lanelet2 describes a light or a sign by its lower edge.
NOMINAL_WIDTH_M = 0.5
NOMINAL_LIGHT_HEIGHT_M = 1.0


def add_element(
    builder: OsmBuilder, element: MapElement, lane: MapLane | None = None, *, autoware: bool = False
) -> int | None:
    """Add ``element``, and return the id of its way if it has one.

    A point element is a tagged node. For a light or a sign, that node is the middle of a way which runs from left to
    right as approaching traffic sees it. ``lane`` is one that refers to the element, in case it has no heading.
    """
    if not element.is_point:
        return builder.add_line(element.points, build_element_tags(element, autoware=autoware))
    owner = builder.allocate_id()
    (node_id,) = builder.add_nodes(element.points, owner)
    builder.node_tags[node_id] = build_record_tags(element)
    if element.role not in (Role.TRAFFIC_LIGHT, Role.TRAFFIC_SIGN):
        return None
    heading_rad = element.heading_rad
    if heading_rad is None:
        heading_rad = (
            0.0 if lane is None else cmath.phase(complex(*(lane.centerline_m[-1] - lane.centerline_m[-2])[:2]))
        )
    left_m = 1j * cmath.rect(NOMINAL_WIDTH_M / 2, heading_rad)
    ends_m = pad_to_3d(element.points) + np.outer((1, -1), (left_m.real, left_m.imag, 0.0))
    left_id, right_id = builder.add_nodes(ends_m, owner)
    tags = build_type_tags(element, autoware=autoware)
    if element.role is Role.TRAFFIC_LIGHT:
        tags["height"] = tags["height"] or NOMINAL_LIGHT_HEIGHT_M
    return builder.add_way([left_id, node_id, right_id], tags)


class SignalRules:
    """Adds the regulatory elements of lanes. Lanes with the same signals and stop line share one.

    Attributes:
        rule_ids: By lane index, the regulatory elements of its lanelet.
        regulated_ids: By lane index, the ids of the elements that a reader finds through those.
    """

    def __init__(
        self, builder: OsmBuilder, signals: Mapping[int | str, tuple[MapElement, int]], *, autoware: bool
    ) -> None:
        """``signals`` holds, by element id, each element that has a way, and that way's id."""
        self._builder = builder
        self._signals = signals
        self._autoware = autoware
        self._rule_id_by_key: dict[tuple[object, ...], int] = {}
        self.rule_ids: defaultdict[int, list[int]] = defaultdict(list)
        self.regulated_ids: defaultdict[int, list[int | str]] = defaultdict(list)

    def add_lane_rules(self, lanes: Sequence[MapLane], index: int) -> None:
        """Add the rules of the lights, signs and stop lines that ``lanes[index]`` refers to."""
        lane = lanes[index]
        stop_line_ids = self._select_ids(lane.stop_line_ids, Role.STOP_LINE)
        light_ids = self._select_ids(lane.traffic_light_ids, Role.TRAFFIC_LIGHT)
        stop_line_id = stop_line_ids[-1] if stop_line_ids else None
        is_stop_line_used = bool(light_ids)
        if light_ids:
            # Autoware expects a light on the lanelets inside the junction.
            is_approach = not lane.in_junction and {lanes[other].in_junction for other in lane.successors} == {True}
            is_derived = self._autoware and is_approach
            members = self._build_members(light_ids, "refers") + self._build_stop_members(lane, stop_line_id)
            rule_id = self._add_rule(members, {"subtype": "traffic_light", DERIVED_TAG: "yes" if is_derived else None})
            for target in lane.successors if is_derived else (index,):
                self.rule_ids[target].append(rule_id)
            self.regulated_ids[index] += [] if is_derived else [*light_ids, *stop_line_ids[-1:]]
        for sign_id in self._select_ids(lane.traffic_sign_ids, Role.TRAFFIC_SIGN):
            members = self._build_members([sign_id], "refers")
            self.regulated_ids[index].append(sign_id)
            if classify_sign(self._signals[sign_id][0]) in (SignKind.STOP, SignKind.YIELD):
                members += self._build_stop_members(lane, stop_line_id)
                self.regulated_ids[index] += stop_line_ids[-1:]
                is_stop_line_used = True
            self.rule_ids[index].append(self._add_rule(members, {"subtype": "traffic_sign"}))
        if self._autoware:  # Plain Lanelet2 has no rule for a stop line alone.
            for element_id in stop_line_ids[:-1] if is_stop_line_used else stop_line_ids:
                members = self._build_members([element_id], "refers")
                self.rule_ids[index].append(self._add_rule(members, {"subtype": "road_marking"}))
                self.regulated_ids[index].append(element_id)

    def _select_ids(self, element_ids: Iterable[int | str], role: Role) -> list[int | str]:
        return [id_ for id_ in element_ids if id_ in self._signals and self._signals[id_][0].role is role]

    def _build_members(self, element_ids: Iterable[int | str], role: str) -> list[Member]:
        return [Member("way", self._signals[element_id][1], role) for element_id in element_ids]

    def _build_stop_members(self, lane: MapLane, stop_line_id: int | str | None) -> list[Member]:
        """Return the rule's stop line. Lanelet2 defaults to the lanelet's end, where Autoware needs a line."""
        if stop_line_id is not None:
            return self._build_members([stop_line_id], "ref_line")
        if not self._autoware:
            return []
        end = 0 if lane.in_junction else -1
        corners_m = np.array([pad_to_3d(side.points_m)[end] for side in (lane.left, lane.right)])
        return [Member("way", self._builder.add_line(corners_m, {"type": "stop_line"}), "ref_line")]

    def _add_rule(self, members: Sequence[Member], tags: Tags) -> int:
        key = (*members, *tags.values())
        if key not in self._rule_id_by_key:
            self._rule_id_by_key[key] = self._builder.add_relation(members, {"type": "regulatory_element", **tags})
        return self._rule_id_by_key[key]
