import json
from dataclasses import replace

import pytest
from engines.scenes import assert_map_matches, build_crossing, build_line
from fleet.streets import (
    BOUNDARIES,
    CROSSWALK,
    DAY_NS,
    FIRST_DAY_NS,
    LEFT_DIVIDER,
    MINUTE_NS,
    RIGHT_DIVIDER,
    STREET,
    build_passes,
)

import laneweave as lw
from laneweave.fleet.change_detection import Doubt
from laneweave.simulation.faulty_fleets import translate_poses

CHANGED_STREETS = {
    "moved": [*BOUNDARIES, build_line((20, 3), (140, 3)), RIGHT_DIVIDER, CROSSWALK],
    "removed": [*BOUNDARIES, LEFT_DIVIDER, CROSSWALK],
    "added": [*STREET, build_crossing(8, -6, 12, 6)],
}
NEW_DAYS = range(20, 23)


@pytest.fixture(scope="module")
def old_passes():
    return build_passes(STREET, range(20))


@pytest.mark.parametrize("engine", ["learned", "geometric"])
@pytest.mark.parametrize(
    ("kind", "category", "length_m", "shift_m"),
    [("moved", "divider", 120, 1), ("removed", "divider", 60, None), ("added", "ped_crossing", 32, None)],
)
def test_three_new_passes_override_twenty_old_ones(old_passes, engine, kind, category, length_m, shift_m):
    new_map = lw.merge(old_passes + build_passes(CHANGED_STREETS[kind], NEW_DAYS), engine=engine)
    assert_map_matches(new_map, CHANGED_STREETS[kind], max_hausdorff_m=1.5)
    assert [(change.kind, change.category) for change in new_map.history.revisions] == [(kind, category)]
    assert not new_map.history.suspected_changes
    (difference,) = lw.diff(lw.merge(old_passes, engine=engine), new_map)
    assert (difference.kind, difference.category) == (kind, category)
    assert difference.length_m == pytest.approx(length_m, abs=4)
    assert difference.shift_m == pytest.approx(shift_m, abs=0.1)


def test_merge_removes_a_section_of_a_line(old_passes):
    truth = [*BOUNDARIES, build_line((20, 2), (60, 2)), build_line((100, 2), (140, 2)), RIGHT_DIVIDER, CROSSWALK]
    assert_map_matches(lw.merge(old_passes + build_passes(truth, NEW_DAYS)), truth, max_hausdorff_m=2.0)


@pytest.mark.parametrize("pass_count", [1, 2])
def test_fewer_than_three_occluded_passes_change_nothing(old_passes, pass_count):
    new_map = lw.merge(old_passes + build_passes(BOUNDARIES, NEW_DAYS[:pass_count]))
    assert_map_matches(new_map, STREET, max_hausdorff_m=1.5)
    assert not lw.diff(lw.merge(old_passes), new_map, unconfirmed=True)


def build_burst(truth, pass_count):
    """Return passes that are three minutes apart, on day 30."""
    return build_passes(
        truth, range(30, 30 + pass_count), first_ns=FIRST_DAY_NS + 30 * DAY_NS, interval_ns=3 * MINUTE_NS
    )


@pytest.mark.parametrize(("day_count", "burst_count"), [(20, 3), (3, 9)])
@pytest.mark.parametrize("kind", ["removed", "moved", "added"])
def test_passes_minutes_apart_raise_only_a_suspicion(old_passes, kind, day_count, burst_count):
    map_ = lw.merge(old_passes[:day_count] + build_burst(CHANGED_STREETS[kind], burst_count), passes=0)
    assert_map_matches(map_, STREET, max_hausdorff_m=2.0)
    assert not map_.history.revisions
    assert [(change.kind, change.doubt) for change in map_.history.suspected_changes] == [(kind, Doubt.FEW_OCCASIONS)]


