"""Aligning the drives of a site: search coarsely, register node pairs, solve the pose graph, and flag misfits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.alignment.coarse_search import search_translations_m
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.decks import widen_outvoted_height_stds_m
from laneweave.fleet.alignment.displacement import find_displaced_drives
from laneweave.fleet.alignment.heights import (
    compute_height_tolerances_m,
    estimate_height_stds_m,
    find_other_decks,
    solve_height_shifts_m,
)
from laneweave.fleet.alignment.mirroring import find_mirrored_drives
from laneweave.fleet.alignment.misfits import assess_fits
from laneweave.fleet.alignment.nodes import YAW_SCALE_M, FitStatus, Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, select_node_pairs, split_into_batches
from laneweave.fleet.alignment.pose_graph import PosePrior, compute_constraint_weights, find_links, solve_pose_graph
from laneweave.fleet.alignment.priors import compute_prior_weights, estimate_pose_stds_m
from laneweave.fleet.alignment.registration import CONSTRAINT_DTYPE, register_submaps
from laneweave.fleet.alignment.standstill import measure_missing_overlap
from laneweave.fleet.alignment.submaps import DriveSubmaps, Submaps, build_submaps, concatenate_submaps
from laneweave.fleet.alignment.uncertainty import flag_unlocated_nodes
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records
from laneweave.model.map import Alignment

MAX_DISPLACED_PRIOR_FIT = 0.9
"""After a road change, a correct drive may fit a prior map slightly better further along a uniform road."""
PAIRS_PER_JOB = 2000
REREGISTRATION_SHIFT_M = 0.7
POSE_STDS_M = (0.15, 0.35)
"""Of an accurate drive and an inaccurate one."""
MIN_LATERAL_CORRECTIONS_M = (0.8, 0.15)
"""For each of ``POSE_STDS_M``, the lateral shift that a drive must reach at some node to be corrected."""
DETECTOR_FITS = (0.85, 0.95)
LONGITUDINAL_ERROR_RATIOS = (2.0, 1.0)
"""A longitudinal shift must be this much larger, by the fleet's fit: an imprecise detector errs most along the road."""


class NodeSolution(NamedTuple):
    """The result of ``align_nodes``."""

    shifts_m: Floats
    """(K, 3)."""
    height_shifts_m: Floats
    fit_statuses: Ints
    is_unlocated: Bools
    fits: Floats
    """Each drive's inlier ratio, or NaN with too little overlap."""
    faults: dict[int, str]
    """By the index of each refused drive, the evidence, likely cause and remedy."""


class _Placement(NamedTuple):
    """The result of ``_solve_positions``."""

    nodes: Nodes
    """With the solved shifts."""
    pairs: Ints
    height_stds_m: Floats
    height_tolerances_m: Floats
    constraints: Records
    agreement: Floats
    prior: PosePrior


def align_drives(full_drives: Sequence[DriveSubset], site: str) -> tuple[list[PoseCorrection], list[Alignment]]:
    """Align drives in memory, and return the correction and the report of each."""
    names = [subset.drive.name for subset in full_drives]
    return align_submaps([build_submaps(subset) for subset in full_drives], names, site)


def align_submaps(
    drives: Sequence[DriveSubmaps], drive_names: Sequence[str], site: str, fixed_count: int = 0
) -> tuple[list[PoseCorrection], list[Alignment]]:
    """Return the correction and the report of each drive, from its submaps. The last ``fixed_count`` do not move."""
    submaps = concatenate_submaps([drive.submaps for drive in drives])
    node_count = len(submaps.node_positions_m)
    drive_indices = np.repeat(np.arange(len(drives)), [len(drive.node_attributes) for drive in drives])
    nodes = Nodes(
        submaps.node_positions_m,
        concatenate_records([drive.node_attributes for drive in drives]),
        drive_indices,
        shifts_m=np.zeros((node_count, 3)),
        is_free=drive_indices < len(drives) - fixed_count,
    )

    def run_jobs(jobs: Iterable[SubmapJob], _: int) -> Iterator[Records]:
        return (job.function(submaps.select_nodes(job.node_indices)) for job in jobs)

    solution = align_nodes(nodes, drive_names, run_jobs, MAX_DISPLACED_PRIOR_FIT if fixed_count else np.inf)
    corrections = split_corrections(nodes, solution)
    return corrections, [
        summarize_correction(correction, name, site, solution.fits[index], solution.faults.get(index))
        for index, (correction, name) in enumerate(zip(corrections, drive_names, strict=True))
    ]


