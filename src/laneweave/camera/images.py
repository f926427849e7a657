"""Decoding of a shot's files. Every result is undistorted, so callers need only the pinhole ``Shot.intrinsics``."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from laneweave.formats.cameras.validation import IMAGE_FORMATS
from laneweave.model.arrays import Bools, Floats
from laneweave.model.cameras import Distortion, Shot
from laneweave.runtime.errors import InputError

_OUTSIDE_PX = -10.0


def read_rgb_image(shot: Shot) -> np.ndarray:
    """Return the (height, width, 3) uint8 image. Pixels that the lens does not cover are black."""
    with _open_shot_image(shot) as image:
        pixels = np.asarray(image.convert("RGB"))
    if shot.distortion is None:
        return pixels
    source_px = _compute_source_pixels((shot.width_px, shot.height_px), tuple(shot.intrinsics.flat), shot.distortion)
    return cv2.remap(pixels, source_px, None, cv2.INTER_LINEAR)


def read_resized_image(shot: Shot, size_px: tuple[int, int]) -> np.ndarray:
    """Return ``read_rgb_image`` resized to a width and height, skipping the detail that a JPEG has beyond that size."""
    if shot.distortion is not None:
        return np.asarray(Image.fromarray(read_rgb_image(shot)).resize(size_px, Image.Resampling.BILINEAR))
    with _open_shot_image(shot) as image:
        _, box_px = image.draft("RGB", size_px) or (None, None)
        rgb_image = image if image.mode == "RGB" else image.convert("RGB")
        if rgb_image.size != size_px:
            rgb_image = rgb_image.resize(size_px, Image.Resampling.BILINEAR, box_px)
        return np.asarray(rgb_image)


def read_annotation(shot: Shot, path: Path, fill_value: int) -> np.ndarray:
    """Return the shot's depth or label image as a 2D array, with ``fill_value`` where the lens covers nothing."""
    with _open_image(path) as image:
        values = np.asarray(image)
        if values.ndim != 2:
            raise InputError(f"{path} must have one channel, got image mode {image.mode}")
    if shot.distortion is None:
        return values
    return _resample_nearest(values, (shot.width_px, shot.height_px), shot.intrinsics, shot.distortion, fill_value)


def read_scene_mask(
    size_px: tuple[int, int], intrinsics: Floats, distortion: Distortion | None, mask: Path | None
) -> Bools:
    """Return the (height, width) mask of the pixels that the lens covers and the ego vehicle does not hide."""
    values = np.ones((1, 1), np.uint8) if mask is None else _read_binary_image(mask)
    return _resample_nearest(values, size_px, intrinsics, distortion, 0) > 0


def read_unoccluded_mask(shot: Shot) -> Bools:
    """Return the shot's ``read_scene_mask``, without the pixels in ``Shot.occluders``."""
    size_px = (shot.width_px, shot.height_px)
    mask = read_scene_mask(size_px, shot.intrinsics, shot.distortion, shot.mask)
    if shot.occluders is not None:
        mask &= _resample_nearest(_read_binary_image(shot.occluders), size_px, shot.intrinsics, shot.distortion, 0) == 0
    return mask


def distort_points(points: Floats, distortion: Distortion) -> Floats:
    """Map (..., 2) normalized pinhole coordinates, x / z and y / z, to distorted normalized coordinates."""
    x = points[..., 0]
    y = points[..., 1]
    squared_radius = x * x + y * y
    if distortion.model == "fisheye":
        radius = np.maximum(np.sqrt(squared_radius), 1e-9)
        angle_rad = np.arctan(radius)
        distorted_radius = angle_rad * np.polyval((*distortion.coefficients[::-1], 1), angle_rad**2)
        return points * (distorted_radius / radius)[..., None]
    k1, k2, p1, p2, k3, k4, k5, k6 = (*distortion.coefficients, 0, 0, 0, 0)[:8]
    gain = np.polyval((k3, k2, k1, 1), squared_radius) / np.polyval((k6, k5, k4, 1), squared_radius)
    distorted_x = x * gain + 2 * p1 * x * y + p2 * (squared_radius + 2 * x * x)
    distorted_y = y * gain + 2 * p2 * x * y + p1 * (squared_radius + 2 * y * y)
    return np.stack((distorted_x, distorted_y), -1)


@lru_cache(maxsize=8)
def _compute_source_pixels(
    size_px: tuple[int, int], intrinsics: tuple[float, ...], distortion: Distortion
) -> np.ndarray:
    """Return the (height, width, 2) float32 position in the stored image of each undistorted pixel."""
    matrix = np.reshape(intrinsics, (3, 3))
    pixels_px = np.stack(np.meshgrid(*map(np.arange, size_px)), -1)
    points = (pixels_px - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T
    source_px = distort_points(points, distortion) @ matrix[:2, :2].T + matrix[:2, 2]
    # Past the radius at which the polynomial stops increasing, it would map back into the image.
    radii = np.hypot(points[..., 0], points[..., 1])
    test_radii = np.linspace(0, radii.max(), 1000)
    is_increasing = np.diff(distort_points(np.outer(test_radii, (1, 0)), distortion)[:, 0]) > 0
    if not is_increasing.all():
        source_px[~(radii < test_radii[is_increasing.argmin()])] = _OUTSIDE_PX
    return source_px.astype(np.float32)


def _resample_nearest(
    values: np.ndarray, size_px: tuple[int, int], intrinsics: Floats, distortion: Distortion | None, fill_value: int
) -> np.ndarray:
    """Resample a 2D array that spans the stored image to the undistorted image."""
    rows = ((np.arange(size_px[1]) + 0.5) * values.shape[0] / size_px[1]).astype(int)
    columns = ((np.arange(size_px[0]) + 0.5) * values.shape[1] / size_px[0]).astype(int)
    resized = values.take(columns, 1).take(rows, 0)
    if distortion is None:
        return resized
    source_px = _compute_source_pixels(size_px, tuple(intrinsics.flat), distortion)
    return cv2.remap(resized.astype(np.int32), source_px, None, cv2.INTER_NEAREST, borderValue=fill_value)


def _read_binary_image(path: Path) -> np.ndarray:
    with _open_image(path) as image:
        return (np.asarray(image.convert("L")) > 0).view(np.uint8)


@contextmanager
def _open_shot_image(shot: Shot) -> Iterator[Image.Image]:
    with _open_image(shot.image) as image:
        if image.size != (shot.width_px, shot.height_px):
            raise InputError(
                f"{shot.image} is {image.width} x {image.height} pixels, "
                f"but its calibration is for {shot.width_px} x {shot.height_px}"
            )
        if image.mode.startswith(("I", "F")):
            raise InputError(f"{shot.image} has more than 8 bits per channel (mode {image.mode}): convert it to 8 bits")
        yield image


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None
