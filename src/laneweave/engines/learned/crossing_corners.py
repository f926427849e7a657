"""Restoration of the corners of crossings. A detector that is uncertain of a crossing reports a rounded outline."""

import numpy as np

from laneweave.geometry.complex_plane import compute_directions, to_complex, to_xy
from laneweave.model import MapElement
from laneweave.model.categories import CROSSING_ID, KNOWN_CATEGORIES

_QUADRILATERAL_POINT_COUNT = 5
"""A ring repeats its first point."""


def restore_crossing_corners(element: MapElement, correction_gain: float) -> MapElement:
    """Replace the outline of a crossing that fits no quadrilateral by its bounding rectangle of minimum perimeter.

    The mean distance between the two must be below ``correction_gain * element.uncertainty_m``, so that an L-shaped or
    a precisely detected outline keeps its shape. Any other element is returned unchanged.
    """
    if element.category != KNOWN_CATEGORIES[CROSSING_ID] or len(element.points) == _QUADRILATERAL_POINT_COUNT:
        return element
    ring_m = to_complex(element.points - element.points[0])
    edges_m = np.diff(ring_m)
    directions = compute_directions(edges_m)
    rotated_rings_m = ring_m / directions[:, None]
    best = np.argmin(np.ptp(rotated_rings_m.real, axis=1) + np.ptp(rotated_rings_m.imag, axis=1))
    aligned_m = to_xy(rotated_rings_m[best])
    min_m = aligned_m.min(axis=0)
    max_m = aligned_m.max(axis=0)
    midpoints_m = (aligned_m[:-1] + aligned_m[1:]) / 2
    distances_m = np.minimum(midpoints_m - min_m, max_m - midpoints_m).min(axis=1)
    lengths_m = np.abs(edges_m)
    if not distances_m @ lengths_m < correction_gain * (element.uncertainty_m or 0.0) * lengths_m.sum():
        return element
    corners_m = to_complex(np.array([min_m, (max_m[0], min_m[1]), max_m, (min_m[0], max_m[1])])) * directions[best]
    # Parallel edges give the same rectangle, so the first corner must not depend on which of them was selected.
    corners_m = corners_m[(np.abs(corners_m).argmin() + np.arange(_QUADRILATERAL_POINT_COUNT)) % 4]
    points_m = element.points[np.abs(corners_m[:, None] - ring_m).argmin(axis=1)]  # Each takes the nearest height.
    points_m[:, :2] = to_xy(corners_m) + element.points[0, :2]
    return element.replace_points(points_m)
