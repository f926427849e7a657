"""Each format describes the same street: two eastbound lanes, divided at y = 0 and split at x = 20, and a crossing."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import shapely
from formats.dataset_maps import LANE_STARTS, add_nuscenes_crossing, build_argoverse2_archive, build_nuscenes_expansion
from pyarrow import feather, parquet

from laneweave.evaluation import evaluate
from laneweave.formats.ground_truth import read_truths, read_world
from laneweave.formats.maps.dispatch import read_map
from laneweave.formats.maps.map_json import write_map
from laneweave.model.pose import compute_yaws_rad
from laneweave.runtime.errors import InputError


def build_lanelet2_xml(*, local=True, middle="dashed", edge="line_thin", **lane_tags):
    def format_tags(**tags):
        return "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items())

    def format_node(x, y):
        # Degrees per metre on the equator, at the central meridian of UTM zone 31.
        coordinates = 'lat="" lon=""' if local else f'lat="{(y + 100) / 110530.1}" lon="{3 + x / 111275.0}"'
        return f'<node id="{x},{y}" {coordinates}>{format_tags(local_x=x, local_y=y, ele=7) if local else ""}</node>'

    def format_way(osm_id, first, second, **tags):
        return f'<way id="{osm_id}"><nd ref="{first}"/><nd ref="{second}"/>{format_tags(**tags)}</way>'

    def format_lanelet(osm_id, left, right, **tags):
        members = f'<member type="way" role="left" ref="{left}"/><member type="way" role="right" ref="{right}"/>'
        return f'<relation id="{osm_id}">{members}{format_tags(type="lanelet", **tags)}</relation>'

    records = [format_node(x, y) for x in (0, 20, 30, 33, 40) for y in (-4, 0, 4)]
    for x in (0, 20):
        # The middle way runs against the direction of travel.
        records.append(format_way(f"{x}/0", f"{x + 20},0", f"{x},0", type="line_thin", subtype=middle, color="white"))
        records += [format_way(f"{x}/{y}", f"{x},{y}", f"{x + 20},{y}", type=edge) for y in (-4, 4)]
    records += [format_way(f"c{x}", f"{x},-4", f"{x},4", type="line_thin") for x in (30, 33)]
    records += [
        format_lanelet(i, f"{x}/{y}", f"{x}/{y - 4}", subtype="road", **lane_tags) for i, (x, y) in LANE_STARTS.items()
    ]
    return "\n".join(
        ['<?xml version="1.0"?><osm>', *records, format_lanelet(9, "c30", "c33", subtype="crosswalk"), "</osm>"]
    )


@pytest.fixture
def write_map_file(tmp_path):
    def write_map_file(content, name="street.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return write_map_file


@pytest.mark.parametrize(
    "content",
    [build_argoverse2_archive(), build_nuscenes_expansion(), "\ufeff" + build_lanelet2_xml()],
    ids=["av2", "nuscenes", "osm"],
)
def test_read_world_returns_same_street_for_every_format(write_map_file, content):
    world = read_world(write_map_file(content))
    divider, boundary, crossing = world.truth.elements
    assert shapely.LineString(divider.points).equals(shapely.LineString([(0, 0), (40, 0)]))
    assert divider.attributes == {"mark": "dashed", "color": "white"}
    assert shapely.Polygon(boundary.points).hausdorff_distance(shapely.box(0, -4, 40, 4)) < 1e-6
    assert shapely.Polygon(crossing.points).equals(shapely.box(30, -4, 33, 4))
    assert all((element.points[:, 2:] == 7).all() for element in world.truth.elements)
    for lane, (x, y) in zip(world.lanes, LANE_STARTS.values(), strict=True):
        np.testing.assert_allclose(lane.centerline_m[[0, -1], :2], [[x, y - 2], [x + 20, y - 2]])
    assert [lane.successors for lane in world.lanes] == [(1,), (), (3,), ()]
    assert [lane.neighbours for lane in world.lanes] == [(2,), (3,), (0,), (1,)]


def test_laneweave_map_is_a_world_and_commands_accept_lanelet2_truth(write_map_file, tmp_path, run):
    osm = write_map_file(build_lanelet2_xml(), "street.osm")
    write_map(read_world(write_map_file(build_argoverse2_archive())).truth, tmp_path / "map.json")
    assert len(read_world(tmp_path / "map.json").truth.elements) == 3
    assert evaluate(tmp_path / "map.json", osm).overall.two_way_f1 == 100
    assert run("view", "--truth", osm, "-o", tmp_path / "street.png")[0] == 0


def test_lanelet2_latitude_and_longitude_are_projected_to_utm(write_map_file):
    divider = read_world(write_map_file(build_lanelet2_xml(local=False))).truth.elements[0]
    np.testing.assert_allclose(np.sort(divider.points[[0, -1]], axis=0), [[500_000, 100], [500_040, 100]], atol=0.01)


def test_lanelet2_half_dashed_line_allows_lane_change_from_dashed_side(write_map_file):
    # The way runs westwards, so its left, dashed side is the southern one.
    lanes = read_world(write_map_file(build_lanelet2_xml(middle="dashed_solid"))).lanes
    assert [lane.neighbours for lane in lanes] == [(), (), (0,), (1,)]


def test_lanelet2_bidirectional_lanelet_gives_two_lanes(write_map_file):
    lanes = read_world(write_map_file(build_lanelet2_xml(one_way="no"))).lanes
    assert [lane.successors for lane in lanes] == [(1,), (), (3,), (), (), (4,), (), (6,)]


@pytest.mark.parametrize(
    ("tags", "lane_count"),
    [
        ({"one_way": ""}, 4),
        ({"one_way": "Yes"}, 4),
        ({"one_way:vehicle": "no"}, 8),
        ({"participant:vehicle:bus": "yes"}, 4),
        ({"participant:bicycle": "no"}, 0),
    ],
)
def test_lanelet2_direction_and_participant_tags_follow_traffic_rules(write_map_file, tags, lane_count):
    assert len(read_world(write_map_file(build_lanelet2_xml(**tags))).lanes) == lane_count


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"lane_change": "no", "lane_change:left": "yes"}, [(), (), (), ()]),
        ({"lane_change:left": "yes"}, [(2,), (3,), (), ()]),
        ({"lane_change:right": "yes"}, [(), (), (0,), (1,)]),
    ],
)
def test_lanelet2_lane_change_tags_override_marking(write_map_file, tags, expected):
    extra_tags = "".join(f'<tag k="{k}" v="{v}"/>' for k, v in tags.items())
    lanes = read_world(
        write_map_file(build_lanelet2_xml().replace('<tag k="color"', f'{extra_tags}<tag k="color"'))
    ).lanes
    assert [lane.neighbours for lane in lanes] == expected


def test_nuscenes_polygon_with_null_token_is_ignored(write_map_file):
    content = build_nuscenes_expansion()
    expected = read_world(write_map_file(content)).truth
    content["polygon"].append({"token": None, "exterior_node_tokens": [None], "holes": []})
    content["road_segment"].append({"token": "segment", "polygon_token": None})
    truth = read_world(write_map_file(content)).truth
    assert (truth.length_m, truth.dropped) == (expected.length_m, {"polygons with fewer than three nodes": 1})


def test_read_map_names_the_format_of_a_dataset_map(write_map_file):
    for content, name in ((build_nuscenes_expansion(), "nuScenes"), (build_argoverse2_archive(), "Argoverse 2")):
        with pytest.raises(InputError, match=f"expected a laneweave map, got an? {name} .*ground truth"):
            read_map(write_map_file(content, "map.json"))


def test_nuscenes_overlong_arcs_are_rejected_before_sampling(write_map_file):
    path = {"start_pose": [0, 0, 0], "shape": "LRL", "radius": 10, "segment_length": [40_000] * 3}
    with pytest.raises(InputError, match="120,000 km long with only 3,000 points"):
        read_world(write_map_file(build_nuscenes_expansion() | {"arcline_path_3": {"loop": [path] * 1000}}))


def test_lanelet2_curbs_replace_road_outline(write_map_file):
    elements = read_world(write_map_file(build_lanelet2_xml(edge="curbstone"))).truth.elements
    assert [element.length_m for element in elements if element.category == "boundary"] == [40, 40]


def test_lanelet2_deleted_node_drops_its_ways_and_lanelets(write_map_file):
    world = read_world(
        write_map_file(build_lanelet2_xml().replace('<node id="40,4"', '<node action="delete" id="40,4"'))
    )
    assert (len(world.lanes), list(world.truth.dropped.values())) == (3, [1, 1])


def test_nuscenes_connector_follows_dubins_path(write_map_file):
    # A quarter turn left and one right, of radius 10, with 5 m straight between them.
    content = build_nuscenes_expansion()
    quarter_turn_m = 5 * np.pi
    path = {
        "start_pose": [0, 0, 0],
        "shape": "LSR",
        "radius": 10,
        "segment_length": [quarter_turn_m, 5, quarter_turn_m],
    }
    content["arcline_path_3"]["connector"] = [path]
    connector = read_world(write_map_file(content)).lanes[-1]
    assert connector.in_junction
    np.testing.assert_allclose(connector.centerline_m[-1], [20, 25])
    np.testing.assert_allclose(np.hypot(*(connector.centerline_m[:15] - [0, 10]).T), 10)


@pytest.fixture
def pose_file(write_map_file, tmp_path):
    """The pose file of a sensor log named log7, with 1 s of poses at 200 Hz in reverse order."""
    write_map_file(build_argoverse2_archive(), "log7/map/log_map_archive_log7____PIT_city_1.json")
    write_map_file({}, "log7/map/log7___img_Sim2_city.json")
    ticks = np.arange(200)[::-1]
    zeros = np.zeros(200)
    columns = {"timestamp_ns": 315972859028625001 + ticks * 5_000_000, "tx_m": ticks / 20, "qw": zeros + 1}
    path = tmp_path / "log7/city_SE3_egovehicle.feather"
    feather.write_feather(pa.table(columns | dict.fromkeys(("ty_m", "tz_m", "qx", "qy", "qz"), zeros)), path)
    return path


@pytest.mark.usefixtures("pose_file")
@pytest.mark.parametrize("directory", ["log7", "log7/map"])
def test_argoverse2_sensor_log_gives_city_and_poses_at_10_hz(tmp_path, directory):
    world = read_world(tmp_path / directory)
    assert (world.truth.site, world.recorded_poses[0][:, 0, 3].tolist()) == ("PIT", list(range(10)))
    assert list(read_truths(tmp_path)) == ["log7"]


def test_argoverse2_truncated_pose_file_is_rejected(tmp_path, pose_file):
    pose_file.write_bytes(pose_file.read_bytes()[:100])
    with pytest.raises(InputError, match="city_SE3_egovehicle"):
        read_world(tmp_path / "log7")


def test_argoverse2_scenario_gives_av_track_at_lane_height(write_map_file, tmp_path):
    write_map_file(build_argoverse2_archive(), "log_map_archive_s1.json")
    rows = [
        {"track_id": track, "timestep": step, "position_x": x, "position_y": 2.0, "heading": 0.1}
        for track, step, x in (("AV", 1, 6.0), ("17", 0, 30.0), ("AV", 0, 5.0))
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "scenario_s1.parquet")
    (poses,) = read_world(tmp_path).recorded_poses
    assert poses[:, :3, 3].tolist() == [[5, 2, 7], [6, 2, 7]]
    assert compute_yaws_rad(poses) == pytest.approx(0.1)


NESTED_ENTITIES = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "invalid or truncated truth map"),
        ('{"results": {}}', "not a truth map"),
        (json.dumps(build_argoverse2_archive())[:500], "invalid or truncated truth map"),
        (json.dumps(build_argoverse2_archive()).replace('"x": 33', '"x": 1e12'), "crossing 6 has a point"),
        (
            json.dumps(build_nuscenes_expansion()).replace('"token": "l20"', '"token": "l21"'),
            "record d20 refers to l20",
        ),
        (build_lanelet2_xml()[:900], "not well-formed XML"),
        (build_lanelet2_xml().replace('v="33"', 'v="east"'), "node 33,-4: local_x must be a number"),
        (build_lanelet2_xml().replace('v="33"', 'v="nan"'), "node 33,-4: local_x must be from -inf to inf, got nan"),
        (build_lanelet2_xml().replace('v="33"', 'v="1e12"'), "way c33 has a point"),
        (build_lanelet2_xml().replace('<way id="c30"', "<way"), "line 23: the attribute 'id' is missing"),
        ('<osm><node id="1" lat="1" lon="1"/></osm>', "no lanelets"),
        (f'<!DOCTYPE osm [<!ENTITY e0 "x">{NESTED_ENTITIES}]><osm a="&e10;"/>', "DOCTYPE"),
    ],
    ids=lambda text: text[:25],
)
def test_read_world_names_invalid_file_and_record(write_map_file, content, message):
    with pytest.raises(InputError, match=f"street.txt.*{message}"):
        read_world(write_map_file(content))


def test_read_world_requires_exactly_one_map_in_directory(write_map_file, tmp_path):
    with pytest.raises(InputError, match="found no truth map"):
        read_world(tmp_path)
    write_map_file(build_lanelet2_xml(), "a.OSM")
    write_map_file(build_nuscenes_expansion(), "maps/expansion/b.json")
    with pytest.raises(InputError, match="contains 2 truth maps"):
        read_world(tmp_path)


@pytest.mark.parametrize(("pattern", "map_count"), [("argoverse2/*/*-*", 14), ("lanelet2/*.osm", 4)])
def test_real_maps_have_connected_lanes_and_trajectories_along_them(shared, pattern, map_count):
    paths = list((shared / "data").glob(pattern))
    assert len(paths) == map_count
    for path in paths:
        world = read_world(path)
        counts = Counter(element.category for element in world.truth.elements)
        assert counts["divider"] and counts["boundary"], path
        assert sum(bool(lane.successors) for lane in world.lanes) > 0.7 * len(world.lanes), path
        for lane in world.lanes:
            for successor in lane.successors:
                assert np.linalg.norm(world.lanes[successor].centerline_m[0] - lane.centerline_m[-1]) < 0.1, path
        assert len(world.recorded_poses) == (path.suffix != ".osm")
        for poses in world.recorded_poses:
            centerline_points_m = np.concatenate([lane.centerline_m for lane in world.lanes])
            assert np.median(np.linalg.norm(poses[:, None, :3, 3] - centerline_points_m, axis=2).min(axis=1)) < 2, path


def test_nuscenes_crossing_that_is_stored_in_pieces_is_one_outline(write_map_file):
    """Two pieces continue each other across the street, and a third touches them at a right angle."""
    expansion = build_nuscenes_expansion()
    expansion["ped_crossing"] = []
    for box in ((30, -4, 33, 0), (30, 0, 33, 4), (0, 0, 30, 4)):
        add_nuscenes_crossing(expansion, *box)
    elements = read_world(write_map_file(expansion)).truth.elements
    areas_m2 = [shapely.Polygon(element.points).area for element in elements if element.category == "ped_crossing"]
    assert areas_m2 == [24, 120]
