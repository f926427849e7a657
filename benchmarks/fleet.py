"""Evaluate the multi-drive stages of the merge, and print the tables of docs/fleet.md and docs/alignment.md.

python benchmarks/fleet.py sites ../shared/data        one map per site, untiled and tiled
python benchmarks/fleet.py alignment ../shared/data    Boston's drives, each with its own pose error
python benchmarks/fleet.py gnss ../shared/data         real drives, some with the error of consumer GNSS
python benchmarks/fleet.py choice                      selection policies on many simulated passes
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from accuracy import TUNING_SITES, print_accuracy_row

import laneweave as lw
from laneweave.association.drive_subset import GridOrigin, build_drive_subsets
from laneweave.engines.factory import create_engine
from laneweave.fleet.pipeline import merge_area
from laneweave.fleet.selection import CELL_SIZE_M, select_by_variance_reduction, select_frame_indices
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.pose import build_planar_poses

TABLE_HEADER = "| Input | Merge | Line F1 | Two-way F1 | AP |\n|---|---|---|---|---|"
SEEDS = range(100, 110)
GNSS_CORRELATION_TIME_S = 300.0
GNSS_YAW_STD_RAD = 0.01
EXACT_ACCURACY_M = 0.1


def read_real_data(data_directory):
    drives = lw.read_drives(data_directory / "real-drives/drives")
    return drives, lw.read_truths(data_directory / "real-drives/truth")


def merge_by_site(drives, **options):
    sites = {drive.site for drive in drives}
    return {site: lw.merge([drive for drive in drives if drive.site == site], **options) for site in sites}


def merge_in_store(drives, **options):
    with TemporaryDirectory() as directory:
        store = lw.MapStore(directory)
        store.add(drives, **options)
        return store.maps()


def format_scores(scores):
    return " / ".join(f"{score:.1f}" for score in scores)


def compute_line_f1(drives, truths, *, align):
    report = lw.evaluate(merge_by_site(drives, align=align), truths)
    return np.array([report[category].line_f1 for category in KNOWN_CATEGORIES])


def print_site_tables(data_directory):
    drives, truths = read_real_data(data_directory)
    maps = merge_by_site(drives)
    held_out_truths = {name: truth for name, truth in truths.items() if truth.site not in TUNING_SITES}
    print(TABLE_HEADER)
    print_accuracy_row("All sites", "Default", maps, truths)
    print_accuracy_row("All sites", "`--no-align`", merge_by_site(drives, align=False), truths)
    print_accuracy_row("All sites", "`geometric`", merge_by_site(drives, engine="geometric"), truths)
    print_accuracy_row("The two held-out sites", "Default", maps, held_out_truths)

    town_drives = lw.simulate(lw.generate_town(100, size_m=900), drives=400, seed=100).drives
    cases = [("Real sites", drives, maps), ("Simulated town, 400 drives", town_drives, merge_by_site(town_drives))]
    print("\n| Input | Tile | Two-way F1 against the untiled map |\n|---|---|---|")
    for case, case_drives, untiled_maps in cases:
        for tile_m in (320, 128):
            report = lw.evaluate(merge_in_store(case_drives, tile_m=tile_m), untiled_maps)
            print(f"| {case} | {tile_m} m | {format_scores(report[name].two_way_f1 for name in KNOWN_CATEGORIES)} |")


def add_pose_error(drive, rng):
    """Apply one random rigid error to all poses: 1 m on each axis, and 0.01 rad about the drive's centroid."""
    x_m, y_m, yaw_rad = rng.normal(size=3) * (1.0, 1.0, 0.01)
    center_x_m, center_y_m = drive.site_from_ego[:, :2, 3].mean(axis=0)
    centered_from_site = build_planar_poses(-center_x_m, -center_y_m, 0)
    error = build_planar_poses(center_x_m + x_m, center_y_m + y_m, yaw_rad) @ centered_from_site
    return replace(drive, site_from_ego=error @ drive.site_from_ego)


def print_alignment_table(data_directory):
    all_drives, all_truths = read_real_data(data_directory)
    drives = [drive for drive in all_drives if drive.site == "boston-seaport"]
    truths = {drive.name: all_truths[drive.name] for drive in drives}

    perturbed_fleets = [[add_pose_error(drive, rng) for drive in drives] for rng in map(np.random.default_rng, SEEDS)]
    original_f1 = compute_line_f1(drives, truths, align=False)
    perturbed_f1 = np.array([compute_line_f1(fleet, truths, align=False) for fleet in perturbed_fleets])
    aligned_f1 = np.array([compute_line_f1(fleet, truths, align=True) for fleet in perturbed_fleets])
    losses = original_f1 - perturbed_f1
    gains = aligned_f1 - perturbed_f1
    rows = {
        "Original": original_f1,
        "Original, aligned": compute_line_f1(drives, truths, align=True),
        "Perturbed": perturbed_f1.mean(axis=0),
        "Perturbed, aligned": aligned_f1.mean(axis=0),
        "Loss recovered, %": 100 * gains.sum(axis=0) / losses.sum(axis=0),
    }
    print("| Poses | Line F1 |\n|---|---|")
    for name, scores in rows.items():
        print(f"| {name} | {format_scores(scores)} |")
    print("Loss recovered in each draw, over all categories:", (gains.sum(axis=1) / losses.sum(axis=1)).round(2))


