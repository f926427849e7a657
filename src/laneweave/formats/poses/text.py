"""Poses from a CSV table with named columns, or from a TUM trajectory."""

import csv
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter, create_locator
from laneweave.formats.parsing.limits import ROW_BYTES
from laneweave.formats.parsing.pose_table import PoseTable
from laneweave.formats.parsing.records import MAX_TIME_NS, normalize_names, parse_argoverse2_token
from laneweave.formats.parsing.se3 import build_poses_from_array
from laneweave.formats.poses.gnss import project_fixes
from laneweave.formats.poses.validation import GNSS_HINT, check_yaws_are_radians
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

_CSV_SYNTAX = "token or timestamp_ns, then x, y, yaw or x, y, z, qw, qx, qy, qz or lat, lon, heading"
_TUM_SYNTAX = "a TUM trajectory has 8 numbers per line: seconds x y z qx qy qz qw"
_TUM_COLUMNS = ("timestamp", "x", "y", "z", "qx", "qy", "qz", "qw")
_TUM_HEADERS = (_TUM_COLUMNS, ("timestamp", "tx", "ty", "tz", "qx", "qy", "qz", "qw"))

_KEY_COLUMNS = ("token", "timestamp_ns", "drive", "site")
_QUATERNION_COLUMNS = ("qw", "qx", "qy", "qz")
_KNOWN_COLUMNS = {*_KEY_COLUMNS, "x", "y", "z", "yaw", "yaw_deg", *_QUATERNION_COLUMNS, "lat", "lon", "heading"}
_COLUMN_ALIASES = {
    "token": ("sample_token",),
    **{axis: (f"{axis}_m", f"t{axis}_m") for axis in "xyz"},
    "yaw": ("yaw_rad",),
    "lat": ("lat_deg", "latitude", "latitude_deg"),
    "lon": ("lon_deg", "longitude", "longitude_deg", "lng", "lng_deg", "long", "long_deg"),
    "alt": ("alt_m", "altitude", "altitude_m"),
    "heading": ("heading_deg",),
}
_COLUMNS_BY_ALIAS = {alias: name for name, aliases in _COLUMN_ALIASES.items() for alias in aliases}
_BRACKETED_UNIT = re.compile(r" ?[(\[](m|ns|rad|deg)(?:rees|ians)?[)\]]")
_DELIMITERS = ",;\t| "
_MAX_HEADER_LINE_NUMBER = 100

_MISSING_VALUES = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"}
_THOUSANDS_SEPARATED = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+\s*")


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]
    """The canonical name of each column."""


def read_pose_text(path: Path, content: bytes) -> PoseTable:
    """Read ``content`` as a CSV table if it has a header with known columns, and otherwise as a TUM trajectory."""
    lines = []
    prefix = f"{path}, line"
    for line_number, line in enumerate(content.splitlines(keepends=True), 1):
        location = f"{prefix} {line_number}"
        ROW_BYTES.check_count(len(line), location)
        try:
            lines.append(line.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError:
            raise InputError(f"{location}: a pose table must be text in UTF-8") from None
    header = _find_header(lines)
    return _read_tum(path, lines) if header is None else _read_csv(path, lines, header)


def _find_header(lines: Sequence[str]) -> _Header | None:
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE_NUMBER], 1):
        if not re.search("token|timestamp", line, re.IGNORECASE):
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([_normalize_units(line).lstrip("# ")], delimiter=delimiter, skipinitialspace=True))
            names = list(map(_normalize_column_name, cells))
            if {"token", "timestamp_ns"} & set(names) and len(_KNOWN_COLUMNS & set(names)) > 2:
                return _Header(line_number, delimiter, names)
    return None


def _normalize_units(text: str) -> str:
    """Convert to lower case and turn bracketed units into suffixes: ``Yaw (°)`` becomes ``yaw_deg``."""
    return _BRACKETED_UNIT.sub(r"_\1", text.lower().replace("°", "deg"))


def _normalize_column_name(cell: str) -> str:
    name = "_".join(_normalize_units(cell).replace("-", " ").split())
    return _COLUMNS_BY_ALIAS.get(name, name)


