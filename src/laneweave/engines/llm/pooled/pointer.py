"""The output layer. One state predicts two tokens: a point's x and y, or the end of a line and what follows it.

A point is a mixture of bivariate logistics, one on each node and a few free ones, as in PixelCNN++.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from laneweave.engines.llm.head import TokenDistribution, compute_log_bin_masses, decode_scales_m, decode_token_values_m
from laneweave.engines.llm.pooled.cursor import PAIR_FEATURE_WEIGHTS
from laneweave.engines.llm.vocabulary import Vocabulary

FREE_COMPONENT_COUNT = 2
POINTER_WIDTH = 24
_COMPONENT_WIDTH = 4


class PointerNodes(NamedTuple):
    """What the head derives from the (B, N) nodes."""

    keys: Tensor
    """(B, N, POINTER_WIDTH)."""
    logits: Tensor
    """Very negative for padding."""
    components: Tensor
    """(B, 5, N), as ``_build_components`` returns them."""
    existence_logits: Tensor
    """Whether a line of the completion passes through the node."""


class PairDistribution(NamedTuple):
    """The distribution of the next two tokens, after each of (B, T) states."""

    first: TokenDistribution
    after_close_log_probabilities: Tensor
    """The type of the second token, if the first one closes a line."""
    y_means_m: Tensor
    """(B, T, components), as are ``y_scales_m`` and ``slopes``, which shift the mean of y with x."""
    y_scales_m: Tensor
    slopes: Tensor

    def select_rows(self, rows: Tensor) -> PairDistribution:
        """Reduce the batch to the indices ``rows``."""
        first = TokenDistribution(*(tensor[rows] for tensor in self.first))
        return PairDistribution(first, *(tensor[rows] for tensor in self[1:]))


class PointerHead(nn.Module):
    """A node's logit is its key's product with the state's query, plus a weighted sum of their pair features."""

    def __init__(self, width: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        type_count = vocabulary.first_coordinate_token + 1
        free_widths = (FREE_COMPONENT_COUNT, FREE_COMPONENT_COUNT * _COMPONENT_WIDTH)
        self._query_widths = (type_count, type_count, POINTER_WIDTH, len(PAIR_FEATURE_WEIGHTS), *free_widths)
        self.query = nn.Linear(width, sum(self._query_widths))
        self.node = nn.Linear(width, POINTER_WIDTH + _COMPONENT_WIDTH + 2)
        self.pair_weights = nn.Parameter(torch.tensor(list(PAIR_FEATURE_WEIGHTS.values())))

    def build_nodes(self, normalized: Tensor, positions_m: Tensor, tangents: Tensor, is_valid: Tensor) -> PointerNodes:
        """Project (B, N, width) node states. ``positions_m`` and ``tangents`` are (B, N, 2)."""
        keys, shapes, logits, existence_logits = self.node(normalized).split(
            (POINTER_WIDTH, _COMPONENT_WIDTH, 1, 1), -1
        )
        shapes = shapes * shapes.new_tensor((0.5, 0.1, 0.5, 0.5)) + shapes.new_tensor((0.0, 0.0, 0.0, -1.0))
        components = _build_components(shapes, positions_m, tangents)
        return PointerNodes(keys, 2 * logits[..., 0] - 1e4 * ~is_valid, components, 2 * existence_logits[..., 0])

    def forward(
        self, normalized: Tensor, positions_m: Tensor, headings: Tensor, pair_features: Tensor, nodes: PointerNodes
    ) -> PairDistribution:
        """Predict from (B, T, width) states, their (B, T, 2) cursors and (B, T, features, N) ``pair_features``."""
        outputs = self.query(normalized).split(self._query_widths, -1)
        type_logits, after_close_logits, queries, pair_weights, free_logits, free_shapes = outputs
        pair_logits = ((self.pair_weights + pair_weights)[:, :, None] @ pair_features)[:, :, 0]
        node_logits = queries @ nodes.keys.mT * (2 * POINTER_WIDTH**-0.5) + nodes.logits[:, None] + pair_logits
        logits = torch.cat((2 * free_logits + 4, node_logits), -1)
        # A line continues if some node is a likely successor.
        log_total = logits.logsumexp(-1, keepdim=True)
        type_logits = torch.cat((2 * type_logits[..., :-1], type_logits[..., -1:] + log_total / 2), -1)
        free_shapes = free_shapes.unflatten(-1, (FREE_COMPONENT_COUNT, -1))
        free_shapes = free_shapes * free_shapes.new_tensor((3.0, 2.0, 1.0, 1.0)) + 1
        free_components = _build_components(free_shapes, positions_m[:, :, None], headings[:, :, None])
        node_components = nodes.components[:, None].expand(-1, logits.shape[1], -1, -1)
        x_means_m, x_scales_m, *y_parameters = (
            torch.cat(parts, -1) for parts in zip(free_components.unbind(2), node_components.unbind(2), strict=True)
        )
        first = TokenDistribution(type_logits.log_softmax(-1), logits - log_total, x_means_m, x_scales_m)
        return PairDistribution(first, (2 * after_close_logits).log_softmax(-1), *y_parameters)

    def condition_on_first(self, distribution: PairDistribution, tokens: Tensor) -> tuple[Tensor, TokenDistribution]:
        """Return the log-likelihood of the (B, T) first ``tokens``, and the distribution of the second ones."""
        first = distribution.first
        first_coordinate = self._vocabulary.first_coordinate_token
        x_m = decode_token_values_m(tokens, self._vocabulary)[..., None]
        log_joint = first.log_weights + compute_log_bin_masses(x_m, first.means_m, first.scales_m, self._vocabulary)
        log_marginal = log_joint.logsumexp(-1, keepdim=True)
        is_coordinate = (tokens >= first_coordinate)[..., None]
        type_terms = first.type_log_probabilities.gather(-1, tokens.clamp(0, first_coordinate)[..., None])
        only_coordinates = x_m.new_tensor([-1e4] * first_coordinate + [0.0])
        second = TokenDistribution(
            torch.where(is_coordinate, only_coordinates, distribution.after_close_log_probabilities),
            log_joint - log_marginal,
            distribution.y_means_m + distribution.slopes * (x_m - first.means_m),
            distribution.y_scales_m,
        )
        return (type_terms + log_marginal * is_coordinate)[..., 0], second


def _build_components(shapes: Tensor, positions_m: Tensor, tangents: Tensor) -> Tensor:
    """Return (..., 5, K) parameters: the mean and scale of x, the mean and conditional scale of y, and the slope.

    Args:
        shapes: (..., K, 4): the offset along the tangent and to its left, and the two log-scales in these directions.
    """
    cos, sin = tangents.unbind(-1)
    longitudinal_m, lateral_m = shapes[..., :2].unbind(-1)
    longitudinal_scale_m, lateral_scale_m = decode_scales_m(shapes[..., 2:]).unbind(-1)
    x_variance_m2 = (longitudinal_scale_m * cos).square() + (lateral_scale_m * sin).square()
    x_scale_m = x_variance_m2.sqrt()
    parameters = (
        positions_m[..., 0] + longitudinal_m * cos - lateral_m * sin,
        x_scale_m,
        positions_m[..., 1] + longitudinal_m * sin + lateral_m * cos,
        longitudinal_scale_m * lateral_scale_m / x_scale_m,
        (longitudinal_scale_m.square() - lateral_scale_m.square()) * cos * sin / x_variance_m2,
    )
    return torch.stack(parameters, -2)
