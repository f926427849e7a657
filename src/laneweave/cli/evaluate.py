"""``laneweave evaluate``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import print_message, print_result, show_progress
from laneweave.cli.options import (
    TRUTH_HELP,
    WINDOW_HELP,
    Poses,
    Producer,
    Protocol,
    Site,
)


def run_evaluate(
    maps: Annotated[
        Path,
        typer.Argument(
            metavar="MAPS", help="A map in any format but .xodr, or a directory of them. With --frames, detections."
        ),
    ],
    truth: Annotated[Path, typer.Argument(metavar="TRUTH", help=TRUTH_HELP)],
    frames: Annotated[
        bool, typer.Option("--frames", help="Score detections frame by frame, by MapTR's Chamfer AP.")
    ] = False,
    drives: Annotated[
        list[Path] | None,
        typer.Option("--drives", metavar="INPUT", help="Score only the area that these drives observed. Repeatable."),
    ] = None,
    window: Annotated[
        str | None, typer.Option("--window", metavar="SIZE", help=f"{WINDOW_HELP} Default: 60x30.")
    ] = None,
    protocol: Protocol = None,
    dimensions: Annotated[
        int, typer.Option(metavar="N", help="With --frames, 3 includes heights in the Chamfer distance.")
    ] = 2,
    poses: Poses = None,
    site: Site = None,
    producer: Producer = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Score maps, or single frames, against the ground truth."""
    if frames and drives:
        raise typer.BadParameter("with --frames, give the detections as the first argument", param_hint="--drives")
    if not (frames or drives) and (window or poses or site or producer):
        raise typer.BadParameter("--window, --poses, --site and --producer need --drives or --frames")
    if not frames and (protocol is not None or dimensions != 2):
        raise typer.BadParameter("--protocol and --dimensions need --frames")
    from laneweave.evaluation import Evaluation, FrameEvaluation
    from laneweave.model.window import parse_window

    parsed_window = parse_window(window)  # Fails before any file is read.
    report: Evaluation | FrameEvaluation
    if frames:
        report = lw.evaluate_frames(
            maps,
            truth,
            window=parsed_window,
            protocol=protocol,
            dimensions=dimensions,
            poses=poses,
            site=site,
            producer=producer,
            progress=show_progress,
        )
    else:
        report = lw.evaluate(
            maps,
            truth,
            drives=drives or None,
            window=parsed_window,
            poses=poses,
            site=site,
            producer=producer,
            progress=show_progress,
        )
    print_result(report.to_json() if as_json else report)
    for note in report.notes:
        print_message(note)
