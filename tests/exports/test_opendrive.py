"""Read OpenDRIVE exports with CARLA's client library, SUMO's netconvert, ASAM's checker and pyxodr."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from exports.opendrive_runner import needs_opendrive_readers, read_lane_indices, run_netconvert, run_report
from exports.scenes import build_lane, build_straight_lane, find_lane
from pyproj import Transformer
from pyxodr.road_objects.network import RoadNetwork

import laneweave as lw
from laneweave.formats.maps.opendrive.network import build_network
from laneweave.geometry.complex_plane import to_xy
from laneweave.georeferencing.maps import transform_map
from laneweave.georeferencing.projection import to_degrees


def write_opendrive(map_, directory, name="map"):
    lw.write_map(map_, directory / f"{name}.xodr")
    return directory / f"{name}.xodr"


def compute_max_distance_m(points_m, line_m):
    return shapely.distance(shapely.points(np.array(points_m)[:, :2]), shapely.LineString(line_m)).max()


def list_links(map_):
    return {(index, successor) for index, lane in enumerate(map_.lanes) for successor in lane.successors}


@pytest.fixture(scope="module")
def left_hand_junction(junction):
    """The mirror image of ``junction``."""
    mirrored = transform_map(junction, lambda points_m: points_m * (1, -1))
    return replace(mirrored, lanes=[replace(lane, left=lane.right, right=lane.left) for lane in mirrored.lanes])


@pytest.fixture(scope="module")
def foreign_map():
    """Lanes as other tools draw them: askew ends, a fork, a junction lane in two parts, a roundabout, a bypass."""
    ring_m = np.exp(1j * np.linspace(0, np.pi, 40)) * [[12], [15.5]]
    lanes = [
        build_lane([[0, 0], [20, 0]], [[0, -3.5], [26, -3.5]], successors=[1]),
        build_lane([[20, 0], [40, 0]], [[26, -3.5], [40, -3.5]], successors=[2, 3]),
        build_straight_lane(40, 70 + 4j),
        build_straight_lane(40, 50 - 2j, successors=[4], in_junction=True),
        build_straight_lane(50 - 2j, 60 - 4j, successors=[5], in_junction=True),
        build_straight_lane(60 - 4j, 80 - 8j),
        build_lane(*map(to_xy, (ring_m + 50j).round(3)), successors=[7], in_junction=True),
        build_lane(*map(to_xy, (50j - ring_m).round(3)), successors=[6], in_junction=True),
        build_straight_lane(-20j, 20 - 20j, successors=[9, 10]),
        build_straight_lane(20 - 20j, 50 - 20j, successors=[11]),
        build_straight_lane(20 - 20j, 50 - 20j, successors=[11], in_junction=True),
        build_straight_lane(50 - 20j, 70 - 20j),
    ]
    crossing = lw.MapElement("ped_crossing", [[60, -1], [63, -1], [63, 9], [60, 9], [60, -1]])
    return lw.Map([crossing], lanes=lanes)


@pytest.fixture(params=["junction", "left_hand_junction", "foreign_map", "simulated_map"])
def lane_map(request):
    return request.getfixturevalue(request.param)


def test_crossing_roads_form_one_junction_of_two_way_roads(junction, tmp_path):
    root = ElementTree.parse(write_opendrive(junction, tmp_path))
    (junction_xml,) = root.findall("junction")
    assert len(junction_xml.findall("connection")) == 16
    lane_counts = Counter(
        (len(road.findall(".//left/lane")), len(road.findall(".//right/lane"))) for road in root.findall("road")
    )
    assert lane_counts == {(2, 2): 8, (0, 1): 16}
    assert {mark.get("color") for mark in root.findall("road[@junction='-1']//center/lane/roadMark")} == {"yellow"}
    assert [speed.get("max") for speed in root.iter("speed")] == ["30.0"] * 8


def test_lanes_without_junction_ids_are_grouped_where_they_cross(junction):
    straight = [find_lane(junction, name) for name in ("west in near inner to east", "south in near inner to north")]
    lanes = [
        replace(
            lane, junction_id=None, successors=[other for other in lane.successors if other < 32 or other in straight]
        )
        for lane in junction.lanes
    ]
    junction_ids = [road.junction_id for road in build_network(lanes) if road.lanes[0].lane_indices[0] in straight]
    assert junction_ids[0] == junction_ids[1] != -1


def test_number_of_connecting_roads_is_linear_in_a_chain_of_forks():
    lanes = [
        build_straight_lane(
            10 * step, 10 * step + 10, successors=[2 * step + 2, 2 * step + 3][: 2 * (step < 39)], in_junction=True
        )
        for step in range(40)
        for _ in range(2)
    ]
    assert len(build_network(lanes)) < 20 * len(lanes)


@needs_opendrive_readers
def test_asam_checker_finds_no_issue(junction, left_hand_junction, foreign_map, simulated_map, tmp_path):
    maps = (junction, left_hand_junction, foreign_map, simulated_map)
    paths = [write_opendrive(map_, tmp_path, str(index)) for index, map_ in enumerate(maps)]
    # The last file shows that the checker does report a gap.
    broken_path = tmp_path / "broken.xodr"
    broken_path.write_text(paths[2].read_text().replace('a="3.5000"', 'a="3.0000"', 1).replace('b="0"', 'b="0.1"', 1))
    *findings, broken_findings = run_report("asam_report.py", *paths, broken_path)
    assert findings == [[]] * len(maps)
    assert "no_horizontal_gaps" in broken_findings[0]


@needs_opendrive_readers
def test_carla_reads_the_same_lanes_links_and_crosswalks(lane_map, tmp_path):
    path = write_opendrive(lane_map, tmp_path)
    report = run_report("carla_report.py", path)
    indices_by_lane = read_lane_indices(path)
    points_by_lane = defaultdict(list)
    for waypoint in report["waypoints"]:
        points_by_lane[tuple(waypoint["lane"])].append(waypoint["position_m"])
    assert {index for key in points_by_lane for index in indices_by_lane[key]} == set(range(len(lane_map.lanes)))
    centerlines = shapely.STRtree([shapely.linestrings(lane.centerline_m) for lane in lane_map.lanes])
    points = shapely.points([waypoint["position_m"] for waypoint in report["waypoints"]])
    assert np.quantile(centerlines.query_nearest(points, return_distance=True)[1], 0.99) < 0.15
    sequences = [indices_by_lane[tuple(start)] + indices_by_lane[tuple(end)] for start, end in report["links"]]
    links = {link for sequence in sequences for link in pairwise(sequence) if link[0] != link[1]}
    assert links == list_links(lane_map)
    corners_m = np.concatenate([element.points for element in lane_map.elements if element.category == "ped_crossing"])
    corners = shapely.points(report["crosswalk_corners_m"])
    assert len(corners) == len(corners_m)
    assert shapely.distance(corners, shapely.multipoints(corners_m)).max() < 0.03


@needs_opendrive_readers
def test_carla_reads_marks_signals_and_the_origin(junction, tmp_path):
    path = write_opendrive(lw.georeference(junction, origin=(48.0, 11.0)), tmp_path)
    report = run_report("carla_report.py", path)
    indices_by_lane = read_lane_indices(path)
    waypoints = {junction.lanes[indices_by_lane[tuple(point["lane"])][0]].id: point for point in report["waypoints"]}
    assert [waypoints[f"west in {part} inner"]["lane_change"] for part in ("far", "near")] == ["Right", "NONE"]
    assert waypoints["west out far outer"]["lane_change"] == "Left"
    assert waypoints["west in far inner"]["colors"] == ["Yellow", "White"]
    assert [waypoints[f"west {way} far inner"]["yaw_deg"] % 360 for way in ("in", "out")] == pytest.approx([0, 180])
    light, sign = sorted(report["landmarks"], key=lambda landmark: landmark["type"])
    assert (light["type"], light["s_m"], light["validities"]) == ("1000001", 12, [[-2, -1]])
    assert light["position_m"] == pytest.approx([11, -4, 0], abs=0.3)
    assert (sign["type"], sign["road_id"]) == ("206", waypoints["south in near outer"]["lane"][0])
    assert report["origin_deg"] == pytest.approx([11, 48])


@needs_opendrive_readers
def test_sumo_builds_an_intersection_at_each_junction_with_the_same_turns(lane_map, tmp_path):
    path = write_opendrive(lane_map, tmp_path)
    network = run_netconvert(path)
    root = ElementTree.parse(path)
    node_types = {node.get("id"): node.get("type") for node in network.findall("junction")}
    intersection_types = {node_types[node.get("id")] for node in root.findall("junction")}
    assert intersection_types <= {"priority", "traffic_light", "right_before_left"}
    assert ("traffic_light" in intersection_types) == any(lane.traffic_light_ids for lane in lane_map.lanes)
    lane_by_sumo_id = {
        lane.get("id"): lane.find("param").get("value").split("_")
        for lane in network.findall("edge/lane/param[@key='origId']/..")
    }
    # If several lanes of a road lead to one lane, netconvert keeps only one of them.
    turns = {
        (
            lane_by_sumo_id[f"{link.get('from')}_{link.get('fromLane')}"][0],
            *lane_by_sumo_id[f"{link.get('to')}_{link.get('toLane')}"],
        )
        for link in network.findall("connection")
        if not link.get("from").startswith(":")
    }
    for road in root.findall("road[@junction!='-1']"):
        source_id, target_id = (link.get("elementId") for link in road.find("link"))
        assert (source_id, target_id, road.find(".//lane/link/successor").get("id")) in turns


def test_pyxodr_reads_the_same_borders(junction, tmp_path):
    path = write_opendrive(junction, tmp_path)
    indices_by_lane = read_lane_indices(path)
    for road in RoadNetwork(str(path), resolution=0.02).get_roads()[::5]:
        for xodr_lane in road.lane_sections[0].lanes:
            (index,) = indices_by_lane[int(road.id), xodr_lane.id]
            assert compute_max_distance_m(xodr_lane.boundary_line, junction.lanes[index].right.points_m) < 0.01


def test_opendrive_follows_a_lane_that_starts_with_zero_width(tmp_path):
    left_m = [[0, 0], [0, 20], [0, 40]]
    right_m = [[0, 0], [3, 20], [3, 40]]
    path = write_opendrive(lw.Map([], lanes=[build_lane(left_m, right_m)]), tmp_path)
    (road,) = RoadNetwork(str(path), resolution=0.02).get_roads()
    assert compute_max_distance_m(road.lane_offset_line, left_m) < 0.01
    assert compute_max_distance_m(road.lane_sections[0].lanes[0].boundary_line, right_m) < 0.01


@pytest.mark.parametrize("left_m", [[[0, 3], [9, 3]], [[4, 0], [4, 0]]])
def test_opendrive_accepts_sides_of_zero_length(tmp_path, left_m):
    lane = build_lane(left_m, [[4, 0], [4, 0]], successors=[0, 1])
    root = ElementTree.parse(write_opendrive(lw.Map([], lanes=[lane, lane]), tmp_path))
    assert all(0 < float(road.get("length")) < 100 for road in root.findall("road"))


@pytest.mark.parametrize(
    ("crs", "origin", "shift_m", "keeps_site_frame"),
    [
        (None, None, (0, 0), True),
        ("EPSG:32756", "-33.9,151.2", (0, 0), True),
        ("EPSG:27700", "51.5,-0.1", (0, 0), False),
        ("EPSG:32632", None, (514_000, 5_540_000), False),
    ],
)
def test_coordinates_are_local_and_georeferenced(
    junction, special_name, tmp_path, crs, origin, shift_m, keeps_site_frame
):
    map_ = transform_map(replace(junction, site=special_name), lambda points_m: points_m + shift_m)
    map_ = lw.georeference(map_, crs=crs, origin=origin)
    root = ElementTree.parse(write_opendrive(map_, tmp_path))
    start_m = [float(root.find("road/planView/geometry").get(axis)) for axis in "xy"]
    proj_string = root.findtext("header/geoReference")
    start_deg = Transformer.from_crs(proj_string, 4326, always_xy=True).transform(*start_m)
    assert start_deg == pytest.approx(to_degrees(map_.lanes[0].left.points_m, map_.reference)[0], abs=2e-8)
    assert np.abs(start_m).max() < 200
    assert (start_m == [-50, 0]) == keeps_site_frame
    assert "+lat_0=" in proj_string
    assert root.find("header").get("name") == special_name


def test_distant_map_without_a_reference_records_its_offset(tmp_path):
    map_ = lw.Map([], lanes=[build_straight_lane(514_020 + 5_540_000j, 514_060 + 5_540_000j)])
    root = ElementTree.parse(write_opendrive(map_, tmp_path))
    assert [float(root.find("header/offset").get(axis)) for axis in "xy"] == [514_000, 5_540_000]
    assert [float(root.find("road/planView/geometry").get(axis)) for axis in "xy"] == [20, 0]


def test_other_elements_become_objects(junction, special_name, tmp_path):
    map_ = replace(junction, elements=[*junction.elements, lw.MapElement(special_name, [[0, 9], [3, 9]])])
    objects = {
        (node.get("type"), node.get("name"))
        for node in ElementTree.parse(write_opendrive(map_, tmp_path)).iter("object")
    }
    assert objects == {
        ("crosswalk", "ped_crossing"),
        ("roadMark", "stop_line"),
        ("roadMark", "arrow"),
        ("none", "speed bump"),
        ("none", "pole"),
        ("none", special_name),
    }