def _read_csv(path: Path, lines: Sequence[str], header: _Header) -> PoseTable:
    pose_columns = _select_pose_columns(header.names, f"{path}, line {header.line_number}")
    columns, line_numbers = _read_columns(path, lines, header, pose_columns)
    locate = create_locator(f"{path}, line", line_numbers)
    empty_column = [""] * len(line_numbers)
    drives = normalize_names(columns.get("drive", empty_column), locate)
    sites = normalize_names(columns.get("site", empty_column), locate)
    tokens = normalize_names(columns.get("token", empty_column), locate)
    explicit_timestamps_ns = _parse_timestamps_ns(columns.get("timestamp_ns", empty_column), locate, in_seconds=False)
    timestamps_ns = [
        parse_argoverse2_token(token).timestamp_ns if timestamp_ns is None else timestamp_ns
        for token, timestamp_ns in zip(tokens, explicit_timestamps_ns, strict=True)
    ]
    values = _parse_numbers(
        [columns.get(name, empty_column) for name in pose_columns], locate, has_semicolons=header.delimiter == ";"
    )
    heights_m = values[:, 2]
    if np.isnan(heights_m).all():
        heights_m[:] = 0.0
    is_empty = np.isnan(values).all(axis=0)
    if is_empty.any():
        raise InputError(f"{path}: the column {pose_columns[is_empty.argmax()]!r} holds no numbers")
    if "heading" in pose_columns:
        poses, utm_codes = project_fixes(values, list(zip(drives, sites, strict=True)), timestamps_ns, locate)
        return PoseTable(path, None, poses, drives, sites, timestamps_ns, tokens, utm_codes=utm_codes)
    if "yaw" in pose_columns:
        check_yaws_are_radians(values, drives, timestamps_ns, locate)
    elif "yaw_deg" in pose_columns:
        yaw_column = pose_columns.index("yaw_deg")
        values[:, yaw_column] = np.radians(values[:, yaw_column])
    return PoseTable(path, None, build_poses_from_array(values, locate), drives, sites, timestamps_ns, tokens)


def _select_pose_columns(names: Sequence[str], location: str) -> tuple[str, ...]:
    """Validate a header and return the columns that form the pose. The third, the height, may be absent."""
    if "x" not in names and "lat" in names:
        pose_columns: tuple[str, ...] = ("lon", "lat", "alt" if "alt" in names else "z", "heading")
        hint = f"The poses are in latitude and longitude. {GNSS_HINT}"
    else:
        candidates = (_QUATERNION_COLUMNS, ("yaw",), ("yaw_deg",))
        rotation_columns = next((columns for columns in candidates if set(columns) <= set(names)), ("yaw",))
        pose_columns = ("x", "y", "z", *rotation_columns)
        hint = f"A pose table has {_CSV_SYNTAX}. Positions are in metres and yaws in radians"
    if missing := [name for name in pose_columns if name not in (*names, "z")]:
        raise InputError(f"{location}: no column {missing[0]!r}. {hint}")
    if duplicates := sorted(name for name in (*_KEY_COLUMNS, *pose_columns) if names.count(name) > 1):
        raise InputError(f"{location}: two columns are named {duplicates[0]!r}: keep one")
    return pose_columns


def _read_columns(
    path: Path, lines: Sequence[str], header: _Header, pose_columns: Sequence[str]
) -> tuple[dict[str, list[str]], list[int]]:
    """Return the cells of the key and pose columns by name, and the line number on which each row starts."""
    column_indices = {name: header.names.index(name) for name in (*_KEY_COLUMNS, *pose_columns) if name in header.names}
    min_cell_count = max(column_indices.values()) + 1
    first_pose_index = column_indices[pose_columns[0]]
    columns: dict[str, list[str]] = {name: [] for name in column_indices}
    # Without strict, the reader takes everything after an unmatched quote as one cell.
    reader = csv.reader(lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_numbers = []
    next_line_number = header.line_number + 1
    try:
        for row in reader:
            line_number = next_line_number
            next_line_number = header.line_number + reader.line_num + 1
            if not "".join(row).strip() or row[0].startswith("#"):
                continue
            if len(row) < min_cell_count or "".join(row[len(header.names) :]).strip():
                raise InputError(
                    f"{path}, line {line_number}: expected {len(header.names)} cells, got {len(row)}. "
                    "Check whether the file is truncated, or a number contains a comma"
                )
            # Concatenated tables repeat their header.
            first_pose_cell = row[first_pose_index]
            if first_pose_cell[:1].isalpha() and _normalize_column_name(first_pose_cell) in _KNOWN_COLUMNS:
                if any(_normalize_column_name(row[index]) != name for name, index in column_indices.items()):
                    raise InputError(
                        f"{path}, line {line_number}: this header differs from that on line {header.line_number}: "
                        "use the same columns throughout the table"
                    )
                continue
            for name, index in column_indices.items():
                columns[name].append(row[index])
            line_numbers.append(line_number)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {next_line_number}: a quote does not close at the end of its cell ({error})"
        ) from None
    if not line_numbers:
        raise InputError(f"{path}: the table is empty: it has a header but no poses")
    return columns, line_numbers


