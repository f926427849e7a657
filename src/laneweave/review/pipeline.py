"""The validation of one map: all checks, and their findings in order of severity."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from laneweave.model import Drive, Map
from laneweave.model.review import Finding, Validation
from laneweave.review.agreement import measure_agreement
from laneweave.review.coverage import compute_coverage, find_low_coverage, measure_length_by_passes_m
from laneweave.review.doubt import compute_element_doubts
from laneweave.review.element_checks import find_element_faults, find_suspected_changes
from laneweave.review.geometry_checks import find_invalid_elements, find_invalid_lanes, has_usable_points
from laneweave.review.lane_checks import find_lane_faults
from laneweave.review.samples import LineSamples


def validate_map(
    map_: Map, drives: Iterable[Drive] | None = None, edit_conflicts: Iterable[Finding] = ()
) -> Validation:
    """Check ``map_``, and compare it with ``drives``, whose poses must be aligned with it, if they are not ``None``."""
    map_ = replace(map_, elements=tuple(map_.elements))  # A store's elements are built on each access.
    findings = [*find_invalid_elements(map_), *find_invalid_lanes(map_), *edit_conflicts]
    elements = [
        element if has_usable_points(element) else replace(element, points=np.empty((0, 2)))
        for element in map_.elements
    ]
    map_ = replace(map_, elements=elements)
    map_.check_length("the map")
    samples = LineSamples.from_lines([element.points for element in elements])
    categories = [element.category for element in elements]
    agreement = None if drives is None else measure_agreement(samples, categories, drives)
    doubts = compute_element_doubts(elements, samples, agreement)
    coverage = [] if agreement is None else compute_coverage(samples, agreement, doubts.doubts)
    findings += find_suspected_changes(map_.history)
    findings += find_element_faults(elements, samples, doubts)
    findings += find_lane_faults(map_, samples)
    findings += find_low_coverage(coverage)
    return Validation(
        findings=tuple(sorted(findings, key=lambda finding: -finding.severity)),
        site=map_.site,
        reference=map_.reference,
        element_doubts=doubts.doubts,
        coverage=tuple(coverage),
        length_by_passes_m=() if agreement is None else measure_length_by_passes_m(samples, agreement),
        dropped=map_.dropped,
    )
