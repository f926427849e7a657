import json
from pathlib import Path

import numpy as np
import pytest
from formats.writers import build_element, build_frame, write_json, write_jsonl
from hypothesis import given, strategies as st

from laneweave import merge
from laneweave.formats.detections.drives import read_drives, write_drives
from laneweave.model import Drive, Element, Frame, Pose
from laneweave.runtime.errors import InputError

STORED_LOG = Path(__file__).parent / "stored/drive.jsonl"
NAN = float("nan")


@pytest.fixture
def read_log(tmp_path):
    return lambda *frames, **options: read_drives(write_jsonl(tmp_path / "log.jsonl", frames), **options)


def test_stored_log_is_read_with_all_fields():
    (drive,) = read_drives(STORED_LOG)
    assert (drive.name, drive.site, drive.tokens) == ("morning", "depot", ("first", "second"))
    assert drive.timestamps_ns.tolist() == [1700000000000000001, 1700000000500000001]
    assert drive.lines.categories == ("Stop line", "divider")
    assert drive.lines.scores.tolist() == [0.9, 1.0]
    assert drive.lines.attributes == {0: {"mark": "dashed", "color": "white"}}
    assert np.allclose(drive.site_points_m(), [[100, 202, 0], [110, 202, 0], [105, 201, 3.5], [103, 201, 3.5]])


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n  ").rstrip(),
        lambda text: text.replace("1700000000000000001", '"1700000000000000001"'),
    ],
    ids=["bom", "crlf", "blank lines", "string timestamp"],
)
def test_equivalent_encodings_give_the_same_drive(tmp_path, transform):
    (tmp_path / "log").write_bytes(transform(STORED_LOG.read_text()).encode())
    (drive,) = read_drives(tmp_path / "log")
    (expected,) = read_drives(STORED_LOG)
    assert np.array_equal(drive.site_points_m(), expected.site_points_m())
    assert np.array_equal(drive.timestamps_ns, expected.timestamps_ns)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        *(({"points": [[0, y], [1, 1]]}, "NaN") for y in (NAN, np.inf, -np.inf, None, "NaN")),
        ({"points": [None, [1, 1]]}, "NaN"),
        ({"score": NAN}, "NaN"),
        *(({"points": points}, "fewer than two") for points in ([], None, [[1, 1]])),
        ({"points": [[1, 1], [1, 1]]}, "no length"),
        ({"points": [[1, 1], [1e300, 1]]}, "over 500 m"),
    ],
)
def test_invalid_line_is_dropped_and_counted(read_log, overrides, reason):
    (drive,) = read_log(
        build_frame(drive="NaN", elements=[build_element(), build_element(**overrides), build_element()])
    )
    assert drive.name == "NaN"
    assert drive.lines.points_m.tolist() == [[-20, 1.5], [20, 1.5]] * 2
    assert [(reason in key, count) for key, count in drive.dropped.items()] == [(True, 1)]


def test_nan_inside_a_string_is_not_replaced(read_log):
    name = 'NaN, "Infinity] \\'
    (drive,) = read_log(
        build_frame(drive=name),
        build_frame(1, drive=name, elements=[build_element(score=-np.inf), build_element(category="NaN}")]),
    )
    assert (drive.name, len(drive), drive.lines.categories) == (name, 2, ("NaN}", "divider"))
    assert drive.dropped == {"lines with NaN or infinity": 1}


def test_float_timestamps_and_decomposed_unicode_are_normalized(read_log):
    (drive,) = read_log(
        build_frame(site="Zu\u0308rich", timestamp_ns=1.7e18), build_frame(site="Z\u00fcrich", timestamp_ns=5)
    )
    assert (drive.site, drive.timestamps_ns.tolist()) == ("Z\u00fcrich", [17 * 10**17, 5])


def test_all_null_scores_default_to_one(read_log):
    assert read_log(build_frame(elements=[build_element(score=None)] * 2))[0].lines.scores.tolist() == [1, 1]


def test_heights_of_one_drive_do_not_make_another_3d(read_log):
    elevated = build_element(points=[[0, 0, 2], [5, 0, 2]])
    drive_a, drive_b = read_log(build_frame(elements=[build_element(), elevated]), build_frame(drive="b"))
    assert drive_a.lines.points_m[:, 2].tolist() == [0, 0, 2, 2]
    assert not drive_b.has_heights


