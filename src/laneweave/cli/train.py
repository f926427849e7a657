"""``laneweave train``."""

from pathlib import Path
from typing import Annotated

import typer

import laneweave as lw
from laneweave.cli.console import format_command, print_dropped, print_message, show_progress
from laneweave.cli.options import (
    Backbone,
    Device,
    Poses,
    Producer,
    Protocol,
    Workers,
)
from laneweave.cli.summaries import report_camera_logs
from laneweave.runtime.errors import InputError

train_app = typer.Typer(help="Train a model.", no_args_is_help=True)
ModelDirectory = Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The model to write.")]
Preset = Annotated[str, typer.Option(metavar="NAME", help="small (trained from scratch) or paper.")]
Truth = Annotated[Path | None, typer.Option(metavar="PATH", help="The ground truth for --drives.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The random seed for the examples and the initial weights.")]


@train_app.command("merger")
def run_train_merger(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE", help="The model to write.")] = Path("merger.npz"),
    preset: Annotated[str, typer.Option(metavar="NAME", help="Simulated errors: mixed, realistic or paper.")] = "mixed",
    drives: Annotated[
        list[Path] | None, typer.Option(metavar="INPUT", help="Fine-tune on these detections, instead of simulating.")
    ] = None,
    truth: Truth = None,
    poses: Poses = None,
    producer: Producer = None,
    start: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weights to start from. Fine-tuning takes the shipped ones.")
    ] = None,
    scenes: Annotated[int | None, typer.Option(metavar="N", help="The number of scenes to sample.")] = None,
    epochs: Annotated[int | None, typer.Option(metavar="N", help="The number of epochs.")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train the default merger, or fine-tune it. After an interruption, the same command resumes."""

    losses = lw.train_merger(
        out,
        preset=preset,
        drives=lw.read_drives(drives, poses=poses, producer=producer, progress=show_progress) if drives else None,
        truth=truth,
        start=start,
        scenes=scenes,
        epochs=epochs,
        seed=seed,
        device=device,
        progress=show_progress,
    )
    _report_training("Final training loss", losses, out, "merge")


@train_app.command("llm")
def run_train_llm(
    out: ModelDirectory = Path("llm"),
    preset: Preset = "small",
    base: Annotated[
        str | None, typer.Option(metavar="NAME", help="For paper: a Hugging Face model or directory, instead of Qwen.")
    ] = None,
    maps: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Corrupt these truth maps, instead of generated towns.")
    ] = None,
    town_fraction: Annotated[
        float, typer.Option(metavar="F", help="With --maps: take this fraction of the scenes from generated towns.")
    ] = 0.0,
    drives: Annotated[
        list[Path] | None, typer.Option(metavar="INPUT", help="Learn from these detections, instead of simulating.")
    ] = None,
    truth: Truth = None,
    poses: Poses = None,
    producer: Producer = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Steps of stage 2.")] = None,
    pretraining_steps: Annotated[int | None, typer.Option(metavar="N", help="Steps of stage 1; 0 for none.")] = None,
    digits: Annotated[bool, typer.Option("--digits", help="Digits instead of coordinate tokens.")] = False,
    association: Annotated[bool, typer.Option(help="Add the line-level association loss.")] = True,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a setting, such as tile_m=60.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    workers: Workers = None,
) -> None:
    """Train MapMergeLLM. After an interruption, the same command resumes."""
    settings = _parse_assignments(overrides, "--set takes NAME=VALUE, such as tile_m=60")

    from laneweave.formats.ground_truth import read_worlds

    worlds = read_worlds(maps, progress=show_progress) if maps else None
    recorded_drives = lw.read_drives(drives, poses=poses, producer=producer, progress=show_progress) if drives else None
    print_dropped(
        *(world.truth.dropped for world in (worlds or {}).values()), *(drive.dropped for drive in recorded_drives or ())
    )
    losses = lw.train_llm(
        out,
        preset=preset,
        base=base,
        maps=worlds,
        town_fraction=town_fraction,
        drives=recorded_drives,
        truth=truth,
        steps=steps,
        pretraining_steps=pretraining_steps,
        digits=digits,
        association=association,
        settings={**settings},
        seed=seed,
        device=device,
        workers=workers,
        progress=show_progress,
    )
    _report_training("Best validation loss", losses, out, "merge", "--engine", "llm")


@train_app.command("camera")
def run_train_camera(
    root: Annotated[
        Path | None, typer.Argument(metavar="[ROOT]", help="nuScenes, Argoverse 2 sensor logs, or your own rig.")
    ] = None,
    out: ModelDirectory = Path("camera"),
    preset: Annotated[str, typer.Option(metavar="NAME", help="small, paper or surfaces.")] = "small",
    towns: Annotated[int, typer.Option(metavar="N", help="For surfaces: also train on this many generated towns.")] = 0,
    backbone: Backbone = None,
    truth: Annotated[Path | None, typer.Option(metavar="PATH", help="Truth maps. Default: the dataset's own.")] = None,
    protocol: Protocol = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="train, val or test. Default: train, or all if there are no splits."),
    ] = None,
    by_ground: Annotated[
        bool, typer.Option("--by-ground", help="Split by location, so that validation and training do not overlap.")
    ] = False,
    steps: Annotated[
        list[str] | None,
        typer.Option(metavar="STAGE=N", help="Steps of encoder, single, fusion or selection; 0 for none."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change a setting, such as queries=masks.")
    ] = None,
    segmenter: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take semantics from this Hugging Face model or directory.")
    ] = None,
    start: Annotated[Path | None, typer.Option(metavar="DIR", help="A model to start from.")] = None,
    seed: Seed = 0,
    device: Device = None,
    workers: Workers = None,
) -> None:
    """Train OptiMVMap on camera logs. After an interruption, the same command resumes."""
    steps_usage = "--steps takes STAGE=N, such as fusion=500"
    counts = _parse_assignments(steps, steps_usage)
    for stage, count in counts.items():
        if not count.isdecimal():
            raise InputError(f"{steps_usage}, got {f'{stage}={count}'!r}")
    settings = _parse_assignments(overrides, "--set takes NAME=VALUE, such as queries=masks")
    settings |= {"semantics": segmenter} if segmenter else {}
    train_camera = lw.train_camera  # Reports a missing extra before PyTorch is imported.
    from laneweave.camera.segmentation.checkpoint import load_segmenter
    from laneweave.camera.splits import read_split
    from laneweave.training.camera.train import build_recipe
    from laneweave.training.config import create_accelerator

    stages = {stage: int(count) for stage, count in counts.items()}
    window = build_recipe(preset, stages, settings).settings.window
    logs = []
    if root:
        logs = read_split(
            root, window, training=True, split=split, by_ground=by_ground, truth=truth, progress=show_progress
        )
        report_camera_logs(logs)
    elif not towns:
        raise InputError("give ROOT, a directory of camera logs, or --towns N with --preset surfaces")
    create_accelerator(device)  # Assigns this rank its GPU before the segmenter is loaded.
    losses = train_camera(
        logs,
        out,
        preset=preset,
        steps=stages,
        settings=settings,
        start=start,
        protocol=protocol,
        towns=towns,
        segmenter=load_segmenter(None, backbone, device) if backbone else None,
        seed=seed,
        device=device,
        workers=workers,
        progress=show_progress,
    )
    _report_training("Final training loss", losses, out, "perceive", *(["--by-ground"] if by_ground else []))


@train_app.command("segmenter")
def run_train_segmenter(
    out: ModelDirectory = Path("segmenter"),
    images: Annotated[int | None, typer.Option(metavar="N", help="The number of images to render.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="The number of steps.")] = None,
    backbone: Backbone = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Train the surface segmenter's head on rendered images. After an interruption, the same command resumes."""
    counts = {name: count for name, count in (("images", images), ("steps", steps)) if count is not None}
    loss = lw.train_segmenter(out, backbone=backbone, seed=seed, device=device, progress=show_progress, **counts)
    print_message(f"Final training loss: {loss:.3f}")
    print_message(f"Wrote {out}. Use it with: {format_command('perceive', '--segmenter', out)}")


def _report_training(label: str, losses: dict[str, float], out: Path, *command: str) -> None:
    print_message(f"{label}: " + (", ".join(f"{name} {loss:.3f}" for name, loss in losses.items()) or "no stage ran"))
    print_message(f"Wrote {out}. Use it with: {format_command(*command, '--model', out)}")


def _parse_assignments(options: list[str] | None, usage: str) -> dict[str, str]:
    """Parse ``NAME=VALUE`` options. ``usage`` starts the error message."""
    for option in options or ():
        if "=" not in option:
            raise InputError(f"{usage}, got {option!r}")
    return {name: value for name, _, value in (option.partition("=") for option in options or ())}
