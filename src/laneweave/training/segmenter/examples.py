"""Rendered training examples on the segmentation grid, cached on disk with their backbone features."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.linalg import block_diag

from laneweave.camera.segmentation.backbone import Backbone
from laneweave.camera.segmentation.grid import SegmentationGrid
from laneweave.camera.segmentation.segmenter import SMALL_IMAGE_TOKEN_SHAPE, TOKEN_SHAPE, compute_grid_features
from laneweave.model.arrays import Floats
from laneweave.model.cameras import SCENE_CLASSES
from laneweave.model.pose import build_planar_poses
from laneweave.model.surface_classes import SurfaceClass
from laneweave.runtime.progress import Progress
from laneweave.simulation.cameras.config import RenderConfig
from laneweave.simulation.cameras.ground import build_ground
from laneweave.simulation.cameras.lighting import sample_lighting
from laneweave.simulation.cameras.occluders import OccluderSampler
from laneweave.simulation.cameras.realistic import render_training_image
from laneweave.simulation.cameras.render import render_image
from laneweave.simulation.cameras.rig import MOUNT_FROM_CAMERA, RIG
from laneweave.simulation.cameras.routes import generate_drivable_town
from laneweave.training.array_files import write_array

LABEL_SETS = (
    *((surface,) for surface in SurfaceClass),
    (SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT),
    (SurfaceClass.KERB, SurfaceClass.OTHER_GROUND),
)
"""The classes that each label allows. Schematic labels give neither the color of paint nor the extent of a kerb."""

# One example in this many is schematic.
SCHEMATIC_PERIOD = 5
# One realistic example in this many gets the coarser features of a small image.
SMALL_IMAGE_PERIOD = 12
_SCHEMATIC_LABELS = {
    "road": SurfaceClass.ROAD,
    "terrain": SurfaceClass.OTHER_GROUND,
    "paint": len(SurfaceClass),
    "pavement": len(SurfaceClass) + 1,
}
_GROUND_MARGIN_M = 55.0
_SCHEMATIC_PASS_COUNT = 4
_SCHEMATIC_FRAME_COUNT = 4
_SCHEMATIC_IMAGES_PER_TOWN = 12
# Separates these towns from those of `simulate_cameras`, on which the segmenter is evaluated.
_SCHEMATIC_STREAM = 1_000
_MAX_RENDERED_SLOPE = 0.08


class LabelledImage(NamedTuple):
    """``labels`` are indices into ``LABEL_SETS``."""

    rgb: np.ndarray
    labels: np.ndarray
    intrinsics: Floats
    ego_from_camera: Floats


def cache_examples(
    directory: Path, backbone: Backbone, blocks: Sequence[int], count: int, seed: int, progress: Progress
) -> list[Path]:
    """Write the examples that ``directory`` lacks, and return the paths of all ``count``.

    Each file is a NumPy record of ``image`` (160, 400, 3), ``coverage`` (8, 160, 400) of each label from 0 to 255,
    ``features`` (channels, 8, 20) and ``is_schematic``.
    """
    paths = [directory / f"{index:06d}.npy" for index in range(count)]
    missing_indices = [index for index, path in enumerate(paths) if not path.exists()]
    for index in progress(missing_indices, "Rendering examples", len(missing_indices)):
        write_array(paths[index], _build_example(backbone, blocks, index, seed))
    return paths


def _build_example(backbone: Backbone, blocks: Sequence[int], index: int, seed: int) -> np.ndarray:
    schematic_index, remainder = divmod(index, SCHEMATIC_PERIOD)
    is_schematic = remainder == SCHEMATIC_PERIOD - 1
    if is_schematic:
        town_index, image_index = divmod(schematic_index, _SCHEMATIC_IMAGES_PER_TOWN)
        source = _render_schematic_town(seed, town_index)[image_index]
    else:
        rendered = render_training_image(index - schematic_index, seed, max_slope=_MAX_RENDERED_SLOPE)
        source = LabelledImage(rendered.rgb, rendered.labels, rendered.intrinsics, rendered.ego_from_camera)
    height_px, width_px = source.labels.shape
    grid = SegmentationGrid.from_calibration((width_px, height_px), source.intrinsics, source.ego_from_camera)
    image = grid.resample_image(source.rgb)
    one_hot = (255 * np.eye(len(LABEL_SETS), dtype=np.uint8)).take(source.labels, 0)
    is_small = is_schematic or index % SMALL_IMAGE_PERIOD == 0
    features = compute_grid_features(backbone, blocks, image, SMALL_IMAGE_TOKEN_SHAPE if is_small else TOKEN_SHAPE)
    fields = {
        "features": features.half().cpu().numpy(),
        "image": image,
        "coverage": grid.resample_image(one_hot).transpose(2, 0, 1),
        "is_schematic": np.array(is_schematic),
    }
    return np.array(tuple(fields.values()), [(name, v.dtype, v.shape) for name, v in fields.items()])


@lru_cache(maxsize=1)
def _render_schematic_town(seed: int, town_index: int) -> list[LabelledImage]:
    """Render views of a new town as ``simulate_cameras`` does, with labels at full resolution."""
    rng = np.random.default_rng([seed, _SCHEMATIC_STREAM, town_index])
    world, area = generate_drivable_town(RenderConfig(seed, _SCHEMATIC_PASS_COUNT, _SCHEMATIC_FRAME_COUNT), rng)
    ground = build_ground(world.truth, area.centre_m, area.radius_m + _GROUND_MARGIN_M, rng)
    occluder_sampler = OccluderSampler(world, area, rng)
    label_table = np.array([_SCHEMATIC_LABELS.get(name, SurfaceClass.OCCLUDER) for name in SCENE_CLASSES], np.uint8)
    images = []
    for drive in area.passes:
        boxes, _ = occluder_sampler.sample_occluders(drive, rng)
        poses = build_planar_poses(*drive.xy_yaw.T)
        for frame_index in rng.permutation(len(poses))[: _SCHEMATIC_IMAGES_PER_TOWN // _SCHEMATIC_PASS_COUNT]:
            camera = RIG[rng.integers(len(RIG))]
            rendered = render_image(camera, poses[frame_index], ground, boxes[frame_index], sample_lighting(rng), rng)
            _, jpeg = cv2.imencode(".jpg", rendered.colours[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 90))
            rgb = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))
            ego_from_camera = camera.ego_from_mount @ block_diag(MOUNT_FROM_CAMERA, 1)
            images.append(LabelledImage(rgb, label_table[rendered.labels], camera.intrinsics, ego_from_camera))
    return images
