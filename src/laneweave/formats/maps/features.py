"""Convert a map to the feature table that GeoJSON, GeoParquet and GeoPackage share."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import shapely

from laneweave.formats.maps.header import ExportHeader
from laneweave.formats.maps.polygons import build_valid_polygon
from laneweave.georeferencing.projection import get_offset_m, get_site_crs
from laneweave.model import CROSSING, AttributeSpan, Map, MapElement, MapLane, Side
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.runtime.extras import require_extra

if TYPE_CHECKING:
    import geopandas
    import pyarrow

ELEMENT_KIND = "element"
LANE_KIND = "lane"
SIDE_KINDS = ("left_side", "right_side")


class FeatureProperties(msgspec.Struct, kw_only=True):
    """The columns of one feature. Lists and dicts are written as JSON text, which every format supports."""

    kind: str | None = None
    """Any value other than a lane or side kind means an element, because users' tables have this column too."""
    site: str | None = None
    category: str | None = None
    """An element's category, or a side's kind."""
    element_id: int | str | None = None
    score: float | None = None
    frames: int | None = None
    drives: int | None = None
    uncertainty_m: float | None = None
    attributes: str | dict[str, str | int | float | bool] | None = None
    spans: str | list[AttributeSpan] | None = None
    heading_rad: float | None = None
    lane_id: int | str | None = None
    successors: str | list[int | str] | None = None
    driven_successors: str | list[int | str] | None = None
    in_junction: bool | None = None
    junction_id: int | None = None
    turn: str | None = None
    inferred: bool | None = None
    confidence: float | None = None
    speed_limit_kmh: float | None = None
    stop_line_ids: str | list[int | str] | None = None
    traffic_light_ids: str | list[int | str] | None = None
    traffic_sign_ids: str | list[int | str] | None = None
    arrow_ids: str | list[int | str] | None = None
    mark: str | None = None
    color: str | None = None
    beyond: int | str | None = None
    opposite: int | str | None = None
    lane_change: bool | None = None
    may_cross: bool | None = None
    export_id: str | None = None
    """In every row, because many tools drop a file's metadata when they save it."""


LANE_ONLY_COLUMNS = frozenset(("driven_successors", "junction_id", "confidence", "speed_limit_kmh", *ELEMENT_ID_FIELDS))
SIDE_ONLY_COLUMNS = frozenset(("color", "opposite", "lane_change"))
"""On a feature of another kind, a column with one of these names is a user's."""
JSON_COLUMN_TYPES: dict[str, Any] = {
    "attributes": dict[str, str | int | float | bool],
    "spans": list[AttributeSpan],
    **dict.fromkeys(("successors", "driven_successors", *ELEMENT_ID_FIELDS), list[int | str]),
}

_ID_COLUMN_GROUPS = (("element_id",), ("lane_id", "beyond", "opposite"))
# The remaining columns are strings.
_ARROW_TYPES = {
    **dict.fromkeys(("score", "uncertainty_m", "heading_rad", "confidence", "speed_limit_kmh"), "float64"),
    **dict.fromkeys(("frames", "drives", "junction_id"), "int64"),
    **dict.fromkeys(("in_junction", "inferred", "lane_change", "may_cross"), "bool"),
}


def to_shapely(map_: Map) -> np.ndarray:
    """Return one geometry per element, in the site frame: a valid polygon for a crossing, a point or a line string."""
    geometries = np.empty(len(map_.elements), dtype=object)
    geometries[:] = [_build_geometry(element) for element in map_.elements]
    return shapely.orient_polygons(geometries)


def _build_geometry(element: MapElement) -> shapely.Geometry:
    if element.is_point:
        return shapely.points(element.points[0])
    if element.category == CROSSING and len(element.points) > 3:
        return build_valid_polygon(element.points)
    return shapely.linestrings(element.points)


def to_geodataframe(map_: Map) -> "geopandas.GeoDataFrame":  # noqa: UP037 (keeps inspect.signature working)
    """Return one row per element, then per lane side and lane, in metres: in the reference's CRS if there is one."""
    require_extra("gis", "a GeoDataFrame", "geopandas")
    import geopandas

    rows, geometries = _build_features(map_)
    reference = map_.reference
    crs = None
    if reference is not None:
        geometries = shapely.transform(
            geometries, lambda points_m: points_m + get_offset_m(reference, points_m), include_z=None
        )
        crs = get_site_crs(reference)
    properties = build_arrow_table(rows, geometries).drop_columns("geometry").to_pandas()
    return geopandas.GeoDataFrame(properties, geometry=geometries, crs=crs)


def build_wgs84_features(map_: Map) -> tuple[list[FeatureProperties], np.ndarray]:
    """Return each feature's properties, and its geometry in longitude and latitude with counterclockwise polygons."""
    rows, geometries = _build_features(map_)
    geometries = shapely.transform(geometries, ExportHeader.from_map(map_).to_degrees, include_z=None)
    # Projection can make a vertex cross an edge that it was close to.
    for index in np.flatnonzero((shapely.get_dimensions(geometries) == 2) & ~shapely.is_valid(geometries)):
        geometries[index] = build_valid_polygon(np.array(geometries[index].exterior.coords))
    return rows, shapely.orient_polygons(geometries)


