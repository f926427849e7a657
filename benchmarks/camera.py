"""Evaluate the small camera model on held-out rendered towns, and print the tables of docs/camera.md.

    python benchmarks/camera.py gain rendered [--model camera]
    python benchmarks/camera.py helpers rendered [--model camera] [--baseline alone]
    python benchmarks/camera.py merging rendered [--model camera]
    python benchmarks/camera.py components rendered [--folder runs] [--steps N]

``rendered`` is the output of `laneweave simulate-cameras`. Intervals are 95 % bootstrap intervals over the test towns,
each with all of its scenes. Gains are relative to each table's first row, on the same bootstrap samples.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from accuracy import print_accuracy_row
from PIL import Image

import laneweave as lw
from laneweave.camera.checkpoint import load_model
from laneweave.camera.elements import build_drives
from laneweave.camera.frame_index import FrameIndex
from laneweave.camera.inference import FramePredictor, resolve_segmenter
from laneweave.camera.surface_maps import create_surface_source
from laneweave.evaluation.frame_matching import FrameMatches, compute_pooled_ap
from laneweave.evaluation.frame_metrics import match_drive_frames
from laneweave.evaluation.pairing import clip_truth_per_drive, compute_drive_coverage
from laneweave.model.categories import KNOWN_CATEGORIES

BOOTSTRAP_SAMPLE_COUNT = 200
COMPONENT_SETTINGS = {
    "Single vehicle": {"fusion": "none"},
    "Naive fusion": {"fusion": "naive"},
    "CVA": {"fusion": "cva"},
    "CVA + SNF, Soft-LSS semantics": {"semantic_pooling": "soft"},
    "CVA + SNF, Hard-LSS semantics": {},
}
POSE_NOISE_STDS = {"0.02 rad": (0, 0, 0.02), "0.05 rad": (0, 0, 0.05), "0.5 m": (0.5, 0.5, 0), "1 m": (1, 1, 0)}


class Evaluator:
    """Evaluates one model with different helpers. Each frame is encoded once for all table rows."""

    def __init__(self, model, logs):
        self.frame_index = FrameIndex(logs, model.settings.window)
        segmenter = resolve_segmenter(model, None)
        surface_source = create_surface_source(logs, segmenter, model.settings) if segmenter else None
        self.predictor = FramePredictor(model, self.frame_index, surface_source=surface_source)
        self.truths = {log.site: log.truth() for log in logs}
        frame_count = len(self.frame_index)
        self.batches = np.array_split(np.arange(frame_count), -(-frame_count // self.predictor.batch_size))

    def rank_candidates(self, pose_noise=None):
        """Return the (F, 8) candidate ids by descending selector score, and ``pose_noise`` in the same order."""
        candidate_ids = self.frame_index.candidates
        if pose_noise is None:
            pose_noise = np.zeros((*candidate_ids.shape, 3))
        order = np.concatenate([self.predictor.rank_candidates(batch, pose_noise[batch]) for batch in self.batches])
        return np.take_along_axis(candidate_ids, order, 1), np.take_along_axis(pose_noise, order[..., None], 1)

    def predict_drives(self, helper_ids, pose_noise=None):
        if pose_noise is None:
            pose_noise = np.zeros((*helper_ids.shape, 3))
        frame_elements = []
        for batch in self.batches:
            frame_elements += self.predictor.predict_elements(batch, helper_ids[batch], pose_noise[batch])
        return build_drives(self.frame_index.logs, frame_elements)

    def compute_aps(self, helper_ids, pose_noise=None):
        """Return (1 + bootstrap samples, categories) AP in percent. The first row is for all towns."""
        drives = self.predict_drives(helper_ids, pose_noise)
        coverages, _ = compute_drive_coverage(drives, self.truths, self.frame_index.window)
        match_lists = defaultdict(list)
        for coverage in coverages:
            for category, matches in match_drive_frames(coverage):
                match_lists[coverage.drive.site, category].append(matches)
        matches_by_key = {key: concatenate_matches(match_list) for key, match_list in match_lists.items()}

        def compute_ap(towns, category):
            matches = [matches_by_key[town, category] for town in towns if (town, category) in matches_by_key]
            return 100 * compute_pooled_ap(matches).mean()

        towns = sorted(self.truths)
        samples = [towns, *np.random.default_rng(0).choice(towns, (BOOTSTRAP_SAMPLE_COUNT, len(towns))).tolist()]
        return np.array([[compute_ap(sample, category) for category in KNOWN_CATEGORIES] for sample in samples])


def concatenate_matches(matches):
    is_true_positive, scores, truth_counts = zip(*matches, strict=True)
    return FrameMatches(np.concatenate(is_true_positive), np.concatenate(scores), sum(truth_counts))


def format_interval(values, sign=""):
    """Format the estimate ``values[0]`` with the 95 % interval of the bootstrap values after it."""
    lower, upper = np.percentile(values[1:], (2.5, 97.5))
    return f"{values[0]:{sign}.1f} ({lower:{sign}.1f} to {upper:{sign}.1f})"


def print_table(title, rows):
    print(f"\n| {title} | AP | mAP | Gain |\n|---|---|---|---|")
    baseline = None
    for name, aps in rows:
        mean_aps = aps.mean(1)
        if baseline is None:
            baseline = mean_aps
            gain = ""
        else:
            gain = format_interval(mean_aps - baseline, "+")
        category_aps = " / ".join(f"{ap:.1f}" for ap in aps[0])
        print(f"| {name} | {category_aps} | {format_interval(mean_aps)} | {gain} |", flush=True)


def replace_images_with_blank(logs, directory):
    shots = logs[0].frames[0].shots
    path = Path(directory, "blank.png")
    Image.new("RGB", (shots[0].width_px, shots[0].height_px), "gray").save(path)
    blank_shots = tuple(replace(shot, image=path) for shot in shots)
    return [replace(log, frames=tuple(replace(frame, shots=blank_shots) for frame in log.frames)) for log in logs]


def print_gain_table(arguments, logs):
    """Print the mAP alone, and with two helpers by each policy."""
    evaluator = Evaluator(load_model(arguments.model), logs)
    ranked_ids, _ = evaluator.rank_candidates()
    helper_ids_by_name = {
        "K = 0": ranked_ids[:, :0],
        "K = 2, `closest`": evaluator.frame_index.select_closest_helpers(2),
        "K = 2, `ovs`": ranked_ids[:, :2],
    }
    print_table("Helpers", ((name, evaluator.compute_aps(ids)) for name, ids in helper_ids_by_name.items()))


def print_helper_tables(arguments, logs):
    """Print the paper's Tables 4 to 6, with a control row for blank images."""
    model = load_model(arguments.model)
    evaluator = Evaluator(model, logs)
    frame_index = evaluator.frame_index
    rng = np.random.default_rng(0)
    ranked_ids, _ = evaluator.rank_candidates()
    no_helpers = ranked_ids[:, :0]

    aps_by_count = {k: evaluator.compute_aps(ranked_ids[:, :k]) for k in (0, 1, 2, 3, 5, 7)}
    rows = [(f"K = {k}", aps) for k, aps in aps_by_count.items()]
    with TemporaryDirectory() as directory:
        blank_evaluator = Evaluator(model, replace_images_with_blank(logs, directory))
        rows.append(("K = 0, blank images", blank_evaluator.compute_aps(no_helpers)))
    if arguments.baseline:
        rows.insert(
            0, ("Single-vehicle model", Evaluator(load_model(arguments.baseline), logs).compute_aps(no_helpers))
        )
    print_table("Helpers", rows)

    random_aps = [evaluator.compute_aps(frame_index.select_random_helpers(2, rng)) for _ in range(2)]
    rows = [
        ("`closest`", evaluator.compute_aps(frame_index.select_closest_helpers(2))),
        ("`random`, mean of 2 draws", np.mean(random_aps, 0)),
        ("Random among the 8 candidates", evaluator.compute_aps(rng.permuted(frame_index.candidates, axis=1)[:, :2])),
        ("`ovs`", aps_by_count[2]),
    ]
    print_table("Policy, K = 2", rows)

    rows = [("None", aps_by_count[2])]
    for name, stds in POSE_NOISE_STDS.items():
        helper_ids, pose_noise = evaluator.rank_candidates(rng.normal(size=(*ranked_ids.shape, 3)) * stds)
        rows.append((name, evaluator.compute_aps(helper_ids[:, :2], pose_noise[:, :2])))
    print_table("Deviation of helpers' poses", rows)


