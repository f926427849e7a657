"""The public ``MapStore``, and the tiled merge of a large input through a temporary store."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from laneweave.editing.history import add_dependent_edits
from laneweave.editing.records import Edit
from laneweave.engines.factory import create_engine
from laneweave.fleet.history import build_history, count_timestamp_faults
from laneweave.fleet.pipeline import MergeConfig, resolve_model_path
from laneweave.formats.detections.drives import write_drives
from laneweave.formats.detections.streaming import DriveInput, DriveSources, prepare_input
from laneweave.georeferencing.projection import Origin
from laneweave.model import Drive, Map, Trajectory, Window
from laneweave.model.findings import DriveFinding
from laneweave.model.map import Alignment, History
from laneweave.model.review import Finding
from laneweave.model.window import parse_window
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_writable, find_existing_ancestor, translate_write_errors
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.runtime.text import format_names
from laneweave.runtime.workers import WorkerPool
from laneweave.store.catalog import Catalog, open_catalog
from laneweave.store.edited_site import EditedSite, read_edits
from laneweave.store.ingestion import ingest_drives, remove_drives
from laneweave.store.layout import DRIVES_DIRECTORY, list_digests, publish_staged_files
from laneweave.store.map_assembly import iterate_drives, iterate_trajectories, read_site_map, select_reported_alignments
from laneweave.store.records import StoreConfig
from laneweave.store.recovery import find_damaged_tiles, iterate_stored_drives
from laneweave.store.tile_grid import DEFAULT_TILE_M, check_tile_size
from laneweave.store.tile_merge import process_pending_work
from laneweave.workflows.export import MapExporter, MergeSummary, PendingMap
from laneweave.workflows.store_edits import EditSummary, build_edited_maps, find_edits, record_edits


@dataclass(frozen=True)
class StoreSummary:
    """The result of one update of a store."""

    drives: int
    frames: int
    tiles: int
    """The number of tiles that were merged."""
    dropped: Mapping[str, int]
    alignments: Sequence[Alignment]
    elapsed_s: float
    findings: Sequence[DriveFinding] = ()
    """As in ``MergeSummary``, for the drives of this call."""
    histories: Mapping[str, History] = field(default_factory=dict)
    """As in ``MergeSummary``, with the changes in the tiles that were merged."""
    timestamp_faults: Mapping[str, int] = field(default_factory=dict)
    """As in ``MergeSummary``, for the sites of those tiles."""
    unlisted_files: int = 0
    """The number of observation files that the catalog does not list. They are kept, but are not in the maps."""


@dataclass(frozen=True)
class RecoverySummary:
    """The result of ``MapStore.recover``."""

    paths: tuple[Path, ...]
    siteless_drives: int
    """The number of drives that name no site, which includes all that were stored in format 1."""
    errors: tuple[str, ...]
    """A message for each observation file that is corrupt."""


class MapStore:
    """A directory that keeps a fleet's maps up to date. Every method also completes the work of a killed run.

    Args:
        folder: The store's directory, which the first ``add`` creates.
        scheduler: The address of a Dask scheduler whose workers see the same files. By default, the local cores.
    """

    def __init__(self, folder: PathLike, *, scheduler: str | None = None, progress: Progress = skip_progress) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._scheduler = scheduler
        self._progress = progress

    def add(
        self,
        inputs: DriveSources,
        *,
        poses: PathLike | None = None,
        site: str | None = None,
        producer: str | None = None,
        window: Window | str | None = None,
        engine: str | None = None,
        model: PathLike | None = None,
        align: bool | None = None,
        passes: int | None = None,
        tile_m: float | None = None,
        crs: str | None = None,
        origin: Origin | None = None,
    ) -> StoreSummary:
        """Add drives, or files as for ``read_drives``, and merge the tiles that they see.

        The parameters are those of ``merge_files``. The first call creates the store, and fixes those from ``window``
        on. Later calls may omit them, but not change them.
        """
        start_time_s = time.perf_counter()
        if origin is not None and not isinstance(origin, str):
            origin = ",".join(map(str, origin))
        merge_options = _omit_none(
            window=parse_window(window), engine=engine, model=resolve_model_path(model), align=align, passes=passes
        )
        store_options = _omit_none(tile_m=tile_m, crs=crs, origin=origin)
        requested = StoreConfig(MergeConfig(**merge_options), **store_options)
        check_tile_size(requested.tile_m)
        with self._open_for_writing(requested) as (catalog, workers):
            config = catalog.config
            self._check_options_unchanged(config.merge, merge_options)
            self._check_options_unchanged(config, store_options)
            create_engine(config.merge.engine, config.merge.model)  # Reports a bad engine or model before reading.
            drive_input = prepare_input(
                inputs,
                poses=poses,
                site=site,
                producer=producer,
                crs=config.crs,
                origin=config.origin,
                progress=self._progress,
            )
            result = ingest_drives(catalog, drive_input, workers, self._progress)
            summary = self._complete_update(catalog, workers, start_time_s, result.drive_count, result.frame_count)
            return replace(summary, dropped=dict(result.dropped), findings=tuple(result.findings))

    def remove(self, names: str | Iterable[str], *, site: str | None = None) -> StoreSummary:
        """Remove drives by name, align their neighbours again, and merge the tiles that change."""
        start_time_s = time.perf_counter()
        unique_names = [names] if isinstance(names, str) else dict.fromkeys(names)
        with self._open_for_writing() as (catalog, workers):
            frame_counts = [drive.frame_count for drive in remove_drives(catalog, unique_names, site)]
            return self._complete_update(catalog, workers, start_time_s, len(frame_counts), sum(frame_counts))

    def realign(self) -> StoreSummary:
        """Align all drives as if they had been added at once, and merge the tiles of those that move."""
        start_time_s = time.perf_counter()
        with self._open_for_writing() as (catalog, workers):
            if not catalog.config.merge.align:
                raise InputError(f"cannot realign {self.folder}: it was created with align=False (--no-align)")
            catalog.invalidate_alignments()
            sites = catalog.list_sites()
            drive_count = sum(site.drive_count for site in sites)
            frame_count = sum(site.frame_count for site in sites)
            return self._complete_update(catalog, workers, start_time_s, drive_count, frame_count)

    def maps(self) -> dict[str, Map]:
        """Return each site's map with its edits. An element keeps its id for as long as its geometry changes little."""
        with self._open_for_reading() as (catalog, _):
            return {site: EditedSite(catalog, site).build_map() for site in catalog.get_references()}

    def export(
        self,
        out: PathLike,
        *,
        site: str | None = None,
        lanes: bool = False,
        crs: str | None = None,
        origin: Origin | None = None,
    ) -> MergeSummary:
        """Write all maps, or that of ``site``, as ``merge_files`` does, and keep a copy for ``apply_edits``."""
        start_time_s = time.perf_counter()
        exporter = MapExporter(Path(out).expanduser(), lanes, crs, origin)
        with self._open_for_reading(site) as (catalog, rebuilt_count):
            all_maps = build_edited_maps(catalog)
            maps = {name: pending for name, pending in all_maps.items() if site in (None, name)}
            if not maps:
                raise InputError(f"{self.folder} holds no drives" + (f" of the site {site!r}" if site else ""))
            georeferenced_sites = [name for name, pending in maps.items() if pending.empty_map.reference]
            if (crs or origin) and georeferenced_sites:
                raise InputError(
                    f"the site {georeferenced_sites[0]!r} is already georeferenced in the store: "
                    "omit crs (--crs) and origin (--origin)"
                )
            return replace(exporter.write_maps(maps, start_time_s, self._progress), rebuilt_tiles=rebuilt_count)

    @contextmanager
    def open_site(self, site: str | None = None) -> Iterator[tuple[Map, Iterator[Drive], list[Finding]]]:
        """Yield the map of ``site``, or of the only site, with its lanes, its corrected drives and its edit conflicts.

        The drives are read one at a time, and only until the block ends.
        """
        with self._open_for_reading(site) as (catalog, _):
            names = list(catalog.get_references())
            sites = [name for name in names if site in (None, name)]
            if len(sites) != 1:
                raise InputError(
                    f"site (--site) must be one of the sites of {self.folder} ({format_names(names) or 'none'}), "
                    f"got {site!r}"
                )
            edited_site = EditedSite(catalog, sites[0])
            yield edited_site.build_map_with_lanes(), iterate_drives(catalog, sites[0]), edited_site.list_conflicts()

    def recover(self, out: PathLike) -> RecoverySummary:
        """Write each stored drive as ``<drive>.jsonl`` to the directory ``out``, with uncorrected poses.

        This needs no catalog and changes nothing in the store, so it works if the catalog is damaged or lost.
        """
        output_directory = Path(out).expanduser()
        if output_directory.suffix.lower() == ".jsonl":
            raise InputError(f"out (-o) must be a directory, got {output_directory}")
        check_writable(output_directory, is_directory=True)
        paths = []
        siteless_count = 0
        errors = []
        for result in iterate_stored_drives(self.folder, self._progress):
            if isinstance(result, Drive):
                paths += write_drives([result], output_directory)
                siteless_count += result.site is None
            else:
                errors.append(str(result))
        if not paths:
            raise InputError(f"no drive could be recovered: {errors[0]}")
        return RecoverySummary(tuple(sorted(paths)), siteless_count, tuple(errors))

    def apply_edits(
        self, edited_map: Map | PathLike, *, site: str | None = None, whole: bool = False, dry_run: bool = False
    ) -> EditSummary:
        """Record how an edited export differs from what was exported: all of its edits, or none.

        Args:
            edited_map: A file in any readable format, or a map. It may be older than the store's map, or a part of it.
            site: Its site, if it names none.
            whole: Whether all that it lacks was deleted. By default, what a crop or a filter left out is kept.
            dry_run: Return the edits without recording them.
        """
        source = edited_map if isinstance(edited_map, Map) else Path(edited_map).expanduser()
        with self._open_for_reading() as (catalog, _):
            comparison = find_edits(catalog, source, site, is_whole=whole)
        is_recorded = bool(comparison.edits) and not dry_run
        with open_catalog(self.folder, write=is_recorded) as catalog:
            return record_edits(catalog, comparison, dry_run=not is_recorded)

    def list_edits(self, *, site: str | None = None) -> list[Edit]:
        """Return the edits of ``site``, or of all sites, oldest first."""
        with open_catalog(self.folder, write=False) as catalog:
            edits = read_edits(catalog, site)
            if not edits and site not in (None, *catalog.get_references()):
                raise InputError(f"{self.folder} holds no drives of the site {site!r}")
            return edits

    def list_edit_conflicts(self, site: str) -> list[Finding]:
        """Return the edits of ``site`` that later evidence contradicts. They stand, and ``validate`` reports them."""
        with self._open_for_reading(site) as (catalog, _):
            return EditedSite(catalog, site).list_conflicts() if site in catalog.get_references() else []

    def revert_edits(self, ids: int | Iterable[int]) -> list[Edit]:
        """Delete edits by id, and the later edits of what those added. Return all that were deleted."""
        edit_ids = {ids} if isinstance(ids, int) else set(ids)
        with open_catalog(self.folder, write=bool(edit_ids)) as catalog:
            edits = add_dependent_edits(edit_ids, read_edits(catalog, None))
            if unknown_ids := edit_ids.difference(edit.id for edit in edits):
                raise InputError(
                    f"{self.folder} has no edit {next(iter(unknown_ids))!r}, so none was reverted: take the ids from "
                    "MapStore.list_edits (`laneweave store list-edits`)"
                )
            if edits:
                catalog.delete_edits(edit.id for edit in edits)
                catalog.commit_changes()
            return edits

    @contextmanager
    def _open_for_reading(self, site: str | None = None) -> Iterator[tuple[Catalog, int]]:
        """Yield the catalog without pending work, and how many damaged tile files of ``site`` were rebuilt.

        The lock is shared, unless there was such work to do.
        """
        with open_catalog(self.folder, write=False) as catalog:
            damaged_digests = find_damaged_tiles(catalog, site)
            if not damaged_digests and not catalog.has_pending_work():
                yield catalog, 0
                return
        with self._open_for_writing() as (catalog, workers):
            catalog.invalidate_tile_files(damaged_digests)
            process_pending_work(catalog, workers, self._progress)
            yield catalog, len(damaged_digests)

    @contextmanager
    def _open_for_writing(self, new_config: StoreConfig | None = None) -> Iterator[tuple[Catalog, WorkerPool]]:
        with open_catalog(self.folder, write=True, new_config=new_config) as catalog:
            try:
                with WorkerPool(self._scheduler) as workers:
                    yield catalog, workers
            except InputError:
                catalog.discard_changes()
                publish_staged_files(catalog.root, catalog.get_all_drive_digests())
                raise

    def _check_options_unchanged(self, config: MergeConfig | StoreConfig, options: Mapping[str, object]) -> None:
        for name, value in options.items():
            stored_value = getattr(config, name)
            if value != stored_value:
                option = {"tile_m": "--tile", "align": "--align/--no-align"}.get(name, f"--{name}")
                raise InputError(
                    f"{self.folder} was created with {name} {stored_value}, got {value}: omit {name} ({option})"
                )

    def _complete_update(
        self, catalog: Catalog, workers: WorkerPool, start_time_s: float, drive_count: int, frame_count: int
    ) -> StoreSummary:
        work = process_pending_work(catalog, workers, self._progress)
        alignments = []
        histories = {}
        timestamp_faults = Counter[str]()
        for site, site_drive_count, _ in catalog.list_sites():
            site_alignments = [alignment for alignment in work.alignments if alignment.site == site]
            alignments += select_reported_alignments(catalog, site_alignments, site_drive_count)
            if site in work.revisions_by_site:
                statistics = catalog.list_drive_statistics(site)
                timestamp_faults.update(count_timestamp_faults(statistics))
                if history := build_history(statistics, work.revisions_by_site[site]):
                    histories[site] = history
        return StoreSummary(
            drives=drive_count,
            frames=frame_count,
            tiles=work.tile_count,
            dropped={},
            alignments=tuple(alignments),
            elapsed_s=time.perf_counter() - start_time_s,
            histories=histories,
            timestamp_faults=dict(timestamp_faults),
            unlisted_files=len(list_digests(catalog.root / DRIVES_DIRECTORY) - catalog.get_all_drive_digests()),
        )


