"""The merge of point elements: cluster the detections, and keep the clusters that the frames in range confirm."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.detection_range import PointRange
from laneweave.association.drive_subset import NO_CALENDAR_TIME, DriveSubset, GridOrigin
from laneweave.association.points import cluster_point_detections, collect_point_detections, compute_center_m
from laneweave.association.visibility import build_frame_views
from laneweave.engines.annotation import sum_attribute_weights
from laneweave.engines.base import MergeResult
from laneweave.fleet.attribute_changes import PassVote, find_first_new_vote
from laneweave.fleet.pass_evidence import get_usable_times_ns
from laneweave.geometry.jit import Records
from laneweave.model import MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.attributes import Attributes
from laneweave.model.drop_reasons import DropReason
from laneweave.model.map import ChangeKind, Revision

MIN_SUPPORT_RATIO = 0.25
PRIOR_FRAME_COUNT = 1.0
"""Added to the frames in range, so that a few detections at the edge of the range do not score like many."""
MIN_PASS_WEIGHT = 2.0
"""The effective number of frames in range with which a pass votes on a change."""
MIN_HEADING_COSINE = 0.7
"""A sign is detected only from its front, so frames with another heading do not count against it."""
MIN_HEADING_CONSISTENCY = 0.7
"""The length of the mean unit heading, below which a point has no ``heading_rad``."""
ROAD_HEIGHT_RANGE_M = (-3.0, 9.0)
"""Of a point above the road that it belongs to."""
SINGLE_DETECTION_ERROR_M = 0.4
_NO_RANGE = PointRange((), 0.0, (0.0, 0.0, 0.0))


def add_point_elements(result: MergeResult, subsets: Sequence[DriveSubset], grid_origin: GridOrigin) -> MergeResult:
    """Return ``result`` with the point elements of the aligned ``subsets``, of which at least one has some."""
    merger = _PointMerger(subsets, np.array(grid_origin.corner_m))
    elements = list(result.elements)
    dropped_m = [np.empty((0, 2))]
    for cluster in cluster_point_detections(merger.detections.records):
        members = merger.detections.records[cluster]
        if element := merger.build_element(members):
            elements.append(element)
        else:
            dropped_m.append(merger.positions_m[members["frame"]])
    elements.sort(key=lambda element: -element.score)
    return MergeResult(
        [replace(element, id=index) for index, element in enumerate(elements)],
        result.dropped_positions_m | {DropReason.UNCONFIRMED_POINTS: np.vstack(dropped_m)},
        [*result.revisions, *merger.revisions],
    )


class _PointMerger:
    """Holds the frames and point detections of all drives, and collects the changes that it finds."""

    def __init__(self, subsets: Sequence[DriveSubset], origin_m: Floats) -> None:
        self._frames = np.concatenate(
            [
                build_frame_views(s.drive, index, s.statistics.window, origin_m, s.statistics.has_heights, True)
                for index, s in enumerate(subsets)
            ]
        )
        self._headings = self._frames["cos"] + 1j * self._frames["sin"]
        self._times_ns = np.concatenate([get_usable_times_ns(subset) for subset in subsets])
        self._has_heights = any(subset.statistics.has_heights for subset in subsets)
        self.positions_m = np.vstack([subset.positions_m for subset in subsets])
        self.detections = collect_point_detections(subsets, self._frames["weight"])
        self.revisions: list[Revision] = []
        ranges = [subset.detection_range.points or _NO_RANGE for subset in subsets]
        self._bounds_m = np.array([range_.bounds_m for range_ in ranges])
        self._reports_category = np.array(
            [[name in range_.categories for name in self.detections.categories] for range_ in ranges]
        )
        self._radius_m = float(np.linalg.norm(self._bounds_m, axis=1).max())
        self._tree = KDTree(self.positions_m)

    def build_element(self, members: Records) -> MapElement | None:
        """Return the element of a cluster, or ``None`` if the frames in range do not confirm it."""
        center_m = compute_center_m(members)
        category = self.detections.categories[members["category"][0]]
        if len(members) == 1 and not self._is_isolated(members["frame"][0]):
            return None
        frame_ids = self._find_frames_in_range(members, center_m)
        support = np.zeros(len(frame_ids))
        support[np.searchsorted(frame_ids, members["frame"])] = members["confidence"]
        weights = self._frames["weight"][frame_ids]
        if change := find_first_new_vote(self._vote_on_presence(frame_ids, support)):
            self._record_change(category, change, center_m, "added" if change.value else "removed")
            weights = weights * (self._times_ns[frame_ids] >= change.first_ns)
        support_ratio = support @ weights / (weights.sum() + PRIOR_FRAME_COUNT)
        if support_ratio < MIN_SUPPORT_RATIO:
            return None
        sample_size = members["weight"].sum() ** 2 / (members["weight"] ** 2).sum()
        squared_errors_m2 = ((members["position_m"] - center_m)[:, :2] ** 2).mean(axis=1)
        variance_m2 = np.average(squared_errors_m2, weights=members["weight"]) + SINGLE_DETECTION_ERROR_M**2
        heading = np.average(self._headings[members["frame"]], weights=self._frames["weight"][members["frame"]])
        return MapElement(
            category,
            np.nan_to_num(center_m)[None, : 3 if self._has_heights else 2],
            round(float(support_ratio), 4),
            self._vote_on_attributes(members, category, center_m),
            frames=len(members),
            drives=len(set(self._frames["drive"][members["frame"]].tolist())),
            uncertainty_m=round(float(np.sqrt(variance_m2 / sample_size)), 3),
            heading_rad=round(float(np.angle(heading)), 3) if abs(heading) >= MIN_HEADING_CONSISTENCY else None,
        )

    def _is_isolated(self, frame_id: int) -> bool:
        """Return whether no other frame is near enough to confirm a detection of this one."""
        distances_m, _ = self._tree.query(self.positions_m[frame_id], k=2)
        return bool(distances_m[1] > self._radius_m)

    def _find_frames_in_range(self, members: Records, center_m: Floats) -> Ints:
        """Return the ascending ids of the frames that detected a cluster, or whose detector could have."""
        frame_ids = np.array(self._tree.query_ball_point(center_m[:2], self._radius_m), np.int64)
        drive_ids = self._frames["drive"][frame_ids]
        headings = self._headings[frame_ids]
        ego_m = (center_m[:2] - self.positions_m[frame_ids]) @ (1, 1j) / headings
        x_min_m, x_max_m, lateral_m = self._bounds_m[drive_ids].T
        is_in_range = (x_min_m < ego_m.real) & (ego_m.real < x_max_m) & (abs(ego_m.imag) < lateral_m)
        is_in_range &= self._reports_category[drive_ids, members["category"][0]]
        is_in_range &= (headings / self._headings[members["frame"][0]]).real > MIN_HEADING_COSINE
        heights_m = center_m[2] - self._frames["z"][frame_ids]
        is_in_range &= ~((heights_m < ROAD_HEIGHT_RANGE_M[0]) | (heights_m > ROAD_HEIGHT_RANGE_M[1]))
        return np.union1d(frame_ids[is_in_range], members["frame"])

    def _list_passes(self, frame_ids: Ints) -> list[tuple[int, Ints]]:
        """Return for each dated drive among ``frame_ids`` its first time, and its indices into them."""
        times_ns = self._times_ns[frame_ids]
        drive_ids = np.where(times_ns == NO_CALENDAR_TIME, -1, self._frames["drive"][frame_ids])
        passes = (np.flatnonzero(drive_ids == drive_id) for drive_id in np.unique(drive_ids[drive_ids >= 0]))
        return [(int(times_ns[rows].min()), rows) for rows in passes]

    def _vote_on_presence(self, frame_ids: Ints, support: Floats) -> list[PassVote]:
        weights = self._frames["weight"][frame_ids]
        return [
            PassVote(first_ns, bool(support[rows] @ weights[rows] >= MIN_SUPPORT_RATIO * weights[rows].sum()))
            for first_ns, rows in self._list_passes(frame_ids)
            if weights[rows].sum() >= MIN_PASS_WEIGHT
        ]

    def _vote_on_attributes(self, members: Records, category: str, center_m: Floats) -> Attributes:
        """Return the values with the most weight, among the newest passes only if those overrule the older ones."""
        passes = self._list_passes(members["frame"])
        pass_labels = [(first_ns, self._select_label(members[rows])) for first_ns, rows in passes]
        for name in sorted({name for _, label in pass_labels for name in label}):
            votes = [PassVote(first_ns, label[name]) for first_ns, label in pass_labels if name in label]
            if change := find_first_new_vote(votes):
                self._record_change(category, change, center_m, "relabeled")
                return self._select_label(members[self._times_ns[members["frame"]] >= change.first_ns])
        return self._select_label(members)

    def _select_label(self, members: Records) -> Attributes:
        """Vote on the most often reported attribute first, and on each other one among the members that agree so far.

        A stop sign must not get a speed limit from one stray detection of the sign below it.
        """
        labels = [self.detections.labels[label] for label in members["label"].tolist()]
        weights = members["weight"]
        totals = sum_attribute_weights(labels, weights)
        attributes = {}
        for name in sorted(totals, key=lambda name: (-round(totals[name].total(), 9), name)):
            if votes := +sum_attribute_weights(labels, weights)[name]:
                ((value, _),) = votes.most_common(1)
                attributes[name] = value
                weights = weights * [label.get(name, value) == value for label in labels]
        return dict(sorted(attributes.items()))

    def _record_change(self, category: str, change: PassVote, center_m: Floats, kind: ChangeKind) -> None:
        self.revisions.append(Revision(category, change.first_ns, center_m[None, :2].round(1), kind))
