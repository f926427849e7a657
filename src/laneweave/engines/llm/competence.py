"""Which frames a prompt may hold. The model takes every frame that lacks a line as a vote against that line."""

from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats

MAX_EXPECTED_EXTENTS_M = np.array([30.0, 30.0, 15.0, 15.0])
"""A frame is expected to reach as far as any detector at the tile, up to the usual window: rear, front, right, left."""
MAX_BLIND_FRACTION = 0.15
"""Of the query points in a frame's expected window, those that may be beyond its detector's range."""
MIN_UNCOVERED_FRACTION = 0.25
"""Of the query points in a limited frame's range, those that no other frame may see for it to be kept."""

_OUTWARD_SIGNS = np.array([-1, 1, -1, 1])


class DetectorLimits(NamedTuple):
    """What the detector of each of F frames is shown to report. See ``DetectionRange``."""

    bounds_m: Floats
    """(F, 4): the minimum and maximum x, then y, in the ego frame. Empty for a frame without confident detections."""
    reports_category: Bools
    """(F, C) by category id."""


def flag_usable_frames(frames: Records, limits: DetectorLimits, points_m: Floats, has_category: Bools) -> Bools:
    """Return which ``frames`` could have reported the lines of a tile, or see ground that none of those sees.

    Args:
        points_m: (P, 2) query points on the tile's detections, in the local frame.
        has_category: (P, C) the categories that were detected at each.
    """
    if len(np.unique(frames["drive"])) < 2:
        return np.ones(len(frames), bool)
    offsets_m = points_m @ (1, 1j) - (frames["x"] + 1j * frames["y"])[:, None]
    ego_m = offsets_m * (frames["cos"] - 1j * frames["sin"])[:, None]

    def is_within(bounds_m: Floats) -> Bools:
        x_min_m, x_max_m, y_min_m, y_max_m = bounds_m.T[..., None]
        return (x_min_m < ego_m.real) & (ego_m.real < x_max_m) & (y_min_m < ego_m.imag) & (ego_m.imag < y_max_m)

    extents_m = np.minimum((limits.bounds_m * _OUTWARD_SIGNS).max(axis=0, keepdims=True), MAX_EXPECTED_EXTENTS_M)
    is_expected = is_within(extents_m * _OUTWARD_SIGNS)
    is_in_range = is_within(limits.bounds_m)
    lacks_category = ((is_expected @ has_category) & ~limits.reports_category).any(axis=1)
    is_blind = (is_expected & ~is_in_range).sum(axis=1) > MAX_BLIND_FRACTION * is_expected.sum(axis=1)
    is_competent = ~(lacks_category | is_blind)
    is_uncovered = ~is_in_range[is_competent].any(axis=0)
    return is_competent | ((is_in_range & is_uncovered).sum(axis=1) > MIN_UNCOVERED_FRACTION * is_in_range.sum(axis=1))
