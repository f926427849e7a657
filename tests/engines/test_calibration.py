"""The learned engine's calibration for real detectors, and its restoration of the corners of crossings."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from engines.scenes import build_arc, build_line, build_poses_along_x, observe_scene

import laneweave as lw
from laneweave.engines.learned.calibration import IDENTITY_CALIBRATION, REAL_DETECTOR_CALIBRATION
from laneweave.engines.learned.crossing_corners import restore_crossing_corners
from laneweave.engines.learned.engine import LearnedEngine
from laneweave.engines.learned.weights import load_default_weights
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.training.merger.labels import compute_line_targets

ROUNDED_OUTLINE_M = shapely.get_coordinates(shapely.box(1.5, 1.5, 10.5, 2.5).buffer(1.5))
"""Its bounding box is 12 x 4 m, from the origin."""
L_SHAPED_OUTLINE_M = np.array([(0, 0), (12, 0), (12, 4), (4, 4), (4, 12), (0, 12), (0, 0)], float)


def build_merged_crossing(points_m, uncertainty_m):
    return lw.MapElement("ped_crossing", points_m, 0.5, uncertainty_m=uncertainty_m)


@pytest.mark.parametrize("yaw_rad", [0.0, 0.7, 2.5])
def test_restore_crossing_corners_returns_bounding_rectangle_with_heights(yaw_rad):
    rotation = np.array([[np.cos(yaw_rad), np.sin(yaw_rad)], [-np.sin(yaw_rad), np.cos(yaw_rad)]])
    offset_m = np.array([5e5, 4e6])
    points_m = np.insert(ROUNDED_OUTLINE_M @ rotation + offset_m, 2, 7.0, axis=1)
    restored_m = restore_crossing_corners(build_merged_crossing(points_m, 0.5), correction_gain=1.0).points
    corners_m = ((restored_m[:, :2] - offset_m) @ rotation.T).round(3)
    assert sorted(corners_m[:-1].tolist()) == [[0, 0], [0, 4], [12, 0], [12, 4]]
    assert shapely.Polygon(corners_m).area == pytest.approx(48)
    assert restored_m[-1].tolist() == restored_m[0].tolist()
    assert restored_m[:, 2].tolist() == [7.0] * 5


@pytest.mark.parametrize(
    ("points_m", "uncertainty_m", "correction_gain"),
    [(L_SHAPED_OUTLINE_M, 0.8, 1.0), (ROUNDED_OUTLINE_M, 0.02, 1.0), (ROUNDED_OUTLINE_M, 0.5, 0.0)],
    ids=["L shape", "low uncertainty", "noise-free detector"],
)
def test_restore_crossing_corners_keeps_outline_that_differs_beyond_its_error(points_m, uncertainty_m, correction_gain):
    crossing = build_merged_crossing(points_m, uncertainty_m)
    assert restore_crossing_corners(crossing, correction_gain) is crossing


def test_merge_restores_corners_of_noisy_elliptical_crossing():
    ellipse = build_line(*(build_arc(0, 0, 1) * (2, 7) + (40, 0)), category="ped_crossing")
    (crossing,) = lw.merge(observe_scene([ellipse], build_poses_along_x(0, 80), noise_m=0.2)).elements
    assert len(crossing.points) == 5
    assert shapely.Polygon(crossing.points).area == pytest.approx(4 * 14, rel=0.2)


@pytest.mark.parametrize(
    ("source", "expected"), [("mixed", REAL_DETECTOR_CALIBRATION), ("recorded", IDENTITY_CALIBRATION)]
)
def test_engine_calibrates_only_weights_trained_on_simulated_errors(source, expected):
    weights = replace(load_default_weights(), recipe=json.dumps({"source": source}))
    assert LearnedEngine.from_model(weights).calibration == expected


def test_scores_match_rates_on_real_sites_outside_tuning(shared):
    truths = lw.read_truths(shared / "data/real-drives/truth")
    residuals = []
    for name, truth in truths.items():
        if truth.site in ("singapore-hollandvillage", "singapore-queenstown"):
            elements = lw.merge(lw.read_drives(shared / f"data/real-drives/drives/{name}.jsonl")).elements
            category_ids = np.array([KNOWN_CATEGORIES.index(e.category) for e in elements])
            match_rates = compute_line_targets([element.points for element in elements], category_ids, truth)[:, 0]
            residuals.extend(match_rates - [element.score for element in elements])
    assert abs(np.mean(residuals)) < 0.08
