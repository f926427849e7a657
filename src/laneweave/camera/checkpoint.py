"""Camera model checkpoints. They include the ResNet, so loading downloads nothing except a named segmenter."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from torch import Tensor

from laneweave.camera.model import CameraModel
from laneweave.camera.networks.backbones import ResNetBackbone, Segmenter, build_resnet
from laneweave.camera.networks.encoder import Encoder
from laneweave.camera.settings import CameraSettings
from laneweave.nn.checkpoints import CheckpointFormat, CheckpointHeader, WeightShapes, limit_parameter_count
from laneweave.nn.devices import select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

FORMAT_VERSION = 1
FILE_NAME = "camera.safetensors"
SHIPPED = Path(__file__).with_name("shipped")
RENDERED_ONLY = "rendered-only"
"""The name of the shipped model that reads schematic renders, and needs no backbone."""


class _ResNetConfig(msgspec.Struct):
    embedding_size: Annotated[int, Meta(ge=1, le=256)]
    hidden_sizes: Annotated[list[Annotated[int, Meta(ge=1, le=2048)]], Meta(min_length=4, max_length=4)]
    depths: Annotated[list[Annotated[int, Meta(ge=1, le=36)]], Meta(min_length=4, max_length=4)]
    layer_type: Literal["basic", "bottleneck"]
    downsample_in_bottleneck: bool


class _Header(CheckpointHeader):
    settings: CameraSettings
    recipe: dict[str, Any]
    resnet: _ResNetConfig | None = None


_FORMAT = CheckpointFormat("laneweave train camera", FILE_NAME, FORMAT_VERSION, _Header)


def save_model(model: CameraModel, directory: PathLike, recipe: dict[str, Any]) -> None:
    """Write a checkpoint atomically. ``recipe`` is stored as provenance only."""
    header = _Header(model.settings, recipe, format_version=FORMAT_VERSION)
    if isinstance(model.encoder, Encoder) and isinstance(model.encoder.trunk, ResNetBackbone):
        header.resnet = msgspec.convert(model.encoder.trunk.resnet.config.to_dict(), _ResNetConfig)
    _FORMAT.write_weights(directory, header, get_weights(model))


def load_model(directory: PathLike | None = None, device: str | None = None) -> CameraModel:
    """Load a checkpoint (default: the shipped one) in evaluation mode onto ``device`` (default: the GPU, if any)."""
    target_device = select_device(device)
    if str(directory) == RENDERED_ONLY and not Path(RENDERED_ONLY).exists():
        directory = SHIPPED / RENDERED_ONLY
    return _FORMAT.read_model(directory or SHIPPED, _build_model, get_weights).to(target_device).eval()


def get_weights(model: CameraModel) -> dict[str, Tensor]:
    """Return the parameters and floating-point buffers, such as the backbone's frozen batch-norm statistics."""
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_floating_point()}


def _build_model(header: _Header, shapes: WeightShapes) -> CameraModel:
    settings = header.settings
    if bool(settings.backbone) != bool(header.resnet):
        raise InputError(
            "the header must have a resnet configuration if and only if it names a backbone, "
            f"got backbone={settings.backbone!r} {'with' if header.resnet else 'without'} one"
        )
    segmenter = Segmenter(settings.segmenter) if settings.segmenter else None
    if segmenter and segmenter.class_count != settings.classes:
        raise InputError(
            f"the model expects {settings.classes} classes, but the segmenter {settings.segmenter!r} "
            f"predicts {segmenter.class_count}"
        )
    with limit_parameter_count(shapes):
        resnet = build_resnet(**msgspec.to_builtins(header.resnet)) if header.resnet else None
        return CameraModel(settings, resnet, segmenter)
