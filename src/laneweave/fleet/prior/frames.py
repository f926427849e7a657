"""Selecting the drives that belong to a prior map, and bringing them into its frame."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from laneweave.fleet.prior.alignment import select_nearby_elements
from laneweave.formats.maps.dispatch import read_map
from laneweave.formats.maps.lanelet2_source import is_foreign_map
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model import Drive, Map, Reference
from laneweave.model.drop_reasons import DropReason
from laneweave.model.reference import KNOWN_SITES
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.text import format_names

MAX_MAP_DISTANCE_M = 2000.0
"""If every drive is farther from the map's lines, they are taken to be in another frame."""


def load_prior(prior: Map | PathLike) -> Map:
    """Read the map file ``prior``. A ``Map`` is returned without the drop counts of the merge that made it."""
    map_ = prior if isinstance(prior, Map) else read_map(Path(prior).expanduser())
    map_.check_length("the prior map")
    return replace(map_, dropped={}) if map_ is prior and map_.source is None else map_


def select_map_drives(drives: Sequence[Drive], map_: Map, reference: Reference | None = None) -> list[Drive]:
    """Return the drives of the site of ``map_``, in its frame. The first one counts the others as dropped.

    Args:
        reference: The frame of poses in metres. By default it is that of a known site, or else the map's.
    """
    if not drives:
        raise InputError("drives must hold at least one Drive, got none")
    selected = [drive for drive in drives if map_.site is not None and drive.site in (map_.site, None)]
    if not selected:
        _check_other_site(drives, map_, reference)
        selected = list(drives)
    if other_count := len(drives) - len(selected):
        selected[0] = replace(
            selected[0], dropped={**selected[0].dropped, DropReason.DRIVES_OF_OTHER_SITES: other_count}
        )
    selected = [_convert_drive(drive, map_, reference) for drive in selected]
    positions_m = np.concatenate([drive.site_from_ego[:, :2, 3] for drive in selected])
    if len(map_.elements) and not select_nearby_elements(map_.elements, positions_m, MAX_MAP_DISTANCE_M):
        (x_m, y_m), (map_x_m, map_y_m) = positions_m[0], map_.elements[0].points[0, :2]
        raise InputError(
            f"no drive is within {MAX_MAP_DISTANCE_M:,.0f} m of the map: {selected[0].name!r} starts at {x_m:.0f}, "
            f"{y_m:.0f}, and the map has a line at {map_x_m:.0f}, {map_y_m:.0f}. If the poses are in another frame, "
            "give it as crs (--crs) or origin (--origin)"
        )
    return selected


def _check_other_site(drives: Sequence[Drive], map_: Map, reference: Reference | None) -> None:
    """Raise ``InputError`` unless ``drives``, which all name other sites than ``map_``, can still be located in it."""
    sites = sorted({drive.site for drive in drives if drive.site})
    # Another tool's map has only a file name.
    is_unnamed = map_.site is None or is_foreign_map(map_)
    is_located = map_.reference is not None and all(drive.reference or reference for drive in drives)
    if len(sites) > 1 or not (is_unnamed or is_located):
        raise InputError(
            f"the map is of site {map_.site!r}, but the drives are of {format_names(sites)}: "
            "pass the drives of the map's site"
        )


def _convert_drive(drive: Drive, map_: Map, reference: Reference | None) -> Drive:
    drive_reference = drive.reference or reference or KNOWN_SITES.get(drive.site or "")
    if drive_reference not in (None, drive.reference, map_.reference):
        drive = replace(drive, reference=drive_reference)
    drive = reproject_drive(drive, map_.reference)
    return drive if map_.site in (drive.site, None) else replace(drive, site=map_.site)
