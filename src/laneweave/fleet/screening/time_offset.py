"""Estimation and correction of a constant offset between the clocks of a drive's poses and its detections.

At constant speed and yaw rate, an offset shifts all frames alike and cannot be observed. It makes frames disagree only
where the vehicle accelerates, brakes or starts to turn.
"""

import numpy as np
from numpy.typing import NDArray

from laneweave.fleet.screening.consistency import Detections
from laneweave.fleet.screening.motion import TYPICAL_RANGE_M, FramePairs, PlanarPoses, Transforms, subsample_evenly
from laneweave.formats.parsing.se3 import interpolate_poses
from laneweave.geometry.complex_plane import normalize_vectors
from laneweave.model.arrays import Bools, Floats, Ints

MIN_OFFSET_S = 0.1
MAX_OFFSET_S = 1.5
BASELINES_M = (4.0, 8.0, 16.0, 24.0)
"""Short baselines have more overlap, and long ones a larger change of velocity."""
MIN_DURATION_S = 5.0
MAX_FRAME_INTERVAL_S = 1.1
"""Interpolating poses that are further apart adds more error than it removes."""
MIN_DIFFERENCE_M = 0.15
"""A pair is informative if an offset of one coarse step changes its relative pose by this much."""
MAX_JITTER_M = 3.0
"""The limit of the positions' median third difference: about 0.6 m of independent noise, which hides any offset."""
OFFSET_STD_S = 0.085
"""The error of the estimate on 20 s of real detections."""
MAX_EXTRAPOLATION_ERROR_M = 0.7
"""In a turn, a pose that is extrapolated for 0.5 s can displace distant lines by metres."""
MIN_GAIN = 0.025
MIN_T_STATISTIC = 3.5

_COARSE_STEP_S = 0.25
_FINE_STEP_S = 0.05
_DRIFT_STEPS = np.array([-0.24, -0.16, -0.1, -0.05, -0.025, 0.0, 0.025, 0.05, 0.1, 0.16, 0.24])
"""Yaw errors in radians, and logarithms of scale errors."""
_MIN_GAIN_FRACTION_WITH_DRIFT = 0.7
_ANCHOR_SPACING_M = 1.5
_PROBE_PAIRS = 8
_COARSE_PAIRS = 32
_FINE_PAIRS = 256


