"""Shared ways, signals, Autoware's extensions and the projector file of Lanelet2 exports."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from exports.lanelet2_runner import needs_lanelet2, run_lanelet2_report
from exports.map_contents import extract_fields
from exports.scenes import build_lane, find_lane

import laneweave as lw
from laneweave.formats.maps.signs import SignKind, classify_sign
from laneweave.geometry.complex_plane import to_xy
from laneweave.georeferencing.maps import transform_map


def read_tags(primitive):
    return {tag.get("k"): tag.get("v") for tag in primitive.findall("tag")}


@needs_lanelet2
def test_lanelet2_reads_shared_centre_lines_signals_and_speed_limits(junction, tmp_path):
    roads = run_lanelet2_report(junction, tmp_path)["roads"]
    opposing = [
        (index, lane.left.opposite) for index, lane in enumerate(junction.lanes) if lane.left.opposite is not None
    ]
    assert len(opposing) == 20
    assert all(roads[index]["side_ids"][0] == roads[other]["side_ids"][0] for index, other in opposing)
    road = roads[find_lane(junction, "west in near outer")]
    (rule,) = road["lights"]
    (light,) = rule["lights"]
    assert (light["type"], rule["stop_line"]["type"]) == ("traffic_light", "stop_line")
    assert np.array(light["points"]) == pytest.approx(np.array([[11, -3.75], [11, -4], [11, -4.25]]), abs=0.002)
    assert np.array(rule["stop_line"]["points"]) == pytest.approx(np.array([[-13, 0], [-13, -7]]), abs=0.002)
    assert road["speed_limit_kmh"] == pytest.approx(30)
    assert roads[find_lane(junction, "south in near inner")]["signs"] == [{"type": "de206", "lines": []}]
    assert sum(len(road["lights"]) + len(road["signs"]) for road in roads) == 4


@needs_lanelet2
@pytest.mark.parametrize("lane_id", ["west in near inner", "west in near outer"])
def test_lanelet2_allows_a_lane_change_in_one_direction_only(junction, tmp_path, lane_id):
    lanes = list(junction.lanes)
    index = find_lane(junction, lane_id)
    side_name = "right" if lane_id.endswith("inner") else "left"
    lanes[index] = replace(lanes[index], **{side_name: replace(getattr(lanes[index], side_name), lane_change=True)})
    roads = run_lanelet2_report(replace(junction, lanes=lanes), tmp_path)["roads"]
    assert [tuple(road["neighbours"]) for road in roads] == [lane.neighbours for lane in lanes]


@needs_lanelet2
def test_autoware_export_has_intersection_areas_and_lights_on_the_turns(junction, tmp_path):
    report = run_lanelet2_report(junction, tmp_path, autoware=True)
    (area,) = [polygon for polygon in report["polygons"] if polygon["type"] == "intersection_area"]
    polygon = shapely.Polygon(area["points"])
    assert polygon.is_valid
    assert not polygon.contains(shapely.Point(-9, -9))
    for road, lane in zip(report["roads"], junction.lanes, strict=True):
        assert road["tags"].get("intersection_area") == (str(area["id"]) if lane.in_junction else None)
        assert polygon.covers(shapely.MultiPoint(road["left"] + road["right"])) == lane.in_junction
        assert bool(road["lights"]) == (lane.in_junction and lane.id.startswith("west"))
        assert set(road["neighbours"]) == set(lane.neighbours)
    (sign,) = report["roads"][find_lane(junction, "south in near inner")]["signs"]
    assert (sign["type"], sign["lines"][0]["type"]) == ("stop_sign", "stop_line")


def test_autoware_export_tags_every_side_and_refers_to_every_stop_line_and_crosswalk(junction, tmp_path):
    lw.write_map(junction, tmp_path / "map.osm", autoware=True)
    root = ElementTree.parse(tmp_path / "map.osm")
    way_tags = {way.get("id"): read_tags(way) for way in root.findall("way")}
    for lanelet, lane in zip(root.findall("relation/tag[@v='road']/.."), junction.lanes, strict=True):
        tags = [way_tags[member.get("ref")]["lane_change"] for member in lanelet.findall("member[@type='way']")]
        assert tags == ["yes" if side.may_cross else "no" for side in (lane.left, lane.right)]
    referred_ids = {member.get("ref") for member in root.findall("relation/tag[@v='regulatory_element']/../member")}
    assert referred_ids >= {way_id for way_id, tags in way_tags.items() if tags["type"] == "stop_line"}
    (rule,) = root.findall("relation/member[@role='crosswalk_polygon']/..")
    assert len(root.findall(f"relation/member[@ref='{rule.get('id')}']/../tag[@k='turn_direction']")) == 8
    assert len(root.findall("node/tag[@k='ele']")) == len(root.findall("node"))
    assert extract_fields(lw.read_map(tmp_path / "map.osm")) == extract_fields(junction)


@pytest.mark.parametrize(("island_count", "expected_area_count"), [(0, 1), (1, 0)])
def test_intersection_area_never_covers_an_island(tmp_path, island_count, expected_area_count):
    ring_m = np.exp(1j * np.linspace(0, np.pi, 20)) * [[8], [12]]
    lanes = [build_lane(*map(to_xy, sign * ring_m), in_junction=True, junction_id=0) for sign in (1, -1)]
    island = lw.MapElement("boundary", [[-5, -5], [5, -5], [0, 5], [-5, -5]])
    lw.write_map(lw.Map([island] * island_count, "PIT", lanes=lanes), tmp_path / "map.osm", autoware=True)
    assert (
        len(ElementTree.parse(tmp_path / "map.osm").findall("way/tag[@v='intersection_area']")) == expected_area_count
    )


@pytest.mark.parametrize(
    ("sign_type", "expected"),
    [
        ("StopSign", SignKind.STOP),
        ("give way", SignKind.YIELD),
        ("speed_limit_30", SignKind.SPEED_LIMIT),
        ("bus_stop", None),
        ("stop_ahead", None),
    ],
)
def test_classify_sign_matches_the_whole_type(sign_type, expected):
    assert classify_sign(lw.MapElement("traffic_sign", [[0, 0]], attributes={"type": sign_type})) is expected


def test_second_map_cannot_replace_the_projector_file_of_the_first(junction, tmp_path):
    lw.write_map(junction, tmp_path / "first.osm")
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    distant = transform_map(junction, lambda points_m: points_m + 80_000)
    for other in (lw.georeference(junction, origin=(48, 11)), distant):
        with pytest.raises(lw.InputError, match=r"holds the origin of .*first\.osm"):
            lw.write_map(other, tmp_path / "second.osm")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == contents
    lw.write_map(lw.georeference(junction, origin=(48, 11)), tmp_path / "first.osm")
    assert "latitude: 48.0" in (tmp_path / "map_projector_info.yaml").read_text()


@pytest.mark.parametrize("shift_m", [0, 80_000])
def test_nearby_maps_of_one_frame_share_the_projector_file(junction, tmp_path, shift_m):
    lw.write_map(transform_map(junction, lambda points_m: points_m + shift_m), tmp_path / "first.osm")
    expected = (tmp_path / "map_projector_info.yaml").read_text()
    lw.write_map(transform_map(junction, lambda points_m: points_m + shift_m + 3000), tmp_path / "second.osm")
    assert (tmp_path / "map_projector_info.yaml").read_text() == expected
