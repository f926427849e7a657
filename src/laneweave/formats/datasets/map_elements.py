"""Conversion of a dataset's road areas, markings and crossings to map elements, by one definition for all datasets.

docs/truth-maps.md states the definition. All points are (N, 2) or (N, 3) arrays of metres in the site frame.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import shapely
from scipy.spatial import cKDTree

from laneweave.geometry.chains import build_chains
from laneweave.geometry.clipping import MIN_CROSSING_M2, extract_polygons, to_multipolygon
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_by_count, resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, Map, MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.drop_reasons import DropReason
from laneweave.model.spans import build_spans

CENTERLINE_SPACING_M = 1.0
EDGE_LINE_DISTANCE_M = 0.6
"""A line that follows a boundary within this distance marks the edge of the road."""

_ON_BOUNDARY_DISTANCE_M = 0.2
_MAX_AREA_GAP_M = 0.1
_MIN_ISLAND_M2 = 1.0
_MIN_LINE_M = 0.5
_DUPLICATE_DISTANCE_M = 0.3
_OVERLAP_DISTANCE_M = 0.03
_MIN_OVERLAP_M = 2.0
_JOIN_DISTANCE_M = 0.15
_MAX_JOIN_TURN_DEG = 120.0
_GRADE_SEPARATION_M = 2.5
_MIN_PARALLEL_COSINE = 0.99


def build_truth_map(
    markings: Sequence[MapElement],
    boundaries: Sequence[MapElement],
    crossing_outlines_m: Sequence[Floats],
    site: str | None,
    dropped: Counter[str],
) -> Map:
    """Assemble a ground truth map, with dividers from the deduplicated and joined ``markings`` off the boundaries."""
    lines = remove_overlaps(markings)
    lines = join_lines(list(compress(lines, ~is_alongside(lines, boundaries, _ON_BOUNDARY_DISTANCE_M))))
    # Edge lines are filtered after joining: their distance from the curb varies, so some pieces would survive.
    dividers = compress(lines, ~is_alongside(lines, boundaries, EDGE_LINE_DISTANCE_M))
    long_lines = [line for line in (*dividers, *boundaries) if line.length_m >= _MIN_LINE_M]
    crossings = [crossing for outline_m in crossing_outlines_m if (crossing := _build_crossing(outline_m))]
    dropped = dropped + Counter[str]({DropReason.SMALL_CROSSINGS: len(crossing_outlines_m) - len(crossings)})
    elements = [replace(element, id=index) for index, element in enumerate((*long_lines, *crossings))]
    return Map(elements, site, dropped=dict(dropped))


def _build_crossing(outline_m: Floats) -> MapElement | None:
    if len(outline_m) < 3:
        return None
    polygon = shapely.Polygon(outline_m)
    if to_multipolygon(polygon).area < MIN_CROSSING_M2:
        return None
    return MapElement(CROSSING, shapely.get_coordinates(polygon.exterior, include_z=polygon.has_z))


def unite_parallel_crossings(areas: Sequence[shapely.Geometry] | np.ndarray) -> list[shapely.Polygon]:
    """Unite each area with the later ones that overlap its bounding box and run within 8 degrees of it."""
    areas = [area for area in shapely.make_valid(areas) if area.area > 0]
    directions = [_compute_long_axis(area) for area in areas]
    tree = shapely.STRtree(areas)
    remaining = set(range(len(areas)))
    polygons = []
    for index, area in enumerate(areas):
        if index in remaining:
            neighbors = sorted(remaining.intersection(tree.query(area).tolist()))
            group = [other for other in neighbors if abs(directions[index] @ directions[other]) > _MIN_PARALLEL_COSINE]
            remaining.difference_update(group)
            polygons += extract_polygons(shapely.union_all([areas[other] for other in group]))
    return polygons


def _compute_long_axis(area: shapely.Geometry) -> Floats:
    """Return the unit vector along the longer side of the smallest enclosing rectangle."""
    sides_m = np.diff(shapely.get_coordinates(shapely.oriented_envelope(area))[:3], axis=0)
    lengths_m = np.linalg.norm(sides_m, axis=1)
    return sides_m[lengths_m.argmax()] / lengths_m.max()


def build_road_boundaries(areas_m: Sequence[Sequence[Floats]]) -> list[MapElement]:
    """Return the rings of the union of areas, with the road on their right. An area is its exterior, then its holes."""
    areas = [to_multipolygon(shapely.Polygon(exterior_m, holes_m)) for exterior_m, *holes_m in areas_m]
    # Morphological closing removes the narrow gaps between areas that were digitized separately.
    dilated = shapely.union_all(shapely.buffer(areas, _MAX_AREA_GAP_M / 2, join_style="mitre"))
    closed = dilated.buffer(-_MAX_AREA_GAP_M / 2, join_style="mitre").simplify(0.001)
    polygons = extract_polygons(shapely.orient_polygons(closed, exterior_cw=True))
    rings = [ring for ring in shapely.get_rings(polygons or None) if shapely.Polygon(ring).area >= _MIN_ISLAND_M2]
    if not rings or areas_m[0][0].shape[1] == 2:
        return [MapElement(BOUNDARY, shapely.get_coordinates(ring)) for ring in rings]
    return [MapElement(BOUNDARY, points_m) for points_m in _restore_heights(rings, areas)]


def _restore_heights(rings: Sequence[shapely.Geometry], areas: Sequence[shapely.Geometry]) -> list[Floats]:
    """Return the rings' points with the height of the nearest edge point of ``areas``, since buffering discards z."""
    edge_points_m = shapely.get_coordinates(shapely.segmentize(shapely.boundary(areas), 1.0), include_z=True)
    tree = cKDTree(edge_points_m[:, :2])
    rings_xy_m = [shapely.get_coordinates(ring.segmentize(10.0)) for ring in rings]
    return [np.column_stack((xy_m, edge_points_m[tree.query(xy_m)[1], 2])) for xy_m in rings_xy_m]


