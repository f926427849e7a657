from collections import Counter
from itertools import product

import numpy as np
import pytest
import shapely
from lanes.roads import (
    EAST,
    STRAIGHT_ON,
    build_intersection,
    build_lanes,
    build_line,
    build_trajectory,
    find_lane_at,
    is_reachable,
)

import laneweave as lw


def build_arc(centre_m, radius_m, first_deg, last_deg):
    angles_rad = np.radians(np.linspace(first_deg, last_deg, 24))
    return (centre_m + radius_m * np.column_stack((np.cos(angles_rad), np.sin(angles_rad)))).tolist()


def rotate_points(points_m, quarter_turns):
    return np.array(points_m) @ np.linalg.matrix_power([[0, 1], [-1, 0]], quarter_turns)


def assert_no_lane_crosses_kerb(map_):
    kerbs = shapely.MultiLineString([element.points for element in map_.elements if element.category == "boundary"])
    assert min(kerbs.distance(shapely.LineString(lane.centerline_m)) for lane in map_.lanes) > 0.6


def test_junction_has_every_movement_and_says_which_was_driven():
    map_ = build_lanes(build_intersection(), STRAIGHT_ON)
    connectors = [lane for lane in map_.lanes if lane.in_junction]
    assert Counter(lane.turn for lane in connectors) == {"straight": 8, "left": 4, "right": 4}
    assert {lane.junction_id for lane in connectors} == {0}
    inner, outer = (map_.lanes[find_lane_at(map_, -30, y_m)] for y_m in (-1.75, -5.25))
    assert sorted(map_.lanes[index].turn for index in inner.successors) == ["left", "straight"]
    assert sorted(map_.lanes[index].turn for index in outer.successors) == ["right", "straight"]
    assert [map_.lanes[index].turn for index in inner.driven_successors] == ["straight"]
    assert outer.driven_successors == ()


@pytest.mark.parametrize("has_unbroken_centre_line", [False, True])
def test_side_road_of_which_only_kerbs_are_mapped_joins_main_road(has_unbroken_centre_line):
    elements = [
        build_line("boundary", 3.5),
        lw.MapElement("boundary", [[0, -3.5], *build_arc((41.5, -8.5), 5, 90, 0), [46.5, -11]]),
        lw.MapElement("boundary", [[53.5, -11], *build_arc((58.5, -8.5), 5, 180, 90), [100, -3.5]]),
        *(build_line("divider", 0, x_m) for x_m in ([(0, 100)] if has_unbroken_centre_line else [(0, 42), (58, 100)])),
    ]
    map_ = build_lanes(elements, EAST)
    turns = Counter(lane.turn for lane in map_.lanes if lane.in_junction)
    assert (turns["right"], turns["left"]) == (2, 0 if has_unbroken_centre_line else 2)
    assert is_reachable(map_, (10, -1.75), (90, -1.75))
    assert is_reachable(map_, (90, 1.75), (10, 1.75))
    assert_no_lane_crosses_kerb(map_)


def test_undriven_single_track_side_road_is_two_way():
    elements = [
        build_line("boundary", 3.5),
        lw.MapElement("boundary", [[0, -3.5], *build_arc((43, -8.5), 5, 90, 0), [48, -30]]),
        lw.MapElement("boundary", [[52, -30], *build_arc((57, -8.5), 5, 180, 90), [100, -3.5]]),
        *(build_line("divider", 0, x_m) for x_m in [(0, 42), (58, 100)]),
    ]
    map_ = build_lanes(elements, EAST)
    side_lanes = [lane for lane in map_.lanes if lane.centerline_m[:, 1].min() < -25]
    assert sorted(np.sign(lane.centerline_m[-1, 1] - lane.centerline_m[0, 1]) for lane in side_lanes) == [-1, 1]
    assert all(np.abs(lane.centerline_m[:, 0] - 50).max() < 0.2 and lane.confidence < 0.6 for lane in side_lanes)
    assert Counter(lane.turn for lane in map_.lanes if lane.in_junction) == {"straight": 2, "left": 2, "right": 2}
    assert not map_.dropped
    assert_no_lane_crosses_kerb(map_)


def test_turn_pocket_forks_from_through_lane():
    elements = [
        build_line("boundary", -3.5),
        lw.MapElement("boundary", [[0, 0], [40, 0], [55, 3.5], [100, 3.5]]),
        build_line("divider", 0, (58, 100), mark="solid"),
    ]
    map_ = build_lanes(elements, EAST, build_trajectory((70, 1.75), (95, 1.75)))
    assert is_reachable(map_, (10, -1.75), (90, 1.75))
    assert is_reachable(map_, (10, -1.75), (90, -1.75))
    assert_no_lane_crosses_kerb(map_)


def test_roundabout_connects_all_arms_anticlockwise():
    elements = [lw.MapElement("boundary", build_arc((0, 0), 8, 0, 360))]
    for turns in range(4):
        kerb_m = [[60, 3.5], *build_arc((18, 11.5), 8, 270, 225), *build_arc((11.5, 18), 8, 225, 180), [3.5, 60]]
        elements.append(lw.MapElement("boundary", rotate_points(kerb_m, turns)))
        elements.append(lw.MapElement("divider", rotate_points([[19, 0], [60, 0]], turns)))
    map_ = build_lanes(elements, build_trajectory((-58, -1.75), (-25, -1.75)))
    for entry_turns, exit_turns in product(range(4), repeat=2):
        assert is_reachable(map_, rotate_points((50, 1.75), entry_turns), rotate_points((50, -1.75), exit_turns))
    for lane in map_.lanes:
        positions_m = lane.centerline_m @ (1, 1j)
        assert (np.angle(positions_m[1:] / positions_m[:-1])[np.abs(positions_m[1:]) < 13] > 0).all()
    assert_no_lane_crosses_kerb(map_)
