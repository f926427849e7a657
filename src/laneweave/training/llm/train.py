"""Training MapMergeLLM: build the recipe and the data, run both stages, and write the checkpoint."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from laneweave.engines.llm.checkpoint import save_model
from laneweave.engines.llm.language_model import LanguageModel
from laneweave.engines.llm.pooled.model import PooledModel, PooledModelConfig
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.evaluation.pairing import MapSource, load_truth_maps
from laneweave.formats.ground_truth import read_worlds
from laneweave.model import Drive, World
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.training.config import (
    create_accelerator,
    get_preset,
    override_settings,
    resolve_model_directory,
    serialize_recipe,
    validate_seed,
)
from laneweave.training.llm.presets import PRESETS, Recipe
from laneweave.training.llm.streams import ExampleStream
from laneweave.training.llm.trainer import Trainer
from laneweave.training.loader import validate_workers
from laneweave.training.loop import create_checkpoint_directory
from laneweave.training.scenes import RecordedScenes, SceneSource, SimulatedScenes, TrainingScene

DIGIT_TOKEN_LIMIT_FACTOR = 4
"""With ``digits``, the small model's default token limits are multiplied by this."""
VALIDATION_SEED_KEY = 2**32 - 1


class _MixedScenes(NamedTuple):
    """A ``SceneSource`` that takes a batch from ``towns`` with probability ``town_fraction``, else from ``maps``."""

    maps: SceneSource
    towns: SceneSource
    town_fraction: float

    def sample_batch(self, rng: np.random.Generator) -> Iterator[TrainingScene]:
        return (self.towns if rng.random() < self.town_fraction else self.maps).sample_batch(rng)


class _TrainingData(NamedTuple):
    description: str
    """Stored in the checkpoint header."""
    training_scenes: SceneSource
    validation_scenes: SceneSource


def train_llm(
    out: PathLike,
    *,
    preset: str = "small",
    base: PathLike | None = None,
    maps: PathLike | Mapping[str, World] | None = None,
    town_fraction: float = 0.0,
    drives: Iterable[Drive] | None = None,
    truth: MapSource | None = None,
    steps: int | None = None,
    pretraining_steps: int | None = None,
    digits: bool = False,
    association: bool = True,
    settings: dict[str, object] | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
    progress: Progress = skip_progress,
) -> dict[str, float]:
    """Train a language model to merge, write it to the directory ``out``, and return each stage's validation loss.

    Intermediate checkpoints are written to a directory beside ``out``, from which an identical call resumes.

    Args:
        preset: ``small``, which trains from scratch, or ``paper``, which adapts a pretrained model.
        base: The name or directory of a pretrained model to use instead of the paper's.
        maps: Ground truth maps to corrupt instead of generated towns: a file, an Argoverse 2 or nuScenes root,
            or worlds by name.
        town_fraction: With ``maps``, the fraction of the scenes that still come from generated towns.
        drives: Real detections to train on. Requires ``truth``, their ground truth.
        steps: The number of optimizer steps in stage 2.
        pretraining_steps: The number of optimizer steps in stage 1. 0 skips that stage.
        digits: Encode values as digit tokens instead of coordinate tokens.
        association: Whether to add the line-level association loss.
        settings: Overrides of the preset's ``LlmSettings``, such as ``{"tile_m": 60}``.
        device: ``cpu`` or ``cuda``. The default is the GPU if there is one.
        workers: The number of processes that generate batches ahead of the step. The default depends on the cores.
    """
    recipe = _build_recipe(preset, base, steps, pretraining_steps, {"digits": digits, **(settings or {})})
    recipe = replace(recipe, association=association, seed=validate_seed(seed), town_fraction=town_fraction)
    validate_workers(workers)
    output_directory = resolve_model_directory(out)
    accelerator = create_accelerator(device)
    progress = progress if accelerator.is_main_process else skip_progress
    data = _load_training_data(recipe, maps, drives, truth, progress)
    model = create_model(recipe, accelerator.device)
    checkpoint_directory = create_checkpoint_directory(output_directory, recipe, data.training_scenes)
    trainer = Trainer(model, recipe, checkpoint_directory, accelerator, progress)
    losses = {}
    for stage in (1, 2):
        config = recipe.get_stage_config(stage)
        if not config.steps or not model.get_trainable_parameters(stage):
            continue
        stream = ExampleStream(data.training_scenes, model.vocabulary, stage, config, seed)
        validation_stream = replace(stream, scenes=data.validation_scenes)
        validation_count = min(config.validation_examples, config.steps * config.accumulation_steps * config.batch_size)
        validation_examples = validation_stream.sample_examples(validation_count, VALIDATION_SEED_KEY)
        losses[f"stage {stage}"] = trainer.train_stage(stage, stream.create_loader(workers), validation_examples)
    if accelerator.is_main_process:
        provenance = {**serialize_recipe(recipe), "data": data.description, "validation_losses": losses}
        save_model(model, output_directory, provenance)
        shutil.rmtree(checkpoint_directory)
    accelerator.wait_for_everyone()
    return losses


