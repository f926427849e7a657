"""The geometry of lifting: the ground-plane cell of each image feature at each depth.

In the shapes, F is the number of image features of all cameras of a frame, and D the number of depth bins.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.camera.image_transform import ImageTransform
from laneweave.camera.settings import MAX_HEIGHT_M, MIN_HEIGHT_M, CameraSettings
from laneweave.geometry.jit import compile_kernel
from laneweave.model.arrays import Bools, Floats

POOLING_OVERSAMPLING = 2
"""Pooling cells per BEV cell along each axis."""
GROUND_ROWS_MIN_HEIGHT_M = -0.4


class Frustum(NamedTuple):
    """The M (feature, depth bin) points of a camera rig that lie inside the window, sorted by pooling cell.

    ``build_frustum`` returns int32, which halves what a loader transfers. Pooling takes the result of ``move_to``.
    """

    point_ids: Tensor
    """(M,) indices into the flattened (F, D) grid."""
    feature_ids: Tensor
    cell_ids: Tensor
    cell_offsets: Tensor
    """(cells,) index of each cell's first point."""
    feature_order: Tensor
    """(M,) permutation that sorts the points by feature."""
    feature_offsets: Tensor
    """(F,) index of each feature's first point after that permutation."""

    def move_to(self, device: torch.device) -> Frustum:
        """Return the indices on ``device`` as int64."""
        return Frustum(*(indices.to(device).long() for indices in self))


def compute_bin_depths_m(settings: CameraSettings) -> Floats:
    """Return the (D,) depths of the bins along the optical axis."""
    return settings.nearest_m + settings.depth_step_m * np.arange(settings.depth_bins)


def build_frustum(rig: Sequence[ImageTransform]) -> Frustum:
    """Unproject every feature of every camera to every depth bin, and assign the points to pooling cells.

    A frustum is valid for one frame only if the cameras are not synchronized, because the vehicle's motion between
    their exposures is part of their extrinsics.
    """
    settings = rig[0].settings
    pooling_shape = POOLING_OVERSAMPLING * np.array(settings.grid_shape)
    height_range_m = (GROUND_ROWS_MIN_HEIGHT_M if settings.ground_rows else MIN_HEIGHT_M, MAX_HEIGHT_M)
    origins_m = [np.broadcast_to(camera.ego_from_camera[:3, 3], camera.rays.shape).reshape(-1, 3) for camera in rig]
    valid_mask = np.concatenate([camera.valid_mask.ravel() for camera in rig])
    cell_grid = np.full((len(valid_mask), settings.depth_bins), -1, np.int32)
    cell_sizes = np.zeros(pooling_shape.prod(), np.int32)
    _assign_cells(
        np.concatenate(origins_m),
        np.concatenate([camera.rays.reshape(-1, 3) for camera in rig]),
        valid_mask,
        compute_bin_depths_m(settings).astype(np.float64),
        np.array((settings.length_m, settings.breadth_m, *height_range_m), np.float64),
        pooling_shape,
        cell_grid,
        cell_sizes,
    )
    cell_offsets = cell_sizes.cumsum(dtype=np.int32) - cell_sizes
    columns = np.empty((4, cell_sizes.sum()), np.int32)
    feature_offsets = np.empty(len(valid_mask), np.int32)
    _sort_points(cell_grid, cell_offsets.copy(), columns, feature_offsets)
    point_ids, feature_ids, cell_ids, feature_order = columns
    arrays = (point_ids, feature_ids, cell_ids, cell_offsets, feature_order, feature_offsets)
    return Frustum(*map(torch.from_numpy, arrays))


def compute_ground_depths_m(camera: ImageTransform) -> Floats:
    """Return the (h, w, 2) mean and standard deviation of the depth at which each ray intersects the ground plane.

    The standard deviation grows with the depth range that the feature covers. A ray that does not reach the ground
    within the depth range gets the last bin's depth.
    """
    max_depth_m = compute_bin_depths_m(camera.settings)[-1]
    camera_height_m = max(camera.ego_from_camera[2, 3], 0.1)
    depths_m = camera_height_m / np.maximum(-camera.rays[..., 2], camera_height_m / max_depth_m)
    std_m = np.hypot(0.5 * np.gradient(depths_m, axis=0), 0.6 * camera.settings.depth_step_m)
    return np.stack((depths_m, std_m), -1)


@compile_kernel
def _assign_cells(
    origins_m: Floats,
    rays: Floats,
    valid_mask: Bools,
    depths_m: Floats,
    limits_m: Floats,
    pooling_shape: np.ndarray,
    cell_grid: np.ndarray,
    cell_sizes: np.ndarray,
) -> None:
    """Write the cell of each point inside the window into the (F, D) ``cell_grid``, and count it in ``cell_sizes``.

    ``limits_m`` holds the window's length and breadth, and the minimum and maximum height.
    """
    for feature in range(len(rays)):
        if not valid_mask[feature]:
            continue
        for depth_bin in range(len(depths_m)):
            x_m = origins_m[feature, 0] + rays[feature, 0] * depths_m[depth_bin]
            y_m = origins_m[feature, 1] + rays[feature, 1] * depths_m[depth_bin]
            z_m = origins_m[feature, 2] + rays[feature, 2] * depths_m[depth_bin]
            row = (x_m / limits_m[0] + 0.5) * pooling_shape[0]
            column = (y_m / limits_m[1] + 0.5) * pooling_shape[1]
            if limits_m[2] < z_m < limits_m[3] and 0 <= row < pooling_shape[0] and 0 <= column < pooling_shape[1]:
                cell = int(row) * pooling_shape[1] + int(column)
                cell_grid[feature, depth_bin] = cell
                cell_sizes[cell] += 1


@compile_kernel
def _sort_points(
    cell_grid: np.ndarray, next_rows: np.ndarray, columns: np.ndarray, feature_offsets: np.ndarray
) -> None:
    """Counting sort by cell. Fills (4, M) ``columns`` with the point ids, feature ids, cell ids and feature order."""
    feature_count, bin_count = cell_grid.shape
    point_count = 0
    for feature in range(feature_count):
        feature_offsets[feature] = point_count
        for depth_bin in range(bin_count):
            cell = cell_grid[feature, depth_bin]
            if cell >= 0:
                row = next_rows[cell]
                next_rows[cell] += 1
                columns[0, row] = feature * bin_count + depth_bin
                columns[1, row] = feature
                columns[2, row] = cell
                columns[3, point_count] = row
                point_count += 1
