"""The editable values of an element or a lane, other than geometry and links, as one flat mapping."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from laneweave.model import MapElement, MapLane, Side
from laneweave.model.lane import ELEMENT_ID_FIELDS
from laneweave.model.review import EDITED_ATTRIBUTE

ATTRIBUTE_PREFIX = "attributes."
SIDE_NAMES = ("left", "right")

TagChanges = Mapping[str, Any]
"""New values by name, such as ``category``, ``attributes.mark`` or ``left.mark``. ``None`` removes a value."""

# The other fields are evidence, such as ``score``, or are derived.
_FIELDS_BY_TYPE: dict[type, tuple[str, ...]] = {
    MapElement: ("category", "heading_rad", "spans"),
    MapLane: ("in_junction", "speed_limit_kmh", *ELEMENT_ID_FIELDS),
    Side: ("kind", "mark", "color", "lane_change"),
}


def list_tags(feature: MapElement | MapLane | Side) -> dict[str, Any]:
    """Return the editable values of ``feature`` by name."""
    tags = {name: getattr(feature, name) for name in _FIELDS_BY_TYPE[type(feature)]}
    tags |= {ATTRIBUTE_PREFIX + name: value for name, value in feature.attributes.items() if name != EDITED_ATTRIBUTE}
    if isinstance(feature, MapLane):
        for side_name in SIDE_NAMES:
            tags |= {f"{side_name}.{name}": value for name, value in list_tags(getattr(feature, side_name)).items()}
    return tags


def list_value_names(feature: MapElement | MapLane) -> set[str]:
    """Return the names of the editable values that ``feature`` has, with ``successors`` if it has a link."""
    values = list_tags(feature) | {"successors": getattr(feature, "successors", None)}
    return {name for name, value in values.items() if value}


def find_tag_changes(old: MapElement | MapLane, new: MapElement | MapLane) -> dict[str, Any]:
    """Return the values of ``new`` that differ from those of ``old``."""
    old_tags = list_tags(old)
    new_tags = list_tags(new)
    changes = {
        name: new_tags.get(name)
        for name in old_tags | new_tags
        if not is_same_value(old_tags.get(name), new_tags.get(name))
    }
    if "spans" in changes:
        # A new value for the whole line removes that attribute from the spans, which is no further change.
        other_changes = {name: value for name, value in changes.items() if name != "spans"}
        if list_tags(apply_tag_changes(old, other_changes))["spans"] == changes["spans"]:
            return other_changes
    return changes


def is_same_value(first: object, second: object) -> bool:
    """Return whether two values are equal, up to what an editor changes: a column's type, or a float's last digits."""
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= 1e-9 * abs(first)
    return first == second or str(first) == str(second)


def apply_tag_changes(feature: Any, changes: TagChanges) -> Any:
    """Return a copy of an element, a lane or a side with ``changes``."""
    fields = {name: changes[name] for name in _FIELDS_BY_TYPE[type(feature)] if name in changes}
    values = _select_prefixed(changes, ATTRIBUTE_PREFIX)
    attributes = {name: value for name, value in {**feature.attributes, **values}.items() if value is not None}
    if isinstance(feature, MapLane):
        for side_name in SIDE_NAMES:
            side_changes = _select_prefixed(changes, f"{side_name}.")
            fields[side_name] = apply_tag_changes(getattr(feature, side_name), side_changes)
    if isinstance(feature, MapElement) and "spans" not in fields:
        fields["spans"] = [
            replace(span, attributes=remaining)
            for span in feature.spans
            if (remaining := {name: value for name, value in span.attributes.items() if name not in values})
        ]
    return replace(feature, attributes=attributes, **fields)


def _select_prefixed(changes: TagChanges, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in changes.items() if name.startswith(prefix)}
