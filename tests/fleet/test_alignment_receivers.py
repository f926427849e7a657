"""Alignment under the errors of real receivers: large offsets, drift, altitude, and stated accuracies."""

from dataclasses import replace

import numpy as np
import pytest
from engines.scenes import build_line, build_poses_along_x
from fleet.receivers import POSES, ROAD, build_drive

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.pipeline import align_drives
from laneweave.fleet.alignment.segments import has_revisit
from laneweave.fleet.alignment.sideslip import estimate_drift
from laneweave.model.pose import build_planar_poses
from laneweave.store import alignment as store_alignment


def align_fleet(drives):
    """Return each drive's (F, 3) corrected positions, and the reports."""
    corrections, alignments = align_drives(build_drive_subsets(drives), "town")
    positions_m = [
        correction.correct_poses(drive.site_from_ego, drive.timestamps_ns)[:, :3, 3]
        for correction, drive in zip(corrections, drives, strict=True)
    ]
    return positions_m, alignments


def draw_drift_m(frame_count, seed):
    """Return (F, 3) errors with the random walk of a 3 m receiver at 2 Hz."""
    return np.random.default_rng(seed).normal(0, 0.17, (frame_count, 3)).cumsum(axis=0) * (1, 1, 0)


@pytest.mark.parametrize("error_m", [(0, 3.5), (0, -10.5), (6, 8), (-14.5, 3), (2, 14.5)])
def test_large_errors_are_found_without_moving_the_correct_drives(error_m):
    _, alignments = align_fleet([build_drive(0), build_drive(1), build_drive(2, (*error_m, 0))])
    assert [alignment.largest_m for alignment in alignments[:2]] == [0, 0]
    np.testing.assert_allclose((alignments[2].x_m, alignments[2].y_m), np.negative(error_m), atol=0.35)
    assert not any(alignment.misfit for alignment in alignments)


def test_a_minority_with_one_shared_error_follows_the_majority():
    drives = [build_drive(day, (6, 8, 0) if day >= 5 else (0, 0, 0)) for day in range(8)]
    positions_m, _ = align_fleet(drives)
    assert np.abs(np.array(positions_m)[..., :2] - np.array(POSES)[:, :2]).max() < 0.4


def test_one_accurate_drive_outweighs_three_inaccurate_ones():
    drives = [build_drive(0, accuracy_m=0.05), *(build_drive(day, (1, 4, 0), accuracy_m=3) for day in (1, 2, 3))]
    _, alignments = align_fleet(drives)
    assert alignments[0].largest_m == 0
    assert [alignment.y_m for alignment in alignments[1:]] == pytest.approx([-4] * 3, abs=0.15)


def test_drift_identifies_the_inaccurate_drive_without_stated_accuracies():
    error_m = draw_drift_m(len(POSES), seed=1) + np.array((1, 2.5, 0))
    positions_m, alignments = align_fleet([build_drive(0), build_drive(1, error_m)])
    assert alignments[0].largest_m == 0
    assert np.abs(positions_m[1][:, 1]).mean() < 0.25


def test_sideslip_reveals_position_drift_but_not_heading_noise():
    times_s = np.arange(60) / 2
    poses = build_planar_poses(10 * times_s, 0 * times_s, 0 * times_s)
    assert np.isnan(estimate_drift(poses, times_s).accuracy_m)
    noisy_yaws_rad = np.random.default_rng(0).normal(0, 0.05, 60)
    assert not estimate_drift(build_planar_poses(10 * times_s, 0 * times_s, noisy_yaws_rad), times_s).shifts_m.any()
    poses[:, :3, 3] += draw_drift_m(60, seed=0)
    drift = estimate_drift(poses, times_s)
    assert drift.accuracy_m == pytest.approx(3, rel=0.35)
    assert np.abs(np.diff(poses[:, 1, 3] + drift.shifts_m[:, 1])).max() < 0.05


def build_returning_drive(error_m, interval_s=600):
    """Return a drive that passes twice, the second time with ``error_m``."""
    drive = build_drive(9, np.repeat([(0, 0, 0), error_m], len(POSES), axis=0), poses=POSES * 2)
    return replace(drive, timestamps_ns=drive.timestamps_ns + np.repeat([0, interval_s * 10**9], len(POSES)))


def test_a_drive_that_returns_with_another_error_closes_its_loop():
    drive = build_returning_drive((2, 6, 0))
    assert has_revisit(drive)
    assert not has_revisit(build_drive(0, poses=build_poses_along_x(0, 200, 2)))
    (positions_m,), _ = align_fleet([drive])
    np.testing.assert_allclose(*np.split(positions_m, 2), atol=0.3)


def test_each_pass_of_a_returning_drive_is_corrected_separately():
    positions_m, _ = align_fleet([build_drive(0), build_drive(1), build_returning_drive((-2, 5, 0))])
    np.testing.assert_allclose(positions_m[2][:, :2], np.array(POSES * 2)[:, :2], atol=0.35)


