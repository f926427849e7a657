"""The training stages: each one's trainable parameters, optimizers and batches."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from torch.optim import AdamW, Optimizer

from laneweave.camera.frame_index import PADDING_INDEX, compute_processing_order
from laneweave.camera.inference import FramePredictor
from laneweave.model.arrays import Ints
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import write_atomically
from laneweave.runtime.progress import Progress
from laneweave.training.camera.batches import BatchBuilder, FrameBatch, sample_examples, sample_mirror_axes
from laneweave.training.camera.losses import StageLosses, compute_selection_loss
from laneweave.training.camera.presets import Recipe
from laneweave.training.camera.selector_labels import EXAMPLE_COLUMNS, SUBSET_SIZE, build_selector_examples
from laneweave.training.camera.surface_losses import SurfaceStageLosses
from laneweave.training.camera.targets import TargetBuilder
from laneweave.training.loader import INDEX_LOADER, BatchLoader
from laneweave.training.loop import Muon, list_rank_batches, run_training_loop

BACKBONE_LEARNING_RATE_FACTOR = 0.1
MIN_MUON_MATRIX_SIDE = 16
FRAMES_PER_LABEL_FILE = 48


class _StageSteps(NamedTuple):
    loader: BatchLoader[Any]
    compute_loss: Callable[[Any], Tensor]
    """Maps a batch of ``loader`` to a scalar loss."""


@dataclass(frozen=True)
class StageTrainer:
    """Trains ``predictor.model`` in place, with resumable state in ``checkpoint_directory``."""

    predictor: FramePredictor
    targets: TargetBuilder
    recipe: Recipe
    checkpoint_directory: Path
    accelerator: Accelerator
    progress: Progress
    workers: int | None = None
    """See ``BatchLoader.workers``."""

    def train_stage(self, name: str) -> float:
        """Run one of ``STAGES``, and return its mean loss over the last tenth of its steps."""
        model = self.predictor.model
        stage = self.recipe.stages[name]
        loader, compute_loss = self._prepare_selection_stage() if name == "selection" else self._prepare_stage(name)
        model.train()
        loss = run_training_loop(
            self._create_optimizers(name, stage.learning_rate),
            compute_loss,
            steps=stage.steps,
            warm_up_steps=stage.effective_warm_up_steps,
            checkpoint=self.checkpoint_directory / f"{name}.pt",
            description=f"Stage: {name}",
            progress=self.progress,
            loader=loader,
            accumulation_steps=stage.accumulation_steps,
            accelerator=self.accelerator,
        )
        model.eval()
        model.selector.trained.fill_(name == "selection")  # Any other stage invalidates the selector's labels.
        return loss

    def _prepare_stage(self, name: str) -> _StageSteps:
        """Prepare a stage whose examples are frames."""
        losses_type = SurfaceStageLosses if self.recipe.settings.encoder == "surfaces" else StageLosses
        losses = losses_type(self.predictor, self.recipe)
        compute_stage_loss = {
            "encoder": losses.compute_encoder_loss,
            "single": losses.compute_single_vehicle_loss,
            "fusion": losses.compute_fusion_loss,
        }[name]
        stage = self.recipe.stages[name]
        builder = BatchBuilder(self.predictor, self.targets, self.recipe, name)
        builder.schedule_uncached_frames(
            list_rank_batches(range(stage.steps), stage.accumulation_steps, self.accelerator)
        )

        def compute_loss(batch: FrameBatch) -> Tensor:
            batch = send_to_device(batch, self.predictor.model.device)
            torch.manual_seed(batch.torch_seed)
            for frame_ids, inputs in batch.uncached_inputs:
                self.predictor.cache_frames(frame_ids, inputs)
            return compute_stage_loss(batch)

        return _StageSteps(BatchLoader(builder.load_batch, self.workers), compute_loss)

    def _get_trainable_parameters(self, stage_name: str) -> dict[str, Tensor]:
        encoder_prefixes = ("encoder.", "bev_head.")
        fine_tuned_prefixes = () if self.recipe.frozen_encoder else encoder_prefixes
        is_single_end_to_end = self.recipe.settings.encoder == "surfaces"
        prefixes = {
            "encoder": (*encoder_prefixes, "mark_head."),
            "single": (*(encoder_prefixes if is_single_end_to_end else fine_tuned_prefixes), "decoder.", "mark_head."),
            "fusion": (*fine_tuned_prefixes, "decoder.", "mark_head.", "fusion."),
            "selection": ("selector.",),
        }[stage_name]
        return {
            name: parameter
            for name, parameter in self.predictor.model.named_parameters()
            if name.startswith(prefixes) and parameter.requires_grad
        }

    def _create_optimizers(self, stage_name: str, learning_rate: float) -> list[Optimizer]:
        """Use AdamW with a pretrained backbone. Otherwise use Muon for large matrices and AdamW for the rest."""
        parameters = self._get_trainable_parameters(stage_name)
        weight_decay = self.recipe.weight_decay
        if self.recipe.settings.backbone:
            backbone = [parameters.pop(name) for name in list(parameters) if name.startswith("encoder.trunk.resnet.")]
            groups = [
                {"params": list(parameters.values()), "lr": learning_rate},
                {"params": backbone, "lr": BACKBONE_LEARNING_RATE_FACTOR * learning_rate},
            ]
            return [AdamW(groups, learning_rate, weight_decay=weight_decay)]
        matrices = [
            parameters.pop(name)
            for name, parameter in list(parameters.items())
            if parameter.ndim == 2 and min(parameter.shape) >= MIN_MUON_MATRIX_SIDE
        ]
        adamw = AdamW(parameters.values(), learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        if not matrices:
            return [adamw]
        return [Muon(matrices, learning_rate, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"), adamw]

    def _prepare_selection_stage(self) -> _StageSteps:
        """Label frames with the current model. The processes divide the label files, and a resumed run reuses them."""
        model = self.predictor.model.eval()
        blocks = self._sample_frame_blocks()
        paths = [self.checkpoint_directory / f"labels-{index}.safetensors" for index in range(len(blocks))]
        jobs = list(zip(paths, blocks, strict=True))[self.accelerator.process_index :: self.accelerator.num_processes]
        for path, ego_ids in self.progress(jobs, "Trying every subset of helpers", len(jobs)):
            if not path.exists():
                examples = build_selector_examples(self.predictor, self.targets, ego_ids)
                write_atomically(path, safetensors.torch.save(examples))
        self.accelerator.wait_for_everyone()
        files = [safetensors.torch.load(path.read_bytes()) for path in paths]
        columns = [torch.cat([file[name] for file in files]) for name in EXAMPLE_COLUMNS]

        def compute_loss(batch_index: int) -> Tensor:
            indices, rng, torch_seed = sample_examples(self.recipe, "selection", len(columns[0]), batch_index)
            torch.manual_seed(torch_seed)
            ego_maps, candidate_maps, poses, valid_mask, labels = (
                column[indices].to(model.device).float() for column in columns
            )
            for axis in sample_mirror_axes(rng):  # Mirroring a scene does not change its best helpers.
                ego_maps = ego_maps.flip(axis - 2)
                candidate_maps = candidate_maps.flip(axis - 2)
                poses = poses * poses.new_tensor((-1, 1, -1) if axis == 0 else (1, -1, -1))
            return compute_selection_loss(model.selector(ego_maps, candidate_maps, poses, valid_mask.bool()), labels)

        return _StageSteps(INDEX_LOADER, compute_loss)  # The examples are in memory.

    def _sample_frame_blocks(self) -> list[Ints]:
        """Return random blocks of frames to label. A block's frames are neighbors, so they share candidates' BEVs."""
        candidate_ids = self.predictor.frame_index.candidates
        ego_ids = [
            ego_id
            for ego_id in compute_processing_order(candidate_ids).tolist()
            if (candidate_ids[ego_id] != PADDING_INDEX).sum() > SUBSET_SIZE
            and len(self.targets.get_frame_truth(ego_id).category_ids)
        ]
        if not ego_ids:
            raise InputError(
                f"the selection stage needs a frame with ground truth and at least {SUBSET_SIZE + 1} helper "
                "candidates: skip it with steps={'selection': 0} (--steps selection=0)"
            )
        block_size = min(FRAMES_PER_LABEL_FILE, self.recipe.labelled_frames)
        block_count = self.recipe.labelled_frames // block_size
        starts = np.random.default_rng(self.recipe.seed).permutation(np.arange(0, len(ego_ids), block_size))
        return [np.array(ego_ids[start : start + block_size]) for start in starts[:block_count]]
