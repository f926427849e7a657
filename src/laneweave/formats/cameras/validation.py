"""Plausibility checks for camera calibrations, poses and logs."""

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.formats.poses.validation import check_positions_are_metres, check_upright
from laneweave.model import Drive, Lines, Pose
from laneweave.model.arrays import Floats, freeze_floats
from laneweave.model.cameras import CameraFrame, CameraLog, Distortion, Shot
from laneweave.runtime.errors import InputError

SPLITS = ("train", "val", "test")
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM")

_COEFFICIENT_COUNTS = {"radial-tangential": (4, 5, 8), "fisheye": (4,)}
_MAX_PIXELS = 80_000_000
_MIN_FIELD_OF_VIEW_DEG = 1.0
_MAX_FIELD_OF_VIEW_DEG = 170.0
_MAX_CAMERA_OFFSET_M = 30.0
_MAX_ELEVATION_DEG = 60.0


@dataclass(frozen=True, eq=False)
class CameraCalibration:
    """The intrinsics and extrinsics of one camera. See ``Shot`` for the fields."""

    name: str
    width_px: int
    height_px: int
    intrinsics: Floats
    ego_from_camera: Floats
    distortion: Distortion | None = None


def build_distortion(coefficients: Sequence[float] | None, model: str) -> Distortion | None:
    """Return a validated distortion, or ``None`` for a pinhole. A fisheye without coefficients is equidistant."""
    if model not in _COEFFICIENT_COUNTS:
        raise InputError(f"distortion_model must be radial-tangential or fisheye, got {model!r}")
    values = freeze_floats((0, 0, 0, 0) if coefficients is None else coefficients, "distortion")
    if values.ndim != 1 or len(values) not in _COEFFICIENT_COUNTS[model] or not np.isfinite(values).all():
        expected = "k1, k2, k3, k4" if model == "fisheye" else "k1, k2, p1, p2[, k3[, k4, k5, k6]]"
        raise InputError(f"distortion must be the finite numbers {expected} of a {model} lens, got {values.tolist()}")
    return Distortion(tuple(values.tolist()), model) if values.any() or model == "fisheye" else None


def build_calibration(
    name: str,
    width_px: int,
    height_px: int,
    intrinsics: ArrayLike,
    ego_from_camera: ArrayLike,
    distortion: Distortion | None = None,
) -> CameraCalibration:
    """Return a calibration with read-only arrays. Raises ``InputError`` if it is implausible for a vehicle camera."""
    camera_matrix = freeze_floats(intrinsics, "the intrinsics")
    extrinsics = Pose(freeze_floats(ego_from_camera, "a pose")).site_from_ego
    _check_intrinsics(camera_matrix, width_px, height_px)
    offset_m = np.linalg.norm(extrinsics[:3, 3])
    if offset_m > _MAX_CAMERA_OFFSET_M:
        raise InputError(
            f"the camera must be within {_MAX_CAMERA_OFFSET_M:.0f} m of the vehicle's origin, got {offset_m:.0f} m: "
            "specify its translation in metres"
        )
    if extrinsics[2, 2] > np.sin(np.radians(_MAX_ELEVATION_DEG)):
        raise InputError(
            f"the optical axis points more than {_MAX_ELEVATION_DEG:.0f} degrees upwards. The rotation must map camera "
            "axes (x right, y down, z forward) to vehicle axes: w, x, y, z = 0.5, -0.5, 0.5, -0.5 for a horizontal "
            "camera that faces forward"
        )
    return CameraCalibration(name, width_px, height_px, camera_matrix, extrinsics, distortion)


