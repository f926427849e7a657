"""The interface that every merge engine implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from laneweave.association.drive_subset import DriveSubset, GridOrigin
from laneweave.association.pipeline import Evidence
from laneweave.model import MapElement
from laneweave.model.arrays import Floats
from laneweave.model.map import Revision


class MergeResult(NamedTuple):
    """The output of an engine."""

    elements: list[MapElement]
    """In the site frame, by descending score."""
    dropped_positions_m: dict[str, Floats]
    """By drop reason, the (N, 2) site positions of the dropped items, so that overlapping tiles count each once."""
    revisions: Sequence[Revision] = ()


class MergeEngine(Protocol):
    """Turns the detections of one site or tile into map elements. One instance can merge any number of maps."""

    def merge_subsets(
        self, subsets: Sequence[DriveSubset], grid_origin: GridOrigin, evidence: Evidence | None = None
    ) -> MergeResult:
        """Merge aligned drive subsets, without modifying any argument.

        Args:
            subsets: At least one, in order of drive name.
            grid_origin: The origin of the engine's spatial grids, which all tiles of a site share.
            evidence: ``build_evidence(subsets, grid_origin)``, if the caller already has it. An engine may ignore it.
        """
        ...


@dataclass(frozen=True)
class EngineConfig:
    """A picklable and hashable description of an engine, from which a worker process creates its own instance."""

    name: str = "learned"
    model_path: str | None = None
    """An absolute path, or None for the weights in the package."""
