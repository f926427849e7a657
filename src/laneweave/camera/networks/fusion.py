"""BEV fusion by Cross-Vehicle Attention (CVA) and the Semantic-aware Noise Filter (SNF): equations 5 to 10."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from laneweave.camera.networks.bev import Bev, compute_cell_centers, warp_to_ego
from laneweave.camera.networks.layers import Conv, DeformableAttention
from laneweave.camera.settings import CameraSettings

INITIAL_STEP_CELLS = 0.1


class CrossVehicleAttention(nn.Module):
    """One CVA layer (equations 6 and 7). At initialization it adds 0.1 times the value's same cell to the query."""

    def __init__(self, width: int, head_count: int, sample_count: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(2 * width, width, width, head_count, sample_count, INITIAL_STEP_CELLS)
        if isinstance(self.attention.value, Conv):
            self.attention.value.weight.data = torch.eye(width)
        self.attention.out.weight.data = 0.1 * torch.eye(width)
        self.attention.out.bias.data.zero_()

    def forward(self, query: Tensor, value: Tensor) -> Tensor:
        """Update the (B, width, X, Y) ``query`` from a ``value`` of the same shape and coordinate frame."""
        tokens = torch.cat((query, value), 1).flatten(2).mT
        reference_points = compute_cell_centers(query.shape[2:], query.device).flatten(0, 1)
        return query + self.attention(tokens, reference_points, value).unflatten(1, query.shape[2:]).permute(0, 3, 1, 2)


class FusionInput(NamedTuple):
    """One vehicle's contribution in the ego frame. It is independent of other helpers, so any subset can be fused."""

    features: Tensor
    """(B, bev_width, X, Y)."""
    logits: Tensor
    """(B, 1, X, Y) logits of this vehicle's weight in each cell."""


class Fusion(nn.Module):
    """Computes the ``FusionInput`` of the ego and of each helper, which ``fuse_features`` combines."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.bev_width
        if settings.fusion == "naive":
            self.mix = nn.Sequential(Conv(2 * width, 2 * width, 1), nn.ReLU(), Conv(2 * width, width, 1, gain=0.1))
        layer_count = 2 if settings.fusion.startswith("cva") else 0
        self.attention = nn.ModuleList(
            CrossVehicleAttention(width, settings.fusion_heads, settings.fusion_samples) for _ in range(layer_count)
        )
        if settings.fusion == "cva+snf":
            self.noise_scorer = nn.Sequential(
                Conv(width + settings.semantic_width, settings.filter_width, gain=1.4),
                nn.ReLU(),
                Conv(settings.filter_width, settings.filter_width, dilation=2, gain=1.4),
                nn.ReLU(),
                Conv(settings.filter_width, 1, 1, gain=0.1),
            )

    def build_ego_input(self, ego: Bev) -> FusionInput:
        """Attend from the ego's BEV to itself (equation 8)."""
        return self._build_input(ego.features, ego)

    def build_helper_input(self, ego: Bev, helper: Bev, ego_from_helper: Tensor) -> FusionInput:
        """Attend to a helper at (B, 3) relative x, y and yaw (equation 5). Its weight is zero outside its window."""
        warped, overlap_mask = warp_to_ego(torch.cat(helper, 1), ego_from_helper, self.settings)
        warped = warped.to(helper.features.dtype, memory_format=torch.channels_last)
        warped_helper = Bev(*warped.split([helper.features.shape[1], helper.semantics.shape[1]], 1))
        features, logits = self._build_input(ego.features, warped_helper)
        return FusionInput(features, logits.masked_fill(~overlap_mask, -torch.inf))

    def _build_input(self, query: Tensor, source: Bev) -> FusionInput:
        if self.settings.fusion == "naive":
            query = query + self.mix(torch.cat((query, source.features), 1))
        for layer in self.attention:
            query = layer(query, source.features)
        if self.settings.fusion == "cva+snf":
            return FusionInput(query, self.noise_scorer(torch.cat((query, source.semantics), 1)))
        return FusionInput(query, torch.zeros_like(query[:, :1]))


def fuse_features(inputs: Sequence[FusionInput]) -> Tensor:
    """Average features with per-cell softmax weights (equations 9 and 10). The first input is the ego's."""
    ego, *helpers = inputs
    if not helpers:
        return ego.features
    weights = torch.stack([vehicle.logits for vehicle in inputs]).float().softmax(0).to(ego.features.dtype)
    total = weights[0] * ego.features
    for weight, helper in zip(weights[1:], helpers, strict=True):
        total = torch.addcmul(total, weight, helper.features)
    return total
