"""Findings on a map's elements: weak evidence, overlaps, implausible shapes and suspected road changes."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.geometry.polyline import GRADE_SEPARATION_M, is_same_elevation
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.map import History
from laneweave.model.review import Finding, FindingKind, get_feature_id
from laneweave.review.doubt import ElementDoubts, is_edited
from laneweave.review.samples import (
    MIN_PARALLEL_COSINE,
    LineSamples,
    compute_turn_angles_rad,
    find_sample_pairs,
    iterate_contacts,
)
from laneweave.runtime.text import format_count

MIN_LISTED_DOUBT = 0.15
MAX_DUPLICATE_DISTANCE_M = 0.4
MIN_DUPLICATE_LENGTH_M = 3.0
MIN_DUPLICATE_FRACTION = 0.5
MIN_PARTIAL_DUPLICATE_LENGTH_M = 10.0
"""An overlap under ``MIN_DUPLICATE_FRACTION`` of a line needs this length, since lines meet at a fork."""
MIN_CROSSING_OVERLAP = 0.3
CROSSING_WIDTHS_M = (1.0, 12.0)
MAX_DIVIDER_TURN_RAD = np.radians(60)
MIN_OVERLAP_SEVERITY = 0.4
MIN_SHAPE_SEVERITY = 0.2
SUSPECTED_CHANGE_SEVERITY = 0.7


class _Fault(NamedTuple):
    """A fault of the element at ``element_index``, whose doubt may raise ``min_severity``."""

    element_index: int
    kind: FindingKind
    min_severity: float
    description: str
    points_m: Floats


def find_element_faults(
    elements: Sequence[MapElement], samples: LineSamples, doubts: ElementDoubts
) -> Iterator[Finding]:
    """Yield the elements' overlaps and implausible shapes, and those that are doubtful or rest on one drive."""
    # Of two elements that overlap, the more doubtful one is reported.
    ranks = np.argsort(np.argsort(doubts.doubts, kind="stable"))
    faults = [
        *_find_line_overlaps(elements, samples, ranks),
        *_find_crossing_faults(elements, samples, ranks),
        *_find_sharp_dividers(elements, samples),
        *_find_self_crossings(elements),
        *_find_weak_elements(elements, doubts),
    ]
    for index, kind, min_severity, description, points_m in faults:
        element = elements[index]
        severity = max(min_severity, float(doubts.doubts[index]))
        element_id = get_feature_id(element, index)
        yield Finding(kind, severity, description, points_m, category=element.category, element_id=element_id)


