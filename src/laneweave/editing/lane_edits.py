"""Applying edits to lanes that were built again, and may be cut, shaped and linked differently."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count, product
from typing import Any, NamedTuple, cast

import numpy as np

from laneweave.editing.anchors import (
    LineSamples,
    build_geometry,
    measure_deviation_m,
    measure_offsets_m,
    project_points,
    sample_line,
)
from laneweave.editing.lane_geometry import (
    compute_corner_gap_m,
    list_lines_m,
    match_dimensions,
    replace_lines,
    replace_side,
)
from laneweave.editing.lane_graph import CORNER_TOLERANCE_M, MAX_LATERAL_SNAP_M, LaneGraph, LinkError
from laneweave.editing.records import IDS_PER_EDIT, Edit, flag_as_edited
from laneweave.editing.tags import SIDE_NAMES, apply_tag_changes, find_tag_changes
from laneweave.geometry.polyline import compute_length_m
from laneweave.model import Map, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.lane import ELEMENT_ID_FIELDS

MATCH_DISTANCE_M = 1.6
"""Between centerlines: under half the width of a lane."""
JUNCTION_MATCH_DISTANCE_M = 2.5
"""A way through a junction follows no paint, so it varies more from one build to the next."""
UNCHANGED_DISTANCE_M = 0.05
MIN_COVERAGE = 0.6
"""The fraction of a lane that must run along the recorded one."""
MIN_SECTION_COVERAGE = 0.9
MIN_SECTION_LENGTH_M = 1.0
MIN_END_SECTION_LENGTH_M = 3.0
"""A shorter overlap with the end of a recorded lane is too short to split off, and belongs to the next lane."""
MAX_LINK_GAP_M = 8.0
"""From the end of a recorded lane to that of the lane whose links it takes over."""
MAX_ROUTE_LANES = 3
"""Between the two lanes of a link, such as a connector and the pieces at its ends."""
MAX_ROUTE_SURPLUS_M = 15.0


class EditedLanes(NamedTuple):
    """The result of ``apply_lane_edits``."""

    lanes: list[MapLane]
    link_errors: dict[int, str]
    """By edit id, why a link could not be made or removed."""


class LaneEditor:
    """The lanes of one map, to which edits are applied in the order in which they were made."""

    def __init__(self, lanes: Sequence[MapLane]) -> None:
        self.graph = LaneGraph(lanes)
        self.link_errors: dict[int, str] = {}
        self._index_by_id = {lane.id: index for index, lane in enumerate(lanes)}
        self._new_ids = count(-1, -1)
        self._dimensions = lanes[0].centerline_m.shape[1] if lanes else None

    def find_lanes(self, anchor: MapLane, neighbors_m: Sequence[Floats], *, skip_pinned: bool = False) -> list[int]:
        """Return the lanes along ``anchor`` in its direction, in order. A longer lane is split at the anchor's ends.

        Args:
            skip_pinned: Leave out the lanes that another edit placed, unless they have the anchor's id.
        """
        graph = self.graph
        line_m = anchor.centerline_m

        def list_candidates() -> list[int]:
            return [i for i in graph.list_nearby(line_m, MATCH_DISTANCE_M) if not (skip_pinned and i in graph.pinned)]

        pinned = self._list_pinned(anchor)
        if pinned and skip_pinned:
            return pinned
        candidates = sorted(list_candidates(), key=lambda index: graph.lanes[index].id != anchor.id)
        for index in candidates:
            if _is_unchanged(graph.lanes[index].centerline_m, line_m):
                return [index]
        for index in candidates:
            if self._has_matching_section(index, anchor, neighbors_m):
                graph.split_lane(index, line_m[-1])  # The first piece keeps the index, so the end comes first.
                graph.split_lane(index, line_m[0])
        matches = [
            index
            for index in list_candidates()
            if _is_match(sample_line(graph.lanes[index].centerline_m), anchor, neighbors_m, MIN_COVERAGE)
        ]
        return (
            sorted(matches, key=lambda index: project_points(line_m, graph.lanes[index].centerline_m).mean()) or pinned
        )

    def _list_pinned(self, anchor: MapLane) -> list[int]:
        """Return the lane that an earlier edit placed under the id of ``anchor``, if there is one."""
        index = self._index_by_id.get(anchor.id, -1)
        return [index] if index in self.graph.pinned and index not in self.graph.removed else []

    def find_lane_end(
        self, anchor: MapLane, end: int, neighbors_m: Sequence[Floats], max_overshoot_m: float
    ) -> int | None:
        """Return the lane at the start (``end`` 0) or end (-1) of ``anchor``. One that runs on further is split."""
        graph = self.graph
        position_m = anchor.centerline_m[end]

        def measure_distance_m(index: int) -> float:
            return float(build_geometry(graph.lanes[index].centerline_m).distance(build_geometry(position_m[None])))

        def is_match(index: int) -> bool:
            samples = sample_line(graph.lanes[index].centerline_m)
            is_whole_match = _is_match(samples, anchor, neighbors_m, MIN_COVERAGE)
            min_length_m = min(MIN_END_SECTION_LENGTH_M, compute_length_m(anchor.centerline_m) / 2)
            return is_whole_match or self._has_matching_section(index, anchor, neighbors_m, min_length_m)

        nearby = sorted(graph.list_nearby(anchor.centerline_m, MATCH_DISTANCE_M), key=measure_distance_m)
        unchanged = (i for i in nearby if _is_unchanged(graph.lanes[i].centerline_m, anchor.centerline_m))
        index = next(chain(unchanged, filter(is_match, nearby), self._list_pinned(anchor)), None)
        if (
            index is None
            or np.linalg.norm(graph.lanes[index].centerline_m[end, :2] - position_m[:2]) <= max_overshoot_m
        ):
            return index
        piece = graph.split_lane(index, position_m)
        return index if end or piece is None else piece

    def find_link_route(self, first: MapLane, second: MapLane, neighbors_m: Sequence[Floats]) -> list[int]:
        """Return the lanes that stand for the recorded link from ``first`` to ``second``, if there are any."""
        target = self.find_lane_end(second, 0, neighbors_m, 0.0)
        source = self.find_lane_end(first, -1, neighbors_m, 0.0)
        return [] if source is None or target is None else self.find_route(source, target)

    def find_route(self, source: int, target: int) -> list[int]:
        """Return the lanes from ``source`` to ``target`` if they lead there directly, or else an empty list."""
        lanes = self.graph.lanes
        gap_m = np.linalg.norm(lanes[source].centerline_m[-1, :2] - lanes[target].centerline_m[0, :2])
        routes = [([source], 0.0)]
        for route, length_m in routes:
            for index in lanes[route[-1]].successors:
                if index == target:
                    return [*route, target]
                total_m = length_m + compute_length_m(lanes[index].centerline_m)
                if len(route) <= MAX_ROUTE_LANES and total_m <= 1.6 * gap_m + MAX_ROUTE_SURPLUS_M:
                    routes.append(([*route, index], total_m))
        return []

    def apply_edit(self, edit: Edit) -> None:
        """Apply an edit whose target is a lane or a link."""
        graph = self.graph
        first_new_index = len(graph.lanes)
        self._new_ids = count(-edit.id * IDS_PER_EDIT, -1)
        self._dimensions = self._dimensions or cast(MapLane, edit.features[0]).centerline_m.shape[1]
        before, after = (
            [match_dimensions(cast(MapLane, lane), self._dimensions) for lane in lanes]
            for lanes in (edit.before, edit.after)
        )
        if edit.target == "link":
            try:
                (self._add_link if after else self._delete_link)(edit, *(after or before))
            except LinkError as error:
                self.link_errors[edit.id] = str(error)
        elif edit.kind == "deleted":
            for index in self.find_lanes(before[0], edit.neighbors_m, skip_pinned=True):
                graph.remove_lane(index)
        elif edit.kind == "retagged":
            self._retag_lane(edit, before[0], after[0])
        else:
            self._pin_lane(edit, before[0] if before else None, after[0])
        for index in range(first_new_index, len(graph.lanes)):
            if index not in graph.removed:
                self._register_id(index)

    def _register_id(self, index: int) -> None:
        """Give a lane an id if it has none. Another lane with its id, such as a split piece, gets a new one."""
        lanes = self.graph.lanes
        if lanes[index].id is None:
            lanes[index] = replace(lanes[index], id=next(self._new_ids))
        other = self._index_by_id.get(lanes[index].id, index)
        self._index_by_id[lanes[index].id] = index
        if other != index and other not in self.graph.removed:
            lanes[other] = replace(lanes[other], id=None)
            self._register_id(other)

    def _has_matching_section(
        self, index: int, anchor: MapLane, neighbors_m: Sequence[Floats], min_length_m: float = MIN_SECTION_LENGTH_M
    ) -> bool:
        """Return whether a lane runs along ``anchor`` wherever it lies between the anchor's ends."""
        centerline_m = self.graph.lanes[index].centerline_m
        start_m, end_m = project_points(centerline_m, anchor.centerline_m[[0, -1]])
        if end_m - start_m < min_length_m:
            return False
        return _is_match(sample_line(centerline_m, start_m, end_m), anchor, neighbors_m, MIN_SECTION_COVERAGE)

    def _retag_lane(self, edit: Edit, before: MapLane, after: MapLane) -> None:
        graph = self.graph
        changes = find_tag_changes(before, after)
        for index in self.find_lanes(before, edit.neighbors_m) or [self._pin_lane(edit, None, after)]:
            graph.lanes[index] = flag_as_edited(apply_tag_changes(graph.lanes[index], changes))
            for side_name, field in product(SIDE_NAMES, ("kind", "mark", "color")):
                name = f"{side_name}.{field}"
                if name in changes and (adjacent := graph.get_adjacent_lane(index, side_name)):
                    other, other_name = adjacent  # A shared side is one line, with one paint.
                    graph.lanes[other] = replace_side(graph.lanes[other], other_name, **{field: changes[name]})

    def _pin_lane(self, edit: Edit, before: MapLane | None, after: MapLane) -> int:
        """Insert ``after`` instead of the lanes along ``before`` and along itself, and return its index."""
        graph = self.graph
        after = replace(after, id=None) if edit.kind == "added" and edit.target == "lane" else after
        old = [] if before is None else self.find_lanes(before, edit.neighbors_m, skip_pinned=True)
        replaced = old if old and edit.kind == "moved" else []
        if len(replaced) == 1:  # The evidence and the tags stay up to date.
            after = replace(replace_lines(graph.lanes[old[0]], *list_lines_m(after)), id=after.id)
        predecessors, successors = self._remove_chain(old, after, max_gap_m=np.inf if replaced else -1.0)
        duplicates = self.find_lanes(after, edit.neighbors_m, skip_pinned=True)
        more_predecessors, more_successors = self._remove_chain(duplicates, after, max_gap_m=MAX_LINK_GAP_M)
        if not after.in_junction:
            opposed = replace(after, centerline_m=after.centerline_m[::-1], id=None)
            for index in self.find_lanes(opposed, edit.neighbors_m, skip_pinned=True):
                graph.remove_lane(index)
        index = graph.append_lane(flag_as_edited(after))
        self._register_id(index)
        graph.pinned.add(index)
        graph.share_sides(index)
        links = [(source, index) for source in predecessors + more_predecessors]
        links += [(index, target) for target in successors + more_successors]
        is_restored = not (old or duplicates) and (edit.kind != "added" or edit.target == "link")
        self._link_pinned_lane(edit, index, links, MAX_LATERAL_SNAP_M if is_restored else CORNER_TOLERANCE_M)
        return index

    def _remove_chain(self, indices: Sequence[int], lane: MapLane, max_gap_m: float) -> tuple[list[int], list[int]]:
        """Remove consecutive lanes. Return their links at each end that is within ``max_gap_m`` of that of ``lane``."""
        if not indices:
            return [], []
        graph = self.graph
        start_gap_m, end_gap_m = (
            np.linalg.norm(graph.lanes[indices[end]].centerline_m[end] - lane.centerline_m[end]) for end in (0, -1)
        )
        predecessors = graph.list_predecessors(indices[0]) if start_gap_m <= max_gap_m else []
        successors = list(graph.lanes[indices[-1]].successors) if end_gap_m <= max_gap_m else []
        for index in indices:
            graph.remove_lane(index)
        return predecessors, successors

    def _link_pinned_lane(self, edit: Edit, index: int, links: list[tuple[int, int]], max_gap_m: float) -> None:
        """Make ``links``, and those to the lanes whose corners are within ``max_gap_m`` of the pinned lane's."""
        graph = self.graph
        for other in graph.list_nearby(graph.lanes[index].centerline_m):
            pairs = ((other, index), (index, other)) if other != index else ()
            links += [(i, j) for i, j in pairs if compute_corner_gap_m(graph.lanes[i], graph.lanes[j]) <= max_gap_m]
        for source, target in dict.fromkeys(links):
            if not graph.removed & {source, target}:
                try:
                    graph.connect_lanes(source, target)
                except LinkError as error:
                    self.link_errors[edit.id] = str(error)

    def _add_link(self, edit: Edit, first: MapLane, second: MapLane) -> None:
        try:
            self._link_lane_ends(edit, first, second, MAX_LINK_GAP_M)
        except LinkError:
            # A lane has grown past its recorded end, which can leave no room for a tight turn.
            self._link_lane_ends(edit, first, second, 0.0)

    def _link_lane_ends(self, edit: Edit, first: MapLane, second: MapLane, max_overshoot_m: float) -> None:
        def find_or_restore(lane: MapLane, end: int) -> int:
            index = self.find_lane_end(lane, end, edit.neighbors_m, max_overshoot_m)
            return self._pin_lane(edit, None, lane) if index is None else index

        target = find_or_restore(second, 0)
        source = find_or_restore(first, -1)
        if not self.find_route(source, target):
            self.graph.connect_lanes(source, target)
        self.graph.lanes[source] = flag_as_edited(self.graph.lanes[source])

    def _delete_link(self, edit: Edit, first: MapLane, second: MapLane) -> None:
        if route := self.find_link_route(first, second, edit.neighbors_m):
            # The lane inside a junction belongs to this route alone, so the cut is next to it.
            source, target = route[:2] if first.in_junction else route[-2:]
            self.graph.lanes[source] = flag_as_edited(self.graph.lanes[source])
            self.graph.disconnect_lanes(source, target)
        elif (last := self.find_lane_end(first, -1, edit.neighbors_m, MAX_LINK_GAP_M)) is not None:
            self._unlink_successors_through(last, second.centerline_m[-1])

    def _unlink_successors_through(self, source: int, position_m: Floats) -> None:
        """Cut the links to the lanes that pass ``position_m``, which have absorbed a short recorded lane."""
        graph = self.graph
        point = build_geometry(position_m[None])
        for target in graph.lanes[source].successors:
            if build_geometry(graph.lanes[target].centerline_m).distance(point) <= MATCH_DISTANCE_M:
                graph.lanes[source] = flag_as_edited(graph.lanes[source])
                graph.disconnect_lanes(source, target)


