"""The BEV encoder (section 3.4): from any number of camera images to an image BEV and a semantic BEV."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.dataset import ImageBatch
from laneweave.camera.frustum import POOLING_OVERSAMPLING, Frustum, compute_bin_depths_m
from laneweave.camera.networks.backbones import ResNetBackbone, Segmenter, SmallBackbone
from laneweave.camera.networks.bev import Bev
from laneweave.camera.networks.layers import Conv, ResidualBlock, build_conv_block, build_mask_head, upsample_like
from laneweave.camera.networks.lift_splat import pool_hard_lss, pool_soft_lss
from laneweave.camera.settings import CameraSettings

IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
MIN_DEPTH_PRIOR_LOGIT = -9.0
WEIGHT_EPSILON = 0.02
"""Added to a cell's summed depth probability before dividing by it."""


class ImagePredictions(NamedTuple):
    """Image-space outputs for N images, supervised by the dense losses."""

    depth_log_probabilities: Tensor
    """(N, h, w, depth bins)."""
    line_logits: Tensor
    """(N, 1, h, w)."""
    class_logits: Tensor
    """(N, classes, h, w)."""


class SmallBevNet(nn.Module):
    """A small U-Net over the pooled features.

    It normalizes sums to means, because a cell beside the vehicle has a thousand times the weight of a distant one.
    """

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        width = settings.bev_width
        self.stem = Conv(settings.lifted_width, width, 4, POOLING_OVERSAMPLING, gain=1.4)
        self.weight_feature = nn.Parameter(0.3 * torch.randn(width))
        self.wide = nn.Sequential(Conv(width, 48, 2, 2), ResidualBlock(48), ResidualBlock(48, 2), Conv(48, width, 1))
        self.out = Conv(width, width)

    def forward(self, sums: Tensor) -> Tensor:
        """Map (B, lifted_width, 2X, 2Y) sums, whose last channel is the total weight, to (B, bev_width, X, Y)."""
        weights = functional.avg_pool2d(sums[:, -1].detach().contiguous(), 3, 1, 1)[..., None] + WEIGHT_EPSILON
        means = (sums.movedim(1, 3) * (1 / weights)).movedim(3, 1)
        log_weights = functional.avg_pool2d(weights[..., 0].log() / 2, POOLING_OVERSAMPLING)
        weight_embedding = log_weights[..., None] * self.weight_feature
        features = self.stem(means)
        features = (features + weight_embedding.to(features.dtype).movedim(3, 1)).relu_()
        return self.out((features + upsample_like(self.wide(features), features)).relu_())


