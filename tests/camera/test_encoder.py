"""Image transforms and Lift-Splat pooling, compared with pinhole projection and reference loops."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from camera.builders import CPU, build_shot, build_tiny_settings
from hypothesis import given, strategies as st
from PIL import Image
from torch.testing import assert_close

from laneweave.camera.dataset import read_images
from laneweave.camera.frustum import build_frustum
from laneweave.camera.image_transform import get_image_transform
from laneweave.camera.networks.encoder import Encoder
from laneweave.camera.networks.lift_splat import pool_hard_lss, pool_soft_lss
from laneweave.model.cameras import SCENE_CLASSES, CameraFrame

SHOTS = (
    build_shot(0),
    build_shot(55, pitch_deg=9),
    build_shot(-110, pitch_deg=-4, roll_deg=3),
    build_shot(180, size_px=(240, 400), position_m=(-0.5, 0.0, 2.0)),
    build_shot(120, size_px=(333, 201)),
)
HIGH_RESOLUTION = {"image_width_px": 384, "image_height_px": 256, "cell_m": 1.0, "depth_step_m": 0.25, "depth_bins": 64}


def project_pinhole(shot, point_m):
    """Return the pixel column, pixel row and depth of an ego-frame point."""
    x, y, z, _ = np.linalg.inv(shot.ego_from_camera) @ (*point_m, 1)
    (fx, _, cx), (_, fy, cy), _ = shot.intrinsics
    return round(fx * x / z + cx), round(fy * y / z + cy), z


def find_visible_cell(shot):
    """Return the index and center of the 1 m cell that is 9 m from the camera and 12 degrees off its axis."""
    bearing_rad = math.atan2(shot.ego_from_camera[1, 2], shot.ego_from_camera[0, 2]) + math.radians(12)
    x_m, y_m = np.floor(shot.ego_from_camera[:2, 3] + 9 * np.array((math.cos(bearing_rad), math.sin(bearing_rad))))
    return (int(x_m) + 30, int(y_m) + 15), (x_m + 0.5, y_m + 0.5, 0.0)


def iterate_frustum_points(rig):
    """Yield (feature id, depth bin, pooling cell id) for every frustum point inside the window."""
    features = [(camera, pixel) for camera in rig for pixel in np.ndindex(camera.valid_mask.shape)]
    for feature_id, (camera, pixel) in enumerate(features):
        for depth_bin in range(8 if camera.valid_mask[pixel] else 0):
            x_m, y_m, z_m = camera.ego_from_camera[:3, 3] + camera.rays[pixel] * (2.5 + 4 * depth_bin)
            if -30 <= x_m < 30 and -15 <= y_m < 15 and -10 < z_m < 10:
                yield feature_id, depth_bin, math.floor((x_m + 30) / 0.9375) * 32 + math.floor((y_m + 15) / 0.9375)


@pytest.fixture(scope="module")
def rig():
    return tuple(get_image_transform(shot, build_tiny_settings(ground_rows=False)) for shot in SHOTS[1:4])


@pytest.mark.parametrize("ground_rows", [False, True])
@pytest.mark.parametrize("camera_indices", [(0,), (1,), (2,), (3,), (4,), (3, 1), (0, 1, 2, 3, 4)])
def test_soft_lss_pools_ground_point_into_its_cell(tmp_path, ground_rows, camera_indices):
    shots = []
    depth_bins = []
    expected_cells = []
    for index in camera_indices:
        shot = replace(SHOTS[index], image=tmp_path / f"{index}.png")
        cell, center_m = find_visible_cell(shot)
        column, row, depth_m = project_pinhole(shot, center_m)
        image = Image.new("RGB", (shot.width_px, shot.height_px))
        image.paste("white", (column - 1, row - 1, column + 2, row + 2))
        image.save(shot.image)
        shots.append(shot)
        depth_bins.append(round((depth_m - 2.5) / 0.25))
        expected_cells.append(cell)
    settings = build_tiny_settings(**HIGH_RESOLUTION, ground_rows=ground_rows)
    batch = read_images([CameraFrame("a", 0, np.eye(4), tuple(shots))], settings)
    brightness = torch.nn.functional.avg_pool2d(batch.images[..., 0].float(), (2, 4))
    features = brightness[..., None] * torch.eye(len(shots))[:, None, None]  # One channel per camera.
    probabilities = torch.eye(64)[depth_bins][:, None, None].expand(*brightness.shape, -1)
    sums = pool_soft_lss(features.flatten(0, 2), probabilities.flatten(0, 2), batch.frustums[0].move_to(CPU))
    bev = sums.view(60, 2, 30, 2, -1).sum((1, 3))
    for channel, cell in enumerate(expected_cells):
        assert bev[(*cell, channel)] > 0.99 * brightness[channel].sum() > 0


@pytest.mark.parametrize("shot", SHOTS, ids=lambda shot: shot.camera)
def test_encoder_maps_labeled_ground_patch_to_its_cell(tmp_path, shot):
    """An untrained encoder takes depths from the ground-plane prior and passes class labels through."""
    settings = build_tiny_settings(**HIGH_RESOLUTION, semantics="labels")
    patch_class = SCENE_CLASSES.index("vehicle")
    cell, center_m = find_visible_cell(shot)
    labels = Image.new("L", (shot.width_px, shot.height_px), SCENE_CLASSES.index("road"))
    for offset_m in np.mgrid[-0.5:0.5:41j, -0.5:0.5:41j, 0:1].reshape(3, -1).T:
        labels.putpixel(project_pinhole(shot, center_m + offset_m)[:2], patch_class)
    path = tmp_path / "labels.png"
    labels.save(path)
    frame = CameraFrame("a", 0, np.eye(4), (replace(shot, image=path, labels=path),))
    bev, _ = Encoder(settings)(read_images([frame], settings))
    assert divmod(int(bev.semantics[0, patch_class].argmax()), 30) == cell


@pytest.mark.parametrize("ground_rows", [False, True])
@pytest.mark.parametrize("shot", SHOTS, ids=lambda shot: shot.camera)
def test_project_points_inverts_rays_and_omits_points_behind_camera(shot, ground_rows):
    transform = get_image_transform(shot, build_tiny_settings(ground_rows=ground_rows))
    points_m = shot.ego_from_camera[:3, 3] + transform.rays[transform.valid_mask] * np.array([7.0, -7.0])[:, None, None]
    feature_indices, depths_m = transform.project_points(points_m.reshape(-1, 3))
    assert np.array_equal(feature_indices, np.nonzero(transform.valid_mask))
    assert depths_m == pytest.approx(7.0)


@pytest.mark.parametrize("size_px", [(256, 128), (259, 131)])
def test_large_jpeg_gives_the_same_input_as_its_lossless_copy(tmp_path, size_px):
    """The JPEG is decoded at a quarter of its size, which must not shift the image."""
    ramps = np.stack([*np.meshgrid(*(np.linspace(0, 255, side) for side in size_px)), np.zeros(size_px[::-1])], -1)
    settings = build_tiny_settings(ground_rows=False, image_width_px=64, image_height_px=64)
    inputs = []
    for name in ("a.jpg", "a.png"):
        Image.fromarray(ramps.astype(np.uint8)).save(tmp_path / name, quality=100, subsampling=0)
        shot = replace(build_shot(0, size_px=size_px), image=tmp_path / name)
        inputs.append(read_images([CameraFrame("a", 0, np.eye(4), (shot,))], settings).images[0].float())
    assert (inputs[0] - inputs[1]).abs().max() <= 3
    assert inputs[0][:32].mean() > 80
    assert not inputs[0][32:].any()


def test_soft_lss_output_and_gradients_match_reference_loop(rig):
    features = torch.randn(384, 3, requires_grad=True)
    probabilities = torch.rand(384, 8, requires_grad=True)
    output_gradient = torch.randn(2048, 3)
    expected_sums = torch.zeros(2048, 3)
    expected_feature_gradient = torch.zeros(384, 3)
    expected_probability_gradient = torch.zeros(384, 8)
    with torch.no_grad():
        for feature_id, depth_bin, cell_id in iterate_frustum_points(rig):
            expected_sums[cell_id] += probabilities[feature_id, depth_bin] * features[feature_id]
            expected_feature_gradient[feature_id] += probabilities[feature_id, depth_bin] * output_gradient[cell_id]
            expected_probability_gradient[feature_id, depth_bin] = features[feature_id] @ output_gradient[cell_id]
    sums = pool_soft_lss(features, probabilities, build_frustum(rig).move_to(CPU))
    sums.backward(output_gradient)
    assert expected_sums.any(1).sum() > 50
    assert_close(sums, expected_sums, atol=1e-4, rtol=1e-4)
    assert_close(features.grad, expected_feature_gradient, atol=1e-4, rtol=1e-4)
    assert_close(probabilities.grad, expected_probability_gradient, atol=1e-4, rtol=1e-4)


@given(st.integers(0, 2**32 - 1), st.sampled_from([3, 10**6]))
def test_hard_lss_matches_reference_loop_with_and_without_ties(rig, seed, level_count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(384, 2)).astype("f4")
    probabilities = (rng.integers(0, level_count, (384, 8)) / level_count).astype("f4")
    expected = np.zeros((2048, 2), "f4")
    max_probabilities = np.full(2048, -1.0)
    for feature_id, depth_bin, cell_id in iterate_frustum_points(rig):
        if probabilities[feature_id, depth_bin] >= max_probabilities[cell_id]:
            max_probabilities[cell_id] = probabilities[feature_id, depth_bin]
            expected[cell_id] = features[feature_id]
    pooled = pool_hard_lss(torch.tensor(features), torch.tensor(probabilities), build_frustum(rig).move_to(CPU))
    assert np.array_equal(pooled, expected)
