"""Orthophotos as sparse, tiled RGBA GeoTIFF files, through rasterio."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.errors import RasterioError
from rasterio.windows import Window

from laneweave.georeferencing.projection import from_degrees, get_site_crs, to_degrees
from laneweave.model import Reference
from laneweave.model.arrays import Floats
from laneweave.model.raster import RasterTile
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import replace_atomically

TILE_PX = 512
MAX_BLOCK_COUNT = 20_000_000
"""Of the bounding box. The file's index takes 16 bytes for each, also for empty ones."""
_SOFTWARE = "laneweave"
_CACHE_BYTES = 32 << 20
_MAX_READ_PIXELS = 30_000_000


def write_geotiff(
    path: Path, tiles: Iterable[RasterTile], bounds_m: Floats, pixel_m: float, site: str, reference: Reference | None
) -> None:
    """Write north-up tiles of ``TILE_PX`` pixels as they arrive. Without ``reference`` the file has no CRS.

    ``bounds_m`` is the (2, 2) minimum and maximum corner in the site frame, which must lie on the tiles' grid.
    """
    width_px, height_px = np.rint((bounds_m[1] - bounds_m[0]) / pixel_m).astype(int).tolist()
    if width_px * height_px > MAX_BLOCK_COUNT * TILE_PX**2:
        raise InputError(
            f"{path}: the drives span {width_px * pixel_m / 1000:,.0f} x {height_px * pixel_m / 1000:,.0f} km, but an "
            f"orthophoto's limit is {MAX_BLOCK_COUNT * (TILE_PX * pixel_m / 1000) ** 2:,.0f} km²: use fewer drives"
        )
    top_left_m = np.array([bounds_m[0, 0], bounds_m[1, 1]])
    offset_m = reference.offset_m if reference else (0.0, 0.0)
    left_m, top_m = top_left_m + offset_m
    profile = {
        "width": width_px,
        "height": height_px,
        "crs": reference and get_site_crs(reference).to_wkt(),
        "transform": rasterio.Affine(pixel_m, 0, left_m, 0, -pixel_m, top_m),
        **{"count": 4, "dtype": "uint8", "photometric": "RGB", "alpha": "YES", "compress": "DEFLATE", "predictor": 2},
        **{"tiled": True, "blockxsize": TILE_PX, "blockysize": TILE_PX, "sparse_ok": True, "bigtiff": "YES"},
    }
    with replace_atomically(path) as temporary_path, rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, GDAL_PAM_ENABLED=False):
        try:
            with rasterio.open(temporary_path, "w", "GTiff", **profile) as dataset:
                dataset.update_tags(TIFFTAG_SOFTWARE=_SOFTWARE, SITE=site, OFFSET_X=offset_m[0], OFFSET_Y=offset_m[1])
                for tile in tiles:
                    column, row = np.rint((tile.corners_m[0] - top_left_m) * (1, -1) / pixel_m).astype(int).tolist()
                    dataset.write(np.moveaxis(tile.pixels, 2, 0), window=Window(column, row, TILE_PX, TILE_PX))
        except RasterioError as error:
            raise InputError(f"cannot write {path}: {error.__cause__ or error}") from None


def is_laneweave_geotiff(path: Path) -> bool:
    """Return whether ``write_geotiff`` wrote the file at ``path``."""
    try:
        with _open_geotiff(path) as dataset:
            return dataset.tags().get("TIFFTAG_SOFTWARE") == _SOFTWARE
    except InputError:
        return False


def read_geotiff_frame(path: Path) -> tuple[str | None, Reference | None]:
    """Return the file's site and its frame, each ``None`` if the file does not record it."""
    with _open_geotiff(path) as dataset:
        return dataset.tags().get("SITE"), _get_reference(dataset)


