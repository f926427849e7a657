"""Which nodes are compared, and the jobs that compare them."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.segments import MIN_REVISIT_INTERVAL_S
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints

MAX_PAIR_DISTANCE_M = 60.0
MAX_PAIRS_PER_NODE = 8
DRIVE_JITTER_M = 25.0
MAX_ACCURACY_PENALTY_M = 25.0
"""Added to the distance of a node whose accuracy is 3 m or worse, so that accurate partners are preferred."""
NODES_PER_QUERY = 4096
BATCH_CELL_M = 320.0


class SubmapJob(NamedTuple):
    """A picklable function of the submaps of some nodes."""

    node_indices: Ints
    function: Callable[[Submaps], Records]


JobRunner = Callable[[Iterable[SubmapJob], int], Iterable[Records]]
"""Takes jobs and their count, loads the submaps of each, and returns the results in order."""


def select_node_pairs(nodes: Nodes, drive_names: Sequence[str]) -> Ints:
    """Return (N, 2) pairs of each free node with a few nodes of other passes, so that the cost stays linear in traffic.

    The very nearest nodes would be those with the same pose error. To mix them, each drive is offset along three extra
    axes by a hash of its name.
    """
    digests = b"".join(hashlib.sha256(name.encode()).digest()[:12] for name in drive_names)
    jitter_m = DRIVE_JITTER_M * np.frombuffer(digests, "<u4").reshape(-1, 3) / 2**32
    penalties_m = np.interp(np.nan_to_num(nodes.attributes["accuracy_m"]), (0, 3), (0, MAX_ACCURACY_PENALTY_M))
    points_m = np.column_stack((nodes.positions_m, jitter_m[nodes.drive_indices], penalties_m))
    node_count = len(points_m)
    tree = KDTree(points_m)
    free_nodes = np.flatnonzero(nodes.is_free)[:, None]
    ranks = range(1, min(4 * MAX_PAIRS_PER_NODE, node_count) + 1)
    pair_keys = []
    for queries in np.array_split(free_nodes, 1 + len(free_nodes) // NODES_PER_QUERY):
        _, neighbors = tree.query(points_m[queries[:, 0]] * (1, 1, 1, 1, 1, 0), ranks)
        distances_m = np.linalg.norm(nodes.positions_m[neighbors] - nodes.positions_m[queries], axis=2)
        is_valid = _is_other_pass(nodes, queries, neighbors) & (distances_m < MAX_PAIR_DISTANCE_M)
        keys = np.minimum(queries, neighbors) * node_count + np.maximum(queries, neighbors)
        pair_keys.append(keys[is_valid & (is_valid.cumsum(axis=1) <= MAX_PAIRS_PER_NODE)])
    return np.column_stack(np.divmod(np.unique(np.concatenate(pair_keys)), node_count))


def split_into_batches(positions_m: Floats, batch_size: int) -> list[Ints]:
    """Group the indices of (N, 2) positions by location, so that each job loads few submaps."""
    order = np.lexsort((positions_m // BATCH_CELL_M).T)
    return np.array_split(order, 1 + len(order) // batch_size)


def rank_within_groups(group_ids: Ints, values: np.ndarray) -> Ints:
    """Return the rank of each of ``values`` among those with its group id, from 0 for the lowest."""
    order = np.lexsort((values, group_ids))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
    return ranks


def _is_other_pass(nodes: Nodes, first: Ints, second: Ints) -> np.ndarray:
    """Return which nodes belong to different drives, or to passes of one drive at different times."""
    times_ns = nodes.attributes["time_ns"]
    is_revisit = (nodes.segment_indices[first] != nodes.segment_indices[second]) & (
        np.abs(times_ns[first] - times_ns[second]) > MIN_REVISIT_INTERVAL_S * 1e9
    )
    return (nodes.drive_indices[first] != nodes.drive_indices[second]) | is_revisit
