"""Correlation of two segments over all translations of up to 20 m.

The result is a likelihood with all its peaks, because one pair of segments often cannot tell one lane from the next.
"""

import math

import numpy as np

from laneweave.fleet.alignment.submaps import POINT_SPACING_M, Submaps
from laneweave.geometry.jit import Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints

CELL_M = 2 / 3
RADIUS_CELLS = 30
GRID_SIZE = 2 * RADIUS_CELLS + 1
COVERAGE_CELL_M = 4.0
COVERAGE_RADIUS_CELLS = 5
COVERAGE_GRID_SIZE = 96
MIN_PARALLEL_COSINE = 0.75
"""Lines at a larger angle to the dominant direction form the transverse channel, which fixes the longitudinal axis."""


def collect_segment_points(submaps: Submaps, nodes: Ints, origins_m: Floats) -> Records:
    """Return each point of a segment's overlapping submaps once, by category and then x.

    Args:
        origins_m: (N, 2) positions of ``nodes`` in the frame of the result.
    """
    points = _select_nearest_points(submaps, nodes, origins_m)
    return points.take(np.lexsort((points["x"], points["category"])))


@compile_kernel
def _select_nearest_points(submaps: Submaps, nodes: Ints, origins_m: Floats) -> Records:
    capacity = 0
    for node in nodes:
        capacity += submaps.offsets[node + 1] - submaps.offsets[node]
    points = submaps.points[:capacity].copy()
    count = 0
    for i in range(len(nodes)):
        for index in range(submaps.offsets[nodes[i]], submaps.offsets[nodes[i] + 1]):
            point = submaps.points[index]
            x_m = point.x + origins_m[i, 0]
            y_m = point.y + origins_m[i, 1]
            nearest = 0
            min_squared_distance_m2 = math.inf
            for j in range(len(nodes)):
                squared_distance_m2 = (x_m - origins_m[j, 0]) ** 2 + (y_m - origins_m[j, 1]) ** 2
                if squared_distance_m2 < min_squared_distance_m2:
                    nearest = j
                    min_squared_distance_m2 = squared_distance_m2
            if nearest == i:
                points[count] = point
                points[count].x = x_m
                points[count].y = y_m
                count += 1
    return points[:count]


@compile_kernel
def correlate_points(
    source: Records,
    target: Records,
    target_x_m: float,
    target_y_m: float,
    height_tolerance_m: float,
    matches: np.ndarray,
    overlaps: np.ndarray,
) -> None:
    """Add up, for each channel and translation of ``source``, the weight of the matching and the overlapping points.

    Args:
        target_x_m, target_y_m: The origin of the coordinates of ``target`` in those of ``source``.
        matches: (2, GRID_SIZE, GRID_SIZE) zeros. Each vote is one cell wide, so the caller must blur them.
        overlaps: (2, 11, 11) zeros, for translations that are ``COVERAGE_CELL_M`` apart.
    """
    source = source.copy()
    target = target.copy()
    for point in source:
        point.x -= target_x_m / 2
        point.y -= target_y_m / 2
    for point in target:
        point.x += target_x_m / 2
        point.y += target_y_m / 2
    coverage = np.zeros((2, COVERAGE_GRID_SIZE, COVERAGE_GRID_SIZE), np.float32)
    _rasterize_coverage(target, 0.0, 0.0, coverage)
    axis_x, axis_y = _find_dominant_direction(source, coverage[1])
    for points, others, sign in ((source, target, 1), (target, source, -1)):
        coverage.fill(0.0)
        _rasterize_coverage(others, axis_x, axis_y, coverage)
        _accumulate_overlaps(points, axis_x, axis_y, coverage, sign, overlaps)
    _cast_votes(source, target, axis_x, axis_y, height_tolerance_m, matches)


@inline_kernel
def _get_channel(dx: float, dy: float, axis_x: float, axis_y: float) -> int:
    return int(abs(dx * axis_x + dy * axis_y) < MIN_PARALLEL_COSINE)


