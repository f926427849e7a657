"""Read GIS and Lanelet2 exports with the third-party tools that consume it."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from xml.etree import ElementTree

import geopandas
import numpy as np
import pyogrio
import pytest
import shapely
from exports.lanelet2_runner import needs_lanelet2, run_lanelet2_report
from lanes.roads import find_lane_at
from pyarrow import parquet

import laneweave as lw

PIT_ORIGIN_UTM_M = np.array([583710.007, 4477260.000])


@pytest.fixture(params=["junction", "simulated_map"])
def lane_map(request):
    return request.getfixturevalue(request.param)


def compute_max_distance_m(points_m, line_m):
    return shapely.distance(shapely.points(np.array(points_m)[:, :2]), shapely.LineString(line_m)).max()


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "parquet"])
def test_gis_tools_read_every_element_and_lane_at_its_position(town, special_name, tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(town, path)
    if suffix == "parquet":
        layers = [geopandas.read_parquet(path)]
    else:
        layers = [pyogrio.read_dataframe(path, layer=name) for name, _ in pyogrio.list_layers(path)]
    rows = [row for layer in layers for row in layer.to_crs(32617).itertuples()]
    assert {row.site for row in rows} == {special_name}
    element_rows = sorted((row for row in rows if row.kind == "element"), key=lambda row: row.element_id)
    for row, element in zip(element_rows, town.elements, strict=True):
        assert (row.category, row.score, row.element_id) == (element.category, element.score, element.id)
        assert row.geometry.geom_type == ("Polygon" if row.category == "ped_crossing" else "LineString")
        assert compute_max_distance_m(element.points, shapely.get_coordinates(row.geometry) - PIT_ORIGIN_UTM_M) < 0.001
    for row, lane in zip([row for row in rows if row.kind == "lane"], town.lanes, strict=True):
        assert shapely.get_coordinates(row.geometry) - PIT_ORIGIN_UTM_M == pytest.approx(lane.centerline_m, abs=0.001)
        assert (bool(row.inferred), row.drives) == (lane.inferred, lane.drives)
    assert list(tmp_path.iterdir()) == [path]


def test_geojson_conforms_to_rfc_7946(town, tmp_path):
    lw.write_map(town, tmp_path / "map.geojson")
    collection = json.loads((tmp_path / "map.geojson").read_bytes())
    geometries = [feature["geometry"] for feature in collection["features"]]
    (ring,) = next(geometry["coordinates"] for geometry in geometries if geometry["type"] == "Polygon")
    assert "crs" not in collection
    assert ring[0] == ring[-1] == pytest.approx([-80, 40.45], abs=0.05)
    assert shapely.LinearRing(ring).is_ccw


def test_geopackage_and_geoparquet_declare_heights(town, tmp_path):
    map_ = replace(town, elements=[*town.elements, lw.MapElement("divider", [[0, 0, 4], [9, 0, 5]])])
    lw.write_map(map_, tmp_path / "map.gpkg")
    with closing(sqlite3.connect(tmp_path / "map.gpkg")) as database:
        z_flags = dict(database.execute("SELECT table_name, z FROM gpkg_geometry_columns"))
    assert z_flags == {
        "elements": 2,
        "crossings": 0,
        "lanes": 0,
        "lane_sides": 0,
    }  # 2 is optional, and 0 is prohibited.
    lw.write_map(map_, tmp_path / "map.parquet")
    geo_metadata = json.loads(parquet.read_metadata(tmp_path / "map.parquet").metadata[b"geo"])
    _, _, z_min_m, _, _, z_max_m = geo_metadata["columns"]["geometry"]["bbox"]
    assert (z_min_m, z_max_m) == (4, 5)


def test_map_converts_to_shapely_and_to_a_geodataframe(town):
    assert shapely.area(lw.to_shapely(town)).sum() == pytest.approx(42)
    frame = lw.to_geodataframe(town)
    assert frame.crs.to_epsg() == 32617
    assert len(frame) == len(town.elements) + 3 * len(town.lanes)
    assert shapely.get_coordinates(frame.geometry[0]) - PIT_ORIGIN_UTM_M == pytest.approx(town.elements[0].points)
    assert lw.to_geodataframe(lw.Map(town.elements)).crs is None


@needs_lanelet2
def test_lanelet2_reads_the_same_sides_successors_and_lane_changes(lane_map, tmp_path):
    assert any(lane.neighbours for lane in lane_map.lanes)
    for road, lane in zip(run_lanelet2_report(lane_map, tmp_path)["roads"], lane_map.lanes, strict=True):
        for bound, side in ((road["left"], lane.left), (road["right"], lane.right)):
            assert np.array(bound) == pytest.approx(side.points_m[:, :2], abs=0.002)
        assert set(road["successors"]) == set(lane.successors)
        assert set(road["neighbours"]) == set(lane.neighbours)
        assert ("turn_direction" in road["tags"]) == lane.in_junction


@needs_lanelet2
def test_lanelet2_routes_a_turn_and_reads_the_crosswalk_and_names(town, special_name, tmp_path):
    start = find_lane_at(town, 2450, 1494.75)
    north = find_lane_at(town, 2501.75, 1550)
    oncoming = find_lane_at(town, 2498.25, 1550)
    report = run_lanelet2_report(town, tmp_path, [(start, north), (start, oncoming)], lane_changes=True)
    assert report["routed"] == [True, False]
    (crosswalk,) = report["crosswalks"]
    (_, start_y_m), (_, end_y_m) = crosswalk["left"]
    assert abs(end_y_m - start_y_m) == pytest.approx(14, abs=0.01)
    assert special_name in [tags.get("laneweave:category") for tags in report["way_tags"]]
    assert ElementTree.parse(tmp_path / "map.osm").find("MetaInfo").get("site") == special_name
