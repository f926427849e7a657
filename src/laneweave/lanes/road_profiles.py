"""Cross sections of the road at samples of the lane candidates: its kerbs, medians and adjacent lanes."""

from typing import NamedTuple

import numpy as np

from laneweave.lanes.centerlines import LEFT, NO_LINE, OUTWARD_ROTATIONS, RIGHT, Vertices
from laneweave.lanes.line_index import CandidateIndex, is_parallel
from laneweave.lanes.road_surface import MAX_ROAD_WIDTH_M, RoadSurface
from laneweave.model.arrays import Bools, Floats, Ints

MAX_MEDIAN_WIDTH_M = 14.0
MAX_BARE_MEDIAN_WIDTH_M = 7.0
"""A wider strip between two boundaries is a median only if lanes are mapped beyond it."""
MAX_NEIGHBOUR_DISTANCE_M = 20.0


class RoadProfiles(NamedTuple):
    """The cross sections at N vertices. Arrays of the shape (N, 2) are indexed by side."""

    vertices: Vertices
    candidate_indices: Ints
    kerb_distances_m: Floats
    """(N, 2) to the edge of the carriageway, infinite where no parallel boundary is mapped."""
    outer_lane_distances_m: Floats
    """(N, 2) to the outermost parallel candidate of the carriageway, which is zero for that candidate itself."""
    has_median: Bools
    """(N, 2) whether another carriageway lies beyond that edge."""
    neighbours: Ints
    """(N, 2) the nearest parallel candidate, which may lie beyond a median, or ``NO_LINE``."""
    neighbour_distances_m: Floats
    neighbour_signs: Ints
    """(N, 2) 1 if the neighbour's vertices run in the same direction, and -1 otherwise."""


def measure_road_profiles(candidates: CandidateIndex, surface: RoadSurface) -> RoadProfiles:
    """Return the cross section at every vertex of ``candidates``."""
    vertices = candidates.vertices
    columns = [_measure_side(candidates, side, surface) for side in (LEFT, RIGHT)]
    return RoadProfiles(vertices, candidates.centerline_indices, *map(np.column_stack, zip(*columns, strict=True)))


def _measure_side(candidates: CandidateIndex, side: int, surface: RoadSurface) -> tuple[np.ndarray, ...]:
    vertices = candidates.vertices
    normals = OUTWARD_ROTATIONS[side] * vertices["direction"]
    kerbs = surface.boundaries.find_lateral_lines(vertices, side, 0.0, MAX_ROAD_WIDTH_M)
    has_kerb = is_parallel(kerbs, vertices)
    beyond_m = vertices["position_m"] + normals * np.where(has_kerb, kerbs.distances_m + 0.05, 0.0)
    far_kerbs = surface.boundaries.find_nearest_hits(beyond_m, MAX_BARE_MEDIAN_WIDTH_M * normals, vertices["z_m"])
    far_lanes = candidates.find_nearest_hits(beyond_m, MAX_MEDIAN_WIDTH_M * normals, vertices["z_m"])
    has_median = has_kerb & (is_parallel(far_kerbs, vertices) | is_parallel(far_lanes, vertices))
    lanes = candidates.find_lateral_lines(vertices, side, 1.0, MAX_NEIGHBOUR_DISTANCE_M)
    has_neighbour = is_parallel(lanes, vertices) & (lanes.line_indices != candidates.centerline_indices)
    depths_m = np.minimum(kerbs.distances_m, MAX_NEIGHBOUR_DISTANCE_M)
    crossed = candidates.cast_rays(vertices["position_m"], depths_m * normals, vertices["z_m"])
    outer_lane_distances_m = np.zeros(len(vertices))
    np.maximum.at(outer_lane_distances_m, crossed.ray_indices, crossed.distances_m * is_parallel(crossed, vertices))
    return (
        np.where(has_kerb, kerbs.distances_m, np.inf),
        outer_lane_distances_m,
        has_median,
        np.where(has_neighbour, lanes.line_indices, NO_LINE),
        np.where(has_neighbour, lanes.distances_m, np.inf),
        np.where((lanes.line_directions / vertices["direction"]).real > 0, 1, -1),
    )
