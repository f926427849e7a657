"""Camera logs from the key frames of a nuScenes dataset."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from laneweave.formats.cameras.files import FileIndex, find_log_truth, index_optional_truths, read_splits, read_sweep
from laneweave.formats.cameras.synchronization import PosedImage, UnsynchronizedFrame, build_frames
from laneweave.formats.cameras.validation import CameraCalibration, build_calibration, check_frames
from laneweave.formats.datasets.nuscenes.tables import (
    LIDAR_CHANNEL,
    LOCATIONS,
    CalibrationRow,
    KeyFrame,
    Microseconds,
    PoseRow,
    SampleDataRow,
    SensorRow,
    get_official_splits,
    join_sensor_tables,
    read_key_frames,
    read_lidar_points,
    read_table,
)
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.se3 import build_poses_from_array, create_missing_poses, has_pose
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraLog
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import Progress


class _Sensor(SensorRow):
    modality: str


class _Calibration(CalibrationRow):
    camera_intrinsic: tuple[tuple[float | None, ...], ...] = ()


class _Measurement(SampleDataRow):
    token: str
    timestamp: Microseconds
    filename: str
    width: int = 0
    height: int = 0


def read_nuscenes_logs(version_directories: Sequence[Path], split: str | None, progress: Progress) -> list[CameraLog]:
    """Read one log per scene. A scene that is in several of ``version_directories`` is read from the last one."""
    root = version_directories[0].parent
    files = FileIndex(root)
    expansion_maps = index_optional_truths(root / "maps/expansion")
    other_truths = index_optional_truths(root / "truth")
    logs = []
    visited_tokens: set[str] = set()
    for directory in reversed(version_directories):
        scenes = defaultdict(list)
        for sample in read_key_frames(directory):
            if sample.token not in visited_tokens:
                visited_tokens.add(sample.token)
                scenes[sample.scene, sample.location].append(sample)
        splits = _find_scene_splits(directory, scenes)
        selected = sorted((name, site) for name, site in scenes if split in (None, splits.get(name)))
        if not selected:
            continue
        builder = _FrameBuilder(directory, {sample.token for key in selected for sample in scenes[key]}, files)
        for name, site in progress(selected, f"Reading {directory.name}", len(selected)):
            candidates = [builder.build_frame(sample) for sample in scenes[name, site]]
            recorded_cameras = {camera for candidate in candidates for camera in candidate.images}
            frames, dropped = build_frames(candidates, builder.cameras, recorded_cameras, files)
            with prefix_errors(f"{directory}, {name}"):
                check_frames(name, frames)
            truth = expansion_maps.get(site) or find_log_truth(name, site, other_truths)
            logs.append(CameraLog(name, site, frames, splits.get(name), truth=truth, dropped=dict(dropped)))
    return logs


def _find_scene_splits(directory: Path, scenes: Collection[tuple[str, str]]) -> Mapping[str, str]:
    """Return the splits by scene name, from ``splits.json`` or else the official lists. A scene is (name, site)."""
    if custom := read_splits(directory / "splits.json", ignore_unknown_keys=True):
        return custom
    official = get_official_splits(mini=directory.name.endswith("mini"))
    # Other datasets in this layout reuse nuScenes' scene names.
    return {name: official[name] for name, site in scenes if name in official and site in LOCATIONS}


class _FrameBuilder:
    """Builds frames from the joined sensor tables of some samples."""

    def __init__(self, directory: Path, sample_tokens: Collection[str], files: FileIndex) -> None:
        self._directory = directory
        self._files = files
        sensors = read_table(directory / "sensor.json", _Sensor)
        self.cameras = list(dict.fromkeys(sensor.channel for sensor in sensors if sensor.modality == "camera"))
        channels = {LIDAR_CHANNEL, *self.cameras}
        tables = join_sensor_tables(directory, sample_tokens, sensors, channels, _Measurement, _Calibration)
        if tables.unresolved:
            raise self._create_reference_error("calibrated_sensor.json or sensor.json", tables.unresolved[0])
        self._measurements = tables.measurements
        self._calibration_rows = tables.calibrations
        self._ego_from_sensor = _build_poses(directory / "calibrated_sensor.json", [*tables.calibrations.values()])
        self._site_from_ego = _build_poses(directory / "ego_pose.json", [*tables.ego_poses.values()])
        self._calibration_cache: dict[tuple[str, int, int], CameraCalibration] = {}

    def build_frame(self, sample: KeyFrame) -> UnsynchronizedFrame:
        """Consume a sample: return its existing files, at the time of its lidar or else of its first camera."""
        measurements = self._measurements.pop(sample.token, {})
        channels = (LIDAR_CHANNEL, *self.cameras)
        reference = next((measurements[channel] for channel in channels if channel in measurements), None)
        if reference is None:
            return UnsynchronizedFrame(sample.token, sample.timestamp_ns, create_missing_poses(1)[0], {}, None)
        images = {}
        lidar = None
        for channel, row in measurements.items():
            path = self._files.find_file(row.filename)
            if path is None:
                continue
            if channel == LIDAR_CHANNEL:
                lidar = partial(read_sweep, path, read_lidar_points, self._ego_from_sensor[row.calibrated_sensor_token])
            else:
                images[channel] = PosedImage(self._get_calibration(channel, row), path, self._get_ego_pose(row))
        return UnsynchronizedFrame(
            sample.token, reference.timestamp * 1000, self._get_ego_pose(reference), images, lidar
        )

    def _get_ego_pose(self, row: _Measurement) -> Floats:
        if row.ego_pose_token not in self._site_from_ego:
            raise self._create_reference_error("ego_pose.json", row)
        return self._site_from_ego[row.ego_pose_token]

    def _get_calibration(self, channel: str, row: _Measurement) -> CameraCalibration:
        token = row.calibrated_sensor_token
        key = (token, row.width, row.height)
        if key not in self._calibration_cache:
            location = f"{self._directory / 'calibrated_sensor.json'}, record {token} (for sample_data {row.token})"
            with prefix_errors(location):
                self._calibration_cache[key] = build_calibration(
                    channel,
                    row.width,
                    row.height,
                    self._calibration_rows[token].camera_intrinsic,  # type: ignore[arg-type]
                    self._ego_from_sensor[token],
                )
        return self._calibration_cache[key]

    def _create_reference_error(self, table: str, row: _Measurement) -> InputError:
        path = self._directory / "sample_data.json"
        return InputError(f"{path}, record {row.token}: {table} lacks the record that it refers to")


def _build_poses(path: Path, rows: Sequence[PoseRow]) -> dict[str, Floats]:
    """Return the validated (4, 4) pose of each row of the table at ``path``, by token."""

    def format_location(index: int) -> str:
        return f"{path}, record {rows[index].token}"

    values = np.array([(*row.translation, *row.rotation) for row in rows], dtype=np.float64).reshape(-1, 7)
    poses = build_poses_from_array(values, format_location)
    is_valid = has_pose(poses)
    if not is_valid.all():
        raise InputError(f"{format_location(int(is_valid.argmin()))}: the pose contains NaN, infinity or null")
    return {row.token: pose for row, pose in zip(rows, poses, strict=True)}
