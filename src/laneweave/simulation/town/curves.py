"""Plane curves for road geometry. A point is the complex number ``x + iy`` in metres, so ``-1j`` turns right."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex, to_xy
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_by_spacing
from laneweave.model.arrays import Floats

Curve = Complexes

_STEP_M = 1.0
# The kerbs of a skew junction meet behind its center, so an axis is extrapolated linearly past both ends.
_EXTRAPOLATION_M = 200.0


class Ray(NamedTuple):
    """A point and a unit direction."""

    point: complex
    heading: complex

    def move_forward(self, distance_m: float) -> Ray:
        return Ray(self.point + distance_m * self.heading, self.heading)

    def reverse_heading(self) -> Ray:
        return Ray(self.point, -self.heading)


def compute_smoothstep(stations_m: Floats, start_m: float, length_m: float) -> Floats:
    """Return the cubic smoothstep that rises from 0 at ``start_m`` to 1 at ``start_m + length_m``."""
    t = np.minimum(np.maximum((stations_m - start_m) / length_m, 0.0), 1.0)
    return t * t * (3 - 2 * t)


def intersect_rays(first: Ray, second: Ray) -> tuple[float, float]:
    """Return the signed distance along each ray to the intersection of their lines, or (0, 0) if they are parallel."""
    sine = (first.heading.conjugate() * second.heading).imag
    if abs(sine) < 1e-3:
        return 0.0, 0.0
    offset = (second.point - first.point).conjugate()
    return (offset * second.heading).imag / sine, (offset * first.heading).imag / sine


@cache
def _compute_bernstein_basis(point_count: int) -> Complexes:
    t = np.linspace(0.0, 1.0, point_count)[:, None]
    return np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3]).astype(complex)


def connect_rays(start: Ray, end: Ray, point_count: int = 17) -> Curve:
    """Return a cubic Bézier curve tangent to both rays: nearly circular if they form a corner, otherwise an S or U."""
    chord_m = abs(end.point - start.point)
    cosine = (start.heading.conjugate() * end.heading).real
    half_angle_cosine = max(0.5 + 0.5 * cosine, 0.0) ** 0.5
    start_handle_m, end_handle_m = intersect_rays(start, end.reverse_heading())
    if min(start_handle_m, end_handle_m) > 0.15 * chord_m and max(start_handle_m, end_handle_m) < 3 * chord_m:
        fraction = 4 / 3 * half_angle_cosine / (1 + half_angle_cosine)
        start_handle_m *= fraction
        end_handle_m *= fraction
    else:
        start_handle_m = end_handle_m = chord_m * 2 / 3 / (1 + half_angle_cosine)
    start_control = start.point + start.heading * start_handle_m
    end_control = end.point - end.heading * end_handle_m
    return _compute_bernstein_basis(point_count) @ np.array((start.point, start_control, end_control, end.point))


def build_arc(center: complex, radius_m: float, start_rad: float, end_rad: float) -> Curve:
    """Return a circular arc with points about 7° apart or less."""
    angles_rad = np.linspace(start_rad, end_rad, 2 + int(abs(end_rad - start_rad) * 8))
    return np.asarray(center + radius_m * np.exp(1j * angles_rad), complex)


def connect_via_arc(
    start: Ray, end: Ray, center: complex, radius_m: float, start_rad: float, sweep_rad: float, transition_rad: float
) -> Curve:
    """Connect two rays through a counterclockwise arc. Bézier curves replace ``transition_rad`` at each of its ends."""
    if sweep_rad < 2 * transition_rad + 0.05:
        return connect_rays(start, end)
    arc = build_arc(center, radius_m, start_rad + transition_rad, start_rad + sweep_rad - transition_rad)
    arc_start, arc_end = (Ray(point, 1j * (point - center) / radius_m) for point in (arc[0], arc[-1]))
    return np.concatenate((connect_rays(start, arc_start), arc[1:-1], connect_rays(arc_end, end)))


def build_polygon(*parts: ArrayLike) -> shapely.Geometry:
    """Return the valid area inside the ring formed by concatenating points and curves."""
    polygon = shapely.polygons(to_xy(np.hstack(parts)))
    return polygon if polygon.is_valid else shapely.make_valid(polygon, method="structure", keep_collapsed=False)


class Axis:
    """A reference line and its Frenet frame: a station is a distance along it, and an offset is to its right."""

    def __init__(self, curve: Curve) -> None:
        points_m = resample_by_spacing(to_xy(curve), _STEP_M)
        self.curve = to_complex(points_m)
        self.stations_m = compute_arc_lengths_m(points_m)
        self.length_m = float(self.stations_m[-1])
        headings = normalize_vectors(np.gradient(self.curve))
        first_point = self.curve[0] - _EXTRAPOLATION_M * headings[0]
        last_point = self.curve[-1] + _EXTRAPOLATION_M * headings[-1]
        self._stations_m = np.concatenate(([-_EXTRAPOLATION_M], self.stations_m, [self.length_m + _EXTRAPOLATION_M]))
        self._points = np.concatenate(([first_point], self.curve, [last_point]))
        self._headings = np.concatenate((headings[:1], headings, headings[-1:]))

    def get_points(self, station_m: Any, offset_m: Any = 0.0) -> Any:
        """Convert scalar or array Frenet coordinates to points."""
        headings = np.interp(station_m, self._stations_m, self._headings)
        return np.interp(station_m, self._stations_m, self._points) - 1j * headings * offset_m

    def get_ray(self, station_m: float, offset_m: float = 0.0) -> Ray:
        """Return one point, with the axis's heading at its station."""
        heading = complex(np.interp(station_m, self._stations_m, self._headings))
        return Ray(complex(np.interp(station_m, self._stations_m, self._points)) - 1j * heading * offset_m, heading)

    def get_stations_m(self, start_m: float, end_m: float) -> Floats:
        """Return ``start_m``, the stations of the axis's points between the two, and ``end_m``."""
        first, stop = self.stations_m.searchsorted((start_m + 0.05, end_m - 0.05))
        return np.concatenate(([start_m], self.stations_m[first:stop], [end_m]))

    def project_points(self, points: Complexes) -> Floats:
        """Return the station of each point's orthogonal projection onto the axis."""
        nearest = np.abs(points[:, None] - self.curve).argmin(axis=1)
        return self.stations_m[nearest] + ((points - self.curve[nearest]) / self._headings[nearest + 1]).real
