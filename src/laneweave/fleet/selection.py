"""Traversal selection: where a cell has more passes than the limit, keep those that most reduce its uncertainty.

This is OptiMVMap's uncertainty-guided selection, adapted to fleets that upload only polylines.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from laneweave.association.drive_subset import NO_CALENDAR_TIME, DriveSubset
from laneweave.association.visibility import (
    MIN_CONFIDENCE,
    build_frame_views,
    compute_observation_weight,
    transform_to_ego,
)
from laneweave.fleet.change_points import OCCASION_GAP_NS
from laneweave.geometry.complex_plane import Complexes, to_complex
from laneweave.geometry.jit import Records, compile_kernel
from laneweave.model.arrays import Bools, Floats, Ints, concatenate_records
from laneweave.model.categories import CROSSING_ID, KNOWN_CATEGORIES
from laneweave.model.drop_reasons import DropReason

if TYPE_CHECKING:
    from laneweave.fleet.alignment.correction import PoseCorrection

CELL_SIZE_M = 32.0
TIME_SLOT_NS = 300 * 10**9
REGION_SIZE_M = 12.0
REGIONS_PER_SIDE = 7
"""A traversal's evidence is a square grid of regions, centred on its cell."""
HALF_SATURATION_LENGTH_M = 10.0
"""The weighted length of detections in a region at which the evidence reaches half its maximum."""
NEWEST_COUNT = 4
OLDEST_COUNT = 2
"""This many of a cell's newest and oldest traversals are always selected, for change detection."""
MIN_RELATIVE_COVERAGE = 0.7
"""Of the cell's median, for a traversal to be among those. One that sees little cannot confirm a change."""
COVER_RADIUS_M = 40.0
"""A traversal that is not aligned is left out within this distance of one that is, and runs in its direction."""
MIN_COVER_COSINE = 0.87
MIN_STEP_M = 4.0

TRAVERSAL_DTYPE = np.dtype(
    [
        ("column", "<i8"),
        ("row", "<i8"),
        ("time_ns", "<i8"),  # Of the last frame, or NO_CALENDAR_TIME.
        ("frame_count", "<i8"),
        ("x", "<f8"),  # The mean position of the frames, in the site frame.
        ("y", "<f8"),
        ("evidence", "u1", len(KNOWN_CATEGORIES) * REGIONS_PER_SIDE**2),  # 0 to 255, by category and region.
    ]
)
"""The frames of one drive in one cell and time slot. Map stores persist this byte layout."""

SelectionPolicy = Callable[[Records, int], Ints]
"""Takes one cell's traversals and a count, and returns the indices of that many."""


class DriveTraversals(NamedTuple):
    """A drive's traversals, and for each of its frames the index of its traversal."""

    traversals: Records
    traversal_indices: Ints


class PassSelection(NamedTuple):
    """The result of ``select_passes``."""

    keep_masks: list[Bools]
    """For each drive, over its traversals."""
    dropped_masks: dict[str, Bools]
    """For each drop reason, over the concatenated traversals."""


def select_by_variance_reduction(traversals: Records, count: int) -> Ints:
    """Select the newest and oldest traversals, then greedily those that most reduce the regions' summed variance.

    A region is weighted by the square of its mean evidence, so that one traversal's false positives gain it nothing.
    """
    evidence = traversals["evidence"] / np.float32(255)
    region_weights = evidence.mean(axis=0) ** 2
    is_observed = region_weights > 1e-4
    evidence = evidence[:, is_observed]
    region_weights = region_weights[is_observed]
    selected = _select_for_change_detection(traversals["time_ns"], evidence @ region_weights)
    # Copies of a drive have the same evidence at the same position, and add nothing to each other.
    keys = np.column_stack((traversals["x"], traversals["y"], evidence.sum(axis=1)))
    while len(selected) < count:
        variances = (region_weights / (0.5 + evidence[selected].sum(axis=0) + evidence)).sum(axis=1)
        variances[(keys[:, None] == keys[selected]).all(axis=2).any(axis=1)] += 2 * variances.max()
        variances[selected] = np.inf
        selected.append(int(variances.argmin()))
    return np.array(selected)


def _select_for_change_detection(times_ns: Ints, coverages: Floats) -> list[int]:
    """Return the newest traversal of each of the latest occasions, and the oldest traversals."""
    is_eligible = (times_ns != NO_CALENDAR_TIME) & (coverages >= MIN_RELATIVE_COVERAGE * np.median(coverages))
    order = np.argsort(-times_ns, kind="stable")
    newest_first = order[is_eligible[order]].tolist()
    selected = newest_first[:1]
    for index in newest_first:
        if len(selected) < NEWEST_COUNT and times_ns[selected[-1]] - times_ns[index] >= OCCASION_GAP_NS + TIME_SLOT_NS:
            selected.append(index)
    return selected + [index for index in newest_first[-OLDEST_COUNT:] if index not in selected]


