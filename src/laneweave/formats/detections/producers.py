"""Pose assignment, and conversion from each producer's origin and axes to the ego frame (x forward, y left)."""

from dataclasses import replace
from enum import StrEnum
from typing import Literal

import numpy as np

from laneweave.formats.detections.detection_file import DetectionFile, Layout
from laneweave.formats.parsing.pose_table import Dataset
from laneweave.formats.parsing.records import are_nuscenes_tokens
from laneweave.formats.parsing.se3 import has_pose, project_to_se2
from laneweave.formats.poses.lookup import PoseLookup
from laneweave.model import Lines
from laneweave.model.arrays import Bools, Floats, freeze_floats
from laneweave.model.pose import build_planar_poses
from laneweave.runtime.errors import InputError

# For pose sources without a calibration. The two nuScenes vehicles have the lidar at x = 0.944 m and x = 0.986 m.
NOMINAL_EGO_FROM_LIDAR = build_planar_poses(0.965, 0.0, -np.pi / 2)


class Producer(StrEnum):
    """The coordinate conventions that a result file can follow."""

    STREAMMAPNET = "streammapnet"
    MAPTRACKER = "maptracker"
    MAPTR_NUSCENES = "maptr-nuscenes"
    MAPTR_AV2 = "maptr-av2"
    SPARSEDRIVE = "sparsedrive"
    VAD = "vad"


_MAPTR_LAYOUT_PRODUCERS = (Producer.MAPTR_NUSCENES, Producer.MAPTR_AV2, Producer.VAD)
_Y_FORWARD_PRODUCERS = (Producer.MAPTR_NUSCENES, Producer.SPARSEDRIVE, Producer.VAD)


def parse_producer(name: str | None) -> Producer | None:
    """Parse the ``producer`` argument, in any letter case."""
    try:
        return None if name is None else Producer(name.lower())
    except ValueError:
        raise InputError(f"producer (--producer) must be one of {', '.join(Producer)}, got {name!r}") from None


def assign_poses(file: DetectionFile, lookup: PoseLookup, producer: Producer | None) -> DetectionFile:
    """Fill in missing poses, names and timestamps from ``lookup``, and convert the points to x forward and y left.

    Values that ``file`` already holds take precedence. A ``producer`` of ``None`` is inferred.
    """
    has_inline_pose = has_pose(file.site_from_ego)
    # MapTracker's pickle holds poses, but only the pose source has its sites and timestamps.
    matches = lookup.match_frames(file, ~has_inline_pose | (file.layout is Layout.MAPTRACKER_PICKLE))
    poses = matches.site_from_ego
    if not has_pose(poses).any():
        return file
    lines = file.lines
    dataset = matches.dataset
    if file.layout not in (Layout.DRIVE_LOG, Layout.TABLE):
        if dataset is None and are_nuscenes_tokens(file.tokens):
            dataset = Dataset.NUSCENES
        producer = _resolve_producer(file, producer, dataset)
        if producer in _Y_FORWARD_PRODUCERS:
            lines = _rotate_y_forward_to_x_forward(lines)
        if dataset is Dataset.NUSCENES and producer in (Producer.MAPTRACKER, *_Y_FORWARD_PRODUCERS):
            site_from_lidar = matches.site_from_lidar
            if site_from_lidar is None:
                site_from_lidar = poses @ NOMINAL_EGO_FROM_LIDAR
            lines, poses = _align_with_ego_axis(lines, poses, site_from_lidar, ~has_inline_pose)
    if dataset is Dataset.NUSCENES:
        poses = project_to_se2(poses)
    inline_accuracies_m = file.get_accuracies_m(range(len(file)))
    return replace(
        file,
        accuracies_m=np.where(
            np.isnan(inline_accuracies_m), matches.get_accuracies_m(range(len(file))), inline_accuracies_m
        ),
        lines=lines,
        site_from_ego=np.where(has_inline_pose[:, None, None], file.site_from_ego, poses),
        utm_codes=np.where(
            has_inline_pose,
            0 if file.utm_codes is None else file.utm_codes,
            0 if matches.utm_codes is None else matches.utm_codes,
        ),
        drives=[inline or match for inline, match in zip(file.drives, matches.drives, strict=True)],
        sites=[inline or match for inline, match in zip(file.sites, matches.sites, strict=True)],
        timestamps_ns=[
            match if inline is None else inline
            for inline, match in zip(file.timestamps_ns, matches.timestamps_ns, strict=True)
        ],
    )


def _rotate_y_forward_to_x_forward(lines: Lines) -> Lines:
    points_m = lines.points_m.copy()
    points_m[:, 0] = lines.points_m[:, 1]
    points_m[:, 1] = -lines.points_m[:, 0]
    return replace(lines, points_m=freeze_floats(points_m, "points"))


