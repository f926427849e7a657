"""The time and peak memory of a command, or of a call in this process. Needs Linux."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class ResourceUsage(NamedTuple):
    elapsed_s: float
    cpu_s: float
    peak_mb: float


def measure_command(*arguments: object) -> ResourceUsage:
    """Run ``laneweave``. Memory is the peak of all its processes together."""
    command_line = [Path(sys.executable).with_name("laneweave"), *map(str, arguments)]
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as stderr:
        started_s = time.perf_counter()
        started_cpu_s = _get_children_cpu_s()
        command = psutil.Popen(command_line, stdout=subprocess.DEVNULL, stderr=stderr)
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = (command, *command.children(recursive=True))
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
            with suppress(psutil.TimeoutExpired):
                command.wait(0.02 + min((time.perf_counter() - started_s) / 50, 0.1))
        if command.returncode:
            stderr.seek(0)
            sys.exit(stderr.read())
    return ResourceUsage(time.perf_counter() - started_s, _get_children_cpu_s() - started_cpu_s, peak_bytes / 2**20)


def measure_call(function, *arguments: object) -> ResourceUsage:
    """Call ``function``. Memory is this process's peak above its resident size before the call."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before_mb = _read_memory_mb("VmRSS")
    started_s = time.perf_counter()
    started_cpu_s = time.process_time()
    function(*arguments)
    elapsed_s = time.perf_counter() - started_s
    return ResourceUsage(elapsed_s, time.process_time() - started_cpu_s, _read_memory_mb("VmHWM") - before_mb)


def _get_children_cpu_s() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


def _read_memory_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
