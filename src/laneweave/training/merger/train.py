"""Training and fine-tuning of the learned engine, with the loss of each network."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from laneweave.engines.learned.engine import EXTENSIONS, KEEP_LOGIT, LATERAL_SHIFT, LOG_ERROR, SPLIT_LOGIT
from laneweave.engines.learned.weights import (
    NETWORK_NAMES,
    RECORDED_SOURCE,
    VERTEX_NETWORK,
    MergerWeights,
    load_default_weights,
)
from laneweave.evaluation.pairing import MapSource
from laneweave.model import Drive
from laneweave.nn.devices import select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.overwrite import check_signature
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.training.loop import create_checkpoint_directory, run_training_loop
from laneweave.training.merger.examples import Example, ExampleJob, generate_examples
from laneweave.training.merger.labels import LOSS_WEIGHT
from laneweave.training.merger.network import build_networks, export_to_onnx
from laneweave.training.scenes import PAPER_PRESET_PROBABILITIES, RecordedScenes, SceneSource, SimulatedScenes

SCENES_PER_STEP = 16
MAX_SCENES = 100_000

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """The training settings. Model files store them under these field names."""

    source: str
    """A preset's name, or ``recorded``."""
    scenes: int
    """For the vertex network. The join and line networks each get a quarter as many."""
    epochs: int
    learning_rate: float
    seed: int


def train_merger(
    out: PathLike,
    *,
    preset: str = "mixed",
    drives: Iterable[Drive] | None = None,
    truth: MapSource | None = None,
    start: PathLike | None = None,
    scenes: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Progress = skip_progress,
) -> dict[str, float]:
    """Train the three networks, write them to the file ``out``, and return each one's final training loss.

    Checkpoints go to a directory beside ``out``. After an interruption, the same call resumes from them.

    Args:
        preset: The simulated errors to train on if ``drives`` is None: ``mixed``, ``realistic`` or ``paper``.
        drives: Detections to fine-tune on, with their ``truth``.
        start: Initial weights. By default, fine-tuning starts from the shipped weights and training from random ones.
        scenes: The number of scenes to sample: by default 10,000, or 2,000 for fine-tuning.
        epochs: By default 12, or 2 for fine-tuning.
        device: A PyTorch device. By default the GPU, if there is one.
    """
    if (drives is None) != (truth is None):
        missing = "drives" if drives is None else "truth"
        raise InputError(f"fine-tuning needs both drives (--drives) and truth (--truth), but {missing} is missing")
    if preset not in PAPER_PRESET_PROBABILITIES:
        presets = ", ".join(PAPER_PRESET_PROBABILITIES)
        raise InputError(f"there is no preset {preset!r}: preset (--preset) must be one of {presets}")
    source: SceneSource
    if drives is not None and truth is not None:
        source = RecordedScenes(list(drives), truth)
        recipe = Recipe(RECORDED_SOURCE, scenes=2000, epochs=2, learning_rate=5e-4, seed=seed)
    else:
        source = SimulatedScenes(preset)
        recipe = Recipe(preset, scenes=10_000, epochs=12, learning_rate=4e-3, seed=seed)
    if scenes is not None:
        recipe = replace(recipe, scenes=scenes)
    if epochs is not None:
        recipe = replace(recipe, epochs=epochs)
    _validate_recipe(recipe)
    initial_weights = MergerWeights.from_file(start) if start else None if drives is None else load_default_weights()
    return _train_networks(Path(out).expanduser(), recipe, source, initial_weights, select_device(device), progress)


def _validate_recipe(recipe: Recipe) -> None:
    if not 1 <= recipe.scenes <= MAX_SCENES:
        raise InputError(f"scenes (--scenes) must be from 1 to {MAX_SCENES:,}, got {recipe.scenes}")
    if not recipe.epochs >= 1:
        raise InputError(f"epochs (--epochs) must be at least 1, got {recipe.epochs}")
    if not 0 <= recipe.seed < 2**64:
        raise InputError(f"seed (--seed) must be from 0 to 2**64 - 1, got {recipe.seed}")


