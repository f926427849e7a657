"""Converting a map between file formats."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from laneweave.formats.maps.dispatch import (
    LANELET2,
    MAP_SUFFIXES,
    check_map_target,
    get_export_format,
    is_map_file,
    read_map,
    write_map,
)
from laneweave.formats.maps.lanelet2_source import omit_preserved_counts
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.georeferencing.maps import georeference
from laneweave.georeferencing.projection import Origin
from laneweave.model import Drive, Map
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_inputs_preserved


def convert_map(
    path: PathLike,
    out: PathLike,
    *,
    crs: str | None = None,
    origin: Origin | None = None,
    drives: Sequence[Drive] = (),
    guess_links: bool = True,
    autoware: bool = False,
) -> Map:
    """Read the map at ``path``, write it in the format that the suffix of ``out`` selects, and return it.

    A lane's direction is that of its centerline. For Lanelet2 and OpenDRIVE, lanes are joined or separated as their
    ``successors`` say, and a link that cannot be expressed raises ``InputError``.

    Args:
        crs, origin: The map's coordinate frame, as in ``georeference``. They override the reference in the file.
        drives: Drives to build lanes from. Those of other sites are skipped, and counted in ``Map.dropped``.
        guess_links: As in ``add_lanes``.
        autoware: As in ``write_map``.
    """
    input_path = Path(path).expanduser()
    output_path = Path(out).expanduser()
    if not is_map_file(output_path):
        raise InputError(f"out (-o) must have one of the suffixes {', '.join(MAP_SUFFIXES)}, got {output_path}")
    if input_path.is_dir() or input_path.suffix.lower() not in MAP_SUFFIXES:
        raise InputError(f"{input_path} is not a map file. To build a map from detections, use merge")
    check_inputs_preserved([input_path], [output_path])
    export_format = get_export_format(output_path)  # Reports a missing extra.
    map_ = georeference(read_map(input_path), crs=crs, origin=origin)
    check_map_target(map_, output_path)  # Building lanes can take long.
    if drives:
        map_ = _add_site_lanes(map_, drives, guess_links)
    elif map_.lanes and map_.source is None:  # A Lanelet2 map defines both by its nodes.
        with prefix_errors(str(input_path)):
            map_ = _reconcile_lanes(map_, links_by_contact=bool(export_format and export_format.needs_lanes))
    write_map(map_, output_path, autoware=autoware)
    return omit_preserved_counts(map_) if export_format is LANELET2 else map_


def _reconcile_lanes(map_: Map, *, links_by_contact: bool) -> Map:
    """Honour the directions and links that were edited in a file."""
    from laneweave.editing.reconciliation import reconcile_directions, reconcile_links  # Slow to import.

    map_ = reconcile_directions(map_)
    return reconcile_links(map_) if links_by_contact else map_


def _add_site_lanes(map_: Map, drives: Sequence[Drive], guess_links: bool) -> Map:
    from laneweave.lanes.pipeline import add_lanes  # Slow to import.

    site_drives = [drive for drive in drives if map_.site is None or drive.site in (map_.site, None)]
    if not site_drives:
        raise InputError(f"drives (--drives) must include a drive of the map's site {map_.site!r}, got none")
    dropped = Counter(map_.dropped)
    dropped[DropReason.DRIVES_OF_OTHER_SITES] += len(drives) - len(site_drives)
    return add_lanes(replace(map_, dropped=dict(+dropped)), site_drives, guess_links=guess_links)
