"""GeoJSON according to RFC 7946: WGS 84 longitude and latitude, and counterclockwise polygons."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import shapely

from laneweave.formats.maps.feature_reader import build_map, parse_features
from laneweave.formats.maps.features import build_wgs84_features
from laneweave.formats.maps.header import METADATA_KEY, ExportHeader
from laneweave.formats.parsing.map_limits import check_nesting_depth
from laneweave.georeferencing.projection import LONGITUDE_LATITUDE
from laneweave.model import Map
from laneweave.model.arrays import Floats, freeze_floats
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically

_Line = list[Annotated[list[float], msgspec.Meta(min_length=2)]]
_COORDINATE_TYPES: dict[str, Any] = {
    "Point": list[float],
    "MultiPoint": _Line,
    "LineString": _Line,
    "MultiLineString": list[_Line],
    "Polygon": list[_Line],
    "MultiPolygon": list[list[_Line]],
}


class _Geometry(msgspec.Struct):
    type: str
    coordinates: msgspec.Raw = msgspec.Raw(b"[]")
    geometries: list[_Geometry] = []


class _Feature(msgspec.Struct):
    geometry: _Geometry | None
    properties: dict[str, Any] | None = None


class _NamedCrs(msgspec.Struct):
    properties: dict[str, str]


class _FeatureCollection(msgspec.Struct):
    type: Literal["FeatureCollection"]
    features: list[_Feature]
    header: ExportHeader = msgspec.field(default_factory=ExportHeader, name=METADATA_KEY)
    crs: _NamedCrs | None = None
    """RFC 7946 removed this member, but GDAL writes it for projected layers."""


def write_geojson(map_: Map, path: Path) -> None:
    """Write one feature collection, with one feature per line of text."""
    rows, geometries = build_wgs84_features(map_)
    features = []
    for row, geometry in zip(rows, shapely.to_geojson(geometries), strict=True):
        properties = {key: value for key, value in msgspec.structs.asdict(row).items() if value is not None}
        features.append(
            msgspec.json.encode({"type": "Feature", "properties": properties, "geometry": msgspec.Raw(geometry)})
        )
    prefix = f'{{"type":"FeatureCollection","{METADATA_KEY}":{ExportHeader.from_map(map_).to_json()},"features":[\n'
    write_atomically(path, prefix.encode() + b",\n".join(features) + b"\n]}\n")


def read_geojson(path: Path, *, is_partial: bool = False) -> Map:
    """Read a feature collection whose features have a ``category`` property."""
    collection = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_FeatureCollection)
    crs = collection.crs.properties.get("name", "") if collection.crs else LONGITUDE_LATITUDE
    features = ((feature.properties or {}, feature.geometry) for feature in collection.features)
    return build_map(parse_features(features, _parse_geometry, crs), collection.header, is_partial=is_partial)


def _parse_geometry(geometry: _Geometry | None, depth: int = 1) -> list[Floats]:
    """Return every point, line and ring of ``geometry`` as (N, 2) or (N, 3) points."""
    check_nesting_depth(depth, "the geometry")
    if geometry is None:
        return []
    if geometry.type == "GeometryCollection":
        return [line for member in geometry.geometries for line in _parse_geometry(member, depth + 1)]
    if geometry.type not in _COORDINATE_TYPES:
        raise InputError(f"the geometry must be a point, a line or a polygon, got {geometry.type[:20]!r}")
    lines = msgspec.json.decode(geometry.coordinates, type=_COORDINATE_TYPES[geometry.type])
    if geometry.type == "Point":
        lines = [msgspec.convert([lines], _Line)] if lines else []
    elif geometry.type == "MultiPoint":
        lines = [[point] for point in lines]
    elif geometry.type == "LineString":
        lines = [lines]
    elif geometry.type == "MultiPolygon":
        lines = [ring for polygon in lines for ring in polygon]
    # RFC 7946 allows further values after a position's height.
    return [freeze_floats(line, "coordinates")[:, :3] for line in lines if line]
