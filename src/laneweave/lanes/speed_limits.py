"""The speed limits of lanes, from signs and from the attributes of detected centerlines."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely

from laneweave.geometry.polyline import GRADE_SEPARATION_M, interpolate_polyline
from laneweave.lanes.semantics_attachment import MAX_MARKING_DISTANCE_M, MIN_HEADING_COSINE, LaneLocator
from laneweave.lanes.semantics_splits import MIN_PIECE_LENGTH_M
from laneweave.model import MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.attributes import Attributes, split_words
from laneweave.model.categories import Role
from laneweave.model.spans import project_to_arc_lengths_m

KMH_PER_MPH = 1.609344
MAX_SPEED_LIMIT_KMH = 300.0
END_OF_LIMIT = math.inf

_LIMIT_NAME = r"(?:speed ?limit|max(?:imum)? ?speed)"
_SPEED = r"(\d{1,3}(?:\.\d+)?) ?(mph|kmh|km/h|km h|kph)?"


def parse_speed_limit_kmh(category: str, attributes: Attributes) -> float | None:
    """Return the limit that an element states, ``END_OF_LIMIT`` if it lifts one, or ``None``.

    The limit is an attribute such as ``speed_limit: 50``, ``maxspeed: "30 mph"`` or ``speed_limit_mph: 30``, or is part
    of the category or the ``type``, as in ``speed_limit_50``. The default unit is km/h.
    """
    name = " ".join(split_words(f"{category} {attributes.get('type', '')}"))
    if re.search(_LIMIT_NAME, name) and re.search(r"\bends?\b", name):
        return END_OF_LIMIT
    texts = []
    for key, value in attributes.items():
        if match := re.fullmatch(rf"{_LIMIT_NAME} ?(mph|kmh|kph)?", " ".join(split_words(key))):
            texts.append(f"{value} {match[1] or ''}".strip().lower())
    if match := re.search(rf"{_LIMIT_NAME}(?: sign)? ?(.*)", name):
        texts += [match[1], str(attributes.get("value", "")).lower()]
    for speed in filter(None, (re.match(rf"{_SPEED}(?: |$)", text) for text in texts)):
        limit_kmh = round(float(speed[1]) * (KMH_PER_MPH if speed[2] == "mph" else 1.0), 2)
        if 0 < limit_kmh <= MAX_SPEED_LIMIT_KMH:
            return limit_kmh
    return None


def iterate_speed_limit_splits(locator: LaneLocator, elements: Sequence[MapElement]) -> Iterator[tuple[int, Floats]]:
    """Yield a lane's index and the (2,) position for each point at which a sign or a centerline changes the limit."""
    for sign, _ in _iterate_limit_signs(elements):
        if position := locator.locate_sign(sign):
            centerline_m = locator.lanes[position.lane_index].centerline_m[:, :2]
            yield position.lane_index, interpolate_polyline(centerline_m, np.array([position.arc_length_m]))[0]
    for element in elements:
        if element.role is Role.CENTERLINE and element.spans:
            starts_m = np.array([span.start_m for span in element.resolve_spans()[1:]])
            for position_m in interpolate_polyline(element.points, starts_m):
                for position in locator.find_nearby_lanes(position_m, None, MAX_MARKING_DISTANCE_M, GRADE_SEPARATION_M):
                    yield position.lane_index, position_m[:2]


def assign_speed_limits(
    lanes: Sequence[MapLane], locator: LaneLocator, elements: Sequence[MapElement]
) -> list[MapLane]:
    """Return ``lanes``, which ``locator`` indexes, with speed limits.

    A sign's limit holds along its road and straight through junctions, up to the next sign. Where two limits meet, the
    lower one holds. A limit on a centerline holds on the lanes along it only, and overrides signs.
    """
    posted_kmh: dict[int, float] = {}
    for sign, limit_kmh in _iterate_limit_signs(elements):
        for index in _find_first_lanes(locator, sign):
            posted_kmh[index] = min(limit_kmh, posted_kmh.get(index, math.inf))
    limits_kmh = dict(posted_kmh)
    for first_index in sorted(posted_kmh, key=posted_kmh.__getitem__):
        queue = [first_index]
        for index in queue:
            if not lanes[index].in_junction or lanes[index].turn == "straight":
                successors = [successor for successor in lanes[index].successors if successor not in limits_kmh]
                limits_kmh |= dict.fromkeys(successors, posted_kmh[first_index])
                queue += successors
    limits_kmh |= _find_centerline_limits_kmh(locator, elements)
    return [
        replace(lane, speed_limit_kmh=limits_kmh[index]) if limits_kmh.get(index, END_OF_LIMIT) < END_OF_LIMIT else lane
        for index, lane in enumerate(lanes)
    ]


def _iterate_limit_signs(elements: Sequence[MapElement]) -> Iterator[tuple[MapElement, float]]:
    for element in elements:
        if element.role is Role.TRAFFIC_SIGN and (
            limit_kmh := parse_speed_limit_kmh(element.category, element.attributes)
        ):
            yield element, limit_kmh


def _find_first_lanes(locator: LaneLocator, sign: MapElement) -> list[int]:
    """Return the lanes beside ``sign``, or their successors if it stands at their end."""
    position = locator.locate_sign(sign)
    if position is None:
        return []
    indices = locator.list_parallel_lanes(position.lane_index)
    if position.remaining_m < min(2 * MIN_PIECE_LENGTH_M, position.arc_length_m):
        return [successor for index in indices for successor in locator.lanes[index].successors]
    return indices


def _find_centerline_limits_kmh(locator: LaneLocator, elements: Sequence[MapElement]) -> dict[int, float]:
    """Return by lane index the limit of the centerline that passes the lane's midpoint in its direction."""
    limits_kmh = {}
    for element in elements:
        if element.role is not Role.CENTERLINE or not parse_speed_limit_kmh(element.category, element.attributes):
            continue
        for index in locator.tree.query(shapely.LineString(element.points), "dwithin", MAX_MARKING_DISTANCE_M).tolist():
            middle_arcs_m = np.array([locator.centerlines[index].length / 2])
            arc_length_m = project_to_arc_lengths_m(
                element.points, interpolate_polyline(locator.lanes[index].centerline_m, middle_arcs_m)
            )[0]
            before_m, point_m, after_m = interpolate_polyline(element.points, np.array([-1, 0, 1]) + arc_length_m)
            position = locator.project_position(index, point_m, GRADE_SEPARATION_M)
            if (
                position is None
                or math.hypot(position.offset_m.imag, position.arc_length_m - middle_arcs_m[0]) > MAX_MARKING_DISTANCE_M
            ):
                continue
            limit_kmh = parse_speed_limit_kmh(element.category, element.get_attributes_at(arc_length_m))
            if (
                limit_kmh
                and math.cos(np.angle(complex(*(after_m - before_m)[:2]) / position.direction)) > MIN_HEADING_COSINE
            ):
                limits_kmh[index] = limit_kmh
    return limits_kmh
