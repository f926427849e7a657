"""Gaussian smoothing. It is separate from ``polyline`` because importing SciPy would double the time of a merge."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from laneweave.model.arrays import Floats


def smooth_gaussian(values: Floats, sigma: float) -> Floats:
    """Smooth along axis 0, with ``sigma`` in rows. Odd reflection at both ends keeps the endpoints in position."""
    margin = int(4 * sigma) + 1
    padded = np.pad(values, [(margin, margin)] + [(0, 0)] * (values.ndim - 1), "reflect", reflect_type="odd")
    return gaussian_filter1d(padded, sigma, axis=0)[margin:-margin]
