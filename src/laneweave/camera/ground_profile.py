"""The height of the ground around a vehicle, from the pitch and roll of its own poses."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.formats.cameras.video_poses import select_by_distance
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.arrays import Floats

_HALF_LANE_M = 1.8
_MAX_CROWN_SLOPE = 0.03
_PATH_SPACING_M = 1.0
_PROFILE_X_M = np.arange(-60.0, 61.0)
_MAX_GAP_M = 25.0
"""Poses further apart say little about the road between them."""
_MIN_HEADING_COSINE = 0.8
"""After a larger turn the path is on another road, whose slope is not along the ego's x axis."""


class GroundProfile(NamedTuple):
    """The ground relative to the plane of one frame's wheels."""

    cross_slope: float = 0.0
    """The rise of the ego's y axis per metre."""
    heights_m: Floats = np.zeros_like(_PROFILE_X_M)
    """Along the ego's x axis, at each metre from -60 to 60."""

    def compute_heights_m(self, x_m: Floats, y_m: Floats) -> Floats:
        """Return the heights at ego-frame positions.

        A road drains to both sides, so the slope that tilts the vehicle seldom continues uphill past its lane. The
        ground there is taken to be level, which is halfway between a crowned road and a banked one.
        """
        slope = min(abs(self.cross_slope), _MAX_CROWN_SLOPE)
        uphill_m = (y_m * math.copysign(1, self.cross_slope) - _HALF_LANE_M).clip(0)
        return np.interp(x_m, _PROFILE_X_M, self.heights_m) - slope * uphill_m


class DrivenPath:
    """One log's slopes along its path. Positions' heights are not used, as many logs have none or noisy ones."""

    def __init__(self, site_from_ego: Floats) -> None:
        self._site_from_ego = site_from_ego
        self._key_indices = np.array(select_by_distance(site_from_ego[:, :2, 3], _PATH_SPACING_M))
        self._key_distances_m = compute_arc_lengths_m(site_from_ego[self._key_indices, :2, 3])

    def estimate_profile(self, index: int) -> GroundProfile:
        """Return the ground around frame ``index``. The last slope continues beyond the known path."""
        site_from_ego = self._site_from_ego[index]
        key = self._key_indices.searchsorted(index, "right") - 1
        start, stop = self._key_distances_m.searchsorted(self._key_distances_m[key] + _PROFILE_X_M[[0, -1]])
        poses = self._site_from_ego[self._key_indices[start:stop]]
        x_m = (poses[:, :2, 3] - site_from_ego[:2, 3]) @ site_from_ego[:2, 0]
        is_aligned = poses[:, :2, 0] @ site_from_ego[:2, 0] > _MIN_HEADING_COSINE
        # Consecutive poses that are near each other and on the ego's road get the same run id.
        is_break = (np.abs(np.diff(x_m)) > _MAX_GAP_M) | ~is_aligned[1:] | ~is_aligned[:-1]
        run_ids = np.concatenate(([0], is_break.cumsum()))
        (rows,) = np.nonzero(run_ids == run_ids[key - start])
        rows = rows[x_m[rows].argsort()]
        slopes = np.interp(_PROFILE_X_M, x_m[rows], poses[rows, 2, 0]) - site_from_ego[2, 0]
        heights_m = slopes.cumsum() - slopes / 2
        return GroundProfile(site_from_ego[2, 1], heights_m - heights_m[len(heights_m) // 2])
