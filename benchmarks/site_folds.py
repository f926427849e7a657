"""Leave-one-site-out selection of the learned engine's calibration, and paired bootstrap intervals over drives."""

from functools import cache, reduce
from operator import add

import numpy as np

from laneweave.association.drive_subset import GridOrigin, build_drive_subsets
from laneweave.association.pipeline import build_evidence
from laneweave.engines.geometric import GeometricEngine
from laneweave.engines.learned.calibration import IDENTITY_CALIBRATION, REAL_DETECTOR_CALIBRATION, LogisticBlend
from laneweave.engines.learned.engine import LearnedEngine
from laneweave.engines.learned.weights import load_default_weights
from laneweave.evaluation.map_metrics import _MatchCounts
from laneweave.model.categories import KNOWN_CATEGORIES

BOOTSTRAP_SAMPLE_COUNT = 1000
CANDIDATE_VALUES = {
    "shift_gains": [(0.5, 0.7, 0.8), (0.25, 0.35, 0.4)],
    "keep_blend": [LogisticBlend(intercept, 0.6, 2.4) for intercept in (-0.2, -0.7, -1.2)],
    "score_blend": [LogisticBlend(-1.0, 0.65, weight) for weight in (1.2, 2.4, 4.8)],
    "min_scores": [(0.15, 0.25), (0.23, 0.32), (0.35, 0.35)],
    "min_divider_score": [0.2, 0.3],
}
"""By field of ``Calibration``, the alternatives to its value in ``IDENTITY_CALIBRATION``."""


def count_matches(elements, truth):
    """Return the match counts of one map for each known category."""
    counts = [_MatchCounts() for _ in KNOWN_CATEGORIES]
    for category, category_counts in zip(KNOWN_CATEGORIES, counts, strict=True):
        category_counts.add_map(*([e for e in side if e.category == category] for side in (elements, truth.elements)))
    return counts


def compute_metrics(counts_by_drive, drive_indices):
    """Pool the drives at ``drive_indices``. Return (3, 3) line F1, two-way F1 and AP by category."""
    columns = []
    for category_id in range(len(KNOWN_CATEGORIES)):
        pooled = _MatchCounts()
        for name in vars(pooled):
            setattr(pooled, name, reduce(add, (getattr(counts_by_drive[i][category_id], name) for i in drive_indices)))
        scores = pooled.compute_scores()
        columns.append((scores.line_f1, scores.two_way_f1, scores.ap))
    return np.transpose(columns)


def select_calibration(count_calibrated_matches, drive_indices):
    """Maximize the mean of the nine metrics on ``drive_indices``, by coordinate ascent from the identity."""
    selected = IDENTITY_CALIBRATION
    for name, values in CANDIDATE_VALUES.items():
        candidates = [selected, *(selected._replace(**{name: value}) for value in values)]
        means = [compute_metrics(count_calibrated_matches(candidate), drive_indices).mean() for candidate in candidates]
        selected = candidates[np.argmax(means)]
    return selected


def print_metrics_row(case, merger, cells):
    """Print a table row from (3, 3) formatted ``cells``."""
    print(f"| {case} | {merger} | {' | '.join(' / '.join(row) for row in cells)} |", flush=True)


def print_gain_intervals(case, counts, baseline_counts, drive_indices):
    """Print the 95 % intervals of the gain over the baseline, with the same resampled drives for both."""
    samples = np.random.default_rng(0).choice(drive_indices, (BOOTSTRAP_SAMPLE_COUNT, len(drive_indices)))
    gains = [compute_metrics(counts, sample) - compute_metrics(baseline_counts, sample) for sample in samples]
    low, high = np.char.mod("%+.1f", np.percentile(gains, (2.5, 97.5), axis=0))
    print_metrics_row(case, "95 % interval of the gain", low + " to " + high)


def print_site_folds(drives, truths):
    """Score each site with the calibration selected on the other sites, beside the shipped one and ``geometric``."""
    subsets = [build_drive_subsets([drive]) for drive in drives]
    inputs = [(subset, GridOrigin.from_subset(subset[0]), build_evidence(subset)) for subset in subsets]

    def count_engine_matches(engine):
        results = (engine.merge_subsets(*arguments) for arguments in inputs)
        return [count_matches(r.elements, truths[drive.name]) for r, drive in zip(results, drives, strict=True)]

    @cache
    def count_calibrated_matches(calibration):
        return count_engine_matches(LearnedEngine(load_default_weights(), calibration))

    sites = np.array([drive.site for drive in drives])
    calibrations = {}
    for site in np.unique(sites).tolist():
        calibrations[site] = select_calibration(count_calibrated_matches, np.flatnonzero(sites != site))
        print(f"Selected without {site}: {calibrations[site]}", flush=True)
    geometric_counts = count_engine_matches(GeometricEngine())
    learned_counts = {
        "site left out": [count_calibrated_matches(calibrations[drive.site])[i] for i, drive in enumerate(drives)],
        "as shipped": count_calibrated_matches(REAL_DETECTOR_CALIBRATION),
    }
    print("\n| Input | Merger | Line F1 | Two-way F1 | AP |\n|---|---|---|---|---|")
    for case in ("All sites", *calibrations):
        drive_indices = np.flatnonzero(sites == case) if case in calibrations else np.arange(len(drives))
        for merger, counts in {"geometric": geometric_counts, **learned_counts}.items():
            print_metrics_row(case, merger, np.char.mod("%.1f", compute_metrics(counts, drive_indices)))
            if merger in learned_counts and case not in calibrations:
                print_gain_intervals(case, counts, geometric_counts, drive_indices)
