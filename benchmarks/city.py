"""Time the commands on a simulated city, at a tenth of its size and in full, and then add one drive to its store.

    python benchmarks/city.py DIRECTORY [--frames 1000000]

The city consists of copies of four simulated towns, each with 100 drives of 40 frames. Every copy has its own
rotation, and every drive its own pose error of 0.5 m, so no two tiles are alike. The logs take 3 GB in DIRECTORY, and
each store 2 GB. Memory is the peak of the sum over all of a command's processes.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from resource_usage import measure_command

import laneweave as lw
from laneweave.geometry.polyline import compute_arc_lengths_m
from laneweave.model.pose import build_planar_poses, compute_yaws_rad

TEMPLATE_COUNT = 4
DRIVES_PER_TOWN = 100
FRAMES_PER_DRIVE = 40
TOWN_SPACING_M = 520.0
TOWNS_PER_ROW = 16
FIRST_NS = 1_700_000_000 * 10**9
HOUR_NS = 3600 * 10**9
FRAME_INTERVAL_NS = 5 * 10**8


class DriveTemplate(NamedTuple):
    town_from_ego: np.ndarray
    encoded_elements: list[msgspec.Raw]
    """The JSON of each frame's elements, which all copies share."""


def encode_elements(frame):
    records = [
        {"category": element.category, "score": round(element.score, 3), "points": element.points[:, :2].round(2)}
        for element in frame.elements
    ]
    return msgspec.Raw(msgspec.json.encode(records, enc_hook=np.ndarray.tolist))


def simulate_town(seed):
    drives = lw.simulate(drives=DRIVES_PER_TOWN, seed=seed, detector=lw.Detector()).drives
    return [DriveTemplate(drive.site_from_ego, list(map(encode_elements, drive.frames()))) for drive in drives]


def write_town(path, templates, town_index):
    """Write a copy of ``templates`` as one drive log, and return the distance driven in metres."""
    rng = np.random.default_rng(town_index)
    row, column = divmod(town_index, TOWNS_PER_ROW)
    city_from_town = build_planar_poses(TOWN_SPACING_M * column, TOWN_SPACING_M * row, rng.uniform(0, 2 * np.pi))
    distance_m = 0.0
    with path.open("wb") as file:
        for drive_index, template in enumerate(templates):
            poses = build_planar_poses(*rng.normal(0, 0.5, 2), 0) @ city_from_town @ template.town_from_ego
            distance_m += compute_arc_lengths_m(poses[:, :2, 3])[-1]
            start_ns = FIRST_NS + int(rng.integers(9000)) * HOUR_NS
            planar_poses = np.column_stack((poses[:, :2, 3], compute_yaws_rad(poses))).round(4).tolist()
            for frame_index, (x_m, y_m, yaw_rad) in enumerate(planar_poses):
                frame = {
                    "drive": f"{path.stem}-{drive_index}",
                    "site": "city",
                    "timestamp_ns": start_ns + frame_index * FRAME_INTERVAL_NS,
                    "pose": {"x": x_m, "y": y_m, "yaw": yaw_rad},
                    "elements": template.encoded_elements[frame_index],
                }
                file.write_weights(msgspec.json.encode(frame) + b"\n")
    return distance_m


def write_city(logs, late_logs):
    """Write a town to each of ``logs`` and one more drive to each of ``late_logs``. Return the metres of the former."""
    towns = [simulate_town(100 + index) for index in range(TEMPLATE_COUNT)]
    logs[0].parent.mkdir(parents=True, exist_ok=True)
    for index, log in enumerate(late_logs):
        write_town(log, [towns[index][index + 1]], index)
    return sum(write_town(log, towns[index % TEMPLATE_COUNT], index) for index, log in enumerate(logs))


def print_usage_row(case, *arguments):
    usage = measure_command(*arguments)
    print(f"| {case} | {usage.elapsed_s:.1f} | {usage.cpu_s:.0f} | {usage.peak_mb:,.0f} |", flush=True)


def compute_size_mb(paths):
    return sum(path.stat().st_size for path in paths) >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--frames", type=int, default=1_000_000)
    arguments = parser.parse_args()
    directory = arguments.directory
    town_count = arguments.frames // (DRIVES_PER_TOWN * FRAMES_PER_DRIVE)
    logs = [directory / "logs" / f"{index:04d}.jsonl" for index in range(town_count)]
    late_logs = [directory / f"late-{index}.jsonl" for index in range(TEMPLATE_COUNT)]
    summary_path = directory / f"{town_count}-towns.json"
    store_path = directory / f"{town_count}-towns.store"
    if not summary_path.exists():
        distance_m = write_city(logs, late_logs)
        summary_path.write_text(json.dumps({"km driven": round(distance_m / 1000)}))
    if not store_path.exists():
        lw.MapStore(store_path).add(logs)

    print("| Command | Seconds | Core-seconds | Peak MB |\n|---|---|---|---|")
    print_usage_row("`merge`, a tenth", "merge", *logs[: town_count // 10], "-o", directory / "tenth.json")
    print_usage_row("`merge`", "merge", *logs, "-o", directory / "city.json")
    for log in late_logs:
        print_usage_row("`store add`, one more drive", "store", "add", store_path, log)
        lw.MapStore(store_path).remove(f"{log.stem}-0")
    print_usage_row("`store export`", "store", "export", store_path, "-o", directory / "city.json")
    store_mb = compute_size_mb(store_path.rglob("*"))
    print(f"{summary_path.read_text()}; logs: {compute_size_mb(logs):,} MB; store: {store_mb:,} MB")


if __name__ == "__main__":
    main()
