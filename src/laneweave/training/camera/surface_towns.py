"""Generated towns as training data for a model that reads surface maps. No image is rendered."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from laneweave.camera.settings import CameraSettings
from laneweave.camera.surface_context import AccumulatedSource
from laneweave.formats.maps.map_json import read_map, write_map
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraFrame, CameraLog
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.cameras.boxes import BODY, BUILDING, build_boxes, compute_box_footprints
from laneweave.simulation.cameras.config import RenderConfig
from laneweave.simulation.cameras.occluders import OccluderSampler
from laneweave.simulation.cameras.plan import GroundPlan, rasterize_ground_plan, sample_ground_plan
from laneweave.simulation.cameras.plan.pipeline import get_road_rings
from laneweave.simulation.cameras.routes import Neighbourhood, generate_drivable_town, sample_xy_yaw
from laneweave.training.array_files import write_array
from laneweave.training.camera.surface_errors import (
    CELL_M,
    LAYER_CELL_M,
    build_layers,
    sample_rig,
    sample_smooth_noise,
    simulate_surface_map,
)

PASS_COUNT = 3
FRAME_COUNT = 7
_SEED_STREAM = 11
"""Differs from that of ``simulate-cameras``, so that no test town is trained on."""
_MARGIN_M = 25.0
_BARE_PROBABILITY = 0.4
"""Of a town with all its paint, and with only the occluders of ``simulate-cameras``."""
_CONTEXT_FACTOR_RANGE = (0.2, 4 / 3)
"""Times ``context_m``. Real logs have other frame rates, and may end near any frame."""
_POSE_ERROR_STDS = (0.12, 0.08, 0.004)
"""Of x and y in metres and yaw in radians between a drive's frames, at the highest severity."""
_FORWARD_RIG_PROBABILITY = 0.12
_LONE_DRIVE_PROBABILITY = 0.3
"""Of a town whose drives do not help each other, so that helpers come from a frame's own log."""
_PARKING_SPACING_M = 6
_DRIVEN_HALF_WIDTH_M = 2.2


class SimulatedTown(NamedTuple):
    """Logs whose frames have no shots."""

    logs: list[CameraLog]
    maps_path: Path
    """A ``.npy`` file of (frames, 3X, 3Y, classes) surface maps, in the order of ``logs``."""


def load_or_simulate_town(directory: Path, index: int, seed: int, settings: CameraSettings) -> SimulatedTown:
    """Return the town ``index``, which is simulated unless its files are in ``directory``."""
    name = f"town-{index:04d}"
    truth_path, poses_path, maps_path = (directory / f"{name}.{suffix}" for suffix in ("json", "poses.npy", "maps.npy"))
    rng = np.random.default_rng([seed, index, _SEED_STREAM])
    are_drives_alone = rng.random() < _LONE_DRIVE_PROBABILITY
    if not maps_path.exists():
        plan, poses, surface_maps = _simulate_town(settings, rng)
        write_map(plan.truth, truth_path)
        write_array(poses_path, poses)
        write_array(maps_path, surface_maps)
    load_truth = cache(partial(read_map, truth_path))
    logs = []
    for pass_index, drive_poses in enumerate(np.load(poses_path)):
        drive = f"{name}-{pass_index}"
        frames = tuple(CameraFrame(f"{drive}-{step}", step, pose, ()) for step, pose in enumerate(drive_poses))
        logs.append(
            CameraLog(drive, drive if are_drives_alone else name, frames, calendar_time=False, truth=load_truth)
        )
    return SimulatedTown(logs, maps_path)


