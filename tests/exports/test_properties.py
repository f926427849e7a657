"""Property tests: any map survives a round trip, and any corrupt file gives a result or an ``InputError``."""

import json
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import shapely
from exports.map_contents import READABLE_FORMATS, extract_fields, flatten_points_m
from formats.test_camera_logs import write_rig_dataset
from formats.test_ground_truth import build_argoverse2_archive, build_lanelet2_xml, build_nuscenes_expansion
from hypothesis import given, settings, strategies as st

import laneweave as lw
from laneweave.formats.cameras import read_camera_logs
from laneweave.model import MapLane, Side

TEXTS = st.text(st.characters(categories=("L", "N", "P", "S", "Z")) | st.sampled_from("\n\t"), min_size=1, max_size=6)
OPTIONAL_COUNTS = st.none() | st.integers(0, 10**6)
COORDINATES_M = st.integers(-900_000, 900_000).map(lambda millimetres: millimetres / 1000)
REGION_WKT = "POLYGON ((0 0, 9 0, 9 9, 0 0))"

EDGE_CASE_VALUES = [
    *("0", "-1", "1.5", "1e-320", "1e308", "9" * 30, "NaN"),
    *("null", "true", '""', '"a"', "[]", "[[]]", "[0, 0]", "{}"),
]
JSON_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d[\d.e]*|\[[^][]*\]|\{[^{}]*\}')


@st.composite
def generate_lane_grids(draw, height_m):
    """Generate adjacent and consecutive lanes that head east. ``height_m`` is ``[z]``, or ``[]`` for 2D lanes."""
    row_count = draw(st.integers(0, 2))
    column_count = draw(st.integers(1, 2))
    styles = st.tuples(st.sampled_from(["divider", "boundary", "virtual"]), st.sampled_from([None, "dashed", "zigzag"]))
    lanes = []
    for column in range(column_count):
        x_m = 20 * column
        side_styles = [(kind, mark if kind == "divider" else None) for kind, mark in (draw(styles) for _ in range(3))]
        sides_m = [np.array([[x_m, y_m, *height_m], [x_m + 20, y_m, *height_m]]) for y_m in (0, -3, -6)]
        for row in range(row_count):
            index = len(lanes)
            lane = MapLane(
                np.mean(sides_m[row : row + 2], axis=0),
                successors=[index + row_count] if column + 1 < column_count else [],
                in_junction=draw(st.booleans()),
                left=Side(sides_m[row], *side_styles[row], index - 1 if row else None),
                right=Side(sides_m[row + 1], *side_styles[row + 1], index + 1 if row + 1 < row_count else None),
                drives=draw(st.integers(0, 9)),
            )
            lanes.append(lane)
    return lanes


@st.composite
def generate_maps(draw):
    height_m = draw(st.sampled_from([[], [31.5]]))
    ids = draw(st.sampled_from([OPTIONAL_COUNTS, TEXTS]))
    heights_m = [st.floats(1, 99).map(lambda z_m: round(z_m, 3))] if height_m else []
    points = st.tuples(COORDINATES_M, COORDINATES_M, *heights_m)
    categories = st.sampled_from(["divider", "ped_crossing"]) | TEXTS.map("a{}".format)
    attribute_values = TEXTS | st.booleans() | st.integers(-9, 9) | COORDINATES_M
    elements = []
    for category in draw(st.lists(categories, max_size=3)):
        points_m = draw(st.lists(points, min_size=2, max_size=6))
        if category == "ped_crossing" and not (len(points_m) > 2 and shapely.Polygon(points_m).is_valid):
            points_m = points_m[:2]  # GIS formats repair an invalid polygon.
        element = lw.MapElement(
            category,
            points_m + points_m[:1] if category == "ped_crossing" else points_m,
            attributes=draw(st.dictionaries(TEXTS, attribute_values, max_size=2)),
            id=draw(ids),
            frames=draw(OPTIONAL_COUNTS),
            drives=draw(OPTIONAL_COUNTS),
            uncertainty_m=draw(st.none() | st.floats(0, 9)),
            score=draw(st.floats(0, 1)),
        )
        elements.append(element)
    region_wkt = draw(st.sampled_from([None, REGION_WKT]))
    map_ = lw.Map(elements, draw(st.none() | TEXTS), region_wkt, lanes=draw(generate_lane_grids(height_m)))
    return lw.georeference(map_, origin=(draw(st.floats(-80, 80)), draw(st.floats(-180, 180))))


