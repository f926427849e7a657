"""From a video and a track to a camera log: extract frames, then calibrate the camera on them."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from laneweave.camera.dashcam.hood import estimate_hood_mask
from laneweave.camera.dashcam.motion import MOTION_DTYPE, estimate_motion
from laneweave.camera.dashcam.orientation import MIN_MOTION_COUNT, estimate_orientation
from laneweave.camera.images import distort_points, read_rgb_image
from laneweave.formats.cameras.validation import build_calibration, build_distortion, check_frames
from laneweave.formats.cameras.video import VideoIndex, decode_video_frames, read_video_index
from laneweave.formats.cameras.video_poses import FRAME_SPACING_M, PosedFrames, StartTime, select_posed_frames
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.formats.parsing.records import normalize_name
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraFrame, CameraLog, Distortion, Shot
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically
from laneweave.runtime.progress import Progress, skip_progress

CAMERA_NAME = "dashcam"
_FOV_RANGE_DEG = (20.0, 170.0)
_HEIGHT_RANGE_M = (0.2, 5.0)
_JPEG_QUALITY = 92
_MOTION_WIDTH_PX = 640
_MOTIONS_PER_FILE = 100
_HOOD_WIDTH_PX = 320
_HOOD_FRAME_COUNT = 120
_MAX_HOOD_RANGE_HEIGHTS = 10.0
"""The hood is assumed to hide no ground beyond this many camera heights."""


def read_video_logs(
    video: PathLike,
    *,
    poses: PathLike,
    fov_deg: float,
    camera_height_m: float,
    cache_directory: PathLike,
    start_time: StartTime | None = None,
    site: str | None = None,
    distortion: Sequence[float] | None = None,
    distortion_model: str = "radial-tangential",
    progress: Progress = skip_progress,
) -> list[CameraLog]:
    """Read a forward-facing dashcam's video, with a frame every 2 m and the camera's pitch, yaw and hood estimated.

    Args:
        video: An MP4, MOV, Matroska, AVI or MPEG-TS file.
        poses: The vehicle's track, in any format of pose source. It must have timestamps.
        fov_deg: The horizontal field of view of the video as displayed.
        camera_height_m: The camera's height above the road.
        cache_directory: Receives a subdirectory with the frames, which the log refers to. A repeated call reuses it.
        start_time: The time of the first frame: seconds on the track's clock, a ``datetime`` or ISO 8601 text. The
            default is the track's first time.
        site: The site, if the track names none. The default is the video's name.
        distortion, distortion_model: The lens, as in ``rig.json``. The default is a pinhole.

    Returns:
        One log, named after the video. Its ego origin is on the road, below the camera.
    """
    _check_range("fov_deg (--fov)", fov_deg, _FOV_RANGE_DEG, "degrees")
    _check_range("camera_height_m (--camera-height)", camera_height_m, _HEIGHT_RANGE_M, "metres")
    lens = build_distortion(distortion, distortion_model)
    half_width = _compute_normalized_half_width(fov_deg, lens)
    path = Path(video).expanduser()
    index = read_video_index(path)
    posed = select_posed_frames(path, index.offsets_ns, Path(poses).expanduser(), start_time, normalize_name(site))
    if len(posed.frame_indices) <= MIN_MOTION_COUNT:
        raise InputError(
            f"{poses}: the vehicle moves about {(len(posed.frame_indices) - 1) * FRAME_SPACING_M:.0f} m during the "
            f"video, but calibration needs {MIN_MOTION_COUNT * FRAME_SPACING_M:.0f} m. Check start_time "
            "(--start-time), and that the positions are metres or have the columns lat and lon"
        )
    status = path.stat()
    key = (path.name, status.st_size, status.st_mtime_ns, posed.frame_indices, float(fov_deg), lens)
    directory = Path(cache_directory).expanduser().absolute() / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    image_paths = _extract_frames(index, posed.frame_indices, directory, progress)
    with prefix_errors(str(path)):
        shots = _build_uncalibrated_shots(image_paths, half_width, lens)
        orientation = estimate_orientation(_estimate_motions(shots, directory, progress), posed.site_from_ego)
        extrinsics = orientation.build_extrinsics(camera_height_m)
        mask = _write_hood_mask(shots, np.median(extrinsics[:, :3, :3], axis=0), directory / "mask.png")
        shots = [replace(shot, ego_from_camera=pose, mask=mask) for shot, pose in zip(shots, extrinsics, strict=True)]
        return [_build_log(path.stem, posed, shots)]


def _check_range(name: str, value: float, bounds: tuple[float, float], unit: str) -> None:
    if not bounds[0] <= value <= bounds[1]:
        raise InputError(f"{name} must be from {bounds[0]:g} to {bounds[1]:g} {unit}, got {value!r}")


def _compute_normalized_half_width(fov_deg: float, lens: Distortion | None) -> float:
    """Return half of the image width in units of the focal length."""
    points = np.tan(np.linspace(0, np.radians(fov_deg) / 2, 100))[:, None] * np.array([1.0, 0.0])
    offsets = (points if lens is None else distort_points(points, lens))[:, 0]
    if not (np.diff(offsets) > 0).all():
        raise InputError(f"distortion (--distortion) is not monotonic within fov_deg (--fov) {fov_deg:g}: check both")
    return float(offsets[-1])


def _extract_frames(index: VideoIndex, frame_indices: list[int], directory: Path, progress: Progress) -> list[Path]:
    """Write the frames that are not yet in ``directory`` as JPEG files, and return the paths of all."""
    paths = {frame_index: directory / f"{frame_index:07d}.jpg" for frame_index in frame_indices}
    missing_indices = [frame_index for frame_index, path in paths.items() if not path.exists()]
    images = progress(decode_video_frames(index, missing_indices), "Extracting frames", len(missing_indices))
    for frame_index, pixels in zip(missing_indices, images, strict=True):
        write_atomically(paths[frame_index], _encode_image(pixels, "JPEG", quality=_JPEG_QUALITY))
    return list(paths.values())


def _build_uncalibrated_shots(paths: Sequence[Path], half_width: float, lens: Distortion | None) -> list[Shot]:
    with Image.open(paths[0]) as image:
        width_px, height_px = image.size
    focal_length_px = width_px / 2 / half_width
    intrinsics = np.diag((focal_length_px, focal_length_px, 1.0))
    intrinsics[:2, 2] = ((width_px - 1) / 2, (height_px - 1) / 2)
    level_ego_from_camera = [[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]]
    camera = build_calibration(CAMERA_NAME, width_px, height_px, intrinsics, level_ego_from_camera)
    return [
        Shot(CAMERA_NAME, path, width_px, height_px, camera.intrinsics, camera.ego_from_camera, distortion=lens)
        for path in paths
    ]


def _read_grey_image(shot: Shot, max_width_px: int) -> tuple[np.ndarray, Floats]:
    """Return the undistorted image, scaled down to ``max_width_px``, and its intrinsics."""
    scale = min(1.0, max_width_px / shot.width_px)
    size_px = (round(shot.width_px * scale), round(shot.height_px * scale))
    image = cv2.resize(cv2.cvtColor(read_rgb_image(shot), cv2.COLOR_RGB2GRAY), size_px, interpolation=cv2.INTER_AREA)
    scale_x, scale_y = np.divide(size_px, (shot.width_px, shot.height_px))
    scaled_from_full = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
    return image, scaled_from_full @ shot.intrinsics


def _estimate_motions(shots: Sequence[Shot], directory: Path, progress: Progress) -> np.ndarray:
    """Return the ``MOTION_DTYPE`` records between consecutive shots. Each batch is cached in ``directory``."""
    batches = list(batched(range(1, len(shots)), _MOTIONS_PER_FILE, strict=False))
    results = []
    for indices in progress(batches, "Calibrating", len(batches)):
        path = directory / f"motions-{indices[0]:07d}.bin"
        if not path.exists():
            motions = np.zeros(len(indices), MOTION_DTYPE)
            previous_image, intrinsics = _read_grey_image(shots[indices[0] - 1], _MOTION_WIDTH_PX)
            for row, index in enumerate(indices):
                image, _ = _read_grey_image(shots[index], _MOTION_WIDTH_PX)
                motions[row] = estimate_motion(previous_image, image, intrinsics)
                previous_image = image
            write_atomically(path, motions.tobytes())
        results.append(np.fromfile(path, MOTION_DTYPE))
    return np.concatenate(results)


def _write_hood_mask(shots: Sequence[Shot], ego_from_camera: Floats, path: Path) -> Path:
    """Write the mask of the stored, distorted images, given the camera's typical (3, 3) rotation."""
    samples = [replace(shot, distortion=None) for shot in shots[:: 1 + len(shots) // _HOOD_FRAME_COUNT]]
    _, intrinsics = _read_grey_image(samples[0], _HOOD_WIDTH_PX)
    rays = np.array([[1, 0, 0], [_MAX_HOOD_RANGE_HEIGHTS, 0, -1]]) @ ego_from_camera
    points = rays[:, :2] / rays[:, 2:]
    if lens := shots[0].distortion:
        points = distort_points(points, lens)
    focus_px, limit_px = points @ intrinsics[:2, :2].T + intrinsics[:2, 2]
    images = [_read_grey_image(shot, _HOOD_WIDTH_PX)[0] for shot in samples]
    write_atomically(path, _encode_image(estimate_hood_mask(images, focus_px, round(limit_px[1])), "PNG"))
    return path


def _build_log(name: str, posed: PosedFrames, shots: Sequence[Shot]) -> CameraLog:
    rows = zip(posed.timestamps_ns.tolist(), posed.site_from_ego, shots, posed.accuracies_m.tolist(), strict=True)
    frames = tuple(
        CameraFrame(f"{name}_{time_ns}", time_ns, pose, (shot,), None, None if np.isnan(accuracy_m) else accuracy_m)
        for time_ns, pose, shot, accuracy_m in rows
    )
    check_frames(name, frames)
    site = posed.site or name
    return CameraLog(name, site, frames, calendar_time=False, dropped=posed.dropped, reference=posed.reference)


def _encode_image(pixels: np.ndarray, image_format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()
