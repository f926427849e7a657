from dataclasses import replace

import numpy as np
import pytest
from lanes.roads import EAST, build_avenue, build_lanes, build_line, build_trajectory, find_lane_at, is_eastbound

import laneweave as lw
from laneweave.lanes.ising import PairFactors, compute_log_odds

KERBS = [build_line("boundary", y_m) for y_m in (-3.5, 3.5)]
WHITE_DASHES = build_line("divider", 0, mark="dashed", color="white")


def get_lane_offsets_m(map_):
    return sorted({round(float(lane.centerline_m[:, 1].mean()), 1) for lane in map_.lanes})


@pytest.mark.parametrize("traffic_side", [1, -1])
def test_each_carriageway_of_divided_road_is_one_way(traffic_side):
    elements = [build_line("boundary", y_m) for y_m in (-8, -1, 1, 8)]
    elements += [build_line("divider", y_m) for y_m in (-4.5, 4.5)]
    map_ = build_lanes(elements, build_trajectory((5, -6.25 * traffic_side), (95, -6.25 * traffic_side)))
    assert is_eastbound(map_, *(traffic_side * np.array([-6.25, -2.75, 2.75, 6.25]))) == [True, True, False, False]


def test_lane_beyond_ambiguous_white_line_is_left_out_and_counted():
    map_ = build_lanes([*KERBS, WHITE_DASHES], EAST)
    assert get_lane_offsets_m(map_) == [-1.8]
    assert map_.dropped == {"lanes whose direction is unknown": 1}


def test_white_line_separates_parallel_lanes_where_centre_lines_are_yellow():
    avenue = [replace(element, points=element.points + np.array([0, 200])) for element in build_avenue()]
    assert is_eastbound(build_lanes([*KERBS, WHITE_DASHES, *avenue], EAST), -1.75, 1.75) == [True, True]


@pytest.mark.parametrize("category", ["arrow", "centerline"])
@pytest.mark.parametrize("is_forward", [True, False])
def test_directed_element_decides_direction_and_is_no_drive(category, is_forward):
    x_m = (48, 53) if category == "arrow" else (5, 95)
    element = lw.MapElement(category, [[x, 1.75] for x in x_m[:: 1 if is_forward else -1]])
    map_ = build_lanes([*KERBS, WHITE_DASHES, element], EAST)
    assert is_eastbound(map_, 1.75) == [is_forward]
    assert map_.lanes[find_lane_at(map_, 50, 1.75)].inferred


def test_parking_strip_is_no_lane():
    elements = [build_line("boundary", y_m) for y_m in (-6.4, 6.4)]
    elements += [build_line("divider", y_m) for y_m in (-3.6, 0, 3.6)]
    assert get_lane_offsets_m(build_lanes(elements, EAST)) == [-1.8, 1.8]


def test_strip_between_yellow_line_and_kerb_is_lane_although_narrower_than_oncoming_lane():
    elements = [build_line("boundary", y_m) for y_m in (-4.4, 3.2)]
    elements.append(build_line("divider", 0, mark="double_solid", color="yellow"))
    assert get_lane_offsets_m(build_lanes(elements, EAST)) == [-2.2, 1.6]


def test_single_track_street_that_was_driven_in_one_direction_gets_one_lane():
    assert get_lane_offsets_m(build_lanes([build_line("boundary", y_m) for y_m in (-3.8, 0.2)], EAST)) == [-1.8]


def test_painted_median_is_no_lane():
    elements = [build_line("boundary", y_m) for y_m in (-3.6, 6.6)]
    elements += [build_line("divider", y_m, mark="solid", color="yellow") for y_m in (0, 3)]
    assert get_lane_offsets_m(build_lanes(elements, EAST)) == [-1.8, 4.8]


def test_opposing_lanes_share_their_side_and_driven_lane_is_more_confident():
    map_ = build_lanes([*KERBS, build_line("divider", 0)], EAST)
    driven, inferred = (map_.lanes[find_lane_at(map_, 30, y_m)] for y_m in (-1.75, 1.75))
    assert map_.lanes[driven.left.opposite] is inferred
    assert np.array_equal(driven.left.points_m[::-1], inferred.left.points_m)
    assert 0.55 < inferred.confidence < driven.confidence < 1


def test_log_odds_are_exact_on_one_edge():
    factors = PairFactors(np.array([[0, 1]]), np.array([-0.7]), np.zeros((1, 2)))
    expected = 2 * np.arctanh(np.tanh(-0.7) * np.tanh(1.0))
    assert compute_log_odds(np.array([2.0, 0.0]), factors) == pytest.approx([2.0, expected], abs=1e-6)
