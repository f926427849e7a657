"""Whether a map file may be replaced. Other programs drop these signatures when they save a file."""

import re
from itertools import islice
from pathlib import Path

from laneweave.formats.maps.header import METADATA_KEY, ExportHeader
from laneweave.formats.maps.lanelet2_projector import check_projector_file
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.overwrite import OverwriteError, check_signature, read_existing_head

INSPECTED_ELEMENT_COUNT = 16

_JSON_SIGNATURE = rb'\{"format_version":\d+,(?=").*?"(region":"|elements":\[)'
_SIGNATURES_BY_SUFFIX = {
    ".geojson": rb'\{"type":"FeatureCollection","laneweave":\{',
    ".osm": rb'<\?xml[^>]*>\s*<osm version="0\.6" generator="laneweave"',
    ".xodr": rb'<\?xml[^>]*>\s*<OpenDRIVE>\s*<header [^>]*vendor="laneweave"',
}
_REGION_PATTERN = re.compile(rb'[{,](?:"region":"|&quot;region&quot;:&quot;)(?:MULTI)?POLYGON')
_FIRST_ELEMENT_PATTERN = re.compile(rb'"elements":\[\{(.*?)"points":')


def is_merged_map(map_: Map) -> bool:
    """Return whether ``map_`` is merged, which gives elements ids and support counts, and sets no region."""
    has_support = [
        isinstance(element.id, int) and (element.frames or 0) >= (element.drives or 0) > 0
        for element in islice(map_.elements, INSPECTED_ELEMENT_COUNT)
    ]
    return map_.region_wkt is None and bool(has_support) and all(has_support)


def check_map_output(path: Path, *, is_merged: bool, writes_projector: bool = True) -> None:
    """Raise ``InputError`` unless a map can be written to ``path`` without destroying the user's data.

    Args:
        is_merged: Whether the new map comes from a merge. It then replaces no truth map, even one of laneweave's.
        writes_projector: Whether a Lanelet2 map needs its own projector file.
    """
    if _check_and_detect_truth(path) and is_merged:
        raise OverwriteError(path, "is a truth map")
    if path.suffix.lower() == ".osm" and writes_projector:
        check_projector_file(path)


def _check_and_detect_truth(path: Path) -> bool:
    """Raise ``OverwriteError`` unless laneweave wrote all of ``path``. Return whether it is a truth map."""
    suffix = path.suffix.lower()
    if suffix in (".gpkg", ".parquet", ".geoparquet"):
        return bool(read_existing_head(path)) and _read_export_header(path).region is not None
    head = check_signature(path, _SIGNATURES_BY_SUFFIX.get(suffix, _JSON_SIGNATURE), "a map")
    first_element = _FIRST_ELEMENT_PATTERN.search(head)
    return bool(_REGION_PATTERN.search(head) or (first_element and b'"frames":' not in first_element[1]))


def _read_export_header(path: Path) -> ExportHeader:
    if path.suffix.lower() == ".gpkg":
        from laneweave.formats.maps.geopackage import read_export_header  # GDAL is an extra.

        return read_export_header(path)
    from pyarrow import ArrowException, parquet  # Slow to import.

    try:
        with path.open("rb") as file:
            return ExportHeader.from_json((parquet.read_metadata(file).metadata or {})[METADATA_KEY.encode()])
    except KeyError, OSError, ArrowException, InputError:
        raise OverwriteError(path, "is not a map that laneweave wrote,") from None
