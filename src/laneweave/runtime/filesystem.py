"""Atomic writes, and checks of output paths that run before long work."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from laneweave.runtime.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` in the block into an ``InputError`` that names ``path``."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = ". Free some disk space, and run the command again" if is_full else ""
        raise InputError(f"cannot write {path}: {error.strerror or error}{remedy}") from None


@contextmanager
def replace_atomically(path: PathLike, suffix: str = "") -> Iterator[Path]:
    """Yield a hidden temporary path that ends in ``suffix``, and rename it to ``path`` if the block succeeds."""
    target = Path(path)
    temporary_path = target.parent / f".{secrets.token_hex(8)}.partial{suffix}"
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write ``content`` to ``path`` atomically, creating its parent directories."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def encode_file_stem(name: str) -> str:
    """Percent-encode a drive or site name as a file stem that cannot leave its directory. The encoding is injective."""
    stem = "".join(quote(c, safe="") if c in '%/\\:*?"<>|' or c < " " else c for c in name)
    return "%2E" + stem[1:] if stem.startswith(".") else stem


def find_existing_ancestor(directory: Path) -> Path:
    """Return the absolute path ``directory`` if it exists, or else its closest existing ancestor."""
    return next(path for path in (directory, *directory.parents) if path.exists())


def check_writable(path: Path, *, is_directory: bool) -> None:
    """Raise ``InputError`` unless a file, or a directory of files, can be created at ``path``. Creates nothing."""
    with translate_write_errors(path):
        if path.exists() and path.is_dir() != is_directory:
            actual, expected = ("file", "directory") if is_directory else ("directory", "file")
            raise InputError(f"cannot write {path}: it is a {actual}, expected a {expected}")
        directory = path if is_directory else path.parent
        tempfile.TemporaryFile(dir=find_existing_ancestor(directory.absolute())).close()


def check_inputs_preserved(inputs: Iterable[PathLike], outputs: Iterable[PathLike]) -> None:
    """Raise ``InputError`` if one of ``outputs`` is the same file as one of ``inputs``, also through a link.

    ``inputs`` is consumed only if an output exists, so it may be a generator that does costly work.
    """
    outputs_by_id = {_get_file_id(path): path for path in map(Path, outputs) if path.exists()}
    if not outputs_by_id:
        return
    for path in map(Path, inputs):
        if path.exists() and (output := outputs_by_id.get(_get_file_id(path))):
            raise InputError(f"{output} is an input and would be overwritten: choose another path for out (-o)")


def _get_file_id(path: Path) -> tuple[int, int | Path]:
    status = path.stat()
    # Some network file systems report inode 0 for every file.
    return status.st_dev, status.st_ino or path.resolve()
