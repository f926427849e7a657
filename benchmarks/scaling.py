"""Measure how merge time and memory grow with the length of a drive, and with the number of passes over one street.

    python benchmarks/scaling.py

The drives are simulated. Each case is read, merged and written in a separate process. Needs Linux.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from resource_usage import measure_call

import laneweave as lw
from laneweave.model.pose import build_planar_poses
from laneweave.simulation.fleet import observe_routes


def measure_case(warm_up_log: str, log: str) -> None:
    """Print the remaining cells of a table row."""

    def merge_log() -> None:
        drives = lw.read_drives(log)
        map_ = lw.merge(drives, align=False, passes=0)
        lw.write_map(map_, f"{log}.json")
        print(f"| {sum(map(len, drives)):,} | {map_.length_m / 1000:.1f} ", end="")

    lw.merge_files(warm_up_log, f"{log}.json")
    usage = measure_call(merge_log)
    print(f"| {usage.elapsed_s:.3f} | {usage.peak_mb:.0f} |")


def concatenate_drives(drives: list[lw.Drive]) -> lw.Drive:
    """Return one long drive, in which each of ``drives`` is translated so that no two overlap."""
    translated_drives = (
        replace(drive, site_from_ego=build_planar_poses(400.0 * i, 0, 0) @ drive.site_from_ego)
        for i, drive in enumerate(drives)
    )
    return lw.Drive.from_frames(frame for drive in translated_drives for frame in drive.frames())


def main() -> None:
    town = lw.generate_town(11)
    detector = lw.Detector()
    route = lw.simulate(town, drives=1, seed=11, detector=detector).routes[0]
    all_drives = observe_routes(town, [route] * 1000, detector, np.random.default_rng(0)).drives
    print("| Case | Frames | km of lines | Seconds | Extra MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        (warm_up_log,) = lw.write_drives(all_drives[:1], Path(directory, "warm-up.jsonl"))
        for case in ("Longer drive", "More passes"):
            for count in (1, 10, 100, 1000):
                drives = [concatenate_drives(all_drives[:count])] if case == "Longer drive" else all_drives[:count]
                (log,) = lw.write_drives(drives, Path(directory, "case.jsonl"))
                print(f"| {case}, {count}x ", end="", flush=True)
                subprocess.run([sys.executable, __file__, warm_up_log, log], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure_case(*sys.argv[1:])
    else:
        main()
