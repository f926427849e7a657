"""Reader and writer of laneweave's drive log: JSON Lines with one frame per line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from laneweave.formats.detections.detection_file import DetectionFile, Layout
from laneweave.formats.detections.packed_lines import (
    build_lines,
    check_line_limits,
    create_line_locator,
    pack_json_lines,
)
from laneweave.formats.parsing.file_errors import LocationFormatter, create_locator
from laneweave.formats.parsing.json_values import decode_frame
from laneweave.formats.parsing.limits import FRAME_BYTES
from laneweave.formats.parsing.pose_table import parse_accuracies
from laneweave.formats.parsing.records import MAX_TIME_NS, normalize_names
from laneweave.formats.parsing.se3 import build_poses_from_rows, compute_quaternions_wxyz
from laneweave.formats.poses.gnss import project_fixes
from laneweave.formats.poses.validation import YAW_IN_FIX_MESSAGE, check_yaws_are_radians
from laneweave.georeferencing.poses import convert_poses_to_fixes
from laneweave.model import Drive, Reference
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses, compute_yaws_rad
from laneweave.runtime.errors import InputError

_Number = float | None
# A script that multiplies seconds by 1e9 writes a float.
_Timestamp = (
    Annotated[int, msgspec.Meta(ge=-MAX_TIME_NS, le=MAX_TIME_NS)] | Annotated[float, msgspec.Meta(gt=-9e18, lt=9e18)]
)


# The records cannot form reference cycles, so gc=False saves the garbage collector millions of visits.
class _PoseRecord(msgspec.Struct, gc=False):
    x: _Number = None
    y: _Number = None
    z: _Number = None
    yaw: _Number = None
    translation: tuple[_Number, _Number, _Number] | None = None
    rotation: tuple[_Number, _Number, _Number, _Number] | None = None
    lat: _Number = None
    latitude: _Number = None
    lon: _Number = None
    lng: _Number = None
    longitude: _Number = None
    alt: _Number = None
    altitude: _Number = None
    heading: _Number = None
    accuracy_m: _Number = None

    @property
    def is_gnss(self) -> bool:
        """Whether the pose is a GNSS fix. Coordinates in metres take precedence if it has both."""
        return self.x is None and not (self.translation and self.rotation) and (self.lat, self.latitude) != (None, None)


class _ElementRecord(msgspec.Struct, gc=False):
    category: str
    points: msgspec.Raw
    score: _Number = 1.0
    attributes: dict[str, str | int | float | bool | None] | None = None


class _FrameRecord(msgspec.Struct, gc=False):
    elements: list[_ElementRecord] | None = None
    drive: str | int | None = None
    site: str | int | None = None
    timestamp_ns: _Timestamp | None = None
    token: str | int | None = None
    pose: _PoseRecord | None = None
    accuracy_m: _Number = None


# Not strict, because JavaScript can write a timestamp in nanoseconds only as a string.
_FRAME_DECODER = msgspec.json.Decoder(_FrameRecord, strict=False)
_MISSING_POSE = _PoseRecord()
_INDENTED_OR_LIST = re.compile(rb'\s*(\[|\{\r?\n\s*")')
ELEMENTS_KEY = b'"elements"'
_FORMAT_HINT = "A drive log has one complete frame on each line"


def read_drive_log(path: Path, content: bytes) -> DetectionFile:
    """Read all frames of a log, which may belong to several drives."""
    if _INDENTED_OR_LIST.match(content):
        raise InputError(
            f"{path}: the JSON is indented or is one list, but a drive log has one complete frame on each line. "
            "Write json.dumps(frame) and a line break for each frame"
        )
    file = parse_log_lines(path, iterate_log_lines(content))
    check_has_elements_key(path, ELEMENTS_KEY in content)
    return file


def check_has_elements_key(path: Path, has_key: bool) -> None:
    """Reject a log in which no frame has the key. That is a misspelling or another format, not a failed detector."""
    if not has_key:
        raise InputError(f"{path}: every frame is missing the required field `elements`, the list of detected lines")


def iterate_log_lines(content: bytes, line_number: int = 1) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and a zero-copy view of each non-blank line. ``line_number`` is that of the first line."""
    view = memoryview(content)
    start = 0
    while start < len(content):
        end = content.find(b"\n", start) + 1 or len(content)
        if content.startswith(b"{", start) or not content[start:end].isspace():
            yield line_number, view[start:end]
        start = end
        line_number += 1


