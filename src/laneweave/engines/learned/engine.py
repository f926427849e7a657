"""The learned engine: three small networks correct and split the candidate lines, join segments and score lines.

The networks cover the known categories. The geometric rules decide every other category.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.pipeline import Evidence, build_evidence
from laneweave.engines import geometric
from laneweave.engines.base import MergeResult
from laneweave.engines.endpoint_pairs import EndpointPairs, find_endpoint_pairs
from laneweave.engines.learned.calibration import (
    IDENTITY_CALIBRATION,
    REAL_DETECTOR_CALIBRATION,
    Calibration,
    apply_sigmoid,
    compute_observabilities,
)
from laneweave.engines.learned.crossing_corners import restore_crossing_corners
from laneweave.engines.learned.features import Features, build_join_features, build_line_features, build_vertex_inputs
from laneweave.engines.learned.weights import (
    JOIN_NETWORK,
    LINE_NETWORK,
    VERTEX_NETWORK,
    MergerWeights,
    load_default_weights,
)
from laneweave.engines.postprocessing import ScoredLines, build_merge_result
from laneweave.engines.segments import VertexPaths, join_segments, split_into_segments
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import CROSSING_ID, DIVIDER_ID
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike

# Columns of the vertex network's output.
KEEP_LOGIT = 0
SPLIT_LOGIT = 1
LATERAL_SHIFT = 2
"""In metres to the left."""
LOG_ERROR = 3
"""The logarithm of the mean absolute lateral error, in metres, that remains after the shift."""
EXTENSIONS = slice(4, 6)
"""The distance in metres for which the true line continues before and after the vertex."""

MAX_EXTENSION_M = 4.0
ZERO_GAIN_STD_M = 0.05
FULL_GAIN_STD_M = 0.12
MIN_KEEP_LOGIT = math.log(0.6 / 0.4)
"""Above 0, because training gives less weight to the vertices of entirely false candidate lines."""
MIN_SPLIT_PROBABILITY = 0.4


class VertexPredictions(NamedTuple):
    """The vertex network's results for N vertices, and the segments that follow from them."""

    segments: VertexPaths
    endpoint_pairs: EndpointPairs
    embeddings: Features
    """(N, width)."""
    keep_probabilities: Floats
    errors_m: Floats
    """(N,) expected absolute lateral errors."""
    endpoint_extensions_m: Floats
    """(N, 2): see ``join_segments``."""
    correction_gain: float
    """See ``_compute_correction_gain``."""

    def build_join_features(self) -> Features:
        """Return the input of the join network."""
        return build_join_features(self.endpoint_pairs, self.segments, self.embeddings)

    def build_line_features(self, paths: VertexPaths) -> Features:
        """Return the input of the line network."""
        return build_line_features(paths, self.embeddings, self.keep_probabilities, self.errors_m)


@dataclass(frozen=True)
class LearnedEngine:
    """A ``MergeEngine`` that runs the networks in ``weights``."""

    weights: MergerWeights
    calibration: Calibration

    @classmethod
    def from_model(cls, model: PathLike | MergerWeights | None) -> Self:
        """Create the engine from a file written by ``train_merger``, from loaded weights, or from the default ones."""
        weights = _load_weights(model)
        return cls(weights, IDENTITY_CALIBRATION if weights.is_tuned_on_recordings else REAL_DETECTOR_CALIBRATION)

    def merge_subsets(
        self, subsets: Sequence[DriveSubset], grid_origin: GridOrigin, evidence: Evidence | None = None
    ) -> MergeResult:
        """Run the vertex, join and line networks in turn."""
        evidence = evidence.copy_vertices() if evidence else build_evidence(subsets, grid_origin)
        vertices = evidence.candidates.vertices
        predictions = apply_vertex_network(evidence, self.weights, self.calibration)
        paths = apply_join_network(vertices, predictions, self.weights)
        lines = _apply_line_network(evidence, predictions, paths, self.weights, self.calibration)
        result = build_merge_result(evidence.observations, vertices, lines)
        elements = [restore_crossing_corners(element, predictions.correction_gain) for element in result.elements]
        return result._replace(elements=elements)


def _load_weights(model: PathLike | MergerWeights | None) -> MergerWeights:
    if model is None:
        return load_default_weights()
    if isinstance(model, MergerWeights):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a path or MergerWeights for the learned engine, got {type(model).__name__}")
    if Path(model).is_dir():
        raise InputError(
            f"model (--model) must be a file for the learned engine, got the directory {model}: "
            'for a model from `laneweave train llm`, add --engine llm (engine="llm")'
        )
    return MergerWeights.from_file(model)


def apply_vertex_network(
    evidence: Evidence, weights: MergerWeights, calibration: Calibration = IDENTITY_CALIBRATION
) -> VertexPredictions:
    """Shift the vertices of ``evidence`` laterally, in place, and split the candidate lines into segments."""
    observations, candidates, context = evidence
    vertices = candidates.vertices
    inputs = build_vertex_inputs(evidence)
    outputs, embeddings = weights.run_network(VERTEX_NETWORK, **inputs._asdict())
    categories = candidates.vertex_categories
    is_known_category = categories <= CROSSING_ID
    correction_gain = _compute_correction_gain(vertices, context.support_ratios)
    gains = is_known_category * correction_gain

    shifts_m = gains * np.take(calibration.shift_gains, categories, mode="clip") * outputs[:, LATERAL_SHIFT]
    vertices["x"] -= shifts_m * vertices["dy"]
    vertices["y"] += shifts_m * vertices["dx"]

    keep_mask = _select_vertices(evidence, outputs[:, KEEP_LOGIT], correction_gain, calibration)
    split_mask = _select_splits(
        apply_sigmoid(outputs[:, SPLIT_LOGIT]), inputs.along[0], gains * (categories < CROSSING_ID)
    )
    segments = split_into_segments(candidates, keep_mask, split_mask)

    extensions_m = np.clip(outputs[:, EXTENSIONS], 0, MAX_EXTENSION_M) * (-1, 1)
    return VertexPredictions(
        segments=segments,
        endpoint_pairs=find_endpoint_pairs(observations, vertices, segments),
        embeddings=embeddings,
        keep_probabilities=apply_sigmoid(outputs[:, KEEP_LOGIT]),
        errors_m=np.exp(outputs[:, LOG_ERROR], dtype=float),
        endpoint_extensions_m=context.endpoint_offsets_m + gains[:, None] * (extensions_m - context.endpoint_offsets_m),
        correction_gain=correction_gain,
    )


