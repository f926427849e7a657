"""Grouping of asynchronous sensor measurements into frames, with ego-motion compensation."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.cameras.files import FileIndex, list_names, read_sweep
from laneweave.formats.cameras.validation import CameraCalibration
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import CameraFrame, Shot
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


class SensorStream(NamedTuple):
    """The files of one sensor, sorted by timestamp."""

    paths: list[Path]
    times_ns: Ints


class PosedImage(NamedTuple):
    """An existing image file, and the ego pose at its exposure time."""

    camera: CameraCalibration
    path: Path
    site_from_ego: Floats


class UnsynchronizedFrame(NamedTuple):
    """A frame before validation and ego-motion compensation. A missing pose is NaN, and cameras may be absent."""

    token: str
    timestamp_ns: int
    site_from_ego: Floats
    images: Mapping[str, PosedImage]
    """By camera name."""
    lidar: Callable[[], Floats] | None


def list_stream(
    directory: Path, suffixes: Collection[str], time_ns_by_token: Mapping[str, int] | None = None
) -> SensorStream:
    """List the files with one of ``suffixes``. Each stem must be a key of ``time_ns_by_token``, or nanoseconds."""
    path_by_time: dict[int, Path] = {}
    for name in sorted(list_names(directory)):
        path = directory / name
        if path.suffix.lower() not in suffixes:
            continue
        time_ns = (time_ns_by_token or {}).get(path.stem, int(path.stem) if path.stem.isdecimal() else None)
        if time_ns is None or time_ns > MAX_TIME_NS:
            alternative = "" if time_ns_by_token is None else ", or a token that has a timestamp in the pose table"
            raise InputError(f"{path}: the name must be a timestamp in integer nanoseconds{alternative}")
        if path_by_time.setdefault(time_ns, path) != path:
            raise InputError(f"{path_by_time[time_ns]} and {path.name} have the same timestamp: remove one")
    times_ns = sorted(path_by_time)
    return SensorStream([path_by_time[time_ns] for time_ns in times_ns], np.array(times_ns, dtype=np.int64))


def synchronize_streams(
    log_name: str,
    frame_times_ns: Ints,
    camera_streams: Sequence[tuple[CameraCalibration, SensorStream]],
    lidar_stream: SensorStream,
    *,
    read_lidar_points: Callable[[Path], np.ndarray],
    interpolate_poses: Callable[[Ints], Floats],
    max_skew_ns: float,
    files: FileIndex,
) -> tuple[tuple[CameraFrame, ...], Counter[str]]:
    """Build a frame at each timestamp from every sensor's nearest file, and return the result of ``build_frames``.

    Args:
        log_name: The prefix of the frame tokens.
        frame_times_ns: The (F,) timestamps of the frames.
        camera_streams: Each camera with its images.
        lidar_stream: The lidar sweeps, possibly none.
        read_lidar_points: Decodes a sweep to (N, 3) points in the ego frame at the sweep's time.
        interpolate_poses: Maps (N,) timestamps to (N, 4, 4) ``site_from_ego``, NaN outside the trajectory.
        max_skew_ns: The largest time difference between a file and its frame.
        files: The index in which to find depth and label images.
    """
    site_from_ego = interpolate_poses(frame_times_ns)
    images: list[dict[str, PosedImage]] = [{} for _ in frame_times_ns]
    for camera, stream in camera_streams:
        image_poses = interpolate_poses(stream.times_ns)
        for frame, index in _match_nearest_files(stream, frame_times_ns, max_skew_ns).items():
            images[frame][camera.name] = PosedImage(camera, stream.paths[index], image_poses[index])
    sweep_poses = interpolate_poses(lidar_stream.times_ns)
    sweep_readers = {
        frame: partial(
            _read_compensated_sweep,
            lidar_stream.paths[index],
            read_lidar_points,
            site_from_ego[frame],
            sweep_poses[index],
        )
        for frame, index in _match_nearest_files(lidar_stream, frame_times_ns, max_skew_ns).items()
        if np.isfinite(sweep_poses[index, 0, 0])
    }
    candidates = [
        UnsynchronizedFrame(
            f"{log_name}_{time_ns}", time_ns, site_from_ego[frame], images[frame], sweep_readers.get(frame)
        )
        for frame, time_ns in enumerate(frame_times_ns.tolist())
    ]
    recorded_cameras = {camera.name for camera, stream in camera_streams if stream.paths}
    return build_frames(candidates, [camera.name for camera, _ in camera_streams], recorded_cameras, files)


def build_frames(
    candidates: Sequence[UnsynchronizedFrame],
    cameras: Sequence[str],
    recorded_cameras: Collection[str],
    files: FileIndex,
) -> tuple[tuple[CameraFrame, ...], Counter[str]]:
    """Return the complete frames sorted by timestamp, and the drop counts.

    A frame is complete if it has an image from each of ``recorded_cameras``, and a pose for itself and for each image.
    Its shots are in the order of ``cameras``.
    """
    active_cameras = [camera for camera in cameras if camera in recorded_cameras]
    dropped: Counter[str] = Counter()
    dropped[DropReason.CAMERAS_WITHOUT_IMAGES] = len(cameras) - len(active_cameras) if active_cameras else 0
    frames = []
    for token, time_ns, site_from_ego, images, lidar in sorted(candidates, key=lambda frame: frame.timestamp_ns):
        if not active_cameras or len(images) < len(active_cameras):
            dropped[DropReason.FRAMES_WITH_MISSING_IMAGE] += 1
        elif np.isnan([site_from_ego[0, 0], *(image.site_from_ego[0, 0] for image in images.values())]).any():
            dropped[DropReason.FRAMES_WITHOUT_POSE] += 1
        else:
            shots = tuple(_build_shot(images[camera], site_from_ego, files) for camera in active_cameras)
            # The pose is a view, which would keep the array of all poses in memory.
            frames.append(CameraFrame(token, time_ns, site_from_ego.copy(), shots, lidar))
    return tuple(frames), +dropped


def _match_nearest_files(stream: SensorStream, times_ns: Ints, max_skew_ns: float) -> dict[int, int]:
    """Map each index of ``times_ns`` to the index of the nearest file within ``max_skew_ns``. Ties take the earlier."""
    if not stream.paths:
        return {}
    after = np.searchsorted(stream.times_ns, times_ns).clip(max=len(stream.paths) - 1)
    before = (after - 1).clip(min=0)
    before_skew_ns = np.abs(stream.times_ns[before] - times_ns)
    after_skew_ns = np.abs(stream.times_ns[after] - times_ns)
    nearest = np.where(before_skew_ns <= after_skew_ns, before, after)
    matched = np.flatnonzero(np.minimum(before_skew_ns, after_skew_ns) <= max_skew_ns)
    return dict(zip(matched.tolist(), nearest[matched].tolist(), strict=True))


def _compute_ego_motion(site_from_ego: Floats, site_from_capture: Floats) -> Floats | None:
    """Return ``ego_from_capture``, where capture is the ego frame at a sensor's timestamp, or ``None`` for identity."""
    return None if (site_from_ego == site_from_capture).all() else np.linalg.solve(site_from_ego, site_from_capture)


def _read_compensated_sweep(
    path: Path, read_points: Callable[[Path], np.ndarray], site_from_ego: Floats, site_from_capture: Floats
) -> Floats:
    return read_sweep(path, read_points, _compute_ego_motion(site_from_ego, site_from_capture))


def _build_shot(image: PosedImage, site_from_ego: Floats, files: FileIndex) -> Shot:
    camera = image.camera
    ego_from_capture = _compute_ego_motion(site_from_ego, image.site_from_ego)
    return Shot(
        camera.name,
        image.path,
        camera.width_px,
        camera.height_px,
        camera.intrinsics,
        camera.ego_from_camera if ego_from_capture is None else ego_from_capture @ camera.ego_from_camera,
        depth=files.find_annotation("depth", camera.name, image.path),
        labels=files.find_annotation("labels", camera.name, image.path),
        distortion=camera.distortion,
        mask=files.find_file(f"masks/{camera.name}.png"),
        occluders=files.find_annotation("occluders", camera.name, image.path),
    )
