"""Vehicle motion: a random route along a world's lanes, a speed profile along the route, and the resulting poses."""

import math
from dataclasses import dataclass
from numbers import Real
from weakref import WeakKeyDictionary

import numpy as np
from scipy.spatial import KDTree

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline, pad_to_3d, resample_by_spacing
from laneweave.geometry.smoothing import smooth_gaussian
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Lane, Map, World
from laneweave.model.arrays import Bools, Floats
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError

MAX_DURATION_S = 86_400.0
MAX_FRAMES = 1_000_000

_STEP_M = 1.0
_TIME_STEP_S = 0.1
# A lane with this much drivable distance beyond its start is not considered a dead end.
_HORIZON_M = 1000.0
_MEAN_LANE_CHANGE_INTERVAL_M = 250.0
_HALF_LANE_WIDTH_M = 1.8
# The widest junction that a vehicle crosses on a map without lanes.
_MAX_GAP_M = 45.0


def drive_route(world: World, rng: np.random.Generator, *, duration_s: float, rate_hz: float) -> Floats:
    """Simulate one vehicle's motion from a random start.

    It follows the world's lanes, or drives parallel to the map's lines if there are none. It avoids dead ends where
    possible, and otherwise stops at one.

    Returns:
        (F, 4, 4) ``site_from_ego`` at intervals of ``1 / rate_hz``, where F is ``duration_s * rate_hz`` rounded, and at
        least 1. On 3D lanes the poses include height and pitch.
    """
    for name, value in (("duration_s", duration_s), ("rate_hz", rate_hz)):
        if not isinstance(value, Real) or not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive finite number, got {value!r}")
    if duration_s > MAX_DURATION_S or duration_s * rate_hz > MAX_FRAMES:
        raise InputError(
            f"a drive is limited to {MAX_DURATION_S:.0f} s and {MAX_FRAMES} frames, got duration_s={duration_s:g} and "
            f"rate_hz={rate_hz:g}: simulate several drives"
        )
    if world not in _LANE_GRAPHS:
        _LANE_GRAPHS[world] = _LaneGraph(world)
    cruise_m_s = rng.triangular(2.0, 5.5, 14.0)
    path_m, in_junction = _sample_path(_LANE_GRAPHS[world], rng, 1.2 * cruise_m_s * duration_s + 40.0)
    path_m = add_lateral_wander(path_m, rng)
    times_s = np.arange(max(1, round(duration_s * rate_hz))) / rate_hz
    return _build_poses(path_m, _sample_stations_m(path_m, in_junction, cruise_m_s, times_s, rng))


