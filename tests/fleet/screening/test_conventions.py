from dataclasses import replace

import numpy as np
import pytest
from engines.scenes import build_line
from fleet.screening.curves import VARYING_ARC_M, build_drive, shift_positions

import laneweave as lw
from laneweave.fleet.screening.pipeline import describe_finding, screen_drive, screen_drives
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.faults import CONVENTION_FAULTS

DRIVE = build_drive()
flip_y = CONVENTION_FAULTS["y is flipped"]


def assert_unchanged(drive):
    assert screen_drive(drive) == (drive, None)


def build_straight_drive(step_m, yaw_rad, interval_ns):
    """Return 30 frames along the site's x axis, all with the same three lines."""
    lines = [build_line((-30, y), (30, y)) for y in (-2, 1.6, 5.2)]
    poses = [lw.Pose.from_xy_yaw(step_m * index, 700, yaw_rad) for index in range(30)]
    return lw.Drive.from_frames(lw.Frame(pose, lines, index * interval_ns) for index, pose in enumerate(poses))


@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize("cause", CONVENTION_FAULTS)
def test_fault_is_refused_and_its_cause_named_first(cause, has_timestamps):
    drive = build_drive(VARYING_ARC_M * 1.4) if "feet" in cause else DRIVE
    if not has_timestamps:
        drive = replace(drive, timestamps_ns=None)
    screened, finding = screen_drive(CONVENTION_FAULTS[cause](drive))
    assert screened is None
    assert cause in finding.fault.partition(". Or ")[0]


def test_yaw_across_a_straight_road_is_refused():
    assert "add pi/2" in screen_drive(build_straight_drive(4, -np.pi / 2, 5 * 10**8)).finding.fault


@pytest.mark.parametrize(("cause", "axis_rad"), [("yaw is negated", np.pi), ("yaw is a compass heading", np.pi / 4)])
@pytest.mark.parametrize("deviation_rad", [0.012, -0.04])
def test_mirrored_yaw_is_refused_on_a_road_near_its_mirror_axis(cause, axis_rad, deviation_rad):
    drive = build_straight_drive(4, 0, 5 * 10**8)
    drive = replace(drive, site_from_ego=build_planar_poses(0, 0, axis_rad + deviation_rad) @ drive.site_from_ego)
    assert_unchanged(drive)
    assert cause in screen_drive(CONVENTION_FAULTS[cause](drive)).finding.fault


@pytest.mark.parametrize("bias_rad", [-0.02, 0.05])
def test_small_constant_yaw_error_is_not_refused(bias_rad):
    for drive in (DRIVE, build_straight_drive(4, 0, 5 * 10**8)):
        assert_unchanged(replace(drive, site_from_ego=drive.site_from_ego @ build_planar_poses(0, 0, bias_rad)))


def test_sideways_motion_is_refused_even_if_the_detections_are_noise():
    points_m = np.random.default_rng(0).uniform(-15, 15, DRIVE.lines.points_m.shape)
    noise = replace(DRIVE, lines=replace(DRIVE.lines, points_m=points_m))
    assert_unchanged(noise)
    assert "moves sideways" in screen_drive(CONVENTION_FAULTS["yaw is a compass heading"](noise)).finding.fault


@pytest.mark.parametrize(
    "arc_m",
    [
        pytest.param(VARYING_ARC_M, id="forwards"),
        pytest.param(VARYING_ARC_M[::-1], id="reverse"),
        pytest.param(50 - 4.0 * abs(np.arange(-12, 13)), id="instant-reversal"),
        pytest.param(np.r_[0:40:3, [40] * 10, 40:30:-1, [30] * 5], id="parking"),
        pytest.param(np.full(20, 50.0), id="stationary"),
        pytest.param(np.arange(0, 150, 15.0), id="sparse"),
        pytest.param(np.array([50.0]), id="one-frame"),
    ],
)
def test_valid_motion_is_unchanged(arc_m):
    drive = build_drive(arc_m)
    assert_unchanged(drive)
    assert_unchanged(replace(drive, timestamps_ns=drive.timestamps_ns // 1000))
    assert_unchanged(replace(drive.take(np.random.default_rng(0).permutation(len(drive))), timestamps_ns=None))


def test_front_camera_is_unchanged():
    assert_unchanged(build_drive(window=(3, -10, 40, 10)))


@pytest.mark.parametrize("step_m, interval_ns", [(4, 5 * 10**8), (15, 5 * 10**5), (100, 5 * 10**9)])
def test_straight_road_is_unchanged_at_any_frame_spacing(step_m, interval_ns):
    assert_unchanged(build_straight_drive(step_m, 0, interval_ns))


def test_detector_that_repeats_its_output_is_unchanged():
    lines = [build_line((0, y), (50, y)) for y in (-1.8, 1.8)]
    assert_unchanged(lw.Drive.from_frames(replace(frame, elements=lines) for frame in DRIVE.frames()))


@pytest.mark.parametrize("std_m", [0.3, 3.0])
def test_receiver_noise_at_standstill_is_unchanged(std_m):
    noise_m = np.random.default_rng(0).normal(0, std_m, (40, 3)) * (1, 1, 0)
    assert_unchanged(shift_positions(build_drive(np.full(40, 50.0)), slice(None), noise_m))


def test_rotated_sensor_frame_with_matching_poses_is_accepted():
    rotated = CONVENTION_FAULTS["x right and y forward"](DRIVE)
    assert_unchanged(replace(rotated, site_from_ego=DRIVE.site_from_ego @ build_planar_poses(0, 0, -np.pi / 2)))


def test_faulty_minority_is_left_out_counted_and_named():
    good = [build_drive(name=f"good-{seed}", seed=seed) for seed in range(2)]
    map_ = lw.merge([*good, flip_y(replace(DRIVE, name="faulty"))])
    assert map_.dropped[DropReason.REFUSED_DRIVES] == 1
    assert [describe_finding(finding).partition(":")[0] for finding in map_.findings] == ["Left out drive 'faulty'"]
    expected_points = [element.points.tolist() for element in lw.merge(good).elements]
    assert [element.points.tolist() for element in map_.elements] == expected_points


def test_only_drive_raises():
    with pytest.raises(lw.InputError, match=r"drive 'drive' is refused: .* negate the y of every point"):
        lw.merge(flip_y(DRIVE))


def test_faulty_majority_raises():
    drives = [DRIVE, *(flip_y(replace(DRIVE, name=name)) for name in "ab")]
    with pytest.raises(lw.InputError, match=r"drive 'a' is refused: .* Also refused: b \(2 of 3 drives"):
        screen_drives(drives)


def test_drives_of_another_site_do_not_outweigh_a_refusal():
    with pytest.raises(lw.InputError, match="y is flipped"):
        screen_drives([DRIVE, DRIVE, flip_y(replace(DRIVE, site="village"))])


def test_real_drives_are_unchanged(shared):
    for path in ("real-drives/drives", "openpilot/drive.jsonl"):
        for drive in lw.read_drives(shared / "data" / path):
            assert_unchanged(drive)
