"""Adding drives to a store and removing them. Workers write the Parquet files, and one process updates the catalog."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.fleet.alignment.submaps import build_submaps
from laneweave.fleet.screening.pipeline import check_refusals, screen_drive
from laneweave.fleet.selection import build_traversals
from laneweave.formats.detections.streaming import (
    DriveInput,
    LogSpan,
    attach_default_names,
    group_into_batches,
    read_batch,
    scan_logs,
)
from laneweave.geometry.jit import Records
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model import Drive, Reference
from laneweave.model.arrays import compute_offsets
from laneweave.model.drop_reasons import DropReason
from laneweave.model.findings import DriveFinding
from laneweave.model.reference import KNOWN_SITES
from laneweave.model.sites import check_siteless_drives
from laneweave.runtime.errors import InputError
from laneweave.runtime.progress import Progress
from laneweave.runtime.workers import WorkerPool
from laneweave.store.catalog import Catalog
from laneweave.store.layout import (
    DRIVES_DIRECTORY,
    accept_staged_file,
    create_staging_path,
    delete_drive_files,
    has_staged_file,
    restore_drive_file,
)
from laneweave.store.parquet_files import encode_drive, is_file_intact, write_drive
from laneweave.store.records import DriveRecord, DriveRow, StoreConfig, TileCoverage
from laneweave.store.tile_grid import (
    MAX_CORRECTION_M,
    TILE_MARGIN_M,
    ZIGZAG_AMPLITUDE_M,
    Tile,
    group_traversals_by_tile,
)

FRAMES_PER_JOB = 2000
FILES_PER_JOB = 64


class IngestionResult(NamedTuple):
    """The drives and frames that were new, and the input that was dropped."""

    drive_count: int
    frame_count: int
    dropped: Counter[str]
    unattributed_dropped: Counter[str]
    """The part of ``dropped`` that belongs to no stored drive."""
    findings: list[DriveFinding]
    """In order of drive name."""


def ingest_drives(
    catalog: Catalog, drive_input: DriveInput, workers: WorkerPool, progress: Progress
) -> IngestionResult:
    """Insert every new drive without committing, so that an error in any file leaves the store unchanged."""
    writer = _DriveWriter(
        catalog.root, catalog.config, drive_input.site, drive_input.reference, catalog.get_references()
    )
    site_checker = _SiteChecker(catalog, drive_input.site)
    drive_count = 0
    frame_count = 0
    dropped = Counter[str]()
    unattributed = Counter(drive_input.dropped)
    findings = []
    accepted_sites = []
    for batch in _write_batches(writer, drive_input, workers, progress):
        unattributed += batch.dropped
        findings += batch.findings
        for staged in batch.drives:
            accepted_sites.append(staged.record.site)
            if _insert_if_new(catalog, staged, site_checker):
                drive_count += 1
                frame_count += staged.record.frame_count
                dropped += staged.record.dropped
            else:
                unattributed[DropReason.DUPLICATE_DRIVES] += 1
    findings.sort(key=lambda finding: finding.drive)
    check_refusals(findings, accepted_sites)
    if not accepted_sites:
        raise InputError(
            f"{drive_input.log_paths[0]}: no frame has both a pose and a detector result. Give each frame a pose and "
            "a list of elements, or pass poses (--poses)"
        )
    return IngestionResult(drive_count, frame_count, dropped + unattributed, unattributed, findings)


def _insert_if_new(catalog: Catalog, staged: _StagedDrive, site_checker: _SiteChecker) -> bool:
    """Insert a drive and return true, unless the store has it. Then only restore its file, if that is damaged."""
    drive = staged.record
    if catalog.has_drive_digest(drive.effective_site, drive.digest):
        is_staged = has_staged_file(catalog.root, drive.digest)  # The original is part of this call.
        if not is_staged and not is_file_intact(catalog.root / DRIVES_DIRECTORY, drive.digest):
            restore_drive_file(catalog.root, staged.path, drive.digest)
        return False
    if catalog.has_drive_digest(drive.effective_site, staged.unscreened_digest):
        return False
    site_checker.register_drive(drive)
    _check_compatible(catalog, drive)
    catalog.insert_drive(drive)
    accept_staged_file(staged.path, drive.digest)
    return True


def remove_drives(catalog: Catalog, names: Iterable[str], site: str | None) -> list[DriveRow]:
    """Delete the drives called ``names`` and commit, then delete their files. Return the drives."""
    drives = [_find_drive(catalog, name, site) for name in names]
    for drive in drives:
        catalog.delete_drive(drive.drive_id)
    catalog.commit_changes()
    delete_drive_files(catalog.root, {drive.digest for drive in drives} - catalog.get_all_drive_digests())
    return drives


def _find_drive(catalog: Catalog, name: str, site: str | None) -> DriveRow:
    matches = catalog.find_drives(name, site)
    if not matches:
        raise InputError(f"the store has no drive named {name!r}" + (f" at the site {site!r}" if site else ""))
    if len(matches) > 1:
        raise InputError(f"{len(matches)} sites have a drive named {name!r}: choose one with site (--site)")
    return matches[0]


class _SiteChecker:
    """Applies the rule of ``model.sites`` to the stored drives and the new ones together.

    Only a drive that would create an ambiguity is rejected. A site that already has both kinds of drives keeps
    accepting those that name it.
    """

    def __init__(self, catalog: Catalog, default_site: str | None) -> None:
        self._default_site = default_site
        self._siteless_names = catalog.list_siteless_drives()
        self._named_sites = set(catalog.list_named_sites())

    def register_drive(self, drive: DriveRecord) -> None:
        if drive.site is None:
            self._siteless_names.append(drive.name)
            check_siteless_drives(self._siteless_names, self._named_sites)
        elif drive.site not in self._named_sites:
            self._named_sites.add(drive.site)
            # With ``site``, the caller states that a stored siteless drive of that name shares the coordinate frame.
            if drive.site != self._default_site:
                check_siteless_drives(self._siteless_names, [drive.site])


def _check_compatible(catalog: Catalog, drive: DriveRecord) -> None:
    site = drive.effective_site
    if catalog.has_drive_name(site, drive.name):
        raise InputError(
            f"the store has another drive named {drive.name!r}: rename this one, or first remove the stored one "
            "with MapStore.remove (`laneweave store remove`)"
        )
    if catalog.has_other_reference(site, drive.reference):
        raise InputError(
            f"the drive {drive.name!r} may not share a frame with the others of {site!r}, as only some have GNSS poses "
            "or they lie in different zones: create a new store with their common frame as crs (--crs) or "
            "origin (--origin)"
        )


class _StagedDrive(NamedTuple):
    record: DriveRecord
    path: Path
    unscreened_digest: str
    """The digest of the drive as it was given, under which format 1 stored it."""


class _WrittenBatch(NamedTuple):
    drives: list[_StagedDrive]
    dropped: Counter[str]
    """Input that belongs to none of ``drives``."""
    findings: list[DriveFinding]


class _DriveWriter(NamedTuple):
    """The picklable job that screens drives and writes their files to the staging directory."""

    root: Path
    config: StoreConfig
    default_site: str | None
    reference: Reference | None
    site_references: Mapping[str, Reference | None]
    """Of the stored sites. Every read chooses its own UTM zone, which may be adjacent to the site's."""

    def write_log_spans(self, spans: list[LogSpan]) -> _WrittenBatch:
        drives, dropped = read_batch(spans, self.default_site, self.reference)
        batch = self.write_drives(drives)
        return batch._replace(dropped=batch.dropped + dropped)

    def write_drives(self, drives: Iterable[Drive]) -> _WrittenBatch:
        batch = _WrittenBatch([], Counter(), [])
        for input_drive in drives:
            site = input_drive.site or self.default_site
            unscreened = reproject_drive(input_drive, self.reference or self.site_references.get(site or ""))
            drive, finding = screen_drive(unscreened, correct_time_offset=self.config.merge.align)
            if finding is not None:
                batch.findings.append(replace(finding, site=site))
            if drive is None:
                batch.dropped[DropReason.REFUSED_DRIVES] += 1
                continue
            path = create_staging_path(self.root)
            record = self._write_drive(path, drive, site, finding.time_offset_s if finding else 0.0)
            unscreened_digest = record.digest if drive is unscreened else _compute_digest(unscreened)
            batch.drives.append(_StagedDrive(record, path, unscreened_digest))
        return batch

    def _write_drive(self, path: Path, drive: Drive, site: str | None, time_offset_s: float) -> DriveRecord:
        full_drive = DriveSubset.from_drive(drive, self.config.merge.window)
        traversals, traversal_indices = build_traversals(full_drive)
        table, digest = encode_drive(drive, traversal_indices)
        write_drive(path, drive, table, site)
        return DriveRecord(
            drive.name,
            site,
            reference=drive.reference or self.reference or KNOWN_SITES.get(site or drive.name),
            digest=digest,
            frame_count=len(drive),
            statistics=full_drive.statistics,
            grid_origin=GridOrigin.from_subset(full_drive),
            dropped=full_drive.count_dropped(),
            time_offset_s=time_offset_s,
            coverage_by_tile=_compute_coverage(traversals, full_drive.statistics.window.radius_m, self.config),
            submaps=build_submaps(full_drive) if self.config.merge.align else None,
        )


