"""Following a shift of the map around an edit, as when later drives correct the poses of the first ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from laneweave.editing.anchors import BoundsIndex
from laneweave.editing.lane_geometry import list_lines_m, replace_lines
from laneweave.editing.records import Edit, Feature
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import MapElement
from laneweave.model.arrays import Floats, Ints

CONTEXT_RADIUS_M = 30.0
CONTEXT_SPACING_M = 4.0
TARGET_SPACING_M = 0.25
MAX_SHIFT_M = 8.0
SHIFT_STEP_M = 0.5
FIT_DISTANCE_M = 1.0
"""A point's fit falls from 1 on a line to 0 at this distance."""
MIN_FIT = 0.55
UNSHIFTED_FIT = 0.7
"""With this fit, no shift is searched for."""
MIN_FIT_GAIN = 0.2
"""Over the fit without a shift."""
SHIFT_COST_PER_M = 0.01
"""Along a straight road every shift fits equally well, and the smallest is taken."""
MIN_CONTEXT_LINES = 2
"""One line alone cannot be told from the next one."""


def attach_context(edits: Sequence[Edit], elements: Sequence[MapElement]) -> list[Edit]:
    """Return ``edits`` with samples of the exported ``elements`` around each."""
    index = BoundsIndex(element.points for element in elements)

    def build_context(position_m: Floats) -> tuple[MapElement, ...]:
        context = []
        for element in (elements[i] for i in index.query_nearby(position_m[None], CONTEXT_RADIUS_M)):
            samples_m = resample_by_spacing(element.points[:, :2], CONTEXT_SPACING_M)
            samples_m = samples_m[np.hypot(*(samples_m - position_m).T) <= CONTEXT_RADIUS_M]
            if len(samples_m) > 1 and not element.is_point and not _is_drawn(element):
                context.append(MapElement(element.category, samples_m))
        return tuple(context)

    return [replace(edit, context=build_context(edit.position_m)) for edit in edits]


def follow_shifts(edits: Sequence[Edit], elements: Sequence[MapElement]) -> list[Edit]:
    """Shift each edit's anchors as the merged ``elements`` around it have shifted. What a person drew stays put."""
    index = BoundsIndex(element.points for element in elements)
    shifted = []
    for edit in edits:
        nearby = index.query_nearby(edit.position_m[None], CONTEXT_RADIUS_M + MAX_SHIFT_M)
        shift_m = _estimate_shift_m(edit.context, [elements[i] for i in nearby])
        shifted.append(edit if shift_m is None else _shift_edit(edit, shift_m))
    return shifted


def _is_drawn(feature: Feature) -> bool:
    return feature.id is None or (isinstance(feature.id, int) and feature.id < 0)


def _estimate_shift_m(context: Sequence[MapElement], elements: Sequence[MapElement]) -> Floats | None:
    """Return the (2,) translation that takes ``context`` onto ``elements``, or ``None`` unless one clearly does."""
    categories = sorted({line.category for line in context})
    elements = [element for element in elements if element.category in categories]
    if len(context) < MIN_CONTEXT_LINES or not elements:
        return None

    def stack_lines(lines_m: Sequence[Floats], owners: Sequence[MapElement]) -> tuple[Floats, Ints]:
        category_ids = [categories.index(owner.category) for owner in owners]
        return np.vstack(lines_m), np.repeat(category_ids, [len(line_m) for line_m in lines_m])

    targets_m = [resample_by_spacing(element.points[:, :2], TARGET_SPACING_M) for element in elements]
    tree = CategoryKDTree(*stack_lines(targets_m, elements))
    points_m, category_ids = stack_lines([line.points for line in context], context)

    def compute_fits(shifts_m: Floats) -> Floats:
        queries_m = (shifts_m[:, None] + points_m).reshape(-1, 2)
        query_ids = np.tile(category_ids, len(shifts_m))
        distances_m, _ = tree.query_nearest(queries_m, query_ids, max_distance_m=FIT_DISTANCE_M)
        return (1 - distances_m / FIT_DISTANCE_M).clip(min=0).reshape(len(shifts_m), -1).mean(axis=1)

    (unshifted_fit,) = compute_fits(np.zeros((1, 2)))
    if unshifted_fit >= UNSHIFTED_FIT:
        return None
    steps_m = np.arange(-MAX_SHIFT_M, MAX_SHIFT_M + SHIFT_STEP_M, SHIFT_STEP_M)
    shifts_m = np.stack(np.meshgrid(steps_m, steps_m), axis=-1).reshape(-1, 2)
    fits = compute_fits(shifts_m)
    best = np.argmax(fits - SHIFT_COST_PER_M * np.hypot(*shifts_m.T))
    return shifts_m[best] if fits[best] >= max(MIN_FIT, unshifted_fit + MIN_FIT_GAIN) else None


def _shift_edit(edit: Edit, shift_m: Floats) -> Edit:
    def shift_line(line_m: Floats) -> Floats:
        return line_m + np.append(shift_m, 0.0)[: line_m.shape[1]]

    def shift_feature(feature: Feature) -> Feature:
        if _is_drawn(feature):
            return feature
        if isinstance(feature, MapElement):
            return replace(feature, points=shift_line(feature.points))
        return replace_lines(feature, *map(shift_line, list_lines_m(feature)))

    after = edit.after if edit.kind == "moved" else tuple(map(shift_feature, edit.after))
    neighbors_m = tuple(map(shift_line, edit.neighbors_m))
    return replace(edit, before=tuple(map(shift_feature, edit.before)), after=after, neighbors_m=neighbors_m)