def select_frame_indices(
    full_drives: Sequence[DriveSubset],
    corrections: Sequence[PoseCorrection | None],
    max_passes: int,
    policy: SelectionPolicy = select_by_variance_reduction,
) -> tuple[list[Ints], dict[str, int]]:
    """Return the indices of each uncorrected drive's frames that ``select_passes`` keeps, and the dropped counts."""
    has_misfits = any(correction and correction.is_misfit.any() for correction in corrections)
    pass_count = sum(int(_compute_time_slots(subset).max()) + 1 for subset in full_drives)
    if not has_misfits and (not max_passes or pass_count <= max_passes):
        return [np.arange(len(subset.drive)) for subset in full_drives], {}
    traversals_by_drive, traversal_indices = zip(*map(build_traversals, full_drives), strict=True)
    keep_masks, dropped_masks = select_passes(traversals_by_drive, corrections, max_passes, policy)
    frame_counts = np.concatenate([traversals["frame_count"] for traversals in traversals_by_drive])
    return (
        [np.flatnonzero(mask[indices]) for mask, indices in zip(keep_masks, traversal_indices, strict=True)],
        {reason: int(frame_counts[mask].sum()) for reason, mask in dropped_masks.items()},
    )


def select_passes(
    traversals_by_drive: Sequence[Records],
    corrections: Sequence[PoseCorrection | None],
    max_passes: int,
    policy: SelectionPolicy = select_by_variance_reduction,
) -> PassSelection:
    """Leave out refused drives and covered misfits, then keep ``max_passes`` traversals per cell, or all for 0.

    Ties go to the traversal that comes first.
    """
    traversals = concatenate_records(traversals_by_drive)
    is_refused = np.repeat(
        [bool(correction and correction.is_refused) for correction in corrections], list(map(len, traversals_by_drive))
    )
    is_misfit = is_refused | _flag_covered_misfits(traversals_by_drive, corrections)
    is_redundant = np.zeros(len(traversals), bool)
    if max_passes:
        order = np.lexsort((traversals["row"], traversals["column"]))
        order = order[~is_misfit[order]]
        cell_starts = np.flatnonzero(np.diff(traversals["column"][order]) | np.diff(traversals["row"][order])) + 1
        for candidates in np.split(order, cell_starts):
            if len(candidates) > max_passes:
                is_redundant[np.delete(candidates, policy(traversals.take(candidates), max_passes))] = True
    drive_ends = np.cumsum([len(records) for records in traversals_by_drive[:-1]], dtype=np.int64)
    return PassSelection(
        keep_masks=np.split(~(is_misfit | is_redundant), drive_ends),
        dropped_masks={
            DropReason.REFUSED_FRAMES: is_refused,
            DropReason.MISFIT_FRAMES: is_misfit & ~is_refused,
            DropReason.REDUNDANT_FRAMES: is_redundant,
        },
    )


def _flag_covered_misfits(
    traversals_by_drive: Sequence[Records], corrections: Sequence[PoseCorrection | None]
) -> Bools:
    """Return which of the concatenated traversals are not aligned, and run along another drive's that is."""
    positions_by_drive = [np.column_stack((records["x"], records["y"])) for records in traversals_by_drive]
    masks = []
    for traversals, positions_m, correction in zip(traversals_by_drive, positions_by_drive, corrections, strict=True):
        times_ns = None if (traversals["time_ns"] == NO_CALENDAR_TIME).any() else traversals["time_ns"]
        masks.append(correction.flag_misfits(positions_m, times_ns) if correction else np.zeros(len(traversals), bool))
    is_misfit = np.concatenate(masks)
    if is_misfit.all() or not is_misfit.any():
        return np.zeros(len(is_misfit), bool)
    from scipy.spatial import KDTree  # Slow to import.

    positions_m = np.vstack(positions_by_drive)
    drive_indices = np.repeat(np.arange(len(masks)), [len(mask) for mask in masks])
    directions = np.concatenate([_estimate_directions(drive_positions_m) for drive_positions_m in positions_by_drive])
    aligned = np.flatnonzero(~is_misfit)
    misfits = np.flatnonzero(is_misfit)
    neighbors = KDTree(positions_m[aligned]).query_ball_point(positions_m[misfits], COVER_RADIUS_M)
    for index, neighbor_indices in zip(misfits, neighbors, strict=True):
        others = aligned[neighbor_indices]
        # A road that crosses on another level fits no better than a displaced one, but nothing else covers it.
        is_transverse = np.abs((directions[others] * directions[index].conj()).real) < MIN_COVER_COSINE
        is_misfit[index] = ((drive_indices[others] != drive_indices[index]) & ~is_transverse).any()
    return is_misfit


def _estimate_directions(positions_m: Floats) -> Complexes:
    """Return the unit vector from each of a drive's traversals to the nearest other one, or NaN if there is none."""
    from scipy.spatial import KDTree  # Slow to import.

    _, nearest = KDTree(positions_m).query(positions_m, [min(2, len(positions_m))])
    steps_m = to_complex(positions_m[nearest[:, 0]] - positions_m)
    return np.where(np.abs(steps_m) > MIN_STEP_M, np.exp(1j * np.angle(steps_m)), np.nan)


