"""The mark and colour of each polyline, read from the BEV along it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.decoders.polylines import PolylineTargets
from laneweave.camera.networks.bev import sample_bilinear
from laneweave.camera.networks.layers import build_mlp
from laneweave.model.attributes import Attributes

MIN_LOGIT = 0.6
"""An attribute is left out where its probability is between 0.35 and 0.65."""
_VALUES_BY_ATTRIBUTE = {"mark": ("solid", "dashed"), "color": ("white", "yellow")}
"""Each attribute's value for a negative and for a positive logit."""


class MarkHead(nn.Module):
    """Classifies each point of a polyline and averages the logits."""

    def __init__(self, bev_width: int) -> None:
        super().__init__()
        self.classify = build_mlp(bev_width, 2 * bev_width, len(_VALUES_BY_ATTRIBUTE))

    def forward(self, bev: Tensor, points: Tensor) -> Tensor:
        """Return (B, N, 2) logits of dashed and of yellow, for (B, N, P, D) normalized points."""
        return self.classify(sample_bilinear(bev, points[..., :2]).movedim(1, 3)).float().mean(2)

    def compute_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        """Return the binary cross-entropy along the true lines, over the attributes that they have."""
        points = nn.utils.rnn.pad_sequence([target.points for target in targets], True)
        marks = [target.marks for target in targets if target.marks is not None]
        labels = nn.utils.rnn.pad_sequence(marks, True, torch.nan)
        is_known = labels.isfinite()
        logits = self(bev, points)[is_known]
        total = functional.binary_cross_entropy_with_logits(logits, labels[is_known], reduction="sum")
        return total / max(1, len(logits))


def encode_marks(attributes: Attributes) -> list[float]:
    """Return a true line's labels: 0 or 1, or NaN if it lacks the attribute. A double line counts as a single one.

    A line without paint gets 0.5, so that no mark is reported where a divider is only inferred.
    """
    if attributes.get("mark") == "none":
        return [0.5] * len(_VALUES_BY_ATTRIBUTE)
    return [
        {negative: 0.0, positive: 1.0}.get(str(attributes.get(name)).removeprefix("double_"), torch.nan)
        for name, (negative, positive) in _VALUES_BY_ATTRIBUTE.items()
    ]


def decode_marks(logits: Sequence[float]) -> Attributes:
    """Return the attributes that one line's logits support."""
    pairs = zip(_VALUES_BY_ATTRIBUTE.items(), logits, strict=True)
    return {name: values[logit > 0] for (name, values), logit in pairs if abs(logit) >= MIN_LOGIT}
