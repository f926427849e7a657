"""The info pickle that MapTRv2 trains on: one record per frame, with its cameras and its ``annotation``.

Its Argoverse 2 dataset class reads ``samples``, with 3D points in the ego frame. Its nuScenes class reads ``infos``,
with 2D points in the lidar's frame, whose y axis points forward.
"""

import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laneweave.formats.cameras import read_camera_logs
from laneweave.formats.parsing.file_errors import read_file_bytes, translate_os_errors
from laneweave.formats.parsing.pose_table import Dataset
from laneweave.formats.parsing.safe_pickle import SafePickle
from laneweave.formats.parsing.se3 import has_pose, project_to_se2
from laneweave.formats.poses.sources import parse_info_pickle
from laneweave.model import Drive, Element, Reference
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraFrame, CameraLog, Shot
from laneweave.model.categories import KNOWN_CATEGORIES, Role
from laneweave.model.review import DOUBTFUL_ATTRIBUTE
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import replace_atomically
from laneweave.runtime.overwrite import check_signature
from laneweave.runtime.progress import Progress

INFO_FILE_NAME = "maptrv2_map_infos.pkl"
CLASS_NAMES = (*KNOWN_CATEGORIES, "centerline")
_SIGNATURE = rb"\x80\x04\x95.{8}\}\x94\(\x8c\x09laneweave\x94"
_PICKLE_PROTOCOL = 4


class InfoFrame(NamedTuple):
    """One record, and the pose at which its labels are cut."""

    record: dict[str, Any]
    timestamp_ns: int | None
    site_from_window: Floats
    """(4, 4), with x forward."""
    reference: Reference | None = None
    ground_z_m: float = 0.0
    """The height in the ego frame of labels from a map without heights."""


class InfoFile(NamedTuple):
    """The frames of an info file, and its other top-level entries."""

    frames: list[InfoFrame]
    header: dict[str, Any]
    is_lidar_frame: bool = False


def check_info_output(path: Path) -> None:
    """Raise ``InputError`` unless an info file can be written to ``path`` without destroying data."""
    check_signature(path, _SIGNATURE, "an info file")


def read_info_source(path: Path, progress: Progress) -> InfoFile:
    """Read the records of an info pickle of MapTRv2's converters, or build them from a directory of camera logs."""
    if path.is_dir():
        logs = read_camera_logs(path, progress=progress)
        return InfoFile([_build_camera_frame(log, frame) for log in logs for frame in log.frames], {})
    with translate_os_errors(path):
        pickled = SafePickle(path, read_file_bytes(path))
    table = parse_info_pickle(path, pickled)
    is_lidar_frame = table.dataset is Dataset.NUSCENES
    header = dict(pickled.value) if isinstance(pickled.value, dict) else {}
    records = header.pop("infos" if is_lidar_frame else "samples", None)
    poses = table.site_from_ego if table.site_from_lidar is None else project_to_se2(table.site_from_lidar, np.pi / 2)
    if records is None or not has_pose(poses).all():
        raise InputError(
            f"{path}: cameras (--cameras) must be an info pickle of MapTRv2 with a pose for every frame, "
            "or a directory of camera logs"
        )
    frames = [InfoFrame(*row) for row in zip(records, table.timestamps_ns, poses, strict=True)]
    return InfoFile(frames, header, is_lidar_frame)


def build_drive_records(drive: Drive) -> list[dict[str, Any]]:
    """Return a record without cameras for each frame of ``drive``. Without timestamps, the frames are numbered."""
    times_ns = range(len(drive)) if drive.timestamps_ns is None else drive.timestamps_ns.tolist()
    tokens = drive.tokens or [f"{drive.name}_{time_ns}" for time_ns in times_ns]
    return [_build_record(drive.name, *row) for row in zip(tokens, times_ns, drive.site_from_ego, strict=True)]


def annotate_record(
    record: dict[str, Any], labels: Iterable[Element], *, is_lidar_frame: bool = False, ground_z_m: float = 0.0
) -> dict[str, Any]:
    """Return ``record`` with ``labels``, which have x forward. Doubtful ones go to ``annotation_ignore``."""
    entries: dict[str, dict[str, list[Any]]] = {
        key: {name: [] for name in CLASS_NAMES} for key in ("annotation", "annotation_scores", "annotation_ignore")
    }
    for label in labels:
        name = "centerline" if label.role is Role.CENTERLINE else label.category
        x_m, y_m, *z_m = label.points.T
        columns = (-y_m, x_m) if is_lidar_frame else (x_m, y_m, *(z_m or [np.full(len(x_m), ground_z_m)]))
        key = "annotation_ignore" if label.attributes.get(DOUBTFUL_ATTRIBUTE) else "annotation"
        entries[key].setdefault(name, []).append(np.column_stack(columns))
        if key == "annotation":
            entries["annotation_scores"].setdefault(name, []).append(label.score)
    return record | entries


def write_info_file(records: Sequence[dict[str, Any]], source: InfoFile, path: Path) -> None:
    """Write ``records`` in the layout of ``source``, atomically."""
    root = {"laneweave": 1} | source.header | {"infos" if source.is_lidar_frame else "samples": list(records)}
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        _PortablePickler(file, _PICKLE_PROTOCOL).dump(root)


class _PortablePickler(pickle.Pickler):
    """MapTRv2 runs on NumPy 1, which lacks the module ``numpy._core`` that an array's own pickle refers to."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, ((0,),), np.asarray(value).__reduce__()[2]
        return NotImplemented


def _build_record(log_name: str, token: str, timestamp_ns: int, site_from_ego: Floats) -> dict[str, Any]:
    return {
        "token": token,
        "log_id": log_name,
        "timestamp": f"{timestamp_ns:019d}",  # MapTRv2 sorts the frames by this string.
        "lidar_path": "",
        "cams": {},
    } | _build_pose_entries(site_from_ego)


def _build_pose_entries(site_from_ego: Floats) -> dict[str, Floats]:
    return {"e2g_translation": site_from_ego[:3, 3].copy(), "e2g_rotation": site_from_ego[:3, :3].copy()}


def _build_camera_frame(log: CameraLog, frame: CameraFrame) -> InfoFrame:
    record = _build_record(log.name, frame.token, int(frame.timestamp_ns), frame.site_from_ego)
    record["cams"] = {
        shot.camera: _build_camera(shot) | _build_pose_entries(frame.site_from_ego) for shot in frame.shots
    }
    return InfoFrame(record, frame.timestamp_ns, frame.site_from_ego, log.reference, log.ground_z_m)


def _build_camera(shot: Shot) -> dict[str, Any]:
    if shot.distortion is not None and any(shot.distortion.coefficients):
        raise InputError(
            f"cameras (--cameras): camera {shot.camera!r} has lens distortion, but MapTRv2 reads pinhole images: "
            "undistort the images, or pass an info pickle of MapTRv2's own converter"
        )
    return {
        "img_fpath": str(shot.image),
        "intrinsics": shot.intrinsics,
        "extrinsics": np.linalg.inv(shot.ego_from_camera),
    }
