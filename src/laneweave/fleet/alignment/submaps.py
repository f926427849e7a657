"""Submaps: pose graph nodes along a drive, each with the points of the drive's merged lines around it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.association.pipeline import build_evidence
from laneweave.engines.geometric import SINGLE_DETECTION_ERROR_M
from laneweave.fleet.alignment.nodes import NO_TIME, NODE_ATTRIBUTE_DTYPE, NODE_SPACING_M
from laneweave.fleet.alignment.segments import assign_untimed_segments, has_frame_times, split_timed_segments
from laneweave.fleet.alignment.sideslip import MIN_EVIDENT_ERROR_M, estimate_drift, find_jumps_m
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash, get_neighbor_bucket
from laneweave.model import Drive
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets, concatenate_records
from laneweave.model.categories import CROSSING_ID

SUBMAP_RADIUS_M = 32.0
POINT_SPACING_M = 2
"""Also the stride over the vertices of candidate lines, which are 1 m apart."""
MIN_SUPPORT_RATIO = 0.25
MAX_UNSAMPLED_FRAMES = 100
FRAME_SPACING_M = 2.5
"""A segment or an untimed drive with more than ``MAX_UNSAMPLED_FRAMES`` is subsampled to this spacing."""
FRAMES_PER_CHUNK = 2000
STANDSTILL_SPEED_M_S = 2.0
"""Time counts as distance at this speed, because the pose error of a stationary vehicle drifts too."""
CATEGORY_WEIGHTS = np.array([0.7, 1.3, 1.0])
"""By category id. Dividers count least, because one is easily matched to its neighbour."""

SUBMAP_POINT_DTYPE = np.dtype([(name, "<f4") for name in ("x", "y", "z", "dx", "dy", "category", "weight")])
"""A point of a line with its unit tangent. x and y are relative to the node. Map stores persist this byte layout."""


class Submaps(NamedTuple):
    """K submaps. Submap ``k`` has ``points[offsets[k]:offsets[k + 1]]``."""

    node_positions_m: Floats
    """(K, 2), in the site frame."""
    offsets: Ints
    points: Records

    def select_nodes(self, indices: Ints) -> Self:
        counts = np.diff(self.offsets)[indices]
        offsets = compute_offsets(counts)
        point_indices = np.arange(offsets[-1]) + np.repeat(self.offsets[indices] - offsets[:-1], counts)
        return type(self)(self.node_positions_m[indices], offsets, self.points.take(point_indices))


class DriveSubmaps(NamedTuple):
    """The submaps of one drive, and the ``NODE_ATTRIBUTE_DTYPE`` records of their nodes."""

    submaps: Submaps
    node_attributes: Records


def build_submaps(full_drive: DriveSubset) -> DriveSubmaps:
    """Merge each segment of a drive by itself, and distribute the result over its nodes.

    The order of the frames does not matter.
    """
    build = _build_timed_submaps if has_frame_times(full_drive.drive) else _build_untimed_submaps
    submaps, attributes = build(full_drive)
    if not full_drive.statistics.has_heights:
        attributes["height_m"] = np.nan
    return DriveSubmaps(submaps, attributes)


def concatenate_submaps(batches: Sequence[Submaps]) -> Submaps:
    """Return the submaps of all ``batches``, in order."""
    return Submaps(
        np.concatenate([batch.node_positions_m for batch in batches]),
        compute_offsets(np.concatenate([np.diff(batch.offsets) for batch in batches])),
        concatenate_records([batch.points for batch in batches]),
    )


def infer_node_attributes(submaps: Submaps) -> Records:
    """Return the attributes of one drive's nodes from store format 1, which has only their submaps."""
    attributes = np.zeros(len(submaps.node_positions_m), NODE_ATTRIBUTE_DTYPE)
    attributes["time_ns"] = NO_TIME
    attributes["segment"] = assign_untimed_segments(submaps.node_positions_m)
    heights_by_node_m = np.split(submaps.points["z"], submaps.offsets[1:-1])
    attributes["height_m"] = [np.median(heights_m) if heights_m.any() else np.nan for heights_m in heights_by_node_m]
    attributes["accuracy_m"] = np.nan
    return attributes


