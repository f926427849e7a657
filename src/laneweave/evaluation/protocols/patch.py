"""One frame's patch of a dataset's map, and the operations on it that both protocols use."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import shapely

from laneweave.formats.datasets.map_elements import build_outline
from laneweave.formats.datasets.map_layers import LaneSegment, MapLayers
from laneweave.geometry.clipping import extract_polygons
from laneweave.geometry.footprints import compute_footprints
from laneweave.model import Window
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses, compute_yaws_rad

EDGE_MARGIN_M = 0.2
"""Outlines are cut this far inside the window, which removes the edges that clipping an area adds."""
SIMPLIFICATION_M = 0.2


class LayerIndex:
    """R-trees over a map's layers. Invalid polygons are left out, as both projects leave them out."""

    def __init__(self, layers: MapLayers) -> None:
        self.layers = layers
        self.segment_ids = list(layers.lane_segments)
        self.roads = _index_areas(layers.road_areas_m)
        self.crossings = _index_areas(layers.crossing_areas_m)
        self.dividers = shapely.STRtree([shapely.LineString(points_m) for points_m in layers.dividers_m])
        self.segments = _index_areas(
            [build_outline(segment.right.points_m, segment.left.points_m)] for segment in layers.lane_segments.values()
        )


class Patch:
    """The layers inside a window. All geometry that it returns is in the ego frame."""

    def __init__(self, index: LayerIndex, window: Window, site_from_ego: Floats) -> None:
        self.index = index
        self.has_lane_segments = index.layers.dataset == "Argoverse 2"
        planar_pose = build_planar_poses(site_from_ego[0, 3], site_from_ego[1, 3], compute_yaws_rad(site_from_ego))
        (self.footprint,) = compute_footprints(window, planar_pose[None])
        (self.window_area,) = compute_footprints(window, np.eye(4)[None])
        self._site_from_ego = site_from_ego if self.has_lane_segments else planar_pose

    @cached_property
    def inner_area(self) -> shapely.Geometry:
        return self.window_area.buffer(-EDGE_MARGIN_M, join_style="mitre")

    def transform_to_ego(self, geometries: Sequence[shapely.Geometry] | np.ndarray) -> np.ndarray:
        """Return site-frame ``geometries`` in the ego frame. A map without heights ignores the vehicle's tilt."""
        size = 3 if self.has_lane_segments else 2
        rotation = self._site_from_ego[:size, :size]
        origin_m = self._site_from_ego[:size, 3]
        return shapely.transform(
            np.asarray(geometries, object), lambda points_m: (points_m - origin_m) @ rotation, include_z=size == 3
        )

    def clip_geometries(self, geometries: Sequence[shapely.Geometry] | np.ndarray) -> np.ndarray:
        """Return the part of each site-frame geometry that lies inside the window."""
        return self.transform_to_ego(shapely.intersection(np.asarray(geometries, object), self.footprint))

    def clip_layer(self, tree: shapely.STRtree) -> np.ndarray:
        """Return ``clip_geometries`` for the records of one layer that reach the window, in the file's order."""
        return self.clip_geometries(tree.geometries[np.sort(tree.query(self.footprint, "intersects"))])

    def find_lane_segments(self) -> dict[int, LaneSegment]:
        """Return by id the segments that reach the window, in the site frame and in the file's order."""
        rows = np.sort(self.index.segments.query(self.footprint, "intersects"))
        segment_ids = (self.index.segment_ids[row] for row in rows)
        return {segment_id: self.index.layers.lane_segments[segment_id] for segment_id in segment_ids}

    def build_boundaries(self) -> list[shapely.LineString]:
        """Return the outline of the union of the road areas. No gap between two areas is closed."""
        return extract_lines([self.clip_ring(ring) for ring in unite_areas(self.clip_layer(self.index.roads))])

    def clip_ring(self, ring: shapely.LinearRing) -> shapely.Geometry:
        """Return the connected parts of an ego-frame ring that lie ``EDGE_MARGIN_M`` inside the window."""
        return shapely.line_merge(shapely.intersection(ring, self.inner_area))


def unite_areas(areas: np.ndarray) -> list[shapely.LinearRing]:
    """Return the exteriors and holes of the union of ``areas``."""
    polygons = extract_polygons(shapely.union_all(shapely.make_valid(areas)))
    return list(shapely.get_rings(polygons)) if polygons else []


def extract_lines(geometries: Sequence[shapely.Geometry] | np.ndarray) -> list[shapely.LineString]:
    """Return the non-empty lines among the parts of ``geometries``."""
    parts = shapely.get_parts(np.asarray(geometries, object))
    return [part for part in parts if isinstance(part, shapely.LineString) and not part.is_empty]


def get_points_m(geometry: shapely.Geometry) -> Floats:
    """Return the (N, 2) or (N, 3) points of all parts of ``geometry``, concatenated."""
    return shapely.get_coordinates(geometry, include_z=geometry.has_z)


def _index_areas(areas_m: Iterable[Sequence[Floats]]) -> shapely.STRtree:
    polygons = [shapely.Polygon(rings_m[0], rings_m[1:]) if len(rings_m[0]) > 2 else None for rings_m in areas_m]
    return shapely.STRtree([polygon if shapely.is_valid(polygon) else None for polygon in polygons])
