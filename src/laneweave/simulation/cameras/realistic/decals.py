"""Procedural textures of buildings, vehicles and street furniture, as in ``patterns.py``. Row 0 is the bottom."""

from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from laneweave.model.arrays import Floats
from laneweave.simulation.cameras.realistic.patterns import NEUTRAL, TEXELS, draw_blocks, sample_noise

WHEEL_POSITIONS = (0.19, 0.81)
"""As fractions of a vehicle's length."""

Rgba = tuple[int, ...]
_BLACK = (22, 22, 24, 0)


def _sample_colour(rng: np.random.Generator, low: float = 20, high: float = 240, saturation: float = 0.08) -> Rgba:
    return (*np.clip(rng.uniform(low, high) * rng.normal(1, saturation, 3), 0, 255).astype(int).tolist(), 0)


def _get_tinted_grey(gain: float) -> Rgba:
    return (int(NEUTRAL * gain),) * 3 + (255,)


def _draw_random_shapes(
    canvas: ImageDraw.ImageDraw, box: tuple[float, ...], count: int, high: float, rng: np.random.Generator
) -> None:
    """Draw a dead leaves model: overlapping shapes with power-law sizes have the statistics of natural images."""
    for _ in range(count):
        size = np.minimum(3 / rng.random() ** 0.7 * rng.uniform(0.4, 3, 2), np.subtract(box[2:], box[:2]) * 0.6)
        corner = box[:2] + rng.random(2) * (np.subtract(box[2:], box[:2]) - size)
        draw_shape = canvas.rectangle if rng.random() < 0.7 else canvas.ellipse
        draw_shape((*corner, *(corner + size)), _sample_colour(rng, 15, high, rng.choice((0.04, 0.04, 0.3))))


def _create_wall(rng: np.random.Generator) -> Image.Image:
    rows, columns = ((64, 36), (64, 36), (8, 6), (2, 3), (1, 1), (24, 1))[rng.integers(6)]
    wall = draw_blocks(rng, rows, columns, 0.5, rng.uniform(0.8, 1.1))
    return Image.fromarray(wall.clip(0, 255).astype(np.uint8))


def _draw_window(
    canvas: ImageDraw.ImageDraw, box: tuple[float, ...], frame: Rgba, panes: np.ndarray, rng: np.random.Generator
) -> None:
    left, bottom, right, top = box
    canvas.rectangle(box, _sample_colour(rng, 20, 95))
    _draw_random_shapes(canvas, box, int((right - left) * (top - bottom) / 350), rng.uniform(60, 190), rng)
    canvas.rectangle((left, top - 7, right, top), _BLACK)
    for x in np.linspace(left, right, panes[0] + 1):
        canvas.line((x, bottom, x, top), frame, 2)
    for y in np.linspace(bottom, top, panes[1] + 1):
        canvas.line((left, y, right, y), frame, 3)


def draw_upper_storey(rng: np.random.Generator) -> Floats:
    """One storey with two to four windows."""
    image = _create_wall(rng)
    canvas = ImageDraw.Draw(image)
    count = rng.integers(2, 5)
    half = TEXELS / count * rng.uniform(0.2, 0.47)
    bottom, top = rng.uniform((20, 190), (90, 235))
    frame = _sample_colour(rng)
    trim = _sample_colour(rng, 110, 220, 0.03)
    panes = rng.integers(1, 4, 2)
    canvas.rectangle((0, 0, TEXELS, rng.uniform(0, 16)), _get_tinted_grey(rng.uniform(0.6, 1.3)))
    for x in (np.arange(count) + 0.5) * TEXELS / count:
        canvas.rectangle((x - half - 2, bottom - 8, x + half + 2, top + rng.choice((0, 12))), trim)
        _draw_window(canvas, (x - half, bottom, x + half, top), frame, panes, rng)
    return np.asarray(image, dtype=float)


def draw_ground_storey(rng: np.random.Generator) -> Floats:
    """A plinth, doors, shop windows and signs."""
    image = _create_wall(rng)
    canvas = ImageDraw.Draw(image)
    plinth = rng.uniform(10, 70)
    canvas.rectangle((0, 0, TEXELS, plinth), _sample_colour(rng, 60, 200, 0.03))
    canvas.rectangle((0, 225, TEXELS, 240), _get_tinted_grey(rng.uniform(0.5, 1.3)))
    frame = _sample_colour(rng, 20, 200)
    edges = np.linspace(0, TEXELS, rng.integers(3, 6))
    for left, right in pairwise(edges):
        margin = (right - left) * rng.uniform(0.05, 0.33)
        if rng.random() < 0.8:
            box = (left + margin, 4 if rng.random() < 0.35 else plinth, right - margin, rng.uniform(160, 200))
            _draw_window(canvas, box, frame, rng.integers(1, 4, 2), rng)
        if rng.random() < 0.4:
            canvas.rectangle((left + 4, 200, right - 4, 228), _sample_colour(rng, saturation=0.3))
            _draw_random_shapes(canvas, (left + 8, 204, right - 8, 224), 14, 255, rng)
    return np.asarray(image, dtype=float)


