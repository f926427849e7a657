"""Stitching the completions of overlapping tiles into one map. It only clips and joins generated lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.engines.llm.levels import is_grade_separated
from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.tiles import clip_lines, expand_box
from laneweave.geometry.chains import build_chains
from laneweave.geometry.clipping import to_multipolygon
from laneweave.geometry.polyline import compute_length_m, interpolate_polyline
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID

CORE_OVERLAP_M = 1.0
"""Lines are kept this far beyond their tile's core, so that a line along a seam is not dropped by both tiles."""
DUPLICATE_RADIUS_M = 1.0
MAX_JOIN_DISTANCE_M = 2.5
MIN_PIECE_LENGTH_M = 0.5
MIN_LINE_LENGTH_M = 3.0
DUPLICATE_CROSSING_OVERLAP = 0.4
"""Two crossings are duplicates if their intersection is at least this fraction of the smaller area."""


class Piece(NamedTuple):
    """A part of a generated line."""

    polyline: Polyline
    group_id: int
    """The piece's tile, for example. Pieces of one group are not joined, since the model left them separate."""
    is_clipped: tuple[bool, bool]
    """For the head and the tail: whether it results from clipping, as opposed to the model ending the line."""


class _TileLine(NamedTuple):
    tile_index: int
    polyline: Polyline


class _CrossingCandidate(NamedTuple):
    polyline: Polyline
    polygon: shapely.MultiPolygon
    depth_m: float
    """The distance of the centroid from the border of its tile's core, negative outside."""


def stitch_tiles(polylines_by_tile: Sequence[Sequence[Polyline]], cores_m: Sequence[Floats]) -> list[Polyline]:
    """Return crossings, dividers and boundaries, from each tile's lines and ``Tile.core_m`` in a common frame.

    Points may have heights, which keep the lines of an overpass apart.
    """
    lines = [
        _TileLine(tile_index, polyline)
        for tile_index, polylines in enumerate(polylines_by_tile)
        for polyline in polylines
        if compute_length_m(polyline.points_m) >= MIN_PIECE_LENGTH_M
    ]
    stitched = _deduplicate_crossings([line for line in lines if line.polyline.category_id == CROSSING_ID], cores_m)
    for category_id in (DIVIDER_ID, BOUNDARY_ID):
        pieces = _clip_to_cores([line for line in lines if line.polyline.category_id == category_id], cores_m)
        stitched += join_pieces(pieces)
    return stitched


def join_pieces(pieces: Sequence[Piece]) -> list[Polyline]:
    """Join pieces of one category, and drop results under ``MIN_LINE_LENGTH_M``. Scores are averaged by length."""
    if not pieces:
        return []
    joined = []
    for chain in build_chains(len(pieces), *_find_endpoint_pairs(pieces)):
        polylines = [pieces[index].polyline for index in chain.piece_indices]
        parts_m = [polyline.points_m for polyline in polylines]
        points_m = chain.concatenate_polylines(parts_m, junction="incoming")
        if compute_length_m(points_m) >= MIN_LINE_LENGTH_M:
            lengths_m = [compute_length_m(part_m) for part_m in chain.orient_polylines(parts_m)]
            score = float(np.average([polyline.score for polyline in polylines], weights=lengths_m))
            joined.append(Polyline(polylines[0].category_id, points_m, score))
    return joined


def _deduplicate_crossings(lines: Sequence[_TileLine], cores_m: Sequence[Floats]) -> list[Polyline]:
    """Tiles generate unclipped crossings. Non-maximum suppression keeps the copy that lies deepest in its core."""
    candidates = []
    for tile_index, polyline in lines:
        corners_m = polyline.points_m[:-1] if _is_nearly_closed(polyline.points_m) else polyline.points_m
        if len(corners_m) < 3:
            continue
        polygon = to_multipolygon(shapely.Polygon(corners_m[:, :2]))
        if polygon.is_empty:
            continue
        centroid_m = shapely.get_coordinates(polygon.centroid)[0]
        core_m = cores_m[tile_index]
        depth_m = min(*(centroid_m - core_m[:2]), *(core_m[2:] - centroid_m))
        if depth_m > -2 * CORE_OVERLAP_M:
            ring = polyline._replace(points_m=np.vstack((corners_m, corners_m[:1])))
            candidates.append(_CrossingCandidate(ring, polygon, depth_m))
    candidates.sort(key=lambda candidate: (-candidate.depth_m, -candidate.polyline.score))
    tree = shapely.STRtree([candidate.polygon for candidate in candidates])
    accepted: set[int] = set()
    for index, polygon in enumerate(tree.geometries):
        point_m = candidates[index].polyline.points_m[0]
        others = (
            tree.geometries[other_index]
            for other_index in tree.query(polygon)
            if other_index in accepted and not is_grade_separated(point_m, candidates[other_index].polyline.points_m[0])
        )
        if all((polygon & other).area < DUPLICATE_CROSSING_OVERLAP * min(polygon.area, other.area) for other in others):
            accepted.add(index)
    return [candidates[index].polyline for index in sorted(accepted)]


