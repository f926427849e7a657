"""Recording, listing and reverting a store's edits."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pyogrio
import pytest
from engines.scenes import build_line, build_poses_along_x
from fleet.streets import BOUNDARIES, STREET, build_passes
from store.snapshots import list_elements, read_single_map

import laneweave as lw
from laneweave.store import database
from laneweave.store.layout import CATALOG_FILE_NAME

KILLED_RUNS_SCRIPT = """
import itertools, os, shutil, signal, sqlite3, sys
import laneweave as lw
from laneweave.workflows import map_store

initial_store, edited_map = sys.argv[1:]
with map_store.open_catalog(lw.MapStore(initial_store).folder, write=False) as catalog:
    comparison = map_store.find_edits(catalog, lw.read_map(edited_map), None, is_whole=False)
map_store.find_edits = lambda *arguments, **options: comparison  # It only reads, so all forks share one result.
connect = sqlite3.connect
statement_numbers = itertools.count(1)

def count_statement(statement):
    if not statement.startswith("SELECT") and next(statement_numbers) == fatal_number:
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_kill_points(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # Uncommitted pages then reach the file.
    connection.set_trace_callback(count_statement)
    return connection

sqlite3.connect = connect_with_kill_points
for fatal_number in range(1, 99):
    directory = shutil.copytree(initial_store, f"{initial_store}-{fatal_number}")
    child_id = os.fork()
    if not child_id:
        lw.MapStore(directory).apply_edits(edited_map)
        os._exit(0)
    if os.waitpid(child_id, 0)[1] == 0:
        break
"""


@pytest.fixture(scope="module")
def initial_store(tmp_path_factory):
    store = lw.MapStore(tmp_path_factory.mktemp("initial"))
    store.add(build_passes(STREET, range(2)), engine="geometric", origin=(48, 11))
    return store


@pytest.fixture
def store(initial_store, tmp_path):
    return lw.MapStore(shutil.copytree(initial_store.folder, tmp_path / "store"))


def add_other_street(store):
    lines = [build_line((500, y_m), (600, y_m), category="boundary") for y_m in (-7, 7)]
    store.add(build_passes(lines, [5], poses=build_poses_along_x(500, 600, 5)))
    store.add(build_passes([*STREET, build_line((90, -2), (140, -2))], [6, 7, 8]))


def export_map(store, **options):
    return lw.read_map(store.export(store.folder.with_name("export.json"), **options).paths[0])


def delete_category(map_, category="ped_crossing"):
    return replace(map_, elements=[element for element in map_.elements if element.category != category])


def add_stop_line(map_, x_m=140):
    return replace(map_, elements=[*map_.elements, lw.MapElement("stop_line", [(x_m, -6), (x_m, 0)])])


def list_descriptions(edits):
    return [" ".join(edit.description.split()[:2]) for edit in edits]


def test_unedited_old_export_has_no_edits_in_any_format(store, tmp_path):
    paths = [tmp_path / f"map{suffix}" for suffix in (".json", ".geojson", ".parquet", ".gpkg", ".osm")]
    for path in paths:
        assert store.export(path, lanes=True).lanes
    features = pyogrio.read_dataframe(paths[1])
    paths += [tmp_path / name for name in ("rounded.geojson", "utm.gpkg", "no-id.gpkg", "from-osm.gpkg")]
    pyogrio.write_dataframe(features, paths[-4], RFC7946="YES")
    pyogrio.write_dataframe(features.to_crs(32632), paths[-3], promote_to_multi=True)
    pyogrio.write_dataframe(features.drop(columns="export_id"), paths[-2])
    lw.convert_map(paths[4], paths[-1])
    add_other_street(store)
    export_map(store, lanes=True)
    for path in paths:
        summary = store.apply_edits(path, whole=True)
        assert (path.name, list_descriptions(summary.edits), summary.uncovered) == (path.name, [], 0)


def test_old_export_deletes_nothing_that_was_added_since(store):
    edited = delete_category(export_map(store))
    add_other_street(store)
    expected = list_elements(delete_category(read_single_map(store)))
    assert list_descriptions(store.apply_edits(edited).edits) == ["deleted ped_crossing"]
    assert list_elements(read_single_map(store)) == expected
    (finding,) = store.list_edit_conflicts("town")
    assert finding.message.endswith("3 later drives detected it")
    assert finding.message in [reported.message for reported in lw.validate(store.folder).findings]


def test_map_without_a_record_is_accepted_only_while_it_is_current(store):
    edited = delete_category(read_single_map(store))
    store.apply_edits(add_stop_line(read_single_map(store)))
    assert list_descriptions(store.apply_edits(edited, dry_run=True).edits) == ["deleted ped_crossing"]
    add_other_street(store)
    for export_id, message in ((None, "has no export_id"), ("0123456789abcdef.json", "has no record of the export")):
        with pytest.raises(lw.InputError, match=f"{message}.*export the store again"):
            store.apply_edits(replace(edited, export_id=export_id))
    assert list_descriptions(store.list_edits()) == ["added stop_line"]


def test_cropped_lanes_are_no_edit_but_a_deleted_side_is_refused(store, tmp_path):
    add_other_street(store)
    store.export(tmp_path / "map.geojson", lanes=True)
    features = pyogrio.read_dataframe(tmp_path / "map.geojson")
    side_index = features.index[features["kind"] == "left_side"][0]
    pyogrio.write_dataframe(features.drop(side_index), tmp_path / "no-side.gpkg")
    with pytest.raises(lw.InputError, match="has no left_side"):
        store.apply_edits(tmp_path / "no-side.gpkg")
    pyogrio.write_dataframe(features.clip((11.0005, 47.99999, 11.0015, 48.1)), tmp_path / "cropped.gpkg")
    summary = store.apply_edits(tmp_path / "cropped.gpkg")
    assert (summary.edits, summary.uncovered > 0) == ((), True)


def test_edited_lanelet2_export_gives_one_edit_per_change(store, tmp_path):
    store.export(tmp_path / "map.osm")
    tree = ElementTree.parse(tmp_path / "map.osm")
    root = tree.getroot()
    crosswalk = root.find("relation/tag[@v='crosswalk']/..")
    sides = [root.find(f"way[@id='{member.get('ref')}']") for member in crosswalk.iter("member")]
    for record in (crosswalk, *sides, root.find("way/tag[@v='ped_crossing']/..")):
        record.set("action", "delete")  # JOSM keeps a deleted record in the file.
    ElementTree.SubElement(root.find("relation/tag[@v='road']/.."), "tag", k="speed_limit", v="17")
    stop_line = ElementTree.SubElement(root, "way", id="-3")
    for node_id, latitude in (("-1", "47.99995"), ("-2", "48.0")):
        root.insert(0, ElementTree.Element("node", id=node_id, lat=latitude, lon="11.0018"))
        ElementTree.SubElement(stop_line, "nd", ref=node_id)
    ElementTree.SubElement(stop_line, "tag", k="type", v="stop_line")
    tree.write(tmp_path / "map.osm")
    edits = store.apply_edits(tmp_path / "map.osm").edits
    assert list_descriptions(edits) == ["deleted ped_crossing", "added stop_line", "retagged lane"]
    result = export_map(store, lanes=True)
    assert {element.category for element in result.elements} == {"boundary", "divider", "stop_line"}
    assert [lane.speed_limit_kmh for lane in result.lanes].count(17) == 1


def test_file_that_is_edited_further_adds_only_the_new_edits(store):
    exported = export_map(store)
    first = store.apply_edits(add_stop_line(delete_category(exported)))
    second = store.apply_edits(add_stop_line(delete_category(exported), x_m=141))
    assert (second.repeated, [edit.id for edit in second.replaced]) == (1, [first.edits[1].id])
    assert [e.points[0, 0] for e in read_single_map(store).elements if e.category == "stop_line"] == [141]


def test_reverting_restores_the_map_and_takes_dependent_edits_along(store):
    original = export_map(store, lanes=True)
    store.apply_edits(add_stop_line(original))
    *others, stop_line = export_map(store).elements
    store.apply_edits(replace(export_map(store), elements=[*others, replace(stop_line, attributes={"note": "x"})]))
    with pytest.raises(lw.InputError, match="has no edit 7"):
        store.revert_edits([1, 7])
    assert list_descriptions(store.revert_edits(1)) == ["added stop_line", "retagged stop_line"]
    assert export_map(store, lanes=True).export_id == original.export_id


def test_lanes_keep_their_ids_when_drives_are_added(store):
    old_lanes = export_map(store, lanes=True).lanes
    lines = [replace(line, points=line.points - (0, 500)) for line in BOUNDARIES]
    poses = [(x_m, -500.0, 0.0) for x_m in range(0, 161, 5)]
    store.add([replace(drive, name="a-first") for drive in build_passes(lines, [9], poses=poses)])
    new_lanes = {lane.id: lane for lane in export_map(store, lanes=True).lanes}
    assert len(new_lanes) > len(old_lanes)
    assert all(abs(new_lanes[lane.id].centerline_m[0] - lane.centerline_m[0]).max() < 1 for lane in old_lanes)


def test_commands_apply_list_and_revert(store, tmp_path, run):
    lw.write_map(delete_category(export_map(store)), tmp_path / "edited.json")
    assert "Recorded 1 edit (1 deleted)" in run("store", "apply-edits", store.folder, tmp_path / "edited.json")[2]
    (row,) = json.loads(run("store", "list-edits", store.folder, "--json")[1])
    assert (row["id"], row["site"], row["source"]) == (1, "town", "edited.json")
    assert run("store", "revert-edits", store.folder)[0] == 2
    assert "deleted ped_crossing" in run("store", "revert-edits", store.folder, "--all")[1]
    assert store.list_edits() == []


@pytest.mark.parametrize("version", [1, 2])
def test_older_format_is_migrated_by_its_first_edit(store, tmp_path, version):
    if version == 1:
        store = lw.MapStore(shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "old"))
    else:
        downgrade_to_format_2(store)
    exported = export_map(store)
    assert (store.list_edits(), store.apply_edits(exported).edits, read_format_version(store)) == ([], (), version)
    store.apply_edits(delete_category(exported))
    assert read_format_version(store) == database.FORMAT_VERSION
    assert list_elements(export_map(store)) == list_elements(delete_category(exported))


def downgrade_to_format_2(store):
    with closing(sqlite3.connect(store.folder / CATALOG_FILE_NAME)) as connection:
        connection.executescript("DROP TABLE edits; PRAGMA user_version = 2")


def read_format_version(store):
    with closing(sqlite3.connect(store.folder / CATALOG_FILE_NAME)) as connection:
        return database.get_format_version(connection)


def test_killed_apply_edits_records_all_edits_or_none(store, tmp_path):
    downgrade_to_format_2(store)
    old_elements = list_elements(read_single_map(store))
    lw.write_map(add_stop_line(delete_category(export_map(store))), tmp_path / "edited.json")
    subprocess.run([sys.executable, "-c", KILLED_RUNS_SCRIPT, store.folder, tmp_path / "edited.json"], check=True)
    *killed, completed = map(lw.MapStore, sorted(tmp_path.glob("store-*"), key=lambda path: int(path.name[6:])))
    assert len(killed) >= 8
    for killed_store in killed:
        assert list_elements(read_single_map(killed_store)) == old_elements
    killed[-1].apply_edits(tmp_path / "edited.json")
    assert list_elements(read_single_map(killed[-1])) == list_elements(read_single_map(completed)) != old_elements
