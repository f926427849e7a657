"""Segmentation of a shot into ``SurfaceClass`` probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.images import read_rgb_image, read_unoccluded_mask
from laneweave.camera.segmentation.backbone import PATCH_PX, Backbone
from laneweave.camera.segmentation.grid import GRID_SHAPE, SegmentationGrid
from laneweave.camera.segmentation.head import SegmentationHead, normalize_pixels
from laneweave.model.arrays import Floats
from laneweave.model.cameras import Shot
from laneweave.model.surface_classes import SurfaceClass

TOKEN_SHAPE = (8, 20)
SMALL_IMAGE_TOKEN_SHAPE = (5, 12)
MAX_SMALL_IMAGE_PIXELS = 480 * 270


class Segmentation(NamedTuple):
    """Class probabilities on a pinhole grid that spans the image from slightly above the horizon down."""

    probabilities: np.ndarray
    """(6, 320, 400) float32, indexed by ``SurfaceClass``. They sum to 1 at each pixel."""
    intrinsics: Floats
    """(3, 3), from the shot's camera frame to this grid. The centre of the top left pixel is at 0, 0."""


@dataclass(frozen=True, eq=False)
class SurfaceSegmenter:
    """A frozen backbone and a trained head. ``load_segmenter`` builds one."""

    backbone: Backbone
    head: SegmentationHead

    def segment_shot(self, shot: Shot) -> Segmentation:
        """Segment the undistorted image. Pixels outside the lens or under the shot's masks are ``OCCLUDER``."""
        grid = SegmentationGrid.from_calibration((shot.width_px, shot.height_px), shot.intrinsics, shot.ego_from_camera)
        image = grid.resample_image(read_rgb_image(shot))
        is_small = shot.width_px * shot.height_px <= MAX_SMALL_IMAGE_PIXELS
        token_shape = SMALL_IMAGE_TOKEN_SHAPE if is_small else TOKEN_SHAPE
        features = compute_grid_features(self.backbone, self.head.settings.blocks, image, token_shape)
        probabilities = self.classify_pixels(image, features)
        if shot.mask or shot.occluders or shot.distortion:
            visible_fractions = grid.resample_image(read_unoccluded_mask(shot)[..., None] * np.uint8(255))[..., 0] / 255
            probabilities *= visible_fractions
            probabilities[SurfaceClass.OCCLUDER] += 1 - visible_fractions
        return Segmentation(grid.resample_to_output(probabilities), grid.output_intrinsics)

    @torch.no_grad()
    def classify_pixels(self, image: np.ndarray, features: Tensor) -> np.ndarray:
        """Return (6, 160, 400) probabilities for an image on the grid and its ``compute_grid_features``."""
        projected = self.head.project_features(features[None], GRID_SHAPE)
        pixels = torch.from_numpy(normalize_pixels(image)).to(features.device)
        return self.head(pixels[None], projected)[0].softmax(0).cpu().numpy()


def compute_grid_features(
    backbone: Backbone, blocks: Sequence[int], image: np.ndarray, token_shape: tuple[int, int]
) -> Tensor:
    """Return the outputs of ``blocks`` for an image on the grid, concatenated and resized to (channels, 8, 20)."""
    size_px = (token_shape[1] * PATCH_PX, token_shape[0] * PATCH_PX)
    features = backbone.compute_features(cv2.resize(image, size_px, interpolation=cv2.INTER_AREA))
    selected = torch.cat([features[block - 1] for block in blocks])
    return functional.interpolate(selected[None], TOKEN_SHAPE, mode="bilinear")[0]
