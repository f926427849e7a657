"""Simulated scenes for `update.py`: a prior map, and drives over its road after road works."""

import gzip
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

import laneweave as lw
from laneweave.fleet.prior.alignment import select_nearby_elements
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model import World
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.detector.config import sample_detector
from laneweave.simulation.fleet import Route, observe_routes
from laneweave.simulation.road_changes import ChangeDistribution, sample_road_changes
from laneweave.simulation.traffic import drive_route

POSE_RATE_HZ = 4.0
TRAINING_MAPS = (None, "tartu.osm.gz", None, None, None, "tartu.osm.gz", "tartu.osm.gz")
"""Seeds cycle through these. ``None`` is a generated town. Tartu is the only real map that shipped weights may use."""
TRAINING_CHANGES = ChangeDistribution(
    kinds=("removed", "removed", "moved"),
    max_route_distance_m=13.0,
    length_range_m=(8, 120),
    divider_shift_range_m=(0.7, 2.2),
    boundary_shift_range_m=(0.8, 2.3),
    min_line_separation_m=2.0,
)
"""Wider than the measured changes, so that the network does not learn their limits."""


class Scene(NamedTuple):
    """The elements before and after road works, the drives after them, and their merge."""

    old_elements: list
    new_elements: list
    drives: tuple
    merged: lw.Map


def decompress_map(path, directory):
    if path.suffix != ".gz":
        return path
    (directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return directory / path.stem


def build_world(map_):
    """Return the world of the lines of ``map_`` that the simulated detector knows."""
    lines = [element for element in map_.elements if element.category in KNOWN_CATEGORIES]
    return World(lw.Map(lines, map_.site), map_.lanes)


@cache
def read_world(path):
    with TemporaryDirectory() as directory:
        return build_world(lw.read_map(decompress_map(path, Path(directory))))


def get_positions_m(route):
    return route.site_from_ego[:, :2, 3]


def measure_route_m(route):
    return compute_arc_lengths_m(get_positions_m(route))[-1]


def sample_route(world, rng, duration_s, rate_hz):
    poses = drive_route(world, rng, duration_s=duration_s, rate_hz=rate_hz)
    return Route(poses, np.arange(len(poses)) / rate_hz)


def sample_longest_route(world, rng, duration_s, rate_hz):
    """Return the longest of five routes, since many end early in a small map."""
    return max((sample_route(world, rng, duration_s, rate_hz) for _ in range(5)), key=measure_route_m)


def sample_training_routes(world, rng):
    """Return several passes of one route, and up to two other routes that meet it, at one frame rate."""
    route = sample_longest_route(world, rng, 60, POSE_RATE_HZ)
    tree = KDTree(get_positions_m(route))
    others = (sample_route(world, rng, 25, POSE_RATE_HZ) for _ in range(8))
    others = [other for other in others if (tree.query(get_positions_m(other))[0] < 10).mean() > 0.4]
    routes = [route] * rng.choice((3, 3, 3, 4, 4, 4, 5, 6, 8)) + others[:2]
    stride = rng.choice((1, 2, 4, 6), p=(0.05, 0.75, 0.12, 0.08))
    frames = [slice(rng.integers(min(stride, len(route.times_s))), None, stride) for route in routes]
    return [Route(route.site_from_ego[rows], route.times_s[rows]) for route, rows in zip(routes, frames, strict=True)]


def sample_training_detector(rng):
    """Return a random detector, the default one, or the default one with more of the errors that mimic a change."""
    detectors = (sample_detector(rng), lw.Detector(), replace(lw.Detector(), slips_per_km=24, phantoms_per_km=24))
    return detectors[rng.choice(3, p=(0.4, 0.3, 0.3))]


def simulate_training_scene(data_directory, seed):
    rng = np.random.default_rng(seed)
    name = TRAINING_MAPS[seed % len(TRAINING_MAPS)]
    world = read_world(data_directory / "lanelet2" / name) if name else lw.generate_town(seed)
    routes = sample_training_routes(world, rng)
    routes_m = list(map(get_positions_m, routes))
    elements = select_nearby_elements(world.truth.elements, np.vstack(routes_m), 60)
    road = sample_road_changes(elements, routes_m, rng, TRAINING_CHANGES._replace(taper_m=rng.uniform(1, 10)))
    pose_error_m = rng.choice((0, 0.15), p=(0.8, 0.2))  # What remains after alignment.
    new_world = World(lw.Map(road.new_elements, "simulated"))
    drives = observe_routes(new_world, routes, sample_training_detector(rng), rng, pose_error_m=pose_error_m).drives
    return Scene(road.old_elements, road.new_elements, drives, lw.merge(drives, align=False))


def load_or_compute(path, compute_value):
    """Return the value that an earlier run pickled to ``path``, or else compute it and pickle it there."""
    if not path.exists():
        path.write_bytes(pickle.dumps(compute_value()))
    return pickle.loads(path.read_bytes())