class _LaneGraph:
    """A world's lanes, with the derived quantities that routing needs."""

    def __init__(self, world: World) -> None:
        self.lanes = world.lanes or _infer_lanes(world.truth)
        for index, lane in enumerate(self.lanes):
            if not np.isfinite(lane.centerline_m).all() or len(lane.centerline_m) == 0:
                raise InputError(f"lane {index}: centerline_m must be non-empty and finite")
            for other in (*lane.successors, *lane.neighbours):
                if not 0 <= other < len(self.lanes):
                    raise InputError(
                        f"lane {index}: successors and neighbours must be from 0 to {len(self.lanes) - 1}, got {other}"
                    )
        self._lengths_m = np.array([compute_arc_lengths_m(lane.centerline_m)[-1] for lane in self.lanes])
        if not self._lengths_m.any():
            raise InputError("world is not drivable: every lane has a length of 0")
        self.drivable_m = self._compute_drivable_distances_m()
        # Few drives start on a lane without a predecessor, such as at the map's edge.
        self._start_weights = np.full(len(self.lanes), 0.25)
        self._start_weights[[other for lane in self.lanes for other in lane.successors]] = 1.0
        self._centerlines_m: dict[int, Floats] = {}

    def _compute_drivable_distances_m(self) -> Floats:
        """Return the longest drivable distance from each lane's start, up to ``_HORIZON_M``, by value iteration."""
        edges = [(index, other) for index, lane in enumerate(self.lanes) for other in lane.successors]
        sources, targets = np.array(edges, dtype=np.int64).reshape(-1, 2).T
        drivable_m = np.zeros(len(self.lanes))
        for _ in range(500):
            onward_m = np.zeros(len(self.lanes))
            np.maximum.at(onward_m, sources, drivable_m[targets])
            updated_m = np.minimum(self._lengths_m + onward_m, _HORIZON_M)
            if np.array_equal(updated_m, drivable_m):
                break
            drivable_m = updated_m
        return drivable_m

    def get_centerline_m(self, lane: int) -> Floats:
        """Return the lane's (N, 3) points, ``_STEP_M`` apart."""
        if lane not in self._centerlines_m:
            self._centerlines_m[lane] = pad_to_3d(resample_by_spacing(self.lanes[lane].centerline_m, _STEP_M))
        return self._centerlines_m[lane]

    def sample_start(self, rng: np.random.Generator, length_m: float) -> tuple[int, int]:
        """Return a lane and a point index from which ``length_m``, or most of the longest route, is drivable."""
        required_m = min(length_m, 0.6 * self.drivable_m.max())
        eligible_m = np.where(
            self.drivable_m >= _HORIZON_M, self._lengths_m, np.clip(self.drivable_m - required_m, 0, self._lengths_m)
        )
        weights = eligible_m * self._start_weights
        lane = int(rng.choice(len(weights), p=weights / weights.sum()))
        return lane, min(int(rng.uniform(0, eligible_m[lane]) / _STEP_M), len(self.get_centerline_m(lane)) - 2)

    def sample_successor(self, lane: int, rng: np.random.Generator, remaining_m: float) -> int | None:
        """Return the next lane, preferring straight ones and avoiding dead ends, or ``None`` if there is none."""
        successors = self.lanes[lane].successors
        if len(successors) < 2:
            return successors[0] if successors else None
        drivable_m = self.drivable_m[list(successors)]
        heading = _compute_direction(self.get_centerline_m(lane)[-2:])
        cosines = [_compute_direction(self.get_centerline_m(other)[-2:]) @ heading for other in successors]
        weights = (1 + 8 * np.maximum(cosines, 0) ** 4) * (drivable_m >= min(remaining_m + 60.0, drivable_m.max()))
        return successors[int(np.searchsorted(weights.cumsum(), rng.random() * weights.sum(), side="right"))]


_LANE_GRAPHS: WeakKeyDictionary[World, _LaneGraph] = WeakKeyDictionary()


def _compute_direction(points_m: Floats) -> Floats:
    """Return the 2D unit vector from the first point to the last."""
    step_m = points_m[-1, :2] - points_m[0, :2]
    return step_m / (math.hypot(*step_m) + 1e-9)


@dataclass(frozen=True)
class _LaneChange:
    """A move from point ``exit_index`` of the current lane to point ``entry_index`` of ``target_lane``."""

    exit_index: int
    target_lane: int
    entry_index: int


def _sample_lane_change(
    graph: _LaneGraph, lane: int, start_index: int, rng: np.random.Generator, remaining_m: float
) -> _LaneChange | None:
    """Return a change to a parallel neighbor of ``lane`` after ``start_index``, or ``None`` to stay in the lane."""
    points_m = graph.get_centerline_m(lane)
    neighbors = graph.lanes[lane].neighbours
    point_count = len(points_m) - start_index
    if not neighbors or point_count < 12 or rng.random() > point_count * _STEP_M / _MEAN_LANE_CHANGE_INTERVAL_M:
        return None
    target_lane = neighbors[rng.integers(len(neighbors))]
    exit_index = int(rng.integers(start_index + 5, len(points_m) - 5))
    target_m = graph.get_centerline_m(target_lane)
    distances_m = np.linalg.norm(target_m - points_m[exit_index], axis=1)
    entry_index = min(int(distances_m.argmin()), len(target_m) - 2)
    target_heading = _compute_direction(target_m[entry_index : entry_index + 2])
    cosine = target_heading @ _compute_direction(points_m[exit_index : exit_index + 2])
    is_parallel = distances_m[entry_index] < 6 and cosine > 0.9
    is_long_enough = graph.drivable_m[target_lane] >= min(remaining_m, graph.drivable_m[lane] - 5)
    return _LaneChange(exit_index, target_lane, entry_index) if is_parallel and is_long_enough else None


