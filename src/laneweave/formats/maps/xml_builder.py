"""Build XML documents with ElementTree, which escapes user-supplied text."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import msgspec

from laneweave.runtime.errors import InputError

_ILLEGAL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def add_child(parent: Element, tag: str, /, **attributes: object) -> Element:
    """Append a child element to ``parent`` and return it. Attributes that are ``None`` are omitted."""
    return ElementTree.SubElement(
        parent, tag, {key: str(value) for key, value in attributes.items() if value is not None}
    )


def add_user_data(parent: Element, values: Mapping[str, object]) -> None:
    """Append an OpenDRIVE ``userData`` element for each value that is not ``None``. All but text is written as JSON."""
    for name, value in values.items():
        if value is not None:
            text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=dict).decode()
            add_child(parent, "userData", code=f"laneweave:{name}", value=text)


def serialize_xml(root: Element) -> bytes:
    """Return the indented document in UTF-8. Raises ``InputError`` for a character that XML 1.0 does not allow."""
    ElementTree.indent(root, " ")
    text = ElementTree.tostring(root, encoding="unicode")
    if match := _ILLEGAL_CHARACTER.search(text):
        context = text[max(0, match.start() - 20) : match.end() + 20]
        raise InputError(
            f"XML does not allow the character {match[0]!r} in {context!r}: rename that site, category or value"
        )
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()
