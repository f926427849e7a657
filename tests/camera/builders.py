"""Builders of tiny models, cameras and targets for the camera tests."""

from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from laneweave.camera.checkpoint import get_weights
from laneweave.camera.decoders.polylines import PolylineTargets
from laneweave.model.cameras import Shot
from laneweave.training.camera.presets import STAGES
from laneweave.training.camera.train import build_recipe, create_model

TINY_SETTINGS = {
    "image_width_px": 32,
    "image_height_px": 32,
    "cell_m": 1.875,
    "depth_step_m": 4.0,
    "depth_bins": 8,
    "lifted_width": 8,
    "bev_width": 16,
    "filter_width": 8,
    "width": 16,
    "layers": 1,
    "heads": 2,
    "instances": 8,
    "points": 6,
}
CPU = torch.device("cpu")


def build_tiny_settings(**overrides):
    return build_recipe("small", {}, TINY_SETTINGS | overrides).settings


def build_tiny_model(**overrides):
    model = create_model(build_tiny_settings(**overrides), 0).eval()
    model.selector.trained.fill_(1)
    zero_score_biases(model)
    return model


def zero_score_biases(model):
    """Raise an untrained model's scores to about 0.5, so that its lines pass the score threshold."""
    for name, parameter in model.decoder.named_parameters():
        if name.endswith("score.2.bias"):
            parameter.data.zero_()


def build_steps(**step_counts):
    """Return step counts that skip every stage not named."""
    return dict.fromkeys(STAGES, 0) | step_counts


def find_changed_weights(before, after):
    after_weights = get_weights(after)
    return {name for name, tensor in get_weights(before).items() if not torch.equal(tensor, after_weights[name])}


def build_shot(yaw_deg, *, pitch_deg=0.0, roll_deg=0.0, size_px=(400, 240), position_m=(1.0, 0.3, 1.6)):
    """Return a camera without an image file. A positive pitch points down."""
    forward, left, up = Rotation.from_euler("ZYX", (yaw_deg, pitch_deg, roll_deg), degrees=True).as_matrix().T
    ego_from_camera = np.eye(4)
    ego_from_camera[:3] = np.column_stack((-left, -up, forward, position_m))
    intrinsics = np.array([[300.0, 0, size_px[0] / 2 - 7], [0, 310.0, size_px[1] / 2 + 5], [0, 0, 1]])
    return Shot(f"yaw {yaw_deg}", Path("none.png"), *size_px, intrinsics, ego_from_camera)


def build_targets(category_ids, points, grid_shape=(32, 16)):
    points = torch.as_tensor(points, dtype=torch.float32)
    masks = torch.zeros(len(points), *grid_shape).byte()
    return PolylineTargets(torch.tensor(category_ids, dtype=torch.long), points, masks)
