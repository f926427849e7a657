"""Batched, grammar-constrained greedy decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.engines.llm.grammar import ACCEPT_STATE, START_STATE, Grammar
from laneweave.engines.llm.language_model import LanguageModel, pad_sequences
from laneweave.engines.llm.serialization import Polyline
from laneweave.model.arrays import Bools, Floats, Ints

MODE_SEARCH_RADIUS_M = 1.5
"""A coordinate is the mode of its distribution within this distance of the median."""
CONFIDENCE_RADIUS_M = 0.5
"""A coordinate's probability is the probability mass within this distance of it."""


class Completion(NamedTuple):
    """The parsed output for one prompt."""

    polylines: list[Polyline]
    is_truncated: bool
    """Whether ``answer_tokens`` forced a token other than the most likely grammatical one."""


class _DecodedTokens(NamedTuple):
    """The result of one decoding step for B rows."""

    tokens: Ints
    probabilities: Floats
    next_states: Ints
    is_forced: Bools
    """Whether the token limit changed the token."""


@torch.inference_mode()
def decode_prompts(model: LanguageModel, grammar: Grammar, prompts: Sequence[Sequence[int]]) -> list[Completion]:
    """Generate a completion for each prompt. Every completion parses, and ends within ``answer_tokens``."""
    max_length = model.vocabulary.settings.answer_tokens
    tokens = np.zeros((len(prompts), max_length), np.int64)
    probabilities = np.zeros((len(prompts), max_length))
    lengths = np.zeros(len(prompts), np.int64)
    is_truncated = np.zeros(len(prompts), bool)
    rows = np.arange(len(prompts))
    grammar_states = np.full(len(prompts), START_STATE)
    decoding_state = model.start_decoding(pad_sequences(prompts, "left").to(model.device))
    for step in range(max_length):
        log_probabilities = decoding_state.predict_log_probabilities().float()
        decoded = _select_tokens(log_probabilities, grammar, grammar_states, max_length - step)
        tokens[rows, step] = decoded.tokens
        probabilities[rows, step] = decoded.probabilities
        lengths[rows] = step + 1
        is_truncated[rows] |= decoded.is_forced
        active = np.flatnonzero(decoded.next_states != ACCEPT_STATE)
        if not len(active):
            break
        rows = rows[active]
        grammar_states = decoded.next_states[active]
        decoding_state.append_tokens(
            torch.as_tensor(active, device=model.device), torch.as_tensor(decoded.tokens[active], device=model.device)
        )
    completions = []
    for row, length in enumerate(lengths):
        polylines = grammar.parse_completion(tokens[row, :length].tolist(), probabilities[row, :length].tolist())
        completions.append(Completion(decoding_state.score_lines(row, list(polylines)), bool(is_truncated[row])))
    return completions


def _select_tokens(log_probabilities: Tensor, grammar: Grammar, states: Ints, remaining_length: int) -> _DecodedTokens:
    """Select each row's most likely symbol among those that let the completion end within ``remaining_length``."""
    vocabulary = grammar.vocabulary
    coordinate_logits = log_probabilities[:, vocabulary.first_coordinate_token :]
    # The coordinate tokens compete as one symbol: individually, each is less likely than even an unlikely end token.
    grouped = torch.cat((log_probabilities[:, grammar.symbols[:-1]], coordinate_logits.logsumexp(1, keepdim=True)), 1)
    symbol_logits = grouped.nan_to_num(-1e9, neginf=-1e9).cpu().numpy()
    required_lengths = grammar.min_tokens_to_accept[grammar.next_states[states]]
    valid_logits = np.where(np.isfinite(required_lengths), symbol_logits, -np.inf)
    columns = np.where(required_lengths < remaining_length, symbol_logits, -np.inf).argmax(axis=1)
    tokens = np.array(grammar.symbols)[columns]
    # The softmax over the grammatical symbols, evaluated at the selected one.
    selected_logits = valid_logits[np.arange(len(states)), columns, None]
    probabilities = 1 / np.exp(np.minimum(valid_logits - selected_logits, 50)).sum(axis=1)
    coordinate_rows = np.flatnonzero(columns == len(grammar.symbols) - 1)
    if len(coordinate_rows):
        distributions = coordinate_logits[coordinate_rows].softmax(1).nan_to_num()
        bins, bin_probabilities = _select_coordinates(distributions, vocabulary.settings.resolution_m)
        tokens[coordinate_rows] = vocabulary.first_coordinate_token + bins
        probabilities[coordinate_rows] *= bin_probabilities
    next_states = grammar.next_states[states, columns]
    return _DecodedTokens(tokens, probabilities, next_states, is_forced=columns != valid_logits.argmax(axis=1))


def _select_coordinates(distributions: Tensor, resolution_m: float) -> tuple[Ints, Floats]:
    """Return the local mode near the median of (B, coordinate count) distributions, and the probability around it.

    Lines are generated in sorted order, so the median is the first start point that is more likely present than absent.
    The global mode is only the most precisely localized start point, and selecting it would skip the earlier lines.
    """
    cumulative = distributions.cumsum(1)
    last_bin = distributions.shape[1] - 1
    search_radius = round(MODE_SEARCH_RADIUS_M / resolution_m)
    confidence_radius = round(CONFIDENCE_RADIUS_M / resolution_m)
    median = (cumulative < 0.5).sum(1, keepdim=True)
    window = (median + torch.arange(-search_radius, search_radius + 1, device=distributions.device)).clamp(0, last_bin)
    mode = window.gather(1, distributions.gather(1, window).argmax(1, keepdim=True))
    low = (mode - confidence_radius).clamp(min=0)
    high = (mode + confidence_radius).clamp(max=last_bin)
    probability = cumulative.gather(1, high) - cumulative.gather(1, low) + distributions.gather(1, low)
    return mode[:, 0].cpu().numpy(), probability[:, 0].cpu().numpy()
