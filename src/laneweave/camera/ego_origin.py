"""Moving the origin of camera logs' ego frames, so that a model's window is centred on another point of the vehicle."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraFrame, CameraLog
from laneweave.model.pose import build_planar_poses


def move_ego_origin(logs: Iterable[CameraLog], origin_x_m: float) -> list[CameraLog]:
    """Return ``logs`` with each ego frame moved forward by ``origin_x_m``. Nothing moves in the site frame."""
    if not origin_x_m:
        return list(logs)
    old_from_new = build_planar_poses(origin_x_m, 0.0, 0.0)
    new_from_old = np.linalg.inv(old_from_new)

    def move_frame(frame: CameraFrame) -> CameraFrame:
        return replace(
            frame,
            site_from_ego=frame.site_from_ego @ old_from_new,
            shots=tuple(replace(shot, ego_from_camera=new_from_old @ shot.ego_from_camera) for shot in frame.shots),
            lidar=partial(_read_moved_points, frame.lidar, origin_x_m) if frame.lidar else None,
        )

    return [replace(log, frames=tuple(map(move_frame, log.frames))) for log in logs]


def _read_moved_points(read_points_m: Callable[[], Floats], origin_x_m: float) -> Floats:
    return read_points_m() - (origin_x_m, 0.0, 0.0)
