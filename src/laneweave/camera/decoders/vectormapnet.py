"""A VectorMapNet-style decoder: detect each polyline's bounding box, then generate its vertices autoregressively."""

from collections.abc import Sequence

import msgspec
import numpy as np
import shapely
import torch
from torch import Tensor, nn
from torch.nn import functional

from laneweave.camera.decoders.maptr import MapTrDecoder
from laneweave.camera.decoders.polylines import PolylinePredictions, PolylineTargets
from laneweave.camera.networks.bev import compute_cell_centers
from laneweave.camera.networks.layers import Attention, Conv, build_mlp, encode_sinusoidal
from laneweave.camera.settings import OUTPUT_CATEGORIES, CameraSettings
from laneweave.geometry.polyline import resample_by_count

END_TOKEN = 0
PADDING_TOKEN = -1
"""Every other token is one vertex coordinate: the 1-based cell index along its axis."""
BOX_CORNER_COUNT = 2
HEIGHT_CELL_COUNT = 100
PATCH_SIZE_CELLS = 4
FREQUENCY_COUNT = 8


class _GeneratorLayer(nn.Module):
    """A pre-norm transformer decoder layer."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        width = settings.width
        self.back = Attention(width, settings.heads)  # Causal self-attention.
        self.look = Attention(width, settings.heads)  # Cross-attention to the BEV patches.
        self.feed = build_mlp(width, 2 * width, width)
        self.dropout = nn.Dropout(settings.dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(self, states: Tensor, cache: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated (T, L, width) ``states``, and the ``cache`` of earlier positions extended by them."""
        normalized = self.norms[0](states)
        context = torch.cat((cache, normalized), 1)
        causal_mask = context.new_ones(states.shape[1], context.shape[1], dtype=torch.bool).tril(cache.shape[1])
        states = states + self.dropout(self.back(normalized, context, context, causal_mask))
        queries = self.norms[1](states).flatten(0, 1)[None]
        states = states + self.dropout(self.look(queries, patches, patches).view_as(states))
        return states + self.dropout(self.feed(self.norms[2](states))), context


