"""The small model's output layer: a softmax over special tokens, and a discretized logistic mixture over values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.engines.llm.attention import COVERAGE_RADII_M, GAUSSIAN_PARAMETER_COUNT, build_spatial_queries
from laneweave.engines.llm.vocabulary import Vocabulary

OFFSET_COMPONENT_COUNT = 5
POINTER_WIDTH = 32
MIN_SCALE_M = 0.05
MAX_DECODED_COMPONENTS = 12
MIN_BIN_MASS = 1e-12


class PointerTargets(NamedTuple):
    """One mixture component for each of the N points of a prompt."""

    keys: Tensor
    """(B, N, POINTER_WIDTH + SPATIAL_WIDTH)."""
    means_m: Tensor
    """(B, 2, N), for x and for y, as is ``scales_m``."""
    scales_m: Tensor


class TokenDistribution(NamedTuple):
    """The distribution of the next token, after each of (B, T) tokens."""

    type_log_probabilities: Tensor
    """One column for each special token, and a last one for all coordinate tokens."""
    log_weights: Tensor
    """(B, T, components), as are ``means_m`` and ``scales_m``."""
    means_m: Tensor
    scales_m: Tensor


class MixtureHead(nn.Module):
    """Each component is an offset from the current position, or lies near a prompt point as in a pointer network."""

    def __init__(self, width: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._output_widths = (
            vocabulary.first_coordinate_token + 1,
            *[OFFSET_COMPONENT_COUNT] * 3,
            POINTER_WIDTH,
            GAUSSIAN_PARAMETER_COUNT,
            len(COVERAGE_RADII_M),
        )
        self.query = nn.Linear(width, sum(self._output_widths))
        self.target = nn.Linear(width, POINTER_WIDTH + 4)
        self.sharpness = nn.Parameter(torch.tensor([-6.0]))

    def build_pointer_targets(self, normalized: Tensor, positions_m: Tensor, spatial_keys: Tensor) -> PointerTargets:
        """Build the components of prompt points from their (B, N, width) states and (B, N, 2) positions."""
        keys, offsets_m, log_scales = self.target(normalized.float()).split((POINTER_WIDTH, 2, 2), -1)
        return PointerTargets(
            torch.cat((keys, spatial_keys), -1), (positions_m + offsets_m).mT, decode_scales_m(log_scales).mT
        )

    def forward(
        self, normalized: Tensor, positions_m: Tensor, is_y_next: Tensor, coverage: Tensor, targets: PointerTargets
    ) -> TokenDistribution:
        """Predict the next token from (B, T, width) states and the (B, radii, T, N) ``coverage`` of the targets."""
        outputs = self.query(normalized.float()).split(self._output_widths, -1)
        type_logits, offset_logits, offsets, log_scales, content, gaussians, coverage_penalty = outputs
        spatial_queries = build_spatial_queries(gaussians[:, :, None] * 0.3, positions_m, self.sharpness)[:, :, 0]
        pointer_logits = torch.cat((content * 2 * POINTER_WIDTH**-0.5, spatial_queries), -1) @ targets.keys.mT
        pointer_logits = pointer_logits - ((2 + 2 * coverage_penalty).mT[..., None] * coverage).sum(1)
        is_y = is_y_next[..., None]

        def select_axis(values: Tensor) -> Tensor:
            return torch.where(is_y, values[:, 1:], values[:, :1])

        current_m = torch.where(is_y, positions_m[..., 1:], positions_m[..., :1])
        return TokenDistribution(
            type_logits.log_softmax(-1),
            torch.cat((offset_logits + 3, pointer_logits), -1).log_softmax(-1),
            torch.cat((current_m + 2 * offsets, select_axis(targets.means_m)), -1),
            torch.cat((decode_scales_m(log_scales), select_axis(targets.scales_m)), -1),
        )


def compute_log_likelihoods(distribution: TokenDistribution, tokens: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return the log-probabilities of (B, T) ``tokens``, without evaluating the rest of the vocabulary."""
    first_coordinate = vocabulary.first_coordinate_token
    values_m = decode_token_values_m(tokens, vocabulary)[..., None]
    log_masses = compute_log_bin_masses(values_m, distribution.means_m, distribution.scales_m, vocabulary)
    value_terms = (distribution.log_weights + log_masses).logsumexp(-1)
    token_types = tokens.clamp(0, first_coordinate)[..., None]
    type_terms = distribution.type_log_probabilities.gather(-1, token_types)[..., 0]
    return type_terms + value_terms * (tokens >= first_coordinate)


def compute_next_log_probabilities(
    distribution: TokenDistribution, vocabulary: Vocabulary, max_value_m: float = math.inf
) -> Tensor:
    """Return (B, vocabulary size) log-probabilities after the last token, from the top-weighted components.

    Coordinates whose absolute value exceeds ``max_value_m`` get the minimum probability without being evaluated.
    """
    type_terms, log_weights, means_m, scales_m = (tensor[:, -1] for tensor in distribution)
    log_weights, components = log_weights.topk(min(MAX_DECODED_COMPONENTS, log_weights.shape[-1]))
    means_m = means_m.gather(1, components)[..., None]
    scales_m = scales_m.gather(1, components)[..., None]
    settings = vocabulary.settings
    max_value = round(min(settings.range_m, max_value_m) / settings.resolution_m)
    bin_edges = torch.arange(-max_value - 0.5, max_value + 1, device=type_terms.device)
    component_cdfs = (bin_edges * settings.resolution_m - means_m).div_(scales_m).clamp_(-30, 30).sigmoid_()
    bin_masses = (log_weights.softmax(-1)[:, None] @ component_cdfs)[:, 0].diff()
    padding = (settings.max_quantized_value - max_value,) * 2
    log_masses = functional.pad(bin_masses.clamp(min=MIN_BIN_MASS).log(), padding, value=math.log(MIN_BIN_MASS))
    return torch.cat((type_terms[:, :-1], type_terms[:, -1:] + log_masses), -1)


def decode_token_values_m(tokens: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return the values of coordinate ``tokens``. Those of other tokens are meaningless."""
    settings = vocabulary.settings
    return (tokens - vocabulary.first_coordinate_token - settings.max_quantized_value) * settings.resolution_m


def compute_log_bin_masses(values_m: Tensor, means_m: Tensor, scales_m: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return the logarithm of each logistic component's mass in the quantization bin around ``values_m``."""
    half_width = vocabulary.settings.resolution_m / 2 / scales_m
    distance = (values_m - means_m).abs() / scales_m
    # Beyond 20 scales the penalty grows only logarithmically: the exponentials would be denormal, which is slow.
    clamped = distance.clamp(max=20)
    tails = functional.softplus(clamped - half_width) + functional.softplus(-clamped - half_width)
    tails = tails + (distance - clamped).log1p()
    return (-torch.expm1(-2 * half_width)).log() - tails


def decode_scales_m(log_scales: Tensor) -> Tensor:
    """Map a layer's output to the scale of a logistic, from ``MIN_SCALE_M`` to about 30 m."""
    return MIN_SCALE_M + (log_scales - 0.5).clamp(max=math.log(30)).exp()
