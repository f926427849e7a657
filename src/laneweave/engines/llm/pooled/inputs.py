"""The input vectors of nodes and cursors, and the conversions between lines and the existence of nodes."""

import numpy as np
import shapely

from laneweave.engines.llm.pooled.nodes import DIRECTION_FEATURE_COUNT, NODE_FEATURE_COUNT, SUPPORT_FEATURE, PromptNodes
from laneweave.engines.llm.pooled.samples import Complexes
from laneweave.engines.llm.serialization import Polyline
from laneweave.engines.llm.token_features import CATEGORY_TOKENS, CLOSE_TOKEN, LINE_LABEL, TYPE_LABEL, Y_TYPE, Float32s
from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

_POSE_WIDTH = 7
NODE_INPUT_WIDTH = NODE_FEATURE_COUNT + _POSE_WIDTH
CURSOR_INPUT_WIDTH = _POSE_WIDTH + DIRECTION_FEATURE_COUNT + 13
EXISTENCE_RADIUS_M = 1.0
"""A node at this distance from a line of its category has the existence target 0.5."""
CONFIDENCE_RADIUS_M = 1.5
CONFIDENCE_SPACING_M = 2.2


def build_node_inputs(nodes: PromptNodes, half_side_m: float) -> Floats:
    """Return (B, N, NODE_INPUT_WIDTH) inputs."""
    return np.concatenate((nodes.features, _encode_poses(nodes.positions_m, nodes.tangents, half_side_m)), -1)


def build_cursor_inputs(cursors: Records, nodes: PromptNodes, half_side_m: float) -> tuple[Floats, Bools]:
    """Return (B, T, CURSOR_INPUT_WIDTH) inputs, and whether each cursor heads along the tangent of its node."""
    node_indices = (np.arange(len(cursors))[:, None], cursors["node"])
    to_local = cursors["heading"].conj()
    has_node = cursors["node"] > 0
    is_forward = (nodes.tangents[node_indices] * to_local).real >= 0
    forward, backward, _ = np.split(nodes.features[node_indices], DIRECTION_FEATURE_COUNT * np.array([1, 2]), -1)
    segments_m = cursors["segment"] * to_local
    first_offsets_m = (cursors["first_position"] - cursors["position"]) * to_local
    first_distances_m = np.abs(first_offsets_m)
    columns = (
        *(cursors["point_count"] == count for count in range(3)),
        has_node,
        has_node * ((nodes.positions_m[node_indices] - cursors["position"]) * to_local).real,
        segments_m.real / 3,
        segments_m.imag,
        2 * first_offsets_m.real / (first_distances_m + 2),
        2 * first_offsets_m.imag / (first_distances_m + 2),
        np.log1p(first_distances_m) / 2,
        2 * np.exp(-first_distances_m) * (cursors["point_count"] > 2),
        np.log1p(cursors["arc_length_m"] / 3),
        np.log1p(cursors["arc_length_m"] / (first_distances_m + 1)),
    )
    poses = _encode_poses(cursors["position"], cursors["heading"], half_side_m)
    lookahead = np.where(is_forward[..., None], forward, backward)
    return np.concatenate((poses, lookahead, np.stack(columns, -1)), -1), is_forward


def _encode_poses(positions_m: Complexes, headings: Complexes, half_side_m: float) -> Floats:
    """Return the position and heading in the tile, and the proximity to its border here, ahead and behind."""
    columns = [positions_m.real / half_side_m, positions_m.imag / half_side_m, headings.real, headings.imag]
    for points_m in (positions_m, positions_m + 2 * headings, positions_m - 2 * headings):
        depths_m = half_side_m - np.maximum(np.abs(points_m.real), np.abs(points_m.imag))
        columns.append((1 - depths_m / 2).clip(0, 2))
    return np.stack(columns, -1)


def compute_existence_targets(labels: Ints, positions_m: Float32s, nodes: PromptNodes) -> Floats:
    """Return (B, N) targets that fall from 1 to 0 with a node's distance from the (B, T) completion's lines."""
    targets = np.zeros(nodes.labels.shape)
    for row, (row_labels, row_positions_m) in enumerate(zip(labels, positions_m @ (1, 1j), strict=True)):
        is_point = row_labels[:, TYPE_LABEL] == Y_TYPE
        points_m = row_positions_m[is_point]
        is_segment = np.diff((row_labels[:, TYPE_LABEL] == CLOSE_TOKEN).cumsum()[is_point]) == 0
        is_comparable = is_segment & (row_labels[is_point, LINE_LABEL][1:] == nodes.labels[row, :, None])
        segments_m = np.diff(points_m) + 1e-6
        fractions = (nodes.positions_m[row, :, None] - points_m[:-1]) / segments_m
        distances_m = np.abs((fractions - fractions.real.clip(0, 1)) * segments_m)
        nearest_m = distances_m.min(axis=1, where=is_comparable, initial=10.0)
        targets[row] = 1 / (1 + (nearest_m / EXISTENCE_RADIUS_M) ** 4)
    return targets


def score_polyline(polyline: Polyline, nodes: PromptNodes, existence: Floats) -> Polyline:
    """Subdivide ``polyline``, and give each point the highest ``existence`` and support of the nodes near it.

    ``nodes`` and the (N,) ``existence`` are those of one prompt.
    """
    points_m = polyline.points_m
    if np.ptp(points_m, axis=0).any():  # GEOS cannot subdivide a line of length 0.
        points_m = shapely.get_coordinates(shapely.LineString(points_m).segmentize(CONFIDENCE_SPACING_M))
    is_near = np.abs((points_m @ (1, 1j))[:, None] - nodes.positions_m) < CONFIDENCE_RADIUS_M
    is_near &= nodes.labels == CATEGORY_TOKENS[polyline.category_id]
    confidences = (is_near * existence).max(axis=1)
    support_ratios = (is_near * nodes.features[:, SUPPORT_FEATURE] / 2).max(axis=1)
    points_m = np.column_stack((points_m, np.full(len(points_m), np.nan), confidences, support_ratios))
    return polyline._replace(points_m=points_m, score=float(confidences.mean()))
