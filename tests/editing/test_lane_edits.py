"""Lane and link edits on the junction of ``exports.scenes``, which is rebuilt with other ids, cuts and positions."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from editing.scenes import apply_edits, find_edits, find_lanes_at, is_reachable, list_links, replace_lane
from exports.scenes import build_junction

import laneweave as lw
from laneweave.editing.conflicts import find_conflicts
from laneweave.editing.lane_geometry import compute_corner_gap_m, detach_lane, list_lines_m, replace_lines
from laneweave.editing.lane_ids import LaneIds, assign_lane_ids
from laneweave.geometry.lane_subsets import select_lanes
from laneweave.georeferencing.maps import transform_map
from laneweave.lanes.semantics_splits import split_lanes

JUNCTION = build_junction()
INDEX = {lane.id: index for index, lane in enumerate(JUNCTION.lanes)}
FAR, NEAR, OUTER = "west in far inner", "west in near inner", "west in near outer"
FAR_M, NEAR_M, OUTER_M = (-40, -1.75), (-14, -1.75), (-14, -5.25)


def rebuild_junction():
    """Shift the map by 0.4 m, move the western cut from x = -25 to x = -32, add one at x = -19, and renumber."""

    def move_points(points_m):
        x_m = np.interp(points_m[:, 0], (-999, -50, -25, -12, 999), (-999, -50, -32, -12, 999))
        return np.column_stack((x_m, points_m[:, 1] + 0.4)).round(3)

    map_ = transform_map(JUNCTION, move_points)
    lanes = split_lanes(map_.lanes, [(INDEX[NEAR], np.array([-19.0, -1.0]))])
    return replace(map_, lanes=[replace(lane, id=index) for index, lane in enumerate(lanes)])


@pytest.fixture(scope="module", params=["unchanged", "rebuilt"])
def later(request):
    return JUNCTION if request.param == "unchanged" else rebuild_junction()


def edit_and_apply(edited, later, exported=JUNCTION):
    result = apply_edits(later, find_edits(exported, edited))
    assert len({lane.id for lane in result.lanes} - {None}) == len(result.lanes)
    for lane in result.lanes:
        assert all(compute_corner_gap_m(lane, result.lanes[index]) < 0.002 for index in lane.successors)
        if lane.right.beyond is not None:
            np.testing.assert_allclose(lane.right.points_m, result.lanes[lane.right.beyond].left.points_m, atol=0.002)
    return result


def delete_lane(map_, lane_id):
    return replace(map_, lanes=select_lanes(map_.lanes, [i for i, lane in enumerate(map_.lanes) if lane.id != lane_id]))


def reverse_centerlines(map_, *lane_ids):
    for lane_id in lane_ids:
        map_ = replace_lane(map_, lane_id, centerline_m=JUNCTION.lanes[INDEX[lane_id]].centerline_m[::-1])
    return map_


def has_route(map_, start_m, end_m, start_direction=(1, 0), end_direction=(1, 0), max_links=4):
    sources = find_lanes_at(map_, start_m, start_direction)
    return is_reachable(map_, sources, find_lanes_at(map_, end_m, end_direction), max_links)


def test_deleted_lane_is_absent_only_where_it_was(later):
    result = edit_and_apply(delete_lane(JUNCTION, NEAR), later)
    assert [len(find_lanes_at(result, p)) for p in ((-28, -1.75), (-23, -1.75), NEAR_M, OUTER_M)] == [1, 0, 0, 1]


def test_deleted_lane_follows_a_shift_of_one_lane_width():
    result = edit_and_apply(
        delete_lane(JUNCTION, NEAR), transform_map(JUNCTION, lambda points_m: points_m + np.array([0, 3.5]))
    )
    assert {lane.id for lane in result.lanes} == set(INDEX) - {NEAR}


def test_deleted_connector_leaves_the_others(later):
    result = edit_and_apply(delete_lane(JUNCTION, f"{NEAR} to east"), later)
    assert len(result.lanes) == len(later.lanes) - 1
    assert not has_route(result, NEAR_M, (20, -1.75))
    assert has_route(result, NEAR_M, (1.75, 20), end_direction=(0, 1))


def test_moved_lane_keeps_its_id_links_and_neighbor(later):
    centerline_m = JUNCTION.lanes[INDEX[OUTER]].centerline_m - (0, 0.5)
    result = edit_and_apply(replace_lane(JUNCTION, OUTER, centerline_m=centerline_m), later)
    (lane,) = (result.lanes[index] for index in find_lanes_at(result, OUTER_M))
    assert lane.id == OUTER
    np.testing.assert_allclose(lane.right.points_m[:, 1], -7.5, atol=0.002)
    assert has_route(result, (-40, -5.25), (20, -5.25), max_links=5)
    assert has_route(result, FAR_M, (20, -1.75), max_links=5)
    assert lane.left.beyond is not None or later is not JUNCTION


def test_reversed_lanes_are_linked_in_their_new_direction(later):
    result = edit_and_apply(reverse_centerlines(JUNCTION, FAR, NEAR), later)
    assert find_lanes_at(result, FAR_M) == find_lanes_at(result, NEAR_M) == []
    assert has_route(result, NEAR_M, FAR_M, (-1, 0), (-1, 0))
    assert has_route(result, (-40, -5.25), (20, -5.25), max_links=5)


def test_added_lane_is_linked_and_not_duplicated_by_a_later_build(later):
    exported = delete_lane(JUNCTION, NEAR)
    for base in (exported, later):
        result = edit_and_apply(replace_lane(JUNCTION, NEAR, id=None), base, exported)
        (index,) = find_lanes_at(result, NEAR_M)
        assert result.lanes[index].attributes["edited"]
        assert has_route(result, FAR_M, (20, -1.75))


def test_retagged_lane_changes_only_its_extent_and_the_shared_side(later):
    right = replace(JUNCTION.lanes[INDEX[FAR]].right, mark="solid")
    result = edit_and_apply(replace_lane(JUNCTION, FAR, speed_limit_kmh=17.0, right=right), later)
    lanes = [result.lanes[find_lanes_at(result, p)[0]] for p in (FAR_M, (-27, -1.75), (-23, -1.75), (-40, -5.25))]
    assert [lane.speed_limit_kmh == 17 for lane in lanes] == [True, True, False, False]
    assert lanes[3].left.mark == "solid"


@pytest.mark.parametrize("source", [FAR, NEAR])
def test_deleted_link_is_absent_from_lanelet2(later, source, tmp_path):
    successors = JUNCTION.lanes[INDEX[source]].successors[1:]
    lw.write_map(edit_and_apply(replace_lane(JUNCTION, source, successors=successors), later), tmp_path / "map.osm")
    result = lw.read_map(tmp_path / "map.osm")
    assert not has_route(result, FAR_M, (20, -1.75), max_links=9)
    assert has_route(result, NEAR_M, (1.75, 20), end_direction=(0, 1))
    assert has_route(result, (-40, -5.25), (20, -5.25), max_links=9)


def test_deleted_link_to_a_short_lane_is_cut_where_the_rebuilt_lane_ends():
    def build_road(cuts_m):
        lanes = []
        for index, ends_m in enumerate(pairwise(cuts_m)):
            lines_m = (np.column_stack((ends_m, (y_m, y_m))) for y_m in (0.0, 1.75, -1.75))
            lane = replace_lines(detach_lane(JUNCTION.lanes[INDEX[FAR]]), *lines_m)
            lanes.append(replace(lane, id=index, successors=(index + 1,) if index < len(cuts_m) - 2 else ()))
        return lw.Map([], lanes=lanes)

    exported = build_road((0, 20, 20.6, 40))
    result = edit_and_apply(replace_lane(exported, 0, successors=()), build_road((0, 20.7, 40)), exported)
    assert not has_route(result, (5, 0), (35, 0))


def test_file_without_a_column_has_no_edits():
    lanes = [replace(lane, successors=(), driven_successors=(), in_junction=False) for lane in JUNCTION.lanes]
    assert find_edits(JUNCTION, replace(JUNCTION, lanes=lanes)) == []
    edits = find_edits(JUNCTION, replace(JUNCTION, lanes=lanes), is_whole=True)
    assert {(edit.kind, edit.target) for edit in edits} == {("deleted", "link"), ("retagged", "lane")}


def add_link(source, target):
    return replace_lane(JUNCTION, source, successors=(*JUNCTION.lanes[INDEX[source]].successors, INDEX[target]))


def test_added_link_gets_a_connector(later):
    assert not has_route(later, OUTER_M, (5.25, 20), end_direction=(0, 1))
    result = edit_and_apply(add_link(OUTER, "north out near outer"), later)
    assert has_route(result, OUTER_M, (5.25, 20), end_direction=(0, 1))
    assert len(result.lanes) == len(later.lanes) + 1


def test_later_drives_contradict_a_deleted_lane_or_link_and_a_direction():
    driven = replace(JUNCTION, lanes=[replace(lane, drives=lane.drives + 2) for lane in JUNCTION.lanes])
    site_from_ego = np.tile(np.eye(4), (2, 1, 1))
    site_from_ego[1, 0, 3] = -50
    trajectories = [lw.Trajectory(site_from_ego)]
    unlinked = replace_lane(JUNCTION, FAR, successors=())
    for edited in (delete_lane(JUNCTION, NEAR), reverse_centerlines(JUNCTION, FAR), unlinked):
        edits = find_edits(JUNCTION, edited)
        assert find_conflicts(edits, [], JUNCTION.lanes, trajectories, {}) == []
        (finding,) = find_conflicts(edits, [], driven.lanes, trajectories, {})
        assert "2 later drives" in finding.message


def test_lanes_keep_their_ids_while_they_change_little_and_no_id_is_used_again():
    first, state = assign_lane_ids(JUNCTION.lanes, LaneIds([], [], 0))
    shifted = [replace_lines(detach_lane(lane), *(line_m + 0.3 for line_m in list_lines_m(lane))) for lane in first]
    second, state = assign_lane_ids(shifted[:0:-1], state)
    assert [lane.id for lane in second] == list(range(len(first) - 1, 0, -1))
    third, _ = assign_lane_ids(shifted, state)
    assert [lane.id for lane in third] == [len(first), *range(1, len(first))]


def convert_edited(edited, directory, suffix=".osm"):
    lw.write_map(edited, directory / "edited.geojson")
    lw.convert_map(directory / "edited.geojson", directory / f"map{suffix}")
    return lw.read_map(directory / f"map{suffix}")


@pytest.mark.parametrize("suffix", [".osm", ".json"])
def test_convert_honours_a_deleted_link_and_a_direction(tmp_path, suffix):
    reversed_ids = ("east out far inner", "east out near inner")
    result = convert_edited(
        reverse_centerlines(replace_lane(JUNCTION, FAR, successors=()), *reversed_ids), tmp_path, suffix
    )
    assert list_links(result) >= {reversed_ids}
    assert not has_route(result, FAR_M, NEAR_M)
    assert has_route(result, (40, -1.75), (14, -1.75), (-1, 0), (-1, 0))
    assert has_route(result, (-40, -5.25), (40, -5.25), max_links=9)


@pytest.mark.parametrize(("source", "target"), [(OUTER, "north out near outer"), (FAR, OUTER)])
def test_convert_honours_an_added_link(tmp_path, source, target):
    result = convert_edited(add_link(source, target), tmp_path)
    start_m = JUNCTION.lanes[INDEX[source]].centerline_m.mean(axis=0)
    first_m, last_m = JUNCTION.lanes[INDEX[target]].centerline_m[[0, -1]]
    assert has_route(result, start_m, 0.9 * last_m + 0.1 * first_m, end_direction=last_m - first_m, max_links=2)
    lw.convert_map(tmp_path / "edited.geojson", tmp_path / "map.xodr")


def test_convert_refuses_a_link_that_leads_backwards(tmp_path):
    with pytest.raises(
        lw.InputError, match=f"edited.geojson: lane {FAR} starts 38.0 m .* lane {NEAR}.*remove the link"
    ):
        convert_edited(add_link(NEAR, FAR), tmp_path)
    assert not (tmp_path / "map.osm").exists()


def test_convert_keeps_unedited_lanes_and_added_columns(tmp_path):
    result = convert_edited(replace_lane(JUNCTION, FAR, attributes={"reviewed_by": "ann"}), tmp_path)
    assert list_links(result) == list_links(JUNCTION)
    assert result.lanes[INDEX[FAR]].attributes == {"reviewed_by": "ann"}