@st.composite
def generate_corruptions(draw, content, suffix):
    """Truncate ``content``, change one byte, or replace values with others of a different type or magnitude."""
    random = draw(st.randoms(use_true_random=True))
    if suffix in ("parquet", "gpkg") or random.random() < 0.1:
        offset = random.choice([index for index in range(0, len(content), 3) if content[index]])
        modified = content[:offset] + bytes([random.randrange(256)]) + content[offset + 1 :]
        return modified if random.random() < 0.9 else content[:offset]
    for _ in range(random.randint(1, 2)):
        if suffix == "osm":
            values = re.finditer(rb'(?<==")[^"]*', content)
        else:
            value_starts = re.finditer(rb'[-\d"[{]', content)
            values = filter(None, (JSON_VALUE.match(content, match.start()) for match in value_starts))
        target, other = random.choices(list(values), k=2)
        edge_case = random.choice(EDGE_CASE_VALUES).strip('"' if suffix == "osm" else "").encode()
        content = content[: target.start()] + random.choice([edge_case, edge_case, other[0]]) + content[target.end() :]
    return content


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.fixture(scope="module")
def valid_files(directory, town):
    """The content of one small file of each format, by file name."""
    sides = [Side([[x_m, y_m], [x_m + 9, y_m]]) for x_m in (0, 9) for y_m in (3, 0)]
    lanes = [
        MapLane(sides[0].points_m, successors=[1], left=sides[0], right=sides[1]),
        MapLane(sides[2].points_m, left=sides[2], right=sides[3]),
    ]
    map_ = replace(town, elements=town.elements[-3:], lanes=lanes, region_wkt=REGION_WKT)
    for suffix in READABLE_FORMATS:
        lw.write_map(map_, directory / f"export.{suffix}")
    return {path.name: path.read_bytes() for path in directory.glob("export.*")} | {
        "av2.json": json.dumps(build_argoverse2_archive()).encode(),
        "nuscenes.json": json.dumps(build_nuscenes_expansion()).encode(),
        "truth.osm": build_lanelet2_xml().encode(),
        "rig.json": (write_rig_dataset(directory) / "rig.json").read_bytes(),
    }


@settings(max_examples=20)
@given(generate_maps())
def test_round_trip_preserves_arbitrary_maps_in_every_format(directory, map_):
    for suffix in READABLE_FORMATS:
        path = directory / f"arbitrary/map.{suffix}"
        lw.write_map(map_, path)
        restored = lw.read_map(path)
        assert extract_fields(restored) == extract_fields(map_), suffix
        assert restored.region_wkt == map_.region_wkt, suffix
        assert flatten_points_m(restored) == pytest.approx(flatten_points_m(map_), abs=1e-6), suffix


@pytest.mark.parametrize(
    "name", [*(f"export.{suffix}" for suffix in READABLE_FORMATS), "av2.json", "nuscenes.json", "truth.osm", "rig.json"]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:(pyogrio|contextlib)")  # GDAL warns about corrupt files.
@settings(max_examples=30)
@given(data=st.data())
def test_corrupt_file_raises_only_input_error(directory, valid_files, name, data):
    (directory / name).write_bytes(data.draw(generate_corruptions(valid_files[name], name.partition(".")[2])))
    with suppress(lw.InputError):
        if name == "rig.json":
            read_camera_logs(directory)
            return
        map_ = lw.read_world(directory / name).truth
        if map_.lanes:
            for suffix in ("json", "xodr", "osm", "parquet"):
                lw.write_map(map_, directory / f"out/map.{suffix}")
