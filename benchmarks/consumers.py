"""Read a real map's exports with their consumers, and print the table of docs/exports.md. Run ``make consumers`` first.

laneweave merge ../shared/data/real-drives/drives --lanes -o sites
python benchmarks/consumers.py ../shared sites/boston-seaport.json
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import cKDTree

import laneweave as lw
from laneweave.geometry.complex_plane import compute_directions, to_complex, to_xy
from laneweave.geometry.polyline import resample_by_spacing

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exports.lanelet2_runner import run_lanelet2_report
from exports.opendrive_runner import ENVIRONMENT, read_lane_indices, run_netconvert, run_report

TRIP_COUNT = 500
MATCH_RADIUS_M = 4.0
MIN_MATCH_COSINE = np.cos(np.radians(45))


def measure_export_time_s(map_, path):
    """Return the least CPU time of three exports."""
    times_s = []
    for _ in range(3):
        start_s = time.process_time()
        lw.write_map(map_, path)
        times_s.append(time.process_time() - start_s)
    return min(times_s)


def route_trips(network_path, edge_pairs):
    """Return whether duarouter finds a route for each pair of SUMO edge ids. An id may be None."""
    trips = ElementTree.Element("routes")
    for index, (origin, destination) in enumerate(edge_pairs):
        if origin and destination:
            ElementTree.SubElement(trips, "trip", {"id": str(index), "depart": "0", "from": origin, "to": destination})
    trips_path = network_path.with_name("trips.xml")
    routes_path = network_path.with_name("routes.xml")
    ElementTree.ElementTree(trips).write(trips_path)
    options = ["--ignore-errors", "--no-warnings", "--xml-validation=never"]
    command = [ENVIRONMENT / "bin/duarouter", "-n", network_path, "-r", trips_path, "-o", routes_path, *options]
    subprocess.run(command, check=True, capture_output=True)
    routed = [int(vehicle.get("id")) for vehicle in ElementTree.parse(routes_path).findall("vehicle")]
    return np.isin(np.arange(len(edge_pairs)), routed)


def match_edges(edges, positions_m, directions):
    """Return for each pose the id of the nearest edge with a lane of that direction, or None if there is none."""
    lanes_m = [
        (edge.get("id"), np.array([point.split(",")[:2] for point in lane.get("shape").split()], dtype=float))
        for edge in edges
        for lane in edge.findall("lane")
    ]
    samples_m = [to_complex(resample_by_spacing(points_m, 0.5)) for _, points_m in lanes_m]
    edge_ids = np.repeat([edge_id for edge_id, _ in lanes_m], list(map(len, samples_m)))
    tangents = compute_directions(np.concatenate(list(map(np.gradient, samples_m))))
    all_samples_m = np.concatenate(samples_m)
    neighbors = cKDTree(to_xy(all_samples_m)).query_ball_point(to_xy(positions_m), MATCH_RADIUS_M)
    matches = []
    for position_m, direction, indices in zip(positions_m, directions, neighbors, strict=True):
        aligned = [index for index in indices if (tangents[index] / direction).real > MIN_MATCH_COSINE]
        nearest = min(aligned, key=lambda index: abs(all_samples_m[index] - position_m), default=None)
        matches.append(None if nearest is None else str(edge_ids[nearest]))
    return matches


def compare_trips(shared, site, network, network_path, seed):
    """Route the same random trips, between points of true lanes outside junctions, in SUMO and in the true graph."""
    truth = json.loads((shared / f"data/real-drives/lanes/{site}.json").read_text())
    graph = runpy.run_path(shared / "bench/score_lanes.py")["LaneGraph"](
        truth["lanes"], shapely.from_wkt(truth["region"])
    )
    random = np.random.default_rng(seed)
    origins, destinations = random.choice(np.flatnonzero(~graph.in_junction), (2, TRIP_COUNT))
    distances_m = dijkstra(graph.build_adjacency(lane_changes=True), indices=origins)
    is_allowed = np.isfinite(distances_m[np.arange(TRIP_COUNT), destinations])
    edges = [edge for edge in network.findall("edge") if edge.get("function") != "internal"]
    matches = [match_edges(edges, graph.points[ends], graph.headings[ends]) for ends in (origins, destinations)]
    is_routed = route_trips(network_path, list(zip(*matches, strict=True)))
    edge_pairs = random.choice([edge.get("id") for edge in edges], (TRIP_COUNT, 2)).tolist()
    return {
        f"Of {TRIP_COUNT} random trips between true lanes, the true graph allows": is_allowed.sum(),
        "SUMO routes": is_routed.sum(),
        "SUMO routes, and the true graph allows": (is_routed & is_allowed).sum(),
        f"Of {TRIP_COUNT} random trips between its own edges, SUMO routes": route_trips(network_path, edge_pairs).sum(),
    }


def measure_carla_errors(map_, path):
    """Return the distances of CARLA's waypoints and crosswalk corners from the map's."""
    report = run_report("carla_report.py", path)
    indices_by_lane = read_lane_indices(path)
    errors_m = []
    for waypoint in report["waypoints"]:
        lanes = [map_.lanes[index] for index in indices_by_lane[tuple(waypoint["lane"])]]
        point = shapely.Point(waypoint["position_m"])
        errors_m.append(min(point.distance(shapely.LineString(lane.centerline_m)) for lane in lanes))
    corners_m = np.concatenate([element.points for element in map_.elements if element.category == "ped_crossing"])
    corner_errors_m = shapely.distance(shapely.points(report["crosswalk_corners_m"]), shapely.multipoints(corners_m))
    return {
        "CARLA's waypoints from the centerlines, 99th percentile": f"{np.quantile(errors_m, 0.99):.2f} m",
        "CARLA's crosswalk corners from the map's, at most": f"{corner_errors_m.max():.2f} m",
    }


def measure_exports(shared, map_, directory, seed):
    path = directory / "map.xodr"
    times_s = [measure_export_time_s(map_, directory / name) for name in ("map.xodr", "map.osm")]
    root = ElementTree.parse(path)
    roads = root.findall("road[@junction='-1']")
    network = run_netconvert(path)
    node_types = {node.get("id"): node.get("type") for node in network.findall("junction")}
    junction_types = [node_types.get(junction.get("id"), "dead_end") for junction in root.findall("junction")]
    intersection_count = len(junction_types) - junction_types.count("dead_end")
    lanelets = run_lanelet2_report(map_, directory)["roads"]
    way_uses = Counter((way_id, role) for lanelet in lanelets for role, way_id in enumerate(lanelet["side_ids"]))
    same_link_count = sum(
        set(lanelet["successors"]) == set(lane.successors) for lanelet, lane in zip(lanelets, map_.lanes, strict=True)
    )
    return {
        "Lanes": len(map_.lanes),
        "Lanelets with the same successors in Lanelet2": same_link_count,
        "Lanelets that share a way with an opposing one": sum(count for count in way_uses.values() if count > 1),
        "Roads, and two-way roads": f"{len(roads)}, {sum(road.find('.//left') is not None for road in roads)}",
        "Junctions, and SUMO's intersections at them": f"{len(junction_types)}, {intersection_count}",
        "Findings of ASAM's checker": len(run_report("asam_report.py", path)[0]),
        **measure_carla_errors(map_, path),
        **compare_trips(shared, map_.site, network, path.with_suffix(".net.xml"), seed),
        "CPU time of OpenDRIVE, and of Lanelet2": f"{times_s[0]:.2f} s, {times_s[1]:.2f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path, help="the directory with data/ and bench/")
    parser.add_argument("map", type=Path, help="the map of one real site, with lanes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = measure_exports(arguments.shared, lw.read_map(arguments.map), Path(directory), arguments.seed)
    for name, value in results.items():
        print(f"| {name} | {value} |")


if __name__ == "__main__":
    main()
