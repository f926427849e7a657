"""Combining drafts: maps of one site, each decoded on its own tile grid. It only selects, clips and joins lines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.engines.llm.levels import is_grade_separated
from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.stitching import Piece, join_pieces
from laneweave.geometry.polyline import compute_arc_lengths_m, find_true_runs, interpolate_polyline
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.categories import CROSSING_ID

SAMPLE_SPACING_M = 0.5
SIMILARITY_STD_M = 1.2
NEIGHBOR_RADIUS_M = 3.0
DUPLICATE_RADIUS_M = 1.5
MIN_SUPPORT = 0.3
MAX_DUPLICATE_FRACTION = 0.3
MAX_DUPLICATE_LENGTH_M = 20.0
"""A line that duplicates this much of higher-ranked lines is clipped to its remaining parts of at least this length."""
SCORE_WEIGHT = 0.3
LENGTH_WEIGHT = 0.1


def combine_drafts(drafts: Sequence[Sequence[Polyline]]) -> list[Polyline]:
    """Return the lines that other drafts support. Of duplicates, the one most similar to the others is selected."""
    if len(drafts) == 1:
        return list(drafts[0])
    combined: list[Polyline] = []
    for category_id in sorted({line.category_id for draft in drafts for line in draft}):
        consensus = _Consensus([[line for line in draft if line.category_id == category_id] for draft in drafts])
        pieces = list(consensus.select_pieces())
        combined += [piece.polyline for piece in pieces] if category_id == CROSSING_ID else join_pieces(pieces)
    return combined


class _Neighbors(NamedTuple):
    """Each pair of a line and a sample of another line within ``NEIGHBOR_RADIUS_M``, sorted by line."""

    line_ids: Ints
    sample_ids: Ints
    distances_m: Floats


class _Consensus:
    """The lines of one category from all drafts, sampled every ``SAMPLE_SPACING_M`` and scored against each other."""

    def __init__(self, drafts: Sequence[Sequence[Polyline]]) -> None:
        self._lines = [line for draft in drafts for line in draft]
        self._draft_count = len(drafts)
        self._draft_ids = np.repeat(np.arange(len(drafts)), [len(draft) for draft in drafts])
        lengths_m = [compute_arc_lengths_m(line.points_m)[-1] for line in self._lines]
        self._sample_arcs_m = [np.linspace(0, length_m, 2 + int(length_m / SAMPLE_SPACING_M)) for length_m in lengths_m]
        self._sample_counts = np.array([len(arcs_m) for arcs_m in self._sample_arcs_m])
        self._sample_offsets = compute_offsets(self._sample_counts)
        sample_line_ids = np.repeat(np.arange(len(self._lines)), self._sample_counts)
        sample_draft_ids = self._draft_ids[sample_line_ids]
        samples_m = np.vstack(
            [
                interpolate_polyline(line.points_m, arcs_m)
                for line, arcs_m in zip(self._lines, self._sample_arcs_m, strict=True)
            ]
        )

        line_ids, sample_ids, distances_m = _find_neighbors(samples_m, sample_line_ids)
        similarities = np.exp(-0.5 * (distances_m / SIMILARITY_STD_M) ** 2)
        is_duplicate = distances_m < DUPLICATE_RADIUS_M
        line_starts = np.searchsorted(line_ids[is_duplicate], np.arange(1, len(self._lines)))
        self._duplicate_samples_by_line = np.split(sample_ids[is_duplicate], line_starts)
        self._sample_support = self._average_over_other_drafts(sample_draft_ids, sample_ids, line_ids, similarities)
        self._agreements = self._compute_agreements(sample_line_ids[sample_ids], line_ids, similarities)

        # A sample is interior if most other drafts have a line that passes it without ending nearby.
        endpoints_m = np.array([line.points_m[[0, -1], :2] for line in self._lines])[line_ids]
        endpoint_distances_m = np.linalg.norm(endpoints_m - samples_m[sample_ids, None, :2], axis=2).min(1)
        votes = (is_duplicate & (endpoint_distances_m > NEIGHBOR_RADIUS_M)).astype(float)
        self._is_interior = self._average_over_other_drafts(sample_draft_ids, sample_ids, line_ids, votes) > 0.5

    def select_pieces(self) -> Iterator[Piece]:
        """Run non-maximum suppression: yield, by rank, the supported parts of lines that no earlier line duplicates."""
        scores = np.array([line.score for line in self._lines])
        priorities = self._agreements + SCORE_WEIGHT * scores + LENGTH_WEIGHT * np.log(self._sample_counts)
        is_suppressed = np.zeros(len(self._sample_support), bool)
        for line_id in np.argsort(-priorities, kind="stable").tolist():
            samples = slice(*self._sample_offsets[line_id : line_id + 2])
            is_crossing = self._lines[line_id].category_id == CROSSING_ID
            for first, last in _find_unsuppressed_spans(is_suppressed[samples], is_crossing):
                if self._sample_support[samples][first : last + 1].mean() >= MIN_SUPPORT:
                    is_suppressed[self._duplicate_samples_by_line[line_id]] = True
                    yield self._extract_piece(line_id, np.array([first, last]))

    def _extract_piece(self, line_id: int, end_samples: Ints) -> Piece:
        """Return the part of a line between two of its samples, with a score that disagreement lowers."""
        line = self._lines[line_id]
        vertex_arcs_m = compute_arc_lengths_m(line.points_m)
        end_arcs_m = self._sample_arcs_m[line_id][end_samples]
        inner_arcs_m = vertex_arcs_m[(vertex_arcs_m > end_arcs_m[0]) & (vertex_arcs_m < end_arcs_m[1])]
        points_m = interpolate_polyline(line.points_m, np.insert(end_arcs_m, 1, inner_arcs_m))
        score = float(line.score * (0.2 + self._agreements[line_id]) / 1.2)
        # An endpoint may be joined if it is clipped here, or if most other drafts continue past it.
        is_interior = self._is_interior[self._sample_offsets[line_id] + end_samples]
        is_head_clipped, is_tail_clipped = ((end_arcs_m != (0, vertex_arcs_m[-1])) | is_interior).tolist()
        return Piece(Polyline(line.category_id, points_m, score), line_id, (is_head_clipped, is_tail_clipped))

    def _compute_agreements(self, sampled_line_ids: Ints, neighbor_line_ids: Ints, similarities: Floats) -> Floats:
        """Return each line's F1 overlap with its best match, averaged over the other drafts.

        The arguments have one entry for each of ``_Neighbors``.
        """
        line_count = len(self._lines)
        pair_keys, pair_indices = np.unique(sampled_line_ids * line_count + neighbor_line_ids, return_inverse=True)
        first_ids, second_ids = np.divmod(pair_keys, line_count)
        overlaps = np.bincount(pair_indices, similarities) / self._sample_counts[first_ids]
        reverse_overlaps = overlaps[np.searchsorted(pair_keys, second_ids * line_count + first_ids)]
        f1_scores = 2 * overlaps * reverse_overlaps / (overlaps + reverse_overlaps)
        return self._average_over_other_drafts(self._draft_ids, first_ids, second_ids, f1_scores)

    def _average_over_other_drafts(
        self, item_draft_ids: Ints, item_ids: Ints, line_ids: Ints, values: Floats
    ) -> Floats:
        """Return for each item, a sample or a line, the mean over the other drafts of its maximum value in that draft.

        ``values[k]`` relates the item ``item_ids[k]`` to the line ``line_ids[k]``.
        """
        line_draft_ids = self._draft_ids[line_ids]
        maxima = np.zeros((len(item_draft_ids), self._draft_count))
        np.maximum.at(maxima, (item_ids, line_draft_ids), values * (item_draft_ids[item_ids] != line_draft_ids))
        return maxima.sum(1) / (self._draft_count - 1)


def _find_neighbors(samples_m: Floats, sample_line_ids: Ints) -> _Neighbors:
    sample_count = len(samples_m)
    pairs = KDTree(samples_m[:, :2]).query_pairs(NEIGHBOR_RADIUS_M, output_type="ndarray")
    pairs = pairs[sample_line_ids[pairs[:, 0]] != sample_line_ids[pairs[:, 1]]]
    pairs = pairs[~is_grade_separated(samples_m[pairs[:, 0]], samples_m[pairs[:, 1]])]
    sample_ids, neighbor_ids = np.vstack((pairs, pairs[:, ::-1])).T
    keys, key_indices = np.unique(sample_line_ids[neighbor_ids] * sample_count + sample_ids, return_inverse=True)
    distances_m = np.full(len(keys), np.inf)
    np.minimum.at(distances_m, key_indices, np.hypot(*(samples_m[sample_ids] - samples_m[neighbor_ids])[:, :2].T))
    return _Neighbors(keys // sample_count, keys % sample_count, distances_m)


def _find_unsuppressed_spans(is_suppressed: Bools, is_crossing: bool) -> list[tuple[int, int]]:
    """Return (first, last) sample indices: the full line if little of it is suppressed, or else its long free runs.

    A crossing is never clipped.
    """
    suppressed_length_m = is_suppressed.sum() * SAMPLE_SPACING_M
    if is_suppressed.mean() < MAX_DUPLICATE_FRACTION and (is_crossing or suppressed_length_m < MAX_DUPLICATE_LENGTH_M):
        return [(0, len(is_suppressed) - 1)]
    if is_crossing:
        return []
    runs = find_true_runs(~is_suppressed, round(MAX_DUPLICATE_LENGTH_M / SAMPLE_SPACING_M))
    return [(run.start, run.stop - 1) for run in runs]
