"""Render a directory of towns in parallel, and resume after an interruption."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path

import msgspec
import numpy as np

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, write_atomically
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.runtime.workers import WorkerPool
from laneweave.simulation.cameras.config import SCHEMATIC, STYLES, RenderConfig
from laneweave.simulation.cameras.nuscenes_writer import SceneRecord, write_tables
from laneweave.simulation.cameras.pipeline import SPLITS, format_location, render_town

MAX_TOWNS = 10_000
MAX_PASSES = 32
MAX_FRAMES = 24
MAX_TOTAL_FRAMES = 200_000

Town = tuple[str, int]
"""A split name and an index within the split."""


@dataclass(frozen=True)
class CameraSummary:
    """The contents of the output directory, including towns from an earlier run."""

    towns: int
    frames: int
    hidden_share: float
    """The occluded fraction of the ground truth's line length in the 60 x 30 m window, as a mean over frames."""
    hidden_share_spread: float
    """Its standard deviation over frames."""


def simulate_cameras(
    out: PathLike,
    *,
    towns: int,
    test_towns: int = 0,
    passes: int = 6,
    frames: int = 8,
    seed: int = 0,
    style: str = SCHEMATIC,
    progress: Progress = skip_progress,
) -> CameraSummary:
    """Render six cameras over generated towns, and write them in the nuScenes layout with depth, labels and truth.

    Args:
        out: A new or empty directory, or that of an earlier run with the same ``passes``, ``frames``, ``seed`` and
            ``style``, whose finished towns are kept.
        towns: The number of towns in the split ``train``. A town does not depend on the number of others.
        test_towns: The number of towns in the split ``val``.
        passes: Drives past the same neighbourhood of each town.
        frames: Key frames of each pass, 7 to 10 m apart.
        style: ``schematic``, or ``realistic`` for textured scenes and a different rig in each pass. Both have the same
            streets and routes.
    """
    if style not in STYLES:
        raise InputError(f"style (--style) must be {' or '.join(STYLES)}, got {style!r}")
    _check_arguments(towns, test_towns, passes, frames, seed)
    out = Path(out).expanduser()
    settings = RenderConfig(int(seed), int(passes), int(frames), style)
    _initialize_directory(out, settings)
    requested = [
        (split, index) for split, count in zip(SPLITS, (towns, test_towns), strict=True) for index in range(count)
    ]
    missing = [town for town in requested if _read_finished_town(out, town) is None]
    for _ in progress(_render_towns(out, settings, missing), "Rendering", len(missing)):
        pass
    scenes = [scene for town in requested for scene in _read_finished_town(out, town) or ()]
    write_tables(scenes, out)
    fractions = np.concatenate([scene.hidden_fractions for scene in scenes])
    return CameraSummary(len(requested), len(fractions), float(fractions.mean()), float(fractions.std()))


def _check_arguments(towns: int, test_towns: int, passes: int, frames: int, seed: int) -> None:
    for name, value, minimum, maximum in (
        ("towns (--towns)", towns, 0, MAX_TOWNS),
        ("test_towns (--test-towns)", test_towns, 0, MAX_TOWNS),
        ("passes (--passes)", passes, 1, MAX_PASSES),
        ("frames (--frames)", frames, 1, MAX_FRAMES),
        ("seed (--seed)", seed, 0, 2**32 - 1),
    ):
        if not isinstance(value, Integral) or not minimum <= value <= maximum:
            raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}")
    if towns + test_towns == 0:
        raise InputError("there is nothing to render: towns (--towns) and test_towns (--test-towns) are both 0")
    frame_count = (towns + test_towns) * passes * frames
    if frame_count > MAX_TOTAL_FRAMES:
        raise InputError(
            f"{towns + test_towns:,} towns with passes={passes} and frames={frames} make {frame_count:,} frames, "
            f"and the limit is {MAX_TOTAL_FRAMES:,}: reduce one of them"
        )


def _initialize_directory(out: Path, settings: RenderConfig) -> None:
    """Record ``settings`` in the directory ``out``. Raise ``InputError`` if it holds other data or other settings."""
    marker = out / "rendering.json"
    if not marker.is_file():
        if out.exists() and (not out.is_dir() or any(path.suffix != ".partial" for path in out.iterdir())):
            raise InputError(f"{out} holds other data: choose a new or empty directory")
        write_atomically(marker, msgspec.json.encode(settings) + b"\n")
        return
    try:
        stored = msgspec.json.decode(marker.read_bytes(), type=RenderConfig)
    except msgspec.DecodeError as error:
        raise InputError(f"cannot read {marker} ({error}): choose a new or empty directory") from None
    if stored != settings:
        raise InputError(
            f"{out} was rendered with seed {stored.seed}, {stored.passes} passes and {stored.frames} frames in the "
            f"{stored.style} style: give the same values to resume, or choose another directory"
        )


def _get_record_path(out: Path, town: Town) -> Path:
    return out / "finished" / f"{format_location(*town)}.json"


def _read_finished_town(out: Path, town: Town) -> list[SceneRecord] | None:
    try:
        return msgspec.json.decode(_get_record_path(out, town).read_bytes(), type=list[SceneRecord])
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _render_and_record(out: Path, settings: RenderConfig, town: Town) -> None:
    write_atomically(_get_record_path(out, town), msgspec.json.encode(render_town(out, settings, *town)))


def _render_towns(out: Path, settings: RenderConfig, towns: list[Town]) -> Iterator[None]:
    render_job = partial(_render_and_record, out, settings)
    # The first town is rendered here, so that the kernels are compiled once and not by every worker.
    yield from map(render_job, towns[:1])
    try:
        with WorkerPool() as workers:
            yield from workers.map_jobs(render_job, towns[1:], len(towns) - 1)
    except BaseException:
        for path in out.rglob(".*.partial"):  # Left by workers that were killed while writing.
            path.unlink()
        raise