def test_irregular_line_in_a_later_batch_keeps_line_order(read_log):
    lines = [build_element(points=[[0, i / 100], [1, i / 100]]) for i in range(2500)]
    lines[1500] = build_element(points=[[0, 15, 7], [1, 15, 7]])
    points = read_log(build_frame(elements=lines[:900]), build_frame(1, elements=lines[900:]))[0].lines.points_m
    assert points[::2, 1].tolist() == [i / 100 for i in range(2500)]
    assert np.flatnonzero(points[:, 2]).tolist() == [3000, 3001]


def test_frames_and_drives_without_pose_are_counted(read_log):
    poses = [None, {}, {"x": NAN, "y": 0, "yaw": 0}, {"translation": [0, 0, 0], "rotation": [None] * 4}]
    (drive,) = read_log(
        build_frame(), *(build_frame(pose=pose) for pose in poses), {"drive": "0", "elements": [build_element()]}
    )
    assert (len(drive), len(drive.lines)) == (1, 1)
    assert drive.dropped == {"frames with no pose": 5, "drives with no pose": 1}
    with pytest.raises(InputError, match="--poses"):
        read_log(build_frame(pose=None))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pose": {"translation": [0, 0, 0], "rotation": [0, 0, 0, 0]}}, "line 3: the quaternion .* is not a rotation"),
        ({"pose": {"translation": [0, 0, 0], "rotation": [0, 0, 1]}}, "line 3: .*length 4.*rotation"),
        ({"pose": {"lat": 48.1, "lon": 11.5, "yaw": 0}}, "line 3: .*latitude"),
        ({"pose": {"x": 1e12, "y": 0, "yaw": 0}}, "line 3: the pose lies over"),
        ({"timestamp_ns": 2**64}, "line 3: .*timestamp_ns"),
        ({"elements": [build_element(), build_element(category=" ")]}, "line 3, element 2: category must be"),
        ({"elements": [build_element(score=90)]}, "frame 3 has the score 90"),
        *(
            ({"elements": [build_element(points=points)]}, r"line 3, element 1.*\[x, y\]")
            for points in ([1, 2, 3, 4], [[1], [2, 3, 4]], [[1, 2, 3, 4]] * 2, [["a", 1]], "[[1,2],[3,4]]", 7)
        ),
    ],
)
def test_invalid_record_error_names_file_and_line(read_log, overrides, message):
    with pytest.raises(InputError, match=rf"log\.jsonl.*{message}"):
        read_log(build_frame(0), build_frame(1), build_frame(2, **overrides), build_frame(3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (b"\xff\xfe{\0", "UTF-8"),
        (json.dumps([build_frame()]).encode(), "one list.*on each line"),
        (json.dumps(build_frame(), indent=2).encode(), "indented.*on each line"),
    ],
)
def test_unreadable_log_is_rejected(tmp_path, content, message):
    (tmp_path / "log.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_drives(tmp_path)


@pytest.mark.parametrize(
    "select_paths",
    [
        lambda directory: directory,
        lambda directory: [directory / "2.jsonl", directory / "1.jsonl", directory / "1.jsonl"],
        lambda directory: str(directory / "*.jsonl"),
        lambda directory: iter([directory, directory / "1.jsonl"]),
    ],
    ids=["directory", "repeated files", "glob", "iterator"],
)
def test_frames_are_grouped_by_drive_across_files(tmp_path, select_paths):
    solid = build_element(attributes={"mark": "solid"})
    write_jsonl(tmp_path / "1.jsonl", [build_frame(0, drive="b"), build_frame(0), build_frame(1, drive="b")])
    write_jsonl(tmp_path / "2.jsonl", [build_frame(1, elements=[build_element(category="Boundary"), solid])])
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "2.jsonl")
    drive_a, drive_b = read_drives(select_paths(tmp_path))
    assert (drive_a.name, len(drive_a), drive_b.name, len(drive_b)) == ("a", 2, "b", 2)
    assert drive_a.lines.frame_ids.tolist() == [0, 1, 1]
    assert drive_a.lines.attributes == {2: {"mark": "solid"}}
    assert drive_b.lines.categories == ("divider",)


