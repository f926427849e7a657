"""Lift-Splat (LSS) pooling of image features into ground-plane cells, in its soft and hard forms (section 3.4).

In the shapes, F is the number of image features of all cameras of a frame, and D the number of depth bins.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.frustum import Frustum


def pool_soft_lss(features: Tensor, depth_probabilities: Tensor, frustum: Frustum) -> Tensor:
    """Sum (F, C) features into (cells, C), weighted by their (F, D) depth probabilities."""
    features = features.float()
    weights = depth_probabilities.flatten().index_select(0, frustum.point_ids)
    sums = _sum_weighted_rows(features.detach(), frustum.feature_ids, frustum.cell_offsets, weights)
    return sums + _FeatureGradient.apply(features, weights.detach(), frustum) if features.requires_grad else sums


def pool_hard_lss(features: Tensor, depth_probabilities: Tensor, frustum: Frustum) -> Tensor:
    """Give each cell the unweighted (F, C) feature with the highest depth probability there, or zero if it has none.

    Ties go to the higher feature index.
    """
    # Positive floats sort like their bit patterns, so one maximum over (probability, feature id + 1) finds both.
    bits = depth_probabilities.detach().flatten().index_select(0, frustum.point_ids).view(torch.int32).long()
    keys = bits << 32 | frustum.feature_ids + 1
    max_keys = torch.zeros_like(frustum.cell_offsets).scatter_reduce_(0, frustum.cell_ids, keys, "amax")
    return functional.pad(features.float(), (0, 0, 1, 0)).index_select(0, max_keys & 0xFFFFFFFF)


def _sum_weighted_rows(table: Tensor, row_ids: Tensor, group_offsets: Tensor, weights: Tensor) -> Tensor:
    """Sum groups of weighted rows. ``embedding_bag`` avoids materializing the (F, D, C) outer product."""
    return functional.embedding_bag(row_ids, table, group_offsets, mode="sum", per_sample_weights=weights)


class _FeatureGradient(torch.autograd.Function):
    """Evaluates to zero and backpropagates Soft-LSS's gradient with respect to the features.

    The backward pass of ``embedding_bag`` would sort all points on every step. This uses the frustum's stored order.
    """

    @staticmethod
    def forward(context: Any, features: Tensor, weights: Tensor, frustum: Frustum) -> Tensor:
        context.weights = weights
        context.frustum = frustum
        return features.new_zeros(()).expand(len(frustum.cell_offsets), features.shape[1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        frustum = context.frustum
        cell_ids = frustum.cell_ids.index_select(0, frustum.feature_order)
        weights = context.weights.index_select(0, frustum.feature_order)
        return _sum_weighted_rows(gradient.contiguous(), cell_ids, frustum.feature_offsets, weights), None, None
