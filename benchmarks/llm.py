"""Score and time the llm engine's small model, and print the tables of docs/llm.md.

python benchmarks/llm.py accuracy ../shared/data
python benchmarks/llm.py others ../shared/data
python benchmarks/llm.py ablations ../shared/data [--folder runs] [--steps 64] [--stride 3]
python benchmarks/llm.py length
"""

import argparse
import time
from pathlib import Path

import numpy as np
from accuracy import TUNING_SITES, print_accuracy_row, remove_scores, simulate_drives, subsample_frames

import laneweave as lw
from laneweave.engines.llm.checkpoint import load_model
from laneweave.model import World
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.fleet import Route, observe_routes

TABLE_HEADER = "| Input | Merger | Line F1 | Two-way F1 | AP |\n|---|---|---|---|---|"
MIN_DIVIDER_F1 = 50
MAX_ABLATION_STEPS = 20_000
BOOTSTRAP_COUNT = 2000
ABLATIONS = {
    "full": {},
    "no association loss": {"association": False},
    "no stage 1": {"pretraining_steps": 0},
    "digit tokens": {"digits": True},
}
ROAD_YAW_RAD = 0.7
ROAD_CATEGORIES_BY_OFFSET_M = {-5.2: "boundary", -1.7: "divider", 1.7: "divider", 5.2: "boundary"}


def read_real_drives(data_directory, stride=1):
    """Return every ``stride``-th real drive, and their ground truth maps by name."""
    drives = lw.read_drives(data_directory / "real-drives/drives")[::stride]
    truths = lw.read_truths(data_directory / "real-drives/truth")
    return drives, {drive.name: truths[drive.name] for drive in drives}


def merge_per_drive(drives, **options):
    return {drive.name: lw.merge(drive, **options) for drive in drives}


def print_accuracy_table(arguments):
    drives, truths = read_real_drives(arguments.data)
    model = load_model()
    start_s = time.perf_counter()
    maps = merge_per_drive(drives, engine="llm", model=model)
    print(f"{(time.perf_counter() - start_s) / len(drives):.2f} s a drive\n\n{TABLE_HEADER}")
    tuning_truths = {name: truth for name, truth in truths.items() if truth.site in TUNING_SITES}
    other_truths = {name: truth for name, truth in truths.items() if truth.site not in TUNING_SITES}
    print_accuracy_row("Real, all", "llm", maps, truths)
    print_accuracy_row("Real, tuning sites", "llm", maps, tuning_truths)
    print_accuracy_row("Real, other sites", "llm", maps, other_truths)


def print_generalization_table(arguments):
    """Score inputs that differ from those on which the settings were tuned."""
    real_drives, real_truths = read_real_drives(arguments.data, stride=5)
    model = load_model()
    worlds = [lw.read_world(path) for path in sorted(arguments.data.glob("argoverse2/*/*"))]
    front_camera = lw.Detector(window=lw.Window(2, 50, -15, 15, 70))
    print(TABLE_HEADER)
    for case, drives, truths in (
        ("Real, a frame each 15 m", [subsample_frames(drive) for drive in real_drives], real_truths),
        ("Real, cut at 0.4, scores removed", [remove_scores(drive) for drive in real_drives], real_truths),
        ("Argoverse 2 maps, `paper` errors", *simulate_drives(worlds, 1, preset="paper")),
        ("Argoverse 2 maps, simulated front camera", *simulate_drives(worlds, 1, detector=front_camera)),
    ):
        print_accuracy_row(case, "geometric", merge_per_drive(drives, engine="geometric"), truths)
        print_accuracy_row(case, "llm", merge_per_drive(drives, engine="llm", model=model), truths)


