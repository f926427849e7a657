"""The kinds of traffic signs that Lanelet2 and OpenDRIVE have codes for."""

import re
from enum import IntEnum

from laneweave.model import MapElement
from laneweave.model.attributes import split_words


class SignKind(IntEnum):
    """The value is the number in Germany's sign catalogue, which both formats' readers expect in any country."""

    YIELD = 205
    STOP = 206
    SPEED_LIMIT = 274


_PATTERN_BY_KIND = {
    SignKind.YIELD: r"(yield|give ?way)( ?sign)?s?|de ?205|us r1 2",
    SignKind.STOP: r"stop( ?sign)?s?|de ?206|us r1 1",
    SignKind.SPEED_LIMIT: r"(speed ?(limit|sign)s?|max ?speed|de ?274)[ \d]*(mph|kmh|km/h|kph)?[ \d]*( ?sign)?",
}


def get_sign_type(element: MapElement) -> str:
    """Return what a sign shows: its attribute ``type`` or ``subtype``, or else its category."""
    return str(element.attributes.get("type") or element.attributes.get("subtype") or element.category)


def classify_sign(element: MapElement) -> SignKind | None:
    """Return the kind of a sign. The whole type must match, so that ``bus_stop`` or ``stop_ahead`` stops no vehicle."""
    words = " ".join(split_words(get_sign_type(element))).removeprefix("traffic sign ").removeprefix("sign ")
    return next((kind for kind, pattern in _PATTERN_BY_KIND.items() if re.fullmatch(pattern, words)), None)
