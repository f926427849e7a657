"""Crossings that only drives with a large remaining position error had in range."""

import pytest
from engines.scenes import build_crossing, build_poses_along_x
from fleet.receivers import ROAD, build_drive

import laneweave as lw
from laneweave.model.drop_reasons import DropReason

STREET = [*ROAD, build_crossing(150, -5, 154, 5)]
WEST_POSES = build_poses_along_x(-40, 100, 5)
EAST_POSES = build_poses_along_x(60, 180, 5)


def build_fleet(truth=STREET, east_errors_m=(4,), west_accuracy_m=0.1):
    """Return two western drives, and an eastern one for each longitudinal error, which overlaps them by 40 m."""
    drives = [build_drive(day, truth=truth, poses=WEST_POSES, accuracy_m=west_accuracy_m) for day in (0, 1)]
    return drives + [
        build_drive(day, (error_m, 1, 0), truth=truth, poses=EAST_POSES, accuracy_m=3)
        for day, error_m in enumerate(east_errors_m, 2)
    ]


def get_crossing_positions_m(map_):
    crossings = [element for element in map_.elements if element.category == "ped_crossing"]
    return sorted((crossing.points[:, 0].min() + crossing.points[:, 0].max()) / 2 for crossing in crossings)


def test_crossing_with_unconstrained_longitudinal_position_is_dropped_and_counted():
    map_ = lw.merge(build_fleet(), engine="geometric")
    assert get_crossing_positions_m(map_) == []
    assert map_.dropped[DropReason.UNLOCATED_CROSSINGS] == 1
    assert [element.id for element in map_.elements] == list(range(4))
    assert all(element.points[:, 0].max() > 190 for element in map_.elements)


def test_shared_crossing_locates_the_other_crossings_of_the_drive():
    map_ = lw.merge(build_fleet([*STREET, build_crossing(80, -5, 84, 5)]), engine="geometric")
    assert get_crossing_positions_m(map_) == pytest.approx([82, 152], abs=0.5)
    assert DropReason.UNLOCATED_CROSSINGS not in map_.dropped


def test_several_inaccurate_drives_locate_a_crossing_together():
    drives = build_fleet(east_errors_m=(2, -2, 0))
    drives += [build_drive(day, truth=STREET, poses=WEST_POSES, accuracy_m=0.1) for day in (5, 6)]
    assert get_crossing_positions_m(lw.merge(drives, engine="geometric")) == pytest.approx([152], abs=0.5)


@pytest.mark.parametrize(("west_accuracy_m", "align"), [(3, True), (0.1, False)])
def test_crossing_remains_in_an_inaccurate_fleet_or_without_alignment(west_accuracy_m, align):
    map_ = lw.merge(build_fleet(west_accuracy_m=west_accuracy_m), engine="geometric", align=align)
    assert get_crossing_positions_m(map_) == pytest.approx([156], abs=0.5)


def test_store_drops_a_crossing_until_an_accurate_drive_locates_it(tmp_path):
    store = lw.MapStore(tmp_path)
    store.add(build_fleet(), engine="geometric")
    assert get_crossing_positions_m(store.maps()["town"]) == []
    assert store.maps()["town"].dropped[DropReason.UNLOCATED_CROSSINGS] == 1
    store.add(build_drive(3, truth=STREET, poses=EAST_POSES, accuracy_m=0.1))
    assert get_crossing_positions_m(store.maps()["town"]) == pytest.approx([152], abs=0.5)
    assert DropReason.UNLOCATED_CROSSINGS not in store.maps()["town"].dropped
