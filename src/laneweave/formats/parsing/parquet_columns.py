"""Read Parquet with a bound on its decoded size: dictionary and run-length encoding can expand bytes to gigabytes."""

from collections.abc import Callable
from pathlib import Path

import pyarrow
from pyarrow import parquet

from laneweave.formats.parsing.limits import MAP_BYTES
from laneweave.runtime.errors import InputError

BASE_LIMIT_BYTES = 16 << 20
FLAT_BASE_LIMIT_BYTES = 64 << 20
MAX_EXPANSION_RATIO = 100


def read_parquet_columns(path: Path, is_requested: Callable[[str], bool]) -> pyarrow.Table:
    """Read the columns whose names satisfy ``is_requested``. Raises if they decode to far more than the file's size."""
    max_bytes = _compute_max_bytes(path)
    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        schema = pyarrow.schema([field for field in file.schema_arrow if is_requested(field.name)])
        stored_bytes = _count_stored_bytes(file, len(schema))
        _check_size(stored_bytes, max_bytes)
        # No row exceeds stored_bytes, so no batch of this many rows exceeds max_bytes.
        batch_row_count = max_bytes // max(stored_bytes, 1)
        batches = []
        decoded_bytes = 0
        for batch in file.iter_batches(batch_row_count, columns=schema.names):
            decoded_bytes += _count_decoded_bytes(batch)
            _check_size(decoded_bytes, max_bytes)
            batches.append(batch)
    return pyarrow.Table.from_batches(batches, schema)


def read_flat_parquet_columns(path: Path, names: list[str]) -> pyarrow.Table:
    """Read columns of numbers, times and text. Text stays dictionary-encoded, so the metadata bounds the size.

    Unlike ``read_parquet_columns`` this needs no small batches, so it suits tables of millions of short rows.
    """
    with path.open("rb") as stream:
        file = parquet.ParquetFile(stream)
        for name in names:
            data_type = file.schema_arrow.field(name).type
            if pyarrow.types.is_nested(data_type) or pyarrow.types.is_fixed_size_binary(data_type):
                raise InputError(f"the column {name!r} must hold one number or string in each row, got {data_type}")
        # Columns that repeat a frame's values in each of its rows compress to almost nothing.
        _check_size(_count_stored_bytes(file, len(names)), _compute_max_bytes(path, FLAT_BASE_LIMIT_BYTES))
        try:
            return parquet.ParquetFile(stream, read_dictionary=names).read(names, use_threads=False)
        except OSError:
            # pyarrow cannot read delta-encoded text as a dictionary. A corrupt file fails again.
            return read_parquet_columns(path, names.__contains__)


def _compute_max_bytes(path: Path, base_bytes: int = BASE_LIMIT_BYTES) -> int:
    return min(base_bytes + MAX_EXPANSION_RATIO * path.stat().st_size, MAP_BYTES.maximum)


def _count_stored_bytes(file: parquet.ParquetFile, column_count: int) -> int:
    """Return the decompressed size of all columns, plus 8 bytes for each cell of ``column_count`` columns."""
    # Per-column sizes would be more accurate, but pyarrow aborts the process if their metadata is corrupt.
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    return sum(group.total_byte_size + 8 * column_count * group.num_rows for group in row_groups)


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise InputError(f"the table decodes to over {max_bytes >> 20:,} MiB, the limit for a file of its size")


def _count_decoded_bytes(batch: pyarrow.RecordBatch) -> int:
    """Count a dictionary column, such as a pandas categorical, at the size that it has once it is decoded."""
    return sum(
        (column.dictionary_decode() if pyarrow.types.is_dictionary(column.type) else column).nbytes for column in batch
    )
