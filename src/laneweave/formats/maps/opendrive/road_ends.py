"""Make each road end on a straight cross-section, as OpenDRIVE requires. Other tools' lanes often end askew."""

import cmath
import math
from collections.abc import Sequence

import numpy as np

from laneweave.formats.maps.opendrive.roads import MAX_SHARED_CORNER_DISTANCE_M, End, Road, RoadEnd
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model.arrays import Floats

MAX_SKEW_RAD = math.radians(20)
"""A road end that is further from perpendicular is squared, because readers take their headings from it."""
DIRECTION_CHORD_M = 1.0
TRIM_LENGTH_M = 1.0
MAX_TRIMMED_FRACTION = 0.45
COLLINEAR_TOLERANCE_M = 0.002


def trim_end(road_end: RoadEnd, source_ends: Sequence[RoadEnd]) -> None:
    """Shorten a road to make space for connecting roads from ``source_ends``, which it touches."""
    road, end = road_end
    inward = _estimate_inward_direction(road_end)
    overlap_m = max(((_compute_origin_m(source) - _compute_origin_m(road_end)) / inward).real for source in source_ends)
    heads_m = []
    for index, border_m in enumerate(road.borders_m):
        distance_m = min(
            TRIM_LENGTH_M + max(overlap_m, 0.0), MAX_TRIMMED_FRACTION * compute_arc_lengths_m(border_m)[-1]
        )
        head_m, tail_m = _split_polyline(border_m[:: end.step], distance_m)
        heads_m.append(head_m[:: end.step])
        road.borders_m[index] = tail_m[:: end.step]
    road.trimmed_borders_m[end] = heads_m


def split_road(road: Road, road_id: int) -> Road:
    """Shorten ``road`` to its first half, and return the second half as the unlinked road ``road_id``."""
    halves_m = [_split_polyline(border_m, compute_arc_lengths_m(border_m)[-1] / 2) for border_m in road.borders_m]
    road.borders_m = [head_m for head_m, _ in halves_m]
    second_half = Road(road_id, road.lanes, [tail_m for _, tail_m in halves_m], road.center_index)
    road.head_positions = range(road.center_index, len(road.lanes))
    second_half.head_positions = range(road.center_index)
    square_ends([RoadEnd(road, End.END), RoadEnd(second_half, End.START)])
    return second_half


def _split_polyline(points_m: Floats, distance_m: float) -> tuple[Floats, Floats]:
    index = max(1, int(np.searchsorted(compute_arc_lengths_m(points_m), distance_m)))
    point_m = interpolate_polyline(points_m, np.array([distance_m]))
    return np.concatenate((points_m[:index], point_m)), np.concatenate((point_m, points_m[index:]))


def square_ends(ends: Sequence[RoadEnd]) -> None:
    """Clip or extend the borders of one road end, or of two that are linked, to one cross-section."""
    widest = max(ends, key=lambda road_end: abs(_compute_chord_m(road_end)))
    origin_m = _compute_origin_m(widest)
    normal = _estimate_inward_direction(widest)
    if abs(chord_m := _compute_chord_m(widest)) > MAX_SHARED_CORNER_DISTANCE_M:
        skew_rad = cmath.phase(1j * widest.end.step * chord_m / normal)
        normal *= cmath.rect(1, skew_rad if abs(skew_rad) < MAX_SKEW_RAD else 0.0)
    inward_directions = [normal if road_end is widest else -normal for road_end in ends]
    # What one road's border loses beyond the cross-section extends the linked road's border from the same corner.
    extension_by_corner = {}
    for (road, end), inward in zip(ends, inward_directions, strict=True):
        road.directions[end] = end.step * inward
        for index, corner_m in enumerate(road.get_corners_m(end)):
            if ((corner_m - origin_m) / inward).real < -COLLINEAR_TOLERANCE_M:
                outside_m, inside_m = clip_border(road.borders_m[index][:: end.step], origin_m, inward)
                extension_by_corner[corner_m] = outside_m[:0:-1]
                road.borders_m[index] = inside_m[:: end.step]
    for (road, end), inward in zip(ends, inward_directions, strict=True):
        for index, corner_m in enumerate(road.get_corners_m(end)):
            if ((corner_m - origin_m) / inward).real > COLLINEAR_TOLERANCE_M:
                points_m = road.borders_m[index][:: end.step]
                extension_m = extension_by_corner.get(corner_m, _project_points_m(points_m[:1], origin_m, inward))
                road.borders_m[index] = np.concatenate((extension_m, points_m))[:: end.step]


def clip_border(points_m: Floats, origin_m: complex, inward: complex) -> tuple[Floats, Floats]:
    """Split (N, 3) points where they first pass the cross-section through ``origin_m`` with the normal ``inward``.

    Returns:
        The parts before and after. The first is empty if the points start on or after the cross-section, and the
        second has zero length if they never reach it.
    """
    depths_m = ((to_complex(points_m) - origin_m) / inward).real
    if depths_m[0] >= -COLLINEAR_TOLERANCE_M:
        return points_m[:0], points_m
    index = int(np.argmax(depths_m > 0))
    if not index:
        point_m = _project_points_m(points_m[-1:], origin_m, inward)
        return np.concatenate((points_m, point_m)), np.concatenate((point_m, point_m))
    fraction = depths_m[index - 1] / (depths_m[index - 1] - depths_m[index])
    point_m = points_m[[index - 1]] + fraction * (points_m[index] - points_m[index - 1])
    return np.concatenate((points_m[:index], point_m)), np.concatenate((point_m, points_m[index:]))


def _project_points_m(points_m: Floats, origin_m: complex, normal: complex) -> Floats:
    depths_m = ((to_complex(points_m) - origin_m) / normal).real
    return points_m - np.outer(depths_m, (normal.real, normal.imag, 0.0))


def _compute_origin_m(road_end: RoadEnd) -> complex:
    corners_m = road_end.road.get_corners_m(road_end.end)
    return sum(corners_m) / len(corners_m)


def _compute_chord_m(road_end: RoadEnd) -> complex:
    corners_m = road_end.road.get_corners_m(road_end.end)
    return corners_m[-1] - corners_m[0]


def _estimate_inward_direction(road_end: RoadEnd) -> complex:
    """Return the mean unit direction in which the borders leave an end."""
    total = 0j
    for border_m, corner_m in zip(road_end.road.borders_m, road_end.road.get_corners_m(road_end.end), strict=True):
        for point_m in border_m[:: road_end.end.step]:
            offset_m = complex(point_m[0], point_m[1]) - corner_m
            if abs(offset_m) >= DIRECTION_CHORD_M:
                break
        total += offset_m / max(abs(offset_m), DIRECTION_CHORD_M)
    return cmath.rect(1, cmath.phase(total))