def align_nodes(
    nodes: Nodes, drive_names: Sequence[str], run_jobs: JobRunner, max_displaced_fit: float = np.inf
) -> NodeSolution:
    """Solve for the shifts of the free ``nodes``, which must start at zero.

    Args:
        max_displaced_fit: A drive with a better fit is not refused for fitting still better elsewhere.
    """
    pairs = select_node_pairs(nodes, drive_names)
    placement = _solve_positions(nodes, pairs, run_jobs)
    solution = _assess_placement(placement, run_jobs)
    mirrored = find_mirrored_drives(placement.nodes, pairs, placement.height_tolerances_m, solution.fits, run_jobs)
    displaced = find_displaced_drives(placement.nodes, placement.constraints, run_jobs)
    faults = {index: fault for index, fault in displaced.items() if not solution.fits[index] > max_displaced_fit}
    faults |= mirrored.faults
    excluded = [*faults, *mirrored.ambiguous_drives]
    if not excluded:
        return solution
    # Those drives have pulled on their partners, so the others are solved again without them.
    is_excluded = np.isin(nodes.drive_indices, excluded)
    nodes = replace(nodes, is_free=nodes.is_free & ~is_excluded)
    repeated = _assess_placement(_solve_positions(nodes, pairs[~is_excluded[pairs].any(axis=1)], run_jobs), run_jobs)
    repeated.fit_statuses[is_excluded] = FitStatus.MISFIT
    repeated.fit_statuses[np.isin(nodes.drive_indices, list(faults))] = FitStatus.REFUSED
    repeated.fits[excluded] = solution.fits[excluded]
    repeated.height_shifts_m[is_excluded] = 0.0
    return repeated._replace(faults=faults)


def _solve_positions(nodes: Nodes, pairs: Ints, run_jobs: JobRunner) -> _Placement:
    """Search coarsely, register the (N, 2) ``pairs`` of nodes, and solve the pose graph."""
    links = find_links(nodes)
    prior_weights = compute_prior_weights(nodes)
    height_stds_m = widen_outvoted_height_stds_m(nodes, pairs, estimate_height_stds_m(nodes, pairs), run_jobs)
    tolerances_m = compute_height_tolerances_m(nodes, pairs, height_stds_m)
    translations_m = search_translations_m(nodes, pairs, tolerances_m, links, prior_weights, run_jobs)
    nodes = replace(nodes, shifts_m=nodes.shifts_m + np.pad(translations_m, ((0, 0), (0, 1))))

    constraints = _register_pairs(nodes, pairs, tolerances_m, run_jobs)
    stds_m = estimate_pose_stds_m(nodes, constraints, compute_constraint_weights(constraints))
    prior = PosePrior(stds_m, prior_weights, links)
    shifts_m, agreement = solve_pose_graph(nodes, constraints, prior)

    # Drift within a segment can exceed the range of the first registration.
    has_moved = np.hypot(*(shifts_m - nodes.shifts_m)[:, :2].T) > REREGISTRATION_SHIFT_M
    nodes = replace(nodes, shifts_m=shifts_m)
    if (is_repeated := has_moved[pairs].any(axis=1)).any():
        unaffected = constraints[~(has_moved[constraints["first"]] | has_moved[constraints["second"]])]
        repeated = _register_pairs(nodes, pairs[is_repeated], tolerances_m[is_repeated], run_jobs)
        constraints = concatenate_records([unaffected, repeated])
        shifts_m, agreement = solve_pose_graph(nodes, constraints, prior)
        nodes = replace(nodes, shifts_m=shifts_m)
    return _Placement(nodes, pairs, height_stds_m, tolerances_m, constraints, agreement, prior)


