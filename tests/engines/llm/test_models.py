"""The small and the pretrained model, and their checkpoints."""

import json

import numpy as np
import pytest
import torch
from engines.llm.models import (
    PAPER_SETTINGS,
    SHORT_CONTEXT_OVERRIDES,
    SMALL_SETTINGS,
    build_tiny_pooled_model,
    build_tiny_small_model,
)
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import laneweave as lw
from laneweave.engines.llm import head, pretrained
from laneweave.engines.llm.attention import build_spatial_keys, build_spatial_queries
from laneweave.engines.llm.checkpoint import load_model, save_model
from laneweave.engines.llm.language_model import pad_sequences
from laneweave.engines.llm.pooled import penalties
from laneweave.engines.llm.pretrained import DIGIT_WEIGHT_DECAY, PretrainedModel
from laneweave.training.llm.presets import PRESETS
from laneweave.training.llm.streams import ExampleStream
from laneweave.training.scenes import SimulatedScenes

ARCHITECTURES = ("qwen", "untied", "gpt2", "biased", "scaled")
CPU = torch.device("cpu")
COMPARED_TOKENS = 12


@pytest.fixture(autouse=True)
def float32_backbones(monkeypatch):
    monkeypatch.setattr(pretrained, "has_bfloat16", lambda _: False)


def build_adapted_model(base_directory, **overrides):
    """Return a pretrained model with random, non-zero adapters."""
    settings = replace(PAPER_SETTINGS, **SHORT_CONTEXT_OVERRIDES | overrides)
    model = PretrainedModel.from_base(str(base_directory), settings, 4, CPU).eval()
    for parameter in model.get_trainable_parameters(2).values():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def sample_examples(model):
    """Return three merging examples with different prompt lengths."""
    stream = ExampleStream(SimulatedScenes("paper"), model.vocabulary, 2, PRESETS["paper"].merging, seed=0)
    examples = [example for example in stream.sample_examples(8, 0) if len(example.completion) > COMPARED_TOKENS]
    return list({len(example.prompt): example for example in examples}.values())[:3]


def compute_log_probabilities(model, examples):
    prompts = pad_sequences([example.prompt for example in examples], "left")
    return model(prompts, pad_sequences([example.completion for example in examples], "right")).log_probabilities


@pytest.mark.parametrize("architecture", (*ARCHITECTURES, "small", "pooled", "pooled digits"))
@torch.no_grad()
def test_padded_and_cached_batches_match_single_examples(architecture, backbone_factory, monkeypatch):
    monkeypatch.setattr(head, "MAX_DECODED_COMPONENTS", 10_000)
    monkeypatch.setattr(penalties, "PROHIBITIVE_PENALTY", 0.0)
    monkeypatch.setattr(penalties, "OMISSION_PENALTY", 0.0)
    if architecture in ARCHITECTURES:
        model = build_adapted_model(backbone_factory(architecture))
    elif architecture == "small":
        model = build_tiny_small_model()
    else:
        model = build_tiny_pooled_model(replace(SMALL_SETTINGS, digits="digits" in architecture))
    examples = sample_examples(model)
    assert len(examples) == 3
    expected = torch.cat([compute_log_probabilities(model, [example])[:, :COMPARED_TOKENS] for example in examples])
    assert torch.allclose(compute_log_probabilities(model, examples)[:, :COMPARED_TOKENS], expected, atol=2e-3)

    state = model.start_decoding(pad_sequences([example.prompt for example in examples], "left"))
    completions = torch.tensor([example.completion[:COMPARED_TOKENS] for example in examples])
    example_indices = torch.arange(3)
    for step in range(COMPARED_TOKENS):
        probabilities = state.predict_log_probabilities().exp()
        assert torch.allclose(probabilities.sum(1), torch.ones(len(example_indices)), atol=0.05)
        token_probabilities = probabilities.gather(1, completions[example_indices, step, None])[:, 0]
        assert torch.allclose(token_probabilities, expected[example_indices, step].exp(), rtol=0.01, atol=1e-6)
        active_rows = torch.tensor([0, 2]) if step == 5 else torch.arange(len(example_indices))
        example_indices = example_indices[active_rows]
        state.append_tokens(active_rows, completions[example_indices, step])


def test_spatial_query_times_key_is_the_negative_squared_mahalanobis_distance():
    gaussian = torch.tensor([0.5, -1.0, 0.3, 0.4, -1.0])
    center_offset, direction, log_precision = gaussian.split((2, 2, 1))
    query_position_m = torch.tensor([10.0, 5.0])
    key_position_m = torch.tensor([12.0, 4.0])
    query = build_spatial_queries(gaussian[None, None, None], query_position_m[None, None], torch.zeros(1))[0, 0, 0]
    residual_m = key_position_m - query_position_m - 3 * center_offset
    expected = -(log_precision.exp() * residual_m @ residual_m + (direction @ residual_m) ** 2)
    true = torch.tensor(True)
    assert abs(query @ build_spatial_keys(key_position_m, has_position=true, is_valid=true) - expected) < 1e-3
    assert query @ build_spatial_keys(key_position_m, has_position=~true, is_valid=true) == 0


