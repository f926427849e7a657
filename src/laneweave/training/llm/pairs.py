"""Training pairs: the local maps of a tile, and the ground truth lines to merge them into (sections 3.2 and 4.1)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from msgspec.structs import replace

from laneweave.association.drive_subset import build_drive_subsets
from laneweave.engines.llm.detections import SiteDetections
from laneweave.engines.llm.serialization import LocalMap, Polyline, canonicalize_polyline
from laneweave.engines.llm.settings import LlmSettings
from laneweave.engines.llm.tiles import CROSSING_TOLERANCE_M, LINE_TOLERANCE_M, Tile, TileGrid, clip_lines
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_by_spacing
from laneweave.geometry.simplify import simplify_opening_window
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID, KNOWN_CATEGORIES
from laneweave.training.scenes import TrainingScene

FALSE_POSITIVE = -1
MATCH_RADIUS_M = 1.5
MIN_DETECTED_FRACTION = 0.2
MAX_EXTRAPOLATION_M = 6.0
"""How far a target may extend beyond its last detected point."""
_SAMPLE_SPACING_M = 0.2
_QUERY_STRIDE = 8
"""Every this many samples of a ground truth line are tested for a nearby detection."""


class TrainingPair(NamedTuple):
    """The input and output of a tile. A detection's ``source_id`` is its ground truth id, or ``FALSE_POSITIVE``."""

    local_maps: list[LocalMap]
    targets: list[Polyline]


