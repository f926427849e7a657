"""The losses of a model that reads surface maps. They add the marks."""

from torch import Tensor

from laneweave.training.camera.batches import FrameBatch
from laneweave.training.camera.losses import ENCODER_STAGE_BEV_WEIGHT, StageLosses

ENCODER_STAGE_MARK_WEIGHT = 0.3


class SurfaceStageLosses(StageLosses):
    """The encoder learns in the stages ``encoder`` and ``single``, and is frozen in ``fusion``."""

    def compute_encoder_loss(self, batch: FrameBatch) -> Tensor:
        model = self.predictor.model
        assert model.mark_head is not None
        features = model.encoder(batch.inputs).features
        mask_loss = self._compute_bev_mask_loss(features, batch.targets)
        mark_loss = model.mark_head.compute_loss(features, batch.targets)
        return ENCODER_STAGE_BEV_WEIGHT * mask_loss + ENCODER_STAGE_MARK_WEIGHT * mark_loss

    def compute_single_vehicle_loss(self, batch: FrameBatch) -> Tensor:
        model = self.predictor.model
        return model.compute_map_loss(model.encoder(batch.inputs).features, batch.targets)
