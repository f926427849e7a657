"""Applying edits to a map's elements and lanes. Whatever no edit touches stays the same object."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from laneweave.fleet.prior.new_roads import pad_with_nan
from laneweave.formats.datasets.map_elements import compute_centerline
from laneweave.geometry.complex_plane import normalize_vectors, to_complex
from laneweave.geometry.line_edits import SAMPLE_SPACING_M, LineEdit
from laneweave.geometry.polyline import GRADE_SEPARATION_M, find_runs, resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, MapElement, MapLane, Side
from laneweave.model.lane import VIRTUAL
from laneweave.model.spans import build_spans

MAX_END_GAP_M = 4.0
MAX_END_OFFSET_M = 1.0
"""Along and across an added line, to a line that it continues. Matching leaves a gap of a metre or more."""


def generate_ids(existing_ids: Sequence[int | str | None]) -> Iterator[int]:
    """Return the integers that follow the largest of ``existing_ids`` which a float still holds exactly."""
    return count(1 + max((id_ for id_ in existing_ids if isinstance(id_, int) and id_ < 2**53), default=-1))


def edit_elements(elements: Sequence[MapElement], edit: LineEdit, new_ids: Iterator[int]) -> list[MapElement]:
    """Return ``elements`` after a move, a removal or a relabeling. The longest remainder of a line keeps its id."""
    edited = []
    for element in elements:
        if element.category != edit.category or not edit.is_along(element.points):
            edited.append(element)
        elif element.category == CROSSING:
            edited += [element] if edit.compute_coverage(element.points) < 0.5 else []
        elif edit.kind == "moved":
            edited.append(element.replace_points(edit.move_line(element.points).points_m.round(3)))
        elif edit.kind == "relabeled":
            edited.append(_relabel_element(element, edit))
        else:
            pieces = sorted(edit.cut_element(element), key=lambda piece: -piece.length_m)
            edited += pieces[:1] + [replace(piece, id=next(new_ids)) for piece in pieces[1:]]
    return edited


def extend_to_line_ends(line: MapElement, others: Sequence[MapElement]) -> MapElement:
    """Return an added ``line`` with each end extended to the end of one of ``others`` that it points at, if close."""
    ends = [other.points[[0, -1]] for other in others if other.category == line.category != CROSSING]
    if not ends:
        return line
    ends_m = np.concatenate([pad_with_nan(points_m) for points_m in ends])
    points_m = line.points
    for _ in range(2):
        points_m = points_m[::-1]
        direction = normalize_vectors(np.diff(to_complex(points_m[-2:])))
        local_m = (to_complex(ends_m) - to_complex(points_m[-1:])) * direction.conj()
        is_close = (local_m.real > 0.1) & (local_m.real < MAX_END_GAP_M)
        is_close &= np.abs(local_m.imag) < np.minimum(local_m.real, MAX_END_OFFSET_M)
        is_close &= ~(np.abs(ends_m[:, 2] - pad_with_nan(points_m)[-1, 2]) > GRADE_SEPARATION_M)
        if is_close.any():
            end_m = ends_m[is_close][local_m.real[is_close].argmin(), :2]
            points_m = np.vstack((points_m, np.append(end_m, points_m[-1, 2:])))
    return line if len(points_m) == len(line.points) else line.replace_points(points_m)


def _relabel_element(element: MapElement, edit: LineEdit) -> MapElement:
    points_m = resample_by_spacing(element.points, SAMPLE_SPACING_M)
    arcs_m = np.linspace(0, element.length_m, len(points_m))
    is_edited = edit.match_points(points_m)[0]
    run_starts_m = [arcs_m[start] for start, _ in find_runs(is_edited)]
    starts_m = sorted({*run_starts_m, *(span.start_m for span in element.resolve_spans())})
    values = [
        {
            **element.get_attributes_at(start_m),
            **(edit.attributes if is_edited[np.searchsorted(arcs_m, start_m)] else {}),
        }
        for start_m in starts_m
    ]
    return element.replace_spans(build_spans(starts_m, values, element.length_m))


def edit_lanes(lanes: Sequence[MapLane], edit: LineEdit) -> list[MapLane]:
    """Return ``lanes`` with the sides along ``edit`` moved or relabeled. Their ids and links stay."""
    sides = [side for lane in lanes for side in (lane.left, lane.right)]
    if edit.category == CROSSING:
        return list(lanes)
    if edit.kind == "moved":
        is_movable = [side.kind == edit.category or (edit.moves_markings and side.kind != BOUNDARY) for side in sides]
        for index, line in edit.move_network([side.points_m for side in sides], is_movable).items():
            sides[index] = replace(sides[index], points_m=line.points_m)
    else:
        sides = [_relabel_side(side, edit) for side in sides]
    return list(map(_replace_sides, lanes, sides[::2], sides[1::2], strict=True))


def _relabel_side(side: Side, edit: LineEdit) -> Side:
    expected_kind = VIRTUAL if edit.kind == "added" else edit.category
    if side.kind != expected_kind or edit.compute_coverage(side.points_m) < edit.min_side_coverage:
        return side
    if edit.kind == "removed":
        return replace(side, kind=VIRTUAL, mark=None, color=None, element_id=None, lane_change=side.may_cross or None)
    if "color" in edit.attributes:
        side = replace(side, color=str(edit.attributes["color"]))
    if edit.kind == "added" or "mark" in edit.attributes:
        mark = edit.attributes.get("mark")
        side = replace(side, kind=edit.category, mark=None if mark is None else str(mark), lane_change=None)
    return side


def _replace_sides(lane: MapLane, left: Side, right: Side) -> MapLane:
    if left is lane.left and right is lane.right:
        return lane
    is_moved = not (
        np.array_equal(left.points_m, lane.left.points_m) and np.array_equal(right.points_m, lane.right.points_m)
    )
    centerline_m = compute_centerline(left.points_m, right.points_m) if is_moved else lane.centerline_m
    return replace(lane, centerline_m=centerline_m, left=left, right=right)
