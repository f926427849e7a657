"""Bird's-eye-view (BEV) feature maps: bilinear sampling and warping between vehicles.

A BEV is (B, C, X, Y), with X along the ego's x axis (forward) and Y along its y axis (left). Normalized positions run
from 0 to 1 across the window.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.settings import CameraSettings


class Bev(NamedTuple):
    """The encoder's output for B frames."""

    features: Tensor
    """(B, bev_width, X, Y)."""
    semantics: Tensor
    """(B, semantic_width, X, Y)."""


def compute_cell_centers(grid_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the (X, Y, 2) normalized centers of a grid's cells."""
    axes = [(torch.arange(count, device=device) + 0.5) / count for count in grid_shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)


def sample_bilinear(maps: Tensor, positions: Tensor) -> Tensor:
    """Sample (B, C, X, Y) maps at (B, M, N, 2) normalized positions, with zero padding. Returns (B, C, M, N)."""
    return functional.grid_sample(maps.float(), 2 * positions.flip(-1) - 1, align_corners=False)


def warp_to_ego(maps: Tensor, ego_from_helper: Tensor, settings: CameraSettings) -> tuple[Tensor, Tensor]:
    """Resample helpers' (B, C, X, Y) maps into the ego frame, given their (B, 3) relative x, y and yaw.

    Returns:
        The warped maps, and the (B, 1, X, Y) mask of the ego's cells that lie inside the helper's window.
    """
    extent_m = ego_from_helper.new_tensor(settings.extent_m[:2])
    x_m, y_m, yaw_rad = ego_from_helper.T[..., None, None]
    centers_m = (compute_cell_centers(maps.shape[2:], maps.device) - 0.5) * extent_m
    dx_m = centers_m[..., 0] - x_m
    dy_m = centers_m[..., 1] - y_m
    cos = yaw_rad.cos()
    sin = yaw_rad.sin()
    positions = torch.stack((cos * dx_m + sin * dy_m, cos * dy_m - sin * dx_m), -1) / extent_m + 0.5
    overlap_mask = ((positions >= 0) & (positions <= 1)).all(-1)[:, None]
    return sample_bilinear(maps, positions) * overlap_mask, overlap_mask
