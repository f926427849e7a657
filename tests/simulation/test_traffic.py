from functools import cache

import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st

from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Lane, Map, MapElement, World
from laneweave.model.pose import check_poses, compute_yaws_rad
from laneweave.runtime.errors import InputError
from laneweave.simulation.town import generate_town
from laneweave.simulation.traffic import drive_route

RATE_HZ = 10.0
get_town = cache(generate_town)


def sample_poses(world, seed=0, duration_s=20.0, rate_hz=RATE_HZ):
    return drive_route(world, np.random.default_rng(seed), duration_s=duration_s, rate_hz=rate_hz)


def build_world(*lanes):
    return World(Map([]), lanes)


def build_lane(*points_m, **connections):
    return Lane(np.array(points_m, dtype=float), **connections)


def compute_speeds_m_s(poses):
    return np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1) * RATE_HZ


@given(st.integers(0, 9), st.integers(0, 2**32))
def test_route_is_smooth_faces_forward_and_stays_near_a_lane(town_seed, seed):
    world = get_town(town_seed)
    poses = sample_poses(world, seed)
    check_poses(poses)
    speeds_m_s = compute_speeds_m_s(poses)
    assert speeds_m_s.max() < 18
    assert np.abs(np.diff(speeds_m_s)).max() * RATE_HZ < 4
    assert (np.abs(np.diff(np.unwrap(compute_yaws_rad(poses)))) * RATE_HZ * speeds_m_s).max() < 4
    forward_m_s = np.einsum("fi,fi->f", np.diff(poses[:, :3, 3], axis=0) * RATE_HZ, poses[:-1, :3, 0])
    assert forward_m_s == pytest.approx(speeds_m_s, rel=0.01, abs=1e-6)
    centerlines = shapely.MultiLineString([lane.centerline_m for lane in world.lanes])
    assert centerlines.distance(shapely.points(poses[:, :2, 3])).max() < 2.5


def test_route_is_determined_by_rng():
    assert np.array_equal(sample_poses(generate_town(2), 5), sample_poses(get_town(2), 5))
    assert not np.array_equal(sample_poses(get_town(2), 5), sample_poses(get_town(2), 6))


@pytest.mark.parametrize(
    ("duration_s", "rate_hz", "frame_count"), [(20, 2, 40), (0.01, 2, 1), (3, 30, 90), (600, 0.1, 60)]
)
def test_route_frame_count_is_duration_times_rate(duration_s, rate_hz, frame_count):
    assert sample_poses(get_town(0), 0, duration_s, rate_hz).shape == (frame_count, 4, 4)


def test_routes_vary_in_speed_and_stop_duration():
    speeds_m_s = np.array([compute_speeds_m_s(sample_poses(get_town(1), seed, 40)) for seed in range(60)])
    assert speeds_m_s.max(axis=1).min() < 5
    assert speeds_m_s.max() > 11
    stopped_s = (speeds_m_s < 0.05).sum(axis=1) / RATE_HZ
    assert stopped_s.min() == 0
    assert stopped_s.max() > 10


def test_route_changes_lanes_gradually():
    world = build_world(
        build_lane((0, 0), (900, 0), neighbours=(1,)), build_lane((0, 3.5), (900, 3.5), neighbours=(0,))
    )
    routes = [sample_poses(world, seed, 60) for seed in range(20)]
    assert any(np.ptp(poses[:, 1, 3]) > 3 for poses in routes)
    assert max(np.abs(compute_yaws_rad(poses)).max() for poses in routes) < 0.35


def test_route_never_changes_into_oncoming_lane():
    world = build_world(
        build_lane((0, 0), (900, 0), neighbours=(1,)), build_lane((900, 3.5), (0, 3.5), neighbours=(0,))
    )
    assert max(np.ptp(sample_poses(world, seed, 60)[:, 1, 3]) for seed in range(20)) < 1


def test_route_stops_at_dead_end():
    poses = sample_poses(build_world(build_lane((0, 0), (60, 0))), duration_s=300)
    assert poses[-1, 0, 3] == pytest.approx(60, abs=0.1)
    assert compute_speeds_m_s(poses)[-10:].max() < 1e-6


