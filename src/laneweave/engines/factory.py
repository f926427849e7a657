"""Creation of merge engines by name."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from laneweave.engines.base import EngineConfig, MergeEngine
from laneweave.engines.geometric import GeometricEngine
from laneweave.engines.learned.engine import LearnedEngine
from laneweave.engines.learned.weights import MergerWeights
from laneweave.runtime.errors import InputError
from laneweave.runtime.extras import require_extra
from laneweave.runtime.filesystem import PathLike

if TYPE_CHECKING:
    from laneweave.engines.llm.language_model import LanguageModel

type Model = MergerWeights | LanguageModel
"""A model that is already loaded."""


class _EngineSpec(NamedTuple):
    create: Callable[[Any], MergeEngine]
    """Takes the ``model`` argument of ``create_engine``, and raises ``InputError`` if it does not suit the engine."""
    is_sequential: bool = False


def _create_llm_engine(model: PathLike | LanguageModel | None) -> MergeEngine:
    require_extra("llm", "the llm engine", "torch", "safetensors")
    from laneweave.engines.llm.engine import LlmEngine  # Deferred, because it imports PyTorch.

    return LlmEngine.from_model(model)


_ENGINE_SPECS = {
    "learned": _EngineSpec(LearnedEngine.from_model),
    "geometric": _EngineSpec(GeometricEngine.from_model),
    # One model already occupies the GPU or all cores, and each worker would load another copy.
    "llm": _EngineSpec(_create_llm_engine, is_sequential=True),
}


def create_engine(name: str, model: PathLike | Model | None = None) -> MergeEngine:
    """Create an engine and load its model.

    Args:
        name: ``learned``, ``geometric`` or ``llm``.
        model: The path of a trained model, a loaded model, or None for the weights in the package.
    """
    return _get_spec(name).create(model)


def get_cached_engine(config: EngineConfig) -> MergeEngine:
    """Return this process's engine for ``config``. It is created again if the model's modification time changed."""
    modified_ns = Path(config.model_path).stat().st_mtime_ns if config.model_path else None
    return _create_engine_once(config, modified_ns)


def requires_sequential_jobs(config: EngineConfig) -> bool:
    """Return whether the engine must merge one tile at a time, in the calling process. This loads no model."""
    return _get_spec(config.name).is_sequential


@lru_cache(maxsize=1)
def _create_engine_once(config: EngineConfig, modified_ns: int | None) -> MergeEngine:
    """``modified_ns`` only serves as part of the cache key."""
    return create_engine(config.name, config.model_path)


def _get_spec(name: str) -> _EngineSpec:
    if not isinstance(name, str) or name not in _ENGINE_SPECS:
        raise InputError(f"there is no engine {name!r}: engine (--engine) must be one of {', '.join(_ENGINE_SPECS)}")
    return _ENGINE_SPECS[name]
