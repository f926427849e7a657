import json

import numpy as np
import pytest
from formats.writers import build_element, build_frame, write_jsonl

from laneweave.formats.detections.drives import read_drives
from laneweave.formats.poses.validation import check_yaws_are_radians
from laneweave.runtime.errors import InputError


@pytest.fixture
def read_trajectory(tmp_path):
    """Read a drive from rows of x, y and yaw. ``build_elements`` maps a frame index to its elements."""

    def read_drive(rows, build_elements=lambda index: [build_element()]):
        poses = [dict(zip(("x", "y", "yaw"), row, strict=True)) for row in rows]
        frames = [build_frame(index, pose=pose, elements=build_elements(index)) for index, pose in enumerate(poses)]
        return read_drives(write_jsonl(tmp_path / "log.jsonl", frames))[0]

    return read_drive


def build_approaching_stop_line(index):
    return [build_element(points=[[25 - 5 * index, -3], [25 - 5 * index, 3]])]


def test_positions_in_degrees_are_rejected_when_detections_change(read_trajectory):
    with pytest.raises(InputError, match="latitude"):
        read_trajectory([(0.01, 0.01 + 4.5e-5 * i, 2.0) for i in range(10)], build_approaching_stop_line)


def test_positions_in_degrees_are_rejected_on_a_straight_road(read_trajectory):
    with pytest.raises(InputError, match="latitude"):
        read_trajectory([(42.3, -71.0 + 6e-5 * i, 0.0) for i in range(10)])


@pytest.mark.parametrize("origin", [(0, 0), (3, -2), (42.3, -71.0)])
@pytest.mark.parametrize("jitter_m", [0, 1e-5, 1e-3, 0.02])
def test_stationary_vehicle_is_accepted(read_trajectory, origin, jitter_m):
    rng = np.random.default_rng(1)
    rows = np.array([*origin, 0]) + rng.normal(0, jitter_m, (30, 3))
    assert len(read_trajectory(rows, lambda _: [build_element(points=rng.uniform(-15, 15, (2, 2)))])) == 30


def test_slow_drift_near_the_origin_is_accepted(read_trajectory):
    assert len(read_trajectory([(3 + 5e-5 * i, 2, 0) for i in range(30)])) == 30


def build_circular_trajectory():
    """Return rows of x, y and unwrapped yaw for six laps of a circle of radius 30 m."""
    yaws_rad = np.linspace(0, 40, 200)
    return np.stack((30 * np.sin(yaws_rad), -30 * np.cos(yaws_rad), yaws_rad), axis=1)


def test_unwrapped_yaws_in_radians_are_accepted(read_trajectory):
    assert len(read_trajectory(build_circular_trajectory())) == 200


@pytest.mark.parametrize(
    "convert_yaws",
    [lambda yaws_rad: np.degrees(yaws_rad) % 360, lambda yaws_rad: (90 - np.degrees(yaws_rad)) % 360],
    ids=["from the x axis", "compass heading"],
)
def test_yaws_in_degrees_are_rejected(read_trajectory, convert_yaws):
    rows = build_circular_trajectory()
    rows[:, 2] = convert_yaws(rows[:, 2])
    with pytest.raises(InputError, match=r"line \d+: the yaw .* looks like degrees"):
        read_trajectory(rows)


def test_quaternions_in_xyzw_order_are_rejected(tmp_path):
    frames = [build_frame(pose={"translation": [1, 2, 0], "rotation": [0, 0, 0.6, 0.8]})]
    with pytest.raises(InputError, match="quaternions' order"):
        read_drives(write_jsonl(tmp_path / "log.jsonl", frames))


def test_real_drives_are_accepted_near_the_origin_and_rejected_in_degrees(shared, read_trajectory):
    rejected_count = 0
    for path in sorted((shared / "data/real-drives/drives").iterdir())[::10]:
        frames = [json.loads(line) for line in path.read_text().splitlines()]
        rows = np.array([list(frame["pose"].values()) for frame in frames])
        rows[:, :2] -= rows[0, :2]
        get_elements = [frame["elements"] for frame in frames].__getitem__
        assert len(read_trajectory(rows, get_elements)) == len(frames)
        if np.abs(rows[:, :2]).max() > 20:
            with pytest.raises(InputError, match="latitude"):
                read_trajectory(rows / (82_000, 111_000, 1) + (-71.0, 42.3, 0), get_elements)
            rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize("course_deg", [0.1, 2, -3.1, 6])
def test_small_yaws_in_degrees_are_rejected_and_biased_radians_are_not(course_deg):
    def check_yaws(course_rad, yaw):
        xyz_yaw = np.array([(s * np.cos(course_rad), s * np.sin(course_rad), 0, yaw) for s in range(0, 50, 5)])
        check_yaws_are_radians(xyz_yaw, [None] * 10, [None] * 10, str)

    check_yaws(np.radians(course_deg), np.radians(course_deg))
    check_yaws(0.0, np.radians(course_deg))
    with pytest.raises(InputError, match="looks like degrees"):
        check_yaws(np.radians(course_deg), course_deg)
