"""The last stage of the lane builder: marks, stop lines, lights, signs, arrows, speed limits and ids."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from laneweave.geometry.polyline import compute_arc_lengths_m, interpolate_polyline, resample_by_spacing
from laneweave.lanes.semantics_attachment import LaneLocator, attach_elements
from laneweave.lanes.semantics_splits import MIN_PIECE_LENGTH_M, split_lanes
from laneweave.lanes.speed_limits import assign_speed_limits, iterate_speed_limit_splits
from laneweave.model import Map, MapElement, MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.lane import DASHED
from laneweave.model.spans import project_to_arc_lengths_m

MAX_CHANGE_DISTANCE_M = 1.5
"""From a side to a change of the mark on its element, which may also pass the side's ends elsewhere."""
MARK_SAMPLE_SPACING_M = 0.5

_ElementsById = Mapping[int | str | None, MapElement]


def apply_semantics(map_: Map) -> Map:
    """Return the map with the traffic semantics of its elements on its lanes.

    Lanes outside junctions are split, together with their neighbours, where a mark or the speed limit changes. The
    first piece keeps the lane's index, and the others are appended. A lane without an id gets an unused integer.
    """
    elements_by_id: _ElementsById = {element.id: element for element in map_.elements if element.id is not None}
    semantic_elements = [element for element in elements_by_id.values() if element.role]
    splits = list(_iterate_mark_splits(map_.lanes, elements_by_id))
    if semantic_elements:
        splits += iterate_speed_limit_splits(LaneLocator(map_.lanes), semantic_elements)
    lanes = split_lanes(map_.lanes, splits)
    if semantic_elements:
        locator = LaneLocator(lanes)
        lanes = assign_speed_limits(attach_elements(locator, semantic_elements), locator, semantic_elements)
    first_id = max((lane.id + 1 for lane in lanes if isinstance(lane.id, int)), default=0)
    return replace(
        map_,
        lanes=[
            replace(
                lane,
                left=_set_mark(lane.left, elements_by_id),
                right=_set_mark(lane.right, elements_by_id),
                id=first_id + index if lane.id is None else lane.id,
            )
            for index, lane in enumerate(lanes)
        ],
    )


def _iterate_mark_splits(lanes: Sequence[MapLane], elements_by_id: _ElementsById) -> Iterator[tuple[int, Floats]]:
    """Yield a lane's index and the position for each attribute change on a line that one of its sides follows."""
    for index, lane in enumerate(lanes):
        for side in (lane.left, lane.right):
            element = elements_by_id.get(side.element_id)
            if element and element.spans:
                starts_m = np.array([span.start_m for span in element.resolve_spans()[1:]])
                changes_m = interpolate_polyline(element.points[:, :2], starts_m)
                nearest_m = interpolate_polyline(
                    side.points_m[:, :2], project_to_arc_lengths_m(side.points_m, changes_m)
                )
                for position_m in nearest_m[np.hypot(*(nearest_m - changes_m).T) < MAX_CHANGE_DISTANCE_M]:
                    yield index, position_m


def _set_mark(side: Side, elements_by_id: _ElementsById) -> Side:
    """Give ``side`` the mark and the color of the part of the element that it follows."""
    element = elements_by_id.get(side.element_id)
    if element is None:
        return side
    attributes = element.attributes
    if element.spans and (spans := element.resolve_spans()):
        samples_m = resample_by_spacing(side.points_m, MARK_SAMPLE_SPACING_M)
        arcs_m = project_to_arc_lengths_m(element.points, (samples_m[1:] + samples_m[:-1]) / 2)
        counts = Counter((np.searchsorted([span.start_m for span in spans], arcs_m, "right") - 1).tolist())
        # Where a lane could not be split, a mark that forbids a lane change prevails.
        min_count = (
            (MIN_PIECE_LENGTH_M + MARK_SAMPLE_SPACING_M) * len(arcs_m) / compute_arc_lengths_m(side.points_m)[-1]
        )
        restrictive = [i for i in counts if counts[i] > min_count and spans[i].attributes.get("mark") != DASHED]
        attributes = spans[max(sorted(restrictive or counts), key=counts.__getitem__)].attributes
    mark, color = (str(attributes[name]) if name in attributes else None for name in ("mark", "color"))
    return side if (mark, color) == (side.mark, side.color) else replace(side, mark=mark, color=color)