def test_selection_retains_three_occasions_when_the_last_has_many_passes(old_passes):
    truth = CHANGED_STREETS["removed"]
    map_ = lw.merge(old_passes + build_passes(truth, (20, 21)) + build_burst(truth, 5))
    assert_map_matches(map_, truth, max_hausdorff_m=1.5)


def test_absence_of_a_whole_category_is_only_suspected(old_passes):
    map_ = lw.merge(old_passes[:6] + build_passes([*BOUNDARIES, LEFT_DIVIDER, RIGHT_DIVIDER], NEW_DAYS))
    assert_map_matches(map_, STREET, max_hausdorff_m=1.5)
    (change,) = map_.history.suspected_changes
    assert (change.category, change.doubt) == ("ped_crossing", Doubt.UNPROVEN_CATEGORY)


def test_first_crossing_of_a_street_is_a_revision():
    old_drives = build_passes([*BOUNDARIES, LEFT_DIVIDER, RIGHT_DIVIDER], range(6))
    (revision,) = lw.merge(old_drives + build_passes(STREET, NEW_DAYS)).history.revisions
    assert (revision.kind, revision.category) == ("added", "ped_crossing")


@pytest.mark.parametrize("error_y_m", [4, 11.5])
def test_displaced_passes_change_nothing_without_alignment(old_passes, error_y_m):
    displaced = [translate_poses(drive, (0, error_y_m, 0)) for drive in build_passes(STREET, NEW_DAYS)]
    map_ = lw.merge(old_passes + displaced, align=False, passes=0)
    assert not map_.history.revisions
    assert Doubt.NO_AGREEMENT in {change.doubt for change in map_.history.suspected_changes}
    assert not [change for change in lw.diff(lw.Map(lw.merge(old_passes).elements), map_) if change.kind != "added"]


BRIDGE = [build_line((50, -60), (50, 60)), *(build_line((x, -60), (x, 60), category="boundary") for x in (46, 54))]
BRIDGE_POSES = [(52, y, 1.5708) for y in range(-60, 61, 5)]


def test_crossing_added_near_a_bridge_is_a_revision(old_passes):
    bridge_drives = build_passes([*BRIDGE, build_crossing(47, 40, 53, 43)], (40, 41, 42), poses=BRIDGE_POSES)
    new_drives = build_passes([*STREET, build_crossing(58, -6, 61, 6)], NEW_DAYS)
    (revision,) = lw.merge(old_passes[:6] + new_drives + bridge_drives).history.revisions
    assert (revision.kind, revision.category) == ("added", "ped_crossing")
    assert revision.positions_m.mean(axis=0) == pytest.approx((59.5, 0), abs=2)


def test_change_under_a_bridge_leaves_the_bridge(old_passes):
    bridge_drives = build_passes(BRIDGE, (40, 41), first_ns=16 * 10**17, poses=BRIDGE_POSES)
    map_ = lw.merge(bridge_drives + old_passes[:9] + build_passes(CHANGED_STREETS["removed"], NEW_DAYS))
    assert_map_matches(map_, [*CHANGED_STREETS["removed"], *BRIDGE], max_hausdorff_m=2.0)


