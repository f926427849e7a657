"""Dated passes over a straight street.

y =  7  ======================================  BOUNDARIES
y =  2       ------------------------- |#|      LEFT_DIVIDER, CROSSWALK
y = -2       -------------             |#|      RIGHT_DIVIDER
y = -7  ======================================
        0    20          80         140     160 m
"""

from dataclasses import replace

from engines.scenes import DEFAULT_WINDOW, build_crossing, build_line, build_poses_along_x, observe_scene

import laneweave as lw

MINUTE_NS = 60 * 10**9
DAY_NS = 86_400 * 10**9
FRAME_INTERVAL_NS = 10**9 // 2
FIRST_DAY_NS = 1_700_000_000 * 10**9
BOUNDARIES = [build_line((0, y_m), (160, y_m), category="boundary") for y_m in (-7, 7)]
LEFT_DIVIDER = build_line((20, 2), (140, 2))
RIGHT_DIVIDER = build_line((20, -2), (80, -2))
CROSSWALK = build_crossing(144, -6, 148, 6)
STREET = [*BOUNDARIES, LEFT_DIVIDER, RIGHT_DIVIDER, CROSSWALK]


def build_passes(truth, days, *, first_ns=FIRST_DAY_NS, interval_ns=DAY_NS, poses=None, window=DEFAULT_WINDOW):
    """Return one drive of the site "town" for each of ``days``, which also seeds its noise."""

    def build_pass(day):
        frames = observe_scene(truth, poses or build_poses_along_x(0, 160, 5), window=window, seed=day, noise_m=0.08)
        start_ns = first_ns + day * interval_ns
        dated_frames = (replace(frame, timestamp_ns=start_ns + i * FRAME_INTERVAL_NS) for i, frame in enumerate(frames))
        return lw.Drive.from_frames(dated_frames, name=f"day-{day:03d}", site="town")

    return [build_pass(day) for day in days]


def edit_frames(drive, edit_frame):
    """Return ``drive`` with each frame replaced by ``edit_frame(index, frame)``."""
    frames = [edit_frame(index, frame) for index, frame in enumerate(drive.frames())]
    return lw.Drive.from_frames(frames, name=drive.name, site=drive.site)
