"""Finding the edits in an edited export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast, get_args

import numpy as np
import shapely

from laneweave.editing.anchors import BoundsIndex, build_geometry, measure_deviation_m, project_points
from laneweave.editing.coverage import Footprint, find_absent_columns, flag_uncovered
from laneweave.editing.heights import HeightField
from laneweave.editing.lane_geometry import (
    detach_lane,
    is_opposed,
    list_lines_m,
    replace_lines,
    reverse_lane,
    shift_sides,
)
from laneweave.editing.reconciliation import reconcile_directions
from laneweave.editing.records import Edit, EditKind, EditTarget, Feature, get_line_m
from laneweave.editing.registration import attach_context
from laneweave.editing.tags import apply_tag_changes, find_tag_changes, list_value_names
from laneweave.formats.datasets.map_elements import compute_centerline
from laneweave.geometry.polyline import interpolate_polyline
from laneweave.model import CROSSING, Map, MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.lane import ELEMENT_ID_FIELDS

MIN_MOVE_M = 0.02
"""GDAL and JOSM may round degrees to 7 decimals, which moves a point by up to 8 mm."""
NEIGHBOR_DISTANCE_M = 4.0


class Comparison(NamedTuple):
    """The result of ``compare_maps``."""

    edits: list[Edit]
    """In the order in which to apply them."""
    uncovered_count: int
    """The number of exported elements and lanes that are absent, truncated or without a column, but not by an edit."""
    dropped: dict[str, int]


class _Match(NamedTuple):
    """One exported feature."""

    original: Feature
    exported: Feature
    parts: list[int]
    """The indices of the edited file's features with its id, the most similar first."""


def compare_maps(original: Map, exported: Map, edited: Map, *, is_whole: bool = False) -> Comparison:
    """Return how ``edited`` differs from ``exported``, as edits of ``original``. All three are in one frame.

    Args:
        exported: ``original`` as it reads back from the file's format, so that what a format changes is no edit.
        is_whole: Whether everything that ``edited`` lacks was deleted. Otherwise it may cover only a part.
    """
    exported = reconcile_directions(exported)
    edited = HeightField(exported).restore_heights(reconcile_directions(edited))
    element_matches = _match_by_id(original.elements, exported.elements, edited.elements)
    lane_matches = _match_by_id(original.lanes, exported.lanes, edited.lanes)
    is_uncovered = np.zeros(len(element_matches) + len(lane_matches), bool)
    if not is_whole:
        footprints = [_build_footprint(match, edited.elements) for match in element_matches]
        is_uncovered = flag_uncovered(footprints + [_build_footprint(match, edited.lanes) for match in lane_matches])
    is_element_uncovered, is_lane_uncovered = np.split(is_uncovered, [len(element_matches)])

    elements = _FeatureComparison("element", element_matches, edited.elements, is_element_uncovered.tolist(), is_whole)
    lanes = _FeatureComparison("lane", lane_matches, edited.lanes, is_lane_uncovered.tolist(), is_whole)
    edits = [*elements.list_edits(), *lanes.list_edits()]
    if "successors" not in lanes.absent_columns:
        edits += _iterate_link_edits(lanes, exported.lanes, edited.lanes)
    uncovered_count = int(is_uncovered.sum()) + elements.incomplete_count + lanes.incomplete_count
    return Comparison(attach_context(edits, original.elements), uncovered_count, dict(edited.dropped))


def _match_by_id(originals: Sequence[Feature], exported: Sequence[Feature], edited: Sequence[Feature]) -> list[_Match]:
    # Ids are compared as text, because one that is not a number turns the whole column into text.
    original_by_id = {str(feature.id): feature for feature in originals}
    indices_by_id = defaultdict(list)
    for index, feature in enumerate(edited):
        indices_by_id[str(feature.id)].append(index)
    matches = []
    for feature in exported:
        parts = indices_by_id.pop(str(feature.id), [])
        if len(parts) > 1:  # An editor gives the same id to a copy, and to both halves of a line that it splits.
            deviations_m = [measure_deviation_m(get_line_m(feature), get_line_m(edited[i])) for i in parts]
            parts = [parts[rank] for rank in np.argsort(deviations_m, kind="stable")]
        matches.append(_Match(original_by_id[str(feature.id)], feature, parts))
    return matches


