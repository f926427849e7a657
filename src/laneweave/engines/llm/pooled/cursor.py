"""The state of a completion relative to the prompt's nodes: where its line is, and which nodes it has covered.

Each point is projected onto the tangent of a nearby node. The model therefore never sees how far a teacher-forced
point lies from the detections, which it would learn to extrapolate, and its own lateral errors do not accumulate.
"""

import math
from typing import NamedTuple

import numpy as np

from laneweave.engines.llm.pooled.nodes import (
    CONTINUATION_FEATURE,
    DIRECTION_FEATURE_COUNT,
    SUPPORT_FEATURE,
    PromptNodes,
)
from laneweave.engines.llm.token_features import CATEGORY_TOKENS, LINE_LABEL, TYPE_LABEL, Y_TYPE, Float32s
from laneweave.geometry.jit import Record, Records, compile_kernel, inline_kernel
from laneweave.model.arrays import Ints
from laneweave.model.categories import CROSSING_ID

MAX_PROJECTION_COST = 4.0
"""In square metres: a point is projected over about 2 m at most."""
COVERAGE_RADII_M = (2.0, 0.6)
CROSSING_TOKEN = CATEGORY_TOKENS[CROSSING_ID]

CURSOR = np.dtype(
    [
        *[(name, "c16") for name in ("position", "heading", "segment", "first_position")],
        *[(name, "i8") for name in ("line_token", "node", "point_count")],  # node is 0 if none is near.
        ("repeat_count", "i8"),  # The consecutive points that covered no new node.
        ("arc_length_m", "f8"),
    ]
)
"""The end of the current line. Before its first point, that is the tile's origin, heading along x."""

PAIR_FEATURE_WEIGHTS = {
    "wide coverage": -1.0,
    "narrow coverage": -2.0,
    "local link": 2.0,
    "same category": 4.0,
    "line link": 1.0,
    "one step away": 1.0,
    "near": 0.0,
    "far": -1.5,
    "forward cosine": 2.0,
    "offset from the heading": -0.5,
    "offset from the node's tangent": -0.5,
    "parallel": 0.0,
    "at the first point": 0.0,
    "x of a start": -1.0,
    "y of a start at the left border": -0.5,
    "of another crossing": -5.0,
    "covered start": -3.0,
}
"""The features of a cursor and a node, with the initial weight of each in the logit of pointing at that node."""
LOCAL_LINK_FEATURE = 2


class CursorState(NamedTuple):
    """The state of B completions after the tokens so far."""

    cursors: Records
    distances_m2: Float32s
    """(B, N): from each node to the generated segments that have its category and direction."""

    @classmethod
    def from_nodes(cls, nodes: PromptNodes) -> CursorState:
        """Return the state before the first token."""
        cursors = np.zeros(len(nodes.labels), CURSOR)
        cursors["heading"] = 1
        return cls(cursors, np.full(nodes.labels.shape, 100, np.float32))


@compile_kernel
def advance_cursors(
    state: CursorState,
    labels: Ints,
    positions_m: Float32s,
    nodes: PromptNodes,
    geometry_m: tuple[float, float],
    cursors: Records,
    pair_features: Float32s,
) -> None:
    """Update ``state`` with (B, T) tokens, and record the (B, T) ``cursors`` and (B, T, features, N) pair features.

    Args:
        labels, positions_m: From ``extract_token_features``, without the x tokens and the tokens that close a line.
        geometry_m: The maximum segment length, and half the side of a tile's input.
    """
    for b in range(labels.shape[0]):
        cursor = state.cursors[b]
        for t in range(labels.shape[1]):
            if labels[b, t, TYPE_LABEL] == Y_TYPE:
                _append_point(cursor, complex(positions_m[b, t, 0], positions_m[b, t, 1]), nodes, b)
                covers_new_node = _update_distances(cursor, nodes, b, state.distances_m2[b])
                cursor.repeat_count = 0 if covers_new_node else cursor.repeat_count + 1
            elif labels[b, t, TYPE_LABEL] == labels[b, t, LINE_LABEL]:
                cursor.line_token = labels[b, t, LINE_LABEL]
                cursor.position = cursor.segment = cursor.first_position = 0j
                cursor.heading = 1 + 0j
                cursor.node = cursor.point_count = 0
                cursor.arc_length_m = 0.0
            cursors[b, t] = cursor
            _fill_pair_features(cursor, nodes, b, state.distances_m2[b], geometry_m, pair_features[b, t])


