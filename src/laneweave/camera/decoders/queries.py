"""Query initialization for the MapTR decoder: learned embeddings, or polyline proposals regressed from the BEV."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.decoders.polylines import PolylineTargets, compute_point_distances_m
from laneweave.camera.decoders.set_loss import POINT_WEIGHT, Assignment, compute_mask_loss
from laneweave.camera.networks.bev import compute_cell_centers
from laneweave.camera.networks.layers import (
    Attention,
    Conv,
    ResidualBlock,
    build_mask_head,
    build_mlp,
    encode_sinusoidal,
    upsample_like,
)
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings

SEEDS_PER_QUERY = 3
DUPLICATE_DISTANCE_M = 0.9
TRAINING_SEEDS_PER_LINE = 6
HEATMAP_WEIGHT = 20.0


class InitialQueries(NamedTuple):
    """The decoder's input: N instance queries of P points for each of B frames."""

    content: Tensor
    """(B, N, P, width)."""
    reference_points: Tensor
    """(B, N, P, D), normalized."""
    position_embeddings: Tensor | None
    """(B, N, P, width), or ``None`` if every layer derives them from its reference points."""
    bev: Tensor
    """(B, bev_width, X, Y) features that the queries attend to."""
    auxiliary_maps: tuple[Tensor, ...]
    """Intermediate outputs for the initializer's ``compute_loss``."""


