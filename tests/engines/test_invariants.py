"""Properties of the learned and geometric engines that hold for any input."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

import laneweave as lw
from laneweave.engines.learned.engine import MAX_EXTENSION_M
from laneweave.model.drop_reasons import INVALID_LINE_REASONS
from laneweave.model.lines import MIN_LENGTH_M
from laneweave.model.pose import build_planar_poses

SEEDS = st.integers(0, 10_000)
INVALID_POLYLINES = st.sampled_from([[[0, 0]], [[0, 0], [np.nan, 1]], [[2, 2], [2, 2]], [[0, 0], [9000, 0]]])
COORDINATES = st.floats(-40, 40) | st.sampled_from([0.0, 1.0, 5.0, np.nan, 1e9])
ELEMENTS = st.builds(
    lw.Element,
    st.sampled_from(["divider", "boundary", "ped_crossing", "other"]),
    arrays(float, st.tuples(st.integers(0, 8), st.integers(2, 3)), elements=COORDINATES, fill=st.nothing()),
    st.floats(0, 1),
)
POSES = st.builds(lw.Pose.from_xy_yaw, *[st.floats(-20, 20)] * 3)


@pytest.fixture(scope="module")
def town():
    return lw.generate_town(3, size_m=200)


def simulate_drive(town, seed):
    return lw.simulate(town, drives=1, seed=seed, duration_s=8).drives[0]


def assert_maps_equal(a, b, offset_m=(0, 0), tolerance=0.0):
    """Assert that ``b`` equals ``a`` translated by ``offset_m``. ``tolerance`` applies to scores and to metres."""
    assert len(a.elements) == len(b.elements)
    for left, right in zip(a.elements, b.elements, strict=True):
        assert (left.category, left.frames, left.drives) == (right.category, right.frames, right.drives)
        assert left.score == pytest.approx(right.score, abs=tolerance)
        np.testing.assert_allclose(left.points[:, :2] + offset_m, right.points[:, :2], rtol=0, atol=tolerance)


def shuffle_drive(drive, rng):
    """Shuffle the frames and the lines of each frame, and reverse lines at random."""
    frames = []
    for frame in drive.frames():
        elements = rng.permutation(np.array(frame.elements))
        frames.append(lw.Frame(frame.pose, [replace(e, points=e.points[:: rng.choice((1, -1))]) for e in elements]))
    return lw.Drive.from_frames(rng.permutation(np.array(frames)), name=drive.name, site=drive.site)


def translate_drive(drive, offset_m):
    return replace(drive, site_from_ego=build_planar_poses(*offset_m, 0) @ drive.site_from_ego)


def is_invalid_detection(detection):
    """An oracle for ``INVALID_LINE_REASONS`` that covers the values of ``COORDINATES``."""
    points_m = detection.points
    if not (len(points_m) and (np.abs(points_m) <= 40).all()):
        return True
    may_be_point = detection.category == "other"
    return not may_be_point and (len(points_m) < 2 or shapely.LineString(points_m).length < MIN_LENGTH_M)


@settings(max_examples=10)
@given(SEEDS)
def test_merge_is_invariant_to_input_order_and_line_direction(merge, town, seed):
    drives = lw.simulate(town, drives=2, seed=seed, duration_s=8).drives
    rng = np.random.default_rng(seed)
    assert_maps_equal(merge(drives), merge([shuffle_drive(drive, rng) for drive in drives[::-1]]), tolerance=1e-6)


@settings(max_examples=10)
@given(SEEDS, st.tuples(st.floats(-9e5, 9e5), st.floats(-1e7, 1e7)))
def test_merge_is_invariant_to_site_origin(merge, town, seed, offset_m):
    drive = simulate_drive(town, seed)
    assert_maps_equal(merge(drive), merge(translate_drive(drive, offset_m)), offset_m, tolerance=1e-3)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([0.5, 0.25, 0.125]))
def test_merge_is_invariant_to_score_scale(merge, town, seed, scale):
    drive = simulate_drive(town, seed)
    scaled = replace(drive, lines=replace(drive.lines, scores=scale * drive.lines.scores))
    assert_maps_equal(merge(drive), merge(scaled))


def test_merge_is_invariant_to_order_and_origin_on_real_drives(merge, shared):
    utm_offset_m = (330_000.123, 4_690_000.456)
    for drive in lw.read_drives(shared / "data/real-drives/drives")[::3]:
        map_ = merge(drive)
        assert_maps_equal(map_, merge(shuffle_drive(drive, np.random.default_rng(0))), tolerance=1e-6)
        assert_maps_equal(map_, merge(translate_drive(drive, utm_offset_m)), utm_offset_m, tolerance=1e-3)


@settings(max_examples=10)
@given(SEEDS, st.lists(st.tuples(st.integers(0, 99), INVALID_POLYLINES), min_size=1, max_size=6))
def test_merge_counts_and_ignores_invalid_lines(merge, town, seed, insertions):
    frames = list(simulate_drive(town, seed).frames())
    corrupted_frames = list(frames)
    for position, points in insertions:
        i = position % len(frames)
        corrupted_frames[i] = replace(
            frames[i], elements=[lw.Element("divider", points), *corrupted_frames[i].elements]
        )
    expected = merge(frames)
    actual = merge(corrupted_frames)
    assert_maps_equal(expected, actual)
    assert sum(actual.dropped.values()) == sum(expected.dropped.values()) + len(insertions)


@settings(max_examples=10)
@given(SEEDS)
def test_merge_output_lies_near_detections_of_same_category(merge, town, seed):
    drive = simulate_drive(town, seed)
    lines = drive.lines
    line_ids = np.repeat(np.arange(len(lines)), np.diff(lines.offsets))
    detections = shapely.linestrings(drive.site_points_m()[:, :2], indices=line_ids)
    for element in merge(drive).elements:
        same_category = shapely.multilinestrings(
            detections[lines.category_ids == lines.categories.index(element.category)]
        )
        assert shapely.distance(shapely.points(element.points[:, :2]), same_category).max() < MAX_EXTENSION_M + 1


@settings(max_examples=80)
@given(st.lists(st.builds(lw.Frame, POSES, st.lists(ELEMENTS, max_size=5)), min_size=1, max_size=5))
def test_merge_returns_valid_elements_for_arbitrary_polylines(merge, frames):
    map_ = merge(frames)
    detections = [element for frame in frames for element in frame.elements]
    invalid_count = sum(map_.dropped.get(reason, 0) for reason in INVALID_LINE_REASONS)
    assert invalid_count == sum(map(is_invalid_detection, detections))
    # Every detection is either dropped or supports an element.
    used_count = len(detections) - sum(map_.dropped.values())
    assert (used_count > 0) == bool(map_.elements)
    assert max((element.frames for element in map_.elements), default=0) <= used_count
    for element in map_.elements:
        assert len(element.points) >= (1 if element.category == "other" else 2)
        assert np.abs(element.points).max() < 100
        assert 0 <= element.score <= 1
        assert 1 <= element.frames <= len(frames)
        assert 0 < element.uncertainty_m < 100
