"""Recovery from damage: finding the tiles to rebuild, and reading a store's drives without its catalog."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from laneweave.model import Drive
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import Progress
from laneweave.store.catalog import Catalog
from laneweave.store.layout import DRIVES_DIRECTORY, TILES_DIRECTORY, list_digests
from laneweave.store.parquet_files import DamagedFileError, is_file_intact, read_drive

NAME_SUFFIX_LENGTH = 8
"""The number of a digest's characters that tell drives of the same name apart."""


def find_damaged_tiles(catalog: Catalog, site: str | None) -> list[str]:
    """Return the digests of the missing or corrupt tile files of ``site``, or of all sites for ``None``."""
    digests = catalog.list_all_tile_digests() if site is None else catalog.list_tile_digests(site)
    return [digest for digest in set(digests) if digest and not is_file_intact(catalog.root / TILES_DIRECTORY, digest)]


def iterate_stored_drives(root: Path, progress: Progress) -> Iterator[Drive | DamagedFileError]:
    """Yield the drive of each observation file under a unique name, or the error if the file is corrupt."""
    digests = sorted(list_digests(root / DRIVES_DIRECTORY))
    if not digests:
        raise InputError(f"{root} has no files in {DRIVES_DIRECTORY}/, so there are no drives to recover")
    names = set()
    for digest in progress(digests, "Recovering", len(digests)):
        try:
            drive = read_drive(root, digest)
        except DamagedFileError as error:
            yield error
            continue
        if drive.name in names:
            drive = replace(drive, name=f"{drive.name}-{digest[:NAME_SUFFIX_LENGTH]}")
        names.add(drive.name)
        yield drive
