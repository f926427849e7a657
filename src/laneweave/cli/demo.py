"""``laneweave demo``."""

from pathlib import Path
from typing import Annotated

import typer

from laneweave.cli.console import announce_compiling, print_message, print_result, show_progress
from laneweave.runtime.text import format_count


def run_demo(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The output directory.")] = Path("demo"),
    seed: Annotated[int, typer.Option(metavar="N", help="The random seed for the town and the drives.")] = 0,
) -> None:
    """Simulate a town and a small fleet, merge, score and draw the map."""
    from laneweave.workflows import demo

    announce_compiling()
    result = demo.run_demo(out, seed=seed, progress=show_progress)
    drives = result.simulation.drives
    detections = format_count(sum(len(drive.lines) for drive in drives), "simulated detection")
    elements = format_count(len(result.map.elements), "element")
    print_message(f"Merged {detections} from {format_count(len(drives), 'drive')} into {elements}.")
    print_result(result.evaluation)
    print_message(
        f"Wrote {out / demo.MAP_FILE_NAME} and {out / demo.IMAGE_FILE_NAME}. "
        f"Open {out / demo.HTML_FILE_NAME} in a browser."
    )
