"""Lane graph metrics on a corner with known counts, and against the reference scorer on real lane graphs."""

import json
import runpy
from dataclasses import asdict, replace

import numpy as np
import pytest

import laneweave as lw
from laneweave.geometry.polyline import resample_by_spacing


def build_lane(points_m, successors=(), in_junction=False):
    side = lw.Side(np.array(points_m, float))
    return lw.MapLane(side.points_m, successors, left=side, right=side, in_junction=in_junction)


CORNER = [
    build_lane([(0, 0), (100, 0)], (1,)),
    build_lane([(100, 0), (105, 5)], (2,), in_junction=True),
    build_lane([(105, 5), (105, 105)]),
]
ELEMENTS = [lw.MapElement("divider", [(0, 2), (100, 2)]), lw.MapElement("sign", [(50, -4)])]
TRUTH = lw.Map(ELEMENTS, region_wkt="POLYGON ((-9 -9, 200 -9, 200 200, -9 200, -9 -9))", lanes=CORNER)


def test_identical_maps_score_100():
    report = lw.evaluate(TRUTH, TRUTH)
    assert {name for name, value in asdict(report.lanes).items() if value != 100} == {"wrong_way"}
    assert report["sign"].line_f1 == 100
    assert "wrong way: 0.0 %" in str(report)


def test_missing_connector_loses_all_turns():
    scores = lw.evaluate(lw.Map(ELEMENTS, lanes=[replace(CORNER[0], successors=()), CORNER[2]]), TRUTH).lanes
    assert (scores.geometry_precision, scores.route_precision, scores.turn_recall) == (100, 100, 0)
    assert 50 < scores.route_recall < 100


def test_reversed_lane_counts_as_wrong_way():
    lanes = [build_lane([(100, 0), (0, 0)]), build_lane([(105, 5), (105, 105)])]
    assert lw.evaluate(lw.Map(ELEMENTS, lanes=lanes), TRUTH).lanes.wrong_way == 50


def test_lanes_are_scored_only_if_both_maps_have_them():
    for report in (lw.evaluate(lw.Map(ELEMENTS), TRUTH), lw.evaluate(TRUTH, lw.Map(ELEMENTS))):
        assert report.lanes is None
        assert "lanes" not in json.loads(report.to_json())


def test_lanes_outside_the_region_are_ignored():
    truth = replace(TRUTH, region_wkt="POLYGON ((-9 -9, 80 -9, 80 9, -9 9, -9 -9))")
    scores = lw.evaluate(lw.Map(ELEMENTS, lanes=[build_lane([(0, 0), (100, 0)])]), truth).lanes
    assert (scores.geometry_f1, scores.route_f1) == (100, 100)


def test_lane_graph_with_invalid_link_is_rejected(tmp_path):
    path = tmp_path / "truth.json"
    path.write_text(json.dumps({"lanes": [{"centerline": [[0, 0], [9, 0]], "successors": [1]}]}))
    with pytest.raises(lw.InputError, match=r"truth.json.*lane 0: successors must be"):
        lw.evaluate(TRUTH, path)


def test_command_matches_reference_scorer(shared, run, tmp_path):
    """The map is a real lane graph with lanes shifted, reversed and unlinked at random."""
    rng = np.random.default_rng(0)
    name = "singapore-hollandvillage.json"
    text = (shared / "data/real-drives/lanes" / name).read_text()
    lanes = []
    for lane in json.loads(text)["lanes"]:
        points_m = resample_by_spacing(np.array(lane["centerline"]), 2.0) + rng.normal(0, 0.5, 2)
        successors = [index for index in lane["successors"] if rng.random() < 0.9]
        lanes.append(build_lane(points_m[:: -1 if rng.random() < 0.1 else 1], successors))
    for directory in ("maps", "truth"):
        (tmp_path / directory).mkdir()
    lw.write_map(lw.Map([], lanes=lanes), tmp_path / "maps" / name)
    (tmp_path / "truth" / name).write_text(text)
    expected = runpy.run_path(shared / "bench/score_lanes.py")["score_lanes"](tmp_path / "maps", tmp_path / "truth")
    _, stdout, _ = run("evaluate", tmp_path / "maps", tmp_path / "truth", "--json")
    actual = json.loads(stdout)["lanes"]
    assert len(actual) == len(expected)
    assert all(0 < expected[key] < 100 for key in ("geometry F1", "route F1", "turn F1", "wrong way"))
    for key, value in expected.items():
        field_name = key.replace(" P", " precision").replace(" R", " recall").replace(" ", "_").lower()
        assert actual[field_name] == pytest.approx(value, abs=0.051), key
