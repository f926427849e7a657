"""Geometric features of compact-layout tokens, which the small model uses instead of sequence positions.

Parsing a sequence from left to right tracks a current position in the tile: an x token sets its x, a y token sets
its y and completes a point, and the end of a line resets it to that line's first point.
"""

import math

import numpy as np
from numpy.typing import NDArray

from laneweave.engines.llm.serialization import SCORE_SCALE_M
from laneweave.engines.llm.vocabulary import PAD, SPECIAL_TOKEN_TEXTS, Vocabulary
from laneweave.geometry.jit import compile_kernel, inline_kernel
from laneweave.model.arrays import Floats, Ints
from laneweave.model.categories import KNOWN_CATEGORIES

Float32s = NDArray[np.float32]
MAX_COVERAGE_DISTANCE_M = 6.0

X_TYPE, Y_TYPE, SCORE_TYPE, PAD_TYPE = range(len(SPECIAL_TOKEN_TEXTS), len(SPECIAL_TOKEN_TEXTS) + 4)
"""Token types. The type of a special token is its id."""
TYPE_COUNT = PAD_TYPE + 1
FRAME_TOKEN, _SCORE_TOKEN, CLOSE_TOKEN, _MINUS_TOKEN = map(
    list(SPECIAL_TOKEN_TEXTS).index, ("frame", "score", "close", "-")
)
CATEGORY_TOKENS = tuple(map(list(SPECIAL_TOKEN_TEXTS).index, KNOWN_CATEGORIES))
"""By category id. They are consecutive."""

TYPE_LABEL, LINE_LABEL, PREVIOUS_LINE_LABEL, LABEL_COUNT = range(4)
"""Label columns: the token's type, and the special tokens that started its line and the previous line."""

# The first column of each group of features.
_SEGMENT_WIDTH = 6
_CURRENT_SEGMENT = 0
_PREVIOUS_SEGMENT = 6
_SEGMENT_FROM_START = 12
_NEXT_SEGMENT = 18
_ARC_LENGTH = 24
_REMAINING_LENGTH = 25
IS_FIRST_POINT_FEATURE = 26
_IS_LAST_POINT = 27
SCORE_FEATURE = 28
_EGO_POSITION = 30
_EGO_HEADING = 33
FRAME_COUNT_FEATURE = 35
PARTIAL_NUMBER_FEATURE = 36
FEATURE_COUNT = 38


def extract_token_features(
    tokens: Ints, vocabulary: Vocabulary, noise_m: Floats, *, is_causal: bool
) -> tuple[Ints, Float32s, Float32s]:
    """Return (B, T, LABEL_COUNT) labels, (B, T, 2) current positions in metres and (B, T, FEATURE_COUNT) features.

    Args:
        tokens: (B, T) tokens of ``Vocabulary.from_settings``.
        noise_m: (B, T, 2) offsets. Each point is moved by the offset at the token that completes it.
        is_causal: Whether a token's features must not depend on later tokens.
    """
    settings = vocabulary.settings
    labels = np.zeros((*tokens.shape, LABEL_COUNT), np.int64)
    positions_m = np.zeros((*tokens.shape, 2), np.float32)
    features = np.zeros((*tokens.shape, FEATURE_COUNT), np.float32)
    token_types = np.where(tokens == PAD, PAD_TYPE, np.minimum(tokens, X_TYPE))
    values = (tokens - vocabulary.first_coordinate_token - settings.max_quantized_value).astype(np.float64)
    if settings.digits:
        _parse_digits(token_types, values, features)
    _fill_causal_features(token_types, values * settings.resolution_m, noise_m, labels, positions_m, features)
    if not is_causal:
        _fill_lookahead_features(labels, features)
    return labels, positions_m, features


