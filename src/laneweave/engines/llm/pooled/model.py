"""A transformer over the nodes of a prompt, whose completion tokens attend to those nodes.

A completion token receives the earlier ones through its cursor and the nodes' coverage, in place of self-attention.
Attention works in each token's own heading, so that what is learned for one direction holds for all.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from laneweave.engines.llm.attention import SpatialAttentionLayer, build_spatial_keys, normalize_states
from laneweave.engines.llm.head import TokenDistribution, compute_log_likelihoods, compute_next_log_probabilities
from laneweave.engines.llm.language_model import DecodingState, LanguageModel, ModelOutput
from laneweave.engines.llm.pooled.cursor import (
    CURSOR,
    LOCAL_LINK_FEATURE,
    PAIR_FEATURE_WEIGHTS,
    CursorState,
    advance_cursors,
)
from laneweave.engines.llm.pooled.inputs import (
    CURSOR_INPUT_WIDTH,
    NODE_INPUT_WIDTH,
    build_cursor_inputs,
    build_node_inputs,
    compute_existence_targets,
    score_polyline,
)
from laneweave.engines.llm.pooled.nodes import PromptNodes, pool_prompts
from laneweave.engines.llm.pooled.penalties import (
    compute_category_penalties,
    compute_closing_penalties,
    compute_component_penalties,
)
from laneweave.engines.llm.pooled.pointer import PairDistribution, PointerHead, PointerNodes
from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.token_features import (
    CATEGORY_TOKENS,
    CLOSE_TOKEN,
    LABEL_COUNT,
    PAD_TYPE,
    PARTIAL_NUMBER_FEATURE,
    TYPE_COUNT,
    TYPE_LABEL,
    X_TYPE,
    Y_TYPE,
    Float32s,
    extract_token_features,
)
from laneweave.engines.llm.vocabulary import PAD, Vocabulary
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

HEAD_COUNT = 4
INPUT_NOISE_STD_M = 0.15
"""Of the teacher-forced points, so that the model learns to continue from a neighbouring node too."""
MAX_CROSSING_OVERHANG_M = 24.0
"""How far beyond a tile's input a coordinate can be decoded. Crossings are not clipped."""
_UNCOVERED_WIDTH = 2 * len(CATEGORY_TOKENS)


class PooledModelConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The dimensions of a pooled model, as stored in its checkpoint."""

    width: Annotated[int, Meta(ge=8, le=1024)] = 96
    hidden: Annotated[int, Meta(ge=8, le=4096)] = 192
    """The width of the feed-forward layers."""
    prompt_layers: Annotated[int, Meta(ge=1, le=32)] = 2
    completion_layers: Annotated[int, Meta(ge=1, le=32)] = 2


class _Context(NamedTuple):
    """The encoded prompts."""

    nodes: PromptNodes
    states: Tensor
    keys_and_values: list[tuple[Tensor, Tensor]]
    """For each completion layer."""
    pointer_nodes: PointerNodes

    def select_rows(self, rows: Tensor) -> _Context:
        return _Context(
            PromptNodes(*(array[rows.cpu().numpy()] for array in self.nodes)),
            self.states[rows],
            [(keys[rows], values[rows]) for keys, values in self.keys_and_values],
            PointerNodes(*(tensor[rows] for tensor in self.pointer_nodes)),
        )


class _CompletionInputs(NamedTuple):
    """(B, T) tokens, as ``extract_token_features`` returns them."""

    labels: Ints
    positions_m: Float32s
    partial_numbers: Float32s

    def select_last_token(self) -> _CompletionInputs:
        return _CompletionInputs._make(array[:, -1:] for array in self)


class PooledModel(LanguageModel):
    """A model for the compact layout with windows, trained from scratch. It always computes in float32."""

    max_batch_tokens = 200_000

    def __init__(self, vocabulary: Vocabulary, config: PooledModelConfig) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.config = config
        width = config.width
        # One table for the nodes, and one for each label column of the completion.
        self.labels = nn.Embedding((1 + LABEL_COUNT) * TYPE_COUNT, width)
        nn.init.normal_(self.labels.weight, std=0.3)
        self.embed_node = nn.Linear(NODE_INPUT_WIDTH, width)
        self.embed_cursor = nn.Linear(CURSOR_INPUT_WIDTH + _UNCOVERED_WIDTH + 2, width)
        self.embed_current_node = nn.Linear(2 * width, width, bias=False)
        layer_count = config.prompt_layers + config.completion_layers
        self.layers = nn.ModuleList(SpatialAttentionLayer(width, HEAD_COUNT, config.hidden) for _ in range(layer_count))
        self.head = PointerHead(width, vocabulary)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.labels.weight.device

    @property
    def half_side_m(self) -> float:
        """Half the side of a tile's input."""
        return self.vocabulary.settings.tile_m / 2 + self.vocabulary.settings.margin_m

    def forward(self, prompt: Tensor, completion: Tensor) -> ModelOutput:
        """See ``LanguageModel.forward``. The auxiliary loss is that of the nodes' existence."""
        with torch.autocast(self.device.type, enabled=False):
            context = self.encode_prompt(prompt)
            tokens = torch.cat((prompt[:, -1:], completion), 1).cpu().numpy()
            noise_m = torch.randn(*tokens.shape, 2, dtype=torch.float64).numpy() * INPUT_NOISE_STD_M * self.training
            inputs = self.extract_inputs(tokens, noise_m)
            has_state = self.flag_state_tokens(inputs.labels[:, :-1])
            is_used = has_state & (tokens[:, 1:] != PAD)
            columns = np.argsort(~is_used, axis=1, kind="stable")[:, : is_used.sum(axis=1).max()]
            rows = np.arange(len(tokens))[:, None]
            state_inputs = _CompletionInputs._make(array[rows, columns] for array in inputs)
            distribution = self.predict_pairs(state_inputs, CursorState.from_nodes(context.nodes), context)
            targets = functional.pad(completion, (0, 1), value=PAD)
            first_terms, second = self.head.condition_on_first(
                distribution, targets.gather(1, self._to_tensor(columns))
            )
            second_terms = compute_log_likelihoods(
                second, targets.gather(1, self._to_tensor(columns + 1)), self.vocabulary
            )
            term_indices = self._to_tensor(2 * (is_used.cumsum(axis=1) - 1) + ~has_state)
            log_probabilities = torch.stack((first_terms, second_terms), -1).flatten(1).gather(1, term_indices)
            existence_loss = self._compute_existence_loss(tokens, context)
        return ModelOutput(
            log_probabilities, context.states, self._to_tensor(context.nodes.token_nodes), existence_loss
        )

    def start_decoding(self, prompt: Tensor) -> DecodingState:
        """Encode ``prompt``."""
        return _PooledDecodingState(self, prompt)

    def encode_prompt(self, prompt: Tensor) -> _Context:
        """Pool and encode (B, P) tokens."""
        nodes = pool_prompts(prompt.cpu().numpy(), self.vocabulary)
        positions_m = self._to_tensor(nodes.positions_m)
        tangents = self._to_tensor(nodes.tangents)
        labels = self._to_tensor(nodes.labels)
        is_valid = labels != PAD
        has_position = is_valid & (torch.arange(labels.shape[1], device=self.device) > 0)
        spatial_keys = build_spatial_keys(positions_m, has_position, is_valid)
        states = 2 * self.embed_node(self._to_tensor(build_node_inputs(nodes, self.half_side_m)))
        states = states + self.labels(torch.where(is_valid, labels, PAD_TYPE))
        # One head follows the detections through a node, and one those near it. The others are only spatial.
        mask = positions_m.new_zeros(len(labels), HEAD_COUNT, labels.shape[1], labels.shape[1])
        mask[:, 0] = 5 * self._to_tensor(nodes.line_links)
        mask[:, 2] = 5 * self._to_tensor(nodes.local_links)
        normalized = normalize_states(states)
        keys_and_values = []
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, SpatialAttentionLayer)
            keys, values = layer.project_keys_and_values(normalized, spatial_keys)
            if index < self.config.prompt_layers:
                states = layer(states, normalized, positions_m, keys, values, mask, tangents)
                normalized = normalize_states(states)
            else:
                keys_and_values.append((keys.contiguous(), values.contiguous()))
        pointer_nodes = self.head.build_nodes(normalized, positions_m, tangents, has_position)
        return _Context(nodes, normalized, keys_and_values, pointer_nodes)

    def extract_inputs(self, tokens: Ints, noise_m: Floats | None = None) -> _CompletionInputs:
        """Parse (B, T) tokens that start with the prompt's last one, and move their points by ``noise_m``."""
        noise_m = np.zeros((*tokens.shape, 2)) if noise_m is None else noise_m
        labels, positions_m, features = extract_token_features(tokens, self.vocabulary, noise_m, is_causal=True)
        return _CompletionInputs(labels, positions_m, features[..., PARTIAL_NUMBER_FEATURE:])

    def flag_state_tokens(self, labels: Ints) -> Bools:
        """Return which tokens pass through the layers. The successor of any other is predicted by the one before it."""
        token_types = labels[..., TYPE_LABEL]
        return ((token_types != X_TYPE) & (token_types != CLOSE_TOKEN)) | self.vocabulary.settings.digits

    def predict_pairs(self, inputs: _CompletionInputs, state: CursorState, context: _Context) -> PairDistribution:
        """Advance ``state`` by the (B, T) ``inputs``, and predict the two tokens after each."""
        nodes = context.nodes
        cursors = np.empty(inputs.labels.shape[:2], CURSOR)
        pair_array = np.zeros((*cursors.shape, len(PAIR_FEATURE_WEIGHTS), nodes.labels.shape[1]), np.float32)
        geometry_m = (float(self.vocabulary.settings.step_m), float(self.half_side_m))
        labels = np.ascontiguousarray(inputs.labels)
        points_m = np.ascontiguousarray(inputs.positions_m)
        advance_cursors(state, labels, points_m, nodes, geometry_m, cursors, pair_array)
        pair_features = self._to_tensor(pair_array)
        positions_m = self._to_tensor(cursors["position"])
        headings = self._to_tensor(cursors["heading"])
        states = self._embed_cursors(inputs, cursors, pair_features[:, :, :2], context)
        # Two heads look for nodes that are not yet covered, and one follows the detections through the cursor's node.
        mask = pair_features[:, :, [0, 1, LOCAL_LINK_FEATURE, 0]].transpose(1, 2)
        mask = mask * mask.new_tensor((-7.0, -7.0, 5.0, 0.0))[:, None, None]
        completion_layers = list(self.layers)[self.config.prompt_layers :]
        for layer, (keys, values) in zip(completion_layers, context.keys_and_values, strict=True):
            states = layer(states, normalize_states(states), positions_m, keys, values, mask, headings)
        return self.head(normalize_states(states), positions_m, headings, pair_features, context.pointer_nodes)

    def _embed_cursors(
        self, inputs: _CompletionInputs, cursors: Records, coverage: Tensor, context: _Context
    ) -> Tensor:
        """Embed (B, T) cursors with their node's state, and what the (B, T, radii, N) ``coverage`` leaves."""
        nodes = context.nodes
        cursor_inputs, is_forward = build_cursor_inputs(cursors, nodes, self.half_side_m)
        existence = context.pointer_nodes.existence_logits.detach().sigmoid()
        weights = existence[..., None] ** 2 * self._to_tensor(nodes.labels[..., None] == CATEGORY_TOKENS)
        uncovered = ((1 - coverage).flatten(1, 2) @ weights).log1p().reshape(*cursors.shape, -1)
        features = torch.cat((self._to_tensor(cursor_inputs), uncovered, self._to_tensor(inputs.partial_numbers)), -1)
        node_ids = self._to_tensor(cursors["node"])[..., None]
        node_states = context.states.gather(1, node_ids.expand(-1, -1, self.config.width))
        forward_mask = self._to_tensor(is_forward)[..., None]
        oriented_states = torch.cat((node_states * forward_mask, node_states * ~forward_mask), -1)
        label_ids = self._to_tensor(inputs.labels + TYPE_COUNT * np.arange(1, LABEL_COUNT + 1))
        return (
            2 * self.embed_cursor(features) + self.embed_current_node(oriented_states) + self.labels(label_ids).sum(2)
        )

    def _compute_existence_loss(self, tokens: Ints, context: _Context) -> Tensor:
        labels, positions_m, _ = self.extract_inputs(tokens)
        targets = self._to_tensor(compute_existence_targets(labels, positions_m, context.nodes))
        weights = self._to_tensor(np.isin(context.nodes.labels, CATEGORY_TOKENS)).float()
        logits = context.pointer_nodes.existence_logits
        loss_sum = functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
        return loss_sum / weights.sum().clamp(min=1)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        """Move ``array`` to the device, with real numbers as float32 and complex numbers as a last axis of two."""
        if array.dtype.kind == "c":
            array = np.stack((array.real, array.imag), -1)
        dtype = np.float32 if array.dtype.kind == "f" else array.dtype
        return torch.from_numpy(np.ascontiguousarray(array, dtype)).to(self.device)


