"""Inverse perspective mapping: from an undistorted image to a grid on the ground plane under the vehicle."""

from typing import NamedTuple

import cv2
import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.cameras import Shot


class GroundGrid(NamedTuple):
    """North-up square cells in the site frame."""

    top_left_m: Floats
    """(2,), the outer corner of the first cell."""
    cell_m: float
    shape: tuple[int, int]

    @property
    def site_from_cells(self) -> Floats:
        """(3, 3), from (column, row, 1) to the homogeneous position of the cell's centre."""
        left_m, top_m = self.top_left_m
        cell_m = self.cell_m
        return np.array([[cell_m, 0, left_m + cell_m / 2], [0, -cell_m, top_m - cell_m / 2], [0, 0, 1]])


def compute_ground_homography(shot: Shot, site_from_ego: Floats, ground_z_m: float) -> Floats:
    """Return the (3, 3) map from the site's (x, y, 1) to (column, row, 1) times the depth in metres.

    The ground is the plane z = ``ground_z_m`` of the ego frame, so it tilts with the vehicle.
    """
    ego_from_plane = np.array([[1, 0, 0], [0, 1, 0], [0, 0, ground_z_m], [0, 0, 1]])
    site_from_plane = (site_from_ego @ ego_from_plane)[[0, 1, 3]]
    camera_from_plane = (np.linalg.inv(shot.ego_from_camera) @ ego_from_plane)[:3]
    return shot.intrinsics @ camera_from_plane @ np.linalg.inv(site_from_plane)


def project_to_ground(values: np.ndarray, image_from_site: Floats, grid: GroundGrid) -> np.ndarray:
    """Sample (height, width, channels) ``values`` bilinearly at the cells. Cells out of view get 0."""
    image_from_cells = image_from_site @ grid.site_from_cells
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    projected = cv2.warpPerspective(values, image_from_cells, grid.shape[::-1], flags=flags)
    rows, columns = np.indices(grid.shape, np.float32, sparse=True)
    column_gain_m, row_gain_m, depth_m = image_from_cells[2].tolist()
    # A homography also maps the ground behind the camera, into the sky.
    is_in_front = column_gain_m * columns + (row_gain_m * rows + depth_m) > 0
    return cv2.copyTo(projected, is_in_front.view(np.uint8))