def estimate_time_offset_s(detections: Detections, poses: PlanarPoses, times_s: Floats) -> float:
    """Return by how many seconds the poses are ahead of the detections, or 0.0 if the motion shows no offset."""
    if times_s[-1] < MIN_DURATION_S or len(times_s) < 4:
        return 0.0
    interval_s = float(np.sort(np.diff(times_s))[len(times_s) // 2 - 1])
    if not 0 < interval_s <= MAX_FRAME_INTERVAL_S:
        return 0.0
    search = _OffsetSearch(detections, poses, times_s)
    coarse_offset_s = search.find_coarse_offset_s()
    if not coarse_offset_s or np.median(abs(np.diff(poses.positions_m, 3))) > MAX_JITTER_M:
        return 0.0
    indices = subsample_evenly(search.informative, _FINE_PAIRS)
    offsets_s = coarse_offset_s + np.arange(-5, 6) * _FINE_STEP_S
    offset_s = _find_peak_s(offsets_s, search.score_offsets(offsets_s, indices).mean(axis=1))
    # Pairing poses with detections by index gives an offset of whole frames, so that has a higher prior.
    whole_offset_s = round(offset_s / interval_s) * interval_s
    scores, recorded_scores, whole_scores = search.score_offsets(np.array([offset_s, 0, whole_offset_s]), indices)
    if not MIN_OFFSET_S <= abs(offset_s) <= MAX_OFFSET_S or not _is_significant(scores - recorded_scores):
        return 0.0
    drift_gains = search.score_with_drift(offset_s, indices) - search.score_with_drift(0.0, indices)
    if drift_gains.mean() < (scores - recorded_scores).mean() * _MIN_GAIN_FRACTION_WITH_DRIFT:
        return 0.0
    is_whole = abs(offset_s - whole_offset_s) <= 2 * OFFSET_STD_S and not _is_significant(scores - whole_scores)
    return round(whole_offset_s if is_whole else offset_s, 3)


def shift_poses(site_from_ego: Floats, times_s: Floats, offset_s: float) -> Floats:
    """Return the (F, 4, 4) poses, in time order, that were recorded ``offset_s`` before each of ``times_s``."""
    starts, ends, fractions = _locate_times(times_s, times_s - offset_s)
    return interpolate_poses(site_from_ego[starts], site_from_ego[ends], fractions)


def flag_unreliable_extrapolations(poses: PlanarPoses, times_s: Floats, offset_s: float) -> Bools:
    """Return the frames whose pose ``shift_poses`` extrapolates past an end at which the velocity changes.

    The error is estimated as that of an equally long extrapolation to the recorded end.
    """
    nearest_times_s = np.clip(times_s - offset_s, times_s[0], times_s[-1])
    durations_s = nearest_times_s - (times_s - offset_s)
    sample_times_s = nearest_times_s + np.arange(3)[:, None] * durations_s
    position_errors_m, heading_errors = (
        np.abs(np.diff(np.interp(sample_times_s, times_s, values), 2, axis=0)[0]) for values in poses
    )
    return np.asarray(position_errors_m + TYPICAL_RANGE_M * heading_errors > MAX_EXTRAPOLATION_ERROR_M)


class _OffsetSearch:
    """Scores candidate offsets on the pairs of frames between which the velocity changes."""

    def __init__(self, detections: Detections, poses: PlanarPoses, times_s: Floats) -> None:
        self._detections = detections
        self._knot_times_s = _cut_corners(times_s)
        self._positions_m = _cut_corners(poses.positions_m)
        self._headings = _cut_corners(poses.headings)
        self._times_s = times_s
        arc_m = np.concatenate(([0.0], np.cumsum(abs(np.diff(poses.positions_m)))))
        anchors = np.flatnonzero(np.diff(arc_m // _ANCHOR_SPACING_M))
        later = np.searchsorted(arc_m, np.add.outer(BASELINES_M, arc_m[anchors]).ravel())
        self._pairs = FramePairs(np.tile(anchors, len(BASELINES_M)), later).select_rows(
            np.flatnonzero(later < len(arc_m))
        )
        self._probe_transforms = self._compute_transforms(np.array([-1, 0, 1]) * _COARSE_STEP_S, self._pairs)
        behind, _, ahead = self._probe_transforms
        self._differences_m = ahead.measure_differences_m(behind) / 2
        self.informative = np.flatnonzero(self._differences_m > MIN_DIFFERENCE_M)

    def find_coarse_offset_s(self) -> float:
        """Return the best multiple of the coarse step. A few of the most informative pairs settle most drives."""
        if len(self.informative) < 2 * _PROBE_PAIRS:
            return 0.0
        by_difference = self.informative[np.argsort(self._differences_m[self.informative], kind="stable")]
        probes = subsample_evenly(by_difference[len(by_difference) // 2 :], _PROBE_PAIRS)
        pairs = self._pairs.select_rows(probes)
        behind, recorded, ahead = (
            self._detections.score_pairs(pairs, transforms.select_rows(probes)).mean()
            for transforms in self._probe_transforms
        )
        if max(behind, ahead) < recorded + MIN_GAIN / 4:
            return 0.0
        offsets_s = np.sign(ahead - behind) * np.arange(0, MAX_OFFSET_S + _COARSE_STEP_S, _COARSE_STEP_S)
        means = self.score_offsets(offsets_s, subsample_evenly(self.informative, _COARSE_PAIRS)).mean(axis=1)
        return float(offsets_s[means.argmax()]) if means.max() > means[0] + MIN_GAIN / 2 else 0.0

    def score_offsets(self, offsets_s: Floats, indices: Ints) -> Floats:
        """Return the (K, N) agreement under K offsets of the N pairs at ``indices``."""
        pairs = self._pairs.select_rows(indices)
        transforms_by_offset = self._compute_transforms(offsets_s, pairs)
        return np.array([self._detections.score_pairs(pairs, transforms) for transforms in transforms_by_offset])

    def score_with_drift(self, offset_s: float, indices: Ints) -> Floats:
        """Return the (N,) agreement under ``offset_s`` and the constant errors in yaw and scale that suit it best.

        On a short drive, a drifting receiver can resemble a time offset.
        """
        pairs = self._pairs.select_rows(indices)
        ((rotations, translations_m),) = self._compute_transforms(np.array([offset_s]), pairs)
        for factors in (np.exp(1j * _DRIFT_STEPS), np.exp(_DRIFT_STEPS)):
            scores = np.array(
                [self._detections.score_pairs(pairs, Transforms(rotations, translations_m * k)) for k in factors]
            )
            best = scores.mean(axis=1).argmax()
            translations_m = translations_m * factors[best]
        return scores[best]

    def _compute_transforms(self, offsets_s: Floats, pairs: FramePairs) -> list[Transforms]:
        count = len(pairs.earlier)
        frame_times_s = self._times_s[np.concatenate(pairs)]
        starts, ends, fractions = _locate_times(self._knot_times_s, frame_times_s - offsets_s[:, None])
        positions_m = self._positions_m[starts] * (1 - fractions) + self._positions_m[ends] * fractions
        headings = normalize_vectors(self._headings[starts] * (1 - fractions) + self._headings[ends] * fractions)
        local_pairs = FramePairs(np.arange(count), np.arange(count, 2 * count))
        return [PlanarPoses(*row).compute_transforms(local_pairs) for row in zip(positions_m, headings, strict=True)]


def _cut_corners[T: np.inexact](values: NDArray[T]) -> NDArray[T]:
    """Apply one step of Chaikin's algorithm.

    Interpolating the result smooths pose noise about equally at every time. Interpolating ``values`` would smooth it
    only between frames, and so favour an offset of half a frame.
    """
    return (values[:-1, None] + np.diff(values)[:, None] * np.array([0.25, 0.75])).ravel()


def _locate_times(times_s: Floats, queries_s: Floats) -> tuple[Ints, Ints, Floats]:
    """Return the two frames to interpolate between for each query, and the fraction. Past the ends it extrapolates."""
    last = len(times_s) - 1
    ends = np.minimum(np.maximum(np.searchsorted(times_s, queries_s), 1), last)
    starts = ends - 1
    # Extrapolating from adjacent frames at a high rate would amplify their noise.
    ends[queries_s < times_s[0]] = np.searchsorted(times_s, times_s[0] + _COARSE_STEP_S)
    starts[queries_s > times_s[last]] = np.searchsorted(times_s, times_s[last] - _COARSE_STEP_S, side="right") - 1
    return starts, ends, (queries_s - times_s[starts]) / np.maximum(times_s[ends] - times_s[starts], 1e-9)


def _find_peak_s(offsets_s: Floats, means: Floats) -> float:
    """Return the centroid of the top of the curve, which is less noisy than its maximum."""
    weights = np.maximum(means - means.max() + np.ptp(means) / 3, 0) + 1e-12
    return float(weights @ offsets_s / weights.sum())


def _is_significant(gains: Floats) -> bool:
    """Apply a t-test whose variance has a floor, so that a few near-identical gains do not pass."""
    return bool(gains.mean() > MIN_GAIN and gains.sum() > MIN_T_STATISTIC * np.sqrt(gains @ gains + 0.02))
