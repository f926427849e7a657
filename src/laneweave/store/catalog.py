"""A store's catalog, which lists its valid Parquet files and serves as its lock and journal.

All of the store's queries are in this module. ``database.py`` has the schema.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from laneweave.association.drive_subset import DriveStatistics, GridOrigin
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.nodes import NODE_ATTRIBUTE_DTYPE
from laneweave.fleet.alignment.submaps import SUBMAP_POINT_DTYPE, DriveSubmaps, Submaps, infer_node_attributes
from laneweave.fleet.selection import TRAVERSAL_DTYPE
from laneweave.geometry.jit import Records
from laneweave.model import Reference
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.findings import DriveFinding
from laneweave.model.map import Alignment, Revision
from laneweave.store.database import get_format_version, open_database
from laneweave.store.records import (
    DriveFile,
    DriveRecord,
    DriveRow,
    NodeTable,
    SiteRow,
    StaleTile,
    StoreConfig,
    TileCoverage,
    TileRecord,
    TileSource,
)
from laneweave.store.tile_grid import Tile, locate_tiles

_FROM_TILE_COVERAGE = "FROM touches WHERE (site, x, y) = (tiles.site, tiles.x, tiles.y)"
_NODE_ROW_DTYPE = np.dtype(
    [
        ("node", "i8"),
        ("drive", "i8"),
        ("waiting", "?"),
        *((name, "f8") for name in ("x_m", "y_m", "shift_x_m", "shift_y_m", "turn_m")),
        ("has_state", "?"),
        ("state", f"S{NODE_ATTRIBUTE_DTYPE.itemsize}"),
    ]
)
REALIGNED_NEIGHBOR_COUNT = 8


class Catalog:
    """An open store. Its methods never commit by themselves."""

    def __init__(self, root: Path, connection: sqlite3.Connection, config: StoreConfig) -> None:
        self.root = root
        self.config = config
        self._connection = connection

    def commit_changes(self) -> None:
        self._connection.commit()

    def discard_changes(self) -> None:
        self._connection.rollback()

    def has_pending_work(self) -> bool:
        """Return whether a drive has yet to be aligned, or a tile to be merged."""
        return bool(self._query_column("SELECT 1 FROM drives WHERE waiting UNION SELECT 1 FROM tiles WHERE stale"))

    # Sites

    def list_sites(self) -> list[SiteRow]:
        """Return the sites in order of name."""
        query = "SELECT site, count(), sum(frames) FROM drives GROUP BY site ORDER BY site"
        return [SiteRow(*row) for row in self._connection.execute(query)]

    def list_named_sites(self) -> list[str]:
        """Return the sites that at least one drive names."""
        return self._query_column("SELECT DISTINCT site FROM drives WHERE names_site")

    def get_references(self) -> dict[str, Reference | None]:
        """Return the coordinate frame of each site, in order of name."""
        rows = self._connection.execute("SELECT site, reference FROM sites ORDER BY site")
        return {site: msgspec.json.decode(text, type=Reference | None) for site, text in rows}

    def has_other_reference(self, site: str, reference: Reference | None) -> bool:
        """Return whether ``site`` exists with a coordinate frame other than ``reference``."""
        query = "SELECT 1 FROM sites WHERE site = ? AND reference != ?"
        return bool(self._query_column(query, site, _encode_json(reference)))

    def get_grid_origin(self, site: str) -> GridOrigin:
        (grid_origin,) = self._query_json(GridOrigin, "SELECT anchor FROM sites WHERE site = ?", site)
        return grid_origin

    def list_dropped_counts(self, site: str) -> list[dict[str, int]]:
        """Return the drop counts of each drive and each tile of ``site``."""
        return [
            *self._query_json(dict[str, int], "SELECT dropped FROM drives WHERE site = ?", site),
            *self._query_json(dict[str, int], "SELECT dropped FROM tiles WHERE site = ?", site),
        ]

    # Drives

    def has_drive_digest(self, site: str, digest: str) -> bool:
        return bool(self._query_column("SELECT 1 FROM drives WHERE site = ? AND digest = ?", site, digest))

    def has_drive_name(self, site: str, name: str) -> bool:
        return bool(self._query_column("SELECT 1 FROM drives WHERE site = ? AND name = ?", site, name))

    def find_drives(self, name: str, site: str | None) -> list[DriveRow]:
        """Return the drives called ``name`` at ``site``, or at any site for ``None``."""
        query = "SELECT drive, site, frames, digest FROM drives WHERE name = ? AND site = coalesce(?, site)"
        return [DriveRow(*row) for row in self._connection.execute(query, (name, site))]

    def list_siteless_drives(self) -> list[str]:
        """Return the names of the drives that name no site."""
        return self._query_column("SELECT name FROM drives WHERE NOT names_site")

    def get_drive_names(self, site: str) -> dict[int, str]:
        """Return the names of the drives of ``site`` by drive id."""
        return dict(self._connection.execute("SELECT drive, name FROM drives WHERE site = ?", (site,)))

    def get_drive_files(self, site: str) -> dict[str, DriveFile]:
        """Return the files of the drives of ``site`` by drive name, in order of name."""
        query = "SELECT name, digest, correction FROM drives WHERE site = ? ORDER BY name"
        rows = self._connection.execute(query, (site,))
        return {name: DriveFile(digest, _decode_correction(correction)) for name, digest, correction in rows}

    def list_drive_statistics(self, site: str) -> list[DriveStatistics]:
        return self._query_json(DriveStatistics, "SELECT traits FROM drives WHERE site = ?", site)

    def list_findings(self, site: str) -> list[DriveFinding]:
        """Return the time offsets that were corrected in the drives of ``site``, in order of drive name."""
        if get_format_version(self._connection) == 1:  # Readers do not migrate, as the store may be read-only.
            return []
        query = "SELECT name, names_site, time_offset_s FROM drives WHERE site = ? AND time_offset_s != 0 ORDER BY name"
        return [
            DriveFinding(name, site if names_site else None, time_offset_s=time_offset_s)
            for name, names_site, time_offset_s in self._connection.execute(query, (site,))
        ]

    def get_all_drive_digests(self) -> set[str]:
        return set(self._query_column("SELECT digest FROM drives"))

    def insert_drive(self, drive: DriveRecord) -> None:
        """Insert a drive, and its site if that is new, and invalidate the tiles that it sees."""
        site = drive.effective_site
        self._connection.execute(
            "INSERT OR IGNORE INTO sites VALUES (?, ?, ?)",
            (site, _encode_json(drive.grid_origin), _encode_json(drive.reference)),
        )
        drive_id = self._connection.execute(
            """INSERT INTO drives (site, name, names_site, digest, frames, traits, dropped, time_offset_s, waiting)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (
                site,
                drive.name,
                drive.site is not None,
                drive.digest,
                drive.frame_count,
                _encode_json(drive.statistics),
                _encode_json(drive.dropped),
                drive.time_offset_s,
                drive.submaps is not None,
            ),
        ).lastrowid
        assert drive_id is not None
        self._connection.executemany(
            "INSERT INTO touches (site, x, y, drive, sees_core, visits, first_rows) VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (site, *tile, drive_id, sees_core, traversals.tobytes(), first_rows.astype("<i8").tobytes())
                for tile, (traversals, first_rows, sees_core) in drive.coverage_by_tile.items()
            ),
        )
        if drive.submaps is not None:
            self._insert_nodes(drive_id, site, drive.submaps)
        self.invalidate_tiles(drive_id)

    def delete_drive(self, drive_id: int) -> None:
        """Delete a drive, and its site if that becomes empty, and invalidate every tile that used it."""
        self.invalidate_tiles(drive_id, include_margins=True)
        # The drives that it may have displaced are aligned again, and with them their own neighbours.
        self._connection.execute(
            """UPDATE drives SET waiting = 1 WHERE drive IN (
                SELECT drive FROM knots
                WHERE drive != ?1 AND (site, x, y) IN (SELECT site, x, y FROM touches WHERE drive = ?1 AND sees_core)
                GROUP BY drive ORDER BY count() DESC LIMIT ?2)""",
            (drive_id, REALIGNED_NEIGHBOR_COUNT),
        )
        for table in ("drives", "touches", "knots"):
            self._connection.execute(f"DELETE FROM {table} WHERE drive = ?", (drive_id,))
        self._connection.execute("DELETE FROM sites WHERE site NOT IN (SELECT site FROM drives)")

    # Alignment

    def invalidate_alignments(self) -> None:
        """Mark every drive as pending."""
        self._connection.execute("UPDATE drives SET waiting = 1")

    def list_pending_sites(self) -> list[str]:
        """Return the sites with drives that have yet to be aligned, in order of name."""
        return self._query_column("SELECT DISTINCT site FROM drives WHERE waiting ORDER BY site")

    def list_pending_drives(self, site: str) -> list[int]:
        return self._query_column("SELECT drive FROM drives WHERE waiting AND site = ?", site)

    def mark_drives_pending(self, drive_ids: Iterable[int]) -> None:
        self._connection.executemany("UPDATE drives SET waiting = 1 WHERE drive = ?", zip(drive_ids))

    def count_nodes_by_drive(self, site: str) -> dict[int, int]:
        query = "SELECT drive, (SELECT count() FROM knots WHERE knots.drive = drives.drive) FROM drives WHERE site = ?"
        return dict(self._connection.execute(query, (site,)))

    def read_nodes_near_pending_drives(self, site: str) -> NodeTable:
        """Return the nodes in the tiles that pending drives of ``site`` cover, by drive name and then node id."""
        cursor = self._connection.execute(
            """SELECT knot, drive, waiting, x_m, y_m, shift_x_m, shift_y_m, turn_m, state NOTNULL, coalesce(state, x'')
            FROM knots JOIN drives USING (drive)
            WHERE (knots.site, x, y) IN (
                SELECT touches.site, x, y FROM drives JOIN touches USING (drive) WHERE waiting AND drives.site = ?)
            ORDER BY name, knot""",
            (site,),
        )
        rows = np.fromiter(cursor, _NODE_ROW_DTYPE)
        table = NodeTable(
            node_ids=rows["node"].copy(),
            drive_ids=rows["drive"].copy(),
            is_pending=rows["waiting"].copy(),
            positions_m=np.column_stack((rows["x_m"], rows["y_m"])),
            shifts_m=np.column_stack((rows["shift_x_m"], rows["shift_y_m"], rows["turn_m"])),
            attributes=rows["state"].copy().view(NODE_ATTRIBUTE_DTYPE),
        )
        migrated = np.flatnonzero(~rows["has_state"])  # Format 1 has no node attributes.
        for indices in np.split(migrated, np.flatnonzero(np.diff(table.drive_ids[migrated], prepend=-1)))[1:]:
            submaps = self.read_submaps(table.node_ids[indices], table.positions_m[indices])
            table.attributes[indices] = infer_node_attributes(submaps)
        return table

    def read_submaps(self, node_ids: Ints, node_positions_m: Floats) -> Submaps:
        """Return the submaps of the nodes, whose (K, 2) positions the caller already has."""
        query = "SELECT marks FROM knots WHERE knot = ?"
        blobs = [self._query_column(query, node_id)[0] for node_id in node_ids.tolist()]
        offsets = compute_offsets([len(blob) // SUBMAP_POINT_DTYPE.itemsize for blob in blobs])
        return Submaps(node_positions_m, offsets, np.frombuffer(bytearray().join(blobs), SUBMAP_POINT_DTYPE))

    def update_nodes(self, node_ids: Ints, shifts_m: Floats, attributes: Records) -> None:
        self._connection.executemany(
            "UPDATE knots SET shift_x_m = ?, shift_y_m = ?, turn_m = ?, state = ? WHERE knot = ?",
            zip(*shifts_m.T.tolist(), (record.tobytes() for record in attributes), node_ids.tolist(), strict=True),
        )

    def update_alignment(self, drive_id: int, alignment: Alignment, correction: PoseCorrection) -> None:
        """Record the result of a drive's alignment, after which it is no longer pending."""
        self._connection.execute(
            "UPDATE drives SET waiting = 0, alignment = ?, correction = ? WHERE drive = ?",
            (_encode_json(alignment), correction.to_bytes(), drive_id),
        )

    def list_alignments(self, site: str) -> list[Alignment]:
        """Return the alignments of the drives of ``site``, in order of drive name."""
        query = "SELECT alignment FROM drives WHERE site = ? AND alignment NOTNULL ORDER BY name"
        return self._query_json(Alignment, query, site)

    # Tiles

    def invalidate_tiles(self, drive_id: int, *, include_margins: bool = False) -> None:
        """Mark as stale the tiles that a drive sees. ``include_margins`` adds those whose margin alone it sees."""
        self._connection.execute(
            """INSERT INTO tiles (site, x, y, stale)
            SELECT site, x, y, 1 FROM touches WHERE drive = ? AND (sees_core OR ?)
            ON CONFLICT DO UPDATE SET stale = 1""",
            (drive_id, include_margins),
        )

    def invalidate_tile_files(self, digests: Iterable[str]) -> None:
        """Mark as stale the tiles whose files have ``digests``."""
        query = "UPDATE tiles SET stale = 1 WHERE digest IN (SELECT value FROM json_each(?))"
        self._connection.execute(query, (_encode_json(list(digests)),))

    def delete_unseen_tiles(self) -> None:
        """Delete the stale tiles that no drive sees."""
        self._connection.execute(
            f"DELETE FROM tiles WHERE stale AND NOT EXISTS (SELECT 1 {_FROM_TILE_COVERAGE} AND sees_core)"
        )

    def list_stale_tiles(self) -> list[StaleTile]:
        """Return the stale tiles by descending traversal count, so that no long job starts last."""
        rows = self._connection.execute(
            f"""SELECT site, x, y, digest FROM tiles WHERE stale
            ORDER BY (SELECT sum(length(first_rows)) {_FROM_TILE_COVERAGE}) DESC, site, y, x"""
        )
        return [StaleTile(site, (column, row), digest) for site, column, row, digest in rows]

    def list_tile_sources(self, site: str, tile: Tile) -> list[TileSource]:
        """Return the drives that see a tile or its margin, in order of name."""
        rows = self._connection.execute(
            """SELECT name, digest, correction, traits, visits, first_rows, sees_core
            FROM touches JOIN drives USING (drive) WHERE (touches.site, x, y) = (?, ?, ?) ORDER BY name""",
            (site, *tile),
        )
        return [
            TileSource(
                name,
                DriveFile(digest, _decode_correction(correction)),
                msgspec.json.decode(statistics, type=DriveStatistics),
                TileCoverage(np.frombuffer(traversals, TRAVERSAL_DTYPE), np.frombuffer(first_rows, "<i8"), sees_core),
            )
            for name, digest, correction, statistics, traversals, first_rows, sees_core in rows
        ]

    def get_tile_merge_count(self) -> int:
        """Return how many times ``update_tile`` was called in the store's lifetime."""
        (count,) = self._query_column("SELECT tiles_merged FROM store")
        return count

    def update_tile(self, record: TileRecord) -> None:
        """Record a merged tile, after which it is no longer stale."""
        revisions = [
            (revision.category, revision.since_ns, revision.positions_m.tolist(), revision.kind, revision.doubt)
            for revision in record.revisions
        ]
        self._connection.execute(
            "UPDATE tiles SET stale = 0, digest = ?, dropped = ?, revisions = ? WHERE (site, x, y) = (?, ?, ?)",
            (record.digest, _encode_json(record.dropped), _encode_json(revisions), record.site, *record.tile),
        )
        self._connection.execute("UPDATE store SET tiles_merged = tiles_merged + 1")

    def list_tile_digests(self, site: str) -> list[str]:
        """Return the digests of the tiles of ``site``, in row-major order."""
        return self._query_column("SELECT digest FROM tiles WHERE site = ? ORDER BY y, x", site)

    def list_all_tile_digests(self) -> list[str]:
        return self._query_column("SELECT digest FROM tiles WHERE digest NOTNULL")

    def list_revisions(self, site: str) -> list[Revision]:
        """Return the revisions of the tiles of ``site``, in row-major order. Format 1 has no kind or doubt."""
        return [
            Revision(category, since_ns, np.array(positions_m), *kind_and_doubt)
            for revisions in self._query_json(list, "SELECT revisions FROM tiles WHERE site = ? ORDER BY y, x", site)
            for category, since_ns, positions_m, *kind_and_doubt in revisions
        ]

    # Edits

    def list_edits(self, site: str | None) -> list[tuple[int, str, bytes]]:
        """Return the id, site and encoded record of each edit of ``site``, or of all sites, oldest first."""
        if get_format_version(self._connection) < 3:
            return []
        query = "SELECT edit, site, record FROM edits WHERE site = coalesce(?, site) ORDER BY edit"
        return self._connection.execute(query, (site,)).fetchall()

    def insert_edit(self, site: str, record: bytes) -> int:
        """Insert an encoded edit, and return its id, which was never used before."""
        return self._query_column("INSERT INTO edits (site, record) VALUES (?, ?) RETURNING edit", site, record)[0]

    def delete_edits(self, edit_ids: Iterable[int]) -> None:
        self._connection.executemany("DELETE FROM edits WHERE edit = ?", zip(edit_ids))

    def _insert_nodes(self, drive_id: int, site: str, drive_submaps: DriveSubmaps) -> None:
        submaps, attributes = drive_submaps
        tiles = locate_tiles(submaps.node_positions_m, self.config.tile_m).tolist()
        points_by_node = np.split(submaps.points, submaps.offsets[1:-1])
        nodes = zip(tiles, submaps.node_positions_m.tolist(), points_by_node, attributes, strict=True)
        self._connection.executemany(
            "INSERT INTO knots (drive, site, x, y, x_m, y_m, marks, state) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (drive_id, site, *tile, *position_m, points.tobytes(), record.tobytes())
                for tile, position_m, points, record in nodes
            ),
        )

    def _query_column(self, query: str, *parameters: object) -> list[Any]:
        return [value for (value,) in self._connection.execute(query, parameters)]

    def _query_json[T](self, type_: type[T], query: str, *parameters: object) -> list[T]:
        return [msgspec.json.decode(text, type=type_) for text in self._query_column(query, *parameters)]


@contextmanager
def open_catalog(root: Path, *, write: bool, new_config: StoreConfig | None = None) -> Iterator[Catalog]:
    """Lock the store for the block: exclusively to ``write``, or else shared. Uncommitted changes are rolled back.

    With ``new_config``, create the store if there is none, and replace the configuration of one that has no drives.
    """
    with open_database(root, write=write, create=new_config is not None) as connection:
        if new_config is not None and not connection.execute("SELECT 1 FROM drives").fetchone():
            connection.execute("UPDATE store SET settings = ?", (_encode_json(new_config),))
            connection.commit()
        ((text,),) = connection.execute("SELECT (SELECT settings FROM store)")
        yield Catalog(root, connection, msgspec.json.decode(text or "", type=StoreConfig))


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decode_correction(blob: bytes | None) -> PoseCorrection | None:
    return PoseCorrection.from_bytes(blob) if blob else None