@compile_kernel
def _parse_digits(token_types: Ints, values: Floats, features: Float32s) -> None:
    """Turn the token that terminates each number into a value token, and give each digit the number parsed so far."""
    for b in range(token_types.shape[0]):
        sign = 1.0
        magnitude = 0
        digit_count = 0
        for t in range(token_types.shape[1]):
            if _MINUS_TOKEN <= token_types[b, t] < X_TYPE:
                if token_types[b, t] == _MINUS_TOKEN:
                    sign = -1.0
                else:
                    magnitude = 10 * magnitude + token_types[b, t] - _MINUS_TOKEN - 1
                    digit_count += 1
                features[b, t, PARTIAL_NUMBER_FEATURE] = sign * math.log1p(magnitude) / 2
                features[b, t, PARTIAL_NUMBER_FEATURE + 1] = digit_count - 2
            elif digit_count:
                token_types[b, t] = X_TYPE
                values[b, t] = sign * magnitude
                sign = 1.0
                magnitude = 0
                digit_count = 0


@compile_kernel
def _fill_causal_features(
    token_types: Ints, values_m: Floats, noise_m: Floats, labels: Ints, positions_m: Float32s, features: Float32s
) -> None:
    """Parse each row, in which all value tokens have ``X_TYPE``. Points and vectors are complex numbers in metres."""
    for b in range(token_types.shape[0]):
        position = previous_point = first_point = previous_segment = ego_position = ego_axis = 0j
        line_token = previous_line_token = point_count = 0
        arc_length_m = score = 0.0
        next_value_type = X_TYPE
        for t in range(token_types.shape[1]):
            token_type = token_types[b, t]
            if token_type == X_TYPE:
                token_type = next_value_type
                next_value_type = Y_TYPE if token_type == X_TYPE else X_TYPE
                if token_type == X_TYPE:
                    position = complex(values_m[b, t], position.imag)
                elif token_type == Y_TYPE:
                    position = complex(position.real + noise_m[b, t, 0], values_m[b, t] + noise_m[b, t, 1])
                else:
                    score = values_m[b, t] / SCORE_SCALE_M
            elif token_type == _SCORE_TOKEN:
                next_value_type = SCORE_TYPE
            elif token_type == CLOSE_TOKEN:
                position = first_point  # Lines are sorted by first point, so the next one is predicted from this one.
            elif token_type < _MINUS_TOKEN:
                previous_line_token = line_token
                line_token = token_type
                point_count = 0
                arc_length_m = score = 0.0
                previous_segment = 0j
                previous_point = position

            row = features[b, t]
            _encode_segment(row, _CURRENT_SEGMENT, position - previous_point)
            _encode_segment(row, _PREVIOUS_SEGMENT, previous_segment)
            row[IS_FIRST_POINT_FEATURE] = point_count == 0
            if token_type == Y_TYPE:
                if point_count:
                    previous_segment = position - previous_point
                    arc_length_m += abs(previous_segment)
                else:
                    first_point = position
                    row[_CURRENT_SEGMENT : _CURRENT_SEGMENT + _SEGMENT_WIDTH] = 0.0
                if line_token == FRAME_TOKEN:
                    ego_position = first_point
                    ego_axis = position - first_point
                previous_point = position
                point_count += 1
            if point_count:
                _encode_segment(row, _SEGMENT_FROM_START, position - first_point)
            row[_ARC_LENGTH] = math.log1p(arc_length_m / 3)
            if score:
                row[SCORE_FEATURE] = 3 * score - 2
                row[SCORE_FEATURE + 1] = -math.log(1.02 - min(score, 1.0)) / 2 - 1
            if abs(ego_axis):
                _encode_ego_position(row, position - ego_position, ego_axis)
            labels[b, t, TYPE_LABEL] = token_type
            labels[b, t, LINE_LABEL] = line_token
            labels[b, t, PREVIOUS_LINE_LABEL] = previous_line_token
            positions_m[b, t, 0] = position.real
            positions_m[b, t, 1] = position.imag


@inline_kernel
def _encode_segment(row: Float32s, column: int, segment_m: complex) -> None:
    """Write a segment's squashed extent, its direction, and its double angle, which is invariant to reversal."""
    dx_m = segment_m.real
    dy_m = segment_m.imag
    length_m = math.sqrt(dx_m * dx_m + dy_m * dy_m) + 1e-6
    cos = dx_m / length_m
    sin = dy_m / length_m
    scale = 0.4 / (1 + length_m / 20)
    row[column] = dx_m * scale
    row[column + 1] = dy_m * scale
    row[column + 2] = cos
    row[column + 3] = sin
    row[column + 4] = cos * cos - sin * sin
    row[column + 5] = 2 * cos * sin


