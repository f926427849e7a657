"""Labelling drives from a map, and writing the labels as drive logs and as an info file for MapTRv2."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laneweave.association.drive_subset import DriveSubset
from laneweave.evaluation.pairing import DriveSources, MapSource, load_drives
from laneweave.formats import maptr_infos
from laneweave.formats.detections.drives import write_drives
from laneweave.formats.detections.overwrite import check_named_logs_output
from laneweave.formats.maptr_infos import InfoFile, InfoFrame
from laneweave.georeferencing.poses import reproject_poses
from laneweave.model import Drive, Lines, Map, Window
from laneweave.model.arrays import Floats
from laneweave.model.drop_reasons import DropReason
from laneweave.model.findings import DriveFinding
from laneweave.model.map import Alignment
from laneweave.model.review import ELEMENT_ID_ATTRIBUTE
from laneweave.model.window import parse_window
from laneweave.review.labels import LabelCutter
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, encode_file_stem
from laneweave.runtime.overwrite import OverwriteError, read_existing_head
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.runtime.text import format_names
from laneweave.workflows.map_inputs import align_drives_to_map, load_any_maps, select_drives

DEFAULT_WINDOW = "60x30"
DEFAULT_MAX_DOUBT = 0.4
MAX_SENSOR_OFFSET_M = 5.0
"""Between a drive's pose and that of the same frame in an info file, which may be the lidar's."""


class LabeledDrives(list[Drive]):
    """Drives whose lines are labels, sorted by name."""

    dropped: Mapping[str, int]
    """Counts of the input that was left out, by reason."""
    alignments: Sequence[Alignment]
    findings: Sequence[DriveFinding]
    """The drives that were refused, or whose time offset was corrected."""


class _LabeledDrive(NamedTuple):
    source: Drive
    """As it was read."""
    labels: Drive
    """The frames that have labels, with their poses in the map's frame."""
    cutter: LabelCutter


def label(
    map_: MapSource,
    drives: DriveSources,
    out: PathLike | None = None,
    *,
    window: Window | str | None = None,
    max_doubt: float = DEFAULT_MAX_DOUBT,
    maptr: bool = False,
    cameras: PathLike | None = None,
    align: bool = True,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    progress: Progress = skip_progress,
) -> LabeledDrives:
    """Cut a map into labels for each frame of ``drives``, in the ego frame.

    Args:
        map_: A map, a file in any readable format, or a dict or directory of maps named after sites or drives.
        drives: Drives, or paths as for ``read_drives`` with ``poses``, ``site`` and ``producer``. Their detections
            serve only to align them, and may be absent.
        out: A directory for ``<drive>.jsonl``.
        window: The area of the labels around the vehicle. The default is ``"60x30"``.
        max_doubt: A label has the score 1 minus its doubt, and above this doubt the attribute ``doubtful``.
        maptr: Also write ``maptrv2_map_infos.pkl`` to ``out``.
        cameras: A directory of camera logs, or an info pickle of MapTRv2, for that file's images. Implies ``maptr``.
        align: Whether to correct the drives' poses against the map first.
    """
    output_directory = None if out is None else Path(out).expanduser()
    maptr = maptr or cameras is not None
    label_window = parse_window(window) or Window.parse(DEFAULT_WINDOW)
    _check_options(output_directory, max_doubt, maptr)
    maps = load_any_maps(map_)
    info_source = None if cameras is None else maptr_infos.read_info_source(Path(cameras).expanduser(), progress)
    all_drives = load_drives(drives, poses=poses, site=site, producer=producer, progress=progress)
    drives_by_map = _group_drives_by_map(all_drives, maps)
    if output_directory is not None:
        _check_log_outputs(output_directory, [drive.name for group in drives_by_map.values() for drive in group])

    result = LabeledDrives()
    result.alignments = []
    result.findings = []
    dropped = Counter[str]({DropReason.DRIVES_OF_OTHER_MAPS: len(all_drives) - sum(map(len, drives_by_map.values()))})
    labeled_drives = []
    for name, group in drives_by_map.items():
        cutter = LabelCutter(maps[name], label_window, max_doubt)
        aligned = align_drives_to_map(group, maps[name], align=align)
        dropped += Counter(maps[name].dropped) + aligned.count_dropped()
        result.alignments += aligned.alignments
        result.findings += aligned.findings
        sources = {drive.name: drive for drive in group}
        for drive in progress(aligned.drives, "Labelling", len(aligned.drives)):
            if labels := _label_drive(drive, cutter, dropped):
                labeled_drives.append(_LabeledDrive(sources[drive.name], labels, cutter))
    if not labeled_drives:
        raise InputError("no frame lies inside the map: check that the map and the drives share one coordinate frame")
    result += sorted((labeled.labels for labeled in labeled_drives), key=lambda drive: drive.name)
    if output_directory is not None:
        records = _annotate_records(labeled_drives, info_source, dropped) if maptr else []
        write_drives(result, output_directory, progress=progress)
        if maptr:
            info_path = output_directory / maptr_infos.INFO_FILE_NAME
            maptr_infos.write_info_file(records, info_source or InfoFile([], {}), info_path)
    result.dropped = dict(+dropped)
    return result


