"""The batch loss of each training stage (equations 11 and 12)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from laneweave.camera.dataset import IGNORE_LABEL, ImageBatch
from laneweave.camera.decoders.polylines import PolylineTargets
from laneweave.camera.decoders.set_loss import compute_mask_loss
from laneweave.camera.inference import FramePredictor
from laneweave.camera.networks.bev import Bev
from laneweave.camera.networks.fusion import fuse_features
from laneweave.camera.settings import OUTPUT_CATEGORIES
from laneweave.training.camera.batches import FrameBatch
from laneweave.training.camera.presets import Recipe
from laneweave.training.camera.targets import IGNORE_DEPTH_BIN

IMAGE_LINE_WEIGHT = 2.0
IMAGE_CLASS_WEIGHT = 0.5
BEV_POSITIVE_WEIGHT = 4.0
ENCODER_STAGE_BEV_WEIGHT = 10


@dataclass(frozen=True)
class StageLosses:
    """Losses of the ``encoder``, ``single`` and ``fusion`` stages, for batches on the model's device."""

    predictor: FramePredictor
    recipe: Recipe

    def compute_encoder_loss(self, batch: FrameBatch) -> Tensor:
        """Return the dense losses only. The BEV loss dominates, so that the image features are optimized for it."""
        bev, image_loss = self._encode_with_image_loss(batch)
        return ENCODER_STAGE_BEV_WEIGHT * self._compute_bev_mask_loss(bev.features, batch.targets) + image_loss

    def compute_single_vehicle_loss(self, batch: FrameBatch) -> Tensor:
        """Return the decoder's loss on unfused BEVs, plus the dense losses unless the encoder is frozen."""
        if batch.inputs is None:
            return self._compute_cached_loss(self.predictor.encode_frames(batch.frames.ego_ids).features, batch)
        bev, image_loss = self._encode_with_image_loss(batch)
        dense_loss = image_loss + self._compute_bev_mask_loss(bev.features, batch.targets)
        return dense_loss + self.predictor.model.compute_map_loss(bev.features, batch.targets)

    def compute_fusion_loss(self, batch: FrameBatch) -> Tensor:
        """Return the decoder's loss on fused BEVs, plus the dense losses unless the encoder is frozen."""
        predictor = self.predictor
        ego_ids, helper_ids, pose_noise, _ = batch.frames
        if batch.inputs is None:
            features = fuse_features(predictor.build_fusion_inputs(ego_ids, helper_ids, pose_noise))
            return self._compute_cached_loss(features, batch)
        batch_size = len(ego_ids)
        ego_targets = batch.targets[:batch_size]
        bev, total = self._encode_with_image_loss(batch)
        ego, *helpers = map(Bev, bev.features.split(batch_size), bev.semantics.split(batch_size), strict=True)
        poses = predictor.to_tensor(predictor.frame_index.compute_relative_poses(ego_ids, helper_ids) + pose_noise)
        inputs = predictor.model.build_fusion_inputs(ego, helpers, poses)
        if helpers:
            total = total + self._compute_bev_mask_loss(bev.features[batch_size:], batch.targets[batch_size:])
        total = total + self._compute_bev_mask_loss(inputs[0].features, ego_targets)
        features = fuse_features(inputs)
        total = total + self._compute_bev_mask_loss(features, ego_targets)
        return total + predictor.model.compute_map_loss(features, ego_targets)

    def _compute_cached_loss(self, features: Tensor, batch: FrameBatch) -> Tensor:
        """Return the decoder's loss on features from the frozen encoder, which are mirrored here."""
        if batch.frames.mirror_axes:
            features = features.flip([2 + axis for axis in batch.frames.mirror_axes])
        return self.predictor.model.compute_map_loss(features, batch.targets)

    def _compute_bev_mask_loss(self, features: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        masks = torch.stack([target.build_category_masks(len(OUTPUT_CATEGORIES)) for target in targets])
        return compute_mask_loss(self.predictor.model.bev_head(features), masks, BEV_POSITIVE_WEIGHT)

    def _encode_with_image_loss(self, batch: FrameBatch) -> tuple[Bev, Tensor]:
        """Encode color-jittered images. Return the BEVs and the image-space depth, line and class loss."""
        inputs = batch.inputs
        targets = batch.image_targets
        assert isinstance(inputs, ImageBatch) and targets is not None and batch.color_gains is not None
        images = (inputs.images * batch.color_gains).clamp_(max=255)
        bev, predictions = self.predictor.model.encoder(inputs._replace(images=images))
        depth_loss = _compute_nll_loss(predictions.depth_log_probabilities, targets.depth_bins, IGNORE_DEPTH_BIN)
        line_loss = compute_mask_loss(predictions.line_logits[:, 0], targets.line_masks, 1.0)
        class_log_probabilities = predictions.class_logits.float().log_softmax(1).movedim(1, 3)
        class_loss = _compute_nll_loss(class_log_probabilities, targets.class_ids, IGNORE_LABEL)
        total = self.recipe.depth_weight * depth_loss + IMAGE_LINE_WEIGHT * line_loss + IMAGE_CLASS_WEIGHT * class_loss
        return bev, total


def compute_selection_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy of equation 12, ignoring empty slots, whose logits are -inf."""
    valid_mask = logits.isfinite()
    return functional.binary_cross_entropy_with_logits(logits[valid_mask], labels[valid_mask])


def _compute_nll_loss(log_probabilities: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Return the mean negative log-likelihood of (N, h, w) labels, or zero if all are ignored."""
    total = functional.nll_loss(
        log_probabilities.flatten(0, 2), labels.flatten(), ignore_index=ignore_index, reduction="sum"
    )
    return total / (labels != ignore_index).sum().clamp(min=1)
