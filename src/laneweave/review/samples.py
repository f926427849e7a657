"""Evenly spaced samples of many polylines, and the searches for polylines that overlap or cross."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from laneweave.geometry.polyline import GRADE_SEPARATION_M, compute_arc_lengths_m, interpolate_polyline
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets

SAMPLE_SPACING_M = 1.0
MIN_PARALLEL_COSINE = 0.9
MAX_NEIGHBOR_COUNT = 12
"""Limits the time of a search where many lines are stacked."""


@dataclass(frozen=True)
class LineSamples:
    """N samples of L polylines, each the midpoint of an equal section. Line ``i`` has ``offsets[i]:offsets[i + 1]``."""

    points_m: Floats
    """(N, 2)."""
    heights_m: Floats
    """(N,), NaN on a 2D line."""
    directions: Floats
    """(N, 2) unit vectors, or zero on a line without length."""
    lengths_m: Floats
    """(N,) the length of each sample's section."""
    offsets: Ints

    @classmethod
    def from_lines(cls, lines_m: Sequence[Floats]) -> Self:
        """Sample finite (N, 2) or (N, 3) lines. A single point gets one sample, and an empty line none."""
        rows = [_sample_line(line_m) for line_m in lines_m]
        table = np.concatenate([np.empty((0, 6)), *rows])
        return cls(table[:, :2], table[:, 2], table[:, 3:5], table[:, 5], compute_offsets(list(map(len, rows))))

    @cached_property
    def line_indices(self) -> Ints:
        """(N,) the line of each sample."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points_m)

    def get_line_points_m(self, line_index: int) -> Floats:
        return self.points_m[self.offsets[line_index] : self.offsets[line_index + 1]]

    def average_per_line(self, values: Floats | Bools) -> Floats:
        """Return the (L,) means of (N,) ``values``, or 0 for a line without samples."""
        sample_counts = np.diff(self.offsets)
        return np.bincount(self.line_indices, values, len(sample_counts)) / np.maximum(sample_counts, 1)

    def flag_interior(self, margin_count: int) -> Bools:
        """Return which samples have at least ``margin_count`` samples of their line on both sides."""
        indices = np.arange(len(self.points_m))
        starts = self.offsets[self.line_indices]
        stops = self.offsets[self.line_indices + 1]
        return (indices - starts >= margin_count) & (stops - indices > margin_count)


class SamplePairs(NamedTuple):
    """P pairs of nearby samples at the same elevation."""

    sample_indices: Ints
    line_indices: Ints
    other_sample_indices: Ints
    other_line_indices: Ints
    cosines: Floats
    """Of the angle between the two directions."""
    lateral_m: Floats
    """The distance of the other sample from the first one's tangent."""

    def select_pairs(self, keep_mask: Bools) -> Self:
        return type(self)._make(values[keep_mask] for values in self)


class Contact(NamedTuple):
    """The samples of one line that are paired with other lines."""

    line_index: int
    other_line_index: int
    """The line that most of the pairs are with."""
    sample_indices: Ints
    is_opposed: bool


def find_sample_pairs(samples: LineSamples, others: LineSamples, radius_m: float) -> SamplePairs:
    """Pair each of ``samples`` with the nearest of ``others`` within ``radius_m``, but never a line with itself."""
    distances_m, neighbors = others.tree.query(samples.points_m, MAX_NEIGHBOR_COUNT, distance_upper_bound=radius_m)
    indices, ranks = np.nonzero(np.isfinite(distances_m))
    other_indices = neighbors[indices, ranks]
    directions = samples.directions[indices]
    offsets_m = others.points_m[other_indices] - samples.points_m[indices]
    pairs = SamplePairs(
        indices,
        samples.line_indices[indices],
        other_indices,
        others.line_indices[other_indices],
        (directions * others.directions[other_indices]).sum(axis=1),
        np.abs(directions[:, 0] * offsets_m[:, 1] - directions[:, 1] * offsets_m[:, 0]),
    )
    is_separated = np.abs(samples.heights_m[indices] - others.heights_m[other_indices]) >= GRADE_SEPARATION_M
    is_same_line = (pairs.line_indices == pairs.other_line_indices) & (samples is others)
    return pairs.select_pairs(~is_separated & ~is_same_line)


def iterate_contacts(pairs: SamplePairs) -> Iterator[Contact]:
    """Group ``pairs`` by their first line."""
    line_indices, starts = np.unique(pairs.line_indices, return_index=True)
    for line_index, rows in zip(
        line_indices.tolist(), np.split(np.arange(len(pairs.cosines)), starts)[1:], strict=True
    ):
        other_indices, counts = np.unique(pairs.other_line_indices[rows], return_counts=True)
        other_index = int(other_indices[counts.argmax()])
        is_opposed = bool(pairs.cosines[rows][pairs.other_line_indices[rows] == other_index].mean() < 0)
        yield Contact(line_index, other_index, np.unique(pairs.sample_indices[rows]), is_opposed)


def compute_turn_angles_rad(samples: LineSamples, sample_count: int) -> Floats:
    """Return the (N,) turn between ``sample_count`` samples before and after each one, or 0 near an end."""
    angles_rad = np.zeros(len(samples.points_m))
    indices = np.flatnonzero(samples.flag_interior(sample_count))
    cosines = (samples.directions[indices - sample_count] * samples.directions[indices + sample_count]).sum(axis=1)
    angles_rad[indices] = np.arccos(np.clip(cosines, -1, 1))
    return angles_rad


def _sample_line(line_m: Floats) -> Floats:
    """Return rows of x, y, z, the direction and the section's length."""
    if not len(line_m):
        return np.empty((0, 6))
    length_m = compute_arc_lengths_m(line_m)[-1]
    count = max(1, round(length_m / SAMPLE_SPACING_M))
    points_m = interpolate_polyline(line_m, np.linspace(0, length_m, 2 * count + 1))
    steps_m = np.diff(points_m[::2, :2], axis=0)
    rows = np.full((count, 6), np.nan)
    rows[:, : points_m.shape[1]] = points_m[1::2]
    rows[:, 3:5] = steps_m / np.maximum(np.hypot(*steps_m.T), 1e-9)[:, None]
    rows[:, 5] = length_m / count
    return rows
