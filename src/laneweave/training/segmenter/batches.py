"""Augmented crops of cached examples, and their loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.segmentation.grid import GRID_SHAPE
from laneweave.camera.segmentation.head import CLASS_COUNT, COARSE_STRIDE_PX, SegmentationHead, normalize_pixels
from laneweave.training.segmenter.examples import LABEL_SETS

CROP_SHAPE = (96, 128)
# The candidate with the most distinct labels is used, since a crop of only road or only wall contributes little.
CROP_CANDIDATE_COUNT = 2
# By label set. Paint and kerbs cover few pixels, and the map depends on them most.
LABEL_WEIGHTS = (1.0, 2.5, 2.5, 1.3, 1.2, 1.2, 2.5, 1.2)
COARSE_LOSS_WEIGHT = 0.5
MAX_FEATURE_NOISE_RANGE = 4.0
FEATURE_OFFSET_STD = 0.3


class Crop(NamedTuple):
    """One training input. ``features`` span the whole image, because they are cropped after their projection."""

    pixels: np.ndarray
    coverage: np.ndarray
    features: np.ndarray
    window: tuple[slice, ...]
    """The rows and columns of the crop in the image."""


class CropSampler:
    """Samples crops from example files. Their features are centered on ``mean_feature``, which is (channels, 1, 1)."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        features = (torch.tensor(np.load(path, mmap_mode="r")["features"]).float() for path in paths)
        self.mean_feature = np.mean([values.mean((1, 2), keepdim=True).numpy() for values in features], 0)

    def sample_crop(self, rng: np.random.Generator) -> Crop:
        example = np.load(self._paths[int(rng.integers(len(self._paths)))], mmap_mode="r")
        columns = slice(None, None, rng.choice((-1, 1)))
        features = torch.from_numpy(example["features"][..., columns].copy()).float().numpy()
        features -= self.mean_feature
        features += FEATURE_OFFSET_STD * rng.standard_normal((len(features), 1, 1), np.float32)
        features += rng.uniform(0, MAX_FEATURE_NOISE_RANGE) * (rng.random(features.shape, np.float32) - 0.5)
        coverage = example["coverage"][..., columns]
        windows = [_sample_window(rng) for _ in range(CROP_CANDIDATE_COUNT)]
        window = max(windows, key=lambda window: np.count_nonzero(coverage[:, *window].any((1, 2))))
        pixels = normalize_pixels(augment_image(np.ascontiguousarray(example["image"][:, columns]), rng))
        return Crop(pixels[window], coverage[:, *window], features, window)


def _sample_window(rng: np.random.Generator) -> tuple[slice, ...]:
    return tuple(_sample_crop_range(rng, *sizes_px) for sizes_px in zip(GRID_SHAPE, CROP_SHAPE, strict=True))


def _sample_crop_range(rng: np.random.Generator, size_px: int, crop_px: int) -> slice:
    """Oversample the two extreme positions, since no other crop contains the image's border."""
    last_cell = (size_px - crop_px) // COARSE_STRIDE_PX
    margin = last_cell // 8
    start_px = COARSE_STRIDE_PX * int(np.clip(rng.integers(-margin, last_cell + margin + 1), 0, last_cell))
    return slice(start_px, start_px + crop_px)


def augment_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize the sharpness, saturation, tone curve, tint and noise of an (H, W, 3) uint8 image."""
    blur_weight = rng.uniform(-0.8, 0.8)
    image = cv2.addWeighted(image, 1 - blur_weight, cv2.GaussianBlur(image, (3, 3), 0), blur_weight, 0)
    saturation = rng.uniform(0.55, 1.25)
    image = cv2.transform(image, saturation * np.eye(3) + (1 - saturation) / 3)
    gains = rng.uniform(0.55, 1.15) * np.exp(rng.normal(0, 0.05, 3))
    levels = np.linspace(0, 1, 256)[:, None, None] ** np.exp(rng.normal(0, 0.25)) * gains + rng.uniform(0, 0.06)
    image = cv2.LUT(image, (255 * levels.clip(0, 1) + 0.5).astype(np.uint8))
    noise = rng.integers(0, 1 + int(6 * rng.random() ** 2), (*image.shape[:2], 1), np.uint8)
    return cv2.add(image, noise.repeat(3, 2))


def compute_batch_loss(head: SegmentationHead, crops: Sequence[Crop]) -> Tensor:
    """Return the loss of the pixels, plus that of a linear classifier on the projected features alone."""
    device = head.projection.weight.device
    pixels, coverage, features = (
        torch.from_numpy(np.stack([getattr(crop, name) for crop in crops])).to(device)
        for name in ("pixels", "coverage", "features")
    )
    projected = torch.stack(
        [
            values[:, *(slice(side.start // COARSE_STRIDE_PX, side.stop // COARSE_STRIDE_PX) for side in crop.window)]
            for values, crop in zip(head.project_features(features, GRID_SHAPE), crops, strict=True)
        ]
    )
    targets = coverage * (torch.tensor(LABEL_WEIGHTS, device=device)[:, None, None] / 255)
    coarse_targets = functional.avg_pool2d(targets, COARSE_STRIDE_PX)
    coarse_loss = compute_partial_label_loss(head.coarse_classifier(projected), coarse_targets)
    return compute_partial_label_loss(head(pixels, projected), targets) + COARSE_LOSS_WEIGHT * coarse_loss


def compute_partial_label_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of (B, 6, H, W) logits, given (B, 8, H, W) weights of the ``LABEL_SETS``.

    A set's probability is the sum over its classes, so a label does not penalize the choice among them.
    """
    membership = logits.new_tensor([[index in classes for index in range(CLASS_COUNT)] for classes in LABEL_SETS])
    set_probabilities = membership @ logits.softmax(1).flatten(2)
    return -(targets.flatten(2) * (set_probabilities + 1e-12).log()).sum() / targets[:, 0].numel()
