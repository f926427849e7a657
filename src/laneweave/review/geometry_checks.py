"""Invalid geometry and broken references: faults that a consumer of the map may reject."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import shapely

from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model import CROSSING, Map, MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.model.lines import MIN_LENGTH_M
from laneweave.model.pose import MAX_COORDINATE_M
from laneweave.model.review import Finding, FindingKind, get_feature_id

INVALID_SEVERITY = 1.0
MAX_LINK_DISTANCE_M = 0.1
MIN_CROSSING_AREA_M2 = 0.01
MIN_LOOP_AREA_M2 = 0.5
"""A smaller loop in a lane's outline, as at the tip of a taper, is within the accuracy of its sides."""


def has_usable_points(element: MapElement) -> bool:
    """Return whether ``element`` has points, and all are finite and within ``MAX_COORDINATE_M``."""
    return bool(len(element.points) and (np.abs(element.points) <= MAX_COORDINATE_M).all())


def find_invalid_elements(map_: Map) -> Iterator[Finding]:
    """Yield a finding for each element with a duplicate id or invalid geometry."""
    id_counts = Counter[int | str | None](element.id for element in map_.elements if element.id is not None)
    for index, element in enumerate(map_.elements):
        fault = _describe_element_fault(element)
        if fault is None and id_counts[element.id] > 1:
            fault = f"shares its id with other elements ({id_counts[element.id]:,} in all)"
        if fault is None:
            continue
        points_m = element.points[(np.abs(element.points) <= MAX_COORDINATE_M).all(axis=1)]
        yield Finding(
            FindingKind.INVALID_GEOMETRY,
            INVALID_SEVERITY,
            fault[0].upper() + fault[1:],
            points_m if len(points_m) else np.zeros((1, 2)),
            category=element.category,
            element_id=get_feature_id(element, index),
        )


def find_invalid_lanes(map_: Map) -> Iterator[Finding]:
    """Yield a finding for each lane with a duplicate id, invalid geometry, or a link that does not connect."""
    id_counts = Counter[int | str | None](lane.id for lane in map_.lanes if lane.id is not None)
    element_ids = {element.id for element in map_.elements}
    for index, lane in enumerate(map_.lanes):
        faults = list(_iterate_outline_faults(lane))
        if id_counts[lane.id] > 1:
            faults.append(f"shares its id with other lanes ({id_counts[lane.id]:,} in all)")
        for successor_index in lane.successors:
            successor = map_.lanes[successor_index]
            if (distance_m := _measure_link_distance_m(lane, successor)) > MAX_LINK_DISTANCE_M:
                faults.append(
                    f"ends {distance_m:.2f} m from its successor {get_feature_id(successor, successor_index)}"
                )
        for name in ELEMENT_ID_FIELDS:
            faults += [
                f"has the missing element {id_} in {name}" for id_ in getattr(lane, name) if id_ not in element_ids
            ]
        if faults:
            message = f"The lane {', and '.join(faults)}"
            lane_id = get_feature_id(lane, index)
            yield Finding(FindingKind.INVALID_GEOMETRY, INVALID_SEVERITY, message, lane.centerline_m, lane_id=lane_id)


def _describe_element_fault(element: MapElement) -> str | None:
    points_m = element.points
    if not has_usable_points(element):
        return f"has no points, or a coordinate that is NaN or beyond {MAX_COORDINATE_M:.0e} m"
    if not 0 <= element.score <= 1.001:
        return f"has the score {element.score:g}, expected 0 to 1"
    if element.is_point and element.category not in KNOWN_CATEGORIES:
        return None
    if element.length_m < MIN_LENGTH_M:
        return "has no length"
    if element.category != CROSSING:
        return None
    if len(points_m) < 4 or np.abs(points_m[0, :2] - points_m[-1, :2]).max() > MIN_LENGTH_M:
        return "is not a closed ring"
    polygon = shapely.Polygon(points_m[:, :2])
    if not polygon.is_valid:
        return "is a ring that intersects itself"
    return "is a ring without area" if polygon.area < MIN_CROSSING_AREA_M2 else None


def _iterate_outline_faults(lane: MapLane) -> Iterator[str]:
    if compute_arc_lengths_m(lane.centerline_m)[-1] < MIN_LENGTH_M:
        yield "has no length"
        return
    outline_m = np.vstack((lane.right.points_m[:, :2], lane.left.points_m[::-1, :2])) - lane.centerline_m[0, :2]
    signed_area_m2 = _compute_signed_area_m2(outline_m)
    area_m2 = shapely.make_valid(shapely.Polygon(outline_m)).area
    # A loop counts negatively in the signed area.
    if (area_m2 - abs(signed_area_m2)) / 2 > MIN_LOOP_AREA_M2:
        yield "has sides that cross"
    elif signed_area_m2 < -MIN_LOOP_AREA_M2:
        yield "has its left side on the right"
    side_ends_m = (lane.left.points_m[[0, -1], :2] + lane.right.points_m[[0, -1], :2]) / 2
    ends_m = lane.centerline_m[[0, -1], :2]
    if np.linalg.norm(ends_m - side_ends_m[::-1]) + MAX_LINK_DISTANCE_M < np.linalg.norm(ends_m - side_ends_m):
        yield "has a centerline that runs against its sides"


def _compute_signed_area_m2(ring_m: Floats) -> float:
    x_m, y_m = ring_m.T
    return float(x_m @ np.roll(y_m, -1) - y_m @ np.roll(x_m, -1)) / 2


def _measure_link_distance_m(lane: MapLane, successor: MapLane) -> float:
    side_pairs = ((lane.left, successor.left), (lane.right, successor.right))
    return max(float(np.hypot(*(side.points_m[-1, :2] - other.points_m[0, :2]))) for side, other in side_pairs)
