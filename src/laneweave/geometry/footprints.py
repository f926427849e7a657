"""The footprint of a perception window in the site frame."""

import numpy as np
import shapely

from laneweave.geometry.clipping import to_multipolygon
from laneweave.model import Window
from laneweave.model.arrays import Floats
from laneweave.model.lines import MAX_RANGE_M
from laneweave.runtime.errors import InputError


def compute_footprints(window: Window, site_from_ego: Floats) -> np.ndarray:
    """Return the window at each of (F, 4, 4) poses, as Shapely geometries in the site frame."""
    shape = shapely.box(window.x_min_m, window.y_min_m, window.x_max_m, window.y_max_m)
    if window.field_of_view_deg < 360:
        angles_rad = np.radians(window.field_of_view_deg) * np.linspace(-0.5, 0.5, 9)
        arc_m = 2 * MAX_RANGE_M * np.column_stack((np.cos(angles_rad), np.sin(angles_rad)))
        shape = to_multipolygon(shape & shapely.Polygon([(0, 0), *arc_m]))
    if shape.is_empty:
        raise InputError(f"the window's box lies outside its field of view: {window}")
    corners_m = shapely.get_coordinates(shape) @ site_from_ego[:, :2, :2].mT + site_from_ego[:, None, :2, 3]
    return shapely.set_coordinates(np.full(len(site_from_ego), shape), corners_m.reshape(-1, 2))
