"""The ``small`` model: a prefix language model with spatial instead of sequence positions, trainable on a CPU.

As in PaliGemma, attention is bidirectional within the prompt and causal within the completion. The prompt is reduced
to one token for each point, and passes through the lower layers only: the upper layers attend to its final states.
"""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from laneweave.engines.llm.attention import (
    COVERAGE_RADII_M,
    SpatialAttentionLayer,
    build_spatial_keys,
    normalize_states,
)
from laneweave.engines.llm.head import (
    MixtureHead,
    PointerTargets,
    TokenDistribution,
    compute_log_likelihoods,
    compute_next_log_probabilities,
)
from laneweave.engines.llm.language_model import DecodingState, LanguageModel, ModelOutput
from laneweave.engines.llm.token_features import (
    CATEGORY_TOKENS,
    FEATURE_COUNT,
    FRAME_COUNT_FEATURE,
    LABEL_COUNT,
    LINE_LABEL,
    SCORE_FEATURE,
    TYPE_COUNT,
    TYPE_LABEL,
    X_TYPE,
    Y_TYPE,
    extract_token_features,
    fill_coverage_distances,
)
from laneweave.engines.llm.vocabulary import PAD, Vocabulary
from laneweave.model.arrays import Floats
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.nn.devices import has_bfloat16

WAVELENGTHS_M = (128.0, 64.0, 32.0, 16.0)
INPUT_NOISE_STD_M = 0.28
"""The mean over examples. Each example's standard deviation is uniform between 0 and twice this."""
NOISE_CORRELATION_TOKENS = 12
CACHE_GROWTH_TOKENS = 64
_COVERAGE_FEATURE_COUNT = len(COVERAGE_RADII_M) * len(KNOWN_CATEGORIES)


class SmallModelConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The dimensions of a small model, as stored in its checkpoint."""

    width: Annotated[int, Meta(ge=8, le=1024)] = 192
    heads: Annotated[int, Meta(ge=2, le=32)] = 4
    hidden: Annotated[int, Meta(ge=8, le=4096)] = 512
    """The width of the feed-forward layers."""
    layers: Annotated[int, Meta(ge=1, le=32)] = 7
    prompt_layers: Annotated[int, Meta(ge=1, le=32)] = 3
    """How many of the layers the prompt passes through."""


class _PromptPoints(NamedTuple):
    """The (B, N) points of a batch of prompts."""

    category_tokens: Tensor
    positions_m: Tensor
    weights: Tensor
    """(B, N, categories): the squared score over the frame count, in the column of the point's category."""


class _TensorCache:
    """A growing (B, heads, T, width) tensor: one layer's keys or values."""

    def __init__(self, initial: Tensor) -> None:
        self._buffer = initial
        self._length = initial.shape[2]

    def append_tokens(self, new: Tensor) -> Tensor:
        """Append ``new`` along T, and return all entries."""
        start = self._length
        self._length += new.shape[2]
        if self._length > self._buffer.shape[2]:
            parts = [self._buffer[:, :, :start], new]
            if not torch.is_grad_enabled():  # Preallocate: a copy in every decoding step would double its cost.
                parts.append(new.new_empty((*new.shape[:2], CACHE_GROWTH_TOKENS, new.shape[3])))
            self._buffer = torch.cat(parts, 2)
        else:
            self._buffer[:, :, start : self._length] = new
        return self._buffer[:, :, : self._length]

    def select_rows(self, rows: Tensor) -> None:
        """Reduce the batch to the indices ``rows``."""
        self._buffer = self._buffer[rows]


class _Context(NamedTuple):
    """Everything that the next token attends to: each layer's key-value cache, and the prompt's points."""

    keys: list[_TensorCache]
    values: list[_TensorCache]
    pointer_targets: PointerTargets
    points: _PromptPoints


