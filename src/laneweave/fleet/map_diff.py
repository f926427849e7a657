"""Geometric comparison of two maps of one site: what was added, removed and moved."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_closing
from scipy.spatial import KDTree

from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.geometry.polyline import compute_arc_lengths_m, find_true_runs, resample_by_spacing
from laneweave.model import CROSSING, Map, MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import build_category_table
from laneweave.model.drop_reasons import DropReason
from laneweave.model.map import ChangeKind, Revision

UNCHANGED_DISTANCE_M = 0.5
MAX_SHIFT_M = 2.5
MIN_SECTION_LENGTH_M = 8.0
"""The shortest part of a line that is reported, since merges differ in where they end a line."""
WHOLE_LINE_FRACTION = 0.9
WHOLE_CROSSING_FRACTION = 0.6
"""An element with this fraction of changed samples is reported as a whole."""
UNMAPPED_DISTANCE_M = 20.0
CONFIDENT_SCORE = 0.9
CONFIDENT_LENGTH_M = 40.0
SPURIOUS_SUPPORT_RATIO = 3.0
"""A crossing with this many times fewer frames per drive than its successor is taken for a false detection."""


@dataclass(frozen=True, eq=False)
class Difference:
    """A changed element or section of one. ``points`` lie on the new map, or on the old one for a removal."""

    kind: ChangeKind
    category: str
    points: Floats
    length_m: float
    score: float
    old_id: int | str | None = None
    new_id: int | str | None = None
    shift_m: float | None = None
    old_points: Floats | None = None
    """For a move, the matching points on the old map."""


VisibilityTest = Callable[[MapSamples], Bools]
"""Returns which samples were observed."""


class _Section(NamedTuple):
    """Consecutive samples of one element."""

    element: MapElement
    sample_indices: Ints
    points_m: Floats

    def to_difference(
        self, kind: ChangeKind, old: MapElement | None, new: MapElement | None, shift_m: float | None = None
    ) -> Difference:
        return Difference(
            kind,
            self.element.category,
            self.points_m,
            length_m=round(float(compute_arc_lengths_m(self.points_m)[-1]), 1),
            score=max(self.element.score, old.score if old and new else 0.0),
            old_id=old.id if old else None,
            new_id=new.id if new else None,
            shift_m=shift_m,
        )


def _iterate_sections(samples: MapSamples, changed_mask: Bools) -> Iterator[_Section]:
    """Yield each mostly changed element as a whole, and the long changed runs of other lines."""
    for index in np.unique(samples.get_element_indices(np.flatnonzero(changed_mask))).tolist():
        element = samples.elements[index]
        rows = samples.get_rows(index)
        is_changed = changed_mask[rows] | binary_closing(changed_mask[rows], np.ones(5))
        is_crossing = element.category == CROSSING
        if is_changed.mean() >= (WHOLE_CROSSING_FRACTION if is_crossing else WHOLE_LINE_FRACTION):
            runs = [slice(None)]
        else:
            runs = [] if is_crossing else find_true_runs(is_changed, round(MIN_SECTION_LENGTH_M / SAMPLE_SPACING_M))
        for run in runs:
            yield _Section(element, rows[run], samples.points_m[rows[run], : element.points.shape[1]].round(3))


def compare_maps(
    old: Map, new: Map, *, unconfirmed: bool = False, is_observed: VisibilityTest | None = None
) -> tuple[list[Difference], dict[str, int]]:
    """Return the differences between two maps in one frame, longest first, and the count of those dropped.

    Two merges of nearly the same passes disagree on many low-confidence lines. So if the history of ``new`` continues
    that of ``old``, only confirmed differences are returned, unless ``unconfirmed`` is set. With ``is_observed``, only
    the lines that it accepts are compared.
    """
    old.check_length("the old map")
    new.check_length("the new map")
    differences, unobserved_count = _compare_elements(list(old.elements), list(new.elements), is_observed)
    differences.sort(key=lambda difference: -difference.length_m)
    dropped = Counter[str]({DropReason.UNOBSERVED_DIFFERENCES: unobserved_count})
    if (
        not unconfirmed
        and old.site == new.site
        and old.history
        and new.history
        and new.history.is_continuation_of(old.history)
    ):
        confirmed = _select_confirmed(differences, old, new.history.revisions)
        dropped[DropReason.UNCONFIRMED_DIFFERENCES] = len(differences) - len(confirmed)
        differences = confirmed
    return differences, dict(+dropped)


def _select_confirmed(differences: Sequence[Difference], old: Map, revisions: Sequence[Revision]) -> list[Difference]:
    """Keep differences that lie along a revision, are of an unmapped category or area, or are long and confident."""
    revised_positions_m = defaultdict(list)
    for revision in revisions:
        if revision.kind != "relabeled":
            revised_positions_m[revision.category].append(revision.positions_m)
    revision_trees = {category: KDTree(np.vstack(arrays)) for category, arrays in revised_positions_m.items()}
    old_categories = {element.category for element in old.elements}
    old_lines_m = (resample_by_spacing(element.points[:, :2], 5.0) for element in old.elements)
    old_tree = KDTree(np.vstack([np.empty((0, 2)), *old_lines_m]))

    def is_confirmed(difference: Difference) -> bool:
        points_m = difference.points[:, :2]
        revision_tree = revision_trees.get(difference.category)
        return (
            (revision_tree is not None and (revision_tree.query(points_m)[0] < MAX_SHIFT_M).mean() > 0.3)
            or difference.category not in old_categories
            or old_tree.query(points_m)[0].max() > UNMAPPED_DISTANCE_M
            or (difference.score >= CONFIDENT_SCORE and difference.length_m >= CONFIDENT_LENGTH_M)
        )

    return list(filter(is_confirmed, differences))


def _is_spurious_predecessor(old: MapElement, new: MapElement) -> bool:
    """Return whether ``old`` was detected too rarely to be the crossing ``new`` at an earlier position.

    The frame counts of other lines depend on their lengths, and are not comparable.
    """
    if new.category != CROSSING or not (old.frames and old.drives and new.frames and new.drives):
        return False
    return SPURIOUS_SUPPORT_RATIO * old.frames / old.drives <= new.frames / new.drives


def _compare_elements(
    old_elements: Sequence[MapElement], new_elements: Sequence[MapElement], is_observed: VisibilityTest | None
) -> tuple[list[Difference], int]:
    """Compare geometry only, so that ids and the division of lines into elements do not matter.

    Returns:
        The differences, and the number of those that ``is_observed`` excludes.
    """
    categories = build_category_table(element.category for element in (*old_elements, *new_elements))
    old = MapSamples.from_elements(old_elements, categories)
    new = MapSamples.from_elements(new_elements, categories)
    is_only_in_old = old.find_unmatched(new, UNCHANGED_DISTANCE_M)
    is_only_in_new = new.find_unmatched(old, UNCHANGED_DISTANCE_M)
    shifts_m, old_matches = new.match_samples(old, MAX_SHIFT_M, is_only_in_old)
    is_removed = is_only_in_old & old.find_unmatched(new, MAX_SHIFT_M, is_only_in_new)
    unobserved_count = 0
    if is_observed is not None:
        for samples, changed_mask in ((old, is_removed), (new, is_only_in_new)):
            observed_mask = is_observed(samples)
            unobserved_count += sum(1 for _ in _iterate_sections(samples, changed_mask & ~observed_mask))
            changed_mask &= observed_mask

    differences = []
    for section in _iterate_sections(new, is_only_in_new):
        is_moved = np.isfinite(shifts_m[section.sample_indices])
        if is_moved.mean() < 0.5:
            differences.append(section.to_difference("added", None, section.element))
            continue
        moved = section.sample_indices[is_moved]
        old_index = int(np.bincount(old.get_element_indices(old_matches[moved])).argmax())
        old_element = old_elements[old_index]
        if _is_spurious_predecessor(old_element, section.element):
            differences.append(section.to_difference("added", None, section.element))
            old_rows = old.get_rows(old_index)
            is_removed[old_rows] |= is_only_in_old[old_rows]
            continue
        shift_m = round(float(np.median(shifts_m[moved])), 2)
        old_points_m = old.points_m[old_matches[moved], : old_element.points.shape[1]].round(3)
        difference = section.to_difference("moved", old_element, section.element, shift_m)
        differences.append(replace(difference, old_points=old_points_m))
    for section in _iterate_sections(old, is_removed):
        differences.append(section.to_difference("removed", section.element, None))
    return differences, unobserved_count
