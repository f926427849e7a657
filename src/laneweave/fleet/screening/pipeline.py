"""The entry points of screening. Every merge path calls ``screen_drive`` once per full drive, before any other step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laneweave.fleet.screening.consistency import Detections
from laneweave.fleet.screening.conventions import find_convention_fault
from laneweave.fleet.screening.motion import PlanarPoses
from laneweave.fleet.screening.point_ranges import find_range_fault
from laneweave.fleet.screening.pose_jumps import find_pose_jumps
from laneweave.fleet.screening.time_offset import estimate_time_offset_s, flag_unreliable_extrapolations, shift_poses
from laneweave.model import Drive
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.drop_reasons import DropReason
from laneweave.model.findings import DriveFinding
from laneweave.runtime.errors import InputError
from laneweave.runtime.text import format_count, format_names


class ScreenedDrive(NamedTuple):
    """The result for one drive."""

    drive: Drive | None
    """With corrected poses, and without the frames that its ``dropped`` counts. ``None`` if it was refused."""
    finding: DriveFinding | None
    """``None`` unless the drive was refused or its time offset was corrected."""


class ScreenedDrives(NamedTuple):
    """The accepted drives, in their input order, and the findings of all drives."""

    drives: list[Drive]
    findings: list[DriveFinding]


def screen_drive(drive: Drive, *, correct_time_offset: bool = True) -> ScreenedDrive:
    """Drop a full drive's pose jumps, check its conventions, and correct its time offset.

    A drive without any of these faults is returned as the same object.
    """
    if fault := find_range_fault(drive):
        return ScreenedDrive(None, DriveFinding(drive.name, drive.site, fault))
    drive = _drop_pose_jumps(drive)
    if not len(drive.lines):
        return ScreenedDrive(drive, None)
    order, times_s = _get_time_order(drive)
    detections = Detections.from_drive(drive, order)
    poses = PlanarPoses.from_matrices(drive.site_from_ego[order])
    if fault := find_convention_fault(detections, poses, times_s):
        return ScreenedDrive(None, DriveFinding(drive.name, drive.site, fault))
    if correct_time_offset and times_s is not None and (offset_s := estimate_time_offset_s(detections, poses, times_s)):
        finding = DriveFinding(drive.name, drive.site, time_offset_s=offset_s)
        return ScreenedDrive(_correct_time_offset(drive, order, times_s, offset_s), finding)
    return ScreenedDrive(drive, None)


def screen_drives(drives: Sequence[Drive], *, correct_time_offset: bool = True) -> ScreenedDrives:
    """Apply ``screen_drive`` and ``check_refusals`` to drives of any sites.

    A refused drive is counted in ``dropped`` of the first accepted drive of its site.
    """
    results = [screen_drive(drive, correct_time_offset=correct_time_offset) for drive in drives]
    accepted = [result.drive for result in results if result.drive is not None]
    findings = [result.finding for result in results if result.finding is not None]
    sites = [drive.site for drive in accepted]
    check_refusals(findings, sites)
    for site, count in Counter(finding.site for finding in findings if finding.fault).items():
        index = sites.index(site)
        dropped = Counter(accepted[index].dropped) + Counter({DropReason.REFUSED_DRIVES: count})
        accepted[index] = replace(accepted[index], dropped=dropped)
    return ScreenedDrives(accepted, findings)


def check_refusals(findings: Iterable[DriveFinding], accepted_sites: Iterable[str | None]) -> None:
    """Raise ``InputError`` if most drives of a site were refused. ``accepted_sites`` has one entry per other drive.

    The other drives then probably share the fault, and only lack the motion that would show it.
    """
    refusals = [finding for finding in findings if finding.fault]
    accepted_counts = Counter(accepted_sites)
    for site, count in Counter(finding.site for finding in refusals).items():
        if count > accepted_counts[site]:
            first, *others = (finding for finding in refusals if finding.site == site)
            message = f"drive {first.drive!r} is refused: {first.fault}"
            if others:
                names = format_names([finding.drive for finding in others])
                total = format_count(count + accepted_counts[site], "drive")
                message += f". Also refused: {names} ({count:,} of {total} in all)"
            raise InputError(message)


def describe_finding(finding: DriveFinding) -> str:
    """Return the line that a command prints for ``finding``."""
    if finding.fault:
        return f"Left out drive {finding.drive!r}: {finding.fault}"
    relation = "ahead of" if finding.time_offset_s > 0 else "behind"
    return (
        f"Corrected a time offset in drive {finding.drive!r}: "
        f"its poses were {abs(finding.time_offset_s):.2f} s {relation} its detections"
    )


def _get_time_order(drive: Drive) -> tuple[Ints, Floats | None]:
    """Return the frame indices in time order and their times, or the input order and ``None`` if there are none."""
    timestamps_ns = drive.timestamps_ns
    if timestamps_ns is None or timestamps_ns.min() == timestamps_ns.max():
        return np.arange(len(drive)), None
    order = np.argsort(timestamps_ns, kind="stable")
    return order, (timestamps_ns[order] - timestamps_ns[order[0]]) / 1e9


def _drop_pose_jumps(drive: Drive) -> Drive:
    order, times_s = _get_time_order(drive)
    return _drop_frames(drive, order, find_pose_jumps(drive.site_from_ego[order], times_s), DropReason.POSE_JUMP_FRAMES)


def _correct_time_offset(drive: Drive, order: Ints, times_s: Floats, offset_s: float) -> Drive:
    site_from_ego = shift_poses(drive.site_from_ego[order], times_s, offset_s)[np.argsort(order)]
    drop_mask = flag_unreliable_extrapolations(PlanarPoses.from_matrices(drive.site_from_ego[order]), times_s, offset_s)
    return _drop_frames(replace(drive, site_from_ego=site_from_ego), order, drop_mask, DropReason.FRAMES_WITHOUT_POSE)


def _drop_frames(drive: Drive, order: Ints, drop_mask: Bools, reason: DropReason) -> Drive:
    """Remove the frames ``order[drop_mask]``, and count them under ``reason``."""
    if not drop_mask.any():
        return drive
    dropped = Counter(drive.dropped) + Counter({reason: int(drop_mask.sum())})
    return replace(drive.take(np.sort(order[~drop_mask])), dropped=dropped)
