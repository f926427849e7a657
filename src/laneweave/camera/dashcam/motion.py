"""The camera's motion between two images, from feature tracks and the epipolar constraint."""

from functools import partial

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from laneweave.model.arrays import Floats

MOTION_DTYPE = np.dtype([("rotation_rad", "f8", 3), ("direction", "f8", 3)])
"""The rotation vector of ``first_from_second``, and the unit direction of travel in the first camera's frame."""

_MAX_CORNER_COUNT = 500
_CORNER_SPACING_PX = 9
_MAX_ROUND_TRIP_ERROR_PX = 0.7
_MIN_FLOW_PX = 0.7
"""Features that move less are on the hood or the windscreen, or on a vehicle with the same speed."""
_MIN_INLIER_COUNT = 20
_INLIER_THRESHOLD_PX = 1.0
_MAX_DIRECTION_STD_RAD = np.radians(1.0)
# Graduated non-convexity: the scale of the robust loss in each Gauss-Newton iteration.
_LOSS_SCALES_PX = (*np.geomspace(30, 0.4, 14), 0.4, 0.4, 0.4, 0.4)


def estimate_motion(first_image: np.ndarray, second_image: np.ndarray, intrinsics: Floats) -> tuple[Floats, Floats]:
    """Return the fields of ``MOTION_DTYPE`` for two undistorted grey images, or NaN if they do not determine it."""
    first_px, second_px = _track_features(first_image, second_image)
    if len(first_px) >= _MIN_INLIER_COUNT:
        rays_from_pixels = np.linalg.inv(intrinsics).T
        first_rays = np.column_stack((first_px, np.ones(len(first_px)))) @ rays_from_pixels
        second_rays = np.column_stack((second_px, np.ones(len(second_px)))) @ rays_from_pixels
        if motion := _fit_motion(first_rays, second_rays, intrinsics[0, 0]):
            return motion
    return np.full(3, np.nan), np.full(3, np.nan)


def _track_features(first_image: np.ndarray, second_image: np.ndarray) -> tuple[Floats, Floats]:
    """Return the (N, 2) pixel positions of moving features in both images."""
    # In forward motion, all features of the second image are also in the first.
    second_px = cv2.goodFeaturesToTrack(second_image, _MAX_CORNER_COUNT, 0.001, _CORNER_SPACING_PX)
    if second_px is None:
        return np.empty((0, 2)), np.empty((0, 2))
    track = partial(cv2.calcOpticalFlowPyrLK, winSize=(13, 13), maxLevel=4)
    first_px, is_found, _ = track(second_image, first_image, second_px, None)
    returned_px, is_returned, _ = track(first_image, second_image, first_px, None)
    first_px, second_px, returned_px = (points.reshape(-1, 2) for points in (first_px, second_px, returned_px))
    keep_mask = (is_found & is_returned).ravel() > 0
    keep_mask &= np.linalg.norm(returned_px - second_px, axis=1) < _MAX_ROUND_TRIP_ERROR_PX
    keep_mask &= np.linalg.norm(first_px - second_px, axis=1) > _MIN_FLOW_PX
    return first_px[keep_mask], second_px[keep_mask]


def _fit_motion(first_rays: Floats, second_rays: Floats, focal_length_px: float) -> tuple[Floats, Floats] | None:
    """Minimize the robust distances of (N, 3) ``second_rays`` from the epipolar lines of ``first_rays``.

    Starting from forward motion avoids the second solution that a planar scene has.
    """
    rotation = Rotation.from_rotvec([0, np.median(first_rays[:, 0] - second_rays[:, 0]), 0])
    epipole = np.array([0.0, 0.0, 1.0])
    for scale_px in _LOSS_SCALES_PX:
        rotated_rays = second_rays @ rotation.as_matrix().T
        lines = np.cross(epipole, first_rays)
        # The constant limits the weight of features at the epipole, whose lines are undefined.
        gains_px = focal_length_px / np.sqrt(lines[:, 0] ** 2 + lines[:, 1] ** 2 + 0.02**2)
        residuals_px = gains_px * (lines * rotated_rays).sum(axis=1)
        jacobian = np.hstack((np.cross(rotated_rays, lines), np.cross(first_rays, rotated_rays)[:, :2]))
        jacobian *= gains_px[:, None]
        weighted_jacobian = jacobian / (1 + (residuals_px[:, None] / scale_px) ** 2) ** 2
        covariance = np.linalg.inv(weighted_jacobian.T @ jacobian + 1e-3 * np.eye(5))
        step = -covariance @ (weighted_jacobian.T @ residuals_px)
        rotation = Rotation.from_rotvec(step[:3]) * rotation
        epipole[:2] += step[3:]
    is_inlier = np.abs(residuals_px) < _INLIER_THRESHOLD_PX
    direction_std_rad = _LOSS_SCALES_PX[-1] * np.sqrt(covariance.diagonal()[3:].max())
    if is_inlier.sum() < max(_MIN_INLIER_COUNT, 0.4 * len(is_inlier)) or direction_std_rad > _MAX_DIRECTION_STD_RAD:
        return None
    # Features move away from the epipole if the camera approaches it.
    flows = rotated_rays / rotated_rays[:, 2:] - first_rays
    expansions = (flows * (first_rays - epipole)).sum(axis=1)
    sign = 1 if np.median(expansions[is_inlier]) > 0 else -1
    return rotation.as_rotvec(), sign * epipole / np.linalg.norm(epipole)
