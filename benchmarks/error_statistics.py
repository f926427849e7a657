"""Measure a real detector's errors, and the simulator's on the same ground truth and poses.

usage: python benchmarks/error_statistics.py ../shared/data/real-drives [--detectors 20]

Prints a Markdown table. Only lines with a score of at least 0.3 are measured, as the real drives contain no others.
Each ``measure_*`` function appends arrays to ``samples``, which is keyed by the table's row label.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from scipy.spatial import cKDTree

from laneweave import evaluate, merge, read_drives, read_map
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import CROSSING, DIVIDER, World
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.detector.config import Detector, sample_detector
from laneweave.simulation.fleet import Route, observe_routes

SITES = ("boston-seaport", "singapore-onenorth")  # The other two are held out.
HALF_WINDOW_M = np.array([30.0, 15.0])
MIN_SCORE = 0.3
MATCH_RADIUS_M = 1.5
POINT_SPACING_M = 0.25
RANGE_BINS_M = ((0, 10), (10, 20), (20, 34))
# The measures assume the real detector's window, score scale and point count.
FIXED_PARAMETERS = (
    *("window", "score_ceiling", "score_gain", "score_shift", "min_score", "queries", "reports_scores"),
    *("points_per_line", "point_spacing_m"),
)


class LinePoints:
    """A KD-tree of the evenly resampled 2D points of some lines, with each point's line index and tangent."""

    def __init__(self, lines):
        self.lines = [resample_by_spacing(line[:, :2], POINT_SPACING_M) for line in lines]
        self.points = np.vstack([np.empty((0, 2)), *self.lines])
        self.line_ids = np.repeat(np.arange(len(lines)), [len(line) for line in self.lines]).astype(int)
        steps = np.vstack([np.empty((0, 2)), *(np.gradient(line, axis=0) for line in self.lines)])
        self.tangents = steps / np.maximum(np.hypot(*steps.T), 1e-9)[:, None]
        self._tree = cKDTree(self.points)

    def query_nearest(self, points):
        """Return the distance and index of the nearest point. The distance is infinite beyond ``MATCH_RADIUS_M``."""
        return self._tree.query(points, distance_upper_bound=MATCH_RADIUS_M)


def is_in_window(points, site_from_ego, margin_m=0.0):
    return (np.abs((points - site_from_ego[:2, 3]) @ site_from_ego[:2, :2]) < HALF_WINDOW_M - margin_m).all(axis=1)


def measure_truth_points(truth, frames, poses, samples):
    """Measure the recall and lateral error of each metre of ground truth in each frame."""
    points = truth.points[::4]
    normals = truth.tangents[::4] @ [[0, 1], [-1, 0]]
    errors_m = np.full((len(poses), len(points)), np.nan)
    in_window = np.array([is_in_window(points, pose) for pose in poses])
    for frame_id, frame in enumerate(frames):
        distances_m, nearest = frame.query_nearest(points)
        mask = np.isfinite(distances_m) & in_window[frame_id]
        errors_m[frame_id, mask] = ((frame.points[nearest[mask]] - points[mask]) * normals[mask]).sum(axis=1)
    is_matched = np.isfinite(errors_m)
    rays_m = points - poses[:, None, :2, 3]
    ranges_m = np.hypot(rays_m[..., 0], rays_m[..., 1])
    for low, high in RANGE_BINS_M:
        in_bin = in_window & (ranges_m >= low) & (ranges_m < high)
        samples[f"Truth found, {low}-{high} m away (%)"].append(100.0 * is_matched[in_bin])
        samples[f"Sideways error, {low}-{high} m away (cm)"].append(100 * np.abs(errors_m[in_bin & is_matched]))
    radial_cosines = (rays_m * normals).sum(axis=2) / np.maximum(ranges_m, 1e-9)
    samples["Error away from the vehicle (cm)"].append(100 * (errors_m * radial_cosines)[is_matched])
    frame_counts = in_window.sum(axis=0)
    match_counts = is_matched.sum(axis=0)
    recalls = match_counts[frame_counts >= 5] / frame_counts[frame_counts >= 5]
    samples["Truth found in under a fifth of its frames (%)"].append(100.0 * (recalls < 0.2))
    samples["Truth found in over four fifths of its frames (%)"].append(100.0 * (recalls > 0.8))
    mean_errors_m = np.nanmean(errors_m[:, match_counts >= 5], axis=0)
    samples["Sideways error left after averaging (cm)"].append(100 * np.abs(mean_errors_m))
    baselines_m = np.linalg.norm(poses[:, None, :2, 3] - poses[:, :2, 3], axis=2)
    for low, high in ((0, 0.2), (2, 6), (15, 25)):
        first, second = np.nonzero(np.triu((baselines_m >= low) & (baselines_m < high), 1))
        both_matched = is_matched[first] & is_matched[second]
        error_pairs_m = np.column_stack((errors_m[first][both_matched], errors_m[second][both_matched]))
        samples[f"Correlation of error after {low}-{high} m of travel (%)"].append(error_pairs_m)