def _build_footprint(match: _Match, edited: Sequence[Feature]) -> Footprint:
    def build_shape(feature: Feature) -> shapely.Geometry:
        if isinstance(feature, MapLane):
            return shapely.multilinestrings([build_geometry(line_m) for line_m in list_lines_m(feature)])
        geometry = build_geometry(feature.points)
        return geometry.convex_hull if feature.category == CROSSING else geometry

    shapes = [build_shape(edited[index]) for index in match.parts]
    shape = shapely.union_all(shapes) if len(shapes) > 1 else next(iter(shapes), None)
    group = match.exported.category if isinstance(match.exported, MapElement) else ""
    return Footprint(group, build_shape(match.exported), shape)


class _FeatureComparison:
    """The edits of all elements, or of all lanes."""

    def __init__(
        self,
        target: EditTarget,
        matches: Sequence[_Match],
        edited: Sequence[Feature],
        is_uncovered: Sequence[bool],
        is_whole: bool,
    ) -> None:
        self.matches = matches
        self.results: dict[int, Feature] = {}
        """By index in the edited file, the feature with the geometry that the edits give it."""
        self.reversed_indices: set[int] = set()
        value_names = [list_value_names(match.exported) if match.parts else set() for match in matches]
        self.absent_columns = set() if is_whole else find_absent_columns(value_names, map(list_value_names, edited))
        self.incomplete_count = sum(
            bool(names & self.absent_columns) and not is_outside
            for names, is_outside in zip(value_names, is_uncovered, strict=True)
        )
        self._target = target
        self._edits: list[Edit] = []
        self._unmoved: list[Feature] = []
        added_indices = set(range(len(edited)))
        for match, is_outside in zip(matches, is_uncovered, strict=True):
            added_indices.difference_update(match.parts if is_outside else match.parts[:1])
            original = _detach_feature(match.original)
            if match.parts:
                self._compare_feature(original, match, edited[match.parts[0]], is_outside)
            elif is_outside:
                self._unmoved.append(original)
            else:
                self._edits.append(Edit("deleted", target, (original,)))
        for index in sorted(added_indices):
            self.results[index] = _clear_evidence(edited[index])
            self._edits.append(Edit("added", target, after=(self.results[index],)))
        self._index = BoundsIndex(map(get_line_m, self._unmoved))

    def list_edits(self) -> list[Edit]:
        edits = sorted(self._edits, key=lambda edit: get_args(EditKind).index(edit.kind))
        return list(map(self.attach_neighbors, edits))

    def attach_neighbors(self, edit: Edit) -> Edit:
        """Return ``edit`` with the unmoved features of the same category that come close to it."""
        features = (*edit.before, *edit.after)
        ids = {str(feature.id) for feature in (features if edit.target == "link" else edit.before)}
        categories = {getattr(feature, "category", None) for feature in features}
        neighbors_m = {}
        for line_m in map(get_line_m, features):
            for index in self._index.query_nearby(line_m, NEIGHBOR_DISTANCE_M):
                other = self._unmoved[index]
                is_neighbor = str(other.id) not in ids and getattr(other, "category", None) in categories
                if is_neighbor and build_geometry(line_m).dwithin(
                    build_geometry(get_line_m(other)), NEIGHBOR_DISTANCE_M
                ):
                    neighbors_m[index] = get_line_m(other)
        return replace(edit, neighbors_m=tuple(neighbors_m.values()))

    def _compare_feature(self, original: Feature, match: _Match, edited: Feature, is_truncated: bool) -> None:
        exported = match.exported
        result = original
        is_directed = not isinstance(original, MapElement) or original.is_directed
        is_reversed = is_directed and not is_truncated and is_opposed(get_line_m(exported), get_line_m(edited))
        if is_reversed:
            self.reversed_indices.add(match.parts[0])
            exported = _reverse_feature(exported)
            result = _clear_evidence(_reverse_feature(original), original.id)
        if not is_truncated:
            result = _move_feature(result, exported, edited)
        if result is original:
            self._unmoved.append(original)
        else:
            self._edits.append(Edit("reversed" if is_reversed else "moved", self._target, (original,), (result,)))
        self.results[match.parts[0]] = result
        changes = find_tag_changes(exported, edited)
        if changes := {name: value for name, value in changes.items() if name not in self.absent_columns}:
            retagged = apply_tag_changes(result, changes)
            if find_tag_changes(result, retagged):
                self._edits.append(Edit("retagged", self._target, (result,), (retagged,)))


