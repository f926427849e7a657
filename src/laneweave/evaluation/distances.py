"""Chamfer distance, coverage and MapTR's average precision for sampled polylines, in time linear in their length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

THRESHOLDS_M = np.array([0.5, 1.0, 1.5])
SAMPLE_SPACING_M = 0.1

_SAMPLES_PER_BOX = 256
_BLOCK_SIZE = 16
"""The number of samples whose nearest neighbors are searched together, so that the inner loop is vectorized."""


class SampledLines(NamedTuple):
    """Points along L lines. Line ``i`` is ``xy_m[offsets[i]:offsets[i + 1]]``, and is not empty."""

    xy_m: Floats
    arc_lengths_m: Floats
    """The cumulative distance through all samples. A difference is an upper bound on the distance of two samples."""
    offsets: Ints


@dataclass(frozen=True)
class LineComparison:
    """Measurements of K pairs of a predicted and a true line at D thresholds, sorted by the lines' indices."""

    predicted_indices: Ints
    truth_indices: Ints
    predicted_coverage: Floats
    """(K, D): the fraction of the predicted line's samples that are closer than the threshold to the true line."""
    truth_coverage: Floats
    """(K, D): the same fraction of the true line's samples."""
    chamfer_m: Floats
    """(K,), infinite where it exceeds the largest threshold."""
    predicted_inlier_counts: Ints
    """(D,): the number of predicted samples that are closer than the threshold to any true line."""
    truth_inlier_counts: Ints
    """(D,): the number of true samples that are closer than the threshold to any predicted line."""


def pack_samples(lines_m: Sequence[Floats]) -> SampledLines:
    """Concatenate the (N, 2) samples of each line."""
    xy_m = np.concatenate([np.empty((0, 2)), *lines_m])
    return SampledLines(xy_m, compute_arc_lengths_m(xy_m), compute_offsets([len(line_m) for line_m in lines_m]))


def compare_lines(
    predicted: SampledLines, truth: SampledLines, thresholds_m: Floats, pairs: tuple[Ints, Ints] | None = None
) -> LineComparison:
    """Measure ``pairs`` of predicted and true line indices, by default all that may be within the largest threshold."""
    max_threshold_m = float(thresholds_m.max())
    predicted_indices, truth_indices = pairs or _find_candidate_pairs(predicted, truth, max_threshold_m)
    predicted_coverage, predicted_mean_m, predicted_inliers = _measure_directed(
        predicted, predicted_indices, truth, truth_indices, thresholds_m
    )
    truth_coverage, truth_mean_m, truth_inliers = _measure_directed(
        truth, truth_indices, predicted, predicted_indices, thresholds_m
    )
    chamfer_m = (predicted_mean_m + truth_mean_m) / 2
    chamfer_m[chamfer_m > max_threshold_m] = np.inf
    return LineComparison(
        predicted_indices,
        truth_indices,
        predicted_coverage,
        truth_coverage,
        chamfer_m,
        predicted_inliers,
        truth_inliers,
    )


def find_true_positives(pairs: LineComparison, scores: Floats, thresholds_m: Floats) -> Bools:
    """Return as (P, D) which of P predictions are true positives at each threshold.

    A prediction competes only for the true line with the least Chamfer distance to it. Of the predictions within the
    threshold, the one with the highest score gets that line.
    """
    by_distance = np.argsort(pairs.chamfer_m, kind="stable")
    nearest = by_distance[np.unique(pairs.predicted_indices[by_distance], return_index=True)[1]]
    nearest = nearest[np.argsort(-scores[pairs.predicted_indices[nearest]], kind="stable")]
    is_true_positive = np.zeros((len(scores), len(thresholds_m)), dtype=bool)
    for column, threshold_m in enumerate(thresholds_m):
        candidates = nearest[pairs.chamfer_m[nearest] <= threshold_m]
        matches = candidates[np.unique(pairs.truth_indices[candidates], return_index=True)[1]]
        is_true_positive[pairs.predicted_indices[matches], column] = True
    return is_true_positive


