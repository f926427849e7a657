"""``accuracy_m`` in the model, the drive log and the pose table."""

import json

import numpy as np
import pytest

import laneweave as lw

ELEMENTS = [{"category": "divider", "points": [[0, 1], [9, 1]]}]


def write_log(path, records):
    path.write_text("".join(json.dumps({"elements": ELEMENTS} | record) + "\n" for record in records))
    return path


def build_drive(accuracies_m):
    return lw.Drive.from_frames(
        lw.Frame(lw.Pose.from_xy_yaw(5 * index, 0, 0), [], accuracy_m=accuracy_m)
        for index, accuracy_m in enumerate(accuracies_m)
    )


def test_accuracies_survive_take_frames_and_write_drives(tmp_path):
    drive = build_drive([0.5, None, 3, 0])
    np.testing.assert_array_equal(drive.take(np.array([2, 1])).accuracies_m, [3, np.nan])
    assert [frame.accuracy_m for frame in drive.frames()] == [0.5, None, 3, None]
    (restored,) = lw.read_drives(lw.write_drives([drive], tmp_path))
    np.testing.assert_array_equal(restored.accuracies_m, [0.5, np.nan, 3, np.nan])
    assert build_drive([None, 0]).accuracies_m is None


@pytest.mark.parametrize("accuracy_m", [-1, np.inf, "good", [1, 2]])
def test_frame_rejects_invalid_accuracy(accuracy_m):
    with pytest.raises(lw.InputError, match="accuracy_m must be"):
        build_drive([accuracy_m])


def test_invalid_accuracy_names_its_line(tmp_path):
    records = [{"pose": {"x": x, "y": 0, "yaw": 0}, "accuracy_m": 2 - x} for x in (0, 5)]
    with pytest.raises(lw.InputError, match=r"line 2: accuracy_m must be .* got -3"):
        lw.read_drives(write_log(tmp_path / "drive.jsonl", records))


def test_pose_table_supplies_accuracies_that_the_log_lacks(tmp_path):
    poses = tmp_path / "poses.csv"
    poses.write_text("timestamp_ns,x,y,yaw,Accuracy (m)\n0,0,0,0,1.5\n10,5,0,0,2.5\n20,9,0,0,\n")
    records = [{"timestamp_ns": 0}, {"timestamp_ns": 5}, {"timestamp_ns": 10, "accuracy_m": 7}, {"timestamp_ns": 20}]
    (drive,) = lw.read_drives(write_log(tmp_path / "drive.jsonl", records), poses=poses)
    np.testing.assert_array_equal(drive.accuracies_m, [1.5, 2.5, 7, np.nan])
