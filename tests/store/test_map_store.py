import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engines.scenes import assert_map_matches, build_arc, build_line, observe_scene
from fleet.streets import STREET, build_passes
from store.snapshots import list_elements, list_files, list_geometry, read_single_map

import laneweave as lw
from laneweave.formats.detections import streaming
from laneweave.georeferencing.poses import reproject_drive
from laneweave.model.pose import build_planar_poses
from laneweave.store.layout import CATALOG_FILE_NAME

FORMAT_1_STORE = Path(__file__).with_name("stored") / "format-1"
"""Holds ``build_passes(STREET, range(2))`` in tiles of 128 m."""


@pytest.fixture
def store(tmp_path):
    return lw.MapStore(tmp_path / "store")


def translate_drive(drive, x_m, y_m, **changes):
    return replace(drive, site_from_ego=build_planar_poses(x_m, y_m, 0) @ drive.site_from_ego, **changes)


def force_streaming(monkeypatch):
    monkeypatch.setattr(streaming, "STREAM_BYTES", 0)
    monkeypatch.setattr(streaming, "BATCH_BYTES", 1)


@pytest.mark.parametrize("engine", ["learned", "geometric"])
def test_tiled_map_matches_the_untiled_map(drives, store, engine):
    store.add(drives, tile_m=200, engine=engine)
    tiled = read_single_map(store)
    untiled = lw.merge(drives, engine=engine)
    report = lw.evaluate(tiled, untiled)
    assert min(report[category].two_way_f1 for category in ("divider", "boundary", "ped_crossing")) >= 98
    corrections_m = [alignment.x_m for alignment in tiled.alignments]
    assert corrections_m == pytest.approx([alignment.x_m for alignment in untiled.alignments], abs=0.01)
    assert any(corrections_m)
    assert tiled.dropped == pytest.approx(untiled.dropped, rel=0.02)
    scores = [element.score for element in tiled.elements]
    assert scores == pytest.approx(sorted(scores, reverse=True), abs=2e-4)
    assert {element.points.shape[1] for element in tiled.elements} == {3}
    attributed_count = sum(bool(element.attributes) for element in untiled.elements)
    assert sum(bool(element.attributes) for element in tiled.elements) == pytest.approx(attributed_count, abs=1)


@pytest.mark.parametrize("y_m", [0.0, 1.97, 2.03])
def test_stitching_restores_lines_along_a_border_and_rings_around_a_corner(store, y_m):
    truth = [
        build_line((10, y_m), (200, y_m)),
        build_line(*build_arc(128, 0, 6), category="boundary"),
        build_line((10, y_m - 8), (110, y_m - 8)),
    ]
    store.add(lw.Drive.from_frames(observe_scene(truth, [(x_m, 0, 0) for x_m in range(0, 210, 4)])), tile_m=64)
    assert_map_matches(read_single_map(store), truth)


def test_tiled_llm_map_matches_the_untiled_map(store):
    (drive,) = build_passes(STREET, [0], poses=[(x_m, 0, 0) for x_m in range(44, 100, 8)])
    store.add(drive, tile_m=80, engine="llm")
    untiled = lw.merge(drive, engine="llm")
    assert len(untiled.elements) >= 4
    assert_map_matches(read_single_map(store), untiled.elements, max_hausdorff_m=1.5)


def test_drive_without_detections_gives_an_empty_map(store):
    store.add(build_passes([], [0]))
    assert len(read_single_map(store).elements) == 0


def test_export_includes_lanes_and_the_reference(store, tmp_path):
    passes = build_passes(STREET, range(2))
    store.add(passes, origin=(48.1, 11.5))
    assert store.export(tmp_path / "map.osm").lanes == len(lw.add_lanes(read_single_map(store), passes).lanes) > 0
    assert lw.read_map(tmp_path / "map.osm").reference == lw.georeference(lw.Map([]), origin=(48.1, 11.5)).reference
    with pytest.raises(lw.InputError, match="already georeferenced"):
        store.export(tmp_path / "map.json", origin=(1, 2))


