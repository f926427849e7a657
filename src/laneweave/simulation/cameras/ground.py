"""The ground surface of a neighbourhood as distance fields, paint segments and noise textures."""

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from laneweave.geometry.jit import Records, compile_kernel, inline_kernel
from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement
from laneweave.model.arrays import Floats

CELL_M = 0.2
NOISE_TEXELS = 256
KERB_RADIUS_M = 4.5
PAINT_RADIUS_M = 1.0
# Longer than a crossing is wide.
_LONG_EDGE_M = 6.0

Field = NDArray[np.float32]
IndexField = NDArray[np.int32]

PAINT_SEGMENT = np.dtype(
    [(name, np.float64) for name in ("x_m", "y_m", "cos", "sin", "from_m", "to_m", "outer_m", "inner_m", "yellow")]
)
"""One straight paint segment. ``from_m`` and ``to_m`` are the ends of its whole dash or line, measured from x, y, and
the paint lies between ``inner_m`` and ``outer_m`` on both sides."""


class Ground(NamedTuple):
    """Fields are indexed by row (y) and column (x), at nodes ``CELL_M`` apart from ``x_m``, ``y_m``."""

    x_m: float
    y_m: float
    kerb_m: Field
    """Signed distance to a boundary, below 0 on the road."""
    crossing_m: Field
    """Signed distance to a crossing's outline, below 0 inside."""
    walk_direction_rad: Field
    """The direction in which a crossing is walked."""
    paint_indices: IndexField
    """The index of the nearest paint segment, or -1."""
    paint_segments: Records
    noise: Field
    """(T, T, 4) tileable noise with unit standard deviation: tone, wear, shade and grain."""
    colours: Floats
    """(4, 3): asphalt, kerb, pavement and terrain."""
    pavement_m: float
    stripe_m: float
    """The period of a zebra."""
    wear: float


def build_ground(truth: Map, centre_m: Floats, radius_m: float, rng: np.random.Generator) -> Ground:
    """Rasterize the square within ``radius_m`` of ``centre_m``, with randomly sampled colours and paint dimensions."""
    corner_m = centre_m - radius_m
    node_count = int(2 * radius_m / CELL_M) + 1
    kerbs_m = np.concatenate(
        [_split_into_segments_m(line.points) for line in truth.elements if line.category == BOUNDARY]
    )
    paint_segments, paint_segments_m = _build_paint_segments(
        [line for line in truth.elements if line.category == DIVIDER], rng
    )
    crossing_m, walk_direction_rad = _rasterize_crossings(truth, corner_m, node_count)
    grey = rng.uniform(0.22, 0.42)
    green = rng.random()
    colours = np.array([[grey] * 3, [rng.uniform(0.62, 0.78)] * 3, [0.0] * 3, [0.0] * 3])
    colours[2] = (grey + rng.uniform(0.12, 0.25)) * (1 + rng.uniform(0, 0.14) * np.array([1.0, 0.0, -1.0]))
    colours[3] = green * np.array([0.22, 0.40, 0.15]) + (1 - green) * np.array([0.46, 0.41, 0.27])
    sigmas = (3.0, 2.0, 3.5, 0.6)
    noise = np.dstack([gaussian_filter(rng.normal(size=(NOISE_TEXELS,) * 2), sigma, mode="wrap") for sigma in sigmas])
    return Ground(
        float(corner_m[0]),
        float(corner_m[1]),
        compute_signed_distances_m(kerbs_m - corner_m, (node_count, node_count), KERB_RADIUS_M),
        crossing_m,
        walk_direction_rad,
        find_nearest_segments(paint_segments_m - corner_m, (node_count, node_count), PAINT_RADIUS_M)[1],
        paint_segments,
        (noise / noise.std(axis=(0, 1))).astype(np.float32),
        colours + rng.normal(0, 0.008, (4, 3)),
        pavement_m=rng.uniform(1.4, 3.5),
        stripe_m=rng.uniform(0.9, 1.3),
        wear=rng.uniform(0.1, 0.8),
    )


def _split_into_segments_m(points_m: Floats) -> Floats:
    segments_m = np.stack((points_m[:-1], points_m[1:]), axis=1)
    return segments_m[np.diff(compute_arc_lengths_m(points_m)) > 1e-6]


def _build_paint_segments(dividers: list[MapElement], rng: np.random.Generator) -> tuple[Records, Floats]:
    half_m = rng.uniform(0.065, 0.1)
    dash_m = rng.uniform(2.0, 3.5)
    gap_m = rng.uniform(2.0, 4.5)
    rows = []
    segments_m = []
    for line in dividers:
        arc_m = compute_arc_lengths_m(line.points)
        mark = line.attributes.get("mark")
        # A dashed line starts and ends with a dash, so that its ends show.
        dash_count = max(2, round((arc_m[-1] + gap_m) / (dash_m + gap_m))) if mark == "dashed" else 1
        scale = arc_m[-1] / (dash_count * (dash_m + gap_m) - gap_m)
        sides_m = (0.05 + 1.6 * half_m, 0.05) if mark == "double_solid" else (half_m, 0.0)
        for from_m in np.arange(dash_count) * (dash_m + gap_m) * scale:
            to_m = from_m + dash_m * scale
            cuts_m = np.concatenate(([from_m], arc_m[(arc_m > from_m + 1e-3) & (arc_m < to_m - 1e-3)], [to_m]))
            points_m = interpolate_polyline(line.points, cuts_m)
            for start_m, end_m, start_arc_m in zip(points_m, points_m[1:], cuts_m, strict=False):
                direction = (end_m - start_m) / max(math.dist(start_m, end_m), 1e-9)
                yellow = line.attributes.get("color") == "yellow"
                rows.append((*start_m, *direction, from_m - start_arc_m, to_m - start_arc_m, *sides_m, yellow))
                segments_m.append((start_m, end_m))
    return np.array(rows, dtype=PAINT_SEGMENT), np.array(segments_m).reshape(-1, 2, 2)


