"""The input of the first layer: one node for each cluster of samples, with statistics of its members as features.

Most features are in the node's own frame, whose x axis is its tangent, so they do not depend on the tile's rotation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laneweave.engines.llm.pooled.clustering import BANDWIDTHS_M, MAX_GAP_M, UNASSIGNED, Clusters, cluster_samples
from laneweave.engines.llm.pooled.samples import Complexes, ParsedPrompt, PromptFrames, normalize_vectors, parse_prompt
from laneweave.engines.llm.token_features import (
    CATEGORY_TOKENS,
    LINE_LABEL,
    TYPE_LABEL,
    Y_TYPE,
    Float32s,
    extract_token_features,
)
from laneweave.engines.llm.vocabulary import PAD, Vocabulary
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import CROSSING_ID

MIN_SUPPORT_RATIO = 0.03
MAX_NODE_COUNT = 320
LOOKAHEAD_STEPS = (2, 5)
"""In samples, along each member's own detection."""
LINK_RADIUS_M = 5.5

# The feature columns start with one group for the direction of the tangent, and one for the opposite direction.
DIRECTION_FEATURE_COUNT = 4 * len(LOOKAHEAD_STEPS) + 1
CONTINUATION_FEATURE = 4
"""In such a group: the fraction of the members that continue for the longer lookahead."""
SUPPORT_FEATURE = 2 * DIRECTION_FEATURE_COUNT
NODE_FEATURE_COUNT = SUPPORT_FEATURE + 27


class PromptNodes(NamedTuple):
    """N nodes, with a leading batch axis after ``pool_prompts``. Node 0 stands for the prompt's first token."""

    labels: Ints
    """The special token that started the node's line, or ``PAD``."""
    positions_m: Complexes
    tangents: Complexes
    features: Float32s
    """(N, NODE_FEATURE_COUNT)."""
    line_links: Float32s
    """(N, N): the square root of the fraction of a node's weight whose detections also pass through another node."""
    local_links: Float32s
    """(N, N): the same, for the parts of those detections within ``LINK_RADIUS_M``."""
    token_nodes: Ints
    """(P,) the node into which each token of the prompt was pooled, or 0."""


def pool_prompts(prompts: Ints, vocabulary: Vocabulary) -> PromptNodes:
    """Pool (B, P) tokens. In a prompt without detections, such as a task of stage 1, each point is a node."""
    no_noise_m = np.zeros((*prompts.shape, 2))
    labels, positions_m, features = extract_token_features(prompts, vocabulary, no_noise_m, is_causal=True)
    half_side_m = vocabulary.settings.tile_m / 2 + vocabulary.settings.margin_m
    rows = []
    for row_labels, row_positions_m, row_features in zip(labels, positions_m @ (1, 1j), features, strict=True):
        if np.isin(row_labels[:, LINE_LABEL], CATEGORY_TOKENS).any():
            parsed = parse_prompt(row_labels, row_positions_m, row_features)
            rows.append(_pool_detections(parsed, len(row_labels), half_side_m))
        else:
            rows.append(_build_point_nodes(row_labels, row_positions_m))
    batch = _allocate_nodes(1 + max(len(row.labels) for row in rows), prompts.shape[1], len(rows))
    for index, row in enumerate(rows):
        columns = slice(1, 1 + len(row.labels))
        batch.labels[index, columns] = row.labels
        batch.positions_m[index, columns] = row.positions_m
        batch.tangents[index, columns] = row.tangents
        batch.features[index, columns] = row.features
        batch.line_links[index, columns, columns] = row.line_links
        batch.local_links[index, columns, columns] = row.local_links
        batch.token_nodes[index] = row.token_nodes + 1
    batch.labels[:, 0] = np.take_along_axis(labels[..., TYPE_LABEL], (prompts != PAD).argmax(1)[:, None], 1)[:, 0]
    return batch


def _allocate_nodes(node_count: int, token_count: int, *batch_shape: int) -> PromptNodes:
    shape = (*batch_shape, node_count)
    return PromptNodes(
        np.full(shape, PAD),
        np.zeros(shape, np.complex128),
        np.ones(shape, np.complex128),
        np.zeros((*shape, NODE_FEATURE_COUNT), np.float32),
        np.zeros((*shape, node_count), np.float32),
        np.zeros((*shape, node_count), np.float32),
        np.full((*batch_shape, token_count), UNASSIGNED),
    )


def _build_point_nodes(labels: Ints, positions_m: Complexes) -> PromptNodes:
    """The features of a point are its one-hot index among the first ``NODE_FEATURE_COUNT``."""
    token_indices = np.flatnonzero(labels[:, TYPE_LABEL] == Y_TYPE)
    nodes = _allocate_nodes(len(token_indices), len(labels))
    nodes.labels[:] = labels[token_indices, LINE_LABEL]
    nodes.positions_m[:] = positions_m[token_indices]
    np.fill_diagonal(nodes.features, 1.0)
    return nodes


