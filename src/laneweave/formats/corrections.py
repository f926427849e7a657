"""The CSV table of the pose corrections that alignment applied, one row per drive."""

import csv
import io
from collections.abc import Iterable
from dataclasses import astuple, fields
from pathlib import Path

from laneweave.model.map import Alignment
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import check_writable, write_atomically

COLUMNS = [field.name for field in fields(Alignment)]
_HEADER_PREFIX = ",".join(COLUMNS[:8]).encode()


def check_corrections_path(path: Path) -> None:
    """Raise ``InputError`` if ``path`` is not writable, or holds another kind of file such as a pose table."""
    check_writable(path, is_directory=False)
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(len(_HEADER_PREFIX))
        if not _HEADER_PREFIX.startswith(head):
            raise InputError(
                f"{path} is not a table of corrections and would be overwritten: choose another path for --corrections"
            )


def write_corrections(alignments: Iterable[Alignment], path: Path) -> None:
    """Write the table atomically."""
    text = io.StringIO()
    rows = (map(escape_formula, astuple(alignment)) for alignment in alignments)
    csv.writer(text).writerows([COLUMNS, *rows])
    write_atomically(path, text.getvalue().encode())


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
