"""The interface of a language model, as training and decoding use it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.vocabulary import PAD, Vocabulary


class ModelOutput(NamedTuple):
    """The result of teacher forcing."""

    log_probabilities: Tensor
    """(B, C), of the completion's tokens."""
    prompt_states: Tensor
    """(B, N, width) final hidden states."""
    state_indices: Tensor
    """(B, P): the state of each token of the prompt."""
    auxiliary_loss: Tensor | float = 0.0
    """Added to the token loss."""


class DecodingState:
    """A batch of partial completions with its key-value cache."""

    def predict_log_probabilities(self) -> Tensor:
        """Return the (B, vocabulary size) log-probabilities of the next token."""
        raise NotImplementedError

    def append_tokens(self, active_rows: Tensor, tokens: Tensor) -> None:
        """Reduce the batch to the indices ``active_rows``, and append one of ``tokens`` to each of them."""
        raise NotImplementedError

    def score_lines(self, row: int, polylines: Sequence[Polyline]) -> list[Polyline]:
        """Return the lines of a ``row`` of the initial batch with their final scores, by default unchanged."""
        return list(polylines)


class LanguageModel(nn.Module):
    """Prompts are (B, P) tokens padded on the left, and completions are (B, C) tokens padded on the right."""

    vocabulary: Vocabulary
    max_batch_tokens = 48_000
    """The limit on a decoding batch's rows times the sum of its prompt length and ``answer_tokens``."""

    def forward(self, prompt: Tensor, completion: Tensor) -> ModelOutput:
        """Evaluate ``completion`` after ``prompt``."""
        raise NotImplementedError

    def start_decoding(self, prompt: Tensor) -> DecodingState:
        """Prefill the key-value cache with ``prompt``."""
        raise NotImplementedError

    def get_checkpoint_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a checkpoint stores, by name."""
        return self.get_trainable_parameters(1) | self.get_trainable_parameters(2)

    def get_trainable_parameters(self, stage: int) -> dict[str, nn.Parameter]:
        """Return the parameters that training ``stage`` 1 or 2 updates, by name."""
        return dict(self.named_parameters())

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device


def pad_sequences(sequences: Sequence[Sequence[int]], side: Literal["left", "right"]) -> Tensor:
    """Stack integer sequences of different lengths into a (B, maximum length) tensor, padded with ``PAD``."""
    tensors = [torch.as_tensor(sequence, dtype=torch.int64) for sequence in sequences]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side=side)
