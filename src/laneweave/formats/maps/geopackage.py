"""GeoPackage in WGS 84 longitude and latitude, through GDAL."""

import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyarrow import ArrowException, Table
from pyogrio.errors import DataLayerError, DataSourceError

from laneweave.formats.maps.feature_reader import build_map, parse_feature_table
from laneweave.formats.maps.features import LANE_KIND, SIDE_KINDS, build_arrow_table, build_wgs84_features
from laneweave.formats.maps.header import METADATA_KEY, ExportHeader
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import replace_atomically
from laneweave.runtime.overwrite import OverwriteError
from laneweave.runtime.text import format_names

_GEOMETRY_TYPE_BY_LAYER = {
    "elements": "LineString",
    "crossings": "Polygon",
    "points": "Point",
    "lanes": "LineString",
    "lane_sides": "LineString",
}
_LAYER_BY_KIND: dict[str | None, str] = {LANE_KIND: "lanes", **dict.fromkeys(SIDE_KINDS, "lane_sides")}
_LAYER_BY_DIMENSION = ("points", "elements", "crossings")
_SYSTEM_TABLE_PREFIXES = ("gpkg_", "rtree_", "sqlite_")


def write_geopackage(map_: Map, path: Path) -> None:
    """Write one layer for each kind and geometry type. Of the empty ones, only ``elements`` is written."""
    rows, geometries = build_wgs84_features(map_)
    # GDAL takes this column as the feature id. It keeps the order of the elements across their layers.
    table = build_arrow_table(rows, geometries).append_column("fid", [np.arange(1, len(rows) + 1)])
    element_layers = np.take(_LAYER_BY_DIMENSION, shapely.get_dimensions(geometries))
    layers = np.array(
        [_LAYER_BY_KIND.get(row.kind, layer) for row, layer in zip(rows, element_layers, strict=True)], dtype=str
    )
    with replace_atomically(path, ".gpkg") as temporary_path:
        temporary_path.touch()  # An unwritable directory then raises OSError, as for the other formats.
        for layer in _GEOMETRY_TYPE_BY_LAYER:
            is_in_layer = layers == layer
            if layer == "elements" or is_in_layer.any():
                has_z = bool(is_in_layer.any() and shapely.has_z(geometries[is_in_layer]).all())
                try:
                    _write_layer(
                        table.filter(is_in_layer),
                        temporary_path.absolute(),
                        layer,
                        ExportHeader.from_map(map_),
                        has_z=has_z,
                    )
                except (DataSourceError, DataLayerError) as error:
                    cause = str(error).rpartition("failed: ")[2]  # GDAL quotes whole SQL scripts.
                    raise InputError(f"cannot write {path}: {cause}. Check the free disk space") from None


def _write_layer(table: Table, path: Path, layer: str, header: ExportHeader, *, has_z: bool) -> None:
    """Add a layer without its empty columns. ``has_z`` is whether every geometry has heights."""
    columns = [name for name in table.column_names if table[name].null_count < len(table) or not len(table)]
    with warnings.catch_warnings():
        # A declared Z is mandatory, so a layer of 2D and 3D geometries declares none, and GDAL marks Z as optional.
        warnings.filterwarnings("ignore", ".*declared with non-Z geometry type", RuntimeWarning)
        pyogrio.write_arrow(
            table.select(columns),
            path,
            layer=layer,
            driver="GPKG",
            geometry_name="geometry",
            geometry_type=_GEOMETRY_TYPE_BY_LAYER[layer] + (" Z" if has_z else ""),
            crs="EPSG:4326",
            layer_metadata={METADATA_KEY: header.to_json()},
            # Older releases of QGIS and GDAL warn about the newest version.
            dataset_options={"VERSION": "1.2"},
        )
    _check_layer_complete(path, layer, len(table))


def _check_layer_complete(path: Path, layer: str, row_count: int) -> None:
    """GDAL writes a layer's spatial index and metadata on closing the file, and reports no failure of that."""
    info = pyogrio.read_info(path, layer=layer, force_feature_count=True)
    has_header = METADATA_KEY in (info["layer_metadata"] or {})
    if info["features"] != row_count or not has_header or not info["capabilities"]["fast_spatial_filter"]:
        raise DataLayerError(f"GDAL left the layer {layer!r} incomplete")


