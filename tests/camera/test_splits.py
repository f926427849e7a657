"""Official and geographic dataset splits."""

from collections import Counter

import numpy as np
import pytest
import shapely
from camera.trajectories import build_log, read_nuscenes_trajectories

from laneweave.camera import splits
from laneweave.camera.splits import read_split, split_by_ground
from laneweave.formats.cameras import count_dropped
from laneweave.formats.datasets.nuscenes.tables import get_official_splits
from laneweave.model import Window
from laneweave.runtime.errors import InputError

OVERLAP_REASON = "training frames that overlap validation ground"
ROAD_M = [(x, 0) for x in range(0, 1100, 11)]


def collect_tokens(logs, split):
    return {frame.token for log in logs if log.split == split for frame in log.frames}


def count_window_overlaps(logs, site):
    """Return the number of intersecting (training, validation) pairs of 60 x 30 m windows."""
    corners = np.array([[-30, 30, 30, -30], [-15, -15, 15, 15], [0, 0, 0, 0], [1, 1, 1, 1]])

    def build_windows(split):
        frames = [frame for log in logs if (log.site, log.split) == (site, split) for frame in log.frames]
        return shapely.polygons([(frame.site_from_ego @ corners)[:2].T for frame in frames])

    return shapely.STRtree(build_windows("val")).query(build_windows("train"), predicate="intersects").shape[1]


def test_split_by_ground_divides_logs_of_one_road_at_same_position():
    # 75 training frames | 5 dropped, within one window length of validation | 20 validation frames
    logs = split_by_ground([build_log("a", ROAD_M, dropped={"earlier": 3}), build_log("b", ROAD_M, split="val")])
    assert [(log.name, log.split, len(log.frames)) for log in logs] == [
        ("a-train", "train", 75),
        ("a-val", "val", 20),
        ("b-train", "train", 75),
        ("b-val", "val", 20),
    ]
    assert count_dropped(logs) == {"earlier": 3, OVERLAP_REASON: 10}
    assert count_window_overlaps(logs, "town") == 0


def test_split_by_ground_uses_val_share_and_window():
    logs = split_by_ground([build_log("a", ROAD_M)], val_share=0.5, window=Window(-50, 50, -25, 25))
    assert [len(log.frames) for log in logs] == [41, 50]


def test_split_by_ground_prefers_direction_that_drops_no_frames():
    distant_log = build_log("far", [(x, -500) for x, _ in ROAD_M[:25]])
    logs = split_by_ground([build_log("main", ROAD_M), distant_log])
    assert [(log.name, log.split, log.dropped) for log in logs] == [("main", "train", {}), ("far", "val", {})]


def test_split_by_ground_of_random_walks_is_disjoint_and_order_independent():
    rng = np.random.default_rng(1)
    logs = []
    for index in range(60):
        xy_m = rng.uniform(0, 500, 2) + rng.normal(0, 8, (10, 2)).cumsum(axis=0)
        logs.append(build_log(str(index), xy_m, yaws_rad=rng.uniform(0, 7, 10)))
    result = split_by_ground(logs)
    reversed_result = split_by_ground(logs[::-1])
    assert count_window_overlaps(result, "town") == 0
    assert collect_tokens(result, "train") == collect_tokens(reversed_result, "train")
    assert collect_tokens(result, "val") == collect_tokens(reversed_result, "val")
    assert len(collect_tokens(result, "val")) == 120
    assert len(collect_tokens(result, "train")) + count_dropped(result)[OVERLAP_REASON] == 480


def test_split_by_ground_trains_on_small_site_and_keeps_test_logs():
    small_log = build_log("yard", ROAD_M[:5], site="yard")
    test_log = build_log("test", ROAD_M, split="test")
    logs = split_by_ground([small_log, test_log, build_log("a", ROAD_M)])
    assert (logs[0].split, logs[0].frames) == ("train", small_log.frames)
    assert logs[1] == test_log
    with pytest.raises(InputError, match="no site is large enough"):
        split_by_ground([small_log, test_log])


def test_split_by_ground_rejects_val_share_out_of_range():
    with pytest.raises(InputError, match=r"val_share must be between 0 and 1.*got 20"):
        split_by_ground([build_log("a", ROAD_M)], val_share=20)


def test_read_split_by_ground_gives_training_and_inference_opposite_sides(monkeypatch):
    log = build_log("road", [(10.0 * i, 0) for i in range(50)])
    monkeypatch.setattr(splits, "read_camera_logs", lambda *_, **__: [log])
    window = Window(-30, 30, -15, 15)
    (train,) = read_split("root", window, training=True, by_ground=True)
    (val,) = read_split("root", window, training=False, by_ground=True)
    distances_m = [abs(a.site_from_ego[0, 3] - b.site_from_ego[0, 3]) for a in train.frames for b in val.frames]
    assert (len(train.frames), len(val.frames)) == (34, 10)
    assert min(distances_m) == 70
    assert count_dropped([train])[OVERLAP_REASON] == 6
    assert read_split("root", window, training=True) == [log]


def test_official_splits_have_published_sizes():
    assert Counter(get_official_splits().values()) == {"train": 700, "val": 150, "test": 150}
    assert Counter(get_official_splits(mini=True).values()) == {"train": 8, "val": 2}


def test_split_by_ground_removes_overlap_of_official_nuscenes_split(shared):
    logs = read_nuscenes_trajectories(shared)
    official_splits = get_official_splits()
    assert [log.split for log in logs] == [official_splits[log.name] for log in logs]
    assert count_window_overlaps(logs, "singapore-queenstown") > 0
    result = split_by_ground(logs)
    for site in {log.site for log in logs}:
        assert count_window_overlaps(result, site) == 0
    assert len(collect_tokens(result, "train")) == 26751
    assert len(collect_tokens(result, "val")) == 6830
    assert count_dropped(result)[OVERLAP_REASON] == 568
