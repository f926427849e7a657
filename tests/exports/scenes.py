"""Lane graphs with known answers, built without the lane builder."""

import itertools
from dataclasses import replace

import numpy as np

import laneweave as lw
from laneweave.geometry.complex_plane import sample_hermite_curve, to_complex, to_xy
from laneweave.model import AttributeSpan, MapLane, Side

LANE_WIDTH_M = 3.5
CUT_DISTANCES_M = (50, 25, 12)
ARM_NAMES = ("west", "south", "east", "north")


def build_lane(left_m, right_m, **fields):
    """A lane between two virtual sides of equally many points."""
    return MapLane(np.mean([left_m, right_m], axis=0), left=Side(left_m), right=Side(right_m), **fields)


def build_straight_lane(start_m, end_m, **fields):
    """A lane whose left side runs between two complex positions, with its right side 3.5 m further south."""
    left_m = np.array([start_m, end_m], dtype=complex)
    return build_lane(to_xy(left_m), to_xy(left_m - 1j * LANE_WIDTH_M), **fields)


def build_junction():
    """Four arms of two lanes each way, on the UTM grid. The western arm has a light, and the southern one a stop sign.

    A lane's id is "<arm> <in or out> <far or near> <inner or outer>", or "<source id> to <arm>" in the junction.

    y =  7    boundary                               |
    y =  3.5  dashed          dashed          <--    | crossing
    y =  0    double yellow   double yellow          |
    y = -3.5  dashed          solid           --> |  |
    y = -7    boundary                            |  |
              x = -50   far   x = -25   near   stop line, x = -12
    """
    keys = list(itertools.product(ARM_NAMES, ("in", "out"), ("far", "near"), ("inner", "outer")))
    lanes = [_build_arm_lane(key, keys) for key in keys]
    for source, (arm, direction, part, position) in enumerate(keys):
        if (direction, part) == ("in", "near"):
            for turn_count in (2, 3) if position == "inner" else (1, 2):
                target_arm = ARM_NAMES[(ARM_NAMES.index(arm) + turn_count) % 4]
                target = keys.index((target_arm, "out", "near", position))
                connector = _build_connector(lanes[source], lanes[target])
                lanes.append(replace(connector, successors=[target], id=f"{lanes[source].id} to {target_arm}"))
            successors = (len(lanes) - 2, len(lanes) - 1)
            lanes[source] = replace(lanes[source], successors=successors, driven_successors=successors[:1])
    lanes[len(keys) :] = [_link_adjacent_connectors(lane, lanes) for lane in lanes[len(keys) :]]
    return lw.Map(_build_elements(), "junction", lanes=lanes, reference=lw.Map([], "PIT").reference)


def _build_arm_lane(key, keys):
    arm, direction, part, position = key
    is_incoming = direction == "in"
    is_inner = position == "inner"
    x_m = -np.array(CUT_DISTANCES_M[:2] if part == "far" else CUT_DISTANCES_M[1:])[:: 1 if is_incoming else -1]
    left_m, right_m = (
        to_xy((x_m + (-1j if is_incoming else 1j) * LANE_WIDTH_M * row) * 1j ** ARM_NAMES.index(arm)).round(3)
        for row in ((0, 1) if is_inner else (1, 2))
    )
    neighbor = keys.index((arm, direction, part, "outer" if is_inner else "inner"))
    opposite = keys.index((arm, "out" if is_incoming else "in", part, position))
    mark = "solid" if (direction, part) == ("in", "near") else "dashed"
    divider = Side(right_m if is_inner else left_m, "divider", mark, neighbor, "white", attributes={"width": 0.15})
    center = Side(left_m, "divider", "double_solid", color="yellow", opposite=opposite, element_id=0)
    signal_ids = {
        ("west", "in", "near"): {"stop_line_ids": [2], "traffic_light_ids": [3], "arrow_ids": [6]},
        ("south", "in", "near"): {"traffic_sign_ids": [4]},
        ("east", "in", "near"): {"stop_line_ids": [5]},
    }
    continues = is_incoming == (part == "far")
    return MapLane(
        (left_m + right_m) / 2,
        [keys.index((arm, direction, "near" if is_incoming else "far", position))] if continues else [],
        left=center if is_inner else divider,
        right=divider if is_inner else Side(right_m, "boundary"),
        id=" ".join(key),
        drives=2,
        confidence=0.9,
        speed_limit_kmh=30.0 if arm == "west" else None,
        attributes={"surface": "asphalt", "reviewed": True, "type": "minor"},
        **signal_ids.get(key[:3], {}),
    )


def _build_connector(source, target):
    start_direction, end_direction = (np.sign(np.diff(to_complex(lane.centerline_m)))[0] for lane in (source, target))
    left_m, right_m = (
        to_xy(
            sample_hermite_curve(
                complex(*start.points_m[-1]), start_direction, complex(*end.points_m[0]), end_direction, 12
            )
        )
        for start, end in ((source.left, target.left), (source.right, target.right))
    )
    return build_lane(left_m.round(3), right_m.round(3), in_junction=True, junction_id=7, confidence=0.6)


def _link_adjacent_connectors(lane, lanes):
    def find_index(points_m, side_name):
        matches = (np.array_equal(getattr(other, side_name).points_m, points_m) for other in lanes)
        return next(itertools.compress(itertools.count(), matches), None)

    left_m = lane.left.points_m
    left = replace(lane.left, beyond=find_index(left_m, "right"), opposite=find_index(left_m[::-1], "left"))
    return replace(lane, left=left, right=replace(lane.right, beyond=find_index(lane.right.points_m, "left")))


def _build_elements():
    spans = [AttributeSpan(0.0, 25.0, {"mark": "dashed"}), AttributeSpan(25.0, 38.0, {"mark": "solid"})]
    elements = [
        lw.MapElement("divider", [[-50, 0], [-12, 0]], attributes={"mark": "double_solid", "color": "yellow"}),
        lw.MapElement("divider", [[-50, -3.5], [-12, -3.5]], attributes={"mark": "dashed"}, spans=spans),
        lw.MapElement("stop_line", [[-13, 0], [-13, -7]]),
        lw.MapElement("traffic_light", [[11, -4]], heading_rad=0.0),
        lw.MapElement("traffic_sign", [[8, -13]], attributes={"type": "stop"}),
        lw.MapElement("stop_line", [[13, 0], [13, 7]]),
        lw.MapElement("arrow", [[-20, -1.75], [-16, -1.75]]),
        lw.MapElement("speed_bump", [[30, -7], [30, 7]]),
        lw.MapElement("ped_crossing", [[-12, -7], [-9, -7], [-9, 7], [-12, 7], [-12, -7]]),
        lw.MapElement("pole", [[-9, -9]]),
    ]
    return [replace(element, id=index) for index, element in enumerate(elements)]


def find_lane(map_, lane_id):
    """Return the index of the lane with ``lane_id``."""
    return [lane.id for lane in map_.lanes].index(lane_id)
