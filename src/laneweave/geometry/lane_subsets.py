"""Subsets of a lane graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from laneweave.model import MapLane, Side


def select_lanes(lanes: Sequence[MapLane], indices: Iterable[int], *, first_index: int = 0) -> list[MapLane]:
    """Return the lanes at ``indices``, with links renumbered from ``first_index``. Links to the others are dropped."""
    new_by_old: dict[int | None, int] = {old: new for new, old in enumerate(indices, first_index)}

    def renumber_links(links: Iterable[int]) -> tuple[int, ...]:
        return tuple(new_by_old[index] for index in links if index in new_by_old)

    def renumber_side(side: Side) -> Side:
        return replace(side, beyond=new_by_old.get(side.beyond), opposite=new_by_old.get(side.opposite))

    return [
        replace(
            lane,
            successors=renumber_links(lane.successors),
            driven_successors=None if lane.driven_successors is None else renumber_links(lane.driven_successors),
            left=renumber_side(lane.left),
            right=renumber_side(lane.right),
        )
        for lane in (lanes[index] for index in new_by_old if index is not None)
    ]
