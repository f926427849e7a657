"""Detections from a table that has one row per point, or one row per line with its points or its polynomial."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from laneweave.formats.detections.detection_file import DetectionFile, Layout
from laneweave.formats.detections.packed_lines import PackedLines, build_lines, pack_json_lines
from laneweave.formats.detections.table_columns import (
    ATTRIBUTE_COLUMNS,
    COEFFICIENT_COLUMNS,
    POSE_PREFIX,
    DetectionColumns,
    Geometry,
)
from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.pose_table import PoseTable
from laneweave.formats.parsing.records import normalize_name
from laneweave.formats.parsing.text_table import MISSING_VALUES, parse_numbers
from laneweave.formats.poses.columns import (
    METADATA_COLUMNS,
    POSE_COLUMNS,
    build_pose_table,
    select_frame_keys,
    select_pose_columns,
)
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.lines import MAX_RANGE_M
from laneweave.runtime.errors import InputError

POLYNOMIAL_SPACING_M = 2.0
_MAX_POLYNOMIAL_POINTS = 101
_WHOLE_SPEED = re.compile(r"(\d{1,3})(?:[.,]0*)?")


def build_table_detections(path: Path, table: DetectionColumns) -> DetectionFile:
    """Group the rows, which may be in any order, into frames and lines."""
    frame_keys = [
        name for name in ("drive", "site", "frame", *select_frame_keys(table.columns)) if name in table.columns
    ]
    frame_ids, frame_rows = _group_rows(table, frame_keys)
    if table.geometry is Geometry.ROW_PER_POINT:
        line_rows, packed = _pack_point_rows(table, frame_keys, frame_ids)
    else:
        line_rows = np.argsort(frame_ids, kind="stable")
        is_polynomial = table.geometry is Geometry.POLYNOMIALS
        packed = _sample_polynomials(table, line_rows) if is_polynomial else _pack_point_lists(table, line_rows)
    categories = np.array(_get_texts(table, "category", line_rows), dtype=object)
    # A row with neither a category nor a coordinate only marks a frame in which nothing was detected.
    is_line = ~_flag_missing(categories.tolist()) | _flag_lines_with_coordinates(packed)
    line_rows = line_rows[is_line]
    packed = PackedLines(
        packed.points_m[np.repeat(is_line, packed.point_counts)], packed.point_counts[is_line], packed.has_z[is_line]
    )
    scores = _get_numbers(table, ["score"], line_rows)[:, 0]
    lines = build_lines(
        packed,
        np.bincount(frame_ids[line_rows], minlength=len(frame_rows)).tolist(),
        categories[is_line].tolist(),
        [None] * len(scores) if np.isnan(scores).all() else scores,
        _locate_subset(table, line_rows),
        _read_attributes(table, line_rows),
    )
    poses = _read_poses(path, table, frame_rows, frame_ids)
    return DetectionFile(**vars(poses), layout=Layout.TABLE, lines=lines, has_z=packed.has_z)


def _locate_subset(table: DetectionColumns, rows: Ints) -> LocationFormatter:
    return lambda index: table.locate(int(rows[index]))


def _get_texts(table: DetectionColumns, name: str, rows: Ints) -> list[str]:
    values = table.columns[name][rows]
    if values.dtype == object:
        return list(values)
    return [str(int(value)) if value.is_integer() else repr(value).replace("nan", "") for value in values.tolist()]


def _get_numbers(table: DetectionColumns, names: Sequence[str], rows: Ints) -> Floats:
    """Return an (N, C) array, which is NaN for a missing value or column."""
    values = np.full((len(rows), len(names)), np.nan)
    text_columns = {}
    for index, name in enumerate(names):
        if name in table.columns and table.columns[name].dtype == object:
            text_columns[index] = table.columns[name][rows].tolist()
        elif name in table.columns:
            values[:, index] = table.columns[name][rows]
    if text_columns:
        locate = _locate_subset(table, rows)
        values[:, list(text_columns)] = parse_numbers(
            [*text_columns.values()], locate, has_semicolons=table.has_semicolons
        )
    return values


def _flag_missing(texts: Sequence[str]) -> Bools:
    return np.array([text.strip().lower() in MISSING_VALUES for text in texts], dtype=bool)


def _flag_lines_with_coordinates(packed: PackedLines) -> Bools:
    line_ids = np.repeat(np.arange(len(packed.point_counts)), packed.point_counts)
    return np.bincount(line_ids[np.isfinite(packed.points_m[:, 1])], minlength=len(packed.point_counts)) > 0


def _flag_differences(table: DetectionColumns, name: str, rows: Ints | slice, other_rows: Ints | slice) -> Bools:
    column = table.columns[name]
    values = column if column.dtype == object else column.view(np.int64)  # As bits, NaN equals NaN.
    return np.asarray(values[rows] != values[other_rows])


def _group_rows(table: DetectionColumns, key_names: Sequence[str]) -> tuple[Ints, Ints]:
    """Number the distinct keys in order of appearance. Return each row's group, and each group's first row."""
    is_changed = np.any([_flag_differences(table, name, slice(1, None), slice(-1)) for name in key_names], axis=0)
    starts = np.flatnonzero(np.concatenate(([True], is_changed)))
    ids_by_key: dict[tuple[str | None, ...], int] = {}
    texts_by_name = {name: _get_texts(table, name, starts) for name in key_names}
    if "category" in texts_by_name:
        texts_by_name["category"] = list(map(str.lower, texts_by_name["category"]))
    keys = zip(*(map(normalize_name, texts) for texts in texts_by_name.values()), strict=True)
    run_ids = np.array([ids_by_key.setdefault(key, len(ids_by_key)) for key in keys])
    group_ids = np.repeat(run_ids, np.diff(starts, append=len(is_changed) + 1))
    return group_ids, starts[np.unique(run_ids, return_index=True)[1]]


def _pack_point_rows(table: DetectionColumns, frame_keys: Sequence[str], frame_ids: Ints) -> tuple[Ints, PackedLines]:
    """Return the first row of each line, sorted by frame, and the lines."""
    line_ids, first_rows = _group_rows(table, [*frame_keys, "category", "line"])
    values = _get_numbers(table, ["x", "y", "z", "point"], np.arange(len(line_ids)))
    is_unnamed = _flag_missing(_get_texts(table, "line", first_rows))[line_ids] & np.isfinite(values[:, 0])
    if is_unnamed.any():
        raise InputError(f"{table.locate(int(is_unnamed.argmax()))}: the point has no 'line': give it in every row")
    order = np.lexsort((values[:, 3], line_ids, frame_ids))
    line_order = np.argsort(frame_ids[first_rows], kind="stable")
    has_z = np.bincount(line_ids, np.isfinite(values[:, 2])) > 0
    values[~has_z[line_ids], 2] = 0.0
    points_m = values[order, : 3 if has_z.any() else 2]
    return first_rows[line_order], PackedLines(points_m, np.bincount(line_ids)[line_order], has_z[line_order])


def _pack_point_lists(table: DetectionColumns, rows: Ints) -> PackedLines:
    if (lists := table.point_lists) is not None:
        point_counts = lists.point_counts[rows]
        offsets = compute_offsets(point_counts)
        starts = compute_offsets(lists.point_counts)[rows]
        point_rows = np.repeat(starts - offsets[:-1], point_counts) + np.arange(offsets[-1])
        return PackedLines(lists.points_m[point_rows], point_counts, lists.has_z[rows])
    # Python's own notation differs from JSON in tuples and in the spelling of NaN.
    texts = (
        text.replace("(", "[").replace(")", "]").replace("nan", "null") for text in _get_texts(table, "points", rows)
    )
    return pack_json_lines([msgspec.Raw(text.strip() or "[]") for text in texts], _locate_subset(table, rows))


def _sample_polynomials(table: DetectionColumns, rows: Ints) -> PackedLines:
    """Sample y = c0 + c1 x + ... from ``x_min`` to ``x_max``. Empty coefficients above the last given one are 0."""
    coefficient_names = [name for name in COEFFICIENT_COLUMNS if name in table.columns]
    values = _get_numbers(table, ["x_min", "x_max", *coefficient_names], rows)
    starts_m = values[:, 0] if "x_min" in table.columns else np.zeros(len(rows))
    coefficients = values[:, 2:]
    is_trailing = np.logical_and.accumulate(np.isnan(coefficients[:, :0:-1]), axis=1)[:, ::-1]
    coefficients[:, 1:][is_trailing] = 0.0
    with np.errstate(all="ignore"):  # Lines with NaN or distant points are dropped and counted later.
        lengths_m = values[:, 1] - starts_m
        step_counts = np.ceil(np.minimum(np.nan_to_num(abs(lengths_m)), MAX_RANGE_M) / POLYNOMIAL_SPACING_M)
        point_counts = np.clip(step_counts.astype(np.int64) + 1, 2, _MAX_POLYNOMIAL_POINTS)
        offsets = compute_offsets(point_counts)
        line_ids = np.repeat(np.arange(len(rows)), point_counts)
        fractions = (np.arange(offsets[-1]) - offsets[line_ids]) / (point_counts[line_ids] - 1)
        x_m = starts_m[line_ids] + fractions * lengths_m[line_ids]
        y_m = np.zeros(len(x_m))
        for coefficient in coefficients.T[::-1]:
            y_m = y_m * x_m + coefficient[line_ids]
    return PackedLines(np.column_stack((x_m, y_m)), point_counts, np.zeros(len(rows), dtype=bool))


def _read_attributes(table: DetectionColumns, rows: Ints) -> dict[int, dict[str, str | int]]:
    attributes: dict[int, dict[str, str | int]] = {}
    for name in ATTRIBUTE_COLUMNS:
        if name in table.columns:
            texts = _get_texts(table, name, rows)
            for index in np.flatnonzero(~_flag_missing(texts)).tolist():
                text = texts[index].strip()
                number = _WHOLE_SPEED.fullmatch(text) if name == "speed_limit" else None
                attributes.setdefault(index, {})[name] = int(number[1]) if number else text
    return attributes


def _find_pose_columns(table: DetectionColumns) -> dict[str, str]:
    """Return the column of each part of the pose. Where x, y and z are a point's, the pose's need the prefix."""
    point_columns = ("x", "y", "z") if table.geometry is Geometry.ROW_PER_POINT else ()
    columns = {name: name for name in POSE_COLUMNS if name in table.columns and name not in point_columns}
    columns |= {name: POSE_PREFIX + name for name in POSE_COLUMNS if POSE_PREFIX + name in table.columns}
    return columns if "x" in columns or "lat" in columns else {}


def _find_value_rows(table: DetectionColumns, name: str, frame_rows: Ints, frame_ids: Ints) -> Ints:
    """Return for each frame a row that has its value in the column ``name``. Its other rows repeat it or are empty."""
    rows = np.flatnonzero(_flag_differences(table, name, slice(None), frame_rows[frame_ids]))
    rows = np.concatenate((frame_rows, rows))
    rows = rows[~_flag_missing(_get_texts(table, name, rows))]
    value_rows = frame_rows.copy()
    frames, first_indices = np.unique(frame_ids[rows], return_index=True)
    value_rows[frames] = rows[first_indices]
    conflicts = rows[_flag_differences(table, name, rows, value_rows[frame_ids[rows]])]
    if len(conflicts):
        raise InputError(
            f"{table.locate(int(conflicts[0]))}: {name!r} differs from an earlier row of its frame, but a frame has "
            "one pose. Distinguish the frames with a 'drive', 'frame' or 'timestamp_ns' column"
        )
    return value_rows


def _read_poses(path: Path, table: DetectionColumns, frame_rows: Ints, frame_ids: Ints) -> PoseTable:
    """Read the names, time and pose of each frame, given its first row and the frame of every row."""
    sources = _find_pose_columns(table)
    pose_columns = select_pose_columns(sources, str(path)) if sources else ()
    columns = {
        name: _get_texts(table, source, _find_value_rows(table, source, frame_rows, frame_ids))
        for name, source in sources.items()
    }
    keys = select_frame_keys(table.columns)
    columns |= {
        name: _get_texts(table, name, frame_rows) for name in (*METADATA_COLUMNS, *keys) if name in table.columns
    }
    if not keys:  # Pose tables match frame numbers as tokens.
        columns["token"] = _get_texts(table, "frame", frame_rows)
    locate = _locate_subset(table, frame_rows)
    return build_pose_table(path, columns, pose_columns, locate, has_semicolons=table.has_semicolons)
