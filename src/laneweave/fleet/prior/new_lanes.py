"""Lanes for new roads, linked to the prior's lanes where a vehicle drove from the one to the other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from laneweave.association.drive_subset import DriveSubset
from laneweave.fleet.prior.application import generate_ids
from laneweave.formats.datasets.map_elements import compute_centerline
from laneweave.geometry.complex_plane import Complexes, normalize_vectors, to_complex, to_xy
from laneweave.geometry.lane_subsets import select_lanes
from laneweave.geometry.line_edits import blend_endpoints
from laneweave.geometry.polyline import find_true_runs, resample_by_spacing
from laneweave.lanes.pipeline import add_lanes
from laneweave.model import Map, MapElement, MapLane, Side, Trajectory
from laneweave.model.arrays import Bools, Floats

MAX_OVERLAP_DISTANCE_M = 1.5
MAX_OVERLAP_FRACTION = 0.3
"""A new lane is dropped if more of it is that close to a lane of the prior."""
TRACK_SPACING_M = 1.0
MAX_TRACK_DISTANCE_M = 2.5
MIN_HEADING_COSINE = 0.7
MAX_END_OVERLAP_M = 3.0
MIN_CONNECTOR_LENGTH_M = 2.0
MAX_CONNECTOR_LENGTH_M = 120.0


def add_new_road_lanes(
    lanes: Sequence[MapLane],
    elements: Sequence[MapElement],
    subsets: Sequence[DriveSubset],
    frame_masks: Sequence[Bools],
) -> list[MapLane]:
    """Return the prior's ``lanes``, followed by those of the new roads and their connectors.

    Args:
        elements: The lines of the new roads.
        frame_masks: For each of the aligned ``subsets``, its frames on new roads.
    """
    new_subsets = [(subset, mask) for subset, mask in zip(subsets, frame_masks, strict=True) if mask.any()]
    trajectories = [
        Trajectory(subset.drive.site_from_ego[subset.argsort_by_time()[run]])
        for subset, mask in new_subsets
        for run in find_true_runs(mask[subset.argsort_by_time()], 2)
    ]
    dimensions = lanes[0].centerline_m.shape[1]
    new_lanes = add_lanes(Map(elements), trajectories).lanes
    tree = KDTree(np.concatenate([resample_by_spacing(lane.centerline_m[:, :2], 1.0) for lane in lanes]))
    distinct_indices = [
        index
        for index, lane in enumerate(new_lanes)
        if lane.centerline_m.shape[1] == dimensions
        and (tree.query(lane.centerline_m[:, :2])[0] < MAX_OVERLAP_DISTANCE_M).mean() <= MAX_OVERLAP_FRACTION
    ]
    first_junction_id = next(generate_ids([lane.junction_id for lane in lanes]))
    all_lanes = list(lanes) + [
        replace(lane, junction_id=None if lane.junction_id is None else first_junction_id + lane.junction_id)
        for lane in select_lanes(new_lanes, distinct_indices, first_index=len(lanes))
    ]
    for subset, _ in new_subsets:
        track_m = resample_by_spacing(subset.positions_m[subset.argsort_by_time()], TRACK_SPACING_M)
        for source, target, section_m in list(_find_transitions(all_lanes, len(lanes), to_complex(track_m))):
            _link_lanes(all_lanes, source, target, section_m)
    new_ids = generate_ids([lane.id for lane in lanes])
    return all_lanes[: len(lanes)] + [replace(lane, id=next(new_ids)) for lane in all_lanes[len(lanes) :]]


def _link_lanes(lanes: list[MapLane], source: int, target: int, track_m: Complexes) -> None:
    """Link a new lane and one of the prior, in place: by a connector, or by moving the new one's end if they meet."""
    if (len(track_m) - 1) * TRACK_SPACING_M >= MIN_CONNECTOR_LENGTH_M:
        lanes.append(_build_connector(lanes[source], lanes[target], target, track_m))
        target = len(lanes) - 1
    elif target > source:
        lanes[target] = _attach_end(lanes[target], lanes[source], is_start=True)
    else:
        lanes[source] = _attach_end(lanes[source], lanes[target], is_start=False)
    lanes[source] = replace(lanes[source], successors=(*lanes[source].successors, target))


