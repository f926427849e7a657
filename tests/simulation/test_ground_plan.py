"""Ground plans of small scenes with known answers."""

import numpy as np
import pytest
from scipy.ndimage import label

from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Lane, Map, MapElement, World
from laneweave.model.surface_classes import SurfaceClass
from laneweave.simulation.cameras.plan import rasterize_ground_plan, sample_ground_plan

CELL_M = 0.05
RADIUS_M = 25.0
PAINTS = (SurfaceClass.WHITE_PAINT, SurfaceClass.YELLOW_PAINT)
KERB_RING = MapElement(BOUNDARY, [(-60, 6), (60, 6), (60, -4), (-60, -4), (-60, 6)])


def sample_raster(elements, seed=0, lanes=()):
    plan = sample_ground_plan(World(Map(elements), lanes), np.zeros(2), RADIUS_M, np.random.default_rng(seed))
    return plan, rasterize_ground_plan(plan, CELL_M)


def get_cell_index(coordinate_m):
    return int((coordinate_m + RADIUS_M) / CELL_M)


@pytest.mark.parametrize("is_ring", [True, False])
def test_kerb_lies_just_outside_closed_and_open_boundaries(is_ring):
    open_kerbs = [MapElement(BOUNDARY, [(-60, y_m), (60, y_m)]) for y_m in (6, -4)]
    lanes = [Lane(np.array([(-60.0, y_m), (60.0, y_m)])) for y_m in (-2.5, 2.0)]
    _, classes = sample_raster([KERB_RING] if is_ring else open_kerbs, lanes=lanes)
    assert (classes[get_cell_index(-3.96) : get_cell_index(5.99)] < SurfaceClass.KERB).all()
    assert (classes[[get_cell_index(-4.07), get_cell_index(6.07)]] == SurfaceClass.KERB).all()
    assert (classes[[get_cell_index(-4.4), get_cell_index(6.4)]] == SurfaceClass.OTHER_GROUND).all()


def test_truth_has_mark_and_color_that_are_painted():
    combinations = set()
    for seed in range(16):
        plan, classes = sample_raster([KERB_RING, MapElement(DIVIDER, [(-20, 1), (20, 1)])], seed)
        attributes = plan.truth.elements[1].attributes
        band = classes[get_cell_index(0.6) : get_cell_index(1.4), get_cell_index(-19.9) : get_cell_index(19.9)]
        expected_paint = PAINTS[attributes["color"] == "yellow"]
        is_painted = (band == expected_paint).any(axis=0)
        assert set(np.unique(band)) == {SurfaceClass.ROAD, expected_paint}
        assert is_painted[[0, -1]].all()
        assert is_painted.all() == (attributes["mark"] == "solid")
        combinations.add((attributes["mark"], attributes["color"]))
    assert len(combinations) >= 3


def test_crossing_styles_vary_and_stay_inside_outline():
    crossing = MapElement(CROSSING, [(0, -4), (4, -4), (4, 6), (0, 6), (0, -4)])
    component_counts = set()
    for seed in range(10):
        _, classes = sample_raster([KERB_RING, crossing], seed)
        is_paint = np.isin(classes[get_cell_index(-1.4) : get_cell_index(3.4)], PAINTS)
        columns = np.flatnonzero(is_paint.any(axis=0))
        assert columns[[0, -1]] == pytest.approx((get_cell_index(0), get_cell_index(4)), abs=1)
        component_counts.add(label(is_paint)[1])
    assert min(component_counts) <= 2 < max(component_counts)


def test_lane_symbols_are_painted_but_not_added_to_truth():
    lanes = [Lane(np.array([(-60.0, 1.0), (60.0, 1.0)]))]
    results = [sample_raster([KERB_RING], seed, lanes) for seed in range(6)]
    assert any(np.isin(classes[get_cell_index(0.5) : get_cell_index(1.5)], PAINTS).any() for _, classes in results)
    assert all(plan.truth.elements == (KERB_RING,) for plan, _ in results)
