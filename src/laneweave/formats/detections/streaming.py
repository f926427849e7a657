"""Streaming of drive logs that may not fit in memory, in batches of complete drives.

The stages are ``prepare_input``, ``scan_logs``, ``group_into_batches`` and ``read_batch``.
"""

import codecs
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from laneweave.formats.detections.assembly import assemble_drives, derive_default_names
from laneweave.formats.detections.detection_file import DetectionFile
from laneweave.formats.detections.discovery import find_input_files
from laneweave.formats.detections.drive_log import (
    ELEMENTS_KEY,
    check_has_elements_key,
    iterate_log_lines,
    parse_log_lines,
)
from laneweave.formats.detections.drives import check_origin_sites, read_detection_files, read_drives
from laneweave.formats.detections.format_detection import LOG_SUFFIXES
from laneweave.formats.detections.producers import parse_producer
from laneweave.formats.parsing.file_errors import translate_os_errors
from laneweave.formats.parsing.limits import DRIVE_BYTES, FRAME_BYTES
from laneweave.formats.parsing.records import normalize_name
from laneweave.georeferencing.projection import Origin, parse_reference
from laneweave.model import Drive, Reference
from laneweave.model.drop_reasons import DropReason
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress

STREAM_BYTES = 32 << 20
"""Drive logs are streamed if their total size exceeds this."""
BATCH_BYTES = 8 << 20
"""The maximum size of a batch, unless it holds a single drive."""

DriveSources = PathLike | Drive | Iterable[PathLike | Drive]


class DriveInput(NamedTuple):
    """The drive logs that remain to be streamed, and the drives that are already in memory."""

    log_paths: list[Path]
    drives: list[Drive]
    site: str | None
    """The site of drives that name none."""
    reference: Reference | None
    """The frame for GNSS poses, if the caller chose one."""
    dropped: Mapping[str, int]
    """The drop counts that none of ``drives`` carries."""


class LogSpan(NamedTuple):
    """Consecutive lines of a drive log that belong to one drive, as the byte range from ``start`` up to ``end``."""

    path: Path
    drive: str
    first_line: int
    start: int
    end: int


class _DriveNameRecord(msgspec.Struct, gc=False):
    drive: str | int | None = None
    site: str | int | None = None


class _ScannedFrame(NamedTuple):
    span: LogSpan
    site: str | None


_DRIVE_NAME_DECODER = msgspec.json.Decoder(_DriveNameRecord)


def prepare_input(
    inputs: DriveSources,
    *,
    poses: PathLike | None,
    site: str | None,
    producer: str | None,
    crs: str | None,
    origin: Origin | None,
    progress: Progress,
    stream: bool = True,
) -> DriveInput:
    """Read all input except the drive logs to stream. The arguments are those of ``read_drives``.

    Nothing is streamed if ``poses`` is set, ``stream`` is false, or the logs total at most ``STREAM_BYTES``.
    """
    items = [inputs] if isinstance(inputs, str | os.PathLike | Drive) else list(inputs)
    site = normalize_name(site)
    parse_producer(producer)  # Drive logs do not use it, but an invalid name is an error on every path.
    reference = parse_reference(crs, origin)
    drives = [item for item in items if isinstance(item, Drive)]
    paths = [item for item in items if not isinstance(item, Drive)]
    if drives and paths:
        raise InputError(
            f"inputs must be either drives or paths, got both (drives: {len(drives)}, paths: {len(paths)})"
        )
    if drives:
        if origin is not None:
            check_origin_sites(drive.site or site for drive in drives)
        return DriveInput([], sorted(drives, key=lambda drive: drive.name), site, reference, {})
    with translate_os_errors():
        files = find_input_files(paths, None) if stream and not poses else []
    log_paths = [file.path for file in files if file.path.suffix.lower() in LOG_SUFFIXES]
    if sum(path.stat().st_size for path in log_paths) <= STREAM_BYTES:
        drives = read_drives(
            paths, poses=poses, site=site, producer=producer, crs=crs, origin=origin, progress=progress
        )
        return DriveInput([], drives, site, reference, {})
    with translate_os_errors():
        other_files = [file for file in files if file.path.suffix.lower() not in LOG_SUFFIXES]
        detection_files, skip_messages = read_detection_files(other_files, progress)
        drives, dropped = assemble_drives(detection_files, site, {}, reference)
    if origin is not None:
        check_origin_sites([*(drive.site for drive in drives), *_scan_sites(log_paths, site)])
    dropped[DropReason.FILES_WITHOUT_DETECTIONS] += len(skip_messages)
    return DriveInput(log_paths, drives, site, reference, dropped)


