"""Load a map with the lanelet2 package, and print its contents as JSON. Runs on an older Python, without laneweave.

Standard input is JSON with the map's path, its projector's origin, and pairs of road indices to route between.
"""

import json
import sys

import lanelet2

request = json.load(sys.stdin)
projector = lanelet2.projection.UtmProjector(lanelet2.io.Origin(request["latitude"], request["longitude"]))
lanelet_map, load_errors = lanelet2.io.loadRobust(request["path"], projector)
rules = lanelet2.traffic_rules
traffic_rules = rules.create(rules.Locations.Germany, rules.Participants.Vehicle)
graph = lanelet2.routing.RoutingGraph(lanelet_map, traffic_rules)
lanelets = sorted(lanelet_map.laneletLayer, key=lambda lanelet: lanelet.id)
roads = [lanelet for lanelet in lanelets if lanelet.attributes["subtype"] == "road"]
crosswalks = [lanelet for lanelet in lanelets if lanelet.attributes["subtype"] == "crosswalk"]
index_by_id = {road.id: index for index, road in enumerate(roads)}


def describe_line(line):
    return line and {"type": line.attributes["type"], "points": [(point.x, point.y) for point in line]}


def describe_lanelet(lanelet):
    return {
        "tags": dict(lanelet.attributes.items()),
        "left": [(point.x, point.y) for point in lanelet.leftBound],
        "right": [(point.x, point.y) for point in lanelet.rightBound],
    }


def describe_links(road):
    return {
        "successors": [index_by_id[successor.id] for successor in graph.following(road)],
        "side_ids": [road.leftBound.id, road.rightBound.id],
        "speed_limit_kmh": traffic_rules.speedLimit(road).speedLimitKmH,
        "lights": [
            {"lights": list(map(describe_line, rule.trafficLights)), "stop_line": describe_line(rule.stopLine)}
            for rule in road.trafficLights()
        ],
        "signs": [
            {"type": rule.type(), "lines": list(map(describe_line, rule.refLines()))} for rule in road.trafficSigns()
        ],
        "neighbours": [index_by_id[neighbor.id] for neighbor in (graph.left(road), graph.right(road)) if neighbor],
    }


def has_route(start_index, goal_index):
    return graph.getRoute(roads[start_index], roads[goal_index], 0, request["lane_changes"]) is not None


report = {
    "errors": [*load_errors, *graph.checkValidity(False)],
    "roads": [describe_lanelet(road) | describe_links(road) for road in roads],
    "crosswalks": [describe_lanelet(crosswalk) for crosswalk in crosswalks],
    "way_tags": [dict(way.attributes.items()) for way in lanelet_map.lineStringLayer],
    "polygons": [describe_line(polygon) | {"id": polygon.id} for polygon in lanelet_map.polygonLayer],
    "routed": [has_route(*pair) for pair in request["routes"]],
}
json.dump(report, sys.stdout)
