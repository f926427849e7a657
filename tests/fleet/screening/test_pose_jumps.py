from dataclasses import replace

import numpy as np
import pytest
from fleet.screening.curves import build_drive, shift_positions

import laneweave as lw
from laneweave.fleet.screening.pipeline import screen_drive
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_planar_poses

DRIVE = replace(build_drive(), tokens=tuple(map(str, range(40))))


def get_dropped_frames(drive):
    screened = screen_drive(drive).drive
    frame_ids = sorted(map(int, set(drive.tokens) - set(screened.tokens)))
    assert screened.dropped.get(DropReason.POSE_JUMP_FRAMES, 0) == len(frame_ids)
    return frame_ids


def move_to_origin(drive, frame_ids):
    return shift_positions(drive, frame_ids, -drive.site_from_ego[frame_ids, :3, 3])


@pytest.mark.parametrize("has_timestamps", [True, False])
@pytest.mark.parametrize(
    "frame_ids", [[10], [0], [39], [10, 11], [10, 12], [0, 5], [5, 20, 30], list(range(8)), list(range(15, 24))]
)
def test_placeholder_positions_are_dropped(frame_ids, has_timestamps):
    drive = DRIVE if has_timestamps else replace(DRIVE, timestamps_ns=None)
    assert get_dropped_frames(move_to_origin(drive, frame_ids)) == frame_ids


@pytest.mark.parametrize("offset_m", [(6, 3, 0), (0, 0, 8), (-4e5, 5e6, 0)])
@pytest.mark.parametrize("frame_ids", [[6], [17, 18, 19]])
def test_displaced_frames_are_dropped(frame_ids, offset_m):
    assert get_dropped_frames(shift_positions(DRIVE, frame_ids, offset_m)) == frame_ids


def test_yaw_jump_is_dropped():
    site_from_ego = DRIVE.site_from_ego.copy()
    site_from_ego[20] @= build_planar_poses(0, 0, np.pi / 2)
    assert get_dropped_frames(replace(DRIVE, site_from_ego=site_from_ego)) == [20]


def test_jump_is_found_in_shuffled_frames_with_timestamps():
    assert get_dropped_frames(move_to_origin(DRIVE, [10]).take(np.random.default_rng(0).permutation(40))) == [10]


def test_permanent_step_is_not_dropped():
    assert get_dropped_frames(shift_positions(DRIVE, slice(8, None), (7, 0, 0))) == []


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_frames_around_a_pause_in_the_recording_are_not_dropped(has_timestamps):
    drive = DRIVE.take(np.r_[0, 12:25, 39])
    assert get_dropped_frames(drive if has_timestamps else replace(drive, timestamps_ns=None)) == []


def test_merge_builds_no_line_at_a_placeholder_position():
    map_ = lw.merge(move_to_origin(DRIVE, [10]))
    assert map_.dropped[DropReason.POSE_JUMP_FRAMES] == 1
    assert min(np.hypot(*element.points.T).min() for element in map_.elements) > 40
