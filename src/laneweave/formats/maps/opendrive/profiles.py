"""Describe each road's borders as piecewise linear functions of s: its elevation, lane offset and lane widths."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import shapely

from laneweave.formats.maps.opendrive.reference_lines import PackedPolylines, ReferenceLines
from laneweave.formats.maps.opendrive.roads import Road
from laneweave.geometry.complex_plane import to_complex
from laneweave.model.arrays import Floats, Ints, compute_offsets

SAMPLE_SPACING_M = 0.3
MIN_VERTEX_SPACING_M = 0.002
END_MARGIN_M = 0.05
BORDER_TOLERANCE_M = 0.005
WIDTH_TOLERANCE_M = 0.001
ZERO_TOLERANCE_M = 0.02
LEVEL_RADIUS_M = 0.002
MAX_LEVEL_SLOPE = 2e-4


class RoadProfiles(NamedTuple):
    """Each profile is (K, 2): s and a value in metres, at vertices from 0 to the road's length."""

    elevation: Floats
    lane_offset: Floats
    widths: list[Floats]
    """By lane position."""


class _Samples(NamedTuple):
    """Points of borders in their roads' Frenet frames, in order of border and s."""

    border_indices: Ints
    s_m: Floats
    t_m: Floats
    z_m: Floats


def compute_profiles(roads: Sequence[Road], lines: ReferenceLines) -> list[RoadProfiles]:
    """Return the profiles of each road."""
    border_offsets = compute_offsets([len(road.borders_m) for road in roads])
    samples = _sample_borders(roads, lines)
    borders = _simplify_profiles(
        samples.border_indices, np.column_stack((samples.s_m, samples.t_m)), BORDER_TOLERANCE_M
    )
    center_indices = border_offsets[:-1] + [road.center_index for road in roads]
    is_center = np.isin(samples.border_indices, center_indices)
    elevations = _simplify_profiles(
        np.searchsorted(center_indices, samples.border_indices[is_center]),
        np.column_stack((samples.s_m[is_center], samples.z_m[is_center])),
        BORDER_TOLERANCE_M,
    )
    # Widths come from the simplified borders, so that errors do not add up from lane to lane.
    widths = [
        _subtract_borders(left, right)
        for start, stop in pairwise(border_offsets.tolist())
        for left, right in pairwise(borders[start:stop])
    ]
    width_indices = np.repeat(np.arange(len(widths)), [len(width) for width in widths])
    simplified_widths = iter(_simplify_profiles(width_indices, np.concatenate(widths), WIDTH_TOLERANCE_M))
    return [
        RoadProfiles(elevation, borders[center_index], list(islice(simplified_widths, len(road.lanes))))
        for road, elevation, center_index in zip(roads, elevations, center_indices, strict=True)
    ]


def find_nearest_zero_m(vertices: Floats, s_m: float) -> float:
    """Return the s nearest to ``s_m`` at which a profile is within ``ZERO_TOLERANCE_M`` of its least magnitude."""
    candidates_m = np.append(vertices[:, 0], s_m)
    magnitudes_m = np.abs(np.interp(candidates_m, *vertices.T))
    candidates_m = candidates_m[magnitudes_m <= magnitudes_m.min() + ZERO_TOLERANCE_M]
    return float(candidates_m[np.abs(candidates_m - s_m).argmin()])


def level_profile(vertices: Floats, s_m: float) -> Floats:
    """Return a profile that is constant within ``LEVEL_RADIUS_M`` of ``s_m``, and unchanged elsewhere."""
    bounds_m = np.clip([s_m - LEVEL_RADIUS_M, s_m + LEVEL_RADIUS_M], 0.0, vertices[-1, 0]).round(4)
    if np.ptp(np.interp([*bounds_m, s_m], *vertices.T)) < MAX_LEVEL_SLOPE * LEVEL_RADIUS_M:
        return vertices
    level = np.column_stack((bounds_m, np.full(2, np.interp(s_m, *vertices.T))))
    return np.concatenate((vertices[vertices[:, 0] < bounds_m[0]], level, vertices[vertices[:, 0] > bounds_m[1]]))


def _sample_borders(roads: Sequence[Road], lines: ReferenceLines) -> _Samples:
    borders = PackedPolylines.from_polylines([border_m for road in roads for border_m in road.borders_m])
    points_m, border_indices, fractions = _subdivide_polylines(borders)
    road_by_border = np.repeat(np.arange(len(roads)), [len(road.borders_m) for road in roads])
    road_indices = road_by_border[border_indices]
    lengths_m = lines.get_lengths_m(road_indices)
    positions_m = to_complex(points_m)
    s_m = lines.project_positions(road_indices, positions_m, fractions)
    is_first = np.diff(border_indices, prepend=-1) > 0
    is_last = np.roll(is_first, -1)
    s_m = np.where(is_first, 0.0, np.where(is_last, lengths_m, s_m))
    # A profile is a function of s, so a sample is dropped if it lies behind an earlier one.
    keys_m = s_m + compute_offsets(lines.get_lengths_m(road_by_border) + 2)[border_indices]
    is_advancing = keys_m > np.roll(np.maximum.accumulate(keys_m), 1) + MIN_VERTEX_SPACING_M
    keep_mask = is_first | is_last | (is_advancing & (s_m > END_MARGIN_M) & (s_m < lengths_m - END_MARGIN_M))
    projections_m, directions = lines.evaluate_poses(road_indices[keep_mask], s_m[keep_mask])
    t_m = ((positions_m[keep_mask] - projections_m) * directions.conj()).imag
    return _Samples(border_indices[keep_mask], s_m[keep_mask].round(4), t_m, points_m[keep_mask, 2])


def _subdivide_polylines(polylines: PackedPolylines) -> tuple[Floats, Ints, Floats]:
    """Return points that include every vertex, the index of each one's polyline, and its fraction of that length."""
    steps_m = np.diff(polylines.arc_m, append=polylines.arc_m[-1])
    steps_m[polylines.offsets[1:] - 1] = 0.0
    counts = 1 + (steps_m / SAMPLE_SPACING_M).astype(np.int64)
    vertices = np.repeat(np.arange(len(counts)), counts)
    weights = (np.arange(len(vertices)) - compute_offsets(counts)[vertices]) / counts[vertices]
    vectors_m = np.roll(polylines.points_m, -1, axis=0) - polylines.points_m
    indices = np.repeat(np.arange(len(polylines.offsets) - 1), np.diff(polylines.offsets))[vertices]
    arc_m = polylines.arc_m[vertices] + weights * steps_m[vertices] - polylines.starts_m[indices]
    fractions = arc_m / np.maximum(polylines.lengths_m, MIN_VERTEX_SPACING_M)[indices]
    return polylines.points_m[vertices] + weights[:, None] * vectors_m[vertices], indices, fractions


def _subtract_borders(left: Floats, right: Floats) -> Floats:
    s_m = np.union1d(left[:, 0], right[:, 0])
    return np.column_stack((s_m, np.maximum(np.interp(s_m, *left.T) - np.interp(s_m, *right.T), 0.0)))


def _simplify_profiles(indices: Ints, vertices: Floats, tolerance_m: float) -> list[Floats]:
    """Split (N, 2) ``vertices`` into profiles by their sorted ``indices``, and simplify each by Douglas-Peucker."""
    profiles = shapely.simplify(shapely.linestrings(vertices, indices=indices), tolerance_m, preserve_topology=False)
    simplified = shapely.get_coordinates(profiles)
    bounds = pairwise(compute_offsets(shapely.get_num_coordinates(profiles)).tolist())
    return [simplified[start:stop] for start, stop in bounds]