def read_geotiff_tiles(
    path: Path, reference: Reference | None, bounds_m: Floats | None, min_pixel_m: float, max_pixels: int
) -> list[RasterTile]:
    """Read the non-empty tiles, scaled down by a power of two.

    Args:
        reference: The frame of the result. If it or the file's is ``None``, the two are assumed to be the same.
        bounds_m: The (2, 2) minimum and maximum corner of the area to read, or ``None`` for all.
        min_pixel_m: Detail finer than this is not needed.
        max_pixels: The limit of the tiles' total size.
    """
    with _open_geotiff(path) as dataset:
        source = _get_reference(dataset)
        offset_m = np.array(source.offset_m if source else (0.0, 0.0))
        file_from_pixels = np.reshape(tuple(dataset.transform), (3, 3))[:2]
        windows = _list_windows(dataset)
        corners_px = np.array([[(x, y), (x + width, y), (x, y + height)] for x, y, width, height in windows])
        corners_m = corners_px.reshape(-1, 2) @ file_from_pixels[:, :2].T + file_from_pixels[:, 2] - offset_m
        if windows and source and reference and source != reference:
            corners_m = from_degrees(to_degrees(corners_m, source), reference)
        corners_m = corners_m.reshape(-1, 3, 2)
        indices = np.flatnonzero(_overlaps_bounds(corners_m, bounds_m)).tolist()
        pixel_count = sum(windows[index][2] * windows[index][3] for index in indices)
        factor = 1
        while factor < TILE_PX and (pixel_count > max_pixels * factor**2 or 2 * factor * dataset.res[0] <= min_pixel_m):
            factor *= 2
        tiles = (RasterTile(_read_window(dataset, windows[index], factor), corners_m[index]) for index in indices)
        return [tile for tile in tiles if tile.pixels[..., 3].any()]


def _overlaps_bounds(corners_m: Floats, bounds_m: Floats | None) -> np.ndarray:
    if bounds_m is None:
        return np.ones(len(corners_m), dtype=bool)
    all_corners_m = np.concatenate((corners_m, corners_m[:, 1:2] + corners_m[:, 2:] - corners_m[:, :1]), axis=1)
    return ((all_corners_m.min(axis=1) < bounds_m[1]) & (all_corners_m.max(axis=1) > bounds_m[0])).all(axis=1)


def _get_reference(dataset: rasterio.DatasetReader) -> Reference | None:
    if dataset.crs is None:
        return None
    tags = dataset.tags()
    code = dataset.crs.to_epsg(confidence_threshold=100)
    offset_m = (float(tags.get("OFFSET_X", 0)), float(tags.get("OFFSET_Y", 0)))
    reference = Reference(f"EPSG:{code}" if code else dataset.crs.to_wkt(), offset_m)
    get_site_crs(reference)
    return reference


def _list_windows(dataset: rasterio.DatasetReader) -> list[tuple[int, int, int, int]]:
    """Return the column, row, width and height of each tile, except those that a sparse file omits."""
    is_tiled = dataset.block_shapes[0] == (TILE_PX, TILE_PX)
    return [
        (column, row, min(TILE_PX, dataset.width - column), min(TILE_PX, dataset.height - row))
        for row, column in product(range(0, dataset.height, TILE_PX), range(0, dataset.width, TILE_PX))
        if not is_tiled or dataset.get_tag_item(f"BLOCK_OFFSET_{column // TILE_PX}_{row // TILE_PX}", "TIFF", 1)
    ]


def _read_window(dataset: rasterio.DatasetReader, window: tuple[int, int, int, int], factor: int) -> np.ndarray:
    shape = (max(1, window[3] // factor), max(1, window[2] // factor))
    options = {"window": Window(*window), "resampling": Resampling.average}
    colors = dataset.read((1, 2, 3), out_shape=(3, *shape), **options)
    return np.dstack((*colors, dataset.read_masks(1, out_shape=shape, **options)))


@contextmanager
def _open_geotiff(path: Path) -> Iterator[rasterio.DatasetReader]:
    # The check also keeps GDAL from treating the path as a URL.
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
            rasterio.open(path.absolute(), driver="GTiff") as dataset,
        ):
            if dataset.count < 3 or dataset.dtypes[0] != "uint8" or dataset.transform.is_identity:
                raise InputError("expected an 8-bit RGB or RGBA image with a geotransform")
            is_too_large = dataset.width * dataset.height > MAX_BLOCK_COUNT * TILE_PX**2
            if is_too_large or np.prod(dataset.block_shapes[0]) > _MAX_READ_PIXELS:
                raise InputError(f"{dataset.width:,} x {dataset.height:,} pixels are too many: crop it, or tile it")
            yield dataset
    except (RasterioError, ValueError, InputError) as error:
        raise InputError(f"cannot read the orthophoto {path}: {error.__cause__ or error}") from None
