"""A store whose catalog, tiles or observations are lost or damaged, and the migration of format 1."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fleet.streets import STREET, build_passes
from store.snapshots import list_elements, list_geometry, read_single_map

import laneweave as lw
from laneweave.store import database
from laneweave.store.layout import CATALOG_FILE_NAME

FORMAT_1_STORE = Path(__file__).with_name("stored") / "format-1"

DAMAGES = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "overwritten": lambda path: path.write_bytes(b"x" * path.stat().st_size),
}


@pytest.fixture(scope="module")
def passes():
    first, second, third = build_passes(STREET, range(3))
    return [replace(first, accuracies_m=np.linspace(0.1, 0.5, len(first))), second, third]


@pytest.fixture(scope="module")
def intact_store(passes, tmp_path_factory):
    store = lw.MapStore(tmp_path_factory.mktemp("intact"))
    store.add(passes[:2], engine="geometric")
    return store


@pytest.fixture
def store(intact_store, tmp_path):
    return lw.MapStore(shutil.copytree(intact_store.folder, tmp_path / "store"))


@pytest.fixture
def format_1_store(tmp_path):
    return lw.MapStore(shutil.copytree(FORMAT_1_STORE, tmp_path / "format-1"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def find_largest_file(directory):
    return max(directory.glob("*/*"), key=lambda path: path.stat().st_size)


def read_format_version(store):
    with closing(sqlite3.connect(store.folder / CATALOG_FILE_NAME)) as connection:
        return database.get_format_version(connection)


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_catalog_stops_every_call_and_changes_no_file(store, passes, damage):
    DAMAGES[damage](store.folder / CATALOG_FILE_NAME)
    files = read_files(store.folder)
    for call in (lambda: store.add(passes[2]), lambda: store.remove("day-000"), store.realign, store.maps):
        with pytest.raises(lw.InputError, match="laneweave store recover"):
            call()
    assert read_files(store.folder) == files


def test_outdated_catalog_keeps_and_reports_the_drives_that_it_does_not_list(store, intact_store, passes):
    store.add(passes[2])
    observations = read_files(store.folder / "observations")
    shutil.copy(intact_store.folder / CATALOG_FILE_NAME, store.folder)
    assert store.realign().unlisted_files == 1
    assert read_files(store.folder / "observations") == observations
    assert list_geometry(read_single_map(store)) == list_geometry(read_single_map(intact_store))


def test_recover_writes_the_logs_that_were_added(store, passes, run, tmp_path):
    store.add(replace(passes[0], name="a copy"))
    (store.folder / CATALOG_FILE_NAME).unlink()
    status, _, stderr = run("store", "recover", store.folder, "-o", tmp_path / "logs")
    assert (status, "Wrote 2 drives" in stderr) == (0, True)
    for path in lw.write_drives(passes[:2], tmp_path / "expected"):
        assert (tmp_path / "logs" / path.name).read_bytes() == path.read_bytes()


def test_recover_skips_a_corrupt_file_and_names_format_1_drives_by_digest(format_1_store, passes, tmp_path):
    corrupt_path, intact_path = format_1_store.folder.glob("observations/*/*")
    DAMAGES["truncated"](corrupt_path)
    summary = format_1_store.recover(tmp_path / "logs")
    (drive,) = lw.read_drives(summary.paths)
    assert (drive.name, len(drive), summary.siteless_drives) == (intact_path.stem, len(passes[0]), 1)
    assert [corrupt_path.name in error for error in summary.errors] == [True]


@pytest.mark.parametrize("damage", DAMAGES)
def test_export_rebuilds_a_damaged_tile(store, intact_store, tmp_path, damage):
    DAMAGES[damage](find_largest_file(store.folder / "tiles"))
    assert [store.export(tmp_path / "map.json").rebuilt_tiles for _ in range(2)] == [1, 0]
    assert list_geometry(read_single_map(store)) == list_geometry(read_single_map(intact_store))


def test_add_merges_a_tile_whose_file_is_missing(store, passes):
    shutil.rmtree(store.folder / "tiles")
    store.add(passes[2])
    assert [element.drives for element in read_single_map(store).elements] == [3] * len(STREET)


def test_adding_a_drive_again_restores_its_damaged_file(store, intact_store, passes):
    DAMAGES["truncated"](find_largest_file(store.folder / "observations"))
    shutil.rmtree(store.folder / "tiles")
    with pytest.raises(lw.InputError, match=r"drive 'day-00[01]': add that drive again"):
        store.maps()
    assert store.add(passes[:2]).drives == 0
    assert list_geometry(read_single_map(store)) == list_geometry(read_single_map(intact_store))


def test_format_1_store_exports_without_being_written_to(format_1_store, tmp_path):
    files = read_files(format_1_store.folder)
    paths = [format_1_store.folder, *format_1_store.folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        assert format_1_store.export(tmp_path / "map.json", lanes=True).elements == len(STREET)
    finally:
        for path in paths:
            path.chmod(0o755)
    assert read_files(format_1_store.folder) == files


def test_interrupted_migration_leaves_format_1(format_1_store, passes, monkeypatch):
    elements = list_elements(read_single_map(format_1_store))
    with monkeypatch.context() as patch:
        patch.setattr(database, "_MIGRATIONS", (*database._MIGRATIONS, "SELECT missing FROM store"))
        with pytest.raises(lw.InputError, match="no such column"):
            format_1_store.add(passes[2])
    assert read_format_version(format_1_store) == 1
    assert format_1_store.add(passes[:2]).dropped == {"drives that were already there": 2}
    assert read_format_version(format_1_store) == database.FORMAT_VERSION
    assert list_elements(read_single_map(format_1_store)) == elements
