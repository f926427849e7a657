"""The ``paper`` preset: the four corruptions of MapMergeLLM (arXiv 2610.02513, section 3.2).

The paper specifies no parameter values, so the probabilities and ranges here are this project's.
"""

from collections.abc import Callable, Sequence

import numpy as np

from laneweave.geometry.polyline import (
    compute_arc_lengths_m,
    interpolate_polyline,
    resample_by_count,
    resample_by_spacing,
)
from laneweave.model import Lines, MapElement, Window
from laneweave.model.arrays import Floats, Ints
from laneweave.simulation.detector.config import MAX_HEIGHT_DIFFERENCE_M

WINDOW = Window(-30.0, 30.0, -15.0, 15.0)
CROP_SPACING_M = 15.0
POINTS_PER_LINE = 20


def duplicate_line(points_m: Floats, rng: np.random.Generator) -> list[Floats]:
    """Return the line and a copy with another point density and slight noise on some points (equation 4)."""
    copy_m = resample_by_count(points_m, max(2, round(len(points_m) * rng.uniform(0.5, 1.5))))
    return [points_m, _perturb_points(copy_m, rng.uniform(0.3, 0.7), rng.uniform(0.05, 0.2), rng)]


def fragment_line(points_m: Floats, rng: np.random.Generator) -> list[Floats]:
    """Cut the line near one end, and return the long part or both parts (equation 5)."""
    length_m = compute_arc_lengths_m(points_m)[-1]
    direction = 1 if rng.random() < 0.5 else -1
    cut_m = length_m * rng.uniform(0.05, 0.3)
    spans_m = [(cut_m, length_m)] if rng.random() < 0.5 else [(0.0, cut_m), (cut_m, length_m)]
    parts_m = []
    for start_m, stop_m in spans_m:
        stations_m = np.linspace(start_m, stop_m, max(2, round(len(points_m) * (stop_m - start_m) / length_m)))
        parts_m.append(interpolate_polyline(points_m[::direction], stations_m)[::direction])
    return parts_m


def jitter_line(points_m: Floats, rng: np.random.Generator) -> list[Floats]:
    """Add independent Gaussian noise to a random subset of the points (equation 6)."""
    return [_perturb_points(points_m, rng.uniform(0.1, 0.5), rng.uniform(0.05, 0.4), rng)]


def bend_line(points_m: Floats, rng: np.random.Generator) -> list[Floats]:
    """Displace the middle of the line laterally by an integer number of sine half waves (equation 7)."""
    arc_m = compute_arc_lengths_m(points_m)
    half_wave_count = rng.integers(1, 4)
    span_m = arc_m[-1] * rng.uniform(0.3, 0.9)
    amplitude_m = min(rng.uniform(0.2, 1.0), span_m / half_wave_count / 4) * (1 if rng.random() < 0.5 else -1)
    fractions = (arc_m - (arc_m[-1] - span_m) / 2) / span_m
    is_in_span = (fractions > 0) & (fractions < 1)
    lateral_m = np.where(is_in_span, amplitude_m * np.sin(np.pi * half_wave_count * fractions), 0.0)
    normals = np.gradient(points_m[:, :2], axis=0) @ [[0, 1], [-1, 0]]
    bent_m = points_m.copy()
    bent_m[:, :2] += normals * (lateral_m / np.maximum(np.hypot(*normals.T), 1e-9))[:, None]
    return [bent_m]


def _perturb_points(points_m: Floats, probability: float, sigma_m: float, rng: np.random.Generator) -> Floats:
    perturbed_m = points_m.copy()
    perturbed_m[:, :2] += rng.normal(0, sigma_m, (len(points_m), 2)) * (rng.random((len(points_m), 1)) < probability)
    return perturbed_m


CORRUPTIONS: tuple[tuple[Callable[[Floats, np.random.Generator], list[Floats]], float], ...] = (
    (duplicate_line, 0.2),
    (fragment_line, 0.4),
    (jitter_line, 0.5),
    (bend_line, 0.3),
)
"""In order of application, each with the probability that it is applied to a line."""


def corrupt_crops(
    crops: Sequence[Sequence[MapElement]], site_from_ego: Floats, rng: np.random.Generator
) -> tuple[Lines, Ints]:
    """Corrupt one ground-truth crop per (4, 4) pose. Return the ego-frame lines and their source elements' ids."""
    lines_m: list[Floats] = []
    frame_ids: list[int] = []
    sources: list[MapElement] = []
    for frame_id, (crop, pose) in enumerate(zip(crops, site_from_ego, strict=True)):
        for element in crop:
            parts_m = [resample_by_count(part, POINTS_PER_LINE) for part in _clip_to_ego_level(element.points, pose)]
            for corrupt_line, probability in CORRUPTIONS:
                parts_m = [
                    result_m
                    for part_m in parts_m
                    for result_m in (corrupt_line(part_m, rng) if rng.random() < probability else [part_m])
                ]
            lines_m += parts_m
            frame_ids += [frame_id] * len(parts_m)
            sources += [element] * len(parts_m)
    dimension = max((element.points.shape[1] for element in sources), default=2)
    lines = Lines.build(
        np.vstack([np.empty((0, 3)), *lines_m])[:, :dimension].round(3),
        [len(line_m) for line_m in lines_m],
        frame_ids,
        [element.category for element in sources],
    )
    return lines, np.array([element.id for element in sources], np.int64)


def _clip_to_ego_level(points_m: Floats, site_from_ego: Floats) -> list[Floats]:
    """Return the parts of a site-frame line that are on the vehicle's road level, as (N, 3) ego-frame points."""
    dimension = points_m.shape[1]
    ego_m = (points_m - site_from_ego[:dimension, 3]) @ site_from_ego[:dimension, :3]
    if dimension == 2 or np.abs(ego_m[:, 2]).max() <= MAX_HEIGHT_DIFFERENCE_M:
        return [ego_m]
    ego_m = resample_by_spacing(ego_m, 0.5)
    parts_m = np.split(ego_m, np.flatnonzero(np.diff(np.abs(ego_m[:, 2]) <= MAX_HEIGHT_DIFFERENCE_M)) + 1)
    return [part_m for part_m in parts_m if len(part_m) > 4 and abs(part_m[0, 2]) <= MAX_HEIGHT_DIFFERENCE_M]
