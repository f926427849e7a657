"""Check the calibration of a real dashcam video against the lane lines that openpilot detected in it.

python benchmarks/dashcam.py ../shared/data/openpilot

Each image is projected onto the ground along each detected line, and the distance to the nearest paint is measured.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import laneweave as lw
from laneweave.camera.dashcam.orientation import CameraOrientation
from laneweave.camera.dashcam.reader import read_video_logs
from laneweave.camera.ground_projection import compute_ground_homography
from laneweave.camera.images import read_rgb_image

HEIGHT_M = 1.22
RANGES_M = np.arange(8, 20, 0.25)
OFFSETS_M = np.linspace(-1, 1, 101)
MIN_PAINT_CONTRAST = 25


def measure_paint_offsets_m(grey, shot, line_m):
    """Return the lateral distance from an ego-frame line to the paint, at each range that shows paint within 1 m."""
    y_m = np.interp(RANGES_M, *line_m.T)[:, None] + OFFSETS_M
    points_m = np.stack(np.broadcast_arrays(RANGES_M[:, None], y_m, 1.0), -1)
    projected = points_m @ compute_ground_homography(shot, np.eye(4), 0.0).T
    profiles = cv2.remap(grey, (projected[..., :2] / projected[..., 2:]).astype(np.float32), None, cv2.INTER_LINEAR)
    has_paint = profiles.max(axis=1) - np.median(profiles, axis=1) > MIN_PAINT_CONTRAST
    return np.abs(OFFSETS_M[profiles.argmax(axis=1)][has_paint])


def report_offsets(log, drive):
    axes = np.array([frame.shots[0].ego_from_camera[:3, 2] for frame in log.frames])
    pitches_rad = -np.arcsin(axes[:, 2])
    yaw_rad = np.arctan2(axes[0, 1], axes[0, 0])
    low_deg, median_deg, high_deg = np.degrees(np.quantile(pitches_rad, (0, 0.5, 1)))
    print(
        f"{len(axes)} frames, yaw {np.degrees(yaw_rad):.2f}, pitch {median_deg:.2f} ({low_deg:.2f} to {high_deg:.2f})"
    )
    orientations = {
        "level camera": CameraOrientation(0.0, np.zeros(len(axes))),
        "median pitch": CameraOrientation(yaw_rad, np.full(len(axes), np.median(pitches_rad))),
        "pitch per frame": CameraOrientation(yaw_rad, pitches_rad),
    }
    for name, orientation in orientations.items():
        offsets_m = []
        for frame, extrinsics in zip(log.frames, orientation.build_extrinsics(HEIGHT_M), strict=True):
            shot = replace(frame.shots[0], ego_from_camera=extrinsics)
            grey = cv2.cvtColor(read_rgb_image(shot), cv2.COLOR_RGB2GRAY).astype(np.float32)
            frame_id = np.abs(drive.timestamps_ns - frame.timestamp_ns).argmin()
            for line_id in np.flatnonzero(drive.lines.frame_ids == frame_id):
                line_m = drive.lines.points_m[drive.lines.offsets[line_id] : drive.lines.offsets[line_id + 1]]
                offsets_m.extend(measure_paint_offsets_m(grey, shot, line_m))
        median_m, high_m = np.quantile(offsets_m, (0.5, 0.9))
        print(f"{name}: {len(offsets_m)} samples, median {median_m:.2f} m, 90th percentile {high_m:.2f} m")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    with tempfile.TemporaryDirectory() as cache_directory:
        (log,) = read_video_logs(
            directory / "dashcam.mp4",
            poses=directory / "poses.csv",
            fov_deg=65.2,
            camera_height_m=HEIGHT_M,
            cache_directory=cache_directory,
        )
        report_offsets(log, *lw.read_drives(directory / "drive.jsonl"))


if __name__ == "__main__":
    main()
