"""``laneweave validate``."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import laneweave as lw
from laneweave.cli.console import escape_control_characters, print_dropped, print_message, print_result, show_progress
from laneweave.cli.options import Crs, Origin, Poses, Producer
from laneweave.runtime.errors import InputError
from laneweave.runtime.text import format_count

if TYPE_CHECKING:
    from laneweave.model.review import Finding, Validation

FAILED_EXIT_STATUS = 3
"""1 is an input error, and 2 a usage error."""


def run_validate(
    map_: Annotated[Path, typer.Argument(metavar="MAP", help="A map in any format but .xodr, or a store.")],
    out: Annotated[
        list[Path] | None,
        typer.Option("-o", "--out", metavar="OUT", help="Write .csv, .json, .geojson, .html or .png. Repeatable."),
    ] = None,
    drives: Annotated[
        list[Path] | None,
        typer.Option("--drives", metavar="INPUT", help="Drives to compare with and to measure coverage. Repeatable."),
    ] = None,
    fail_at: Annotated[
        float,
        typer.Option(
            metavar="SEVERITY", help="Exit with status 3 if a finding has this severity. 1 is invalid geometry."
        ),
    ] = 1.0,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="The number of findings to print, or 0 for all.")] = 30,
    as_json: Annotated[bool, typer.Option("--json", help="Print all findings as JSON instead of a table.")] = False,
    site: Annotated[
        str | None,
        typer.Option("--site", metavar="NAME", help="The site to check in a store, and that of drives that name none."),
    ] = None,
    align: Annotated[
        bool, typer.Option("--align/--no-align", help="Correct the drives' poses against the map first.")
    ] = True,
    poses: Poses = None,
    producer: Producer = None,
    crs: Crs = None,
    origin: Origin = None,
) -> None:
    """List what a reviewer should look at in a map, worst first."""
    from laneweave.formats.findings import encode_findings_json

    if not fail_at >= 0:
        raise InputError(f"--fail-at must be a severity from 0 to 1, or above 1 to never fail, got {fail_at!r}")
    validation = lw.validate(
        map_,
        out or (),
        drives=drives or None,
        poses=poses,
        site=site,
        producer=producer,
        align=align,
        crs=crs,
        origin=origin,
        progress=show_progress,
    )
    if as_json:
        print_result(encode_findings_json(validation).decode().rstrip())
    elif validation.findings:
        rows = map(_format_row, validation.findings[: limit or None])
        print_result("\n".join([f"severity  {'kind':22}{'what':22}{'x':>12}{'y':>12}  message", *rows]))
    _report_summary(validation, printed_count=len(validation) if as_json else limit or len(validation))
    for path in out or ():
        print_message(f"Wrote {path}")
    if failed_count := sum(finding.severity >= fail_at for finding in validation):
        print_message(f"Failed: {format_count(failed_count, 'finding')} of severity {fail_at:g} or more (--fail-at)")
        raise typer.Exit(FAILED_EXIT_STATUS)


def _format_row(finding: Finding) -> str:
    names = (finding.category, finding.element_id) if finding.lane_id is None else ("lane", finding.lane_id)
    subject = " ".join(str(name) for name in names if name is not None)
    x_m, y_m = finding.position_m
    row = f"{finding.severity:8.2f}  {finding.kind:22}{subject:22}{x_m:12.1f}{y_m:12.1f}  {finding.message}"
    return escape_control_characters(row.replace("\n", " "))


def _report_summary(validation: Validation, printed_count: int) -> None:
    print_dropped(validation.dropped)
    if total_m := sum(validation.length_by_passes_m):
        fractions = (length_m / total_m for length_m in validation.length_by_passes_m)
        print_message(
            "Coverage of the lines: {:.0%} by no drive, {:.0%} by 1, {:.0%} by 2, {:.0%} by more".format(*fractions)
        )
    counts = Counter(finding.kind for finding in validation).most_common()
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts)
    print_message(f"{format_count(len(validation), 'finding')}{': ' if kinds else ''}{kinds}")
    if printed_count < len(validation):
        print_message(f"The table has the first {printed_count:,}. For all, pass --limit 0 or -o FILE")
