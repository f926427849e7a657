"""Small maps and drives with known lanes."""

import numpy as np

import laneweave as lw
from laneweave.geometry.polyline import resample_by_spacing
from laneweave.model.pose import build_planar_poses


def build_line(category, y_m, x_m=(0, 100), **attributes):
    return lw.MapElement(category, [[x_m[0], y_m], [x_m[1], y_m]], attributes=attributes)


def build_trajectory(*corners_m, step_m=2.0):
    points_m = resample_by_spacing(np.array(corners_m, dtype=float), step_m)
    dx, dy = np.gradient(points_m[:, :2], axis=0).T
    z_m = points_m[:, 2] if points_m.shape[1] == 3 else 0.0
    return lw.Trajectory(build_planar_poses(points_m[:, 0], points_m[:, 1], np.arctan2(dy, dx), z_m))


def build_avenue(x_m=(0, 100), **divider_attributes):
    """Two lanes in each direction.

    y =  7    boundary
    y =  3.5  divider      <--
    y =  0    divider, double yellow
    y = -3.5  divider      -->
    y = -7    boundary
    """
    return [
        build_line("boundary", 7, x_m),
        build_line("divider", 3.5, x_m, **divider_attributes),
        build_line("divider", 0, x_m, mark="double_solid", color="yellow"),
        build_line("divider", -3.5, x_m, **divider_attributes),
        build_line("boundary", -7, x_m),
    ]


def build_intersection(**divider_attributes):
    """Four avenues that stop 12 m short of the origin, with a crossing on the western one."""
    arms = [
        lw.MapElement(
            element.category, element.points @ np.linalg.matrix_power([[0, 1], [-1, 0]], turns), 0.9, element.attributes
        )
        for turns in range(4)
        for element in build_avenue((12, 60), **divider_attributes)
    ]
    return [*arms, lw.MapElement("ped_crossing", [[-12, -7], [-12, 7], [-9, 7], [-9, -7], [-12, -7]])]


TURN_ANGLES_RAD = np.linspace(0, np.pi / 2, 20)
EAST = build_trajectory((5, -1.75), (95, -1.75))
STRAIGHT_ON = build_trajectory((-55, -1.75), (55, -1.75))
LEFT_TURN = build_trajectory(
    (-55, -1.75),
    *np.column_stack((-12 + 13.75 * np.sin(TURN_ANGLES_RAD), 12 - 13.75 * np.cos(TURN_ANGLES_RAD))),
    (1.75, 55),
)


def build_lanes(elements, *drives, **options):
    return lw.add_lanes(lw.Map(elements), drives, **options)


def is_eastbound(map_, *ys_m):
    return [bool(np.diff(map_.lanes[find_lane_at(map_, 50, y_m)].centerline_m[:, 0]).min() > 0) for y_m in ys_m]


def find_lane_at(map_, x_m, y_m):
    """Return the index of the lane whose centerline is nearest."""
    distances_m = [
        np.hypot(*(resample_by_spacing(lane.centerline_m, 0.2)[:, :2] - (x_m, y_m)).T).min() for lane in map_.lanes
    ]
    assert min(distances_m) < 0.3
    return int(np.argmin(distances_m))


def is_reachable(map_, start_m, end_m):
    """Whether successors alone lead from the lane at `start_m` to the lane at `end_m`."""
    pending = [find_lane_at(map_, *start_m)]
    reached = set()
    while pending:
        index = pending.pop()
        reached.add(index)
        pending += set(map_.lanes[index].successors) - reached
    return find_lane_at(map_, *end_m) in reached
