"""OSM XML parsing, and ways, lanelets and their topology with the semantics of the Lanelet2 library."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple, Self
from xml.parsers import expat

import numpy as np

from laneweave.formats.datasets.map_elements import build_outline
from laneweave.formats.parsing.map_limits import check_lines
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.arrays import Floats
from laneweave.runtime.errors import InputError

MARKING_TYPES = ("line_thin", "line_thick")
CURB_TYPES = ("curbstone", "road_border", "guard_rail")
BARRIER_TYPES = (*CURB_TYPES, "jersey_barrier", "fence", "wall")
DRIVABLE_SUBTYPES = ("road", "highway", "play_street", "bus_lane", "exit")
SHOULDER_SUBTYPES = ("road_shoulder", "emergency_lane")
KNOWN_SUBTYPES = (
    *DRIVABLE_SUBTYPES,
    *SHOULDER_SUBTYPES,
    *("crosswalk", "bicycle_lane", "walkway", "shared_walkway", "pedestrian_lane", "stairs", "rail"),
)
MARK_BY_SUBTYPE = {
    "solid": "solid",
    "dashed": "dashed",
    "solid_solid": "double_solid",
    "dashed_solid": "solid_dashed",
    "solid_dashed": "solid_dashed",
}
_TRUE_VALUES = ("yes", "true", "1")
_FALSE_VALUES = ("no", "false", "0")


@dataclass
class OsmRecord:
    """A node, way or relation."""

    attributes: dict[str, str]
    tags: dict[str, str] = field(default_factory=dict)
    members: dict[str, list[str]] = field(default_factory=dict)
    """Member ids by role. The nodes of a way have the role ``nd``."""


@dataclass(frozen=True)
class OsmDocument:
    """The records of a file by id, except those that an editor marked as deleted."""

    nodes: dict[str, OsmRecord]
    ways: dict[str, OsmRecord]
    relations: dict[str, OsmRecord]
    meta: dict[str, str]
    """The attributes of Autoware's ``MetaInfo`` element."""

    def parse_node_values(self, key: str, max_magnitude: float = np.inf, default: str = "") -> Floats:
        """Return the attribute or tag ``key`` of every node as a number, or NaN where it is absent or empty."""
        values = []
        for node_id, node in self.nodes.items():
            text = node.attributes.get(key, node.tags.get(key)) or default
            if not text:
                values.append(np.nan)
                continue
            try:
                value = float(text)
            except ValueError:
                raise InputError(f"node {node_id}: {key} must be a number, got {text!r}") from None
            if not abs(value) <= max_magnitude:
                raise InputError(
                    f"node {node_id}: {key} must be from {-max_magnitude:g} to {max_magnitude:g}, got {text}"
                )
            values.append(value)
        return np.array(values)


def parse_osm(text: str) -> OsmDocument:
    """Parse OSM XML. A DOCTYPE is rejected, since its entities can expand without bound or refer to other files."""
    tables: dict[str, dict[str, OsmRecord]] = {"node": {}, "way": {}, "relation": {}}
    meta: dict[str, str] = {}
    record = OsmRecord({})

    def reject_doctype(*_: object) -> None:
        raise InputError("the file declares a DOCTYPE, which Lanelet2 maps do not use: remove the declaration")

    def handle_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal record
        if name in tables:
            record = OsmRecord(attributes)
            if attributes.get("action") != "delete":
                tables[name][attributes["id"]] = record
        elif name == "MetaInfo":
            meta.update(attributes)
        elif name == "tag":
            record.tags[attributes["k"]] = attributes["v"]
        elif name in ("nd", "member"):
            record.members.setdefault(attributes.get("role", name), []).append(attributes["ref"])

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = reject_doctype
    parser.StartElementHandler = handle_element
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise InputError(f"not well-formed XML: {error}") from None
    except KeyError as error:
        raise InputError(f"line {parser.CurrentLineNumber}: the attribute {error} is missing") from None
    return OsmDocument(tables["node"], tables["way"], tables["relation"], meta)