def merge_in_tiles(
    drive_input: DriveInput,
    exporter: MapExporter,
    config: MergeConfig,
    tile_m: float | None,
    scheduler: str | None,
    start_time_s: float,
    progress: Progress,
) -> MergeSummary:
    """Merge and export through a temporary store.

    The store is created next to the output, where a cluster's workers can reach it and it is on a real disk.
    """
    store_config = StoreConfig(config, DEFAULT_TILE_M if tile_m is None else tile_m)
    check_tile_size(store_config.tile_m)
    parent_directory = find_existing_ancestor(exporter.out.absolute().parent)
    check_writable(parent_directory, is_directory=True)
    with translate_write_errors(parent_directory):
        # After an error, a cluster's workers may still be writing to the directory.
        temporary_directory = TemporaryDirectory(prefix=".laneweave-", dir=parent_directory, ignore_cleanup_errors=True)
    with temporary_directory as root, open_catalog(Path(root), write=True, new_config=store_config) as catalog:
        with WorkerPool(scheduler) as workers:
            ingestion = ingest_drives(catalog, drive_input, workers, progress)
            maps = _build_pending_maps(catalog)
            exporter.resolve_paths(maps)  # Reports a bad output before the tiles are merged.
            process_pending_work(catalog, workers, progress)
        summary = exporter.write_maps(maps, start_time_s, progress)
    dropped = Counter(summary.dropped) + ingestion.unattributed_dropped
    return replace(summary, dropped=dict(dropped), findings=tuple(ingestion.findings))


def _omit_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _build_pending_maps(catalog: Catalog) -> dict[str, PendingMap]:
    references = catalog.get_references()

    def build_map(site: str) -> tuple[Map, Iterator[Trajectory]]:
        map_ = read_site_map(catalog, site, references[site], stable_ids=False)
        return map_, iterate_trajectories(catalog, site)

    return {
        site: PendingMap(Map([], site, reference=references[site]), drive_count, frame_count, partial(build_map, site))
        for site, drive_count, frame_count in catalog.list_sites()
    }
