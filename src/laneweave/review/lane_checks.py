"""Findings on a map's lanes: dead ends, doubtful directions, inferred links, overlaps, widths and curvature."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from laneweave.formats.datasets.lanelet2.lanes import REVERSE_ID_SUFFIX
from laneweave.formats.maps.lanelet2_source import is_foreign_map
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.model import BOUNDARY, Map, MapLane
from laneweave.model.arrays import Bools, Floats
from laneweave.model.review import Finding, FindingKind, get_feature_id, list_predecessors
from laneweave.review.doubt import is_edited
from laneweave.review.samples import (
    MIN_PARALLEL_COSINE,
    LineSamples,
    compute_turn_angles_rad,
    find_sample_pairs,
    iterate_contacts,
)
from laneweave.runtime.text import format_count

LANE_WIDTHS_M = (2.2, 6.5)
MIN_TURN_RADIUS_M = 3.0
MAX_LINK_ANGLE_RAD = np.radians(60)
MIN_TRUSTED_CONFIDENCE = 0.8
UNRECORDED_CONFIDENCE = 0.7
"""For an inferred lane of a file that records no confidence."""
MAX_OVERLAP_DISTANCE_M = 1.5
MIN_OVERLAP_LENGTH_M = 4.0
CORRIDOR_LONGITUDINAL_M = (8.0, 30.0)
CORRIDOR_HALF_WIDTH_M = 8.0
MIN_CORRIDOR_SAMPLE_COUNT = 12
"""A lane ends inside the mapped area if the corridor beyond its end holds this many samples of lanes or elements."""

DRIVEN_DEAD_END_SEVERITY = 0.5
INFERRED_DEAD_END_SEVERITY = 0.2
OPPOSED_OVERLAP_SEVERITY = 0.8
OVERLAP_SEVERITY = 0.5
SHAPE_SEVERITY = 0.4
INFERRED_LINK_SEVERITY = 0.1


@dataclass(frozen=True)
class LaneGraph:
    """A map's lanes with the samples of their centerlines."""

    map_: Map
    samples: LineSamples

    @property
    def lanes(self) -> Sequence[MapLane]:
        return self.map_.lanes

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return list_predecessors(self.lanes)

    @cached_property
    def confidences(self) -> Floats:
        """(L,). Another tool's lanes have no drives either, but are not inferred."""
        has_evidence = any(lane.drives for lane in self.lanes) and all(lane.confidence is None for lane in self.lanes)
        default = UNRECORDED_CONFIDENCE if has_evidence and not is_foreign_map(self.map_) else 1.0
        return np.array([_get_confidence(lane, default) for lane in self.lanes])

    def get_id(self, index: int) -> int | str:
        return get_feature_id(self.lanes[index], index)

    def build_finding(
        self, index: int, kind: FindingKind, severity: float, message: str, points_m: Floats | None = None
    ) -> Finding:
        """Return a finding on the lane at ``index``, by default along its centerline."""
        points_m = self.lanes[index].centerline_m if points_m is None else points_m
        return Finding(kind, severity, message, points_m, lane_id=self.get_id(index))

    def group_linked_lanes(self, keep_mask: Bools) -> list[list[int]]:
        """Return the connected groups of the lanes in the (L,) ``keep_mask``, so that one road gives one finding."""
        indices = np.flatnonzero(keep_mask).tolist()
        links = [(index, other) for index in indices for other in self.lanes[index].successors if keep_mask[other]]
        rows, columns = np.array(links, np.int64).reshape(-1, 2).T
        _, labels = connected_components(coo_array((np.ones(len(links)), (rows, columns)), (len(keep_mask),) * 2))
        groups = defaultdict(list)
        for index in indices:
            groups[labels[index]].append(index)
        return [
            sorted(group, key=lambda index: -len(self.samples.get_line_points_m(index))) for group in groups.values()
        ]


def find_lane_faults(map_: Map, element_samples: LineSamples) -> Iterator[Finding]:
    """Yield the findings on the lanes of ``map_``, apart from invalid geometry."""
    if not map_.lanes:
        return
    graph = LaneGraph(map_, LineSamples.from_lines([lane.centerline_m for lane in map_.lanes]))
    yield from _find_dead_ends(graph, element_samples)
    yield from _find_doubtful_directions(graph)
    yield from _find_inferred_links(graph)
    yield from _find_lane_overlaps(graph)
    yield from _find_boundary_crossings(graph, element_samples)
    yield from _find_implausible_widths(graph)
    yield from _find_sharp_turns(graph)


def _get_confidence(lane: MapLane, inferred_default: float) -> float:
    if is_edited(lane):
        return 1.0
    return lane.confidence if lane.confidence is not None else inferred_default if lane.inferred else 1.0