def find_suspected_changes(history: History | None) -> Iterator[Finding]:
    """Yield the road changes that the map does not follow yet."""
    for change in history.suspected_changes if history else ():
        if not len(change.positions_m):
            continue
        # The positions are unordered, so they are sorted along their principal axis.
        offsets_m = change.positions_m - change.positions_m.mean(axis=0)
        points_m = change.positions_m[np.argsort(offsets_m @ np.linalg.eigh(offsets_m.T @ offsets_m)[1][:, -1])]
        since = datetime.fromtimestamp(change.since_ns // 10**9, UTC)
        message = f"Possibly {change.kind or 'changed'} since {since:%Y-%m-%d %H:%M} UTC, not applied: {change.doubt}"
        yield Finding(
            FindingKind.SUSPECTED_CHANGE, SUSPECTED_CHANGE_SEVERITY, message, points_m, category=change.category
        )


def _find_weak_elements(elements: Sequence[MapElement], doubts: ElementDoubts) -> Iterator[_Fault]:
    for index, element in enumerate(elements):
        is_doubtful = doubts.doubts[index] >= MIN_LISTED_DOUBT
        if len(element.points) and (is_doubtful or (element.drives == 1 and not is_edited(element))):
            kind = FindingKind.DOUBTFUL_ELEMENT if is_doubtful else FindingKind.SINGLE_PASS
            description = _describe_evidence(element, doubts.detection_rates[index], doubts.ranges_m[index])
            yield _Fault(index, kind, 0.0, description, element.points)


def _describe_evidence(element: MapElement, detection_rate: float, range_m: float) -> str:
    parts = [f"Score {element.score:.2f}"]
    if not element.is_point:
        parts.append(f"{element.length_m:.0f} m long")
    if element.frames is not None:
        drives = "" if element.drives is None else f" of {format_count(element.drives, 'drive')}"
        parts.append(f"from {format_count(element.frames, 'frame')}{drives}")
    if not np.isnan(detection_rate):
        parts.append(f"detected in {detection_rate:.0%} of the frames in range, {range_m:.0f} m from the nearest")
    return ", ".join(parts)


def _name_element(elements: Sequence[MapElement], index: int) -> str:
    return f"{elements[index].category} {get_feature_id(elements[index], index)}"


def _find_line_overlaps(elements: Sequence[MapElement], samples: LineSamples, ranks: Ints) -> Iterator[_Fault]:
    """Find lines that run on top of another of their category, and dividers or boundaries that cross."""
    categories = np.array([element.category for element in elements], object)
    is_road_line = (categories == DIVIDER) | (categories == BOUNDARY)
    pairs = find_sample_pairs(samples, samples, radius_m=0.75)
    pairs = pairs.select_pairs(ranks[pairs.line_indices] > ranks[pairs.other_line_indices])
    is_parallel = np.abs(pairs.cosines) >= MIN_PARALLEL_COSINE
    is_duplicate = is_parallel & (pairs.lateral_m < MAX_DUPLICATE_DISTANCE_M)
    is_duplicate &= categories[pairs.line_indices] == categories[pairs.other_line_indices]
    for index, other_index, sample_indices, _ in iterate_contacts(pairs.select_pairs(is_duplicate)):
        length_m = samples.lengths_m[sample_indices].sum()
        min_length_m = np.clip(
            MIN_DUPLICATE_FRACTION * elements[index].length_m, MIN_DUPLICATE_LENGTH_M, MIN_PARTIAL_DUPLICATE_LENGTH_M
        )
        if categories[index] != CROSSING and length_m >= min_length_m:
            description = f"Runs on top of {_name_element(elements, other_index)} for {length_m:.0f} m"
            yield _Fault(
                index, FindingKind.OVERLAP, MIN_OVERLAP_SEVERITY, description, samples.points_m[sample_indices]
            )
    # A line may end on another.
    is_interior = samples.flag_interior(2) & is_road_line[samples.line_indices]
    is_transverse = ~is_parallel & is_interior[pairs.sample_indices] & is_interior[pairs.other_sample_indices]
    for index, other_index, sample_indices, _ in iterate_contacts(pairs.select_pairs(is_transverse)):
        if shapely.LineString(elements[index].points).crosses(shapely.LineString(elements[other_index].points)):
            description = f"Crosses {_name_element(elements, other_index)}"
            yield _Fault(index, FindingKind.OVERLAP, MIN_SHAPE_SEVERITY, description, samples.points_m[sample_indices])


def _find_crossing_faults(elements: Sequence[MapElement], samples: LineSamples, ranks: Ints) -> Iterator[_Fault]:
    """Find pedestrian crossings of an implausible width, and those that cover much of another."""
    indices = [i for i, element in enumerate(elements) if element.category == CROSSING and len(element.points) > 3]
    if not indices:
        return
    polygons = shapely.make_valid([shapely.Polygon(elements[index].points[:, :2]) for index in indices])
    centers_m = np.array([samples.get_line_points_m(index).mean(axis=0) for index in indices])
    _, neighbors = KDTree(centers_m).query(centers_m, range(1, min(len(indices), 5) + 1))
    for row, (index, polygon) in enumerate(zip(indices, polygons, strict=True)):
        points_m = elements[index].points
        width_m = 2 * shapely.maximum_inscribed_circle(polygon, 0.05).length if polygon.geom_type == "Polygon" else None
        if width_m is not None and not CROSSING_WIDTHS_M[0] <= width_m <= CROSSING_WIDTHS_M[1]:
            description = f"{width_m:.1f} m wide, expected {CROSSING_WIDTHS_M[0]:g} to {CROSSING_WIDTHS_M[1]:g} m"
            yield _Fault(index, FindingKind.IMPLAUSIBLE_WIDTH, MIN_SHAPE_SEVERITY, description, points_m)
        for other_row in neighbors[row]:
            other_index = indices[other_row]
            if ranks[index] > ranks[other_index] and is_same_elevation(points_m, elements[other_index].points):
                other = polygons[other_row]
                fraction = (polygon & other).area / max(min(polygon.area, other.area), 1e-9)
                if fraction >= MIN_CROSSING_OVERLAP:
                    description = f"Overlaps {_name_element(elements, other_index)} by {fraction:.0%}"
                    yield _Fault(index, FindingKind.OVERLAP, MIN_OVERLAP_SEVERITY, description, points_m)
                    break


def _find_self_crossings(elements: Sequence[MapElement]) -> Iterator[_Fault]:
    """Find dividers and boundaries that cross themselves, unless they may be a ramp. No format forbids them."""
    for index, element in enumerate(elements):
        if element.category in (DIVIDER, BOUNDARY) and len(element.points) > 3:
            is_level = np.ptp(element.points[:, 2:], axis=0).sum() < GRADE_SEPARATION_M
            if is_level and not shapely.LineString(element.points).is_simple:
                yield _Fault(index, FindingKind.INVALID_GEOMETRY, MIN_LISTED_DOUBT, "Crosses itself", element.points)


def _find_sharp_dividers(elements: Sequence[MapElement], samples: LineSamples) -> Iterator[_Fault]:
    """Find dividers with a corner. Boundaries have corners at any driveway."""
    angles_rad = compute_turn_angles_rad(samples, 1)
    for index in np.unique(samples.line_indices[angles_rad > MAX_DIVIDER_TURN_RAD]).tolist():
        if elements[index].category == DIVIDER and not is_edited(elements[index]):
            line_angles_rad = angles_rad[samples.offsets[index] : samples.offsets[index + 1]]
            corner = int(line_angles_rad.argmax())
            description = f"Turns by {np.degrees(line_angles_rad[corner]):.0f} degrees within 2 m"
            points_m = samples.get_line_points_m(index)[corner - 1 : corner + 2]
            yield _Fault(index, FindingKind.IMPLAUSIBLE_CURVATURE, MIN_SHAPE_SEVERITY, description, points_m)