class SmallModel(LanguageModel):
    """A model for the compact layout, trained from scratch."""

    def __init__(self, vocabulary: Vocabulary, config: SmallModelConfig) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.config = config
        # One table for each label column, separately for completions and prompts.
        self.labels = nn.EmbeddingBag(2 * LABEL_COUNT * TYPE_COUNT, config.width, mode="sum")
        nn.init.normal_(self.labels.weight, std=0.2)
        # Coordinates are embedded through Fourier features, so that close values have similar embeddings.
        self.embed = nn.Linear(FEATURE_COUNT + _COVERAGE_FEATURE_COUNT + 4 * len(WAVELENGTHS_M) + 2, config.width)
        self.layers = nn.ModuleList(
            SpatialAttentionLayer(config.width, config.heads, config.hidden) for _ in range(config.layers)
        )
        self.head = MixtureHead(config.width, vocabulary)

    def forward(self, prompt: Tensor, completion: Tensor) -> ModelOutput:
        """See ``LanguageModel.forward``. The x and y tokens of a prompt point have the same hidden state."""
        context, point_states, point_indices = self._encode_prompt(prompt)
        inputs = torch.cat((prompt[:, -1:], completion[:, :-1]), 1)
        distribution = self._predict_next_tokens(inputs, context, completion.shape[1])
        with torch.autocast(self.device.type, enabled=False):
            log_probabilities = compute_log_likelihoods(distribution, completion, self.vocabulary)
        return ModelOutput(log_probabilities, point_states, point_indices)

    def start_decoding(self, prompt: Tensor) -> DecodingState:
        """Prefill the key-value cache with ``prompt``."""
        # Only the prompt's matrix products are large enough to amortize the casts to bfloat16.
        with torch.autocast(self.device.type, torch.bfloat16, has_bfloat16(self.device)):
            context, _, _ = self._encode_prompt(prompt)
        return _SmallDecodingState(self, context, prompt[:, -1:])

    @property
    def device(self) -> torch.device:
        """The device of the parameters. It is read several times for each token, too often to iterate over them."""
        return self.embed.weight.device

    def _extract_features(self, tokens: Tensor, is_prompt: bool) -> list[Tensor]:
        """Return the labels, positions and features of ``extract_token_features`` as tensors."""
        has_noise = self.training and not is_prompt
        noise_m = _sample_input_noise_m(*tokens.shape) if has_noise else np.zeros((*tokens.shape, 2))
        arrays = extract_token_features(tokens.cpu().numpy(), self.vocabulary, noise_m, is_causal=not is_prompt)
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def _embed_tokens(self, labels: Tensor, positions_m: Tensor, features: Tensor, is_prompt: bool) -> Tensor:
        settings = self.vocabulary.settings
        label_ids = labels + TYPE_COUNT * (torch.arange(LABEL_COUNT, device=self.device) + LABEL_COUNT * is_prompt)
        phases = (positions_m[..., None] * (2 * math.pi / positions_m.new_tensor(WAVELENGTHS_M))).flatten(-2)
        border_distances_m = (positions_m.abs() - settings.tile_m / 2 - settings.margin_m).abs()
        border_proximity = 2 * (-border_distances_m).clamp(min=-20).exp()
        inputs = torch.cat((features, phases.sin() / 2, phases.cos() / 2, border_proximity), -1)
        with torch.autocast(self.device.type, enabled=False):
            return 2 * self.embed(inputs) + self.labels(label_ids.flatten(0, 1)).unflatten(0, label_ids.shape[:2])

    def _encode_prompt(self, prompt: Tensor) -> tuple[_Context, Tensor, Tensor]:
        """Encode the first token and the points of each (B, P) prompt, N in total.

        Returns:
            The context, the (B, N, width) final states, and for each prompt token the (B, P) index of its state.
        """
        labels, positions_m, features = self._extract_features(prompt, is_prompt=True)
        is_point = labels[..., TYPE_LABEL] == Y_TYPE
        keep_mask = is_point | ((prompt != PAD).cumsum(1) == 1)
        columns = keep_mask.byte().argsort(dim=1, descending=True, stable=True)[:, : int(keep_mask.sum(1).max())]
        rows = torch.arange(len(prompt), device=self.device)[:, None]
        spatial_keys = build_spatial_keys(positions_m, is_point, keep_mask)[rows, columns]
        positions_m = positions_m[rows, columns]
        labels = labels[rows, columns]
        features = features[rows, columns]
        points = _build_prompt_points(labels[..., LINE_LABEL] * is_point[rows, columns], positions_m, features)

        features = functional.pad(features, (0, _COVERAGE_FEATURE_COUNT))
        states = self._embed_tokens(labels, positions_m, features, is_prompt=True)
        normalized = normalize_states(states)
        key_caches = []
        value_caches = []
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, SpatialAttentionLayer)
            keys, values = layer.project_keys_and_values(normalized, spatial_keys)
            key_caches.append(_TensorCache(keys))
            value_caches.append(_TensorCache(values))
            if index < self.config.prompt_layers:
                states = layer(states, normalized, positions_m, keys, values, None)
                normalized = normalize_states(states)
        with torch.autocast(self.device.type, enabled=False):
            pointer_targets = self.head.build_pointer_targets(normalized, positions_m, spatial_keys)
        state_indices = (keep_mask.cumsum(1) - keep_mask.long()).clamp(max=columns.shape[1] - 1)
        return _Context(key_caches, value_caches, pointer_targets, points), normalized, state_indices

    def _predict_next_tokens(self, tokens: Tensor, context: _Context, new_count: int) -> TokenDistribution:
        """Append the last ``new_count`` completion ``tokens`` to the cache, and predict the successor of each."""
        labels, positions_m, features = self._extract_features(tokens, is_prompt=False)
        coverage = self._compute_coverage(labels, positions_m, context.points, new_count)
        labels = labels[:, -new_count:]
        positions_m = positions_m[:, -new_count:]
        with torch.autocast(self.device.type, enabled=False):
            uncovered_weights = ((1 - coverage) @ context.points.weights[:, None]).log1p().transpose(1, 2).flatten(2)
        features = torch.cat((features[:, -new_count:], uncovered_weights), -1)
        states = self._embed_tokens(labels, positions_m, features, is_prompt=False)
        all_tokens = torch.ones_like(labels[..., TYPE_LABEL], dtype=torch.bool)
        spatial_keys = build_spatial_keys(positions_m, all_tokens, all_tokens)

        point_count = coverage.shape[-1]
        cached_count = point_count + tokens.shape[1] - new_count
        causal_mask = spatial_keys.new_full((new_count, cached_count + new_count), -math.inf).triu(cached_count + 1)
        mask = causal_mask.repeat(len(tokens), self.config.heads, 1, 1)
        mask[:, : len(COVERAGE_RADII_M), :, :point_count] = -7 * coverage
        for layer, key_cache, value_cache in zip(self.layers, context.keys, context.values, strict=True):
            assert isinstance(layer, SpatialAttentionLayer)
            normalized = normalize_states(states)
            new_keys, new_values = layer.project_keys_and_values(normalized, spatial_keys)
            keys = key_cache.append_tokens(new_keys)
            values = value_cache.append_tokens(new_values)
            states = layer(states, normalized, positions_m, keys, values, mask)
        with torch.autocast(self.device.type, enabled=False):
            is_y_next = labels[..., TYPE_LABEL] == X_TYPE
            return self.head(normalize_states(states), positions_m, is_y_next, coverage, context.pointer_targets)

    def _compute_coverage(self, labels: Tensor, positions_m: Tensor, points: _PromptPoints, new_count: int) -> Tensor:
        """Return the (B, radii, new_count, N) coverage of each prompt point by the generated lines, from 0 to 1.

        Without this input, a briefly trained model generates the same lines repeatedly.
        """
        distances_m2 = np.empty((len(labels), new_count, points.positions_m.shape[1]), np.float32)
        fill_coverage_distances(
            _to_array(labels),
            _to_array(positions_m),
            _to_array(points.category_tokens),
            _to_array(points.positions_m),
            distances_m2,
        )
        radii_m = positions_m.new_tensor(COVERAGE_RADII_M)[:, None, None]
        return 1 / (1 + (torch.from_numpy(distances_m2).to(self.device)[:, None] / radii_m**2).square())


