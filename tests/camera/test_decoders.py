"""Hungarian matching, the MapTRv2 decoder and the autoregressive decoder."""

import math

import numpy as np
import pytest
import torch
from camera.builders import build_targets, build_tiny_settings
from hypothesis import given, strategies as st
from torch.testing import assert_close

from laneweave.camera.decoders.maptr import MapTrDecoder
from laneweave.camera.decoders.polylines import PolylinePredictions, compute_chamfer_distance_m
from laneweave.camera.decoders.set_loss import build_matching_targets, compute_set_loss, match_queries
from laneweave.camera.decoders.vectormapnet import END_TOKEN, PADDING_TOKEN, PolylineGenerator, VectorMapNetDecoder

EXTENT_M = (60.0, 30.0)


@given(st.integers(0, 2**32 - 1), st.integers(0, 4), st.booleans(), st.booleans())
def test_matching_is_invariant_to_line_direction_and_ring_start(seed, ring_shift, reverse_ring, distance_aware):
    torch.manual_seed(seed)
    predictions = PolylinePredictions(torch.randn(1, 5, 3), torch.rand(1, 5, 6, 2))
    line = torch.rand(6, 2)
    ring = torch.rand(5, 2)

    def match_line_and_ring(line, ring):
        targets = build_targets([0, 1], torch.stack((line, torch.cat((ring, ring[:1])))))
        assignment = match_queries(predictions, build_matching_targets([targets]))
        return assignment, compute_set_loss(predictions, assignment, EXTENT_M, distance_aware)

    expected_assignment, expected_loss = match_line_and_ring(line, ring)
    assignment, loss = match_line_and_ring(line.flip(0), (ring.flip(0) if reverse_ring else ring).roll(ring_shift, 0))
    assert_close(assignment, expected_assignment)
    assert loss == expected_loss


def test_set_loss_matches_formula_for_reversed_and_offset_prediction():
    line = torch.tensor([[0.1, 0.5], [0.2, 0.5], [0.3, 0.5]])
    predictions = PolylinePredictions(torch.zeros(1, 2, 3), torch.stack((line + 0.4, line.flip(0) + 0.01))[None])
    targets = build_matching_targets([build_targets([2], line[None])])
    assignment = match_queries(predictions, targets)
    assert assignment.query_indices.tolist() == [1]
    assert torch.equal(assignment.target_points[0], line.flip(0))
    focal_loss = (0.25 + 5 * 0.75) * 0.5**2 * math.log(2)
    expected_loss = 2 * focal_loss + 5 * 6 * 0.01
    assert compute_set_loss(predictions, assignment, EXTENT_M).item() == pytest.approx(expected_loss, abs=1e-5)
    assert match_queries(predictions, targets, queries_per_target=6).query_indices.tolist() == [0, 1]


@pytest.mark.parametrize("queries", ["learned", "masks"])
def test_one_to_many_queries_get_gradients_without_affecting_one_to_one_queries(queries):
    decoder = MapTrDecoder(build_tiny_settings(queries=queries, extra_instances=12, layers=2))
    bev = torch.randn(2, 16, 32, 16)
    logits, points = decoder._run_layers(decoder.queries(bev, training=True))[-1]
    assert logits.shape[1] == 20
    assert_close(PolylinePredictions(logits[:, :8], points[:, :8]), decoder(bev))
    decoder.compute_loss(bev, [build_targets([0], torch.rand(1, 6, 2))] * 2).backward()
    assert decoder.queries.instances.weight.grad.any(1).all()


def test_mask_queries_add_mask_weighted_mean_feature():
    initializer = MapTrDecoder(build_tiny_settings(queries="masks")).queries
    bev = torch.randn(1, 16, 32, 16)
    queries = initializer(bev, training=False)
    (mask_logits,) = queries.auxiliary_maps
    mask = mask_logits[0, 3].sigmoid()
    learned_content = (initializer.instances.weight[3] + initializer.points.weight)[:, 16:]
    assert_close(queries.content[0, 3], learned_content + initializer.pooled((bev[0] * mask).sum((1, 2)) / mask.sum()))


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("queries", ["learned", "masks", "proposals"])
@pytest.mark.parametrize("decoder_class", [MapTrDecoder, VectorMapNetDecoder])
def test_decoder_has_finite_gradients_with_empty_and_nonempty_targets(decoder_class, queries, dimensions):
    decoder = decoder_class(build_tiny_settings(queries=queries, dimensions=dimensions))
    bev = torch.randn(2, 16, 32, 16)
    two_lines = build_targets([0, 2], torch.rand(2, 6, dimensions))
    no_lines = build_targets([], torch.rand(0, 6, dimensions))
    assert 0 < decoder.compute_loss(bev, [no_lines, no_lines]) < math.inf
    decoder.compute_loss(bev, [no_lines, two_lines]).backward()
    assert [name for name, parameter in decoder.named_parameters() if parameter.grad is None] == []
    assert all(parameter.grad.isfinite().all() for parameter in decoder.parameters())
    logits, points = decoder(bev)
    assert logits.shape == (2, 8, 3)
    assert points.shape == (2, 8, 6, dimensions)
    assert 0 <= points.min() < points.max() <= 1


