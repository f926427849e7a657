"""Training targets: each frame's ground-truth polylines, and each image's depth, line mask and class labels."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from laneweave.camera.dataset import clip_truth_to_window, read_feature_labels
from laneweave.camera.decoders.marks import encode_marks
from laneweave.camera.decoders.polylines import PolylineTargets
from laneweave.camera.frame_index import FrameIndex
from laneweave.camera.image_transform import ImageTransform, get_image_transform
from laneweave.camera.images import read_annotation
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings
from laneweave.geometry.clipping import MapClipper
from laneweave.geometry.polyline import pad_to_3d, resample_by_count, resample_by_spacing
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import Shot
from laneweave.training.camera.protocol_truth import ProtocolTruth

MAX_CACHED_CELLS = 80_000_000
"""Limit on cached frames times BEV cells, summed over a loader's workers."""
LINE_SAMPLE_SPACING_M = 0.15
MASK_STD_CELLS = 0.7
IGNORE_DEPTH_BIN = -1


class FrameTruth(NamedTuple):
    """One frame's ground-truth polylines, each (N, 3) in the ego frame."""

    category_ids: Ints
    polylines_m: list[Floats]
    marks: Sequence[list[float]] = ()


class ImageTargets(NamedTuple):
    """(N, h, w) targets for the N images of a batch."""

    depth_bins: Tensor
    line_masks: Tensor
    class_ids: Tensor


