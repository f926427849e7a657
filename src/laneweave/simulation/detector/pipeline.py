"""The ``realistic`` preset: ground truth and poses in, scored noisy lines out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from laneweave.model import Lines, MapElement
from laneweave.model.arrays import Floats, Ints
from laneweave.model.element import Attributes
from laneweave.simulation.detector.config import Detector
from laneweave.simulation.detector.geometric_noise import sample_points
from laneweave.simulation.detector.hypothesis_graph import NO_ID, HypothesisGraph
from laneweave.simulation.detector.scoring import sample_category_ids, score_chains, select_detections
from laneweave.simulation.detector.tracing import trace_chains
from laneweave.simulation.detector.views import Views, sample_frame_conditions
from laneweave.simulation.noise import Noise

_FRAMES_PER_BATCH = 48
_LINES_PER_QUERY_RANK = 12


def detect_lines(
    graph: HypothesisGraph, site_from_ego: Floats, times_s: Floats, detector: Detector, rng: np.random.Generator
) -> tuple[Lines, Ints]:
    """Simulate the detector along one drive of (F, 4, 4) poses.

    Returns:
        The ego-frame lines in order of frame, and for each its ground-truth element's id, or -1 for a false line.
    """
    noise = Noise.from_rng(rng)
    noise_times, log_error_scales = sample_frame_conditions(site_from_ego, times_s, detector, noise)
    rank_count = max(2, min(6, round(detector.queries / _LINES_PER_QUERY_RANK)))
    batches = []
    for start in range(0, len(times_s), _FRAMES_PER_BATCH):
        batch_frame_ids = np.arange(start, min(start + _FRAMES_PER_BATCH, len(times_s)))
        frame_ids = np.repeat(batch_frame_ids, rank_count)
        views = Views(
            detector=detector,
            noise=noise,
            frame_ids=frame_ids,
            query_ranks=np.tile(np.arange(rank_count), len(batch_frame_ids)),
            site_from_ego=site_from_ego[frame_ids],
            noise_times=noise_times[frame_ids],
            log_error_scales=log_error_scales[frame_ids],
        )
        chains = trace_chains(graph, views)
        detections = select_detections(score_chains(graph, views, chains), views)
        points_m, sizes = sample_points(graph, views, chains, detections, rng)
        category_ids = sample_category_ids(detections, views)
        true_ids = np.where(views.query_ranks[detections.view_ids] > 1, NO_ID, graph.true_ids[detections.polyline_ids])
        batches.append((points_m, sizes, frame_ids[detections.view_ids], category_ids, detections.scores, true_ids))
    points_m, sizes, frame_ids, category_ids, scores, true_ids = map(np.concatenate, zip(*batches, strict=True))
    dimension = 3 if detector.reports_heights and np.isfinite(graph.heights_m).any() else 2
    categories = [graph.categories[i] for i in category_ids.tolist()]
    reported_scores = scores.round(4) if detector.reports_scores else None
    return Lines.build(points_m[:, :dimension].round(3), sizes, frame_ids, categories, reported_scores), true_ids


def add_attributes(
    lines: Lines, true_ids: Ints, elements: Sequence[MapElement], error_probability: float, rng: np.random.Generator
) -> Lines:
    """Return ``lines`` with the attributes of their ground-truth elements.

    With ``error_probability``, one value of a line is replaced with that of another element detected in the drive.
    """
    true_attributes = {
        i: elements[i].attributes for i in np.unique(true_ids).tolist() if i != NO_ID and elements[i].attributes
    }
    values_by_key: dict[str, list[str | int | float | bool]] = defaultdict(list)
    for attributes in true_attributes.values():
        for key, value in attributes.items():
            if value not in values_by_key[key]:
                values_by_key[key].append(value)
    line_attributes: dict[int, Attributes] = {}
    has_error = (rng.random(len(true_ids)) < error_probability).tolist()
    for line_id, true_id in enumerate(true_ids.tolist()):
        if true_id not in true_attributes:
            continue
        attributes = dict(true_attributes[true_id])
        if has_error[line_id]:
            key = list(attributes)[rng.integers(len(attributes))]
            alternatives = [value for value in values_by_key[key] if value != attributes[key]] or values_by_key[key]
            attributes[key] = alternatives[rng.integers(len(alternatives))]
        line_attributes[line_id] = attributes
    return replace(lines, attributes=line_attributes)
