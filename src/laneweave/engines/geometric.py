"""The geometric engine: fixed rules select vertices, join segments and score lines."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from laneweave.association.candidate_lines import CandidateLines, offset_vertex_index
from laneweave.association.context import VertexContext
from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.pipeline import Evidence, build_evidence
from laneweave.engines.base import MergeResult
from laneweave.engines.endpoint_pairs import EndpointPairs, find_endpoint_pairs
from laneweave.engines.postprocessing import ScoredLines, build_merge_result
from laneweave.engines.segments import VertexPaths, join_segments, split_into_segments
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.model.arrays import Bools, Floats
from laneweave.model.categories import CROSSING_ID
from laneweave.runtime.errors import InputError

# Indexed by category: divider, boundary, crossing and any other.
MIN_SUPPORT_RATIOS = np.array([0.12, 0.1, 0.0, 0.15])
MIN_PEAK_FRACTIONS = np.array([0.42, 0.0, 0.0, 0.3])
"""A line also ends where its support ratio falls below this fraction of the maximum within ``PEAK_RADIUS_VERTICES``."""
SUPPRESSION_RADII_M = np.array([2.0, 2.5, 2.0])
"""Lines of other categories are not suppressed."""
HALF_SCORE_VERTEX_COUNTS = np.array([2.0, 6.0, 2.0, 0.0])
"""The length at which the penalty for short lines halves the score."""
MIN_SCORES = np.array([0.23, 0.25, 0.18, 0.2])

PEAK_RADIUS_VERTICES = 8
SUPPRESSION_WEIGHT = 0.4
MIN_BRIDGING_RATIO = 0.25
SINGLE_DETECTION_ERROR_M = 0.4
"""The assumed standard deviation of a detection, in addition to its measured disagreement with others."""


class GeometricEngine:
    """A ``MergeEngine`` without trained parameters."""

    @classmethod
    def from_model(cls, model: object) -> Self:
        """Create the engine. ``model`` must be None."""
        if model is not None:
            raise InputError("the geometric engine takes no model: omit model (--model), or change engine (--engine)")
        return cls()

    def merge_subsets(
        self, subsets: Sequence[DriveSubset], grid_origin: GridOrigin, evidence: Evidence | None = None
    ) -> MergeResult:
        """Keep the vertices with enough support, and join the endpoints that detections bridge."""
        evidence = evidence.copy_vertices() if evidence else build_evidence(subsets, grid_origin)
        observations, candidates, context = evidence
        vertices = candidates.vertices
        keep_mask = select_supported_vertices(candidates, context)
        segments = split_into_segments(candidates, keep_mask, split_mask=np.zeros(len(vertices), bool))
        pairs = find_endpoint_pairs(observations, vertices, segments)
        paths = join_segments(segments, pairs.endpoint_ids, score_joins(pairs), vertices, context.endpoint_offsets_m)
        return build_merge_result(observations, vertices, score_lines(candidates, context, paths))


def select_supported_vertices(candidates: CandidateLines, context: VertexContext) -> Bools:
    """Return the (N,) mask of vertices whose support ratio reaches both the absolute and the relative threshold."""
    keep_mask = np.empty(len(candidates.vertices), bool)
    _threshold_support(candidates.lines, context.support_ratios, MIN_SUPPORT_RATIOS, MIN_PEAK_FRACTIONS, keep_mask)
    return keep_mask


@compile_kernel
def _threshold_support(
    lines: Records, support_ratios: Floats, min_ratios: Floats, min_peak_fractions: Floats, keep_mask: Bools
) -> None:
    for line in lines:
        category = min(line.category, len(min_ratios) - 1)
        for i in range(line.first, line.end):
            peak = 0.0
            for steps in range(-PEAK_RADIUS_VERTICES, PEAK_RADIUS_VERTICES + 1):
                peak = max(peak, support_ratios[offset_vertex_index(line, i, steps)])
            keep_mask[i] = support_ratios[i] >= max(min_ratios[category], min_peak_fractions[category] * peak)


def score_joins(pairs: EndpointPairs) -> Floats:
    """Return (J,) scores, positive if detections bridge the pair. Close, collinear endpoints need less bridging."""
    longitudinal_m = pairs.offsets_m[..., 0].mean(axis=1)
    lateral_m = np.abs(pairs.offsets_m[..., 1]).mean(axis=1)
    is_collinear = (np.abs(longitudinal_m) < 1.5) & (lateral_m < 0.5) & (pairs.facing_cosines > 0.8)
    return pairs.bridging_ratios - MIN_BRIDGING_RATIO + is_collinear * 0.15


def score_lines(candidates: CandidateLines, context: VertexContext, paths: VertexPaths) -> ScoredLines:
    """Score each path by its mean support ratio, with a penalty for short paths and soft non-maximum suppression."""
    vertices = candidates.vertices
    suppression = np.zeros(len(vertices))
    _compute_suppression(candidates.lines, context, SUPPRESSION_RADII_M, suppression)
    vertex_scores = context.support_ratios - SUPPRESSION_WEIGHT * suppression
    sample_sizes = np.maximum(vertices["effective_sample_size"], 1)
    variances_m2 = (vertices["lateral_std_m"] ** 2 + SINGLE_DETECTION_ERROR_M**2) / sample_sizes
    mean_scores, mean_variances_m2 = paths.average_per_path(np.column_stack((vertex_scores, variances_m2))).T
    categories = np.minimum(paths.categories, CROSSING_ID + 1)
    vertex_counts = paths.vertex_counts
    scores = mean_scores * vertex_counts / (vertex_counts + HALF_SCORE_VERTEX_COUNTS[categories])
    return ScoredLines(paths, scores, scores >= MIN_SCORES[categories], np.sqrt(mean_variances_m2))


@compile_kernel
def _compute_suppression(lines: Records, context: VertexContext, radii_m: Floats, suppression: Floats) -> None:
    """Write for each vertex the support ratio of a stronger neighbour of its category, attenuated by distance."""
    for line in lines:
        category = line.category
        if category > CROSSING_ID:
            continue
        for i in range(line.first, line.end):
            for side in range(2):
                neighbor = context.neighbor_indices[i, category, side]
                if neighbor >= 0 and context.support_ratios[neighbor] > context.support_ratios[i] + 0.01:
                    proximity = min(1.0, 2 - 2 * context.neighbor_distances_m[i, category, side] / radii_m[category])
                    suppression[i] = max(suppression[i], proximity * context.support_ratios[neighbor])
