"""Measure how well ``validate`` ranks the false elements of real maps, and how ``label`` scores against the detector.

Usage: python benchmarks/review.py REAL_DRIVES MAPS [--only ranking|labels], where REAL_DRIVES has drives/ and truth/,
and MAPS is the output of ``laneweave merge REAL_DRIVES/drives -o MAPS``.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from scipy.spatial import KDTree

import laneweave as lw
from laneweave.geometry.polyline import resample_by_spacing

SITE_GROUPS = {
    "Settings chosen": ("boston-seaport", "singapore-onenorth"),
    "Held out": ("singapore-hollandvillage", "singapore-queenstown"),
}
SITE_GROUPS["All"] = (*SITE_GROUPS["Settings chosen"], *SITE_GROUPS["Held out"])
REVIEWED_FRACTION = 0.2
MATCH_DISTANCE_M = 1.0
MIN_MATCHED_FRACTIONS = (0.5, 0.75)
"""An element is false if less than this fraction of it lies near a true line of its category."""


def measure_matched_fractions(map_: lw.Map, truths: list[lw.Map]) -> np.ndarray:
    """Return the fraction of each element's length inside the truths' regions that is near a true line."""
    region = shapely.union_all([shapely.make_valid(shapely.from_wkt(truth.region_wkt)) for truth in truths])
    shapely.prepare(region)
    true_elements = [element for truth in truths for element in truth.elements]
    trees = {
        category: KDTree(
            np.vstack([resample_by_spacing(e.points, 0.1) for e in true_elements if e.category == category])
        )
        for category in {element.category for element in true_elements}
    }
    fractions = []
    for element in map_.elements:
        points_m = resample_by_spacing(element.points[:, :2], 0.25)
        is_inside = shapely.contains_xy(region, *points_m.T)
        points_m = points_m[is_inside] if is_inside.any() else points_m
        fractions.append((trees[element.category].query(points_m)[0] < MATCH_DISTANCE_M).mean())
    return np.array(fractions)


def get_element_severities(map_: lw.Map, validation: lw.Validation) -> np.ndarray:
    """Return the severity of each element's worst finding, which is the order that a reviewer meets them in."""
    severities = {finding.element_id: finding.severity for finding in reversed(validation.findings)}
    return np.array([severities.get(element.id, 0.0) for element in map_.elements])


def print_rankings(maps: dict[str, lw.Map], drives: list[lw.Drive], truths: dict[str, lw.Map]) -> None:
    rows = {}
    for site, map_ in maps.items():
        site_drives = [drive for drive in drives if drive.site == site]
        rows[site] = [
            measure_matched_fractions(map_, [truth for truth in truths.values() if truth.site == site]),
            [-element.score for element in map_.elements],
            get_element_severities(map_, lw.validate(map_)),
            get_element_severities(map_, lw.validate(map_, drives=site_drives)),
        ]
    print("| Sites | Elements | False below | False | Score alone | validate | With drives |")
    for name, sites in SITE_GROUPS.items():
        fractions, *rankings = np.hstack([rows[site] for site in sites])
        worst = [np.argsort(-ranking, kind="stable")[: int(REVIEWED_FRACTION * len(fractions))] for ranking in rankings]
        for min_fraction in MIN_MATCHED_FRACTIONS:
            is_false = fractions < min_fraction
            recalls = " | ".join(f"{is_false[indices].sum() / is_false.sum():.0%}" for indices in worst)
            print(f"| {name} | {len(fractions)} | {min_fraction:.0%} | {is_false.sum()} | {recalls} |")


def print_label_scores(maps: dict[str, lw.Map], drives: list[lw.Drive], truths: dict[str, lw.Map]) -> None:
    labeled = lw.label(maps, drives)
    print(f"{sum(map(len, labeled))} of {sum(map(len, drives))} frames have labels. Dropped: {labeled.dropped}")
    trusted = []
    for drive in labeled:
        indices = [index for index, values in drive.lines.attributes.items() if "doubtful" not in values]
        trusted.append(replace(drive, lines=drive.lines.take(np.array(indices, np.int64))))
    print("| Sites | Lines | Divider | Boundary | Crossing | mAP |")
    for name in ("All", "Held out"):
        sites = SITE_GROUPS[name]
        for title, source in (("Detector", drives), ("Labels", labeled), ("Without the doubtful", trusted)):
            report = lw.evaluate_frames([drive for drive in source if drive.site in sites], truths, window="60x30")
            cells = " | ".join(f"{scores.ap:.1f}" for scores in (*report.categories.values(), report.overall))
            print(f"| {name} | {title} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_drives", type=Path)
    parser.add_argument("maps", type=Path)
    parser.add_argument("--only", choices=("ranking", "labels"))
    arguments = parser.parse_args()
    maps = {site: lw.read_map(arguments.maps / f"{site}.json") for site in SITE_GROUPS["All"]}
    inputs = (maps, lw.read_drives(arguments.real_drives / "drives"), lw.read_truths(arguments.real_drives / "truth"))
    if arguments.only != "labels":
        print_rankings(*inputs)
    if arguments.only != "ranking":
        print_label_scores(*inputs)


if __name__ == "__main__":
    main()
