"""The position error that remains after alignment, and the nodes at which it is too large to locate a crossing."""

import numpy as np

from laneweave.fleet.alignment.nodes import Nodes
from laneweave.fleet.alignment.pose_graph import PosePrior, multiply_by_covariance
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

MAX_LOCATED_STD_M = 2.0
"""Above this, about one crossing in ten matches the truth. ``DropReason.UNLOCATED_CROSSINGS`` quotes it."""
MAX_ACCURATE_STD_M = 1.0
MIN_ACCURATE_FRACTION = 0.5
"""Of the nodes. With fewer, the whole map has an error of metres, and no node is an exception."""


def flag_unlocated_nodes(nodes: Nodes, constraints: Records, weights: Floats, prior: PosePrior) -> Bools:
    """Return which nodes of a mostly accurate fleet stay uncertain by over ``MAX_LOCATED_STD_M`` in some direction.

    Args:
        weights: For each of ``constraints``, from 0 to 1.
    """
    if not (nodes.is_free & (prior.stds_m > MAX_LOCATED_STD_M)).any():
        return np.zeros(len(prior.stds_m), bool)
    stds_m = _estimate_remaining_stds_m(nodes, constraints, weights, prior)
    is_accurate_fleet = np.mean(stds_m <= MAX_ACCURATE_STD_M) >= MIN_ACCURATE_FRACTION
    return (stds_m > MAX_LOCATED_STD_M) & is_accurate_fleet


def _estimate_remaining_stds_m(nodes: Nodes, constraints: Records, weights: Floats, prior: PosePrior) -> Floats:
    """Approximate each node's (K,) posterior standard deviation in its least constrained direction.

    Exact marginals need the diagonal of an inverse. A node's mean covariance with the inaccurate passes that it is tied
    to needs one linear solve for each axis, and equals its variance where those passes move as a rigid group.
    """
    is_inaccurate = prior.stds_m > MAX_ACCURATE_STD_M
    node_pairs = np.column_stack((constraints["first"], constraints["second"]))
    pass_counts = 1 + _count_partner_drives(nodes, node_pairs[(weights > 0) & is_inaccurate[node_pairs].all(axis=1)])
    vectors = np.eye(3)[:2, None] * (is_inaccurate * prior.weights / pass_counts)[:, None]
    covariances_m2 = multiply_by_covariance(nodes, constraints, weights, prior, vectors)[..., :2].swapaxes(0, 1)
    variances_m2 = np.linalg.eigvalsh(covariances_m2 + covariances_m2.mT)[:, 1] / 2
    return np.minimum(np.sqrt(variances_m2.clip(0)), prior.stds_m)


def _count_partner_drives(nodes: Nodes, node_pairs: Ints) -> Ints:
    """Return for each node the number of drives that (N, 2) ``node_pairs`` connect its segment with."""
    keys = np.unique(nodes.segment_indices[node_pairs] * 2**32 + nodes.drive_indices[node_pairs[:, ::-1]])
    return np.bincount(keys // 2**32, minlength=nodes.segment_count)[nodes.segment_indices]
