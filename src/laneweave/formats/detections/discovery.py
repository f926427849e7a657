"""Expansion of files, directories and globs into a list of input files."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

# Reading a backup would count its drive twice.
_BACKUP_SUFFIXES = ("~", ".bak", ".orig", ".tmp")


class InputFile(NamedTuple):
    """A file to read."""

    path: Path
    is_explicit: bool
    """False if it came from a directory or a glob, which may also hold files without detections."""


def to_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Convert one path or many to a list, expanding ``~``."""
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def find_input_files(paths: PathLike | Iterable[PathLike], poses: PathLike | None) -> list[InputFile]:
    """List each file once, except the pose file ``poses``, sorted by resolved path."""
    files_by_id: dict[tuple[int, int], InputFile] = {}
    for path in to_paths(paths):
        for file in _expand_path(path):
            file_id = _get_file_id(file.path)
            if file_id not in files_by_id or file.is_explicit:
                files_by_id[file_id] = file
    if poses is not None and Path(poses).is_file():
        files_by_id.pop(_get_file_id(Path(poses)), None)
    return sorted(files_by_id.values(), key=lambda file: file.path.resolve())


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    # Some network file systems report inode 0 for every file.
    return status.st_dev, status.st_ino or hash(path.resolve())


def _expand_path(path: Path) -> list[InputFile]:
    if path.exists() and not path.is_dir():
        return [InputFile(path, is_explicit=True)]
    # An existing directory is not a pattern, even with brackets in its name.
    root = next(ancestor for ancestor in (path, *path.parents) if ancestor.is_dir())
    pattern = Path(glob.escape(str(root)), path.relative_to(root))
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    if not matches:
        raise InputError(f"{path}: no such file or directory")
    candidates = [file for match in matches for file in (match.iterdir() if match.is_dir() else [match])]
    files = [
        InputFile(file, is_explicit=False)
        for file in sorted(candidates)
        if not file.name.startswith(".") and not file.name.endswith(_BACKUP_SUFFIXES) and file.is_file()
    ]
    if not files:
        raise InputError(f"{path}: the directory holds no files. To search its subdirectories, pass '{path}/**'")
    return files
