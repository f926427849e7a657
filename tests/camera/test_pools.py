"""Helper pools, region candidates, and the ``closest`` and ``random`` policies."""

import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from camera.trajectories import MINUTE_NS, build_log, read_nuscenes_trajectories

from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex
from laneweave.camera.pools import compute_region_centers_m, helper_pools, region_candidates
from laneweave.model import Window

WINDOW = Window(-30, 30, -15, 15)


@pytest.mark.parametrize(
    ("other_log", "is_helper"),
    [
        pytest.param(build_log("b", (36, 48), 30), True, id="at the radius"),
        pytest.param(build_log("b", (36, 48.01), 30), False, id="outside the radius"),
        pytest.param(build_log("b", (0, 5), -30), True, id="30 minutes earlier"),
        pytest.param(build_log("b", (0, 5), timestamps_ns=[30 * MINUTE_NS - 1]), False, id="under 30 minutes"),
        pytest.param(build_log("b", (0, 5), 0, calendar_time=False), True, id="no calendar time"),
        pytest.param(build_log("b", (0, 5), 30, site="elsewhere"), False, id="other site"),
        pytest.param(build_log("b", (0, 5), 30, split="val"), False, id="other split"),
    ],
)
def test_pool_filters_by_distance_time_site_and_split(other_log, is_helper):
    pools = helper_pools([build_log("a", [(0, 0), (-10, -10), (-100, 0)]), other_log])
    assert pools.of(0).tolist() == ([3] if is_helper else [1])
    assert pools.falls_back[0] != is_helper


def test_revisit_within_one_log_counts_as_fallback():
    pools = helper_pools([build_log("a", [(0, 0), (500, 0), (1, 0)], [0, 30, 60])])
    assert [pools.of(frame_id).tolist() for frame_id in range(3)] == [[2], [], [0]]
    assert pools.falls_back.all()


def test_pools_match_brute_force_search():
    rng = np.random.default_rng(0)
    logs = [
        build_log(
            str(i),
            rng.uniform(0, 300, 2) + rng.normal(0, 30, (i % 9, 2)),
            rng.integers(0, 50) + 4 * np.arange(i % 9),
            split=["train", "val"][i % 2],
            calendar_time=i % 7 > 0,
        )
        for i in range(40)
    ]
    pools = pickle.loads(pickle.dumps(helper_pools(logs)))
    frames = [(log, frame) for log in logs for frame in log.frames]
    for frame_id, (log, frame) in enumerate(frames):
        helper_ids = []
        fallback_ids = []
        for other_id, (other_log, other_frame) in enumerate(frames):
            distance_m = np.linalg.norm((other_frame.site_from_ego - frame.site_from_ego)[:2, 3])
            if other_id == frame_id or distance_m > 60 or other_log.split != log.split:
                continue
            has_calendar_time = log.calendar_time and other_log.calendar_time
            if other_log is log:
                fallback_ids.append(other_id)
            elif not has_calendar_time or abs(other_frame.timestamp_ns - frame.timestamp_ns) >= 30 * MINUTE_NS:
                helper_ids.append(other_id)
        assert pools.of(frame_id).tolist() == (helper_ids or fallback_ids)
        assert pools.falls_back[frame_id] == (not helper_ids)
    assert 0.2 < pools.falls_back.mean() < 0.8


def test_pool_memory_is_linear_for_stationary_vehicles():
    logs = [build_log(str(hour), np.zeros((2000, 2)), 60 * hour) for hour in range(2)]
    tracemalloc.start()
    pools = helper_pools(logs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4_000_000  # The 8 million pairs would take 64 MB.
    assert pools.of(0).tolist() == list(range(2000, 4000))


def test_nuscenes_has_helpers_for_607_training_and_75_validation_scenes(shared):
    logs = read_nuscenes_trajectories(shared)
    falls_back = np.split(helper_pools(logs).falls_back, np.cumsum([len(log.frames) for log in logs])[:-1])
    assert Counter(log.split for log in logs) == {"train": 700, "val": 150}
    counts_with_helpers = Counter(log.split for log, flags in zip(logs, falls_back, strict=True) if not flags.all())
    assert counts_with_helpers == {"train": 607, "val": 75}


def test_region_candidates_assigns_helpers_at_region_centers():
    centers_m = [[x, y] for x in (-22.5, -7.5, 7.5, 22.5) for y in (-7.5, 7.5)]
    assert compute_region_centers_m(WINDOW).tolist() == centers_m
    assert region_candidates(np.array([[0, 50], *centers_m[::-1]]), WINDOW).tolist() == [8, 7, 6, 5, 4, 3, 2, 1]


def test_region_candidates_uses_each_helper_once_and_pads_other_regions():
    # Both helpers are nearest to the front left region. The first adds less distance in the region behind it.
    helpers_m = np.array([[16, 7.5], [22, 7.5]])
    assert region_candidates(helpers_m, WINDOW).tolist() == [-1, -1, -1, -1, -1, 0, -1, 1]
    assert region_candidates(np.zeros((0, 2)), WINDOW).tolist() == [-1] * 8


def test_closest_and_random_policies_select_from_pool():
    logs = [build_log("a", [(0, 0), (1, 0)]), build_log("b", [(30, 0), (0, -9), (70, 0), (-20, 0)], 60)]
    frame_index = FrameIndex(logs, WINDOW)
    assert frame_index.select_closest_helpers(4)[0].tolist() == [3, 5, 2, PADDING_INDEX]
    samples = [frame_index.select_random_helpers(2, np.random.default_rng(seed))[0] for seed in range(20)]
    assert {tuple(sorted(sample)) for sample in samples} == {(2, 3), (2, 5), (3, 5)}


def test_pools_and_splits_do_not_import_pytorch():
    code = "import sys, laneweave.camera.pools, laneweave.camera.splits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
