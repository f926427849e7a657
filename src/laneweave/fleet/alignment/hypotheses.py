"""Registration of node pairs under a hypothesis about the first node's drive, to compare with the recorded poses."""

from functools import partial
from typing import NamedTuple

import numpy as np

from laneweave.fleet.alignment.misfits import MIN_OVERLAP_WEIGHT
from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, split_into_batches
from laneweave.fleet.alignment.registration import CONSTRAINT_DTYPE, register_submaps
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.complex_plane import Complexes, to_complex
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID

TRIALS_PER_JOB = 2000
MIN_DISTINCTIVE_INFORMATION = 1.0
"""In 1/m², in the least constrained direction."""
MIN_STEP_M = 2.0
"""A shorter step between nodes does not show the direction of travel."""

TRIAL_DTYPE = np.dtype(
    [
        ("nodes", "i8", 2),
        ("shifts_m", "f8", (2, 3)),  # Of both nodes, where the registration starts.
        ("mirror_axis", "c16"),  # The unit vector about which the first submap is mirrored, or 0.
        ("height_tolerance_m", "f8"),
    ]
)
"""One registration under one hypothesis."""


class TrialSummary(NamedTuple):
    """The result of each group of trials."""

    fits: Floats
    """Lowered where the overlap is small."""
    overlap_weights: Floats
    is_distinctive: Bools
    """Whether the matching lines fix the position along the road too, which parallel lines do not."""


def build_trials(nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats) -> Records:
    """Return a trial for each of (N, 2) ``node_pairs``, at the nodes' current shifts."""
    trials = np.zeros(len(node_pairs), TRIAL_DTYPE)
    trials["nodes"] = node_pairs
    trials["shifts_m"] = nodes.shifts_m[node_pairs]
    trials["height_tolerance_m"] = height_tolerances_m
    return trials


def run_trials(nodes: Nodes, trials: Records, run_jobs: JobRunner, *, include_crossings: bool = True) -> Records:
    """Return a constraint for each of ``trials``, without its node indices. It is zero if they do not overlap."""
    constraints = np.zeros(len(trials), CONSTRAINT_DTYPE)
    if len(trials):
        batches = split_into_batches(nodes.positions_m[trials["nodes"][:, 0]], TRIALS_PER_JOB)
        jobs = (
            SubmapJob(trials["nodes"][batch].ravel(), partial(_register_trials, trials[batch], include_crossings))
            for batch in batches
        )
        for batch, result in zip(batches, run_jobs(jobs, len(batches)), strict=True):
            constraints[batch[result["first"] // 2]] = result
    return constraints


def summarize_trials(constraints: Records, group_indices: Ints, group_count: int) -> TrialSummary:
    """Add up the result of ``run_trials`` in groups."""
    inliers, overlaps = (
        np.bincount(group_indices, constraints[name], group_count) for name in ("inlier_weight", "overlap_weight")
    )
    roots = constraints["sqrt_information"][:, :, :2]
    information = np.zeros((group_count, 2, 2))
    np.add.at(information, group_indices, roots.mT @ roots)
    is_distinctive = np.linalg.eigvalsh(information)[:, 0] >= MIN_DISTINCTIVE_INFORMATION
    return TrialSummary(inliers / np.maximum(overlaps, MIN_OVERLAP_WEIGHT), overlaps, is_distinctive)


def estimate_travel_directions(nodes: Nodes) -> Complexes:
    """Return (K,) unit vectors along the step between each node's neighbours in its segment, or 0 at a standstill."""
    indices = np.arange(len(nodes.positions_m))
    has_next = np.append(np.diff(nodes.segment_indices) == 0, False)
    steps_m = to_complex(nodes.positions_m[indices + has_next] - nodes.positions_m[indices - np.roll(has_next, 1)])
    return np.where(np.abs(steps_m) > MIN_STEP_M, np.exp(1j * np.angle(steps_m)), 0)


def _register_trials(trials: Records, include_crossings: bool, submaps: Submaps) -> Records:
    """Register N ``trials``. ``submaps`` has those of their 2 N nodes, in order."""
    points = submaps.points.copy()
    if not include_crossings:
        points["weight"][points["category"] == CROSSING_ID] = 0.0
    axes = np.repeat(np.outer(trials["mirror_axis"], (1, 0)), np.diff(submaps.offsets))
    rows = np.flatnonzero(axes)
    for x_field, y_field in (("x", "y"), ("dx", "dy")):
        mirrored = axes[rows] ** 2 * (points[x_field][rows] - 1j * points[y_field][rows])
        points[x_field][rows] = mirrored.real
        points[y_field][rows] = mirrored.imag
    return register_submaps(
        submaps._replace(points=points),
        np.arange(2 * len(trials)).reshape(-1, 2),
        trials["height_tolerance_m"].copy(),
        trials["shifts_m"].reshape(-1, 3),
    )
