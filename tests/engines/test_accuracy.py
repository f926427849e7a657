"""Lower bounds on the accuracy of the learned and geometric engines, in percent."""

from typing import NamedTuple

import pytest

import laneweave as lw


class Floors(NamedTuple):
    line_f1: float
    two_way_f1: float
    ap: float


# One point under the figures in docs/results.md.
REAL_FLOORS = {
    "learned": {
        "divider": Floors(72.7, 66.5, 62.7),
        "boundary": Floors(63.2, 59.8, 58.8),
        "ped_crossing": Floors(61.8, 60.1, 67.9),
    },
    "geometric": {
        "divider": Floors(70.2, 65.4, 58.7),
        "boundary": Floors(61.4, 58.4, 55.5),
        "ped_crossing": Floors(58.9, 57.7, 63.4),
    },
}
# Two points under the measured figures, because the simulator's output differs slightly between CPUs.
SIMULATED_FLOORS = {
    "learned": {
        "divider": Floors(72.5, 65.8, 59.6),
        "boundary": Floors(59.9, 55.8, 53.0),
        "ped_crossing": Floors(62.8, 61.4, 64.5),
    },
    "geometric": {
        "divider": Floors(60.1, 48.4, 41.2),
        "boundary": Floors(52.2, 47.7, 41.7),
        "ped_crossing": Floors(56.1, 55.2, 58.2),
    },
}


@pytest.fixture(scope="session")
def simulations():
    return [
        lw.simulate(lw.generate_town(seed, size_m=350), drives=4, seed=seed, detector=lw.Detector())
        for seed in range(12)
    ]


def find_violations(report, floors_by_category):
    """Return a description of every metric that does not reach its floor."""
    violations = []
    for category, floors in floors_by_category.items():
        row = report[category]
        for metric, actual, floor in zip(Floors._fields, (row.line_f1, row.two_way_f1, row.ap), floors, strict=True):
            if not actual >= floor:
                violations.append(f"{category} {metric}: {actual:.1f} < {floor}")
    return violations


def test_merge_reaches_accuracy_floors_on_real_drives(merge, engine_name, shared):
    directory = shared / "data/real-drives"
    maps = {drive.name: merge(drive) for drive in lw.read_drives(directory / "drives")}
    assert find_violations(lw.evaluate(maps, directory / "truth"), REAL_FLOORS[engine_name]) == []


def test_merge_reaches_accuracy_floors_on_simulated_drives(merge, engine_name, simulations):
    drives = [drive for simulation in simulations for drive in simulation.drives]
    truths = [truth for simulation in simulations for truth in simulation.drive_truths]
    maps = {str(index): merge(drive) for index, drive in enumerate(drives)}
    report = lw.evaluate(maps, dict(zip(maps, truths, strict=True)))
    assert find_violations(report, SIMULATED_FLOORS[engine_name]) == []
