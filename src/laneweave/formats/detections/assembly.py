"""Grouping of the frames of many files into validated drives."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.formats.detections.detection_file import DetectionFile
from laneweave.formats.detections.packed_lines import PackedLines, concatenate_packed_lines
from laneweave.formats.parsing.se3 import has_pose
from laneweave.formats.poses.gnss import SiteProjector
from laneweave.formats.poses.validation import check_positions_are_metres, check_upright
from laneweave.model import Drive, Lines, Reference
from laneweave.model.arrays import compute_offsets
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError

_FramesByFile = dict[DetectionFile, list[int]]


class _DriveFrames(NamedTuple):
    """The frame indices of one drive in each file."""

    name: str
    site: str | None
    frames_by_file: _FramesByFile


def assemble_drives(
    files: Sequence[DetectionFile], default_site: str | None, dropped: Mapping[str, int], reference: Reference | None
) -> tuple[list[Drive], Counter[str]]:
    """Return the drives that have a usable frame, sorted by name, and the drop counts that none of them carries.

    Those are empty unless there is no drive, because the first drive also carries ``dropped`` and the counts of drives
    without a usable frame. ``reference`` is the frame for GNSS poses, if the caller chose one.
    """
    drives = []
    unassigned_dropped = Counter(dropped)
    projector = SiteProjector(reference)
    for name, site, frames_by_file in _group_frames(files):
        usable_frames, drive_dropped = _select_usable_frames(frames_by_file)
        if usable_frames:
            drives.append(
                _build_drive(_DriveFrames(name, site or default_site, usable_frames), drive_dropped, projector)
            )
            continue
        unassigned_dropped += drive_dropped
        # Unnamed frames may belong to another drive, which only the pose source could have named.
        is_named = any(file.drives[frames[0]] for file, frames in frames_by_file.items())
        if is_named and drive_dropped[DropReason.FRAMES_WITHOUT_POSE]:
            unassigned_dropped[DropReason.DRIVES_WITHOUT_POSE] += 1
    if not drives:
        return [], +unassigned_dropped
    if any(unassigned_dropped.values()):
        drives[0] = replace(drives[0], dropped=Counter(drives[0].dropped) + unassigned_dropped)
    return drives, Counter()


def _select_usable_frames(frames_by_file: _FramesByFile) -> tuple[_FramesByFile, Counter[str]]:
    """Drop the frames without a pose, and those without a result, which would count as evidence of an empty road."""
    usable_frames = {}
    dropped: Counter[str] = Counter()
    for file, frames in frames_by_file.items():
        with_result = [frame for frame in frames if frame not in file.failed_frames]
        with_pose = np.compress(has_pose(file.site_from_ego[with_result]), with_result).tolist()
        dropped[DropReason.FAILED_FRAMES] += len(frames) - len(with_result)
        dropped[DropReason.FRAMES_WITHOUT_POSE] += len(with_result) - len(with_pose)
        if with_pose:
            usable_frames[file] = with_pose
    return usable_frames, dropped


def derive_default_names(paths: Sequence[Path]) -> list[str]:
    """Return the drive name for each file's unnamed frames: its stem, or its path if another file has that stem."""
    stem_counts = Counter(path.stem for path in paths)
    return [path.stem if stem_counts[path.stem] == 1 else path.as_posix() for path in paths]


def _group_frames(files: Sequence[DetectionFile]) -> list[_DriveFrames]:
    """Group frames by drive name. A name that occurs at several sites gives one ``<name>@<site>`` per site."""
    frames_by_name: dict[str, list[tuple[DetectionFile, int]]] = defaultdict(list)
    for file, default_name in zip(files, derive_default_names([file.path for file in files]), strict=True):
        for frame, name in enumerate(file.drives):
            frames_by_name[name or default_name].append((file, frame))
    groups = []
    for name, frames in sorted(frames_by_name.items()):
        sites = {file.sites[frame] for file, frame in frames} - {None}
        only_site = next(iter(sites)) if len(sites) == 1 else None
        frames_by_site: dict[str | None, _FramesByFile] = defaultdict(lambda: defaultdict(list))
        for file, frame in frames:
            frames_by_site[file.sites[frame] or only_site][file].append(frame)
        for site in sorted(frames_by_site, key=lambda site: site or ""):
            unique_name = f"{name}@{site}" if site and len(sites) > 1 else name
            groups.append(_DriveFrames(unique_name, site, frames_by_site[site]))
    return groups


