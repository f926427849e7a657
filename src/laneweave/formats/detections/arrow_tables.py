"""The tables of detections that pyarrow reads: Parquet, and large CSV files without irregular rows."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute, csv, parquet, types

from laneweave.formats.detections.packed_lines import PackedLines
from laneweave.formats.detections.table_columns import COLUMN_NAMER, DetectionColumns, Geometry, select_columns
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.limits import FILE_BYTES, ROW_BYTES
from laneweave.formats.parsing.parquet_columns import read_flat_parquet_columns, read_parquet_columns
from laneweave.formats.parsing.text_table import Header, check_unique_columns
from laneweave.formats.parsing.time_columns import TIME_COLUMNS
from laneweave.model.arrays import Floats, Ints
from laneweave.runtime.errors import InputError

_AXES = ("x", "y", "z")
_POINT_NUMBER_COLUMNS = (*_AXES, "point", "score")


def read_parquet_table(path: Path) -> DetectionColumns:
    """Read the known columns. ``points``, or else ``x``, ``y`` and ``z``, may hold a list in each row."""
    FILE_BYTES.check_count(path.stat().st_size, path)
    try:
        with path.open("rb") as stream:
            schema = parquet.read_schema(stream)
        return _read_columns(path, schema)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: invalid or truncated Parquet table: {error}") from None


def _read_columns(path: Path, schema: pyarrow.Schema) -> DetectionColumns:
    names = list(map(COLUMN_NAMER, schema.names))
    fields = dict(zip(names, schema, strict=True))
    list_names = [name for name in ("points", *_AXES) if name in fields and types.is_nested(fields[name].type)]
    geometry, requested = select_columns(path, [*names, "points"] if list_names else names)
    check_unique_columns(names, requested, str(path))
    flat_names = [name for name in requested if name in fields and name not in list_names]
    columns = {}
    point_lists = None
    with prefix_errors(str(path)):
        table = read_flat_parquet_columns(path, [fields[name].name for name in flat_names])
        if not len(table):
            raise InputError("the table is empty: it has no rows")
        for name in flat_names:
            column = table[fields[name].name]
            if name in TIME_COLUMNS and types.is_timestamp(column.type):
                columns["timestamp_ns"] = _convert_to_text(column.cast(pyarrow.timestamp("ns")).cast(pyarrow.int64()))
            else:
                columns[name] = _convert_column(column)
        if list_names and geometry is Geometry.POINT_LISTS:
            lists = read_parquet_columns(path, {fields[name].name for name in list_names}.__contains__)
            point_lists = _pack_lists({name: lists[fields[name].name].combine_chunks() for name in list_names})
    return DetectionColumns(geometry, columns, lambda row: f"{path}, row {row + 1}", point_lists=point_lists)


def read_regular_csv(path: Path, content: bytes, header: Header) -> DetectionColumns | None:
    """Read a CSV file with a row per point as ``read_csv_columns`` does, but several times faster.

    Return ``None`` unless each line below the header is one complete row with plain numbers.
    """
    geometry, requested = select_columns(path, header.names)
    check_unique_columns(header.names, requested, f"{path}, line {header.line_number}")
    line_ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    if geometry is not Geometry.ROW_PER_POINT or header.delimiter == " " or len(line_ends) <= header.line_number:
        return None
    start = int(line_ends[header.line_number - 1])
    has_irregular_text = content.find(b"\n#", start) >= 0 or content.find(b' "', start) >= 0
    if has_irregular_text or np.diff(line_ends, prepend=0, append=len(content)).max() > ROW_BYTES.maximum:
        return None
    text_type = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    column_types = {name: pyarrow.float64() if name in _POINT_NUMBER_COLUMNS else text_type for name in requested}
    try:
        table = csv.read_csv(
            pyarrow.BufferReader(pyarrow.py_buffer(content)[start + 1 :]),
            csv.ReadOptions(column_names=header.names, use_threads=False),
            csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            csv.ConvertOptions(column_types=column_types, include_columns=requested),
        )
    except pyarrow.ArrowInvalid:
        return None
    if len(table) != len(line_ends) - header.line_number + (not content.endswith(b"\n")):
        return None
    columns = {name: _convert_column(table[name]) for name in requested}
    rows_without_point = np.flatnonzero(np.isnan(columns["x"]))
    texts = [column[rows_without_point] for column in columns.values() if column.dtype == object]
    if any(not "".join(cells).strip() for cells in zip(*texts, strict=True)):
        return None
    first_line_number = header.line_number + 1
    return DetectionColumns(
        geometry, columns, lambda row: f"{path}, line {first_line_number + row}", header.delimiter == ";"
    )


def _convert_column(column: pyarrow.ChunkedArray) -> NDArray[Any]:
    return np.asarray(column.to_numpy(), np.float64) if types.is_floating(column.type) else _convert_to_text(column)


def _convert_to_text(column: pyarrow.ChunkedArray) -> NDArray[Any]:
    """Return an object array in which equal values share one string, so that repeated names take no memory."""
    parts = []
    for chunk in column.chunks:
        encoded = chunk.dictionary_encode()
        texts = encoded.dictionary.cast(pyarrow.large_string()).fill_null("").to_pylist()
        indices = encoded.indices.cast(pyarrow.int64()).fill_null(len(texts)).to_numpy()
        parts.append(np.array([*texts, ""], dtype=object)[indices])
    return np.concatenate(parts)


def _pack_lists(lists: dict[str, pyarrow.Array]) -> PackedLines:
    """Pack ``points``, with a list or a struct per point, or else the lists ``x``, ``y`` and optionally ``z``."""
    if "points" in lists:
        points, point_counts = _flatten_list(lists["points"], "points")
        if types.is_struct(points.type):
            fields = dict(zip((COLUMN_NAMER(field.name) for field in points.type), points.flatten(), strict=True))
            coordinates_m = {axis: _convert_to_floats(fields[axis]) for axis in _AXES if axis in fields}
        else:
            values, dimensions = _flatten_list(points, "points")
            if not np.isin(dimensions, (2, 3)).all():
                raise InputError("in the column 'points', every point must be [x, y] or [x, y, z]")
            values_m = np.append(_convert_to_floats(values), 0.0)
            starts = np.cumsum(dimensions) - dimensions
            coordinates_m = {
                axis: values_m[np.where(index < dimensions, starts + index, -1)]
                for index, axis in enumerate(_AXES[: dimensions.max(initial=2)])
            }
    else:
        flattened = {axis: _flatten_list(values, axis) for axis, values in lists.items()}
        _, point_counts = next(iter(flattened.values()))
        if not all(np.array_equal(counts, point_counts) for _, counts in flattened.values()):
            raise InputError("the lists in the columns x, y and z must have the same length in each row")
        coordinates_m = {axis: _convert_to_floats(values) for axis, (values, _) in flattened.items()}
    if not coordinates_m.keys() >= {"x", "y"}:
        raise InputError(f"every point must have x and y, got only {list(coordinates_m)}")
    points_m = np.column_stack(list(coordinates_m.values()))
    return PackedLines(points_m, point_counts, np.full(len(point_counts), "z" in coordinates_m))


def _flatten_list(array: pyarrow.Array, name: str) -> tuple[pyarrow.Array, Ints]:
    """Return the concatenated items and the length of each list. A null list is empty."""
    if not (types.is_list(array.type) or types.is_large_list(array.type) or types.is_fixed_size_list(array.type)):
        raise InputError(f"the column {name!r} must hold a list of points in each row, got items of type {array.type}")
    return array.flatten(), compute.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)


def _convert_to_floats(array: pyarrow.Array) -> Floats:
    return np.asarray(array.cast(pyarrow.float64()).to_numpy(zero_copy_only=False))
