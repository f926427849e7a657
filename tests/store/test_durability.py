"""A store under corruption, killed runs, a full disk and concurrent writers."""

import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from store.snapshots import list_elements, list_files, read_single_map

import laneweave as lw
from laneweave.store import catalog, database
from laneweave.store.layout import CATALOG_FILE_NAME

KILLED_RUNS_SCRIPT = """
import itertools, os, pathlib, shutil, signal, sys
import laneweave as lw
from laneweave.store import tile_merge
from laneweave.store.catalog import Catalog

log, initial_store = sys.argv[1:]
drives = lw.read_drives(log)
lw.MapStore(initial_store + "-warm-up").add(drives[0], tile_m=10_000)  # Loads the kernels once, for all forks.
call_numbers = itertools.count(1)

def add_kill_point(function):
    def call_and_count(*arguments):
        result = function(*arguments)
        if next(call_numbers) == fatal_call_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return call_and_count

pathlib.Path.write_bytes = add_kill_point(pathlib.Path.write_bytes)
tile_merge.align_pending_drives = add_kill_point(tile_merge.align_pending_drives)
Catalog.update_tile = add_kill_point(Catalog.update_tile)
Catalog.commit_changes = add_kill_point(Catalog.commit_changes)
for fatal_call_number in range(1, 99, 2):
    directory = shutil.copytree(initial_store, f"{initial_store}-{fatal_call_number}")
    child_id = os.fork()
    if not child_id:
        lw.MapStore(directory).add(drives)
        os._exit(0)
    if os.waitpid(child_id, 0)[1] == 0:
        break
"""


@pytest.fixture(scope="module")
def initial_store(drives, tmp_path_factory):
    """The directory of a store with two drives. Tests modify copies of it."""
    directory = tmp_path_factory.mktemp("initial")
    lw.MapStore(directory).add(drives[:2])
    return directory


@pytest.fixture(scope="module")
def extended_store(drives, initial_store, tmp_path_factory):
    """The same store after two more drives were added without a failure."""
    directory = shutil.copytree(initial_store, tmp_path_factory.mktemp("extended") / "store")
    lw.MapStore(directory).add(drives[2:4])
    return directory


@pytest.fixture
def store(initial_store, tmp_path):
    return lw.MapStore(shutil.copytree(initial_store, tmp_path / "store"))


def test_reading_rejects_a_newer_format(store):
    with closing(sqlite3.connect(store.folder / CATALOG_FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(lw.InputError, match=r"format 99.*upgrade laneweave"):
        store.maps()


def test_killed_add_is_atomic_and_can_be_repeated(drives, tmp_path):
    (log,) = lw.write_drives(drives[2:4], tmp_path / "log.jsonl")
    initial = tmp_path / "store"
    lw.MapStore(initial).add(drives[:2], tile_m=300)
    subprocess.run([sys.executable, "-c", KILLED_RUNS_SCRIPT, log, initial], check=True)
    *killed_stores, completed = sorted(tmp_path.glob("store-[0-9]*"), key=lambda path: int(path.name.split("-")[1]))
    old_elements = list_elements(read_single_map(initial))
    new_elements = list_elements(read_single_map(completed))
    outcomes = set()
    for directory in killed_stores:
        elements = list_elements(read_single_map(directory))
        assert elements in (old_elements, new_elements)
        outcomes.add("rolled back" if elements == old_elements else "resumed")
        lw.MapStore(directory).add(log)
        assert list_elements(read_single_map(directory)) == new_elements
        # A kill after the last commit leaves SQLite's inactive journal, which only the next write deletes.
        assert list_files(directory) - {Path(f"{CATALOG_FILE_NAME}-journal")} == list_files(completed)
    assert outcomes == {"rolled back", "resumed"}


def limit_catalog_size(monkeypatch):
    connect = sqlite3.connect

    def connect_with_limit(path, **options):
        connection = connect(path, **options)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)


def limit_file_writes(monkeypatch, max_write_count):
    write_bytes = Path.write_bytes
    write_indices = count()

    def write_with_limit(path, content):
        if next(write_indices) < max_write_count:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_with_limit)


@pytest.mark.parametrize("max_write_count", [pytest.param(None, id="catalog"), 0, 1, 2, 4])
def test_add_on_a_full_disk_is_atomic_and_can_be_repeated(drives, store, extended_store, max_write_count):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if max_write_count is None:
            limit_catalog_size(monkeypatch)
        else:
            limit_file_writes(monkeypatch, max_write_count)
        with pytest.raises(lw.InputError, match=r"No space left|disk is full"):
            store.add(drives[2:4])
    assert len(read_single_map(store).alignments) in (2, 4)
    store.add(drives[2:4])
    assert list_elements(read_single_map(store)) == list_elements(read_single_map(extended_store))
    assert list_files(store.folder) == list_files(extended_store)


def test_concurrent_writers_are_serialized(drives, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda batch: lw.MapStore(tmp_path).add(batch, align=False), (drives[:3], drives[3:6])))
    report = lw.evaluate(read_single_map(tmp_path), lw.merge(drives[:6], align=False))
    assert report["divider"].two_way_f1 > 95


def test_writer_keeps_the_lock_between_commits(drives, store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 0.05)
    with catalog.open_catalog(store.folder, write=True) as locked_catalog:
        locked_catalog.commit_changes()
        with pytest.raises(lw.InputError, match="another run"):
            store.add(drives[6])