def _read_tum(path: Path, lines: Sequence[str]) -> PoseTable:
    rows: list[tuple[str, ...]] = []
    line_numbers = []
    for line_number, line in enumerate(lines, 1):
        cells = tuple(line.partition("#")[0].replace(",", " ").lower().split())
        if not cells or cells in _TUM_HEADERS:
            continue
        if not rows:
            _check_first_tum_row(cells, f"{path}, line {line_number}")
        if len(cells) != len(_TUM_COLUMNS):
            raise InputError(
                f"{path}, line {line_number}: got {len(cells)} values, but {_TUM_SYNTAX}. "
                "Check whether the file is truncated"
            )
        rows.append(cells)
        line_numbers.append(line_number)
    if not rows:
        raise InputError(f"{path}: the file is empty, or holds only comments")
    locate = create_locator(f"{path}, line", line_numbers)
    columns = {name: [row[index] for row in rows] for index, name in enumerate(_TUM_COLUMNS)}
    timestamps_ns = _parse_timestamps_ns(columns["timestamp"], locate, in_seconds=True)
    values = _parse_numbers([columns[name] for name in ("x", "y", "z", *_QUATERNION_COLUMNS)], locate)
    no_names = [None] * len(rows)
    return PoseTable(path, None, build_poses_from_array(values, locate), no_names, no_names, timestamps_ns, no_names)


def _check_first_tum_row(cells: Sequence[str], location: str) -> None:
    """Reject a file that is in neither format, with a message that describes both."""
    if len(cells) == len(_TUM_COLUMNS) and cells[0].lstrip("+-.")[:1].isdigit():
        return
    if "lat" in map(_normalize_column_name, cells):
        raise InputError(f"{location}: a table of latitudes needs a 'token' or 'timestamp_ns' column. {GNSS_HINT}")
    raise InputError(f"{location}: unknown pose format. A CSV table has a header with {_CSV_SYNTAX}, and {_TUM_SYNTAX}")


def _parse_numbers(
    columns: Sequence[Sequence[str]], locate: LocationFormatter, *, has_semicolons: bool = False
) -> Floats:
    """Parse C columns of N cells into an (N, C) array. A missing value is NaN."""
    # A comma that could be a thousands separator is a decimal separator only if the rest of the table shows that it is.
    has_decimal_commas = not any("." in cell for column in columns for cell in column) and (
        has_semicolons
        or any("," in cell and not _THOUSANDS_SEPARATED.fullmatch(cell) for column in columns for cell in column)
    )
    values = np.full((len(columns[0]), len(columns)), np.nan)
    for column_index, column in enumerate(columns):
        for row, cell in enumerate(column):
            try:
                values[row, column_index] = float(cell.replace(",", ".") if has_decimal_commas else cell)
            except ValueError:
                if cell.strip().lower() not in _MISSING_VALUES:
                    raise InputError(f"{locate(row)}: {cell[:40]!r} is not a plain number, such as -1234.5") from None
    return values


def _parse_timestamps_ns(cells: Sequence[str], locate: LocationFormatter, *, in_seconds: bool) -> list[int | None]:
    """Parse timestamps in nanoseconds or seconds. ``Decimal`` keeps the digits that a float would lose."""
    timestamps_ns: list[int | None] = []
    for row, cell in enumerate(cells):
        if cell.strip().lower() in _MISSING_VALUES:
            timestamps_ns.append(None)
            continue
        try:
            # In scientific notation a comma cannot be a thousands separator.
            timestamp_ns = Decimal(cell.replace(",", ".") if "E" in cell else cell).scaleb(9 if in_seconds else 0)
            if not abs(timestamp_ns) <= MAX_TIME_NS:
                raise OverflowError
        except ArithmeticError:
            unit = "seconds" if in_seconds else "nanoseconds"
            raise InputError(f"{locate(row)}: {cell[:40]!r} is not a timestamp in {unit}") from None
        if not in_seconds and timestamp_ns > 10**15 and int(timestamp_ns.as_tuple().exponent) > 8:
            raise InputError(
                f"{locate(row)}: the timestamp {cell} has lost digits, as happens in a spreadsheet: "
                "export the column as text"
            )
        timestamps_ns.append(round(timestamp_ns))
    return timestamps_ns
