"""Faults that only other drives reveal: a mirrored street, a position error of over 15 m, and a shared altitude error.

y =  9                        |  |
y =  7  ======================    ==========  a side street
y =  2  ----------------------------------
y =  0  > > > > > > > > > > > > > > > > > >   the drives
y = -2  ----------------------------------
y = -4  ==================================
       -60                    60  70       220 m
"""

import numpy as np
import pytest
from engines.scenes import build_line
from fleet.receivers import POSES, STREET, build_drive

import laneweave as lw
from laneweave.cli.summaries import report_alignments
from laneweave.model.drop_reasons import DropReason
from laneweave.simulation.faults import CONVENTION_FAULTS

ASYMMETRIC_STREET = [
    *(build_line((-60, y_m), (220, y_m)) for y_m in (-2, 2)),
    build_line((-60, -4), (220, -4), category="boundary"),
    build_line((-60, 7), (60, 7), (60, 30), category="boundary"),
    build_line((220, 7), (70, 7), (70, 30), category="boundary"),
]
flip_y = CONVENTION_FAULTS["y is flipped"]


def build_drives(days, error_m=(0, 0, 0), **options):
    return [build_drive(day, error_m, **({"truth": ASYMMETRIC_STREET} | options)) for day in days]


def get_faults(map_):
    return {alignment.drive: alignment.fault for alignment in map_.alignments if alignment.fault}


@pytest.fixture(scope="module")
def good_drives():
    return build_drives(range(3))


@pytest.fixture(scope="module")
def good_map(good_drives):
    return lw.merge(good_drives)


@pytest.mark.parametrize(
    ("faulty_drives", "cause"),
    [
        pytest.param(list(map(flip_y, build_drives((5, 6)))), "y is flipped", id="mirrored"),
        pytest.param([flip_y(*build_drives([5], poses=[(30, 0, 0)] * 8))], "y is flipped", id="mirrored standstill"),
        pytest.param(build_drives((5, 6), (0, 40, 0)), "40 m away", id="beside the road"),
        pytest.param(build_drives((5, 6), (30, 0, 0)), "30 m away", id="along the road"),
    ],
)
def test_faulty_minority_is_refused_with_its_cause(good_drives, good_map, faulty_drives, cause):
    map_ = lw.merge(good_drives + faulty_drives)
    faults = get_faults(map_)
    assert list(faults) == [drive.name for drive in faulty_drives]
    assert all(cause in fault for fault in faults.values())
    assert map_.dropped[DropReason.REFUSED_FRAMES] == sum(map(len, faulty_drives))
    for actual, expected in zip(map_.elements, good_map.elements, strict=True):
        assert np.array_equal(actual.points, expected.points)


def test_store_refuses_a_mirrored_drive_that_came_first(good_drives, good_map, tmp_path, capsys):
    store = lw.MapStore(tmp_path)
    store.add(list(map(flip_y, build_drives([5]))))
    report_alignments(store.add(good_drives).alignments, None)
    assert "Left out drive 'day-5'" in capsys.readouterr().err
    map_ = store.maps()["town"]
    assert list(get_faults(map_)) == ["day-5"]
    assert map_.dropped[DropReason.REFUSED_FRAMES] == len(POSES)
    assert map_.length_m == pytest.approx(good_map.length_m, abs=2)


@pytest.mark.parametrize("other_drive", [flip_y(*build_drives([5])), *build_drives([5], (0, 40, 0))])
def test_one_drive_against_one_refuses_neither(good_drives, other_drive):
    assert not get_faults(lw.merge([good_drives[0], other_drive]))


def test_stated_accuracy_decides_which_drive_is_displaced():
    drives = build_drives([0], accuracy_m=0.1) + build_drives([5], (0, 40, 0), accuracy_m=8.0)
    assert list(get_faults(lw.merge(drives))) == ["day-5"]
    assert "day-0" not in get_faults(lw.merge(drives + build_drives([6], (0, 40, 0), accuracy_m=8.0)))


def test_parallel_street_with_the_same_lanes_and_crossings_is_not_refused():
    drives = build_drives(range(3), truth=STREET) + build_drives([5], (0, 40, 0), truth=STREET)
    map_ = lw.merge(drives)
    assert not get_faults(map_)
    assert len(map_.elements) == 2 * len(STREET)


def test_altitude_error_that_a_minority_shares_is_corrected():
    drives = build_drives(range(3), (0, 0, 100)) + build_drives((5, 6), (0, 0, 108))
    heights_m = [alignment.z_m for alignment in lw.merge(drives).alignments]
    assert heights_m == pytest.approx([0, 0, 0, -8, -8], abs=0.1)


def test_less_driven_deck_with_the_same_lanes_keeps_its_height():
    lanes = ASYMMETRIC_STREET[:3]
    drives = build_drives(range(3), (0, 0, 100), truth=lanes) + build_drives((5, 6), (0, 0, 108), truth=lanes)
    assert not any(alignment.z_m or alignment.misfit for alignment in lw.merge(drives).alignments)