class Encoder(nn.Module):
    """Lifts image features with Soft-LSS and semantic features with Hard-LSS, using one depth distribution."""

    def __init__(self, settings: CameraSettings, resnet: Any = None, segmenter: Segmenter | None = None) -> None:
        super().__init__()
        self.settings = settings
        self._segmenter = segmenter
        self.trunk = ResNetBackbone(settings, resnet) if resnet else SmallBackbone(settings)
        channels = self.trunk.width
        self.line_head = build_mask_head(channels, channels, 1) if resnet else Conv(channels, 1, 1)
        self.class_head = Conv(channels, settings.classes, 1)
        self.semantic_net = Conv(settings.classes, settings.semantic_width, gain=0.3)
        # Add the identity to the kernel's center tap. An encoder frozen before the fusion stage never trains this
        # layer, so it then only passes the class probabilities through.
        self.semantic_net.weight.data.unflatten(1, (9, -1))[:, 4].diagonal().add_(1.0)
        self.bev_net: nn.Module = (
            nn.Sequential(
                build_conv_block(settings.lifted_width, settings.bev_width),
                build_conv_block(settings.bev_width, settings.bev_width, stride=POOLING_OVERSAMPLING),
                build_conv_block(settings.bev_width, settings.bev_width),
            )
            if resnet
            else SmallBevNet(settings)
        )

    def forward(self, batch: ImageBatch) -> tuple[Bev, ImagePredictions]:
        device = self.class_head.bias.device
        images = batch.images.to(device).float()
        images = ((images - images.new_tensor(IMAGENET_MEAN)) / images.new_tensor(IMAGENET_STD)).movedim(3, 1)
        features, context, depth_logits = self.trunk(images, batch.camera_parameters.to(device))
        depth_logits = depth_logits.movedim(1, 3).float()
        if batch.ground_depths_m is not None:
            depth_logits = depth_logits + _compute_depth_prior(batch.ground_depths_m.to(device), self.settings)
        predictions = ImagePredictions(
            depth_logits.log_softmax(-1), self.line_head(features), self.class_head(features)
        )
        semantics = self.semantic_net(self._compute_class_probabilities(batch, images, predictions.class_logits))
        context = context.movedim(1, 3)
        if isinstance(self.bev_net, SmallBevNet):
            context = _append_ones_channel(context[..., :-1])
        context_sums, pooled_semantics = self._pool_batch(
            batch, context, semantics.movedim(1, 3), predictions.depth_log_probabilities.exp()
        )
        bev_features = self.bev_net(context_sums)
        bev_semantics = functional.avg_pool2d(pooled_semantics, POOLING_OVERSAMPLING).to(bev_features.dtype)
        return Bev(bev_features, bev_semantics), predictions

    def _compute_class_probabilities(self, batch: ImageBatch, images: Tensor, class_logits: Tensor) -> Tensor:
        """Return (N, classes, h, w) from the source that ``settings.semantics`` names."""
        if self._segmenter:
            return self._segmenter(images, class_logits.shape[2:])
        if batch.labels is None:
            return class_logits.movedim(1, 3).softmax(3).movedim(3, 1)
        class_ids = torch.arange(self.settings.classes, device=images.device)
        return (batch.labels.to(images.device)[..., None] == class_ids).movedim(3, 1).float()

    def _pool_batch(
        self, batch: ImageBatch, context: Tensor, semantics: Tensor, depth_probabilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pool (N, h, w, C) context and semantics into two (B, C, 2X, 2Y) maps, frame by frame in float32."""
        device = self.class_head.bias.device
        inputs_by_frame = [tensor.split(batch.camera_counts) for tensor in (context, semantics, depth_probabilities)]
        with torch.autocast(device.type, enabled=False):
            pooled = [
                self._pool_frame(frustum.move_to(device), *(tensor.flatten(0, 2) for tensor in inputs))
                for frustum, *inputs in zip(batch.frustums, *inputs_by_frame, strict=True)
            ]
        pooling_shape = [POOLING_OVERSAMPLING * count for count in self.settings.grid_shape]
        context_sums, pooled_semantics = (
            torch.stack(frames).unflatten(1, pooling_shape).movedim(3, 1) for frames in zip(*pooled, strict=True)
        )
        return context_sums, pooled_semantics

    def _pool_frame(
        self, frustum: Frustum, context: Tensor, semantics: Tensor, probabilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.settings.semantic_pooling == "hard":
            return pool_soft_lss(context, probabilities, frustum), pool_hard_lss(semantics, probabilities, frustum)
        sums = pool_soft_lss(_append_ones_channel(semantics), probabilities, frustum)
        return pool_soft_lss(context, probabilities, frustum), sums[:, :-1] / (sums[:, -1:] + WEIGHT_EPSILON)


def _append_ones_channel(features: Tensor) -> Tensor:
    """Append a channel of ones to the last axis. After Soft-LSS it contains each cell's total weight."""
    return functional.pad(features, (0, 1), value=1.0)


def _compute_depth_prior(ground_depths_m: Tensor, settings: CameraSettings) -> Tensor:
    """Return (N, h, w, depth bins) Gaussian logits for ``ImageBatch.ground_depths_m``."""
    means_m, std_m = ground_depths_m.split(1, -1)
    z_scores = (means_m.new_tensor(compute_bin_depths_m(settings)) - means_m).div_(std_m)
    return z_scores.square_().mul_(-0.5).clamp_(min=MIN_DEPTH_PRIOR_LOGIT)
