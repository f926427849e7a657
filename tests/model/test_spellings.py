import numpy as np
import pytest

import laneweave as lw
from laneweave.model import Lines, Side
from laneweave.model.categories import normalize_category

POINTS_M = np.array([[0.0, 0.0], [9.0, 0.0]])


@pytest.mark.parametrize(
    ("category", "spellings"),
    [
        ("divider", ["Divider", "lane_divider", "road_divider", "Lane Line", "laneMarking", "dividers"]),
        ("boundary", [" BOUNDARY ", "road_boundary", "RoadEdge", "road-border", "curb", "kerbs", "boundaries"]),
        ("ped_crossing", ["Ped_Crossing", "crosswalk", "cross_walk", "pedestrian crossing", "zebra_crossing"]),
    ],
)
def test_spellings_are_one_category(category, spellings):
    assert {normalize_category(spelling) for spelling in spellings} == {category}


@pytest.mark.parametrize("name", ["centerline", "Stop_Line", "lane", "lane_boundary", "railway_crossing", "guardrail"])
def test_other_category_keeps_its_name(name):
    assert normalize_category(name) == name


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"mark": "Broken", "color": " White"}, {"mark": "dashed", "color": "white"}),
        ({"mark": "single_continuous_line"}, {"mark": "solid"}),
        ({"mark": "DOUBLE_SOLID_YELLOW"}, {"mark": "double_solid", "color": "yellow"}),
        ({"mark": "SolidSolid"}, {"mark": "double_solid"}),
        ({"mark": "white dashed", "color": "blue"}, {"mark": "dashed", "color": "blue"}),
        ({"mark": "dash-solid"}, {"mark": "dashed_solid"}),
        ({"mark": "solid broken"}, {"mark": "solid_dashed"}),
    ],
)
def test_element_normalizes_mark_and_color(attributes, expected):
    assert lw.Element("divider", POINTS_M, attributes=attributes).attributes == expected


@pytest.mark.parametrize(
    "attributes", [{"mark": "Botts dots", "color": "#FFF"}, {"mark": "not dashed"}, {"mark": 2, "Colour": "White"}]
)
def test_map_element_keeps_unknown_values_and_keys(attributes):
    assert lw.MapElement("divider", POINTS_M, attributes=attributes).attributes == attributes


def test_detections_normalize_keys_without_overwriting():
    attributes = {0: {"Colour": "YELLOW", "marking": "dash", "track": 7}, 1: {"colour": "red", "color": "white"}}
    lines = Lines.build(np.tile(POINTS_M, (2, 1)), [2, 2], [0, 0], ["lane_divider", "divider"], None, attributes)
    assert lines.categories == ("divider",)
    assert lines.attributes == {0: {"color": "yellow", "mark": "dashed", "track": 7}, 1: attributes[1]}


def test_side_with_a_broken_mark_may_be_crossed():
    assert Side(POINTS_M, "divider", "Broken", beyond=0).may_cross
