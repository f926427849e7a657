"""The semantic fields of elements and lanes in map JSON."""

import json
from dataclasses import fields

import numpy as np
import pytest

import laneweave as lw
from laneweave.model import AttributeSpan, MapLane, Side
from laneweave.model.categories import Role, classify_category

DASHED = {"mark": "dashed"}
SOLID = {"mark": "solid"}
DIVIDER = lw.MapElement(
    "divider", [[0, 0], [100, 0]], attributes=DASHED | {"color": "white"}, spans=[AttributeSpan(70, 100, SOLID)]
)


def list_marks(element):
    return [(span.start_m, span.end_m, span.attributes["mark"]) for span in element.resolve_spans()]


def test_map_json_preserves_semantic_fields(tmp_path):
    line_m = np.array([[0.0, 0.0], [9.0, 0.0]])
    side = Side(line_m, "divider", "solid", color="yellow", opposite=0, element_id=3, attributes={"width": 0.2})
    lane = MapLane(
        line_m, (0,), left=side, right=side, id="a", confidence=0.5, driven_successors=(), junction_id=0,
        speed_limit_kmh=50.0, stop_line_ids=(1,), traffic_light_ids=("b",), traffic_sign_ids=(2,), arrow_ids=(4,),
        attributes={"owner": "city"},
    )  # fmt: skip
    sign = lw.MapElement("sign", [[1, 2, 3]], heading_rad=1.5)
    lw.write_map(lw.Map([DIVIDER, sign], lanes=[lane]), tmp_path / "map.json")
    map_ = lw.read_map(tmp_path / "map.json")
    pairs = [(lane, map_.lanes[0]), (side, map_.lanes[0].left), *zip((DIVIDER, sign), map_.elements, strict=True)]
    for expected, actual in pairs:
        for name in {field.name for field in fields(expected)} - {"left", "right"}:
            np.testing.assert_equal(getattr(actual, name), getattr(expected, name), name)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ({"points": [[0, 0]]}, "element 1: a line must have from 2"),
        ({"spans": [{"start_m": 5, "end_m": 1, "attributes": {}}]}, "start_m < end_m"),
        ({"spans": [{"start_m": 0, "end_m": 5, "attributes": {}}] * 2}, "must not overlap"),
    ],
)
def test_read_map_rejects_invalid_divider(tmp_path, element, message):
    path = tmp_path / "map.json"
    path.write_text(json.dumps({"elements": [{"category": "divider", "points": [[0, 0], [9, 0]]} | element]}))
    with pytest.raises(lw.InputError, match=message):
        lw.read_map(path)


def test_replace_points_keeps_spans_at_their_positions():
    assert list_marks(DIVIDER) == [(0, 70, "dashed"), (70, 100, "solid")]
    assert DIVIDER.get_attributes_at(100) == SOLID | {"color": "white"}
    assert list_marks(DIVIDER.replace_points(np.array([[90, 0.2], [60, 0.2]]))) == [
        (0, 20, "solid"),
        (20, 30, "dashed"),
    ]
    solid_part = DIVIDER.replace_points(np.array([[80, 0], [100, 0]]))
    assert (solid_part.attributes["mark"], solid_part.spans) == ("solid", ())


@pytest.mark.parametrize(
    ("role", "categories"),
    [
        (Role.STOP_LINE, "stop_line stopline StopBar"),
        (Role.TRAFFIC_LIGHT, "traffic_light TrafficLight signal light"),
        (Role.TRAFFIC_SIGN, "sign stop_sign TrafficSign speed_limit_50"),
        (Role.ARROW, "arrow left_arrow"),
        (Role.CENTERLINE, "centerline lane_centreline center-line"),
        (None, "divider street_light narrow design pole"),
    ],
)
def test_classify_category_returns_role(role, categories):
    assert {classify_category(category) for category in categories.split()} == {role}
