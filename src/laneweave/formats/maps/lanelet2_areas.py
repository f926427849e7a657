"""The areas of a Lanelet2 map: crosswalks, and Autoware's intersection areas."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import shapely

from laneweave.formats.datasets.map_elements import build_outline
from laneweave.formats.maps.junctions import group_junction_lanes
from laneweave.formats.maps.lanelet2_builder import Member, OsmBuilder
from laneweave.geometry.polyline import is_same_elevation, pad_to_3d
from laneweave.model import BOUNDARY, Map, MapLane

AREA_MARGIN_M = 0.02
"""Keeps an intersection area around its lanelets, and free of slivers, after its nodes are rounded."""


def add_crosswalk(builder: OsmBuilder, polygon: shapely.Polygon) -> int:
    """Add a lanelet along the long axis of a crossing, and return its id.

    A polygon that is not a quadrilateral is replaced by its minimum rotated rectangle, whose corners take the heights
    of the nearest vertices.
    """
    ring_m = shapely.get_coordinates(polygon, include_z=polygon.has_z)[:-1]
    rectangle_m = shapely.get_coordinates(shapely.orient_polygons(shapely.oriented_envelope(polygon)))[:4]
    nearest_m = ring_m[np.linalg.norm(rectangle_m[:, None] - ring_m[:, :2], axis=2).argmin(axis=1)]
    corners_m = ring_m if len(ring_m) == 4 else np.column_stack((rectangle_m, nearest_m[:, 2:]))
    edge_lengths_m = np.linalg.norm(corners_m - np.roll(corners_m, -1, axis=0), axis=1)
    shift = int(edge_lengths_m[1::2].sum() > edge_lengths_m[::2].sum())
    right_start_m, right_end_m, left_end_m, left_start_m = np.roll(corners_m, shift, axis=0)
    sides = [
        Member("way", builder.add_line(np.array(endpoints_m), {"type": "pedestrian_marking"}), role)
        for role, endpoints_m in (("left", (left_start_m, left_end_m)), ("right", (right_start_m, right_end_m)))
    ]
    tags = {"type": "lanelet", "subtype": "crosswalk", "location": "urban", "one_way": "no"}
    return builder.add_relation(sides, tags | {"participant:pedestrian": "yes"})


def add_crosswalk_rules(
    builder: OsmBuilder, crosswalks: Mapping[int, shapely.Polygon], lanes: Sequence[MapLane]
) -> Mapping[int, list[int]]:
    """Add Autoware's regulatory element for each of ``crosswalks``, which maps lanelet ids to polygons.

    Returns:
        By lane index, the ids of the regulatory elements of the crosswalks that the lane crosses.
    """
    tree = shapely.STRtree([_build_lane_polygon(lane) for lane in lanes])
    rule_ids_by_lane = defaultdict(list)
    for lanelet_id, polygon in crosswalks.items():
        ring_m = shapely.get_coordinates(polygon, include_z=polygon.has_z)[:-1]
        area_id = builder.add_line(ring_m, {"type": "crosswalk_polygon", "area": "yes"})
        members = [Member("relation", lanelet_id, "refers"), Member("way", area_id, "crosswalk_polygon")]
        rule_id = builder.add_relation(members, {"type": "regulatory_element", "subtype": "crosswalk"})
        for index in tree.query(polygon, predicate="intersects").tolist():
            if is_same_elevation(lanes[index].centerline_m, ring_m):
                rule_ids_by_lane[index].append(rule_id)
    return rule_ids_by_lane


def add_intersection_areas(builder: OsmBuilder, map_: Map) -> dict[int, int]:
    """Add the outline of each junction's lanes as a polygon, and return the polygons' ids by lane index.

    Autoware may swerve anywhere inside such a polygon, which cannot have holes. Lanes that enclose a boundary, as
    those of a roundabout do, therefore get none.
    """
    boundaries = [shapely.linestrings(element.points) for element in map_.elements if element.category == BOUNDARY]
    boundary_tree = shapely.STRtree(boundaries)
    area_id_by_lane: dict[int, int] = {}
    for indices in group_junction_lanes(map_.lanes):
        polygons = shapely.make_valid([_build_lane_polygon(map_.lanes[index]) for index in indices])
        vertices_m = np.concatenate([pad_to_3d(map_.lanes[index].centerline_m) for index in indices])
        for part in shapely.get_parts(shapely.union_all(polygons).buffer(AREA_MARGIN_M, join_style="mitre")):
            holes = np.array([shapely.Polygon(ring) for ring in part.interiors], dtype=object)
            if part.is_empty or boundary_tree.query(holes, predicate="intersects").size:
                continue
            # Lanelet2's polygons are clockwise and open.
            outline = shapely.orient_polygons(
                shapely.Polygon(part.exterior).simplify(AREA_MARGIN_M / 2), exterior_cw=True
            )
            ring_m = shapely.get_coordinates(outline)[:-1]
            heights_m = vertices_m[shapely.STRtree(shapely.points(vertices_m)).nearest(shapely.points(ring_m)), 2]
            area_id = builder.add_line(
                np.column_stack((ring_m, heights_m)), {"type": "intersection_area", "area": "yes"}
            )
            area_id_by_lane |= dict.fromkeys(np.compress(shapely.intersects(polygons, part), indices).tolist(), area_id)
    return area_id_by_lane


def _build_lane_polygon(lane: MapLane) -> shapely.Polygon:
    return shapely.polygons(build_outline(lane.left.points_m[:, :2], lane.right.points_m[:, :2]))
