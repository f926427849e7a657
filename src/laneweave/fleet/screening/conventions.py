"""A hypothesis test of a drive's coordinate conventions.

A drive is refused only if another convention makes its frames agree clearly better. Low agreement alone is no fault:
it is what a poor detector gives under every convention.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laneweave.fleet.screening import hypotheses
from laneweave.fleet.screening.consistency import Detections
from laneweave.fleet.screening.motion import (
    MAX_SPEED_M_S,
    FramePairs,
    PlanarPoses,
    Transforms,
    select_frame_pairs,
    subsample_evenly,
)
from laneweave.fleet.screening.point_ranges import SITE_FRAME_CAUSE
from laneweave.geometry.complex_plane import to_complex
from laneweave.model.arrays import Floats

# Agreement is the mean of ``Detections.score_pairs``. A real surround-camera detector has 0.25 to 0.9.
POOR_AGREEMENT = 0.45
MIN_ALTERNATIVE_AGREEMENT = 0.25
MIN_GAIN = 0.08
MIN_T_STATISTIC = 4.0
MIN_DIFFERENCE_M = 1.0
"""A pair is informative if two hypotheses differ by this much on it."""
MIN_INFORMATIVE_PAIRS = 4
PROBE_PAIRS = 4
MAX_PAIRS = 48
# Slip is the mean absolute sine of the angle between the heading and the direction of travel.
MIN_SUSPECT_SLIP = 0.015
"""From this, other headings are tested. A negated yaw gives little slip on a road near the site's x axis."""
DECISIVE_SLIP_RATIO = 8.0
"""A hypothesis that divides the slip by this is confirmed by the motion, and needs less support from the detections."""
MAX_NORMAL_SLIP = 0.2
MIN_EXPLAINED_SLIP = 0.4
MIN_UNEXPLAINED_SLIP = 0.68
"""The slip that is refused without support from the detections, if no known mistake removes it."""
MIN_SIDEWAYS_PAIRS = 8

_DEFAULT_INTERVAL_S = 0.5
_MIN_NON_METRIC_SPEED = 12.0
_MIN_NON_METRIC_RANGE = 70.0
_MIN_ERRATIC_TURN_RAD = 0.12
_TIE_MARGIN = 0.025


class _Thresholds(NamedTuple):
    """By how much a hypothesis must differ from the recorded convention on a pair, and improve the agreement."""

    min_difference_m: float
    min_gain: float
    checks_static: bool


_DEFAULT_THRESHOLDS = _Thresholds(MIN_DIFFERENCE_M, MIN_GAIN, checks_static=True)
_DECISIVE_SLIP_THRESHOLDS = _Thresholds(min_difference_m=0.1, min_gain=0.015, checks_static=False)


class _Evidence(NamedTuple):
    """The agreement under the recorded and an alternative convention, on the pairs where they differ."""

    cause: str
    recorded_agreement: float
    agreement: float
    overall_agreement: float
    """The alternative's agreement on all pairs, which ranks the alternatives."""
    is_forward: bool


@dataclass(frozen=True)
class _Motion:
    """One interpretation of a drive's poses, on pairs of frames."""

    pairs: FramePairs
    transforms: Transforms

    @cached_property
    def slip(self) -> float:
        return float(np.abs(self.transforms.compute_courses().imag).mean())

    @cached_property
    def is_forward(self) -> bool:
        return bool(self.transforms.translations_m.real.sum() > 0)


def find_convention_fault(detections: Detections, poses: PlanarPoses, times_s: Floats | None) -> str | None:
    """Return the evidence, likely cause and remedy if the frames contradict each other or the motion."""
    test = _ConventionTest(detections, poses, times_s)
    candidates = [evidence for evidence in test.iterate_evidence() if evidence is not None]
    if candidates:
        return _describe_evidence(candidates)
    return test.find_sideways_fault()


