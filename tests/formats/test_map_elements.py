from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st

from laneweave.formats.datasets.map_elements import build_road_boundaries, build_truth_map
from laneweave.model import MapElement


def build_marking(*points, mark="solid"):
    return MapElement("divider", points, attributes={"mark": mark})


def build_dividers(*markings, boundaries=()):
    truth = build_truth_map(markings, boundaries, [], None, Counter())
    return [element for element in truth.elements if element.category == "divider"]


def measure_dividers(*markings, **options):
    return sorted(round(element.length_m) for element in build_dividers(*markings, **options))


def build_box(x0, y0, x1, y1):
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], dtype=float)


@given(st.sets(st.integers(1, 19), max_size=6), st.sets(st.integers(1, 19), max_size=6), st.randoms())
def test_duplicate_markings_with_arbitrary_splits_form_one_divider(splits, other_splits, random):
    spans = [span for stations in (splits, other_splits) for span in pairwise([0, *sorted(stations), 20])]
    pieces = [
        build_marking(*random.sample([(3 * a, 4 * a), (3 * b, 4 * b)], 2)) for a, b in random.sample(spans, len(spans))
    ]
    assert measure_dividers(*pieces) == [100]


def test_joined_divider_has_mark_of_greatest_length():
    (divider,) = build_dividers(
        build_marking((0, 0), (8, 0), mark="dashed"),
        build_marking((8, 0), (18, 0)),
        build_marking((18, 0), (26, 0), mark="dashed"),
    )
    assert divider.attributes == {"mark": "dashed"}


@pytest.mark.parametrize(
    ("other_lines", "expected_m"),
    [
        pytest.param([[(-10, 0), (0, 0)], [(0, 0), (30, 3)]], [10, 20, 30], id="fork"),
        pytest.param([[(0, 0), (30, 3)]], [20, 30], id="sharp angle"),
        pytest.param([[(10, -5), (10, 5)]], [10, 20], id="crossing"),
    ],
)
def test_dividers_are_neither_joined_nor_split_where_they_only_touch(other_lines, expected_m):
    assert (
        measure_dividers(build_marking((0, 0), (20, 0)), *(build_marking(*points) for points in other_lines))
        == expected_m
    )


def test_pieces_around_block_form_closed_ring():
    (ring,) = build_dividers(*(build_marking(a, b) for a, b in pairwise([*build_box(0, 0, 10, 10), (0.05, 0)])))
    assert ring.points[0].tolist() == ring.points[-1].tolist()
    assert ring.length_m == pytest.approx(40, abs=0.1)


def test_lines_at_different_elevations_stay_separate():
    overpass = [build_marking((0, 0, 6), (20, 0, 6)), build_marking((20, 0, 6), (30, 0, 6))]
    assert measure_dividers(build_marking((0, 0, 0), (20, 0, 0)), *overpass) == [20, 30]


def test_edge_line_is_dropped_despite_local_deviation():
    edge = [
        build_marking((0, 0.4), (30, 0.4)),
        build_marking((30, 0.4), (33, 0.9)),
        build_marking((33, 0.9), (40, 0.9)),
    ]
    assert measure_dividers(
        *edge, build_marking((0, 3), (20, 3)), boundaries=build_road_boundaries([[build_box(0, 0, 40, 7)]])
    ) == [20]


def test_road_boundaries_close_gaps_keep_islands_and_have_road_on_right():
    outer, island = build_road_boundaries(
        [[build_box(0, 0, 20, 10), build_box(5, 4, 9, 6)], [build_box(20.04, 0, 40, 10)]]
    )
    assert (outer.length_m, island.length_m) == pytest.approx((100, 12))
    assert [shapely.LinearRing(ring.points).is_ccw for ring in (outer, island)] == [False, True]


def test_road_boundaries_preserve_heights():
    ramp = np.column_stack((build_box(0, 0, 100, 10), [0, 5, 5, 0]))
    (outline,) = build_road_boundaries([[ramp]])
    np.testing.assert_allclose(outline.points[:, 2], outline.points[:, 0] / 20, atol=0.03)


def test_degenerate_input_gives_empty_map_and_counts_small_crossing():
    truth = build_truth_map(
        [build_marking((1, 1), (1, 1))], build_road_boundaries([]), [build_box(0, 0, 5, 0)], None, Counter()
    )
    assert (truth.elements, truth.dropped) == ((), {"crossings under 1 m²": 1})
