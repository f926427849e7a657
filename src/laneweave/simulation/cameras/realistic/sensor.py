"""From radiance to an 8-bit image: exposure, white balance, tone curve, blur, noise and compression."""

import io
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from laneweave.geometry.jit import compile_kernel
from laneweave.model.arrays import Bools, Floats
from laneweave.simulation.cameras.ground import Field

Bytes = NDArray[np.uint8]

_TONE_STEPS = 4096
_MAX_RADIANCE = 2.0
_NOISE_COUNT = 1 << 20


def develop_image(radiance: Field, is_ground: Bools, is_dusk: bool, rng: np.random.Generator) -> Bytes:
    """Return (H, W, 3) RGB from linear ``radiance``, through a camera with random properties."""
    luminance = np.minimum(radiance[::8, ::8, 1], 1.5)
    metered = np.average(luminance, weights=0.25 + is_ground[::8, ::8])
    exposure = (rng.uniform(0.03, 0.12) if is_dusk else rng.uniform(0.11, 0.3)) / max(metered, 1e-3)
    blueness = rng.uniform(-0.1, 0.55) if is_dusk else rng.normal(0, 0.04)
    gains = exposure * np.exp(blueness * np.array((-0.8, 0, 1)) + rng.normal(0, 0.015, 3))
    saturation = rng.uniform(0.65, 1.15)
    colour_matrix = gains[:, None] * (saturation * np.eye(3) + (1 - saturation) * np.array((0.3, 0.55, 0.15)))
    levels = np.linspace(0, _MAX_RADIANCE, _TONE_STEPS)
    flare = rng.uniform(0, 0.012)
    tones = 255 * np.tanh((levels + flare) * 1.15) ** rng.uniform(0.45, 0.58) * 1.03
    noise = _get_unit_noise()[rng.integers(_NOISE_COUNT // 2) :][: is_ground.size].reshape(is_ground.shape)
    pixels = _apply_tone_curve(radiance, colour_matrix, rng.uniform(0, 0.35), tones, noise * rng.uniform(0.5, 5.0))
    image = Image.fromarray(pixels).filter(_sample_lens_kernel(is_dusk, rng))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=int(rng.integers(45, 96)))
    return np.array(Image.open(content))


def _sample_lens_kernel(is_dusk: bool, rng: np.random.Generator) -> ImageFilter.Kernel:
    """Return a Gaussian blur, sometimes stretched by horizontal motion, minus a wider one that sharpens."""
    y, x = np.mgrid[-1:2, -1:2]
    sigma_px = rng.uniform(0.6, 1.3) if is_dusk else rng.uniform(0.45, 0.85)
    squares = (x / rng.choice((1.0, 1.0, 1.8))) ** 2 + y**2
    narrow, wide = (np.exp(-squares / (2 * sigma**2)) for sigma in (sigma_px, 2 * sigma_px))
    sharpening = rng.uniform(0, 0.7)
    weights = (1 + sharpening) * narrow / narrow.sum() - sharpening * wide / wide.sum()
    return ImageFilter.Kernel((3, 3), weights.ravel().tolist(), 1)


@cache
def _get_unit_noise() -> Field:
    return np.random.default_rng(0).standard_normal(_NOISE_COUNT, np.float32)


@compile_kernel
def _apply_tone_curve(radiance: Field, colour_matrix: Floats, vignetting: float, tones: Floats, noise: Field) -> Bytes:
    height, width, _ = radiance.shape
    pixels = np.empty(radiance.shape, np.uint8)
    falloff = vignetting * 4 / (height**2 + width**2)
    for row in range(height):
        for column in range(width):
            gain = (1 - falloff * ((row - height / 2) ** 2 + (column - width / 2) ** 2)) * (_TONE_STEPS / _MAX_RADIANCE)
            for channel in range(3):
                level = 0.0
                for source in range(3):
                    level += colour_matrix[channel, source] * radiance[row, column, source]
                tone = tones[min(max(int(level * gain), 0), _TONE_STEPS - 1)] + noise[row, column]
                pixels[row, column, channel] = int(min(max(tone, 0.0), 255.0))
    return pixels
