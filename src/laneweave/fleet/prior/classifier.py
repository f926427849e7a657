"""The probability of a road change, as opposed to an error that a detector repeats at one position.

Two merges of one fleet share such errors, but a surveyed map does not, so agreement among the passes is not enough.
A small convolutional network runs along each line and marks sections. A second network weighs each section as a whole,
against the rest of its line. ``python benchmarks/update.py fit`` trains both on simulated drives.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from scipy.special import expit, logit, softmax

from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.candidates import CLASSES, MIN_EDGE_PROBABILITY, Candidate
from laneweave.fleet.prior.evidence import LineEvidence
from laneweave.fleet.prior.features import NODE_STRIDE, FeatureExtractor, NodeFeatures, select_nodes
from laneweave.model import BOUNDARY, CROSSING
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.map import ChangeKind

WEIGHTS_PATH = Path(__file__).with_name("classifier.npz")
DILATIONS = (1, 2, 4, 8, 16, 1)
"""The distance, in nodes, to the two neighbors that each residual block reads."""
MIN_APPLIED_PROBABILITY_BY_CHANGE = {
    ("removed", CROSSING): 0.8,
    ("removed", BOUNDARY): 0.95,
    ("added", BOUNDARY): 0.95,
    ("moved", BOUNDARY): 0.98,
}
"""The changes that are false less or more often than the others."""
MAX_POOLED_COUNT = 40
"""A section, or the rest of its line, of more nodes counts as this many."""
MIN_SUSPECTED_PROBABILITY = 0.7
MIN_APPLIED_PROBABILITY = 0.97
"""Most training sections are real changes, so the odds are inflated. This allows one false change in 5 km of road."""

Weights = Mapping[str, np.ndarray]


@cache
def read_weights() -> dict[str, np.ndarray]:
    """Return the shipped parameters, by their names in the trainer's ``state_dict``."""
    with np.load(WEIGHTS_PATH) as arrays:
        return dict(arrays)


def find_neighbors(element_indices: Ints, dilation: int) -> Ints:
    """Return the (2, N) nodes ``dilation`` before and after each node, or N where its element has none."""
    count = len(element_indices)
    neighbors = np.arange(count) + np.array([[-dilation], [dilation]])
    is_valid = (
        (neighbors >= 0) & (neighbors < count) & (element_indices.take(neighbors, mode="clip") == element_indices)
    )
    return np.where(is_valid, neighbors, count)


def _apply_layer(weights: Weights, name: str, values: np.ndarray, *, has_relu: bool = False) -> np.ndarray:
    outputs = values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
    return np.asarray(np.maximum(outputs, 0) if has_relu else outputs)


def compute_node_logits(weights: Weights, inputs: np.ndarray, element_indices: Ints) -> np.ndarray:
    """Return the (N, len(CLASSES)) logits. Each block is symmetric in its two neighbors."""
    states = _apply_layer(weights, "embedding", _apply_layer(weights, "input", inputs, has_relu=True))
    for index, dilation in enumerate(DILATIONS):
        pairs = np.pad(states, ((0, 1), (0, 0)))[find_neighbors(element_indices, dilation)]
        merged = np.hstack((states, pairs.min(axis=0), pairs.max(axis=0)))
        hidden = _apply_layer(weights, f"blocks.{index}", merged, has_relu=True)
        states += _apply_layer(weights, f"projections.{index}", hidden)
    return _apply_layer(weights, "output", states)


def classify_nodes(weights: Weights, features: NodeFeatures) -> Floats:
    """Return the (N, len(CLASSES)) probabilities, which do not depend on the direction of a line."""
    logits = [
        compute_node_logits(weights, features.build_inputs(is_reversed=is_reversed), features.element_indices)
        for is_reversed in (False, True)
    ]
    return np.asarray(softmax(np.mean(logits, axis=0), axis=1))


def pool_section(kind: ChangeKind, values: np.ndarray, probabilities: Floats, mask: Bools) -> Floats:
    """Return the input of the section network, for the nodes ``mask`` among those of one line.

    A detector that misses a section of a line, and much of the rest too, is more likely to be wrong about both.

    Args:
        values: The line's (N, U) unsigned features.
        probabilities: Its (N, len(CLASSES)) result of ``classify_nodes``.
    """
    kind_probabilities = probabilities[:, CLASSES.index(kind)]
    logits = logit(kind_probabilities[mask].clip(1e-3, 1 - 1e-3)) / 3
    values = np.column_stack((values, kind_probabilities))
    other_count = np.count_nonzero(~mask)
    counts = np.minimum(np.array([len(logits), other_count]), MAX_POOLED_COUNT) + np.array([0, 1])
    return np.concatenate(
        (
            np.array([kind == name for name in CLASSES[1:]]),
            np.array([np.median(logits), logits.mean(), logits.max()]),
            np.log(counts / 10),
            values[mask].mean(axis=0),
            values[mask].std(axis=0),
            values[~mask].sum(axis=0) / (other_count + 1),
        )
    )


def classify_section(weights: Weights, inputs: Floats) -> float:
    """Return the probability of a real change, from the result of ``pool_section``."""
    hidden = _apply_layer(weights, "section.0", inputs, has_relu=True)
    return float(expit(_apply_layer(weights, "section.2", hidden)[0]))


def get_min_probability(kind: ChangeKind, category: str) -> float:
    """Return the probability from which a change is applied."""
    return MIN_APPLIED_PROBABILITY_BY_CHANGE.get((kind, category), MIN_APPLIED_PROBABILITY)


class LineClassification:
    """The classes along the elements of ``samples`` that ``mask`` touches."""

    def __init__(self, extractor: FeatureExtractor, samples: MapSamples, evidence: LineEvidence, mask: Bools) -> None:
        self.probabilities = np.zeros((len(samples.points_m), len(CLASSES)))
        """For each sample, those of its nearest node, or 0 if no pass observed that."""
        self._samples = samples
        pass_counts = evidence.pass_counts
        nodes = select_nodes(samples, samples.find_elements(mask & (pass_counts > 0)))
        self._nodes = nodes = nodes[pass_counts[nodes] > 0]
        if not len(nodes):
            return
        features = extractor.extract_features(samples, nodes, evidence)
        self._values = features.unsigned
        node_probabilities = classify_nodes(read_weights(), features)
        for step in sorted(range(1 - NODE_STRIDE, NODE_STRIDE), key=abs, reverse=True):
            is_valid = samples.get_element_indices(nodes + step) == features.element_indices
            self.probabilities[nodes[is_valid] + step] = node_probabilities[is_valid]

    def estimate_probability(self, candidate: Candidate) -> float:
        """Return the probability that ``candidate`` is a real change."""
        line = slice(*np.searchsorted(self._nodes, self._samples.offsets[candidate.element_index :][:2]))
        nodes = self._nodes[line]
        mask = np.isin(nodes, candidate.rows)
        probabilities = self.probabilities[nodes]
        if not (probabilities[mask, CLASSES.index(candidate.kind)] >= MIN_EDGE_PROBABILITY).any():
            return 0.0
        return classify_section(read_weights(), pool_section(candidate.kind, self._values[line], probabilities, mask))