def _build_timed_submaps(full_drive: DriveSubset) -> DriveSubmaps:
    drive = full_drive.drive
    assert drive.timestamps_ns is not None
    order = np.lexsort((*full_drive.positions_m.T, drive.timestamps_ns))
    times_s = (drive.timestamps_ns[order] - drive.timestamps_ns[order[0]]) / 1e9
    jumps_m = np.append(0, find_jumps_m(drive.site_from_ego[order]))
    segments = []
    for index, frames in enumerate(split_timed_segments(drive.site_from_ego[order], times_s)):
        frame_ids = np.sort(order[frames])
        segment = _build_segment_submaps(full_drive.select_frames(frame_ids), np.searchsorted(frame_ids, order[frames]))
        segment.node_attributes["segment"] = index
        segment.node_attributes["jump_m"][0] = jumps_m[frames[0]]
        segments.append(segment)
    submaps, attributes = zip(*segments, strict=True)
    return DriveSubmaps(concatenate_submaps(submaps), concatenate_records(attributes))


def _build_segment_submaps(segment: DriveSubset, order: Ints) -> DriveSubmaps:
    """Put nodes on the first and the last frame in the chronological ``order``, and evenly in between."""
    drive = segment.drive
    assert drive.timestamps_ns is not None
    times_s = (drive.timestamps_ns[order] - drive.timestamps_ns[order[0]]) / 1e9
    steps_m = np.hypot(
        np.hypot(*np.diff(segment.positions_m[order], axis=0).T), STANDSTILL_SPEED_M_S * np.diff(times_s)
    )
    progress_m = np.append(0, steps_m.cumsum()).round(3)
    nodes = _sample_evenly(progress_m, NODE_SPACING_M)
    attributes = _build_attributes(drive, order[nodes])
    attributes["time_ns"] = drive.timestamps_ns[order[nodes]]
    drift = estimate_drift(drive.site_from_ego[order], times_s)
    attributes["accuracy_m"][np.isnan(attributes["accuracy_m"])] = drift.accuracy_m
    if drift.shifts_m.any() and attributes["accuracy_m"].max() >= MIN_EVIDENT_ERROR_M:
        poses = drive.site_from_ego.copy()
        poses[order, :2, 3] += drift.shifts_m
        segment = replace(segment, drive=replace(drive, site_from_ego=poses))
        attributes["sideslip_shift_m"] = drift.shifts_m[nodes].round(3)
    frames = order[_sample_evenly(progress_m, FRAME_SPACING_M)] if len(order) > MAX_UNSAMPLED_FRAMES else order
    return DriveSubmaps(_distribute_points(segment, [frames], segment.positions_m[order[nodes]]), attributes)


