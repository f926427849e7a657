"""The attributes of an element, and the canonical spellings of its ``mark`` and ``color``."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

AttributeValue = str | int | float | bool
Attributes = Mapping[str, AttributeValue]

SPAN_ATTRIBUTES = ("mark", "color", "speed_limit")
"""The merge settles these along a line, and any other attribute once for the whole line."""

_KEY_BY_SPELLING = {
    **dict.fromkeys(("mark", "marking", "mark_type", "marking_type", "lane_mark_type"), "mark"),
    **dict.fromkeys(("color", "colour", "mark_color", "mark_colour"), "color"),
}
_COLORS = frozenset(("white", "yellow", "blue", "red", "green", "orange"))
_PATTERN_BY_WORD = {
    **dict.fromkeys(("dashed", "dash", "dashes", "broken"), "dashed"),
    **dict.fromkeys(("solid", "continuous", "unbroken"), "solid"),
    "double": "double",
    "zigzag": "zigzag",
}
_REDUNDANT_WORDS = frozenset(("single", "line", "lines"))
# The order of a half-dashed line's words can encode its dashed side, so the two orders stay distinct.
_MARK_BY_PATTERNS: dict[tuple[str, ...], str] = {
    ("dashed",): "dashed",
    ("solid",): "solid",
    ("zigzag",): "zigzag",
    ("double", "zigzag"): "double_zigzag",
    ("solid", "dashed"): "solid_dashed",
    ("dashed", "solid"): "dashed_solid",
    **dict.fromkeys((("double", "solid"), ("solid", "double"), ("solid", "solid")), "double_solid"),
    **dict.fromkeys((("double", "dashed"), ("dashed", "double"), ("dashed", "dashed")), "double_dashed"),
}


def normalize_mark(text: str) -> str:
    """Return the canonical spelling of a mark, such as ``dashed`` for ``Broken``. An unknown mark is unchanged."""
    return _parse_mark(text)[0]


def normalize_attributes(attributes: Attributes) -> Attributes:
    """Return ``attributes`` with canonical values of ``mark`` and ``color``. Unknown values are unchanged.

    A mark that names a color, such as ``SOLID_WHITE``, supplies ``color`` if that is absent.
    """
    changes = {}
    if isinstance(text := attributes.get("mark"), str):
        mark, color = _parse_mark(text)
        if mark != text:
            changes["mark"] = mark
        if color and "color" not in attributes:
            changes["color"] = color
    if isinstance(text := attributes.get("color"), str) and text not in _COLORS and text.strip().lower() in _COLORS:
        changes["color"] = text.strip().lower()
    return {**attributes, **changes} if changes else attributes


def normalize_detected_attributes(attributes: Attributes) -> Attributes:
    """Like ``normalize_attributes``, but also rename keys such as ``colour``, so that detectors vote on one key."""
    for key in tuple(attributes):
        canonical_key = _normalize_key(key)
        if canonical_key not in attributes:
            attributes = {canonical_key if name == key else name: value for name, value in attributes.items()}
    return normalize_attributes(attributes)


@lru_cache(maxsize=1024)
def _normalize_key(key: str) -> str:
    return _KEY_BY_SPELLING.get("_".join(split_words(str(key))), key)


@lru_cache(maxsize=1024)
def _parse_mark(text: str) -> tuple[str, str | None]:
    """Return the canonical mark and the color that ``text`` names, or ``(text, None)`` if a word is unknown."""
    words = [word for word in split_words(text) if word not in _REDUNDANT_WORDS]
    colors = {word for word in words if word in _COLORS}
    patterns = tuple(_PATTERN_BY_WORD.get(word, "") for word in words if word not in colors)
    if patterns not in _MARK_BY_PATTERNS or len(colors) > 1:
        return text, None
    return _MARK_BY_PATTERNS[patterns], min(colors, default=None)


def split_words(text: str) -> list[str]:
    """Split at separators and at camel case boundaries, and return the words in lower case."""
    words = re.split(r"[\s_.-]+|(?<=[a-z])(?=[A-Z])", unicodedata.normalize("NFKC", text))
    return [word.lower() for word in words if word]