class _Members(NamedTuple):
    """The (N, F) members of the nodes."""

    sample_ids: Ints
    samples: Records
    signs: Floats
    """1 if a member runs along the node's tangent, and -1 if against it."""
    offsets_m: Floats
    """To the left of the node."""
    raw_weights: Floats
    """0 for a frame without a member."""
    weights: Floats
    """``raw_weights`` times the mean shift kernel."""


def _pool_detections(parsed: ParsedPrompt, token_count: int, half_side_m: float) -> PromptNodes:
    frames, samples, token_indices, sample_indices = parsed
    clusters = cluster_samples(samples, len(frames.weights))
    members, tangents = _orient_members(samples, clusters)
    positions_m = clusters.positions_m
    columns = [
        *_compute_direction_features(parsed, members, positions_m, tangents, 1, half_side_m),
        *_compute_direction_features(parsed, members, positions_m, tangents, -1, half_side_m),
        *_compute_support_features(frames, members, positions_m, tangents),
        *_compute_shape_features(members),
    ]
    ratios = columns[SUPPORT_FEATURE] / 2
    selected_ids = np.argsort(-ratios, kind="stable")[: min(MAX_NODE_COUNT, (ratios >= MIN_SUPPORT_RATIO).sum())]
    new_ids = np.full(len(ratios) + 1, UNASSIGNED)  # The last entry maps UNASSIGNED to itself.
    new_ids[selected_ids] = np.arange(len(selected_ids))
    node_ids = new_ids[clusters.node_ids]
    token_nodes = np.full(token_count, UNASSIGNED)
    token_nodes[token_indices] = token_nodes[token_indices - 1] = node_ids[sample_indices]
    return PromptNodes(
        samples["category"][clusters.seed_ids[selected_ids]] + CATEGORY_TOKENS[0],
        positions_m[selected_ids],
        tangents[selected_ids],
        np.column_stack(columns)[selected_ids].astype(np.float32),
        *_compute_links(samples, node_ids, len(selected_ids)),
        token_nodes,
    )


def _orient_members(samples: Records, clusters: Clusters) -> tuple[_Members, Complexes]:
    """Return the members, and their mean tangent. That of a line, unlike that of a crossing, has a positive x."""
    seeds = samples[clusters.seed_ids]
    members = samples[clusters.member_ids]
    is_member = clusters.member_ids != UNASSIGNED
    offsets_m = clusters.member_offsets_m * is_member
    raw_weights = members["weight"] * is_member
    weights = raw_weights * np.exp(-0.5 * (offsets_m / np.take(BANDWIDTHS_M, seeds["category"])[:, None]) ** 2)
    signs = np.where((members["tangent"] * seeds["tangent"].conj()[:, None]).real < 0, -1.0, 1.0)
    tangents = normalize_vectors((weights * signs * members["tangent"]).sum(axis=1))
    flips = np.where((tangents.real < 0) & (seeds["category"] != CROSSING_ID), -1.0, 1.0)[:, None]
    oriented = _Members(clusters.member_ids, members, signs * flips, offsets_m * flips, raw_weights, weights)
    return oriented, tangents * flips[:, 0]


def _average_rows(values: np.ndarray, weights: Floats) -> np.ndarray:
    return (values * weights).sum(axis=1) / (weights.sum(axis=1) + 1e-30)


def _measure_visibility(frames: PromptFrames, points_m: Complexes) -> tuple[Floats, Floats]:
    """Return the (N, F) range weights of the points, and their observation weights, which are 0 outside a window."""
    range_weights, margins_m = frames.observe_points(points_m[:, None], np.arange(len(frames.weights))[None])
    return range_weights, range_weights * frames.weights * (margins_m + 0.5).clip(0, 1)


def _compute_direction_features(
    parsed: ParsedPrompt, members: _Members, positions_m: Complexes, tangents: Complexes, sign: int, half_side_m: float
) -> Iterator[Floats]:
    """Describe where the members lead in the direction ``sign`` times the tangent, and whether they end in view."""
    samples = parsed.samples
    is_forward = members.signs == sign
    neighbors = np.stack((samples["previous"], samples["next"]))
    sample_ids = members.sample_ids
    for step in range(1, max(LOOKAHEAD_STEPS) + 1):
        previous_ids = sample_ids
        sample_ids = neighbors[is_forward.astype(np.int64), sample_ids]
        if step in LOOKAHEAD_STEPS:
            continues = sample_ids != previous_ids
            ends_m = samples["position"][sample_ids]
            is_inside_tile = np.maximum(np.abs(ends_m.real), np.abs(ends_m.imag)) < half_side_m - 0.2
            ends_in_view = ~continues & is_inside_tile & (samples["margin_m"][sample_ids] > 1.5)
            displacements_m = (
                _average_rows(ends_m - members.samples["position"], members.weights) * tangents.conj() * sign
            )
            yield 2 * _average_rows(continues, members.weights) - 1
            yield 2 * _average_rows(ends_in_view, members.weights)
            yield 2 * displacements_m.real / step - 1
            yield 4 * displacements_m.imag / step
    _, visible_weights = _measure_visibility(parsed.frames, positions_m + 3 * sign * tangents)
    yield np.log(visible_weights.sum(axis=1) + 0.02) / 2


