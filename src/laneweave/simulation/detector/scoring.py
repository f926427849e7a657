"""Scoring, selection and classification of the chains that a simulated detector reports."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.special import expit, ndtr

from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.categories import BOUNDARY_ID, DIVIDER_ID
from laneweave.simulation.detector.hypothesis_graph import NO_ID, NODE_SPACING_M, HypothesisGraph, select_by_category
from laneweave.simulation.detector.tracing import Chains
from laneweave.simulation.detector.views import Views


@dataclass(frozen=True, eq=False)
class Detections:
    """L scored chains, before their points are sampled."""

    chain_ids: Ints
    view_ids: Ints
    polyline_ids: Ints
    category_ids: Ints
    is_ring: Bools
    error_scales: Floats
    """A factor on each line's geometric errors."""
    scores: Floats

    def select_rows(self, indices: Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))


def score_chains(graph: HypothesisGraph, views: Views, chains: Chains) -> Detections:
    """Score every chain. A score depends in part on the line's error scale, and has independent noise too."""
    detector = views.detector
    view_ids = chains.view_ids
    polyline_ids = chains.polyline_ids
    category_ids = graph.category_ids[polyline_ids]
    query_ranks = views.query_ranks[view_ids]
    starts = chains.offsets[:-1]
    sizes = np.diff(chains.offsets)

    # Each chain is evaluated at eight evenly spaced nodes.
    samples = starts[:, None] + (sizes[:, None] * np.linspace(0.06, 0.94, 8)).astype(np.int64)
    sample_ranges_m = views.compute_ranges_m(chains.ego_m[samples])
    ranges_m = (sample_ranges_m.mean(axis=1) + sample_ranges_m.min(axis=1)) / 2
    saliences = _sample_saliences(graph, views, graph.polyline_ids[chains.nodes[samples]]).mean(axis=1)
    midpoints_m = graph.positions_m[chains.nodes[samples[:, 4]]]
    line_noise = views.sample_drift("luck", view_ids, polyline_ids)
    spatial_noise = views.noise.sample_real("place", 0, midpoints_m / 30)
    log_scales = views.log_error_scales[view_ids] + 0.4 * chains.is_occluded[samples].mean(axis=1) - 0.08 * saliences
    log_scales += detector.unevenness * (0.6 * spatial_noise + 0.7 * line_noise.real)

    logits = detector.confidence + saliences + detector.score_noise * line_noise.imag
    logits -= detector.score_honesty * log_scales
    range_penalties = detector.range_loss * views.normalize_ranges(ranges_m)
    range_penalties *= select_by_category(category_ids, 1.0, 1.0, 1.8)
    logits -= range_penalties + 2.5 * np.exp(-sizes * NODE_SPACING_M / 6)
    logits -= 3.5 * np.exp(-views.compute_margins_m(chains.ego_m[samples]).max(axis=1) / 1.5)
    # Most false lines lose confidence at close range, and their scores vary more than those of true lines.
    false_positive_bias = (0.9 + 0.6 * views.noise.sample_real("mirage", polyline_ids)) * range_penalties
    is_false = graph.true_ids[polyline_ids] == NO_ID
    logits += is_false * (false_positive_bias + 0.7 * detector.score_noise * line_noise.imag)
    logits += select_by_category(category_ids, 0.0, 0.4, 0.0)

    # A duplicate query competes with the best one, so it gains little confidence from an easy line.
    duplicate_logits = 0.3 * logits + 2.5 - detector.duplicate_loss * (0.62 + 0.2 * np.sqrt(query_ranks))
    duplicate_logits += 1.2 * views.sample_drift("spare", view_ids, polyline_ids * 8 + query_ranks).real
    logits = np.where(query_ranks > 0, np.minimum(duplicate_logits, logits - 0.5 * query_ranks), logits)
    return Detections(
        chain_ids=np.arange(len(view_ids)),
        view_ids=view_ids,
        polyline_ids=polyline_ids,
        category_ids=category_ids,
        is_ring=chains.nodes[starts] == chains.nodes[chains.offsets[1:] - 1],
        error_scales=np.exp(np.minimum(log_scales, 1.5)) * (1 + 1.6 * np.minimum(query_ranks, 2) ** 0.7),
        scores=detector.score_ceiling * expit(detector.score_gain * (logits - detector.score_shift)),
    )


def _sample_saliences(graph: HypothesisGraph, views: Views, polyline_ids: Ints) -> Floats:
    """Return each polyline's confidence offset in this drive. Nearby lines of one category are correlated."""
    unique_ids, inverse = np.unique(polyline_ids, return_inverse=True)
    keys = graph.get_noise_keys(unique_ids)
    category_ids = graph.category_ids[unique_ids]
    positions = graph.polyline_starts_m[unique_ids] / 25
    persistent, per_drive = (
        0.8 * noise.sample_real("wear", keys) + 0.6 * noise.sample_real("dirt", category_ids, positions)
        for noise in (graph.noise, views.noise)
    )
    persistence = select_by_category(category_ids, 0.72, 0.95, 0.5)
    degradation = persistence * persistent + np.sqrt(1 - persistence**2) * per_drive
    scales = views.detector.salience_spread * select_by_category(category_ids, 1.0, 1.2, 0.6)
    # The lower tail is log-normal: most lines are clearly visible, and a few are almost invisible.
    saliences = graph.saliences[unique_ids] + scales * (1.3 - np.exp(0.75 * degradation))
    return saliences[inverse].reshape(polyline_ids.shape)


def select_detections(detections: Detections, views: Views) -> Detections:
    """Apply ``min_score`` and the per-frame limit ``queries``. Sort by frame, then by descending score."""
    indices = np.flatnonzero(detections.scores >= views.detector.min_score)
    indices = indices[np.lexsort((-detections.scores[indices], views.frame_ids[detections.view_ids[indices]]))]
    frame_ids = views.frame_ids[detections.view_ids[indices]]
    ranks = np.arange(len(indices)) - np.searchsorted(frame_ids, frame_ids)
    return detections.select_rows(indices[ranks < (views.detector.queries or len(indices))])


def sample_category_ids(detections: Detections, views: Views) -> Ints:
    """Return category ids with some dividers and boundaries swapped, mostly on the same lines and in duplicates."""
    drive_bias = 0.8 * views.noise.sample_real("look", detections.polyline_ids)
    frame_noise = 0.6 * views.sample_drift("name", detections.view_ids, detections.polyline_ids).real
    factors = np.where(views.query_ranks[detections.view_ids] > 0, 10, detections.error_scales)
    is_swapped = ndtr(drive_bias + frame_noise) < views.detector.confusion * factors
    is_swapped &= (detections.category_ids <= BOUNDARY_ID) & ~detections.is_ring
    return np.where(is_swapped, DIVIDER_ID + BOUNDARY_ID - detections.category_ids, detections.category_ids)
