"""Arrays of SE(3) poses, (N, 4, 4), in which a missing pose is all NaN."""

from collections.abc import Sequence

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter, convert_records
from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import build_planar_poses, build_quaternion_poses, check_poses, compute_yaws_rad


def create_missing_poses(count: int) -> Floats:
    """Return ``count`` missing poses."""
    return np.full((count, 4, 4), np.nan)


def has_pose(poses: Floats) -> Bools:
    """Return an (N,) mask of the poses that are not missing."""
    return np.isfinite(poses[:, 0, 0])


def build_poses_from_array(values: Floats, locate: LocationFormatter) -> Floats:
    """Build validated poses.

    Args:
        values: (N, 4), (N, 7) or (N, 12). Each row is x, y, z in metres, followed by a yaw in radians, a quaternion
            w, x, y, z, or a row-major rotation matrix. A row with NaN or infinity gives a missing pose.
        locate: Names an invalid row.
    """
    finite_rows = np.flatnonzero(np.isfinite(values).all(axis=1))

    def build_valid_poses(selection: slice) -> Floats:
        rows = finite_rows[selection]
        with np.errstate(over="ignore"):
            poses = _build_poses(values[rows, :3], values[rows, 3:])
        check_poses(poses)
        return poses

    poses = create_missing_poses(len(values))
    if len(finite_rows):
        poses[finite_rows] = convert_records(
            build_valid_poses, len(finite_rows), lambda index: locate(int(finite_rows[index]))
        )
    return poses


def build_poses_from_rows(rows: Sequence[Sequence[float | None]], locate: LocationFormatter) -> Floats:
    """Like ``build_poses_from_array``, for rows of mixed lengths. An empty row gives a missing pose."""
    poses = create_missing_poses(len(rows))
    for width in sorted(set(map(len, rows)) - {0}):
        values = np.array([row if len(row) == width else [None] * width for row in rows], dtype=np.float64)
        # fmax ignores NaN, so it fills in the rows of this width.
        np.fmax(poses, build_poses_from_array(values, locate), out=poses)
    return poses


def _build_poses(translations_m: Floats, rotations: Floats) -> Floats:
    if rotations.shape[1] == 1:
        x_m, y_m, z_m = translations_m.T
        return build_planar_poses(x_m, y_m, rotations[:, 0], z_m)
    if rotations.shape[1] == 4:
        return build_quaternion_poses(translations_m, rotations)
    poses = np.tile(np.eye(4), (len(rotations), 1, 1))
    poses[:, :3, :3] = rotations.reshape(len(rotations), 3, 3)
    poses[:, :3, 3] = translations_m
    return poses


def project_to_se2(poses: Floats, yaw_offset_rad: float = 0.0) -> Floats:
    """Return the poses with zero roll, pitch and z, and with ``yaw_offset_rad`` added to the yaw."""
    planar_poses = build_planar_poses(poses[:, 0, 3], poses[:, 1, 3], compute_yaws_rad(poses) + yaw_offset_rad)
    planar_poses[~has_pose(poses)] = np.nan
    return planar_poses


def compute_quaternions_wxyz(poses: Floats) -> Floats:
    """Return the (N, 4) unit quaternions of the poses, by Shepperd's method."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = poses[:, :3, :3].transpose(1, 2, 0)
    # Row i is the quaternion times four times its component i. The row of the largest component is best conditioned.
    products = np.array(
        (
            (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
            (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
            (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
            (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
        )
    ).transpose(2, 0, 1)
    scaled_wxyz = products[np.arange(len(poses)), products.diagonal(axis1=1, axis2=2).argmax(axis=1)]
    return scaled_wxyz / np.linalg.norm(scaled_wxyz, axis=1, keepdims=True)


def interpolate_poses(start_poses: Floats, end_poses: Floats, fractions: Floats) -> Floats:
    """Interpolate at (N,) ``fractions`` from 0 to 1: translations linearly, rotations by shortest-arc SLERP."""
    start_wxyz = compute_quaternions_wxyz(start_poses)
    end_wxyz = compute_quaternions_wxyz(end_poses)
    cosines = (start_wxyz * end_wxyz).sum(axis=1, keepdims=True)
    angles_over_pi = np.arccos(np.minimum(np.abs(cosines), 1.0)) / np.pi
    fraction = fractions[:, None]
    # sinc keeps the SLERP weights finite when the two rotations are equal.
    wxyz = (1 - fraction) * np.sinc((1 - fraction) * angles_over_pi) * start_wxyz
    wxyz += fraction * np.sinc(fraction * angles_over_pi) * np.where(cosines < 0, -end_wxyz, end_wxyz)
    translations_m = start_poses[:, :3, 3] + fraction * (end_poses[:, :3, 3] - start_poses[:, :3, 3])
    return build_quaternion_poses(translations_m, wxyz / np.linalg.norm(wxyz, axis=1, keepdims=True))
