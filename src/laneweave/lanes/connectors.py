"""The plausible ways through each junction, from the ends of its approaches to the starts of its exits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from laneweave.geometry.complex_plane import compute_directions
from laneweave.lanes.centerlines import (
    Vertices,
    build_vertex_tree,
    compute_relative_positions_m,
)
from laneweave.lanes.curves import Curves, find_divider_crossings, fit_curves, measure_overlaps_m
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.links import Link
from laneweave.lanes.mouths import group_endpoints, is_at_map_edge
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Floats, Ints
from laneweave.model.lane import MIN_TURN_RAD

MAX_CHORD_M = 65.0
MAX_TURN_CHORD_M = 50.0
MAX_TURN_RAD = np.radians(140)
"""A sharper turn is a U-turn, which is never inferred."""
MAX_OVERLAP_M = 3.0
MAX_UNMAPPED_M = 35.0
MAX_UNMAPPED_TURN_RAD = np.radians(20)
MAX_STRAIGHT_OFFSET_M = 2.5
MAX_STRAIGHT_SLOPE = 0.25
"""The lateral offset of a straight connector is at most ``MAX_STRAIGHT_OFFSET_M`` plus this times its length."""
LENGTH_COST = 0.1
"""A metre of length counts as this much lateral offset in the choice between straight connectors."""
STRAIGHT_PROBABILITY = 0.92
TURN_PROBABILITY = 0.78
BRANCH_PROBABILITY = 0.7


class _Movement(NamedTuple):
    """All drivable curves from one approach to one exit. Lanes are candidate indices, from left to right."""

    sources: list[int]
    targets: list[int]
    turn_rad: float
    offsets_m: Floats
    """(sources, targets) absolute lateral offsets, infinite where there is no curve."""
    length_m: float


def infer_connectors(lanes: CandidateIndex, surface: RoadSurface) -> list[Link]:
    """Return links from the last vertex of one lane to the first vertex of another."""
    starts = lanes.vertices[lanes.offsets[:-1]]
    ends = lanes.vertices[lanes.offsets[1:] - 1]
    pairs, curves = _find_drivable_pairs(ends, starts, lanes, surface)
    movements = _group_movements(pairs, curves, group_endpoints(ends, surface), group_endpoints(starts, surface))
    straights = [movement for movement in movements if abs(movement.turn_rad) < MIN_TURN_RAD]
    turns = [movement for movement in movements if abs(movement.turn_rad) >= MIN_TURN_RAD]
    probabilities = dict.fromkeys(_match_straight_lanes(straights), STRAIGHT_PROBABILITY)
    probabilities |= dict.fromkeys(_assign_turns(turns, {source for source, _ in probabilities}), TURN_PROBABILITY)
    probabilities |= dict.fromkeys(_connect_remaining_lanes(straights, list(probabilities)), BRANCH_PROBABILITY)
    rows = {(source, target): row for row, (source, target) in enumerate(pairs.tolist())}
    return [
        Link(source, len(lanes.centerlines[source]) - 1, target, 0, curves.vertices[rows[source, target]], probability)
        for (source, target), probability in sorted(probabilities.items())
    ]


def _compute_offsets_m(ends: Vertices, starts: Vertices) -> Floats:
    """Return the absolute lateral offsets, which are zero for two vertices on one circular arc."""
    chords_m = starts["position_m"] - ends["position_m"]
    return np.abs((chords_m / compute_directions(starts["direction"] + ends["direction"])).imag)


def _find_drivable_pairs(
    ends: Vertices, starts: Vertices, lanes: CandidateIndex, surface: RoadSurface
) -> tuple[Ints, Curves]:
    """Return the (K, 2) lanes between which a curve avoids kerbs, unbroken lines and other lanes, and the curves."""
    nearby = build_vertex_tree(ends).sparse_distance_matrix(
        build_vertex_tree(starts), MAX_CHORD_M, output_type="ndarray"
    )
    end = ends[nearby["i"]]
    start = starts[nearby["j"]]
    turns_rad = np.abs(np.angle(start["direction"] / end["direction"]))
    fits = (compute_relative_positions_m(end, start).real > 0) | (turns_rad > np.pi / 2)
    fits &= (compute_relative_positions_m(start, end).real < 0) | (turns_rad > np.pi / 2)
    fits &= np.where(
        turns_rad < MIN_TURN_RAD,
        _compute_offsets_m(end, start) < MAX_STRAIGHT_OFFSET_M + MAX_STRAIGHT_SLOPE * nearby["v"],
        (turns_rad < MAX_TURN_RAD) & (nearby["v"] < MAX_TURN_CHORD_M),
    )
    # Past the edge of the map nothing is known of the road, except that it may go on straight.
    at_edge = is_at_map_edge(lanes, surface)
    is_collinear = (turns_rad < MAX_UNMAPPED_TURN_RAD) & (_compute_offsets_m(end, start) < MAX_STRAIGHT_OFFSET_M)
    fits &= ~(at_edge[2 * nearby["i"] + 1] | at_edge[2 * nearby["j"]]) | (is_collinear & (nearby["v"] < MAX_UNMAPPED_M))
    pairs = np.column_stack((nearby["i"], nearby["j"]))[fits]
    curves, is_drivable = fit_curves(end[fits], start[fits], surface)
    pairs = pairs[is_drivable]
    curves = curves.select_rows(is_drivable)
    is_free = (measure_overlaps_m(curves, lanes) <= MAX_OVERLAP_M) & ~find_divider_crossings(curves, surface.lines)
    return pairs[is_free], curves.select_rows(is_free)


def _group_movements(pairs: Ints, curves: Curves, approaches: Sequence[Ints], exits: Sequence[Ints]) -> list[_Movement]:
    approach_by_lane, exit_by_lane = (
        {lane: (group, rank) for group, rows in enumerate(groups) for rank, lane in enumerate(rows.tolist())}
        for groups in (approaches, exits)
    )
    rows_by_movement = defaultdict(list)
    for row, (source, target) in enumerate(pairs.tolist()):
        rows_by_movement[approach_by_lane[source][0], exit_by_lane[target][0]].append(row)
    rotations = curves.vertices["direction"][:, -1] / curves.vertices["direction"][:, 0]
    pair_offsets_m = _compute_offsets_m(curves.vertices[:, 0], curves.vertices[:, -1])
    movements = []
    for (approach, exit_index), rows in sorted(rows_by_movement.items()):
        offsets_m = np.full((len(approaches[approach]), len(exits[exit_index])), np.inf)
        for row in rows:
            offsets_m[approach_by_lane[pairs[row, 0]][1], exit_by_lane[pairs[row, 1]][1]] = pair_offsets_m[row]
        turn_rad = float(np.angle(rotations[rows].sum()))
        length_m = float(curves.lengths_m[rows].mean())
        movements.append(
            _Movement(approaches[approach].tolist(), exits[exit_index].tolist(), turn_rad, offsets_m, length_m)
        )
    return movements


def _match_straight_lanes(movements: Sequence[_Movement]) -> list[tuple[int, int]]:
    """Match lanes one to one, within a movement by least squared offset, which keeps their order."""
    proposals = []
    for movement in movements:
        rows, columns = linear_sum_assignment(np.minimum(movement.offsets_m, 2 * MAX_STRAIGHT_OFFSET_M + 3) ** 2)
        for row, column in zip(rows, columns, strict=True):
            cost = movement.offsets_m[row, column] + LENGTH_COST * movement.length_m
            proposals.append((cost, movement.sources[row], movement.targets[column]))
    matches = {}
    matched_targets = set()
    for cost, source, target in sorted(proposals):
        if np.isfinite(cost) and source not in matches and target not in matched_targets:
            matches[source] = target
            matched_targets.add(target)
    return list(matches.items())


def _assign_turns(movements: Sequence[_Movement], through_sources: set[int]) -> Iterator[tuple[int, int]]:
    """Yield the turns: from the outermost lane on their side, and from the lanes beside it that go nowhere else."""
    sides_by_approach = defaultdict(set)
    for movement in movements:
        sides_by_approach[movement.sources[0]].add(movement.turn_rad > 0)
    for movement in movements:
        order = slice(None, None, 1 if movement.turn_rad > 0 else -1)
        sources = movement.sources[order]
        targets = movement.targets[order]
        is_drivable = np.isfinite(movement.offsets_m[order, order])
        turn_only_count = next((rank for rank, lane in enumerate(sources) if lane in through_sources), len(sources))
        if turn_only_count == len(sources) and len(sides_by_approach[movement.sources[0]]) == 2:
            turn_only_count = (len(sources) + 1) // 2
        elif turn_only_count == len(sources) != len(targets):
            # Unless the whole road bends, the other lanes go on into an arm that is not mapped.
            turn_only_count = 1
        first_column = 0
        for rank in range(max(1, min(turn_only_count, len(targets)))):
            columns = first_column + np.flatnonzero(is_drivable[rank, first_column:])
            if len(columns):
                yield sources[rank], targets[columns[0]]
                first_column = min(columns[0] + 1, len(targets) - 1)


def _connect_remaining_lanes(
    movements: Sequence[_Movement], pairs: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield a straight fork into each lane that nothing leads to, and a merge out of each that leads nowhere."""
    linked_sources = {source for source, _ in pairs}
    linked_targets = {target for _, target in pairs}
    proposals = [
        (
            movement.offsets_m[row, column] + LENGTH_COST * movement.length_m,
            movement.sources[row],
            movement.targets[column],
        )
        for movement in movements
        for row, column in np.argwhere(np.isfinite(movement.offsets_m)).tolist()
    ]
    for _, source, target in sorted(proposals):
        if source not in linked_sources or target not in linked_targets:
            linked_sources.add(source)
            linked_targets.add(target)
            yield source, target
