"""The coordinate frame of a Lanelet2 map: latitude and longitude, Autoware's local coordinates, or both."""

import re

import numpy as np

from laneweave.formats.datasets.lanelet2.primitives import OsmDocument
from laneweave.georeferencing.projection import (
    build_utm_reference,
    from_degrees,
    parse_reference,
    select_utm_reference,
    to_degrees,
)
from laneweave.model import Reference
from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import MAX_COORDINATE_M
from laneweave.runtime.errors import InputError

PROJECTOR_FILE_NAME = "map_projector_info.yaml"
MAX_FIT_RESIDUAL_M = 0.5
"""The median distance between the nodes' two positions, above which a projection does not explain them."""
EXACT_FIT_RESIDUAL_M = 0.002
UTM_SCALE_FACTOR = 0.9996
MGRS_SQUARE_M = 100_000

_MGRS_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZ"
_MGRS_BANDS = _MGRS_LETTERS[2:22]
_MGRS_ROW_COUNT = 20


def project_nodes(
    osm: OsmDocument, reference: Reference | None = None, local_reference: Reference | None = None
) -> tuple[Floats, Reference | None]:
    """Return the (N, 3) node positions in metres, and the reference of their frame.

    The frame is ``reference`` if that is set. Otherwise it is that of ``local_x`` and ``local_y``, located by the nodes
    that also have ``lat`` and ``lon`` or else by ``local_reference``. Without those tags it is the UTM zone.
    """
    heights_m = osm.parse_node_values("ele", MAX_COORDINATE_M, default="0")
    local_m = np.column_stack([osm.parse_node_values(key) for key in ("local_x", "local_y")])
    degrees = np.column_stack((osm.parse_node_values("lon", 180), osm.parse_node_values("lat", 90)))
    has_local = ~np.isnan(local_m).any(axis=1)
    has_degrees = ~np.isnan(degrees).any(axis=1)
    _reject_nodes(osm, ~(has_local | has_degrees), "expected lat and lon, or the tags local_x and local_y")
    if reference is not None or not has_local.any():
        reference = reference or (select_utm_reference(degrees) if len(degrees) else None)
        uses_degrees = has_degrees
    else:
        # JOSM updates only lat and lon of a node that it moves.
        is_modified = np.array([node.attributes.get("action") == "modify" for node in osm.nodes.values()])
        has_both = has_local & has_degrees
        is_control = has_both & ~is_modified if (has_both & ~is_modified).any() else has_both
        reference = fit_reference(local_m[is_control], degrees[is_control]) or local_reference
        uses_degrees = has_degrees & (~has_local | (is_modified & (reference is not None)))
    if reference is None:
        _reject_nodes(
            osm,
            uses_degrees,
            "it has only lat and lon, and nothing locates the local_x and local_y of the other nodes: "
            f"give it those tags too, or save the map's {PROJECTOR_FILE_NAME} in the same directory",
        )
    elif uses_degrees.any():
        local_m[uses_degrees] = from_degrees(degrees[uses_degrees], reference)
    return np.column_stack((local_m, heights_m)), reference


def _reject_nodes(osm: OsmDocument, is_invalid: Bools, problem: str) -> None:
    if is_invalid.any():
        raise InputError(f"node {list(osm.nodes)[is_invalid.argmax()]}: {problem}")


def fit_reference(local_m: Floats, degrees: Floats) -> Reference | None:
    """Return the frame in which (N, 2) longitudes and latitudes are ``local_m``, or ``None`` if none fits.

    The candidates are Autoware's projections: UTM with an offset, which includes MGRS, and transverse Mercator.
    """
    is_located = degrees.any(axis=1) & (np.abs(local_m) <= MAX_COORDINATE_M).all(axis=1)  # 0, 0 is a placeholder.
    local_m = local_m[is_located]
    degrees = degrees[is_located]
    if not len(local_m):
        return None
    utm_reference, utm_residual_m = _fit_offset(select_utm_reference(degrees), local_m, degrees)
    fits = [(utm_reference, utm_residual_m)]
    for scale_factor in (1.0, UTM_SCALE_FACTOR) if utm_residual_m > EXACT_FIT_RESIDUAL_M else ():
        origin_deg = np.median(degrees, axis=0)
        # The grid's north depends on its origin, so the origin is found by fixed-point iteration.
        for _ in range(4):
            reference, residual_m = _fit_offset(_build_mercator_reference(origin_deg, scale_factor), local_m, degrees)
            origin_deg = to_degrees(np.zeros((1, 2)), reference)[0]
        fits.append((reference, residual_m))
    reference, residual_m = min(fits, key=lambda fit: fit[1])
    return reference if residual_m <= MAX_FIT_RESIDUAL_M else None


