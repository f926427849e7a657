"""The special tokens and coordinate tokens in which maps are encoded (section 3.3)."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from laneweave.engines.llm.settings import LlmSettings
from laneweave.model.arrays import Floats

Tokens = tuple[int, ...]
PAD = -1
"""The padding token. Prompts are padded on the left, and completions on the right."""

DIGITS = "0123456789"
NUMBER_CHARACTERS = "-" + DIGITS
SPECIAL_TOKEN_TEXTS = {
    **{"start": "local maps:", "frame": "\nframe ", "score": " score ", "answer": "\nglobal map:", "end": "\n"},
    **{"divider": "[divider", "boundary": "[boundary", "ped_crossing": "[crossing", "close": "]"},
    **{"before_x": ",(", "before_y": ",", "after_y": ")", "task_before_x": " [", "task_after_y": "]"},
    **{"plus": " +", "minus": " -", "equals": " =", "colon": ":", "gives": " ->"},
    **{"mid": "mid:", "sorty": "sorty:", "near": "near", "bbox": "bbox:"},
    **{character: character for character in NUMBER_CHARACTERS},
}
"""The text that a pretrained model sees for each special token. Checkpoints depend on the names and their order."""
_POINT_PREFIXES = ("before_x", "task_before_x")
_NUMBER_TERMINATORS = ("before_y", "after_y", "task_after_y")


class Vocabulary:
    """Token ids: special tokens below ``first_coordinate_token``, then one token for each quantized value.

    A special token has several ids if a pretrained tokenizer splits its text, and none if the layout omits it. With
    ``settings.digits`` there are no coordinate tokens.
    """

    def __init__(
        self, settings: LlmSettings, special_tokens: Mapping[str, Sequence[int]], first_coordinate_token: int
    ) -> None:
        self.settings = settings
        self.special_tokens: dict[str, Tokens] = {name: tuple(special_tokens[name]) for name in SPECIAL_TOKEN_TEXTS}
        self.first_coordinate_token = first_coordinate_token
        self._max_value = settings.max_quantized_value
        self.coordinate_token_count = 0 if settings.digits else 2 * settings.max_quantized_value + 1

    @classmethod
    def from_tokenizer(cls, settings: LlmSettings, encode: Callable[[str], Sequence[int]], base_size: int) -> Self:
        """Extend a pretrained vocabulary of ``base_size`` tokens, whose tokenizer is ``encode``."""
        special_tokens = {
            name: () if _is_omitted(name, settings) else encode(text) for name, text in SPECIAL_TOKEN_TEXTS.items()
        }
        return cls(settings, special_tokens, base_size)

    @classmethod
    def from_settings(cls, settings: LlmSettings) -> Self:
        """Build a standalone vocabulary, in which a special token's id is its index in ``SPECIAL_TOKEN_TEXTS``."""
        special_tokens = {
            name: () if _is_omitted(name, settings) else (token,) for token, name in enumerate(SPECIAL_TOKEN_TEXTS)
        }
        return cls(settings, special_tokens, len(SPECIAL_TOKEN_TEXTS))

    def __len__(self) -> int:
        return self.first_coordinate_token + self.coordinate_token_count

    def quantize_values(self, values_m: Floats) -> list:
        """Return nested lists of integer multiples of ``resolution_m``, clipped to ``range_m`` (equation 8)."""
        values = np.minimum(np.maximum(values_m / self.settings.resolution_m, -self._max_value), self._max_value)
        return np.rint(values).astype(np.int64).tolist()

    def encode_digits(self, value: int) -> Tokens:
        """Return the sign and digit tokens of a quantized value."""
        return tuple(token for character in str(value) for token in self.special_tokens[character])

    def encode_value(self, value: int) -> Tokens:
        """Return the coordinate token of a quantized value, or its digit tokens with ``settings.digits``."""
        if self.settings.digits:
            return self.encode_digits(value)
        return (self.first_coordinate_token + self._max_value + value,)

    def decode_value_m(self, tokens: Sequence[int]) -> float:
        """Invert ``quantize_values`` and ``encode_value``."""
        if self.settings.digits:
            value = int("".join(self._characters_by_token[token] for token in tokens))
        else:
            value = tokens[0] - self.first_coordinate_token - self._max_value
        return value * self.settings.resolution_m

    @cached_property
    def _characters_by_token(self) -> dict[int, str]:
        return {self.special_tokens[character][0]: character for character in NUMBER_CHARACTERS}


def _is_omitted(name: str, settings: LlmSettings) -> bool:
    """The compact layout omits punctuation, except for the terminators that separate numbers written in digits."""
    omitted_names = _POINT_PREFIXES if settings.digits else _POINT_PREFIXES + _NUMBER_TERMINATORS
    return settings.layout == "compact" and name in omitted_names
