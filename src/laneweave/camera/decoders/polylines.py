"""Predicted and target polylines: P points in D = 2 or 3 dimensions, normalized to [0, 1] across the window."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from laneweave.model.arrays import Floats, Ints


class PolylinePredictions(NamedTuple):
    """N predicted polylines for each of B frames."""

    logits: Tensor
    """(B, N, categories)."""
    points: Tensor
    """(B, N, P, D)."""

    def to_numpy(self, extent_m: Sequence[float]) -> tuple[Floats, Ints, Floats]:
        """Return the (B, N) scores, the (B, N) most probable category ids, and the points in ego-frame metres."""
        scores, category_ids = self.logits.sigmoid().double().max(-1)
        points_m = (self.points.double().cpu().numpy() - 0.5) * extent_m
        return scores.cpu().numpy(), category_ids.cpu().numpy(), points_m


class PolylineTargets(NamedTuple):
    """The T ground-truth polylines of one frame."""

    category_ids: Tensor
    points: Tensor
    """(T, P, D). A ring repeats its first point."""
    masks: Tensor
    """(T, X, Y) uint8 instance masks: 255 on the line, decaying to 0 within two cells."""
    marks: Tensor | None = None
    """(T, 2) from ``encode_marks``."""

    def enumerate_orderings(self) -> Tensor:
        """Return the (T, 2(P - 1), P, D) equivalent point orders: both directions, and every start point of a ring."""
        point_count = self.points.shape[1]
        indices = torch.arange(point_count, device=self.points.device)
        is_ring = (self.points[:, 0] == self.points[:, -1]).all(-1)[:, None, None, None]
        shifted = self.points[:, (indices[:-1, None] + indices) % (point_count - 1)]
        forward_orderings = torch.where(is_ring, shifted, self.points[:, None])
        return torch.cat((forward_orderings, forward_orderings.flip(2)), 1)

    def build_category_masks(self, category_count: int) -> Tensor:
        """Return the (categories, X, Y) maximum of each category's instance masks, scaled to [0, 1]."""
        # Every category also selects an appended zero mask, so that the maximum is defined without instances.
        masks = torch.cat((self.masks, self.masks.new_zeros(1, *self.masks.shape[1:])))
        selections = (
            torch.cat((self.category_ids == category_id, masks.new_ones(1).bool()))
            for category_id in range(category_count)
        )
        return torch.stack([masks[selection].amax(0) for selection in selections]) / 255


def compute_point_distances_m(points_m: Tensor, polylines_m: Tensor) -> Tensor:
    """Return the (..., N) smoothed distances from (..., N, 2) points to (..., P, 2) polylines."""
    x_m, y_m = (points_m[..., :, None, axis] - polylines_m[..., None, :-1, axis] for axis in (0, 1))
    dx_m, dy_m = (polylines_m[..., None, :, axis].diff(dim=-1) for axis in (0, 1))
    fractions = ((x_m * dx_m + y_m * dy_m) / (dx_m**2 + dy_m**2 + 1e-6)).clamp(0, 1).detach()
    return (((x_m - fractions * dx_m) ** 2 + (y_m - fractions * dy_m) ** 2).amin(-1) + 1e-4).sqrt()


def compute_chamfer_distance_m(first_m: Tensor, second_m: Tensor) -> Tensor:
    """Return the symmetric Chamfer distance between corresponding (..., P, 2) polylines."""
    forward_m = compute_point_distances_m(first_m, second_m).mean(-1)
    backward_m = compute_point_distances_m(second_m, first_m).mean(-1)
    return (forward_m + backward_m) / 2
