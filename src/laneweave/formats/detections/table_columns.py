"""The columns of a CSV or Parquet table of detections, in one form for both formats."""

from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.formats.detections.detection_file import NoDetectionsError
from laneweave.formats.detections.packed_lines import PackedLines
from laneweave.formats.parsing.file_errors import LocationFormatter, create_locator
from laneweave.formats.parsing.limits import ROW_BYTES
from laneweave.formats.parsing.text_table import ColumnNamer, Header, decode_lines, find_header, read_text_columns
from laneweave.formats.parsing.time_columns import TIME_COLUMNS
from laneweave.formats.poses.columns import METADATA_COLUMNS, POSE_ALIASES, POSE_COLUMNS, select_frame_keys
from laneweave.runtime.errors import InputError

MAX_DEGREE = 9
COEFFICIENT_COLUMNS = tuple(f"c{power}" for power in range(MAX_DEGREE + 1))
ATTRIBUTE_COLUMNS = ("mark", "color", "type", "speed_limit")
POSE_PREFIX = "pose_"

COLUMN_NAMER = ColumnNamer(
    POSE_ALIASES
    | {
        POSE_PREFIX + name: tuple(
            prefix + alias for prefix in (POSE_PREFIX, "ego_") for alias in (name, *POSE_ALIASES.get(name, ()))
        )
        for name in POSE_COLUMNS
    }
    | {
        "frame": ("frame_id", "frame_index"),
        "line": ("line_id", "line_index", "element", "element_id", "instance_id", "lane_id", "detection_id"),
        "point": ("point_id", "point_index"),
        "score": ("confidence",),
        "color": ("colour",),
        "x_min": ("x_min_m", "x_start", "x_start_m"),
        "x_max": ("x_max_m", "x_end", "x_end_m"),
    }
)
_KNOWN_COLUMNS = (
    *METADATA_COLUMNS,
    *POSE_COLUMNS,
    *(POSE_PREFIX + name for name in POSE_COLUMNS),
    *COEFFICIENT_COLUMNS,
    *ATTRIBUTE_COLUMNS,
    *("frame", "line", "point", "category", "score", "points", "x_min", "x_max"),
)
_EXPECTED_COLUMNS = (
    "a table of detections has timestamp_ns, token or frame, then category, then one of: line, x, y (a row per point); "
    "points; or c0, c1, ..., x_min, x_max (a row per line). Pass a pose table as poses (--poses)"
)


class Geometry(Enum):
    """How a table stores its lines."""

    ROW_PER_POINT = auto()
    POINT_LISTS = auto()
    POLYNOMIALS = auto()


class DetectionColumns(NamedTuple):
    """The N rows of a table, by canonical column name."""

    geometry: Geometry
    columns: dict[str, NDArray[Any]]
    """(N,) object arrays of text, in which a missing value is empty, or float64 arrays, in which it is NaN."""
    locate: LocationFormatter
    has_semicolons: bool = False
    point_lists: PackedLines | None = None
    """One line per row, if the file stores its points as lists and not as text."""


def _identify_geometry(names: Collection[str]) -> Geometry | None:
    """Return ``None`` for another kind of table. A pose table has no lines, and a map has no frames."""
    if not any(name in names for name in ("frame", "token", *TIME_COLUMNS)):
        return None
    if "c0" in names and "c1" in names:
        return Geometry.POLYNOMIALS
    if "points" in names:
        return Geometry.POINT_LISTS
    return Geometry.ROW_PER_POINT if all(name in names for name in ("line", "x", "y")) else None


def select_columns(path: Path, names: Collection[str]) -> tuple[Geometry, list[str]]:
    """Return the geometry and the columns to read. Raises ``NoDetectionsError`` for another kind of table."""
    geometry = _identify_geometry(names)
    if geometry is None or "category" not in names:
        cause = "no column 'category'" if geometry else "not a table of detections"
        raise NoDetectionsError(f"{path}: {cause}: {_EXPECTED_COLUMNS}")
    if geometry is Geometry.POLYNOMIALS:
        powers = [int(name[1:]) for name in names if name[:1] == "c" and name[1:].isdecimal() and len(name) < 5]
        if max(powers) > MAX_DEGREE:
            raise InputError(f"{path}: the polynomials must have a degree of at most {MAX_DEGREE}, got {max(powers)}")
        if missing := [name for name in (*COEFFICIENT_COLUMNS[: max(powers)], "x_max") if name not in names]:
            raise InputError(
                f"{path}: no column {missing[0]!r}. A line is y = c0 + c1 x + c2 x² + ..., from x_min (default 0) to "
                "x_max, in metres"
            )
    return geometry, [name for name in dict.fromkeys((*_KNOWN_COLUMNS, *select_frame_keys(names))) if name in names]


def find_csv_header(path: Path, head: bytes) -> Header:
    """Find the header in the first bytes of a file, so that another kind of file is skipped without being read."""
    lines = (line[: ROW_BYTES.maximum].decode(errors="replace") for line in head.splitlines())
    header = find_header(lines, COLUMN_NAMER, lambda names: _identify_geometry(names) is not None)
    if header is None:
        raise NoDetectionsError(f"{path}: not a table of detections in UTF-8: {_EXPECTED_COLUMNS}")
    select_columns(path, header.names)
    return header


def read_csv_columns(path: Path, content: bytes, header: Header) -> DetectionColumns:
    """Read the known columns of a delimited text file."""
    geometry, requested = select_columns(path, header.names)
    cells, line_numbers = read_text_columns(path, decode_lines(path, content), header, requested)
    columns = {name: np.array(cells.pop(name), dtype=object) for name in requested}
    return DetectionColumns(geometry, columns, create_locator(f"{path}, line", line_numbers), header.delimiter == ";")
