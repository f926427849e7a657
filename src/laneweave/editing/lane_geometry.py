"""Operations on the geometry of one lane."""

from dataclasses import replace
from typing import Any

import numpy as np

from laneweave.editing.anchors import compute_directions_at
from laneweave.editing.tags import SIDE_NAMES
from laneweave.formats.datasets.map_elements import build_outline, compute_centerline
from laneweave.geometry.complex_plane import sample_hermite_curve, to_complex, to_xy
from laneweave.geometry.polyline import compute_arc_lengths_m, compute_length_m, interpolate_polyline, pad_to_3d
from laneweave.model import MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.review import EDITED_ATTRIBUTE

MAX_CONNECTOR_LENGTH_M = 80.0
MIN_CONNECTOR_COSINE = -0.35
"""Between a connector's chord and each of its lanes. It is 0 for a U-turn."""
CONNECTOR_SPACING_M = 1.0
TRIM_LENGTH_M = 0.05
MIN_CHORD_M = 0.1


def describe_lane(lane: MapLane) -> str:
    """Return a name for ``lane`` in a message."""
    x_m, y_m = lane.centerline_m[0, :2]
    return f"the lane that starts at ({x_m:.1f}, {y_m:.1f})" if lane.id is None else f"lane {lane.id}"


def replace_side(lane: MapLane, side_name: str, **fields: Any) -> MapLane:
    """Return ``lane`` with new ``fields`` in its ``left`` or ``right`` side."""
    sides: dict[str, Any] = {side_name: replace(getattr(lane, side_name), **fields)}
    return replace(lane, **sides)


def list_lines_m(lane: MapLane) -> list[Floats]:
    """Return the centerline, the left side and the right side."""
    return [lane.centerline_m, lane.left.points_m, lane.right.points_m]


def replace_lines(lane: MapLane, centerline_m: Floats, left_m: Floats, right_m: Floats) -> MapLane:
    left = replace(lane.left, points_m=left_m)
    return replace(lane, centerline_m=centerline_m, left=left, right=replace(lane.right, points_m=right_m))


def match_dimensions(lane: MapLane, dimensions: int) -> MapLane:
    """Return ``lane`` with 2 or 3 coordinates in all of its lines. A missing height is 0."""
    if all(line_m.shape[1] == dimensions for line_m in list_lines_m(lane)):
        return lane
    return replace_lines(lane, *(pad_to_3d(line_m)[:, :dimensions] for line_m in list_lines_m(lane)))


def detach_lane(lane: MapLane) -> MapLane:
    """Return ``lane`` without its references to other lanes."""
    left, right = (replace(side, beyond=None, opposite=None) for side in (lane.left, lane.right))
    return replace(lane, successors=(), left=left, right=right)


def reverse_lane(lane: MapLane) -> MapLane:
    """Return the lane of the opposite direction on the same ground. Its links are unchanged."""
    left, right = (replace(side, points_m=side.points_m[::-1]) for side in (lane.right, lane.left))
    return replace(lane, centerline_m=lane.centerline_m[::-1], left=left, right=right)


def is_opposed(first_m: Floats, second_m: Floats) -> bool:
    """Return whether the chords of two polylines point in opposite directions."""
    first_chord_m, second_chord_m = (line_m[-1, :2] - line_m[0, :2] for line_m in (first_m, second_m))
    return bool(first_chord_m @ second_chord_m < -(MIN_CHORD_M**2))


def orient_sides(lane: MapLane) -> tuple[MapLane, bool]:
    """Make the sides follow the centerline's direction. Also return whether they were swapped, as after a reversal."""
    left, right = (
        replace(side, points_m=side.points_m[::-1]) if is_opposed(side.points_m, lane.centerline_m) else side
        for side in (lane.left, lane.right)
    )
    x_m, y_m = (build_outline(left.points_m[:, :2], right.points_m[:, :2]) - left.points_m[0, :2]).T
    is_swapped = bool(x_m @ np.roll(y_m, -1) - y_m @ np.roll(x_m, -1) > MIN_CHORD_M)  # The shoelace formula.
    if is_swapped:
        return replace(lane, left=right, right=left), True
    return (lane if left is lane.left and right is lane.right else replace(lane, left=left, right=right)), False


