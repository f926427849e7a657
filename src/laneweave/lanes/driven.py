"""What trajectories say about lanes: the direction of those that they use, and lanes where the lines delimit none."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d

from laneweave.geometry.complex_plane import compute_directions
from laneweave.geometry.polyline import find_true_runs
from laneweave.lanes.centerlines import (
    NO_LINE,
    Centerline,
    build_centerline,
    concatenate_centerlines,
    get_points_m,
    reverse_centerline,
    split_by_centerline,
)
from laneweave.lanes.line_index import LineIndex
from laneweave.lanes.links import is_lane_change
from laneweave.lanes.map_matching import MIN_DIRECTED_SPAN_VERTICES, MapMatcher
from laneweave.lanes.road_surface import RoadSurface
from laneweave.lanes.sides import fit_sides
from laneweave.lanes.trajectories import TrajectorySegment
from laneweave.model.arrays import Bools

MIN_GAP_VERTICES = 8
"""A shorter gap is spanned by a link alone."""
LINK_MARGIN_VERTICES = 2
"""Left free at each end of a new candidate, for the link to its predecessor or successor."""
MAX_JUNCTION_VERTICES = 70
WRONG_WAY_RATIO = 4
"""A span is wrong-way driving, such as overtaking, if opposite spans exceed this ratio in both length and count."""
MAX_SWERVE_VERTICES = 40
OCCUPANCY_CELL_M = 3.0
CENTRING_SMOOTHING_M = 5.0
CENTRING_PRIOR_WEIGHT = 0.2
"""The weight of a candidate's initial position, in drives."""


def orient_by_trajectories(
    candidates: Sequence[Centerline], segments: Sequence[TrajectorySegment]
) -> tuple[list[Centerline], list[Centerline], list[TrajectorySegment]]:
    """Return the driven candidates in their majority direction, the others, and the segments less wrong-way spans."""
    # Directed candidate 2i is candidate i, and 2i + 1 is its reverse.
    matcher = MapMatcher(
        [directed for candidate in candidates for directed in (candidate, reverse_centerline(candidate))]
    )
    spans_by_segment = [
        matcher.match_trajectory(segment.centerline, MIN_DIRECTED_SPAN_VERTICES) for segment in segments
    ]
    lengths, counts = np.zeros((2, len(matcher.candidates)))
    for spans in spans_by_segment:
        for span in spans:
            lengths[span.candidate] += span.stop - span.start
            counts[span.candidate] += 1
    legal_segments = []
    for segment, spans in zip(segments, spans_by_segment, strict=True):
        keep_mask = np.ones(len(segment.centerline), dtype=bool)
        for span in spans:
            keep_mask[span.start : span.stop] = any(
                votes[span.candidate ^ 1] <= WRONG_WAY_RATIO * votes[span.candidate] for votes in (lengths, counts)
            )
        legal_segments += segment.split_by_mask(keep_mask, MIN_DIRECTED_SPAN_VERTICES)
    length_pairs = lengths.reshape(-1, 2)
    driven = [
        matcher.candidates[2 * index + int(pair.argmax())] for index, pair in enumerate(length_pairs) if pair.any()
    ]
    undriven = [candidate for candidate, pair in zip(candidates, length_pairs, strict=True) if not pair.any()]
    return driven, undriven, legal_segments


def build_road_candidates(
    candidates: Sequence[Centerline], segments: Sequence[TrajectorySegment], surface: RoadSurface
) -> list[Centerline]:
    """Return new candidates where ``segments`` follow a road, outside junctions, and match none of ``candidates``."""
    matcher = MapMatcher(candidates)
    gaps = [gap for segment in segments for gap in _find_gaps(matcher, segment.centerline)]
    masks = split_by_centerline(surface.has_lines_on_both_sides(concatenate_centerlines(gaps)), gaps)
    return _cover_gaps(
        [gap[run] for gap, mask in zip(gaps, masks, strict=True) for run in _find_road_runs(mask)], surface.lines
    )


def _find_road_runs(is_bounded: Bools) -> list[slice]:
    """Return the runs that have lines on both sides, or that lack them for longer than any junction."""
    on_road = np.zeros(len(is_bounded), dtype=bool)
    for run in find_true_runs(is_bounded, MIN_GAP_VERTICES):
        on_road[run] = True
    for run in find_true_runs(~on_road, MAX_JUNCTION_VERTICES):
        on_road[run] = True
    return find_true_runs(on_road)