def build_traversals(full_drive: DriveSubset) -> DriveTraversals:
    """Group a drive's frames by cell and time slot, and compute the evidence of each group."""
    cells = np.floor(full_drive.positions_m / CELL_SIZE_M).astype(np.int64)
    keys, traversal_indices, frame_counts = np.unique(
        np.column_stack((cells, _compute_time_slots(full_drive))), axis=0, return_inverse=True, return_counts=True
    )
    traversals = np.zeros(len(keys), TRAVERSAL_DTYPE)
    traversals["column"], traversals["row"] = keys[:, :2].T
    traversals["frame_count"] = frame_counts
    traversals["x"], traversals["y"] = (
        np.bincount(traversal_indices, coordinates_m) / frame_counts for coordinates_m in full_drive.positions_m.T
    )
    traversals["time_ns"] = NO_CALENDAR_TIME
    np.maximum.at(traversals["time_ns"], traversal_indices, full_drive.calendar_times_ns)
    lengths_m = _compute_detected_lengths_m(full_drive, traversal_indices, len(traversals))
    traversals["evidence"] = np.rint(255 * lengths_m / (lengths_m + HALF_SATURATION_LENGTH_M))
    return DriveTraversals(traversals, traversal_indices)


def _compute_time_slots(full_drive: DriveSubset) -> Ints:
    times_ns = full_drive.drive.timestamps_ns
    if times_ns is None:
        return np.zeros(len(full_drive.drive), np.int64)
    return (times_ns - times_ns.min()) // TIME_SLOT_NS


def _compute_detected_lengths_m(full_drive: DriveSubset, traversal_indices: Ints, traversal_count: int) -> Floats:
    """Return the weighted length of each traversal's detections, in the layout of its ``evidence``."""
    statistics = full_drive.statistics
    lines = full_drive.drive.lines
    frames = build_frame_views(
        full_drive.drive, 0, statistics.window, np.zeros(2), statistics.has_heights, has_known_window=True
    )
    # Unknown categories share the channel of crossings.
    category_channels = np.array(
        [KNOWN_CATEGORIES.index(name) if name in KNOWN_CATEGORIES else CROSSING_ID for name in lines.categories],
        np.int64,
    )
    channels = category_channels[lines.category_ids]
    weights = full_drive.confidences**2 * (full_drive.confidences >= MIN_CONFIDENCE)
    lengths_m = np.zeros((traversal_count, len(KNOWN_CATEGORIES), REGIONS_PER_SIDE, REGIONS_PER_SIDE))
    _accumulate_lengths(
        frames, traversal_indices, lines.points_m, lines.offsets, lines.frame_ids, channels, weights, lengths_m
    )
    return lengths_m.reshape(traversal_count, -1)


@compile_kernel
def _accumulate_lengths(
    frames: Records,
    traversal_indices: Ints,
    points_m: Floats,
    offsets: Ints,
    frame_ids: Ints,
    channels: Ints,
    line_weights: Floats,
    lengths_m: Floats,
) -> None:
    """Add each line's weighted length to ``lengths_m[traversal, channel, column, row]``, by sampling its segments."""
    for line in range(len(line_weights)):
        if not line_weights[line]:
            continue
        frame = frames[frame_ids[line]]
        traversal = traversal_indices[frame_ids[line]]
        pose = frame.site_from_ego
        min_x_m = (np.floor(pose[0, 3] / CELL_SIZE_M) + 0.5) * CELL_SIZE_M - REGIONS_PER_SIDE * REGION_SIZE_M / 2
        min_y_m = (np.floor(pose[1, 3] / CELL_SIZE_M) + 0.5) * CELL_SIZE_M - REGIONS_PER_SIDE * REGION_SIZE_M / 2
        for i in range(offsets[line], offsets[line + 1] - 1):
            dx_m = points_m[i + 1, 0] - points_m[i, 0]
            dy_m = points_m[i + 1, 1] - points_m[i, 1]
            length_m = np.sqrt(dx_m * dx_m + dy_m * dy_m)
            step_count = 1 + int(3 * length_m / REGION_SIZE_M)
            for step in range(step_count):
                ego_x_m = points_m[i, 0] + dx_m * (step + 0.5) / step_count
                ego_y_m = points_m[i, 1] + dy_m * (step + 0.5) / step_count
                x_m = pose[0, 0] * ego_x_m + pose[0, 1] * ego_y_m + pose[0, 3]
                y_m = pose[1, 0] * ego_x_m + pose[1, 1] * ego_y_m + pose[1, 3]
                column = (x_m - min_x_m) // REGION_SIZE_M
                row = (y_m - min_y_m) // REGION_SIZE_M
                if 0 <= column < REGIONS_PER_SIDE and 0 <= row < REGIONS_PER_SIDE:
                    weight = line_weights[line] * compute_observation_weight(frame, *transform_to_ego(frame, x_m, y_m))
                    lengths_m[traversal, channels[line], int(column), int(row)] += weight * length_m / step_count
