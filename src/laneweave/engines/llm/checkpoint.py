"""Saving and loading language models. The checkpoint header stores the settings and the architecture."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import msgspec
import torch
from msgspec import Meta

from laneweave.engines.llm.language_model import LanguageModel
from laneweave.engines.llm.pooled.model import PooledModel, PooledModelConfig
from laneweave.engines.llm.settings import LlmSettings
from laneweave.engines.llm.small_model import SmallModel, SmallModelConfig
from laneweave.engines.llm.vocabulary import SPECIAL_TOKEN_TEXTS, Vocabulary
from laneweave.nn.checkpoints import (
    SHAPE_MISMATCH_MESSAGE,
    CheckpointFormat,
    CheckpointHeader,
    WeightShapes,
    limit_parameter_count,
)
from laneweave.nn.devices import select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra
from laneweave.runtime.filesystem import PathLike

if TYPE_CHECKING:
    from laneweave.engines.llm.pretrained import PretrainedModel

FORMAT_VERSION = 1
FILE_NAME = "laneweave.safetensors"
"""Not ``model.safetensors``, which would overwrite a pretrained model in the same directory."""
SHIPPED = Path(__file__).with_name("shipped")
"""The directory of the default checkpoint."""

_TokenIds = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=64)]


class _AdapterConfig(msgspec.Struct):
    base: str
    rank: Annotated[int, Meta(ge=1, le=1024)]
    special_tokens: dict[str, _TokenIds] = msgspec.field(name="words")
    first_coordinate_token: int = msgspec.field(name="first_value")


class _Header(CheckpointHeader):
    """One of ``pooled``, ``small`` and ``adapted`` is set."""

    settings: LlmSettings
    recipe: dict[str, Any]
    pooled: PooledModelConfig | None = None
    small: SmallModelConfig | None = None
    adapted: _AdapterConfig | None = None


_FORMAT = CheckpointFormat("laneweave train llm", FILE_NAME, FORMAT_VERSION, _Header)


def save_model(model: LanguageModel, directory: PathLike, recipe: dict[str, Any]) -> None:
    """Atomically write a model's trainable weights and its settings. ``recipe`` is stored as provenance only."""
    vocabulary = model.vocabulary
    header = _Header(vocabulary.settings, recipe, format_version=FORMAT_VERSION)
    if isinstance(model, PooledModel):
        header.pooled = model.config
    elif isinstance(model, SmallModel):
        header.small = model.config
    else:
        pretrained = cast("PretrainedModel", model)
        header.adapted = _AdapterConfig(
            pretrained.base, pretrained.rank, vocabulary.special_tokens, vocabulary.first_coordinate_token
        )
    _FORMAT.write_weights(directory, header, model.get_checkpoint_parameters())


def load_model(path: PathLike | None = None, device: str | None = None) -> LanguageModel:
    """Load a checkpoint file or directory for inference: by default the shipped one, on the GPU if there is one."""
    torch_device = select_device(device)
    model = _FORMAT.read_model(
        path or SHIPPED, partial(_build_model, torch_device), LanguageModel.get_checkpoint_parameters
    )
    return model.to(torch_device).eval()


def _build_model(device: torch.device, header: _Header, shapes: WeightShapes) -> LanguageModel:
    if header.pooled and header.settings.layout == "compact" and header.settings.windows:
        with limit_parameter_count(shapes):
            return PooledModel(Vocabulary.from_settings(header.settings), header.pooled)
    if header.small and header.settings.layout == "compact":
        with limit_parameter_count(shapes):
            return SmallModel(Vocabulary.from_settings(header.settings), header.small)
    adapter = header.adapted
    if not adapter or adapter.special_tokens.keys() != SPECIAL_TOKEN_TEXTS.keys():
        raise InputError(
            "its header describes no model: it needs 'pooled' with the compact layout and windows, 'small' with the "
            "compact layout, or 'adapted' with every special token"
        )
    vocabulary = Vocabulary(header.settings, adapter.special_tokens, adapter.first_coordinate_token)
    _validate_adapter(vocabulary, adapter.rank, shapes)
    require_extra("llm", "a pretrained language model", "transformers", "peft")
    # Deferred, since importing transformers takes seconds and small models do not need it.
    from laneweave.engines.llm.pretrained import PretrainedModel, load_backbone

    return PretrainedModel(load_backbone(adapter.base, device), adapter.base, vocabulary, adapter.rank)


def _validate_adapter(vocabulary: Vocabulary, rank: int, shapes: WeightShapes) -> None:
    """Check the header against itself and the weight shapes, before gigabytes of the base model are loaded."""
    reference_tokens = Vocabulary.from_settings(vocabulary.settings).special_tokens
    for name, tokens in vocabulary.special_tokens.items():
        is_used = bool(reference_tokens[name])
        if bool(tokens) != is_used or max(tokens, default=0) >= vocabulary.first_coordinate_token:
            accepted = f"one or more ids below {vocabulary.first_coordinate_token}" if is_used else "no ids"
            raise InputError(f"its header must give the special token {name!r} {accepted}, got {list(tokens)}")
    for substring, expected_rows in ((".lora_A.", rank), (".coordinate_rows", vocabulary.coordinate_token_count)):
        row_counts = {shape[0] for name, shape in shapes.items() if substring in name and shape}
        if (row_counts or {0}) != {expected_rows}:
            raise InputError(
                f"{SHAPE_MISMATCH_MESSAGE}: expected {expected_rows} rows in *{substring}*, got {sorted(row_counts)}"
            )
