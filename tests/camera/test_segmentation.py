from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from camera.builders import build_shot
from camera.street_images import build_extrinsics, render_street, write_shot
from camera.tiny_segmenter import WIDTH, write_tiny_backbone, write_tiny_segmenter

from laneweave.camera.segmentation import backbone as backbone_module
from laneweave.camera.segmentation.backbone import WEIGHTS_FILE_NAME, load_backbone
from laneweave.camera.segmentation.checkpoint import load_segmenter
from laneweave.camera.segmentation.grid import SegmentationGrid
from laneweave.camera.segmentation.head import HeadSettings, SegmentationHead, normalize_pixels
from laneweave.model.surface_classes import SurfaceClass
from laneweave.runtime.errors import InputError


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_tiny_segmenter(tmp_path_factory.mktemp("segmenter"))


@pytest.fixture(scope="module")
def segmenter(directory):
    return load_segmenter(directory, directory, "cpu")


@pytest.fixture
def shot(tmp_path):
    return write_shot(tmp_path / "street.png", render_street(10, build_extrinsics(3)), build_extrinsics(3))


def build_grid(shot):
    return SegmentationGrid.from_calibration((shot.width_px, shot.height_px), shot.intrinsics, shot.ego_from_camera)


def project_point(intrinsics, shot, point_m):
    projected = intrinsics @ (np.linalg.inv(shot.ego_from_camera) @ (*point_m, 1))[:3]
    return projected[:2] / projected[2]


@pytest.mark.parametrize(
    ("pitch_deg", "roll_deg", "size_px"),
    [(0, 0, (400, 240)), (8, 6, (900, 500)), (25, 0, (240, 400)), (3, 90, (400, 240)), (0, 180, (400, 240))],
)
def test_output_intrinsics_locate_ground_point(pitch_deg, roll_deg, size_px):
    shot = build_shot(0, pitch_deg=pitch_deg, roll_deg=roll_deg, size_px=size_px)
    point_m = (11, 1.5, 0)
    offsets_px = np.indices(size_px).T - project_point(shot.intrinsics, shot, point_m)
    image = (255 * np.exp(-(offsets_px**2).sum(-1, keepdims=True) / 18)).astype(np.uint8)
    grid = build_grid(shot)
    (output,) = grid.resample_to_output(grid.resample_image(image).transpose(2, 0, 1).astype(np.float32))
    centroid_px = (np.indices(output.shape)[::-1] * output).sum((1, 2)) / output.sum()
    assert centroid_px == pytest.approx(project_point(grid.output_intrinsics, shot, point_m), abs=0.25)


@pytest.mark.parametrize("roll_deg", [-10, 0, 10, 90, 180, 270])
def test_grid_is_upright_and_contains_horizon(roll_deg):
    shot = build_shot(0, roll_deg=roll_deg)
    intrinsics = build_grid(shot).output_intrinsics
    horizon_rows = [project_point(intrinsics, shot, (1000, y_m, 0))[1] for y_m in (-300, 300)]
    assert 0 < min(horizon_rows) <= max(horizon_rows) < 160 < project_point(intrinsics, shot, (5, 0, 0))[1]


def test_grid_accepts_camera_that_sees_no_ground():
    grid = build_grid(build_shot(0, pitch_deg=-60))
    assert (grid.resample_image(np.full((240, 400, 3), 77, np.uint8)) == 77).all()


def test_normalized_pixels_depend_little_on_exposure_and_tint():
    image = render_street(10, build_extrinsics())[80:]
    darkened = (image * (0.7, 0.65, 0.6)).astype(np.uint8)
    assert np.abs(normalize_pixels(image) - normalize_pixels(darkened)).mean() < 0.02


def test_segment_returns_distribution_for_each_pixel(segmenter, shot):
    probabilities, intrinsics = segmenter.segment_shot(shot)
    assert probabilities.shape == (len(SurfaceClass), 320, 400)
    assert probabilities.dtype == np.float32
    assert np.abs(probabilities.sum(0) - 1).max() < 1e-5
    assert np.array_equal(intrinsics, build_grid(shot).output_intrinsics)


def test_masked_pixels_are_occluders(segmenter, shot, tmp_path):
    cv2.imwrite(str(tmp_path / "mask.png"), np.array([[255, 0]], np.uint8))
    masked = segmenter.segment_shot(replace(shot, mask=tmp_path / "mask.png")).probabilities
    assert masked[SurfaceClass.OCCLUDER, :, 200:] == pytest.approx(1)
    assert np.array_equal(masked[..., :200], segmenter.segment_shot(shot).probabilities[..., :200])


def test_absorbing_feature_mean_equals_subtracting_it():
    head = SegmentationHead(HeadSettings(blocks=(1,)), WIDTH)
    features = torch.randn(1, WIDTH, 2, 3)
    mean = torch.randn(WIDTH, 1, 1)
    expected = head.project_features(features - mean, (16, 24))
    head.absorb_feature_mean(mean)
    assert torch.allclose(head.project_features(features, (16, 24)), expected, atol=1e-5)


def test_backbone_equals_transformers_implementation(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=56, patch_size=14)
    reference = Dinov2Model(config).eval()
    for name, parameter in reference.named_parameters():
        if not name.startswith("layernorm"):
            parameter.data += 0.1 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)
    image = np.random.default_rng(0).integers(0, 256, (28, 70, 3), np.uint8)
    pixels = torch.tensor((image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).float().permute(2, 0, 1)
    expected = reference(pixels[None]).last_hidden_state[0, 1:].T.reshape(128, 2, 5)
    assert torch.allclose(
        load_backbone(tmp_path, 2, torch.device("cpu")).compute_features(image)[1], expected, atol=1e-3
    )


def test_failed_download_says_how_to_work_offline(directory, monkeypatch):
    def fail_download(*arguments):
        raise ConnectionError("no route to host")

    monkeypatch.setattr(backbone_module, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(backbone_module, "hf_hub_download", fail_download)
    with pytest.raises(InputError, match=r"no route to host.*hf download facebook/dinov2-small.*--backbone"):
        load_segmenter(directory, device="cpu")


def test_invalid_backbones_are_refused(directory, tmp_path):
    with pytest.raises(InputError, match=r"there is no .*model\.safetensors"):
        load_segmenter(directory, tmp_path, "cpu")
    with pytest.raises(InputError, match="CRC-32 mismatch"):
        load_segmenter(directory, write_tiny_backbone(tmp_path, seed=1), "cpu")
    with pytest.raises(InputError, match="at least 12 blocks"):
        load_segmenter(directory, write_tiny_backbone(tmp_path, block_count=1), "cpu")
    (tmp_path / WEIGHTS_FILE_NAME).write_bytes((directory / WEIGHTS_FILE_NAME).read_bytes()[:100_000])
    with pytest.raises(InputError, match="download it again"):
        load_segmenter(directory, tmp_path, "cpu")
