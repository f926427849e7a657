"""A mutable lane graph whose operations keep what Lanelet2 and OpenDRIVE need: linked lanes share their corners."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from laneweave.editing.anchors import (
    BoundsIndex,
    compute_directions_at,
    measure_offsets_m,
    sample_line,
)
from laneweave.editing.lane_geometry import (
    MAX_CONNECTOR_LENGTH_M,
    build_connector,
    compute_corner_gap_m,
    describe_lane,
    detach_lane,
    replace_side,
    trim_side,
)
from laneweave.editing.tags import SIDE_NAMES
from laneweave.formats.datasets.map_elements import compute_centerline
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.lane_subsets import select_lanes
from laneweave.geometry.line_edits import blend_endpoints
from laneweave.geometry.polyline import compute_length_m, interpolate_polyline
from laneweave.lanes.semantics_splits import MIN_PIECE_LENGTH_M, split_lanes
from laneweave.model import MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

CORNER_TOLERANCE_M = 0.0015
"""Files round to the millimetre."""
MAX_SNAP_DISTANCE_M = 4.0
MAX_LATERAL_SNAP_M = 2.0
MAX_SIDE_OFFSET_M = 1.25
"""Between two lanes' sides that become one shared side."""
MIN_CONNECTOR_LENGTH_M = 2.0
LANE_CHANGE_LENGTH_M = 10.0
SEARCH_MARGIN_M = 10.0
"""Around a centerline, within which its lane's sides and their neighbours lie."""


class LinkError(InputError):
    """A link, or the absence of one, cannot be expressed by the lanes' geometry."""


