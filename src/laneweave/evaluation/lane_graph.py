"""A lane graph as samples about a metre apart, with a directed edge for each step that a vehicle can make."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from laneweave.geometry.complex_plane import to_complex, to_xy
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import Lane
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

SAMPLE_SPACING_M = 1.0
MAX_STEP_M = 2.0
"""A link over a longer gap connects nothing."""
LANE_CHANGE_RANGE_M = (2.0, 4.5)
LANE_CHANGE_MAX_LONGITUDINAL_M = 0.6
LANE_CHANGE_MIN_COSINE = 0.95
MIN_EDGE_LENGTH_M = 1e-6
"""Added to each edge, because a sparse matrix does not keep those of length 0 reliably."""


@dataclass(frozen=True, eq=False)
class SampledLaneGraph:
    """N samples in order of lane and direction of travel."""

    positions_m: Floats
    """(N, 2)."""
    headings: np.ndarray
    """(N,) complex unit tangents."""
    in_junction: Bools
    steps: csr_array
    """(N, N) lengths of the edges along lanes and their links."""

    @classmethod
    def from_lanes(cls, lanes: Sequence[Lane]) -> Self:
        """Sample ``lanes`` on the ground plane."""
        lines_m = [to_complex(resample_by_spacing(lane.centerline_m[:, :2], SAMPLE_SPACING_M)) for lane in lanes]
        sample_counts = np.array([len(line_m) for line_m in lines_m], np.int64)
        offsets = compute_offsets(sample_counts)
        positions_m = to_xy(np.concatenate([np.empty(0, complex), *lines_m]))
        tangents_m = np.concatenate([np.empty(0, complex), *map(np.gradient, lines_m)])
        links = np.array([(i, j) for i, lane in enumerate(lanes) for j in lane.successors], np.int64).reshape(-1, 2)
        inner = np.delete(np.arange(offsets[-1]), offsets[1:] - 1)
        sources = np.append(inner, offsets[links[:, 0] + 1] - 1)
        targets = np.append(inner + 1, offsets[links[:, 1]])
        is_short = np.hypot(*(positions_m[targets] - positions_m[sources]).T) < MAX_STEP_M
        return cls(
            positions_m,
            np.exp(1j * np.angle(tangents_m)),
            np.repeat(np.array([lane.in_junction for lane in lanes], bool), sample_counts),
            _build_edges(positions_m, sources[is_short], targets[is_short]),
        )

    def __len__(self) -> int:
        return len(self.headings)

    @cached_property
    def tree(self) -> KDTree:
        """Over ``positions_m``."""
        return KDTree(self.positions_m)

    def find_samples_in_box(self, center_m: Floats, half_extent_m: float) -> Ints:
        """Return the ascending indices of the samples within ``half_extent_m`` of ``center_m`` on both axes."""
        return np.array(self.tree.query_ball_point(center_m, half_extent_m, p=np.inf, return_sorted=True), np.int64)

    def clip_to_region(self, region: shapely.Geometry) -> Self:
        """Return the subgraph of the samples inside ``region``."""
        indices = np.empty(0, np.int64)
        if not region.is_empty:
            min_m, max_m = np.reshape(region.bounds, (2, 2))
            indices = self.find_samples_in_box((min_m + max_m) / 2, (max_m - min_m).max() / 2)
            indices = indices[shapely.contains_xy(region, self.positions_m[indices])]
        steps = self.steps[indices][:, indices]
        return type(self)(self.positions_m[indices], self.headings[indices], self.in_junction[indices], steps)

    def build_steps_with_lane_changes(self) -> csr_array:
        """Return ``steps`` with edges in both directions between samples of parallel lanes, whatever their marks."""
        first, second = self.tree.query_pairs(LANE_CHANGE_RANGE_M[1], output_type="ndarray").T
        offsets_m = to_complex(self.positions_m[second] - self.positions_m[first]) * self.headings[first].conj()
        is_adjacent = (self.headings[second] * self.headings[first].conj()).real > LANE_CHANGE_MIN_COSINE
        is_adjacent &= abs(offsets_m.real) < LANE_CHANGE_MAX_LONGITUDINAL_M
        is_adjacent &= abs(offsets_m.imag) > LANE_CHANGE_RANGE_M[0]
        changes = _build_edges(self.positions_m, first[is_adjacent], second[is_adjacent])
        return self.steps + changes + changes.T


def _build_edges(positions_m: Floats, sources: Ints, targets: Ints) -> csr_array:
    lengths_m = np.hypot(*(positions_m[targets] - positions_m[sources]).T) + MIN_EDGE_LENGTH_M
    return csr_array((lengths_m, (sources, targets)), shape=(len(positions_m), len(positions_m)))
