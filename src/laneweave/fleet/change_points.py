"""The change point test: the split of a query point's passes in time at which a line is added, removed or moved."""

from typing import NamedTuple

import numpy as np

from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Ints
from laneweave.model.categories import DIVIDER_ID

OCCASION_GAP_NS = 10 * 3600 * 10**9
"""Passes that are closer in time are one occasion: they can share a parked vehicle, the light and a GNSS error."""
MIN_NEW_OCCASIONS = 3
MAX_NEW_PASSES = 48
MIN_OLD_PASSES = 2

# Thresholds on the support ratio, which is a pass's detected weight divided by its visible weight.
ABSENT_RATIO = 0.12
PRESENT_RATIO = 0.4
STABLE_RATIO = 0.58
"""What the old passes need for a removal. It is stricter, as false negatives are more common than false positives."""

MIN_DIVIDER_SHIFT_M = 0.55
MIN_OTHER_SHIFT_M = 0.9
MIN_CHANGE_STATISTIC = 0.7
MAX_FALSE_REMOVAL_PROBABILITY = 0.005
MAX_FALSE_SUSPICION_PROBABILITY = 0.05

ADDED, REMOVED, MOVED = range(3)

CHANGE_POINT = np.dtype(
    [
        *[(name, "i8") for name in ("new_count", "old_count")],  # Of passes. Both are 0 if there is no change.
        *[(name, "i8") for name in ("new_occasions", "old_occasions")],
        ("since_ns", "i8"),
        ("kind", "i8"),
        ("is_confirmed", "?"),
    ]
)


class _DetectionStatistics(NamedTuple):
    """The support ratios of a group of passes at a query point, and the lateral offset of their detections."""

    mean_ratio: float
    min_ratio: float
    max_ratio: float
    miss_count: int
    lateral_mean_m: float
    lateral_std_m: float


def find_change_points(passes: Records, category_ids: Ints) -> Records:
    """Return a ``CHANGE_POINT`` for each query point, from a result of ``measure_passes``."""
    change_points = np.zeros(len(category_ids), CHANGE_POINT)
    offsets = np.searchsorted(passes["query"], np.arange(len(category_ids) + 1))
    _fill_change_points(passes, offsets, category_ids, change_points)
    return change_points


@compile_kernel
def _fill_change_points(passes: Records, offsets: Ints, category_ids: Ints, change_points: Records) -> None:
    for i in range(len(change_points)):
        min_shift_m = MIN_DIVIDER_SHIFT_M if category_ids[i] == DIVIDER_ID else MIN_OTHER_SHIFT_M
        _find_best_split(passes[offsets[i] : offsets[i + 1]], min_shift_m, change_points[i])


@inline_kernel
def _find_best_split(passes: Records, min_shift_m: float, best: Record) -> None:
    """Write to ``best`` the split with the highest change statistic. A confirmed one precedes any that is not."""
    best_statistic = MIN_CHANGE_STATISTIC
    for new_count in range(1, min(MAX_NEW_PASSES, len(passes) - MIN_OLD_PASSES) + 1):
        old_count = len(passes) - new_count
        latest = _compute_statistics(passes[: min(new_count, MIN_NEW_OCCASIONS)])
        new = _compute_statistics(passes[:new_count])
        old = _compute_statistics(passes[new_count:])
        kind, effect_size = _classify_split(latest, new, old, min_shift_m)
        # Scaled as in a two-sample test, because small groups agree by coincidence far more often than large ones.
        change_statistic = effect_size * np.sqrt(new_count * old_count / len(passes))
        if change_statistic <= MIN_CHANGE_STATISTIC:
            continue
        new_occasions = _count_occasions(passes[:new_count], kind != REMOVED, new, old)
        is_confirmed = new_occasions >= MIN_NEW_OCCASIONS
        is_suspected = new_count > 1
        if kind == REMOVED:
            miss_probability = (old.miss_count + 0.5) / (old_count + 1)
            # New passes that detect the line can fall anywhere among the misses, as in a binomial tail.
            arrangement_count = _count_combinations(new_occasions, new_count - new.miss_count)
            is_confirmed &= arrangement_count * miss_probability**new_occasions < MAX_FALSE_REMOVAL_PROBABILITY
            is_suspected = miss_probability**new_count < MAX_FALSE_SUSPICION_PROBABILITY
        is_better = change_statistic > best_statistic if is_confirmed == best.is_confirmed else is_confirmed
        if is_better and (is_confirmed or is_suspected):
            best_statistic = change_statistic
            best.new_count, best.old_count = new_count, old_count
            best.new_occasions = new_occasions
            best.old_occasions = _count_occasions(passes[new_count:], kind != ADDED, old, new)
            best.since_ns = passes[new_count - 1].first_ns
            best.kind = kind
            best.is_confirmed = is_confirmed


