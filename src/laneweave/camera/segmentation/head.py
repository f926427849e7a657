"""The trained head: a small U-Net on locally normalized pixels, which receives the backbone's features at stride 8.

The features pass through a narrow linear projection, which transfers from rendered to real images better than a deep
network. The U-Net's receptive field is small, so it can locate edges and paint, but must take their meaning from the
features.
"""

from typing import Annotated

import cv2
import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from laneweave.model.surface_classes import SurfaceClass

CLASS_COUNT = len(SurfaceClass)
COARSE_STRIDE_PX = 8
_PIXEL_CHANNEL_COUNT = 5
# Added before the logarithm, so that it does not amplify the noise of dark pixels.
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + 12)
_CONTRAST_WINDOW_PX = (31, 11)
_LUMINANCE_AND_CHROMA = np.array([[0.35, 0.5, 0.15], [2, 2, -4], [4, -4, 0]], np.float32)
_MIN_LOG_DEVIATION = 0.25


class HeadSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The architecture, which is stored in the checkpoint."""

    blocks: Annotated[tuple[Annotated[int, Meta(ge=1, le=40)], ...], Meta(min_length=1, max_length=4)] = (9, 12)
    """The backbone blocks whose outputs are concatenated, counted from 1. Later blocks do not run."""
    projection_width: Annotated[int, Meta(ge=1, le=256)] = 16
    widths: tuple[
        Annotated[int, Meta(ge=1, le=256)], Annotated[int, Meta(ge=1, le=256)], Annotated[int, Meta(ge=1, le=256)]
    ] = (16, 32, 48)
    """The channel counts at strides 2, 4 and 8."""


def normalize_pixels(image: np.ndarray) -> np.ndarray:
    """Convert an (H, W, 3) uint8 image on the grid to (H, W, 5) float32 that depends little on exposure and tint.

    The channels are luminance, two chroma differences, local contrast and the row's position.
    """
    height_px = len(image)
    channels = cv2.transform(cv2.LUT(image, _LOG_LEVELS), _LUMINANCE_AND_CHROMA)
    channels -= np.median(channels[height_px // 3 :: 4, ::4], (0, 1))
    luminance = channels[..., 0] / (2 * np.hypot(channels[::4, ::4, 0].std(), _MIN_LOG_DEVIATION))
    contrast = 3 * (luminance - cv2.blur(luminance, _CONTRAST_WINDOW_PX))
    row_positions = np.broadcast_to(np.linspace(-1, 1, height_px, dtype=np.float32)[:, None], luminance.shape)
    return np.dstack((luminance, channels[..., 1:], contrast, row_positions))


class _Convolution(nn.Module):
    """A convolution and a ReLU. The kernel is stored as a matrix, which the Muon optimizer requires."""

    def __init__(self, in_channels: int, out_channels: int, size: int = 3, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        fan_in = size * size * in_channels
        self.kernel = nn.Parameter(torch.randn(out_channels, fan_in) / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self._kernel_shape = (out_channels, size, size, in_channels)
        self._geometry = (stride, dilation * (size - stride) // 2, dilation)

    def forward(self, values: Tensor) -> Tensor:
        kernel = self.kernel.view(self._kernel_shape).permute(0, 3, 1, 2)
        return functional.conv2d(values, kernel, self.bias, *self._geometry).relu_()


class SegmentationHead(nn.Module):
    """Maps pixels and backbone features to class logits at the resolution of the pixels."""

    def __init__(self, settings: HeadSettings, backbone_width: int) -> None:
        super().__init__()
        self.settings = settings
        fine, middle, coarse = settings.widths
        self.projection = nn.Conv2d(backbone_width * len(settings.blocks), settings.projection_width, 1)
        self.coarse_classifier = nn.Conv2d(settings.projection_width, CLASS_COUNT, 1)
        self.feature_input = nn.Conv2d(settings.projection_width, coarse, 1)
        self.encode_fine = _Convolution(_PIXEL_CHANNEL_COUNT, fine, 4, 2)
        self.encode_middle = nn.Sequential(_Convolution(fine, middle, 4, 2), _Convolution(middle, middle))
        self.encode_coarse = _Convolution(middle, coarse, 2, 2)
        self.context = nn.ModuleList(_Convolution(coarse, coarse, dilation=dilation) for dilation in (1, 2))
        self.upsample_coarse = nn.Conv2d(coarse, middle, 1)
        self.decode_middle = _Convolution(middle, middle)
        self.upsample_middle = nn.Conv2d(middle, fine, 1)
        self.decode_fine = nn.ModuleList(_Convolution(fine, fine) for _ in range(2))
        self.classifier = nn.Conv2d(fine, 4 * CLASS_COUNT, 1)

    @torch.no_grad()
    def absorb_feature_mean(self, mean: Tensor) -> None:
        """Make a head that was trained on features minus the (channels, 1, 1) ``mean`` accept uncentered features."""
        assert self.projection.bias is not None
        self.projection.bias.copy_(self.projection(-mean.to(self.projection.weight.device)).flatten())

    def project_features(self, features: Tensor, shape_px: tuple[int, int]) -> Tensor:
        """Project (B, channels, rows, columns) features, and resize them to stride 8 of an image of ``shape_px``."""
        size = [side_px // COARSE_STRIDE_PX for side_px in shape_px]
        return functional.interpolate(self.projection(features), size, mode="bilinear")

    def forward(self, pixels: Tensor, projected: Tensor) -> Tensor:
        """Return (B, 6, H, W) logits for (B, H, W, 5) ``normalize_pixels`` and the output of ``project_features``."""
        fine = self.encode_fine(pixels.permute(0, 3, 1, 2))
        middle = self.encode_middle(fine)
        coarse = self.encode_coarse(middle) + self.feature_input(projected)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        middle = middle + _double_resolution(self.upsample_coarse(coarse))
        middle = middle + self.decode_middle(middle)
        fine = fine + _double_resolution(self.upsample_middle(middle))
        for layer in self.decode_fine:
            fine = fine + layer(fine)
        return functional.pixel_shuffle(self.classifier(fine).contiguous(), 2)


def _double_resolution(values: Tensor) -> Tensor:
    return functional.interpolate(values, scale_factor=2, mode="bilinear")
