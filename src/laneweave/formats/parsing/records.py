"""The identifiers of a record: drive and site names, dataset tokens and timestamps."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from laneweave.formats.parsing.file_errors import LocationFormatter
from laneweave.formats.parsing.limits import NAME_CHARACTERS

MAX_TIME_NS = 2**63 - 1

_NUSCENES_TOKEN = re.compile(r"[0-9a-f]{32}")
# A number with fewer digits is a frame index, not a timestamp.
_ARGOVERSE2_TOKEN = re.compile(r"(?:(?P<log_id>.+)_)?(?P<timestamp_ns>[1-9][0-9]{8,18})")


class Argoverse2Token(NamedTuple):
    """The parts of a token of the form ``<timestamp_ns>`` or ``<log_id>_<timestamp_ns>``."""

    log_id: str | None = None
    timestamp_ns: int | None = None


_NO_ARGOVERSE2_TOKEN = Argoverse2Token()


def normalize_name(value: str | int | None) -> str | None:
    """Return a drive name, site name or token as stripped text in Unicode NFC, or ``None`` if it is blank."""
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


def normalize_names(values: Sequence[str | int | None], locate: LocationFormatter) -> list[str | None]:
    """Apply ``normalize_name`` to one value per record, and check each name against ``NAME_CHARACTERS``."""
    names_by_value = {value: normalize_name(value) for value in dict.fromkeys(values)}
    for value, name in names_by_value.items():
        if name and len(name) > NAME_CHARACTERS.maximum:
            NAME_CHARACTERS.check_count(len(name), locate(values.index(value)))
    return list(map(names_by_value.__getitem__, values))


def are_nuscenes_tokens(tokens: Iterable[str | None]) -> bool:
    """Return whether all ``tokens`` have the form of a nuScenes sample token."""
    return all(token and _NUSCENES_TOKEN.fullmatch(token) for token in tokens)


def parse_argoverse2_token(token: str | None) -> Argoverse2Token:
    """Split ``token`` into its parts. Both are ``None`` if it has another form."""
    match = _ARGOVERSE2_TOKEN.fullmatch(token or "")
    if not match:
        return _NO_ARGOVERSE2_TOKEN
    timestamp_ns = int(match["timestamp_ns"])
    return Argoverse2Token(match["log_id"], timestamp_ns) if timestamp_ns <= MAX_TIME_NS else _NO_ARGOVERSE2_TOKEN


def is_dataset_token(token: str | None) -> bool:
    """Return whether ``token`` identifies a frame of nuScenes or Argoverse 2, whatever the name of its drive."""
    return are_nuscenes_tokens([token]) or parse_argoverse2_token(token).timestamp_ns is not None
