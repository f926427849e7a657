"""What the readers of GPX and NMEA share: a pose table from timed positions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.pose_table import PoseTable, parse_accuracies
from laneweave.formats.poses.gnss import project_fixes


class TrackPoint(NamedTuple):
    """One epoch of a receiver. The position is ``None`` if it had no fix."""

    timestamp_ns: int
    longitude_deg: float | None
    latitude_deg: float | None
    height_m: float | None
    accuracy_m: float | None = None


def build_track_table(
    path: Path, points: Sequence[TrackPoint], locate: LocationFormatter, dropped: Mapping[str, int]
) -> PoseTable:
    """Return the poses of one vehicle, with headings from its motion. Missing heights are interpolated, or else 0."""
    timestamps_ns = [point.timestamp_ns for point in points]
    fixes = np.array([(point.longitude_deg, point.latitude_deg, point.height_m, None) for point in points], np.float64)
    times = np.array(timestamps_ns, dtype=np.float64)
    known_rows = np.flatnonzero(np.isfinite(fixes[:, 2]))
    known_rows = known_rows[np.argsort(times[known_rows])]
    fixes[:, 2] = np.interp(times, times[known_rows], fixes[known_rows, 2]) if len(known_rows) else 0.0
    no_names = [None] * len(points)
    poses, utm_codes = project_fixes(fixes, no_names, timestamps_ns, locate)
    accuracies_m = parse_accuracies(np.array([point.accuracy_m for point in points], np.float64), locate)
    return PoseTable(
        path,
        None,
        poses,
        no_names,
        no_names,
        timestamps_ns,
        no_names,
        utm_codes=utm_codes,
        accuracies_m=accuracies_m,
        dropped=dropped,
    )
