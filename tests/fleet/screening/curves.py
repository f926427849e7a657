"""A winding street with crossings, and drives along it at varying speed."""

from dataclasses import replace

import numpy as np
import shapely
from engines.scenes import build_line, observe_scene

import laneweave as lw

START_NS = 1_700_000_000 * 10**9
_ARC_M = np.arange(-40.0, 200.0)
_YAWS_RAD = 2.0 + 0.6 * np.sin(_ARC_M / 18)
_CENTER_M = 150 - 80j + np.cumsum(np.exp(1j * _YAWS_RAD))


def _locate_points(arc_m, lateral_m):
    arc_m = np.asarray(arc_m, float)
    normals = 1j * np.exp(1j * np.interp(arc_m, _ARC_M, _YAWS_RAD))
    positions_m = np.interp(arc_m, _ARC_M, _CENTER_M) + np.asarray(lateral_m) * normals
    return np.column_stack((positions_m.real, positions_m.imag))


STREET = [
    build_line(*_locate_points(_ARC_M[::3], 1.8)),
    *(build_line(*_locate_points(_ARC_M[::3], lateral_m), category="boundary") for lateral_m in (-2.5, 6.0)),
    *(
        build_line(*_locate_points(np.array([0, 4, 4, 0, 0]) + arc_m, [-2, -2, 5, 5, -2]), category="ped_crossing")
        for arc_m in (15, 52, 95, 130)
    ),
]
TIMES_S = np.arange(40) / 2
VARYING_ARC_M = 6 * TIMES_S + 8 * np.sin(TIMES_S / 2)
"""Between 2 and 10 m/s."""


def build_drive(arc_m=VARYING_ARC_M, *, name="drive", seed=0, pose_lead_s=0.0, window=(-30, -15, 30, 15)):
    """Return a drive at 2 Hz through ``arc_m``, whose poses are ``pose_lead_s`` ahead of its detections."""
    times_s = np.arange(len(arc_m)) / 2
    lead_arc_m = np.interp(times_s + pose_lead_s, times_s, arc_m)
    true_poses, recorded_poses = (
        np.column_stack((_locate_points(arcs_m, 0), np.interp(arcs_m, _ARC_M, _YAWS_RAD)))
        for arcs_m in (arc_m, lead_arc_m)
    )
    frames = observe_scene(STREET, true_poses, noise_m=0.1, seed=seed, window=shapely.box(*window))
    return lw.Drive.from_frames(
        (
            replace(frame, pose=lw.Pose.from_xy_yaw(*pose), timestamp_ns=START_NS + round(time_s * 1e9))
            for frame, pose, time_s in zip(frames, recorded_poses, times_s, strict=True)
        ),
        name=name,
        site="town",
    )


def shift_positions(drive, frame_ids, offsets_m):
    """Return ``drive`` with (..., 3) ``offsets_m`` added to the positions at ``frame_ids``."""
    site_from_ego = drive.site_from_ego.copy()
    site_from_ego[frame_ids, :3, 3] += offsets_m
    return replace(drive, site_from_ego=site_from_ego)
