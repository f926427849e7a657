from itertools import pairwise

import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from laneweave.model import BOUNDARY, CROSSING, DIVIDER
from laneweave.runtime.errors import InputError
from laneweave.simulation.town import generate_town
from laneweave.simulation.town.curves import Axis, Ray, connect_rays

seeds = st.integers(0, 2**64)
sizes_m = st.floats(100, 400)


def get_lines_m(world, category):
    return [element.points for element in world.truth.elements if element.category == category]


def concatenate_points(world):
    return np.concatenate([e.points for e in world.truth.elements] + [lane.centerline_m for lane in world.lanes])


def build_road_surface(world):
    """With the road on their right, clockwise rings enclose road and counterclockwise rings enclose an island."""
    surface = shapely.Polygon()
    for polygon in sorted(map(shapely.Polygon, get_lines_m(world, BOUNDARY)), key=shapely.area, reverse=True):
        surface = surface.difference(polygon) if polygon.exterior.is_ccw else surface.union(polygon)
    shapely.prepare(surface)
    return surface


def compute_total_turn_rad(points_m):
    steps_m = np.diff(points_m[:, :2], axis=0)
    return np.diff(np.unwrap(np.arctan2(steps_m[:, 1], steps_m[:, 0]))).sum()


@pytest.fixture(scope="module")
def towns():
    return [generate_town(seed, overpass=False, left_hand_traffic=False) for seed in range(20)]


def test_generate_town_is_determined_by_seed():
    first, repeated, other = (concatenate_points(generate_town(seed)) for seed in (3, 3, 4))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


@given(seeds, sizes_m, st.booleans())
def test_generate_town_returns_valid_elements(seed, size_m, overpass):
    world = generate_town(seed, size_m=size_m, overpass=overpass)
    points_m = concatenate_points(world)
    assert np.isfinite(points_m).all()
    assert points_m.shape[1] == (3 if overpass else 2)
    for element in world.truth.elements:
        if element.category == DIVIDER:
            assert element.attributes["mark"] in ("dashed", "solid", "double_solid")
            assert element.attributes["color"] in ("white", "yellow")
            assert element.length_m > 1
        else:
            assert np.array_equal(element.points[0], element.points[-1])


@given(seeds, sizes_m, st.booleans())
def test_lanes_and_dividers_lie_on_the_right_of_boundaries(seed, size_m, left_hand_traffic):
    world = generate_town(seed, size_m=size_m, overpass=False, left_hand_traffic=left_hand_traffic)
    lines_m = get_lines_m(world, DIVIDER) + [lane.centerline_m for lane in world.lanes]
    assert shapely.covers(build_road_surface(world), list(map(shapely.LineString, lines_m))).all()


@given(seeds, sizes_m, st.booleans())
def test_lane_successors_are_continuous_and_neighbors_are_adjacent(seed, size_m, overpass):
    lanes = generate_town(seed, size_m=size_m, overpass=overpass).lanes
    for index, lane in enumerate(lanes):
        for other in lane.successors:
            assert np.linalg.norm(lanes[other].centerline_m[0] - lane.centerline_m[-1]) < 0.05
        for other in lane.neighbours:
            assert index in lanes[other].neighbours
            assert 2.5 < np.linalg.norm(lanes[other].centerline_m[0] - lane.centerline_m[0]) < 5


@given(seeds)
def test_left_hand_traffic_mirrors_lanes(seed):
    left, right = (generate_town(seed, size_m=150, overpass=False, left_hand_traffic=flag) for flag in (True, False))
    for mirrored, lane in zip(left.lanes, right.lanes, strict=True):
        assert np.array_equal(mirrored.centerline_m * (1, -1), lane.centerline_m)


def test_right_hand_traffic_has_center_line_on_the_left(towns):
    intersections = []
    for town in towns:
        yellow = shapely.MultiLineString([e.points for e in town.truth.elements if "yellow" in e.attributes.values()])
        for lane in town.lanes:
            if not lane.in_junction and len(lane.centerline_m) > 30:
                point, next_point = lane.centerline_m[15:17]
                left = (next_point - point)[::-1] * (-1, 1)
                rays = [shapely.LineString([point, point + offset_m * left]) for offset_m in (2.5, -2.5)]
                intersections.append(yellow.intersects(rays))
    left_count, right_count = np.sum(intersections, axis=0)
    assert left_count > 50
    assert right_count == 0


