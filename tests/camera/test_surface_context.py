"""Accumulating the surface maps of a log's neighbouring frames."""

import numpy as np
import pytest
from hypothesis import given, strategies

from laneweave.camera.surface_context import AccumulatedSource, select_context_frames
from laneweave.model.pose import build_planar_poses
from laneweave.model.surface_classes import SurfaceClass
from laneweave.training.camera.presets import PRESETS

SETTINGS = PRESETS["surfaces"].settings
CELL_CENTRES_M = np.add.outer((np.arange(300) - 149.5) * 0.2, (np.arange(150) - 74.5) * 0.2j)
SITE_OFFSET_M = 4e6


def build_poses(*xy_yaw):
    x_m, y_m, yaw_rad = np.transpose(xy_yaw)
    return build_planar_poses(x_m + SITE_OFFSET_M, y_m, yaw_rad)


def fill_map(surface_class):
    return np.tile(255 * np.eye(len(SurfaceClass), dtype=np.uint8)[surface_class], (300, 150, 1))


@given(strategies.floats(-12, 12), strategies.floats(2, 6), strategies.floats(-np.pi, np.pi))
def test_paint_that_is_hidden_from_a_frame_comes_from_its_neighbour(x_m, y_m, yaw_rad):
    ego_yaw_rad = 0.7
    neighbour_map = fill_map(SurfaceClass.ROAD)
    is_paint = np.abs(CELL_CENTRES_M - (3 + 1j)) < 0.6
    neighbour_map[is_paint] = fill_map(SurfaceClass.WHITE_PAINT)[is_paint]
    surface_maps = [fill_map(SurfaceClass.OCCLUDER), neighbour_map]
    poses = build_poses((0, 0, ego_yaw_rad), (x_m, y_m, yaw_rad))
    paint = AccumulatedSource(surface_maps.__getitem__, [poses], SETTINGS, 20)(0)[..., SurfaceClass.WHITE_PAINT]
    expected_m = (complex(x_m, y_m) + (3 + 1j) * np.exp(1j * yaw_rad)) * np.exp(-1j * ego_yaw_rad)
    if abs(expected_m.imag) < 14:
        assert np.average(CELL_CENTRES_M, weights=paint) == pytest.approx(expected_m, abs=0.05)
        assert paint.max() > 180


def test_nearer_view_decides_and_unseen_ground_stays_empty():
    surface_maps = [fill_map(SurfaceClass.ROAD), fill_map(SurfaceClass.OTHER_GROUND)]
    for surface_map in surface_maps:
        surface_map[:, :10] = 0
    result = AccumulatedSource(surface_maps.__getitem__, [build_poses((0, 0, 0), (18, 0, 0))], SETTINGS, 20)(0)
    assert result[[150, 240], 75].argmax(1).tolist() == [SurfaceClass.ROAD, SurfaceClass.OTHER_GROUND]
    assert not result[:, :10].any()


def test_each_map_is_read_once_in_any_order_and_logs_do_not_mix():
    read_ids = []

    def read_map(frame_id):
        read_ids.append(frame_id)
        return fill_map(SurfaceClass.ROAD if frame_id < 4 else SurfaceClass.KERB)

    poses = build_poses(*((8 * step, 0, 0) for step in range(4)))
    source = AccumulatedSource(read_map, [poses, poses], SETTINGS, 20)
    order = np.random.default_rng(0).permutation(8).tolist()
    assert [source(frame_id)[150, 75, SurfaceClass.ROAD] for frame_id in order] == [255 * (i < 4) for i in order]
    assert sorted(read_ids) == list(range(8))


def test_context_counts_a_stop_once_and_follows_the_path():
    # The vehicle stops at 10 m, and later returns to its start.
    positions_m = np.array([(0, 0), (10, 0), (10.1, 0), (10, 0.1), (20, 0), (60, 0), (0, 1)], float)
    assert select_context_frames(positions_m, 12) == [[0, 1], [0, 1, 4], [0, 1, 2, 4], [0, 1, 3, 4], [1, 4], [5], [6]]
