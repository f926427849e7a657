"""Polylines from heatmaps. Positions are (row, column) in cells, with the first cell's centre at 0, 0."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Bools, Floats

SEED_VALUE = 0.3
LINE_VALUE = 0.2
MAX_DEFICIT = 0.8
"""A ridge ends when its values have fallen short of ``LINE_VALUE`` by this much in sum, so that it bridges gaps."""
REGION_VALUE = 0.4
MIN_POINT_COUNT = 4

_TURN_STEPS = 4
_TURN_PENALTY = 0.12
_LOOKAHEAD_CELLS = (1.0, 2.0, 3.0)
_OUTLINE_MARGIN_CELLS = 0.8
"""A region's heatmap leaves out this much of its border."""
_UPSAMPLING = 3


class ScoredLine(NamedTuple):
    cells: Floats
    score: float


def trace_ridges(heatmap: np.ndarray, max_turn_rad: float) -> list[ScoredLine]:
    """Follow the ridges of an (X, Y) heatmap from their highest cells, turning by at most ``max_turn_rad`` a cell."""
    heatmap = np.ascontiguousarray(heatmap, np.float64)
    is_taken = np.zeros(heatmap.shape, bool)
    seeds = np.argwhere(heatmap > SEED_VALUE)
    lines = []
    for row, column in seeds[np.argsort(-heatmap[*seeds.T], kind="stable")].tolist():
        if is_taken[row, column]:
            continue
        samples = _trace_ridge(heatmap, is_taken, row, column, max_turn_rad)
        if len(samples) >= MIN_POINT_COUNT:
            lines.append(ScoredLine(samples[:, :2], _compute_score(samples[:, 2].mean(), len(samples) / 8)))
    return lines


