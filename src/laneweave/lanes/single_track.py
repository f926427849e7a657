"""Single-track streets, on which both directions use the same strip between the kerbs."""

from collections.abc import Sequence

import numpy as np

from laneweave.lanes.candidates import MIN_TWO_LANE_WIDTH_M
from laneweave.lanes.centerlines import LEFT, RIGHT, Centerline, concatenate_centerlines, split_by_centerline
from laneweave.lanes.road_surface import RoadSurface

MAX_CENTRE_OFFSET_M = 0.8
"""A candidate further from the middle of a narrow street is one of its two lanes."""
MIN_SINGLE_TRACK_FRACTION = 0.5


def select_single_tracks(candidates: Sequence[Centerline], surface: RoadSurface) -> list[Centerline]:
    """Return the candidates that mostly lie midway between two boundaries with no room for a second lane."""
    vertices = concatenate_centerlines(candidates)
    left_m, right_m = (
        surface.boundaries.find_lateral_lines(vertices, side, 0.0, MIN_TWO_LANE_WIDTH_M).distances_m
        for side in (LEFT, RIGHT)
    )
    is_single_track = left_m + right_m < MIN_TWO_LANE_WIDTH_M
    is_single_track &= np.maximum(left_m, right_m) < np.minimum(left_m, right_m) + 2 * MAX_CENTRE_OFFSET_M
    return [
        candidate
        for candidate, mask in zip(candidates, split_by_centerline(is_single_track, candidates), strict=True)
        if mask.mean() >= MIN_SINGLE_TRACK_FRACTION
    ]
