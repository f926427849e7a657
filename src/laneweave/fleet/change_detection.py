"""Change detection: finding the sections where the newest passes consistently contradict the older ones.

A change is confirmed only if the passes are independent, their detectors report the category, and they match the
unchanged lines around it. Otherwise it is suspected.
"""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.association.pipeline import Evidence
from laneweave.fleet.change_points import (
    ABSENT_RATIO,
    ADDED,
    MIN_DIVIDER_SHIFT_M,
    MIN_NEW_OCCASIONS,
    MIN_OLD_PASSES,
    MIN_OTHER_SHIFT_M,
    MOVED,
    REMOVED,
    STABLE_RATIO,
    find_change_points,
)
from laneweave.fleet.crossing_coverage import find_clipped_misses, orient_crossings_along_road
from laneweave.fleet.history import CLUSTER_RADIUS_M, cluster_points
from laneweave.fleet.pass_evidence import measure_passes
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID
from laneweave.model.map import ChangeKind, Revision

QUERY_VERTEX_STRIDE = 2
MIN_CLUSTER_SIZE = 4
KINDS: tuple[ChangeKind, ...] = ("added", "removed", "moved")
"""Indexed by the ``kind`` of a change point."""
PASS_DURATION_NS = 120 * 10**9
"""Frames up to this long before ``since_ns`` are taken to belong to the first new pass."""

CONTEXT_RADIUS_M = 30.0
MIN_BOUNDARY_AGREEMENT = 0.25
MIN_DIVIDER_AGREEMENT = 0.85
"""A pass is aligned if it matches either fraction of the old lines. One that is a lane off matches many dividers."""
MIN_AGREEMENT_WITHOUT_BOUNDARIES = 0.25
MIN_CONTEXT_SIZE = 8
MAX_PARALLEL_ANGLE_RAD = 0.6
MAX_OLD_PASSES_PER_NEW = 3
"""With more, the ordinary vote already retains the old state of a suspected change."""


class Doubt(StrEnum):
    """Why a change is only suspected."""

    FEW_OCCASIONS = "too few passes on different days"
    UNPROVEN_CATEGORY = "the newer drives report this category nowhere"
    NO_AGREEMENT = "the newer passes do not match the lines around it either"


class Change(NamedTuple):
    """A confirmed or suspected change, with what is needed to patch the map."""

    revision: Revision
    directions: Floats
    """(N, 2) unit tangents at its positions."""
    heights_m: Floats
    """(N,), NaN without heights."""
    needs_patch: bool
    """Whether to merge the section again: from the newer frames if it is confirmed, or else from the older ones."""


def detect_changes(subsets: Sequence[DriveSubset], evidence: Evidence) -> list[Change]:
    """Test every candidate line of ``evidence``, and cluster the changed query points into sections."""
    return list(_ChangeDetector(subsets, evidence).iterate_changes())


