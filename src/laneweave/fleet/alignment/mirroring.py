"""Finding drives whose y axis is flipped, from the other drives' lines.

On a straight road or at a standstill, such a drive agrees with itself, so screening accepts it. It shows a mirrored
street, for which the coarse search finds a partial match.
"""

from typing import NamedTuple

import numpy as np

from laneweave.fleet.alignment.hypotheses import build_trials, estimate_travel_directions, run_trials
from laneweave.fleet.alignment.misfits import MIN_OVERLAP_WEIGHT, flag_surprising_segments
from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, rank_within_groups, split_into_batches
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.fleet.screening.hypotheses import FLIPPED_Y_CAUSE
from laneweave.geometry.complex_plane import Complexes
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

MIN_STRAIGHTNESS = 0.9
"""The length of the mean of a drive's doubled directions. Screening decides for a drive that turns more."""
MAX_SUSPECT_FIT = 0.9
MAX_PAIRS_PER_DRIVE = 24
NODES_PER_JOB = 4000
MIN_MIRRORED_FIT = 0.5
MIN_FIT_GAIN = 0.08
"""It does not apply to a drive with a surprising shift, which it does not need once it is mirrored."""
FIT_NOISE = 0.6
"""Divided by the square root of the overlap weight, this is the uncertainty of a gain."""
BACKGROUND_FIT = 0.4
"""The fit of two unrelated streets. Only the inliers beyond it are evidence."""
COMPETING_GAIN_RATIO = 0.8


class MirroredDrives(NamedTuple):
    """The result of ``find_mirrored_drives``."""

    faults: dict[int, str]
    """By the index of each drive that fits clearly better mirrored: the evidence, cause and remedy."""
    ambiguous_drives: list[int]
    """Those that fit as well mirrored as with their surprising shift, which therefore cannot be trusted."""


def find_mirrored_drives(
    nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats, fits: Floats, run_jobs: JobRunner
) -> MirroredDrives:
    """Test the free drives that do not turn.

    Args:
        nodes: With their solved shifts.
        fits: Of each drive, as recorded.
    """
    directions = estimate_travel_directions(nodes)
    trials = _select_trials(nodes, node_pairs, height_tolerances_m, _flag_suspects(nodes, directions, fits))
    recorded = _stack_weights(run_trials(nodes, trials, run_jobs))
    mirrored = _measure_mirrored_weights(nodes, trials, directions, run_jobs)
    drives, partners = nodes.drive_indices[trials["nodes"].T]
    is_surprising = nodes.maximize_by_drive(flag_surprising_segments(nodes)[nodes.segment_indices].astype(float)) > 0
    min_gains = np.where(is_surprising, 0.0, MIN_FIT_GAIN)

    def compare_fits(mask: Bools) -> _Comparison:
        before, after = (_sum_by_drive(drives[mask], weights[mask], len(fits)) for weights in (recorded, mirrored))
        fits_before, fits_after = (sums[:, 0] / np.maximum(sums[:, 1], 1e-9) for sums in (before, after))
        is_plausible = (fits_after >= MIN_MIRRORED_FIT) & (after[:, 1] >= MIN_OVERLAP_WEIGHT)
        margins = (fits_after - fits_before - min_gains) * np.sqrt(after[:, 1]) / FIT_NOISE
        gains = (is_plausible & (margins > 1)) * _compute_evidence(after - before).clip(0)
        return _Comparison(fits_before, fits_after, gains, is_tied=is_plausible & (margins > -1))

    # Mirroring either of two drives in one lane makes them agree, so a partner that gains as much proves nothing.
    overall = compare_fits(np.ones(len(trials), bool))
    independent = compare_fits(overall.gains[partners] < COMPETING_GAIN_RATIO * overall.gains[drives])
    faults = {
        index: f"{independent.recorded_fits[index]:.0%} of its lines match other drives', and "
        f"{independent.mirrored_fits[index]:.0%} would if they were mirrored. Likely cause: {FLIPPED_Y_CAUSE}"
        for index in np.flatnonzero(independent.gains).tolist()
    }
    is_ambiguous = is_surprising & compare_fits(independent.gains[partners] == 0).is_tied
    return MirroredDrives(faults, np.flatnonzero(is_ambiguous).tolist())


class _Comparison(NamedTuple):
    """For each drive, on some of its trials."""

    recorded_fits: Floats
    mirrored_fits: Floats
    gains: Floats
    """The evidence that mirroring adds, or 0 unless the fit is clearly better."""
    is_tied: Bools
    """Whether mirroring is at least as good, within the noise."""