def measure_lines(truth, other_category_truth, frames, scores_by_frame, samples):
    """Measure whether each detected line is false, misclassified, a join of two true lines, or a duplicate."""
    for frame, scores in zip(frames, scores_by_frame, strict=True):
        samples["Lines a frame"].append([len(frame.lines)])
        for line_id, (line, score) in enumerate(zip(frame.lines, scores, strict=True)):
            distances_m, nearest = truth.query_nearest(line)
            is_matched = np.isfinite(distances_m)
            score_bin = "0.3-0.6" if score < 0.6 else "0.6-0.9" if score < 0.9 else "0.9-1"
            samples[f"Length off the truth, score {score_bin} (%)"].append(100.0 * ~is_matched)
            samples["Lines that score under 0.6 (%)"].append([100.0 * (score < 0.6)])
            samples["Lines that score over 0.9 (%)"].append([100.0 * (score >= 0.9)])
            is_false = is_matched.mean() < 0.5
            samples["Lines mostly off the truth (%)"].append([100.0 * is_false])
            is_misclassified = is_false and (other_category_truth.query_nearest(line)[0] < 0.75).mean() > 0.6
            samples["Lines on another category's truth (%)"].append([100.0 * is_misclassified])
            is_join = (np.bincount(truth.line_ids[nearest[is_matched]]) >= 20).sum() > 1
            samples["Lines that follow two true lines for 5 m each (%)"].append([100.0 * is_join])
            better_points = frame.points[(scores[frame.line_ids] >= score) & (frame.line_ids != line_id)]
            is_duplicate = (cKDTree(better_points).query(line[::4], distance_upper_bound=1.0)[0] < 1.0).mean() > 0.6
            samples["Lines that repeat a better one (%)"].append([100.0 * is_duplicate])


def measure_false_points(truth, frames, poses, samples):
    """Measure whether each false point recurs in most of the frames whose window contains it."""
    points = np.vstack([frame.points[::8] for frame in frames])
    points = points[np.isinf(truth.query_nearest(points)[0])]
    in_window = np.array([is_in_window(points, pose) for pose in poses])
    is_detected = np.array([frame.query_nearest(points)[0] < 1.0 for frame in frames]) & in_window
    frame_counts = in_window.sum(axis=0)
    is_recurring = 2 * is_detected.sum(axis=0) > frame_counts
    samples["False length that half the frames repeat (%)"].append(100.0 * is_recurring[frame_counts >= 5])


def measure_endpoints(truth, frames, poses, samples):
    """Measure how far the detection that matches the last 6 m of a true line extends past its endpoint."""
    for line in (line[::direction] for line in truth.lines if len(line) > 24 for direction in (1, -1)):
        query_point = line[-24]
        outward = (line[-1] - query_point) / np.linalg.norm(line[-1] - query_point)
        extensions_m = []
        for frame, pose in zip(frames, poses, strict=True):
            distance_m, nearest = frame.query_nearest(query_point)
            if is_in_window(line[-1:], pose, 3.0)[0] and distance_m < 1.0:
                extensions_m.append(((frame.lines[frame.line_ids[nearest]][[0, -1]] - line[-1]) @ outward).max())
        if len(extensions_m) >= 5:
            capped_m = np.minimum(extensions_m, 5.0)
            samples["Ends overrun by 5 m or more (%)"].append(100.0 * (capped_m == 5))
            samples["End error that persists (cm)"].append([100 * abs(np.median(capped_m))])
            samples["End error that varies (cm)"].append(100 * np.abs(capped_m - np.median(capped_m)))


def measure_crossing_shapes(truth, frames, samples):
    """Compare each detected crossing with the true one that it overlaps most."""
    true_polygons = shapely.make_valid([shapely.Polygon(line[::2]) for line in truth.lines if len(line) > 8])
    for line in (line for frame in frames for line in frame.lines if len(line) > 8 and len(true_polygons)):
        polygon = shapely.make_valid(shapely.Polygon(line[::2]))
        overlaps_m2 = shapely.area(shapely.intersection(polygon, true_polygons))
        if overlaps_m2.max() > 3:
            union = polygon | true_polygons[overlaps_m2.argmax()]
            samples["Overlap with the true outline (IoU, %)"].append([100 * overlaps_m2.max() / union.area])
            samples["Share of its bounding rectangle filled (%)"].append(
                [100 * polygon.area / polygon.minimum_rotated_rectangle.area]
            )