def train_variant(output_directory, name, steps):
    """Return the variant ``name`` after ``steps`` of stage 2. A model in ``output_directory`` is reused."""
    model_directory = output_directory / f"{name.replace(' ', '-')}-{steps}"
    if not model_directory.exists():
        options = {"pretraining_steps": max(1, steps // 5), "steps": steps} | ABLATIONS[name]
        lw.train_llm(model_directory, settings={"drafts": 1}, workers=0, **options)
    return load_model(model_directory)


def count_line_matches(model, drives, truths):
    """Return (drives, categories, 2): twice the matches, averaged over the thresholds, and the lines of both maps."""
    counts = np.zeros((len(drives), len(KNOWN_CATEGORIES), 2))
    for drive, drive_counts in zip(drives, counts, strict=True):
        map_ = lw.merge(drive, engine="llm", model=model)
        truth = truths[drive.name]
        report = lw.evaluate(map_, truth)
        for category, category_counts in zip(KNOWN_CATEGORIES, drive_counts, strict=True):
            truth_count, predicted_count = (sum(e.category == category for e in m.elements) for m in (truth, map_))
            recall = report[category].line_recall / 100 if truth_count else 0.0
            category_counts[:] = 2 * recall * truth_count, truth_count + predicted_count
    return counts


def bootstrap_line_f1(counts):
    """Return (1 + BOOTSTRAP_COUNT, categories) line F1: of all drives, then of resamples that all variants share."""
    resamples = np.random.default_rng(0).integers(len(counts), size=(BOOTSTRAP_COUNT, len(counts)))
    totals = counts[np.vstack((np.arange(len(counts)), resamples))].sum(axis=1)
    return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)


def format_intervals(values):
    """Format the first row of ``values`` with the 95 % interval of the others."""
    lows, highs = np.percentile(values[1:], (2.5, 97.5), axis=0)
    return " | ".join(f"{x:.1f} ({low:.0f} to {high:.0f})" for x, low, high in zip(values[0], lows, highs, strict=True))


def print_ablation_table(arguments):
    """Double the steps until the full model passes ``MIN_DIVIDER_F1``, and train each variant on the same tiles."""
    drives, truths = read_real_drives(arguments.data, arguments.stride)

    def score_variant(name, steps):
        model = train_variant(arguments.output_directory, name, steps)
        return bootstrap_line_f1(count_line_matches(model, drives, truths))

    steps = arguments.steps
    while (full_f1 := score_variant("full", steps))[0, 0] <= MIN_DIVIDER_F1:
        print(f"{steps} steps: divider F1 {full_f1[0, 0]:.1f}", flush=True)
        steps *= 2
        if steps > MAX_ABLATION_STEPS:
            raise SystemExit(f"the full model did not pass a divider F1 of {MIN_DIVIDER_F1}")
    print(f"{steps} steps, {len(drives)} drives. Line F1 of the full model, then each variant's difference from it.\n")
    print("| Model | Divider | Boundary | Crossing |\n|---|---|---|---|")
    for name in ABLATIONS:
        values = full_f1 if name == "full" else score_variant(name, steps) - full_f1
        print(f"| {name} | {format_intervals(values)} |", flush=True)


def simulate_straight_road(length_km):
    """Return a drive along two dividers between two boundaries, with the default simulated detector's errors."""
    tangent = np.array([np.cos(ROAD_YAW_RAD), np.sin(ROAD_YAW_RAD)])
    normal = tangent[::-1] * (-1, 1)
    endpoints_m = np.outer((-100, 1000 * length_km + 100), tangent)
    elements = [lw.MapElement(name, endpoints_m + y_m * normal) for y_m, name in ROAD_CATEGORIES_BY_OFFSET_M.items()]
    odometry_m = np.arange(0, 1000 * length_km, 5.0)
    route = Route(build_planar_poses(*np.outer(tangent, odometry_m), ROAD_YAW_RAD), odometry_m / 10)
    (drive,) = observe_routes(World(lw.Map(elements)), [route], lw.Detector(), np.random.default_rng(0)).drives
    return drive


def print_length_table(_):
    model = load_model()
    lw.merge(simulate_straight_road(0.1), engine="llm", model=model)  # Warm-up.
    print("| km | Frames | Seconds | Seconds a km | Longest line, km | Lines |\n|---|---|---|---|---|---|")
    for length_km in (1, 10):
        drive = simulate_straight_road(length_km)
        start_s = time.perf_counter()
        map_ = lw.merge(drive, engine="llm", model=model)
        elapsed_s = time.perf_counter() - start_s
        longest_km = max(element.length_m for element in map_.elements) / 1000
        timings = f"{elapsed_s:.1f} | {elapsed_s / length_km:.1f}"
        print(f"| {length_km} | {len(drive):,} | {timings} | {longest_km:.2f} | {len(map_.elements)} |")


TABLES = {
    "accuracy": print_accuracy_table,
    "others": print_generalization_table,
    "ablations": print_ablation_table,
    "length": print_length_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument(
        "data", type=Path, nargs="?", default="../shared/data", help="the directory with real-drives/ and argoverse2/"
    )
    parser.add_argument(
        "--folder", dest="output_directory", type=Path, default="runs", help="the directory for the ablations' models"
    )
    parser.add_argument("--steps", type=int, default=64, help="the ablations' first number of steps in stage 2")
    parser.add_argument("--stride", type=int, default=3, help="the ablations score every this many real drives")
    arguments = parser.parse_args()
    TABLES[arguments.table](arguments)


if __name__ == "__main__":
    main()
