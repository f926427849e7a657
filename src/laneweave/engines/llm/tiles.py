"""Splitting a site into overlapping tiles, each of which becomes one prompt."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from laneweave.engines.llm.competence import DetectorLimits, flag_usable_frames
from laneweave.engines.llm.detections import SiteDetections
from laneweave.engines.llm.frame_selection import select_frames, subsample_frames
from laneweave.engines.llm.levels import SAMPLE_SPACING_M, add_heights, assign_levels, sample_lines
from laneweave.engines.llm.serialization import (
    ANGLE_SCALE_M,
    LocalMap,
    Polyline,
    TokenSequence,
    canonicalize_polyline,
    count_detection_tokens,
    serialize_prompt,
)
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID

MAX_CELL_SIZE_M = 4.0
"""Frame selection evaluates one query point in each cell that contains a detection."""
LINE_TOLERANCE_M = 0.15
"""For Douglas-Peucker simplification, as is ``CROSSING_TOLERANCE_M``."""
CROSSING_TOLERANCE_M = 0.3
MIN_CLIPPED_LENGTH_M = 1.0


@dataclass(frozen=True, eq=False)
class Tile:
    """The content of one prompt. Boxes are (x_min, y_min, x_max, y_max) in the grid frame, and infinite if untiled."""

    core_m: Floats
    """The box for which the tile's output is used."""
    bounds_m: Floats
    """The box to which its input is clipped: the core plus the margin."""
    origin_m: Floats
    """The origin of the coordinates in ``local_maps``, in the grid frame."""
    local_maps: list[LocalMap]
    dropped_line_count: int
    """The number of clipped lines that exceeded ``prompt_tokens``."""
    level_line_ids: Ints | None = None
    """At an overpass, the detections of this tile's level. Another tile has the same core."""

    @property
    def polylines(self) -> list[Polyline]:
        """The lines of all local maps."""
        return [polyline for local_map in self.local_maps for polyline in local_map.polylines]


class _OccupiedCore(NamedTuple):
    """The core of a tile that contains a line."""

    core_m: Floats
    query_points_m: Floats
    """(P, 2) centres of its occupied cells, in the local frame."""
    has_category: Bools
    """(P, C) by category id."""