def _simulate_town(settings: CameraSettings, rng: np.random.Generator) -> tuple[GroundPlan, Floats, np.ndarray]:
    """Return the plan, the (passes, frames, 4, 4) poses, and the surface maps."""
    world, area = generate_drivable_town(RenderConfig(0, PASS_COUNT, FRAME_COUNT), rng)
    is_bare = rng.random() < _BARE_PROBABILITY
    severity = rng.uniform(0.05, 0.6) if is_bare else rng.uniform(0.25, 1)
    unpainted_probability = 0.0 if is_bare else max(0.0, rng.uniform(-0.6, 1.0))
    plan = sample_ground_plan(world, area.centre_m, round(area.radius_m + _MARGIN_M), rng, unpainted_probability)
    layers = build_layers(rasterize_ground_plan(plan, CELL_M), severity, rng)
    first_cell_m = plan.centre_m - plan.radius_m + LAYER_CELL_M / 2
    static_heights_m = np.zeros(layers.shape[:2], np.float32)
    if not is_bare:
        static_heights_m = _sample_clutter_heights_m(layers[..., 0], rng)
        _draw_boxes(static_heights_m, _sample_parked_rows(plan, area, rng), first_cell_m)
    occluder_sampler = OccluderSampler(world, area, rng)
    is_forward = rng.random() < _FORWARD_RIG_PROBABILITY
    surface_maps = []
    for drive in area.passes:
        rig = sample_rig(severity, is_forward, settings, rng)
        boxes, _ = occluder_sampler.sample_occluders(drive, rng)
        if not is_bare:
            occluder_ids = boxes["occluder_id"][0]
            boxes = boxes[
                :, (boxes["texture"][0] == BUILDING) | (occluder_ids <= rng.random() * occluder_ids.max(initial=0))
            ]
        for xy_yaw, frame_boxes in zip(drive.xy_yaw, boxes, strict=True):
            heights_m = static_heights_m.copy()
            _draw_boxes(heights_m, frame_boxes, first_cell_m)
            pose = np.append((xy_yaw[:2] - first_cell_m) / LAYER_CELL_M, xy_yaw[2])
            surface_maps.append(simulate_surface_map(layers, heights_m, pose, rig, rng))
    xy_yaw = np.array([drive.xy_yaw for drive in area.passes])
    if settings.context_m:
        reported = xy_yaw + (not is_bare) * severity * rng.normal(0, _POSE_ERROR_STDS, xy_yaw.shape)
        poses = [build_planar_poses(*drive.T) for drive in reported]
        context_m = settings.context_m * rng.uniform(*_CONTEXT_FACTOR_RANGE)
        source = AccumulatedSource(surface_maps.__getitem__, poses, settings, context_m)
        surface_maps = list(map(source, range(len(surface_maps))))
    return plan, np.array([build_planar_poses(*drive.T) for drive in xy_yaw]), np.array(surface_maps)


def _sample_clutter_heights_m(road: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the heights of poles, people, hedges and house fronts beside the road."""
    distances_m = cv2.distanceTransform((road < 0.7).view(np.uint8), cv2.DIST_L2, 3) * LAYER_CELL_M
    coarse, fine = (sample_smooth_noise(road.shape, (len(road) // cells,) * 2, rng) for cells in (80, 4))
    is_front = distances_m > np.maximum(rng.uniform(2, 12) + 3 * coarse, 0.5)
    is_object = (distances_m > 0.4) & (fine + 0.3 * coarse > rng.uniform(1.9, 2.8))
    return np.where(is_front | is_object, (1.6 + coarse.T).clip(0.5), np.float32(0))


def _sample_parked_rows(plan: GroundPlan, area: Neighbourhood, rng: np.random.Generator) -> Records:
    """Return rows of cars along the kerb that stay for all drives, wherever none of them passes."""
    rings = [sample_xy_yaw(shapely.get_coordinates(ring)) for ring in get_road_rings(plan.road)]
    xy_yaw = np.concatenate([ring[::_PARKING_SPACING_M] for ring in rings])
    xy_yaw[:, :2] += 1.2 * np.column_stack((np.sin(xy_yaw[:, 2]), -np.cos(xy_yaw[:, 2])))
    sizes_m = rng.uniform((4.0, 1.7, 1.3), (5.2, 2.0, 2.0), (len(xy_yaw), 3))
    boxes = build_boxes(xy_yaw[None], sizes_m, sizes_m, BODY)[0]
    routes = shapely.multilinestrings([shapely.linestrings(drive.route[:, :2]) for drive in area.passes])
    is_free = ~shapely.dwithin(routes, shapely.points(xy_yaw[:, :2]), _DRIVEN_HALF_WIDTH_M)
    is_in_row = np.repeat(rng.random(len(boxes)), 6)[: len(boxes)] < rng.uniform(-0.1, 1.2)
    return boxes[is_free & is_in_row & shapely.contains(plan.road, compute_box_footprints(boxes))]


def _draw_boxes(heights_m: np.ndarray, boxes: Records, first_cell_m: Floats) -> None:
    """Draw the tallest boxes last."""
    boxes = boxes[np.argsort(boxes["height_m"], kind="stable")]
    corners_m = shapely.get_coordinates(compute_box_footprints(boxes)).reshape(-1, 5, 2)
    corners = np.rint((corners_m - first_cell_m) / LAYER_CELL_M).astype(np.int32)
    for polygon, height_m in zip(corners, boxes["height_m"].tolist(), strict=True):
        cv2.fillConvexPoly(heights_m, polygon, height_m)