@pytest.mark.parametrize("error_m", [2, -4, 12])
def test_altitude_errors_are_corrected(error_m):
    drives = [build_drive(day, (0, 0, 100 + offset_m)) for day, offset_m in enumerate((0, 0, error_m))]
    _, alignments = align_fleet(drives)
    assert [alignment.z_m for alignment in alignments] == pytest.approx([0, 0, -error_m], abs=0.1)


def test_an_overpass_keeps_its_height():
    bridge = [replace(line, points=line.points[:, ::-1] + (60, -60)) for line in ROAD]
    northbound = [(60, y_m, np.pi / 2) for y_m in range(-60, 61, 5)]
    _, alignments = align_fleet(
        [build_drive(0, (0, 0, 100)), build_drive(1, (0, 0, 106), truth=bridge, poses=northbound)]
    )
    assert [(alignment.z_m, alignment.largest_m, alignment.misfit) for alignment in alignments] == [(0, 0, False)] * 2


@pytest.mark.parametrize(("heights_m", "accuracy_m"), [((100, 100, 107, 107), None), ((100, 107), 0.1)])
def test_stacked_decks_with_confirmed_heights_stay_apart(heights_m, accuracy_m):
    drives = [build_drive(day, (0, 0, z_m), accuracy_m=accuracy_m) for day, z_m in enumerate(heights_m)]
    assert not any(alignment.z_m or alignment.misfit for alignment in align_fleet(drives)[1])


def test_only_the_stretch_that_does_not_fit_is_flagged():
    other_road = [build_line((-60, y_m), (220, y_m), category="boundary") for y_m in (-7.5, -3.3, 0, 2.2, 8.5)]
    frames = [*build_drive(2).frames(), *build_drive(3, truth=other_road).frames()]
    drive = lw.Drive.from_frames(frames, name="partial", site="town")
    corrections, alignments = align_drives(build_drive_subsets([build_drive(0), build_drive(1), drive]), "town")
    correction = PoseCorrection.from_bytes(corrections[2].to_bytes())
    is_misfit = correction.flag_misfits(drive.site_from_ego[:, :2, 3], drive.timestamps_ns)
    assert is_misfit.tolist() == [False] * len(POSES) + [True] * len(POSES)
    assert [alignment.misfit_fraction for alignment in alignments] == [0, 0, 0.5]


def get_lateral_corrections_m(store):
    return {alignment.drive: alignment.y_m for alignment in store.maps()["town"].alignments}


@pytest.mark.parametrize("is_large_store", [False, True])
def test_store_corrections_do_not_depend_on_the_order_of_drives(tmp_path, monkeypatch, is_large_store):
    drives = [build_drive(0, (0, 2, 0)), build_drive(1), build_drive(2), build_drive(3)]
    distant_drives = [build_drive(day, (5000, 0, 0)) for day in (4, 5)]
    expected_m = {f"day-{day}": 0 for day in range(6)} | {"day-0": -2}
    if is_large_store:  # The budget then holds the three neighbours, but not the whole site.
        monkeypatch.setattr(store_alignment, "NODE_BUDGET_RATIO", 3)
        monkeypatch.setattr(store_alignment, "MIN_NODE_BUDGET", 0)
    for index, order in enumerate((drives, drives[::-1])):
        store = lw.MapStore(tmp_path / str(index))
        store.add(distant_drives, engine="geometric")
        for drive in order:
            store.add(drive)
        assert get_lateral_corrections_m(store) == pytest.approx(expected_m, abs=0.25 if is_large_store else 0.1)


def test_removing_a_drive_releases_the_drives_that_it_displaced(tmp_path):
    store = lw.MapStore(tmp_path)
    store.add([build_drive(0, (0, 2, 0), accuracy_m=0.05), build_drive(1, accuracy_m=3)], engine="geometric")
    assert get_lateral_corrections_m(store)["day-1"] == pytest.approx(2, abs=0.1)
    store.remove("day-0")
    dividers = [element for element in store.maps()["town"].elements if element.category == "divider"]
    assert sorted(divider.points[:, 1].mean() for divider in dividers) == pytest.approx([-1.75, 1.75], abs=0.1)


def test_a_minority_that_agrees_only_with_itself_is_flagged():
    """The other road shares one boundary, so a third of the lines match."""
    other_road = [ROAD[2], build_line((-60, 0), (220, 0)), build_line((-60, 9), (220, 9), category="boundary")]
    poses = build_poses_along_x(0, 60, 5)
    drives = [build_drive(day, truth=ROAD if day < 5 else other_road, poses=poses) for day in range(7)]
    assert [alignment.misfit for alignment in align_fleet(drives)[1]] == [False] * 5 + [True] * 2