@dataclass(frozen=True, eq=False)
class Way:
    """A polyline through nodes. Its tags refer to the direction in the file, which is the opposite if ``flipped``."""

    id: str
    nodes: Sequence[str]
    points_m: Floats
    tags: Mapping[str, str]
    flipped: bool = False
    parts: Sequence[Way] = ()
    """For a lanelet's side of several ways, those ways in its direction. Its id and tags are the longest one's."""

    @property
    def pieces(self) -> Sequence[Way]:
        """The ways of the file that this one consists of."""
        return self.parts or (self,)

    def reverse_direction(self) -> Self:
        """Return a copy that runs in the opposite direction."""
        parts = [part.reverse_direction() for part in reversed(self.parts)]
        return replace(
            self, nodes=self.nodes[::-1], points_m=self.points_m[::-1], flipped=not self.flipped, parts=parts
        )

    def allows_lane_change(self, *, to_left: bool) -> bool:
        """Return whether a vehicle that follows the way's direction may cross it to the left, or else to the right."""
        if self.parts:
            return all(part.allows_lane_change(to_left=to_left) for part in self.parts)
        side = "left" if to_left != self.flipped else "right"
        if "lane_change" in self.tags:
            return self.tags["lane_change"] in _TRUE_VALUES
        if self.tags.get("lane_change:left") in _TRUE_VALUES or "lane_change:right" in self.tags:
            return self.tags.get(f"lane_change:{side}") in _TRUE_VALUES
        half_dashed_subtype = "solid_dashed" if side == "left" else "dashed_solid"
        return self.tags.get("type") in MARKING_TYPES and self.tags.get("subtype") in ("dashed", half_dashed_subtype)


@dataclass(frozen=True, eq=False)
class Lanelet:
    """A lane section between two ways, both of which run in the direction of travel."""

    left: Way
    right: Way
    tags: Mapping[str, str]
    id: str
    is_reversed: bool = False
    """Whether this is the second direction of a bidirectional lanelet."""

    @property
    def subtype(self) -> str:
        """The ``subtype`` tag, such as ``crosswalk``. The default is ``road``."""
        return self.tags.get("subtype", "").strip().lower() or "road"

    @property
    def outline_m(self) -> Floats:
        """The points of the left side, followed by those of the right side in reverse."""
        return build_outline(self.left.points_m, self.right.points_m)

    def reverse_direction(self) -> Self:
        """Return the lanelet for the opposite direction of travel."""
        left = self.right.reverse_direction()
        return replace(self, left=left, right=self.left.reverse_direction(), is_reversed=not self.is_reversed)


def build_ways(osm: OsmDocument, points_m: Floats) -> dict[str, Way]:
    """Return by id the ways with at least two nodes, none of them missing. ``points_m`` has one row per node."""
    row_by_node = {node_id: row for row, node_id in enumerate(osm.nodes)}
    ways = {}
    for way_id, record in osm.ways.items():
        nodes = record.members.get("nd", [])
        if len(nodes) > 1 and all(node in row_by_node for node in nodes):
            ways[way_id] = Way(way_id, nodes, points_m[[row_by_node[node] for node in nodes]], record.tags)
    check_lines({f"way {way_id}": way.points_m for way_id, way in ways.items()})
    return ways


def build_lanelets(osm: OsmDocument, ways: Mapping[str, Way]) -> dict[str, Lanelet | None]:
    """Return the lanelets by id, with ``None`` for a relation that lacks a continuous left and right side."""
    return {
        relation_id: _build_lanelet(relation_id, relation, ways)
        for relation_id, relation in osm.relations.items()
        if relation.tags.get("type") == "lanelet"
    }


def _build_lanelet(relation_id: str, relation: OsmRecord, ways: Mapping[str, Way]) -> Lanelet | None:
    """Orient both ways in the direction of travel, which the file defines only through the roles left and right."""
    left, right = (
        concatenate_ways([ways[way_id] for way_id in way_ids]) if all(way_id in ways for way_id in way_ids) else None
        for way_ids in (relation.members.get(role, []) for role in ("left", "right"))
    )
    if left is None or right is None:
        return None
    left_ends_m = left.points_m[[0, -1]]
    right_ends_m = right.points_m[[0, -1]]
    parallel_distance_m = np.linalg.norm(left_ends_m - right_ends_m, axis=1).sum()
    antiparallel_distance_m = np.linalg.norm(left_ends_m - right_ends_m[::-1], axis=1).sum()
    if parallel_distance_m > antiparallel_distance_m:
        right = right.reverse_direction()
    # The sign of the shoelace area gives the orientation also of an outline that crosses itself.
    x_m, y_m = (build_outline(left.points_m, right.points_m) - left.points_m[0])[:, :2].T
    if x_m @ np.roll(y_m, -1) > y_m @ np.roll(x_m, -1):
        left = left.reverse_direction()
        right = right.reverse_direction()
    return Lanelet(left, right, relation.tags, relation_id)


