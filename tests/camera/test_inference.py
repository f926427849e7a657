"""Inference: checkpoints, feature caching, invalid input and ``view_frame``."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from camera.builders import build_tiny_model, build_tiny_settings
from hypothesis import given, strategies as st
from PIL import Image, ImageColor
from torch.testing import assert_close

import laneweave as lw
from laneweave.camera import inference
from laneweave.camera.checkpoint import FILE_NAME, load_model, save_model
from laneweave.camera.dataset import read_images
from laneweave.camera.feature_cache import FeatureCache
from laneweave.camera.frame_index import FrameIndex
from laneweave.camera.inference import FramePredictor
from laneweave.camera.networks.backbones import Segmenter, load_pretrained_resnet
from laneweave.training.camera.train import create_model
from laneweave.visualization.camera_frame import HELPER_COLOR, UNCERTAINTY_COLOR, HelpedFrame, render_camera_frame_png


def concatenate_points(drives):
    return np.concatenate([drive.site_points_m() for drive in drives])


def build_single_shot_log(log, **shot_fields):
    """Return the log reduced to its first frame's first camera, with ``shot_fields`` replaced."""
    frame = log.frames[0]
    return replace(log, frames=(replace(frame, shots=(replace(frame.shots[0], **shot_fields),)),))


@pytest.mark.parametrize("overrides", [{}, {"decoder": "vectormapnet", "dimensions": 3}], ids=str)
def test_reloaded_checkpoint_gives_identical_output(logs, tmp_path, overrides):
    model = build_tiny_model(**overrides)
    save_model(model, tmp_path, {})
    expected_m = concatenate_points(lw.perceive(logs[:2], model=model, device="cpu"))
    assert len(expected_m) > 100
    assert np.array_equal(concatenate_points(lw.perceive(logs[:2], model=tmp_path, device="cpu")), expected_m)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda header, weights: header.update(format_version=2), "upgrade laneweave"),
        (lambda header, weights: header["settings"].update(width=32), "do not fit"),
        (lambda header, weights: header["settings"].update(cell_m=50.0), "8 to 512 cells"),
        (lambda header, weights: header["settings"].update(backbone="resnet"), "backbone='resnet' without one"),
        (lambda header, weights: weights.popitem(), "do not fit"),
        (lambda header, weights: weights["selector.trained"].fill_(torch.nan), "NaN"),
    ],
)
def test_load_model_rejects_corrupt_checkpoint(model_directory, tmp_path, corrupt, message):
    with safetensors.safe_open(model_directory / FILE_NAME, "pt") as file:
        header = json.loads(file.metadata()["laneweave"])
    weights = safetensors.torch.load((model_directory / FILE_NAME).read_bytes())
    corrupt(header, weights)
    safetensors.torch.save_file(weights, tmp_path / FILE_NAME, {"laneweave": json.dumps(header)})
    with pytest.raises(lw.InputError, match=f"{FILE_NAME}.*{message}"):
        load_model(tmp_path)


def test_load_model_rejects_missing_checkpoint(tmp_path):
    with pytest.raises(lw.InputError, match="expected a directory from `laneweave train camera`"):
        load_model(tmp_path)


def test_load_model_rejects_truncated_checkpoint(model_directory, tmp_path):
    (tmp_path / FILE_NAME).write_bytes((model_directory / FILE_NAME).read_bytes()[:-100])
    with pytest.raises(lw.InputError, match="not a valid checkpoint"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("load", "directory_fixture"),
    [(load_pretrained_resnet, "segmenter_directory"), (Segmenter, "resnet_directory"), (Segmenter, "tmp_path")],
)
def test_pretrained_loader_rejects_wrong_architecture(request, load, directory_fixture):
    with pytest.raises(lw.InputError, match="cannot load the model"):
        load(str(request.getfixturevalue(directory_fixture)))


@pytest.mark.parametrize(
    ("k", "policy"), [(0, "ovs"), (1, "ovs"), (5, "ovs"), (8, "ovs"), (2, "closest"), (8, "random")]
)
def test_perceive_encodes_each_frame_once(logs, encoded_frames, monkeypatch, k, policy):
    monkeypatch.setattr(inference, "MAX_BEV_VALUES_PER_BATCH", 3 * 32 * 16 * 16)
    drives = lw.perceive(logs, model=build_tiny_model(), k=k, policy=policy)
    assert len(encoded_frames) == len(set(encoded_frames)) == 8
    assert [drive.tokens for drive in drives] == [tuple(frame.token for frame in log.frames) for log in logs]


