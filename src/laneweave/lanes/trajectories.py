"""Vehicle trajectories as centerlines, split at jumps, reversals and lane changes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from laneweave.geometry.complex_plane import compute_directions, to_complex
from laneweave.geometry.polyline import compute_arc_lengths_m, find_true_runs, pad_to_3d
from laneweave.lanes.centerlines import (
    STEP_M,
    Centerline,
    Vertices,
    build_centerline,
    build_vertex_tree,
    concatenate_centerlines,
    get_points_m,
    stack_xyz,
)
from laneweave.lanes.line_index import LineIndex, is_parallel
from laneweave.lanes.sides import MAX_HALF_WIDTH_M
from laneweave.model import Drive, MapElement, Trajectory
from laneweave.model.arrays import Bools, Floats
from laneweave.model.categories import Role

MIN_STEP_M = 1.5
"""Between poses that are closer, as in a queue, noise dominates the direction of travel."""
MAX_STEP_M = 50.0
MAX_SLIP_RAD = np.radians(50)
MIN_SEGMENT_M = 3.0
EXTENSION_M = 4.0
"""A segment is extended at both ends, so that its first and last poses lie inside their lanes."""

ENDPOINT_UNCERTAINTY_M = 5.0
"""The uncertainty of a divider's endpoint. Vehicles also cross a divider near its end to enter a new lane."""
LANE_CHANGE_MARGIN_VERTICES = 4
MIN_SEGMENT_VERTICES = 4
NO_DRIVE = -1


class TrajectorySegment(NamedTuple):
    """A continuous part of one drive, driven forwards, or a detected centerline with the index ``NO_DRIVE``."""

    drive_index: int
    centerline: Centerline

    def split_by_mask(self, keep_mask: Bools, min_vertices: int) -> list[TrajectorySegment]:
        """Return the runs of at least ``min_vertices`` vertices that ``keep_mask`` selects."""
        return [self._replace(centerline=self.centerline[run]) for run in find_true_runs(keep_mask, min_vertices)]


def segment_trajectories(trajectories: Iterable[Drive | Trajectory], has_heights: bool) -> list[TrajectorySegment]:
    """Split trajectories where they jump or reverse. Without ``has_heights``, z is 0."""
    segments = []
    for drive_index, trajectory in enumerate(trajectories):
        poses = trajectory.site_from_ego
        if trajectory.timestamps_ns is not None:
            poses = poses[np.argsort(trajectory.timestamps_ns, kind="stable")]
        poses = poses[_subsample_by_distance(poses[:, :2, 3])]
        steps_m = np.diff(to_complex(poses[:, :2, 3]))
        headings = compute_directions(to_complex(poses[:, :2, 0]))
        slips_rad = np.abs(np.angle(steps_m / compute_directions(headings[1:] + headings[:-1])))
        for run in find_true_runs((np.abs(steps_m) < MAX_STEP_M) & (slips_rad < MAX_SLIP_RAD)):
            if np.abs(steps_m[run]).sum() >= MIN_SEGMENT_M:
                centerline = _interpolate_poses(poses[run.start : run.stop + 1], has_heights)
                segments.append(TrajectorySegment(drive_index, centerline))
    return segments


def collect_detected_centerlines(elements: Sequence[MapElement]) -> list[TrajectorySegment]:
    """Return the map's directed centerlines, which show lanes and links as a trajectory does."""
    return [
        TrajectorySegment(NO_DRIVE, build_centerline(pad_to_3d(element.points), smoothing_m=1.0))
        for element in elements
        if element.role == Role.CENTERLINE and element.is_directed and element.length_m >= MIN_SEGMENT_M
    ]


def collect_arrows(elements: Sequence[MapElement]) -> Vertices:
    """Return a vertex on the shaft of each directed arrow, which points along its lane even if the head turns."""
    arrows = [
        build_centerline(pad_to_3d(element.points), smoothing_m=0.5)
        for element in elements
        if element.role == Role.ARROW and element.is_directed and element.length_m > 0
    ]
    return concatenate_centerlines([arrow[[len(arrow) // 4]] for arrow in arrows])


def _subsample_by_distance(positions_m: Floats) -> list[int]:
    indices = []
    previous_m = complex(np.inf)
    for index, position_m in enumerate(to_complex(positions_m).tolist()):
        if abs(position_m - previous_m) >= MIN_STEP_M:
            indices.append(index)
            previous_m = position_m
    return indices


def _interpolate_poses(site_from_ego: Floats, has_heights: bool) -> Centerline:
    """Fit a Hermite spline to the positions and headings of (F, 4, 4) poses, so that sparse poses cut no corners."""
    arc_m = compute_arc_lengths_m(site_from_ego[:, :2, 3])
    positions_m = to_complex(site_from_ego[:, :2, 3])
    headings = compute_directions(to_complex(site_from_ego[:, :2, 0]))
    query_arc_m = np.linspace(0.0, arc_m[-1], 2 + int(arc_m[-1] / STEP_M))
    spline_m = CubicHermiteSpline(arc_m, positions_m, headings)(query_arc_m)
    extended_m = np.concatenate(
        ([positions_m[0] - EXTENSION_M * headings[0]], spline_m, [positions_m[-1] + EXTENSION_M * headings[-1]])
    )
    z_m = np.pad(np.interp(query_arc_m, arc_m, site_from_ego[:, 2, 3] * has_heights), 1, mode="edge")
    return build_centerline(stack_xyz(extended_m, z_m), smoothing_m=1.0)


def subsample_vertices(segments: Sequence[TrajectorySegment]) -> Vertices:
    """Return every fourth vertex of all ``segments``."""
    return concatenate_centerlines([segment.centerline[::4] for segment in segments])


def split_at_lane_changes(
    segments: Sequence[TrajectorySegment], candidates: Sequence[Centerline], lines: LineIndex
) -> list[TrajectorySegment]:
    """Split segments where they cross a divider between two candidates, so that no lane or link is built across it."""
    lane_vertices = concatenate_centerlines(candidates)
    tree = build_vertex_tree(lane_vertices)
    parts = []
    for segment in segments:
        centerline = segment.centerline
        hits = lines.intersect_polyline(centerline["position_m"], centerline["z_m"])
        is_shallow = is_parallel(hits, centerline) & lines.is_divider[hits.line_indices]
        keep_mask = np.ones(len(centerline), dtype=bool)
        for row, line in zip(
            hits.ray_indices[is_shallow].tolist(), hits.line_indices[is_shallow].tolist(), strict=True
        ):
            vertex = centerline[row]
            nearby = lane_vertices[tree.query_ball_point(get_points_m(vertex)[0], MAX_HALF_WIDTH_M + 1)]
            lateral_m = ((nearby["position_m"] - vertex["position_m"]) / vertex["direction"]).imag
            sides = np.sign(lateral_m)[(nearby["side_lines"] == line).any(axis=1)]
            endpoint_distance_m = np.abs(to_complex(lines.lines_m[line][[0, -1]]) - vertex["position_m"]).min()
            if len(set(sides.tolist())) > 1 and endpoint_distance_m > ENDPOINT_UNCERTAINTY_M:
                keep_mask[max(0, row - LANE_CHANGE_MARGIN_VERTICES) : row + LANE_CHANGE_MARGIN_VERTICES + 1] = False
        parts += segment.split_by_mask(keep_mask, MIN_SEGMENT_VERTICES)
    return parts
