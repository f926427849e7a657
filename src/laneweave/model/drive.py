"""Frames, and the drive that holds them in flat arrays."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from laneweave.model.arrays import Floats, Ints, freeze_floats
from laneweave.model.element import Element
from laneweave.model.lines import Lines
from laneweave.model.pose import Pose, check_poses
from laneweave.model.reference import Reference
from laneweave.runtime.errors import InputError


@dataclass(frozen=True, eq=False)
class Frame:
    """The detections at one pose, in the ego frame (x forward, y left, z up)."""

    pose: Pose
    elements: Sequence[Element]
    timestamp_ns: int | None = None
    token: str | None = None
    accuracy_m: float | None = field(default=None, kw_only=True)
    """The standard deviation of the position on each axis, if it is known."""

    def __post_init__(self) -> None:
        if not isinstance(self.pose, Pose):
            raise InputError(f"a frame's pose must be a Pose, such as Pose.from_xy_yaw(x, y, yaw), got {self.pose!r}")
        object.__setattr__(self, "elements", tuple(self.elements))
        if self.accuracy_m is not None:
            accuracies_m = normalize_accuracies([self.accuracy_m])
            object.__setattr__(self, "accuracy_m", None if accuracies_m is None else float(accuracies_m[0]))


def normalize_accuracies(values: ArrayLike) -> Floats | None:
    """Return validated (N,) accuracies in metres with NaN where unknown, or ``None`` if none is known.

    Receivers report 0 when they have no estimate, so 0 is unknown, like ``None`` and NaN.
    """
    accuracies_m = freeze_floats(values, "accuracy_m")
    if accuracies_m.ndim != 1:
        raise InputError(f"accuracy_m must be one number per frame, got the shape {accuracies_m.shape}")
    is_invalid = (accuracies_m < 0) | np.isinf(accuracies_m)
    if is_invalid.any():
        raise InputError(
            f"accuracy_m must be a positive standard deviation in metres, got {accuracies_m[is_invalid][0]:g}. "
            "Omit it where it is unknown"
        )
    is_known = accuracies_m > 0
    return freeze_floats(np.where(is_known, accuracies_m, np.nan), "accuracy_m") if is_known.any() else None


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The poses of one drive without its detections, which is all that ``add_lanes`` needs."""

    site_from_ego: Floats
    """(F, 4, 4). The order must be chronological if ``timestamps_ns`` is ``None``."""
    timestamps_ns: Ints | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "site_from_ego", _freeze_poses(self.site_from_ego))
        _check_one_per_pose("timestamps_ns", self.timestamps_ns, len(self.site_from_ego))


def _freeze_poses(site_from_ego: Floats) -> Floats:
    poses = freeze_floats(site_from_ego, "site_from_ego")
    if poses.shape[1:] != (4, 4) or not len(poses):
        raise InputError(f"site_from_ego must hold the 4 x 4 poses of at least one frame, got the shape {poses.shape}")
    check_poses(poses)
    return poses


def _check_one_per_pose(name: str, values: Sized | None, pose_count: int) -> None:
    if values is not None and len(values) != pose_count:
        raise InputError(f"{name} must have one entry for each of the {pose_count} poses, got {len(values)}")


