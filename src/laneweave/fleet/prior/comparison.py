"""Comparing a prior map with the merge of new passes, and deciding which differences are road changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.change_detection import PASS_DURATION_NS, Doubt
from laneweave.fleet.change_points import MIN_NEW_OCCASIONS
from laneweave.fleet.map_diff import MAX_SHIFT_M
from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.alignment import select_nearby_elements
from laneweave.fleet.prior.candidates import Candidate, find_additions, find_prior_candidates, match_lines
from laneweave.fleet.prior.classifier import (
    MIN_SUSPECTED_PROBABILITY,
    LineClassification,
    get_min_probability,
)
from laneweave.fleet.prior.evidence import UNDATED_NS, LineEvidence, PassObserver, SectionPasses
from laneweave.fleet.prior.features import FeatureExtractor
from laneweave.fleet.prior.moved_crossings import find_moved_crossings
from laneweave.fleet.prior.occasions import count_occasions, list_earlier_times_ns
from laneweave.fleet.prior.relabeling import AttributeVotes, find_relabelings
from laneweave.model import BOUNDARY, DIVIDER, Map, MapElement
from laneweave.model.arrays import Bools, Floats
from laneweave.model.attributes import Attributes
from laneweave.model.categories import KNOWN_CATEGORIES, Role, build_category_table, classify_category
from laneweave.model.map import History, Revision

MIN_AGREEING_FRACTION = 0.8
EDGE_LINE_DISTANCE_M = 0.8
"""A divider this close to a boundary is an edge line, which the maps of other tools are read without."""


class UpdateDoubt(StrEnum):
    """Why a difference is only suspected, besides the reasons of ``Doubt``."""

    DETECTOR_ERROR = "it could be an error that the detector repeats"
    OLD_PASSES = "the passes are not newer than the prior map"
    TRAFFIC_RULES = "traffic rules may depend on this line"


class Decision(NamedTuple):
    """A change, which is to be applied unless it has a ``doubt``."""

    candidate: Candidate
    since_ns: int
    doubt: str | None
    attributes: Attributes
    """The new values of a relabeling."""


class MapComparison:
    """The lines of a prior map near the aligned ``subsets``, those of their merge, and the passes along both."""

    def __init__(self, prior: Map, merged: Map, subsets: Sequence[DriveSubset]) -> None:
        self._prior = prior
        positions_m = np.concatenate([subset.positions_m for subset in subsets])
        radius_m = max(subset.statistics.window.radius_m for subset in subsets)
        self.prior_lines = select_nearby_elements(list(filter(is_road_line, prior.elements)), positions_m, radius_m)
        observed_lines = list(filter(is_road_line, merged.elements))
        self._observer = PassObserver(subsets)
        # Two tools may name one role differently, as stop_line and StopLine.
        name_by_role = {
            role: name for name in self._observer.observations.categories if (role := classify_category(name))
        }
        renamed_lines = [
            replace(line, category=name_by_role[line.role]) if line.role in name_by_role else line
            for line in self.prior_lines
        ]
        categories = build_category_table(line.category for line in (*renamed_lines, *observed_lines))
        prior_samples = MapSamples.from_elements(renamed_lines, categories)
        observed_samples = MapSamples.from_elements(observed_lines, categories)
        self.correspondence = match_lines(prior_samples, observed_samples)
        self.prior_evidence = self._observer.measure_lines(prior_samples)
        observed_evidence = self._observer.measure_lines(observed_samples)
        revisions = merged.history.revisions if merged.history else ()
        self._current_prior_evidence = _drop_superseded_passes(self.prior_evidence, prior_samples, revisions)
        self._current_observed_evidence = _drop_superseded_passes(observed_evidence, observed_samples, revisions)

    def get_points_m(self, candidate: Candidate) -> Floats:
        """Return the (N, 2) or (N, 3) samples of a candidate."""
        samples = self.get_samples(candidate)
        return samples.points_m[candidate.rows, : samples.elements[candidate.element_index].points.shape[1]]

    def get_samples(self, candidate: Candidate) -> MapSamples:
        """Return the samples that the indices of ``candidate`` refer to."""
        return self.correspondence.observed if candidate.kind == "added" else self.correspondence.prior

    def iterate_candidates(self, is_addable: Bools) -> Iterator[tuple[Candidate, float]]:
        """Yield the differences with their probabilities: first those with enough passes, then those with two.

        Args:
            is_addable: For each sample of the new merge, whether it may be an addition.
        """
        correspondence = self.correspondence
        extractor = FeatureExtractor(correspondence, self._observer)
        is_addable = is_addable & ~self._flag_edge_lines()
        prior_counts = self._current_prior_evidence.pass_counts
        observed_counts = self._current_observed_evidence.pass_counts
        prior_classes = LineClassification(
            extractor, correspondence.prior, self._current_prior_evidence, prior_counts > 1
        )
        observed_classes = LineClassification(
            extractor, correspondence.observed, self._current_observed_evidence, is_addable & correspondence.is_new
        )
        for has_enough in (True, False):
            is_testable, is_observed = (
                (counts > 1) & ((counts >= MIN_NEW_OCCASIONS) == has_enough)
                for counts in (prior_counts, observed_counts)
            )
            for candidate in find_prior_candidates(correspondence, prior_classes.probabilities, is_testable):
                yield candidate, prior_classes.estimate_probability(candidate)
            for candidate in find_additions(correspondence, observed_classes.probabilities, is_observed & is_addable):
                yield candidate, observed_classes.estimate_probability(candidate)

    def decide_changes(self, is_addable: Bools) -> Iterator[Decision]:
        """Yield the confirmed and the suspected changes. See ``iterate_candidates`` for ``is_addable``."""
        for candidate, probability in self.iterate_candidates(is_addable):
            passes = self._select_current_passes(candidate)
            if probability < MIN_SUSPECTED_PROBABILITY or not len(passes.drives):
                continue
            category = self.get_samples(candidate).elements[candidate.element_index].category
            doubt = self._find_time_doubt(candidate, passes)
            if doubt is None and probability < get_min_probability(candidate.kind, category):
                doubt = UpdateDoubt.DETECTOR_ERROR.value
            if doubt is None and candidate.kind != "added" and category not in KNOWN_CATEGORIES:
                doubt = UpdateDoubt.TRAFFIC_RULES.value
            yield Decision(candidate, int(passes.times_ns[-1]), doubt, {})
        yield from self._decide_moved_crossings(is_addable)
        yield from self._decide_relabelings()

    def _decide_moved_crossings(self, is_addable: Bools) -> Iterator[Decision]:
        is_testable = self._current_prior_evidence.pass_counts > 1
        for removal, addition in find_moved_crossings(self.correspondence, is_testable, is_addable):
            passes = self._select_current_passes(removal)
            if len(passes.drives):
                doubt = self._find_time_doubt(removal, passes)
                yield from (
                    Decision(candidate, int(passes.times_ns[-1]), doubt, {}) for candidate in (removal, addition)
                )

    def _decide_relabelings(self) -> Iterator[Decision]:
        observations = self._observer.observations
        relabelings = list(find_relabelings(self.correspondence, observations, self.prior_evidence.pass_counts > 1))
        if not relabelings:
            return
        votes = AttributeVotes(observations)
        for candidate, name, value in relabelings:
            passes = self._select_current_passes(candidate)
            is_agreeing = np.isin(
                passes.drives, votes.find_agreeing_drives(self.get_points_m(candidate)[:, :2], name, value)
            )
            if is_agreeing.sum() > 1 and is_agreeing.mean() >= MIN_AGREEING_FRACTION:
                passes = passes.select_passes(is_agreeing)
                yield Decision(
                    candidate, int(passes.times_ns[-1]), self._find_time_doubt(candidate, passes), {name: value}
                )

    def _select_current_passes(self, candidate: Candidate) -> SectionPasses:
        evidence = self._current_observed_evidence if candidate.kind == "added" else self._current_prior_evidence
        return evidence.summarize_section(candidate.rows)

    def _find_time_doubt(self, candidate: Candidate, passes: SectionPasses) -> str | None:
        history = self._prior.history or History(UNDATED_NS, UNDATED_NS)
        times_ns = passes.times_ns.tolist()
        category = self.get_samples(candidate).elements[candidate.element_index].category
        change = Revision(category, times_ns[-1], self.get_points_m(candidate)[:, :2], candidate.kind)
        earlier_times_ns = list_earlier_times_ns(change, history.suspected_changes)
        if count_occasions(times_ns + earlier_times_ns) < MIN_NEW_OCCASIONS:
            return Doubt.FEW_OCCASIONS.value
        newer_times_ns = [time_ns for time_ns in times_ns if time_ns > history.last_ns or time_ns == UNDATED_NS]
        if not newer_times_ns or count_occasions(newer_times_ns + earlier_times_ns) < MIN_NEW_OCCASIONS:
            return UpdateDoubt.OLD_PASSES.value
        return None

    def _flag_edge_lines(self) -> Bools:
        prior, observed = self.correspondence[:2]
        boundary_tree = KDTree(prior.points_m[prior.category_ids == prior.categories.index(BOUNDARY), :2])
        is_close = boundary_tree.query(observed.points_m[:, :2])[0] < EDGE_LINE_DISTANCE_M
        return np.asarray(is_close & (observed.category_ids == observed.categories.index(DIVIDER)))


def _drop_superseded_passes(evidence: LineEvidence, samples: MapSamples, revisions: Sequence[Revision]) -> LineEvidence:
    """Return ``evidence`` without the passes from before a change among the new drives themselves."""
    if not revisions:
        return evidence
    tree = KDTree(samples.points_m[:, :2])
    min_times_ns = np.full(len(samples.points_m), np.iinfo(np.int64).min)
    for revision in (revision for revision in revisions if revision.category in samples.categories):
        rows = np.concatenate(tree.query_ball_point(revision.positions_m, MAX_SHIFT_M)).astype(np.int64)
        rows = rows[samples.category_ids[rows] == samples.categories.index(revision.category)]
        min_times_ns[rows] = np.maximum(min_times_ns[rows], revision.since_ns - PASS_DURATION_NS)
    passes = evidence.passes
    return LineEvidence(passes[passes["first_ns"] >= min_times_ns[passes["query"]]], len(min_times_ns))


def is_road_line(element: MapElement) -> bool:
    """Return whether ``element`` is a line or an outline on the road, as opposed to a point, a light or a sign."""
    return not element.is_point and element.role not in (Role.TRAFFIC_LIGHT, Role.TRAFFIC_SIGN)
