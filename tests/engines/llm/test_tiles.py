"""Tiling and stitching, and the engine with a stub model."""

import numpy as np
import pytest
import shapely
from engines.llm.models import PAPER_SETTINGS, SMALL_SETTINGS, build_replay_model, build_vocabulary
from engines.scenes import build_arc, build_line, build_poses_along_x, observe_scene
from hypothesis import given, strategies as st
from msgspec.structs import replace

import laneweave as lw
from laneweave.association.drive_subset import DriveSubset
from laneweave.engines.llm.detections import SiteDetections
from laneweave.engines.llm.engine import LlmEngine
from laneweave.engines.llm.levels import assign_levels
from laneweave.engines.llm.serialization import Polyline, serialize_completion, serialize_prompt
from laneweave.engines.llm.stitching import stitch_tiles
from laneweave.engines.llm.tiles import TileGrid, clip_lines, expand_box
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID
from laneweave.model.drop_reasons import DropReason

ROAD = [build_line((-30, 2), (2000, 2)), build_line((-30, -4), (2000, -4), category="boundary")]
REPLAYED_LINES = [
    Polyline(DIVIDER_ID, np.array([(-20.0, 2.7), (0, 2.9), (45, 2.7)])),
    Polyline(BOUNDARY_ID, np.array([(-10.0, -4), (10, -4)])),
]


def build_tiles(frames, settings):
    detections = SiteDetections.from_subsets([DriveSubset.from_drive(lw.Drive.from_frames(frames))])
    return list(TileGrid(detections, build_vocabulary(settings), np.eye(2), np.zeros(2)).iterate_tiles())


def split_and_stitch(polylines, seed, noise_m=0.15):
    """Give each 24 m tile a clipped, randomly offset and randomly reversed copy of the lines, and stitch the tiles."""
    rng = np.random.default_rng(seed)
    lines = np.array([shapely.LineString(polyline.points_m) for polyline in polylines])
    category_ids = np.array([polyline.category_id for polyline in polylines])
    cores_m = [24.0 * np.concatenate((corner, corner + 1)) for corner in np.mgrid[-3:4, -3:4].reshape(2, -1).T]
    polylines_by_tile = []
    for core_m in cores_m:
        pieces, line_indices = clip_lines(lines, category_ids, expand_box(core_m, 4))
        pieces_m = [shapely.get_coordinates(piece) + rng.uniform(-noise_m, noise_m, 2) for piece in pieces]
        pieces_m = [points_m[:: rng.choice((1, -1))] for points_m in pieces_m]
        polylines_by_tile.append(list(map(Polyline, category_ids[line_indices], pieces_m, strict=True)))
    return stitch_tiles(polylines_by_tile, cores_m)


def compute_hausdorff_m(first, second):
    lines = (shapely.segmentize(shapely.LineString(polyline.points_m), 0.5) for polyline in (first, second))
    return shapely.hausdorff_distance(*lines)


def merge_with_replayed_lines(**overrides):
    vocabulary = build_vocabulary(replace(PAPER_SETTINGS, **overrides))
    model = build_replay_model(vocabulary, serialize_completion(vocabulary, REPLAYED_LINES))
    return lw.merge(observe_scene(ROAD, build_poses_along_x(0, 30, 15), noise_m=0), engine="llm", model=model)


@given(
    st.sampled_from([0, 0.5, 3, 45, 90]) | st.floats(0, 180),
    st.sampled_from([0, 1]) | st.floats(-12, 12),
    st.integers(0, 99),
)
def test_stitch_tiles_keeps_parallel_lines_intact_across_and_along_seams(angle_deg, lateral_offset_m, seed):
    tangent = np.array([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))])
    normal = tangent[::-1] * (-1, 1)
    centerline_m = np.linspace(-55, 55, 30)[:, None] * tangent
    expected = [Polyline(DIVIDER_ID, centerline_m + (lateral_offset_m + lane_m) * normal) for lane_m in (0, 3)]
    stitched = split_and_stitch(expected, seed)
    assert len(stitched) == 2
    assert all(min(compute_hausdorff_m(truth, line) for line in stitched) < 1.0 for truth in expected)


@given(st.floats(-12, 12), st.floats(-12, 12), st.floats(3, 30), st.integers(0, 99))
def test_stitch_tiles_closes_a_ring_and_deduplicates_a_crossing(x_m, y_m, radius_m, seed):
    corners_m = np.array([(0, 0), (14, 0), (14, 3), (0, 3), (0, 0)]) + np.array([x_m, y_m])
    expected = [Polyline(CROSSING_ID, corners_m), Polyline(BOUNDARY_ID, build_arc(x_m, y_m, radius_m))]
    stitched = split_and_stitch(expected, seed)
    assert [line.category_id for line in stitched] == [CROSSING_ID, BOUNDARY_ID]
    for truth, line in zip(expected, stitched, strict=True):
        assert compute_hausdorff_m(truth, line) < 0.6
        assert np.array_equal(line.points_m[0], line.points_m[-1])


