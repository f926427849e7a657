"""The result of an update. This module does not import SciPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from laneweave.model.map import Map, Revision


@dataclass(frozen=True)
class UpdateReport:
    """What an update did to the prior map. The lengths are those of lines."""

    prior_m: float
    observed_m: float
    """Of the prior's lines that a pass could have detected."""
    confirmed_m: float
    """Of those that a pass detected in their position."""
    new_road_m: float
    changes: Sequence[Revision]
    """The applied changes, and the suspected ones, which have a ``doubt``. ``since_ns`` is 0 for undated passes."""


@dataclass(frozen=True, eq=False)
class UpdatedMap(Map):
    """The result of a merge with a prior map."""

    update: UpdateReport = field(kw_only=True)
    """Map files do not store it."""