def _sample_path(graph: _LaneGraph, rng: np.random.Generator, length_m: float) -> tuple[Floats, Bools]:
    """Return the (N, 3) points of a random walk of ``length_m`` or up to a dead end, and which are in a junction."""
    lane, start_index = graph.sample_start(rng, length_m)
    segments_m = []
    in_junction = []
    lateral_jumps = []
    point_count = 0
    change = None
    while True:
        points_m = graph.get_centerline_m(lane)
        remaining_m = length_m - point_count * _STEP_M
        change = None if change else _sample_lane_change(graph, lane, start_index, rng, remaining_m)
        is_last_lane = remaining_m < len(points_m) - start_index
        successor = None if change or is_last_lane else graph.sample_successor(lane, rng, remaining_m)
        stop_index = change.exit_index if change else None if successor is None else -1
        segments_m.append(points_m[start_index:stop_index])
        in_junction.append(np.full(len(segments_m[-1]), graph.lanes[lane].in_junction))
        point_count += len(segments_m[-1])
        if change:
            lane = change.target_lane
            start_index = change.entry_index
            jump_m = graph.get_centerline_m(lane)[start_index] - points_m[change.exit_index]
            lateral_jumps.append((point_count, jump_m))
        elif successor is None:
            break
        else:
            lane = successor
            start_index = 0
    path_m = np.concatenate(segments_m)
    for jump_index, jump_m in lateral_jumps:
        # Replace the step between the lanes with a sinusoidal transition centered on it.
        radius = int(rng.uniform(10, 22) / _STEP_M)
        indices = np.arange(max(jump_index - radius, 0), min(jump_index + radius, point_count))
        transition = 0.5 + 0.5 * np.sin(np.pi / 2 * (indices - jump_index) / radius)
        path_m[indices] += (transition - (indices >= jump_index))[:, None] * jump_m
    resampled_m = resample_by_spacing(path_m, _STEP_M)
    nearest = np.searchsorted(compute_arc_lengths_m(path_m), compute_arc_lengths_m(resampled_m))
    return resampled_m, np.concatenate(in_junction)[nearest.clip(max=point_count - 1)]


def _sample_smooth_noise(point_count: int, wavelength_m: float, rng: np.random.Generator) -> Floats:
    """Return the mean of three random sinusoids, from -1 to 1, at each point of a path."""
    phase_steps_rad = 2 * np.pi * _STEP_M / (wavelength_m * rng.uniform(0.6, 2.0, 3))
    return np.sin(np.arange(point_count)[:, None] * phase_steps_rad + rng.uniform(0, 2 * np.pi, 3)).mean(axis=1)


def _shift_right(points_m: Floats, offset_m: float | Floats) -> Floats:
    steps_m = np.gradient(points_m[:, :2], axis=0)
    scale = offset_m / (np.hypot(*steps_m.T) + 1e-9)
    shifted_m = points_m.copy()
    shifted_m[:, 0] += steps_m[:, 1] * scale
    shifted_m[:, 1] -= steps_m[:, 0] * scale
    return shifted_m


def add_lateral_wander(path_m: Floats, rng: np.random.Generator) -> Floats:
    """Smooth a path of points 1 m apart, and add a slowly varying lateral offset of up to 0.5 m."""
    wander_m = rng.uniform(-0.15, 0.15) + rng.uniform(0.1, 0.35) * _sample_smooth_noise(len(path_m), 70.0, rng)
    return _shift_right(smooth_gaussian(path_m, 1.8 / _STEP_M), wander_m)