def _is_unchanged(first_m: Floats, second_m: Floats) -> bool:
    end_gaps_m = np.abs(first_m[[0, -1], :2] - second_m[[0, -1], :2])
    return end_gaps_m.max() <= UNCHANGED_DISTANCE_M and measure_deviation_m(first_m, second_m) <= UNCHANGED_DISTANCE_M


def _is_match(samples: LineSamples, anchor: MapLane, neighbors_m: Sequence[Floats], min_coverage: float) -> bool:
    """Return whether ``samples`` run along ``anchor``, and along none of the unedited lanes more closely."""
    max_distance_m = JUNCTION_MATCH_DISTANCE_M if anchor.in_junction else MATCH_DISTANCE_M
    offsets_m = measure_offsets_m(samples, anchor.centerline_m, is_directed=True)
    if (offsets_m <= max_distance_m).mean() < min_coverage:
        return False
    cost_m = offsets_m.clip(max=2 * max_distance_m).mean()
    return all(
        measure_offsets_m(samples, neighbor_m, is_directed=True).clip(max=2 * max_distance_m).mean() > cost_m
        for neighbor_m in neighbors_m
    )


def apply_lane_edits(map_: Map, edits: Iterable[Edit]) -> EditedLanes:
    """Return the lanes of ``map_`` after those of ``edits`` whose target is a lane or a link."""
    editor = LaneEditor(map_.lanes)
    for edit in edits:
        if edit.target != "element":
            editor.apply_edit(edit)
    element_ids = {element.id for element in map_.elements}
    lanes = editor.graph.list_lanes()
    for index, lane in enumerate(lanes):
        if not all(element_ids.issuperset(getattr(lane, name)) for name in ELEMENT_ID_FIELDS):
            fields: dict[str, Any] = {
                name: [id_ for id_ in getattr(lane, name) if id_ in element_ids] for name in ELEMENT_ID_FIELDS
            }
            lanes[index] = replace(lane, **fields)
    return EditedLanes(lanes, editor.link_errors)
