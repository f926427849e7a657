import json
import os
import pickle
import re
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import feather

from laneweave.formats.cameras import checked_log, count_dropped, read_camera_logs
from laneweave.runtime.errors import InputError

# Quaternions w, x, y, z: ego_from_camera of two cameras, and site_from_ego of a vehicle that heads north.
FORWARD_WXYZ = [0.5, -0.5, 0.5, -0.5]
BACKWARD_WXYZ = [0.5, -0.5, -0.5, 0.5]
NORTH_WXYZ = [0.5**0.5, 0, 0, 0.5**0.5]
INTRINSICS = [[20, 0, 15.5], [0, 20, 7.5], [0, 0, 1]]
MS = 10**6
START_NS = 1_700_000_000_000_000_001


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_image(path, size=(32, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size).save(path)
    return path


def write_truth_map(path, x_m):
    write_file(path, {"elements": [{"category": "divider", "points": [[x_m, 0], [x_m, 9]]}]})


def read_truth_x_m(log):
    return log.truth and log.truth().elements[0].points[0, 0]


def edit_json(path, modify):
    content = json.loads(path.read_text())
    modify(content)
    write_file(path, content)


def write_nuscenes_dataset(
    root, version="v1.0-mini", scenes=("scene-0061", "scene-0553"), site="boston-seaport", lidar=True
):
    """Write two samples per scene, heading north at 10 m/s. CAM_BACK triggers 20 ms after the lidar and CAM_FRONT."""
    extrinsics = {"CAM_FRONT": ([2, 0, 1.5], FORWARD_WXYZ), "CAM_BACK": ([0, 0, 1.5], BACKWARD_WXYZ)}
    extrinsics |= {"LIDAR_TOP": ([1, 0, 2], NORTH_WXYZ)} if lidar else {}
    tables = {
        "log": [{"token": "log", "location": site}],
        "scene": [{"token": name, "name": name, "log_token": "log"} for name in scenes],
        "sensor": [
            {"token": channel, "channel": channel, "modality": "camera" if "CAM" in channel else "lidar"}
            for channel in extrinsics
        ],
        "calibrated_sensor": [
            {
                "token": channel,
                "sensor_token": channel,
                "translation": translation,
                "rotation": rotation,
                "camera_intrinsic": INTRINSICS if "CAM" in channel else [],
            }
            for channel, (translation, rotation) in extrinsics.items()
        ],
    } | {"sample": [], "sample_data": [], "ego_pose": []}
    for scene, ms in product(scenes, (500, 0)):
        sample = f"{scene}-{ms}"
        tables["sample"].append({"token": sample, "scene_token": scene, "timestamp": ms * 1000 + 7})
        for channel, is_key_frame in product(extrinsics, (True, False)):
            time_ms = ms + 20 * (channel == "CAM_BACK") + 100 * (not is_key_frame)
            token = f"{scene}-{channel}-{time_ms}"
            name = f"samples/{channel}/{token}.{'jpg' if 'CAM' in channel else 'pcd.bin'}"
            tables["ego_pose"].append(
                {"token": token, "translation": [600.1, time_ms / 100, 0], "rotation": NORTH_WXYZ}
            )
            row = {"token": token, "sample_token": sample, "ego_pose_token": token, "calibrated_sensor_token": channel}
            row |= {
                "timestamp": time_ms * 1000,
                "filename": name,
                "is_key_frame": is_key_frame,
                "width": 32,
                "height": 16,
            }
            tables["sample_data"].append(row)
            if "CAM" in channel:
                write_image(root / name)
    for name, rows in tables.items():
        write_file(root / version / f"{name}.json", rows)
    return root


@pytest.mark.parametrize("lidar", [True, False])
def test_nuscenes_shots_are_motion_compensated(tmp_path, lidar):
    log, _ = read_camera_logs(write_nuscenes_dataset(tmp_path, lidar=lidar))
    assert (log.name, log.site, log.calendar_time, log.truth) == ("scene-0061", "boston-seaport", True, None)
    assert [(frame.timestamp_ns, frame.lidar) for frame in log.frames] == [(0, None), (500 * MS, None)]
    assert log.frames[1].site_from_ego @ [1, 0, 0, 1] == pytest.approx([600.1, 6, 0, 1])
    front, back = log.frames[1].shots
    assert front.ego_from_camera.tolist() == [[0, 0, 1, 2], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1]]
    assert back.ego_from_camera @ [0, 0, 10, 1] == pytest.approx([-9.8, 0, 1.5, 1])
    assert (back.image.name, back.intrinsics.tolist()) == ("scene-0061-CAM_BACK-520.jpg", INTRINSICS)


