"""Accumulation of each frame's surface map with those just before and after it in the same log.

Mapping is offline, so ground that is distant, hidden or under the vehicle in one frame is near and visible in another.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np
import torch

from laneweave.camera.feature_cache import FeatureCache
from laneweave.camera.settings import CameraSettings
from laneweave.formats.cameras.video_poses import select_by_distance
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.arrays import Floats
from laneweave.model.pose import compute_yaws_rad
from laneweave.model.surface_classes import SurfaceClass

type SurfaceSource = Callable[[int], np.ndarray]
"""Returns the surface map of a frame id."""

_MIN_FRAME_SPACING_M = 1.5
"""The frames of a stationary vehicle would outvote all others."""
_HALF_WEIGHT_RANGE_M = 5.2
_OCCLUDER_WEIGHT = 0.15
"""One view of the ground outweighs several of a vehicle in front of it."""
_CACHE_MEMORY_BYTES = 256 << 20


class AccumulatedSource:
    """A ``SurfaceSource`` that reads each map of ``source`` once, and keeps it until its last neighbour was served."""

    def __init__(
        self, source: SurfaceSource, site_from_ego_by_log: Iterable[Floats], settings: CameraSettings, context_m: float
    ) -> None:
        """``site_from_ego_by_log`` has each log's (F, 4, 4) poses. Frame ids count through the logs in order."""
        self._source = source
        self._context_ids: list[list[int]] = []
        poses = []
        for site_from_ego in site_from_ego_by_log:
            first_id = len(self._context_ids)
            contexts = select_context_frames(site_from_ego[:, :2, 3], context_m)
            self._context_ids += [[first_id + index for index in indices] for indices in contexts]
            poses.append(site_from_ego)
        site_from_ego = np.concatenate(poses)
        self._positions_m = site_from_ego[:, :2, 3] @ (1, 1j)
        self._headings = np.exp(1j * compute_yaws_rad(site_from_ego))
        self._use_counts = Counter(frame_id for frame_ids in self._context_ids for frame_id in frame_ids)
        self._cache = FeatureCache(_CACHE_MEMORY_BYTES)
        row_count, column_count = settings.surface_shape
        self._cell_m = settings.length_m / row_count
        self._centre_cell = complex(row_count - 1, column_count - 1) / 2
        rows, columns = np.indices(settings.surface_shape)
        ranges_m = np.abs(rows + 1j * columns - self._centre_cell) * self._cell_m
        self._range_weights = ((1 + 0.414 * (ranges_m / _HALF_WEIGHT_RANGE_M) ** 2) ** -2).astype(np.float32)

    def __call__(self, frame_id: int) -> np.ndarray:
        sums = np.zeros((len(SurfaceClass), *self._range_weights.shape), np.float32)
        for context_id in self._context_ids[frame_id]:
            transform = self._compute_context_from_ego_cells(frame_id, context_id)
            for total, layer in zip(sums, self._weigh_classes(self._read_map(context_id)), strict=True):
                total += cv2.warpAffine(
                    layer, transform, total.shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
                )
        return np.moveaxis(255 * sums / (sums.sum(0) + 1e-9) + 0.5, 0, 2).astype(np.uint8, order="C")

    def _read_map(self, frame_id: int) -> np.ndarray:
        if frame_id not in self._cache:
            self._cache[frame_id] = torch.from_numpy(self._source(frame_id))
        surface_map = self._cache[frame_id].numpy()
        self._use_counts[frame_id] -= 1
        if self._use_counts[frame_id] <= 0:
            self._cache.discard_frames([frame_id])
        return surface_map

    def _weigh_classes(self, surface_map: np.ndarray) -> np.ndarray:
        """Return (classes, 3X, 3Y) votes. Ground classes count less where the cell may be hidden."""
        layers = np.moveaxis(surface_map, 2, 0).astype(np.float32, order="C")
        hidden = layers[SurfaceClass.OCCLUDER] / 255
        layers *= self._range_weights * (1 - hidden)
        layers[SurfaceClass.OCCLUDER] = 255 * _OCCLUDER_WEIGHT * self._range_weights * hidden**2
        return layers

    def _compute_context_from_ego_cells(self, ego_id: int, context_id: int) -> Floats:
        """Return the (2, 3) affine transform between the maps' (column, row) coordinates."""
        rotation = self._headings[ego_id] / self._headings[context_id]
        offset_m = (self._positions_m[ego_id] - self._positions_m[context_id]) / self._headings[context_id]
        shift = offset_m / self._cell_m + self._centre_cell * (1 - rotation)
        return np.array([[rotation.real, rotation.imag, shift.imag], [-rotation.imag, rotation.real, shift.real]])


def select_context_frames(positions_m: Floats, context_m: float) -> list[Sequence[int]]:
    """Return for each of a log's (F, 2) positions its own index, and those within ``context_m`` along the path."""
    key_indices = np.array(select_by_distance(positions_m, _MIN_FRAME_SPACING_M))
    key_distances_m = compute_arc_lengths_m(positions_m[key_indices])
    distances_m = key_distances_m[key_indices.searchsorted(np.arange(len(positions_m)), "right") - 1]
    starts = key_distances_m.searchsorted(distances_m - context_m)
    stops = key_distances_m.searchsorted(distances_m + context_m, "right")
    return [sorted({index, *key_indices[starts[index] : stops[index]].tolist()}) for index in range(len(positions_m))]