def is_alongside(lines: Sequence[MapElement], references: Sequence[MapElement], max_distance_m: float) -> Bools:
    """Return for each line whether over half of it is within ``max_distance_m`` of ``references`` at its elevation."""

    def sample_line(line: MapElement, spacing_m: float) -> Floats:
        return _scale_heights(resample_by_spacing(line.points, spacing_m), max_distance_m)

    if not references:
        return np.zeros(len(lines), dtype=bool)
    tree = cKDTree(np.concatenate([sample_line(reference, max_distance_m / 2) for reference in references]))
    distances_m = (tree.query(sample_line(line, 0.5), distance_upper_bound=max_distance_m)[0] for line in lines)
    return np.array([np.isfinite(line_distances_m).mean() > 0.5 for line_distances_m in distances_m], dtype=bool)


def _scale_heights(points_m: Floats, radius_m: float) -> Floats:
    """Scale z so that a KD-tree query of ``radius_m`` spans a height difference of ``_GRADE_SEPARATION_M``."""
    return points_m * (1.0, 1.0, radius_m / _GRADE_SEPARATION_M)[: points_m.shape[1]]


def remove_overlaps(lines: Sequence[MapElement]) -> list[MapElement]:
    """Return ``lines``, longest first, without the sections that duplicate a longer line.

    The lanes on both sides of a marking each store it, and may split it at different points.
    """
    lines = sorted((line for line in lines if line.length_m > 0), key=lambda line: -line.length_m)
    shapes = [shapely.LineString(line.points) for line in lines]
    tree = shapely.STRtree(shapes)
    is_accepted = [False] * len(lines)
    pieces = []
    for index, (line, shape) in enumerate(zip(lines, shapes, strict=True)):
        neighbors = [
            shapes[other]
            for other in tree.query(shape, "dwithin", _DUPLICATE_DISTANCE_M)
            if is_accepted[other] and _is_same_elevation(shape, shapes[other])
        ]
        if (shape & _buffer_lines(neighbors, _DUPLICATE_DISTANCE_M)).length > 0.9 * shape.length:
            continue
        is_accepted[index] = True
        # A line that only crosses or branches off another overlaps it briefly, and must not be split there.
        overlapping = [
            other
            for other in neighbors
            if (shape & _buffer_lines([other], _OVERLAP_DISTANCE_M)).length >= _MIN_OVERLAP_M
        ]
        parts = (
            shapely.get_parts(shapely.line_merge(shape - _buffer_lines(overlapping, _OVERLAP_DISTANCE_M)))
            if overlapping
            else [shape]
        )
        pieces += [replace(line, points=shapely.get_coordinates(part, include_z=shape.has_z)) for part in parts]
    return pieces


def _buffer_lines(lines: Sequence[shapely.Geometry], half_width_m: float) -> shapely.Geometry:
    return shapely.union_all(shapely.buffer(lines, half_width_m, cap_style="flat"))


