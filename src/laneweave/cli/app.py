"""The ``laneweave`` command."""

import sys

import typer

from laneweave.cli.console import print_message
from laneweave.cli.convert import run_convert
from laneweave.cli.demo import run_demo
from laneweave.cli.diff import run_diff
from laneweave.cli.evaluate import run_evaluate
from laneweave.cli.label import run_label
from laneweave.cli.merge import run_merge
from laneweave.cli.perceive import run_perceive
from laneweave.cli.signals import StopOnSignals
from laneweave.cli.simulate import run_simulate, run_simulate_cameras
from laneweave.cli.store import store_app
from laneweave.cli.train import train_app
from laneweave.cli.validate import run_validate
from laneweave.cli.view import run_view
from laneweave.runtime.errors import InputError

app = typer.Typer(
    help="Build vectorized HD maps offline from vehicles' detections.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("merge")(run_merge)
app.command("perceive")(run_perceive)
app.command("convert")(run_convert)
app.command("evaluate")(run_evaluate)
app.command("view")(run_view)
app.command("diff")(run_diff)
app.command("validate")(run_validate)
app.command("label")(run_label)
app.command("simulate")(run_simulate)
app.command("simulate-cameras")(run_simulate_cameras)
app.command("demo")(run_demo)
app.add_typer(store_app, name="store")
app.add_typer(train_app, name="train")


def main() -> None:
    """Run the command, and print input and file system errors without a traceback."""
    try:
        with StopOnSignals():
            app()
    except (InputError, OSError) as error:
        print_message(f"Error: {error}")
        sys.exit(1)
