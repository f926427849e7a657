"""Reading a site's map from a store that has no pending work, by stitching its tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from laneweave.fleet.pipeline import assemble_map
from laneweave.fleet.stitching import ENDPOINT_DTYPE, concatenate_chain, find_chains
from laneweave.geometry.chains import Chain
from laneweave.model import Drive, Map, MapElement, Reference, Trajectory
from laneweave.model.arrays import compute_offsets
from laneweave.model.map import Alignment, LazyElements
from laneweave.store.catalog import Catalog
from laneweave.store.parquet_files import TilePieces, read_drive, read_trajectory

MIN_STABLE_LENGTH_M = 10.0
"""A shorter piece can appear or vanish with the smallest change, so an element takes its id only as a last resort."""


def read_site_map(catalog: Catalog, site: str, reference: Reference | None, *, stable_ids: bool) -> Map:
    """Return the map of ``site``, which stays usable after the store is closed.

    Args:
        stable_ids: Give elements the ids that persist across updates, instead of their indices.
    """
    tiles = [TilePieces(catalog.root, digest) for digest in catalog.list_tile_digests(site)]
    drive_statistics = catalog.list_drive_statistics(site)
    map_ = assemble_map(
        site,
        _StitchedElements(tiles, stable_ids=stable_ids),
        dropped_counts=catalog.list_dropped_counts(site),
        drive_statistics=drive_statistics,
        revisions=catalog.list_revisions(site),
        alignments=select_reported_alignments(catalog, catalog.list_alignments(site), len(drive_statistics)),
        reference=reference,
    )
    return replace(map_, findings=tuple(catalog.list_findings(site)))


def select_reported_alignments(catalog: Catalog, alignments: list[Alignment], drive_count: int) -> list[Alignment]:
    """Omit the empty report of a site's only drive if it overlaps nothing, which ``merge`` does not report either."""
    if catalog.config.merge.needs_alignment(drive_count):
        return alignments
    return [alignment for alignment in alignments if alignment.largest_m or alignment.z_m or alignment.fit is not None]


def iterate_trajectories(catalog: Catalog, site: str) -> Iterator[Trajectory]:
    """Yield the corrected trajectories of the drives of ``site`` that are not refused, in order of drive name."""
    for name, file in catalog.get_drive_files(site).items():
        if not (file.correction and file.correction.is_refused):
            yield read_trajectory(catalog.root, file, name)


def iterate_drives(catalog: Catalog, site: str) -> Iterator[Drive]:
    """Yield the drives of ``site`` with corrected poses, in order of name."""
    for name, file in catalog.get_drive_files(site).items():
        site_from_ego = read_trajectory(catalog.root, file, name).site_from_ego
        yield replace(read_drive(catalog.root, file.digest), name=name, site_from_ego=site_from_ego)


class _StitchedElements(LazyElements):
    """Elements by descending score. Each is concatenated on access, so that a city's map takes little memory."""

    def __init__(self, tiles: Sequence[TilePieces], *, stable_ids: bool) -> None:
        self._tiles = tiles
        self._stable_ids = stable_ids
        self._tile_offsets = compute_offsets([len(tile) for tile in tiles])
        piece_count = self._tile_offsets[-1]
        endpoints = np.empty((piece_count, 2), ENDPOINT_DTYPE)
        category_ids = np.empty(piece_count, np.int64)
        lengths_m = np.empty(piece_count)
        scores = np.empty(piece_count)
        ids_by_category: dict[str, int] = {}
        for index, piece in enumerate(piece for tile in tiles for piece in tile):
            endpoints[index] = piece.compute_endpoints()
            category_ids[index] = ids_by_category.setdefault(piece.element.category, len(ids_by_category))
            lengths_m[index] = piece.element.length_m or 1.0  # A weight, which a point needs too.
            scores[index] = piece.element.score
        tile_indices = np.repeat(np.arange(len(tiles)), np.diff(self._tile_offsets))

        chains = find_chains(endpoints.ravel(), category_ids, tile_indices)
        self._entries = np.fromiter((entry for chain in chains for entry in chain.entries), np.int64)
        self._chain_offsets = compute_offsets([len(chain.entries) for chain in chains])
        self._is_closed = [chain.is_closed for chain in chains]
        piece_indices = self._entries // 2
        weighted_scores = np.add.reduceat((scores * lengths_m)[piece_indices], self._chain_offsets[:-1])
        chain_lengths_m = np.add.reduceat(lengths_m[piece_indices], self._chain_offsets[:-1])
        self._chain_order = np.argsort(-(weighted_scores / chain_lengths_m).round(4), kind="stable")

    def __len__(self) -> int:
        return len(self._chain_order)

    def build_element(self, index: int) -> MapElement:
        chain_index = self._chain_order[index]
        entries = self._entries[self._chain_offsets[chain_index] : self._chain_offsets[chain_index + 1]]
        chain = Chain(entries.tolist(), self._is_closed[chain_index])
        pieces = [self._get_piece(piece_index) for piece_index in chain.piece_indices]
        # Newer ids are higher, so a line that grows into another tile keeps its id.
        oldest = min(pieces, key=lambda piece: (piece.length_m < MIN_STABLE_LENGTH_M, piece.id))
        return replace(concatenate_chain(chain, pieces), id=oldest.id if self._stable_ids else index)

    def _get_piece(self, piece_index: int) -> MapElement:
        tile_index = int(np.searchsorted(self._tile_offsets, piece_index, "right")) - 1
        return self._tiles[tile_index][piece_index - self._tile_offsets[tile_index]].element
