"""The llm engine: tile a site, decode each tile with a language model, and assemble the completions into a map."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple, Self

import numpy as np

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.pipeline import Evidence
from laneweave.engines.base import MergeResult
from laneweave.engines.llm.attribution import attribute_detections
from laneweave.engines.llm.checkpoint import load_model
from laneweave.engines.llm.decoding import Completion, decode_prompts
from laneweave.engines.llm.detections import SiteDetections
from laneweave.engines.llm.ensemble import combine_drafts
from laneweave.engines.llm.grammar import Grammar
from laneweave.engines.llm.language_model import LanguageModel
from laneweave.engines.llm.refinement import refine_lines
from laneweave.engines.llm.serialization import Polyline, serialize_prompt
from laneweave.engines.llm.stitching import stitch_tiles
from laneweave.engines.llm.tiles import Tile, TileGrid
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.model.arrays import Floats
from laneweave.model.categories import DIVIDER_ID, KNOWN_CATEGORIES
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

GRID_ANGLE_RAD = math.radians(30)
"""The first heading in the grid frame. Roads then rarely follow a seam, or tie in the sort order of their endpoints."""
MAX_BUFFERED_TILES = 256


class _DecodingJob(NamedTuple):
    draft_index: int
    tile: Tile
    prompt: list[int]


class LlmEngine:
    """A ``MergeEngine`` that implements MapMergeLLM."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._grammar = Grammar(model.vocabulary)

    @classmethod
    def from_model(cls, model: PathLike | LanguageModel | None = None) -> Self:
        """Create an engine from a loaded model, a checkpoint path, or by default the shipped checkpoint."""
        if model is None or isinstance(model, str | os.PathLike):
            return cls(load_model(model))
        if not isinstance(model, LanguageModel):
            raise InputError(
                f"model must be a checkpoint path or a LanguageModel for the llm engine, got {type(model).__name__}"
            )
        return cls(model)

    def merge_subsets(
        self, subsets: Sequence[DriveSubset], grid_origin: GridOrigin, evidence: Evidence | None = None
    ) -> MergeResult:
        """Generate lines for every tile, and return those that a detection supports. ``evidence`` is not used."""
        detections = SiteDetections.from_subsets(subsets, grid_origin)
        dropped_m: dict[str, list[Floats]] = {DropReason.PROMPT_TOKEN_LIMIT: [], DropReason.COMPLETION_TOKEN_LIMIT: []}
        known_detections = detections.select_lines(detections.category_ids < len(KNOWN_CATEGORIES))
        polylines = self._generate_lines(known_detections, dropped_m)
        for category_id in range(len(KNOWN_CATEGORIES), len(detections.categories)):
            # The vocabulary has no token for this category, so it is merged separately as dividers.
            selected = detections.select_lines(detections.category_ids == category_id)
            reports_category = detections.limits.reports_category.copy()
            reports_category[:, DIVIDER_ID] = reports_category[:, category_id]
            as_dividers = replace(
                selected,
                category_ids=np.full_like(selected.category_ids, DIVIDER_ID),
                limits=detections.limits._replace(reports_category=reports_category),
            )
            generated = self._generate_lines(as_dividers, dropped_m)
            polylines += [
                line._replace(category_id=category_id) for line in generated if line.category_id == DIVIDER_ID
            ]

        attribution = attribute_detections(detections, polylines)
        unused_frame_ids = detections.frame_ids[attribution.unused_detection_ids]
        local_positions_m: dict[str, Floats | list[Floats]] = {
            **dropped_m,
            DropReason.UNSUPPORTED_GENERATED_LINES: attribution.unsupported_starts_m,
            DropReason.UNUSED_DETECTIONS: detections.frames["site_from_ego"][unused_frame_ids, :2, 3],
        }
        site_positions_m = {
            reason: np.reshape(positions_m, (-1, 2)) + detections.origin_m
            for reason, positions_m in local_positions_m.items()
        }
        return MergeResult(attribution.elements, site_positions_m)

    def _generate_lines(self, detections: SiteDetections, dropped_m: dict[str, list[Floats]]) -> list[Polyline]:
        """Return the combined drafts in the local frame, and append each token limit overflow to ``dropped_m``."""
        drafts = self.generate_drafts(detections, dropped_m)
        return refine_lines(combine_drafts(drafts), drafts)

    def generate_drafts(self, detections: SiteDetections, dropped_m: dict[str, list[Floats]]) -> list[list[Polyline]]:
        """Return each draft's stitched lines in the local frame, with heights if the detections have any."""
        vocabulary = self.model.vocabulary
        grids = [build_tile_grid(detections, vocabulary, index) for index in range(vocabulary.settings.drafts)]
        tile_lines: list[list[list[Polyline]]] = [[] for _ in grids]
        cores_m: list[list[Floats]] = [[] for _ in grids]
        tiles = ((index, tile) for index, grid in enumerate(grids) for tile in grid.iterate_tiles())
        for (draft_index, tile, _), completion in self._decode_tiles(grids, tiles):
            grid = grids[draft_index]
            lines = [
                line._replace(points_m=np.hstack((line.points_m[:, :2] + tile.origin_m, line.points_m[:, 2:])))
                for line in completion.polylines
            ]
            tile_lines[draft_index].append(grid.add_heights(lines, tile) if detections.has_heights else lines)
            cores_m[draft_index].append(tile.core_m)
            position_m = grid.to_local_frame(tile.origin_m)
            dropped_m[DropReason.PROMPT_TOKEN_LIMIT] += [position_m] * tile.dropped_line_count
            if completion.is_truncated:
                dropped_m[DropReason.COMPLETION_TOKEN_LIMIT].append(position_m)
        return [
            [line._replace(points_m=grid.to_local_frame(line.points_m)) for line in stitch_tiles(lines, draft_cores_m)]
            for grid, lines, draft_cores_m in zip(grids, tile_lines, cores_m, strict=True)
        ]

    def _decode_tiles(
        self, grids: Sequence[TileGrid], tiles: Iterable[tuple[int, Tile]]
    ) -> Iterator[tuple[_DecodingJob, Completion]]:
        """Decode ``tiles``, each with its draft index. One that reaches a token limit is split if it can be."""
        for buffered_tiles in batched(tiles, MAX_BUFFERED_TILES, strict=False):
            jobs = []
            subtiles = []
            for draft_index, tile in buffered_tiles:
                if tile.dropped_line_count and (parts := grids[draft_index].split_tile(tile)):
                    subtiles += [(draft_index, part) for part in parts]
                else:
                    jobs.append(
                        _DecodingJob(draft_index, tile, serialize_prompt(self.model.vocabulary, tile.local_maps).tokens)
                    )
            for job, completion in self._decode_jobs(jobs):
                if completion.is_truncated and (parts := grids[job.draft_index].split_tile(job.tile)):
                    subtiles += [(job.draft_index, part) for part in parts]
                else:
                    yield job, completion
            yield from self._decode_tiles(grids, subtiles)

    def _decode_jobs(self, jobs: Sequence[_DecodingJob]) -> Iterator[tuple[_DecodingJob, Completion]]:
        """Decode in batches of similar prompt length."""
        pending = sorted(jobs, key=lambda job: -len(job.prompt))
        while pending:
            row_tokens = len(pending[0].prompt) + self.model.vocabulary.settings.answer_tokens
            batch_size = max(1, self.model.max_batch_tokens // row_tokens)
            batch = pending[:batch_size]
            pending = pending[batch_size:]
            yield from zip(batch, decode_prompts(self.model, self._grammar, [job.prompt for job in batch]), strict=True)


def build_tile_grid(detections: SiteDetections, vocabulary: Vocabulary, draft_index: int = 0) -> TileGrid:
    """Build one draft's grid. Draft 0 centres a tile on the first pose, and the others are rotated and translated."""
    settings = vocabulary.settings
    fraction = draft_index / settings.drafts
    # The paper only translates the map to the first pose, and does not rotate it.
    angle_rad = GRID_ANGLE_RAD + 2 * math.pi * fraction - detections.yaw_rad if settings.layout == "compact" else 0.0
    cos = math.cos(angle_rad)
    sin = math.sin(angle_rad)
    translation_m = np.full(2, settings.tile_m * (0.5 - fraction))
    return TileGrid(detections, vocabulary, np.array([[cos, -sin], [sin, cos]]), translation_m)
