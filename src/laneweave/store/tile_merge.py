"""Processing a store's pending work, and the tile function that threads, processes and Dask workers all run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.engines.factory import get_cached_engine, requires_sequential_jobs
from laneweave.fleet.pipeline import merge_area
from laneweave.fleet.selection import select_passes
from laneweave.fleet.stitching import ElementPiece, clip_element
from laneweave.geometry.chains import match_bipartite_greedily
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.geometry.spatial_index import CategoryKDTree
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records
from laneweave.model.map import Alignment, Revision
from laneweave.runtime.progress import Progress
from laneweave.runtime.workers import WorkerPool
from laneweave.store.alignment import align_pending_drives
from laneweave.store.catalog import Catalog
from laneweave.store.layout import TILES_DIRECTORY, delete_unlisted_tile_files, publish_staged_files
from laneweave.store.parquet_files import TilePieces, is_file_intact, read_frames, write_tile
from laneweave.store.records import StaleTile, StoreConfig, TileRecord, TileSource
from laneweave.store.tile_grid import locate_tiles

IDS_PER_TILE_MERGE = 1_000_000
"""Each merge of a tile has its own range of ids, so that workers need no shared counter."""
ID_SAMPLE_SPACING_M = 1.0
ID_MATCH_DISTANCE_M = 0.9
MIN_OVERLAP_FRACTION = 0.5
"""Of the shorter of two pieces, for one to inherit the id of the other."""
FULL_OVERLAP_FRACTION = 0.8
"""Of the longer one, for the match to take precedence."""


class ProcessedWork(NamedTuple):
    """The result of ``process_pending_work``."""

    alignments: list[Alignment]
    tile_count: int
    revisions_by_site: dict[str, list[Revision]]
    """The confirmed and suspected changes in the merged tiles, for each site that has such a tile."""


class TileJob(NamedTuple):
    """Everything that determines the content of a tile."""

    root: Path
    config: StoreConfig
    target: StaleTile
    grid_origin: GridOrigin
    sources: list[TileSource]
    """In order of name."""
    sequence_number: int
    """The number of tile merges in the store before this one."""

    def is_in_tile(self, points_m: Floats) -> Bools:
        """Return which of (N, 2) points lie in the tile."""
        return (locate_tiles(points_m, self.config.tile_m) == self.target.tile).all(axis=1)


def process_pending_work(catalog: Catalog, workers: WorkerPool, progress: Progress) -> ProcessedWork:
    """Commit the open changes, align the pending drives, merge the stale tiles, and delete unused files.

    Each step is committed, so that the next run resumes where a killed one stopped.
    """
    catalog.commit_changes()
    publish_staged_files(catalog.root, catalog.get_all_drive_digests())
    alignments = []
    for site in catalog.list_pending_sites():
        alignments += align_pending_drives(catalog, site, workers, progress)
        catalog.commit_changes()

    catalog.delete_unseen_tiles()
    stale_tiles = catalog.list_stale_tiles()
    jobs = (
        _build_job(catalog, target, sequence_number)
        for sequence_number, target in enumerate(stale_tiles, catalog.get_tile_merge_count())
    )
    sequential = requires_sequential_jobs(catalog.config.merge.engine_config)
    records = workers.map_jobs(merge_tile, jobs, len(stale_tiles), sequential=sequential)
    revisions_by_site: dict[str, list[Revision]] = {}
    for record in progress(records, "Merging tiles", len(stale_tiles)):
        revisions_by_site.setdefault(record.site, []).extend(record.revisions)
        catalog.update_tile(record)
        catalog.commit_changes()
    catalog.commit_changes()
    delete_unlisted_tile_files(catalog.root, catalog.list_all_tile_digests())
    return ProcessedWork(alignments, len(stale_tiles), revisions_by_site)


def merge_tile(job: TileJob) -> TileRecord:
    """Select traversals, read and merge their frames, and write the pieces that lie in the tile."""
    traversals_by_drive = [source.coverage.traversals for source in job.sources]
    corrections = [source.file.correction for source in job.sources]
    keep_masks, dropped_masks = select_passes(traversals_by_drive, corrections, job.config.merge.passes)
    selected = [i for i, keep_mask in enumerate(keep_masks) if keep_mask.any()]
    subsets = [_read_subset(job.root, job.sources[i], keep_masks[i]) for i in selected]
    engine = get_cached_engine(job.config.merge.engine_config)
    result = merge_area(subsets, job.grid_origin, engine, [corrections[i] for i in selected])
    pieces = [piece for element in result.elements for piece in clip_element(element, job.is_in_tile)]
    digest = write_tile(job.root, _assign_stable_ids(pieces, _read_previous_pieces(job), job.sequence_number))

    # Neighbouring tiles merge the same margins, so each reports only what lies inside it.
    dropped = Counter(
        {reason: int(job.is_in_tile(positions_m).sum()) for reason, positions_m in result.dropped_positions_m.items()}
    )
    traversals = concatenate_records(traversals_by_drive)
    is_in_tile = job.is_in_tile(np.column_stack((traversals["x"], traversals["y"])))
    dropped.update(
        {reason: int(traversals["frame_count"][mask & is_in_tile].sum()) for reason, mask in dropped_masks.items()}
    )
    revisions = [
        replace(revision, positions_m=revision.positions_m[is_inside])
        for revision in result.revisions
        if (is_inside := job.is_in_tile(revision.positions_m)).any()
    ]
    return TileRecord(job.target.site, job.target.tile, digest, +dropped, revisions)


def _build_job(catalog: Catalog, target: StaleTile, sequence_number: int) -> TileJob:
    sources = catalog.list_tile_sources(target.site, target.tile)
    return TileJob(catalog.root, catalog.config, target, catalog.get_grid_origin(target.site), sources, sequence_number)


def _read_previous_pieces(job: TileJob) -> list[ElementPiece]:
    """Return the tile's pieces before this merge. There are none if it is new, or if its file is damaged."""
    digest = job.target.previous_digest
    return list(TilePieces(job.root, digest)) if digest and is_file_intact(job.root / TILES_DIRECTORY, digest) else []


