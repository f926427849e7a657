"""Ray casting of one camera image, column by column.

Cameras are level and boxes upright, so all rays of a column share one line on the ground. That line meets each box
once, and the rows follow from the distance.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.boxes import BUILDING, HOARDING, intersect_ray_box, rotate_to_box_frame
from laneweave.simulation.cameras.ground import Field, Ground
from laneweave.simulation.cameras.lighting import Lighting
from laneweave.simulation.cameras.rig import CENTRE_COLUMN_PX, HEIGHT_PX, HORIZON_ROW_PX, WIDTH_PX, Camera
from laneweave.simulation.cameras.surfaces import (
    GRAIN,
    SHADE,
    TERRAIN,
    TONE,
    Colour,
    clamp_unit,
    mix_colours,
    sample_noise_bilinear,
    sample_noise_nearest,
    scale_colour,
    shade_box_side,
    shade_ground,
)

Bytes = NDArray[np.uint8]
Ray = tuple[float, float, float, float, float]
"""The camera's x, y and height, and the x and y that a metre of depth adds."""

_SKY, _VEHICLE, _WALL = map(SCENE_CLASSES.index, ("sky", "vehicle", "wall"))
_TAP_M = 0.5
_MAX_SIDE_TAPS = 4
_HAZE_M = 500.0
_PIXELS = WIDTH_PX * HEIGHT_PX


@dataclass(frozen=True, eq=False)
class RenderedImage:
    """One rendered image. Depth and labels are those of each pixel's centre."""

    colours: Bytes
    """(H, W, 3)."""
    depth_m: Field
    """(H, W) along the optical axis, infinite for sky."""
    labels: Bytes
    """(H, W) of ``SCENE_CLASSES``."""
    surface_classes: Bytes | None = None
    """(H, W) of ``SurfaceClass``, in the realistic style."""


def render_image(
    camera: Camera, site_from_ego: Floats, ground: Ground, boxes: Records, light: Lighting, rng: np.random.Generator
) -> RenderedImage:
    """Render one camera of a level vehicle among (B,) boxes."""
    mount = site_from_ego @ camera.ego_from_mount
    near, spans_px = _cull_boxes(camera, mount, boxes)
    upward = np.clip(3 * (HORIZON_ROW_PX - np.arange(HEIGHT_PX)) / camera.focal_px, 0, 1)
    sky = light.haze[:, None] + np.outer(light.zenith - light.haze, upward)
    noise = _get_sensor_noise()[rng.integers(_PIXELS) :]
    colours, depth_m, labels = _render_columns(
        mount, camera.focal_px, _compute_row_footprints(camera), ground, near, spans_px, light, sky, noise
    )
    return RenderedImage(colours, depth_m.T, labels.T)


def _cull_boxes(camera: Camera, mount: Floats, boxes: Records) -> tuple[Records, Floats]:
    """Frustum culling: return the boxes that may be visible, nearest first, and their column ranges with shadows."""
    longitudinal_m, lateral_m = mount[:2, :2].T @ (boxes["x_m"] - mount[0, 3], boxes["y_m"] - mount[1, 3])
    radius_m = np.hypot(boxes["half_length_m"], boxes["half_width_m"]) + 0.5
    radius_m += np.where(boxes["texture"] == BUILDING, 0.0, 0.5 * boxes["height_m"])
    range_m = np.hypot(longitudinal_m, lateral_m)
    half_rad = np.where(range_m > radius_m, np.arcsin(radius_m / np.maximum(range_m, radius_m)), math.tau)
    edges_rad = np.arctan2(-lateral_m, longitudinal_m)[:, None] + half_rad[:, None] * (-1, 1)
    spans_px = CENTRE_COLUMN_PX + camera.focal_px * np.tan(edges_rad.clip(-1.5, 1.5))
    order = np.argsort(range_m, kind="stable")
    order = order[(spans_px[order, 0] < WIDTH_PX) & (spans_px[order, 1] >= 0)]
    return boxes[order], spans_px[order]