def _scan_sites(paths: Sequence[Path], default_site: str | None) -> set[str | None]:
    """Return the sites of the drives in the logs. ``default_site`` is that of a drive in which no frame names one."""
    sites_by_drive: dict[str, set[str | None]] = defaultdict(set)
    for path, default_name in attach_default_names(paths):
        for frame in _scan_frames(path, default_name):
            sites_by_drive[frame.span.drive].add(frame.site)
    return {site for sites in sites_by_drive.values() for site in sites - {None} or {default_site}}


def attach_default_names(paths: Sequence[Path]) -> list[tuple[Path, str]]:
    """Pair each log with the drive name of its unnamed frames.

    The paths become absolute, because a worker may have another working directory.
    """
    return [(path.absolute(), name) for path, name in zip(paths, derive_default_names(paths), strict=True)]


def scan_logs(logs: Iterable[tuple[Path, str]]) -> list[LogSpan]:
    """Index the logs from ``attach_default_names`` by drive, decoding only the drive name of each frame."""
    return [span for path, default_name in logs for span in _scan_log(path, default_name)]


def _scan_log(path: Path, default_name: str) -> list[LogSpan]:
    spans: list[LogSpan] = []
    for span, _ in _scan_frames(path, default_name):
        if spans and spans[-1].drive == span.drive:
            spans[-1] = spans[-1]._replace(end=span.end)
        else:
            spans.append(span)
    return spans


def _scan_frames(path: Path, default_name: str) -> Iterator[_ScannedFrame]:
    """Yield the position, drive and site of each frame of a log."""
    prefix = f"{path}, line"
    is_empty = True
    has_elements_key = False
    with translate_os_errors(), path.open("rb") as file:
        has_bom = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        end = file.seek(len(codecs.BOM_UTF8) if has_bom else 0)
        for line_number, line in enumerate(iter(lambda: file.readline(FRAME_BYTES.maximum + 1), b""), 1):
            start = end
            end += len(line)
            FRAME_BYTES.check_count(len(line), f"{prefix} {line_number}")
            if line.isspace():
                continue
            try:
                record = _DRIVE_NAME_DECODER.decode(line)
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                # The full parser accepts NaN, and reports any other error with its location.
                frame = parse_log_lines(path, iterate_log_lines(line, line_number))
                record = _DriveNameRecord(frame.drives[0], frame.sites[0])
            is_empty = False
            has_elements_key = has_elements_key or ELEMENTS_KEY in line
            span = LogSpan(path, normalize_name(record.drive) or default_name, line_number, start, end)
            yield _ScannedFrame(span, normalize_name(record.site))
    if is_empty:
        raise InputError(f"{path}: the file is empty")
    check_has_elements_key(path, has_elements_key)


def group_into_batches(spans: Iterable[LogSpan]) -> list[list[LogSpan]]:
    """Group spans, in order of drive name, into batches of about ``BATCH_BYTES`` that never split a drive."""
    spans_by_drive = defaultdict(list)
    for span in spans:
        spans_by_drive[span.drive].append(span)
    batches: list[list[LogSpan]] = []
    remaining_bytes = 0
    for name, drive_spans in sorted(spans_by_drive.items()):
        drive_bytes = sum(span.end - span.start for span in drive_spans)
        DRIVE_BYTES.check_count(drive_bytes, f"{drive_spans[0].path}, drive {name[:80]!r}")
        if drive_bytes > remaining_bytes:
            batches.append([])
            remaining_bytes = BATCH_BYTES
        batches[-1] += drive_spans
        remaining_bytes -= drive_bytes
    return batches


def read_batch(
    spans: Sequence[LogSpan], site: str | None, reference: Reference | None
) -> tuple[list[Drive], Counter[str]]:
    """Read one batch as ``read_drives`` does.

    Returns:
        The drives, and the drop counts that none of them carries. Those are empty unless there is no drive.
    """
    spans_by_path = defaultdict(list)
    for span in spans:
        spans_by_path[span.path].append(span)
    with translate_os_errors():
        files = [_read_spans(path, file_spans) for path, file_spans in spans_by_path.items()]
        return assemble_drives(files, site, {}, reference)


def _read_spans(path: Path, spans: Sequence[LogSpan]) -> DetectionFile:
    """Read spans of one log, giving each frame its span's drive name."""
    drive_names: list[str] = []

    def iterate_span_lines() -> Iterator[tuple[int, memoryview]]:
        with path.open("rb") as file:
            for span in spans:
                file.seek(span.start)
                for numbered_line in iterate_log_lines(file.read(span.end - span.start), span.first_line):
                    drive_names.append(span.drive)
                    yield numbered_line

    return replace(parse_log_lines(path, iterate_span_lines()), drives=drive_names)