def test_nuscenes_depth_labels_lidar_and_truth_survive_pickling(tmp_path):
    write_nuscenes_dataset(tmp_path)
    write_truth_map(tmp_path / "truth/boston-seaport.json", 3)
    depth = write_image(tmp_path / "depth/CAM_FRONT/scene-0061-CAM_FRONT-0.png")
    labels = write_image(tmp_path / "labels/CAM_BACK/scene-0061-CAM_BACK-20.png")
    sweep = tmp_path / "samples/LIDAR_TOP/scene-0061-LIDAR_TOP-0.pcd.bin"
    sweep.parent.mkdir()
    np.array([[5, 0, -2, 77, 1], [np.nan] * 5], dtype="<f4").tofile(sweep)
    first, second = pickle.loads(pickle.dumps(read_camera_logs(tmp_path)))
    assert [(shot.depth, shot.labels) for shot in first.frames[0].shots] == [(depth, None), (None, labels)]
    assert first.frames[0].lidar() == pytest.approx(np.array([[1, 5, 0]]))
    assert first.truth() is second.truth() and read_truth_x_m(first) == 3
    sweep.write_bytes(b"1234")
    with pytest.raises(InputError, match=r"pcd\.bin: not a valid"):
        first.frames[0].lidar()


def test_nuscenes_map_expansion_takes_precedence_over_truth_directory(tmp_path):
    write_truth_map(tmp_path / "truth/boston-seaport.json", 3)
    layers = {name: [] for name in ("polygon", "road_segment", "lane", "ped_crossing", "lane_divider")}
    layers["node"] = [{"token": "a", "x": 8, "y": 0}, {"token": "b", "x": 8, "y": 9}]
    layers["line"] = [{"token": "line", "node_tokens": ["a", "b"]}]
    layers["road_divider"] = [{"token": "divider", "line_token": "line"}]
    write_file(tmp_path / "maps/expansion/boston-seaport.json", layers)
    assert read_truth_x_m(read_camera_logs(write_nuscenes_dataset(tmp_path))[0]) == 8


@pytest.mark.parametrize(
    ("maps", "expected"),
    [
        ({"scene-0061": 1, "boston-seaport": 2}, [1, 2]),
        ({"scene-0553": 1}, [None, 1]),
    ],
)
def test_truth_argument_matches_log_name_then_site(tmp_path, maps, expected):
    for name, x_m in maps.items():
        write_truth_map(tmp_path / f"override/{name}.json", x_m)
    assert (
        list(map(read_truth_x_m, read_camera_logs(write_nuscenes_dataset(tmp_path), truth=tmp_path / "override")))
        == expected
    )


def test_truth_argument_without_matching_name_is_rejected(tmp_path):
    write_truth_map(tmp_path / "scene-0103.json", 1)
    with pytest.raises(InputError, match="no truth map is named after a log, such as 'scene-0061'"):
        read_camera_logs(write_nuscenes_dataset(tmp_path), truth=tmp_path / "scene-0103.json")


def test_nuscenes_splits_are_official_unless_overridden(tmp_path):
    def read_splits(root, **options):
        return [log.split for log in read_camera_logs(root, **options)]

    assert read_splits(write_nuscenes_dataset(tmp_path / "a")) == ["train", "train"]
    with pytest.raises(InputError, match="no log is in the split 'val'"):
        read_splits(tmp_path / "a", split="val")
    write_nuscenes_dataset(tmp_path / "a", "v1.0-trainval", ("scene-0003", "scene-0061", "scene-0553"))
    assert read_splits(tmp_path / "a") == ["val", "train", "val"]
    assert read_splits(tmp_path / "a", split="train") == ["train"]
    assert read_splits(tmp_path / "a/v1.0-mini") == ["train", "train"]
    assert read_splits(write_nuscenes_dataset(tmp_path / "b", site="rendered")) == [None, None]
    write_file(tmp_path / "b/v1.0-mini/splits.json", {"test": ["scene-0553"], "night": ["scene-0061"]})
    assert read_splits(tmp_path / "b") == [None, "test"]


