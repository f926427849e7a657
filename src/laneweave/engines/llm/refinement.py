"""Refining the selected lines of a model that gives confidences: averaging the drafts, trimming, and scoring."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from laneweave.engines.llm.levels import is_grade_separated
from laneweave.engines.llm.serialization import CONFIDENCE_COLUMN, SUPPORT_COLUMN, Polyline
from laneweave.engines.llm.stitching import MIN_LINE_LENGTH_M
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_by_spacing
from laneweave.geometry.quadrilateral import fit_quadrilateral
from laneweave.geometry.simplify import simplify_douglas_peucker
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model.arrays import Floats
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID

SPACING_M = 0.5
DRAFT_SPACING_M = 0.25
AVERAGING_RADIUS_M = 1.0
MIN_PARALLEL_COSINE = 0.8

PEAK_RADIUS_POINTS = 16
SIMPLIFICATION_TOLERANCE_M = 0.03


class _Thresholds(NamedTuple):
    min_confidence: float
    min_peak_fraction: float
    """A point is also weak if its support is below this fraction of the maximum within ``PEAK_RADIUS_POINTS``."""
    max_weak_points: float
    """A line is split where more consecutive points than this are weak. Weak ends are always trimmed."""
    half_score_length_m: float
    """The length at which the penalty for short lines halves the score."""
    min_score: float


THRESHOLDS = {
    DIVIDER_ID: _Thresholds(0.3, 0.35, 5, 2.0, 0.23),
    BOUNDARY_ID: _Thresholds(0.1, 0.0, math.inf, 12.0, 0.25),
    CROSSING_ID: _Thresholds(0.0, 0.0, math.inf, 2.0, 0.25),
}


def refine_lines(lines: Sequence[Polyline], drafts: Sequence[Sequence[Polyline]]) -> list[Polyline]:
    """Refine the result of ``combine_drafts(drafts)``. Lines without ``CONFIDENCE_COLUMN`` are returned unchanged."""
    if not lines or lines[0].points_m.shape[1] <= CONFIDENCE_COLUMN:
        return list(lines)
    indices = [_DraftIndex(draft) for draft in drafts if draft]
    return [part for line in lines for part in _trim_and_score(_average_line(line, indices))]


class _DraftIndex:
    """Dense samples of one draft's lines."""

    def __init__(self, lines: Sequence[Polyline]) -> None:
        samples = [resample_by_spacing(line.points_m, DRAFT_SPACING_M) for line in lines]
        self._samples = np.vstack(samples)
        self._tangents = np.vstack([_compute_tangents(line_samples) for line_samples in samples])
        category_ids = np.repeat([line.category_id for line in lines], [len(line_samples) for line_samples in samples])
        self._tree = CategoryKDTree(self._samples[:, :2], category_ids)

    def find_matches(self, points: Floats, tangents: Floats, category_id: int) -> Floats:
        """Return for each point the nearest sample, or NaN unless that is near, parallel and on the same level."""
        distances_m, nearest = self._tree.query_nearest(points[:, :2], category_id)
        is_parallel = np.abs((self._tangents[nearest] * tangents).sum(axis=1)) > MIN_PARALLEL_COSINE
        is_match = (
            (distances_m < AVERAGING_RADIUS_M) & is_parallel & ~is_grade_separated(points, self._samples[nearest])
        )
        return np.where(is_match[:, None], self._samples[nearest], np.nan)


def _compute_tangents(points: Floats) -> Floats:
    tangents = np.gradient(points[:, :2], axis=0)
    return tangents / np.maximum(np.hypot(*tangents.T), 1e-9)[:, None]


def _average_line(line: Polyline, indices: Sequence[_DraftIndex]) -> Polyline:
    """Move each point across the line to the mean of the drafts, and give it their mean confidence and support."""
    points = resample_by_spacing(line.points_m, SPACING_M)
    tangents = _compute_tangents(points)
    normals = tangents[:, ::-1] * (-1, 1)
    matches = np.array([index.find_matches(points, tangents, line.category_id) for index in indices])
    match_counts = np.maximum(1, np.isfinite(matches[..., 0]).sum(axis=0))
    offsets_m = np.nansum(((matches - points)[..., :2] * normals).sum(axis=2), axis=0) / match_counts
    points[:, :2] += offsets_m[:, None] * normals
    points[:, CONFIDENCE_COLUMN:] += (
        np.nansum((matches - points)[..., CONFIDENCE_COLUMN:], axis=0) / match_counts[:, None]
    )
    if (line.points_m[0, :2] == line.points_m[-1, :2]).all():
        points[-1] = points[0]
    return line._replace(points_m=points)


def _trim_and_score(line: Polyline) -> Iterator[Polyline]:
    """Yield the parts of ``line`` between its weak points, with (N, 3) points, unless their scores are low."""
    thresholds = THRESHOLDS[line.category_id]
    confidences = line.points_m[:, CONFIDENCE_COLUMN]
    support_ratios = line.points_m[:, SUPPORT_COLUMN]
    peaks = maximum_filter1d(support_ratios, 2 * PEAK_RADIUS_POINTS + 1, mode="nearest")
    is_strong = (confidences >= thresholds.min_confidence) & (support_ratios >= thresholds.min_peak_fraction * peaks)
    strong_ids = np.flatnonzero(is_strong)
    for ids in np.split(strong_ids, 1 + np.flatnonzero(np.diff(strong_ids) - 1 > thresholds.max_weak_points)):
        if len(ids) < 2:
            continue
        points_m = line.points_m[ids[0] : ids[-1] + 1, :CONFIDENCE_COLUMN].copy()
        length_m = compute_arc_lengths_m(points_m)[-1]
        agreement = line.score / max(confidences.mean(), 1e-6)
        strength = math.sqrt(confidences[ids].mean() * support_ratios[ids].mean())
        score = min(1.0, agreement) * strength * length_m / (length_m + thresholds.half_score_length_m)
        if length_m >= MIN_LINE_LENGTH_M and score >= thresholds.min_score:
            yield Polyline(line.category_id, _simplify_points(points_m, line.category_id), float(score))


def _simplify_points(points_m: Floats, category_id: int) -> Floats:
    """Reduce (N, 3) points. If any height is NaN, all become NaN."""
    has_heights = np.isfinite(points_m[:, 2]).all()
    if not has_heights:
        points_m[:, 2] = 0.0
    if category_id == CROSSING_ID:
        points_m = points_m[[*range(fit_quadrilateral(points_m[:-1])), 0]]
    points_m = points_m[: simplify_douglas_peucker(points_m, SIMPLIFICATION_TOLERANCE_M)]
    if not has_heights:
        points_m[:, 2] = np.nan
    return points_m