def _is_same_elevation(first: shapely.LineString, second: shapely.LineString) -> bool:
    """Return whether the heights at the lines' closest approach differ by less than ``_GRADE_SEPARATION_M``."""
    if not first.has_z:
        return True
    midpoint = shapely.shortest_line(first, second).centroid
    first_z_m, second_z_m = (line.interpolate(line.project(midpoint)).z for line in (first, second))
    return abs(first_z_m - second_z_m) < _GRADE_SEPARATION_M


def join_lines(lines: Sequence[MapElement]) -> list[MapElement]:
    """Concatenate lines where exactly two endpoints meet. Attributes that differ become its spans."""
    joined_lines = []
    for chain in build_chains(len(lines), _find_endpoint_pairs(lines), heads_first=True):
        parts = [lines[index] for index in chain.piece_indices]
        points_m = chain.concatenate_polylines([part.points for part in parts], "first")
        line = replace(_select_dominant_part(parts), points=points_m)
        if any(part.attributes != line.attributes for part in parts):
            starts_m = np.cumsum([0.0, *(part.length_m for part in parts[:-1])])
            line = line.replace_spans(build_spans(starts_m, [part.attributes for part in parts], line.length_m))
        joined_lines.append(line)
    return joined_lines


def _find_endpoint_pairs(lines: Sequence[MapElement]) -> Ints:
    """Return (J, 2) endpoints that are each other's only neighbor. Line ``i`` has endpoints ``2i`` and ``2i + 1``."""
    if not lines:
        return np.empty((0, 2), np.int64)
    endpoints_m = _scale_heights(np.concatenate([line.points[[0, -1]] for line in lines]), _JOIN_DISTANCE_M)
    directions = np.concatenate([_compute_inward_directions(line) for line in lines])
    neighbors = []
    for endpoint, candidates in enumerate(cKDTree(endpoints_m).query_ball_point(endpoints_m, _JOIN_DISTANCE_M)):
        can_form_ring = lines[endpoint // 2].length_m > 4 * _JOIN_DISTANCE_M
        neighbors.append(
            [other for other in candidates if other != endpoint and (can_form_ring or other != endpoint ^ 1)]
        )
    # Two lines that converge at a sharp angle, as around a painted island, stay separate.
    max_cosine = np.cos(np.radians(180 - _MAX_JOIN_TURN_DEG))
    pairs = [
        (endpoint, others[0])
        for endpoint, others in enumerate(neighbors)
        if len(others) == 1
        and neighbors[others[0]] == [endpoint]
        and directions[endpoint] @ directions[others[0]] < max_cosine
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _compute_inward_directions(line: MapElement) -> Floats:
    """Return (2, 2) unit vectors that point from the first and the last point into the line."""
    points_m = resample_by_spacing(line.points[:, :2], 0.5)
    steps_m = points_m[[1, -2]] - points_m[[0, -1]]
    return steps_m / np.maximum(np.linalg.norm(steps_m, axis=1, keepdims=True), 1e-9)


def _select_dominant_part(parts: Sequence[MapElement]) -> MapElement:
    """Return the first part with the attributes that have the greatest total length."""
    lengths_mm: Counter[frozenset[object]] = Counter()
    for part in parts:
        lengths_mm[frozenset(part.attributes.items())] += round(1000 * part.length_m)
    return max(parts, key=lambda part: lengths_mm[frozenset(part.attributes.items())])


def compute_centerline(left_m: Floats, right_m: Floats) -> Floats:
    """Return the polyline midway between two sides of equal direction, at about ``CENTERLINE_SPACING_M``."""
    length_m = max(compute_arc_lengths_m(left_m)[-1], compute_arc_lengths_m(right_m)[-1])
    point_count = 2 + int(length_m / CENTERLINE_SPACING_M)
    return (resample_by_count(left_m, point_count) + resample_by_count(right_m, point_count)) / 2


def build_outline(left_m: Floats, right_m: Floats) -> Floats:
    """Return the unclosed outline of the strip between two sides of equal direction."""
    return np.concatenate((left_m, right_m[::-1]))


def lookup_indices[Key: Hashable](keys: Iterable[Key], index_by_key: Mapping[Key, int]) -> tuple[int, ...]:
    """Return the indices of ``keys``. Unknown keys are skipped, since a clipped map refers to lanes outside it."""
    return tuple(index_by_key[key] for key in keys if key in index_by_key)
