"""Size-limited file reads, and translation of failures into an ``InputError`` that names the file and record."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from laneweave.formats.parsing.limits import FILE_BYTES, MAP_BYTES, Limit
from laneweave.runtime.errors import InputError

LocationFormatter = Callable[[int], str]
"""Maps a record's index to its location in an error message, such as ``drive.jsonl, line 7``."""


def create_frame_locator(path: Path) -> LocationFormatter:
    """Return a formatter of ``<path>, frame <number>``, counting from 1."""
    return lambda index: f"{path}, frame {index + 1}"


def create_locator(prefix: str, labels: Sequence[object]) -> LocationFormatter:
    """Return a formatter of ``<prefix> <labels[index]>``. The labels are line numbers or tokens."""
    return lambda index: f"{prefix} {labels[index]}"


def convert_records[T](convert: Callable[[slice], T], record_count: int, locate: LocationFormatter) -> T:
    """Convert all records in one vectorized call. On ``InputError``, bisect to the first invalid one and name it."""
    try:
        return convert(slice(0, record_count))
    except InputError as error:
        cause = error
    low = 0
    high = record_count
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(slice(low, middle))
            low = middle
        except InputError:
            high = middle
    try:
        convert(slice(low, high))
    except InputError as error:
        cause = error
    raise InputError(f"{locate(low)}: {cause}") from None


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Re-raise an ``InputError`` or a JSON decoding error as an ``InputError`` that starts with ``location``."""
    try:
        yield
    except (InputError, msgspec.DecodeError) as error:
        raise InputError(f"{location}: {error}") from None
    except RecursionError:
        raise InputError(f"{location}: its brackets are nested too deeply") from None


@contextmanager
def translate_os_errors(path: Path | None = None) -> Iterator[None]:
    """Re-raise ``OSError`` and ``MemoryError`` as ``InputError``, naming ``path`` if the error names no file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path or 'the input'}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"there is not enough memory to read {path or 'the input'}") from None


@contextmanager
def translate_read_errors(path: Path, description: str, limit: Limit = MAP_BYTES) -> Iterator[None]:
    """Check the size of ``path``, and re-raise read and decoding failures as an ``InputError`` that names it.

    ``description`` is the expected format, such as "laneweave map".
    """
    with translate_os_errors(path):
        limit.check_count(path.stat().st_size, path)
        with prefix_errors(str(path)):
            try:
                yield
            except UnicodeDecodeError:
                raise InputError(f"not a {description} in UTF-8") from None
            except msgspec.DecodeError as error:
                raise InputError(f"invalid or truncated {description}: {error}") from None


def read_file_bytes(path: Path) -> bytes:
    """Return the content of a file within ``FILE_BYTES``, without a UTF-8 byte-order mark."""
    with path.open("rb") as file:
        return read_open_file(path, file)


def read_open_file(path: Path, file: BinaryIO) -> bytes:
    """Like ``read_file_bytes``, for a file that the caller has peeked at: a pipe cannot be opened twice."""
    FILE_BYTES.check_count(path.stat().st_size, path)
    return file.read().removeprefix(codecs.BOM_UTF8)
