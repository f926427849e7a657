"""Connect directed lanes: combine the links that were driven with those that the junctions' layout implies."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from laneweave.lanes.branches import infer_branches
from laneweave.lanes.centerlines import MIN_PARALLEL_COSINE, Centerline, build_centerline, get_points_m
from laneweave.lanes.connectors import STRAIGHT_PROBABILITY, infer_connectors
from laneweave.lanes.curves import build_hermite_curves
from laneweave.lanes.driven import build_terminal_candidates
from laneweave.lanes.line_index import CandidateIndex
from laneweave.lanes.links import MAX_CLUSTER_GAP_VERTICES, Link, build_driven_links
from laneweave.lanes.map_matching import MapMatcher, MatchedSegment
from laneweave.lanes.road_surface import RoadSurface
from laneweave.lanes.roundabouts import remove_ring_shortcuts
from laneweave.lanes.trajectories import TrajectorySegment

MIN_LINK_CONFIDENCE = 0.3
MAX_ORPHAN_VERTICES = 20
MIN_DRIVES_OF_SHIFTED_LINK = 3
"""Fewer drives that go straight from one through lane into another changed lanes inside the junction."""


class LaneNetwork(NamedTuple):
    """Directed candidates, their links and the trajectories on them."""

    candidates: list[Centerline]
    links: list[Link]
    matches: list[MatchedSegment]
    failed_link_count: int


def connect_lanes(
    roads: Sequence[Centerline],
    rings: Sequence[Centerline],
    segments: Sequence[TrajectorySegment],
    surface: RoadSurface,
) -> LaneNetwork:
    """Return the network of ``roads`` and ``rings``, with more lanes where a trajectory starts or ends outside it."""
    candidates = [*roads, *rings]
    index = CandidateIndex(candidates)
    is_ring = np.arange(len(candidates)) >= len(roads)
    inferred = remove_ring_shortcuts(infer_connectors(index, surface), rings)
    inferred += infer_branches(index, inferred, is_ring, surface)
    inferred = [link for link in inferred if _compute_confidence(link, candidates) >= MIN_LINK_CONFIDENCE]
    for lane, ring in enumerate(rings, len(roads)):
        inferred.append(Link(lane, len(ring) - 1, lane, 0, build_hermite_curves(ring[-1:], ring[:1]).vertices[0], 1.0))
    connectors = [build_centerline(get_points_m(link.curve), smoothing_m=0.5) for link in inferred]
    candidates += build_terminal_candidates(candidates + connectors, segments, surface.lines)
    matcher = MapMatcher(candidates)
    matches = [MatchedSegment(*segment, matcher.match_trajectory(segment.centerline)) for segment in segments]
    driven, failed_link_count = build_driven_links(candidates, matches, surface)
    return LaneNetwork(candidates, _combine_links(driven, inferred), matches, failed_link_count)


def _compute_confidence(link: Link, candidates: Sequence[Centerline]) -> float:
    source_confidence = candidates[link.source]["confidence"][link.source_vertex]
    return float(link.probability * source_confidence * candidates[link.target]["confidence"][link.target_vertex])


def remove_orphans(network: LaneNetwork) -> LaneNetwork:
    """Return the network less the short candidates that have no link and no trajectory."""
    keep_mask = np.array([len(candidate) > MAX_ORPHAN_VERTICES for candidate in network.candidates], dtype=bool)
    keep_mask[[lane for link in network.links for lane in (link.source, link.target)]] = True
    keep_mask[[span.candidate for match in network.matches for span in match.spans]] = True
    indices = (keep_mask.cumsum() - 1).tolist()
    return network._replace(
        candidates=list(compress(network.candidates, keep_mask)),
        links=[replace(link, source=indices[link.source], target=indices[link.target]) for link in network.links],
        matches=[
            match._replace(spans=[span._replace(candidate=indices[span.candidate]) for span in match.spans])
            for match in network.matches
        ],
    )


def _combine_links(driven: Sequence[Link], inferred: Sequence[Link]) -> list[Link]:
    """Return one link for each way between two lanes. One that was both driven and inferred has the inferred ports."""
    links = list(inferred)
    rows_by_lanes = defaultdict(list)
    for row, link in enumerate(inferred):
        rows_by_lanes[link.source, link.target].append(row)
    straight_links = [link for link in inferred if link.probability == STRAIGHT_PROBABILITY]
    through_sources = {(link.source, link.source_vertex) for link in straight_links}
    through_targets = {(link.target, link.target_vertex) for link in straight_links}
    for link in driven:
        rows = [
            row
            for row in rows_by_lanes[link.source, link.target]
            if abs(links[row].source_vertex - link.source_vertex) <= MAX_CLUSTER_GAP_VERTICES
        ]
        is_lane_change = (
            (link.source, link.source_vertex) in through_sources
            and (link.target, link.target_vertex) in through_targets
            and (link.curve["direction"][-1] / link.curve["direction"][0]).real > MIN_PARALLEL_COSINE
        )
        if rows:
            links[rows[0]] = replace(links[rows[0]], drive_indices=links[rows[0]].drive_indices | link.drive_indices)
        elif not is_lane_change or len(link.drive_indices) >= MIN_DRIVES_OF_SHIFTED_LINK:
            links.append(replace(link, probability=0.0))
    return links
