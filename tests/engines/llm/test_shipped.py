"""The llm engine with the shipped checkpoint."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import shapely
from engines.scenes import (
    DEFAULT_WINDOW,
    assert_map_matches,
    build_crossing,
    build_line,
    build_poses_along_x,
    observe_scene,
)
from msgspec import structs
from safetensors import safe_open

import laneweave as lw
from laneweave.engines.llm.checkpoint import FILE_NAME, SHIPPED, load_model
from laneweave.engines.llm.tiles import TileGrid
from laneweave.model.drop_reasons import DropReason
from laneweave.model.pose import build_planar_poses

BOUNDARIES = [build_line((-30, y_m), (70, y_m), category="boundary") for y_m in (-5, 5.5)]
STREET = [build_line((-30, 1.8), (70, 1.8), attributes={"mark": "dashed"}), *BOUNDARIES]
TOLERANCES = {"max_hausdorff_m": 2.5, "max_mean_error_m": 0.3}


@pytest.fixture(scope="module")
def model():
    return load_model(device="cpu")


def merge_frames(frames, model):
    return lw.merge(frames, engine="llm", model=model)


def test_shipped_checkpoint_is_small_trained_on_simulation_and_free_of_paths():
    assert (SHIPPED / FILE_NAME).stat().st_size < 16e6
    with safe_open(SHIPPED / FILE_NAME, "pt") as file:
        header = file.metadata()["laneweave"]
    assert '"data":"truth maps"' in header
    assert "/" not in header


def test_merge_returns_a_street_with_its_crossing_attributes_and_support_counts(model):
    divider = build_line((-30, 1.8), (40, 1.8), attributes={"mark": "dashed"})
    truth = [divider, *BOUNDARIES, build_crossing(42, -5, 46, 5.5)]
    map_ = merge_frames(observe_scene(truth, build_poses_along_x(0, 40), noise_m=0.1), model)
    assert_map_matches(map_, truth, **TOLERANCES)
    assert [element.attributes for element in map_.elements if element.attributes] == [{"mark": "dashed"}]
    assert all(element.frames >= 5 and element.drives == 1 and 0.2 < element.score <= 1 for element in map_.elements)
    scores = [element.score for element in map_.elements]
    assert scores == sorted(scores, reverse=True)


def test_merge_returns_one_line_across_many_tiles(model):
    truth = [build_line((-30, 1.8), (630, 1.8))]
    map_ = merge_frames(observe_scene(truth, build_poses_along_x(0, 600, 6), noise_m=0.1), model)
    assert_map_matches(map_, truth, **TOLERANCES)


def test_merge_preserves_custom_categories_and_detected_heights(model):
    truth = [build_line((-30, 2, 1), (70, 2, 3), category="centerline"), build_line((-30, 2.5, 1), (70, 2.5, 3))]
    map_ = merge_frames(observe_scene(truth, build_poses_along_x(0, 40)), model)
    assert sorted(element.category for element in map_.elements) == ["centerline", "divider"]
    for element in map_.elements:
        assert element.points[:, 2] == pytest.approx(1.6 + element.points[:, 0] / 50, abs=0.15)


@pytest.mark.parametrize("upper_yaw_rad", [0.0, 0.3, 1.5])
def test_merge_keeps_an_overpass_apart_from_the_road_below(model, upper_yaw_rad):
    truth = [build_line((-30, 1.8, 0), (50, 1.8, 0)), build_line((-30, -5, 0), (50, -5, 0), category="boundary")]
    site_from_upper = build_planar_poses(0.0, 0.0, upper_yaw_rad)
    site_from_upper[2, 3] = 7.0
    lower_frames = observe_scene(truth, build_poses_along_x(0, 20))
    upper_frames = [replace(frame, pose=lw.Pose(site_from_upper @ frame.pose.site_from_ego)) for frame in lower_frames]
    drives = [
        lw.Drive.from_frames(frames, name=str(i), site="town") for i, frames in enumerate((lower_frames, upper_frames))
    ]
    map_ = lw.merge(drives, engine="llm", model=model, align=False)
    assert sorted((e.category, *np.unique(e.points[:, 2].round())) for e in map_.elements) == [
        (category, height_m) for category in ("boundary", "divider") for height_m in (0, 7)
    ]
    assert all(element.length_m > 75 and element.drives == 1 for element in map_.elements)


@pytest.mark.parametrize("limit", [{"answer_tokens": 80}, {"prompt_tokens": 1000}])
def test_merge_splits_a_tile_that_reaches_a_token_limit_and_loses_no_line(model, limit, monkeypatch):
    monkeypatch.setattr(model.vocabulary, "settings", structs.replace(model.vocabulary.settings, drafts=1, **limit))
    split_spy = Mock(side_effect=TileGrid.split_tile)
    monkeypatch.setattr(TileGrid, "split_tile", lambda *arguments: split_spy(*arguments))
    truth = [build_line((-30, y_m), (50, y_m)) for y_m in np.arange(-10.5, 11, 3.5)]
    map_ = merge_frames(observe_scene(truth, build_poses_along_x(0, 20, 2)), model)
    assert split_spy.called
    assert not {DropReason.COMPLETION_TOKEN_LIMIT, DropReason.PROMPT_TOKEN_LIMIT} & map_.dropped.keys()
    assert_map_matches(map_, truth, **TOLERANCES)


def test_merge_is_invariant_to_input_order_and_site_frame(model):
    frames = observe_scene(STREET, build_poses_along_x(0, 40), noise_m=0.1)
    frames = [replace(frame, timestamp_ns=index) for index, frame in enumerate(frames)]
    utm_from_site = build_planar_poses(4e5, 5e6, 1.0)
    reversed_utm_frames = [
        lw.Frame(
            lw.Pose(utm_from_site @ frame.pose.site_from_ego),
            [replace(element, points=element.points[::-1]) for element in frame.elements[::-1]],
            frame.timestamp_ns,
        )
        for frame in frames[::-1]
    ]
    site_map = merge_frames(frames, model)
    utm_map = merge_frames(reversed_utm_frames, model)
    assert len(site_map.elements) == len(utm_map.elements) == 3
    site_lines = [shapely.LineString((e.points - (4e5, 5e6)) @ utm_from_site[:2, :2]) for e in utm_map.elements]
    for element in site_map.elements:
        assert shapely.hausdorff_distance(shapely.LineString(element.points), site_lines).min() < 0.5


def test_majority_of_limited_detectors_erases_nothing(model):
    dividers_only = (STREET[:1], DEFAULT_WINDOW)
    short_range = (STREET, shapely.box(-12, -3, 12, 3))
    failed = ([], DEFAULT_WINDOW)
    frames_by_drive = [
        observe_scene(truth, build_poses_along_x(0, 40), window=window, seed=seed, noise_m=0.1)
        for seed, (truth, window) in enumerate([(STREET, DEFAULT_WINDOW), *3 * [dividers_only, short_range, failed]])
    ]
    drives = [lw.Drive.from_frames(frames, name=str(i), site="town") for i, frames in enumerate(frames_by_drive)]
    map_ = lw.merge(drives, engine="llm", model=model, window="60x30", align=False)
    assert_map_matches(map_, STREET, **TOLERANCES)


def test_merge_returns_an_empty_map_for_frames_without_lines(model):
    assert merge_frames(observe_scene([], build_poses_along_x(0, 20)), model).elements == ()


def test_merge_command_uses_the_shipped_model_without_importing_transformers(tmp_path):
    drive = lw.Drive.from_frames(observe_scene(STREET, build_poses_along_x(0, 40)))
    (log_path,) = lw.write_drives([drive], tmp_path / "drive.jsonl")
    script = "import sys; sys.modules['transformers'] = None; from laneweave.cli.app import main; main()"
    map_path = tmp_path / "map.json"
    subprocess.run([sys.executable, "-c", script, "merge", log_path, "--engine", "llm", "-o", map_path], check=True)
    assert_map_matches(lw.read_map(map_path), STREET, **TOLERANCES)


def test_merge_command_names_the_training_command_for_a_directory_without_a_model(run, tmp_path):
    _, _, stderr = run("merge", "x.jsonl", "--engine", "llm", "--model", tmp_path, "-o", tmp_path)
    assert "laneweave train llm" in stderr


def test_merge_command_suggests_the_llm_engine_for_its_checkpoint(run, tmp_path):
    _, _, stderr = run("merge", "x.jsonl", "--model", SHIPPED, "-o", tmp_path)
    assert "--engine llm" in stderr


def test_merge_command_names_the_missing_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    _, _, stderr = run("merge", "x.jsonl", "--engine", "llm", "-o", tmp_path)
    assert "pip install '.[llm]'" in stderr


def test_merge_meets_the_line_f1_floors_on_real_drives(model, shared):
    """The measured values are 62.9, 53.6 and 84.1."""
    drives = lw.read_drives(shared / "data/real-drives/drives")[::18]
    truths = lw.read_truths(shared / "data/real-drives/truth")
    maps = {drive.name: merge_frames(drive, model) for drive in drives}
    report = lw.evaluate(maps, {name: truths[name] for name in maps})
    assert report["divider"].line_f1 > 61
    assert report["boundary"].line_f1 > 49
    assert report["ped_crossing"].line_f1 > 76
