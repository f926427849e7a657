"""The ground's height along a vehicle's path."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from laneweave.camera.ground_profile import DrivenPath

X_M = np.array([-20.0, -10, 0, 10, 20])


def build_poses(x_m, y_m, yaw_rad, slopes):
    """The heights are all 0, as in nuScenes."""
    x_m, y_m, yaw_rad, slopes = np.broadcast_arrays(x_m, y_m, yaw_rad, slopes)
    poses = np.tile(np.eye(4), (len(x_m), 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("ZY", np.column_stack((yaw_rad, -np.arcsin(slopes)))).as_matrix()
    poses[:, :2, 3] = np.column_stack((x_m, y_m))
    return poses


def compute_heights_m(poses, index):
    return DrivenPath(poses).estimate_profile(index).compute_heights_m(X_M, np.zeros_like(X_M))


@pytest.mark.parametrize("direction", [1, -1], ids=["forwards", "reversing"])
def test_ground_falls_on_both_sides_of_a_crest(direction):
    along_m = direction * np.arange(-40.0, 41, 4)
    poses = build_poses(100 + 0.6 * along_m, 0.8 * along_m, np.arctan2(0.8, 0.6), 0.03 - along_m / 1000)
    assert compute_heights_m(poses, 10) == pytest.approx(-(X_M**2) / 2000, abs=0.003)


def test_constant_slope_and_single_frame_leave_the_plane_of_the_wheels():
    poses = build_poses(np.arange(0.0, 30, 5), 0, 0, 0.08)
    for heights_m in (compute_heights_m(poses, 0), compute_heights_m(poses, 5), compute_heights_m(poses[:1], 0)):
        assert heights_m == pytest.approx(np.zeros(5), abs=1e-9)


def test_slopes_after_a_turn_or_a_gap_are_ignored():
    turn = build_poses([-5, 0, 5, 8, 8], [0, 0, 0, 4, 9], [0, 0, 0, 1.2, 1.57], [0, 0, 0, 0.1, 0.1])
    gap = build_poses([-5, 0, 5, 40], 0, 0, [0, 0, 0, 0.1])
    for poses in (turn, gap):
        assert compute_heights_m(poses, 1) == pytest.approx(np.zeros(5), abs=1e-9)
