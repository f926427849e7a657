"""Projection between a site's frame in metres and WGS 84 degrees, and parsing of ``crs`` and ``origin``.

Heights pass through unchanged. pyproj takes 0.1 s to import, so each function imports it on use.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from laneweave.model import Reference
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

if TYPE_CHECKING:
    from pyproj import CRS, Geod, Transformer

Origin = str | Sequence[float]
"""Latitude and longitude in degrees, as two numbers or as ``"LAT,LON"``."""

LONGITUDE_LATITUDE = "OGC:CRS84"
HEADING_STEP_M = 10.0
"""The finite-difference step that converts between a true heading and a yaw in a projected frame."""
MAX_SCALE_ERROR = 0.02

# The groups are the fields of _Angle.
_ANGLE = (
    r"([-+]?)([\d.]+(?:E[-+]?\d+)?)"
    r"""(?:\s*°(?:\s*([\d.]+)['\u2032](?:\s*([\d.]+)["\u2033])?)?)?"""
    r"(?:\s*([NSEW]))?"
)
_ANGLE_PAIR = re.compile(rf"{_ANGLE}(?:\s*[,;]\s*|\s+){_ANGLE}")
# Commas are decimal separators only if both numbers have one, and a space or a semicolon separates the numbers.
_DECIMAL_COMMAS = re.compile(r"^(\D*\d+),(\d+\D*[\s;]\D*\d+),(\d+\D*)$")


class _Angle(NamedTuple):
    """The parts of an angle in text. An absent part is empty."""

    sign: str
    degrees: str
    minutes: str
    seconds: str
    hemisphere: str

    def to_degrees(self, positive_hemisphere: str, negative_hemisphere: str) -> float:
        if self.hemisphere and (self.sign or self.hemisphere not in (positive_hemisphere, negative_hemisphere)):
            raise ValueError
        magnitude_deg = float(self.degrees) + float(self.minutes or 0) / 60 + float(self.seconds or 0) / 3600
        return -magnitude_deg if self.sign == "-" or self.hemisphere == negative_hemisphere else magnitude_deg


def parse_reference(crs: str | None, origin: Origin | None) -> Reference | None:
    """Return the frame that ``crs`` and ``origin`` describe, as in ``georeference``, or ``None`` without either."""
    grid = None
    if crs is not None:
        grid = Reference(_normalize_crs_name(crs))
        get_site_crs(grid)  # Raises unless the system is projected in metres.
    if origin is None:
        return grid
    latitude, longitude = _parse_origin(origin)
    if grid is None:
        return Reference(f"+proj=tmerc +lat_0={latitude!r} +lon_0={longitude!r} +datum=WGS84 +units=m")
    origin_deg = np.array([[longitude, latitude]])
    project_headings(origin_deg, np.array([45.0]), grid)  # Raises if the grid distorts distances at the origin.
    x_m, y_m = from_degrees(origin_deg, grid)[0].tolist()
    return Reference(grid.crs, (x_m, y_m))


def _normalize_crs_name(crs: object) -> str:
    """Turn spellings such as ``epsg 32632`` into one that pyproj reads."""
    return re.sub(r"(?i)^\s*EPSG\s*(?=\d)", "EPSG:", str(crs).replace("\xa0", " "))


def _parse_origin(origin: Origin) -> tuple[float, float]:
    """Return the latitude and longitude in degrees."""
    try:
        latitude, longitude = _parse_angle_pair(origin) if isinstance(origin, str) else map(float, origin)
    except TypeError, ValueError:
        raise InputError(
            f"origin (--origin) must be LAT,LON in degrees, such as 48.137,11.575, got {origin!r}"
        ) from None
    if not (abs(latitude) <= 90 and abs(longitude) <= 180):
        raise InputError(
            f"origin (--origin) must be a latitude within ±90 followed by a longitude within ±180, got {origin!r}"
        )
    return latitude, longitude


def _parse_angle_pair(text: str) -> tuple[float, float]:
    """Parse a latitude and longitude as web maps print them: in decimal degrees, or in degrees, minutes, seconds."""
    text = _DECIMAL_COMMAS.sub(r"\1.\2.\3", text.strip().strip("()[] ").replace("\u2212", "-").upper())
    match = _ANGLE_PAIR.fullmatch(text)
    if not match:
        raise ValueError
    latitude = _Angle(*match.groups("")[:5])
    longitude = _Angle(*match.groups("")[5:])
    if latitude.hemisphere in ("E", "W"):
        latitude, longitude = longitude, latitude
    return latitude.to_degrees("N", "S"), longitude.to_degrees("E", "W")


def create_wgs84_geod() -> Geod:
    """Return a geodesic solver on the WGS 84 ellipsoid."""
    from pyproj import Geod

    return Geod(ellps="WGS84")


def project_headings(positions_deg: Floats, headings_deg: Floats, reference: Reference) -> Floats:
    """Return the (N, 2) displacements in ``reference`` of a step of ``HEADING_STEP_M`` along each heading.

    Args:
        positions_deg: (N, 2) longitudes and latitudes.
        headings_deg: (N,), clockwise from true north.

    Raises:
        InputError: If the projection's scale error exceeds ``MAX_SCALE_ERROR`` at any position.
    """
    longitudes, latitudes = positions_deg.T.tolist()
    distances_m = [HEADING_STEP_M] * len(positions_deg)
    ends_deg = create_wgs84_geod().fwd(longitudes, latitudes, headings_deg.tolist(), distances_m)[:2]
    steps_m = from_degrees(np.column_stack(ends_deg), reference) - from_degrees(positions_deg, reference)
    scale_error = np.abs(np.hypot(*steps_m.T) / HEADING_STEP_M - 1).max()
    if scale_error > MAX_SCALE_ERROR:
        raise InputError(
            f"{reference.crs[:80]} stretches distances by {scale_error:.0%} at latitude {latitudes[0]:.3f}, longitude "
            f"{longitudes[0]:.3f}, and the limit is {MAX_SCALE_ERROR:.0%}: "
            "choose a crs (--crs) or an origin (--origin) for that location"
        )
    return steps_m


def compute_utm_code(longitude_deg: float, latitude_deg: float) -> int:
    """Return the EPSG code of the UTM zone that contains a position."""
    return (32601 if latitude_deg >= 0 else 32701) + int((longitude_deg + 180) // 6) % 60


def build_utm_reference(utm_code: int) -> Reference:
    """Return the frame of the UTM zone with the EPSG code ``utm_code``."""
    return Reference(f"EPSG:{utm_code}")


def select_utm_reference(points_deg: Floats) -> Reference:
    """Return the UTM zone at the median of (N, 2) longitudes and latitudes."""
    return build_utm_reference(compute_utm_code(*np.quantile(points_deg[:, :2], 0.5, axis=0, method="lower")))


@lru_cache(maxsize=64)
def _parse_crs(crs: str) -> CRS:
    from pyproj import CRS, exceptions

    try:
        return CRS(crs)
    except exceptions.ProjError:
        raise InputError(
            f"unknown coordinate system {crs[:80]!r}: expected a code such as EPSG:32632, WKT or a PROJ string"
        ) from None


def get_site_crs(reference: Reference) -> CRS:
    """Return the coordinate system of ``reference``. Raise ``InputError`` unless it is projected in metres."""
    crs = _parse_crs(reference.crs)
    if not crs.is_projected or any(axis.unit_conversion_factor != 1 for axis in crs.axis_info[:2]):
        raise InputError(
            f"{reference.crs[:80]} is not projected in metres, as a site's frame must be. Set crs (--crs) to the "
            "system of the poses' x and y, such as a UTM zone, or set origin (--origin) to LAT,LON"
        )
    return crs


def get_height_unit_m(crs: str) -> float:
    """Return the length of the vertical unit of ``crs``, or 1.0 if it has no vertical axis."""
    return next((axis.unit_conversion_factor for axis in _parse_crs(crs).axis_info if axis.direction == "up"), 1.0)


@lru_cache(maxsize=64)
def _create_transformer(source_crs: str, target_crs: str) -> Transformer:
    from pyproj import Transformer, exceptions

    try:
        return Transformer.from_crs(_parse_crs(source_crs), _parse_crs(target_crs), always_xy=True)
    except exceptions.ProjError:
        raise InputError(
            f"there is no transformation from {source_crs[:80]} to {target_crs[:80]}: "
            "check that both are coordinate systems on the Earth"
        ) from None


def reproject_points(points: Floats, source_crs: str, target_crs: str) -> Floats:
    """Reproject (N, 2) or (N, 3) points. The first coordinate is the easting or the longitude."""
    result = np.array(points, dtype=np.float64)
    # Pass lists, because pyproj treats an array of one element as a scalar.
    result[:, 0], result[:, 1] = _create_transformer(source_crs, target_crs).transform(*result[:, :2].T.tolist())
    is_finite = np.isfinite(result).all(axis=1)
    if not is_finite.all():
        x, y = points[is_finite.argmin(), :2]
        raise InputError(
            f"the point ({x:.10g}, {y:.10g}) of {source_crs[:80]} is outside the domain of {target_crs[:80]}"
        )
    return result


def to_degrees(points_m: Floats, reference: Reference) -> Floats:
    """Convert (N, 2) or (N, 3) points in a site's frame to longitude, latitude and any height."""
    get_site_crs(reference)  # Raises unless the system is projected in metres.
    return reproject_points(points_m + get_offset_m(reference, points_m), reference.crs, LONGITUDE_LATITUDE)


def from_degrees(points_deg: Floats, reference: Reference) -> Floats:
    """Invert ``to_degrees``."""
    get_site_crs(reference)  # Raises unless the system is projected in metres.
    return reproject_points(points_deg, LONGITUDE_LATITUDE, reference.crs) - get_offset_m(reference, points_deg)


def get_offset_m(reference: Reference, points: Floats) -> Floats:
    """Return ``reference.offset_m``, with a z of 0 if ``points`` is (N, 3)."""
    return np.array([*reference.offset_m, 0.0])[: points.shape[1]]
