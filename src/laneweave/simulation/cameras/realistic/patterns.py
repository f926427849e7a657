"""Procedural tileable textures of ground and vegetation.

Each function returns (T, T, 4) RGBA from 0 to 255. Alpha is the weight of the face's colour, or the coverage of a
cutout. ``NEUTRAL`` with full alpha reproduces the face's colour.
"""

import math

import numpy as np
from PIL import Image, ImageDraw

from laneweave.model.arrays import Floats

TEXELS = 256
NEUTRAL = 180


def sample_noise(rng: np.random.Generator, slope: float, min_cycles: float = 1.0) -> Floats:
    """Return (T, T) noise with unit standard deviation, whose amplitude falls as frequency ** -slope."""
    cycles = TEXELS * np.hypot(np.fft.fftfreq(TEXELS)[:, None], np.fft.rfftfreq(TEXELS))
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(TEXELS, TEXELS))) * np.maximum(cycles, min_cycles) ** -slope)
    return np.asarray((noise - noise.mean()) / noise.std())


def build_tinted_texture(gain: Floats, alpha: Floats | float = 255.0) -> Floats:
    """Return a texture that multiplies the face's gamma-encoded colour by a (T, T) or (T, T, 3) ``gain``."""
    texture = np.empty((TEXELS, TEXELS, 4))
    texture[..., :3] = NEUTRAL * np.atleast_3d(gain)
    texture[..., 3] = alpha
    return texture


def draw_noise(rng: np.random.Generator) -> Floats:
    """Independent noise in each channel, from smooth (red) to rough (blue)."""
    return build_tinted_texture(1 + 0.12 * np.dstack([sample_noise(rng, slope, 2.0) for slope in (2.0, 1.4, 1.0)]))


def draw_asphalt(rng: np.random.Generator) -> Floats:
    """Grain with light aggregate and dark stains."""
    grain = rng.uniform(0.03, 0.08) * sample_noise(rng, rng.uniform(0.1, 0.6)) + 0.025 * sample_noise(rng, 1.1, 4)
    aggregate = rng.uniform(0, 0.3) * (sample_noise(rng, 0.8, 50) > rng.uniform(1.8, 3.0))
    stains = rng.uniform(0, 0.4) * np.clip(sample_noise(rng, 2.2, 9) - 2.5, 0, 0.6)
    return build_tinted_texture(1 + grain + aggregate - stains)


def draw_blocks(rng: np.random.Generator, rows: int, columns: int, stagger: float, joint_gain: float) -> Floats:
    """Slabs or bricks with joints, and a tone for each block."""
    v, u = np.mgrid[:TEXELS, :TEXELS] / TEXELS
    row = (v * rows).astype(int)
    u = (u * columns + stagger * (row % 2)) % columns
    tones = 1 + rng.normal(0, rng.uniform(0.01, 0.04 if rows < 8 else 0.1), (rows, columns, 1))
    tones = tones + rng.normal(0, 0.008, (rows, columns, 3))
    joint = rng.uniform(1.0, 2.2) / TEXELS
    is_joint = (u % 1 < joint * columns) | (v * rows % 1 < joint * rows)
    gain = np.where(is_joint, joint_gain, 1.0) + 0.03 * sample_noise(rng, 0.8)
    return build_tinted_texture(tones[row, u.astype(int)] * gain[..., None])


def draw_slabs(rng: np.random.Generator) -> Floats:
    """Concrete panels."""
    return draw_blocks(
        rng, int(rng.choice((2, 2, 4, 6))), int(rng.integers(2, 6)), rng.choice((0, 0, 0.5)), rng.uniform(0.5, 0.9)
    )


def draw_bricks(rng: np.random.Generator) -> Floats:
    """Bricks or setts."""
    return draw_blocks(rng, int(rng.choice((16, 24, 32))), int(rng.integers(9, 16)), 0.5, rng.uniform(0.6, 1.15))


def draw_grass(rng: np.random.Generator) -> Floats:
    """Grass or soil with dry patches."""
    dryness = rng.uniform(0.02, 0.07) * sample_noise(rng, 1.3, 2)[..., None] * (1.0, 0.3, 0.6)
    return build_tinted_texture(1 + dryness + 0.15 * sample_noise(rng, rng.uniform(0.4, 0.9), 5)[..., None])


def draw_road_damage(rng: np.random.Generator) -> Floats:
    """Cracks in red, repairs and manhole covers in green, and tar seams in blue."""
    layers = [Image.new("L", (2 * TEXELS,) * 2, NEUTRAL) for _ in range(3)]
    cracks, repairs, seams = map(ImageDraw.Draw, layers)
    for canvas, count, width, roughness in ((cracks, 14, 1, 0.7), (seams, 4, 3, 0.25)):
        for _ in range(rng.integers(1, count + 1)):
            headings_rad = rng.integers(4) * math.pi / 2 + rng.normal(0, roughness, 70)
            headings_rad += rng.normal(0, 0.1, 70).cumsum()
            steps = rng.uniform(1, 6) * np.column_stack((np.cos(headings_rad), np.sin(headings_rad)))
            canvas.line((rng.uniform(60, 450, 2) + steps.cumsum(axis=0)).ravel().tolist(), 40, width)
    for _ in range(rng.integers(1, 5)):
        corner = rng.uniform(0, 300, 2)
        tone = int(NEUTRAL * rng.uniform(0.78, 1.15))
        repairs.rectangle((*corner, *(corner + rng.uniform(20, 210, 2))), tone, int(tone * rng.uniform(0.7, 1)))
    for corner in rng.uniform(0, 480, (2, 2)):
        repairs.ellipse((*corner, *(corner + 22)), int(rng.uniform(110, 215)), 100, 2)
    return build_tinted_texture(np.asarray(Image.merge("RGB", layers).reduce(2)) / NEUTRAL)


def draw_foliage(rng: np.random.Generator) -> Floats:
    """A cutout of a round cluster of leaves."""
    image = Image.new("RGBA", (TEXELS, TEXELS), (150, 150, 150, 0))
    canvas = ImageDraw.Draw(image)
    leaf = rng.uniform(3, 7)
    twigs = np.clip(rng.normal(128, 48, (40, 2)), 30, 226)
    count = int(rng.uniform(14_000, 26_000) / leaf**2)
    centres = twigs[rng.integers(40, size=count)] + rng.normal(0, 11, (count, 2))
    outlines = centres[:, None] + rng.normal(0, leaf * 0.8, (count, 4, 2))
    colours = np.linspace(110, 205, count)[:, None] * rng.uniform(0.7, 1.2, (count, 1)) + rng.normal(0, 5, (count, 3))
    for outline, colour in zip(outlines.reshape(count, -1).tolist(), colours.astype(int).tolist(), strict=True):
        canvas.polygon(outline, (*colour, 255))
    return np.asarray(image, dtype=float)


def draw_fence(rng: np.random.Generator) -> Floats:
    """A cutout of railings, or of the rails of a guard rail."""
    v, u = np.mgrid[:TEXELS, :TEXELS] / TEXELS
    bars = u * rng.choice((1, 8, 14, 20)) % 1 < rng.uniform(0.08, 0.3)
    rails = (v * rng.integers(1, 4) + 0.001) % 1 > rng.uniform(0.6, 0.95)
    gain = 1 + 0.05 * sample_noise(rng, 1.0) + 0.12 * np.sin(v * 50)
    return build_tinted_texture(gain, 255.0 * (bars | rails | (u < 0.04)))
