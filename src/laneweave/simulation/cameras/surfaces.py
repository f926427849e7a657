"""The colour and class of a patch of ground, and of a point on a box."""

import math

import numpy as np

from laneweave.geometry.jit import Record, inline_kernel
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.simulation.cameras.boxes import BUILDING, BUS, CABIN, CARGO, HOARDING, VAN
from laneweave.simulation.cameras.ground import CELL_M, NOISE_TEXELS, PAINT_RADIUS_M, Field, Ground

ROAD, PAINT, PAVEMENT, TERRAIN = map(SCENE_CLASSES.index, ("road", "paint", "pavement", "terrain"))
TONE, WEAR, SHADE, GRAIN = range(4)

Colour = tuple[float, float, float]
Footprint = tuple[float, float, float, float]
"""The two sides of a patch of ground, each as x and y in metres."""

_PER_CELL_M = 1 / CELL_M
_KERB_M = 0.22
_GUTTER_M = 0.1
_OUTLINE_M = 0.12
_GLASS = (0.09, 0.12, 0.16)
_TYRE = (0.04, 0.04, 0.04)


@inline_kernel
def clamp_unit(value: float) -> float:
    """Clamp to between 0 and 1."""
    return min(max(value, 0.0), 1.0)


@inline_kernel
def _get_fractional_part(value: float) -> float:
    return value - np.floor(value)


@inline_kernel
def mix_colours(first: Colour, second: Colour, fraction: float) -> Colour:
    """Interpolate linearly from ``first`` to ``second``."""
    rest = 1 - fraction
    return (
        first[0] * rest + second[0] * fraction,
        first[1] * rest + second[1] * fraction,
        first[2] * rest + second[2] * fraction,
    )


@inline_kernel
def scale_colour(colour: Colour, gain: float) -> Colour:
    """Multiply each channel by ``gain``."""
    return colour[0] * gain, colour[1] * gain, colour[2] * gain


@inline_kernel
def sample_noise_nearest(ground: Ground, u: float, v: float, layer: int) -> float:
    """Sample a noise layer at texel coordinates, by nearest neighbour."""
    return ground.noise[math.floor(v) & (NOISE_TEXELS - 1), math.floor(u) & (NOISE_TEXELS - 1), layer]


@inline_kernel
def sample_noise_bilinear(ground: Ground, u: float, v: float, layer: int) -> float:
    """Sample a noise layer at texel coordinates, by bilinear interpolation."""
    column = math.floor(u)
    row = math.floor(v)
    last = NOISE_TEXELS - 1
    noise = ground.noise
    right = _get_fractional_part(u)
    up = _get_fractional_part(v)
    low = noise[row & last, column & last, layer] * (1 - right) + noise[row & last, (column + 1) & last, layer] * right
    row = (row + 1) & last
    high = noise[row, column & last, layer] * (1 - right) + noise[row, (column + 1) & last, layer] * right
    return low + (high - low) * up


@inline_kernel
def _compute_inverse_width(footprint: Footprint, x: float, y: float) -> float:
    """Return 1 over a footprint's width in a direction."""
    return 1 / math.sqrt((footprint[0] * x + footprint[1] * y) ** 2 + (footprint[2] * x + footprint[3] * y) ** 2 + 1e-6)


@inline_kernel
def _compute_band_coverage(position_m: float, from_m: float, to_m: float, inverse_width: float) -> float:
    """Return the fraction of a footprint that lies between two parallel edges."""
    return clamp_unit((position_m - from_m) * inverse_width + 0.5) - clamp_unit(
        (position_m - to_m) * inverse_width + 0.5
    )


@inline_kernel
def _sample_distance_field(field: Field, u: float, v: float, footprint: Footprint) -> tuple[float, float]:
    """Return a signed distance, and 1 over how much it varies across the footprint."""
    column = int(u)
    row = int(v)
    right = u - column
    up = v - row
    low = field[row, column]
    high = field[row + 1, column]
    low_step = field[row, column + 1] - low
    high_step = field[row + 1, column + 1] - high
    rise = high + high_step * right - low - low_step * right
    inverse_width = _compute_inverse_width(
        footprint, (low_step + (high_step - low_step) * up) * _PER_CELL_M, rise * _PER_CELL_M
    )
    return low + low_step * right + rise * up, inverse_width


