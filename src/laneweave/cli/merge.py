"""``laneweave merge``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import announce_compiling, show_progress
from laneweave.cli.options import (
    ALIGN_OPTION,
    ENGINE_OPTION,
    Corrections,
    Crs,
    Inputs,
    Lanes,
    MapOutput,
    Model,
    Origin,
    Passes,
    Poses,
    Producer,
    Scheduler,
    Site,
    TileWidth,
    Window,
    check_corrections_option,
)
from laneweave.cli.summaries import report_merge


def run_merge(
    inputs: Inputs,
    out: MapOutput,
    prior: Annotated[
        Path | None,
        typer.Option(metavar="MAP", help="Update this map, in any format but .xodr, instead of making a new one."),
    ] = None,
    per_drive: Annotated[bool, typer.Option("--per-drive", help="Write <drive>.json for each drive.")] = False,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
    window: Window = None,
    engine: Annotated[str, ENGINE_OPTION] = "learned",
    model: Model = None,
    align: Annotated[bool, ALIGN_OPTION] = True,
    corrections: Corrections = None,
    passes: Passes = None,
    tile_m: TileWidth = None,
    scheduler: Scheduler = None,
    crs: Crs = None,
    origin: Origin = None,
    lanes: Lanes = False,
) -> None:
    """Merge per-frame detections into one map for each site."""
    from laneweave.fleet.pipeline import DEFAULT_PASSES

    check_corrections_option(corrections)
    announce_compiling()
    summary = lw.merge_files(
        inputs,
        out,
        prior=prior,
        per_drive=per_drive,
        poses=poses,
        site=site,
        producer=producer,
        window=window,
        engine=engine,
        model=model,
        align=align,
        passes=DEFAULT_PASSES if passes is None else passes,
        tile_m=tile_m,
        scheduler=scheduler,
        crs=crs,
        origin=origin,
        lanes=lanes,
        progress=show_progress,
    )
    report_merge(summary, out, lanes, corrections)
