"""``laneweave view``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import print_dropped, print_message, show_progress
from laneweave.cli.options import (
    TRUTH_HELP,
    Poses,
    Producer,
    Site,
)
from laneweave.runtime.errors import InputError


def run_view(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="A .html page or a .png image.")],
    map_: Annotated[Path | None, typer.Argument(metavar="[MAP]", help="A map file.", show_default=False)] = None,
    drives: Annotated[
        list[Path] | None,
        typer.Option(
            "--drives", metavar="INPUT", help="Detections to show: a file, directory or quoted glob. Repeatable."
        ),
    ] = None,
    truth: Annotated[Path | None, typer.Option("--truth", metavar="PATH", help=TRUTH_HELP)] = None,
    area: Annotated[
        tuple[float, float, float, float] | None,
        typer.Option("--area", metavar="XMIN YMIN XMAX YMAX", help="The area to show, in metres in the site frame."),
    ] = None,
    orthophoto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A GeoTIFF to draw underneath, as from `perceive --orthophoto`.")
    ] = None,
    findings: Annotated[
        bool, typer.Option("--findings", help="Also run `validate` on the map, and show its findings.")
    ] = False,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
) -> None:
    """Draw a map, detections and ground truth, as an image or an offline page."""
    from laneweave.visualization.overwrite import check_view_output

    check_view_output(out)
    if findings and map_ is None:
        raise InputError("--findings needs a map: pass MAP")
    input_drives = (
        lw.read_drives(drives, poses=poses, site=site, producer=producer, progress=show_progress) if drives else []
    )
    validation = lw.validate(map_, drives=input_drives or None) if findings and map_ else None
    print_dropped(
        lw.view(map_, out, drives=input_drives, truth=truth, area_m=area, orthophoto=orthophoto, validation=validation)
    )
    print_message(f"Wrote {out}")