def _assess_placement(placement: _Placement, run_jobs: JobRunner) -> NodeSolution:
    """Solve the heights, flag the misfits, and keep the shifts that are significant."""
    nodes, pairs, height_stds_m, _, constraints, agreement, prior = placement
    weights = agreement * compute_constraint_weights(constraints)
    height_shifts_m = solve_height_shifts_m(nodes, constraints, weights, prior.links, height_stds_m, prior.weights)
    is_same_deck = ~find_other_decks(nodes, constraints, height_shifts_m)
    missing_overlap = measure_missing_overlap(nodes, pairs, constraints, run_jobs)
    comparisons = concatenate_records([constraints[is_same_deck], missing_overlap])
    fits, is_misfit = assess_fits(nodes, comparisons, np.pad(agreement[is_same_deck], (0, len(missing_overlap))))
    shifts_m = _finalize_shifts_m(nodes, constraints[is_same_deck], prior, is_misfit)
    is_usable = is_same_deck & ~(is_misfit[constraints["first"]] | is_misfit[constraints["second"]])
    is_unlocated = flag_unlocated_nodes(nodes, constraints, is_usable * weights, prior)
    fit_statuses = np.where(is_misfit, FitStatus.MISFIT, FitStatus.ALIGNED)
    return NodeSolution(shifts_m.round(3), height_shifts_m.round(3), fit_statuses, is_unlocated, fits, {})


def split_corrections(nodes: Nodes, solution: NodeSolution) -> list[PoseCorrection]:
    """Return the correction of each drive."""
    borders = np.flatnonzero(np.diff(nodes.drive_indices)) + 1
    attributes = nodes.attributes.copy()
    attributes["is_unlocated"] = solution.is_unlocated
    attributes["fit_status"] = solution.fit_statuses
    attributes["height_shift_m"] = solution.height_shifts_m
    columns = (nodes.positions_m, attributes, solution.shifts_m)
    return [build_correction(*parts) for parts in zip(*(np.split(c, borders) for c in columns), strict=True)]


def build_correction(positions_m: Floats, attributes: Records, shifts_m: Floats) -> PoseCorrection:
    """Return the correction of one drive's nodes. If they are shifted at all, it includes their sideslip shifts."""
    sideslip_shifts_m = attributes["sideslip_shift_m"]
    if shifts_m.any():
        shifts_m = shifts_m + np.pad(sideslip_shifts_m, ((0, 0), (0, 1)))
    return PoseCorrection(
        positions_m - sideslip_shifts_m,
        attributes["time_ns"],
        shifts_m,
        attributes["height_shift_m"],
        attributes["fit_status"],
        attributes["is_unlocated"] != 0,
    )


def summarize_correction(
    correction: PoseCorrection, drive_name: str, site: str, fit: float, fault: str | None
) -> Alignment:
    """Return a drive's report. ``fit`` is NaN for a drive with too little overlap."""
    x_m, y_m, scaled_yaw_m = (correction.shifts_m.mean(axis=0).round(3) + 0.0).tolist()  # Adding 0.0 turns -0.0 to 0.0.
    misfit_fraction = float(correction.is_misfit.mean())
    return Alignment(
        drive_name,
        site,
        x_m,
        y_m,
        yaw_rad=round(scaled_yaw_m / YAW_SCALE_M, 5),
        largest_m=round(float(np.hypot(*correction.shifts_m[:, :2].T).max()), 3),
        fit=None if np.isnan(fit) else round(float(fit), 2),
        misfit=misfit_fraction >= 0.5,
        z_m=round(float(correction.height_shifts_m.mean()), 3) + 0.0,
        misfit_fraction=round(misfit_fraction, 3),
        fault=fault,
    )


