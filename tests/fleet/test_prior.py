"""Updates of a prior map, from passes over the street of ``formats.vendor_maps``."""

from dataclasses import replace

import numpy as np
import pytest
from engines.scenes import build_crossing, build_line, build_poses_along_x
from fleet.streets import BOUNDARIES, CROSSWALK, MINUTE_NS, build_passes
from formats.vendor_maps import read_records, write_vendor_map

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.map_samples import MapSamples
from laneweave.fleet.prior.evidence import PassObserver
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.faulty_fleets import translate_poses

DASHED = {"mark": "dashed"}
CENTER_DIVIDER = build_line((0, 2), (160, 2), attributes=DASHED)
SHORT_DIVIDER = build_line((0, -2), (80, -2), attributes={"mark": "solid"})
STREET = [*BOUNDARIES, CENTER_DIVIDER, SHORT_DIVIDER, CROSSWALK]


@pytest.fixture
def vendor_path(tmp_path):
    return write_vendor_map(tmp_path)


def update_file(path, drives, **options):
    """Return the updated map, and that map after writing and reading it as Lanelet2."""
    updated = lw.merge(drives, prior=path, **options)
    lw.write_map(updated, path.parent / "out/town.osm")
    return updated, lw.read_map(path.parent / "out/town.osm")


def list_changed_records(path):
    old_records, new_records = read_records(path), read_records(path.parent / "out/town.osm")
    return sorted(key[1] for key in old_records if old_records[key] != new_records.get(key))


def list_links(map_):
    return [(lane.id, lane.successors, lane.neighbours) for lane in map_.lanes]


def summarize_differences(old, new):
    return sorted(
        (difference.kind, difference.category, round(difference.length_m, -1)) for difference in lw.diff(old, new)
    )


def test_unchanged_road_is_confirmed_and_its_records_are_preserved(vendor_path, tmp_path, run):
    lw.write_drives(build_passes(STREET, range(3), poses=build_poses_along_x(0, 40, 5)), tmp_path / "drives")
    status, _, messages = run("merge", tmp_path / "drives", "--prior", vendor_path, "-o", tmp_path / "new.osm")
    assert (status, "Applied 0 changes" in messages, "Dropped ways" in messages) == (0, True, False)
    assert read_records(tmp_path / "new.osm") == read_records(vendor_path)
    summary = lw.merge_files(tmp_path / "drives", tmp_path / "maps", prior=vendor_path)
    assert summary.update.confirmed_m == pytest.approx(4 * 60, abs=20)
    drive_counts = {element.category: element.drives for element in lw.read_map(summary.paths[0]).elements}
    assert (drive_counts["divider"], drive_counts["ped_crossing"]) == (3, None)
    assert "is an input" in run("merge", tmp_path / "drives", "--prior", vendor_path, "-o", vendor_path)[2]


def test_single_displaced_drive_is_aligned_to_the_prior(vendor_path):
    (drive,) = build_passes(STREET, [0])
    drive = replace(translate_poses(drive, (1.0, -2.5, 0)), accuracies_m=np.full(len(drive), 3.0))
    updated = lw.merge(drive, prior=vendor_path)
    assert (updated.alignments[0].x_m, updated.alignments[0].y_m) == pytest.approx((-1.0, 2.5), abs=0.2)
    assert updated.update.changes == []


def test_moved_divider_moves_its_way_and_keeps_the_lanes_connected(vendor_path):
    moved_divider = build_line((0, -3), (80, -3), attributes={"mark": "solid"})
    updated, restored = update_file(vendor_path, build_passes([*STREET[:3], moved_divider, CROSSWALK], range(4)))
    assert list_changed_records(vendor_path) == [121, 122, 1120, 1121]
    for map_ in (updated, restored):
        assert summarize_differences(vendor_path, map_)[0] == ("moved", "divider", 80)
        assert list_links(map_) == list_links(lw.read_map(vendor_path))
        np.testing.assert_allclose(map_.lanes[2].right.points_m[:, 1], -3, atol=0.15)
        assert map_.lanes[2].right.points_m[-1].tolist() == map_.lanes[3].right.points_m[0].tolist()


def test_removals_and_additions_are_written_to_lanelet2(vendor_path):
    new_lines = [
        build_line((0, 2), (110, 2), attributes=DASHED),
        build_line((80, -2), (160, -2)),
        build_crossing(40, -6, 44, 6),
    ]
    updated, restored = update_file(vendor_path, build_passes([*BOUNDARIES, *new_lines], range(5)))
    expected = [
        ("added", "divider", 80),
        ("added", "ped_crossing", 30),
        ("removed", "divider", 50),
        ("removed", "divider", 80),
        ("removed", "ped_crossing", 30),
    ]
    assert summarize_differences(vendor_path, updated) == summarize_differences(vendor_path, restored) == expected
    assert list_changed_records(vendor_path) == [1, 2, 3, 4, 121, 122, 151, 153, 220]
    for map_ in (updated, restored):
        assert list_links(map_) == list_links(lw.read_map(vendor_path))
        assert [lane.right.kind for lane in map_.lanes[2:4]] == ["virtual", "divider"]


def test_added_section_ends_on_the_line_that_it_continues(vendor_path):
    long_divider = replace(SHORT_DIVIDER, points=[(0, -2), (120, -2)])
    drives = build_passes([*STREET[:3], long_divider], range(3), poses=build_poses_along_x(60, 110, 5))
    updated, restored = update_file(vendor_path, drives)
    added = updated.elements[-1]
    assert added.points[added.points[:, 0].argmin(), :2] == pytest.approx((80, -2), abs=0.01)
    assert restored.length_m == pytest.approx(updated.length_m, abs=2)


