"""Links between lane candidates, and those that trajectories show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from laneweave.geometry.polyline import resample_by_count
from laneweave.geometry.smoothing import smooth_gaussian
from laneweave.lanes.centerlines import (
    LEFT,
    MIN_PARALLEL_COSINE,
    NO_LINE,
    RIGHT,
    Centerline,
    Vertices,
    get_points_m,
)
from laneweave.lanes.curves import MIN_RADIUS_M, SAMPLE_COUNT, Curves, build_hermite_curves, fit_curves
from laneweave.lanes.map_matching import MatchedSegment, MatchedSpan
from laneweave.lanes.road_surface import RoadSurface

MIN_PARALLEL_VERTICES = 10
"""Candidates that run side by side for this many vertices, both before and after a transition, are two lanes."""
MIN_LANE_OFFSET_M = 2.0
MAX_CLUSTER_GAP_VERTICES = 15
MAX_END_SNAP_VERTICES = 15
"""A vehicle that leaves a candidate this near its end has left it at the end."""
MAX_RETRACTION_VERTICES = 12
TAPER_VERTICES = 3
MAX_DEVIATION_M = 3.0
"""A link keeps the shape that was driven if a regular curve is further from it."""
MIN_DRIVEN_RADIUS_M = 0.75 * MIN_RADIUS_M


@dataclass(frozen=True, eq=False)
class Link:
    """A connection from a vertex of the candidate ``source`` to a vertex of the candidate ``target``."""

    source: int
    source_vertex: int
    target: int
    target_vertex: int
    curve: Centerline
    probability: float
    """That the link exists, if both its candidates do."""
    drive_indices: frozenset[int] = frozenset()


class _Transition(NamedTuple):
    """One passage from the span ``before`` to the span ``after``."""

    before: MatchedSpan
    after: MatchedSpan
    segment: MatchedSegment


def is_lane_change(candidates: Sequence[Centerline], before: MatchedSpan, after: MatchedSpan) -> bool:
    """Whether a transition crosses the line that two candidates share, or enters one that runs alongside."""
    source = candidates[before.candidate]
    departure = source[before.last_vertex]
    arrival = candidates[after.candidate][after.first_vertex]
    if (departure["direction"] / arrival["direction"]).real < MIN_PARALLEL_COSINE:
        return False
    if any(departure["side_lines"][side] == arrival["side_lines"][1 - side] != NO_LINE for side in (LEFT, RIGHT)):
        return True
    lateral_m = ((arrival["position_m"] - departure["position_m"]) / departure["direction"]).imag
    min_overlap = MIN_PARALLEL_VERTICES + after.start - before.stop
    runs_alongside = len(source) - before.last_vertex > min_overlap and after.first_vertex >= min_overlap
    return bool(abs(lateral_m) > MIN_LANE_OFFSET_M and runs_alongside)


def build_driven_links(
    candidates: Sequence[Centerline], segments: Sequence[MatchedSegment], surface: RoadSurface
) -> tuple[list[Link], int]:
    """Return one link for each cluster of transitions, and the number of clusters that turn too tightly for one."""
    links = []
    failure_count = 0
    for cluster in _cluster_transitions(candidates, segments):
        transition = cluster[len(cluster) // 2]
        drive_indices = frozenset(member.segment.drive_index for member in cluster)
        source = transition.before.candidate
        target = transition.after.candidate
        for departure, arrival in _propose_endpoints(len(candidates[source]), transition):
            start = candidates[source][departure : departure + 1]
            curve = _fit_driven_curve(start, candidates[target][arrival : arrival + 1], transition, surface)
            if curve is not None:
                links.append(Link(source, departure, target, arrival, curve, 1.0, drive_indices))
                break
        else:
            failure_count += 1
    return links, failure_count


def _cluster_transitions(
    candidates: Sequence[Centerline], segments: Sequence[MatchedSegment]
) -> Iterator[list[_Transition]]:
    """Yield the transitions other than lane changes, grouped by their candidates and their position."""
    transitions_by_pair = defaultdict(list)
    for segment in segments:
        for before, after in pairwise(segment.spans):
            stays_in_lane = before.candidate == after.candidate and after.first_vertex >= before.last_vertex
            if not (stays_in_lane or is_lane_change(candidates, before, after)):
                transitions_by_pair[before.candidate, after.candidate].append(_Transition(before, after, segment))
    for _, transitions in sorted(transitions_by_pair.items()):
        transitions.sort(key=lambda transition: (transition.before.last_vertex, transition.after.first_vertex))
        gaps = np.diff([transition.before.last_vertex for transition in transitions])
        for start, stop in pairwise([0, *np.flatnonzero(gaps > MAX_CLUSTER_GAP_VERTICES) + 1, len(transitions)]):
            yield transitions[start:stop]


def _propose_endpoints(source_length: int, transition: _Transition) -> Iterator[tuple[int, int]]:
    """Yield source and target vertices for a link, from the candidates' ends to further and further apart."""
    before, after, _ = transition
    is_at_end = source_length - before.last_vertex <= MAX_END_SNAP_VERTICES
    is_at_start = after.first_vertex < MAX_END_SNAP_VERTICES
    for retraction in range(TAPER_VERTICES, MAX_RETRACTION_VERTICES + 1, TAPER_VERTICES):
        departure = max(before.last_vertex - retraction, before.first_vertex)
        arrival = min(after.first_vertex + retraction, after.last_vertex)
        yield from dict.fromkeys(
            (source_vertex, target_vertex)
            for source_vertex in (source_length - 1 if is_at_end else departure, departure)
            for target_vertex in (0 if is_at_start else arrival, arrival)
        )


def _fit_driven_curve(
    start: Vertices, end: Vertices, transition: _Transition, surface: RoadSurface
) -> Centerline | None:
    """Return a drivable curve between two (1,) vertices that stays near the trajectory, or ``None``."""
    before, after, segment = transition
    driven = segment.centerline[before.stop - 1 : after.start + 1]
    curves, is_drivable = fit_curves(start, end, surface)
    deviations_m = np.abs(driven["position_m"][:, None] - curves.vertices["position_m"]).min(axis=1)
    if is_drivable[0] and deviations_m[TAPER_VERTICES:-TAPER_VERTICES].max(initial=0.0) <= MAX_DEVIATION_M:
        return curves.vertices[0]
    trajectory = segment.centerline[before.start : after.stop]
    first = np.abs(trajectory["position_m"][: before.stop - before.start] - start["position_m"]).argmin()
    last = np.abs(trajectory["position_m"] - end["position_m"])[after.start - before.start :].argmin()
    curves = _warp_trajectory(trajectory[first : after.start - before.start + last + 1], start, end)
    return curves.vertices[0] if curves.min_radii_m[0] >= MIN_DRIVEN_RADIUS_M else None


def _warp_trajectory(trajectory: Centerline, start: Vertices, end: Vertices) -> Curves:
    """Return ``trajectory`` deformed by the cubic displacement that makes it tangent to ``start`` and ``end``."""
    points_m = resample_by_count(smooth_gaussian(get_points_m(trajectory), 1.5), SAMPLE_COUNT)
    reference_m = build_hermite_curves(trajectory[:1], trajectory[-1:]).vertices["position_m"]
    displacements_m = build_hermite_curves(start, end).vertices["position_m"] - reference_m
    return Curves.from_positions(points_m[:, :2] @ [1, 1j] + displacements_m, start, end)
