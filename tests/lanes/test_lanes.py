from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings, strategies as st
from lanes.roads import (
    EAST,
    LEFT_TURN,
    STRAIGHT_ON,
    build_avenue,
    build_intersection,
    build_lanes,
    build_line,
    build_trajectory,
    find_lane_at,
    is_eastbound,
    is_reachable,
)

import laneweave as lw
from laneweave.georeferencing.maps import transform_map
from laneweave.model.pose import build_planar_poses


def test_add_lanes_builds_lanes_between_lines_and_marks_undriven_as_inferred():
    map_ = build_lanes(build_avenue(), EAST)
    lanes = [map_.lanes[find_lane_at(map_, 50, y_m)] for y_m in (5.25, 1.75, -1.75, -5.25)]
    assert [(lane.drives, lane.inferred) for lane in lanes] == [(0, True), (0, True), (1, False), (0, True)]
    assert is_eastbound(map_, 5.25, 1.75, -1.75, -5.25) == [False, False, True, True]
    assert (lanes[3].left.kind, lanes[3].right.kind) == ("divider", "boundary")
    assert lanes[3].right.points_m[:, 1] == pytest.approx(-7, abs=0.01)
    assert map_.lanes[lanes[2].right.beyond] is lanes[3]
    assert lanes[2].left.beyond is None


@pytest.mark.parametrize("edge_m", [6.9, 7.2])
def test_edge_line_on_kerb_creates_no_lane_beyond_it(edge_m):
    map_ = build_lanes([*build_avenue(), build_line("divider", edge_m)], EAST)
    assert 5 < max(lane.centerline_m[:, 1].max() for lane in map_.lanes) < 7


def test_left_hand_traffic_reverses_inferred_directions():
    assert is_eastbound(build_lanes(build_avenue(), build_trajectory((5, 1.75), (95, 1.75))), 5.25, -1.75, -5.25) == [
        True,
        False,
        False,
    ]


def test_white_dashed_centre_line_allows_no_change_into_oncoming_lane():
    map_ = build_lanes(
        [
            build_line("boundary", 3.5),
            build_line("divider", 0, mark="dashed", color="white"),
            build_line("boundary", -3.5),
        ],
        EAST,
        build_trajectory((95, 1.75), (5, 1.75)),
    )
    assert is_eastbound(map_, 1.75, -1.75) == [False, True]
    assert not any(lane.neighbours for lane in map_.lanes)


@pytest.mark.parametrize("mark", [None, "solid", "double_solid", "solid_dashed", "dashed"])
def test_only_dashed_mark_allows_lane_change(mark):
    changing = build_trajectory((5, -1.75), (40, -1.75), (60, -5.25), (95, -5.25))
    # Drives that end or begin halfway through the move must not create a link across either.
    halves = [lw.Trajectory(changing.site_from_ego[rows]) for rows in (slice(25), slice(21, None))]
    swerving = build_trajectory((5, -1.75), (70, -1.75), (75, -5.25), (95, -5.25), step_m=1)
    map_ = build_lanes(build_avenue(**({"mark": mark} if mark else {})), EAST, changing, swerving, *halves)
    assert not is_reachable(map_, (10, -1.75), (90, -5.25))
    assert bool(map_.lanes[find_lane_at(map_, 50, -1.75)].neighbours) == (mark == "dashed")


def test_lane_change_permission_ends_with_dashed_mark():
    elements = [
        *build_avenue()[:3],
        build_line("divider", -3.5, (0, 60), mark="dashed"),
        build_line("divider", -3.5, (60, 100), mark="solid"),
    ]
    map_ = build_lanes([*elements, build_avenue()[4]], EAST)
    assert [bool(map_.lanes[find_lane_at(map_, x_m, -1.75)].neighbours) for x_m in (30, 63, 90)] == [True, False, False]
    assert is_reachable(map_, (10, -1.75), (90, -1.75))


def test_junction_has_only_driven_links_without_guess_links():
    map_ = build_lanes(build_intersection(), STRAIGHT_ON, LEFT_TURN, LEFT_TURN, guess_links=False)
    assert is_reachable(map_, (-50, -1.75), (50, -1.75))
    assert is_reachable(map_, (-50, -1.75), (1.75, 50))
    assert sorted((lane.turn, lane.drives) for lane in map_.lanes if lane.in_junction) == [("left", 2), ("straight", 1)]
    assert not is_reachable(map_, (-50, -5.25), (50, -5.25))


def test_gap_in_divider_does_not_split_undriven_lane():
    elements = [
        build_line("boundary", 4),
        build_line("boundary", -4),
        build_line("divider", 0, (0, 40)),
        build_line("divider", 0, (55, 100)),
    ]
    assert is_reachable(build_lanes(elements, build_trajectory((5, -2), (95, -2))), (90, 2), (10, 2))


def test_unmarked_street_gets_two_lanes_and_adjacent_block_none():
    map_ = build_lanes([build_line("boundary", y_m) for y_m in (-3.5, 3.5, 12)], EAST)
    assert is_eastbound(map_, -1.75, 1.6) == [True, False]
    assert max(lane.centerline_m[:, 1].max() for lane in map_.lanes) < 3


