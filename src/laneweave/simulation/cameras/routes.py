"""A neighbourhood of a town, and the drives through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from laneweave.geometry.polyline import (
    compute_arc_lengths_m,
    interpolate_polyline,
    resample_by_count,
    resample_by_spacing,
)
from laneweave.model import Lane, World
from laneweave.model.arrays import Floats
from laneweave.simulation.cameras.config import RenderConfig
from laneweave.simulation.town import generate_town
from laneweave.simulation.traffic import add_lateral_wander

SPACING_M = (7.0, 10.0)
_TOWN_SIZE_M = 300.0
_PHASE_M = 8.0
_ROUTE_RADIUS_M = 18.0
# How far a pass's middle may move from the centre, to fit into a short dead end.
_MAX_SHIFT_M = 12.0
_TRAFFIC_M = 40.0
_STRAIGHT_WEIGHT = 4.0
_ROUTE_COUNT = 40
_JUNCTION_PROBABILITY = 0.75


@dataclass(frozen=True, eq=False)
class PlannedDrive:
    """One drive's F key frames."""

    xy_yaw: Floats
    """(F, 3) of x, y and yaw in the site's frame."""
    times_s: Floats
    route: Floats
    """(N, 3) of x, y and unwrapped yaw, about a metre apart."""
    along_m: Floats
    """(F,) arc lengths of the frames along the route."""


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """The area that all drives of a town share."""

    centre_m: Floats
    radius_m: float
    """No frame is further from the centre."""
    passes: tuple[PlannedDrive, ...]
    routes: tuple[Floats, ...]
    """For other traffic, each as ``PlannedDrive.route``."""


def generate_drivable_town(settings: RenderConfig, rng: np.random.Generator) -> tuple[World, Neighbourhood]:
    """Generate towns until one has routes that are long enough for the drives."""
    while True:
        world = generate_town(int(rng.integers(2**62)), size_m=_TOWN_SIZE_M, overpass=False)
        if area := plan_drives(world, rng, passes=settings.passes, frames=settings.frames):
            return world, area


def plan_drives(world: World, rng: np.random.Generator, *, passes: int, frames: int) -> Neighbourhood | None:
    """Pick a junction or a piece of road, and routes past it. Return ``None`` if too few are long enough."""
    half_m = (frames - 1) * SPACING_M[1] / 2 + _PHASE_M
    sampler = _RouteSampler(world.lanes)
    at_junction = rng.random() < _JUNCTION_PROBABILITY
    lanes = [index for index, lane in enumerate(world.lanes) if lane.in_junction == at_junction]
    if not lanes:
        return None
    centre_m = resample_by_count(world.lanes[int(rng.choice(lanes))].centerline_m, 3)[1]
    lines = [shapely.linestrings(lane.centerline_m) for lane in world.lanes]
    near = np.flatnonzero(shapely.dwithin(lines, shapely.points(centre_m), _ROUTE_RADIUS_M))
    routes = [sampler.sample_route(int(lane), half_m + _TRAFFIC_M, rng) for lane in rng.choice(near, _ROUTE_COUNT)]
    options = [
        (route, middle_m) for route in routes if (middle_m := _find_middle_m(route, centre_m, half_m)) is not None
    ]
    if len(options) < _ROUTE_COUNT // 4:
        return None
    ends_m = np.array(
        [
            interpolate_polyline(route, middle_m + np.array([-half_m, half_m]))[:, :2].ravel()
            for route, middle_m in options
        ]
    )
    drives = tuple(_sample_drive(*options[option], frames, rng) for option in _select_diverse_routes(ends_m, passes))
    return Neighbourhood(centre_m, half_m + _ROUTE_RADIUS_M + _MAX_SHIFT_M, drives, tuple(routes))


def sample_xy_yaw(line_m: Floats) -> Floats:
    """Return (N, 3) x, y and unwrapped heading for about every metre of a line."""
    points_m = resample_by_spacing(line_m, 1.0)
    steps_m = np.gradient(points_m, axis=0)
    return np.column_stack((points_m, np.unwrap(np.arctan2(steps_m[:, 1], steps_m[:, 0]))))


class _RouteSampler:
    """Random walks through a lane. ``drive_route`` avoids dead ends, so in a small town it only circles a block."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._lengths_m = np.array([compute_arc_lengths_m(lane.centerline_m)[-1] for lane in lanes])
        chords_m = np.array([math.dist(lane.centerline_m[0], lane.centerline_m[-1]) for lane in lanes])
        self._weights = np.where(chords_m > 0.98 * self._lengths_m, _STRAIGHT_WEIGHT, 1.0)
        self._successors = [list(lane.successors) for lane in lanes]
        self._predecessors = [list[int]() for _ in lanes]
        for index, lane in enumerate(lanes):
            for other in lane.successors:
                self._predecessors[other].append(index)

    def sample_route(self, lane: int, radius_m: float, rng: np.random.Generator) -> Floats:
        before, after = (
            self._walk_links(lane, links, radius_m, rng) for links in (self._predecessors, self._successors)
        )
        path_m = np.concatenate([self._lanes[index].centerline_m for index in (*before[::-1], lane, *after)])
        return sample_xy_yaw(add_lateral_wander(resample_by_spacing(path_m, 1.0), rng))

    def _walk_links(self, lane: int, links: list[list[int]], remaining_m: float, rng: np.random.Generator) -> list[int]:
        lanes = []
        while remaining_m > 0 and links[lane]:
            weights = self._weights[links[lane]].cumsum()
            lane = links[lane][np.searchsorted(weights, rng.random() * weights[-1])]
            lanes.append(lane)
            remaining_m -= self._lengths_m[lane]
        return lanes


def _find_middle_m(route: Floats, centre_m: Floats, half_m: float) -> float | None:
    """Return a distance along the route that is near the centre and leaves ``half_m`` to drive on either side."""
    along_m = compute_arc_lengths_m(route)
    nearest_m = along_m[np.hypot(*(route[:, :2] - centre_m).T).argmin()]
    middle_m = min(max(nearest_m, half_m), along_m[-1] - half_m)
    return float(middle_m) if along_m[-1] >= 2 * half_m and abs(middle_m - nearest_m) <= _MAX_SHIFT_M else None


def _select_diverse_routes(ends_m: Floats, count: int) -> list[int]:
    """Select ``count`` routes by farthest point sampling of their endpoints, and repeat once all are used."""
    distances_m = np.linalg.norm(ends_m[:, None] - ends_m, axis=2)
    selected = [0]
    while len(selected) < min(count, len(ends_m)):
        selected.append(int(distances_m[selected].min(axis=0).argmax()))
    return [selected[index % len(selected)] for index in range(count)]


def _sample_drive(route: Floats, middle_m: float, frames: int, rng: np.random.Generator) -> PlannedDrive:
    driven_m = rng.uniform(*SPACING_M, frames).cumsum()
    driven_m -= driven_m[0]
    along_m = middle_m + rng.uniform(-_PHASE_M, _PHASE_M) + driven_m - driven_m[-1] / 2
    return PlannedDrive(interpolate_polyline(route, along_m), driven_m / rng.uniform(6.0, 12.0), route, along_m)
