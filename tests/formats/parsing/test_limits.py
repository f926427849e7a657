"""Input at each limit is read, and input beyond it is rejected with its location."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from formats.writers import (
    SceneLine,
    build_element,
    build_frame,
    generate_scene,
    write_dataset_root,
    write_jsonl,
    write_maptr,
    write_streammapnet,
    write_tracking_pickle,
)

from laneweave.formats.detections import drives, streaming
from laneweave.formats.detections.drives import read_drives, write_drives
from laneweave.formats.parsing import limits
from laneweave.model import Drive, Element, Frame, Pose
from laneweave.runtime.errors import InputError


def build_padded_frame(byte_count):
    return build_frame(note="x" * (byte_count - len(json.dumps(build_frame(note=""))) - 1))


@pytest.mark.parametrize(
    ("limit", "build_sized_frame"),
    [
        (limits.FRAME_BYTES, build_padded_frame),
        (limits.FRAME_LINES, lambda n: build_frame(elements=[build_element()] * n)),
        (limits.LINE_POINTS, lambda n: build_frame(elements=[build_element(points=[[0, 0]] + [[9, 0]] * (n - 1))])),
        (limits.NAME_CHARACTERS, lambda n: build_frame(site="s" * n)),
        (limits.NAME_CHARACTERS, lambda n: build_frame(elements=[build_element(category="c" * n)])),
    ],
)
def test_log_is_read_at_a_limit_and_rejected_beyond_it(tmp_path, limit, build_sized_frame):
    (drive,) = read_drives(write_jsonl(tmp_path / "log.jsonl", [build_frame(), build_sized_frame(limit.maximum)]))
    assert (len(drive), drive.dropped) == (2, {})
    with pytest.raises(InputError, match=rf"log\.jsonl, line 2.*limit of {limit.maximum:,} {limit.quantity}"):
        read_drives(write_jsonl(tmp_path / "log.jsonl", [build_frame(), build_sized_frame(limit.maximum + 1)]))


@pytest.mark.parametrize("write", [write_streammapnet, write_maptr, write_tracking_pickle])
def test_detector_results_have_the_same_limits(tmp_path, write):
    scene = generate_scene(is_nuscenes=True, frame_count=1)
    scene.frames[0].lines = [SceneLine("divider", 0.5, np.eye(3))] * (limits.FRAME_LINES.maximum + 1)
    with pytest.raises(InputError, match="lines in a frame"):
        read_drives(write(scene, tmp_path))
    scene.frames[0].lines = []
    scene.frames[0].token = "t" * (limits.NAME_CHARACTERS.maximum + 1)
    with pytest.raises(InputError, match=r"frame 1: .*characters in a name"):
        read_drives(write(scene, tmp_path))


def test_pose_table_is_read_at_the_row_limit_and_rejected_beyond_it(tmp_path):
    log = write_jsonl(tmp_path / "a.jsonl", [build_frame(pose=None, token="t")])
    table = tmp_path / "poses.csv"
    table.write_text("token,x,y,yaw\n" + "t,7,2,0".ljust(limits.ROW_BYTES.maximum, ","))
    assert read_drives(log, poses=table)[0].site_from_ego[0, 0, 3] == 7
    table.write_text(table.read_text() + ",")
    with pytest.raises(InputError, match=r"poses\.csv, line 2: over the limit"):
        read_drives(log, poses=table)


@pytest.mark.parametrize("key", ["ignored", "points"])
def test_deeply_nested_json_is_rejected(tmp_path, key):
    text = json.dumps(build_frame(elements=[build_element(**{key: "@"})])).replace('"@"', "[" * 10**6 + "]" * 10**6)
    (tmp_path / "log.jsonl").write_text(text)
    with pytest.raises(InputError, match="line 1: the JSON is nested too deeply"):
        read_drives(tmp_path)


@pytest.mark.parametrize("name", ["huge.jsonl", "huge.json", "huge.pkl", "huge.csv", "ego_pose.json"])
@pytest.mark.parametrize("command", ["merge", "convert"])
def test_oversized_file_is_rejected_before_reading(run, tmp_path, name, command):
    scene = generate_scene(is_nuscenes=True, frame_count=1)
    results = write_maptr(scene, tmp_path)
    root = write_dataset_root(scene, tmp_path)
    path = root / "v1.0-trainval" / name
    with path.open("wb") as file:
        file.truncate(limits.FILE_BYTES.maximum + 1)  # A sparse file uses no disk space.
    inputs = {"huge.csv": (results, "--poses", path), "ego_pose.json": (results, "--poses", root)}.get(name, (path,))
    status, _, messages = run(command, *inputs, "-o", tmp_path / "out")
    path.unlink()
    assert status == 1
    assert re.search(rf"{name}.*over the limit", " ".join(messages.split()))


def test_streamed_drive_beyond_the_limit_is_rejected():
    max_bytes = limits.DRIVE_BYTES.maximum
    assert len(streaming.group_into_batches([streaming.LogSpan(Path("log"), "a", 1, 0, max_bytes)])) == 1
    with pytest.raises(InputError, match="log, drive 'a': over the limit"):
        streaming.group_into_batches([streaming.LogSpan(Path("log"), "a", 1, 0, max_bytes + 1)])


def test_memory_error_becomes_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(drives, "read_detection_file", lambda _: bytes(2**62))
    with pytest.raises(InputError, match="not enough memory"):
        read_drives(write_jsonl(tmp_path / "log.jsonl", [build_frame()]))


def test_write_drives_rejects_a_log_beyond_the_reader_limits(tmp_path):
    lines = [Element("divider", [[0, 0], [9, 0]])] * (limits.FRAME_LINES.maximum + 1)
    with pytest.raises(InputError, match=r"drive 'drive', frame 1.*lines in a frame"):
        write_drives([Drive.from_frames([Frame(Pose.from_xy_yaw(0, 0, 0), lines)])], tmp_path)
    assert not list(tmp_path.iterdir())


def test_docs_list_every_limit():
    page = (Path(__file__).parents[3] / "docs/formats.md").read_text()
    documented = re.findall(r"\| ([\d,]+) ", page.partition("## Limits")[2])
    assert {f"{limit.maximum:,}" for limit in vars(limits).values() if isinstance(limit, limits.Limit)} <= set(
        documented
    )
