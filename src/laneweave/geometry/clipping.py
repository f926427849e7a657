"""Clipping of maps to polygonal regions of the ground plane."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.model import CROSSING, Map, MapElement
from laneweave.model.arrays import Ints
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.runtime.errors import InputError

MIN_PIECE_M = 2.0
MIN_CROSSING_M2 = 1.0


class ClippedPieces(NamedTuple):
    """The pieces of a map's elements inside a batch of regions, sorted by region and then by element."""

    region_indices: Ints
    element_indices: Ints
    lines: np.ndarray
    """Shapely line strings. A piece of a crossing is its exterior ring."""


class MapClipper:
    """An R-tree over a map's elements, so that the cost of clipping depends only on the elements near the region.

    A piece keeps its element's heights, id and other fields. A clipped crossing is closed along the region's edge.
    Pieces shorter than ``MIN_PIECE_M`` and crossings smaller than ``MIN_CROSSING_M2`` are dropped.
    """

    def __init__(self, map_: Map) -> None:
        self.map = map_
        self.categories = np.array([element.category for element in map_.elements], object)
        self._tree = shapely.STRtree([_build_geometry(element) for element in map_.elements])
        self._is_area = np.array([_is_area(element) for element in map_.elements], bool)
        self._is_directed = np.array([element.is_directed for element in map_.elements], bool)
        self._points = [
            element for element in map_.elements if element.is_point and element.category not in KNOWN_CATEGORIES
        ]
        self._point_tree = shapely.STRtree([shapely.Point(element.points[0]) for element in self._points])

    @cached_property
    def map_region(self) -> shapely.Geometry | None:
        """The region in which the map is complete, or ``None`` if it declares none."""
        return parse_region(self.map)

    def clip_elements(self, region: shapely.Geometry) -> list[MapElement]:
        """Return the pieces inside ``region``, in the order of the map's elements, and then the point elements."""
        pieces = self.clip_batch([region])
        elements = [self.map.elements[index] for index in pieces.element_indices.tolist()]
        lines = [
            element.replace_points(shapely.get_coordinates(line, include_z=element.points.shape[1] == 3))
            for element, line in zip(elements, pieces.lines, strict=True)
        ]
        return lines + [self._points[index] for index in sorted(self._point_tree.query(region, "intersects"))]

    def clip_batch(self, regions: Sequence[shapely.Geometry]) -> ClippedPieces:
        """Return the pieces of lines and crossings inside each of ``regions``."""
        region_array = np.array(regions, object)
        pairs = self._tree.query(region_array, predicate="intersects")
        region_indices, element_indices = pairs[:, np.lexsort(pairs[::-1])]
        intersections = shapely.intersection(self._tree.geometries[element_indices], region_array[region_indices])
        is_area = self._is_area[element_indices]
        for is_directed in (False, True):
            rows = ~is_area & (self._is_directed[element_indices] == is_directed)
            intersections[rows] = shapely.line_merge(intersections[rows], directed=is_directed)
        parts, pair_indices = shapely.get_parts(intersections, return_index=True)
        is_area_part = is_area[pair_indices]
        lines = np.where(is_area_part, shapely.get_exterior_ring(parts), parts)
        keep_mask = (shapely.length(lines) >= MIN_PIECE_M) & (~is_area_part | (shapely.area(parts) >= MIN_CROSSING_M2))
        pair_indices = pair_indices[keep_mask]
        return ClippedPieces(region_indices[pair_indices], element_indices[pair_indices], lines[keep_mask])


def clip_map(
    source: Map | MapClipper, region: shapely.Geometry, *, intersect_regions: bool = True, wkt_decimals: int = -1
) -> Map:
    """Return the elements inside ``region`` as a map with the same site and reference.

    Args:
        source: The map, or its ``MapClipper`` if it is clipped repeatedly.
        region: A polygonal region in the site frame.
        intersect_regions: Whether the result's region is ``region`` intersected with the map's region. Pass ``False``
            if ``region`` is already inside it, to avoid the rounding errors of a second intersection.
        wkt_decimals: Decimal places of the result's ``region_wkt``, or -1 for full precision.
    """
    clipper = source if isinstance(source, MapClipper) else MapClipper(source)
    result_region = region
    if intersect_regions and clipper.map_region is not None:
        result_region = to_multipolygon(region & clipper.map_region)
    region_wkt = shapely.to_wkt(result_region, rounding_precision=wkt_decimals)
    return Map(clipper.clip_elements(region), clipper.map.site, region_wkt, reference=clipper.map.reference)


def parse_region(map_: Map) -> shapely.Geometry | None:
    """Return ``map_.region_wkt`` as a valid multipolygon, or ``None`` if the map declares no region."""
    if map_.region_wkt is None:
        return None
    with np.errstate(all="ignore"):
        region = shapely.from_wkt(map_.region_wkt, on_invalid="ignore")
    if region is None or shapely.get_dimensions(region) < 2 or not np.isfinite(shapely.get_coordinates(region)).all():
        raise InputError(f"a map's region must be a polygon in WKT, got {map_.region_wkt[:40]!r}")
    return to_multipolygon(region)


def to_multipolygon(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the area of ``geometry`` as a valid multipolygon, without the lines and points of ``make_valid``."""
    return shapely.MultiPolygon(extract_polygons(shapely.make_valid(geometry)))


def extract_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    """Return the non-empty polygons in ``geometry``."""
    parts = shapely.get_parts(shapely.get_parts(geometry))  # A collection may contain a multipolygon.
    return [part for part in parts if isinstance(part, shapely.Polygon) and not part.is_empty]


def _is_area(element: MapElement) -> bool:
    return element.category == CROSSING and len(element.points) > 3


def _build_geometry(element: MapElement) -> shapely.Geometry | None:
    if _is_area(element):
        return to_multipolygon(shapely.polygons(element.points))
    return shapely.linestrings(element.points) if len(element.points) > 1 else None
