"""The time column of a table: a number with its unit in the name, Unix time, or ISO 8601."""

import re
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.formats.parsing.text_table import MISSING_VALUES, parse_timestamps_ns
from laneweave.runtime.errors import InputError

_EXPONENTS_BY_COLUMN = {
    f"{stem}_{unit}": exponent
    for stem in ("timestamp", "time")
    for unit, exponent in (("ns", 0), ("us", 3), ("ms", 6), ("s", 9))
}
TIME_COLUMNS_WITH_UNIT = tuple(_EXPONENTS_BY_COLUMN)
TIME_COLUMNS = (*TIME_COLUMNS_WITH_UNIT, "timestamp", "datetime", "date_time", "time_utc", "utc", "time")
"""In order of precedence."""
UNIX_TIME_RANGE_NS = range(946_684_800 * 10**9, 4_102_444_800 * 10**9)
"""The years 2000 to 2099. The range spans less than a factor of 1000, so a Unix time lies in it in only one unit."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO_DATE_AND_TIME = re.compile(r"\s*\d{4}-\d\d-\d\d[T ]\d\d:\d\d")


def select_time_column(names: Collection[str]) -> str | None:
    """Return the one of ``names`` that gives the time, if any."""
    return next((name for name in TIME_COLUMNS if name in names), None)


def convert_datetime_to_ns(time: datetime) -> int:
    """Return Unix time in nanoseconds. A time without a zone is UTC."""
    timestamp_ns = (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    if abs(timestamp_ns) > MAX_TIME_NS:
        raise InputError(f"the year must be from 1678 to 2261, got {time.isoformat()}")
    return timestamp_ns


def parse_time_column(name: str, cells: Sequence[str], locate: LocationFormatter) -> list[int | None]:
    """Return the timestamps in nanoseconds of the column ``name``, which is one of ``TIME_COLUMNS``."""
    if name in _EXPONENTS_BY_COLUMN:
        return parse_timestamps_ns(cells, locate, _EXPONENTS_BY_COLUMN[name])
    timestamps_ns = []
    for row, cell in enumerate(cells):
        try:
            timestamps_ns.append(None if cell.strip().lower() in MISSING_VALUES else _parse_absolute_time_ns(cell))
        except ValueError:
            raise InputError(
                f"{locate(row)}: the column {name!r} must hold Unix time or ISO 8601 (2024-05-31T14:00:00Z), got "
                f"{cell[:40]!r}. For another clock, name its unit: timestamp_s, timestamp_ms, timestamp_us or "
                "timestamp_ns"
            ) from None
    return timestamps_ns


def _parse_absolute_time_ns(cell: str) -> int:
    if _ISO_DATE_AND_TIME.match(cell):
        return convert_datetime_to_ns(datetime.fromisoformat(cell.strip()))
    exponent = next((exponent for exponent in (0, 3, 6) if float(cell) * 10**exponent > 1e17), 9)
    (timestamp_ns,) = parse_timestamps_ns([cell], str, exponent)
    if timestamp_ns is None or timestamp_ns not in UNIX_TIME_RANGE_NS:
        raise ValueError
    return timestamp_ns
