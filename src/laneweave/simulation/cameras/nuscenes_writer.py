"""Write rendered images and their tables in the nuScenes layout."""

import hashlib
import io
import math
import shutil
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from laneweave.model.arrays import Floats
from laneweave.runtime.filesystem import write_atomically
from laneweave.simulation.cameras.render import RenderedImage
from laneweave.simulation.cameras.rig import HEIGHT_PX, RIG, WIDTH_PX

VERSION = "v1.0-simulated"
# The middle one of every five columns is the centre of a pixel five times as wide.
_COARSE_COLUMNS = np.s_[:, 2::5]

Row = dict[str, Any]


class Calibration(msgspec.Struct, frozen=True):
    """One camera's intrinsics, and its pose in the ego frame."""

    channel: str
    position_m: list[float]
    wxyz: list[float]
    intrinsics: list[list[float]]
    width_px: int
    height_px: int


class SceneRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The metadata of one rendered drive, which is stored for resuming. Lists have one entry per frame."""

    name: str
    location: str
    split: str
    timestamps_us: list[int]
    xy_yaw: list[tuple[float, float, float]] = msgspec.field(name="places")
    hidden_fractions: list[float] = msgspec.field(name="hidden_shares")
    calibrations: tuple[Calibration, ...] = ()
    """Empty if the scene uses ``RIG``, whose calibration all such scenes share."""


def build_calibration(
    channel: str, ego_from_camera: Floats, intrinsics: Floats, width_px: int, height_px: int
) -> Calibration:
    """Convert a (4, 4) pose and (3, 3) intrinsics to the values of the nuScenes tables."""
    wxyz = np.roll(Rotation.from_matrix(ego_from_camera[:3, :3]).as_quat(), 1)
    return Calibration(
        channel, ego_from_camera[:3, 3].tolist(), wxyz.tolist(), intrinsics.tolist(), width_px, height_px
    )


def write_image(image: RenderedImage, out: Path, scene: str, channel: str, timestamp_us: int) -> None:
    """Write an image with its depth and label images."""
    name = _format_image_name(scene, channel, timestamp_us)
    depth_m = image.depth_m[_COARSE_COLUMNS]
    depth_cm = np.where(depth_m < np.inf, np.minimum(np.rint(depth_m * 100), 65535), 0).astype(np.uint16)
    write_atomically(out / f"samples/{name}.jpg", _encode_image(image.colours, "JPEG", quality=90))
    write_atomically(out / f"depth/{name}.png", _encode_image(depth_cm, "PNG", compress_level=1))
    write_atomically(out / f"labels/{name}.png", _encode_image(image.labels[_COARSE_COLUMNS], "PNG", compress_level=1))
    if image.surface_classes is not None:
        write_atomically(out / f"surfaces/{name}.png", _encode_image(image.surface_classes, "PNG", compress_level=1))


def write_tables(scenes: Sequence[SceneRecord], out: Path) -> None:
    """Write the tables to a temporary directory and rename it, so that a reader never finds a partial set."""
    tables: dict[str, list[Row]] = defaultdict(list)
    shared = [
        build_calibration(camera.channel, camera.ego_from_camera, camera.intrinsics, WIDTH_PX, HEIGHT_PX)
        for camera in RIG
    ]
    for camera in RIG:
        tables["sensor"].append(
            {"token": _make_token("sensor", camera.channel), "channel": camera.channel, "modality": "camera"}
        )
    calibration_by_token = {}
    for scene in scenes:
        _add_scene(tables, scene)
        for calibration in scene.calibrations or shared:
            token = _make_token("calibration", calibration.channel, *([scene.name] if scene.calibrations else []))
            calibration_by_token[token] = calibration
            _add_images(tables, scene, calibration, token)
    tables["calibrated_sensor"] = [_build_calibration_row(*item) for item in calibration_by_token.items()]
    splits = {split: [scene.name for scene in scenes if scene.split == split] for split in ("train", "val")}
    new_directory = out / ".tables.partial"
    old_directory = out / ".old-tables.partial"
    for name, content in {**tables, "splits": splits}.items():
        write_atomically(new_directory / f"{name}.json", msgspec.json.encode(content))
    shutil.rmtree(old_directory, ignore_errors=True)
    if (out / VERSION).exists():
        (out / VERSION).rename(old_directory)
    new_directory.rename(out / VERSION)
    shutil.rmtree(old_directory, ignore_errors=True)


def _format_image_name(scene: str, channel: str, timestamp_us: int) -> str:
    return f"{channel}/{scene}__{channel}__{timestamp_us}"


def _encode_image(pixels: np.ndarray, kind: str, **options: int) -> bytes:
    content = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(content, kind, **options)
    return content.getvalue()


def _make_token(*parts: object) -> str:
    return hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=16).hexdigest()


def _build_linked_rows(scene: SceneRecord, kind: str) -> list[Row]:
    """Return one row per frame, linked by ``prev`` and ``next`` tokens."""
    tokens = ["", *(_make_token(kind, scene.name, time_us) for time_us in scene.timestamps_us), ""]
    return [
        {"token": tokens[frame + 1], "timestamp": time_us, "prev": tokens[frame], "next": tokens[frame + 2]}
        for frame, time_us in enumerate(scene.timestamps_us)
    ]


def _build_calibration_row(token: str, calibration: Calibration) -> Row:
    return {
        "token": token,
        "sensor_token": _make_token("sensor", calibration.channel),
        "translation": calibration.position_m,
        "rotation": calibration.wxyz,
        "camera_intrinsic": calibration.intrinsics,
    }


def _add_scene(tables: dict[str, list[Row]], scene: SceneRecord) -> None:
    log = _make_token("log", scene.name)
    token = _make_token("scene", scene.name)
    samples = _build_linked_rows(scene, "sample")
    day = datetime.fromtimestamp(scene.timestamps_us[0] // 10**6, UTC).date().isoformat()
    tables["log"].append(
        {"token": log, "logfile": scene.name, "vehicle": "rendered", "date_captured": day, "location": scene.location}
    )
    tables["scene"].append(
        {
            "token": token,
            "log_token": log,
            "nbr_samples": len(samples),
            "first_sample_token": samples[0]["token"],
            "last_sample_token": samples[-1]["token"],
            "name": scene.name,
            "description": f"Rendered, with {np.mean(scene.hidden_fractions):.0%} of the lines hidden",
        }
    )
    tables["sample"] += [sample | {"scene_token": token} for sample in samples]


def _add_images(tables: dict[str, list[Row]], scene: SceneRecord, camera: Calibration, calibration_token: str) -> None:
    for row, (x_m, y_m, yaw_rad) in zip(_build_linked_rows(scene, camera.channel), scene.xy_yaw, strict=True):
        token = row["token"]
        time_us = row["timestamp"]
        wxyz = [math.cos(yaw_rad / 2), 0.0, 0.0, math.sin(yaw_rad / 2)]
        tables["ego_pose"].append(
            {"token": token, "timestamp": time_us, "rotation": wxyz, "translation": [x_m, y_m, 0.0]}
        )
        tables["sample_data"].append(
            {
                **row,
                "sample_token": _make_token("sample", scene.name, time_us),
                "ego_pose_token": token,
                "calibrated_sensor_token": calibration_token,
                "fileformat": "jpg",
                "is_key_frame": True,
                "height": camera.height_px,
                "width": camera.width_px,
                "filename": f"samples/{_format_image_name(scene.name, camera.channel, time_us)}.jpg",
            }
        )
