"""Applying edits to the elements of a map that may have changed since they were made."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np
import shapely

from laneweave.editing.anchors import BoundsIndex, build_geometry, measure_offsets_m, project_points, sample_line
from laneweave.editing.records import IDS_PER_EDIT, Edit, flag_as_edited
from laneweave.editing.tags import apply_tag_changes, find_tag_changes
from laneweave.geometry.polyline import (
    GRADE_SEPARATION_M,
    compute_arc_lengths_m,
    find_true_runs,
    interpolate_polyline,
)
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats

MATCH_DISTANCE_M = 1.5
"""Under half the width of a lane, so that the next line is never matched."""
SAME_ID_DISTANCE_M = 2.5
"""An element keeps its id through many small shifts, which add up."""
MIN_SECTION_LENGTH_M = 4.0
"""Of a matched section, and of what remains beside it."""
MIN_AREA_OVERLAP = 0.4
"""Of the smaller of two crossings."""


class ElementEditor:
    """The elements of one map, to which edits are applied in the order in which they were made."""

    def __init__(self, elements: Iterable[MapElement]) -> None:
        self._elements = list(elements)
        self._index = BoundsIndex(element.points for element in self._elements)
        self._index_by_id = {element.id: index for index, element in enumerate(self._elements)}
        self._removed: set[int] = set()
        self._pinned_by_id: dict[object, int] = {}
        """The indices of the elements whose geometry is a person's. Only an edit of the same id changes those."""

    def list_elements(self) -> list[MapElement]:
        return [element for index, element in enumerate(self._elements) if index not in self._removed]

    def find_elements(self, anchor: MapElement, neighbors_m: Sequence[Floats]) -> list[MapElement]:
        """Return the elements that run along ``anchor``, the best match first."""
        return [self._elements[index] for index in self._match_sections(anchor, neighbors_m)]

    def apply_edit(self, edit: Edit) -> None:
        """Apply an edit whose target is an element."""
        new_ids = count(-edit.id * IDS_PER_EDIT, -1)
        if edit.kind == "added":
            self._pin_element(replace(cast(MapElement, edit.after[0]), id=next(new_ids)), edit, new_ids)
            return
        before = cast(MapElement, edit.before[0])
        sections = self._match_sections(before, edit.neighbors_m)
        if edit.kind == "deleted":
            self._remove_sections(sections, before, new_ids)
            return
        after = cast(MapElement, edit.after[0])
        changes = find_tag_changes(before, after) if edit.kind == "retagged" else {}
        if edit.kind == "retagged" and sections and not changes.keys() & {"category", "spans"}:
            for index, mask in sections.items():
                first, *others = self._split_section(index, mask, new_ids)
                self._elements[index] = flag_as_edited(apply_tag_changes(first, changes))
                for element in others:
                    self._append_element(flag_as_edited(apply_tag_changes(element, changes)))
            return
        if edit.kind != "retagged" and sections:  # The evidence and the attributes stay up to date.
            after = replace(self._elements[next(iter(sections))].replace_points(after.points), id=after.id)
        self._remove_sections(sections, before, new_ids)
        self._pin_element(after, edit, new_ids)

    def _pin_element(self, element: MapElement, edit: Edit, new_ids: Iterator[int]) -> None:
        """Insert ``element``, and remove what the merge has along it, which would be a duplicate."""
        self._remove_sections(self._match_sections(element, edit.neighbors_m), element, new_ids)
        # An id can pass to a piece that the edit does not match, such as the other part of a line that was split.
        if (index := self._index_by_id.get(element.id)) is not None and index not in self._removed:
            self._elements[index] = replace(self._elements[index], id=next(new_ids))
        self._pinned_by_id[element.id] = len(self._elements)
        self._append_element(flag_as_edited(element))

    def _append_element(self, element: MapElement) -> None:
        self._index_by_id[element.id] = len(self._elements)
        self._elements.append(element)
        self._index.append_line(element.points)

    def _list_nearby(self, points_m: Floats, margin_m: float) -> list[int]:
        return [index for index in self._index.query_nearby(points_m, margin_m) if index not in self._removed]

    def _remove_sections(self, sections: dict[int, Bools], anchor: MapElement, new_ids: Iterator[int]) -> None:
        """Remove the matched sections. What a line has gained since the edit stays."""
        for index, mask in sections.items():
            element = self._elements[index]
            self._removed.add(index)
            for number, piece in enumerate(_extract_sections(element, ~mask)):
                self._append_element(replace(piece, id=next(new_ids)) if number or piece.id == anchor.id else piece)

    def _split_section(self, index: int, mask: Bools, new_ids: Iterator[int]) -> list[MapElement]:
        """Return the matched pieces of an element. If they are the smaller part, append the rest as elements."""
        element = self._elements[index]
        if mask.mean() >= 0.5 or not (pieces := _extract_sections(element, mask)):
            return [element]
        for piece in _extract_sections(element, ~mask):
            self._append_element(replace(piece, id=next(new_ids)))
        return [pieces[0], *(replace(piece, id=next(new_ids)) for piece in pieces[1:])]

    def _match_sections(self, anchor: MapElement, neighbors_m: Sequence[Floats]) -> dict[int, Bools]:
        """Return by index which of each element's samples match ``anchor``, the best match first."""
        pinned_index = self._pinned_by_id.get(anchor.id)
        if pinned_index is not None and pinned_index not in self._removed:
            return {pinned_index: np.ones(1, bool)}
        nearby = self._list_nearby(anchor.points, SAME_ID_DISTANCE_M + MATCH_DISTANCE_M)
        nearby = [index for index in nearby if self._elements[index].category == anchor.category]
        sections = {}
        for index in nearby:
            element = self._elements[index]
            if self._pinned_by_id.get(element.id) == index:
                continue
            points_m, mask = _flag_matching_samples(element, anchor)
            others = [self._elements[i] for i in nearby if i != index]
            for neighbor_m in neighbors_m if mask.any() else ():
                mask &= ~_flag_neighbor_samples(element, points_m, neighbor_m, others, anchor)
            matched_length_m = mask.mean() * element.length_m
            if mask.mean() > 0.5 or matched_length_m >= min(MIN_SECTION_LENGTH_M, 0.5 * anchor.length_m + 0.5):
                sections[index] = mask
        order = sorted(sections, key=lambda index: (self._elements[index].id != anchor.id, -sections[index].sum()))
        return {index: sections[index] for index in order}