def compute_corner_gap_m(first: MapLane, second: MapLane) -> float:
    """Return the larger of the distances from the last corners of ``first`` to the first corners of ``second``."""
    corners_m = [(getattr(first, name).points_m[-1:], getattr(second, name).points_m[:1]) for name in SIDE_NAMES]
    return max(float(np.abs(pad_to_3d(end_m) - pad_to_3d(start_m)).max()) for end_m, start_m in corners_m)


def trim_side(lane: MapLane, side_name: str, end: int) -> MapLane:
    """Return ``lane`` with one side shortened by ``TRIM_LENGTH_M`` at the index ``end``, which is 0 or -1."""
    side_m = getattr(lane, side_name).points_m
    arcs_m = compute_arc_lengths_m(side_m)
    bounds_m = (0.0, arcs_m[-1] - TRIM_LENGTH_M) if end else (TRIM_LENGTH_M, arcs_m[-1])
    trimmed_arcs_m = np.unique(arcs_m.clip(*bounds_m))
    if len(trimmed_arcs_m) < 2:  # The inner side of a tight turn can be almost a point, so the other side is trimmed.
        return trim_side(lane, "right", end) if side_name == "left" else lane
    return replace_side(lane, side_name, points_m=interpolate_polyline(side_m, trimmed_arcs_m).round(3))


def shift_sides(lane: MapLane, centerline_m: Floats) -> MapLane:
    """Return ``lane`` with a new centerline of the same dimensions, and sides that are displaced as it is."""
    lines_m = (lane.centerline_m, centerline_m, lane.left.points_m, lane.right.points_m)
    arcs_m = [compute_arc_lengths_m(line_m) for line_m in lines_m]
    fractions = np.unique(np.concatenate([line_arcs_m / max(line_arcs_m[-1], 1e-9) for line_arcs_m in arcs_m]).round(3))
    old_m, new_m, left_m, right_m = (
        interpolate_polyline(line_m, fractions * compute_length_m(line_m)) for line_m in lines_m
    )
    return replace_lines(lane, centerline_m, (left_m + new_m - old_m).round(3), (right_m + new_m - old_m).round(3))


def build_connector(first: MapLane, second: MapLane) -> MapLane | None:
    """Return a junction lane from the end of ``first`` to the start of ``second``, or ``None`` if none is drivable."""
    (start_direction,) = compute_directions_at(first.centerline_m, np.array([compute_length_m(first.centerline_m)]))
    (end_direction,) = compute_directions_at(second.centerline_m, np.zeros(1))
    chord_m = complex(to_complex(second.centerline_m[0]) - to_complex(first.centerline_m[-1]))
    forward_m = [(chord_m / direction).real for direction in (start_direction, end_direction)]
    is_lateral_jump = (end_direction / start_direction).real > 0 and max(forward_m) < 0.5 * abs(chord_m)
    is_backward = min(forward_m) < MIN_CONNECTOR_COSINE * abs(chord_m)
    if is_lateral_jump or is_backward or not MIN_CHORD_M < abs(chord_m) <= MAX_CONNECTOR_LENGTH_M:
        return None
    point_count = 8 + int(abs(chord_m) / CONNECTOR_SPACING_M)

    def build_side(side_name: str) -> Side:
        start_m = getattr(first, side_name).points_m[-1]
        end_m = getattr(second, side_name).points_m[0]
        points_m = np.linspace(start_m, end_m, point_count)
        curve_m = sample_hermite_curve(
            complex(*start_m[:2]), start_direction, complex(*end_m[:2]), end_direction, point_count
        )
        points_m[1:-1, :2] = to_xy(curve_m[1:-1]).round(3)
        return Side(points_m)

    left, right = map(build_side, SIDE_NAMES)
    centerline_m = compute_centerline(left.points_m, right.points_m).round(3)
    return MapLane(centerline_m, in_junction=True, left=left, right=right, attributes={EDITED_ATTRIBUTE: True})
