"""Checkpoints of the segmentation head. The backbone is not included, only its checksum."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from laneweave.camera.segmentation.backbone import DEFAULT_BACKBONE, Backbone, load_backbone
from laneweave.camera.segmentation.head import HeadSettings, SegmentationHead
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.nn.checkpoints import CheckpointFormat, CheckpointHeader, WeightShapes
from laneweave.nn.devices import select_device
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

FORMAT_VERSION = 1
FILE_NAME = "segmenter.safetensors"
SHIPPED = Path(__file__).with_name("shipped")


class _Header(CheckpointHeader):
    settings: HeadSettings
    backbone_width: Annotated[int, Meta(ge=1, le=4096)]
    backbone_crc32: int
    recipe: dict[str, Any]


_FORMAT = CheckpointFormat("laneweave train segmenter", FILE_NAME, FORMAT_VERSION, _Header)


def save_head(head: SegmentationHead, backbone: Backbone, directory: PathLike, recipe: dict[str, Any]) -> None:
    """Write a checkpoint atomically. ``recipe`` is stored as provenance only."""
    header = _Header(head.settings, backbone.width, backbone.crc32, recipe, format_version=FORMAT_VERSION)
    _FORMAT.write_weights(directory, header, dict(head.named_parameters()))


def load_segmenter(
    head: PathLike | None = None, backbone: PathLike | None = None, device: str | None = None
) -> SurfaceSegmenter:
    """Load a segmenter.

    Args:
        head: A directory from ``train_segmenter``. The default is the shipped head.
        backbone: The name or the directory of the backbone that the head was trained on. The default is
            facebook/dinov2-small, which is downloaded once into the Hugging Face cache.
        device: The default is the GPU, if there is one.
    """
    target_device = select_device(device)
    header, network = _FORMAT.read_model(head or SHIPPED, _build_head, lambda built: dict(built[1].named_parameters()))
    source = backbone or DEFAULT_BACKBONE
    loaded_backbone = load_backbone(source, max(header.settings.blocks), target_device)
    if loaded_backbone.crc32 != header.backbone_crc32:
        raise InputError(
            f"the weights of the backbone {source} differ from those that the head {head or SHIPPED} was trained on "
            "(CRC-32 mismatch): pass that backbone (--backbone), or download it again"
        )
    return SurfaceSegmenter(loaded_backbone, network.to(target_device).eval())


def _build_head(header: _Header, shapes: WeightShapes) -> tuple[_Header, SegmentationHead]:
    return header, SegmentationHead(header.settings, header.backbone_width)
