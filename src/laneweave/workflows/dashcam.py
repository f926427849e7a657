"""From a dashcam's video and track to a drive log, in bounded memory and resumably."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch

from laneweave.camera.checkpoint import get_weights, load_model
from laneweave.camera.dashcam.reader import read_video_logs
from laneweave.camera.inference import check_inference_options, perceive, resolve_segmenter
from laneweave.camera.model import CameraModel
from laneweave.camera.orthophoto import check_orthophoto_path, write_orthophoto
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.formats.cameras.video_poses import StartTime
from laneweave.formats.detections.drive_log import encode_drive_log
from laneweave.formats.detections.overwrite import check_log_output, check_named_logs_output
from laneweave.model import Drive, Lines
from laneweave.model.cameras import CameraLog
from laneweave.runtime.filesystem import (
    PathLike,
    check_inputs_preserved,
    encode_file_stem,
    replace_atomically,
    write_atomically,
)
from laneweave.runtime.progress import Progress, skip_progress

SEGMENT_FRAMES = 400
_CONTEXT_FRAMES = 45
"""A segment is mapped with this many frames on each side: the 60 m of its helper pools, and their ``context_m``."""


@dataclass(frozen=True)
class VideoSummary:
    """What ``perceive_video`` wrote and estimated. Pitch is positive downwards, and yaw to the left."""

    drive_log: Path
    orthophoto: Path | None
    frame_count: int
    pitch_deg: float
    """The median over the frames."""
    yaw_deg: float
    dropped: Mapping[str, int]


def perceive_video(
    video: PathLike,
    out: PathLike,
    *,
    poses: PathLike,
    fov_deg: float,
    camera_height_m: float,
    start_time: StartTime | None = None,
    site: str | None = None,
    distortion: Sequence[float] | None = None,
    distortion_model: str = "radial-tangential",
    orthophoto: bool = False,
    model: CameraModel | PathLike | None = None,
    segmenter: SurfaceSegmenter | None = None,
    k: int | None = None,
    policy: str = "ovs",
    seed: int = 0,
    device: str | None = None,
    progress: Progress = skip_progress,
) -> VideoSummary:
    """Write the drive log of one video, and with ``orthophoto`` a ``.tif`` of the same name beside it.

    ``out`` is a ``.jsonl`` file, or a directory for ``<video name>.jsonl``. The other arguments are those of
    ``read_video_logs`` and ``perceive``. Intermediate results stay in a hidden directory beside the output until the
    call succeeds, so that a repeated call resumes.
    """
    log_path = Path(out).expanduser()
    if log_path.suffix.lower() != ".jsonl":
        log_path /= f"{encode_file_stem(Path(video).stem)}.jsonl"
    orthophoto_path = log_path.with_suffix(".tif") if orthophoto else None
    check_inference_options(k, policy, seed)
    check_inputs_preserved([video, poses], [log_path])
    check_named_logs_output(log_path, [Path(video).stem])
    if orthophoto_path:
        check_orthophoto_path(orthophoto_path)
    model = model if isinstance(model, CameraModel) else load_model(model, device)
    segmenter = resolve_segmenter(model, segmenter)
    cache_directory = log_path.with_name(f".{log_path.stem}.laneweave-cache")
    (log,) = read_video_logs(
        video,
        poses=poses,
        fov_deg=fov_deg,
        camera_height_m=camera_height_m,
        cache_directory=cache_directory,
        start_time=start_time,
        site=site,
        distortion=distortion,
        distortion_model=distortion_model,
        progress=progress,
    )
    _check_recording_period(log, log_path)
    mapper = _SegmentMapper(log, model, segmenter, k, policy, seed)
    starts = range(0, len(log.frames), SEGMENT_FRAMES)
    segment_paths = [mapper.write_segment(start, cache_directory) for start in progress(starts, "Mapping", len(starts))]
    with replace_atomically(log_path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(path.read_bytes() for path in segment_paths)
    if orthophoto_path:
        write_orthophoto([log], orthophoto_path, cache_directory=cache_directory, progress=progress)
    shutil.rmtree(cache_directory)
    x, y, z = np.median([frame.shots[0].ego_from_camera[:3, 2] for frame in log.frames], axis=0)
    pitch_deg, yaw_deg = np.degrees([-np.arcsin(z), np.arctan2(y, x)]).tolist()
    return VideoSummary(log_path, orthophoto_path, len(log.frames), pitch_deg, yaw_deg, log.dropped)


def _check_recording_period(log: CameraLog, path: Path) -> None:
    """Refuse to replace the log of another recording. Dashcams reuse file names."""
    ends = (log.frames[0], log.frames[-1])
    poses = np.array([frame.site_from_ego for frame in ends])
    timestamps_ns = np.array([frame.timestamp_ns for frame in ends])
    check_log_output(path, [Drive(log.name, poses, Lines.from_elements([], []), timestamps_ns=timestamps_ns)])


@dataclass(frozen=True)
class _SegmentMapper:
    """Maps a log in segments, each cached under a hash of all that determines it."""

    log: CameraLog
    model: CameraModel
    segmenter: SurfaceSegmenter | None
    k: int | None
    policy: str
    seed: int

    def write_segment(self, start: int, cache_directory: Path) -> Path:
        """Return the drive log of the segment at frame ``start``, which is computed unless it is cached."""
        context_start = max(0, start - _CONTEXT_FRAMES)
        log = replace(self.log, frames=self.log.frames[context_start : start + SEGMENT_FRAMES + _CONTEXT_FRAMES])
        path = cache_directory / f"segment-{start}-{self._compute_digest(log)}.bin"
        if not path.exists():
            (drive,) = perceive(
                [log], model=self.model, segmenter=self.segmenter, k=self.k, policy=self.policy, seed=self.seed
            )
            drive = drive.take(np.arange(len(drive))[start - context_start :][:SEGMENT_FRAMES])
            # A drive that names no site can be given one by `merge --site`.
            drive = replace(drive, site=None if log.site == log.name else log.site)
            write_atomically(path, b"".join(encode_drive_log(drive)))
        return path

    def _compute_digest(self, log: CameraLog) -> str:
        weights = get_weights(self.model)
        if self.segmenter:
            weights |= self.segmenter.head.named_parameters("segmenter")
        digest = hashlib.sha256(safetensors.torch.save({name: t.detach().contiguous() for name, t in weights.items()}))
        digest.update(repr((self.model.settings, self.k, self.policy, self.seed, log.site, log.reference)).encode())
        for frame in log.frames:
            (shot,) = frame.shots
            digest.update(repr((frame.token, frame.accuracy_m, shot.image)).encode())
            digest.update(frame.site_from_ego.tobytes() + shot.ego_from_camera.tobytes())
        return digest.hexdigest()[:24]
