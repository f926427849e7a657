"""Training and validation splits of camera logs.

The official dataset splits validate on roads that also occur in training, so a geographic split is available too.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import shapely

from laneweave.formats.cameras import count_dropped, read_camera_logs
from laneweave.formats.cameras.reader import drop_empty_logs
from laneweave.formats.cameras.validation import check_split
from laneweave.geometry.footprints import compute_footprints
from laneweave.model import Window
from laneweave.model.arrays import Bools, Floats, compute_offsets
from laneweave.model.cameras import CameraLog
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress

_DEFAULT_WINDOW = Window(-30.0, 30.0, -15.0, 15.0)
_DIRECTION_COUNT = 16
_OVERLAP_TOLERANCE_M = 1e-3


def read_split(
    root: PathLike,
    window: Window,
    *,
    training: bool,
    split: str | None = None,
    by_ground: bool = False,
    truth: PathLike | None = None,
    progress: Progress = skip_progress,
) -> list[CameraLog]:
    """Read the logs of one split: the dataset's own, or with ``by_ground`` one from ``split_by_ground``.

    If ``split`` is ``None``, training uses ``train``, or every log of a dataset without splits. Inference uses every
    log, or ``val`` with ``by_ground``.
    """
    if not by_ground and (split is not None or not training):
        return read_camera_logs(root, truth=truth, split=split, progress=progress)
    check_split(split)
    logs = read_camera_logs(root, truth=truth, progress=progress)
    if by_ground:
        logs = split_by_ground(logs, window=window)
    available_splits = sorted({log.split for log in logs if log.split})
    if not available_splits:
        return logs
    split = split or ("train" if training else "val")
    split_logs = [log for log in logs if log.split == split]
    if not split_logs:
        raise InputError(
            f"{root}: no log is in the split {split!r}, only in {' and '.join(available_splits)}: name one with --split"
            + ("" if by_ground else ", or create a geographic split with --by-ground")
        )
    # Count over all logs, because a log of another split may carry the drop counts of this split's frames.
    dropped = count_dropped(logs)
    if len(split_logs) < len(logs):
        dropped = dropped | {f"logs outside the split {split}": len(logs) - len(split_logs)}
    return [replace(log, dropped={} if index else dropped) for index, log in enumerate(split_logs)]


def split_by_ground(
    logs: Sequence[CameraLog], *, val_share: float = 0.2, window: Window = _DEFAULT_WINDOW
) -> list[CameraLog]:
    """Partition frames into ``train`` and ``val`` so that no validation window overlaps a training window.

    At each site, a straight line separates the fraction ``val_share`` of the frames for validation. Training frames
    whose windows overlap a validation window are dropped and counted in ``dropped``. A log with frames on both sides
    becomes ``<name>-train`` and ``<name>-val``. A site too small to partition is used for training only, and logs of
    the ``test`` split are returned unchanged. The result does not depend on the order of ``logs``.
    """
    if not 0 < val_share < 1:
        raise InputError(f"val_share must be between 0 and 1 (exclusive), got {val_share}")
    logs_by_site = defaultdict(list)
    for log in sorted(logs, key=lambda log: log.name):
        if log.split != "test" and log.frames:
            logs_by_site[log.site].append(log)
    parts_by_log: dict[CameraLog, list[CameraLog]] = {}
    for site_logs in logs_by_site.values():
        site_from_ego = np.array([frame.site_from_ego for log in site_logs for frame in log.frames])
        is_train, is_val = _partition_frames(site_from_ego, val_share, window)
        offsets = compute_offsets([len(log.frames) for log in site_logs])
        for log, start, end in zip(site_logs, offsets[:-1], offsets[1:], strict=True):
            parts_by_log[log] = _split_log(log, is_train[start:end], is_val[start:end])
    split_logs = drop_empty_logs([part for log in logs for part in parts_by_log.get(log, [log])])
    if not any(log.split == "val" for log in split_logs):
        raise InputError("no site is large enough for a training window and a validation window that do not overlap")
    return split_logs


def _partition_frames(site_from_ego: Floats, val_share: float, window: Window) -> tuple[Bools, Bools]:
    """Return the training and validation masks of (N, 4, 4) poses, for the direction that drops the fewest frames."""
    frame_count = len(site_from_ego)
    val_count = round(val_share * frame_count)
    if not val_count:
        return np.ones(frame_count, dtype=bool), np.zeros(frame_count, dtype=bool)
    footprints = compute_footprints(window, site_from_ego)
    radius_m = np.hypot(max(-window.x_min_m, window.x_max_m), max(-window.y_min_m, window.y_max_m))
    partitions = []
    for angle_rad in np.linspace(0, 2 * np.pi, _DIRECTION_COUNT, endpoint=False):
        projections_m = site_from_ego[:, :2, 3] @ (np.cos(angle_rad), np.sin(angle_rad))
        is_val = np.zeros(frame_count, dtype=bool)
        is_val[np.argsort(projections_m, kind="stable")[-val_count:]] = True
        is_near_border = np.abs(projections_m - projections_m[is_val].min()) <= 2 * radius_m + _OVERLAP_TOLERANCE_M
        border_train_ids = np.flatnonzero(is_near_border & ~is_val)
        # One match per window is sufficient. A busy road has millions of overlapping pairs.
        overlapping_indices, _ = shapely.STRtree(footprints[is_near_border & is_val]).query_nearest(
            footprints[border_train_ids], max_distance=_OVERLAP_TOLERANCE_M, all_matches=False
        )
        is_train = ~is_val
        is_train[border_train_ids[overlapping_indices]] = False
        partitions.append((is_train, is_val))
    is_train, is_val = partitions[np.argmax([is_train.sum() for is_train, _ in partitions])]
    if not is_train.any():
        return np.ones(frame_count, dtype=bool), np.zeros(frame_count, dtype=bool)
    return is_train, is_val


def _split_log(log: CameraLog, is_train: Bools, is_val: Bools) -> list[CameraLog]:
    """Return the log's non-empty parts, or one empty part. The first part carries the drop counts."""
    overlap_drops = Counter({DropReason.FRAMES_OVERLAPPING_VALIDATION: int((~is_train & ~is_val).sum())})
    masks = {split: mask for split, mask in (("train", is_train), ("val", is_val)) if mask.any()} or {"train": is_train}
    return [
        replace(
            log,
            name=f"{log.name}-{split}" if len(masks) > 1 else log.name,
            frames=tuple(compress(log.frames, mask)),
            split=split,
            dropped={} if index else dict(Counter(log.dropped) + overlap_drops),
        )
        for index, (split, mask) in enumerate(masks.items())
    ]
