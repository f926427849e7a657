"""Build a map from the features of a GIS file, which another tool may have written or edited."""

import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from laneweave.formats.maps.feature_lanes import LANE_FEATURE_KINDS, FeaturePart, build_lanes, match_element_ids
from laneweave.formats.maps.features import (
    JSON_COLUMN_TYPES,
    LANE_KIND,
    LANE_ONLY_COLUMNS,
    SIDE_KINDS,
    SIDE_ONLY_COLUMNS,
    FeatureProperties,
)
from laneweave.formats.maps.header import ExportHeader
from laneweave.formats.maps.map_json import build_element
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.map_limits import check_map_limits, check_nesting_depth
from laneweave.georeferencing.maps import transform_lines
from laneweave.georeferencing.projection import (
    LONGITUDE_LATITUDE,
    from_degrees,
    get_height_unit_m,
    reproject_points,
    select_utm_reference,
)
from laneweave.model import Map, MapElement
from laneweave.model.arrays import Floats
from laneweave.model.attributes import Attributes
from laneweave.model.categories import KNOWN_CATEGORIES, normalize_category
from laneweave.model.drop_reasons import DropReason
from laneweave.model.reference import KNOWN_SITES
from laneweave.runtime.errors import InputError

if TYPE_CHECKING:
    import pyarrow

_COMMON_COLUMNS = frozenset(FeatureProperties.__struct_fields__) - LANE_ONLY_COLUMNS - SIDE_ONLY_COLUMNS
_COLUMNS_BY_KIND = {LANE_KIND: _COMMON_COLUMNS | LANE_ONLY_COLUMNS} | dict.fromkeys(
    SIDE_KINDS, _COMMON_COLUMNS | SIDE_ONLY_COLUMNS
)
# GDAL's row numbers, and GeoParquet's bounding boxes.
_GENERATED_COLUMNS = frozenset(("fid", "ogc_fid", "bbox", "geometry_bbox", "__index_level_0__"))

_WKB_POINT = 1
_WKB_LINE_STRING = 2
_WKB_POLYGON = 3
_WKB_COLLECTIONS = (4, 5, 6, 7)  # MultiPoint, MultiLineString, MultiPolygon, GeometryCollection
# ISO WKB adds 1000 to the type code for Z, 2000 for M and 3000 for both. PostGIS's EWKB sets these flags instead.
_EWKB_Z_FLAG = 1 << 31
_EWKB_M_FLAG = 1 << 30
_EWKB_SRID_FLAG = 1 << 29


def parse_feature_table(table: pyarrow.Table, geometry_column: str, crs: str) -> list[FeaturePart]:
    """Call ``parse_features`` on a table whose ``geometry_column`` holds WKB."""
    properties = table.select([index for index, name in enumerate(table.column_names) if name != geometry_column])
    records = properties.to_pylist() if properties.num_columns else [{}] * len(table)
    return parse_features(zip(records, table[geometry_column].to_pylist(), strict=True), _parse_wkb, crs)


def parse_features[Geometry](
    features: Iterable[tuple[Mapping[str, Any], Geometry]], parse_geometry: Callable[[Geometry], list[Floats]], crs: str
) -> list[FeaturePart]:
    """Split (properties, geometry) pairs in ``crs`` into parts in longitude, latitude and height in metres."""
    parts = []
    axis_scales = np.array([1.0, 1.0, get_height_unit_m(crs)])
    for number, (record, geometry) in enumerate(features, 1):
        with prefix_errors(f"feature {number}"):
            lines = [line * axis_scales[: line.shape[1]] for line in parse_geometry(geometry) if len(line)]
            if not lines:
                raise InputError("the geometry is missing or empty: delete the feature, or draw its line")
            # Editors write missing values as empty strings, and pandas as NaN.
            values = {name: value for name, value in record.items() if value not in (None, "") and value == value}
            kind = next((value for name, value in values.items() if name.lower() == "kind"), None)
            columns = _COLUMNS_BY_KIND.get(str(kind), _COMMON_COLUMNS)
            known_values = {name: value for name, value in values.items() if name.lower() in columns}
            properties = _parse_properties(known_values, is_point=max(map(len, lines)) == 1)
            added_values, binary_count = _parse_added_columns(values, columns)
            parts += [FeaturePart(properties, line, added_values, binary_count, number - 1) for line in lines]
    lines_deg = transform_lines(
        [part.points for part in parts], lambda points: reproject_points(points, crs, LONGITUDE_LATITUDE)
    )
    return [part._replace(points=line_deg) for part, line_deg in zip(parts, lines_deg, strict=True)]


