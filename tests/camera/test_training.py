"""Training targets, losses, stages and complete runs."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from camera.builders import (
    TINY_SETTINGS,
    build_steps,
    build_tiny_model,
    build_tiny_settings,
    find_changed_weights,
    zero_score_biases,
)
from camera.trajectories import build_log
from formats.dataset_maps import build_nuscenes_expansion
from torch.testing import assert_close

import laneweave as lw
from laneweave.camera import inference
from laneweave.camera.checkpoint import load_model
from laneweave.camera.dataset import read_images
from laneweave.camera.ego_origin import move_ego_origin
from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex
from laneweave.camera.image_transform import get_image_transform
from laneweave.camera.inference import FramePredictor
from laneweave.camera.networks.bev import warp_to_ego
from laneweave.camera.networks.selector import Selector
from laneweave.formats.ground_truth import LazyTruthMap
from laneweave.model.pose import build_planar_poses
from laneweave.training import loop
from laneweave.training.camera.batches import BatchBuilder, ExampleSample
from laneweave.training.camera.losses import StageLosses, compute_selection_loss
from laneweave.training.camera.presets import PRESETS, STAGES
from laneweave.training.camera.selector_labels import (
    EXAMPLE_COLUMNS,
    build_selector_examples,
    compute_mean_aps,
    compute_soft_labels,
    score_helper_subsets,
)
from laneweave.training.camera.targets import FrameTruth, TargetBuilder
from laneweave.training.camera.train import build_recipe, create_model


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for name, recipe in PRESETS.items():
        stages = {key: replace(stage, batch_size=2, accumulation_steps=1) for key, stage in recipe.stages.items()}
        monkeypatch.setitem(PRESETS, name, replace(recipe, stages=stages, labelled_frames=2))


def train_tiny_model(logs, out, steps, *, overrides=None, **options):
    losses = lw.train_camera(
        logs, out, steps=steps, settings=TINY_SETTINGS | (overrides or {}), device="cpu", **options
    )
    assert list(losses) == [name for name in STAGES if steps[name]]
    assert np.isfinite(list(losses.values())).all()
    return load_model(out, "cpu")


def compute_stage_loss(model, logs, recipe, stage, ego_ids):
    recipe = replace(recipe, settings=model.settings)
    predictor = FramePredictor(model, FrameIndex(logs, model.settings.window))
    targets = TargetBuilder(predictor.frame_index, model.settings)
    if stage == "selection":
        return evaluate_selection_loss(predictor, targets, ego_ids)
    batch = BatchBuilder(predictor, targets, recipe, stage).build_batch(
        ExampleSample(ego_ids, np.random.default_rng(0), 0)
    )
    losses = StageLosses(predictor, recipe)
    methods = (losses.compute_encoder_loss, losses.compute_single_vehicle_loss, losses.compute_fusion_loss)
    return methods[STAGES.index(stage)](batch)


def evaluate_selection_loss(predictor, targets, ego_ids):
    examples = build_selector_examples(predictor, targets, ego_ids)
    ego_maps, candidate_maps, poses, valid_mask, labels = (examples[name] for name in EXAMPLE_COLUMNS)
    logits = predictor.model.selector(ego_maps.float(), candidate_maps.float(), poses, valid_mask)
    return compute_selection_loss(logits, labels)


def get_top_level_modules(weight_names):
    return {name.split(".")[0] for name in weight_names}


def build_paper_overrides(backbone):
    return {"backbone": backbone, "image_width_px": 96, "image_height_px": 64, "extra_instances": 12, "fusion_heads": 2}


@pytest.mark.parametrize("mirror_axes", [[], [0], [1], [0, 1]])
def test_polyline_targets_are_mirrored_truth_in_ego_frame(mirror_axes):
    """The vehicle faces north. In its frame the line runs from x = 4.5 m to 9.5 m, at y = 3.5 m and z = 2 m."""
    truth = lw.Map([lw.MapElement("boundary", [(496.5, 4e6 + 4.5, 2.0), (496.5, 4e6 + 9.5, 2.0)])])
    settings = build_tiny_settings(cell_m=1.0, dimensions=3)
    log = build_log("a", (500, 4e6), yaws_rad=np.pi / 2, truth=lambda: truth)
    builder = TargetBuilder(FrameIndex([log], settings.window), settings)
    builder.get_polyline_targets(np.array([0]), mirror_axes)  # Mirroring must not modify the cached targets.
    (target,) = builder.get_polyline_targets(np.array([0]), mirror_axes)
    expected_m = np.linspace((4.5, 3.5, 2), (9.5, 3.5, 2), 6) * [-1 if axis in mirror_axes else 1 for axis in range(3)]
    assert target.category_ids.tolist() == [2]
    assert (target.points[0].numpy() - 0.5) * (60, 30, 20) == pytest.approx(expected_m, abs=1e-4)
    assert np.argwhere(target.masks[0].numpy() > 250).tolist() == sorted((expected_m[:, :2] + (29.5, 14.5)).tolist())


def test_lidar_depth_uses_nearest_return_and_matches_depth_image(logs):
    settings = build_tiny_settings()
    shot = logs[0].frames[0].shots[0]
    frame = replace(logs[0].frames[0], shots=(shot,))

    def compute_depth_bins(frame):
        builder = TargetBuilder(FrameIndex([replace(logs[0], frames=(frame,))], settings.window), settings)
        return builder.build_image_targets(np.array([0])).depth_bins[0].numpy()

    expected_bins = compute_depth_bins(frame)
    assert len(np.unique(expected_bins)) > 3
    has_depth = expected_bins >= 0
    offsets_m = get_image_transform(shot, settings).rays[has_depth] * (2.5 + 4 * expected_bins[has_depth])[:, None]
    returns_m = shot.ego_from_camera[:3, 3] + np.concatenate((offsets_m, 2 * offsets_m))
    lidar_frame = replace(frame, shots=(replace(shot, depth=None),), lidar=lambda: returns_m)
    assert np.array_equal(compute_depth_bins(lidar_frame), expected_bins)


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.2, 0.9, 0.3], [1, 0, 0, 1]), ([0.9, 0.9, 0.3], [1, 0.5, 0, 0.5])], ids=["best", "tie"]
)
def test_soft_labels_mark_best_subset_and_divide_ties(scores, expected):
    subsets = np.array([(0, 1), (0, 3), (1, 3)])
    assert compute_soft_labels(subsets, np.array(scores), 4) == pytest.approx(expected, abs=1e-6)


def test_subset_scores_equal_map_of_direct_inference_for_every_pair(logs):
    """The ground truth is the prediction with the last pair, so that pair has the best score."""
    model = build_tiny_model()
    for layer in model.fusion.attention:
        layer.attention.out.weight.data *= 100
    predictor = FramePredictor(model, FrameIndex(logs, model.settings.window))
    predictor.batch_size = 1
    candidate_ids = predictor.frame_index.candidates[0]
    valid_slots = np.flatnonzero(candidate_ids != PADDING_INDEX)

    def predict_with_slots(slots):
        return predictor.predict_polylines(np.array([0]), candidate_ids[None, slots])

    _, category_ids, points_m = predict_with_slots(valid_slots[-2:]).to_numpy(model.settings.extent_m)
    truth = FrameTruth(category_ids[0], list(points_m[0]))
    subsets, scores = score_helper_subsets(predictor, 0, truth)
    assert len({frozenset(pair) for pair in subsets.tolist()}) == math.comb(len(valid_slots), 2) == 15
    assert scores.tolist() == [compute_mean_aps(predict_with_slots(pair), truth, model.settings)[0] for pair in subsets]
    assert scores.min() < scores[-1] == scores.max()


def test_selection_loss_matches_equation_12_over_valid_slots():
    logits = torch.tensor([[math.log(3), -math.inf, math.log(4)]])
    labels = torch.tensor([[1.0, 0.0, 0.0]])
    assert compute_selection_loss(logits, labels).item() == pytest.approx(-(math.log(3 / 4) + math.log(1 / 5)) / 2)


def test_selection_stage_mirrors_maps_and_poses_consistently(logs, tmp_path, monkeypatch):
    scenes = []
    original_forward = Selector.forward

    def record_forward(selector, ego_maps, candidate_maps, poses, valid_mask):
        warped_maps, _ = warp_to_ego(candidate_maps.flatten(0, 1), poses.flatten(0, 1), selector.settings)
        # Every batch contains both examples, so the sum does not depend on their order.
        scenes.append(torch.cat((ego_maps[:, None], warped_maps.view_as(candidate_maps)), 1).sum(0))
        return original_forward(selector, ego_maps, candidate_maps, poses, valid_mask)

    monkeypatch.setattr(Selector, "forward", record_forward)
    train_tiny_model(logs, tmp_path / "model", build_steps(selection=16))
    reflections = [scenes[0].flip(axes) for axes in ((), (-1,), (-2,), (-2, -1))]
    matches = np.array([[torch.allclose(scene, other, atol=1e-4) for other in reflections] for scene in scenes])
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


@pytest.mark.parametrize(
    ("stage", "expected_modules"),
    [
        ("encoder", {"encoder", "bev_head"}),
        ("single", {"decoder"}),
        ("fusion", {"decoder", "fusion"}),
        ("selection", {"selector"}),
    ],
    ids=STAGES,
)
def test_stage_updates_only_its_modules_and_lowers_its_loss(logs, tmp_path, stage, expected_modules):
    model = train_tiny_model(logs, tmp_path / "model", build_steps(**{stage: 8}))
    initial_model = create_model(build_tiny_settings(), 0)
    assert get_top_level_modules(find_changed_weights(initial_model, model)) == expected_modules
    assert bool(model.selector.trained) == (stage == "selection")

    def evaluate_model(model):
        torch.manual_seed(0)
        with torch.no_grad():
            return compute_stage_loss(model, logs, PRESETS["small"], stage, np.arange(8))

    assert evaluate_model(model) < evaluate_model(initial_model)


def test_interrupted_run_resumes_to_identical_weights(logs, tmp_path, monkeypatch):
    # A resumed run encodes frames in different batches, and a convolution's rounding depends on the batch size.
    monkeypatch.setattr(inference, "MAX_BEV_VALUES_PER_BATCH", 1)
    steps = dict.fromkeys(STAGES, 2)
    expected_model = train_tiny_model(logs, tmp_path / "reference", steps)
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY_S", 0.0)
    completed_steps = []

    def interrupt_second_step(items, description, total):
        for item in items:
            if description.startswith("Stage") and total == 2 and item == 1:
                raise KeyboardInterrupt
            completed_steps.append(description)
            yield item

    for _ in STAGES:
        with pytest.raises(KeyboardInterrupt):
            train_tiny_model(logs, tmp_path / "resumed", steps, progress=interrupt_second_step)
    model = train_tiny_model(logs, tmp_path / "resumed", steps, progress=interrupt_second_step)
    assert not find_changed_weights(expected_model, model)
    assert [completed_steps.count(f"Stage: {name}") for name in STAGES] == [2] * 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["reference", "resumed"]


def test_workers_read_all_but_the_first_batch_and_change_no_weight(logs, tmp_path, monkeypatch):
    steps = build_steps(encoder=2, single=3, fusion=2)
    expected_model = train_tiny_model(logs, tmp_path / "reference", steps, workers=0)
    frames_read_by_trainer = []

    def record_frames(frames, settings):
        frames_read_by_trainer.append(len(frames))
        return read_images(frames, settings)

    monkeypatch.setattr(inference, "read_images", record_frames)
    assert not find_changed_weights(expected_model, train_tiny_model(logs, tmp_path / "model", steps, workers=2))
    assert frames_read_by_trainer[:2] == [2, 2]
    assert sum(frames_read_by_trainer[2:]) <= 2  # The fusion stage's first batch: `single` has cached 6 of 8 frames.


def test_maptrv2_protocol_centers_training_and_inference_on_nuscenes_lidar(logs, tmp_path, monkeypatch):
    """The vehicle stands at x = 10 m, beside two divider records that meet at x = 20 m."""
    path = tmp_path / "street.json"
    path.write_text(json.dumps(build_nuscenes_expansion()))
    frame = replace(logs[0].frames[0], site_from_ego=build_planar_poses(10, -2, 0), lidar=lambda: np.ones((1, 3)))
    street_logs = [replace(logs[0], frames=(frame,), truth=LazyTruthMap(path))]
    builders = []
    build_targets = TargetBuilder.build_image_targets
    monkeypatch.setattr(TargetBuilder, "build_image_targets", lambda *a: builders.append(a[0]) or build_targets(*a))
    model = train_tiny_model(street_logs, tmp_path / "model", build_steps(encoder=1), protocol="maptrv2")
    first_m, second_m, *_ = builders[0].get_frame_truth(0).polylines_m
    assert np.concatenate((first_m, second_m)) == pytest.approx(np.array([(x - 10.965, 2, 0) for x in (0, 20, 20, 40)]))
    assert lw.perceive(street_logs, model=model, k=0)[0].site_from_ego[0, :2, 3] == pytest.approx((10.965, -2))
    (moved,) = move_ego_origin(street_logs, 0.965)[0].frames
    assert moved.lidar() == pytest.approx(np.array([(0.035, 1, 1)]))
    assert moved.site_from_ego @ moved.shots[0].ego_from_camera == pytest.approx(
        frame.site_from_ego @ frame.shots[0].ego_from_camera
    )
    with pytest.raises(lw.InputError, match="needs a nuScenes map expansion file or an Argoverse 2"):
        train_tiny_model(logs, tmp_path / "other", build_steps(encoder=1), protocol="maptrv2")


def test_training_initializes_from_start_model(logs, tmp_path, model_directory):
    model = train_tiny_model(logs, tmp_path / "model", build_steps(single=1), start=model_directory, seed=5)
    assert get_top_level_modules(find_changed_weights(build_tiny_model(), model) - {"selector.trained"}) == {"decoder"}


def test_training_rejects_start_model_with_other_shapes(logs, tmp_path, model_directory):
    with pytest.raises(lw.InputError, match=r"start model \(--start\) has shape .* for decoder"):
        train_tiny_model(
            logs, tmp_path / "model", build_steps(single=1), start=model_directory, overrides={"width": 32}
        )


@pytest.mark.parametrize(
    "overrides",
    [
        {"fusion": "none"},
        {"fusion": "naive"},
        {"fusion": "cva", "queries": "masks", "extra_instances": 6},
        {"semantics": "labels", "semantic_pooling": "soft", "dimensions": 3},
        {"decoder": "vectormapnet"},
    ],
    ids=str,
)
def test_model_variant_trains_and_runs_inference(logs, tmp_path, overrides):
    model = train_tiny_model(logs, tmp_path / "model", build_steps(fusion=2), overrides=overrides)
    has_fusion = overrides.get("fusion") != "none"
    changed_modules = get_top_level_modules(find_changed_weights(create_model(model.settings, 0), model))
    assert changed_modules == ({"decoder", "fusion"} if has_fusion else {"decoder"})
    zero_score_biases(model)
    unfused_drive, fused_drive = (lw.perceive(logs, model=model, k=k, policy="closest")[0] for k in (0, None))
    assert next(unfused_drive.frames()).elements[0].points.shape == (6, overrides.get("dimensions", 2))
    assert np.array_equal(unfused_drive.lines.scores, fused_drive.lines.scores) != has_fusion


@pytest.mark.parametrize("source", ["own", "labels", "segmenter"])
def test_semantics_come_from_configured_source(logs, tmp_path, request, source):
    semantics = request.getfixturevalue("segmenter_directory") if source == "segmenter" else source
    model = train_tiny_model(logs, tmp_path / "model", build_steps(encoder=1), overrides={"semantics": semantics})
    assert model.settings.classes == (5 if source == "segmenter" else 8)

    def encode_semantics(frame):
        bev, _ = model.encoder(read_images([frame], model.settings))
        return bev.semantics

    frame = logs[0].frames[0]
    shot_pairs = zip(frame.shots, logs[1].frames[1].shots, strict=True)
    relabeled_frame = replace(frame, shots=tuple(replace(shot, labels=other.labels) for shot, other in shot_pairs))
    baseline = encode_semantics(frame)
    assert torch.equal(encode_semantics(relabeled_frame), baseline) == (source != "labels")
    model.encoder.class_head.weight.data.neg_()
    assert torch.equal(encode_semantics(frame), baseline) == (source != "own")


def test_paper_preset_loss_has_gradient_for_every_trainable_weight(logs, resnet_directory):
    settings = build_recipe("paper", {}, TINY_SETTINGS | build_paper_overrides(resnet_directory)).settings
    model = create_model(settings, 0).train()
    compute_stage_loss(model, logs, replace(PRESETS["paper"], helpers=(2,)), "fusion", np.array([0])).backward()
    parameters = dict(model.named_parameters())
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    without_gradient = {
        name
        for name, parameter in parameters.items()
        if (parameter.grad is None or not parameter.grad.any())
        and not name.startswith("selector.")
        and not name.endswith(("key.bias", "noise_scorer.4.bias"))  # A softmax cancels these, up to rounding.
    }
    assert without_gradient == frozen
    backbone = [name for name in parameters if ".trunk.resnet." in name]
    assert frozen == {
        name for name in backbone if any(key in name for key in ("embedder", "stages.0", "normalization"))
    }


def test_paper_preset_trains_and_reloads_without_backbone_directory(logs, tmp_path, resnet_directory):
    link = tmp_path / "resnet"
    link.symlink_to(resnet_directory)
    overrides = build_paper_overrides(str(link)) | {"cell_m": 0.75}  # The selector's ResNet-18 needs a larger grid.
    initial_model = create_model(build_recipe("paper", {}, TINY_SETTINGS | overrides).settings, 0)
    train_tiny_model(logs, tmp_path / "model", build_steps(fusion=2, selection=1), overrides=overrides, preset="paper")
    link.unlink()
    model = load_model(tmp_path / "model", "cpu")
    changed_weights = find_changed_weights(initial_model, model)
    assert get_top_level_modules(changed_weights) == {"encoder", "bev_head", "decoder", "fusion", "selector"}
    changed_backbone_weights = [name for name in changed_weights if ".trunk.resnet." in name]
    assert changed_backbone_weights
    assert all(name.endswith("convolution.weight") for name in changed_backbone_weights)
    assert [len(drive) for drive in lw.perceive(logs[:2], model=model, k=1)] == [2, 2]


def test_single_frame_with_empty_truth_trains_every_stage_except_selection(logs, tmp_path, encoded_frames):
    single_frame_logs = [replace(logs[0], frames=logs[0].frames[:1], truth=lambda: lw.Map([]))]
    with pytest.raises(lw.InputError, match="selection=0"):
        train_tiny_model(single_frame_logs, tmp_path / "model", dict.fromkeys(STAGES, 1))
    assert not encoded_frames
    assert not list(tmp_path.iterdir())
    model = train_tiny_model(single_frame_logs, tmp_path / "model", build_steps(encoder=1, single=1, fusion=2))
    assert_close(model.selector.trained, torch.zeros(()))