@pytest.fixture
def mixed_directory(tmp_path):
    """One drive log among hidden, backup, nested and unrelated files."""
    for name in ("a.jsonl", ".hidden.jsonl", "a.jsonl~", "old/a.jsonl"):
        write_jsonl(tmp_path / name, [build_frame(pose=None, token="t")])
    (tmp_path / "README.md").write_text("# Drives")
    (tmp_path / "poses.csv").write_text("token,x,y,yaw\nt,1,2,0\n")
    write_json(tmp_path / "map.json", {"format_version": 1, "site": "s", "elements": [build_element()]})
    return tmp_path


def test_unrelated_files_in_a_directory_are_skipped_and_counted(mixed_directory):
    (drive,) = read_drives(mixed_directory, poses=mixed_directory / "poses.csv")
    assert (len(drive), drive.dropped) == (1, {"files that hold no detections": 2})


@pytest.mark.parametrize(
    ("name", "message"), [("map.json", "is a map"), ("README.md", "expected a drive log"), ("no*", "no such file")]
)
def test_explicit_path_without_detections_is_rejected(mixed_directory, name, message):
    with pytest.raises(InputError, match=message):
        read_drives([mixed_directory, mixed_directory / name])


def test_unnamed_drives_get_distinct_names_from_their_paths(tmp_path):
    for name in ("x/log.jsonl", "y/log.jsonl", "y/other.jsonl"):
        write_jsonl(tmp_path / name, [build_frame(drive=None)])
    names = [drive.name for drive in read_drives(tmp_path / "**")]
    assert names == [f"{tmp_path}/x/log.jsonl", f"{tmp_path}/y/log.jsonl", "other"]


def test_drive_name_at_two_sites_gives_two_drives(read_log):
    drives = read_log(build_frame(site="north"), build_frame(site="south"), build_frame(drive="b"), site="default")
    assert [(drive.name, drive.site) for drive in drives] == [
        ("a@north", "north"),
        ("a@south", "south"),
        ("b", "default"),
    ]


COORDINATES = st.floats(-100, 100)
TILTS = st.floats(-0.2, 0.2)
ELEMENTS = st.builds(
    Element,
    st.sampled_from(["divider", "Halt", "ped_crossing"]),
    st.lists(st.tuples(COORDINATES, COORDINATES), max_size=4) | st.lists(st.tuples(*[COORDINATES] * 3), max_size=4),
    st.floats(0, 1),
    st.dictionaries(st.text(max_size=3), st.text(max_size=3) | st.booleans() | st.integers(0, 9), max_size=2),
)
POSES = st.builds(Pose.from_xy_yaw, st.floats(1e3, 6e6), COORDINATES, st.floats(-7, 7)) | st.builds(
    lambda yaw, tilt, z: Pose.from_quaternion([5e5, 4e6, z], [np.cos(yaw), tilt / 2, tilt / 3, np.sin(yaw)]),
    st.floats(-4, 4),
    TILTS,
    COORDINATES,
)
FRAMES = st.builds(Frame, POSES, st.lists(ELEMENTS, max_size=3), st.integers(0, 2**63 - 1), st.just("token"))


@given(st.lists(FRAMES, min_size=1, max_size=4), st.sampled_from(["all.jsonl", "directory"]))
def test_round_trip_preserves_all_fields(tmp_path_factory, frames, out):
    drive = Drive.from_frames(frames, name="../ü/1", site="Straße")
    (path,) = write_drives([drive], tmp_path_factory.mktemp("out") / out)
    (restored,) = read_drives(path)
    assert (restored.name, restored.site, restored.tokens) == (drive.name, drive.site, drive.tokens)
    assert restored.timestamps_ns.tolist() == drive.timestamps_ns.tolist()
    assert restored.lines.attributes == drive.lines.attributes
    assert restored.lines.scores.tolist() == drive.lines.scores.tolist()
    assert restored.lines.frame_ids.tolist() == drive.lines.frame_ids.tolist()
    np.testing.assert_allclose(restored.site_points_m(), drive.site_points_m(), rtol=0, atol=1e-8)


def test_real_drive_merges_identically_after_round_trip(shared, tmp_path):
    drives = read_drives(shared / "data/real-drives/drives/scene-0103.jsonl")
    expected = merge(drives).elements
    actual = merge(read_drives(write_drives(drives, tmp_path))).elements
    assert expected
    assert [element.points.tolist() for element in actual] == [element.points.tolist() for element in expected]


def test_write_drives_rejects_duplicate_names(read_log, tmp_path):
    with pytest.raises(InputError, match="two drives are named 'a'"):
        write_drives(read_log(build_frame()) * 2, tmp_path / "out")
