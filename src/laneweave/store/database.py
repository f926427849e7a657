"""The SQLite file of a store's catalog: its schema, migration, lock and errors.

The schema's names belong to the file format: ``knots`` holds the pose graph nodes with their submap points (``marks``),
and ``touches`` each drive's ``TileCoverage``. The flags ``drives.waiting`` (not aligned yet) and ``tiles.stale`` (not
merged yet) record the pending work.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import translate_write_errors
from laneweave.store.layout import CATALOG_FILE_NAME, DRIVES_DIRECTORY, list_digests

FORMAT_VERSION = 3
LOCK_TIMEOUT_S = 60.0

_FORMAT_1_SCHEMA = """
CREATE TABLE store (settings TEXT, tiles_merged INTEGER);
INSERT INTO store VALUES (NULL, 0);
CREATE TABLE sites (site TEXT PRIMARY KEY, anchor TEXT, reference TEXT);
CREATE TABLE drives (
    drive INTEGER PRIMARY KEY, site TEXT, name TEXT, names_site INTEGER, digest TEXT, frames INTEGER, traits TEXT,
    dropped TEXT, waiting INTEGER, alignment TEXT, correction BLOB, UNIQUE (site, name), UNIQUE (site, digest));
CREATE TABLE touches (
    site TEXT, x INTEGER, y INTEGER, drive INTEGER, sees_core INTEGER, visits BLOB, first_rows BLOB);
CREATE TABLE knots (
    knot INTEGER PRIMARY KEY, drive INTEGER, site TEXT, x INTEGER, y INTEGER, x_m REAL, y_m REAL,
    shift_x_m REAL DEFAULT 0, shift_y_m REAL DEFAULT 0, turn_m REAL DEFAULT 0, marks BLOB);
CREATE TABLE tiles (
    site TEXT, x INTEGER, y INTEGER, stale INTEGER, digest TEXT, dropped TEXT, revisions TEXT,
    PRIMARY KEY (site, x, y));
CREATE INDEX touches_by_tile ON touches (site, x, y);
CREATE INDEX touches_by_drive ON touches (drive);
CREATE INDEX knots_by_tile ON knots (site, x, y);
CREATE INDEX knots_by_drive ON knots (drive)
"""
_FORMAT_2_COLUMNS = """
ALTER TABLE knots ADD COLUMN state BLOB;
ALTER TABLE drives ADD COLUMN time_offset_s REAL DEFAULT 0
"""
_FORMAT_3_EDITS = "CREATE TABLE edits (edit INTEGER PRIMARY KEY AUTOINCREMENT, site TEXT, record BLOB)"
_MIGRATIONS = (_FORMAT_1_SCHEMA, _FORMAT_2_COLUMNS, _FORMAT_3_EDITS)
"""Entry N converts format N to format N + 1. Format 0 is an empty file."""
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
"""``SQLITE_ERROR`` is the code of a missing table or column."""


@contextmanager
def open_database(root: Path, *, write: bool, create: bool) -> Iterator[sqlite3.Connection]:
    """Lock the catalog for the block: exclusively to ``write``, or else shared. Uncommitted changes are rolled back.

    A writer migrates an older format within its first transaction, so a failed or killed run leaves it as it was.
    """
    path = root / CATALOG_FILE_NAME
    try:
        if not path.exists():
            _create_store_directory(root, create)
        with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_S)) as connection:
            connection.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
            version = get_format_version(connection)
            _check_format_version(root, version, create)
            if write:
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # Keeps the lock between commits.
                _migrate_schema(connection, version)
            yield connection
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise InputError(_describe_error(root, error)) from None


def get_format_version(connection: sqlite3.Connection) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return version


def _create_store_directory(root: Path, create: bool) -> None:
    has_drives = bool(list_digests(root / DRIVES_DIRECTORY))
    is_occupied = root.is_file() or (root.exists() and any(root.iterdir()))
    if (root / CATALOG_FILE_NAME).exists():  # A concurrent run has just created the store.
        return
    if has_drives:
        raise InputError(_describe_damage(root, "is missing"))
    if not create:
        raise InputError(f"{root} is not a map store: create one with MapStore.add (`laneweave store add`)")
    if is_occupied:
        raise InputError(f"{root} is not a map store, and not an empty directory: choose another path")
    with translate_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)


def _check_format_version(root: Path, version: int, create: bool) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{root} has store format {version}, and this release reads up to {FORMAT_VERSION}: upgrade laneweave"
        )
    if version < 1 and list_digests(root / DRIVES_DIRECTORY):
        raise InputError(_describe_damage(root, "is empty"))
    if version < 1 and not create:
        raise InputError(f"{root} holds no drives: add some with MapStore.add (`laneweave store add`)")


def _migrate_schema(connection: sqlite3.Connection, version: int) -> None:
    for next_version, script in enumerate(_MIGRATIONS[version:], version + 1):
        for statement in (*script.split(";"), f"PRAGMA user_version = {next_version}"):
            connection.execute(statement)


def _describe_error(root: Path, error: Exception) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The low byte is the primary result code.
    if code == sqlite3.SQLITE_BUSY:
        return f"another run has locked {root} for over {LOCK_TIMEOUT_S:.0f} s: try again when it ends"
    if code == sqlite3.SQLITE_READONLY:
        return f"{root} is read-only, and this call must update it: make it writable, or use a copy"
    if code in _DAMAGE_CODES or isinstance(error, msgspec.DecodeError):
        return _describe_damage(root, f"is damaged ({error})")
    is_storage_error = code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
    remedy = ". Check the free disk space, and run the command again" if is_storage_error else ""
    return f"cannot use {root / CATALOG_FILE_NAME}: {error}{remedy}"


def _describe_damage(root: Path, state: str) -> str:
    return (
        f"{root / CATALOG_FILE_NAME} {state}. The stored drives are untouched: restore a backup of the store, or "
        "write them as drive logs with MapStore.recover (`laneweave store recover`) and add those to a new store"
    )
