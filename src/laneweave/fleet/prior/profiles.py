"""Lateral profiles: histograms of the offsets at which parallel lines intersect the cross-sections of a line."""

import math

import numpy as np

from laneweave.association.candidate_lines import (
    CROSS_SECTION_HALF_DEPTH_M,
    query_cross_section,
    transform_to_vertex_frame,
)
from laneweave.association.sampling import SAMPLE
from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.geometry.spatial_hash import SpatialHash, build_spatial_hash
from laneweave.model.arrays import Floats, Ints

BIN_WIDTH_M = 0.4
BIN_COUNT = 15
"""From right to left. The middle bin is on the line."""
MAX_OFFSET_M = BIN_WIDTH_M * (BIN_COUNT + 1) / 2
MIN_PARALLEL_COSINE = 0.7
CHANNEL_COUNT = 4
WEIGHT, OBSERVATION_WEIGHT, FRAME_WEIGHT, OTHER_CATEGORY_WEIGHT = range(CHANNEL_COUNT)
"""What a channel sums. The first three are over the samples of the line's category."""


class ProfileSource:
    """The ``SAMPLE`` records to count, with their spacing and the drive and weight of each of their frames."""

    def __init__(self, samples: Records, frame_drives: Ints, frame_weights: Floats, spacing_m: float) -> None:
        self._samples = samples
        self._grid = build_spatial_hash(samples["x"], samples["y"], 2.0)
        self._frame_drives = frame_drives.astype(np.int64)
        self._frame_weights = frame_weights.astype(np.float64)
        self._scale = np.float32(spacing_m / (2 * CROSS_SECTION_HALF_DEPTH_M))

    @classmethod
    def from_map(cls, lines: MapSamples, category_ids: Ints, origin_m: Floats) -> ProfileSource:
        """Treat ``lines``, whose samples have ``category_ids``, as the only frame of drive 0."""
        samples = np.zeros(len(lines.points_m), SAMPLE)
        samples["x"], samples["y"] = (lines.points_m[:, :2] - origin_m).T
        samples["z"] = lines.points_m[:, 2]
        samples["dx"] = lines.directions.real
        samples["dy"] = lines.directions.imag
        samples["weight"] = 1
        samples["category"] = category_ids
        return cls(samples, np.zeros(1, np.int64), np.ones(1), SAMPLE_SPACING_M)

    def measure_profiles(self, queries: Records, category_ids: Ints, offsets: Ints, drives: Ints) -> np.ndarray:
        """Return a (CHANNEL_COUNT, BIN_COUNT) profile for each of ``drives[offsets[i]:offsets[i + 1]]`` at vertex i."""
        profiles = np.zeros((len(drives), CHANNEL_COUNT, BIN_COUNT + 2), np.float32)
        _accumulate_profiles(
            queries,
            category_ids,
            offsets,
            drives.astype(np.int64),
            self._samples,
            self._grid,
            self._frame_drives,
            self._frame_weights,
            np.full(self._frame_drives.max() + 1, -1),
            np.empty(len(self._samples), np.int64),
            profiles,
        )
        return self._scale * profiles[:, :, 1:-1]


@compile_kernel
def _accumulate_profiles(
    queries: Records,
    category_ids: Ints,
    offsets: Ints,
    drives: Ints,
    samples: Records,
    grid: SpatialHash,
    frame_drives: Ints,
    frame_weights: Floats,
    row_by_drive: Ints,
    neighbors: Ints,
    profiles: np.ndarray,
) -> None:
    """Share each sample between two bins of ``profiles``, which has an extra bin on each side."""
    for i in range(len(queries)):
        query = queries[i]
        for row in range(offsets[i], offsets[i + 1]):
            row_by_drive[drives[row]] = row
        for k in range(query_cross_section(grid, query, MAX_OFFSET_M, neighbors)):
            sample = samples[neighbors[k]]
            row = row_by_drive[frame_drives[sample.frame]]
            longitudinal_m, lateral_m = transform_to_vertex_frame(query, sample.x, sample.y)
            if row < offsets[i] or abs(longitudinal_m) > CROSS_SECTION_HALF_DEPTH_M:
                continue
            if abs(sample.dx * query.dx + sample.dy * query.dy) < MIN_PARALLEL_COSINE:
                continue
            position = (lateral_m + MAX_OFFSET_M) / BIN_WIDTH_M
            if not 0 <= position < BIN_COUNT + 1 or abs(sample.z - query.z) > GRADE_SEPARATION_M:
                continue
            for bin_index in range(math.floor(position), math.floor(position) + 2):
                fraction = 1 - abs(position - bin_index)
                if sample.category == category_ids[i]:
                    profiles[row, WEIGHT, bin_index] += fraction * sample.weight
                    profiles[row, OBSERVATION_WEIGHT, bin_index] += fraction * sample.observation_weight
                    profiles[row, FRAME_WEIGHT, bin_index] += fraction * frame_weights[sample.frame]
                else:
                    profiles[row, OTHER_CATEGORY_WEIGHT, bin_index] += fraction * sample.weight
