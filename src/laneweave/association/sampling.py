"""Resampling of detections into weighted, oriented points, in a canonical order that is independent of the input's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.overpasses import flag_frames_near_overpasses
from laneweave.association.visibility import (
    MIN_CONFIDENCE,
    VisibilityIndex,
    build_frame_views,
    build_visibility_index,
    compute_observation_weight,
    compute_window_margin_m,
    transform_to_ego,
)
from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets, concatenate_records
from laneweave.model.categories import CROSSING_ID, build_category_table, is_directed_category
from laneweave.model.element import Attributes
from laneweave.runtime.errors import InputError

STEP_M = 1.0
"""The nominal spacing of samples, and of the vertices of candidate lines."""
MAX_DETECTED_KM = 50_000
UNASSIGNED = -1

DETECTION = np.dtype(
    [
        *[(name, "i8") for name in ("frame", "category")],
        *[(name, "i8") for name in ("first_point", "end_point")],  # The range of its input points.
        *[(name, "i8") for name in ("first", "end")],  # The range of its samples.
        ("is_reversed", "i8"),  # Whether its canonical direction is opposite to the input's.
        *[(name, "f8") for name in ("confidence", "length_m")],
        *[(name, "f8") for name in ("x", "y")],  # Its mean point in the ego frame.
    ]
)
"""One detected polyline or crossing outline."""

SAMPLE = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("z", "f4"),  # NaN in a drive without heights.
        *[(name, "f4") for name in ("dx", "dy")],  # Unit tangent.
        ("observation_weight", "f4"),
        ("weight", "f4"),  # observation_weight * confidence².
        ("margin_m", "f4"),  # Distance to the border of the frame's window.
        *[(name, "i4") for name in ("detection", "frame", "category")],
        ("vertex", "i4"),  # The vertex that it is assigned to, or UNASSIGNED.
        ("is_seed", "i4"),  # Whether the tracer may start a line here.
        ("travel_direction", "i4"),  # In a directed category, 1 if it is that of the tangent, or -1. Otherwise 0.
    ]
)
"""One point of a resampled detection."""


@dataclass(frozen=True)
class Observations:
    """The input as the later stages read it. Positions are in the site frame, relative to ``origin_m``."""

    visibility: VisibilityIndex
    detections: Records
    samples: Records
    grid: SpatialHash
    """Of ``samples``."""
    categories: tuple[str, ...]
    """Names by category id."""
    attributes: Mapping[int, Attributes]
    """By detection index."""
    origin_m: Floats


def sample_detections(subsets: Sequence[DriveSubset], grid_origin: GridOrigin) -> Observations:
    """Resample the confident detections of ``subsets`` at a spacing of about ``STEP_M``."""
    categories = collect_categories(subsets)
    origin_m = np.array(grid_origin.corner_m)
    visibility = _index_frames(subsets, categories, origin_m)
    detections, points_m, attributes = _concatenate_detections(subsets, categories)
    # Rounding to 0.1 mm makes a file of 32-bit floats give the same map as the same numbers in text.
    _measure_detections(detections, points_m.round(4, out=points_m))
    order = _argsort_canonically(detections, visibility.frames)
    detections = detections.take(order)
    if attributes:
        attributes = {new: attributes[old] for new, old in enumerate(order.tolist()) if old in attributes}
    samples = _allocate_samples(detections)
    is_directed = np.array([is_directed_category(name) for name in categories])
    _fill_samples(detections, points_m, visibility.frames, is_directed, samples)
    if len(subsets) > 1 and not all(subset.statistics.has_heights for subset in subsets):
        radius_m = max(subset.statistics.window.radius_m for subset in subsets)
        visibility.frames["is_near_overpass"] = flag_frames_near_overpasses(visibility.frames, samples, radius_m)
    grid = build_spatial_hash(samples["x"], samples["y"], 2.0)
    return Observations(visibility, detections, samples, grid, categories, attributes, origin_m)


def collect_categories(subsets: Sequence[DriveSubset]) -> tuple[str, ...]:
    """Return the category names by id, for all categories in ``subsets``."""
    return build_category_table(name for subset in subsets for name in subset.drive.lines.categories)


def _index_frames(subsets: Sequence[DriveSubset], categories: tuple[str, ...], origin_m: Floats) -> VisibilityIndex:
    frames_per_drive = []
    for index, subset in enumerate(subsets):
        statistics = subset.statistics
        frames = build_frame_views(
            subset.drive, index, statistics.window, origin_m, statistics.has_heights, statistics.has_known_window
        )
        # A drive on its own contradicts only its own lines, which are all within its detector's range.
        bounds_m = subset.detection_range.bounds_m if len(subsets) > 1 else (-np.inf, np.inf, -np.inf, np.inf)
        working_frame_ids = subset.drive.lines.frame_ids[subset.confidences >= MIN_CONFIDENCE]
        for name, bound_m in zip(("x_min", "x_max", "y_min", "y_max"), bounds_m, strict=True):
            frames[f"range_{name}"][working_frame_ids] = bound_m
        frames_per_drive.append(frames)
    reports_category = np.array(
        [[name in subset.detection_range.categories for name in categories] for subset in subsets]
    )
    return build_visibility_index(frames_per_drive, [subset.statistics.window for subset in subsets], reports_category)


def _concatenate_detections(
    subsets: Sequence[DriveSubset], categories: tuple[str, ...]
) -> tuple[Records, Floats, dict[int, Attributes]]:
    """Return the confident detections, all (P, 3) input points in their ego frames, and attributes by detection."""
    points_m = np.zeros((sum(len(subset.drive.lines.points_m) for subset in subsets), 3))
    detections_per_drive = []
    attributes: dict[int, Attributes] = {}
    frame_count = point_count = detection_count = 0
    for subset in subsets:
        lines = subset.drive.lines
        line_ids = np.flatnonzero(subset.confidences >= MIN_CONFIDENCE)
        category_ids = np.array([categories.index(name) for name in lines.categories])
        points_m[point_count : point_count + len(lines.points_m), : lines.points_m.shape[1]] = lines.points_m
        detections = np.zeros(len(line_ids), DETECTION)
        detections["frame"] = lines.frame_ids[line_ids] + frame_count
        detections["category"] = category_ids[lines.category_ids[line_ids]]
        detections["first_point"] = lines.offsets[line_ids] + point_count
        detections["end_point"] = lines.offsets[line_ids + 1] + point_count
        detections["confidence"] = subset.confidences[line_ids]
        detections_per_drive.append(detections)
        if lines.attributes:
            index_pairs = enumerate(line_ids.tolist(), detection_count)
            attributes |= {new: lines.attributes[old] for new, old in index_pairs if old in lines.attributes}
        frame_count += len(subset.drive)
        point_count += len(lines.points_m)
        detection_count += len(line_ids)
    return concatenate_records(detections_per_drive), points_m, attributes


def _argsort_canonically(detections: Records, frames: Records) -> Ints:
    """Sort by frame position, descending confidence, category, length and mean point."""
    frame_ids = detections["frame"]
    keys = (detections["y"], detections["x"], detections["length_m"], detections["category"], -detections["confidence"])
    return np.lexsort((*keys, frames["y"][frame_ids], frames["x"][frame_ids]))


def _allocate_samples(detections: Records) -> Records:
    """Return uninitialized samples, and set each detection's range in them."""
    # 0.51 in place of 0.5 keeps lines of a round length away from the rounding threshold.
    offsets = compute_offsets(np.maximum(2, (detections["length_m"] / STEP_M + 0.51).astype(np.int64)) + 1)
    length_km = offsets[-1] * STEP_M / 1000
    if length_km > MAX_DETECTED_KM:
        raise InputError(
            f"one map would take {length_km:,.0f} km of detected lines, and the limit is {MAX_DETECTED_KM:,} km: "
            "use merge_files (laneweave merge without --per-drive), which works in tiles"
        )
    detections["first"] = offsets[:-1]
    detections["end"] = offsets[1:]
    return np.empty(offsets[-1], SAMPLE)


