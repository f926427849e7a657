"""Pose graph nodes, and the segments that group them."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from laneweave.geometry.jit import Records
from laneweave.model.arrays import Bools, Floats, Ints

NODE_SPACING_M = 25.0
YAW_SCALE_M = 25.0
"""A rotation is expressed as the displacement of a point at this distance."""
NO_TIME = np.iinfo(np.int64).min


class FitStatus(IntEnum):
    """How a node's frames take part in the merge. Map stores persist the values."""

    ALIGNED = 0
    MISFIT = 1
    """Left out where other drives cover the ground."""
    REFUSED = 2
    """Left out everywhere, as the other drives show what is wrong with the drive."""


NODE_ATTRIBUTE_DTYPE = np.dtype(
    [
        ("time_ns", "<i8"),  # Or NO_TIME.
        ("segment", "<i8"),  # Within the drive.
        ("height_m", "<f8"),  # Of the pose. NaN in a drive without heights.
        ("accuracy_m", "<f8"),  # Stated by the drive, or evident from its sideslip. Otherwise NaN.
        ("jump_m", "<f8"),  # A step in the pose error since the previous node.
        ("sideslip_shift_m", "<f8", 2),  # Already applied to the node's position and submap.
        ("height_shift_m", "<f8"),  # This and the next fields are results, which matter for a node that is not free.
        ("fit_status", "<i4"),  # A FitStatus.
        ("is_unlocated", "<i4"),
    ]
)
"""Map stores persist this byte layout."""


@dataclass(frozen=True, eq=False)
class Nodes:
    """The K pose graph nodes of some drives of one site, grouped by drive and then in order of time."""

    positions_m: Floats
    """(K, 2), in the site frame, corrected only for sideslip."""
    attributes: Records
    drive_indices: Ints
    shifts_m: Floats
    """(K, 3) current estimates of x, y and ``yaw * YAW_SCALE_M``."""
    is_free: Bools
    """The other nodes keep their shifts."""

    @cached_property
    def segment_indices(self) -> Ints:
        """Each node's segment, numbered from 0 across all drives."""
        return np.unique(self.drive_indices * 2**32 + self.attributes["segment"], return_inverse=True)[1]

    @cached_property
    def segment_members(self) -> list[Ints]:
        """The node indices of each segment."""
        order = np.argsort(self.segment_indices, kind="stable")
        return np.split(order, np.bincount(self.segment_indices).cumsum()[:-1])

    @property
    def segment_count(self) -> int:
        return int(self.segment_indices.max()) + 1

    def average_by_segment(self, values: np.ndarray) -> Floats:
        """Return the mean of (K,) ``values`` in each segment."""
        return np.bincount(self.segment_indices, values) / np.bincount(self.segment_indices)

    def average_by_drive(self, values: np.ndarray) -> Floats:
        """Return the mean of (K,) ``values`` in each drive."""
        return np.bincount(self.drive_indices, values) / np.bincount(self.drive_indices)

    def maximize_by_drive(self, values: Floats) -> Floats:
        """Return the maximum of (K,) ``values`` in each drive."""
        return np.maximum.reduceat(values, np.flatnonzero(np.diff(self.drive_indices, prepend=-1)))

    def compute_intervals_s(self, node_pairs: Ints) -> Floats:
        """Return the time between the nodes of (N, 2) pairs, each of one drive. It is 0 in an untimed drive."""
        first_ns, second_ns = self.attributes["time_ns"][node_pairs.T]
        return np.abs(second_ns - first_ns) / 1e9
