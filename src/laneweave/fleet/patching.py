"""Applying changes: a section is merged again from the newer frames, or the older ones if the change is suspected."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.change_detection import PASS_DURATION_NS, Change
from laneweave.fleet.stitching import ElementPiece, clip_element, stitch_pieces
from laneweave.geometry.complex_plane import normalize_vectors, to_complex
from laneweave.geometry.polyline import GRADE_SEPARATION_M, resample_by_spacing
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats

PATCH_LATERAL_M = 2.0
PATCH_LONGITUDINAL_M = 4.0
"""The half extents of the patch around each query point of a change."""
BOUNDS_MARGIN_M = 10
MIN_STUB_LENGTH_M = 6.0
MIN_LINE_LENGTH_M = 2.0
MIN_PARALLEL_COSINE = 0.5


def apply_changes(
    elements: list[MapElement],
    changes: Sequence[Change],
    subsets: Sequence[DriveSubset],
    merge_subsets: Callable[[Sequence[DriveSubset]], list[MapElement]],
) -> list[MapElement]:
    """Return ``elements`` with each change that needs it patched, oldest first, from a call of ``merge_subsets``."""
    for change in sorted(changes, key=lambda change: change.revision.since_ns):
        if change.needs_patch:
            patch = _Patch(change)
            valid_subsets = [valid for subset in subsets if (valid := patch.select_valid_frames(subset))]
            elements = patch.replace_elements(elements, merge_subsets(valid_subsets))
    return elements


class _Patch:
    """The region along a change, in the site frame."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._revision = change.revision
        self._tree = KDTree(change.revision.positions_m)
        self._min_m = self._tree.mins - BOUNDS_MARGIN_M
        self._max_m = self._tree.maxes + BOUNDS_MARGIN_M

    def select_valid_frames(self, subset: DriveSubset) -> DriveSubset | None:
        """Return the frames of the state to map that can see the patch's bounding box, or ``None``."""
        is_new = subset.calendar_times_ns >= self._revision.since_ns - PASS_DURATION_NS
        radius_m = subset.statistics.window.radius_m
        is_near = (subset.positions_m > self._min_m - radius_m) & (subset.positions_m < self._max_m + radius_m)
        frame_indices = np.flatnonzero(is_near.all(axis=1) & (~is_new if self._revision.doubt else is_new))
        return subset.select_frames(frame_indices) if len(frame_indices) else None

    def replace_elements(self, old_elements: list[MapElement], new_elements: list[MapElement]) -> list[MapElement]:
        """Return ``old_elements`` outside the patch, stitched to ``new_elements`` inside it."""
        unaffected: list[MapElement] = []
        affected: list[MapElement] = []
        for element in old_elements:
            (affected if self._is_affected(element) else unaffected).append(element)
        replacements = [element for element in new_elements if self._is_affected(element)]
        if self._revision.category == CROSSING:
            return [
                *unaffected,
                *(element for element in affected if self._compute_fraction_inside(element) < 0.5),
                *(element for element in replacements if self._compute_fraction_inside(element) >= 0.5),
            ]
        old_pieces = [
            piece for element in affected for piece in clip_element(element, self._is_outside) if not _is_stub(piece)
        ]
        new_pieces = [piece for element in replacements for piece in clip_element(element, self._is_inside)]
        stitched = stitch_pieces(old_pieces + new_pieces, [0] * len(old_pieces) + [1] * len(new_pieces))
        return unaffected + [element for element in stitched if element.length_m >= MIN_LINE_LENGTH_M]

    def _is_inside(self, points_m: Floats) -> Bools:
        _, nearest = self._tree.query(points_m)
        tangents = to_complex(self._change.directions[nearest])
        local_m = to_complex(points_m - self._revision.positions_m[nearest]) * tangents.conj()
        return (np.abs(local_m.real) < PATCH_LONGITUDINAL_M) & (np.abs(local_m.imag) < PATCH_LATERAL_M)

    def _is_outside(self, points_m: Floats) -> Bools:
        return ~self._is_inside(points_m)

    def _is_affected(self, element: MapElement) -> bool:
        points_m = element.points[:, :2]
        return bool(
            element.category == self._revision.category
            and (points_m.max(axis=0) > self._min_m).all()
            and (points_m.min(axis=0) < self._max_m).all()
            and self._compute_fraction_inside(element) > 0
        )

    def _compute_fraction_inside(self, element: MapElement) -> float:
        """Return the fraction of ``element`` in the patch, not counting where it passes across, over or under it."""
        points_m = resample_by_spacing(element.points, 0.5)
        is_inside = self._is_inside(points_m[:, :2])
        _, nearest = self._tree.query(points_m[:, :2])
        if element.category != CROSSING:
            tangents = normalize_vectors(np.gradient(to_complex(points_m)))
            is_inside &= (
                abs((tangents * to_complex(self._change.directions[nearest]).conj()).real) > MIN_PARALLEL_COSINE
            )
        if points_m.shape[1] == 3:
            is_inside &= ~(np.abs(points_m[:, 2] - self._change.heights_m[nearest]) > GRADE_SEPARATION_M)
        return float(is_inside.mean())


def _is_stub(piece: ElementPiece) -> bool:
    """Return whether ``piece`` is a short leftover at the end of a changed line.

    Passes disagree about the last metres of any line, so a change is rarely detected up to its endpoint.
    """
    return sum(piece.is_clipped) == 1 and piece.element.length_m < MIN_STUB_LENGTH_M
