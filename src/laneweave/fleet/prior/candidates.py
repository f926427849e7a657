"""Candidate changes: the sections where the new passes differ from the prior map."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from scipy.ndimage import binary_closing, uniform_filter1d

from laneweave.fleet.map_diff import MAX_SHIFT_M, MIN_SECTION_LENGTH_M, WHOLE_LINE_FRACTION
from laneweave.fleet.map_samples import SAMPLE_SPACING_M, MapSamples
from laneweave.geometry.clipping import to_multipolygon
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import find_true_runs, is_same_elevation
from laneweave.model import CROSSING, MapElement
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID
from laneweave.model.map import ChangeKind

CLASSES: tuple[ChangeKind | None, ...] = (None, "moved", "removed", "added")
"""The outputs of the change network. ``None`` is no change."""
MIN_EDGE_PROBABILITY = 0.3
"""A section extends as far as its kind of change has this probability."""
MIN_PEAK_SHIFT_M = 0.55
MIN_MATCHED_FRACTION = 0.3
"""A moved section reaches that offset somewhere, and the new merge has this much of it."""
SHIFT_SMOOTHING_M = 10.0
MAX_GAP_M = 4.0
MIN_WHOLE_LINE_M = 2.5
SAME_LINE_DISTANCE_M = 1.0
MAX_CROSSING_OVERLAP = 0.25
"""A crossing has no counterpart if the other map's crossings cover less than this fraction of its area."""


class Candidate(NamedTuple):
    """A section of one element: of the new merge if it is ``added``, and otherwise of the prior map."""

    kind: ChangeKind
    element_index: int
    rows: Ints
    """Its consecutive samples."""
    shifts_m: Floats
    """For each sample, the offset to the left at which the new merge has the line. It is zero unless it ``moved``."""


class Correspondence(NamedTuple):
    """The samples of a prior map and of the new merge, and which of them are the same line."""

    prior: MapSamples
    observed: MapSamples
    shifts_m: Floats
    """For each sample of ``prior``, the offset to the left of its counterpart, or NaN if it has none."""
    matches: Ints
    """The index of that counterpart in ``observed``."""
    is_new: Bools
    """For each sample of ``observed``, whether it has no counterpart."""


def match_lines(prior: MapSamples, observed: MapSamples) -> Correspondence:
    """Pair the samples that are close, or that are each other's nearest parallel line within ``MAX_SHIFT_M``."""
    prior_distances_m, prior_matches = prior.match_samples(observed, MAX_SHIFT_M)
    observed_distances_m, observed_matches = observed.match_samples(prior, MAX_SHIFT_M)
    shifts_m = np.full(len(prior.points_m), np.nan)
    rows = np.flatnonzero(_is_mutual(prior_distances_m, prior_matches, observed_distances_m))
    offsets_m = to_complex(observed.points_m[prior_matches[rows]] - prior.points_m[rows])
    shifts_m[rows] = np.copysign(prior_distances_m[rows], (offsets_m * prior.directions[rows].conj()).imag)
    is_new = ~_is_mutual(observed_distances_m, observed_matches, prior_distances_m)
    return Correspondence(prior, observed, shifts_m, prior_matches, is_new)


def _is_mutual(distances_m: Floats, matches: Ints, other_distances_m: Floats) -> Bools:
    is_mutual = np.isfinite(distances_m)
    limits_m = np.maximum(other_distances_m[matches[is_mutual]] + SAMPLE_SPACING_M / 2, SAME_LINE_DISTANCE_M)
    is_mutual[is_mutual] = distances_m[is_mutual] <= limits_m
    return is_mutual


def find_prior_candidates(correspondence: Correspondence, probabilities: Floats, mask: Bools) -> Iterator[Candidate]:
    """Yield the moves and removals among the prior's samples ``mask``, from their (N, len(CLASSES)) probabilities."""
    prior = correspondence.prior
    for candidate in _find_probable_sections("moved", prior, probabilities, mask):
        shifts_m = correspondence.shifts_m[candidate.rows]
        if np.isfinite(shifts_m).mean() >= MIN_MATCHED_FRACTION:
            shifts_m = _smooth_shifts_m(shifts_m)
            if np.abs(shifts_m).max() >= MIN_PEAK_SHIFT_M:
                yield candidate._replace(shifts_m=shifts_m)
    yield from _find_probable_sections("removed", prior, probabilities, mask)
    yield from find_unmatched_crossings("removed", prior, correspondence.observed, mask)