def measure_drive(drive, truth_map, category, samples):
    lines = drive.lines
    poses = drive.site_from_ego
    lines_m = np.split(drive.site_points_m(), lines.offsets[1:-1])
    keep_mask = (np.array(lines.categories)[lines.category_ids] == category) & (lines.scores >= MIN_SCORE)
    indices_by_frame = [np.flatnonzero(keep_mask & (lines.frame_ids == i)) for i in range(len(drive))]
    frames = [LinePoints([lines_m[i] for i in indices]) for indices in indices_by_frame]
    truth = LinePoints([element.points for element in truth_map.elements if element.category == category])
    other_truth = LinePoints([element.points for element in truth_map.elements if element.category != category])
    measure_truth_points(truth, frames, poses, samples)
    measure_lines(truth, other_truth, frames, [lines.scores[indices] for indices in indices_by_frame], samples)
    measure_false_points(truth, frames, poses, samples)
    for i in np.flatnonzero(keep_mask):
        third_differences_m = np.diff(lines_m[i][:, :2], 3, axis=0)
        samples["Vertex roughness (cm)"].append([100 * np.median(np.hypot(*third_differences_m.T))])
    if category == DIVIDER:
        measure_endpoints(truth, frames, poses, samples)
    if category == CROSSING:
        measure_crossing_shapes(truth, frames, samples)


def compute_error_statistics(pairs):
    """Return {label: [divider, boundary, crossing]} over (drive, truth map) pairs: means, or correlations."""
    table = defaultdict(lambda: [np.nan] * len(KNOWN_CATEGORIES))
    for column, category in enumerate(KNOWN_CATEGORIES):
        samples = defaultdict(list)
        for drive, truth_map in pairs:
            measure_drive(drive, truth_map, category, samples)
        for label, arrays in samples.items():
            values = np.concatenate(arrays)
            if len(values) > 2:
                table[label][column] = values.mean() if values.ndim == 1 else 100 * np.corrcoef(values.T)[0, 1]
    return dict(sorted(table.items()))


def compute_merge_scores(pairs):
    """Return the geometric engine's per-drive scores, in the format of ``compute_error_statistics``."""
    maps = {drive.name: merge(drive, engine="geometric") for drive, _ in pairs}
    report = evaluate(maps, {drive.name: truth for drive, truth in pairs})
    scores = [report[category] for category in KNOWN_CATEGORIES]
    return {
        "Merged: line F1": [score.line_f1 for score in scores],
        "Merged: AP": [score.ap for score in scores],
        "Merged: length F1": [score.length_f1 for score in scores],
    }


def compute_table(pairs):
    return compute_error_statistics(pairs) | compute_merge_scores(pairs)


def simulate_pairs(pairs, detector, seed):
    """Return ``pairs`` with each real drive replaced by a simulated one at the same poses."""
    simulated_pairs = []
    for index, (drive, truth) in enumerate(pairs):
        route = Route(drive.site_from_ego, (drive.timestamps_ns - drive.timestamps_ns[0]) / 1e9)
        simulation = observe_routes(World(truth), [route], detector, np.random.default_rng([seed, index]))
        simulated_pairs.append((replace(simulation.drives[0], name=drive.name), truth))
    return simulated_pairs


def sample_comparable_detector(seed):
    """Draw a random detector, with the default values of ``FIXED_PARAMETERS``."""
    defaults = {name: getattr(Detector(), name) for name in FIXED_PARAMETERS}
    return replace(sample_detector(np.random.default_rng(seed)), **defaults)


def format_cell(values):
    return " / ".join("-" if np.isnan(v) else f"{v:.1f}" if abs(v) < 9.95 else f"{v:.0f}" for v in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="contains drives/ and truth/")
    parser.add_argument("--detectors", type=int, default=20, help="random detectors, each on a fifth of the drives")
    arguments = parser.parse_args()
    drives = [drive for drive in read_drives(arguments.directory / "drives") if drive.site in SITES]
    pairs = [(drive, read_map(arguments.directory / "truth" / f"{drive.name}.json")) for drive in drives]
    real_table = compute_table(pairs)
    default_table = compute_table(simulate_pairs(pairs, Detector(), 0))
    random_tables = [
        compute_table(simulate_pairs(pairs[seed % 5 :: 5], sample_comparable_detector(seed), seed))
        for seed in range(arguments.detectors)
    ]
    print(f"| Measure, on {len(pairs)} drives | Real | Mid-range | Lowest of {len(random_tables)} random | Highest |")
    print("|---|---|---|---|---|")
    for label in real_table:
        values = [table[label] for table in random_tables if label in table]
        columns = (real_table[label], default_table[label], np.fmin.reduce(values), np.fmax.reduce(values))
        print(f"| {label} | {' | '.join(map(format_cell, columns))} |")


if __name__ == "__main__":
    main()
