"""Inference from camera logs to drive logs: select helpers, fuse their BEVs with the ego's, and decode polylines."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from laneweave.camera.checkpoint import load_model
from laneweave.camera.dataset import EncoderInput, read_images
from laneweave.camera.decoders.polylines import PolylinePredictions
from laneweave.camera.ego_origin import move_ego_origin
from laneweave.camera.elements import build_drives, build_elements, clip_to_coverage
from laneweave.camera.feature_cache import FeatureCache
from laneweave.camera.frame_index import PADDING_INDEX, FrameIndex, compute_processing_order, replace_padding_with_ego
from laneweave.camera.model import CameraModel
from laneweave.camera.networks.bev import Bev
from laneweave.camera.networks.fusion import FusionInput, fuse_features
from laneweave.camera.networks.selector import SelectorInputs, compute_uncertainty_maps
from laneweave.camera.segmentation.checkpoint import load_segmenter
from laneweave.camera.segmentation.segmenter import SurfaceSegmenter
from laneweave.camera.surface_context import SurfaceSource
from laneweave.camera.surface_maps import create_surface_source
from laneweave.model import Drive, Element
from laneweave.model.arrays import Floats, Ints
from laneweave.model.cameras import CameraLog
from laneweave.nn.devices import has_bfloat16
from laneweave.runtime.errors import InputError
from laneweave.runtime.filesystem import PathLike
from laneweave.runtime.progress import Progress, skip_progress

POLICIES = ("ovs", "closest", "random")
DEFAULT_HELPERS = 2
MAX_HELPERS = 8
CACHE_MEMORY_BYTES = 4 << 30
MAX_BEV_VALUES_PER_BATCH = 1_300_000


def perceive(
    logs: Iterable[CameraLog],
    *,
    model: CameraModel | PathLike | None = None,
    segmenter: SurfaceSegmenter | None = None,
    k: int | None = None,
    policy: str = "ovs",
    seed: int = 0,
    device: str | None = None,
    progress: Progress = skip_progress,
) -> list[Drive]:
    """Detect map elements in every frame of ``logs``, fusing each frame with ``k`` helper frames.

    Args:
        model: A directory written by ``train_camera``. The default is the shipped model for real and rendered
            images, and ``"rendered-only"`` names the shipped one that knows schematic renders only.
        segmenter: From ``load_segmenter``, for a model that reads surface classes. The default is the shipped one,
            whose backbone is downloaded on first use.
        k: Helpers per frame, from 0 to 8. The default is 2, or 0 for a model without fusion.
        policy: How helpers are selected: ``ovs`` (the model's selector), ``closest`` or ``random``.
        seed: Seed of the ``random`` policy.
        device: ``cpu`` or ``cuda``. The default is the GPU, if there is one.

    Returns:
        One drive per non-empty log.
    """
    predictor, helper_count, candidate_ids = prepare_inference(logs, model, k, policy, seed, device, segmenter)
    elements_by_frame: dict[int, list[Element]] = {}
    for ego_ids in predictor.iterate_batches(candidate_ids, progress=progress):
        helper_ids = predictor.select_helpers(ego_ids, candidate_ids, helper_count)
        elements_by_frame.update(zip(ego_ids.tolist(), predictor.predict_elements(ego_ids, helper_ids), strict=True))
    frame_index = predictor.frame_index
    return build_drives(frame_index.logs, map(elements_by_frame.pop, range(len(frame_index))))


class InferenceSetup(NamedTuple):
    """The arguments of ``perceive`` after validation."""

    predictor: FramePredictor
    helper_count: int
    candidate_ids: Ints
    """The frames that each ego selects its helpers from: (F, 8) for ``ovs``, else (F, helper_count)."""


def check_inference_options(k: int | None, policy: str, seed: int) -> None:
    """Raise ``InputError`` for the arguments of ``perceive`` that are invalid with any model."""
    if policy not in POLICIES:
        raise InputError(f"policy (--policy) must be one of {', '.join(POLICIES)}, got {policy!r}")
    if k not in (None, *range(MAX_HELPERS + 1)):
        raise InputError(f"k (-k) must be an integer from 0 to {MAX_HELPERS}, got {k!r}")
    if seed < 0:
        raise InputError(f"seed (--seed) must be 0 or greater, got {seed}")


def prepare_inference(
    logs: Iterable[CameraLog],
    model: CameraModel | PathLike | None,
    k: int | None,
    policy: str,
    seed: int,
    device: str | None,
    segmenter: SurfaceSegmenter | None = None,
) -> InferenceSetup:
    """Validate the arguments of ``perceive``, load the model and find each frame's helper candidates."""
    check_inference_options(k, policy, seed)
    logs = [log for log in logs if log.frames]
    if not logs:
        raise InputError("logs must contain at least one camera log with frames")
    model = model.eval() if isinstance(model, CameraModel) else load_model(model, device)
    logs = move_ego_origin(logs, model.settings.origin_x_m)
    has_fusion = model.settings.fusion != "none"
    if k is None:
        k = DEFAULT_HELPERS if has_fusion else 0
    elif k and not has_fusion:
        raise InputError(f"k (-k) must be 0 or omitted for a model with no fusion, got {k}")
    frame_index = FrameIndex(logs, model.settings.window)
    if k and policy == "ovs":
        if not model.selector.trained:
            raise InputError("policy (--policy) must be closest or random: this model's selector was never trained")
        candidate_ids = frame_index.candidates
    elif policy == "random":
        candidate_ids = frame_index.select_random_helpers(k, np.random.default_rng(seed))
    else:
        candidate_ids = frame_index.select_closest_helpers(k)
    segmenter = resolve_segmenter(model, segmenter)
    surface_source = create_surface_source(logs, segmenter, model.settings) if segmenter else None
    return InferenceSetup(FramePredictor(model, frame_index, surface_source=surface_source), k, candidate_ids)


def resolve_segmenter(model: CameraModel, segmenter: SurfaceSegmenter | None) -> SurfaceSegmenter | None:
    """Return ``segmenter`` or the shipped one, or ``None`` for a model that reads images."""
    if model.settings.encoder == "surfaces":
        return segmenter or load_segmenter(device=str(model.device))
    if segmenter:
        raise InputError("segmenter (--segmenter, --backbone) does not apply to a model that reads images: remove it")
    return None


class FramePredictor:
    """Runs a model on the frames of a ``FrameIndex``, encoding each frame once however many egos select it.

    BEVs and uncertainty maps are cached, so the model's encoder must not change during this object's lifetime.
    In the methods, ``ego_ids`` is (B,), ``helper_ids`` is (B, K), and ``pose_noise`` is added to the helpers' or
    candidates' relative x, y and yaw.
    """

    def __init__(
        self,
        model: CameraModel,
        frame_index: FrameIndex,
        memory_bytes: int = CACHE_MEMORY_BYTES,
        surface_source: SurfaceSource | None = None,
    ) -> None:
        """``surface_source`` is required if the model reads surface maps."""
        self.model = model
        self.surface_source = surface_source
        self.frame_index = frame_index
        self.feature_cache = FeatureCache(memory_bytes)
        row_count, column_count = model.settings.grid_shape
        self.batch_size = max(1, MAX_BEV_VALUES_PER_BATCH // (row_count * column_count * model.settings.bev_width))
        self._uncertainty_cache: dict[int, Tensor] = {}

    @contextmanager
    def use_inference_mode(self) -> Iterator[None]:
        """Disable gradients, and autocast to bfloat16 if the hardware supports it."""
        device = self.model.device
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            yield

    def iterate_batches(
        self, candidate_ids: Ints, ego_ids: Ints | None = None, progress: Progress = skip_progress
    ) -> Iterator[Ints]:
        """Yield batches of ``ego_ids`` (default: all frames), and evict frames from the caches after their last use.

        A batch uses its egos and their rows of the (F, K) ``candidate_ids``.
        """
        batches = self.split_into_batches(compute_processing_order(candidate_ids) if ego_ids is None else ego_ids)
        last_use = np.zeros(len(candidate_ids) + 1, np.int64)  # PADDING_INDEX addresses the extra entry.
        for batch_index, batch in enumerate(batches):
            last_use[batch] = last_use[candidate_ids[batch]] = batch_index
        for batch_index, batch in enumerate(progress(batches, "Mapping", len(batches))):
            yield batch
            used_ids = np.union1d(batch, candidate_ids[batch])
            expired_ids = used_ids[last_use[used_ids] == batch_index].tolist()
            self.feature_cache.discard_frames(expired_ids)
            for frame_id in expired_ids:
                self._uncertainty_cache.pop(frame_id, None)

    def encode_frames(self, frame_ids: Ints) -> Bev:
        """Return the BEVs of (B,) frames, rounded to the cache's bfloat16."""
        settings = self.model.settings
        device = self.model.device
        for batch in self._batch_uncached_frames(frame_ids, self.feature_cache):
            self.cache_frames(batch, self.read_inputs(batch))
        stacked = torch.stack([self.feature_cache[frame_id] for frame_id in frame_ids.tolist()])
        stacked = stacked.to(device).movedim(3, 1)
        parts = (stacked if has_bfloat16(device) else stacked.float()).tensor_split([settings.bev_width], 1)
        return Bev(*(part.contiguous(memory_format=torch.channels_last) for part in parts))

    def build_fusion_inputs(
        self, ego_ids: Ints, helper_ids: Ints, pose_noise: Floats | float = 0.0
    ) -> list[FusionInput]:
        """Return the egos' fusion input, followed by one input per helper slot."""
        ego = self.encode_frames(ego_ids)
        helpers = [self.encode_frames(slot_ids) for slot_ids in replace_padding_with_ego(ego_ids, helper_ids).T]
        ego_from_helpers = self.to_tensor(self.frame_index.compute_relative_poses(ego_ids, helper_ids) + pose_noise)
        return self.model.build_fusion_inputs(ego, helpers, ego_from_helpers)

    def predict_polylines(
        self, ego_ids: Ints, helper_ids: Ints, pose_noise: Floats | float = 0.0
    ) -> PolylinePredictions:
        """Decode the egos' BEVs after fusing them with their helpers'."""
        with self.use_inference_mode():
            return self.model.decoder(fuse_features(self.build_fusion_inputs(ego_ids, helper_ids, pose_noise)))

    def predict_elements(
        self, ego_ids: Ints, helper_ids: Ints, pose_noise: Floats | float = 0.0
    ) -> list[list[Element]]:
        """Return each ego's elements in its own frame. A model that reads surface maps adds marks."""
        model = self.model
        if model.mark_head is None:
            return build_elements(self.predict_polylines(ego_ids, helper_ids, pose_noise), model.settings)
        with self.use_inference_mode():
            features = fuse_features(self.build_fusion_inputs(ego_ids, helper_ids, pose_noise))
            predictions = model.decoder(features)
            mark_logits = model.mark_head(features, predictions.points)
        coverage_masks = (self.encode_frames(ego_ids).semantics > 0).any(1).cpu().numpy()
        frame_elements = build_elements(predictions, model.settings, mark_logits)
        return [
            clip_to_coverage(elements, is_covered, model.settings)
            for elements, is_covered in zip(frame_elements, coverage_masks, strict=True)
        ]

    def predict_uncertainty(self, frame_ids: Ints) -> Tensor:
        """Return the (*frame_ids.shape, 2, X / 2, Y / 2) uncertainty maps of frames decoded without helpers."""
        cache = self._uncertainty_cache
        for batch in self._batch_uncached_frames(frame_ids, cache):
            logits, points = self.predict_polylines(batch, np.empty((len(batch), 0), np.int64))
            maps = compute_uncertainty_maps(logits, points, self.model.settings)
            cache.update(zip(batch.tolist(), maps, strict=True))
        return torch.stack([cache[frame_id] for frame_id in frame_ids.ravel().tolist()]).unflatten(0, frame_ids.shape)

    def build_selector_inputs(self, ego_ids: Ints, pose_noise: Floats | float = 0.0) -> SelectorInputs:
        """Return the selector's arguments for the egos and their 8 region candidates."""
        candidate_ids = self.frame_index.candidates[ego_ids]
        maps = self.predict_uncertainty(np.column_stack((ego_ids, replace_padding_with_ego(ego_ids, candidate_ids))))
        poses = self.to_tensor(self.frame_index.compute_relative_poses(ego_ids, candidate_ids) + pose_noise)
        return SelectorInputs(maps[:, 0], maps[:, 1:], poses, self.to_tensor(candidate_ids != PADDING_INDEX).bool())

    def rank_candidates(self, ego_ids: Ints, pose_noise: Floats | float = 0.0) -> Ints:
        """Return (B, 8) indices into the egos' region candidates, by descending selector score."""
        with self.use_inference_mode():
            logits = self.model.selector(*self.build_selector_inputs(ego_ids, pose_noise))
        return logits.argsort(dim=1, descending=True, stable=True).cpu().numpy()

    def select_helpers(self, ego_ids: Ints, candidate_ids: Ints, count: int) -> Ints:
        """Return (B, count) helper ids from ``InferenceSetup.candidate_ids``, ranking only if there is a surplus."""
        if candidate_ids.shape[1] == count:
            return candidate_ids[ego_ids]
        return np.take_along_axis(candidate_ids[ego_ids], self.rank_candidates(ego_ids)[:, :count], 1)

    def read_inputs(self, frame_ids: Ints) -> EncoderInput:
        """Return the encoder's input for (B,) frames, on the CPU."""
        if self.model.settings.encoder == "surfaces":
            assert self.surface_source is not None
            return torch.from_numpy(np.stack(list(map(self.surface_source, frame_ids.tolist()))))
        return read_images([self.frame_index.frames[frame_id] for frame_id in frame_ids], self.model.settings)

    def cache_frames(self, frame_ids: Ints, inputs: EncoderInput) -> None:
        """Encode the result of ``read_inputs``, and add the BEVs to the cache."""
        model = self.model
        with self.use_inference_mode():
            bev = model.encoder(inputs.to(model.device)) if isinstance(inputs, Tensor) else model.encoder(inputs)[0]
        for frame_id, channels in zip(frame_ids.tolist(), torch.cat(bev, 1).movedim(1, 3), strict=True):
            self.feature_cache[frame_id] = channels.to("cpu", torch.bfloat16, copy=True).contiguous()

    def to_tensor(self, values: np.ndarray) -> Tensor:
        """Copy an array to the model's device as float32."""
        return torch.tensor(values, dtype=torch.float32, device=self.model.device)

    def _batch_uncached_frames(self, frame_ids: Ints, cache: Container[int]) -> list[Ints]:
        missing_ids = [frame_id for frame_id in np.unique(frame_ids).tolist() if frame_id not in cache]
        return self.split_into_batches(np.array(missing_ids))

    def split_into_batches(self, frame_ids: Ints) -> list[Ints]:
        """Return consecutive groups of at most ``batch_size`` frames."""
        return [frame_ids[start : start + self.batch_size] for start in range(0, len(frame_ids), self.batch_size)]