def parse_log_lines(path: Path, log_lines: Iterable[tuple[int, memoryview]]) -> DetectionFile:
    """Parse lines of the log at ``path``, as ``iterate_log_lines`` yields them."""
    frames = []
    line_numbers = []
    prefix = f"{path}, line"
    for line_number, text in log_lines:
        frames.append(decode_frame(_FRAME_DECODER, text, f"{prefix} {line_number}", _FORMAT_HINT))
        line_numbers.append(line_number)
    locate = create_locator(prefix, line_numbers)

    elements = [element for frame in frames for element in frame.elements or ()]
    element_counts = [len(frame.elements or ()) for frame in frames]
    locate_element = create_line_locator(element_counts, locate)
    packed = pack_json_lines([element.points for element in elements], locate_element)
    categories = [element.category for element in elements]
    scores = [element.score for element in elements]
    attributes = {
        index: {key: value for key, value in element.attributes.items() if value is not None}
        for index, element in enumerate(elements)
        if element.attributes
    }

    drives = normalize_names([frame.drive for frame in frames], locate)
    sites = normalize_names([frame.site for frame in frames], locate)
    timestamps_ns = [None if frame.timestamp_ns is None else round(frame.timestamp_ns) for frame in frames]
    pose_records = [frame.pose or _MISSING_POSE for frame in frames]
    poses = _parse_metric_poses(pose_records, drives, timestamps_ns, locate)
    utm_codes = None
    if any(pose.is_gnss for pose in pose_records):
        fixes = np.array([_parse_fix(pose, index, locate) for index, pose in enumerate(pose_records)], dtype=np.float64)
        gnss_poses, utm_codes = project_fixes(fixes, list(zip(drives, sites, strict=True)), timestamps_ns, locate)
        poses = np.fmax(poses, gnss_poses)  # In each row, at least one of the two is NaN.
    accuracies_m = [frame.accuracy_m or pose.accuracy_m for frame, pose in zip(frames, pose_records, strict=True)]
    return DetectionFile(
        path=path,
        layout=Layout.DRIVE_LOG,
        lines=build_lines(packed, element_counts, categories, scores, locate_element, attributes),
        has_z=packed.has_z,
        failed_frames=frozenset(index for index, frame in enumerate(frames) if frame.elements is None),
        site_from_ego=poses,
        drives=drives,
        sites=sites,
        timestamps_ns=timestamps_ns,
        tokens=normalize_names([frame.token for frame in frames], locate),
        utm_codes=utm_codes,
        accuracies_m=parse_accuracies(np.array(accuracies_m, dtype=np.float64), locate),
    )


def _parse_metric_poses(
    records: Sequence[_PoseRecord],
    drives: Sequence[str | None],
    timestamps_ns: Sequence[int | None],
    locate: LocationFormatter,
) -> Floats:
    """Return (N, 4, 4) poses, which are missing for GNSS and incomplete records."""
    rows: list[tuple[_Number, ...]] = []
    for pose in records:
        if pose.translation and pose.rotation:
            rows.append((*pose.translation, *pose.rotation))
        else:
            rows.append((pose.x, pose.y, pose.z or 0.0, pose.yaw))
    xyz_yaw = np.array([row if len(row) == 4 else [None] * 4 for row in rows], dtype=np.float64).reshape(-1, 4)
    check_yaws_are_radians(xyz_yaw, drives, timestamps_ns, locate)
    return build_poses_from_rows(rows, locate)


def _parse_fix(pose: _PoseRecord, index: int, locate: LocationFormatter) -> tuple[_Number, ...]:
    """Return longitude, latitude, height and heading, which are all ``None`` unless ``pose`` is a GNSS fix."""
    if not pose.is_gnss:
        return (None,) * 4
    if pose.heading is None and pose.yaw is not None:
        raise InputError(f"{locate(index)}: {YAW_IN_FIX_MESSAGE}")
    return (
        _get_first_number(pose.lon, pose.lng, pose.longitude),
        _get_first_number(pose.lat, pose.latitude),
        _get_first_number(pose.alt, pose.altitude, pose.z, 0.0),
        pose.heading,
    )


