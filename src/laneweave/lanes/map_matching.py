"""Match trajectories to lane candidates with the Viterbi algorithm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from laneweave.geometry.jit import compile_kernel
from laneweave.geometry.polyline import find_runs
from laneweave.lanes.centerlines import (
    LEFT,
    RIGHT,
    STEP_M,
    Centerline,
    Vertices,
    compute_vertex_offsets,
    concatenate_centerlines,
)
from laneweave.model.arrays import Floats, Ints

NEIGHBOUR_COUNT = 10
MAX_ANGLE_RAD = np.radians(30)
UNMATCHED_COST = 1.6
SWITCH_COST = 3.0
MAX_SKIPPED_VERTICES = 4
MIN_SPAN_VERTICES = 3
MIN_DIRECTED_SPAN_VERTICES = 8
"""Shorter spans come from vehicles that cut a corner, and say nothing about a lane's direction or centre."""


class MatchedSpan(NamedTuple):
    """The vertices ``start:stop`` of a trajectory lie in a candidate from its ``first_vertex`` to ``last_vertex``."""

    candidate: int
    first_vertex: int
    last_vertex: int
    start: int
    stop: int


class MatchedSegment(NamedTuple):
    """The spans of one trajectory segment, in driving order."""

    drive_index: int
    centerline: Centerline
    spans: Sequence[MatchedSpan]


class MapMatcher:
    """An index over directed lane candidates."""

    def __init__(self, candidates: Sequence[Centerline]) -> None:
        self.candidates = candidates
        self._vertices = concatenate_centerlines(candidates)
        self._offsets = compute_vertex_offsets(candidates)
        self._candidate_indices = np.repeat(np.arange(len(candidates)), np.diff(self._offsets))
        self._tree = cKDTree(_embed_vertices(self._vertices))

    def match_trajectory(self, trajectory: Centerline, min_vertices: int = MIN_SPAN_VERTICES) -> list[MatchedSpan]:
        """Return the spans of at least ``min_vertices`` vertices, in order. Switching candidates is penalized."""
        if not self.candidates:
            return []
        neighbour_rows = self._tree.query(_embed_vertices(trajectory), NEIGHBOUR_COUNT, distance_upper_bound=3.5)[1]
        rows = np.minimum(neighbour_rows, len(self._vertices) - 1)
        neighbours = self._vertices[rows]
        offsets_m = (trajectory["position_m"][:, None] - neighbours["position_m"]) / neighbours["direction"]
        half_widths_m = neighbours["half_widths_m"]
        lateral_errors = np.abs(offsets_m.imag) / np.where(
            offsets_m.imag > 0, half_widths_m[..., LEFT], half_widths_m[..., RIGHT]
        )
        angle_errors = np.abs(np.angle(trajectory["direction"][:, None] / neighbours["direction"])) / MAX_ANGLE_RAD
        is_inside = (neighbour_rows == rows) & (np.abs(offsets_m.real) < 0.7 * STEP_M)
        is_inside &= (lateral_errors < 1) & (angle_errors < 1)
        # The ids of different candidates are far apart, so that any long skip is a switch.
        vertex_ids = rows + 2 * MAX_SKIPPED_VERTICES * self._candidate_indices[rows]
        states = _run_viterbi(np.where(is_inside, lateral_errors**2 + 0.5 * angle_errors**2, np.inf), vertex_ids)
        is_matched = states < NEIGHBOUR_COUNT
        selection = (np.arange(len(trajectory)), states % NEIGHBOUR_COUNT)
        rows = rows[selection]
        is_switch = np.abs(np.diff(vertex_ids[selection], prepend=0)) > MAX_SKIPPED_VERTICES
        spans = []
        for start, stop in find_runs(np.where(is_matched, np.cumsum(is_switch), -1)):
            if is_matched[start] and stop - start >= min_vertices:
                candidate = int(self._candidate_indices[rows[start]])
                first_vertex, last_vertex = (rows[[start, stop - 1]] - self._offsets[candidate]).tolist()
                spans.append(MatchedSpan(candidate, first_vertex, last_vertex, start, stop))
        return spans


def _embed_vertices(vertices: Vertices) -> Floats:
    """Return (N, 5) points that are close when vertices agree in position, elevation and direction."""
    positions_m = vertices["position_m"]
    directions = 3 * vertices["direction"]
    return np.column_stack(
        (positions_m.real, positions_m.imag, 0.8 * vertices["z_m"], directions.real, directions.imag)
    )


@compile_kernel
def _run_viterbi(costs: Floats, vertex_ids: Ints) -> Ints:
    """Return the (T,) minimum-cost states for (T, K) emission costs and vertex ids. State K means unmatched."""
    step_count, unmatched = costs.shape
    totals = np.zeros((step_count + 1, unmatched + 1))
    backpointers = np.zeros((step_count, unmatched + 1), np.int64)
    for step in range(step_count):
        for state in range(unmatched + 1):
            best = np.inf
            for previous in range(unmatched + 1):
                total = totals[step, previous]
                if step and (state == unmatched) != (previous == unmatched):
                    total += SWITCH_COST / 2
                elif (
                    step
                    and state < unmatched
                    and abs(vertex_ids[step, state] - vertex_ids[step - 1, previous]) > MAX_SKIPPED_VERTICES
                ):
                    total += SWITCH_COST
                if total < best:
                    best = total
                    backpointers[step, state] = previous
            totals[step + 1, state] = best + (UNMATCHED_COST if state == unmatched else costs[step, state])
    states = np.empty(step_count, np.int64)
    state = int(np.argmin(totals[step_count]))
    for step in range(step_count - 1, -1, -1):
        states[step] = state
        state = backpointers[step, state]
    return states