def _compute_headings_rad(path_m: Floats) -> Floats:
    steps_m = np.gradient(path_m, axis=0)
    return np.unwrap(np.arctan2(steps_m[:, 1], steps_m[:, 0]))


def _sample_stop_durations_s(in_junction: Bools, rng: np.random.Generator) -> Floats:
    """Return how long the vehicle stops at each point. Most stops are before junctions."""
    durations_s = np.zeros(len(in_junction))
    entries = np.flatnonzero(in_junction[1:] & ~in_junction[:-1])
    entries = entries[rng.random(len(entries)) < 0.3]
    queue_lengths = ((3.0 + rng.exponential(5.0, len(entries))) / _STEP_M).astype(int)
    random_stops = np.flatnonzero(rng.random(len(durations_s)) < _STEP_M / 900.0)
    initial_stops = np.zeros(int(rng.random() < 0.1), dtype=int)
    stops = np.concatenate((np.maximum(entries - queue_lengths, 0), random_stops, initial_stops))
    durations_s[stops] = np.minimum(rng.lognormal(1.5, 1.0, len(stops)), 90.0)
    return durations_s


def _sample_stations_m(
    path_m: Floats, in_junction: Bools, cruise_m_s: float, times_s: Floats, rng: np.random.Generator
) -> Floats:
    """Return the distance along the path at each time, from a forward-backward pass over the speed limits."""
    arc_m = compute_arc_lengths_m(path_m)
    stop_durations_s = _sample_stop_durations_s(in_junction, rng)
    curvatures = np.abs(np.gradient(_compute_headings_rad(path_m))) / _STEP_M
    target_speeds_m_s = cruise_m_s * (1 + 0.2 * _sample_smooth_noise(len(path_m), 150.0, rng))
    max_lateral_m_s2 = rng.uniform(1.2, 2.5)
    squared_speeds = np.minimum(target_speeds_m_s**2, max_lateral_m_s2 / (curvatures + 1e-6))
    squared_speeds[stop_durations_s > 0] = squared_speeds[-1] = 0.0
    # At constant acceleration the squared speed is linear in distance, so each limit is a running minimum.
    acceleration_ramp = 2 * rng.uniform(0.8, 2.0) * arc_m
    braking_ramp = 2 * rng.uniform(1.0, 2.5) * arc_m
    squared_speeds = np.minimum.accumulate(squared_speeds - acceleration_ramp) + acceleration_ramp
    squared_speeds = np.minimum.accumulate((squared_speeds + braking_ramp)[::-1])[::-1] - braking_ramp
    speeds_m_s = np.sqrt(np.maximum(squared_speeds, 0.0))
    step_durations_s = np.diff(arc_m) / np.maximum((speeds_m_s[1:] + speeds_m_s[:-1]) / 2, 0.3)
    departures_s = np.concatenate(([0.0], step_durations_s.cumsum())) + stop_durations_s.cumsum()
    events_s = np.column_stack((departures_s - stop_durations_s, departures_s)).ravel()
    time_grid_s = np.arange(0.0, times_s[-1] + 3.0, _TIME_STEP_S)
    stations_m = smooth_gaussian(np.interp(time_grid_s, events_s, arc_m.repeat(2)), 0.5 / _TIME_STEP_S)
    return np.interp(times_s, time_grid_s, stations_m)


def _build_poses(path_m: Floats, stations_m: Floats) -> Floats:
    """Return ``site_from_ego`` tangent to the (N, 3) path at each station."""
    arc_m = compute_arc_lengths_m(path_m)
    x_m, y_m, z_m = interpolate_polyline(path_m, stations_m).T
    site_from_level = build_planar_poses(x_m, y_m, np.interp(stations_m, arc_m, _compute_headings_rad(path_m)), z_m)
    slopes_rad = np.interp(stations_m, arc_m, np.arctan2(np.gradient(path_m[:, 2]), np.gradient(arc_m)))
    level_from_ego = np.tile(np.eye(4), (len(stations_m), 1, 1))
    level_from_ego[:, 0, 0] = level_from_ego[:, 2, 2] = np.cos(slopes_rad)
    level_from_ego[:, 2, 0] = np.sin(slopes_rad)
    level_from_ego[:, 0, 2] = -np.sin(slopes_rad)
    return site_from_level @ level_from_ego


