"""Small maps with known faults."""

import numpy as np

from laneweave import MapElement, MapLane, Side


def build_element(start_m, end_m, category="divider", score=0.95, **fields):
    """Return a straight element with the evidence of a well observed one."""
    return MapElement(category, [start_m, end_m], score, **{"frames": 60, "drives": 3} | fields)


def build_ring(x_min_m, y_min_m, x_max_m, y_max_m, **fields):
    corners_m = [(x_min_m, y_min_m), (x_max_m, y_min_m), (x_max_m, y_max_m), (x_min_m, y_max_m), (x_min_m, y_min_m)]
    return MapElement("ped_crossing", corners_m, **fields)


def build_lane(*points_m, width_m=3.5, drives=2, **fields):
    """Return a lane of constant width around the centerline ``points_m``."""
    centerline_m = np.array(points_m, float)
    tangents = np.gradient(centerline_m[:, :2], axis=0)
    offsets_m = np.zeros_like(centerline_m)
    offsets_m[:, :2] = tangents[:, ::-1] * (-1, 1) / np.hypot(*tangents.T)[:, None] * width_m / 2
    sides = {"left": Side(centerline_m + offsets_m), "right": Side(centerline_m - offsets_m)}
    return MapLane(centerline_m, drives=drives, **sides | fields)
