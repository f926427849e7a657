"""What ``validate`` reports: positions in a map that a reviewer should look at."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.lane import MapLane
from laneweave.model.map import MapElement
from laneweave.model.reference import Reference

EDITED_ATTRIBUTE = "edited"
"""An element or lane with a true value of this attribute was decided by a person, so it is not listed as doubtful."""
ELEMENT_ID_ATTRIBUTE = "element_id"
"""On a label, the id of the map element that it was cut from, which is the same in every frame."""
DOUBTFUL_ATTRIBUTE = "doubtful"
"""Set on a label that training should ignore."""
COVERAGE_CELL_M = 30.0


def get_feature_id(feature: MapElement | MapLane, index: int) -> int | str:
    """Return the id of the element or lane at ``index`` of its map, or ``index`` if it has none."""
    return index if feature.id is None else feature.id


def list_predecessors(lanes: Sequence[MapLane]) -> list[list[int]]:
    """Return for each of ``lanes`` the indices of those that have it as a successor."""
    predecessors: list[list[int]] = [[] for _ in lanes]
    for index, lane in enumerate(lanes):
        for successor in lane.successors:
            predecessors[successor].append(index)
    return predecessors


class FindingKind(StrEnum):
    """The check that produced a finding. The values appear in output files."""

    INVALID_GEOMETRY = "invalid_geometry"
    CONTRADICTED_EDIT = "contradicted_edit"
    SUSPECTED_CHANGE = "suspected_change"
    DOUBTFUL_ELEMENT = "doubtful_element"
    SINGLE_PASS = "single_pass"
    OVERLAP = "overlap"
    DEAD_END = "dead_end"
    DOUBTFUL_DIRECTION = "doubtful_direction"
    INFERRED_LINK = "inferred_link"
    IMPLAUSIBLE_WIDTH = "implausible_width"
    IMPLAUSIBLE_CURVATURE = "implausible_curvature"
    LOW_COVERAGE = "low_coverage"


@dataclass(frozen=True, eq=False)
class Finding:
    """One thing to look at, and the element or lane that it concerns, if any."""

    kind: FindingKind
    severity: float
    """From 0 to 1. It orders findings, and is not a calibrated probability."""
    message: str
    points_m: Floats
    """(N, 2) or (N, 3) in the site frame: a polyline, or one point."""
    _: KW_ONLY
    category: str | None = None
    element_id: int | str | None = None
    """The element's id, or its index in the map if it has none."""
    lane_id: int | str | None = None
    """The lane's id, or its index in the map if it has none."""

    @property
    def position_m(self) -> Floats:
        """(2,) the middle point of ``points_m``, or the midpoint of its middle segment."""
        count = len(self.points_m)
        return (self.points_m[(count - 1) // 2, :2] + self.points_m[count // 2, :2]) / 2


@dataclass(frozen=True)
class CoverageCell:
    """A square of ``COVERAGE_CELL_M`` around ``x_m`` and ``y_m`` that holds map elements."""

    x_m: float
    y_m: float
    passes: int
    """The number of drives that had those elements in their window, as a rounded mean over their length."""
    length_m: float
    gain_m: float
    """The length weighted by doubt, and by the fraction of all evidence that one more pass would supply."""

    @property
    def outline_m(self) -> Floats:
        """The (5, 2) anticlockwise ring of the square."""
        return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) * COVERAGE_CELL_M / 2 + (self.x_m, self.y_m)


@dataclass(frozen=True, eq=False, kw_only=True)
class Validation:
    """The result of ``validate``. Iterating over it yields its findings."""

    findings: Sequence[Finding]
    """By descending severity."""
    site: str | None
    reference: Reference | None
    element_doubts: Floats
    """From 0 to 1 for each of the map's elements, listed or not."""
    coverage: Sequence[CoverageCell] = ()
    """By descending gain. Empty without drives."""
    length_by_passes_m: Sequence[float] = ()
    """The length of the elements that 0, 1, 2, and 3 or more drives saw. Empty without drives."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Counts of the input that was left out, by reason."""

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)
