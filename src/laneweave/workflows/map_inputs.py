"""Reading a map that a person works on, and selecting and aligning the drives that belong to it."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from laneweave.association.drive_subset import build_drive_subsets
from laneweave.evaluation.pairing import MapSource, load_maps, load_truth_maps
from laneweave.formats.maps.dispatch import EXPORT_FORMATS
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model import Drive, Map
from laneweave.model.findings import DriveFinding
from laneweave.model.map import Alignment
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.text import format_names


class AlignedDrives(NamedTuple):
    """Drives with their poses in a map's frame, and what was done to them."""

    drives: list[Drive]
    alignments: Sequence[Alignment] = ()
    findings: Sequence[DriveFinding] = ()

    def count_dropped(self) -> Counter[str]:
        return sum((Counter(drive.dropped) for drive in self.drives), Counter[str]())


def load_any_maps(source: MapSource) -> Mapping[str, Map]:
    """Return maps by name from any export or ground truth format. A Lanelet2 file keeps its signs and stop lines."""
    if not isinstance(source, str | os.PathLike):
        return load_maps(source)
    path = Path(source).expanduser()
    return load_maps(path) if path.suffix.lower() in EXPORT_FORMATS else load_truth_maps(path)


def load_single_map(source: Map | PathLike, site: str | None = None) -> tuple[str, Map]:
    """Return the name and the map of ``source``. Of several maps in a directory, ``site`` selects one by name."""
    maps = load_any_maps(source)
    if len(maps) > 1 and site is not None and site in maps:
        return site, maps[site]
    if len(maps) > 1:
        raise InputError(f"{source} holds {len(maps)} maps ({format_names(maps)}): pass one of its files")
    return next(iter(maps.items()))


def select_drives(drives: Sequence[Drive], map_name: str | None, site: str | None) -> list[Drive]:
    """Return the drive named ``map_name``, unless that is the site's name, or else all drives of ``site``."""
    site_drives = [drive for drive in drives if site is None or drive.site in (site, None)]
    selected = [drive for drive in site_drives if drive.name == map_name != site] or site_drives
    sites = sorted({drive.site for drive in selected or drives if drive.site is not None})
    if drives and not selected:
        raise InputError(f"the map is of site {site!r}, but the drives are of {format_names(sites)}")
    if len(sites) > 1:
        raise InputError(
            f"the drives are of {len(sites)} sites ({format_names(sites)}): pass the drives or the map of one site"
        )
    return selected


def align_drives_to_map(drives: Sequence[Drive], map_: Map, *, align: bool) -> AlignedDrives:
    """Reproject ``drives`` into the frame of ``map_``. With ``align``, also check them and correct their poses."""
    drives = [reproject_drive(drive, map_.reference) for drive in drives]
    if not (align and any(len(drive.lines) for drive in drives)):
        return AlignedDrives(drives)
    # Slow to import.
    from laneweave.fleet.prior.alignment import align_to_prior
    from laneweave.fleet.screening.pipeline import screen_drives

    drives, findings = screen_drives(drives)
    subsets = build_drive_subsets(drives)
    corrections, alignments = align_to_prior(subsets, map_)
    corrected = [
        correction.correct_subset(subset).drive for subset, correction in zip(subsets, corrections, strict=True)
    ]
    return AlignedDrives(corrected, alignments, findings)
