"""The files in a store's directory, and the only code that moves or deletes them.

A drive's file may be the only copy of its data, so it is deleted only when that drive is removed, and never for being
absent from the catalog. New files wait in a staging directory until the catalog has committed them.
"""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from laneweave.runtime.filesystem import translate_write_errors

CATALOG_FILE_NAME = "catalogue.sqlite"
DRIVES_DIRECTORY = "observations"
TILES_DIRECTORY = "tiles"
STAGING_DIRECTORY = "incoming"
_SUFFIX = ".parquet"


def get_file_path(directory: Path, digest: str) -> Path:
    return directory / digest[:2] / f"{digest}{_SUFFIX}"  # Subdirectories keep each listing short.


def list_digests(directory: Path) -> set[str]:
    """Return the digests of the Parquet files under ``directory``."""
    return {name.removesuffix(_SUFFIX) for _, name in _iterate_files(directory) if name.endswith(_SUFFIX)}


def create_staging_path(root: Path) -> Path:
    """Return an unused path for a worker to write a drive's file to."""
    return root / STAGING_DIRECTORY / f"{secrets.token_hex(8)}.candidate"


def accept_staged_file(path: Path, digest: str) -> None:
    """Name a staged file after its digest, so that ``publish_staged_files`` finds it."""
    _move_file(path, path.with_name(f"{digest}{_SUFFIX}"))


def has_staged_file(root: Path, digest: str) -> bool:
    return (root / STAGING_DIRECTORY / f"{digest}{_SUFFIX}").exists()


def restore_drive_file(root: Path, staged_path: Path, digest: str) -> None:
    """Replace a stored drive's lost or damaged file."""
    _move_file(staged_path, get_file_path(root / DRIVES_DIRECTORY, digest))


def publish_staged_files(root: Path, committed_digests: Collection[str]) -> None:
    """Move the staged files of committed drives into the store, and delete the other staged files."""
    staging_directory = root / STAGING_DIRECTORY
    for path in sorted(staging_directory.glob(f"*{_SUFFIX}")):
        if path.stem in committed_digests:
            _move_file(path, get_file_path(root / DRIVES_DIRECTORY, path.stem))
    shutil.rmtree(staging_directory, ignore_errors=True)  # After an error, a cluster's workers may still be writing.


def delete_drive_files(root: Path, digests: Iterable[str]) -> None:
    for digest in digests:
        get_file_path(root / DRIVES_DIRECTORY, digest).unlink(missing_ok=True)


def delete_unlisted_tile_files(root: Path, digests: Iterable[str]) -> None:
    """Delete the tile files that are not in ``digests``, and the remains of killed writes."""
    listed_names = {f"{digest}{_SUFFIX}" for digest in digests}
    for subdirectory, name in _iterate_files(root / TILES_DIRECTORY):
        if name not in listed_names and name.endswith((_SUFFIX, ".partial")):
            (subdirectory / name).unlink(missing_ok=True)


def _iterate_files(directory: Path) -> Iterator[tuple[Path, str]]:
    for subdirectory in directory.glob("[0-9a-f][0-9a-f]/"):
        for name in os.listdir(subdirectory):  # noqa: PTH208 (a Path for each name is slow)
            yield subdirectory, name


def _move_file(source: Path, target: Path) -> None:
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
