"""Changes of an attribute alone, such as a dashed line that is repainted solid."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, takewhile
from statistics import median_low
from typing import NamedTuple

import numpy as np

from laneweave.association.drive_subset import NO_CALENDAR_TIME, DriveSubset
from laneweave.association.sampling import Observations
from laneweave.engines.annotation import encode_values, group_rows, override_attribute, sum_attribute_weights
from laneweave.fleet.change_points import (
    MAX_FALSE_REMOVAL_PROBABILITY,
    MIN_NEW_OCCASIONS,
    MIN_OLD_PASSES,
    OCCASION_GAP_NS,
)
from laneweave.fleet.pass_evidence import get_usable_times_ns
from laneweave.geometry.jit import Records
from laneweave.geometry.polyline import find_true_runs, resample_by_spacing
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.attributes import SPAN_ATTRIBUTES, AttributeValue
from laneweave.model.map import Revision

POINT_SPACING_M = 2.0
MAX_SAMPLE_DISTANCE_M = 1.2
MIN_CHANGED_POINTS = 4
"""Consecutive ones. Passes disagree by a few metres about where a mark changes along a line."""
MIN_CHANGED_FRACTION = 0.7
"""Of an element that is shorter than that, and for an attribute that has one value for the whole element."""


class PassVote(NamedTuple):
    """The value that one pass reports, with the time of its first frame there."""

    first_ns: int
    value: AttributeValue


def revise_attributes(
    elements: Sequence[MapElement], subsets: Sequence[DriveSubset], observations: Observations
) -> tuple[list[MapElement], list[Revision]]:
    """Give each section the attribute values on which the passes of three occasions agree, against older ones."""
    revised = list(elements)
    revisions: list[Revision] = []
    if not (observations.attributes and elements) or len(subsets) < MIN_NEW_OCCASIONS + MIN_OLD_PASSES:
        return revised, revisions
    times_ns = np.concatenate([get_usable_times_ns(subset) for subset in subsets])
    lines_m = [resample_by_spacing(element.points[:, :2], POINT_SPACING_M) for element in elements]
    for index, samples in _group_samples_by_element(elements, lines_m, observations, times_ns):
        line_m = lines_m[index]
        for name, votes_by_point in _collect_votes(samples, len(line_m), observations, times_ns):
            is_span_attribute = name in SPAN_ATTRIBUTES and elements[index].category != CROSSING
            for section, first_new in _find_changed_sections(votes_by_point, is_span_attribute):
                # The section extends halfway to the points on either side of it.
                spacing_m = elements[index].length_m / (len(line_m) - 1)
                starts_m = np.array([0.0, max(0.0, section.start - 0.5), section.stop - 0.5]) * spacing_m
                revised[index] = override_attribute(revised[index], name, starts_m, (None, first_new.value, None))
                revisions.append(Revision(elements[index].category, first_new.first_ns, line_m[section], "relabeled"))
    return revised, revisions


def _group_samples_by_element(
    elements: Sequence[MapElement], lines_m: Sequence[Floats], observations: Observations, times_ns: Ints
) -> Iterator[tuple[int, Records]]:
    """Yield element indices with their dated, labeled samples. ``vertex`` indexes the element's ``lines_m``."""
    samples = observations.samples
    is_labeled = np.isin(samples["detection"], list(observations.attributes))
    samples = samples[is_labeled & (times_ns[samples["frame"]] != NO_CALENDAR_TIME)]
    element_indices = np.repeat(np.arange(len(elements)), [len(line_m) for line_m in lines_m])
    category_ids = np.array([observations.categories.index(element.category) for element in elements])
    tree = CategoryKDTree(np.vstack(lines_m) - observations.origin_m, category_ids[element_indices])
    distances_m, samples["vertex"] = tree.query_nearest(
        np.column_stack((samples["x"], samples["y"])), samples["category"], max_distance_m=MAX_SAMPLE_DISTANCE_M
    )
    samples = samples[np.isfinite(distances_m)]
    sample_elements = element_indices[samples["vertex"]]
    samples["vertex"] -= np.searchsorted(element_indices, sample_elements)
    yield from enumerate(samples[rows] for rows in group_rows(sample_elements, len(elements)))