def build_terminal_candidates(
    covered: Sequence[Centerline], segments: Sequence[TrajectorySegment], lines: LineIndex
) -> list[Centerline]:
    """Return new candidates for the first and last parts of ``segments``, where those match none of ``covered``."""
    matcher = MapMatcher(covered)
    gaps = []
    for segment in segments:
        spans = matcher.match_trajectory(segment.centerline)
        if spans:
            gaps.append(segment.centerline[: max(0, spans[0].start - LINK_MARGIN_VERTICES)])
            gaps.append(segment.centerline[spans[-1].stop + LINK_MARGIN_VERTICES :])
        else:
            gaps.append(segment.centerline)
    return _cover_gaps([gap for gap in gaps if len(gap) >= MIN_GAP_VERTICES], lines)


def _cover_gaps(gaps: Sequence[Centerline], lines: LineIndex) -> list[Centerline]:
    """Each iteration adds the longest gaps that do not touch each other, and matches the remaining gaps to those."""
    new_candidates: list[Centerline] = []
    while gaps:
        selected, deferred = _select_disjoint_gaps(sorted(gaps, key=len, reverse=True))
        matcher = MapMatcher(
            fit_sides([build_centerline(get_points_m(gap), smoothing_m=1.5) for gap in selected], lines)
        )
        new_candidates += matcher.candidates
        gaps = [remainder for gap in deferred for remainder in _find_remainders(matcher, gap)]
    return new_candidates


def _find_gaps(matcher: MapMatcher, trajectory: Centerline) -> Iterator[Centerline]:
    """Yield the unmatched parts of ``trajectory``, except for swerves and lane changes."""
    spans = matcher.match_trajectory(trajectory)
    for before, after in zip([None, *spans], [*spans, None], strict=True):
        start = before.stop + LINK_MARGIN_VERTICES if before else 0
        stop = after.start - LINK_MARGIN_VERTICES if after else len(trajectory)
        if stop - start < MIN_GAP_VERTICES:
            continue
        if before and after and stop - start < MAX_SWERVE_VERTICES:
            advance = after.first_vertex - before.last_vertex
            is_swerve = before.candidate == after.candidate and 0 < advance < 2 * MAX_SWERVE_VERTICES
            if is_swerve or is_lane_change(matcher.candidates, before, after):
                continue
        yield trajectory[start:stop]


def _select_disjoint_gaps(gaps: Sequence[Centerline]) -> tuple[list[Centerline], list[Centerline]]:
    """Greedily select gaps in order if they touch no selected one. Return the selected and the other gaps."""
    selected = []
    deferred = []
    occupied_cells: set[complex] = set()
    for gap in gaps:
        cells = set(np.round(gap["position_m"] / OCCUPANCY_CELL_M).tolist())
        if occupied_cells.isdisjoint(cells):
            selected.append(gap)
            occupied_cells.update(cell + x + y for cell in cells for x in (-1, 0, 1) for y in (-1j, 0, 1j))
        else:
            deferred.append(gap)
    return selected, deferred


def _find_remainders(matcher: MapMatcher, gap: Centerline) -> list[Centerline]:
    """Return the parts of ``gap`` that are still unmatched."""
    is_unmatched = np.ones(len(gap), dtype=bool)
    for span in matcher.match_trajectory(gap):
        is_unmatched[max(0, span.start - LINK_MARGIN_VERTICES) : span.stop + LINK_MARGIN_VERTICES] = False
    return [gap[run] for run in find_true_runs(is_unmatched, MIN_GAP_VERTICES)]


def centre_on_trajectories(
    candidates: Sequence[Centerline], segments: Sequence[TrajectorySegment], lines: LineIndex
) -> list[Centerline]:
    """Shift each vertex that lacks a line on a side by the mean lateral offset of the trajectories through it."""
    matcher = MapMatcher(candidates)
    accumulators = [np.zeros((2, len(candidate))) for candidate in candidates]
    for segment in segments:
        for span in matcher.match_trajectory(segment.centerline, MIN_DIRECTED_SPAN_VERTICES):
            rows = np.linspace(span.first_vertex, span.last_vertex, span.stop - span.start).round().astype(np.int64)
            vertices = candidates[span.candidate][rows]
            driven_m = segment.centerline["position_m"][span.start : span.stop]
            lateral_m = ((driven_m - vertices["position_m"]) / vertices["direction"]).imag
            np.add.at(accumulators[span.candidate].T, rows, np.column_stack((lateral_m, np.ones(len(rows)))))
    shifted = [candidate.copy() for candidate in candidates]
    for candidate, (sums_m, counts) in zip(shifted, accumulators, strict=True):
        sums_m *= (candidate["side_lines"] == NO_LINE).any(axis=1)
        sums_m, counts = gaussian_filter1d([sums_m, counts], CENTRING_SMOOTHING_M)
        candidate["position_m"] += 1j * candidate["direction"] * sums_m / (counts + CENTRING_PRIOR_WEIGHT)
        candidate["direction"] = compute_directions(np.gradient(candidate["position_m"]))
    return fit_sides(shifted, lines)
