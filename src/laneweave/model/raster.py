"""A tile of a top-down image."""

from typing import NamedTuple

import numpy as np

from laneweave.model.arrays import Floats


class RasterTile(NamedTuple):
    """A parallelogram of pixels on the ground."""

    pixels: np.ndarray
    """(height, width, 4) uint8 RGBA. Alpha is 0 where there is no data."""
    corners_m: Floats
    """(3, 2): the outer top left, top right and bottom left corners."""
