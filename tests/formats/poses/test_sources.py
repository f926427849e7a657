import re
from dataclasses import replace

import numpy as np
import pytest
from formats.writers import (
    LOG_ID,
    build_frame,
    generate_scene,
    write_argoverse2_root,
    write_dataset_root,
    write_jsonl,
    write_maptr,
    write_maptr_infos,
    write_nuscenes_root,
    write_streammapnet,
    write_tracking_pickle,
)
from hypothesis import given, strategies as st
from scipy.spatial.transform import Rotation, Slerp

from laneweave.formats.datasets.nuscenes import tables
from laneweave.formats.detections.drives import read_drives
from laneweave.formats.parsing.se3 import interpolate_poses
from laneweave.model.pose import compute_yaws_rad
from laneweave.runtime.errors import InputError

START_NS = 1_700_000_000_000_000_001
SECOND_NS = 10**9


@pytest.fixture
def read_with_table(tmp_path):
    """Read frames at ``offsets_s`` after START_NS with a pose table, in which @n stands for n seconds after it."""

    def read_drive(table, offsets_s=(0,), **overrides):
        table = re.sub(r"@(\d+)", lambda match: str(START_NS + int(match[1]) * SECOND_NS), table)
        (tmp_path / "poses.txt").write_bytes(table.encode())
        timestamps_ns = [START_NS + round(offset_s * SECOND_NS) for offset_s in offsets_s]
        frames = [build_frame(**{"pose": None, "timestamp_ns": time_ns} | overrides) for time_ns in timestamps_ns]
        return read_drives(write_jsonl(tmp_path / "log.jsonl", frames), poses=tmp_path / "poses.txt")[0]

    return read_drive


def test_interpolation_takes_the_shortest_arc(read_with_table):
    drive = read_with_table("timestamp_ns,x,y,yaw\n@1,-8,4,-3.0\n@0,0,0,3.0\n", [0, 0.25, 0.5])
    assert np.allclose(drive.site_from_ego[:, :2, 3], [[0, 0], [-2, 1], [-4, 2]])
    assert np.allclose(np.abs(compute_yaws_rad(drive.site_from_ego)), [3, 3 + (np.pi - 3) / 2, np.pi])


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_interpolation_agrees_with_scipy(seed, fraction):
    rotations = Rotation.from_quat(np.random.default_rng(seed).normal(size=(2, 4)))
    poses = np.tile(np.eye(4), (2, 1, 1))
    poses[:, :3, :3] = rotations.as_matrix()
    interpolated = interpolate_poses(poses[:1], poses[1:], np.array([fraction]))[0]
    assert np.allclose(interpolated[:3, :3], Slerp([0, 1], rotations)(fraction).as_matrix())


def test_frames_outside_the_trajectory_or_in_a_gap_are_dropped(read_with_table):
    rows = ["@0,0", "@1,5", "@2,", "@3,15", "@4,20", "@30,99", "@60,99"]
    table = "y,yaw,timestamp_ns,x\n" + "".join(f"0,0,{row}\n" for row in rows)
    drive = read_with_table(table, [-1, -1e-4, 0.5, 1.5, 2, 3, 10, 45, 61])
    assert drive.site_from_ego[:, 0, 3].tolist() == [0, 2.5, 15, 99]  # The vehicle is stationary around 45 s.
    assert drive.dropped == {"frames with no pose": 5}


def test_tum_keeps_nanoseconds_and_reads_xyzw_quaternions(read_with_table):
    rows = "1700000000.000000000 0 0 1 0 0 0.6 0.8\n1.700000000000000004e+09\t8 0 1 0 0 0.6 0.8 # note\n"
    pose = read_with_table("# time x y z qx qy qz qw\n\n" + rows).site_from_ego[0]
    assert np.allclose(pose[:3], [[0.28, -0.96, 0, 2], [0.96, 0.28, 0, 0], [0, 0, 1, 1]])


