import numpy as np
import pytest
from hypothesis import given, strategies as st

from laneweave.model import DIVIDER, Map, MapElement, World
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.corruptions import bend_line, duplicate_line, fragment_line, jitter_line
from laneweave.simulation.fleet import simulate

LINE_M = np.column_stack((np.linspace(0, 40, 201), np.zeros(201)))
rngs = st.integers(0, 10**6).map(np.random.default_rng)


@given(rngs)
def test_duplicate_line_returns_original_and_perturbed_copy(rng):
    original_m, copy_m = duplicate_line(LINE_M, rng)
    assert np.array_equal(original_m, LINE_M)
    assert 100 <= len(copy_m) <= 302
    assert 0 < np.abs(copy_m[:, 1]).max() < 1
    assert (copy_m[:, 1] == 0).any()


@given(rngs)
def test_fragment_line_cuts_near_one_end(rng):
    lengths_m = sorted(np.ptp(part_m[:, 0]) for part_m in fragment_line(LINE_M, rng))
    assert 28 <= lengths_m[-1] <= 38
    assert len(lengths_m) == 1 or sum(lengths_m) == pytest.approx(40)


@given(rngs)
def test_jitter_line_moves_only_some_points(rng):
    (jittered_m,) = jitter_line(LINE_M, rng)
    assert 0.02 < (jittered_m != LINE_M).any(axis=1).mean() < 0.65


@given(rngs)
def test_bend_line_adds_centered_lateral_half_waves(rng):
    (bent_m,) = bend_line(LINE_M, rng)
    x_m, y_m = bent_m.T
    moved_indices = np.flatnonzero(y_m)
    assert np.array_equal(x_m, LINE_M[:, 0])
    assert moved_indices[0] + moved_indices[-1] == 200
    assert moved_indices[0] >= 10
    assert np.abs(y_m) == pytest.approx(np.abs(y_m[::-1]), abs=1e-9)
    assert 0.19 < np.abs(y_m).max() <= 1
    assert np.abs(np.diff(y_m)).max() < 0.2


def test_paper_preset_crops_every_15_m_and_targets_their_union():
    lines = [MapElement(DIVIDER, [[-500, y_m, z_m], [500, y_m, z_m]]) for y_m, z_m in ((20, 0), (2, 0), (-4, 7))]
    world = World(Map(lines), recorded_poses=[build_planar_poses(np.arange(100.0), 0, 0)])
    simulation = simulate(world, preset="paper", drives=1)
    assert simulation.drives[0].site_from_ego[:, 0, 3].tolist() == [0, 15, 30, 45, 60, 75, 90]
    assert set(simulation.true_ids[0]) == {1}  # Line 0 is outside the window, and line 2 is above the road.
    target = simulation.truth.elements[0]
    assert (target.id, target.points[:, 0].min(), target.points[:, 0].max()) == (1, -30, 120)