def _rasterize_crossings(truth: Map, corner_m: Floats, node_count: int) -> tuple[Field, Field]:
    crossing_m = np.full((node_count, node_count), PAINT_RADIUS_M, np.float32)
    walk_direction_rad = np.zeros((node_count, node_count), np.float32)
    for area in build_crossing_polygons(truth):
        low_m, high_m = np.reshape(area.bounds, (2, 2)) - corner_m
        first = np.clip((low_m - PAINT_RADIUS_M) / CELL_M, 0, node_count).astype(int)
        last = np.clip((high_m + PAINT_RADIUS_M) / CELL_M + 1, 0, node_count).astype(int)
        patch = np.s_[first[1] : last[1], first[0] : last[0]]
        edges_m = np.concatenate(
            [_split_into_segments_m(shapely.get_coordinates(ring)) for ring in shapely.get_rings(area)]
        )
        edges_m = edges_m - corner_m - first * CELL_M
        shape = crossing_m[patch].shape
        steps_m = edges_m[:, 1] - edges_m[:, 0]
        lengths_m = np.hypot(*steps_m.T)
        # Crossings that the ground truth merges around a corner have a direction for each arm.
        is_merged = area.area < 0.8 * area.convex_hull.area
        is_long = lengths_m >= min(lengths_m.max(), _LONG_EDGE_M if is_merged else math.inf)
        angles_rad = np.arctan2(steps_m[is_long, 1], steps_m[is_long, 0])[
            find_nearest_segments(edges_m[is_long], shape, 12.0)[1]
        ]
        area_distances_m = compute_signed_distances_m(edges_m, shape, PAINT_RADIUS_M)
        walk_direction_rad[patch] = np.where(
            area_distances_m < crossing_m[patch], angles_rad, walk_direction_rad[patch]
        )
        crossing_m[patch] = np.minimum(area_distances_m, crossing_m[patch])
    return crossing_m, walk_direction_rad


def build_crossing_polygons(truth: Map) -> list[shapely.Polygon]:
    """A ring inside another is the hole that crossings all round a junction leave."""
    filled = np.array([shapely.Polygon(line.points) for line in truth.elements if line.category == CROSSING], object)
    contains = shapely.contains_properly(filled[:, None], filled)
    return [
        shapely.Polygon(filled[index].exterior, [hole.exterior for hole in filled[contains[index]]])
        for index in np.flatnonzero(~contains.any(axis=0))
    ]


def find_nearest_segments(segments_m: Floats, shape: tuple[int, ...], radius_m: float) -> tuple[Field, IndexField]:
    """Return each node's distance to the nearest of (S, 2, 2) segments, up to ``radius_m``, and its index."""
    squares_m2 = np.full(shape, radius_m**2, np.float32)
    segment_indices = np.full(shape, -1, np.int32)
    _splat_segments(np.ascontiguousarray(segments_m), radius_m, squares_m2, segment_indices)
    return np.sqrt(squares_m2), segment_indices


def compute_signed_distances_m(segments_m: Floats, shape: tuple[int, ...], radius_m: float) -> Field:
    """Return the distance to closed rings, below 0 inside an odd number of them."""
    distances_m = find_nearest_segments(segments_m, shape, radius_m)[0]
    _negate_inside(np.ascontiguousarray(segments_m), distances_m)
    return distances_m


@inline_kernel
def _get_node_range(a_m: float, b_m: float, radius_m: float, count: int) -> tuple[int, int]:
    first = math.ceil((min(a_m, b_m) - radius_m) / CELL_M)
    last = math.floor((max(a_m, b_m) + radius_m) / CELL_M)
    return max(first, 0), min(last + 1, count)


@compile_kernel
def _splat_segments(segments_m: Floats, radius_m: float, squares_m2: Field, segment_indices: IndexField) -> None:
    for index in range(len(segments_m)):
        x_m = segments_m[index, 0, 0]
        y_m = segments_m[index, 0, 1]
        dx_m = segments_m[index, 1, 0] - x_m
        dy_m = segments_m[index, 1, 1] - y_m
        inverse_length_m2 = 1 / max(dx_m**2 + dy_m**2, 1e-12)
        first_row, end_row = _get_node_range(y_m, y_m + dy_m, radius_m, segment_indices.shape[0])
        first_column, end_column = _get_node_range(x_m, x_m + dx_m, radius_m, segment_indices.shape[1])
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                east_m = column * CELL_M - x_m
                north_m = row * CELL_M - y_m
                fraction = min(max((east_m * dx_m + north_m * dy_m) * inverse_length_m2, 0.0), 1.0)
                square_m2 = (east_m - fraction * dx_m) ** 2 + (north_m - fraction * dy_m) ** 2
                if square_m2 < squares_m2[row, column]:
                    squares_m2[row, column] = square_m2
                    segment_indices[row, column] = index


@compile_kernel
def _negate_inside(segments_m: Floats, distances_m: Field) -> None:
    for row in range(distances_m.shape[0]):
        for index in range(len(segments_m)):
            from_m = segments_m[index, 0, 1] - row * CELL_M
            to_m = segments_m[index, 1, 1] - row * CELL_M
            if (from_m > 0) != (to_m > 0):
                x_m = segments_m[index, 0, 0]
                x_m += (segments_m[index, 1, 0] - x_m) * from_m / (from_m - to_m)
                for column in range(max(math.ceil(x_m / CELL_M), 0), distances_m.shape[1]):
                    distances_m[row, column] = -distances_m[row, column]
