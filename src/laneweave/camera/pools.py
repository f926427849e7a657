"""Helper pools, and the assignment of one candidate to each region of a frame's window (sections 3.3 and 4.1)."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment
from scipy.spatial import cKDTree

from laneweave.model import Window
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.cameras import CameraLog

POOL_RADIUS_M = 60.0
MIN_TIME_DIFFERENCE_NS = 30 * 60 * 10**9
REGION_GRID_SHAPE = (4, 2)
"""Regions of a window along x and along y."""


class HelperPools:
    """The helper pool of every frame, queried on demand. Frame ids count through the logs in order."""

    def __init__(self, logs: Sequence[CameraLog]) -> None:
        frames = [frame for log in logs for frame in log.frames]
        self._log_offsets = compute_offsets([len(log.frames) for log in logs])
        self._log_ids = np.repeat(np.arange(len(logs)), np.diff(self._log_offsets))
        self._xy_m = np.array([frame.site_from_ego[:2, 3] for frame in frames]).reshape(-1, 2)
        self._timestamps_ns = np.array([frame.timestamp_ns for frame in frames], dtype=np.int64)
        self._has_calendar_time = np.array([log.calendar_time for log in logs], dtype=bool)
        self._tree_by_log: dict[int, tuple[cKDTree, Ints]] = {}
        self.falls_back: Bools = np.ones(len(frames), dtype=bool)
        """For each frame, whether it has no helper in another log, so that its pool comes from its own log."""
        groups = defaultdict(list)
        for log_id, log in enumerate(logs):
            if log.frames:
                groups[log.site, log.split].append(log_id)
        for log_ids in groups.values():
            frame_ids = np.concatenate([self._get_frame_ids(log_id) for log_id in log_ids])
            self._tree_by_log |= dict.fromkeys(log_ids, (cKDTree(self._xy_m[frame_ids]), frame_ids))
            self._update_fallback_flags(log_ids)

    def __len__(self) -> int:
        return len(self._log_ids)

    def of(self, frame_number: int) -> Ints:
        """Return the ids of the frames in a frame's pool, in ascending order and excluding the frame itself."""
        frame_id = range(len(self))[frame_number]  # Resolves a negative index and rejects one out of range.
        neighbor_ids = self._find_neighbors(frame_id)
        helper_ids = self._filter_helpers(frame_id, neighbor_ids)
        if len(helper_ids):
            return helper_ids
        return neighbor_ids[(self._log_ids[neighbor_ids] == self._log_ids[frame_id]) & (neighbor_ids != frame_id)]

    def _get_frame_ids(self, log_id: int) -> Ints:
        return np.arange(self._log_offsets[log_id], self._log_offsets[log_id + 1])

    def _find_neighbors(self, frame_id: int) -> Ints:
        tree, frame_ids = self._tree_by_log[self._log_ids[frame_id]]
        return frame_ids[tree.query_ball_point(self._xy_m[frame_id], POOL_RADIUS_M, return_sorted=True)]

    def _filter_helpers(self, frame_id: int, neighbor_ids: Ints) -> Ints:
        """Keep the neighbors from other logs that satisfy the time condition."""
        log_id = self._log_ids[frame_id]
        neighbor_log_ids = self._log_ids[neighbor_ids]
        differences_ns = np.abs(self._timestamps_ns[neighbor_ids] - self._timestamps_ns[frame_id])
        is_comparable = self._has_calendar_time[neighbor_log_ids] & self._has_calendar_time[log_id]
        return neighbor_ids[(neighbor_log_ids != log_id) & ~(is_comparable & (differences_ns < MIN_TIME_DIFFERENCE_NS))]

    def _has_helper_in_other_log(self, frame_id: int) -> bool:
        return len(self._filter_helpers(frame_id, self._find_neighbors(frame_id))) > 0

    def _update_fallback_flags(self, log_ids: list[int]) -> None:
        """Clear ``falls_back`` for the frames of one site and split that have a helper in another log.

        This compares pairs of logs, because listing every frame's neighbors is quadratic where vehicles stop or return.
        """
        frame_ids_by_log = [self._get_frame_ids(log_id) for log_id in log_ids]
        trees = [cKDTree(self._xy_m[frame_ids]) for frame_ids in frame_ids_by_log]
        bounding_boxes = shapely.STRtree([shapely.box(*tree.mins, *tree.maxes) for tree in trees])
        starts_ns = np.array([self._timestamps_ns[frame_ids].min() for frame_ids in frame_ids_by_log])
        ends_ns = np.array([self._timestamps_ns[frame_ids].max() for frame_ids in frame_ids_by_log])
        has_calendar_time = self._has_calendar_time[log_ids]
        for index, pending_ids in enumerate(frame_ids_by_log):
            search_box = shapely.box(*(trees[index].mins - POOL_RADIUS_M), *(trees[index].maxes + POOL_RADIUS_M))
            others = bounding_boxes.query(search_box)
            others = others[others != index]
            ignores_time = ~(has_calendar_time[index] & has_calendar_time[others])
            min_difference_ns = np.maximum(starts_ns[others] - ends_ns[index], starts_ns[index] - ends_ns[others])
            max_difference_ns = np.maximum(ends_ns[others] - starts_ns[index], ends_ns[index] - starts_ns[others])
            any_times_valid = ignores_time | (max_difference_ns >= MIN_TIME_DIFFERENCE_NS)
            all_times_valid = ignores_time | (min_difference_ns >= MIN_TIME_DIFFERENCE_NS)
            for other, skip_time_check in zip(others[any_times_valid], all_times_valid[any_times_valid], strict=True):
                distances_m, _ = trees[other].query(self._xy_m[pending_ids], distance_upper_bound=POOL_RADIUS_M + 1)
                has_helper = distances_m <= POOL_RADIUS_M
                if not skip_time_check:
                    has_helper[has_helper] = list(map(self._has_helper_in_other_log, pending_ids[has_helper]))
                self.falls_back[pending_ids[has_helper]] = False
                pending_ids = pending_ids[~has_helper]
                if not len(pending_ids):
                    break