def _attach_end(lane: MapLane, other: MapLane, *, is_start: bool) -> MapLane:
    """Return ``lane`` with its start at the end of ``other``, or else its end at the start of ``other``."""
    end, other_end = (0, -1) if is_start else (-1, 0)

    def attach_side(side: Side, other_side: Side) -> Side:
        displacements_m = np.zeros((2, side.points_m.shape[1]))
        displacements_m[end] = other_side.points_m[other_end] - side.points_m[end]
        points_m = blend_endpoints(side.points_m, displacements_m[0], displacements_m[1]).points_m
        points_m[end] = other_side.points_m[other_end]
        return replace(side, points_m=points_m)

    left = attach_side(lane.left, other.left)
    right = attach_side(lane.right, other.right)
    return replace(lane, centerline_m=compute_centerline(left.points_m, right.points_m), left=left, right=right)


def _find_transitions(
    lanes: Sequence[MapLane], prior_count: int, track_m: Complexes
) -> Iterator[tuple[int, int, Complexes]]:
    """Yield the two lanes and the track between them, wherever the track enters or leaves the new lanes."""
    ends = _find_passed_endpoints(lanes, track_m, is_start=False)
    starts = _find_passed_endpoints(lanes, track_m, is_start=True)
    linked_indices = {index for lane in lanes for index in lane.successors}

    def select_shortest(
        pairs: Iterable[tuple[tuple[int, int], tuple[int, int]]],
    ) -> Iterator[tuple[int, int, Complexes]]:
        options = [
            (stop - start, start, source, target)
            for (start, source), (stop, target) in pairs
            if -MAX_END_OVERLAP_M <= (stop - start) * TRACK_SPACING_M <= MAX_CONNECTOR_LENGTH_M
        ]
        for count, start, source, target in sorted(options)[:1]:
            yield source, target, track_m[start : start + max(count, 0) + 1]

    prior_ends = [end for end in ends if end[1] < prior_count]
    prior_starts = [start for start in starts if start[1] < prior_count]
    for start in starts:
        if start[1] >= prior_count and start[1] not in linked_indices:
            yield from select_shortest(product(prior_ends, [start]))
    for end in ends:
        if end[1] >= prior_count and not lanes[end[1]].successors:
            yield from select_shortest(product([end], prior_starts))


def _find_passed_endpoints(lanes: Sequence[MapLane], track_m: Complexes, *, is_start: bool) -> list[tuple[int, int]]:
    """Return the track index and lane index of each lane start, or end, that the track passes in its direction."""
    steps_m = to_complex(np.array([lane.centerline_m[[0, 1] if is_start else [-2, -1], :2] for lane in lanes]))
    distances_m, nearest = KDTree(to_xy(track_m)).query(to_xy(steps_m[:, 0 if is_start else 1]))
    cosines = (
        normalize_vectors(np.gradient(track_m))[nearest] * normalize_vectors(steps_m[:, 1] - steps_m[:, 0]).conj()
    ).real
    indices = np.flatnonzero((distances_m < MAX_TRACK_DISTANCE_M) & (cosines > MIN_HEADING_COSINE))
    return list(zip(nearest[indices].tolist(), indices.tolist(), strict=True))


def _build_connector(source: MapLane, target: MapLane, target_index: int, track_m: Complexes) -> MapLane:
    """Return a lane along ``track_m`` whose sides run from the corners of ``source`` to those of ``target``."""
    tangents = normalize_vectors(np.gradient(track_m))
    fractions = np.linspace(0, 1, len(track_m))

    def build_side(start_m: Floats, end_m: Floats) -> Side:
        start_offset_m, end_offset_m = (to_complex(np.array([start_m, end_m])) - track_m[[0, -1]]) / tangents[[0, -1]]
        points_m = start_m + np.outer(fractions, end_m - start_m)
        points_m[1:-1, :2] = to_xy(track_m + tangents * (start_offset_m + fractions * (end_offset_m - start_offset_m)))[
            1:-1
        ]
        points_m[-1] = end_m
        return Side(points_m)

    left = build_side(source.left.points_m[-1], target.left.points_m[0])
    right = build_side(source.right.points_m[-1], target.right.points_m[0])
    centerline_m = compute_centerline(left.points_m, right.points_m)
    return MapLane(centerline_m, (target_index,), in_junction=True, left=left, right=right, drives=1)
