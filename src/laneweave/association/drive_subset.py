"""The input of association and of the engines: frames of a drive, with statistics of the full drive.

A tile's engine receives only some frames of each drive, but must weight them as it would in the full drive.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from laneweave.association.detection_range import DetectionRange, estimate_detection_range, estimate_point_range
from laneweave.association.visibility import MIN_CONFIDENCE, estimate_reference_score, estimate_window, normalize_scores
from laneweave.model import Drive, Window
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import compute_yaws_rad

CALENDAR_START_NS = 946_684_800 * 10**9
CALENDAR_END_NS = 4_102_444_800 * 10**9
"""The years 2000 to 2100 in Unix time. Other clocks, such as Argoverse 2's or uptime, differ between drives."""
NO_CALENDAR_TIME = -1
MAX_FRAME_INTERVAL_NS = 20 * 10**9


class TimestampFault(StrEnum):
    """Why a drive's timestamps are not calendar times, with the remedy."""

    MISSING = "timestamp_ns is missing in some or all frames"
    MICROSECONDS = "timestamp_ns seems to hold microseconds: multiply it by 1,000"
    MILLISECONDS = "timestamp_ns seems to hold milliseconds: multiply it by 1,000,000"
    SECONDS = "timestamp_ns seems to hold seconds: multiply it by 1,000,000,000"
    OTHER_CLOCK = "timestamp_ns is not Unix time in nanoseconds, from the years 2000 to 2100"


class DriveStatistics(
    msgspec.Struct, frozen=True, rename={"reference_score": "usual_best", "has_known_window": "votes"}
):
    """Properties that are estimated from a full drive. Stores persist them as JSON."""

    window: Window
    reference_score: float
    """See ``estimate_reference_score``."""
    has_heights: bool
    has_known_window: bool
    """False if the drive has no detections and no window was specified. Its frames then are no evidence of absence."""
    period_ns: tuple[int, int] | None
    """The first and last timestamp, or None if they are not calendar times."""
    timestamp_fault: str | None = None
    """The ``TimestampFault`` if ``period_ns`` is None."""
    detection_range: DetectionRange | None = None
    """Format 1 stores have neither this nor ``timestamp_fault``."""


@dataclass(frozen=True, eq=False)
class DriveSubset:
    """Some or all frames of a drive."""

    drive: Drive
    statistics: DriveStatistics
    misfit_mask: Bools | None = None
    """(F,) the frames that alignment flagged as not aligned. None if there are none."""

    @classmethod
    def from_drive(cls, drive: Drive, window: Window | None = None) -> Self:
        """Wrap a full drive. ``window`` defaults to an estimate from its detections."""
        timestamp_fault = _find_timestamp_fault(drive.timestamps_ns)
        reference_score = estimate_reference_score(drive)
        is_confident = normalize_scores(drive.lines.scores, reference_score) >= MIN_CONFIDENCE
        detection_range = estimate_detection_range(drive.lines, is_confident)
        if drive.point_detections is not None:
            detection_range = msgspec.structs.replace(
                detection_range, points=estimate_point_range(drive.point_detections)
            )
        statistics = DriveStatistics(
            window=window or estimate_window(drive),
            reference_score=reference_score,
            has_heights=drive.has_heights,
            has_known_window=bool(len(drive.lines) or window),
            period_ns=None if timestamp_fault else _get_period_ns(drive.timestamps_ns),
            timestamp_fault=timestamp_fault,
            detection_range=detection_range,
        )
        return cls(drive, statistics)

    @property
    def calendar_times_ns(self) -> Ints:
        """(F,) Unix timestamps, or ``NO_CALENDAR_TIME`` for every frame."""
        if self.drive.timestamps_ns is None or not self.statistics.period_ns:
            return np.full(len(self.drive), NO_CALENDAR_TIME)
        return self.drive.timestamps_ns

    @cached_property
    def confidences(self) -> Floats:
        """(L,) detection scores relative to the drive's reference score, at most 1."""
        return normalize_scores(self.drive.lines.scores, self.statistics.reference_score)

    @property
    def point_confidences(self) -> Floats:
        """The same for the drive's ``point_detections``."""
        if (points := self.drive.point_detections) is None:
            return np.empty(0)
        # A format 1 store holds small outlines of signs as lines, and its statistics lack their range.
        point_range = self.detection_range.points or estimate_point_range(points)
        return normalize_scores(points.scores, point_range.reference_score)

    @cached_property
    def detection_range(self) -> DetectionRange:
        """That of the full drive, or that of these frames if the statistics lack it."""
        stored_range = self.statistics.detection_range
        return stored_range or estimate_detection_range(self.drive.lines, self.confidences >= MIN_CONFIDENCE)

    @property
    def positions_m(self) -> Floats:
        """(F, 2) vehicle positions in the site frame."""
        return self.drive.site_from_ego[:, :2, 3]

    def select_frames(self, frame_ids: Ints) -> Self:
        """Return the subset with only ``frame_ids``, which must be strictly increasing."""
        if len(frame_ids) == len(self.drive):
            return self
        misfit_mask = None if self.misfit_mask is None else self.misfit_mask[frame_ids]
        return replace(self, drive=self.drive.take(frame_ids), misfit_mask=misfit_mask)

    def count_dropped(self) -> Counter[str]:
        """Count, by drop reason, the input that does not reach any engine."""
        low_score_counts: dict[str, int] = {
            DropReason.LOW_SCORE_LINES: int((self.confidences < MIN_CONFIDENCE).sum()),
            DropReason.LOW_SCORE_POINTS: int((self.point_confidences < MIN_CONFIDENCE).sum()),
        }
        return Counter(self.drive.dropped) + Counter(low_score_counts)

    def argsort_by_time(self) -> Ints:
        """Return the frame indices in time order, or in input order if the drive has no timestamps."""
        timestamps_ns = self.drive.timestamps_ns
        return np.arange(len(self.drive)) if timestamps_ns is None else np.argsort(timestamps_ns, kind="stable")


