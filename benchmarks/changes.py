"""Move, remove and add lines in simulated towns, and measure what `diff` finds after a few new passes.

    python benchmarks/changes.py [--km 8] [--first 200] [--passes 3]

Twenty old passes and the new ones follow one route with the mid-range simulated detector. Its systematic errors at each
position stay, and its detections along a changed line are shifted or deleted. A change counts as found if differences
of the right kind cover half of it. A difference is a false positive unless half of it lies along a change.
"""

import argparse
import itertools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

import laneweave as lw
from laneweave.fleet.map_diff import compare_maps
from laneweave.geometry.polyline import compute_arc_lengths_m, find_true_runs, resample_by_spacing
from laneweave.simulation.faulty_fleets import shift_timestamps
from laneweave.simulation.fleet import observe_routes

OLD_PASS_COUNT = 20
KINDS = ("moved", "removed", "added")
EDIT_RADIUS_M = 1.3
MIN_CHANGE_SEPARATION_M = 25.0
YEAR_NS = 365 * 86_400 * 10**9


class RoadChange(NamedTuple):
    kind: str
    category: str
    line: shapely.LineString
    shift_m: np.ndarray
    """The (2,) displacement in the site frame. Only a move uses it."""


def to_line_string(element):
    return shapely.LineString(element.points[:, :2])


def compute_coverage(line, other, radius_m):
    """Return the fraction of ``line`` that lies within ``radius_m`` of ``other``."""
    points = shapely.points(resample_by_spacing(shapely.get_coordinates(line), 1.0))
    return shapely.dwithin(points, other, radius_m).mean()


def sample_changes(truth, old_map, route, rng):
    """Change isolated painted lines that lie within 10 m of ``route`` and are in ``old_map``."""
    changes = []
    for index in rng.permutation(len(truth.elements)).tolist():
        element = truth.elements[index]
        category = element.category
        line = to_line_string(element)
        if category == "boundary" or line.length < 10 or compute_coverage(line, route, 10.0) < 0.9:
            continue
        mapped = shapely.MultiLineString([e.points[:, :2] for e in old_map.elements if e.category == category])
        others = shapely.MultiLineString(
            [e.points[:, :2] for e in truth.elements if e.category == category and e is not element]
        )
        if compute_coverage(line, mapped, 1.0) < 0.8 or compute_coverage(line, others, 2.8) >= 0.1:
            continue
        if all(line.distance(change.line) > MIN_CHANGE_SEPARATION_M for change in changes):
            kind = KINDS[rng.integers(category == "ped_crossing", 3)]  # Crossings are not moved.
            chord_m = element.points[-1, :2] - element.points[0, :2]
            signed_shift_m = rng.choice((-1, 1)) * rng.uniform(0.8, 1.5)
            shift_m = signed_shift_m * chord_m[::-1] * (-1, 1) / (np.hypot(*chord_m) + 1e-9)
            changes.append(RoadChange(kind, category, line, shift_m))
    return changes


def edit_element(element, site_from_ego, changes, is_new):
    """Return the pieces of a detection that remain before the changes, or after them if ``is_new``."""
    rotation = site_from_ego[:2, :2]
    points_m = resample_by_spacing(element.points, 1.0)
    site_points = shapely.points(points_m[:, :2] @ rotation.T + site_from_ego[:2, 3])
    keep_mask = np.ones(len(points_m), bool)
    for change in changes:
        if change.category != element.category:
            continue
        is_on_line = shapely.dwithin(site_points, change.line, EDIT_RADIUS_M)
        if change.kind == "moved":
            points_m[is_on_line, :2] += is_new * change.shift_m @ rotation
        elif is_new == (change.kind == "removed"):
            keep_mask &= ~is_on_line if change.category == "divider" else is_on_line.mean() < 0.4
    min_point_count = 1 if keep_mask.all() else 4
    return [replace(element, points=points_m[run]) for run in find_true_runs(keep_mask, min_point_count)]


