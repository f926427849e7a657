"""Pedestrian crossings, and the stations at which they end markings and medians."""

import numpy as np
import shapely

from laneweave.model.arrays import Floats
from laneweave.simulation.town.curves import Curve, build_polygon
from laneweave.simulation.town.junctions import Corner, Junction
from laneweave.simulation.town.roads import RoadSide, TownState

_MIN_AREA_M2 = 3.0
_MIN_REFUGE_WIDTH_M = 1.0


def add_junction_crossings(junction: Junction, town: TownState) -> None:
    """Add crossings to random arms of a junction, and set where each arm's markings and median start."""
    style = town.style
    has_main_arm = any(arm.section.is_main for arm in junction.arms)
    is_busy = town.sample_bool(style.crossing_probability * (1.0 if has_main_arm else 0.6)) and len(junction.arms) > 2
    is_square = town.sample_bool(style.square_crossing_probability)
    extends_markings = town.sample_bool(0.3)
    is_roundabout = junction.roundabout_radius_m > 0
    for index, arm in enumerate(junction.arms):
        left = junction.corners[index]
        right = junction.corners[index - 1]
        is_through_street = (left.is_straight or right.is_straight) and arm.section.is_main
        if town.sample_bool((0.5 if is_through_street else 0.92) if is_busy else 0.06):
            _add_arm_crossing(arm, left, right, town, is_square=is_square, is_roundabout=is_roundabout)
        elif not is_roundabout:
            arm.marking_start_m += (
                town.sample_uniform(-0.25, 0.0) * arm.surface_start_m if extends_markings else town.sample_uniform(0, 2)
            )
            arm.median_start_m += town.sample_uniform(-1, 3)


def _interpolate_kerb(arm: RoadSide, corner_part: Curve, street_part: Curve, stations_m: tuple[float, float]) -> Curve:
    """Return the points at ``stations_m`` of the kerb that runs from within a corner out along ``arm``."""
    kerb = np.concatenate((corner_part, street_part))
    return np.asarray(np.interp(stations_m, np.maximum.accumulate(arm.axis.project_points(kerb)), kerb))


