"""The learned and geometric engines on small scenes with known maps."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from engines.scenes import (
    STREET,
    assert_map_matches,
    build_arc,
    build_crossing,
    build_line,
    build_poses_along_x,
    observe_scene,
)

import laneweave as lw
from laneweave.association.candidate_lines import VERTEX
from laneweave.association.visibility import estimate_window
from laneweave.engines.segments import VertexPaths, join_segments

FRONT_CAMERA_WINDOW = shapely.Polygon([(0, 0), (25, 15), (50, 15), (50, -15), (25, -15)])

SHAPES = {
    "ring": [build_line(*build_arc(40, 8, 5), category="boundary")],
    "small ring": [build_line(*build_arc(40, 6, 1.5), category="boundary")],
    #  (=================)   longer than any window
    "narrow island": [
        build_line(*build_arc(90, 5, 0.8, -90, 90), *build_arc(0, 5, 0.8, 90, 270), (90, 4.2), category="boundary")
    ],
    #  ---------.
    #  ---------'
    "U-turn": [build_line((0, 3), *build_arc(70, 6, 3, -90, 90), (0, 9), category="boundary")],
    #           .----
    #  --------+-----
    "fork": [build_line((0, 2), (90, 2)), build_line((40, 2), (60, 5.5), (90, 5.5))],
    "double line": [build_line((0, 2), (90, 2)), build_line((0, 2.4), (90, 2.4))],
    #  -------
    #  --------------   the upper line must not continue on the lower
    "one of a close pair ends": [build_line((0, 3), (40, 3)), build_line((0, 2.2), (90, 2.2))],
    "corner": [build_line((0, -4), (50, -4), (50, -13), category="boundary")],
    "sine wave": [build_line(*[(x, 4 + 2 * np.sin(x / 6)) for x in range(90)])],
    "adjacent crossings": [build_crossing(40, -6, 44, 6), build_crossing(44, 6, 56, 10)],
    "other categories": [
        build_line((0, 0), (90, 0), category="centerline"),
        build_line((50, -1.7), (50, 1.7), category="Stop Line"),
        build_line((0, 0.1), (90, 0.1)),
    ],
}


def observe_street():
    return observe_scene(STREET, build_poses_along_x(0, 120))


def append_elements(frame, elements):
    return replace(frame, elements=[*frame.elements, *elements])


def elevate_frames(frames, height_m):
    offset = np.zeros((4, 4))
    offset[2, 3] = height_m
    return [replace(frame, pose=lw.Pose(frame.pose.site_from_ego + offset)) for frame in frames]


@pytest.mark.parametrize("step_m", [0.5, 4, 15], ids=["10 Hz", "2 Hz", "sparse"])
def test_merge_recovers_street_at_any_frame_rate(merge, step_m):
    assert_map_matches(merge(observe_scene(STREET, build_poses_along_x(0, 120, step_m))), STREET)


@pytest.mark.parametrize("frame_count", [1, 300], ids=["one frame", "standstill"])
def test_merge_recovers_scene_from_one_position(merge, frame_count):
    truth = [
        build_line((-20, 2), (25, 2)),
        build_line((-30, -5), (30, -5), category="boundary"),
        build_crossing(-26, -4, -22, 8),
    ]
    assert_map_matches(merge(observe_scene(truth, [(0, 0, 0)] * frame_count)), truth, max_mean_error_m=0.2)


@pytest.mark.parametrize("name", SHAPES)
def test_merge_recovers_shape(merge, name):
    # Where two lines diverge at a shallow angle, the start of the second is ambiguous.
    max_hausdorff_m = 4.0 if name == "fork" else 1.0
    frames = observe_scene(SHAPES[name], build_poses_along_x(0, 90), points=60)
    assert_map_matches(merge(frames, window="60x30"), SHAPES[name], max_hausdorff_m=max_hausdorff_m)


def test_merge_closes_ring_larger_than_window(merge):
    truth = [build_line(*build_arc(0, 0, 40), category="boundary"), build_line(*build_arc(0, 0, 44))]
    poses = [(42 * np.cos(angle), 42 * np.sin(angle), angle + np.pi / 2) for angle in np.arange(0, 2 * np.pi, 0.1)]
    assert_map_matches(merge(observe_scene(truth, poses)), truth)


def test_merge_fits_four_corners_to_crossing(merge):
    (crossing,) = merge(observe_scene([build_crossing(40, -6, 44, 6)], build_poses_along_x(0, 90))).elements
    assert len(crossing.points) == 5


@pytest.mark.parametrize(
    ("polygon", "expected"),
    [
        (shapely.box(-30, -15, 30, 15), (-30, 30, 15, 360)),
        (shapely.box(-50, -25, 50, 25), (-50, 50, 25, 360)),
        (FRONT_CAMERA_WINDOW, (0, 50, 15, 62)),
    ],
    ids=["60x30", "100x50", "front camera"],
)
def test_merge_estimates_window_from_detections(merge, polygon, expected):
    junction = [build_line((100, 6), (100, 60), category="boundary"), build_line((-90, 1), (300, 1))]
    frames = observe_scene(junction, build_poses_along_x(0, 150, 5), window=polygon)
    window = estimate_window(lw.Drive.from_frames(frames))
    assert (window.x_min_m, window.x_max_m, window.y_max_m, window.field_of_view_deg) == pytest.approx(expected, abs=4)
    assert_map_matches(merge(observe_scene(STREET, build_poses_along_x(-40, 120), window=polygon)), STREET)


def test_merge_uses_specified_window(merge):
    frames = observe_scene(STREET, build_poses_along_x(-40, 120), window=FRONT_CAMERA_WINDOW)
    with_true_window = merge(frames, window="0,50,-15,15,62").elements
    with_oversized_window = merge(frames, window="120x30").elements
    assert len(with_true_window) == len(STREET)
    assert sum(e.score for e in with_oversized_window) < 0.85 * sum(e.score for e in with_true_window)


def test_merge_drops_and_counts_unconfirmed_line(merge):
    frames = observe_street()
    frames[15] = append_elements(frames[15], [build_line((-8, 11), (8, 12))])
    map_ = merge(frames)
    assert_map_matches(map_, STREET)
    assert sum(map_.dropped.values()) >= 1


def test_merge_is_not_biased_by_long_standstill(merge):
    shifted = [replace(element, points=element.points + np.array([0, 0.6])) for element in STREET]
    assert_map_matches(merge(observe_street() + observe_scene(shifted, [(30, 0, 0)] * 500)), STREET)


@pytest.mark.parametrize("top_score", [0.95, 0.5])
def test_merge_drops_low_score_queries(merge, top_score):
    rng = np.random.default_rng(0)

    def build_false_positives():
        endpoints_m = rng.uniform((-30, -15), (30, 15), (95, 2, 2))
        return [build_line(*pair, score=top_score * rng.uniform(0, 0.28)) for pair in endpoints_m]

    frames = observe_scene([replace(element, score=top_score) for element in STREET], build_poses_along_x(0, 120))
    map_ = merge([append_elements(frame, build_false_positives()) for frame in frames])
    assert_map_matches(map_, STREET)
    assert max(map_.dropped.values()) == 95 * len(frames)


def test_merge_combines_drives_of_one_site(merge):
    routes = {"east": build_poses_along_x(0, 60), "west": [(x, 3.5, np.pi) for x in range(120, 50, -4)]}
    map_ = merge(
        [lw.Drive.from_frames(observe_scene(STREET, poses), name=name, site="town") for name, poses in routes.items()]
    )
    assert_map_matches(map_, STREET)
    longest = max(map_.elements, key=lambda element: element.length_m)
    assert (map_.site, longest.drives, longest.frames) == ("town", 2, sum(map(len, routes.values())))


def test_merge_reports_higher_uncertainty_for_higher_noise(merge):
    low_m, high_m = (
        merge(observe_scene(STREET[:1], build_poses_along_x(0, 120), noise_m=noise_m)).elements[0].uncertainty_m
        for noise_m in (0.02, 0.35)
    )
    assert 0 < low_m < 0.25
    assert low_m < high_m < 1


def test_merge_selects_majority_attribute_value(merge):
    frames = []
    for i, pose in enumerate(build_poses_along_x(0, 120)):
        frames += observe_scene([replace(STREET[0], attributes={"mark": "dashed" if i % 4 else "solid"})], [pose])
    assert merge(frames).elements[0].attributes == {"mark": "dashed"}


def test_merge_separates_roads_at_different_elevations(merge):
    frames = observe_street()
    heights_m = {"street": 20, "viaduct": 26}
    drives = [lw.Drive.from_frames(elevate_frames(frames, height_m), name=name) for name, height_m in heights_m.items()]
    # With alignment, two lone drives along identical lines would differ by an altitude error.
    map_ = merge(drives, site="town", align=False)
    for height_m in heights_m.values():
        assert_map_matches(lw.Map([e for e in map_.elements if np.allclose(e.points[:, 2], height_m)]), STREET)


def test_merge_combines_drives_with_and_without_heights(merge):
    frames = observe_street()
    drives = [lw.Drive.from_frames(frames, name="flat"), lw.Drive.from_frames(elevate_frames(frames, 50), name="high")]
    map_ = merge(drives, site="town")
    assert_map_matches(map_, STREET)
    assert all(np.allclose(element.points[:, 2], 50) for element in map_.elements)


def test_merge_preserves_point_heights(merge):
    truth = [build_line((0, 2, 0), (45, 2, 1.5), (90, 2, 0))]
    (element,) = merge(observe_scene(truth, build_poses_along_x(0, 90))).elements
    x_m, _, z_m = element.points.T
    assert z_m == pytest.approx(1.5 - np.abs(x_m - 45) / 30, abs=0.15)
    assert z_m.max() > 1.35


@pytest.mark.parametrize(
    "elements",
    [[], [build_line((0, 0), (0.05, 0))], [build_crossing(0, 0, 5, 0)]],
    ids=["no detections", "5 cm line", "zero-area crossing"],
)
def test_merge_returns_empty_map_for_degenerate_input(merge, elements):
    map_ = merge([lw.Frame(lw.Pose.from_xy_yaw(0, 0, 0), elements)])
    assert (map_.elements, sum(map_.dropped.values())) == ((), len(elements))


def test_merge_rejects_input_over_length_limit():
    count = 60_000
    lines = lw.Lines.build(np.tile([[-500, 0], [500, 0]], (count, 1)), [2] * count, [0] * count, ["x"] * count)
    with pytest.raises(lw.InputError, match="the limit is 50,000"):
        lw.merge(lw.Drive("huge", np.eye(4)[None], lines))


def test_join_segments_keeps_all_vertices_across_gap_in_curve():
    vertices = np.zeros(60, VERTEX)
    vertices["x"], vertices["y"] = build_arc(0, 0, 30, 0, 118).T
    segments = VertexPaths(np.r_[0:28, 32:60], np.array([0, 28, 56]), np.zeros(2, int), np.zeros(2, bool))
    paths = join_segments(segments, np.array([[1, 2]]), np.ones(1), vertices, np.zeros((60, 2)))
    assert (paths.vertex_indices.tolist(), paths.path_count) == (segments.vertex_indices.tolist(), 1)
