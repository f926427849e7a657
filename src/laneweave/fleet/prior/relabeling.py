"""Sections of the prior's dividers whose mark or color the new passes contradict."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.sampling import Observations
from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.fleet.prior.candidates import Candidate, Correspondence, find_sections
from laneweave.model import DIVIDER
from laneweave.model.arrays import Bools, Floats
from laneweave.model.categories import DIVIDER_ID

BASIC_VALUES = {"mark": ("solid", "dashed"), "color": ("white", "yellow")}
"""Any detector of the attribute knows these. It contradicts another value only if it reports that one somewhere."""
MIN_PARTIAL_LENGTH_M = 20.0
"""Of a section that is not a whole line, since detectors blur the point at which a mark changes."""
MAX_SAMPLE_DISTANCE_M = 1.0
MIN_VOTE_FRACTION = 0.8


class Relabeling(NamedTuple):
    """A ``candidate`` whose attribute ``name`` has the new ``value`` in most of the detections along it."""

    candidate: Candidate
    name: str
    value: str


def find_relabelings(
    correspondence: Correspondence, observations: Observations, is_testable: Bools
) -> Iterator[Relabeling]:
    """Yield the sections, among the prior's samples ``is_testable``, that the new merge labels differently."""
    prior, observed, shifts_m, matches, _ = correspondence
    if not (observations.attributes and len(observed.points_m)):
        return
    is_matched = is_testable & ~np.isnan(shifts_m) & (prior.category_ids == prior.categories.index(DIVIDER))
    for name, basic_values in BASIC_VALUES.items():
        vocabulary = [
            *basic_values,
            *{str(values[name]) for values in observations.attributes.values() if name in values},
        ]
        old_values = _sample_attribute(prior, name)
        new_values = _sample_attribute(observed, name)[matches]
        is_changed = is_matched & np.isin(old_values, vocabulary) & (new_values != "") & (new_values != old_values)
        for index in np.unique(prior.get_element_indices(np.flatnonzero(is_changed))).tolist():
            rows = prior.get_rows(index)
            # A detector gives a whole line one value, so the value of most of the line contradicts no part of it.
            for value in sorted(set(new_values[rows[is_changed[rows]]]) - {prior.elements[index].attributes.get(name)}):
                for section in find_sections(rows, is_changed[rows] & (new_values[rows] == value)):
                    if len(section) == len(rows) or len(section) * SAMPLE_SPACING_M >= MIN_PARTIAL_LENGTH_M:
                        candidate = Candidate("relabeled", index, section, np.zeros(len(section)))
                        yield Relabeling(candidate, name, str(value))


def _sample_attribute(samples: MapSamples, name: str) -> np.ndarray:
    """Return the text of the attribute ``name`` at each sample, which is empty where it is absent."""
    values = np.full(len(samples.points_m), "", object)
    for index, element in enumerate(samples.elements):
        rows = samples.get_rows(index)
        arcs_m = np.linspace(0, element.length_m, len(rows))
        for span in element.resolve_spans() if element.category == DIVIDER else ():
            values[rows[arcs_m >= span.start_m]] = str(span.attributes.get(name, ""))
    return values


class AttributeVotes:
    """The attributes of the dividers that the new passes detected."""

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._samples = observations.samples[observations.samples["category"] == DIVIDER_ID]
        self._tree = KDTree(np.column_stack((self._samples["x"], self._samples["y"])) + observations.origin_m)

    def find_agreeing_drives(self, points_m: Floats, name: str, value: str) -> list[int]:
        """Return the indices of the drives that mostly report ``value`` along the (N, 2) points of a section."""
        neighbors = self._tree.query_ball_point(points_m, MAX_SAMPLE_DISTANCE_M)
        samples = self._samples[np.unique(np.concatenate(neighbors)).astype(np.int64)]
        drives = self._observations.visibility.frames["drive"][samples["frame"]]
        weights_by_drive: defaultdict[int, Counter] = defaultdict(Counter)
        for drive, detection, weight in zip(
            drives.tolist(), samples["detection"].tolist(), samples["weight"].tolist(), strict=True
        ):
            if (reported := self._observations.attributes.get(detection, {}).get(name)) is not None:
                weights_by_drive[drive][str(reported)] += weight
        return [
            drive
            for drive, weights in weights_by_drive.items()
            if weights[value] >= MIN_VOTE_FRACTION * weights.total()
        ]
