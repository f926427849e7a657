"""Lanes of a ground truth map (``Lane``), and lanes built from a merged map (``MapLane``)."""

import math
from dataclasses import dataclass, field

import numpy as np

from laneweave.model.arrays import Floats, freeze_floats
from laneweave.model.attributes import Attributes, normalize_mark
from laneweave.model.categories import BOUNDARY, DIVIDER
from laneweave.model.pose import MAX_COORDINATE_M
from laneweave.runtime.errors import InputError

VIRTUAL = "virtual"
DASHED = "dashed"
MAX_LENGTH_M = 50_000.0
MIN_TURN_RAD = np.radians(35)
ELEMENT_ID_FIELDS = ("stop_line_ids", "traffic_light_ids", "traffic_sign_ids", "arrow_ids")
"""The fields of ``MapLane`` that refer to map elements."""


@dataclass(frozen=True, eq=False)
class Lane:
    """One lane segment. Links are indices into the lanes of the same map or world."""

    centerline_m: Floats
    """(N, 2) or (N, 3) in the site frame, in the direction of travel."""
    successors: tuple[int, ...] = ()
    neighbours: tuple[int, ...] = ()
    """Adjacent lanes of the same direction that a vehicle may change into."""
    in_junction: bool = False


@dataclass(frozen=True, eq=False)
class Side:
    """The left or right edge of a lane, in the direction of travel."""

    points_m: Floats
    kind: str = VIRTUAL
    """``divider`` or ``boundary`` where it follows a line of the map, and ``virtual`` where it is inferred."""
    mark: str | None = None
    beyond: int | None = None
    """The index of the adjacent lane of the same direction that shares this edge."""
    color: str | None = None
    opposite: int | None = None
    """The index of the oncoming lane that shares this edge, with the points in reverse order."""
    element_id: int | str | None = None
    """The id of the map element that the edge follows."""
    lane_change: bool | None = None
    """An explicit permission or ban, such as a source map's, which overrides the mark."""
    attributes: Attributes = field(default_factory=dict)
    """Free values, such as a user's columns or the tags of a source map."""

    def __post_init__(self) -> None:
        if self.kind not in (DIVIDER, BOUNDARY, VIRTUAL):
            raise InputError(f"the kind of a lane's side must be {DIVIDER}, {BOUNDARY} or {VIRTUAL}, got {self.kind!r}")
        object.__setattr__(self, "points_m", _freeze_polyline(self.points_m))
        if isinstance(self.mark, str):
            object.__setattr__(self, "mark", normalize_mark(self.mark))

    @property
    def may_cross(self) -> bool:
        """Whether a vehicle may change into the lane ``beyond``. By default, only a dashed mark allows it."""
        is_dashed = self.kind == DIVIDER and self.mark == DASHED
        return self.beyond is not None and (is_dashed if self.lane_change is None else self.lane_change)


@dataclass(frozen=True, eq=False, kw_only=True)
class MapLane(Lane):
    """A lane between two sides. Its successors start exactly at the last points of its sides."""

    left: Side
    right: Side
    drives: int = 0
    """The number of drives that used the lane."""
    neighbours: tuple[int, ...] = field(init=False)
    id: int | str | None = None
    """An identifier that is unique among the map's lanes and outlasts a rebuild. Links use indices, not ids."""
    confidence: float | None = None
    """From 0 to 1, that the lane exists and has this direction."""
    driven_successors: tuple[int, ...] | None = None
    """The ``successors`` that a drive went on to. The others are inferred. ``None`` if that was not recorded."""
    junction_id: int | None = None
    """Equal for all lanes inside one junction."""
    speed_limit_kmh: float | None = None
    stop_line_ids: tuple[int | str, ...] = ()
    """The ids of the map elements at which traffic in this lane stops."""
    traffic_light_ids: tuple[int | str, ...] = ()
    traffic_sign_ids: tuple[int | str, ...] = ()
    arrow_ids: tuple[int | str, ...] = ()
    attributes: Attributes = field(default_factory=dict)
    """Free values, such as a user's columns or the tags of a source map."""

    def __post_init__(self) -> None:
        if self.confidence is not None and not 0 <= self.confidence <= 1:
            raise InputError(f"a lane's confidence must be from 0 to 1, got {self.confidence!r}")
        if self.speed_limit_kmh is not None and not 0 < self.speed_limit_kmh < math.inf:
            raise InputError(f"a lane's speed_limit_kmh must be a positive number, got {self.speed_limit_kmh!r}")
        if self.driven_successors is not None:
            # Removing a link from ``successors`` with ``dataclasses.replace`` also removes it here.
            driven_successors = tuple(index for index in self.successors if index in self.driven_successors)
            object.__setattr__(self, "driven_successors", driven_successors)
        for name in ELEMENT_ID_FIELDS:
            object.__setattr__(self, name, tuple(getattr(self, name)))
        neighbours = [side.beyond for side in (self.left, self.right) if side.may_cross]
        object.__setattr__(self, "neighbours", tuple(neighbours))
        object.__setattr__(self, "successors", tuple(self.successors))
        object.__setattr__(self, "centerline_m", _freeze_polyline(self.centerline_m))

    @property
    def inferred(self) -> bool:
        """Whether no drive used the lane, so that its existence and direction were inferred from the map's lines."""
        return self.drives == 0

    @property
    def turn(self) -> str:
        """``left``, ``right`` or ``straight``."""
        steps_m = np.diff(self.centerline_m[:, :2], axis=0)
        headings_rad = np.unwrap(np.arctan2(steps_m[:, 1], steps_m[:, 0]))
        turn_rad = headings_rad[-1] - headings_rad[0]
        return "straight" if abs(turn_rad) < MIN_TURN_RAD else "left" if turn_rad > 0 else "right"


def _freeze_polyline(points_m: Floats) -> Floats:
    points = freeze_floats(points_m, "a lane's points")
    if points.shape[1:] not in ((2,), (3,)) or len(points) < 2:
        raise InputError(f"a lane's lines need at least two points of 2 or 3 coordinates, got the shape {points.shape}")
    max_coordinate_m = np.abs(points).max()
    if not max_coordinate_m <= MAX_COORDINATE_M:
        raise InputError(
            f"a lane's points must lie within {MAX_COORDINATE_M:.0e} m of the origin, got {max_coordinate_m:g} m"
        )
    length_m = np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    if length_m > MAX_LENGTH_M:
        raise InputError(f"a lane must be at most {MAX_LENGTH_M / 1000:.0f} km long, got {length_m / 1000:,.1f} km")
    return points
