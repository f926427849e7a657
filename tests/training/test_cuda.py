"""Comparisons of CUDA with the CPU. On a machine with a GPU, the other training tests use it by default."""

import pytest
import torch
from engines.scenes import STREET, build_poses_along_x, observe_scene

import laneweave as lw
from laneweave.engines.llm.checkpoint import load_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_llm_engine_gives_same_map_on_cuda_and_cpu():
    frames = observe_scene(STREET, build_poses_along_x(0, 120), noise_m=0.1)
    cpu_map, cuda_map = (lw.merge(frames, engine="llm", model=load_model(device=name)) for name in ("cpu", "cuda"))
    assert len(cpu_map.elements) >= 5
    assert lw.evaluate(cuda_map, cpu_map).overall.length_f1 > 97


def test_camera_model_has_same_ap_on_cuda_and_cpu(tmp_path):
    lw.simulate_cameras(tmp_path, towns=0, test_towns=1, frames=4, seed=7)
    logs = lw.read_camera_logs(tmp_path)
    cpu_ap, cuda_ap = (
        lw.evaluate_frames(
            lw.perceive(logs, model="rendered-only", device=name), logs[0].truth(), window=lw.Window.parse("60x30")
        ).overall.ap
        for name in ("cpu", "cuda")
    )
    assert cpu_ap > 35
    assert cuda_ap == pytest.approx(cpu_ap, abs=2)