def build_drive_subsets(drives: Iterable[Drive], window: Window | None = None) -> list[DriveSubset]:
    """Apply ``DriveSubset.from_drive`` to each drive."""
    return [DriveSubset.from_drive(drive, window) for drive in drives]


def _get_period_ns(timestamps_ns: Ints | None) -> tuple[int, int]:
    return (0, 0) if timestamps_ns is None else (int(timestamps_ns.min()), int(timestamps_ns.max()))


def _find_timestamp_fault(timestamps_ns: Ints | None) -> TimestampFault | None:
    if timestamps_ns is None:
        return TimestampFault.MISSING
    first, last = _get_period_ns(timestamps_ns)
    for unit_ns, fault in (
        (1, None),
        (10**3, TimestampFault.MICROSECONDS),
        (10**6, TimestampFault.MILLISECONDS),
        (10**9, TimestampFault.SECONDS),
    ):
        if first * unit_ns >= CALENDAR_START_NS and last * unit_ns < CALENDAR_END_NS:
            # Nanoseconds since start-up can lie in these ranges too, but then frames would be too far apart.
            interval_ns = (last - first) * unit_ns / len(timestamps_ns)
            return TimestampFault.OTHER_CLOCK if fault and interval_ns > MAX_FRAME_INTERVAL_NS else fault
    return TimestampFault.OTHER_CLOCK


@dataclass(frozen=True)
class GridOrigin:
    """The origin of the engines' spatial grids in the site frame. Stores persist it as JSON.

    Tiles with the same origin produce the same lines where they overlap.
    """

    corner_m: tuple[float, float]
    """The minimum x and y of a drive's positions. Association works relative to it."""
    start_m: tuple[float, float]
    start_yaw_rad: float
    """With ``start_m``, the drive's first pose. The llm engine works relative to it."""

    @classmethod
    def from_subset(cls, subset: DriveSubset) -> Self:
        """Derive the origin from the poses of ``subset``."""
        site_from_ego = subset.drive.site_from_ego[subset.argsort_by_time()[0]]
        return cls(
            corner_m=tuple(subset.positions_m.min(axis=0).tolist()),
            start_m=tuple(site_from_ego[:2, 3].tolist()),
            start_yaw_rad=float(compute_yaws_rad(site_from_ego)),
        )
