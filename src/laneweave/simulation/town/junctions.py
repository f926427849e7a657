"""Junction geometry: corner kerbs, slip lanes, roundabouts and dead ends."""

import cmath
import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from laneweave.simulation.town.curves import (
    Axis,
    Curve,
    build_arc,
    build_polygon,
    connect_rays,
    connect_via_arc,
    intersect_rays,
)
from laneweave.simulation.town.network import Node
from laneweave.simulation.town.roads import Bypass, RoadSide, TownState

# Surfaces overlap, so that rounding errors cannot leave a gap between them.
_OVERLAP_M = 0.5
_MIN_STRAIGHT_ANGLE_RAD = math.radians(152)
# The fraction of a street's length that the junction at one end may occupy.
_MAX_LENGTH_FRACTION = 0.45


@dataclass(frozen=True, eq=False)
class Corner:
    """The kerb from the left of one arm, at its station ``start_m``, to the right of the next, at its ``end_m``."""

    curve: Curve
    start_m: float
    end_m: float
    is_straight: bool = False


@dataclass(eq=False)
class Junction:
    """The road sides that leave one node, counterclockwise. ``corners[k]`` follows ``arms[k]``."""

    arms: list[RoadSide]
    corners: list[Corner] = field(default_factory=list)
    roundabout_radius_m: float = 0.0
    """The radius of the circulating lane's centerline, or 0 if this is not a roundabout."""

    @property
    def center(self) -> complex:
        return complex(self.arms[0].axis.curve[0])

    @property
    def adjacent_arms(self) -> list[tuple[RoadSide, RoadSide]]:
        """Each arm paired with the next."""
        return list(zip(self.arms, self.arms[1:] + self.arms[:1], strict=True))


def build_junctions(sides: list[RoadSide], town: TownState) -> list[Junction]:
    """Add every junction's surface to ``town``, and set the sides' start stations. Dead ends are not returned."""
    arms_by_node: dict[Node, list[RoadSide]] = defaultdict(list)
    for side in sides:
        arms_by_node[side.node].append(side)
    junctions = []
    for arms in arms_by_node.values():
        if len(arms) == 1:
            _add_dead_end(arms[0], town)
            continue
        junction = Junction(sorted(arms, key=lambda arm: cmath.phase(arm.axis.get_ray(5.0).heading)))
        if len(arms) > 2 and town.sample_bool(town.style.roundabout_probability):
            _try_add_roundabout(junction, town)
        if not junction.corners:
            radius_m = town.style.corner_radius_m * town.sample_uniform(0.7, 1.3)
            junction.corners = [_sample_corner(*pair, radius_m, len(arms) > 2, town) for pair in junction.adjacent_arms]
        _add_junction_surface(junction, town)
        junctions.append(junction)
    return junctions


def _add_dead_end(side: RoadSide, town: TownState) -> None:
    """Mark a side as starting at a dead end, and randomly add a turning circle."""
    side.marking_start_m = side.median_start_m = town.sample_uniform(0.0, 8.0)
    side.frontage_start_m = 3.0
    side.is_dead_end = True
    if not side.section.is_main and not side.in_overpass and town.sample_bool(0.4):
        radius_m = side.section.width_m / 2 + town.sample_uniform(1.5, 5.0)
        town.surfaces.append(build_polygon(build_arc(side.axis.get_points(radius_m / 2), radius_m, 0.0, math.tau)[:-1]))
        side.marking_start_m = side.median_start_m = side.frontage_start_m = 1.6 * radius_m


def _compute_angle_rad(first: RoadSide, second: RoadSide) -> float:
    """Return the counterclockwise angle from one arm to another."""
    return cmath.phase(second.axis.get_ray(5.0).heading / first.axis.get_ray(5.0).heading) % math.tau


def _intersect_kerbs(first: RoadSide, second: RoadSide) -> tuple[float, float]:
    """Return the station on each arm at which their kerbs would meet in a sharp corner."""
    first_m = second_m = 8.0
    for _ in range(2):  # Newton's method, since streets are curved.
        first_ray = first.get_left_kerb_ray(first_m).reverse_heading()
        first_step_m, second_step_m = intersect_rays(first_ray, second.get_kerb_ray(second_m))
        first_m = min(max(first_m + first_step_m, -20.0), _MAX_LENGTH_FRACTION * first.length_m)
        second_m = min(max(second_m + second_step_m, -20.0), _MAX_LENGTH_FRACTION * second.length_m)
    return first_m, second_m


def _build_corner(
    first: RoadSide, first_m: float, second: RoadSide, second_m: float, is_straight: bool = False
) -> Corner:
    first_m = min(max(first_m, 1.0), _MAX_LENGTH_FRACTION * first.length_m)
    second_m = min(max(second_m, 1.0), _MAX_LENGTH_FRACTION * second.length_m)
    curve = connect_rays(first.get_left_kerb_ray(first_m), second.get_kerb_ray(second_m))
    return Corner(curve, first_m, second_m, is_straight)


def _sample_corner(
    first: RoadSide, second: RoadSide, radius_m: float, allow_slip_lane: bool, town: TownState
) -> Corner:
    angle_rad = _compute_angle_rad(first, second)
    if angle_rad > _MIN_STRAIGHT_ANGLE_RAD:
        station_m = town.sample_uniform(3, 10) + 0.3 * first.section.width_m * (angle_rad > 1.2 * math.pi)
        return _build_corner(first, station_m, second, station_m, is_straight=True)
    first_m, second_m = _intersect_kerbs(first, second)
    main_count = first.section.is_main + second.section.is_main
    slip_lane_probability = town.style.slip_lane_probability * (0.05, 0.35, 1.0)[main_count]
    try_slip_lane = allow_slip_lane and 0.9 < angle_rad < 1.95 and town.sample_bool(slip_lane_probability)
    if try_slip_lane and _try_add_slip_lane(first, first_m, second, second_m, town):
        radius_m = town.sample_uniform(0.5, 3.0)
    # The tangent length is capped, so that an acute corner gets a small nose instead of a long fillet.
    tangent_m = radius_m * town.sample_uniform(0.6, 1.4) * min(1 / math.tan(angle_rad / 2), 1.3)
    asymmetry = town.sample_uniform(0.8, 1.25)
    return _build_corner(first, first_m + tangent_m * asymmetry, second, second_m + tangent_m / asymmetry)


