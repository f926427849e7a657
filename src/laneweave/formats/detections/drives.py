"""Reading drives from any supported format, and writing them as drive logs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from laneweave.formats.detections.assembly import assemble_drives
from laneweave.formats.detections.detection_file import DetectionFile, Layout, NoDetectionsError
from laneweave.formats.detections.discovery import InputFile, find_input_files, to_paths
from laneweave.formats.detections.drive_log import encode_drive_log
from laneweave.formats.detections.format_detection import read_detection_file
from laneweave.formats.detections.overwrite import check_log_output
from laneweave.formats.detections.producers import assign_poses, parse_producer
from laneweave.formats.parsing.file_errors import translate_os_errors
from laneweave.formats.parsing.pose_table import PoseSelection, PoseTable
from laneweave.formats.parsing.records import normalize_name
from laneweave.formats.poses.lookup import PoseLookup
from laneweave.formats.poses.sources import POSE_FORMATS, read_pose_table
from laneweave.georeferencing.projection import Origin, parse_reference
from laneweave.model import Drive
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_inputs_preserved, encode_file_stem, replace_atomically
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.runtime.text import format_names

_INLINE_POSE_HINTS = {
    Layout.DRIVE_LOG: ', or give each frame a "pose" with x, y, yaw or with translation, rotation',
    Layout.TABLE: ", or add the columns pose_x, pose_y, pose_yaw or lat, lon",
}


def read_drives(
    paths: PathLike | Iterable[PathLike],
    *,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    crs: str | None = None,
    origin: Origin | None = None,
    progress: Progress = skip_progress,
) -> list[Drive]:
    """Read files, directories or globs in any supported format, and return their drives sorted by name.

    Args:
        paths: Drive logs, CSV or Parquet tables, or results of StreamMapNet, MapTracker, SparseDrive, MapTR or VAD.
            Other files in a directory are skipped.
        poses: For frames that hold no pose: a nuScenes or Argoverse 2 root, an info pickle, or a CSV, TUM, GPX
            or NMEA file.
        site: The site of drives that name none. Drives that name one keep it.
        producer: The convention of a result file that is ambiguous: ``streammapnet``, ``maptracker``,
            ``sparsedrive``, ``maptr-nuscenes``, ``maptr-av2`` or ``vad``.
        crs, origin: The frame for GNSS poses, as in ``georeference``. By default, a known site's or a UTM zone.

    Returns:
        At least one drive. ``Drive.dropped`` counts the input that was left out. The first drive also carries the
        counts of skipped files, and of drives without any pose.
    """
    requested_producer = parse_producer(producer)
    reference = parse_reference(crs, origin)
    pose_path = None if poses is None else Path(poses).expanduser()
    with translate_os_errors():
        if pose_path is not None:
            pose_path.stat()  # Fail on a mistyped path before reading gigabytes of detections.
        files, skip_messages = read_detection_files(find_input_files(paths, pose_path), progress)
        if not files:
            raise InputError(". ".join(["found no file with detections", *skip_messages[:1]]))
        dropped = Counter[str]({DropReason.FILES_WITHOUT_DETECTIONS: len(skip_messages)})
        pose_table = None if pose_path is None else read_pose_table(pose_path, PoseSelection.from_tables(files))
        if pose_table is not None:
            dropped.update(pose_table.dropped)
            lookup = PoseLookup(pose_table)
            files = [assign_poses(file, lookup, requested_producer) for file in files]
        drives, dropped = assemble_drives(files, normalize_name(site), dropped, reference)
    if not drives and not dropped[DropReason.FRAMES_WITHOUT_POSE]:
        raise InputError(
            f"{files[0].path}: the detector failed in every frame: all lists of lines are null or missing. "
            "A frame in which nothing was detected has an empty list"
        )
    if not drives:
        raise InputError(_describe_missing_poses(files[0], pose_table))
    if origin is not None:
        check_origin_sites(drive.site for drive in drives)
    return drives


def check_origin_sites(drive_sites: Iterable[str | None]) -> None:
    """Reject drives of several sites, which cannot share one ``origin``."""
    sites = sorted({site for site in drive_sites if site is not None})
    if len(sites) > 1:
        raise InputError(
            f"origin (--origin) applies to one site, but the drives come from {len(sites)} ({format_names(sites)}): "
            "process each site's drives separately"
        )


def read_detection_files(inputs: list[InputFile], progress: Progress) -> tuple[list[DetectionFile], list[str]]:
    """Return the files that hold detections, and the reason for skipping each other file that is not explicit."""
    files = []
    skip_messages = []
    for input_file in progress(inputs, "Reading", len(inputs)):
        try:
            files.append(read_detection_file(input_file.path))
        except NoDetectionsError as error:
            if input_file.is_explicit:
                raise
            skip_messages.append(str(error))
    return files, skip_messages


def _describe_missing_poses(file: DetectionFile, pose_table: PoseTable | None) -> str:
    if pose_table is not None:
        times_ns = [time_ns for time_ns in pose_table.timestamps_ns if time_ns is not None]
        time_range = f", and the poses span {min(times_ns)} to {max(times_ns)} ns" if times_ns else ""
        return (
            f"{file.path}: no frame has a pose in {pose_table.path}. The first frame has token={file.tokens[0]!r}, "
            f"timestamp_ns={file.timestamps_ns[0]} and drive={file.drives[0]!r}{time_range}: "
            "check that poses (--poses) has the same split, clock and drive names"
        )
    if file.utm_codes is not None:
        return (
            f"{file.path}: no frame has a pose: either no GNSS fix is valid, or the fixes have no 'heading' and the "
            "vehicle never moves far enough to estimate it"
        )
    return (
        f"{file.path}: no frame has a pose. Set poses (--poses) to {POSE_FORMATS}"
        f"{_INLINE_POSE_HINTS.get(file.layout, '')}"
    )


def write_drives(drives: Iterable[Drive], out: PathLike, *, progress: Progress = skip_progress) -> list[Path]:
    """Write drive logs, each atomically, and return their paths.

    An ``out`` that ends in ``.jsonl`` is one file for all drives. Any other is a directory of ``<drive>.jsonl``.
    An existing file is replaced only if it is a log of the same drives.
    """
    drives_by_path = _group_by_output_path(drives, out)
    _write_logs(drives_by_path, progress)
    return list(drives_by_path)


def convert_drives(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    poses: PathLike | None = None,
    site: str | None = None,
    producer: str | None = None,
    progress: Progress = skip_progress,
) -> list[Drive]:
    """Read drives, write them as drive logs, and return them. The arguments are those of the two steps.

    Overwriting an input is an error, because the logs omit the data that was dropped.
    """
    paths = to_paths(paths)
    drives = read_drives(paths, poses=poses, site=site, producer=producer, progress=progress)
    drives_by_path = _group_by_output_path(drives, out)
    check_inputs_preserved((file.path for file in find_input_files(paths, None)), drives_by_path)
    _write_logs(drives_by_path, progress)
    return drives


def _group_by_output_path(drives: Iterable[Drive], out: PathLike) -> dict[Path, list[Drive]]:
    out = Path(out).expanduser()
    is_single_file = out.suffix.lower() == ".jsonl"
    drives_by_path = defaultdict(list)
    drive_keys = set()
    for drive in drives:
        if (drive.name, drive.site) in drive_keys:
            raise InputError(f"two drives are named {drive.name!r}, and would be read back as one: rename one")
        drive_keys.add((drive.name, drive.site))
        drives_by_path[out if is_single_file else out / f"{encode_file_stem(drive.name)}.jsonl"].append(drive)
    return drives_by_path


def _write_logs(drives_by_path: dict[Path, list[Drive]], progress: Progress) -> None:
    for path, drives in drives_by_path.items():
        check_log_output(path, drives)
    for path in progress(drives_by_path, "Writing", len(drives_by_path)):
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(line for drive in drives_by_path[path] for line in encode_drive_log(drive))