def draw_poster(rng: np.random.Generator) -> Floats:
    """Random shapes on the face's colour, for signs, bins, hoardings and clothes."""
    image = Image.new("RGBA", (TEXELS, TEXELS), _get_tinted_grey(1))
    _draw_random_shapes(ImageDraw.Draw(image), (0, 0, TEXELS, TEXELS), int(rng.choice((15, 60, 250))), 240, rng)
    return np.asarray(image, dtype=float)


def draw_clutter(rng: np.random.Generator) -> Floats:
    """A cutout of rings, rods and panels, like parked bicycles or café furniture."""
    image = Image.new("RGBA", (TEXELS, TEXELS), (90, 90, 90, 0))
    canvas = ImageDraw.Draw(image)
    for x in rng.uniform(0, 160, 3):
        canvas.ellipse((x, 0, x + 95, 140), None, (45, 45, 45, 255), 9)
    for _ in range(14):
        colour = (*_sample_colour(rng, saturation=0.2)[:3], 255)
        canvas.line(rng.uniform((20, 0, 20, 100), (236, 150, 236, 250)).tolist(), colour, int(rng.choice((4, 7, 25))))
    return np.asarray(image, dtype=float)


def draw_vehicle_side(rng: np.random.Generator) -> Floats:
    """The body below the windows, from the rear to the front."""
    image = Image.new("RGBA", (TEXELS, TEXELS), _get_tinted_grey(1))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, 0, TEXELS, rng.uniform(55, 90)), _BLACK if rng.random() < 0.5 else _get_tinted_grey(0.75))
    crease = rng.uniform(110, 210)
    canvas.line((0, crease + 10, TEXELS, crease), _get_tinted_grey(rng.uniform(0.6, 0.9)), 5)
    for x in (66, 122, 180):
        canvas.line((x + 4, 60, x, TEXELS), _get_tinted_grey(0.4))
    for x in (74, 130):
        canvas.rectangle((x, 212, x + 11, 221), _sample_colour(rng, saturation=0))
    for position in WHEEL_POSITIONS:
        canvas.ellipse((position * TEXELS - 23, -25, position * TEXELS + 23, 195), (8, 8, 8, 0))
    canvas.polygon((0, 185, 16, 200, 24, 230, 0, 235), (150, 25, 25, 0))
    canvas.polygon((256, 160, 236, 175, 226, 205, 256, 205), (205, 210, 215, 0))
    return np.asarray(image, dtype=float)


def draw_vehicle_end(rng: np.random.Generator) -> Floats:
    """The rear in the left half and the front in the right half, each from the centre line to the side."""
    image = Image.new("RGBA", (TEXELS, TEXELS), _get_tinted_grey(1))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, 0, TEXELS, rng.uniform(70, 110)), _BLACK)
    canvas.line((0, 150, 128, 150), _get_tinted_grey(0.45), 4)
    canvas.rounded_rectangle((rng.uniform(55, 95), rng.uniform(175, 200), 127, 235), 8, (150, 22, 25, 0))
    canvas.rectangle((0, 160, 26, 192), _sample_colour(rng, 170, 240))
    canvas.rectangle((128, rng.uniform(120, 160), rng.uniform(175, 200), 200), _BLACK)
    canvas.rounded_rectangle((205, 168, 252, 208), 10, (215, 220, 225, 0), _BLACK, 3)
    canvas.rectangle((128, 98, 152, 126), _sample_colour(rng, 170, 240))
    canvas.ellipse((215, 100, 242, 125), _BLACK)
    return np.asarray(image, dtype=float)


def draw_wheel(rng: np.random.Generator) -> Floats:
    """A tyre round a rim with spokes."""
    v, u = np.mgrid[:TEXELS, :TEXELS] / (TEXELS / 2) - 1
    radius = np.hypot(u, v)
    rim = rng.uniform(0.58, 0.72)
    is_spoke = np.cos(np.arctan2(v, u) * rng.integers(5, 11)) > rng.uniform(-0.5, 0.5)
    is_metal = (radius < rim) & (is_spoke | (radius < 0.2) | (radius > rim - 0.06))
    grey = np.where(is_metal, rng.uniform(110, 215), np.where(radius < rim, 18, 42)) + 3 * sample_noise(rng, 1.0)
    return np.dstack((grey, grey, grey, np.zeros_like(grey)))
