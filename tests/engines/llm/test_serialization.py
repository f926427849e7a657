"""Tokenization, and decoding under the grammar."""

import numpy as np
import pytest
from engines.llm.models import (
    ALL_LAYOUT_SETTINGS,
    PAPER_SETTINGS,
    SMALL_SETTINGS,
    StubModel,
    build_one_hot_logits,
    build_replay_model,
    build_vocabulary,
    format_tokens,
)
from hypothesis import given, strategies as st
from msgspec.structs import replace

from laneweave.engines.llm.decoding import decode_prompts
from laneweave.engines.llm.grammar import ACCEPT_STATE, ANY_COORDINATE, START_STATE, Grammar
from laneweave.engines.llm.serialization import (
    LocalMap,
    Polyline,
    TokenSequence,
    canonicalize_polyline,
    serialize_completion,
    serialize_prompt,
)
from laneweave.model.categories import BOUNDARY_ID, DIVIDER_ID

QUANTIZED_POINTS = st.lists(
    st.tuples(st.integers(-1500, 1500), st.integers(-1500, 1500)), min_size=2, max_size=6, unique=True
)
POLYLINES = st.lists(
    st.builds(Polyline, st.integers(0, 2), QUANTIZED_POINTS.map(lambda points: np.array(points) / 10)), max_size=5
)


def build_polyline(category_id, *points_m):
    return Polyline(category_id, np.array(points_m, float))


def decode_completion(model):
    (completion,) = decode_prompts(model, Grammar(model.vocabulary), [[0]])
    return completion


def test_vocabulary_has_one_token_for_each_decimetre_within_350_m():
    vocabulary = build_vocabulary(PAPER_SETTINGS)
    assert vocabulary.coordinate_token_count == 7001
    tokens = TokenSequence(vocabulary).add_points(np.array([[12.34, -350.0], [350.0, -0.04]])).tokens
    assert format_tokens(vocabulary, tokens) == ",(<123>,<-3500>),(<3500>,<0>)"
    assert max(tokens) == len(vocabulary) - 1


def test_serialize_completion_follows_equation_16_and_sorts_by_endpoints():
    polylines = [
        build_polyline(DIVIDER_ID, (1, 5), (9, 5)),
        build_polyline(BOUNDARY_ID, (1, 2), (3, 4)),
        build_polyline(DIVIDER_ID, (1, 2), (3, 3)),
    ]
    vocabulary = build_vocabulary(replace(PAPER_SETTINGS, digits=True))
    assert format_tokens(vocabulary, serialize_completion(vocabulary, polylines)) == (
        "[divider,(10,20),(30,30)][boundary,(10,20),(30,40)][divider,(10,50),(90,50)]\n"
    )


@pytest.mark.parametrize("settings", ALL_LAYOUT_SETTINGS)
def test_serialize_prompt_assigns_line_ids_to_line_coordinates_only(settings):
    vocabulary = build_vocabulary(settings)
    ego_axis_m = np.array([[7.0, 7.0], [8.0, 8.0]])
    local_maps = [
        LocalMap(ego_axis_m, [build_polyline(DIVIDER_ID, (1, 2), (3, 4))]),
        LocalMap(ego_axis_m, [build_polyline(BOUNDARY_ID, (-5, 6), (0, 0))]),
    ]
    prompt = serialize_prompt(vocabulary, local_maps)
    for line_id, values in enumerate(([10, 20, 30, 40], [-50, 60, 0, 0])):
        line_tokens = np.array(prompt.tokens)[np.array(prompt.line_ids) == line_id]
        assert line_tokens.tolist() == [token for value in values for token in vocabulary.encode_value(value)]


@given(QUANTIZED_POINTS, st.integers(0, 5))
def test_canonicalize_polyline_is_invariant_to_direction_and_ring_start(points, start_index):
    line_m = np.array(points) / 10
    assert np.array_equal(canonicalize_polyline(line_m, 0.1), canonicalize_polyline(line_m[::-1], 0.1))
    x, y = np.array(points).T
    has_area = x @ np.roll(y, 1) != y @ np.roll(x, 1)
    if has_area:
        rings_m = [np.vstack((ring, ring[:1])) for ring in (line_m, np.roll(line_m, start_index, axis=0)[::-1])]
        assert np.array_equal(*(canonicalize_polyline(ring_m, 0.1) for ring_m in rings_m))


@pytest.mark.parametrize("settings", ALL_LAYOUT_SETTINGS)
@given(polylines=POLYLINES)
def test_decode_prompts_inverts_serialize_completion(settings, polylines):
    vocabulary = build_vocabulary(settings)
    tokens = serialize_completion(vocabulary, polylines)
    completion = decode_completion(build_replay_model(vocabulary, tokens))
    assert not completion.is_truncated
    assert all(line.score > 0.99 for line in completion.polylines)
    assert serialize_completion(vocabulary, completion.polylines) == tokens
    decoded_points_m = sorted(line.points_m.round(6).tolist() for line in completion.polylines)
    assert decoded_points_m == sorted(line.points_m.tolist() for line in polylines)


@pytest.mark.parametrize("settings", ALL_LAYOUT_SETTINGS)
@given(seed=st.integers(0, 99), max_length=st.integers(8, 90))
def test_decode_prompts_ends_grammatically_within_the_limit_for_random_logits(settings, seed, max_length):
    vocabulary = build_vocabulary(replace(settings, answer_tokens=max_length))
    end_tokens = vocabulary.special_tokens["end"]
    rng = np.random.default_rng(seed)

    def sample_logits(_):
        logits = rng.normal(0, 6, len(vocabulary))
        logits[end_tokens[0]] = -1e3
        return logits

    model = StubModel(vocabulary, sample_logits)
    completion = decode_completion(model)
    (tokens_before_end,) = model.completions
    assert completion.is_truncated
    assert len(tokens_before_end) < max_length
    grammar = Grammar(vocabulary)
    state = START_STATE
    for token in (*tokens_before_end, *end_tokens):
        symbol = ANY_COORDINATE if token >= vocabulary.first_coordinate_token else token
        state = grammar.next_states[state, grammar.symbols.index(symbol)]
    assert state == ACCEPT_STATE
    assert all(len(line.points_m) >= 2 and np.isfinite(line.score) for line in completion.polylines)


def test_decode_prompts_prefers_a_broad_likely_mode_to_a_narrow_later_one():
    vocabulary = build_vocabulary(SMALL_SETTINGS)
    expected_tokens = serialize_completion(vocabulary, [build_polyline(DIVIDER_ID, (-5, 1), (9, 1))])
    values_m = (np.arange(len(vocabulary)) - vocabulary.encode_value(0)[0]) / 10

    def get_logits(tokens):
        if len(tokens) != 1:
            return build_one_hot_logits(vocabulary, expected_tokens[len(tokens)])
        broad_mode = np.exp(-((values_m + 5) ** 2))
        narrow_mode = values_m == 8
        return np.log(0.7 * broad_mode / broad_mode.sum() + 0.3 * narrow_mode + 1e-12)

    (line,) = decode_completion(StubModel(vocabulary, get_logits)).polylines
    assert line.points_m[0].tolist() == [-5, 1]
    assert 0.5 < line.score < 0.7  # sqrt(0.7 * 0.56), since 56 % of the broad mode lies within 0.5 m.
