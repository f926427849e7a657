"""Read exports after other tools have opened, edited and saved them."""

import json
from xml.etree import ElementTree

import pyarrow
import pyogrio
import pytest
import shapely
from exports.map_contents import extract_fields, flatten_points_m
from pyarrow import parquet

import laneweave as lw

GIS_FORMATS = ["geojson", "parquet", "gpkg"]


def save_and_read_frame(frame, path):
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_file)(path)
    return lw.read_map(path)


def capitalize_columns(frame):
    return frame.rename(columns={name: name.upper() for name in frame if name != "geometry"})


def replace_nulls_with_empty_strings(frame):
    return frame.fillna(dict.fromkeys(("attributes", "successors", "mark", "category"), ""))


def wrap_in_collections(frame):
    parts = [(shapely.MultiPolygon if shape.area else shapely.MultiLineString)([shape]) for shape in frame.geometry]
    return frame.set_geometry([shapely.GeometryCollection([part]) for part in parts], crs=frame.crs)


def rename_element_kind(frame):
    return frame.replace({"kind": {"element": "paint"}})


@pytest.mark.parametrize("suffix", GIS_FORMATS)
@pytest.mark.parametrize(
    "edit", [capitalize_columns, replace_nulls_with_empty_strings, wrap_in_collections, rename_element_kind]
)
def test_gis_edit_preserves_elements_and_lanes(town, tmp_path, suffix, edit):
    lw.write_map(town, tmp_path / "map.geojson")
    frame = edit(pyogrio.read_dataframe(tmp_path / "map.geojson"))
    restored = lw.reproject(save_and_read_frame(frame, tmp_path / f"edited.{suffix}"), town.reference)
    assert extract_fields(restored) == extract_fields(town)
    assert flatten_points_m(restored) == pytest.approx(flatten_points_m(town), abs=0.002)


@pytest.mark.parametrize("suffix", GIS_FORMATS)
def test_read_map_converts_heights_in_feet_to_metres(tmp_path, suffix):
    frame = lw.to_geodataframe(lw.Map([lw.MapElement("divider", [[0, 0, 100], [9, 0, 100]])], "PIT"))
    restored = save_and_read_frame(frame.set_crs("EPSG:32617+8228", allow_override=True), tmp_path / f"map.{suffix}")
    assert restored.elements[0].points.tolist() == [[0, 0, 30.48], [9, 0, 30.48]]


def test_read_map_rejects_a_lane_with_several_centerlines(town, tmp_path):
    frame = lw.to_geodataframe(town)
    frame.loc[len(frame) - 1, "geometry"] = shapely.MultiLineString([frame.geometry.iloc[-1]] * 2)
    with pytest.raises(lw.InputError, match="several lines of kind 'lane'"):
        save_and_read_frame(frame, tmp_path / "map.geojson")


@pytest.mark.parametrize("flavor", ["iso", "extended"])
@pytest.mark.parametrize("byte_order", [0, 1])
@pytest.mark.parametrize(
    ("axes", "extra_values", "expected_z"), [("", "", []), ("M", "7", []), ("Z", "7", [7]), ("ZM", "7 8", [7])]
)
def test_read_map_parses_every_wkb_variant(tmp_path, flavor, byte_order, axes, extra_values, expected_z):
    geometry = shapely.from_wkt(f"MULTILINESTRING {axes} ((3 0 {extra_values}, 3 0.001 {extra_values}))")
    geometry = shapely.set_srid(geometry, 4326)
    wkb = shapely.to_wkb(geometry, flavor=flavor, byte_order=byte_order, include_srid=flavor == "extended")
    columns = {"shape": {"encoding": "WKB"}, "centre": {"encoding": "point"}}
    metadata = {"geo": json.dumps({"primary_column": "shape", "columns": columns})}
    table = pyarrow.table({"category": ["divider"], "shape": [wkb]}, metadata=metadata)
    parquet.write_table(table, tmp_path / "a.parquet")
    points_m = lw.read_map(tmp_path / "a.parquet").elements[0].points
    assert points_m.tolist() == [[500_000, 0, *expected_z], [500_000, 110.53, *expected_z]]


def test_read_map_ignores_geojson_m_values(tmp_path):
    geometry = {"type": "LineString", "coordinates": [[3, 0, 7, 1], [3, 0.001, 7, 2]]}
    features = [{"properties": {"category": "divider"}, "geometry": geometry}]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    assert lw.read_map(tmp_path / "a.geojson").elements[0].points.tolist() == [[500_000, 0, 7], [500_000, 110.53, 7]]


@pytest.fixture
def osm_root(town, tmp_path):
    """The XML of ``town`` as JOSM saves it, without MetaInfo."""
    lw.write_map(town, tmp_path / "map.osm")
    root = ElementTree.parse(tmp_path / "map.osm").getroot()
    root.remove(root.find("MetaInfo"))
    return root


def save_and_read_osm(root, directory):
    ElementTree.ElementTree(root).write(directory / "edited.osm", encoding="utf-8")
    return lw.read_map(directory / "edited.osm")


def find_first_road(root):
    """Return the first road lanelet, its left way and its right way."""
    lanelet = root.find("relation/tag[@v='road']/..")
    left, right = (root.find(f"way[@id='{member.get('ref')}']") for member in lanelet.findall("member"))
    return lanelet, left, right


def test_read_map_accepts_a_lanelet_with_a_reversed_side(town, osm_root, tmp_path):
    _, left, _ = find_first_road(osm_root)
    nodes = left.findall("nd")
    for node, ref in zip(nodes, [node.get("ref") for node in reversed(nodes)], strict=True):
        node.set("ref", ref)
    restored = save_and_read_osm(osm_root, tmp_path)
    assert extract_fields(restored) == extract_fields(town)
    assert flatten_points_m(restored) == pytest.approx(flatten_points_m(town), abs=0.0011)


def test_read_map_falls_back_to_utm_for_lanelet2_without_a_header(town, osm_root, tmp_path):
    node = osm_root.find("node/tag[@k='laneweave']/..")
    node.remove(node.find("tag[@k='laneweave']"))
    expected = extract_fields(town)._replace(site=None, reference=lw.Reference("EPSG:32617"))
    assert extract_fields(save_and_read_osm(osm_root, tmp_path)) == expected


def test_read_map_names_a_lanelet_with_a_split_side(osm_root, tmp_path):
    lanelet, _, right = find_first_road(osm_root)
    ElementTree.SubElement(lanelet, "member", type="way", role="left", ref=right.get("id"))
    with pytest.raises(lw.InputError, match=f"lanelet {lanelet.get('id')} needs one left"):
        save_and_read_osm(osm_root, tmp_path)
