"""The fixed-size grid on which every image is segmented, whatever its size and its camera.

The grid spans the upright image from slightly above the horizon down. Its columns are uniform. Its rows are densest
on the distant ground, where one row covers the most metres.
"""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from laneweave.model.arrays import Floats

GRID_SHAPE = (160, 400)
OUTPUT_ROW_COUNT = 320
_TOP_MARGIN_RAD = 0.06
# The row density peaks at this angle below the horizon, and halves at _DENSITY_HALF_WIDTH_RAD to either side.
_DENSEST_DEPRESSION_RAD = 0.06
_DENSITY_HALF_WIDTH_RAD = 0.17
_MIN_CROP_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class SegmentationGrid:
    """The mapping between one camera's images and the grid."""

    quarter_turns: int
    """The counterclockwise rotation that makes the image upright."""
    row_edges_px: Floats
    """(161,) in the upright image, whose top edge is at 0."""
    output_intrinsics: Floats
    """(3, 3), from the camera frame to the pixels of ``resample_to_output``. It includes the rotation."""

    @classmethod
    def from_calibration(cls, size_px: tuple[int, int], intrinsics: Floats, ego_from_camera: Floats) -> Self:
        """Build the grid of a pinhole camera whose images have the width and height ``size_px``."""
        width_px, height_px = size_px
        down = -ego_from_camera[2, :3]
        quarter_turns = round(math.atan2(-down[0], down[1]) / (math.pi / 2)) % 4
        for _ in range(quarter_turns):
            intrinsics = np.array([[0, 1, 0], [-1, 0, width_px - 1], [0, 0, 1]]) @ intrinsics
            width_px, height_px = height_px, width_px
        edges_px = np.arange(height_px + 1.0)
        pixels_px = np.broadcast_arrays(np.array([[0], [width_px / 2], [width_px]]) - 0.5, edges_px - 0.5, 1.0)
        rays = np.stack(pixels_px, -1) @ np.linalg.inv(intrinsics).T
        # The central column's depression angles, shifted to the side where roll raises the horizon most.
        lengths = np.linalg.norm(rays[1], axis=-1)
        depressions_rad = np.arcsin(np.clip(rays @ down / lengths, -1, 1))
        top_px = min(np.sum(depressions_rad.max(0) < -_TOP_MARGIN_RAD), int((1 - _MIN_CROP_FRACTION) * height_px))
        densities = 1 / (_DENSITY_HALF_WIDTH_RAD + np.abs(depressions_rad[1, top_px:] - _DENSEST_DEPRESSION_RAD))
        positions = np.cumsum(densities)
        edge_positions = np.linspace(positions[0], positions[-1], GRID_SHAPE[0] + 1)
        row_edges_px = np.interp(edge_positions, positions, edges_px[top_px:])
        scale_x = GRID_SHAPE[1] / width_px
        scale_y = OUTPUT_ROW_COUNT / (height_px - top_px)
        output_from_upright = [[scale_x, 0, scale_x / 2 - 0.5], [0, scale_y, scale_y * (0.5 - top_px) - 0.5], [0, 0, 1]]
        return cls(quarter_turns, row_edges_px, np.array(output_from_upright) @ intrinsics)

    def resample_image(self, image: np.ndarray) -> np.ndarray:
        """Resample a (height, width, channels) uint8 image to (160, 400, channels), with antialiasing."""
        top_px = int(self.row_edges_px[0])
        crop = np.rot90(image, self.quarter_turns)[top_px:]
        interpolation = cv2.INTER_AREA if crop.shape[1] > GRID_SHAPE[1] else cv2.INTER_LINEAR
        narrowed = cv2.resize(np.ascontiguousarray(crop), (GRID_SHAPE[1], len(crop)), interpolation=interpolation)
        radii_px = np.maximum(np.diff(self.row_edges_px), 1)[:, None]
        distances_px = np.abs(self._row_centers_px[:, None] - (top_px + 0.5 + np.arange(len(crop))))
        weights = np.maximum(radii_px - distances_px, 0).astype(np.float32)
        weights /= weights.sum(1, keepdims=True)
        resampled = weights @ narrowed.reshape(len(crop), -1).astype(np.float32)
        return (resampled + 0.5).astype(np.uint8).reshape(*GRID_SHAPE, -1)

    def resample_to_output(self, values: np.ndarray) -> np.ndarray:
        """Resample (channels, 160, 400) float32 values to the (channels, 320, 400) pinhole output grid."""
        centers_px = np.linspace(self.row_edges_px[0], self.row_edges_px[-1], 2 * OUTPUT_ROW_COUNT + 1)[1::2]
        rows = np.interp(centers_px, self._row_centers_px, np.arange(GRID_SHAPE[0]))
        upper_rows = np.minimum(rows.astype(int), GRID_SHAPE[0] - 2)
        fractions = (rows - upper_rows).astype(np.float32)[:, None]
        return values.take(upper_rows, 1) * (1 - fractions) + values.take(upper_rows + 1, 1) * fractions

    @property
    def _row_centers_px(self) -> Floats:
        return (self.row_edges_px[1:] + self.row_edges_px[:-1]) / 2
