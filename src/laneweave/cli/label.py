"""``laneweave label``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import print_dropped, print_message, show_progress
from laneweave.cli.options import WINDOW_HELP, Poses, Producer, Site
from laneweave.cli.summaries import report_alignments, report_findings
from laneweave.runtime.text import format_count


def run_label(
    map_: Annotated[Path, typer.Argument(metavar="MAP", help="A map in any format but .xodr, or a directory of maps.")],
    drives: Annotated[
        list[Path],
        typer.Option(
            "--drives", metavar="INPUT", help="The drives to label: a file, directory or quoted glob. Repeatable."
        ),
    ],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A directory for <drive>.jsonl.")],
    window: Annotated[
        str | None, typer.Option("--window", metavar="SIZE", help=f"{WINDOW_HELP} Default: 60x30.")
    ] = None,
    max_doubt: Annotated[float, typer.Option(metavar="DOUBT", help="Mark labels above this doubt as doubtful.")] = 0.4,
    maptr: Annotated[bool, typer.Option("--maptr", help="Also write maptrv2_map_infos.pkl, for training.")] = False,
    cameras: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Camera logs or a MapTRv2 info pickle, for that file's images. Implies --maptr."
        ),
    ] = None,
    align: Annotated[
        bool, typer.Option("--align/--no-align", help="Correct the drives' poses against the map first.")
    ] = True,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
) -> None:
    """Cut a map into per-frame labels in the vehicle's frame."""
    from laneweave.model.review import DOUBTFUL_ATTRIBUTE

    labeled = lw.label(
        map_,
        drives,
        out,
        window=window,
        max_doubt=max_doubt,
        maptr=maptr,
        cameras=cameras,
        align=align,
        poses=poses,
        site=site,
        producer=producer,
        progress=show_progress,
    )
    print_dropped(labeled.dropped)
    report_findings(labeled.findings)
    report_alignments(labeled.alignments, None)
    all_lines = [drive.gather_detections() for drive in labeled]
    labels = format_count(sum(map(len, all_lines)), "label")
    doubtful_count = sum(DOUBTFUL_ATTRIBUTE in values for lines in all_lines for values in lines.attributes.values())
    frames = format_count(sum(map(len, labeled)), "frame")
    print_message(
        f"Wrote {labels} ({doubtful_count:,} doubtful) in {frames} of {format_count(len(labeled), 'drive')} to {out}"
    )
