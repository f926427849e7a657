"""The mask of the ego vehicle's hood and dashboard, from the edges that stay fixed while the vehicle moves."""

from collections.abc import Sequence

import cv2
import numpy as np

from laneweave.model.arrays import Bools, Floats

_GRADIENT_NOISE_FLOOR = 0.25
"""In grey levels per pixel. It keeps vignetting from counting as an edge."""
_MIN_EDGE_RATIO = 0.35
_MIN_RADIAL_FRACTION = 0.25
_MASKED_PIXEL_COST = 0.02
_SLOPE_COST = 0.5
_MARGIN_FRACTION = 0.012


def estimate_hood_mask(images: Sequence[np.ndarray], focus_px: Floats, first_row: int) -> Bools:
    """Return a mask that is false on the hood, and has the shape of the grey ``images``.

    Args:
        images: Frames from different positions.
        focus_px: The column and row of the focus of expansion.
        first_row: The highest row that the hood can reach.
    """
    evidence = _compute_edge_evidence(images, focus_px)
    row_count = len(evidence)
    first_row = int(np.clip(first_row, 0, row_count - 1))
    boundary_rows = first_row + _trace_boundary(evidence[first_row:])
    boundary_rows[boundary_rows < row_count] -= round(_MARGIN_FRACTION * row_count)
    return np.arange(row_count)[:, None] < boundary_rows


def _compute_edge_evidence(images: Sequence[np.ndarray], focus_px: Floats) -> Floats:
    """Return per pixel a value from 0 to 1 for a gradient that keeps its sign over time.

    Only the gradient away from the focus of expansion counts. The road moves in that direction, so there its
    gradient averages to 0, even on a lane line. The hood's brightness is no cue, because it reflects the scene.
    """
    offsets_px = np.indices(images[0].shape) - focus_px[::-1, None, None]
    radial_directions = (offsets_px / (np.hypot(*offsets_px) + 1)).astype(np.float32)
    gradients = (_compute_gradient(image) for image in images)
    # The limit keeps a few high-contrast frames from dominating.
    radial = np.array([(gradient * radial_directions).sum(axis=0).clip(-3, 3) for gradient in gradients])
    ratios = np.abs(radial.mean(axis=0)) / np.sqrt((radial**2).mean(axis=0) + _GRADIENT_NOISE_FLOOR**2)
    threshold = min(0.8, _MIN_EDGE_RATIO + 2 / np.sqrt(len(images)))
    # A solid line leaks into the radial gradient if it misses the focus slightly.
    mean_gradient = _compute_gradient(np.mean(images, axis=0))
    radial_magnitude = cv2.blur(np.abs((mean_gradient * radial_directions).sum(axis=0)), (7, 7))
    is_transverse = radial_magnitude > _MIN_RADIAL_FRACTION * cv2.blur(np.hypot(*mean_gradient), (7, 7))
    return is_transverse * ((ratios - threshold) / 0.15).clip(0, 1)


def _compute_gradient(image: np.ndarray) -> np.ndarray:
    """Return the (2, height, width) derivatives along rows and columns."""
    return np.array(np.gradient(cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.0)))


def _trace_boundary(evidence: Floats) -> np.ndarray:
    """Return each column's first masked row, by dynamic programming.

    The cost is the evidence left unmasked, plus the number of masked pixels, plus the boundary's total variation.
    """
    rows = np.arange(len(evidence) + 1)
    unmasked_evidence = np.pad(np.cumsum(evidence, axis=0), ((1, 0), (0, 0)))
    costs = unmasked_evidence + _MASKED_PIXEL_COST * rows[::-1, None]
    transition_costs = _SLOPE_COST * np.abs(rows[:, None] - rows)
    totals = costs[:, 0]
    predecessors = []
    for column_costs in costs.T[1:]:
        candidates = totals + transition_costs
        predecessors.append(candidates.argmin(axis=1))
        totals = candidates.min(axis=1) + column_costs
    boundary_rows = [totals.argmin()]
    for previous_rows in reversed(predecessors):
        boundary_rows.append(previous_rows[boundary_rows[-1]])
    return np.array(boundary_rows[::-1])
