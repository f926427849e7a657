"""A change along a section of a line, and its effect on the other polylines that run there, such as lane sides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex, to_xy
from laneweave.geometry.polyline import GRADE_SEPARATION_M, compute_arc_lengths_m, find_true_runs, interpolate_polyline
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.attributes import Attributes
from laneweave.model.map import ChangeKind, MapElement

MAX_LATERAL_M = 0.5
"""A polyline within this distance of the section is the same line."""
SAMPLE_SPACING_M = 0.5
MIN_PARALLEL_COSINE = 0.8
MIN_SHARED_LENGTH_M = 2.0
VERTEX_SPACING_M = 2.0
MIN_VERTEX_DEVIATION_M = 0.02
"""A vertex is inserted only where the moved line would otherwise be off by this much."""
BLEND_LENGTH_M = 6.0
"""A line that ends at a moved vertex of another returns to its position over this distance."""
MIN_RETAG_COVERAGE = 0.8
MIN_RELABEL_COVERAGE = 0.5
"""A lane side has one kind and one mark, which change if an edit covers these fractions of it."""


class MovedLine(NamedTuple):
    """A polyline after a move."""

    points_m: Floats
    original_indices: Ints
    """For each point, its index in the polyline before the move, or -1 if it was inserted."""


@dataclass(frozen=True, eq=False)
class LineEdit:
    """An edit of one section, in the site frame."""

    kind: ChangeKind
    category: str
    points_m: Floats
    """(N, 2) or (N, 3), about ``SAMPLE_SPACING_M`` apart along the old line, or the new one if it is added."""
    shifts_m: Floats | None = None
    """For a move, the (N,) offsets to the left."""
    attributes: Attributes = field(default_factory=dict)
    """The new values, for an addition or a relabeling."""
    moves_markings: bool = True
    """Whether lines other than boundaries follow a move. A lane does not widen when the curb beside it recedes."""

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points_m[:, :2])

    @cached_property
    def directions(self) -> Complexes:
        """(N,) unit tangents."""
        return normalize_vectors(np.gradient(to_complex(self.points_m)))

    @property
    def min_side_coverage(self) -> float:
        """The fraction of a lane side that must lie along the section for its kind or mark to change."""
        return MIN_RELABEL_COVERAGE if self.kind == "relabeled" else MIN_RETAG_COVERAGE

    def is_near(self, line_m: Floats) -> bool:
        """Return whether the bounding boxes of ``line_m`` and the section are close."""
        min_m = line_m[:, :2].min(axis=0) - 2 * MAX_LATERAL_M
        max_m = line_m[:, :2].max(axis=0) + 2 * MAX_LATERAL_M
        return bool((min_m < self._tree.maxes).all() and (max_m > self._tree.mins).all())

    def match_points(self, points_m: Floats) -> tuple[Bools, Ints]:
        """Return which of (M, 2) or (M, 3) points lie on the section, and the index of its nearest point to each."""
        nearest = self._tree.query(points_m[:, :2])[1]
        local_m = (to_complex(points_m) - to_complex(self.points_m[nearest])) * self.directions[nearest].conj()
        is_match = (np.abs(local_m.imag) <= MAX_LATERAL_M) & (np.abs(local_m.real) <= 0.8 * SAMPLE_SPACING_M)
        if points_m.shape[1] == self.points_m.shape[1] == 3:
            is_match &= np.abs(points_m[:, 2] - self.points_m[nearest, 2]) < GRADE_SEPARATION_M
        return is_match, nearest

    def flag_parallel_points(self, line_m: Floats) -> Bools:
        """Return which points of a densely sampled polyline lie on the section and follow its direction."""
        is_match, nearest = self.match_points(line_m)
        tangents = normalize_vectors(np.gradient(to_complex(line_m)))
        return is_match & (np.abs((tangents * self.directions[nearest].conj()).real) > MIN_PARALLEL_COSINE)

    def compute_coverage(self, line_m: Floats) -> float:
        """Return the fraction of a polyline that runs along the section."""
        if len(line_m) < 2 or not self.is_near(line_m):
            return 0.0
        length_m = compute_arc_lengths_m(line_m)[-1]
        arcs_m = np.linspace(0, length_m, 3 + int(length_m / SAMPLE_SPACING_M))
        return float(self.flag_parallel_points(interpolate_polyline(line_m, arcs_m)).mean())

    def is_along(self, line_m: Floats) -> bool:
        """Return whether a polyline shares more with the section than a fork or an intersection does."""
        coverage = self.compute_coverage(line_m)
        return coverage > 0 and (coverage > 0.5 or coverage * compute_arc_lengths_m(line_m)[-1] >= MIN_SHARED_LENGTH_M)

    def cut_element(self, element: MapElement) -> list[MapElement]:
        """Return the parts of ``element`` that remain if the section is removed, except those under 1 m."""
        line_m = element.points
        if element.category != self.category or not self.is_along(line_m):
            return [element]
        vertex_arcs_m = compute_arc_lengths_m(line_m)
        arcs_m = np.linspace(0, vertex_arcs_m[-1], 3 + int(2 * vertex_arcs_m[-1] / SAMPLE_SPACING_M))
        is_outside = ~self.flag_parallel_points(interpolate_polyline(line_m, arcs_m))
        return [
            element.replace_points(interpolate_polyline(line_m, np.unique(vertex_arcs_m.clip(*arcs_m[run][[0, -1]]))))
            for run in find_true_runs(is_outside)
            if arcs_m[run.stop - 1] - arcs_m[run.start] >= 1
        ]

    def move_line(self, line_m: Floats) -> MovedLine:
        """Return a polyline with its part along the section shifted, and with the vertices that this takes."""
        assert self.shifts_m is not None
        vertex_arcs_m = compute_arc_lengths_m(line_m)
        extra_arcs_m = np.arange(0, vertex_arcs_m[-1], VERTEX_SPACING_M)
        extra_arcs_m = extra_arcs_m[KDTree(vertex_arcs_m[:, None]).query(extra_arcs_m[:, None])[0] > SAMPLE_SPACING_M]
        arcs_m = np.concatenate((vertex_arcs_m, extra_arcs_m))
        order = np.argsort(arcs_m, kind="stable")
        points_m = np.concatenate((line_m, interpolate_polyline(line_m, extra_arcs_m)))[order]
        is_match, nearest = self.match_points(points_m)
        displacements_m = is_match * 1j * self.directions[nearest] * self.shifts_m[nearest]
        points_m[:, :2] += to_xy(displacements_m)
        is_original = order < len(line_m)
        keep_mask = is_original.copy()
        while True:
            deviations_m = np.abs(
                displacements_m - np.interp(arcs_m[order], arcs_m[order][keep_mask], displacements_m[keep_mask])
            )
            deviations_m[keep_mask] = 0.0
            if deviations_m.max() < MIN_VERTEX_DEVIATION_M:
                return MovedLine(points_m[keep_mask], np.where(is_original, order, -1)[keep_mask])
            keep_mask[deviations_m.argmax()] = True

    def move_network(self, lines_m: Sequence[Floats], is_movable: Sequence[bool]) -> dict[int, MovedLine]:
        """Move the movable lines along the section, and keep the lines that end at their vertices attached.

        Returns:
            The lines that changed, by index.
        """
        nearby = [index for index, line_m in enumerate(lines_m) if self.is_near(line_m)]
        moved = {
            index: self.move_line(lines_m[index])
            for index in nearby
            if is_movable[index] and self.is_along(lines_m[index])
        }
        displacement_by_position = {
            tuple(old_m.round(3)): new_m - old_m
            for index, line in moved.items()
            for old_m, new_m in zip(lines_m[index], line.points_m[line.original_indices >= 0], strict=True)
            if (new_m != old_m).any()
        }
        for index in set(nearby).difference(moved):
            line_m = lines_m[index]
            start_m, end_m = (
                displacement_by_position.get(tuple(point_m.round(3)), 0 * point_m) for point_m in line_m[[0, -1]]
            )
            if start_m.any() or end_m.any():
                moved[index] = blend_endpoints(line_m, start_m, end_m)
        return moved


def blend_endpoints(line_m: Floats, start_displacement_m: Floats, end_displacement_m: Floats) -> MovedLine:
    """Displace the ends of a polyline, and blend back to its position within ``BLEND_LENGTH_M``."""
    vertex_arcs_m = compute_arc_lengths_m(line_m)
    length_m = vertex_arcs_m[-1]
    blend_m = max(min(BLEND_LENGTH_M, length_m), 1e-6)
    ends = ((start_displacement_m, blend_m), (end_displacement_m, length_m - blend_m))
    extra_arcs_m = np.array(
        [arc_m for displacement_m, arc_m in ends if displacement_m.any() and np.abs(vertex_arcs_m - arc_m).min() > 1]
    )
    arcs_m = np.concatenate((vertex_arcs_m, extra_arcs_m))
    order = np.argsort(arcs_m, kind="stable")
    points_m = np.concatenate((line_m, interpolate_polyline(line_m, extra_arcs_m)))
    points_m += np.outer(np.maximum(1 - arcs_m / blend_m, 0), start_displacement_m)
    points_m += np.outer(np.maximum(1 - (length_m - arcs_m) / blend_m, 0), end_displacement_m)
    return MovedLine(points_m[order], np.where(order < len(line_m), order, -1))