def _compute_digest(drive: Drive) -> str:
    return encode_drive(drive, build_traversals(DriveSubset.from_drive(drive)).traversal_indices).digest


def _compute_coverage(traversals: Records, window_radius_m: float, config: StoreConfig) -> dict[Tile, TileCoverage]:
    tile_m = config.tile_m
    core_radius_m = window_radius_m + 3 * ZIGZAG_AMPLITUDE_M + (MAX_CORRECTION_M if config.merge.align else 0)
    first_rows = compute_offsets(traversals["frame_count"])
    core_tiles = group_traversals_by_tile(traversals, core_radius_m, tile_m)
    return {
        tile: TileCoverage(traversals.take(np.array(indices)), first_rows[indices], sees_core=tile in core_tiles)
        for tile, indices in group_traversals_by_tile(traversals, window_radius_m + TILE_MARGIN_M, tile_m).items()
    }


def _write_batches(
    writer: _DriveWriter, drive_input: DriveInput, workers: WorkerPool, progress: Progress
) -> Iterator[_WrittenBatch]:
    """Run ``writer`` on the streamed logs, and then on the drives in memory."""
    log_groups = list(batched(attach_default_names(drive_input.log_paths), FILES_PER_JOB, strict=False))
    scans = progress(workers.map_jobs(scan_logs, log_groups, len(log_groups)), "Skimming", len(log_groups))
    span_batches = group_into_batches(span for spans in scans for span in spans)
    drive_batches = list(_group_by_frame_count(drive_input.drives))
    streamed_names = {span.drive for spans in span_batches for span in spans}
    if split_names := streamed_names.intersection(drive.name for drive in drive_input.drives):
        raise InputError(
            f"the drive {min(split_names)!r} is in files of two formats: combine them into one log with "
            "convert_drives (`laneweave convert`)"
        )
    job_count = len(span_batches)
    yield from progress(workers.map_jobs(writer.write_log_spans, span_batches, job_count), "Reading", job_count)
    job_count = len(drive_batches)
    yield from progress(workers.map_jobs(writer.write_drives, drive_batches, job_count), "Storing", job_count)


def _group_by_frame_count(drives: Iterable[Drive]) -> Iterator[list[Drive]]:
    batch = []
    frame_count = 0
    for drive in drives:
        batch.append(drive)
        frame_count += len(drive)
        if frame_count >= FRAMES_PER_JOB:
            yield batch
            batch = []
            frame_count = 0
    if batch:
        yield batch
