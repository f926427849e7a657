"""The doubt of each map element: a logistic function of its evidence, which orders elements for review."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from laneweave.model import MapElement, MapLane
from laneweave.model.arrays import Floats
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.review import EDITED_ATTRIBUTE
from laneweave.review.agreement import Agreement
from laneweave.review.samples import LineSamples

# Each term is a weight times the difference from a typical value. A term without evidence is 0.
INTERCEPT = -1.5
SCORE_WEIGHT = 0.7
TYPICAL_SCORE = 0.65
LENGTH_WEIGHT = 0.3
TYPICAL_LENGTH_M = 20.0
FRAME_WEIGHT = 0.3
TYPICAL_FRAME_COUNT = 20
DETECTION_RATE_WEIGHT = 2.0
TYPICAL_DETECTION_RATE = 0.7
CONFIDENCE_WEIGHT = 2.0
TYPICAL_CONFIDENCE = 0.45
RANGE_WEIGHT_PER_M = 0.1
TYPICAL_RANGE_M = 8.0
MAX_RANGE_M = 20.0
COMBINED_WEIGHT = 0.6
"""Scales the sum of the map's terms and the drives', which partly measure the same."""
SCORE_LIMITS = (0.01, 0.99)
SURVEYED_LOG_ODDS = -1.0
"""Replaces the first three terms for an element that no merge scored. Only drives that miss it can get it listed."""
MAX_DOUBT = 0.99
"""Below the severity of invalid geometry."""


class ElementDoubts(NamedTuple):
    """(L,) values for the elements of a map."""

    doubts: Floats
    """From 0 to ``MAX_DOUBT``. It is 0 for an element that a person edited, or that has no evidence at all."""
    detection_rates: Floats
    """The weighted fraction of the frames in range that detected the element, or NaN without such frames."""
    ranges_m: Floats
    """The mean distance from the nearest frame, or NaN where ``detection_rates`` is."""


def is_edited(feature: MapElement | MapLane) -> bool:
    """Return whether a person decided the element or lane."""
    return bool(feature.attributes.get(EDITED_ATTRIBUTE))


def compute_element_doubts(
    elements: Sequence[MapElement], samples: LineSamples, agreement: Agreement | None = None
) -> ElementDoubts:
    """Combine each element's score, length and frame count with the ``agreement`` of drives, if there are any."""
    log_odds = np.array([_compute_map_log_odds(element) for element in elements])
    has_evidence = np.array([element.frames is not None or element.score < 1 for element in elements], bool)
    detection_rates = np.full(len(elements), np.nan)
    ranges_m = np.full(len(elements), np.nan)
    if agreement is not None:
        is_observed = agreement.weights > 0
        weights = np.where(is_observed, agreement.weights, 1.0)
        observed_fractions = samples.average_per_line(is_observed)
        divisors = np.where(observed_fractions > 0, observed_fractions, np.nan)
        detection_rates = samples.average_per_line(agreement.detected_weights / weights) / divisors
        confidences = samples.average_per_line(agreement.confident_weights / weights) / divisors
        ranges_m = samples.average_per_line(np.minimum(agreement.ranges_m, MAX_RANGE_M) * is_observed) / divisors
        drive_log_odds = (
            DETECTION_RATE_WEIGHT * (TYPICAL_DETECTION_RATE - detection_rates)
            + CONFIDENCE_WEIGHT * (TYPICAL_CONFIDENCE - confidences)
            # A long range makes a merged element less certain, but says nothing about a surveyed one.
            + RANGE_WEIGHT_PER_M * (ranges_m - TYPICAL_RANGE_M) * has_evidence
        )
        log_odds += observed_fractions * (COMBINED_WEIGHT * (log_odds + np.nan_to_num(drive_log_odds)) - log_odds)
        has_evidence |= observed_fractions > 0
    is_open = has_evidence & ~np.array([is_edited(element) for element in elements], bool)
    return ElementDoubts(np.minimum(expit(INTERCEPT + log_odds), MAX_DOUBT) * is_open, detection_rates, ranges_m)


def _compute_map_log_odds(element: MapElement) -> float:
    if element.frames is None and element.score >= 1:
        return SURVEYED_LOG_ODDS
    score = np.clip(np.nan_to_num(element.score), *SCORE_LIMITS)
    log_odds = -SCORE_WEIGHT * (logit(score) - logit(TYPICAL_SCORE))
    # A sign or a stop line is short by nature.
    if element.category in KNOWN_CATEGORIES and element.length_m > 0:
        log_odds -= LENGTH_WEIGHT * np.log(min(element.length_m, 50 * TYPICAL_LENGTH_M) / TYPICAL_LENGTH_M)
    if element.frames:
        log_odds -= FRAME_WEIGHT * np.log(element.frames / TYPICAL_FRAME_COUNT)
    return float(log_odds)
