"""Surface maps: one frame's surface class probabilities on the ground plane, from a rig of any cameras.

A surface map is (3X, 3Y, classes) uint8, with 255 for certainty. It is zero where no camera sees the ground plane.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.ground_profile import DrivenPath, GroundProfile
from laneweave.camera.networks.bev import compute_cell_centers
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.camera.settings import CameraSettings
from laneweave.camera.surface_context import AccumulatedSource, SurfaceSource
from laneweave.model.cameras import CameraLog, Shot
from laneweave.model.surface_classes import SurfaceClass

_SUPERSAMPLING = 2
"""A cell is wider than a painted line, which one sample per cell would miss in places."""
_FEATHER_FRACTION = 0.15
"""Of the image's half width, over which overlapping cameras are blended."""


def create_surface_source(
    logs: Sequence[CameraLog], segmenter: SurfaceSegmenter, settings: CameraSettings
) -> SurfaceSource:
    """Return a function that segments and lifts the images of a frame, and those within ``settings.context_m``.

    Frame ids count through ``logs`` in order.
    """
    logs = [log for log in logs if log.frames]
    poses = [np.array([frame.site_from_ego for frame in log.frames]) for log in logs]
    paths = map(DrivenPath, poses)
    frames = [(log, path, index) for log, path in zip(logs, paths, strict=True) for index in range(len(log.frames))]

    def compute_surface_map(frame_id: int) -> np.ndarray:
        log, path, index = frames[frame_id]
        frame = log.frames[index]
        segmentations = map(segmenter.segment_shot, frame.shots)
        views = (
            (replace(shot, intrinsics=intrinsics), torch.from_numpy(probabilities))
            for shot, (probabilities, intrinsics) in zip(frame.shots, segmentations, strict=True)
        )
        return lift_surfaces(views, log.ground_z_m, settings, path.estimate_profile(index))

    if not settings.context_m:
        return compute_surface_map
    return AccumulatedSource(compute_surface_map, poses, settings, settings.context_m)


def lift_surfaces(
    views: Iterable[tuple[Shot, Tensor]], ground_z_m: float, settings: CameraSettings, profile: GroundProfile
) -> np.ndarray:
    """Return the surface map of (classes, h, w) probabilities, each with a shot whose intrinsics are of that grid."""
    shape = tuple(_SUPERSAMPLING * count for count in settings.surface_shape)
    xy_m = (compute_cell_centers(shape, torch.device("cpu")).flatten(0, 1) - 0.5) * torch.tensor(settings.extent_m[:2])
    z_m = torch.from_numpy(ground_z_m + profile.compute_heights_m(*xy_m.numpy().T)).float()
    points_m = torch.column_stack((xy_m, z_m))
    sums = torch.zeros(len(xy_m), len(SurfaceClass))
    weight_sums = torch.zeros(len(xy_m), 1)
    for shot, probabilities in views:
        indices, positions = _project_points(points_m, shot, probabilities)
        samples = functional.grid_sample(probabilities[None], positions[None, None], "bilinear", "border", False)
        weights = ((1 - positions[:, :1].abs()) / _FEATHER_FRACTION).clamp(1e-3, 1)
        sums.index_add_(0, indices, samples[0, :, 0].T * weights)
        weight_sums.index_add_(0, indices, weights)
    means = (sums / weight_sums.clamp(min=1e-9)).unflatten(0, shape).numpy()
    return quantize_probabilities(cv2.resize(means, settings.surface_shape[::-1], interpolation=cv2.INTER_AREA))


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Convert probabilities to a surface map's uint8."""
    return (255 * probabilities.clip(0, 1) + 0.5).astype(np.uint8)


def _project_points(points_m: Tensor, shot: Shot, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the (N, 3) ego-frame points in view, and their image positions from -1 to 1."""
    image_from_ego = torch.tensor(shot.intrinsics @ np.linalg.inv(shot.ego_from_camera)[:3], dtype=torch.float32)
    projected = torch.addmm(image_from_ego[:, 3], points_m, image_from_ego[:, :3].T)
    positions = (2 * projected[:, :2] / projected[:, 2:] + 1) / torch.tensor(image.shape[:0:-1]) - 1
    (indices,) = ((projected[:, 2] > 0) & (positions.abs().amax(1) < 1)).nonzero(as_tuple=True)
    return indices, positions[indices]
