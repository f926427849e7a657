"""Map-level metrics: line F1 as in MapMergeLLM, two-way F1, Chamfer AP and length F1."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laneweave.evaluation.default_window import exceeds_default_window
from laneweave.evaluation.distances import (
    SAMPLE_SPACING_M,
    THRESHOLDS_M,
    LineComparison,
    SampledLines,
    compare_lines,
    compute_average_precision,
    compute_mean_percent,
    find_true_positives,
    pack_samples,
)
from laneweave.evaluation.lane_metrics import score_lanes
from laneweave.evaluation.pairing import (
    DriveSources,
    MapPair,
    MapSource,
    clip_truth_per_drive,
    compute_drive_coverage,
    describe_dropped,
    describe_unscored_lines,
    find_drive_truth,
    is_single_map,
    load_drives,
    load_maps,
    load_truth_worlds,
    pair_maps,
)
from laneweave.evaluation.report import Report, Row, define_column
from laneweave.geometry.chains import match_bipartite_greedily
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import Map, MapElement, Window, World
from laneweave.model.arrays import Bools, Floats
from laneweave.model.categories import sort_categories
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress

MIN_COVERAGE = 0.75
"""A line is matched only if more than this fraction of it is within the threshold of the other line."""

_CELL_SIZE_M = 0.5
_MAX_SAMPLES_PER_CELL = 8


@dataclass(frozen=True)
class Scores(Row):
    """The metrics of one category in percent, pooled over all maps and averaged over 0.5, 1.0 and 1.5 m."""

    line_precision: float = define_column("line P")
    line_recall: float = define_column("line R")
    line_f1: float = define_column("line F1")
    two_way_f1: float = define_column("two-way F1")
    ap: float = define_column("AP")
    length_f1: float = define_column("length F1")


Evaluation = Report[Scores]


def evaluate(
    maps: MapSource,
    truth: MapSource | World,
    *,
    drives: DriveSources | None = None,
    window: Window | str | None = None,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    progress: Progress = skip_progress,
) -> Evaluation:
    """Score maps against ground truth on the ground plane.

    A ground truth map is compared with the entire map of the same name, or else with the map of its site, clipped to
    the ground truth's region. A single map and a single ground truth map are always paired.

    Args:
        maps: A ``Map``, a dict of maps by name, a file or a directory.
        truth: The ground truth, in the same forms, or a ``World``. Lanes are scored if both sides have them.
        drives: If passed, the ground truth is first clipped to one map per drive: the union of its frames' windows.
            It takes the same forms as in ``evaluate_frames``.
        window: The detection window of ``drives``, such as ``"60x30"``. The default is 60x30 for every drive,
            and the map of a drive with a longer range is clipped to it too.
        poses, site, producer: As in ``read_drives``.
        progress: Reports progress over the pairs of maps.
    """
    if drives is None and (poses or site or producer):
        raise InputError("poses, site and producer describe drives: pass drives too, or omit them")
    predictions = load_maps(maps)
    worlds = load_truth_worlds(truth)
    truths = {name: world.truth for name, world in worlds.items()}
    # The counts of a map in memory are those of its merge, and those of a file are what its reader left out.
    is_read = isinstance(maps, str | os.PathLike)
    notes = describe_dropped("maps", (map_.dropped for map_ in predictions.values() if is_read))
    long_range_names = []
    if drives is not None:
        loaded_drives = load_drives(drives, poses=poses, site=site, producer=producer, progress=progress)
        coverages, drive_notes = compute_drive_coverage(loaded_drives, truths, window)
        notes += drive_notes
        long_range_names = [drive.name for drive in loaded_drives if window is None and exceeds_default_window(drive)]
        truths = clip_truth_per_drive(coverages)
        worlds = {drive.name: world for drive in loaded_drives if (world := find_drive_truth(drive, worlds))}
    pairs, pairing_notes = pair_maps(predictions, truths, is_single=is_single_map(maps), clipped_names=long_range_names)
    pairs = [pair._replace(truth_lanes=worlds[pair.name].lanes) for pair in pairs]
    has_lanes = any(pair.predicted_lanes and pair.truth_lanes for pair in pairs)
    categories = sort_categories(element.category for pair in pairs for element in pair.truth.elements)
    if not (categories or has_lanes):
        remedy = ", and the maps have no lanes: merge with --lanes" if any(pair.truth_lanes for pair in pairs) else ""
        raise InputError(f"the truth has no elements in the region to be scored{remedy}")
    rows = _score_categories(pairs, categories, progress)
    line_categories = (element.category for pair in pairs for element in pair.predicted.elements)
    notes += (*pairing_notes, *describe_unscored_lines(line_categories, rows))
    return Report(rows, tuple(notes), score_lanes(pair for pair in pairs if pair.truth_lanes) if has_lanes else None)


def _score_categories(pairs: Sequence[MapPair], categories: Sequence[str], progress: Progress) -> dict[str, Scores]:
    counts = {category: _MatchCounts() for category in categories}
    for pair in progress(pairs, "Scoring", len(pairs)):
        pair.predicted.check_length(f"the map {pair.name}".strip())
        pair.truth.check_length(f"the truth {pair.name}".strip())
        for category in categories:
            counts[category].add_map(_select_category(pair.predicted, category), _select_category(pair.truth, category))
    return {category: counts[category].compute_scores() for category in categories}


class _MatchCounts:
    """The counts of one category, summed over maps. Each array has one entry per threshold."""

    def __init__(self) -> None:
        self.predicted_count = 0
        self.truth_count = 0
        self.predicted_sample_count = 0
        self.truth_sample_count = 0
        self.line_matches = np.zeros(len(THRESHOLDS_M))
        self.two_way_matches = np.zeros(len(THRESHOLDS_M))
        self.predicted_inliers = np.zeros(len(THRESHOLDS_M))
        self.truth_inliers = np.zeros(len(THRESHOLDS_M))
        self.is_true_positive: list[Bools] = []
        self.scores: list[Floats] = []

    def add_map(self, predicted: Sequence[MapElement], truth: Sequence[MapElement]) -> None:
        predicted_samples = _sample_elements(predicted)
        truth_samples = _sample_elements(truth)
        pairs = compare_lines(predicted_samples, truth_samples, THRESHOLDS_M)
        self.predicted_count += len(predicted)
        self.truth_count += len(truth)
        self.predicted_sample_count += len(predicted_samples.xy_m)
        self.truth_sample_count += len(truth_samples.xy_m)
        mutual_coverage = np.minimum(pairs.truth_coverage, pairs.predicted_coverage)
        self.line_matches += _count_matches(pairs, pairs.truth_coverage > MIN_COVERAGE)
        self.two_way_matches += _count_matches(pairs, mutual_coverage > MIN_COVERAGE)
        self.predicted_inliers += pairs.predicted_inlier_counts
        self.truth_inliers += pairs.truth_inlier_counts
        scores = np.array([element.score for element in predicted])
        self.scores.append(scores)
        self.is_true_positive.append(find_true_positives(pairs, scores, THRESHOLDS_M))

    def compute_scores(self) -> Scores:
        line_precision = self.line_matches / max(1, self.predicted_count)
        line_recall = self.line_matches / max(1, self.truth_count)
        two_way_precision = self.two_way_matches / max(1, self.predicted_count)
        two_way_recall = self.two_way_matches / max(1, self.truth_count)
        length_precision = self.predicted_inliers / max(1, self.predicted_sample_count)
        length_recall = self.truth_inliers / self.truth_sample_count
        return Scores(
            predicted=self.predicted_count,
            truth=self.truth_count,
            line_precision=compute_mean_percent(line_precision),
            line_recall=compute_mean_percent(line_recall),
            line_f1=compute_mean_percent(_compute_f1(line_precision, line_recall)),
            two_way_f1=compute_mean_percent(_compute_f1(two_way_precision, two_way_recall)),
            ap=compute_mean_percent(compute_average_precision(self.is_true_positive, self.scores, self.truth_count)),
            length_f1=compute_mean_percent(_compute_f1(length_precision, length_recall)),
        )


def _select_category(map_: Map, category: str) -> list[MapElement]:
    return [element for element in map_.elements if element.category == category]


def _sample_elements(elements: Sequence[MapElement]) -> SampledLines:
    lines_m = (resample_by_spacing(element.points[:, :2], SAMPLE_SPACING_M) for element in elements)
    return pack_samples([_limit_samples_per_cell(samples_m) for samples_m in lines_m])


def _limit_samples_per_cell(samples_m: Floats) -> Floats:
    """Keep the first ``_MAX_SAMPLES_PER_CELL`` samples per grid cell, so that a line gains no weight by retracing."""
    cells = np.floor(samples_m / _CELL_SIZE_M).astype(np.int64)
    keys = (cells[:, 0] << 32) + cells[:, 1]
    order = keys.argsort(kind="stable")
    keys = keys[order]
    surplus = order[_MAX_SAMPLES_PER_CELL:][keys[_MAX_SAMPLES_PER_CELL:] == keys[:-_MAX_SAMPLES_PER_CELL]]
    return np.delete(samples_m, surplus, axis=0) if len(surplus) else samples_m


def _count_matches(pairs: LineComparison, is_eligible: Bools) -> list[int]:
    """Count per threshold the greedy one-to-one matches among (K, D) eligible pairs, by descending truth coverage."""
    counts = []
    for column in range(is_eligible.shape[1]):
        order = np.lexsort((-pairs.predicted_coverage[:, column], -pairs.truth_coverage[:, column]))
        order = order[is_eligible[order, column]]
        counts.append(len(match_bipartite_greedily(pairs.predicted_indices[order], pairs.truth_indices[order])))
    return counts


def _compute_f1(precision: Floats, recall: Floats) -> Floats:
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)
