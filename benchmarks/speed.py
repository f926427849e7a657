"""Time the engines on one core, beside any other merger that runs as a command.

    python benchmarks/speed.py DRIVES_DIR --peer 'python my_peer.py {drives} {out}'

A peer reads a directory of drive logs and writes its maps to a directory. Every command is timed on the first drive
and on all drives, and the difference is divided by the number of other drives. That includes reading and writing, and
excludes start-up.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

LANEWEAVE = shlex.quote(str(Path(sys.executable).with_name("laneweave")))
MERGE_COMMAND = LANEWEAVE + " merge {drives} --per-drive -o {out}"


class Timing(NamedTuple):
    one_drive_s: float
    all_drives_s: float


def time_command_s(command: str, drives_directory: Path, **environment: str) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [
            argument.replace("{drives}", str(drives_directory)).replace("{out}", output_directory)
            for argument in shlex.split(command)
        ]
        start_s = time.perf_counter()
        subprocess.run(arguments, check=True, capture_output=True, env=os.environ | environment)
        return time.perf_counter() - start_s


def time_python_api_ms(logs: list[Path], engine: str) -> float:
    """Return the mean time to read, merge and write one drive in a warm process."""
    import laneweave as lw

    with tempfile.TemporaryDirectory() as output_directory:
        lw.merge(lw.read_drives(logs[0]), engine=engine)
        start_s = time.perf_counter()
        for log in logs:
            lw.write_map(lw.merge(lw.read_drives(log), engine=engine), Path(output_directory, f"{log.stem}.json"))
        return 1000 * (time.perf_counter() - start_s) / len(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drives", type=Path, help="a directory of at least two drive logs")
    parser.add_argument("--peer", help="a command that contains {drives} and {out}")
    parser.add_argument("--repeats", type=int, default=5, help="the median of this many runs is reported")
    arguments = parser.parse_args()
    logs = sorted(arguments.drives.glob("*.jsonl"))
    repeats = range(arguments.repeats)
    if len(logs) < 2:
        parser.error(f"{arguments.drives} must hold at least 2 drive logs, got {len(logs)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    commands = {"learned": MERGE_COMMAND, "geometric": MERGE_COMMAND + " --engine geometric"}
    if arguments.peer:
        commands["peer"] = arguments.peer

    timings: dict[str, list[Timing]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as empty_cache:
        one_drive = Path(directory)
        shutil.copy(logs[0], one_drive)
        print(f"very first run: {time_command_s(MERGE_COMMAND, one_drive, NUMBA_CACHE_DIR=empty_cache):.1f} s")
        print(f"--help: {median(time_command_s(LANEWEAVE + ' --help', Path()) for _ in repeats):.2f} s")
        # The commands are interleaved, so that drift in the machine's speed affects all equally.
        for _ in repeats:
            for name, command in commands.items():
                timing = Timing(time_command_s(command, one_drive), time_command_s(command, arguments.drives))
                timings[name].append(timing)

    per_drive_ms = {
        name: 1000 * median(run.all_drives_s - run.one_drive_s for run in runs) / (len(logs) - 1)
        for name, runs in timings.items()
    }
    for name, runs in timings.items():
        one_drive_s = median(run.one_drive_s for run in runs)
        text = f"{name}: one drive in {one_drive_s:.2f} s, then {per_drive_ms[name]:.1f} ms a drive"
        if name != "peer":
            text += f" ({median(time_python_api_ms(logs, name) for _ in repeats):.1f} ms through Python)"
            if arguments.peer:
                text += f", {per_drive_ms['peer'] / per_drive_ms[name]:.1f}x the peer's speed"
        print(text)


if __name__ == "__main__":
    main()
