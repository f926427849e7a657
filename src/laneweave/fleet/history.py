"""A site's history, assembled from the statistics of its drives and the changes of its tiles."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from laneweave.association.drive_subset import DriveStatistics, TimestampFault
from laneweave.model.arrays import Floats, Ints
from laneweave.model.map import History, Revision

CLUSTER_RADIUS_M = 4.5


def build_history(drive_statistics: Iterable[DriveStatistics], changes: Sequence[Revision]) -> History | None:
    """Return the history of a site, or ``None`` unless several drives are dated.

    Args:
        changes: Confirmed and suspected changes. Parts of one change, such as those of adjacent tiles, are joined.
    """
    periods_ns = [statistics.period_ns for statistics in drive_statistics if statistics.period_ns]
    if len(periods_ns) < 2:
        return None
    changes = _join_adjacent_changes(changes) if changes else []
    return History(
        first_ns=min(map(min, periods_ns)),
        last_ns=max(map(max, periods_ns)),
        revisions=[change for change in changes if not change.doubt],
        suspected_changes=[change for change in changes if change.doubt],
    )


def count_timestamp_faults(drive_statistics: Sequence[DriveStatistics]) -> dict[str, int]:
    """Count a site's undated drives by reason. A single drive has no use for dates, so it is not counted."""
    undated = [statistics for statistics in drive_statistics if not statistics.period_ns]
    counts = Counter(str(statistics.timestamp_fault or TimestampFault.OTHER_CLOCK) for statistics in undated)
    return dict(counts) if len(drive_statistics) > 1 else {}


def cluster_points(positions_m: Floats, group_ids: Ints) -> list[Ints]:
    """Return the indices of each single-linkage cluster of the (N, 2) points that have the same group id."""
    # SciPy would double the run time for one drive.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    from laneweave.geometry.spatial_index import CategoryKDTree

    pairs = CategoryKDTree(positions_m, group_ids).query_pairs(CLUSTER_RADIUS_M)
    adjacency = coo_array((np.ones(len(pairs)), pairs.T), (len(positions_m), len(positions_m)))
    cluster_count, labels = connected_components(adjacency, directed=False)
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1]) if cluster_count else []


def _join_adjacent_changes(changes: Sequence[Revision]) -> list[Revision]:
    """Return the joined changes in an order that does not depend on the order of ``changes``."""
    _, group_ids = np.unique(
        [f"{change.category} {change.kind} {change.doubt}" for change in changes], return_inverse=True
    )
    change_indices = np.repeat(np.arange(len(changes)), [len(change.positions_m) for change in changes])
    positions_m = np.vstack([change.positions_m for change in changes])
    joined = []
    for cluster in cluster_points(positions_m, group_ids[change_indices]):
        parts = sorted((changes[index] for index in change_indices[cluster]), key=lambda change: change.since_ns)
        joined.append(replace(parts[len(parts) // 2], positions_m=np.unique(positions_m[cluster], axis=0)))
    return sorted(joined, key=lambda change: (change.category, *change.positions_m[0].tolist()))