def _infer_lanes(truth: Map) -> list[Lane]:
    """Return lanes for a map that has none: on both sides of each divider, and on the road side of each boundary."""
    lines = [line for line in truth.elements if np.isfinite(line.points).all() and line.length_m > 0]
    if not lines:
        raise InputError("world is not drivable: it has no lanes and no lines")
    dividers_m = [resample_by_spacing(line.points[:, :2], 2.0) for line in lines if line.category == DIVIDER]
    divider_tree = KDTree(np.concatenate(dividers_m)) if dividers_m else None
    paths_m = []
    for line in lines:
        for run_m in _split_at_sharp_turns(line.points) if line.category != CROSSING else ():
            sides_m = [_shift_right(run_m, _HALF_LANE_WIDTH_M), _shift_right(run_m[::-1], _HALF_LANE_WIDTH_M)]
            if line.category == BOUNDARY:
                # Most maps have the road on a boundary's right. Nearby dividers on its left override that.
                right_m, left_m = (
                    np.median(divider_tree.query(side_m[:, :2])[0]) if divider_tree else 0.0 for side_m in sides_m
                )
                sides_m = [sides_m[int(left_m < min(right_m - 2.0, 5.0))]]
            # The map has no driving directions, so both are allowed.
            paths_m += sides_m + [side_m[::-1] for side_m in sides_m]
    if not paths_m:
        longest_m = max(lines, key=lambda line: line.length_m).points
        paths_m = [_shift_right(resample_by_spacing(longest_m, _STEP_M), _HALF_LANE_WIDTH_M)]
    return _connect_paths([pad_to_3d(path_m) for path_m in paths_m])


def _split_at_sharp_turns(points_m: Floats) -> list[Floats]:
    """Split a line where it turns too sharply for a vehicle, and drop the short parts."""
    resampled_m = resample_by_spacing(points_m, 2.0)
    split_indices = np.flatnonzero(np.abs(np.gradient(_compute_headings_rad(resampled_m))) > 0.15)
    return [run_m[1:] for run_m in np.split(resampled_m, split_indices) if len(run_m) > 5]


def _connect_paths(paths_m: list[Floats]) -> list[Lane]:
    """Return one lane per path, followed by junction lanes across the gaps to the paths that continue it."""
    start_tree = KDTree([path_m[0, :2] for path_m in paths_m])
    lanes: list[Lane] = []
    connectors: list[Lane] = []
    for path_m in paths_m:
        successors = []
        for other in sorted(start_tree.query_ball_point(path_m[-1, :2], _MAX_GAP_M)):
            if _is_continuation(path_m, paths_m[other]):
                successors.append(len(paths_m) + len(connectors))
                connectors.append(Lane(np.array([path_m[-1], paths_m[other][0]]), (other,), in_junction=True))
        lanes.append(Lane(path_m, tuple(successors)))
    return lanes + connectors


def _is_continuation(path_m: Floats, next_path_m: Floats) -> bool:
    """Whether one shallow curve, without a lane change, could join the end of a path to the start of the next."""
    exit_direction = _compute_direction(path_m[-2:])
    entry_direction = _compute_direction(next_path_m[:2])
    dx_m, dy_m, dz_m = next_path_m[0] - path_m[-1]
    x, y = (exit_direction + entry_direction) / 2
    longitudinal_m = dx_m * x + dy_m * y
    lateral_m = dy_m * x - dx_m * y
    is_collinear = abs(lateral_m) < min(_HALF_LANE_WIDTH_M, 0.25 * longitudinal_m)
    return bool(exit_direction @ entry_direction > 0.9 and is_collinear and abs(dz_m) < 2.5)
