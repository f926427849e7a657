"""Greedy clustering of a prompt's samples into nodes about 2 m apart, each with at most one member from each frame."""

import math
from typing import NamedTuple

import numpy as np

from laneweave.engines.llm.pooled.samples import Complexes
from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import CROSSING_ID

UNASSIGNED = -1
BANDWIDTHS_M = (0.7, 1.2, 1.0)
"""Of the lateral mean shift, by category id."""
SEARCH_RADII_M = (2.5, 2.5, 4.0)
GATE_BANDWIDTHS = 1.7
"""A member that is farther than this from its node remains available for other nodes."""
MAX_GAP_M = 3.0
MIN_PARALLEL_COSINE = 0.7


class Clusters(NamedTuple):
    """N nodes over the S samples of F frames."""

    seed_ids: Ints
    """(N,) the sample at which each node was started."""
    positions_m: Complexes
    member_ids: Ints
    """(N, F) samples, or ``UNASSIGNED``."""
    member_offsets_m: Floats
    """(N, F): where each member's detection passes the node, to the left of the seed's tangent."""
    node_ids: Ints
    """(S,) the node of each sample, or ``UNASSIGNED``."""


def cluster_samples(samples: Records, frame_count: int) -> Clusters:
    """Start nodes along the detections by descending mean weight. This fills the groups and gaps of ``samples``."""
    detection_ids = samples["detection"]
    mean_weights = np.bincount(detection_ids, samples["weight"]) / np.bincount(detection_ids)
    leaders = _group_crossings(samples, mean_weights)[detection_ids]
    is_crossing = samples["category"] == CROSSING_ID
    samples["group"] = np.where(is_crossing, CROSSING_ID + leaders, samples["category"])
    order = np.argsort(-mean_weights[detection_ids], kind="stable")
    order = order[(leaders == detection_ids)[order]]
    count = len(samples)
    clusters = Clusters(
        np.empty(count, np.int64),
        np.empty(count, np.complex128),
        np.empty((count, frame_count), np.int64),
        np.zeros((count, frame_count)),
        np.full(count, UNASSIGNED),
    )
    _fill_gaps(samples)
    node_count = _create_nodes(samples, order, clusters, np.empty(count, np.int64), np.empty(frame_count))
    return Clusters._make((*(array[:node_count] for array in clusters[:-1]), clusters.node_ids))


def _group_crossings(samples: Records, mean_weights: Floats) -> Ints:
    """Return for each detection the one along which its nodes start: for a crossing, the best outline of its group.

    Two outlines are in one group if the centre of either lies in the oriented bounding box of the other.
    """
    leaders = np.arange(len(mean_weights))
    outlines = samples[samples["category"] == CROSSING_ID]
    if not len(outlines):
        return leaders
    detection_ids, starts, counts = np.unique(outlines["detection"], return_index=True, return_counts=True)
    centers_m = np.add.reduceat(outlines["position"], starts) / counts
    offsets_m = outlines["position"] - centers_m.repeat(counts)
    to_box_frames = np.exp(-0.5j * np.angle(np.add.reduceat(offsets_m**2, starts)))
    offsets_m *= to_box_frames.repeat(counts)
    half_lengths_m = np.maximum.reduceat(np.abs(offsets_m.real), starts)
    half_widths_m = np.maximum.reduceat(np.abs(offsets_m.imag), starts)
    relative_m = (centers_m[:, None] - centers_m) * to_box_frames
    is_inside = (np.abs(relative_m.real) <= 0.8 * half_lengths_m) & (np.abs(relative_m.imag) <= half_widths_m)
    uncut_fractions = np.add.reduceat(outlines["margin_m"] > 0.7, starts) / counts
    qualities = mean_weights[detection_ids] * (0.01 + uncut_fractions**4) * np.sqrt(half_lengths_m * half_widths_m)
    is_free = np.ones(len(starts), bool)
    for index in np.argsort(-qualities, kind="stable"):
        if is_free[index]:
            is_member = is_free & (is_inside[index] | is_inside[:, index])
            leaders[detection_ids[is_member]] = detection_ids[index]
            is_free &= ~is_member
    return leaders


@compile_kernel
def _fill_gaps(samples: Records) -> None:
    """Measure the distance to the next parallel line of the same frame, which tells the sides of an island apart."""
    frame_start = 0
    for i in range(len(samples)):
        sample = samples[i]
        if sample.frame != samples[frame_start].frame:
            frame_start = i
        sample.left_gap_m = sample.right_gap_m = MAX_GAP_M
        for j in range(frame_start, len(samples)):
            other = samples[j]
            if other.frame != sample.frame:
                break
            offset_m = (other.position - sample.position) * sample.tangent.conjugate()
            is_beside = abs(offset_m.real) < 0.6 and abs(offset_m.imag) > 0.3 and other.score > 0.7 * sample.score
            if is_beside and other.group == sample.group:
                if offset_m.imag > 0:
                    sample.left_gap_m = min(sample.left_gap_m, offset_m.imag)
                else:
                    sample.right_gap_m = min(sample.right_gap_m, -offset_m.imag)


