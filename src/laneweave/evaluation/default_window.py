"""The window that is scored if the caller names none. It is fixed, so that no detector can change its own truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from laneweave.association.visibility import estimate_window
from laneweave.geometry.clipping import MapClipper
from laneweave.geometry.footprints import compute_footprints
from laneweave.model import Drive, Lines, Map, MapElement, Window
from laneweave.model.arrays import Bools

DEFAULT_WINDOW = Window.parse("60x30")
_MAX_OVERSHOOT_M = 3.0
"""A detector with the default window places points this far outside it by error."""
_MAX_STRAY_FRACTION = 0.1
"""Of a drive's lines. Up to this many beyond the window are errors, and more mean a longer range."""
_MIN_RANGE_FRACTION = 0.5


def exceeds_default_window(drive: Drive) -> bool:
    """Return whether the drive's detector has a longer range than ``DEFAULT_WINDOW``."""
    is_distant = _find_distant_lines(drive.lines)
    return bool(is_distant.sum() > _MAX_STRAY_FRACTION * len(is_distant))


def _find_distant_lines(lines: Lines) -> Bools:
    """Return the (L,) mask of the lines that extend over ``_MAX_OVERSHOOT_M`` beyond ``DEFAULT_WINDOW``."""
    limits_m = np.add((DEFAULT_WINDOW.x_max_m, DEFAULT_WINDOW.y_max_m), _MAX_OVERSHOOT_M)
    distant_counts = np.cumsum([0, *(np.abs(lines.points_m[:, :2]) > limits_m).any(1)])
    return np.diff(distant_counts[lines.offsets]) > 0


def clip_to_default_window(drive: Drive) -> Drive:
    """If the drive ``exceeds_default_window``, clip its distant lines to that window as the ground truth is clipped."""
    if not exceeds_default_window(drive):
        return drive
    lines = drive.lines
    is_distant = _find_distant_lines(lines)
    names = np.array(lines.categories, object)[lines.category_ids]
    lines_m = np.split(lines.points_m, lines.offsets[1:-1])
    distant_indices = np.flatnonzero(is_distant)
    clipper = MapClipper(Map([MapElement(names[index], lines_m[index]) for index in distant_indices]))
    pieces = clipper.clip_batch(list(compute_footprints(DEFAULT_WINDOW, np.eye(4)[None])))
    has_heights = lines.points_m.shape[1] == 3
    rows = [(index, lines_m[index]) for index in np.flatnonzero(~is_distant)]
    rows += [
        (index, shapely.get_coordinates(line, include_z=has_heights))
        for index, line in zip(distant_indices[pieces.element_indices], pieces.lines, strict=True)
    ]
    rows.sort(key=lambda row: row[0])
    sources = np.array([index for index, _ in rows], np.int64)
    points_m = np.concatenate([lines.points_m[:0], *(line_m for _, line_m in rows)])
    sizes = [len(line_m) for _, line_m in rows]
    clipped = Lines.build(points_m, sizes, lines.frame_ids[sources], names[sources].tolist(), lines.scores[sources])
    return replace(drive, lines=clipped)


def describe_window_mismatch(drives: Sequence[Drive]) -> list[str]:
    """Return report notes on detections that suggest another window than ``DEFAULT_WINDOW``."""
    remedy = "Pass window (--window) to score another"
    notes = []
    if long_count := sum(map(exceeds_default_window, drives)):
        notes.append(f"Drives that detect beyond the default window of 60x30, clipped to it: {long_count:,}. {remedy}")
    if short_count := sum(_is_one_sided(estimate_window(drive)) for drive in drives):
        notes.append(f"Drives that detect little of the default window of 60x30: {short_count:,}. {remedy}")
    return notes


def _is_one_sided(window: Window) -> bool:
    return min(-window.x_min_m, window.x_max_m) < _MIN_RANGE_FRACTION * DEFAULT_WINDOW.x_max_m
