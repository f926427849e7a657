"""Score the engines on real and simulated detections, and print the tables of docs/results.md.

python benchmarks/accuracy.py ../shared/data [--model paper.npz] [--fine-tune]
python benchmarks/accuracy.py ../shared/data --leave-sites-out
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from scipy.spatial import KDTree
from site_folds import print_site_folds

import laneweave as lw
from laneweave.geometry.polyline import compute_arc_lengths_m, resample_by_spacing
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.training.merger.labels import compute_line_targets

TUNING_SITES = ("boston-seaport", "singapore-onenorth")
MIN_SEPARATION_M = 70.0
"""The windows of two frames this far apart do not overlap."""


def print_accuracy_row(case, merger, maps, truths):
    """Print line F1, two-way F1 and AP by category. ``maps`` and ``truths`` are keyed by name."""
    report = lw.evaluate({name: map_ for name, map_ in maps.items() if name in truths} or maps, truths)
    metrics = [
        (report[category].line_f1, report[category].two_way_f1, report[category].ap) for category in KNOWN_CATEGORIES
    ]
    cells = [" / ".join(f"{value:.1f}" for value in values) for values in zip(*metrics, strict=True)]
    print(f"| {case} | {merger} | {' | '.join(cells)} |", flush=True)


def subsample_frames(drive):
    """Keep the first frame of every 15 m of the trajectory."""
    return drive.take(np.unique(compute_arc_lengths_m(drive.site_from_ego[:, :2, 3]) // 15, return_index=True)[1])


def remove_scores(drive):
    """Keep the lines with a score of at least 0.4, and set their scores to 1."""
    lines = drive.lines.take(np.flatnonzero(drive.lines.scores >= 0.4))
    return replace(drive, lines=replace(lines, scores=np.ones(len(lines))))


def simulate_drives(worlds, drives, **options):
    """Simulate ``drives`` drives in each world, and return them with their truth maps by drive name."""
    simulations = [lw.simulate(world, drives=drives, seed=seed, **options) for seed, world in enumerate(worlds)]
    all_drives = [drive for simulation in simulations for drive in simulation.drives]
    truths = [truth for simulation in simulations for truth in simulation.drive_truths]
    renamed_drives = [replace(drive, name=str(index)) for index, drive in enumerate(all_drives)]
    return renamed_drives, {drive.name: truth for drive, truth in zip(renamed_drives, truths, strict=True)}


def generate_cases(data_directory, real_drives, truths):
    """Yield (label, drives, truths) for the table "Other input"."""
    yield "Real, a frame each 15 m", [subsample_frames(drive) for drive in real_drives], truths
    yield "Real, cut at 0.4, scores removed", [remove_scores(drive) for drive in real_drives], truths
    argoverse_worlds = [lw.read_world(path) for path in sorted(data_directory.glob("argoverse2/*/*"))]
    yield "Argoverse 2 maps, `paper` errors", *simulate_drives(argoverse_worlds, 6, preset="paper")
    front_camera = lw.Detector(window=lw.Window(2, 50, -15, 15, 70))
    yield "Argoverse 2 maps, simulated front camera", *simulate_drives(argoverse_worlds, 6, detector=front_camera)
    towns = [lw.generate_town(seed) for seed in range(100)]  # Training uses only town seeds from 2**32.
    yield "New towns, simulated front camera", *simulate_drives(towns, 2, detector=front_camera)
    yield "New towns, random simulated detectors", *simulate_drives(towns, 2)


def merge_drives_separately(drives, **options):
    return {drive.name: lw.merge(drive, **options) for drive in drives}


def cross_validate_fine_tuning(drives, truths):
    """Split each tuning site into two spatial folds, and merge each with a model fine-tuned far from it."""
    positions_m = {drive.name: drive.site_from_ego[:, :2, 3] for drive in drives}
    folds = {drive.name: 0 for drive in drives}
    for site in TUNING_SITES:
        names = [drive.name for drive in drives if drive.site == site]
        centroids_m = np.array([positions_m[name].mean(axis=0) for name in names])
        coordinates_m = centroids_m[:, centroids_m.std(axis=0).argmax()]
        folds.update(zip(names, (coordinates_m > np.median(coordinates_m)).tolist(), strict=True))
    maps = {}
    for fold in (0, 1):
        test_drives = [drive for drive in drives if folds[drive.name] == fold]
        trees = {
            site: KDTree(np.vstack([positions_m[drive.name] for drive in test_drives if drive.site == site]))
            for site in TUNING_SITES
        }
        training_drives = [
            drive
            for drive in drives
            if drive.site in trees and trees[drive.site].query(positions_m[drive.name])[0].min() > MIN_SEPARATION_M
        ]
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory, "tuned.npz")
            lw.train_merger(model_path, drives=training_drives, truth=truths)
            maps |= merge_drives_separately(test_drives, model=model_path)
    return maps


def compute_normalized_errors(element, truth):
    """Return the distances from points along ``element`` to the truth, in multiples of its uncertainty."""
    true_lines = shapely.MultiLineString([e.points[:, :2] for e in truth.elements if e.category == element.category])
    points = shapely.points(resample_by_spacing(element.points[:, :2], 1.0))
    return shapely.distance(points, true_lines) / element.uncertainty_m


def print_calibration_row(case, drives, truths):
    """Print the mean score and match rate per score bin, and the fraction of errors within 1 and 2 uncertainties."""
    scores = []
    match_rates = []
    errors_per_element = []
    for drive in drives:
        elements = lw.merge(drive).elements
        truth = truths[drive.name]
        category_ids = np.array([KNOWN_CATEGORIES.index(element.category) for element in elements], int)
        rates, _ = compute_line_targets([element.points for element in elements], category_ids, truth).T
        for element, rate in zip(elements, rates.tolist(), strict=True):
            scores.append(element.score)
            match_rates.append(rate)
            if rate:
                errors_per_element.append(compute_normalized_errors(element, truth))
    bins = np.digitize(scores, (0.4, 0.6, 0.8))
    errors = np.concatenate(errors_per_element)
    cells = [f"{np.mean(scores, where=bins == i):.2f}, {np.mean(match_rates, where=bins == i):.2f}" for i in range(4)]
    print(f"| {case} | {' | '.join(cells)} | {(errors < 1).mean():.0%}, {(errors < 2).mean():.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds real-drives/ and argoverse2/")
    parser.add_argument("--model", type=Path, action="append", default=[], help="additional weights to score")
    parser.add_argument("--fine-tune", action="store_true", help="also fine-tune on real drives, which needs PyTorch")
    parser.add_argument("--leave-sites-out", action="store_true", help="print only the leave-one-site-out table")
    arguments = parser.parse_args()
    real_drives = lw.read_drives(arguments.data / "real-drives/drives")
    truths = lw.read_truths(arguments.data / "real-drives/truth")
    if arguments.leave_sites_out:
        print_site_folds(real_drives, truths)
        return
    mergers = {"geometric": {"engine": "geometric"}, "learned": {}}
    mergers |= {path.stem: {"model": path} for path in arguments.model}
    maps = {merger: merge_drives_separately(real_drives, **options) for merger, options in mergers.items()}
    if arguments.fine_tune:
        maps["fine-tuned"] = cross_validate_fine_tuning(real_drives, truths)

    print("| Input | Merger | Line F1 | Two-way F1 | AP |\n|---|---|---|---|---|")
    truths_by_case = {
        "Real, all": truths,
        "Real, tuning sites": {name: truth for name, truth in truths.items() if truth.site in TUNING_SITES},
        "Real, other sites": {name: truth for name, truth in truths.items() if truth.site not in TUNING_SITES},
    }
    for case, case_truths in truths_by_case.items():
        for merger in maps:
            print_accuracy_row(case, merger, maps[merger], case_truths)
    other_cases = list(generate_cases(arguments.data, real_drives, truths))
    for case, drives, case_truths in other_cases:
        for merger, options in mergers.items():
            print_accuracy_row(case, merger, merge_drives_separately(drives, **options), case_truths)

    print("\n| Input | Score under 0.4 | To 0.6 | To 0.8 | To 1 | Within 1, 2 uncertainties |")
    print("|---|---|---|---|---|---|")
    print_calibration_row("Real, all", real_drives, truths)
    print_calibration_row("Real, other sites", [d for d in real_drives if d.site not in TUNING_SITES], truths)
    print_calibration_row(*other_cases[-1])


if __name__ == "__main__":
    main()