@compile_kernel
def _create_nodes(samples: Records, order: Ints, clusters: Clusters, candidates: Ints, costs: Floats) -> int:
    """Fill ``clusters`` and return the node count. (S,) ``candidates`` and (F,) ``costs`` are work arrays."""
    node_ids = clusters.node_ids
    node_count = 0
    for seed_id in order:
        seed = samples[seed_id]
        is_enclosed = node_ids[seed.previous] != UNASSIGNED and node_ids[seed.next] != UNASSIGNED
        if node_ids[seed_id] != UNASSIGNED or is_enclosed:
            continue
        candidate_count = 0
        radius_m = SEARCH_RADII_M[seed.category]
        for i in range(len(samples)):
            if node_ids[i] == UNASSIGNED and _is_beside(seed, seed.position, samples[i], samples[i].position, radius_m):
                candidates[candidate_count] = i
                candidate_count += 1
        member_ids = clusters.member_ids[node_count]
        offsets_m = clusters.member_offsets_m[node_count]
        shift_m = _fit_node(samples, seed, candidates[:candidate_count], member_ids, offsets_m, costs)
        position_m = seed.position + 1j * seed.tangent * shift_m
        node_id = 0
        while node_id < node_count and not _is_beside(
            seed, position_m, samples[clusters.seed_ids[node_id]], clusters.positions_m[node_id], 0.25
        ):
            node_id += 1
        if node_id == node_count:
            clusters.seed_ids[node_id] = seed_id
            clusters.positions_m[node_id] = position_m
            node_count += 1
        for frame in range(len(member_ids)):
            offsets_m[frame] -= shift_m
            i = member_ids[frame]
            if i != UNASSIGNED and abs(offsets_m[frame]) < GATE_BANDWIDTHS * BANDWIDTHS_M[seed.category]:
                for j in (samples[i].previous, i, samples[i].next):
                    if node_ids[j] == UNASSIGNED:
                        node_ids[j] = node_id
    return node_count


@inline_kernel
def _is_beside(seed: Record, position_m: complex, other: Record, other_position_m: complex, radius_m: float) -> bool:
    """Return whether ``other`` is parallel to ``seed``, within 1 m along it and ``radius_m`` across it."""
    if other.group != seed.group:
        return False
    offset_m = (other_position_m - position_m) * seed.tangent.conjugate()
    if abs(offset_m.real) > 1.0 or abs(offset_m.imag) > radius_m:
        return False
    cosine = (other.tangent * seed.tangent.conjugate()).real
    # Rings run counter-clockwise, so the two sides of a crossing have opposite directions.
    return (cosine if seed.category == CROSSING_ID else abs(cosine)) > MIN_PARALLEL_COSINE


@inline_kernel
def _fit_node(
    samples: Records, seed: Record, candidates: Ints, member_ids: Ints, offsets_m: Floats, costs: Floats
) -> float:
    """Alternate between selecting each frame's member and a mean shift step. Return the shift to the seed's left."""
    shift_m = 0.0
    for _ in range(3):
        for frame in range(len(member_ids)):
            member_ids[frame] = UNASSIGNED
            costs[frame] = math.inf
        for i in candidates:
            sample = samples[i]
            relative_m = (sample.position - seed.position) * seed.tangent.conjugate()
            direction = sample.tangent * seed.tangent.conjugate()
            offset_m = relative_m.imag - relative_m.real * direction.imag / direction.real
            left_gap_m = sample.left_gap_m if direction.real > 0 else sample.right_gap_m
            right_gap_m = sample.right_gap_m if direction.real > 0 else sample.left_gap_m
            gap_error_m = abs(left_gap_m - seed.left_gap_m) + abs(right_gap_m - seed.right_gap_m)
            cost = abs(offset_m - shift_m) + 0.3 * abs(relative_m.real) + 0.3 * gap_error_m - sample.score
            if cost < costs[sample.frame]:
                costs[sample.frame] = cost
                member_ids[sample.frame] = i
                offsets_m[sample.frame] = offset_m
        weight_sum = 1e-30
        offset_sum_m = 0.0
        for frame in range(len(member_ids)):
            if member_ids[frame] != UNASSIGNED:
                residual = (offsets_m[frame] - shift_m) / BANDWIDTHS_M[seed.category]
                weight = samples[member_ids[frame]].weight * math.exp(-0.5 * residual * residual)
                weight_sum += weight
                offset_sum_m += weight * offsets_m[frame]
        shift_m = offset_sum_m / weight_sum
    return shift_m