def test_missing_images_are_counted_as_dropped(tmp_path):
    write_nuscenes_dataset(tmp_path, scenes=("a", "b", "c"))
    for pattern in ("*/a-*", "CAM_BACK/b-*-20.jpg", "CAM_BACK/c-*"):
        for file in (tmp_path / "samples").glob(pattern):
            file.unlink()
    logs = read_camera_logs(tmp_path)
    assert {log.name: [len(frame.shots) for frame in log.frames] for log in logs} == {"b": [2], "c": [1, 1]}
    assert count_dropped(logs) == {
        "frames with a missing picture": 3,
        "logs with no frame left": 1,
        "cameras with no picture in a log": 1,
    }
    shutil.rmtree(tmp_path / "samples")
    with pytest.raises(InputError, match="frames with a missing picture: 6"):
        read_camera_logs(tmp_path)


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        ("ego_pose", {"translation": [float("nan"), 0, 0]}, r"ego_pose.json, record scene-0061-CAM_FRONT-500: .*NaN"),
        ("ego_pose", {"token": "other"}, r"sample_data.json, record scene-0061-CAM_FRONT-500: ego_pose.json lacks"),
        (
            "calibrated_sensor",
            {"rotation": [1, 1, 0, 0]},
            r"calibrated_sensor.json, record CAM_FRONT: .*not a rotation",
        ),
        ("calibrated_sensor", {"camera_intrinsic": []}, r"calibrated_sensor.json, record CAM_FRONT.*intrinsics"),
        ("calibrated_sensor", {"token": "other"}, r"sample_data.json, record .*calibrated_sensor.json"),
        ("sample_data", {"timestamp": "noon"}, r"sample_data.json.*timestamp"),
    ],
)
def test_nuscenes_error_names_invalid_record(tmp_path, table, fields, message):
    edit_json(write_nuscenes_dataset(tmp_path) / f"v1.0-mini/{table}.json", lambda rows: rows[0].update(fields))
    with pytest.raises(InputError, match=message):
        read_camera_logs(tmp_path)


def test_real_nuscenes_camera_headings_match_channel_names(shared):
    logs = read_camera_logs(shared / "data/nuscenes-mini", truth=shared / "data/real-drives/truth", split="val")
    assert [(len(log.frames), log.truth().site) for log in logs] == [(40, logs[0].site), (41, logs[1].site)]
    headings = {"FRONT": 0, "FRONT_LEFT": 55, "BACK_LEFT": 110, "BACK": 180, "BACK_RIGHT": -110, "FRONT_RIGHT": -55}
    for frame in (frame for log in logs for frame in log.frames):
        assert len(frame.shots) == 6
        for shot in frame.shots:
            heading_rad = np.radians(headings[shot.camera.removeprefix("CAM_")])
            assert shot.ego_from_camera[:2, 2] @ (np.cos(heading_rad), np.sin(heading_rad)) > 0.99


