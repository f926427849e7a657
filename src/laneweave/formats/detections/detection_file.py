"""What every reader returns: the frames of one file, before pose lookup and before grouping into drives."""

from dataclasses import dataclass
from enum import Enum, auto

from laneweave.formats.parsing.pose_table import Dataset, PoseTable
from laneweave.model import Lines
from laneweave.model.arrays import Bools
from laneweave.runtime.errors import InputError


class NoDetectionsError(InputError):
    """An intact file of another kind. It is an error if named explicitly, and is skipped in a directory or glob."""


class Layout(Enum):
    """The structure of a file, as far as it determines the origin and axes of its points."""

    DRIVE_LOG = auto()
    TABLE = auto()
    STREAMMAPNET = auto()
    MAPTRACKER = auto()
    UNIDENTIFIED_SUBMISSION = auto()
    MAPTRACKER_PICKLE = auto()
    MAPTR = auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectionFile(PoseTable):
    """A pose table with one row per frame, and the L lines detected in those frames."""

    dataset: Dataset | None = None
    layout: Layout
    lines: Lines
    has_z: Bools
    """(L,) whether the file has heights for each line."""
    failed_frames: frozenset[int] = frozenset()
    """The frames for which the file has no list of detections. An empty list is a valid result."""

    def __len__(self) -> int:
        return len(self.site_from_ego)
