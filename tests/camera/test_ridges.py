"""Vectorization of heatmaps, and the dense decoder."""

import numpy as np
import pytest
import shapely
import torch
from camera.builders import build_targets, build_tiny_settings

from laneweave.camera.decoders.ridges import RidgeDecoder
from laneweave.camera.decoders.vectorization import outline_regions, trace_ridges
from laneweave.camera.elements import build_elements

CELLS = shapely.points(np.moveaxis(np.indices((100, 50)), 0, 2))


def draw_ridges(*lines):
    return 0.9 * np.exp(-0.5 * (shapely.distance(CELLS, shapely.union_all(lines)) / 0.7) ** 2)


@pytest.mark.parametrize(
    ("line", "max_turn_rad"),
    [
        (shapely.LineString([(0, 10.3), (99, 30.8)]), 0.2),
        (shapely.LineString([(0, 20.4), (50, 20.4), (50, 49)]), 0.9),
        (shapely.Point(50, 25).buffer(9).exterior, 0.9),
    ],
    ids=["straight", "corner", "ring"],
)
def test_ridge_is_traced_as_one_line(line, max_turn_rad):
    ((cells, score),) = trace_ridges(draw_ridges(line), max_turn_rad)
    assert np.median(shapely.distance(shapely.points(cells), line)) < 0.1
    assert shapely.LineString(cells).length == pytest.approx(line.length, abs=3)
    assert score > 0.7


@pytest.mark.parametrize(("gap_cells", "expected_count"), [(4, 1), (12, 2)])
def test_short_gap_is_bridged_and_parallel_line_stays_apart(gap_cells, expected_count):
    pieces = [[(0, 20), (40, 20)], [(40 + gap_cells, 20), (99, 20)], [(0, 23), (99, 23)]]
    lines = trace_ridges(draw_ridges(*map(shapely.LineString, pieces)), 0.2)
    assert sorted(round(cells[:, 1].mean()) for cells, _ in lines) == [20] * expected_count + [23]


def test_each_region_gives_a_ring_around_it():
    heatmap = np.zeros((100, 50), np.float32)
    heatmap[10:15, 5:25] = heatmap[40:60, 30:35] = heatmap[80, 10] = 0.9
    bounds = sorted(shapely.Polygon(cells).bounds for cells, _ in outline_regions(heatmap))
    assert np.array(bounds) == pytest.approx(np.array([(9, 4, 15, 25), (39, 29, 60, 35)]), abs=0.6)


def test_decoder_learns_a_line_and_returns_it_in_metres():
    settings = build_tiny_settings(decoder="ridges")
    decoder = RidgeDecoder(settings)
    targets = build_targets([0], [[(0, 10.5 / 16), (1, 10.5 / 16)]])
    targets.masks[0, :, 10] = 255
    bev = torch.zeros(1, settings.bev_width, 32, 16)
    bev[..., 10] = 1
    optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        decoder.compute_loss(bev, [targets]).backward()
        optimizer.step()
    ((element,),) = build_elements(decoder(bev), settings)
    assert element.category == "divider"
    assert element.points[:, 1] == pytest.approx(np.full(6, 30 * (10.5 / 16 - 0.5)), abs=0.2)
    assert np.ptp(element.points[:, 0]) > 55
