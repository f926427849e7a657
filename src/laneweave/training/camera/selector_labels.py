"""Labels for the selector, by exhaustive search for the pair of candidates with the best mAP (section 3.5)."""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from laneweave.camera.decoders.polylines import PolylinePredictions
from laneweave.camera.frame_index import PADDING_INDEX
from laneweave.camera.inference import FramePredictor
from laneweave.camera.networks.fusion import FusionInput, fuse_features
from laneweave.camera.settings import CameraSettings
from laneweave.evaluation.frame_matching import compute_pooled_ap, match_frame
from laneweave.model.arrays import Floats, Ints
from laneweave.training.camera.targets import FrameTruth, TargetBuilder

SUBSET_SIZE = 2
MIN_SCORE = 0.1
LABEL_TEMPERATURE = 0.02
"""Softmax temperature in mAP. One frame's mAP has about this much noise that a selector cannot predict."""
EXAMPLE_COLUMNS = ("ego", "candidates", "poses", "present", "best")
"""Stored keys of the four fields of ``SelectorInputs``, then of the labels."""


def build_selector_examples(predictor: FramePredictor, targets: TargetBuilder, ego_ids: Ints) -> dict[str, Tensor]:
    """Return the selector's inputs and labels for ``ego_ids``, on the CPU and keyed by ``EXAMPLE_COLUMNS``."""
    rows = []
    for batch in predictor.iterate_batches(predictor.frame_index.candidates, ego_ids):
        ego_maps, candidate_maps, poses, valid_mask = predictor.build_selector_inputs(batch)
        labels = []
        for ego_id in batch.tolist():
            subsets, scores = score_helper_subsets(predictor, ego_id, targets.get_frame_truth(ego_id))
            labels.append(compute_soft_labels(subsets, scores, valid_mask.shape[1]))
        rows.append((ego_maps.half(), candidate_maps.half(), poses, valid_mask, predictor.to_tensor(np.array(labels))))
    return {name: torch.cat(column).cpu() for name, *column in zip(EXAMPLE_COLUMNS, *rows, strict=True)}


def score_helper_subsets(predictor: FramePredictor, ego_id: int, truth: FrameTruth) -> tuple[Ints, Floats]:
    """Return all (S, 2) pairs of an ego's candidate slots, and the (S,) mAP with each pair as helpers.

    Cross-vehicle attention runs once per candidate, not once per pair.
    """
    candidate_ids = predictor.frame_index.candidates[ego_id]
    subsets = np.array(list(combinations(np.flatnonzero(candidate_ids != PADDING_INDEX), SUBSET_SIZE)))
    scores: list[float] = []
    with predictor.use_inference_mode():
        ego, *candidates = predictor.build_fusion_inputs(np.array([ego_id]), candidate_ids[None])
        features = torch.cat([candidate.features for candidate in candidates])
        logits = torch.cat([candidate.logits for candidate in candidates])
        for start in range(0, len(subsets), predictor.batch_size):
            batch = subsets[start : start + predictor.batch_size]
            inputs = [FusionInput(ego.features, ego.logits.expand(len(batch), -1, -1, -1))]
            inputs += [FusionInput(features[slots], logits[slots]) for slots in batch.T]
            scores += compute_mean_aps(predictor.model.decoder(fuse_features(inputs)), truth, predictor.model.settings)
    return subsets, np.array(scores)


def compute_soft_labels(subsets: Ints, scores: Floats, slot_count: int) -> Floats:
    """Return each slot's probability of being in the best subset, under a softmax of the subsets' ``scores``."""
    weights = np.exp((scores - scores.max()) / LABEL_TEMPERATURE)
    return np.bincount(subsets.ravel(), np.repeat(weights / weights.sum(), SUBSET_SIZE), slot_count).astype(np.float64)


def compute_mean_aps(predictions: PolylinePredictions, truth: FrameTruth, settings: CameraSettings) -> list[float]:
    """Return the mAP of each batch entry against the same ``truth``, over the categories that it contains."""
    truth_by_category = {
        category_id: [truth.polylines_m[index] for index in np.flatnonzero(truth.category_ids == category_id)]
        for category_id in set(truth.category_ids)
    }
    mean_aps = []
    for scores, category_ids, points_m in zip(*predictions.to_numpy(settings.extent_m), strict=True):
        aps = []
        for category_id, truth_polylines_m in truth_by_category.items():
            keep_mask = (category_ids == category_id) & (scores >= MIN_SCORE)
            aps.append(compute_pooled_ap([match_frame(points_m[keep_mask], scores[keep_mask], truth_polylines_m)]))
        mean_aps.append(float(np.mean(aps)))
    return mean_aps
