"""A pose table from the logs of an Argoverse 2 sensor dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from laneweave.formats.datasets.argoverse2.logs import (
    build_log_poses,
    find_map_archive,
    parse_city_code,
    read_pose_rows,
)
from laneweave.formats.parsing.pose_table import Dataset, PoseSelection, PoseTable
from laneweave.formats.parsing.se3 import create_missing_poses


def read_argoverse2_poses(root: Path, pose_files: Sequence[Path], selection: PoseSelection) -> PoseTable:
    """Read all poses of the logs that ``selection`` names by id or by timestamp. A log's site is its city code."""
    poses = [create_missing_poses(0)]
    times_ns: list[int] = []
    log_ids: list[str] = []
    cities: list[str | None] = []
    for path in pose_files:
        log_id = path.absolute().parent.name
        log_times_ns, rows = read_pose_rows(path)
        if log_id in selection.drives or not selection.timestamps_ns.isdisjoint(log_times_ns.tolist()):
            poses.append(build_log_poses(path, rows))
            times_ns += log_times_ns.tolist()
            log_ids += [log_id] * len(rows)
            archive = find_map_archive(path.parent)
            cities += [parse_city_code(archive.name) if archive else None] * len(rows)
    return PoseTable(root, Dataset.ARGOVERSE, np.concatenate(poses), log_ids, cities, times_ns, [None] * len(log_ids))