@inline_kernel
def _get_point_index(detection: Record, k: int) -> int:
    """Return the index of the k-th input point in the canonical direction. ``k`` wraps, which closes a crossing."""
    k %= detection.end_point - detection.first_point
    return detection.end_point - 1 - k if detection.is_reversed else detection.first_point + k


@inline_kernel
def _count_edges(detection: Record) -> int:
    point_count = detection.end_point - detection.first_point
    return point_count if detection.category == CROSSING_ID else point_count - 1


@inline_kernel
def _compute_distance_m(points_m: Floats, a: int, b: int) -> float:
    return math.sqrt((points_m[b, 0] - points_m[a, 0]) ** 2 + (points_m[b, 1] - points_m[a, 1]) ** 2)


@compile_kernel
def _measure_detections(detections: Records, points_m: Floats) -> None:
    """Set each detection's canonical direction (from the lexicographically smaller end), length and mean point."""
    for detection in detections:
        a = detection.first_point
        b = detection.end_point - 1
        while a < b and _compute_distance_m(points_m, a, b) == 0:
            a += 1
            b -= 1
        has_equal_x = points_m[a, 0] == points_m[b, 0]
        detection.is_reversed = points_m[a, 1] > points_m[b, 1] if has_equal_x else points_m[a, 0] > points_m[b, 0]
        edge_count = _count_edges(detection)
        for k in range(edge_count):
            a = _get_point_index(detection, k)
            detection.length_m += _compute_distance_m(points_m, a, _get_point_index(detection, k + 1))
            detection.x += points_m[a, 0] / edge_count
            detection.y += points_m[a, 1] / edge_count


