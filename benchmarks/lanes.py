"""Score the lane builder, and print the tables of docs/lanes.md.

python benchmarks/lanes.py ../shared/data [--growth]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import cKDTree

import laneweave as lw
from laneweave.geometry.clipping import parse_region
from laneweave.geometry.complex_plane import compute_directions, to_xy
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.georeferencing.maps import transform_map

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exports.lanelet2_runner import run_lanelet2_report

STEP_M = 0.5
SAME_ROAD_M = 5.0
SAME_LANE_M = 2.0
SAME_HEADING_DEG = 30.0
MAX_LANE_ANGLE_DEG = 45.0
MIN_DISTANCE_M = 10.0
MATCH_M = 1.0
LINK_M = 10.0
TUNING_SITES = {"boston-seaport", "singapore-onenorth"}


class Samples(NamedTuple):
    """Points along lines, ``STEP_M`` apart. Positions and directions are complex numbers."""

    positions_m: np.ndarray
    directions: np.ndarray
    line_indices: np.ndarray


def sample_lines(lines_m):
    resampled_m = [resample_by_spacing(line_m[:, :2], STEP_M) @ (1, 1j) for line_m in lines_m]
    midpoints_m = np.concatenate([[], *((line_m[1:] + line_m[:-1]) / 2 for line_m in resampled_m)])
    steps_m = np.concatenate([[], *map(np.diff, resampled_m)])
    line_indices = np.repeat(np.arange(len(resampled_m)), [len(line_m) - 1 for line_m in resampled_m])
    return Samples(midpoints_m, compute_directions(steps_m), line_indices)


def find_close_pairs(first, second, max_distance_m, max_angle_deg):
    """Return the index pairs (``i``, ``j``) of samples that are close in position and direction."""
    trees = [cKDTree(to_xy(samples.positions_m)) for samples in (first, second)]
    pairs = trees[0].sparse_distance_matrix(trees[1], max_distance_m, output_type="ndarray")
    angles_deg = np.angle(first.directions[pairs["i"]] / second.directions[pairs["j"]], deg=True)
    return pairs[np.abs(angles_deg) <= max_angle_deg]


def has_close_sample(first, second, max_distance_m, max_angle_deg=180.0):
    pairs = find_close_pairs(first, second, max_distance_m, max_angle_deg)
    return np.isin(np.arange(len(first.positions_m)), pairs["i"])


def get_positions_m(drive):
    return drive.site_from_ego[np.argsort(drive.timestamps_ns), :2, 3]


def select_moving_drives(drives):
    return [
        drive
        for drive in drives
        if np.linalg.norm(np.diff(get_positions_m(drive), axis=0), axis=1).sum() > MIN_DISTANCE_M
    ]


def find_containing_lanes(map_, positions_m, directions):
    """Return, for each position, the indices of the lanes that contain it and have about its direction."""
    outlines = [shapely.Polygon([*lane.left.points_m, *lane.right.points_m[::-1]]) for lane in map_.lanes]
    lane_indices = [[] for _ in positions_m]
    for row, index in shapely.STRtree(outlines).query(shapely.points(to_xy(positions_m)), predicate="intersects").T:
        centerline = sample_lines([map_.lanes[index].centerline_m])
        lane_direction = centerline.directions[np.abs(centerline.positions_m - positions_m[row]).argmin()]
        if abs(np.angle(lane_direction / directions[row], deg=True)) <= MAX_LANE_ANGLE_DEG:
            lane_indices[row].append(index)
    return lane_indices


def measure_held_out_distance(map_, mapped, held_out):
    """Measure the held-out distance that overlaps a mapped drive, and the part of it in a lane of its direction."""
    held_out_samples, mapped_samples = (
        sample_lines([get_positions_m(drive) for drive in select_moving_drives(drives)])
        for drives in (held_out, mapped)
    )
    overlaps = has_close_sample(held_out_samples, mapped_samples, SAME_ROAD_M, SAME_HEADING_DEG)
    is_close = has_close_sample(held_out_samples, mapped_samples, SAME_LANE_M, SAME_HEADING_DEG)[overlaps]
    lanes = find_containing_lanes(map_, held_out_samples.positions_m[overlaps], held_out_samples.directions[overlaps])
    in_lane = np.array([bool(indices) for indices in lanes], dtype=bool)
    counts = {
        "overlap_m": len(in_lane),
        "in_lane_m": in_lane.sum(),
        "close_m": is_close.sum(),
        "close_in_lane_m": (is_close & in_lane).sum(),
    }
    return Counter({name: STEP_M * count for name, count in counts.items()})


def is_lane_keeping(drive, truth):
    """Whether a drive crosses no ground truth divider at a shallow angle. This does not use the built lanes."""
    dividers_m = [element.points for element in truth.elements if element.category == "divider"]
    dividers = sample_lines(dividers_m)
    path = sample_lines([get_positions_m(drive)])
    lines = shapely.multilinestrings([shapely.linestrings(divider_m) for divider_m in dividers_m])
    intersections = shapely.intersection(shapely.LineString(get_positions_m(drive)), lines)
    rotations = [
        path.directions[np.abs(path.positions_m - position_m).argmin()]
        / dividers.directions[np.abs(dividers.positions_m - position_m).argmin()]
        for position_m in shapely.get_coordinates(intersections) @ (1, 1j)
    ]
    return not any(abs(rotation.real) > np.cos(np.radians(SAME_HEADING_DEG)) for rotation in rotations)


def is_routable(map_, drives):
    """Ask Lanelet2 for a route, with no lane change, between lanelets that hold each drive's first and last pose."""
    pairs = []
    drive_indices = []
    for index, drive in enumerate(drives):
        poses = drive.site_from_ego[np.argsort(drive.timestamps_ns)[[0, -1]]]
        starts, ends = find_containing_lanes(map_, poses[:, :2, 3] @ (1, 1j), poses[:, :2, 0] @ (1, 1j))
        pairs += [(start, end) for start in starts for end in ends]
        drive_indices += [index] * (len(starts) * len(ends))
    with tempfile.TemporaryDirectory() as directory:
        return np.bincount(drive_indices, run_lanelet2_report(map_, directory, pairs)["routed"], len(drives)) > 0


