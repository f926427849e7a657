"""What the new passes observed along the lines of a map."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from laneweave.association.candidate_lines import VERTEX
from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.sampling import sample_detections
from laneweave.fleet.crossing_coverage import find_clipped_misses, orient_crossings_along_road
from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.pass_evidence import measure_passes
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Ints, compute_offsets

UNDATED_NS = 0
"""The time of a pass without calendar times."""
CONFIRMED_DISTANCE_M = 0.6
DETECTED_RATIO = 0.3
"""A pass confirms a line if it detects it within that offset, with this support ratio."""
MIN_SECTION_COVERAGE = 0.5
"""The fraction of a section that a pass must have had in range to be evidence on it."""


class SectionPasses(NamedTuple):
    """The P passes that had a section of a line in range, newest first."""

    drives: Ints
    times_ns: Ints

    def select_passes(self, mask: Bools) -> SectionPasses:
        return SectionPasses._make(values[mask] for values in self)


class LineEvidence:
    """The passes at each of N samples of a map's lines."""

    def __init__(self, passes: Records, sample_count: int) -> None:
        """``passes`` has the dtype ``PASS_EVIDENCE``, in order of sample."""
        self.passes = passes
        self._offsets = np.searchsorted(passes["query"], np.arange(sample_count + 1))

    @property
    def pass_counts(self) -> Ints:
        """(N,) the number of passes that could have detected each sample."""
        return np.diff(self._offsets)

    def select_samples(self, rows: Ints) -> tuple[Records, Ints]:
        """Return the passes at the M samples ``rows``, and the (M + 1,) offsets of each sample's passes."""
        counts = self._offsets[rows + 1] - self._offsets[rows]
        offsets = compute_offsets(counts)
        return self.passes[np.arange(offsets[-1]) + np.repeat(self._offsets[rows] - offsets[:-1], counts)], offsets

    def summarize_section(self, rows: Ints) -> SectionPasses:
        """Return the passes along the consecutive samples ``rows``."""
        passes = self.passes[self._offsets[rows[0]] : self._offsets[rows[-1] + 1]]
        drives, first_rows, _, counts = np.unique_all(passes["drive"])
        times_ns = passes["first_ns"][first_rows]
        order = np.argsort(-times_ns, kind="stable")
        order = order[counts[order] >= MIN_SECTION_COVERAGE * len(rows)]
        return SectionPasses(drives[order], times_ns[order])


class PassObserver:
    """Measures the passes of aligned drives along any lines in their frame."""

    def __init__(self, subsets: Sequence[DriveSubset]) -> None:
        self._subsets = [_date_subset(subset) for subset in subsets]
        self.observations = sample_detections(subsets, GridOrigin.from_subset(subsets[0]))

    def get_category_ids(self, samples: MapSamples) -> Ints:
        """Return the detections' id for the category of each sample, or -1 if no detection has it."""
        categories = self.observations.categories
        category_ids = [categories.index(name) if name in categories else -1 for name in samples.categories]
        return np.array(category_ids)[samples.category_ids]

    def build_queries(self, samples: MapSamples, rows: Ints) -> tuple[Records, Ints]:
        """Return the samples ``rows`` as vertices in the frame of the observations, and their category ids there."""
        queries = np.zeros(len(rows), VERTEX)
        queries["x"], queries["y"] = (samples.points_m[rows, :2] - self.observations.origin_m).T
        queries["z"] = samples.points_m[rows, 2]
        queries["dx"] = samples.directions[rows].real
        queries["dy"] = samples.directions[rows].imag
        queries["line"] = samples.get_element_indices(rows)
        return queries, self.get_category_ids(samples)[rows]

    def measure_lines(self, samples: MapSamples, rows: Ints | None = None) -> LineEvidence:
        """Return the passes that had each sample in range, and whose detector reports its category.

        Args:
            rows: The samples to measure, in ascending order. By default, all.
        """
        rows = np.arange(len(samples.points_m)) if rows is None else rows
        rows = rows[self.get_category_ids(samples)[rows] >= 0]
        queries, query_category_ids = self.build_queries(samples, rows)
        visibility_queries = orient_crossings_along_road(queries, query_category_ids)
        passes = measure_passes(self._subsets, self.observations, queries, query_category_ids, visibility_queries)
        passes = passes[~find_clipped_misses(passes, queries, query_category_ids, self.observations.visibility.frames)]
        reports_category = self.observations.visibility.reports_category
        passes = passes[reports_category[passes["drive"], query_category_ids[passes["query"]]]]
        passes["query"] = rows[passes["query"]]
        return LineEvidence(passes, len(samples.points_m))


def _date_subset(subset: DriveSubset) -> DriveSubset:
    """Give an undated drive the time ``UNDATED_NS``, since ``measure_passes`` skips frames without a time."""
    if subset.statistics.period_ns:
        return subset
    drive = replace(subset.drive, timestamps_ns=np.full(len(subset.drive), UNDATED_NS))
    statistics = msgspec.structs.replace(subset.statistics, period_ns=(UNDATED_NS, UNDATED_NS))
    return replace(subset, drive=drive, statistics=statistics)
