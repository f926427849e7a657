"""Association of point detections, such as signs and lights, into clusters with at most one from each frame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.association.visibility import MIN_CONFIDENCE
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import pad_to_3d
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.attributes import Attributes

# The assumed standard deviation of a detection is the base plus a fraction of its range. Depth is the least certain.
BASE_ERROR_M = 0.6
RADIAL_ERROR_PER_M = 0.04
TANGENTIAL_ERROR_PER_M = 0.01
VERTICAL_ERROR_M = 0.9
MAX_NORMALIZED_DISTANCE = 3.0
MAX_SEARCH_RADIUS_M = 12.0
LABEL_MISMATCH_COST = 3.0
"""In standard deviations. It decides between two detections of one frame, such as two signs on one pole."""
MEAN_SHIFT_ITERATIONS = 3

POINT_DETECTION = np.dtype(
    [
        ("position_m", "f8", 3),  # In the site frame. z is NaN in a drive without heights.
        ("ray", "c16"),  # The unit vector from the vehicle, as a complex number.
        *[(name, "f8") for name in ("range_m", "confidence", "weight")],
        *[(name, "i8") for name in ("frame", "category", "label")],  # Frames are numbered across all drives.
    ]
)


class PointDetections(NamedTuple):
    """The confident point detections of several drives, by descending weight."""

    records: Records
    """Of dtype ``POINT_DETECTION``."""
    categories: list[str]
    labels: list[Attributes]
    """The distinct sets of attributes."""


def collect_point_detections(subsets: Sequence[DriveSubset], frame_weights: Floats) -> PointDetections:
    """Transform the centres of the point detections to the site frame. ``frame_weights`` covers all frames in order."""
    parts = []
    categories = []
    labels = []
    for subset, first_frame in zip(subsets, compute_offsets([len(s.drive) for s in subsets]).tolist(), strict=False):
        if (points := subset.drive.point_detections) is None:
            continue
        ego_m = pad_to_3d(points.compute_centers_m())
        poses = subset.drive.site_from_ego[points.frame_ids]
        offsets_m = np.einsum("pij,pj->pi", poses[:, :3, :3], ego_m)
        records = np.zeros(len(points), POINT_DETECTION)
        records["position_m"] = (poses[:, :3, 3] + offsets_m).round(4)
        records["position_m"][:, 2] += 0.0 if subset.statistics.has_heights else np.nan
        records["ray"] = np.exp(1j * np.arctan2(offsets_m[:, 1], offsets_m[:, 0]))
        records["range_m"] = np.hypot(*ego_m[:, :2].T).round(4)
        records["confidence"] = subset.point_confidences
        records["frame"] = points.frame_ids + first_frame
        parts.append(records)
        categories += [points.categories[category_id] for category_id in points.category_ids.tolist()]
        labels += [points.attributes.get(index, {}) for index in range(len(points))]
    records = np.concatenate(parts)
    names, records["category"] = np.unique(categories, return_inverse=True)
    label_keys = np.array([repr(sorted(label.items())) for label in labels], object)
    _, label_rows, records["label"] = np.unique(label_keys, return_index=True, return_inverse=True)
    variances_m2 = (BASE_ERROR_M + RADIAL_ERROR_PER_M * records["range_m"]) ** 2
    records["weight"] = frame_weights[records["frame"]] * records["confidence"] ** 2 / variances_m2
    records = records[records["confidence"] >= MIN_CONFIDENCE]
    order = np.lexsort((records["label"], records["category"], *records["position_m"].T, -records["weight"].round(9)))
    return PointDetections(records[order], names.tolist(), [labels[row] for row in label_rows])


def cluster_point_detections(records: Records) -> list[Ints]:
    """Return the indices of each cluster of ``records``, grown by mean shift from the heaviest unassigned one."""
    tree = KDTree(records["position_m"][:, :2])
    unassigned_categories = records["category"].copy()
    clusters = []
    for seed in range(len(records)):
        if unassigned_categories[seed] < 0:
            continue
        center_m = records["position_m"][seed]
        label = records["label"][seed]
        nearby = np.array(tree.query_ball_point(center_m[:2], MAX_SEARCH_RADIUS_M, return_sorted=True))
        nearby = nearby[unassigned_categories[nearby] == unassigned_categories[seed]]
        candidates = records[nearby]
        members = np.flatnonzero(nearby == seed)
        for _ in range(MEAN_SHIFT_ITERATIONS if len(nearby) > 1 else 0):
            selected = _select_members(candidates, center_m, label)
            if not len(selected) or np.array_equal(selected, members):
                break
            members = selected
            center_m = compute_center_m(candidates[members])
            label = np.bincount(candidates["label"][members], candidates["weight"][members]).argmax()
        unassigned_categories[nearby[members]] = -1
        clusters.append(nearby[members])
    return clusters


def compute_center_m(members: Records) -> Floats:
    """Return the (3,) weighted mean position of a cluster. z is NaN if no member has a height."""
    positions_m = members["position_m"]
    weights = members["weight"][:, None] * np.isfinite(positions_m)
    with np.errstate(invalid="ignore"):
        return (weights * np.where(weights > 0, positions_m, 0.0)).sum(axis=0) / weights.sum(axis=0)


def _select_members(candidates: Records, center_m: Floats, label: int) -> Ints:
    """Return the index of each frame's best candidate within the gate around ``center_m``."""
    offsets_m = candidates["position_m"] - center_m
    ray_offsets_m = (offsets_m[:, 0] + 1j * offsets_m[:, 1]) / candidates["ray"]
    radial = ray_offsets_m.real / (BASE_ERROR_M + RADIAL_ERROR_PER_M * candidates["range_m"])
    tangential = ray_offsets_m.imag / (BASE_ERROR_M + TANGENTIAL_ERROR_PER_M * candidates["range_m"])
    vertical = np.where(np.isnan(offsets_m[:, 2]), 0.0, offsets_m[:, 2]) / VERTICAL_ERROR_M
    distances = np.sqrt(radial**2 + tangential**2 + vertical**2)
    order = np.argsort(distances + LABEL_MISMATCH_COST * (candidates["label"] != label), kind="stable")
    order = order[distances[order] < MAX_NORMALIZED_DISTANCE]
    return np.sort(order[np.unique(candidates["frame"][order], return_index=True)[1]])
