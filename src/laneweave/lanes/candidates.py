"""Undirected lane candidates from the gaps between the map's lines."""

from collections.abc import Sequence

import numpy as np

from laneweave.geometry.complex_plane import to_complex
from laneweave.geometry.polyline import find_true_runs
from laneweave.lanes.centerlines import (
    DEFAULT_HALF_WIDTH_M,
    LEFT,
    MIN_LANE_VERTICES,
    OUTWARD_ROTATIONS,
    RIGHT,
    Centerline,
    build_centerline,
    build_vertex_tree,
    concatenate_centerlines,
    split_by_centerline,
    stack_xyz,
)
from laneweave.lanes.line_index import CandidateIndex, is_parallel
from laneweave.lanes.road_surface import RoadSurface
from laneweave.model.arrays import Floats

MIN_WIDTH_M = 2.4
MAX_WIDTH_M = 5.4
MAX_SINGLE_LANE_WIDTH_M = 7.2
MAX_KERB_LANE_WIDTH_M = 8.0
"""A lane along a boundary may include parked cars. In a still wider strip, the lane gets the default width."""
MAX_CENTRE_OFFSET_M = 2.4
"""Vehicles keep within this distance of a divider or the middle of a street, however wide their lane is."""
MIN_STREET_OFFSET_M = 1.3
PARKED_KERB_OFFSET_M = 3.2
MIN_TWO_LANE_WIDTH_M = 6.0
MAX_STREET_WIDTH_M = 16.0
MIN_SEPARATION_M = 2.3
MIN_KERB_DISTANCE_M = 1.15
COINCIDENT_LINE_M = 0.3
MAX_LATERAL_STEP_M = 0.5


def propose_marked_candidates(surface: RoadSurface) -> tuple[list[Centerline], list[Centerline]]:
    """Return the lanes along dividers, in strips of a regular width and in wider ones. Most are proposed twice."""
    lines = surface.lines
    vertices = lines.resampled.vertices
    on_divider = lines.is_divider[lines.vertex_lines]
    regular = []
    wide = []
    for side in (LEFT, RIGHT):
        hits = lines.find_lateral_lines(vertices, side, COINCIDENT_LINE_M, MAX_STREET_WIDTH_M)
        width_m = np.minimum(hits.distances_m, MAX_STREET_WIDTH_M)
        hits_divider = lines.is_divider[hits.line_indices]
        # A wide gap between dividers is several lanes whose dividers were not detected.
        lane_counts = np.where(width_m <= MAX_SINGLE_LANE_WIDTH_M, 1, np.round(width_m / (2 * DEFAULT_HALF_WIDTH_M)))
        kerb_offsets_m = np.where(
            width_m <= MAX_KERB_LANE_WIDTH_M, np.minimum(width_m / 2, MAX_CENTRE_OFFSET_M), DEFAULT_HALF_WIDTH_M
        )
        offsets_m = np.where(hits_divider, width_m / lane_counts / 2, kerb_offsets_m)
        # An edge line may lie on its kerb, or just past it. The far side of that kerb is not road.
        kerb = surface.boundaries.find_lateral_lines(vertices, side, -2 * COINCIDENT_LINE_M, COINCIDENT_LINE_M)
        is_off_road = surface.classify_hit_sides(kerb, -OUTWARD_ROTATIONS[side] * vertices["direction"]) < 0
        fits = on_divider & (width_m >= MIN_WIDTH_M) & ~is_off_road
        is_regular = width_m <= np.where(hits_divider, MAX_WIDTH_M, np.inf)
        regular += _offset_lines(lines.resampled, side, np.where(fits & is_regular, offsets_m, np.nan))
        wide += _offset_lines(lines.resampled, side, np.where(fits & ~is_regular, offsets_m, np.nan))
        has_middle_lane = fits & hits_divider & (lane_counts >= 3) & is_parallel(hits, vertices)
        wide += _offset_lines(lines.resampled, side, np.where(has_middle_lane, 3 * offsets_m, np.nan))
    return regular, wide


