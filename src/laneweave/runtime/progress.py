"""The callback through which long-running functions report progress."""

from collections.abc import Iterable
from typing import Protocol


class Progress(Protocol):
    """Wraps the items of a long loop, as ``tqdm.tqdm`` and ``rich.progress.track`` do."""

    def __call__[T](self, items: Iterable[T], description: str, total: int, /) -> Iterable[T]: ...


def skip_progress[T](items: Iterable[T], description: str, total: int, /) -> Iterable[T]:
    """Return ``items`` unchanged. This is the default ``Progress``."""
    return items
