"""The commands reject files that exceed the limits in docs/exports.md."""

import json
import os
import sqlite3
import struct
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow
import pytest
import shapely
from exports.map_contents import READABLE_FORMATS
from pyarrow import parquet

import laneweave as lw

LINE = shapely.LineString([(11, 48), (11.001, 48)])


@pytest.fixture
def assert_rejected(run, tmp_path):
    """Return a function that asserts that every command that reads maps fails on ``path`` with ``message``."""

    def assert_rejected(path, message):
        for arguments in (
            ("convert", path, "-o", tmp_path / "out.json"),
            ("view", path, "-o", tmp_path / "out.html"),
            ("evaluate", path, path),
            ("diff", path, path),
        ):
            status, _, stderr = run(*arguments)
            assert status == 1, arguments
            assert path.name in stderr, arguments
            assert message in " ".join(stderr.split()), arguments

    return assert_rejected


def build_divider_map(points_m, copy_count=1):
    return lw.Map([lw.MapElement("divider", points_m)] * copy_count, "PIT")


def build_geojson(geometry):
    return '{"type":"FeatureCollection","features":[{"properties":{"category":"divider"},"geometry":' + geometry + "}]}"


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_total_length_is_limited(assert_rejected, tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(build_divider_map([[0, 0], [49_000, 0]], 20), path)
    assert lw.read_map(path).length_m == pytest.approx(980_000)
    lw.write_map(build_divider_map([[0, 0], [49_000, 0]], 21), path)
    assert_rejected(path, "1,029 km long with only 42 points")


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_step_length_is_limited(assert_rejected, tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(build_divider_map([[0, 0], [51_000, 0]]), path)
    assert_rejected(path, "has consecutive points over 50 km apart")


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
def test_file_size_is_limited(assert_rejected, tmp_path, suffix):
    path = tmp_path / f"map.{suffix}"
    lw.write_map(build_divider_map([[0, 0], [9, 0]]), path)
    os.truncate(path, 3 << 30)
    assert_rejected(path, "2,147,483,648")
    path.unlink()


def test_point_count_is_limited(tmp_path):
    lw.write_map(build_divider_map(np.zeros((1_000_001, 2))), tmp_path / "map.parquet")
    with pytest.raises(lw.InputError, match="to 1,000,000 points, got 1,000,001"):
        lw.read_map(tmp_path / "map.parquet")


def test_successor_count_is_limited(assert_rejected, town, tmp_path):
    lanes = [replace(town.lanes[0], successors=[1] * 101), *town.lanes[1:]]
    lw.write_map(replace(town, lanes=lanes), tmp_path / "map.json")
    assert_rejected(tmp_path / "map.json", "lane 0 has 101 successors")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("json", '{"elements":[],"x":' + "[" * 10**6 + "]" * 10**6 + "}", "nested too deeply"),
        ("json", json.dumps({"elements": [], "region": "GEOMETRYCOLLECTION(" * 10**5}), "region is nested over 16"),
        ("geojson", build_geojson('{"type":"LineString","coordinates":' + "[" * 10**6), "nested too deeply"),
        ("geojson", build_geojson('{"type":"GeometryCollection","geometries":[' * 17 + "]}" * 17), "over 16 deep"),
        ("osm", '<!DOCTYPE osm [<!ENTITY a "b">]><osm a="&a;"/>', "DOCTYPE"),
    ],
    ids=["json_arrays", "region_wkt", "geojson_coordinates", "geojson_collections", "xml_entity"],
)
def test_nesting_depth_is_limited(assert_rejected, tmp_path, suffix, text, message):
    path = tmp_path / f"map.{suffix}"
    path.write_text(text)
    assert_rejected(path, message)


@pytest.mark.parametrize(
    ("wkb", "row_count", "message"),
    [
        (struct.pack("<BII", 1, 7, 1) * 10**5 + LINE.wkb, 1, "nested over 16 deep"),
        (LINE.wkb, 2 * 10**6, "decodes to over"),
        (shapely.LineString([(11, 48)] * 60_000).wkb, 20_000, "decodes to over"),
    ],
    ids=["nested", "rows", "dictionary"],
)
def test_parquet_expansion_is_limited(assert_rejected, tmp_path, wkb, row_count, message):
    indices = np.zeros(row_count, np.int32)
    row = {"category": "divider", "geometry": wkb}
    table = pyarrow.table({name: pyarrow.DictionaryArray.from_arrays(indices, [value]) for name, value in row.items()})
    geo_metadata = {"primary_column": "geometry", "columns": {"geometry": {"encoding": "WKB"}}}
    parquet.write_table(table.replace_schema_metadata({"geo": json.dumps(geo_metadata)}), tmp_path / "map.parquet")
    assert_rejected(tmp_path / "map.parquet", message)


def test_geopackage_views_are_rejected(assert_rejected, tmp_path):
    path = tmp_path / "map.gpkg"
    lw.write_map(build_divider_map([[0, 0], [9, 0]]), path)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("ALTER TABLE elements RENAME TO source; CREATE VIEW elements AS SELECT * FROM source")
    assert_rejected(path, "'elements' is a view")
