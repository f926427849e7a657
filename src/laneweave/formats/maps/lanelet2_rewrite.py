"""Write a map as the Lanelet2 file that it was read from or that an update patched, so that nothing in it is lost."""

from pathlib import Path

import numpy as np

from laneweave.formats.datasets.lanelet2.coordinates import format_mgrs_grid
from laneweave.formats.maps.header import ExportHeader
from laneweave.formats.maps.lanelet2_projector import (
    PROJECTOR_FILE_NAME,
    PROJECTOR_SIGNATURE,
    build_conflict_error,
    find_other_export,
    format_projector_info,
)
from laneweave.formats.maps.lanelet2_source import Lanelet2Source, is_foreign_map
from laneweave.formats.maps.osm_editor import OsmEditor
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import replace_atomically, write_atomically
from laneweave.runtime.overwrite import read_existing_head


def rewrite_lanelet2(map_: Map, source: Lanelet2Source, path: Path, *, autoware: bool) -> None:
    """Write ``source``, which describes ``map_``, and a projector file unless the directory has another tool's."""
    if autoware:
        raise InputError(
            f"autoware (--autoware) would rebuild {source.name} and lose its ids and rules: omit it to keep the map's "
            "own records, or convert the map to .json first"
        )
    editor = OsmEditor(source.content)
    if map_.reference is not None and map_.reference != source.reference:
        editor.load_positions(source.reference, dimensions=2)
        editor.set_reference(map_.reference)
    projector_info = _select_projector_info(map_, source, path)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(editor.serialize_document())
        if projector_info is not None:
            write_atomically(path.with_name(PROJECTOR_FILE_NAME), projector_info.encode())


def _select_projector_info(map_: Map, source: Lanelet2Source, path: Path) -> str | None:
    """Return the projector file to write beside ``path``, or ``None`` if the existing one stays."""
    existing_info = read_existing_head(path.with_name(PROJECTOR_FILE_NAME)).decode(errors="replace")
    other_path = find_other_export(path) if existing_info else None
    if existing_info and not existing_info.startswith(PROJECTOR_SIGNATURE):
        return None
    if other_path and not (source.is_export or source.projector_info):
        return None  # The map came without a projector file, and another map depends on this one.
    original_info = source.projector_info if map_.reference == source.reference else None
    projector_info = _format_source_projector(map_, original_info, path)
    if other_path and projector_info != existing_info:
        raise build_conflict_error(path, other_path)
    return projector_info


def _format_source_projector(map_: Map, original_info: str | None, path: Path) -> str:
    """Return the projector file that keeps the map's coordinates in Autoware, since point clouds depend on them."""
    if original_info is not None:
        return f"{PROJECTOR_SIGNATURE}\n{original_info.removeprefix(PROJECTOR_SIGNATURE).lstrip()}"
    if map_.reference is None:
        return f"{PROJECTOR_SIGNATURE}\nprojector_type: Local\n"
    lines_m = [*(element.points for element in map_.elements), *(lane.centerline_m for lane in map_.lanes)]
    points_m = np.reshape([line_m[0, :2] for line_m in lines_m], (-1, 2))
    if len(points_m) and is_foreign_map(map_) and (grid := format_mgrs_grid(map_.reference, points_m[:1])):
        return f"{PROJECTOR_SIGNATURE}\nprojector_type: MGRS\nvertical_datum: WGS84\nmgrs_grid: {grid}\n"
    return format_projector_info(path, points_m, ExportHeader.from_map(map_))
