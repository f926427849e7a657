"""How many drives saw each part of a map, and where one more pass would help most."""

from collections.abc import Iterator

import numpy as np

from laneweave.model.arrays import Floats
from laneweave.model.review import COVERAGE_CELL_M, CoverageCell, Finding, FindingKind
from laneweave.review.agreement import Agreement
from laneweave.review.samples import LineSamples

MAX_LISTED_CELL_COUNT = 10
MIN_LISTED_GAIN_M = 2.0
MAX_COVERAGE_SEVERITY = 0.5
PASS_WEIGHT = 3.0
"""The observation weight that one pass gives a line beside the vehicle."""


def compute_coverage(samples: LineSamples, agreement: Agreement, doubts: Floats) -> list[CoverageCell]:
    """Return the grid cells that hold elements, by descending gain. ``doubts`` has one entry per element."""
    # One more pass would supply this fraction of all the evidence for a sample.
    new_fractions = PASS_WEIGHT / (PASS_WEIGHT + agreement.weights)
    gains_m = samples.lengths_m * doubts[samples.line_indices] * new_fractions
    cells, cell_indices = np.unique(np.floor(samples.points_m / COVERAGE_CELL_M), axis=0, return_inverse=True)
    pass_counts = np.bincount(cell_indices, agreement.pass_counts) / np.bincount(cell_indices)
    rows = zip(
        ((cells + 0.5) * COVERAGE_CELL_M).tolist(),
        pass_counts.tolist(),
        np.bincount(cell_indices, samples.lengths_m).tolist(),
        np.bincount(cell_indices, gains_m).tolist(),
        strict=True,
    )
    coverage = [
        CoverageCell(x_m, y_m, round(pass_count), round(length_m, 1), round(gain_m, 2))
        for (x_m, y_m), pass_count, length_m, gain_m in rows
    ]
    return sorted(coverage, key=lambda cell: -cell.gain_m)


def measure_length_by_passes_m(samples: LineSamples, agreement: Agreement) -> tuple[float, ...]:
    """Return the length of the elements that 0, 1, 2, and 3 or more drives saw."""
    return tuple(np.bincount(np.minimum(agreement.pass_counts, 3), samples.lengths_m, 4).round(1).tolist())


def find_low_coverage(coverage: list[CoverageCell]) -> Iterator[Finding]:
    """Yield the first cells of ``coverage``, in which another pass would help most."""
    for cell in coverage[:MAX_LISTED_CELL_COUNT]:
        if cell.gain_m >= MIN_LISTED_GAIN_M:
            message = f"Another pass would help: {cell.length_m:.0f} m of lines, mean number of passes {cell.passes}"
            severity = MAX_COVERAGE_SEVERITY * cell.gain_m / (cell.gain_m + COVERAGE_CELL_M / 2)
            yield Finding(FindingKind.LOW_COVERAGE, severity, message, np.array([[cell.x_m, cell.y_m]]))
