"""Group a map's junction lanes into junctions, for the formats that describe a junction as one object."""

from collections import defaultdict
from collections.abc import Sequence

import shapely
from scipy.cluster.hierarchy import DisjointSet

from laneweave.geometry.polyline import is_same_elevation
from laneweave.model import MapLane


def group_junction_lanes(lanes: Sequence[MapLane]) -> list[list[int]]:
    """Return the sorted indices of the lanes of each junction.

    Lanes belong together if they have the same ``junction_id``. Those without one, as in other tools' maps, belong
    together if they are adjacent, or if their centerlines touch or cross at the same elevation.
    """
    indices = [index for index, lane in enumerate(lanes) if lane.in_junction]
    groups = DisjointSet(indices)
    first_index_by_id: dict[int, int] = {}
    unassigned = []
    for index in indices:
        lane = lanes[index]
        if lane.junction_id is not None:
            groups.merge(index, first_index_by_id.setdefault(lane.junction_id, index))
            continue
        unassigned.append(index)
        for other in (*lane.successors, lane.left.beyond, lane.left.opposite, lane.right.opposite):
            if other is not None and other in groups and lanes[other].junction_id is None:
                groups.merge(index, other)
    centerlines_m = [lanes[index].centerline_m for index in unassigned]
    tree = shapely.STRtree([shapely.linestrings(centerline_m) for centerline_m in centerlines_m])
    for first, second in tree.query(tree.geometries, predicate="intersects").T.tolist():
        pair = (unassigned[first], unassigned[second])
        if not groups.connected(*pair) and is_same_elevation(centerlines_m[first], centerlines_m[second]):
            groups.merge(*pair)
    indices_by_root = defaultdict(list)
    for index in indices:
        indices_by_root[groups[index]].append(index)
    return list(indices_by_root.values())
