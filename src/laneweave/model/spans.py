"""Attributes that vary along a line, such as the mark of a divider that turns solid before a junction."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.attributes import Attributes, normalize_attributes
from laneweave.runtime.errors import InputError

MIN_SPAN_LENGTH_M = 0.01


@dataclass(frozen=True)
class AttributeSpan:
    """Attribute values that hold from ``start_m`` to ``end_m``, which are xy arc lengths from a line's first point."""

    start_m: float
    end_m: float
    attributes: Attributes

    def __post_init__(self) -> None:
        if not 0 <= self.start_m < self.end_m < math.inf:
            raise InputError(f"a span needs 0 <= start_m < end_m, got {self.start_m!r} and {self.end_m!r}")
        object.__setattr__(self, "attributes", normalize_attributes(self.attributes))


def check_span_order(spans: Sequence[AttributeSpan]) -> None:
    """Raise ``InputError`` unless ``spans`` are sorted and disjoint."""
    for previous, span in pairwise(spans):
        if span.start_m < previous.end_m:
            raise InputError(
                f"spans must ascend and must not overlap, got start_m {span.start_m:g} after end_m {previous.end_m:g}"
            )


def build_spans(starts_m: Iterable[float], values: Iterable[Attributes], length_m: float) -> tuple[AttributeSpan, ...]:
    """Return spans that cover 0 to ``length_m``, from ascending ``starts_m``. Equal neighbours become one span."""
    bounds_m = [round(min(float(start_m), length_m), 3) for start_m in (*starts_m, length_m)]
    spans: list[AttributeSpan] = []
    for (start_m, end_m), attributes in zip(pairwise(bounds_m), values, strict=True):
        if end_m - start_m < MIN_SPAN_LENGTH_M:
            continue
        span_start_m = spans[-1].end_m if spans else 0.0
        if spans and spans[-1].attributes == attributes:
            span_start_m = spans.pop().start_m
        spans.append(AttributeSpan(span_start_m, end_m, attributes))
    return tuple(spans)


def project_to_arc_lengths_m(line_m: Floats, points_m: Floats) -> Floats:
    """Return for (M, 2+) ``points_m`` the (M,) xy arc lengths of their nearest points on the (N, 2+) ``line_m``."""
    if len(line_m) < 2:
        return np.zeros(len(points_m))
    steps_m = np.diff(line_m[:, :2], axis=0)
    step_lengths_m = np.hypot(*steps_m.T)
    step_starts_m = np.cumsum(step_lengths_m) - step_lengths_m
    arc_lengths_m = np.empty(len(points_m))
    for index, point_m in enumerate(points_m):
        offsets_m = point_m[:2] - line_m[:-1, :2]
        fractions = np.clip((offsets_m * steps_m).sum(axis=1) / np.maximum(step_lengths_m**2, 1e-12), 0, 1)
        step = np.hypot(*(offsets_m - fractions[:, None] * steps_m).T).argmin()
        arc_lengths_m[index] = step_starts_m[step] + fractions[step] * step_lengths_m[step]
    return arc_lengths_m


def transfer_spans(spans: Sequence[AttributeSpan], source_m: Floats, target_m: Floats) -> tuple[AttributeSpan, ...]:
    """Move ``spans``, which cover the line ``source_m``, to ``target_m``: a clipped, reversed or shifted copy of it."""
    source_arcs_m = _compute_arc_lengths_m(source_m)
    target_arcs_m = _compute_arc_lengths_m(target_m)
    starts_m = np.array([span.start_m for span in spans])
    # Both ends of the source count, because they meet inside a clipped part of a ring.
    changes_m = _interpolate_xy(source_m, source_arcs_m, np.append(starts_m, source_arcs_m[-1]))
    bounds_m = np.unique([0.0, *project_to_arc_lengths_m(target_m, changes_m), target_arcs_m[-1]])
    midpoints_m = _interpolate_xy(target_m, target_arcs_m, (bounds_m[:-1] + bounds_m[1:]) / 2)
    indices = np.searchsorted(starts_m, project_to_arc_lengths_m(source_m, midpoints_m), "right") - 1
    return build_spans(bounds_m[:-1], [spans[index].attributes for index in indices], target_arcs_m[-1])


def _compute_arc_lengths_m(line_m: Floats) -> Floats:
    return np.append(0.0, np.cumsum(np.hypot(*np.diff(line_m[:, :2], axis=0).T)))


def _interpolate_xy(line_m: Floats, line_arcs_m: Floats, arcs_m: Floats) -> Floats:
    return np.column_stack([np.interp(arcs_m, line_arcs_m, line_m[:, axis]) for axis in range(2)])
