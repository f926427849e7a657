"""A random DINOv2 and an untrained head, so that tests need no download."""

import torch
from safetensors.torch import save_file

from laneweave.camera.segmentation.backbone import WEIGHTS_FILE_NAME, load_backbone
from laneweave.camera.segmentation.checkpoint import save_head
from laneweave.camera.segmentation.head import HeadSettings, SegmentationHead

WIDTH = 64
MLP_WIDTH = 128
BLOCK_COUNT = max(HeadSettings().blocks)


def write_tiny_backbone(directory, seed=0, block_count=BLOCK_COUNT):
    layer_shapes = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 17, WIDTH)}
    for block in (f"encoder.layer.{index}" for index in range(block_count)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layer_shapes[f"{block}.attention.{name}"] = (WIDTH, WIDTH)
        layer_shapes |= {f"{block}.mlp.fc1": (MLP_WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, MLP_WIDTH)}
        layer_shapes |= {f"{block}.norm{number}": (WIDTH,) for number in (1, 2)}
        shapes |= {f"{block}.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    for name, shape in layer_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(seed)
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: values / values[0].numel() ** 0.5 for name, values in weights.items()}, directory / WEIGHTS_FILE_NAME
    )
    return directory


def write_tiny_segmenter(directory):
    """Write a head and its backbone into ``directory``, which then serves as both arguments of ``load_segmenter``."""
    backbone = load_backbone(write_tiny_backbone(directory), BLOCK_COUNT, torch.device("cpu"))
    torch.manual_seed(0)
    save_head(SegmentationHead(HeadSettings(widths=(4, 4, 4)), WIDTH), backbone, directory, {})
    return directory
