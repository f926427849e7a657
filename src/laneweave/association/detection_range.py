"""What a drive's detector is shown to report: its categories, and the range in which it reports lines.

A window is a generous estimate, or is stated for a whole fleet. Only the demonstrated range lets a drive contradict the
lines of other drives.
"""

import msgspec
import numpy as np

from laneweave.association.visibility import MIN_CONFIDENCE, compute_reference_score, normalize_scores
from laneweave.model import CROSSING
from laneweave.model.arrays import Bools
from laneweave.model.lines import Lines

LONGITUDINAL_MARGIN_M = 3.0
LATERAL_MARGIN_M = 1.5
"""Under half a lane, so that a detector of the ego lane does not cover the next divider."""
LINES_PER_OUTLIER = 100


class PointRange(msgspec.Struct, frozen=True):
    """The same for point elements, whose detector has its own range and score scale."""

    categories: tuple[str, ...]
    reference_score: float
    bounds_m: tuple[float, float, float]
    """The minimum and maximum x, and the maximum |y|, in the ego frame."""


class DetectionRange(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stores persist it as JSON."""

    categories: tuple[str, ...]
    """Those with a detection of any score."""
    bounds_m: tuple[float, float, float, float]
    """The minimum and maximum x, then y, in the ego frame."""
    points: PointRange | None = None


def estimate_point_range(points: Lines) -> PointRange:
    """Measure the range that holds nine in ten of the confident ``points``, which must not be empty."""
    categories = tuple(sorted(points.categories[category_id] for category_id in np.unique(points.category_ids)))
    reference_score = compute_reference_score(points)
    x_m, y_m = points.compute_centers_m()[normalize_scores(points.scores, reference_score) >= MIN_CONFIDENCE, :2].T
    x_min_m, x_max_m = np.quantile(x_m, (0.05, 0.95)).round(2).tolist()
    lateral_m = np.quantile(abs(y_m), 0.9).round(2).item() + LATERAL_MARGIN_M
    return PointRange(categories, reference_score, (x_min_m, x_max_m, lateral_m))


def estimate_detection_range(lines: Lines, is_confident: Bools) -> DetectionRange:
    """Measure the range of the lines in the (L,) mask ``is_confident``.

    A line's lateral range is that of its nearest point, since the ego lane's own lines reach far sideways in a curve.
    """
    categories = tuple(sorted(lines.categories[category_id] for category_id in np.unique(lines.category_ids)))
    if not is_confident.any():
        return DetectionRange(categories, (0.0, 0.0, 0.0, 0.0))
    starts = lines.offsets[:-1]
    x_m = lines.points_m[:, 0]
    y_m = lines.points_m[:, 1]
    is_crossing = np.array([name == CROSSING for name in lines.categories])[lines.category_ids]
    lateral_m = np.where(is_crossing, np.maximum.reduceat(abs(y_m), starts), np.minimum.reduceat(abs(y_m), starts))
    extents_m = np.stack((*(np.maximum.reduceat(values_m, starts) for values_m in (-x_m, x_m, -y_m, y_m)), lateral_m))
    extents_m = np.sort(extents_m[:, is_confident])
    rear_m, front_m, right_m, left_m, max_lateral_m = (
        extents_m[:, -1 - is_confident.sum() // LINES_PER_OUTLIER].round(2).tolist()
    )
    # The range is symmetric unless one side has no lines at all.
    right_m, left_m = (max_lateral_m + LATERAL_MARGIN_M if side_m > 0 else 0.0 for side_m in (right_m, left_m))
    return DetectionRange(
        categories, (-rear_m - LONGITUDINAL_MARGIN_M, front_m + LONGITUDINAL_MARGIN_M, -right_m, left_m)
    )
