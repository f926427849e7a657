"""Measure how much loading adds to a training step, with the model's step replaced by a 50 ms wait.

python benchmarks/loading.py ../shared/data [--workers N] [--case NAME]

Each case takes the loader that its trainer builds, and runs it through the training loop. The camera cases read real
nuScenes frames. The row "ample cores" passes the same batches between processes, but each worker sleeps for the load
time instead of computing, which simulates a machine that has a core for every worker.
"""

import argparse
import math
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from loky import cpu_count
from PIL import Image

import laneweave as lw
from laneweave.camera.networks.backbones import build_resnet
from laneweave.training.loop import run_training_loop

WAIT_S = 0.05
WARM_UP_STEPS = 10
TIMED_STEPS = {"camera": 40, "llm": 192}
"""The language model's batches are generated in shards, and the timed steps span a whole number of them."""
FULL_SIZE_FRAME_COUNT = 9


class LoaderCapturedError(Exception):
    """Stops a trainer before its first step. Its argument is the trainer's loader."""


def capture_loader(trainer_module, train):
    def raise_loader(*_, loader, **__):
        raise LoaderCapturedError(loader)

    try:
        with patch(f"{trainer_module}.run_training_loop", raise_loader):
            train()
    except LoaderCapturedError as captured:
        return captured.args[0]


def build_camera_loader(logs, directory, preset, stage):
    """The backbone is a tiny random one, since no model runs."""
    resnet = build_resnet(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    steps = {"encoder": 0, "single": 0, "fusion": 0, "selection": 0, stage: 1_000}
    with patch("laneweave.training.camera.train.load_pretrained_resnet", lambda _: resnet):
        return capture_loader(
            "laneweave.training.camera.stages",
            lambda: lw.train_camera(logs, directory / "model", preset=preset, steps=steps, device="cpu"),
        )


def build_llm_loader(directory):
    return capture_loader(
        "laneweave.training.llm.trainer", lambda: lw.train_llm(directory / "model", pretraining_steps=0, device="cpu")
    )


def enlarge_images(log, directory):
    """Return the start of ``log`` at nuScenes' own 1600 x 900 pixels, twice the size of the shared copy."""

    def enlarge_shot(shot):
        path = directory / shot.image.name
        Image.open(shot.image).resize((1600, 900), Image.Resampling.BICUBIC).save(path, quality=90)
        intrinsics = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ shot.intrinsics
        return replace(shot, image=path, width_px=1600, height_px=900, intrinsics=intrinsics)

    frames = log.frames[:FULL_SIZE_FRAME_COUNT]
    return replace(log, frames=tuple(replace(frame, shots=tuple(map(enlarge_shot, frame.shots))) for frame in frames))


def time_steps(loader, step_count, directory):
    """Return the mean wall time of a step and the training process's CPU time in it, in seconds."""
    weight = torch.nn.Parameter(torch.zeros(()))
    clocks_s = []

    def wait_for_model(_batch):
        clocks_s.append((time.perf_counter(), time.process_time()))
        time.sleep(WAIT_S)
        return weight.square()

    with TemporaryDirectory(dir=directory) as run_directory:
        run_training_loop(
            [torch.optim.SGD([weight])],
            wait_for_model,
            steps=WARM_UP_STEPS + step_count + 1,
            warm_up_steps=1,
            checkpoint=Path(run_directory, "checkpoint"),
            description="",
            progress=lambda items, *_: items,
            loader=loader,
        )
    return np.subtract(clocks_s[-1], clocks_s[WARM_UP_STEPS]) / step_count


def measure_load_s(loader, batch_count):
    """Return the CPU seconds that a batch takes in one process, after a warm-up on other batches."""
    loader.load_batch(10_000)
    start_s = time.process_time()
    for batch_index in range(batch_count):
        loader.load_batch(batch_index)
    return (time.process_time() - start_s) / batch_count


def simulate_ample_cores(loader, load_s):
    batches = [loader.load_batch(batch_index) for batch_index in range(8)]

    def load_batch(batch_index):
        time.sleep(load_s)
        return batches[batch_index % len(batches)]

    return replace(loader, load_batch=load_batch, workers=math.ceil(load_s / WAIT_S) + 2)


def print_row(name, loader, load_s, step_count, directory):
    step_s, trainer_cpu_s = time_steps(loader, step_count, directory)
    print(
        f"| {name} | {1000 * load_s:.0f} ms | {loader.workers} | {1000 * step_s:.1f} ms "
        f"| {100 * (step_s / WAIT_S - 1):.0f} % | {1000 * trainer_cpu_s:.1f} ms |",
        flush=True,
    )


def main():
    names = ("camera small", "camera paper", "camera paper, 1600 x 900", "llm small")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="directory that contains nuscenes-mini/ and real-drives/")
    parser.add_argument("--workers", type=int, default=cpu_count(), help="default: one for each core")
    parser.add_argument("--case", choices=names, action="append", help="default: all")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logs = lw.read_camera_logs(arguments.data / "nuscenes-mini", truth=arguments.data / "real-drives/truth")
    print("| Batches | CPU time to load one | Workers | Step | Added | The trainer's CPU time |\n" + "|---" * 6 + "|")
    with TemporaryDirectory() as name:
        directory = Path(name)
        builders = (
            lambda: build_camera_loader(logs, directory, "small", "encoder"),
            lambda: build_camera_loader(logs, directory, "paper", "fusion"),
            lambda: build_camera_loader([enlarge_images(logs[0], directory)], directory, "paper", "fusion"),
            lambda: build_llm_loader(directory),
        )
        for case, build_loader in zip(names, builders, strict=True):
            if case not in (arguments.case or names):
                continue
            loader = replace(build_loader(), workers=arguments.workers)
            step_count = TIMED_STEPS[case.split()[0]]
            load_s = measure_load_s(loader, 64 if loader.get_shard_key else 12)
            print_row(case, loader, load_s, step_count, directory)
            if load_s > 0.8 * arguments.workers * WAIT_S:
                print_row(f"{case}, ample cores", simulate_ample_cores(loader, load_s), load_s, step_count, directory)


if __name__ == "__main__":
    main()
