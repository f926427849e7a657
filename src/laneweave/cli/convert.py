"""``laneweave convert``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import print_dropped, print_message, show_progress
from laneweave.cli.options import (
    Crs,
    Origin,
    Poses,
    Producer,
    Site,
)
from laneweave.runtime.text import format_count


def run_convert(
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="One map, or detections as merge takes them.", show_default=False),
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            "-o",
            metavar="OUT",
            help="For a map: a .json, .geojson, .parquet, .gpkg, .osm or .xodr file. "
            "For detections: a .jsonl file, or a directory for <drive>.jsonl.",
        ),
    ],
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
    crs: Crs = None,
    origin: Origin = None,
    drives: Annotated[
        list[Path] | None,
        typer.Option("--drives", metavar="INPUT", help="Build the map's lanes from these drives. Repeatable."),
    ] = None,
    guess_links: Annotated[
        bool, typer.Option(help="Infer every plausible way through junctions, or keep only the driven links.")
    ] = True,
    autoware: Annotated[
        bool, typer.Option("--autoware", help="Add crosswalk rules to an .osm map. Plain Lanelet2 does not load them.")
    ] = False,
) -> None:
    """Write a map in another format, or detections as drive logs."""
    from laneweave.formats.maps.dispatch import MAP_SUFFIXES, get_export_format
    from laneweave.formats.maps.overwrite import check_map_output
    from laneweave.runtime.filesystem import check_writable

    if out.suffix.lower() not in MAP_SUFFIXES or out.is_dir():
        if crs or origin or drives or not guess_links or autoware:
            raise typer.BadParameter(
                "--crs, --origin, --drives, --no-guess-links and --autoware need a map suffix on -o"
            )
        check_writable(out, is_directory=out.suffix.lower() != ".jsonl")
        logs = lw.convert_drives(inputs, out, poses=poses, site=site, producer=producer, progress=show_progress)
        print_dropped(*(drive.dropped for drive in logs))
        frames = format_count(sum(map(len, logs)), "frame")
        lines = format_count(sum(len(drive.lines) for drive in logs), "line")
        print_message(f"Wrote {format_count(len(logs), 'drive')} ({frames}, {lines}) to {out}")
        return
    if len(inputs) > 1:
        raise typer.BadParameter(
            f"{out} is one map and needs one input map, got {len(inputs)}. To make a map from detections, use merge"
        )
    if not drives and (poses or site or producer or not guess_links):
        raise typer.BadParameter("with a map, --poses, --site, --producer and --no-guess-links need --drives")

    get_export_format(out)  # Reports a missing extra before the drives are read.
    if drives:
        check_map_output(out.expanduser(), is_merged=False)
    lane_drives = (
        lw.read_drives(drives, poses=poses, site=site, producer=producer, progress=show_progress) if drives else []
    )
    map_ = lw.convert_map(
        inputs[0], out, crs=crs, origin=origin, drives=lane_drives, guess_links=guess_links, autoware=autoware
    )
    print_dropped(map_.dropped)
    if not map_.lanes and out.suffix.lower() == ".osm":
        print_message("The map has no lanes, so nothing can be routed in it: give --drives to build them")
    print_message(
        f"Wrote {format_count(len(map_.elements), 'element')} and {format_count(len(map_.lanes), 'lane')} to {out}"
    )
