"""Geometry from a camera image to the (H, W) network input and the (h, w) feature map."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from laneweave.camera.images import read_resized_image, read_scene_mask
from laneweave.camera.settings import CameraSettings
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.cameras import Distortion, Shot

# With `ground_rows`, a piecewise-linear map from the fraction of the input height to the ray's slope below the horizon.
# For a camera 1.5 m high, the middle segment covers the ground from 37 m to 8 m, where row resolution matters most.
GROUND_ROW_FRACTIONS = (0.0, 0.125, 0.84, 1.0)
GROUND_ROW_SLOPES = (-0.035, 0.04, 0.19, 0.36)
MIN_PROJECTION_DEPTH_M = 0.1


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """The resampling of one calibrated camera's images.

    Edges and centers are in source-image pixels, with the image's top left corner at (0, 0). Input pixels outside the
    source image are padding.
    """

    settings: CameraSettings
    size_px: tuple[int, int]
    """Width and height of the source image."""
    intrinsics: Floats
    ego_from_camera: Floats
    distortion: Distortion | None = None
    mask: Path | None = None
    """See ``Shot``. The source image is undistorted already, so these two affect only ``valid_mask``."""

    @cached_property
    def _scale(self) -> float:
        scale_x, scale_y = np.divide((self.settings.image_width_px, self.settings.image_height_px), self.size_px)
        return float(scale_x if self.settings.ground_rows else min(scale_x, scale_y))

    @cached_property
    def _input_edges_px(self) -> tuple[Floats, Floats]:
        """Edges of the input's rows and of its columns."""
        rows = np.arange(self.settings.image_height_px + 1)
        column_edges_px = np.arange(self.settings.image_width_px + 1) / self._scale
        if not self.settings.ground_rows:
            return rows / self._scale, column_edges_px
        pitch_rad = np.arcsin(np.clip(self.ego_from_camera[2, 2], -1, 1))
        angles_rad = np.arctan(np.interp(rows / rows[-1], GROUND_ROW_FRACTIONS, GROUND_ROW_SLOPES)) + pitch_rad
        row_edges_px = self.intrinsics[1, 2] + 0.5 + self.intrinsics[1, 1] * np.tan(np.clip(angles_rad, -1.5, 1.5))
        return row_edges_px + 1e-6 * rows, column_edges_px  # The offset keeps clipped edges strictly increasing.

    @cached_property
    def _feature_edges_px(self) -> list[Floats]:
        return [edges[::stride] for edges, stride in zip(self._input_edges_px, self.settings.strides_px, strict=True)]

    @cached_property
    def _feature_centers_px(self) -> list[Floats]:
        return [(edges[1:] + edges[:-1]) / 2 for edges in self._feature_edges_px]

    @cached_property
    def _row_weights(self) -> np.ndarray:
        """(H, source rows) area-resampling weights: the fraction of each input row that each source row covers."""
        edges_px = self._input_edges_px[0][:, None]
        source_rows = np.arange(self.size_px[1])
        overlaps_px = np.minimum(edges_px[1:], source_rows + 1) - np.maximum(edges_px[:-1], source_rows)
        return (overlaps_px.clip(0) / np.diff(edges_px, axis=0)).astype(np.float32)

    @cached_property
    def valid_mask(self) -> Bools:
        """(h, w) mask of the features whose centers lie inside the source image and show the scene."""
        rows_px, columns_px = self._feature_centers_px
        is_inside = ((rows_px >= 0) & (rows_px < self.size_px[1]))[:, None] & (columns_px < self.size_px[0])
        if self.mask is None and self.distortion is None:
            return is_inside
        scene_mask = _get_cached_scene_mask(self.size_px, tuple(self.intrinsics.flat), self.distortion, self.mask)
        return is_inside & self._sample_nearest(scene_mask)

    @cached_property
    def rays(self) -> Floats:
        """(h, w, 3) viewing ray of each feature in the ego frame, scaled to 1 m of depth."""
        v, u = np.meshgrid(*(centers - 0.5 for centers in self._feature_centers_px), indexing="ij")
        return np.stack((u, v, np.ones_like(u)), -1) @ (self.ego_from_camera[:3, :3] @ np.linalg.inv(self.intrinsics)).T

    @cached_property
    def camera_parameters(self) -> Floats:
        """(16,) conditioning of the depth network: normalized fx, fy, cx, cy, then the 3 x 4 extrinsics."""
        intrinsics = self.intrinsics[(0, 1, 0, 1), (0, 1, 2, 2)] * self._scale / self.settings.image_width_px
        return np.concatenate((intrinsics, self.ego_from_camera[:3].ravel()))

    def read_input_image(self, shot: Shot, destination: np.ndarray) -> None:
        """Write the network input for a shot of this camera into the (H, W, 3) uint8 ``destination``."""
        if self.settings.ground_rows:
            pixels = read_resized_image(shot, (self.settings.image_width_px, self.size_px[1])).astype(np.float32)
            destination[:] = (self._row_weights @ pixels.reshape(len(pixels), -1) + 0.5).reshape(destination.shape)
            return
        width_px, height_px = (max(1, round(side_px * self._scale)) for side_px in self.size_px)
        destination[:height_px, :width_px] = read_resized_image(shot, (width_px, height_px))
        destination[height_px:] = 0
        destination[:, width_px:] = 0

    def sample_at_features(self, values: np.ndarray, fill_value: int) -> Ints:
        """Sample a depth or label image of any size at the (h, w) feature centers. Padding gets ``fill_value``."""
        return np.where(self.valid_mask, self._sample_nearest(values).astype(np.int64), fill_value)

    def _sample_nearest(self, values: np.ndarray) -> np.ndarray:
        rows, columns = (
            (centers * count / side_px).astype(np.int64).clip(0, count - 1)
            for centers, count, side_px in zip(self._feature_centers_px, values.shape, self.size_px[::-1], strict=True)
        )
        return values[np.ix_(rows, columns)]

    def project_points(self, points_m: Floats) -> tuple[tuple[Ints, Ints], Floats]:
        """Return the feature (rows, columns) and the depths in metres of the visible (N, 3) ego-frame points."""
        camera_points_m = (points_m - self.ego_from_camera[:3, 3]) @ self.ego_from_camera[:3, :3]
        u, v, depths_m = self.intrinsics @ camera_points_m[camera_points_m[:, 2] > MIN_PROJECTION_DEPTH_M].T
        rows, columns = (
            np.searchsorted(edges, coordinates / depths_m + 0.5) - 1
            for edges, coordinates in zip(self._feature_edges_px, (v, u), strict=True)
        )
        row_count, column_count = self.valid_mask.shape
        is_visible = (rows >= 0) & (rows < row_count) & (columns >= 0) & (columns < column_count)
        is_visible[is_visible] = self.valid_mask[rows[is_visible], columns[is_visible]]
        return (rows[is_visible], columns[is_visible]), depths_m[is_visible]


