"""Detections from CSV and Parquet tables must equal those of the same drive log."""

import csv
import json
from datetime import UTC, datetime

import numpy as np
import pyarrow
import pytest
from formats.writers import write_jsonl
from pyarrow import parquet

import laneweave as lw
from laneweave.formats.detections import format_detection
from laneweave.formats.parsing import parquet_columns

START_NS = 1_700_000_000_000_000_001
DIVIDER = {
    "category": "divider",
    "score": 0.9,
    "attributes": {"mark": "dashed"},
    "points": [[0, 1.5], [4, 2], [9, 3.25]],
}
BOUNDARY = {"category": "boundary", "score": 0.5, "attributes": {}, "points": [[20, -3.5], [-5, -3.5]]}
FRAMES = [
    {"drive": drive, "site": "depot", "timestamp_ns": START_NS + index, "accuracy_m": 0.5, "elements": elements}
    | {"pose": {"x": 100.5 + 5 * index, "y": 7.0, "yaw": 0.25}}
    for drive in ("007", "b")
    for index, elements in enumerate([[DIVIDER, BOUNDARY], [], [BOUNDARY, BOUNDARY]])
]


def build_rows(encode_points):
    """``encode_points`` returns the geometry cells of each row of a line."""
    rows = []
    for frame in FRAMES:
        cells = {key: frame[key] for key in ("drive", "site", "timestamp_ns", "accuracy_m")}
        cells |= {f"pose_{key}": value for key, value in frame["pose"].items()}
        for line, element in enumerate(frame["elements"]):
            line_cells = {"line": line, "category": element["category"], "score": element["score"]}
            rows += [cells | line_cells | element["attributes"] | item for item in encode_points(element["points"])]
        rows += [] if frame["elements"] else [cells]
    return rows


def write_csv(path, rows, **options):
    with path.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path.with_suffix(".csv")


def write_parquet(path, rows, **options):
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in {key: None for row in rows for key in row}})
    parquet.write_table(table, path.with_suffix(".parquet"), row_group_size=5, **options)
    return path.with_suffix(".parquet")


def encode_point_rows(points):
    return [{"point": index, "x": float(x), "y": float(y)} for index, (x, y) in enumerate(points)]


def describe_drives(drives):
    return [
        (drive.name, drive.site, drive.dropped, frame.timestamp_ns, frame.accuracy_m, frame.pose.site_from_ego.tolist(),
         sorted((item.category, item.score, item.points.tolist(), dict(item.attributes)) for item in frame.elements))
        for drive in drives
        for frame in sorted(drive.frames(), key=lambda frame: frame.timestamp_ns)
    ]  # fmt: skip


@pytest.fixture(autouse=True, params=["csv_module", "pyarrow"])
def select_csv_parser(request, monkeypatch):
    monkeypatch.setattr(format_detection, "ARROW_CSV_BYTES", 0 if request.param == "pyarrow" else 1 << 30)


@pytest.fixture
def expected(tmp_path_factory):
    return describe_drives(lw.read_drives(write_jsonl(tmp_path_factory.mktemp("log") / "log.jsonl", FRAMES)))


@pytest.mark.parametrize(
    ("write_table", "encode_points"),
    [
        (write_csv, encode_point_rows),
        (write_csv, lambda points: [{"points": json.dumps(points)}]),
        (write_csv, lambda points: [{"points": str(list(map(tuple, points)))}]),
        (write_parquet, encode_point_rows),
        (write_parquet, lambda points: [{"points": json.dumps(points)}]),
        (write_parquet, lambda points: [{"points": points}]),
        (write_parquet, lambda points: [{"points": [{"x": x, "y": y} for x, y in points]}]),
        (write_parquet, lambda points: [dict(zip("xy", zip(*points, strict=True), strict=True))]),
    ],
)
def test_table_in_any_row_order_equals_the_drive_log(tmp_path, expected, write_table, encode_points):
    rows = build_rows(encode_points)
    assert describe_drives(lw.read_drives(write_table(tmp_path / "a", rows))) == expected
    np.random.default_rng(0).shuffle(rows)
    assert describe_drives(lw.read_drives(write_table(tmp_path / "a", rows))) == expected


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_text_may_have_any_encoding(tmp_path, expected, encoding):
    options = {"use_dictionary": False, "column_encoding": {"category": encoding}}
    assert (
        describe_drives(lw.read_drives(write_parquet(tmp_path / "a", build_rows(encode_point_rows), **options)))
        == expected
    )


@pytest.mark.parametrize("line", ["", "," * 13, "#" + "," * 12 + "1,2", "{header}"])
def test_irregular_line_in_csv_is_skipped(tmp_path, expected, line):
    path = write_csv(tmp_path / "a", build_rows(encode_point_rows))
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join([header, *rows[:2], line.format(header=header), *rows[2:]]))
    assert describe_drives(lw.read_drives(path)) == expected


def test_pose_and_letter_case_need_not_repeat_in_every_row(tmp_path, expected):
    rows = build_rows(encode_point_rows)
    rows[0] |= {"pose_x": None, "category": "Divider"}
    rows[2] |= {"pose_x": None, "pose_yaw": None}
    assert describe_drives(lw.read_drives(write_csv(tmp_path / "a", rows))) == expected


def test_spreadsheet_export_equals_the_drive_log(tmp_path, expected):
    path = write_csv(tmp_path / "a", build_rows(encode_point_rows), delimiter=";")
    header, body = path.read_text().replace(".", ",").split("\n", 1)
    path.write_text(f"\ufeffDetections\n\n{header.upper().replace(';X;', ';X (m);')}\n{body};;;\n")
    assert describe_drives(lw.read_drives(path)) == expected


