"""Time the paper camera preset on a GPU if there is one: a training batch, peak memory, and perceive's frame rate.

python benchmarks/camera_device.py [--device cpu] [--batches N] [--frames N] [--set NAME=VALUE]

The images are synthetic and the weights random, so nothing is downloaded. Neither changes the time. Reading the images
is included. The paper's Table 8 has 14.1 frames a second for MapTRv2, which is K = 0, and 4.8 for K = 5.
"""

import argparse
import resource
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import laneweave as lw
from laneweave.camera.networks.backbones import build_resnet
from laneweave.model.cameras import CameraFrame, CameraLog, Shot
from laneweave.model.pose import build_planar_poses
from laneweave.nn.devices import select_device
from laneweave.training.camera.presets import PRESETS
from laneweave.training.camera.train import build_recipe, create_model

IMAGE_SIZE_PX = (1600, 900)
INTRINSICS = np.array([[1260.0, 0, 800], [0, 1260, 450], [0, 0, 1]])
CAMERA_YAWS_DEG = (0, 55, 110, 180, -110, -55)
MIN_FRAME_COUNT = 9
"""An ego and its 8 helper candidates."""


class TimingCompleteError(Exception):
    """Stops training before it writes a checkpoint."""


def build_log(directory, frame_count):
    """Return a straight drive with nuScenes' image size, whose extrinsics change with each frame as they do there."""
    rng = np.random.default_rng(0)
    path = directory / "image.jpg"
    Image.fromarray(rng.integers(0, 256, (90, 160, 3), np.uint8)).resize(IMAGE_SIZE_PX).save(path, quality=90)

    def build_shot(yaw_deg):
        forward, left, up = Rotation.from_euler("Z", yaw_deg, degrees=True).as_matrix().T
        ego_from_camera = np.eye(4)
        ego_from_camera[:3] = np.column_stack((-left, -up, forward, (rng.uniform(1, 1.3), 0, 1.5)))
        return Shot(f"yaw {yaw_deg}", path, *IMAGE_SIZE_PX, INTRINSICS, ego_from_camera)

    frames = (
        CameraFrame(str(index), index * 500_000_000, pose, tuple(map(build_shot, CAMERA_YAWS_DEG)))
        for index, pose in enumerate(build_planar_poses(4.0 * np.arange(frame_count), 0, 0))
    )
    truth = lw.Map([lw.MapElement("divider", [(-50, y_m), (1e4, y_m)]) for y_m in np.arange(-13.5, 14, 3)])
    return CameraLog("drive", "site", tuple(frames), truth=lambda: truth)


def read_clock_s(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def format_peak_memory(device):
    """On a GPU, since the previous call. On a CPU, since the process started."""
    if device.type != "cuda":
        return f"peak process memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.reset_peak_memory_stats()
    return f"peak GPU memory {peak_gb:.1f} GB"


def time_inference(log, settings, device):
    model = create_model(build_recipe("paper", {}, settings).settings, 0).to(device)
    model.selector.trained.fill_(1)
    for k in (0, 5):
        if device.type == "cuda":
            lw.perceive([replace(log, frames=log.frames[:MIN_FRAME_COUNT])], model=model, k=k)  # Warm-up.
        start_s = read_clock_s(device)
        lw.perceive([log], model=model, k=k)
        rate_hz = len(log.frames) / (read_clock_s(device) - start_s)
        print(f"perceive, K = {k}: {rate_hz:.3g} frames a second, {format_peak_memory(device)}", flush=True)


def time_training(log, settings, device, batch_count, directory):
    """Each batch has an ego and two helpers, and is followed by an update."""
    paper = PRESETS["paper"]
    fusion = paper.stages["fusion"]
    PRESETS["timed"] = replace(
        paper, stages=paper.stages | {"fusion": replace(fusion, accumulation_steps=1)}, helpers=(2,)
    )
    warm_up_count = 5 if device.type == "cuda" else 0
    clocks_s = []

    def record_clocks(steps, *_):
        for step in steps:
            clocks_s.append(read_clock_s(device))
            if step == warm_up_count + batch_count:
                raise TimingCompleteError
            yield step

    with suppress(TimingCompleteError), patch("laneweave.training.loop.CHECKPOINT_EVERY_S", np.inf):
        options = {"steps": {"selection": 0}, "settings": settings, "device": device.type, "progress": record_clocks}
        lw.train_camera([log], directory / "model", preset="timed", **options)
    batch_s = (clocks_s[-1] - clocks_s[warm_up_count]) / batch_count
    print(
        f"training: {batch_s:.3g} s a batch, so at most {fusion.accumulation_steps * batch_s:.3g} s a step of "
        f"{fusion.accumulation_steps} batches on one device, {format_peak_memory(device)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--batches", type=int, help="default: 40 on a GPU, and 1 on a CPU")
    parser.add_argument("--frames", type=int, help=f"default: 80 on a GPU, and {MIN_FRAME_COUNT} on a CPU")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="change a model setting")
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    is_gpu = device.type == "cuda"
    settings = dict(assignment.split("=", 1) for assignment in arguments.set)
    print(torch.cuda.get_device_name() if is_gpu else f"CPU, {torch.get_num_threads()} threads")
    # transformers' default configuration is ResNet-50.
    with (
        TemporaryDirectory() as name,
        patch("laneweave.training.camera.train.load_pretrained_resnet", lambda _: build_resnet()),
    ):
        log = build_log(Path(name), arguments.frames or (80 if is_gpu else MIN_FRAME_COUNT))
        time_inference(log, settings, device)
        time_training(log, settings, device, arguments.batches or (40 if is_gpu else 1), Path(name))


if __name__ == "__main__":
    main()
