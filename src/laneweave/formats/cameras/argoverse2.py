"""Camera logs from the Argoverse 2 sensor dataset."""

from collections.abc import Sequence
from pathlib import Path

from laneweave.formats.cameras.files import FileIndex
from laneweave.formats.cameras.synchronization import IMAGE_SUFFIXES, list_stream, synchronize_streams
from laneweave.formats.cameras.validation import SPLITS, CameraCalibration, build_calibration, check_frames
from laneweave.formats.datasets.argoverse2.logs import (
    INTRINSICS_COLUMNS,
    POSE_COLUMNS,
    RING_CAMERA_PREFIX,
    find_map_archive,
    parse_city_code,
    read_calibration_rows,
    read_lidar_points,
)
from laneweave.formats.ground_truth import LazyTruthMap
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.pose_table import PoseSelection
from laneweave.formats.poses.argoverse2 import read_argoverse2_poses
from laneweave.formats.poses.lookup import PoseLookup
from laneweave.model.cameras import CameraLog
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_quaternion_poses
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import Progress

# One camera period, so that a single missing image does not drop a frame.
# The ego origin is on the rear axle. Measured on the lane boundaries near the vehicle in four logs.
_GROUND_Z_M = -0.32
_MAX_SKEW_NS = 50e6


def read_argoverse2_logs(pose_files: Sequence[Path], split: str | None, progress: Progress) -> list[CameraLog]:
    """Read the logs that contain ``pose_files``. A log's split is the name of its parent directory."""
    selected = [path for path in pose_files if split in (None, path.parent.parent.name)]
    return [_read_log(path) for path in progress(selected, "Reading logs", len(selected))]


def _read_log(pose_file: Path) -> CameraLog:
    directory = pose_file.parent
    name = directory.name
    archive = find_map_archive(directory)
    site = (parse_city_code(archive.name) if archive else None) or name
    split = directory.parent.name if directory.parent.name in SPLITS else None
    if not (directory / "sensors/cameras").is_dir():
        return CameraLog(name, site, (), split, dropped={DropReason.LOGS_WITHOUT_CAMERAS: 1})
    camera_streams = [
        (camera, list_stream(directory / "sensors/cameras" / camera.name, IMAGE_SUFFIXES))
        for camera in _read_ring_cameras(directory / "calibration")
    ]
    lidar_stream = list_stream(directory / "sensors/lidar", [".feather"])
    streams = [lidar_stream, *(stream for _, stream in camera_streams)]
    reference_stream = next((stream for stream in streams if stream.paths), lidar_stream)
    selection = PoseSelection(frozenset([name]), frozenset(), frozenset())
    poses = PoseLookup(read_argoverse2_poses(pose_file, [pose_file], selection))
    frames, dropped = synchronize_streams(
        name,
        reference_stream.times_ns,
        camera_streams,
        lidar_stream,
        read_lidar_points=read_lidar_points,
        interpolate_poses=lambda times_ns: poses.interpolate_drive(name, times_ns)[1],
        max_skew_ns=_MAX_SKEW_NS,
        files=FileIndex(directory),
    )
    with prefix_errors(str(directory)):
        check_frames(name, frames)
    truth = LazyTruthMap(archive) if archive else None
    return CameraLog(
        name, site, frames, split, calendar_time=False, truth=truth, dropped=dict(dropped), ground_z_m=_GROUND_Z_M
    )


def _read_ring_cameras(directory: Path) -> list[CameraCalibration]:
    """Return the cameras sorted by name, which puts ``ring_front_center`` first. The images are already undistorted."""
    intrinsics_file = directory / "intrinsics.feather"
    extrinsics_file = directory / "egovehicle_SE3_sensor.feather"
    intrinsics = read_calibration_rows(intrinsics_file, INTRINSICS_COLUMNS)
    extrinsics = read_calibration_rows(extrinsics_file, POSE_COLUMNS)
    cameras = []
    for name in sorted(name for name in intrinsics if name.startswith(RING_CAMERA_PREFIX)):
        with prefix_errors(f"{extrinsics_file}, {name}"):
            if name not in extrinsics:
                raise InputError("the sensor is missing")
            ego_from_camera = build_quaternion_poses(extrinsics[name][:3], extrinsics[name][3:])
        fx, fy, cx, cy, width_px, height_px = intrinsics[name]
        camera_matrix = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
        with prefix_errors(f"{intrinsics_file} and {extrinsics_file.name}, {name}"):
            cameras.append(build_calibration(name, int(width_px), int(height_px), camera_matrix, ego_from_camera))
    return cameras