def edit_drive(drive, changes, is_new):
    """Apply ``edit_element`` to the detections near a change, and move the timestamps to calendar time."""
    drive = shift_timestamps(drive, 50 * YEAR_NS)
    changes = [change for change in changes if is_new == (change.kind != "added")]
    if not changes:
        return drive
    lines = drive.lines
    line_indices = np.repeat(np.arange(len(lines)), np.diff(lines.offsets))
    site_lines = shapely.linestrings(drive.site_points_m()[:, :2], indices=line_indices)
    changed = shapely.MultiLineString([change.line for change in changes])
    shapely.prepare(changed)
    is_near = shapely.dwithin(changed, site_lines, EDIT_RADIUS_M)
    frames = []
    for index, frame in enumerate(drive.frames()):
        elements = []
        for element, needs_edit in zip(frame.elements, is_near[lines.frame_ids == index], strict=True):
            elements += edit_element(element, frame.pose.site_from_ego, changes, is_new) if needs_edit else [element]
        frames.append(replace(frame, elements=elements))
    return lw.Drive.from_frames(frames, name=drive.name, site=drive.site)


def simulate_scene(seed, new_pass_count):
    """Return the old and new drives, the changes between them, and the route's length in kilometres."""
    town = lw.generate_town(seed)
    detector = lw.Detector()
    rng = np.random.default_rng(seed)
    route = lw.simulate(town, drives=1, seed=seed, detector=detector, duration_s=60).routes[0]
    simulation = observe_routes(town, [route] * (OLD_PASS_COUNT + new_pass_count), detector, rng)
    route_m = route.site_from_ego[:, :2, 3]
    unchanged_map = lw.merge(simulation.drives[:OLD_PASS_COUNT], align=False)
    changes = sample_changes(simulation.truth, unchanged_map, shapely.LineString(route_m), rng)
    drives = [edit_drive(drive, changes, index >= OLD_PASS_COUNT) for index, drive in enumerate(simulation.drives)]
    return drives, changes, compute_arc_lengths_m(route_m)[-1] / 1000


def count_matches(differences, changes):
    """Count the changes of each kind, those of them that were found, and the false differences."""
    counts = Counter()
    for change in changes:
        reported = [to_line_string(d) for d in differences if (d.kind, d.category) == (change.kind, change.category)]
        counts[change.kind] += 1
        counts[f"{change.kind} found"] += int(
            compute_coverage(change.line, shapely.MultiLineString(reported), 2.5) >= 0.5
        )
    for difference in differences:
        changed = shapely.MultiLineString([change.line for change in changes if change.category == difference.category])
        counts["false"] += int(compute_coverage(to_line_string(difference), changed, 3.0) < 0.5)
    return counts


def print_row(name, counts):
    cells = [f"{counts[f'{kind} found']} of {counts[kind]}" for kind in KINDS]
    cells += [counts["false"], counts["old revisions"]]
    print(f"| {name} | {counts['km']:.1f} | {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--km", type=float, default=8.0, help="add towns until their routes are this long")
    parser.add_argument("--first", type=int, default=200, help="the first seed. Parameters were tuned below 200")
    parser.add_argument("--passes", type=int, default=3, help="the number of new passes")
    arguments = parser.parse_args()
    print("| Town | km | Moved | Removed | Added | False | Revisions in the old map |\n|---|---|---|---|---|---|---|")
    totals = Counter()
    for seed in itertools.count(arguments.first):
        drives, changes, length_km = simulate_scene(seed, arguments.passes)
        old_map = lw.merge(drives[:OLD_PASS_COUNT])
        differences, _ = compare_maps(old_map, lw.merge(drives))
        counts = count_matches(differences, changes)
        counts.update({"km": length_km, "old revisions": len(old_map.history.revisions)})
        print_row(seed, counts)
        totals.update(counts)
        if totals["km"] >= arguments.km:
            break
    print_row("All", totals)
    print(f"Found {sum(totals[f'{kind} found'] for kind in KINDS) / sum(totals[kind] for kind in KINDS):.0%}")


if __name__ == "__main__":
    main()
