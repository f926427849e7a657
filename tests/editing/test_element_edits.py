"""Element edits on a map whose lines have since shifted, grown, joined or changed their ids."""

from dataclasses import replace

import numpy as np
import pytest
from editing.scenes import apply_edits, find_edits

import laneweave as lw
from laneweave.editing.conflicts import find_conflicts


def build_line(id_, y_m, start_m=0, end_m=50, category="divider", drives=1, **fields):
    return lw.MapElement(category, [(start_m, y_m), (end_m, y_m)], id=id_, frames=9, drives=drives, **fields)


def build_crossing(id_, x_m):
    return lw.MapElement("ped_crossing", [(x_m, -6), (x_m + 4, -6), (x_m + 4, 6), (x_m, 6), (x_m, -6)], id=id_)


def edit_and_apply(exported, edited, later):
    edits = find_edits(lw.Map([*CURBS, *exported]), lw.Map([*CURBS, *edited]))
    return apply_edits(lw.Map(later), edits).elements


def list_extents(elements):
    return sorted((*element.points[[0, -1], 0].round().tolist(), element.points[0, 1]) for element in elements)


CURBS = [build_line(100, -7, category="boundary"), build_line(101, 7, category="boundary")]
LINE = build_line(1, 0, attributes={"mark": "dashed"})


@pytest.mark.parametrize("later", [LINE, build_line(1, 2.2), build_line(9, 1.2), build_line(9, 0, -2, 52)])
def test_deleted_line_stays_deleted_and_its_neighbor_stays(later):
    neighbor = build_line(2, 3.5)
    assert edit_and_apply([LINE, neighbor], [neighbor], [later, neighbor]) == (neighbor,)


@pytest.mark.parametrize("shift_m", [1.0, 2.0, -3.5, 6.0])
def test_edits_follow_a_shift_of_the_whole_road(shift_m):
    exported = [LINE, build_line(2, 3.5), build_line(3, -3.5)]
    later = [replace(e, id=e.id + 10, points=e.points + np.array([0, shift_m])) for e in (*CURBS, *exported)]
    elements = edit_and_apply(exported, [replace(exported[1], attributes={"mark": "solid"}), exported[2]], later)
    assert {e.id: e.attributes.get("mark") for e in elements} == {110: None, 111: None, 12: "solid", 13: None}


def test_deletion_keeps_what_the_line_gained_and_lines_that_cross_it():
    crossing_line = lw.MapElement("divider", [(25, -9), (25, 9)], id=2)
    elements = edit_and_apply([LINE], [], [build_line(1, 0.2, -30, 90), crossing_line])
    np.testing.assert_allclose(list_extents(elements), [(-30, 0, 0.2), (25, 25, -9), (50, 90, 0.2)], atol=1)
    assert len({element.id for element in elements}) == 3


@pytest.mark.parametrize(
    ("later", "expected_y_m"),
    [([LINE, build_line(2, 0.5)], 0.5), ([build_line(1, 0.1)], 0.1), ([build_line(8, 0.1), build_line(9, 0.6)], 0.6)],
)
def test_deleting_a_duplicate_keeps_the_true_line(later, expected_y_m):
    true_line = build_line(2, 0.5)
    assert list_extents(edit_and_apply([LINE, true_line], [true_line], later)) == [(0, 50, expected_y_m)]


def test_deleting_one_of_two_signs_on_a_pole_or_of_two_crossings_keeps_the_other():
    signs = [lw.MapElement("sign", [(9, 6)], id=i, attributes={"type": name}) for i, name in enumerate(("stop", "30"))]
    crossings = [build_crossing(3, 20), build_crossing(4, 25)]
    later = [*signs, build_crossing(8, 20.5), build_crossing(9, 25.5)]
    assert [e.id for e in edit_and_apply([*signs, *crossings], [signs[1], crossings[1]], later)] == [1, 9]


@pytest.mark.parametrize("later_y_m", [0.2, 2.0, None])
def test_moved_line_keeps_its_id_and_position_without_a_duplicate(later_y_m):
    later = [] if later_y_m is None else [build_line(9, later_y_m)]
    (element,) = edit_and_apply([LINE], [build_line(1, 2, attributes=LINE.attributes)], later)
    assert (element.id, element.points.tolist(), element.attributes["edited"]) == (1, [[0, 2], [50, 2]], True)


def test_added_double_line_replaces_what_later_drives_detect_there():
    drawn = [lw.MapElement("divider", [(0, y_m), (50, y_m)]) for y_m in (0, 0.3)]
    elements = edit_and_apply([], drawn, [build_line(9, 0.2)])
    assert [(element.id, element.points[0, 1]) for element in elements] == [(-1000, 0), (-2000, 0.3)]


def test_retagged_line_follows_the_evidence_in_all_else():
    spans = [lw.AttributeSpan(0, 20, {"mark": "zigzag"})]
    later = build_line(9, 0.4, attributes={"mark": "dashed", "color": "white"}, spans=spans)
    (element,) = edit_and_apply([LINE], [replace(LINE, attributes={"mark": "solid", "note": 3})], [later])
    assert element.attributes == {"mark": "solid", "color": "white", "note": 3, "edited": True}
    assert (element.spans, element.points[0, 1]) == ((), 0.4)


def test_new_category_replaces_the_line():
    (element,) = edit_and_apply([LINE], [replace(LINE, category="boundary")], [build_line(9, 0.4)])
    assert (element.id, element.category) == (1, "boundary")


def test_split_line_is_a_move_and_an_addition():
    halves = [build_line(1, 0, 0, 30), build_line(1, 0, 35, 50)]
    assert list_extents(edit_and_apply([build_line(1, 0)], halves, [build_line(1, 0.1)])) == [(0, 30, 0), (35, 50, 0)]


def test_drawn_points_take_the_height_of_the_road():
    slope = lw.MapElement("divider", [(0, 0, 20), (50, 0, 22)], id=1)
    drawn = lw.MapElement("divider", [(0, 3), (50, 3)])
    (edit,) = find_edits(lw.Map([slope]), lw.Map([replace(slope, points=slope.points[:, :2]), drawn]))
    assert edit.after[0].points[:, 2].tolist() == [20, 22]


@pytest.mark.parametrize(
    ("exported", "edited", "expected"),
    [
        ([LINE], [], "2 later drives detected it"),
        ([LINE], [replace(LINE, points=[(0, 1), (50, 1)])], "the evidence is still 1.0 m away"),
        ([LINE], [replace(LINE, attributes={"mark": "solid"})], "the evidence gives mark=dashed"),
        ([LINE], [LINE, build_line(None, 3.5)], "2 later drives passed it"),
        ([LINE], [replace(LINE, attributes={"mark": "dashed", "note": "checked"})], None),
    ],
)
def test_only_later_evidence_contradicts_an_edit(exported, edited, expected):
    edits = find_edits(lw.Map([*CURBS, *exported]), lw.Map([*CURBS, *edited]))
    assert find_conflicts(edits, [LINE], [], [], {}) == []
    site_from_ego = np.tile(np.eye(4), (2, 1, 1))
    site_from_ego[1, 0, 3] = 50
    trajectories = [lw.Trajectory(site_from_ego)] * 2
    findings = find_conflicts(edits, [replace(LINE, drives=3)], [], trajectories, {})
    assert [expected in finding.message for finding in findings] == ([True] if expected else [])
