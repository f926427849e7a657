"""The planar motion of a drive: its trajectory, pairs of frames along it, and the transforms between them."""

from typing import NamedTuple, Self

import numpy as np

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex
from laneweave.model.arrays import Floats, Ints

MAX_BASELINE_M = 10.0
"""The distance between the frames of a pair. A longer one amplifies faults, but leaves less overlap."""
MIN_BASELINE_M = 4.0
MIN_SPEED_M_S = 0.5
"""Slower motion may be the drift of a stationary receiver."""
MIN_PAIRS = 4
MAX_SPEED_M_S = 90.0
"""Faster motion means that the positions or the timestamps have another unit."""
TYPICAL_RANGE_M = 15.0


class FramePairs(NamedTuple):
    """N pairs of indices into a ``PlanarPoses``."""

    earlier: Ints
    later: Ints

    def select_rows(self, indices: Ints) -> Self:
        """Return the pairs at ``indices``."""
        return type(self)(self.earlier[indices], self.later[indices])


class Transforms(NamedTuple):
    """For N pairs, the map ``rotation * point + translation`` from the later frame's points to the earlier frame's."""

    rotations: Complexes
    translations_m: Complexes

    def select_rows(self, indices: Ints) -> Self:
        """Return the transforms at ``indices``."""
        return type(self)(self.rotations[indices], self.translations_m[indices])

    def measure_differences_m(self, other: Self) -> Floats:
        """Return (N,) typical distances between the images of one point under the two transforms."""
        return abs(self.translations_m - other.translations_m) + TYPICAL_RANGE_M * abs(self.rotations - other.rotations)

    def compute_courses(self) -> Complexes:
        """Return (N,) unit directions of travel relative to the mean heading: 1 forwards, -1 in reverse."""
        return normalize_vectors(self.translations_m * (1 + self.rotations.conj()))


class PlanarPoses(NamedTuple):
    """F poses in time order, as complex positions and unit headings in the site frame."""

    positions_m: Complexes
    headings: Complexes

    @classmethod
    def from_matrices(cls, site_from_ego: Floats) -> Self:
        """Project (F, 4, 4) poses onto the ground plane."""
        return cls(to_complex(site_from_ego[:, :2, 3]), normalize_vectors(to_complex(site_from_ego[:, :2, 0])))

    def compute_transforms(self, pairs: FramePairs) -> Transforms:
        """Return the relative pose of each pair."""
        ego_from_site = self.headings[pairs.earlier].conj()
        chords_m = self.positions_m[pairs.later] - self.positions_m[pairs.earlier]
        return Transforms(self.headings[pairs.later] * ego_from_site, chords_m * ego_from_site)


def is_smooth_trajectory(positions_m: Complexes) -> bool:
    """Return whether most steps continue the previous one. Under jitter or in shuffled frames, a third do."""
    steps_m = np.diff(positions_m)
    steps_m = steps_m[abs(steps_m) > 0.5]
    return 5 * int(np.count_nonzero((steps_m[1:] * steps_m[:-1].conj()).real > 0)) > 3 * len(steps_m)


def select_frame_pairs(positions_m: Complexes, times_s: Floats | None) -> FramePairs | None:
    """Return overlapping pairs that are one baseline apart, or ``None`` if the positions show too little motion."""
    arc_m = np.concatenate(([0.0], np.cumsum(abs(np.diff(positions_m)))))
    if arc_m[-1] < MIN_BASELINE_M:
        return None
    baseline_m = min(max(arc_m[-1] / 3, MIN_BASELINE_M), MAX_BASELINE_M)
    # The last frame in each interval, so that a standstill contributes one pair.
    earlier = np.flatnonzero(np.diff(arc_m // (baseline_m / 5)))
    if not is_smooth_trajectory(positions_m[earlier]):
        return None
    later = np.searchsorted(arc_m, arc_m[earlier] + 0.8 * baseline_m)
    pairs = FramePairs(earlier, later).select_rows(np.flatnonzero(later < len(arc_m)))
    chords_m = abs(positions_m[pairs.later] - positions_m[pairs.earlier])
    is_moving = chords_m > baseline_m / 2
    if times_s is not None:
        is_moving &= chords_m > MIN_SPEED_M_S * (times_s[pairs.later] - times_s[pairs.earlier])
    return pairs.select_rows(np.flatnonzero(is_moving)) if is_moving.sum() >= MIN_PAIRS else None


def subsample_evenly(indices: Ints, max_count: int) -> Ints:
    """Return at most ``max_count`` of ``indices``, evenly spaced."""
    if len(indices) <= max_count:
        return indices
    return indices[np.arange(1, 2 * max_count, 2) * len(indices) // (2 * max_count)]