class _ChangeDetector:
    """Holds Q query points along the candidate lines, with the passes and the change point of each."""

    def __init__(self, subsets: Sequence[DriveSubset], evidence: Evidence) -> None:
        observations, (lines, vertices), _ = evidence
        indices_in_line = np.arange(len(vertices)) - lines["first"][vertices["line"]]
        self._queries = vertices.take(np.flatnonzero(indices_in_line % QUERY_VERTEX_STRIDE == 0))
        self._positions_m = np.column_stack((self._queries["x"], self._queries["y"])) + observations.origin_m
        self._tree = KDTree(self._positions_m)
        self._categories = observations.categories
        self._category_ids = lines["category"][self._queries["line"]]

        visibility_queries = orient_crossings_along_road(self._queries, self._category_ids)
        passes = measure_passes(subsets, observations, self._queries, self._category_ids, visibility_queries)
        frames = observations.visibility.frames
        passes = passes[~find_clipped_misses(passes, self._queries, self._category_ids, frames)]
        reports_category = observations.visibility.reports_category
        pass_category_ids = self._category_ids[passes["query"]]
        is_proven = reports_category[passes["drive"], pass_category_ids]
        self._passes = passes[is_proven]
        self._pass_offsets = np.searchsorted(self._passes["query"], np.arange(len(self._queries) + 1))
        self._change_points = find_change_points(self._passes, self._category_ids)
        self._is_unproven = np.zeros(len(self._queries), bool)
        # A drive with boundaries may lack dividers or crossings only because its route has none.
        is_possible = (pass_category_ids <= CROSSING_ID) & reports_category[passes["drive"], BOUNDARY_ID]
        if (is_possible & ~is_proven).any():
            self._include_unproven_passes(passes[is_possible | is_proven])

    def iterate_changes(self) -> Iterator[Change]:
        is_tested = self._change_points["new_count"] > 0
        for indices in self._cluster_queries(self._change_points["is_confirmed"]):
            yield self._build_change(indices, None)
            nearby = self._find_queries_near(indices, CLUSTER_RADIUS_M)
            is_tested[nearby[self._category_ids[nearby] == self._category_ids[indices[0]]]] = False
        for indices in self._cluster_queries(is_tested):
            is_unproven = self._is_unproven[indices].mean() > 0.5
            yield self._build_change(indices, Doubt.UNPROVEN_CATEGORY if is_unproven else Doubt.FEW_OCCASIONS)

    def _include_unproven_passes(self, passes: Records) -> None:
        """Repeat the test with drives that lack a category. They can confirm an addition, but not a removal."""
        change_points = find_change_points(passes, self._category_ids)
        is_new = change_points["is_confirmed"] & ~self._change_points["is_confirmed"]
        self._is_unproven = is_new & (change_points["kind"] != ADDED)
        change_points["is_confirmed"][self._is_unproven] = False
        self._change_points[is_new] = change_points[is_new]

    def _cluster_queries(self, mask: Bools) -> list[Ints]:
        indices = np.flatnonzero(mask)
        clusters = cluster_points(self._positions_m[indices], self._category_ids[indices])
        return [indices[cluster] for cluster in clusters if len(cluster) >= MIN_CLUSTER_SIZE]

    def _find_queries_near(self, indices: Ints, radius_m: float) -> Ints:
        return np.unique(np.concatenate(self._tree.query_ball_point(self._positions_m[indices], radius_m)))

    def _build_change(self, indices: Ints, doubt: Doubt | None) -> Change:
        change_points = self._change_points[indices]
        median = np.sort(change_points, order="since_ns")[len(indices) // 2]
        kind = int(np.bincount(change_points["kind"]).argmax())
        since_ns = int(median["since_ns"])
        needs_patch = doubt is None or (doubt == Doubt.FEW_OCCASIONS and _could_outvote_old_passes(median, kind))
        if needs_patch and not self._are_new_passes_aligned(indices, since_ns):
            doubt = Doubt.NO_AGREEMENT
            needs_patch = median["old_count"] > median["new_count"] and _could_outvote_old_passes(median, MOVED)
        category = self._categories[self._category_ids[indices[0]]]
        revision = Revision(category, since_ns, self._positions_m[indices], KINDS[kind], doubt.value if doubt else None)
        queries = self._queries[indices]
        return Change(revision, np.column_stack((queries["dx"], queries["dy"])), queries["z"], bool(needs_patch))

    def _are_new_passes_aligned(self, indices: Ints, since_ns: int) -> bool:
        """Return whether enough of the new passes at the queries ``indices`` match the old lines around them.

        The other parallel lines are also tested separately, as only they show a pose error across the changed line.
        """
        section_passes = self._get_passes(indices)
        drives = np.unique(section_passes["drive"][section_passes["first_ns"] >= since_ns - PASS_DURATION_NS])
        # A crossing that moved is a removal and an addition, and neither may count against the other.
        is_excluded = self._change_points["is_confirmed"] & (self._category_ids == CROSSING_ID)
        is_excluded[indices] = True
        context = self._find_queries_near(indices[::MIN_CLUSTER_SIZE], CONTEXT_RADIUS_M)
        passes = self._get_passes(context)
        is_new = passes["first_ns"] >= since_ns - PASS_DURATION_NS
        category_ids = self._category_ids[passes["query"]]
        is_stable, is_match = _compare_with_old_passes(passes, ~is_new, category_ids)
        # Squaring a tangent doubles its angle, so that opposite directions are equal.
        axes = (self._queries["dx"] + 1j * self._queries["dy"]) ** 2
        is_parallel = np.abs(np.angle(axes[passes["query"]] * axes[indices].sum().conj())) < 2 * MAX_PARALLEL_ANGLE_RAD
        is_parallel &= ~is_excluded[passes["query"]]
        aligned_count = 0
        for drive in drives:
            mask = is_new & is_stable & (passes["drive"] == drive)
            aligned_count += all(_is_aligned(is_match[rows], category_ids[rows]) for rows in (mask, mask & is_parallel))
        return aligned_count >= min(MIN_NEW_OCCASIONS, len(drives))

    def _get_passes(self, indices: Ints) -> Records:
        rows = (np.arange(self._pass_offsets[index], self._pass_offsets[index + 1]) for index in indices)
        return self._passes[np.concatenate([np.empty(0, np.int64), *rows])]


def _could_outvote_old_passes(change_point: Records, kind: int) -> bool:
    """Return whether an unconfirmed change has many new passes, although the old ones have more occasions."""
    min_old_occasions = MIN_OLD_PASSES if kind == REMOVED else MIN_NEW_OCCASIONS
    return bool(
        change_point["old_occasions"] >= max(min_old_occasions, change_point["new_occasions"] + 1)
        and change_point["old_count"] <= MAX_OLD_PASSES_PER_NEW * change_point["new_count"]
    )


def _compare_with_old_passes(passes: Records, is_old: Bools, category_ids: Ints) -> tuple[Bools, Bools]:
    """Return, for each row of ``passes``, whether the old passes saw a stable line there, and whether it matches."""
    _, query_indices = np.unique(passes["query"], return_inverse=True)
    old_ratios = is_old * passes["ratio"]
    old_counts, ratio_sums, lateral_sums_m = (
        np.bincount(query_indices, values)[query_indices]
        for values in (is_old, old_ratios, old_ratios * passes["lateral_m"])
    )
    shifts_m = np.abs(passes["lateral_m"] - lateral_sums_m / (ratio_sums + 1e-9))
    max_shifts_m = np.where(category_ids == DIVIDER_ID, MIN_DIVIDER_SHIFT_M, MIN_OTHER_SHIFT_M)
    return ratio_sums > STABLE_RATIO * old_counts, (passes["ratio"] > 2 * ABSENT_RATIO) & (shifts_m < max_shifts_m)


def _is_aligned(is_match: Bools, category_ids: Ints) -> bool:
    """Judge one pass by its matches with stable old lines. With too few of those, nothing speaks against it."""
    boundary_matches = is_match[category_ids == BOUNDARY_ID]
    divider_matches = is_match[category_ids == DIVIDER_ID]
    if len(boundary_matches) < MIN_CONTEXT_SIZE:
        return len(is_match) < MIN_CONTEXT_SIZE or bool(is_match.mean() >= MIN_AGREEMENT_WITHOUT_BOUNDARIES)
    matches_dividers = len(divider_matches) >= MIN_CONTEXT_SIZE and divider_matches.mean() >= MIN_DIVIDER_AGREEMENT
    return bool(matches_dividers or boundary_matches.mean() >= MIN_BOUNDARY_AGREEMENT)
