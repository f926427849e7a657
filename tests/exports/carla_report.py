"""Load an OpenDRIVE file with CARLA's client library, which needs no server. Runs on an older Python.

The argument is the file's path. The last line of the output is JSON, with y converted from CARLA's left-handed frame.
"""

import json
import sys
from pathlib import Path

import carla

WAYPOINT_SPACING_M = 0.5


def convert_location(location):
    return [location.x, -location.y, location.z]


def describe_waypoint(waypoint):
    return {
        "lane": [waypoint.road_id, waypoint.lane_id],
        "position_m": convert_location(waypoint.transform.location),
        "yaw_deg": -waypoint.transform.rotation.yaw,
        "width_m": waypoint.lane_width,
        "colors": [str(waypoint.left_lane_marking.color), str(waypoint.right_lane_marking.color)],
        "lane_change": str(waypoint.lane_change),
    }


def describe_landmark(landmark):
    return {
        "type": landmark.type,
        "road_id": landmark.road_id,
        "s_m": landmark.s,
        "validities": landmark.get_lane_validities(),
        "position_m": convert_location(landmark.transform.location),
    }


carla_map = carla.Map("export", Path(sys.argv[1]).read_text(encoding="utf-8"))
origin = carla_map.transform_to_geolocation(carla.Location())
report = {
    "waypoints": [describe_waypoint(waypoint) for waypoint in carla_map.generate_waypoints(WAYPOINT_SPACING_M)],
    "links": [[[end.road_id, end.lane_id] for end in link] for link in carla_map.get_topology()],
    "crosswalk_corners_m": [convert_location(location) for location in carla_map.get_crosswalks()],
    "landmarks": [describe_landmark(landmark) for landmark in carla_map.get_all_landmarks()],
    "origin_deg": [origin.longitude, origin.latitude],
}
print("\n" + json.dumps(report))
