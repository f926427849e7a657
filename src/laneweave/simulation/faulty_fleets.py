"""Fleets on one route with a faulty minority, for tests and benchmarks of the merge's robustness."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laneweave.geometry.polyline import find_true_runs, resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Drive, Element, Map
from laneweave.simulation.detector.config import Detector
from laneweave.simulation.faults import CONVENTION_FAULTS, delay_detections
from laneweave.simulation.fleet import observe_routes, simulate
from laneweave.simulation.town import generate_town

FIRST_DAY_NS = 1_700_000_000 * 10**9
GROUND_HEIGHT_M = 20.0
ACCURATE_DETECTOR = Detector(
    ground_error_m=0.03,
    line_error_m=0.05,
    view_error_m=0.08,
    end_error_m=0.3,
    edge_pull=0,
    swing_m=0.1,
    crossing_error_m=0.1,
    rounding_m=0.2,
    flicker=0.05,
    slips_per_km=0,
    phantoms_per_km=0,
    confusion=0,
    occluders=0,
    salience_spread=0,
    confidence=6,
    bridging=-8,
    duplicate_loss=20,
    occlusion_cut=0,
    unevenness=0,
    reports_attributes=False,
)
"""It leaves few lines near a threshold, where any further drive could tip them."""


class RouteFleet(NamedTuple):
    """Passes along one route, a day apart."""

    good_drives: list[Drive]
    extra_drives: list[Drive]
    """Newer than ``good_drives``, and as good until a fault is applied."""
    truth: Map


def simulate_route_fleet(
    seed: int, *, good_count: int = 6, extra_count: int = 3, duration_s: float = 15.0
) -> RouteFleet:
    """Drive one route of a generated town with ``ACCURATE_DETECTOR``. With an odd ``seed``, the poses have heights."""
    town = generate_town(seed)
    routes = simulate(town, drives=1, seed=seed, detector=ACCURATE_DETECTOR, duration_s=duration_s).routes
    rng = np.random.default_rng(seed)
    simulation = observe_routes(town, list(routes) * (good_count + extra_count), ACCURATE_DETECTOR, rng)
    drives = [
        shift_timestamps(translate_poses(drive, (0, 0, seed % 2 * GROUND_HEIGHT_M)), FIRST_DAY_NS)
        for drive in simulation.drives
    ]
    return RouteFleet(drives[:good_count], drives[good_count:], simulation.truth)


def shift_timestamps(drive: Drive, shift_ns: int) -> Drive:
    """Return the dated ``drive`` as if it had been recorded ``shift_ns`` later."""
    assert drive.timestamps_ns is not None
    return replace(drive, timestamps_ns=drive.timestamps_ns + shift_ns)


def translate_poses(drive: Drive, translation_m: ArrayLike) -> Drive:
    """Return ``drive`` with a (3,) or (F, 3) error added to its positions."""
    site_from_ego = drive.site_from_ego.copy()
    site_from_ego[:, :3, 3] += np.asarray(translation_m)
    return replace(drive, site_from_ego=site_from_ego)


def _keep_categories(categories: Sequence[str], drive: Drive) -> Drive:
    keep_mask = np.isin(drive.lines.categories, categories)[drive.lines.category_ids]
    return replace(drive, lines=drive.lines.take(np.flatnonzero(keep_mask)))


def _clear_frames(drive: Drive) -> Drive:
    """Remove the detections of all frames but the first four."""
    return replace(drive, lines=drive.lines.take(np.flatnonzero(drive.lines.frame_ids < 4)))


def _add_pose_jumps(drive: Drive) -> Drive:
    is_jump = np.arange(len(drive)) % 9 == 4
    return translate_poses(drive, is_jump[:, None] * (25, -18, 0))


def _clip_detections(min_m: tuple[float, float], max_m: tuple[float, float], drive: Drive) -> Drive:
    """Clip lines to a box in the ego frame, and drop the crossings that it would cut."""

    def clip_element(element: Element) -> Iterator[Element]:
        is_crossing = element.category == CROSSING
        points_m = element.points if is_crossing else resample_by_spacing(element.points, 1.0)
        is_inside = ((points_m[:, :2] > min_m) & (points_m[:, :2] < max_m)).all(axis=1)
        for run in find_true_runs(is_inside, len(points_m) if is_crossing else 3):
            yield replace(element, points=points_m[run])

    frames = [
        replace(frame, elements=[part for element in frame.elements for part in clip_element(element)])
        for frame in drive.frames()
    ]
    return Drive.from_frames(frames, name=drive.name, site=drive.site)


FLEET_FAULTS: dict[str, Callable[[Drive], Drive]] = {
    "3.5 m off": partial(translate_poses, translation_m=(-2.5, 2.5, 0)),
    "10 m off": partial(translate_poses, translation_m=(6, 8, 0)),
    "30 m off": partial(translate_poses, translation_m=(24, -18, 0)),
    "altitude error": partial(translate_poses, translation_m=(0, 0, 8)),
    "dividers only": partial(_keep_categories, [DIVIDER]),
    "no crossings": partial(_keep_categories, [DIVIDER, BOUNDARY]),
    "failed frames": _clear_frames,
    "pose jumps": _add_pose_jumps,
    "time offset": partial(delay_detections, frame_count=1),
    "short window": partial(_clip_detections, (-12, -6), (12, 6)),
    "front only": partial(_clip_detections, (2, -15), (30, 15)),
    **{
        name: CONVENTION_FAULTS[name]
        for name in ("y is flipped", "x and y are swapped", "yaw is negated", "poses are inverse")
    },
}
"""Functions that return a faulty copy of a drive. All faulty drives share the error, and so confirm each other."""