def _train_networks(
    output_path: Path,
    recipe: Recipe,
    source: SceneSource,
    initial_weights: MergerWeights | None,
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """Train the networks in turn, each on the outputs of the exported networks before it."""
    torch.manual_seed(recipe.seed)
    networks = build_networks()
    if initial_weights:
        try:
            networks.load_state_dict({key: torch.tensor(values) for key, values in initial_weights.parameters.items()})
        except RuntimeError:
            raise InputError("the parameters in start (--start) do not fit the merger's networks") from None
    if output_path.is_dir():
        raise InputError(f"out (--out) must be a file such as merger.npz, got the directory {output_path}")
    check_signature(output_path, rb"PK\x03\x04.{26}format_version\.npy", "a model")  # A ZIP file's first member.
    directory = create_checkpoint_directory(output_path, recipe, source, initial_weights and initial_weights.graphs)
    graphs: dict[str, bytes] = {}
    losses = {}
    for name in NETWORK_NAMES:
        job = ExampleJob(name, source, MergerWeights(dict(graphs)), recipe.seed)
        network = networks[name].to(device)
        losses[name] = _train_network(network, job, recipe, directory / f"{name}.pt", device, progress)
        graphs[name] = export_to_onnx(network.cpu(), name)
    parameters = {key: values.numpy() for key, values in networks.state_dict().items()}
    recipe_json = json.dumps({**asdict(recipe), "fine_tuned": bool(initial_weights)})
    MergerWeights(graphs, parameters, recipe_json).write_file(output_path)
    shutil.rmtree(directory)
    return losses


def _train_network(
    network: nn.Module, job: ExampleJob, recipe: Recipe, checkpoint: Path, device: torch.device, progress: Progress
) -> float:
    is_vertex_network = job.network_name == VERTEX_NETWORK
    scene_count = recipe.scenes if is_vertex_network else -(-recipe.scenes // 4)
    compute_batch_loss = compute_vertex_loss if is_vertex_network else compute_classification_loss

    @cache  # Lazy, so that a resumed run generates no examples for a network that is finished.
    def get_examples() -> list[Example]:
        return generate_examples(job, scene_count, progress)

    def compute_step_loss(step: int) -> Tensor:
        examples = get_examples()
        if not examples:
            raise InputError(f"the scenes gave no examples for the {job.network_name} network: add drives (--drives)")
        indices = np.random.default_rng([recipe.seed, step]).integers(len(examples), size=SCENES_PER_STEP)
        return compute_batch_loss(network, collate_examples([examples[i] for i in indices], device))

    steps = -(-scene_count * recipe.epochs // SCENES_PER_STEP)
    return run_training_loop(
        [torch.optim.AdamW(network.train().parameters(), recipe.learning_rate, weight_decay=0.05, fused=True)],
        compute_step_loss,
        steps=steps,
        warm_up_steps=0.03 * steps,
        checkpoint=checkpoint,
        description=f"Training {job.network_name}",
        progress=progress,
    )


def collate_examples(examples: Sequence[Example], device: torch.device) -> Batch:
    """Concatenate ``examples`` on ``device``, and convert their row-relative indices to absolute ones."""
    batch = {
        name: torch.from_numpy(np.concatenate([example[name] for example in examples])).to(device)
        for name in examples[0]
    }
    batch["features"] = batch["features"].float()
    batch["targets"] = batch["targets"].float()
    if "along" in batch:
        rows = torch.arange(len(batch["targets"]), device=device)[:, None]
        batch["along"] = (batch["along"].transpose(0, 1) + rows).contiguous()
        batch["beside"] = batch["beside"] + 2 * rows
    return batch


def compute_vertex_loss(network: nn.Module, batch: Batch) -> Tensor:
    """Sum cross-entropy for keep and split, smooth L1 for shift and extensions, and a Laplace NLL for the error."""
    outputs, _ = network(batch["features"], batch["along"], batch["beside"])
    targets = batch["targets"]
    binary = slice(KEEP_LOGIT, SPLIT_LOGIT + 1)
    cross_entropy = binary_cross_entropy_with_logits(outputs[:, binary], targets[:, binary], reduction="none")

    shifts_m = targets[:, LATERAL_SHIFT]
    residuals_m = smooth_l1_loss(outputs[:, LATERAL_SHIFT], shifts_m.nan_to_num(), reduction="none", beta=0.05)
    laplace_nll = (residuals_m.detach() + 0.025) * torch.exp(-outputs[:, LOG_ERROR]) + outputs[:, LOG_ERROR]
    shift_loss = (2 * residuals_m + 0.3 * laplace_nll) * shifts_m.isfinite()

    extensions_m = targets[:, EXTENSIONS]
    extension_loss = smooth_l1_loss(outputs[:, EXTENSIONS], extensions_m.nan_to_num(), reduction="none", beta=0.2)
    extension_loss = (extension_loss * extensions_m.isfinite()).sum(dim=1)

    losses = cross_entropy[:, KEEP_LOGIT] + 2 * cross_entropy[:, SPLIT_LOGIT] + shift_loss + 0.3 * extension_loss
    return (targets[:, LOSS_WEIGHT] * losses).mean()


def compute_classification_loss(network: nn.Module, batch: Batch) -> Tensor:
    """Return the binary cross-entropy. It is a proper scoring rule, which is what calibrates the scores."""
    return binary_cross_entropy_with_logits(network(batch["features"]).view_as(batch["targets"]), batch["targets"])
