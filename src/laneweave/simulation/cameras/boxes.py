"""Upright oriented boxes for vehicles and walls, and their intersection with rays."""

import numpy as np
import shapely

from laneweave.geometry.jit import Record, Records, inline_kernel
from laneweave.model.arrays import Floats

BODY, CABIN, VAN, CARGO, BUS, HOARDING, BUILDING = range(7)
"""The texture of a box's sides. Those from ``HOARDING`` on are walls."""
BODY_HEIGHT_FRACTION = 0.62

_FLOAT_FIELDS = ("x_m", "y_m", "cos", "sin", "half_length_m", "half_width_m", "height_m", "red", "green", "blue")
BOX = np.dtype([(name, np.float64) for name in _FLOAT_FIELDS] + [("texture", np.int64), ("occluder_id", np.int64)])
"""``occluder_id`` identifies the vehicle or wall that a box is part of."""


def build_boxes(xy_yaw: Floats, sizes_m: Floats, colours: Floats, texture: int) -> Records:
    """Return K boxes in F frames, from (F, K, 3) x, y and yaw, (K, 3) length, width and height, and (K, 3) RGB."""
    boxes = np.zeros(xy_yaw.shape[:2], BOX)
    boxes["x_m"] = xy_yaw[..., 0]
    boxes["y_m"] = xy_yaw[..., 1]
    boxes["cos"] = np.cos(xy_yaw[..., 2])
    boxes["sin"] = np.sin(xy_yaw[..., 2])
    boxes["half_length_m"], boxes["half_width_m"], boxes["height_m"] = (sizes_m * (0.5, 0.5, 1.0)).T
    boxes["red"], boxes["green"], boxes["blue"] = colours.T
    boxes["texture"] = texture
    return boxes


def add_cabins(boxes: Records) -> Records:
    """Replace each car of the (F, K) boxes by a lower body, and append a box for its cabin."""
    bodies = boxes.copy()
    is_car = boxes["texture"][0] == BODY
    cabins = boxes[:, is_car]
    bodies["height_m"][:, is_car] *= BODY_HEIGHT_FRACTION
    cabins["x_m"] -= 0.3 * cabins["cos"]
    cabins["y_m"] -= 0.3 * cabins["sin"]
    cabins["half_length_m"] *= 0.58
    cabins["half_width_m"] *= 0.9
    cabins["texture"] = CABIN
    return np.ascontiguousarray(np.concatenate((bodies, cabins), axis=1))


def compute_box_footprints(boxes: Records) -> np.ndarray:
    """Return the Shapely footprint of each box."""
    longitudinal_m = boxes["half_length_m"][..., None] * (1, 1, -1, -1)
    lateral_m = boxes["half_width_m"][..., None] * (1, -1, -1, 1)
    x_m, y_m, cos, sin = (boxes[name][..., None] for name in ("x_m", "y_m", "cos", "sin"))
    corners_m = np.stack(
        (x_m + cos * longitudinal_m - sin * lateral_m, y_m + sin * longitudinal_m + cos * lateral_m), axis=-1
    )
    return np.asarray(shapely.polygons(corners_m))


@inline_kernel
def rotate_to_box_frame(box: Record, dx: float, dy: float) -> tuple[float, float]:
    """Rotate a vector from the site frame into the box's longitudinal and lateral axes."""
    return dx * box.cos + dy * box.sin, dy * box.cos - dx * box.sin


@inline_kernel
def intersect_ray_box(
    box: Record, x_m: float, y_m: float, dx: float, dy: float, margin_m: float
) -> tuple[float, float]:
    """Slab test: return the multiples of (dx, dy) at which a ray enters and exits a box. A miss has entry > exit."""
    longitudinal_m, lateral_m = rotate_to_box_frame(box, box.x_m - x_m, box.y_m - y_m)
    longitudinal, lateral = rotate_to_box_frame(box, dx, dy)
    inverse_longitudinal = 1 / (longitudinal + 1e-12)
    inverse_lateral = 1 / (lateral + 1e-12)
    length = (box.half_length_m + margin_m) * abs(inverse_longitudinal)
    width = (box.half_width_m + margin_m) * abs(inverse_lateral)
    entry = max(longitudinal_m * inverse_longitudinal - length, lateral_m * inverse_lateral - width)
    return entry, min(longitudinal_m * inverse_longitudinal + length, lateral_m * inverse_lateral + width)
