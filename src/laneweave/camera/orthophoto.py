"""The road surface from above: a weighted median of the images, projected onto the ground plane."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from laneweave.camera.ground_projection import GroundGrid, compute_ground_homography, project_to_ground
from laneweave.camera.images import read_rgb_image, read_unoccluded_mask
from laneweave.formats.cameras.video_poses import select_by_distance
from laneweave.formats.geotiff import TILE_PX, is_laneweave_geotiff, write_geotiff
from laneweave.georeferencing.poses import reproject_poses
from laneweave.georeferencing.projection import Origin, parse_reference
from laneweave.model import Reference
from laneweave.model.arrays import Floats
from laneweave.model.cameras import CameraLog, Shot
from laneweave.model.raster import RasterTile
from laneweave.model.reference import KNOWN_SITES
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically
from laneweave.runtime.overwrite import OverwriteError, read_existing_head
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.runtime.text import format_names

PIXEL_M = 0.1
MAX_RANGE_M = 20.0
MAX_SAMPLE_COUNT = 12
"""The median of each pixel is over this many views with the highest weights."""

_TILE_M = TILE_PX * PIXEL_M
_FULL_WEIGHT_RANGE_M = 8.0
"""Nearer views have similar weights, so that one view of a vehicle cannot have the majority."""
_FEATHER_FRACTION = 0.2
"""Of the image height. The border has vignetting, and often shows a bumper."""
_MEDIAN_QUANTILES = (0.35, 0.65)
"""An exact median jumps between cameras with different exposures, which looks like paint."""
_MIN_FRAME_SPACING_M = 1.0
_SUPERSAMPLING = 2

_TileKey = tuple[int, int]
"""The position of a tile's top left corner, in tiles along x and y."""


class _View(NamedTuple):
    shot: Shot
    image_from_site: Floats
    camera_xy_m: Floats
    bounds_m: Floats
    """(2, 2), the minimum and maximum corner of the visible ground within ``MAX_RANGE_M``."""


def write_orthophoto(
    logs: Iterable[CameraLog],
    out: PathLike,
    *,
    crs: str | None = None,
    origin: Origin | None = None,
    cache_directory: PathLike | None = None,
    progress: Progress = skip_progress,
) -> None:
    """Write the ground within 20 m of the cameras as a GeoTIFF with 0.1 m pixels. It needs no model.

    Args:
        logs: Camera logs of one site.
        out: A ``.tif`` file. An existing one is replaced only if it is an orthophoto from this function.
        crs, origin: The site's frame, as in ``georeference``. The default is that of GNSS poses or of a known site.
            Without any, the file has the site's x and y, and no coordinate system.
        cache_directory: Receives each finished tile, so that a repeated call resumes.
    """
    path = Path(out).expanduser()
    check_orthophoto_path(path)
    logs = [log for log in logs if log.frames]
    sites = sorted({log.site for log in logs})
    if len(sites) != 1:
        raise InputError(f"logs must have frames of exactly one site, got {len(sites)} sites ({format_names(sites)})")
    references = [parse_reference(crs, origin), *(log.reference for log in logs), KNOWN_SITES.get(sites[0])]
    reference = next(filter(None, references), None)
    views_by_tile = _index_views(logs, reference)
    if not views_by_tile:
        raise InputError(f"no camera of site {sites[0]!r} sees the ground within {MAX_RANGE_M:.0f} m: check the rig")
    keys = sorted(views_by_tile)
    bounds_m = np.array([np.min(keys, axis=0) - (0, 1), np.add(np.max(keys, axis=0), (1, 0))]) * _TILE_M
    tiles = (
        _load_or_render_tile(key, views_by_tile[key], cache_directory)
        for key in progress(keys, "Rendering the orthophoto", len(keys))
    )
    write_geotiff(path, tiles, bounds_m, PIXEL_M, sites[0], reference)