def write_feather_table(path, rows, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    feather.write_feather(pyarrow.table(list(zip(*rows, strict=True)), names=columns.split()), path)


def write_argoverse2_log(log):
    """Write a log heading north at 10 m/s, with sweeps at 100 and 200 ms and images every 50 ms."""
    pose_columns = "qw qx qy qz tx_m ty_m tz_m"
    rows = [(START_NS + ms * MS, *NORTH_WXYZ, 0.0, ms / 100, 20.0) for ms in range(0, 400, 7)]
    write_feather_table(log / "city_SE3_egovehicle.feather", rows, f"timestamp_ns {pose_columns}")
    sizes = {"ring_rear_left": (32, 16), "ring_front_center": (16, 32), "stereo_front_left": (32, 16)}
    rows = [(name, 20.0, 21.0, w / 2, h / 2, w, h) for name, (w, h) in sizes.items()]
    write_feather_table(
        log / "calibration/intrinsics.feather", rows, "sensor_name fx_px fy_px cx_px cy_px width_px height_px"
    )
    rows = [(name, *FORWARD_WXYZ, 1.0, 0.0, 1.4) for name in sizes]
    write_feather_table(log / "calibration/egovehicle_SE3_sensor.feather", rows, f"sensor_name {pose_columns}")
    for (name, size), first_ms in zip(sizes.items(), (40, 60, 50), strict=True):
        for ms in range(first_ms, 250, 50):
            write_image(log / f"sensors/cameras/{name}/{START_NS + ms * MS}.jpg", size)
    for ms in (100, 200):
        write_feather_table(log / f"sensors/lidar/{START_NS + ms * MS}.feather", [np.float16([ms, 2, 3])], "x y z")
    write_file(log / f"map/log_map_archive_{log.name}____PIT_city_1.json", {"lane_segments": {}, "drivable_areas": {}})
    return log


@pytest.mark.parametrize("subdirectory", ["", "sensor", "sensor/val", "sensor/val/log"])
def test_argoverse2_has_one_frame_per_sweep(tmp_path, subdirectory):
    write_argoverse2_log(tmp_path / "sensor/val/log")
    (log,) = pickle.loads(pickle.dumps(read_camera_logs(tmp_path / subdirectory)))
    assert (log.name, log.site, log.split, log.calendar_time, log.dropped) == ("log", "PIT", "val", False, {})
    assert [frame.timestamp_ns - START_NS for frame in log.frames] == [100 * MS, 200 * MS]
    frame = log.frames[1]
    assert frame.site_from_ego[:3, 3] == pytest.approx([0, 2, 20])
    assert frame.lidar().tolist() == [[200, 2, 3]]
    assert [(shot.camera, shot.width_px) for shot in frame.shots] == [("ring_front_center", 16), ("ring_rear_left", 32)]
    assert [shot.ego_from_camera[0, 3] for shot in frame.shots] == pytest.approx([1.1, 0.9])
    assert frame.shots[0].intrinsics.tolist() == [[20, 0, 8], [0, 21, 16], [0, 0, 1]]


def test_argoverse2_without_lidar_uses_front_camera_timestamps(tmp_path):
    write_argoverse2_log(tmp_path / "val/other")
    shutil.rmtree(write_argoverse2_log(tmp_path / "train/log") / "sensors/lidar")
    depth = write_image(tmp_path / f"train/log/depth/ring_front_center/{START_NS + 60 * MS}.png")
    (log,) = read_camera_logs(tmp_path, split="train")
    assert [(frame.timestamp_ns - START_NS) / MS for frame in log.frames] == [60, 110, 160, 210]
    assert (log.frames[0].lidar, log.frames[0].shots[0].depth) == (None, depth)
    (tmp_path / "train/log/calibration/intrinsics.feather").write_bytes(b"ARROW1")
    with pytest.raises(InputError, match=r"intrinsics\.feather: not a valid"):
        read_camera_logs(tmp_path)


def test_real_argoverse2_calibration_poses_and_map_are_consistent(shared, tmp_path):
    source = shared / "data/argoverse2/sensor/7fab2350-7eaf-3b7e-a39d-6937a4c1bede"
    log_directory = tmp_path / source.name
    log_directory.mkdir()
    for part in source.iterdir():
        (log_directory / part.name).symlink_to(part)
    time_ns = feather.read_table(source / "city_SE3_egovehicle.feather")["timestamp_ns"][1000].as_py()
    write_image(log_directory / f"sensors/cameras/ring_front_center/{time_ns}.jpg", (1550, 2048))
    (log,) = read_camera_logs(tmp_path)
    (frame,) = log.frames
    assert (log.site, log.dropped) == ("PIT", {"cameras with no picture in a log": 6})
    assert frame.shots[0].ego_from_camera[:3, 2] == pytest.approx([1, 0, 0], abs=0.02)
    site_m = np.concatenate([element.points for element in log.truth().elements])
    ego_m = (site_m - frame.site_from_ego[:3, 3]) @ frame.site_from_ego[:3, :3]
    assert np.median(ego_m[np.hypot(*ego_m[:, :2].T) < 12, 2]) == pytest.approx(-0.32, abs=0.15)


def write_rig_dataset(root, drives=("monday",), **settings):
    """Write drives heading east at 10 m/s, with poses for 1 s. The rear camera triggers 30 ms after the front one."""
    front = {"name": "front", "width_px": 32, "height_px": 16, "intrinsics": INTRINSICS}
    front |= {"translation": [2, 0, 1.5], "rotation": FORWARD_WXYZ}
    rear = front | {"name": "rear", "width_px": 40.0, "translation": [0, 0, 1], "rotation": BACKWARD_WXYZ}
    write_file(root / "rig.json", {"cameras": [front, rear], **settings})
    for drive in drives:
        write_file(
            root / drive / "poses.csv", f"timestamp_ns,x,y,yaw\n{START_NS},0,5,0\n{START_NS + 1000 * MS},10,5,0\n"
        )
        for ms in (200, 700, 1200):
            write_image(root / drive / f"images/front/{START_NS + ms * MS}.jpg")
            write_image(root / drive / f"images/rear/{START_NS + (ms + 30) * MS}.PNG", (40, 16))
    return root


@pytest.mark.parametrize("subdirectory", ["", "monday"])
def test_rig_poses_are_interpolated_at_sensor_timestamps(tmp_path, subdirectory):
    write_rig_dataset(tmp_path, site="depot")
    write_truth_map(tmp_path / "truth/depot.json", 6)
    write_file(tmp_path / "splits.json", {"val": ["monday"]})
    write_image(tmp_path / "monday/images/cabin/1.jpg")
    write_file(tmp_path / "monday/images/front/Thumbs.db", "")
    write_file(tmp_path / "monday/images/front/._1.jpg", "")
    labels = write_image(tmp_path / f"monday/labels/rear/{START_NS + 730 * MS}.png")
    (tmp_path / "monday/lidar").mkdir()
    np.save(tmp_path / f"monday/lidar/{START_NS + 690 * MS}.npy", [[4, 1, 0, 255]])
    (log,) = pickle.loads(pickle.dumps(read_camera_logs(tmp_path / subdirectory)))
    assert (log.name, log.site, log.split, log.calendar_time, read_truth_x_m(log)) == (
        "monday",
        "depot",
        "val",
        False,
        6,
    )
    assert log.dropped == {"frames with no pose": 1, "picture folders that rig.json does not name": 1}
    assert [frame.site_from_ego[0, 3] for frame in log.frames] == pytest.approx([2, 7])
    rear = log.frames[1].shots[1]
    assert (rear.width_px, rear.labels) == (40, labels)
    assert rear.ego_from_camera @ [0, 0, 1, 1] == pytest.approx([-0.7, 0, 1, 1])
    assert log.frames[0].lidar is None and log.frames[1].lidar() == pytest.approx(np.array([[3.9, 1, 0]]))


def test_rig_site_defaults_to_drive_name(tmp_path):
    write_rig_dataset(tmp_path, ("a", "b", "c"))
    write_file(
        tmp_path / "b/poses.csv", f"timestamp_ns,x,y,yaw,site\n{START_NS},0,0,0,port\n{2 * START_NS},0,0,0,port\n"
    )
    write_rig_dataset(tmp_path / "c", (), site="farm", calendar_time=True)
    logs = read_camera_logs(tmp_path)
    assert [(log.site, log.calendar_time) for log in logs] == [("a", False), ("port", False), ("farm", True)]


def test_rig_images_can_be_named_by_token(tmp_path):
    write_rig_dataset(tmp_path, ())
    write_file(tmp_path / "poses.csv", "token,timestamp_ns,x,y,yaw\n0001,5000,1,0,0\nlast,900000000,2,0,0\n")
    for name in ("front/0001", "front/last"):
        write_image(tmp_path / f"images/{name}.png")
    (log,) = read_camera_logs(tmp_path)
    assert [(frame.timestamp_ns, frame.site_from_ego[0, 3]) for frame in log.frames] == [(5000, 1), (900 * MS, 2)]
    assert log.dropped == {"cameras with no picture in a log": 1}
    write_image(tmp_path / "images/front/IMG_7.png")
    with pytest.raises(InputError, match=r"IMG_7\.png: the name must be"):
        read_camera_logs(tmp_path)


def test_rig_frames_beyond_max_skew_are_dropped(tmp_path):
    with pytest.raises(InputError, match="frames with a missing picture: 3"):
        read_camera_logs(write_rig_dataset(tmp_path, max_skew_ms=10))


def test_rig_lidar_file_is_never_unpickled(tmp_path):
    (write_rig_dataset(tmp_path) / "monday/lidar").mkdir()
    np.save(tmp_path / f"monday/lidar/{START_NS + 200 * MS}.npy", np.array([[1, 2, 3]], dtype=object))
    with pytest.raises(InputError, match="Python objects"):
        read_camera_logs(tmp_path)[0].frames[0].lidar()


def test_rig_oversized_sweep_is_rejected_before_reading(tmp_path):
    (write_rig_dataset(tmp_path) / "monday/lidar").mkdir()
    sweep = tmp_path / f"monday/lidar/{START_NS + 200 * MS}.npy"
    with sweep.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)})
    lidar = read_camera_logs(tmp_path)[0].frames[0].lidar
    with pytest.raises(InputError, match="greater than file size"):
        lidar()
    os.truncate(sweep, 1 << 30)
    with pytest.raises(InputError, match="limit of 268,435,456 bytes"):
        lidar()


