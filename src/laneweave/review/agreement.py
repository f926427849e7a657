"""How often drives saw each position on a map's elements, and how well their detections agree with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from laneweave.association.drive_subset import DriveSubset
from laneweave.association.visibility import MIN_CONFIDENCE, build_frame_views
from laneweave.geometry.polyline import GRADE_SEPARATION_M, resample_packed_polylines
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import Drive
from laneweave.model.arrays import Floats, Ints
from laneweave.review.samples import LineSamples

MAX_MATCH_DISTANCE_M = 1.1
"""A lateral tolerance of 1 m, plus the effect of the spacing of a detection's points."""
POINTS_PER_DETECTION = 60
FRAMES_PER_BATCH = 128


@dataclass(frozen=True)
class Agreement:
    """Sums over the frames whose window contains each of N samples. All arrays are (N,)."""

    pass_counts: Ints
    """The number of drives."""
    ranges_m: Floats
    """The distance to the nearest such frame, or infinity."""
    weights: Floats
    """The observation weight of the frames whose detector could have reported the element."""
    detected_weights: Floats
    """The part of ``weights`` with a detection of the element's category."""
    confident_weights: Floats
    """The same, multiplied by the squared confidence of that detection."""


class _Observations(NamedTuple):
    """P pairs of a frame and a sample inside its window."""

    frame_indices: Ints
    sample_indices: Ints
    ego_points_m: Floats
    weights: Floats


def measure_agreement(samples: LineSamples, categories: Sequence[str], drives: Iterable[Drive]) -> Agreement:
    """Compare the samples of elements of the (L,) ``categories`` with ``drives``, which are in the map's frame."""
    count = len(samples.points_m)
    agreement = Agreement(np.zeros(count, np.int64), np.full(count, np.inf), *np.zeros((3, count)))
    names, category_ids = np.unique(np.array(categories, object), return_inverse=True)
    for drive in drives:
        subset = DriveSubset.from_drive(drive)
        statistics = subset.statistics
        views = build_frame_views(drive, 0, statistics.window, np.zeros(2), statistics.has_heights, True)
        ids_by_name = {name: drive.lines.categories.index(name) for name in subset.detection_range.categories}
        drive_ids = np.array([ids_by_name.get(name, -1) for name in names], np.int64)
        observed_indices = []
        for start in range(0, len(drive), FRAMES_PER_BATCH):
            frame_ids = np.arange(start, min(start + FRAMES_PER_BATCH, len(drive)))
            observations = _find_observations(samples, views[frame_ids], statistics.window.radius_m)
            if len(observations.weights):
                observed_indices.append(np.unique(observations.sample_indices))
                observed_ids = drive_ids[category_ids[samples.line_indices[observations.sample_indices]]]
                _accumulate_observations(
                    agreement, samples, subset.select_frames(frame_ids), observations, observed_ids
                )
        if observed_indices:
            agreement.pass_counts[np.unique(np.concatenate(observed_indices))] += 1
    return agreement


def _find_observations(samples: LineSamples, views: np.ndarray, radius_m: float) -> _Observations:
    """Pair the ``FRAME_VIEW`` records ``views`` with the samples that lie in their windows and on their level."""
    positions_m = np.column_stack((views["x"], views["y"]))
    neighbors = samples.tree.query_ball_point(positions_m, radius_m)
    frame_indices = np.repeat(np.arange(len(views)), list(map(len, neighbors)))
    sample_indices = np.fromiter(chain.from_iterable(neighbors), np.int64)

    def get_field(name: str) -> Floats:
        return views[name][frame_indices]

    offset_x_m, offset_y_m = (samples.points_m[sample_indices] - positions_m[frame_indices]).T
    x_m = get_field("cos") * offset_x_m + get_field("sin") * offset_y_m
    y_m = get_field("cos") * offset_y_m - get_field("sin") * offset_x_m
    road_heights_m = get_field("z") + get_field("slope_x") * x_m + get_field("slope_y") * y_m
    is_visible = (get_field("x_min") < x_m) & (x_m < get_field("x_max"))
    is_visible &= (get_field("y_min") < y_m) & (y_m < get_field("y_max"))
    is_visible &= x_m >= get_field("wedge_cos") * np.hypot(x_m, y_m)
    is_visible &= ~(np.abs(samples.heights_m[sample_indices] - road_heights_m) > GRADE_SEPARATION_M)
    # The array form of ``compute_observation_weight``.
    weights = get_field("weight") / (1 + get_field("falloff") * (x_m**2 + 2 * y_m**2)) ** 2
    ego_points_m = np.column_stack((x_m, y_m))
    return _Observations._make(values[is_visible] for values in (frame_indices, sample_indices, ego_points_m, weights))


def _accumulate_observations(
    agreement: Agreement, samples: LineSamples, subset: DriveSubset, observations: _Observations, category_ids: Ints
) -> None:
    """Add the frames of ``subset``. The (P,) ``category_ids`` are the drive's own, or -1 for one that it lacks."""
    frame_indices, sample_indices, ego_points_m, weights = observations
    np.minimum.at(agreement.ranges_m, sample_indices, np.hypot(*ego_points_m.T))
    lines = subset.drive.lines
    is_confident = subset.confidences >= MIN_CONFIDENCE
    if not is_confident.any():
        return
    points_m = resample_packed_polylines(subset.drive.site_points_m()[:, :2], lines.offsets, POINTS_PER_DETECTION)
    keys = (lines.frame_ids * len(lines.categories) + lines.category_ids)[is_confident]
    tree = CategoryKDTree(points_m[is_confident].reshape(-1, 2), np.repeat(keys, POINTS_PER_DETECTION))
    # Absence is evidence only from a frame whose detector was working, and is shown to report such a line there.
    x_min_m, x_max_m, y_min_m, y_max_m = subset.detection_range.bounds_m
    can_report = (category_ids >= 0) & np.isin(frame_indices, lines.frame_ids[is_confident])
    can_report &= ((ego_points_m > (x_min_m, y_min_m)) & (ego_points_m < (x_max_m, y_max_m))).all(axis=1)
    _, point_indices = tree.query_nearest(
        samples.points_m[sample_indices],
        frame_indices * len(lines.categories) + category_ids,
        max_distance_m=MAX_MATCH_DISTANCE_M,
    )
    confidences = np.append(subset.confidences[is_confident], 0.0)[point_indices // POINTS_PER_DETECTION]
    confidences[category_ids < 0] = 0.0
    weights = weights * (can_report | (confidences > 0))
    np.add.at(agreement.weights, sample_indices, weights)
    np.add.at(agreement.detected_weights, sample_indices, weights * (confidences > 0))
    np.add.at(agreement.confident_weights, sample_indices, weights * confidences**2)