def check_orthophoto_path(path: Path) -> None:
    """Raise ``InputError`` unless an orthophoto can be written to ``path`` without destroying another file."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        raise InputError(f"out must have the suffix .tif, got {path}")
    if read_existing_head(path) and not is_laneweave_geotiff(path):
        raise OverwriteError(path, "is not an orthophoto that laneweave wrote,")


def _index_views(logs: Sequence[CameraLog], reference: Reference | None) -> dict[_TileKey, list[_View]]:
    views_by_tile = defaultdict(list)
    for log in logs:
        poses = np.array([frame.site_from_ego for frame in log.frames])
        if log.reference and reference:
            poses = reproject_poses(poses, log.reference, reference)
        # The frames of a stationary vehicle would outvote all others.
        for index in select_by_distance(poses[:, :2, 3], _MIN_FRAME_SPACING_M):
            for shot in log.frames[index].shots:
                if view := _build_view(shot, poses[index], log.ground_z_m):
                    (left, bottom), (right, top) = np.floor(view.bounds_m / _TILE_M).astype(int).tolist()
                    for key in product(range(left, right + 1), range(bottom + 1, top + 2)):
                        views_by_tile[key].append(view)
    return views_by_tile


def _build_view(shot: Shot, site_from_ego: Floats, ground_z_m: float) -> _View | None:
    """Return ``None`` if the camera sees no ground in range. The bounds come from samples that are 1 m apart."""
    image_from_site = compute_ground_homography(shot, site_from_ego, ground_z_m)
    camera_xy_m = (site_from_ego @ shot.ego_from_camera)[:2, 3]
    axis_m = np.arange(-MAX_RANGE_M, MAX_RANGE_M + 1)
    offsets_m = np.stack(np.meshgrid(axis_m, axis_m), -1).reshape(-1, 2)
    points_m = camera_xy_m + offsets_m[np.hypot(*offsets_m.T) <= MAX_RANGE_M]
    projected = points_m @ image_from_site[:, :2].T + image_from_site[:, 2]
    is_visible = (projected[:, :2] >= 0) & (projected[:, :2] < projected[:, 2:] * (shot.width_px, shot.height_px))
    points_m = points_m[is_visible.all(axis=1)]
    if not len(points_m):
        return None
    return _View(shot, image_from_site, camera_xy_m, np.array([points_m.min(axis=0) - 2, points_m.max(axis=0) + 2]))


def _load_or_render_tile(key: _TileKey, views: Sequence[_View], cache_directory: PathLike | None) -> RasterTile:
    top_left_m = np.array(key) * _TILE_M
    corners_m = top_left_m + np.array([[0, 0], [_TILE_M, 0], [0, -_TILE_M]])
    if cache_directory is None:
        return RasterTile(_render_tile(top_left_m, views), corners_m)
    path = Path(cache_directory).expanduser() / f"tile-{_compute_tile_digest(key, views)}.png"
    if not path.exists():
        buffer = io.BytesIO()
        Image.fromarray(_render_tile(top_left_m, views)).save(buffer, "PNG", compress_level=1)
        write_atomically(path, buffer.getvalue())
    with Image.open(path, formats=["PNG"]) as image:
        return RasterTile(np.asarray(image), corners_m)


def _compute_tile_digest(key: _TileKey, views: Sequence[_View]) -> str:
    """Hash what determines a tile. Masks are small and may be rewritten unchanged, so their content counts."""
    digest = hashlib.sha256(repr(key).encode())
    for shot, image_from_site, _, _ in views:
        modified_ns = shot.image.stat().st_mtime_ns if shot.image.exists() else None
        digest.update(repr((shot.image, modified_ns, shot.distortion, image_from_site.tolist())).encode())
        for path in (shot.mask, shot.occluders):
            digest.update(path.read_bytes() if path and path.exists() else b"none")
    return digest.hexdigest()[:24]


def _render_tile(top_left_m: Floats, views: Sequence[_View]) -> np.ndarray:
    """Return the RGBA pixels of a tile. Memory does not depend on the number of views."""
    weights = np.zeros((TILE_PX**2, MAX_SAMPLE_COUNT), np.float32)
    colors = np.zeros((TILE_PX**2, MAX_SAMPLE_COUNT, 3), np.uint8)
    for view in views:
        pixel_ids, view_weights, view_colors = _sample_view(view, top_left_m)
        slots = weights[pixel_ids].argmin(axis=1)
        is_better = view_weights > weights[pixel_ids, slots]
        targets = (pixel_ids[is_better], slots[is_better])
        weights[targets] = view_weights[is_better]
        colors[targets] = view_colors[is_better]
    pixels = np.zeros((TILE_PX**2, 4), np.uint8)
    is_observed = weights[:, 0] > 0
    pixels[is_observed, :3] = _compute_smooth_median(colors[is_observed], weights[is_observed])
    pixels[is_observed, 3] = 255
    return pixels.reshape(TILE_PX, TILE_PX, 4)


def _sample_view(view: _View, top_left_m: Floats) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N,) flat indices of the tile's pixels that ``view`` sees, their weights and their (N, 3) colours."""
    bounds_px = np.sort(np.rint((view.bounds_m - top_left_m) * (1, -1) / PIXEL_M).astype(int), axis=0)
    (left, top), (right, bottom) = bounds_px.clip(0, TILE_PX).tolist()
    if left == right or top == bottom:
        return np.empty(0, int), np.empty(0), np.empty((0, 3), np.uint8)
    shape = ((bottom - top) * _SUPERSAMPLING, (right - left) * _SUPERSAMPLING)
    grid = GroundGrid(top_left_m + np.array([left, -top]) * PIXEL_M, PIXEL_M / _SUPERSAMPLING, shape)
    image = cv2.cvtColor(read_rgb_image(view.shot), cv2.COLOR_RGB2RGBA)
    image[..., 3] *= read_unoccluded_mask(view.shot)
    projected = project_to_ground(image, view.image_from_site, grid)
    projected = cv2.resize(projected, (right - left, bottom - top), interpolation=cv2.INTER_AREA)
    rows, columns = np.nonzero(projected[..., 3] == 255)
    points_m = np.column_stack((columns + 0.5, -rows - 0.5)) * PIXEL_M + grid.top_left_m
    return (rows + top) * TILE_PX + columns + left, _compute_weights(view, points_m), projected[rows, columns, :3]


