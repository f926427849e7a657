"""Sample the markings of a neighbourhood, and rasterize them with the road and its kerbs."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import shapely
from numpy.typing import NDArray

from laneweave.geometry.jit import compile_kernel
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import BOUNDARY, DIVIDER, Map, World
from laneweave.model.arrays import Floats
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.ground import CELL_M, build_crossing_polygons, compute_signed_distances_m
from laneweave.simulation.cameras.plan.mapped_markings import erase_marks, paint_crossings, paint_dividers, sample_marks
from laneweave.simulation.cameras.plan.trapezoids import (
    CLASS_COLUMN,
    NO_TRAPEZOIDS,
    compute_trapezoid_corners_m,
    split_rings_m,
)
from laneweave.simulation.cameras.plan.unmapped_markings import (
    paint_hatching,
    paint_kerbside_markings,
    paint_lane_markings,
)

_HALF_LANE_M = 1.9
_MAX_KERB_TO_LANE_M = 8.0
# Geometry is clipped this far outside the square, so that no cut edge shows as a kerb.
_CLIP_MARGIN_M = 10.0


@dataclass(frozen=True, eq=False)
class GroundPlan:
    """The ground of the square within ``radius_m`` of ``centre_m``, in the site frame. Elevation is ignored."""

    centre_m: Floats
    radius_m: float
    truth: Map
    """The world's whole truth. Dividers have the ``mark`` (dashed, solid or none) and ``color`` that are painted."""
    road: shapely.Geometry
    trapezoids: Floats
    """(N, 7) as in ``trapezoids.py``. Only their parts on the road are painted."""
    kerb_width_m: float


def sample_ground_plan(
    world: World, centre_m: Floats, radius_m: float, rng: np.random.Generator, unpainted_probability: float = 0.0
) -> GroundPlan:
    """Sample the markings within ``radius_m`` of the (2,) ``centre_m`` on both axes."""
    centre_m = np.asarray(centre_m, dtype=float)
    window = shapely.box(*(centre_m - radius_m - _CLIP_MARGIN_M), *(centre_m + radius_m + _CLIP_MARGIN_M))
    truth = replace(world.truth, elements=sample_marks(world.truth.elements, rng))
    if unpainted_probability:
        truth = replace(truth, elements=erase_marks(truth.elements, unpainted_probability, rng))
    nearby = [element for element in truth.elements if window.intersects(shapely.multipoints(element.points).envelope)]
    lane_lines = np.array([shapely.linestrings(lane.centerline_m[:, :2]) for lane in world.lanes], dtype=object)
    lane_indices = np.flatnonzero(shapely.intersects(window, lane_lines))
    lane_area = shapely.union_all(
        shapely.buffer(shapely.simplify(lane_lines[lane_indices], 0.1), _HALF_LANE_M, quad_segs=2)
    )
    road = _build_road(truth, lane_lines[lane_indices], lane_area, window)
    crossings = build_crossing_polygons(replace(truth, elements=nearby))
    crossings = [part for part in shapely.get_parts(shapely.buffer(np.array(crossings, object), 0)) if part.area > 0]
    crossing_area = shapely.union_all(crossings)
    dividers = [element for element in nearby if element.category == DIVIDER]
    free_road = road.difference(lane_area).difference(crossing_area)
    kerbs_m = [shapely.get_coordinates(ring) for ring in get_road_rings(road)]
    trapezoids = [
        NO_TRAPEZOIDS,
        *paint_hatching(free_road.buffer(-0.4, quad_segs=2).buffer(0.3, quad_segs=2), rng),
        *paint_kerbside_markings(kerbs_m, free_road, rng),
        *paint_lane_markings(world.lanes, lane_indices.tolist(), crossing_area, rng),
        *paint_crossings(crossings, rng),
        *paint_dividers(dividers, rng),
    ]
    return GroundPlan(centre_m, radius_m, truth, road, np.concatenate(trapezoids), rng.uniform(0.14, 0.32))


def rasterize_ground_plan(plan: GroundPlan, cell_m: float) -> NDArray[np.uint8]:
    """Return the (N, N) ``SurfaceClass`` at each cell's centre, with N = round(2 * radius_m / cell_m).

    The centre of cell [row, column] is at ``centre_m - radius_m + (column + 0.5, row + 0.5) * cell_m``. Kerbs lie just
    outside the road. Paint that is narrower than ``cell_m`` has gaps.
    """
    first_centre_m = plan.centre_m - plan.radius_m + cell_m / 2
    cell_count = round(2 * plan.radius_m / cell_m)
    kerb_width_m = max(plan.kerb_width_m, cell_m)
    distances_m = compute_road_distances_m(plan.road, first_centre_m, cell_m, cell_count, 1.5 * kerb_width_m)
    classes = np.full(distances_m.shape, SurfaceClass.OTHER_GROUND, np.uint8)
    classes[distances_m < kerb_width_m] = SurfaceClass.KERB
    classes[np.signbit(distances_m)] = SurfaceClass.ROAD
    corners = (compute_trapezoid_corners_m(plan.trapezoids) - first_centre_m) / cell_m
    _fill_quadrilaterals(corners, plan.trapezoids[:, CLASS_COLUMN].astype(np.uint8), classes)
    return classes


