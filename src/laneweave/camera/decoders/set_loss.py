"""MapTR's permutation-equivalent Hungarian matching and set loss, and the mask loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from laneweave.camera.decoders.polylines import PolylinePredictions, PolylineTargets, compute_chamfer_distance_m

CLASS_WEIGHT = 2.0
POINT_WEIGHT = 5.0
DIRECTION_WEIGHT = 0.005
CHAMFER_WEIGHT = 1.5
FOCAL_ALPHA = 0.25


class MatchingTargets(NamedTuple):
    """One frame's (T,) category ids and (T, orderings, P, D) equivalent point orders."""

    category_ids: Tensor
    orderings: Tensor


class Assignment(NamedTuple):
    """The M matched (query, target) pairs of a batch."""

    frame_indices: Tensor
    query_indices: Tensor
    target_indices: Tensor
    category_ids: Tensor
    target_points: Tensor
    """(M, P, D), in the ordering closest to the query's points."""


def build_matching_targets(targets: Sequence[PolylineTargets]) -> list[MatchingTargets]:
    """Enumerate each frame's orderings once, for reuse by all decoder layers."""
    return [MatchingTargets(target.category_ids, target.enumerate_orderings()) for target in targets]


@torch.no_grad()
def match_queries(
    predictions: PolylinePredictions, targets: Sequence[MatchingTargets], queries_per_target: int = 1
) -> Assignment:
    """Assign queries to targets by Hungarian matching on focal class cost plus L1 cost under the best ordering."""
    logits = predictions.logits.float()
    class_costs = CLASS_WEIGHT * (_compute_focal_loss(logits, True) - _compute_focal_loss(logits, False))
    assignments = []
    for frame, (category_ids, orderings) in enumerate(targets):
        distances = torch.cdist(predictions.points[frame].flatten(1), orderings.flatten(2).flatten(0, 1), p=1)
        point_costs, best_orderings = distances.unflatten(1, orderings.shape[:2]).min(2)
        costs = (class_costs[frame][:, category_ids] + POINT_WEIGHT * point_costs).nan_to_num().cpu().numpy()
        query_indices, columns = map(category_ids.new_tensor, linear_sum_assignment(np.tile(costs, queries_per_target)))
        target_indices = columns % max(1, len(category_ids))
        assignments.append(
            Assignment(
                frame_indices=torch.full_like(target_indices, frame),
                query_indices=query_indices,
                target_indices=target_indices,
                category_ids=category_ids[target_indices],
                target_points=orderings[target_indices, best_orderings[query_indices, target_indices]],
            )
        )
    return Assignment(*map(torch.cat, zip(*assignments, strict=True)))


def compute_set_loss(
    predictions: PolylinePredictions, assignment: Assignment, extent_m: Sequence[float], distance_aware: bool = False
) -> Tensor:
    """Return the sum of the class, L1 point and edge-direction losses, divided by the number of matches.

    ``distance_aware`` adds a Chamfer loss, and replaces the focal loss's binary targets with soft targets that
    decrease with the Chamfer distance.
    """
    logits = predictions.logits.float()
    points = predictions.points[assignment.frame_indices, assignment.query_indices]
    predicted_m = points * points.new_tensor(extent_m)
    target_m = assignment.target_points * points.new_tensor(extent_m)
    direction_losses = 1 - functional.cosine_similarity(predicted_m.diff(dim=1), target_m.diff(dim=1), dim=-1, eps=1e-3)
    total = POINT_WEIGHT * (points - assignment.target_points).abs().sum() + DIRECTION_WEIGHT * direction_losses.sum()
    labels = torch.zeros_like(logits)
    positives = (assignment.frame_indices, assignment.query_indices, assignment.category_ids)
    if distance_aware:
        distances_m = compute_chamfer_distance_m(predicted_m[..., :2], target_m[..., :2])
        labels[positives] = (1.25 - distances_m.detach() / 1.6).clamp(0.1, 1)
        class_losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        class_weights = torch.where(labels > 0, 1.0, logits.sigmoid().detach() ** 0.5)
        total = total + CLASS_WEIGHT * (class_losses * class_weights).sum()
        total = total + CHAMFER_WEIGHT * distances_m.log1p().sum()
    else:
        labels[positives] = 1.0
        class_losses = labels * _compute_focal_loss(logits, True) + (1 - labels) * _compute_focal_loss(logits, False)
        total = total + CLASS_WEIGHT * class_losses.sum()
    return total / max(1, len(points))


def compute_mask_loss(logits: Tensor, masks: Tensor, positive_weight: float, dice_weight: float = 0.0) -> Tensor:
    """Return the mean binary cross-entropy of (..., X, Y) masks, plus ``dice_weight`` times their Dice loss."""
    logits = logits.float()
    pos_weight = masks.new_tensor(positive_weight)
    total = functional.binary_cross_entropy_with_logits(logits, masks, pos_weight=pos_weight, reduction="sum")
    total = total / max(1, masks.numel())
    if dice_weight and len(masks):
        probabilities = logits.sigmoid()
        dice = (2 * (probabilities * masks).sum((-2, -1)) + 1) / ((probabilities**2 + masks**2).sum((-2, -1)) + 1)
        total = total + dice_weight * (1 - dice).mean()
    return total


def _compute_focal_loss(logits: Tensor, is_positive: bool) -> Tensor:
    """Return the elementwise sigmoid focal loss (gamma = 2) for all-positive or all-negative labels."""
    error_logits = -logits if is_positive else logits
    alpha = FOCAL_ALPHA if is_positive else 1 - FOCAL_ALPHA
    return alpha * error_logits.sigmoid() ** 2 * functional.softplus(error_logits)
