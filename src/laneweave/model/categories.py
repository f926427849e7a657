"""Category names of map elements, and their integer ids."""

import re
import unicodedata
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

from laneweave.model.attributes import split_words
from laneweave.runtime.errors import InputError

DIVIDER = "divider"
BOUNDARY = "boundary"
CROSSING = "ped_crossing"

KNOWN_CATEGORIES = (DIVIDER, BOUNDARY, CROSSING)
"""Indexed by category id. Trained models depend on this order."""
DIVIDER_ID = KNOWN_CATEGORIES.index(DIVIDER)
BOUNDARY_ID = KNOWN_CATEGORIES.index(BOUNDARY)
CROSSING_ID = KNOWN_CATEGORIES.index(CROSSING)

# Ambiguous names are absent: a "lane" or "lane boundary" can be a centerline or a curb, a "road marking" an arrow.
_SPELLINGS = {
    DIVIDER: "divider lanedivider roaddivider dividerline laneline lanemarking lanemark lanemarker",
    BOUNDARY: "boundary boundaries roadboundary roadboundaries roadedge roadborder curb kerb curbstone kerbstone",
    CROSSING: "pedcrossing pedcross pedestriancrossing crossing crosswalk zebra zebracrossing",
}
_CATEGORY_BY_SPELLING = {
    spelling + suffix: category
    for category, spellings in _SPELLINGS.items()
    for spelling in spellings.split()
    for suffix in ("", "s")
}


@lru_cache(maxsize=1024)
def normalize_category(text: str) -> str:
    """Return the known category that ``text`` spells, in any letter case and with any word separator.

    Any other name is only stripped and NFKC-normalized.
    """
    name = unicodedata.normalize("NFKC", text).strip() if isinstance(text, str) else ""
    if not name:
        raise InputError(f"category must be a non-empty string such as {DIVIDER!r}, got {text!r}")
    return _CATEGORY_BY_SPELLING.get(re.sub(r"[\s_.-]", "", name.lower()), name)


class Role(StrEnum):
    """The meaning for traffic of a category other than the known ones. The category keeps its own name."""

    STOP_LINE = "stop_line"
    TRAFFIC_LIGHT = "traffic_light"
    TRAFFIC_SIGN = "traffic_sign"
    ARROW = "arrow"
    CENTERLINE = "centerline"


# The first match wins: an "arrow light" is a light, and a "stop sign line" a stop line. No "street light" matches.
_PATTERN_BY_ROLE = {
    Role.STOP_LINE: r"\b(stop|yield|give ?way|wait)( sign)? ?(line|bar)s?\b",
    Role.TRAFFIC_LIGHT: r"\b(traffic|signal|stop|arrow) ?lights?\b|\b(traffic ?)?signals?\b|^lights?$",
    Role.TRAFFIC_SIGN: r"\b(traffic|road|stop|yield|speed|speed ?limit)?signs?\b|\bspeed ?limits?\b",
    Role.ARROW: r"\b(road|lane|turn)?arrows?\b",
    Role.CENTERLINE: r"\b(lane)?cent(er|re) ?lines?\b|\blane ?cent(er|re)s?\b",
}


@lru_cache(maxsize=1024)
def classify_category(category: str) -> Role | None:
    """Return the role that the words of ``category`` name, such as ``TRAFFIC_SIGN`` for ``StopSign``, or ``None``."""
    words = " ".join(split_words(category))
    return next((role for role, pattern in _PATTERN_BY_ROLE.items() if re.search(pattern, words)), None)


def is_directed_category(category: str) -> bool:
    """Return whether the point order of a line of ``category`` is a direction of travel."""
    return classify_category(category) in (Role.ARROW, Role.CENTERLINE)


def build_category_table(names: Iterable[str]) -> tuple[str, ...]:
    """Return category names indexed by id: the known categories, then the other ``names`` in sorted order."""
    return (*KNOWN_CATEGORIES, *sorted(set(names).difference(KNOWN_CATEGORIES)))


def sort_categories(categories: Iterable[str]) -> list[str]:
    """Return the distinct categories: first the known ones by id, then the others alphabetically."""
    names = set(categories)
    return [name for name in build_category_table(names) if name in names]
