"""Labels cut from small maps at known poses, and the files that hold them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from fleet.streets import DAY_NS, FIRST_DAY_NS, STREET, build_passes
from review.scenes import build_element, build_ring

import laneweave as lw
from laneweave import AttributeSpan, Drive, Frame, InputError, Map, MapElement, Pose
from laneweave.model.map import History, Revision
from laneweave.simulation.faulty_fleets import translate_poses

# The vehicle is at (100, 200) and heads along +y, so a line at x = 98 is 2 m to its left.
DIVIDER = build_element((98, 100), (98, 300), id=7)
WEAK_BOUNDARY = build_element((105, 205), (105, 210), "boundary", 0.2, frames=2, id=8)
MAP = Map([DIVIDER, WEAK_BOUNDARY], "town")


def build_drive(*positions_m, z_m=0.0, name="north"):
    half_root = np.sqrt(0.5)
    poses = [Pose.from_quaternion((*xy_m, z_m), (half_root, 0, 0, half_root)) for xy_m in positions_m or [(100, 200)]]
    frames = [Frame(pose, [], FIRST_DAY_NS + index * DAY_NS) for index, pose in enumerate(poses)]
    return Drive.from_frames(frames, name=name, site="town")


def cut_labels(map_, drive=None, **options):
    (labeled,) = lw.label(map_, drive or build_drive(), **options)
    return {element.attributes["element_id"]: element for element in next(labeled.frames()).elements}


def test_labels_are_clipped_to_the_window_in_the_ego_frame():
    others = [build_ring(90, 228, 110, 234, id="crossing"), MapElement("stop_sign", [(106, 210)], id="sign")]
    arrow = MapElement("centerline", [(100, 300), (100, 100)], id="oncoming")
    labels = cut_labels(Map([*MAP.elements, *others, arrow]))
    assert labels[7].points.tolist() == [[-30, 2], [30, 2]]
    assert labels["oncoming"].points.tolist() == [[30, 0], [-30, 0]]
    assert labels["sign"].points.tolist() == [[10, -6]]
    assert {tuple(point) for point in labels["crossing"].points.tolist()} == {(28, 10), (28, -10), (30, 10), (30, -10)}
    assert labels[8].score < 0.6 < 0.9 < labels[7].score < labels["sign"].score == 1
    assert [id_ for id_, label in labels.items() if label.attributes.get("doubtful")] == [8]
    assert cut_labels(MAP, window="0,50,-3,3")[7].points.tolist() == [[0, 2], [50, 2]]


def test_label_has_the_mark_of_the_clipped_section():
    spans = [AttributeSpan(60, 140, {"mark": "solid"})]
    assert (
        cut_labels(Map([replace(DIVIDER, attributes={"mark": "dashed"}, spans=spans)]))[7].attributes["mark"] == "solid"
    )


def test_labels_have_heights_and_omit_an_overpass():
    elements = [build_element((98, 100, 49), (98, 300, 51), id=1), build_element((50, 210, 57), (150, 210, 57), id=2)]
    labels = cut_labels(Map(elements), build_drive(z_m=50))
    assert list(labels) == [1]
    assert labels[1].points.tolist() == [[-30, 2, -0.3], [30, 2, 0.3]]


def test_label_drops_frames_outside_the_map_and_before_a_change():
    revision = Revision("divider", FIRST_DAY_NS + DAY_NS // 2, np.array([[98.0, 210]]), "added")
    suspicion = replace(revision, doubt="only 1 pass")
    map_ = replace(MAP, history=History(0, FIRST_DAY_NS + DAY_NS, [revision], [suspicion]))
    labeled = lw.label(map_, build_drive((100, 200), (100, 201), (100, 305)))
    assert labeled[0].site_from_ego[:, 1, 3].tolist() == [201]
    assert labeled[0].lines.attributes[0] == {"element_id": 7, "doubtful": True}
    assert labeled.dropped == {
        "frames whose window the map does not cover": 1,
        "frames recorded before a road change in their window": 1,
    }
    with pytest.raises(InputError, match="no frame lies inside the map"):
        lw.label(MAP, build_drive((900, 900)))


def test_labels_follow_the_vehicle_despite_a_pose_error():
    map_ = Map([MapElement(element.category, element.points, id=index) for index, element in enumerate(STREET)])
    drive = translate_poses(build_passes(STREET, [0])[0], (0, 1.5, 0))
    for align, expected_y_m in ((True, 2.0), (False, 0.5)):
        (labeled,) = lw.label(map_, drive, align=align)
        frame = list(labeled.frames())[len(labeled) // 2]
        (divider,) = (element for element in frame.elements if element.attributes["element_id"] == 2)
        assert divider.points[:, 1] == pytest.approx(expected_y_m, abs=0.15)


def test_command_writes_logs_and_infos_but_replaces_no_detections(run, tmp_path):
    lw.write_map(MAP, tmp_path / "maps/town.json")
    lw.write_map(Map([], "village"), tmp_path / "maps/village.json")
    lw.write_drives([build_drive(), replace(build_drive(name="other"), site="city")], tmp_path / "drives")
    arguments = ("label", tmp_path / "maps", "--drives", tmp_path / "drives", "--maptr", "-o")
    for _ in range(2):
        status, _, stderr = run(*arguments, tmp_path / "labels")
        assert status == 0
    assert "drives that belong to another map: 1\nWrote 2 labels (1 doubtful) in 1 frame of 1 drive" in stderr
    assert len(lw.read_drives(tmp_path / "labels")[0].lines) == 2
    content = (tmp_path / "labels/maptrv2_map_infos.pkl").read_bytes()
    assert b"numpy._core" not in content  # NumPy 1 has no such module.
    (sample,) = pickle.loads(content)["samples"]
    assert sample["annotation"]["divider"][0].tolist() == [[-30, 2, 0], [30, 2, 0]]
    assert (sample["annotation"]["boundary"], len(sample["annotation_ignore"]["boundary"])) == ([], 1)
    assert "is a drive log without labels and would be overwritten" in run(*arguments, tmp_path / "drives")[2]


def test_nuscenes_infos_get_labels_in_the_lidar_frame(tmp_path):
    half_root = np.sqrt(0.5)
    info = {
        "token": "a",
        "timestamp": FIRST_DAY_NS // 1000,
        "cams": {"CAM_FRONT": {"cam_intrinsic": np.eye(3)}},
        "ego2global_translation": [100, 200, 0],
        "ego2global_rotation": [half_root, 0, 0, half_root],
        "lidar2ego_translation": [1, 0, 1.8],
        "lidar2ego_rotation": [half_root, 0, 0, -half_root],
    }
    root = {"infos": [info, info | {"token": "b", "timestamp": 5}], "metadata": {"version": "v1.0-mini"}}
    (tmp_path / "infos.pkl").write_bytes(pickle.dumps(root, 2))
    labeled = lw.label(MAP, build_drive(), tmp_path / "out", cameras=tmp_path / "infos.pkl", max_doubt=1)
    assert labeled.dropped == {"camera frames with no labelled frame of the same token or time": 1}
    result = pickle.loads((tmp_path / "out/maptrv2_map_infos.pkl").read_bytes())
    (record,) = result["infos"]
    assert result["metadata"] == root["metadata"]
    assert np.array_equal(record["cams"]["CAM_FRONT"]["cam_intrinsic"], np.eye(3))
    assert record["annotation"]["boundary"][0].tolist() == [[5, 4], [5, 9]]
    with pytest.raises(InputError, match=r"lies 11\.0 m from the same frame"):
        lw.label(MAP, build_drive((100, 190)), tmp_path / "out", cameras=tmp_path / "out/maptrv2_map_infos.pkl")


def test_camera_logs_give_infos_whose_labels_project_onto_the_road(shared, tmp_path):
    data = shared / "data"
    drive_path = data / "real-drives/drives/scene-0103.jsonl"
    truth_path = data / "real-drives/truth/scene-0103.json"
    lw.label(truth_path, drive_path, tmp_path, cameras=data / "nuscenes-mini", align=False)
    sample = pickle.loads((tmp_path / "maptrv2_map_infos.pkl").read_bytes())["samples"][5]
    camera = sample["cams"]["CAM_FRONT"]
    points_m = np.vstack(sample["annotation"]["boundary"])
    points_m = points_m[points_m[:, 0] > 20]
    _, rows_px, depths_m = (
        camera["intrinsics"] @ (points_m @ camera["extrinsics"][:3, :3].T + camera["extrinsics"][:3, 3]).T
    )
    assert len(sample["cams"]) == 6
    assert rows_px / depths_m - camera["intrinsics"][1, 2] == pytest.approx(35, abs=25)
