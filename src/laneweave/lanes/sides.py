"""Fit the sides of lane candidates to the adjacent lines, and to each other where there is no line."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter1d

from laneweave.geometry.polyline import find_runs
from laneweave.lanes.centerlines import DEFAULT_HALF_WIDTH_M, LEFT, NO_LINE, RIGHT, Centerline, split_by_centerline
from laneweave.lanes.line_index import CandidateIndex, LineIndex, is_parallel

MIN_HALF_WIDTH_M = 1.0
MAX_HALF_WIDTH_M = 2.9
MIN_RUN_VERTICES = 4
MAX_SHARED_SPACING_M = 5.0
"""Parallel lanes whose centres are at most this far apart, with no line between them, meet halfway."""


def fit_sides(candidates: Sequence[Centerline], lines: LineIndex) -> list[Centerline]:
    """Return copies whose sides lie on the adjacent lines or lanes. Elsewhere a side blends to the default width."""
    index = CandidateIndex(candidates)
    vertices = index.vertices
    is_measured = np.zeros((len(vertices), 2), dtype=bool)
    for side in (LEFT, RIGHT):
        hits = lines.find_lateral_lines(vertices, side, MIN_HALF_WIDTH_M, MAX_SHARED_SPACING_M)
        follows_line = is_parallel(hits, vertices) & (hits.distances_m <= MAX_HALF_WIDTH_M)
        neighbours = index.find_lateral_lines(vertices, side, 2 * MIN_HALF_WIDTH_M, MAX_SHARED_SPACING_M)
        meets_lane = is_parallel(neighbours, vertices) & (neighbours.distances_m < hits.distances_m)
        vertices["side_lines"][:, side] = np.where(follows_line, hits.line_indices, NO_LINE)
        vertices["half_widths_m"][:, side] = np.where(meets_lane, neighbours.distances_m / 2, hits.distances_m)
        is_measured[:, side] = follows_line | meets_lane
    fitted = split_by_centerline(vertices, candidates)
    for candidate, measured_mask in zip(fitted, split_by_centerline(is_measured, candidates), strict=True):
        for side_lines in candidate["side_lines"].T:
            for start, stop in find_runs(side_lines):
                if stop - start < min(MIN_RUN_VERTICES, len(candidate) - 1):
                    side_lines[start:stop] = NO_LINE
        # Normalized convolution: measured widths outweigh the default for some metres past the end of a line.
        weights = np.where(measured_mask, 1.0, 0.05)
        weighted_m = weights * np.where(measured_mask, candidate["half_widths_m"], DEFAULT_HALF_WIDTH_M)
        numerator_m, denominator = gaussian_filter1d([weighted_m, weights], 2.0, axis=1)
        is_virtual = candidate["side_lines"] == NO_LINE
        candidate["half_widths_m"][is_virtual] = (numerator_m / denominator)[is_virtual]
    return fitted
