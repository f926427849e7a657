"""A straight street, and timed drives along it with given position errors."""

from dataclasses import replace

import numpy as np
from engines.scenes import build_crossing, build_line, build_poses_along_x, observe_scene

import laneweave as lw

EPOCH_NS = 1_700_000_000 * 10**9
ROAD = [
    *(build_line((-60, y_m), (220, y_m)) for y_m in (-1.75, 1.75)),
    *(build_line((-60, y_m), (220, y_m), category="boundary") for y_m in (-5.25, 5.25)),
]
STREET = [*ROAD, *(build_crossing(x_m, -5, x_m + 4, 5) for x_m in (20, 85))]
POSES = build_poses_along_x(0, 120, 5)


def build_drive(day, error_m=(0, 0, 0), *, truth=STREET, poses=POSES, accuracy_m=None):
    """Return a drive at 2 Hz, with the (3,) or (F, 3) ``error_m`` added to its positions."""
    drive = lw.Drive.from_frames(observe_scene(truth, poses, seed=day, noise_m=0.08), name=f"day-{day}", site="town")
    site_from_ego = drive.site_from_ego.copy()
    site_from_ego[:, :3, 3] += error_m
    return replace(
        drive,
        site_from_ego=site_from_ego,
        timestamps_ns=EPOCH_NS + day * 86_400 * 10**9 + np.arange(len(drive)) * 500_000_000,
        accuracies_m=None if accuracy_m is None else np.full(len(drive), accuracy_m),
    )
