"""Calibration of networks that were trained on simulated errors, for the errors of a real detector.

On real detections the networks are overconfident, and underweight the support ratio. Their outputs are therefore shrunk
and combined with the geometric evidence. ``benchmarks/site_folds.py`` checks the values with each site left out.
"""

from typing import NamedTuple

import numpy as np

from laneweave.engines.learned.features import Features
from laneweave.model.arrays import Floats


class LogisticBlend(NamedTuple):
    """The coefficients of a logistic model of a network's logit and one measure of geometric evidence."""

    intercept: float
    logit_weight: float
    evidence_weight: float

    def compute_logits(self, network_logits: Features, evidence: Floats) -> Floats:
        """Return (N,) combined logits."""
        return self.intercept + self.logit_weight * network_logits + self.evidence_weight * evidence


class Calibration(NamedTuple):
    """How the learned engine interprets its networks' outputs. The defaults leave them unchanged."""

    shift_gains: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """For dividers, boundaries and crossings: the fraction of the predicted lateral shift that is applied."""
    keep_blend: LogisticBlend = LogisticBlend(0.0, 1.0, 0.0)
    """For keeping a vertex. The evidence is its support ratio."""
    score_blend: LogisticBlend = LogisticBlend(0.0, 1.0, 0.0)
    """For a line's score. The evidence is its geometric score times its observability."""
    min_scores: tuple[float, float] = (0.3, 0.3)
    """The threshold on the mean of the network's score and the geometric one, at observability 0 and 1.

    The two scores' errors differ, so their mean selects better than either. Low support is weaker evidence against a
    line that was observed only briefly or from afar.
    """
    min_divider_score: float = 0.0
    """A further threshold on a divider's final score."""


IDENTITY_CALIBRATION = Calibration()
"""For training, and for weights that were fine-tuned on recorded drives, which calibrates them for that detector."""
REAL_DETECTOR_CALIBRATION = Calibration(
    shift_gains=(1.0, 1.0, 0.8),  # Smaller shifts of lines gain up to 0.5 in line F1, but cost lanes 2.5 in route F1.
    keep_blend=LogisticBlend(-0.7, 0.6, 2.4),
    score_blend=LogisticBlend(-1.0, 0.65, 2.4),
    min_scores=(0.23, 0.32),
    min_divider_score=0.2,
)


def compute_observabilities(visible_weights: Floats) -> Floats:
    """Map ``visible_weight`` to [0, 1). One frame at zero range gives 0.5."""
    return visible_weights / (1 + visible_weights)


def apply_sigmoid(logits: Features | Floats) -> Floats:
    """Return the logistic function of ``logits`` as float64, without overflow."""
    return 0.5 + 0.5 * np.tanh(0.5 * logits, dtype=float)