def test_route_avoids_dead_end_where_possible():
    #            2 (long)
    #            |
    #   0 -------+-- 1 (short)
    world = build_world(
        build_lane((0, 0), (900, 0), successors=(1, 2)),
        build_lane((900, 0), (940, 0)),
        build_lane((900, 0), (900, 990)),
    )
    assert max(sample_poses(world, seed, 60)[:, 0, 3].max() for seed in range(30)) == pytest.approx(900, abs=1)


def test_route_follows_height_and_slope_of_3d_lane():
    poses = sample_poses(build_world(build_lane((0, 0, 0), (1000, 0, 100))))
    assert poses[:, 2, 3] == pytest.approx(poses[:, 0, 3] / 10, abs=0.01)
    assert poses[:, 2, 0] == pytest.approx(0.0995, abs=0.001)


def test_route_terminates_on_zero_length_cycle():
    world = build_world(build_lane((0, 0), (30, 0), successors=(1,)), build_lane((30, 0), (30, 0), successors=(1,)))
    poses = sample_poses(world, duration_s=200)
    check_poses(poses)
    assert poses[-1, 0, 3] == pytest.approx(30, abs=0.5)


def test_route_without_lanes_runs_parallel_to_divider_across_gaps():
    dashes = [MapElement(DIVIDER, [(x_m, 0), (x_m + 40, 0)]) for x_m in range(0, 600, 60)]
    routes = [sample_poses(World(Map(dashes)), seed, 40) for seed in range(10)]
    assert np.abs(np.concatenate(routes)[:, 1, 3]) == pytest.approx(1.8, abs=0.6)
    assert max(np.ptp(poses[:, 0, 3]) for poses in routes) > 150


@pytest.mark.parametrize("seed", range(5))
def test_route_without_lanes_stays_on_road_side_of_boundary(seed):
    world = World(Map([MapElement(BOUNDARY, [(0, 0), (300, 0)])]))
    assert sample_poses(world, seed)[:, 1, 3].max() < -1


@pytest.mark.parametrize(
    "elements",
    [
        [MapElement(CROSSING, [(0, 0), (4, 0), (4, 9), (0, 9), (0, 0)])],
        [MapElement(DIVIDER, [(0, 0), (0.2, 0)])],
        [MapElement(DIVIDER, [(0, 0), (40, 0)]), MapElement(DIVIDER, [(50, 0, 1), (90, 0, 1)])],
    ],
    ids=["only a crossing", "short divider", "mixed 2D and 3D"],
)
def test_drive_route_accepts_any_map_with_a_line(elements):
    poses = sample_poses(World(Map(elements)))
    check_poses(poses)
    assert np.abs(poses[:, :3, 3]).max() < 100


@pytest.mark.parametrize(
    ("world", "message"),
    [
        (build_world(), "no lanes and no lines"),
        (build_world(build_lane((1, 1), (1, 1))), "length of 0"),
        (build_world(build_lane((0, 0), (np.nan, 1))), "lane 0: centerline_m must be non-empty and finite"),
        (build_world(build_lane((0, 0), (9, 0), successors=(4,))), "lane 0: successors .* got 4"),
    ],
)
def test_drive_route_rejects_undrivable_world(world, message):
    with pytest.raises(InputError, match=message):
        sample_poses(world)


@pytest.mark.parametrize(
    ("duration_s", "rate_hz", "message"),
    [
        (0, 2, "duration_s must be"),
        (np.nan, 2, "duration_s must be"),
        (20, -1, "rate_hz must be"),
        (90_000, 2, "86400 s .* duration_s=90000"),
        (20, 60_000, "1000000 frames.* rate_hz=60000"),
    ],
)
def test_drive_route_rejects_invalid_duration_or_rate(duration_s, rate_hz, message):
    with pytest.raises(InputError, match=message):
        sample_poses(get_town(0), 0, duration_s, rate_hz)
