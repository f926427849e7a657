"""Select a map file's reader or writer by its suffix.

The modules of the export formats are imported on first use: they load pyarrow, GDAL or SciPy, which JSON does not need.
"""

from pathlib import Path
from typing import NamedTuple

from laneweave.formats.maps import map_json
from laneweave.formats.maps.lanelet2_source import get_current_source
from laneweave.formats.maps.overwrite import check_map_output, is_merged_map
from laneweave.formats.parsing.file_errors import translate_read_errors
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra
from laneweave.runtime.filesystem import PathLike


class ExportFormat(NamedTuple):
    """A map format other than laneweave's JSON."""

    name: str
    is_readable: bool = True
    needs_reference: bool = True
    needs_lanes: bool = False


GEOJSON = ExportFormat("GeoJSON")
GEOPARQUET = ExportFormat("GeoParquet")
GEOPACKAGE = ExportFormat("GeoPackage")
LANELET2 = ExportFormat("Lanelet2", needs_lanes=True)
OPENDRIVE = ExportFormat("OpenDRIVE", is_readable=False, needs_reference=False, needs_lanes=True)

EXPORT_FORMATS = {
    ".geojson": GEOJSON,
    ".parquet": GEOPARQUET,
    ".geoparquet": GEOPARQUET,
    ".gpkg": GEOPACKAGE,
    ".osm": LANELET2,
    ".xodr": OPENDRIVE,
}
MAP_SUFFIXES = (".json", *EXPORT_FORMATS)
# An output directory with one of these suffixes would be mistaken for a file in that format.
_UNSUPPORTED_SUFFIXES = (".shp", ".fgb", ".kml", ".xml", ".jsonl", ".html", ".png")


def get_export_format(path: PathLike) -> ExportFormat | None:
    """Return the format that the suffix of ``path`` selects, or ``None`` for JSON. Raises if its extra is missing."""
    export_format = EXPORT_FORMATS.get(Path(path).suffix.lower())
    if export_format is GEOPACKAGE:
        require_extra("gis", "GeoPackage", "pyogrio")
    return export_format


def is_map_file(path: Path) -> bool:
    """Whether the output ``path`` names one map file rather than a directory. Raises for an unsupported format."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES and not path.is_dir():
        raise InputError(
            f"cannot write a map as {path.suffix}: out (-o) must be a directory, or end in {', '.join(MAP_SUFFIXES)}"
        )
    return suffix == ".json" or (suffix in EXPORT_FORMATS and not path.is_dir())


def check_reference(map_: Map, export_format: ExportFormat) -> None:
    """Raise ``InputError`` if ``export_format`` needs a georeference and ``map_`` has none."""
    if export_format.needs_reference and map_.reference is None:
        raise InputError(
            f"{export_format.name} needs a georeference, and {map_.site or 'the map'!r} has none: pass --origin "
            "LAT,LON for its x = y = 0, or --crs if x and y are in a projected system (in Python, call georeference "
            "with origin or crs)"
        )


def check_map_target(map_: Map, path: Path) -> None:
    """Raise ``InputError`` unless ``map_`` can be written to ``path``, in the format that its suffix selects."""
    export_format = get_export_format(path)
    source = get_current_source(map_) if export_format is LANELET2 else None
    is_foreign = source is not None and not source.is_export
    check_map_output(path, is_merged=is_merged_map(map_), writes_projector=not is_foreign)
    if export_format is not None and not is_foreign:
        check_reference(map_, export_format)


def write_map(map_: Map, path: PathLike, *, autoware: bool = False) -> None:
    """Write a map atomically: as ``.geojson``, ``.parquet``, ``.gpkg``, ``.osm`` or ``.xodr``, otherwise as JSON.

    All formats but JSON and OpenDRIVE need ``map_.reference``. Lanelet2 also writes ``map_projector_info.yaml`` to the
    same directory, and with ``autoware`` adds the tags, areas and rules that Autoware requires.
    A map that was read from Lanelet2 is written with all records of that file, unless its contents were replaced.
    An existing file is replaced only if laneweave wrote it, and a truth map never by a merged map.
    """
    if autoware and Path(path).suffix.lower() != ".osm":
        raise InputError(f"autoware (--autoware) applies only to Lanelet2 maps: path must end in .osm, got {path}")
    path = Path(path)
    export_format = get_export_format(path)
    check_map_target(map_, path)
    source = get_current_source(map_) if export_format is LANELET2 else None
    if export_format is None:
        map_json.write_map(map_, path)
    elif source is not None and not (autoware and source.is_export):
        from laneweave.formats.maps.lanelet2_rewrite import rewrite_lanelet2

        rewrite_lanelet2(map_, source, path, autoware=autoware)
    elif export_format is GEOJSON:
        from laneweave.formats.maps.geojson import write_geojson

        write_geojson(map_, path)
    elif export_format is GEOPARQUET:
        from laneweave.formats.maps.geoparquet import write_geoparquet

        write_geoparquet(map_, path)
    elif export_format is GEOPACKAGE:
        from laneweave.formats.maps.geopackage import write_geopackage

        write_geopackage(map_, path)
    elif export_format is LANELET2:
        from laneweave.formats.maps.lanelet2 import write_lanelet2

        write_lanelet2(map_, path, autoware=autoware)
    elif export_format is OPENDRIVE:
        from laneweave.formats.maps.opendrive.writer import write_opendrive

        write_opendrive(map_, path)
    else:
        raise NotImplementedError(export_format.name)


def read_map(path: PathLike, *, is_partial: bool = False) -> Map:
    """Read a map, in its site frame, from any format that ``write_map`` writes except OpenDRIVE.

    With ``is_partial``, a GIS file's lanes that a crop has left incomplete are dropped and counted, not refused.
    """
    export_format = get_export_format(path)
    if export_format is None:
        return map_json.read_map(path)
    if not export_format.is_readable:
        raise InputError(f"{path}: {export_format.name} is write-only: pass the map in another format")
    path = Path(path)
    with translate_read_errors(path, f"{export_format.name} file"):
        if export_format is GEOJSON:
            from laneweave.formats.maps.geojson import read_geojson

            return read_geojson(path, is_partial=is_partial)
        if export_format is GEOPARQUET:
            from laneweave.formats.maps.geoparquet import read_geoparquet

            return read_geoparquet(path, is_partial=is_partial)
        if export_format is GEOPACKAGE:
            from laneweave.formats.maps.geopackage import read_geopackage

            return read_geopackage(path, is_partial=is_partial)
        if export_format is LANELET2:
            from laneweave.formats.maps.lanelet2_reader import read_lanelet2

            return read_lanelet2(path)
        raise NotImplementedError(export_format.name)


def list_map_files(directory: Path) -> list[Path]:
    """List the files of the first readable format in ``directory``. Any other map files are likely their exports."""
    for suffix in MAP_SUFFIXES:
        is_readable = suffix == ".json" or EXPORT_FORMATS[suffix].is_readable
        if is_readable and (files := list_files_with_suffix(directory, suffix)):
            return files
    return []


def list_files_with_suffix(directory: Path, *suffixes: str) -> list[Path]:
    """List the non-hidden files in ``directory`` whose suffix, in lower case, is one of ``suffixes``."""
    return sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() in suffixes)
