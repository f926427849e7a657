"""Train the segmentation head: render examples, cache their backbone features, and fit the head to them."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from laneweave.camera.segmentation.backbone import DEFAULT_BACKBONE, load_backbone
from laneweave.camera.segmentation.checkpoint import save_head
from laneweave.camera.segmentation.head import HeadSettings, SegmentationHead
from laneweave.nn.devices import select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_writable
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.training.config import resolve_model_directory, serialize_recipe, validate_seed
from laneweave.training.loop import Muon, create_checkpoint_directory, run_training_loop
from laneweave.training.segmenter.batches import CropSampler, compute_batch_loss
from laneweave.training.segmenter.examples import cache_examples

DEFAULT_IMAGE_COUNT = 360
DEFAULT_STEP_COUNT = 720
MAX_IMAGE_COUNT = 100_000
MAX_STEP_COUNT = 10_000_000


@dataclass(frozen=True)
class Recipe:
    """Everything that determines the trained weights, besides the backbone."""

    images: int
    steps: int
    seed: int
    batch_size: int = 8
    muon_learning_rate: float = 0.01
    adam_learning_rate: float = 0.003
    settings: HeadSettings = field(default_factory=HeadSettings)


def train_segmenter(
    out: PathLike,
    *,
    images: int = DEFAULT_IMAGE_COUNT,
    steps: int = DEFAULT_STEP_COUNT,
    backbone: PathLike | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Progress = skip_progress,
) -> float:
    """Train a segmentation head on rendered images, write it to the directory ``out``, and return its final loss.

    The defaults are those of the shipped head. Examples (1 MB each) and checkpoints are written to a directory beside
    ``out``, from which an identical call resumes.

    Args:
        images: The number of images to render.
        backbone: The name or the directory of a DINOv2. The default is facebook/dinov2-small.
        device: The default is the GPU, if there is one.
    """
    for name, count, maximum in (("images", images, MAX_IMAGE_COUNT), ("steps", steps, MAX_STEP_COUNT)):
        if not 1 <= count <= maximum:
            raise InputError(f"{name} (--{name}) must be from 1 to {maximum:,}, got {count}")
    recipe = Recipe(images, steps, validate_seed(seed))
    out = resolve_model_directory(out)
    check_writable(out, is_directory=True)
    target_device = select_device(device)
    blocks = recipe.settings.blocks
    loaded_backbone = load_backbone(backbone or DEFAULT_BACKBONE, max(blocks), target_device)
    directory = create_checkpoint_directory(out, seed, blocks, loaded_backbone.crc32)
    paths = cache_examples(directory, loaded_backbone, blocks, images, seed, progress)
    torch.manual_seed(seed)
    head = SegmentationHead(recipe.settings, loaded_backbone.width).to(target_device)
    loss = fit_head(head, paths, recipe, create_checkpoint_directory(directory / "head", recipe), progress)
    save_head(head, loaded_backbone, out, {**serialize_recipe(recipe), "loss": loss})
    shutil.rmtree(directory)
    return loss


def fit_head(
    head: SegmentationHead, paths: Sequence[Path], recipe: Recipe, checkpoint_directory: Path, progress: Progress
) -> float:
    """Train ``head`` in place on the example files ``paths``, and return the mean loss of the last tenth of steps."""
    sampler = CropSampler(paths)
    kernels = [parameter for parameter in head.parameters() if parameter.ndim == 2]
    other_parameters = [parameter for parameter in head.parameters() if parameter.ndim != 2]
    optimizers = (
        Muon(kernels, recipe.muon_learning_rate, weight_decay=0.02),
        torch.optim.AdamW(other_parameters, recipe.adam_learning_rate, weight_decay=0.1),
    )

    def compute_loss(batch_index: int) -> torch.Tensor:
        rng = np.random.default_rng([recipe.seed, batch_index])
        return compute_batch_loss(head, [sampler.sample_crop(rng) for _ in range(recipe.batch_size)])

    loss = run_training_loop(
        optimizers,
        compute_loss,
        steps=recipe.steps,
        warm_up_steps=max(1, recipe.steps / 40),
        checkpoint=checkpoint_directory / "state.pt",
        description="Training the segmenter",
        progress=progress,
    )
    head.absorb_feature_mean(torch.from_numpy(sampler.mean_feature))
    return loss
