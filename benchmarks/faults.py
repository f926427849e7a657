"""Add a minority of faulty drives to good fleets, and print the change in line F1 for each fault.

    python benchmarks/faults.py [--first 100] [--count 12]      six good and three faulty passes in simulated towns
    python benchmarks/faults.py --data ../shared/data --count 3  47 good and 12 faulty real drives in Boston

Each seed is one fleet. The counts of matched lines are pooled over the fleets, as in every other line F1. The first
two rows are controls without a fault, which show how far any further drives move a single small map.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import laneweave as lw
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.faulty_fleets import FLEET_FAULTS, shift_timestamps, simulate_route_fleet, translate_poses

MAX_LOSS = 2.0
REAL_FAULTY_COUNT = 12
REAL_DELAY_NS = 400 * 86_400 * 10**9
CONTROLS = {
    "no fault": lambda drive: drive,
    "no fault, 5 cm off": partial(translate_poses, translation_m=(0.03, -0.04, 0)),
}


class Fleet(NamedTuple):
    good_drives: list[lw.Drive]
    extra_drives: list[lw.Drive]
    truths: dict[str, lw.Map]
    """Each is compared with the map clipped to its region."""


def build_simulated_fleets(seeds):
    for good_drives, extra_drives, truth in map(simulate_route_fleet, seeds):
        yield Fleet(good_drives, extra_drives, {"route": truth})


def build_real_fleets(seeds, data_directory):
    """Yield random splits of Boston's drives. Each is scored on the ground of its good drives."""
    drives = [
        drive for drive in lw.read_drives(data_directory / "real-drives/drives") if drive.site == "boston-seaport"
    ]
    truths = lw.read_truths(data_directory / "real-drives/truth")
    for seed in seeds:
        indices = np.random.default_rng(seed).choice(len(drives), REAL_FAULTY_COUNT, replace=False)
        good_drives = [drive for index, drive in enumerate(drives) if index not in indices]
        extra_drives = [shift_timestamps(drives[index], REAL_DELAY_NS) for index in indices]
        yield Fleet(good_drives, extra_drives, {drive.name: truths[drive.name] for drive in good_drives})


def compute_line_f1(maps, fleets):
    """Return the line F1 by category, pooled over ``fleets``. It is NaN for a category without truth."""
    truths = {
        f"{index} {name}": replace(truth, site=str(index))
        for index, fleet in enumerate(fleets)
        for name, truth in fleet.truths.items()
    }
    report = lw.evaluate({str(index): map_ for index, map_ in enumerate(maps)}, truths)
    return np.array([report[name].line_f1 if name in report.categories else np.nan for name in KNOWN_CATEGORIES])


def score_maps(maps, fleets):
    """Return the pooled line F1 as the first row, and then that of each fleet."""
    rows = [compute_line_f1([map_], [fleet]) for map_, fleet in zip(maps, fleets, strict=True)]
    return np.array([compute_line_f1(maps, fleets), *rows])


def format_changes(changes):
    return " / ".join(f"{change:+.1f}" for change in changes.round(1) + 0.0)


def main():
    faults = CONTROLS | FLEET_FAULTS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the directory that contains real-drives/")
    parser.add_argument("--first", type=int, default=100, help="the first seed. Parameters were tuned below 100")
    parser.add_argument("--count", type=int, default=12, help="the number of fleets")
    parser.add_argument("--fault", action="append", choices=faults, help="repeatable. By default, all")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    fleets = list(build_real_fleets(seeds, arguments.data) if arguments.data else build_simulated_fleets(seeds))
    good_maps = [lw.merge(fleet.good_drives) for fleet in fleets]
    good_scores = score_maps(good_maps, fleets)
    print("Line F1 of the good drives:", " / ".join(f"{score:.1f}" for score in good_scores[0]))
    print(f"| Fault | Pooled change | Worst fleet | Fleets that lose over {MAX_LOSS:g} | New revisions |")
    print("|---|---|---|---|---|")
    for name in arguments.fault or faults:
        maps = [lw.merge([*fleet.good_drives, *map(faults[name], fleet.extra_drives)]) for fleet in fleets]
        changes = score_maps(maps, fleets) - good_scores
        losing_count = (changes[1:] < -MAX_LOSS).any(axis=1).sum()
        revision_count = sum(
            max(0, len(map_.history.revisions) - len(good_map.history.revisions))
            for map_, good_map in zip(maps, good_maps, strict=True)
        )
        cells = (format_changes(changes[0]), format_changes(np.fmin.reduce(changes[1:])), losing_count, revision_count)
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
