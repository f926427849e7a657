"""Video files, through PyAV: the timestamps of all frames, and the upright images of selected ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from laneweave.formats.parsing.file_errors import translate_os_errors
from laneweave.model.arrays import Ints
from laneweave.runtime.errors import InputError

MAX_IMAGE_SIDE_PX = 1280
"""Larger frames are scaled down to this."""
MAX_FRAME_COUNT = 3_000_000

# Playlist demuxers are excluded, because they open other files and URLs.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "fflags": "+genpts"}
_DURATION_TOLERANCE_S = 0.5


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The F frames of a video, in presentation order."""

    path: Path
    presentation_times: Ints
    """(F,), in units of ``time_base_s``."""
    time_base_s: Fraction

    @property
    def offsets_ns(self) -> Ints:
        """(F,) times since the first frame."""
        ticks = self.presentation_times - self.presentation_times[0]
        return np.rint(ticks * float(self.time_base_s * 10**9)).astype(np.int64)


def read_video_index(path: Path) -> VideoIndex:
    """List the frames without decoding them. Raises ``InputError`` if the file is truncated."""
    with _open_video(path) as (container, stream):
        presentation_times: list[int] = []
        end_s = 0.0
        # The container's duration is that of its longest stream, which may be the audio.
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index != stream.index or not packet.size or packet.is_discard:
                continue
            # AVI stores no presentation times. Its n-th frame is shown at the n-th decoding time.
            time = packet.dts if container.format.name == "avi" else packet.pts
            if packet.is_corrupt or time is None:
                raise _create_corruption_error(path, f"packet {len(presentation_times) + 1:,} is incomplete")
            presentation_times.append(time)
            if len(presentation_times) > MAX_FRAME_COUNT:
                raise InputError(f"{path}: the limit is {MAX_FRAME_COUNT:,} frames: split the video")
        declared_s = (container.duration or 0) / av.time_base
        if container.format.name == "avi":
            # FFmpeg scales the duration of a truncated AVI file by its size, but keeps the frame count.
            declared_s = float(stream.frames * (stream.time_base or 0))
        if not presentation_times or end_s < declared_s - _DURATION_TOLERANCE_S:
            raise _create_corruption_error(path, f"it ends after {end_s:.1f} s of {declared_s:.1f} s")
        time_base_s = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        return VideoIndex(path, np.unique(presentation_times), time_base_s)


def decode_video_frames(video: VideoIndex, frame_indices: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the (height, width, 3) RGB images of the increasing ``frame_indices``, as a player displays them."""
    with _open_video(video.path) as (container, stream):
        stream.cctx.thread_type = "AUTO"
        size_px = _compute_output_size(stream)
        targets = video.presentation_times[list(frame_indices)].tolist()
        frames = _decode_from(container, stream, video, targets[0]) if targets else iter(())
        for target in targets:
            frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= target), None)
            if frame is None or frame.pts != target or frame.is_corrupt:
                time_s = float((target - int(video.presentation_times[0])) * video.time_base_s)
                raise _create_corruption_error(video.path, f"the frame at {time_s:.2f} s cannot be decoded")
            pixels = frame.to_ndarray(width=size_px[0], height=size_px[1], format="rgb24", interpolation="AREA")
            yield _apply_display_matrix(pixels, frame)


def _decode_from(
    container: InputContainer, stream: av.VideoStream, video: VideoIndex, target: int
) -> Iterator[av.VideoFrame]:
    """Decode from a key frame at or before the presentation time ``target``."""
    # MPEG-TS and AVI have no index of presentation times, so a seek could overshoot.
    if container.format.name not in ("mpegts", "avi"):
        container.seek(target, stream=stream)
    for frame, presentation_time in zip(container.decode(stream), video.presentation_times, strict=False):
        if container.format.name == "avi":
            frame.pts = int(presentation_time)
        yield frame


def _compute_output_size(stream: av.VideoStream) -> tuple[int, int]:
    """Return the width and height, before rotation, that give square pixels within ``MAX_IMAGE_SIDE_PX``."""
    width_px = stream.cctx.width * float(stream.sample_aspect_ratio or 1)
    scale = min(1.0, MAX_IMAGE_SIDE_PX / max(width_px, stream.cctx.height, 1))
    return round(width_px * scale), round(stream.cctx.height * scale)


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the rotation by a multiple of 90 degrees, and the mirroring, that the frame's metadata requests."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return pixels
    display_from_stored = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].T
    if abs(display_from_stored[0, 1]) > abs(display_from_stored[0, 0]):
        pixels = pixels.swapaxes(0, 1)
        display_from_stored = display_from_stored[:, ::-1]
    column_step, row_step = np.where(display_from_stored.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with translate_os_errors(path), path.open("rb") as file:
        if not file.peek(1):
            raise _create_corruption_error(path, "the file is empty")
        try:
            with av.open(file, "r", container_options=_OPEN_OPTIONS) as container:
                if not container.streams.video:
                    raise InputError(f"{path}: the file has no video stream: it is truncated, or is not a video")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise InputError(
                f"{path}: the file is truncated, or is not an MP4, MOV, Matroska, AVI or MPEG-TS video "
                f"({error.strerror}): copy it again, or convert it with FFmpeg"
            ) from None


def _create_corruption_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: the video is truncated or corrupt: {cause}. Copy it again, or re-encode the intact part with FFmpeg"
    )