def _try_add_slip_lane(first: RoadSide, first_m: float, second: RoadSide, second_m: float, town: TownState) -> bool:
    """Add a slip lane behind a triangular island if it fits, and return whether it did.

    ``first_m`` and ``second_m`` are the stations at which the arms' kerbs intersect.
    """
    style = town.style
    incoming = first.opposite
    available_m = min(0.55 * first.length_m - first_m, 0.55 * second.length_m - second_m) - 5
    tangent_m = min(town.sample_uniform(22, 42), available_m / 1.3)
    width_m = town.sample_uniform(4.0, 5.8)
    half_angle_rad = _compute_angle_rad(first, second) / 2
    # An obtuse corner needs longer tangents to leave an island.
    tangent_m = max(tangent_m, (width_m + 3.0) * math.cos(half_angle_rad) / (1 - math.sin(half_angle_rad)))
    first_m += tangent_m * town.sample_uniform(0.9, 1.3)
    second_m += tangent_m * town.sample_uniform(0.8, 1.1)
    if not (incoming.lane_count and second.lane_count) or first.in_overpass or second.in_overpass:
        return False
    for arm, station_m in ((first, first_m), (second, second_m)):
        if station_m > 0.55 * arm.length_m - 5 or arm.length_m - station_m < arm.opposite.frontage_start_m:
            return False
    kerb = Axis(connect_rays(first.get_left_kerb_ray(first_m), second.get_kerb_ray(second_m), point_count=40))
    town.surfaces.append(build_polygon(kerb.curve, kerb.get_points(kerb.stations_m[::-1], -width_m)))
    first.frontage_start_m = max(first.frontage_start_m, first_m)
    second.frontage_start_m = max(second.frontage_start_m, second_m)
    centerline = kerb.get_points(kerb.get_stations_m(0.25 * kerb.length_m, 0.75 * kerb.length_m), -width_m / 2)
    fork_m = first.length_m - first_m - 4
    town.bypasses.append(Bypass(incoming, fork_m, second, second_m + 4, centerline))
    if town.sample_bool(0.4 + 0.6 * style.crossing_probability):
        stations_m = kerb.length_m * town.sample_uniform(0.42, 0.52) + np.array([0, 1, 1, 0]) * style.crossing_width_m
        town.crossings.append(build_polygon(kerb.get_points(stations_m, np.array([0, 0, -width_m, -width_m]))))
    if town.sample_bool(style.driveway_gap_probability):
        incoming.marking_gaps.append((fork_m + 4, fork_m + 4 + 0.45 * tangent_m))
        second.marking_gaps.append((second_m - 0.45 * tangent_m, second_m))
    return True


def _try_add_roundabout(junction: Junction, town: TownState) -> None:
    """Set a roundabout's corners and add its island, if the arms are long enough and far enough apart."""
    half_width_m = max(max(arm.kerb_offsets_m[0], arm.opposite.kerb_offsets_m[-1]) for arm in junction.arms)
    radius_m = max(town.sample_uniform(11, 22), 1.75 * half_width_m)
    station_m = radius_m + town.sample_uniform(3, 8)
    if any(station_m > _MAX_LENGTH_FRACTION * arm.length_m or arm.in_overpass for arm in junction.arms):
        return
    center = junction.center
    corners = []
    for first, second in junction.adjacent_arms:
        start_rad = cmath.phase(first.get_left_kerb_points(0.85 * radius_m) - center)
        sweep_rad = (cmath.phase(second.get_kerb_points(0.85 * radius_m) - center) - start_rad + 1.0) % math.tau - 1.0
        if sweep_rad < 0.1:
            return
        start = first.get_left_kerb_ray(station_m)
        curve = connect_via_arc(start, second.get_kerb_ray(station_m), center, radius_m, start_rad, sweep_rad, 0.3)
        corners.append(Corner(curve, station_m, station_m))
    road_width_m = min(town.sample_uniform(6.0, 11.0), radius_m - 2.5)
    junction.corners = corners
    junction.roundabout_radius_m = radius_m - road_width_m / 2
    town.islands.append(build_polygon(build_arc(center, radius_m - road_width_m, 0.0, math.tau)[:-1]))


def _add_junction_surface(junction: Junction, town: TownState) -> None:
    for index, arm in enumerate(junction.arms):
        arm.surface_start_m = max(junction.corners[index].start_m, junction.corners[index - 1].end_m)
        arm.marking_start_m = arm.median_start_m = arm.surface_start_m
        arm.frontage_start_m = max(arm.frontage_start_m, arm.surface_start_m)
    ring = []
    for (first, second), corner in zip(junction.adjacent_arms, junction.corners, strict=True):
        inbound_m = first.axis.get_stations_m(corner.start_m, first.surface_start_m + _OVERLAP_M)[:0:-1]
        outbound_m = second.axis.get_stations_m(corner.end_m, second.surface_start_m + _OVERLAP_M)[1:]
        ring += [first.get_left_kerb_points(inbound_m), corner.curve, second.get_kerb_points(outbound_m)]
    town.surfaces.append(build_polygon(*ring))
