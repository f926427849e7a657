"""The first blocks of a frozen DINOv2, read from its Hugging Face weights.

The forward pass is written out because importing transformers takes longer than segmenting a six-camera frame.
"""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

DEFAULT_BACKBONE = "facebook/dinov2-small"
WEIGHTS_FILE_NAME = "model.safetensors"
PATCH_PX = 14
_ATTENTION_HEAD_WIDTH = 64
_IMAGENET_MEAN = np.array((123.675, 116.28, 103.53), np.float32)
_IMAGENET_STD = np.array((58.395, 57.12, 57.375), np.float32)
_BLOCK_LAYERS = (
    *("norm1", "attention.attention.query", "attention.attention.key", "attention.attention.value"),
    *("attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"),
)


class Backbone:
    """Computes patch features. ``crc32`` identifies the weights, since a head is valid for one backbone only."""

    def __init__(self, weights: dict[str, Tensor], block_count: int, device: torch.device) -> None:
        self.block_count = block_count
        self.width = weights["embeddings.cls_token"].shape[-1]
        self.crc32 = 0
        self._device = device
        self._weights = {}
        self._position_embeddings: dict[tuple[int, int], Tensor] = {}
        for name in _list_weight_names(block_count):
            weight = weights[name].float()
            self.crc32 = zlib.crc32(weight.numpy().data, self.crc32)
            self._weights[name] = weight.to(device)

    @torch.no_grad()
    def compute_features(self, image: np.ndarray) -> list[Tensor]:
        """Return each block's normalized (width, rows, columns) output for a (14 rows, 14 columns, 3) uint8 image."""
        shape = (image.shape[0] // PATCH_PX, image.shape[1] // PATCH_PX)
        pixels = torch.from_numpy((image - _IMAGENET_MEAN) / _IMAGENET_STD).to(self._device).permute(2, 0, 1)
        patches = functional.conv2d(pixels, *self._get_layer("embeddings.patch_embeddings.projection"), stride=PATCH_PX)
        tokens = torch.cat((self._weights["embeddings.cls_token"][0], patches.flatten(1).T))
        tokens += self._get_position_embeddings(shape)
        features = []
        for index in range(self.block_count):
            tokens = self._run_block(tokens, f"encoder.layer.{index}")
            features.append(functional.layer_norm(tokens[1:], (self.width,)).T.unflatten(1, shape))
        return features

    def _get_layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _get_position_embeddings(self, shape: tuple[int, int]) -> Tensor:
        if shape not in self._position_embeddings:
            stored = self._weights["embeddings.position_embeddings"][0]
            square = stored[1:].T.unflatten(1, (math.isqrt(len(stored) - 1), -1))
            resized = functional.interpolate(square[None], shape, mode="bicubic")[0]
            self._position_embeddings[shape] = torch.cat((stored[:1], resized.flatten(1).T))
        return self._position_embeddings[shape]

    def _run_block(self, tokens: Tensor, block: str) -> Tensor:
        def apply_linear(values: Tensor, layer: str) -> Tensor:
            return functional.linear(values, *self._get_layer(f"{block}.{layer}"))

        def apply_norm(values: Tensor, layer: str) -> Tensor:
            return functional.layer_norm(values, (self.width,), *self._get_layer(f"{block}.{layer}"), eps=1e-6)

        normalized = apply_norm(tokens, "norm1")
        query, key, value = (
            apply_linear(normalized, f"attention.attention.{name}")
            .view(1, len(tokens), -1, _ATTENTION_HEAD_WIDTH)
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        attended = functional.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1)
        update = apply_linear(attended, "attention.output.dense")
        tokens = tokens.addcmul(update, self._weights[f"{block}.layer_scale1.lambda1"])
        update = apply_linear(functional.gelu(apply_linear(apply_norm(tokens, "norm2"), "mlp.fc1")), "mlp.fc2")
        return tokens.addcmul(update, self._weights[f"{block}.layer_scale2.lambda1"])


def load_backbone(source: PathLike, block_count: int, device: torch.device) -> Backbone:
    """Load the first ``block_count`` blocks of the DINOv2 in the directory ``source``, or of that name on the hub."""
    path = _resolve_weights_file(source)
    try:
        return Backbone(load_file(path), block_count, device)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the backbone {path} ({error}): delete it and download it again") from None
    except KeyError as error:
        raise InputError(
            f"{path} has no weight {error}: backbone (--backbone) must be a DINOv2 of at least {block_count} blocks"
        ) from None


def _resolve_weights_file(source: PathLike) -> Path:
    local_path = Path(source).expanduser()
    if local_path.exists():
        path = local_path / WEIGHTS_FILE_NAME if local_path.is_dir() else local_path
        if not path.is_file():
            raise InputError(f"there is no {path}: backbone (--backbone) must be a model's name or its directory")
        return path
    try:
        cached_path = try_to_load_from_cache(str(source), WEIGHTS_FILE_NAME)
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(str(source), WEIGHTS_FILE_NAME))
    except Exception as error:  # The hub client also raises its HTTP library's errors, which share no other base.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"the backbone {str(source)!r} is not a directory, and cannot be downloaded ({reason}). To work offline, "
            f"run `hf download {DEFAULT_BACKBONE} --local-dir DIRECTORY` on another machine, copy that directory, and "
            "pass it as backbone (--backbone)"
        ) from None


def _list_weight_names(block_count: int) -> Iterator[str]:
    yield from ("embeddings.cls_token", "embeddings.position_embeddings")
    yield from (f"embeddings.patch_embeddings.projection.{kind}" for kind in ("weight", "bias"))
    for index in range(block_count):
        yield from (f"encoder.layer.{index}.{layer}.{kind}" for layer in _BLOCK_LAYERS for kind in ("weight", "bias"))
        yield from (f"encoder.layer.{index}.layer_scale{number}.lambda1" for number in (1, 2))