def _parse_added_columns(values: Mapping[str, Any], known_columns: Collection[str]) -> tuple[Attributes, int]:
    """Return the values of the columns that are not laneweave's, and the number of binary ones, which are skipped."""
    attributes: dict[str, str | int | float] = {}
    binary_count = 0
    for name, value in values.items():
        if name.lower() in known_columns or name.lower() in _GENERATED_COLUMNS:
            continue
        if isinstance(value, bytes):
            binary_count += 1
        elif isinstance(value, list | dict):
            attributes[name] = msgspec.json.encode(value, enc_hook=str).decode()
        else:
            attributes[name] = value if isinstance(value, str | int | float) else str(value)
    return attributes, binary_count


def _parse_properties(record: Mapping[str, Any], *, is_point: bool) -> FeatureProperties:
    # Column names are in any case, as shapefiles and databases capitalize them. pandas turns booleans into floats.
    values = {
        name.lower(): int(value) if isinstance(value, float) and value in (0, 1) else value
        for name, value in record.items()
    }
    properties = msgspec.convert(values, FeatureProperties, strict=False)
    for name, column_type in JSON_COLUMN_TYPES.items():
        if isinstance(text := getattr(properties, name), str):
            with prefix_errors(repr(name)):
                setattr(properties, name, msgspec.json.decode(text, type=column_type))
    if not is_point and properties.kind != LANE_KIND and not (properties.category or "").strip():
        raise InputError("'category' is missing: expected a name such as divider, boundary or ped_crossing")
    return properties


def _parse_wkb(wkb: object) -> list[Floats]:
    """Return every point, line and ring in well-known binary as (N, 2) or (N, 3) points, without M values.

    GEOS can parse WKB too, but overflows its stack on deeply nested collections.
    """
    lines: list[Floats] = []
    try:
        if isinstance(wkb, bytes):
            _append_wkb_lines(wkb, 0, lines, depth=1)
    except InputError:
        raise
    except IndexError, ValueError, struct.error:
        raise InputError("the WKB geometry is truncated") from None
    return lines


def _append_wkb_lines(wkb: bytes, offset: int, lines: list[Floats], depth: int) -> int:
    """Append the lines of the geometry that starts at byte ``offset`` to ``lines``, and return its end offset."""
    check_nesting_depth(depth, "the geometry")
    byte_order = "<" if wkb[offset] else ">"
    (type_code,) = struct.unpack_from(f"{byte_order}I", wkb, offset + 1)
    iso_dimensions, geometry_type = divmod(type_code & 0xFFFF, 1000)
    has_z = bool(iso_dimensions & 1 or type_code & _EWKB_Z_FLAG)
    has_m = bool(iso_dimensions & 2 or type_code & _EWKB_M_FLAG)
    if geometry_type not in (_WKB_POINT, _WKB_LINE_STRING, _WKB_POLYGON, *_WKB_COLLECTIONS):
        raise InputError(
            f"the geometry must be a point, a line or a polygon, got WKB type {geometry_type}: a curve or corrupt data"
        )
    offset += 9 if type_code & _EWKB_SRID_FLAG else 5
    axis_count = 2 + has_z + has_m
    if geometry_type == _WKB_POINT:
        point = np.frombuffer(wkb, f"{byte_order}f8", axis_count, offset)[None, : 2 + has_z]
        lines.append(point[~np.isnan(point).all(axis=1)])  # An empty point is NaN.
        return offset + 8 * axis_count
    part_count = 1
    if geometry_type != _WKB_LINE_STRING:
        (part_count,) = struct.unpack_from(f"{byte_order}I", wkb, offset)
        offset += 4
    for _ in range(part_count):
        if geometry_type in _WKB_COLLECTIONS:
            offset = _append_wkb_lines(wkb, offset, lines, depth + 1)
            continue
        (point_count,) = struct.unpack_from(f"{byte_order}I", wkb, offset)
        coordinates = np.frombuffer(wkb, f"{byte_order}f8", point_count * axis_count, offset + 4)
        lines.append(coordinates.reshape(-1, axis_count)[:, : 2 + has_z])
        offset += 4 + coordinates.nbytes
    return offset


