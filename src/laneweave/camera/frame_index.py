"""One sequence of frame ids over many camera logs, with each frame's possible helpers and their relative poses."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from laneweave.camera.pools import helper_pools, region_candidates
from laneweave.model import Window
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import CameraLog
from laneweave.model.pose import build_planar_poses, compute_yaws_rad

PADDING_INDEX = -1
PADDING_POSE = (1e4, 0.0, 0.0)
"""Relative x, y and yaw of an empty helper slot: too distant to overlap the ego's window."""


class FrameIndex:
    """The F frames of ``logs``, numbered in order.

    Helpers are (F, K) arrays of frame ids, filled with ``PADDING_INDEX`` where a frame has fewer than K.
    """

    def __init__(self, logs: Sequence[CameraLog], window: Window) -> None:
        self.logs = logs
        self.window = window
        self.pools = helper_pools(logs)
        self.frames = [frame for log in logs for frame in log.frames]
        self.log_by_frame = [log for log in logs for _ in log.frames]
        self.site_from_ego = np.array([frame.site_from_ego for frame in self.frames])

    def __len__(self) -> int:
        return len(self.frames)

    def compute_relative_poses(self, ego_ids: Ints, helper_ids: Ints) -> Floats:
        """Return the (B, K, 3) x, y and yaw of (B, K) helpers in the gravity-aligned frames of (B,) egos.

        The result is computed in float64, so it stays accurate far from the site's origin.
        """
        site_from_ego = self.site_from_ego[ego_ids, None]
        site_from_helpers = self.site_from_ego[helper_ids]
        ego_yaws_rad = compute_yaws_rad(site_from_ego)
        offsets_m = site_from_helpers[..., :2, 3] - site_from_ego[..., :2, 3]
        xy_m = np.einsum("...ji,...j->...i", build_planar_poses(0, 0, ego_yaws_rad)[..., :2, :2], offsets_m)
        poses = np.concatenate((xy_m, (compute_yaws_rad(site_from_helpers) - ego_yaws_rad)[..., None]), -1)
        return np.where(helper_ids[..., None] == PADDING_INDEX, PADDING_POSE, poses)

    @cached_property
    def candidates(self) -> Ints:
        """(F, 8) frame ids: a distinct member of each frame's pool for each region of its window."""
        rows = []
        for ego_id in range(len(self)):
            pool, positions_m = self._locate_pool(ego_id)
            # An empty region's index of -1 selects the appended padding.
            rows.append(np.append(pool, PADDING_INDEX)[region_candidates(positions_m, self.window)])
        return np.array(rows)

    def select_closest_helpers(self, count: int) -> Ints:
        """Return the (F, count) nearest members of each frame's pool, nearest first."""
        pools = map(self._locate_pool, range(len(self)))
        return _pad_rows([pool[np.hypot(*positions_m.T).argsort(kind="stable")] for pool, positions_m in pools], count)

    def select_random_helpers(self, count: int, rng: np.random.Generator) -> Ints:
        """Return (F, count) members of each frame's pool, sampled without replacement."""
        return _pad_rows([rng.permutation(self.pools.of(ego_id)) for ego_id in range(len(self))], count)

    def _locate_pool(self, ego_id: int) -> tuple[Ints, Floats]:
        """Return a frame's pool and the members' (N, 2) positions in the ego frame."""
        pool = self.pools.of(ego_id)
        return pool, self.compute_relative_poses(np.array([ego_id]), pool[None])[0, :, :2]


def compute_processing_order(helper_ids: Ints) -> Ints:
    """Order frames by reverse Cuthill-McKee on the (F, K) helper graph, so that few BEVs are needed at one time."""
    frame_count = len(helper_ids)
    ego_ids, slots = np.nonzero(helper_ids != PADDING_INDEX)
    graph = csr_array((np.ones(len(ego_ids)), (ego_ids, helper_ids[ego_ids, slots])), shape=(frame_count, frame_count))
    return reverse_cuthill_mckee(graph).astype(np.int64)


def replace_padding_with_ego(ego_ids: Ints, helper_ids: Ints) -> Ints:
    """Put the ego's id in each empty helper slot to keep batch shapes fixed. ``PADDING_POSE`` gives it zero weight."""
    return np.where(helper_ids == PADDING_INDEX, ego_ids[:, None], helper_ids)


def _pad_rows(rows: Sequence[Ints], length: int) -> Ints:
    """Truncate or pad every row to ``length``."""
    return np.array([np.append(row[:length], np.full(length, PADDING_INDEX))[:length] for row in rows])