def get_image_transform(shot: Shot, settings: CameraSettings) -> ImageTransform:
    """Return one shared object per calibration, so that a fixed rig's derived arrays are computed once."""
    intrinsics, extrinsics = (tuple(matrix.ravel().tolist()) for matrix in (shot.intrinsics, shot.ego_from_camera))
    size_px = (shot.width_px, shot.height_px)
    return _get_cached_transform(settings, size_px, intrinsics, extrinsics, shot.distortion, shot.mask)


@lru_cache(maxsize=64)
def _get_cached_transform(
    settings: CameraSettings,
    size_px: tuple[int, int],
    intrinsics: tuple[float, ...],
    extrinsics: tuple[float, ...],
    distortion: Distortion | None,
    mask: Path | None,
) -> ImageTransform:
    return ImageTransform(
        settings, size_px, np.reshape(intrinsics, (3, 3)), np.reshape(extrinsics, (4, 4)), distortion, mask
    )


@lru_cache(maxsize=16)
def _get_cached_scene_mask(
    size_px: tuple[int, int], intrinsics: tuple[float, ...], distortion: Distortion | None, mask: Path | None
) -> Bools:
    """The key omits the extrinsics, which change with every frame of unsynchronized cameras."""
    return read_scene_mask(size_px, np.reshape(intrinsics, (3, 3)), distortion, mask)
