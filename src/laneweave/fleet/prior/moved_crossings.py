"""Crossings that were repainted a little along the road, so that the new one overlaps the old one."""

from collections.abc import Iterator

import numpy as np
import shapely

from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.candidates import MAX_CROSSING_OVERLAP, Candidate, Correspondence, build_area
from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import GRADE_SEPARATION_M
from laneweave.model.arrays import Bools, Ints
from laneweave.model.categories import CROSSING_ID

MIN_SHIFT_M = 1.2
"""Of both long edges, in one direction. A detector's recurring errors rarely reach this."""
MIN_SIZE_RATIO = 0.75
MIN_SCORE = 0.45


def find_moved_crossings(
    correspondence: Correspondence, is_testable: Bools, is_addable: Bools
) -> Iterator[tuple[Candidate, Candidate]]:
    """Yield the removal and the addition of each pair of crossings that overlap only each other, and are offset."""
    prior, observed = correspondence[:2]
    old_indices, old_areas = _list_crossings(prior)
    new_indices, new_areas = _list_crossings(observed)
    pairs = shapely.STRtree(new_areas).query(old_areas, "intersects")
    overlaps = shapely.area(old_areas[pairs[0]] & new_areas[pairs[1]]) / shapely.area(old_areas[pairs[0]])
    pairs = pairs[:, overlaps >= MAX_CROSSING_OVERLAP]
    old_counts, new_counts = map(np.bincount, pairs)
    for old, new in pairs.T:
        old_rows = prior.get_rows(old_indices[old])
        new_rows = observed.get_rows(new_indices[new])
        is_confident = observed.elements[new_indices[new]].score >= MIN_SCORE
        is_other_level = abs(prior.points_m[old_rows[0], 2] - observed.points_m[new_rows[0], 2]) > GRADE_SEPARATION_M
        is_pair = old_counts[old] == new_counts[new] == 1 and not is_other_level
        is_observed = is_testable[old_rows].all() and is_addable[new_rows].all()
        if (
            is_pair
            and is_confident
            and is_observed
            and _measure_shift_m(prior, old_rows, observed, new_rows) >= MIN_SHIFT_M
        ):
            yield (
                Candidate("removed", old_indices[old], old_rows, np.zeros(len(old_rows))),
                Candidate("added", new_indices[new], new_rows, np.zeros(len(new_rows))),
            )


def _list_crossings(samples: MapSamples) -> tuple[list[int], np.ndarray]:
    indices = samples.find_elements(samples.category_ids == CROSSING_ID)
    return indices, np.array([build_area(samples.elements[index]) for index in indices], object)


def _measure_shift_m(prior: MapSamples, old_rows: Ints, observed: MapSamples, new_rows: Ints) -> float:
    """Return the distance that both long edges moved in one direction, or 0 if the crossings differ in size."""
    # Squaring a tangent doubles its angle, so that opposite edges add up.
    long_axis = np.exp(0.5j * np.angle((prior.directions[old_rows] ** 2).sum()))
    old_m, new_m = (
        (to_complex(points_m - prior.points_m[old_rows[0]]) * long_axis.conjugate())
        for points_m in (prior.points_m[old_rows], observed.points_m[new_rows])
    )
    ratios = np.array([np.ptp(new_m.real) / np.ptp(old_m.real), np.ptp(new_m.imag) / np.ptp(old_m.imag)])
    if np.minimum(ratios, 1 / ratios).min() < MIN_SIZE_RATIO:
        return 0.0
    shifts_m = np.quantile(new_m.imag, (0.15, 0.85)) - np.quantile(old_m.imag, (0.15, 0.85))
    return float(max(shifts_m.min(), -shifts_m.max(), 0.0))
