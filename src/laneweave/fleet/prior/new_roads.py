"""Roads that the prior map lacks. They are mapped as any merge maps them, from as little as one pass."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_dilation
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.map_samples import SAMPLE_SPACING_M
from laneweave.fleet.prior.candidates import Candidate, Correspondence, find_sections
from laneweave.geometry.polyline import (
    GRADE_SEPARATION_M,
    compute_arc_lengths_m,
    find_true_runs,
    resample_by_spacing,
)
from laneweave.model import BOUNDARY, CROSSING, MapLane
from laneweave.model.arrays import Bools, Floats

MAX_LANE_DISTANCE_M = 3.0
"""A pose this close to a lane's centerline is on a mapped road."""
SURROUNDING_SAMPLE_COUNT = 60
SURROUNDING_RADIUS_M = 12.0
MAX_MAPPED_FRACTION = 0.2
"""A pose is on a new road if the prior has less than this fraction of the nearest lines that the new passes detect."""
MIN_LINE_DISTANCE_M = 3.0
"""It must also be this far from the prior's lines, unless it has just crossed one."""
MIN_NEW_ROAD_LENGTH_M = 15.0
TRANSITION_LENGTH_M = 10.0
"""Lines this much closer to a pose on a mapped road still belong to the new road, so that the two meet."""
MIN_OPENING_WIDTH_M = 3.0
MAX_OPENING_DISTANCE_M = 20.0


class NewRoads(NamedTuple):
    """Which frames are on roads that the prior lacks."""

    frame_masks: list[Bools]
    """For each drive."""
    new_tree: KDTree
    mapped_tree: KDTree
    """Points along the trajectories on new and on mapped roads."""

    def flag_points(self, points_m: Floats) -> Bools:
        """Return which of (N, 2+) points lie along a new road."""
        if not self.new_tree.n:
            return np.zeros(len(points_m), bool)
        new_distances_m, mapped_distances_m = (tree.query(points_m[:, :2])[0] for tree in self[1:])
        return new_distances_m < mapped_distances_m + TRANSITION_LENGTH_M


def find_new_roads(
    correspondence: Correspondence, lanes: Sequence[MapLane], subsets: Sequence[DriveSubset]
) -> NewRoads:
    """Find the stretches of the aligned ``subsets`` that follow neither a lane nor the lines of the prior."""
    prior, observed = correspondence[:2]
    observed_tree = KDTree(observed.points_m[:, :2])
    is_mapped = np.append(~observed.find_unmatched(prior, 2.5), False)
    lane_points_m = [resample_by_spacing(lane.centerline_m, 1.0) for lane in lanes]
    lane_index = _LevelIndex(np.concatenate([np.empty((0, 3)), *map(pad_with_nan, lane_points_m)]))
    line_index = _LevelIndex(prior.points_m)
    frame_masks = []
    tracks_m: tuple[list[Floats], list[Floats]] = ([np.empty((0, 2))], [np.empty((0, 2))])
    for subset in subsets:
        order = subset.argsort_by_time()
        positions_m = subset.drive.site_from_ego[order, :3, 3]
        positions_m = positions_m if subset.statistics.has_heights else pad_with_nan(positions_m[:, :2])
        distances_m, nearest = observed_tree.query(
            positions_m[:, :2], SURROUNDING_SAMPLE_COUNT, distance_upper_bound=SURROUNDING_RADIUS_M
        )
        is_new = is_mapped[nearest].sum(axis=1) <= MAX_MAPPED_FRACTION * np.isfinite(distances_m).sum(axis=1)
        is_new &= ~lane_index.flag_points(positions_m, MAX_LANE_DISTANCE_M)
        is_new &= ~line_index.flag_points(positions_m, MIN_LINE_DISTANCE_M)
        if subset.misfit_mask is not None:
            is_new &= ~subset.misfit_mask[order]
        frame_mask = np.zeros(len(order), bool)
        for run in find_true_runs(is_new):
            frame_mask[order[run]] = compute_arc_lengths_m(positions_m[run])[-1] >= MIN_NEW_ROAD_LENGTH_M
        frame_masks.append(frame_mask)
        tracks_m[0].append(subset.positions_m[frame_mask])
        tracks_m[1].append(subset.positions_m[~frame_mask])
    return NewRoads(frame_masks, *(KDTree(np.concatenate(track_m)) for track_m in tracks_m))