def _compute_support_features(
    frames: PromptFrames, members: _Members, positions_m: Complexes, tangents: Complexes
) -> Iterator[Floats]:
    """Compare the members with the frames that could have reported them, and locate the vehicle."""
    range_weights, visible_weights = _measure_visibility(frames, positions_m)
    scores = members.samples["score"]
    unscored_weights = members.weights / np.maximum(scores, 0.01) ** 2
    visible_weights = np.maximum(visible_weights, unscored_weights) + 1e-9
    ratios = members.weights.sum(axis=1) / visible_weights.sum(axis=1)
    yield 2 * ratios
    yield np.log(ratios + 0.02) / 2 + 0.5
    yield 2 * _average_rows(unscored_weights / visible_weights, visible_weights) - 1
    yield 2 * _average_rows(members.raw_weights / visible_weights, visible_weights).clip(0, 1) - 1
    yield 2 * _average_rows(members.weights / visible_weights, visible_weights * range_weights**2) - 1
    yield np.log(members.weights.sum(axis=1) + 0.01) / 2
    yield np.log(visible_weights.sum(axis=1) + 0.02) / 2
    yield np.log((visible_weights / range_weights).sum(axis=1) + 0.5) - 1
    yield np.log(((members.raw_weights > 0) * frames.weights).sum(axis=1) + 0.5) - 1
    yield np.log((range_weights * (visible_weights > 1e-8)).max(axis=1) + 0.02) / 2 + 0.5
    ego_offsets_m = _average_rows(frames.positions_m - positions_m[:, None], visible_weights) * tangents.conj()
    yield ego_offsets_m.real / 15
    yield ego_offsets_m.imag / 10
    yield np.abs(ego_offsets_m.imag) / 7 - 1
    alignments = _average_rows((frames.headings * tangents.conj()[:, None]) ** 2, visible_weights)
    yield alignments.real
    yield alignments.imag


def _compute_shape_features(members: _Members) -> Iterator[Floats]:
    """Give other estimates of the lateral position than the mean shift's, and the mean properties of the members."""
    samples = members.samples
    offsets_m = members.offsets_m
    weights = members.weights
    yield 2 * _average_rows(offsets_m, members.raw_weights)
    yield 4 * _average_rows(offsets_m, weights * samples["range_weight"] ** 2)
    yield 4 * _average_rows(offsets_m, weights / samples["range_weight"])
    yield 4 * _average_rows(offsets_m, weights * samples["score"] ** 6)
    yield 4 * _average_rows(offsets_m, weights * np.exp(-4 * offsets_m**2))
    yield np.log(_average_rows(offsets_m**2, weights) + 0.003) / 3 + 1
    yield 3 * _average_rows(samples["score"], weights) - 2
    yield 3 * (samples["score"] * (weights > 0.5 * members.raw_weights)).max(axis=1) - 2
    yield _average_rows(np.log(samples["length_m"] + 1), weights) - 3
    yield _average_rows(samples["margin_m"].clip(0, 3), weights) / 1.5 - 2
    for sign in (1, -1):
        gaps_m = np.where(members.signs == sign, samples["left_gap_m"], samples["right_gap_m"])
        yield MAX_GAP_M - _average_rows(gaps_m, weights)


def _compute_links(samples: Records, node_ids: Ints, node_count: int) -> tuple[Float32s, Float32s]:
    """Return ``line_links`` and ``local_links``, given the node of each sample."""
    is_run_start = (node_ids != np.roll(node_ids, 1)) | (np.diff(samples["detection"], prepend=-1) != 0)
    visits = np.flatnonzero(is_run_start & (node_ids != UNASSIGNED))
    visited_ids = node_ids[visits]
    detection_ids = samples["detection"][visits]
    weights = samples["weight"][visits]
    # All pairs of visits by one detection.
    starts = np.searchsorted(detection_ids, detection_ids)
    counts = np.searchsorted(detection_ids, detection_ids, "right") - starts
    firsts = np.repeat(np.arange(len(visits)), counts)
    seconds = np.arange(len(firsts)) + np.repeat(starts - counts.cumsum() + counts, counts)
    steps = np.abs(visits[firsts] - visits[seconds])
    is_ring = (samples["previous"] > np.arange(len(samples)))[np.searchsorted(samples["detection"], detection_ids)]
    steps = np.minimum(steps, np.where(is_ring, samples["length_m"][visits], np.inf)[firsts] - steps)
    keys = visited_ids[firsts] * node_count + visited_ids[seconds]
    totals = np.bincount(visited_ids, weights, node_count)[:, None] + 1e-30
    line_links, local_links = (
        np.bincount(keys, pair_weights, node_count**2).reshape(node_count, node_count) / totals
        for pair_weights in (weights[firsts], weights[firsts] * (steps <= LINK_RADIUS_M))
    )
    return np.sqrt(line_links.clip(0, 1), dtype=np.float32), np.sqrt(local_links.clip(0, 1), dtype=np.float32)