def _detach_feature(feature: Feature) -> Feature:
    return detach_lane(feature) if isinstance(feature, MapLane) else feature


def _reverse_feature(feature: Feature) -> Feature:
    return reverse_lane(feature) if isinstance(feature, MapLane) else feature.replace_points(feature.points[::-1])


def _clear_evidence(feature: Feature, id_: int | str | None = None) -> Feature:
    """Return ``feature`` without the evidence and the references that it was copied with, and with the id ``id_``."""
    if isinstance(feature, MapElement):
        return replace(feature, id=id_, score=1.0, frames=None, drives=None, uncertainty_m=None)
    lane = apply_tag_changes(detach_lane(feature), dict.fromkeys(ELEMENT_ID_FIELDS if id_ is not None else (), ()))
    return replace(lane, id=id_, drives=0, confidence=1.0)


def _move_feature(original: Feature, exported: Feature, edited: Feature) -> Feature:
    """Return ``original`` with the geometry of ``edited``, or the same object if that is unchanged."""
    if isinstance(original, MapElement):
        points_m = get_line_m(edited)
        return original.replace_points(points_m) if _is_moved(get_line_m(exported), points_m) else original
    new_lines_m = list_lines_m(cast(MapLane, edited))
    is_center_moved, *is_side_moved = map(_is_moved, list_lines_m(cast(MapLane, exported)), new_lines_m, strict=True)
    if not any(is_side_moved):
        return shift_sides(original, new_lines_m[0]) if is_center_moved else original
    left_m, right_m = (
        new_m if is_moved else old_m
        for old_m, new_m, is_moved in zip(list_lines_m(original)[1:], new_lines_m[1:], is_side_moved, strict=True)
    )
    centerline_m = new_lines_m[0] if is_center_moved else compute_centerline(left_m, right_m).round(3)
    return replace_lines(original, centerline_m, left_m, right_m)


def _is_moved(old_m: Floats, new_m: Floats) -> bool:
    if old_m.shape == new_m.shape and np.linalg.norm(old_m - new_m, axis=1).max() <= MIN_MOVE_M:
        return False
    if measure_deviation_m(old_m, new_m) > MIN_MOVE_M:
        return True
    if not old_m.shape[1] == new_m.shape[1] == 3:
        return False
    return bool(np.abs(interpolate_polyline(old_m, project_points(old_m, new_m)) - new_m)[:, 2].max() > MIN_MOVE_M)


def _iterate_link_edits(
    lanes: _FeatureComparison, exported: Sequence[MapLane], edited: Sequence[MapLane]
) -> Iterator[Edit]:
    """Yield the deleted and added links between lanes of the edited file. A reversed lane has only new links."""
    new_by_old = {
        old: match.parts[0]
        for old, match in enumerate(lanes.matches)
        if match.parts and match.parts[0] not in lanes.reversed_indices
    }
    old_links = {
        (new_source, new_by_old[target])
        for source, new_source in new_by_old.items()
        for target in exported[source].successors
        if target in new_by_old
    }
    new_links = {(source, target) for source, lane in enumerate(edited) for target in lane.successors}
    for source, target in sorted(old_links - new_links):
        yield lanes.attach_neighbors(Edit("deleted", "link", (lanes.results[source], lanes.results[target])))
    for source, target in sorted(new_links - old_links):
        yield lanes.attach_neighbors(Edit("added", "link", after=(lanes.results[source], lanes.results[target])))