@pytest.mark.parametrize(
    "table",
    [
        "\ufeffTimestamp_ns, X, Y, Yaw\r\n@0, 1000.5, 2, 0.25\r\n",
        "Exported poses\n\ntimestamp ns;x;y;yaw;\n;;;;\n@0;1000,5;2;0,25;\n",
        ',"yaw","x","y","timestamp_ns",note\n0,"0.25","1000.5","2","@0","a, b"\n',
        "# timestamp_ns x y yaw\n@0  1.0005e3 2 .25\n",
        'timestamp_ns,x,y,yaw\n@0,"1000,5",2,"0,25"\n',
        "Timestamp [ns],X (m),Y (m),Z (m),Yaw (rad)\r@0,1000.5,2,,0.25\r",
        "note,timestamp_ns,x,y,yaw\na\u2028b\x0c,@0,1000.5,2,0.25\n",
        "\ufeffx,y,yaw,timestamp_ns\n0,0,0,@1\n\ufeffx,y,yaw,timestamp_ns\n1000.5,2,0.25,@0\n",
        "timestamp_ns\tx\ty\tyaw\n@0\t1000.5\t2\t0.25\ntimestamp_ns\tx\ty\tyaw\n@0\t1000.5\t2\t0.25",
    ],
)
def test_csv_dialects_give_the_same_pose(read_with_table, table):
    pose = read_with_table(table).site_from_ego[0]
    assert np.allclose([*pose[:2, 3], compute_yaws_rad(pose)], [1000.5, 2, 0.25])


@pytest.mark.parametrize("delimiter", ", ")
@pytest.mark.parametrize("name", ["yaw_deg", "Yaw (deg)", "yaw [°]", "yaw(degrees)"])
def test_yaw_column_in_degrees_is_converted(read_with_table, name, delimiter):
    drive = read_with_table(f"timestamp_ns,x,y,{name}\n@0,1,2,4.5\n".replace(",", delimiter))
    assert compute_yaws_rad(drive.site_from_ego).tolist() == pytest.approx([np.pi / 40])


def test_line_break_inside_quotes_is_preserved(read_with_table):
    assert read_with_table('timestamp_ns,x,y,yaw,site\n@0,1,2,0,"north\ngate"\n').site == "north\ngate"


def test_tum_header_without_comment_marker_is_skipped(read_with_table):
    assert read_with_table("timestamp,tx,ty,tz,qx,qy,qz,qw\n1700000000,7,0,0,0,0,0,1\n").site_from_ego[0, 0, 3] == 7


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "empty"),
        ("token,x,y,yaw\n", "empty"),
        ("timestamp_ns,lat,lon,yaw\n@0,48.1,11.5,0\n", "line 1: .*latitude"),
        ("time,latitude,longitude\n0,48.1,11.5\n", "line 2: the column 'time' must hold Unix time"),
        ("timestamp_ns,x,y,heading\n@0,1,2,0\n", "no column 'yaw'"),
        ("time,x,y,yaw\n0,1,2,0\n", "header with token or timestamp_ns"),
        ("timestamp_ns,x,x,y,yaw\n@0,1,1,2,0\n", "two columns"),
        ("timestamp_ns,x,y,yaw\n@0,1,2,0\n@1,1", "line 3: .*truncated"),
        ("timestamp_ns,x,y,yaw\n@0,1,5,2,5,0,1\n", "line 2: .*comma"),
        ("timestamp_ns\tx\ty\tyaw\n@0\t1,500\t2.5\t0\n", "line 2: '1,500'"),
        ("timestamp_ns\tx\ty\tyaw\n@0\t1,500\t2\t0\n", "line 2: '1,500'"),
        ("timestamp_ns,x,y,yaw\n@1,1,2,0\ntimestamp_ns,x,yaw,y\n@0,1,0,2\n", "line 3: this header differs"),
        ('timestamp_ns,x,y,yaw,note\n@0,1,2,0,"a\n@1,5,2,0,b\n', "line 2: a quote does not close"),
        ("timestamp_ns,x (deg),y (deg),yaw\n@0,11.5,48.1,0\n", "header with token or timestamp_ns"),
        ("timestamp_ns,x,y,yaw\n@0,1,2,\n", "column 'yaw' holds no numbers"),
        ("timestamp_ns;x;y;yaw\n1,7E+18;1;2;0\n", "line 2: .*lost digits"),
        ("timestamp tx ty tz qw qx qy qz\n1700000000 7 0 0 1 0 0 0\n", "line 1: .*qx qy qz qw"),
        ("timestamp_ns,x,y,yaw\n@0,1 m,2,0\n", "line 2: '1 m'"),
        ("timestamp_ns,x,y,yaw\n1.7E+18,1,2,0\n", "line 2: .*lost digits"),
        ("timestamp_ns,x,y,yaw\n@0,1,2,0\n@0,9,2,0\n", "several different poses"),
        ("timestamp_ns,x,y,yaw\n@0,0,0,90\n@1,0,5,90\n", "line 2: .*degrees"),
        ("timestamp_ns,x,y,z,qw,qx,qy,qz\n@0,0,0,0,1,0,0,0\n@1,0,0,0,1,1,0,0\n", "line 3: .*not a rotation"),
        ("1700000000 0 0 0 0 0 0 1\n1700000001 0 0 0", "line 2: .*truncated"),
        ("@0 0 0 0 0 0 0 1\n", "line 1: .*not a timestamp in seconds"),
        ("timestamp_ns,x,y,yaw\n5,1,2,0\n", "The first frame has"),
    ],
)
def test_invalid_table_error_names_the_cause(read_with_table, table, message):
    with pytest.raises(InputError, match=rf"poses\.txt.*{message}"):
        read_with_table(table)


