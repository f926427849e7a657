"""Maps that other tools wrote are read with their lanes and georeference, and what is left out is counted."""

import json

import numpy as np
import pyogrio
import pytest
import shapely
from formats.vendor_maps import (
    REFERENCE,
    build_vendor_records,
    format_node,
    format_way,
    read_records,
    write_vendor_map,
)

import laneweave as lw

MGRS_PROJECTOR = "projector_type: MGRS\nvertical_datum: WGS84\nmgrs_grid: 32UNA\n"


def read_edited_map(directory, replacements):
    """Read the vendor map after replacing (old, new) text in records by id, or whole records."""
    records = build_vendor_records()
    for record_id, edit in replacements.items():
        records[record_id] = edit if isinstance(edit, str) else records[record_id].replace(*edit)
    return lw.read_map(write_vendor_map(directory, records))


def sum_lengths_m(map_, category):
    return sum(element.length_m for element in map_.elements if element.category == category)


def test_lanelet2_map_has_lanes_signals_and_reference(tmp_path):
    map_ = lw.read_map(write_vendor_map(tmp_path))
    assert map_.reference == REFERENCE
    assert {lane.id: [map_.lanes[index].id for index in lane.successors] for lane in map_.lanes if lane.successors} == {
        201: [202],
        211: [212],
        221: [222],
    }
    lane = map_.lanes[2]
    assert (lane.id, lane.neighbours, lane.attributes) == (211, (0,), {"region": "de"})
    assert (lane.speed_limit_kmh, lane.left.attributes) == (pytest.approx(48.28, abs=0.01), {"width": "0.15"})
    signals = [map_.elements[index] for index in (*lane.stop_line_ids, *lane.traffic_light_ids)]
    assert [signal.category for signal in signals] == ["stop_line", "traffic_light"]
    assert map_.dropped == {"ways that are neither lane sides nor map elements (wall)": 1}


@pytest.mark.parametrize(
    ("select_node_options", "projector"),
    [
        (lambda node_id: {"has_local": node_id % 3 != 0, "has_degrees": node_id % 3 != 1}, None),
        (lambda node_id: {"has_local": node_id % 2 == 0, "has_degrees": node_id % 2 == 1}, MGRS_PROJECTOR),
        (lambda node_id: {"has_degrees": False}, MGRS_PROJECTOR),
    ],
)
def test_lanelet2_mixed_nodes_share_the_local_frame(tmp_path, select_node_options, projector):
    expected = lw.read_map(write_vendor_map(tmp_path))
    if projector:
        (tmp_path / "map_projector_info.yaml").write_text(projector)
    actual = lw.read_map(write_vendor_map(tmp_path, build_vendor_records(select_node_options)))
    assert actual.reference == REFERENCE
    for lane, expected_lane in zip(actual.lanes, expected.lanes, strict=True):
        np.testing.assert_allclose(lane.left.points_m, expected_lane.left.points_m, atol=0.002)


def test_lanelet2_nodes_without_a_common_frame_are_rejected(tmp_path):
    records = build_vendor_records(lambda node_id: {"has_local": node_id != 7, "has_degrees": node_id == 7})
    with pytest.raises(lw.InputError, match="node 7: it has only lat and lon"):
        lw.read_map(write_vendor_map(tmp_path, records))


def test_lanelet2_transverse_mercator_frame_is_recovered(tmp_path):
    reference = lw.georeference(lw.Map([]), origin="58.4,26.7").reference
    map_ = lw.read_map(write_vendor_map(tmp_path, build_vendor_records(lambda node_id: {"reference": reference})))
    np.testing.assert_allclose(lw.reproject(map_, reference).lanes[1].left.points_m, [[80, 7], [160, 7]], atol=0.01)