def outline_regions(heatmap: np.ndarray) -> list[ScoredLine]:
    """Return a ring around each connected region of an (X, Y) heatmap."""
    fine = cv2.resize(heatmap, None, fx=_UPSAMPLING, fy=_UPSAMPLING, interpolation=cv2.INTER_LINEAR)
    contours, _ = cv2.findContours((fine > REGION_VALUE).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    lines = []
    for contour in contours:
        area_cells = cv2.contourArea(contour) / _UPSAMPLING**2
        if area_cells < MIN_POINT_COUNT:
            continue
        mask = cv2.fillPoly(np.zeros(fine.shape, np.uint8), [contour], 1)
        corners = (contour[:, 0, ::-1] + 0.5) / _UPSAMPLING - 0.5
        polygon = (
            shapely.Polygon(corners).simplify(0.6).buffer(_OUTLINE_MARGIN_CELLS, join_style="mitre", mitre_limit=2)
        )
        ring = max(shapely.get_parts(polygon), key=lambda part: part.area).exterior
        lines.append(ScoredLine(shapely.get_coordinates(ring), _compute_score(fine[mask > 0].mean(), area_cells / 20)))
    return lines


def _compute_score(mean_value: float, relative_size: float) -> float:
    """Small detections are more often false, or fragments."""
    return min(float(mean_value) * (1 - math.exp(-relative_size)), 0.999)


@inline_kernel
def _sample_value(heatmap: Floats, row: float, column: float) -> float:
    row = min(max(row, 0.0), heatmap.shape[0] - 1.001)
    column = min(max(column, 0.0), heatmap.shape[1] - 1.001)
    i = int(row)
    j = int(column)
    upper = heatmap[i, j] + (column - j) * (heatmap[i, j + 1] - heatmap[i, j])
    lower = heatmap[i + 1, j] + (column - j) * (heatmap[i + 1, j + 1] - heatmap[i + 1, j])
    return upper + (row - i) * (lower - upper)


@inline_kernel
def _sum_ahead(heatmap: Floats, row: float, column: float, heading_rad: float) -> float:
    total = 0.0
    for distance in _LOOKAHEAD_CELLS:
        value = _sample_value(
            heatmap, row + distance * math.cos(heading_rad), column + distance * math.sin(heading_rad)
        )
        total += value / distance
    return total


@inline_kernel
def _centre_on_ridge(heatmap: Floats, row: float, column: float, heading_rad: float) -> tuple[float, float]:
    normal_row = -math.sin(heading_rad)
    normal_column = math.cos(heading_rad)
    left = _sample_value(heatmap, row + normal_row, column + normal_column)
    right = _sample_value(heatmap, row - normal_row, column - normal_column)
    shift = (left - right) / (left + right + _sample_value(heatmap, row, column) + 0.1)
    return row + shift * normal_row, column + shift * normal_column


@inline_kernel
def _select_turn_rad(heatmap: Floats, row: float, column: float, heading_rad: float, max_turn_rad: float) -> float:
    best_total = -np.inf
    best_turn_rad = 0.0
    for turn in range(-_TURN_STEPS, _TURN_STEPS + 1):
        turn_rad = max_turn_rad * turn / _TURN_STEPS
        total = _sum_ahead(heatmap, row, column, heading_rad + turn_rad) - _TURN_PENALTY * (turn / _TURN_STEPS) ** 2
        if total > best_total:
            best_total = total
            best_turn_rad = turn_rad
    return best_turn_rad


@inline_kernel
def _closes_ring(samples: Floats, index: int) -> bool:
    """Whether a sample has returned to the seed, which is the middle one."""
    middle = len(samples) // 2
    distance = math.hypot(samples[index, 0] - samples[middle, 0], samples[index, 1] - samples[middle, 1])
    return abs(index - middle) > 8 and distance < 0.8


@inline_kernel
def _follow_ridge(
    heatmap: Floats, is_taken: Bools, samples: Floats, index: int, step: int, heading_rad: float, max_turn_rad: float
) -> int:
    """Fill ``samples`` from ``index`` on in the direction ``step``, and return the index of the ridge's last one."""
    last_index = index
    deficit = 0.0
    row = samples[index, 0]
    column = samples[index, 1]
    while deficit < MAX_DEFICIT and 0 <= index + step < len(samples):
        # A gap is crossed straight, as the nearest ridge there is often another line's.
        if deficit == 0:
            heading_rad += _select_turn_rad(heatmap, row, column, heading_rad, max_turn_rad)
        row += math.cos(heading_rad)
        column += math.sin(heading_rad)
        if deficit == 0 or _sample_value(heatmap, row, column) > LINE_VALUE:
            row, column = _centre_on_ridge(heatmap, row, column, heading_rad)
        if not (-0.5 <= row < heatmap.shape[0] - 0.5 and -0.5 <= column < heatmap.shape[1] - 0.5):
            break
        index += step
        value = _sample_value(heatmap, row, column)
        samples[index, 0], samples[index, 1], samples[index, 2] = row, column, value
        deficit = 0.0 if value > LINE_VALUE else deficit + LINE_VALUE - value
        last_index = index if value > LINE_VALUE else last_index
        if is_taken[round(row), round(column)] or _closes_ring(samples, index):
            break
        # Cells are taken a few steps behind, so that a line ends where it meets itself.
        behind = index - 4 * step
        if 0 <= behind < len(samples) and (behind - len(samples) // 2) * step >= 4:
            _take_cells(is_taken, samples[behind, 0], samples[behind, 1])
    return last_index


@inline_kernel
def _take_cells(is_taken: Bools, row: float, column: float) -> None:
    for i in range(max(math.ceil(row - 1.3), 0), min(math.floor(row + 1.3) + 1, is_taken.shape[0])):
        for j in range(max(math.ceil(column - 1.3), 0), min(math.floor(column + 1.3) + 1, is_taken.shape[1])):
            is_taken[i, j] = True


@compile_kernel
def _trace_ridge(heatmap: Floats, is_taken: Bools, row: int, column: int, max_turn_rad: float) -> Floats:
    """Return the (N, 3) rows, columns and values of the ridge through a cell, and add its cells to ``is_taken``."""
    best_total = -1.0
    heading_rad = 0.0
    for index in range(24):
        angle_rad = math.pi * index / 24
        total = _sum_ahead(heatmap, row, column, angle_rad) + _sum_ahead(heatmap, row, column, angle_rad + math.pi)
        if total > best_total:
            best_total = total
            heading_rad = angle_rad
    middle = 2 * (heatmap.shape[0] + heatmap.shape[1])
    samples = np.empty((2 * middle + 1, 3))
    samples[middle, 0], samples[middle, 1] = _centre_on_ridge(heatmap, row, column, heading_rad)
    samples[middle, 2] = heatmap[row, column]
    last = _follow_ridge(heatmap, is_taken, samples, middle, 1, heading_rad, max_turn_rad)
    first = middle
    if not _closes_ring(samples, last):
        first = _follow_ridge(heatmap, is_taken, samples, middle, -1, heading_rad + math.pi, max_turn_rad)
    for index in range(first, last + 1):
        _take_cells(is_taken, samples[index, 0], samples[index, 1])
    return samples[first : last + 1]
