"""Every readable format keeps the ids and traffic semantics of a map, and GIS layers are valid."""

import json
from dataclasses import replace

import pyogrio
import pytest
import shapely
from exports.map_contents import READABLE_FORMATS, extract_fields, flatten_points_m

import laneweave as lw

BOW_TIE_M = [[0, 0], [4, 9], [4, 0], [0, 9], [0, 0]]
L_SHAPE_WITH_LOOP_M = [[0, 0], [20, 0], [20, 2.2], [20.2, 2], [2, 2], [2, 20], [0, 20], [0, 0]]


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_round_trip_preserves_ids_and_traffic_semantics(junction, tmp_path, suffix):
    lw.write_map(junction, tmp_path / f"map.{suffix}")
    restored = lw.read_map(tmp_path / f"map.{suffix}")
    assert extract_fields(restored) == extract_fields(junction)
    assert [lane.id for lane in restored.lanes] == [lane.id for lane in junction.lanes]
    assert flatten_points_m(restored) == pytest.approx(flatten_points_m(junction), abs=0.0011)


def test_gis_export_numbers_lanes_without_a_unique_id(junction, tmp_path):
    lanes = [
        replace(lane, id=[1, 1, None][index] if index < 3 else lane.id) for index, lane in enumerate(junction.lanes)
    ]
    lw.write_map(replace(junction, lanes=lanes), tmp_path / "map.parquet")
    restored = lw.read_map(tmp_path / "map.parquet")
    assert [lane.id for lane in restored.lanes[:3]] == [1, 0, 2]
    assert extract_fields(restored) == extract_fields(junction)


def test_lanes_still_find_their_elements_if_one_id_is_text(junction, tmp_path):
    elements = [*junction.elements, replace(junction.elements[-1], id="added")]
    lw.write_map(replace(junction, elements=elements), tmp_path / "map.parquet")
    restored = lw.read_map(tmp_path / "map.parquet")
    assert {id_ for lane in restored.lanes for id_ in lane.traffic_light_ids} == {restored.elements[3].id}


def test_lane_column_on_an_element_is_a_user_attribute(tmp_path):
    geometry = {"type": "LineString", "coordinates": [[3, 0], [3, 0.001]]}
    properties = {"confidence": "high", "color": "yellow"}
    features = [{"properties": {"category": "divider", **properties}, "geometry": geometry}]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    assert lw.read_map(tmp_path / "a.geojson").elements[0].attributes == properties


@pytest.mark.parametrize(
    ("ring_m", "expected_area_m2"), [(BOW_TIE_M, 36), (L_SHAPE_WITH_LOOP_M, 76), ([[0, 0], [1, 1], [2, 2], [0, 0]], 0)]
)
def test_invalid_crossing_becomes_a_valid_geometry(ring_m, expected_area_m2):
    (geometry,) = lw.to_shapely(lw.Map([lw.MapElement("ped_crossing", ring_m)]))
    assert geometry.is_valid
    assert geometry.area == pytest.approx(expected_area_m2, abs=0.1)


def test_each_geopackage_layer_has_one_valid_geometry_type(junction, tmp_path):
    path = tmp_path / "map.gpkg"
    for _ in range(2):  # The second export must recognize all layers as its own.
        lw.write_map(replace(junction, elements=[*junction.elements, lw.MapElement("ped_crossing", BOW_TIE_M)]), path)
    types = dict(pyogrio.list_layers(path))
    assert types == dict.fromkeys(("elements", "lanes", "lane_sides"), "LineString") | {
        "crossings": "Polygon",
        "points": "Point",
    }
    for layer, geometry_type in types.items():
        geometries = pyogrio.read_dataframe(path, layer=layer).geometry
        assert set(geometries.geom_type) == {geometry_type}
        assert shapely.is_valid(geometries).all()