class PolylineGenerator(nn.Module):
    """A causal transformer that generates the T polylines of one frame from its (bev_width, X, Y) features.

    Each polyline's prompt is its category and the two corners of its bounding box.
    """

    cell_counts: Tensor
    """(D,) quantization cells per axis."""
    token_mask: Tensor
    """(maximum length, vocabulary): the valid tokens at each sequence position."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        axis_count = settings.dimensions
        self.patch = Conv(settings.bev_width, width, PATCH_SIZE_CELLS, PATCH_SIZE_CELLS)
        self.place = nn.Linear(4 * FREQUENCY_COUNT, width)  # Embeds patch positions.
        self.category = nn.Embedding(len(OUTPUT_CATEGORIES), width)
        self.value = nn.Linear(2 * FREQUENCY_COUNT, width)
        self.axis = nn.Embedding(axis_count, width)
        self.vertex = nn.Embedding(BOX_CORNER_COUNT + settings.points, width)
        self.layers = nn.ModuleList(_GeneratorLayer(settings) for _ in range(settings.layers))
        cell_counts = torch.tensor((*settings.grid_shape, HEIGHT_CELL_COUNT)[:axis_count])
        vocabulary = torch.arange(int(cell_counts.max()) + 1)
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(vocabulary)))
        positions = torch.arange(settings.points * axis_count)
        token_mask = vocabulary <= cell_counts[positions % axis_count, None]
        # A polyline ends only after a complete vertex, and has at least two vertices.
        token_mask[:, END_TOKEN] = (positions % axis_count == 0) & (positions >= 2 * axis_count)
        self.register_buffer("cell_counts", cell_counts, persistent=False)
        self.register_buffer("token_mask", token_mask, persistent=False)

    def compute_loss(self, bev: Tensor, target: PolylineTargets) -> Tensor:
        """Return the mean negative log-likelihood of the target tokens under teacher forcing."""
        tokens = self.tokenize_targets(target)
        boxes = _compute_bounding_boxes(target.points)
        if self.training:  # Simulate the error of detected boxes.
            boxes = boxes + torch.randn_like(boxes) / self.cell_counts
        logits = self.compute_logits(bev, target.category_ids, boxes, tokens.clamp(min=END_TOKEN))
        return functional.cross_entropy(logits.mT, tokens, ignore_index=PADDING_TOKEN)

    def compute_logits(self, bev: Tensor, category_ids: Tensor, boxes: Tensor, tokens: Tensor) -> Tensor:
        """Return (T, L, vocabulary) logits for each of the (T, L) ``tokens``, conditioned on the preceding ones."""
        length = tokens.shape[1]
        states = torch.cat((self._embed_prompt(category_ids, boxes), self._embed_tokens(tokens[:, :-1], 0)), 1)
        states, _ = self._run_layers(states, [states[:, :0]] * len(self.layers), self._embed_patches(bev))
        return self.out(states[:, -length:]).float().masked_fill(~self.token_mask[:length], -torch.inf)

    def generate_tokens(self, bev: Tensor, category_ids: Tensor, boxes: Tensor) -> Tensor:
        """Decode (T, L) tokens greedily, until every polyline has ended or has ``settings.points`` vertices."""
        states = self._embed_prompt(category_ids, boxes)
        patches = self._embed_patches(bev)
        caches = [states[:, :0]] * len(self.layers)
        tokens = category_ids.new_empty(len(category_ids), 0)
        for position, valid_tokens in enumerate(self.token_mask):
            states, caches = self._run_layers(states, caches, patches)
            next_tokens = self.out(states[:, -1:]).masked_fill(~valid_tokens, -torch.inf).argmax(-1)
            tokens = torch.cat((tokens, next_tokens), 1)
            states = self._embed_tokens(next_tokens, position)
            if (tokens == END_TOKEN).any(1).all():
                break
        return tokens

    def tokenize_targets(self, target: PolylineTargets) -> Tensor:
        """Return padded (T, L) tokens of the Douglas-Peucker vertices, in the lexicographically smallest ordering."""
        cell_counts = self.cell_counts.cpu().numpy()
        sequences = []
        for orderings in target.enumerate_orderings().cpu().numpy():
            points = orderings[np.lexsort(orderings.reshape(len(orderings), -1).T[::-1])[0]] * cell_counts
            simplified = shapely.simplify(shapely.linestrings(points), tolerance=0.5)
            vertices = shapely.get_coordinates(simplified, include_z=len(cell_counts) == 3)
            tokens = np.append(vertices.astype(np.int64).clip(0, cell_counts - 1) + 1, END_TOKEN)
            sequences.append(torch.from_numpy(tokens[: len(self.token_mask)]))
        padded = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=PADDING_TOKEN)
        return padded.to(self.cell_counts.device)

    def decode_tokens(self, tokens: Tensor) -> Tensor:
        """Return (T, P, D) normalized points, evenly spaced along the polylines that (T, L) ``tokens`` encode."""
        cell_counts = self.cell_counts.cpu().numpy()
        sequences = functional.pad(tokens, (0, 1), value=END_TOKEN).cpu().numpy()
        polylines = [row[: (row == END_TOKEN).argmax()].reshape(-1, len(cell_counts)) - 0.5 for row in sequences]
        points = np.array([resample_by_count(polyline, self.settings.points) / cell_counts for polyline in polylines])
        return torch.tensor(points, dtype=torch.float32, device=tokens.device)

    def _embed_patches(self, bev: Tensor) -> Tensor:
        padding = (0, -bev.shape[2] % PATCH_SIZE_CELLS, 0, -bev.shape[1] % PATCH_SIZE_CELLS)
        patches = self.patch(functional.pad(bev[None], padding))
        embeddings = self.place(encode_sinusoidal(compute_cell_centers(patches.shape[2:], bev.device), FREQUENCY_COUNT))
        return patches.flatten(2).mT + embeddings.flatten(0, 1)

    def _embed_prompt(self, category_ids: Tensor, boxes: Tensor) -> Tensor:
        return torch.cat((self.category(category_ids)[:, None], self._embed_coordinates(boxes.flatten(1), 0)), 1)

    def _embed_tokens(self, tokens: Tensor, start_position: int) -> Tensor:
        axis_count = len(self.cell_counts)
        axes = (start_position + torch.arange(tokens.shape[1], device=tokens.device)) % axis_count
        coordinates = (tokens - 0.5) / self.cell_counts[axes]
        return self._embed_coordinates(coordinates, BOX_CORNER_COUNT * axis_count + start_position)

    def _embed_coordinates(self, coordinates: Tensor, start_position: int) -> Tensor:
        """Embed normalized values with sinusoids, so that adjacent cells are similar without training."""
        axis_count = len(self.cell_counts)
        positions = start_position + torch.arange(coordinates.shape[1], device=coordinates.device)
        values = self.value(encode_sinusoidal(coordinates[..., None], FREQUENCY_COUNT))
        return values + self.axis(positions % axis_count) + self.vertex(positions // axis_count)

    def _run_layers(self, states: Tensor, caches: Sequence[Tensor], patches: Tensor) -> tuple[Tensor, list[Tensor]]:
        extended_caches = []
        for layer, cache in zip(self.layers, caches, strict=True):
            states, extended_cache = layer(states, cache, patches)
            extended_caches.append(extended_cache)
        return states, extended_caches


class VectorMapNetDecoder(nn.Module):
    """Decodes (B, bev_width, X, Y) features into polylines. It has no one-to-many queries."""

    def __init__(self, settings: CameraSettings) -> None:
        super().__init__()
        # Proposals are seeded on their polyline, which a box's diagonal does not follow, so use learned queries.
        queries = "learned" if settings.queries == "proposals" else settings.queries
        box_settings = msgspec.structs.replace(settings, points=BOX_CORNER_COUNT, extra_instances=0, queries=queries)
        self.boxes = MapTrDecoder(box_settings)
        self.writer = PolylineGenerator(settings)

    def forward(self, bev: Tensor) -> PolylinePredictions:
        logits, corners = self.boxes(bev)
        sequences = map(
            self.writer.generate_tokens, bev, logits.argmax(-1), _compute_bounding_boxes(corners), strict=True
        )
        return PolylinePredictions(logits, torch.stack([self.writer.decode_tokens(tokens) for tokens in sequences]))

    def compute_loss(self, bev: Tensor, targets: Sequence[PolylineTargets]) -> Tensor:
        """Return the set loss of the boxes plus the batch mean of the generator's loss."""
        box_targets = [target._replace(points=_compute_bounding_boxes(target.points)) for target in targets]
        total = self.boxes.compute_loss(bev, box_targets)
        for features, target in zip(bev, targets, strict=True):
            if len(target.category_ids):
                total = total + self.writer.compute_loss(features, target) / len(bev)
        return total


def _compute_bounding_boxes(points: Tensor) -> Tensor:
    """Return the (..., 2, D) minimum and maximum corners of (..., P, D) polylines."""
    return torch.stack((points.amin(-2), points.amax(-2)), -2)
