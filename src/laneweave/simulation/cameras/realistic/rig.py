"""Cameras with random mounts and optics, and the part of the ego vehicle that they see."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.realistic.meshes import (
    EMPTY_MESH,
    Material,
    Mesh,
    build_quads,
    compute_grid_normals,
    split_grid,
    transform_mesh,
)
from laneweave.simulation.cameras.realistic.props import sample_colour
from laneweave.simulation.cameras.rig import MOUNT_FROM_CAMERA, RIG

WIDTH_PX = 800
HEIGHT_PX = 450


@dataclass(frozen=True, eq=False)
class MountedCamera:
    """A pinhole camera that is ``WIDTH_PX`` wide. Its frame is x right, y down, z forward."""

    intrinsics: Floats
    ego_from_camera: Floats
    hood: Mesh
    """In the ego frame. It may be empty."""
    height_px: int = HEIGHT_PX

    def crop_sky(self, max_slope: float) -> MountedCamera:
        """Remove the top rows in which every ray rises by more than ``max_slope`` per metre along the optical axis."""
        per_column, per_row, offset = self.ego_from_camera[2, :3] @ np.linalg.inv(self.intrinsics)
        row_count = max(int((max_slope - offset - min(per_column * WIDTH_PX, 0)) / per_row), 0)
        intrinsics = self.intrinsics.copy()
        intrinsics[1, 2] -= row_count
        return replace(self, intrinsics=intrinsics, height_px=self.height_px - row_count)


def sample_camera(
    xy_m: tuple[float, float], height_m: float, yaw_deg: float, field_of_view_deg: float, rng: np.random.Generator
) -> MountedCamera:
    """Sample pitch, roll and the principal point. Half of the cameras that face along the vehicle see its hood."""
    focal_px = WIDTH_PX / 2 / math.tan(math.radians(field_of_view_deg) / 2)
    centre_px = (np.array((WIDTH_PX, HEIGHT_PX)) - 1) / 2 + rng.normal(0, 6, 2)
    intrinsics = np.array([[focal_px, 0, centre_px[0]], [0, focal_px, centre_px[1]], [0, 0, 1]])
    pitch_down_deg = rng.triangular(-3, 1, 10)
    rotation = Rotation.from_euler("ZYX", (yaw_deg, pitch_down_deg, rng.normal(0, 1.3)), degrees=True)
    ego_from_camera = np.eye(4)
    ego_from_camera[:3, :3] = rotation.as_matrix() @ MOUNT_FROM_CAMERA
    ego_from_camera[:3, 3] = (*xy_m, height_m)
    hood = EMPTY_MESH
    if abs(math.sin(math.radians(yaw_deg))) < 0.25 and rng.random() < 0.5:
        edge_rad = math.radians(pitch_down_deg) + math.atan(rng.uniform(0.25, 0.46) * HEIGHT_PX / focal_px)
        hood = transform_mesh(_build_hood(edge_rad, rng), (*xy_m, math.radians(yaw_deg)), z_m=height_m)
    return MountedCamera(intrinsics, ego_from_camera, hood)


def sample_surround_rig(rng: np.random.Generator) -> list[MountedCamera]:
    """Return the cameras of ``RIG``, raised or lowered together, each with its own angles and field of view."""
    lift_m = rng.uniform(-0.3, 0.4)
    return [
        sample_camera(
            camera.position_m[:2],
            camera.position_m[2] + lift_m,
            camera.yaw_deg + rng.uniform(-3, 3),
            camera.field_of_view_deg + rng.uniform(0, 12),
            rng,
        )
        for camera in RIG
    ]


def _build_hood(edge_rad: float, rng: np.random.Generator) -> Mesh:
    """Return a curved hood, relative to the camera, whose far edge lies ``edge_rad`` below the horizon."""
    fraction, lateral_m = np.meshgrid(np.linspace(0.1, 1, 9), np.linspace(-1.3, 1.3, 21), indexing="ij")
    length_m = rng.uniform(1.0, 1.4)
    sag_m = rng.uniform(0.02, 0.15) * (lateral_m - rng.normal(0, 0.1)) ** 2
    crease_m = rng.uniform(0, 0.006) * np.cos(lateral_m * rng.uniform(5, 10))
    z_m = -length_m * math.tan(edge_rad) - sag_m + crease_m + 0.06 * (1 - fraction**3)
    grid_m = np.dstack((fraction * length_m, lateral_m, z_m))
    paint = Material(sample_colour(rng), gloss=rng.uniform(0.2, 1), scene_class=SCENE_CLASSES.index("vehicle"))
    corners_m = split_grid(grid_m)
    # A dashcam also sees the dark dashboard, which is the nearer part.
    is_dashboard = corners_m[:, 0, 0] < length_m * rng.choice((0.0, 0.6, 0.75))
    colours = np.where(is_dashboard[:, None, None], 0.1, paint.colour)
    return build_quads(corners_m, paint._replace(colour=colours), normals=split_grid(compute_grid_normals(grid_m)))
