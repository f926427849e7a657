"""BEV warping, deformable sampling, fusion and the selector."""

import cmath
import itertools
import math

import numpy as np
import pytest
import torch
from camera.builders import build_tiny_model, build_tiny_settings
from camera.trajectories import build_log
from hypothesis import assume, given, strategies as st
from torch.testing import assert_close

from laneweave.camera.frame_index import FrameIndex
from laneweave.camera.networks.bev import Bev, warp_to_ego
from laneweave.camera.networks.fusion import CrossVehicleAttention, FusionInput, fuse_features
from laneweave.camera.networks.layers import sum_deformable_samples
from laneweave.camera.networks.selector import compute_uncertainty_maps

FUSION_MODES = ("naive", "cva", "cva+snf")
ANGLES_RAD = st.floats(-math.pi, math.pi)


def build_random_bev():
    return Bev(torch.randn(1, 16, 32, 16), torch.randn(1, 8, 32, 16))


def fuse_bevs(model, ego, helpers, poses):
    return fuse_features(model.build_fusion_inputs(ego, helpers, torch.as_tensor(poses).view(1, -1, 3)))


def interpolate_bilinear(plane, x, y):
    """Sample a 2D array at normalized coordinates, with zero padding."""
    row = x * plane.shape[0] - 0.5
    column = y * plane.shape[1] - 0.5
    return sum(max(0, 1 - abs(row - i)) * max(0, 1 - abs(column - j)) * plane[i, j] for i, j in np.ndindex(plane.shape))


@given(ANGLES_RAD, ANGLES_RAD, st.floats(-15, 15), st.floats(-10, 10), st.integers(18, 42), st.integers(8, 22))
def test_warp_preserves_site_position_at_utm_coordinates(ego_yaw_rad, helper_yaw_rad, east_m, north_m, row, column):
    settings = build_tiny_settings(cell_m=1.0)
    ego_m = complex(683_412.37, 5_334_911.81)
    helper_m = ego_m + complex(east_m, north_m)
    cell_in_site_m = helper_m + complex(row - 29.5, column - 14.5) * cmath.exp(1j * helper_yaw_rad)
    expected_m = (cell_in_site_m - ego_m) * cmath.exp(-1j * ego_yaw_rad)
    assume(abs(expected_m.real) < 28 and abs(expected_m.imag) < 13)
    logs = [
        build_log("ego", (ego_m.real, ego_m.imag), yaws_rad=ego_yaw_rad),
        build_log("helper", (helper_m.real, helper_m.imag), yaws_rad=helper_yaw_rad),
    ]
    pose = FrameIndex(logs, settings.window).compute_relative_poses(np.array([0]), np.array([[1]]))[0]
    impulse = torch.zeros(1, 1, 60, 30)
    impulse[..., row, column] = 1
    warped, _ = warp_to_ego(impulse, torch.tensor(pose).float(), settings)
    weights = warped[0, 0].numpy()
    centroid_m = (np.indices(weights.shape) * weights).sum((1, 2)) / weights.sum() - (29.5, 14.5)
    assert centroid_m == pytest.approx((expected_m.real, expected_m.imag), abs=0.15)


def test_warp_overlap_mask_is_the_helper_window():
    """The helper is at x = 25 m and rotated by 90 degrees, so its 30 m breadth spans x from 10 m to 40 m."""
    pose = torch.tensor([[25, 0, math.pi / 2]])
    warped, overlap_mask = warp_to_ego(torch.ones(1, 1, 60, 30), pose, build_tiny_settings(cell_m=1.0))
    assert overlap_mask[..., 40:, :].all()
    assert not overlap_mask[..., :40, :].any()
    assert_close(warped, overlap_mask.float())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("head_count", [1, 3])