def read_geopackage(path: Path, *, is_partial: bool = False) -> Map:
    """Read every layer that has geometry."""
    path = path.absolute()
    _check_plain_tables(path)
    parts = []
    feature_ids = []
    header = ExportHeader()
    try:
        for layer in (name for name, geometry_type in pyogrio.list_layers(path) if geometry_type):
            with prefix_errors(f"layer {layer!r}"):
                if header_json := (pyogrio.read_info(path, layer=layer)["layer_metadata"] or {}).get(METADATA_KEY):
                    header = ExportHeader.from_json(header_json)
                layer_info, table = pyogrio.read_arrow(path, layer=layer, return_fids=True)
                if layer_info["crs"] is None:
                    raise InputError("the CRS is missing: set one in the tool that wrote the layer")
                layer_ids = table.column(0).to_pylist()
                layer_parts = parse_feature_table(
                    table.remove_column(0), layer_info["geometry_name"], layer_info["crs"]
                )
                parts += layer_parts
                feature_ids += [layer_ids[part.feature_index] for part in layer_parts]
    except (DataSourceError, DataLayerError, ArrowException, KeyError) as error:
        raise InputError(f"not a valid GeoPackage: {error}") from None
    if header.reference is not None:  # Only laneweave numbers features across layers.
        parts = [parts[index] for index in np.argsort(feature_ids, kind="stable")]
    return build_map(parts, header, is_partial=is_partial)


def read_export_header(path: Path) -> ExportHeader:
    """Return the header of an existing GeoPackage. Raise ``OverwriteError`` unless laneweave wrote all its tables."""
    resolved_path = path.resolve()
    # SQLite keeps recent changes in the write-ahead log, and would apply it to the new file.
    log_path = resolved_path.with_name(f"{resolved_path.name}-wal")
    if log_path.exists() and log_path.stat().st_size:
        raise OverwriteError(path, f"is being edited in another program ({log_path.name} is not empty),")
    try:
        _check_plain_tables(resolved_path)
        with closing(sqlite3.connect(f"{resolved_path.as_uri()}?immutable=1", uri=True)) as database:
            rows = database.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
            tables = {str(name) for (name,) in rows if not str(name).startswith(_SYSTEM_TABLE_PREFIXES)}
        header_texts = {
            layer: (pyogrio.read_info(resolved_path, layer=layer)["layer_metadata"] or {}).get(METADATA_KEY)
            for layer in tables.intersection(_GEOMETRY_TYPE_BY_LAYER)
        }
        headers = {layer: ExportHeader.from_json(text) for layer, text in header_texts.items() if text}
    except InputError, sqlite3.Error, DataSourceError, DataLayerError:
        raise OverwriteError(path, "is not a map that laneweave wrote,") from None
    if other_tables := sorted(tables.difference(headers)):
        raise OverwriteError(path, f"has layers that laneweave did not write ({format_names(other_tables)}),")
    return headers.get("elements", ExportHeader())


def _check_plain_tables(path: Path) -> None:
    """Check that ``path`` is an SQLite database whose layers and GeoPackage tables are stored tables.

    GDAL selects its driver by content, and some drivers open other files or URLs. It also executes the SQL of views.
    """
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            # Views and virtual tables have no root page.
            query = "SELECT lower(name) FROM sqlite_master WHERE type IN ('table', 'view') AND rootpage = 0"
            views = {str(name) for (name,) in database.execute(query)}
            rejected_views = {name for name in views if name.startswith("gpkg")}
            if not rejected_views:  # Only then is gpkg_contents safe to query.
                layers = {name for (name,) in database.execute("SELECT lower(table_name) FROM gpkg_contents")}
                rejected_views = views & layers
    except sqlite3.Error as error:
        raise InputError(f"not a valid GeoPackage: {error}") from None
    if rejected_views:
        raise InputError(f"{min(rejected_views)!r} is a view, and laneweave never executes its SQL: save it as a table")
