"""Device placement in training and inference, checked without a GPU by means of a fake device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from camera.builders import TINY_SETTINGS
from engines.llm.models import SHORT_CONTEXT_OVERRIDES, TINY_POOLED_CONFIG, save_backbone
from engines.scenes import build_line, build_poses_along_x, observe_scene
from training.fake_device import FAKE_DEVICE, FakeDeviceMode, is_on_fake_device

import laneweave as lw
from laneweave.camera import checkpoint as camera_checkpoint
from laneweave.camera.networks.backbones import build_resnet
from laneweave.engines.learned.weights import VERTEX_NETWORK
from laneweave.engines.llm import checkpoint as llm_checkpoint
from laneweave.training.camera import presets as camera_presets
from laneweave.training.config import StageConfig
from laneweave.training.llm import presets as llm_presets
from laneweave.training.merger.examples import build_example
from laneweave.training.merger.network import VertexNetwork
from laneweave.training.merger.train import collate_examples, compute_vertex_loss
from laneweave.training.scenes import TrainingScene

ONE_STEP_STAGE = StageConfig(
    1, batch_size=2, accumulation_steps=1, learning_rate=1e-3, warm_up_steps=1, validation_examples=2
)
CAMERA_STAGES = dict.fromkeys(camera_presets.STAGES, replace(ONE_STEP_STAGE, batch_size=1))
ROAD = [build_line((-30, 2), (40, 2))]


@pytest.fixture
def fake_device_mode(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", FAKE_DEVICE)
    with FakeDeviceMode():
        yield


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("rendered")
    lw.simulate_cameras(root, towns=1, test_towns=0, passes=4, frames=1)
    return lw.read_camera_logs(root)


@pytest.mark.parametrize(
    "operation",
    [lambda x: x + torch.ones(2), lambda x: (2 * x)[:1].numpy(), lambda x: torch.ones(2)[x.long()]],
    ids=["mixed devices", "NumPy conversion", "device index on CPU tensor"],
)
def test_fake_device_rejects_what_cuda_rejects(fake_device_mode, operation):
    operation(torch.ones(2, device=FAKE_DEVICE).cpu())
    with pytest.raises(AssertionError, match="device"):
        operation(torch.ones(2, device=FAKE_DEVICE))


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_language_model_trains_and_merges_on_device(fake_device_mode, preset, tmp_path, monkeypatch):
    recipes = llm_presets.PRESETS
    monkeypatch.setitem(recipes, preset, replace(recipes[preset], coordinates=ONE_STEP_STAGE, merging=ONE_STEP_STAGE))
    monkeypatch.setattr("laneweave.training.llm.train.PooledModelConfig", lambda: TINY_POOLED_CONFIG)
    base = save_backbone("qwen", tmp_path / "base") if preset == "paper" else None
    lw.train_llm(
        tmp_path / "m",
        preset=preset,
        base=base,
        settings=SHORT_CONTEXT_OVERRIDES | {"answer_tokens": 16 if base is None else 40, "drafts": 1},
    )
    model = llm_checkpoint.load_model(tmp_path / "m", "cpu:1")
    assert all(map(is_on_fake_device, model.parameters()))
    map_ = lw.merge(observe_scene(ROAD, build_poses_along_x(0, 10)), engine="llm", model=model)
    assert map_.elements or map_.dropped


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("small", {"semantics": "labels", "semantic_pooling": "soft"}),
        ("small", {"decoder": "vectormapnet", "queries": "masks", "dimensions": 3, "points": 3}),
        ("paper", {"image_width_px": 96, "extra_instances": 12, "fusion_heads": 2, "selector": "small"}),
    ],
)
def test_camera_model_trains_and_infers_on_device(logs, fake_device_mode, preset, overrides, tmp_path, monkeypatch):
    recipes = camera_presets.PRESETS
    monkeypatch.setitem(
        recipes, preset, replace(recipes[preset], stages=CAMERA_STAGES, labelled_frames=1, helpers=(1,))
    )
    if preset == "paper":
        build_resnet(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4).save_pretrained(tmp_path / "resnet")
        overrides = overrides | {"backbone": str(tmp_path / "resnet")}
    lw.train_camera(logs, tmp_path / "m", preset=preset, settings=TINY_SETTINGS | overrides)
    model = camera_checkpoint.load_model(tmp_path / "m", "cpu:1")
    assert all(map(is_on_fake_device, (*model.parameters(), *model.buffers())))
    assert len(lw.view_frame(logs, logs[0].frames[0].token, tmp_path / "a.png", model=model).ego_from_helpers) == 2


def test_vertex_loss_is_computed_on_device(fake_device_mode):
    scene = TrainingScene(
        [lw.Drive.from_frames(observe_scene(ROAD, build_poses_along_x(0, 10)))],
        lw.Map([lw.MapElement("divider", ROAD[0].points)]),
    )
    batch = collate_examples([build_example(VERTEX_NETWORK, scene, None)], FAKE_DEVICE)
    loss = compute_vertex_loss(VertexNetwork().to(FAKE_DEVICE), batch)
    assert is_on_fake_device(loss)
    assert np.isfinite(loss.item())