def helper_pools(logs: Sequence[CameraLog]) -> HelperPools:
    """Index the frames of ``logs`` for helper queries.

    A frame's pool is the frames of other logs with the same site and split that are within 60 m horizontally and at
    least 30 minutes apart. The time condition is ignored if either log lacks ``calendar_time``. A frame with no such
    helper falls back to the other frames of its own log within 60 m, which may be none.
    """
    return HelperPools(logs)


def compute_region_centers_m(window: Window) -> Floats:
    """Return the (8, 2) ego-frame centers of the window's regions: rear right, rear left, and so on to front left."""
    fractions = (np.indices(REGION_GRID_SHAPE).reshape(2, -1).T + 0.5) / REGION_GRID_SHAPE
    lower_m = np.array([window.x_min_m, window.y_min_m])
    upper_m = np.array([window.x_max_m, window.y_max_m])
    return lower_m + fractions * (upper_m - lower_m)


def region_candidates(ego_from_helper_xy_m: Floats, window: Window) -> Ints:
    """Assign distinct (N, 2) helper positions to the 8 regions by Hungarian matching on distance to the centers.

    Returns:
        (8,) row indices in the order of ``compute_region_centers_m``. If N < 8, the unassigned regions get -1.
    """
    offsets_m = compute_region_centers_m(window)[:, None] - np.reshape(ego_from_helper_xy_m, (1, -1, 2))
    region_indices, helper_indices = linear_sum_assignment(np.linalg.norm(offsets_m, axis=2))
    candidates = np.full(len(offsets_m), -1, dtype=np.int64)
    candidates[region_indices] = helper_indices
    return candidates
