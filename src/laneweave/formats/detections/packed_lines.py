"""Packing of polylines with mixed lengths and dimensions into flat arrays."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter, convert_records
from laneweave.formats.parsing.json_values import decode_json
from laneweave.formats.parsing.limits import FRAME_LINES, LINE_POINTS, NAME_CHARACTERS
from laneweave.model import Lines
from laneweave.model.arrays import Bools, Floats, Ints, compute_offsets
from laneweave.model.element import Attributes
from laneweave.runtime.errors import InputError

# Bounds the number of live Python floats, and the number of lines that one irregular line sends to the slow path.
_BATCH_LINE_COUNT = 1024
_NUMBER_AND_SPACE_CHARACTERS = b"0123456789+-.eE \t\r\n"
_NUL_TO_COMMA = bytes.maketrans(b"\0", b",")
_REGULAR_PUNCTUATION = re.compile(rb"\[(\[,,?\])(?:,\1)*\]")
_NUMBERS_DECODER = msgspec.json.Decoder(list[float])
_IRREGULAR_LINE_DECODER = msgspec.json.Decoder(list[list[float | None] | None] | None, strict=False)


class PackedLines(NamedTuple):
    """The concatenated points of L lines."""

    points_m: Floats
    """(P, 2), or (P, 3) if any line has heights. The other lines then lie at z = 0."""
    point_counts: Ints
    has_z: Bools


def concatenate_packed_lines(parts: Sequence[PackedLines]) -> PackedLines:
    """Concatenate any number of parts, in order."""
    if len(parts) == 1:
        return parts[0]
    return PackedLines(
        _concatenate_points([part.points_m for part in parts]),
        np.concatenate([np.zeros(0, np.int64), *(part.point_counts for part in parts)]),
        np.concatenate([np.zeros(0, bool), *(part.has_z for part in parts)]),
    )


def pack_arrays(lines: Sequence[Any], locate: LocationFormatter) -> PackedLines:
    """Pack lines that are (N, 2) or (N, 3) arrays or nested lists. ``None`` becomes NaN."""
    arrays = []
    for index, line in enumerate(lines):
        try:
            array = np.asarray(line, dtype=np.float64) if len(line) else np.zeros((0, 2))
            if array.ndim != 2 or array.shape[1] not in (2, 3):
                raise ValueError
        except TypeError, ValueError, OverflowError:
            raise InputError(f"{locate(index)}: every point must be [x, y] or [x, y, z]") from None
        arrays.append(array)
    return PackedLines(
        _concatenate_points(arrays),
        np.array([len(array) for array in arrays], dtype=np.int64),
        np.array([array.shape[1] == 3 for array in arrays], dtype=bool),
    )


def _concatenate_points(arrays: Sequence[Floats]) -> Floats:
    """Concatenate (N, 2) and (N, 3) arrays, padding with z = 0 if they are mixed."""
    points = np.zeros((sum(map(len, arrays)), max((array.shape[1] for array in arrays), default=2)))
    start = 0
    for array in arrays:
        points[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return points


def pack_json_lines(lines: Sequence[msgspec.Raw], locate: LocationFormatter) -> PackedLines:
    """Pack lines that are undecoded JSON, such as ``[[0, 1], [2, 3]]``."""
    parts = []
    for start in range(0, len(lines), _BATCH_LINE_COUNT):
        batch = lines[start : start + _BATCH_LINE_COUNT]
        parts.append(_pack_regular_json(batch) or _pack_irregular_json(batch, start, locate))
    return concatenate_packed_lines(parts)


def _pack_regular_json(lines: Sequence[msgspec.Raw]) -> PackedLines | None:
    """Decode all coordinates as one flat list, which is twice as fast as creating a list per point.

    Return ``None`` unless all points are numeric and have the same dimension.
    """
    text = b"\0".join(lines)
    punctuation = text.translate(None, _NUMBER_AND_SPACE_CHARACTERS).split(b"\0")
    dimensions = set(map(_infer_dimension, set(punctuation)))
    if dimensions not in ({2}, {3}):
        return None
    dimension = dimensions.pop()
    try:
        coordinates = _NUMBERS_DECODER.decode(b"[%b]" % text.translate(_NUL_TO_COMMA, b"[]"))
    except msgspec.DecodeError:
        return None
    # Each point contributes two brackets, and one comma per coordinate.
    point_counts = np.fromiter(map(len, punctuation), np.int64, len(lines)) // (dimension + 2)
    points_m = np.fromiter(coordinates, np.float64, len(coordinates)).reshape(-1, dimension)
    return PackedLines(points_m, point_counts, np.full(len(lines), dimension == 3))


@lru_cache(maxsize=256)
def _infer_dimension(punctuation: bytes) -> int:
    """Return 2 for ``[[,],[,]]``, 3 for ``[[,,],[,,]]``, and 0 for anything irregular."""
    match = _REGULAR_PUNCTUATION.fullmatch(punctuation)
    return len(match[1]) - 1 if match else 0


def _pack_irregular_json(lines: Sequence[msgspec.Raw], first_index: int, locate: LocationFormatter) -> PackedLines:
    decoded_lines = []
    for index, line in enumerate(lines, first_index):
        try:
            nullable_points = decode_json(_IRREGULAR_LINE_DECODER, line, "points") or ()
        except InputError as error:
            raise InputError(f"{locate(index)}, {error} Give a list of [x, y] or [x, y, z]") from None
        points = [[None, None] if point is None else point for point in nullable_points]
        if any(len(point) == 3 for point in points):
            points = [[*point, 0.0] if len(point) == 2 else point for point in points]
        decoded_lines.append(points)
    return pack_arrays(decoded_lines, lambda index: locate(first_index + index))


def create_line_locator(line_counts: Sequence[int], locate_frame: LocationFormatter) -> LocationFormatter:
    """Return a formatter of ``<frame location>, element <number>``, given the number of lines in each frame."""

    def locate_line(index: int) -> str:
        offsets = compute_offsets(line_counts)
        frame = int(np.searchsorted(offsets, index, side="right")) - 1
        return f"{locate_frame(frame)}, element {index - offsets[frame] + 1}"

    return locate_line


def build_lines(
    packed: PackedLines,
    line_counts: Sequence[int],
    categories: Sequence[str],
    scores: Sequence[float | None] | Floats,
    locate_line: LocationFormatter,
    attributes: Mapping[int, Attributes] | None = None,
) -> Lines:
    """Build validated ``Lines`` for frames that hold ``line_counts`` lines each.

    A score of ``None`` becomes NaN, which drops its line, unless all are ``None``: then the file has no scores.
    """
    has_scores = any(score is not None for score in scores)
    frame_ids = np.repeat(np.arange(len(line_counts)), line_counts)
    offsets = compute_offsets(packed.point_counts)

    def build_slice(rows: slice) -> Lines:
        return Lines.build(
            packed.points_m[offsets[rows.start] : offsets[rows.stop]],
            packed.point_counts[rows],
            frame_ids[rows],
            categories[rows],
            scores[rows] if has_scores else None,  # type: ignore[arg-type]
            attributes,
        )

    lines = convert_records(build_slice, len(categories), locate_line)
    check_line_limits(lines, locate_line)
    return lines


def check_line_limits(lines: Lines, locate_line: LocationFormatter) -> None:
    """Check the number of lines per frame, the number of points per line and the length of category names."""
    if not len(lines):
        return
    FRAME_LINES.check_all(np.bincount(lines.frame_ids)[lines.frame_ids], locate_line)
    LINE_POINTS.check_all(np.diff(lines.offsets), locate_line)
    NAME_CHARACTERS.check_all(np.array([len(name) for name in lines.categories])[lines.category_ids], locate_line)
