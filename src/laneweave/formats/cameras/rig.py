"""Camera logs from a custom rig: a ``rig.json``, and for each drive a pose table and image directories."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from laneweave.formats.cameras.files import (
    FileIndex,
    find_log_truth,
    index_optional_truths,
    list_names,
    read_json,
    read_splits,
)
from laneweave.formats.cameras.synchronization import IMAGE_SUFFIXES, SensorStream, list_stream, synchronize_streams
from laneweave.formats.cameras.validation import CameraCalibration, build_calibration, build_distortion, check_frames
from laneweave.formats.ground_truth import LazyTruthMap
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.pose_table import PoseSelection, PoseTable
from laneweave.formats.parsing.records import normalize_name
from laneweave.formats.poses.lookup import PoseLookup
from laneweave.formats.poses.sources import read_pose_table
from laneweave.model.cameras import CameraLog
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_quaternion_poses
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import Progress

_RIG_FILE_NAME = "rig.json"
_POSE_FILE_NAME = "poses.csv"
_SCHEMA_HINT = (
    "A camera has name, width_px, height_px, intrinsics, translation and rotation, "
    "and optionally distortion and distortion_model"
)
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=100_000)]


# Unknown keys are rejected, since ignoring a misspelled "distortion" or "site" would silently give a wrong map.
class _CameraConfig(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    width_px: _Pixels
    height_px: _Pixels
    intrinsics: list[list[float]]
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]
    distortion: list[float] | None = None
    distortion_model: str = "radial-tangential"


class _RigConfig(msgspec.Struct, forbid_unknown_fields=True):
    cameras: Annotated[list[_CameraConfig], msgspec.Meta(min_length=1)]
    site: str | None = None
    calendar_time: bool = False
    max_skew_ms: Annotated[float, msgspec.Meta(ge=0)] = 50.0


def find_drive_directories(root: Path) -> list[Path]:
    """Return ``[root]`` if it is a drive, or else the drives in it. Without a ``rig.json`` there are none."""
    if (root / "images").is_dir() and (_has_rig_file(root) or _has_rig_file(root.parent)):
        return [root]
    directories = {path.parent for name in ("images", _POSE_FILE_NAME) for path in root.glob(f"[!.]*/{name}")}
    return sorted(directories) if any(map(_has_rig_file, (root, *directories))) else []


def read_rig_logs(root: Path, drives: Sequence[Path], split: str | None, progress: Progress) -> list[CameraLog]:
    """Read the ``drives`` of ``find_drive_directories(root)``.

    If ``root`` is itself a drive, its parent provides the splits and ground truth only if it has a ``rig.json``.
    """
    dataset_root = root.parent if root in drives and _has_rig_file(root.parent) else root
    splits = read_splits(dataset_root / "splits.json")
    truths = index_optional_truths(dataset_root / "truth")
    if unknown_names := splits.keys() - list_names(dataset_root) - {drive.name for drive in drives}:
        raise InputError(f"{dataset_root / 'splits.json'}: there is no drive named {min(unknown_names)!r}")
    selected = [drive for drive in drives if split in (None, splits.get(drive.name))]
    return [
        _read_log(drive, splits.get(drive.name), truths) for drive in progress(selected, "Reading logs", len(selected))
    ]


def _has_rig_file(directory: Path) -> bool:
    return (directory / _RIG_FILE_NAME).exists()


def _read_log(directory: Path, split: str | None, truths: Mapping[str, LazyTruthMap]) -> CameraLog:
    name = directory.name
    rig_file = (directory if _has_rig_file(directory) else directory.parent) / _RIG_FILE_NAME
    rig = read_json(rig_file, msgspec.json.Decoder(_RigConfig, strict=False), _SCHEMA_HINT)
    table = read_pose_table(directory / _POSE_FILE_NAME, PoseSelection(frozenset([name]), frozenset(), frozenset()))
    poses = PoseLookup(table)
    table_site, _ = poses.interpolate_drive(name, np.zeros(0, dtype=np.int64))
    site = table_site or normalize_name(rig.site) or name
    time_ns_by_token = _index_token_times(table, name)
    camera_streams = [
        (camera, list_stream(directory / "images" / camera.name, IMAGE_SUFFIXES, time_ns_by_token))
        for camera in _build_calibrations(rig, rig_file)
    ]
    reference_stream = next((stream for _, stream in camera_streams if stream.paths), None)
    if reference_stream is None:
        raise InputError(f"{directory}: found no image such as images/{rig.cameras[0].name}/<nanoseconds>.jpg")
    frames, dropped = synchronize_streams(
        name,
        reference_stream.times_ns,
        camera_streams,
        list_stream(directory / "lidar", [".npy"], time_ns_by_token),
        read_lidar_points=_read_npy_points,
        interpolate_poses=lambda times_ns: poses.interpolate_drive(name, times_ns)[1],
        max_skew_ns=rig.max_skew_ms * 1e6,
        files=FileIndex(directory),
    )
    with prefix_errors(str(directory)):
        check_frames(name, frames)
    unlisted_count = _count_unlisted_directories(camera_streams, directory / "images", rig_file)
    dropped[DropReason.UNLISTED_IMAGE_DIRECTORIES] = unlisted_count
    return CameraLog(name, site, frames, split, rig.calendar_time, find_log_truth(name, site, truths), dict(+dropped))


def _index_token_times(table: PoseTable, drive_name: str) -> dict[str, int]:
    """Return the drive's timestamps by token. A table of a single drive applies whatever that drive's name is."""
    has_single_drive = len(set(table.drives)) == 1
    return {
        token: time_ns
        for token, time_ns, drive in zip(table.tokens, table.timestamps_ns, table.drives, strict=True)
        if token and time_ns is not None and (has_single_drive or drive == drive_name)
    }


def _build_calibrations(rig: _RigConfig, rig_file: Path) -> list[CameraCalibration]:
    calibrations: dict[str, CameraCalibration] = {}
    for camera in rig.cameras:
        with prefix_errors(f"{rig_file}, camera {camera.name!r}"):
            if camera.name in calibrations:
                raise InputError("two cameras have this name")
            ego_from_camera = build_quaternion_poses(camera.translation, camera.rotation)
            distortion = build_distortion(camera.distortion, camera.distortion_model)
            calibrations[camera.name] = build_calibration(
                camera.name, camera.width_px, camera.height_px, camera.intrinsics, ego_from_camera, distortion
            )
    return list(calibrations.values())


def _count_unlisted_directories(
    camera_streams: Sequence[tuple[CameraCalibration, SensorStream]], image_directory: Path, rig_file: Path
) -> int:
    """Count the image directories of no camera. If a camera also has no images, raise: its name is misspelled."""
    other_names = list_names(image_directory) - {camera.name for camera, _ in camera_streams}
    unlisted = sorted(name for name in other_names if (image_directory / name).is_dir())
    empty_cameras = [camera.name for camera, stream in camera_streams if not stream.paths]
    if unlisted and empty_cameras:
        raise InputError(
            f"{rig_file}, camera {empty_cameras[0]!r}: it has no images, "
            f"and {image_directory / unlisted[0]} has no camera"
        )
    return len(unlisted)


def _read_npy_points(path: Path) -> np.ndarray:
    """Return the first three columns of a ``.npy`` array: x, y and z in metres in the ego frame."""
    prefix = f"{path}: not a .npy array of (N, 3) lidar returns"
    try:
        # Memory mapping never unpickles, and checks the header's shape against the file size.
        points_m = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{prefix}: {error}") from None
    if points_m.ndim != 2 or points_m.shape[1] < 3 or points_m.dtype.kind in "SUV":
        raise InputError(f"{prefix}: got shape {points_m.shape} and dtype {points_m.dtype}")
    return points_m[:, :3]
