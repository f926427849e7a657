"""2D positions and directions as complex numbers, x + iy.

Multiplying by ``1j`` rotates 90 degrees to the left. Dividing a vector by a unit direction gives its longitudinal
component (the real part) and its lateral component (the imaginary part, positive to the left).
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laneweave.model.arrays import Floats

Complexes = NDArray[np.complex128]


def to_complex(points_m: Floats) -> Complexes:
    """Return the x and y of (..., 2) or (..., 3) points as (...) complex positions."""
    return points_m[..., 0] + 1j * points_m[..., 1]


def to_xy(positions_m: ArrayLike) -> Floats:
    """Return N complex positions as (N, 2) points, which may share their memory."""
    return np.ascontiguousarray(positions_m, dtype=complex).view(np.float64).reshape(-1, 2)


def normalize_vectors(vectors: Any) -> Any:
    """Scale a complex scalar or array to length 1. A zero vector stays zero."""
    return vectors / (abs(vectors) + 1e-12)


def compute_directions(vectors: Complexes) -> Complexes:
    """Return unit vectors that are safe as divisors: a zero vector gives the x axis."""
    return np.exp(1j * np.angle(vectors))


def sample_hermite_curve(
    start_m: complex, start_direction: complex, end_m: complex, end_direction: complex, count: int
) -> Complexes:
    """Return ``count`` positions on the cubic Hermite curve between two positions with unit tangents."""
    t = np.linspace(0.0, 1.0, count)
    chord_m = abs(end_m - start_m)
    tangent_term_m = chord_m * t * (1 - t) * ((1 - t) * start_direction - t * end_direction)
    return start_m + (end_m - start_m) * t * t * (3 - 2 * t) + tangent_term_m
