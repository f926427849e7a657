"""No output destroys a file that laneweave did not write, and every output replaces its own earlier version."""

import json
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace

import geopandas
import pytest
import shapely
from fleet.streets import STREET, build_passes
from PIL import Image

import laneweave as lw
from laneweave.workflows import demo

MAP_SUFFIXES = [".json", ".geojson", ".parquet", ".gpkg", ".osm", ".xodr"]
ORIGIN = (48.1, 11.5)


@pytest.fixture(scope="module")
def passes():
    return build_passes(STREET, range(2))


@pytest.fixture(scope="module")
def merged_map(passes):
    return lw.add_lanes(lw.georeference(lw.merge(passes[0], engine="geometric"), origin=ORIGIN), passes)


@pytest.fixture(scope="module")
def simulation():
    return lw.simulate(lw.generate_town(1, size_m=150), drives=1, duration_s=2, preset="paper")


@contextmanager
def expect_refusal(path, message="would be overwritten"):
    """Assert that the block raises ``InputError`` and changes nothing in the directory of ``path``."""
    files = {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()}
    with pytest.raises(lw.InputError, match=message):
        yield
    assert {file: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()} == files


def write_survey(path, **options):
    survey = geopandas.GeoDataFrame(geometry=[shapely.Point(0, 0)], crs=4326)
    if path.suffix == ".parquet":
        survey.to_parquet(path)
    else:
        survey.to_file(path, **options)


@pytest.mark.parametrize("suffix", MAP_SUFFIXES)
def test_map_replaces_an_empty_file_and_an_earlier_output(merged_map, tmp_path, suffix):
    path = tmp_path / f"map{suffix}"
    path.touch()
    lw.write_map(merged_map, path)
    lw.write_map(replace(merged_map, site="renamed"), path)
    assert b"renamed" in path.read_bytes()


@pytest.mark.parametrize("suffix", MAP_SUFFIXES)
def test_merge_refuses_an_unknown_file_before_it_reads_its_input(tmp_path, suffix):
    path = tmp_path / f"notes{suffix}"
    path.write_text("field notes")
    with expect_refusal(path):
        lw.merge_files(tmp_path / "missing.jsonl", path)


@pytest.mark.parametrize("name", ["survey.geojson", "survey.parquet", "survey.gpkg", "elements.gpkg"])
def test_map_does_not_replace_a_gis_file(merged_map, tmp_path, name):
    write_survey(tmp_path / name)
    with expect_refusal(tmp_path / name):
        lw.write_map(merged_map, tmp_path / name)


def test_map_does_not_replace_an_exported_geopackage_with_an_added_layer(merged_map, tmp_path):
    path = tmp_path / "map.gpkg"
    lw.write_map(merged_map, path)
    write_survey(path, layer="survey")
    with expect_refusal(path, r"layers that laneweave did not write \(survey\)"):
        lw.write_map(merged_map, path)


def test_map_does_not_replace_a_geopackage_that_is_being_edited(merged_map, tmp_path):
    path = tmp_path / "map.gpkg"
    lw.write_map(merged_map, path)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (note TEXT)")
        with pytest.raises(lw.InputError, match="being edited"):
            lw.write_map(merged_map, path)


@pytest.mark.parametrize("suffix", MAP_SUFFIXES[:-1])
def test_merged_map_does_not_replace_a_truth_map_that_laneweave_wrote(merged_map, simulation, tmp_path, suffix):
    path = tmp_path / f"truth{suffix}"
    for _ in range(2):
        lw.write_map(lw.georeference(simulation.truth, origin=ORIGIN), path)
    with expect_refusal(path, "is a truth map"):
        lw.write_map(merged_map, path)


@pytest.mark.parametrize("tile_m", [None, 320])
def test_merge_to_a_directory_does_not_replace_a_truth_map_without_a_region(passes, tmp_path, tile_m):
    (log,) = lw.write_drives(passes[:1], tmp_path / "logs")
    path = tmp_path / "truth" / "town.json"
    lw.write_map(lw.Map([lw.MapElement("divider", [(0, 0), (9, 0)])]), path)
    with expect_refusal(path, "is a truth map"):
        lw.merge_files(log, path.parent, tile_m=tile_m)


def test_log_replaces_only_a_log_of_the_same_drives(passes, tmp_path):
    first, second = passes
    path = tmp_path / "log.jsonl"
    for drives in ([first], [replace(first, site="renamed")], [first, second]):
        lw.write_drives(drives, path)
    with expect_refusal(path, "holds another drive, 'day-001'"):
        lw.write_drives([first], path)
    with expect_refusal(path, "recorded at another time"):
        lw.write_drives([replace(first, name=second.name), replace(second, name=first.name)], path)


def test_no_log_is_written_if_one_would_replace_a_log_with_other_data(passes, tmp_path):
    (path,) = lw.write_drives(passes[1:], tmp_path)
    path.write_text(path.read_text().replace('"pose":', '"weather":"rain","pose":'))
    with expect_refusal(path, "not a drive log that laneweave wrote"):
        lw.write_drives(passes, tmp_path)


@pytest.mark.parametrize("suffix", [".json", ".html", ".png"])
def test_diff_replaces_only_an_earlier_output(merged_map, tmp_path, suffix):
    path = tmp_path / f"changes{suffix}"
    for _ in range(2):
        lw.diff(merged_map, merged_map, path)
    if suffix == ".png":
        Image.new("RGB", (1800, 10), "white").save(path)
    else:
        lw.write_map(merged_map, tmp_path / "map.json")
        (tmp_path / "map.json").replace(path)
    with expect_refusal(path):
        lw.diff(merged_map, merged_map, path)


@pytest.mark.parametrize(
    "name",
    [
        "settings.json",
        "fleet-truth.json",
        "truth/drive-0000.json",
        "true-ids/drive-0000.json",
        "drives/drive-0000.jsonl",
    ],
)
def test_simulation_replaces_only_an_earlier_output(simulation, tmp_path, name):
    for _ in range(2):
        lw.write_simulation(simulation, tmp_path)
    (tmp_path / name).write_text(json.dumps({"elements": []}))
    with expect_refusal(tmp_path / "settings.json"):
        lw.write_simulation(simulation, tmp_path)


@pytest.mark.parametrize("name", [demo.MAP_FILE_NAME, demo.HTML_FILE_NAME, demo.IMAGE_FILE_NAME, "settings.json"])
def test_demo_writes_nothing_if_it_would_replace_another_file(tmp_path, name):
    (tmp_path / name).write_text("field notes")
    with expect_refusal(tmp_path / name):
        demo.run_demo(tmp_path)


@contextmanager
def limit_file_size(max_bytes):
    """Make writes past ``max_bytes`` fail, as on a full disk. This also applies to GDAL and SQLite."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("suffix", MAP_SUFFIXES)
def test_full_disk_gives_a_message_and_keeps_the_earlier_map(merged_map, tmp_path, suffix):
    path = tmp_path / f"map{suffix}"
    lw.write_map(merged_map, path)
    for fraction in (0.1, 0.5, 0.7, 0.8, 0.9, 0.99):
        with expect_refusal(path, "cannot write"), limit_file_size(int(fraction * path.stat().st_size)):
            lw.write_map(merged_map, path)
