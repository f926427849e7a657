"""The closing messages that several commands share."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from laneweave.cli.console import print_dropped, print_message
from laneweave.runtime.text import format_count

if TYPE_CHECKING:
    from laneweave import MergeSummary
    from laneweave.fleet.prior.report import UpdateReport
    from laneweave.model.cameras import CameraLog
    from laneweave.model.findings import DriveFinding
    from laneweave.model.map import Alignment, History, Revision

MAX_LISTED_SUSPECTED_CHANGES = 10


def report_alignments(alignments: Sequence[Alignment], corrections_path: Path | None) -> None:
    """Print a summary of the pose corrections, and write the full table to ``corrections_path`` if it is set."""
    if corrected := [alignment for alignment in alignments if alignment.largest_m]:
        largest = max(corrected, key=lambda alignment: alignment.largest_m)
        print_message(
            f"Corrected the poses of {format_count(len(corrected), 'drive')}, "
            f"by up to {largest.largest_m:.2f} m ({largest.drive})"
        )
    for alignment in alignments:
        if alignment.fault:
            print_message(f"Left out drive {alignment.drive!r}: {alignment.fault}")
    if misfits := [alignment.drive for alignment in alignments if alignment.misfit and not alignment.fault]:
        print_message(
            f"Drives that do not fit, left out where others cover their ground: {len(misfits):,} ({', '.join(misfits)})"
        )
    if corrections_path is not None:
        from laneweave.formats.corrections import write_corrections

        write_corrections(alignments, corrections_path)


def report_findings(findings: Iterable[DriveFinding]) -> None:
    """Print each drive that screening refused or corrected."""
    from laneweave.fleet.screening.pipeline import describe_finding

    for finding in findings:
        print_message(describe_finding(finding))


def report_changes(histories: Mapping[str, History], timestamp_faults: Mapping[str, int]) -> None:
    """Print every revision and the largest suspected changes of each site, and why drives could not be dated."""
    for reason, count in timestamp_faults.items():
        print_message(f"Change detection cannot use {format_count(count, 'drive')}, as {reason}")
    for site, history in histories.items():
        for revision in history.revisions:
            print_message(f"Revised {site}: {_describe_change(revision)}")
        suspected_changes = sorted(history.suspected_changes, key=lambda change: -len(change.positions_m))
        for change in suspected_changes[:MAX_LISTED_SUSPECTED_CHANGES]:
            print_message(f"Suspected change in {site}, not applied: {_describe_change(change)} ({change.doubt})")
        if unlisted := suspected_changes[MAX_LISTED_SUSPECTED_CHANGES:]:
            print_message(f"Smaller suspected changes in {site}, listed in the .json map's history: {len(unlisted):,}")


def _describe_change(change: Revision) -> str:
    x_m, y_m = change.positions_m[len(change.positions_m) // 2]
    description = f"{change.category} {change.kind or 'changed'} at {x_m:.1f}, {y_m:.1f}"
    since = datetime.fromtimestamp(change.since_ns // 10**9, UTC)
    return f"{description}, since {since:%Y-%m-%d %H:%M} UTC" if change.since_ns else description


def report_merge(summary: MergeSummary, out: Path, lanes_requested: bool, corrections_path: Path | None) -> None:
    """Print what a command merged and wrote to ``out``."""
    print_dropped(summary.dropped)
    report_findings(summary.findings)
    report_alignments(summary.alignments, corrections_path)
    report_changes(summary.histories, summary.timestamp_faults)
    print_message(
        f"Merged {format_count(summary.drives, 'drive')} ({format_count(summary.frames, 'frame')}) into "
        f"{format_count(summary.elements, 'element')}, {summary.length_m / 1000:,.2f} km of lines, "
        f"in {summary.elapsed_s:.2f} s"
    )
    if summary.update is not None:
        _report_update(summary.update, summary.lanes)
    elif summary.lanes or lanes_requested:
        print_message(f"Built {format_count(summary.lanes, 'lane')}")
    paths = summary.paths
    print_message(f"Wrote {paths[0]}" if len(paths) == 1 else f"Wrote {len(paths):,} maps to {out}")


def _report_update(update: UpdateReport, lane_count: int) -> None:
    applied_count = sum(not change.doubt for change in update.changes)
    print_message(
        f"The drives observed {update.observed_m / 1000:,.2f} of the prior map's {update.prior_m / 1000:,.2f} km of "
        f"lines, and confirmed {update.confirmed_m / 1000:,.2f} km"
    )
    print_message(
        f"Applied {format_count(applied_count, 'change')}, and added {update.new_road_m / 1000:,.2f} km of lines on "
        f"new roads. The map has {format_count(lane_count, 'lane')}"
    )


def report_camera_logs(logs: Sequence[CameraLog]) -> None:
    """Print what was read and dropped, and how many frames have no helper candidate from another drive."""
    from laneweave.camera.pools import helper_pools
    from laneweave.formats.cameras import count_dropped

    print_dropped(count_dropped(logs))
    pools = helper_pools(logs)
    print_message(f"Read {format_count(len(logs), 'log')} ({format_count(len(pools), 'frame')})")
    print_message(
        f"Frames that fall back to their own trajectory for helpers: {pools.falls_back.sum():,} of {len(pools):,}"
    )