@inline_kernel
def _compute_paint_coverage(segment: Record, x_m: float, y_m: float, footprint: Footprint) -> tuple[float, bool]:
    """Return the painted fraction of a footprint, and whether its centre is painted."""
    along_m = (x_m - segment.x_m) * segment.cos + (y_m - segment.y_m) * segment.sin
    lateral_m = (y_m - segment.y_m) * segment.cos - (x_m - segment.x_m) * segment.sin
    inverse_width = _compute_inverse_width(footprint, -segment.sin, segment.cos)
    coverage = _compute_band_coverage(lateral_m, -segment.outer_m, segment.outer_m, inverse_width)
    if coverage == 0:
        return 0.0, False
    coverage -= _compute_band_coverage(lateral_m, -segment.inner_m, segment.inner_m, inverse_width)
    coverage *= _compute_band_coverage(
        along_m, segment.from_m, segment.to_m, _compute_inverse_width(footprint, segment.cos, segment.sin)
    )
    return coverage, segment.inner_m <= abs(lateral_m) <= segment.outer_m and segment.from_m <= along_m <= segment.to_m


@inline_kernel
def _integrate_stripes(periods: float) -> float:
    return 0.5 * math.floor(periods) + min(_get_fractional_part(periods), 0.5)


@inline_kernel
def _compute_zebra_coverage(ground: Ground, u: float, v: float, footprint: Footprint) -> tuple[float, bool]:
    """Like ``_compute_paint_coverage``. Stripes have an outline, which shows where a crossing ends."""
    outside_m, inverse_width = _sample_distance_field(ground.crossing_m, u, v, footprint)
    walk_direction_rad = ground.walk_direction_rad[int(v + 0.5), int(u + 0.5)]
    cos = math.cos(walk_direction_rad)
    sin = math.sin(walk_direction_rad)
    periods = (u * cos + v * sin) * CELL_M / ground.stripe_m
    half = 0.5 / (_compute_inverse_width(footprint, cos, sin) * ground.stripe_m)
    striped = (_integrate_stripes(periods + half) - _integrate_stripes(periods - half)) / (2 * half)
    coverage = _compute_band_coverage(outside_m, -_OUTLINE_M, 0.0, inverse_width) + striped * clamp_unit(
        0.5 - (outside_m + _OUTLINE_M) * inverse_width
    )
    return coverage, outside_m <= 0 and (outside_m >= -_OUTLINE_M or _get_fractional_part(periods) < 0.5)


@inline_kernel
def _get_material_colour(ground: Ground, index: int) -> Colour:
    return ground.colours[index, 0], ground.colours[index, 1], ground.colours[index, 2]


@inline_kernel
def _shade_road(ground: Ground, x_m: float, y_m: float, u: float, v: float, footprint: Footprint) -> tuple[Colour, int]:
    colour = _get_material_colour(ground, 0)
    label = ROAD
    repair = sample_noise_nearest(ground, 0.16 * x_m + 0.12 * y_m, 0.32 * y_m - 0.24 * x_m, GRAIN)
    if abs(repair) > 1.6:
        colour = scale_colour(colour, 1 - 0.07 * repair)
    row = int(v + 0.5)
    column = int(u + 0.5)
    coverage = 0.0
    painted = False
    paint = (0.92, 0.92, 0.9)
    if ground.crossing_m[row, column] < PAINT_RADIUS_M - 2 * CELL_M:
        coverage, painted = _compute_zebra_coverage(ground, u, v, footprint)
    if ground.paint_indices[row, column] >= 0:
        segment = ground.paint_segments[ground.paint_indices[row, column]]
        segment_coverage, on_segment = _compute_paint_coverage(segment, x_m, y_m, footprint)
        if segment.yellow and segment_coverage > 0.5 * coverage:
            paint = (0.92, 0.74, 0.14)
        coverage = coverage + segment_coverage * (1 - coverage)
        painted = painted or on_segment
    if coverage > 0:
        worn = ground.wear * clamp_unit(0.2 + 0.45 * sample_noise_bilinear(ground, x_m * 1.2, y_m * 1.2, WEAR))
        colour = mix_colours(colour, paint, coverage * (1 - worn))
    return colour, PAINT if painted else label