@compile_kernel
def _fill_samples(detections: Records, points_m: Floats, frames: Records, is_directed: Bools, samples: Records) -> None:
    """Interpolate each detection at equal arc-length steps, transform to the site frame, and weight the samples."""
    for detection_index in range(len(detections)):
        detection = detections[detection_index]
        frame = frames[detection.frame]
        pose = frame.site_from_ego
        first = detection.first
        end = detection.end
        step_m = detection.length_m / (end - first - 1)
        edge_count = _count_edges(detection)
        # The current edge is the k-th, from point a to point b.
        k = 1
        a = _get_point_index(detection, 0)
        b = _get_point_index(detection, 1)
        edge_start_m = 0.0
        edge_length_m = _compute_distance_m(points_m, a, b)
        for i in range(first, end):
            while edge_start_m + edge_length_m < (i - first) * step_m and k < edge_count:
                k += 1
                a = b
                b = _get_point_index(detection, k)
                edge_start_m += edge_length_m
                edge_length_m = _compute_distance_m(points_m, a, b)
            t = min(1.0, ((i - first) * step_m - edge_start_m) / max(edge_length_m, 1e-9))
            x = points_m[a, 0] + t * (points_m[b, 0] - points_m[a, 0])
            y = points_m[a, 1] + t * (points_m[b, 1] - points_m[a, 1])
            z = points_m[a, 2] + t * (points_m[b, 2] - points_m[a, 2])
            sample = samples[i]
            sample.x = pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3]
            sample.y = pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3]
            height_m = pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3]
            sample.z = math.nan if math.isnan(frame.z) else height_m
            ego_x_m, ego_y_m = transform_to_ego(frame, sample.x, sample.y)
            sample.observation_weight = compute_observation_weight(frame, ego_x_m, ego_y_m)
            sample.margin_m = compute_window_margin_m(frame, ego_x_m, ego_y_m)
            sample.weight = sample.observation_weight * detection.confidence * detection.confidence
            sample.detection = detection_index
            sample.frame = detection.frame
            sample.category = detection.category
            sample.vertex = UNASSIGNED
            sample.travel_direction = is_directed[detection.category] * (1 - 2 * detection.is_reversed)
            sample.is_seed = (i - first) % 3 == 1 and detection.category != CROSSING_ID
        for i in range(first, end):
            before = samples[max(i - 1, first)]
            after = samples[min(i + 1, end - 1)]
            dx = after.x - before.x
            dy = after.y - before.y
            scale = 1 / math.sqrt(dx * dx + dy * dy + 1e-18)
            samples[i].dx = dx * scale
            samples[i].dy = dy * scale
