"""Choose the coordinates of an OpenDRIVE file. They must be small, because simulators compute in float32."""

import warnings
from typing import NamedTuple

import numpy as np

from laneweave.georeferencing.maps import reproject, transform_map
from laneweave.georeferencing.projection import from_degrees, get_site_crs, parse_reference, to_degrees
from laneweave.model import Map, Reference
from laneweave.model.arrays import Floats

MAX_LOCAL_COORDINATE_M = 2.0**14
"""Below this, float32 has a resolution of 1 mm."""
MAX_PROJECTION_ERROR_M = 0.002
ORIGIN_DEGREE_DECIMALS = 3
ORIGIN_GRID_M = 100.0


class LocalMap(NamedTuple):
    map_: Map
    proj_string: str | None = None
    """The map's frame, if it is georeferenced."""
    offset_m: Floats | None = None
    """The (2,) site coordinates of the origin, if a map without a georeference was shifted."""


def localize_map(map_: Map) -> LocalMap:
    """Keep the site frame if it is local and a PROJ string describes it. Otherwise move the origin to the map."""
    points_m = np.array([lane.centerline_m[0, :2] for lane in map_.lanes])
    is_local = np.abs(points_m).max() < MAX_LOCAL_COORDINATE_M
    center_m = (points_m.min(axis=0, keepdims=True) + points_m.max(axis=0, keepdims=True)) / 2
    if map_.reference is None:
        if is_local:
            return LocalMap(map_)
        offset_m = (center_m[0] / ORIGIN_GRID_M).round() * ORIGIN_GRID_M
        return LocalMap(transform_map(map_, lambda site_m: site_m - offset_m), offset_m=offset_m)
    center_deg = to_degrees(center_m, map_.reference)
    if is_local:
        proj_string = _format_proj_string(map_.reference)
        # A PROJ string cannot name most national datums.
        if np.abs(from_degrees(center_deg, Reference(proj_string)) - center_m).max() < MAX_PROJECTION_ERROR_M:
            return LocalMap(map_, proj_string)
    reference = parse_reference(None, center_deg[0, ::-1].round(ORIGIN_DEGREE_DECIMALS).tolist())
    assert reference is not None
    return LocalMap(reproject(map_, reference), _format_proj_string(reference))


def _format_proj_string(reference: Reference) -> str:
    """Return the PROJ string of a site frame.

    The frame's offset goes into the false easting and northing, because readers disagree on the sign of OpenDRIVE's
    ``offset`` element.
    """
    # pyproj warns that a PROJ string may lose the datum, which localize_map checks.
    with warnings.catch_warnings(action="ignore"):
        parameters = get_site_crs(reference).to_dict()
    if parameters.get("proj") == "utm":
        # CARLA needs lat_0 and lon_0. A transverse Mercator grid keeps its shape if lat_0 moves along the meridian.
        origin_deg = np.array([[6.0 * parameters["zone"] - 183, to_degrees(np.zeros((1, 2)), reference)[0, 1]]]).round(
            8
        )
        x_m, y_m = from_degrees(origin_deg, reference)[0].round(6).tolist()
        longitude, latitude = origin_deg[0].tolist()
        parameters |= {"proj": "tmerc", "lat_0": latitude, "lon_0": longitude, "k": 0.9996, "x_0": x_m, "y_0": y_m}
    else:
        for key, offset_m in zip(("x_0", "y_0"), reference.offset_m, strict=True):
            parameters[key] = round(parameters.get(key, 0) - offset_m, 6)
    return " ".join(
        f"+{key}" if value is None else f"+{key}={value}"
        for key, value in parameters.items()
        if key not in ("zone", "south", "type")
    )
