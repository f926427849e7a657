"""The elements and lanes of a Lanelet2 map that another tool wrote."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import shapely

from laneweave.formats.datasets.lanelet2.lanes import select_free_tags
from laneweave.formats.datasets.lanelet2.primitives import (
    BARRIER_TYPES,
    CURB_TYPES,
    KNOWN_SUBTYPES,
    MARK_BY_SUBTYPE,
    MARKING_TYPES,
    SHOULDER_SUBTYPES,
    Lanelet,
    OsmDocument,
    Way,
    find_road_lanelets,
)
from laneweave.formats.datasets.map_elements import (
    EDGE_LINE_DISTANCE_M,
    build_road_boundaries,
    build_truth_map,
    is_alongside,
    join_lines,
    remove_overlaps,
)
from laneweave.geometry.clipping import extract_polygons
from laneweave.geometry.line_edits import SAMPLE_SPACING_M, LineEdit
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import BOUNDARY, DIVIDER, Map, MapElement
from laneweave.model.arrays import Floats
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.text import format_names

SIGNAL_TYPES = ("stop_line", "traffic_light", "traffic_sign")
"""The types of way that are read as elements of the category of that name."""

CHANGE_TAG = "laneweave:change"
"""On a record that an update added or changed: ``added``, ``removed``, ``moved`` or ``relabeled``."""
REMOVED_CATEGORY_TAG = "laneweave:removed_category"
"""On a way along which a line of that category was removed, although the map's other records still imply one."""

_MAX_BARRIER_WIDTH_M = 0.1
"""A wider gap between two lanelets is part of the road's outline."""
_PAVED_WAY_TYPES = ("intersection_area", "hatched_road_markings")
_PAVED_AREA_SUBTYPES = ("parking", "keepout", "exit", "freespace")


def build_road_map(osm: OsmDocument, ways: Mapping[str, Way], lanelets: Sequence[Lanelet]) -> Map:
    """Return the dividers, boundaries and crossings of ``lanelets``, by the definition of ground truth maps."""
    paved = _select_paved_lanelets(lanelets)
    # Autoware maps also use line_thin for drawings and labels, so only the sides of lanelets count as markings.
    sides = {way.id: way for lanelet in paved for side in (lanelet.left, lanelet.right) for way in side.pieces}
    markings = [_build_marking(way) for way in sides.values() if way.tags.get("type") in MARKING_TYPES]
    crossings_m = [lanelet.outline_m for lanelet in lanelets if lanelet.subtype == "crosswalk"]
    outlines = build_road_boundaries(_collect_paved_areas(osm, paved, ways))
    boundaries = _select_boundaries(outlines, ways) + _find_inner_barriers(outlines, paved)
    road_map = build_truth_map(markings, boundaries, crossings_m, None, Counter())
    return replace(road_map, elements=_cut_removed_sections(road_map.elements, ways))


def _cut_removed_sections(elements: Sequence[MapElement], ways: Mapping[str, Way]) -> list[MapElement]:
    """Return ``elements``, renumbered, without the sections along the ways that have ``REMOVED_CATEGORY_TAG``."""
    for way in (way for way in ways.values() if REMOVED_CATEGORY_TAG in way.tags):
        edit = LineEdit("removed", way.tags[REMOVED_CATEGORY_TAG], resample_by_spacing(way.points_m, SAMPLE_SPACING_M))
        elements = [piece for element in elements for piece in edit.cut_element(element)]
    return [replace(element, id=index) for index, element in enumerate(elements)]


def build_signal(way: Way) -> MapElement:
    """Return the element of a way whose type is one of ``SIGNAL_TYPES``."""
    subtype = {"subtype": way.tags["subtype"]} if way.tags.get("subtype") else {}
    return MapElement(way.tags["type"], way.points_m, attributes=subtype | select_free_tags(way.tags))


def count_unread_lanelets(lanelets: Sequence[Lanelet], drivable: Sequence[Lanelet]) -> Counter[str]:
    """Count the ``lanelets`` that are neither ``drivable`` nor crossings. The reasons name their subtypes."""
    drivable_ids = {lanelet.id for lanelet in drivable}
    subtypes = [
        lanelet.subtype for lanelet in lanelets if lanelet.id not in drivable_ids and lanelet.subtype != "crosswalk"
    ]
    known = [subtype for subtype in subtypes if subtype in KNOWN_SUBTYPES]
    unknown = [subtype for subtype in subtypes if subtype not in KNOWN_SUBTYPES]
    return count_by_type(DropReason.NON_VEHICLE_LANELETS, known) + count_by_type(DropReason.UNKNOWN_LANELETS, unknown)


