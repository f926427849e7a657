"""Limits on the geometry in a map file. Commands sample lines densely, so a small file could cause unbounded work."""

from collections.abc import Collection, Mapping

import numpy as np

from laneweave.model import Map
from laneweave.model.arrays import Floats, compute_offsets
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.pose import MAX_COORDINATE_M
from laneweave.runtime.errors import InputError

MAX_NESTING_DEPTH = 16
MAX_LINE_POINTS = 1_000_000
MAX_STEP_M = 50_000.0
"""Between consecutive points of a line."""
MAX_SUCCESSORS = 100
BASE_LENGTH_LIMIT_M = 1_000_000.0
LENGTH_LIMIT_PER_POINT_M = 200.0


def check_nesting_depth(depth: int, subject: str) -> None:
    """Reject geometry that is nested deeply enough to risk a stack overflow. ``subject`` names it in the message."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"{subject} is nested over {MAX_NESTING_DEPTH} deep")


def check_total_length(length_m: float, point_count: int) -> None:
    """Reject a file whose lines, in total, are far longer than ``point_count`` points could describe."""
    if length_m > BASE_LENGTH_LIMIT_M + LENGTH_LIMIT_PER_POINT_M * point_count:
        raise InputError(
            f"the lines are {length_m / 1000:,.0f} km long with only {point_count:,} points, and the limit is "
            f"{BASE_LENGTH_LIMIT_M / 1000:,.0f} km plus {LENGTH_LIMIT_PER_POINT_M:.0f} m per point: check the units"
        )


def check_lines(lines_m: Mapping[str, Floats], point_names: Collection[str] = ()) -> None:
    """Check all (N, 2) or (N, 3) lines of a file against the limits. The keys name the lines in error messages.

    The entries in ``point_names`` are point elements, with N = 1.
    """
    for name, line_m in lines_m.items():
        if not 2 <= len(line_m) <= MAX_LINE_POINTS and name not in point_names:
            raise InputError(f"{name}: a line must have from 2 to {MAX_LINE_POINTS:,} points, got {len(line_m):,}")
    offsets = compute_offsets([len(line_m) for line_m in lines_m.values()])
    points_m = np.zeros((offsets[-1], 3))
    for start, line_m in zip(offsets.tolist(), lines_m.values(), strict=False):
        points_m[start : start + len(line_m), : line_m.shape[1]] = line_m

    def reject_points(is_invalid: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            line_index = np.searchsorted(offsets, is_invalid.argmax(), "right") - 1
            raise InputError(f"{list(lines_m)[line_index]} has {problem}")

    is_in_range = np.abs(points_m).max(axis=1) <= MAX_COORDINATE_M
    reject_points(~is_in_range, f"a point that is NaN or over {MAX_COORDINATE_M:.0e} m from the origin")
    steps_m = np.linalg.norm(np.diff(points_m, axis=0), axis=1)
    steps_m[offsets[1:-1] - 1] = 0.0  # From the last point of one line to the first point of the next.
    reject_points(steps_m > MAX_STEP_M, f"consecutive points over {MAX_STEP_M / 1000:.0f} km apart: check the units")
    check_total_length(steps_m.sum(), len(points_m))


def check_map_limits(map_: Map) -> None:
    """Check the elements, lanes and region of a map that was read from a file."""
    lines_m = {f"element {number}": element.points for number, element in enumerate(map_.elements, 1)}
    for index, lane in enumerate(map_.lanes):
        if len(lane.successors) > MAX_SUCCESSORS:
            raise InputError(f"lane {index} has {len(lane.successors):,} successors, and the limit is {MAX_SUCCESSORS}")
        lines_m[f"lane {index}"] = lane.centerline_m
        lines_m[f"the left side of lane {index}"] = lane.left.points_m
        lines_m[f"the right side of lane {index}"] = lane.right.points_m
    point_names = {
        f"element {number}"
        for number, element in enumerate(map_.elements, 1)
        if element.is_point and element.category not in KNOWN_CATEGORIES
    }
    check_lines(lines_m, point_names)
    characters = np.frombuffer((map_.region_wkt or "").encode(), np.uint8)
    bracket_depths = np.cumsum((characters == ord("(")).astype(int) - (characters == ord(")")))
    check_nesting_depth(bracket_depths.max(initial=0), "the region")