@pytest.mark.parametrize(
    ("side_px", "message"), [(10_000, "is 10000 x 10000 pixels"), (60_000, "cannot read the image")]
)
def test_rig_oversized_image_is_rejected_before_decoding(tmp_path, side_px, message):
    write_rig_dataset(tmp_path)
    write_file(tmp_path / f"monday/images/front/{START_NS + 200 * MS}.jpg", f"P5 {side_px} {side_px} 255 ")
    with pytest.raises(InputError, match=message):
        read_camera_logs(tmp_path)


def test_rig_oversized_config_is_rejected_before_reading(tmp_path):
    os.truncate(write_rig_dataset(tmp_path) / "rig.json", 1 << 30)
    with pytest.raises(InputError, match=r"rig\.json: over the limit of 16,777,216 bytes"):
        read_camera_logs(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rotation": [1, 0, 0, 0]}, "rig.json, camera 'front': the optical axis points more than 60 degrees upwards"),
        ({"rotation": [0, 0, 0, 0]}, "rig.json, camera 'front': .*not a rotation"),
        ({"translation": [2000, 0, 1500]}, "rig.json, camera 'front': .*in metres"),
        ({"intrinsics": np.transpose(INTRINSICS).tolist()}, "rig.json, camera 'front': the intrinsics must be"),
        ({"intrinsics": [[0.6, 0, 0.5], [0, 1.2, 0.5], [0, 0, 1]]}, "focal lengths"),
        ({"intrinsics": [[-20, 0, 16], [0, 20, 8], [0, 0, 1]]}, "focal lengths"),
        ({"intrinsics": [[80, 0, 64], [0, 80, 32], [0, 0, 1]]}, "principal point"),
        ({"width_px": 64}, r"\.jpg is 32 x 16 pixels, but its calibration is for 64 x 16"),
        ({"width_px": 9000, "height_px": 9000}, "1 to 80,000,000 pixels"),
        ({"distortion": [0.1]}, r"rig.json, camera 'front': distortion must be .*k1, k2, p1, p2.*got \[0.1\]"),
        ({"distortion": [0.1] * 5, "distortion_model": "fisheye"}, "k1, k2, k3, k4 of a fisheye lens"),
        ({"distortion_model": "division"}, "distortion_model must be radial-tangential or fisheye, got 'division'"),
        ({"distorsion": [0.1, 0, 0, 0]}, "rig.json: .*distorsion.*optionally distortion"),
        ({"name": "frnt"}, "camera 'frnt': it has no images, and .*front has no camera"),
        ({"name": "rear"}, "two cameras have this name"),
    ],
)
def test_rig_invalid_calibration_is_rejected(tmp_path, fields, message):
    edit_json(write_rig_dataset(tmp_path) / "rig.json", lambda content: content["cameras"][0].update(fields))
    with pytest.raises(InputError, match=message):
        read_camera_logs(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("splits.json", {"train": ["monday"], "val": ["monday"]}, "'monday' is in both train and val"),
        ("splits.json", {"val": ["Monday"]}, "no drive named 'Monday'"),
        ("splits.json", {"validation": ["monday"]}, "each key must be train, val or test, got 'validation'"),
        ("monday/poses.csv", "token,x,y,yaw\na,0,0,0\n", r"poses\.csv: no pose has a time"),
        ("monday/poses.csv", "timestamp_ns,x,y,yaw\n1700000000,0,0,0\n", "same clock and unit"),
        ("monday/poses.csv", None, r"cannot read .*poses\.csv"),
        (f"monday/images/front/{START_NS + 200 * MS}.jpg", "text", "cannot read the image"),
        ("tuesday/poses.csv", "timestamp_ns,x,y,yaw\n1,0,0,0\n", "tuesday: found no image"),
        ("rig.json", None, "found no camera logs"),
    ],
)
def test_rig_error_names_invalid_file(tmp_path, name, content, message):
    path = write_rig_dataset(tmp_path) / name
    if content is None:
        path.unlink()
    else:
        write_file(path, content)
    with pytest.raises(InputError, match=message):
        read_camera_logs(tmp_path)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return read_camera_logs(write_rig_dataset(tmp_path_factory.mktemp("rig")))[0]


