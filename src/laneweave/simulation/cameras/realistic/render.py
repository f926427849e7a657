"""The passes of one realistic image, in order."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter

from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import build_planar_poses
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.ground import Field
from laneweave.simulation.cameras.plan import GroundPlan
from laneweave.simulation.cameras.realistic.appearance import GroundMaterials, Illumination, to_vector
from laneweave.simulation.cameras.realistic.meshes import Mesh, transform_mesh
from laneweave.simulation.cameras.realistic.rasterizer import Vector, rasterize_mesh
from laneweave.simulation.cameras.realistic.rig import WIDTH_PX, MountedCamera
from laneweave.simulation.cameras.realistic.scenery import build_scenery
from laneweave.simulation.cameras.realistic.sensor import develop_image
from laneweave.simulation.cameras.realistic.shader import ShaderInputs, shade_pixels
from laneweave.simulation.cameras.realistic.terrain import Terrain, build_kerb_mesh, build_paint_mesh, build_terrain
from laneweave.simulation.cameras.realistic.textures import build_atlas
from laneweave.simulation.cameras.render import RenderedImage

# A light is a pinhole camera this far away, which is nearly orthographic.
_LIGHT_DISTANCE_M = 1000.0
_LIGHT_MAP_SIDE_M = 64.0
_LIGHT_MAP_LEAD_M = 24.0
_SHADOW_MAP_PX = 1024
_OVERHEAD_MAP_PX = 400
_SAMPLE_FROM_PIXEL = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])


@dataclass(frozen=True, eq=False)
class StaticScene:
    """The geometry that all images of a neighbourhood share."""

    terrain: Terrain
    kerb_height_m: float
    mesh: Mesh
    paint_mesh: Mesh


def build_static_scene(plan: GroundPlan, camera_positions_m: Floats, rng: np.random.Generator) -> StaticScene:
    """Build the ground and the scenery round (N, 2) camera positions."""
    kerb_height_m = rng.uniform(0.02, 0.07) if rng.random() < 0.15 else rng.uniform(0.08, 0.18)
    mesh = np.concatenate((build_kerb_mesh(plan, kerb_height_m, rng), build_scenery(plan, camera_positions_m, rng)))
    return StaticScene(build_terrain(plan), kerb_height_m, mesh, build_paint_mesh(plan))


def render_realistic_image(
    scene: StaticScene,
    traffic: Mesh,
    camera: MountedCamera,
    xy_yaw: Floats,
    materials: GroundMaterials,
    light: Illumination,
    rng: np.random.Generator,
) -> RenderedImage:
    """Render one camera of a vehicle at ``xy_yaw``. ``rng`` decides the properties of the sensor."""
    site_from_camera = build_planar_poses(*xy_yaw) @ camera.ego_from_camera
    origin_m = site_from_camera[:3, 3]
    projection = _SAMPLE_FROM_PIXEL @ camera.intrinsics @ np.linalg.inv(site_from_camera)[:3]
    rays = site_from_camera[:3, :3] @ np.linalg.inv(camera.intrinsics)
    mesh = np.concatenate((transform_mesh(camera.hood, xy_yaw), traffic, scene.mesh))
    objects = mesh[len(camera.hood) :]
    focus_m = (origin_m + _LIGHT_MAP_LEAD_M * site_from_camera[:3, 2]) * (1, 1, 0)
    sun_projection = _build_light_projection(focus_m, light.sun_direction, _SHADOW_MAP_PX)
    shadow_map_px = _SHADOW_MAP_PX if light.sun[1] > 0 else 1
    overhead_projection = _build_light_projection(focus_m, (0.0, 0.0, 1.0), _OVERHEAD_MAP_PX)
    inputs = ShaderInputs(
        origin_m=to_vector(origin_m),
        site_from_pixel=np.ascontiguousarray(rays[:, [0, 1, 2, 2]]),
        focal_px=float(camera.intrinsics[0, 0]),
        mesh=mesh,
        face_numbers=rasterize_mesh(mesh, projection, 2 * camera.height_px, 2 * WIDTH_PX).face_numbers,
        paint_mesh=scene.paint_mesh,
        paint_numbers=rasterize_mesh(scene.paint_mesh, projection, 2 * camera.height_px, 2 * WIDTH_PX).face_numbers,
        terrain=scene.terrain,
        kerb_height_m=scene.kerb_height_m,
        materials=materials,
        light=light,
        sun_projection=sun_projection,
        sun_inverse_depths=rasterize_mesh(objects, sun_projection, shadow_map_px, shadow_map_px).inverse_depths,
        overhead_projection=overhead_projection,
        sky_occlusion=_compute_sky_occlusion(objects, overhead_projection),
        atlas=build_atlas(),
    )
    return _shade_image(inputs, rng)


def _shade_image(inputs: ShaderInputs, rng: np.random.Generator) -> RenderedImage:
    shape = (len(inputs.face_numbers) // 2, WIDTH_PX)
    radiance = np.empty((*shape, 3), np.float32)
    depth_m = np.empty(shape, np.float32)
    scene_classes, surface_classes = np.empty((2, *shape), np.uint8)
    shade_pixels(inputs, radiance, depth_m, scene_classes, surface_classes)
    is_ground = surface_classes != SurfaceClass.OCCLUDER
    if inputs.light.wetness > 0:
        _add_wet_reflections(radiance, is_ground, surface_classes < SurfaceClass.KERB, depth_m, inputs.light.wetness)
    colours = develop_image(radiance, is_ground, inputs.light.is_dusk, rng)
    return RenderedImage(colours, depth_m, scene_classes, surface_classes)


def _build_light_projection(focus_m: Floats, direction: Vector, size_px: int) -> Floats:
    """Return the projection of a square map that looks at ``focus_m`` from ``direction``."""
    forward = -np.array(direction)
    right = np.cross(forward, (1.0, 0.0, 0.0))
    right /= np.linalg.norm(right)
    rotation = np.stack((right, np.cross(forward, right), forward))
    focal_px = size_px * _LIGHT_DISTANCE_M / _LIGHT_MAP_SIDE_M
    intrinsics = np.array([[focal_px, 0, size_px / 2], [0, focal_px, size_px / 2], [0, 0, 1]])
    return intrinsics @ np.column_stack((rotation, -rotation @ (focus_m - _LIGHT_DISTANCE_M * forward)))


def _compute_sky_occlusion(mesh: Mesh, projection: Floats) -> Field:
    """Approximate ambient occlusion: the ground is dark under low objects, and dim under and beside tall ones."""
    inverse_depths = rasterize_mesh(mesh, projection, _OVERHEAD_MAP_PX, _OVERHEAD_MAP_PX).inverse_depths
    is_covered = inverse_depths > 1 / (_LIGHT_DISTANCE_M - 0.4)
    is_low = is_covered & (inverse_depths < 1 / (_LIGHT_DISTANCE_M - 3.4))
    contact = uniform_filter(is_low.astype(np.float32), 4)
    return np.minimum(0.9 * contact + 0.45 * uniform_filter(is_covered.astype(np.float32), 13), 0.96)


def _add_wet_reflections(radiance: Field, is_ground: Bools, is_road: Bools, depth_m: Field, wetness: float) -> None:
    """Mirror each column in screen space about the foot of the nearest object above, and blur the mirror image."""
    rows = np.arange(0, len(radiance), 2)[:, None]
    foot_rows = np.maximum.accumulate(np.where(is_ground[::2, ::2], 0, rows), axis=0)
    mirrored = radiance[np.maximum(2 * foot_rows - rows, 0), np.arange(0, WIDTH_PX, 2)]
    blurred = uniform_filter(mirrored, (14, 5, 1)).repeat(2, axis=0).repeat(2, axis=1)[: len(radiance)]
    reflectance = (wetness * 0.3 * np.clip(depth_m / 25, 0.2, 1) * is_road)[..., None]
    radiance *= 1 - np.float32(0.45 * wetness) * is_ground[..., None]
    radiance += reflectance * blurred