def _check_options(output_directory: Path | None, max_doubt: float, maptr: bool) -> None:
    if not 0 <= max_doubt <= 1:
        raise InputError(f"max_doubt (--max-doubt) must be from 0 to 1, got {max_doubt!r}")
    if output_directory is not None and output_directory.suffix.lower() in (".jsonl", ".pkl"):
        raise InputError(f"out (-o) must be a directory, got {output_directory}")
    if maptr and output_directory is None:
        raise InputError("maptr and cameras write a file: pass a directory as out")
    if maptr and output_directory is not None:
        maptr_infos.check_info_output(output_directory / maptr_infos.INFO_FILE_NAME)


def _check_log_outputs(output_directory: Path, drive_names: Sequence[str]) -> None:
    """Labels have the names of their drives, so they could replace the drives' detections."""
    check_named_logs_output(output_directory, drive_names)
    for name in drive_names:
        path = output_directory / f"{encode_file_stem(name)}.jsonl"
        if read_existing_head(path) and not _is_label_log(path):
            raise OverwriteError(path, "is a drive log without labels")


def _is_label_log(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = next((line for line in file if b'"points"' in line), b"")
    return f'"{ELEMENT_ID_ATTRIBUTE}":'.encode() in first_line


def _group_drives_by_map(drives: Sequence[Drive], maps: Mapping[str, Map]) -> dict[str, list[Drive]]:
    """Return by map name the drives that have a map: the one named after the drive, or else the one of its site."""
    if len(maps) == 1:
        ((name, map_),) = maps.items()
        return {name: select_drives(drives, name, map_.site)}
    site_counts = Counter(map_.site for map_ in maps.values())
    names_by_site = {map_.site: name for name, map_ in maps.items() if map_.site and site_counts[map_.site] == 1}
    groups = defaultdict(list)
    for drive in drives:
        candidate_names = (drive.name, drive.site, names_by_site.get(drive.site or ""))
        if names := [name for name in candidate_names if name is not None and name in maps]:
            groups[names[0]].append(drive)
    if not groups:
        drive_names = format_names([drive.name for drive in drives])
        raise InputError(f"no map ({format_names(maps)}) is named after a drive ({drive_names}) or after its site")
    return groups


def _label_drive(drive: Drive, cutter: LabelCutter, dropped: Counter[str]) -> Drive | None:
    """Return the frames that the map describes, with labels as their lines. Add the other frames to ``dropped``."""
    is_mapped = cutter.flag_mapped_frames(drive.site_from_ego)
    is_outdated = is_mapped & cutter.flag_outdated_frames(
        drive.site_from_ego, DriveSubset.from_drive(drive).calendar_times_ns
    )
    dropped[DropReason.FRAMES_OUTSIDE_MAP] += int((~is_mapped).sum())
    dropped[DropReason.FRAMES_BEFORE_CHANGE] += int(is_outdated.sum())
    frame_ids = np.flatnonzero(is_mapped & ~is_outdated)
    if not len(frame_ids):
        return None
    drive = drive.take(frame_ids)
    frames = list(cutter.cut_labels(drive.site_from_ego, has_heights=_has_pose_heights(drive)))
    label_frame_ids = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    lines = Lines.from_elements([element for labels in frames for element in labels], label_frame_ids)
    return replace(drive, lines=lines, point_detections=None, dropped={})


def _has_pose_heights(drive: Drive) -> bool:
    return bool(drive.site_from_ego[:, 2, 3].any())


def _annotate_records(
    labeled_drives: Sequence[_LabeledDrive], source: InfoFile | None, dropped: Counter[str]
) -> list[dict[str, Any]]:
    """Return the records of the info file. Add the frames of ``source`` that have no labels to ``dropped``."""
    if source is None:
        return [
            maptr_infos.annotate_record(record, frame.elements)
            for _, drive, _ in labeled_drives
            for record, frame in zip(maptr_infos.build_drive_records(drive), drive.frames(), strict=True)
        ]
    candidates = defaultdict(list)
    for labeled in labeled_drives:
        source_indices = dict(_iterate_frame_keys(labeled.source))
        for key, index in _iterate_frame_keys(labeled.labels):
            candidates[key].append((labeled, labeled.source.site_from_ego[source_indices[key]], index))
    records = []
    for frame in source.frames:
        if matches := candidates.get(str(frame.record["token"])) or candidates.get(frame.timestamp_ns):
            records.append(_annotate_camera_frame(frame, matches, source.is_lidar_frame))
    if not records:
        raise InputError("no frame of cameras (--cameras) has the token or the timestamp of a labelled frame")
    dropped[DropReason.UNLABELED_CAMERA_FRAMES] += len(source.frames) - len(records)
    return records


def _iterate_frame_keys(drive: Drive) -> Iterator[tuple[str | int | None, int]]:
    """Yield each token and each timestamp of ``drive`` with its frame's index."""
    for keys in (drive.tokens or (), () if drive.timestamps_ns is None else drive.timestamps_ns.tolist()):
        yield from ((key, index) for index, key in enumerate(keys))


def _annotate_camera_frame(
    frame: InfoFrame, matches: Sequence[tuple[_LabeledDrive, Floats, int]], is_lidar_frame: bool
) -> dict[str, Any]:
    """Cut labels at the frame's own pose, with the correction of the nearest match: a drive, a pose and an index."""
    offsets = []
    for labeled, site_from_ego, _ in matches:
        site_from_window = frame.site_from_window
        if frame.reference and labeled.source.reference:
            site_from_window = reproject_poses(site_from_window[None], frame.reference, labeled.source.reference)[0]
        offsets.append(np.linalg.solve(site_from_ego, site_from_window))
    distances_m = [np.hypot(*ego_from_window[:2, 3]) for ego_from_window in offsets]
    nearest = int(np.argmin(distances_m))
    (_, drive, cutter), _, index = matches[nearest]
    if distances_m[nearest] > MAX_SENSOR_OFFSET_M:
        raise InputError(
            f"frame {frame.record['token']!r} of cameras (--cameras) lies {distances_m[nearest]:.1f} m from the same "
            f"frame of drive {drive.name!r}, expected at most {MAX_SENSOR_OFFSET_M:g} m: pass the logs of these drives"
        )
    site_from_window = drive.site_from_ego[index] @ offsets[nearest]
    (labels,) = cutter.cut_labels(site_from_window[None], has_heights=_has_pose_heights(drive) and not is_lidar_frame)
    return maptr_infos.annotate_record(frame.record, labels, is_lidar_frame=is_lidar_frame, ground_z_m=frame.ground_z_m)