def test_deformable_sampling_matches_reference_loop(head_count, memory_format):
    values = torch.randn(2, 6, 5, 4).contiguous(memory_format=memory_format)
    positions = 1.4 * torch.rand(2, 7, head_count, 2, 2) - 0.2
    weights = torch.rand(2, 7, head_count, 2)
    expected = torch.zeros(2, 7, 6)
    for frame, query, channel, sample in np.ndindex(2, 7, 6, 2):
        index = (frame, query, channel // (6 // head_count), sample)
        value = interpolate_bilinear(values[frame, channel].numpy(), *positions[index].tolist())
        expected[frame, query, channel] += weights[index] * value
    assert_close(sum_deformable_samples(values, positions, weights), expected)


@torch.no_grad()
def test_cross_vehicle_attention_matches_equations_6_and_7():
    layer = CrossVehicleAttention(4, head_count=2, sample_count=3)
    query, value = torch.randn(2, 1, 4, 5, 3)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    output = layer(query, value)[0]
    projected_value = layer.attention.value(value)[0].numpy()
    for i, j in np.ndindex(5, 3):
        sampling = layer.attention.aim(torch.cat((query[0, :, i, j], value[0, :, i, j]))).view(2, 3, 3)
        sums = torch.zeros(4)
        for channel, sample in np.ndindex(4, 3):
            di, dj, _ = sampling[channel // 2, sample].tolist()
            weight = sampling[channel // 2, :, 2].softmax(0)[sample]
            position = ((i + 0.5 + di) / 5, (j + 0.5 + dj) / 3)
            sums[channel] += weight * interpolate_bilinear(projected_value[channel], *position)
        assert_close(output[:, i, j], query[0, :, i, j] + layer.attention.out(sums))


def test_fusion_queries_from_ego_and_attends_to_one_vehicle_in_both_layers():
    """Equations 5 and 8, with a helper at the ego's pose."""
    model = build_tiny_model()
    ego = build_random_bev()
    helper = build_random_bev()
    first_layer, second_layer = model.fusion.attention
    inputs = model.build_fusion_inputs(ego, [helper], torch.zeros(1, 1, 3))
    for (features, logits), source in zip(inputs, (ego, helper), strict=True):
        assert_close(features, second_layer(first_layer(ego.features, source.features), source.features))
        assert_close(logits, model.fusion.noise_scorer(torch.cat((features, source.semantics), 1)))


def test_uncertainty_is_mean_entropy_of_points_within_radius():
    logits = 2 * torch.randn(1, 8, 3)
    points = 0.3 + 0.3 * torch.rand(1, 8, 6, 2)
    scores = [1 / (1 + math.exp(-max(row))) for row in logits[0].tolist()]
    polylines_m = (points[0] * torch.tensor([60, 30])).tolist()
    expected = torch.zeros(2, 30, 15)
    for i, j in np.ndindex(30, 15):
        nearby_scores = [
            score
            for score, polyline_m in zip(scores, polylines_m, strict=True)
            for point_m in polyline_m
            if math.dist(point_m, (2 * i + 1, 2 * j + 1)) <= 1.5
        ]
        if nearby_scores:
            expected[0, i, j] = np.mean([-p * math.log2(p) - (1 - p) * math.log2(1 - p) for p in nearby_scores])
            expected[1, i, j] = np.mean(nearby_scores)
    assert 20 < expected[0].count_nonzero() < 200
    assert_close(compute_uncertainty_maps(logits, points, build_tiny_settings(cell_m=1.0))[0], expected)


def test_fuse_features_weights_inputs_by_softmax_of_logits():
    values_and_weights = ((8.0, 1.0), (4.0, 3.0), (9.0, 0.0))
    inputs = [FusionInput(torch.tensor([value]), torch.tensor([weight]).log()) for value, weight in values_and_weights]
    assert fuse_features(inputs).item() == pytest.approx(5)


@pytest.mark.parametrize("fusion", FUSION_MODES)
def test_helper_changes_only_overlapping_cells(fusion):
    model = build_tiny_model(fusion=fusion)
    ego, front_helper, distant_helper = (build_random_bev() for _ in range(3))
    front_pose = [30.0, 0.0, 0.0]
    distant_pose = [0.0, 30.5, 0.0]
    unfused = fuse_bevs(model, ego, [], [])
    fused = fuse_bevs(model, ego, [front_helper], [front_pose])
    assert torch.equal(fuse_bevs(model, ego, [distant_helper], [distant_pose]), unfused)
    assert_close(fuse_bevs(model, ego, [distant_helper, front_helper], [distant_pose, front_pose]), fused)
    assert torch.equal(fused[:, :, :16], unfused[:, :, :16])
    assert (fused[:, :, 16:] != unfused[:, :, 16:]).any(1).all()


@pytest.mark.parametrize("fusion", FUSION_MODES)
def test_fusion_ignores_helper_order_and_uses_semantics_only_in_noise_filter(fusion):
    model = build_tiny_model(fusion=fusion)
    ego, *helpers = (build_random_bev() for _ in range(4))
    poses = 3 * torch.randn(3, 3)
    expected = fuse_bevs(model, ego, helpers, poses)
    for order in itertools.permutations(range(3)):
        assert_close(fuse_bevs(model, ego, [helpers[i] for i in order], poses[list(order)]), expected)
    negated_helpers = [helper._replace(semantics=-helper.semantics) for helper in helpers]
    assert torch.equal(fuse_bevs(model, ego, negated_helpers, poses), expected) == (fusion != "cva+snf")


@pytest.mark.parametrize("architecture", ["small", "resnet18"])
def test_selector_ignores_empty_slots(architecture):
    selector = build_tiny_model(selector=architecture).selector
    ego_maps = torch.rand(1, 2, 16, 8)
    candidate_maps = torch.rand(1, 4, 2, 16, 8)
    poses = torch.randn(1, 4, 3)
    valid_mask = torch.tensor([[True, False, True, False]])
    logits = selector(ego_maps, candidate_maps, poses, valid_mask)
    assert logits[~valid_mask].isneginf().all()
    assert_close(logits[:, ::2], selector(ego_maps, candidate_maps[:, ::2], poses[:, ::2], valid_mask[:, ::2]))
