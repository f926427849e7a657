"""Copies of drives and of frames, which must count as evidence only once."""

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from laneweave.association.drive_subset import DriveSubset
from laneweave.model import Drive
from laneweave.model.arrays import Bools, Ints

RESOLUTION_M = 0.001
MIN_DISTINCT_FRACTION = 0.9
"""A drive with fewer distinct frames comes from a noise-free detector, so another pass can equal it."""


def drop_duplicate_drives(drives: Sequence[Drive]) -> list[Drive]:
    """Return the first of each group of drives with the same frames and timestamps, in any order."""
    drives_by_digest: dict[bytes, Drive] = {}
    for drive in drives:
        poses = _quantize_values(drive.site_from_ego[:, :3].reshape(-1, 12))
        rows = np.column_stack((_compute_checksums(drive), poses, _get_times_ns(drive)))
        drives_by_digest.setdefault(hashlib.sha256(rows[np.lexsort(rows.T)].tobytes()).digest(), drive)
    return list(drives_by_digest.values())


def flag_duplicate_frames(subsets: Sequence[DriveSubset]) -> list[Bools]:
    """Return, for each drive, which frames have the uncorrected position and the detections of another drive's frame.

    This finds overlapping logs, and copies with other timestamps. The earliest dated frame is the original, so that a
    copy cannot pass for a new observation.
    """
    frame_counts = [len(subset.drive) for subset in subsets]
    drive_indices = np.repeat(np.arange(len(subsets)), frame_counts)
    # As an unsigned number, NO_CALENDAR_TIME sorts last.
    times_ns = np.concatenate([subset.calendar_times_ns for subset in subsets]).astype(np.uint64)
    order = np.argsort(times_ns, kind="stable")
    keys = _quantize_values(np.vstack([subset.drive.site_from_ego[:, :3, 3] for subset in subsets]))
    is_duplicate = _flag_repeated_keys(keys, drive_indices, order)
    if is_duplicate.any():
        keys = np.hstack((keys, np.vstack([_compute_detection_keys(subset.drive) for subset in subsets])))
        is_duplicate = _flag_repeated_keys(keys, drive_indices, order)
    return np.split(is_duplicate, np.cumsum(frame_counts[:-1], dtype=np.int64))


def _flag_repeated_keys(keys: Ints, drive_indices: Ints, order: Ints) -> Bools:
    """Return which rows of ``keys`` first occur, in ``order``, in another drive."""
    _, first_indices, key_indices = np.unique(keys[order], axis=0, return_index=True, return_inverse=True)
    original_drives = np.empty_like(drive_indices)
    original_drives[order] = drive_indices[order[first_indices[key_indices]]]
    return original_drives != drive_indices


def _compute_detection_keys(drive: Drive) -> Ints:
    """Return each frame's checksums, and its time unless the checksums identify the frame on their own."""
    checksums = _compute_checksums(drive)
    is_empty = ~checksums.any(axis=1)
    is_repetitive = len(np.unique(checksums[~is_empty], axis=0)) < MIN_DISTINCT_FRACTION * (~is_empty).sum()
    return np.column_stack((checksums, _get_times_ns(drive) * (is_repetitive | is_empty)))


def _compute_checksums(drive: Drive) -> Ints:
    """Return (F, 4) sums over each frame's lines: of the labels' hashes, the scores, and |x| and |y| of the points."""
    lines = drive.gather_detections()
    label_hashes = np.array([zlib.crc32(name.encode()) for name in lines.categories], float)[lines.category_ids]
    for index, attributes in lines.attributes.items():
        label_hashes[index] += zlib.crc32(repr(sorted(attributes.items())).encode())
    point_frame_ids = np.repeat(lines.frame_ids, np.diff(lines.offsets))
    line_sums = (np.bincount(lines.frame_ids, values, len(drive)) for values in (label_hashes, lines.scores))
    point_sums_m = (np.bincount(point_frame_ids, np.abs(values_m), len(drive)) for values_m in lines.points_m.T[:2])
    return _quantize_values(np.column_stack((*line_sums, *point_sums_m)))


def _get_times_ns(drive: Drive) -> Ints:
    return np.zeros(len(drive), np.int64) if drive.timestamps_ns is None else drive.timestamps_ns


def _quantize_values(values: np.ndarray) -> Ints:
    return np.rint(values / RESOLUTION_M).astype(np.int64)
