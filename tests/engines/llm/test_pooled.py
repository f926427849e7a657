"""The pooling of a prompt into nodes, and decoding with a pooled model."""

import numpy as np
import pytest
import torch
from engines.llm.models import SMALL_SETTINGS, build_tiny_pooled_model, build_vocabulary

from laneweave.engines.llm.decoding import decode_prompts
from laneweave.engines.llm.grammar import Grammar
from laneweave.engines.llm.pooled.nodes import SUPPORT_FEATURE, pool_prompts
from laneweave.engines.llm.serialization import LocalMap, Polyline, serialize_completion, serialize_prompt
from laneweave.engines.llm.token_features import CLOSE_TOKEN
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID

VOCABULARY = build_vocabulary(SMALL_SETTINGS)
WINDOW_M = np.array([(-30, -15), (31.4, 15)])


def build_straight_line(y_m, category_id=DIVIDER_ID):
    return Polyline(category_id, np.array([(-10.0, y_m), (10, y_m)]))


def build_prompt(lines_by_frame, frame_x_m=(-5, 5, 0, 50)):
    local_maps = [
        LocalMap(np.array([(x_m, 0.0), (x_m + 30, 0)]), lines, WINDOW_M)
        for x_m, lines in zip(frame_x_m, lines_by_frame, strict=False)
    ]
    return serialize_prompt(VOCABULARY, local_maps).tokens


def pool_lines(lines_by_frame):
    """Return the nodes of one prompt, without the node of its first token."""
    nodes = pool_prompts(np.array([build_prompt(lines_by_frame)]), VOCABULARY)
    return nodes._make(array[0, 1:] for array in nodes)


def test_pool_prompts_merges_the_detections_of_a_line_into_nodes_2_m_apart():
    nodes = pool_lines([[build_straight_line(2.2)], [build_straight_line(1.8)]])
    assert sorted(nodes.positions_m.real) == pytest.approx(np.arange(-10, 11, 2), abs=1e-5)
    assert nodes.positions_m.imag == pytest.approx(2, abs=0.2)
    assert nodes.line_links[:, 1:] == pytest.approx(1, abs=0.1)


def test_pool_prompts_keeps_the_sides_of_a_narrow_island_apart_under_a_shift_of_over_half_its_width():
    nodes = pool_lines([[build_straight_line(y_m + shift_m, BOUNDARY_ID) for y_m in (0, 1)] for shift_m in (0, 0.6)])
    y_m = nodes.positions_m.imag[np.abs(nodes.positions_m.real) < 0.5]
    assert sorted(y_m) == pytest.approx([0.3, 1.3], abs=0.05)


def test_pool_prompts_pools_open_and_clockwise_outlines_into_one_counter_clockwise_ring():
    ring_m = np.array([(-6.0, -2), (6, -2), (6, 2), (-6, 2), (-6, -2)])
    nodes = pool_lines([[Polyline(CROSSING_ID, points_m)] for points_m in (ring_m, ring_m[:-1], ring_m[:0:-1])])
    assert len(nodes.labels) == pytest.approx(16, abs=1)
    assert ((nodes.positions_m.conj() * nodes.tangents).imag > 0).all()
    assert np.median(nodes.features[:, SUPPORT_FEATURE]) / 2 == pytest.approx(1, abs=0.05)


def test_support_ratio_counts_only_the_frames_whose_window_holds_the_node():
    def get_ratio(lines_by_frame):
        nodes = pool_lines(lines_by_frame)
        return nodes.features[np.abs(nodes.positions_m).argmin(), SUPPORT_FEATURE] / 2

    line = [build_straight_line(2)]
    assert get_ratio([line, []]) == pytest.approx(0.5, abs=0.01)
    assert get_ratio([line, line, line, []]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    "points_m", [[(0, 0), (0, 0)], [(0, 0), (0.1, 0)], [(0, 0), (3, 0), (0, 0)], [(0, 0), (1, 0), (0, 1), (0, 0)]]
)
@pytest.mark.parametrize("category_id", [DIVIDER_ID, CROSSING_ID])
def test_pool_prompts_returns_finite_features_for_a_degenerate_detection(points_m, category_id):
    nodes = pool_lines([[Polyline(category_id, np.array(points_m, float))]])
    assert all(np.isfinite(array).all() for array in nodes)


@torch.no_grad()
def test_likelihood_of_a_point_ignores_the_lateral_offset_of_the_points_before_it():
    prompt = torch.tensor([build_prompt([[build_straight_line(2)]])])
    model = build_tiny_pooled_model()

    def compute_last_point_likelihoods(y_m):
        line = Polyline(DIVIDER_ID, np.array([(-10, y_m), (-6, 2), (-2, 2)]))
        return model(prompt, torch.tensor([serialize_completion(VOCABULARY, [line])])).log_probabilities[0, 3:5]

    assert torch.allclose(compute_last_point_likelihoods(2.0), compute_last_point_likelihoods(2.5), atol=1e-4)


@torch.no_grad()
def test_decoding_ends_a_model_that_prefers_never_to_stop():
    model = build_tiny_pooled_model()
    type_count = VOCABULARY.first_coordinate_token + 1
    (end_token,) = VOCABULARY.special_tokens["end"]
    model.head.query.bias[[CLOSE_TOKEN, end_token, type_count + end_token]] = -8
    (completion,) = decode_prompts(model, Grammar(VOCABULARY), [build_prompt([[build_straight_line(2)]])])
    assert completion.polylines
    assert not completion.is_truncated
