"""Collect the nodes, ways and relations of a Lanelet2 map."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from laneweave.geometry.polyline import pad_to_3d
from laneweave.model.arrays import Floats

Tags = Mapping[str, object]
"""A tag whose value is ``None`` is omitted."""


class Member(NamedTuple):
    type: str
    ref: int
    role: str


class OsmNode(NamedTuple):
    id: int
    point_m: tuple[float, ...]
    """x, y and z in the site frame."""


class OsmWay(NamedTuple):
    id: int
    node_ids: list[int]
    tags: Tags


class OsmRelation(NamedTuple):
    id: int
    members: Sequence[Member]
    tags: Tags


class OsmBuilder:
    """Assigns ascending ids from ``first_id`` on. In Lanelet2, successors share nodes and adjacent lanes share ways."""

    def __init__(self, first_id: int = 1) -> None:
        self._ids = count(first_id)
        self._node_id_by_key: dict[tuple[float, ...], int] = {}
        self.nodes: list[OsmNode] = []
        self.node_tags: dict[int, Tags] = {}
        self.ways: list[OsmWay] = []
        self.relations: list[OsmRelation] = []

    def allocate_id(self) -> int:
        """Return an unused id. Lanelet2 keeps nodes, ways and relations in one id space."""
        return next(self._ids)

    def add_nodes(self, points_m: Floats, owner: int = 0) -> list[int]:
        """Return the node ids of (N, 2) or (N, 3) points. Equal points with the same ``owner`` share a node."""
        node_ids = []
        for point_m in pad_to_3d(points_m).round(3).tolist():
            key = (*point_m, owner)
            if key not in self._node_id_by_key:
                self._node_id_by_key[key] = self.allocate_id()
                self.nodes.append(OsmNode(self._node_id_by_key[key], key[:3]))
            node_ids.append(self._node_id_by_key[key])
        return node_ids

    def add_way(self, node_ids: list[int], tags: Tags) -> int:
        """Add a way and return its id."""
        self.ways.append(OsmWay(self.allocate_id(), node_ids, tags))
        return self.ways[-1].id

    def add_line(self, points_m: Floats, tags: Tags) -> int:
        """Add a way that shares no node with any other, and return its id."""
        return self.add_way(self.add_nodes(points_m, owner=self.allocate_id()), tags)

    def add_relation(self, members: Sequence[Member], tags: Tags, relation_id: int | None = None) -> int:
        """Add a relation and return its id. ``relation_id`` is one from ``allocate_id``."""
        self.relations.append(OsmRelation(self.allocate_id() if relation_id is None else relation_id, members, tags))
        return self.relations[-1].id
