"""The input features of the three networks. All are invariant to translation and rotation of the site frame.

Stored weights depend on these columns. A change needs a new ``weights.FORMAT_VERSION``, and the old columns must stay
available for old files.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laneweave.association.candidate_lines import get_max_support, offset_vertex_index, transform_to_vertex_frame
from laneweave.association.context import MAX_NEIGHBOR_DISTANCE_M, VertexContext
from laneweave.association.pipeline import Evidence
from laneweave.association.sampling import UNASSIGNED
from laneweave.engines.endpoint_pairs import EndpointPairs
from laneweave.engines.segments import VertexPaths
from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import CROSSING_ID

Features = NDArray[np.float32]

DILATIONS = (1, 2, 4, 8, 16)
"""Of the convolutions along a candidate line, in vertices."""
NEIGHBOR_SLOTS = 6
"""Left and right, for each known category."""
HISTOGRAM_BINS = 7
HISTOGRAM_BIN_M = 0.5

# The first column of each group of vertex features.
_VERTEX = 0  # The vertex's statistics.
_SHAPE = 18  # The relative positions of four other vertices of its line.
_HISTOGRAM = 26  # The lateral offsets of its samples.
_MEANS = 33  # Weighted means over its samples.
_MAXIMA = 42  # Its most confident sample, and the one at the shortest range.
_NEIGHBORS = 46  # Four columns for each neighbour slot.
VERTEX_FEATURE_COUNT = 70
JOIN_FEATURE_COUNT = 8
LINE_FEATURE_COUNT = 5


class VertexInputs(NamedTuple):
    """The inputs of the vertex network for N vertices. The field names are the stored ONNX input names."""

    features: Features
    """(N, VERTEX_FEATURE_COUNT)."""
    along: Ints
    """(len(DILATIONS), N, 3): the indices of the vertex one dilation back, the vertex itself, and the one ahead."""
    beside: Ints
    """(N, NEIGHBOR_SLOTS): ``2 * index + is_antiparallel`` of each neighbour, or twice the vertex's index if none."""


def build_vertex_inputs(evidence: Evidence) -> VertexInputs:
    """Compute the inputs of the vertex network for every vertex in ``evidence``."""
    observations, (lines, vertices), context = evidence
    inputs = VertexInputs(
        features=np.zeros((len(vertices), VERTEX_FEATURE_COUNT), np.float32),
        along=np.empty((len(DILATIONS), len(vertices), 3), np.int64),
        beside=np.empty((len(vertices), NEIGHBOR_SLOTS), np.int64),
    )
    frames = observations.visibility.frames
    _accumulate_sample_features(observations.samples, observations.detections, frames, vertices, inputs.features)
    _fill_vertex_inputs(lines, vertices, context, inputs)
    return inputs