def test_add_reprojects_gnss_drives_from_an_adjacent_zone(store):
    zone = lw.Reference("EPSG:32632")
    first, second = (
        translate_drive(drive, 723_000, 5_331_000, reference=zone) for drive in build_passes(STREET, range(2))
    )
    store.add(first)
    assert store.add(reproject_drive(second, lw.Reference("EPSG:32633"))).alignments[0].fit > 0.8
    map_ = read_single_map(store)
    assert map_.reference == zone
    assert len(map_.elements) == len(STREET)
    with pytest.raises(lw.InputError, match="may not share a frame"):
        store.add(build_passes(STREET, [2]))


def test_add_merges_only_affected_tiles_and_keeps_ids(drives, store):
    initial = store.add([*drives[1:], translate_drive(drives[1], 5000, 0, name="far")], tile_m=200)
    old_map = read_single_map(store)
    repeated = store.add(drives[1:4])
    assert (repeated.drives, repeated.tiles, repeated.dropped) == (0, 0, {"drives that were already there": 3})
    assert list_elements(read_single_map(store)) == list_elements(old_map)

    assert 0 < store.add(drives[0]).tiles < initial.tiles - 2
    new_map = read_single_map(store)
    old_ids = {element.points.round(2).tobytes(): element.id for element in old_map.elements}
    new_ids = {element.points.round(2).tobytes(): element.id for element in new_map.elements}
    unchanged_shapes = old_ids.keys() & new_ids.keys()
    assert len(unchanged_shapes) > 20
    assert all(old_ids[shape] == new_ids[shape] for shape in unchanged_shapes)
    assert len(set(new_ids.values())) == len(new_map.elements)
    assert len(set(old_ids.values()) & set(new_ids.values())) > max(len(unchanged_shapes), 0.85 * len(old_ids))


def test_remove_restores_the_map_and_deletes_files(drives, store):
    store.add(drives[:5])
    geometry = list_geometry(read_single_map(store))
    file_count = len(list_files(store.folder))
    store.add([drives[5], translate_drive(drives[6], 5000, 0, name="far")])
    assert list_geometry(read_single_map(store)) != geometry

    assert store.remove([drives[5].name, "far"]).frames == len(drives[5]) + len(drives[6])
    assert list_geometry(read_single_map(store)) == geometry
    assert len(list_files(store.folder)) == file_count

    store.remove([drive.name for drive in drives[:5]])
    assert store.maps() == {}
    assert list_files(store.folder) == {Path(CATALOG_FILE_NAME)}


def test_add_and_realign_give_the_corrections_of_a_single_batch(drives, store):
    store.add(drives[:7])
    store.add(drives[7:])
    expected_m = pytest.approx([alignment.y_m for alignment in lw.merge(drives).alignments], abs=0.01)
    assert [alignment.y_m for alignment in read_single_map(store).alignments] == expected_m
    assert [alignment.y_m for alignment in store.realign().alignments] == expected_m


def test_streamed_logs_give_the_same_map_as_loaded_logs(drives, store, tmp_path, monkeypatch):
    """One file has a byte-order mark and CRLF line ends, and both interleave the frames of all drives."""
    (log,) = lw.write_drives(drives[:4], tmp_path / "all.jsonl")
    store.add(log)
    lines = np.random.default_rng(0).permutation(log.read_bytes().splitlines()).tolist()
    log_directory = tmp_path / "logs"
    log_directory.mkdir()
    (log_directory / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines[:70]))
    (log_directory / "b.JSONL").write_bytes(b"\n".join(lines[70:]))
    (log_directory / "notes.txt").write_text("rain")
    force_streaming(monkeypatch)
    streamed_store = lw.MapStore(tmp_path / "streamed")
    assert streamed_store.add(log_directory).dropped["files that hold no detections"] == 1
    assert list_geometry(read_single_map(streamed_store)) == list_geometry(read_single_map(store))
    assert store.add(log_directory).drives == 0


