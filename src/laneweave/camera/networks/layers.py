"""Convolution, MLP and attention layers shared by the camera networks."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.networks.bev import sample_bilinear

Size2d = int | tuple[int, int]


class Conv(nn.Module):
    """A 2D convolution padded so that it divides sizes by its stride. The weight is stored as a matrix for Muon."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d = 3,
        stride: Size2d = 1,
        dilation: int = 1,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.kernel_size = (kernel_size, kernel_size) if isinstance(kernel_size, int) else kernel_size
        self.stride = (stride, stride) if isinstance(stride, int) else stride
        self.dilation = dilation
        self.padding = [(dilation * (k - 1) + 2 - s) // 2 for k, s in zip(self.kernel_size, self.stride, strict=True)]
        fan_in = in_channels * math.prod(self.kernel_size)
        self.weight = nn.Parameter(torch.randn(out_channels, fan_in) * gain / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight.view(len(self.weight), *self.kernel_size, -1).permute(0, 3, 1, 2)
        return functional.conv2d(features, weight, self.bias, self.stride, self.padding, self.dilation)


class ResidualBlock(nn.Module):
    """Two convolutions with a skip connection. It is initialized near the identity, so it needs no normalization."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = Conv(channels, channels, dilation=dilation, gain=1.4)
        self.second = Conv(channels, channels, gain=0.3)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu_())


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return convolution, group norm and ReLU. Unlike batch norm, this keeps the frames of a batch independent."""
    convolution = Conv(in_channels, out_channels, kernel_size, stride, dilation)
    return nn.Sequential(convolution, nn.GroupNorm(8, out_channels), nn.ReLU())


def build_mask_head(in_channels: int, hidden_channels: int, out_channels: int, prior: float = 0.05) -> nn.Sequential:
    """Return a segmentation head whose logits are initialized to the probability ``prior``."""
    output = Conv(hidden_channels, out_channels, 1, gain=0.1)
    nn.init.constant_(output.bias, math.log(prior / (1 - prior)))
    return nn.Sequential(Conv(in_channels, hidden_channels, gain=1.4), nn.ReLU(), output)


def build_mlp(*widths: int, output_gain: float = 1.0) -> nn.Sequential:
    """Return linear layers separated by ReLUs. The last starts with zero bias and weights scaled by ``output_gain``."""
    linears = [nn.Linear(in_features, out_features) for in_features, out_features in pairwise(widths)]
    linears[-1].weight.data *= output_gain
    linears[-1].bias.data.zero_()
    return nn.Sequential(*[layer for linear in linears for layer in (linear, nn.ReLU())][:-1])


def upsample_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize ``features`` to the spatial size of ``reference`` by nearest-neighbor interpolation."""
    return functional.interpolate(features, reference.shape[2:])


def encode_sinusoidal(positions: Tensor, frequency_count: int = 6) -> Tensor:
    """Encode (..., D) normalized positions as (..., 2 * D * frequency_count) sines and cosines."""
    frequencies = math.pi * 2.0 ** torch.arange(frequency_count, device=positions.device)
    angles = (positions[..., None] * frequencies).flatten(-2)
    return torch.cat((angles.sin(), angles.cos()), -1)


class Attention(nn.Module):
    """Multi-head scaled dot-product attention over (B, N, width) tokens."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """``mask`` broadcasts to (B, heads, queries, keys) and is true where attention is allowed."""
        projections = (self.query(queries), self.key(keys), self.value(values))
        query, key, value = (tokens.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for tokens in projections)
        # On a CPU, scaled_dot_product_attention is up to nine times slower for sequences this short.
        logits = query / math.sqrt(query.shape[-1]) @ key.mT
        weights = (logits if mask is None else logits.masked_fill(~mask, -torch.inf)).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class DeformableAttention(nn.Module):
    """Single-scale deformable attention into a BEV, in plain PyTorch.

    ``aim`` predicts an x and y offset in cells and a weight logit for every sample. At initialization each head points
    in a different direction, with its samples ``step_cells`` apart.
    """

    def __init__(
        self, query_width: int, value_width: int, out_width: int, head_count: int, sample_count: int, step_cells: float
    ) -> None:
        super().__init__()
        self.head_count = head_count
        # With one head, the value and output projections collapse into one linear map.
        self.value = Conv(value_width, value_width, 1) if head_count > 1 else nn.Identity()
        self.out = nn.Linear(value_width, out_width)
        self.aim = nn.Linear(query_width, head_count * sample_count * 3)
        angles_rad = torch.arange(head_count) * 2 * math.pi / head_count
        directions = torch.stack((angles_rad.cos(), angles_rad.sin(), 0 * angles_rad), -1)
        directions /= directions.abs().amax(-1, keepdim=True)
        self.aim.weight.data.zero_()
        self.aim.bias.data = (step_cells * directions[:, None] * torch.arange(1, sample_count + 1)[:, None]).flatten()

    def forward(self, queries: Tensor, reference_points: Tensor, values: Tensor) -> Tensor:
        """Attend from (B, Q, query_width) queries at (B, Q, 2) normalized points to (B, value_width, X, Y) values."""
        sampling = self.aim(queries).float().unflatten(-1, (self.head_count, -1, 3))
        positions = reference_points[..., None, None, :] + sampling[..., :2] / sampling.new_tensor(values.shape[2:])
        # On a CPU, softmax over a short last axis is several times slower than over the first.
        weights = sampling[..., 2].movedim(-1, 0).softmax(0).movedim(0, -1)
        return self.out(sum_deformable_samples(self.value(values), positions, weights))


def sum_deformable_samples(values: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Return (B, Q, C) weighted sums of bilinear samples.

    Args:
        values: (B, C, X, Y). Each head reads a separate group of C / heads channels.
        positions: (B, Q, heads, samples, 2), normalized.
        weights: (B, Q, heads, samples).
    """
    batch_size, query_count, head_count, _ = weights.shape
    head_values = values.unflatten(1, (head_count, -1)).flatten(0, 1)
    samples = sample_bilinear(head_values, positions.permute(0, 2, 3, 1, 4).flatten(0, 1))
    sums = (samples * weights.permute(0, 2, 3, 1).flatten(0, 1)[:, None]).sum(2)
    return sums.view(batch_size, -1, query_count).transpose(1, 2)