def _check_intrinsics(matrix: Floats, width_px: int, height_px: int) -> None:
    if matrix.shape != (3, 3) or not np.isfinite(matrix).all() or [matrix[1, 0], *matrix[2]] != [0, 0, 0, 1]:
        raise InputError(f"the intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], got {matrix.tolist()}")
    if min(width_px, height_px) < 1 or int(width_px) * int(height_px) > _MAX_PIXELS:
        raise InputError(f"width_px x height_px must be 1 to {_MAX_PIXELS:,} pixels, got {width_px} x {height_px}")
    size_px = np.array([width_px, height_px])
    focal_lengths_px = matrix.diagonal()[:2]
    principal_point_px = matrix[:2, 2]
    fields_of_view_deg = np.degrees(2 * np.arctan2(size_px / 2, focal_lengths_px))
    suffix = f"an image of {width_px} x {height_px}. Specify the intrinsics in pixels of the stored images"
    if fields_of_view_deg.min() < _MIN_FIELD_OF_VIEW_DEG or fields_of_view_deg.max() > _MAX_FIELD_OF_VIEW_DEG:
        raise InputError(
            f"the focal lengths {focal_lengths_px.tolist()} give a field of view outside "
            f"{_MIN_FIELD_OF_VIEW_DEG:.0f} to {_MAX_FIELD_OF_VIEW_DEG:.0f} degrees for {suffix}"
        )
    if (principal_point_px < 0).any() or (principal_point_px > size_px).any():
        raise InputError(f"the principal point {principal_point_px.tolist()} lies outside {suffix}")


def check_split(split: str | None) -> None:
    """Raise ``InputError`` unless ``split`` is ``None`` or in ``SPLITS``."""
    if split is not None and split not in SPLITS:
        raise InputError(f"split must be train, val or test, got {split!r}")


def check_frames(log_name: str, frames: Sequence[CameraFrame]) -> None:
    """Check the orientation and units of a log's trajectory, and the image sizes of its first frame."""
    if not frames:
        return
    drive = Drive(log_name, np.array([frame.site_from_ego for frame in frames]), Lines.from_elements([], []))
    check_upright(drive)
    check_positions_are_metres(drive)
    for shot in frames[0].shots:
        try:
            # Pillow warns about very large images, which the size comparison rejects.
            with warnings.catch_warnings(action="ignore"), Image.open(shot.image, formats=IMAGE_FORMATS) as image:
                width_px, height_px = image.size
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {shot.image}: {error}") from None
        if (width_px, height_px) != (shot.width_px, shot.height_px):
            raise InputError(
                f"{shot.image} is {width_px} x {height_px} pixels, but its calibration is for "
                f"{shot.width_px} x {shot.height_px}. Scale width_px, height_px and the intrinsics with the images"
            )


def checked_log(log: CameraLog) -> CameraLog:
    """Apply the readers' validation to a log that was built in Python.

    Returns:
        A copy with frames sorted by timestamp, matrices as read-only float64 arrays, and file names as paths.
    """
    with prefix_errors(f"log {log.name!r}"):
        check_split(log.split)
        if not log.frames:
            raise InputError("frames must not be empty")
        frames = sorted(map(_validate_frame, log.frames), key=lambda frame: frame.timestamp_ns)
        if len({frame.token for frame in frames}) < len(frames):
            raise InputError("two frames have the same token")
        check_frames(log.name, frames)
    return replace(log, frames=tuple(frames))


def _validate_frame(frame: CameraFrame) -> CameraFrame:
    with prefix_errors(f"frame {frame.token!r}"):
        if not isinstance(frame.timestamp_ns, int | np.integer) or abs(frame.timestamp_ns) > MAX_TIME_NS:
            raise InputError(
                f"timestamp_ns must be an integer of magnitude at most {MAX_TIME_NS}, got {frame.timestamp_ns!r}"
            )
        if not frame.shots:
            raise InputError("shots must not be empty")
        return replace(
            frame,
            timestamp_ns=operator.index(frame.timestamp_ns),
            site_from_ego=Pose(frame.site_from_ego).site_from_ego,
            shots=tuple(map(_validate_shot, frame.shots)),
        )


def _validate_shot(shot: Shot) -> Shot:
    with prefix_errors(f"camera {shot.camera!r}"):
        camera = build_calibration(shot.camera, shot.width_px, shot.height_px, shot.intrinsics, shot.ego_from_camera)
        image = Path(shot.image)
        distortion = None if shot.distortion is None else build_distortion(*shot.distortion)
        depth, labels, mask, occluders = (
            None if path is None else Path(path) for path in (shot.depth, shot.labels, shot.mask, shot.occluders)
        )
        for path in (image, depth, labels, mask, occluders):
            if path is not None and not path.is_file():
                raise InputError(f"there is no file {path}")
    return replace(
        shot,
        image=image,
        intrinsics=camera.intrinsics,
        ego_from_camera=camera.ego_from_camera,
        depth=depth,
        labels=labels,
        distortion=distortion,
        mask=mask,
        occluders=occluders,
    )