def _clip_to_cores(lines: Sequence[_TileLine], cores_m: Sequence[Floats]) -> list[Piece]:
    """Clip each line to its tile's expanded core, and subtract the corridors of longer lines from other tiles."""
    parts: list[tuple[shapely.LineString, _TileLine]] = []
    for line in lines:
        points_m = line.polyline.points_m[:, :2]
        shape = shapely.LineString(
            np.vstack((points_m[:-1], points_m[:1])) if _is_nearly_closed(points_m) else points_m
        )
        box_m = expand_box(cores_m[line.tile_index], CORE_OVERLAP_M)
        shapes, _ = clip_lines(np.array([shape]), np.array([line.polyline.category_id]), box_m)
        parts += [(part, line) for part in shapes]
    parts.sort(key=lambda part: -part[0].length)
    tree = shapely.STRtree([shape for shape, _ in parts])
    tile_indices = [line.tile_index for _, line in parts]
    corridors: list[shapely.Geometry] = []
    pieces = []
    for index, (shape, line) in enumerate(parts):
        neighbors = tree.query(shape, "dwithin", DUPLICATE_RADIUS_M)
        overlapping = [
            corridors[j]
            for j in neighbors
            if j < index and tile_indices[j] != line.tile_index and not _passes_over(parts[index], parts[j])
        ]
        if overlapping:
            shape = shapely.line_merge(shape - shapely.union_all(overlapping), directed=True)
        remainders = [part for part in shapely.get_parts(shape) if part.length >= MIN_PIECE_LENGTH_M]
        corridors.append(
            shapely.buffer(shapely.MultiLineString(remainders), DUPLICATE_RADIUS_M, quad_segs=2, cap_style="flat")
        )
        pieces += [_build_piece(line, shapely.get_coordinates(remainder)) for remainder in remainders]
    return pieces


def _passes_over(first: tuple[shapely.LineString, _TileLine], second: tuple[shapely.LineString, _TileLine]) -> bool:
    """Return whether two parts of generated lines are on different levels where they come closest."""
    if np.isnan(first[1].polyline.points_m[0, 2:3]).all():
        return False
    closest_m = shapely.get_coordinates(shapely.shortest_line(first[0], second[0]))[:1]
    return bool(is_grade_separated(*(_restore_columns(line, closest_m)[0] for _, line in (first, second))))


def _restore_columns(line: _TileLine, points_m: Floats) -> Floats:
    """Return the (N, 2) ``points_m`` with any further columns of the nearest points on ``line``."""
    original_m = line.polyline.points_m
    if original_m.shape[1] == 2:
        return points_m
    arcs_m = shapely.line_locate_point(shapely.LineString(original_m[:, :2]), shapely.points(points_m))
    return np.column_stack((points_m, interpolate_polyline(original_m, arcs_m)[:, 2:]))


def _build_piece(line: _TileLine, points_m: Floats) -> Piece:
    """An endpoint of ``points_m`` counts as clipped unless it is an endpoint of ``line`` and that line is open."""
    original_m = line.polyline.points_m
    is_new_endpoint = np.abs(points_m[[0, -1], None] - original_m[[0, -1], :2]).max(axis=2).min(axis=1) > 1e-6
    is_head_clipped, is_tail_clipped = (is_new_endpoint | _is_nearly_closed(original_m)).tolist()
    return Piece(
        line.polyline._replace(points_m=_restore_columns(line, points_m)),
        line.tile_index,
        (is_head_clipped, is_tail_clipped),
    )


def _find_endpoint_pairs(pieces: Sequence[Piece]) -> tuple[Ints, Floats]:
    """Return (J, 2) endpoint pairs that may be joined, numbered as in ``geometry.chains``, and their (J,) costs."""
    inward_lines_m = [piece.polyline.points_m[::direction] for piece in pieces for direction in (1, -1)]
    endpoints_m = np.array([line_m[0] for line_m in inward_lines_m])
    inner_points_m = np.array([interpolate_polyline(line_m, np.array([1.0]))[0] for line_m in inward_lines_m])
    tangents = (endpoints_m - inner_points_m)[:, :2]
    tangents /= np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]
    pairs = []
    costs = []
    for a, b in sorted(KDTree(endpoints_m[:, :2]).query_pairs(MAX_JOIN_DISTANCE_M)):
        piece_a = pieces[a // 2]
        piece_b = pieces[b // 2]
        alignment = -tangents[a] @ tangents[b]  # 1 if the outward tangents are opposite.
        clipped_count = piece_a.is_clipped[a % 2] + piece_b.is_clipped[b % 2]
        crosses_seam = piece_a.group_id != piece_b.group_id and clipped_count > 0 and alignment > -0.3
        closes_ring = a // 2 == b // 2 and _is_nearly_closed(piece_a.polyline.points_m)
        if (crosses_seam or closes_ring) and not is_grade_separated(endpoints_m[a], endpoints_m[b]):
            pairs.append((a, b))
            costs.append(np.hypot(*(endpoints_m[a] - endpoints_m[b])[:2]) - alignment - clipped_count)
    return np.array(pairs, np.int64).reshape(-1, 2), np.array(costs)


def _is_nearly_closed(points_m: Floats) -> bool:
    return len(points_m) > 3 and bool(np.hypot(*(points_m[0] - points_m[-1])[:2]) <= MAX_JOIN_DISTANCE_M / 2)