@cache
def _compute_row_footprints(camera: Camera) -> Records:
    """Return the ground footprint of each image row below the horizon, and the texture contrast left at that size."""
    depth_m = camera.focal_px * camera.position_m[2] / np.arange(1, HEIGHT_PX - HORIZON_ROW_PX)
    length_m = depth_m**2 / (camera.focal_px * camera.position_m[2])
    # One tap lies on the pixel's centre and gives the label. The others lie to both sides of it.
    side_taps = np.minimum((length_m / _TAP_M + 1).astype(np.int64) // 2, _MAX_SIDE_TAPS)
    fields = {
        "depth_m": depth_m,
        "width_m": depth_m / camera.focal_px,
        "side_taps": side_taps,
        "step_m": length_m / (2 * side_taps + 1),
        "tap_weight": 1 / (2 * side_taps + 1),
        "tone": 0.05 / (1 + 0.3 * length_m),
        "grain": 0.05 / (1 + 8 * length_m),
        "sharpness": 6 / (1 + length_m),
    }
    return np.array(list(zip(*fields.values(), strict=True)), [(name, row.dtype) for name, row in fields.items()])


@cache
def _get_sensor_noise() -> Field:
    """Each image uses a random slice of this, which is far cheaper than sampling new noise."""
    return np.random.default_rng(0).standard_normal(2 * _PIXELS, np.float32)


@inline_kernel
def _find_first_row_below(focal_px: float, drop_m: float, depth_m: float) -> int:
    """Return the first row whose centre lies below a point that is ``drop_m`` under the camera."""
    return min(max(math.floor(HORIZON_ROW_PX + focal_px * drop_m / max(depth_m, 1e-3)) + 1, 0), HEIGHT_PX)


@inline_kernel
def _set_pixel(column: Floats, row: int, colour: Colour) -> None:
    column[0, row], column[1, row], column[2, row] = colour


@inline_kernel
def _draw_box(
    box: Record, ray: Ray, focal_px: float, light: Lighting, column: Floats, depth_m: Field, labels: Bytes
) -> None:
    x_m, y_m, z_m, dx, dy = ray
    entry_m, exit_m = intersect_ray_box(box, x_m, y_m, dx, dy, 0.0)
    if not 0 < entry_m < exit_m:
        return
    longitudinal_m, lateral_m = rotate_to_box_frame(box, x_m + entry_m * dx - box.x_m, y_m + entry_m * dy - box.y_m)
    at_end = box.half_length_m - abs(longitudinal_m) < box.half_width_m - abs(lateral_m)
    sun_longitudinal, sun_lateral = rotate_to_box_frame(box, light.sun_x, light.sun_y)
    facing = (
        sun_longitudinal * math.copysign(1.0, longitudinal_m) if at_end else sun_lateral * math.copysign(1.0, lateral_m)
    )
    illumination = 0.82 + (0.1 + 0.4 * light.shadow) * facing
    drop_m = z_m - box.height_m
    side_row = _find_first_row_below(focal_px, drop_m, entry_m)
    per_px = 1 / focal_px
    top_row = min(side_row, _find_first_row_below(focal_px, drop_m, exit_m))
    for row in range(top_row, _find_first_row_below(focal_px, z_m, entry_m)):
        slope = (row - HORIZON_ROW_PX) * per_px
        hit_m = entry_m if row >= side_row else drop_m / slope
        if hit_m < depth_m[row]:
            depth_m[row] = hit_m
            labels[row] = _WALL if box.texture >= HOARDING else _VEHICLE
            if row >= side_row:
                colour = shade_box_side(box, lateral_m if at_end else longitudinal_m, z_m - slope * hit_m, at_end)
                _set_pixel(column, row, scale_colour(colour, illumination))
            else:
                _set_pixel(column, row, mix_colours((box.red, box.green, box.blue), (0.8, 0.85, 0.9), 0.15))


@inline_kernel
def _cast_shadows(box: Record, ray: Ray, focal_px: float, light: Lighting, illumination: Floats) -> None:
    """Darken the ground close round a box, and under copies of its outline moved away from the sun."""
    x_m, y_m, z_m, dx, dy = ray
    for step in range(3 if light.shadow > 0 and box.texture != BUILDING else 1):
        away_m = 0.25 * step * box.height_m
        margin_m = 0.12 + 0.1 * step
        entry_m, exit_m = intersect_ray_box(
            box, x_m + away_m * light.sun_x, y_m + away_m * light.sun_y, dx, dy, margin_m
        )
        if max(entry_m, 0.0) < exit_m:
            for row in range(
                _find_first_row_below(focal_px, z_m, exit_m), _find_first_row_below(focal_px, z_m, entry_m)
            ):
                illumination[row] = min(illumination[row], 1 - light.shadow if step else 0.5)


@inline_kernel
def _shade_ground_pixel(ground: Ground, ray: Ray, right: tuple[float, float], row: Record) -> tuple[Colour, int]:
    """Average over the pixel's footprint, in pieces along the ray. ``right`` is the image's x axis."""
    x_m, y_m, _, dx, dy = ray
    footprint = row.step_m * dx, row.step_m * dy, row.width_m * right[0], row.width_m * right[1]
    total = (0.0, 0.0, 0.0)
    label = TERRAIN
    for tap in range(-row.side_taps, row.side_taps + 1):
        tap_depth_m = row.depth_m + tap * row.step_m
        part, part_label = shade_ground(ground, x_m + tap_depth_m * dx, y_m + tap_depth_m * dy, footprint)
        total = total[0] + part[0], total[1] + part[1], total[2] + part[2]
        if tap == 0:
            label = part_label
    return scale_colour(total, row.tap_weight), label


@inline_kernel
def _draw_ground(
    ground: Ground,
    ray: Ray,
    right: tuple[float, float],
    rows: Records,
    light: Lighting,
    illumination: Floats,
    column: Floats,
    depth_m: Field,
    labels: Bytes,
) -> None:
    for index in range(HORIZON_ROW_PX + 1, HEIGHT_PX):
        if labels[index] != _SKY:
            continue
        row = rows[index - HORIZON_ROW_PX - 1]
        colour, label = _shade_ground_pixel(ground, ray, right, row)
        x_m = ray[0] + row.depth_m * ray[3]
        y_m = ray[1] + row.depth_m * ray[4]
        gain = illumination[index]
        texture = row.tone * sample_noise_bilinear(ground, x_m * 2.5, y_m * 2.5, TONE)
        texture += row.grain * sample_noise_nearest(ground, x_m * 25, y_m * 25, GRAIN)
        if light.shadow > 0:
            shade = sample_noise_bilinear(
                ground, (x_m + light.shade_shift_m) * 1.7, (y_m - light.shade_shift_m) * 1.7, SHADE
            )
            gain = min(gain, 1 - light.shadow * clamp_unit((shade - light.shade_threshold) * row.sharpness))
        _set_pixel(column, index, scale_colour(colour, gain * (1 + (2.2 * texture if label == TERRAIN else texture))))
        depth_m[index] = row.depth_m
        labels[index] = label


@inline_kernel
def _expose_column(column: Floats, depth_m: Field, light: Lighting, sky: Floats, noise: Field, levels: Bytes) -> None:
    """Convert a column's surface colours to (3, H) 8-bit levels. The loops have no branches, so they vectorize."""
    for channel in range(3):
        gain = light.gain[channel]
        haze = light.haze[channel]
        for row in range(HEIGHT_PX):
            near = column[channel, row] * gain
            hazy = near + (haze - near) * min(depth_m[row] * (1 / _HAZE_M), 1.0)
            clear = sky[channel, row]
            level = 255 * (hazy if depth_m[row] < np.inf else clear) + noise[row] * light.noise_levels + 0.5
            levels[channel, row] = np.int32(min(max(level, 0.0), 255.0))


@compile_kernel
def _render_columns(
    mount: Floats,
    focal_px: float,
    rows: Records,
    ground: Ground,
    boxes: Records,
    spans_px: Floats,
    light: Lighting,
    sky: Floats,
    noise: Field,
) -> tuple[Bytes, Field, Bytes]:
    """Return (H, W, 3) colours, and (W, H) depths and labels."""
    colours = np.empty((HEIGHT_PX, WIDTH_PX, 3), np.uint8)
    levels = np.empty((3, HEIGHT_PX), np.uint8)
    all_labels = np.full((WIDTH_PX, HEIGHT_PX), _SKY, np.uint8)
    depths_m = np.full((WIDTH_PX, HEIGHT_PX), np.inf, np.float32)
    column = np.zeros((3, HEIGHT_PX))
    illumination = np.empty(HEIGHT_PX)
    right = (-mount[0, 1], -mount[1, 1])
    for u in range(WIDTH_PX):
        lateral = (u - CENTRE_COLUMN_PX) / focal_px
        ray = mount[0, 3], mount[1, 3], mount[2, 3], mount[0, 0] + lateral * right[0], mount[1, 0] + lateral * right[1]
        depth_m = depths_m[u]
        labels = all_labels[u]
        illumination[:] = 1.0
        for index in range(len(boxes)):
            if spans_px[index, 0] <= u <= spans_px[index, 1]:
                _draw_box(boxes[index], ray, focal_px, light, column, depth_m, labels)
                _cast_shadows(boxes[index], ray, focal_px, light, illumination)
        _draw_ground(ground, ray, right, rows, light, illumination, column, depth_m, labels)
        _expose_column(column, depth_m, light, sky, noise[u * HEIGHT_PX :], levels)
        for row in range(HEIGHT_PX):
            colours[row, u, 0] = levels[0, row]
            colours[row, u, 1] = levels[1, row]
            colours[row, u, 2] = levels[2, row]
    return colours, depths_m, all_labels
