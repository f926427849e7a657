"""Matching of per-frame detections to the ground truth of their frames, by Chamfer distance."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial.distance import cdist

from laneweave.evaluation.distances import (
    LineComparison,
    compare_lines,
    compute_average_precision,
    find_true_positives,
    pack_samples,
)
from laneweave.evaluation.protocols.definitions import MatchingRules
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_packed_polylines
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

DEFAULT_RULES = MatchingRules()
_MAX_SEPARABLE_LENGTH_M = 15.0
"""A line of this length is within a Chamfer threshold of another only where they run side by side."""


class FrameMatches(NamedTuple):
    """The matching result for the P detections of one category in one or more frames."""

    is_true_positive: Bools
    """(P, D), at each of the rules' thresholds."""
    scores: Floats
    truth_count: int


class FrameLines(NamedTuple):
    """L resampled lines, sorted by frame."""

    samples_m: Floats
    """(L, samples per line, 2 or 3)."""
    frame_ids: Ints
    categories: np.ndarray
    """(L,) names."""

    @classmethod
    def from_packed(
        cls, points_m: Floats, offsets: Ints, frame_ids: Ints, categories: np.ndarray, rules: MatchingRules
    ) -> FrameLines:
        """Resample the lines ``points_m[offsets[i]:offsets[i + 1]]``."""
        samples_m = resample_packed_polylines(points_m[:, : rules.dimensions], offsets, rules.samples_per_line)
        return cls(samples_m, frame_ids, categories)

    @classmethod
    def from_lines(
        cls, lines_m: Iterable[Floats], frame_ids: Sequence[int], categories: Sequence[str], rules: MatchingRules
    ) -> FrameLines:
        """Resample (N, 2) or (N, 3) lines."""
        lines_m = [line_m[:, : rules.dimensions] for line_m in lines_m]
        points_m = np.concatenate([np.empty((0, rules.dimensions)), *lines_m])
        offsets = compute_offsets([len(line_m) for line_m in lines_m])
        return cls.from_packed(points_m, offsets, np.array(frame_ids, np.int64), np.array(categories, object), rules)

    def select_lines(self, keep_mask: Bools) -> FrameLines:
        return FrameLines(self.samples_m[keep_mask], self.frame_ids[keep_mask], self.categories[keep_mask])

    def compute_bounds(self) -> tuple[Floats, Floats]:
        """Return the (L, 2 or 3) minimum and maximum coordinates of each line."""
        coordinates_m = np.ascontiguousarray(self.samples_m.mT)
        return coordinates_m.min(2), coordinates_m.max(2)


def match_frame(predicted_m: Sequence[Floats] | Floats, scores: Floats, truth_m: Sequence[Floats]) -> FrameMatches:
    """Match one frame's predicted lines of one category to its true lines. Each line is (N, 2) or (N, 3)."""
    predicted, truth = (
        FrameLines.from_lines(lines_m, [0] * len(lines_m), [""] * len(lines_m), DEFAULT_RULES)
        for lines_m in (predicted_m, truth_m)
    )
    return _match_lines(predicted, scores, truth, DEFAULT_RULES)


def match_categories(
    predicted: FrameLines, scores: Floats, truth: FrameLines, rules: MatchingRules
) -> Iterator[tuple[str, FrameMatches]]:
    """Yield each category of either side with its matches."""
    for category in sorted({*predicted.categories, *truth.categories}):
        keep_mask = predicted.categories == category
        category_truth = truth.select_lines(truth.categories == category)
        yield category, _match_lines(predicted.select_lines(keep_mask), scores[keep_mask], category_truth, rules)


def compute_pooled_ap(matches: Sequence[FrameMatches]) -> Floats:
    """Return the AP over all of ``matches`` at each threshold, in [0, 1]."""
    is_true_positive, scores, truth_counts = zip(*matches, strict=True)
    return compute_average_precision(is_true_positive, scores, sum(truth_counts))


def _match_lines(predicted: FrameLines, scores: Floats, truth: FrameLines, rules: MatchingRules) -> FrameMatches:
    thresholds_m = np.array(rules.thresholds_m)
    pairs = compare_lines(
        pack_samples(list(predicted.samples_m[..., :2])),
        pack_samples(list(truth.samples_m[..., :2])),
        thresholds_m,
        _find_same_frame_pairs(predicted, truth, thresholds_m.max()),
    )
    if rules.dimensions == 3 or rules.buffer_m:
        pairs = _refine_distances(pairs, predicted, truth, rules)
    return FrameMatches(find_true_positives(pairs, scores, thresholds_m), scores, len(truth.frame_ids))


def _refine_distances(
    pairs: LineComparison, predicted: FrameLines, truth: FrameLines, rules: MatchingRules
) -> LineComparison:
    """Apply heights and buffers. Both only increase a distance, so only the pairs that match without them matter."""
    chamfer_m = pairs.chamfer_m.copy()
    for pair in np.flatnonzero(np.isfinite(chamfer_m)):
        lines_m = (predicted.samples_m[pairs.predicted_indices[pair]], truth.samples_m[pairs.truth_indices[pair]])
        if rules.buffer_m and not _do_buffers_touch(lines_m, rules.buffer_m):
            chamfer_m[pair] = np.inf
        elif rules.dimensions == 3:
            distances_m = cdist(*lines_m)
            chamfer_m[pair] = (distances_m.min(0).mean() + distances_m.min(1).mean()) / 2
    return replace(pairs, chamfer_m=chamfer_m)


def _do_buffers_touch(lines_m: tuple[Floats, Floats], half_width_m: float) -> bool:
    if any(compute_arc_lengths_m(line_m)[-1] >= _MAX_SEPARABLE_LENGTH_M for line_m in lines_m):
        return True
    first, second = shapely.buffer(shapely.linestrings(lines_m), half_width_m, cap_style="flat", join_style="mitre")
    return bool(first.intersects(second))


def _find_same_frame_pairs(predicted: FrameLines, truth: FrameLines, max_distance_m: float) -> tuple[Ints, Ints]:
    """Return the predicted and true indices of the pairs in one frame whose bounding boxes are within a distance."""
    starts = np.searchsorted(truth.frame_ids, predicted.frame_ids, "left")
    pair_counts = np.searchsorted(truth.frame_ids, predicted.frame_ids, "right") - starts
    offsets = compute_offsets(pair_counts)
    predicted_indices = np.repeat(np.arange(len(starts)), pair_counts)
    truth_indices = np.arange(offsets[-1]) + (starts - offsets[:-1])[predicted_indices]
    predicted_min_m, predicted_max_m = predicted.compute_bounds()
    truth_min_m, truth_max_m = truth.compute_bounds()
    separations_m = np.maximum(
        predicted_min_m[predicted_indices] - truth_max_m[truth_indices],
        truth_min_m[truth_indices] - predicted_max_m[predicted_indices],
    )
    is_near = (separations_m <= max_distance_m).all(axis=1)
    return predicted_indices[is_near], truth_indices[is_near]
