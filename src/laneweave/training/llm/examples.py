"""Tokenized examples: for stage 1 the geometric tasks of Table 3 and local maps (appendix A.2), for stage 2 merging."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.engines.llm.language_model import pad_sequences
from laneweave.engines.llm.serialization import LocalMap, TokenSequence, serialize_completion, serialize_prompt
from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.model.arrays import Floats
from laneweave.training.llm.pairs import FALSE_POSITIVE, TrainingPair

MAX_TASK_RADIUS_M = 30.0


class Example(NamedTuple):
    """The token loss covers only ``completion``. The last three fields are the labels of the association loss."""

    prompt: Sequence[int]
    completion: Sequence[int]
    line_ids: Sequence[int] = ()
    """For each prompt token, as in ``TokenSequence``."""
    element_ids: Sequence[int] = ()
    """For each line, an id that it shares with the other detections of the same category and ground truth element."""
    frame_ids: Sequence[int] = ()
    """For each line, the index of its local map."""


class Batch(NamedTuple):
    """The fields of several examples, stacked and padded with ``PAD``."""

    prompt: Tensor
    completion: Tensor
    line_ids: Tensor
    element_ids: Tensor
    frame_ids: Tensor

    def to_device(self, device: torch.device) -> Batch:
        """Return a copy on ``device``."""
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def collate_examples(examples: Sequence[Example]) -> Batch:
    """Stack ``examples`` on the CPU."""
    return Batch(
        pad_sequences([example.prompt for example in examples], "left"),
        pad_sequences([example.completion for example in examples], "right"),
        pad_sequences([example.line_ids for example in examples], "left"),
        pad_sequences([example.element_ids for example in examples], "right"),
        pad_sequences([example.frame_ids for example in examples], "right"),
    )


def build_merging_example(pair: TrainingPair, vocabulary: Vocabulary, rng: np.random.Generator | None) -> Example:
    """Tokenize a pair. ``rng`` shuffles the lines within each frame; without it they have their order at inference."""
    local_maps = [shuffle_local_map(local_map, rng) if rng else local_map for local_map in pair.local_maps]
    prompt = serialize_prompt(vocabulary, local_maps)
    element_ids_by_key: dict[tuple[int, int], int] = {}
    element_ids: list[int] = []
    frame_ids = []
    for frame_id, local_map in enumerate(local_maps):
        for line in local_map.polylines:
            # Each false positive is a separate element.
            is_false_positive = line.source_id == FALSE_POSITIVE
            key = (FALSE_POSITIVE, len(element_ids)) if is_false_positive else (line.category_id, line.source_id)
            element_ids.append(element_ids_by_key.setdefault(key, len(element_ids_by_key)))
            frame_ids.append(frame_id)
    completion = serialize_completion(vocabulary, pair.targets)
    return Example(prompt.tokens, completion, prompt.line_ids, element_ids, frame_ids)


def build_local_map_example(local_map: LocalMap, vocabulary: Vocabulary) -> Example:
    """Build a next-token prediction example, whose prompt is only the first token of the serialized local map."""
    tokens = serialize_prompt(vocabulary, [local_map]).tokens
    return Example(tokens[:1], tokens[1 : vocabulary.settings.answer_tokens + 1])


def shuffle_local_map(local_map: LocalMap, rng: np.random.Generator) -> LocalMap:
    """Return a copy with the lines in random order."""
    return local_map._replace(polylines=[local_map.polylines[i] for i in rng.permutation(len(local_map.polylines))])


class _Problem(NamedTuple):
    question: list[str | Floats]
    """Names of special tokens, and (N, 2) points."""
    solution: Floats


def _build_translation_problem(points: Floats) -> _Problem:
    return _Problem([points[:1], "plus", points[1:2] - points[:1], "equals"], points[1:2])


def _build_subtraction_problem(points: Floats) -> _Problem:
    return _Problem([points[:1], "minus", points[1:2], "equals"], points[:1] - points[1:2])


def _build_midpoint_problem(points: Floats) -> _Problem:
    pair = np.vstack((points[0], points[1] + (points[0] - points[1]) % 2))  # An even difference: an integer midpoint.
    return _Problem(["mid", pair, "gives"], pair.mean(0, keepdims=True))


def _build_sorting_problem(points: Floats) -> _Problem:
    return _Problem(["sorty", points, "gives"], points[np.lexsort(points.T)])


def _build_nearest_point_problem(points: Floats) -> _Problem:
    nearest = 1 + np.hypot(*(points[1:3] - points[0]).T).argmin()
    return _Problem(["near", points[:1], "colon", points[1:3], "gives"], points[nearest][None])


def _build_bounding_box_problem(points: Floats) -> _Problem:
    return _Problem(["bbox", points, "gives"], np.vstack((points.min(axis=0), points.max(axis=0))))


TASKS: dict[str, Callable[[Floats], _Problem]] = {
    "translation": _build_translation_problem,
    "subtraction": _build_subtraction_problem,
    "midpoint": _build_midpoint_problem,
    "sorting": _build_sorting_problem,
    "nearest point": _build_nearest_point_problem,
    "bounding box": _build_bounding_box_problem,
}
"""Each takes three or more quantized points, in units of ``resolution_m``, so that its solution is exact."""


def sample_task_example(task: str, vocabulary: Vocabulary, rng: np.random.Generator) -> Example:
    """Build an example of one of ``TASKS`` from a random cluster of points within the range of the model's maps."""
    settings = vocabulary.settings
    range_m = settings.range_m if settings.whole_scenes else settings.tile_m
    radius_m = min(MAX_TASK_RADIUS_M, range_m / 2) * rng.uniform(0.1, 1.0)
    center_m = rng.uniform(-1, 1, 2) * (range_m - radius_m - settings.resolution_m)
    points_m = center_m + rng.uniform(-radius_m, radius_m, (rng.integers(3, 5), 2))
    problem = TASKS[task](np.rint(points_m / settings.resolution_m))
    prompt = TokenSequence(vocabulary)
    for part in problem.question:
        if isinstance(part, str):
            prompt.add_special_token(part)
        else:
            prompt.add_points(part * settings.resolution_m, task_brackets=True)
    completion = TokenSequence(vocabulary).add_points(problem.solution * settings.resolution_m, task_brackets=True)
    return Example(prompt.tokens, completion.tokens)
