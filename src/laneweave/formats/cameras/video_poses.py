"""The poses of a video's frames, and the selection of frames by distance driven."""

import math
from collections import Counter
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.parsing.pose_table import PoseSelection, PoseTable
from laneweave.formats.parsing.records import MAX_TIME_NS
from laneweave.formats.parsing.se3 import has_pose
from laneweave.formats.parsing.time_columns import convert_datetime_to_ns
from laneweave.formats.poses.gnss import SiteProjector
from laneweave.formats.poses.lookup import PoseLookup
from laneweave.formats.poses.sources import read_pose_table
from laneweave.model import Reference
from laneweave.model.arrays import Floats, Ints
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

FRAME_SPACING_M = 2.0
MAX_OVERHANG_S = 2.5
"""A video may extend this far past either end of its track, since a receiver reports only every second or two."""

StartTime = datetime | float | str


class PosedFrames(NamedTuple):
    """The N selected frames of a video."""

    frame_indices: list[int]
    timestamps_ns: Ints
    site_from_ego: Floats
    """(N, 4, 4)."""
    accuracies_m: Floats
    """(N,), NaN where unknown."""
    site: str | None
    reference: Reference | None
    dropped: dict[str, int]


def select_posed_frames(
    video_path: Path, offsets_ns: Ints, track_path: Path, start_time: StartTime | None, site: str | None
) -> PosedFrames:
    """Look up the pose of every frame, and select frames that are about ``FRAME_SPACING_M`` apart.

    Args:
        offsets_ns: The (F,) times of the frames since the first one.
        start_time: The time of the first frame on the track's clock. The default is the track's first time.
        site: Applies if the track names no site.
    """
    name = video_path.stem
    table = read_pose_table(track_path, PoseSelection(frozenset([name]), frozenset(), frozenset()))
    lookup = PoseLookup(table)
    track_site, _ = lookup.interpolate_drive(name, np.zeros(0, dtype=np.int64))
    site = track_site or site
    is_named = name in table.drives
    track_times_ns = [
        time_ns
        for time_ns, drive in zip(table.timestamps_ns, table.drives, strict=True)
        if time_ns is not None and (drive == name or not is_named)
    ]
    start_ns = min(track_times_ns) if start_time is None else parse_start_time_ns(start_time)
    _check_time_range(track_path, min(track_times_ns), max(track_times_ns), start_ns, start_ns + int(offsets_ns[-1]))
    timestamps_ns = start_ns + offsets_ns
    unknown = [None] * len(timestamps_ns)
    queries = PoseTable(video_path, None, np.empty((0, 4, 4)), unknown, unknown, timestamps_ns.tolist(), unknown)
    matches = lookup.match_frames(queries, np.ones(len(timestamps_ns), dtype=bool))
    is_posed = has_pose(matches.site_from_ego)
    if is_posed.mean() < 0.5:
        raise InputError(
            f"{track_path}: the track does not cover the video: only {is_posed.sum():,} of {len(is_posed):,} frames "
            "have a pose. Give a track without such gaps, or cut the video"
        )
    rows = np.flatnonzero(is_posed)
    rows = rows[select_by_distance(matches.site_from_ego[rows, :2, 3], FRAME_SPACING_M)]
    poses = matches.site_from_ego[rows]
    utm_codes = np.zeros(len(rows), np.int64) if matches.utm_codes is None else matches.utm_codes[rows]
    reference = SiteProjector(None).reproject_to_site(site, poses, utm_codes)
    dropped = Counter(table.dropped) + Counter[str]({DropReason.FRAMES_WITHOUT_POSE: int((~is_posed).sum())})
    accuracies_m = matches.get_accuracies_m(rows)
    return PosedFrames(rows.tolist(), timestamps_ns[rows], poses, accuracies_m, site, reference, dict(dropped))


def select_by_distance(positions_m: Floats, spacing_m: float) -> list[int]:
    """Return the index of the first of (N, 2) positions, and of each that is ``spacing_m`` from the last selected."""
    # Arc length would grow with the position noise of a stationary vehicle.
    points_m = positions_m.tolist()
    indices = [0]
    for index, point_m in enumerate(points_m):
        if math.dist(point_m, points_m[indices[-1]]) >= spacing_m:
            indices.append(index)
    return indices


def parse_start_time_ns(start_time: StartTime) -> int:
    """Convert seconds, a ``datetime`` or ISO 8601 text to nanoseconds. A time without a zone is UTC."""
    text = str(start_time).strip()
    try:
        if ":" in text:
            return convert_datetime_to_ns(datetime.fromisoformat(text))
        seconds = Decimal(text)
        if abs(seconds) <= MAX_TIME_NS // 10**9:
            return int(seconds * 10**9)
    except ArithmeticError, ValueError:
        pass
    raise InputError(
        "start_time (--start-time) must be seconds on the track's clock, or ISO 8601 such as 2024-05-31T14:00:00Z, "
        f"got {text[:40]!r}"
    )


def _check_time_range(track_path: Path, first_ns: int, last_ns: int, start_ns: int, end_ns: int) -> None:
    if max(first_ns - start_ns, end_ns - last_ns) > MAX_OVERHANG_S * 1e9:
        raise InputError(
            f"{track_path}: the track does not cover the video. It spans {first_ns / 1e9:.1f} to {last_ns / 1e9:.1f} "
            f"s, and the video {start_ns / 1e9:.1f} to {end_ns / 1e9:.1f} s. Set start_time (--start-time) to the "
            "time of the first frame, with its time zone, or give a longer track"
        )