class _ConventionTest:
    """Compares the recorded convention of one drive with the alternatives that its motion leaves possible."""

    def __init__(self, detections: Detections, poses: PlanarPoses, times_s: Floats | None) -> None:
        self._detections = detections
        self._poses = poses
        self._times_s = times_s
        self._recorded_pairs = select_frame_pairs(poses.positions_m, times_s)
        self._recorded = self._measure_motion(poses)

    def iterate_evidence(self) -> Iterator[_Evidence | None]:
        """Yield the result of each applicable hypothesis."""
        recorded = self._recorded
        if recorded is None or recorded.slip > MIN_SUSPECT_SLIP or not recorded.is_forward:
            for hypothesis in hypotheses.iterate_heading_hypotheses(self._poses):
                yield self._test_headings(hypothesis)
        if recorded is None:
            return
        if recorded.slip <= MAX_NORMAL_SLIP:
            yield from self._test_axes(recorded)
            yield from self._test_position_units(recorded)
        else:
            yield self._test_erratic_yaw(recorded)
        yield self._test_site_frame(recorded)

    def find_sideways_fault(self) -> str | None:
        """Return a fault if the vehicle moves sideways, unless the detections confirm that the ego frame does so."""
        recorded = self._recorded
        if recorded is None or recorded.slip < MIN_EXPLAINED_SLIP or len(recorded.pairs.earlier) < MIN_SIDEWAYS_PAIRS:
            return None
        course_hypothesis = hypotheses.build_course_hypothesis(self._poses)
        course_transforms = course_hypothesis.poses.compute_transforms(recorded.pairs)
        course_agreement = self._measure_agreement(recorded.pairs, course_transforms, MAX_PAIRS)
        if self._recorded_agreement > max(course_agreement, min(course_agreement + MIN_GAIN, POOR_AGREEMENT)):
            return None
        causes = [
            hypothesis.cause
            for hypothesis in hypotheses.iterate_heading_hypotheses(self._poses)
            if (motion := self._measure_motion(hypothesis.poses))
            and motion.is_forward
            and motion.slip < recorded.slip / DECISIVE_SLIP_RATIO
        ]
        if not causes and recorded.slip < MIN_UNEXPLAINED_SLIP:
            return None
        return (
            f"the vehicle moves sideways, by a mean of {np.degrees(np.arcsin(min(recorded.slip, 1))):.0f} degrees "
            f"to its heading. Likely cause: {'. Or '.join([*causes[:2], course_hypothesis.cause])}"
        )

    @cached_property
    def _recorded_agreement(self) -> float:
        return (
            self._measure_agreement(self._recorded.pairs, self._recorded.transforms, MAX_PAIRS)
            if self._recorded
            else 0.0
        )

    def _measure_motion(self, poses: PlanarPoses) -> _Motion | None:
        is_recorded = poses.positions_m is self._poses.positions_m
        pairs = self._recorded_pairs if is_recorded else select_frame_pairs(poses.positions_m, self._times_s)
        return None if pairs is None else _Motion(pairs, poses.compute_transforms(pairs))

    def _measure_agreement(
        self, pairs: FramePairs, transforms: Transforms, max_count: int, unit_m: float = 1.0
    ) -> float:
        indices = subsample_evenly(np.arange(len(pairs.earlier)), max_count)
        return float(
            self._detections.score_pairs(pairs.select_rows(indices), transforms.select_rows(indices), unit_m).mean()
        )

    def _test_headings(self, hypothesis: hypotheses.PoseHypothesis) -> _Evidence | None:
        motion = self._measure_motion(hypothesis.poses)
        if motion is None or motion.slip > MAX_NORMAL_SLIP:
            return None
        recorded = self._recorded
        if recorded is not None and recorded.is_forward:
            # On a straight road, inverse poses in reverse would explain any small constant yaw error.
            is_needless_reversal = not motion.is_forward and recorded.slip <= MAX_NORMAL_SLIP
            if is_needless_reversal or motion.slip > recorded.slip / 2:
                return None
        is_decisive = (
            recorded is not None
            and motion.is_forward == recorded.is_forward
            and motion.slip < recorded.slip / DECISIVE_SLIP_RATIO
        )
        thresholds = _DECISIVE_SLIP_THRESHOLDS if is_decisive else _DEFAULT_THRESHOLDS
        return self._compare_transforms(hypothesis.cause, motion, motion.transforms, thresholds=thresholds)

    def _test_erratic_yaw(self, recorded: _Motion) -> _Evidence | None:
        """Test the course as the heading, if the two turn differently. A small constant yaw error is no fault."""
        hypothesis = hypotheses.build_course_hypothesis(self._poses)
        transforms = hypothesis.poses.compute_transforms(recorded.pairs)
        if abs(transforms.rotations - recorded.transforms.rotations).mean() < _MIN_ERRATIC_TURN_RAD:
            return None
        evidence = self._compare_transforms(hypothesis.cause, recorded, transforms)
        # It explains every yaw fault, so any specific cause takes precedence.
        return evidence and evidence._replace(overall_agreement=0.0)

    def _test_axes(self, recorded: _Motion) -> Iterator[_Evidence | None]:
        x_min, x_max, y_min, y_max = self._detections.window_m
        axes = list(hypotheses.LONGITUDINAL_AXES)
        if (
            y_max - y_min > x_max - x_min
            or self._measure_agreement(recorded.pairs, recorded.transforms, 6) < POOR_AGREEMENT
        ):
            axes += hypotheses.TRANSVERSE_AXES
        if max(x_max, -x_min) > _MIN_NON_METRIC_RANGE:
            axes += hypotheses.POINT_UNITS
        for hypothesis in axes:
            transforms = hypothesis.convert_transforms(recorded.transforms)
            yield self._compare_transforms(hypothesis.cause, recorded, transforms, abs(hypothesis.factor))

    def _test_position_units(self, recorded: _Motion) -> Iterator[_Evidence | None]:
        """Test smaller units, unless the speed is usual for metres per second."""
        pairs = recorded.pairs
        distance = abs(recorded.transforms.translations_m).sum()
        times_s = _DEFAULT_INTERVAL_S * np.arange(len(self._poses.headings)) if self._times_s is None else self._times_s
        speed = distance / max((times_s[pairs.later] - times_s[pairs.earlier]).sum(), 1e-9)
        if speed < _MIN_NON_METRIC_SPEED:
            return
        for unit, unit_m in hypotheses.POSITION_UNITS_M.items():
            is_impossible = self._times_s is not None and speed * unit_m < MAX_SPEED_M_S < speed
            if motion := self._measure_motion(self._poses._replace(positions_m=unit_m * self._poses.positions_m)):
                cause = f"the positions are in {unit}: multiply them by {unit_m:g}"
                yield self._compare_transforms(cause, motion, motion.transforms, must_beat_static=not is_impossible)

    def _test_site_frame(self, recorded: _Motion) -> _Evidence | None:
        """Test points in the site frame, if they lie nearer to the vehicle's position than to the origin."""
        detections = self._detections
        frames = np.flatnonzero(detections.end_lines > detections.first_lines)
        points_m = to_complex(detections.points_m[detections.offsets[detections.first_lines[frames]]])
        if abs(points_m - self._poses.positions_m[frames]).sum() > 0.7 * abs(points_m).sum():
            return None
        return self._compare_transforms(SITE_FRAME_CAUSE, recorded, _build_identities(len(recorded.pairs.earlier)))

    def _compare_transforms(
        self,
        cause: str,
        motion: _Motion,
        transforms: Transforms,
        unit_m: float = 1.0,
        must_beat_static: bool = False,
        thresholds: _Thresholds = _DEFAULT_THRESHOLDS,
    ) -> _Evidence | None:
        """Return the evidence if ``transforms`` clearly beat the recorded ones on the pairs of ``motion``."""
        recorded = motion.transforms if motion is self._recorded else self._poses.compute_transforms(motion.pairs)
        informative = np.flatnonzero(transforms.measure_differences_m(recorded) > thresholds.min_difference_m)
        if len(informative) < MIN_INFORMATIVE_PAIRS:
            return None
        # A few pairs reject most hypotheses.
        for max_count, min_gain in ((PROBE_PAIRS, 0.0), (MAX_PAIRS, thresholds.min_gain)):
            indices = subsample_evenly(informative, max_count)
            pairs = motion.pairs.select_rows(indices)
            scores = self._detections.score_pairs(pairs, transforms.select_rows(indices), unit_m)
            gains = scores - self._detections.score_pairs(pairs, recorded.select_rows(indices), unit_m)
            gain = float(gains.mean())
            if gain <= min_gain:
                return None
        agreement = float(scores.mean())
        if agreement < MIN_ALTERNATIVE_AGREEMENT or gain * np.sqrt(len(gains)) < MIN_T_STATISTIC * gains.std(ddof=1):
            return None
        # A detector that repeats its output favours any hypothesis with less motion, and no motion most of all.
        static_agreement = self._detections.score_pairs(pairs, _build_identities(len(indices)), unit_m).mean()
        if thresholds.checks_static and agreement - static_agreement < (MIN_GAIN if must_beat_static else -gain / 4):
            return None
        # Other positions give other pairs, which may not overlap even under correct recorded positions.
        if motion.pairs is not self._recorded_pairs and agreement < self._recorded_agreement + MIN_GAIN:
            return None
        overall_agreement = self._measure_agreement(motion.pairs, transforms, MAX_PAIRS, unit_m)
        return _Evidence(cause, agreement - gain, agreement, overall_agreement, motion.is_forward)


def _build_identities(count: int) -> Transforms:
    return Transforms(np.ones(count, complex), np.zeros(count, complex))


def _describe_evidence(candidates: list[_Evidence]) -> str:
    """Name the best hypothesis, and those that the drive cannot tell from it."""
    min_agreement = max(candidate.overall_agreement for candidate in candidates) - _TIE_MARGIN
    ties = [candidate for candidate in candidates if candidate.overall_agreement >= min_agreement]
    ties = [candidate for candidate in ties if candidate.is_forward] or ties
    return (
        f"its frames contradict each other: {ties[0].recorded_agreement:.0%} of its lines agree between frames, and "
        f"{ties[0].agreement:.0%} would under another convention. "
        f"Likely cause: {'. Or '.join(candidate.cause for candidate in ties[:3])}"
    )
