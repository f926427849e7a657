"""Camera logs with poses and timestamps but no images."""

import csv
import gzip
from collections import defaultdict

import numpy as np

from laneweave.model.cameras import CameraFrame, CameraLog
from laneweave.model.pose import build_planar_poses

MINUTE_NS = 60 * 10**9


def build_log(name, xy_m, minutes=0, *, site="town", yaws_rad=0.0, timestamps_ns=None, **fields):
    xy_m = np.reshape(xy_m, (-1, 2))
    if timestamps_ns is None:
        timestamps_ns = np.broadcast_to(minutes, len(xy_m)) * MINUTE_NS
    poses = build_planar_poses(xy_m[:, 0], xy_m[:, 1], yaws_rad)
    frames = (CameraFrame(f"{name}/{i}", int(timestamps_ns[i]), pose, ()) for i, pose in enumerate(poses))
    return CameraLog(name, site, tuple(frames), **fields)


def read_nuscenes_trajectories(shared):
    """Return all 850 scenes. The file has no headings, so each yaw is the trajectory's tangent."""
    rows_by_scene = defaultdict(list)
    with gzip.open(shared / "data/nuscenes-trajectories.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            rows_by_scene[row["scene"], row["site"], row["split"]].append(row)
    logs = []
    for (name, site, split), rows in rows_by_scene.items():
        xy_m = np.array([(float(row["x"]), float(row["y"])) for row in rows])
        timestamps_ns = [int(row["timestamp_us"]) * 1000 for row in rows]
        tangents_m = np.gradient(xy_m, axis=0)
        yaws_rad = np.arctan2(tangents_m[:, 1], tangents_m[:, 0])
        logs.append(build_log(name, xy_m, site=site, split=split, timestamps_ns=timestamps_ns, yaws_rad=yaws_rad))
    return logs