def test_stitch_tiles_joins_neither_a_generated_gap_nor_different_categories():
    expected = [
        Polyline(DIVIDER_ID, np.array([(-20.0, 5), (-1, 5)])),
        Polyline(DIVIDER_ID, np.array([(1.2, 5), (20, 5)])),
        Polyline(DIVIDER_ID, np.array([(-20.0, 9), (0, 9)])),
        Polyline(BOUNDARY_ID, np.array([(0.0, 9), (20, 9)])),
    ]
    stitched = split_and_stitch(expected, seed=0, noise_m=0)
    assert len(stitched) == 4
    assert all(min(compute_hausdorff_m(truth, line) for line in stitched) < 1e-6 for truth in expected)


def test_tile_grid_yields_a_small_scene_as_one_tile_from_its_first_pose_with_every_frame():
    (tile,) = build_tiles(observe_scene(ROAD, build_poses_along_x(100, 250, 5), noise_m=0), PAPER_SETTINGS)
    assert len(tile.local_maps) == 31
    assert np.allclose(np.sort(tile.local_maps[0].polylines[0].points_m[[0, -1]], axis=0), [(-30, 2), (30, 2)])
    assert max(line.points_m[:, 0].max() for line in tile.local_maps[-1].polylines) > 170


@pytest.mark.parametrize(
    ("settings", "drops_lines"),
    [(PAPER_SETTINGS, False), (replace(PAPER_SETTINGS, digits=True, prompt_tokens=300), True), (SMALL_SETTINGS, False)],
)
def test_tile_grid_splits_a_long_scene_within_the_range_frame_and_token_limits(settings, drops_lines):
    tiles = build_tiles(observe_scene(ROAD, build_poses_along_x(0, 900, 5)), settings)
    vocabulary = build_vocabulary(settings)
    assert len(tiles) >= 900 / settings.tile_m
    for tile in tiles:
        assert len(tile.local_maps) <= settings.frames
        assert len(serialize_prompt(vocabulary, tile.local_maps).tokens) <= settings.prompt_tokens
        assert all(np.abs(line.points_m).max() < settings.range_m for line in tile.polylines)
    assert any(tile.dropped_line_count for tile in tiles) == drops_lines


def test_paper_preset_keeps_the_direction_of_detections():
    frame = lw.Frame(lw.Pose(np.eye(4)), [lw.MapElement("divider", [(10, 2), (-10, 2)])])
    (tile,) = build_tiles([frame], PAPER_SETTINGS)
    assert tile.polylines[0].points_m[[0, -1], 0].tolist() == [10, -10]


@pytest.mark.parametrize(("grade", "upper_height_m", "expected_count"), [(0, 6, 2), (0.15, 0, 1), (0.1, 5, 2)])
def test_assign_levels_separates_an_overpass_but_not_a_slope(grade, upper_height_m, expected_count):
    x_m = np.arange(-16.0, 17, 2)
    lower_m = [np.column_stack((x_m, np.full_like(x_m, y_m), grade * x_m)) for y_m in (-3, 0, 3)]
    upper_m = [np.column_stack((np.full_like(x_m, x), x_m, np.full_like(x_m, upper_height_m))) for x in (-2, 2)]
    levels = assign_levels(np.vstack(lower_m + upper_m), np.repeat(np.arange(5), len(x_m)), 5)
    assert levels.tolist() == [0, 0, 0, expected_count - 1, expected_count - 1]


def test_tile_grid_selects_distinct_positions_over_stationary_frames():
    poses = [(12.0, 0.0, 0.0)] * 200 + build_poses_along_x(-12, 36, 6)
    tiles = build_tiles(observe_scene(ROAD[:1], poses), replace(SMALL_SETTINGS, frames=5))
    (tile,) = (tile for tile in tiles if tile.core_m[0] == 0)
    assert len({round(local_map.ego_axis_m[0, 0]) for local_map in tile.local_maps}) == 5


def test_engine_returns_the_generated_lines():
    map_ = merge_with_replayed_lines()
    merged_points_m = sorted(element.points.round(6).tolist() for element in map_.elements)
    assert merged_points_m == sorted(line.points_m.tolist() for line in REPLAYED_LINES)
    assert not {DropReason.COMPLETION_TOKEN_LIMIT, DropReason.PROMPT_TOKEN_LIMIT} & map_.dropped.keys()


def test_engine_reports_a_truncated_completion_of_a_tile_that_cannot_be_split():
    map_ = merge_with_replayed_lines(answer_tokens=30, margin_m=50.0, tile_m=90.0)
    assert map_.dropped[DropReason.COMPLETION_TOKEN_LIMIT] > 0


def test_engine_reports_a_truncated_prompt_of_a_tile_that_cannot_be_split():
    map_ = merge_with_replayed_lines(prompt_tokens=64, margin_m=50.0, tile_m=90.0)
    assert map_.dropped[DropReason.PROMPT_TOKEN_LIMIT] > 0


def test_engine_has_no_fallback_for_an_empty_completion():
    vocabulary = build_vocabulary(SMALL_SETTINGS)
    model = build_replay_model(vocabulary, vocabulary.special_tokens["end"])
    map_ = lw.merge(observe_scene(ROAD, build_poses_along_x(0, 40)), engine="llm", model=model)
    assert map_.elements == ()
    assert map_.dropped == {DropReason.UNUSED_DETECTIONS: 22}


def test_engine_rejects_a_model_of_another_type():
    with pytest.raises(lw.InputError, match=r"model must be .* for the llm engine, got dict"):
        LlmEngine.from_model({})