def test_lanelet2_side_of_several_ways_is_concatenated(tmp_path):
    split_member = ('ref="111"/>', 'ref="113"/><member type="way" role="{}" ref="111"/>')
    map_ = read_edited_map(
        tmp_path,
        {
            9: format_node(9, 60, 2),
            111: ('ref="1111"', 'ref="9"'),
            113: format_way(113, (1111, 9), type="line_thin", subtype="solid"),
            201: (split_member[0], split_member[1].format("right")),
            211: (split_member[0], split_member[1].format("left")),
        },
    )
    side = map_.lanes[2].left
    assert side.points_m.tolist() == [[0, 2], [60, 2], [80, 2]]
    assert (side.beyond, side.mark, side.may_cross) == (0, "solid", False)
    divider = max(map_.elements[:2], key=lambda element: element.length_m)
    assert [span.attributes["mark"] for span in divider.resolve_spans()] == ["dashed", "solid", "dashed"]


def test_lanelet2_unknown_subtype_is_a_lane_only_if_it_continues_a_road(tmp_path):
    map_ = read_edited_map(tmp_path, dict.fromkeys((212, 221, 222), ('"road"', '"main_road"')))
    assert [(lane.id, lane.attributes.get("subtype")) for lane in map_.lanes[2:]] == [(211, None), (212, "main_road")]
    assert map_.dropped["lanelets of an unknown subtype that continue no road (main_road)"] == 2


def test_lanelet2_barrier_between_lanes_is_a_boundary(tmp_path):
    map_ = read_edited_map(tmp_path, {121: ("line_thin", "guard_rail")})
    assert sum_lengths_m(map_, "boundary") == 2 * 160 + 80
    assert (map_.lanes[2].right.kind, map_.lanes[2].right.may_cross) == ("boundary", False)


def test_convert_keeps_every_record_of_a_lanelet2_map(tmp_path, run):
    path = write_vendor_map(tmp_path)
    (tmp_path / "map_projector_info.yaml").write_text(MGRS_PROJECTOR)
    for out in (tmp_path / "copy.osm", tmp_path / "copy.osm", tmp_path / "other/copy.osm"):
        status, _, messages = run("convert", path, "-o", out)
        assert (status, "Dropped" in messages) == (0, False)
        assert read_records(out) == read_records(path)
        assert out.with_name("map_projector_info.yaml").read_text().endswith(MGRS_PROJECTOR)
    assert "(wall): 1" in run("convert", path, "-o", tmp_path / "copy.json")[2]
    assert "(wall): 2" in run("diff", path, path)[2]


def test_convert_georeferences_a_lanelet2_map_with_only_local_coordinates(tmp_path):
    path = write_vendor_map(tmp_path, build_vendor_records(lambda node_id: {"has_degrees": False}))
    expected = lw.convert_map(path, tmp_path / "out/map.osm", origin="50,9", crs="EPSG:32632").reference
    (tmp_path / "out/map_projector_info.yaml").unlink()
    assert lw.read_map(tmp_path / "out/map.osm").reference.offset_m == pytest.approx(expected.offset_m, abs=0.002)


@pytest.mark.parametrize("suffix", ["geojson", "parquet", "gpkg"])
def test_gis_points_and_added_columns_are_read_or_counted(tmp_path, suffix):
    geometries = [shapely.LineString([(9, 50), (9.001, 50)]), *[shapely.Point(9, 50)] * 3]
    properties = [
        {"category": "boundary", "checked_by": "ann"},
        {"category": "stop_sign"},
        {"category": "boundary"},
        {},
    ]
    features = [
        {"type": "Feature", "properties": values, "geometry": shapely.geometry.mapping(geometry)}
        for values, geometry in zip(properties, geometries, strict=True)
    ]
    (tmp_path / "in.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    frame = pyogrio.read_dataframe(tmp_path / "in.geojson")
    (frame.to_parquet if suffix == "parquet" else frame.to_file)(tmp_path / f"map.{suffix}")
    map_ = lw.read_map(tmp_path / f"map.{suffix}")
    assert [(element.category, len(element.points), element.attributes) for element in map_.elements] == [
        ("boundary", 2, {"checked_by": "ann"}),
        ("stop_sign", 1, {}),
    ]
    assert map_.dropped == {"point features with no category, or with that of a line": 2}
