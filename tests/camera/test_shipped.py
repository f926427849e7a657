"""Size and accuracy of the shipped camera models."""

from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

import laneweave as lw
from laneweave.camera.checkpoint import FILE_NAME, RENDERED_ONLY, SHIPPED, load_model
from laneweave.camera.frame_index import FrameIndex
from laneweave.camera.inference import FramePredictor
from laneweave.camera.segmentation.backbone import DEFAULT_BACKBONE
from laneweave.camera.surface_maps import quantize_probabilities
from laneweave.model.surface_classes import SurfaceClass

# Measured mAP in float32: 63.7 without helpers and 77.2 with two. The margin allows for processors with bfloat16.
MIN_SINGLE_VEHICLE_AP = 62.0
MIN_TWO_HELPER_AP = 75.5
MIN_HELPER_GAIN = 11.5


@pytest.mark.parametrize("directory", [SHIPPED, SHIPPED / RENDERED_ONLY], ids=["default", RENDERED_ONLY])
def test_shipped_checkpoint_is_small_and_contains_no_paths(directory):
    assert (directory / FILE_NAME).stat().st_size < 16e6
    with safe_open(directory / FILE_NAME, "pt") as file:
        assert "/" not in "".join(file.metadata().values())


def test_rendered_only_model_meets_accuracy_floors_on_held_out_towns(tmp_path):
    lw.simulate_cameras(tmp_path, towns=0, test_towns=2, frames=4, seed=7)
    logs = lw.read_camera_logs(tmp_path)
    truths = {log.site: log.truth() for log in logs}
    model = load_model(RENDERED_ONLY, "cpu")

    def compute_mean_ap(k):
        drives = lw.perceive(logs, model=model, k=k)
        return lw.evaluate_frames(drives, truths, window=model.settings.window).overall.ap

    single_vehicle_ap = compute_mean_ap(0)
    two_helper_ap = compute_mean_ap(2)
    assert single_vehicle_ap > MIN_SINGLE_VEHICLE_AP
    assert two_helper_ap > MIN_TWO_HELPER_AP
    assert two_helper_ap - single_vehicle_ap > MIN_HELPER_GAIN


def test_default_model_finds_the_lines_and_marks_of_a_straight_road(logs):
    x_m, y_m = np.meshgrid(np.arange(-29.9, 30, 0.2), np.arange(-14.9, 15, 0.2), indexing="ij")
    classes = np.where(np.abs(y_m) < 7, SurfaceClass.ROAD, SurfaceClass.OTHER_GROUND)
    classes[np.abs(np.abs(y_m) - 7.1) < 0.1] = SurfaceClass.KERB
    classes[np.abs(y_m - 1.9) < 0.1] = SurfaceClass.YELLOW_PAINT
    classes[(np.abs(y_m + 1.7) < 0.1) & (x_m % 9 < 3)] = SurfaceClass.WHITE_PAINT
    surface_map = quantize_probabilities(np.eye(len(SurfaceClass))[classes])
    model = load_model(device="cpu")
    predictor = FramePredictor(model, FrameIndex(logs, model.settings.window), surface_source=lambda _: surface_map)
    (elements,) = predictor.predict_elements(np.array([0]), np.empty((1, 0), int))
    lines = sorted((element for element in elements if element.score > 0.4), key=lambda line: line.points[0, 1])
    assert [(line.category, dict(line.attributes)) for line in lines] == [
        ("boundary", {}),
        ("divider", {"mark": "dashed", "color": "white"}),
        ("divider", {"mark": "solid", "color": "yellow"}),
        ("boundary", {}),
    ]
    assert [np.median(line.points[:, 1]) for line in lines] == pytest.approx([-7, -1.7, 1.9, 7], abs=0.2)
    assert all(np.ptp(line.points[:, 0]) > 45 for line in lines)


def test_default_model_maps_the_dividers_of_real_images(shared):
    if not isinstance(try_to_load_from_cache(DEFAULT_BACKBONE, "model.safetensors"), str):
        pytest.skip(f"{DEFAULT_BACKBONE} is not in the Hugging Face cache, and tests download nothing")
    log = next(log for log in lw.read_camera_logs(shared / "data/nuscenes-mini") if log.name == "scene-0103")
    drives = lw.perceive([replace(log, frames=log.frames[::4])])
    report = lw.evaluate(lw.merge(drives), shared / "data/real-drives/truth/scene-0103.json")
    assert report["divider"].length_f1 > 45
