"""The attributes and the direction of merged lines, by a vote of the detection samples along them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laneweave.geometry.polyline import compute_arc_lengths_m, find_runs
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.attributes import SPAN_ATTRIBUTES, Attributes, AttributeValue
from laneweave.model.spans import build_spans, project_to_arc_lengths_m

CHANGE_PENALTY_M = 2.0
"""A value must win unanimously over this length to start a span at the end of a line, and over twice it inside."""
PRIOR_WEIGHT = 0.4
"""The weight of an abstention at each station, so that a few distant detections do not start a span."""
MAX_SPAN_VALUES = 8
"""On one line. The values with less weight are ignored."""


class LineSupport(NamedTuple):
    """The S detection samples that are assigned to the stations of one line, in the order of their detections."""

    stations_m: Floats
    """(N, 2) positions in the site frame, in order along the line and at most about a metre apart."""
    station_indices: Ints
    detection_ids: Ints
    weights: Floats
    input_directions: Ints
    """1 where the samples of a detection are in the order of its input points, and -1 where they are reversed."""


def annotate_element(
    element: MapElement, support: LineSupport, attributes_by_detection: Mapping[int, Attributes]
) -> MapElement:
    """Return ``element`` with the voted attributes and spans and, if it is directed, in the voted direction."""
    is_first_sample = np.diff(support.detection_ids, prepend=-1) != 0
    sample_detections = is_first_sample.cumsum() - 1
    labels = [attributes_by_detection.get(index, {}) for index in support.detection_ids[is_first_sample].tolist()]
    totals = sum_attribute_weights(labels, np.bincount(sample_detections, support.weights))
    if totals:
        element = replace(element, attributes={name: totals[name].most_common(1)[0][0] for name in sorted(totals)})
    for name in SPAN_ATTRIBUTES:
        if len(totals.get(name, ())) > 1 and element.category != CROSSING:
            values, value_ids = encode_values(labels, name, totals[name])
            element = _vote_along_line(element, support, name, values, value_ids[sample_detections])
    if element.is_directed and _vote_direction(support) < 0:
        element = element.replace_points(element.points[::-1])
    return element


def sum_attribute_weights(labels: Sequence[Attributes], weights: Floats) -> dict[str, Counter]:
    """Return by attribute name the total of ``weights`` for each value in ``labels``."""
    totals: dict[str, Counter] = defaultdict(Counter)
    for label, weight in zip(labels, weights.tolist(), strict=True):
        for name, value in label.items():
            totals[name][value] += weight
    return totals


def encode_values(labels: Sequence[Attributes], name: str, totals: Counter) -> tuple[list[AttributeValue], Ints]:
    """Return the heaviest values in ``totals``, and for each of ``labels`` the index of its ``name`` there, or -1."""
    values = [value for value, _ in totals.most_common(MAX_SPAN_VALUES)]
    return values, np.array([values.index(label[name]) if label.get(name) in values else -1 for label in labels])


def override_attribute(
    element: MapElement, name: str, starts_m: Floats, values: Sequence[AttributeValue | None]
) -> MapElement:
    """Set the attribute ``name`` to ``values[i]`` from the arc length ``starts_m[i]`` on. ``None`` leaves it as is."""
    old_spans = element.resolve_spans()
    old_starts_m = np.array([span.start_m for span in old_spans])
    bounds_m = np.union1d(old_starts_m, starts_m)
    labels = []
    for bound_m in bounds_m:
        old_label = old_spans[np.searchsorted(old_starts_m, bound_m, "right") - 1].attributes
        value = values[np.searchsorted(starts_m, bound_m, "right") - 1]
        labels.append(old_label if value is None else {**old_label, name: value})
    return element.replace_spans(build_spans(bounds_m, labels, element.length_m))


def _vote_direction(support: LineSupport) -> float:
    """Return a positive number if most detections run in the order of the stations."""
    is_same_detection = np.diff(support.detection_ids) == 0
    steps = np.sign(np.diff(support.station_indices)) * is_same_detection
    return float(steps @ (support.weights * support.input_directions)[1:])


def _vote_along_line(
    element: MapElement, support: LineSupport, name: str, values: Sequence[AttributeValue], value_ids: Ints
) -> MapElement:
    """Vote at each station on ``values``, of which ``element`` has the first. ``value_ids`` has -1 for no vote."""
    stations_m = support.stations_m
    has_value = value_ids >= 0
    cells = support.station_indices[has_value] * len(values) + value_ids[has_value]
    votes = np.bincount(cells, support.weights[has_value], len(stations_m) * len(values)).reshape(-1, len(values))
    if (votes[:, 0] >= votes.max(axis=1)).all():
        return element
    spacing_m = compute_arc_lengths_m(stations_m)[-1] / (len(stations_m) - 1)
    first_stations, run_value_ids = _segment_votes(spacing_m * votes / (votes.sum(axis=1)[:, None] + PRIOR_WEIGHT))
    if run_value_ids.tolist() == [0]:
        return element
    changes_m = (stations_m[first_stations[1:] - 1] + stations_m[first_stations[1:]]) / 2
    # A line that retraces itself could project a later change to an earlier position.
    starts_m = np.maximum.accumulate(np.append(0.0, project_to_arc_lengths_m(element.points, changes_m)))
    return override_attribute(element, name, starts_m, [values[value_id] for value_id in run_value_ids])


def _segment_votes(gains_m: Floats) -> tuple[Ints, Ints]:
    """Choose one of K values for each of N stations by the Viterbi algorithm, at ``CHANGE_PENALTY_M`` for a change.

    Args:
        gains_m: (N, K) the gain of each choice.

    Returns:
        The first station and the value of each run.
    """
    # A change can only pay where the locally best value changes.
    starts = np.array([start for start, _ in find_runs(gains_m.argmax(axis=1))])
    totals_m = np.add.reduceat(gains_m, starts)
    for index in range(1, len(starts)):
        totals_m[index] += np.maximum(totals_m[index - 1], totals_m[index - 1].max() - CHANGE_PENALTY_M)
    value_ids = np.full(len(starts), totals_m[-1].argmax())
    for index in reversed(range(len(starts) - 1)):
        is_unchanged = totals_m[index, value_ids[index + 1]] >= totals_m[index].max() - CHANGE_PENALTY_M
        value_ids[index] = value_ids[index + 1] if is_unchanged else totals_m[index].argmax()
    is_first = np.diff(value_ids, prepend=-1) != 0
    return starts[is_first], value_ids[is_first]


def group_rows(group_ids: Ints, group_count: int) -> list[Ints]:
    """Return for each group the ascending indices of its entries in ``group_ids``. Negative ids are left out."""
    order = np.argsort(group_ids, kind="stable")
    return np.split(order, np.searchsorted(group_ids[order], np.arange(group_count)))[1:]
