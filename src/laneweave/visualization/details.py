"""The rows that the page shows for a selected element, lane or coverage cell, and the links between them."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from laneweave.model import Map, MapElement, MapLane, Side
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.model.review import CoverageCell, Finding, get_feature_id, list_predecessors

LineReference = tuple[int, int]
"""The index of a page layer, and of a line in it."""
Part = str | tuple[str, LineReference]
"""Text, or a link with its text."""
Details = list[tuple[str, str | list[Part]]]
"""(label, value) rows. Numbers are strings too, because JavaScript would round a large integer id."""


def describe_element(element: MapElement) -> Details:
    """Return the rows of an element, apart from its category, score and length, which the page derives."""
    heights_m = element.points[:, 2:]
    rows = [
        ("id", element.id),
        ("frames", element.frames),
        ("drives", element.drives),
        ("uncertainty", None if element.uncertainty_m is None else f"{element.uncertainty_m:.2f} m"),
        ("height", f"{heights_m.min():.1f} to {heights_m.max():.1f} m" if heights_m.size else None),
        *element.attributes.items(),
        *((f"{span.start_m:.0f} to {span.end_m:.0f} m", _join_values(span.attributes)) for span in element.spans),
    ]
    return [(label, str(value)) for label, value in rows if value is not None]


def describe_coverage_cell(cell: CoverageCell) -> Details:
    return [("passes", str(cell.passes)), ("lines", f"{cell.length_m:.0f} m"), ("gain", f"{cell.gain_m:.1f} m")]


class MapLinks:
    """Resolves a map's lanes and elements to their lines on the page.

    Args:
        lane_references: By index in the map.
        element_layer_index: The page layer that holds the map's elements, in their order.
    """

    def __init__(self, map_: Map, lane_references: Mapping[int, LineReference], element_layer_index: int) -> None:
        self._map = map_
        self._lane_references = lane_references
        self._element_layer_index = element_layer_index
        self.lane_ids = [get_feature_id(lane, index) for index, lane in enumerate(map_.lanes)]
        self.element_ids = [get_feature_id(element, index) for index, element in enumerate(map_.elements)]

    @cached_property
    def _element_indices(self) -> dict[int | str | None, int]:
        return {element_id: index for index, element_id in enumerate(self.element_ids)}

    @cached_property
    def _lane_indices(self) -> dict[int | str | None, int]:
        return {lane_id: index for index, lane_id in enumerate(self.lane_ids)}

    @cached_property
    def _predecessors(self) -> list[list[int]]:
        return list_predecessors(self._map.lanes)

    def find_subject(self, finding: Finding) -> LineReference | None:
        """Return the lane or element that ``finding`` concerns, or ``None`` if the map has no such thing."""
        if finding.lane_id in self._lane_indices:
            return self._lane_references[self._lane_indices[finding.lane_id]]
        index = self._element_indices.get(finding.element_id)
        return None if index is None else (self._element_layer_index, index)

    def get_first_successor(self, index: int) -> LineReference | None:
        """Return the lane's first driven successor, or else its first one."""
        lane = self._map.lanes[index]
        return next((self._lane_references[other] for other in lane.driven_successors or lane.successors), None)

    def get_first_predecessor(self, index: int) -> LineReference | None:
        return next((self._lane_references[other] for other in self._predecessors[index]), None)

    def describe_lane(self, index: int) -> Details:
        """Return the rows of the lane at ``index``, with links to the lanes and elements that it refers to."""
        lane = self._map.lanes[index]
        rows: list[tuple[str, str | list[Part] | None]] = [
            ("lane", str(self.lane_ids[index])),
            ("leads to", _join_parts(self._link_successor(lane, other) for other in lane.successors) or "none"),
            ("comes from", _join_parts([self._link_lane(other)] for other in self._predecessors[index]) or "none"),
            ("drives", str(lane.drives)),
            ("confidence", None if lane.confidence is None else f"{lane.confidence:.2f}"),
            ("junction", lane.turn if lane.in_junction else None),
            ("speed limit", None if lane.speed_limit_kmh is None else f"{lane.speed_limit_kmh:g} km/h"),
            ("left", self._describe_side(lane.left)),
            ("right", self._describe_side(lane.right)),
        ]
        for name in ELEMENT_ID_FIELDS:
            links = _join_parts([self._link_element(element_id)] for element_id in getattr(lane, name))
            rows.append((name.removesuffix("_ids").replace("_", " "), links or None))
        rows += [(name, str(value)) for name, value in lane.attributes.items()]
        return [(label, value) for label, value in rows if value is not None]

    def _link_lane(self, index: int) -> Part:
        return str(self.lane_ids[index]), self._lane_references[index]

    def _link_element(self, element_id: int | str) -> Part:
        index = self._element_indices.get(element_id)
        return str(element_id) if index is None else (str(element_id), (self._element_layer_index, index))

    def _link_successor(self, lane: MapLane, index: int) -> list[Part]:
        is_inferred = lane.driven_successors is not None and index not in lane.driven_successors
        return [self._link_lane(index), " (inferred)"] if is_inferred else [self._link_lane(index)]

    def _describe_side(self, side: Side) -> list[Part]:
        parts: list[Part] = [" ".join(filter(None, (side.mark, side.color, side.kind)))]
        if side.element_id is not None:
            parts += [" ", self._link_element(side.element_id)]
        if side.beyond is not None:
            parts += [f", {'may' if side.may_cross else 'no'} change to ", self._link_lane(side.beyond)]
        if side.opposite is not None:
            parts += [", oncoming ", self._link_lane(side.opposite)]
        return parts


def _join_values(attributes: Mapping[str, object]) -> str:
    return ", ".join(map(str, attributes.values()))


def _join_parts(groups: Iterable[list[Part]]) -> list[Part]:
    """Concatenate ``groups`` with commas between them."""
    return [part for group in groups for part in (", ", *group)][1:]