def create_model(recipe: Recipe, device: torch.device) -> LanguageModel:
    """Return the untrained model of ``recipe``, initialized from its seed."""
    torch.manual_seed(recipe.seed)
    if recipe.base is None:
        return PooledModel(Vocabulary.from_settings(recipe.settings), PooledModelConfig()).to(device)
    # Deferred, since importing transformers takes seconds and small models do not need it.
    from laneweave.engines.llm.pretrained import PretrainedModel

    model = PretrainedModel.from_base(recipe.base, recipe.settings, recipe.rank, device)
    if device.type == "cuda":
        model.enable_activation_checkpointing()
    return model.to(device)


def _build_recipe(
    preset: str, base: PathLike | None, steps: int | None, pretraining_steps: int | None, overrides: dict[str, object]
) -> Recipe:
    recipe = get_preset(preset, PRESETS)
    is_small = recipe.base is None
    if is_small and base is not None:
        raise InputError(
            f"base (--base) is {str(base)!r}, but the preset {preset!r} trains from scratch: use preset='paper' "
            "(--preset paper) to adapt a pretrained model"
        )
    if steps is not None and steps < 1:
        raise InputError(f"steps (--steps) must be at least 1, got {steps}")
    if pretraining_steps is not None and pretraining_steps < 0:
        raise InputError(f"pretraining_steps (--pretraining-steps) must be at least 0, got {pretraining_steps}")
    if is_small and overrides["digits"]:
        overrides = {
            "prompt_tokens": DIGIT_TOKEN_LIMIT_FACTOR * recipe.settings.prompt_tokens,
            "answer_tokens": DIGIT_TOKEN_LIMIT_FACTOR * recipe.settings.answer_tokens,
            **overrides,
        }
    settings = override_settings(recipe.settings, overrides)
    for name in ("layout", "windows", "canonical_inputs") if is_small else ():
        expected = getattr(recipe.settings, name)
        if (value := getattr(settings, name)) != expected:
            raise InputError(f"{name} in settings (--set) must be {expected!r} for the small model, got {value!r}")
    if pretraining_steps is None:
        pretraining_steps = recipe.coordinates.steps
    return replace(
        recipe,
        base=recipe.base if base is None else str(base),
        settings=settings,
        coordinates=replace(recipe.coordinates, steps=pretraining_steps),
        merging=replace(recipe.merging, steps=steps or recipe.merging.steps),
    )


def _load_training_data(
    recipe: Recipe,
    maps: PathLike | Mapping[str, World] | None,
    drives: Iterable[Drive] | None,
    truth: MapSource | None,
    progress: Progress,
) -> _TrainingData:
    if not 0 <= recipe.town_fraction < 1 or (recipe.town_fraction and maps is None):
        raise InputError(
            "town_fraction (--town-fraction) must be at least 0 and below 1, and needs maps (--maps), got "
            f"{recipe.town_fraction!r}"
        )
    if (drives is None) != (truth is None):
        received = "truth" if drives is None else "drives"
        raise InputError(f"drives and truth (--drives and --truth) must be passed together, got only {received}")
    if drives is not None and truth is not None:
        if maps is not None:
            raise InputError("pass either maps (--maps) or drives and truth (--drives and --truth), got both")
        truth_maps = load_truth_maps(truth)
        drive_splits = _split_for_validation(sorted(drives, key=lambda drive: drive.name))
        return _TrainingData("detections", *(RecordedScenes(split, truth_maps) for split in drive_splits))
    if maps is None:
        return _TrainingData("generated towns", SimulatedScenes(recipe.errors), SimulatedScenes(recipe.errors))
    worlds = maps if isinstance(maps, Mapping) else read_worlds(maps, progress=progress)
    if not worlds:
        raise InputError("maps must contain at least one world, got none")
    for name, world in worlds.items():
        if not world.lanes and not world.recorded_poses:
            raise InputError(f"the map {name!r} in maps (--maps) has neither lanes nor recorded drives to crop along")
    world_splits = _split_for_validation(list(worlds.values()))
    towns = SimulatedScenes(recipe.errors)
    sources = (_MixedScenes(replace(towns, worlds=split), towns, recipe.town_fraction) for split in world_splits)
    return _TrainingData("truth maps", *sources)


def _split_for_validation[T](items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Hold out the last tenth. With fewer than five ``items``, validation samples other scenes from the same ones."""
    validation_count = (len(items) + 5) // 10
    return (items[:-validation_count], items[-validation_count:]) if validation_count else (items, items)
