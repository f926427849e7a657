"""The placement of buildings, plants, people and street furniture beside the road."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import shapely

from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats
from laneweave.simulation.cameras.boxes import BOX, BUILDING, CABIN, HOARDING, build_boxes, compute_box_footprints
from laneweave.simulation.cameras.occluders import select_disjoint, shift_laterally
from laneweave.simulation.cameras.plan.pipeline import GroundPlan, get_road_rings
from laneweave.simulation.cameras.realistic import props
from laneweave.simulation.cameras.realistic.meshes import EMPTY_MESH, Mesh, build_box, transform_mesh
from laneweave.simulation.cameras.realistic.textures import Texture
from laneweave.simulation.cameras.realistic.vehicles import build_vehicle
from laneweave.simulation.cameras.routes import sample_xy_yaw

# Small objects are placed only this near to a camera.
_DETAIL_RADIUS_M = 45.0
_TEMPLATE_COUNT = 6
_BACKDROP_COUNT = 70


def build_scenery(plan: GroundPlan, camera_positions_m: Floats, rng: np.random.Generator) -> Mesh:
    """Return the static objects of a neighbourhood, from a dense city to a road among trees."""
    shapely.prepare(plan.road)
    rings = [sample_xy_yaw(shapely.get_coordinates(ring)) for ring in get_road_rings(plan.road)]
    kerbs = np.concatenate(rings)
    kerbs = kerbs[np.abs(kerbs[:, :2] - plan.centre_m).max(axis=1) < plan.radius_m]
    cameras = shapely.multipoints(camera_positions_m)
    near = kerbs[shapely.dwithin(cameras, shapely.points(kerbs[:, :2]), _DETAIL_RADIUS_M)]
    is_urban = rng.random() < 0.55
    greenery = rng.uniform(0, 0.5) if is_urban else rng.uniform(0.3, 1.3)
    parts = [
        EMPTY_MESH,
        *_sample_buildings(plan, kerbs, is_urban, rng),
        *_sample_backdrop(plan, is_urban, rng),
        *_sample_barriers(plan, rings, rng),
    ]
    for build_prop, poses, count_per_m, lateral_m in (
        (props.build_tree, kerbs, 0.07 * greenery, (0.8, 4.0 if is_urban else 12.0)),
        (props.build_hedge, near, 0.12 * greenery, (1.0, 7.0)),
        (props.build_pole, near, rng.uniform(0.03, 0.13), (0.45, 1.2)),
        (props.build_furniture, near, rng.uniform(0, 0.12 if is_urban else 0.03), (0.9, 4.0)),
        (props.build_person, near, rng.uniform(0, 0.07 if is_urban else 0.02), (0.6, 3.5)),
    ):
        selected = poses[rng.random(len(poses)) < count_per_m]
        shifted = shift_laterally(selected, rng.uniform(*lateral_m, len(selected)))
        is_off_road = ~shapely.dwithin(plan.road, shapely.points(shifted[:, :2]), 0.9 * lateral_m[0])
        parts += _instantiate_props(build_prop, shifted[is_off_road], rng)
    return np.concatenate(parts)


def build_box_meshes(boxes: Records) -> Mesh:
    """Return the vehicles, hoardings and buildings that (B,) boxes stand for. A box always gives the same mesh."""
    return np.concatenate([EMPTY_MESH, *(_build_box_mesh(box.tobytes()) for box in boxes[boxes["texture"] != CABIN])])


@lru_cache(maxsize=256)
def _build_box_mesh(record: bytes) -> Mesh:
    """Most boxes do not move between frames, so their meshes are cached."""
    box = np.frombuffer(record, BOX)[0]
    if box["texture"] < HOARDING:
        return build_vehicle(box)
    rng = np.random.default_rng(int(box["half_length_m"] * 1e9))
    length_m = 2 * box["half_length_m"]
    width_m = 2 * box["half_width_m"]
    if box["texture"] == BUILDING:
        mesh = props.build_building(length_m, width_m, box["height_m"], rng)
    else:
        family = (Texture.POSTER, Texture.SLABS, Texture.BRICKS)[rng.integers(3)]
        mesh = build_box(length_m, width_m, 0, box["height_m"], props.sample_wall_material(family, rng))
    return transform_mesh(mesh, (box["x_m"], box["y_m"], math.atan2(box["sin"], box["cos"])))


def _instantiate_props(
    build_prop: Callable[[np.random.Generator], Mesh], poses: Floats, rng: np.random.Generator, scale: float = 1.0
) -> list[Mesh]:
    templates = [build_prop(rng) for _ in poses[:_TEMPLATE_COUNT]]
    return [
        transform_mesh(templates[index % _TEMPLATE_COUNT], pose, scale * rng.uniform(0.9, 1.15), z_m=0.02)
        for index, pose in enumerate(poses)
    ]


def _sample_buildings(plan: GroundPlan, kerbs: Floats, is_urban: bool, rng: np.random.Generator) -> Iterator[Mesh]:
    count = len(kerbs) // (5 if is_urban else 60)
    setback_m = rng.uniform(2.2, 6.0) if is_urban else rng.uniform(6.0, 16.0)
    sizes_m = rng.uniform((8, 6, 5), (30, 14, rng.uniform(9, 28)), (count, 3))
    poses = shift_laterally(rng.choice(kerbs, count), sizes_m[:, 1] / 2 + setback_m + rng.uniform(0, 1, count))
    boxes = build_boxes(poses[None], sizes_m, np.zeros((count, 3)), BUILDING)
    boxes = boxes[:, ~shapely.dwithin(plan.road, compute_box_footprints(boxes[0]), 2.0)]
    # Shrunken footprints let neighbours overlap, which closes the gaps in a street's frontage.
    cores = boxes.copy()
    cores["half_length_m"] *= 0.7
    yield build_box_meshes(boxes[0, select_disjoint(cores)])


def _sample_backdrop(plan: GroundPlan, is_urban: bool, rng: np.random.Generator) -> Iterator[Mesh]:
    """Hide the horizon behind a ring of buildings and large trees."""
    angles_rad = rng.uniform(0, math.tau, _BACKDROP_COUNT)
    radii_m = plan.radius_m * rng.uniform(1.15, 1.6, (_BACKDROP_COUNT, 1))
    positions_m = plan.centre_m + radii_m * np.column_stack((np.cos(angles_rad), np.sin(angles_rad)))
    poses = np.column_stack((positions_m, angles_rad))
    building_count = 45 if is_urban else 12
    yield from _instantiate_props(_build_distant_building, poses[:building_count], rng)
    for tree in _instantiate_props(props.build_tree, poses[building_count:], rng, 2.5):
        tree[..., 2] -= 8.0
        yield tree


def _build_distant_building(rng: np.random.Generator) -> Mesh:
    width_m, height_m = rng.uniform((15, 6), (40, 35))
    return props.build_building(14, width_m, height_m, rng)


def _sample_barriers(plan: GroundPlan, rings: list[Floats], rng: np.random.Generator) -> Iterator[Mesh]:
    probability = rng.choice((0.05, 0.25, 0.6))
    for ring in rings:
        for poses in np.array_split(ring, 1 + len(ring) // 30):
            if len(poses) > 4 and rng.random() < probability:
                lateral_m = rng.uniform(0.35, 0.8) if rng.random() < 0.4 else rng.uniform(1.5, 5.0)
                line_m = shift_laterally(poses[::2], np.full(len(poses[::2]), lateral_m))[:, :2]
                if not plan.road.intersects(shapely.linestrings(line_m)):
                    yield props.build_barrier(line_m, rng)