def _flag_suspects(nodes: Nodes, directions: Complexes, fits: Floats) -> Bools:
    """Return the free drives that move along one axis or not at all, and do not fit too well to gain by mirroring."""
    axes = directions**2
    resultants = np.hypot(nodes.average_by_drive(axes.real), nodes.average_by_drive(axes.imag))
    is_straight = resultants >= MIN_STRAIGHTNESS * nodes.average_by_drive(np.abs(axes))
    return is_straight & ~(fits > MAX_SUSPECT_FIT) & (nodes.average_by_drive(nodes.is_free) > 0)


def _select_trials(nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats, is_suspect: Bools) -> Records:
    """Return the closest pairs of each suspect drive with other drives, with the suspect's node first."""
    pairs = np.vstack((node_pairs, node_pairs[:, ::-1]))
    drives, partners = nodes.drive_indices[pairs.T]
    rows = np.flatnonzero(is_suspect[drives] & (drives != partners))
    distances_m = np.hypot(*np.subtract(*nodes.positions_m[pairs[rows].T]).T).round(3)
    rows = rows[rank_within_groups(drives[rows], distances_m) < MAX_PAIRS_PER_DRIVE]
    return build_trials(nodes, pairs[rows], np.tile(height_tolerances_m, 2)[rows])


def _measure_mirrored_weights(nodes: Nodes, trials: Records, directions: Complexes, run_jobs: JobRunner) -> Floats:
    """Return the (N, 2) inlier and overlap weights of ``trials`` with the first submap mirrored and not shifted."""
    first, second = trials["nodes"].T
    trials = trials.copy()
    trials["shifts_m"][:, 0] = 0.0
    trials["mirror_axis"] = directions[first]
    stationary = np.flatnonzero(directions[first] == 0)
    trials["mirror_axis"][stationary] = _estimate_street_axes(nodes, first[stationary], run_jobs)

    def measure_weights(trials: Records, partners: Ints) -> Floats:
        weights = _stack_weights(run_trials(nodes, trials, run_jobs))
        # A partner's shift may itself result from the match with the mirrored street.
        moved = np.flatnonzero(flag_surprising_segments(nodes)[nodes.segment_indices[partners]])
        unshifted = trials[moved]
        unshifted["shifts_m"] = 0.0
        alternatives = _stack_weights(run_trials(nodes, unshifted, run_jobs))
        is_better = _compute_evidence(alternatives - weights[moved]) > 0
        weights[moved[is_better]] = alternatives[is_better]
        return weights

    weights = measure_weights(trials, second)
    # A stationary vehicle may face along the street that crosses the one with more lines.
    trials["mirror_axis"] *= 1j
    rotated = measure_weights(trials[stationary], second[stationary])
    drives = nodes.drive_indices[first[stationary]]
    is_better = np.bincount(drives, _compute_evidence(rotated - weights[stationary]))[drives] > 0
    weights[stationary[is_better]] = rotated[is_better]
    return weights


def _estimate_street_axes(nodes: Nodes, node_indices: Ints, run_jobs: JobRunner) -> Complexes:
    """Return a unit vector along or across the lines of each node's submap. Nodes do not record their heading."""
    axes = np.zeros(len(node_indices), complex)
    if len(node_indices):
        batches = split_into_batches(nodes.positions_m[node_indices], NODES_PER_JOB)
        jobs = (SubmapJob(node_indices[batch], _average_tangents) for batch in batches)
        axes[np.concatenate(batches)] = np.concatenate(list(run_jobs(jobs, len(batches))))
    return axes


def _average_tangents(submaps: Submaps) -> Complexes:
    """Return the mean tangent of each submap, modulo 90 degrees."""
    points = submaps.points
    sums = np.zeros(len(submaps.node_positions_m), complex)
    owners = np.repeat(np.arange(len(sums)), np.diff(submaps.offsets))
    np.add.at(sums, owners, points["weight"] * (points["dx"] + 1j * points["dy"]) ** 4)
    return np.exp(0.25j * np.angle(sums))


def _stack_weights(constraints: Records) -> Floats:
    return np.column_stack((constraints["inlier_weight"], constraints["overlap_weight"])).astype(float)


def _compute_evidence(weights: Floats) -> Floats:
    """Return the inlier weight beyond the background fit, from (N, 2) inlier and overlap weights."""
    return weights @ (1.0, -BACKGROUND_FIT)


def _sum_by_drive(drive_indices: Ints, weights: Floats, drive_count: int) -> Floats:
    return np.column_stack([np.bincount(drive_indices, column, drive_count) for column in weights.T])
