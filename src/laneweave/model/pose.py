"""Rigid poses, one at a time or as (..., 4, 4) arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from laneweave.model.arrays import Floats, freeze_floats
from laneweave.runtime.errors import InputError

# Accepts quaternions and matrices that were printed with two decimals.
ROTATION_TOLERANCE = 0.02
# Above any coordinate on Earth, and low enough for float64 to resolve a micrometre.
MAX_COORDINATE_M = 1e8


def build_planar_poses(x_m: ArrayLike, y_m: ArrayLike, yaw_rad: ArrayLike, z_m: ArrayLike = 0.0) -> Floats:
    """Return (..., 4, 4) poses with zero pitch and roll. Yaw is counter-clockwise from the site's x axis."""
    x, y, yaw, z = np.broadcast_arrays(*(freeze_floats(v, "a pose") for v in (x_m, y_m, yaw_rad, z_m)))
    poses = np.zeros((*x.shape, 4, 4))
    with np.errstate(invalid="ignore"):
        poses[..., 0, 0] = poses[..., 1, 1] = np.cos(yaw)
        poses[..., 1, 0] = np.sin(yaw)
    poses[..., 0, 1] = -poses[..., 1, 0]
    poses[..., 2, 2] = poses[..., 3, 3] = 1.0
    poses[..., :3, 3] = np.stack((x, y, z), axis=-1)
    return poses


def build_quaternion_poses(translation_m: ArrayLike, wxyz: ArrayLike) -> Floats:
    """Return (..., 4, 4) poses from (..., 3) translations and (..., 4) unit quaternions."""
    translation = freeze_floats(translation_m, "a translation")
    quaternion = freeze_floats(wxyz, "a quaternion")
    if translation.shape[-1:] != (3,) or quaternion.shape[-1:] != (4,):
        raise InputError(
            "a pose needs a translation [x, y, z] and a quaternion [w, x, y, z], "
            f"got the shapes {translation.shape} and {quaternion.shape}"
        )
    norm = np.linalg.norm(quaternion, axis=-1, keepdims=True)
    is_invalid = ~(np.abs(norm[..., 0] - 1) <= ROTATION_TOLERANCE)
    if is_invalid.any():
        raise InputError(
            f"the quaternion {quaternion[is_invalid][0].tolist()} is not a rotation: "
            f"its length is {norm[is_invalid][0, 0]:.3g}, expected 1"
        )
    w, x, y, z = np.moveaxis(quaternion / norm, -1, 0)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        (2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        (2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    )
    poses = np.zeros((*w.shape, 4, 4))
    poses[..., :3, :3] = np.moveaxis(np.array(rows), (0, 1), (-2, -1))
    poses[..., :3, 3] = translation
    poses[..., 3, 3] = 1.0
    return poses


def compute_yaws_rad(poses: Floats) -> Floats:
    """Return the heading of each (..., 4, 4) pose's x axis."""
    return np.arctan2(poses[..., 1, 0], poses[..., 0, 0])


def check_poses(poses: Floats) -> None:
    """Raise ``InputError`` unless every (N, 4, 4) matrix is a rotation and a finite translation."""
    rotations = poses[:, :3, :3]
    with np.errstate(all="ignore"):
        orthogonality_error = np.abs(rotations @ rotations.transpose(0, 2, 1) - np.eye(3)).max(axis=(1, 2))
        is_not_rotation = (orthogonality_error > ROTATION_TOLERANCE) | (np.linalg.det(rotations) < 0)
        max_coordinates_m = np.abs(poses[:, :3, 3]).max(axis=1)
        last_row_error = np.abs(poses[:, 3] - (0, 0, 0, 1)).max(axis=1)
        masks_by_defect = {
            "holds NaN or infinity": ~np.isfinite(poses).all(axis=(1, 2)),
            f"lies over {MAX_COORDINATE_M:.0e} m from the origin": max_coordinates_m > MAX_COORDINATE_M,
            "has a matrix that is not a rotation": is_not_rotation,
            "has a last row other than 0, 0, 0, 1 (is it transposed?)": last_row_error > 1e-6,
        }
    for defect, mask in masks_by_defect.items():
        if mask.any():
            subject = f"the pose of frame {mask.argmax() + 1}" if len(poses) > 1 else "the pose"
            raise InputError(f"{subject} {defect}")


@dataclass(frozen=True, eq=False)
class Pose:
    """A vehicle pose: the 4 x 4 rigid transform from the ego frame (x forward, y left, z up) to the site frame."""

    site_from_ego: Floats

    def __post_init__(self) -> None:
        matrix = freeze_floats(self.site_from_ego, "a pose")
        if matrix.shape != (4, 4):
            raise InputError(f"site_from_ego must be a 4 x 4 matrix, got the shape {matrix.shape}")
        check_poses(matrix[None])
        object.__setattr__(self, "site_from_ego", matrix)

    @classmethod
    def from_xy_yaw(cls, x_m: float, y_m: float, yaw_rad: float) -> Self:
        """Build a pose with zero height, pitch and roll."""
        return cls(build_planar_poses(x_m, y_m, yaw_rad))

    @classmethod
    def from_quaternion(cls, translation_m: ArrayLike, wxyz: ArrayLike) -> Self:
        """Build a pose from [x, y, z] and a unit quaternion [w, x, y, z]."""
        return cls(build_quaternion_poses(translation_m, wxyz))