def compute_average_precision(is_true_positive: Sequence[Bools], scores: Sequence[Floats], truth_count: int) -> Floats:
    """Pool the ``find_true_positives`` of maps or frames, and return the (D,) all-point interpolated AP in [0, 1]."""
    ranked = np.concatenate(is_true_positive)[np.argsort(-np.concatenate(scores), kind="stable")]
    precision = ranked.cumsum(axis=0) / np.arange(1, len(ranked) + 1)[:, None]
    envelope = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    return (envelope * ranked).sum(axis=0) / max(1, truth_count)


def compute_mean_percent(fractions: Floats) -> float:
    """Return the mean of a metric over the thresholds, in percent."""
    return 100 * float(fractions.mean())


def _find_candidate_pairs(predicted: SampledLines, truth: SampledLines, radius_m: float) -> tuple[Ints, Ints]:
    predicted_boxes, predicted_lines = _build_bounding_boxes(predicted, radius_m)
    truth_boxes, truth_lines = _build_bounding_boxes(truth, 0.0)
    predicted_box_indices, truth_box_indices = shapely.STRtree(truth_boxes).query(predicted_boxes)
    stride = len(truth.offsets)
    return np.divmod(
        np.unique(predicted_lines[predicted_box_indices] * stride + truth_lines[truth_box_indices]), stride
    )


def _build_bounding_boxes(lines: SampledLines, margin_m: float) -> tuple[np.ndarray, Ints]:
    """Return boxes around short runs of samples, and each box's line index. One box per line could span a city."""
    starts = np.union1d(lines.offsets[:-1], np.arange(0, len(lines.xy_m), _SAMPLES_PER_BOX))
    min_m = np.minimum.reduceat(lines.xy_m, starts) - margin_m
    max_m = np.maximum.reduceat(lines.xy_m, starts) + margin_m
    return shapely.box(*min_m.T, *max_m.T), np.searchsorted(lines.offsets, starts, side="right") - 1


@compile_kernel
def _measure_directed(
    sources: SampledLines, source_indices: Ints, targets: SampledLines, target_indices: Ints, thresholds_m: Floats
) -> tuple[Floats, Floats, Ints]:
    """Return the (K, D) coverage, (K,) mean distance and (D,) inlier counts from source samples to target lines.

    A mean distance above twice the largest threshold is only a lower bound.
    """
    max_threshold_m = thresholds_m.max()
    coverage = np.zeros((len(source_indices), len(thresholds_m)))
    means_m = np.empty(len(source_indices))
    to_any_target_m = np.full(len(sources.xy_m), np.inf)
    block_m = np.empty((2, _BLOCK_SIZE))
    distances_m = np.empty(_BLOCK_SIZE)
    for pair in range(len(source_indices)):
        start = sources.offsets[source_indices[pair]]
        end = sources.offsets[source_indices[pair] + 1]
        target_start = targets.offsets[target_indices[pair]]
        target_end = targets.offsets[target_indices[pair] + 1]
        max_total_m = 2 * max_threshold_m * (end - start)
        total_m = 0.0
        first = start
        nearest = target_start
        while first < end:
            last = min(first + _BLOCK_SIZE, end) - 1
            for k in range(_BLOCK_SIZE):
                sample = min(first + k, last)
                block_m[0, k] = sources.xy_m[sample, 0]
                block_m[1, k] = sources.xy_m[sample, 1]
            nearest = _measure_block(
                block_m, targets.xy_m, targets.arc_lengths_m, target_start, target_end, nearest, distances_m
            )
            for k in range(last + 1 - first):
                to_any_target_m[first + k] = min(to_any_target_m[first + k], distances_m[k])
                for column in range(len(thresholds_m)):
                    coverage[pair, column] += distances_m[k] < thresholds_m[column]
                total_m += distances_m[k]
            if total_m > max_total_m:
                # The Chamfer distance exceeds every threshold, so only the samples near the target still matter.
                first = _skip_samples(sources.arc_lengths_m, last, end, distances_m[-1] - max_threshold_m)
            else:
                first = last + 1
        coverage[pair] /= end - start
        means_m[pair] = total_m / (end - start)
    return coverage, means_m, np.array([(to_any_target_m < threshold_m).sum() for threshold_m in thresholds_m])


