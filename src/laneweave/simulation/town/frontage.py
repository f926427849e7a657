"""Features along a kerb between junctions: driveways, side streets, car parks, bays and service roads."""

import cmath

import numpy as np
import shapely

from laneweave.geometry.complex_plane import to_xy
from laneweave.simulation.town.curves import Axis, Ray, build_polygon, compute_smoothstep, connect_rays
from laneweave.simulation.town.roads import Bypass, Marking, RoadSide, Span, TownState

# A driveway's surface extends this far into the street, so that rounding errors cannot leave a gap along the kerb.
_OVERLAP_M = 1.5
_CLEARANCE_M = 1.5


class OccupancyIndex:
    """A spatial index of the street surfaces and of the plots reserved beside them."""

    _CELL_M = 60.0

    def __init__(self, surfaces: list[shapely.Geometry]) -> None:
        self._surface_tree = shapely.STRtree(surfaces)
        self._plots: dict[tuple[int, int], list[shapely.Geometry]] = {}

    def try_reserve(self, *corners: complex) -> bool:
        """Reserve a polygon unless it intersects a street or another plot, and return whether it was reserved."""
        plot = build_polygon(corners)
        west, south, east, north = (int(bound_m // self._CELL_M) for bound_m in plot.bounds)
        cells = [self._plots.setdefault((i, j), []) for i in range(west, east + 1) for j in range(south, north + 1)]
        intersects_street = len(self._surface_tree.query(plot, "intersects")) > 0
        if intersects_street or any(plot.intersects(other) for cell in cells for other in cell):
            return False
        for cell in cells:
            cell.append(plot)
        return True


def add_frontage(side: RoadSide, occupancy: OccupancyIndex, town: TownState) -> None:
    """Add features to one kerb at exponentially distributed intervals."""
    if side.in_overpass:
        return
    station_m = side.frontage_start_m
    end_m = side.length_m - side.opposite.frontage_start_m - 1.0
    if side.pocket and side.pocket.offset_sign > 0:
        side.reserved_spans.append((side.pocket.start_m, side.pocket.start_m + side.pocket.taper_m))
    while True:
        station_m += 1.0 + town.rng.exponential(town.style.frontage_spacing_m * (1.3 if side.section.is_main else 0.9))
        if station_m > end_m - 6:
            return
        limit_m = min([end_m, *(start_m for start_m, stop_m in side.reserved_spans if stop_m > station_m)])
        max_length_m = limit_m - station_m
        if town.sample_bool(town.style.bay_probability):
            station_m += _add_bay(side, station_m, max_length_m, town)
        elif max_length_m > 32 and side.lane_count and town.sample_bool(0.2):
            station_m += _add_service_road(side, station_m, max_length_m, occupancy, town)
        else:
            station_m += _add_driveway(side, station_m, max_length_m, occupancy, town)


def _add_bay(side: RoadSide, start_m: float, max_length_m: float, town: TownState) -> float:
    """Add a bus or parking bay, or a build-out into a parking lane. Return the length of kerb used."""
    length_m = min(town.sample_uniform(7, 45), max_length_m)
    if length_m < 6:
        return 0.0
    entry_taper_m = town.sample_uniform(0.6, 3.0) if town.sample_bool(0.5) else town.sample_uniform(4, 14)
    entry_taper_m = min(entry_taper_m, length_m / 2.5)
    exit_taper_m = entry_taper_m * town.sample_uniform(0.6, 1.3)
    profile = compute_smoothstep(side.axis.stations_m, start_m, entry_taper_m)
    profile -= compute_smoothstep(side.axis.stations_m, start_m + length_m - exit_taper_m, exit_taper_m)
    if side.shoulder_width_m > 1.5 and town.sample_bool(0.7):
        free_widths_m = side.kerb_offsets_m - side.outer_offset_m - side.bike_lane_width_m - 0.2
        side.kerb_offsets_m -= profile * np.clip(free_widths_m, 0.0, side.shoulder_width_m)
    else:
        depth_m = town.sample_uniform(0.7, 3.2) if town.sample_bool(0.9) else town.sample_uniform(4.0, 5.5)
        side.kerb_offsets_m += profile * depth_m
    return length_m


def _add_driveway(
    side: RoadSide, start_m: float, max_length_m: float, occupancy: OccupancyIndex, town: TownState
) -> float:
    """Add a driveway or a dead-end side street. Return the length of kerb used."""
    style = town.style
    is_street = town.sample_bool(0.25)
    if is_street:
        width_m = town.sample_uniform(6.0, 13.0)
        depth_m = town.sample_uniform(14, 32)
        flare_m = style.corner_radius_m * town.sample_uniform(0.3, 1.1)
    else:
        width_m = 3.0 + town.rng.gamma(2.0, 1.8)
        depth_m = style.driveway_depth_m * town.sample_uniform(0.4, 1.6)
        flare_m = style.corner_radius_m * town.sample_uniform(0.2, 0.9) ** 2
    near_flare_m, far_flare_m = (min(flare_m * town.sample_uniform(0.6, 1.4), 0.8 * depth_m) for _ in range(2))
    length_m = near_flare_m + width_m + far_flare_m
    if length_m > max_length_m:
        return 0.0
    near, far = side.get_kerb_points(start_m + near_flare_m + np.array([0.0, width_m]))
    skew_rad = town.sample_uniform(-0.6, 0.6) if town.sample_bool(0.2) else town.sample_uniform(-0.06, 0.06)
    outward = -1j * (far - near) / abs(far - near) * cmath.exp(1j * skew_rad)
    margin = 1j * outward * _CLEARANCE_M
    front = 2.5 * outward
    back = outward * (depth_m + _CLEARANCE_M)
    if not occupancy.try_reserve(
        near + front - margin, near + back - margin, far + back + margin, far + front + margin
    ):
        return 0.0
    near_flare = connect_rays(side.get_kerb_ray(start_m), Ray(near + outward * near_flare_m, outward), 9)
    far_flare = connect_rays(Ray(far + outward * far_flare_m, -outward), side.get_kerb_ray(start_m + length_m), 9)
    near_back = near + outward * depth_m
    far_back = far + outward * depth_m * town.sample_uniform(0.95, 1.05)
    street_edge = side.get_kerb_points(start_m + np.array([1.0, 0.66, 0.33, 0.0]) * length_m, -_OVERLAP_M)
    town.surfaces.append(build_polygon(near_flare, [near_back, far_back], far_flare, street_edge))
    if is_street or width_m > 8:
        _add_driveway_details(near, far, outward, depth_m, max(near_flare_m, far_flare_m), town)
    if depth_m > 5 and town.sample_bool(0.15):
        _add_car_park(near_back, far_back, outward, occupancy, town)
    _add_marking_gaps(side, (start_m, start_m + length_m), town, is_street=is_street)
    return length_m


def _add_driveway_details(
    near: complex, far: complex, outward: complex, depth_m: float, flare_m: float, town: TownState
) -> None:
    """Randomly add a crossing, and a splitter island or markings, to the driveway between two kerb points."""
    style = town.style
    width_m = abs(far - near)
    start_m = flare_m * town.sample_uniform(0.5, 1.1)
    if depth_m > 9 and town.sample_bool(0.5 * style.crossing_probability):
        start_m = 0.5 * flare_m + town.sample_uniform(0.0, 1.5)
        front = outward * start_m
        back = outward * (start_m + style.crossing_width_m * town.sample_uniform(0.7, 1.1))
        margin = 1j * outward * 0.1 * flare_m
        town.crossings.append(build_polygon([near + front - margin, far + front + margin, far + back, near + back]))
        start_m = abs(back) + town.sample_uniform(0.0, 1.5)
    if depth_m < start_m + 3:
        return
    if width_m > 8.5 and town.sample_bool(0.35):
        radius_m = town.sample_uniform(0.3, (width_m - 6.5) / 2)
        end_m = depth_m + 2 if town.sample_bool(0.5) else town.sample_uniform(start_m + 2, depth_m)
        centerline = (near + far) / 2 + outward * np.array([min(start_m, 3.0) + radius_m, end_m + radius_m])
        town.islands.append(shapely.linestrings(to_xy(centerline)).buffer(radius_m, quad_segs=4))
    elif town.sample_bool(0.8 * style.center_line_probability):
        lane_count = max(2, int(width_m / 3.4))
        for index in range(1, lane_count):
            curve = near + (far - near) * index / lane_count + outward * np.array([start_m, 0.94 * depth_m])
            color = style.center_line_color if index == lane_count // 2 else "white"
            town.markings.append(Marking(curve, "solid", color))


def _add_car_park(near: complex, far: complex, outward: complex, occupancy: OccupancyIndex, town: TownState) -> None:
    """Add a yard or a cross aisle at the back of a driveway."""
    tangent = 1j * outward
    depth = outward * town.sample_uniform(5.5, 20)
    left = near - tangent * town.sample_uniform(0, 15)
    right = far + tangent * town.sample_uniform(0, 15)
    margin = outward * (_CLEARANCE_M + 2.0)
    if occupancy.try_reserve(left + margin, left + depth + margin, right + depth + margin, right + margin):
        yard = build_polygon([left - 1.7 * outward, left + depth, right + depth, right - 1.7 * outward])
        corner_radius_m = town.sample_uniform(0.1, 2.0)
        town.surfaces.append(yard.buffer(-corner_radius_m).buffer(corner_radius_m, quad_segs=4))


def _add_service_road(
    side: RoadSide, start_m: float, max_length_m: float, occupancy: OccupancyIndex, town: TownState
) -> float:
    """Add a lane that forks off and merges again behind a long island. Return the length of kerb used."""
    length_m = min(town.sample_uniform(32, 85), max_length_m)
    width_m = town.sample_uniform(3.8, 6.5)
    depth_m = width_m + 1.0 + town.rng.exponential(2.0)
    taper_m = depth_m * town.sample_uniform(1.2, 3.5)
    if 2 * taper_m + 6 > length_m:
        return 0.0
    end_m = start_m + length_m
    plot_stations_m = np.linspace(start_m, end_m, 7)
    plot_front = side.get_kerb_points(plot_stations_m, _CLEARANCE_M)
    plot_back = side.get_kerb_points(plot_stations_m[::-1], depth_m + _CLEARANCE_M)
    if not occupancy.try_reserve(*plot_front, *plot_back):
        return 0.0
    stations_m = side.axis.get_stations_m(start_m, end_m)
    profile = compute_smoothstep(stations_m, start_m, taper_m)
    profile -= compute_smoothstep(stations_m, end_m - taper_m, taper_m)
    kerb = Axis(side.get_kerb_points(stations_m, depth_m * profile))
    centerline = kerb.get_points(kerb.stations_m, -width_m / 2)
    town.surfaces.append(shapely.linestrings(to_xy(centerline)).buffer(width_m / 2, cap_style="flat", quad_segs=3))
    trim = int(0.45 * taper_m)
    town.bypasses.append(Bypass(side, start_m - 3, side, end_m + 3, centerline[trim:-trim]))
    if town.sample_bool(0.6 * town.style.driveway_gap_probability):
        side.marking_gaps += [(start_m, start_m + taper_m), (end_m - taper_m, end_m)]
    return length_m


def _add_marking_gaps(side: RoadSide, span: Span, town: TownState, *, is_street: bool) -> None:
    """Randomly interrupt the markings at a driveway, which some maps treat as a small junction without markings."""
    if not town.sample_bool(town.style.driveway_gap_probability * (1.0 if is_street else 0.75)):
        return
    side.marking_gaps.append(span)
    if town.sample_bool((0.3 if side.section.is_main else 0.7) if side.section.raised_median_width_m else 0.85):
        side.center_gaps.append(span)
        side.opposite.marking_gaps.append(side.mirror_span(span))
