"""The occluders of a neighbourhood: permanent buildings, and vehicles and hoardings that differ between drives."""

from functools import reduce

import numpy as np
import shapely

from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import BOUNDARY, CROSSING, World
from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.cameras.boxes import (
    BODY,
    BUILDING,
    BUS,
    CARGO,
    HOARDING,
    VAN,
    add_cabins,
    build_boxes,
    compute_box_footprints,
)
from laneweave.simulation.cameras.occlusion import find_occluder_ids, sample_lines_m
from laneweave.simulation.cameras.routes import Neighbourhood, PlannedDrive, sample_xy_yaw

_VEHICLE_TEXTURES = np.array([BODY, VAN, CARGO, BUS])
_VEHICLE_PROBABILITIES = (0.68, 0.18, 0.09, 0.05)
_VEHICLE_SIZES_M = np.array([(4.4, 1.8, 1.5), (5.2, 2.0, 2.1), (7.5, 2.4, 3.2), (11.5, 2.5, 3.1)])
# Far longer than the ego, to keep the road between its key frames free too.
_EGO_CLEARANCE_M = np.array([[11.0, 2.5, 1.5]])
_BEYOND_FRAMES_M = 20.0


class OccluderSampler:
    """Holds a neighbourhood's buildings, and samples the other occluders for each drive."""

    def __init__(self, world: World, area: Neighbourhood, rng: np.random.Generator) -> None:
        elements = world.truth.elements
        rings_m = [line.points for line in elements if line.category == BOUNDARY]
        self._road = reduce(shapely.symmetric_difference, [shapely.make_valid(shapely.Polygon(r)) for r in rings_m])
        self._keep_clear = shapely.multilinestrings(
            [shapely.linestrings(line.points) for line in elements if line.category == CROSSING]
            + [shapely.linestrings(lane.centerline_m) for lane in world.lanes if lane.in_junction]
        )
        shapely.prepare([self._road, self._keep_clear])
        self._area = area
        self._samples_m = sample_lines_m(world.truth)
        self._kerbs = self._sample_in_area(rings_m)
        self._lanes = self._sample_in_area([lane.centerline_m for lane in world.lanes])
        self._buildings = self._sample_buildings(rng)

    def sample_occluders(
        self, drive: PlannedDrive, rng: np.random.Generator, hidden_fraction_range: tuple[float, float] = (0.19, 0.35)
    ) -> tuple[Records, Floats]:
        """Return a drive's (F, B) boxes, and the (F,) fractions of the lines that they hide.

        A surplus of boxes is sampled. They are added in random order until a sampled target fraction is hidden.
        """
        frames = len(drive.xy_yaw)
        buildings = self._buildings.shape[1]
        static = np.concatenate(
            (self._sample_hoardings(rng), self._sample_parked_vehicles(rng), self._sample_stopped_vehicles(rng)), axis=1
        )
        ego = build_boxes(drive.xy_yaw[:, None], _EGO_CLEARANCE_M, np.zeros((1, 3)), BODY)
        groups = (
            ego,
            self._buildings.repeat(frames, axis=0),
            self._sample_moving_vehicles(drive, rng),
            static.repeat(frames, axis=0),
        )
        boxes = np.concatenate(groups, axis=1)
        boxes["occluder_id"][:, 1 + buildings :] = 1 + rng.permutation(boxes.shape[1] - 1 - buildings)
        boxes = add_cabins(boxes[:, select_disjoint(boxes)][:, 1:])
        poses = build_planar_poses(*drive.xy_yaw.T)
        occluder_ids = [find_occluder_ids(self._samples_m, pose, row) for pose, row in zip(poses, boxes, strict=True)]
        limits = np.arange(boxes["occluder_id"].max(initial=0) + 1)
        fractions = np.array(
            [np.searchsorted(np.sort(row), limits, "right") / max(len(row), 1) for row in occluder_ids]
        )
        limit = np.abs(fractions.mean(axis=0) - rng.uniform(*hidden_fraction_range)).argmin()
        return np.ascontiguousarray(boxes[:, boxes["occluder_id"][0] <= limit]), fractions[:, limit]

    def _is_in_area(self, xy_yaw: Floats) -> Bools:
        return np.hypot(*(xy_yaw[:, :2] - self._area.centre_m).T) < self._area.radius_m + _BEYOND_FRAMES_M

    def _sample_in_area(self, lines_m: list[Floats]) -> Floats:
        xy_yaw = np.concatenate([sample_xy_yaw(line_m) for line_m in lines_m])
        return xy_yaw[self._is_in_area(xy_yaw)]

    def _sample_buildings(self, rng: np.random.Generator) -> Records:
        sizes_m = rng.uniform((8, 7, 4), (26, 14, 16), (60, 3))
        xy_yaw = shift_laterally(rng.choice(self._kerbs, 60), sizes_m[:, 1] / 2 + rng.uniform(5, 14, 60))
        colours = rng.uniform(0.35, 0.75, (60, 1)) * (1 + rng.uniform(-0.05, 0.25, (60, 1)) * (1, -0.2, -0.9))
        boxes = build_boxes(xy_yaw[None], sizes_m, colours, BUILDING)
        boxes = boxes[:, ~shapely.dwithin(self._road, compute_box_footprints(boxes[0]), 4.0)]
        return boxes[:, select_disjoint(boxes)]

    def _sample_hoardings(self, rng: np.random.Generator) -> Records:
        """Some stand behind the kerb, and some fence off road works."""
        count = len(self._kerbs) // 45 + 1
        behind = shift_laterally(rng.choice(self._kerbs, count), rng.uniform(0.4, 2.0, count))
        works = shift_laterally(rng.choice(self._lanes, count // 2), rng.uniform(-1.5, 1.5, count // 2))
        xy_yaw = np.concatenate((behind, works))
        sizes_m = rng.uniform((4, 0.15, 1.1), (14, 0.4, 2.6), (len(xy_yaw), 3))
        boxes = build_boxes(xy_yaw[None], sizes_m, _sample_colours(len(xy_yaw), rng), HOARDING)
        shapes = compute_box_footprints(boxes[0])
        off_road = ~shapely.intersects(self._road, shapes[:count])
        on_road = self._is_valid_position(shapes[count:])
        return boxes[:, np.concatenate((off_road, on_road))]

    def _sample_parked_vehicles(self, rng: np.random.Generator) -> Records:
        count = len(self._kerbs) // 6 + 1
        boxes = _sample_vehicles(rng.choice(self._kerbs, count)[None], rng)
        inward_m = boxes["half_width_m"] + rng.uniform(0.1, 0.45, count)
        boxes["x_m"] += inward_m * boxes["sin"]
        boxes["y_m"] -= inward_m * boxes["cos"]
        return boxes[:, self._is_valid_position(compute_box_footprints(boxes[0]))]

    def _sample_stopped_vehicles(self, rng: np.random.Generator) -> Records:
        boxes = _sample_vehicles(rng.choice(self._lanes, len(self._lanes) // 20 + 1)[None], rng)
        return boxes[:, self._is_valid_position(compute_box_footprints(boxes[0]))]

    def _is_valid_position(self, shapes: np.ndarray) -> Bools:
        return shapely.contains(self._road, shapes) & ~shapely.intersects(self._keep_clear, shapes)

    def _sample_moving_vehicles(self, drive: PlannedDrive, rng: np.random.Generator) -> Records:
        """One vehicle leads the ego and one follows it. The others follow separate routes."""
        tracks = [interpolate_polyline(drive.route, drive.along_m + side * rng.uniform(9, 28)) for side in (1, -1)]
        for index in rng.integers(len(self._area.routes), size=22):
            route = self._area.routes[index]
            middle_m = rng.choice(compute_arc_lengths_m(route)[self._is_in_area(route)])
            tracks.append(
                interpolate_polyline(route, middle_m + rng.uniform(2, 10) * (drive.times_s - drive.times_s.mean()))
            )
        return _sample_vehicles(np.stack(tracks, axis=1), rng)


def shift_laterally(xy_yaw: Floats, lateral_m: Floats) -> Floats:
    """Move (N, 3) poses to their left by the (N,) ``lateral_m``."""
    return xy_yaw + lateral_m[:, None] * np.column_stack((-np.sin(xy_yaw[:, 2]), np.cos(xy_yaw[:, 2]), 0 * lateral_m))


def _sample_colours(count: int, rng: np.random.Generator) -> Floats:
    greys = rng.uniform(0.08, 0.92, (count, 1))
    hues = rng.uniform(0.05, 0.75, (count, 3))
    return np.where(rng.random((count, 1)) < 0.55, greys, hues)


def _sample_vehicles(xy_yaw: Floats, rng: np.random.Generator) -> Records:
    count = xy_yaw.shape[1]
    kinds = rng.choice(len(_VEHICLE_TEXTURES), count, p=_VEHICLE_PROBABILITIES)
    boxes = build_boxes(
        xy_yaw, _VEHICLE_SIZES_M[kinds] * rng.uniform(0.93, 1.07, (count, 3)), _sample_colours(count, rng), BODY
    )
    boxes["texture"] = _VEHICLE_TEXTURES[kinds]
    return boxes


def select_disjoint(boxes: Records) -> Bools:
    """Return a (K,) mask that greedily drops each of (F, K) boxes that touches an earlier retained one in any frame."""
    touches = np.zeros((boxes.shape[1],) * 2, dtype=bool)
    for shapes in compute_box_footprints(boxes):
        touches[tuple(shapely.STRtree(shapes).query(shapes, "intersects"))] = True
    keep_mask = np.zeros(len(touches), dtype=bool)
    for index, row in enumerate(touches):
        keep_mask[index] = not (row & keep_mask).any()
    return keep_mask
