"""Formatting of counts and lists for messages and captions."""

from collections.abc import Collection


def format_count(count: int, noun: str) -> str:
    """Return, for example, ``1 drive`` or ``3,600 frames``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Collection[str]) -> str:
    """Join the first four ``names`` with commas, and append ``...`` if there are more."""
    return ", ".join([*(name or "unnamed" for name in list(names)[:4]), *(["..."] if len(names) > 4 else [])])
