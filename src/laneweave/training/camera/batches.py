"""The batches of the ``encoder``, ``single`` and ``fusion`` stages, built on the CPU without the model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.camera.dataset import EncoderInput
from laneweave.camera.decoders.polylines import PolylineTargets
from laneweave.camera.frame_index import PADDING_INDEX, replace_padding_with_ego
from laneweave.camera.inference import FramePredictor
from laneweave.model.arrays import Floats, Ints
from laneweave.training.camera.presets import STAGES, Recipe
from laneweave.training.camera.targets import ImageTargets, TargetBuilder

YAW_NOISE_RAD_PER_M = 0.02
LOG_BRIGHTNESS_STD = 0.12


class ExampleSample(NamedTuple):
    """The examples of one batch, and its sources of randomness."""

    example_indices: Ints
    rng: np.random.Generator
    """For augmentation."""
    torch_seed: int
    """For the model's dropout and noise."""


class FrameSample(NamedTuple):
    """The random choices for B egos."""

    ego_ids: Ints
    helper_ids: Ints
    """(B, K). K is 0 outside the fusion stage."""
    pose_noise: Floats
    """(B, K, 3), added to the helpers' relative x, y and yaw."""
    mirror_axes: list[int]

    @property
    def frame_ids(self) -> Ints:
        """(B * (K + 1),): the egos, followed by each helper slot."""
        return np.concatenate((self.ego_ids, *replace_padding_with_ego(self.ego_ids, self.helper_ids).T))


class FrameBatch(NamedTuple):
    """Everything that a step reads from files or computes from them."""

    frames: FrameSample
    torch_seed: int
    targets: list[PolylineTargets]
    """Mirrored already. For ``frames.frame_ids`` if the encoder is trained, and otherwise for the egos."""
    inputs: EncoderInput | None = None
    """For ``frames.frame_ids``, if the encoder is trained. Surface maps are mirrored already."""
    image_targets: ImageTargets | None = None
    color_gains: Tensor | None = None
    """(N, 1, 1, 3) factors for the N images of ``inputs``."""
    uncached_inputs: tuple[tuple[Ints, EncoderInput], ...] = ()
    """If the encoder is frozen: the ids and inputs of the frames that no earlier batch has used."""