def add_gnss_errors(drives, seed, *, std_m=3.0, period=2, states_accuracy=True):
    """Give every ``period``-th drive a Gauss-Markov position error and a constant yaw error.

    Returns all drives, and those that are still exact.
    """
    rng = np.random.default_rng(seed)
    fleet = []
    exact_drives = []
    for index, drive in enumerate(drives):
        error_m = rng.normal(0, std_m, 2)
        rotation = build_planar_poses(0, 0, rng.normal(0, GNSS_YAW_STD_RAD))[:3, :3]
        poses = drive.site_from_ego.copy()
        poses[:, :3, :3] = rotation @ poses[:, :3, :3]
        intervals_s = np.diff(drive.timestamps_ns, prepend=drive.timestamps_ns[0]) / 1e9
        for pose, decay in zip(poses, np.exp(-intervals_s / GNSS_CORRELATION_TIME_S), strict=True):
            error_m = decay * error_m + rng.normal(0, std_m * np.sqrt(1 - decay**2), 2)
            pose[:2, 3] += error_m
        is_exact = (index + seed) % period != period - 1
        accuracies_m = np.full(len(drive), EXACT_ACCURACY_M if is_exact else std_m) if states_accuracy else None
        fleet.append(
            replace(drive, site_from_ego=drive.site_from_ego if is_exact else poses, accuracies_m=accuracies_m)
        )
        if is_exact:
            exact_drives.append(drive)
    return fleet, exact_drives


def print_gnss_table(data_directory):
    all_drives, all_truths = read_real_data(data_directory)
    boston = [drive for drive in all_drives if drive.site == "boston-seaport"]
    singapore = [drive for drive in all_drives if drive.site != "boston-seaport"]
    cases = {
        "Boston, half at 3 m": (boston, range(4), {}),
        "Boston, half at 3 m, accuracy not stated": (boston, [20], {"states_accuracy": False}),
        "Boston, half at 6 m": (boston, [20], {"std_m": 6.0}),
        "Boston, a quarter at 3 m": (boston, [20], {"period": 4}),
        "Boston, all at 3 m": (boston, [20], {"period": 1}),
        "Singapore, half at 3 m": (singapore, range(4), {}),
    }
    print("| Poses | Seeds | Aligned | `--no-align` | The exact drives alone |\n|---|---|---|---|---|")
    for name, (drives, seeds, options) in cases.items():
        truths = {drive.name: all_truths[drive.name] for drive in drives}
        fleets, exact_fleets = zip(*(add_gnss_errors(drives, seed, **options) for seed in seeds), strict=True)
        cells = [
            format_scores(np.mean([compute_line_f1(fleet, truths, align=align) for fleet in inputs], axis=0))
            if inputs[0]
            else ""
            for inputs, align in ((fleets, True), (fleets, False), (exact_fleets, False))
        ]
        print(f"| {name} | {', '.join(map(str, seeds))} | {' | '.join(cells)} |", flush=True)


def select_closest(traversals, count):
    center_x_m, center_y_m = (np.array([traversals["column"][0], traversals["row"][0]]) + 0.5) * CELL_SIZE_M
    return np.hypot(traversals["x"] - center_x_m, traversals["y"] - center_y_m).argsort()[:count]


def print_selection_table(_):
    rng = np.random.default_rng(0)
    engine = create_engine("learned")
    simulations = [lw.simulate(lw.generate_town(seed, size_m=200), drives=120, seed=seed, rate_hz=2) for seed in SEEDS]
    truths = {str(index): simulation.truth for index, simulation in enumerate(simulations)}
    fleets = [build_drive_subsets(simulation.drives) for simulation in simulations]
    policies = {
        "Least uncertainty": select_by_variance_reduction,
        "Random": lambda traversals, count: rng.permutation(len(traversals))[:count],
        "Closest": select_closest,
    }
    cases = [(0, "All", None), *((limit, name, policy) for limit in (16, 8) for name, policy in policies.items())]
    print(TABLE_HEADER)
    for max_passes, policy_name, policy in cases:
        maps = {}
        frame_count = 0
        for name, fleet in zip(truths, fleets, strict=True):
            frame_indices, _ = select_frame_indices(fleet, [None] * len(fleet), max_passes, policy)
            selections = zip(fleet, frame_indices, strict=True)
            subsets = [subset.select_frames(indices) for subset, indices in selections if len(indices)]
            maps[name] = lw.Map(merge_area(subsets, GridOrigin.from_subset(fleet[0]), engine).elements)
            frame_count += sum(len(subset.drive) for subset in subsets)
        print_accuracy_row(f"{max_passes or 'All'} passes: {frame_count:,} frames", policy_name, maps, truths)


def main():
    tables = {
        "sites": print_site_tables,
        "alignment": print_alignment_table,
        "gnss": print_gnss_table,
        "choice": print_selection_table,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path, nargs="?", help="the directory that contains real-drives/")
    arguments = parser.parse_args()
    tables[arguments.table](arguments.data)


if __name__ == "__main__":
    main()