def test_crossing_that_overlaps_its_old_position_is_replaced(vendor_path):
    drives = build_passes(
        [*STREET[:4], build_crossing(146, -6, 150, 6)], range(3), poses=build_poses_along_x(110, 160, 5)
    )
    # Nothing but the crossing locates the drives along this street.
    for map_ in update_file(vendor_path, drives, align=False):
        (crossing,) = (element for element in map_.elements if element.category == "ped_crossing")
        assert (crossing.points[:, 0].min(), crossing.points[:, 0].max()) == pytest.approx((146, 150), abs=0.4)


def test_repainted_mark_forbids_the_lane_change(vendor_path):
    solid_divider = replace(CENTER_DIVIDER, attributes={"mark": "solid"})
    for map_ in update_file(vendor_path, build_passes([*BOUNDARIES, solid_divider, *STREET[3:]], range(3))):
        assert [lane.neighbours for lane in map_.lanes] == [()] * 6
    assert list_changed_records(vendor_path) == [111, 112]


def test_update_of_an_export_keeps_the_ids_of_its_elements(tmp_path):
    old_map = lw.georeference(lw.merge(build_passes(STREET, range(2))), origin="50,9")
    lw.write_map(old_map, tmp_path / "town.osm")
    new_street = [*STREET[:3], build_line((0, -3), (80, -3))]
    _, restored = update_file(tmp_path / "town.osm", build_passes([*new_street, CROSSWALK], range(5, 9)))
    assert [element.id for element in restored.elements] == [element.id for element in old_map.elements]
    assert summarize_differences(old_map, restored) == [("moved", "divider", 80)]


@pytest.mark.parametrize(
    ("days", "options", "doubt"),
    [
        (range(5), {"first_ns": 1_800_000_000 * 10**9, "interval_ns": MINUTE_NS}, "too few passes on different days"),
        (range(5), {}, "the passes are not newer than the prior map"),
    ],
)
def test_change_without_new_occasions_is_only_suspected(days, options, doubt):
    prior = lw.merge(build_passes(STREET, (20, 21)))
    updated = lw.merge(build_passes([*STREET[:3], CROSSWALK], days, **options), prior=prior)
    assert [(change.kind, change.doubt) for change in updated.history.suspected_changes] == [("removed", doubt)]
    assert lw.diff(prior, updated, unconfirmed=True) == []


def test_suspected_change_is_applied_once_later_updates_complete_three_occasions():
    prior = lw.merge(build_passes(STREET, (0, 1)))
    drives = build_passes([*STREET[:3], CROSSWALK], range(2, 6))
    first = lw.merge(drives[:2], prior=prior)
    assert [change.doubt for change in first.update.changes] == ["too few passes on different days"]
    second = lw.merge(drives[2:], prior=first)
    assert summarize_differences(prior, second) == [("removed", "divider", 80)]
    assert second.history.suspected_changes == []


def test_crossing_under_an_overpass_is_not_tested_by_the_passes_above():
    lower_poses = build_poses_along_x(100, 160, 5)
    upper_poses = [(140.0, float(y_m), np.pi / 2) for y_m in range(-60, 61, 5)]
    deck = [build_line((x_m, -90), (x_m, 90), category="boundary") for x_m in (135, 145)]
    upper_crossing = build_crossing(135, 40, 145, 44)
    drives = build_passes(STREET, [0], poses=lower_poses)
    drives += build_passes([*deck, upper_crossing], range(1, 4), poses=upper_poses)
    evidence = PassObserver(build_drive_subsets(drives)).measure_lines(
        MapSamples.from_elements([CROSSWALK], KNOWN_CATEGORIES)
    )
    assert set(evidence.passes["drive"].tolist()) == {0}


def test_detector_without_a_category_removes_nothing(vendor_path):
    assert lw.merge(build_passes(BOUNDARIES, range(4)), prior=vendor_path).update.changes == []


def test_new_road_gets_lines_and_lanes_that_continue_the_prior(vendor_path):
    boundaries = [build_line((0, y_m), (280, y_m), category="boundary") for y_m in (-7, 7)]
    road = [*boundaries, build_line((0, 2), (280, 2)), build_line((180, -2), (280, -2)), *STREET[3:]]
    updated, restored = update_file(vendor_path, build_passes(road, [0], poses=build_poses_along_x(60, 260, 5)))
    assert list_changed_records(vendor_path) == []
    assert updated.update.new_road_m == pytest.approx(3 * 120 + 100, abs=25)
    assert restored.length_m == pytest.approx(updated.length_m, abs=2)
    for map_ in (updated, restored):
        lane = map_.lanes[2]
        while lane.successors:
            lane = map_.lanes[lane.successors[0]]
        assert lane.centerline_m[-1] == pytest.approx([260, 0], abs=25)


def test_drives_in_another_frame_or_of_another_site_are_rejected(vendor_path):
    (drive,) = build_passes(STREET, [0])
    with pytest.raises(lw.InputError, match="no drive is within 2,000 m of the map"):
        lw.merge(translate_poses(drive, (9000, 0, 0)), prior=vendor_path)
    with pytest.raises(lw.InputError, match="the map is of site 'depot', but the drives are of town"):
        lw.merge(drive, prior=lw.Map([], "depot"))


def test_diff_with_drives_compares_only_what_they_observed(vendor_path):
    drives = build_passes([*STREET[:3], CROSSWALK], [0], poses=build_poses_along_x(0, 40, 5))
    new_map = lw.merge(drives)
    assert len(lw.diff(vendor_path, new_map)) > 4
    differences = lw.diff(vendor_path, new_map, drives=drives)
    assert [(difference.kind, difference.points[0, 1]) for difference in differences] == [("removed", -2)]
    assert differences.dropped["differences that the drives could not have observed"] > 3