def _get_first_number(*values: _Number) -> _Number:
    return next((value for value in values if value is not None), None)


def encode_drive_log(drive: Drive) -> Iterator[bytes]:
    """Yield the lines of a drive's log, with points and scores at full precision.

    Raises:
        InputError: If the drive exceeds a limit of the reader, so that the log could not be read back.
    """
    lines = drive.gather_detections()
    frame_offsets = np.searchsorted(lines.frame_ids, np.arange(len(drive) + 1)).tolist()
    locate = create_locator(f"drive {drive.name[:80]!r}, frame", range(1, len(drive) + 1))
    # These two calls only check the lengths of the names.
    normalize_names([drive.name, drive.site], lambda _: locate(0))
    normalize_names(drive.tokens or (), locate)
    check_line_limits(lines, create_line_locator(np.diff(frame_offsets).tolist(), locate))
    poses = drive.site_from_ego
    pose_records = _build_fix_records(poses, drive.reference) if drive.reference else _build_pose_records(poses)
    accuracies_m = np.full(len(drive), np.nan) if drive.accuracies_m is None else drive.accuracies_m
    for frame, pose in enumerate(pose_records):
        record = {
            "drive": drive.name,
            "site": drive.site,
            "timestamp_ns": None if drive.timestamps_ns is None else int(drive.timestamps_ns[frame]),
            "token": None if drive.tokens is None else drive.tokens[frame],
            "pose": pose,
            "accuracy_m": None if np.isnan(accuracies_m[frame]) else float(accuracies_m[frame]),
            "elements": [
                {
                    "category": lines.categories[lines.category_ids[line]],
                    "score": float(lines.scores[line]),
                    "points": lines.points_m[lines.offsets[line] : lines.offsets[line + 1]].tolist(),
                }
                | ({"attributes": dict(lines.attributes[line])} if lines.attributes.get(line) else {})
                for line in range(frame_offsets[frame], frame_offsets[frame + 1])
            ],
        }
        text = _ENCODER.encode({key: value for key, value in record.items() if value is not None}) + b"\n"
        FRAME_BYTES.check_count(len(text), locate(frame))
        yield text


def _encode_numpy_scalar(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"cannot write {value!r} to a drive log: attributes must be strings, numbers or booleans")


_ENCODER = msgspec.json.Encoder(enc_hook=_encode_numpy_scalar)


def _build_fix_records(poses: Floats, reference: Reference) -> list[dict[str, float]]:
    fixes = convert_poses_to_fixes(poses, reference).round(11).tolist()
    return [dict(zip(("lon", "lat", "alt", "heading"), fix, strict=True)) for fix in fixes]


def _build_pose_records(poses: Floats) -> list[dict[str, float]] | list[dict[str, list[float]]]:
    """Use x, y and yaw if all poses are planar at z = 0, and otherwise a translation and a quaternion."""
    x_m, y_m = poses[:, :2, 3].T
    yaws_rad = compute_yaws_rad(poses)
    if np.abs(build_planar_poses(x_m, y_m, yaws_rad) - poses).max() > 1e-12:
        rows = zip(poses[:, :3, 3].tolist(), compute_quaternions_wxyz(poses).tolist(), strict=True)
        return [{"translation": translation, "rotation": wxyz} for translation, wxyz in rows]
    # arctan2 can be off in the last bit, so prefer the rounded yaw where it reproduces the pose exactly.
    rounded_yaws_rad = yaws_rad.round(12)
    is_exact = (build_planar_poses(x_m, y_m, rounded_yaws_rad) == poses).all(axis=(1, 2))
    xy_yaw = np.stack((x_m, y_m, np.where(is_exact, rounded_yaws_rad, yaws_rad)), axis=1)
    return [dict(zip(("x", "y", "yaw"), row, strict=True)) for row in xy_yaw.tolist()]
