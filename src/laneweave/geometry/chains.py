"""Endpoint matching, and concatenation of polyline pieces into chains.

Piece ``i`` has two endpoints: its head ``2 * i`` and its tail ``2 * i + 1``. Callers decide which pairs of endpoints
may be joined and at what cost.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from laneweave.model.arrays import Floats, Ints


class Chain(NamedTuple):
    """Pieces that are joined end to end."""

    entries: list[int]
    """The endpoint through which the chain enters each piece, in order. An odd entry reverses its piece."""
    is_closed: bool

    @property
    def piece_indices(self) -> list[int]:
        """The pieces, in chain order."""
        return [entry // 2 for entry in self.entries]

    def orient_polylines(self, polylines_m: Sequence[Floats]) -> list[Floats]:
        """Return views of the polylines of ``piece_indices`` that all run in the direction of the chain."""
        return [line_m[::-1] if entry % 2 else line_m for line_m, entry in zip(polylines_m, self.entries, strict=True)]

    def concatenate_polylines(
        self, polylines_m: Sequence[Floats], junction: Literal["midpoint", "incoming", "first"]
    ) -> Floats:
        """Concatenate the chain's polylines into a new array. A closed chain repeats its first point.

        The two endpoints at a junction become one vertex, so that a lateral offset does not appear as a step.

        Args:
            polylines_m: An (N, D) polyline for each of ``piece_indices``, in its stored direction.
            junction: The position of that vertex: the ``midpoint`` of both endpoints, the end of the ``incoming``
                piece, or the endpoint that comes ``first`` in the result. The last two differ only where a ring closes.
        """
        oriented_m = self.orient_polylines(polylines_m)
        points_m = np.concatenate([oriented_m[0], *(line_m[1:] for line_m in oriented_m[1:])])
        if junction == "midpoint":
            index = len(oriented_m[0]) - 1
            for line_m in oriented_m[1:]:
                points_m[index] = (points_m[index] + line_m[0]) / 2
                index += len(line_m) - 1
        if self.is_closed:
            if junction == "midpoint":
                points_m[0] = points_m[-1] = (points_m[-1] + points_m[0]) / 2
            elif junction == "incoming":
                points_m[0] = points_m[-1]
            else:
                points_m[-1] = points_m[0]
        return points_m


def build_chains(
    piece_count: int, endpoint_pairs: Ints, costs: Floats | None = None, *, heads_first: bool = False
) -> list[Chain]:
    """Match (J, 2) candidate ``endpoint_pairs`` greedily, and return the chains. Each piece is in exactly one.

    See ``match_pairs_greedily`` for ``costs``, and ``trace_chains`` for ``heads_first`` and the order of the result.
    """
    partners = match_pairs_greedily(endpoint_pairs, costs)
    traces = trace_chains(piece_count, partners, heads_first=heads_first)
    return [Chain(entries, is_closed=entries[0] in partners) for entries in traces]


def match_pairs_greedily(pairs: Ints, costs: Floats | None = None) -> dict[int, int]:
    """Accept each of (J, 2) ``pairs`` whose ids are both still unmatched, and map every matched id to its partner.

    Pairs are visited by ascending (J,) ``costs``. Ties, and all pairs if ``costs`` is omitted, keep the input order.
    """
    if costs is not None:
        pairs = pairs[np.argsort(costs, kind="stable")]
    partners: dict[int, int] = {}
    for first, second in pairs.tolist():
        if first not in partners and second not in partners:
            partners[first] = second
            partners[second] = first
    return partners


def match_bipartite_greedily(left_ids: Ints, right_ids: Ints) -> dict[int, int]:
    """Match two sets of non-negative ids one to one, and map each matched left id to its right id.

    The candidate pairs ``(left_ids[k], right_ids[k])`` are visited in order.
    """
    # The bitwise complement makes the right ids negative, and thus distinct from the left ids.
    partners = match_pairs_greedily(np.column_stack((left_ids, ~right_ids)))
    return {left_id: ~partner for left_id, partner in partners.items() if left_id >= 0}


def trace_chains(piece_count: int, partners: Mapping[int, int], *, heads_first: bool = False) -> Iterator[list[int]]:
    """Yield the ``Chain.entries`` of each chain: first the open chains, each from an unmatched endpoint, then rings.

    Args:
        partners: For every matched endpoint, the endpoint that it is joined to.
        heads_first: Start at heads where possible, so that pieces with a common direction keep it.
    """
    visited_pieces = set()
    starts = sorted(range(2 * piece_count), key=lambda endpoint: (endpoint in partners, heads_first and endpoint % 2))
    for start in starts:
        entries: list[int] = []
        entry: int | None = start
        while entry is not None and entry // 2 not in visited_pieces:
            visited_pieces.add(entry // 2)
            entries.append(entry)
            entry = partners.get(entry ^ 1)
        if entries:
            yield entries
