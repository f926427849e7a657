"""Segments: stretches of a drive that are short enough to have one pose error. This module does not import SciPy."""

import numpy as np

from laneweave.fleet.alignment.sideslip import find_jumps_m
from laneweave.model import Drive
from laneweave.model.arrays import Floats, Ints

MAX_SEGMENT_LENGTH_M = 200.0
MAX_SEGMENT_DURATION_S = 40.0
MAX_FRAME_INTERVAL_S = 10.0
UNTIMED_SEGMENT_SIZE_M = 150.0
MIN_REVISIT_INTERVAL_S = 20.0
REVISIT_CELL_M = 30.0


def has_frame_times(drive: Drive) -> bool:
    """Return whether the timestamps of ``drive`` order its frames, which constant placeholders do not."""
    times_ns = drive.timestamps_ns
    return times_ns is not None and 2 * int(np.count_nonzero(np.diff(np.sort(times_ns)))) >= len(drive)


def has_revisit(drive: Drive) -> bool:
    """Return whether ``drive`` leaves a location and returns later, so that it can be aligned with itself."""
    times_ns = drive.timestamps_ns
    if times_ns is None or np.ptp(times_ns) < MIN_REVISIT_INTERVAL_S * 1e9:
        return False
    positions_m = drive.site_from_ego[:, :2, 3]
    # Two passes on either side of a cell border share a cell of the second grid.
    for grid_offset in (0.25, 0.75):
        cells = np.floor((positions_m - positions_m.min(axis=0)) / REVISIT_CELL_M + grid_offset) @ (1, 2**26)
        order = np.lexsort((times_ns, cells))
        if ((np.diff(cells[order]) == 0) & (np.diff(times_ns[order]) > MIN_REVISIT_INTERVAL_S * 1e9)).any():
            return True
    return False


def assign_untimed_segments(positions_m: Floats) -> Ints:
    """Return a segment number for each of (N, 2) positions, from a grid that divides their bounding box evenly."""
    extents_m = np.ptp(positions_m, axis=0).round(3) + 1.0
    cell_sizes_m = extents_m / np.ceil(extents_m / UNTIMED_SEGMENT_SIZE_M)
    cells = ((positions_m - positions_m.min(axis=0)).round(3) // cell_sizes_m) @ (2**26, 1)
    return np.unique(cells, return_inverse=True)[1]


def split_timed_segments(poses: Floats, times_s: Floats) -> list[Ints]:
    """Return the frame indices of each segment of (F, 4, 4) chronological poses."""
    intervals_s = np.diff(times_s)
    median_interval_s = np.median(intervals_s)
    steps_m = np.hypot(*np.diff(poses[:, :2, 3], axis=0).T)
    is_break = (intervals_s > max(MAX_FRAME_INTERVAL_S, 3 * median_interval_s)) | (find_jumps_m(poses) > 0)
    max_duration_s = max(MAX_SEGMENT_DURATION_S, 10 * median_interval_s)
    progress = np.append(0, np.maximum(steps_m / MAX_SEGMENT_LENGTH_M, intervals_s / max_duration_s).cumsum())
    segments = []
    for run in np.split(np.arange(len(poses)), np.flatnonzero(is_break) + 1):
        start, stop = progress[run[[0, -1]]]
        borders = np.linspace(start, stop, int(stop - start) + 2)[1:-1]
        segments += np.split(run, np.searchsorted(progress[run], borders))
    return [segment for segment in segments if len(segment)]
