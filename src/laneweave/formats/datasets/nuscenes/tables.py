"""The JSON tables, lidar files and official splits of nuScenes.

A version directory, such as ``v1.0-mini``, holds one set of tables. The row types declare only the fields that every
reader needs: a reader that needs more passes a subclass.
"""

import codecs
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from laneweave.formats.parsing.file_errors import read_file_bytes
from laneweave.formats.parsing.json_values import decode_json
from laneweave.formats.parsing.limits import FRAME_BYTES
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.runtime.errors import InputError

LIDAR_CHANNEL = "LIDAR_TOP"
LOCATIONS = ("boston-seaport", "singapore-hollandvillage", "singapore-onenorth", "singapore-queenstown")

Microseconds = Annotated[int, msgspec.Meta(ge=0, le=MAX_TIME_NS // 1000)]

_CHUNK_BYTES = 1 << 20

# Inclusive ranges of scene numbers, as nuscenes-devkit lists them in nuscenes/utils/splits.py.
_FULL_SPLITS = {
    "train": """
    1-2 4-11 19-34 41-76 120-135 138-139 149-152 154-155 157-168 170-185 187-188 190-196 199-200 202-204 206-214
    218-220 222 224-264 283-306 315-318 321 323-324 328 347-386 388-403 405-408 410-459 461-465 467-469 471-472
    474-480 499-502 504-515 517-518 525-539 541-546 566 568 570-578 580 582-600 639-679 681 683-689 695-698
    700-701 703-719 726-728 730-731 733-741 744 746-747 749-752 757-765 767-769 786-787 789-792 803-806 808-813
    815-817 819-822 847-856 858 860-866 868-873 875-878 880 882-903 945 947 949 952-953 955-961 975-984 988-992
    994-1025 1044-1058 1074-1102 1104-1110""",
    "val": """
    3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775
    777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073""",
    "test": """
    77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 606-624 827-831 833-842
    844-846 932-933 935-943 1026-1043""",
}
_MINI_SPLITS = {"train": "61 553 655 757 796 1077 1094 1100", "val": "103 916"}


class _Row(msgspec.Struct, gc=False):
    token: str


class _SampleRow(_Row):
    scene_token: str
    timestamp: Microseconds


class _SceneRow(_Row):
    name: str
    log_token: str


class _LogRow(_Row):
    location: str


class SensorRow(_Row):
    """A row of ``sensor.json``."""

    channel: str


class PoseRow(_Row):
    """A row of ``ego_pose.json``: x, y, z in metres and a quaternion w, x, y, z. NaN is decoded as ``None``."""

    translation: tuple[float | None, float | None, float | None]
    rotation: tuple[float | None, float | None, float | None, float | None]


class CalibrationRow(PoseRow):
    """A row of ``calibrated_sensor.json``, whose pose is ``ego_from_sensor``."""

    sensor_token: str


class SampleDataRow(msgspec.Struct, gc=False):
    """A row of ``sample_data.json``: one measurement of one sensor."""

    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    is_key_frame: bool


class KeyFrame(NamedTuple):
    """A sample, joined with its scene and log."""

    token: str
    timestamp_ns: int
    scene: str
    location: str


@dataclass(frozen=True)
class SensorTables[DataT: SampleDataRow, CalibrationT: CalibrationRow]:
    """The key-frame measurements of some samples, and the rows that they refer to."""

    measurements: dict[str, dict[str, DataT]]
    """By sample token and then by channel, in file order."""
    calibrations: dict[str, CalibrationT]
    """By token."""
    ego_poses: dict[str, PoseRow]
    """By token. A pose that ``ego_pose.json`` lacks is absent."""
    unresolved: list[DataT]
    """The measurements whose channel is unknown, because their calibration or sensor is missing."""


def find_version_directories(root: Path) -> list[Path]:
    """Return the version directories, smallest first, so that the full tables need not be read for a mini scene."""
    tables = [*root.glob("sample.json"), *root.glob("*/sample.json")]
    return [table.parent for table in sorted(tables, key=lambda table: (table.stat().st_size, table))]


def read_key_frames(directory: Path) -> Iterator[KeyFrame]:
    """Yield the samples of a version directory, in file order."""
    locations = {log.token: log.location for log in read_table(directory / "log.json", _LogRow)}
    scenes = {scene.token: scene for scene in read_table(directory / "scene.json", _SceneRow)}
    for sample in read_table(directory / "sample.json", _SampleRow):
        scene = scenes.get(sample.scene_token)
        if scene is None or scene.log_token not in locations:
            raise InputError(f"{directory}: scene.json or log.json lacks the scene of sample {sample.token}")
        yield KeyFrame(sample.token, sample.timestamp * 1000, scene.name, locations[scene.log_token])


def join_sensor_tables[DataT: SampleDataRow, CalibrationT: CalibrationRow](
    directory: Path,
    sample_tokens: Collection[str],
    sensors: Sequence[SensorRow],
    channels: Collection[str],
    data_type: type[DataT],
    calibration_type: type[CalibrationT],
) -> SensorTables[DataT, CalibrationT]:
    """Join ``sample_data`` with ``calibrated_sensor``, ``sensor`` and ``ego_pose``, streaming the large tables.

    Args:
        directory: A version directory.
        sample_tokens: The samples to select.
        sensors: All rows of ``sensor.json``.
        channels: The channels to select.
        data_type: The row type for ``sample_data.json``.
        calibration_type: The row type for ``calibrated_sensor.json``.
    """
    channel_by_sensor = {sensor.token: sensor.channel for sensor in sensors}
    calibrations = {row.token: row for row in read_table(directory / "calibrated_sensor.json", calibration_type)}
    measurements: dict[str, dict[str, DataT]] = defaultdict(dict)
    unresolved = []
    for row in stream_table(directory / "sample_data.json", data_type):
        if row.is_key_frame and row.sample_token in sample_tokens:
            calibration = calibrations.get(row.calibrated_sensor_token)
            channel = None if calibration is None else channel_by_sensor.get(calibration.sensor_token)
            if channel is None:
                unresolved.append(row)
            elif channel in channels:
                measurements[row.sample_token][channel] = row
    rows = [row for row_by_channel in measurements.values() for row in row_by_channel.values()]
    calibration_tokens = {row.calibrated_sensor_token for row in rows}
    pose_tokens = {row.ego_pose_token for row in rows}
    return SensorTables(
        dict(measurements),
        {token: calibration for token, calibration in calibrations.items() if token in calibration_tokens},
        {pose.token: pose for pose in stream_table(directory / "ego_pose.json", PoseRow) if pose.token in pose_tokens},
        unresolved,
    )


def read_table[T](path: Path, row_type: type[T]) -> list[T]:
    """Decode a table that fits in memory."""
    return decode_json(msgspec.json.Decoder(list[row_type]), read_file_bytes(path), str(path))  # type: ignore[valid-type]


def stream_table[T](path: Path, row_type: type[T]) -> Iterator[T]:
    """Decode a table of gigabytes in chunks. Rows contain no nested objects, so every closing brace ends a row."""
    decoder = msgspec.json.Decoder(list[row_type])  # type: ignore[valid-type]
    remainder = b""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            rows, brace, remainder = (remainder + chunk).rpartition(b"}")
            location = f"{path}, before byte {file.tell()}"
            FRAME_BYTES.check_count(len(remainder), location)
            if brace:
                # The first character is the table's opening bracket, or the comma after the previous chunk.
                yield from decode_json(decoder, b"[%b}]" % rows.removeprefix(codecs.BOM_UTF8).lstrip()[1:], location)
    if not remainder.rstrip().endswith(b"]"):
        raise InputError(f"{path}: the table is truncated: copy it again")


def read_lidar_points(path: Path) -> np.ndarray:
    """Return the (N, 3) float32 points of a sweep, in metres in the lidar frame. The file has five values per point."""
    try:
        return np.frombuffer(path.read_bytes(), dtype="<f4").reshape(-1, 5)[:, :3]
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: not a valid nuScenes lidar sweep: {error}") from None


def get_official_splits(*, mini: bool = False) -> dict[str, str]:
    """Return the split of each scene by name. The mini set trains on two validation scenes of the full set."""
    return {
        f"scene-{number:04d}": split
        for split, ranges in (_MINI_SPLITS if mini else _FULL_SPLITS).items()
        for bounds in (text.split("-") for text in ranges.split())
        for number in range(int(bounds[0]), int(bounds[-1]) + 1)
    }