def test_checked_log_sorts_frames_and_converts_fields(log):
    first, second = log.frames
    unconverted = replace(first.shots[0], image=str(first.shots[0].image), intrinsics=INTRINSICS)
    shot = checked_log(replace(log, frames=[second, replace(first, shots=[unconverted])])).frames[0].shots[0]
    assert (shot.image, shot.intrinsics.dtype) == (first.shots[0].image, np.float64)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"site_from_ego": 2 * np.eye(4)}, "log 'monday': frame 'monday_.*not a rotation"),
        ({"site_from_ego": np.diag([1.0, -1.0, -1.0, 1.0])}, "side or roof"),
        ({"timestamp_ns": 1.5}, "timestamp_ns must be an integer"),
        ({"token": f"monday_{START_NS + 700 * MS}"}, "same token"),
    ],
)
def test_checked_log_rejects_invalid_frame(log, fields, message):
    first, second = log.frames
    with pytest.raises(InputError, match=message):
        checked_log(replace(log, frames=[replace(first, **fields), second]))


def test_checked_log_rejects_missing_file(log):
    first, second = log.frames
    shot = replace(first.shots[0], depth="absent.png")
    with pytest.raises(InputError, match=r"camera 'front': there is no file absent\.png"):
        checked_log(replace(log, frames=[replace(first, shots=[shot]), second]))


def test_documented_rig_and_python_examples_give_same_frame(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/camera-logs.md").read_text()
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "rig.json", re.search(r"```json\n(.*?)```", page, re.S)[1])
    write_file(tmp_path / "monday/poses.csv", re.search(r"```csv\n(.*?)```", page, re.S)[1])
    write_image(tmp_path / "monday/images/front/1718000000050000000.jpg", (1280, 720))
    names = {}
    exec(re.search(r"## Logs built in Python.*?```python\n(.*?)```", page, re.S)[1], names)
    (read_frame,) = read_camera_logs(tmp_path)[0].frames
    (built_frame,) = names["log"].frames
    assert read_frame.site_from_ego == pytest.approx(built_frame.site_from_ego)
    assert read_frame.shots[0].ego_from_camera == pytest.approx(built_frame.shots[0].ego_from_camera)
