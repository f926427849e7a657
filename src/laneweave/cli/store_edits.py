"""``laneweave store apply-edits``, ``list-edits`` and ``revert-edits``."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import laneweave as lw
from laneweave.cli.console import escape_control_characters, format_command, print_dropped, print_message, print_result
from laneweave.cli.options import SiteFilter, StoreDirectory
from laneweave.runtime.text import format_count


def run_apply_edits(
    directory: StoreDirectory,
    edited_map: Annotated[Path, typer.Argument(metavar="EDITED_MAP", help="An export of the store, after editing.")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="The site, if the file does not name it.")] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="The file is not cropped or filtered: all that it lacks was deleted.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the edits, and record nothing.")] = False,
) -> None:
    """Record what was changed in an export, so that every later export has those changes."""
    summary = lw.MapStore(directory).apply_edits(edited_map, site=site, whole=whole, dry_run=dry_run)
    print_dropped(summary.dropped)
    _print_edits(summary.edits)
    if summary.uncovered:
        print_message(
            f"The file lacks an area, rows or a column of {summary.uncovered:,} elements and lanes. That is left as "
            "it is. If you deleted it, repeat the command with --whole"
        )
    if summary.repeated:
        print_message(f"Edits that were already recorded: {summary.repeated:,}")
    if summary.replaced:
        print_message(f"Earlier edits that these replace: {', '.join(str(edit.id) for edit in summary.replaced)}")
    counts = Counter(edit.kind for edit in summary.edits)
    details = f" ({', '.join(f'{count:,} {kind}' for kind, count in counts.items())})" if counts else ""
    message = f"{'Found' if dry_run else 'Recorded'} {format_count(len(summary.edits), 'edit')}{details}"
    if counts and not dry_run:
        message += f". To undo: {format_command('store', 'revert-edits', directory)} ID..."
    print_message(message)


def run_list_edits(
    directory: StoreDirectory,
    site: SiteFilter = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """List the recorded edits, oldest first."""
    edits = lw.MapStore(directory).list_edits(site=site)
    if as_json:
        names = ("id", "site", "kind", "target", "description", "source", "recorded_at")
        rows = [
            {name: getattr(edit, name) for name in names} | {"position_m": edit.position_m.round(3).tolist()}
            for edit in edits
        ]
        print_result(msgspec.json.encode(rows).decode())
    else:
        _print_edits(edits)
    print_message(format_count(len(edits), "edit"))


def run_revert_edits(
    directory: StoreDirectory,
    ids: Annotated[list[int] | None, typer.Argument(metavar="ID...", help="Ids from list-edits.")] = None,
    reverts_all: Annotated[bool, typer.Option("--all", help="Revert every edit, or those of --site.")] = False,
    site: SiteFilter = None,
) -> None:
    """Revert edits, and the later edits of what they added."""
    if bool(ids) == reverts_all or (site and ids):
        raise typer.BadParameter("give either the ids of edits, or --all with an optional --site")
    store = lw.MapStore(directory)
    edits = store.revert_edits(ids or [edit.id for edit in store.list_edits(site=site)])
    _print_edits(edits)
    print_message(f"Reverted {format_count(len(edits), 'edit')}")


def _print_edits(edits: Sequence[lw.Edit]) -> None:
    for edit in edits:
        x_m, y_m = edit.position_m
        line = f"{edit.id or '-':>4}  {edit.recorded_at[:10]}  {edit.site} ({x_m:.1f}, {y_m:.1f})  {edit.description}"
        print_result(escape_control_characters(f"{line}  [{edit.source}]" if edit.source else line))