@inline_kernel
def shade_ground(ground: Ground, x_m: float, y_m: float, footprint: Footprint) -> tuple[Colour, int]:
    """Return the mean colour of a footprint under a metre long, and the class at its centre."""
    u = (x_m - ground.x_m) * _PER_CELL_M
    v = (y_m - ground.y_m) * _PER_CELL_M
    if not (0 <= u < ground.kerb_m.shape[1] - 1 and 0 <= v < ground.kerb_m.shape[0] - 1):
        return _get_material_colour(ground, 3), TERRAIN
    kerb_m = ground.kerb_m[int(v), int(u)]
    if kerb_m > ground.pavement_m + 0.8:
        return _get_material_colour(ground, 3), TERRAIN
    colour, label = _shade_road(ground, x_m, y_m, u, v, footprint)
    if kerb_m < -PAINT_RADIUS_M:
        return colour, label
    kerb_m, inverse_width = _sample_distance_field(ground.kerb_m, u, v, footprint)
    # The ground is flat, so a dark gutter represents the kerb's face.
    colour = scale_colour(colour, 1 - 0.5 * _compute_band_coverage(kerb_m, -_GUTTER_M, 0.0, inverse_width))
    colour = scale_colour(colour, clamp_unit(0.5 - kerb_m * inverse_width))
    for index, from_m, to_m in ((1, 0.0, _KERB_M), (2, _KERB_M, ground.pavement_m), (3, ground.pavement_m, 1e3)):
        added = scale_colour(
            _get_material_colour(ground, index), _compute_band_coverage(kerb_m, from_m, to_m, inverse_width)
        )
        colour = colour[0] + added[0], colour[1] + added[1], colour[2] + added[2]
    return colour, label if kerb_m <= 0 else PAVEMENT if kerb_m < ground.pavement_m else TERRAIN


@inline_kernel
def shade_box_side(box: Record, along_m: float, up_m: float, at_end: bool) -> Colour:
    """Return the colour of a box's side, ``along_m`` from its middle."""
    colour = box.red, box.green, box.blue
    from_edge_m = (box.half_width_m if at_end else box.half_length_m) - abs(along_m)
    if box.texture == BUILDING:
        return (
            mix_colours(colour, _GLASS, 0.7)
            if _get_fractional_part(along_m * 0.4) < 0.5 and 0.35 < _get_fractional_part(up_m * 0.33) < 0.8
            else colour
        )
    if box.texture == HOARDING:
        return scale_colour(
            colour, 0.7 if _get_fractional_part(along_m * 0.5) < 0.05 or up_m > box.height_m - 0.12 else 1.0
        )
    if up_m < 0.22 or (not at_end and (from_edge_m - 0.9) ** 2 + (up_m - 0.32) ** 2 < 0.13):
        return _TYRE
    if at_end and 0.62 < up_m < 0.8 and 0.08 < from_edge_m < 0.45:
        return 0.65, 0.1, 0.08
    if box.texture == CABIN:
        glazed = 0.66 * box.height_m < up_m < box.height_m - 0.08
    elif box.texture == VAN:
        glazed = 1.2 < up_m < box.height_m - 0.3 and (at_end or along_m > 0.7)
    elif box.texture == CARGO:
        glazed = 1.5 < up_m < 2.3 and not at_end and along_m > box.half_length_m - 1.4
    else:
        glazed = box.texture == BUS and 1.3 < up_m < box.height_m - 0.6 and _get_fractional_part(along_m * 0.65) > 0.08
    if glazed and from_edge_m > 0.12:
        return _GLASS
    return scale_colour(colour, 0.75 + 0.25 * clamp_unit(up_m))
