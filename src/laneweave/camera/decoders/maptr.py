"""MapTRv2's decoder: each layer refines every point of every polyline and classifies the polyline."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from laneweave.camera.decoders.polylines import PolylinePredictions, PolylineTargets
from laneweave.camera.decoders.queries import InitialQueries, LearnedQueries, ProposalQueries
from laneweave.camera.decoders.set_loss import build_matching_targets, compute_set_loss, match_queries
from laneweave.camera.networks.layers import Attention, DeformableAttention, build_mlp, encode_sinusoidal
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings

ONE_TO_MANY_QUERIES_PER_TARGET = 6
PRIOR_LOGIT = -4.6
HEAD_WIDTH = 32


class _DecoderLayer(nn.Module):
    """Decoupled self-attention, deformable cross-attention and a feed-forward network, each with post-norm."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.uses_proposals = settings.queries == "proposals"
        width = settings.width
        head_count = max(1, width // HEAD_WIDTH)
        self.across = Attention(width, head_count)  # Between instances.
        self.along = Attention(width, head_count)  # Between the points of an instance.
        self.look = DeformableAttention(width, settings.bev_width, width, settings.heads, settings.samples, 1.0)
        self.feed = build_mlp(width, 2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.move = build_mlp(width, width, settings.dimensions, output_gain=0.01)  # The point regression head.
        self.score = build_mlp(width, width, len(OUTPUT_CATEGORIES))
        nn.init.constant_(self.score.get_parameter("2.bias"), PRIOR_LOGIT)

    def forward(
        self, content: Tensor, positions: Tensor, reference_points: Tensor, bev: Tensor, instance_mask: Tensor | None
    ) -> Tensor:
        """Update the (B, N, P, width) ``content``, given position embeddings of the same shape."""
        if self.uses_proposals:  # Proposals read the BEV first, so that self-attention has features to exchange.
            content = self._add_and_normalize(
                0, content, self._attend_to_bev(content, positions, reference_points, bev)
            )
            content = self._add_and_normalize(1, content, self._attend_within_instances(content, positions))
            content = self._add_and_normalize(2, content, self._attend_between_means(content, positions))
        else:
            content = self._add_and_normalize(
                0, content, self._attend_between_points(content, positions, instance_mask)
            )
            content = self._add_and_normalize(1, content, self._attend_within_instances(content, positions))
            content = self._add_and_normalize(
                2, content, self._attend_to_bev(content, positions, reference_points, bev)
            )
        return self._add_and_normalize(3, content, self.feed(content))

    def _add_and_normalize(self, norm_index: int, content: Tensor, update: Tensor) -> Tensor:
        return self.norms[norm_index](content + self.dropout(update))

    def _attend_between_points(self, content: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """Attend between instances, separately for each point index."""
        keys = (content + positions).transpose(1, 2).flatten(0, 1)
        values = content.transpose(1, 2).flatten(0, 1)
        return self.across(keys, keys, values, mask).unflatten(0, (len(content), -1)).transpose(1, 2)

    def _attend_between_means(self, content: Tensor, positions: Tensor) -> Tensor:
        """Attend between instance means. Proposals of one line may be reversed, so their points do not correspond."""
        keys = (content + positions).mean(2)
        return self.across(keys, keys, content.mean(2))[:, :, None]

    def _attend_within_instances(self, content: Tensor, positions: Tensor) -> Tensor:
        keys = (content + positions).flatten(0, 1)
        return self.along(keys, keys, content.flatten(0, 1)).view_as(content)

    def _attend_to_bev(self, content: Tensor, positions: Tensor, reference_points: Tensor, bev: Tensor) -> Tensor:
        return self.look((content + positions).flatten(1, 2), reference_points.flatten(1, 2), bev).view_as(content)


class MapTrDecoder(nn.Module):
    """Decodes (B, bev_width, X, Y) features into ``settings.instances`` polylines per frame."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        self.queries = ProposalQueries(settings) if settings.queries == "proposals" else LearnedQueries(settings)
        if settings.queries == "proposals":
            self.position = nn.Linear(26, settings.width)
        self.layers = nn.ModuleList(_DecoderLayer(settings) for _ in range(settings.layers))

    def forward(self, bev: Tensor) -> PolylinePredictions:
        logits, points = self._run_layers(self.queries(bev, training=False))[-1]
        return PolylinePredictions(logits, points.clamp(0, 1))

    def compute_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        """Return the sum of every layer's one-to-one and one-to-many set losses, and the query initializer's loss."""
        queries = self.queries(bev, training=True)
        matching_targets = build_matching_targets(targets)
        count = self.settings.instances
        extent_m = self.settings.extent_m
        distance_aware = self.settings.queries == "proposals"
        losses = []
        for logits, points in self._run_layers(queries):
            with torch.autocast(bev.device.type, enabled=False):
                one_to_one = PolylinePredictions(logits[:, :count], points[:, :count])
                assignment = match_queries(one_to_one, matching_targets)
                losses.append(compute_set_loss(one_to_one, assignment, extent_m, distance_aware))
                if logits.shape[1] > count:
                    one_to_many = PolylinePredictions(logits[:, count:], points[:, count:])
                    extra_assignment = match_queries(one_to_many, matching_targets, ONE_TO_MANY_QUERIES_PER_TARGET)
                    losses.append(compute_set_loss(one_to_many, extra_assignment, extent_m))
        return torch.stack(losses).sum() + self.queries.compute_loss(queries, targets, assignment)

    def _run_layers(self, queries: InitialQueries) -> list[PolylinePredictions]:
        """Return every layer's predictions. One-to-one and one-to-many queries do not attend to each other."""
        content = queries.content
        reference_points = queries.reference_points
        is_extra = torch.arange(content.shape[1], device=content.device) >= self.settings.instances
        instance_mask = is_extra[:, None] == is_extra if content.shape[1] > self.settings.instances else None
        predictions = []
        for layer in self.layers:
            assert isinstance(layer, _DecoderLayer)
            positions = queries.position_embeddings
            if positions is None:
                positions = self._embed_reference_points(reference_points[..., :2])
            content = layer(content, positions, reference_points[..., :2], queries.bev, instance_mask)
            offsets = layer.move(content).float()
            if layer.uses_proposals:  # Proposals often end on the window's edge, where a logit offset has no effect.
                points = reference_points + 0.1 * offsets
            else:
                points = (reference_points.logit(1e-5) + offsets).sigmoid()
            predictions.append(PolylinePredictions(layer.score(content.mean(2)).float(), points))
            reference_points = points.detach()
        return predictions

    def _embed_reference_points(self, points: Tensor) -> Tensor:
        """Embed the position and the polyline tangent of (B, N, P, 2) normalized points."""
        tangents_m = torch.gradient(points, dim=2)[0] * points.new_tensor(self.settings.extent_m[:2])
        directions = tangents_m / (tangents_m.norm(dim=-1, keepdim=True) + 0.3)
        return self.position(torch.cat((encode_sinusoidal(points), directions), -1))
