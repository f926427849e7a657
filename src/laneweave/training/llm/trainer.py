"""The two training stages and their losses (section 3.3)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn import functional
from torch.optim import AdamW, Optimizer

from laneweave.engines.llm.language_model import LanguageModel, ModelOutput
from laneweave.engines.llm.vocabulary import PAD
from laneweave.runtime.progress import Progress
from laneweave.training.llm.examples import Batch, Example, collate_examples
from laneweave.training.llm.presets import Recipe
from laneweave.training.llm.streams import IndexedBatch, group_into_batches
from laneweave.training.loader import BatchLoader
from laneweave.training.loop import Muon, run_training_loop

ASSOCIATION_WEIGHT = 0.1
ASSOCIATION_TEMPERATURE = 0.1
MUON_LEARNING_RATE_FACTOR = 3.0
"""Muon's learning rate as a multiple of AdamW's."""
STAGE_DESCRIPTIONS = {1: "Stage 1: coordinates", 2: "Stage 2: merging"}


@dataclass(frozen=True)
class Trainer:
    """Trains ``model`` in place. An interrupted stage resumes from ``checkpoint_directory``."""

    model: LanguageModel
    recipe: Recipe
    checkpoint_directory: Path
    accelerator: Accelerator
    progress: Progress

    def train_stage(
        self, stage: int, loader: BatchLoader[IndexedBatch], validation_examples: Sequence[Example]
    ) -> float:
        """Run ``stage`` 1 or 2, restore the weights with the lowest validation loss, and return that loss."""
        model = self.model
        config = self.recipe.get_stage_config(stage)

        def compute_loss(indexed_batch: IndexedBatch) -> Tensor:
            # Seeding each batch makes dropout and input noise reproducible after resuming.
            torch.manual_seed(self.recipe.seed * 1_000_003 + indexed_batch.batch_index)
            batch = indexed_batch.batch.to_device(model.device)
            output = model.train()(batch.prompt, batch.completion)
            loss = compute_token_loss(output.log_probabilities, batch.completion) + output.auxiliary_loss
            if stage == 2 and self.recipe.association:
                with torch.autocast(model.device.type, enabled=False):
                    return loss + ASSOCIATION_WEIGHT * compute_association_loss(output, batch)  # Equation 14.
            return loss

        return run_training_loop(
            self._create_optimizers(stage, config.learning_rate),
            compute_loss,
            steps=config.steps,
            warm_up_steps=config.effective_warm_up_steps,
            checkpoint=self.checkpoint_directory / f"stage-{stage}.pt",
            description=STAGE_DESCRIPTIONS[stage],
            progress=self.progress,
            loader=loader,
            accumulation_steps=config.accumulation_steps,
            validate=lambda: self.compute_validation_loss(validation_examples, config.batch_size),
            accelerator=self.accelerator,
        )

    @torch.no_grad()
    def compute_validation_loss(self, examples: Sequence[Example], batch_size: int) -> float:
        """Return the mean cross-entropy of the completion tokens. The batches are sharded across processes."""
        model = self.model.eval()
        sums = torch.zeros(2, device=model.device)
        batches = group_into_batches(examples, math.ceil(len(examples) / batch_size))
        for batch_examples in batches[self.accelerator.process_index :: self.accelerator.num_processes]:
            batch = collate_examples(batch_examples).to_device(model.device)
            token_count = (batch.completion != PAD).sum()
            log_probabilities = model(batch.prompt, batch.completion).log_probabilities
            sums += torch.stack((compute_token_loss(log_probabilities, batch.completion) * token_count, token_count))
        loss_sum, token_count = self.accelerator.reduce(sums, "sum")
        return float(loss_sum / token_count)

    def _create_optimizers(self, stage: int, learning_rate: float) -> list[Optimizer]:
        """Freeze all but the stage's parameters. No optimizer holds the frozen ones, so weight decay skips them too."""
        trainable = self.model.get_trainable_parameters(stage)
        self.model.requires_grad_(False)
        for parameter in trainable.values():
            parameter.requires_grad_(True)
        weight_decay = self.recipe.weight_decay
        if self.recipe.base:
            return [AdamW(trainable.values(), learning_rate, weight_decay=weight_decay)]
        layer_matrices: list[Tensor] = []
        other_parameters: list[Tensor] = []
        for name, parameter in trainable.items():
            is_layer_matrix = name.startswith("layers.") and parameter.ndim == 2
            (layer_matrices if is_layer_matrix else other_parameters).append(parameter)
        return [
            Muon(layer_matrices, MUON_LEARNING_RATE_FACTOR * learning_rate, weight_decay=weight_decay),
            AdamW(other_parameters, learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
        ]


def compute_token_loss(log_probabilities: Tensor, completion: Tensor) -> Tensor:
    """Return the mean cross-entropy over the unpadded tokens of a (B, C) ``completion`` (equations 10 and 11)."""
    is_token = completion != PAD
    return -torch.where(is_token, log_probabilities, 0.0).sum() / is_token.sum()


def compute_association_loss(output: ModelOutput, batch: Batch) -> Tensor:
    """Return the supervised contrastive loss over line embeddings (equations 12 and 13).

    A line's embedding pools the hidden states of its tokens. Its positives are the detections of the
    same element in adjacent frames, and its negatives are all other elements. The mean is over lines with a positive.
    """
    states = output.prompt_states.float()
    batch_size, state_count, _ = states.shape
    element_ids = batch.element_ids
    keys = (batch.line_ids + 1) * state_count + output.state_indices  # Line 0 collects the tokens of no line.
    token_counts = states.new_zeros((batch_size, (element_ids.shape[1] + 1) * state_count))
    token_counts.scatter_add_(1, keys, states.new_ones(keys.shape))
    embeddings = functional.normalize(token_counts.unflatten(1, (-1, state_count))[:, 1:] @ states, dim=-1)
    is_line = element_ids != PAD
    is_pair = is_line[:, :, None] & is_line[:, None]
    is_same_element = element_ids[:, :, None] == element_ids[:, None]
    is_adjacent = (batch.frame_ids[:, :, None] - batch.frame_ids[:, None]).abs() == 1
    is_positive = is_pair & is_same_element & is_adjacent
    is_negative = is_pair & ~is_same_element
    logits = (embeddings @ embeddings.mT / ASSOCIATION_TEMPERATURE).masked_fill(~(is_positive | is_negative), -1e4)
    positive_counts = is_positive.sum(-1)
    losses = -(logits.log_softmax(-1) * is_positive).sum(-1) / positive_counts.clamp(min=1)
    return losses.sum() / (positive_counts > 0).sum().clamp(min=1)
