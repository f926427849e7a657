"""Delimited text with named columns, as scripts and spreadsheets write it."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.limits import ROW_BYTES
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

MISSING_VALUES = frozenset({"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none"})

_BRACKETED_UNIT = re.compile(r" ?[(\[](m|[mun]?s|rad|deg|utc)(?:rees|ians)?[)\]]")
_DELIMITERS = ",;\t| "
_MAX_HEADER_LINE_NUMBER = 100
_THOUSANDS_SEPARATED = re.compile(r"\s*[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+\s*")


class ColumnNamer:
    """Converts a header cell to its canonical name, given the aliases of each name."""

    def __init__(self, aliases_by_name: dict[str, tuple[str, ...]]) -> None:
        self._names_by_alias = {alias: name for name, aliases in aliases_by_name.items() for alias in aliases}

    def __call__(self, cell: str) -> str:
        name = "_".join(_normalize_units(cell).replace("-", " ").split())
        return self._names_by_alias.get(name, name)


class Header(NamedTuple):
    """The line that names the columns."""

    line_number: int
    delimiter: str
    names: list[str]
    """The canonical name of each column."""
    namer: ColumnNamer


def decode_lines(path: Path, content: bytes) -> Iterator[str]:
    """Yield the lines of a table with their line breaks."""
    for line_number, line in enumerate(content.splitlines(keepends=True), 1):
        if len(line) > ROW_BYTES.maximum:
            ROW_BYTES.check_count(len(line), f"{path}, line {line_number}")
        try:
            yield line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise InputError(f"{path}, line {line_number}: a table must be text in UTF-8") from None


def find_header(lines: Iterable[str], namer: ColumnNamer, is_header: Callable[[set[str]], bool]) -> Header | None:
    """Return the first line whose canonical names, with any delimiter, satisfy ``is_header``."""
    for line_number, line in enumerate(islice(lines, _MAX_HEADER_LINE_NUMBER), 1):
        text = _normalize_units(line).lstrip("# ")
        for delimiter in _DELIMITERS:
            names = list(map(namer, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))))
            if is_header(set(names)):
                return Header(line_number, delimiter, names, namer)
    return None


def _normalize_units(text: str) -> str:
    """Convert to lower case and turn bracketed units into suffixes: ``Yaw (°)`` becomes ``yaw_deg``."""
    return _BRACKETED_UNIT.sub(r"_\1", text.lower().replace("°", "deg"))


def check_unique_columns(names: Sequence[str], requested: Iterable[str], location: str) -> None:
    """Reject a header in which one of the ``requested`` names occurs twice."""
    if duplicates := sorted(name for name in requested if names.count(name) > 1):
        raise InputError(f"{location}: two columns are named {duplicates[0]!r}: keep one")


def read_text_columns(
    path: Path, lines: Iterable[str], header: Header, requested: Collection[str]
) -> tuple[dict[str, list[str]], list[int]]:
    """Return the cells of the ``requested`` columns that exist, and the line number on which each row starts."""
    check_unique_columns(header.names, requested, f"{path}, line {header.line_number}")
    indices_by_name = {name: header.names.index(name) for name in requested if name in header.names}
    min_cell_count = max(indices_by_name.values()) + 1
    columns: dict[str, list[str]] = {name: [] for name in indices_by_name}
    appenders = [(index, columns[name].append) for name, index in indices_by_name.items()]
    line_numbers = []
    for line_number, row in _iterate_rows(path, lines, header):
        if len(row) < min_cell_count or "".join(row[len(header.names) :]).strip():
            raise InputError(
                f"{path}, line {line_number}: expected {len(header.names)} cells, got {len(row)}. "
                "Check whether the file is truncated, or a number contains a comma"
            )
        # Concatenated tables repeat their header. A data row has a number in some column.
        if all(row[index].lstrip("# ")[:1].isalpha() for index, _ in appenders):
            names = [header.namer(row[index]) for index, _ in appenders]
            if names == list(indices_by_name):
                continue
            if len(set(names).intersection(requested)) > 1:
                raise InputError(
                    f"{path}, line {line_number}: this header differs from that on line {header.line_number}: "
                    "use the same columns throughout the table"
                )
        for index, append in appenders:
            append(row[index])
        line_numbers.append(line_number)
    if not line_numbers:
        raise InputError(f"{path}: the table is empty: it has a header but no rows")
    return columns, line_numbers


def _iterate_rows(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row below the header, except blank rows and comments."""
    # Without strict, the reader takes everything after an unmatched quote as one cell.
    body = islice(lines, header.line_number, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_number = header.line_number + 1
    try:
        for row in reader:
            if any(map(str.strip, row)) and not row[0].startswith("#"):
                yield line_number, row
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number}: a quote does not close at the end of its cell ({error})"
        ) from None


def parse_numbers(
    columns: Sequence[Sequence[str]], locate: LocationFormatter, *, has_semicolons: bool = False
) -> Floats:
    """Parse C columns of N cells into an (N, C) array. A missing value is NaN."""
    # A comma that could be a thousands separator is a decimal separator only if the rest of the table shows that it is.
    has_decimal_commas = not any("." in cell for column in columns for cell in column) and (
        has_semicolons
        or any("," in cell and not _THOUSANDS_SEPARATED.fullmatch(cell) for column in columns for cell in column)
    )

    def parse_cell(row: int, cell: str) -> float:
        try:
            return float(cell.replace(",", ".") if has_decimal_commas else cell)
        except ValueError:
            if cell.strip().lower() in MISSING_VALUES:
                return np.nan
            raise InputError(f"{locate(row)}: {cell[:40]!r} is not a plain number, such as -1234.5") from None

    values = np.empty((len(columns[0]), len(columns)))
    for index, column in enumerate(columns):
        try:
            values[:, index] = list(map(float, column))
        except ValueError:
            values[:, index] = [parse_cell(row, cell) for row, cell in enumerate(column)]
    return values


def parse_timestamps_ns(cells: Sequence[str], locate: LocationFormatter, exponent: int = 0) -> list[int | None]:
    """Parse timestamps whose unit is ``10**exponent`` nanoseconds. ``Decimal`` keeps the digits that a float loses."""
    timestamps_ns: list[int | None] = []
    for row, cell in enumerate(cells):
        if cell.strip().lower() in MISSING_VALUES:
            timestamps_ns.append(None)
            continue
        try:
            # In scientific notation a comma cannot be a thousands separator.
            timestamp_ns = Decimal(cell.replace(",", ".") if "E" in cell else cell).scaleb(exponent)
            if not abs(timestamp_ns) <= MAX_TIME_NS:
                raise OverflowError
        except ArithmeticError:
            unit = ("nanoseconds", "microseconds", "milliseconds", "seconds")[exponent // 3]
            raise InputError(f"{locate(row)}: {cell[:40]!r} is not a timestamp in {unit}") from None
        if timestamp_ns > 10**15 and int(timestamp_ns.as_tuple().exponent) > max(8, exponent):
            raise InputError(
                f"{locate(row)}: the timestamp {cell} has lost digits, as happens in a spreadsheet: "
                "export the column as text"
            )
        timestamps_ns.append(round(timestamp_ns))
    return timestamps_ns