class _PooledDecodingState(DecodingState):
    """The rows stay in phase, so the layers run for every second token only."""

    def __init__(self, model: PooledModel, prompt: Tensor) -> None:
        self._model = model
        self._context = model.encode_prompt(prompt)
        self._initial_nodes = self._context.nodes
        self._existence = self._context.pointer_nodes.existence_logits.sigmoid().cpu().numpy()
        self._cursor_state = CursorState.from_nodes(self._context.nodes)
        self._tokens = prompt[:, -1:]
        self._distribution: PairDistribution | None = None
        self._rows = torch.arange(len(prompt), device=model.device)
        """The active rows, as indices into ``_context``. Rows are removed from it only before the layers run."""

    def predict_log_probabilities(self) -> Tensor:
        """See ``DecodingState``. This advances the cursors: call it once a step."""
        model = self._model
        inputs = model.extract_inputs(self._tokens.cpu().numpy()).select_last_token()
        if self._distribution is None or model.flag_state_tokens(inputs.labels).any():
            self._remove_finished_rows()
            self._distribution = self._penalize_points(model.predict_pairs(inputs, self._cursor_state, self._context))
            distribution = self._distribution.first
        else:
            pairs = self._distribution.select_rows(self._rows)
            _, distribution = model.head.condition_on_first(pairs, self._tokens[:, -1:])
        max_value_m = model.half_side_m + MAX_CROSSING_OVERHANG_M
        distribution = self._penalize_types(distribution, inputs.labels[:, 0, TYPE_LABEL])
        return compute_next_log_probabilities(distribution, model.vocabulary, max_value_m)

    def append_tokens(self, active_rows: Tensor, tokens: Tensor) -> None:
        """See ``DecodingState``."""
        self._rows = self._rows[active_rows]
        self._tokens = torch.cat((self._tokens[active_rows], tokens[:, None]), 1)

    def score_lines(self, row: int, polylines: Sequence[Polyline]) -> list[Polyline]:
        """Give each line the predicted existence of its nodes, as its confidences and their mean."""
        nodes = PromptNodes._make(array[row] for array in self._initial_nodes)
        return [score_polyline(line, nodes, self._existence[row]) for line in polylines]

    def _remove_finished_rows(self) -> None:
        if len(self._rows) < len(self._context.states):
            self._context = self._context.select_rows(self._rows)
            self._cursor_state = CursorState(*(array[self._rows.cpu().numpy()] for array in self._cursor_state))
            self._rows = torch.arange(len(self._rows), device=self._rows.device)

    def _penalize_points(self, pairs: PairDistribution) -> PairDistribution:
        """Penalize components, and lower the probability of a coordinate by the weight that they lose."""
        first = pairs.first
        means_m = (first.means_m[:, 0].cpu().numpy() + 1j * pairs.y_means_m[:, 0].cpu().numpy()).astype(np.complex128)
        penalties = compute_component_penalties(self._cursor_state, means_m)
        log_weights = first.log_weights - first.log_weights.new_tensor(penalties)[:, None]
        log_total = log_weights.logsumexp(-1, keepdim=True)
        type_logits = first.type_log_probabilities
        type_logits = torch.cat((type_logits[..., :-1], type_logits[..., -1:] + log_total), -1)
        return pairs._replace(first=TokenDistribution(type_logits, log_weights - log_total, *first[2:]))

    def _penalize_types(self, distribution: TokenDistribution, last_types: Ints) -> TokenDistribution:
        rows = self._rows.cpu().numpy()
        state = CursorState(*(array[rows] for array in self._cursor_state))
        logits = distribution.type_log_probabilities
        existence = self._context.pointer_nodes.existence_logits[self._rows].sigmoid().cpu().numpy()
        category_penalties = compute_category_penalties(
            state, self._context.nodes.labels[rows], existence, logits.shape[-1]
        )
        is_between_lines = (last_types == CLOSE_TOKEN) | (self._tokens.shape[1] == 1)
        closing_penalties = compute_closing_penalties(state.cursors, logits.shape[-1])
        penalties = is_between_lines[:, None] * category_penalties + (last_types == Y_TYPE)[:, None] * closing_penalties
        logits = logits - logits.new_tensor(penalties)[:, None]
        return distribution._replace(type_log_probabilities=logits.log_softmax(-1))
