"""Finding segments whose position error is beyond the coarse search: their lines match other drives' 16 to 60 m away.

Drives that share such an error confirm each other, so the number of drives on each side decides. They are not moved: a
map store has assigned their frames to tiles for corrections of up to 15 m.
"""

from functools import partial

import numpy as np
from scipy.ndimage import uniform_filter
from scipy.spatial import KDTree

from laneweave.fleet.alignment.correlation import (
    CELL_M,
    COVERAGE_RADIUS_CELLS,
    GRID_SIZE,
    RADIUS_CELLS,
    collect_segment_points,
    correlate_points,
)
from laneweave.fleet.alignment.hypotheses import (
    TrialSummary,
    build_trials,
    estimate_travel_directions,
    run_trials,
    summarize_trials,
)
from laneweave.fleet.alignment.misfits import DECISIVE_ACCURACY_RATIO, MIN_OVERLAP_WEIGHT, UNKNOWN_ACCURACY_M
from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner, SubmapJob, rank_within_groups, split_into_batches
from laneweave.fleet.alignment.submaps import Submaps
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

SCALE = 3.0
"""Coordinates are divided by this, so that the correlation of the coarse search covers 60 m in cells of 2 m."""
MAX_DISTANCE_M = SCALE * RADIUS_CELLS * CELL_M
MIN_DISTANCE_M = 15.0
"""From the recorded position. The coarse search has already tested the nearer ones."""
TRANSVERSE_GAIN = 4.0
NEIGHBOR_COUNT = 64
MIN_PARALLEL_COSINE = 0.87
MAX_PARTNERS = 8
MAX_CORRELATED_PARTNERS = 3
MAX_NODE_DISTANCE_M = 25.0
SEGMENTS_PER_JOB = 100
CONFIRMING_DRIVE_COUNT = 4
"""A segment that this many other drives agree with is not tested."""
MIN_AGREEING_FIT = 0.5
MIN_DISPLACED_FIT = 0.7
MISMATCH_RATIO = 0.5
MISMATCH_FLOOR = 0.01
"""A fit is clearly better if its mismatch, 1 - fit plus this floor, is below ``MISMATCH_RATIO`` of the other's."""


def find_displaced_drives(nodes: Nodes, constraints: Records, run_jobs: JobRunner) -> dict[int, str]:
    """Return the evidence, cause and remedy by drive index, for the free drives that are displaced by half or more.

    Args:
        nodes: With their solved shifts.
    """
    distances_m = np.hypot(*_find_displacements_m(nodes, constraints, run_jobs).T)[nodes.segment_indices]
    max_distances_m = nodes.maximize_by_drive(distances_m)
    return {
        index: f"its lines match those of more drives {max_distances_m[index]:.0f} m away than where its poses are. "
        "Likely cause: a position error above the 15 m that alignment corrects: check the receiver and the datum"
        for index in np.flatnonzero(nodes.average_by_drive(distances_m > 0) >= 0.5).tolist()
    }


