"""Marks along a line, directed lines, point elements and simple crossings, in memory and in tiles."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from engines.scenes import build_line, build_poses_along_x, observe_scene
from hypothesis import given, strategies as st

import laneweave as lw
from laneweave.geometry.rings import untangle_ring
from laneweave.model.drop_reasons import DropReason

DAY_NS = 86_400 * 10**9
POSES = build_poses_along_x(0, 160, 5)
CURB = build_line((0, -5), (160, -5), category="boundary")
STOP_SIGN = build_line((70, -6), category="traffic_sign", attributes={"type": "stop"})
LIMIT_SIGN = replace(STOP_SIGN, attributes={"type": "speed_limit", "speed_limit": 50})
LIGHTS = [build_line((100, y), category="traffic_light") for y in (0, 2)]


def build_divider(*sections):
    """Return a detected line for each (start x, end x, mark)."""
    return [build_line((start, 2), (end, 2), attributes={"mark": mark}) for start, end, mark in sections]


def build_drive(day, lines=(), points=(), *, label_error=0.0, reversal=0.5):
    """Observe ``lines``, and ``points`` from 5 to 60 m ahead with misses, false positives and 2 % range error."""
    rng = np.random.default_rng(day)
    frames = []
    for index, frame in enumerate(observe_scene([CURB, *lines], POSES, seed=day)):
        elements = []
        for element in frame.elements:
            if element.attributes and rng.random() < label_error:
                element = replace(element, attributes={"mark": "dashed" if rng.random() < 0.5 else "solid"})
            if element.is_directed:
                is_eastbound = (element.attributes["way"] == "east") != (rng.random() < reversal)
                element = replace(
                    element, points=element.points[np.argsort(element.points[:, 0] * (is_eastbound - 0.5))]
                )
            elements.append(element)
        for point in points:
            ego_m = point.points - (POSES[index][0], 0)
            if 5 <= ego_m[0, 0] <= 60 and rng.random() < 0.8:
                elements.append(replace(point, points=ego_m * rng.normal(1, 0.02) + rng.normal(0, 0.15, 2)))
        if points and index % 4 == 0:
            elements.append(build_line(rng.uniform((10, -5), (40, 5)), category="traffic_sign"))
        frames.append(replace(frame, elements=elements, timestamp_ns=(20_000 + day) * DAY_NS + index * 10**9 // 2))
    return lw.Drive.from_frames(frames, name=f"day{day}", site="street")


def list_marks(map_):
    """Return (start x, end x, mark) for each span of the only divider, from west to east."""
    (divider,) = [element for element in map_.elements if element.category == "divider"]
    divider = divider.replace_points(divider.points[np.argsort(divider.points[:, 0])])
    return [(span.start_m, span.end_m, span.attributes["mark"]) for span in divider.resolve_spans()]


def assert_marks_match(map_, expected):
    actual = list_marks(map_)
    assert [mark for *_, mark in actual] == [mark for *_, mark in expected]
    np.testing.assert_allclose([span[:2] for span in actual], [span[:2] for span in expected], atol=2.1)


def assert_points_match(map_, expected):
    points = [element for element in map_.elements if element.is_point]
    assert len(points) == len(expected)
    for truth in expected:
        errors_m = [
            np.linalg.norm(point.points - truth.points)
            for point in points
            if (point.category, point.attributes) == (truth.category, truth.attributes)
        ]
        assert min(errors_m) < 0.4


def test_divider_has_each_mark_on_its_span(merge):
    marks = [(0, 120, "dashed"), (120, 160, "solid")]
    assert_marks_match(merge(build_drive(0, build_divider(*marks), label_error=0.2)), marks)


def test_wrong_labels_start_no_span():
    for day in range(5):
        map_ = lw.merge(build_drive(day, build_divider((0, 160, "dashed")), label_error=0.2))
        assert_marks_match(map_, [(0, 160, "dashed")])


def test_partial_repaint_follows_newer_passes():
    marks = [(0, 110, "dashed"), (110, 160, "solid")]
    drives = [build_drive(day, build_divider(*([(0, 160, "dashed")] if day < 5 else marks))) for day in range(8)]
    map_ = lw.merge(drives, align=False)
    assert_marks_match(map_, marks)
    (revision,) = map_.history.revisions
    assert (revision.kind, revision.positions_m[:, 0].min()) == ("relabeled", pytest.approx(110, abs=2.1))


@pytest.mark.parametrize(("spacing_m", "reversal"), [(3.5, 0.3), (0.0, 0.0)])
def test_centerlines_keep_their_direction(merge, spacing_m, reversal):
    lines = [
        build_line((0, y), (160, y), category="centerline", attributes={"way": way})
        for y, way in ((0, "east"), (spacing_m, "west"))
    ]
    map_ = merge(build_drive(0, lines, reversal=reversal))
    directed = [element for element in map_.elements if element.is_directed]
    extents_m = sorted((e.attributes["way"], e.points[-1, 0] - e.points[0, 0]) for e in directed)
    assert extents_m == [("east", pytest.approx(160, abs=2)), ("west", pytest.approx(-160, abs=2))]


def test_points_are_merged_and_false_positives_counted():
    expected = [STOP_SIGN, LIMIT_SIGN, *LIGHTS]
    drive = build_drive(0, points=expected)
    map_ = lw.merge(drive)
    assert_points_match(map_, expected)
    assert {element.heading_rad for element in map_.elements if element.is_point} == {0.0}
    assert map_.dropped[DropReason.UNCONFIRMED_POINTS] >= 8
    # The points lie far outside the window of the lines, and must not change its estimate.
    (curb,) = [element for element in map_.elements if not element.is_point]
    np.testing.assert_array_equal(curb.points, lw.merge(build_drive(0)).elements[0].points)


def test_sign_takes_no_attribute_from_another_on_its_pole():
    assert_points_match(
        lw.merge([build_drive(day, points=[STOP_SIGN, LIMIT_SIGN]) for day in range(3)], align=False),
        [STOP_SIGN, LIMIT_SIGN],
    )


def test_drives_without_points_do_not_outvote_them():
    drives = [build_drive(day, points=[STOP_SIGN] * (day == 0)) for day in range(6)]
    assert_points_match(lw.merge(drives, align=False), [STOP_SIGN])


def test_points_follow_newer_passes():
    new_points = [replace(LIMIT_SIGN, attributes={"type": "speed_limit", "speed_limit": 30}), LIGHTS[0]]
    old_points = [LIMIT_SIGN, replace(LIGHTS[0], points=[(130, 0)])]
    map_ = lw.merge([build_drive(day, points=old_points if day < 5 else new_points) for day in range(8)], align=False)
    assert_points_match(map_, new_points)
    assert sorted(revision.kind for revision in map_.history.revisions) == ["added", "relabeled", "removed"]


def test_small_sign_outline_becomes_point():
    sign = build_line((20, 5, 2), (20, 5.6, 2), (20, 5.6, 2.6), (20, 5, 2.6), category="StopSign")
    (element,) = lw.merge([lw.Frame(lw.Pose.from_xy_yaw(100, 0, 0), [sign])]).elements
    np.testing.assert_allclose(element.points, [[120, 5.3, 2.3]])


def test_tiled_merge_of_logs_preserves_semantics(run, tmp_path):
    marks = [(0, 50, "solid"), (50, 128, "dashed"), (128, 160, "solid")]
    centerline = build_line((0, 0), (160, 0), category="centerline", attributes={"way": "west"})
    points = [STOP_SIGN, LIMIT_SIGN, *LIGHTS]
    drives = [build_drive(day, [*build_divider(*marks), centerline], points, reversal=0) for day in range(2)]
    lw.write_drives(drives, tmp_path)
    status, _, stderr = run("merge", *tmp_path.glob("*.jsonl"), "--tile", 64, "--no-align", "-o", tmp_path / "map.json")
    assert not status, stderr
    map_ = lw.read_map(tmp_path / "map.json")
    assert_marks_match(map_, marks)
    assert_points_match(map_, points)
    assert {element.heading_rad for element in map_.elements if element.is_point} == {0.0}
    (directed,) = [element for element in map_.elements if element.is_directed]
    np.testing.assert_allclose(directed.points[[0, -1], 0], (160, 0), atol=1)


@pytest.mark.parametrize(
    ("header", "geometry"), [("line,x,y", "1,{x},-6"), ("points", '"[[{x}, -6]]"')], ids=["points", "lists"]
)
def test_table_of_signs_is_merged(tmp_path, header, geometry):
    rows = [f"{i},{5 * i},0,0,sign,speed_limit,50.0,{geometry.format(x=70 - 5 * i)}" for i in range(10)]
    path = tmp_path / "signs.csv"
    path.write_text("\n".join([f"frame,pose_x,pose_y,pose_yaw,category,type,speed_limit,{header}", *rows]))
    assert_points_match(lw.merge(lw.read_drives(path)), [replace(LIMIT_SIGN, category="sign")])


@given(st.integers(4, 30), st.integers(0, 1000))
def test_untangle_ring_returns_valid_polygon(point_count, seed):
    points_m = np.random.default_rng(seed).uniform(0, 10, (point_count, 3))
    ring_m = np.vstack((points_m, points_m[:1]))
    untangle_ring(ring_m)
    assert shapely.Polygon(ring_m).is_valid
    np.testing.assert_array_equal(np.unique(ring_m, axis=0), np.unique(points_m, axis=0))
