"""Orthophoto tiles in the PNG image and in the HTML page."""

import base64
import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from laneweave.model.arrays import Floats
from laneweave.model.raster import RasterTile

_WEBP_QUALITY = 85


def draw_tiles(image: Image.Image, tiles: Sequence[RasterTile], to_pixels: Callable[[Floats], Floats]) -> None:
    """Draw ``tiles`` into ``image``. ``to_pixels`` maps (N, 2) site points to the image's pixels."""
    for tile in tiles:
        top_left, top_right, bottom_left = to_pixels(tile.corners_m)
        corners_px = np.array([top_left, top_right, bottom_left, top_right + bottom_left - top_left])
        start_px = np.floor(corners_px.min(axis=0)).clip(0, image.size).astype(int)
        size_px = np.ceil(corners_px.max(axis=0)).clip(0, image.size).astype(int) - start_px
        if size_px.all():
            height_px, width_px = tile.pixels.shape[:2]
            axes_px = np.column_stack(((top_right - top_left) / width_px, (bottom_left - top_left) / height_px))
            tile_from_patch = np.linalg.solve(axes_px, np.column_stack((np.eye(2), start_px - top_left)))
            patch = Image.fromarray(tile.pixels).transform(
                tuple(size_px.tolist()),
                Image.Transform.AFFINE,
                tile_from_patch.ravel().tolist(),
                Image.Resampling.BILINEAR,
            )
            image.paste(patch, tuple(start_px.tolist()), patch)


def encode_tile(tile: RasterTile, origin_m: Floats) -> dict[str, object]:
    """Return the object that ``page.js`` reads, with corners relative to ``origin_m``."""
    buffer = io.BytesIO()
    Image.fromarray(tile.pixels).save(buffer, "WEBP", quality=_WEBP_QUALITY, method=2)
    return {"corners": (tile.corners_m - origin_m).tolist(), "image": base64.b64encode(buffer.getvalue()).decode()}
