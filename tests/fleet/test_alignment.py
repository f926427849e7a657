from dataclasses import replace

import numpy as np
import pytest
from engines.scenes import build_crossing, build_line, build_poses_along_x, observe_scene
from hypothesis import given, settings, strategies as st

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.alignment.pipeline import align_drives
from laneweave.model.pose import build_planar_poses


def build_road_line(y_m, category="divider"):
    return build_line((-60, y_m), (360, y_m), category=category)


DIVIDERS = [build_road_line(y_m) for y_m in (-1.75, 1.75, 5.25)]
ROAD = [*DIVIDERS, build_road_line(-6, "boundary"), build_road_line(9.5, "boundary")]
CROSSINGS = [build_crossing(x_m, -5.5, x_m + 4, 9) for x_m in range(10, 300, 40)]


def build_fleet(pose_errors_m, truth=ROAD, length_m=120):
    """Return a drive for each position error, which is an (x, y) pair or a function from x to one."""
    drives = []
    for index, error_m in enumerate(pose_errors_m):
        frames = observe_scene(truth, build_poses_along_x(0, length_m), seed=index, noise_m=0.08)
        drive = lw.Drive.from_frames(frames, name=f"drive-{index}", site="town")
        poses = drive.site_from_ego.copy()
        poses[:, :2, 3] += [error_m(x_m) if callable(error_m) else error_m for x_m in poses[:, 0, 3]]
        drives.append(replace(drive, site_from_ego=poses))
    return drives


def get_corrections_m(map_):
    return np.array([(alignment.x_m, alignment.y_m) for alignment in map_.alignments])


@settings(max_examples=8)
@given(st.floats(0, 2 * np.pi), st.floats(1.2, 2.2))
def test_alignment_corrects_only_the_displaced_drive(angle_rad, distance_m):
    error_m = distance_m * np.array([np.cos(angle_rad), np.sin(angle_rad)])
    corrections_m = get_corrections_m(lw.merge(build_fleet([(0, 0)] * 3 + [error_m], ROAD + CROSSINGS)))
    assert not corrections_m[:3].any()
    np.testing.assert_allclose(corrections_m[3], -error_m, atol=0.3)


def test_alignment_of_accurate_poses_leaves_the_map_identical():
    drives = lw.simulate(lw.generate_town(3, size_m=200), drives=8, seed=3, detector=lw.Detector()).drives
    aligned = lw.merge(drives)
    unaligned = lw.merge(drives, align=False)
    assert len(aligned.alignments) == 8
    assert unaligned.alignments == ()
    assert [e.points.tolist() for e in aligned.elements] == [e.points.tolist() for e in unaligned.elements]


def test_alignment_on_a_straight_road_corrects_only_the_lateral_error():
    errors_m = np.array([(2, 0.9), (-1.5, -0.9), (0, 0.3), (1, -0.3)])
    map_ = lw.merge(build_fleet(errors_m))
    np.testing.assert_allclose(get_corrections_m(map_), errors_m * (0, -1), atol=0.16)
    assert len(map_.elements) == len(ROAD)


def test_alignment_keeps_drives_in_adjacent_lanes_apart():
    """Each drive detects only its own two dividers, so a shift of one lane would match twice as many points."""
    drives = []
    for lane in (0, 1):
        poses = [(x_m, 3.5 * lane, 0) for x_m in range(0, 120, 4)]
        drives.append(lw.Drive.from_frames(observe_scene(DIVIDERS[lane : lane + 2], poses), name=str(lane)))
    map_ = lw.merge(drives, site="town")
    assert get_corrections_m(map_).tolist() == [[0, 0], [0, 0]]
    assert len(map_.elements) == 3


def test_alignment_corrects_drift_smoothly():
    drives = build_fleet([(0, 0), (0, 0), lambda x_m: (0, 1.5 * np.sin(x_m / 90))], length_m=280)
    corrections, _ = align_drives(build_drive_subsets(drives), "town")
    lateral_errors_m = corrections[2].correct_poses(drives[2].site_from_ego)[:, 1, 3]
    assert np.abs(lateral_errors_m).max() < 0.35
    assert np.abs(np.diff(lateral_errors_m)).max() < 0.05


def test_alignment_flags_a_misfit_and_leaves_its_poses_unchanged():
    other_road = [build_road_line(-3, "boundary"), build_road_line(4, "boundary"), build_road_line(12)]
    (outlier,) = build_fleet([(0, 0)], other_road)
    map_ = lw.merge([*build_fleet([(0, 0)] * 3), replace(outlier, name="outlier")])
    assert [alignment.misfit for alignment in map_.alignments] == [False, False, False, True]
    assert not get_corrections_m(map_).any()


def test_alignment_reports_no_fit_without_overlap():
    empty_drive = lw.Drive.from_frames(observe_scene([], build_poses_along_x(0, 20)), name="empty", site="town")
    map_ = lw.merge([*build_fleet([(0, 0), (5000, 0)]), empty_drive])
    assert [(alignment.fit, alignment.misfit) for alignment in map_.alignments] == [(None, False)] * 3


def test_alignment_is_invariant_to_origin_and_input_order():
    drives = build_fleet([(1, 0.8), (0, -1), (-1, 0.2)], ROAD + CROSSINGS)
    rng = np.random.default_rng(0)
    utm_from_site = build_planar_poses(330_000.123, 4_690_000.456, 0)
    transformed = [
        replace(drive, site_from_ego=utm_from_site @ drive.site_from_ego).take(rng.permutation(len(drive)))
        for drive in reversed(drives)
    ]
    expected_m = get_corrections_m(lw.merge(drives))
    assert expected_m.any()
    assert get_corrections_m(lw.merge(transformed)) == pytest.approx(expected_m, abs=0.003)


def test_alignment_of_a_simulated_fleet_reaches_the_f1_floors():
    town = lw.generate_town(3, size_m=200)
    simulation = lw.simulate(town, drives=12, seed=3, detector=lw.Detector(), pose_error_m=1.0)
    report = lw.evaluate(lw.merge(simulation.drives), simulation.truth)
    assert report["divider"].line_f1 >= 65.2
    assert report["boundary"].line_f1 >= 41.4  # 24.1 without alignment.
    assert report["ped_crossing"].line_f1 >= 52.3


@pytest.fixture(scope="module")
def real_maps(shared):
    drives = lw.read_drives(shared / "data/real-drives/drives")
    sites = {drive.site for drive in drives}
    return {site: lw.merge([drive for drive in drives if drive.site == site]) for site in sites}


@pytest.fixture(scope="module")
def real_scores(shared, real_maps):
    return lw.evaluate(real_maps, shared / "data/real-drives/truth")


def test_alignment_leaves_real_drives_unchanged(real_maps):
    alignments = [alignment for map_ in real_maps.values() for alignment in map_.alignments]
    assert len(alignments) == 90
    assert not any(alignment.largest_m or alignment.misfit for alignment in alignments)


@pytest.mark.parametrize(
    ("category", "min_line_f1", "min_ap"),
    [("divider", 83.8, 77.0), ("boundary", 70.2, 64.4), ("ped_crossing", 78.1, 84.1)],
)
def test_real_site_maps_reach_the_documented_scores(real_scores, category, min_line_f1, min_ap):
    assert real_scores[category].line_f1 >= min_line_f1
    assert real_scores[category].ap >= min_ap