@pytest.mark.parametrize(
    ("divisor", "reason"),
    [(10**3, "microseconds"), (10**6, "milliseconds"), (10**9, "hold seconds"), (None, "missing")],
)
def test_merge_counts_drives_with_unusable_timestamps(old_passes, divisor, reason):
    drives = [replace(drive, timestamps_ns=divisor and drive.timestamps_ns // divisor) for drive in old_passes[:2]]
    ((message, drive_count),) = lw.merge(drives).timestamp_faults.items()
    assert reason in message
    assert drive_count == 2
    assert not lw.merge(drives[0]).timestamp_faults


@pytest.mark.parametrize(("interval_ns", "expected_mark"), [(DAY_NS, "solid"), (MINUTE_NS, "dashed")])
def test_mark_changes_after_three_occasions(interval_ns, expected_mark):
    dashed, solid = ([*BOUNDARIES, replace(LEFT_DIVIDER, attributes={"mark": mark})] for mark in ("dashed", "solid"))
    new_drives = build_passes(solid, NEW_DAYS, first_ns=FIRST_DAY_NS + 10 * DAY_NS, interval_ns=interval_ns)
    map_ = lw.merge(build_passes(dashed, range(6)) + new_drives)
    assert [element.attributes for element in map_.elements if element.attributes] == [{"mark": expected_mark}]
    assert [revision.kind for revision in map_.history.revisions] == ["relabeled"] * (expected_mark == "solid")


@pytest.mark.parametrize("options", [(), ("--tile", "64")], ids=["in memory", "tiled"])
def test_summary_and_map_file_list_changes(old_passes, run, tmp_path, options):
    truth = CHANGED_STREETS["removed"]
    new_drives = build_passes(truth, (20, 21)) + build_burst([*BOUNDARIES, build_line((20, 3), (140, 3)), CROSSWALK], 2)
    lw.write_drives([*old_passes[:4], *new_drives, replace(old_passes[4], timestamps_ns=None)], tmp_path / "in.jsonl")
    _, _, stderr = run("merge", tmp_path / "in.jsonl", "-o", tmp_path / "map.json", *options)
    assert stderr.count("Revised town: divider removed at") == 1
    assert stderr.count("Suspected change in town, not applied: divider moved at") == 1
    assert "cannot use 1 drive, as timestamp_ns is missing" in stderr
    history = lw.read_map(tmp_path / "map.json").history
    assert [(change.kind, change.doubt) for change in history.revisions] == [("removed", None)]
    assert [(change.kind, change.doubt) for change in history.suspected_changes] == [("moved", Doubt.FEW_OCCASIONS)]


def test_three_older_passes_do_not_override_newer_ones(old_passes):
    older_passes = build_passes(BOUNDARIES, NEW_DAYS, first_ns=16 * 10**17)
    assert_map_matches(lw.merge(older_passes + old_passes), STREET, max_hausdorff_m=1.5)


@pytest.mark.parametrize("first_ns", [0, 315_966_000 * 10**9], ids=["since start-up", "Argoverse 2"])
def test_change_detection_ignores_non_calendar_timestamps(first_ns):
    drives = build_passes(STREET, range(8), first_ns=first_ns)
    drives += build_passes(BOUNDARIES, range(8, 11), first_ns=first_ns)
    map_ = lw.merge(drives)
    assert_map_matches(map_, STREET, max_hausdorff_m=1.5)
    assert map_.history is None


def test_store_applies_a_change_across_tiles(old_passes, tmp_path):
    store = lw.MapStore(tmp_path)
    store.add(old_passes, tile_m=64)
    old_map = store.maps()["town"]
    store.add(build_passes(CHANGED_STREETS["moved"], NEW_DAYS))
    new_map = store.maps()["town"]
    assert_map_matches(new_map, CHANGED_STREETS["moved"], max_hausdorff_m=1.5)
    assert [difference.kind for difference in lw.diff(old_map, new_map)] == ["moved"]


def test_diff_command_writes_json_and_html(old_passes, run, tmp_path):
    old_path = tmp_path / "old.json"
    new_path = tmp_path / "new.json"
    lw.write_map(lw.merge(old_passes), old_path)
    lw.write_map(lw.merge(old_passes + build_passes(CHANGED_STREETS["removed"], NEW_DAYS)), new_path)
    assert lw.read_map(new_path).history.revisions[0].category == "divider"
    status, stdout, _ = run("diff", old_path, new_path, "-o", tmp_path / "diff.json", "-o", tmp_path / "diff.html")
    assert status == 0
    assert stdout.split()[:2] == ["removed", "divider,"]
    (change,) = json.loads((tmp_path / "diff.json").read_text())["changes"]
    assert change["kind"] == "removed"
    assert change["old_id"] is not None
    assert "Removed" in (tmp_path / "diff.html").read_text()
