"""Whether a difference was observed on enough occasions, in this update and in earlier ones."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.spatial import KDTree

from laneweave.fleet.change_detection import Doubt
from laneweave.fleet.change_points import OCCASION_GAP_NS
from laneweave.fleet.prior.evidence import UNDATED_NS
from laneweave.model.map import Revision

MAX_DISTANCE_M = 1.5
MIN_SHARED_FRACTION = 0.5


def count_occasions(times_ns: Iterable[int]) -> int:
    """Count the times that are ``OCCASION_GAP_NS`` apart. Each undated pass is an occasion."""
    occasions_ns: list[int] = []
    for time_ns in sorted(times_ns, reverse=True):
        if time_ns == UNDATED_NS or not occasions_ns or occasions_ns[-1] - time_ns >= OCCASION_GAP_NS:
            occasions_ns.append(time_ns)
    return len(occasions_ns)


def is_covered(change: Revision, other: Revision) -> bool:
    """Return whether ``other`` is the same kind of change as ``change``, along most of it."""
    if (change.kind, change.category) != (other.kind, other.category):
        return False
    distances_m = KDTree(other.positions_m).query(change.positions_m)[0]
    return bool(np.mean(distances_m < MAX_DISTANCE_M) >= MIN_SHARED_FRACTION)


def list_earlier_times_ns(change: Revision, suspected_changes: Sequence[Revision]) -> list[int]:
    """Return one time for each earlier update that suspected ``change``, but had too few occasions.

    Undated passes may be the same ones again, and a record does not hold the new value of a relabeling.
    """
    return [
        other.since_ns
        for other in suspected_changes
        if other.doubt == Doubt.FEW_OCCASIONS
        and UNDATED_NS != other.since_ns < change.since_ns
        and other.kind != "relabeled"
        and is_covered(change, other)
    ]