def _is_matched_whole(element: MapElement) -> bool:
    return element.is_point or element.category == CROSSING or element.length_m < 2 * MATCH_DISTANCE_M


def _flag_matching_samples(element: MapElement, anchor: MapElement) -> tuple[Floats, Bools]:
    """Return (N, 2+) samples of ``element``, and which of them match. A point or a crossing has one sample."""
    is_same_id = element.id == anchor.id
    max_distance_m = SAME_ID_DISTANCE_M if is_same_id else MATCH_DISTANCE_M
    if not (_is_matched_whole(element) or anchor.is_point):
        samples = sample_line(element.points)
        return samples.points_m, measure_offsets_m(samples, anchor.points) <= max_distance_m
    geometry, anchor_geometry = (build_geometry(line.points).convex_hull for line in (element, anchor))
    if element.category == CROSSING and min(geometry.area, anchor_geometry.area) > 0:
        overlap = geometry.intersection(anchor_geometry).area / min(geometry.area, anchor_geometry.area)
        is_match = overlap >= MIN_AREA_OVERLAP or (is_same_id and geometry.distance(anchor_geometry) < 1)
    else:
        distances_m = shapely.distance(shapely.points(element.points[:, :2]), build_geometry(anchor.points))
        is_same_type = is_same_id or element.attributes.get("type") == anchor.attributes.get("type")
        is_match = is_same_type and distances_m.max() <= max_distance_m
    if element.points.shape[1] == anchor.points.shape[1] == 3 and not is_same_id:
        is_match &= np.abs(element.points[0, 2] - anchor.points[:, 2]).min() < GRADE_SEPARATION_M
    return shapely.get_coordinates(geometry.centroid), np.array([is_match])


def _flag_neighbor_samples(
    element: MapElement, points_m: Floats, neighbor_m: Floats, others: Sequence[MapElement], anchor: MapElement
) -> Bools:
    """Return which samples of ``element`` stand for a line that the person kept, as none of ``others`` is nearer.

    When a duplicate is deleted, this keeps the true line, also after the merge has joined the two under either id.
    """
    if len(points_m) == 1:
        targets = np.array([build_geometry(neighbor_m).convex_hull.centroid])
        geometries = [build_geometry(line.points).convex_hull.centroid for line in (element, *others)]
        if element.category != CROSSING and len(neighbor_m) > 1:
            targets = shapely.points(interpolate_polyline(neighbor_m[:, :2], project_points(neighbor_m, points_m)))
            geometries = [build_geometry(line.points) for line in (element, *others)]
        is_beside = shapely.distance(targets, geometries[0]) <= MATCH_DISTANCE_M
    else:
        is_beside = measure_offsets_m(sample_line(element.points), neighbor_m) <= MATCH_DISTANCE_M
        if not is_beside.any():
            return is_beside
        targets = shapely.points(interpolate_polyline(neighbor_m[:, :2], project_points(neighbor_m, points_m)))
        geometries = [build_geometry(line.points) for line in (element, *others)]
    distances_m = shapely.distance(targets, np.array(geometries)[:, None])
    tie_break_m = 0.005 if element.id == anchor.id else -0.005
    return is_beside & (distances_m[0] + tie_break_m < distances_m[1:].min(axis=0, initial=np.inf))


def _extract_sections(element: MapElement, mask: Bools) -> list[MapElement]:
    """Return the parts of ``element`` whose samples are in ``mask``, except the short ones."""
    vertex_arcs_m = compute_arc_lengths_m(element.points)
    arcs_m = np.linspace(0.0, vertex_arcs_m[-1], len(mask))
    bounds_m = [arcs_m[run][[0, -1]] for run in find_true_runs(mask)]
    return [
        element.replace_points(interpolate_polyline(element.points, np.unique(vertex_arcs_m.clip(start_m, end_m))))
        for start_m, end_m in bounds_m
        if end_m - start_m >= MIN_SECTION_LENGTH_M
    ]


def apply_element_edits(elements: Iterable[MapElement], edits: Iterable[Edit]) -> list[MapElement]:
    """Return ``elements`` after those of ``edits`` whose target is an element."""
    editor = ElementEditor(elements)
    for edit in edits:
        if edit.target == "element":
            editor.apply_edit(edit)
    return editor.list_elements()