@inline_kernel
def _measure_block(
    block_m: Floats, xy_m: Floats, arc_lengths_m: Floats, start: int, end: int, nearest: int, distances_m: Floats
) -> int:
    """Write the distance from each point of the (2, B) block to ``xy_m[start:end]`` into ``distances_m``.

    Starts at the estimate ``nearest``, and returns a sample near the block's center. By the triangle inequality, each
    point's nearest neighbor is at most one block diameter further from the center than that sample is.
    """
    x_m = block_m[0, _BLOCK_SIZE // 2]
    y_m = block_m[1, _BLOCK_SIZE // 2]
    squared_radius_m2 = 0.0
    for k in range(_BLOCK_SIZE):
        distances_m[k] = np.inf
        squared_radius_m2 = max(squared_radius_m2, (block_m[0, k] - x_m) ** 2 + (block_m[1, k] - y_m) ** 2)
    diameter_m = 2 * np.sqrt(squared_radius_m2) + 1e-6
    nearest, nearest_m = _find_local_minimum(x_m, y_m, xy_m, start, end, nearest)
    sample = start
    while sample < end:
        distance_m = _compute_distance_m(x_m, y_m, xy_m, sample)
        if distance_m < nearest_m:
            nearest, nearest_m = _find_local_minimum(x_m, y_m, xy_m, start, end, sample)
        if distance_m > nearest_m + diameter_m:
            sample = _skip_samples(arc_lengths_m, sample, end, distance_m - nearest_m - diameter_m)
            continue
        # ``distances_m`` holds squared distances until the end.
        for other in range(sample, min(sample + _BLOCK_SIZE, end)):
            other_x_m = xy_m[other, 0]
            other_y_m = xy_m[other, 1]
            for k in range(len(distances_m)):
                squared_m2 = (block_m[0, k] - other_x_m) ** 2 + (block_m[1, k] - other_y_m) ** 2
                distances_m[k] = min(distances_m[k], squared_m2)
        sample += _BLOCK_SIZE
    for k in range(_BLOCK_SIZE):
        distances_m[k] = np.sqrt(distances_m[k])
    return nearest


@inline_kernel
def _find_local_minimum(x_m: float, y_m: float, xy_m: Floats, start: int, end: int, sample: int) -> tuple[int, float]:
    """Return a locally nearest sample and its distance, by a pattern search from ``sample`` with a doubling stride.

    The smaller that distance is, the more of the line the caller can skip.
    """
    best_m = _compute_distance_m(x_m, y_m, xy_m, sample)
    stride = 1
    while stride > 0:
        forward = min(sample + stride, end - 1)
        backward = max(sample - stride, start)
        forward_m = _compute_distance_m(x_m, y_m, xy_m, forward)
        backward_m = _compute_distance_m(x_m, y_m, xy_m, backward)
        if min(forward_m, backward_m) < best_m:
            sample = forward if forward_m < backward_m else backward
            best_m = min(forward_m, backward_m)
            stride *= 2
        else:
            stride //= 2
    return sample, best_m


@inline_kernel
def _compute_distance_m(x_m: float, y_m: float, xy_m: Floats, sample: int) -> float:
    return np.sqrt((xy_m[sample, 0] - x_m) ** 2 + (xy_m[sample, 1] - y_m) ** 2)


@inline_kernel
def _skip_samples(arc_lengths_m: Floats, sample: int, end: int, radius_m: float) -> int:
    """Return an index after ``sample`` such that all samples in between are within ``radius_m`` of it."""
    skip_count = min(int(radius_m * (0.98 / SAMPLE_SPACING_M)), end - sample - 1)
    while skip_count > 0 and arc_lengths_m[sample + skip_count] - arc_lengths_m[sample] > radius_m:
        skip_count //= 2
    return sample + max(skip_count, 0) + 1
