"""Properties of all readers: equivalent encodings agree, and corrupt input gives a result or an ``InputError``."""

import csv
import io
import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from formats.writers import (
    build_element,
    build_frame,
    generate_scene,
    write_argoverse2_root,
    write_csv_table,
    write_jsonl,
    write_maptr,
    write_maptr_infos,
    write_maptracker,
    write_maptracker_pickle,
    write_streammapnet_infos,
    write_tracking_pickle,
    write_tum_trajectory,
)
from hypothesis import given, settings, strategies as st

from laneweave.formats.detections.drives import read_drives, write_drives
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

NAMES = st.text(st.sampled_from('aZ9é街 ,;|\t"\\\n\u2028'), max_size=6).map(lambda text: f"a{text}z")
POSE_ROWS = st.lists(st.tuples(st.floats(1e3, 6e6), st.floats(-1e4, 1e4), st.floats(-3, 3)), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(POSE_ROWS, NAMES, st.data())
def test_equivalent_csv_encodings_give_the_same_poses(directory, rows, site, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    decimal_separator = draw_choice(".", ",")
    convert_case = draw_choice(str.lower, str.upper)
    column_order = data.draw(st.permutations(range(6)))
    table = [
        list(
            map(convert_case, ("token", "site", "note", draw_choice("x", "x (m)"), "y", draw_choice("yaw", "yaw_rad")))
        )
    ]
    table += [
        [i, site, site, *(f"{v:.17e}".replace(".", decimal_separator) for v in row)] for i, row in enumerate(rows)
    ]
    text = io.StringIO()
    text.write(draw_choice("", "\ufeff") + draw_choice("", "Poses of 3 May\n\n", "# a comment\n"))
    writer = csv.writer(text, delimiter=draw_choice(*",;\t| "), quoting=draw_choice(csv.QUOTE_ALL, csv.QUOTE_MINIMAL))
    for row in table:
        writer.writerows([[row[i] for i in column_order], *draw_choice([], [[]], [[""] * 6])])
    (directory / "poses.csv").write_bytes(text.getvalue().replace("\r\n", draw_choice("\r\n", "\n", "\r")).encode())
    log = write_jsonl(directory / "bare.jsonl", [build_frame(i, pose=None, token=i) for i in range(len(rows))])
    (drive,) = read_drives(log, poses=directory / "poses.csv")
    assert drive.site == site
    assert np.array_equal(drive.site_from_ego, build_planar_poses(*np.array(rows).T))


@given(POSE_ROWS, NAMES, st.booleans(), st.booleans(), st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans())
def test_equivalent_log_encodings_give_the_same_frames(
    directory, rows, name, ensure_ascii, sort_keys, line_break, numbers_as_text
):
    encode_number = str if numbers_as_text else float
    frames = [
        build_frame(
            drive=name,
            pose={"x": encode_number(x), "y": encode_number(y), "yaw": encode_number(yaw)},
            elements=[build_element(category="DIVIDER", points=[[encode_number(yaw), 1], [9, 2]], ignored=np.nan)],
        )
        for x, y, yaw in rows
    ]
    text = line_break.join(json.dumps(frame, ensure_ascii=ensure_ascii, sort_keys=sort_keys) for frame in frames)
    (directory / "log.txt").write_bytes(text.encode())
    (drive,) = read_drives(directory / "log.txt")
    assert (drive.name, drive.lines.categories) == (name, ("divider",))
    assert drive.lines.points_m.tolist() == [point for *_, yaw in rows for point in ([yaw, 1], [9, 2])]
    assert np.array_equal(drive.site_from_ego, build_planar_poses(*np.array(rows).T))


def write_log_with_poses(scene, directory):
    quaternion_pose = {"translation": [505, 800, 1], "rotation": [0.8, 0, 0, 0.6]}
    elements = [build_element(attributes={"mark": "solid"})]
    fix = {"lat": 48.1, "lon": 11.5, "alt": 500, "heading": 90}
    frames = [
        build_frame(site="s", token="t"),
        build_frame(1, pose=quaternion_pose, elements=elements),
        build_frame(drive="b", pose=fix),
    ]
    return write_jsonl(directory / "posed.jsonl", frames)


def write_gnss_table(scene, directory):
    lines = [f"{frame.token},{48.1 + i / 1e4},11.5,500,0\n" for i, frame in enumerate(scene.frames)]
    (directory / "gnss.csv").write_text("token,lat,lon,alt,heading\n" + "".join(lines))
    return directory / "gnss.csv"


def write_feather_file(scene, directory):
    return next(write_argoverse2_root(scene, directory).rglob("*.feather"))


DETECTION_WRITERS = [
    write_log_with_poses,
    write_maptracker,
    write_maptr,
    write_maptracker_pickle,
    write_tracking_pickle,
]
INFO_PICKLE_WRITERS = [write_streammapnet_infos, write_maptr_infos]


class Sample(NamedTuple):
    path: Path
    content: bytes
    assert_read_or_rejected: Callable[[bytes], None]
    """Replaces the file's content, and asserts that reading gives finite points or an error that names a file."""


@pytest.fixture(scope="module")
def sample(request, tmp_path_factory):
    """A valid file of detections or poses, from the writer in ``request.param``."""
    write = request.param
    directory = tmp_path_factory.mktemp("sample")
    scene = generate_scene(is_nuscenes=write not in (write_tum_trajectory, write_feather_file), frame_count=2)
    for frame in scene.frames:
        frame.lines = [line._replace(points_m=line.points_m[::19]) for line in frame.lines[:2]]
    path = write(scene, directory)
    detections = path if write in DETECTION_WRITERS else write_maptr(scene, directory)
    poses = write_maptr_infos(scene, directory) if write in DETECTION_WRITERS else path
    assert len(read_drives(detections, poses=poses)[0]) == 2

    def assert_read_or_rejected(content):
        path.write_bytes(content)
        try:
            drives = read_drives(detections, poses=poses)
            assert all(np.isfinite(drive.site_points_m()).all() for drive in drives)
            write_drives(drives, directory / "out.jsonl")
        except InputError as error:
            assert str(directory) in str(error)

    return Sample(path, path.read_bytes(), assert_read_or_rejected)


@pytest.mark.parametrize(
    "sample",
    [*DETECTION_WRITERS, *INFO_PICKLE_WRITERS, write_csv_table, write_gnss_table, write_tum_trajectory],
    indirect=True,
)
@settings(max_examples=40)
@given(st.data())
def test_corrupt_bytes_are_read_or_rejected(sample, data):
    content = sample.content
    start = data.draw(st.integers(0, 10**6).map(lambda n: n * 7919 % len(content)))
    insertions = st.binary(max_size=2) | st.sampled_from(
        [b'"', b",", b"\n", b"\r", b"e999", b"e300", b"NaN", b"-", b"9" * 30]
    )
    insertion = data.draw(insertions)
    deleted_count = data.draw(st.sampled_from([0, 1, 9, 10**6]))
    sample.assert_read_or_rejected(content[:start] + insertion + content[start + deleted_count :])


ARBITRARY_VALUES = st.recursive(
    st.sampled_from([None, True, "", "1", "\ud800", 0, -1, 2**63, 10**400, 0.5, 1e308, np.nan, -np.inf])
    | st.sampled_from([np.zeros(()), np.ones((3, 3)), np.ones(4), np.array(["a"])]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["token", "x"]), inner),
    max_leaves=6,
)


def iterate_entries(value):
    """Yield (container, key) for every nested value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_entries(value[key])


@pytest.mark.parametrize("sample", [*DETECTION_WRITERS, *INFO_PICKLE_WRITERS], indirect=True)
@settings(max_examples=40)
@given(st.integers(0, 10**6), ARBITRARY_VALUES)
def test_arbitrary_value_in_any_field_is_read_or_rejected(sample, index, replacement):
    content = sample.content
    is_pickle = sample.path.suffix == ".pkl"
    records = [pickle.loads(content)] if is_pickle else list(map(json.loads, content.splitlines()))
    entries = list(iterate_entries(records))
    container, key = entries[index * 7919 % len(entries)]
    container[key] = replacement
    if is_pickle:
        sample.assert_read_or_rejected(pickle.dumps(records[0]))
    else:
        sample.assert_read_or_rejected(
            "\n".join(json.dumps(record, default=np.ndarray.tolist) for record in records).encode()
        )
