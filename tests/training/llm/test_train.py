"""The language model's losses and training stages, and ``train_llm``."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from engines.llm.models import (
    PAPER_SETTINGS,
    SHORT_CONTEXT_OVERRIDES,
    SMALL_SETTINGS,
    build_tiny_small_model,
    build_vocabulary,
)
from hypothesis import given, strategies as st
from msgspec import structs

import laneweave as lw
from laneweave.engines.llm.checkpoint import FILE_NAME, load_model
from laneweave.engines.llm.language_model import ModelOutput
from laneweave.engines.llm.serialization import NO_LINE, LocalMap, Polyline
from laneweave.engines.llm.vocabulary import PAD
from laneweave.model.categories import DIVIDER_ID
from laneweave.runtime.progress import skip_progress
from laneweave.training import loop
from laneweave.training.config import StageConfig, create_accelerator
from laneweave.training.llm import trainer as trainer_module
from laneweave.training.llm.examples import Example, build_merging_example, collate_examples
from laneweave.training.llm.pairs import TrainingPair
from laneweave.training.llm.presets import PRESETS
from laneweave.training.llm.streams import ExampleStream, IndexedBatch
from laneweave.training.llm.train import create_model
from laneweave.training.llm.trainer import Trainer, compute_association_loss, compute_token_loss
from laneweave.training.scenes import SimulatedScenes

CPU = torch.device("cpu")
SHORT_STAGE = StageConfig(
    3, batch_size=2, accumulation_steps=2, learning_rate=3e-3, warm_up_steps=1, validation_examples=4
)


@pytest.fixture
def short_presets(monkeypatch):
    for name, recipe in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, replace(recipe, coordinates=SHORT_STAGE, merging=SHORT_STAGE))


def build_paper_recipe(base_directory):
    return replace(
        PRESETS["paper"],
        base=str(base_directory),
        settings=structs.replace(PAPER_SETTINGS, **SHORT_CONTEXT_OVERRIDES),
        coordinates=SHORT_STAGE,
        merging=SHORT_STAGE,
        weight_decay=0.5,
    )


def compute_reference_association_terms(example, embeddings):
    """Evaluate equation 13 for each line of ``example`` that has a positive."""
    element_ids = np.array(example.element_ids)
    frame_ids = np.array(example.frame_ids)
    unit_embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    for line_id, embedding in enumerate(unit_embeddings):
        similarities = np.exp(unit_embeddings @ embedding / 0.1)
        is_negative = element_ids != element_ids[line_id]
        is_positive = ~is_negative & (abs(frame_ids - frame_ids[line_id]) == 1)
        if is_positive.any():
            yield -np.log(similarities[is_positive] / similarities[is_positive | is_negative].sum()).mean()


def test_token_loss_ignores_padding():
    assert compute_token_loss(torch.tensor([[-1.0, -2.0], [-3.0, -99.0]]), torch.tensor([[4, 5], [6, PAD]])) == 2


@given(st.integers(0, 1000))
def test_association_loss_equals_equation_13(seed):
    rng = np.random.default_rng(seed)
    examples = []
    for line_count in (7, 4, 1):
        line_ids = [line_id for line in range(line_count) for line_id in (NO_LINE, *[line] * rng.integers(1, 4))]
        element_ids = rng.integers(3, size=line_count)
        frame_ids = rng.integers(3, size=line_count)
        examples.append(Example([0] * len(line_ids), [0], line_ids, element_ids, frame_ids))
    batch = collate_examples(examples)
    states = torch.tensor(rng.normal(size=(*batch.prompt.shape, 5)))
    terms = []
    for row, example in enumerate(examples):
        embeddings = [states[row, batch.line_ids[row] == i].mean(0).numpy() for i in range(len(example.element_ids))]
        terms += compute_reference_association_terms(example, np.array(embeddings))
    output = ModelOutput(None, states, torch.arange(states.shape[1]).expand_as(batch.prompt))
    assert float(compute_association_loss(output, batch)) == pytest.approx(np.mean(terms) if terms else 0, abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen", "untied"])
@pytest.mark.parametrize(("stage", "substring"), [(1, "coordinate_rows"), (2, "lora_")])
def test_train_stage_changes_exactly_its_trainable_parameters(
    architecture, stage, substring, backbone_factory, tmp_path
):
    recipe = build_paper_recipe(backbone_factory(architecture))
    model = create_model(recipe, CPU)
    initial_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    stream = ExampleStream(SimulatedScenes("paper"), model.vocabulary, stage, SHORT_STAGE, seed=0)
    trainer = Trainer(model, recipe, tmp_path, create_accelerator(CPU), skip_progress)
    trainer.train_stage(stage, stream.create_loader(), stream.sample_examples(4, 9))
    changed_names = {
        name for name, tensor in model.state_dict().items() if not torch.equal(tensor, initial_state[name])
    }
    assert changed_names
    assert changed_names == {name for name in initial_state if substring in name}


def test_train_stage_adds_a_tenth_of_the_association_loss_in_stage_2(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer_module, "run_training_loop", lambda _, compute_loss, **__: compute_loss(batch).item())
    monkeypatch.setattr(trainer_module, "compute_association_loss", lambda *_: 20.0)
    trainer = Trainer(build_tiny_small_model(), PRESETS["small"], tmp_path, None, skip_progress)
    pair = TrainingPair([LocalMap(np.eye(2), [Polyline(DIVIDER_ID, np.eye(2))])], targets=[])
    batch = IndexedBatch(0, collate_examples([build_merging_example(pair, trainer.model.vocabulary, None)]))
    stage_1_loss, stage_2_loss = (trainer.train_stage(stage, None, []) for stage in (1, 2))
    assert stage_2_loss - stage_1_loss == pytest.approx(2)


def test_activation_checkpointing_preserves_gradients(backbone_factory):
    model = create_model(build_paper_recipe(backbone_factory("qwen")), CPU).train()
    example = Example([5, 300, 301, 302, 303], [304, 9], [NO_LINE, 0, 1, 2, 2], [0, 1, 0], [0, 0, 1])
    batch = collate_examples([example])

    def compute_gradients():
        output = model(batch.prompt, batch.completion)
        loss = compute_token_loss(output.log_probabilities, batch.completion) + compute_association_loss(output, batch)
        return torch.autograd.grad(loss, list(model.get_checkpoint_parameters().values()))

    expected = compute_gradients()
    model.enable_activation_checkpointing()
    assert model.backbone.is_activation_checkpointing
    torch.testing.assert_close(compute_gradients(), expected)


def test_train_llm_resumes_to_the_same_checkpoint_after_an_interrupt(short_presets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", -1)
    started_steps = []

    def interrupt_fifth_step(steps, description, total):
        for step in steps:
            started_steps.append(step)
            if len(started_steps) == 5:
                raise KeyboardInterrupt
            yield step

    with pytest.raises(KeyboardInterrupt):
        lw.train_llm(tmp_path / "resumed", progress=interrupt_fifth_step)
    assert not (tmp_path / "resumed").exists()
    lw.train_llm(tmp_path / "resumed", progress=interrupt_fifth_step)
    lw.train_llm(tmp_path / "reference", workers=1)
    assert started_steps == [0, 1, 2, 0, 1, 1, 2]
    assert (tmp_path / "resumed" / FILE_NAME).read_bytes() == (tmp_path / "reference" / FILE_NAME).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["reference", "resumed"]


def test_train_llm_gives_similar_weights_with_one_and_two_processes(tmp_path):
    bin_directory = Path(sys.executable).parent
    launcher = [bin_directory / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [bin_directory / "laneweave", "train", "llm", "-o", tmp_path / "distributed", "--device", "cpu"]
    options = ["--steps", "2", "--pretraining-steps", "0", "--set", "frames=2"]
    subprocess.run([*launcher, "--no-python", *command, *options], check=True)
    lw.train_llm(tmp_path / "single", steps=2, pretraining_steps=0, settings={"frames": 2}, device="cpu")

    def flatten_weights(model):
        return torch.nn.utils.parameters_to_vector(model.parameters())

    single = flatten_weights(load_model(tmp_path / "single", "cpu"))
    distributed = flatten_weights(load_model(tmp_path / "distributed", "cpu"))
    initial = flatten_weights(create_model(PRESETS["small"], CPU))
    assert (single - distributed).norm() < 0.1 * (single - initial).norm()


@pytest.mark.parametrize(
    ("options", "stage_count"),
    [((), 2), (("--digits",), 1), (("--pretraining-steps", 0), 1), (("--no-association",), 2)],
)
def test_paper_preset_trains_and_merges_from_the_command_line(
    options, stage_count, short_presets, backbone_factory, run, simulation, tmp_path, monkeypatch
):
    association_spy = Mock(wraps=compute_association_loss)
    monkeypatch.setattr(trainer_module, "compute_association_loss", association_spy)
    # An untrained model always reaches the token limit, and a tile with this margin is not split.
    settings = SHORT_CONTEXT_OVERRIDES | {"margin_m": 13.0, "range_m": 75.0}
    overrides = [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]
    model_directory = tmp_path / "model"
    status, _, stderr = run(
        "train",
        "llm",
        "--preset",
        "paper",
        "--base",
        backbone_factory("qwen"),
        "-o",
        model_directory,
        *overrides,
        *options,
    )
    assert status == 0, stderr
    assert stderr.count("stage ") == stage_count
    assert association_spy.called == ("--no-association" not in options)
    assert load_model(model_directory).vocabulary.settings.digits == ("--digits" in options)

    (log_path,) = lw.write_drives(simulation.drives[:1], tmp_path / "drive.jsonl")
    status, _, stderr = run(
        "merge", log_path, "--engine", "llm", "--model", model_directory, "-o", tmp_path / "map.json"
    )
    assert status == 0, stderr
    assert lw.read_map(tmp_path / "map.json").site == simulation.drives[0].site


def test_train_llm_learns_from_detections_and_ground_truth(short_presets, simulation, tmp_path):
    losses = lw.train_llm(tmp_path / "model", drives=simulation.drives, truth=simulation.truth, steps=12)
    uniform_loss = math.log(len(build_vocabulary(SMALL_SETTINGS)))
    assert losses["stage 2"] < 6 < uniform_loss
    assert b"detections" in (tmp_path / "model" / FILE_NAME).read_bytes()


def test_train_command_mixes_maps_with_towns_and_prints_what_the_reader_dropped(
    short_presets, run, tmp_path, monkeypatch
):
    town = lw.generate_town(3, size_m=350.0)
    world = replace(town, truth=replace(town.truth, dropped={"unreadable ways": 3}))
    monkeypatch.setattr("laneweave.formats.ground_truth.read_worlds", lambda *_, **__: {"town": world})
    town_spy = Mock(return_value=town)
    monkeypatch.setattr("laneweave.training.scenes.generate_town", town_spy)
    options = ("--town-fraction", 0.99, "--steps", 1, "--pretraining-steps", 0)
    status, _, stderr = run("train", "llm", "--maps", "town.osm", "-o", tmp_path / "model", *options)
    assert status == 0, stderr
    assert "Dropped unreadable ways: 3" in stderr
    assert town_spy.called


def test_train_llm_learns_from_argoverse_maps(short_presets, shared, tmp_path):
    dataset_root = min(shared.glob("data/argoverse2/*/"))
    assert lw.train_llm(tmp_path / "model", maps=dataset_root, steps=12)["stage 2"] < 6
    assert b"truth maps" in (tmp_path / "model" / FILE_NAME).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--preset", "huge"), "'huge'"),
        (("--base", "gpt2"), "--preset paper"),
        (("--steps", 0), "steps (--steps) must be at least 1, got 0"),
        (("--pretraining-steps", -1), "pretraining_steps (--pretraining-steps) must be at least 0, got -1"),
        (("--seed", -1), "seed"),
        (("--set", "tile"), "NAME=VALUE"),
        (("--set", "tile=3"), "unknown field `tile`"),
        (("--set", "tile_m=500"), "range_m must be at least"),
        (("--set", "layout=paper"), "must be 'compact'"),
        (("--set", "windows=false"), "windows in settings (--set) must be True"),
        (("--town-fraction", 0.5), "needs maps (--maps), got 0.5"),
        (("--workers", -1), "workers (--workers)"),
        (("--truth", "truth"), "--drives and --truth"),
        (("--device", "abacus"), "abacus"),
    ],
)
def test_train_command_rejects_invalid_options_without_writing_files(options, message, run, tmp_path):
    status, _, stderr = run("train", "llm", "-o", tmp_path / "model", *options)
    assert status == 1
    assert message in stderr
    assert not list(tmp_path.iterdir())