@inline_kernel
def _encode_ego_position(row: Float32s, offset_m: complex, ego_axis_m: complex) -> None:
    """Write a position in the ego frame, in units of the window's forward range, and the heading's double angle."""
    relative_position = offset_m / ego_axis_m
    row[_EGO_POSITION] = relative_position.real
    row[_EGO_POSITION + 1] = abs(relative_position.real) * 2 - 1
    row[_EGO_POSITION + 2] = abs(relative_position.imag) * 4 - 1
    double_angle = (ego_axis_m / abs(ego_axis_m)) ** 2
    row[_EGO_HEADING] = double_angle.real
    row[_EGO_HEADING + 1] = double_angle.imag


@compile_kernel
def _fill_lookahead_features(labels: Ints, features: Float32s) -> None:
    """Give each point the next segment and remaining length of its line, and each token the prompt's frame count."""
    for b in range(labels.shape[0]):
        frame_count = 0
        for t in range(labels.shape[1]):
            frame_count += labels[b, t, TYPE_LABEL] == FRAME_TOKEN
        next_point_index = -1
        line_length_m = 0.0
        for t in range(labels.shape[1] - 1, -1, -1):
            row = features[b, t]
            row[FRAME_COUNT_FEATURE] = math.log1p(frame_count) - 2
            if labels[b, t, TYPE_LABEL] == Y_TYPE:
                arc_length_m = 3 * math.expm1(row[_ARC_LENGTH])
                if next_point_index < 0:
                    row[_IS_LAST_POINT] = 1.0
                    line_length_m = arc_length_m
                else:
                    for k in range(_SEGMENT_WIDTH):
                        row[_NEXT_SEGMENT + k] = features[b, next_point_index, _CURRENT_SEGMENT + k]
                row[_REMAINING_LENGTH] = math.log1p(max(0.0, line_length_m - arc_length_m) / 3)
                next_point_index = -1 if row[IS_FIRST_POINT_FEATURE] else t


@compile_kernel
def fill_coverage_distances(
    labels: Ints, positions_m: Float32s, point_categories: Ints, points_m: Float32s, distances_m2: Float32s
) -> None:
    """Compute the squared distance from each prompt point to the generated lines of the same category.

    Args:
        labels: The completion's labels, from ``extract_token_features``, as is ``positions_m``.
        point_categories: (B, N) category tokens of the (B, N, 2) prompt points ``points_m``.
        distances_m2: The (B, K, N) output for the last K completion tokens, each counting the segments generated up to
            that token. Distances are capped at ``MAX_COVERAGE_DISTANCE_M``.
    """
    first_output = labels.shape[1] - distances_m2.shape[1]
    point_count = point_categories.shape[1]
    nearest_m2 = np.empty(point_count, np.float32)
    for b in range(labels.shape[0]):
        nearest_m2[:] = MAX_COVERAGE_DISTANCE_M**2
        previous_index = -1
        for t in range(labels.shape[1]):
            if labels[b, t, TYPE_LABEL] == CLOSE_TOKEN:
                previous_index = -1
            elif labels[b, t, TYPE_LABEL] == Y_TYPE:
                category_token = labels[b, t, LINE_LABEL]
                x = positions_m[b, t, 0]
                y = positions_m[b, t, 1]
                dx = positions_m[b, previous_index, 0] - x
                dy = positions_m[b, previous_index, 1] - y
                for n in range(point_count if previous_index >= 0 else 0):
                    if point_categories[b, n] == category_token:
                        px = points_m[b, n, 0] - x
                        py = points_m[b, n, 1] - y
                        fraction = min(1.0, max(0.0, (px * dx + py * dy) / (dx * dx + dy * dy + 1e-6)))
                        nearest_m2[n] = min(nearest_m2[n], (px - fraction * dx) ** 2 + (py - fraction * dy) ** 2)
                previous_index = t
            if t >= first_output:
                distances_m2[b, t - first_output] = nearest_m2
