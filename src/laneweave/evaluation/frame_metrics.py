"""MapTR's Chamfer AP for per-frame detections."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from laneweave.evaluation.default_window import DEFAULT_WINDOW, clip_to_default_window, describe_window_mismatch
from laneweave.evaluation.distances import compute_mean_percent
from laneweave.evaluation.frame_matching import (
    DEFAULT_RULES,
    FrameLines,
    FrameMatches,
    compute_pooled_ap,
    match_categories,
)
from laneweave.evaluation.pairing import (
    DriveCoverage,
    DriveSources,
    MapSource,
    compute_drive_coverage,
    describe_unscored_lines,
    load_drives,
    load_truth_maps,
    pair_drives,
)
from laneweave.evaluation.protocols.definitions import MatchingRules, Protocol, get_protocol
from laneweave.evaluation.protocols.patch import LayerIndex
from laneweave.evaluation.report import Report, Row, define_column
from laneweave.formats.ground_truth import find_truth_files, read_map_layers
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model import Drive, Window
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.categories import sort_categories
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress

_FRAMES_PER_BATCH = 256
_MAX_CACHED_MAPS = 8

type _CategoryMatches = tuple[str, FrameMatches]


@dataclass(frozen=True)
class FrameScores(Row):
    """The Chamfer AP of one category in percent, pooled over all frames: at each threshold, and their mean."""

    ap_0_5: float = define_column("AP 0.5 m")
    ap_1_0: float = define_column("AP 1.0 m")
    ap_1_5: float = define_column("AP 1.5 m")
    ap: float = define_column("AP")


@dataclass(frozen=True)
class LongRangeFrameScores(Row):
    """Like ``FrameScores``, at the thresholds that StreamMapNet uses in a window of 100 x 50 m."""

    ap_1_0: float = define_column("AP 1.0 m")
    ap_1_5: float = define_column("AP 1.5 m")
    ap_2_0: float = define_column("AP 2.0 m")
    ap: float = define_column("AP")


FrameEvaluation = Report[Any]
"""Its rows are ``FrameScores`` or ``LongRangeFrameScores``."""


def evaluate_frames(
    drives: DriveSources,
    truth: MapSource,
    *,
    window: Window | str | None = None,
    protocol: str | None = None,
    dimensions: int = 2,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    progress: Progress = skip_progress,
) -> FrameEvaluation:
    """Score each frame's detections by MapTR's Chamfer AP, against the ground truth clipped to the frame's window.

    Frames whose window is entirely outside the ground truth's region are skipped, and counted in the report's notes.

    Args:
        drives: Drives, the frames of one, or files, directories or globs. Each drive uses the ground truth named after
            it, or else after its site, or else the only one.
        truth: A ``Map``, a dict of maps by name, a file or a directory.
        window: The detection window, such as ``"100x50"``. The default is 60x30 for every drive, and a drive of a
            longer range is clipped to it.
        protocol: ``maptrv2`` or ``streammapnet``, for that project's ground truth and matching rules. ``truth`` must
            then be the path of nuScenes or Argoverse 2 maps.
        dimensions: 3 to include heights in the Chamfer distance.
        poses, site, producer: As in ``read_drives``.
        progress: Reports progress over the drives.
    """
    window = parse_window(window)
    definition = None if protocol is None else get_protocol(protocol)
    if dimensions not in (2, 3):
        raise InputError(f"dimensions (--dimensions) must be 2 or 3, got {dimensions!r}")
    rules = definition.get_rules(window or DEFAULT_WINDOW) if definition else DEFAULT_RULES
    rules = rules._replace(dimensions=int(dimensions))
    loaded_drives = load_drives(drives, poses=poses, site=site, producer=producer, progress=progress)
    if definition:
        matches, notes = _match_by_protocol(loaded_drives, truth, window, definition, rules, progress)
    else:
        matches, notes = _match_to_maps(loaded_drives, truth, window, rules, progress)
    return _build_report(matches, rules, notes)


def _match_to_maps(
    drives: Sequence[Drive], truth: MapSource, window: Window | None, rules: MatchingRules, progress: Progress
) -> tuple[list[_CategoryMatches], list[str]]:
    coverages, notes = compute_drive_coverage(drives, load_truth_maps(truth), window)
    if outside_count := sum(footprint.is_empty for coverage in coverages for footprint in coverage.footprints):
        notes.append(f"Frames outside the truth's region, not scored: {outside_count:,}")
    matches: list[_CategoryMatches] = []
    for coverage in progress(coverages, "Scoring", len(coverages)):
        drive = coverage.drive if window else clip_to_default_window(coverage.drive)
        matches += match_drive_frames(coverage._replace(drive=drive), rules)
    return matches, notes + _describe_point_detections(coverage.drive for coverage in coverages)


def match_drive_frames(coverage: DriveCoverage, rules: MatchingRules = DEFAULT_RULES) -> Iterator[_CategoryMatches]:
    """Yield each category with its matches in the site frame, for each batch of a drive's frames."""
    for frame_ids in _split_into_batches(np.flatnonzero(~shapely.is_empty(coverage.footprints))):
        drive = coverage.drive.take(frame_ids)
        pieces = coverage.clipper.clip_batch([coverage.footprints[frame] for frame in frame_ids])
        _check_heights(drive, bool(shapely.has_z(pieces.lines).all()), rules)
        truth = FrameLines.from_packed(
            shapely.get_coordinates(pieces.lines, include_z=True),
            compute_offsets(shapely.get_num_points(pieces.lines)),
            pieces.region_indices,
            coverage.clipper.categories[pieces.element_indices],
            rules,
        )
        yield from _match_detections(drive, drive.site_points_m(), truth, rules)