def build_arrow_table(rows: Sequence[FeatureProperties], geometries: np.ndarray) -> pyarrow.Table:
    """Return the features with a WKB ``geometry`` column. Ids are int64 if all of their kind fit, otherwise text."""
    import pyarrow

    columns = {name: [getattr(row, name) for row in rows] for name in FeatureProperties.__struct_fields__}
    types = dict(_ARROW_TYPES)
    for names in _ID_COLUMN_GROUPS:
        if all(id_ is None or (isinstance(id_, int) and abs(id_) < 2**63) for id_ in columns[names[0]]):
            types |= dict.fromkeys(names, "int64")
        else:
            columns |= {name: [None if id_ is None else str(id_) for id_ in columns[name]] for name in names}
    arrays = {name: pyarrow.array(values, types.get(name, "string")) for name, values in columns.items()}
    return pyarrow.table(arrays | {"geometry": pyarrow.array(shapely.to_wkb(geometries, flavor="iso"), "binary")})


def _build_features(map_: Map) -> tuple[list[FeatureProperties], np.ndarray]:
    """Return each feature's properties, and its geometry in the site frame."""
    rows = [_build_element_row(element, map_.site) for element in map_.elements]
    lane_lines_m = []
    lane_ids = _assign_lane_ids(map_.lanes)
    for lane_id, lane in zip(lane_ids, map_.lanes, strict=True):
        rows += [
            _build_side_row(side, kind, lane_id, lane_ids, map_.site)
            for kind, side in zip(SIDE_KINDS, (lane.left, lane.right), strict=True)
        ]
        rows.append(_build_lane_row(lane, lane_id, lane_ids, map_.site))
        lane_lines_m += [lane.left.points_m, lane.right.points_m, lane.centerline_m]
    for row in rows:
        row.export_id = map_.export_id
    return rows, np.array([*to_shapely(map_), *map(shapely.linestrings, lane_lines_m)], dtype=object)


def _build_element_row(element: MapElement, site: str | None) -> FeatureProperties:
    return FeatureProperties(
        kind=ELEMENT_KIND,
        site=site,
        category=element.category,
        element_id=element.id,
        score=element.score,
        frames=element.frames,
        drives=element.drives,
        uncertainty_m=element.uncertainty_m,
        attributes=_encode_column(element.attributes),
        spans=_encode_column(element.spans),
        heading_rad=element.heading_rad,
    )


def _assign_lane_ids(lanes: Sequence[MapLane]) -> list[int | str]:
    """Return each lane's id. A lane without one, or with an earlier lane's, gets the smallest unused integer."""
    used_ids = {str(lane.id) for lane in lanes if lane.id is not None}
    unused_ids = (number for number in count() if str(number) not in used_ids)
    id_by_text: dict[str, int | str] = {}
    for lane in lanes:
        lane_id = next(unused_ids) if lane.id is None or str(lane.id) in id_by_text else lane.id
        id_by_text[str(lane_id)] = lane_id
    return list(id_by_text.values())


def _build_side_row(
    side: Side, kind: str, lane_id: int | str, lane_ids: Sequence[int | str], site: str | None
) -> FeatureProperties:
    return FeatureProperties(
        kind=kind,
        site=site,
        category=side.kind,
        element_id=side.element_id,
        attributes=_encode_column(side.attributes),
        lane_id=lane_id,
        mark=side.mark,
        color=side.color,
        beyond=None if side.beyond is None else lane_ids[side.beyond],
        opposite=None if side.opposite is None else lane_ids[side.opposite],
        lane_change=side.lane_change,
        may_cross=side.may_cross,
    )


def _build_lane_row(
    lane: MapLane, lane_id: int | str, lane_ids: Sequence[int | str], site: str | None
) -> FeatureProperties:
    def encode_links(indices: Sequence[int]) -> str:
        return msgspec.json.encode([lane_ids[index] for index in indices]).decode()

    element_ids: dict[str, Any] = {name: _encode_column(getattr(lane, name)) for name in ELEMENT_ID_FIELDS}
    return FeatureProperties(
        kind=LANE_KIND,
        site=site,
        drives=lane.drives,
        attributes=_encode_column(lane.attributes),
        lane_id=lane_id,
        successors=encode_links(lane.successors),
        driven_successors=None if lane.driven_successors is None else encode_links(lane.driven_successors),
        in_junction=lane.in_junction,
        junction_id=lane.junction_id,
        turn=lane.turn,
        inferred=lane.inferred,
        confidence=lane.confidence,
        speed_limit_kmh=lane.speed_limit_kmh,
        **element_ids,
    )


def _encode_column(values: Collection[object]) -> str | None:
    """Return a mapping or sequence as JSON text, or ``None`` if it is empty."""
    return msgspec.json.encode(values, enc_hook=dict).decode() if values else None
