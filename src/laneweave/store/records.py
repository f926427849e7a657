"""The typed rows that ``Catalog`` takes and returns."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from laneweave.association.drive_subset import DriveStatistics, GridOrigin
from laneweave.fleet.alignment.correction import PoseCorrection
from laneweave.fleet.alignment.submaps import DriveSubmaps
from laneweave.fleet.pipeline import MergeConfig
from laneweave.geometry.jit import Records
from laneweave.model import Reference
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.map import Revision
from laneweave.store.tile_grid import DEFAULT_TILE_M, Tile


class StoreConfig(msgspec.Struct, frozen=True):
    """The parameters that are fixed when a store is created."""

    merge: MergeConfig = msgspec.field(name="method")
    tile_m: float = DEFAULT_TILE_M
    crs: str | None = None
    origin: str | None = None


class TileCoverage(NamedTuple):
    """The traversals of one drive that can see a tile or its margin."""

    traversals: Records
    first_rows: Ints
    """The first row of each traversal in the drive's Parquet file."""
    sees_core: bool
    """Whether any of them can see the tile itself."""


class DriveRecord(NamedTuple):
    """Everything that is computed once from a full drive."""

    name: str
    site: str | None
    reference: Reference | None
    """The coordinate frame of its poses, if known."""
    digest: str
    frame_count: int
    statistics: DriveStatistics
    grid_origin: GridOrigin
    dropped: Counter[str]
    time_offset_s: float
    """As in ``DriveFinding``. The stored poses are corrected for it."""
    coverage_by_tile: dict[Tile, TileCoverage]
    submaps: DriveSubmaps | None
    """``None`` in a store without alignment."""

    @property
    def effective_site(self) -> str:
        """The site that the drive is stored under."""
        return self.site or self.name


class DriveRow(NamedTuple):
    """A stored drive."""

    drive_id: int
    site: str
    frame_count: int
    digest: str


class DriveFile(NamedTuple):
    """A drive's Parquet file, and the correction of the poses in it."""

    digest: str
    correction: PoseCorrection | None


class SiteRow(NamedTuple):
    """A stored site."""

    site: str
    drive_count: int
    frame_count: int


class NodeTable(NamedTuple):
    """K pose graph nodes, as columns."""

    node_ids: Ints
    drive_ids: Ints
    is_pending: Bools
    """Whether the node's drive has yet to be aligned."""
    positions_m: Floats
    """(K, 2), in the site frame."""
    shifts_m: Floats
    """(K, 3)."""
    attributes: Records

    def select_rows(self, indices: Ints) -> NodeTable:
        return NodeTable._make(column[indices] for column in self)


class StaleTile(NamedTuple):
    """A tile that must be merged."""

    site: str
    tile: Tile
    previous_digest: str | None


class TileSource(NamedTuple):
    """A drive that contributes to a tile."""

    name: str
    file: DriveFile
    statistics: DriveStatistics
    coverage: TileCoverage


class TileRecord(NamedTuple):
    """A merged tile. ``dropped`` and ``revisions`` cover only the tile itself, without its margin."""

    site: str
    tile: Tile
    digest: str
    dropped: Counter[str]
    revisions: Sequence[Revision]