@given(seeds, sizes_m)
def test_overpass_clears_lower_street_with_drivable_slopes(seed, size_m):
    world = generate_town(seed, size_m=size_m, overpass=True)
    lanes_m = [lane.centerline_m for lane in world.lanes if not lane.in_junction]
    upper = shapely.MultiLineString([lane_m[lane_m[:, 2] > 4.5, :2] for lane_m in lanes_m if lane_m[:, 2].max() > 4.5])
    assert upper.crosses(shapely.MultiLineString([lane_m[:, :2] for lane_m in lanes_m if not lane_m[:, 2].any()]))
    assert max(ring_m[:, 2].max() for ring_m in get_lines_m(world, BOUNDARY)) > 4.5
    for points_m in lanes_m + get_lines_m(world, BOUNDARY):
        steps_m = np.diff(points_m, axis=0)
        assert (np.abs(steps_m[:, 2]) <= 0.25 * np.hypot(*steps_m[:, :2].T) + 0.02).all()


def test_most_lanes_are_strongly_connected(towns):
    fractions = []
    for town in towns:
        edges = [(k, other) for k, lane in enumerate(town.lanes) for other in (*lane.successors, *lane.neighbours)]
        graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(len(town.lanes),) * 2)
        _, labels = connected_components(graph, connection="strong")
        fractions.append(np.bincount(labels).max() / len(town.lanes))
    assert np.median(fractions) > 0.5


def test_towns_contain_roundabout_median_and_slip_lane_islands(towns):
    polygons = [shapely.Polygon(ring_m) for town in towns for ring_m in get_lines_m(town, BOUNDARY)]
    islands = [polygon for polygon in polygons if polygon.exterior.is_ccw and polygon.area < 700]
    circularities = np.array([4 * np.pi * island.area / island.length**2 for island in islands])
    assert (circularities > 0.98).any()
    assert (circularities < 0.15).any()
    assert any(island.area > 20 and len(island.simplify(1.5).exterior.coords) == 4 for island in islands)


def test_towns_contain_overlapping_and_merged_crossings(towns):
    crossings_by_town = [[shapely.Polygon(ring_m) for ring_m in get_lines_m(town, CROSSING)] for town in towns]
    assert any(first.overlaps(second) for crossings in crossings_by_town for first, second in pairwise(crossings))
    assert any(len(crossing.exterior.coords) > 9 for crossings in crossings_by_town for crossing in crossings)


def test_towns_contain_curved_dividers(towns):
    assert any(abs(compute_total_turn_rad(line_m)) > 1 for town in towns for line_m in get_lines_m(town, DIVIDER))


def test_towns_contain_three_parallel_lanes(towns):
    assert any(len(lane.neighbours) == 2 for town in towns for lane in town.lanes)


@pytest.mark.parametrize("size_m", [300, 900])
def test_generate_town_extent_follows_size(size_m):
    extent_m = np.ptp(concatenate_points(generate_town(1, size_m=size_m, overpass=False)), axis=0)
    assert 0.7 * size_m < extent_m.min() <= extent_m.max() < 1.8 * size_m


@pytest.mark.parametrize("size_m", [0, -5, 99, 5001, np.nan, np.inf, "big"])
def test_generate_town_rejects_invalid_size(size_m):
    with pytest.raises(InputError, match=f"size_m must be from 100 to 5000 m, got {size_m!r}"):
        generate_town(0, size_m=size_m)


@pytest.mark.parametrize("seed", [-1, 1.5, None])
def test_generate_town_rejects_invalid_seed(seed):
    with pytest.raises(InputError, match=f"seed .* must be a non-negative integer, got {seed}"):
        generate_town(seed)


def test_connect_rays_approximates_quarter_circle_at_right_angle():
    assert np.abs(connect_rays(Ray(10, 1j), Ray(10j, -1))) == pytest.approx(10, abs=0.01)


def test_axis_offsets_to_the_right_and_extrapolates():
    axis = Axis(np.array([0, 20 + 0j]))
    assert axis.get_points(np.array([-5.0, 7.5, 30.0]), 2.0) == pytest.approx([-5 - 2j, 7.5 - 2j, 30 - 2j])
    assert axis.project_points(np.array([7.3 + 4j, -3 + 0j])) == pytest.approx([7.3, -3])
