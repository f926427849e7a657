"""GeoParquet 1.1, with WKB geometry in WGS 84 longitude and latitude."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow
import shapely
from pyarrow import parquet

from laneweave.formats.maps.feature_reader import build_map, parse_feature_table
from laneweave.formats.maps.features import build_arrow_table, build_wgs84_features
from laneweave.formats.maps.header import METADATA_KEY, ExportHeader
from laneweave.formats.parsing.parquet_columns import read_parquet_columns
from laneweave.georeferencing.projection import LONGITUDE_LATITUDE
from laneweave.model import Map
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import replace_atomically


class _ColumnMetadata(msgspec.Struct):
    encoding: str
    crs: dict[str, Any] | str | None = LONGITUDE_LATITUDE


class _GeoMetadata(msgspec.Struct):
    primary_column: str
    columns: dict[str, _ColumnMetadata]


def write_geoparquet(map_: Map, path: Path) -> None:
    """Write one table. It declares no CRS, which the specification defines as longitude and latitude."""
    rows, geometries = build_wgs84_features(map_)
    types = sorted({geometry.geom_type + (" Z" if geometry.has_z else "") for geometry in geometries})
    column: dict[str, object] = {"encoding": "WKB", "geometry_types": types, "orientation": "counterclockwise"}
    if len(geometries):
        points = shapely.get_coordinates(geometries, include_z=bool(shapely.has_z(geometries).any()))
        column["bbox"] = [*np.nanmin(points, axis=0).tolist(), *np.nanmax(points, axis=0).tolist()]
    geo_metadata = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    metadata = {"geo": msgspec.json.encode(geo_metadata), METADATA_KEY: ExportHeader.from_map(map_).to_json()}
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        table = build_arrow_table(rows, geometries).replace_schema_metadata(metadata)
        parquet.write_table(table, file, compression="zstd")


def read_geoparquet(path: Path, *, is_partial: bool = False) -> Map:
    """Read a table with WKB geometry and a ``category`` column."""
    try:
        with path.open("rb") as file:
            metadata = parquet.read_metadata(file).metadata or {}
        geo_metadata = msgspec.json.decode(metadata[b"geo"], type=_GeoMetadata)
        geometry_column = geo_metadata.primary_column
        crs = _parse_column_crs(geo_metadata.columns[geometry_column])
        table = read_parquet_columns(path, lambda name: name == geometry_column or name not in geo_metadata.columns)
        parts = parse_feature_table(table, geometry_column, crs)
    except KeyError:
        raise InputError("a Parquet file, but not GeoParquet: it declares no geometry column") from None
    except pyarrow.ArrowException as error:
        raise InputError(f"not a valid GeoParquet file: {error}") from None
    return build_map(parts, ExportHeader.from_json(metadata.get(METADATA_KEY.encode(), "{}")), is_partial=is_partial)


def _parse_column_crs(column: _ColumnMetadata) -> str:
    """Check that the geometry column is WKB, and return its CRS as text that pyproj accepts."""
    if column.encoding != "WKB":
        raise InputError(f"the geometry encoding must be 'WKB', got {column.encoding[:20]!r}: save the file with WKB")
    if column.crs is None:
        raise InputError("the CRS is unknown: set one in the tool that wrote the file")
    return column.crs if isinstance(column.crs, str) else msgspec.json.encode(column.crs).decode()
