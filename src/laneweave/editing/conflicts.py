"""Finding the edits that later evidence contradicts. What a person has already overruled is no contradiction."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import shapely

from laneweave.editing.anchors import build_geometry, measure_offsets_m, sample_line
from laneweave.editing.element_edits import ElementEditor
from laneweave.editing.lane_edits import LaneEditor
from laneweave.editing.records import Edit, Feature, get_line_m
from laneweave.editing.tags import ATTRIBUTE_PREFIX, find_tag_changes, is_same_value, list_tags
from laneweave.model import MapElement, MapLane, Trajectory
from laneweave.model.review import Finding, FindingKind
from laneweave.runtime.text import format_count

PASS_DISTANCE_M = 10.0
"""From a drive's path to an edit, within which its detector sees the position."""
MIN_LATER_PASSES = 2
"""For an absence to count as evidence."""
MAX_AGREEING_OFFSET_M = 0.3
SEVERITY = 0.9
LINK_ERROR_SEVERITY = 0.95


def count_passes(edits: Sequence[Edit], trajectories: Iterable[Trajectory]) -> list[int]:
    """Return for each edit the number of ``trajectories`` that come within ``PASS_DISTANCE_M`` of its position."""
    tree = shapely.STRtree([shapely.points(edit.position_m) for edit in edits])
    counts = np.zeros(len(edits), int)
    for trajectory in trajectories if edits else ():
        counts[tree.query(build_geometry(trajectory.site_from_ego[:, :2, 3]), "dwithin", PASS_DISTANCE_M)] += 1
    return counts.tolist()


def find_conflicts(
    edits: Sequence[Edit],
    elements: Iterable[MapElement],
    lanes: Sequence[MapLane],
    trajectories: Iterable[Trajectory],
    link_errors: Mapping[int, str],
) -> list[Finding]:
    """Return a finding for each edit that the evidence contradicts, or whose link cannot be made.

    Args:
        elements, lanes: As they are merged and built, before their own edits.
    """
    checker = _ConflictChecker(list(elements), lanes)
    findings = []
    latest_by_id = {(edit.target, edit.before[0].id): edit for edit in edits if edit.before and edit.kind == "deleted"}
    for edit, pass_count in zip(edits, count_passes(edits, trajectories), strict=True):
        feature = edit.features[0]
        is_obsolete = edit.target != "link" and latest_by_id.get((edit.target, feature.id), edit).id > edit.id
        reason = link_errors.get(edit.id) or checker.describe_conflict(edit, pass_count - edit.pass_count)
        if reason and not is_obsolete:
            is_element = isinstance(feature, MapElement)
            finding = Finding(
                FindingKind.CONTRADICTED_EDIT,
                LINK_ERROR_SEVERITY if edit.id in link_errors else SEVERITY,
                f"edit {edit.id}, {edit.description}: {reason}",
                get_line_m(feature),
                category=getattr(feature, "category", None),
                element_id=feature.id if is_element else None,
                lane_id=None if is_element else feature.id,
            )
            findings.append(finding)
    return findings


class _ConflictChecker:
    def __init__(self, elements: Sequence[MapElement], lanes: Sequence[MapLane]) -> None:
        self._elements = ElementEditor(elements)
        self._lanes = LaneEditor(lanes)
        self._categories = {element.category for element in elements}

    def describe_conflict(self, edit: Edit, later_pass_count: int) -> str | None:
        """Return the evidence against ``edit``, or ``None``."""
        if edit.target == "link":
            return self._describe_link_conflict(edit) if later_pass_count > 0 else None
        verb = "detected" if edit.target == "element" else "used"
        anchor = (edit.before or edit.after)[0]
        matches = self._find_features(anchor, edit)
        later_count = max((match.drives or 0 for match in matches), default=0) - (anchor.drives or 0)
        later_drives = format_count(later_count, "later drive")
        if edit.kind == "added":
            return None if matches else self._describe_absence(edit, later_pass_count)
        if not matches:
            is_supported = edit.kind == "deleted" or not anchor.drives or self._find_features(edit.after[0], edit)
            return None if is_supported or not later_pass_count else "the drives no longer give it, and it is kept"
        if later_count <= 0:
            return None
        if edit.kind == "deleted":
            return f"{later_drives} {verb} it"
        if edit.kind == "reversed":
            is_unchanged = edit.target == "lane" or any(_is_same_direction(match, anchor) for match in matches)
            return f"{later_drives} {verb} it in its old direction" if is_unchanged else None
        if edit.kind == "moved":
            offset_m = _measure_disagreement_m(edit, matches)
            return f"with {later_drives}, the evidence is still {offset_m:.1f} m away" if offset_m else None
        for name, value in find_tag_changes(anchor, edit.after[0]).items():
            observed = list_tags(matches[0]).get(name)
            if observed not in (None, ()) and not is_same_value(observed, value):
                return f"with {later_drives}, the evidence gives {name.replace(ATTRIBUTE_PREFIX, '', 1)}={observed}"
        return None

    def _find_features(self, anchor: Feature, edit: Edit) -> Sequence[Feature]:
        if isinstance(anchor, MapElement):
            return self._elements.find_elements(anchor, edit.neighbors_m)
        indices = self._lanes.find_lanes(anchor, edit.neighbors_m)
        return [self._lanes.graph.lanes[index] for index in indices]

    def _describe_absence(self, edit: Edit, later_pass_count: int) -> str | None:
        feature = edit.after[0]
        if isinstance(feature, MapLane):
            opposed = self._find_features(replace(feature, centerline_m=feature.centerline_m[::-1]), edit)
            is_opposed = later_pass_count > 0 and any(lane.drives for lane in opposed)
            return "drives use it in the opposite direction" if is_opposed else None
        # Absence is evidence only from a detector that reports the category.
        if later_pass_count >= MIN_LATER_PASSES and feature.category in self._categories:
            return f"{later_pass_count} later drives passed it, and the merge has no such element there"
        return None

    def _describe_link_conflict(self, edit: Edit) -> str | None:
        first, second = cast(tuple[MapLane, MapLane], edit.features)
        route = self._lanes.find_link_route(first, second, edit.neighbors_m) if edit.kind == "deleted" else []
        drive_count = min((self._lanes.graph.lanes[index].drives for index in route), default=0)
        later_count = drive_count - min(first.drives, second.drives)
        return f"{format_count(later_count, 'later drive')} took it" if later_count > 0 else None


def _is_same_direction(feature: Feature, anchor: Feature) -> bool:
    offsets_m = measure_offsets_m(sample_line(get_line_m(feature)), get_line_m(anchor), is_directed=True)
    return bool(np.isfinite(offsets_m).any())


def _measure_disagreement_m(edit: Edit, matches: Sequence[Feature]) -> float:
    """Return how far the evidence is from the part of a line that the edit moved, or 0 if they agree."""
    points = shapely.points(sample_line(get_line_m(edit.after[0])).points_m[:, :2])
    is_moved = shapely.distance(points, build_geometry(get_line_m(edit.before[0]))) > MAX_AGREEING_OFFSET_M
    if not is_moved.any():
        return 0.0
    evidence = shapely.geometrycollections([build_geometry(get_line_m(match)) for match in matches])
    offset_m = float(np.median(shapely.distance(points[is_moved], evidence)))
    return offset_m if offset_m > MAX_AGREEING_OFFSET_M else 0.0
