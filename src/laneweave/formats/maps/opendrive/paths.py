"""Find the paths through junctions. OpenDRIVE needs one connecting road for each, from a road to a road."""

from collections.abc import Collection, Iterable, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from laneweave.model import MapLane

MAX_PATHS_PER_LANE = 32
"""Bounds the number of connecting roads, which can otherwise grow exponentially with a junction's lanes."""


class LanePath(NamedTuple):
    """Indices of the map's lanes."""

    source: int
    connectors: tuple[int, ...]
    """Empty if ``target`` is a successor of ``source``."""
    target: int


def select_connectors(lanes: Sequence[MapLane]) -> set[int]:
    """Return the indices of the junction lanes that can be parts of connecting roads.

    The others are written as ordinary roads: lanes on a cycle such as a roundabout, dead ends, and lanes from which
    there are too many paths.
    """
    has_predecessor = {successor for lane in lanes for successor in lane.successors}
    connectors = {index for index in has_predecessor if lanes[index].in_junction and lanes[index].successors}
    connectors -= _find_cyclic_lanes(lanes, connectors)
    path_counts: dict[int, int] = {}
    graph = {index: connectors.intersection(lanes[index].successors) for index in sorted(connectors)}
    for index in TopologicalSorter(graph).static_order():
        path_count = sum(path_counts.get(successor, 1) for successor in lanes[index].successors)
        if path_count <= MAX_PATHS_PER_LANE:
            path_counts[index] = path_count
    return set(path_counts)


def _find_cyclic_lanes(lanes: Sequence[MapLane], indices: Collection[int]) -> set[int]:
    links = [(index, successor) for index in indices for successor in lanes[index].successors if successor in indices]
    graph = coo_array((np.ones(len(links)), np.array(links, np.int64).reshape(-1, 2).T), shape=(len(lanes),) * 2)
    labels = connected_components(graph, connection="strong")[1]
    return {index for index, successor in links if labels[index] == labels[successor]}


def find_paths(lanes: Sequence[MapLane], sources: Iterable[int], connectors: Collection[int]) -> list[LanePath]:
    """Return every path from one of ``sources``, through any ``connectors``, to the first lane that is none."""
    paths = []
    for source in sources:
        pending: list[tuple[int, ...]] = [(source,)]
        while pending:
            prefix = pending.pop()
            for successor in dict.fromkeys(lanes[prefix[-1]].successors):
                if successor in connectors:
                    pending.append((*prefix, successor))
                else:
                    paths.append(LanePath(source, prefix[1:], successor))
    return paths
