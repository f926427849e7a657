from dataclasses import replace

import numpy as np
import pytest
from engines.scenes import STREET, observe_scene
from fleet.screening.curves import build_drive, shift_positions

import laneweave as lw
from laneweave.fleet.screening.motion import PlanarPoses
from laneweave.fleet.screening.pipeline import describe_finding, screen_drive
from laneweave.fleet.screening.time_offset import flag_unreliable_extrapolations
from laneweave.model.drop_reasons import DropReason

DRIVE = build_drive()


@pytest.mark.parametrize("offset_s", [-1.0, -0.35, 0.2, 0.5, 1.25])
def test_offset_is_estimated_and_poses_are_corrected(offset_s):
    drive, finding = screen_drive(build_drive(pose_lead_s=offset_s))
    assert finding.fault is None
    assert finding.time_offset_s == pytest.approx(offset_s, abs=0.05)
    expected_poses = DRIVE.site_from_ego[np.isin(DRIVE.timestamps_ns, drive.timestamps_ns)]
    errors_m = np.linalg.norm(drive.site_from_ego[:, :2, 3] - expected_poses[:, :2, 3], axis=1)
    assert np.median(errors_m) < 0.3


@pytest.mark.parametrize(("offset_s", "expected_indices"), [(1.0, [0, 1]), (-1.0, [])])
def test_extrapolation_is_unreliable_only_at_the_end_that_turns(offset_s, expected_indices):
    yaws_rad = np.minimum(np.arange(20), 4) * 0.3
    poses = PlanarPoses(np.cumsum(3 * np.exp(1j * yaws_rad)), np.exp(1j * yaws_rad))
    is_unreliable = flag_unreliable_extrapolations(poses, np.arange(20) / 2, offset_s)
    assert np.flatnonzero(is_unreliable).tolist() == expected_indices


def test_frames_with_unreliable_extrapolation_are_dropped_and_counted():
    drive, _ = screen_drive(build_drive(pose_lead_s=1.0))
    assert drive.timestamps_ns[0] > DRIVE.timestamps_ns[0]
    assert drive.dropped[DropReason.FRAMES_WITHOUT_POSE] == len(DRIVE) - len(drive)


def test_correction_does_not_depend_on_frame_order():
    drive = build_drive(pose_lead_s=0.5)
    order = np.random.default_rng(0).permutation(len(drive))
    shuffled = screen_drive(drive.take(order)).drive
    expected = screen_drive(drive).drive.site_from_ego
    np.testing.assert_allclose(shuffled.site_from_ego[np.argsort(shuffled.timestamps_ns)], expected)


def test_no_offset_is_found_at_constant_velocity():
    frames = observe_scene(STREET, [(x, 0, 0) for x in range(0, 120, 4)], noise_m=0.2)
    drive = lw.Drive.from_frames(
        replace(frame, pose=lw.Pose.from_xy_yaw(4 * index + 4, 0, 0), timestamp_ns=index * 5 * 10**8)
        for index, frame in enumerate(frames)
    )
    assert screen_drive(drive) == (drive, None)


@pytest.mark.parametrize("std_m", [0.2, 0.5, 1.0, 3.0])
def test_pose_noise_is_no_offset(std_m):
    for seed in range(5):
        noise_m = np.random.default_rng(seed).normal(0, std_m, (len(DRIVE), 3)) * (1, 1, 0)
        assert screen_drive(shift_positions(DRIVE, slice(None), noise_m)).finding is None


def test_merge_reports_the_offset_unless_alignment_is_off():
    drive = build_drive(pose_lead_s=-0.5)
    (finding,) = lw.merge(drive).findings
    assert describe_finding(finding).endswith("its poses were 0.50 s behind its detections")
    assert not lw.merge(drive, align=False).findings
