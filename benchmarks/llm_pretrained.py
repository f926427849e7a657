"""Run a real pretrained model through both training stages, a checkpoint and the merge command, on simulated data.

    python benchmarks/llm_pretrained.py [--base HuggingFaceTB/SmolLM2-135M-Instruct]

Stage 2 is an integration check: it overfits a few tiles, and is scored on those same tiles.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

import laneweave as lw
from laneweave.engines.llm.checkpoint import load_model, save_model
from laneweave.engines.llm.decoding import decode_prompts
from laneweave.engines.llm.engine import build_tile_grid
from laneweave.engines.llm.grammar import Grammar
from laneweave.engines.llm.serialization import serialize_completion, serialize_prompt
from laneweave.nn.devices import select_device
from laneweave.runtime.progress import skip_progress
from laneweave.training.config import StageConfig, create_accelerator
from laneweave.training.llm.examples import TASKS, build_merging_example, collate_examples, sample_task_example
from laneweave.training.llm.pairs import PairGenerator
from laneweave.training.llm.presets import PRESETS
from laneweave.training.llm.streams import ExampleStream, IndexedBatch
from laneweave.training.llm.train import create_model
from laneweave.training.llm.trainer import Trainer
from laneweave.training.loader import BatchLoader
from laneweave.training.scenes import SimulatedScenes, TrainingScene

SEED = 9
SHORT_PROMPT_OVERRIDES = {
    "whole_scenes": False,
    "tile_m": 40.0,
    "margin_m": 4.0,
    "frames": 2,
    "frame_spacing_m": 15.0,
    "canonical_inputs": True,
    "step_m": 30.0,
    "answer_tokens": 192,
}
RECIPE = replace(
    PRESETS["paper"],
    settings=structs.replace(PRESETS["paper"].settings, **SHORT_PROMPT_OVERRIDES),
    coordinates=StageConfig(
        60, batch_size=7, accumulation_steps=1, learning_rate=1e-2, warm_up_steps=4, validation_examples=7
    ),
    merging=StageConfig(200, batch_size=1, accumulation_steps=1, learning_rate=1.2e-3, warm_up_steps=10),
)


def train_coordinates(trainer):
    """Run stage 1, and print each task's held-out loss before and after."""
    vocabulary = trainer.model.vocabulary
    config = trainer.recipe.coordinates
    rng = np.random.default_rng(99)
    examples_by_task = {task: [sample_task_example(task, vocabulary, rng) for _ in range(32)] for task in TASKS}

    def compute_task_losses():
        return {task: trainer.compute_validation_loss(examples, 16) for task, examples in examples_by_task.items()}

    initial_losses = compute_task_losses()
    stream = ExampleStream(SimulatedScenes("paper"), vocabulary, 1, config, seed=0)
    trainer.train_stage(1, stream.create_loader(workers=0), stream.sample_examples(config.validation_examples, 1000))
    print("| Task | Held-out loss before | After stage 1 |\n|---|---|---|")
    for task, loss in compute_task_losses().items():
        print(f"| {task} | {initial_losses[task]:.2f} | {loss:.2f} |", flush=True)


def overfit_drive(trainer, simulation):
    """Run stage 2 on exactly the prompts that merging the simulated drive produces, and return their pairs."""
    vocabulary = trainer.model.vocabulary
    generator = PairGenerator(TrainingScene(simulation.drives, simulation.truth, simulation.true_ids), vocabulary)
    pairs = list(generator.iterate_pairs(build_tile_grid(generator.detections, vocabulary)))
    examples = [build_merging_example(pair, vocabulary, None) for pair in pairs]
    batches = [collate_examples([example]) for example in examples]
    loader = BatchLoader(lambda index: IndexedBatch(index, batches[index % len(batches)]), workers=0)
    loss = trainer.train_stage(2, loader, examples)
    token_count = sum(len(example.completion) for example in examples)
    print(f"Stage 2: token loss {loss:.4f} on {len(pairs)} tiles, {token_count} completion tokens")
    return pairs


def count_exact_completions(model, pairs):
    vocabulary = model.vocabulary
    prompts = [serialize_prompt(vocabulary, pair.local_maps).tokens for pair in pairs]
    completions = decode_prompts(model, Grammar(vocabulary), prompts)
    return sum(
        serialize_completion(vocabulary, completion.polylines) == serialize_completion(vocabulary, pair.targets)
        for completion, pair in zip(completions, pairs, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    recipe = replace(RECIPE, base=parser.parse_args().base)
    device = select_device(None)
    start_s = time.perf_counter()
    simulation = lw.simulate(lw.generate_town(SEED, size_m=350.0), preset="paper", drives=1, seed=SEED, duration_s=3)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        trainer = Trainer(create_model(recipe, device), recipe, directory, create_accelerator(device), skip_progress)
        train_coordinates(trainer)
        pairs = overfit_drive(trainer, simulation)
        save_model(trainer.model, directory / "model", {})
        exact_count = count_exact_completions(load_model(directory / "model"), pairs)
        print(f"Reloaded: {exact_count} of {len(pairs)} tiles are decoded exactly", flush=True)
        (log_path,) = lw.write_drives(simulation.drives, directory / "drive.jsonl")
        command = [Path(sys.executable).with_name("laneweave"), "merge", log_path, "--engine", "llm"]
        subprocess.run([*command, "--model", directory / "model", "-o", directory / "map.json"], check=True)
        print(lw.evaluate(lw.read_map(directory / "map.json"), simulation.truth))
    print(f"{time.perf_counter() - start_s:.0f} s on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
