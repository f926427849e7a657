"""Evenly spaced points on a map's elements, and their matching to those of another map."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex
from laneweave.geometry.polyline import GRADE_SEPARATION_M, resample_by_spacing
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import MapElement
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

SAMPLE_SPACING_M = 0.5


class MapSamples(NamedTuple):
    """N evenly spaced points on a map's elements. Element ``i`` has the samples ``offsets[i]:offsets[i + 1]``."""

    elements: Sequence[MapElement]
    offsets: Ints
    points_m: Floats
    """(N, 3), with a z of NaN for 2D elements."""
    directions: Complexes
    category_ids: Ints
    """Indices into ``categories``."""
    categories: Sequence[str]

    @classmethod
    def from_elements(cls, elements: Sequence[MapElement], categories: Sequence[str]) -> Self:
        lines_m = [resample_by_spacing(element.points, SAMPLE_SPACING_M) for element in elements]
        offsets = compute_offsets([len(line_m) for line_m in lines_m])
        points_m = np.full((offsets[-1], 3), np.nan)
        tangents = np.empty(offsets[-1], complex)
        category_ids = np.empty(offsets[-1], np.int64)
        for element, line_m, start in zip(elements, lines_m, offsets[:-1].tolist(), strict=True):
            rows = slice(start, start + len(line_m))
            points_m[rows, : line_m.shape[1]] = line_m
            tangents[rows] = np.gradient(to_complex(line_m))
            category_ids[rows] = categories.index(element.category)
        return cls(elements, offsets, points_m, normalize_vectors(tangents), category_ids, categories)

    def get_element_indices(self, sample_indices: Ints) -> Ints:
        return np.searchsorted(self.offsets, sample_indices, "right") - 1

    def find_elements(self, mask: Bools) -> list[int]:
        """Return the indices of the elements that have a sample in ``mask``."""
        return np.unique(self.get_element_indices(np.flatnonzero(mask))).tolist()

    def match_samples(self, other: Self, radius_m: float, candidate_mask: Bools | None = None) -> tuple[Floats, Ints]:
        """Match each sample to the nearest parallel one of ``other`` with the same category and elevation.

        Args:
            candidate_mask: The samples of ``other`` that may be matched. By default, all.

        Returns:
            The (N,) lateral distances, which are infinite beyond ``radius_m``, and the (N,) indices into ``other``.
        """
        candidates = np.arange(len(other.points_m)) if candidate_mask is None else np.flatnonzero(candidate_mask)
        tree = CategoryKDTree(other.points_m[candidates, :2], other.category_ids[candidates])
        lateral_m = np.full(len(self.points_m), np.inf)
        matches = np.zeros(len(self.points_m), np.int64)
        pending = np.arange(len(self.points_m))
        # The nearest sample may belong to an intersecting line, so the next nearest are tried too.
        for rank in range(1, 6):
            distances_m, nearest = tree.query_nearest(
                self.points_m[pending, :2],
                self.category_ids[pending],
                k=[rank],
                max_distance_m=radius_m + SAMPLE_SPACING_M,
            )
            is_in_range = np.isfinite(distances_m[:, 0])
            pending = pending[is_in_range]
            neighbors = candidates[nearest[is_in_range, 0]]
            displacements_m = other.points_m[neighbors] - self.points_m[pending]
            local_m = to_complex(displacements_m) * other.directions[neighbors].conj()
            is_parallel = np.abs((self.directions[pending] * other.directions[neighbors].conj()).real) > 0.6
            is_match = is_parallel | (np.abs(local_m) < SAMPLE_SPACING_M / 2)
            is_match &= np.abs(local_m.real) <= 2 * SAMPLE_SPACING_M
            is_match &= ~(np.abs(displacements_m[:, 2]) > GRADE_SEPARATION_M)
            lateral_m[pending[is_match]] = np.abs(local_m.imag[is_match])
            matches[pending[is_match]] = neighbors[is_match]
            pending = pending[~is_match]
        return np.where(lateral_m <= radius_m, lateral_m, np.inf), matches

    def find_unmatched(self, other: Self, radius_m: float, candidate_mask: Bools | None = None) -> Bools:
        lateral_m, _ = self.match_samples(other, radius_m, candidate_mask)
        return np.isinf(lateral_m)

    def get_rows(self, element_index: int) -> Ints:
        """Return the indices of an element's samples."""
        return np.arange(self.offsets[element_index], self.offsets[element_index + 1])