def concatenate_ways(ways: Sequence[Way]) -> Way | None:
    """Return ``ways``, which have any order and directions, as one, or ``None`` unless they form one open chain."""
    if len(ways) < 2:
        return ways[0] if ways else None
    ways_by_end = defaultdict(list)
    for way in ways:
        ways_by_end[way.nodes[0]].append(way)
        ways_by_end[way.nodes[-1]].append(way)
    end_nodes = [node for node, incident in ways_by_end.items() if len(incident) == 1]
    if len(end_nodes) != 2 or max(map(len, ways_by_end.values())) > 2:
        return None
    parts: list[Way] = []
    node = end_nodes[0]
    while following := [way for way in ways_by_end[node] if not parts or way.id != parts[-1].id]:
        parts.append(following[0] if following[0].nodes[0] == node else following[0].reverse_direction())
        node = parts[-1].nodes[-1]
    if len(parts) < len(ways):
        return None
    nodes = [parts[0].nodes[0], *(node for part in parts for node in part.nodes[1:])]
    points_m = np.concatenate([parts[0].points_m[:1], *(part.points_m[1:] for part in parts)])
    longest = max(parts, key=lambda part: (compute_arc_lengths_m(part.points_m)[-1].round(3), part.id))
    return replace(longest, nodes=nodes, points_m=points_m, parts=parts)


def find_road_lanelets(lanelets: Sequence[Lanelet]) -> list[Lanelet]:
    """Return the lanelets whose subtype is a road's.

    An unknown subtype is a road's if the lanelet is tagged for vehicles or continues a road, or if nothing else is.
    """
    is_unknown = [lanelet.subtype not in KNOWN_SUBTYPES for lanelet in lanelets]
    pending = [
        index
        for index, lanelet in enumerate(lanelets)
        if lanelet.subtype in DRIVABLE_SUBTYPES or (is_unknown[index] and _is_tagged_for_vehicles(lanelet.tags))
    ] or [index for index in range(len(lanelets)) if is_unknown[index]]
    road_indices = set(pending)
    unknown_by_end = defaultdict(list)
    for index in compress(range(len(lanelets)), is_unknown):
        for end_nodes in _get_end_nodes(lanelets[index]):
            unknown_by_end[end_nodes].append(index)
    while pending:
        for end_nodes in _get_end_nodes(lanelets[pending.pop()]):
            connected = unknown_by_end.pop(end_nodes, [])
            road_indices.update(connected)
            pending += connected
    return [lanelets[index] for index in sorted(road_indices)]


def _get_end_nodes(lanelet: Lanelet) -> list[frozenset[str]]:
    return [frozenset((lanelet.left.nodes[end], lanelet.right.nodes[end])) for end in (0, -1)]


def select_drivable_lanelets(lanelets: Sequence[Lanelet]) -> list[Lanelet]:
    """Return the lanelets that vehicles may use, followed by the reverse of each bidirectional one."""
    drivable = [lanelet for lanelet in find_road_lanelets(lanelets) if _allows_vehicles(lanelet.tags)]
    return drivable + [
        lanelet.reverse_direction()
        for lanelet in drivable
        if lanelet.tags.get("one_way", lanelet.tags.get("one_way:vehicle")) in _FALSE_VALUES
    ]


def _allows_vehicles(tags: Mapping[str, str]) -> bool:
    """Apply Lanelet2's rule that any ``participant:*`` tag excludes all participants that are not listed."""
    return _is_tagged_for_vehicles(tags) or not any(key.startswith("participant:") for key in tags)


def _is_tagged_for_vehicles(tags: Mapping[str, str]) -> bool:
    return any(key.startswith("participant:vehicle") and value in _TRUE_VALUES for key, value in tags.items())


def find_successors(lanelets: Sequence[Lanelet]) -> list[tuple[int, ...]]:
    """Return for each lanelet the indices of those that start at its two end nodes."""
    indices_by_start = defaultdict(list)
    for index, lanelet in enumerate(lanelets):
        indices_by_start[lanelet.left.nodes[0], lanelet.right.nodes[0]].append(index)
    return [
        tuple(
            index
            for index in indices_by_start[lanelet.left.nodes[-1], lanelet.right.nodes[-1]]
            # Where a bidirectional lanelet tapers to a point, its own reverse starts at its end.
            if lanelets[index].left.id != lanelet.right.id
        )
        for lanelet in lanelets
    ]


class AdjacentLanelets(NamedTuple):
    """The indices of the lanelets that share a way with one, in its direction or in the opposite direction."""

    left: int | None
    right: int | None
    opposite_left: int | None
    opposite_right: int | None


def find_adjacent_lanelets(lanelets: Sequence[Lanelet]) -> list[AdjacentLanelets]:
    """Return the neighbors of each lanelet."""
    index_by_left = {(lanelet.left.id, lanelet.left.flipped): index for index, lanelet in enumerate(lanelets)}
    index_by_right = {(lanelet.right.id, lanelet.right.flipped): index for index, lanelet in enumerate(lanelets)}
    return [
        AdjacentLanelets(
            left=index_by_right.get((lanelet.left.id, lanelet.left.flipped)),
            right=index_by_left.get((lanelet.right.id, lanelet.right.flipped)),
            opposite_left=index_by_left.get((lanelet.left.id, not lanelet.left.flipped)),
            opposite_right=index_by_right.get((lanelet.right.id, not lanelet.right.flipped)),
        )
        for lanelet in lanelets
    ]
