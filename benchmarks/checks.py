"""Measure the checks of single drives on real and simulated detections, and print the tables of docs/checks.md.

python benchmarks/checks.py ../shared/data [--simulations 60]
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import laneweave as lw
from laneweave.fleet.screening.pipeline import screen_drive
from laneweave.fleet.screening.time_offset import shift_poses
from laneweave.simulation.faults import CONVENTION_FAULTS, delay_detections

TUNING_SITES = ("boston-seaport", "singapore-onenorth")
MIN_TRAVEL_M = 20.0
FRAME_INTERVAL_S = 0.5


def is_moving(drive):
    """Return whether the vehicle ends at least ``MIN_TRAVEL_M`` from its start."""
    return np.linalg.norm(drive.site_from_ego[-1, :2, 3] - drive.site_from_ego[0, :2, 3]) >= MIN_TRAVEL_M


def print_valid_row(label, drives):
    """Print how many valid drives the checks refuse or change."""
    counts = Counter()
    for drive in drives:
        screened, finding = screen_drive(drive)
        counts["drives"] += 1
        counts["refused"] += screened is None
        counts["jumps"] += screened is not None and len(screened) < len(drive)
        counts["offsets"] += bool(finding and finding.time_offset_s)
    print(f"| {label} | {' | '.join(map(str, counts.values()))} |", flush=True)


def iterate_simulated_drives(count):
    """Yield four drives for each of ``count`` random detectors. A third have pose error, a tenth the paper preset."""
    towns = [lw.generate_town(seed) for seed in range(3)]
    for seed in range(300, 300 + count):
        preset = "realistic" if seed % 10 else "paper"
        pose_error_m = (1, 3, 8, 20)[seed // 3 % 4] if seed % 3 == 1 else 0
        yield from lw.simulate(towns[seed % 3], seed=seed, drives=4, preset=preset, pose_error_m=pose_error_m).drives


def print_fault_rows(drives):
    """Print for each fault how many drives are refused, and how often the cause is named, and named first."""
    for phrase, add_fault in CONVENTION_FAULTS.items():
        findings = [screen_drive(add_fault(drive), correct_time_offset=False).finding for drive in drives]
        faults = [finding.fault for finding in findings if finding]
        named_count = sum(phrase in fault for fault in faults)
        first_count = sum(phrase in fault.partition(". Or ")[0] for fault in faults)
        held_out_count = sum(finding.site not in TUNING_SITES for finding in findings if finding)
        print(f"| {phrase} | {len(faults)} | {named_count} | {first_count} | {held_out_count} |", flush=True)


def format_line_f1(drives, truths, *, align):
    """Merge each drive alone, and return the line F1 of the three categories."""
    report = lw.evaluate({drive.name: lw.merge(drive, align=align) for drive in drives}, truths)
    return " / ".join(f"{report[name].line_f1:.1f}" for name in ("divider", "boundary", "ped_crossing"))


def add_time_offset(drive, offset_s):
    """Put the poses of a chronological drive ``offset_s`` ahead of its detections."""
    if not offset_s % FRAME_INTERVAL_S:
        return delay_detections(drive, round(offset_s / FRAME_INTERVAL_S))
    times_s = (drive.timestamps_ns - drive.timestamps_ns[0]) / 1e9
    return replace(drive, site_from_ego=shift_poses(drive.site_from_ego, times_s, -offset_s))


def print_offset_row(drives, truth_directory, offset_s):
    """Print how many time offsets are found, their error, and their effect on the maps of those drives."""
    results = [(drive, screen_drive(drive).finding) for drive in (add_time_offset(d, offset_s) for d in drives)]
    corrected = [drive for drive, finding in results if finding and finding.time_offset_s]
    errors_s = [abs(finding.time_offset_s - offset_s) for _, finding in results if finding and finding.time_offset_s]
    refused_count = sum(bool(finding and finding.fault) for _, finding in results)
    truths = {drive.name: lw.read_map(truth_directory / f"{drive.name}.json") for drive in corrected}
    print(
        f"| {offset_s:+g} s | {len(corrected)} | {refused_count} | {np.median(errors_s):.2f}, {max(errors_s):.2f} s "
        f"| {format_line_f1(corrected, truths, align=False)} | {format_line_f1(corrected, truths, align=True)} |",
        flush=True,
    )


def measure_cpu_ms(function, drives):
    """Return the mean CPU time of ``function`` per drive, after one call to load the kernels."""
    function(drives[0])
    start_s = time.process_time()
    for drive in drives:
        function(drive)
    return (time.process_time() - start_s) / len(drives) * 1000


def main():
    """Print all tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--simulations", type=int, default=60)
    arguments = parser.parse_args()
    drives = lw.read_drives(arguments.data / "real-drives/drives")
    moving = [drive for drive in drives if is_moving(drive)]
    print("| Valid input | Drives | Refused | With a pose jump | With a time offset |")
    print_valid_row("Real", [*drives, *lw.read_drives(arguments.data / "openpilot/drive.jsonl")])
    print_valid_row("Real, without timestamps", [replace(drive, timestamps_ns=None) for drive in drives])
    print_valid_row("Real, every fourth frame", [drive.take(np.arange(0, len(drive), 4)) for drive in drives])
    print_valid_row("Simulated", iterate_simulated_drives(arguments.simulations))
    held_out_count = sum(drive.site not in TUNING_SITES for drive in moving)
    print(
        f"\n| Fault | Refused, of {len(moving)} | Cause named | Named first | Refused, of {held_out_count} held out |"
    )
    print_fault_rows(moving)
    print(f"\n| Offset | Corrected, of {len(moving)} | Refused | Median and maximum error | Line F1 before | After |")
    for offset_s in (-0.5, 0.3, 0.5, 0.75, 1.0):
        print_offset_row(moving, arguments.data / "real-drives/truth", offset_s)
    print(f"\nChecks: {measure_cpu_ms(screen_drive, drives):.2f} ms, merge: {measure_cpu_ms(lw.merge, drives):.1f} ms")


if __name__ == "__main__":
    main()