def count_by_type(reason: DropReason, type_names: Sequence[str]) -> Counter[str]:
    """Return the count of ``type_names``, under ``reason`` followed by the most frequent names."""
    names = [name[:40] for name, _ in Counter(type_names).most_common()]
    return Counter({f"{reason} ({format_names(names)})": len(type_names)} if names else {})


def _build_marking(way: Way) -> MapElement:
    attributes = {"mark": MARK_BY_SUBTYPE.get(way.tags.get("subtype", "")), "color": way.tags.get("color")}
    return MapElement(DIVIDER, way.points_m, attributes={name: value for name, value in attributes.items() if value})


def _select_paved_lanelets(lanelets: Sequence[Lanelet]) -> list[Lanelet]:
    """Return the lanelets of the carriageway, including bicycle lanes that adjoin it without a curb."""
    road_ids = {lanelet.id for lanelet in find_road_lanelets(lanelets)}
    road = [lanelet for lanelet in lanelets if lanelet.id in road_ids or lanelet.subtype in SHOULDER_SUBTYPES]
    curbless_way_ids = {
        way.id for lanelet in road for way in (lanelet.left, lanelet.right) if way.tags.get("type") not in CURB_TYPES
    }
    return road + [
        lanelet
        for lanelet in lanelets
        if lanelet.subtype == "bicycle_lane" and curbless_way_ids & {lanelet.left.id, lanelet.right.id}
    ]


def _collect_paved_areas(osm: OsmDocument, lanelets: Sequence[Lanelet], ways: Mapping[str, Way]) -> list[list[Floats]]:
    """Return ``lanelets`` and the paved ways and multipolygons as areas without holes."""
    outlines_m = [lanelet.outline_m for lanelet in lanelets]
    outlines_m += [
        way.points_m for way in ways.values() if way.tags.get("type") in _PAVED_WAY_TYPES and len(way.nodes) > 2
    ]
    for area in osm.relations.values():
        if area.tags.get("type") == "multipolygon" and area.tags.get("subtype") in _PAVED_AREA_SUBTYPES:
            way_ids = area.members.get("outer", [])
            edges = [shapely.LineString(ways[way_id].points_m) for way_id in way_ids if way_id in ways]
            outlines_m += [np.array(part.exterior.coords) for part in extract_polygons(shapely.polygonize(edges))]
    return [[outline_m] for outline_m in outlines_m]


def _select_boundaries(outlines: list[MapElement], ways: Mapping[str, Way]) -> list[MapElement]:
    """Return the curbs along the road's ``outlines`` if they exceed half of that length, and otherwise ``outlines``."""
    curb_ways = [
        way for way in ways.values() if way.tags.get("type") in CURB_TYPES and way.tags.get(CHANGE_TAG) != "added"
    ]
    curbs = [MapElement(BOUNDARY, way.points_m) for way in curb_ways]
    # The same way types also border footpaths and lawns.
    is_road_edge = is_alongside(curbs, outlines, EDGE_LINE_DISTANCE_M) | np.array(
        [CHANGE_TAG in way.tags for way in curb_ways], bool
    )
    curbs = join_lines(remove_overlaps(list(compress(curbs, is_road_edge))))
    return curbs if Map(curbs).length_m > Map(outlines).length_m / 2 else outlines


def _find_inner_barriers(outlines: Sequence[MapElement], lanelets: Sequence[Lanelet]) -> list[MapElement]:
    """Return the barriers between ``lanelets``, such as a median's guard rail, which are inside the road's area."""
    sides = {way.id: way for lanelet in lanelets for side in (lanelet.left, lanelet.right) for way in side.pieces}
    barriers = [MapElement(BOUNDARY, way.points_m) for way in sides.values() if way.tags.get("type") in BARRIER_TYPES]
    barriers = list(compress(barriers, ~is_alongside(barriers, outlines, EDGE_LINE_DISTANCE_M)))
    areas = shapely.make_valid([shapely.Polygon(lanelet.outline_m) for lanelet in lanelets])
    area_tree = shapely.STRtree(areas)
    interior_tree = shapely.STRtree(shapely.buffer(areas, -EDGE_LINE_DISTANCE_M))

    def is_between_lanelets(barrier: MapElement) -> bool:
        midpoint = shapely.LineString(barrier.points).interpolate(0.5, normalized=True)
        # A side that runs through another lanelet, as in a junction, is no barrier, whatever its type.
        is_crossed = len(interior_tree.query(midpoint, "within")) > 0
        return len(area_tree.query(midpoint, "dwithin", _MAX_BARRIER_WIDTH_M)) > 1 and not is_crossed

    return join_lines(remove_overlaps(list(filter(is_between_lanelets, barriers))))