def test_simultaneous_drives_are_matched_by_name(read_with_table):
    table = "drive,site,timestamp_ns,x,y,yaw\nb,s,@0,0,9,0\nb,s,@1,8,9,0\na,n,@0,0,0,0\na,n,@1,4,0,0\n"
    drive = read_with_table(table, [0.5])
    assert (drive.site, drive.site_from_ego[0, :2, 3].tolist()) == ("n", [2, 0])
    with pytest.raises(InputError, match=r"ambiguous.*several drives"):
        read_with_table(table, drive=None)
    with pytest.raises(InputError, match="no frame has a pose"):
        read_with_table(table, drive="c")


def test_tokens_may_repeat_between_drives_but_not_within_one(read_with_table):
    assert read_with_table("drive,token,x,y,yaw\nb,1,9,0,0\na,1,4,0,0\n", token=1).site_from_ego[0, 0, 3] == 4
    with pytest.raises(InputError, match="token 1 has several different poses"):
        read_with_table("token,x,y,yaw\n1,9,0,0\n1,4,0,0\n", token=1)


def test_inline_pose_takes_precedence(read_with_table):
    assert (
        read_with_table("timestamp_ns,x,y,yaw\n@0,1,2,0\n", pose={"x": 7, "y": 0, "yaw": 0}).site_from_ego[0, 0, 3] == 7
    )


def test_argoverse2_log_with_most_exact_timestamps_is_selected(tmp_path):
    scene = generate_scene(is_nuscenes=False)
    results = write_streammapnet(scene, tmp_path)
    # The other log shares the first timestamp, and spans all the rest.
    frames = [replace(frame, timestamp_ns=frame.timestamp_ns + 7 * i) for i, frame in enumerate(scene.frames)]
    root = write_argoverse2_root(replace(scene, name="0", site="MIA", frames=frames), tmp_path)
    write_argoverse2_root(replace(scene, frames=scene.frames[:-2]), tmp_path)
    (drive,) = read_drives(results, poses=root)
    assert (drive.name, drive.site, len(drive), drive.dropped) == (LOG_ID, "PIT", 10, {"frames with no pose": 2})


@pytest.mark.parametrize("chunk_bytes", [7, 500])
def test_nuscenes_poses_do_not_depend_on_chunk_size(tmp_path, monkeypatch, chunk_bytes):
    scene = generate_scene(is_nuscenes=True)
    results = write_maptr(scene, tmp_path)
    root = write_nuscenes_root(scene, tmp_path)
    (expected,) = read_drives(results, poses=root)
    for table in root.rglob("*.json"):
        table.write_text(table.read_text(), "utf-8-sig")
    monkeypatch.setattr(tables, "_CHUNK_BYTES", chunk_bytes)
    assert np.array_equal(read_drives(results, poses=root / "v1.0-trainval")[0].site_from_ego, expected.site_from_ego)


@pytest.mark.parametrize("name", ["ego_pose.json", "sample.json", "city_SE3_egovehicle.feather"])
def test_truncated_dataset_file_error_names_the_file(tmp_path, name):
    scene = generate_scene(is_nuscenes=name.endswith("json"))
    root = write_dataset_root(scene, tmp_path)
    (path,) = root.rglob(name)
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(InputError, match=rf"{name}: .*(truncated|not a valid)"):
        read_drives(write_maptr(scene, tmp_path), poses=root)


@pytest.mark.parametrize(
    ("write_poses", "message"),
    [(lambda _, directory: directory, "neither nuScenes"), (write_tracking_pickle, "not an info pickle")],
    ids=["directory", "detections"],
)
def test_unsupported_pose_source_is_rejected(tmp_path, write_poses, message):
    scene = generate_scene(is_nuscenes=True)
    with pytest.raises(InputError, match=message):
        read_drives(write_maptr(scene, tmp_path), poses=write_poses(scene, tmp_path))


def test_info_pickle_as_detections_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"info pickle as poses \(--poses\)"):
        read_drives(write_maptr_infos(generate_scene(is_nuscenes=True), tmp_path))