@compile_kernel
def _accumulate_sample_features(
    samples: Records, detections: Records, frames: Records, vertices: Records, features: Features
) -> None:
    """Fill the column groups ``_HISTOGRAM``, ``_MEANS`` and ``_MAXIMA`` from the samples assigned to each vertex."""
    for sample in samples:
        if sample.vertex == UNASSIGNED:
            continue
        vertex = vertices[sample.vertex]
        row = features[sample.vertex]
        detection = detections[sample.detection]
        frame = frames[sample.frame]
        lateral_m = transform_to_vertex_frame(vertex, sample.x, sample.y)[1]

        bin_position = min(max(lateral_m / HISTOGRAM_BIN_M + HISTOGRAM_BINS // 2, 0.0), HISTOGRAM_BINS - 1.001)
        bin_index = int(bin_position)
        support_ratio = sample.weight / get_max_support(vertex)
        row[_HISTOGRAM + bin_index] += support_ratio * (1 - (bin_position - bin_index))
        row[_HISTOGRAM + bin_index + 1] += support_ratio * (bin_position - bin_index)

        weight = sample.weight / vertex.support
        vehicle_longitudinal_m, vehicle_lateral_m = transform_to_vertex_frame(vertex, frame.x, frame.y)
        cosine = sample.dx * vertex.dx + sample.dy * vertex.dy
        row[_MEANS] += weight * lateral_m
        row[_MEANS + 1] += sample.observation_weight / vertex.detected_weight * lateral_m
        row[_MEANS + 2] += weight * vehicle_longitudinal_m / 20
        row[_MEANS + 3] += weight * vehicle_lateral_m / 10
        row[_MEANS + 4] += weight * abs(frame.cos * vertex.dx + frame.sin * vertex.dy)
        row[_MEANS + 5] += weight * min(max(sample.margin_m, 0.0), 3.0) / 3
        row[_MEANS + 6] += weight * min(detection.length_m, 60.0) / 30
        row[_MEANS + 7] += weight * 4 * (1 - abs(cosine))
        row[_MEANS + 8] += weight

        range_weight = sample.observation_weight / frame.weight
        row[_MAXIMA] = max(row[_MAXIMA], detection.confidence)
        if range_weight > row[_MAXIMA + 1]:
            row[_MAXIMA + 1] = range_weight
            row[_MAXIMA + 2] = detection.confidence
            row[_MAXIMA + 3] = lateral_m


@compile_kernel
def _fill_vertex_inputs(lines: Records, vertices: Records, context: VertexContext, inputs: VertexInputs) -> None:
    """Fill the remaining column groups and both index arrays, and clamp all features to [-4, 4]."""
    for line in lines:
        for i in range(line.first, line.end):
            _fill_vertex_features(line, vertices, i, context, inputs.features[i])
            _fill_neighbor_features(vertices, i, context, inputs.features[i], inputs.beside[i])
            for column in range(VERTEX_FEATURE_COUNT):
                inputs.features[i, column] = min(max(inputs.features[i, column], -4.0), 4.0)
            for level in range(len(DILATIONS)):
                for k in range(3):
                    inputs.along[level, i, k] = offset_vertex_index(line, i, (k - 1) * DILATIONS[level])


@inline_kernel
def _fill_vertex_features(line: Record, vertices: Records, i: int, context: VertexContext, row: Features) -> None:
    vertex = vertices[i]
    before = vertices[offset_vertex_index(line, i, -1)]
    after = vertices[offset_vertex_index(line, i, 1)]
    before_lateral_m = transform_to_vertex_frame(vertex, before.x, before.y)[1]
    after_lateral_m = transform_to_vertex_frame(vertex, after.x, after.y)[1]
    max_support = get_max_support(vertex)
    row[_VERTEX + min(line.category, CROSSING_ID)] = 1
    row[_VERTEX + 3] = context.support_ratios[i]
    row[_VERTEX + 4] = vertex.detected_weight / max_support  # Detection rate.
    row[_VERTEX + 5] = vertex.support / (vertex.detected_weight + 1e-12)  # Mean squared confidence.
    row[_VERTEX + 6] = math.log(1 + min(vertex.effective_frame_count, 60.0)) / 2
    row[_VERTEX + 7] = math.log(max_support / max(vertex.effective_frame_count, 1.0) + 1e-3) / 2 + 1
    row[_VERTEX + 8] = math.log(1 + min(vertex.effective_sample_size, 30.0)) / 2
    row[_VERTEX + 9] = 2 * vertex.lateral_std_m
    row[_VERTEX + 10] = min(vertex.margin_m, 6.0) / 3
    row[_VERTEX + 11] = 3 * (before.dx * after.dy - before.dy * after.dx)  # Curvature from the tangents.
    row[_VERTEX + 12] = 3 * (before_lateral_m + after_lateral_m)  # Curvature from the positions.
    row[_VERTEX + 13] = 0 if line.closed else 2 / (2 + i - line.first)  # Proximity to the head.
    row[_VERTEX + 14] = 0 if line.closed else 2 / (1 + line.end - i)  # Proximity to the tail.
    row[_VERTEX + 15] = line.closed
    row[_VERTEX + 16] = 3 * context.endpoint_ratios[i, 0]
    row[_VERTEX + 17] = 3 * context.endpoint_ratios[i, 1]
    for k, steps in enumerate((-12, -4, 4, 12)):
        other = vertices[offset_vertex_index(line, i, steps)]
        longitudinal_m, lateral_m = transform_to_vertex_frame(vertex, other.x, other.y)
        row[_SHAPE + 2 * k] = 2 * (1 - longitudinal_m / steps)
        row[_SHAPE + 2 * k + 1] = math.asinh(2 * lateral_m)


@inline_kernel
def _fill_neighbor_features(vertices: Records, i: int, context: VertexContext, row: Features, beside: Ints) -> None:
    for slot in range(NEIGHBOR_SLOTS):
        j = context.neighbor_indices[i, slot // 2, slot % 2]
        distance_m = context.neighbor_distances_m[i, slot // 2, slot % 2]
        beside[slot] = 2 * i
        if j >= 0:
            vertex = vertices[i]
            neighbor = vertices[j]
            is_antiparallel = vertex.dx * neighbor.dx + vertex.dy * neighbor.dy < 0
            beside[slot] = 2 * j + is_antiparallel
            column = _NEIGHBORS + 4 * slot
            row[column] = 2 * (1 - distance_m / MAX_NEIGHBOR_DISTANCE_M)
            row[column + 1] = context.support_ratios[j]
            row[column + 2] = context.support_ratios[j] * max(0.0, 2 - distance_m / 1.25)
            row[column + 3] = (vertex.dx * neighbor.dy - vertex.dy * neighbor.dx) * (-2 if is_antiparallel else 2)


def build_join_features(pairs: EndpointPairs, segments: VertexPaths, embeddings: Features) -> Features:
    """Return (J, 2, JOIN_FEATURE_COUNT + width): each pair relative to each of its endpoints, then that embedding."""
    segment_ids, is_tail = np.divmod(pairs.endpoint_ids, 2)
    features = np.empty((len(segment_ids), 2, JOIN_FEATURE_COUNT + embeddings.shape[1]), np.float32)
    features[..., 0:2] = pairs.offsets_m / 5
    features[..., 2] = np.minimum(np.abs(pairs.offsets_m[..., 1]), 3.0)
    features[..., 3] = pairs.facing_cosines[:, None]
    features[..., 4] = 2 * np.sqrt(np.minimum(pairs.bridging_ratios, 1.0))[:, None]
    features[..., 5] = is_tail
    features[..., 6] = np.log(np.minimum(segments.vertex_counts, 100))[segment_ids] / 3
    features[..., 7] = segment_ids == segment_ids[:, ::-1]
    features[..., JOIN_FEATURE_COUNT:] = embeddings[pairs.vertex_indices]
    return features


def build_line_features(
    paths: VertexPaths, embeddings: Features, keep_probabilities: Floats, errors_m: Floats
) -> Features:
    """Return (L, LINE_FEATURE_COUNT + 2 * width): each path's length, closure, vertex means and endpoint embedding."""
    predictions = np.column_stack((keep_probabilities, errors_m, 1 - np.exp(-1 / errors_m))).astype(np.float32)
    means = (paths.average_per_path(predictions), paths.average_per_path(embeddings))
    heads = paths.vertex_indices[paths.offsets[:-1]]
    tails = paths.vertex_indices[paths.offsets[1:] - 1]
    endpoint_means = np.where(paths.is_closed[:, None], 0, (embeddings[heads] + embeddings[tails]) / 2)
    log_lengths = np.log(np.minimum(paths.vertex_counts, 200)) - 3
    return np.column_stack((log_lengths, paths.is_closed, *means, endpoint_means)).astype(np.float32)
