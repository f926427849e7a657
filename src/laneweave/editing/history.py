"""Relations between the edits of one site: which repeat, replace or depend on others."""

from collections.abc import Collection, Sequence

import numpy as np

from laneweave.editing.anchors import BoundsIndex, measure_deviation_m
from laneweave.editing.element_edits import MATCH_DISTANCE_M
from laneweave.editing.lane_geometry import is_opposed
from laneweave.editing.records import IDS_PER_EDIT, Edit, Feature, encode_features, get_line_m

SAME_GEOMETRY_M = 0.05
REDRAWN_DISTANCE_M = 3.0


def select_new_edits(edits: Sequence[Edit], recorded: Sequence[Edit]) -> tuple[list[Edit], list[Edit]]:
    """Compare a file's edits with those ``recorded`` from the same export, such as an earlier save of that file.

    Returns:
        The edits that are not recorded yet, and the recorded ones that these replace: additions that were adjusted
        since, with the edits that depend on them.
    """
    if not edits:
        return [], []
    earlier = [edit for edit in recorded if edit.export_id == edits[0].export_id]
    contents = set(map(_encode_content, edits))
    latest_by_subject = {_get_subject(edit): _encode_content(edit) for edit in earlier}
    new_edits = [edit for edit in edits if latest_by_subject.get(_get_subject(edit)) != _encode_content(edit)]
    additions = [edit for edit in new_edits if edit.kind == "added" and edit.target != "link"]
    index = BoundsIndex(get_line_m(edit.after[0]) for edit in additions)
    replaced_ids = [
        old.id
        for old in earlier
        if old.kind == "added"
        and _encode_content(old) not in contents
        and any(_is_redrawn(old, additions[i]) for i in index.query_nearby(old.position_m[None], REDRAWN_DISTANCE_M))
    ]
    return new_edits, add_dependent_edits(set(replaced_ids), recorded)


def add_dependent_edits(edit_ids: Collection[int], recorded: Sequence[Edit]) -> list[Edit]:
    """Return the edits with ``edit_ids``, and the later edits of what those added, reversed or moved far away."""
    selected: list[Edit] = []
    sources: list[Edit] = []
    for edit in recorded:
        if edit.id in edit_ids or any(_depends_on(edit, source) for source in sources):
            selected.append(edit)
            if _creates_geometry(edit):
                sources.append(edit)
    return selected


def _encode_content(edit: Edit) -> bytes:
    return edit.kind.encode() + encode_features(edit.before) + encode_features(edit.after)


def _get_subject(edit: Edit) -> object:
    """Return a key that is equal for two edits of which the later one overrides the earlier."""
    if edit.target == "link" or not edit.before:
        return _encode_content(edit)
    return edit.target, edit.kind == "retagged", edit.before[0].id


def _is_redrawn(old: Edit, new: Edit) -> bool:
    if old.target != new.target or getattr(old.after[0], "category", None) != getattr(new.after[0], "category", None):
        return False
    return measure_deviation_m(get_line_m(old.after[0]), get_line_m(new.after[0])) <= REDRAWN_DISTANCE_M


def _creates_geometry(edit: Edit) -> bool:
    if edit.kind == "moved":
        return measure_deviation_m(get_line_m(edit.before[0]), get_line_m(edit.after[0])) > MATCH_DISTANCE_M
    return edit.kind in ("added", "reversed")


def _depends_on(edit: Edit, source: Edit) -> bool:
    def is_result(feature: Feature) -> bool:
        if isinstance(feature.id, int) and -feature.id // IDS_PER_EDIT == source.id:
            return True
        if source.target == "link" or type(feature) is not type(source.after[0]):
            return False
        line_m = get_line_m(feature)
        result_m = get_line_m(source.after[0])
        is_near = np.abs(line_m[0, :2] - result_m[0, :2]).max() <= REDRAWN_DISTANCE_M
        return is_near and not is_opposed(line_m, result_m) and measure_deviation_m(line_m, result_m) <= SAME_GEOMETRY_M

    anchors = edit.features if edit.target == "link" else edit.before
    return edit.site == source.site and any(map(is_result, anchors))
