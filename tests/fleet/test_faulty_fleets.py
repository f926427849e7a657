"""A minority of faulty drives does not lower the accuracy of a good fleet's map.

One line is up to 25 points of F1 in one of these maps, so the counts are pooled over the fleets of consecutive seeds.
``benchmarks/faults.py`` does the same with more seeds, and with real drives.
"""

from dataclasses import replace

import numpy as np
import pytest
from fleet.streets import DAY_NS

import laneweave as lw
from laneweave.model.categories import KNOWN_CATEGORIES
from laneweave.simulation.faulty_fleets import FLEET_FAULTS, shift_timestamps, simulate_route_fleet

MAX_F1_LOSS = 2.0
SEEDS = range(4)


@pytest.fixture(scope="module")
def fleets():
    return {str(seed): simulate_route_fleet(seed, good_count=5) for seed in SEEDS}


@pytest.fixture(scope="module")
def min_line_f1(fleets):
    line_f1 = compute_line_f1(merge_fleets(fleets, lambda _: []), fleets)
    assert (line_f1 > 80).all()
    return line_f1 - MAX_F1_LOSS


def merge_fleets(fleets, build_extra_drives):
    return {name: lw.merge(fleet.good_drives + build_extra_drives(fleet)) for name, fleet in fleets.items()}


def compute_line_f1(maps, fleets):
    """Score each map as a site's map, which is clipped to the region that the truth covers."""
    report = lw.evaluate(maps, {f"route {name}": replace(fleet.truth, site=name) for name, fleet in fleets.items()})
    return np.array([report[category].line_f1 for category in KNOWN_CATEGORIES])


@pytest.mark.parametrize(("fault", "shift_days"), [*((fault, 0) for fault in FLEET_FAULTS), ("10 m off", -100)])
def test_faulty_minority_does_not_lower_line_f1(fleets, min_line_f1, fault, shift_days):
    def build_faulty_drives(fleet):
        return [shift_timestamps(FLEET_FAULTS[fault](drive), shift_days * DAY_NS) for drive in fleet.extra_drives]

    maps = merge_fleets(fleets, build_faulty_drives)
    assert (compute_line_f1(maps, fleets) >= min_line_f1).all()
    for name, map_ in maps.items():
        good_names = {drive.name for drive in fleets[name].good_drives}
        assert not map_.history.revisions
        assert not good_names & {alignment.drive for alignment in map_.alignments if alignment.misfit}


def test_copies_of_a_drive_do_not_lower_line_f1(fleets, min_line_f1):
    def build_copies(fleet):
        return [replace(shift_timestamps(fleet.good_drives[-1], day * DAY_NS), name=f"copy-{day}") for day in range(4)]

    assert (compute_line_f1(merge_fleets(fleets, build_copies), fleets) >= min_line_f1).all()