def propose_unmarked_candidates(surface: RoadSurface) -> list[Centerline]:
    """Return one or two lanes for each street that has boundaries on both sides and no divider."""
    boundaries = surface.boundaries
    vertices = boundaries.resampled.vertices
    candidates = []
    for side in (LEFT, RIGHT):
        hits = surface.lines.find_lateral_lines(vertices, side, COINCIDENT_LINE_M, MAX_STREET_WIDTH_M)
        width_m = np.minimum(hits.distances_m, MAX_STREET_WIDTH_M)
        near_sides = surface.road_sides[boundaries.vertex_lines, side]
        far_sides = surface.classify_hit_sides(hits, OUTWARD_ROTATIONS[side] * vertices["direction"])
        # A street has road on the inner side of both its boundaries. A block or an island has none.
        is_street = surface.lines.is_boundary[hits.line_indices] & is_parallel(hits, vertices)
        is_street &= (near_sides > 0) & (far_sides > 0) & (width_m >= 2 * DEFAULT_HALF_WIDTH_M - COINCIDENT_LINE_M)
        offsets_m = width_m / 2 - (width_m >= MIN_TWO_LANE_WIDTH_M) * compute_street_offsets_m(width_m)
        candidates += _offset_lines(boundaries.resampled, side, np.where(is_street, offsets_m, np.nan))
    return candidates


def compute_street_offsets_m(widths_m: Floats) -> Floats:
    """Return the distance of the two lanes of an unmarked street from its middle, which leaves room to park."""
    return np.clip(widths_m / 2 - PARKED_KERB_OFFSET_M, MIN_STREET_OFFSET_M, MAX_CENTRE_OFFSET_M)


def _offset_lines(lines: CandidateIndex, side: int, offsets_m: Floats) -> list[Centerline]:
    """Return the smooth runs of the curves that are offset from ``lines``. An offset of NaN ends a run."""
    vertices = lines.vertices
    normals = OUTWARD_ROTATIONS[side] * vertices["direction"]
    centres_m = stack_xyz(vertices["position_m"] + normals * offsets_m, vertices["z_m"])
    steps_m = np.diff(to_complex(centres_m)) / vertices["direction"][1:]
    # Inside a tight bend the offset curve runs backwards.
    is_smooth = (steps_m.real > 0.3) & (np.abs(steps_m.imag) < MAX_LATERAL_STEP_M)
    is_smooth &= np.diff(lines.centerline_indices) == 0
    return [
        build_centerline(centres_m[run.start : run.stop + 1], smoothing_m=2.0)
        for run in find_true_runs(is_smooth, MIN_LANE_VERTICES - 1)
    ]


def remove_narrow_parts(candidates: Sequence[Centerline], surface: RoadSurface) -> list[Centerline]:
    """Return the candidates less their ends that run into a kerb, as those of a tapering strip do."""
    vertices = concatenate_centerlines(candidates)
    is_clear = np.abs(surface.measure_clearances_m(vertices["position_m"], vertices["z_m"])) >= MIN_KERB_DISTANCE_M
    parts = []
    for candidate, mask in zip(candidates, split_by_centerline(is_clear, candidates), strict=True):
        rows = np.flatnonzero(mask)
        if len(rows) >= MIN_LANE_VERTICES:
            parts.append(candidate[rows[0] : rows[-1] + 1])
    return parts


def suppress_overlaps(candidates: Sequence[Centerline], accepted: Sequence[Centerline] = ()) -> list[Centerline]:
    """Greedy non-maximum suppression of vertices: ``accepted`` has priority, then the candidates by length."""
    candidates = sorted(candidates, key=len, reverse=True)
    vertices = concatenate_centerlines(candidates)
    tree = build_vertex_tree(vertices)
    is_free = np.ones(len(vertices), dtype=bool)

    def suppress_neighbours(centerline: Centerline) -> None:
        pairs = build_vertex_tree(centerline).sparse_distance_matrix(tree, MIN_SEPARATION_M, output_type="ndarray")
        is_aligned = np.abs((centerline["direction"][pairs["i"]] / vertices["direction"][pairs["j"]]).real) > 0.7
        is_free[pairs["j"][is_aligned]] = False

    suppress_neighbours(concatenate_centerlines(accepted))
    survivors = []
    for candidate, mask in zip(candidates, split_by_centerline(is_free, candidates), strict=True):
        for run in find_true_runs(mask, MIN_LANE_VERTICES):
            survivors.append(candidate[run])
            suppress_neighbours(candidate[run])
    return survivors
