"""Floors on the metrics of benchmarks/lanes.py."""

import runpy
from collections import Counter
from pathlib import Path

import pytest
from exports.lanelet2_runner import needs_lanelet2

import laneweave as lw
from laneweave.geometry.clipping import parse_region


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/lanes.py"))


@needs_lanelet2
def test_boston_lanes_contain_held_out_drives_and_route_mapped_drives(shared, benchmark):
    drives = [drive for drive in lw.read_drives(shared / "data/real-drives/drives") if drive.site == "boston-seaport"]
    mapped = [drive for index, drive in enumerate(drives) if index % 5 != 4]
    truths = lw.read_truths(shared / "data/real-drives/truth")
    counts = benchmark["count_real_metrics"](lw.add_lanes(lw.merge(mapped), mapped), mapped, drives[4::5], truths)
    assert counts["in_lane_m"] > 0.8 * counts["overlap_m"] > 200
    assert counts["lane_keeping_routed"] > 0.9 * counts["lane_keeping"] > 25
    assert counts["routed"] < counts["moving"], "with no marks, a drive that changed lanes has no route"


def test_centerlines_match_argoverse_lanes(shared, benchmark):
    counts = Counter()
    for seed, path in enumerate(sorted(shared.glob("data/argoverse2/*/*-*"))):
        simulation = lw.simulate(lw.read_world(path), drives=8, seed=seed, detector=lw.Detector())
        map_ = lw.add_lanes(lw.merge(simulation.drives), simulation.drives)
        counts += benchmark["count_simulated_metrics"](map_, simulation.world, parse_region(simulation.truth))
    precision = counts["matched"] / counts["built"]
    recall = counts["recalled"] / counts["true"]
    assert 2 * precision * recall / (precision + recall) > 0.75
    assert counts["inferred_directed"] > 0.95 * counts["inferred_matched"]
    assert min(counts["matched_links"] / counts["links"], counts["recalled_links"] / counts["true_links"]) > 0.5