def _select_vertices(evidence: Evidence, logits: Features, correction_gain: float, calibration: Calibration) -> Bools:
    """Return the (N,) mask of the vertices that the geometric rules keep and the network does not reject."""
    _, candidates, context = evidence
    vertices = candidates.vertices
    support_ratios = context.support_ratios
    # The network may not drop what all frames agree on, however unlike its training data, nor open a crossing's ring.
    is_unanimous = (support_ratios > 0.9) & ((vertices["effective_sample_size"] > 2) | (correction_gain == 0))
    is_accepted = calibration.keep_blend.compute_logits(logits, support_ratios) > MIN_KEEP_LOGIT
    is_protected = is_unanimous | (candidates.vertex_categories >= CROSSING_ID)
    return geometric.select_supported_vertices(candidates, context) & (is_protected | is_accepted)


def _select_splits(probabilities: Floats, adjacent_indices: Ints, gains: Floats) -> Bools:
    """Return the (N,) mask of local maxima of the split probability whose sum over three vertices is high enough.

    ``adjacent_indices`` is (N, 3): the previous vertex, the vertex itself and the next one.
    """
    # Elementwise operations on three arrays are several times faster than reductions over an axis of length 3.
    before = probabilities.take(adjacent_indices[:, 0])
    after = probabilities.take(adjacent_indices[:, 2])
    is_local_maximum = probabilities >= np.maximum(before, after)
    return is_local_maximum & (gains * (before + probabilities + after) > MIN_SPLIT_PROBABILITY)


def _compute_correction_gain(vertices: Records, support_ratios: Floats) -> float:
    """Return 0 if the detections agree to centimetres, rising to 1 at the noise level of a typical detector.

    The network's corrections suit detector errors. Noise-free lines and single frames must pass through unchanged.
    """
    weights = support_ratios * (vertices["effective_sample_size"] > 1.2)
    mean_std_m = (weights * vertices["lateral_std_m"]).sum() / (weights.sum() + 1e-9)
    return float(np.interp(mean_std_m, (ZERO_GAIN_STD_M, FULL_GAIN_STD_M), (0.0, 1.0)))


def apply_join_network(vertices: Records, predictions: VertexPredictions, weights: MergerWeights) -> VertexPaths:
    """Join endpoints with a probability over 0.5, or that nearly all detections bridge. This modifies ``vertices``."""
    segments = predictions.segments
    pairs = predictions.endpoint_pairs
    (logits,) = weights.run_network(JOIN_NETWORK, features=predictions.build_join_features())
    is_known_category = segments.categories[pairs.endpoint_ids[:, 0] // 2] <= CROSSING_ID
    join_scores = np.where(is_known_category, logits + 20 * (pairs.bridging_ratios > 0.8), geometric.score_joins(pairs))
    return join_segments(segments, pairs.endpoint_ids, join_scores, vertices, predictions.endpoint_extensions_m)


def _apply_line_network(
    evidence: Evidence,
    predictions: VertexPredictions,
    paths: VertexPaths,
    weights: MergerWeights,
    calibration: Calibration,
) -> ScoredLines:
    baseline = geometric.score_lines(evidence.candidates, evidence.context, paths)
    logits = weights.run_network(LINE_NETWORK, features=predictions.build_line_features(paths))[0]
    match_probabilities, truth_coverages = apply_sigmoid(logits).T
    vertex_observabilities = compute_observabilities(evidence.candidates.vertices["visible_weight"])
    observabilities, errors_m = paths.average_per_path(
        np.column_stack((vertex_observabilities, predictions.errors_m))
    ).T
    scores = apply_sigmoid(calibration.score_blend.compute_logits(logits[:, 0], baseline.scores * observabilities))
    # A long line that lies on the truth is useful even if one wrong join keeps it from matching a single true line.
    is_long_and_accurate = (truth_coverages >= 0.75) & (paths.vertex_counts > 40) & (paths.categories != CROSSING_ID)
    min_scores = np.interp(observabilities, (0.0, 1.0), calibration.min_scores)
    keep_mask = ((match_probabilities + baseline.scores) / 2 >= min_scores) | is_long_and_accurate
    keep_mask &= (paths.categories != DIVIDER_ID) | (scores >= calibration.min_divider_score)
    # The standard deviation of a Laplace distribution is sqrt(2) times its mean absolute deviation.
    uncertainties_m = np.sqrt(2) * errors_m
    is_known_category = paths.categories <= CROSSING_ID
    return ScoredLines(
        paths=paths,
        scores=np.where(is_known_category, scores, baseline.scores),
        keep_mask=np.where(is_known_category, keep_mask, baseline.keep_mask),
        uncertainties_m=np.where(is_known_category, uncertainties_m, baseline.uncertainties_m),
    )