def _fit_offset(grid: Reference, local_m: Floats, degrees: Floats) -> tuple[Reference, float]:
    """Return ``grid`` with the offset that fits best, and the median residual in metres."""
    offsets_m = from_degrees(degrees, grid) - local_m
    offset_m = np.median(offsets_m, axis=0).round(3) + 0.0
    return Reference(grid.crs, tuple(offset_m.tolist())), float(np.median(np.hypot(*(offsets_m - offset_m).T)))


def _build_mercator_reference(origin_deg: Floats, scale_factor: float) -> Reference:
    longitude, latitude = origin_deg.round(10).tolist()
    return Reference(f"+proj=tmerc +lat_0={latitude} +lon_0={longitude} +k={scale_factor} +datum=WGS84 +units=m")


def parse_projector_info(text: str) -> Reference | None:
    """Return the frame that the text of Autoware's projector file describes, or ``None`` if it has no position."""
    fields = dict(re.findall(r"(?m)^\s*(\w+):[ \t]*[\"']?([\w.+-]+)", text))
    try:
        if fields["projector_type"] == "MGRS":
            return _parse_mgrs_grid(fields["mgrs_grid"])
        if fields["projector_type"].lower() == "local":
            return None
        origin_deg = np.array([float(fields["longitude"]), float(fields["latitude"])])
        if fields["projector_type"] == "LocalCartesianUTM":
            return parse_reference(select_utm_reference(origin_deg[None]).crs, origin_deg[::-1].tolist())
        scale_factor = {"LocalCartesian": 1.0, "TransverseMercator": UTM_SCALE_FACTOR}[fields["projector_type"]]
        return _build_mercator_reference(origin_deg, float(fields.get("scale_factor", scale_factor)))
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{PROJECTOR_FILE_NAME} has a missing or invalid value ({error}): correct or remove the file"
        ) from None


def _parse_mgrs_grid(name: str) -> Reference:
    """Return the frame of a 100 km square such as ``54SVE``, with its origin at the south-west corner."""
    zone = int(name[:-3])
    band = _MGRS_BANDS.index(name[-3])
    utm_reference = build_utm_reference((32600 if name[-3] >= "N" else 32700) + zone)
    column = _MGRS_LETTERS.index(name[-2]) % 8 + 1
    row = _MGRS_LETTERS.index(name[-1]) - 5 * (zone % 2 == 0)
    # Row letters repeat every 2,000 km, and the band of 8 degrees selects the repetition.
    band_row = from_degrees(np.array([[6.0 * zone - 183, 8.0 * band - 76]]), utm_reference)[0, 1] / MGRS_SQUARE_M
    row += _MGRS_ROW_COUNT * round((band_row - row) / _MGRS_ROW_COUNT)
    return Reference(utm_reference.crs, (float(column * MGRS_SQUARE_M), float(row * MGRS_SQUARE_M)))


def format_mgrs_grid(reference: Reference, point_m: Floats) -> str | None:
    """Return the name of the MGRS square that ``reference`` is, or ``None``. ``point_m`` is a (1, 2) point in it."""
    match = re.fullmatch(r"EPSG:32[67](\d\d)", reference.crs)
    column, row = (round(offset_m / MGRS_SQUARE_M) for offset_m in reference.offset_m)
    is_corner = np.allclose(reference.offset_m, (column * MGRS_SQUARE_M, row * MGRS_SQUARE_M), rtol=0, atol=0.05)
    if not (match and is_corner and 1 <= column <= 8):
        return None
    zone = int(match[1])
    band = _MGRS_BANDS[int(np.clip((to_degrees(point_m, reference)[0, 1] + 80) // 8, 0, len(_MGRS_BANDS) - 1))]
    column_letter = _MGRS_LETTERS[8 * ((zone - 1) % 3) + column - 1]
    return f"{zone:02}{band}{column_letter}{_MGRS_LETTERS[(row + 5 * (zone % 2 == 0)) % _MGRS_ROW_COUNT]}"
