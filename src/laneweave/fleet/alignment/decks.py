"""Telling an altitude error that several drives share from a second deck, by what the two levels have in common.

Stacked decks can have the same lanes, but not the same crossings and side streets.
"""

import numpy as np

from laneweave.fleet.alignment.heights import MIN_DECK_SEPARATION_M, UNCONFIRMED_STD_M
from laneweave.fleet.alignment.hypotheses import build_trials, run_trials, summarize_trials
from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pairs import JobRunner
from laneweave.model.arrays import Floats, Ints

MIN_FIT = 0.6


def widen_outvoted_height_stds_m(nodes: Nodes, node_pairs: Ints, height_stds_m: Floats, run_jobs: JobRunner) -> Floats:
    """Return (K,) ``height_stds_m`` without the confirmation of drives whose road more drives see at another height.

    A drive that states its accuracy keeps its value.
    """
    drive_pairs = nodes.drive_indices[node_pairs]
    is_confirmed = np.isnan(nodes.attributes["accuracy_m"]) & (height_stds_m < UNCONFIRMED_STD_M)
    offsets_m = np.abs(np.subtract(*nodes.attributes["height_m"][node_pairs.T]))
    is_other_drive = np.not_equal(*drive_pairs.T)
    is_contested = is_other_drive & (offsets_m > MIN_DECK_SEPARATION_M) & is_confirmed[node_pairs].any(axis=1)
    if not is_contested.any():
        return height_stds_m
    trials = build_trials(nodes, node_pairs[is_contested], np.full(is_contested.sum(), np.inf))
    contested_pairs, pair_indices = np.unique(drive_pairs[is_contested], axis=0, return_inverse=True)
    fits, _, is_distinctive = summarize_trials(run_trials(nodes, trials, run_jobs), pair_indices, len(contested_pairs))
    same_road_pairs = contested_pairs[(fits >= MIN_FIT) & is_distinctive]
    same_level_pairs = np.unique(drive_pairs[is_other_drive & (offsets_m <= MIN_DECK_SEPARATION_M)], axis=0)
    opposing_counts, confirming_counts = (
        np.bincount(pairs.ravel(), minlength=nodes.drive_indices[-1] + 1)[nodes.drive_indices]
        for pairs in (same_road_pairs, same_level_pairs)
    )
    return np.where(is_confirmed & (opposing_counts > confirming_counts + 1), UNCONFIRMED_STD_M, height_stds_m)