def find_additions(correspondence: Correspondence, probabilities: Floats, mask: Bools) -> Iterator[Candidate]:
    """Yield the additions among the new merge's samples ``mask``, from their (N, len(CLASSES)) probabilities."""
    observed = correspondence.observed
    yield from _find_probable_sections("added", observed, probabilities, mask & correspondence.is_new)
    yield from find_unmatched_crossings("added", observed, correspondence.prior, mask)


def _find_probable_sections(
    kind: ChangeKind, samples: MapSamples, probabilities: Floats, mask: Bools
) -> Iterator[Candidate]:
    mask = mask & (probabilities[:, CLASSES.index(kind)] >= MIN_EDGE_PROBABILITY)
    for index in samples.find_elements(mask & (samples.category_ids != CROSSING_ID)):
        rows = samples.get_rows(index)
        for section in find_sections(rows, mask[rows]):
            yield Candidate(kind, index, section, np.zeros(len(section)))


def find_sections(rows: Ints, mask: Bools, gap_m: float = MAX_GAP_M) -> list[Ints]:
    """Return the long runs of an element's samples ``rows`` in ``mask``, extended over short gaps and to its ends."""
    gap_count = round(gap_m / SAMPLE_SPACING_M)
    min_count = round(MIN_SECTION_LENGTH_M / SAMPLE_SPACING_M)
    if mask.mean() >= WHOLE_LINE_FRACTION and MIN_WHOLE_LINE_M / SAMPLE_SPACING_M <= len(rows) <= min_count:
        return [rows]
    closed_mask = binary_closing(np.pad(mask, gap_count + 1, constant_values=True), np.ones(gap_count + 1))
    runs = find_true_runs(closed_mask[gap_count + 1 : -gap_count - 1], min_count)
    return [rows[run] for run in runs if mask[run].sum() >= 0.75 * min_count]


def _smooth_shifts_m(shifts_m: Floats) -> Floats:
    """Return the moving average of ``shifts_m``, interpolated where they are NaN."""
    is_known = ~np.isnan(shifts_m)
    window_size = round(SHIFT_SMOOTHING_M / SAMPLE_SPACING_M) + 1
    sums_m, counts = (
        uniform_filter1d(values, window_size, mode="constant") for values in (np.nan_to_num(shifts_m), 1.0 * is_known)
    )
    return np.interp(np.arange(len(shifts_m)), np.flatnonzero(is_known), sums_m[is_known] / counts[is_known])


def find_unmatched_crossings(
    kind: ChangeKind, samples: MapSamples, other: MapSamples, is_eligible: Bools
) -> Iterator[Candidate]:
    """Yield the crossings of ``samples`` that are mostly eligible and that no crossing of ``other`` covers."""
    other_crossings = [element for element in other.elements if element.category == CROSSING]
    other_areas = [build_area(element) for element in other_crossings]
    tree = shapely.STRtree(other_areas)
    for index in samples.find_elements(is_eligible):
        element = samples.elements[index]
        rows = samples.get_rows(index)
        if element.category != CROSSING or is_eligible[rows].mean() < 0.5:
            continue
        area = build_area(element)
        overlapping = [
            other_areas[other_index]
            for other_index in tree.query(area, "intersects")
            if min(element.points.shape[1], other_crossings[other_index].points.shape[1]) == 2
            or is_same_elevation(element.points, other_crossings[other_index].points)
        ]
        if (area & shapely.union_all(overlapping)).area < MAX_CROSSING_OVERLAP * area.area or not overlapping:
            yield Candidate(kind, index, rows, np.zeros(len(rows)))


def build_area(crossing: MapElement) -> shapely.Geometry:
    """Return the valid area inside a crossing's outline, which is empty if that has under three points."""
    return to_multipolygon(shapely.Polygon(crossing.points[:, :2] if len(crossing.points) > 2 else None))