@pytest.mark.parametrize("bad_line", [b'{"drive": "x", "elements": [', b'{"drive": "x", "elements": 7}'])
def test_add_reports_a_bad_line_in_a_streamed_log_and_adds_nothing(drives, store, tmp_path, monkeypatch, bad_line):
    store.add(drives[0])
    files = list_files(store.folder)
    (log,) = lw.write_drives(drives[1:3], tmp_path / "log.jsonl")
    log.write_bytes(log.read_bytes() + bad_line)
    force_streaming(monkeypatch)
    with pytest.raises(lw.InputError, match=r"log\.jsonl, line 81"):
        store.add(log)
    assert list_files(store.folder) == files
    assert store.export(tmp_path / "map.json").drives == 1


@pytest.fixture(scope="module")
def geometric_store(drives, tmp_path_factory):
    store = lw.MapStore(tmp_path_factory.mktemp("parent") / "store")
    store.add(drives[0], engine="geometric")
    return store


INVALID_CALLS = {
    "another drive named": lambda store, drives: store.add(replace(drives[1], name=drives[0].name)),
    "created with engine geometric, got learned": lambda store, drives: store.add(drives[1], engine="learned"),
    "created with tile_m 320": lambda store, drives: store.add(drives[1], tile_m=100),
    "must be from 64 to 10,000 m, got 1": lambda store, drives: store.add(drives[1], tile_m=1),
    "name no site": lambda store, drives: store.add([replace(drive, site=None) for drive in drives[1:3]]),
    "no drive named 'x'": lambda store, drives: store.remove([drives[0].name, "x"]),
    "not an empty directory": lambda store, drives: lw.MapStore(store.folder.parent).add(drives[0]),
    "not a map store": lambda store, drives: lw.MapStore(store.folder.with_name("missing")).maps(),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_and_leaves_the_store_unchanged(geometric_store, drives, message):
    files = list_files(geometric_store.folder)
    elements = list_elements(read_single_map(geometric_store))
    with pytest.raises(lw.InputError, match=message):
        INVALID_CALLS[message](geometric_store, drives)
    assert list_files(geometric_store.folder) == files
    assert list_elements(read_single_map(geometric_store)) == elements


def test_format_1_store_opens_and_accepts_drives(store):
    shutil.copytree(FORMAT_1_STORE, store.folder)
    old_map = read_single_map(store)
    assert_map_matches(old_map, STREET, max_hausdorff_m=1.5)
    assert store.add(build_passes(STREET, [2])).alignments[0].fit > 0.8
    expected = {(element.id, element.drives + 1) for element in old_map.elements}
    assert {(element.id, element.drives) for element in read_single_map(store).elements} == expected


def test_store_commands_match_a_tiled_merge(drives, run, tmp_path):
    logs = lw.write_drives(drives[:4], tmp_path / "logs")
    store_path = tmp_path / "a store"
    assert run("store", "add", store_path, tmp_path / "logs", "--corrections", tmp_path / "c.csv")[0] == 0
    assert (tmp_path / "c.csv").read_text().splitlines()[1].startswith(f"{drives[0].name},{drives[0].site},")
    assert run("store", "export", store_path, "-o", tmp_path / "maps")[0] == 0
    assert run("merge", *logs, "--tile", 320, "-o", tmp_path / "merged.json")[0] == 0
    exported = lw.read_map(tmp_path / "maps" / f"{drives[0].site}.json")
    merged = lw.read_map(tmp_path / "merged.json")
    assert list_geometry(exported) == list_geometry(merged)
    assert [element.id for element in merged.elements] == list(range(len(merged.elements)))
    assert "Removed 1 drive" in run("store", "remove", store_path, drives[0].name)[2]
    assert "Aligned 3 drives" in run("store", "realign", store_path)[2]
    assert {path.name for path in tmp_path.iterdir()} == {"logs", "a store", "c.csv", "maps", "merged.json"}
