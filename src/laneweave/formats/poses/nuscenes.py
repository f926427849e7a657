"""A pose table from the key frames of a nuScenes dataset."""

from collections.abc import Sequence
from pathlib import Path

from laneweave.formats.datasets.nuscenes.tables import (
    LIDAR_CHANNEL,
    CalibrationRow,
    KeyFrame,
    PoseRow,
    SampleDataRow,
    SensorRow,
    join_sensor_tables,
    read_key_frames,
    read_table,
)
from laneweave.formats.parsing.pose_table import Dataset, PoseSelection, PoseTable
from laneweave.formats.parsing.se3 import build_poses_from_rows


def read_nuscenes_poses(root: Path, version_directories: Sequence[Path], selection: PoseSelection) -> PoseTable:
    """Read the ego and lidar poses of the key frames that ``selection`` names by token, timestamp or scene.

    A key frame is omitted if its lidar sweep, or that sweep's ego pose, is missing.
    """
    frames: list[KeyFrame] = []
    ego_poses: list[PoseRow] = []
    calibrations: list[PoseRow] = []
    for directory in version_directories:
        loaded_tokens = {frame.token for frame in frames}
        requested = {
            frame.token: frame
            for frame in read_key_frames(directory)
            if frame.token not in loaded_tokens and _is_selected(frame, selection)
        }
        if not requested:
            continue
        sensors = read_table(directory / "sensor.json", SensorRow)
        tables = join_sensor_tables(directory, requested, sensors, {LIDAR_CHANNEL}, SampleDataRow, CalibrationRow)
        for token, measurements in tables.measurements.items():
            sweep = measurements[LIDAR_CHANNEL]
            if sweep.ego_pose_token in tables.ego_poses:
                frames.append(requested[token])
                ego_poses.append(tables.ego_poses[sweep.ego_pose_token])
                calibrations.append(tables.calibrations[sweep.calibrated_sensor_token])

    def format_location(index: int) -> str:
        return f"{root}, sample {frames[index].token}"

    site_from_ego = build_poses_from_rows([(*row.translation, *row.rotation) for row in ego_poses], format_location)
    ego_from_lidar = build_poses_from_rows([(*row.translation, *row.rotation) for row in calibrations], format_location)
    return PoseTable(
        root,
        Dataset.NUSCENES,
        site_from_ego,
        drives=[frame.scene for frame in frames],
        sites=[frame.location for frame in frames],
        timestamps_ns=[frame.timestamp_ns for frame in frames],
        tokens=[frame.token for frame in frames],
        site_from_lidar=site_from_ego @ ego_from_lidar,
    )


def _is_selected(frame: KeyFrame, selection: PoseSelection) -> bool:
    return (
        frame.token in selection.tokens
        or frame.timestamp_ns in selection.timestamps_ns
        or frame.scene in selection.drives
    )
