"""Serialization of local maps into prompts, and of merged maps into completions (appendix A.1.2)."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from laneweave.engines.llm.vocabulary import Vocabulary
from laneweave.model.arrays import Floats
from laneweave.model.categories import KNOWN_CATEGORIES

NO_LINE = -1
CONFIDENCE_COLUMN = 3
"""The model's probability that a true line passes through a generated point."""
SUPPORT_COLUMN = 4
"""The weighted fraction of the frames that detected a line there."""
SCORE_SCALE_M = 10.0
"""A score is encoded as a coordinate between 0 and this value."""
ANGLE_SCALE_M = 10.0
"""An angle is encoded as a coordinate, with this length for each radian."""


class Polyline(NamedTuple):
    """A line in a prompt or a completion."""

    category_id: int
    points_m: Floats
    """(N, 2), relative to the tile's origin while it is tokenized.

    A generated line may have further columns: the height, which may be NaN, ``CONFIDENCE_COLUMN`` and
    ``SUPPORT_COLUMN``.
    """
    score: float = 1.0
    source_id: int = NO_LINE
    """For a detection, its entry in ``SiteDetections.source_ids``."""


class LocalMap(NamedTuple):
    """One frame's detections within a tile."""

    ego_axis_m: Floats
    """(2, 2): the ego position, and the midpoint of the front edge of the detection window."""
    polylines: Sequence[Polyline]
    window_m: Floats | None = None
    """(2, 2), in the ego frame: the window's minimum x and y, then half its field of view and its maximum y."""


class TokenSequence:
    """A builder for ``tokens``. ``line_ids`` holds the line of each coordinate's token, and ``NO_LINE`` elsewhere."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._is_compact = vocabulary.settings.layout == "compact"
        self.tokens: list[int] = []
        self.line_ids: list[int] = []

    def add_special_token(self, name: str) -> Self:
        """Append the special token ``name``, a key of ``SPECIAL_TOKEN_TEXTS``."""
        return self._add_tokens(self._vocabulary.special_tokens[name])

    def add_points(self, points_m: Floats, line_id: int = NO_LINE, *, task_brackets: bool = False) -> Self:
        """Append (N, 2) points, in the brackets of Table 3 if ``task_brackets`` is set."""
        vocabulary = self._vocabulary
        before_x = vocabulary.special_tokens["task_before_x" if task_brackets else "before_x"]
        before_y = vocabulary.special_tokens["before_y"]
        after_y = vocabulary.special_tokens["task_after_y" if task_brackets else "after_y"]
        quantized_points = vocabulary.quantize_values(points_m)
        if not (before_x or before_y or after_y):
            zero_token = vocabulary.encode_value(0)[0]
            self.tokens += [zero_token + value for point in quantized_points for value in point]
            self.line_ids += [line_id] * points_m.size
            return self
        for x, y in quantized_points:
            x_tokens = vocabulary.encode_value(x)
            y_tokens = vocabulary.encode_value(y)
            self.tokens += (*before_x, *x_tokens, *before_y, *y_tokens, *after_y)
            self.line_ids += [NO_LINE] * len(before_x) + [line_id] * len(x_tokens) + [NO_LINE] * len(before_y)
            self.line_ids += [line_id] * len(y_tokens) + [NO_LINE] * len(after_y)
        return self

    def add_frame_header(self, local_map: LocalMap) -> Self:
        """Start ``local_map``. Only the compact layout includes its pose, and its window if it has one."""
        self.add_special_token("frame")
        if self._is_compact:
            self.add_points(local_map.ego_axis_m)
            if local_map.window_m is not None:
                self.add_points(local_map.window_m)
        return self

    def add_detection(self, polyline: Polyline, line_id: int = NO_LINE) -> Self:
        """Append a line of a local map. Only the compact layout includes its score."""
        self.add_special_token(KNOWN_CATEGORIES[polyline.category_id])
        if self._is_compact:
            quantized_score = round(polyline.score * SCORE_SCALE_M / self._vocabulary.settings.resolution_m)
            self.add_special_token("score")
            self._add_tokens(self._vocabulary.encode_value(quantized_score))
            self.add_special_token("after_y")
        return self.add_points(polyline.points_m, line_id).add_special_token("close")

    def _add_tokens(self, tokens: Sequence[int]) -> Self:
        self.tokens += tokens
        self.line_ids += [NO_LINE] * len(tokens)
        return self


def serialize_prompt(vocabulary: Vocabulary, local_maps: Iterable[LocalMap]) -> TokenSequence:
    """Serialize the local maps and their lines in input order. Line ids count up from 0 in that order."""
    sequence = TokenSequence(vocabulary).add_special_token("start")
    line_id = 0
    for local_map in local_maps:
        sequence.add_frame_header(local_map)
        for polyline in local_map.polylines:
            sequence.add_detection(polyline, line_id)
            line_id += 1
    return sequence.add_special_token("answer")


def serialize_completion(vocabulary: Vocabulary, polylines: Iterable[Polyline]) -> list[int]:
    """Serialize canonicalized polylines, sorted by their first and last points (equation 16).

    The compact layout sorts by category first. Otherwise, a wrongly predicted category skips a line irrecoverably.
    """
    sort_by_category = vocabulary.settings.layout == "compact"

    def get_sort_key(polyline: Polyline) -> tuple:
        return polyline.category_id if sort_by_category else 0, *vocabulary.quantize_values(polyline.points_m[[0, -1]])

    sequence = TokenSequence(vocabulary)
    for polyline in sorted(polylines, key=get_sort_key):
        sequence.add_special_token(KNOWN_CATEGORIES[polyline.category_id])
        sequence.add_points(polyline.points_m).add_special_token("close")
    return sequence.add_special_token("end").tokens


def count_detection_tokens(vocabulary: Vocabulary, polyline: Polyline) -> int:
    """Return the number of prompt tokens that ``TokenSequence.add_detection`` appends for ``polyline``."""
    if vocabulary.settings.digits:
        return len(TokenSequence(vocabulary).add_detection(polyline).tokens)
    return _count_fixed_width_tokens(vocabulary, polyline.category_id, len(polyline.points_m))


@lru_cache(1024)
def _count_fixed_width_tokens(vocabulary: Vocabulary, category_id: int, point_count: int) -> int:
    return len(TokenSequence(vocabulary).add_detection(Polyline(category_id, np.zeros((point_count, 2)))).tokens)


def canonicalize_polyline(points_m: Floats, resolution_m: float) -> Floats:
    """Order (N, 2) points canonically, comparing them by x and then y after quantization to ``resolution_m``.

    An open line starts at its smaller endpoint. A ring starts at its smallest point and runs counter-clockwise.
    """
    quantized = np.rint(points_m / resolution_m)
    if len(points_m) < 4 or (points_m[0] != points_m[-1]).any():
        return points_m if quantized[0].tolist() <= quantized[-1].tolist() else points_m[::-1]
    start = np.lexsort(quantized[:-1].T[::-1])[0]
    ring_m = np.concatenate((points_m[start:-1], points_m[: start + 1]))
    x, y = ring_m.T
    is_counter_clockwise = x[:-1] @ y[1:] >= x[1:] @ y[:-1]  # The sign of the shoelace formula.
    return ring_m if is_counter_clockwise else ring_m[::-1]
