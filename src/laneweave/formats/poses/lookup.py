"""Lookup of frames in a pose table: by token, or else by interpolation in time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from laneweave.formats.parsing.pose_table import PoseTable
from laneweave.formats.parsing.records import is_dataset_token
from laneweave.formats.parsing.se3 import create_missing_poses, has_pose, interpolate_poses
from laneweave.model.arrays import Bools, Floats, Ints
from laneweave.runtime.errors import InputError

# Poses are interpolated across an interval of up to this many median intervals, clipped to the bounds.
MAX_INTERVAL_RATIO = 2.5
MAX_INTERVAL_BOUNDS_NS = (1e9, 5e9)
# Timestamps printed in seconds are rounded, so a frame can fall just outside its trajectory.
TIMESTAMP_TOLERANCE_NS = 1e6
# Two poses are equal if no matrix entry differs by more. For the translation the unit is metres.
_POSE_TOLERANCE = 0.1
_DUPLICATE_TIMESTAMP_TOLERANCE_M = 1.0


class _Trajectory(NamedTuple):
    """The table rows of one drive at one site, with strictly increasing timestamps."""

    site: str | None
    rows: Ints
    timestamps_ns: Ints
    max_interval_ns: float


class _Brackets(NamedTuple):
    """For each frame, the table rows to interpolate between and the fraction from 0 to 1. Row -1 means no match."""

    start_rows: Ints
    end_rows: Ints
    fractions: Floats


class _Query(NamedTuple):
    """The part of the table to search for a frame. ``None`` matches any drive or site."""

    drive: str | None
    site: str | None
    needs_exact_timestamp: bool


class PoseLookup:
    """An index over one pose table."""

    def __init__(self, table: PoseTable) -> None:
        self._table = table
        self._drives = set(table.drives) - {None}
        self._sites = set(table.sites) - {None}
        # Frame numbers used as tokens repeat between drives, so the key is (token, drive). None matches any drive.
        self._rows_by_token: dict[tuple[str | None, str | None], list[int]] = defaultdict(list)
        for row, (token, drive) in enumerate(zip(table.tokens, table.drives, strict=True)):
            if token:
                for drive_key in {drive, None}:
                    self._rows_by_token[token, drive_key].append(row)
        self._find_token_row_cached = cache(self._find_token_row)

    def match_frames(self, frames: PoseTable, mask: Bools) -> PoseTable:
        """Return a table with one row per row of ``frames``, filled in for those in ``mask`` that have a match."""
        brackets = _Brackets(np.full(len(mask), -1), np.full(len(mask), -1), np.zeros(len(mask)))
        timed_frames_by_query = defaultdict(list)
        for frame in np.flatnonzero(mask).tolist():
            query = self._build_query(frames, frame)
            if query is None:
                continue
            row = self._find_token_row_cached(frames.tokens[frame], query)
            if row is not None:
                brackets.start_rows[frame] = row
                brackets.end_rows[frame] = row
            elif frames.timestamps_ns[frame] is not None:
                timed_frames_by_query[query].append(frame)
        for query, frame_indices in timed_frames_by_query.items():
            self._match_timestamps(frames, frame_indices, query, brackets)
        table = self._table
        rows = brackets.start_rows

        def gather_column[T](values: Sequence[T]) -> list[T | None]:
            return [None if row < 0 else values[row] for row in rows.tolist()]

        return replace(
            table,
            site_from_ego=_sample_poses(table.site_from_ego, brackets),
            site_from_lidar=None if table.site_from_lidar is None else _sample_poses(table.site_from_lidar, brackets),
            drives=gather_column(table.drives),
            sites=gather_column(table.sites),
            timestamps_ns=gather_column(table.timestamps_ns),
            tokens=frames.tokens,
            utm_codes=None if table.utm_codes is None else np.where(rows < 0, 0, table.utm_codes[rows]),
            accuracies_m=None if table.accuracies_m is None else _sample_accuracies(table.accuracies_m, brackets),
        )

    def interpolate_drive(self, drive: str, timestamps_ns: Ints) -> tuple[str | None, Floats]:
        """Return the site of ``drive`` and its (N, 4, 4) poses, which are NaN where the table does not cover them."""
        table = self._table
        trajectories = self._trajectories.get(drive if drive in self._drives else None, ())
        if not trajectories:
            raise InputError(f"{table.path}: no pose has a timestamp: add a 'timestamp_ns' column")
        if len(trajectories) > 1:
            raise InputError(
                f"{table.path}: the table holds several drives or sites, expected one. "
                f"Keep one, or name one {drive!r} in a 'drive' column"
            )
        brackets, is_covered, _ = _bracket_timestamps(trajectories[0], table.site_from_ego, timestamps_ns)
        poses = _sample_poses(table.site_from_ego, brackets)
        poses[~is_covered] = np.nan
        return trajectories[0].site, poses

    def _build_query(self, frames: PoseTable, frame: int) -> _Query | None:
        """Return where to search for a frame, or ``None`` if it belongs to a drive that the table lacks."""
        drive = frames.drives[frame]
        token = frames.tokens[frame]
        site = frames.sites[frame] if frames.sites[frame] in self._sites else None
        # If a table with tokens lacks this one, it omits the frame, so a pose must not be interpolated for it.
        needs_exact_timestamp = bool(token and self._rows_by_token)
        name = drive or frames.path.stem
        if name in self._drives:
            return _Query(name, site, needs_exact_timestamp)
        is_unknown_drive = drive is not None and bool(self._drives)
        is_dataset = self._table.dataset is not None
        if is_unknown_drive and not is_dataset and not is_dataset_token(token):
            return None
        # The clocks of different Argoverse 2 logs overlap, so lying within a log's time range does not identify it.
        return _Query(None, site, needs_exact_timestamp or is_unknown_drive or is_dataset)

    def _find_token_row(self, token: str | None, query: _Query) -> int | None:
        table = self._table
        rows = self._rows_by_token.get((token, query.drive), [])
        rows = [row for row in rows if query.site in (None, table.sites[row])]
        if len(rows) > 1 and (np.ptp(table.site_from_ego[rows], axis=0) > _POSE_TOLERANCE).any():
            raise InputError(f"{table.path}: the token {token} has several different poses: keep one")
        return rows[0] if rows else None

    @cached_property
    def _trajectories(self) -> dict[str | None, list[_Trajectory]]:
        """The trajectories by drive name. The key ``None`` holds all of them."""
        table = self._table
        rows_by_drive_and_site = defaultdict(list)
        for row, key in enumerate(zip(table.drives, table.sites, strict=True)):
            if table.timestamps_ns[row] is not None:
                rows_by_drive_and_site[key].append(row)
        trajectories = defaultdict(list)
        for (drive, site), rows in rows_by_drive_and_site.items():
            trajectory = _build_trajectory(table, site, rows)
            for drive_key in {drive, None}:
                trajectories[drive_key].append(trajectory)
        return trajectories

    def _match_timestamps(self, frames: PoseTable, indices: list[int], query: _Query, brackets: _Brackets) -> None:
        """Fill in ``brackets`` at ``indices``, from the trajectory that ranks highest for each frame."""
        frame_indices = np.array(indices)
        timestamps_ns = np.array([frames.timestamps_ns[index] for index in indices], dtype=np.int64)
        best_ranks = np.zeros(len(indices), dtype=np.int64)
        is_tied = np.zeros(len(indices), dtype=bool)
        for trajectory in self._trajectories.get(query.drive, ()):
            if query.site not in (None, trajectory.site):
                continue
            candidates, is_covered, is_exact = _bracket_timestamps(trajectory, self._table.site_from_ego, timestamps_ns)
            # No match ranks 0, an interpolated match 1, and an exact match higher. Two logs of a dataset can share a
            # timestamp by coincidence, so the log with more exact matches wins.
            exact_rank = 1 + (is_exact.sum() if self._table.dataset else 1)
            ranks = np.where(is_exact, exact_rank, is_covered & (not query.needs_exact_timestamp))
            is_better = ranks > best_ranks
            is_tied = (is_tied | ((ranks == best_ranks) & (ranks > 0))) & ~is_better
            best_ranks[is_better] = ranks[is_better]
            for column, candidate_column in zip(brackets, candidates, strict=True):
                column[frame_indices[is_better]] = candidate_column[is_better]
        if is_tied.any():
            raise InputError(
                f"{frames.path}: ambiguous: the timestamp {timestamps_ns[is_tied][0]} ns lies in several drives of "
                f"{self._table.path}. Name the frames' drive, or set poses (--poses) to the poses of that drive alone"
            )


def _build_trajectory(table: PoseTable, site: str | None, rows: list[int]) -> _Trajectory:
    """Sort ``rows`` by timestamp, keeping the first row of each timestamp."""
    timestamps_ns = np.array([table.timestamps_ns[row] for row in rows], dtype=np.int64)
    unique_ns, first_indices, inverse = np.unique(timestamps_ns, return_index=True, return_inverse=True)
    positions_m = table.site_from_ego[rows, :3, 3]
    deviations_m = np.abs(positions_m - positions_m[first_indices[inverse]]).max(axis=1)
    is_conflicting = deviations_m > _DUPLICATE_TIMESTAMP_TOLERANCE_M
    if is_conflicting.any():
        raise InputError(
            f"{table.path}: the timestamp {timestamps_ns[is_conflicting][0]} ns has several different poses. "
            "Keep one, or distinguish the vehicles with a 'drive' column"
        )
    median_interval_ns = np.median(np.diff(unique_ns)) if len(unique_ns) > 1 else 0.0
    max_interval_ns = float(np.clip(MAX_INTERVAL_RATIO * median_interval_ns, *MAX_INTERVAL_BOUNDS_NS))
    return _Trajectory(site, np.array(rows)[first_indices], unique_ns, max_interval_ns)


def _bracket_timestamps(trajectory: _Trajectory, poses: Floats, timestamps_ns: Ints) -> tuple[_Brackets, Bools, Bools]:
    """Return the brackets of (N,) timestamps, and masks of those that ``trajectory`` covers and contains exactly.

    Where interpolation is not allowed, both rows of the bracket are the nearest row in time.
    """
    insertion_indices = np.searchsorted(trajectory.timestamps_ns, timestamps_ns, side="right")
    low = np.maximum(insertion_indices - 1, 0)
    high = np.minimum(insertion_indices, len(trajectory.rows) - 1)
    # Subtracting as integers keeps the nanoseconds that a float64 timestamp would lose.
    since_ns = (timestamps_ns - trajectory.timestamps_ns[low]).astype(float)
    until_ns = (trajectory.timestamps_ns[high] - timestamps_ns).astype(float)
    intervals_ns = since_ns + until_ns
    start_rows = trajectory.rows[low]
    end_rows = trajectory.rows[high]
    is_stationary = np.abs(poses[start_rows, :3] - poses[end_rows, :3]).max(axis=(1, 2)) < _POSE_TOLERANCE
    is_interpolated = (low < high) & (since_ns > 0) & ((intervals_ns <= trajectory.max_interval_ns) | is_stationary)
    is_interpolated &= has_pose(poses[start_rows]) & has_pose(poses[end_rows])
    nearest_rows = np.where(np.abs(since_ns) <= np.abs(until_ns), start_rows, end_rows)
    brackets = _Brackets(
        np.where(is_interpolated, start_rows, nearest_rows),
        np.where(is_interpolated, end_rows, nearest_rows),
        np.divide(since_ns, intervals_ns, out=np.zeros(len(timestamps_ns)), where=is_interpolated),
    )
    is_covered = is_interpolated | (np.minimum(np.abs(since_ns), np.abs(until_ns)) <= TIMESTAMP_TOLERANCE_NS)
    return brackets, is_covered, since_ns == 0


def _sample_accuracies(accuracies_m: Floats, brackets: _Brackets) -> Floats:
    """Return the larger accuracy of each bracket. Consecutive errors are correlated, so interpolation gains nothing."""
    larger_m = np.fmax(accuracies_m[brackets.start_rows], accuracies_m[brackets.end_rows])
    return np.where(brackets.start_rows < 0, np.nan, larger_m)


def _sample_poses(poses: Floats, brackets: _Brackets) -> Floats:
    """Return one pose per bracket, which is missing where there is no match."""
    start_rows, end_rows, fractions = brackets
    result = create_missing_poses(len(start_rows))
    result[start_rows >= 0] = poses[start_rows[start_rows >= 0]]
    between = (start_rows != end_rows) & has_pose(result)
    between[between] = has_pose(poses[end_rows[between]])
    if between.any():
        result[between] = interpolate_poses(result[between], poses[end_rows[between]], fractions[between])
    return result
