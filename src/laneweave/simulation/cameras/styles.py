"""The two styles in which the drives through a town are rendered."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Records
from laneweave.model import World
from laneweave.model.arrays import Floats
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.cameras.ground import build_ground
from laneweave.simulation.cameras.lighting import sample_lighting
from laneweave.simulation.cameras.nuscenes_writer import Calibration, build_calibration
from laneweave.simulation.cameras.plan import sample_ground_plan
from laneweave.simulation.cameras.realistic.appearance import sample_ground_materials, sample_illumination
from laneweave.simulation.cameras.realistic.render import build_static_scene, render_realistic_image
from laneweave.simulation.cameras.realistic.rig import HEIGHT_PX, WIDTH_PX, sample_surround_rig
from laneweave.simulation.cameras.realistic.scenery import build_box_meshes
from laneweave.simulation.cameras.render import RenderedImage, render_image
from laneweave.simulation.cameras.rig import RIG
from laneweave.simulation.cameras.routes import Neighbourhood

# The ground fields extend this far beyond the frames. Beyond them is terrain, in a few image rows at the horizon.
_GROUND_MARGIN_M = 55.0


class DriveRenderer(NamedTuple):
    """The cameras and the light of one drive."""

    render_frame: Callable[[Floats, Records], list[RenderedImage]]
    """Takes the ego's x, y and yaw and (B,) boxes, and returns the images in the order of ``RIG``."""
    calibrations: tuple[Calibration, ...] = ()
    """Empty if the cameras are those of ``RIG``."""


class SchematicStyle:
    """Flat ground and boxes, seen by ``RIG``."""

    def __init__(self, world: World, area: Neighbourhood, rng: np.random.Generator) -> None:
        self.truth = world.truth
        self._ground = build_ground(world.truth, area.centre_m, area.radius_m + _GROUND_MARGIN_M, rng)

    def sample_drive_renderer(self, rng: np.random.Generator) -> DriveRenderer:
        """Sample the light. The renderer keeps ``rng`` for sensor noise."""
        light = sample_lighting(rng)

        def render_frame(xy_yaw: Floats, boxes: Records) -> list[RenderedImage]:
            site_from_ego = build_planar_poses(*xy_yaw)
            return [render_image(camera, site_from_ego, self._ground, boxes, light, rng) for camera in RIG]

        return DriveRenderer(render_frame)


class RealisticStyle:
    """Textured meshes, seen by a different rig in each drive."""

    def __init__(self, world: World, area: Neighbourhood, rng: np.random.Generator) -> None:
        plan = sample_ground_plan(world, area.centre_m, area.radius_m + _GROUND_MARGIN_M, rng)
        self.truth = plan.truth
        self._scene = build_static_scene(plan, np.concatenate([drive.xy_yaw[:, :2] for drive in area.passes]), rng)
        self._materials = sample_ground_materials(rng)

    def sample_drive_renderer(self, rng: np.random.Generator) -> DriveRenderer:
        """Sample the light and the rig. The renderer keeps ``rng`` for the sensor's properties."""
        light = sample_illumination(rng)
        cameras = sample_surround_rig(rng)

        def render_frame(xy_yaw: Floats, boxes: Records) -> list[RenderedImage]:
            traffic = build_box_meshes(boxes)
            return [
                render_realistic_image(self._scene, traffic, camera, xy_yaw, self._materials, light, rng)
                for camera in cameras
            ]

        calibrations = tuple(
            build_calibration(nominal.channel, camera.ego_from_camera, camera.intrinsics, WIDTH_PX, HEIGHT_PX)
            for nominal, camera in zip(RIG, cameras, strict=True)
        )
        return DriveRenderer(render_frame, calibrations)
