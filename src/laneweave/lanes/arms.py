"""Lane candidates in side roads of which the map has only the first metres: two kerbs that turn away and end."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from laneweave.geometry.complex_plane import Complexes, compute_directions
from laneweave.geometry.jit import Record
from laneweave.lanes.candidates import MIN_WIDTH_M, compute_street_offsets_m
from laneweave.lanes.centerlines import (
    LEFT,
    OUTWARD_ROTATIONS,
    RIGHT,
    Centerline,
    build_centerline,
    collect_endpoints,
    get_points_m,
    stack_xyz,
)
from laneweave.lanes.curves import MIN_CLEARANCE_M
from laneweave.lanes.line_index import CandidateIndex, compute_facing_sides
from laneweave.lanes.road_surface import MIN_OPEN_GAP_M, RoadSurface

MIN_ARM_WIDTH_M = 3.2
MAX_ARM_WIDTH_M = 22.0
MAX_UNMARKED_WIDTH_M = 15.0
MAX_FLARE_RAD = np.radians(100)
PERPENDICULAR_WEIGHT = 4.0
MIN_FACING_COSINE = 0.45
MIN_TWO_LANE_WIDTH_M = 5.0
"""Most side roads are two-way, so they get two lanes from a smaller width than a long street does."""
MAX_CROSSING_DISTANCE_M = 10.0
MIN_CROSSING_COSINE = np.cos(np.radians(40))
ARM_SEARCH_M = 12.0
INNER_LENGTH_M = 2.0
OUTER_LENGTH_M = 4.0
"""The lanes reach this far from the narrowest cross section, towards the junction and away from it."""


def propose_arm_candidates(accepted: Sequence[Centerline], surface: RoadSurface) -> list[Centerline]:
    """Return short lanes across the road at each open end of a boundary that faces another boundary."""
    boundaries = surface.boundaries.resampled
    endpoints = collect_endpoints(boundaries.centerlines)
    index = CandidateIndex(accepted)
    candidates = []
    for row, endpoint in enumerate(endpoints):
        if abs(endpoint["position_m"] - endpoints[row ^ 1]["position_m"]) < MIN_OPEN_GAP_M:
            continue
        line = surface.boundaries.vertex_lines[boundaries.offsets[row // 2]]
        for side in (LEFT, RIGHT):
            # The outward direction at the start of a line swaps its sides.
            if surface.road_sides[line, side if row % 2 else 1 - side] > 0:
                far_vertex = _find_facing_kerb(endpoint, side, surface)
                axis = None if far_vertex is None else _estimate_axis(endpoint, far_vertex, side, index, surface)
                if far_vertex is not None and axis is not None:
                    candidates += _build_arm_lanes(endpoint, far_vertex, axis, surface)
    return candidates


def _find_facing_kerb(endpoint: Record, side: int, surface: RoadSurface) -> Record | None:
    """Return the nearest boundary vertex across the road, with its direction pointing out of the arm."""
    boundaries = surface.boundaries.resampled
    rows = np.array(boundaries.tree.query_ball_point(get_points_m(endpoint)[0], MAX_ARM_WIDTH_M), dtype=np.int64)
    vertices = boundaries.vertices[rows]
    chords_m = vertices["position_m"] - endpoint["position_m"]
    directions = compute_directions(chords_m)
    facing_sides = compute_facing_sides(vertices["direction"], directions)
    fits = (directions / (OUTWARD_ROTATIONS[side] * endpoint["direction"])).real > MIN_FACING_COSINE
    fits &= (np.abs((directions / vertices["direction"]).imag) > MIN_FACING_COSINE) & (np.abs(chords_m) > 1)
    if not fits.any():
        return None
    nearest = np.flatnonzero(fits)[np.abs(chords_m[fits]).argmin()]
    is_road = surface.road_sides[surface.boundaries.vertex_lines[rows[nearest]], facing_sides[nearest]] >= 0
    if not is_road or abs(chords_m[nearest]) < MIN_ARM_WIDTH_M:
        return None
    far_vertex = vertices[nearest]
    far_vertex["direction"] *= -1 if facing_sides[nearest] == side else 1
    return far_vertex


def _estimate_axis(near: Record, far: Record, side: int, roads: CandidateIndex, surface: RoadSurface) -> complex | None:
    """Return the outward direction of the arm between two kerb vertices, or ``None`` if they enclose no new arm."""
    chord_m = far["position_m"] - near["position_m"]
    centre_m = near["position_m"] + chord_m / 2
    flare_rad = abs(np.angle(near["direction"] / far["direction"]))
    axis = compute_directions(
        near["direction"] + far["direction"] + 0.5 * compute_directions(chord_m) / OUTWARD_ROTATIONS[side]
    )
    rows = np.array(roads.tree.query_ball_point((centre_m.real, centre_m.imag, near["z_m"]), ARM_SEARCH_M), np.int64)
    rotations = roads.vertices["direction"][rows] / axis
    is_inside = np.abs(((roads.vertices["position_m"][rows] - centre_m) / axis).imag) < abs(chord_m) / 2
    inner_lanes = roads.centerline_indices[rows[is_inside & (np.abs(rotations.real) > MIN_CROSSING_COSINE)]]
    if flare_rad > MAX_FLARE_RAD or len(set(inner_lanes.tolist())) > 1:
        return None
    # Kerbs that still flare say little about the axis, and most side roads meet their main road squarely.
    across = rotations[np.abs(rotations.imag) > MIN_CROSSING_COSINE]
    if len(across):
        normal = axis * compute_directions((across * np.sign(across.imag)).sum()) / 1j
        axis = compute_directions(axis + PERPENDICULAR_WEIGHT * np.sin(flare_rad / 2) * normal)
    for crossing in surface.find_crossings(centre_m, near["z_m"], MAX_CROSSING_DISTANCE_M):
        cosine = (crossing["direction"] / axis).real
        if abs(cosine) > MIN_CROSSING_COSINE:
            axis = compute_directions(axis + np.sign(cosine) * crossing["direction"])
    return complex(axis)


def _build_arm_lanes(near: Record, far: Record, axis: complex, surface: RoadSurface) -> list[Centerline]:
    """Return the lanes between two kerb vertices, along a divider between them or else along ``axis``."""
    chord_m = far["position_m"] - near["position_m"]
    hits = surface.lines.cast_rays(np.array([near["position_m"]]), np.array([chord_m]), np.array([near["z_m"]]))
    is_divider = surface.lines.is_divider[hits.line_indices]
    if is_divider.any():
        divider_direction = hits.line_directions[is_divider][0]
        axis = divider_direction * np.sign((divider_direction / axis).real)
    width_m = abs((chord_m / axis).imag)
    cuts = [0.0, *(hits.distances_m[is_divider] / abs(chord_m)), 1.0]
    lanes = []
    for start, stop in pairwise(cuts):
        for offset_m in _compute_lane_offsets_m((stop - start) * width_m):
            centre_m = near["position_m"] + chord_m * ((start + stop) / 2 + offset_m / width_m)
            ends_m = centre_m + axis * np.array([-INNER_LENGTH_M, OUTER_LENGTH_M])
            lanes += _build_stub(ends_m, near["z_m"], surface)
    return lanes


def _build_stub(ends_m: Complexes, z_m: float, surface: RoadSurface) -> list[Centerline]:
    """Return the straight lane between two positions, or nothing if it comes near a kerb or leaves the road."""
    stub = build_centerline(stack_xyz(ends_m, np.full(2, z_m)), smoothing_m=0.5)
    is_clear = surface.measure_clearances_m(stub["position_m"], stub["z_m"]).min() >= MIN_CLEARANCE_M
    return [stub] if is_clear else []


def _compute_lane_offsets_m(width_m: float) -> list[float]:
    """Return the offsets from its middle of the lanes that fit an unmarked strip."""
    if not MIN_WIDTH_M <= width_m <= MAX_UNMARKED_WIDTH_M:
        return []
    if width_m < MIN_TWO_LANE_WIDTH_M:
        return [0.0]
    return [sign * float(compute_street_offsets_m(np.array(width_m))) for sign in (-1, 1)]