def _is_reverse_copy(lane: MapLane) -> bool:
    """Return whether ``lane`` is the second direction of a two-way lanelet, which lies on top of the first."""
    return str(lane.id).endswith(REVERSE_ID_SUFFIX)


def _describe_group(group: Sequence[int]) -> str:
    return f" (and {format_count(len(group) - 1, 'linked lane')})" if len(group) > 1 else ""


def _find_dead_ends(graph: LaneGraph, element_samples: LineSamples) -> Iterator[Finding]:
    """Find lanes without a successor or predecessor where the map continues, unless a lane change replaces it."""
    successors = [lane.successors for lane in graph.lanes]
    for index, lane in enumerate(graph.lanes):
        for links, sample_index, sign, message in (
            (successors, graph.samples.offsets[index + 1] - 1, 1, "The lane has no successor, but the map continues"),
            (graph.predecessors, graph.samples.offsets[index], -1, "No lane leads here, but the map starts earlier"),
        ):
            if links[index] or any(links[neighbor] for neighbor in lane.neighbours):
                continue
            end_m = lane.centerline_m[-1 if sign > 0 else 0]
            direction = sign * graph.samples.directions[sample_index]
            counts = [
                _count_corridor_samples(samples, end_m, direction) for samples in (graph.samples, element_samples)
            ]
            if max(counts) >= MIN_CORRIDOR_SAMPLE_COUNT:
                is_trusted = graph.confidences[index] >= MIN_TRUSTED_CONFIDENCE and (lane.drives or not lane.confidence)
                severity = DRIVEN_DEAD_END_SEVERITY if is_trusted else INFERRED_DEAD_END_SEVERITY
                yield graph.build_finding(index, FindingKind.DEAD_END, severity, message, end_m[None])


def _count_corridor_samples(samples: LineSamples, end_m: Floats, direction: Floats) -> int:
    near_m, far_m = CORRIDOR_LONGITUDINAL_M
    indices = np.array(samples.tree.query_ball_point(end_m[:2], far_m), np.int64)
    longitudinal_m, lateral_m = (
        np.array([direction, direction[::-1] * (-1, 1)]) @ (samples.points_m[indices] - end_m[:2]).T
    )
    height_m = end_m[2] if len(end_m) == 3 else np.nan
    is_separated = np.abs(samples.heights_m[indices] - height_m) >= GRADE_SEPARATION_M
    return int(((longitudinal_m > near_m) & (np.abs(lateral_m) < CORRIDOR_HALF_WIDTH_M) & ~is_separated).sum())


def _find_doubtful_directions(graph: LaneGraph) -> Iterator[Finding]:
    is_road_lane = np.array([not lane.in_junction for lane in graph.lanes])
    for group in graph.group_linked_lanes(is_road_lane & (graph.confidences < MIN_TRUSTED_CONFIDENCE)):
        index = min(group, key=lambda index: graph.confidences[index])
        lane = graph.lanes[index]
        evidence = f"{format_count(lane.drives, 'drive')} used it" if lane.drives else "no drive used it"
        confidence = "" if lane.confidence is None else f", confidence {lane.confidence:.2f}"
        message = f"The lane or its direction may be wrong: {evidence}{confidence}{_describe_group(group)}"
        yield graph.build_finding(index, FindingKind.DOUBTFUL_DIRECTION, 0.99 * (1 - graph.confidences[index]), message)


def _find_inferred_links(graph: LaneGraph) -> Iterator[Finding]:
    """Yield one finding for each junction that has lanes which no drive used."""
    indices_by_junction = defaultdict(list)
    for index, lane in enumerate(graph.lanes):
        if lane.in_junction and lane.inferred and graph.confidences[index] < 1:
            indices_by_junction[(lane.junction_id, index if lane.junction_id is None else None)].append(index)
    for indices in indices_by_junction.values():
        index = min(indices, key=lambda index: graph.confidences[index])
        message = f"No drive used {format_count(len(indices), 'lane')} of this junction, so a turn may be forbidden"
        yield graph.build_finding(index, FindingKind.INFERRED_LINK, INFERRED_LINK_SEVERITY, message)


