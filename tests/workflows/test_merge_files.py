"""The choice between the in-memory and the tiled merge, and the site rule that both apply."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from fleet.streets import STREET, build_passes

import laneweave as lw
from laneweave.store.layout import CATALOG_FILE_NAME


@pytest.mark.parametrize(
    ("frame_count", "per_drive", "expect_tiles"), [(10_000, False, False), (10_001, False, True), (10_001, True, False)]
)
def test_merge_files_switches_to_tiles_above_10_000_frames(tmp_path, frame_count, per_drive, expect_tiles):
    # The vehicle detects one line for ten frames, and then drives on without detections.
    divider = {"category": "divider", "points": [[-20, 2], [20, 2]]}
    frames = (
        {"site": "town", "pose": {"x": min(i, 10) + i / 100, "y": 0, "yaw": 0}, "elements": [divider] * (i < 10)}
        for i in range(frame_count)
    )
    log = tmp_path / "town.jsonl"
    log.write_text("\n".join(map(json.dumps, frames)))
    stages = set()

    def record_stage(items, description, total):
        stages.add(description)
        return items

    summary = lw.merge_files(log, tmp_path / "map.json", per_drive=per_drive, progress=record_stage)
    assert ("Merging tiles" in stages) == expect_tiles
    assert summary.frames == frame_count


def build_drives(*names_and_sites):
    passes = build_passes(STREET, range(len(names_and_sites)), poses=[(x_m, 0, 0) for x_m in range(40, 80, 5)])
    return [replace(drive, name=name, site=site) for drive, (name, site) in zip(passes, names_and_sites, strict=True)]


AMBIGUOUS_FLEETS = [
    pytest.param([("a", None), ("b", None)], id="two siteless drives"),
    pytest.param([("a", "town"), ("town", None)], id="siteless drive after its namesake site"),
    pytest.param([("town", None), ("z", "town")], id="siteless drive before its namesake site"),
]
IN_MEMORY_AND_TILED = pytest.mark.parametrize("tile_m", [None, 320], ids=["in memory", "tiled"])


@IN_MEMORY_AND_TILED
@pytest.mark.parametrize("names_and_sites", AMBIGUOUS_FLEETS)
def test_merge_files_needs_site_for_an_ambiguous_fleet(tmp_path, names_and_sites, tile_m):
    logs = lw.write_drives(build_drives(*names_and_sites), tmp_path / "logs")
    with pytest.raises(lw.InputError, match=r"name no site .*--site NAME"):
        lw.merge_files(logs, tmp_path / "maps", tile_m=tile_m)
    assert not (tmp_path / "maps").exists()
    summary = lw.merge_files(logs, tmp_path / "maps", tile_m=tile_m, site="town")
    assert [path.name for path in summary.paths] == ["town.json"]
    assert summary.drives == 2


@IN_MEMORY_AND_TILED
def test_merge_files_writes_a_separate_map_for_one_siteless_drive(tmp_path, tile_m):
    logs = lw.write_drives(build_drives(("a", None), ("b", "town")), tmp_path / "logs")
    summary = lw.merge_files(logs, tmp_path / "maps", tile_m=tile_m)
    assert [path.name for path in summary.paths] == ["a.json", "town.json"]


@pytest.mark.parametrize("names_and_sites", AMBIGUOUS_FLEETS[1:])
def test_store_applies_the_site_rule_across_calls(tmp_path, names_and_sites):
    first, second = build_drives(*names_and_sites)
    store = lw.MapStore(tmp_path)
    store.add(first)
    with pytest.raises(lw.InputError, match=r"name no site \(town\)"):
        store.add(second)
    assert store.export(tmp_path / "map.json").drives == 1
    store.add(second, site="town")
    assert len(store.maps()["town"].alignments) == 2


def test_store_with_a_siteless_drive_in_a_named_site_accepts_more_drives(tmp_path):
    named, siteless, new, other_site = build_drives(("a", "town"), ("town", None), ("b", "town"), ("c", "village"))
    store = lw.MapStore(tmp_path)
    store.add([named, siteless], site="town")
    with closing(sqlite3.connect(tmp_path / CATALOG_FILE_NAME, autocommit=True)) as connection:
        connection.execute("UPDATE drives SET names_site = 0 WHERE name = 'town'")
    assert store.add([siteless, new, other_site]).drives == 2
    assert {site: len(map_.alignments) for site, map_ in store.maps().items()} == {"town": 3, "village": 0}