class LaneGraph:
    """Lanes with stable indices. A removed lane keeps its index until ``list_lanes``."""

    def __init__(self, lanes: Iterable[MapLane]) -> None:
        self.lanes = list(lanes)
        self.removed: set[int] = set()
        self.pinned: set[int] = set()
        """The lanes whose geometry is a person's. Where two lanes must meet, the other one moves."""
        self._index = BoundsIndex(lane.centerline_m for lane in self.lanes)

    def list_lanes(self) -> list[MapLane]:
        return select_lanes(self.lanes, (index for index in range(len(self.lanes)) if index not in self.removed))

    def list_nearby(self, points_m: Floats, margin_m: float = SEARCH_MARGIN_M) -> list[int]:
        """Return the lanes whose centerlines may come within ``margin_m`` of (N, 2+) ``points_m``."""
        return [index for index in self._index.query_nearby(points_m, margin_m) if index not in self.removed]

    def list_predecessors(self, index: int) -> list[int]:
        nearby = self.list_nearby(self.lanes[index].centerline_m[:1])
        return [other for other in nearby if index in self.lanes[other].successors]

    def append_lane(self, lane: MapLane) -> int:
        """Add ``lane`` without links, and return its index."""
        self.lanes.append(detach_lane(lane))
        self._index.append_line(lane.centerline_m)
        return len(self.lanes) - 1

    def remove_lane(self, index: int) -> None:
        for predecessor in self.list_predecessors(index):
            self.set_link(predecessor, index, is_linked=False)
        for side_name in SIDE_NAMES:
            self._clear_adjacency(index, side_name)
        self.removed.add(index)

    def set_link(self, source: int, target: int, *, is_linked: bool) -> None:
        """Add or remove a link, without changing any geometry."""
        lane = self.lanes[source]
        if is_linked != (target in lane.successors):
            others = [index for index in lane.successors if index != target]
            self.lanes[source] = replace(lane, successors=(*others, target) if is_linked else tuple(others))

    def split_lane(self, index: int, position_m: Floats) -> int | None:
        """Split a lane and those beside it. Return the index of its second piece, or ``None`` if there is no room."""
        old_lanes = self.lanes
        self.lanes = split_lanes(old_lanes, [(index, position_m)])
        for piece in self.lanes[len(old_lanes) :]:
            self._index.append_line(piece.centerline_m)
        self.pinned |= {self.lanes[i].successors[0] for i in self.pinned if self.lanes[i] is not old_lanes[i]}
        return self.lanes[index].successors[0] if len(self.lanes) > len(old_lanes) else None

    def connect_lanes(self, source: int, target: int) -> None:
        """Link two lanes: directly if their ends meet or can be snapped together, and otherwise by a new lane."""
        first = self.lanes[source]
        second = self.lanes[target]
        if compute_corner_gap_m(first, second) <= CORNER_TOLERANCE_M:
            self.set_link(source, target, is_linked=True)
            return
        (direction,) = compute_directions_at(first.centerline_m, np.array([compute_length_m(first.centerline_m)]))
        (next_direction,) = compute_directions_at(second.centerline_m, np.zeros(1))
        offset_m = complex(to_complex(second.centerline_m[0]) - to_complex(first.centerline_m[-1])) / direction
        is_parallel = (next_direction / direction).real > 0.7
        if is_parallel and abs(offset_m.imag) <= MAX_LATERAL_SNAP_M and offset_m.real < MIN_CONNECTOR_LENGTH_M:
            self._snap_ends(source, target, -offset_m.real)
            return
        if is_parallel and -LANE_CHANGE_LENGTH_M < offset_m.real < abs(offset_m.imag) < LANE_CHANGE_LENGTH_M:
            entry_arcs_m = np.array([LANE_CHANGE_LENGTH_M - offset_m.real])
            piece = self.split_lane(target, interpolate_polyline(second.centerline_m, entry_arcs_m)[0])
            target = target if piece is None else piece
        connector = build_connector(self.lanes[source], self.lanes[target])
        if connector is None:
            raise LinkError(
                f"{describe_lane(second)} starts {abs(offset_m):.1f} m from the end of {describe_lane(first)}, and a "
                f"link must lead forward and be at most {MAX_CONNECTOR_LENGTH_M:.0f} m long: remove the link, or "
                "draw a lane between them"
            )
        siblings = (*self.lanes[source].successors, *self.list_predecessors(target))
        junction_id = next((id_ for i in siblings if (id_ := self.lanes[i].junction_id) is not None), None)
        index = self.append_lane(replace(connector, junction_id=junction_id))
        self.set_link(source, index, is_linked=True)
        self.set_link(index, target, is_linked=True)

    def disconnect_lanes(self, source: int, target: int) -> None:
        """Remove a link, and pull back one corner, because Lanelet2 links any lanes that share both."""
        self.set_link(source, target, is_linked=False)
        if compute_corner_gap_m(self.lanes[source], self.lanes[target]) > CORNER_TOLERANCE_M:
            return
        links_by_end = {(target, 0): self.list_predecessors(target), (source, -1): self.lanes[source].successors}
        ends = [lane_end for lane_end, links in links_by_end.items() if not links]
        if not ends:
            raise LinkError(
                f"{describe_lane(self.lanes[source])} ends where {describe_lane(self.lanes[target])} starts, and both "
                "have other links there, so Lanelet2 would link them: restore the link, or delete one of the lanes"
            )
        for index, end in ends:
            for side_name in SIDE_NAMES:
                if self.get_adjacent_lane(index, side_name) is None:
                    self.lanes[index] = trim_side(self.lanes[index], side_name, end)
                    return
        # A trimmed side is no longer shared, so a short piece is split off to keep the lane changes beside the rest.
        index, end = ends[0]
        centerline_m = self.lanes[index].centerline_m[:: -1 if end else 1]
        piece = self.split_lane(index, interpolate_polyline(centerline_m, np.array([1.5 * MIN_PIECE_LENGTH_M]))[0])
        index = piece if end and piece is not None else index
        self._clear_adjacency(index, "left")
        self.lanes[index] = trim_side(self.lanes[index], "left", end)

    def get_adjacent_lane(self, index: int, side_name: str) -> tuple[int, str] | None:
        """Return the lane that shares a side of a lane, and its own name for that side."""
        side: Side = getattr(self.lanes[index], side_name)
        if side.beyond is not None:
            return side.beyond, SIDE_NAMES[side_name == "left"]
        return None if side.opposite is None else (side.opposite, side_name)

    def share_sides(self, index: int) -> None:
        """Give each side of a lane to the lane beside it whose own side runs close to it."""
        for side_name in SIDE_NAMES:
            for other in self.list_nearby(self.lanes[index].centerline_m):
                if other == index or self.get_adjacent_lane(index, side_name):
                    continue
                for other_name in SIDE_NAMES:
                    if self._can_share_side(index, side_name, other, other_name):
                        self._share_side(index, side_name, other, other_name)

    def _can_share_side(self, index: int, side_name: str, other: int, other_name: str) -> bool:
        side_m = getattr(self.lanes[index], side_name).points_m[:: -1 if side_name == other_name else 1]
        other_m = getattr(self.lanes[other], other_name).points_m
        end_gap_m = np.linalg.norm(side_m[[0, -1]] - other_m[[0, -1]], axis=1).max()
        is_in_junction = self.lanes[index].in_junction or self.lanes[other].in_junction
        max_gap_m = 0.05 if is_in_junction else min(MAX_SNAP_DISTANCE_M, compute_length_m(other_m) / 3)
        if end_gap_m > max_gap_m or self.get_adjacent_lane(other, other_name):
            return False
        offsets_m = measure_offsets_m(sample_line(other_m), side_m, is_directed=True)
        return bool((offsets_m <= min(MAX_SIDE_OFFSET_M, max_gap_m)).mean() > 0.6)

    def _share_side(self, index: int, side_name: str, other: int, other_name: str) -> None:
        relation = "opposite" if side_name == other_name else "beyond"
        side: Side = getattr(self.lanes[index], side_name)
        points_m = side.points_m[:: -1 if side_name == other_name else 1]
        old_m = getattr(self.lanes[other], other_name).points_m
        for end in (0, -1):
            self._move_corner(old_m[end], points_m[end], fixed_index=index)
        paint = {"kind": side.kind, "mark": side.mark, "color": side.color}
        lane = replace_side(self.lanes[other], other_name, points_m=points_m, **paint, **{relation: index})
        if old_m.shape != points_m.shape or (old_m != points_m).any():
            lane = replace(lane, centerline_m=compute_centerline(lane.left.points_m, lane.right.points_m).round(3))
        self.lanes[other] = lane
        self.lanes[index] = replace_side(self.lanes[index], side_name, **{relation: other})

    def _clear_adjacency(self, index: int, side_name: str) -> None:
        if adjacent := self.get_adjacent_lane(index, side_name):
            for lane_index, name in ((index, side_name), adjacent):
                self.lanes[lane_index] = replace_side(self.lanes[lane_index], name, beyond=None, opposite=None)

    def _snap_ends(self, source: int, target: int, overlap_m: float) -> None:
        """Link two lanes whose ends nearly meet. The corners of the one that is not pinned move."""
        moves_source = target in self.pinned and source not in self.pinned
        fixed, moved, end = (target, source, -1) if moves_source else (source, target, 0)
        if overlap_m > min(MAX_SNAP_DISTANCE_M, compute_length_m(self.lanes[moved].centerline_m) / 2):
            raise LinkError(
                f"{describe_lane(self.lanes[target])} starts {overlap_m:.1f} m behind the end of "
                f"{describe_lane(self.lanes[source])}: remove the link, or move their ends together"
            )
        for side_name in SIDE_NAMES:
            old_m = getattr(self.lanes[moved], side_name).points_m[end]
            self._move_corner(old_m, getattr(self.lanes[fixed], side_name).points_m[-1 - end], fixed_index=fixed)
        self.set_link(source, target, is_linked=True)

    def _move_corner(self, old_m: Floats, new_m: Floats, *, fixed_index: int) -> None:
        """Move a corner in all lanes that have it, except one, so that their links and shared sides stay intact."""
        if (old_m == new_m).all():
            return
        for index in self.list_nearby(old_m[None]):
            for side_name in SIDE_NAMES if index != fixed_index else ():
                lane = self.lanes[index]
                side_m = getattr(lane, side_name).points_m
                is_at_corner = np.abs(side_m[[0, -1]] - old_m).max(axis=1) <= CORNER_TOLERANCE_M
                if is_at_corner.any():
                    shifts_m = (new_m - side_m[[0, -1]]) * is_at_corner[:, None]
                    lane = replace_side(lane, side_name, points_m=blend_endpoints(side_m, *shifts_m).points_m.round(3))
                    centerline_m = blend_endpoints(lane.centerline_m, *shifts_m / 2).points_m.round(3)
                    self.lanes[index] = replace(lane, centerline_m=centerline_m)
