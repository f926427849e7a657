"""Accuracy of marks along a line, and of point elements, on real poses and lines with simulated labels and signs.

usage: python benchmarks/semantics.py REAL_DRIVES
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from scipy.spatial import KDTree

import laneweave as lw
from laneweave.geometry.chains import match_bipartite_greedily
from laneweave.geometry.polyline import find_runs, resample_by_spacing

TUNING_SITES = ("boston-seaport", "singapore-onenorth")
"""The settings were chosen on these, so they are not scored."""
LABEL_ERRORS = (0.0, 0.1)
MARK_CELL_M = 80.0
"""The true mark alternates in a checkerboard of this size."""
RANGE_ERRORS = (0.02, 0.05)
SIGN_TYPES = ("stop", "yield", "no_parking", "one_way")
MAX_SIGN_ERROR_M = 1.0


def compute_true_marks(points_m, cell_m):
    """Return the true mark at each of (N, 2) site positions."""
    return np.where(np.floor(points_m[:, :2] / cell_m).sum(axis=1) % 2, "solid", "dashed")


def label_dividers(drive, cell_m, label_error, rng):
    """Split each divider where its true mark changes, and give each part a mark that is wrong with ``label_error``."""
    frames = []
    for frame in drive.frames():
        elements = [element for element in frame.elements if element.category != "divider"]
        pose = frame.pose.site_from_ego
        for divider in (element for element in frame.elements if element.category == "divider"):
            points_m = resample_by_spacing(divider.points, 1.0)
            marks = compute_true_marks(points_m[:, :2] @ pose[:2, :2].T + pose[:2, 3], cell_m)
            for start, stop in find_runs(marks):
                mark = "solid" if (marks[start] == "solid") != (rng.random() < label_error) else "dashed"
                elements.append(replace(divider, points=points_m[start : stop + 1], attributes={"mark": mark}))
        frames.append(replace(frame, elements=elements))
    return lw.Drive.from_frames(frames, name=drive.name, site=drive.site)


def report_marks(drives, cell_m, label_error):
    """Print the fraction of the divider length with the true mark, with spans and with one mark for each line."""
    rng = np.random.default_rng(0)
    labeled = [label_dividers(drive, cell_m, label_error, rng) for drive in drives]
    start_s = time.process_time()
    dividers = [element for drive in labeled for element in lw.merge(drive).elements if element.category == "divider"]
    duration_ms = 1000 * (time.process_time() - start_s) / len(drives)
    matches = []
    for divider in dividers:
        marks = compute_true_marks(resample_by_spacing(divider.points, 1.0), cell_m)
        for arc_m, mark in zip(np.linspace(0, divider.length_m, len(marks)), marks, strict=True):
            matches.append((divider.get_attributes_at(arc_m)["mark"] == mark, divider.attributes["mark"] == mark))
    with_spans, without_spans = 100 * np.mean(matches, axis=0)
    print(
        f"{'changing' if np.isfinite(cell_m) else 'constant'} marks, {label_error:.0%} wrong labels: "
        f"{with_spans:.1f} % right ({without_spans:.1f} % with one mark a line), "
        f"{sum(bool(divider.spans) for divider in dividers)} of {len(dividers)} lines have spans, "
        f"{duration_ms:.0f} ms a drive"
    )


def add_signs(drive, range_error, rng):
    """Put a sign beside every 25 m of the route, with a second sign on every third pole. Return the drive and signs.

    The detector reports 70 % of the signs from 5 to 50 m ahead, with 10 % wrong types, and a false sign in every
    second frame.
    """
    route = shapely.LineString(drive.site_from_ego[drive.timestamps_ns.argsort(), :2, 3])
    signs = []
    for index, arc_m in enumerate(np.arange(30, route.length, 25)):
        position_m, ahead_m = shapely.get_coordinates(shapely.line_interpolate_point(route, [arc_m, arc_m + 1]))
        position_m += (ahead_m - position_m)[::-1] * (1, -1) * rng.uniform(3, 8)
        signs += [(position_m, str(type_)) for type_ in rng.choice(SIGN_TYPES, 1 + (index % 3 == 0), replace=False)]
    frames = []
    for frame in drive.frames():
        pose = frame.pose.site_from_ego
        detections = [(rng.uniform((5, -10), (50, 10)), str(rng.choice(SIGN_TYPES)))] if rng.random() < 0.5 else []
        for position_m, type_ in signs:
            ego_m = (position_m - pose[:2, 3]) @ pose[:2, :2]
            if 5 < ego_m[0] < 50 and abs(ego_m[1]) < 15 and rng.random() < 0.7:
                noisy_m = ego_m * rng.normal(1, range_error) + rng.normal(0, 0.2, 2)
                detections.append((noisy_m, type_ if rng.random() > 0.1 else str(rng.choice(SIGN_TYPES))))
        points = [lw.Element("sign", [ego_m], attributes={"type": type_}) for ego_m, type_ in detections]
        frames.append(replace(frame, elements=[*frame.elements, *points]))
    return lw.Drive.from_frames(frames, name=drive.name, site=drive.site), signs


def report_signs(drives, range_error):
    """Print the precision and recall of signs with the true type within ``MAX_SIGN_ERROR_M``."""
    rng = np.random.default_rng(0)
    errors_m = []
    predicted_count = true_count = 0
    for drive in drives:
        signed_drive, signs = add_signs(drive, range_error, rng)
        points = [element for element in lw.merge(signed_drive).elements if element.is_point]
        predicted_count += len(points)
        true_count += len(signs)
        if points and signs:
            tree = KDTree([point.points[0, :2] for point in points])
            pairs = tree.sparse_distance_matrix(
                KDTree([sign[0] for sign in signs]), MAX_SIGN_ERROR_M, output_type="ndarray"
            )
            pairs = np.sort(
                pairs[np.array([points[i].attributes["type"] == signs[j][1] for i, j, _ in pairs], bool)], order="v"
            )
            matches = match_bipartite_greedily(pairs["i"], pairs["j"])
            errors_m += [distance_m for i, j, distance_m in pairs.tolist() if matches.get(i) == j]
    print(
        f"signs, {range_error:.0%} range error: precision {100 * len(errors_m) / predicted_count:.1f} %, "
        f"recall {100 * len(errors_m) / true_count:.1f} % of {true_count}, median error {np.median(errors_m):.2f} m"
    )


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    drives = [drive for drive in lw.read_drives(Path(sys.argv[1]) / "drives") if drive.site not in TUNING_SITES]
    print(f"{len(drives)} drives")
    lw.merge(drives[0])
    for label_error in LABEL_ERRORS:
        report_marks(drives, MARK_CELL_M, label_error)
    report_marks(drives, np.inf, LABEL_ERRORS[1])
    for range_error in RANGE_ERRORS:
        report_signs(drives, range_error)


if __name__ == "__main__":
    main()
