"""StreamMapNet's ground truth for one frame, as its map extractors for nuScenes and Argoverse 2 define it."""

from collections.abc import Sequence

import numpy as np
import shapely

from laneweave.evaluation.protocols.patch import (
    SIMPLIFICATION_M,
    Patch,
    extract_lines,
    get_points_m,
)
from laneweave.formats.datasets.map_elements import unite_parallel_crossings
from laneweave.model import BOUNDARY, CROSSING, DIVIDER
from laneweave.model.arrays import Floats

_OVERLAP_BUFFER_M = 0.3
_MIN_OVERLAP_M2_PER_M = 0.2
"""Two lines overlap if their buffers share more than this area per metre of the shorter line."""
_JOIN_DISTANCE_M = 0.1


def build_streammapnet_truth(patch: Patch) -> dict[str, list[shapely.LineString]]:
    """Return the simplified lines of each category in the ego frame."""
    boundaries = patch.build_boundaries()
    if patch.has_lane_segments:
        dividers = _build_painted_dividers(patch, boundaries)
        crossings = _clip_crossing_outlines(patch)
    else:
        dividers = extract_lines(patch.clip_layer(patch.index.dividers))
        areas = shapely.get_parts(patch.clip_layer(patch.index.crossings))
        crossings = [polygon.exterior for polygon in unite_parallel_crossings(areas)]
    return {
        category: [shapely.LineString(line).simplify(SIMPLIFICATION_M) for line in lines]
        for category, lines in {DIVIDER: dividers, CROSSING: crossings, BOUNDARY: boundaries}.items()
    }


def _clip_crossing_outlines(patch: Patch) -> list[shapely.LineString]:
    """Return the part of each crossing's outline inside the window, closed by a straight line."""
    tree = patch.index.crossings
    rings = shapely.get_exterior_ring(tree.geometries[np.sort(tree.query(patch.footprint))])
    outlines = shapely.line_merge(shapely.intersection(patch.transform_to_ego(rings), patch.window_area))
    outlines_m = [get_points_m(outline) for outline in outlines if not outline.is_empty]
    return [shapely.LineString(np.concatenate((outline_m, outline_m[:1]))) for outline_m in outlines_m]


def _build_painted_dividers(patch: Patch, boundaries: Sequence[shapely.LineString]) -> list[shapely.LineString]:
    """Return the painted lane sides without copies and without those along a boundary, joined end to end."""
    segments = patch.index.layers.lane_segments.values()
    sides = [side for segment in segments for side in (segment.right, segment.left) if side.is_painted]
    lines = patch.transform_to_ego([shapely.LineString(side.points_m) for side in sides])
    distinct: list[shapely.LineString] = []
    for line in extract_lines(shapely.intersection(lines, patch.window_area)):
        if not _overlaps_any(line, distinct):
            distinct.append(line)
    lines_m = [get_points_m(line) for line in distinct if not _overlaps_any(line, boundaries)]
    return [shapely.LineString(line_m) for line_m in _join_greedily(lines_m)]


def _overlaps_any(line: shapely.LineString, others: Sequence[shapely.LineString]) -> bool:
    buffer = line.buffer(_OVERLAP_BUFFER_M)
    return any(
        (buffer & other.buffer(_OVERLAP_BUFFER_M)).area > _MIN_OVERLAP_M2_PER_M * min(line.length, other.length)
        for other in others
        if line.dwithin(other, 2 * _OVERLAP_BUFFER_M)
    )


def _join_greedily(lines_m: Sequence[Floats]) -> list[Floats]:
    """Extend each line in turn by the first later line that shares an endpoint with it, until there is none."""
    remaining_m = list(lines_m)
    joined_m = []
    while remaining_m:
        line_m = remaining_m.pop(0)
        while remaining_m:
            endpoints_m = np.array([other_m[[0, -1]] for other_m in remaining_m])
            distances_m = np.linalg.norm(line_m[[0, -1]][:, None] - endpoints_m[:, None], axis=-1)
            matches = np.argwhere(distances_m < _JOIN_DISTANCE_M)
            if not len(matches):
                break
            index, is_line_end, is_other_end = matches[0].tolist()
            other_m = remaining_m.pop(index)[:: -1 if is_line_end == is_other_end else 1]
            line_m = np.concatenate((line_m, other_m) if is_line_end else (other_m, line_m))
        joined_m.append(line_m)
    return joined_m
