"""A dense decoder: it predicts a heatmap per category, and vectorizes the ridges and regions in them."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from laneweave.camera.decoders.polylines import PolylinePredictions, PolylineTargets
from laneweave.camera.decoders.set_loss import compute_mask_loss
from laneweave.camera.decoders.vectorization import outline_regions, trace_ridges
from laneweave.camera.networks.layers import Conv, ResidualBlock, build_mask_head, upsample_like
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings
from laneweave.geometry.polyline import resample_by_count
from laneweave.model.categories import BOUNDARY, CROSSING, DIVIDER

_CROSSING_ID = OUTPUT_CATEGORIES.index(CROSSING)
_MAX_TURN_RAD = {DIVIDER: 0.2, BOUNDARY: 0.9}
"""Per cell. Kerbs have sharp corners, while a divider must run straight through a fork."""
_LOGIT_OFFSETS = {DIVIDER: -1.2, BOUNDARY: 0.0, CROSSING: -0.8}
"""The loss favours recall. That suits boundaries, which never end, but makes the others run on."""
_LOSS_WEIGHT = 20.0
_POSITIVE_WEIGHT = 2.0
_DICE_WEIGHT = 0.1
_EMPTY_LOGIT = -20.0


class RidgeDecoder(nn.Module):
    """Its evidence is local, so it needs little training and carries over to road layouts that it never saw.

    The heatmap of a line category peaks along the lines, and that of crossings covers their interiors.
    """

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.bev_width
        self.context = nn.Sequential(Conv(width, width, 3, 2), ResidualBlock(width, 2), Conv(width, width, 1, gain=0.3))
        self.heatmaps = build_mask_head(width, width // 2, len(OUTPUT_CATEGORIES))

    def forward(self, bev: Tensor) -> PolylinePredictions:
        offsets = torch.tensor([_LOGIT_OFFSETS[category] for category in OUTPUT_CATEGORIES])[:, None, None]
        heatmaps = (self.compute_logits(bev).detach().float().cpu() + offsets).sigmoid().contiguous().numpy()
        frames = zip(*map(self._vectorize_frame, heatmaps), strict=True)
        return PolylinePredictions(*(torch.from_numpy(np.stack(arrays)).to(bev.device) for arrays in frames))

    def compute_logits(self, bev: Tensor) -> Tensor:
        """Return (B, categories, X, Y) heatmap logits."""
        return self.heatmaps(bev + upsample_like(self.context(bev), bev))

    def compute_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        masks = torch.stack([target.build_category_masks(len(OUTPUT_CATEGORIES)) for target in targets])
        areas = torch.from_numpy(np.stack([self._fill_crossings(target) for target in targets])).to(masks.device)
        # Without its outline, a crossing stays apart from one that it touches.
        masks[:, _CROSSING_ID] = areas * (1 - masks[:, _CROSSING_ID])
        logits = self.compute_logits(bev)
        return _LOSS_WEIGHT * compute_mask_loss(logits, masks, _POSITIVE_WEIGHT, _DICE_WEIGHT)

    def _fill_crossings(self, target: PolylineTargets) -> np.ndarray:
        area = np.zeros(self.settings.grid_shape, np.float32)
        for ring in target.points[target.category_ids == _CROSSING_ID].cpu().numpy():
            cv2.fillPoly(area, [np.rint(ring[:, 1::-1] * area.shape[::-1] - 0.5).astype(np.int32)], 1.0)
        return area

    def _vectorize_frame(self, heatmaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, categories) logits and (N, P, D) normalized points of the best lines, padded to N."""
        settings = self.settings
        lines = [
            (line, category_id)
            for category_id, (category, heatmap) in enumerate(zip(OUTPUT_CATEGORIES, heatmaps, strict=True))
            for line in (
                outline_regions(heatmap) if category == CROSSING else trace_ridges(heatmap, _MAX_TURN_RAD[category])
            )
        ]
        lines.sort(key=lambda entry: -entry[0].score)
        logits = np.full((settings.instances, len(OUTPUT_CATEGORIES)), _EMPTY_LOGIT, np.float32)
        # Padding lies outside the window, so that it adds nothing to an uncertainty map.
        points = np.full((settings.instances, settings.points, settings.dimensions), -1.0, np.float32)
        for index, ((cells, score), category_id) in enumerate(lines[: settings.instances]):
            logits[index, category_id] = np.log(score / (1 - score))
            points[index] = 0.5
            points[index, :, :2] = ((resample_by_count(cells, settings.points) + 0.5) / settings.grid_shape).clip(0, 1)
        return logits, points