def test_alley_driven_in_both_directions_gets_both_lanes():
    map_ = build_lanes(
        [build_line("boundary", 2), build_line("boundary", -2)],
        build_trajectory((5, 0), (95, 0)),
        build_trajectory((95, 0), (5, 0)),
    )
    assert {np.sign(np.diff(lane.centerline_m[:, 0]).sum()) for lane in map_.lanes if lane.drives} == {-1, 1}


def test_single_wrong_way_drive_creates_no_lane():
    map_ = build_lanes(build_avenue(), *[EAST] * 6, build_trajectory((80, -1.75), (20, -1.75)))
    assert not any(lane.drives and lane.centerline_m[0, 0] > lane.centerline_m[-1, 0] for lane in map_.lanes)


def test_reversing_standing_and_jumping_create_no_lanes():
    backwards = EAST.site_from_ego[::-1]
    parked = EAST.site_from_ego[[3] * 9]
    assert not build_lanes(
        [], lw.Trajectory(backwards), lw.Trajectory(parked), build_trajectory((0, 0), (900, 0), step_m=100)
    ).lanes


def test_shuffled_poses_are_sorted_by_timestamp():
    order = np.random.default_rng(0).permutation(len(EAST.site_from_ego))
    assert is_reachable(build_lanes([], lw.Trajectory(EAST.site_from_ego[order], order)), (6, -1.75), (94, -1.75))


def test_ring_road_forms_cycle():
    def build_circle(radius_m, laps=1.0):
        angles = np.linspace(0, 2 * np.pi * laps, 200)
        return radius_m * np.column_stack((np.cos(angles), np.sin(angles)))

    map_ = build_lanes(
        [lw.MapElement("boundary", build_circle(radius_m)) for radius_m in (28, 32)],
        build_trajectory(*build_circle(30, 1.6)),
    )
    assert is_reachable(map_, (0, 30), (0, -30))
    assert is_reachable(map_, (0, -30), (0, 30))


def test_overpass_is_separate_from_road_below():
    def build_road_at(z_m):
        return [replace(element, points=np.column_stack((element.points, [z_m, z_m]))) for element in build_avenue()]

    map_ = build_lanes(
        build_road_at(0) + build_road_at(6),
        build_trajectory((5, -1.75, 0.3), (95, -1.75, 0.3)),
        build_trajectory((95, -1.75, 6.3), (5, -1.75, 6.3)),
    )
    driven = {
        (lane.centerline_m[0, 2], np.sign(np.diff(lane.centerline_m[:, 0]).sum())) for lane in map_.lanes if lane.drives
    }
    assert driven == {(0, 1), (6, -1)}


def test_drive_of_another_site_is_rejected():
    other = lw.Drive("far", EAST.site_from_ego, lw.Lines.from_elements([], []), site="there")
    with pytest.raises(lw.InputError, match="'far' has the site 'there', expected the map's site 'here'"):
        lw.add_lanes(lw.Map(build_avenue(), "here"), other)


@settings(max_examples=4)
@given(st.floats(-3.1, 3.1), st.floats(-5e6, 5e6), st.randoms(use_true_random=False))
def test_routes_are_invariant_to_frame_and_line_order_and_direction(yaw_rad, shift_m, random):
    site_from_local = build_planar_poses(shift_m, -shift_m, yaw_rad)
    elements = [replace(element, points=element.points[:: random.choice((1, -1))]) for element in build_intersection()]
    random.shuffle(elements)
    transformed_map = transform_map(
        lw.Map(elements), lambda points_m: points_m @ site_from_local[:2, :2].T + site_from_local[:2, 3]
    )
    map_ = lw.add_lanes(
        transformed_map,
        (lw.Trajectory(site_from_local @ trajectory.site_from_ego) for trajectory in (STRAIGHT_ON, LEFT_TURN)),
    )
    map_ = transform_map(map_, lambda points_m: (points_m - site_from_local[:2, 3]) @ site_from_local[:2, :2])
    assert [is_reachable(map_, (-50, -1.75), end_m) for end_m in ((50, -1.75), (1.75, 50), (-50, 1.75))] == [
        True,
        True,
        False,
    ]


@settings(max_examples=2)
@given(st.integers(0, 1000))
def test_simulated_town_lanes_are_valid_and_share_corners_and_sides(seed):
    simulation = lw.simulate(lw.generate_town(seed, size_m=200), drives=6, seed=seed)
    lanes = lw.add_lanes(lw.merge(simulation.drives), simulation.drives).lanes
    assert any(lane.successors for lane in lanes)
    for index, lane in enumerate(lanes):
        assert shapely.Polygon([*lane.left.points_m, *lane.right.points_m[::-1]]).is_valid
        for successor in map(lanes.__getitem__, lane.successors):
            assert (successor.left.points_m[0] == lane.left.points_m[-1]).all()
            assert (successor.right.points_m[0] == lane.right.points_m[-1]).all()
        if lane.right.beyond is not None:
            assert lanes[lane.right.beyond].left.beyond == index
            assert np.array_equal(lanes[lane.right.beyond].left.points_m, lane.right.points_m)
        if lane.left.opposite is not None:
            assert np.array_equal(lanes[lane.left.opposite].left.points_m[::-1], lane.left.points_m)
        assert (lane.junction_id is not None) == lane.in_junction