class PairGenerator:
    """Generates the training pairs of one scene, on any number of tile grids."""

    def __init__(self, scene: TrainingScene, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        detections = SiteDetections.from_subsets(build_drive_subsets(scene.drives))
        self.detections = detections.select_lines(detections.category_ids < len(KNOWN_CATEGORIES))
        elements = [e for e in scene.truth.elements if e.category in KNOWN_CATEGORIES and len(e.points) > 1]
        self._truth = np.array([shapely.LineString(e.points[:, :2] - detections.origin_m) for e in elements], object)
        self._truth_category_ids = np.array([KNOWN_CATEGORIES.index(e.category) for e in elements], np.int64)
        self._truth_ids = np.concatenate(scene.true_ids) if scene.true_ids else self._match_detections()

    def sample_pairs(self, rng: np.random.Generator, *, only_junctions: bool = False) -> Iterator[TrainingPair]:
        """Yield the pairs of a randomly rotated, mirrored and translated grid, with a random frame limit.

        A model with ``whole_scenes`` is also trained on tiles half of the time, since long drives require them.
        """
        settings = self._vocabulary.settings
        max_frames = int(rng.integers(math.ceil(settings.frames / 2), settings.frames + 1))
        settings = replace(settings, frames=max_frames, whole_scenes=settings.whole_scenes and rng.random() < 0.5)
        vocabulary = Vocabulary(settings, self._vocabulary.special_tokens, self._vocabulary.first_coordinate_token)
        angle_rad = rng.uniform(0, 2 * math.pi)
        y_sign = rng.choice((1.0, -1.0))
        cos = math.cos(angle_rad)
        sin = math.sin(angle_rad)
        grid_from_local = np.array([[cos, -sin], [y_sign * sin, y_sign * cos]])
        translation_m = rng.uniform(0, settings.tile_m, 2)
        return self.iterate_pairs(TileGrid(self.detections, vocabulary, grid_from_local, translation_m), only_junctions)

    def iterate_pairs(self, grid: TileGrid, only_junctions: bool = False) -> Iterator[TrainingPair]:
        """Yield a pair for each non-empty tile of a ``grid`` over ``self.detections``.

        With ``only_junctions``, tiles without a detected crossing are skipped.
        """
        truth = shapely.transform(self._truth, grid.to_grid_frame)
        for tile in grid.iterate_tiles():
            if any(line.category_id == CROSSING_ID or not only_junctions for line in tile.polylines):
                local_maps = [self._assign_truth_ids(local_map) for local_map in tile.local_maps]
                yield TrainingPair(local_maps, list(self._build_targets(truth, tile)))

    def _assign_truth_ids(self, local_map: LocalMap) -> LocalMap:
        polylines = [line._replace(source_id=int(self._truth_ids[line.source_id])) for line in local_map.polylines]
        return local_map._replace(polylines=polylines)

    def _match_detections(self) -> Ints:
        """Return by source id the ground truth line of the same category with the lowest truncated mean distance."""
        detections = self.detections
        detection_ids, truth_ids = shapely.STRtree(self._truth).query(detections.lines, "dwithin", MATCH_RADIUS_M)
        is_same_category = self._truth_category_ids[truth_ids] == detections.category_ids[detection_ids]
        detection_ids = detection_ids[is_same_category]
        truth_ids = truth_ids[is_same_category]
        samples = shapely.line_interpolate_point(detections.lines[:, None], np.linspace(0, 1, 9), normalized=True)
        distances_m = shapely.distance(self._truth[truth_ids, None], samples[detection_ids])
        mean_distances_m = np.minimum(distances_m, 2 * MATCH_RADIUS_M).mean(axis=1)
        candidates = np.argsort(mean_distances_m, kind="stable")[: (mean_distances_m < MATCH_RADIUS_M).sum()]
        matches = candidates[np.unique(detection_ids[candidates], return_index=True)[1]]
        truth_ids_by_source = np.full(detections.source_ids.max(initial=0) + 1, FALSE_POSITIVE)
        truth_ids_by_source[detections.source_ids[detection_ids[matches]]] = truth_ids[matches]
        return truth_ids_by_source

    def _build_targets(self, truth: np.ndarray, tile: Tile) -> Iterator[Polyline]:
        """Yield the parts of ``truth``, which is in the grid frame, that the detections in ``tile`` support."""
        settings = self._vocabulary.settings
        detected_by_category = _group_by_category(tile.polylines)
        pieces, truth_indices = clip_lines(truth, self._truth_category_ids, tile.bounds_m)
        for piece, category_id in zip(pieces, self._truth_category_ids[truth_indices].tolist(), strict=True):
            samples_m = resample_by_spacing(shapely.get_coordinates(piece) - tile.origin_m, _SAMPLE_SPACING_M)
            query_points = shapely.points(samples_m[::_QUERY_STRIDE])
            is_detected = shapely.distance(query_points, detected_by_category[category_id]) < MATCH_RADIUS_M
            if is_detected.mean() < MIN_DETECTED_FRACTION:
                continue
            if category_id == CROSSING_ID:
                outline_m = canonicalize_polyline(_simplify_outline(piece) - tile.origin_m, settings.resolution_m)
                if settings.layout == "compact":  # The small model follows a crossing's edges as it does a line.
                    outline_m = shapely.get_coordinates(shapely.LineString(outline_m).segmentize(settings.step_m))
                yield Polyline(category_id, outline_m)
                continue
            line_m = canonicalize_polyline(_trim_undetected_ends(samples_m, is_detected), settings.resolution_m)
            if compute_arc_lengths_m(line_m)[-1] >= MATCH_RADIUS_M:
                yield Polyline(category_id, _simplify_line(line_m, settings))


def _group_by_category(polylines: list[Polyline]) -> list[shapely.MultiLineString]:
    points_m = np.concatenate([polyline.points_m for polyline in polylines])
    line_indices = np.repeat(np.arange(len(polylines)), [len(polyline.points_m) for polyline in polylines])
    lines = shapely.linestrings(points_m, indices=line_indices)
    category_ids = np.array([polyline.category_id for polyline in polylines])
    return [shapely.MultiLineString(list(lines[category_ids == index])) for index in range(len(KNOWN_CATEGORIES))]


def _trim_undetected_ends(samples_m: Floats, is_detected: Bools) -> Floats:
    first, last = _QUERY_STRIDE * np.flatnonzero(is_detected)[[0, -1]]
    margin = round(MAX_EXTRAPOLATION_M / _SAMPLE_SPACING_M)
    return samples_m[max(0, first - margin) : last + margin]


def _simplify_line(samples_m: Floats, settings: LlmSettings) -> Floats:
    points_m = np.column_stack((samples_m, np.zeros(len(samples_m))))
    point_count = simplify_opening_window(points_m, round(settings.step_m / _SAMPLE_SPACING_M), 1.3 * LINE_TOLERANCE_M)
    return points_m[:point_count, :2].copy()


def _simplify_outline(outline: shapely.LineString) -> Floats:
    points_m = shapely.get_coordinates(outline)
    if len(points_m) < 4:
        return points_m
    return shapely.get_coordinates(shapely.simplify(shapely.Polygon(points_m), CROSSING_TOLERANCE_M))
