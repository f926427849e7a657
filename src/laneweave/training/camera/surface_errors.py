"""Simulated surface maps: what a segmenter would report of a known ground, lifted to the ground plane.

The cameras are approximated by one panoramic camera, in polar coordinates. That costs a hundredth of rendering and
segmenting six images.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from laneweave.camera.settings import CameraSettings
from laneweave.camera.surface_maps import quantize_probabilities
from laneweave.model.arrays import Floats
from laneweave.model.surface_classes import SurfaceClass

CELL_M = 0.1
"""Of the class raster."""
LAYER_CELL_M = 2 * CELL_M

_BEARING_COUNT = 896
_BEARINGS_RAD = np.linspace(-math.pi, math.pi, _BEARING_COUNT, dtype=np.float32)
_RANGES_M = np.arange(1.0, 40.0, LAYER_CELL_M, dtype=np.float32)
_ROW_RANGES_M = np.concatenate((np.arange(1.0, 12.0, 0.2), np.geomspace(12.0, 38.0, 44))).astype(np.float32)
"""The ranges of the panorama's rows, which thin out as those of an image do."""


def sample_smooth_noise(shape: tuple[int, ...], cells: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return a field of about unit variance that is interpolated from a grid of ``cells`` random values."""
    return cv2.resize(rng.standard_normal(cells, np.float32), shape[1::-1], interpolation=cv2.INTER_CUBIC)


def build_layers(classes: np.ndarray, severity: float, rng: np.random.Generator) -> np.ndarray:
    """Return (H / 2, W / 2, 4) road, white, yellow and kerb fractions, with the errors that every view repeats.

    Road includes its paint. ``severity`` is from 0, for none, to 1.
    """
    masks = np.stack(
        [classes == index for index in (SurfaceClass.ROAD, SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT)]
        + [classes == SurfaceClass.KERB],
        -1,
    )
    fractions = cv2.resize(masks.astype(np.float32), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    bare, white, yellow, kerb = np.moveaxis(fractions, 2, 0)
    road = bare + white + yellow

    def sample_field(wavelength_m: float) -> np.ndarray:
        count = round(len(road) * LAYER_CELL_M / wavelength_m)
        return sample_smooth_noise(road.shape, (count, count), rng)

    def sample_patches(wavelength_m: float) -> np.ndarray:
        return severity * (sample_field(wavelength_m) - rng.uniform(0.6, 2.0)).clip(0, 1)

    wear = (1 - severity * (rng.uniform(0, 0.4) + 0.3 * sample_field(7) + 0.2 * sample_field(1))).clip(0, 1)
    false_paint = _draw_seams(road.shape, rng) * (0.6 + 0.4 * sample_field(2)).clip(0, 1) * severity
    false_paint += kerb * sample_patches(8)
    kerb_gain = (1 - severity * (rng.uniform(0, 0.9) + 0.4 * sample_field(6))).clip(0, 1)
    false_kerb = _draw_seams(road.shape, rng) * (1 - 0.7 * road) * severity
    # Pavement is taken for road, and pale road for pavement.
    road = road + (1 - road) * sample_patches(6) - bare * sample_patches(4)
    road += (1 - road) * severity * rng.uniform(0, 0.3) * (1 + 0.6 * sample_field(10)).clip(0)
    road = cv2.GaussianBlur(road, None, 0.3 + severity * rng.uniform(0, 2.0))
    return np.stack((road, white * wear + false_paint, yellow * wear, kerb * kerb_gain + false_kerb), -1)


def _draw_seams(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return faint straight lines, as from tar seams, cracks and the shadows of poles."""
    image = np.zeros(shape, np.uint8)
    count = rng.integers(shape[0] * shape[1] // 700 + 1)
    starts = rng.uniform(0, shape[0], (count, 2))
    ends = starts + rng.normal(size=(count, 2)) * rng.exponential(1.5 / LAYER_CELL_M, (count, 1))
    for start, end, value in zip(starts.astype(int), ends.astype(int), rng.integers(20, 130, count), strict=True):
        cv2.line(image, start, end, int(value), 1, cv2.LINE_AA)
    return image.astype(np.float32) / 255


@dataclass(frozen=True)
class SimulatedRig:
    """One drive's cameras, and how well the segmenter does on their images."""

    severity: float
    height_m: float
    blur: np.ndarray
    """(rows, ranges) weights of the ground that each row of the panorama averages."""
    paint_gains: np.ndarray
    """(rows, 1), which fall with range."""
    colour_confusion: float
    polar_from_cells: tuple[np.ndarray, np.ndarray]
    """The panorama's column and row for each cell of a surface map. Cells out of view have the row -2."""


def sample_rig(severity: float, is_forward: bool, settings: CameraSettings, rng: np.random.Generator) -> SimulatedRig:
    """Sample a surround rig, or with ``is_forward`` a single camera that faces ahead."""
    height_m = 1.5 if severity < 0.2 else rng.uniform(1.2, 2.0)
    std_m = np.hypot(0.07, rng.uniform(0.3, 0.75) * _ROW_RANGES_M**2 / (rng.uniform(280, 420) * height_m))
    blur = np.exp(-0.5 * ((_RANGES_M - _ROW_RANGES_M[:, None]) / std_m[:, None]) ** 2)
    blur = np.where(blur > 1e-6, blur, 0)  # Subnormal numbers slow the matrix product.
    paint_gains = rng.uniform(0.8, 1.4) / (1 + (_ROW_RANGES_M[:, None] / rng.uniform(32 - 18 * severity, 60)) ** 3)
    x_m, y_m = (
        (np.arange(n) + 0.5 - n / 2) * settings.length_m / settings.surface_shape[0] for n in settings.surface_shape
    )
    offsets_m = x_m[:, None] - 1.2 + 1j * y_m
    bearings_rad = np.angle(offsets_m)
    if is_forward:
        in_view = (offsets_m.real > rng.uniform(3, 7)) & (np.abs(bearings_rad) < np.radians(rng.uniform(25, 55)))
    else:
        # Each camera's bottom row is a straight line on the ground.
        sector_rad = math.pi / 3
        depths_m = np.abs(offsets_m) * np.cos((bearings_rad + sector_rad / 2) % sector_rad - sector_rad / 2)
        in_view = depths_m > rng.uniform(3.2, 5.2)
    columns = np.interp(bearings_rad, _BEARINGS_RAD, np.arange(_BEARING_COUNT))
    rows = np.where(in_view, np.interp(np.abs(offsets_m), _ROW_RANGES_M, np.arange(len(_ROW_RANGES_M))), -2)
    return SimulatedRig(
        severity,
        height_m,
        (blur / blur.sum(1, keepdims=True)).astype(np.float32),
        paint_gains.astype(np.float32),
        severity * rng.uniform(0, 0.4),
        (columns.astype(np.float32), rows.astype(np.float32)),
    )


def simulate_surface_map(
    layers: np.ndarray, heights_m: np.ndarray, pose: Floats, rig: SimulatedRig, rng: np.random.Generator
) -> np.ndarray:
    """Return the surface map of one frame.

    Args:
        layers: From ``build_layers``.
        heights_m: The height of the obstacle on each cell of ``layers``.
        pose: The vehicle's column and row in ``layers``, and its yaw from the columns' axis towards the rows'.
    """
    columns, rows = _locate_rays(pose, rig, rng)
    ground = cv2.remap(layers, columns, rows, cv2.INTER_LINEAR)
    drops = 1 - cv2.remap(heights_m, columns, rows, cv2.INTER_NEAREST) / rig.height_m
    # An obstacle hides the ground as far as the sight line over its top reaches.
    shadow_ends_m = np.maximum.accumulate(np.where(drops < 1, _RANGES_M[:, None] / np.maximum(drops, 1e-3), 0))
    hidden = (shadow_ends_m >= _RANGES_M[:, None]).astype(np.float32)
    ground *= (1 - hidden)[..., None]
    panorama = (rig.blur @ ground.reshape(len(ground), -1)).reshape(-1, _BEARING_COUNT, 4)
    road, white, yellow, kerb = np.moveaxis(panorama, 2, 0)
    probabilities = _add_view_errors(road, white, yellow, kerb, rig.blur @ hidden, rig, rng)
    cells = [cv2.remap(channel, *rig.polar_from_cells, cv2.INTER_LINEAR) for channel in probabilities]
    return quantize_probabilities(np.stack(cells, -1))


def _locate_rays(pose: Floats, rig: SimulatedRig, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the (ranges, bearings) cells that the rays really hit, on ground that is neither level nor flat."""
    column, row, yaw_rad = pose.tolist()
    pitch_rad, roll_rad = (rig.severity * rng.normal(size=2) * 0.004).tolist()
    tilts_rad = pitch_rad * np.cos(_BEARINGS_RAD) + roll_rad * np.sin(_BEARINGS_RAD)
    shape = (len(_RANGES_M), _BEARING_COUNT)
    rises_m = rig.severity * (0.003 * _RANGES_M[:, None] * sample_smooth_noise(shape, (3, 9), rng))
    scales = 1 + (tilts_rad * _RANGES_M[:, None] + rises_m) / rig.height_m
    ranges = _RANGES_M[:, None] / LAYER_CELL_M / scales.clip(0.5)
    offset = 1.2 / LAYER_CELL_M
    columns = column + offset * math.cos(yaw_rad) + ranges * np.cos(_BEARINGS_RAD + yaw_rad)
    return columns, row + offset * math.sin(yaw_rad) + ranges * np.sin(_BEARINGS_RAD + yaw_rad)


def _add_view_errors(
    road: np.ndarray,
    white: np.ndarray,
    yellow: np.ndarray,
    kerb: np.ndarray,
    hidden: np.ndarray,
    rig: SimulatedRig,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return the panorama of each ``SurfaceClass``, with the errors that differ between frames."""

    def sample_field(row_count: int, column_count: int) -> np.ndarray:
        return sample_smooth_noise(road.shape, (row_count, column_count), rng)

    def sample_patches(row_count: int, column_count: int, threshold: float) -> np.ndarray:
        excess = sample_field(row_count, column_count) - threshold + _ROW_RANGES_M[:, None] / 40
        return (0.1 + 0.6 * rig.severity) * excess.clip(0, 0.85)

    other = (1 - road - hidden).clip(0)
    missed = hidden * sample_patches(5, 50, 1.0)
    road_fraction = (0.3 + 0.5 * sample_field(2, 20)).clip(0, 1)
    to_road = other * sample_patches(6, 30, 1.3)
    to_other = road * sample_patches(8, 40, 1.9)
    road = road + to_road - to_other + missed * road_fraction
    other = other - to_road + to_other + missed * (1 - road_fraction)
    false_hidden = sample_patches(6, 50, 1.5) * (0.3 * road + other)
    hidden = hidden - missed + false_hidden
    gains = rig.paint_gains * np.exp((0.1 + 0.35 * rig.severity) * sample_field(8, 40))
    false_paint = 0.5 * sample_patches(45, 220, 2.7) * (road + 0.5 * missed)
    exchanged = rig.colour_confusion * (0.3 * white - yellow)
    white = ((white - exchanged) * gains + false_paint).clip(0, 1)
    yellow = ((yellow + exchanged) * gains).clip(0, 1)
    kerb = (kerb * rig.paint_gains * np.exp(0.4 * sample_field(8, 40))).clip(0, 1)
    remainder = (1 - white - yellow - kerb).clip(0)
    bare = (road - white - yellow).clip(0)
    other = (other - kerb).clip(0)
    scale = remainder / (bare + other + hidden + 1e-6)
    return [bare * scale, white, yellow, kerb, other * scale, hidden * scale]


def exaggerate_thin_classes(surface_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Widen the kerbs and paint of a surface map, and add false ones beside the road, as on real images."""
    road, white, yellow, kerb, other, hidden = np.moveaxis(surface_map, 2, 0).astype(np.float32, order="C") / 255
    coverage = road + white + yellow + kerb + other + hidden
    strength = rng.uniform(-0.25, 1.0)

    def sample_gains(wavelength_cells: int) -> np.ndarray:
        cells = (len(road) // wavelength_cells + 2, road.shape[1] // wavelength_cells + 2)
        return (rng.uniform(0, 0.8) + 0.5 * sample_smooth_noise(road.shape, cells, rng)).clip(0, 1) * max(strength, 0)

    std_cells = rng.uniform(0.5, 2.5)
    is_road = (road + white + yellow > other + kerb).astype(np.float32)
    visible = coverage - hidden
    near_road, near_other, near_kerb = (
        cv2.GaussianBlur(layer, None, std_cells) for layer in (is_road * visible, (1 - is_road) * visible, kerb)
    )
    band = 4 * near_road * near_other + std_cells * near_kerb
    # Barriers and railings stand parallel to the kerb, and their edges are projected beyond it.
    echoes = np.roll(band, rng.integers(5, 25), 1) + np.roll(band, -rng.integers(5, 25), 1)
    clutter = other * (echoes + 4 * hidden * sample_gains(5))
    kerb = (kerb + 2 * band * sample_gains(30) + clutter * sample_gains(25)).clip(0, 1)
    paint_gain = 1 + max(strength, 0) * rng.random()
    white = (white * paint_gain + (0.6 * clutter + 0.4 * band) * sample_gains(12) * sample_gains(40)).clip(0, 1)
    yellow = yellow * paint_gain + 0.5 * clutter * sample_gains(12) * sample_gains(40)
    scale = (1 - white - yellow - kerb).clip(0) / (road + other + hidden + 1e-6)
    layers = np.stack((road * scale, white, yellow, kerb, other * scale, hidden * scale), -1)
    return quantize_probabilities(layers * (coverage / (layers.sum(-1) + 1e-6))[..., None])
