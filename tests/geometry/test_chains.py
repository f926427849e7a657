"""Endpoint matching and chain concatenation."""

import numpy as np
import pytest

from laneweave.geometry.chains import Chain, build_chains, match_bipartite_greedily, match_pairs_greedily


def test_match_pairs_greedily_prefers_low_costs_and_breaks_ties_by_input_order():
    pairs = np.array([(0, 1), (1, 2), (2, 3)])
    assert match_pairs_greedily(pairs) == {0: 1, 1: 0, 2: 3, 3: 2}
    assert match_pairs_greedily(pairs, np.array([2.0, 1.0, 1.0])) == {1: 2, 2: 1}


def test_match_bipartite_greedily_keeps_equal_ids_of_the_two_sides_apart():
    assert match_bipartite_greedily(np.array([0, 0, 1, 1]), np.array([1, 0, 1, 0])) == {0: 1, 1: 0}


def test_build_chains_returns_open_chains_before_rings():
    """Piece 0 is a ring, the tails of pieces 1 and 2 meet, and piece 3 is isolated."""
    chains = build_chains(4, np.array([(0, 1), (3, 5)]))
    assert chains == [Chain([2, 5], is_closed=False), Chain([6], is_closed=False), Chain([0], is_closed=True)]
    assert chains[0].piece_indices == [1, 2]


@pytest.mark.parametrize(("heads_first", "expected_entries"), [(False, [1, 3]), (True, [2, 0])])
def test_build_chains_keeps_a_common_direction_only_with_heads_first(heads_first, expected_entries):
    (chain,) = build_chains(2, np.array([(3, 0)]), heads_first=heads_first)
    assert chain.entries == expected_entries


@pytest.mark.parametrize(
    ("junction", "is_closed", "expected_m"),
    [
        ("midpoint", False, [[0, 0], [10, 1], [5, 8], [0, 2]]),
        ("midpoint", True, [[0, 1], [10, 1], [5, 8], [0, 1]]),
        ("incoming", False, [[0, 0], [10, 0], [5, 8], [0, 2]]),
        ("incoming", True, [[0, 2], [10, 0], [5, 8], [0, 2]]),
        ("first", True, [[0, 0], [10, 0], [5, 8], [0, 0]]),
    ],
)
def test_concatenate_polylines_merges_each_junction_into_one_vertex(junction, is_closed, expected_m):
    polylines_m = [np.array([(0.0, 0), (10, 0)]), np.array([(0.0, 2), (5, 8), (10, 2)])]
    assert Chain([0, 3], is_closed).concatenate_polylines(polylines_m, junction).tolist() == expected_m
    assert polylines_m[0].tolist() == [[0, 0], [10, 0]]