class LearnedQueries(nn.Module):
    """MapTRv2's hierarchical queries: the sum of an instance embedding and a point embedding.

    With ``queries="masks"``, BEV features pooled under predicted instance masks are added to the content, as in MGMap.
    """

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        self.instances = nn.Embedding(settings.instances + settings.extra_instances, 2 * settings.width)
        self.points = nn.Embedding(settings.points, 2 * settings.width)
        self.reference = nn.Linear(settings.width, settings.dimensions)
        self.masks = build_mask_head(settings.bev_width, settings.bev_width // 2, settings.instances)
        if settings.queries == "masks":
            self.pooled = nn.Linear(settings.bev_width, settings.width)

    def forward(self, bev: Tensor, training: bool) -> InitialQueries:
        """If ``training``, the one-to-many queries follow the one-to-one queries."""
        count = self.settings.instances
        uses_mask_pooling = self.settings.queries == "masks"
        embeddings = self.instances.weight[: None if training else count, None] + self.points.weight
        position_embeddings, content = embeddings.expand(len(bev), -1, -1, -1).chunk(2, -1)
        auxiliary_maps: tuple[Tensor, ...] = (self.masks(bev),) if training or uses_mask_pooling else ()
        if uses_mask_pooling:
            (mask_logits,) = auxiliary_maps
            weights = mask_logits.flatten(2).float().sigmoid()
            pooled = self.pooled(weights / weights.sum(2, keepdim=True).clamp(min=1e-6) @ bev.flatten(2).mT.float())
            content = torch.cat((content[:, :count] + pooled[:, :, None], content[:, count:]), 1)
        reference_points = self.reference(position_embeddings).float().sigmoid()
        return InitialQueries(content, reference_points, position_embeddings, bev, auxiliary_maps)

    def compute_loss(
        self, queries: InitialQueries, targets: Sequence[PolylineTargets], assignment: Assignment
    ) -> Tensor:
        """Return the BEV instance segmentation loss between matched queries' masks and their targets' masks."""
        (mask_logits,) = queries.auxiliary_maps
        target_masks = [
            target.masks[assignment.target_indices[assignment.frame_indices == frame]]
            for frame, target in enumerate(targets)
        ]
        matched_logits = mask_logits[assignment.frame_indices, assignment.query_indices]
        return compute_mask_loss(matched_logits, torch.cat(target_masks) / 255, 1.0, dice_weight=2.0)


class _SelfAttentionBlock(nn.Module):
    """A pre-norm transformer block, which gives each coarse cell a receptive field of the entire window."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width, 2)
        self.feed = build_mlp(width, 2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.norms[0](tokens)
        tokens = tokens + self.attention(normalized, normalized, normalized)
        return tokens + self.feed(self.norms[1](tokens))


class ProposalQueries(nn.Module):
    """A U-Net predicts a heatmap per category. Its peaks are seed points, and each seed regresses a whole polyline.

    Learned queries need hundreds of thousands of frames to converge. Here every point on a line is trained to regress
    the line, which gives many training examples per frame and needs no matching.
    """

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        bev_width = settings.bev_width
        coarse_width = width * 3 // 2
        # The U-Net, with self-attention at its coarsest scale.
        self.down = nn.Sequential(Conv(bev_width, width, 3, 2, gain=1.4), nn.ReLU())
        self.deeper = nn.Sequential(Conv(width, coarse_width, 3, 2), ResidualBlock(coarse_width))
        self.place = nn.Linear(24, coarse_width)  # Embeds cell positions.
        self.overview = nn.Sequential(
            _SelfAttentionBlock(coarse_width),
            _SelfAttentionBlock(coarse_width),
            nn.LayerNorm(coarse_width),
            nn.Linear(coarse_width, width),
        )
        self.middle = ResidualBlock(width)
        self.narrow = Conv(width, bev_width, 1)
        self.up = Conv(bev_width, bev_width)
        self.marks = Conv(bev_width, len(OUTPUT_CATEGORIES), 1, gain=0.1)  # The heatmap head.
        nn.init.constant_(self.marks.bias, -3.0)
        # The per-seed heads.
        self.kinds = nn.Embedding(len(OUTPUT_CATEGORIES), width)  # Embeds categories.
        self.points = nn.Embedding(settings.points, width)
        self.seed = nn.Sequential(build_mlp(2 * width + bev_width + 24, 4 * width, 4 * width), nn.ReLU())
        self.draw = build_mlp(4 * width, settings.points * settings.dimensions, output_gain=0.1)  # Regresses offsets.
        self.content = nn.Linear(4 * width, width)

    def forward(self, bev: Tensor, training: bool) -> InitialQueries:
        middle, fine = self._extract_features(bev)
        heatmap_logits = self.marks(fine).float().contiguous()
        category_ids, seeds = self._find_peaks(heatmap_logits.detach())
        frame_indices = torch.arange(len(bev), device=bev.device)[:, None]
        with torch.no_grad():
            proposals, _ = self._regress_polylines(middle, fine, frame_indices, category_ids, seeds)
            selection = (frame_indices, self._suppress_duplicates(category_ids, seeds, proposals))
        proposals, states = self._regress_polylines(
            middle, fine, frame_indices, category_ids[selection], seeds[selection]
        )
        content = self.content(states)[:, :, None] + self.points.weight
        return InitialQueries(content, proposals.detach().clamp(0, 1), None, fine, (heatmap_logits, middle))

    def compute_loss(
        self, queries: InitialQueries, targets: Sequence[PolylineTargets], assignment: Assignment
    ) -> Tensor:
        """Return the heatmap loss, plus the L1 loss of polylines regressed from jittered points along each target."""
        heatmap_logits, middle = queries.auxiliary_maps
        device = heatmap_logits.device
        masks = torch.stack([target.build_category_masks(len(OUTPUT_CATEGORIES)) for target in targets])
        total = HEATMAP_WEIGHT * compute_mask_loss(heatmap_logits, masks, 2.0)
        orderings = torch.cat([target.enumerate_orderings() for target in targets])
        if not len(orderings):
            return total
        frame_indices = torch.cat([torch.full_like(target.category_ids, frame) for frame, target in enumerate(targets)])
        category_ids = torch.cat([target.category_ids for target in targets])[:, None].expand(
            -1, TRAINING_SEEDS_PER_LINE
        )
        rows = torch.arange(len(orderings), device=device)[:, None]
        points = orderings[:, 0, :, :2]
        fractional_indices = torch.rand(category_ids.shape, device=device) * (points.shape[1] - 1.001)
        segments = fractional_indices.long()
        seeds = points[rows, segments].lerp(points[rows, segments + 1], fractional_indices.frac()[..., None])
        seeds = seeds + 0.4 * torch.randn_like(seeds) / seeds.new_tensor(heatmap_logits.shape[2:])
        proposals, _ = self._regress_polylines(middle, queries.bev, frame_indices[:, None], category_ids, seeds)
        best_orderings = torch.cdist(proposals.detach().flatten(2), orderings.flatten(2), p=1).argmin(2)
        return total + POINT_WEIGHT * (proposals - orderings[rows, best_orderings]).abs().sum((2, 3)).mean()

    def _extract_features(self, bev: Tensor) -> tuple[Tensor, Tensor]:
        """Return the U-Net's features at half and at full BEV resolution."""
        middle = self.down(bev)
        coarse = self.deeper(middle).movedim(1, 3)
        coarse = coarse + self.place(encode_sinusoidal(compute_cell_centers(coarse.shape[1:3], bev.device)))
        coarse = self.overview(coarse.flatten(1, 2)).unflatten(1, coarse.shape[1:3]).movedim(3, 1)
        middle = self.middle(middle + upsample_like(coarse, middle))
        return middle, self.up((bev + upsample_like(self.narrow(middle), bev)).relu_())

    def _find_peaks(self, heatmap_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, S) category ids and (B, S, 2) normalized positions of the best maxima of 5 x 5 blocks.

        A block that is also a local maximum among its neighbors has its score tripled.
        """
        maxima, cell_ids = functional.max_pool2d(heatmap_logits, 5, ceil_mode=True, return_indices=True)
        scores = maxima.sigmoid() * torch.where(maxima == functional.max_pool2d(maxima, 3, 1, 1), 3.0, 1.0)
        seed_count = min(SEEDS_PER_QUERY * self.settings.instances, scores[0].numel())
        top_indices = scores.flatten(1).topk(seed_count).indices
        centers = compute_cell_centers(heatmap_logits.shape[2:], heatmap_logits.device).flatten(0, 1)
        return top_indices // scores[0, 0].numel(), centers[cell_ids.flatten(1).gather(1, top_indices)]

    def _regress_polylines(
        self, middle: Tensor, fine: Tensor, frame_indices: Tensor, category_ids: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (..., P, D) polyline through the cell of each (..., 2) seed, and the seed's hidden state."""
        grid_shape = seeds.new_tensor(fine.shape[2:])
        cells = (seeds * grid_shape).floor().clamp(0 * grid_shape, grid_shape - 1)
        rows, columns = cells.long().unbind(-1)
        centers = (cells + 0.5) / grid_shape
        inputs = (
            middle.movedim(1, 3)[frame_indices, rows // 2, columns // 2],
            fine.movedim(1, 3)[frame_indices, rows, columns],
            self.kinds(category_ids),
            encode_sinusoidal(centers),
        )
        states = self.seed(torch.cat(inputs, -1))
        offsets = self.draw(states).float().unflatten(-1, (self.settings.points, -1))
        return functional.pad(centers, (0, offsets.shape[-1] - 2), value=0.5)[..., None, :] + 0.25 * offsets, states

    def _suppress_duplicates(self, category_ids: Tensor, seeds: Tensor, proposals: Tensor) -> Tensor:
        """Return (B, instances) seed indices, ranking last the seeds on earlier proposals of the same category."""
        extent_m = seeds.new_tensor(self.settings.extent_m[:2])
        distances_m = compute_point_distances_m(seeds[:, None] * extent_m, proposals[..., :2] * extent_m)
        is_duplicate = (distances_m < DUPLICATE_DISTANCE_M) & (category_ids[:, :, None] == category_ids[:, None])
        return is_duplicate.triu(1).sum(1).argsort(dim=1, stable=True)[:, : self.settings.instances]
