"""Per-frame data for the network: input images, label and depth images, and ground truth in the ego frame."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.camera.frustum import Frustum, build_frustum, compute_ground_depths_m
from laneweave.camera.image_transform import ImageTransform, get_image_transform
from laneweave.camera.images import read_annotation
from laneweave.camera.settings import CameraSettings
from laneweave.geometry.clipping import MapClipper
from laneweave.geometry.footprints import compute_footprints
from laneweave.model import MapElement, Window
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import CameraFrame, Shot
from laneweave.runtime.errors import InputError

IGNORE_LABEL = 255


class ImageBatch(NamedTuple):
    """The N camera images of B frames, concatenated in frame order."""

    images: Tensor
    """(N, H, W, 3) RGB values from 0 to 255."""
    labels: Tensor | None
    """(N, h, w) class ids if the model takes its semantics from label images, else ``None``."""
    camera_parameters: Tensor
    """(N, 16) from ``ImageTransform.camera_parameters``."""
    ground_depths_m: Tensor | None
    """(N, h, w, 2) from ``compute_ground_depths_m`` if the model has ``ground_rows``, else ``None``."""
    camera_counts: list[int]
    frustums: list[Frustum]
    """One for each frame."""


type EncoderInput = ImageBatch | Tensor
"""Images, or (B, 3X, 3Y, classes) surface maps."""


def read_images(frames: Sequence[CameraFrame], settings: CameraSettings) -> ImageBatch:
    """Read and resample every image of ``frames`` and build their frustums, using PyTorch's thread count."""
    rigs = [tuple(get_image_transform(shot, settings) for shot in frame.shots) for frame in frames]
    shots = [shot for frame in frames for shot in frame.shots]
    transforms = [transform for rig in rigs for transform in rig]
    distinct_rigs = set(rigs)
    images = np.empty((len(shots), settings.image_height_px, settings.image_width_px, 3), np.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        frustums = executor.map(build_frustum, distinct_rigs)
        list(executor.map(ImageTransform.read_input_image, transforms, shots, images))
        labels = list(executor.map(_read_input_labels, shots, transforms)) if settings.semantics == "labels" else None
    frustum_by_rig = dict(zip(distinct_rigs, frustums, strict=True))
    return ImageBatch(
        images=torch.from_numpy(images),
        labels=torch.from_numpy(np.stack(labels)) if labels else None,
        camera_parameters=_stack_as_float32([transform.camera_parameters for transform in transforms]),
        ground_depths_m=_stack_as_float32([*map(compute_ground_depths_m, transforms)])
        if settings.ground_rows
        else None,
        camera_counts=[len(rig) for rig in rigs],
        frustums=[frustum_by_rig[rig] for rig in rigs],
    )


def _stack_as_float32(arrays: list[Floats]) -> Tensor:
    return torch.from_numpy(np.array(arrays, np.float32))


def _read_input_labels(shot: Shot, transform: ImageTransform) -> Ints:
    if shot.labels is None:
        raise InputError(f"{shot.image} has no label image, which a model with semantics='labels' requires")
    return read_feature_labels(shot, transform)


def read_feature_labels(shot: Shot, transform: ImageTransform) -> Ints:
    """Return the (h, w) class id of each feature, or ``IGNORE_LABEL``.

    A model with a segmenter ignores all labels, because the segmenter's classes differ from the label images'.
    """
    if shot.labels is None or transform.settings.segmenter:
        return np.full(transform.valid_mask.shape, IGNORE_LABEL)
    labels = transform.sample_at_features(read_annotation(shot, shot.labels, IGNORE_LABEL), IGNORE_LABEL)
    class_count = transform.settings.classes
    invalid_labels = labels[((labels < 0) | (labels >= class_count)) & (labels != IGNORE_LABEL)]
    if invalid_labels.size:
        raise InputError(
            f"{shot.labels} contains class {invalid_labels[0]}, but the model has classes 0 to {class_count - 1} "
            f"({IGNORE_LABEL} means unlabeled)"
        )
    return labels


def clip_truth_to_window(clipper: MapClipper, window: Window, site_from_ego: Floats) -> list[MapElement]:
    """Return the ground-truth elements clipped to one frame's window, with (N, 3) points in the ego frame."""
    (footprint,) = compute_footprints(window, site_from_ego[None])
    return [
        replace(element, points=_transform_to_ego(element.points, site_from_ego))
        for element in clipper.clip_elements(footprint)
    ]


def _transform_to_ego(points_m: Floats, site_from_ego: Floats) -> Floats:
    """Transform (N, 2 or 3) site points to (N, 3). 2D points are assumed to lie in the ego's z = 0 plane."""
    offsets_m = points_m - site_from_ego[: points_m.shape[1], 3]
    if points_m.shape[1] == 3:
        return offsets_m @ site_from_ego[:3, :3]
    return np.pad(offsets_m @ np.linalg.inv(site_from_ego[:2, :2]).T, ((0, 0), (0, 1)))