def _align_with_ego_axis(
    lines: Lines, site_from_ego: Floats, site_from_lidar: Floats, frame_mask: Bools
) -> tuple[Lines, Floats]:
    """Transform the points of the frames in ``frame_mask`` from the window frame to the axis frame.

    Both frames are planar. The window frame has the lidar's position and heading. The axis frame has the ego heading,
    and lies on the ego x axis at the lidar's longitudinal offset. The lidar has a yaw error of about 0.1 degrees and
    moves as the vehicle tilts. The axis frame removes both effects, so that the frames of all producers differ only by
    a constant longitudinal offset and give the same map.

    Returns:
        The lines, and (F, 4, 4) ``site_from_axis``.
    """
    lidar_offsets_m = ((site_from_lidar - site_from_ego)[:, :3, 3] * site_from_ego[:, :3, 0]).sum(axis=1)
    site_from_axis = project_to_se2(site_from_ego) @ build_planar_poses(lidar_offsets_m, 0, 0)
    site_from_window = project_to_se2(site_from_lidar, yaw_offset_rad=np.pi / 2)
    axis_from_window = np.tile(np.eye(4), (len(frame_mask), 1, 1))
    rows = has_pose(site_from_axis) & frame_mask
    axis_from_window[rows] = np.linalg.solve(site_from_axis[rows], site_from_window[rows])
    frame_ids = np.repeat(lines.frame_ids, np.diff(lines.offsets))
    x_m, y_m = lines.points_m[:, :2].T
    points_m = lines.points_m.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        for axis in range(2):
            x_factors, y_factors, _, translations_m = axis_from_window[:, axis].T
            points_m[:, axis] = x_factors[frame_ids] * x_m + y_factors[frame_ids] * y_m + translations_m[frame_ids]
    return replace(lines, points_m=points_m), site_from_axis


def _resolve_producer(file: DetectionFile, requested: Producer | None, dataset: Dataset | None) -> Producer:
    """Return ``requested`` if it is consistent with the file's layout, or infer the producer."""
    if file.layout is Layout.MAPTRACKER_PICKLE:
        return Producer.MAPTRACKER
    is_maptr = file.layout is Layout.MAPTR
    if requested is not None:
        if is_maptr != (requested in _MAPTR_LAYOUT_PRODUCERS):
            layout = "MapTR and VAD" if is_maptr else "StreamMapNet, MapTracker and SparseDrive"
            expected = "maptr-nuscenes, maptr-av2 or vad" if is_maptr else "streammapnet, maptracker or sparsedrive"
            raise InputError(
                f"{file.path}: the file has the layout of {layout} results, "
                f"so producer (--producer) must be {expected}, got {requested}"
            )
        return requested
    if is_maptr:
        return _infer_maptr_producer(file, dataset)
    if file.layout is Layout.UNIDENTIFIED_SUBMISSION:
        return _infer_submission_producer(file, dataset)
    return Producer.MAPTRACKER if file.layout is Layout.MAPTRACKER else Producer.STREAMMAPNET


def _infer_submission_producer(file: DetectionFile, dataset: Dataset | None) -> Producer:
    """Of the three producers of a ``submission_vector.json``, only SparseDrive has y forward."""
    long_axis = _find_long_axis(file.lines)
    if long_axis == "y":
        return Producer.SPARSEDRIVE
    if dataset is not Dataset.NUSCENES:
        return Producer.STREAMMAPNET
    if long_axis == "x":
        raise InputError(
            f"{file.path}: ambiguous: without exactly one of the keys 'prop' and 'props', the points could be relative "
            "to the ego origin or to the lidar, which are about 1 m apart. "
            "Set producer: --producer streammapnet or --producer maptracker"
        )
    raise InputError(
        f"{file.path}: ambiguous: neither the keys nor the extent of the points determine the forward axis. Set "
        "producer: --producer sparsedrive (y forward), --producer streammapnet or --producer maptracker (x forward)"
    )


def _find_long_axis(lines: Lines) -> Literal["x", "y"] | None:
    """Return the axis along which the window is clearly longer, if the points show one."""
    stride = 1 + 2 * (len(lines.points_m) // 200_000)
    points_m = lines.points_m[::stride, :2]
    points_m = points_m[np.isfinite(points_m).all(axis=1)]
    if not len(points_m):
        return None
    x_extent_m, y_extent_m = np.quantile(np.abs(points_m), 0.99, axis=0, method="lower")
    if max(x_extent_m, y_extent_m) <= max(1.5 * min(x_extent_m, y_extent_m), 20.0):
        return None
    return "x" if x_extent_m > y_extent_m else "y"


def _infer_maptr_producer(file: DetectionFile, dataset: Dataset | None) -> Producer:
    """Infer the forward axis from the dataset and from the window, whose long side is forward. They must agree."""
    candidates = set()
    if dataset is Dataset.NUSCENES:
        candidates.add(Producer.MAPTR_NUSCENES)
    elif dataset is Dataset.ARGOVERSE or None not in file.timestamps_ns:
        candidates.add(Producer.MAPTR_AV2)
    if long_axis := _find_long_axis(file.lines):
        candidates.add(Producer.MAPTR_AV2 if long_axis == "x" else Producer.MAPTR_NUSCENES)
    if len(candidates) != 1:
        raise InputError(
            f"{file.path}: ambiguous: the tokens and the extent of the points do not determine the forward axis. "
            "Set producer: --producer maptr-nuscenes (x right, y forward) or --producer maptr-av2 (x forward, y left)"
        )
    return candidates.pop()
