"""Apply the edits of a map update to the Lanelet2 file that the map was read from.

Ways are moved, retagged or removed in place. What that cannot express, such as the removal of half of a lanelet's
side, is found by reading the result back, and is written as additional ways.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.formats.datasets.lanelet2.lanes import SIDE_KIND_BY_WAY_TYPE
from laneweave.formats.datasets.lanelet2.primitives import Way
from laneweave.formats.datasets.lanelet2.road_map import CHANGE_TAG, REMOVED_CATEGORY_TAG
from laneweave.formats.maps.lanelet2 import build_primitives
from laneweave.formats.maps.lanelet2_reader import parse_lanelet2
from laneweave.formats.maps.lanelet2_records import CATEGORY_TAG
from laneweave.formats.maps.lanelet2_source import Lanelet2Source
from laneweave.formats.maps.lanelet2_tags import build_element_tags, build_lane_change_tags, build_type_tags
from laneweave.formats.maps.osm_editor import OsmEditor
from laneweave.geometry.lane_subsets import select_lanes
from laneweave.geometry.line_edits import SAMPLE_SPACING_M, LineEdit
from laneweave.geometry.polyline import find_true_runs, is_same_elevation, resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, Map, MapElement
from laneweave.model.arrays import Floats

MISSING_DISTANCE_M = 0.8
SURPLUS_DISTANCE_M = 0.3
MIN_RESIDUAL_LENGTH_M = 2.0

_LANE_CHANGE_KEYS = ("lane_change", "lane_change:left", "lane_change:right")


def patch_source[M: Map](source: Lanelet2Source, updated: M, edits: Sequence[LineEdit]) -> M:
    """Return ``updated`` with a source that describes it.

    Args:
        source: That of the map before ``edits``.
        updated: Its lanes are those of ``source``, followed by any new ones.
    """
    old_keys = set(map(_get_element_key, source.elements))
    new_keys = set(map(_get_element_key, updated.elements))
    changed = [element for element in updated.elements if _get_element_key(element) not in old_keys]
    new_lanes = select_lanes(updated.lanes, range(len(source.lanes), len(updated.lanes)))
    if not (edits or changed or new_lanes):
        return source.attach_to(updated)
    editor = OsmEditor(source.content)
    editor.load_positions(
        source.reference, max((line.points.shape[1] for line in (*source.elements, *changed)), default=2)
    )
    changed_by_id = {element.id: element for element in changed}
    changed_by_id.pop(None, None)
    for element in source.elements:
        if _get_element_key(element) not in new_keys:
            _rewrite_element_way(editor, element, changed_by_id.get(element.id), is_export=source.is_export)
    for edit in edits:
        _apply_edit(editor, edit)
    if new_lanes:
        _add_records(editor, Map([], lanes=new_lanes))
    patched = parse_lanelet2(editor.serialize_document().decode(), Path(source.name), source.projector_info)
    _add_records(editor, Map([piece for element in changed for piece in _find_missing_pieces(element, patched)]))
    for edit in edits:
        _add_tombstones(editor, edit, patched, updated)
    return replace(source, content=editor.serialize_document()).attach_to(updated)


def _get_element_key(element: MapElement) -> tuple[object, ...]:
    return element.category, element.points.tobytes(), repr(element.attributes), repr(element.spans)


def _rewrite_element_way(editor: OsmEditor, old: MapElement, new: MapElement | None, *, is_export: bool) -> None:
    """Give the way that holds exactly the element ``old``, if there is one, the content of ``new``, or remove it."""
    for way_id, way in list(editor.records["way"].items()):
        is_element = editor.get_tags(way).get(CATEGORY_TAG) == old.category or (is_export and way_id.startswith("-"))
        if not is_element or editor.find_parents("way", way_id):
            continue
        edit = LineEdit("removed", old.category, resample_by_spacing(old.points, SAMPLE_SPACING_M))
        points_m = editor.get_way_points_m(way)
        if (
            not (len(points_m) and edit.is_near(points_m))
            or KDTree(old.points[:, :2]).query(points_m[:, :2])[0].max() > 0.01
        ):
            continue
        if new is None:
            editor.remove_record("way", way_id)
            continue
        old_node_ids = editor.get_node_ids(way)
        if not np.array_equal(old.points, new.points):
            editor.set_node_ids(way, editor.add_nodes(new.points))
            editor.remove_unused_nodes(old_node_ids)
        editor.set_tags(way, build_element_tags(new))
        new = None  # The other parts of a way that an editor split are removed.


def _apply_edit(editor: OsmEditor, edit: LineEdit) -> None:
    if edit.category == CROSSING:
        if edit.kind == "removed":
            _remove_crosswalks(editor, edit)
        return
    side_ids = {
        member.attrib["ref"]
        for relation in editor.records["relation"].values()
        if editor.get_tags(relation).get("subtype") != "crosswalk"
        for member in relation.findall("member")
        if member.get("role") in ("left", "right")
    }
    ways = {
        way_id: way
        for way_id, way in editor.find_ways_near(edit.points_m).items()
        if CATEGORY_TAG not in editor.get_tags(way)
    }
    kinds = {way_id: SIDE_KIND_BY_WAY_TYPE.get(editor.get_tags(way).get("type", "")) for way_id, way in ways.items()}
    if edit.kind == "moved":
        is_movable = [
            kinds[id_] == edit.category or (id_ in side_ids and edit.moves_markings and kinds[id_] != BOUNDARY)
            for id_ in ways
        ]
        _move_ways(editor, edit, ways, is_movable)
        return
    for way_id, way in ways.items():
        is_target = (
            way_id in side_ids and kinds[way_id] is None if edit.kind == "added" else kinds[way_id] == edit.category
        )
        if is_target and edit.compute_coverage(editor.get_way_points_m(way)) >= edit.min_side_coverage:
            _retag_way(editor, edit, way)


def _retag_way(editor: OsmEditor, edit: LineEdit, way: Element) -> None:
    way_id = way.attrib["id"]
    tags: dict[str, object] = {CHANGE_TAG: edit.kind}
    if edit.kind == "removed" and not editor.find_parents("way", way_id):
        editor.remove_record("way", way_id)
        return
    if edit.kind == "removed":
        # Lanelet2 forbids crossing a virtual line, so the routing graph stays only with explicit tags.
        old_way = Way(way_id, (), np.empty((0, 2)), editor.get_tags(way))
        to_left, to_right = (old_way.allows_lane_change(to_left=to_left) for to_left in (True, False))
        tags |= {"type": "virtual", "subtype": None, "color": None}
        tags |= build_lane_change_tags(to_left=to_left, to_right=to_right) if to_left or to_right else {}
    else:
        type_tags = build_type_tags(MapElement(edit.category, edit.points_m, attributes=edit.attributes))
        if edit.kind == "added" or "mark" in edit.attributes:
            tags |= dict.fromkeys(_LANE_CHANGE_KEYS) | {"subtype": type_tags.get("subtype")}
        tags |= {"type": type_tags["type"]} if edit.kind == "added" else {}
        tags |= {"color": edit.attributes["color"]} if "color" in edit.attributes else {}
    editor.set_tags(way, tags)


def _move_ways(editor: OsmEditor, edit: LineEdit, ways: dict[str, Element], is_movable: Sequence[bool]) -> None:
    """Move the nodes of ways along ``edit``, and of the ways that end at those. Explicit centerlines follow halfway."""
    way_ids = list(ways)
    lines_m = [editor.get_way_points_m(way) for way in ways.values()]
    moved = edit.move_network(lines_m, is_movable)
    for index, line in moved.items():
        way = ways[way_ids[index]]
        old_node_ids = editor.get_node_ids(way)
        node_ids = []
        for point_m, original_index in zip(line.points_m, line.original_indices.tolist(), strict=True):
            node_ids.append(editor.add_node(point_m) if original_index < 0 else old_node_ids[original_index])
            if original_index >= 0 and (point_m != lines_m[index][original_index]).any():
                editor.move_node(node_ids[-1], point_m)
        editor.set_node_ids(way, node_ids)
        if is_movable[index] and edit.is_along(lines_m[index]):
            editor.set_tags(way, {CHANGE_TAG: "moved"})
    _move_centerlines(editor, {way_ids[index]: lines_m[index] for index in moved})


def _move_centerlines(editor: OsmEditor, old_points_by_way: dict[str, Floats]) -> None:
    """Shift the explicit centerlines of the lanelets beside moved ways by half of the distance that those moved."""
    shift_by_node: dict[str, Floats] = {}
    for way_id, old_m in old_points_by_way.items():
        old_m = resample_by_spacing(old_m[:, :2], SAMPLE_SPACING_M / 5)
        new_m = resample_by_spacing(editor.get_way_points_m(editor.records["way"][way_id])[:, :2], SAMPLE_SPACING_M / 5)
        for lanelet in editor.find_parents("way", way_id):
            for member in lanelet.findall("member[@role='centerline']"):
                centerline = editor.records["way"].get(member.attrib["ref"])
                if centerline is None or not len(points_m := editor.get_way_points_m(centerline)[:, :2]):
                    continue
                nearest_m = old_m[KDTree(old_m).query(points_m)[1]]
                shifts_m = (new_m[KDTree(new_m).query(nearest_m)[1]] - nearest_m) / 2
                for node_id, shift_m in zip(editor.get_node_ids(centerline), shifts_m, strict=True):
                    if np.hypot(*shift_m) > SAMPLE_SPACING_M / 10:
                        shift_by_node.setdefault(node_id, shift_m)
    for node_id, shift_m in shift_by_node.items():
        point_m = editor.position_by_node[node_id].copy()
        point_m[:2] += shift_m
        editor.move_node(node_id, point_m)


def _remove_crosswalks(editor: OsmEditor, edit: LineEdit) -> None:
    """Remove the crosswalk lanelets inside the outline ``edit.points_m``, and the rules that refer only to them."""
    area = shapely.make_valid(shapely.Polygon(edit.points_m[:, :2])).buffer(1.0)
    for lanelet_id, lanelet in list(editor.records["relation"].items()):
        tags = editor.get_tags(lanelet)
        if (tags.get("type"), tags.get("subtype")) != ("lanelet", "crosswalk"):
            continue
        sides = (
            editor.records["way"].get(member.attrib["ref"])
            for member in lanelet
            if member.get("role") in ("left", "right")
        )
        sides_m = [editor.get_way_points_m(side) for side in sides if side is not None]
        points_m = np.concatenate([np.empty((0, editor.dimensions)), *sides_m])
        if (
            not len(points_m)
            or shapely.contains_xy(area, *points_m[:, :2].T).mean() < 0.75
            or not is_same_elevation(points_m, edit.points_m)
        ):
            continue
        rules = editor.find_parents("relation", lanelet_id)
        editor.remove_record("relation", lanelet_id)
        for rule in rules:
            if editor.get_tags(rule).get("subtype") == "crosswalk" and rule.find("member[@role='refers']") is None:
                editor.remove_record("relation", rule.attrib["id"])


def _add_records(editor: OsmEditor, additions: Map) -> None:
    """Add the ways and relations of ``additions``. A new lanelet shares the corner nodes of those that it continues."""
    builder = build_primitives(additions, autoware=False, first_id=editor.next_id)
    corner_ids = [
        editor.get_node_ids(editor.records["way"][member.attrib["ref"]])[end]
        for relation in (editor.records["relation"].values() if additions.lanes else ())
        if editor.get_tags(relation).get("subtype") != "crosswalk"
        for member in relation.findall("member")
        if member.get("role") in ("left", "right") and len(editor.records["way"].get(member.attrib["ref"], ()))
        for end in (0, -1)
    ]
    editor.import_records(builder, corner_ids, {CHANGE_TAG: "added"})


def _sample_category(map_: Map, category: str, near_m: Floats) -> KDTree:
    """Return an index of points along the elements of ``category`` whose bounding box is close to ``near_m``."""
    probe = LineEdit("added", category, near_m)
    lines_m = [
        resample_by_spacing(element.points[:, :2], SAMPLE_SPACING_M / 2)
        for element in map_.elements
        if element.category == category and probe.is_near(element.points)
    ]
    return KDTree(np.concatenate([np.empty((0, 2)), *lines_m]))


def _find_missing_pieces(element: MapElement, patched: Map) -> list[MapElement]:
    """Return ``element``, or those of its sections that ``patched`` lacks."""
    points_m = resample_by_spacing(element.points, SAMPLE_SPACING_M)
    is_missing = _sample_category(patched, element.category, points_m).query(points_m[:, :2])[0] > MISSING_DISTANCE_M
    if is_missing.mean() > (0.25 if element.category == CROSSING else 0.9):
        return [element]
    runs = find_true_runs(is_missing, round(MIN_RESIDUAL_LENGTH_M / SAMPLE_SPACING_M))
    pieces_m = [points_m[max(run.start - 1, 0) : run.stop + 1] for run in runs if element.category != CROSSING]
    return [replace(element.replace_points(piece_m), id=None) for piece_m in pieces_m]


def _add_tombstones(editor: OsmEditor, edit: LineEdit, patched: Map, updated: Map) -> None:
    """Mark the parts of a removed or moved line that ``patched`` still has, so that the reader omits them."""
    if edit.kind not in ("removed", "moved") or edit.category == CROSSING:
        return
    patched_distances_m, updated_distances_m = (
        _sample_category(map_, edit.category, edit.points_m).query(edit.points_m[:, :2])[0]
        for map_ in (patched, updated)
    )
    is_surplus = (patched_distances_m < SURPLUS_DISTANCE_M) & (updated_distances_m > SURPLUS_DISTANCE_M)
    for run in find_true_runs(is_surplus, round(MIN_RESIDUAL_LENGTH_M / SAMPLE_SPACING_M)):
        points_m = edit.points_m[run]
        way = editor.add_record("way", {"type": "virtual", CHANGE_TAG: "removed", REMOVED_CATEGORY_TAG: edit.category})
        editor.set_node_ids(way, editor.add_nodes(np.concatenate((points_m[:-1:4], points_m[-1:]))))
