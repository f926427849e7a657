"""``laneweave simulate`` and ``laneweave simulate-cameras``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import announce_compiling, print_dropped, print_message, show_progress
from laneweave.cli.options import (
    WINDOW_HELP,
)
from laneweave.runtime.text import format_count


def run_simulate(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The directory for drives/ and truth/.")],
    map_: Annotated[
        Path | None,
        typer.Option(
            "--map",
            metavar="TRUTH",
            help="A laneweave, Argoverse 2, nuScenes or Lanelet2 map. Default: a generated town.",
        ),
    ] = None,
    preset: Annotated[
        str, typer.Option(metavar="NAME", help="realistic, or paper for MapMergeLLM's four corruptions.")
    ] = "realistic",
    drives: Annotated[int, typer.Option(metavar="N", help="The number of drives.")] = 8,
    duration: Annotated[float, typer.Option(metavar="SECONDS", help="The duration of each drive.")] = 20.0,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The random seed for the town, the routes and the errors.")
    ] = 0,
    random_detector: Annotated[
        bool, typer.Option("--random-detector", help="Sample the detector's parameters. Default: mid-range values.")
    ] = False,
    window: Annotated[
        str | None, typer.Option(metavar="SIZE", help=f"{WINDOW_HELP} Default: the detector's own.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="HZ", help="The frame rate. Default: the detector's own.")
    ] = None,
    pose_error: Annotated[float, typer.Option(metavar="METRES", help="Drifting error in the poses.")] = 0.0,
) -> None:
    """Simulate drives with a detector's errors, and write them with their truth."""
    if random_detector and preset == "paper":
        raise typer.BadParameter("the paper preset has no detector to sample", param_hint="--random-detector")

    from laneweave.model.window import parse_window
    from laneweave.runtime.filesystem import check_inputs_preserved
    from laneweave.simulation.fleet import check_simulation_output, list_drive_names

    check_simulation_output(out, list_drive_names(drives))
    if map_ is not None:
        check_inputs_preserved([map_], [out / "fleet-truth.json", *out.glob("truth/*.json")])
    world = None if map_ is None else lw.read_world(map_)
    if world is not None:
        print_dropped(world.truth.dropped)
    simulation = lw.simulate(
        world,
        preset=preset,
        drives=drives,
        seed=seed,
        duration_s=duration,
        detector=None if random_detector or preset == "paper" else lw.Detector(),
        window=parse_window(window),
        rate_hz=rate,
        pose_error_m=pose_error,
        progress=show_progress,
    )
    lw.write_simulation(simulation, out, progress=show_progress)
    frames = format_count(sum(map(len, simulation.drives)), "frame")
    print_message(
        f"Wrote {format_count(drives, 'drive')} ({frames}) to {out / 'drives'}, and the truth to {out / 'truth'}"
    )


def run_simulate_cameras(
    out: Annotated[
        Path, typer.Option("-o", "--out", metavar="DIR", help="A new directory, or that of a run to resume.")
    ],
    towns: Annotated[int, typer.Option(metavar="N", help="Towns of the split train.")] = 4,
    test_towns: Annotated[int, typer.Option(metavar="N", help="Other towns, of the split val.")] = 0,
    passes: Annotated[int, typer.Option(metavar="N", help="Drives past the same location in each town.")] = 6,
    frames: Annotated[int, typer.Option(metavar="N", help="Key frames of each pass, 7 to 10 m apart.")] = 8,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The random seed for the towns, the traffic and the light.")
    ] = 0,
    style: Annotated[
        str, typer.Option(metavar="NAME", help="schematic, or realistic for textured scenes and varied rigs.")
    ] = "schematic",
) -> None:
    """Render surround cameras over generated towns, in the nuScenes layout."""

    announce_compiling()
    summary = lw.simulate_cameras(
        out,
        towns=towns,
        test_towns=test_towns,
        passes=passes,
        frames=frames,
        seed=seed,
        style=style,
        progress=show_progress,
    )
    print_message(f"Wrote {format_count(summary.frames, 'frame')} of {format_count(summary.towns, 'town')} to {out}")
    print_message(
        f"Vehicles and walls hide {100 * summary.hidden_share:.1f} % of the lines in a 60 x 30 m window "
        f"(standard deviation over frames: {100 * summary.hidden_share_spread:.1f})"
    )
