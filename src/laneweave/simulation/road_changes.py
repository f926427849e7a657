"""Road works: a world before and after some of its lines were moved, removed or added."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.geometry.complex_plane import normalize_vectors, to_complex, to_xy
from laneweave.geometry.polyline import find_true_runs, resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats
from laneweave.model.map import ChangeKind

MIN_PASS_COUNT = 3
SECTION_PROBABILITY = 0.3
"""That only a section of a line changes, although the line is short enough to change as a whole."""
MIN_SECTION_POINT_COUNT = 20
MIN_CHANGE_SEPARATION_M = 15.0


class ChangeDistribution(NamedTuple):
    """What ``sample_road_changes`` draws from. A kind that is listed twice is twice as frequent."""

    kinds: Sequence[ChangeKind] = ("moved", "removed", "added")
    max_route_distance_m: float = 10.0
    length_range_m: tuple[int, int] = (10, 80)
    divider_shift_range_m: tuple[float, float] = (0.8, 1.5)
    boundary_shift_range_m: tuple[float, float] = (1.0, 2.0)
    taper_m: float = 4.0
    min_line_separation_m: float = 2.8
    """From the other lines of its category. A line that moves closer to one cannot be told from it."""


class RoadChange(NamedTuple):
    """A changed section, with (N, 2) points on the old line, or on the new one if it was added."""

    kind: ChangeKind
    category: str
    points_m: Floats
    new_points_m: Floats


class ChangedRoad(NamedTuple):
    """The elements before and after ``changes``."""

    old_elements: list[MapElement]
    new_elements: list[MapElement]
    changes: list[RoadChange]


def sample_road_changes(
    elements: Sequence[MapElement],
    routes_m: Sequence[Floats],
    rng: np.random.Generator,
    distribution: ChangeDistribution = ChangeDistribution(),  # noqa: B008
) -> ChangedRoad:
    """Change isolated lines close to several of the (F, 2) ``routes_m``. An added line is one of ``elements``."""
    route_trees = [KDTree(resample_by_spacing(route_m, 1.0)) for route_m in routes_m]
    lines_m = [resample_by_spacing(element.points, 1.0) for element in elements]
    owners = np.repeat(np.arange(len(elements)), [len(line_m) for line_m in lines_m])
    point_categories = np.array([element.category for element in elements])[owners]
    all_points_m = np.concatenate([line_m[:, :2] for line_m in lines_m])
    radius_m = distribution.max_route_distance_m
    pass_counts = sum(np.isfinite(tree.query(all_points_m, distance_upper_bound=radius_m)[0]) for tree in route_trees)
    is_eligible = np.asarray(pass_counts) >= MIN_PASS_COUNT
    road = ChangedRoad([], [], [])
    for index in rng.permutation(len(elements)).tolist():
        element = elements[index]
        allowed_kinds = [kind for kind in distribution.kinds if kind != "moved" or element.category != CROSSING]
        section = _sample_section(element, is_eligible[owners == index], distribution, rng)
        if allowed_kinds and section is not None:
            others_m = all_points_m[(owners != index) & (point_categories == element.category)]
            changed_m = np.concatenate([np.empty((0, 2)), *(change.points_m for change in road.changes)])
            points_m = lines_m[index][section, :2]
            is_crowded = (KDTree(others_m).query(points_m)[0] < distribution.min_line_separation_m).mean() > 0.2
            if not is_crowded and KDTree(changed_m).query(points_m)[0].min() > MIN_CHANGE_SEPARATION_M:
                kind = allowed_kinds[rng.integers(len(allowed_kinds))]
                _append_change(road, kind, element, lines_m[index], section, distribution, rng)
                continue
        road.old_elements.append(element)
        road.new_elements.append(element)
    return road


def _sample_section(
    element: MapElement, is_eligible: Bools, distribution: ChangeDistribution, rng: np.random.Generator
) -> slice | None:
    """Return the points, which are 1 m apart, to change, or ``None`` if too few are eligible."""
    min_count, max_count = distribution.length_range_m
    is_whole = is_eligible.mean() >= 0.9 and min_count <= len(is_eligible) <= max_count
    if is_whole and (element.category == CROSSING or rng.random() > SECTION_PROBABILITY):
        return slice(0, len(is_eligible))
    runs = find_true_runs(is_eligible, MIN_SECTION_POINT_COUNT)
    if not runs or element.category == CROSSING:
        return None
    run = runs[rng.integers(len(runs))]
    count = min(int(rng.integers(MIN_SECTION_POINT_COUNT, max_count)), run.stop - run.start)
    start = int(rng.integers(run.start, run.stop - count + 1))
    return slice(start, start + count)


def _append_change(
    road: ChangedRoad,
    kind: ChangeKind,
    element: MapElement,
    line_m: Floats,
    section: slice,
    distribution: ChangeDistribution,
    rng: np.random.Generator,
) -> None:
    new_line_m = line_m.copy()
    if kind == "moved":
        is_boundary = element.category == BOUNDARY
        shift_range_m = distribution.boundary_shift_range_m if is_boundary else distribution.divider_shift_range_m
        indices = np.arange(len(line_m))
        # The shift tapers where the section ends inside the line.
        from_start_m = indices - section.start if section.start else np.inf
        to_stop_m = section.stop - 1 - indices if section.stop < len(line_m) else np.full(len(line_m), np.inf)
        shifts_m = np.clip(np.minimum(from_start_m, to_stop_m) / distribution.taper_m, 0, 1) * rng.uniform(
            *shift_range_m
        )
        normals = 1j * rng.choice((-1, 1)) * normalize_vectors(np.gradient(to_complex(line_m)))
        new_line_m[:, :2] += to_xy(shifts_m * normals)
        road.old_elements.append(element)
        road.new_elements.append(element.replace_points(new_line_m))
    else:
        remainders_m = (line_m[: section.start], line_m[section.stop :])
        with_line, without_line = (road.old_elements, road.new_elements)[:: 1 if kind == "removed" else -1]
        with_line.append(element)
        without_line += [replace(element.replace_points(part_m), id=None) for part_m in remainders_m if len(part_m) > 1]
    road.changes.append(RoadChange(kind, element.category, line_m[section, :2], new_line_m[section, :2]))