def _collect_votes(
    samples: Records, point_count: int, observations: Observations, times_ns: Ints
) -> Iterator[tuple[str, list[tuple[PassVote, ...]]]]:
    """Yield the name of each attribute on which the passes disagree, and their votes at each point of an element."""
    drive_ids, pass_ids = np.unique(observations.visibility.frames["drive"][samples["frame"]], return_inverse=True)
    if len(drive_ids) < MIN_NEW_OCCASIONS + MIN_OLD_PASSES:
        return
    first_times_ns = [int(times_ns[samples["frame"][rows]].min()) for rows in group_rows(pass_ids, len(drive_ids))]
    detection_ids, sample_detections = np.unique(samples["detection"], return_inverse=True)
    labels = [observations.attributes[detection_id] for detection_id in detection_ids.tolist()]
    for name, totals in sum_attribute_weights(labels, np.bincount(sample_detections, samples["weight"])).items():
        if len(totals) == 1:
            continue
        values, value_ids = encode_values(labels, name, totals)
        # The extra last column collects the samples with the value id -1.
        weights = np.zeros((point_count, len(drive_ids), len(values) + 1))
        np.add.at(weights, (samples["vertex"], pass_ids, value_ids[sample_detections]), samples["weight"])
        choices = np.where(weights[..., :-1].any(axis=2), weights[..., :-1].argmax(axis=2), -1)
        rows = list(map(tuple, choices.tolist()))
        votes_by_row = {
            row: tuple(PassVote(first_ns, values[i]) for first_ns, i in zip(first_times_ns, row, strict=True) if i >= 0)
            for row in set(rows)
        }
        yield name, [votes_by_row[row] for row in rows]


def _find_changed_sections(
    votes_by_point: Sequence[tuple[PassVote, ...]], is_span_attribute: bool
) -> Iterator[tuple[slice, PassVote]]:
    """Yield the points of each changed section of an element, with the first vote for its new value."""
    change_by_votes = {votes: find_first_new_vote(votes) for votes in set(votes_by_point)}
    changes = [change_by_votes[votes] for votes in votes_by_point]
    min_count = math.ceil(MIN_CHANGED_FRACTION * len(changes))
    for value in dict.fromkeys(change.value for change in changes if change):
        is_changed = np.array([change is not None and change.value == value for change in changes])
        if not is_span_attribute:
            if is_changed.sum() >= min_count:
                yield slice(0, len(changes)), median_low(filter(None, compress(changes, is_changed)))
            continue
        is_covered = np.zeros(len(changes), bool)
        for seed in find_true_runs(is_changed, min(MIN_CHANGED_POINTS, min_count)):
            if not is_covered[seed.start]:
                first_new = median_low(filter(None, changes[seed]))
                section = _grow_section(seed, first_new, votes_by_point)
                is_covered[section] = True
                yield section, first_new


def _grow_section(seed: slice, first_new: PassVote, votes_by_point: Sequence[tuple[PassVote, ...]]) -> slice:
    """Extend ``seed`` over the points at which most new passes report the new value, and most old ones do not.

    One wrong label among the new passes would otherwise leave a gap with the old value.
    """
    is_consistent = []
    for votes in votes_by_point:
        new_matches = [vote.value == first_new.value for vote in votes if vote.first_ns >= first_new.first_ns]
        old_matches = [vote.value == first_new.value for vote in votes if vote.first_ns < first_new.first_ns]
        is_consistent.append(
            2 * sum(new_matches) >= max(1, len(new_matches)) and 2 * sum(old_matches) <= len(old_matches)
        )
    mask = np.array(is_consistent)
    mask[seed] = True
    return next(run for run in find_true_runs(mask) if run.start <= seed.start < run.stop)


def find_first_new_vote(votes: Sequence[PassVote]) -> PassVote | None:
    """Return the oldest of the unanimous newest votes, if they overrule older votes that agree on another value."""
    votes = sorted(votes, key=lambda vote: -vote.first_ns)
    new_votes = list(takewhile(lambda vote: vote.value == votes[0].value, votes))
    old_counts = Counter(vote.value for vote in votes[len(new_votes) :])
    old_count = old_counts.total()
    if old_count < MIN_OLD_PASSES:
        return None
    occasions_ns = [votes[0].first_ns]
    for vote in new_votes:
        if occasions_ns[-1] - vote.first_ns >= OCCASION_GAP_NS:
            occasions_ns.append(vote.first_ns)
    error_probability = (old_count - max(old_counts.values()) + 0.5) / (old_count + 1)
    is_significant = error_probability ** len(occasions_ns) < MAX_FALSE_REMOVAL_PROBABILITY
    # One wrong label among the oldest passes is not an old value.
    is_different = max(old_counts.values()) >= max(MIN_OLD_PASSES, old_counts[votes[0].value] + 1)
    return new_votes[-1] if is_significant and is_different and len(occasions_ns) >= MIN_NEW_OCCASIONS else None