class TargetBuilder:
    """Builds targets on the CPU on demand, and caches a frame's clipped ground truth and polyline targets."""

    def __init__(
        self, frame_index: FrameIndex, settings: CameraSettings, protocol: ProtocolTruth | None = None
    ) -> None:
        self._frame_index = frame_index
        self._protocol = protocol
        self._settings = settings
        self._get_clipper = cache(MapClipper)
        self._truths: dict[int, FrameTruth] = {}
        self._targets: dict[int, PolylineTargets] = {}

    def get_frame_truth(self, frame_id: int) -> FrameTruth:
        """Return the ground truth in the frame's window."""
        return self._get_cached(self._truths, frame_id, self._clip_frame_truth)

    def get_polyline_targets(self, frame_ids: Ints, mirror_axes: Sequence[int] = ()) -> list[PolylineTargets]:
        """Return each frame's targets, mirrored along ``mirror_axes`` (0 for x, 1 for y)."""
        targets = []
        for frame_id in frame_ids.tolist():
            target = self._get_cached(self._targets, frame_id, self._build_frame_targets)
            points = target.points.clone()
            points[..., list(mirror_axes)] = 1 - points[..., list(mirror_axes)]
            targets.append(target._replace(points=points, masks=target.masks.flip([1 + axis for axis in mirror_axes])))
        return targets

    def _get_cached[T](self, values: dict[int, T], frame_id: int, build_value: Callable[[int], T]) -> T:
        """A full cache evicts nothing, since frames are visited in random order."""
        if frame_id in values:
            return values[frame_id]
        value = build_value(frame_id)
        worker = get_worker_info()
        if (
            len(values) * math.prod(self._settings.grid_shape) * (worker.num_workers if worker else 1)
            < MAX_CACHED_CELLS
        ):
            values[frame_id] = value
        return value

    def build_image_targets(self, frame_ids: Ints) -> ImageTargets:
        """Return the targets of all images of ``frame_ids``."""
        rows = []
        for frame_id in frame_ids.tolist():
            frame = self._frame_index.frames[frame_id]
            polylines_m = self.get_frame_truth(frame_id).polylines_m
            samples_m = [resample_by_spacing(polyline_m, LINE_SAMPLE_SPACING_M) for polyline_m in polylines_m]
            line_points_m = np.concatenate([np.empty((0, 3)), *samples_m])
            needs_lidar = not all(shot.depth for shot in frame.shots)
            lidar_points_m = frame.lidar() if frame.lidar and needs_lidar else np.empty((0, 3))
            for shot in frame.shots:
                transform = get_image_transform(shot, self._settings)
                line_features, _ = transform.project_points(line_points_m)
                line_mask = np.zeros(transform.valid_mask.shape, np.float32)
                line_mask[line_features] = 1
                depth_bins = self._compute_depth_bins(shot, transform, lidar_points_m)
                rows.append((depth_bins, line_mask, read_feature_labels(shot, transform)))
        return ImageTargets(*(torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True)))

    def _compute_depth_bins(self, shot: Shot, transform: ImageTransform, lidar_points_m: Floats) -> Ints:
        """Return (h, w) bins from the depth image if there is one, else from each feature's nearest lidar return."""
        if shot.depth:
            depths_cm = transform.sample_at_features(read_annotation(shot, shot.depth, 0), 0)
            depths_m = depths_cm / 100
        else:
            depths_m = np.full(transform.valid_mask.shape, np.inf)
            np.minimum.at(depths_m, *transform.project_points(lidar_points_m))
        bins = np.rint((depths_m - self._settings.nearest_m) / self._settings.depth_step_m)
        is_valid = (depths_m > 0) & (bins >= 0) & (bins < self._settings.depth_bins)
        return np.where(is_valid, bins, IGNORE_DEPTH_BIN).astype(int)

    def _clip_frame_truth(self, frame_id: int) -> FrameTruth:
        log = self._frame_index.log_by_frame[frame_id]
        assert log.truth is not None
        site_from_ego = self._frame_index.site_from_ego[frame_id]
        if self._protocol:
            elements = self._protocol.cut_frame_truth(log, self._settings.window, site_from_ego)
        else:
            elements = clip_truth_to_window(self._get_clipper(log.truth()), self._settings.window, site_from_ego)
        elements = [element for element in elements if element.category in OUTPUT_CATEGORIES]
        category_ids = np.array([OUTPUT_CATEGORIES.index(element.category) for element in elements], np.int64)
        marks = [encode_marks(element.attributes) for element in elements]
        return FrameTruth(category_ids, [pad_to_3d(element.points) for element in elements], marks)

    def _build_frame_targets(self, frame_id: int) -> PolylineTargets:
        settings = self._settings
        category_ids, polylines_m, marks = self.get_frame_truth(frame_id)
        resampled_m = [resample_by_count(polyline_m, settings.points) for polyline_m in polylines_m]
        points_m = np.reshape(resampled_m, (-1, settings.points, 3))
        points = (points_m[..., : settings.dimensions] / settings.extent_m + 0.5).clip(0, 1).astype(np.float32)
        masks = np.array([_rasterize_polyline(polyline_m, settings) for polyline_m in polylines_m], np.uint8)
        masks = masks.reshape(-1, *settings.grid_shape)
        labels = np.array(marks, np.float32).reshape(-1, 2)
        return PolylineTargets(*map(torch.from_numpy, (category_ids, points, masks, labels)))


def _rasterize_polyline(polyline_m: Floats, settings: CameraSettings) -> Floats:
    """Return a flattened (X * Y,) mask from 0 to 255, whose Gaussian falloff encodes the line's sub-cell position."""
    row_count, column_count = settings.grid_shape
    samples_m = resample_by_spacing(polyline_m, settings.cell_m / 2)[:, None, :2]
    samples_cells = (samples_m / settings.extent_m[:2] + 0.5) * settings.grid_shape
    neighborhood = np.indices((3, 3)).reshape(2, -1).T - 1
    cells = (samples_cells.astype(np.int64) + neighborhood).clip(0, (row_count - 1, column_count - 1))
    values = 255 * np.exp(-0.5 * ((cells + 0.5 - samples_cells) ** 2).sum(-1) / MASK_STD_CELLS**2)
    mask = np.zeros(row_count * column_count)
    np.maximum.at(mask, (cells[..., 0] * column_count + cells[..., 1]).ravel(), values.ravel())
    return mask.round()
