"""``laneweave store``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import announce_compiling, format_command, print_dropped, print_message, show_progress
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
    SiteFilter,
    StoreDirectory,
    TileWidth,
    Window,
    check_corrections_option,
)
from laneweave.cli.store_edits import run_apply_edits, run_list_edits, run_revert_edits
from laneweave.cli.summaries import report_alignments, report_changes, report_findings, report_merge
from laneweave.runtime.text import format_count

store_app = typer.Typer(help="Keep a fleet's maps up to date in a directory.", no_args_is_help=True)


@store_app.command("add")
def run_add(
    directory: StoreDirectory,
    inputs: Inputs,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
    corrections: Corrections = None,
    scheduler: Scheduler = None,
    window: Window = None,
    engine: Annotated[str | None, ENGINE_OPTION] = None,
    model: Model = None,
    align: Annotated[bool | None, ALIGN_OPTION] = None,
    passes: Passes = None,
    tile_m: TileWidth = None,
    crs: Crs = None,
    origin: Origin = None,
) -> None:
    """Add drives, and merge the tiles that they touch. The first call fixes the options from --window on."""
    check_corrections_option(corrections)
    summary = _open_store(directory, scheduler).add(
        inputs,
        poses=poses,
        site=site,
        producer=producer,
        window=window,
        engine=engine,
        model=model,
        align=align,
        passes=passes,
        tile_m=tile_m,
        crs=crs,
        origin=origin,
    )
    _report_update("Added", summary, corrections)


@store_app.command("remove")
def run_remove(
    directory: StoreDirectory,
    drives: Annotated[list[str], typer.Argument(metavar="DRIVE...", help="Names of drives.")],
    site: SiteFilter = None,
    scheduler: Scheduler = None,
) -> None:
    """Remove drives, and merge the tiles that they touched."""
    _report_update("Removed", _open_store(directory, scheduler).remove(drives, site=site), None)


@store_app.command("realign")
def run_realign(directory: StoreDirectory, corrections: Corrections = None, scheduler: Scheduler = None) -> None:
    """Align all drives again, as if they had been added at once."""
    check_corrections_option(corrections)
    _report_update("Aligned", _open_store(directory, scheduler).realign(), corrections)


@store_app.command("export")
def run_export(
    directory: StoreDirectory,
    out: MapOutput,
    site: SiteFilter = None,
    corrections: Corrections = None,
    crs: Crs = None,
    origin: Origin = None,
    lanes: Lanes = False,
) -> None:
    """Write the store's maps."""
    check_corrections_option(corrections)
    summary = _open_store(directory, None).export(out, site=site, lanes=lanes, crs=crs, origin=origin)
    if summary.rebuilt_tiles:
        print_message(f"Rebuilt {format_count(summary.rebuilt_tiles, 'missing or corrupt tile')}, with new element ids")
    report_merge(summary, out, lanes, corrections)


store_app.command("apply-edits")(run_apply_edits)
store_app.command("list-edits")(run_list_edits)
store_app.command("revert-edits")(run_revert_edits)


@store_app.command("recover")
def run_recover(
    directory: StoreDirectory,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A directory for <drive>.jsonl.")],
) -> None:
    """Write the stored drives as drive logs. This works without the catalog, and changes nothing in the store."""
    summary = _open_store(directory, None).recover(out)
    for error in summary.errors:
        print_message(f"Skipped a corrupt file: {error}")
    if summary.siteless_drives:
        print_message(f"Drives that name no site, and need --site when they are added: {summary.siteless_drives:,}")
    add_command = format_command("store", "add", "NEW_STORE", out)
    print_message(f"Wrote {format_count(len(summary.paths), 'drive')} to {out}. Build a store with: {add_command}")


def _open_store(directory: Path, scheduler: str | None) -> lw.MapStore:
    announce_compiling()
    return lw.MapStore(directory, scheduler=scheduler, progress=show_progress)


def _report_update(verb: str, summary: lw.StoreSummary, corrections: Path | None) -> None:
    print_dropped(summary.dropped)
    report_findings(summary.findings)
    report_alignments(summary.alignments, corrections)
    report_changes(summary.histories, summary.timestamp_faults)
    if summary.unlisted_files:
        print_message(
            f"Observation files that the catalog does not list, kept but not in the maps: {summary.unlisted_files:,}. "
            "`laneweave store recover` writes all stored drives as drive logs"
        )
    print_message(
        f"{verb} {format_count(summary.drives, 'drive')} ({format_count(summary.frames, 'frame')}) "
        f"and merged {format_count(summary.tiles, 'tile')}, in {summary.elapsed_s:.2f} s"
    )
