"""Measure `merge --prior`, and fit its change classifier.

    python benchmarks/update.py maps ../shared/data [--drives 5] [--duration 60] [--seed 1000]
    python benchmarks/update.py changes ../shared/data [--drives 5] [--routes 10] [--seed 1000]
    python benchmarks/update.py poses ../shared/data PERTURBED_DRIVES
    python benchmarks/update.py fit ../shared/data [--cache DIRECTORY]

`maps` updates each Lanelet2 map from simulated passes of one unchanged route, and compares the records. `changes`
updates it after simulated road works along several routes. `poses` aligns real drives with perturbed poses to their
site's truth. `fit` trains the classifier, and replaces the shipped weights.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from scipy.spatial import KDTree
from update_scenes import (
    build_world,
    decompress_map,
    get_positions_m,
    measure_route_m,
    read_world,
    sample_longest_route,
)

import laneweave as lw
from laneweave.association.drive_subset import build_drive_subsets
from laneweave.fleet.map_diff import compare_maps
from laneweave.fleet.prior.alignment import align_to_prior, select_nearby_elements
from laneweave.fleet.prior.classifier import WEIGHTS_PATH
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import World
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.fleet import observe_routes
from laneweave.simulation.road_changes import ChangeDistribution, sample_road_changes

RATE_HZ = 2.0
MATCH_DISTANCE_M = 2.5


def compute_coverage(points_m, others_m):
    """Return the fraction of ``points_m`` that lies along any of the lines ``others_m``."""
    tree = KDTree(np.vstack([np.empty((0, 2)), *(other_m[:, :2] for other_m in others_m)]))
    return (tree.query(points_m[:, :2])[0] < MATCH_DISTANCE_M).mean()


def read_records(path):
    root = ElementTree.parse(path).getroot()
    return {
        (record.tag, record.get("id")): ElementTree.canonicalize(ElementTree.tostring(record), strip_text=True)
        for record in root
    }


def measure_map(path, directory, arguments):
    """Return the counts for one Lanelet2 map, and write its update from the unchanged road to ``directory``."""
    rng = np.random.default_rng(arguments.seed)
    prior = lw.read_map(path)
    world = build_world(prior)
    route = sample_longest_route(world, rng, arguments.duration, RATE_HZ)
    updated = lw.merge(observe_routes(world, [route] * arguments.drives, lw.Detector(), rng).drives, prior=prior)
    lw.write_map(updated, directory / path.stem / path.name)
    old_records, new_records = read_records(path), read_records(directory / path.stem / path.name)
    return Counter(
        route_m=measure_route_m(route),
        line_m=updated.update.observed_m,
        false=len(compare_maps(prior, updated, unconfirmed=True)[0]),
        lost=len(old_records.keys() - new_records.keys()),
        edited=sum(new_records.get(key, record) != record for key, record in old_records.items()),
    )


def list_map_paths(arguments):
    return sorted((arguments.data / "lanelet2").glob("*.osm*"))


def run_maps(arguments, directory):
    print("| Map | Road, km | Lines seen, km | False changes | Records lost, edited |")
    print("|---|---|---|---|---|")
    for path in list_map_paths(arguments):
        counts = measure_map(decompress_map(path, directory), arguments.out or directory, arguments)
        lengths = f"{counts['route_m'] / 1000:.2f} | {counts['line_m'] / 1000:.1f}"
        print(f"| {path.name} | {lengths} | {counts['false']} | {counts['lost']}, {counts['edited']} |", flush=True)


def measure_changes(world, seed, arguments):
    """Return the counts for one route with road works. A change is applied if ``diff`` reports half of it."""
    rng = np.random.default_rng(seed)
    route = sample_longest_route(world, rng, arguments.duration, RATE_HZ)
    route_m = get_positions_m(route)
    elements = select_nearby_elements(world.truth.elements, route_m, 60)
    road = sample_road_changes(elements, [route_m] * arguments.drives, rng)
    new_world = World(lw.Map(road.new_elements, "simulated"))
    drives = observe_routes(new_world, [route] * arguments.drives, lw.Detector(), rng).drives
    prior = lw.Map(road.old_elements, "simulated")
    updated = lw.merge(drives, prior=prior)
    differences, _ = compare_maps(prior, updated, unconfirmed=True)
    counts = Counter(route_m=measure_route_m(route), line_m=updated.update.observed_m)
    for change in road.changes:
        key = (change.kind, change.category)
        lines_m = [difference.points for difference in differences if (difference.kind, difference.category) == key]
        suspected_m = [
            resample_by_spacing(other.positions_m, 1.0)
            for other in updated.update.changes
            if (other.kind, other.category) == key and other.doubt
        ]
        is_applied = bool(compute_coverage(change.points_m, lines_m) >= 0.5)
        counts.update({"all": 1, "applied": is_applied, key: 1, (*key, "applied"): is_applied})
        counts["reported"] += bool(compute_coverage(change.points_m, lines_m + suspected_m) >= 0.5)
    for difference in differences:
        lines_m = [change.points_m for change in road.changes if change.category == difference.category]
        is_false = bool(compute_coverage(difference.points, lines_m) < 0.5)
        counts.update({"false": is_false, (difference.category, "false"): is_false})
    return counts


def run_changes(arguments):
    totals = Counter()
    for path in list_map_paths(arguments):
        counts = Counter()
        for seed in range(arguments.seed, arguments.seed + arguments.routes):
            counts.update(measure_changes(read_world(path), seed, arguments))
        totals.update(counts)
        print(f"{path.name}: {format_change_counts(counts)}", flush=True)
    print(f"All: {format_change_counts(totals)}")
    print("| Category | Moved | Removed | Added | False changes |\n|---|---|---|---|---|")
    for category in KNOWN_CATEGORIES:
        cells = [
            f"{totals[kind, category, 'applied']} of {totals[kind, category]}" for kind in ChangeDistribution().kinds
        ]
        print(f"| {category} | {' | '.join(cells)} | {totals[category, 'false']} |")


def format_change_counts(counts):
    return (
        f"{counts['applied']} of {counts['all']} applied, {counts['reported']} applied or suspected, {counts['false']} "
        f"false in {counts['route_m'] / 1000:.1f} km of road and {counts['line_m'] / 1000:.1f} km of lines"
    )


def run_poses(arguments):
    exact_drives = {drive.name: drive for drive in lw.read_drives(arguments.data / "real-drives/drives")}
    truths = lw.read_truths(arguments.data / "real-drives/truth")
    subsets = build_drive_subsets(
        drive for drive in lw.read_drives(arguments.perturbed) if drive.site == arguments.site
    )
    prior = lw.Map([element for subset in subsets for element in truths[subset.drive.name].elements], arguments.site)
    errors_m = []
    for subset, correction in zip(subsets, align_to_prior(subsets, prior)[0], strict=True):
        if subset.drive.accuracies_m[0] > 1:
            poses = exact_drives[subset.drive.name].site_from_ego
            errors_m.append(
                np.vecmat(correction.correct_subset(subset).positions_m - poses[:, :2, 3], poses[:, :2, :2])
            )
    for axis, values_m in zip(("Longitudinal", "Lateral"), np.abs(np.vstack(errors_m)).T, strict=True):
        print(f"{axis}: median {np.median(values_m):.2f} m, 90th percentile {np.quantile(values_m, 0.9):.2f} m")


def run_fit(arguments, directory):
    from update_fit import fit_classifier  # The other commands do not need PyTorch.

    cache_directory = arguments.cache or directory
    cache_directory.mkdir(parents=True, exist_ok=True)
    np.savez(WEIGHTS_PATH, **fit_classifier(arguments.data, cache_directory))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("maps", "changes", "poses", "fit"))
    parser.add_argument("data", type=Path)
    parser.add_argument("perturbed", type=Path, nargs="?", help="the output of perturb_poses.py")
    parser.add_argument("--site", default="boston-seaport")
    parser.add_argument("--drives", type=int, default=5)
    parser.add_argument("--routes", type=int, default=10, help="per map")
    parser.add_argument("--duration", type=float, default=60.0)
    parser.add_argument(
        "--seed", type=int, default=1000, help="the classifier was fitted and tuned on seeds below 1000"
    )
    parser.add_argument("--cache", type=Path, help="a directory of your own, in which `fit` pickles its scenes")
    parser.add_argument("--out", type=Path, help="a directory for the updated maps")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.command == "poses":
            run_poses(arguments)
        elif arguments.command == "changes":
            run_changes(arguments)
        else:
            (run_maps if arguments.command == "maps" else run_fit)(arguments, Path(directory))


if __name__ == "__main__":
    main()
