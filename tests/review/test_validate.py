"""Each check of ``validate`` on a map with one planted fault, and the command's outputs."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from fleet.streets import BOUNDARIES, FIRST_DAY_NS, LEFT_DIVIDER, STREET, build_passes
from review.scenes import build_element, build_lane, build_ring

import laneweave as lw
from laneweave import InputError, Map, MapElement
from laneweave.model.map import History, Revision
from laneweave.simulation.faulty_fleets import translate_poses

ROAD = [build_element((0, y_m), (100, y_m), "boundary", id=f"kerb {y_m}") for y_m in (-6, 6)]
DIVIDER = build_element((0, 0), (100, 0), id=1)
WEAK_DIVIDER = build_element((10, 3), (16, 3), score=0.3, frames=3, drives=1, id=2)
BOW_TIE = MapElement("ped_crossing", [(0, 20), (4, 24), (4, 20), (0, 24), (0, 20)], id=3)
HALF_CIRCLE_M = [(2 * np.sin(angle_rad), -2 * np.cos(angle_rad)) for angle_rad in np.linspace(0, np.pi, 13)]


def list_findings(map_, **options):
    findings = lw.validate(map_, **options)
    return [(each.kind, each.element_id if each.lane_id is None else each.lane_id) for each in findings]


def test_sound_and_empty_maps_have_no_findings():
    lanes = [build_lane((0, -2), (50, -2), successors=(1,)), build_lane((50, -2), (100, -2))]
    assert list_findings(Map([*ROAD, DIVIDER, build_ring(40, -6, 44, 6)], lanes=lanes)) == []
    assert list_findings(Map([])) == []


@pytest.mark.parametrize(
    ("element", "kind"),
    [
        (WEAK_DIVIDER, "doubtful_element"),
        (build_element((0, 3), (100, 3), drives=1), "single_pass"),
        (build_element((20, 0.2), (40, 0.2)), "overlap"),
        (build_element((50, -4), (50, 4)), "overlap"),
        (MapElement("divider", [(0, 20), (20, 20), (20, 40)]), "implausible_curvature"),
        (build_ring(0, 20, 10, 20.5), "implausible_width"),
        (BOW_TIE, "invalid_geometry"),
        (MapElement("ped_crossing", [(0, 20), (4, 20), (4, 24), (0, 24)]), "invalid_geometry"),
        (MapElement("boundary", [(0, 20), (9, 20), (9, 29), (5, 15)]), "invalid_geometry"),
        (MapElement("divider", [(0, 20), (0, 20)]), "invalid_geometry"),
        (MapElement("divider", [(0, 20), (np.nan, 20)]), "invalid_geometry"),
        (MapElement("divider", []), "invalid_geometry"),
    ],
)
def test_validate_reports_a_faulty_element(element, kind):
    assert list_findings(Map([*ROAD, DIVIDER, replace(element, id="fault")])) == [(kind, "fault")]


@pytest.mark.parametrize(
    "element",
    [
        replace(WEAK_DIVIDER, attributes={"edited": True}),
        build_element((0, 0, 6), (100, 0, 6)),
        build_element((50, 0, 0), (50, 6, 0)),
        MapElement("stop_sign", [(50, 7)], 0.9, frames=20, drives=2),
    ],
    ids=["edited", "overpass", "abutting", "point"],
)
def test_validate_accepts_a_plausible_element(element):
    assert list_findings(Map([build_element((0, 0, 0), (100, 0, 0)), element])) == []


@pytest.mark.parametrize(
    ("lanes", "expected"),
    [
        ([build_lane((0, 0), (50, 0))], [("dead_end", 0)]),
        ([build_lane((50, 0), (100, 0), id="late")], [("dead_end", "late")]),
        ([build_lane((0, 0), (100, 0), width_m=1.5)], [("implausible_width", 0)]),
        ([build_lane((0, 0), (100, 0), width_m=-3)], [("invalid_geometry", 0)]),
        ([build_lane((0, 0), (100, 0), stop_line_ids=(9,))], [("invalid_geometry", 0)]),
        ([build_lane((0, 0), (50, 0), successors=(1,)), build_lane((51, 0), (100, 0))], [("invalid_geometry", 0)]),
        ([build_lane((0, 0), (100, 0)), build_lane((0, 1), (100, 1))], [("overlap", 1)]),
        ([build_lane((0, 0), (100, 0)), build_lane((100, 1), (0, 1))], [("doubtful_direction", 1)]),
        ([build_lane((50, 0), (50, 30))], [("overlap", 0)]),
        ([build_lane(*(np.array(HALF_CIRCLE_M) + 200))], [("implausible_curvature", 0)]),
        ([build_lane((0, 0), (100, 0), drives=0, confidence=0.6, in_junction=True)], [("inferred_link", 0)]),
        ([build_lane((0, 0), (100, 0), drives=0)], []),
        (
            [
                build_lane((0, 0), (50, 0), drives=0, confidence=0.6, successors=(1,)),
                build_lane((50, 0), (100, 0), drives=0, confidence=0.5),
            ],
            [("doubtful_direction", 1)],
        ),
    ],
)
def test_validate_reports_a_faulty_lane(lanes, expected):
    assert list_findings(Map(ROAD, lanes=lanes)) == expected


def test_findings_are_ordered_by_severity():
    change = Revision("divider", FIRST_DAY_NS, np.array([[4.0, 0], [0, 0], [2, 0]]), "removed", "only 2 passes")
    history = History(0, FIRST_DAY_NS, suspected_changes=[change])
    validation = lw.validate(
        Map([replace(DIVIDER, drives=1), replace(WEAK_DIVIDER, score=0.6), BOW_TIE], history=history)
    )
    kinds = ["invalid_geometry", "suspected_change", "doubtful_element", "single_pass"]
    assert [finding.kind for finding in validation] == kinds
    assert validation.findings[1].position_m.tolist() == [2, 0]
    assert "only 2 passes" in validation.findings[1].message


def test_drives_show_an_undetected_element_and_the_ground_that_they_did_not_see():
    surveyed = [MapElement(element.category, element.points) for element in STREET]
    phantom = MapElement("divider", [(30, -4.5), (70, -4.5)], id="phantom")
    unseen = build_element((0, 100), (60, 100), score=0.6, frames=10, id="unseen")
    drives = [translate_poses(drive, (0, 1.5, 0)) for drive in build_passes(STREET, range(2))]
    validation = lw.validate(Map([*surveyed, phantom, unseen]), drives=drives)
    assert {finding.element_id for finding in validation if finding.kind == "doubtful_element"} == {"phantom", "unseen"}
    assert validation.length_by_passes_m == pytest.approx((60, 0, 572, 0), abs=1)
    assert (validation.coverage[0].passes, validation.coverage[0].y_m) == (0, 105)
    assert next(finding for finding in validation if finding.kind == "low_coverage").position_m[1] == 105


def test_a_detector_without_a_category_does_not_contradict_it():
    map_ = Map([MapElement(element.category, element.points) for element in [*BOUNDARIES, LEFT_DIVIDER]])
    validation = lw.validate(map_, drives=build_passes(BOUNDARIES, [0]), align=False)
    assert validation.element_doubts[2] == 0


def test_validate_checks_a_store_with_stored_drives(tmp_path):
    lw.MapStore(tmp_path / "store").add(build_passes(STREET, [0]), engine="geometric")
    validation = lw.validate(tmp_path / "store")
    assert validation.site == "town"
    assert validation.length_by_passes_m[1] == pytest.approx(sum(validation.length_by_passes_m), abs=3)
    assert sum(finding.kind == "single_pass" for finding in validation) == len(STREET)
    with pytest.raises(InputError, match=r"one of the sites of .* \(town\), got 'village'"):
        lw.validate(tmp_path / "store", site="village")


@pytest.fixture
def map_path(tmp_path):
    elements = [DIVIDER, replace(WEAK_DIVIDER, category="=1+1", id="007")]
    lw.write_map(lw.georeference(Map(elements), origin=(48, 11)), tmp_path / "map.json")
    return tmp_path / "map.json"


def test_command_writes_each_format_twice(run, map_path, tmp_path):
    paths = [tmp_path / f"findings.{suffix}" for suffix in ("csv", "json", "geojson", "html")]
    for _ in range(2):
        status, stdout, _ = run("validate", map_path, *(f"--out={path}" for path in paths))
        assert status == 0
    assert stdout.splitlines()[1].split()[1:6] == ["doubtful_element", "=1+1", "007", "13.0", "3.0"]
    (row,) = csv.DictReader(paths[0].read_text("utf-8-sig").splitlines())
    assert (row["category"], row["element_id"], row["x_m"]) == ("'=1+1", "'007", "13.0")
    (finding,) = json.loads(paths[1].read_text())["findings"]
    assert (finding["element_id"], finding["points"]) == ("007", [[10, 3], [16, 3]])
    (feature,) = json.loads(paths[2].read_text())["features"]
    assert feature["geometry"]["coordinates"][0] == pytest.approx([11.000134, 48.000027], abs=1e-6)
    assert run("validate", map_path, "--json")[1] == paths[1].read_text()


def test_command_exits_with_3_at_the_severity_threshold(run, map_path, tmp_path):
    assert run("validate", map_path, "--fail-at", 0.3)[0] == 3
    lw.write_map(Map([BOW_TIE]), tmp_path / "invalid.json")
    assert run("validate", tmp_path / "invalid.json")[0] == 3
    assert run("validate", tmp_path / "missing.json")[0] == 1


def test_validate_rejects_unsafe_outputs_and_unrelated_drives(map_path, tmp_path):
    (tmp_path / "poses.csv").write_text("x,y,yaw\n")
    for map_, options, message in [
        (map_path, {"out": map_path}, "is an input"),
        (Map([]), {"out": map_path}, "is not a list of findings"),
        (map_path, {"out": tmp_path / "poses.csv"}, "is not a list of findings"),
        (map_path, {"out": tmp_path / "findings.txt"}, "must end in .csv"),
        (Map([]), {"out": tmp_path / "findings.geojson"}, "needs a georeference"),
        (Map([build_element((0, 900), (9, 900))]), {"drives": build_passes(STREET, [0])}, "one coordinate frame"),
    ]:
        with pytest.raises(InputError, match=message):
            lw.validate(map_, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["map.json", "poses.csv"]
