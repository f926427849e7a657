"""The records of a dataset's map as they are stored, from which a paper's protocol cuts each frame's ground truth."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from laneweave.model.arrays import Floats


class LaneSide(NamedTuple):
    """The left or right side of a lane segment."""

    points_m: Floats
    is_painted: bool
    neighbor_id: int | None


class LaneSegment(NamedTuple):
    """A lane segment of Argoverse 2. Its ids may refer to segments that the map lacks."""

    left: LaneSide
    right: LaneSide
    predecessor_ids: Sequence[int]
    successor_ids: Sequence[int]
    in_junction: bool


class MapLayers(NamedTuple):
    """Points are in the site frame: (N, 2) for nuScenes, and (N, 3) for Argoverse 2."""

    dataset: Literal["nuScenes", "Argoverse 2"]
    road_areas_m: Sequence[Sequence[Floats]]
    """An area is its exterior, followed by its holes."""
    crossing_areas_m: Sequence[Sequence[Floats]]
    dividers_m: Sequence[Floats] = ()
    """For nuScenes."""
    lane_segments: Mapping[int, LaneSegment] = {}
    """For Argoverse 2, by id."""
