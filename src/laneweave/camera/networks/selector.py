"""Optimal Vehicle Selection (section 3.3): uncertainty maps, and the network that scores helper candidates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from laneweave.camera.networks.backbones import build_resnet
from laneweave.camera.networks.bev import compute_cell_centers, warp_to_ego
from laneweave.camera.networks.fusion import CrossVehicleAttention
from laneweave.camera.networks.layers import Attention, Conv, build_mlp, encode_sinusoidal
from laneweave.camera.settings import CameraSettings

UNCERTAINTY_RADIUS_M = 1.5
RESNET_18_CONFIG = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}


def compute_uncertainty_maps(logits: Tensor, points: Tensor, settings: CameraSettings) -> Tensor:
    """Rasterize predictions with (B, N, categories) logits and (B, N, P, D) normalized points (equation 1).

    Returns:
        (B, 2, X / 2, Y / 2): the mean binary entropy and the mean score of the points within ``UNCERTAINTY_RADIUS_M``
        of each cell. The score distinguishes a confident line from no line, which both have zero entropy.
    """
    scores = logits.amax(-1).sigmoid()
    entropies = (torch.special.entr(scores) + torch.special.entr(1 - scores)) / math.log(2)
    line_values = torch.stack((entropies, scores, torch.ones_like(scores)), 1)
    grid_shape = tuple(count // 2 for count in settings.grid_shape)
    extent_m = scores.new_tensor(settings.extent_m[:2])
    centers_m = compute_cell_centers(grid_shape, scores.device).flatten(0, 1) * extent_m
    with torch.autocast(scores.device.type, enabled=False):
        is_near = torch.cdist(points[..., :2].flatten(1, 2) * extent_m, centers_m) <= UNCERTAINTY_RADIUS_M
        sums = line_values.repeat_interleave(points.shape[2], 2) @ is_near.float()
    point_counts = sums[:, 2:]
    return (sums[:, :2] / point_counts.clamp(min=1)).unflatten(2, grid_shape)


class SelectorInputs(NamedTuple):
    """The arguments of ``Selector.forward``, for B egos with M candidate slots."""

    ego_maps: Tensor
    """(B, 2, X / 2, Y / 2) uncertainty maps."""
    candidate_maps: Tensor
    """(B, M, 2, X / 2, Y / 2), each in its candidate's frame."""
    ego_from_candidates: Tensor
    """(B, M, 3) x, y and yaw."""
    valid_mask: Tensor
    """(B, M), false for empty slots."""


class _ResNet18Encoder(nn.Module):
    """A randomly initialized ResNet-18 with group normalization."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.resnet = build_resnet(**RESNET_18_CONFIG)
        self.out = Conv(512, width, 1)
        for module in list(self.resnet.modules()):
            if isinstance(getattr(module, "normalization", None), nn.BatchNorm2d):
                module.normalization = nn.GroupNorm(8, module.normalization.num_features)

    def forward(self, maps: Tensor) -> Tensor:
        # On a CPU, bfloat16 gives incorrect gradients for a strided convolution over a map that is one cell wide.
        with torch.autocast("cpu", enabled=False):
            return self.out(self.resnet(maps).last_hidden_state)


class Selector(nn.Module):
    """Scores helper candidates from their uncertainty maps and relative poses (equations 2 to 4)."""

    trained: Tensor
    """1 if the selection stage was the last stage trained, else 0."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = 32 if settings.selector == "small" else 256
        self.encoder: nn.Module = (
            nn.Sequential(Conv(3, 16, 3, 2, gain=3.0), nn.ReLU(), Conv(16, width, 4, 4, gain=1.4), nn.ReLU())
            if settings.selector == "small"
            else _ResNet18Encoder(width)
        )
        self.cross_vehicle = CrossVehicleAttention(width, 2, 2)
        self.place = nn.Linear(12, width)  # Embeds cell positions.
        self.position = build_mlp(16, width, width)  # Embeds candidate poses.
        self.attention = Attention(width, 4)
        self.score = build_mlp(width, 2 * width, 1)
        self.rivals = Attention(width, 4)  # Self-attention among candidates.
        self.register_buffer("trained", torch.zeros(()))

    def forward(
        self, ego_maps: Tensor, candidate_maps: Tensor, ego_from_candidates: Tensor, valid_mask: Tensor
    ) -> Tensor:
        """Return (B, M) logits, which are -inf for empty slots. See ``SelectorInputs`` for the arguments."""
        slot_count = valid_mask.shape[1]
        poses = ego_from_candidates.flatten(0, 1)
        warped_maps, overlap_mask = warp_to_ego(candidate_maps.flatten(0, 1), poses, self.settings)
        ego_features = self.encoder(torch.cat((ego_maps, torch.ones_like(ego_maps[:, :1])), 1))
        ego_features = ego_features.repeat_interleave(slot_count, 0)
        pair_features = self.cross_vehicle(ego_features, self.encoder(torch.cat((warped_maps, overlap_mask), 1)))
        cell_centers = compute_cell_centers(pair_features.shape[2:], ego_maps.device).flatten(0, 1)
        cell_tokens = pair_features.flatten(2).mT + self.place(encode_sinusoidal(cell_centers, 3))
        queries = self._embed_poses(poses)[:, None]
        states = (queries + self.attention(queries, cell_tokens, cell_tokens)).view(*valid_mask.shape, -1)
        # Candidates attend to each other, because one is redundant if a better one covers the same area.
        mask = valid_mask[:, None, None] | torch.eye(slot_count, dtype=torch.bool, device=ego_maps.device)
        states = states + self.rivals(states, states, states, mask)
        return self.score(states)[..., 0].float().masked_fill(~valid_mask, -torch.inf)

    def _embed_poses(self, poses: Tensor) -> Tensor:
        xy = (poses[:, :2] / self.settings.length_m).clamp(-1, 1)
        yaw_rad = poses[:, 2:]
        return self.position(torch.cat((2 * xy, encode_sinusoidal(xy, 3), yaw_rad.sin(), yaw_rad.cos()), 1))