class _SmallDecodingState(DecodingState):
    """The ``DecodingState`` of a small model. ``predict_log_probabilities`` extends the cache: call it once a step."""

    def __init__(self, model: SmallModel, context: _Context, tokens: Tensor) -> None:
        self._model = model
        self._context = context
        self._tokens = tokens

    def predict_log_probabilities(self) -> Tensor:
        distribution = self._model._predict_next_tokens(self._tokens, self._context, new_count=1)
        return compute_next_log_probabilities(distribution, self._model.vocabulary)

    def append_tokens(self, active_rows: Tensor, tokens: Tensor) -> None:
        if len(active_rows) < len(self._tokens):
            context = self._context
            for cache in (*context.keys, *context.values):
                cache.select_rows(active_rows)
            self._context = context._replace(
                pointer_targets=PointerTargets(*(tensor[active_rows] for tensor in context.pointer_targets)),
                points=_PromptPoints(*(tensor[active_rows] for tensor in context.points)),
            )
        self._tokens = torch.cat((self._tokens[active_rows], tokens[:, None]), 1)


def _build_prompt_points(category_tokens: Tensor, positions_m: Tensor, features: Tensor) -> _PromptPoints:
    scores = (features[..., SCORE_FEATURE] + 2) / 3
    weights = scores.square() * (-features[..., FRAME_COUNT_FEATURE]).exp() / 2
    one_hot_categories = category_tokens[..., None] == category_tokens.new_tensor(CATEGORY_TOKENS)
    return _PromptPoints(category_tokens, positions_m, weights[..., None] * one_hot_categories)


def _sample_input_noise_m(batch_size: int, length: int) -> Floats:
    """Return (B, T, 2) noise for teacher-forced points: a sum of white noise and its moving average.

    This counters exposure bias. With exact inputs the model learns to extrapolate, and never recovers from an error.
    """
    noise = torch.randn(batch_size, 2, length + NOISE_CORRELATION_TOKENS - 1, dtype=torch.float64)
    drift = functional.avg_pool1d(noise, NOISE_CORRELATION_TOKENS, 1) * NOISE_CORRELATION_TOKENS**0.5
    noise_m = (0.8 * noise[..., :length] + 0.6 * drift) * 2 * INPUT_NOISE_STD_M * torch.rand(batch_size, 1, 1)
    return noise_m.mT.contiguous().numpy()


def _to_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.cpu().numpy())
