"""Compare generated towns with real ground-truth maps, each clipped to the windows of one 20 s drive.

python benchmarks/town_statistics.py ../shared/data
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import shapely

from laneweave.formats.maps.map_json import read_map
from laneweave.geometry.clipping import clip_map
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model import BOUNDARY, CROSSING, DIVIDER, Map, MapElement, World
from laneweave.model.arrays import Floats
from laneweave.simulation.town import generate_town
from laneweave.simulation.traffic import drive_route

# The other two sites are held out to evaluate the merger, so nothing here may be tuned on them.
SITES = {"boston-seaport": "Boston", "singapore-onenorth": "One-north"}
WINDOW_CORNERS_M = np.array([[30.0, 15.0], [-30.0, 15.0], [-30.0, -15.0], [30.0, -15.0]])
STEP_M = 2.0
MAX_SPACING_M = 15.0

Samples = dict[str, list[float]]


def sample_crops(world: World, rng: np.random.Generator, count: int) -> Iterator[Map]:
    """Yield the world's ground truth clipped to the windows of each of ``count`` random drives, like the real maps."""
    for _ in range(count):
        poses = drive_route(world, rng, duration_s=20.0, rate_hz=2.0)
        corners_m = WINDOW_CORNERS_M @ poses[:, :2, :2].transpose(0, 2, 1) + poses[:, None, :2, 3]
        region = shapely.union_all(shapely.polygons(corners_m))
        pieces = clip_map(world.truth, region).elements
        yield Map([MapElement(piece.category, piece.points[:, :2]) for piece in pieces], region_wkt=region.wkt)


def compute_curvatures_deg_m(points_m: Floats) -> Floats:
    """Return a line's absolute curvature in degrees per metre, every 2 m."""
    steps_m = np.diff(resample_by_spacing(points_m, STEP_M), axis=0)
    return np.degrees(np.abs(np.diff(np.unwrap(np.arctan2(steps_m[:, 1], steps_m[:, 0]))))) / STEP_M


def compute_spacings_m(points_m: Floats, other_lines: shapely.Geometry) -> Floats:
    """Return the distance to the next line on each side, every 4 m, where there is one within 15 m."""
    points_m = resample_by_spacing(points_m, 2 * STEP_M)
    normals = np.diff(points_m, axis=0)[:, ::-1] * (1, -1)
    normals = np.concatenate((normals, -normals)) / (np.tile(np.hypot(*normals.T), 2)[:, None] + 1e-9)
    midpoints_m = np.tile((points_m[1:] + points_m[:-1]) / 2, (2, 1))
    rays = shapely.linestrings(np.stack((midpoints_m + 0.3 * normals, midpoints_m + MAX_SPACING_M * normals), axis=1))
    distances_m = shapely.distance(shapely.points(midpoints_m), shapely.intersection(rays, other_lines))
    return distances_m[np.isfinite(distances_m)]


def measure_lines(crop: Map, category: str, samples: Samples) -> None:
    """Append the measurements of one category in one crop to ``samples``."""
    region = shapely.from_wkt(crop.region_wkt)
    hectares = region.area / 1e4
    elements = [element for element in crop.elements if element.category == category]
    samples[f"{category}: elements per hectare"].append(len(elements) / hectares)
    samples[f"{category}: metres per hectare"].append(sum(element.length_m for element in elements) / hectares)
    other_lines = shapely.MultiLineString([e.points for e in crop.elements if e.category != CROSSING])
    for element in elements:
        if category == CROSSING:
            box_m = shapely.get_coordinates(shapely.oriented_envelope(shapely.linestrings(element.points)))
            sides_m = np.hypot(*np.diff(box_m[:3], axis=0).T)
            samples[f"{category}: width, m"].append(sides_m.min())
            samples[f"{category}: length, m"].append(sides_m.max())
            continue
        samples[f"{category}: length, m"].append(element.length_m)
        samples[f"{category}: turning, degrees per m"].extend(compute_curvatures_deg_m(element.points))
        samples[f"{category}: gap to the next line, m"].extend(compute_spacings_m(element.points, other_lines))
        if category == DIVIDER:
            is_inside = region.boundary.distance(shapely.points(element.points[[0, -1]])) > 0.5
            samples["divider: ends inside the region, %"].extend(100.0 * is_inside)
        else:
            samples["boundary: closed islands, %"].append(100.0 * np.array_equal(*element.points[[0, -1]]))


def measure_crops(crops: Iterable[Map]) -> Samples:
    """Return the pooled measurements of all ``crops``, keyed by row label."""
    samples: Samples = defaultdict(list)
    for crop in crops:
        samples["region, hectares"].append(shapely.from_wkt(crop.region_wkt).area / 1e4)
        for category in (DIVIDER, BOUNDARY, CROSSING):
            measure_lines(crop, category, samples)
    return samples


def format_summary(name: str, values: list[float]) -> str:
    """Return the mean of a percentage, or the median and the 10th to 90th percentile of anything else."""
    if name.endswith("%"):
        return f"{np.mean(values):.0f}"
    low, median, high = np.percentile(values, (10, 50, 90))
    digits = 0 if median >= 10 or "per hectare" in name else 2 if high < 2 else 1
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_timings(town_count: int) -> None:
    """Print the processor time of a default town, of a drive through it, and of larger towns."""
    rng = np.random.default_rng(0)
    times_s = []
    for seed in range(town_count):
        start_s = time.process_time()
        world = generate_town(seed)
        built_s = time.process_time()
        drive_route(world, rng, duration_s=20.0, rate_hz=2.0)
        times_s.append((built_s - start_s, time.process_time() - built_s))
    print("\nMedian: {:.0f} ms a town, {:.1f} ms for its first drive".format(*1000 * np.median(times_s, axis=0)))
    for size_m in (800, 1600, 3200):
        start_s = time.process_time()
        generate_town(1, size_m=size_m)
        print(f"{size_m} m: {time.process_time() - start_s:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains real-drives/truth")
    parser.add_argument("--towns", type=int, default=150)
    arguments = parser.parse_args()
    real_crops = [read_map(path) for path in sorted(arguments.data.glob("real-drives/truth/*.json"))]
    if not real_crops:
        parser.error(f"{arguments.data} has no real-drives/truth/*.json")
    rng = np.random.default_rng(0)
    towns = map(generate_town, range(arguments.towns))
    columns = {"Towns": [crop for town in towns for crop in sample_crops(town, rng, 2)]}
    columns |= {name: [crop for crop in real_crops if crop.site == site] for site, name in SITES.items()}
    samples_by_column = [measure_crops(crops) for crops in columns.values()]
    print("| | " + " | ".join(f"{name} ({len(crops)} drives)" for name, crops in columns.items()) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for name in sorted(samples_by_column[0]):
        print(f"| {name} | " + " | ".join(format_summary(name, samples[name]) for samples in samples_by_column) + " |")
    print_timings(arguments.towns)


if __name__ == "__main__":
    main()
