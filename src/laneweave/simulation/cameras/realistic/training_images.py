"""Independent labelled images, for training a segmentation of the ground."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.cameras.config import RenderConfig
from laneweave.simulation.cameras.occluders import OccluderSampler
from laneweave.simulation.cameras.plan import sample_ground_plan
from laneweave.simulation.cameras.realistic.appearance import sample_ground_materials, sample_illumination
from laneweave.simulation.cameras.realistic.meshes import Mesh
from laneweave.simulation.cameras.realistic.rasterizer import rasterize_mesh
from laneweave.simulation.cameras.realistic.render import StaticScene, build_static_scene, render_realistic_image
from laneweave.simulation.cameras.realistic.rig import HEIGHT_PX, WIDTH_PX, MountedCamera, sample_camera
from laneweave.simulation.cameras.realistic.scenery import build_box_meshes
from laneweave.simulation.cameras.realistic.sensor import Bytes
from laneweave.simulation.cameras.routes import generate_drivable_town

IMAGES_PER_TOWN = 16
_FRAME_COUNT = 8
_VIEW_ATTEMPTS = 4
_MAX_BLOCKED_FRACTION_RANGE = (0.3, 0.75)
_PLAN_RADIUS_M = 100.0
_HIDDEN_FRACTION_RANGE = (0.03, 0.45)


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """One image with its labels. The road is the plane z = 0 of the ego frame."""

    rgb: Bytes
    """(H, 800, 3), where H is 450 unless the sky is cropped."""
    labels: Bytes
    """(H, 800) of ``SurfaceClass``. Paint keeps its label where it is worn."""
    intrinsics: Floats
    """(3, 3). The centre of the top left pixel is at 0, 0."""
    ego_from_camera: Floats
    """(4, 4). The camera frame is x right, y down, z forward."""
    site_from_ego: Floats


class _Town(NamedTuple):
    scene: StaticScene
    kerbs: shapely.Geometry
    xy_yaw: Floats
    """(F, 3) along one route."""
    boxes: Records
    """(F, B) vehicles and walls."""


def render_training_image(index: int, seed: int = 0, *, max_slope: float | None = None) -> TrainingImage:
    """Render the image that the non-negative ``index`` and ``seed`` determine.

    Each image has its own camera, light and ground materials. Runs of ``IMAGES_PER_TOWN`` indices share a town, which
    is cached, so ascending order is the fastest. With ``max_slope``, the top rows whose rays all rise more steeply are
    not rendered, which is faster still.
    """
    town_index, view = divmod(index, IMAGES_PER_TOWN)
    town = _build_town(seed, town_index)
    rng = np.random.default_rng([seed, town_index, view, 1])
    traffic = build_box_meshes(town.boxes[view % _FRAME_COUNT])
    camera, xy_yaw = _sample_view(town, town.xy_yaw[view % _FRAME_COUNT], traffic, rng)
    if max_slope is not None:
        camera = camera.crop_sky(max_slope)
    materials = sample_ground_materials(rng)
    image = render_realistic_image(town.scene, traffic, camera, xy_yaw, materials, sample_illumination(rng), rng)
    assert image.surface_classes is not None
    site_from_ego = build_planar_poses(*xy_yaw)
    return TrainingImage(image.colours, image.surface_classes, camera.intrinsics, camera.ego_from_camera, site_from_ego)


@lru_cache(maxsize=1)
def _build_town(seed: int, town_index: int) -> _Town:
    rng = np.random.default_rng([seed, town_index, 0, 2])
    world, area = generate_drivable_town(RenderConfig(seed, passes=1, frames=_FRAME_COUNT), rng)
    (drive,) = area.passes
    plan = sample_ground_plan(world, drive.xy_yaw[:, :2].mean(axis=0), _PLAN_RADIUS_M, rng)
    boxes, _ = OccluderSampler(world, area, rng).sample_occluders(drive, rng, _HIDDEN_FRACTION_RANGE)
    return _Town(build_static_scene(plan, drive.xy_yaw[:, :2], rng), plan.road.boundary, drive.xy_yaw, boxes)


def _sample_view(town: _Town, xy_yaw: Floats, traffic: Mesh, rng: np.random.Generator) -> tuple[MountedCamera, Floats]:
    """Return a camera and the ego's x, y and yaw. Views that vehicles and walls mostly block are resampled.

    Generated roads are wide, so half of the views move from ``xy_yaw`` towards the nearest kerb and face it.
    """
    start_m, end_m = shapely.get_coordinates(shapely.shortest_line(shapely.points(xy_yaw[:2]), town.kerbs))
    distance_m = max(math.dist(start_m, end_m), 1e-6)
    towards_kerb = np.append((end_m - start_m) / distance_m, 0)
    kerb_side = 1 if towards_kerb[1] * math.cos(xy_yaw[2]) > towards_kerb[0] * math.sin(xy_yaw[2]) else -1
    for _ in range(_VIEW_ATTEMPTS):
        is_near_kerb = rng.random() < 0.5
        moved = xy_yaw + towards_kerb * is_near_kerb * max(distance_m - rng.uniform(2.2, 6.0), 0)
        camera = _sample_training_camera(kerb_side if is_near_kerb else int(rng.choice((-1, 1))), rng)
        projection = camera.intrinsics @ np.linalg.inv(build_planar_poses(*moved) @ camera.ego_from_camera)[:3]
        numbers = rasterize_mesh(traffic, projection * [[0.05], [0.05], [1]], HEIGHT_PX // 20, WIDTH_PX // 20)[0]
        if np.mean(numbers[len(numbers) // 2 :] > 0) < rng.uniform(*_MAX_BLOCKED_FRACTION_RANGE):
            return camera, moved
    return camera, xy_yaw


def _sample_training_camera(side: int, rng: np.random.Generator) -> MountedCamera:
    is_longitudinal = rng.random() < 0.42
    yaw_deg = rng.choice((0, 0, 180)) + rng.normal(0, 4) if is_longitudinal else side * rng.uniform(30, 140)
    height_m = rng.uniform(1.1, 1.8) if rng.random() < 0.85 else rng.uniform(1.8, 2.5)
    field_of_view_deg = rng.uniform(58, 72) if rng.random() < 0.7 else rng.uniform(72, 100)
    return sample_camera((rng.uniform(0, 1.5), rng.uniform(-0.5, 0.5)), height_m, yaw_deg, field_of_view_deg, rng)
