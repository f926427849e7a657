"""The language model's training data."""

import math
import re

import numpy as np
import pytest
import shapely
from engines.llm.models import PAPER_SETTINGS, SMALL_SETTINGS, build_vocabulary, format_tokens
from hypothesis import given, strategies as st

import laneweave as lw
from laneweave.engines.llm.serialization import LocalMap, Polyline
from laneweave.model.categories import BOUNDARY_ID
from laneweave.simulation import corruptions
from laneweave.training.llm.examples import (
    TASKS,
    Example,
    build_local_map_example,
    build_merging_example,
    sample_task_example,
)
from laneweave.training.llm.pairs import FALSE_POSITIVE, PairGenerator
from laneweave.training.llm.streams import group_into_batches
from laneweave.training.scenes import TrainingScene

POINT_PATTERN = r"\[<(-?\d+)>,<(-?\d+)>\]"
TASK_SPECIFICATIONS = {
    "translation": (r" P \+ P = P", lambda p: (p[0] + p[1] == p[2]).all()),
    "subtraction": (r" P - P = P", lambda p: (p[0] - p[1] == p[2]).all()),
    "midpoint": (r"mid: P P -> P", lambda p: (p[0] + p[1] == 2 * p[2]).all()),
    "sorting": (
        r"sorty:( P)+ ->( P)+",
        lambda p: sorted(p[: len(p) // 2, ::-1].tolist()) == p[len(p) // 2 :, ::-1].tolist(),
    ),
    "nearest point": (r"near P: P P -> P", lambda p: math.dist(p[0], p[3]) == min(math.dist(p[0], q) for q in p[1:3])),
    "bounding box": (r"bbox:( P)+ -> P P", lambda p: (p[-2:] == [p[:-2].min(0), p[:-2].max(0)]).all()),
}
"""For each task: the pattern of its text with P for a point, and a predicate on all of its points."""


def sample_pairs(simulation, true_ids, settings=SMALL_SETTINGS, seeds=(0,)):
    generator = PairGenerator(TrainingScene(simulation.drives, simulation.truth, true_ids), build_vocabulary(settings))
    return [pair for seed in seeds for pair in generator.sample_pairs(np.random.default_rng(seed))]


def get_detections(pair):
    return [line for local_map in pair.local_maps for line in local_map.polylines]


@pytest.mark.parametrize("task", TASKS)
@given(seed=st.integers(0, 10_000))
def test_task_example_has_the_format_of_table_3_and_a_correct_solution(task, seed):
    vocabulary = build_vocabulary(PAPER_SETTINGS)
    pattern, is_solved = TASK_SPECIFICATIONS[task]
    example = sample_task_example(task, vocabulary, np.random.default_rng(seed))
    text = format_tokens(vocabulary, [*example.prompt, *example.completion])
    assert re.fullmatch(pattern, re.sub(POINT_PATTERN, "P", text))
    assert is_solved(np.array(re.findall(POINT_PATTERN, text), int))
    assert format_tokens(vocabulary, example.prompt).endswith(("=", "->"))


def test_local_map_example_predicts_all_tokens_but_the_first():
    vocabulary = build_vocabulary(PAPER_SETTINGS)
    local_map = LocalMap(np.zeros((2, 2)), [Polyline(BOUNDARY_ID, np.array([(1.0, 2), (3, 4)]))])
    example = build_local_map_example(local_map, vocabulary)
    assert format_tokens(vocabulary, example.prompt) == "l"
    completion = format_tokens(vocabulary, example.completion)
    assert completion.startswith("ocal maps:\nframe [boundary,(<10>,<20>),(<30>,<40>)]")


def test_corrupt_crops_applies_each_corruption_to_all_outputs_of_the_previous_one(monkeypatch):
    """Equation 3."""
    calls = []

    def record_calls(corruption):
        return lambda *arguments: calls.append(corruption.__name__) or corruption(*arguments)

    always_applied = [(record_calls(corruption), 1.0) for corruption, _ in corruptions.CORRUPTIONS]
    monkeypatch.setattr(corruptions, "CORRUPTIONS", always_applied)
    crop = [lw.MapElement("divider", [(0, 0), (20, 0)], id=7)]
    lines, true_ids = corruptions.corrupt_crops([crop], np.eye(4)[None], np.random.default_rng(0))
    assert calls == [
        "duplicate_line",
        *["fragment_line"] * 2,
        *["jitter_line"] * len(lines),
        *["bend_line"] * len(lines),
    ]
    assert set(true_ids) == {7}


@pytest.mark.parametrize("settings", [SMALL_SETTINGS, PAPER_SETTINGS])
def test_pair_targets_lie_near_the_detections_of_an_accurate_detector(settings):
    simulation = lw.simulate(lw.generate_town(3, size_m=350.0), preset="paper", drives=1, seed=1)
    distances_m = []
    for pair in sample_pairs(simulation, simulation.true_ids, settings, seeds=range(4)):
        for line in get_detections(pair):
            targets = [shapely.LineString(t.points_m) for t in pair.targets if t.category_id == line.category_id]
            distances_m.append(min(shapely.distance(shapely.Point(line.points_m[1]), targets), default=9))
    assert np.percentile(distances_m, 90) < 0.7


def test_merging_example_shuffles_lines_only_within_their_frames(simulation):
    vocabulary = build_vocabulary(SMALL_SETTINGS)
    pair = max(sample_pairs(simulation, simulation.true_ids), key=lambda pair: len(pair.targets))
    first, second = (build_merging_example(pair, vocabulary, np.random.default_rng(seed)) for seed in (0, 1))
    assert first.prompt != second.prompt
    assert sorted(first.prompt) == sorted(second.prompt)
    assert first.completion == second.completion
    assert first.frame_ids == second.frame_ids


def test_pair_generator_matches_detections_to_their_ground_truth_elements(simulation):
    def get_source_ids(true_ids):
        return np.array(
            [line.source_id for pair in sample_pairs(simulation, true_ids) for line in get_detections(pair)]
        )

    expected_ids = get_source_ids(simulation.true_ids)
    matched_indices = get_source_ids(true_ids=())
    is_matched = matched_indices != FALSE_POSITIVE
    matched_ids = np.array([element.id for element in simulation.truth.elements])[matched_indices]
    assert is_matched.mean() > 0.7
    assert (matched_ids == expected_ids)[is_matched].mean() > 0.85


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 40))
def test_group_into_batches_partitions_examples_into_non_empty_batches(prompt_lengths, batch_count):
    batch_count = min(batch_count, len(prompt_lengths))
    batches = group_into_batches([Example([0] * length, [0]) for length in prompt_lengths], batch_count)
    assert len(batches) == batch_count
    assert all(batches)
    assert sorted(len(example.prompt) for batch in batches for example in batch) == sorted(prompt_lengths)