def _find_displacements_m(nodes: Nodes, constraints: Records, run_jobs: JobRunner) -> Floats:
    """Return for each segment the (S, 2) translation at which more drives agree with it than as solved, or zeros."""
    neighbors = _find_neighbors(nodes, constraints)
    displacements_m = np.zeros((nodes.segment_count, 2))
    segments, translations_m = _search_translations_m(nodes, neighbors, run_jobs)
    if not len(segments):
        return displacements_m
    displacements_m[segments] = translations_m
    neighbors = neighbors[np.isin(nodes.segment_indices[neighbors["first"]], segments)]
    keys, pair_indices = np.unique(
        _build_pair_keys(nodes, neighbors["first"], neighbors["second"]), return_inverse=True
    )
    displaced_shifts_m = np.pad(displacements_m[nodes.segment_indices], ((0, 0), (0, 1)))
    (fits, overlaps, _), (displaced_fits, _, is_distinctive) = (
        _measure_partners(nodes, neighbors, pair_indices, shifts_m, run_jobs)
        for shifts_m in (nodes.shifts_m, displaced_shifts_m)
    )
    is_contradicted = overlaps >= MIN_OVERLAP_WEIGHT
    is_better = _is_clearly_better(displaced_fits, fits) & (displaced_fits >= MIN_DISPLACED_FIT)
    is_for = is_better & (is_contradicted | is_distinctive)
    is_against = ~is_better & (fits >= MIN_AGREEING_FIT)
    # The segment's own drive votes against.
    margins = np.bincount(keys // 2**32, is_for * _weigh_votes(nodes, keys) - is_against, nodes.segment_count) - 1
    return displacements_m * (margins > 0)[:, None]


def _is_clearly_better(fits: Floats, other_fits: Floats) -> Bools:
    return 1 - fits.clip(max=1) + MISMATCH_FLOOR < MISMATCH_RATIO * (1 - other_fits + MISMATCH_FLOOR)


def _weigh_votes(nodes: Nodes, keys: Ints) -> Ints:
    """Return each partner's votes for a displacement: 2 if it is far more accurate, 0 if far less, or else 1."""
    accuracies_m = np.nan_to_num(nodes.attributes["accuracy_m"], nan=UNKNOWN_ACCURACY_M)
    segments, partners = np.divmod(keys, 2**32)
    segment_accuracies_m = nodes.average_by_segment(accuracies_m)[segments]
    partner_accuracies_m = nodes.average_by_drive(accuracies_m)[partners]
    is_more_accurate = DECISIVE_ACCURACY_RATIO * partner_accuracies_m < segment_accuracies_m
    is_less_accurate = DECISIVE_ACCURACY_RATIO * segment_accuracies_m < partner_accuracies_m
    return 1 + is_more_accurate - is_less_accurate


def _build_pair_keys(nodes: Nodes, first: Ints, second: Ints) -> Ints:
    """Return keys that combine the segments of the nodes ``first`` with the drives of the nodes ``second``."""
    return nodes.segment_indices[first] * 2**32 + nodes.drive_indices[second]


def _find_agreeing_partners(nodes: Nodes, constraints: Records) -> Ints:
    """Return the keys of the drives that each segment fits nearly as well as its best partner."""
    first, second = constraints["first"], constraints["second"]
    keys, pair_indices = np.unique(
        _build_pair_keys(nodes, np.r_[first, second], np.r_[second, first]), return_inverse=True
    )
    inliers, overlaps = (
        np.bincount(pair_indices, np.tile(constraints[name], 2)) for name in ("inlier_weight", "overlap_weight")
    )
    fits = inliers / np.maximum(overlaps, MIN_OVERLAP_WEIGHT)
    best_fits = np.zeros(nodes.segment_count)
    np.maximum.at(best_fits, keys // 2**32, fits)
    return keys[(fits >= MIN_AGREEING_FIT) & ~_is_clearly_better(best_fits[keys // 2**32], fits)]


def _find_neighbors(nodes: Nodes, constraints: Records) -> Records:
    """Pair the nodes of the free segments that few drives confirm with those of the nearest parallel passes."""
    agreeing_keys = _find_agreeing_partners(nodes, constraints)
    is_confirmed = np.bincount(agreeing_keys // 2**32, minlength=nodes.segment_count) >= CONFIRMING_DRIVE_COUNT
    suspects = np.flatnonzero(nodes.is_free & ~is_confirmed[nodes.segment_indices])
    distances_m, indices = KDTree(nodes.positions_m).query(
        nodes.positions_m[suspects], NEIGHBOR_COUNT, distance_upper_bound=MAX_DISTANCE_M + MAX_NODE_DISTANCE_M
    )
    rows, columns = np.nonzero(np.isfinite(distances_m))
    first = suspects[rows]
    second = indices[rows, columns]
    keys = _build_pair_keys(nodes, first, second)
    directions = estimate_travel_directions(nodes)
    products = directions[first] * directions[second].conj()
    is_parallel = np.abs(products.real) >= MIN_PARALLEL_COSINE * np.abs(products)
    is_candidate = is_parallel & (distances_m[rows, columns] < MAX_DISTANCE_M)
    is_candidate &= nodes.drive_indices[first] != nodes.drive_indices[second]
    partner_keys, counts = np.unique(keys[is_candidate], return_counts=True)
    ranks = rank_within_groups(partner_keys // 2**32, -counts)
    mask = np.isin(keys, partner_keys[ranks < MAX_PARTNERS])
    return np.rec.fromarrays(
        (first[mask], second[mask], np.isin(keys[mask], agreeing_keys)), names=("first", "second", "is_agreeing")
    )


def _search_translations_m(nodes: Nodes, neighbors: Records, run_jobs: JobRunner) -> tuple[Ints, Floats]:
    """Return the segments that their other partners could outvote, and the (N, 2) best match of each with those."""
    keys, indices = np.unique(_build_pair_keys(nodes, neighbors["first"], neighbors["second"]), return_index=True)
    margins = (
        np.bincount(
            keys // 2**32,
            np.where(neighbors["is_agreeing"][indices], -1, _weigh_votes(nodes, keys)),
            nodes.segment_count,
        )
        - 1
    )
    segments = np.flatnonzero(margins > 0)
    if not len(segments):
        return segments, np.empty((0, 2))
    dissenting = neighbors[~neighbors["is_agreeing"]]
    keys, counts = np.unique(
        np.column_stack([nodes.segment_indices[dissenting[name]] for name in ("first", "second")]) @ (2**32, 1),
        return_counts=True,
    )
    owners, partners = np.divmod(keys[rank_within_groups(keys // 2**32, -counts) < MAX_CORRELATED_PARTNERS], 2**32)
    partners_by_segment = np.split(partners, np.searchsorted(owners, np.arange(1, nodes.segment_count)))
    members = nodes.segment_members

    def build_job(batch_segments: Ints) -> SubmapJob:
        groups = [[members[segment], *(members[i] for i in partners_by_segment[segment])] for segment in batch_segments]
        shifts_m = [[nodes.shifts_m[indices, :2] for indices in group] for group in groups]
        node_indices = np.concatenate([indices for group in groups for indices in group])
        return SubmapJob(node_indices, partial(_correlate_groups, shifts_m))

    batches = split_into_batches(nodes.positions_m[[members[segment][0] for segment in segments]], SEGMENTS_PER_JOB)
    results = run_jobs((build_job(segments[batch]) for batch in batches), len(batches))
    return segments[np.concatenate(batches)], np.concatenate(list(results))


def _correlate_groups(shifts_m: list[list[Floats]], submaps: Submaps) -> Floats:
    """Return the (N, 2) best translation of each group's first segment, from its recorded position, onto the others.

    Args:
        shifts_m: By group and segment, the solved shifts of the nodes, in the order of ``submaps``.
    """
    axis_m = SCALE * CELL_M * np.arange(-RADIUS_CELLS, RADIUS_CELLS + 1)
    cells_m = np.stack(np.meshgrid(axis_m, axis_m, indexing="ij"), axis=-1).reshape(-1, 2)
    overlaps = np.zeros((2, 2 * COVERAGE_RADIUS_CELLS + 1, 2 * COVERAGE_RADIUS_CELLS + 1), np.float32)
    translations_m = []
    start = 0
    for group in shifts_m:
        center_m = submaps.node_positions_m[start : start + len(group[0])].mean(axis=0)
        point_sets = []
        for segment_shifts_m in (np.zeros_like(group[0]), *group[1:]):
            indices = start + np.arange(len(segment_shifts_m))
            start += len(indices)
            origins_m = (submaps.node_positions_m[indices] + segment_shifts_m - center_m).round(4)
            points = collect_segment_points(submaps, indices, origins_m)
            points["x"] /= SCALE
            points["y"] /= SCALE
            point_sets.append(points)
        matches = np.zeros((2, GRID_SIZE, GRID_SIZE), np.float32)
        for target in point_sets[1:]:
            correlate_points(point_sets[0], target, 0.0, 0.0, np.inf, matches, overlaps)
        scores = matches[0] + TRANSVERSE_GAIN * matches[1]
        scores = (scores + 2 * uniform_filter(scores, 3)).ravel()
        translations_m.append(cells_m[(scores * (np.hypot(*cells_m.T) >= MIN_DISTANCE_M)).argmax()])
    return np.array(translations_m)


def _measure_partners(
    nodes: Nodes, neighbors: Records, pair_indices: Ints, shifts_m: Floats, run_jobs: JobRunner
) -> TrialSummary:
    """Register each first node, at its row of ``shifts_m``, with the nearest node of each partner drive."""
    first, second = neighbors["first"], neighbors["second"]
    offsets_m = nodes.positions_m[first] + shifts_m[first, :2] - nodes.positions_m[second] - nodes.shifts_m[second, :2]
    distances_m = np.hypot(*offsets_m.T).round(3)
    is_nearest = rank_within_groups(first * 2**32 + nodes.drive_indices[second], distances_m) == 0
    rows = np.flatnonzero(is_nearest & (distances_m < MAX_NODE_DISTANCE_M))
    trials = build_trials(nodes, np.column_stack((first[rows], second[rows])), np.full(len(rows), np.inf))
    trials["shifts_m"][:, 0] = shifts_m[first[rows]]
    # Crossings are left out, because those of parallel streets line up.
    constraints = run_trials(nodes, trials, run_jobs, include_crossings=False)
    return summarize_trials(constraints, pair_indices[rows], int(pair_indices.max()) + 1)