@pytest.mark.parametrize(("architecture", "is_tied"), [("qwen", True), ("untied", False), ("gpt2", True)])
def test_coordinate_rows_are_initialized_from_digits_at_the_mean_norm(architecture, is_tied, backbone_factory):
    model = build_adapted_model(backbone_factory(architecture), range_m=350.0)
    vocabulary = model.vocabulary
    embedding = model.backbone.get_input_embeddings()
    output_layer = model.backbone.get_output_embeddings()
    assert (embedding.coordinate_rows is output_layer.coordinate_rows) == is_tied
    zero_row = vocabulary.settings.max_quantized_value
    for layer in (embedding, output_layer):
        base_rows = layer.pretrained.weight
        rows = layer.coordinate_rows
        assert torch.allclose(rows.norm(dim=1), base_rows.norm(dim=1).mean())
        minus, one, two = (base_rows[vocabulary.special_tokens[character][0]] for character in "-12")
        expected = minus + DIGIT_WEIGHT_DECAY * one.roll(1) + DIGIT_WEIGHT_DECAY**2 * two.roll(2)
        assert torch.cosine_similarity(rows[zero_row - 12], expected, 0) > 0.9999
        for first, second in ((4, 44), (18, 1818), (122, 211)):
            assert torch.cosine_similarity(rows[zero_row + first], rows[zero_row + second], 0) < 0.99


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_from_base_preserves_the_pretrained_logits(architecture, backbone_factory):
    base = str(backbone_factory(architecture))
    tokens = torch.tensor([[5, 9, 200, 31]])
    logits = PretrainedModel.from_base(base, PAPER_SETTINGS, 4, CPU).eval().backbone(tokens).logits
    assert logits.shape[-1] == 260 + 7001
    assert torch.allclose(logits[..., :260], pretrained.load_backbone(base, CPU)(tokens).logits, atol=1e-5)


def test_lora_adapts_only_q_v_and_feed_forward_projections_in_hybrid_qwen_layers(backbone_factory):
    parameters = build_adapted_model(backbone_factory("qwen")).get_trainable_parameters(2)
    module_names = {name.split("layers.")[1].split(".lora_")[0] for name in parameters}
    feed_forward_names = {f"{layer}.mlp.{name}_proj" for layer in (0, 1) for name in ("gate", "up", "down")}
    assert module_names == feed_forward_names | {"1.self_attn.q_proj", "1.self_attn.v_proj"}


@pytest.mark.parametrize(
    ("prompt_tokens", "answer_tokens", "expected_limits"),
    [(24_576, 8_192, (384, 128)), (24_576, 100, (412, 100)), (100, 8_192, (100, 412)), (100, 100, (100, 100))],
)
def test_from_base_fits_token_limits_to_the_context(backbone_factory, prompt_tokens, answer_tokens, expected_limits):
    requested = replace(PAPER_SETTINGS, prompt_tokens=prompt_tokens, answer_tokens=answer_tokens)
    settings = PretrainedModel.from_base(str(backbone_factory("gpt2")), requested, 4, CPU).vocabulary.settings
    assert (settings.prompt_tokens, settings.answer_tokens) == expected_limits


@pytest.mark.parametrize("architecture", ["qwen", "untied", "biased", "small", "pooled"])
@torch.no_grad()
def test_checkpoint_round_trip_preserves_outputs_and_settings(architecture, backbone_factory, tmp_path):
    if architecture == "small":
        model = build_tiny_small_model()
    elif architecture == "pooled":
        model = build_tiny_pooled_model(replace(SMALL_SETTINGS, frames=3))
    else:
        model = build_adapted_model(backbone_factory(architecture), resolution_m=0.2)
    for parameter in model.get_trainable_parameters(1).values():
        parameter += 0.01 * torch.randn_like(parameter)
    save_model(model, tmp_path, {})
    loaded = load_model(tmp_path, "cpu")
    assert loaded.vocabulary.settings == model.vocabulary.settings
    assert loaded.vocabulary.special_tokens == model.vocabulary.special_tokens
    examples = sample_examples(model)[:1]
    assert torch.equal(compute_log_probabilities(loaded, examples), compute_log_probabilities(model, examples))


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda content: content[:-100], "not a valid checkpoint"),
        (lambda content: b"", "not a valid checkpoint"),
        (lambda content: content.replace(b'version\\":1', b'version\\":2'), "format 2"),
        (lambda content: content.replace(b'hidden\\":32', b'hidden\\":64'), r"do not fit.* \[32, 64\], got \[32, 32\]"),
        (lambda content: content.replace(b'tile_m\\":24.0', b'tile_m\\":-1.0'), "tile_m"),
        (lambda content: content[:-4] + np.float32("nan").tobytes(), "NaN"),
    ],
)
def test_load_model_names_a_corrupt_file(corrupt_bytes, message, tmp_path):
    save_model(build_tiny_small_model(), tmp_path, {})
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(lw.InputError, match=message) as error:
        load_model(tmp_path)
    assert str(path) in str(error.value)


def test_load_model_reads_a_header_without_the_later_settings(tmp_path):
    model = build_tiny_small_model()
    save_model(model, tmp_path, {})
    (path,) = tmp_path.iterdir()
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["laneweave"])
    del header["pooled"], header["settings"]["windows"], header["settings"]["canonical_inputs"]
    save_file(load_file(path), path, {"laneweave": json.dumps(header)})
    assert load_model(tmp_path, "cpu").vocabulary.settings == model.vocabulary.settings


def test_load_backbone_rejects_pickled_weights(backbone_factory, tmp_path):
    (tmp_path / "config.json").write_bytes((backbone_factory("untied") / "config.json").read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(lw.InputError, match="cannot load the language model"):
        pretrained.load_backbone(str(tmp_path), CPU)
