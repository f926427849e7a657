"""The sensor model: which positions each frame could observe, and the weight of its observations there."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash, get_neighbor_bucket
from laneweave.model import Drive, Lines, Window
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records

MIN_CONFIDENCE = 0.3
"""Detections under this fraction of the reference score are dropped. ``DropReason.LOW_SCORE_LINES`` quotes it."""
CORRELATION_RADIUS_M = 4.0
"""Frames of one drive that are closer than this have correlated errors, and share a total weight of 1."""
FALLOFF_RANGE_FRACTION = 0.6
"""The fraction of the window's extent at which the observation weight straight ahead has fallen to a quarter."""
MIN_WINDOW_EXTENT_M = 2.0
MIN_CONFIRMED_SAMPLE_SIZE = 1.05
"""A vertex with a lower effective sample size rests on one frame. Every frame that observes it counts against it."""
MIN_PARALLEL_COSINE = 0.96

FRAME_VIEW = np.dtype(
    [
        ("site_from_ego", "f8", (3, 4)),
        # The reference point for ranges. z is NaN in a drive without heights, so that it differs from no elevation.
        *[(name, "f8") for name in ("x", "y", "z")],
        *[(name, "f8") for name in ("cos", "sin")],  # Of the yaw.
        *[(name, "f8") for name in ("slope_x", "slope_y")],  # Rise per metre along the ego axes.
        *[(name, "f8") for name in ("x_min", "x_max", "y_min", "y_max")],  # The window, around the reference point.
        *[(name, "f8") for name in ("wedge_cos", "wedge_sin")],  # Of half the field of view.
        ("falloff", "f8"),  # In 1/m². See compute_observation_weight.
        ("weight", "f8"),  # 1 over the number of correlated frames, or 0 if the window is unknown.
        ("drive", "i8"),
        # The bounds of the drive's DetectionRange. They are empty for a frame without confident detections.
        *[(f"range_{name}", "f4") for name in ("x_min", "x_max", "y_min", "y_max")],
        ("is_near_overpass", "i8"),
    ]
)
"""The pose and detection window of one frame. Lengths are in metres."""


class VisibilityIndex(NamedTuple):
    """The frames of all drives, hashed so that the 3x3 cells around a position hold every frame that observes it."""

    frames: Records
    """Of dtype ``FRAME_VIEW``."""
    grid: SpatialHash
    reports_category: Bools
    """By drive index and category id, whether the drive has any detection of the category."""


def estimate_reference_score(drive: Drive) -> float:
    """Return the 90th percentile of the positive per-frame maximum scores in ``drive``, or 0.0 if there are none.

    Score scales differ: a certain detection has 0.99 from one detector and 0.6 from another.
    """
    return compute_reference_score(drive.lines)


