"""Faults in the coordinate conventions and the clock of a drive, for tests and benchmarks of the merge's checks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import Drive
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses, compute_yaws_rad


def delay_detections(drive: Drive, frame_count: int) -> Drive:
    """Give each frame of a chronological drive the pose from ``frame_count`` frames later, or earlier if negative."""
    frame_ids = np.arange(max(0, -frame_count), len(drive) - max(0, frame_count))
    return replace(drive.take(frame_ids), site_from_ego=drive.site_from_ego[frame_ids + frame_count])


def _map_points(function: Callable[..., tuple[Floats, ...]], drive: Drive) -> Drive:
    points_m = np.column_stack(function(*pad_to_3d(drive.lines.points_m).T))
    return replace(drive, lines=replace(drive.lines, points_m=points_m))


def _map_poses(function: Callable[..., tuple[Floats, ...]], drive: Drive) -> Drive:
    x_m, y_m = drive.site_from_ego[:, :2, 3].T
    site_from_ego = build_planar_poses(*function(x_m, y_m, compute_yaws_rad(drive.site_from_ego)))
    site_from_ego[:, 2, 3] = drive.site_from_ego[:, 2, 3]
    return replace(drive, site_from_ego=site_from_ego)


def _invert_poses(drive: Drive) -> Drive:
    return replace(drive, site_from_ego=np.linalg.inv(drive.site_from_ego))


def _move_points_to_site_frame(drive: Drive) -> Drive:
    return replace(drive, lines=replace(drive.lines, points_m=drive.site_points_m()))


CONVENTION_FAULTS: dict[str, Callable[[Drive], Drive]] = {
    "y is flipped": partial(_map_points, lambda x, y, _: (x, -y)),
    "x is flipped": partial(_map_points, lambda x, y, _: (-x, y)),
    "x and y are swapped": partial(_map_points, lambda x, y, _: (y, x)),
    "x right and y forward": partial(_map_points, lambda x, y, _: (-y, x)),
    "x left and y backward": partial(_map_points, lambda x, y, _: (y, -x)),
    "points are in camera axes": partial(_map_points, lambda x, y, z: (-y, 1.5 - z, x)),
    "points are in centimetres": partial(_map_points, lambda x, y, _: (100 * x, 100 * y)),
    "points are in feet": partial(_map_points, lambda x, y, _: (x / 0.3048, y / 0.3048)),
    "points are normalised": partial(_map_points, lambda x, y, _: (x / 60 + 0.5, y / 30 + 0.5)),
    "points are already in the site's frame": _move_points_to_site_frame,
    "yaw is a compass heading": partial(_map_poses, lambda x, y, yaw: (x, y, np.pi / 2 - yaw)),
    "yaw is negated": partial(_map_poses, lambda x, y, yaw: (x, y, -yaw)),
    "yaw is measured from the y axis": partial(_map_poses, lambda x, y, yaw: (x, y, yaw - np.pi / 2)),
    "yaw is in degrees": partial(_map_poses, lambda x, y, yaw: (x, y, np.degrees(yaw))),
    "poses are inverse": _invert_poses,
    "positions are swapped": partial(_map_poses, lambda x, y, yaw: (y, x, yaw)),
    "positions are in centimetres": partial(_map_poses, lambda x, y, yaw: (100 * x, 100 * y, yaw)),
    "positions are in feet": partial(_map_poses, lambda x, y, yaw: (x / 0.3048, y / 0.3048, yaw)),
}
"""Functions that return a faulty copy of a drive. Each key is a phrase of the cause that a refusal should name."""
