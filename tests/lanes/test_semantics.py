"""Traffic semantics on a hand-built street with a junction from x = 100 to 120.

y = 3.5   <-- 2 ----------  <-- 5 --  <-- 6 ---
y = 0     --- 1 --------->
y = -3.5  --- 0 --------->  -- 3 -->  --- 4 -->
"""

import math
from dataclasses import replace

import numpy as np
import pytest

from laneweave.lanes.semantics import apply_semantics
from laneweave.lanes.speed_limits import END_OF_LIMIT, parse_speed_limit_kmh
from laneweave.model import AttributeSpan, Map, MapElement, MapLane, Side

DIVIDER = MapElement(
    "divider",
    [(100, -1.75), (0, -1.75)],
    attributes={"mark": "dashed", "color": "white"},
    id="divider",
    spans=[AttributeSpan(0, 30, {"mark": "solid"})],
)


def build_lane(start_x, end_x, y, successors=(), left=None, right=None, **fields):
    line_m = np.array([(start_x, y), (end_x, y)], float)
    offset_m = (0, math.copysign(1.75, end_x - start_x))
    sides = {"left": Side(line_m + offset_m, **left or {}), "right": Side(line_m - offset_m, **right or {})}
    return MapLane(line_m, successors, driven_successors=successors, drives=1, **sides, **fields)


MARKED = {"kind": "divider", "element_id": "divider"}
LANES = [
    build_lane(0, 100, -3.5, (3,), left=MARKED | {"beyond": 1}),
    build_lane(0, 100, 0, left={"opposite": 2}, right=MARKED | {"beyond": 0}),
    build_lane(100, 0, 3.5, left={"opposite": 1}),
    build_lane(100, 120, -3.5, (4,), in_junction=True),
    build_lane(120, 200, -3.5),
    build_lane(120, 100, 3.5, (2,), in_junction=True),
    build_lane(200, 120, 3.5, (5,)),
]


def build_element(category, *points, heading_rad=0.0, **attributes):
    return MapElement(category, points, attributes=attributes, heading_rad=heading_rad)


def apply_elements(*elements):
    return apply_semantics(Map([replace(element, id=i) for i, element in enumerate(elements)], lanes=LANES)).lanes


def test_cross_section_is_split_where_mark_changes():
    lanes = apply_semantics(Map([DIVIDER], lanes=LANES)).lanes
    assert len({lane.id for lane in lanes}) == len(lanes) == len(LANES) + 3
    marked = [
        (*lane.centerline_m[[0, -1], 0], lane.left.mark, lane.left.may_cross) for lane in lanes if lane.left.color
    ]
    assert marked == [(0, 70, "dashed", True), (70, 100, "solid", False)]
    assert [lane.successors for lane in lanes] == [(7,), (8,), (9,), (4,), (), (2,), (5,), (3,), (), ()]
    for lane in lanes:
        assert lane.driven_successors == lane.successors
        for successor in lane.successors:
            np.testing.assert_array_equal(lane.right.points_m[-1], lanes[successor].right.points_m[0])
        if lane.left.beyond is not None:
            np.testing.assert_array_equal(lane.left.points_m, lanes[lane.left.beyond].right.points_m)
        if lane.left.opposite is not None:
            np.testing.assert_array_equal(lane.left.points_m, lanes[lane.left.opposite].left.points_m[::-1])


def test_solid_mark_prevails_where_lane_cannot_be_split():
    lanes = apply_semantics(Map([DIVIDER], lanes=[LANES[0], replace(LANES[1], in_junction=True), *LANES[2:]])).lanes
    assert (len(lanes), lanes[0].left.mark) == (len(LANES), "solid")


@pytest.mark.parametrize(
    ("element", "field_name", "expected_lanes"),
    [
        (build_element("stop_line", (97, -5), (97, 1.5)), "stop_line_ids", [0, 1]),
        (build_element("stop_line", (103, -5), (103, -2)), "stop_line_ids", [0]),
        (build_element("stop_line", (97, -5), (97, 5)), "stop_line_ids", [0, 1]),
        (build_element("stop_line", (50, -5), (50, 5)), "stop_line_ids", [0, 1, 2]),
        (build_element("stop_line", (105, -4), (110, -4)), "stop_line_ids", []),
        (build_element("traffic_light", (124, -6)), "traffic_light_ids", [0, 1]),
        (build_element("traffic_light", (96, 6), heading_rad=math.pi), "traffic_light_ids", [6]),
        (build_element("stop_sign", (98, -7)), "traffic_sign_ids", [0, 1]),
        (build_element("sign", (50, 7), heading_rad=None), "traffic_sign_ids", [2]),
        (build_element("sign", (50, 40)), "traffic_sign_ids", []),
        (build_element("arrow", (80, 0), (84, 0), (85, 1)), "arrow_ids", [1]),
    ],
)
def test_element_attaches_to_its_lanes(element, field_name, expected_lanes):
    assert [index for index, lane in enumerate(apply_elements(element)) if getattr(lane, field_name)] == expected_lanes


def test_speed_limit_holds_from_its_sign_to_the_next():
    lanes = apply_elements(
        build_element("sign", (40, -7), speed_limit=50),
        build_element("speed_limit_30", (150, -7)),
        build_element("sign", (180, -7), type="end_of_speed_limit"),
        build_element("centerline", (200, 3.4), (121, 3.4), speed_limit=70),
    )
    limits_by_y = {y: [] for y in (-3.5, 0, 3.5)}
    for lane in sorted(lanes, key=lambda lane: lane.centerline_m[0, 0]):
        limits_by_y[lane.centerline_m[0, 1]].append((lane.centerline_m[0, 0], lane.speed_limit_kmh))
    assert limits_by_y == {
        -3.5: [(0, None), (40, 50), (100, 50), (120, 50), (150, 30), (180, None)],
        0: [(0, None), (40, 50)],
        3.5: [(40, None), (100, None), (120, None), (200, 70)],
    }


@pytest.mark.parametrize(
    ("category", "attributes", "expected_kmh"),
    [
        ("sign", {"maxspeed": "30 mph"}, 48.28),
        ("sign", {"speed_limit_mph": 25.0}, 40.23),
        ("sign", {"type": "SpeedLimit", "value": "60 km/h"}, 60),
        ("speed_limit_sign_80", {}, 80),
        ("sign", {"type": "speed_limit_end", "speed_limit": 80}, END_OF_LIMIT),
        ("sign", {"type": "weight_limit", "value": 30}, None),
        ("sign", {"speed_limit": "variable"}, None),
        ("sign", {"speed_limit": 1000}, None),
    ],
)
def test_parse_speed_limit(category, attributes, expected_kmh):
    assert parse_speed_limit_kmh(category, attributes) == expected_kmh
