"""A KD-tree over planar points that matches points of the same category only."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from laneweave.model.arrays import Floats, Ints


class CategoryKDTree:
    """Indexes (N, 2) points with their (N,) integer categories.

    The category becomes a third coordinate, ``category_id * category_spacing_m``, so that one tree serves all
    categories. A search stays within its category as long as its radius is below ``category_spacing_m``.
    The spacing and ``leaf_size`` shape the tree, and so decide the order of equidistant results.
    """

    def __init__(
        self, points_m: Floats, category_ids: Ints, *, category_spacing_m: float = 100.0, leaf_size: int = 10
    ) -> None:
        self._category_spacing_m = category_spacing_m
        self._tree = KDTree(self._embed_points(points_m, category_ids), leafsize=leaf_size)

    def query_nearest(
        self,
        points_m: Floats,
        category_ids: Ints | int,
        *,
        k: int | Sequence[int] = 1,
        max_distance_m: float = np.inf,
    ) -> tuple[Floats, Ints]:
        """Return the distances to, and the indices of, the nearest indexed points of each of (M, 2) query points.

        Args:
            category_ids: The (M,) categories of the query points, or one for all.
            k: As in ``KDTree.query``: a neighbour count, or a list of 1-based ranks. The results have shape (M,)
                for ``k=1``, and otherwise one column for each neighbour.
            max_distance_m: A neighbour beyond it has the distance infinity and the index N. Without a bound,
                points of other categories are returned when the query's category has none nearer than the spacing.
        """
        return self._tree.query(self._embed_points(points_m, category_ids), k, distance_upper_bound=max_distance_m)

    def query_pairs(self, radius_m: float) -> Ints:
        """Return the (P, 2) index pairs ``i < j`` of indexed points that lie within ``radius_m`` of each other."""
        return self._tree.query_pairs(radius_m, output_type="ndarray")

    def query_radius(self, points_m: Floats, category_ids: Ints, radius_m: float) -> tuple[Ints, Ints, Floats]:
        """Return the query index, point index and distance of every pair within ``radius_m``, each of shape (P,)."""
        query_tree = KDTree(self._embed_points(points_m, category_ids))
        pairs = query_tree.sparse_distance_matrix(self._tree, radius_m, output_type="ndarray")
        return pairs["i"], pairs["j"], pairs["v"]

    def _embed_points(self, points_m: Floats, category_ids: Ints | int) -> Floats:
        category_axis_m = np.broadcast_to(category_ids, len(points_m)) * self._category_spacing_m
        return np.column_stack((points_m, category_axis_m))
