"""The main workflow: read drives, merge them in memory or in tiles, and write the maps."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from laneweave.engines.factory import create_engine
from laneweave.fleet.duplicates import drop_duplicate_drives
from laneweave.fleet.pipeline import DEFAULT_PASSES, MergeConfig, merge_drives, resolve_model_path
from laneweave.fleet.screening.pipeline import screen_drives
from laneweave.formats.detections.discovery import to_paths
from laneweave.formats.detections.streaming import prepare_input
from laneweave.formats.maps.dispatch import is_map_file
from laneweave.georeferencing.maps import georeference
from laneweave.georeferencing.projection import Origin, parse_reference
from laneweave.model import Drive, Map, Window
from laneweave.model.drop_reasons import INVALID_LINE_REASONS
from laneweave.model.sites import get_common_site, group_by_site
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.workflows.export import MapExporter, MergeSummary, PendingMap

MAX_UNTILED_FRAMES = 10_000


def merge_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    prior: Map | PathLike | None = None,
    per_drive: bool = False,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    window: Window | str | None = None,
    engine: str = "learned",
    model: PathLike | None = None,
    align: bool = True,
    passes: int = DEFAULT_PASSES,
    tile_m: float | None = None,
    scheduler: str | None = None,
    crs: str | None = None,
    origin: Origin | None = None,
    lanes: bool = False,
    progress: Progress = skip_progress,
) -> MergeSummary:
    """Merge the drives in ``inputs``, and write each map atomically.

    The parameters not listed here are those of ``read_drives``, ``merge`` and ``georeference``.

    Args:
        out: A file with the suffix of a map format, for one map. Otherwise a directory that gets ``<site>.json``.
        prior: A map to update, as in ``merge``. A Lanelet2 ``out`` keeps all that did not change in a Lanelet2 prior.
        per_drive: Make one map for each drive, ``<drive>.json``, instead of one for each site.
        tile_m: Merge in tiles of this width. By default only a large input is tiled, at 320 m.
        scheduler: The address of a Dask scheduler to run the tiles on. Its workers must see the same files.
        lanes: Add lanes. Lanelet2 and OpenDRIVE outputs always get them.
    """
    start_time_s = time.perf_counter()
    input_paths = to_paths(inputs)
    merge_engine = create_engine(engine, model)
    config = MergeConfig(engine, resolve_model_path(model), parse_window(window), align, passes)
    is_tiling_requested = tile_m is not None or scheduler is not None
    if prior is not None and (per_drive or is_tiling_requested):
        raise InputError(
            "prior (--prior) updates one map in memory: "
            "omit per_drive (--per-drive), tile_m (--tile) and scheduler (--scheduler)"
        )
    if per_drive and is_tiling_requested:
        raise InputError(
            "per_drive (--per-drive) merges each drive in memory: omit tile_m (--tile) and scheduler (--scheduler)"
        )
    read_input = partial(
        prepare_input,
        input_paths,
        poses=poses,
        site=site,
        producer=producer,
        crs=crs,
        origin=origin,
        progress=progress,
    )
    if prior is not None:
        from laneweave.workflows.update import update_map_file  # SciPy would double the run time for one drive.

        def read_all_drives() -> list[Drive]:
            all_drives = read_input(stream=False).drives
            _check_lines_usable(all_drives, input_paths)
            return all_drives

        reference = parse_reference(crs, origin)
        return update_map_file(
            prior, read_all_drives, Path(out).expanduser(), config, merge_engine, reference=reference, lanes=lanes
        )

    exporter = MapExporter(Path(out).expanduser(), lanes, crs, origin)
    drive_input = read_input(stream=not per_drive)
    drives = drive_input.drives
    if not drive_input.log_paths:
        _check_lines_usable(drives, input_paths)

    is_large = bool(drive_input.log_paths) or (not per_drive and sum(map(len, drives)) > MAX_UNTILED_FRAMES)
    if is_tiling_requested or is_large:
        # PyArrow and SciPy would double the run time for one drive.
        from laneweave.workflows.map_store import merge_in_tiles

        return merge_in_tiles(drive_input, exporter, config, tile_m, scheduler, start_time_s, progress)

    if per_drive and len(drives) > 1 and is_map_file(exporter.out):
        raise InputError(
            f"per_drive (--per-drive) makes {len(drives)} maps, so out (-o) must be a directory, got {exporter.out}"
        )
    drives, findings = screen_drives(drives, correct_time_offset=align)
    groups = {drive.name: [drive] for drive in drives} if per_drive else group_by_site(drives)
    distinct_groups = {
        name: drop_duplicate_drives(group) if len(group) > 1 else group for name, group in groups.items()
    }
    maps = {
        name: PendingMap(
            georeference(Map([], get_common_site(group)), crs=crs, origin=origin, drives=group),
            drive_count=len(distinct_groups[name]),
            frame_count=sum(map(len, distinct_groups[name])),
            build=partial(merge_drives, group, None, config, merge_engine),
        )
        for name, group in groups.items()
    }
    return replace(exporter.write_maps(maps, start_time_s, progress), findings=tuple(findings))


def _check_lines_usable(drives: Sequence[Drive], input_paths: Sequence[Path]) -> None:
    """Raise ``InputError`` if the input had lines and all were invalid, which suggests wrong units or frames."""
    reasons = [reason for drive in drives for reason in drive.dropped if reason in INVALID_LINE_REASONS]
    if reasons and not any(len(drive.lines) or drive.point_detections for drive in drives):
        raise InputError(
            f"{input_paths[0]}: no line is usable ({reasons[0]}). Points must be in metres, in the vehicle's frame"
        )