def _find_lane_overlaps(graph: LaneGraph) -> Iterator[Finding]:
    """Find lanes outside junctions that run along another, unless the two fork or merge."""
    samples = graph.samples
    is_road_lane = np.array([not (lane.in_junction or _is_reverse_copy(lane)) for lane in graph.lanes])
    pairs = find_sample_pairs(samples, samples, MAX_OVERLAP_DISTANCE_M)
    keep_mask = (np.abs(pairs.cosines) >= MIN_PARALLEL_COSINE) & (pairs.line_indices > pairs.other_line_indices)
    pairs = pairs.select_pairs(keep_mask & is_road_lane[pairs.line_indices] & is_road_lane[pairs.other_line_indices])
    links = [{(0, index), (1, index)} for index in range(len(graph.lanes))]
    for index, lane in enumerate(graph.lanes):
        links[index] |= {(0, other) for other in lane.successors} | {(1, other) for other in graph.predecessors[index]}
    index_pairs = zip(pairs.line_indices.tolist(), pairs.other_line_indices.tolist(), strict=True)
    pairs = pairs.select_pairs(np.array([links[index].isdisjoint(links[other]) for index, other in index_pairs], bool))
    for index, other_index, sample_indices, is_opposed in iterate_contacts(pairs):
        length_m = samples.lengths_m[sample_indices].sum()
        if length_m >= MIN_OVERLAP_LENGTH_M:
            relation = "against" if is_opposed else "on top of"
            yield graph.build_finding(
                index,
                FindingKind.DOUBTFUL_DIRECTION if is_opposed else FindingKind.OVERLAP,
                OPPOSED_OVERLAP_SEVERITY if is_opposed else OVERLAP_SEVERITY,
                f"The lane runs {relation} lane {graph.get_id(other_index)} for {length_m:.0f} m",
                samples.points_m[sample_indices],
            )


def _find_boundary_crossings(graph: LaneGraph, element_samples: LineSamples) -> Iterator[Finding]:
    elements = graph.map_.elements
    is_boundary = np.array([element.category == BOUNDARY and len(element.points) > 1 for element in elements], bool)
    pairs = find_sample_pairs(graph.samples, element_samples, radius_m=0.75)
    for index, element_index, sample_indices, _ in iterate_contacts(
        pairs.select_pairs(is_boundary[pairs.other_line_indices])
    ):
        boundary = elements[element_index]
        if shapely.LineString(graph.lanes[index].centerline_m).crosses(shapely.LineString(boundary.points)):
            message = f"The lane's centerline crosses boundary {get_feature_id(boundary, element_index)}"
            points_m = graph.samples.points_m[sample_indices]
            yield graph.build_finding(index, FindingKind.OVERLAP, OVERLAP_SEVERITY, message, points_m)


def _find_implausible_widths(graph: LaneGraph) -> Iterator[Finding]:
    """Find lanes outside junctions by their median width, which lets a lane taper."""
    points = shapely.points(graph.samples.points_m)
    sample_widths_m = np.zeros(len(points))
    for sides in ([lane.left for lane in graph.lanes], [lane.right for lane in graph.lanes]):
        lines = np.array([shapely.LineString(side.points_m) for side in sides])
        sample_widths_m += shapely.distance(points, lines[graph.samples.line_indices])
    widths_m = np.array([np.median(values_m) for values_m in np.split(sample_widths_m, graph.samples.offsets[1:-1])])
    min_width_m, max_width_m = LANE_WIDTHS_M
    is_open = np.array([not (lane.in_junction or is_edited(lane) or _is_reverse_copy(lane)) for lane in graph.lanes])
    for is_implausible in (widths_m < min_width_m, widths_m > max_width_m):
        for group in graph.group_linked_lanes(is_open & is_implausible):
            expected = f"expected {min_width_m:g} to {max_width_m:g} m"
            message = f"The lane is {widths_m[group[0]]:.1f} m wide, {expected}{_describe_group(group)}"
            yield graph.build_finding(group[0], FindingKind.IMPLAUSIBLE_WIDTH, SHAPE_SEVERITY, message)


def _find_sharp_turns(graph: LaneGraph) -> Iterator[Finding]:
    """Find turns that are tighter than a car's, within a lane or at the link to a successor."""
    samples = graph.samples
    curvatures_per_m = compute_turn_angles_rad(samples, 2) / np.maximum(4 * samples.lengths_m, 1e-9)
    kind = FindingKind.IMPLAUSIBLE_CURVATURE
    for index, lane in enumerate(graph.lanes):
        start, stop = samples.offsets[index : index + 2]
        sharpest = start + curvatures_per_m[start:stop].argmax()
        if curvatures_per_m[sharpest] * MIN_TURN_RADIUS_M > 1 and not is_edited(lane):
            radius_m = 1 / curvatures_per_m[sharpest]
            message = f"The lane turns with a radius of {radius_m:.1f} m, expected at least {MIN_TURN_RADIUS_M:g} m"
            yield graph.build_finding(
                index, kind, SHAPE_SEVERITY, message, samples.points_m[sharpest - 2 : sharpest + 3]
            )
        for successor in lane.successors:
            cosine = samples.directions[stop - 1] @ samples.directions[samples.offsets[successor]]
            if (angle_rad := np.arccos(np.clip(cosine, -1, 1))) > MAX_LINK_ANGLE_RAD:
                message = f"The link to lane {graph.get_id(successor)} turns by {np.degrees(angle_rad):.0f} degrees"
                yield graph.build_finding(index, kind, SHAPE_SEVERITY, message, lane.centerline_m[-1:])