def _read_subset(root: Path, source: TileSource, keep_mask: Bools) -> DriveSubset:
    coverage = source.coverage
    spans = zip(coverage.first_rows[keep_mask], coverage.traversals["frame_count"][keep_mask], strict=True)
    rows = np.concatenate([np.arange(first_row, first_row + frame_count) for first_row, frame_count in spans])
    return DriveSubset(read_frames(root, source.file.digest, source.name, rows), source.statistics)


def _assign_stable_ids(
    pieces: Sequence[ElementPiece], previous_pieces: Sequence[ElementPiece], sequence_number: int
) -> list[ElementPiece]:
    """Give each piece the id of the previous piece that it replaces, or else a new id."""
    matches = _match_pieces(pieces, previous_pieces) if pieces and previous_pieces else {}
    first_new_id = sequence_number * IDS_PER_TILE_MERGE
    ids = [previous_pieces[matches[i]].element.id if i in matches else first_new_id + i for i in range(len(pieces))]
    return [piece._replace(element=replace(piece.element, id=id_)) for piece, id_ in zip(pieces, ids, strict=True)]


def _match_pieces(new_pieces: Sequence[ElementPiece], old_pieces: Sequence[ElementPiece]) -> dict[int, int]:
    """Match pieces one to one by their overlap, and map the indices of new pieces to those of old ones."""
    categories = sorted({_get_match_key(piece) for piece in (*new_pieces, *old_pieces)})
    new_points_m, new_category_ids, new_indices = _sample_pieces(new_pieces, categories)
    old_points_m, old_category_ids, old_indices = _sample_pieces(old_pieces, categories)
    tree = CategoryKDTree(old_points_m, old_category_ids, category_spacing_m=10.0)
    distances_m, nearest = tree.query_nearest(new_points_m, new_category_ids, max_distance_m=ID_MATCH_DISTANCE_M)
    is_matched = np.isfinite(distances_m)
    sample_pairs = np.column_stack((new_indices[is_matched], old_indices[nearest[is_matched]]))
    pairs, overlaps = np.unique(sample_pairs, axis=0, return_counts=True)
    new, old = pairs.T
    sample_counts = np.stack((np.bincount(new_indices)[new], np.bincount(old_indices)[old]))
    old_ids = np.array([piece.element.id for piece in old_pieces])[old]
    # After a split the longest part inherits the id. After a join the lowest id, which is the oldest, survives.
    order = np.lexsort((-overlaps, old_ids, overlaps < FULL_OVERLAP_FRACTION * sample_counts.max(axis=0)))
    order = order[(overlaps >= MIN_OVERLAP_FRACTION * sample_counts.min(axis=0))[order]]
    return match_bipartite_greedily(new[order], old[order])


def _get_match_key(piece: ElementPiece) -> str:
    """Return the category and, for a point, the attributes, which tell the signs on one pole apart."""
    element = piece.element
    return f"{element.category} {sorted(element.attributes.items())}" if element.is_point else element.category


def _sample_pieces(pieces: Sequence[ElementPiece], categories: list[str]) -> tuple[Floats, Ints, Ints]:
    """Return (N, 2) evenly spaced points on ``pieces``, with the category id and the piece index of each."""
    lines_m = [resample_by_spacing(piece.element.points[:, :2], ID_SAMPLE_SPACING_M) for piece in pieces]
    piece_indices = np.repeat(np.arange(len(pieces)), [len(line_m) for line_m in lines_m])
    category_ids = np.array([categories.index(_get_match_key(piece)) for piece in pieces])
    return np.vstack(lines_m), category_ids[piece_indices], piece_indices