class TileGrid:
    """Detections of the known categories, transformed into a grid frame in which tiles are axis-aligned squares."""

    def __init__(
        self, detections: SiteDetections, vocabulary: Vocabulary, grid_from_local: Floats, translation_m: Floats
    ) -> None:
        """Apply the (2, 2) rotation or reflection ``grid_from_local``, and then the (2,) ``translation_m``."""
        self._detections = detections
        self._vocabulary = vocabulary
        self._settings = vocabulary.settings
        self._grid_from_local = grid_from_local
        self._translation_m = translation_m
        frames = detections.frames
        self._frame_ids = subsample_frames(frames, self._settings.frame_spacing_m)
        self._lines = shapely.transform(detections.lines, self.to_grid_frame)
        self._line_offsets = np.searchsorted(detections.frame_ids, np.arange(len(frames) + 1))
        positions_m = np.column_stack((frames["x"], frames["y"]))
        headings = np.column_stack((frames["cos"], frames["sin"]))
        front_points_m = positions_m + frames["x_max"][:, None] * headings
        self._ego_axes_m = self.to_grid_frame(np.stack((positions_m, front_points_m), 1))
        self._ego_positions_m = self._ego_axes_m[:, 0]
        half_views_m = ANGLE_SCALE_M * np.arctan2(frames["wedge_sin"], frames["wedge_cos"])
        windows_m = np.column_stack((frames["x_min"], frames["y_min"], half_views_m, frames["y_max"]))
        self._windows_m = windows_m.reshape(-1, 2, 2)
        self._line_ids = np.flatnonzero(np.isin(detections.frame_ids, self._frame_ids))
        self._line_tree = shapely.STRtree(self._lines[self._line_ids])
        self._ego_tree = KDTree(self._ego_positions_m[self._frame_ids])
        window_radii_m = np.hypot(
            np.maximum(-frames["x_min"], frames["x_max"]), np.maximum(-frames["y_min"], frames["y_max"])
        )
        self._search_radius_m = window_radii_m.max(initial=0.0) + self._settings.tile_m

    def to_grid_frame(self, points_m: Floats) -> Floats:
        """Transform (..., 2) points from the local frame of ``SiteDetections`` to the grid frame."""
        return points_m @ self._grid_from_local.T + self._translation_m

    def to_local_frame(self, points_m: Floats) -> Floats:
        """Invert ``to_grid_frame``. A third coordinate is passed through."""
        return np.concatenate(
            ((points_m[..., :2] - self._translation_m) @ self._grid_from_local, points_m[..., 2:]), -1
        )

    def add_heights(self, polylines: Sequence[Polyline], tile: Tile) -> list[Polyline]:
        """Give lines in the grid frame the heights of the detections in the prompt of ``tile``."""
        detections = self._detections
        line_ids = self._query_lines(tile.bounds_m)
        line_ids = line_ids[np.isin(detections.source_ids[line_ids], [line.source_id for line in tile.polylines])]
        samples_m, line_indices = sample_lines(detections.lines[line_ids], SAMPLE_SPACING_M)
        samples_m[:, :2] = self.to_grid_frame(samples_m[:, :2])
        return add_heights(polylines, samples_m, detections.category_ids[line_ids[line_indices]])

    def iterate_tiles(self) -> Iterator[Tile]:
        """Yield the scene as a single tile if the settings allow it, or else each level of each occupied core."""
        if not len(self._line_ids):
            return
        cores = self._find_occupied_cores(self._line_ids, self._settings.tile_m)
        scene_tile = self._build_scene_tile(cores)
        yield from self._build_level_tiles(cores) if scene_tile is None else [scene_tile]

    def split_tile(self, tile: Tile) -> list[Tile]:
        """Return the occupied quadrants of ``tile``, or none if they would be narrower than ``margin_m``.

        The tile of a whole scene is split into tiles of the regular size.
        """
        side_m = (tile.core_m[2] - tile.core_m[0]) / 2
        if math.isinf(side_m):
            return list(self._build_level_tiles(self._find_occupied_cores(self._line_ids, self._settings.tile_m)))
        if side_m < self._settings.margin_m:
            return []
        return list(self._build_subtiles(tile.core_m, side_m, tile.level_line_ids))

    def _build_level_tiles(self, cores: Sequence[_OccupiedCore]) -> Iterator[Tile]:
        for core in cores:
            levels = self._find_levels(expand_box(core.core_m, self._settings.margin_m))
            if len(levels) < 2:
                yield from self._build_core_tile(core, None)
            else:
                for line_ids in levels:
                    yield from self._build_subtiles(core.core_m, self._settings.tile_m, line_ids)

    def _build_subtiles(self, box_m: Floats, side_m: float, level_line_ids: Ints | None) -> Iterator[Tile]:
        """Yield the tiles with cores of ``side_m`` that lie in ``box_m``."""
        line_ids = self._query_lines(box_m) if level_line_ids is None else level_line_ids
        for core in self._find_occupied_cores(line_ids, side_m):
            if _is_in_box((core.core_m[:2] + core.core_m[2:]) / 2, box_m):
                yield from self._build_core_tile(core, level_line_ids)

    def _build_core_tile(self, core: _OccupiedCore, level_line_ids: Ints | None) -> Iterator[Tile]:
        """Select the frames for ``core``, and yield its tile unless that is empty."""
        core_m, query_points_m, has_category = core
        center_m = (core_m[:2] + core_m[2:]) / 2
        frame_ids = self._frame_ids[
            self._ego_tree.query_ball_point(center_m, self._search_radius_m, return_sorted=True)
        ]
        if level_line_ids is not None:
            frame_ids = np.intersect1d(frame_ids, self._detections.frame_ids[level_line_ids])
        frame_ids = frame_ids[self._flag_usable_frames(frame_ids, query_points_m, has_category)]
        selected = select_frames(self._detections.frames[frame_ids], query_points_m, self._settings.frames)
        if len(selected):
            tile = self._build_tile(core_m, frame_ids[selected], level_line_ids)
            if tile.polylines or tile.dropped_line_count:
                yield tile

    def _query_lines(self, box_m: Floats) -> Ints:
        """Return the sorted indices of the lines whose bounding box intersects ``box_m``."""
        if not np.isfinite(box_m).all():
            return self._line_ids
        return self._line_ids[np.sort(self._line_tree.query(shapely.box(*box_m)))]

    def _find_levels(self, bounds_m: Floats) -> list[Ints]:
        """Return the indices of the lines of each level in ``bounds_m``, or no level if heights are unknown."""
        detections = self._detections
        if not detections.has_heights:
            return []
        line_ids = self._query_lines(bounds_m)
        line_ids = line_ids[np.argsort(-detections.scores[line_ids], kind="stable")]
        samples_m, line_indices = sample_lines(detections.lines[line_ids], SAMPLE_SPACING_M)
        is_inside = _is_in_box(self.to_grid_frame(samples_m[:, :2]), bounds_m)
        levels = assign_levels(samples_m[is_inside], line_indices[is_inside], len(line_ids))
        has_sample = np.isin(np.arange(len(line_ids)), line_indices[is_inside])
        return [np.sort(line_ids[has_sample & (levels == level)]) for level in np.unique(levels[has_sample])]

    def _flag_usable_frames(self, frame_ids: Ints, query_points_m: Floats, has_category: Bools) -> Bools:
        bounds_m, reports_category = self._detections.limits
        limits = DetectorLimits(bounds_m[frame_ids], reports_category[frame_ids])
        return flag_usable_frames(self._detections.frames[frame_ids], limits, query_points_m, has_category)

    def _find_occupied_cores(self, line_ids: Ints, tile_m: float) -> list[_OccupiedCore]:
        lines = self._lines[line_ids]
        category_ids = self._detections.category_ids[line_ids]
        cells_per_side = math.ceil(tile_m / MAX_CELL_SIZE_M)
        cell_m = tile_m / cells_per_side
        points_m, line_indices = shapely.get_coordinates(shapely.segmentize(lines, cell_m), return_index=True)
        # Unique rows, as complex numbers.
        cells, cell_indices = np.unique(np.floor(points_m / cell_m) @ (1, 1j), return_inverse=True)
        cells = cells.view(np.float64).reshape(-1, 2)
        has_category = np.zeros((len(cells), len(self._detections.categories)), bool)
        has_category[cell_indices, category_ids[line_indices]] = True
        corners, tile_indices = np.unique(cells // cells_per_side, axis=0, return_inverse=True)
        centers_m = self.to_local_frame((cells + 0.5) * cell_m)
        rows_by_tile = np.split(np.argsort(tile_indices), np.bincount(tile_indices).cumsum()[:-1])
        return [
            _OccupiedCore(core_m, centers_m[rows], has_category[rows])
            for core_m, rows in zip(np.hstack((corners, corners + 1)) * tile_m, rows_by_tile, strict=True)
        ]

    def _build_scene_tile(self, cores: Sequence[_OccupiedCore]) -> Tile | None:
        """Return an unbounded tile with ``whole_scenes``, if the scene has one level and fits the range and prompt."""
        settings = self._settings
        lines = self._lines[self._line_ids]
        extent_m = np.abs(shapely.total_bounds(lines).reshape(2, 2) - self._ego_positions_m[0]).max()
        if not settings.whole_scenes or extent_m > settings.range_m or len(lines) > settings.prompt_tokens / 4:
            return None
        _, query_points_m, has_category = map(np.concatenate, zip(*cores, strict=True))
        frame_ids = self._frame_ids[self._flag_usable_frames(self._frame_ids, query_points_m, has_category)]
        tile = self._build_tile(expand_box(np.zeros(4), math.inf), frame_ids, None)
        return None if tile.dropped_line_count or len(self._find_levels(tile.bounds_m)) > 1 else tile

    def _build_tile(self, core_m: Floats, frame_ids: Ints, level_line_ids: Ints | None) -> Tile:
        """Add the frames in the order of ``frame_ids`` until the prompt is full, and then sort them by time."""
        settings = self._settings
        bounds_m = expand_box(core_m, settings.margin_m)
        if settings.layout == "compact" and np.isfinite(core_m).all():
            origin_m = (core_m[:2] + core_m[2:]) / 2
        else:
            origin_m = self._ego_positions_m[frame_ids.min()].clip(bounds_m[:2], bounds_m[2:])
        line_ids = np.concatenate([np.arange(self._line_offsets[i], self._line_offsets[i + 1]) for i in frame_ids])
        if level_line_ids is not None:
            line_ids = line_ids[np.isin(line_ids, level_line_ids)]
        polylines_by_frame = self._extract_polylines(line_ids, bounds_m, origin_m)
        remaining_tokens = settings.prompt_tokens - len(serialize_prompt(self._vocabulary, []).tokens)
        local_maps = {}
        dropped_line_count = 0
        for frame_id in frame_ids.tolist():
            polylines: list[Polyline] = []
            window_m = self._windows_m[frame_id] if settings.windows else None
            local_map = LocalMap(self._ego_axes_m[frame_id] - origin_m, polylines, window_m)
            remaining_tokens -= len(TokenSequence(self._vocabulary).add_frame_header(local_map).tokens)
            for polyline in polylines_by_frame[frame_id]:
                remaining_tokens -= count_detection_tokens(self._vocabulary, polyline)
                if remaining_tokens >= 0:
                    polylines.append(polyline)
                else:
                    dropped_line_count += 1
            if polylines or remaining_tokens >= 0:
                local_maps[frame_id] = local_map
        sorted_maps = [local_maps[frame_id] for frame_id in sorted(local_maps)]
        return Tile(core_m, bounds_m, origin_m, sorted_maps, dropped_line_count, level_line_ids)

    def _extract_polylines(self, line_ids: Ints, bounds_m: Floats, origin_m: Floats) -> dict[int, list[Polyline]]:
        """Return the lines by frame, clipped to ``bounds_m``, simplified, and relative to ``origin_m``."""
        detections = self._detections
        settings = self._settings
        pieces, line_indices = clip_lines(self._lines[line_ids], detections.category_ids[line_ids], bounds_m)
        line_ids = line_ids[line_indices]
        is_crossing = detections.category_ids[line_ids] == CROSSING_ID
        tolerances_m = np.where(is_crossing, CROSSING_TOLERANCE_M, LINE_TOLERANCE_M)
        pieces = shapely.simplify(pieces, tolerances_m, preserve_topology=False)
        pieces = shapely.segmentize(pieces, np.where(is_crossing, 1e6, 1.5 * settings.step_m))
        pieces_m = np.split(shapely.get_coordinates(pieces) - origin_m, shapely.get_num_points(pieces).cumsum()[:-1])
        polylines_by_frame = defaultdict(list)
        # Without any pieces, `np.split` still returns one array.
        for line_id, points_m in zip(line_ids.tolist(), pieces_m, strict=False):
            polyline = Polyline(
                int(detections.category_ids[line_id]),
                canonicalize_polyline(points_m, settings.resolution_m) if settings.canonical_inputs else points_m,
                detections.scores[line_id],
                int(detections.source_ids[line_id]),
            )
            polylines_by_frame[detections.frame_ids[line_id]].append(polyline)
        return polylines_by_frame


def expand_box(box_m: Floats, margin_m: float) -> Floats:
    """Return the box (x_min, y_min, x_max, y_max), enlarged by ``margin_m`` on every side."""
    return box_m + np.array([-1, -1, 1, 1]) * margin_m


def _is_in_box(points_m: Floats, box_m: Floats) -> Bools:
    return ((box_m[:2] <= points_m) & (points_m <= box_m[2:])).all(axis=-1)


def clip_lines(lines: np.ndarray, category_ids: Ints, box_m: Floats) -> tuple[np.ndarray, Ints]:
    """Return the pieces of Shapely ``lines`` inside ``box_m``, and each piece's index in ``lines``.

    A crossing that intersects the box is returned unclipped. Pieces shorter than ``MIN_CLIPPED_LENGTH_M`` are dropped.
    """
    if not np.isfinite(box_m).all():
        return lines, np.arange(len(lines))
    clipped = shapely.clip_by_rect(lines, *box_m)
    clipped = np.where((category_ids == CROSSING_ID) & ~shapely.is_empty(clipped), lines, clipped)
    is_ring = shapely.is_closed(lines) & (category_ids != CROSSING_ID)
    clipped[is_ring] = shapely.line_merge(clipped[is_ring])
    pieces, line_indices = shapely.get_parts(clipped, return_index=True)
    keep_mask = shapely.length(pieces) >= MIN_CLIPPED_LENGTH_M
    return pieces[keep_mask], line_indices[keep_mask]
