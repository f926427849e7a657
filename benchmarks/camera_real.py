"""Check the camera models on real images: the 81 key frames of two nuScenes scenes.

python benchmarks/camera_real.py fit ../shared/data      overfit the small preset, and score it on its training frames
python benchmarks/camera_real.py step ../shared/data     run one training step of the paper preset
python benchmarks/camera_real.py cost ../shared/data     time the paper preset per frame, with 0 and with 5 helpers
"""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import laneweave as lw
from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex
from laneweave.training.camera.presets import PRESETS
from laneweave.training.camera.train import create_model

OVERFIT_STEPS = {"encoder": 300, "single": 700, "fusion": 0, "selection": 0}
TIMED_FRAME_COUNT = 9


def overfit_small_preset(logs):
    with TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        lw.train_camera(logs, model_directory, steps=OVERFIT_STEPS, settings={"fusion": "none"})
        drives = lw.perceive(logs, model=model_directory)
    truths = {log.name: log.truth() for log in logs}
    print(lw.evaluate_frames(drives, truths, window=PRESETS["small"].settings.window))
    print(lw.evaluate({drive.name: lw.merge(drive) for drive in drives}, truths))


def run_paper_step(logs):
    """Run one of a step's 32 gradient-accumulation batches: an ego and two helpers, with every loss."""
    paper = PRESETS["paper"]
    stages = paper.stages | {"fusion": replace(paper.stages["fusion"], accumulation_steps=1)}
    PRESETS["one batch"] = replace(paper, stages=stages, helpers=(2,))
    with TemporaryDirectory() as directory:
        print(lw.train_camera(logs, Path(directory, "model"), preset="one batch", steps={"fusion": 1, "selection": 0}))


def time_paper_inference(logs):
    """The weights after the backbone are random, which does not affect the run time."""
    model = create_model(PRESETS["paper"].settings, 0)
    model.selector.trained.fill_(1)
    log = replace(logs[0], frames=logs[0].frames[:TIMED_FRAME_COUNT])
    assert (FrameIndex([log], model.settings.window).candidates != PADDING_INDEX).all()
    lw.perceive([replace(log, frames=log.frames[:1])], model=model, k=0)  # Warm-up.
    times_s = {}
    for k in (0, 5):
        start_s = time.perf_counter()
        lw.perceive([log], model=model, k=k)
        times_s[k] = (time.perf_counter() - start_s) / TIMED_FRAME_COUNT
        print(f"K = {k}: {times_s[k]:.2f} s per frame, {times_s[k] / times_s[0]:.2f}x", flush=True)


def main():
    checks = {"fit": overfit_small_preset, "step": run_paper_step, "cost": time_paper_inference}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("data", type=Path, help="directory that contains nuscenes-mini/ and real-drives/")
    arguments = parser.parse_args()
    start_s = time.perf_counter()
    logs = lw.read_camera_logs(arguments.data / "nuscenes-mini", truth=arguments.data / "real-drives/truth")
    checks[arguments.check](logs)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.perf_counter() - start_s:.0f} s on {torch.get_num_threads()} threads, peak memory {peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
