"""Layout detection and reading of camera logs."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from laneweave.formats.cameras.argoverse2 import read_argoverse2_logs
from laneweave.formats.cameras.files import find_log_truth, index_truths
from laneweave.formats.cameras.nuscenes import read_nuscenes_logs
from laneweave.formats.cameras.rig import find_drive_directories, read_rig_logs
from laneweave.formats.cameras.validation import check_split
from laneweave.formats.datasets.argoverse2.logs import find_pose_files
from laneweave.formats.datasets.nuscenes.tables import find_version_directories
from laneweave.model.cameras import CameraLog
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress


def read_camera_logs(
    root: PathLike, *, truth: PathLike | None = None, split: str | None = None, progress: Progress = skip_progress
) -> list[CameraLog]:
    """Read the metadata of camera logs. Images, lidar sweeps and maps stay on disk.

    Args:
        root: A directory with nuScenes tables, Argoverse 2 sensor logs or a custom rig's drives.
        truth: A file or directory of maps, each named after a log or a site, that replaces the dataset's ground truth.
        split: ``train``, ``val`` or ``test``, to read only that split.
        progress: Reports progress over the logs.

    Returns:
        At least one log, sorted by name, each with at least one frame. ``count_dropped`` reports what was omitted.
    """
    check_split(split)
    # Logs are named after directories, so ".." must be normalized. Resolving symlinks would lose the name of a split
    # directory that consists of symlinks.
    directory = Path(os.path.abspath(root))  # noqa: PTH100
    try:
        all_logs = sorted(_read_logs(directory, split, progress), key=lambda log: log.name)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or root}: {error.strerror}") from None
    if not all_logs:
        raise InputError(f"{root}: no log is in the split {split!r}" if split else f"{root}: the tables have no scene")
    logs = drop_empty_logs(all_logs)
    if not logs:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in count_dropped(all_logs).items())
        raise InputError(
            f"{root}: no frame has both its images and a pose ({reasons or 'there are no images'}). "
            "Check that the images are extracted, and that their timestamps have the same clock and unit as the poses"
        )
    if duplicates := [name for name, count in Counter(log.name for log in logs).items() if count > 1]:
        raise InputError(f"{root}: two logs are named {duplicates[0]!r}: remove one")
    return logs if truth is None else _replace_truths(logs, Path(truth).absolute())


def count_dropped(logs: Iterable[CameraLog]) -> dict[str, int]:
    """Return the sum of the logs' drop counts, by reason."""
    return dict(sum((Counter(log.dropped) for log in logs), Counter[str]()))


def drop_empty_logs(logs: Sequence[CameraLog]) -> list[CameraLog]:
    """Return the logs that have frames. The drop counts of the others are added to the first of them."""
    remaining = [log for log in logs if log.frames]
    empty = [log for log in logs if not log.frames]
    if remaining and empty:
        dropped = Counter(count_dropped([remaining[0], *empty]))
        dropped[DropReason.LOGS_WITHOUT_FRAMES] += len(empty)
        remaining[0] = replace(remaining[0], dropped=dict(dropped))
    return remaining


def _read_logs(root: Path, split: str | None, progress: Progress) -> list[CameraLog]:
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    if version_directories := find_version_directories(root):
        return read_nuscenes_logs(version_directories, split, progress)
    if drive_directories := find_drive_directories(root):
        return read_rig_logs(root, drive_directories, split, progress)
    if pose_files := find_pose_files(root):
        return read_argoverse2_logs(pose_files, split, progress)
    raise InputError(
        f"{root}: found no camera logs. Expected nuScenes tables (v1.0-*/sample.json), Argoverse 2 logs "
        "(<log id>/city_SE3_egovehicle.feather), or a rig.json with <drive>/poses.csv and <drive>/images/<camera>/"
    )


def _replace_truths(logs: Sequence[CameraLog], path: Path) -> list[CameraLog]:
    """Replace every log's ground truth by its map in ``path``, or by ``None``. At least one log must have a map."""
    if not path.exists():
        raise InputError(f"truth (--truth): there is no truth file or directory {path}")
    truths = index_truths(path)
    matches = [find_log_truth(log.name, log.site, truths) for log in logs]
    if not any(matches):
        raise InputError(
            f"{path}: no truth map is named after a log, such as {logs[0].name!r}, "
            f"or after a site, such as {logs[0].site!r}: rename the file"
        )
    return [replace(log, truth=truth) for log, truth in zip(logs, matches, strict=True)]