def _register_pairs(nodes: Nodes, node_pairs: Ints, height_tolerances_m: Floats, run_jobs: JobRunner) -> Records:
    """Return the constraints of those (N, 2) ``node_pairs`` that overlap, starting from the nodes' current shifts."""
    batches = split_into_batches(nodes.positions_m[node_pairs[:, 0]], PAIRS_PER_JOB)

    def generate_jobs() -> Iterator[SubmapJob]:
        for batch in batches:
            indices = np.unique(node_pairs[batch])
            arguments = (indices, node_pairs[batch], height_tolerances_m[batch], nodes.shifts_m[indices])
            yield SubmapJob(indices, partial(_register_batch, *arguments))

    constraints = np.empty(len(node_pairs), CONSTRAINT_DTYPE)
    count = 0
    for result in run_jobs(generate_jobs(), len(batches)) if len(node_pairs) else ():
        constraints[count : count + len(result)] = result
        count += len(result)
    return constraints[:count]


def _register_batch(
    node_indices: Ints, node_pairs: Ints, height_tolerances_m: Floats, shifts_m: Floats, submaps: Submaps
) -> Records:
    """Register pairs of the sorted ``node_indices``, to which ``shifts_m`` and ``submaps`` belong."""
    constraints = register_submaps(submaps, np.searchsorted(node_indices, node_pairs), height_tolerances_m, shifts_m)
    constraints["first"] = node_indices[constraints["first"]]
    constraints["second"] = node_indices[constraints["second"]]
    return constraints


def _find_significant_drives(nodes: Nodes, constraints: Records, prior: PosePrior) -> Bools:
    """Return the drives whose shifts exceed a detector's own error."""
    axes = constraints["sqrt_information"][:, 2, :2]
    axes = axes / (np.linalg.norm(constraints["sqrt_information"][:, 2], axis=1, keepdims=True) + 1e-9)
    lateral_shifts_m = np.zeros(len(nodes.shifts_m))
    for indices in (constraints["first"], constraints["second"]):
        np.maximum.at(lateral_shifts_m, indices, np.abs(np.vecdot(axes, nodes.shifts_m[indices, :2])))
    fleet_fit = constraints["inlier_weight"].sum() / (constraints["overlap_weight"].sum() + 1e-9)
    longitudinal_ratio = np.interp(fleet_fit, DETECTOR_FITS, LONGITUDINAL_ERROR_RATIOS)
    shifts_m = np.maximum(lateral_shifts_m, np.hypot(*nodes.shifts_m[:, :2].T) / longitudinal_ratio)
    return nodes.maximize_by_drive(shifts_m / np.interp(prior.stds_m, POSE_STDS_M, MIN_LATERAL_CORRECTIONS_M)) >= 1


def _finalize_shifts_m(nodes: Nodes, constraints: Records, prior: PosePrior, is_misfit: Bools) -> Floats:
    """Reset the drives that do not fit or whose shifts are within the detector's error, and solve for the others."""
    is_drive_reset = ~_find_significant_drives(nodes, constraints, prior) | (nodes.average_by_drive(is_misfit) == 1)
    is_reset = nodes.is_free & is_drive_reset[nodes.drive_indices]
    nodes = replace(nodes, shifts_m=np.where(is_reset[:, None], 0.0, nodes.shifts_m), is_free=nodes.is_free & ~is_reset)
    if not nodes.is_free.any() or not (is_reset.any() or is_misfit.any()):
        return nodes.shifts_m
    is_usable = ~(is_misfit[constraints["first"]] | is_misfit[constraints["second"]])
    return solve_pose_graph(nodes, constraints[is_usable], prior)[0]
