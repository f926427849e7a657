"""Trapezoids, the primitive that all road markings consist of.

A trapezoid is stored as a row of x and y of its start, x and y of its end, the widths at both ends, and its
``SurfaceClass``. Lengths are in metres.
"""

import numpy as np
import shapely

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model.arrays import Floats
from laneweave.model.surface_classes import SurfaceClass

NO_TRAPEZOIDS = np.empty((0, 7))
CLASS_COLUMN = 6


def build_trapezoids(
    starts_m: Floats, ends_m: Floats, width_m: float, paint: SurfaceClass = SurfaceClass.WHITE_PAINT
) -> Floats:
    """Return (N, 7) trapezoids of constant width between (N, 2) points."""
    return np.column_stack((starts_m, ends_m, np.broadcast_to((width_m, width_m, paint), (len(starts_m), 3))))


def cover_polyline(
    line_m: Floats, width_m: float, paint: SurfaceClass, dash_gap_m: tuple[float, float] | None = None
) -> Floats:
    """Return the trapezoids of an (N, 2) line. A dashed line is scaled to start and end with a dash."""
    if dash_gap_m is None:
        return build_trapezoids(line_m[:-1], line_m[1:], width_m, paint)
    dash_m, gap_m = dash_gap_m
    arc_m = compute_arc_lengths_m(line_m)
    dash_count = max(2, round((arc_m[-1] + gap_m) / (dash_m + gap_m)))
    scale = arc_m[-1] / (dash_count * (dash_m + gap_m) - gap_m)
    dash_ends_m = (np.arange(dash_count)[:, None] * (dash_m + gap_m) + (0, dash_m)).ravel() * scale
    cuts_m = np.union1d(dash_ends_m, arc_m)
    is_painted = np.searchsorted(dash_ends_m, (cuts_m[:-1] + cuts_m[1:]) / 2) % 2 == 1
    points_m = interpolate_polyline(line_m, cuts_m)
    return build_trapezoids(points_m[:-1][is_painted], points_m[1:][is_painted], width_m, paint)


def offset_polyline(line_m: Floats, left_m: float) -> Floats:
    """Shift the vertices of an (N, 2) line along their normals."""
    tangents = np.gradient(line_m, axis=0)
    return line_m + left_m * compute_left_normals(tangents)


def split_rings_m(rings: np.ndarray) -> Floats:
    """Return the (S, 2, 2) segments of Shapely rings."""
    points_m, ring_indices = shapely.get_coordinates(rings, return_index=True)
    return np.stack((points_m[:-1], points_m[1:]), axis=1)[ring_indices[:-1] == ring_indices[1:]]


def compute_left_normals(vectors: Floats) -> Floats:
    """Return the unit vectors at 90 degrees counter-clockwise from (..., 2) vectors, and 0 for a zero vector."""
    return vectors[..., ::-1] * (-1, 1) / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def transform_trapezoids(trapezoids: Floats, xy_yaw: Floats) -> Floats:
    """Move trapezoids from a frame with x forward and y left to the pose ``xy_yaw``."""
    cos = np.cos(xy_yaw[2])
    sin = np.sin(xy_yaw[2])
    points_m = trapezoids[:, :4].reshape(-1, 2) @ np.array([[cos, sin], [-sin, cos]]) + xy_yaw[:2]
    return np.column_stack((points_m.reshape(-1, 4), trapezoids[:, 4:]))


def hatch_polygon(
    area: shapely.Geometry, direction_rad: float, period_m: float, width_m: float, paint: SurfaceClass
) -> Floats:
    """Return parallel trapezoids that run in ``direction_rad`` and whose centre lines are clipped to ``area``."""
    if area.is_empty:
        return NO_TRAPEZOIDS
    direction = np.array([np.cos(direction_rad), np.sin(direction_rad)])
    axes = np.stack((direction, compute_left_normals(direction)))
    local_m = shapely.get_coordinates(area) @ axes.T
    low_m = local_m.min(axis=0)
    high_m = local_m.max(axis=0)
    count = max(1, int((high_m[1] - low_m[1] - width_m) / period_m) + 1)
    lateral_m = (low_m[1] + high_m[1]) / 2 + (np.arange(count) - (count - 1) / 2) * period_m
    lines_m = np.stack(np.broadcast_arrays((low_m[0] - 1, high_m[0] + 1), lateral_m[:, None]), axis=-1) @ axes
    parts = shapely.get_parts(shapely.intersection(shapely.linestrings(lines_m), area))
    parts = parts[shapely.length(parts) > 0.1]
    starts_m, ends_m = (shapely.get_coordinates(shapely.get_point(parts, index)) for index in (0, -1))
    return build_trapezoids(starts_m, ends_m, width_m, paint)


def compute_trapezoid_corners_m(trapezoids: Floats) -> Floats:
    """Return the (N, 4, 2) corners of trapezoids, counter-clockwise."""
    normals = compute_left_normals(trapezoids[:, 2:4] - trapezoids[:, :2])
    centres_m = trapezoids[:, [0, 1, 2, 3, 2, 3, 0, 1]].reshape(-1, 4, 2)
    offsets_m = trapezoids[:, [4, 5, 5, 4]] * (-0.5, -0.5, 0.5, 0.5)
    return np.ascontiguousarray(centres_m + offsets_m[..., None] * normals[:, None])
