"""The BEV encoder of a model that reads surface classes on the ground plane, in place of images."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.networks.bev import Bev, compute_cell_centers
from laneweave.camera.networks.layers import Conv, ResidualBlock, encode_sinusoidal, upsample_like
from laneweave.camera.settings import SURFACE_OVERSAMPLING, CameraSettings
from laneweave.model.surface_classes import SurfaceClass

_THIN_CLASSES = (SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT, SurfaceClass.KERB)
_THIN_CLASS_GAIN = 4.0
"""Brings the variance of classes that cover few cells near that of the others."""


class SurfaceEncoder(nn.Module):
    """A U-Net whose receptive field spans several dashes of a lane line, or a row of parked vehicles."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.bev_width
        middle_width = width * 3 // 2
        self.stem = Conv(len(SurfaceClass), width, SURFACE_OVERSAMPLING + 2, SURFACE_OVERSAMPLING, gain=2.0)
        # Blur grows with range and runs along the line of sight, so the layers need each cell's position.
        self.position = nn.Linear(12, width, bias=False)
        self.position.weight.data *= 0.3
        self.fine = Conv(width, width, gain=1.4)
        self.middle = nn.Sequential(Conv(width, middle_width, 3, 2), ResidualBlock(middle_width))
        self.coarse = nn.Sequential(
            Conv(middle_width, 2 * width, 3, 2),
            ResidualBlock(2 * width),
            ResidualBlock(2 * width, 2),
            Conv(2 * width, middle_width, 1),
        )
        self.up = nn.Sequential(Conv(middle_width, middle_width, gain=1.4), nn.ReLU(), Conv(middle_width, width, 1))
        self.out = Conv(width, width, gain=0.7)

    def forward(self, surfaces: Tensor) -> Bev:
        """Encode (B, 3X, 3Y, classes) uint8 surface maps, as ``lift_surfaces`` returns them."""
        gains = torch.ones(len(SurfaceClass), device=surfaces.device)
        gains[list(_THIN_CLASSES)] = _THIN_CLASS_GAIN
        probabilities = (surfaces * (gains / 255)).movedim(3, 1)
        positions = encode_sinusoidal(compute_cell_centers(self.settings.grid_shape, surfaces.device), 3)
        fine = self.fine((self.stem(probabilities) + self.position(positions).movedim(2, 0)).relu_())
        middle = self.middle(fine.relu())
        middle = self.up((middle + upsample_like(self.coarse(middle), middle)).relu_())
        features = self.out((fine + upsample_like(middle, fine)).relu_())
        semantics = functional.avg_pool2d(probabilities, SURFACE_OVERSAMPLING).to(features.dtype)
        return Bev(features, functional.pad(semantics, (0, 0, 0, 0, 0, self.settings.semantic_width - len(gains))))