@pytest.mark.parametrize("write_table", [write_csv, write_parquet])
def test_polynomials_are_sampled_over_their_range(tmp_path, write_table):
    frame = {"timestamp": datetime(2024, 1, 1, tzinfo=UTC), "x": 3.0, "y": 4.0, "yaw": 0.0, "category": "divider"}
    rows = [
        frame | {"c0": 1.5, "c1": 0.1, "c2": -0.01, "c3": 0.001, "x_min": -4.0, "x_max": 21.0},
        frame | {"c0": -2.0, "c1": 0.5, "x_min": 0.0, "x_max": 4.0},
        frame | {"c0": -2.0, "c2": 0.5, "x_min": 0.0, "x_max": 4.0},
        frame | {"c0": -2.0, "c1": 0.0, "x_min": 0.0, "x_max": 1e300},
    ]
    (drive,) = lw.read_drives(write_table(tmp_path / "a", rows))
    (frame,) = drive.frames()
    x_m, y_m = frame.elements[0].points.T
    assert (x_m[0], x_m[-1], len(x_m)) == (-4, 21, 14)
    np.testing.assert_allclose(y_m, 1.5 + 0.1 * x_m - 0.01 * x_m**2 + 0.001 * x_m**3)
    assert frame.elements[1].points.tolist() == [[0, -2], [2, -1], [4, 0]]
    assert (frame.timestamp_ns, frame.pose.site_from_ego[:2, 3].tolist()) == (1_704_067_200 * 10**9, [3, 4])
    assert drive.dropped == {"lines with NaN or infinity": 1, "lines with a point over 500 m from the vehicle": 1}


def test_table_takes_poses_from_a_table_in_the_same_directory(tmp_path):
    (tmp_path / "poses.csv").write_text("token,x,y,yaw\n1,10,0,0\n2,20,0,0\n")
    (tmp_path / "lines.csv").write_text("frame,line,category,x,y,z\n2,0,divider,0,1,0.5\n2,0,divider,5,1,0.5\n")
    (drive,) = lw.read_drives(tmp_path, poses=tmp_path / "poses.csv")
    assert (drive.name, drive.site_points_m().tolist()) == ("lines", [[20, 1, 0.5], [25, 1, 0.5]])
    with pytest.raises(lw.InputError, match=r"lines\.csv: no frame has a pose.*pose_x"):
        lw.read_drives(tmp_path)


def test_pose_tables_and_maps_are_not_detections(tmp_path):
    write_csv(tmp_path / "detections", build_rows(encode_point_rows))
    poses = [{"timestamp_ns": 1, "lane_id": 1, "x": 1.0, "y": 2.0, "yaw": 0.0}]
    map_ = lw.Map([lw.MapElement("divider", [[0, 0], [9, 0]])], "boston-seaport")
    lw.write_map(lw.georeference(map_), tmp_path / "map.parquet")
    others = [
        write_csv(tmp_path / "poses", poses),
        write_parquet(tmp_path / "poses", poses),
        write_csv(tmp_path / "map", [{"line": 0, "category": "divider", "x": 0, "y": 0}]),
        tmp_path / "map.parquet",
    ]
    assert lw.read_drives(tmp_path)[0].dropped == {"files that hold no detections": 4}
    for path in others:
        with pytest.raises(lw.InputError, match="a table of detections has"):
            lw.read_drives(path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("frame,line,category,x,y\n", "the table is empty"),
        ("frame,line,category,x,y\n0,0,divider,1,2\n0,0,divider,1 m,2\n", "line 3: '1 m'"),
        ("frame,line,category,x,y\n0,0,divider,1,2\n0,0,div", "line 3: .*truncated"),
        ("frame,line,category,x,y\n0,0,divider,1,2\n0,,divider,2,2\n", "line 3: the point has no 'line'"),
        ("frame,line,category,x,y\n0,0,divider,1,2\n0,0,,2,2\n", "line 3: category must be"),
        ("frame,line,category,x,y,ego_x,ego_y\n0,0,divider,1,2,0,0\n", "no column 'yaw'"),
        ('frame,category,points\n0,divider,"[[1, 2], [3]]"\n', r"line 2: every point must be \[x, y\]"),
        ("frame,category,points\n0,divider,LINESTRING (1 2)\n", r"line 2.*list of \[x, y\]"),
        ("frame,category,c0,c1\n0,divider,1,2\n", "no column 'x_max'"),
        ("frame,category,c0,c1,c3,x_max\n0,divider,1,2,0,9\n", "no column 'c2'"),
        ("frame,category,c0,c1,x_max,x,y,yaw\n0,a,1,0,9,0,0,0\n0,a,1,0,9,5,0,0\n", "line 3: 'x' differs"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, table, message):
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(lw.InputError, match=rf"table\.csv.*{message}"):
        lw.read_drives(tmp_path)


def test_truncated_parquet_is_an_error(tmp_path):
    path = write_parquet(tmp_path / "a", build_rows(encode_point_rows))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(lw.InputError, match=r"a\.parquet: invalid or truncated"):
        lw.read_drives(tmp_path)


def test_parquet_that_expands_past_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_columns, "FLAT_BASE_LIMIT_BYTES", 1 << 20)
    columns = dict.fromkeys(("frame", "line", "category", "x", "y"), np.zeros(200_000))
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    with pytest.raises(lw.InputError, match=r"a\.parquet: the table decodes to over 1 MiB"):
        lw.read_drives(tmp_path)
