"""``laneweave diff``."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import escape_control_characters, print_dropped, print_message, print_result, show_progress
from laneweave.cli.options import Poses, Producer, Site, Window


def run_diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A map in any format but .xodr.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later map of the same area.")],
    out: Annotated[
        list[Path] | None,
        typer.Option("-o", "--out", metavar="OUT", help="Also write .json data, an .html page or a .png. Repeatable."),
    ] = None,
    unconfirmed: Annotated[
        bool, typer.Option("--all", help="Also list differences that the newer passes do not confirm.")
    ] = False,
    drives: Annotated[
        list[Path] | None,
        typer.Option("--drives", metavar="INPUT", help="Compare only what these drives observed. Repeatable."),
    ] = None,
    window: Window = None,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
) -> None:
    """List what was added, removed and moved between two maps."""
    if not drives and (window or poses or site or producer):
        raise typer.BadParameter("--window, --poses, --site and --producer need --drives")
    input_drives = (
        lw.read_drives(drives, poses=poses, site=site, producer=producer, progress=show_progress) if drives else None
    )
    differences = lw.diff(old, new, out or (), unconfirmed=unconfirmed, drives=input_drives, window=window)
    for difference in differences:
        x_m, y_m = difference.points[len(difference.points) // 2, :2]
        shift = f" by {difference.shift_m:.2f} m" if difference.shift_m else ""
        row = f"{difference.kind:8}{difference.category}, {difference.length_m:.1f} m at {x_m:.1f}, {y_m:.1f}{shift}"
        print_result(escape_control_characters(row))
    print_dropped(differences.dropped)
    kinds = Counter(difference.kind for difference in differences)
    print_message(f"{kinds['added']:,} added, {kinds['removed']:,} removed, {kinds['moved']:,} moved")
