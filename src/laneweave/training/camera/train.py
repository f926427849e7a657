"""Train OptiMVMap: resolve the recipe, run the stages and write the checkpoint."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from laneweave.camera.checkpoint import get_weights, load_model, save_model
from laneweave.camera.ego_origin import move_ego_origin
from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex
from laneweave.camera.inference import FramePredictor
from laneweave.camera.model import CameraModel
from laneweave.camera.networks.backbones import Segmenter, load_pretrained_resnet
from laneweave.camera.segmentation.checkpoint import load_segmenter
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.camera.settings import CameraSettings
from laneweave.model.cameras import CameraLog
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike, check_writable
from laneweave.runtime.progress import Progress, skip_progress
from laneweave.training.camera.presets import PRESETS, STAGES, Recipe
from laneweave.training.camera.protocol_truth import ProtocolTruth
from laneweave.training.camera.selector_labels import SUBSET_SIZE
from laneweave.training.camera.stages import StageTrainer
from laneweave.training.camera.surface_data import MAX_TOWN_COUNT, SurfaceData
from laneweave.training.camera.targets import TargetBuilder
from laneweave.training.config import (
    create_accelerator,
    get_preset,
    override_settings,
    resolve_model_directory,
    serialize_recipe,
    validate_seed,
)
from laneweave.training.loader import validate_workers
from laneweave.training.loop import create_checkpoint_directory


def train_camera(
    logs: Iterable[CameraLog],
    out: PathLike,
    *,
    preset: str = "small",
    steps: Mapping[str, int] | None = None,
    settings: Mapping[str, object] | None = None,
    start: PathLike | None = None,
    protocol: str | None = None,
    towns: int = 0,
    segmenter: SurfaceSegmenter | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
    progress: Progress = skip_progress,
) -> dict[str, float]:
    """Train a camera model on every frame of ``logs``, and write it to the directory ``out``.

    Intermediate checkpoints are written to a directory beside ``out``, from which an identical call resumes.

    Args:
        preset: ``small`` (trained from scratch), ``paper`` (on a pretrained ResNet-50), or ``surfaces`` (on the
            surface segmenter, as the default model is).
        steps: Step counts that override the preset's, by stage: ``encoder``, ``single``, ``fusion`` or ``selection``.
            0 skips a stage.
        settings: Overrides of the preset's ``CameraSettings``, such as ``{"queries": "masks"}``.
        start: A model directory whose weights initialize the weights of the same name.
        protocol: ``maptrv2`` or ``streammapnet``, to train on that project's ground truth, in its window.
        towns: For ``surfaces``, the number of generated towns to train on beside ``logs``, which may then be empty.
        segmenter: For ``surfaces``, as in ``perceive``.
        device: ``cpu`` or ``cuda``. The default is the GPU, if there is one.
        workers: Processes that load batches ahead of the step, or 0 for none. The default depends on the cores.

    Returns:
        The final loss of each stage that ran.
    """
    recipe = replace(build_recipe(preset, steps or {}, settings or {}), seed=validate_seed(seed))
    validate_workers(workers)
    out = resolve_model_directory(out)
    logs = [log for log in logs if log.frames]
    _check_training_data(logs, towns, recipe.settings)
    protocol_truth = None if protocol is None else ProtocolTruth(protocol)
    if protocol_truth:
        if towns:
            raise InputError(f"towns (--towns) must be 0 with protocol (--protocol), got {towns}")
        overrides = {"origin_x_m": protocol_truth.find_origin_x_m(logs), **(settings or {})}
        recipe = replace(recipe, settings=override_settings(recipe.settings, overrides))
    logs = move_ego_origin(logs, recipe.settings.origin_x_m)
    check_writable(out, is_directory=True)
    if recipe.stages["selection"].steps and not towns:
        _check_candidate_counts(FrameIndex(logs, recipe.settings.window))
    accelerator = create_accelerator(device)
    progress = progress if accelerator.is_main_process else skip_progress
    model = create_model(recipe.settings, recipe.seed)
    initial_weights = get_weights(load_model(start, "cpu")) if start else {}
    _copy_weights(model, initial_weights)
    if start and recipe.settings.encoder == "surfaces":
        # A fixed head makes a new encoder learn features like those that the start model's fusion reads.
        model.bev_head.requires_grad_(False)
    weight_sums = [float(tensor.detach().double().sum()) for tensor in initial_weights.values()]
    frame_keys = [(frame.token, frame.site_from_ego) for log in logs for frame in log.frames]
    checkpoint_directory = create_checkpoint_directory(out, recipe, frame_keys, towns, weight_sums, protocol)
    data = SurfaceData([], [])
    if recipe.settings.encoder == "surfaces":
        with accelerator.main_process_first():
            if logs:
                segmenter = segmenter or load_segmenter(device=device)
                data.add_camera_logs(logs, checkpoint_directory, recipe.settings, segmenter, progress)
            data.add_towns(towns, checkpoint_directory, recipe.settings, recipe.seed, progress)
        logs = data.logs
    frame_index = FrameIndex(logs, recipe.settings.window)
    trainer = StageTrainer(
        predictor=FramePredictor(model.to(accelerator.device), frame_index, surface_source=data.read_surface_map),
        targets=TargetBuilder(frame_index, model.settings, protocol_truth),
        recipe=recipe,
        checkpoint_directory=checkpoint_directory,
        accelerator=accelerator,
        progress=progress,
        workers=workers,
    )
    losses = {}
    for name in (name for name in STAGES if recipe.stages[name].steps):
        losses[name] = trainer.train_stage(name)
    if accelerator.is_main_process:
        provenance = {"protocol": protocol, "frames": len(frame_index), "losses": losses}
        save_model(model, out, serialize_recipe(recipe) | provenance)
        shutil.rmtree(checkpoint_directory)
    accelerator.wait_for_everyone()
    return losses


def build_recipe(preset: str, steps: Mapping[str, int], overrides: Mapping[str, object]) -> Recipe:
    """Return a preset with overridden step counts and settings. A model without fusion skips the selection stage."""
    recipe = get_preset(preset, PRESETS)
    for name, count in steps.items():
        if name not in STAGES or count < 0:
            raise InputError(
                f"steps (--steps) must be 0 or more, for the stages {', '.join(STAGES)}, got {name}={count}"
            )
    settings = override_settings(recipe.settings, overrides)
    if settings.fusion == "none":
        steps = {**steps, "selection": 0}
    stages = {name: replace(stage, steps=steps.get(name, stage.steps)) for name, stage in recipe.stages.items()}
    return replace(recipe, settings=settings, stages=stages)


def create_model(settings: CameraSettings, seed: int) -> CameraModel:
    """Return a randomly initialized model, with the pretrained backbone and segmenter that ``settings`` names."""
    segmenter = Segmenter(settings.segmenter) if settings.segmenter else None
    resnet = load_pretrained_resnet(settings.backbone) if settings.backbone else None
    settings = override_settings(settings, {"classes": segmenter.class_count} if segmenter else {})
    torch.manual_seed(seed)
    return CameraModel(settings, resnet, segmenter)


def _check_training_data(logs: list[CameraLog], town_count: int, settings: CameraSettings) -> None:
    if town_count and settings.encoder != "surfaces":
        raise InputError(f"towns (--towns) applies to the preset surfaces only, got {town_count}")
    if not 0 <= town_count <= MAX_TOWN_COUNT:
        raise InputError(f"towns (--towns) must be from 0 to {MAX_TOWN_COUNT:,}, got {town_count}")
    if not logs and not town_count:
        raise InputError("logs must contain at least one camera log with frames")
    for log in logs:
        if log.truth is None:
            raise InputError(
                f"the log {log.name!r} has no ground-truth map: pass truth= to read_camera_logs, or use --truth"
            )


def _check_candidate_counts(frame_index: FrameIndex) -> None:
    """Fail before the earlier stages run, because a rerun with other step counts cannot reuse their checkpoints."""
    max_count = (frame_index.candidates != PADDING_INDEX).sum(1).max()
    if max_count <= SUBSET_SIZE:
        raise InputError(
            f"the selection stage needs a frame with at least {SUBSET_SIZE + 1} helper candidates, got at most "
            f"{max_count}: skip it with steps={{'selection': 0}} (--steps selection=0)"
        )


def _copy_weights(model: CameraModel, initial_weights: Mapping[str, torch.Tensor]) -> None:
    """Overwrite the model's weights that have an entry in ``initial_weights``."""
    for name, tensor in get_weights(model).items():
        source = initial_weights.get(name, tensor)
        if source.shape != tensor.shape:
            raise InputError(
                f"the start model (--start) has shape {list(source.shape)} for {name}, expected {list(tensor.shape)}: "
                "use the preset and settings that it was trained with"
            )
        tensor.data.copy_(source)