def _build_drive(group: _DriveFrames, dropped: Mapping[str, int], projector: SiteProjector) -> Drive:
    parts = group.frames_by_file.items()
    timestamps_ns = [file.timestamps_ns[frame] for file, frames in parts for frame in frames]
    tokens = tuple(token for file, frames in parts for frame in frames if (token := file.tokens[frame]))
    poses = np.concatenate([file.site_from_ego[frames] for file, frames in parts])
    utm_codes = np.concatenate(
        [
            np.zeros(len(frames), np.int64) if file.utm_codes is None else file.utm_codes[frames]
            for file, frames in parts
        ]
    )
    try:
        reference = projector.reproject_to_site(group.site, poses, utm_codes)
        lines = _gather_lines(group.frames_by_file)
        drive = Drive(
            group.name,
            poses,
            lines,
            site=group.site,
            timestamps_ns=None if None in timestamps_ns else np.array(timestamps_ns, dtype=np.int64),
            tokens=tokens if len(tokens) == len(timestamps_ns) else None,
            dropped=dropped,
            reference=reference,
            accuracies_m=np.concatenate([file.get_accuracies_m(frames) for file, frames in parts]),
        )
        check_upright(drive)
        check_positions_are_metres(drive)
    except InputError as error:
        paths = ", ".join(str(file.path) for file in list(group.frames_by_file)[:3])
        raise InputError(f"{paths}: {error}") from None
    return _drop_non_finite_frames(drive, lines) if DropReason.NON_FINITE_LINES in drive.dropped else drive


def _drop_non_finite_frames(drive: Drive, original_lines: Lines) -> Drive:
    """Drop the frames that had several lines, all with NaN: that is the output of a failed network."""
    line_ids = np.repeat(np.arange(len(original_lines)), np.diff(original_lines.offsets))
    is_non_finite = ~np.isfinite(original_lines.scores)
    is_non_finite[line_ids[~np.isfinite(original_lines.points_m).all(axis=1)]] = True
    line_counts = np.bincount(original_lines.frame_ids, minlength=len(drive))
    is_failed = (line_counts > 1) & (np.bincount(original_lines.frame_ids, is_non_finite, len(drive)) == line_counts)
    if is_failed.all():  # A drive needs a frame, and one without any line reports no category.
        return drive
    dropped = Counter(drive.dropped) + Counter({DropReason.FAILED_FRAMES: int(is_failed.sum())})
    return replace(drive.take(np.flatnonzero(~is_failed)), dropped=dropped)


def _gather_lines(frames_by_file: _FramesByFile) -> Lines:
    """Concatenate the lines of the selected frames, renumbering the frames from 0."""
    first_file, first_frames = next(iter(frames_by_file.items()))
    if len(frames_by_file) == 1 and len(first_frames) == len(first_file):
        return first_file.lines
    parts = []
    line_counts = []
    scores = []
    categories: list[str] = []
    attributes = {}
    for file, frames in frames_by_file.items():
        starts = np.searchsorted(file.lines.frame_ids, frames)
        counts = np.searchsorted(file.lines.frame_ids, frames, side="right") - starts
        offsets = compute_offsets(counts)
        line_ids = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
        lines = file.lines.take(line_ids)
        # Another drive's heights in the same file must not make this drive 3D.
        dimension = 3 if file.has_z[line_ids].any() else 2
        parts.append(PackedLines(lines.points_m[:, :dimension], np.diff(lines.offsets), file.has_z[line_ids]))
        line_counts.append(counts)
        scores.append(lines.scores)
        attributes.update({len(categories) + index: value for index, value in lines.attributes.items()})
        categories.extend(map(lines.categories.__getitem__, lines.category_ids.tolist()))
    packed = concatenate_packed_lines(parts)
    counts = np.concatenate(line_counts)
    frame_ids = np.repeat(np.arange(len(counts)), counts)
    return Lines.build(packed.points_m, packed.point_counts, frame_ids, categories, np.concatenate(scores), attributes)