def build_map(parts: Sequence[FeaturePart], header: ExportHeader, *, is_partial: bool = False) -> Map:
    """Build a map from ``parts`` in degrees, and check it against the map limits.

    Its frame is ``header.reference``. If an editor dropped that, it is the known site's frame, or else the UTM zone.
    ``is_partial`` is as in ``read_map``.
    """
    sites = {header.site} if header.site else {part.properties.site for part in parts} - {None}
    if len(sites) > 1:
        raise InputError(f"a map must have one site, got {len(sites)}: split the file by its 'site' column")
    site = next(iter(sites), None)
    dropped = Counter[str]({DropReason.BINARY_VALUES: sum(part.binary_count for part in parts)})
    dropped[DropReason.POINT_FEATURES] = sum(map(_is_unusable_point, parts))
    parts = [part for part in parts if not _is_unusable_point(part)]
    if not parts:
        map_ = Map([], site, header.region, dict(+dropped), reference=header.reference)
        check_map_limits(map_)
        return map_
    points_deg = np.concatenate([part.points[:, :2] for part in parts])
    if (np.abs(points_deg) > (360, 90)).any():
        raise InputError("the coordinates are not longitude and latitude, and the file declares no other CRS")
    reference = header.reference or KNOWN_SITES.get(site or "") or select_utm_reference(points_deg)
    lines_m = transform_lines([part.points for part in parts], lambda points: from_degrees(points, reference))
    parts = [part._replace(points=line_m.round(3)) for part, line_m in zip(parts, lines_m, strict=True)]
    elements = [_build_part_element(part) for part in parts if part.properties.kind not in LANE_FEATURE_KINDS]
    lanes, lane_dropped = build_lanes(
        [part for part in parts if part.properties.kind in LANE_FEATURE_KINDS], is_partial
    )
    # Features may have been pasted from another export.
    export_ids = Counter(part.properties.export_id for part in parts if part.properties.export_id)
    export_id = max(export_ids, key=export_ids.__getitem__, default=header.export_id)
    lanes = match_element_ids(lanes, elements)
    map_ = Map(elements, site, header.region, dict(dropped + lane_dropped), lanes, reference, export_id=export_id)
    check_map_limits(map_)
    return map_


def _is_unusable_point(part: FeaturePart) -> bool:
    category = (part.properties.category or "").strip()
    is_point = len(part.points) == 1 and part.properties.kind not in LANE_FEATURE_KINDS
    return is_point and (not category or normalize_category(category) in KNOWN_CATEGORIES)


def _build_part_element(part: FeaturePart) -> MapElement:
    properties = part.properties
    return build_element(
        category=properties.category,
        points=part.points,
        score=properties.score,
        attributes={**part.attributes, **({"mark": properties.mark} if properties.mark else {})},
        id=properties.element_id,
        frames=properties.frames,
        drives=properties.drives,
        uncertainty_m=properties.uncertainty_m,
        spans=properties.spans,
        heading_rad=properties.heading_rad,
    )
