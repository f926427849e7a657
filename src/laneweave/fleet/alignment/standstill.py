"""The overlap of a stationary vehicle with other passes.

Screening needs motion to find wrong axes or a wrong yaw, and registration counts only parallel lines as overlap. So the
rotated lines of a stationary vehicle would be compared with nothing.
"""

from functools import partial

import numpy as np

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, split_into_batches
from laneweave.fleet.alignment.registration import CONSTRAINT_DTYPE
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records

MAX_STANDSTILL_RADIUS_M = 2.0
MAX_PARTNER_DISTANCE_M = 25.0
SHARED_RADIUS_M = 15.0
"""Of the disk around the midpoint of two nodes in which both are expected to have the same lines."""
EXPECTED_OVERLAP_RATIO = 0.8
PAIRS_PER_JOB = 2000


def flag_stationary_nodes(nodes: Nodes) -> Bools:
    """Return which nodes belong to a drive that does not move."""
    centers_m = np.column_stack([nodes.average_by_drive(axis_m) for axis_m in nodes.positions_m.T])
    radii_m = nodes.maximize_by_drive(np.hypot(*(nodes.positions_m - centers_m[nodes.drive_indices]).T))
    return (radii_m < MAX_STANDSTILL_RADIUS_M)[nodes.drive_indices]


def measure_missing_overlap(nodes: Nodes, node_pairs: Ints, constraints: Records, run_jobs: JobRunner) -> Records:
    """Return constraints without inliers, for the overlap that stationary nodes should have beyond ``constraints``."""
    offsets_m = np.diff((nodes.positions_m + nodes.shifts_m[:, :2])[node_pairs], axis=1)[:, 0]
    is_other_level = np.abs(np.subtract(*nodes.attributes["height_m"][node_pairs.T])) > GRADE_SEPARATION_M
    is_near = np.hypot(*offsets_m.T) < MAX_PARTNER_DISTANCE_M
    rows = np.flatnonzero(flag_stationary_nodes(nodes)[node_pairs].any(axis=1) & is_near & ~is_other_level)
    if not len(rows):
        return constraints[:0]
    batches = [rows[batch] for batch in split_into_batches(nodes.positions_m[node_pairs[rows, 0]], PAIRS_PER_JOB)]
    jobs = (
        SubmapJob(node_pairs[batch].ravel(), partial(_measure_expected_overlap, node_pairs[batch], offsets_m[batch]))
        for batch in batches
    )
    missing = concatenate_records(list(run_jobs(jobs, len(batches))))
    pairs = constraints[["first", "second"]].tolist()
    overlap_by_pair = dict(zip(pairs, constraints["overlap_weight"].tolist(), strict=True))
    missing["overlap_weight"] -= [overlap_by_pair.get(pair, 0.0) for pair in missing[["first", "second"]].tolist()]
    return missing[missing["overlap_weight"] > 0]


def _measure_expected_overlap(node_pairs: Ints, offsets_m: Floats, submaps: Submaps) -> Records:
    """Return a constraint for each of (N, 2) ``node_pairs``. ``submaps`` has those of their 2 N nodes, in order."""
    owners = np.repeat(np.arange(node_pairs.size), np.diff(submaps.offsets))
    midpoints_m = (offsets_m[:, None] * [[0.5], [-0.5]]).reshape(-1, 2)[owners]
    points = submaps.points
    is_shared = np.hypot(points["x"] - midpoints_m[:, 0], points["y"] - midpoints_m[:, 1]) < SHARED_RADIUS_M
    weights = np.bincount(owners, is_shared * points["weight"], node_pairs.size).reshape(-1, 2)
    constraints = np.zeros(len(node_pairs), CONSTRAINT_DTYPE)
    constraints["first"], constraints["second"] = node_pairs.T
    constraints["overlap_weight"] = EXPECTED_OVERLAP_RATIO * weights.min(axis=1)
    return constraints