def sample_examples(recipe: Recipe, stage_name: str, example_count: int, batch_index: int) -> ExampleSample:
    """Return a batch of a stage that visits its examples in a new random order in each epoch."""
    stage_seed = (recipe.seed, STAGES.index(stage_name))
    batch_size = recipe.stages[stage_name].batch_size
    rng = np.random.default_rng([*stage_seed, 1, batch_index])
    indices = [
        _get_epoch_order((*stage_seed, 0, position // example_count), example_count)[position % example_count]
        for position in range(batch_index * batch_size, (batch_index + 1) * batch_size)
    ]
    return ExampleSample(np.array(indices), rng, int(rng.integers(2**62)))


@lru_cache(2)
def _get_epoch_order(seed: tuple[int, ...], example_count: int) -> Ints:
    return np.random.default_rng(seed).permutation(example_count)


def sample_mirror_axes(rng: np.random.Generator) -> list[int]:
    """Return the axes to mirror a scene along (0 for x, 1 for y), each with probability 0.5."""
    return np.flatnonzero(rng.random(2) < 0.5).tolist()


@dataclass
class BatchBuilder:
    """Builds one stage's batches. It uses ``predictor`` only to read inputs, so it can run in a loader's workers."""

    predictor: FramePredictor
    targets: TargetBuilder
    recipe: Recipe
    stage_name: str
    _uncached_ids: dict[int, Ints] = field(default_factory=dict, init=False)
    """By batch index, the frames that the batch is the first to use."""

    @property
    def _reads_surfaces(self) -> bool:
        return self.recipe.settings.encoder == "surfaces"

    @property
    def _trains_encoder(self) -> bool:
        if self._reads_surfaces:
            return self.stage_name != "fusion"
        return self.stage_name == "encoder" or not self.recipe.frozen_encoder

    def schedule_uncached_frames(self, batch_indices: Iterable[int]) -> None:
        """If the encoder is frozen, assign each uncached frame to the first of ``batch_indices`` that uses it."""
        if self._trains_encoder:
            return
        frame_count = len(self.predictor.frame_index)
        remaining_ids = {frame_id for frame_id in range(frame_count) if frame_id not in self.predictor.feature_cache}
        for batch_index in batch_indices:
            if not remaining_ids:
                break
            frames = self._sample_frames(sample_examples(self.recipe, self.stage_name, frame_count, batch_index))
            if new_ids := remaining_ids.intersection(frames.frame_ids.tolist()):
                self._uncached_ids[batch_index] = np.array(sorted(new_ids))
                remaining_ids -= new_ids

    def load_batch(self, batch_index: int) -> FrameBatch:
        """Return the stage's batch of that index."""
        predictor = self.predictor
        batch = self.build_batch(sample_examples(self.recipe, self.stage_name, len(predictor.frame_index), batch_index))
        groups = predictor.split_into_batches(self._uncached_ids.get(batch_index, np.empty(0, np.int64)))
        return batch._replace(uncached_inputs=tuple((ids, predictor.read_inputs(ids)) for ids in groups))

    def build_batch(self, examples: ExampleSample) -> FrameBatch:
        """Return the batch whose egos are ``examples``, without ``uncached_inputs``."""
        frames = self._sample_frames(examples)
        target_ids = frames.frame_ids if self._trains_encoder else frames.ego_ids
        targets = self.targets.get_polyline_targets(target_ids, frames.mirror_axes)
        batch = FrameBatch(frames, examples.torch_seed, targets)
        if not self._trains_encoder:
            return batch
        inputs = self.predictor.read_inputs(frames.frame_ids)
        if isinstance(inputs, Tensor):
            return batch._replace(inputs=inputs.flip([1 + axis for axis in frames.mirror_axes]))
        shape = (len(inputs.images), 1, 1)
        jitter = examples.rng.normal(size=(*shape, 1)) + 0.3 * examples.rng.normal(size=(*shape, 3))
        return batch._replace(
            inputs=inputs,
            image_targets=self.targets.build_image_targets(frames.frame_ids),
            color_gains=torch.tensor(np.exp(LOG_BRIGHTNESS_STD * jitter), dtype=torch.float32),
        )

    def _sample_frames(self, examples: ExampleSample) -> FrameSample:
        ego_ids = examples.example_indices
        helper_ids = np.empty((len(ego_ids), 0), np.int64)
        pose_noise = np.empty((len(ego_ids), 0, 3))
        if self.stage_name == "fusion":
            helper_ids, pose_noise = self._sample_helpers(ego_ids, examples.rng)
        # Images cannot be mirrored, but their BEVs can. With surface maps it is the reverse: BEVs encode directions.
        can_mirror = self._trains_encoder == self._reads_surfaces
        return FrameSample(ego_ids, helper_ids, pose_noise, sample_mirror_axes(examples.rng) if can_mirror else [])

    def _sample_helpers(self, ego_ids: Ints, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return (B, K) random region candidates, and (B, K, 3) noise for their poses, zero for about half the egos."""
        helper_count = int(rng.choice(self.recipe.helpers))
        if self.recipe.settings.fusion == "none":
            helper_count = 0
        candidate_ids = self.predictor.frame_index.candidates[ego_ids]
        order = (rng.random(candidate_ids.shape) + (candidate_ids == PADDING_INDEX)).argsort(1)  # Padding sorts last.
        helper_ids = np.take_along_axis(candidate_ids, order, 1)[:, :helper_count]
        std_m = self.recipe.helper_error_m * rng.uniform(-1, 1, (len(ego_ids), 1, 1)).clip(0)
        return helper_ids, std_m * rng.normal(size=(*helper_ids.shape, 3)) * (1, 1, YAW_NOISE_RAD_PER_M)
