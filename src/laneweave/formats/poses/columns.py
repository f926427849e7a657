"""Poses from the named columns of a table."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.pose_table import PoseTable, parse_accuracies
from laneweave.formats.parsing.records import normalize_names, parse_argoverse2_token
from laneweave.formats.parsing.se3 import build_poses_from_array, create_missing_poses
from laneweave.formats.parsing.text_table import parse_numbers
from laneweave.formats.parsing.time_columns import TIME_COLUMNS_WITH_UNIT, parse_time_column, select_time_column
from laneweave.formats.poses.gnss import project_fixes
from laneweave.formats.poses.validation import GNSS_HINT, YAW_IN_FIX_MESSAGE, check_yaws_are_radians
from laneweave.runtime.errors import InputError

POSE_SYNTAX = "x, y, yaw or x, y, z, qw, qx, qy, qz or lat, lon and optionally heading"
QUATERNION_COLUMNS = ("qw", "qx", "qy", "qz")
POSE_COLUMNS = ("x", "y", "z", "yaw", "yaw_deg", *QUATERNION_COLUMNS, "lat", "lon", "alt", "heading")
METADATA_COLUMNS = ("token", "drive", "site", "accuracy_m")
POSE_ALIASES: dict[str, tuple[str, ...]] = {
    "token": ("sample_token",),
    **{axis: (f"{axis}_m", f"t{axis}_m") for axis in "xyz"},
    "yaw": ("yaw_rad",),
    "lat": ("lat_deg", "latitude", "latitude_deg"),
    "lon": ("lon_deg", "longitude", "longitude_deg", "lng", "lng_deg", "long", "long_deg"),
    "alt": ("alt_m", "altitude", "altitude_m"),
    "heading": ("heading_deg",),
}
_OPTIONAL_COLUMNS = ("z", "alt", "heading")


def select_frame_keys(names: Collection[str]) -> list[str]:
    """Return the columns that identify a frame: the token, the time, both or neither."""
    time_column = select_time_column(names)
    if "token" not in names:
        return [time_column] if time_column else []
    # Beside a token, a time without a unit is not needed, and may count from anything.
    return ["token", time_column] if time_column and time_column in TIME_COLUMNS_WITH_UNIT else ["token"]


def select_pose_columns(names: Collection[str], location: str) -> tuple[str, ...]:
    """Return the columns that form the pose. The third, the height, may be absent from ``names``, as may a heading."""
    if "x" not in names and "lat" in names:
        pose_columns: tuple[str, ...] = ("lon", "lat", "alt" if "alt" in names else "z", "heading")
        hint = f"The poses are in latitude and longitude. {GNSS_HINT}"
        if "heading" not in names and ("yaw" in names or "yaw_deg" in names):
            raise InputError(f"{location}: {YAW_IN_FIX_MESSAGE}")
    else:
        candidates = (QUATERNION_COLUMNS, ("yaw",), ("yaw_deg",))
        rotation_columns = next((columns for columns in candidates if set(columns) <= set(names)), ("yaw",))
        pose_columns = ("x", "y", "z", *rotation_columns)
        hint = f"A pose is {POSE_SYNTAX}. Positions are in metres and yaws in radians"
    if missing := [name for name in pose_columns if name not in (*names, *_OPTIONAL_COLUMNS)]:
        raise InputError(f"{location}: no column {missing[0]!r}. {hint}")
    return pose_columns


def build_pose_table(
    path: Path,
    columns: Mapping[str, Sequence[str]],
    pose_columns: Sequence[str],
    locate: LocationFormatter,
    *,
    has_semicolons: bool,
) -> PoseTable:
    """Parse ``columns``, which hold text. If ``pose_columns`` is empty, all poses are missing."""
    empty_column = [""] * len(next(iter(columns.values())))
    drives, sites, tokens = (
        normalize_names(columns.get(name, empty_column), locate) for name in ("drive", "site", "token")
    )
    time_column = select_time_column(columns) or "timestamp_ns"
    explicit_timestamps_ns = parse_time_column(time_column, columns.get(time_column, empty_column), locate)
    timestamps_ns = [
        parse_argoverse2_token(token).timestamp_ns if timestamp_ns is None else timestamp_ns
        for token, timestamp_ns in zip(tokens, explicit_timestamps_ns, strict=True)
    ]
    number_columns = [columns.get(name, empty_column) for name in (*pose_columns, "accuracy_m")]
    numbers = parse_numbers(number_columns, locate, has_semicolons=has_semicolons)
    values = numbers[:, :-1]
    for name, is_empty in zip(pose_columns, np.isnan(values).all(axis=0), strict=True):
        if is_empty and name not in _OPTIONAL_COLUMNS:
            raise InputError(f"{path}: the column {name!r} holds no numbers")
        if is_empty and name != "heading":
            values[:, 2] = 0.0
    utm_codes = None
    if "heading" in pose_columns:
        poses, utm_codes = project_fixes(values, list(zip(drives, sites, strict=True)), timestamps_ns, locate)
    elif pose_columns:
        if "yaw" in pose_columns:
            check_yaws_are_radians(values, drives, timestamps_ns, locate)
        elif "yaw_deg" in pose_columns:
            values[:, 3] = np.radians(values[:, 3])
        poses = build_poses_from_array(values, locate)
    else:
        poses = create_missing_poses(len(values))
    accuracies_m = parse_accuracies(numbers[:, -1], locate)
    return PoseTable(
        path, None, poses, drives, sites, timestamps_ns, tokens, utm_codes=utm_codes, accuracies_m=accuracies_m
    )