def compute_reference_score(lines: Lines) -> float:
    """Like ``estimate_reference_score``, for any detections of one drive."""
    max_scores = np.zeros(lines.frame_ids.max(initial=0) + 1)
    np.maximum.at(max_scores, lines.frame_ids, lines.scores)
    max_scores = np.sort(max_scores[max_scores > 0])
    return float(max_scores[len(max_scores) * 9 // 10]) if len(max_scores) else 0.0


def normalize_scores(scores: Floats, reference_score: float) -> Floats:
    """Return ``scores / reference_score``, at most 1. Scores that are all zero are placeholders, and map to 1."""
    return np.minimum(1.0, scores / reference_score).round(5) if reference_score else np.ones(len(scores))


def estimate_window(drive: Drive) -> Window:
    """Estimate the detection window as the 96th percentile of the per-frame extents of the confident detections."""
    lines = drive.lines
    extents = np.full((len(drive), 4), -np.inf)
    is_confident = normalize_scores(lines.scores, estimate_reference_score(drive)) >= MIN_CONFIDENCE
    _measure_extents(lines.points_m, lines.offsets, lines.frame_ids, is_confident, extents)
    extents = np.sort(extents[np.isfinite(extents[:, 0])], axis=0)
    if not len(extents):
        return Window.parse("60x30")  # Arbitrary: the frames of a drive without detections have weight 0.
    front_m, rear_m, lateral_m, negative_cosine = extents[-1 - len(extents) // 25].tolist()
    _, _, max_lateral_m, _ = extents[-1].tolist()
    half_view_deg = math.degrees(math.acos(-negative_cosine)) + 1.0
    # A narrow street does not fill the window. Most windows are half as wide as long, and a 3 m margin is safe.
    lateral_m = max(lateral_m, min(max_lateral_m + 3.0, (front_m + rear_m) / 4), MIN_WINDOW_EXTENT_M)
    front_m = max(front_m, MIN_WINDOW_EXTENT_M)
    x_min_m = min(-rear_m, front_m - MIN_WINDOW_EXTENT_M)
    return Window(x_min_m, front_m, -lateral_m, lateral_m, 2 * half_view_deg if half_view_deg < 85 else 360.0)


@compile_kernel
def _measure_extents(points_m: Floats, offsets: Ints, frame_ids: Ints, is_confident: Bools, extents: Floats) -> None:
    """Fill (F, 4) ``extents`` with each frame's maximum x, -x, |y| and negative cosine of the bearing."""
    for line in range(len(frame_ids)):
        if is_confident[line]:
            frame = frame_ids[line]
            for i in range(offsets[line], offsets[line + 1]):
                x = points_m[i, 0]
                y = points_m[i, 1]
                extents[frame, 0] = max(extents[frame, 0], x)
                extents[frame, 1] = max(extents[frame, 1], -x)
                extents[frame, 2] = max(extents[frame, 2], abs(y))
                lateral_m = max(0.0, abs(y) - 0.5)  # At short range, a small position error is a large bearing error.
                extents[frame, 3] = max(extents[frame, 3], -x / math.sqrt(x * x + lateral_m * lateral_m + 1e-9))


def build_frame_views(
    drive: Drive, drive_index: int, window: Window, origin_m: Floats, has_heights: bool, has_known_window: bool
) -> Records:
    """Return a ``FRAME_VIEW`` for each frame of ``drive``, with positions relative to the (2,) ``origin_m``."""
    frames = np.zeros(len(drive), FRAME_VIEW)
    poses = drive.site_from_ego[:, :3].copy()
    # Rounding removes the low bits, which depend on the site's origin.
    poses[:, :2, 3] = (poses[:, :2, 3] - origin_m).round(5)
    frames["site_from_ego"] = poses
    bounds_m = (float(window.x_min_m), float(window.x_max_m), float(window.y_min_m), float(window.y_max_m))
    _fill_frame_views(frames, drive_index, bounds_m, math.radians(window.field_of_view_deg / 2), has_heights)
    if has_known_window:
        _assign_frame_weights(frames, build_spatial_hash(frames["x"], frames["y"], CORRELATION_RADIUS_M))
    return frames


@compile_kernel
def _fill_frame_views(
    frames: Records, drive_index: int, bounds_m: tuple[float, ...], half_view_rad: float, has_heights: bool
) -> None:
    x_min_m, x_max_m, y_min_m, y_max_m = bounds_m
    # Producers put the ego origin at the rear axle or at the lidar. Range is measured from the centre of a surround
    # view, so that this choice does not change the map.
    center_x_m = (x_min_m + x_max_m) / 2 if abs(x_min_m + x_max_m) < 5 and half_view_rad > 3.1 else 0.0
    x_min_m -= center_x_m
    x_max_m -= center_x_m
    falloff_range_m = FALLOFF_RANGE_FRACTION * max(max(-x_min_m, x_max_m), max(-y_min_m, y_max_m))
    for frame in frames:
        pose = frame.site_from_ego
        frame.x = pose[0, 3] + center_x_m * pose[0, 0]
        frame.y = pose[1, 3] + center_x_m * pose[1, 0]
        frame.z = pose[2, 3] + center_x_m * pose[2, 0] if has_heights else math.nan
        yaw_rad = math.atan2(pose[1, 0], pose[0, 0])
        frame.cos = math.cos(yaw_rad)
        frame.sin = math.sin(yaw_rad)
        frame.slope_x = pose[2, 0]
        frame.slope_y = pose[2, 1]
        frame.x_min = x_min_m
        frame.x_max = x_max_m
        frame.y_min = y_min_m
        frame.y_max = y_max_m
        frame.wedge_cos = math.cos(half_view_rad)
        frame.wedge_sin = math.sin(half_view_rad)
        frame.falloff = 1 / falloff_range_m**2
        frame.drive = drive_index


@compile_kernel
def _assign_frame_weights(frames: Records, grid: SpatialHash) -> None:
    """Set each frame's weight to the inverse of a triangular kernel density estimate of the frame positions."""
    for frame in frames:
        density = 0.0
        for cell in range(9):
            bucket = get_neighbor_bucket(grid, frame.x, frame.y, cell)
            first = grid.bucket_offsets[bucket]
            end = grid.bucket_offsets[bucket + 1]
            stride = 1 + (end - first) // 256  # Subsampling keeps the time linear in the length of a standstill.
            for slot in range(first, end, stride):
                other = frames[grid.point_indices[slot]]
                distance_m = math.sqrt((other.x - frame.x) ** 2 + (other.y - frame.y) ** 2)
                density += stride * max(0.0, 1 - distance_m / CORRELATION_RADIUS_M)
        frame.weight = 1 / max(1.0, density)


def build_visibility_index(
    frames_per_drive: Sequence[Records], windows: Sequence[Window], reports_category: Bools
) -> VisibilityIndex:
    """Concatenate and index the results of ``build_frame_views``."""
    frames = concatenate_records(frames_per_drive)
    cell_m = max(window.radius_m for window in windows) + 1.0
    return VisibilityIndex(frames, build_spatial_hash(frames["x"], frames["y"], cell_m), reports_category)


@inline_kernel
def transform_to_ego(frame: Record, x_m: float, y_m: float) -> tuple[float, float]:
    """Return a position as (forward, left) metres from the frame's reference point."""
    dx = x_m - frame.x
    dy = y_m - frame.y
    return frame.cos * dx + frame.sin * dy, frame.cos * dy - frame.sin * dx


@inline_kernel
def compute_window_margin_m(frame: Record, ego_x_m: float, ego_y_m: float) -> float:
    """Return the distance from an ego position to the border of the frame's window: positive inside."""
    margin_m = min(min(ego_x_m - frame.x_min, frame.x_max - ego_x_m), min(ego_y_m - frame.y_min, frame.y_max - ego_y_m))
    if frame.wedge_cos > -0.99:
        margin_m = min(margin_m, ego_x_m * frame.wedge_sin - abs(ego_y_m) * frame.wedge_cos)
    return margin_m


@inline_kernel
def compute_observation_weight(frame: Record, ego_x_m: float, ego_y_m: float) -> float:
    """Return the weight of an observation at an ego position. Error grows with range, and faster laterally."""
    return frame.weight / (1 + frame.falloff * (ego_x_m * ego_x_m + 2 * ego_y_m * ego_y_m)) ** 2


@inline_kernel
def is_on_other_level(frame: Record, vertex: Record, ego_x_m: float, ego_y_m: float) -> bool:
    """Return whether heights show that ``vertex``, at the given ego position, is above or below the frame's road."""
    return abs(vertex.z - frame.z - frame.slope_x * ego_x_m - frame.slope_y * ego_y_m) > GRADE_SEPARATION_M


@inline_kernel
def can_contradict(frame: Record, vertex: Record, ego_x_m: float, ego_y_m: float) -> bool:
    """Return whether the frame's detector was working, and is shown to report lines at the ego position of ``vertex``.

    Near an overpass and without heights, only lines along the frame's heading are taken to be on its level.
    """
    if not (frame.range_x_min < ego_x_m < frame.range_x_max and frame.range_y_min < ego_y_m < frame.range_y_max):
        return False
    if frame.is_near_overpass and math.isnan(vertex.z - frame.z):
        return abs(frame.cos * vertex.dx + frame.sin * vertex.dy) > MIN_PARALLEL_COSINE
    return True


@inline_kernel
def measure_visibility(visibility: VisibilityIndex, vertex: Record, category: int, max_weight: float) -> None:
    """Set the vertex's ``visible_weight``, ``effective_frame_count`` and ``margin_m`` from the frames that observe it.

    Once two frames support the vertex, only frames that could have reported it count. The sums stop as soon as
    ``visible_weight`` exceeds ``max_weight``.
    """
    is_confirmed = vertex.effective_sample_size >= MIN_CONFIRMED_SAMPLE_SIZE
    grid = visibility.grid
    visible_weight = 0.0
    frame_count = 0.0
    max_margin_m = -1.0
    for cell in range(9):
        bucket = get_neighbor_bucket(grid, vertex.x, vertex.y, cell)
        for slot in range(grid.bucket_offsets[bucket], grid.bucket_offsets[bucket + 1]):
            if visible_weight > max_weight:
                break
            frame = visibility.frames[grid.point_indices[slot]]
            ego_x_m, ego_y_m = transform_to_ego(frame, vertex.x, vertex.y)
            margin_m = compute_window_margin_m(frame, ego_x_m, ego_y_m)
            if margin_m <= 0 or is_on_other_level(frame, vertex, ego_x_m, ego_y_m):
                continue
            if not is_confirmed or (
                visibility.reports_category[frame.drive, category] and can_contradict(frame, vertex, ego_x_m, ego_y_m)
            ):
                visible_weight += min(1.0, margin_m) * compute_observation_weight(frame, ego_x_m, ego_y_m)
                frame_count += min(1.0, margin_m) * frame.weight
                max_margin_m = max(max_margin_m, margin_m)
    vertex.visible_weight = visible_weight
    vertex.effective_frame_count = frame_count
    vertex.margin_m = max_margin_m
