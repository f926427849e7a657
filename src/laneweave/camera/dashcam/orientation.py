"""The camera's yaw, and its pitch in each frame, relative to the direction of travel (the focus of expansion)."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter
from scipy.spatial.transform import Rotation

from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import compute_yaws_rad
from laneweave.runtime.errors import InputError

MIN_MOTION_COUNT = 8
_LEVEL_EGO_FROM_CAMERA = np.array([[0.0, 0.0, 1.0], [-1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])
_MAX_STEP_M = 6.0
_MAX_DIRECTION_ERROR_RAD = np.radians(3.0)
_MAX_MEDIAN_DIRECTION_ERROR_RAD = np.radians(2.0)
_MAX_PITCH_CHANGE_RAD = np.radians(3.0)
_GRADE_MEDIAN_FRAMES = 7
_GRADE_SIGMA_FRAMES = 2.0
_TURN_WINDOW_FRAMES = 20
_MIN_TURN_RAD = np.radians(30.0)


class CameraOrientation(NamedTuple):
    """Yaw is positive to the left, and pitch downwards. Roll is assumed to be 0."""

    yaw_rad: float
    pitches_rad: Floats
    """(N,), one per frame."""

    def build_extrinsics(self, height_m: float) -> Floats:
        """Return (N, 4, 4) ``ego_from_camera`` for a camera ``height_m`` above the ego origin."""
        angles_rad = np.column_stack((np.full(len(self.pitches_rad), self.yaw_rad), self.pitches_rad))
        extrinsics = np.tile(np.eye(4), (len(angles_rad), 1, 1))
        extrinsics[:, :3, :3] = Rotation.from_euler("ZY", angles_rad).as_matrix() @ _LEVEL_EGO_FROM_CAMERA
        extrinsics[:, 2, 3] = height_m
        return extrinsics


def estimate_orientation(motions: np.ndarray, site_from_ego: Floats) -> CameraOrientation:
    """Estimate the orientation in N frames, from their (N, 4, 4) poses and the N - 1 motions between them.

    Raises:
        InputError: If too few motions are known, or if they contradict the poses.
    """
    steps_m = np.diff(site_from_ego[:, :3, 3], axis=0)
    is_known = np.isfinite(motions["direction"][:, 0]) & (np.linalg.norm(steps_m[:, :2], axis=1) < _MAX_STEP_M)
    rotations_rad = np.where(is_known[:, None], motions["rotation_rad"], 0.0)
    # On an arc, the chord is parallel to the vehicle's axis at half of the rotation.
    directions = Rotation.from_rotvec(-rotations_rad / 2).apply(motions["direction"].copy())
    directions *= np.where((steps_m * site_from_ego[:-1, :3, 0]).sum(axis=1) < 0, -1, 1)[:, None]
    _check_motion_count(is_known)
    if np.median(directions[is_known, 2]) < 0:
        raise InputError("the scene recedes while the track moves forwards: the camera must face forwards")
    _check_turns(-rotations_rad[:, 1], is_known, site_from_ego)
    yaws_rad = np.arcsin(directions[:, 0].clip(-1, 1))
    pitches_rad = np.arctan2(-directions[:, 1], directions[:, 2])
    # In a turn, a camera in front of the rear axle also moves sideways.
    turns_rad = np.abs(rotations_rad[:, 1])
    yaw_rad = float(np.median(yaws_rad[is_known & (turns_rad <= np.median(turns_rad[is_known]))]))
    median_pitch_rad = np.median(pitches_rad[is_known])
    errors_rad = np.abs(pitches_rad - median_pitch_rad)
    if np.median(errors_rad[is_known]) > _MAX_MEDIAN_DIRECTION_ERROR_RAD:
        raise InputError(
            f"the camera's pitch varies by a median of {np.degrees(np.median(errors_rad[is_known])):.1f} degrees, "
            f"where the limit is {np.degrees(_MAX_MEDIAN_DIRECTION_ERROR_RAD):.0f}: the camera must be fixed"
        )
    # The local median accepts a lasting change, as when the mount slips.
    local_pitches_rad = median_filter(pitches_rad[is_known], 8 * _GRADE_MEDIAN_FRAMES + 1, mode="reflect")
    is_known[is_known] = np.abs(pitches_rad[is_known] - local_pitches_rad) < _MAX_DIRECTION_ERROR_RAD
    _check_motion_count(is_known)
    return CameraOrientation(yaw_rad, _filter_pitches(pitches_rad, -rotations_rad[:, 0], is_known))


def _filter_pitches(measured_rad: Floats, changes_rad: Floats, is_known: Bools) -> Floats:
    """Return the pitch in N frames, given its N - 1 noisy measurements between them and the camera's rotations.

    This is a complementary filter. The summed rotations are precise, but include the road's grade. Their difference
    from the measured pitch is that grade, which is smooth, so smoothing it removes only noise.
    """
    is_rotation_known = is_known & (np.abs(changes_rad) < _MAX_PITCH_CHANGE_RAD)
    absolute_rad = np.concatenate(([0.0], np.cumsum(np.where(is_rotation_known, changes_rad, 0.0))))
    grades_rad = ((absolute_rad[:-1] + absolute_rad[1:]) / 2 - measured_rad)[is_known]
    grades_rad = median_filter(grades_rad, _GRADE_MEDIAN_FRAMES, mode="reflect")
    grades_rad = gaussian_filter1d(grades_rad, _GRADE_SIGMA_FRAMES, mode="nearest")
    return absolute_rad - np.interp(np.arange(len(absolute_rad)), np.flatnonzero(is_known) + 0.5, grades_rad)


def _check_motion_count(is_known: Bools) -> None:
    minimum_count = max(MIN_MOTION_COUNT, len(is_known) // 5)
    if is_known.sum() < minimum_count:
        raise InputError(
            f"cannot estimate the camera's pitch and yaw: its motion is measurable in {is_known.sum():,} of "
            f"{len(is_known):,} frame pairs, expected at least {minimum_count:,}. Check start_time (--start-time), "
            "and that the video shows a textured scene from a moving vehicle"
        )


def _check_turns(camera_turns_rad: Floats, is_known: Bools, site_from_ego: Floats) -> None:
    """Raise ``InputError`` if the camera does not turn in most of the track's turns."""
    track_turns_rad = np.diff(np.unwrap(compute_yaws_rad(site_from_ego))) * is_known
    window = np.ones(_TURN_WINDOW_FRAMES)
    track_sums_rad = np.convolve(track_turns_rad, window, "valid")
    camera_sums_rad = np.convolve(camera_turns_rad, window, "valid")
    is_turn = np.abs(track_sums_rad) > _MIN_TURN_RAD
    if is_turn.sum() >= _TURN_WINDOW_FRAMES // 2:
        ratio = np.median(camera_sums_rad[is_turn] / track_sums_rad[is_turn])
        if not 0.5 < ratio < 2:
            raise InputError(
                f"in the track's turns the camera rotates by {ratio:.2f} times as much, expected 1. Check start_time "
                "(--start-time) and fov_deg (--fov), and that the video is not mirrored"
            )
