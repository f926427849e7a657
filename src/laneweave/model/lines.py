"""Many detected lines in flat arrays, and the rules for which of them are usable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets, freeze_floats
from laneweave.model.attributes import normalize_detected_attributes
from laneweave.model.categories import KNOWN_CATEGORIES, Role, classify_category, normalize_category
from laneweave.model.drop_reasons import DropReason
from laneweave.model.element import Attributes, Element
from laneweave.runtime.errors import InputError

# The texts of DropReason quote the two maxima.
MAX_RANGE_M = 500.0
MIN_LENGTH_M = 0.01
MAX_LENGTH_M = 5000.0
MAX_CATEGORIES = 1000
MAX_SIGN_EXTENT_M = 2.5
"""The edge or outline of a sign or a light counts as a point up to this extent on the ground plane."""


@dataclass(frozen=True, eq=False)
class Lines:
    """L lines with P points in all. Line ``i`` is ``points_m[offsets[i]:offsets[i + 1]]``."""

    points_m: Floats
    """(P, 2) or (P, 3), in the ego frame."""
    offsets: Ints
    frame_ids: Ints
    category_ids: Ints
    """Indices into ``categories``."""
    categories: tuple[str, ...]
    scores: Floats
    attributes: Mapping[int, Attributes] = field(default_factory=dict)
    """By line index, for the lines that have any."""

    def __post_init__(self) -> None:
        # numba recompiles for every combination of memory layout and writability, so only one is used.
        points_m = np.ascontiguousarray(self.points_m).view()
        points_m.flags.writeable = False
        object.__setattr__(self, "points_m", points_m)

    @classmethod
    def build(
        cls,
        points_m: ArrayLike,
        sizes: ArrayLike,
        frame_ids: ArrayLike,
        categories: Sequence[str],
        scores: ArrayLike | None = None,
        attributes: Mapping[int, Attributes] | None = None,
    ) -> Self:
        """Build L lines from flat arrays.

        Args:
            points_m: (P, 2) or (P, 3) points of all lines, concatenated, in the ego frame.
            sizes: (L,) point counts, which sum to P.
            frame_ids: (L,) frame indices.
            categories: L category names.
            scores: (L,) scores from 0 to 1. The default is 1.
            attributes: Attributes by line index.
        """
        points = freeze_floats(points_m, "points")
        points = points if points.size else points.reshape(0, 2)
        offsets = compute_offsets(sizes)
        frame_indices = np.array(frame_ids, dtype=np.int64)
        line_scores = freeze_floats(np.ones(len(frame_indices)) if scores is None else scores, "scores")
        if points.ndim != 2 or points.shape[1] not in (2, 3) or len(points) != offsets[-1]:
            raise InputError(f"points_m must hold {offsets[-1]} points of 2 or 3 numbers, got the shape {points.shape}")
        if not (len(offsets) - 1,) == frame_indices.shape == line_scores.shape == (len(categories),):
            raise InputError(
                f"sizes, frame_ids, categories and scores must each have one entry per line, got the shapes "
                f"{np.shape(sizes)}, {frame_indices.shape}, ({len(categories)},) and {line_scores.shape}"
            )
        name_by_text = {text: normalize_category(text) for text in set(categories)}
        names = sorted(set(name_by_text.values()))
        if len(names) > MAX_CATEGORIES:
            raise InputError(f"found {len(names)} different categories, and the limit is {MAX_CATEGORIES}")
        id_by_text = {text: names.index(name) for text, name in name_by_text.items()}
        category_ids = np.fromiter(map(id_by_text.__getitem__, categories), np.int64, len(frame_indices))
        line_attributes = {line: normalize_detected_attributes(values) for line, values in (attributes or {}).items()}
        return cls(points, offsets, frame_indices, category_ids, tuple(names), line_scores, line_attributes)

    @classmethod
    def from_elements(cls, elements: Sequence[Element], frame_ids: ArrayLike) -> Self:
        """Build lines from ``elements`` and their frame indices. If any element is 3D, 2D elements get z = 0."""
        sizes = [len(element.points) for element in elements]
        points = np.zeros((sum(sizes), max((element.points.shape[1] for element in elements), default=2)))
        for start, element in zip(compute_offsets(sizes), elements, strict=False):
            points[start : start + len(element.points), : element.points.shape[1]] = element.points
        return cls.build(
            points,
            sizes,
            frame_ids,
            [element.category for element in elements],
            [element.score for element in elements],
            {i: element.attributes for i, element in enumerate(elements) if element.attributes},
        )

    def __len__(self) -> int:
        return len(self.scores)

    def get_element(self, index: int) -> Element:
        """Return the line at ``index``."""
        return Element(
            self.categories[self.category_ids[index]],
            self.points_m[self.offsets[index] : self.offsets[index + 1]],
            self.scores[index],
            self.attributes.get(index, {}),
        )

    def take(self, indices: Ints) -> Self:
        """Return the lines at ``indices``, in that order."""
        sizes = self.offsets[indices + 1] - self.offsets[indices]
        offsets = compute_offsets(sizes)
        rows = np.repeat(self.offsets[indices] - offsets[:-1], sizes) + np.arange(offsets[-1])
        index_pairs = enumerate(indices.tolist()) if self.attributes else ()
        return replace(
            self,
            points_m=self.points_m.take(rows, axis=0),
            offsets=offsets,
            frame_ids=self.frame_ids[indices],
            category_ids=self.category_ids[indices],
            scores=self.scores[indices],
            attributes={new: self.attributes[old] for new, old in index_pairs if old in self.attributes},
        )

    def concatenate(self, other: Self) -> Self:
        """Return these lines followed by ``other``. If one of them is 3D, the other gets z = 0."""
        points_m = np.zeros(
            (len(self.points_m) + len(other.points_m), max(self.points_m.shape[1], other.points_m.shape[1]))
        )
        points_m[: len(self.points_m), : self.points_m.shape[1]] = self.points_m
        points_m[len(self.points_m) :, : other.points_m.shape[1]] = other.points_m
        return self.build(
            points_m,
            np.append(np.diff(self.offsets), np.diff(other.offsets)),
            np.append(self.frame_ids, other.frame_ids),
            [lines.categories[category_id] for lines in (self, other) for category_id in lines.category_ids.tolist()],
            np.append(self.scores, other.scores),
            {**self.attributes, **{len(self) + index: values for index, values in other.attributes.items()}},
        )

    def compute_centers_m(self) -> Floats:
        """Return the (L, 2 or 3) centres of the bounding boxes. No line may be empty."""
        starts = self.offsets[:-1]
        return (np.minimum.reduceat(self.points_m, starts) + np.maximum.reduceat(self.points_m, starts)) / 2

    def flag_points(self) -> Bools:
        """Return an (L,) mask of the detections of point elements: those without extent, if their category allows."""
        max_extents_m = np.array([_get_max_point_extent_m(name) for name in self.categories])
        is_point = np.zeros(len(self), bool)
        if max_extents_m.any():
            is_filled = np.diff(self.offsets) > 0
            starts = self.offsets[:-1][is_filled]
            xy_m = self.points_m[:, :2]
            with np.errstate(all="ignore"):
                extents_m = np.hypot(*(np.maximum.reduceat(xy_m, starts) - np.minimum.reduceat(xy_m, starts)).T)
            is_point[is_filled] = np.nan_to_num(extents_m) < max_extents_m[self.category_ids[is_filled]]
        return is_point

    def find_usable_lines(self) -> tuple[Bools, dict[str, int]]:
        """Return an (L,) mask of the lines that can be merged, and counts of the others by their first defect."""
        sizes = np.diff(self.offsets)
        line_indices = np.repeat(np.arange(len(self)), sizes)
        x_m = self.points_m[:, 0]
        y_m = self.points_m[:, 1]

        def reduce_by_line(coordinate_mask: Bools) -> Bools:
            point_indices = np.flatnonzero(coordinate_mask) // coordinate_mask.shape[1]
            return np.bincount(line_indices[point_indices], minlength=len(self)) > 0

        is_line = ~self.flag_points()
        with np.errstate(all="ignore"):
            is_same_line = line_indices[1:] == line_indices[:-1]
            steps_m = np.where(is_same_line, np.sqrt(np.diff(x_m) ** 2 + np.diff(y_m) ** 2), 0.0)
            lengths_m = np.bincount(line_indices[1:], steps_m, len(self))
            masks_by_reason = {
                DropReason.NON_FINITE_LINES: reduce_by_line(~np.isfinite(self.points_m)) | ~np.isfinite(self.scores),
                DropReason.SINGLE_POINT_LINES: is_line & (sizes < 2),
                DropReason.OUT_OF_RANGE_LINES: reduce_by_line(np.abs(self.points_m) > MAX_RANGE_M),
                DropReason.ZERO_LENGTH_LINES: is_line & (lengths_m < MIN_LENGTH_M),
                DropReason.OVERLONG_LINES: lengths_m > MAX_LENGTH_M,
            }
        is_usable = np.ones(len(self), dtype=bool)
        dropped: dict[str, int] = {}
        for reason, mask in masks_by_reason.items():
            if count := int((mask & is_usable).sum()):
                dropped[reason] = count
            is_usable &= ~mask
        return is_usable, dropped


def _get_max_point_extent_m(category: str) -> float:
    role = classify_category(category)
    if category in KNOWN_CATEGORIES or role in (Role.STOP_LINE, Role.CENTERLINE):
        return 0.0
    return MAX_SIGN_EXTENT_M if role in (Role.TRAFFIC_SIGN, Role.TRAFFIC_LIGHT) else MIN_LENGTH_M
