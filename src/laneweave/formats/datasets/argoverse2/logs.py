"""The directory layout and Feather tables of Argoverse 2 sensor logs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from laneweave.formats.parsing.se3 import build_poses_from_array
from laneweave.model.arrays import Floats, Ints
from laneweave.runtime.errors import InputError

if TYPE_CHECKING:
    import pyarrow

ARCHIVE_PATTERN = "log_map_archive_*.json"
POSE_COLUMNS = ("tx_m", "ty_m", "tz_m", "qw", "qx", "qy", "qz")
INTRINSICS_COLUMNS = ("fx_px", "fy_px", "cx_px", "cy_px", "width_px", "height_px")
RING_CAMERA_PREFIX = "ring_"

_POSE_FILE_NAME = "city_SE3_egovehicle.feather"


def find_pose_files(root: Path) -> list[Path]:
    """Return the pose files under ``root``, which is a log, a split, the sensor dataset or its parent directory."""
    for depth in range(4):
        if paths := sorted(root.glob("*/" * depth + _POSE_FILE_NAME)):
            return paths
    return []


def find_map_archive(log_directory: Path) -> Path | None:
    """Return the log's map archive, if it has one."""
    return min(log_directory.glob(f"map/{ARCHIVE_PATTERN}"), default=None)


def parse_city_code(map_path: str) -> str | None:
    """Return the city code, such as ``PIT``, in the file name of a log's map."""
    match = re.search(r"____([A-Z]+)_city_", map_path)
    return match[1] if match else None


def read_pose_rows(path: Path) -> tuple[Ints, Floats]:
    """Return the (N,) timestamps in nanoseconds and the (N, 7) ``POSE_COLUMNS`` of a pose file."""
    with _read_feather(path, ["timestamp_ns", *POSE_COLUMNS], "pose file") as table:
        rows = _stack_columns(table, POSE_COLUMNS)
        return table["timestamp_ns"].to_numpy().astype(np.int64, casting="same_kind"), rows


def build_log_poses(path: Path, rows: Floats) -> Floats:
    """Validate the rows of the pose file ``path``, and return (N, 4, 4) ``site_from_ego``, NaN where missing."""
    return build_poses_from_array(rows, lambda row: f"{path}, row {row + 1}")


def read_calibration_rows(path: Path, columns: Sequence[str]) -> dict[str, Floats]:
    """Return ``columns`` of a calibration file by sensor name. The rows of ring cameras must be finite."""
    with _read_feather(path, ["sensor_name", *columns], "calibration file") as table:
        rows = _stack_columns(table, columns)
    row_by_sensor = dict(zip(map(str, table["sensor_name"].to_pylist()), rows, strict=True))
    for name, row in row_by_sensor.items():
        if name.startswith(RING_CAMERA_PREFIX) and not np.isfinite(row).all():
            raise InputError(f"{path}, {name}: {', '.join(columns)} must be finite, got {row.tolist()}")
    return row_by_sensor


def read_lidar_points(path: Path) -> Floats:
    """Return the (N, 3) points of a lidar sweep, in metres in the ego frame."""
    columns = ["x", "y", "z"]
    with _read_feather(path, columns, "lidar sweep") as table:
        return _stack_columns(table, columns)


@contextmanager
def _read_feather(path: Path, columns: list[str], description: str) -> Iterator[pyarrow.Table]:
    """Yield ``columns`` of a Feather file. Errors in reading or converting them become ``InputError``."""
    from pyarrow import ArrowException

    from laneweave.formats.parsing.feather_columns import read_feather_columns

    try:
        yield read_feather_columns(path, columns)
    except InputError:
        raise
    except (ArrowException, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a valid Argoverse 2 {description}: {error}") from None


def _stack_columns(table: pyarrow.Table, columns: Sequence[str]) -> Floats:
    return np.stack([table[name].to_numpy() for name in columns], axis=1).astype(np.float64)
