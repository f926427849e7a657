"""Round trips through each format, and the commands that write exports."""

import json
from dataclasses import replace

import pytest
from exports.map_contents import READABLE_FORMATS, extract_fields, flatten_points_m

import laneweave as lw


@pytest.fixture
def drive_log(tmp_path, special_name):
    """The path of a drive log with no georeference, along one divider and one boundary."""
    elements = [lw.Element(name, [[-25, y_m], [25, y_m]]) for name, y_m in (("divider", 1.8), ("boundary", -1.8))]
    frames = [lw.Frame(lw.Pose.from_xy_yaw(x_m, 0, 0), elements) for x_m in range(0, 60, 5)]
    return lw.write_drives([lw.Drive.from_frames(frames, name=special_name)], tmp_path / "in/drive.jsonl")[0]


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_round_trip_preserves_a_map(town, tmp_path, suffix):
    path = tmp_path / f"map.{suffix.upper()}"
    lw.write_map(town, path)
    restored = lw.read_map(path)
    assert extract_fields(restored) == extract_fields(town)
    assert flatten_points_m(restored) == pytest.approx(flatten_points_m(town), abs=0.0011)


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_round_trip_preserves_an_empty_map(tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(lw.Map([], "MIA"), path)
    assert extract_fields(lw.read_map(path)) == extract_fields(lw.Map([], "MIA"))


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_evaluate_and_view_read_every_format(run, town, tmp_path, suffix):
    map_path = tmp_path / f"maps/town.{suffix}"
    truth_path = tmp_path / f"truth/town.{suffix}"
    lw.write_map(town, map_path)
    lw.write_map(lw.reproject(town, lw.Reference("EPSG:32618")), truth_path)
    for arguments in ((map_path, truth_path), (map_path.parent, truth_path.parent)):
        _, stdout, _ = run("evaluate", *arguments, "--json")
        assert json.loads(stdout)["overall"]["line_f1"] == 100
    status, _, stderr = run("view", map_path, "--truth", truth_path, "-o", tmp_path / "map.html")
    assert status == 0, stderr
    assert "Driven lanes" in (tmp_path / "map.html").read_text()


@pytest.mark.parametrize("suffix", ["geojson", "parquet", "gpkg"])
def test_read_map_locates_a_map_that_a_gis_tool_reprojected(town, tmp_path, suffix):
    frame = lw.to_geodataframe(town).to_crs(3857)
    frame = frame[frame.lane_id != 0]
    path = tmp_path / f"edited.{suffix}"
    (frame.to_parquet if suffix == "parquet" else frame.to_file)(path)
    restored = lw.read_map(path)
    assert restored.reference == lw.Reference("EPSG:32617")
    assert len(restored.lanes) == len(town.lanes) - 1
    assert extract_fields(restored).elements == extract_fields(town).elements
    first_element = lw.reproject(restored, town.reference).elements[0]
    assert first_element.points == pytest.approx(town.elements[0].points, abs=0.002)


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_read_map_names_a_truncated_file(town, tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(town, path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(lw.InputError, match=path.name):
        lw.read_map(path)


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
@pytest.mark.parametrize("content", [b"", b"\xff\xfe{}", b"[]"], ids=["empty", "not_utf8", "json_array"])
def test_read_map_names_a_file_with_other_content(tmp_path, suffix, content):
    path = tmp_path / f"map.{suffix}"
    path.write_bytes(content)
    with pytest.raises(lw.InputError, match=path.name):
        lw.read_map(path)


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_read_map_reports_a_missing_file(tmp_path, suffix):
    with pytest.raises(lw.InputError, match="cannot read"):
        lw.read_map(tmp_path / f"missing.{suffix}")


@pytest.mark.parametrize(
    ("properties", "geometry", "message"),
    [
        ({}, {"type": "LineString", "coordinates": [[1, 2], [1, 3]]}, "feature 1: 'category' is missing"),
        ({"category": "sign"}, {"type": "Curve", "coordinates": [1, 2]}, "feature 1: the geometry must be .*'Curve'"),
        ({"category": "divider"}, None, "feature 1: the geometry is missing"),
        ({"category": "divider"}, {"type": "LineString", "coordinates": [[600, 1600], [0, 0]]}, "not longitude"),
        ({"kind": "lane", "lane_id": 4}, {"type": "LineString", "coordinates": [[1, 2], [1, 3]]}, "lane 4 has no left"),
    ],
)
def test_read_map_names_an_invalid_feature(tmp_path, properties, geometry, message):
    feature = {"type": "Feature", "properties": properties, "geometry": geometry}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    with pytest.raises(lw.InputError, match=message):
        lw.read_map(tmp_path / "a.geojson")


@pytest.mark.parametrize("suffix", ["geojson", "parquet", "gpkg", "osm"])
def test_merge_requires_a_georeference_to_export(run, drive_log, special_name, tmp_path, suffix):
    path = tmp_path / f"out/map.{suffix}"
    status, _, stderr = run("merge", drive_log, "-o", path)
    assert status == 1
    assert "--origin" in stderr
    assert "--crs" in stderr
    assert not path.parent.exists()
    status, _, stderr = run("merge", drive_log, "-o", path, "--origin", "-33.9,151.2")
    assert status == 0, stderr
    map_ = lw.read_map(path)
    assert (map_.site, len(map_.elements), bool(map_.lanes)) == (special_name, 2, suffix == "osm")


def test_merge_and_convert_build_the_same_lanes(run, drive_log, tmp_path):
    _, _, stderr = run("merge", drive_log, "-o", tmp_path / "merged.json", "--lanes")
    assert "Built" in stderr
    run("merge", drive_log, "-o", tmp_path / "plain.json")
    status, _, stderr = run(
        "convert", tmp_path / "plain.json", "-o", tmp_path / "converted.json", "--drives", drive_log
    )
    assert status == 0, stderr
    converted = lw.read_map(tmp_path / "converted.json")
    assert converted.lanes
    assert extract_fields(converted) == extract_fields(lw.read_map(tmp_path / "merged.json"))
    status, _, stderr = run("convert", tmp_path / "converted.json", "-o", tmp_path / "map.xodr")
    assert status == 0, stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plain.json -o out.xodr", "--drives"),
        ("plain.json -o out.osm --origin 1,2", "no lanes"),
        ("town.xodr -o out.json", "OpenDRIVE is write-only"),
        ("plain.json -o plain.json", "would be overwritten"),
        ("in/drive.jsonl -o out.geojson", "use merge"),
    ],
)
@pytest.mark.usefixtures("drive_log")
def test_convert_explains_what_it_cannot_do(run, town, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    lw.write_map(lw.Map(town.elements), "plain.json")
    lw.write_map(town, "town.xodr")
    _, _, stderr = run("convert", *arguments.split())
    assert message in " ".join(stderr.split())


def test_write_map_preserves_another_tools_projector_file(town, tmp_path):
    (tmp_path / "map_projector_info.yaml").write_text("projector_type: MGRS\n")
    with pytest.raises(lw.InputError, match="belongs to another map"):
        lw.write_map(town, tmp_path / "map.osm")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["projector_type: MGRS\n"]


@pytest.mark.parametrize("suffix", ["osm", "xodr"])
def test_write_map_rejects_a_character_that_xml_does_not_allow(town, tmp_path, suffix):
    with pytest.raises(lw.InputError, match="XML does not allow"):
        lw.write_map(replace(town, site="a\x07"), tmp_path / f"map.{suffix}")
    assert not list(tmp_path.iterdir())


def test_merge_reports_a_missing_extra_before_reading_its_input(run, tmp_path, monkeypatch):
    monkeypatch.setattr("laneweave.runtime.extras.find_spec", lambda name: None)
    _, _, stderr = run("merge", tmp_path / "missing.jsonl", "-o", tmp_path / "map.gpkg")
    assert "pip install '.[gis]'" in stderr
