"""The OptiMVMap model: encoder, fusion, decoder and selector."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from laneweave.camera.decoders.maptr import MapTrDecoder
from laneweave.camera.decoders.marks import MarkHead
from laneweave.camera.decoders.polylines import PolylinePredictions, PolylineTargets
from laneweave.camera.decoders.ridges import RidgeDecoder
from laneweave.camera.decoders.vectormapnet import VectorMapNetDecoder
from laneweave.camera.networks.backbones import Segmenter
from laneweave.camera.networks.bev import Bev
from laneweave.camera.networks.encoder import Encoder
from laneweave.camera.networks.fusion import Fusion, FusionInput
from laneweave.camera.networks.layers import build_mask_head
from laneweave.camera.networks.selector import Selector
from laneweave.camera.networks.surface_encoder import SurfaceEncoder
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings

MARK_WEIGHT = 0.5


class Decoder(Protocol):
    """Maps (B, C, X, Y) BEV features to polylines, whether or not the features were fused."""

    def __call__(self, bev: Tensor) -> PolylinePredictions: ...

    def compute_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor: ...


_DECODER_TYPES: dict[str, Callable[[CameraSettings], Decoder]] = {
    "maptr": MapTrDecoder,
    "vectormapnet": VectorMapNetDecoder,
    "ridges": RidgeDecoder,
}


class CameraModel(nn.Module):
    """All trainable parts. ``bev_head`` is an auxiliary segmentation head that only the training losses use."""

    def __init__(self, settings: CameraSettings, resnet: Any = None, segmenter: Segmenter | None = None) -> None:
        super().__init__()
        self.settings = settings
        reads_surfaces = settings.encoder == "surfaces"
        self.encoder = SurfaceEncoder(settings) if reads_surfaces else Encoder(settings, resnet, segmenter)
        self.bev_head = build_mask_head(settings.bev_width, settings.bev_width // 2, len(OUTPUT_CATEGORIES))
        self.decoder: Decoder = _DECODER_TYPES[settings.decoder](settings)
        self.selector = Selector(settings)
        self.fusion = Fusion(settings)
        self.mark_head = MarkHead(settings.bev_width) if reads_surfaces else None

    @property
    def device(self) -> torch.device:
        return self.selector.trained.device

    def compute_map_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        """Return the decoder's loss on (B, C, X, Y) features, plus that of the marks if the model predicts them."""
        loss = self.decoder.compute_loss(bev, targets)
        return loss + MARK_WEIGHT * self.mark_head.compute_loss(bev, targets) if self.mark_head else loss

    def build_fusion_inputs(self, ego: Bev, helpers: Sequence[Bev], ego_from_helpers: Tensor) -> list[FusionInput]:
        """Return the ego's input followed by K helpers' inputs. ``ego_from_helpers`` is (B, K, 3) x, y and yaw."""
        inputs = [self.fusion.build_ego_input(ego)]
        for helper, ego_from_helper in zip(helpers, ego_from_helpers.unbind(1), strict=True):
            inputs.append(self.fusion.build_helper_input(ego, helper, ego_from_helper))
        return inputs