def _add_arm_crossing(
    arm: RoadSide, left: Corner, right: Corner, town: TownState, *, is_square: bool, is_roundabout: bool
) -> None:
    """Add a crossing between an arm's two corners. Station arrays hold the left kerb's value, then the right's."""
    style = town.style
    apexes_m = arm.axis.project_points(np.array([corner.curve[len(corner.curve) // 2] for corner in (left, right)]))
    if is_roundabout:
        apexes_m[:] = arm.surface_start_m - 1.0
    elif is_square or left.is_straight or right.is_straight:
        apexes_m[:] = apexes_m.max()
    apexes_m = np.maximum(apexes_m, apexes_m.max() - 0.6 * arm.section.width_m)
    near_m = apexes_m + style.crossing_setback_m * town.sample_uniform(0.3, 1.5) + town.rng.normal(-0.2, 0.5, 2)
    far_m = near_m + style.crossing_width_m * town.sample_uniform(0.8, 1.25) + town.rng.normal(0, 0.12, 2)
    if far_m.max() > 0.48 * arm.length_m:
        return
    left_m, right_m = zip(near_m, far_m, strict=True)
    distances_m = np.arange(1.0, 30.0, 2.0)
    near_left, far_left = _interpolate_kerb(
        arm, left.curve[len(left.curve) * 3 // 4 :: -1], arm.get_left_kerb_points(left.start_m + distances_m), left_m
    )
    near_right, far_right = _interpolate_kerb(
        arm, right.curve[len(right.curve) // 4 :], arm.get_kerb_points(right.end_m + distances_m), right_m
    )
    _set_marking_start(arm, near_m, far_m, town)
    arm.frontage_start_m = max(arm.frontage_start_m, far_m.max())
    has_refuge = arm.section.raised_median_width_m > _MIN_REFUGE_WIDTH_M and town.sample_bool(0.6)
    arm.median_start_m = far_m.mean() + town.sample_uniform(-0.5, 2.0)
    if has_refuge:
        # A median that extended further into the junction would block the cross street's traffic.
        arm.median_start_m = max(near_m.mean() - town.sample_uniform(1.0, 3.5), apexes_m.mean() - 1.0)
    polygon = build_polygon([near_left, near_right, far_right, far_left])
    _add_crossing(arm, polygon, float(near_m.mean()), has_refuge, town)


def _set_marking_start(arm: RoadSide, near_m: Floats, far_m: Floats, town: TownState) -> None:
    """Start an arm's markings at the near or far edge of its crossing, or at a stop line."""
    edge_m = far_m + max(town.sample_uniform(-1.5, 2.5), 0.0)
    if town.sample_bool(town.style.through_crossing_probability):
        edge_m = near_m + max(town.sample_uniform(-2.0, 2.0), 0.0)
    if town.sample_bool(0.65):
        arm.marking_start_m = edge_m.mean()
        arm.marking_skew = (edge_m[1] - edge_m[0]) / arm.section.width_m
    else:
        arm.marking_start_m = edge_m.max()


def add_mid_block_crossing(side: RoadSide, town: TownState) -> None:
    """Randomly add a crossing between a street's two junctions."""
    style = town.style
    min_m = side.frontage_start_m + 12
    max_m = side.length_m - side.opposite.frontage_start_m - 16
    if side.in_overpass or max_m < min_m or not town.sample_bool(0.002 * side.length_m * style.crossing_probability):
        return
    near_m = town.sample_uniform(min_m, max_m)
    far_m = near_m + style.crossing_width_m * town.sample_uniform(0.8, 1.3)
    skew_m = town.rng.normal(0, 0.08) * side.section.width_m * town.sample_bool(0.4)
    edges_m = np.array([near_m, far_m])
    polygon = build_polygon(side.get_kerb_points(edges_m + skew_m), side.get_left_kerb_points(edges_m[::-1] - skew_m))
    _add_crossing(side, polygon, near_m, side.section.raised_median_width_m > _MIN_REFUGE_WIDTH_M, town)
    span = (near_m - abs(skew_m), far_m + abs(skew_m))
    side.reserved_spans.append(span)
    side.opposite.reserved_spans.append(side.mirror_span(span))
    if not town.sample_bool(style.through_crossing_probability):
        margin_m = abs(skew_m) + max(town.sample_uniform(-1.0, 3.0), 0.0)
        gap = (near_m - margin_m, far_m + margin_m)
        side.marking_gaps.append(gap)
        side.opposite.marking_gaps.append(side.mirror_span(gap))
        if not side.section.raised_median_width_m:
            side.center_gaps.append(gap)


def _add_crossing(
    side: RoadSide, polygon: shapely.Geometry, station_m: float, has_refuge: bool, town: TownState
) -> None:
    """Add a crossing that starts at ``station_m``, randomly split in two by its refuge island."""
    if has_refuge and town.sample_bool(town.style.split_crossing_probability):
        right, left = side.get_median_edges(station_m + np.array([-12.0, 0.0, 4.0, 16.0]))
        polygon = polygon.difference(build_polygon(right, left[::-1]))
    town.crossings.extend(shapely.get_parts(polygon))


def extract_crossing_rings_m(town: TownState) -> list[Floats]:
    """Return the crossings' closed (N, 2) rings. If the style merges crossings, a hole in a union is a ring too."""
    polygons = shapely.get_parts(town.crossings)
    if town.style.merges_crossings:
        polygons = shapely.get_parts(shapely.union_all(polygons))
    rings = shapely.get_rings(shapely.simplify(polygons, 0.02))
    return [shapely.get_coordinates(ring) for ring in rings[shapely.area(shapely.polygons(rings)) > _MIN_AREA_M2]]