def print_merging_table(arguments, logs):
    """Evaluate the merge engines, without retraining, on the model's drive logs."""
    model = load_model(arguments.model)
    site_truths = {log.site: log.truth() for log in logs}
    print("| Input | Merger | Line F1 | Two-way F1 | AP |\n|---|---|---|---|---|")
    for k in (0, 2):
        drives = lw.perceive(logs, model=model, k=k)
        coverages, _ = compute_drive_coverage(drives, site_truths, model.settings.window)
        truths = clip_truth_per_drive(coverages)
        for engine in ("geometric", "learned"):
            maps = {drive.name: lw.merge(drive, engine=engine) for drive in drives}
            print_accuracy_row(f"K = {k}", engine, maps, truths)


def print_component_table(arguments, logs):
    """Print Table 3. Each variant fine-tunes one single-vehicle model equally long. Existing models are reused."""
    training_logs = lw.read_camera_logs(arguments.root, split="train")
    start_directory = arguments.output_directory / "single"
    if not start_directory.exists():
        lw.train_camera(training_logs, start_directory, steps={"fusion": 0, "selection": 0})
    steps = {"encoder": 0, "single": 0, "selection": 0} | ({"fusion": arguments.steps} if arguments.steps else {})

    def iterate_rows():
        for name, settings in COMPONENT_SETTINGS.items():
            directory = arguments.output_directory / ("-".join(settings.values()) or "full")
            if not directory.exists():
                lw.train_camera(training_logs, directory, steps=steps, settings=settings, start=start_directory)
            model = load_model(directory)
            evaluator = Evaluator(model, logs)
            shuffled_ids = np.random.default_rng(0).permuted(evaluator.frame_index.candidates, axis=1)
            helper_count = 0 if model.settings.fusion == "none" else 2
            yield name, evaluator.compute_aps(shuffled_ids[:, :helper_count])

    print_table("Model, with 2 random candidates", iterate_rows())


def main():
    tables = {
        "gain": print_gain_table,
        "helpers": print_helper_tables,
        "merging": print_merging_table,
        "components": print_component_table,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("root", type=Path)
    parser.add_argument("--model", type=Path, help="output of `laneweave train camera` (default: the shipped model)")
    parser.add_argument("--baseline", type=Path, help="a model trained for as many steps with --set fusion=none")
    parser.add_argument("--folder", dest="output_directory", type=Path, default="runs", help="for the component models")
    parser.add_argument("--steps", type=int, help="fusion steps of each component model (default: the preset's)")
    arguments = parser.parse_args()
    tables[arguments.table](arguments, lw.read_camera_logs(arguments.root, split="val"))


if __name__ == "__main__":
    main()
