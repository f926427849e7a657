"""A drive's pose correction: shifts at its nodes, which are interpolated in time, or in space for an untimed drive."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.alignment.nodes import NO_TIME, NODE_SPACING_M, YAW_SCALE_M, FitStatus
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.model.pose import build_planar_poses

INTERPOLATED_NODE_COUNT = 5

_MAGIC = b"correct2"
_ROW_DTYPE = np.dtype(
    [
        ("position_m", "<f8", 2),
        ("time_ns", "<i8"),
        ("shift_m", "<f8", 3),
        ("height_m", "<f8"),
        ("fit_status", "u1"),
        ("is_unlocated", "?"),
    ]
)


class PoseCorrection(NamedTuple):
    """The correction at each of a drive's K nodes."""

    node_positions_m: Floats
    """(K, 2), uncorrected, in the site frame."""
    node_times_ns: Ints
    """In ascending order, or all ``NO_TIME``."""
    shifts_m: Floats
    """(K, 3): x, y and ``yaw * YAW_SCALE_M``."""
    height_shifts_m: Floats
    fit_statuses: Ints
    """Of ``FitStatus``."""
    is_unlocated: Bools
    """See ``flag_unlocated_nodes``."""

    @property
    def is_misfit(self) -> Bools:
        return self.fit_statuses != FitStatus.ALIGNED

    @property
    def is_refused(self) -> bool:
        """Whether the whole drive is left out of the map."""
        return bool((self.fit_statuses == FitStatus.REFUSED).all())

    @property
    def moves_poses(self) -> bool:
        return bool(self.shifts_m.any() or self.height_shifts_m.any())

    def correct_subset(self, subset: DriveSubset) -> DriveSubset:
        """Return any frames of the drive with corrected poses."""
        if not self.moves_poses:
            return subset
        site_from_ego = self.correct_poses(subset.drive.site_from_ego, subset.drive.timestamps_ns)
        return replace(subset, drive=replace(subset.drive, site_from_ego=site_from_ego))

    def correct_poses(self, site_from_ego: Floats, timestamps_ns: Ints | None = None) -> Floats:
        """Return a corrected copy of (F, 4, 4) poses. Without ``timestamps_ns``, the nearest nodes are used."""
        poses = site_from_ego.copy()
        nodes, weights = self._compute_weights(poses[:, :2, 3], timestamps_ns)
        lever_arms_m = poses[:, None, :2, 3] - self.node_positions_m[nodes]
        yaws_rad = self.shifts_m[nodes, 2] / YAW_SCALE_M
        displacements_m = self.shifts_m[nodes, :2] + yaws_rad[..., None] * lever_arms_m[..., ::-1] * (-1, 1)
        poses[:, :2, 3] += (weights[..., None] * displacements_m).sum(axis=1)
        poses[:, 2, 3] += (weights * self.height_shifts_m[nodes]).sum(axis=1)
        rotations = build_planar_poses(0, 0, (weights * yaws_rad).sum(axis=1))[:, :3, :3]
        poses[:, :3, :3] = rotations @ poses[:, :3, :3]
        return poses

    def flag_misfits(self, positions_m: Floats, timestamps_ns: Ints | None = None) -> Bools:
        """Return which of N frames or traversals could not be aligned, from their (N, 2) uncorrected positions."""
        return self._interpolate_mask(self.is_misfit, positions_m, timestamps_ns)

    def flag_unlocated(self, positions_m: Floats, timestamps_ns: Ints | None = None) -> Bools:
        """Return which of N frames keep a large position error, from their (N, 2) uncorrected positions."""
        return self._interpolate_mask(self.is_unlocated, positions_m, timestamps_ns)

    def to_bytes(self) -> bytes | None:
        """Serialize the correction, or return ``None`` if it neither moves nor flags a frame."""
        if not (self.moves_poses or self.is_misfit.any() or self.is_unlocated.any()):
            return None
        rows = np.zeros(len(self.shifts_m), _ROW_DTYPE)
        for name, column in zip(_ROW_DTYPE.names or (), self, strict=True):
            rows[name] = column
        return _MAGIC + rows.tobytes()

    @classmethod
    def from_bytes(cls, blob: bytes) -> Self:
        """Parse the result of ``to_bytes``, or store format 1's rows of a position and a shift."""
        if blob.startswith(_MAGIC):
            rows = np.frombuffer(blob, _ROW_DTYPE, offset=len(_MAGIC))
            return cls._make(rows[name].copy() for name in _ROW_DTYPE.names or ())
        positions_m, shifts_m = np.hsplit(np.frombuffer(blob, "<f8").reshape(-1, 5), [2])
        count = len(shifts_m)
        statuses = np.full(count, FitStatus.ALIGNED)
        return cls(positions_m, np.full(count, NO_TIME), shifts_m, np.zeros(count), statuses, np.zeros(count, bool))

    def _interpolate_mask(self, node_mask: Bools, positions_m: Floats, timestamps_ns: Ints | None) -> Bools:
        if not node_mask.any():
            return np.zeros(len(positions_m), bool)
        nodes, weights = self._compute_weights(positions_m, timestamps_ns)
        return (weights * node_mask[nodes]).sum(axis=1) >= 0.5

    def _compute_weights(self, positions_m: Floats, timestamps_ns: Ints | None) -> tuple[Ints, Floats]:
        """Return the (N, M) nodes that each query is interpolated from, and their weights, which sum to 1."""
        node_count = len(self.node_times_ns)
        start_ns = self.node_times_ns[0]
        if timestamps_ns is not None and start_ns != NO_TIME:
            coordinates = np.interp(timestamps_ns - start_ns, self.node_times_ns - start_ns, np.arange(node_count))
            previous = coordinates.astype(np.int64)
            fractions = coordinates - previous
            nodes = np.column_stack((previous, np.minimum(previous + 1, node_count - 1)))
            return nodes, np.column_stack((1 - fractions, fractions))
        ranks = range(1, min(INTERPOLATED_NODE_COUNT, node_count) + 1)
        distances_m, nodes = KDTree(self.node_positions_m).query(positions_m, ranks)
        weights = np.exp((distances_m[:, :1] ** 2 - distances_m**2) / NODE_SPACING_M**2)
        return nodes, weights / weights.sum(axis=1, keepdims=True)
