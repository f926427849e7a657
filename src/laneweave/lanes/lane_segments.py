"""Cut candidates and links into the segments that become a map's lanes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import find_runs
from laneweave.lanes.centerlines import LEFT, NO_LINE, RIGHT, stack_xyz
from laneweave.lanes.cross_sections import NO_VERTEX, CrossSections
from laneweave.lanes.curves import FRACTIONS
from laneweave.lanes.links import Link
from laneweave.lanes.map_matching import MatchedSegment
from laneweave.lanes.sides import MIN_RUN_VERTICES
from laneweave.model.arrays import Floats

MAX_LANE_VERTICES = 100
SIDE_CHANGE_SNAP_VERTICES = 3
MIN_CORNER_DISTANCE_M = 0.5

_SPAN = np.dtype([("first_vertex", np.int64), ("last_vertex", np.int64), ("drive_index", np.int64)])


@dataclass(frozen=True, eq=False)
class LaneSegment:
    """A lane between two split vertices of ``CrossSections``."""

    start: int
    end: int
    sides_m: Floats
    """(2, N, 3) points of the left and the right side."""
    side_lines: tuple[int, ...]
    drive_indices: frozenset[int]
    confidence: float
    is_link: bool = False


def build_segments(
    sections: CrossSections, links: Sequence[Link], matches: Sequence[MatchedSegment]
) -> list[LaneSegment]:
    """Split candidates at links and where their sides change, and return their segments followed by the links'."""
    offsets = sections.offsets
    links_by_splits: dict[tuple[int, int], Link] = {}
    for link in links:
        start = sections.add_split(offsets[link.source] + link.source_vertex)
        end = sections.add_split(offsets[link.target] + link.target_vertex)
        links_by_splits.setdefault((start, end), link)
    _split_at_side_changes(sections)
    sections.align_corners()
    spans_by_candidate = defaultdict(list)
    for match in matches:
        for span in match.spans:
            offset = offsets[span.candidate]
            spans_by_candidate[span.candidate].append(
                (offset + span.first_vertex, offset + span.last_vertex, match.drive_index)
            )
    segments = []
    for candidate, splits in enumerate(sections.splits_by_candidate):
        span_table = np.array(spans_by_candidate[candidate], dtype=_SPAN)
        segments += [_build_road_segment(sections, start, end, span_table) for start, end in pairwise(splits)]
    return segments + [
        _build_link_segment(sections, start, end, link) for (start, end), link in links_by_splits.items()
    ]


def _split_at_side_changes(sections: CrossSections) -> None:
    """Split where a side's line or neighbour changes, then subdivide segments over ``MAX_LANE_VERTICES``."""
    adjacent = sections.adjacent_vertices
    neighbours = np.where(adjacent == NO_VERTEX, NO_VERTEX, sections.candidate_indices[adjacent])
    for first, stop in pairwise(sections.offsets):
        for values in (*neighbours[first:stop].T, *sections.vertices["side_lines"][first:stop].T):
            for start, end in find_runs(values):
                if end - start >= MIN_RUN_VERTICES and values[start] != NO_LINE:
                    sections.add_split(first + start, SIDE_CHANGE_SNAP_VERTICES)
                    sections.add_split(first + end - 1, SIDE_CHANGE_SNAP_VERTICES)
    for splits in sections.splits_by_candidate:
        for start, end in pairwise(list(splits)):
            for position in np.linspace(start, end, 2 + (end - start) // MAX_LANE_VERTICES)[1:-1]:
                sections.add_split(round(position), MAX_LANE_VERTICES // 4)


def _build_road_segment(sections: CrossSections, start: int, end: int, spans: Records) -> LaneSegment:
    """Return the part of a candidate between two splits. ``spans`` holds the candidate's ``_SPAN`` records."""
    vertices = sections.vertices[start : end + 1]
    positions_m = sections.sides_m[start : end + 1]
    # Aligning a cross section may have moved its corners past the next vertices.
    keep_mask = np.ones(len(vertices), dtype=bool)
    for rows, sign in ((np.arange(len(vertices))[:5], 1), (np.arange(len(vertices))[:-6:-1], -1)):
        advances_m = sign * ((positions_m[rows] - positions_m[rows[0]]) / vertices["direction"][rows[0]]).real
        keep_mask[rows] &= advances_m.min(axis=1) > MIN_CORNER_DISTANCE_M
    keep_mask[[0, -1]] = True
    sides_m = np.array([stack_xyz(positions_m[keep_mask, side], vertices["z_m"][keep_mask]) for side in (LEFT, RIGHT)])
    # A split may lie some vertices from the change that caused it, so each side takes its most frequent line.
    side_lines = tuple(int(np.bincount(lines - NO_LINE).argmax()) + NO_LINE for lines in vertices["side_lines"].T)
    overlaps = (spans["first_vertex"] < end) & (spans["last_vertex"] > start)
    drive_indices = frozenset(spans["drive_index"][overlaps].tolist())
    return LaneSegment(start, end, sides_m, side_lines, drive_indices, float(vertices["confidence"].mean()))


def _build_link_segment(sections: CrossSections, start: int, end: int, link: Link) -> LaneSegment:
    """Return a segment whose sides follow the link's curve, from the corners of one split to those of another."""
    curve = link.curve
    corners_m = sections.sides_m[[start, end]]
    centres_m = corners_m.mean(axis=1)
    blend = FRACTIONS**2 * (3 - 2 * FRACTIONS)
    shifts_m = centres_m - curve["position_m"][[0, -1]]
    positions_m = curve["position_m"] + shifts_m[0] + blend * (shifts_m[1] - shifts_m[0])
    left_offsets_m = (corners_m[:, LEFT] - centres_m) / curve["direction"][[0, -1]]
    offsets_m = curve["direction"] * (left_offsets_m[0] + blend * (left_offsets_m[1] - left_offsets_m[0]))
    curves_m = np.column_stack((positions_m + offsets_m, positions_m - offsets_m))
    curves_m[[0, -1]] = corners_m
    z_m = np.linspace(sections.vertices["z_m"][start], sections.vertices["z_m"][end], len(curve))
    sides_m = np.array([stack_xyz(curves_m[:, side], z_m) for side in (LEFT, RIGHT)])
    confidence = link.probability * float(sections.vertices["confidence"][[start, end]].prod())
    return LaneSegment(start, end, sides_m, (NO_LINE, NO_LINE), link.drive_indices, confidence, is_link=True)