@inline_kernel
def _append_point(cursor: Record, point_m: complex, nodes: PromptNodes, b: int) -> None:
    segment_m = point_m - cursor.position if cursor.point_count else 0j
    length_m = abs(segment_m)
    direction = segment_m * (1 / length_m) if length_m > 0.3 else cursor.heading
    node = 0
    min_cost = MAX_PROJECTION_COST
    for n in range(1, nodes.labels.shape[1]):
        offset_m = (point_m - nodes.positions_m[b, n]) * nodes.tangents[b, n].conjugate()
        cost = offset_m.imag**2 + 0.5 * offset_m.real**2
        if nodes.labels[b, n] == cursor.line_token and cost < 2 * MAX_PROJECTION_COST:
            cost -= nodes.features[b, n, SUPPORT_FEATURE + 1] + nodes.local_links[b, cursor.node, n]
            if cursor.point_count:
                cosine = (nodes.tangents[b, n] * direction.conjugate()).real
                cost += 1 - (cosine if cursor.line_token == CROSSING_TOKEN else abs(cosine))
            if cost < min_cost:
                node = n
                min_cost = cost
    if node:
        tangent = nodes.tangents[b, node]
        point_m -= 1j * tangent * ((point_m - nodes.positions_m[b, node]) * tangent.conjugate()).imag
        features = nodes.features[b, node]
        preference = features[CONTINUATION_FEATURE] - features[DIRECTION_FEATURE_COUNT + CONTINUATION_FEATURE] + 0.2
        if cursor.point_count:
            preference = (tangent * direction.conjugate()).real
        direction = tangent if preference >= 0 or cursor.line_token == CROSSING_TOKEN else -tangent
    if cursor.point_count:
        cursor.segment = point_m - cursor.position
    else:
        cursor.first_position = point_m
    cursor.position = point_m
    cursor.heading = direction
    cursor.node = node
    cursor.point_count += 1
    cursor.arc_length_m += length_m


@inline_kernel
def _update_distances(cursor: Record, nodes: PromptNodes, b: int, distances_m2: Float32s) -> bool:
    """Lower ``distances_m2`` by the cursor's segment, and return whether that brings a node within 1 m."""
    length_m = abs(cursor.segment)
    if length_m < 1e-3:
        return False
    covers_new_node = False
    to_segment_frame = cursor.segment.conjugate() * (1 / length_m)
    for n in range(len(distances_m2)):
        if nodes.labels[b, n] == cursor.line_token:
            offset_m = (nodes.positions_m[b, n] - cursor.position) * to_segment_frame
            overshoot_m = max(0.0, max(offset_m.real, -length_m - offset_m.real))
            cosine = (nodes.tangents[b, n] * to_segment_frame).real
            misalignment = 1 - (cosine if cursor.line_token == CROSSING_TOKEN else abs(cosine))
            distance_m2 = offset_m.imag**2 + overshoot_m**2 + 2 * misalignment**2
            covers_new_node |= distance_m2 < 0.99 and distances_m2[n] > 1.0
            distances_m2[n] = min(distances_m2[n], distance_m2)
    return covers_new_node


@inline_kernel
def _fill_pair_features(
    cursor: Record, nodes: PromptNodes, b: int, distances_m2: Float32s, geometry_m: tuple[float, float], out: Float32s
) -> None:
    """Fill the zeroed (features, N) ``out``, in the order of ``PAIR_FEATURE_WEIGHTS``."""
    step_m, half_side_m = geometry_m
    for n in range(len(distances_m2)):
        position_m = nodes.positions_m[b, n]
        for k in range(2):
            out[k, n] = 1 / (1 + (distances_m2[n] / COVERAGE_RADII_M[k] ** 2) ** 2)
        out[3, n] = nodes.labels[b, n] == cursor.line_token
        if not cursor.point_count:
            out[13, n] = position_m.real / 4
            out[14, n] = position_m.imag / 4 if abs(position_m.real + half_side_m) < 1.5 else 0.0
            out[16, n] = out[0, n]
            continue
        offset_m = (position_m - cursor.position) * cursor.heading.conjugate()
        direction = nodes.tangents[b, n] * cursor.heading.conjugate()
        distance_m = math.sqrt(offset_m.real**2 + offset_m.imag**2)
        first_offset_m = position_m - cursor.first_position
        out[2, n] = nodes.local_links[b, cursor.node, n]
        out[4, n] = nodes.line_links[b, cursor.node, n]
        out[5, n] = 1 / (1 + (distance_m - step_m) ** 2)
        out[6, n] = 1 / (1 + distance_m**2 / 2)
        out[7, n] = math.sqrt(1 + 4 * max(0.0, distance_m - step_m - 0.5)) - 1
        out[8, n] = offset_m.real / (distance_m + 0.5)
        out[9, n] = min(3.0, abs(offset_m.imag))
        out[10, n] = min(3.0, abs((offset_m * direction.conjugate()).imag))
        out[11, n] = direction.real if cursor.line_token == CROSSING_TOKEN else abs(direction.real)
        out[12, n] = 2 / (1 + (first_offset_m.real**2 + first_offset_m.imag**2) / 2)
        out[15, n] = cursor.line_token == CROSSING_TOKEN and cursor.node > 0 and out[4, n] == 0
