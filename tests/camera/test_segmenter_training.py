import json
import math

import numpy as np
import pytest
import torch
from camera.street_images import INTRINSICS, build_extrinsics, render_street
from camera.tiny_segmenter import write_tiny_backbone
from safetensors import safe_open

from laneweave.camera.segmentation.backbone import load_backbone
from laneweave.camera.segmentation.checkpoint import FILE_NAME, SHIPPED, load_segmenter
from laneweave.model.surface_classes import SurfaceClass
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import skip_progress
from laneweave.training import loop
from laneweave.training.config import serialize_recipe
from laneweave.training.segmenter import examples
from laneweave.training.segmenter.batches import CropSampler, compute_partial_label_loss
from laneweave.training.segmenter.examples import LABEL_SETS, LabelledImage
from laneweave.training.segmenter.train import DEFAULT_IMAGE_COUNT, DEFAULT_STEP_COUNT, Recipe, train_segmenter


@pytest.fixture(scope="module")
def backbone_directory(tmp_path_factory):
    return write_tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def rendered_indices(monkeypatch):
    """Replace the realistic renderer, which is slow to compile, and record the indices that it is called with."""
    indices = []

    def render_stub_image(index, seed, max_slope):
        indices.append(index)
        rgb = render_street(10 + index, build_extrinsics())
        labels = np.where(rgb[..., 2] == 230, SurfaceClass.WHITE_PAINT, SurfaceClass.ROAD)
        return LabelledImage(rgb, labels, INTRINSICS, build_extrinsics())

    monkeypatch.setattr(examples, "render_training_image", render_stub_image)
    return indices


def test_partial_label_accepts_either_paint_color():
    targets = torch.zeros(1, len(LABEL_SETS), 1, 1)
    targets[0, LABEL_SETS.index((SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT))] = 1
    losses = [compute_partial_label_loss(10 * logits.view(1, -1, 1, 1), targets) for logits in torch.eye(6)]
    assert losses == pytest.approx([10 - math.log(2), 0, 0, *[10 - math.log(2)] * 3], abs=1e-3)


def test_crops_keep_labels_on_their_pixels(tmp_path, backbone_directory, rendered_indices):
    backbone = load_backbone(backbone_directory, 1, torch.device("cpu"))
    sampler = CropSampler(examples.cache_examples(tmp_path, backbone, (1,), 1, 0, skip_progress))
    crops = [sampler.sample_crop(np.random.default_rng(seed)) for seed in range(12)]
    luminances = np.concatenate([crop.pixels[crop.coverage[SurfaceClass.WHITE_PAINT] == 255, 0] for crop in crops])
    assert len(luminances) > 100
    assert luminances.min() > 0.3


def test_schematic_example_has_partial_labels_below_horizon(tmp_path, backbone_directory, rendered_indices):
    paths = examples.cache_examples(
        tmp_path, load_backbone(backbone_directory, 1, torch.device("cpu")), (1,), 5, 0, skip_progress
    )
    coverage = np.load(paths[4])["coverage"]
    assert rendered_indices == [0, 1, 2, 3]
    assert not coverage[[SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT, SurfaceClass.KERB]].any()
    assert (coverage[SurfaceClass.OCCLUDER, :12] == 255).all()
    assert coverage[SurfaceClass.ROAD, 40:].any()


def test_resumed_training_equals_uninterrupted_training(tmp_path, backbone_directory, rendered_indices, monkeypatch):
    def interrupt_second_step(items, description, total):
        for item in items:
            if description.startswith("Training") and item == 1:
                raise KeyboardInterrupt
            yield item

    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", -1)
    options = {"images": 2, "steps": 2, "backbone": backbone_directory, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        train_segmenter(tmp_path / "resumed", **options, progress=interrupt_second_step)
    train_segmenter(tmp_path / "resumed", **options)
    assert rendered_indices == [0, 1]
    train_segmenter(tmp_path / "whole", **options)
    assert (tmp_path / "resumed" / FILE_NAME).read_bytes() == (tmp_path / "whole" / FILE_NAME).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]
    load_segmenter(tmp_path / "whole", backbone_directory, "cpu")


@pytest.mark.parametrize("name", ["images", "steps"])
def test_counts_must_be_positive(tmp_path, name):
    with pytest.raises(InputError, match=f"--{name}.*got 0"):
        train_segmenter(tmp_path, **{name: 0})


def test_shipped_head_was_trained_with_default_recipe():
    with safe_open(SHIPPED / FILE_NAME, "pt") as file:
        recipe = json.loads(file.metadata()["laneweave"])["recipe"]
    del recipe["loss"]
    assert recipe == json.loads(json.dumps(serialize_recipe(Recipe(DEFAULT_IMAGE_COUNT, DEFAULT_STEP_COUNT, seed=0))))