def count_real_metrics(map_, mapped, held_out, truths):
    drives = select_moving_drives(mapped)
    has_routes = is_routable(map_, drives)
    keeps_lane = np.array([is_lane_keeping(drive, truths[drive.name]) for drive in drives])
    routes = Counter(
        moving=len(drives),
        routed=has_routes.sum(),
        lane_keeping=keeps_lane.sum(),
        lane_keeping_routed=(has_routes & keeps_lane).sum(),
    )
    return measure_held_out_distance(map_, mapped, held_out) + routes


def print_real_table(data):
    print("| Sites | Wrong way | Geometry F1 (P / R) | Route F1 (P / R) | Turn F1 (P / R) |")
    drives = lw.read_drives(data / "real-drives/drives")
    warm_up = [drive for drive in drives if drive.site == "singapore-onenorth"]
    lw.add_lanes(lw.merge(warm_up), warm_up)
    maps = {}
    times_s = Counter()
    for site in sorted({drive.site for drive in drives}):
        site_drives = [drive for drive in drives if drive.site == site]
        started_s = time.process_time()
        map_ = lw.merge(site_drives)
        merged_s = time.process_time()
        maps[site] = lw.add_lanes(map_, site_drives)
        times_s.update(merge=merged_s - started_s, lanes=time.process_time() - merged_s)
    for label, sites in (("All", set(maps)), ("Tuning", TUNING_SITES), ("Held out", set(maps) - TUNING_SITES)):
        with tempfile.TemporaryDirectory() as truth_directory:
            for site in sites:
                (data / f"real-drives/lanes/{site}.json").copy_into(truth_directory)
            scores = lw.evaluate({site: maps[site] for site in sites}, truth_directory).lanes
        cells = [
            "{:.1f} ({:.1f} / {:.1f})".format(
                *(getattr(scores, f"{name}_{key}") for key in ("f1", "precision", "recall"))
            )
            for name in ("geometry", "route", "turn")
        ]
        print(f"| {label} | {scores.wrong_way:.1f} | {' | '.join(cells)} |", flush=True)
    print(f"CPU time: merge {times_s['merge']:.1f} s, lanes {times_s['lanes']:.1f} s")


def sample_road_lanes(lanes, region):
    """Return the samples of the lanes outside junctions that lie in ``region``."""
    samples = sample_lines([lane.centerline_m for lane in lanes])
    in_junction = np.array([lane.in_junction for lane in lanes])[samples.line_indices]
    keep_mask = shapely.contains_xy(region, samples.positions_m.real, samples.positions_m.imag) & ~in_junction
    return Samples(*(values[keep_mask] for values in samples))


def find_junction_links(lanes, region):
    """Return each route through a junction as its two ends. An end is two points on a road, the junction's last."""
    links = []
    for lane in (lane for lane in lanes if not lane.in_junction):
        pending = [index for index in lane.successors if lanes[index].in_junction]
        visited = set()
        while pending:
            if (index := pending.pop()) not in visited:
                visited.add(index)
                if lanes[index].in_junction:
                    pending += lanes[index].successors
                else:
                    links.append((lane.centerline_m[-2:, :2] @ (1, 1j), lanes[index].centerline_m[1::-1, :2] @ (1, 1j)))
    return [link for link in links if all(shapely.contains_xy(region, end[1].real, end[1].imag) for end in link)]


