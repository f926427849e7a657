"""Infinite streams of training batches. A batch is generated on demand, and depends only on the seed and its index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.runtime.errors import InputError
from laneweave.training.config import StageConfig
from laneweave.training.llm.examples import (
    TASKS,
    Batch,
    Example,
    build_local_map_example,
    build_merging_example,
    collate_examples,
    sample_task_example,
    shuffle_local_map,
)
from laneweave.training.llm.pairs import PairGenerator, TrainingPair
from laneweave.training.loader import BatchLoader
from laneweave.training.scenes import SceneSource

MAX_BATCHES_PER_SHARD = 32
JUNCTION_GRID_COUNT = 2
"""Further grids of each tiled scene, which contribute only their tiles with a detected crossing."""
MAX_EMPTY_SCENE_BATCHES = 20
PROMPT_TOKEN_COST = 1 / 32
"""The approximate cost of a pooled prompt token in completion tokens, as is ``EXAMPLE_COST``."""
EXAMPLE_COST = 50


class IndexedBatch(NamedTuple):
    """A batch on the CPU, and its index in the stream."""

    batch_index: int
    batch: Batch


class _Shard(NamedTuple):
    shard_index: int
    batches: list[list[Example]]


@dataclass
class ExampleStream:
    """The examples of training ``stage`` 1 or 2.

    Each accumulation step has its own scenes, so that the batches do not depend on the number of processes.
    """

    scenes: SceneSource
    vocabulary: Vocabulary
    stage: int
    config: StageConfig
    seed: int
    _shards: dict[int, _Shard] = field(default_factory=dict, init=False)
    """The current shard of each accumulation step."""

    def create_loader(self, workers: int | None = None) -> BatchLoader[IndexedBatch]:
        """Return a loader whose ``workers`` generate and collate whole shards ahead of the training step."""
        return BatchLoader(
            lambda index: IndexedBatch(index, collate_examples(self.get_batch(index))),
            workers,
            lambda index: self._locate_batch(index)[:2],
        )

    def get_batch(self, batch_index: int) -> list[Example]:
        """Return a batch, which has ``config.batch_size`` examples on average."""
        accumulation_index, shard_index, index_in_shard = self._locate_batch(batch_index)
        shard_size = self._shard_size
        shard = self._shards.get(accumulation_index)
        if shard is None or shard.shard_index != shard_index:
            examples = self.sample_examples(shard_size * self.config.batch_size, accumulation_index, shard_index)
            batches = group_into_batches(examples, shard_size)
            order = np.random.default_rng([accumulation_index, shard_index]).permutation(shard_size)
            shard = self._shards[accumulation_index] = _Shard(shard_index, [batches[i] for i in order])
        return shard.batches[index_in_shard]

    def sample_examples(self, count: int, *seed_key: int) -> list[Example]:
        """Return ``count`` examples. Each ``seed_key`` gives an independent sample of scenes."""
        rng = np.random.default_rng([self.seed, self.stage, *seed_key])
        examples = self._generate_coordinate_examples(rng) if self.stage == 1 else self._generate_merging_examples(rng)
        return list(islice(examples, count))

    @property
    def _shard_size(self) -> int:
        return min(MAX_BATCHES_PER_SHARD, self.config.steps)

    def _locate_batch(self, batch_index: int) -> tuple[int, int, int]:
        """Return the batch's accumulation index, the index of its shard, and its index in that shard."""
        step, accumulation_index = divmod(batch_index, self.config.accumulation_steps)
        return accumulation_index, *divmod(step, self._shard_size)

    def _generate_coordinate_examples(self, rng: np.random.Generator) -> Iterator[Example]:
        """Alternate between one example of each task and one local map."""
        pairs = self._generate_pairs(rng)
        while True:
            yield from (sample_task_example(task, self.vocabulary, rng) for task in TASKS)
            local_maps = next(pairs).local_maps
            local_map = local_maps[rng.integers(len(local_maps))]
            yield build_local_map_example(shuffle_local_map(local_map, rng), self.vocabulary)

    def _generate_merging_examples(self, rng: np.random.Generator) -> Iterator[Example]:
        """Yield an example for each pair, with the completion truncated to ``answer_tokens``."""
        for pair in self._generate_pairs(rng):
            example = build_merging_example(pair, self.vocabulary, rng)
            yield example._replace(completion=example.completion[: self.vocabulary.settings.answer_tokens])

    def _generate_pairs(self, rng: np.random.Generator) -> Iterator[TrainingPair]:
        empty_batch_count = 0
        while empty_batch_count < MAX_EMPTY_SCENE_BATCHES:
            empty_batch_count += 1
            for scene in self.scenes.sample_batch(rng):
                generator = PairGenerator(scene, self.vocabulary)
                for index in range(1 if self.vocabulary.settings.whole_scenes else 1 + JUNCTION_GRID_COUNT):
                    for pair in generator.sample_pairs(rng, only_junctions=index > 0):
                        empty_batch_count = 0
                        yield pair
        raise InputError(
            f"the training data has no dividers, boundaries or crossings in {MAX_EMPTY_SCENE_BATCHES} consecutive "
            "batches of scenes"
        )


def group_into_batches(examples: Sequence[Example], batch_count: int) -> list[list[Example]]:
    """Split ``examples`` into non-empty batches, bucketed by length to reduce padding.

    The batches have similar costs, so that each step carries a similar amount of information.
    """
    by_length = sorted(examples, key=_estimate_cost)
    cumulative_costs = np.cumsum([_estimate_cost(example) for example in by_length])
    indices = np.arange(batch_count + 1)
    offsets = np.searchsorted(cumulative_costs, cumulative_costs[-1] * indices / batch_count, "right")
    # Make the offsets strictly increasing.
    offsets = np.maximum.accumulate((offsets - indices).clip(0, len(by_length) - batch_count)) + indices
    return [by_length[start:end] for start, end in zip(offsets[:-1], [*offsets[1:-1], len(by_length)], strict=True)]


def _estimate_cost(example: Example) -> float:
    return len(example.completion) + PROMPT_TOKEN_COST * len(example.prompt) + EXAMPLE_COST
