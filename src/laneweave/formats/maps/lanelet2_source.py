"""The Lanelet2 file that a map was read from, which is written again as long as it describes that map."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from laneweave.model import Map, MapElement, MapLane, Reference
from laneweave.model.drop_reasons import DropReason
from laneweave.model.map import SourceDocument

SOURCE_FORMAT = "lanelet2"

_PRESERVED_REASONS = (
    DropReason.DEGENERATE_WAYS,
    DropReason.INCOMPLETE_LANELETS,
    DropReason.SMALL_CROSSINGS,
    DropReason.NON_VEHICLE_LANELETS,
    DropReason.UNKNOWN_LANELETS,
    DropReason.UNREAD_WAYS,
    DropReason.UNREAD_RELATIONS,
)


@dataclass(frozen=True)
class Lanelet2Source(SourceDocument):
    """OSM XML in UTF-8, with the elements and lanes that it describes. They are compared by identity."""

    is_export: bool
    """Whether laneweave created the file, as opposed to updating another tool's."""
    projector_info: str | None
    """The text of Autoware's projector file beside another tool's map."""
    reference: Reference | None = None
    elements: Sequence[MapElement] = field(default=(), repr=False)
    lanes: Sequence[MapLane] = field(default=(), repr=False)

    def attach_to[M: Map](self, map_: M) -> M:
        """Return ``map_`` with this document as the source that describes it."""
        source = replace(self, reference=map_.reference, elements=tuple(map_.elements), lanes=map_.lanes)
        return replace(map_, source=source)


def get_current_source(map_: Map) -> Lanelet2Source | None:
    """Return the source of ``map_``, or ``None`` if it has none or if its elements or lanes were replaced since."""
    source = map_.source
    if not isinstance(source, Lanelet2Source) or (source.is_export and source.reference != map_.reference):
        return None
    return source if source.elements == tuple(map_.elements) and source.lanes == map_.lanes else None


def is_foreign_map(map_: Map) -> bool:
    """Return whether ``map_`` comes from another tool's Lanelet2 file."""
    return isinstance(map_.source, Lanelet2Source) and not map_.source.is_export


def omit_preserved_counts[M: Map](map_: M) -> M:
    """Return ``map_`` without the counts of what its reader skipped, if a Lanelet2 file of it still has all that."""
    if get_current_source(map_) is None:
        return map_
    dropped = {reason: count for reason, count in map_.dropped.items() if not reason.startswith(_PRESERVED_REASONS)}
    return replace(map_, dropped=dropped)
