"""The atlas of all textures with their mipmaps, and the kernel that samples it."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from laneweave.geometry.jit import inline_kernel
from laneweave.model.arrays import Floats
from laneweave.simulation.cameras.realistic import decals, patterns
from laneweave.simulation.cameras.realistic.patterns import NEUTRAL, TEXELS

Atlas = NDArray[np.uint32]
"""(textures, texels) of packed RGBA. Each row holds the mipmap levels from the finest to the coarsest."""

VARIANT_COUNT = 12
_LEVEL_COUNT = 9


class Texture(IntEnum):
    """A family of ``VARIANT_COUNT`` textures."""

    NOISE = 0
    ASPHALT = 1
    SLABS = 2
    BRICKS = 3
    GRASS = 4
    ROAD_DAMAGE = 5
    FOLIAGE = 6
    FENCE = 7
    UPPER_STOREY = 8
    GROUND_STOREY = 9
    POSTER = 10
    CLUTTER = 11
    VEHICLE_SIDE = 12
    VEHICLE_END = 13
    WHEEL = 14

    def sample_index(self, rng: np.random.Generator) -> int:
        """Return the atlas row of a random variant."""
        return self * VARIANT_COUNT + int(rng.integers(VARIANT_COUNT))


_DRAW_FUNCTIONS: dict[Texture, Callable[[np.random.Generator], Floats]] = {
    Texture.NOISE: patterns.draw_noise,
    Texture.ASPHALT: patterns.draw_asphalt,
    Texture.SLABS: patterns.draw_slabs,
    Texture.BRICKS: patterns.draw_bricks,
    Texture.GRASS: patterns.draw_grass,
    Texture.ROAD_DAMAGE: patterns.draw_road_damage,
    Texture.FOLIAGE: patterns.draw_foliage,
    Texture.FENCE: patterns.draw_fence,
    Texture.UPPER_STOREY: decals.draw_upper_storey,
    Texture.GROUND_STOREY: decals.draw_ground_storey,
    Texture.POSTER: decals.draw_poster,
    Texture.CLUTTER: decals.draw_clutter,
    Texture.VEHICLE_SIDE: decals.draw_vehicle_side,
    Texture.VEHICLE_END: decals.draw_vehicle_end,
    Texture.WHEEL: decals.draw_wheel,
}
UNTEXTURED = -1


@cache
def build_atlas() -> Atlas:
    """Draw all textures from a fixed seed."""
    rng = np.random.default_rng(0)
    return np.stack([_pack_mipmaps(_DRAW_FUNCTIONS[family](rng)) for family in Texture for _ in range(VARIANT_COUNT)])


def _pack_mipmaps(texture: Floats) -> Atlas:
    # CMYK has four independent channels, whereas Pillow would premultiply RGBA.
    image = Image.frombytes("CMYK", (TEXELS, TEXELS), texture.clip(0, 255).astype(np.uint8).tobytes())
    return np.frombuffer(b"".join(image.reduce(2**level).tobytes() for level in range(_LEVEL_COUNT)), "<u4")


@inline_kernel
def _blend_texels(first: int, second: int, weight: int) -> int:
    """Interpolate four channels, spaced 16 bits apart, by ``weight`` / 128."""
    return ((first * (128 - weight) + second * weight + 0x0040004000400040) >> 7) & 0x00FF00FF00FF00FF


@inline_kernel
def _load_texel(atlas: Atlas, texture: int, index: int) -> int:
    """Return red, blue, green and alpha at the bits 0, 16, 32 and 48."""
    packed = np.int64(atlas[np.uint64(texture), np.uint64(index)])
    return (packed & 0x00FF00FF) | ((packed & 0xFF00FF00) << 24)  # type: ignore[return-value]


@inline_kernel
def sample_texture(
    atlas: Atlas, texture: int, u: float, v: float, footprint: float
) -> tuple[float, float, float, float]:
    """Return bilinear RGB relative to ``NEUTRAL``, and alpha from 0 to 1. The texture has a period of 1."""
    size = TEXELS
    offset = 0
    while footprint * size > 1.5 and size > 1:
        offset += size * size
        size >>= 1
    x = math.floor((u * size - 0.5) * 128)
    y = math.floor((v * size - 0.5) * 128)
    left = (x >> 7) & (size - 1)
    right = (left + 1) & (size - 1)
    low = offset + ((y >> 7) & (size - 1)) * size
    high = offset + (((y >> 7) + 1) & (size - 1)) * size
    texel = _blend_texels(
        _blend_texels(_load_texel(atlas, texture, low + left), _load_texel(atlas, texture, low + right), x & 127),
        _blend_texels(_load_texel(atlas, texture, high + left), _load_texel(atlas, texture, high + right), x & 127),
        y & 127,
    )
    scale = 1 / NEUTRAL
    return (texel & 255) * scale, (texel >> 32 & 255) * scale, (texel >> 16 & 255) * scale, (texel >> 48) * (1 / 255)