@inline_kernel
def _count_combinations(first_count: int, second_count: int) -> float:
    """Return the number of ways to interleave two groups, which is a binomial coefficient."""
    count = 1.0
    for i in range(1, second_count + 1):
        count *= (first_count + i) / i
    return count


@inline_kernel
def _classify_split(
    latest: _DetectionStatistics, new: _DetectionStatistics, old: _DetectionStatistics, min_shift_m: float
) -> tuple[int, float]:
    """Return the kind of change from ``old`` to ``new`` and its effect size, which is 0 unless ``latest`` agrees."""
    if new.mean_ratio < ABSENT_RATIO and latest.max_ratio < 2 * ABSENT_RATIO and old.mean_ratio > STABLE_RATIO:
        return REMOVED, old.mean_ratio - new.mean_ratio
    if old.mean_ratio < ABSENT_RATIO and new.mean_ratio > PRESENT_RATIO and latest.min_ratio > ABSENT_RATIO:
        return ADDED, new.mean_ratio - old.mean_ratio
    shift_m = abs(new.lateral_mean_m - old.lateral_mean_m)
    is_present = min(new.mean_ratio, old.mean_ratio) > 2 * ABSENT_RATIO and latest.min_ratio > ABSENT_RATIO
    is_moved = is_present and shift_m > max(min_shift_m, 2.5 * max(new.lateral_std_m, old.lateral_std_m))
    return MOVED, shift_m if is_moved else 0.0


@inline_kernel
def _count_occasions(passes: Records, is_present: bool, side: _DetectionStatistics, other: _DetectionStatistics) -> int:
    """Count the occasions of those ``passes`` that agree with their ``side`` of a split, and not the ``other``."""
    count = 0
    time_ns = 0
    is_move = min(side.mean_ratio, other.mean_ratio) > 2 * ABSENT_RATIO
    for pass_ in passes:
        agrees = pass_.ratio > ABSENT_RATIO if is_present else pass_.ratio < 2 * ABSENT_RATIO
        if is_move:
            agrees &= abs(pass_.lateral_m - side.lateral_mean_m) < abs(pass_.lateral_m - other.lateral_mean_m)
        if agrees and (count == 0 or time_ns - pass_.first_ns >= OCCASION_GAP_NS):
            count += 1
            time_ns = pass_.first_ns
    return count


@inline_kernel
def _compute_statistics(passes: Records) -> _DetectionStatistics:
    ratio_sum = 1e-9
    min_ratio = 1.0
    max_ratio = 0.0
    miss_count = 0
    first_moment_m = 0.0
    second_moment_m2 = 0.0
    for pass_ in passes:
        ratio = pass_.ratio
        lateral_m = pass_.lateral_m
        ratio_sum += ratio
        min_ratio = min(min_ratio, ratio)
        max_ratio = max(max_ratio, ratio)
        miss_count += ratio < 2 * ABSENT_RATIO
        first_moment_m += ratio * lateral_m
        second_moment_m2 += ratio * lateral_m * lateral_m
    mean_m = first_moment_m / ratio_sum
    std_m = np.sqrt(max(0.0, second_moment_m2 / ratio_sum - mean_m * mean_m))
    return _DetectionStatistics(ratio_sum / len(passes), min_ratio, max_ratio, miss_count, mean_m, std_m)