@dataclass(frozen=True, eq=False)
class Drive:
    """F frames from one vehicle, in any order. Unusable lines are dropped here and counted in ``dropped``."""

    name: str
    site_from_ego: Floats
    """(F, 4, 4)."""
    lines: Lines
    site: str | None = None
    timestamps_ns: Ints | None = None
    tokens: tuple[str, ...] | None = None
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Counts by reason, such as ``{"frames with no pose": 2}``."""
    reference: Reference | None = None
    """The projection that was applied to GNSS poses, or ``None`` if the input poses were in metres."""
    accuracies_m: Floats | None = field(default=None, kw_only=True)
    """(F,) standard deviations of the positions on each axis: positive, or NaN if unknown. ``None`` if all are."""
    point_detections: Lines | None = field(default=None, kw_only=True)
    """The detections of point elements, such as signs, or ``None``. Those in ``lines`` are moved here."""

    def __post_init__(self) -> None:
        try:
            self._check_poses()
            self._drop_unusable_lines()
        except InputError as error:
            raise InputError(f"drive {self.name!r}: {error}") from None

    def _check_poses(self) -> None:
        object.__setattr__(self, "site_from_ego", _freeze_poses(self.site_from_ego))
        _check_one_per_pose("timestamps_ns", self.timestamps_ns, len(self))
        _check_one_per_pose("tokens", self.tokens, len(self))
        if self.accuracies_m is not None:
            accuracies_m = normalize_accuracies(self.accuracies_m)
            _check_one_per_pose("accuracies_m", self.accuracies_m, len(self))
            object.__setattr__(self, "accuracies_m", accuracies_m)

    def _drop_unusable_lines(self) -> None:
        lines = self.lines if self.point_detections is None else self.lines.concatenate(self.point_detections)
        if len(lines) and not 0 <= lines.frame_ids.min() <= lines.frame_ids.max() < len(self):
            raise InputError(
                f"frame_ids must lie between 0 and {len(self) - 1}, "
                f"got {lines.frame_ids.min()} to {lines.frame_ids.max()}"
            )
        is_usable, dropped = lines.find_usable_lines()
        if dropped or (np.diff(lines.frame_ids) < 0).any():
            indices = np.flatnonzero(is_usable)
            lines = lines.take(indices[np.argsort(lines.frame_ids[indices], kind="stable")])
        # A half-precision sigmoid can round to just above 1.
        is_out_of_range = (lines.scores < 0) | (lines.scores > 1.001)
        if is_out_of_range.any():
            index = is_out_of_range.argmax()
            raise InputError(
                f"frame {lines.frame_ids[index] + 1} has the score {lines.scores[index]:g}, but scores must lie "
                "between 0 and 1: convert percentages or logits first"
            )
        is_point = lines.flag_points()
        point_detections = lines.take(np.flatnonzero(is_point)) if is_point.any() else None
        object.__setattr__(self, "point_detections", point_detections)
        object.__setattr__(self, "lines", lines.take(np.flatnonzero(~is_point)) if is_point.any() else lines)
        object.__setattr__(self, "dropped", dict(Counter(self.dropped) + Counter(dropped)))

    @classmethod
    def from_frames(cls, frames: Iterable[Frame], *, name: str = "drive", site: str | None = None) -> Self:
        """Build a drive from ``frames``. Timestamps and tokens are retained only if every frame has one."""
        frames = list(frames)
        timestamps_ns = [frame.timestamp_ns for frame in frames if frame.timestamp_ns is not None]
        tokens = tuple(frame.token for frame in frames if frame.token is not None)
        frame_ids = [i for i, frame in enumerate(frames) for _ in frame.elements]
        return cls(
            name,
            np.array([frame.pose.site_from_ego for frame in frames]),
            Lines.from_elements([element for frame in frames for element in frame.elements], frame_ids),
            site,
            np.array(timestamps_ns, dtype=np.int64) if len(timestamps_ns) == len(frames) else None,
            tokens if len(tokens) == len(frames) else None,
            accuracies_m=np.array([frame.accuracy_m for frame in frames], dtype=np.float64),
        )

    def __len__(self) -> int:
        return len(self.site_from_ego)

    @property
    def has_heights(self) -> bool:
        """Whether the points have a z coordinate, or any pose has a non-zero z."""
        return self.lines.points_m.shape[1] == 3 or bool(self.site_from_ego[:, 2, 3].any())

    def gather_detections(self) -> Lines:
        """Return ``lines`` and ``point_detections`` together, in order of frame."""
        if self.point_detections is None:
            return self.lines
        detections = self.lines.concatenate(self.point_detections)
        return detections.take(np.argsort(detections.frame_ids, kind="stable"))

    def take(self, frame_ids: Ints) -> Self:
        """Return a drive of the frames at ``frame_ids``, which must be distinct."""
        new_ids = np.full(len(self), -1)
        new_ids[frame_ids] = np.arange(len(frame_ids))

        def take_frames(lines: Lines) -> Lines:
            lines = lines.take(np.flatnonzero(new_ids[lines.frame_ids] >= 0))
            return replace(lines, frame_ids=new_ids[lines.frame_ids])

        return replace(
            self,
            site_from_ego=self.site_from_ego[frame_ids],
            lines=take_frames(self.lines),
            point_detections=None if self.point_detections is None else take_frames(self.point_detections),
            timestamps_ns=None if self.timestamps_ns is None else self.timestamps_ns[frame_ids],
            tokens=None if self.tokens is None else tuple(self.tokens[i] for i in frame_ids),
            accuracies_m=None if self.accuracies_m is None else self.accuracies_m[frame_ids],
        )

    def frames(self) -> Iterator[Frame]:
        """Unpack the frames, in their stored order."""
        lines = self.gather_detections()
        offsets = np.searchsorted(lines.frame_ids, np.arange(len(self) + 1))
        for i, pose in enumerate(self.site_from_ego):
            yield Frame(
                Pose(pose),
                [lines.get_element(line) for line in range(offsets[i], offsets[i + 1])],
                None if self.timestamps_ns is None else int(self.timestamps_ns[i]),
                None if self.tokens is None else self.tokens[i],
                accuracy_m=None if self.accuracies_m is None else self.accuracies_m[i],
            )

    def site_points_m(self, lines: Lines | None = None) -> Floats:
        """Return the points of this drive's ``lines``, by default of ``self.lines``, in the site frame as (P, 3)."""
        lines = self.lines if lines is None else lines
        points = lines.points_m
        poses = self.site_from_ego[np.repeat(lines.frame_ids, np.diff(lines.offsets))]
        return np.einsum("pij,pj->pi", poses[:, :3, : points.shape[1]], points) + poses[:, :3, 3]
