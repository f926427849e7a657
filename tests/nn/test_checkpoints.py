"""Rejection of checkpoints that are corrupt, of another format, or describe a larger network than they hold."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from engines.llm.models import PAPER_SETTINGS, build_special_tokens
from msgspec import to_builtins
from torch.nn.modules.module import register_module_parameter_registration_hook

import laneweave as lw
from laneweave.camera import checkpoint as camera
from laneweave.camera.networks.backbones import Segmenter, load_pretrained_resnet
from laneweave.engines.llm import checkpoint as llm
from laneweave.engines.llm.pretrained import load_backbone
from laneweave.nn.checkpoints import MAX_CHECKPOINT_BYTES

for_both_model_types = pytest.mark.parametrize("module", [llm, camera], ids=["llm", "camera"])
OVERSIZED_RESNET = {"embedding_size": 256, "hidden_sizes": [2048] * 4, "depths": [36] * 4, "layer_type": "basic"}


class TouchOnUnpickle:
    """Creates the file ``path`` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def read_shipped_checkpoint(module):
    """Return the header and the weights."""
    path = module.SHIPPED / module.FILE_NAME
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["laneweave"]), safetensors.torch.load_file(path)


def write_checkpoint(path, header, weights):
    safetensors.torch.save_file(weights, path, {"laneweave": header if isinstance(header, str) else json.dumps(header)})


def assert_load_fails(module, path, message):
    with pytest.raises(lw.InputError, match=message) as error_info:
        module.load_model(path, "cpu")
    assert str(path) in str(error_info.value)


@for_both_model_types
def test_load_model_rejects_pickle_without_executing_it(module, tmp_path):
    torch.save(TouchOnUnpickle(tmp_path / "executed"), tmp_path / "model")
    assert_load_fails(module, tmp_path / "model", "not a valid checkpoint")
    assert not (tmp_path / "executed").exists()


@for_both_model_types
def test_load_model_rejects_safetensors_without_header(module, tmp_path):
    safetensors.torch.save_file({"weight": torch.zeros(2)}, tmp_path / "model")
    assert_load_fails(module, tmp_path / "model", "laneweave did not write it")


@for_both_model_types
def test_load_model_rejects_checkpoint_of_other_model_type(module, tmp_path):
    write_checkpoint(tmp_path / "model", *read_shipped_checkpoint(camera if module is llm else llm))
    assert_load_fails(module, tmp_path / "model", "not a valid checkpoint")


@for_both_model_types
def test_load_model_rejects_deeply_nested_header(module, tmp_path):
    write_checkpoint(tmp_path / "model", '{"recipe":' + "[" * 100_000, {})
    assert_load_fails(module, tmp_path / "model", "not a valid checkpoint")


def test_load_model_rejects_oversized_file(tmp_path):
    path = tmp_path / "model"
    path.touch()
    os.truncate(path, MAX_CHECKPOINT_BYTES + 1)
    assert_load_fails(llm, path, "over the limit of 16 GB")


@for_both_model_types
def test_load_model_detects_flipped_bit(module, tmp_path):
    module.save_model(module.load_model(device="cpu"), tmp_path, {})
    path = tmp_path / module.FILE_NAME
    content = bytearray(path.read_bytes())
    content[-4000] ^= 1
    path.write_bytes(content)
    assert_load_fails(module, path, "have changed since it was written")


def test_load_model_rejects_integer_weights(tmp_path):
    header, weights = read_shipped_checkpoint(camera)
    write_checkpoint(tmp_path / "model", header, {name: values.to(torch.int8) for name, values in weights.items()})
    assert_load_fails(camera, tmp_path / "model", "of the type I8")


@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        (llm, {"pooled": None, "small": {"width": 1024, "heads": 32, "hidden": 4096, "layers": 32}}),
        (llm, {"pooled": {"width": 1024, "hidden": 4096, "prompt_layers": 32}}),
        (camera, {"settings": {"backbone": None, "width": 1024, "bev_width": 1024, "layers": 64}}),
        (camera, {"settings": {}, "resnet": OVERSIZED_RESNET | {"downsample_in_bottleneck": False}}),
    ],
)
def test_load_model_does_not_allocate_network_larger_than_file(module, overrides, tmp_path):
    header, weights = read_shipped_checkpoint(module)
    write_checkpoint(tmp_path / "model", header | overrides, weights)
    sizes = []

    def check_allocation(_owner, _name, values):
        sizes.append(values.numel())
        assert sum(sizes) < 20e6

    with register_module_parameter_registration_hook(check_allocation):
        assert_load_fails(module, tmp_path / "model", "do not fit")


@pytest.mark.parametrize(
    ("overrides", "special_tokens", "message"),
    [
        ({"rank": 1024}, {}, "do not fit"),
        ({}, {"close": []}, "the special token 'close'"),
        ({}, {"close": [256]}, "the special token 'close'"),
        ({}, {"close": [1] * 10_000}, "length <= 64"),
        ({}, {}, "cannot load the language model"),
    ],
)
def test_load_model_validates_adapter_before_loading_base(overrides, special_tokens, message, tmp_path):
    adapted = {
        "base": str(tmp_path),
        "rank": 4,
        "words": build_special_tokens(PAPER_SETTINGS) | special_tokens,
        "first_value": 256,
    }
    header = {
        "format_version": 1,
        "settings": to_builtins(PAPER_SETTINGS),
        "recipe": {},
        "adapted": adapted | overrides,
    }
    weights = {"q.lora_A.default.weight": torch.zeros(4, 2), "embed.coordinate_rows": torch.zeros(7001, 2)}
    write_checkpoint(tmp_path / "model", header, weights)
    assert_load_fails(llm, tmp_path / "model", message)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("model_type", "load_pretrained"),
    [
        ("gpt2", lambda name: load_backbone(name, torch.device("cpu"))),
        ("resnet", load_pretrained_resnet),
        ("segformer", Segmenter),
    ],
)
def test_pretrained_loader_rejects_pickle_without_executing_it(model_type, load_pretrained, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    torch.save(TouchOnUnpickle(tmp_path / "executed"), tmp_path / name)
    with pytest.raises(lw.InputError, match="cannot load the"):
        load_pretrained(str(tmp_path))
    assert not (tmp_path / "executed").exists()
