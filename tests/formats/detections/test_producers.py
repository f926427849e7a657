"""One drive must give the same points in the site's frame for every result format and every pose source."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import shapely
from formats.writers import (
    Extrinsics,
    Scene,
    SceneFrame,
    SceneLine,
    build_pose,
    generate_scene,
    project_to_se2,
    write_csv_table,
    write_dataset_root,
    write_json,
    write_log_without_poses,
    write_maptr,
    write_maptr_infos,
    write_maptr_v2,
    write_maptracker,
    write_maptracker_pickle,
    write_sparsedrive,
    write_streammapnet,
    write_streammapnet_infos,
    write_submission,
    write_tracking_pickle,
    write_tum_trajectory,
    write_vad,
    write_vad_pickle,
)
from pyarrow import feather

from laneweave import evaluate, merge
from laneweave.formats.detections.drives import read_drives
from laneweave.runtime.errors import InputError

PICKLE_WRITERS = [write_maptracker_pickle, write_tracking_pickle]
RESULT_WRITERS = [write_streammapnet, write_maptracker, write_maptr, write_maptr_v2, *PICKLE_WRITERS]
DETECTION_WRITERS = [write_log_without_poses, *RESULT_WRITERS]
POSE_WRITERS = [write_dataset_root, write_streammapnet_infos, write_maptr_infos, write_csv_table, write_tum_trajectory]


def read_real_records(shared):
    path = shared / "data/real-drives/drives/scene-0103.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def transform_to_site(record, site_from_ego):
    rotation = site_from_ego[:3, :2]
    translation_m = site_from_ego[:3, 3]
    return [
        SceneLine(element["category"], element["score"], np.array(element["points"]) @ rotation.T + translation_m)
        for element in record["elements"]
    ]


@pytest.fixture(scope="module")
def real_nuscenes(shared):
    root = shared / "data/nuscenes-mini"
    tables = {path.stem: json.loads(path.read_text()) for path in (root / "v1.0-mini").iterdir()}
    rows_by_token = {name: {row["token"]: row for row in rows} for name, rows in tables.items()}
    sweeps = {row["timestamp"] * 1000: row for row in tables["sample_data"] if "LIDAR_TOP" in row["filename"]}
    frames = []
    for record in read_real_records(shared):
        sweep = sweeps[record["timestamp_ns"]]
        x, y, yaw = record["pose"].values()
        ego = rows_by_token["ego_pose"][sweep["ego_pose_token"]]
        lidar = rows_by_token["calibrated_sensor"][sweep["calibrated_sensor_token"]]
        lines = transform_to_site(record, build_pose([x, y, 0], [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]))
        pose = build_pose(ego["translation"], ego["rotation"])
        extrinsics = Extrinsics(lidar["translation"], lidar["rotation"])
        frames.append(SceneFrame(record["timestamp_ns"], sweep["sample_token"], pose, lines, extrinsics))
    return Scene("scene-0103", "boston-seaport", frames, True), root


@pytest.fixture(scope="module")
def real_argoverse(shared):
    """Real detections from nuScenes, positioned along a real Argoverse 2 trajectory."""
    root = shared / "data/argoverse2"
    log_id = "3b3570b4-7b0b-3268-a571-b0889dbf40b6"
    rows = feather.read_table(root / "sensor" / log_id / "city_SE3_egovehicle.feather").to_pylist()
    frames = []
    for row, record in zip(rows[::200], read_real_records(shared), strict=False):
        pose = build_pose([row[f"t{axis}_m"] for axis in "xyz"], [row[f"q{axis}"] for axis in "wxyz"])
        frames.append(SceneFrame(row["timestamp_ns"], str(row["timestamp_ns"]), pose, transform_to_site(record, pose)))
    return Scene(log_id, "MIA", frames, False), root


@pytest.fixture(scope="module", params=["nuscenes", "argoverse", "real_nuscenes", "real_argoverse"])
def scene_and_root(request, tmp_path_factory):
    if request.param.startswith("real"):
        return request.getfixturevalue(request.param)
    scene = generate_scene(is_nuscenes=request.param == "nuscenes")
    return scene, write_dataset_root(scene, tmp_path_factory.mktemp("dataset"))


def assert_matches_scene(drive, scene, tolerance_m=1e-5):
    lines = [line for frame in scene.frames for line in frame.lines]
    assert [drive.lines.categories[i] for i in drive.lines.category_ids] == [line.category for line in lines]
    assert drive.lines.scores.tolist() == [line.score for line in lines]
    assert np.abs(drive.site_points_m() - np.concatenate([line.points_m for line in lines])).max() < tolerance_m
    assert drive.has_heights != scene.is_nuscenes
    assert drive.dropped == {}
    forward_axes = np.array([frame.site_from_ego[:3, 0] for frame in scene.frames])
    assert (drive.site_from_ego[:, :3, 0] * forward_axes).sum(axis=1).min() > 0.99


@pytest.fixture(scope="module", params=DETECTION_WRITERS)
def detection_file(request, scene_and_root, tmp_path_factory):
    """A writer, and the path of the scene in its format."""
    scene, _ = scene_and_root
    return request.param, request.param(scene, tmp_path_factory.mktemp("detections"))


@pytest.mark.parametrize("write_poses", POSE_WRITERS)
def test_format_and_pose_source_give_the_scene_points(scene_and_root, detection_file, write_poses, tmp_path):
    scene, root = scene_and_root
    write_detections, detections = detection_file
    poses = root if write_poses is write_dataset_root else write_poses(scene, tmp_path)
    is_log = write_detections is write_log_without_poses
    if scene.is_nuscenes and write_poses is write_tum_trajectory and not (is_log or write_detections in PICKLE_WRITERS):
        # A sample token holds no timestamp to match.
        with pytest.raises(InputError, match=r"no frame has a pose in .*trajectory\.txt.*--poses"):
            read_drives(detections, poses=poses)
        return
    (drive,) = read_drives(detections, poses=poses)
    if scene.is_nuscenes and is_log and write_poses in (write_csv_table, write_tum_trajectory):
        # A drive log takes a table's poses unchanged, with roll and pitch.
        assert np.allclose(drive.site_from_ego, [frame.site_from_ego for frame in scene.frames])
        return
    uses_nominal_lidar = (
        scene.is_nuscenes
        and write_poses is write_csv_table
        and write_detections in (write_maptracker, write_maptr, write_maptr_v2)
    )
    assert_matches_scene(drive, scene, 0.15 if uses_nominal_lidar else 1e-5)
    if write_poses in (write_dataset_root, write_streammapnet_infos):
        assert (drive.name, drive.site) == (scene.name, scene.site)
        assert drive.timestamps_ns.tolist() == [frame.timestamp_ns for frame in scene.frames]


@pytest.mark.parametrize("write_detections", PICKLE_WRITERS)
def test_maptracker_pickle_needs_no_pose_source(scene_and_root, write_detections, tmp_path):
    scene, _ = scene_and_root
    (drive,) = read_drives(write_detections(scene, tmp_path))
    assert_matches_scene(drive, scene)


@pytest.fixture(scope="module")
def expected_map(scene_and_root, tmp_path_factory):
    scene, root = scene_and_root
    map_ = merge(read_drives(write_log_without_poses(scene, tmp_path_factory.mktemp("log")), poses=root))
    assert len(map_.elements) >= 3
    return map_


@pytest.mark.parametrize("write_detections", RESULT_WRITERS)
def test_result_format_gives_the_same_map_as_a_drive_log(scene_and_root, expected_map, write_detections, tmp_path):
    scene, root = scene_and_root
    map_ = merge(read_drives(write_detections(scene, tmp_path), poses=root))
    if write_detections in PICKLE_WRITERS and scene.is_nuscenes:
        # The pickle's poses move with the lidar. That changes the scores slightly, and so the order of the elements.
        assert evaluate(map_, expected_map).overall.two_way_f1 == pytest.approx(100)
        return
    for actual, expected in zip(map_.elements, expected_map.elements, strict=True):
        assert actual.category == expected.category
        assert shapely.LineString(actual.points).hausdorff_distance(shapely.LineString(expected.points)) < 0.05


@pytest.mark.parametrize("write_poses", [write_dataset_root, write_maptr_infos, write_csv_table])
@pytest.mark.parametrize(
    ("write_detections", "producer"),
    [(write_sparsedrive, "sparsedrive"), (write_vad, "vad"), (write_vad_pickle, "vad")],
)
def test_sparsedrive_and_vad_need_no_producer(write_detections, producer, write_poses, tmp_path):
    scene = generate_scene(is_nuscenes=True)
    path = write_detections(scene, tmp_path)
    poses = write_poses(scene, tmp_path)
    write_json(tmp_path / "boxes.json", {"meta": {}, "results": {scene.frames[0].token: [{"size": [1, 2, 1]}]}})
    tolerance_m = 0.15 if write_poses is write_csv_table else 1e-5
    assert_matches_scene(read_drives(path, poses=poses, producer=producer)[0], scene, tolerance_m)
    (drive,) = read_drives(tmp_path, poses=poses)
    assert drive.dropped == {"files that hold no detections": 1}
    assert_matches_scene(replace(drive, dropped={}), scene, tolerance_m)


def test_submission_with_unknown_forward_axis_is_ambiguous(tmp_path):
    scene = generate_scene(is_nuscenes=True)
    results = {scene.frames[0].token: {"vectors": [[[0, 0], [5, 5]]], "labels": [1], "scores": [1]}}
    with pytest.raises(InputError, match=r"ambiguous.*--producer sparsedrive"):
        read_drives(write_json(tmp_path / "s.json", {"results": results}), poses=write_csv_table(scene, tmp_path))


@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("write_detections", [*RESULT_WRITERS, write_sparsedrive, write_vad])
def test_frame_without_vectors_is_dropped_and_empty_frame_is_retained(write_detections, is_missing, tmp_path):
    scene = generate_scene(is_nuscenes=True)
    scene.frames[1].lines = []
    path = write_detections(scene, tmp_path)
    is_pickle = write_detections in PICKLE_WRITERS
    content = pickle.loads(path.read_bytes()) if is_pickle else json.loads(path.read_text())
    frames = content if is_pickle else content.get("map_results", content["results"])
    first_frame = frames[0] if isinstance(frames, list) else frames[scene.frames[0].token]
    first_frame["vectors"] = None
    if is_missing:
        del first_frame["vectors"]
    path.write_bytes(pickle.dumps(content) if is_pickle else json.dumps(content).encode())
    (drive,) = read_drives(path, poses=write_dataset_root(scene, tmp_path))
    assert drive.dropped == {"frames in which the detector failed": 1}
    assert_matches_scene(replace(drive, dropped={}), replace(scene, frames=scene.frames[1:]))


def test_submission_without_propagation_key_is_ambiguous_only_on_nuscenes(tmp_path):
    scene = generate_scene(is_nuscenes=True)
    path = write_submission(scene, tmp_path, "maptracker", None)
    root = write_dataset_root(scene, tmp_path)
    with pytest.raises(InputError, match=r"ambiguous.*--producer streammapnet or --producer maptracker"):
        read_drives(path, poses=root)
    assert_matches_scene(read_drives(path, poses=root, producer="MapTracker")[0], scene)
    with pytest.raises(InputError, match="must be streammapnet, maptracker or sparsedrive, got maptr-av2"):
        read_drives(path, poses=root, producer="maptr-av2")
    with pytest.raises(InputError, match=r"producer \(--producer\) must be one of .*, got 'other'"):
        read_drives(path, poses=root, producer="other")
    scene = generate_scene(is_nuscenes=False)
    path = write_submission(scene, tmp_path, "", None)
    assert_matches_scene(read_drives(path, poses=write_tum_trajectory(scene, tmp_path))[0], scene)


@pytest.mark.parametrize(
    ("points", "producer", "expected"),
    [
        ([[-2, -30], [-2, 30]], None, [[-30, 2], [30, 2]]),
        ([[-30, 2], [30, 2]], None, [[-30, 2], [30, 2]]),
        ([[-2, 1], [-2, 3]], "maptr-nuscenes", [[1, 2], [3, 2]]),
        ([[-2, 1], [-2, 3]], None, None),
    ],
)
def test_maptr_axes_on_unknown_dataset_are_inferred_from_the_window(tmp_path, points, producer, expected):
    results = [{"sample_token": "first", "vectors": [{"pts": points, "type": 3, "confidence_level": 0.01}]}]
    path = write_json(tmp_path / "out.json", {"results": results})
    poses = tmp_path / "poses.csv"
    poses.write_text("token,x,y,yaw\nfirst,0,0,0\n")
    if expected is None:
        with pytest.raises(InputError, match=r"ambiguous.*--producer maptr-nuscenes"):
            read_drives(path, poses=poses)
        return
    (drive,) = read_drives(path, poses=poses, producer=producer)
    assert drive.site_points_m()[:, :2].tolist() == expected
    assert (drive.lines.categories, drive.lines.scores.tolist()) == (("centerline",), [0.01])


def test_maptr_on_nuscenes_with_x_forward_window_is_ambiguous(tmp_path):
    scene = generate_scene(is_nuscenes=True)
    scene.get_window_pose = lambda frame, _: project_to_se2(frame.site_from_ego)
    path = write_maptr(scene, tmp_path)
    root = write_dataset_root(scene, tmp_path)
    with pytest.raises(InputError, match="ambiguous"):
        read_drives(path, poses=root)
    assert_matches_scene(read_drives(path, poses=root, producer="maptr-av2")[0], scene)


@pytest.mark.parametrize("write_detections", DETECTION_WRITERS)
def test_invalid_lines_and_unmatched_frames_are_counted(write_detections, tmp_path):
    scene = generate_scene(is_nuscenes=True)
    root = write_dataset_root(replace(scene, frames=scene.frames[:-1]), tmp_path)
    points_m = scene.frames[0].lines[0].points_m
    invalid_points = (points_m * np.nan, points_m[:1], points_m[:0], points_m + 5000)
    scene.frames[0].lines += [SceneLine("divider", 0.5, points) for points in invalid_points]
    scene.frames[1].lines = []
    (drive,) = read_drives(write_detections(scene, tmp_path), poses=root)
    assert drive.dropped == {
        "lines with NaN or infinity": 1,
        "lines with fewer than two points": 2,
        "lines with a point over 500 m from the vehicle": 1,
    } | ({} if write_detections in PICKLE_WRITERS else {"frames with no pose": 1})


@pytest.mark.parametrize("write_detections", DETECTION_WRITERS)
def test_file_truncated_at_any_offset_is_rejected(write_detections, tmp_path):
    path = write_detections(generate_scene(is_nuscenes=True, frame_count=2), tmp_path)
    content = path.read_bytes()
    for size in (1, 20, 60, len(content) // 3, len(content) - 2):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=rf"{path.name}.*truncated"):
            read_drives(tmp_path)


def test_missing_poses_error_names_the_option(tmp_path):
    with pytest.raises(InputError, match=r"submission_vector.json: no frame has a pose.*--poses"):
        read_drives(write_streammapnet(generate_scene(is_nuscenes=True), tmp_path))


def test_length_mismatch_error_names_the_token(tmp_path):
    path = write_json(tmp_path / "s.json", {"results": {"abc": {"vectors": [], "scores": [1], "labels": [1]}}})
    with pytest.raises(InputError, match=r"token abc: vectors, labels and scores .* got 0, 1 and 1"):
        read_drives(path)
