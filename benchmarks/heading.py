"""Measure what real drives lose when their yaws are estimated from their positions.

Usage: python benchmarks/heading.py REAL_DRIVES, a directory with drives/ and truth/.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import laneweave as lw
from laneweave.formats.poses.motion import estimate_yaws_rad
from laneweave.model.pose import build_planar_poses, compute_yaws_rad

# The poses of the real drives are those of the lidar, which is this far ahead of the rear axle.
POSE_OFFSET_M = 0.95


def replace_yaws(drive: lw.Drive, antenna_offset_m: float) -> lw.Drive | None:
    """Return ``drive`` with yaws from the track of a point ``antenna_offset_m`` ahead of the rear axle."""
    poses = drive.site_from_ego
    antenna_m = poses[:, :2, 3] + (antenna_offset_m - POSE_OFFSET_M) * poses[:, :2, 0]
    yaws_rad = estimate_yaws_rad((drive.timestamps_ns - drive.timestamps_ns[0]) / 1e9, antenna_m)
    if yaws_rad is None:
        return None
    return replace(drive, site_from_ego=build_planar_poses(*poses[:, :2, 3].T, yaws_rad))


def format_line_f1(drives: list[lw.Drive], truths: dict[str, lw.Map]) -> str:
    """Merge each drive alone, and return the line F1 of each category."""
    maps = {drive.name: lw.merge(drive) for drive in drives}
    report = lw.evaluate(maps, {name: truths[name] for name in maps})
    return " / ".join(f"{scores.line_f1:.1f}" for scores in report.categories.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_drives", type=Path)
    root = parser.parse_args().real_drives
    all_drives = lw.read_drives(root / "drives")
    truths = lw.read_truths(root / "truth")
    offsets_m = (0.0, POSE_OFFSET_M)
    drives = [drive for drive in all_drives if all(replace_yaws(drive, offset_m) for offset_m in offsets_m)]
    print(f"{len(drives)} of {len(all_drives)} drives move. Recorded yaws: line F1 {format_line_f1(drives, truths)}")
    recorded_rad = np.concatenate([compute_yaws_rad(drive.site_from_ego) for drive in drives])
    for offset_m in offsets_m:
        estimated = [replace_yaws(drive, offset_m) for drive in drives]
        estimated_rad = np.concatenate([compute_yaws_rad(drive.site_from_ego) for drive in estimated])
        median_deg, p99_deg = np.percentile(
            abs(np.angle(np.exp(1j * (estimated_rad - recorded_rad)), deg=True)), [50, 99]
        )
        print(
            f"Antenna {offset_m} m ahead of the rear axle: yaw error median {median_deg:.1f}, 99th percentile "
            f"{p99_deg:.1f} degrees, line F1 {format_line_f1(estimated, truths)}"
        )


if __name__ == "__main__":
    main()