class _LevelIndex:
    """Indexes (N, 3) points, whose z may be NaN, to find those on the same level as a query point."""

    def __init__(self, points_m: Floats) -> None:
        self._tree = KDTree(points_m[:, :2])
        self._heights_m = np.append(points_m[:, 2], np.nan)

    def flag_points(self, points_m: Floats, radius_m: float) -> Bools:
        distances_m, nearest = self._tree.query(points_m[:, :2], 8, distance_upper_bound=radius_m)
        is_other_level = np.abs(self._heights_m[nearest] - points_m[:, 2:]) > GRADE_SEPARATION_M
        return np.asarray((np.isfinite(distances_m) & ~is_other_level).any(axis=1))


def pad_with_nan(points_m: Floats) -> Floats:
    """Return (N, 3) points, with a z of NaN if ``points_m`` has none."""
    return np.pad(points_m, ((0, 0), (0, 3 - points_m.shape[1])), constant_values=np.nan)


def find_new_road_lines(correspondence: Correspondence, is_on_new_road: Bools) -> Iterator[Candidate]:
    """Yield the sections of the new merge that lie on new roads, which ``is_on_new_road`` says for each sample."""
    observed = correspondence.observed
    mask = is_on_new_road & correspondence.is_new
    for index in np.unique(observed.get_element_indices(np.flatnonzero(mask))).tolist():
        rows = observed.get_rows(index)
        if observed.elements[index].category == CROSSING:
            sections = [rows] if mask[rows].mean() > 0.75 else []
        else:
            sections = find_sections(rows, mask[rows], gap_m=0.0)
        for section in sections:
            yield Candidate("added", index, section, np.zeros(len(section)))


def find_openings(
    correspondence: Correspondence, roads: NewRoads, subsets: Sequence[DriveSubset]
) -> Iterator[Candidate]:
    """Yield the prior's boundaries that a vehicle drove through to reach a new road, as far as no pass detects them."""
    prior = correspondence.prior
    if not roads.new_tree.n:
        return
    tracks_m = [np.empty((0, 3))]
    for subset, frame_mask in zip(subsets, roads.frame_masks, strict=True):
        order = subset.argsort_by_time()
        positions_m = subset.drive.site_from_ego[order, : 2 + subset.statistics.has_heights, 3]
        is_close = roads.new_tree.query(positions_m[:, :2])[0] < MAX_OPENING_DISTANCE_M
        for run in find_true_runs(binary_dilation(is_close), 2):
            if frame_mask[order[run]].any():
                tracks_m.append(pad_with_nan(resample_by_spacing(positions_m[run], SAMPLE_SPACING_M)))
    is_missing = np.isnan(correspondence.shifts_m) & (prior.category_ids == prior.categories.index(BOUNDARY))
    is_crossed = is_missing & _LevelIndex(np.concatenate(tracks_m)).flag_points(prior.points_m, SAMPLE_SPACING_M)
    for index in np.unique(prior.get_element_indices(np.flatnonzero(is_crossed))).tolist():
        rows = prior.get_rows(index)
        is_near = (
            KDTree(prior.points_m[rows[is_crossed[rows]], :2]).query(prior.points_m[rows, :2])[0]
            < MAX_OPENING_DISTANCE_M
        )
        for run in find_true_runs(is_missing[rows] & is_near, round(MIN_OPENING_WIDTH_M / SAMPLE_SPACING_M)):
            if is_crossed[rows[run]].any():
                yield Candidate("removed", index, rows[run], np.zeros(run.stop - run.start))
