"""Six level pinhole cameras, arranged like those of nuScenes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses

WIDTH_PX = 400
HEIGHT_PX = 225
CENTRE_COLUMN_PX = (WIDTH_PX - 1) / 2
HORIZON_ROW_PX = (HEIGHT_PX - 1) // 2
MOUNT_FROM_CAMERA = np.array([[0.0, 0.0, 1.0], [-1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])


@dataclass(frozen=True)
class Camera:
    """One camera in the ego frame. It has no pitch or roll, so a column of pixels is one bearing."""

    channel: str
    position_m: tuple[float, float, float]
    yaw_deg: float
    field_of_view_deg: float

    @property
    def focal_px(self) -> float:
        """The focal length, which is the same for rows and columns."""
        return WIDTH_PX / 2 / math.tan(math.radians(self.field_of_view_deg) / 2)

    @property
    def intrinsics(self) -> Floats:
        """(3, 3). The centre of the top left pixel is at 0, 0."""
        return np.array([[self.focal_px, 0, CENTRE_COLUMN_PX], [0, self.focal_px, HORIZON_ROW_PX], [0, 0, 1]])

    @cached_property
    def ego_from_mount(self) -> Floats:
        """(4, 4). The mount's frame is x along the optical axis, y left, z up."""
        x_m, y_m, z_m = self.position_m
        return build_planar_poses(x_m, y_m, math.radians(self.yaw_deg), z_m)

    @property
    def ego_from_camera(self) -> Floats:
        """(4, 4). The camera frame is x right, y down, z forward."""
        pose = self.ego_from_mount.copy()
        pose[:3, :3] = self.ego_from_mount[:3, :3] @ MOUNT_FROM_CAMERA
        return pose


RIG = (
    Camera("CAM_FRONT", (1.70, 0.0, 1.50), 0.0, 65.0),
    Camera("CAM_FRONT_RIGHT", (1.55, -0.50, 1.50), -55.0, 65.0),
    Camera("CAM_BACK_RIGHT", (1.05, -0.48, 1.55), -110.0, 65.0),
    Camera("CAM_BACK", (0.05, 0.0, 1.55), 180.0, 90.0),
    Camera("CAM_BACK_LEFT", (1.05, 0.48, 1.55), 110.0, 65.0),
    Camera("CAM_FRONT_LEFT", (1.55, 0.50, 1.50), 55.0, 65.0),
)
