"""Build lanes from the centerline and side features of a GIS file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from laneweave.formats.datasets.lanelet2.lanes import parse_id
from laneweave.formats.datasets.map_elements import lookup_indices
from laneweave.formats.maps.features import LANE_KIND, SIDE_KINDS, FeatureProperties
from laneweave.formats.parsing.file_errors import prefix_errors
from laneweave.model import MapElement, MapLane, Side
from laneweave.model.arrays import Floats
from laneweave.model.attributes import Attributes
from laneweave.model.drop_reasons import DropReason
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.runtime.errors import InputError

LANE_FEATURE_KINDS = (LANE_KIND, *SIDE_KINDS)


class FeaturePart(NamedTuple):
    """One point, line or ring of a feature."""

    properties: FeatureProperties
    points: Floats
    """(N, 2) or (N, 3): in degrees until ``build_map`` projects them to the site frame. Heights are in metres."""
    added_values: Attributes
    """The values of the columns that are not laneweave's."""
    binary_count: int
    """The number of such values that are binary, and are skipped."""
    feature_index: int

    @property
    def attributes(self) -> Attributes:
        """The ``attributes`` column, overridden by the added columns."""
        stored = self.properties.attributes
        return {**(stored if isinstance(stored, dict) else {}), **self.added_values}


def build_lanes(parts: Sequence[FeaturePart], is_partial: bool = False) -> tuple[list[MapLane], Counter[str]]:
    """Return the lanes of centerline and side parts, and counts of the links and sides of lanes that were deleted."""
    incomplete_ids = _find_incomplete_lanes(parts) if is_partial else set()
    parts = [part for part in parts if str(part.properties.lane_id) not in incomplete_ids]
    # Ids are compared as text, because one that is not a number turns the whole column into text.
    part_by_key: dict[tuple[str, str | None], FeaturePart] = {}
    for part in parts:
        lane_id = part.properties.lane_id
        kind = part.properties.kind
        if lane_id is None:
            raise InputError(f"a feature of kind {kind!r} has no 'lane_id'")
        if part_by_key.setdefault((str(lane_id), kind), part) is not part:
            raise InputError(f"several lines of kind {kind!r} have lane_id {lane_id}: join or renumber them")
    lane_ids = [lane_id for lane_id, kind in part_by_key if kind == LANE_KIND]
    index_by_id = {lane_id: index for index, lane_id in enumerate(lane_ids)}
    lanes = []
    dropped = Counter[str]({DropReason.ORPHAN_LANE_SIDES: sum(key[0] not in index_by_id for key in part_by_key)})
    dropped[DropReason.INCOMPLETE_LANES] = len(incomplete_ids)
    for lane_id in lane_ids:
        if missing := [kind for kind in SIDE_KINDS if (lane_id, kind) not in part_by_key]:
            raise InputError(f"lane {lane_id} has no {missing[0]}: keep the lane and both sides, or delete all three")
        centerline, left, right = (part_by_key[lane_id, kind] for kind in LANE_FEATURE_KINDS)
        with prefix_errors(f"lane {lane_id}"):
            lanes.append(_build_lane(centerline, left, right, index_by_id))
        dropped[DropReason.DANGLING_LANE_LINKS] += len(centerline.properties.successors or ()) - len(
            lanes[-1].successors
        )
    return lanes, +dropped


def _find_incomplete_lanes(parts: Sequence[FeaturePart]) -> set[str]:
    """Return the ids of the lanes that lack one of their three lines, or have one in several pieces."""
    counts = Counter((str(part.properties.lane_id), part.properties.kind) for part in parts)
    return {lane_id for lane_id, _ in counts if any(counts[lane_id, kind] != 1 for kind in LANE_FEATURE_KINDS)}


def match_element_ids(lanes: Sequence[MapLane], elements: Sequence[MapElement]) -> list[MapLane]:
    """Return ``lanes`` with references of the same type as the ids of ``elements``, which a text column changes."""
    id_by_text = {str(element.id): element.id for element in elements if element.id is not None}
    matched = []
    for lane in lanes:
        fields: dict[str, Any] = {
            name: [id_by_text.get(str(id_), id_) for id_ in ids]
            for name in ELEMENT_ID_FIELDS
            if (ids := getattr(lane, name))
        }
        matched.append(replace(lane, **fields) if fields else lane)
    return matched


def _build_lane(
    centerline: FeaturePart, left: FeaturePart, right: FeaturePart, index_by_id: Mapping[str, int]
) -> MapLane:
    properties = centerline.properties
    driven_ids = properties.driven_successors
    element_ids: dict[str, Any] = {name: getattr(properties, name) or () for name in ELEMENT_ID_FIELDS}
    return MapLane(
        centerline.points,
        lookup_indices(map(str, properties.successors or ()), index_by_id),
        in_junction=bool(properties.in_junction),
        left=_build_side(left, index_by_id),
        right=_build_side(right, index_by_id),
        drives=properties.drives or 0,
        id=parse_id(str(properties.lane_id)),
        confidence=properties.confidence,
        driven_successors=None if driven_ids is None else lookup_indices(map(str, driven_ids), index_by_id),
        junction_id=properties.junction_id,
        speed_limit_kmh=properties.speed_limit_kmh,
        attributes=centerline.attributes,
        **element_ids,
    )


def _build_side(part: FeaturePart, index_by_id: Mapping[str, int]) -> Side:
    properties = part.properties
    beyond, opposite = (
        None if id_ is None else index_by_id.get(str(id_)) for id_ in (properties.beyond, properties.opposite)
    )
    return Side(
        part.points,
        str(properties.category),
        properties.mark,
        beyond,
        color=properties.color,
        opposite=opposite,
        element_id=properties.element_id,
        lane_change=properties.lane_change,
        attributes=part.attributes,
    )