def has_route(lanes, samples, link):
    """Whether ``lanes``, with their ``samples``, lead from 5 m before a link to 5 m after it, with no detour."""
    outwards = np.array([(end[0] - end[1]) / abs(end[0] - end[1]) for end in link])
    queries_m = np.array([end[1] for end in link]) + outwards * LINK_M / 2
    queries = Samples(queries_m, outwards * (-1, 1), np.arange(2))
    pairs = find_close_pairs(queries, samples, 1.5 * MATCH_M, MAX_LANE_ANGLE_DEG)
    starts, ends = (set(samples.line_indices[pairs["j"][pairs["i"] == end]].tolist()) for end in (0, 1))
    pending = list(starts)
    visited = set()
    radius_m = abs(queries_m[1] - queries_m[0]) + LINK_M
    while pending:
        if (index := pending.pop()) not in visited:
            visited.add(index)
            if np.abs(lanes[index].centerline_m[-1, :2] @ (1, 1j) - queries_m).max() < radius_m:
                pending += lanes[index].successors
    return bool(visited & ends)


def count_simulated_metrics(map_, world, region):
    built = sample_road_lanes(map_.lanes, region)
    true = sample_road_lanes(world.lanes, region)
    is_inferred = np.array([lane.inferred for lane in map_.lanes])[built.line_indices]
    is_matched = has_close_sample(built, true, MATCH_M)
    is_directed = has_close_sample(built, true, MATCH_M, MAX_LANE_ANGLE_DEG)
    built_samples = sample_lines([lane.centerline_m for lane in map_.lanes])
    true_samples = sample_lines([lane.centerline_m for lane in world.lanes])
    built_links = find_junction_links(map_.lanes, region)
    true_links = find_junction_links(world.lanes, region)
    return Counter(
        built=len(is_matched),
        matched=is_matched.sum(),
        directed=is_directed.sum(),
        true=len(true.positions_m),
        recalled=has_close_sample(true, built, MATCH_M).sum(),
        recalled_directed=has_close_sample(true, built, MATCH_M, MAX_LANE_ANGLE_DEG).sum(),
        inferred_matched=(is_inferred & is_matched).sum(),
        inferred_directed=(is_inferred & is_directed).sum(),
        links=len(built_links),
        matched_links=sum(has_route(world.lanes, true_samples, link) for link in built_links),
        true_links=len(true_links),
        recalled_links=sum(has_route(map_.lanes, built_samples, link) for link in true_links),
    )


def print_simulated_row(label, counts):
    def format_f1(matched, built, recalled, true):
        precision = counts[matched] / max(1, counts[built])
        recall = counts[recalled] / max(1, counts[true])
        f1 = 2 * precision * recall / max(precision + recall, 1e-9)
        return f"{100 * f1:.1f} ({100 * precision:.0f} / {100 * recall:.0f})"

    cells = (
        format_f1("matched", "built", "recalled", "true"),
        format_f1("directed", "built", "recalled_directed", "true"),
        f"{100 * counts['inferred_directed'] / max(1, counts['inferred_matched']):.0f} %",
        format_f1("matched_links", "links", "recalled_links", "true_links"),
    )
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def print_simulated_table(data):
    print("| Maps and drives | Length F1 (P / R) | With direction | Inferred directions right | Link F1 (P / R) |")
    worlds = [
        lw.read_world(path) for kind in ("sensor", "forecasting") for path in sorted(data.glob(f"argoverse2/{kind}/*"))
    ]

    total = Counter()
    for index, world in enumerate(worlds):
        run = lw.simulate(world, drives=8, seed=index, detector=lw.Detector())
        total += count_simulated_metrics(lw.add_lanes(lw.merge(run.drives), run.drives), world, parse_region(run.truth))
    print_simulated_row("All 14, 8 drives each", total)


def replicate_map(map_, drives, copies):
    """Return a map and its trajectories, repeated side by side."""
    shifts_m = [np.array([2000.0 * (copy % 8), 2000.0 * (copy // 8)]) for copy in range(copies)]
    elements = [
        element for shift_m in shifts_m for element in transform_map(map_, lambda p, by=shift_m: p + by).elements
    ]
    trajectories = []
    for shift_m in shifts_m:
        for drive in drives:
            poses = drive.site_from_ego.copy()
            poses[:, :2, 3] += shift_m
            trajectories.append(lw.Trajectory(poses, drive.timestamps_ns))
    return replace(map_, elements=elements), trajectories


def print_scaling(data):
    drives = [drive for drive in lw.read_drives(data / "real-drives/drives") if drive.site == "boston-seaport"]
    boston = lw.merge(drives)
    lw.add_lanes(boston, drives)
    for copies, passes in ((1, 1), (8, 1), (64, 1), (1, 64)):
        map_, trajectories = replicate_map(boston, drives, copies)
        started_s = time.process_time()
        lanes = lw.add_lanes(map_, trajectories * passes).lanes
        size = f"{map_.length_m / 1000:,.0f} km of lines, {len(trajectories) * passes:,} drives"
        print(f"{size}: {len(lanes):,} lanes in {time.process_time() - started_s:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--growth", action="store_true", help="time larger maps and fleets, in place of scoring")
    arguments = parser.parse_args()
    for print_table in (print_scaling,) if arguments.growth else (print_real_table, print_simulated_table):
        print_table(arguments.data)
