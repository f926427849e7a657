"""The rule for every output: an existing file is replaced only if it is empty, or laneweave wrote it."""

import re
from pathlib import Path

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import check_writable, translate_write_errors

HEAD_BYTES = 1 << 16


class OverwriteError(InputError):
    """Writing to ``path`` would destroy the user's data. ``reason`` completes a sentence about the file."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        path, reason = self.args
        return f"{path} {reason} and would be overwritten: choose another path for out (-o), or delete the file"


def read_existing_head(path: Path) -> bytes:
    """Check that the file ``path`` can be written, and return its first bytes. They are empty if it does not exist."""
    check_writable(path, is_directory=False)
    with translate_write_errors(path):
        if not path.exists():
            return b""
        if not path.is_file():
            raise OverwriteError(path, "is not a regular file")
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)


def check_signature(path: Path, pattern: bytes, description: str) -> bytes:
    """Return ``read_existing_head(path)``, or raise ``OverwriteError`` if it does not start with the regex ``pattern``.

    ``description`` is the kind of file that ``pattern`` identifies, such as "a map".
    """
    head = read_existing_head(path)
    if head and not re.match(pattern, head, re.DOTALL):
        raise OverwriteError(path, f"is not {description} that laneweave wrote,")
    return head