@pytest.mark.parametrize("direction", [1, -1])
def test_tokenizer_encodes_corners_independently_of_direction(direction):
    generator = PolylineGenerator(build_tiny_settings(points=5))
    bend = np.array([(2, 3), (4, 3), (6, 3), (6, 5), (6, 7)]) + 0.5
    straight = np.linspace((9.5, 15.5), (1.5, 15.5), 5)
    tokens = generator.tokenize_targets(build_targets([0, 0], np.array((bend, straight))[:, ::direction] / (32, 16)))
    assert tokens.tolist() == [[3, 4, 7, 4, 7, 8, END_TOKEN], [2, 16, 10, 16, END_TOKEN, PADDING_TOKEN, PADDING_TOKEN]]
    assert generator.decode_tokens(tokens).numpy() * (32, 16) == pytest.approx(np.array((bend, straight[::-1])))


@pytest.mark.parametrize(("end_bias", "expected_length"), [(100.0, 5), (-100.0, 12)])
def test_generator_stops_between_two_vertices_and_point_limit(end_bias, expected_length):
    generator = PolylineGenerator(build_tiny_settings(layers=2))
    bev = torch.randn(16, 32, 16)
    category_ids = torch.tensor([0, 1, 2])
    boxes = torch.rand(3, 2, 2)
    generator.out[1].bias.data[END_TOKEN] = end_bias
    generator.out[1].bias.data[30] = 0.5  # A valid x token, but out of range for y.
    tokens = generator.generate_tokens(bev, category_ids, boxes)
    assert tokens.shape == (3, expected_length)
    assert tokens[:, :4].min() > END_TOKEN
    assert tokens[:, 1::2].max() <= 16
    assert torch.equal(generator.compute_logits(bev, category_ids, boxes, tokens).argmax(-1), tokens)


def test_autoregressive_decoder_overfits_three_bevs():
    """The two bends have the same category and bounding box, so only their BEVs distinguish them."""
    left_bend = [(0.2, 0.2), (0.2, 0.5), (0.2, 0.8), (0.45, 0.8), (0.7, 0.8)]
    right_bend = [(0.2, 0.2), (0.45, 0.2), (0.7, 0.2), (0.7, 0.5), (0.7, 0.8)]
    ring = [(0.3, 0.1), (0.3, 0.6), (0.5, 0.6), (0.5, 0.1), (0.3, 0.1)]
    frames = [([2], [left_bend]), ([2], [right_bend]), ([1, 0], [ring, np.linspace((0.9, 0.3), (0.7, 0.8), 5)])]
    targets = [build_targets(category_ids, np.array(lines), (16, 8)) for category_ids, lines in frames]
    settings = build_tiny_settings(cell_m=3.75, points=5, instances=3, width=32)
    decoder = VectorMapNetDecoder(settings)
    bevs = torch.randn(3, 16, 1, 1) + 0.3 * torch.randn(3, 16, 16, 8)
    step_count = 150
    optimizer = torch.optim.Adam(decoder.parameters(), 8e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        decoder.compute_loss(bevs, targets).backward()
        optimizer.step()
        schedule.step()
    grid_shape = torch.tensor(settings.grid_shape)
    for logits, points, target in zip(*decoder.eval()(bevs), targets, strict=True):
        query_indices, category_ids = torch.nonzero(logits > 0).T
        assert sorted(category_ids.tolist()) == sorted(target.category_ids.tolist())
        predicted_cells = points[query_indices[category_ids.argsort()]] * grid_shape
        expected_cells = target.points[target.category_ids.argsort()] * grid_shape
        assert compute_chamfer_distance_m(predicted_cells, expected_cells).max() < 0.6
