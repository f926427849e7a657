"""Combining the drafts of one site."""

import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st

from laneweave.engines.llm.ensemble import combine_drafts
from laneweave.engines.llm.refinement import refine_lines
from laneweave.engines.llm.serialization import Polyline
from laneweave.model.categories import BOUNDARY_ID, CROSSING_ID, DIVIDER_ID


def build_straight_line(start_m, end_m, y_m=0.0, category_id=DIVIDER_ID):
    return Polyline(category_id, np.column_stack((np.linspace(start_m, end_m, 9), np.full(9, y_m))), score=0.8)


def get_x_ranges_m(polylines):
    return sorted((round(line.points_m[:, 0].min()), round(line.points_m[:, 0].max())) for line in polylines)


def test_combine_drafts_drops_a_line_of_one_draft_and_keeps_a_line_of_two():
    drafts = [[build_straight_line(0, 50), build_straight_line(0, 50, 9)], [build_straight_line(0, 50, 0.2)], []]
    combined = combine_drafts(drafts)
    assert get_x_ranges_m(combined) == [(0, 50)]
    assert abs(combined[0].points_m[0, 1]) < 0.3


def test_combine_drafts_selects_the_middle_line_unchanged_and_scores_it_by_agreement():
    middle = build_straight_line(0, 50, 0.1)
    (disputed,) = combine_drafts([[build_straight_line(0, 50, -0.6)], [middle], [build_straight_line(0, 50, 0.7)]])
    (unanimous,) = combine_drafts([[middle]] * 3)
    assert np.allclose(disputed.points_m, middle.points_m)
    assert disputed.score < unanimous.score == pytest.approx(middle.score)


def test_combine_drafts_follows_the_majority_on_a_gap():
    continuous = [build_straight_line(0, 60)]
    with_gap = [build_straight_line(0, 25), build_straight_line(35, 60)]
    assert get_x_ranges_m(combine_drafts([with_gap, continuous, continuous])) == [(0, 60)]
    assert get_x_ranges_m(combine_drafts([continuous, with_gap, with_gap])) == [(0, 25), (35, 60)]


def test_combine_drafts_joins_a_line_that_each_draft_splits_at_a_different_position():
    drafts = [[build_straight_line(0, x_m - 1), build_straight_line(x_m + 1, 1000)] for x_m in (300, 500, 650)]
    assert get_x_ranges_m(combine_drafts(drafts)) == [(0, 1000)]


def test_combine_drafts_separates_categories_and_returns_one_closed_crossing():
    ring_m = np.array([(0.0, 0), (12, 0), (12, 3), (0, 3), (0, 0)])
    drafts = [
        [Polyline(CROSSING_ID, ring_m), build_straight_line(0, 40, 20, DIVIDER_ID)],
        [Polyline(CROSSING_ID, ring_m + 0.2), build_straight_line(0, 40, 20, BOUNDARY_ID)],
    ]
    (crossing,) = combine_drafts(drafts)
    assert (crossing.category_id, len(crossing.points_m)) == (CROSSING_ID, 5)
    assert np.array_equal(crossing.points_m[0], crossing.points_m[-1])


@given(st.integers(0, 999))
def test_combine_drafts_returns_only_points_on_input_lines(seed):
    rng = np.random.default_rng(seed)
    drafts = [
        [build_straight_line(*np.sort(rng.uniform(0, 120, 2)), rng.normal(y_m, 0.3)) for y_m in (0, 0, 4)]
        for _ in range(3)
    ]
    input_lines = shapely.MultiLineString([line.points_m for draft in drafts for line in draft])
    for line in combine_drafts(drafts):
        assert shapely.distance(shapely.points(line.points_m), input_lines).max() < 1e-9


def build_confident_line(y_m, support_ratios):
    x_m = np.arange(len(support_ratios), dtype=float)
    columns = np.broadcast_arrays(x_m, y_m, np.nan, 0.9, support_ratios)
    return Polyline(DIVIDER_ID, np.column_stack(columns), score=0.9)


def test_refine_lines_averages_the_drafts_and_splits_a_divider_where_its_support_drops():
    drafts = [[build_confident_line(y_m, np.repeat([0.9, 0.1, 0.9], [21, 9, 21]))] for y_m in (0.0, 0.1, 0.5)]
    refined = refine_lines(drafts[0], drafts)
    assert get_x_ranges_m(refined) == [pytest.approx((0, 20), abs=1), pytest.approx((30, 50), abs=1)]
    assert all(line.points_m[:, 1] == pytest.approx(0.2) for line in refined)


def test_refine_lines_leaves_lines_without_confidences_unchanged():
    line = build_straight_line(0, 50)
    (refined,) = refine_lines([line], [[line], [build_straight_line(0, 50, 0.5)]])
    assert refined is line
