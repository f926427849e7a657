"""MapTRv2's ground truth for one frame, as its converters for nuScenes and Argoverse 2 define it."""

from collections.abc import Iterator, Mapping
from itertools import islice, pairwise

import shapely

from laneweave.evaluation.protocols.patch import (
    SIMPLIFICATION_M,
    Patch,
    extract_lines,
    get_points_m,
    unite_areas,
)
from laneweave.formats.datasets.map_elements import unite_parallel_crossings
from laneweave.formats.datasets.map_layers import LaneSegment
from laneweave.model import BOUNDARY, CROSSING, DIVIDER
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

MAX_PATH_COUNT = 1_000
"""Per window. Each fork that rejoins doubles the number of paths."""
_DUPLICATE_BUFFER_M = 1.0
_MIN_DUPLICATE_IOU = 0.9

type _Point = tuple[float, ...]


def build_maptrv2_truth(patch: Patch) -> dict[str, list[shapely.LineString]]:
    """Return the lines of each category in the ego frame."""
    crossing_areas = patch.clip_layer(patch.index.crossings)
    if patch.has_lane_segments:
        dividers = _remove_duplicates(extract_lines(patch.clip_geometries(_trace_dividers(patch))))
        outlines = (patch.clip_ring(polygon.exterior) for polygon in unite_parallel_crossings(crossing_areas))
        crossings = [shapely.LineString(get_points_m(outline)) for outline in outlines if not outline.is_empty]
    else:
        dividers = extract_lines(patch.clip_layer(patch.index.dividers))
        crossings = unite_areas(crossing_areas)
    return {DIVIDER: dividers, CROSSING: crossings, BOUNDARY: patch.build_boundaries()}


def _trace_dividers(patch: Patch) -> list[shapely.LineString]:
    """Return in the site frame every path along the sides between two lanes outside junctions, painted or not."""
    segments = {key: segment for key, segment in patch.find_lane_segments().items() if not segment.in_junction}
    left_sides = {key: segment.left for key, segment in segments.items() if segment.left.neighbor_id is not None}
    # Two lanes of one direction share a side, and it is taken from the lane on the right.
    shared_ids = {side.neighbor_id for side in left_sides.values()}
    right_sides = {
        key: segment.right
        for key, segment in segments.items()
        if segment.right.neighbor_id is not None and key not in shared_ids
    }
    shared_ids = {side.neighbor_id for side in right_sides.values()}
    left_sides = {key: side for key, side in left_sides.items() if key not in shared_ids}
    lines = []
    for sides in (left_sides, right_sides):
        graph = _build_point_graph({key: side.points_m for key, side in sides.items()}, segments)
        paths = list(islice(_iterate_paths(graph), MAX_PATH_COUNT + 1))
        if len(paths) > MAX_PATH_COUNT:
            raise InputError(f"the lane sides in one window form over {MAX_PATH_COUNT:,} paths: check the successors")
        lines += [shapely.LineString(path).simplify(SIMPLIFICATION_M) for path in paths if len(path) > 1]
    return lines


def _build_point_graph(
    sides_m: Mapping[int, Floats], segments: Mapping[int, LaneSegment]
) -> dict[_Point, dict[_Point, None]]:
    """Return each point's successors, as an ordered set. Points that are equal to the millimetre are one node."""
    side_points = {key: list(map(tuple, points_m.round(3).tolist())) for key, points_m in sides_m.items()}
    graph: dict[_Point, dict[_Point, None]] = {}
    for key, points in side_points.items():
        edges = list(pairwise(points))
        edges += [(side_points[other][-1], points[0]) for other in segments[key].predecessor_ids if other in sides_m]
        edges += [(points[-1], side_points[other][0]) for other in segments[key].successor_ids if other in sides_m]
        for start, end in edges:
            graph.setdefault(start, {})[end] = None
            graph.setdefault(end, {})
    return graph


def _iterate_paths(graph: Mapping[_Point, Mapping[_Point, None]]) -> Iterator[list[_Point]]:
    """Yield each simple path from a node without predecessors to one without successors, or else an empty list.

    An empty list stands for a path that ran into itself, so that the caller's limit also bounds the work on cycles.
    """
    targets = {end for ends in graph.values() for end in ends}
    stack = [[root] for root in reversed(list(graph)) if root not in targets]
    while stack:
        path = stack.pop()
        successors = [point for point in graph[path[-1]] if point not in path]
        if not successors:
            yield [] if graph[path[-1]] else path
        stack += [[*path, point] for point in reversed(successors)]


def _remove_duplicates(lines: list[shapely.LineString]) -> list[shapely.LineString]:
    """Drop each line whose buffer nearly equals that of an earlier line which is kept."""
    distinct_lines = []
    distinct_buffers: list[shapely.Geometry] = []
    for line in lines:
        buffer = line.buffer(_DUPLICATE_BUFFER_M, cap_style="flat", join_style="mitre")
        overlaps_m2 = shapely.area(shapely.intersection(buffer, distinct_buffers))
        if (overlaps_m2 < _MIN_DUPLICATE_IOU * (buffer.area + shapely.area(distinct_buffers) - overlaps_m2)).all():
            distinct_lines.append(line)
            distinct_buffers.append(buffer)
    return distinct_lines
