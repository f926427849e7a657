"""The table that every pose source is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Self

import numpy as np

from laneweave.formats.parsing.file_errors import LocationFormatter, convert_records
from laneweave.model.arrays import Floats, Ints
from laneweave.model.drive import normalize_accuracies


class Dataset(Enum):
    """The datasets whose conventions are known."""

    NUSCENES = auto()
    ARGOVERSE = auto()


@dataclass(frozen=True, eq=False)
class PoseTable:
    """N poses, by column. An entry of a sequence is ``None`` where the source has no value."""

    path: Path
    dataset: Dataset | None
    site_from_ego: Floats
    """(N, 4, 4), NaN for a missing pose."""
    drives: Sequence[str | None]
    sites: Sequence[str | None]
    timestamps_ns: Sequence[int | None]
    tokens: Sequence[str | None]
    site_from_lidar: Floats | None = None
    """(N, 4, 4), if the source has a lidar calibration."""
    utm_codes: Ints | None = None
    """(N,), if any pose came from GNSS: the EPSG code of each pose's UTM zone, or 0 for a pose from another source."""
    accuracies_m: Floats | None = None
    """(N,), if any is known: the standard deviation of each position on each axis, or NaN."""
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Counts of the source's records that could not be read."""

    def get_accuracies_m(self, rows: Sequence[int] | Ints) -> Floats:
        """Return ``accuracies_m`` at ``rows``, all NaN if the source has none."""
        return np.full(len(rows), np.nan) if self.accuracies_m is None else self.accuracies_m[rows]


def parse_accuracies(values: Floats, locate: LocationFormatter) -> Floats | None:
    """Apply ``normalize_accuracies`` to one value per record, naming the record of an invalid one."""
    return convert_records(lambda rows: normalize_accuracies(values[rows]), len(values), locate)


@dataclass(frozen=True)
class PoseSelection:
    """The keys whose poses are requested, so that a reader can skip the rest of a large dataset."""

    drives: frozenset[str]
    timestamps_ns: frozenset[int]
    tokens: frozenset[str]

    @classmethod
    def from_tables(cls, tables: Sequence[PoseTable]) -> Self:
        """Select the drive names, timestamps and tokens of all rows."""
        return cls(
            frozenset(drive for table in tables for drive in table.drives if drive),
            frozenset(time_ns for table in tables for time_ns in table.timestamps_ns if time_ns is not None),
            frozenset(token for table in tables for token in table.tokens if token),
        )