@pytest.mark.parametrize(("memory_bytes", "expected_file_count"), [(60_000, 6), (0, 8)])
def test_spilling_to_disk_preserves_predictions_and_leaves_cache_empty(
    logs, encoded_frames, tmp_path, monkeypatch, memory_bytes, expected_file_count
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = build_tiny_model()
    frame_index = FrameIndex(logs, model.settings.window)

    def predict_all_frames(memory_bytes):
        predictor = FramePredictor(model, frame_index, memory_bytes)
        predictor.batch_size = 2
        predictions = []
        file_counts = []
        for ego_ids in predictor.iterate_batches(frame_index.candidates):
            helper_ids = predictor.select_helpers(ego_ids, frame_index.candidates, 2)
            predictions.append(predictor.predict_polylines(ego_ids, helper_ids))
            file_counts.append(len(list(tmp_path.glob("*/*"))))
        assert len(predictor.feature_cache) == 0
        assert not list(tmp_path.glob("*/*"))
        return predictions, max(file_counts)

    expected, in_memory_file_count = predict_all_frames(1 << 30)
    predictions, file_count = predict_all_frames(memory_bytes)
    assert in_memory_file_count == 0
    assert file_count == expected_file_count
    assert len(encoded_frames) == 2 * 8
    assert_close(predictions, expected, atol=0, rtol=0)


@given(st.lists(st.integers(0, 5), max_size=20), st.integers(0, 40))
def test_feature_cache_returns_stored_tensors_within_memory_limit(frame_ids, memory_bytes):
    cache = FeatureCache(memory_bytes)
    stored_ids = set()
    for frame_id in frame_ids:
        if frame_id in stored_ids:
            assert cache[frame_id].tolist() == [frame_id] * (frame_id + 1)
            cache.discard_frames([frame_id])
        else:
            cache[frame_id] = torch.full((frame_id + 1,), frame_id, dtype=torch.int16)
        stored_ids ^= {frame_id}
        assert {key for key in range(6) if key in cache} == stored_ids
        assert sum(tensor.nbytes for tensor in cache._in_memory.values()) <= memory_bytes


@pytest.mark.parametrize("policy", ["ovs", "closest", "random"])
def test_perceive_with_empty_pool_equals_single_vehicle_result(logs, policy):
    single_frame_logs = [replace(logs[0], frames=logs[0].frames[:1])]
    expected_m, points_m = (
        concatenate_points(lw.perceive(single_frame_logs, model=build_tiny_model(), k=k, policy=policy)) for k in (0, 3)
    )
    assert len(expected_m) > 0
    assert np.array_equal(points_m, expected_m)


def test_pose_noise_moves_only_helpers(logs):
    model = build_tiny_model()
    frame_index = FrameIndex(logs, model.settings.window)
    predictor = FramePredictor(model, frame_index)
    ego_ids = np.array([0])
    helper_ids = frame_index.select_closest_helpers(1)[ego_ids]
    # With this noise, the helper's relative pose is x = 30 m, so it overlaps the front half of the window.
    pose_noise = np.array([30.0, 0, 0]) - frame_index.compute_relative_poses(ego_ids, helper_ids)
    with predictor.use_inference_mode():
        expected_ego, _ = predictor.build_fusion_inputs(ego_ids, helper_ids)
        ego, helper = predictor.build_fusion_inputs(ego_ids, helper_ids, pose_noise)
    assert torch.equal(ego.features, expected_ego.features)
    assert helper.logits[:, :, :16].isneginf().all()
    assert helper.logits[:, :, 16:].isfinite().all()


def test_encoder_batches_frames_with_different_cameras(logs):
    model = build_tiny_model()
    frames = [logs[0].frames[0], replace(logs[1].frames[0], shots=logs[1].frames[0].shots[1:3])]

    def encode_frames(frames):
        bev, _ = model.encoder(read_images(frames, model.settings))
        return bev.features

    assert_close(encode_frames(frames), torch.cat([encode_frames([frame]) for frame in frames]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("field", "write_file", "message"),
    [
        ("image", lambda path, valid: None, "cannot read the image"),
        ("image", lambda path, valid: path.write_bytes(b"<html>"), "cannot read the image"),
        ("image", lambda path, valid: path.write_bytes(b"P6 400 many 255 "), "cannot read the image"),
        ("image", lambda path, valid: path.write_bytes(valid[: len(valid) // 2]), "cannot read the image"),
        ("image", lambda path, valid: Image.new("RGB", (225, 400)).save(path), "225 x 400 pixels, but its calibration"),
        ("image", lambda path, valid: Image.new("I;16", (400, 225)).save(path), "more than 8 bits"),
        ("labels", lambda path, valid: Image.new("RGB", (40, 22)).save(path), "one channel"),
        ("labels", lambda path, valid: Image.new("L", (40, 22), 9).save(path), "contains class 9"),
    ],
)
def test_perceive_names_invalid_image_file(logs, tmp_path, field, write_file, message):
    path = tmp_path / "invalid.png"
    write_file(path, logs[0].frames[0].shots[0].image.read_bytes())
    with pytest.raises(lw.InputError, match=message) as error:
        lw.perceive([build_single_shot_log(logs[0], **{field: path})], model=build_tiny_model(semantics="labels"))
    assert str(path) in str(error.value)


def test_perceive_rejects_ovs_policy_with_untrained_selector(logs):
    model = build_tiny_model()
    model.selector.trained.zero_()
    with pytest.raises(lw.InputError, match="never trained"):
        lw.perceive(logs, model=model, k=1)


def test_perceive_rejects_helpers_for_model_without_fusion(logs):
    with pytest.raises(lw.InputError, match="no fusion, got 1"):
        lw.perceive(logs, model=build_tiny_model(fusion="none"), k=1)


def test_perceive_rejects_missing_label_image(logs):
    with pytest.raises(lw.InputError, match="has no label image"):
        lw.perceive([build_single_shot_log(logs[0], labels=None)], model=build_tiny_model(semantics="labels"), k=1)


def test_perceive_rejects_logs_without_frames(logs):
    with pytest.raises(lw.InputError, match="at least one camera log with frames"):
        lw.perceive([replace(logs[0], frames=())], model=build_tiny_model(), k=1)


@pytest.mark.parametrize(("policy", "expected_frame_count"), [("ovs", 7), ("random", 3)])
def test_view_frame_matches_perceive_and_encodes_only_candidates(
    dataset_root, tmp_path, encoded_frames, monkeypatch, policy, expected_frame_count
):
    monkeypatch.setattr(inference, "MAX_BEV_VALUES_PER_BATCH", 1)
    logs = lw.read_camera_logs(dataset_root)
    options = {"model": build_tiny_model(), "policy": policy, "seed": 3}
    frame = lw.view_frame(logs, logs[1].frames[1].token, tmp_path / "frame.png", **options)
    assert len(encoded_frames) == len(set(encoded_frames)) == expected_frame_count
    assert len(frame.ego_from_helpers) == 2
    assert Image.open(tmp_path / "frame.png").width == 1800
    assert np.abs(np.concatenate([element.points for element in frame.truth])).max(0) == pytest.approx((30, 15))
    for k, elements in ((0, frame.alone), (2, frame.helped)):
        expected_elements = list(lw.perceive(logs[:4], k=k, **options)[1].frames())[1].elements
        expected_m = np.array([element.points for element in expected_elements])
        assert np.array([element.points for element in elements]) == pytest.approx(expected_m)


def test_view_frame_renders_without_helpers_detections_or_truth(logs, tmp_path):
    log = replace(logs[0], frames=logs[0].frames[:1], truth=None)
    model = create_model(build_tiny_settings(), 0)
    frame = lw.view_frame([log], log.frames[0].token, tmp_path / "a.png", model=model, policy="closest")
    assert len(frame.ego_from_candidates) == len(frame.ego_from_helpers) == len(frame.truth) == 0
    assert Image.open(tmp_path / "a.png").width == 1800


def test_frame_image_has_x_axis_right_and_y_axis_up():
    uncertainty = np.zeros((4, 2))
    uncertainty[3, 1] = 1
    helper_poses = np.array([[-20.0, -10.0, 1.0]])
    frame = HelpedFrame("a", "ovs", lw.Window(-30, 30, -15, 15), uncertainty, [], [], [], helper_poses, helper_poses)
    pixels = np.asarray(Image.open(io.BytesIO(render_camera_frame_png(frame))))

    def locate_color_m(color, top_px, left_px):
        """Return the color's median position in a panel, right and down from the panel's center."""
        panel = pixels[top_px + 64 : top_px + 534, left_px + 14 : left_px + 886]
        position_px = np.median(np.argwhere((panel == ImageColor.getrgb(color)).all(-1)), axis=0)[::-1]
        return (position_px - (436, 235)) / (844 / 60)

    assert locate_color_m(UNCERTAINTY_COLOR, 0, 0) == pytest.approx((22.5, -7.5), abs=0.2)
    assert locate_color_m(HELPER_COLOR, 562, 900) == pytest.approx((-20, 10), abs=1)
