"""Map real images with the shipped models, and score the maps.

python benchmarks/real_images.py nuscenes ../shared/data     two scenes with six cameras, against their truth
python benchmarks/real_images.py dashcam ../shared/data      30 s of video, against openpilot's two ego-lane lines
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely

import laneweave as lw

TOLERANCE_M = 0.5


def report_nuscenes(data_directory):
    logs = lw.read_camera_logs(data_directory / "nuscenes-mini")
    start_s = time.perf_counter()
    drives = lw.perceive(logs)
    print(f"{(time.perf_counter() - start_s) / sum(map(len, drives)):.2f} s per frame")
    # A site's map is clipped to the truth's region, which ends before scene-0103 does.
    maps = {drive.site: lw.merge(drive) for drive in drives}
    truths = {drive.name: lw.read_map(data_directory / f"real-drives/truth/{drive.name}.json") for drive in drives}
    for names in (*([name] for name in truths), list(truths)):
        print(*names)
        print(lw.evaluate(maps, {name: truths[name] for name in names}))


def report_dashcam(data_directory):
    directory = data_directory / "openpilot"
    with TemporaryDirectory() as output_directory:
        start_s = time.perf_counter()
        summary = lw.perceive_video(
            directory / "dashcam.mp4",
            output_directory,
            poses=directory / "poses.csv",
            fov_deg=65.2,
            camera_height_m=1.22,
        )
        print(f"{time.perf_counter() - start_s:.0f} s for the video")
        (drive,) = lw.read_drives(summary.drive_log)
    print_dashcam_scores(lw.merge(drive), drive, directory)


def print_dashcam_scores(map_, drive, directory):
    """Compare the map with every point that openpilot detected during ``drive``."""
    (detected,) = lw.read_drives(directory / "drive_without_poses.jsonl", poses=directory / "poses.csv")
    detected = detected.take(np.flatnonzero(detected.timestamps_ns <= drive.timestamps_ns[-1]))
    dividers = [element for element in map_.elements if element.category == "divider"]
    tree = shapely.STRtree([shapely.linestrings(element.points[:, :2]) for element in dividers])
    points = shapely.points(detected.site_points_m()[:, :2])
    _, divider_indices = tree.query_nearest(points, TOLERANCE_M, all_matches=False)
    dashed_fraction = np.mean([dividers[index].attributes.get("mark") == "dashed" for index in divider_indices])
    driven_m = np.linalg.norm(np.diff(drive.site_from_ego[:, :2, 3], axis=0), axis=1).sum()
    print(
        f"{len(divider_indices) / len(points):.1%} of the points are within {TOLERANCE_M} m of a divider, "
        f"{dashed_fraction:.1%} of those of a dashed one. The {len(dividers)} dividers are "
        f"{sum(element.length_m for element in dividers) / (2 * driven_m):.2f} times as long as the two lines"
    )


def main():
    reports = {"nuscenes": report_nuscenes, "dashcam": report_dashcam}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("data_directory", type=Path)
    arguments = parser.parse_args()
    reports[arguments.report](arguments.data_directory)


if __name__ == "__main__":
    main()