@inline_kernel
def _locate_coverage_cell(coordinate_m: float) -> int:
    """Return a cell index, clamped so that every translation stays within the grid."""
    index = math.floor(coordinate_m / COVERAGE_CELL_M) + COVERAGE_GRID_SIZE // 2
    return min(max(index, COVERAGE_RADIUS_CELLS), COVERAGE_GRID_SIZE - 1 - COVERAGE_RADIUS_CELLS)


@inline_kernel
def _rasterize_coverage(points: Records, axis_x: float, axis_y: float, coverage: np.ndarray) -> None:
    """Give each cell the highest weight of the points in it and in its 8 neighbours."""
    for point in points:
        channel = _get_channel(point.dx, point.dy, axis_x, axis_y)
        column = _locate_coverage_cell(point.x)
        row = _locate_coverage_cell(point.y)
        for i in range(column - 1, column + 2):
            for j in range(row - 1, row + 2):
                coverage[channel, i, j] = max(coverage[channel, i, j], point.weight)


@inline_kernel
def _find_dominant_direction(points: Records, coverage: np.ndarray) -> tuple[float, float]:
    """Return the mean tangent of ``points``, mainly of the covered ones. Doubling the angles removes their signs."""
    cosine_sum = 0.0
    sine_sum = 0.0
    for point in points:
        weight = point.weight * (0.01 + coverage[_locate_coverage_cell(point.x), _locate_coverage_cell(point.y)])
        cosine_sum += weight * (point.dx**2 - point.dy**2)
        sine_sum += weight * 2 * point.dx * point.dy
    angle_rad = math.atan2(sine_sum, cosine_sum) / 2
    return math.cos(angle_rad), math.sin(angle_rad)


@inline_kernel
def _accumulate_overlaps(
    points: Records, axis_x: float, axis_y: float, coverage: np.ndarray, sign: int, overlaps: np.ndarray
) -> None:
    radius = COVERAGE_RADIUS_CELLS
    for point in points:
        channel = _get_channel(point.dx, point.dy, axis_x, axis_y)
        column = _locate_coverage_cell(point.x)
        row = _locate_coverage_cell(point.y)
        for i in range(-radius, radius + 1):
            for j in range(-radius, radius + 1):
                weight = min(point.weight, coverage[channel, column + i, row + j])
                overlaps[channel, radius + sign * i, radius + sign * j] += weight / 2


@inline_kernel
def _cast_votes(
    source: Records, target: Records, axis_x: float, axis_y: float, height_tolerance_m: float, matches: np.ndarray
) -> None:
    """Let each pair of parallel points vote for the translations that would put one on the line of the other."""
    step_count = round(POINT_SPACING_M / CELL_M)
    max_offset_m = RADIUS_CELLS * CELL_M + 1
    start = 0
    for point in source:
        channel = _get_channel(point.dx, point.dy, axis_x, axis_y)
        # Both arrays are sorted by category and x, so the candidates are a sliding window.
        while start < len(target) and (
            target[start].category < point.category
            or (target[start].category == point.category and target[start].x < point.x - max_offset_m)
        ):
            start += 1
        for index in range(start, len(target)):
            other = target[index]
            offset_x_m = other.x - point.x
            offset_y_m = other.y - point.y
            if other.category != point.category or offset_x_m > max_offset_m:
                break
            if abs(offset_y_m) > max_offset_m:
                continue
            if abs(point.dx * other.dx + point.dy * other.dy) < 0.93 or abs(other.z - point.z) > height_tolerance_m:
                continue
            weight = min(point.weight, other.weight) / step_count
            column = offset_x_m / CELL_M + RADIUS_CELLS + 0.5
            row = offset_y_m / CELL_M + RADIUS_CELLS + 0.5
            for step in range(1 - step_count, step_count):
                i = math.floor(column + step * point.dx)
                j = math.floor(row + step * point.dy)
                if 0 <= i < GRID_SIZE and 0 <= j < GRID_SIZE:
                    matches[channel, i, j] += weight * (step_count - abs(step))