def _build_untimed_submaps(full_drive: DriveSubset) -> DriveSubmaps:
    positions_m = full_drive.positions_m
    lines = full_drive.drive.lines
    # The frames of a stationary vehicle differ only in their detections.
    point_frame_ids = np.repeat(lines.frame_ids, np.diff(lines.offsets))
    tie_breakers = np.bincount(point_frame_ids, lines.points_m[:, 0], len(positions_m)).round(2)
    nodes = _sample_poisson_disk(positions_m, tie_breakers, NODE_SPACING_M)
    frames = np.arange(len(positions_m))
    if len(frames) > MAX_UNSAMPLED_FRAMES:
        frames = _sample_poisson_disk(positions_m, tie_breakers, FRAME_SPACING_M)
    chunks = np.array_split(frames, -(-len(frames) // FRAMES_PER_CHUNK))
    attributes = _build_attributes(full_drive.drive, nodes)
    attributes["time_ns"] = NO_TIME
    attributes["segment"] = assign_untimed_segments(positions_m[nodes])
    return DriveSubmaps(_distribute_points(full_drive, chunks, positions_m[nodes]), attributes)


def _build_attributes(drive: Drive, node_frames: Ints) -> Records:
    attributes = np.zeros(len(node_frames), NODE_ATTRIBUTE_DTYPE)
    attributes["height_m"] = drive.site_from_ego[node_frames, 2, 3]
    attributes["accuracy_m"] = np.nan if drive.accuracies_m is None else drive.accuracies_m[node_frames]
    return attributes


def _sample_evenly(progress_m: Floats, spacing_m: float) -> Ints:
    """Return indices into the ascending ``progress_m`` that are about ``spacing_m`` apart, with the first and last."""
    targets_m = np.linspace(0, progress_m[-1], round(progress_m[-1] / spacing_m) + 1)[1:-1]
    indices = np.arange(len(progress_m))
    return np.union1d(indices[[0, -1]], np.interp(targets_m, progress_m, indices).round().astype(np.int64))


def _distribute_points(full_drive: DriveSubset, frame_chunks: Sequence[Ints], node_positions_m: Floats) -> Submaps:
    """Merge each chunk of frames, and give each of the (K, 2) nodes the resulting points around it."""
    chunk_positions_m, chunk_points = zip(
        *(_extract_points(full_drive.select_frames(np.sort(chunk))) for chunk in frame_chunks), strict=True
    )
    point_positions_m = np.concatenate(chunk_positions_m)
    neighbors = KDTree(point_positions_m).query_ball_point(node_positions_m, SUBMAP_RADIUS_M, return_sorted=True)
    point_indices = np.concatenate(neighbors).astype(np.int64)
    point_counts = [len(indices) for indices in neighbors]
    points = concatenate_records(chunk_points).take(point_indices)
    points["x"], points["y"] = (point_positions_m[point_indices] - np.repeat(node_positions_m, point_counts, axis=0)).T
    return Submaps(node_positions_m, compute_offsets(point_counts), points)


def _extract_points(subset: DriveSubset) -> tuple[Floats, Records]:
    """Return the (N, 2) site positions of well supported vertices, and their submap points with x and y unset."""
    observations, candidates, context = build_evidence([subset])
    category_ids = candidates.vertex_categories
    is_usable = (context.support_ratios >= MIN_SUPPORT_RATIO) & (category_ids <= CROSSING_ID)
    indices = np.flatnonzero(is_usable)[::POINT_SPACING_M]
    vertices = candidates.vertices.take(indices)
    points = np.zeros(len(indices), SUBMAP_POINT_DTYPE)
    for field in ("z", "dx", "dy"):
        points[field] = vertices[field]
    points["category"] = category_ids[indices]
    # Vertices that were detected at close range and with little lateral scatter weigh most.
    consistency = SINGLE_DETECTION_ERROR_M**2 / (SINGLE_DETECTION_ERROR_M**2 + vertices["lateral_std_m"] ** 2)
    points["weight"] = (
        CATEGORY_WEIGHTS[category_ids[indices]]
        * context.support_ratios[indices]
        * consistency
        * vertices["support"]
        / (vertices["support"] + 0.5)
    )
    return np.column_stack((vertices["x"], vertices["y"])) + observations.origin_m, points


def _sample_poisson_disk(positions_m: Floats, tie_breakers: np.ndarray, spacing_m: float) -> Ints:
    """Return the indices of a maximal subset of (N, 2) positions that are ``spacing_m`` apart, in order of x."""
    x_m, y_m = np.ascontiguousarray((positions_m - positions_m.min(axis=0)).round(4).T)
    order = np.lexsort((tie_breakers, y_m, x_m))
    keep_mask = np.ones(len(positions_m), bool)
    _suppress_neighbors(x_m, y_m, order, build_spatial_hash(x_m, y_m, spacing_m), keep_mask)
    return order[keep_mask[order]]


@compile_kernel
def _suppress_neighbors(x_m: Floats, y_m: Floats, order: Ints, grid: SpatialHash, keep_mask: Bools) -> None:
    """Let each remaining point, in ``order``, clear ``keep_mask`` for the other points within ``grid.cell_m``."""
    for i in order:
        if not keep_mask[i]:
            continue
        for neighbor_cell in range(9):
            bucket = get_neighbor_bucket(grid, x_m[i], y_m[i], neighbor_cell)
            for j in grid.point_indices[grid.bucket_offsets[bucket] : grid.bucket_offsets[bucket + 1]]:
                if j != i and (x_m[j] - x_m[i]) ** 2 + (y_m[j] - y_m[i]) ** 2 < grid.cell_m**2:
                    keep_mask[j] = False
