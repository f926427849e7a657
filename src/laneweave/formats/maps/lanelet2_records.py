"""laneweave's own tags in a Lanelet2 map. They hold the fields that Lanelet2 has no tag for."""

from collections.abc import Collection, Mapping

import msgspec

from laneweave.formats.maps.header import METADATA_KEY
from laneweave.model.attributes import Attributes

CATEGORY_TAG = f"{METADATA_KEY}:category"
ELEMENT_TAG = f"{METADATA_KEY}:element"
MARK_TAG = f"{METADATA_KEY}:mark"
DRIVES_TAG = f"{METADATA_KEY}:drives"
INFERRED_TAG = f"{METADATA_KEY}:inferred"
ID_TAG = f"{METADATA_KEY}:id"
LANE_TAG = f"{METADATA_KEY}:lane"
SIDE_TAG = f"{METADATA_KEY}:side"
DERIVED_TAG = f"{METADATA_KEY}:derived"
"""Marks a regulatory element that the writer put on other lanelets than those whose lanes refer to its elements."""

RESERVED_LANE_KEYS = ("type", "one_way", "one_way:vehicle", "turn_direction", "intersection_area")
RESERVED_SIDE_KEYS = ("type", "subtype", "color", "area", "lane_change", "lane_change:left", "lane_change:right")


class SideRecord(msgspec.Struct, omit_defaults=True):
    """The value of ``SIDE_TAG``."""

    element_id: int | str | None = None
    attributes: dict[str, str | int | float | bool] = {}
    """From ``split_attributes``."""


class LaneRecord(msgspec.Struct, omit_defaults=True):
    """The value of ``LANE_TAG``. It lists only the element ids that no regulatory element of the lanelet refers to."""

    confidence: float | None = None
    junction_id: int | None = None
    driven_successors: list[int] | None = None
    """The ids of their lanelets."""
    stop_line_ids: list[int | str] = []
    traffic_light_ids: list[int | str] = []
    traffic_sign_ids: list[int | str] = []
    arrow_ids: list[int | str] = []
    attributes: dict[str, str | int | float | bool] = {}
    """From ``split_attributes``."""


def encode_record(record: SideRecord | LaneRecord) -> str | None:
    """Return ``record`` as JSON, or ``None`` if it has only default values."""
    text = msgspec.json.encode(record).decode()
    return None if text == "{}" else text


def format_tag_value(value: str | float | bool) -> str:
    """Return the text of an attribute's value. A boolean is ``yes`` or ``no``."""
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)


def split_attributes(
    attributes: Attributes, reserved_keys: Collection[str]
) -> tuple[dict[str, str], dict[str, str | int | float | bool]]:
    """Return the plain tags of ``attributes``, and the values that those lose: all but text, and reserved keys."""
    tags = {key: format_tag_value(value) for key, value in attributes.items() if not _is_reserved(key, reserved_keys)}
    return tags, {key: value for key, value in attributes.items() if tags.get(key) != value}


def merge_attributes(tags: Mapping[str, object], recorded: Attributes, reserved_keys: Collection[str]) -> Attributes:
    """Invert ``split_attributes``. A plain tag that an editor changed or deleted overrides the ``recorded`` value."""
    attributes = {key: str(value) for key, value in tags.items() if not _is_reserved(key, reserved_keys)}
    return attributes | {
        key: value
        for key, value in recorded.items()
        if _is_reserved(key, reserved_keys) or attributes.get(key) == format_tag_value(value)
    }


def _is_reserved(key: str, reserved_keys: Collection[str]) -> bool:
    return key in reserved_keys or key.startswith(METADATA_KEY)