def _match_by_protocol(
    drives: Sequence[Drive],
    truth: MapSource,
    window: Window | None,
    protocol: Protocol,
    rules: MatchingRules,
    progress: Progress,
) -> tuple[list[_CategoryMatches], list[str]]:
    """Match in each frame's ego frame, against the ground truth that ``protocol`` cuts from a dataset's records."""
    if not isinstance(truth, str | os.PathLike):
        raise InputError(
            f"with protocol, truth must be the path of nuScenes or Argoverse 2 maps, got {type(truth).__name__}"
        )
    pairs, notes = pair_drives(drives, find_truth_files(Path(truth)))
    if window is None:
        notes += describe_window_mismatch([drive for drive, _ in pairs])
    load_index = lru_cache(_MAX_CACHED_MAPS)(lambda path: LayerIndex(read_map_layers(path)))
    matches: list[_CategoryMatches] = []
    for drive, path in progress(pairs, "Scoring", len(pairs)):
        index = load_index(path)
        drive = drive if window else clip_to_default_window(drive)
        _check_heights(drive, index.layers.dataset == "Argoverse 2", rules)
        for frame_ids in _split_into_batches(np.arange(len(drive))):
            batch = drive.take(frame_ids)
            truths = [protocol.cut_frame_truth(index, window or DEFAULT_WINDOW, pose) for pose in batch.site_from_ego]
            lines = FrameLines.from_lines(
                [element.points for elements in truths for element in elements],
                [frame for frame, elements in enumerate(truths) for _ in elements],
                [element.category for elements in truths for element in elements],
                rules,
            )
            matches += _match_detections(batch, batch.lines.points_m, lines, rules)
    return matches, notes + _describe_point_detections(drive for drive, _ in pairs)


def _split_into_batches(frame_ids: Ints) -> list[Ints]:
    return [frame_ids[start : start + _FRAMES_PER_BATCH] for start in range(0, len(frame_ids), _FRAMES_PER_BATCH)]


def _check_heights(drive: Drive, truth_has_heights: bool, rules: MatchingRules) -> None:
    drive_has_heights = drive.lines.points_m.shape[1] == 3 or not len(drive.lines.scores)
    if rules.dimensions == 3 and not (drive_has_heights and truth_has_heights):
        subject = "the truth of" if drive_has_heights else "the detections of"
        raise InputError(
            f"dimensions (--dimensions) must be 2, got 3: there are no heights in {subject} {drive.name!r}"
        )


def _match_detections(
    drive: Drive, points_m: Floats, truth: FrameLines, rules: MatchingRules
) -> Iterator[_CategoryMatches]:
    """Match the lines of ``drive``, given their ``points_m`` in the coordinate frame of ``truth``."""
    lines = drive.lines
    categories = np.array(lines.categories, object)[lines.category_ids]
    predicted = FrameLines.from_packed(pad_to_3d(points_m), lines.offsets, lines.frame_ids, categories, rules)
    return match_categories(predicted, lines.scores, truth, rules)


def _describe_point_detections(drives: Iterable[Drive]) -> list[str]:
    point_count = sum(len(drive.point_detections or ()) for drive in drives)
    return [f"Point detections, not scored frame by frame: {point_count:,}"] if point_count else []


def _build_report(matches: Iterable[_CategoryMatches], rules: MatchingRules, notes: Sequence[str]) -> FrameEvaluation:
    matches_by_category: defaultdict[str, list[FrameMatches]] = defaultdict(list)
    predicted_counts: Counter[str] = Counter()
    truth_counts: Counter[str] = Counter()
    for category, category_matches in matches:
        matches_by_category[category].append(category_matches)
        predicted_counts[category] += len(category_matches.scores)
        truth_counts[category] += category_matches.truth_count
    row_type = FrameScores if rules.thresholds_m == DEFAULT_RULES.thresholds_m else LongRangeFrameScores
    rows = {}
    for category in sort_categories(+truth_counts):
        ap = compute_pooled_ap(matches_by_category[category])
        strict_ap, middle_ap, lenient_ap = (100 * ap).tolist()
        counts = (predicted_counts[category], truth_counts[category])
        rows[category] = row_type(*counts, strict_ap, middle_ap, lenient_ap, compute_mean_percent(ap))
    if not rows:
        raise InputError("no frame's window contains any truth: check that poses and truth share one coordinate frame")
    return Report(rows, (*notes, *describe_unscored_lines(predicted_counts.elements(), rows)))
