import numpy as np
import pytest
import shapely
from hypothesis import given, strategies as st

from laneweave.geometry.clipping import clip_map, parse_region
from laneweave.model import Map, MapElement
from laneweave.runtime.errors import InputError

BOX = shapely.box(0, 0, 10, 10)


def clip_to_box(category, points, **fields):
    return clip_map(Map([MapElement(category, points, **fields)]), BOX).elements


def test_clip_map_preserves_direction_heights_and_fields():
    (piece,) = clip_to_box("divider", [[20, 5, 3], [-10, 5, 0]], score=0.5, id=7, attributes={"mark": "solid"})
    np.testing.assert_allclose(piece.points, [[10, 5, 2], [0, 5, 1]])
    assert (piece.score, piece.id, piece.attributes) == (0.5, 7, {"mark": "solid"})


def test_clip_map_splits_line_that_reenters_region():
    assert [piece.length_m for piece in clip_to_box("boundary", [[2, 2], [15, 2], [15, 8], [4, 8]])] == [8, 6]


def test_clip_map_does_not_split_ring_at_first_point():
    assert [piece.length_m for piece in clip_to_box("boundary", [[5, 2], [15, 2], [15, 8], [5, 8], [5, 2]])] == [16]


def test_clip_map_closes_crossing_with_height_at_region_corner():
    (piece,) = clip_to_box("ped_crossing", [[7, 7, 4], [13, 7, 4], [13, 13, 4], [7, 13, 4], [7, 7, 4]])
    assert shapely.Polygon(piece.points).equals(shapely.box(7, 7, 10, 10))
    np.testing.assert_allclose(piece.points[:, 2], 4)


@pytest.mark.parametrize("points", [[[9, 5], [20, 5]], [[10, 5], [20, 5]], [[5, 5]], [[5, 5], [5, 5]], []])
def test_clip_map_drops_short_and_degenerate_pieces(points):
    assert clip_to_box("divider", points) == ()


def test_clip_map_intersects_regions():
    clipped = clip_map(clip_map(Map([], "town"), BOX), shapely.box(5, 5, 20, 20))
    assert clipped.site == "town"
    assert parse_region(clipped).equals(shapely.box(5, 5, 10, 10))


@pytest.mark.parametrize("region_wkt", ["downtown", "POINT (1 2)", "POLYGON ((0 0, 1 0, 1 nan, 0 0))"])
def test_parse_region_rejects_non_polygons(region_wkt):
    with pytest.raises(InputError, match="polygon in WKT"):
        parse_region(Map([], region_wkt=region_wkt))


@given(
    st.sampled_from(["divider", "ped_crossing"]),
    st.lists(st.tuples(st.integers(-5, 15), st.integers(-5, 15), st.integers(1, 3)), max_size=8),
)
def test_clip_map_returns_points_within_region_and_height_range(category, points):
    clipped_m = np.vstack([[[5, 5, 2]], *(piece.points for piece in clip_to_box(category, points))])
    assert (np.abs(clipped_m - [5, 5, 2]) <= np.array([5, 5, 1]) + 1e-9).all()
