"""Splitting of finished lanes along whole cross-sections, so that adjacent lanes keep sharing their sides."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline
from laneweave.model import MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.spans import project_to_arc_lengths_m

MIN_PIECE_LENGTH_M = 2.0
MIN_VERTEX_SPACING_M = 0.05


class _LineSplit(NamedTuple):
    arc_length_m: float
    point_m: Floats


class _LaneSplit(NamedTuple):
    left: _LineSplit
    right: _LineSplit
    center: _LineSplit


def split_lanes(lanes: Sequence[MapLane], requests: Iterable[tuple[int, Floats]]) -> list[MapLane]:
    """Split at each lane index and (2,) position of ``requests``, across all lanes of that cross-section.

    A request is skipped if it touches a junction, or would leave a piece under ``MIN_PIECE_LENGTH_M``. The first piece
    of a lane keeps its index and id, so that links to it stay valid, and the other pieces are appended.
    """
    splits_by_lane: dict[int, list[_LaneSplit]] = defaultdict(list)
    for index, position_m in requests:
        section = _trace_cross_section(lanes, index, position_m)
        if all(_has_clearance(lanes[i], split, splits_by_lane.get(i, [])) for i, split in section.items()):
            for lane_index, split in section.items():
                splits_by_lane[lane_index].append(split)
                splits_by_lane[lane_index].sort(key=lambda split: split.left.arc_length_m)
    piece_indices = {}
    lane_count = len(lanes)
    for index, splits in sorted(splits_by_lane.items()):
        piece_indices[index] = [index, *range(lane_count, lane_count + len(splits))]
        lane_count += len(splits)
    result = list(lanes)
    for index, splits in sorted(splits_by_lane.items()):
        result[index], *later_pieces = _iterate_pieces(lanes[index], splits, piece_indices, index)
        result += later_pieces
    return result


def _trace_cross_section(lanes: Sequence[MapLane], index: int, position_m: Floats) -> dict[int, _LaneSplit]:
    """Return by lane index the splits of a lane at ``position_m``, and those of all lanes beside it."""
    section = {index: _locate_split(lanes[index], position_m)}
    queue = [index]
    for current in queue:
        lane = lanes[current]
        for side, shared in ((lane.left, section[current].left), (lane.right, section[current].right)):
            for neighbor in (side.beyond, side.opposite):
                if neighbor is None or neighbor in section:
                    continue
                split = _locate_split(lanes[neighbor], shared.point_m)
                # Both lanes must get the very same point on the side that they share.
                other_left = lanes[neighbor].left
                if current in (other_left.beyond, other_left.opposite):
                    section[neighbor] = split._replace(left=split.left._replace(point_m=shared.point_m))
                else:
                    section[neighbor] = split._replace(right=split.right._replace(point_m=shared.point_m))
                queue.append(neighbor)
    return section


def _locate_split(lane: MapLane, position_m: Floats) -> _LaneSplit:
    def locate_on(line_m: Floats, point_m: Floats) -> _LineSplit:
        arc_lengths_m = project_to_arc_lengths_m(line_m, point_m[None])
        return _LineSplit(float(arc_lengths_m[0]), interpolate_polyline(line_m, arc_lengths_m)[0].round(3))

    left = locate_on(lane.left.points_m, position_m)
    right = locate_on(lane.right.points_m, position_m)
    return _LaneSplit(left, right, locate_on(lane.centerline_m, (left.point_m + right.point_m) / 2))


def _has_clearance(lane: MapLane, split: _LaneSplit, earlier_splits: Sequence[_LaneSplit]) -> bool:
    """Return whether ``split`` lies well inside one piece of ``lane``, on all three of its lines."""
    piece = bisect([earlier.left.arc_length_m for earlier in earlier_splits], split.left.arc_length_m)
    for line, line_m in enumerate((lane.left.points_m, lane.right.points_m, lane.centerline_m)):
        bounds_m = [0.0, *(earlier[line].arc_length_m for earlier in earlier_splits), compute_arc_lengths_m(line_m)[-1]]
        if (
            not bounds_m[piece] + MIN_PIECE_LENGTH_M
            <= split[line].arc_length_m
            <= bounds_m[piece + 1] - MIN_PIECE_LENGTH_M
        ):
            return False
    return not lane.in_junction


def _iterate_pieces(
    lane: MapLane, splits: Sequence[_LaneSplit], piece_indices: Mapping[int, Sequence[int]], index: int
) -> Iterator[MapLane]:
    """Yield the pieces of the lane at ``index``. ``piece_indices`` has the new indices of each split lane's pieces."""

    def build_side(side: Side, points_m: Floats, piece: int) -> Side:
        beyond = None if side.beyond is None else piece_indices[side.beyond][piece]
        opposite = None if side.opposite is None else piece_indices[side.opposite][-1 - piece]
        return replace(side, points_m=points_m, beyond=beyond, opposite=opposite)

    left_pieces_m = _split_line(lane.left.points_m, [split.left for split in splits])
    right_pieces_m = _split_line(lane.right.points_m, [split.right for split in splits])
    for piece, centerline_m in enumerate(_split_line(lane.centerline_m, [split.center for split in splits])):
        successors = lane.successors
        driven_successors = lane.driven_successors
        if piece < len(splits):
            successors = (piece_indices[index][piece + 1],)
            driven_successors = None if driven_successors is None else successors if lane.drives else ()
        yield replace(
            lane,
            centerline_m=centerline_m,
            left=build_side(lane.left, left_pieces_m[piece], piece),
            right=build_side(lane.right, right_pieces_m[piece], piece),
            successors=successors,
            driven_successors=driven_successors,
            id=None if piece else lane.id,
        )


def _split_line(line_m: Floats, splits: Sequence[_LineSplit]) -> list[Floats]:
    arcs_m = compute_arc_lengths_m(line_m)
    bounds = [_LineSplit(0.0, line_m[0]), *splits, _LineSplit(arcs_m[-1], line_m[-1])]
    is_vertex = np.ones(len(line_m), bool)
    is_vertex[[0, -1]] = False
    for split in splits:
        is_vertex &= np.hypot(*(line_m - split.point_m)[:, :2].T) > MIN_VERTEX_SPACING_M
    return [
        np.vstack(
            (
                start.point_m,
                line_m[is_vertex & (arcs_m >= start.arc_length_m) & (arcs_m <= end.arc_length_m)],
                end.point_m,
            )
        )
        for start, end in pairwise(bounds)
    ]
