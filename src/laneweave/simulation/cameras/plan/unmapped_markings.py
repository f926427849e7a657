"""Markings that are not dividers: symbols, stop lines, hatching, boxes, and lines along the kerb."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import Lane
from laneweave.model.arrays import Floats
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.plan.trapezoids import (
    NO_TRAPEZOIDS,
    build_trapezoids,
    compute_left_normals,
    cover_polyline,
    hatch_polygon,
    offset_polyline,
    transform_trapezoids,
)
from laneweave.simulation.cameras.routes import sample_xy_yaw

_WHITE = SurfaceClass.WHITE_PAINT
_YELLOW = SurfaceClass.YELLOW_PAINT
# The segments of a glyph, as x and y of both ends in a unit square with x along the lane.
_GLYPH_SEGMENTS = np.array(
    [
        *[(0, y, 1, y) for y in (0, 0.5, 1)],
        *[(x, 0, x, 1) for x in (0.07, 0.5, 0.93)],
        (0, 0, 1, 1),
        (0, 1, 1, 0),
        (0.5, 0, 1, 0),
        (0, 1, 0.5, 1),
    ]
)


def paint_lane_markings(
    lanes: Sequence[Lane], lane_indices: Sequence[int], crossings: shapely.Geometry, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield the symbols, stop lines and boxes of the lanes ``lane_indices``. They keep clear of ``crossings``."""
    symbols_per_m = rng.uniform(0.003, 0.03)
    stop_probability = rng.choice((0.2, 0.7, 1.0))
    stop_width_m = rng.uniform(0.2, 0.6)
    box_probability = rng.choice((0.0, 0.03), p=(0.6, 0.4))
    keep_clear = crossings.buffer(1.0)
    shapely.prepare(keep_clear)
    for lane in (lanes[index] for index in lane_indices):
        poses = sample_xy_yaw(lane.centerline_m[:, :2])
        is_clear = ~shapely.contains_xy(keep_clear, poses[:, :2])
        if rng.random() < box_probability and is_clear[len(poses) // 2]:
            box = shapely.linestrings(poses[max(len(poses) // 2 - 5, 0) :][:11, :2]).buffer(1.5, cap_style="flat")
            yield from _paint_box(box.difference(keep_clear), poses[len(poses) // 2, 2], rng)
            continue
        if lane.in_junction or not is_clear.any():
            continue
        if any(lanes[index].in_junction for index in lane.successors) and rng.random() < stop_probability:
            dash_gap_m = (0.6, 0.3) if rng.random() < 0.12 else None
            stop_line = cover_polyline(np.array([[0, -1.7], [0, 1.7]]), stop_width_m, _WHITE, dash_gap_m)
            yield transform_trapezoids(stop_line, poses[is_clear][-1])
        for index in range(len(poses) - 9, 3, -9):
            if rng.random() < 9 * symbols_per_m and is_clear[index - 3 : index + 4].all():
                build_symbol = (_build_arrow, _build_text, _build_bicycle)[rng.choice(3, p=(0.55, 0.3, 0.15))]
                yield transform_trapezoids(build_symbol(rng), poses[index])


def paint_kerbside_markings(
    kerbs_m: Sequence[Floats], free_road: shapely.Geometry, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield edge lines within 0.6 m of ``kerbs_m``, which have the road on their right, and ticks of parking bays."""
    line_probability = rng.choice((0.0, 0.35, 0.9))
    yellow_probability = rng.choice((0.1, 0.9))
    width_m = rng.uniform(0.08, 0.16)
    for kerb_m in kerbs_m:
        points_m = sample_xy_yaw(kerb_m)[:, :2]
        for part_m in np.array_split(points_m, 1 + len(points_m) // int(rng.integers(30, 120))):
            if rng.random() < line_probability:
                paint = _YELLOW if rng.random() < yellow_probability else _WHITE
                is_double = paint == _YELLOW and rng.random() < 0.6
                for offset_m in (0.25, 0.5) if is_double else (rng.uniform(0.2, 0.5),):
                    yield cover_polyline(offset_polyline(part_m, -offset_m), width_m, paint)
            elif rng.random() < 0.3:
                yield _paint_parking_ticks(part_m, free_road, width_m, rng)


def paint_hatching(unused_road: shapely.Geometry, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield diagonal stripes on some parts of the road that no lane uses, such as painted medians."""
    probability = rng.choice((0.0, 0.1, 0.35))
    for area in shapely.get_parts(unused_road):
        if 6 < area.area < 250 and rng.random() < probability:
            sides_m = np.diff(shapely.get_coordinates(shapely.oriented_envelope(area))[:3], axis=0)
            dx_m, dy_m = sides_m[np.linalg.norm(sides_m, axis=1).argmax()]
            direction_rad = math.atan2(dy_m, dx_m) + rng.choice((-0.8, 0.8))
            paint = _YELLOW if rng.random() < 0.25 else _WHITE
            yield hatch_polygon(area, direction_rad, rng.uniform(0.9, 3.0), rng.uniform(0.12, 0.45), paint)


def _paint_parking_ticks(
    kerb_m: Floats, free_road: shapely.Geometry, width_m: float, rng: np.random.Generator
) -> Floats:
    arcs_m = np.arange(1.0, compute_arc_lengths_m(kerb_m)[-1] - 1, rng.uniform(5.0, 6.7))
    if not len(arcs_m):
        return NO_TRAPEZOIDS
    points_m = interpolate_polyline(kerb_m, arcs_m)
    normals = compute_left_normals(interpolate_polyline(kerb_m, arcs_m + 0.5) - points_m)
    ends_m = points_m - rng.uniform(1.7, 2.2) * normals
    is_free = shapely.contains_xy(free_road, points_m - 1.5 * normals)
    ticks = build_trapezoids(points_m - rng.choice((0.1, 1.2)) * normals, ends_m, width_m)[is_free]
    half_bars_m = 0.35 * compute_left_normals(normals)
    bars = build_trapezoids(ends_m - half_bars_m, ends_m + half_bars_m, width_m)[is_free]
    return np.concatenate((ticks, bars)) if rng.random() < 0.5 else ticks


def _paint_box(area: shapely.Geometry, heading_rad: float, rng: np.random.Generator) -> Iterator[Floats]:
    period_m = rng.uniform(1.2, 3.0)
    for angle_rad in (-math.pi / 4, math.pi / 4):
        yield hatch_polygon(area, heading_rad + angle_rad, period_m, 0.12, _YELLOW)
    for ring in shapely.get_rings(shapely.get_parts(area)):
        yield cover_polyline(shapely.get_coordinates(ring), 0.15, _YELLOW)


def _build_arrow(rng: np.random.Generator) -> Floats:
    half_m = rng.uniform(1.3, 3.0)
    shaft_m = rng.uniform(0.13, 0.28)
    head_m = rng.uniform(0.5, 0.9)
    turn = rng.choice((-1, 0, 1))
    rows: list[tuple[float, ...]] = [(-half_m, 0, 0.3 * half_m, 0, shaft_m, shaft_m, _WHITE)]
    if turn == 0 or rng.random() < 0.4:
        rows.append((0.3 * half_m, 0, half_m, 0, head_m, 0, _WHITE))
    if turn:
        rows.append((-0.2 * half_m, 0, 0.25 * half_m, 0.55 * turn, 1.3 * shaft_m, 1.3 * shaft_m, _WHITE))
        rows.append((0.25 * half_m, 0.5 * turn, 0.28 * half_m, 0.95 * turn, 0.7 * half_m, 0, _WHITE))
    return np.array(rows, dtype=float)


def _build_text(rng: np.random.Generator) -> Floats:
    count = rng.integers(2, 6)
    height_m = rng.uniform(1.4, 2.8)
    pitch_m = min(2.5 / count, 0.75)
    paint = _YELLOW if rng.random() < 0.15 else _WHITE
    glyphs = []
    for index in range(count):
        segments = _GLYPH_SEGMENTS[rng.choice(len(_GLYPH_SEGMENTS), rng.integers(2, 5), replace=False)]
        ends_m = segments.reshape(-1, 2, 2) * (height_m, 0.6 * pitch_m) + (-height_m / 2, (index - count / 2) * pitch_m)
        trapezoids = build_trapezoids(ends_m[:, 0], ends_m[:, 1], 0.2 * pitch_m, paint)
        trapezoids[segments[:, 0] == segments[:, 2], 4:6] = 0.14 * height_m
        glyphs.append(trapezoids)
    return np.concatenate(glyphs)


def _build_bicycle(rng: np.random.Generator) -> Floats:
    angles_rad = np.linspace(0, math.tau, 11)
    wheel_m = np.column_stack((0.45 * np.cos(angles_rad), 0.22 * np.sin(angles_rad)))
    frame_m = np.array([(0, -0.35), (0.8, -0.15), (0, 0), (0.8, 0.25), (0, 0.35), (1.1, 0.22)])
    lines_m = [wheel_m - (0, 0.35), wheel_m + np.array((0, 0.35)), frame_m]
    lines_m += [np.array([(x_m, -0.5), (x_m + 0.5, 0), (x_m, 0.5)]) for x_m in (1.4, 2.0)[: rng.integers(3)]]
    return np.concatenate([cover_polyline(line_m, 0.1, _WHITE) for line_m in lines_m])
