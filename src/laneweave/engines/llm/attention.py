"""A transformer layer with spatial attention: each query adds a Gaussian bias over positions in the tile.

The bias is a quadratic form, so it factors into a query-key dot product and needs no custom attention kernel.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 32
SPATIAL_WIDTH = 8
"""The channels of a head's keys and queries that encode the spatial bias."""
GAUSSIAN_PARAMETER_COUNT = 5
COVERAGE_RADII_M = (2.2, 1.0)
"""One head for each radius suppresses the prompt points that lie within it of the lines generated so far."""
_CONTENT_KEY_WIDTH = HEAD_WIDTH - SPATIAL_WIDTH
_CONTENT_VALUE_WIDTH = HEAD_WIDTH - 3  # Values also hold x, y and 1.


def build_spatial_keys(positions_m: Tensor, has_position: Tensor, is_valid: Tensor) -> Tensor:
    """Return (B, T, SPATIAL_WIDTH) keys that start with the monomials x, y, 1, x², xy, y² of (B, T, 2) positions.

    A token without ``has_position`` gets no bias from any query, and one without ``is_valid`` is masked out.
    """
    x, y = positions_m.unbind(-1)
    monomials = torch.stack((x, y, torch.ones_like(x), x * x, x * y, y * y), -1) * has_position[..., None]
    return torch.cat((monomials, -1e5 * ~is_valid[..., None], torch.zeros_like(x)[..., None]), -1)


def build_spatial_queries(gaussians: Tensor, positions_m: Tensor, log_precision_bias: Tensor) -> Tensor:
    """Return queries whose dot product with the spatial key of a position p is -(p - c)' (a I + u u') (p - c).

    Args:
        gaussians: (B, T, heads, GAUSSIAN_PARAMETER_COUNT): the offset of the centre c from the query's position in
            units of 3 m, the vector u, and the logarithm of a.
        positions_m: (B, T, 2) positions of the queries.
        log_precision_bias: For each head, a term that is added to the logarithm of a.
    """
    dx, dy, ux, uy, log_a = gaussians.float().unbind(-1)
    x = positions_m[..., :1] + 3 * dx
    y = positions_m[..., 1:] + 3 * dy
    a = (log_a + log_precision_bias).clamp(max=2.0).exp()
    xx = a + ux * ux
    xy = ux * uy
    yy = a + uy * uy
    linear_x = xx * x + xy * y
    linear_y = xy * x + yy * y
    one = torch.ones_like(x)
    return torch.stack((2 * linear_x, 2 * linear_y, -(linear_x * x + linear_y * y), -xx, -2 * xy, -yy, one, one), -1)


class SpatialAttentionLayer(nn.Module):
    """A pre-norm transformer layer. Each head also outputs the mean position of its keys, relative to the query."""

    def __init__(self, width: int, head_count: int, hidden_width: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(width, head_count * (_CONTENT_KEY_WIDTH + GAUSSIAN_PARAMETER_COUNT))
        self.key_value = nn.Linear(width, head_count * (_CONTENT_KEY_WIDTH + _CONTENT_VALUE_WIDTH), bias=False)
        self.out = nn.Linear(head_count * HEAD_WIDTH, width, bias=False)
        self.up = nn.Linear(width, hidden_width, bias=False)
        self.down = nn.Linear(hidden_width, width, bias=False)
        self.sharpness = nn.Parameter(torch.linspace(-5.0, -1.5, head_count))
        nn.init.zeros_(self.down.weight)

    def project_keys_and_values(self, normalized: Tensor, spatial_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, heads, T, HEAD_WIDTH) keys and values for (B, T, width) ``normalized`` states."""
        projected = self.key_value(normalized).unflatten(-1, (self.head_count, -1)).float()
        content_keys, content_values = projected.split((_CONTENT_KEY_WIDTH, _CONTENT_VALUE_WIDTH), -1)
        spatial_keys = spatial_keys[:, :, None].expand(-1, -1, self.head_count, -1)
        keys = torch.cat((content_keys, spatial_keys), -1).transpose(1, 2)
        values = torch.cat((content_values, spatial_keys[..., :3]), -1).transpose(1, 2)
        return keys, values

    def forward(
        self,
        states: Tensor,
        normalized: Tensor,
        positions_m: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        headings: Tensor | None = None,
    ) -> Tensor:
        """Update (B, T, width) ``states``, which ``normalized`` holds after layer norm. ``mask`` is additive.

        With (B, T, 2) unit ``headings``, each token's Gaussians and offsets are relative to its heading.
        """
        projected = self.query(normalized).unflatten(-1, (self.head_count, -1)).float()
        content, gaussians = projected.split((_CONTENT_KEY_WIDTH, GAUSSIAN_PARAMETER_COUNT), -1)
        if headings is not None:
            cos, sin = headings[:, :, None].unbind(-1)
            dx, dy, ux, uy, log_a = gaussians.unbind(-1)
            gaussians = torch.stack((*_rotate_vectors(dx, dy, cos, sin), *_rotate_vectors(ux, uy, cos, sin), log_a), -1)
        queries = torch.cat(
            (content * _CONTENT_KEY_WIDTH**-0.5, build_spatial_queries(gaussians, positions_m, self.sharpness)), -1
        )
        # Squared distances are small differences of large terms, which cancel catastrophically in bfloat16.
        with torch.autocast(states.device.type, enabled=False):
            attended = _compute_attention(queries.transpose(1, 2), keys, values, mask)
        attended_content, position_sum_m, weight_sum = attended.transpose(1, 2).split((_CONTENT_VALUE_WIDTH, 2, 1), -1)
        offset_m = position_sum_m - weight_sum * positions_m[:, :, None]
        if headings is not None:
            offset_m = torch.stack(_rotate_vectors(offset_m[..., 0], offset_m[..., 1], cos, -sin), -1)
        squashed_offset = offset_m * (1 + offset_m.abs() / 4).rsqrt()
        states = states + self.out(torch.cat((attended_content, squashed_offset, 2 * weight_sum), -1).flatten(-2))
        return states + self.down(functional.gelu(self.up(normalize_states(states))))


def _rotate_vectors(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return x * cos - y * sin, x * sin + y * cos


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if queries.shape[2] == 1 and mask is not None:  # For a single query, the fused kernel takes 50 % longer.
        return (queries @ keys.mT + mask).softmax(-1) @ values
    return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)


def normalize_states(states: Tensor) -> Tensor:
    """Apply layer normalization without affine parameters, since a linear layer always follows."""
    return functional.layer_norm(states, states.shape[-1:])
