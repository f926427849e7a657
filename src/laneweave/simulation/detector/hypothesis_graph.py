"""A graph of everything that a detector might report in a region: the ground truth and its perturbations.

Averaging removes errors that are independent between frames, so only recurring errors test a merger. They are sampled
once, into this graph. A *perturbation* removes some true nodes and adds false ones. Each frame decides separately, with
that perturbation's bias, whether it is active.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import MapElement
from laneweave.model.arrays import Floats, Ints, compute_offsets
from laneweave.model.categories import CROSSING_ID, build_category_table
from laneweave.simulation.noise import Noise

NODE_SPACING_M = 0.5
NO_ID = -1


def select_by_category(category_ids: Ints, divider: float, boundary: float, crossing: float) -> Floats:
    """Return the value for each category id. Any other category gets the value of ``divider``."""
    return np.array([divider, boundary, crossing, divider])[np.minimum(category_ids, CROSSING_ID + 1)]


@dataclass(frozen=True, eq=False)
class HypothesisGraph:
    """N nodes in the site frame, the S polylines that they form, and M perturbations."""

    positions_m: Complexes
    heights_m: Floats
    """(N,) NaN where the ground truth is 2D."""
    neighbors: Ints
    """(N, 3) the previous and next node of the polyline and one that a perturbation attaches, or ``NO_ID``."""
    removed_by: Ints
    """(N,) the perturbation that removes the node, or ``NO_ID``."""
    added_by: Ints
    """(N,) the perturbation that must be active for the node to exist, or ``NO_ID``."""
    polyline_ids: Ints
    """(N,) the polyline of each node."""
    categories: tuple[str, ...]
    category_ids: Ints
    """(S,) indices into ``categories``."""
    true_ids: Ints
    """(S,) the id of the ground-truth element, or ``NO_ID`` for a false line."""
    saliences: Floats
    """(S,) confidence offsets, in log-odds."""
    polyline_starts_m: Complexes
    perturbation_positions_m: Complexes
    perturbation_biases: Floats
    noise: Noise
    """The source of the errors that all drives in this region share."""

    def get_noise_keys(self, polyline_ids: Ints) -> Ints:
        """Return a noise key for each polyline. Polylines of one ground-truth element have the same key."""
        return np.where(self.true_ids[polyline_ids] == NO_ID, -1 - polyline_ids, self.true_ids[polyline_ids])


class _Polyline(NamedTuple):
    positions_m: Complexes
    heights_m: Floats
    category_id: int
    true_id: int
    added_by: int
    is_ring: bool


class GraphBuilder:
    """Builds a ``HypothesisGraph``. The array attributes cover only the true nodes, which are numbered first."""

    def __init__(self, elements: Sequence[MapElement]) -> None:
        self._categories = build_category_table(element.category for element in elements)
        self._polylines = [self._resample_element(element) for element in elements]
        self.saliences = [0.0] * len(elements)
        self.positions_m, self.heights_m, self.polyline_ids, self.offsets = self._concatenate_nodes()
        self.category_ids = np.array([line.category_id for line in self._polylines], np.int64)[self.polyline_ids]
        self.true_ids = np.array([line.true_id for line in self._polylines], np.int64)[self.polyline_ids]
        self._is_ring = np.array([line.is_ring for line in self._polylines], bool)
        self._node_count = len(self.positions_m)
        nodes = np.arange(self._node_count)
        self.tangents = normalize_vectors(
            self.positions_m[self.advance_nodes(nodes, 2)] - self.positions_m[self.advance_nodes(nodes, -2)]
        )
        self.is_reserved = np.zeros(self._node_count, bool)
        """Whether a perturbation already removes the node or attaches to it."""
        self._removed_by = np.full(self._node_count, NO_ID)
        self._anchor_edges: list[tuple[int, int]] = []
        self._perturbation_positions_m: list[complex] = []
        self._perturbation_biases: list[float] = []

    def _resample_element(self, element: MapElement) -> _Polyline:
        points_m = resample_by_spacing(element.points, NODE_SPACING_M)
        is_ring = len(points_m) > 3 and bool(np.abs(points_m[0] - points_m[-1]).max() < 1e-6)
        points_m = points_m[:-1] if is_ring else points_m
        heights_m = points_m[:, 2] if points_m.shape[1] == 3 else np.full(len(points_m), np.nan)
        category_id = self._categories.index(element.category)
        return _Polyline(to_complex(points_m), heights_m, category_id, int(element.id or 0), NO_ID, is_ring)

    def _concatenate_nodes(self) -> tuple[Complexes, Floats, Ints, Ints]:
        """Return the position, height and polyline id of every node, and the polylines' (S + 1,) offsets."""
        sizes = np.array([len(line.positions_m) for line in self._polylines], np.int64)
        return (
            np.concatenate([np.empty(0, complex), *(line.positions_m for line in self._polylines)]),
            np.concatenate([np.empty(0), *(line.heights_m for line in self._polylines)]),
            np.repeat(np.arange(len(sizes)), sizes),
            compute_offsets(sizes),
        )

    def advance_nodes(self, nodes: Ints | int, steps: Ints | int) -> Ints:
        """Return the true nodes ``steps`` further along their polylines. Rings wrap around, and open lines clamp."""
        polyline_ids = self.polyline_ids[nodes]
        first = self.offsets[polyline_ids]
        size = self.offsets[polyline_ids + 1] - first
        index = nodes + steps - first
        return first + np.where(self._is_ring[polyline_ids], index % size, np.minimum(np.maximum(index, 0), size - 1))

    def get_run(self, node: int, length_m: float, direction: int = 1) -> Ints:
        """Return up to ``length_m`` of distinct consecutive true nodes from ``node``, in ``direction`` 1 or -1."""
        polyline_id = self.polyline_ids[node]
        first, stop = self.offsets[polyline_id : polyline_id + 2].tolist()
        max_count = stop - first if self._is_ring[polyline_id] else stop - node if direction > 0 else node - first + 1
        count = min(int(length_m / NODE_SPACING_M) + 1, max_count)
        return first + (node - first + direction * np.arange(count)) % (stop - first)

    def add_perturbation(self, position_m: complex, bias: float, removed_nodes: Ints) -> int:
        """Add a perturbation and return its id. ``removed_nodes`` must be true nodes that are not reserved."""
        perturbation = len(self._perturbation_biases)
        self._removed_by[removed_nodes] = perturbation
        self.is_reserved[removed_nodes] = True
        self._perturbation_positions_m.append(position_m)
        self._perturbation_biases.append(bias)
        return perturbation

    def add_polyline(
        self,
        positions_m: Complexes,
        reference_node: int,
        *,
        category_id: int | None = None,
        true_id: int = NO_ID,
        salience: float = 0.0,
        added_by: int = NO_ID,
        is_ring: bool = False,
        anchors: tuple[int, int] = (NO_ID, NO_ID),
    ) -> None:
        """Add a polyline of false nodes.

        Args:
            reference_node: The true node that supplies the height and the default ``category_id``.
            added_by: The perturbation that the polyline belongs to. By default it always exists.
            anchors: The true nodes that its first and last node connect to.
        """
        for anchor, endpoint in zip(anchors, (self._node_count, self._node_count + len(positions_m) - 1), strict=True):
            if anchor != NO_ID:
                self.is_reserved[anchor] = True
                self._anchor_edges.append((anchor, endpoint))
        heights_m = np.full(len(positions_m), self.heights_m[reference_node])
        category_id = self.category_ids[reference_node] if category_id is None else category_id
        self._polylines.append(_Polyline(positions_m, heights_m, category_id, true_id, added_by, is_ring))
        self.saliences.append(salience)
        self._node_count += len(positions_m)

    def build_graph(self, noise: Noise) -> HypothesisGraph:
        """Connect the nodes and return the graph."""
        positions_m, heights_m, polyline_ids, offsets = self._concatenate_nodes()
        is_ring = np.array([line.is_ring for line in self._polylines], bool)
        nodes = np.arange(self._node_count)
        first_nodes = offsets[:-1]
        last_nodes = offsets[1:] - 1
        neighbors = np.column_stack((nodes - 1, nodes + 1, np.full(self._node_count, NO_ID)))
        neighbors[first_nodes, 0] = np.where(is_ring, last_nodes, NO_ID)
        neighbors[last_nodes, 1] = np.where(is_ring, first_nodes, NO_ID)
        for anchor, endpoint in self._anchor_edges:
            neighbors[anchor, 2] = endpoint
            neighbors[endpoint, 2] = anchor
        return HypothesisGraph(
            positions_m=positions_m,
            heights_m=heights_m,
            neighbors=neighbors,
            removed_by=np.pad(self._removed_by, (0, self._node_count - len(self._removed_by)), constant_values=NO_ID),
            added_by=np.array([line.added_by for line in self._polylines], np.int64)[polyline_ids],
            polyline_ids=polyline_ids,
            categories=self._categories,
            category_ids=np.array([line.category_id for line in self._polylines], np.int64),
            true_ids=np.array([line.true_id for line in self._polylines], np.int64),
            saliences=np.array(self.saliences),
            polyline_starts_m=positions_m[first_nodes],
            perturbation_positions_m=np.array(self._perturbation_positions_m, complex),
            perturbation_biases=np.array(self._perturbation_biases, float),
            noise=noise,
        )
