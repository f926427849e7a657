"""The stages of one rendered town, in order."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from laneweave.formats.maps.map_json import write_map
from laneweave.simulation.cameras.config import SCHEMATIC, RenderConfig
from laneweave.simulation.cameras.nuscenes_writer import SceneRecord, write_image
from laneweave.simulation.cameras.occluders import OccluderSampler
from laneweave.simulation.cameras.rig import RIG
from laneweave.simulation.cameras.routes import generate_drivable_town
from laneweave.simulation.cameras.styles import RealisticStyle, SchematicStyle

SPLITS = ("train", "val")
_FIRST_PASS_S = 1_704_067_200
_PASS_INTERVAL_S = 3 * 3600


def format_location(split: str, index: int) -> str:
    """Return, for example, ``train-0007``."""
    return f"{split}-{index:04d}"


def render_town(out: Path, settings: RenderConfig, split: str, index: int) -> list[SceneRecord]:
    """Render and write all passes of one town, and its truth."""
    town_rng, ground_rng, pass_rng = np.random.default_rng([settings.seed, SPLITS.index(split), index, 7]).spawn(3)
    location = format_location(split, index)
    world, area = generate_drivable_town(settings, town_rng)
    style = (SchematicStyle if settings.style == SCHEMATIC else RealisticStyle)(world, area, ground_rng)
    occluder_sampler = OccluderSampler(world, area, ground_rng)
    scenes = []
    for count, (drive, rng) in enumerate(zip(area.passes, pass_rng.spawn(settings.passes), strict=True)):
        name = f"{location}-pass-{count:02d}"
        renderer = style.sample_drive_renderer(rng)
        boxes, hidden_fractions = occluder_sampler.sample_occluders(drive, rng)
        start_s = _FIRST_PASS_S + 86_400 * index + _PASS_INTERVAL_S * count + int(rng.integers(1800))
        timestamps_us = [start_s * 10**6 + round(time_s * 1e6) for time_s in drive.times_s.tolist()]
        for frame_xy_yaw, frame_boxes, time_us in zip(drive.xy_yaw, boxes, timestamps_us, strict=True):
            for camera, image in zip(RIG, renderer.render_frame(frame_xy_yaw, frame_boxes), strict=True):
                write_image(image, out, name, camera.channel, time_us)
        xy_yaw = [(x_m, y_m, yaw_rad) for x_m, y_m, yaw_rad in drive.xy_yaw.tolist()]
        scenes.append(
            SceneRecord(name, location, split, timestamps_us, xy_yaw, hidden_fractions.tolist(), renderer.calibrations)
        )
    write_map(replace(style.truth, site=location), out / "truth" / f"{location}.json")
    return scenes