def _compute_weights(view: _View, points_m: Floats) -> Floats:
    """Return the weights of (N, 2) visible ground points, which fall with range and towards the image's border."""
    squared_ranges_m2 = ((points_m - view.camera_xy_m) ** 2).sum(axis=1)
    projected = view.image_from_site[:, :2] @ points_m.T + view.image_from_site[:, 2:]
    columns, rows = projected[:2] / projected[2]
    border_distances_px = np.minimum.reduce((columns, view.shot.width_px - columns, view.shot.height_px - rows))
    feathering = (border_distances_px / (_FEATHER_FRACTION * view.shot.height_px)).clip(0.05, 1) ** 2
    return feathering * (squared_ranges_m2 <= MAX_RANGE_M**2) / (squared_ranges_m2 + _FULL_WEIGHT_RANGE_M**2)


def _compute_smooth_median(colors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Reduce (N, K, 3) colours with (N, K) weights to (N, 3): the mean between ``_MEDIAN_QUANTILES`` of brightness."""
    order = colors.sum(axis=2, dtype=np.uint16).argsort(axis=1, kind="stable")
    cumulative = np.take_along_axis(weights, order, 1).cumsum(axis=1)
    low, high = _MEDIAN_QUANTILES
    sorted_fractions = np.diff((cumulative / cumulative[:, -1:]).clip(low, high), prepend=np.float32(low)) / (
        high - low
    )
    fractions = np.empty_like(weights)
    np.put_along_axis(fractions, order, sorted_fractions, 1)
    return np.rint(np.einsum("nk,nkc->nc", fractions, colors))