def get_road_rings(road: shapely.Geometry) -> np.ndarray:
    """Return the Shapely rings of a road surface, directed so that the road is on their right."""
    return np.asarray(shapely.get_rings(shapely.get_parts(shapely.orient_polygons(road, exterior_cw=True))))


def compute_road_distances_m(
    road: shapely.Geometry, first_node_m: Floats, cell_m: float, node_count: int, max_distance_m: float
) -> NDArray[np.float32]:
    """Return the signed distance from the nodes of a square grid to the road's edge, which is below 0 on the road."""
    segments_m = split_rings_m(shapely.segmentize(get_road_rings(road), 8.0))
    scale = CELL_M / cell_m
    shape = (node_count, node_count)
    return compute_signed_distances_m((segments_m - first_node_m) * scale, shape, max_distance_m * scale) / scale


def _build_road(
    truth: Map, lane_lines: np.ndarray, lane_area: shapely.Geometry, window: shapely.Polygon
) -> shapely.Geometry:
    """Return the inside of the boundaries if all are rings, and otherwise the lanes extended to the boundaries."""
    boundaries_m = [element.points[:, :2] for element in truth.elements if element.category == BOUNDARY]
    if boundaries_m and all(len(line_m) > 3 and (line_m[0] == line_m[-1]).all() for line_m in boundaries_m):
        areas = [shapely.Polygon(line_m).buffer(0).intersection(window) for line_m in boundaries_m]
        return reduce(shapely.symmetric_difference, areas).buffer(0)
    lanes = shapely.multilinestrings(lane_lines)
    inner = [lane_area]
    outer: list[shapely.Geometry] = []
    for line_m in boundaries_m if len(lane_lines) else ():
        if not window.intersects(shapely.linestrings(line_m)):
            continue
        points_m = resample_by_spacing(line_m, 1.0)
        nearest_m = shapely.get_coordinates(shapely.shortest_line(shapely.points(points_m), lanes))[1::2]
        distances_m = np.linalg.norm(nearest_m - points_m, axis=1, keepdims=True)
        beyond_m = points_m + (points_m - nearest_m) / np.maximum(distances_m, 0.1) * np.maximum(2.2 - distances_m, 0.3)
        is_near = np.maximum(distances_m[:-1, 0], distances_m[1:, 0]) < _MAX_KERB_TO_LANE_M
        for areas, others_m in ((inner, nearest_m), (outer, beyond_m)):
            corners_m = np.stack((points_m[:-1], points_m[1:], others_m[1:], others_m[:-1]), axis=1)[is_near]
            areas += list(shapely.convex_hull(shapely.multipoints(corners_m)))
    closed = shapely.union_all(inner).buffer(1.0, quad_segs=2).buffer(-1.0, quad_segs=2)
    return (
        closed.difference(shapely.union_all(outer))
        .intersection(window)
        .buffer(-0.1, quad_segs=2)
        .buffer(0.1, quad_segs=2)
    )


@compile_kernel
def _fill_quadrilaterals(corners: Floats, paints: NDArray[np.uint8], classes: NDArray[np.uint8]) -> None:
    """Set the road cells whose centres lie inside (N, 4, 2) convex quadrilaterals, which are in cell units."""
    for index in range(len(corners)):
        rows = corners[index, :, 1]
        for row in range(max(math.ceil(rows.min()), 0), min(math.ceil(rows.max()), classes.shape[0])):
            left = math.inf
            right = -math.inf
            for corner in range(4):
                x0 = corners[index, corner - 1, 0]
                x1 = corners[index, corner, 0]
                y0 = rows[corner - 1]
                y1 = rows[corner]
                if (y0 <= row) != (y1 <= row):
                    x = x0 + (x1 - x0) * (row - y0) / (y1 - y0)
                    left = min(left, x)
                    right = max(right, x)
            for column in range(max(math.ceil(left), 0), min(math.ceil(right), classes.shape[1])):
                if classes[row, column] < SurfaceClass.KERB.value:
                    classes[row, column] = paints[index]
