"""Configuration and argument validation that the llm and camera trainers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
from accelerate import Accelerator, PartialState

from laneweave.nn.devices import has_bfloat16, select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

MAX_SEED = 2**32 - 1
RANK_TIMEOUT = timedelta(days=1)
"""The other ranks wait while the first prepares the data, which takes longer than NCCL's default of 10 minutes."""


@dataclass(frozen=True)
class StageConfig:
    """The schedule of one training stage. A step accumulates ``accumulation_steps`` batches of about ``batch_size``."""

    steps: int
    batch_size: int
    accumulation_steps: int
    learning_rate: float
    warm_up_steps: int
    validation_examples: int = 0

    @property
    def effective_warm_up_steps(self) -> float:
        """``warm_up_steps``, limited to a quarter of ``steps`` for runs that were shortened."""
        return max(1, min(self.warm_up_steps, self.steps / 4))


def serialize_recipe(recipe: object) -> Any:
    """Convert ``recipe`` to JSON types for a checkpoint header, which stores ``accumulation_steps`` as ``parts``."""

    def rename_keys(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {"parts" if key == "accumulation_steps" else key: rename_keys(item) for key, item in value.items()}

    return rename_keys(msgspec.to_builtins(recipe))


def get_preset[T](name: str, presets: Mapping[str, T]) -> T:
    """Return ``presets[name]``, or raise an ``InputError`` that lists the presets."""
    if name not in presets:
        raise InputError(f"there is no preset {name!r}: preset (--preset) must be {' or '.join(presets)}")
    return presets[name]


def override_settings[T](settings: T, overrides: Mapping[str, object]) -> T:
    """Return a validated copy of a msgspec struct with ``overrides``, whose values may be command-line strings."""
    try:
        return msgspec.convert(msgspec.to_builtins(settings) | overrides, type(settings), strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"invalid settings (--set): {error}") from None


def validate_seed(seed: int) -> int:
    """Return ``seed`` if both NumPy and PyTorch accept it."""
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed (--seed) must be from 0 to {MAX_SEED}, got {seed}")
    return seed


def resolve_model_directory(out: PathLike) -> Path:
    """Return ``out`` as an absolute path. A file there is rejected before training starts."""
    directory = Path(out).expanduser().absolute()
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file: out (--out) must be a directory for the model")
    return directory


def create_accelerator(device: str | torch.device | None) -> Accelerator:
    """Join the process group of ``accelerate launch``, if any, with bfloat16 autocast if the device supports it.

    Call this before anything uses a GPU: until it has assigned one to this rank, ``cuda`` means the host's first.

    Args:
        device: ``cpu``, ``cuda``, or ``None`` for the GPU if there is one.
    """
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if name not in ("cpu", "cuda"):
        raise InputError(f"device (--device) must be cpu or cuda, got {name}: select a GPU with CUDA_VISIBLE_DEVICES")
    PartialState(cpu=name == "cpu", timeout=RANK_TIMEOUT)  # Makes this rank's GPU the current device.
    return Accelerator(cpu=name == "cpu", mixed_precision="bf16" if has_bfloat16(select_device(name)) else "no")
